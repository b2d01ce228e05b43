"""The covariance from a bootstrap of the rows, or of whole clusters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from negbin.errors import DataError, DataWarning, warn
from negbin.families import MEAN
from negbin.fitting import FREQUENCY, Block, Estimate, informative_rows
from negbin.inference.clusters import Clusters
from negbin.inference.replicates import (
    NOTABLE_LOSS,
    batches,
    fit_alone,
    fit_together,
    fits_together,
)
from negbin.matrix import Floats, Indices, Mask
from negbin.progress import Progress

# A replicate with less than this share of the fit's information in some direction may have lost
# a level or be separated, which only an ordinary fit can tell.
_LEAST_INFORMATION = 1e-5
# Up to this many, repeated rows are drawn one by one, exactly as if they were written out.
_MOST_WRITTEN_OUT = 10_000_000

_Draw = Callable[[int], Floats]
"""From a number of replicates to each row's frequency in each."""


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
            sizes = batches(estimate, replicates, rows.n_rows, progress)
            params = np.concatenate([_fit_batch(estimate, rows, draw(size)) for size in sizes])
            total += sign * _spread(estimate, params)
    return total


def _spread(estimate: Estimate, params: Floats) -> Floats:
    kept = params[~np.isnan(params).any(axis=1)]
    _report_losses(len(params), len(kept))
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
    if fits_together(estimate) and len(weights) > 1:
        start = np.tile(estimate.params, (len(weights), 1))
        solution = fit_together(estimate, replace(rows, weights=weights), start)
        is_done = solution.converged & _is_regular(estimate, solution.information)
        params[is_done] = solution.params[is_done]
    for index in np.flatnonzero(~is_done):
        extras = {**rows.extras, FREQUENCY: frequencies[index]}
        drawn = replace(rows, weights=weights[index, None], extras=extras)
        found = fit_alone(estimate, drawn, estimate.start)
        if found and _estimates_the_same(estimate, found):
            params[index] = _in_basis_of(estimate, found)
    return params


def _is_regular(estimate: Estimate, information: Floats) -> Mask:
    part = estimate.layout.slices[MEAN]
    values, vectors = np.linalg.eigh(estimate.information[part, part])
    whiten = vectors / np.sqrt(abs(values))
    relative = np.nan_to_num(whiten.T @ information[:, part, part] @ whiten)
    return np.asarray((np.linalg.eigvalsh(relative) > _LEAST_INFORMATION).all(axis=1))


def _estimates_the_same(estimate: Estimate, found: Estimate) -> bool:
    """Tell whether each coefficient that is finite in the fit is so in a replicate."""
    return all(
        np.isfinite(found.coefficients(name)[np.isfinite(estimate.coefficients(name))]).all()
        for name in estimate.problem.bases
    )


def _in_basis_of(estimate: Estimate, found: Estimate) -> Floats:
    params, bases = np.empty(estimate.layout.size), estimate.problem.bases
    for name, part in estimate.layout.slices.items():
        values = found.start[name]
        params[part] = bases[name].working(values) if name in bases else values
    return params


def _report_losses(replicates: int, kept: int) -> None:
    cause = (
        f"{replicates - kept:,} of {replicates:,} bootstrap replicates have no finite estimate of "
        "some coefficient, as when a rare level is missed"
    )
    remedy = "Merge rare levels, or use a sandwich covariance such as cov_type='HC1'."
    if kept < max(2, replicates / 2):
        raise DataError(f"{cause}. {remedy}")
    if kept < (1 - NOTABLE_LOSS) * replicates:
        warn(f"{cause}; they are left out. {remedy}", DataWarning)
