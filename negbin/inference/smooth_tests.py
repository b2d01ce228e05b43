"""The tests that a smooth is zero (Wood, 2013), and their allowance for a sandwich."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri

from negbin.fitting import Block, consecutive
from negbin.inference.clusters import Totals
from negbin.inference.fitted import Fitted, errors_given_smoothness, remembered
from negbin.inference.leverage import row_products, row_weights
from negbin.inference.smooths import Posterior
from negbin.inference.term_parts import TermPart, smooth_parts
from negbin.inference.wald import TestResult, upper_pvalue, variances
from negbin.matrix import Floats, Matrix

# A direction with less than this share of the largest variance is rounding.
_NO_VARIANCE = 1e-14
# A design effect is a ratio of variances, and so needs more of their digits.
_LEAST_COMPARED = 1e-10
# However much a smooth has followed the noise, the residuals show at least this share of it.
_LEAST_SHOWN = 0.05


class SmoothTest(NamedTuple):
    """A smooth's effective degrees of freedom, and the test that it is zero."""

    edf: float
    statistic: float
    pvalue: float

    def as_f(self, rank: float, df: float) -> SmoothTest:
        """Refer a chi-squared test to F, for a scale that is estimated on `df` of freedom."""
        if df == np.inf:
            return self
        as_chi2 = float(chdtri(rank, self.pvalue)) if self.pvalue else self.statistic
        return self._replace(pvalue=upper_pvalue(as_chi2 / rank, rank, df))


@remembered
def smooth_tests(fit: Fitted) -> list[SmoothTest]:
    """Test each smooth, by the method of Wood's that suits its null space."""
    estimate, choice, tests = fit.estimate, fit.cov_choice, []
    rows, given = choice.rows(estimate).collect("smooths"), Posterior.from_estimate(estimate)
    effects, parts = given.effects, _tested_parts(fit)
    among = given.among(effects.positions(effects.smooths))
    places = consecutive(effects.terms[index].width for index in effects.smooths)
    by_model = _tested_parts(_without_sandwich(fit)) if choice.is_robust else parts
    each = zip(fit.model.grouping.smooths, parts, by_model, effects.smooths, places, strict=True)
    for (_, smooth), part, model_part, index, at in each:
        # The covariance of its effects given the data, and that of their estimates.
        posterior, sampling = among[at, at], among[at, at] - among[at] @ among[:, at]
        n_null = np.count_nonzero(estimate.problem.bases[part.predictor].kept[part.columns])
        edf = n_null + len(posterior) - np.trace(posterior)
        rank = max(1.0, edf + np.trace(sampling))
        if part.is_infinite.any():
            tests.append(SmoothTest(edf, np.nan, np.nan))
            continue
        if smooth.basis.null_size or choice.is_robust:
            root = _orthonormalising(fit, part, rows)
            found = smooth_test(root @ part.coefficients, root @ part.covariance @ root.T, rank)
        else:
            u = effects.u[effects.slices[index]] / np.sqrt(fit.scale)
            found = _penalised_test(u, posterior, sampling)
        test = SmoothTest(edf, *found).as_f(rank, fit.covariance.fixed_df or np.inf)
        if choice.is_robust:
            averaged = _rao_scott_test(fit, part, model_part, rows, edf, rank)
            test = max(test, averaged, key=lambda each: each.pvalue)
        tests.append(test)
    return tests


def smooth_term_test(fit: Fitted, members: tuple[int, ...]) -> TestResult:
    """Test a term's smooths. Those of ``by=`` share no row, so Fisher's method pools them."""
    edf, statistics, pvalues = np.transpose([smooth_tests(fit)[member] for member in members])
    with np.errstate(divide="ignore"):
        pvalue = chdtrc(2 * len(members), -2 * np.log(pvalues).sum())
    df, df_denom = float(edf.sum()), fit.covariance.fixed_df or np.inf
    statistic = float(statistics.sum()) / (1 if df_denom == np.inf else max(df, 1))
    return TestResult("Wald", statistic, df, float(pvalue), df_denom=df_denom)


def _tested_parts(fit: Fitted) -> list[TermPart]:
    """Return the smooths' parts, without the allowance for smoothness that their bands have."""
    return [part for _, part in smooth_parts(fit, errors_given_smoothness(fit))]


def _without_sandwich(fit: Fitted) -> Fitted:
    kind = "quasi" if fit.family.is_quasi else "nonrobust"
    return replace(fit, cov_choice=replace(fit.cov_choice, kind=kind, units=None, uses_t=False))


def _orthonormalising(fit: Fitted, part: TermPart, rows: Block) -> Floats:
    """Return the matrix that takes a part's coefficients to those of orthonormal columns."""
    values, vectors = np.linalg.eigh(part.design(rows).gram(row_weights(fit.estimate, rows))[0])
    return np.asarray((vectors * np.sqrt(values.clip(0))).T)


