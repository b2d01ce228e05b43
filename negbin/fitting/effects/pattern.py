"""Which levels meet in some row: the entries of Z'WZ that are not zero.

Two terms meet in cells, which are the pairs of their levels that some row has. Their block of
Z'WZ is a table with a small matrix for each cell, of shape (width, other width, cells). The same
tables hold the entries of the inverse that a row can need.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement, product
from typing import Any, TypeAlias

import numpy as np

from negbin.fitting.effects.terms import Scaling, TermMatrix, consecutive
from negbin.matrix import Floats, Indices, slices_of
from negbin.parallel import cached_property, fold

Tables: TypeAlias = dict[tuple[int, int], Floats]
"""The upper triangle of a symmetric matrix: a table for each pair of parts, by their positions."""

PairValues: TypeAlias = Mapping[tuple[str, str], Floats]
"""A number for each row and each pair of predictors."""

# Cells are found by counting, not sorting, while there could be no more than this many a row.
_COUNTED_CELLS_A_ROW = 4
# Dense columns are multiplied in runs of about this many numbers, which stay in cache.
_RUN_CELLS = 100_000


@dataclass(frozen=True, eq=False)
class Part:
    """A term with levels, or all of a predictor's terms of one level, which BLAS takes together.

    Attributes
    ----------
    members
        The indices of those terms, and where their columns stand among the part's.
    at
        Where its effects stand.
    columns
        The columns of each member; none for an intercept.
    """

    predictor: str
    members: dict[int, slice]
    at: slice | Indices
    n_levels: int
    width: int
    codes: Any
    columns: list[Floats]

    @classmethod
    def from_terms(cls, matrix: TermMatrix, members: Sequence[int]) -> Part:
        first, places = members[0], [matrix.slices[index] for index in members]
        own = consecutive(matrix.terms[index].width for index in members)
        return cls(
            matrix.terms[first].predictor,
            dict(zip(members, own, strict=True)),
            places[0] if len(members) == 1 else np.r_[*places],
            matrix.terms[first].n_levels,
            own[-1].stop,
            matrix.rows[first].codes,
            [c for index in members if (c := matrix.rows[index].columns) is not None],
        )

    @property
    def size(self) -> int:
        return self.width * self.n_levels

    def times(self, values: Floats) -> Iterator[Floats]:
        """Give the product of each column with some values."""
        if not self.columns:
            yield values
        for columns in self.columns:
            yield from (column * values for column in columns)

    def dense(self, run: slice) -> Floats:
        """Return the columns on some rows, with shape (width, rows)."""
        return np.concatenate([columns[:, run] for columns in self.columns])

    def table(self, values: Floats) -> Floats:
        """Return its rows of a matrix of all the effects, with shape (width, columns, levels)."""
        return values[self.at].reshape(self.width, self.n_levels, -1).swapaxes(1, 2)

    def factor(self, scaling: Scaling) -> Floats | None:
        """Return one level's block of Lambda. None stands for the identity."""
        if len(self.members) == 1:
            return scaling.factors.get(next(iter(self.members)))
        factor = np.eye(self.width)
        for index, own in self.members.items():
            factor[own, own] = scaling.factors.get(index, factor[own, own])
        return factor


@dataclass(frozen=True, eq=False)
class Cells:
    """The cells of two parts.

    Attributes
    ----------
    of_row
        Each row's cell; None where both parts have one level.
    down, across
        Each cell's level of the first part, and of the second.
    are_levels
        Whether the first part is nested in the second, so that the cells are its levels.
    """

    of_row: Any
    down: Indices
    across: Indices
    are_levels: bool

    @classmethod
    def from_parts(cls, first: Part, second: Part) -> Cells:
        levels = np.arange(first.n_levels)
        if first is second:
            return cls(first.codes, levels, levels, are_levels=True)
        if first.codes is None or second.codes is None:
            return cls(first.codes, levels, np.zeros_like(levels), are_levels=True)
        if (parents := _parents(first, second)) is not None:
            return cls(first.codes, levels, parents, are_levels=True)
        keys = first.codes * second.n_levels + second.codes
        if first.n_levels * second.n_levels <= _COUNTED_CELLS_A_ROW * len(keys):
            is_met = np.bincount(keys) > 0
            distinct, of_row = np.flatnonzero(is_met), (np.cumsum(is_met) - 1).take(keys)
        else:
            distinct, of_row = np.unique(keys, return_inverse=True)
        return cls(of_row, *np.divmod(distinct, second.n_levels), are_levels=False)

    @property
    def count(self) -> int:
        return len(self.down)

    def spread(self, table: Floats) -> Floats:
        """Give each cell the matrix of its level of the first part."""
        return table if self.are_levels else table.take(self.down, axis=2)

    def summed(self, left: Floats, right: Floats, n_levels: int) -> Floats:
        """Sum the `products` of two tables over the cells of each level of the first part."""
        if self.are_levels and n_levels > 1:
            return products(left, right)
        return summed_products(left, right, self.down, n_levels)

    def within(self, coarser: Cells) -> Indices:
        """Return the coarser cell in which each lies. One without rows gets the first."""
        places = np.zeros(self.count, dtype=np.intp)
        places[self.of_row] = coarser.of_row
        return places


