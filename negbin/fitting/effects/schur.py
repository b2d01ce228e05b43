"""Equations in the Schur complement S = E - U'U, on the effects that are not eliminated.

A small S, or one whose determinant is needed, has a dense Cholesky factor. Levels that connect as
a chain does give a sparse S that is cheap to factor. Any other S is well enough connected for
conjugate gradients. In each of them, an effect that is not `free` gets 0, and an S that is not
positive definite raises LinAlgError.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.linalg import LinAlgError
from scipy.linalg.lapack import dpotrf, dpotri, dpotrs, dtrtrs
from scipy.sparse import csr_array, diags_array

from negbin.errors import DataError
from negbin.matrix import Floats, Indices, Mask
from negbin.parallel import cached_property

# Writing out U'U costs about as many iterations as a row of U has entries. It is always done for
# a few, and up to the most if a trial shows that conjugate gradients would need more than a few.
_FEW_ITERATIONS, _MOST_TO_FORM, _TRIAL_TOLERANCE = 12, 300, 1e-4
# A sparse S is factored if that takes no more products for each row than a pass costs.
_PRODUCTS_TO_FACTOR = 300
_FEWEST_ROWS = 100_000
# A level is a hub if it meets more than this many times the root of the number of levels.
_HUB = 10
# Exact arithmetic would need one iteration a level.
_ITERATIONS_A_LEVEL = 20


@dataclass(frozen=True)
class DenseSchur:
    """S by its lower Cholesky factor."""

    cholesky: Floats
    free: Mask

    @classmethod
    def from_matrix(cls, matrix: Floats, free: Mask) -> DenseSchur:
        """Factor a symmetric matrix, which is overwritten."""
        if not free.all():
            matrix[~free], matrix[:, ~free] = 0, 0
            matrix[~free, ~free] = 1
        cholesky, failure = dpotrf(matrix.T, lower=True, overwrite_a=True)
        if failure or not np.isfinite(cholesky[-1, -1]):
            raise LinAlgError
        return cls(cholesky, free)

    @property
    def logdet(self) -> float:
        return 2 * float(np.log(self.cholesky.diagonal()).sum())

    def solve(self, sides: Floats) -> Floats:
        if not sides.size:
            return sides
        return np.asarray(dpotrs(self.cholesky, self.free[:, None] * sides, lower=True)[0])

    def half_solve(self, sides: Floats, *, transposed: bool) -> Floats:
        """Solve with the Cholesky factor, or with its transpose."""
        if not sides.size:
            return sides
        sides = self.free[:, None] * sides
        return np.asarray(dtrtrs(self.cholesky, sides, lower=True, trans=int(transposed))[0])

    def inverse(self) -> Floats:
        if not len(self.free):
            return self.cholesky
        lower = dpotri(self.cholesky, lower=True)[0]
        inverse: Floats = np.add(lower, lower.T, order="C")
        np.fill_diagonal(inverse, self.free * lower.diagonal())
        return inverse


@dataclass(frozen=True)
class SparseSchur:
    """A sparse S, which is factored in the given `order`."""

    matrix: csr_array[np.float64]
    free: Mask
    order: Indices

    def solve(self, sides: Floats) -> Floats:
        solved = np.empty(sides.shape)
        solved[self.order] = self._factors.solve((self.free[:, None] * sides)[self.order])
        return solved

    def inverse(self) -> Floats:
        return self.solve(np.eye(len(self.free)))

    @cached_property
    def _factors(self) -> Any:
        from scipy.sparse.linalg import splu

        keep = diags_array(self.free.astype(float))
        matrix = csr_array(keep @ self.matrix @ keep + diags_array(1.0 - self.free))
        ordered = matrix[self.order][:, self.order].tocsc()
        try:
            factors = splu(ordered, "NATURAL", 0.0, options={"SymmetricMode": True})
        except RuntimeError as error:
            raise LinAlgError from error
        if not (factors.U.diagonal() > 0).all():
            raise LinAlgError
        return factors

    def __reduce__(self) -> tuple[Any, ...]:  # SciPy's factors cannot be pickled.
        return type(self), (self.matrix, self.free, self.order)


@dataclass(frozen=True)
class IterativeSchur:
    """S for conjugate gradients: the sparse `matrix`, less U'U where a `coupling` U is given.

    Attributes
    ----------
    factors
        Where each factor stands. The preconditioner is a sweep through them and back (symmetric
        Gauss-Seidel), which is almost exact where the factors are almost orthogonal.
    released
        Levels that are not free, but move all the same. Holding one level in a null direction
        leaves S nearly singular, which costs many iterations. A singular S costs none, so long as
        the equations have a solution (Kaasschieter, 1988).
    """

    matrix: Any
    free: Mask
    coupling: Any = None
    factors: Sequence[slice] = (slice(None),)
    released: Mask | bool = False

    def solve(
        self, sides: Floats, tolerance: float, eliminated: Floats, guess: Floats | None = None
    ) -> Floats:
        """Solve until the residual is small beside all the sides, the `eliminated` ones too."""
        sizes = _dot(sides, self._scales * sides) + _dot(eliminated, eliminated)
        if guess is not None:
            sides = sides - self.matrix @ guess + self._eliminated(guess)
        solution = self._iterate(sides, tolerance**2 * sizes, _ITERATIONS_A_LEVEL * len(sides))
        if solution is None:
            raise DataError(
                "the absorbed factors are too weakly connected to solve for their effects; "
                "fit the well connected parts one at a time, or absorb fewer factors"
            )
        return solution if guess is None else guess + solution

    def is_worth_forming(self) -> bool:
        """Tell whether writing out U'U would cost less than the iterations that a trial needs."""
        lengths = np.diff(self.coupling.indptr).astype(float)
        iterations = lengths @ lengths / max(lengths.sum(), _FEWEST_ROWS)
        if not _FEW_ITERATIONS < iterations < _MOST_TO_FORM:
            return bool(iterations < _MOST_TO_FORM)
        _, side = self._preconditioned(np.random.default_rng(0).normal(size=(len(self.free), 1)))
        goal = _TRIAL_TOLERANCE**2 * _dot(side, self._scales * side)
        return self._iterate(side, goal, _FEW_ITERATIONS) is None

    def inverse(self) -> Floats:
        matrix = self.matrix.toarray()
        if self.coupling is not None:
            matrix -= squared(self.coupling)
        return DenseSchur.from_matrix(matrix, self.free).inverse()

    def _iterate(self, sides: Floats, goals: Floats, most: int) -> Floats | None:
        """Solve for all the columns of `sides` at once, which SciPy's `cg` cannot, or give up."""
        solution, direction, product = np.zeros((3, *sides.shape))
        residual, previous = sides.copy(), np.full(len(goals), np.inf)
        for _ in range(most):
            if not (going := _dot(residual, self._scales * residual) > goals).any():
                return np.asarray(solution)
            scaled, scaled_product = self._preconditioned(residual)
            size = _dot(residual, scaled)
            turn, previous = np.where(going, size / previous, 0), size
            direction, product = scaled + turn * direction, scaled_product + turn * product
            curvature = np.where(going, _dot(direction, product), np.inf)
            if not (curvature > 0).all():
                raise LinAlgError
            solution += size / curvature * direction
            residual -= size / curvature * product
        return None

    @cached_property
    def _scales(self) -> Floats:
        """The inverse of the diagonal of S as a column, with 0 for the effects that are held."""
        diagonal, moves = self.matrix.diagonal(), self.free | self.released
        if (U := self.coupling) is not None:
            diagonal -= np.bincount(U.indices, U.data**2, len(diagonal))
        if not (diagonal[moves] > 0).all():
            raise LinAlgError
        return np.asarray(np.divide(1, diagonal, out=np.zeros(len(moves)), where=moves)[:, None])

    def _preconditioned(self, residual: Floats) -> tuple[Floats, Floats]:
        """Return the preconditioned residual, and S times it, most of which the sweep finds."""
        scales, scaled, product = self._scales, self._scales * residual, np.zeros(residual.shape)
        for at, columns in self._columns[:-1]:
            scaled[at.stop :] -= scales[at.stop :] * (columns @ scaled[at])[at.stop :]
        for at, columns in reversed(self._columns):
            scaled[at] -= scales[at] * product[at]
            product += columns @ scaled[at]
        return scaled, product - self._eliminated(scaled)

    def _eliminated(self, columns: Floats) -> Any:
        """Return U'U times some columns."""
        return 0 if self.coupling is None else self._transposed_coupling @ (self.coupling @ columns)

    @cached_property
    def _columns(self) -> list[tuple[slice, Any]]:
        """Each factor's columns of `matrix`. SciPy multiplies fastest by columns."""
        return [(at, self.matrix[at].T) for at in self.factors]

    @cached_property
    def _transposed_coupling(self) -> Any:
        return self.coupling.T


Schur: TypeAlias = DenseSchur | SparseSchur | IterativeSchur


def _dot(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", left, right))


def squared(coupling: Any) -> Floats:
    """Return U'U as a dense matrix, for a U that is dense or sparse."""
    product = coupling.T @ coupling
    return np.asarray(product if isinstance(product, np.ndarray) else product.toarray())


def narrow_order(links: csr_array[np.float64], n_rows: int) -> Indices | None:
    """Return an order in which an S with this pattern is cheap to factor, if one is found."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    is_hub = np.diff(links.indptr) > _HUB * np.sqrt(links.shape[0])
    hubs, others = np.flatnonzero(is_hub), np.flatnonzero(~is_hub)
    if not len(others):
        return None
    others = others[reverse_cuthill_mckee(links[others][:, others], symmetric_mode=True)]
    ordered = links[others][:, others]
    # Elimination fills no further left than each row's first entry, and all of a hub's row.
    widths = np.arange(len(others)) - np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
    products = np.square(widths + len(hubs), dtype=float).sum() + len(hubs) ** 3
    is_cheap = products <= _PRODUCTS_TO_FACTOR * max(n_rows, _FEWEST_ROWS)
    return np.concatenate([others, hubs]) if is_cheap else None
