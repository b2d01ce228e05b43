"""Fits at dispersions that are Cox-Reid adjusted and shrunk toward their trend."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from negbin.errors import DataError
from negbin.families import DISPERSION, MEAN, nb2
from negbin.fitting import Block, Stop
from negbin.fitting.irls import solve_uphill
from negbin.fitting.likelihood import Expansion, Penalised
from negbin.fitting.solver import maximize
from negbin.many.batch import Batch, collect
from negbin.many.fits import Fits, Maxima
from negbin.many.prior import Prior, estimate_prior
from negbin.many.survey import Survey
from negbin.matrix import Floats, Indices
from negbin.parallel import single_threaded_blas

# The prior has few parameters, so a sample with about this many residual df settles it.
_SAMPLE_DF = 22_000
_SAMPLE_RESPONSES = (100, 10_000)
# Profiles are traced at whole log(theta), from here to this far above the largest mean count.
_GRID_START = -6.0
_GRID_MARGIN = 4.0
# A batch of profiles may be this much larger than others, since it gets only one or two passes.
_PROFILE_ROOM = 4
# A fit that only gives a start, or a point on a profile, can stop early.
_ROUGH_TOL = 0.1
# The adjustment is made again wherever log(theta) ends farther than this from where it was made.
_FAR = 0.25
_MOST_ROUNDS = 8
# One step of moments may change theta by at most this factor.
_LONGEST_GUESS = 10.0
# Keeps a share and its complement apart from zero.
_LEAST_SHARE = 1e-12


def learn_prior(survey: Survey) -> Prior:
    """Estimate the trend of the dispersions, and their spread about it."""
    counted = np.flatnonzero(survey.mean_count)
    counted = counted[np.lexsort([survey.largest[counted], survey.mean_count[counted]])]
    residual_df = max(1, survey.columns.n_rows - survey.columns.n_columns)
    size = int(np.clip(_SAMPLE_DF // residual_df, *_SAMPLE_RESPONSES))
    sample = np.sort(counted[_spread_out(survey.mean_count[counted], size)])
    grid = np.arange(_GRID_START, np.log1p(survey.mean_count.max()) + _GRID_MARGIN + 1)
    profiles, df = np.zeros((len(sample), len(grid))), np.zeros(len(sample))
    batches = survey.batches(sample, len(grid) // _PROFILE_ROOM)
    collect(
        [np.searchsorted(sample, members) for members in batches],
        lambda places: _profiles(Batch.of(survey, sample[places]), grid),
        (profiles, df),
        "dispersion trend",
    )
    telling = (df > 0) & np.isfinite(profiles).all(axis=1)
    if not telling.any():
        raise DataError(
            "no response has more rows that bear on its fit than coefficients (a row counts as "
            "its weight), so dispersions cannot be estimated; simplify the formula, or fix theta="
        )
    n_responses = round(len(counted) * telling.mean())
    mean_count = survey.mean_count[sample[telling]]
    with single_threaded_blas():
        return estimate_prior(mean_count, grid, profiles[telling], n_responses)


def _spread_out(mean_count: Floats, size: int) -> Indices:
    """Choose evenly from sorted mean counts, but fewer of those with few counts to go by."""
    if len(mean_count) <= size:
        return np.arange(len(mean_count))
    say = np.cumsum(mean_count / (1 + mean_count))
    return np.unique(np.searchsorted(say, (np.arange(size) + 0.5) / size * say[-1]))


def _profiles(batch: Batch, grid: Floats) -> tuple[Floats, Floats]:
    """Return each response's adjusted profile log-likelihood on a grid, and its residual df."""
    problem, block, objective = batch.problem, batch.rows, batch.at_known_theta()
    owner, rough = (
        np.repeat(np.arange(len(batch)), len(grid)),
        replace(problem.stop, tol=_ROUGH_TOL),
    )
    starts = maximize(objective, problem.start(), rough).params[owner]
    starts[:, -1] = np.tile(grid, len(batch))
    fits = maximize(objective.responses(owner), starts, rough)
    distinct, codes = np.unique(block.y, return_inverse=True)
    table = nb2.theta_terms(distinct, np.exp(grid)[:, None]).value
    saturated = block.total(table[:, codes.reshape(block.y.shape)]).T
    volume = np.linalg.slogdet(fits.information[:, :-1, :-1])[1].reshape(saturated.shape)
    share = _adjusted_rank(batch) / np.maximum(1, batch.fitted_rank)
    profiles = Maxima.of(batch, fits).loglik.reshape(volume.shape) + saturated
    return profiles - share[:, None] * volume / 2, _residual_df(batch)


def _residual_df(batch: Batch) -> Floats:
    return np.maximum(batch.problem.moments.weight - batch.fitted_rank, 0)


def _adjusted_rank(batch: Batch) -> Floats:
    """Return the number of coefficients to adjust for.

    With more of them than positive counts, the adjusted likelihood could rise without end as
    theta falls to zero.
    """
    return np.asarray(np.minimum(batch.fitted_rank, batch.rows.total(batch.rows.y > 0)))


