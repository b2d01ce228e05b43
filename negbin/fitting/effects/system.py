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
from functools import partial
from itertools import accumulate, product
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
from negbin.fitting.effects.terms import Scaling, consecutive
from negbin.matrix import Floats, Indices, Mask, slices_of
from negbin.parallel import cached_property, for_each

EXACT = 1e-8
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
        if len(self.whitener) == 1:
            return np.asarray(self.whitener[0].T * values)
        whitener = flipped(self.whitener) if transposed else self.whitener
        by_column = values.reshape(*whitener.shape[1:], values.shape[1])
        return np.asarray(np.einsum("ijl,jlk->ilk", whitener, by_column).reshape(values.shape))

    @cached_property
    def links(self) -> list[tuple[int, Any, Any]]:
        """How many stages ahead each coupling reaches, U and U'. The rest may have no effects."""
        return [(ahead, U, U.T) for ahead, U in enumerate(self.couplings, 1) if U.shape[1]]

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

    def solve(self, sides: Floats, tolerance: float = EXACT, guess: Floats | None = None) -> Floats:
        """Return H^-1 times a vector, or times the columns of a matrix.

        For a matrix, any conjugate gradients can start from a `guess`.
        """
        columns, null = sides if sides.ndim == 2 else sides[:, None], self.null
        left = self._forward(null.solvable(columns) if null else columns)
        if isinstance(self.schur, IterativeSchur):
            start = None if guess is None else guess[self.rest]
            left[-1] = self.schur.solve(left[-1], tolerance, left[0], start)
        else:
            left[-1] = self.schur.solve(left[-1])
        solved = self._substituted(left)
        return (null.normalised(solved) if null else solved).reshape(sides.shape)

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
            for ahead, _, transposed in stage.links:
                left[a + ahead] = left[a + ahead] - transposed.dot(left[a])
        return left

    def _substituted(self, left: list[Floats]) -> Floats:
        """Go back through the stages, from what is `left` of each and the solution for the rest."""
        solved = np.zeros((self.size, left[-1].shape[1]))
        solved[self.rest] = left[-1]
        for a, stage in reversed(list(enumerate(self.stages))):
            for ahead, coupling, _ in stage.links:
                left[a] -= coupling.dot(left[a + ahead])
            solved[stage.at] = left[a] = stage.whiten(left[a], transposed=True)
        return solved

    @cached_property
    def _places(self) -> list[slice | Indices]:
        return [*(stage.at for stage in self.stages), self.rest]


