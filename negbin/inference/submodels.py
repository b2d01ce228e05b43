"""An estimate's own model, with some of its parameters held or left out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting import Block, Estimate, MemoryBlocks, estimate
from negbin.matrix import Mask, Matrix

# An error of this size in a likelihood ratio statistic changes no interval and no p-value.
_SETTLED = 1e-7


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


def restricted(estimate: Estimate, keep: Mapping[str, Mask]) -> Estimate:
    """Fit the same rows with only some of the columns of some predictors."""
    return estimate.refit(estimate.data.apply(partial(with_columns, keep)))


def null_estimate(full: Estimate, family: Family, *, intercept: bool) -> Estimate:
    """Fit the same rows, weights and offsets with at most an intercept for the mean."""
    data, widths = full.data, dict.fromkeys(full.data.widths, 1) | {MEAN: int(intercept)}
    tallies, n_untallied = data.reduce(_tally)
    if not n_untallied:
        data = MemoryBlocks.from_rows(Block.joined(tallies))
    return estimate(family, data.apply(partial(_with_ones, widths)), full.problem.stop)


def random_null_estimate(full: Estimate) -> Estimate:
    """Fit the same rows with an intercept for each predictor, and the random terms alone."""
    terms, widths = full.problem.terms, dict.fromkeys(full.data.widths, 1)
    assert terms is not None
    kept = [index for index, term in enumerate(terms) if term.is_random]

    def reduced(block: Block) -> Block:
        return replace(_with_ones(widths, block), terms=tuple(block.terms[k] for k in kept))

    terms = replace(terms, members=tuple(terms.members[index] for index in kept))
    return full.refit(full.data.apply(reduced), terms=terms)


def _tally(block: Block) -> tuple[list[Block], int]:
    """Without offsets, rows differ in their counts alone, so a table of those stands for them."""
    return ([], 1) if block.offsets or block.tally is block else ([block.tally], 0)


def _with_ones(widths: dict[str, int], block: Block) -> Block:
    ones = {name: np.ones((width, block.n_rows)) for name, width in widths.items()}
    return replace(block, matrices={name: Matrix(columns) for name, columns in ones.items()})
