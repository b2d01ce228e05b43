"""Each response's fit: by maximum likelihood, or at a dispersion that is shrunk toward a trend."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from negbin.families import DISPERSION, MEAN
from negbin.fitting import Edge, Expansion, Penalty, Solution, fit, solve_uphill
from negbin.many.batches import Batch
from negbin.matrix import Floats, Indices, Mask

ROUGH_TOL = 0.1
"""The tolerance of a fit that only gives a start, or a point on a profile."""

# The solver takes one more step after it stops, and Newton's method squares the error. So a
# log-likelihood, or a theta whose standard error is far larger, needs only this power of `tol`.
_LOOSE_POWER = 0.3
# The adjustment is made again wherever log(theta) ends farther than this from where it was made.
_FAR = 0.25
# Later rounds go only part of the way, since full ones can swing between two points for ever.
_FULL_ROUNDS, _MOST_ROUNDS = 2, 12
# A guess by moments is at least this share of the trend's dispersion.
_LEAST_GUESS = 0.1
# Keeps a share and its complement apart from zero.
_LEAST_SHARE = 1e-12
# Keeps the log prior finite at the Poisson limit, where a flat one would give 0 times infinity.
_LONGEST_DISTANCE = 100.0


class Fits(NamedTuple):
    """The fits of some responses.

    Attributes
    ----------
    loglik
        It lacks the terms that are the same in all the fits that are compared.
    rank
        The number of columns that are not aliased.
    coefficients, limits
        The estimates are their sum. The first are finite, and give the means of the rows that are
        not separated. The second are 0, an infinity under separation, or NaN if undefined.
    share
        The part of the variance that is not the Poisson's, mu / (mu + theta), in a typical row.
        It is NaN without shrinkage.
    """

    loglik: Floats
    rank: Indices
    converged: Mask
    coefficients: Floats
    limits: Floats
    errors: Floats
    log_theta: Floats
    separated: Mask
    residual_df: Floats
    share: Floats

    @classmethod
    def blank(cls, count: int, n_columns: int) -> Fits:
        """Return the rows of responses that have no fit."""
        coefficients, limits, errors = np.full((3, count, n_columns), np.nan)
        loglik, log_theta, df, share = np.full((4, count), np.nan)
        rank, (converged, separated) = np.zeros(count, np.intp), np.zeros((2, count), dtype=bool)
        return cls(
            loglik, rank, converged, coefficients, limits, errors, log_theta, separated, df, share
        )

    @classmethod
    def from_solution(cls, batch: Batch, solution: Solution, edge: Edge | None = None) -> Fits:
        """Lead a batch's working parameters back to the design's columns."""
        basis, layout, count = batch.basis, batch.problem.layout, len(batch)
        limits, separated = np.zeros((count, len(basis.kept))), np.zeros(count, dtype=bool)
        for at, separation in batch.separations.items():
            limits[at], separated[at] = separation.coefficient_limits, True
        limits[(limits == 0) & ~basis.kept] = np.nan
        spread = variances(batch, solution.params, solution.information, basis.transform, edge)
        return cls(
            loglik=height(solution),
            rank=np.full(count, batch.rank),
            converged=solution.converged,
            coefficients=solution.params[:, layout.beta] @ basis.transform.T,
            limits=limits,
            errors=np.sqrt(np.where(limits == 0, spread, np.nan)),
            log_theta=solution.params[:, layout.log_theta],
            separated=separated,
            residual_df=batch.residual_df,
            share=np.full(count, np.nan),
        )

    def working_params(self, batch: Batch, members: Indices) -> Floats:
        """Return the parameters of some responses, as the solver of their batch has them."""
        beta = batch.basis.working(self.coefficients[members])
        return np.column_stack([beta, self.log_theta[members]])


def height(solution: Solution) -> Floats:
    """Return the log-likelihood where the solver stopped, with the gain of its last step."""
    return np.asarray(solution.loglik + np.where(solution.converged, solution.decrement / 2, 0))


def variances(
    batch: Batch, params: Floats, information: Floats, functions: Floats, edge: Edge | None = None
) -> Floats:
    """Return the variances of linear functions of the working coefficients.

    Log(theta) is the last parameter. It counts as known if it is infinite, fixed or held.
    """
    is_known = np.isinf(params[:, -1]) | (information[:, -1, -1] == 0)
    is_known |= not batch.problem.family.estimates_theta
    information = information.copy()
    information[is_known, -1] = information[is_known, :, -1] = np.eye(params.shape[1])[-1]
    jacobian = np.pad(functions, ((0, 0), (0, 1)))
    if edge:
        free = block_diag(edge.subspace, np.eye(1))
        information, jacobian = free.T @ information @ free, jacobian @ free
        jacobian[edge.pins(functions)] = np.nan
    sides = np.broadcast_to(jacobian.T, (len(information), *jacobian.T.shape))
    return np.asarray(np.einsum("gij,gij->gj", solve_uphill(information, sides), sides))


def maximum_likelihood(batch: Batch) -> Fits:
    """Fit a batch as `negbin.fit` would fit each of its responses."""
    found = fit(batch.problem)
    fits = Fits.from_solution(replace(batch, problem=found.problem), found.solution, found.edge)
    # As in a single fit, a weight does not make one row into several.
    n_rows = (batch.rows.row_weights > 0).sum(axis=1)
    return fits._replace(residual_df=np.maximum(n_rows - batch.fitted_rank, 0.0))


def fits_at(batch: Batch, log_theta: Floats) -> Solution:
    """Fit a batch at given dispersions, with the log-likelihood as `shrunk_fits` counts it."""
    start = batch.problem.start({DISPERSION: log_theta[:, None]})
    return batch.fit_at_known_theta(start, batch.problem.stop.tol**_LOOSE_POWER)


def loglik_error(rows: Floats, tol: float) -> Floats:
    """Return a bound on the error of a log-likelihood of so many rows from `fits_at`."""
    return np.asarray(rows * tol ** (2 * _LOOSE_POWER))


def adjusted_rank(batch: Batch) -> Floats:
    """Return the number of coefficients that Cox and Reid's adjustment allows for.

    With more of them than positive counts, the adjusted likelihood could rise without end as
    theta falls to zero.
    """
    return np.asarray(np.minimum(batch.fitted_rank, batch.rows.total(batch.rows.y > 0)))


@dataclass(frozen=True)
class _ThetaPenalty:
    """The log prior of log(theta), plus Cox and Reid's (1987) adjustment, -log det(X'WX) / 2.

    Where all means are equal, the latter is rank / 2 * log(1 + mean / theta) up to a constant.
    `mean` is the one that gives this form the true slope at the theta for which it was made.
    """

    trend: Floats
    prior_df: float
    rank: Floats
    mean: Floats
    pins: Penalty | None

    def add_to(self, sums: Expansion, params: Floats) -> None:
        if self.pins:
            self.pins.add_to(sums, params)
        distance = np.minimum(params[:, -1] - self.trend, _LONGEST_DISTANCE)
        ratio, odds = np.exp(distance), self.mean * np.exp(-params[:, -1])
        share = odds / (1 + odds)
        sums.loglik[:] += (self.prior_df * (distance - ratio) + self.rank * np.log1p(odds)) / 2
        sums.score[:, -1] += (self.prior_df * (1 - ratio) - self.rank * share) / 2
        sums.information[:, -1, -1] += (self.prior_df * ratio - self.rank * share * (1 - share)) / 2

    def responses(self, members: Indices) -> _ThetaPenalty:
        trend, rank, mean = self.trend[members], self.rank[members], self.mean[members]
        pins = self.pins and self.pins.responses(members)
        return _ThetaPenalty(trend, self.prior_df, rank, mean, pins)


def shrunk_fits(batch: Batch, trend: Floats, prior_df: float) -> Fits:
    """Fit a batch at the posterior mode of each log(theta), under a prior centred on `trend`."""
    problem = batch.problem
    start = problem.start({DISPERSION: trend[:, None]})
    params = batch.fit_at_known_theta(start, ROUGH_TOL).params
    params[:, problem.layout.log_theta] = _moment_guess(batch, batch.means(params), trend, prior_df)
    params, share, converged = _posterior_modes(batch, params, trend, prior_df)
    best = batch.fit_at_known_theta(params, problem.stop.tol**0.5)
    fits = Fits.from_solution(batch, best._replace(converged=best.converged & converged))
    return fits._replace(share=share)


def _posterior_modes(
    batch: Batch, start: Floats, trend: Floats, prior_df: float, round_: int = 1
) -> tuple[Floats, Floats, Mask]:
    """Return the parameters at each mode, `Fits.share`, and whether the mode was reached."""
    problem, at = batch.problem, batch.problem.layout.log_theta
    mean = _matching_mean(batch, batch.means(start), np.exp(start[:, at]))
    penalty = _ThetaPenalty(trend, prior_df, adjusted_rank(batch), mean, problem.penalty)
    stop = replace(problem.stop, tol=problem.stop.tol**_LOOSE_POWER)
    mode = fit(replace(problem, penalty=penalty, stop=stop), start, scan=False).solution
    step = min(1, _FULL_ROUNDS / round_)
    params = (1 - step) * start + step * mode.params
    log_theta = params[:, at]
    is_far = (abs(log_theta - start[:, at]) > _FAR) & (log_theta < np.inf)
    share, converged = mean / (mean + np.exp(log_theta)), mode.converged & ~is_far
    if len(far := np.flatnonzero(is_far)) and round_ < _MOST_ROUNDS:
        params[far], share[far], converged[far] = _posterior_modes(
            batch.responses(far), params[far], trend[far], prior_df, round_ + 1
        )
    return params, share, converged


def _matching_mean(batch: Batch, mu: Floats, theta: Floats) -> Floats:
    """Return each response's `_ThetaPenalty.mean`, at these fitted means and this theta."""
    share = mu / (mu + theta[:, None])
    weights = batch.rows.weighted(share)  # Fisher's weights, but for a factor that cancels.
    ratio = solve_uphill(batch.gram(weights), batch.rows.matrices[MEAN].gram(weights * share))
    slope = np.einsum("gii->g", ratio) / np.maximum(1, batch.fitted_rank)
    slope = slope.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    return np.asarray(theta * slope / (1 - slope))


def _moment_guess(batch: Batch, mu: Floats, trend: Floats, prior_df: float) -> Floats:
    """Guess each log(theta) from the squared Pearson residuals at the trend.

    Where the trend is nearly Poisson, a very dispersed response has one mode near the trend and
    one near its own estimate. The guess is near the second, if it exists.
    """
    block, theta = batch.rows, np.exp(trend)
    scale = 1 / (mu + theta[:, None])
    share, excess = mu * scale, (block.y - mu) * scale
    n_rows, df = batch.problem.moments.weight, batch.residual_df
    typical = block.total(share) / n_rows
    slope = theta * block.total(excess * excess) - df * typical
    near = slope / (df / n_rows * block.total(share * share) + prior_df)
    far = (slope / typical - 2 * prior_df * (1 - typical)) / ((df + prior_df) * typical)
    return np.asarray(trend - np.log(np.fmax(1 + np.fmax(near, far), _LEAST_GUESS)))