class Assembly:
    """Where the tables of some parts with some others stand in one matrix.

    The matrix is dense if that `may_be_dense`, and it is either square or fairly full.
    """

    def __init__(
        self, pattern: Pattern, down: Sequence[int], across: Sequence[int], *, may_be_dense: bool
    ) -> None:
        parts, places = pattern.parts, []
        tops, lefts = ([0, *accumulate(parts[a].size for a in side)] for side in (down, across))
        self.shape, self.pairs = (tops[-1], lefts[-1]), []
        for (i, a), (j, b) in product(enumerate(down), enumerate(across)):
            self.pairs.append(pair := (min(a, b), max(a, b)))
            rows, columns = pattern.positions(*pair)[:: 1 if a <= b else -1]
            places.append((tops[i] + rows, lefts[j] + columns))
        self.shapes = [np.broadcast(*place).shape for place in places]
        self.slices = consecutive(map(math.prod, self.shapes))
        count = sum(map(math.prod, self.shapes))
        rows, columns = np.empty((2, count), np.int32 if count < 2**31 else np.int64)
        for place, at, shape in zip(places, self.slices, self.shapes, strict=True):
            rows[at].reshape(shape)[:], columns[at].reshape(shape)[:] = place
        is_full = down == across or math.prod(self.shape) <= _DENSE_ENTRIES * count + _SMALL_MATRIX
        self.sparse: Any = None
        if may_be_dense and is_full:
            self.positions = rows * np.intp(self.shape[1]) + columns
        else:  # Each entry of `sparse` is that entry's place among the tables' values.
            self.sparse = csr_array((np.arange(count), (rows, columns)), shape=self.shape)

    def matrix(self, tables: Tables) -> Any:
        """Put the tables into a matrix."""
        if not self.pairs:
            return np.zeros(self.shape)
        values = np.concatenate([tables[pair] for pair in self.pairs], axis=None)
        if (sparse := self.sparse) is not None:
            return csr_array((values.take(sparse.data), sparse.indices, sparse.indptr), self.shape)
        matrix = np.zeros(self.shape)
        matrix.ravel()[self.positions] = values
        return matrix

    def tables(self, matrix: Any) -> Tables:
        """Take the tables out of a matrix like those that `matrix` makes."""
        if self.sparse is None:
            values = matrix.ravel().take(self.positions)
        else:
            values = np.empty(matrix.nnz)
            values[self.sparse.data] = matrix.data
        own = zip(self.pairs, self.slices, self.shapes, strict=True)
        return {pair: values[at].reshape(shape) for pair, at, shape in own}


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

    def factor(
        self,
        gram: Tables,
        free: Mask,
        scaling: Scaling | None = None,
        least_diagonal: Floats | None = None,
    ) -> System:
        """Factor H, given Z'WZ and any Lambda, in the effects that are `free` to move.

        Terms without a prior have no share in the I. Where H is not positive definite, this or a
        later solve raises LinAlgError.
        """
        parts, cells = self.pattern.parts, self.pattern.cells
        tables = self.pattern.scaled(gram, scaling, transposed=True) if scaling else dict(gram)
        for a, part in enumerate(parts):
            tables[a, a] = tables[a, a].copy()
            own = diagonal(tables[a, a])
            for index in part.members.keys() & scaling.factors if scaling else ():
                own[part.members[index]] += 1
            if least_diagonal is not None:
                np.maximum(own, least_diagonal[part.at].reshape(own.shape), out=own)
            own *= 1 + _ROUNDING
        stages = []
        for a, assemblies in enumerate(self._couplings):
            whitener = _inverse_cholesky(tables[a, a], free[parts[a].at])
            later = [(a, c) for c in range(a + 1, len(parts))]
            U = {pair: products(cells[pair].spread(whitener), tables[pair]) for pair in later}
            for b, c, places in self._updates[a]:
                left, count = cells[a, c].spread(flipped(U[a, b])), cells[b, c].count
                tables[b, c] = tables[b, c] - summed_products(left, U[a, c], places, count)
            stages.append(Stage(parts[a].at, whitener, tuple(to.matrix(U) for to in assemblies)))
        couplings = [stage.couplings[-1] for stage in stages]
        schur = self._schur(self._among.matrix(tables), couplings, free[self.rest])
        null = self.null if isinstance(schur, IterativeSchur) else None
        return System(len(free), tuple(stages), self.rest, schur, null)

    def selected_inverse(self, system: System) -> Tables:
        """Return H^-1 on the cells, by the recurrence of Takahashi, Fagan and Chen (1973)."""
        cells, inverse = self.pattern.cells, self._among.tables(system.schur_inverse)
        for a, stage in reversed(list(enumerate(system.stages))):
            assemblies, n_levels = self._couplings[a], self.pattern.parts[a].n_levels
            U: Tables = {}
            for assembly, coupling in zip(assemblies, stage.couplings, strict=True):
                U |= assembly.tables(coupling)
            # Y is U times the inverse on the later parts.
            Y = {pair: np.zeros(table.shape) for pair, table in U.items()}
            Y |= assemblies[-1].tables(_masked_product(stage.couplings[-1], system.schur_inverse))
            for b, c, places in self._updates[a]:
                later, own = inverse[b, c].take(places, axis=2), cells[a, c]
                Y[a, c] += products(own.spread(U[a, b]), later)
                if b != c:
                    Y[a, b] += own.summed(U[a, c], flipped(later), n_levels)
            back, middle = flipped(stage.whitener), np.eye(len(stage.whitener))[:, :, None]
            for pair, table in Y.items():
                inverse[pair] = -products(cells[pair].spread(back), table)
                middle = middle + cells[pair].summed(table, flipped(U[pair]), n_levels)
            inverse[a, a] = products(products(back, middle), stage.whitener)
        return inverse

    @cached_property
    def rest(self) -> Indices:
        """Where the effects that are not eliminated stand."""
        places = (self.pattern.parts[b].at for b in self._others)
        return np.asarray(np.r_[np.empty(0, np.intp), *places])

    def _schur(self, matrix: Any, couplings: list[Any], free: Mask) -> Schur:
        def iterative(matrix: Any, coupling: Any = None) -> IterativeSchur:
            factors = consecutive(self.pattern.parts[b].size for b in self._others)
            return IterativeSchur(csr_array(matrix), free, coupling, factors, self._released)

        if not len(free):
            return DenseSchur(matrix, free)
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

    @property
    def _others(self) -> range:
        return range(self.pattern.n_chain, len(self.pattern.parts))

    @cached_property
    def _is_dense(self) -> bool:
        return self.pattern.is_exact or len(self.rest) <= DENSE_LEVELS or not self.pattern.n_chain

    @cached_property
    def _narrow_order(self) -> Indices | None:
        ones = {pair: np.ones(shape) for pair, shape in self.pattern.shapes.items()}
        coupling, among = self._couplings[0][-1].matrix(ones), self._among.matrix(ones)
        return narrow_order(csr_array(coupling.T @ coupling + among), self.pattern.matrix.n_rows)

    @cached_property
    def _updates(self) -> list[list[tuple[int, int, Indices]]]:
        """For each stage a, the tables (b, c) that it changes, and where the cells (a, c) fall."""
        cells, n_chain = self.pattern.cells, self.pattern.n_chain
        return [
            [(b, c, cells[a, c].within(cells[b, c])) for b, c in cells if a < b < n_chain]
            for a in range(n_chain)
        ]

    @cached_property
    def _couplings(self) -> list[list[Assembly]]:
        """For each stage, its coupling with each later one, and lastly with the rest."""
        chain = range(self.pattern.n_chain)
        assembly = partial(Assembly, self.pattern, may_be_dense=self._is_dense)
        groups = [*([a] for a in chain), self._others]
        return [[assembly([a], group) for group in groups[a + 1 :]] for a in chain]

    @cached_property
    def _among(self) -> Assembly:
        return Assembly(self.pattern, self._others, self._others, may_be_dense=self._is_dense)


def _masked_product(matrix: Any, square: Floats) -> Any:
    """Multiply by a symmetric dense matrix. A sparse `matrix` gets only the entries that it has."""
    if _is_array(matrix):
        return matrix @ square
    masked, lengths = matrix.copy(), np.diff(matrix.indptr)

    def of_rows(rows: Indices) -> None:
        entries = matrix.indptr[rows, None] + np.arange(lengths[rows[0]])
        columns = matrix.indices[entries].astype(np.intp)
        met = square.take(columns[:, :, None] * len(square) + columns[:, None])
        masked.data[entries] = np.vecdot(met, matrix.data[entries][:, None])

    # Rows of one length are taken together.
    alike = {int(k): np.flatnonzero(lengths == k) for k in np.unique(lengths[lengths > 0])}
    runs = [rows[at] for k, rows in alike.items() for at in slices_of(len(rows), 1 + CELLS // k**2)]
    for_each(of_rows, runs)
    return masked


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
        if np.count_nonzero(pivot > 0) < len(pivot):
            raise LinAlgError
        whitener[j] /= np.sqrt(pivot)
    return whitener
