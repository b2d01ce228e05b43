"""Tests of one hypothesis in every response, with the size of the effect, and outliers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.special import chdtrc, fdtrc, ndtri

from negbin.errors import NegbinError, unknown_name
from negbin.families import DISPERSION, MEAN, nb2
from negbin.fitting import solve_uphill
from negbin.formula import Spec
from negbin.inference.hypotheses import read_constraints
from negbin.inference.multiplicity import benjamini_hochberg
from negbin.many.batches import Batch, BatchPlan, collect
from negbin.many.fits import (
    Fits,
    Maxima,
    loglik_error,
    maxima_at,
    maximum_likelihood,
    shrunk_fits,
    variances,
    with_theta_known,
)
from negbin.many.prior import ThetaPrior
from negbin.matrix import Floats, Indices, Mask, Matrix

# A contrast with less than this share of its length new repeats the others.
_REPEATED = 1e-10
# A log-likelihood is known to about this share of its size.
_ROUNDING = 1e-9
# From here on an F distribution is the chi-squared one to every digit that matters.
_ENDLESS_DF = 1e9
# The variances that make up the tail of a statistic W exceed the estimate by W / (this * df).
# That follows the exact posterior average down to p = 1e-4, and is more cautious beyond.
_TAIL_SCALE = 4.0
# Firth's adjustment is exact at once where each group has its own mean, and near after a few more.
_FIRTH_ROUNDS, _FIRTH_TOL = 6, 1e-3
# The share of clean responses that may be flagged, and the share that is refitted to find out.
_OUTLIER_LEVEL, _SUSPECT_LEVEL = 0.02, 0.03
# A deleted row keeps this weight and a count of 1, so that no other row becomes separated.
_DELETED_WEIGHT = 1e-4
# A row of more leverage is fitted by a coefficient of its own, and so cannot be an outlier.
_FULL_LEVERAGE = 1 - 1e-6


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
) -> dict[str, Floats]:
    """Refit each response under the contrasts, at its shrunken theta or with theta refitted."""
    responses = full.responses
    matrix = _null_design(responses.matrix, contrasts)
    null = BatchPlan.from_responses(replace(responses, matrix=matrix))
    if null.columns.n_columns == full.columns.n_columns:
        raise NegbinError(
            "the design cannot test this, because other columns can stand in for those "
            "involved (they are aliased); drop the redundant terms from the formula"
        )

    def refit(members: Indices) -> Maxima:
        if prior:
            return maxima_at(null.batch(members), fits.log_theta[members])
        return Maxima._make(maximum_likelihood(null.batch(members))[: len(Maxima._fields)])

    reduced = Maxima.blank(len(responses))
    collect(null.groups(), refit, reduced, "tests")
    gain, df = fits.loglik - reduced.loglik, fits.rank - reduced.rank
    # A smaller model that is ahead by more than the error of the fits shows that one has failed.
    error = loglik_error(full.shared.moments.weight, responses.stop.tol)
    is_valid = fits.converged & reduced.converged & (gain > -error - _ROUNDING * abs(fits.loglik))
    is_valid &= df > 0
    if responses.family.estimates_theta:
        is_valid &= fits.residual_df + (prior.df if prior else 0) > 0
    statistic, df = np.where(is_valid, [2 * np.maximum(gain, 0), df], np.nan)
    df_denom = np.where(is_valid, np.inf, np.nan)
    if prior:
        statistic /= _bartlett(full, null, fits.log_theta)
        statistic, df_denom = moderated(statistic, fits, prior.df)
    pvalue = _upper_tail(statistic, df, df_denom)
    padj = benjamini_hochberg(pvalue)
    return {"statistic": statistic, "df": df, "df_denom": df_denom, "pvalue": pvalue, "padj": padj}


def moderated(statistic: Floats, fits: Fits, prior_df: float) -> tuple[Floats, Floats]:
    """Scale chi-squared statistics for the doubt about theta, and give their denominator df.

    Only a share of the variance depends on theta, so the prior is worth prior_df / share^2. But
    under the null a large statistic arises where theta is truly far below its estimate, and there
    the share is near 1 whatever the counts. So the share is taken at that larger variance.
    """
    share, residual_df = fits.share, fits.residual_df
    if not prior_df:
        return statistic, np.where(np.isnan(statistic), np.nan, residual_df)
    excess = statistic / (_TAIL_SCALE * (residual_df + prior_df))
    tail_share = (share + excess) / (1 + excess)
    df_denom = residual_df + prior_df / tail_share**2
    # As the prior loses weight, a response that is looser than the trend gets its own variance.
    looseness = prior_df * fits.shortfall * (1 / share - share / tail_share**2) / df_denom
    # 1 / Var(Y) is concave in theta, so its posterior mean is under its value at the mode.
    precision = prior_df + residual_df * share**2
    concavity = 2 * share * (1 - share) * prior_df / (precision * (precision + 2))
    return statistic / (1 + looseness + concavity), df_denom


def _upper_tail(statistic: Floats, df: Floats, df_denom: Floats) -> Floats:
    """Return the p-value of statistic / df under F."""
    pvalue, is_f = np.empty(len(statistic)), df_denom < _ENDLESS_DF
    pvalue[is_f] = fdtrc(df[is_f], df_denom[is_f], (statistic / df)[is_f])
    pvalue[~is_f] = chdtrc(df[~is_f], statistic[~is_f])
    return pvalue


def _bartlett(full: BatchPlan, null: BatchPlan, log_theta: Floats) -> Floats:
    """Return Bartlett's (1937) factor, by which few or skewed counts inflate a likelihood ratio.

    Fitting the mean of n counts gains not 1 on average, but 1 + (1 / V + 1 / theta) / (6 n), and
    for Poisson counts a further 1 / (6 n^2 mu^2). In a design, 1 / n and 1 / n^2 become the sums
    of the squared and cubed leverages.
    """
    larger, smaller = (np.square(plan.columns.dense).sum(axis=0) for plan in (full, null))
    df = full.columns.n_columns - null.columns.n_columns
    weight, alpha = full.shared.stop.row_weight, np.exp(-log_theta)
    mean = np.where(full.mean_count > 0, full.mean_count, np.nan)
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
        is_known = is_shrunk or not plan.responses.family.estimates_theta
        with_theta_known(information, np.isinf(fits.log_theta[members]) | is_known)
        spread = variances(information, contrast[None] @ batch.basis.transform)[:, 0]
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
        params = solution.params
    function = contrast[None] @ batch.basis.transform
    estimates = params[:, batch.problem.layout.beta] @ function[0]
    errors = np.sqrt(variances(solution.information, function)[:, 0])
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

    def flags(members: Indices) -> tuple[Mask]:
        batch, flagged = plan.batch(members), np.zeros(len(members), dtype=bool)
        row, gain = _worst_rows(batch, fits.working_params(batch, members))
        n_rows, df = batch.problem.moments.weight.clip(1), batch.residual_df + prior_df
        # A row's part in an estimate of the variance is at most the whole, which is df.
        cutoff = -df * np.expm1(-(ndtri(_SUSPECT_LEVEL / n_rows) ** 2) / df)
        if len(at := np.flatnonzero((gain > cutoff) & (df > 1) & (batch.residual_df >= 1))):
            chosen = members[at]
            guess = prior.trend(plan.mean_count[chosen]) if prior else fits.log_theta[chosen]
            pvalues = _deletion_tests(batch.responses(at), row[at], guess, prior_df)
            flagged[at] = n_rows[at] * pvalues < _OUTLIER_LEVEL
        return (flagged,)

    outliers = np.zeros(len(fits.loglik), dtype=bool)
    collect(plan.groups(np.flatnonzero(fits.converged)), flags, [outliers], "outliers")
    return outliers


def _deletion_tests(batch: Batch, row: Indices, log_theta: Floats, prior_df: float) -> Floats:
    """Return the one-sided p-value of one row of each response.

    An outlier hides by lowering theta, so theta is estimated without the row. `log_theta` is the
    centre of its prior, or its value if it is fixed.
    """
    rest, ones = _without_rows(batch, row), np.ones(len(row))
    if not batch.problem.family.estimates_theta:
        gain = maxima_at(rest, log_theta).loglik - maxima_at(batch, log_theta).loglik
        return np.asarray(chdtrc(1, 2 * gain) / 2)
    refits = shrunk_fits(rest, np.where(np.isinf(log_theta), 0, log_theta), prior_df)
    gain = refits.loglik - maxima_at(batch, refits.log_theta).loglik
    statistic, df_denom = moderated(2 * gain, refits, prior_df)
    return _upper_tail(statistic, ones, df_denom) / 2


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
