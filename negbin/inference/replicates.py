"""Fits of one model to many resampled or simulated versions of its rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from negbin.errors import DataError, NegbinError, whole_number
from negbin.fitting import Block, Estimate, MemoryBlocks, Solution, fit
from negbin.matrix import Floats
from negbin.parallel import single_threaded_blas
from negbin.progress import Progress

REPLICATES = 999
"""The default number. With the fit itself that makes 1,000, so that 5% is a whole number."""

MOST_REPLICATES = 1_000_000
"""The limit. The Monte Carlo error of a p-value is then under 0.0005."""

NOTABLE_LOSS = 0.01
"""Leaving out a smaller share of the replicates changes less than their own noise does."""

# Replicates times rows that are drawn and fitted at once: a few megabytes an array.
_BATCH_CELLS = 250_000
# A batch also holds an information matrix for each replicate.
_BATCH_MATRIX_CELLS = 2_000_000


def read_replicates(replicates: Any) -> int:
    """Check the number of bootstrap replicates."""
    if replicates is None:
        return REPLICATES
    return whole_number("replicates", replicates, 2, MOST_REPLICATES)


def refuse_bootstrap_options(argument: str, replicates: Any, seed: Any) -> None:
    """Refuse what only ``argument="bootstrap"`` would use."""
    if replicates is not None or seed is not None:
        raise NegbinError(
            f"replicates= and seed= are for the bootstrap; add {argument}='bootstrap', or leave "
            "them out"
        )


def batches(estimate: Estimate, replicates: int, n_rows: int, progress: Progress) -> Iterator[int]:
    """Yield the size of each batch of replicates, and report it once it is done."""
    most = min(_BATCH_CELLS // n_rows, _BATCH_MATRIX_CELLS // max(1, estimate.layout.size) ** 2)
    size = max(1, most) if fits_together(estimate) else 1
    for first in range(0, replicates, size):
        count = min(size, replicates - first)
        yield count
        progress.advance(count)


def fits_together(estimate: Estimate) -> bool:
    """Tell whether replicates of this model can share one climb, with no edge to look for."""
    family = estimate.family
    is_special = estimate.effects or estimate.problem.separations or family.link.is_bounded
    return not is_special and estimate.problem.is_concave


def fit_together(estimate: Estimate, rows: Block, start: Floats, *, scan: bool = True) -> Solution:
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


def fit_alone(
    estimate: Estimate, rows: Block, start: Mapping[str, Floats] | None = None
) -> Estimate | None:
    """Fit one replicate with every check of an ordinary fit; None if it has no estimate."""
    try:
        found = estimate.refit(MemoryBlocks.from_rows(rows), start=start)
    except DataError:
        return None
    return found if found.converged else None