def _rao_scott_test(
    fit: Fitted, part: TermPart, by_model: TermPart, rows: Block, edf: float, rank: float
) -> SmoothTest:
    """Test with the model's covariance times the mean design effect (Rao and Scott, 1984).

    The smoothness was chosen as if the rows were independent, so a curve may have followed the
    noise that clusters share. Its sandwich is then too small, and too noisy to invert.
    """
    root = _orthonormalising(fit, part, rows)
    model, sandwich = (root @ each.covariance @ root.T for each in (by_model, part))
    values, vectors = np.linalg.eigh(model)
    if not (is_kept := values > _LEAST_COMPARED * values[-1]).any():
        return SmoothTest(edf, 0.0, 1.0)
    # The two differ only in their sampling parts, and that of the model has the trace edf.
    excess = np.sum(variances(vectors.T[is_kept], sandwich) / values[is_kept] - 1)

    shares = max(_unit_variances(fit, by_model, rows), key=np.linalg.norm) / values.sum()
    shown = max(1 - rank * float(shares @ shares), _LEAST_SHOWN)
    design_effect = max(1 + float(excess) / max(edf, 1), _LEAST_COMPARED) / shown
    df = np.nanmin(fit.df, initial=fit.covariance.fixed_df or np.inf)
    found = smooth_test(root @ part.coefficients, design_effect * model, rank)
    return SmoothTest(edf, *found).as_f(rank, max(df - rank * shares.sum(), 1))


def _unit_variances(fit: Fitted, by_model: TermPart, rows: Block) -> list[Floats]:
    """Return the weighted variance of a smooth's mean in each unit, for each way to form units."""
    design, (weights,), found = by_model.design(rows), row_weights(fit.estimate, rows), []
    for way in (way for way in fit.cov_choice.ways(fit.estimate) if way.factor > 0):
        codes = way.codes(rows) if way.codes else np.arange(rows.n_rows)
        _, sums = Totals.from_rows(codes, design, weights)
        (totals,) = Totals.from_rows(codes, Matrix(weights[None]), None).sums.dense
        squares = row_products(sums, by_model.covariance, sums)
        found.append(squares / np.where(totals > 0, totals, np.inf))
    return found


def smooth_test(values: Floats, covariance: Floats, rank: float) -> tuple[float, float]:
    """Return the statistic and p-value of Wood (2013), for a smooth in orthonormal coordinates.

    It is Wald's test in the directions of the largest variances, of which it takes `rank`. A
    fraction of a direction counts in part, and the sign of that direction is averaged over.
    """
    variances, directions = np.linalg.eigh(covariance)
    is_kept = variances > _NO_VARIANCE * variances[-1]
    if not is_kept.any():
        return 0.0, 1.0
    z = (values @ directions[:, is_kept] / np.sqrt(variances[is_kept]))[::-1]
    whole, fraction = divmod(min(max(rank, 1.0), len(z)), 1)
    whole = int(whole)
    statistic = float(z[:whole] @ z[:whole])
    if not fraction:
        return statistic, float(chdtrc(whole, statistic))
    statistic += fraction * z[whole] ** 2
    crossed = np.sqrt(2 * fraction * (1 - fraction)) * z[whole - 1] * z[whole]
    spread = np.sqrt(1 - fraction**2)
    weights = np.append(np.ones(whole - 1), (1 + fraction + np.array([spread, -spread])) / 2)
    tails = [_chi2_sum_tail(statistic + sign * crossed, weights) for sign in (-1, 1)]
    return float(statistic), float(np.mean(tails))


def _penalised_test(u: Floats, posterior: Floats, sampling: Floats) -> tuple[float, float]:
    """Return the statistic and p-value of Wood (2013b), for a smooth without a null space.

    Such a smooth vanishes as its variance does, which puts the hypothesis on a boundary. So
    u'V^-1 u, for the `posterior` covariance V, is referred to its `sampling` distribution.
    """
    whitener = np.linalg.inv(np.linalg.cholesky(posterior))
    statistic = float(np.square(whitener @ u).sum())
    weights = np.asarray(np.linalg.eigvalsh(whitener @ sampling @ whitener.T), dtype=float)
    return statistic, _chi2_sum_tail(statistic, weights)


def _chi2_sum_tail(statistic: float, weights: Floats) -> float:
    """Return the chance that a weighted sum of chi2(1) variables exceeds a statistic.

    The moment generating function is inverted along a parabola through its saddlepoint (Rice,
    1980), which keeps the digits of a small p-value.
    """
    from scipy.integrate import quad
    from scipy.optimize import brentq

    if statistic < _NO_VARIANCE:
        return 1.0
    x, weights = statistic / weights.max(), weights.clip(0) / weights.max()
    saddle = brentq(
        lambda s: np.sum(weights / (1 - 2 * weights * s)) - x - 1 / s, 1e-15, 0.5 - 1e-15
    )
    width = (2 * np.sum((weights / (1 - 2 * weights * saddle)) ** 2) + saddle**-2) ** -0.5
    bend = width**2 / (2 - 4 * saddle)

    def integrand(t: float) -> float:
        s = saddle + 1j * width * t + bend * t * t
        density = np.exp(-np.log(1 - 2 * weights * s).sum() / 2 - s * x) / s
        return float((density * (1j * width + 2 * bend * t)).imag)

    return min(1.0, quad(integrand, 0, np.inf, epsabs=0, epsrel=1e-6, limit=200)[0] / np.pi)