def _parents(inner: Part, outer: Part) -> Indices | None:
    """Return the outer level of each inner level, if the one part is nested in the other."""
    parents = np.zeros(inner.n_levels, dtype=np.intp)
    parents[inner.codes] = outer.codes
    return parents if (parents.take(inner.codes) == outer.codes).all() else None


def _nested_chain(grouped: list[Part]) -> list[Part]:
    """Return the parts, each nested in the next, that have the most effects between them."""
    chains = []
    for first, part in enumerate(grouped):
        chains.append([part])
        for later in grouped[first + 1 :]:
            if _parents(chains[-1][-1], later) is not None:
                chains[-1].append(later)
    return max(chains, key=lambda chain: sum(part.size for part in chain), default=[])


@dataclass(frozen=True, eq=False)
class Pattern:
    """Some of the terms of a `matrix`, in the order in which they are eliminated.

    Attributes
    ----------
    parts
        First a chain of `n_chain` parts, each nested in the next, and then the rest.
    is_exact
        Whether the determinant and the inverse are needed, and not only solutions.
    """

    matrix: TermMatrix
    parts: list[Part]
    n_chain: int
    is_exact: bool

    @classmethod
    def from_matrix(cls, matrix: TermMatrix, members: Sequence[int] | None = None) -> Pattern:
        """Order all the terms, or those with these indices."""
        members = range(len(matrix.terms)) if members is None else members
        grouped, dense = [], dict[str, list[int]]()
        for index in members:
            if matrix.rows[index].codes is None:
                dense.setdefault(matrix.terms[index].predictor, []).append(index)
            else:
                grouped.append(Part.from_terms(matrix, [index]))
        grouped.sort(key=lambda part: -part.n_levels)
        is_exact = all(matrix.terms[index].integrated for index in members)
        chain = _nested_chain(grouped) if is_exact else grouped[:1]
        rest = [part for part in grouped if part not in chain]
        rest += [Part.from_terms(matrix, indices) for indices in dense.values()]
        return cls(matrix, [*chain, *rest], len(chain), is_exact)

    @cached_property
    def cells(self) -> dict[tuple[int, int], Cells]:
        pairs = combinations_with_replacement(range(len(self.parts)), 2)
        return {(a, b): Cells.from_parts(self.parts[a], self.parts[b]) for a, b in pairs}

    @cached_property
    def shapes(self) -> dict[tuple[int, int], tuple[int, int, int]]:
        """The shape of each table."""
        widths = [part.width for part in self.parts]
        return {(a, b): (widths[a], widths[b], cells.count) for (a, b), cells in self.cells.items()}

    def positions(self, a: int, b: int) -> tuple[Indices, Indices]:
        """Return the row and the column of a table's entries in its block, as broadcast arrays."""
        first, second, cells = self.parts[a], self.parts[b], self.cells[a, b]
        rows = np.arange(0, first.size, first.n_levels)[:, None, None] + cells.down
        return rows, np.arange(0, second.size, second.n_levels)[:, None] + cells.across

    def gram(self, weights: PairValues) -> Tables:
        """Return Z'WZ. A pair of predictors that `weights` lacks has none."""
        tables = {}
        for (a, b), cells in self.cells.items():
            first, second = self.parts[a], self.parts[b]
            W = weights.get((first.predictor, second.predictor))
            if W is None:
                table = np.zeros(self.shapes[a, b])
            elif cells.of_row is None:
                table = _dense_gram(first, second, W)
            else:
                products = (both for one in first.times(W) for both in second.times(one))
                table = np.array([np.bincount(cells.of_row, p, cells.count) for p in products])
            tables[a, b] = table.reshape(self.shapes[a, b])
        return tables

    def times(self, tables: Tables, columns: Floats) -> Floats:
        """Multiply a matrix, whose rows are the effects, by the one that some tables make."""
        sides = [part.table(columns) for part in self.parts]
        sums = [
            self.cells[a, a].summed(tables[a, a], sides[a], part.n_levels)
            for a, part in enumerate(self.parts)
        ]
        for (a, first), (b, second) in combinations(enumerate(self.parts), 2):
            table, cells = tables[a, b], self.cells[a, b]
            sums[a] += cells.summed(table, sides[b].take(cells.across, axis=2), first.n_levels)
            right = cells.spread(sides[a])
            sums[b] += summed_products(flipped(table), right, cells.across, second.n_levels)
        product = np.zeros(columns.shape)
        for part, table in zip(self.parts, sums, strict=True):
            product[part.at] = table.swapaxes(1, 2).reshape(part.size, -1)
        return product

    def scaled(self, tables: Tables, scaling: Scaling, *, transposed: bool = False) -> Tables:
        """Return Lambda T Lambda', or Lambda' T Lambda."""
        factors = [part.factor(scaling) for part in self.parts]
        factors = [f.T if transposed and f is not None else f for f in factors]
        return {(a, b): _scaled(factors[a], table, factors[b]) for (a, b), table in tables.items()}

    def level_blocks(self, tables: Tables) -> dict[int, Floats]:
        """Return each term's own block for each of its levels, by the term's index."""
        return self._by_term([tables[a, a] for a in range(len(self.parts))])

    def level_products(self, gram: Tables, scaling: Scaling, inverse: Tables) -> dict[int, Floats]:
        """Return `level_blocks` of Z'WZ Lambda H^-1: the slopes of log det(H) / 2 in Lambda."""
        factors = [None if (f := part.factor(scaling)) is None else f.T for part in self.parts]
        sums = [np.zeros((part.width, part.width, part.n_levels)) for part in self.parts]
        for (a, b), cells in self.cells.items():
            G, V = gram[a, b], inverse[a, b]
            if factors[a] is not None:
                left = _scaled(None, G, factors[b])
                sums[a] += cells.summed(left, flipped(V), self.parts[a].n_levels)
            if factors[b] is not None and a != b:
                left = flipped(_scaled(factors[a], G, None))
                sums[b] += summed_products(left, V, cells.across, self.parts[b].n_levels)
        return self._by_term(sums)

    def row_forms(self, tables: Tables) -> dict[tuple[str, str], Floats]:
        """Return the s for which the trace of T Z'WZ is the sum of s W over rows and pairs.

        Where all the terms are in one predictor, that is z'T z for each row z.
        """
        forms: dict[tuple[str, str], Floats] = {}
        for (a, b), cells in self.cells.items():
            first, second = self.parts[a], self.parts[b]
            table = tables[a, b] if a == b else 2 * tables[a, b]
            pair = (first.predictor, second.predictor)
            if cells.of_row is None:
                form = _dense_forms(first, table[:, :, 0], second, self.matrix.n_rows)
            else:
                form = _grouped_forms(first, table, second, cells.of_row)
            forms[pair] = forms[pair] + form if pair in forms else form
        return forms

    def _by_term(self, blocks: list[Floats]) -> dict[int, Floats]:
        return {
            index: block[own, own]
            for part, block in zip(self.parts, blocks, strict=True)
            for index, own in part.members.items()
        }


