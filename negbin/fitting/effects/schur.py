"""Equations in the Schur complement S = E - U'U, on the effects that are not eliminated.

A small S, or one whose determinant is needed, has a dense Cholesky factor. Levels that connect as
a chain does give a sparse S that is cheap to factor. Any other S is well enough connected for
conjugate gradients. In each of them, an effect that is not `free` gets 0.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.linalg import LinAlgError
from scipy.linalg.lapack import dpotrf, dpotri, dpotrs, dtrtrs
from scipy.sparse import csr_array, diags_array

from negbin.errors import DataError
from negbin.matrix import Floats, Indices, Mask
from negbin.parallel import cached_property

# S is written out if that takes no more products than this for each row, and is factored if
# that takes no more than this. Either then costs about as much as a pass over the rows.
_PRODUCTS_TO_FORM = 30
_PRODUCTS_TO_FACTOR = 300
_FEWEST_ROWS = 100_000
# A level is a hub if it meets more than this many times the root of the number of levels.
_HUB = 10
# Exact arithmetic would need one iteration a level.
_ITERATIONS_A_LEVEL = 20
# A coarse direction with less than this share of the largest diagonal entry is a null one.
_FLAT = 1e-8


class Schur(Protocol):
    """S, ready to solve. Where it is not positive definite, LinAlgError is raised."""

    def solve(self, sides: Floats, tolerance: float) -> Floats:
        """Solve for each column of `sides`, to at least this relative residual."""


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
        if not len(free):
            return cls(matrix, free)
        cholesky, failure = dpotrf(matrix.T, lower=True, overwrite_a=True)
        if failure or not np.isfinite(cholesky[-1, -1]):
            raise LinAlgError
        return cls(cholesky, free)

    @property
    def logdet(self) -> float:
        return 2 * float(np.log(self.cholesky.diagonal()).sum())

    def solve(self, sides: Floats, tolerance: float) -> Floats:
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

    def solve(self, sides: Floats, tolerance: float) -> Floats:
        solved = np.empty(sides.shape)
        solved[self.order] = self._factors.solve((self.free[:, None] * sides)[self.order])
        return solved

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

    Holding one level in each null direction leaves S nearly singular in it, which would cost many
    iterations. The preconditioner solves exactly in those `coarse` directions (Nicolaides, 1987).
    """

    matrix: Any
    free: Mask
    coupling: Any = None
    coarse: Any = None

    def solve(self, sides: Floats, tolerance: float) -> Floats:
        """Solve for all the columns of `sides` at once, which SciPy's `cg` cannot."""
        dot = partial(np.einsum, "ij,ij->j")
        solution, residual = np.zeros(sides.shape), sides.copy()
        direction = self._preconditioned(residual)
        size = dot(residual, direction)
        goal = tolerance**2 * size
        for _ in range(_ITERATIONS_A_LEVEL * len(sides)):
            going = size > goal
            if not going.any():
                return solution
            product = self._times(direction)
            curvature = np.where(going, dot(direction, product), np.inf)
            if not (curvature > 0).all():
                raise LinAlgError
            length = size / curvature
            solution += length * direction
            residual -= length * product
            scaled = self._preconditioned(residual)
            size, previous = dot(residual, scaled), size
            direction *= np.where(going, size / previous, 0)
            direction += scaled
        raise DataError(
            "the absorbed factors are too weakly connected to solve for their effects; "
            "fit the well connected parts one at a time, or absorb fewer factors"
        )

    def _times(self, values: Floats) -> Floats:
        product: Floats = self.matrix @ values
        if self.coupling is not None:
            product -= self.coupling.T @ (self.coupling @ values)
        return product

    def _preconditioned(self, residual: Floats) -> Floats:
        scaled = self._inverse_diagonal[:, None] * residual
        if self.coarse is not None:
            Z, transposed, inverse = self._coarse_solver
            scaled += Z @ (inverse @ (transposed @ residual))
        return scaled

    @cached_property
    def _coarse_solver(self) -> tuple[Any, Any, Floats]:
        """The coarse directions Z on the free effects, Z', and a generalised inverse of Z'SZ."""
        Z: Any = diags_array(self.free.astype(float)) @ self.coarse
        gram = csr_array(Z.T @ (self.matrix @ Z)).toarray()
        floor = _FLAT * gram.diagonal().max()
        if self.coupling is not None:
            coupled = csr_array(self.coupling @ Z).toarray()
            gram -= coupled.T @ coupled
        values, vectors = np.linalg.eigh(np.nan_to_num(gram))
        values, vectors = values[values > floor], vectors[:, values > floor]
        return Z, Z.T, vectors / values @ vectors.T

    @cached_property
    def _inverse_diagonal(self) -> Floats:
        """The inverse of the diagonal of S, and 0 for the effects that are not free."""
        diagonal = self.matrix.diagonal()
        if self.coupling is not None:
            diagonal = diagonal - self.coupling.power(2).sum(axis=0)
        if not (diagonal[self.free] > 0).all():
            raise LinAlgError
        return np.asarray(np.divide(1, diagonal, out=np.zeros(len(diagonal)), where=self.free))


def is_cheap_to_form(coupling: csr_array[np.float64], n_rows: int) -> bool:
    """Tell whether U'U is worth writing out, for a U with this pattern."""
    products = np.square(np.diff(coupling.indptr), dtype=float).sum()
    return bool(products <= _PRODUCTS_TO_FORM * max(n_rows, _FEWEST_ROWS))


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