@dataclass(frozen=True)
class _Adjustment:
    """The log prior of log(theta), plus Cox and Reid's -log det(X'WX) / 2.

    Where all means are equal, the latter is rank / 2 * log(1 + mean / theta) up to a constant.
    `mean` is the one that gives this form the true slope at the theta for which it was made.
    """

    trend: Floats
    prior_df: float
    rank: Floats
    mean: Floats

    def share(self, log_theta: Floats) -> Floats:
        """Return the part of the variance that is not the Poisson's."""
        return self.mean / (self.mean + np.exp(log_theta))

    def add_to(self, sums: Expansion, params: Floats) -> None:
        distance, share = params[:, -1] - self.trend, self.share(params[:, -1])
        ratio, volume = np.exp(distance), np.log1p(self.mean * np.exp(-params[:, -1]))
        sums.loglik[:] += (self.prior_df * (distance - ratio) + self.rank * volume) / 2
        sums.score[:, -1] += (self.prior_df * (1 - ratio) - self.rank * share) / 2
        sums.information[:, -1, -1] += (self.prior_df * ratio - self.rank * share * (1 - share)) / 2

    def responses(self, members: Indices) -> _Adjustment:
        return _Adjustment(
            self.trend[members], self.prior_df, self.rank[members], self.mean[members]
        )


def shrunk_fits(batch: Batch, trend: Floats, prior_df: float) -> Fits:
    """Fit a batch at the posterior mode of each log(theta)."""
    problem, held = batch.problem, batch.at_known_theta()
    params, stop = problem.start({DISPERSION: trend[:, None]}), _one_step_short(problem.stop)
    params = maximize(held, params, replace(stop, tol=_ROUGH_TOL)).params
    mu = np.exp(problem.layout.predictors(batch.rows, params)[MEAN])
    params[:, -1] = _moment_guess(batch, mu, trend, prior_df)

    converged = np.zeros(len(batch), dtype=bool)
    adjustment = _Adjustment(trend, prior_df, _adjusted_rank(batch), np.zeros(len(batch)))
    going, objective, block = np.arange(len(batch)), batch.objective(), batch.rows
    for _ in range(_MOST_ROUNDS):
        made_at = params[going, -1]
        adjustment.mean[going] = _matching_mean(batch, going, block, mu, np.exp(made_at))
        likelihood = Penalised(objective.likelihood, adjustment.responses(going))
        mode = maximize(replace(objective, likelihood=likelihood), params[going], stop)
        params[going], converged[going] = mode.params, mode.converged
        far = np.flatnonzero(abs(mode.params[:, -1] - made_at) > _FAR)
        if not len(far):
            break
        going, objective, block = going[far], objective.responses(far), block.responses(far)
        mu = np.exp(problem.layout.predictors(block, params[going])[MEAN])

    df, scale = _doubt(_residual_df(batch), prior_df, adjustment.share(params[:, -1]))
    params[params[:, -1] > np.log(problem.theta_ceiling / 2), -1] = np.inf
    best = maximize(held, params, stop)
    fits = Fits.of(batch, best._replace(converged=best.converged & converged))
    return fits._replace(df=df, scale=scale)


def _doubt(residual_df: Floats, prior_df: float, share: Floats) -> tuple[Floats, Floats]:
    """Return `Fits.df` and `Fits.scale`, which match the posterior moments of 1 / Var(Y).

    Only `share` of the variance is in doubt, so the prior is worth more than its own df. And
    1 / Var(Y) is concave in theta, so its mean under the prior is less than its value at the mode.
    """
    precision = prior_df + residual_df * share**2
    concavity = 2 * share * (1 - share) * prior_df / (precision * (precision + 2))
    return precision / share**2, 1 + concavity


def fits_at(batch: Batch, log_theta: Floats) -> Maxima:
    """Fit a batch at given dispersions, with the log-likelihood as `shrunk_fits` counts it."""
    start = batch.problem.start({DISPERSION: log_theta[:, None]})
    # `Maxima` adds the gain of the next step, which leaves an error of that step's cube.
    stop = replace(batch.problem.stop, tol=batch.problem.stop.tol ** (1 / 3))
    return Maxima.of(batch, maximize(batch.at_known_theta(), start, stop))


def _matching_mean(
    batch: Batch, members: Indices, block: Block, mu: Floats, theta: Floats
) -> Floats:
    """Return the `_Adjustment.mean` of some responses, whose rows and means are given."""
    matrix, share = block.matrices[MEAN], mu / (mu + theta[:, None])
    weights = block.weighted(share)  # Fisher's weights, but for a factor that cancels.
    information = matrix.gram(weights) + (0 if batch.pins is None else batch.pins[members])
    ratio = solve_uphill(information, matrix.gram(weights * share))
    slope = np.einsum("gii->g", ratio) / np.maximum(1, batch.fitted_rank[members])
    slope = slope.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    return np.asarray(theta * slope / (1 - slope))


def _one_step_short(stop: Stop) -> Stop:
    """The solver takes one more step after it stops, and Newton's method squares the error."""
    return replace(stop, tol=stop.tol**0.5)


def _moment_guess(batch: Batch, mu: Floats, trend: Floats, prior_df: float) -> Floats:
    """Take one scoring step in 1 / theta from the trend, on the squared Pearson residuals."""
    block, theta = batch.rows, np.exp(trend)
    scale = 1 / (mu + theta[:, None])
    share, excess = mu * scale, (block.y - mu) * scale
    expected = _residual_df(batch) / batch.problem.moments.weight
    slope = theta * block.total(excess * excess) - expected * block.total(share)
    factor = 1 + slope / (expected * block.total(share * share) + prior_df)
    return np.asarray(trend - np.log(np.fmin(np.fmax(factor, 1 / _LONGEST_GUESS), _LONGEST_GUESS)))