def flipped(table: Floats) -> Floats:
    """Transpose each cell's matrix."""
    return table.swapaxes(0, 1)


def diagonal(table: Floats) -> Floats:
    """Return a view of each cell's diagonal that can be written to, with shape (width, cells)."""
    return np.asarray(table[0] if len(table) == 1 else np.einsum("iic->ic", table))


def products(left: Floats, right: Floats) -> Floats:
    """Multiply two tables' matrices, cell by cell."""
    return np.asarray(left * right if len(right) == 1 else np.einsum("ikc,kjc->ijc", left, right))


def summed_products(left: Floats, right: Floats, groups: Indices, n_groups: int) -> Floats:
    """Sum `products` over the cells of each group."""
    if n_groups == 1:
        by_cell = flipped(right).reshape(right.shape[1], -1)
        return np.asarray(np.dot(left.reshape(len(left), -1), by_cell.T))[:, :, None]
    table = products(left, right)
    sums = [np.bincount(groups, line, n_groups) for line in table.reshape(-1, len(groups))]
    return np.array(sums, dtype=float).reshape(*table.shape[:2], n_groups)


def _scaled(left: Floats | None, table: Floats, right: Floats | None) -> Floats:
    """Return left T right' for each cell's matrix T."""
    if left is not None and right is not None and left.size == right.size == 1:
        return table * (left.item() * right.item())
    if left is not None:
        table = left.dot(table.reshape(len(table), -1)).reshape(table.shape)
    return table if right is None else flipped(_scaled(right, flipped(table), None))


def _runs(first: Part, second: Part, n_rows: int) -> list[slice]:
    return slices_of(n_rows, max(1, _RUN_CELLS // max(first.width, second.width)))


def _dense_gram(first: Part, second: Part, weights: Floats) -> Floats:
    is_symmetric = first is second and weights.min() >= 0

    def of_run(run: slice) -> Any:
        columns = first.dense(run)
        columns *= np.sqrt(weights[run]) if is_symmetric else weights[run]
        return np.dot(columns, (columns if is_symmetric else second.dense(run)).T)

    return np.asarray(fold(of_run, _runs(first, second, len(weights)), np.add))


def _dense_forms(first: Part, form: Floats, second: Part, n_rows: int) -> Floats:
    def of_run(run: slice) -> list[Floats]:
        left = first.dense(run)
        right = left if first is second else second.dense(run)
        return [np.einsum("in,in->n", left, np.dot(form, right))]

    return np.concatenate(fold(of_run, _runs(first, second, n_rows), list.__add__))


def _grouped_forms(first: Part, table: Floats, second: Part, of_row: Indices) -> Floats:
    lefts, rights = (
        [c for columns in p.columns for c in columns] or [None] for p in (first, second)
    )
    total = np.zeros(len(of_row))
    for (i, left), (j, right) in product(enumerate(lefts), enumerate(rights)):
        values = table[i, j].take(of_row)
        for column in (left, right):
            if column is not None:
                values *= column
        total += values
    return total
