"""The parametric bootstrap of a likelihood ratio."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from negbin.errors import ConvergenceWarning, DataError, warn
from negbin.fitting import FREQUENCY, Block, Estimate, MemoryBlocks, informative_rows
from negbin.inference.replicates import (
    NOTABLE_LOSS,
    batches,
    fit_alone,
    fit_together,
    fits_together,
)
from negbin.inference.submodels import roughly
from negbin.matrix import Floats
from negbin.progress import Progress

# Counts are discrete, so a replicate can give the very statistic that was seen, but for rounding.
_TIE = 1e-6
# Far past the size at which the chi-squared distribution is as good, and a replicate takes seconds.
_MOST_ROWS = 10_000_000


class _Model(NamedTuple):
    """Some columns to fit each replicate with, and a fit on them to start from."""

    estimate: Estimate
    rows: Block

    @classmethod
    def of(cls, estimate: Estimate) -> _Model:
        rows = _written_out(informative_rows(estimate.data.collect("test='bootstrap'")))
        if estimate.problem.separations:
            # That fit has set rows and columns aside which a replicate may need. Without zeros
            # nothing is separated.
            estimate = estimate.refit(MemoryBlocks.from_rows(replace(rows, y=rows.y + 1)))
        return cls(roughly(estimate), rows)


def simulated_pvalue(
    full: Estimate, null: Estimate, replicates: int, rng: np.random.Generator, progress: Progress
) -> float:
    """Return the share of responses drawn from `null` whose likelihood ratio is as large.

    The data count as one of the draws, so the p-value is never zero.
    """
    larger, smaller = _Model.of(full), _Model.of(null)
    bar = 2 * (full.varying_loglik - null.varying_loglik) - _TIE * full.problem.stop.row_weight
    sizes = batches(larger.estimate, replicates, larger.rows.n_rows, progress)
    draws = (_draw(null, smaller.rows, size, rng) for size in sizes)
    statistics = np.concatenate([_ratios(larger, smaller, y, bar) for y in draws])
    fitted = statistics[~np.isnan(statistics)]
    if len(fitted) < (1 - NOTABLE_LOSS) * replicates:
        warn(
            f"{replicates - len(fitted):,} of {replicates:,} bootstrap replicates could not be "
            "fitted, and are left out of the p-value. Raise maxiter, or simplify the model.",
            ConvergenceWarning,
        )
    return float((1 + np.count_nonzero(fitted >= bar)) / (1 + len(fitted)))


def _written_out(rows: Block) -> Block:
    """Repeat each row as often as it stands for, since every repeat draws a count of its own."""
    if FREQUENCY not in rows.extras:
        return rows
    frequencies = rows.frequencies
    if (frequencies % 1).any() or frequencies.sum() > _MOST_ROWS:
        raise DataError(
            "test='bootstrap' draws a count for every repeated row, so freq_weights must be whole "
            f"numbers that sum to at most {_MOST_ROWS:,}; use test='lr'"
        )
    extras = {key: values for key, values in rows.extras.items() if key != FREQUENCY}
    single = replace(rows, weights=rows.prior_weights, extras=extras)
    return single.take(np.repeat(np.arange(rows.n_rows), frequencies.astype(np.intp)))


def _draw(null: Estimate, rows: Block, size: int, rng: np.random.Generator) -> Floats:
    with np.errstate(all="ignore"):
        eta = null.redrawn(rng).predictors(rows)
        shaped = {name: np.broadcast_to(v, (size, rows.n_rows)) for name, v in eta.items()}
        return np.asarray(null.family.sample(shaped, rng), dtype=float)


def _ratios(larger: _Model, smaller: _Model, y: Floats, bar: float) -> Floats:
    """Return the statistic of each response in `y`; NaN where a fit fails."""
    statistics = np.zeros(len(y))  # Both models fit a response of zeros alone perfectly.
    to_fit = np.flatnonzero(y.any(axis=1))
    if len(to_fit) > 1 and fits_together(larger.estimate) and fits_together(smaller.estimate):
        statistics[to_fit] = _ratios_together(larger, smaller, y[to_fit], bar)
        to_fit = np.flatnonzero(np.isnan(statistics))
    for index in to_fit:
        one, other = (
            fit_alone(estimate, replace(rows, y=y[index, None]))
            for estimate, rows in (larger, smaller)
        )
        gain = one.varying_loglik - other.varying_loglik if one and other else np.nan
        statistics[index] = 2 * gain
    return statistics


def _ratios_together(larger: _Model, smaller: _Model, y: Floats, bar: float) -> Floats:
    """Return statistics that are on the right side of `bar`, which is all that a p-value needs.

    A second peak in theta can only raise a likelihood. So the costly scan for one is made only
    in the model whose gain could carry a statistic across: the larger one below the bar, and the
    smaller one above it.
    """
    models = (larger, smaller)
    fits = [
        fit_together(
            estimate, replace(rows, y=y), np.tile(estimate.params, (len(y), 1)), scan=False
        )
        for estimate, rows in models
    ]
    is_scanned = np.zeros((2, len(y)), dtype=bool)
    for side in (0, 1, 0):  # One that crosses is then scanned in the other model.
        is_above = 2 * (fits[0].loglik - fits[1].loglik) >= bar
        if len(members := np.flatnonzero((is_above == side) & ~is_scanned[side])):
            estimate, rows = models[side]
            start = fits[side].params[members]
            fits[side].put(members, fit_together(estimate, replace(rows, y=y[members]), start))
            is_scanned[side, members] = True
    converged = fits[0].converged & fits[1].converged
    return np.where(converged, 2 * (fits[0].loglik - fits[1].loglik), np.nan)
