"""Tests of one hypothesis in every response, with the size of the effect, and outliers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.special import chdtrc, fdtrc, ndtri

from negbin.errors import NegbinError, unknown_name
from negbin.families import DISPERSION, MEAN, nb2
from negbin.fitting import fit, solve_uphill
from negbin.formula import Spec
from negbin.inference.hypotheses import read_constraints
from negbin.many.batches import Batch, BatchPlan, collect
from negbin.many.fits import (
    Fits,
    fits_at,
    height,
    loglik_error,
    shrunk_fits,
    variances,
)
from negbin.many.prior import ThetaPrior
from negbin.matrix import Floats, Indices, Mask, Matrix

# A contrast with less than this share of its length new repeats the others.
_REPEATED = 1e-10
# A log-likelihood is known to about this share of its size.
_ROUNDING = 1e-9
# From here on an F distribution is the chi-squared one to every digit that matters.
_ENDLESS_DF = 1e9
# Keeps 0 / 0 out of the degrees of freedom.
_LEAST_RATIO = 1e-10
# No sample can show how the tail of the dispersions ends. So from about this much of W for each
# df, every response gets the tail that large counts have under the gamma prior.
_FAR_TAIL = 20.0
# Scatter past this multiple of the trend's dispersion is taken for the Poisson's, which larger
# counts would not have. The limit lifts once W passes the second number for each df.
_WIDEST_SCATTER, _WIDENING = 5.0, 3.0
# That bound keeps this share of the Poisson's variance, so that it falls as the counts rise.
_TILT = 0.15
# Firth's adjustment is exact at once where each group has its own mean, and near after a few more.
_FIRTH_ROUNDS, _FIRTH_TOL, _FIRTH_SETTLED = 6, 1e-3, 1e-7
# The share of clean responses that may be flagged, and the share that is refitted to find out.
_OUTLIER_LEVEL, _SUSPECT_LEVEL = 0.02, 0.03
# A deleted row keeps this weight and a count of 1, so that no other row becomes separated.
_DELETED_WEIGHT = 1e-4
# A row of more leverage is fitted by a coefficient of its own, and so cannot be an outlier.
_FULL_LEVERAGE = 1 - 1e-6


class FTests(NamedTuple):
    """A test for each response, in which statistic / df has an F distribution."""

    statistic: Floats
    df: Floats
    df_denom: Floats
    pvalue: Floats

    @classmethod
    def from_statistics(cls, statistic: Floats, df: Floats, df_denom: Floats) -> FTests:
        """Add the p-values."""
        pvalue = fdtrc(df, df_denom.clip(0, _ENDLESS_DF), statistic / df)
        return cls(statistic, df, df_denom, np.asarray(pvalue))


def read_contrasts(hypothesis: Any, spec: Spec, matrix: Matrix) -> Floats:
    """Return the rows c for which the hypothesis says that c'b = 0."""
    if isinstance(hypothesis, list) and any(isinstance(h, str | Mapping) for h in hypothesis):
        return np.vstack([read_contrasts(part, spec, matrix) for part in hypothesis])
    if isinstance(hypothesis, str):
        for term in spec.terms:
            if _factors(term.label) == _factors(hypothesis):
                units = np.eye(len(spec.names))[term.columns]
                # In 0 + g + b, the columns of g add up to 1, and so stand in for the intercept.
                # It has no effect if its coefficients are equal.
                sums = matrix.dense[term.columns].sum(axis=0)
                return units[1:] - units[0] if len(units) > 1 and np.allclose(sums, 1) else units
        if hypothesis.isidentifier() and hypothesis not in spec.names:
            terms = [term.label for term in spec.terms]
            raise unknown_name("term", hypothesis, terms or spec.names)
    constraints = read_constraints(hypothesis, spec.names)
    if constraints.values.any():
        raise NegbinError(
            "a contrast can only be tested against zero; put any other value in the offset"
        )
    return constraints.matrix


def _factors(label: str) -> list[str]:
    return sorted(label.replace(" ", "").split(":"))


def _null_design(matrix: Matrix, contrasts: Floats) -> Matrix:
    """Return columns that span X b for every b that meets the contrasts.

    One coefficient is solved for from each, so that testing a term simply drops its columns.
    """
    units = contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True)
    triangle, order = qr(units, mode="r", pivoting=True)
    rank = np.count_nonzero(abs(triangle.diagonal()) > _REPEATED)
    solved = solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:])
    columns = matrix.dense[order[rank:]] - solved.T @ matrix.dense[order[:rank]]
    return Matrix(columns[np.argsort(order[rank:])])


