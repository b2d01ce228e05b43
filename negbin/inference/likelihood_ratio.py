"""The likelihood ratio of two fits to the same rows."""

from __future__ import annotations

import math

import numpy as np

from negbin.errors import ConvergenceWarning, warn
from negbin.families import DISPERSION, POWER
from negbin.fitting import Block, Estimate, informative_rows
from negbin.inference.covariance import design_effects
from negbin.inference.submodels import estimates_one_theta, poisson_ratio
from negbin.inference.wald import Covariance, TestResult, boundary_pvalue
from negbin.matrix import Floats

LIKELIHOOD_RATIO = "likelihood ratio"

# Relative to the log-likelihood, a difference this small is rounding.
_ROUNDING = 1e-11
# A statistic below this is more than two converged fits leave to gain.
_CLEARLY_NEGATIVE = -1e-3


def likelihood_ratio(
    smaller: Estimate, larger: Estimate, correction: float = 1.0, *, is_nested: bool = True
) -> TestResult:
    """Test a model within a larger one.

    Where that adds overdispersion or random effects, the smaller model lies on its edge. The
    statistic is divided by `correction`, as in quasi-likelihood. Unless the models are known
    to be nested, a negative statistic is left for the caller to explain.
    """
    have_converged = smaller.converged and larger.converged
    if not have_converged:
        warn(
            "A fit behind this likelihood ratio has not converged, so the test is not reliable. "
            "Raise maxiter, or simplify the model.",
            ConvergenceWarning,
        )
    low, high = (e.varying_loglik if e.family.is_quasi else e.loglik for e in (smaller, larger))
    df, statistic = larger.n_params - smaller.n_params, 2 * (high - low)
    if abs(statistic) < _ROUNDING * abs(high):
        statistic = 0.0
    statistic /= correction
    if is_nested and have_converged and statistic < _CLEARLY_NEGATIVE:
        warn(
            f"A likelihood ratio statistic is negative ({statistic:.3g}): the larger model stopped "
            "at a lower peak than a model within it, so its estimates and this test are not "
            "reliable. Refit it with start= at the smaller model's estimates, or simplify it.",
            ConvergenceWarning,
        )
    gains_theta = _is_poisson(smaller) and larger.family.estimates_theta
    if gains_theta and df == 1 and larger.correction and estimates_one_theta(larger):
        statistic = poisson_ratio(larger)  # In a short panel the ML fit sees too little.
    n_edges = min(max(_n_variances(larger) - _n_variances(smaller), int(gains_theta)), df)
    pvalue = boundary_pvalue(statistic, df, n_edges=n_edges) if df > 0 else math.nan
    return TestResult(LIKELIHOOD_RATIO, statistic, df, pvalue)


def rao_scott(statistic: float, estimate: Estimate, covariance: Covariance) -> TestResult:
    """Test theta = infinity under a sandwich, from its likelihood ratio (Rao and Scott, 1984).

    The ratio is divided by the design effect: the sandwich's variance of log(theta) over the
    model's.
    """
    unit = np.eye(estimate.layout.size)[estimate.layout.slices[DISPERSION]]
    if not estimate.at_boundary:
        statistic /= design_effects(estimate, covariance, unit).item()
    df = covariance.df(unit).item()
    return TestResult("Rao-Scott", statistic, 1, boundary_pvalue(statistic, 1, df), df_denom=df)


def why_untestable(smaller: Estimate, larger: Estimate) -> str | None:
    """Say how two kinds of model differ, if that leaves their ratio no known distribution."""
    kinds = {None if e.family.is_plain_count else type(e.family) for e in (smaller, larger)}
    if len(kinds) > 1:
        return "differ by a zero part or by truncation"
    if smaller.family.is_quasi != larger.family.is_quasi:
        return "are not both quasi-Poisson"
    if smaller.family.link != larger.family.link:
        return "have different links"
    if _is_poisson(smaller):
        is_open = POWER in larger.constants or larger.ranks.get(DISPERSION, 0) > 1
        return "differ by parameters that the Poisson model says nothing of" if is_open else None
    held = larger.family.fixed.get(DISPERSION)
    is_other_theta = held is not None and held != smaller.family.fixed.get(DISPERSION)
    powers = {e.family.count_family.variance_power for e in (smaller, larger)}
    is_other_power = POWER not in larger.constants and len(powers) > 1
    if _is_poisson(larger) or is_other_theta or is_other_power:
        return "have variances that are not nested"
    return None


def _n_variances(estimate: Estimate) -> int:
    """Count the variances of the random terms. A correlation of 0 is at no edge."""
    return sum(term.width for term in estimate.problem.terms or () if term.is_random)


def _is_poisson(estimate: Estimate) -> bool:
    family = estimate.family
    return DISPERSION not in family.predictors or family.fixed.get(DISPERSION) == math.inf


def fingerprint(estimate: Estimate) -> Floats:
    """Return sums that two fits share if they have the same counts and weights, in any order."""

    def of_block(block: Block) -> Floats:
        y = block.y
        sums = map(block.total, (np.ones_like(y), y, np.sqrt(y), 1 / (1 + y)))
        return np.array([float(total[0]) for total in sums])

    return estimate.data.apply(informative_rows).reduce(of_block)
