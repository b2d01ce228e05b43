"""The normal equations D'WD a = b of the absorbed effects.

The largest factor's block of D'WD is diagonal, so that factor is eliminated exactly. That leaves
the Schur complement S on the other levels. Few levels, or levels that connect as a chain does,
give an S that is cheap to factor. Any other S is well enough connected for conjugate gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.linalg import LinAlgError
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array, diags_array, issparse

from negbin.errors import DataError
from negbin.fitting.absorbed.factors import DENSE_LEVELS, Factors
from negbin.matrix import Floats, Indices, Mask, slices_of
from negbin.parallel import cached_property

EXACT = 1e-10
"""The relative residual of a solve whose answer is reported."""

CELLS = 1_000_000
"""Variances are summed over runs of rows whose dense products hold about this many numbers."""

# This share of the diagonal keeps rounding from making a weak link's curvature negative.
_ROUNDING = 1e-13
# S is written out if that takes no more products than this for each row, and is factored if
# that takes no more than this. Either then costs about as much as a pass over the rows.
_PRODUCTS_TO_FORM = 30
_PRODUCTS_TO_FACTOR = 300
_FEWEST_ROWS = 100_000
# A level is a hub if it meets more than this many times the root of the number of levels.
_HUB = 10
# Exact arithmetic would need one iteration a level.
_ITERATIONS_A_LEVEL = 20
# The inverse of an S of this size takes 70 MB.
_MOST_INVERTED = 3_000

_Solve: TypeAlias = Callable[[Floats, float], Floats]


@dataclass(frozen=True)
class Equations:
    """What the pattern of the factors settles, whatever the weights."""

    factors: Factors

    @cached_property
    def is_formed(self) -> bool:
        """Whether S is cheap to write out."""
        pattern = self.factors.between.pattern
        if pattern is None:
            return True
        products = np.square(np.diff(pattern.indptr), dtype=float).sum()
        return bool(products <= _PRODUCTS_TO_FORM * max(self.factors.n_rows, _FEWEST_ROWS))

    @cached_property
    def narrow_order(self) -> Indices | None:
        """An order of the rest in which a sparse S is cheap to factor, if one is found."""
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        between, among = self.factors.between.pattern, self.factors.among
        assert between is not None
        size = between.shape[1]
        links: Any = between.T @ between + diags_array(np.ones(size))
        if among is not None and among.pattern is not None:
            links = links + among.pattern + among.pattern.T
        links = csr_array(links)
        is_hub = np.diff(links.indptr) > _HUB * np.sqrt(size)
        hubs, others = np.flatnonzero(is_hub), np.flatnonzero(~is_hub)
        if not len(others):
            return None
        others = others[reverse_cuthill_mckee(links[others][:, others], symmetric_mode=True)]
        ordered = links[others][:, others]
        # Elimination fills no further left than each row's first entry, and all of a hub's row.
        widths = np.arange(len(others)) - np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
        products = np.square(widths + len(hubs), dtype=float).sum() + len(hubs) ** 3
        is_cheap = products <= _PRODUCTS_TO_FACTOR * max(self.factors.n_rows, _FEWEST_ROWS)
        return np.concatenate([others, hubs]) if is_cheap else None

    def weighted(self, weights: Floats, free: Mask, diagonal: Floats | None = None) -> Normal:
        """Return the equations for these row weights, in the levels that are `free` to move.

        A `diagonal` replaces that of D'WD. Where the matrix is not positive definite, this or a
        later solve raises LinAlgError.
        """
        factors = self.factors
        diagonal = (factors.sums(weights) if diagonal is None else diagonal) * (1 + _ROUNDING)
        if not (diagonal[free] > 0).all():
            raise LinAlgError
        inverse = np.divide(1, diagonal, out=np.zeros(len(free)), where=free)
        if not len(factors.rest):
            return Normal(factors, inverse, np.zeros((len(free), 0)), _nothing)
        between = factors.between.totals(weights)
        among = None if factors.among is None else factors.among.totals(weights)
        inverse, rest_free = inverse[factors.largest], free[factors.rest]
        schur = _Schur(between, inverse, among, diagonal[factors.rest], rest_free)
        return Normal(factors, inverse, between, self._solver(schur))

    def _solver(self, schur: _Schur) -> _Solve:
        if not self.is_formed:
            return partial(_conjugate_gradients, schur.times, schur.preconditioner)
        matrix, free = schur.formed(), schur.free
        if len(free) <= DENSE_LEVELS:
            dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
            return partial(_dense_solve, cho_factor(dense, check_finite=False), free)
        if (order := self.narrow_order) is None:
            return partial(_conjugate_gradients, matrix.__matmul__, schur.preconditioner)
        return _SparseSolve(matrix, order, free)


@dataclass(frozen=True)
class Normal:
    """The equations for one set of weights, ready to solve. A level that is not free gets 0."""

    factors: Factors
    inverse: Floats
    between: Any
    solve_rest: _Solve

    def solve(self, sides: Floats, tolerance: float = EXACT) -> Floats:
        """Return the effects for right sides of shape (levels, columns)."""
        largest, rest, inverse = self.factors.largest, self.factors.rest, self.inverse[:, None]
        effects, means = np.empty(sides.shape), inverse * sides[largest]
        effects[rest] = solved = self.solve_rest(sides[rest] - self.between.T @ means, tolerance)
        effects[largest] = means - inverse * (self.between @ solved)
        return effects

    def covariance(self, totals: Floats) -> Floats:
        """Return t (D'WD)^-1 t' for some rows t of totals by level."""
        return totals @ self.solve(totals.T)

    def variances(self, rows: Factors) -> Floats:
        """Return d'(D'WD)^-1 d for each of some rows d of dummies."""
        self.check_rows(rows.n_rows)
        variances = np.zeros(rows.n_rows)
        for run, own, sides in self.eliminated(rows):
            if self.is_invertible:
                solved = sides @ self.schur_inverse
            else:
                solved = self.solve_rest(csr_array(sides).toarray().T, EXACT).T
            variances[run] = own.sum(axis=1) + (sides * solved).sum(axis=1)
        return variances

    def eliminated(self, rows: Factors) -> Iterator[tuple[slice, Any, Any]]:
        """Yield runs of rows, their largest factor's dummies over its weights, and sides for S."""
        dummies: Any = rows.dummies
        largest, rest = dummies[:, self.factors.largest], dummies[:, self.factors.rest]
        own = csr_array(largest @ diags_array(self.inverse))
        for run in slices_of(rows.n_rows, max(1, CELLS // max(1, rest.shape[1]))):
            yield run, own[run], rest[run] - own[run] @ self.between

    def check_rows(self, n_rows: int) -> None:
        """Refuse to find the variances of more rows than S allows."""
        size = len(self.factors.rest)
        if not self.is_invertible and size * n_rows > _MOST_INVERTED**2:
            raise DataError(
                f"with {size:,} levels beside those of the largest absorbed factor, each row's "
                "standard error or leverage takes a solve of its own; ask for at most "
                f"{_MOST_INVERTED**2 // size:,} rows at a time"
            )

    @property
    def is_invertible(self) -> bool:
        """Whether S is small enough for `schur_inverse`."""
        return len(self.factors.rest) <= _MOST_INVERTED

    @cached_property
    def schur_inverse(self) -> Floats:
        return self.solve_rest(np.eye(len(self.factors.rest)), EXACT)


@dataclass(frozen=True)
class _Schur:
    """S = diag(diagonal) + among + among' - between' diag(inverse) between, on the free levels."""

    between: Any
    inverse: Floats
    among: Any
    diagonal: Floats
    free: Mask

    def formed(self) -> Any:
        """Return S, with the identity's rows and columns for the levels that are not free."""
        diagonal_matrix: Any = diags_array if issparse(self.between) else np.diag
        links = -(self.between.T @ (self.between * self.inverse[:, None]))
        if self.among is not None:
            links = links + self.among + self.among.T
        keep = diags_array(self.free.astype(float))
        matrix = keep @ links @ keep + diagonal_matrix(np.where(self.free, self.diagonal, 1.0))
        return matrix if isinstance(matrix, np.ndarray) else csr_array(matrix)

    def times(self, values: Floats) -> Floats:
        product = self.diagonal[:, None] * values
        product -= self.between.T @ (self.inverse[:, None] * (self.between @ values))
        if self.among is not None:
            product += self.among @ values + self.among.T @ values
        return product

    @property
    def preconditioner(self) -> Floats:
        """The inverse of the diagonal of S, and 0 for the levels that are not free."""
        diagonal = self.diagonal - (self.between * self.between).T @ self.inverse
        if not (diagonal[self.free] > 0).all():
            raise LinAlgError
        return np.asarray(np.divide(1, diagonal, out=np.zeros(len(diagonal)), where=self.free))


def _nothing(sides: Floats, tolerance: float) -> Floats:
    return sides


def _dense_solve(factor: tuple[Floats, bool], free: Mask, sides: Floats, _: float) -> Floats:
    return np.asarray(cho_solve(factor, free[:, None] * sides, check_finite=False))


class _SparseSolve:
    """The factors of a sparse S, taken in a given order."""

    def __init__(self, matrix: csr_array[np.float64], order: Indices, free: Mask) -> None:
        from scipy.sparse.linalg import splu

        self.matrix, self.order, self.free = matrix, order, free
        ordered = matrix[order][:, order].tocsc()
        try:
            self.factors = splu(ordered, "NATURAL", 0.0, options={"SymmetricMode": True})
        except RuntimeError as error:
            raise LinAlgError from error
        if not (self.factors.U.diagonal() > 0).all():
            raise LinAlgError

    def __call__(self, sides: Floats, _: float) -> Floats:
        solved = np.empty(sides.shape)
        solved[self.order] = self.factors.solve((self.free[:, None] * sides)[self.order])
        return solved

    def __reduce__(self) -> tuple[Any, ...]:  # SciPy's factors cannot be pickled.
        return type(self), (self.matrix, self.order, self.free)


def _conjugate_gradients(
    times: Callable[[Floats], Floats], preconditioner: Floats, sides: Floats, tolerance: float
) -> Floats:
    """Solve for all the columns of `sides` at once, which SciPy's `cg` cannot."""
    dot = partial(np.einsum, "ij,ij->j")
    scale = np.repeat(preconditioner[:, None], sides.shape[1], axis=1)
    solution, residual = np.zeros(sides.shape), sides.copy()
    direction = scale * residual
    size = dot(residual, direction)
    goal = tolerance**2 * size
    for _ in range(_ITERATIONS_A_LEVEL * len(sides)):
        going = size > goal
        if not going.any():
            return solution
        product = times(direction)
        curvature = np.where(going, dot(direction, product), np.inf)
        if not (curvature > 0).all():
            raise LinAlgError
        length = size / curvature
        solution += length * direction
        residual -= length * product
        scaled = scale * residual
        size, previous = dot(residual, scaled), size
        direction *= np.where(going, size / previous, 0)
        direction += scaled
    raise DataError(
        "the absorbed factors are too weakly connected to solve for their effects; "
        "fit the well connected parts one at a time, or absorb fewer factors"
    )