def likelihood_ratios(
    full: BatchPlan, fits: Fits, prior: ThetaPrior | None, contrasts: Floats
) -> FTests:
    """Refit each response under the contrasts, at its shrunken theta or with theta refitted."""
    responses = full.responses
    matrix = _null_design(responses.matrix, contrasts)
    null = BatchPlan.from_responses(replace(responses, matrix=matrix))
    if null.columns.n_columns == full.columns.n_columns:
        raise NegbinError(
            "the design cannot test this, because other columns can stand in for those "
            "involved (they are aliased); drop the redundant terms from the formula"
        )

    def refit(members: Indices) -> tuple[Floats, Mask, int]:
        batch = null.batch(members)
        best = fits_at(batch, fits.log_theta[members]) if prior else fit(batch.problem).solution
        return height(best), best.converged, batch.rank

    loglik, rank = np.full((2, len(responses)), np.nan)
    converged = np.zeros(len(responses), dtype=bool)
    collect(null.groups(), refit, (loglik, converged, rank), "tests")
    gain, df = fits.loglik - loglik, fits.rank - rank
    # A smaller model that is ahead by more than the error of the fits shows that one has failed.
    error = loglik_error(full.shared.moments.weight, responses.stop.tol)
    is_valid = fits.converged & converged & (gain > -error - _ROUNDING * abs(fits.loglik))
    is_valid &= df > 0
    if responses.family.estimates_theta:
        is_valid &= fits.residual_df + (prior.df if prior else 0) > 0
    statistic, df = np.where(is_valid, [2 * np.maximum(gain, 0), df], np.nan)
    if prior:
        statistic /= _bartlett(full, null, fits.log_theta)
        return moderated(statistic, df, fits, full.mean_count, prior)
    return FTests(statistic, df, np.where(is_valid, np.inf, np.nan), chdtrc(df, statistic))


def moderated(
    W: Floats, df: Floats, fits: Fits, mean_count: Floats, prior: ThetaPrior | None
) -> FTests:
    """Test chi-squared statistics W, allowing for the doubt about each shrunken theta.

    Low counts say more than large ones of the same W, since only a share of their variance
    depends on theta. But they may not be more significant than large counts with the same ratio
    and the same relative residuals. "The test" in docs/method-many.md derives both p-values.
    """
    if not (prior and prior.df):
        return FTests.from_statistics(W, df, np.where(np.isnan(W), np.nan, fits.residual_df))
    d, d0 = fits.residual_df, prior.df
    theta, trend = np.exp(fits.log_theta), np.exp(prior.trend(mean_count))
    u = np.maximum(W / (d + d0), _LEAST_RATIO)
    pooled_u, log_tail = _averaged_tail(u, d, mean_count / (mean_count + trend), prior)
    floor = -(d + d0) / 2 * np.log1p(np.hypot(u, _FAR_TAIL))
    own = _matching_f(df, pooled_u, np.maximum(log_tail, floor))

    # The equation of the posterior mode gives the sum of the squared relative residuals.
    squares = (d + d0 * (1 - theta / trend) / fits.share) / (fits.share * theta)
    squares = squares.clip(0, d / trend * (_WIDEST_SCATTER + (u / _WIDENING) ** 3))
    variance = (squares + d0 / trend + d0 * _TILT / mean_count) / (d + d0)
    share_in_null = np.maximum(fits.share, mean_count / (mean_count + theta))
    large = _matching_f(df, *_averaged_tail(u / (share_in_null * theta * variance), d, 1, prior))
    return FTests(*np.where(large.pvalue > own.pvalue, large, own))


def _averaged_tail(
    u: Floats, d: Floats, share: Floats | float, prior: ThetaPrior
) -> tuple[Floats, Floats]:
    """Average over theta the chance that a null statistic on 2 df exceeds W = u (d + d0).

    Return the ratio of sums of squares that W is at the thetas that make this tail, and the
    logarithm of the chance. `share` is the part of the variance that is not the Poisson's.
    """
    W, peak, total, weighted_u = u * (d + prior.df), np.full(len(u), -np.inf), 0 * u, 0 * u
    with np.errstate(under="ignore"):
        for ratio, chance in zip(prior.ratios, prior.chances, strict=True):
            variance = 1 - share + share / ratio
            # The prior is worth more df where less of the variance depends on theta.
            d0 = prior.df / share * np.minimum(1, ratio * variance)
            u = W / (d + d0)
            log_term = np.log(chance) - (u * d0 / variance + d * np.log1p(u)) / 2
            # The sums are kept relative to their largest term, since the terms can underflow.
            last_peak, peak = peak, np.maximum(peak, log_term)
            fall, term = np.exp(last_peak - peak), np.exp(log_term - peak)
            total, weighted_u = fall * total + term, fall * weighted_u + term * u
    return weighted_u / total, peak + np.log(total)


