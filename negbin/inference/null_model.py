"""The model without covariates, against which a fit is measured."""

from dataclasses import replace
from functools import partial

import numpy as np

from negbin.families import MEAN, Family
from negbin.fitting import Block, Estimate, MemoryBlocks, estimate
from negbin.matrix import Matrix


def null_estimate(full: Estimate, family: Family, *, intercept: bool) -> Estimate:
    """Fit the same rows, weights and offsets with at most an intercept for the mean."""
    data, widths = full.data, dict.fromkeys(full.data.widths, 1) | {MEAN: int(intercept)}
    tallies, n_untallied = data.reduce(_tally)
    if not n_untallied:
        data = MemoryBlocks.from_rows(Block.joined(tallies))
    return estimate(family, data.apply(partial(_with_ones, widths)), full.problem.stop)


def _tally(block: Block) -> tuple[list[Block], int]:
    """Without offsets, rows differ in their counts alone, so a table of those stands for them."""
    return ([], 1) if block.offsets or block.tally is block else ([block.tally], 0)


def _with_ones(widths: dict[str, int], block: Block) -> Block:
    ones = {name: np.ones((width, block.n_rows)) for name, width in widths.items()}
    return replace(block, matrices={name: Matrix(columns) for name, columns in ones.items()})
