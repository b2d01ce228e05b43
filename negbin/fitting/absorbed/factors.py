"""The dummies D of the absorbed factors, kept as codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from negbin.matrix import Floats, Indices
from negbin.parallel import cached_property

# A table is dense while it has no more cells than this for each row, and is narrow enough to
# multiply by itself.
_DENSE_CELLS_A_ROW = 4
_SMALL_TABLE = 50_000
DENSE_LEVELS = 1_000


@dataclass(frozen=True)
class CrossTable:
    """The cell of a two-way table that each row falls in. A row may fall in several."""

    cells: Indices
    shape: tuple[int, int]
    pattern: csr_array[np.float64] | None

    @classmethod
    def of(cls, pairs: Sequence[tuple[Indices, Indices]], shape: tuple[int, int]) -> CrossTable:
        """Make the table in which each row falls once for each pair of codes."""
        height, width = shape
        cells = np.concatenate([down * width + across for down, across in pairs])
        is_small = height * width <= _DENSE_CELLS_A_ROW * len(cells) + _SMALL_TABLE
        if is_small and width <= DENSE_LEVELS:
            return cls(cells.reshape(len(pairs), -1), shape, None)
        distinct, cells = np.unique(cells, return_inverse=True)
        pattern = csr_array((np.ones(len(distinct)), np.divmod(distinct, width)), shape=shape)
        return cls(cells.reshape(len(pairs), -1), shape, pattern)

    def totals(self, weights: Floats) -> Any:
        """Return the sum of the rows' weights in each cell, as a dense or a sparse matrix."""
        pattern = self.pattern
        size = self.shape[0] * self.shape[1] if pattern is None else pattern.nnz
        first, *others = (np.bincount(cells, weights, size) for cells in self.cells)
        totals = sum(others, first)
        if pattern is None:
            return totals.reshape(self.shape)
        return csr_array((totals, pattern.indices, pattern.indptr), shape=self.shape)


@dataclass(frozen=True)
class Factors:
    """The factors on some rows. Their levels are numbered in one sequence.

    The factor with the most levels is called the largest, and the levels of all others the rest.
    """

    codes: Sequence[Indices]
    sizes: tuple[int, ...]

    @property
    def n_rows(self) -> int:
        return len(self.codes[0])

    @property
    def n_levels(self) -> int:
        return sum(self.sizes)

    @cached_property
    def slices(self) -> list[slice]:
        """Where each factor's levels stand."""
        edges = np.cumsum([0, *self.sizes]).tolist()
        return list(map(slice, edges, edges[1:]))

    @cached_property
    def dummies(self) -> csr_array[np.float64]:
        """D, with shape (rows, levels)."""
        width = len(self.codes)
        kind = np.int32 if width * self.n_rows + self.n_levels < 2**31 else np.int64
        levels = np.empty((self.n_rows, width), dtype=kind)
        for column, codes, part in zip(levels.T, self.codes, self.slices, strict=True):
            np.add(codes, part.start, out=column, casting="unsafe")
        starts = np.arange(0, levels.size + 1, width, dtype=kind)
        shape = (self.n_rows, self.n_levels)
        arrays: Any = (np.ones(levels.size), levels.ravel(), starts)
        return csr_array(arrays, shape=shape)

    def sums(self, values: Floats) -> Floats:
        """Return D'v: the sum over each level's rows, which run along the first axis."""
        return np.asarray(self.dummies.T @ values)

    def spread(self, effects: Floats) -> Floats:
        """Return D a: the sum of each row's effects, whose levels run along the first axis."""
        return np.asarray(self.dummies @ effects)

    @cached_property
    def largest(self) -> slice:
        return self.slices[self._largest]

    @cached_property
    def rest(self) -> Indices:
        return np.delete(np.arange(self.n_levels), self.largest)

    @cached_property
    def between(self) -> CrossTable:
        """The table of the largest factor against the rest."""
        pairs = [(self.codes[self._largest], codes) for codes in self._rest_codes]
        return CrossTable.of(pairs, (max(self.sizes), len(self.rest)))

    @cached_property
    def among(self) -> CrossTable | None:
        """The upper triangle of the table of the rest against themselves, without its diagonal."""
        pairs = list(combinations(self._rest_codes, 2))
        return CrossTable.of(pairs, (len(self.rest), len(self.rest))) if pairs else None

    @property
    def _largest(self) -> int:
        return self.sizes.index(max(self.sizes))

    @cached_property
    def _rest_codes(self) -> list[Indices]:
        others = [k for k in range(len(self.sizes)) if k != self._largest]
        starts = np.cumsum([0, *(self.sizes[k] for k in others)])
        return [self.codes[k] + start for k, start in zip(others, starts, strict=False)]