def _matching_f(df: Floats, u: Floats, log_tail: Floats) -> FTests:
    """Refer a ratio of sums of squares to the F distribution that has this tail on 2 df."""
    df_denom = -2 * log_tail / np.log1p(u)
    return FTests.from_statistics(u * df_denom, df, df_denom)


def _bartlett(full: BatchPlan, null: BatchPlan, log_theta: Floats) -> Floats:
    """Return Bartlett's (1937) factor, by which few or skewed counts inflate a likelihood ratio.

    Fitting the mean of n counts gains not 1 on average, but 1 + (1 / V + 1 / theta) / (6 n), and
    for Poisson counts a further 1 / (6 n^2 mu^2). In a design, 1 / n and 1 / n^2 become the sums
    of the squared and cubed leverages.
    """
    larger, smaller = (np.square(plan.columns.dense).sum(axis=0) for plan in (full, null))
    df = full.columns.n_columns - null.columns.n_columns
    weight, alpha = full.shared.stop.row_weight, np.exp(-log_theta)
    mean = full.mean_count
    first, second = ((larger**k - smaller**k).sum() / (df * weight ** (k - 1)) for k in (2, 3))
    excess = (first * (1 / (mean + alpha * mean * mean) + alpha) + second / mean**2) / 6
    # The expansion is for a small excess. The true factor never passes 2.
    return np.asarray(1 + excess / (1 + excess))


def log_ratios(
    plan: BatchPlan, fits: Fits, contrast: Floats, *, is_shrunk: bool
) -> tuple[Floats, Floats]:
    """Return c'b and its standard error. Where the maximum is infinite, they are Firth's."""
    estimates, errors = fits.coefficients @ contrast, np.full(len(fits.loglik), np.nan)
    if np.count_nonzero(contrast) == 1:  # The fits keep variances, but no covariances.
        errors = fits.errors[:, contrast != 0][:, 0] * abs(contrast).sum()

    def standard_errors(members: Indices) -> tuple[Floats]:
        batch = plan.batch(members)
        params = fits.working_params(batch, members)
        information = batch.problem.likelihood().expand(params).information
        information[:, -1] *= not is_shrunk  # A shrunken theta counts as known.
        spread = variances(batch, params, information, contrast[None] @ batch.basis.transform)[:, 0]
        # Thousands of responses may share one separation, which is asked only once.
        separations = {id(one): one for one in batch.separations.values()}
        moves = {key: one.touches(Matrix(contrast[:, None]))[0] for key, one in separations.items()}
        spread[[at for at, one in batch.separations.items() if moves[id(one)]]] = np.nan
        return (np.sqrt(spread),)

    def firth(members: Indices) -> tuple[Floats, Floats]:
        return _firth(plan.batch_of_all_rows(members), fits.log_theta[members], contrast)

    lacking = np.flatnonzero(np.isnan(errors) & fits.converged)
    collect(plan.groups(lacking), standard_errors, [errors], "standard errors")
    infinite = np.flatnonzero(np.isnan(errors) & fits.converged & fits.separated)
    collect(plan.responses.cut(infinite), firth, [estimates, errors], "moderated ratios")
    return estimates, errors


def _firth(batch: Batch, log_theta: Floats, contrast: Floats) -> tuple[Floats, Floats]:
    """Return c'b and its error under Jeffreys's prior on b (Firth, 1993), with theta known.

    That is the fit to counts that have each gained half of their leverage, so a group of zeros
    gains half a count in all.
    """
    rows, theta = batch.rows, np.exp(log_theta)[:, None]
    params = batch.problem.start({DISPERSION: log_theta[:, None]})
    for _ in range(_FIRTH_ROUNDS):
        y = rows.y + _leverages(batch, batch.means(params), theta) / 2
        solution = batch.with_rows(replace(rows, y=y)).fit_at_known_theta(params, _FIRTH_TOL)
        params, last = solution.params, params
        if np.allclose(params, last, rtol=0, atol=_FIRTH_SETTLED):
            break
    function = contrast[None] @ batch.basis.transform
    estimates = params[:, batch.problem.layout.beta] @ function[0]
    errors = np.sqrt(variances(batch, params, solution.information, function)[:, 0])
    return np.where(solution.converged, estimates, np.nan), errors


def _leverages(batch: Batch, mu: Floats, theta: Floats) -> Floats:
    """Return the hat value of each row, for each unit of its weight."""
    fisher, X = mu / (1 + mu / theta), batch.rows.matrices[MEAN].dense
    information = batch.gram(batch.rows.weighted(fisher))
    inverse = solve_uphill(information, np.broadcast_to(np.eye(len(X)), information.shape))
    solved = (inverse.reshape(len(inverse) * len(X), len(X)) @ X).reshape(len(inverse), *X.shape)
    return np.asarray(fisher * np.einsum("gij,ij->gj", solved, X))


