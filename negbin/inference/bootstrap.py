"""Fits to resampled or simulated rows: a covariance, and the test of a likelihood ratio."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from negbin.errors import ConvergenceWarning, DataError, DataWarning, warn, whole_number
from negbin.families import MEAN, Family, Predictors
from negbin.fitting import FREQUENCY, Block, Estimate, MemoryBlocks, Solution, fit, informative_rows
from negbin.inference.clusters import Clusters
from negbin.inference.submodels import roughly
from negbin.matrix import Floats, Indices, Mask
from negbin.parallel import single_threaded_blas
from negbin.progress import Progress

# With the fit itself that makes 1,000, so that 5% is a whole number.
_REPLICATES = 999
# The Monte Carlo error of a p-value is by then under 0.0005.
_MOST_REPLICATES = 1_000_000
# Leaving out a smaller share of the replicates changes less than their own noise does.
_NOTABLE_LOSS = 0.01
# Replicates times rows that are drawn and fitted at once: a few megabytes an array.
_BATCH_CELLS = 250_000
# A batch also holds an information matrix for each replicate.
_BATCH_MATRIX_CELLS = 2_000_000
# A replicate with less than this share of the fit's information in some direction may have lost
# a level or be separated, which only an ordinary fit can tell.
_LEAST_INFORMATION = 1e-5
# Up to this many, repeated rows are drawn one by one, exactly as if they were written out. It is
# far past the size at which the chi-squared distribution is as good as a bootstrap.
_MOST_WRITTEN_OUT = 10_000_000
# Counts are discrete, so a replicate can give the very statistic that was seen, but for rounding.
_TIE = 1e-6

_Draw = Callable[[int], Floats]
"""From a number of replicates to each row's frequency in each."""


def read_replicates(replicates: Any) -> int:
    """Check the number of bootstrap replicates."""
    if replicates is None:
        return _REPLICATES
    return whole_number("replicates", replicates, 2, _MOST_REPLICATES)


