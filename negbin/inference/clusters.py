"""The independent units of a sample, and sums within them: clusters, or a survey's strata."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import bsr_array, csc_array, csr_array, hstack

from negbin.errors import DataError
from negbin.fitting import Block, Blocks, consecutive, crossed_codes, informative_rows
from negbin.matrix import Floats, Indices, Matrix, slices_of
from negbin.parallel import cached_property

# Codes that span at most so many times their number index a table, which is quicker than hashing.
_TABLE_SPAN = 2
# A table of flags is small enough to be far emptier.
_FLAG_SPAN = 32
# The results of blocks wait to be merged until they are so many times longer than their sum.
_BACKLOG = 4
# Sorted rows are summed run by run first, if the runs average this length.
_LONG_RUN = 16
# Products with clusters' matrices are formed for about this many numbers at once.
_CELLS = 500_000
# With more than this share of its entries, a matrix multiplies faster when it is dense.
_FULL_SHARE = 0.2

Codes = Callable[[Block], Indices]


class Way(NamedTuple):
    """One term of a sandwich's meat: `factor` times the sum of the units' squared scores.

    Attributes
    ----------
    codes
        Each row's unit, or None where each row is its own.
    scale
        What multiplies each row's score, if anything does.
    n_units
        The number of units, where it is known. Many are not worth summing block by block.
    """

    factor: float
    codes: Codes | None = None
    scale: Callable[[Block], Floats] | None = None
    n_units: int = 0

    def weights(self, block: Block) -> Floats | None:
        """Return the weight of each row's score in its unit's. Repeated rows are separate units."""
        weights = None if block.weights is None else block.weights[0]
        if self.codes is None and weights is not None:
            weights = block.prior_weights[0] * np.sqrt(block.frequencies)
        if self.scale is None:
            return weights
        return self.scale(block) if weights is None else weights * self.scale(block)

    def members(self, block: Block) -> Any:
        """Return the sparse matrix that sums a block's scores within its units."""
        codes = np.arange(block.n_rows) if self.codes is None else self.codes(block)
        return _members(codes, self.weights(block))[1]


class Totals(NamedTuple):
    """The sums of some columns, with a row for each code. A code with no rows has zeros."""

    codes: Indices
    sums: Matrix

    @classmethod
    def from_rows(
        cls, codes: Indices, columns: Matrix, weights: Floats | None, n_units: int = 0
    ) -> Totals:
        """Sum the weighted rows that have the same code. Codes may well count up to `n_units`."""
        is_new = codes[1:] != codes[:-1]
        if columns.sparse is None and _LONG_RUN * np.count_nonzero(is_new) < len(is_new):
            starts = np.append(0, np.flatnonzero(is_new) + 1)
            columns = Matrix(np.add.reduceat(_weighted(columns, weights).dense, starts, axis=1))
            codes, weights = codes[starts], None
        distinct, members = _members(codes, weights, n_units)
        sparse: Any = None if columns.sparse is None else csr_array(members @ columns.sparse)
        dense = members @ np.ascontiguousarray(columns.dense.T)
        return cls(distinct, Matrix(dense.T, sparse, columns.sparse_at))

    @classmethod
    def merged(cls, parts: Sequence[Totals]) -> Totals:
        """Add up all the rows of some parts that have the same code."""
        codes = np.concatenate([part.codes for part in parts])
        return cls.from_rows(codes, Matrix.joined([part.sums for part in parts]), None)

    def at(self, codes: Indices) -> Matrix:
        """Return the sums of some of the codes, in their order."""
        if np.array_equal(codes, self.codes):
            return self.sums
        order = np.argsort(self.codes)
        return self.sums.take(order[np.searchsorted(self.codes, codes, sorter=order)])


