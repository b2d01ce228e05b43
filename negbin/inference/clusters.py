"""One or two groupings of the rows, and sums within their clusters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from negbin.errors import DataError
from negbin.fitting import Block, Blocks
from negbin.fitting.rows import informative_rows
from negbin.matrix import Floats, Indices, Matrix
from negbin.model.options import CLUSTER_KEYS

# 2^64 over the golden ratio. Its multiples lie so far apart modulo 2^64 that no two pairs of
# codes under 2^31 are mixed to the same number. It is signed, as the codes are.
_MIXER = np.int64(0x9E3779B97F4A7C15 - 2**64)


class Way(NamedTuple):
    """A way to split the rows into clusters, and the sign with which its covariance counts."""

    sign: int
    codes: Callable[[Block], Indices]


@dataclass(frozen=True)
class Clusters:
    """The groups within which rows may be correlated.

    Attributes
    ----------
    names, counts
        For each grouping, what to call it and how many clusters it has.
    rows
        The informative rows, with the user's columns and the extras of `CLUSTER_KEYS`.
    """

    names: tuple[str | None, ...]
    counts: tuple[int, ...]
    rows: Blocks = field(compare=False, repr=False)

    @classmethod
    def of(cls, names: tuple[str | None, ...], rows: Blocks) -> Clusters:
        """Count the clusters, and refuse a grouping that has only one."""
        rows = rows.apply(informative_rows)
        seen = totals_within(rows, _WAYS[: len(names)], _no_columns)
        counts = tuple(sums.n_rows for sums in seen)
        for name, count in zip(names, counts, strict=True):
            if count < 2:
                raise DataError(
                    f"{repr(name) if name else 'cluster='} puts every row in one cluster, and a "
                    "variance needs at least two; use another grouping, or cov_type='HC1'"
                )
        return cls(names, counts, rows)

    def __str__(self) -> str:
        return " and ".join(
            f"{count:,} clusters" + (f" of {name}" if name else "")
            for name, count in zip(self.names, self.counts, strict=True)
        )

    @property
    def ways(self) -> tuple[Way, ...]:
        """Each grouping, less the intersection of two (Cameron, Gelbach and Miller's rule)."""
        return _WAYS if len(self.names) > 1 else _WAYS[:1]


def totals_within(
    rows: Blocks, ways: Sequence[Way], columns: Callable[[Block], Matrix]
) -> list[Matrix]:
    """Return, for each way, the weighted sums of `columns` with a row a cluster. One pass."""

    def of_block(block: Block) -> list[list[_Totals]]:
        values, weights = columns(block), None if block.weights is None else block.weights[0]
        return [[_Totals.of(way.codes(block), values, weights)] for way in ways]

    by_way = rows.reduce(of_block, lambda left, right: list(map(_gathered, left, right)))
    return [_Totals.merged(parts).sums for parts in by_way]


def _no_columns(block: Block) -> Matrix:
    return Matrix(np.empty((0, block.n_rows)))


def _first_codes(block: Block) -> Indices:
    codes: Indices = block.extras[CLUSTER_KEYS[0]]
    return codes


def _second_codes(block: Block) -> Indices:
    codes: Indices = block.extras[CLUSTER_KEYS[1]]
    return codes


def _crossed_codes(block: Block) -> Indices:
    return _first_codes(block) * _MIXER + _second_codes(block)


_WAYS = (Way(1, _first_codes), Way(1, _second_codes), Way(-1, _crossed_codes))


class _Totals(NamedTuple):
    """Some clusters, and the sums of some columns within each."""

    codes: Indices
    sums: Matrix

    @classmethod
    def of(cls, codes: Indices, columns: Matrix, weights: Floats | None = None) -> _Totals:
        """Sum weighted rows within the clusters that occur."""
        positions, clusters = pd.factorize(codes)
        weights = np.ones(len(codes)) if weights is None else weights
        shape = (len(codes), len(clusters))
        member = csr_array((weights, positions, np.arange(len(codes) + 1)), shape=shape).T
        sparse: Any = None if columns.sparse is None else csr_array(member @ columns.sparse)
        return cls(clusters, Matrix((member @ columns.dense.T).T, sparse, columns.sparse_at))

    @classmethod
    def merged(cls, parts: list[_Totals]) -> _Totals:
        """Add up the totals of several blocks."""
        if len(parts) == 1:
            return parts[0]
        codes = np.concatenate([part.codes for part in parts])
        return cls.of(codes, Matrix.joined([part.sums for part in parts]))


def _gathered(left: list[_Totals], right: list[_Totals]) -> list[_Totals]:
    """Collect totals, merging them whenever they have doubled, which keeps the work linear."""
    parts = left + right
    pending = sum(len(part.codes) for part in parts[1:])
    return [_Totals.merged(parts)] if pending > 2 * len(parts[0].codes) else parts