def _batches(estimate: Estimate, replicates: int, n_rows: int, progress: Progress) -> Iterator[int]:
    """Yield the size of each batch of replicates, and report it once it is done."""
    most = min(_BATCH_CELLS // n_rows, _BATCH_MATRIX_CELLS // max(1, estimate.layout.size) ** 2)
    size = max(1, most) if _fits_together(estimate) else 1
    for first in range(0, replicates, size):
        count = min(size, replicates - first)
        yield count
        progress.advance(count)


def _fits_together(estimate: Estimate) -> bool:
    """Tell whether replicates of this model can share one climb, with no edge to look for."""
    family = estimate.family
    is_special = estimate.effects or estimate.problem.separations or family.link.is_bounded
    return not is_special and estimate.problem.is_concave


def _fit_together(estimate: Estimate, rows: Block, start: Floats, *, scan: bool = True) -> Solution:
    """Fit each response of `rows`, which have the user's columns, along the leading axis.

    The parameters are those of `estimate`'s working columns. Where a replicate is separated, its
    log-likelihood is the supremum but its parameters are merely far out. Without `scan`, no
    second peak in theta is looked for.
    """
    count = len(start)
    rows = replace(rows, y=np.broadcast_to(rows.y, (count, rows.n_rows)))
    blocks = MemoryBlocks.from_rows(estimate.working(rows))
    with np.errstate(all="ignore"), single_threaded_blas():
        return fit(estimate.problem.with_responses(blocks), start, scan=scan).solution


def _fit_alone(
    estimate: Estimate, rows: Block, start: Mapping[str, Floats] | None = None
) -> Estimate | None:
    """Fit one replicate with every check of an ordinary fit; None if it has no estimate."""
    try:
        found = estimate.refit(MemoryBlocks.from_rows(rows), start=start)
    except DataError:
        return None
    return found if found.converged else None


def bootstrap_covariance(
    estimate: Estimate, replicates: int, seed: int, clusters: Clusters | None
) -> Floats:
    """Return the covariance of `estimate.params` over fits to resampled rows or clusters."""
    data = estimate.data if clusters is None else clusters.rows
    rows = informative_rows(data.collect("cov_type='bootstrap'"))
    rng = np.random.default_rng(seed)
    if clusters is None:
        draws = [(1, _row_draw(rows.frequencies, rng))]
    else:
        draws = [
            (sign, _cluster_draw(codes(rows), rows.frequencies, rng))
            for sign, codes in clusters.groupings
        ]
    total = np.zeros((estimate.layout.size,) * 2)
    with Progress("bootstrap", replicates * len(draws)) as progress:
        for sign, draw in draws:
            sizes = _batches(estimate, replicates, rows.n_rows, progress)
            params = np.concatenate([_fit_batch(estimate, rows, draw(size)) for size in sizes])
            total += sign * _spread(estimate, params)
    return total


def _spread(estimate: Estimate, params: Floats) -> Floats:
    """Return the covariance of the replicates that have an estimate."""
    kept = params[~np.isnan(params).any(axis=1)]
    cause = (
        f"{len(params) - len(kept):,} of {len(params):,} bootstrap replicates have no finite "
        "estimate of some coefficient, as when a rare level is missed"
    )
    remedy = "Merge rare levels, or use a sandwich covariance such as cov_type='HC1'."
    if len(kept) < max(2, len(params) / 2):
        raise DataError(f"{cause}. {remedy}")
    if len(kept) < (1 - _NOTABLE_LOSS) * len(params):
        warn(f"{cause}; they are left out. {remedy}", DataWarning)
    is_free = np.asarray(estimate.free.any(axis=1))
    deviations = np.where(is_free, kept - estimate.params, 0.0)
    if estimate.layout.has_theta and is_free[-1]:
        # A replicate at the Poisson limit has no log(theta), so its alpha is carried over instead.
        deviations[:, -1] = -np.expm1(-deviations[:, -1])
    deviations -= deviations.mean(axis=0)
    return np.asarray(deviations.T @ deviations / (len(deviations) - 1))


def _row_draw(frequencies: Floats, rng: np.random.Generator) -> _Draw:
    total = frequencies.sum()
    if total > _MOST_WRITTEN_OUT or (frequencies % 1).any():
        return lambda size: rng.multinomial(round(total), frequencies / total, size).astype(float)
    owners = np.repeat(np.arange(len(frequencies)), frequencies.astype(np.intp))
    return lambda size: _picks(owners, size, rng)


def _cluster_draw(codes: Indices, frequencies: Floats, rng: np.random.Generator) -> _Draw:
    positions, clusters = pd.factorize(codes)
    return lambda size: _picks(np.arange(len(clusters)), size, rng)[:, positions] * frequencies


def _picks(owners: Indices, size: int, rng: np.random.Generator) -> Floats:
    """Draw as many units as there are, with replacement, and count the draws of each owner."""
    draws = (owners[rng.integers(len(owners), size=len(owners))] for _ in range(size))
    return np.array([np.bincount(draw, minlength=owners[-1] + 1) for draw in draws], dtype=float)


def _fit_batch(estimate: Estimate, rows: Block, frequencies: Floats) -> Floats:
    """Return the working parameters of each replicate; NaN where some have no estimate."""
    weights = rows.prior_weights * frequencies
    params = np.full((len(weights), estimate.layout.size), np.nan)
    is_done = np.zeros(len(weights), dtype=bool)
    if _fits_together(estimate) and len(weights) > 1:
        start = np.tile(estimate.params, (len(weights), 1))
        solution = _fit_together(estimate, replace(rows, weights=weights), start)
        is_done = solution.converged & _is_regular(estimate, solution.information)
        params[is_done] = solution.params[is_done]
    for index in np.flatnonzero(~is_done):
        extras = {**rows.extras, FREQUENCY: frequencies[index]}
        drawn = replace(rows, weights=weights[index, None], extras=extras)
        found = _fit_alone(estimate, drawn, estimate.start)
        if found:
            params[index] = _in_basis_of(estimate, found)
    return params


def _is_regular(estimate: Estimate, information: Floats) -> Mask:
    part = estimate.layout.slices[MEAN]
    values, vectors = np.linalg.eigh(estimate.information[part, part])
    whiten = vectors / np.sqrt(abs(values))
    relative = np.nan_to_num(whiten.T @ information[:, part, part] @ whiten)
    return np.asarray((np.linalg.eigvalsh(relative) > _LEAST_INFORMATION).all(axis=1))


def _in_basis_of(estimate: Estimate, found: Estimate) -> Floats | float:
    """Return a replicate's parameters; NaN if it lacks a coefficient that is finite in the fit."""
    bases, start = estimate.problem.bases, found.start
    for name, basis in bases.items():
        if not np.isfinite(
            found.coefficients(name)[np.isfinite(estimate.coefficients(name))]
        ).all():
            return np.nan
        start[name] = basis.working(start[name])
    return np.concatenate([start[name] for name in estimate.layout.slices])


class _Refit(NamedTuple):
    """Some columns to fit each replicate with, and a fit on them to start from."""

    estimate: Estimate
    rows: Block

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> _Refit:
        rows = informative_rows(estimate.data.collect("test='bootstrap'"))
        rows = written_out(rows, "test='bootstrap'", "use test='lr'")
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
    larger, smaller = _Refit.from_estimate(full), _Refit.from_estimate(null)
    bar = 2 * (full.varying_loglik - null.varying_loglik) - _TIE * full.problem.stop.row_weight
    sizes = _batches(larger.estimate, replicates, larger.rows.n_rows, progress)
    draws = (_responses(null, smaller.rows, size, rng) for size in sizes)
    statistics = np.concatenate([_ratios(larger, smaller, y, bar) for y in draws])
    fitted = statistics[~np.isnan(statistics)]
    if len(fitted) < (1 - _NOTABLE_LOSS) * replicates:
        warn(
            f"{replicates - len(fitted):,} of {replicates:,} bootstrap replicates could not be "
            "fitted, and are left out of the p-value. Raise maxiter, or simplify the model.",
            ConvergenceWarning,
        )
    return float((1 + np.count_nonzero(fitted >= bar)) / (1 + len(fitted)))


def written_out(rows: Block, purpose: str, remedy: str) -> Block:
    """Repeat each row as often as it stands for, since every repeat draws a count of its own."""
    if FREQUENCY not in rows.extras:
        return rows
    frequencies = rows.frequencies
    if (frequencies % 1).any() or frequencies.sum() > _MOST_WRITTEN_OUT:
        raise DataError(
            f"{purpose} draws a count for every repeated row, so freq_weights must be whole "
            f"numbers that sum to at most {_MOST_WRITTEN_OUT:,}; {remedy}"
        )
    extras = {key: values for key, values in rows.extras.items() if key != FREQUENCY}
    single = replace(rows, weights=rows.prior_weights, extras=extras)
    return single.take(np.repeat(np.arange(rows.n_rows), frequencies.astype(np.intp)))


def draw_counts(
    family: Family, eta: Predictors, shape: tuple[int, int], rng: np.random.Generator
) -> Floats:
    """Draw counts of shape (responses, rows), at the same predictors for every response."""
    shaped = {name: np.broadcast_to(values, shape) for name, values in eta.items()}
    return np.asarray(family.sample(shaped, rng), dtype=float)


def _responses(null: Estimate, rows: Block, size: int, rng: np.random.Generator) -> Floats:
    with np.errstate(all="ignore"):
        eta = null.redrawn(rng).predictors(rows)
        return draw_counts(null.family, eta, (size, rows.n_rows), rng)


def _ratios(larger: _Refit, smaller: _Refit, y: Floats, bar: float) -> Floats:
    """Return the statistic of each response in `y`; NaN where a fit fails."""
    statistics = np.zeros(len(y))  # Both models fit a response of zeros alone perfectly.
    to_fit = np.flatnonzero(y.any(axis=1))
    if len(to_fit) > 1 and _fits_together(larger.estimate) and _fits_together(smaller.estimate):
        statistics[to_fit] = _ratios_together(larger, smaller, y[to_fit], bar)
        to_fit = np.flatnonzero(np.isnan(statistics))
    for index in to_fit:
        one, other = (
            _fit_alone(estimate, replace(rows, y=y[index, None]))
            for estimate, rows in (larger, smaller)
        )
        gain = one.varying_loglik - other.varying_loglik if one and other else np.nan
        statistics[index] = 2 * gain
    return statistics


def _ratios_together(larger: _Refit, smaller: _Refit, y: Floats, bar: float) -> Floats:
    """Return statistics that are on the right side of `bar`, which is all that a p-value needs.

    A second peak in theta can only raise a likelihood. So the costly scan for one is made only
    in the model whose gain could carry a statistic across: the larger one below the bar, and the
    smaller one above it.
    """
    models = (larger, smaller)
    fits = [
        _fit_together(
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
            fits[side].put(members, _fit_together(estimate, replace(rows, y=y[members]), start))
            is_scanned[side, members] = True
    converged = fits[0].converged & fits[1].converged
    return np.where(converged, 2 * (fits[0].loglik - fits[1].loglik), np.nan)