def totals_within(
    rows: Blocks, ways: Sequence[Way], columns: Callable[[Block], Matrix]
) -> list[Totals]:
    """Return, for each way, the weighted sums of `columns` within its units. It takes one pass."""

    def of_way(way: Way, block: Block, values: Matrix) -> list[Totals]:
        assert way.codes is not None
        codes, weights = way.codes(block), way.weights(block)
        if way.n_units <= block.n_rows:
            return [Totals.from_rows(codes, values, weights, way.n_units)]
        return [Totals(codes, _weighted(values, weights))]

    def of_block(block: Block) -> list[list[Totals]]:
        values = columns(block)
        if ways[1:] or ways[0].n_units > block.n_rows:  # Rows are added whole, and more than once.
            values = replace(values, dense=np.asfortranarray(values.dense))
        return [of_way(way, block, values) for way in ways]

    def gathered(way: Way, left: list[Totals], right: list[Totals]) -> list[Totals]:
        (codes, sums), *others = parts = left + right
        if len(others) == 1 and sums.sparse is None and np.array_equal(codes, right[0].codes):
            return [Totals(codes, Matrix(sums.dense + right[0].sums.dense))]
        # Merging only once the rows far outnumber the units keeps the work linear.
        is_due = sum(len(part.codes) for part in parts) > _BACKLOG * max(way.n_units, len(codes))
        return [Totals.merged(parts)] if is_due else parts

    by_way = rows.reduce(of_block, lambda left, right: list(map(gathered, ways, left, right)))
    return list(map(Totals.merged, by_way))


def meat(rows: Blocks, ways: Sequence[Way], scores: Callable[[Block], Matrix]) -> Floats:
    """Return the sum, over some ways to form units, of the units' squared scores."""
    grouped = [way for way in ways if way.codes]
    totals = totals_within(rows, grouped, scores) if grouped else []
    terms = [
        way.factor * sums.gram(np.ones((1, sums.n_rows)))[0]
        for way, (_, sums) in zip(grouped, totals, strict=True)
    ]

    def of_rows(way: Way, block: Block) -> Floats:
        weights = way.weights(block)
        squares = np.ones(block.n_rows) if weights is None else np.square(weights)
        return np.asarray(way.factor * scores(block).gram(squares[None])[0])

    terms += [rows.reduce(partial(of_rows, way)) for way in ways if not way.codes]
    return np.asarray(sum(terms))