def find_outliers(plan: BatchPlan, fits: Fits, prior: ThetaPrior | None) -> Mask:
    """Tell which responses have one count that is far above what their other counts predict.

    This is the likelihood ratio test for giving that row a mean of its own (Williams, 1987), with
    Bonferroni's allowance for the choice of row.
    """
    prior_df = prior.df if prior else 0.0 if plan.responses.family.estimates_theta else _ENDLESS_DF

    def suspects(members: Indices) -> tuple[Indices, Mask]:
        batch = plan.batch(members)
        row, gain = _worst_rows(batch, fits.working_params(batch, members))
        n_rows, df = batch.problem.moments.weight.clip(1), batch.residual_df + prior_df
        # A row's part in an estimate of the variance is at most the whole, which is df.
        cutoff = -df * np.expm1(-(ndtri(_SUSPECT_LEVEL / n_rows) ** 2) / df)
        return row, (gain > cutoff) & (df > 1) & (batch.residual_df >= 1)

    def verdicts(members: Indices) -> tuple[Mask]:
        batch, log_theta = plan.batch(members), fits.log_theta[members]
        pvalues = _deletion_tests(batch, rows[members], log_theta, plan.mean_count[members], prior)
        return (batch.problem.moments.weight.clip(1) * pvalues < _OUTLIER_LEVEL,)

    rows, flagged = np.zeros(len(fits.loglik), np.intp), np.zeros(len(fits.loglik), bool)
    collect(plan.groups(np.flatnonzero(fits.converged)), suspects, [rows, flagged], "residuals")
    collect(plan.groups(np.flatnonzero(flagged)), verdicts, [flagged], "outliers")
    return flagged


def _deletion_tests(
    batch: Batch, row: Indices, log_theta: Floats, mean_count: Floats, prior: ThetaPrior | None
) -> Floats:
    """Return the one-sided p-value of one row of each response.

    An outlier hides by lowering theta, so theta is estimated again without the row.
    """
    rest, ones = _without_rows(batch, row), np.ones(len(row))
    if not batch.problem.family.estimates_theta:
        gain = height(fits_at(rest, log_theta)) - height(fits_at(batch, log_theta))
        return np.asarray(chdtrc(1, 2 * gain) / 2)
    centre = prior.trend(mean_count) if prior else np.where(np.isinf(log_theta), 0, log_theta)
    refits = shrunk_fits(rest, centre, prior.df if prior else 0)
    W = 2 * (refits.loglik - height(fits_at(batch, refits.log_theta)))
    return moderated(W, ones, refits, mean_count, prior).pvalue / 2


def _worst_rows(batch: Batch, params: Floats) -> tuple[Indices, Floats]:
    """Return each response's row of the largest residual, and the deviance that it adds.

    That deviance is exact where each group has its own mean, and otherwise an approximation.
    """
    rows, mu = batch.rows, batch.means(params)
    theta = nb2.theta_from(params[:, [batch.problem.layout.log_theta]])
    weights = np.broadcast_to(np.minimum(rows.row_weights, 1), mu.shape)
    leverages = weights * _leverages(batch, mu, theta)
    residuals = (rows.y - mu) * np.sqrt(weights / (mu * (1 + mu / theta) * (1 - leverages)))
    row = np.where(leverages < _FULL_LEVERAGE, residuals, 0).argmax(axis=1)
    y, mu, h, weight = (
        values[np.arange(len(row)), row] for values in (rows.y, mu, leverages, weights)
    )
    # The other rows act as (1 - h) / h counts at the mean that they would give without this one.
    others = np.maximum((mu - h * y) / (1 - h), 0)
    own, rest = -2 * nb2.mean_terms(np.array([y, others]), mu, theta[:, 0], in_theta=False).value
    gain = weight * (own + rest * (1 - h) / np.maximum(h, _ROUNDING))
    return row, np.where((y > mu) & (h < _FULL_LEVERAGE), gain, 0)


def _without_rows(batch: Batch, row: Indices) -> Batch:
    """Take one unit of weight from one row of each response."""
    rows, cells = batch.rows, (np.arange(len(row)), row)
    y, weights = rows.y.copy(), np.broadcast_to(rows.row_weights, rows.y.shape).copy()
    y[cells] = np.where(weights[cells] > 1, y[cells], 1)
    weights[cells] = np.maximum(weights[cells] - 1, _DELETED_WEIGHT)
    return batch.with_rows(replace(rows, y=y, weights=weights))
