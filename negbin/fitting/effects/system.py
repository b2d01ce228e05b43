"""The equations of the effects, H = Lambda' Z'WZ Lambda + I, factored by blocks.

The largest term's block of H has one small matrix for each level, so that term is eliminated
exactly, all its levels at once. A term in which it is nested is still of that form afterwards,
and goes next. What is left is a Schur complement, for `schur.py`. MixedModels.jl orders its blocked
Cholesky factor in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError
from scipy.sparse import block_array, csr_array, diags_array

from negbin.errors import DataError
from negbin.fitting.effects.pattern import (
    Pattern,
    Tables,
    diagonal,
    flipped,
    products,
    summed_products,
)
from negbin.fitting.effects.schur import (
    DenseSchur,
    IterativeSchur,
    Schur,
    SparseSchur,
    narrow_order,
    squared,
)
from negbin.fitting.effects.terms import consecutive
from negbin.matrix import Floats, Indices, Mask, slices_of
from negbin.parallel import cached_property, for_each

EXACT = 1e-9
"""The relative residual of a solve whose answer is reported."""

CELLS = 1_000_000
"""Products are made in runs of rows that hold about this many numbers."""

DENSE_LEVELS = 1_000
"""A Schur complement of up to this size is dense, even where only solutions are needed."""

MOST_CROSSED = 10_000
"""The most integrated effects that are not eliminated. Their matrix then takes 800 MB."""

# This share of the diagonal keeps rounding from making a weak link's curvature negative.
_ROUNDING = 1e-13
# A matrix is dense while it has no more entries than this for each one that is used.
_DENSE_ENTRIES = 6
_SMALL_MATRIX = 20_000
# The inverse of a Schur complement of this size takes 70 MB.
_MOST_INVERTED = 3_000


@dataclass(frozen=True)
class Stage:
    """One eliminated term.

    Attributes
    ----------
    whitener
        For each level, the inverse F of its block's Cholesky factor: (width, width, levels).
    couplings
        U: F times its block of H with each later stage, and lastly with the rest.
    """

    at: slice | Indices
    whitener: Floats
    couplings: tuple[Any, ...]

    def whiten(self, values: Floats, *, transposed: bool = False) -> Floats:
        """Multiply by F, or by its transpose, along the first axis."""
        whitener = flipped(self.whitener) if transposed else self.whitener
        if len(whitener) == 1:
            return np.asarray(whitener[0].T * values)
        by_column = values.reshape(*whitener.shape[1:], values.shape[1])
        return np.asarray(np.einsum("ijl,jlk->ilk", whitener, by_column).reshape(values.shape))

    @cached_property
    def transposed_couplings(self) -> list[Any]:
        return [coupling.T for coupling in self.couplings]

    @cached_property
    def sparse_whitener(self) -> Any:
        return block_array([[diags_array(line) for line in row] for row in self.whitener])


class NullSpace(NamedTuple):
    """The changes in absorbed effects that move no row, and one level that is held for each.

    The sparse `basis` has a column for each `held` level, which is 1 there and 0 at the others.
    """

    held: Indices
    basis: Any

    def normalised(self, effects: Any) -> Any:
        """Return the effects that give each row the same sum, and are zero at the held levels."""
        return effects - self.basis @ effects[self.held]

    def solvable(self, sides: Floats) -> Floats:
        """Put at the held levels whatever sides give the singular equations a solution."""
        sides = sides.copy()
        sides[self.held] -= self.basis.T @ sides
        return sides


@dataclass(frozen=True)
class System:
    """H, ready to solve. It holds no row of the data.

    Any effect that is not free, or belongs to no stage and not to the `rest`, gets 0. Given the
    `null` space, conjugate gradients let the held levels move, and that is undone afterwards.
    """

    size: int
    stages: tuple[Stage, ...]
    rest: Indices
    schur: Schur
    null: NullSpace | None = None

    def solve(self, sides: Floats, tolerance: float = EXACT) -> Floats:
        """Return H^-1 times a vector, or times the columns of a matrix."""
        columns, null = sides if sides.ndim == 2 else sides[:, None], self.null
        left = self._forward(null.solvable(columns) if null else columns)
        if isinstance(self.schur, IterativeSchur):
            left[-1] = self.schur.solve(left[-1], tolerance, left[0])
        else:
            left[-1] = self.schur.solve(left[-1])
        solved = self._substituted(left)
        return np.reshape(null.normalised(solved) if null else solved, sides.shape)

    def half_solve(self, sides: Floats, *, transposed: bool = False) -> Floats:
        """Return L^-1, or its transpose, times the columns of a matrix, where H = L L'."""
        assert isinstance(self.schur, DenseSchur)
        left = [sides[at].copy() for at in self._places] if transposed else self._forward(sides)
        left[-1] = self.schur.half_solve(left[-1], transposed=transposed)
        if transposed:
            return self._substituted(left)
        solved = np.zeros(sides.shape)
        for at, own in zip(self._places, left, strict=True):
            solved[at] = own
        return solved

    @property
    def logdet(self) -> float:
        assert isinstance(self.schur, DenseSchur)
        pivots = (stage.whitener.diagonal() for stage in self.stages)
        return self.schur.logdet - 2 * sum(float(np.log(p[p > 0]).sum()) for p in pivots)

    def row_covariances(self, left: Any, right: Any) -> Floats:
        """Return z'H^-1 x for each row z of one sparse matrix, and the same row x of another."""
        covariances = np.zeros(left.shape[0])
        if not self.is_invertible:
            for run, solved in self.solved_rows(right):
                covariances[run] = (left[run] * solved.T).sum(axis=1)
            return covariances
        for run in self.runs(left.shape[0]):
            first = self.eliminated(left[run])
            *own, sides = first if right is left else self.eliminated(right[run])
            for one, other in zip(first, [*own, sides @ self.schur_inverse], strict=True):
                covariances[run] += (one * other).sum(axis=1)
        return covariances

    def solved_rows(self, rows: Any) -> Iterator[tuple[slice, Floats]]:
        """Give H^-1 z for the rows z of a sparse matrix, a run at a time, unless they are many."""
        size = len(self.rest)
        if not self.is_invertible and size * rows.shape[0] > _MOST_INVERTED**2:
            raise DataError(
                f"with {size:,} levels beside those of the largest absorbed factor, each row's "
                "standard error or leverage takes a solve of its own; ask for at most "
                f"{_MOST_INVERTED**2 // size:,} rows at a time"
            )
        for run in slices_of(rows.shape[0], max(1, CELLS // self.size)):
            yield run, self.solve(rows[run].T.toarray())

    def runs(self, n_rows: int) -> list[slice]:
        """Cut rows into runs whose dense products are small."""
        dense = [c.shape[1] for stage in self.stages for c in stage.couplings if _is_array(c)]
        return slices_of(n_rows, max(1, CELLS // max(1, len(self.rest), *dense)))

    def eliminated(self, rows: Any) -> list[Any]:
        """Return what the first half of `solve` makes of some rows, by stage and for the rest."""
        left = [rows[:, at] for at in self._places]
        for a, stage in enumerate(self.stages):
            left[a] = left[a] @ stage.sparse_whitener.T
            for b, coupling in enumerate(stage.couplings, a + 1):
                left[b] = left[b] - left[a] @ coupling
        sides = left[-1]
        if not _is_array(sides) and _DENSE_ENTRIES * sides.nnz > np.prod(sides.shape):
            left[-1] = sides.toarray()
        return left

    @property
    def is_invertible(self) -> bool:
        """Whether the Schur complement is small enough for `schur_inverse`."""
        return isinstance(self.schur, DenseSchur) or len(self.rest) <= _MOST_INVERTED

    @cached_property
    def schur_inverse(self) -> Floats:
        return self.schur.inverse()

    def _forward(self, columns: Floats) -> list[Floats]:
        """Go through the stages, and return what is left of each and of the rest."""
        left = [columns[at] for at in self._places]
        for a, stage in enumerate(self.stages):
            left[a] = stage.whiten(left[a])
            for b, coupling in enumerate(stage.transposed_couplings, a + 1):
                left[b] = left[b] - coupling @ left[a]
        return left

    def _substituted(self, left: list[Floats]) -> Floats:
        """Go back through the stages, from what is `left` of each and the solution for the rest."""
        solved = np.zeros((self.size, left[-1].shape[1]))
        solved[self.rest] = left[-1]
        for a, stage in reversed(list(enumerate(self.stages))):
            for b, coupling in enumerate(stage.couplings, a + 1):
                left[a] -= coupling @ left[b]
            solved[stage.at] = left[a] = stage.whiten(left[a], transposed=True)
        return solved

    @cached_property
    def _places(self) -> list[slice | Indices]:
        return [*(stage.at for stage in self.stages), self.rest]


class Assembly:
    """Where the entries of some tables stand in one matrix, which is dense or sparse."""

    def __init__(
        self, places: Sequence[tuple[Indices, Indices]], shape: tuple[int, int], *, is_dense: bool
    ) -> None:
        """Take each table's rows and columns in the matrix, as arrays that broadcast to it."""
        self.shape, self.shapes = shape, [np.broadcast(*place).shape for place in places]
        self.slices = consecutive(map(math.prod, self.shapes))
        count = self.slices[-1].stop if places else 0
        rows, columns = np.empty((2, count), np.int32 if count < 2**31 else np.int64)
        for (down, across), at, own in zip(places, self.slices, self.shapes, strict=True):
            rows[at].reshape(own)[:], columns[at].reshape(own)[:] = down, across
        self.pattern: Any = None
        if is_dense:
            self.positions = rows * np.intp(shape[1]) + columns
        else:  # Each entry of the pattern is that entry's place among the tables' values, from 1.
            self.pattern = csr_array((np.arange(1, count + 1), (rows, columns)), shape=shape)

    def matrix(self, tables: Sequence[Floats]) -> Any:
        values = np.concatenate([[0.0], *tables], axis=None)
        if self.pattern is None:
            matrix = np.zeros(self.shape)
            matrix.ravel()[self.positions] = values[1:]
            return matrix
        arrays = (values.take(self.pattern.data), self.pattern.indices, self.pattern.indptr)
        return csr_array(arrays, shape=self.shape)

    def tables(self, matrix: Any) -> list[Floats]:
        """Take the tables out of a dense matrix, or out of one that `matrix` made."""
        if not _is_array(matrix):
            return self._unsorted(matrix.data)
        return self._split(matrix.ravel().take(self.positions))

    def product_tables(self, matrix: Any, square: Floats) -> list[Floats]:
        """Return `tables` of one of this assembly's matrices times a dense one."""
        if self.pattern is None:
            return self.tables(matrix @ square)
        values = np.empty(matrix.nnz)
        lengths = np.diff(matrix.indptr)

        def of_rows(rows: Indices) -> None:
            entries = matrix.indptr[rows, None] + np.arange(lengths[rows[0]])
            columns = matrix.indices[entries].astype(np.intp)
            met = square.take(columns[:, :, None] * len(square) + columns[:, None])
            values[entries] = np.vecdot(met, matrix.data[entries][:, None])

        # Each row meets few entries of `square`, and rows of one length are taken together.
        alike = [np.flatnonzero(lengths == length) for length in np.unique(lengths[lengths > 0])]
        runs = [(rows, max(1, CELLS // int(lengths[rows[0]]) ** 2)) for rows in alike]
        for_each(of_rows, [rows[at] for rows, size in runs for at in slices_of(len(rows), size)])
        return self._unsorted(values)

    def _unsorted(self, values: Floats) -> list[Floats]:
        unsorted = np.empty(len(values))
        unsorted[self.pattern.data - 1] = values
        return self._split(unsorted)

    def _split(self, values: Floats) -> list[Floats]:
        return [values[at].reshape(own) for at, own in zip(self.slices, self.shapes, strict=True)]


@dataclass(eq=False)
class Elimination:
    """What a pattern settles about the factors of H, whatever the weights.

    Any `null` space of H must have its held levels outside the eliminated term. The first
    factorisation settles whether the Schur complement `is_formed`, or only multiplied by.
    """

    pattern: Pattern
    null: NullSpace | None = None
    is_formed: bool | None = None

    def __post_init__(self) -> None:
        if self.pattern.is_exact and len(self.rest) > MOST_CROSSED:
            raise DataError(
                f"beside its largest set of nested terms, this model has {len(self.rest):,} "
                f"crossed effects to integrate, and the limit is {MOST_CROSSED:,}; merge rare "
                "levels, drop slopes of the smaller terms, or move a factor to absorb= with "
                "method='ml'"
            )

    def factor(self, tables: Tables, free: Mask, least_diagonal: Floats | None = None) -> System:
        """Factor H in the effects that are `free` to move, with no smaller a diagonal than given.

        Where H is not positive definite, this or a later solve raises LinAlgError.
        """
        parts, cells, tables = self.pattern.parts, self.pattern.cells, dict(tables)
        for a, part in enumerate(parts):
            tables[a, a] = tables[a, a].copy()
            own = diagonal(tables[a, a])
            if least_diagonal is not None:
                np.maximum(own, least_diagonal[part.at].reshape(own.shape), out=own)
            own *= 1 + _ROUNDING
        stages = []
        for a in self._chain:
            whitener = _inverse_cholesky(tables[a, a], free[parts[a].at])
            later = range(a + 1, len(parts))
            U = {c: products(cells[a, c].spread(whitener), tables[a, c]) for c in later}
            for b, c, places in self._updates[a]:
                left = cells[a, c].spread(flipped(U[b]))
                tables[b, c] = tables[b, c] - summed_products(left, U[c], places, cells[b, c].count)
            couplings = (each.matrix([U[c] for c in own]) for own, each in self._couplings[a])
            stages.append(Stage(parts[a].at, whitener, tuple(couplings)))
        pairs, among = self._among
        matrix = among.matrix([tables[pair] for pair in pairs])
        schur = self._schur(matrix, [stage.couplings[-1] for stage in stages], free[self.rest])
        null = self.null if isinstance(schur, IterativeSchur) else None
        return System(len(free), tuple(stages), self.rest, schur, null)

    def selected_inverse(self, system: System) -> Tables:
        """Return H^-1 on the cells, by the recurrence of Takahashi, Fagan and Chen (1973)."""
        cells, (pairs, among) = self.pattern.cells, self._among
        inverse = dict(zip(pairs, among.tables(system.schur_inverse), strict=True))
        for a in reversed(self._chain):
            stage, n_levels = system.stages[a], self.pattern.parts[a].n_levels
            U: dict[int, Floats] = {}
            for (own, each), coupling in zip(self._couplings[a], stage.couplings, strict=True):
                U.update(zip(own, each.tables(coupling), strict=True))
            # Y is U times the inverse on the later parts.
            rest, assembly = self._couplings[a][-1]
            by_rest = assembly.product_tables(stage.couplings[-1], system.schur_inverse)
            Y = {b: np.zeros(table.shape) for b, table in U.items()}
            Y.update(zip(rest, by_rest, strict=True))
            for b, c, places in self._updates[a]:
                later = inverse[b, c].take(places, axis=2)
                Y[c] += products(cells[a, c].spread(U[b]), later)
                if b != c:
                    Y[b] += summed_products(U[c], flipped(later), cells[a, c].down, n_levels)
            back, middle = flipped(stage.whitener), np.eye(len(stage.whitener))[:, :, None]
            for c, table in Y.items():
                inverse[a, c] = -products(cells[a, c].spread(back), table)
                middle = middle + summed_products(table, flipped(U[c]), cells[a, c].down, n_levels)
            inverse[a, a] = products(products(back, middle), stage.whitener)
        return inverse

    @cached_property
    def rest(self) -> Indices:
        """Where the effects that are not eliminated stand."""
        places = (self.pattern.parts[b].at for b in self._others)
        return np.asarray(np.r_[np.empty(0, np.intp), *places])

    def _schur(self, matrix: Any, couplings: list[Any], free: Mask) -> Schur:
        def iterative(matrix: Any, coupling: Any = None) -> IterativeSchur:
            factors = [at for _, at in self._side_by_side(self._others)]
            return IterativeSchur(csr_array(matrix), free, coupling, factors, self._released)

        if self.is_formed is None:
            is_free = self.pattern.is_exact or not couplings or _is_array(couplings[0])
            self.is_formed = is_free or iterative(matrix, couplings[0]).is_worth_forming()
        if not self.is_formed:
            return iterative(matrix, couplings[0])
        if self._is_dense:
            for coupling in couplings:
                matrix -= squared(coupling)
            return DenseSchur.from_matrix(matrix, free)
        matrix = matrix - couplings[0].T @ couplings[0]
        order = self._narrow_order
        return iterative(matrix) if order is None else SparseSchur(matrix, free, order)

    @cached_property
    def _released(self) -> Mask | bool:
        """The held levels of the rest, but for any that is a null direction of S by itself."""
        if not self.null:
            return False
        is_released = np.zeros(self.pattern.matrix.size, dtype=bool)
        is_released[self.null.held] = (self.null.basis[self.rest] != 0).sum(axis=0) > 1
        return is_released[self.rest]

    @cached_property
    def _chain(self) -> range:
        return range(self.pattern.n_chain)

    @property
    def _others(self) -> range:
        return range(self.pattern.n_chain, len(self.pattern.parts))

    @cached_property
    def _is_dense(self) -> bool:
        return self.pattern.is_exact or len(self.rest) <= DENSE_LEVELS or not self._chain

    @cached_property
    def _narrow_order(self) -> Indices | None:
        coupling, among = self._couplings[0][-1][1].pattern, self._among[1].pattern
        links = csr_array(coupling.astype(bool).T @ coupling.astype(bool) + among.astype(bool))
        return narrow_order(links, self.pattern.matrix.n_rows)

    @cached_property
    def _updates(self) -> list[list[tuple[int, int, Indices]]]:
        """For each stage a, the tables (b, c) that it changes, and where the cells (a, c) fall."""
        cells, last = self.pattern.cells, len(self.pattern.parts)
        return [
            [
                (b, c, cells[a, c].within(cells[b, c]))
                for b in self._chain[a + 1 :]
                for c in range(b, last)
            ]
            for a in self._chain
        ]

    @cached_property
    def _couplings(self) -> list[list[tuple[Sequence[int], Assembly]]]:
        """For each stage, the parts in each of its couplings, and how they make that matrix."""
        couplings = []
        for a in self._chain:
            groups: list[Sequence[int]] = [*([b] for b in self._chain[a + 1 :]), self._others]
            couplings.append([(group, self._coupling(a, group)) for group in groups])
        return couplings

    def _coupling(self, a: int, group: Sequence[int]) -> Assembly:
        parts = self.pattern.parts
        places = [self._places(a, b, 0, at.start) for b, at in self._side_by_side(group)]
        shape = (parts[a].size, sum(parts[b].size for b in group))
        used = sum(np.broadcast(*place).size for place in places)
        is_full = shape[0] * shape[1] <= _DENSE_ENTRIES * used + _SMALL_MATRIX
        return Assembly(places, shape, is_dense=is_full and self._is_dense)

    @cached_property
    def _among(self) -> tuple[list[tuple[int, int]], Assembly]:
        """The tables among the rest, and how they make a matrix. Those off the diagonal twice."""
        firsts = {b: at.start for b, at in self._side_by_side(self._others)}
        upper, lower = combinations_with_replacement(firsts, 2), list(combinations(firsts, 2))
        places = {(b, c): self._places(b, c, firsts[b], firsts[c]) for b, c in upper}
        mirrored = [places[pair][::-1] for pair in lower]
        shape = (len(self.rest),) * 2
        assembly = Assembly([*mirrored, *places.values()], shape, is_dense=self._is_dense)
        return [*lower, *places], assembly

    def _side_by_side(self, group: Sequence[int]) -> Iterator[tuple[int, slice]]:
        return zip(group, consecutive(self.pattern.parts[b].size for b in group), strict=True)

    def _places(self, a: int, b: int, top: int, left: int) -> tuple[Indices, Indices]:
        """Return the rows and columns of a table in a matrix where its block has this corner."""
        first, second, cells = (
            self.pattern.parts[a],
            self.pattern.parts[b],
            self.pattern.cells[a, b],
        )
        rows = np.arange(top, top + first.size, first.n_levels)[:, None, None] + cells.down
        columns = np.arange(left, left + second.size, second.n_levels)[:, None] + cells.across
        return rows, columns


def _is_array(matrix: object) -> bool:
    """Tell a dense matrix from a sparse one."""
    return isinstance(matrix, np.ndarray)


def _inverse_cholesky(blocks: Floats, free: Mask) -> Floats:
    """Return a lower triangular F with F B F' = I for each level's block B; 0 if it is not free."""
    width = len(blocks)
    whitener, free = np.zeros(blocks.shape), free.reshape(width, -1)
    for j in range(width):
        pivot = blocks[j, j]
        whitener[j, j] = 1
        if j:
            above = whitener[:j, :j]
            row = np.einsum("ikl,kl->il", above, blocks[:j, j])
            pivot = pivot - np.einsum("il,il->l", row, row)
            whitener[j, :j] = -np.einsum("il,ikl->kl", row, above)
        pivot = np.where(free[j], pivot, np.inf)
        if not pivot.min() > 0:
            raise LinAlgError
        whitener[j] /= np.sqrt(pivot)
    return whitener