@dataclass(frozen=True, eq=False)
class ClusterGrams:
    """The X'WX of each of some clusters. It is block diagonal, with a block for each predictor.

    Attributes
    ----------
    stacks
        For each predictor, the clusters' blocks one above the next. It is sparse if the design is.
    """

    stacks: tuple[Any, ...]
    count: int

    @classmethod
    def from_rows(
        cls,
        rows: Blocks,
        designs: Callable[[Block], list[tuple[Matrix, Floats]]],
        codes: Codes,
        clusters: Indices,
    ) -> ClusterGrams:
        """Sum over the rows of some `clusters`, given a block's columns and weights."""

        def of_block(block: Block) -> tuple[Any, ...]:
            positions = pd.Index(clusters).get_indexer(pd.Index(codes(block), copy=False))
            chosen, positions = designs(block.where(positions >= 0)), positions[positions >= 0]
            return tuple(_stacked_grams(*design, positions, len(clusters)) for design in chosen)

        return cls(rows.reduce(of_block), len(clusters))

    def between(self, basis: Floats) -> Floats:
        """Return B'(X'WX)B for each cluster, with shape (clusters, columns of B, columns of B)."""
        found = np.zeros((self.count, basis.shape[1], basis.shape[1]))
        for run in slices_of(self.count, 1 + _CELLS // (1 + basis.size)):
            for stack, at in zip(self.stacks, self._slices, strict=True):
                own, width = basis[at], stack.shape[1]
                half = stack[width * run.start : width * run.stop] @ own
                found[run] += own.T @ half.reshape(len(found[run]), *own.shape)
        return found

    def times(self, vectors: Floats) -> Floats:
        """Multiply each cluster's row of `vectors` by its own X'WX."""
        pairs = zip(self._diagonals, self._slices, strict=True)
        return np.hstack([(d @ vectors[:, at].ravel()).reshape(self.count, -1) for d, at in pairs])

    def forms(self, left: Floats, right: Floats) -> Floats:
        """Return u'(X'WX)v for the rows u and v of two matrices, with shape (clusters, rows)."""
        found = np.zeros((self.count, len(left)))
        for (first, second, entries), at in zip(self._triangles, self._slices, strict=True):
            if (u := left[:, at].T.copy()).any():
                v = u if right is left else right[:, at].T.copy()
                products = u[first] * v[second]
                found += entries @ (products if v is u else (products + v[first] * u[second]) / 2)
        return found

    @property
    def _slices(self) -> list[slice]:
        return consecutive(stack.shape[1] for stack in self.stacks)

    @cached_property
    def _diagonals(self) -> list[Any]:
        """Each stack as one sparse matrix, with its blocks down the diagonal."""

        def diagonal(stack: Any) -> Any:
            (size, width), steps = stack.shape, np.arange(self.count + 1)
            if isinstance(stack, np.ndarray):
                return bsr_array((stack.reshape(-1, width, width), steps[:-1], steps))
            shifts = np.repeat(width * steps[:-1], np.diff(stack.indptr[::width]))
            return csr_array((stack.data, stack.indices + shifts, stack.indptr), (size, size))

        return list(map(diagonal, self.stacks))

    @cached_property
    def _triangles(self) -> list[tuple[Indices, Indices, Any]]:
        """The pairs of columns that meet in some row, and each cluster's part of their product."""

        def triangle(stack: Any) -> tuple[Indices, Indices, Any]:
            width = stack.shape[1]
            if isinstance(stack, np.ndarray):
                first, second = np.triu_indices(width)
                entries = stack.reshape(self.count, width, width)[:, first, second]
                met = np.flatnonzero(entries.any(axis=0))
                return first[met], second[met], (entries * (1.0 + (first != second)))[:, met]
            rows = np.repeat(np.arange(stack.shape[0]) % width, np.diff(stack.indptr))
            pairs, values = width * rows + stack.indices, stack.data * (1 + (rows != stack.indices))
            flat = csr_array((values, pairs, stack.indptr[::width]), (self.count, width**2))
            met = np.flatnonzero(np.bincount(pairs[rows <= stack.indices]))
            flat = flat[:, met]
            is_full = flat.nnz > _FULL_SHARE * self.count * len(met)
            return met // width, met % width, flat.toarray() if is_full else flat

        return list(map(triangle, self.stacks))


def _stacked_grams(design: Matrix, weights: Floats, positions: Indices, count: int) -> Any:
    """Return each cluster's X'WX, one above the next, given the `positions` of the rows' own."""
    n_rows, width = design.n_rows, design.n_columns
    if design.sparse is not None and design.sparse_at is not None:
        order = np.argsort(np.argsort(design.sparse_at, kind="stable"))
        rows: Any = hstack([csr_array(design.dense.T), design.sparse], format="csr")[:, order]
        owners = np.repeat(np.arange(n_rows), np.diff(rows.indptr))
        entries = rows.data * weights[owners], width * positions[owners] + rows.indices, rows.indptr
        return csc_array(entries, shape=(count * width, n_rows)).tocsr() @ rows
    if width == 1:
        return np.bincount(positions, weights * design.dense[0] ** 2, count)[:, None]
    # Clusters that have equally many rows here share one call.
    order = np.argsort(positions.astype(np.min_scalar_type(count)), kind="stable")
    rows, sizes = (design.dense * np.sqrt(weights)).T.copy(), np.bincount(positions, None, count)
    grams, starts = np.zeros((count, width, width)), np.cumsum(sizes) - sizes
    for size in np.unique(sizes[sizes > 0]).tolist():
        members = np.flatnonzero(sizes == size)
        own = rows.take(order[starts[members, None] + np.arange(size)], axis=0)
        grams[members] = own.mT @ own
    return grams.reshape(count * width, width)


def distinct_codes(rows: Blocks, groupings: Sequence[Codes]) -> list[Indices]:
    """Return the sorted codes that occur in each grouping."""

    def gathered(left: list[Indices], right: list[Indices]) -> list[Indices]:
        parts = left + right
        is_due = sum(map(len, parts[1:])) > _BACKLOG * len(parts[0])
        return [_distinct(np.concatenate(parts))] if is_due else parts

    by_grouping = rows.reduce(
        lambda block: [[_distinct(codes(block))] for codes in groupings],
        lambda left, right: list(map(gathered, left, right)),
    )
    return [np.sort(_distinct(np.concatenate(parts))) for parts in by_grouping]


def is_nested(inner: NDArray[np.integer], outer: NDArray[np.integer]) -> bool:
    """Tell whether each of some groups, coded from 0, lies within one of the `outer` ones."""
    owners = np.empty(inner.max() + 1, dtype=outer.dtype)
    owners[inner] = outer
    return bool((owners[inner] == outer).all())


def crossed_terms(rows: Block, clusters: Indices) -> list[int]:
    """Return the indices of the terms of effects that have a level in more than one cluster."""
    codes = enumerate(term.codes for term in rows.terms)
    return [index for index, own in codes if own is None or not is_nested(own, clusters)]


def extra_codes(key: str, block: Block) -> Indices:
    """Return the codes that travel with a block under `key`."""
    codes: Indices = block.extras[key]
    return codes


def paired_codes(keys: Sequence[str], block: Block, span: int | None = None) -> Indices:
    """Return a code for each pair of the codes that travel under two `keys`."""
    return crossed_codes(block.extras[keys[0]], block.extras[keys[1]], span)


@dataclass(frozen=True, eq=False, repr=False)
class Clusters:
    """One or two groupings within which rows may be correlated.

    Attributes
    ----------
    keys, names
        For each grouping, the extra that holds its codes, and what to call it.
    codes
        The sorted codes of each grouping's clusters.
    rows
        The informative rows, with the user's columns and those extras.
    """

    keys: tuple[str, ...]
    names: tuple[str | None, ...]
    codes: list[Indices]
    rows: Blocks

    @classmethod
    def from_rows(cls, names: dict[str, str | None], rows: Blocks) -> Clusters:
        """Find the clusters, and refuse a grouping that has only one."""
        rows = rows.apply(informative_rows)
        found = distinct_codes(rows, [partial(extra_codes, key) for key in names])
        for name, codes in zip(names.values(), found, strict=True):
            if len(codes) < 2:
                raise DataError(
                    f"{repr(name) if name else 'cluster='} puts every row in one cluster, and a "
                    "variance needs at least two; use another grouping, or cov_type='HC1'"
                )
        return cls(tuple(names), tuple(names.values()), found, rows)

    def __str__(self) -> str:
        return " and ".join(
            f"{len(codes):,} clusters" + (f" of {name}" if name else "")
            for name, codes in zip(self.names, self.codes, strict=True)
        )

    @property
    def fewest(self) -> int:
        """The number of clusters in the grouping that has fewer."""
        return min(map(len, self.codes))

    @property
    def groupings(self) -> list[tuple[int, Codes]]:
        """Each grouping and its sign. Two count less their intersection (Cameron et al., 2011)."""
        own: list[tuple[int, Codes]] = [(1, partial(extra_codes, key)) for key in self.keys]
        if len(own) == 1:
            return own
        span = int(self.codes[1][-1]) - int(self.codes[1][0]) + 1
        return [*own, (-1, partial(paired_codes, self.keys, span=span))]

    @cached_property
    def ways(self) -> list[Way]:
        """The groupings, each with the factor G / (G - 1) for its G clusters."""
        signs, groupings = zip(*self.groupings, strict=True)
        codes = self.codes + (distinct_codes(self.rows, groupings[2:]) if groupings[2:] else [])
        each = zip(signs, groupings, map(len, codes), strict=True)
        return [Way(sign * n / (n - 1), grouping, n_units=n) for sign, grouping, n in each]


def _table_span(codes: Indices, most: int = _TABLE_SPAN) -> range | None:
    """Return the range of some codes, if it is short enough for them to index a table."""
    low, high = (int(codes.min()), int(codes.max())) if len(codes) else (0, -1)
    return range(low, high + 1) if high - low < most * len(codes) else None


def _distinct(codes: Indices) -> Indices:
    if (span := _table_span(codes, _FLAG_SPAN)) is None:
        return np.asarray(pd.unique(codes))
    is_seen = np.zeros(len(span), dtype=bool)
    is_seen[codes - span.start] = True
    return np.flatnonzero(is_seen) + span.start


def _weighted(columns: Matrix, weights: Floats | None) -> Matrix:
    if weights is None:
        return columns
    sparse: Any = None if columns.sparse is None else columns.sparse * weights[:, None]
    return Matrix(columns.dense * weights, sparse, columns.sparse_at)


def _members(codes: Indices, weights: Floats | None, n_units: int = 0) -> tuple[Indices, Any]:
    """Return codes among which are all of these, and the matrix that sums weighted rows by them."""
    if (span := _table_span(codes)) is None:
        positions, distinct = pd.factorize(codes)
    elif span.start >= 0 and span.stop <= n_units:  # Every block then has the same table.
        positions, distinct = codes, np.arange(n_units)
    else:
        positions, distinct = codes - span.start, np.arange(span.start, span.stop)
    weights, starts = np.ones(len(codes)) if weights is None else weights, np.arange(len(codes) + 1)
    return np.asarray(distinct), csc_array(
        (weights, positions, starts), (len(distinct), len(codes))
    )
