"""Rows sorted by group, in runs of whole groups that are short enough to stay in cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from negbin.fitting.groups import codes_of
from negbin.fitting.likelihood import Layout
from negbin.fitting.rows import Block
from negbin.matrix import Floats, Indices
from negbin.parallel import cached_property

RANDOM_SD = "random_sd"
"""The name of the intercepts' standard deviation among the parameters."""

# Each row is evaluated at a dozen nodes or so.
_RUN_ROWS = 4_096


@dataclass(frozen=True)
class Run:
    """Whole groups, each of whose rows are together.

    Attributes
    ----------
    groups, starts
        The code of each group, and where its rows start.
    """

    block: Block
    groups: Indices
    starts: Indices

    @cached_property
    def sizes(self) -> Indices:
        return np.diff(self.starts, append=self.block.n_rows)

    def spread(self, values: Floats) -> Floats:
        """Give each row its group's value. Both run along the last axis."""
        return values.repeat(self.sizes, axis=-1)

    def totals(self, values: Floats) -> Floats:
        """Return the weighted sum over each group's rows. Both run along the last axis."""
        return np.add.reduceat(self.block.weighted(values), self.starts, axis=-1)

    def project(self, values: Mapping[str, Floats], layout: Layout, nodes: int) -> Floats:
        """Turn rows' derivatives in the predictors into groups' derivatives in the parameters.

        Each of `values` has shape (nodes, rows), and the result (parameters, nodes, groups).
        """
        sums = np.zeros((layout.size, nodes, len(self.groups)))
        for name, by_row in values.items():
            if name in self._projections:
                products = np.asarray(self._projections[name] @ by_row.T)
                sums[layout.slices[name]] = products.reshape(-1, len(self.groups), len(by_row)).mT
            else:
                sums[layout.slices[name]] = self.totals(by_row)
        return sums

    @cached_property
    def _projections(self) -> dict[str, csr_array[np.float64]]:
        """For each design, a matrix with one row for each of its columns in each group."""
        projections, n_rows = {}, self.block.n_rows
        for name, matrix in self.block.matrices.items():
            columns = self.block.weighted(matrix.to_numpy().T).ravel()
            cells = np.flatnonzero(columns)
            firsts = (n_rows * np.arange(matrix.n_columns)[:, None] + self.starts).ravel()
            edges = np.append(np.searchsorted(cells, firsts), len(cells))
            shape = (len(firsts), n_rows)
            projections[name] = csr_array((columns[cells], cells % n_rows, edges), shape=shape)
        return projections


def runs_of(rows: Block) -> list[Run]:
    """Sort rows by group, and cut them between groups."""
    rows = rows.take(np.argsort(codes_of(rows)[0], kind="stable"))
    codes = codes_of(rows)[0]
    edges = np.append(np.flatnonzero(np.diff(codes, prepend=-1)), rows.n_rows)
    marks = np.linspace(0, rows.n_rows, -(-rows.n_rows // _RUN_ROWS) + 1)
    return [
        Run(rows.take(slice(edges[a], edges[b])), codes[edges[a:b]], edges[a:b] - edges[a])
        for a, b in pairwise(np.unique(np.searchsorted(edges, marks)))
    ]
