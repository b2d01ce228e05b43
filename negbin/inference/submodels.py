"""An estimate's own model with some parameters held or left out, and its likelihood ratio."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from negbin.errors import ConvergenceWarning, warn
from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting import Block, Estimate, MemoryBlocks, estimate
from negbin.inference.wald import TestResult, boundary_pvalue
from negbin.matrix import Mask, Matrix

LIKELIHOOD_RATIO = "likelihood ratio"

# An error of this size in a likelihood ratio statistic changes no interval and no p-value.
_SETTLED = 1e-7
# Relative to the log-likelihood, a difference this small is rounding.
_ROUNDING = 1e-11
# A statistic below this is too negative to come from the solver's tolerance.
_CLEARLY_NEGATIVE = -1e-3


def likelihood_ratio(
    smaller: Estimate, larger: Estimate, correction: float = 1.0, *, is_nested: bool = True
) -> TestResult:
    """Test a model within a larger one.

    If the larger adds overdispersion or random effects, the null hypothesis is on a boundary. The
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
    gains_theta = is_poisson(smaller) and larger.family.estimates_theta
    if gains_theta and df == 1 and larger.correction and estimates_one_theta(larger):
        statistic = poisson_ratio(larger)  # In a short panel, ML understates the overdispersion.
    n_edges = min(max(_n_variances(larger) - _n_variances(smaller), int(gains_theta)), df)
    pvalue = boundary_pvalue(statistic, df, n_edges=n_edges) if df > 0 else math.nan
    return TestResult(LIKELIHOOD_RATIO, statistic, df, pvalue)


def _n_variances(estimate: Estimate) -> int:
    """Count the variances of the random terms. A correlation of 0 is not on a boundary."""
    return sum(term.width for term in estimate.problem.terms or () if term.is_random)


def is_poisson(estimate: Estimate) -> bool:
    """Tell whether the model itself, and not only its estimate, has no overdispersion."""
    family = estimate.family
    return DISPERSION not in family.predictors or family.fixed.get(DISPERSION) == math.inf


def estimates_one_theta(estimate: Estimate) -> bool:
    """Tell whether one theta for all rows is among the estimates."""
    return DISPERSION in estimate.constants and estimate.family.estimates_theta


def with_log_theta(estimate: Estimate, log_theta: float) -> Family:
    """Return the estimate's family with theta fixed."""
    return estimate.family.fixed_at({DISPERSION: log_theta})


def holding_theta(estimate: Estimate) -> Estimate:
    """Return the same maximum as a model with theta given, so that its refits keep that theta."""
    if not estimates_one_theta(estimate):
        return estimate
    family = with_log_theta(estimate, estimate.constants[DISPERSION])
    if estimate.correction:  # Its log-likelihood is the ML fit's, which has another theta.
        return estimate.refit(estimate.data, family=family, start=estimate.start)
    return replace(estimate, problem=replace(estimate.problem, family=family))


def poisson_ratio(estimate: Estimate) -> float:
    """Return the likelihood ratio statistic of theta = infinity."""
    if estimate.at_boundary:
        return 0.0
    poisson = estimate.refit(estimate.anchored().data, family=with_log_theta(estimate, math.inf))
    return max(0.0, 2 * (estimate.height - poisson.height))


def roughly(estimate: Estimate) -> Estimate:
    """Return an estimate whose refits converge in log-likelihood only."""
    stop = estimate.problem.stop
    tol = max(stop.tol, math.sqrt(_SETTLED / stop.n_rows))
    return replace(estimate, problem=estimate.problem.with_stop(tol=tol))


def with_columns(keep: Mapping[str, Mask], block: Block) -> Block:
    """Return a block with only some of the columns of some predictors."""
    kept = {name: block.matrices[name].select(mask) for name, mask in keep.items()}
    return replace(block, matrices={**block.matrices, **kept})


def submodel(
    full: Estimate,
    change: Callable[[Block], Block],
    without: Collection[int],
    *,
    by_ml: bool = False,
) -> Estimate:
    """Fit the same rows with a `change` of their columns, and `without` some terms of effects."""

    def reduced(block: Block) -> Block:
        kept = (rows for index, rows in enumerate(block.terms) if index not in without)
        return replace(change(block), terms=tuple(kept))

    terms = full.problem.terms
    if terms and by_ml:
        terms = replace(terms, method="ml")
    for index in sorted(without, reverse=True):
        terms = terms and terms.without(index)
    return estimate(full.family, full.data.apply(reduced), full.problem.stop, None, terms)


def null_estimate(full: Estimate, family: Family, *, intercept: bool) -> Estimate:
    """Fit the same rows, weights and offsets with at most an intercept for the mean."""
    data, widths = full.data, dict.fromkeys(full.data.widths, 1) | {MEAN: int(intercept)}
    tallies, n_untallied = data.reduce(_tally)
    if not n_untallied:
        data = MemoryBlocks.from_rows(Block.joined(tallies))
    return estimate(family, data.apply(partial(_with_ones, widths)), full.problem.stop)


def random_null_estimate(full: Estimate) -> Estimate:
    """Fit the same rows with an intercept for each predictor, and the random terms alone."""
    others = [index for index, term in enumerate(full.problem.terms or ()) if not term.is_random]
    return submodel(full, partial(_with_ones, dict.fromkeys(full.data.widths, 1)), others)


def _tally(block: Block) -> tuple[list[Block], int]:
    """Return a frequency table of the counts, which is enough for a null model without offsets."""
    return ([], 1) if block.offsets or block.tally is block else ([block.tally], 0)


def _with_ones(widths: dict[str, int], block: Block) -> Block:
    ones = {name: np.ones((width, block.n_rows)) for name, width in widths.items()}
    return replace(block, matrices={name: Matrix(columns) for name, columns in ones.items()})
