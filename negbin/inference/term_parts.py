"""Each term's part of a linear predictor with its covariance, and the tests of the smooths."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri

from negbin.fitting import Block, consecutive
from negbin.formula.smooths import Smooth
from negbin.inference.fitted import Fitted, allowance, effect_errors, informed_estimate, remembered
from negbin.inference.group_errors import GroupErrors, group_errors
from negbin.inference.leverage import glm_weights, row_products
from negbin.inference.smooths import Posterior, mean_level_variance
from negbin.inference.wald import TestResult, errors_from, upper_pvalue
from negbin.matrix import Floats, Mask, Matrix

# A direction with less than this share of the largest variance is rounding.
_NO_VARIANCE = 1e-14


@dataclass(frozen=True)
class TermPart:
    """What one term adds to its predictor: its columns times some coefficients.

    Attributes
    ----------
    columns
        Which of the predictor's design columns are its.
    index
        For a smooth, the place of its penalised columns among a block's terms.
    is_infinite
        Which of the coefficients have no finite estimate.
    level_variance
        What its band adds for the predictor's mean level.
    """

    label: str
    predictor: str
    columns: Mask
    index: int | None
    coefficients: Floats
    covariance: Floats
    is_infinite: Mask
    level_variance: float = 0.0

    def design(self, block: Block) -> Matrix:
        """Return its columns for some rows."""
        own = block.matrices[self.predictor].select(self.columns)
        return own if self.index is None else own.beside([block.terms[self.index].columns])

    def values(self, design: Matrix) -> Floats:
        """Return the part in each row, and its standard error."""
        variances = row_products(design, self.covariance, design)
        errors = errors_from(variances + self.level_variance * (variances != 0))
        is_open = abs(design).predict(self.is_infinite[None] * 1.0) > 0
        return np.where(is_open, np.nan, [design.predict(self.coefficients[None])[0], errors])


def term_part(
    fit: Fitted,
    label: str,
    predictor: str,
    at: slice,
    index: int | None = None,
    errors: GroupErrors | None = None,
) -> TermPart:
    """Return the part of some design columns, and of any smooth whose null space they are."""
    estimate = informed_estimate(fit) if fit.estimate.effects else fit.estimate
    jacobian = estimate.jacobian(predictor)
    columns = np.zeros(len(jacobian), dtype=bool)
    columns[at] = True
    values, gradient = estimate.start[predictor][at], jacobian[at]
    of_effects: Floats | float = 0.0
    if (effects := estimate.effects) and index is not None:
        values = np.append(values, effects.modes(index))
        totals = np.zeros((len(values), len(effects.u)))
        totals[len(gradient) :, effects.slices[index]] = np.eye(effects.terms[index].width)
        gradient = np.vstack([gradient, effects.shift(totals[len(gradient) :])])
        of_effects = (errors or effect_errors(fit)).covariance(totals, gradient)
    covariance = gradient @ fit.covariance.matrix @ gradient.T + of_effects
    is_infinite = estimate.is_separated(predictor)[at]
    is_infinite = np.pad(is_infinite, (0, len(values) - len(is_infinite)))
    label = fit.model.prefix(predictor) + label
    return TermPart(label, predictor, columns, index, values, covariance, is_infinite)


def smooth_parts(
    fit: Fitted, errors: GroupErrors | None = None
) -> Iterator[tuple[Smooth, TermPart]]:
    """Yield each smooth with its part. The `errors` default to those of its confidence band."""
    effects, smooths = fit.estimate.effects, fit.model.grouping.smooths
    for index, (name, smooth) in zip(effects.smooths if effects else (), smooths, strict=True):
        part = term_part(fit, smooth.label, name, smooth.null_columns, index, errors)
        if fit.model.convention.holds_level and smooth.basis.null_size and not smooth.is_slope:
            part = replace(part, level_variance=level_variances(fit)[name])
        yield smooth, part


@remembered
def level_variances(fit: Fitted) -> dict[str, float]:
    """Return the variance of the mean level of each predictor that has smooths.

    Where a centred smooth may be nearly a line, its band is too narrow at the crossing of zero,
    unless it counts that variance (Marra and Wood, 2012).
    """
    names = dict.fromkeys(name for name, _ in fit.model.grouping.smooths)
    with np.errstate(all="ignore"):
        return {name: mean_level_variance(fit.estimate, name) for name in names}


class SmoothTest(NamedTuple):
    """A smooth's effective degrees of freedom, and the test that it is zero."""

    edf: float
    statistic: float
    pvalue: float


@remembered
def smooth_tests(fit: Fitted) -> list[SmoothTest]:
    """Test each smooth, by the method of Wood's that suits its null space."""
    estimate, tests = fit.estimate, []
    rows, given = estimate.data.collect("smooths"), Posterior.from_estimate(estimate)
    effects = given.effects
    with np.errstate(all="ignore"):
        weights = rows.weighted(np.atleast_2d(glm_weights(fit.family, estimate.predictors(rows))))
        errors = group_errors(informed_estimate(fit), fit.cov_choice)
    if (added := allowance(fit)) and (undone := added.in_tests):
        errors = errors.adjusted(undone)
    among = given.among(effects.positions(effects.smooths))
    places = consecutive(effects.terms[index].width for index in effects.smooths)
    parts = smooth_parts(fit, errors)
    for (smooth, part), index, at in zip(parts, effects.smooths, places, strict=True):
        # The covariance of its effects given the data, and that of their estimates.
        posterior, sampling = among[at, at], among[at, at] - among[at] @ among[:, at]
        n_null = np.count_nonzero(estimate.problem.bases[part.predictor].kept[part.columns])
        edf = n_null + len(posterior) - np.trace(posterior)
        rank = max(1.0, edf + np.trace(sampling))
        if part.is_infinite.any():
            statistic = pvalue = np.nan
        elif smooth.basis.null_size or fit.cov_choice.is_robust:
            values, vectors = np.linalg.eigh(part.design(rows).gram(weights)[0])
            root = (vectors * np.sqrt(values.clip(0))).T
            covariance = root @ part.covariance @ root.T
            statistic, pvalue = smooth_test(root @ part.coefficients, covariance, rank)
        else:
            u = effects.u[effects.slices[index]] / np.sqrt(fit.scale)
            statistic, pvalue = _penalised_test(u, posterior, sampling)
        if (df := fit.covariance.fixed_df or np.inf) < np.inf:  # Chi-squared then becomes F.
            as_chi2 = float(chdtri(rank, pvalue)) if pvalue else statistic
            pvalue = upper_pvalue(as_chi2 / rank, rank, df)
        tests.append(SmoothTest(edf, statistic, pvalue))
    return tests


def smooth_term_test(fit: Fitted, members: tuple[int, ...]) -> TestResult:
    """Test a term's smooths. Those of ``by=`` share no row, so Fisher's method pools them."""
    edf, statistics, pvalues = np.transpose([smooth_tests(fit)[member] for member in members])
    with np.errstate(divide="ignore"):
        pvalue = chdtrc(2 * len(members), -2 * np.log(pvalues).sum())
    return TestResult("Wald", float(statistics.sum()), float(edf.sum()), float(pvalue))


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
