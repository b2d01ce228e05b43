"""Tests of the distribution itself: against the Poisson, and of the number of zeros."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from negbin.errors import DataError, NegbinError, one_of, warn
from negbin.families import POWER
from negbin.fitting import Block, Estimate, informative_rows
from negbin.inference.covariance import inverse_information
from negbin.inference.fitted import Fitted
from negbin.inference.submodels import estimates_one_theta, poisson_ratio
from negbin.inference.wald import TestResult, boundary_pvalue
from negbin.matrix import Floats


@dataclass(frozen=True, repr=False)
class ZerosTest(TestResult):
    """A test of the number of zeros, with the numbers `observed` and `expected`."""

    observed: float
    expected: float


def test_poisson(fit: Fitted) -> TestResult:
    """Test theta = infinity by the likelihood ratio."""
    estimate = fit.estimate
    if not estimates_one_theta(estimate):
        raise NegbinError(
            "test_poisson() needs a fit that estimates one theta for all rows; use family='nb2' "
            "or 'nb1', without theta= or dispersion="
        )
    if POWER in estimate.constants.keys() - estimate.family.fixed.keys():
        raise NegbinError(
            "the Poisson model says nothing of the power, so the likelihood ratio has no known "
            "distribution; run test_poisson() on family='nb2' or 'nb1'"
        )
    statistic = poisson_ratio(estimate)
    subject = "test of the Poisson model (alpha = 0, on the boundary)"
    if fit.needs_wald:
        return replace(rao_scott(fit, statistic), title=f"Rao-Scott likelihood ratio {subject}")
    fit.warn_if_robust("test_poisson()", "theta_conf_int()")
    return TestResult(f"Likelihood ratio {subject}", statistic, 1, boundary_pvalue(statistic))


def rao_scott(fit: Fitted, statistic: float) -> TestResult:
    """Test theta = infinity under a sandwich, from its likelihood ratio (Rao and Scott, 1984).

    The ratio is divided by the design effect: the sandwich's variance of log(theta) over the
    model's.
    """
    with np.errstate(invalid="ignore"):  # An infinite theta has no variance.
        effect = fit.design_effects(fit.log_theta_gradient).item()
    statistic = statistic if fit.estimate.at_boundary else statistic / effect
    df = fit.covariance.df(fit.log_theta_gradient).item()
    return TestResult("Rao-Scott", statistic, 1, boundary_pvalue(statistic, 1, df), df_denom=df)


def test_zeros(fit: Fitted, alternative: str) -> ZerosTest:
    """Compare the number of zeros with its expectation, allowing for the fitted parameters."""
    estimate = fit.estimate
    one_of("alternative", alternative, ("two-sided", "greater", "less"))
    if estimate.effects or not estimate.family.is_plain_count:
        effects = "smooths and group effects adapt to"
        cause = effects if estimate.effects else "this family itself fixes"
        raise NegbinError(
            f"test_zeros() has no meaning here, since {cause} the number of zeros; run it on an "
            "ordinary nb.fit, or use check(), which counts the zeros of any model"
        )

    def counts(block: Block) -> tuple[Floats, ...]:
        if (block.y != np.floor(block.y)).any():
            raise DataError("test_zeros() needs counts that are whole numbers; round them first")
        chance, at_zero = _chance_of_zero(estimate, block)
        slope = estimate.scores(at_zero).project(block.weighted(chance))
        return block.total(1.0 * (block.y == 0)), block.total(chance), slope

    def variance(block: Block) -> float:
        # Each row contributes its surplus of zeros, less its influence on the expected number. The
        # outcome y = 0 is weighted by its probability, so zeros too rare to be seen still count.
        chance, at_zero = _chance_of_zero(estimate, block)
        if_zero = 1 - chance - estimate.scores(at_zero).predict(gradient)
        as_seen = chance + estimate.scores(block).predict(gradient)
        squares = chance * if_zero**2 + (block.y > 0) * as_seen**2
        return float(block.total(block.prior_weights * squares)[0])

    rows = estimate.data.apply(informative_rows)
    with np.errstate(all="ignore"):
        zeros, expected_zeros, slope = rows.reduce(counts)
        gradient = slope @ inverse_information(estimate)
        spread = math.sqrt(rows.reduce(variance))
    observed, expected = float(zeros[0]), float(expected_zeros[0])
    z = (observed - expected) / spread if observed != expected and spread else 0.0
    tails = {"greater": ndtr(-z), "less": ndtr(z), "two-sided": 2 * ndtr(-abs(z))}
    if fit.cov_choice.units:
        warn(
            f"test_zeros() takes the rows as independent, not as {fit.cov_choice.units}, so its "
            "p-value may be too small."
        )
    title = f"Test of the number of zeros: {observed:g} observed, {expected:.5g} expected"
    return ZerosTest(title, z, None, float(tails[alternative]), observed, expected)


def _chance_of_zero(estimate: Estimate, block: Block) -> tuple[Floats, Block]:
    at_zero = replace(block, y=np.zeros_like(block.y))
    return estimate.family.zero_probability(estimate.predictors(block)).value, at_zero
