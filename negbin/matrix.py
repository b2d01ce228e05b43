"""A design matrix whose large factors stay sparse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

# From so many columns and numbers on, the symmetric product saves more than its square roots cost.
_SYMMETRIC_WIDTH, _SYMMETRIC_SIZE = 12, 50_000
# From this size on, and up to this share of entries, a sparse product is the cheaper one.
_SPARSE_SIZE, _SPARSE_SHARE = 64 * 64, 1 / 30


def slices_of(size: int, length: int) -> list[slice]:
    """Cut `size` positions into slices of this length. The last may be shorter."""
    return [slice(first, first + length) for first in range(0, size, length)]


def equal_slices(size: int, length: int) -> list[slice]:
    """Cut positions into equal slices of up to this length: one, or an even number for threads."""
    count = 2 * -(-size // (2 * length)) if size > length else 1
    return [slice(size * k // count, size * (k + 1) // count) for k in range(count)]


def compact(matrix: Floats) -> Any:
    """Return a matrix in the form whose products cost least: sparse, if it is large and mostly 0.

    A change of basis is usually the identity, and dense products with it can outweigh the fit.
    """
    if matrix.size < _SPARSE_SIZE or np.count_nonzero(matrix) > _SPARSE_SHARE * matrix.size:
        return matrix
    return csr_array(matrix)


@dataclass(frozen=True)
class Matrix:
    """The columns of one linear predictor. Products broadcast over a leading axis of responses.

    Attributes
    ----------
    dense
        Shape (columns, rows), so that each column is contiguous.
    sparse
        Shape (rows, columns): the dummies of factors with many levels.
    sparse_at
        Which of all the columns are the sparse ones. Each part keeps its order.
    """

    dense: Any
    sparse: csr_array[np.float64] | None = None
    sparse_at: Mask | None = None

    @property
    def n_rows(self) -> int:
        return int(self.dense.shape[1])

    @property
    def n_columns(self) -> int:
        return len(self.dense if self.sparse_at is None else self.sparse_at)

    def to_numpy(self) -> Floats:
        """Return all the columns, with shape (rows, columns)."""
        if self.sparse is None:
            columns: Floats = self.dense.T
            return columns
        return self._merged(self.dense.T, self.sparse.toarray())

    def __abs__(self) -> Matrix:
        sparse = None if self.sparse is None else abs(self.sparse)
        return Matrix(abs(self.dense), sparse, self.sparse_at)

    def largest_sizes(self) -> Floats:
        """Return the largest absolute value in each column."""
        dense: Floats = np.maximum.reduce(abs(self.dense), axis=1, initial=0)
        if self.sparse is None:
            return dense
        sparse = np.zeros((1, self.sparse.shape[1]))
        np.maximum.at(sparse[0], self.sparse.indices, abs(self.sparse.data))
        return np.asarray(self._merged(dense[None], sparse)[0])

    def sums_of_squares(self, weights: Floats) -> Floats:
        """Return the diagonal of X'WX."""
        dense: Floats = np.einsum("ji,ji,i->j", self.dense, self.dense, weights)
        if self.sparse is None:
            return dense
        sparse = np.asarray(weights @ self.sparse.power(2))
        return np.asarray(self._merged(dense[None], sparse[None])[0])

    def take(self, rows: slice | Indices) -> Matrix:
        """Return some of the rows."""
        if isinstance(rows, slice):
            dense = self.dense[:, rows]
        elif self.dense.flags.c_contiguous:
            dense = self.dense.take(rows, axis=1)
        else:  # `take` would first copy all the rows of a block that is a slice.
            dense = np.ascontiguousarray(self.dense[:, rows])
        return Matrix(dense, None if self.sparse is None else self.sparse[rows], self.sparse_at)

    @staticmethod
    def joined(parts: Sequence[Matrix]) -> Matrix:
        """Return the rows of several matrices as one."""
        dense = np.concatenate([part.dense for part in parts], axis=1)
        sparse = [part.sparse for part in parts if part.sparse is not None]
        return Matrix(dense, vstack(sparse, format="csr") if sparse else None, parts[0].sparse_at)

    def beside(self, parts: Sequence[Floats]) -> Matrix:
        """Return the matrix with more columns on its right, each part of shape (columns, rows)."""
        dense = np.concatenate([self.dense, *parts])
        if self.sparse_at is None:
            return Matrix(dense)
        return Matrix(dense, self.sparse, np.pad(self.sparse_at, (0, len(dense) - len(self.dense))))

    def select(self, keep: Mask) -> Matrix:
        """Return some of the columns."""
        if self.sparse is None or self.sparse_at is None:
            return Matrix(self.dense[keep])
        dense, sparse = keep[~self.sparse_at], keep[self.sparse_at]
        if not sparse.any():
            return Matrix(self.dense[dense])
        columns = self.sparse if sparse.all() else self.sparse[:, np.flatnonzero(sparse)]
        return Matrix(self.dense[dense], columns, self.sparse_at[keep])

    def predict(self, coefficients: Any) -> Any:
        """Return X b, with shape (responses, rows), for each row b of `coefficients`."""
        if self.sparse is None or self.sparse_at is None:
            return coefficients @ self.dense
        sparse = self.sparse @ coefficients[:, self.sparse_at].T
        return coefficients[:, ~self.sparse_at] @ self.dense + sparse.T

    def project(self, values: Any) -> Any:
        """Return X'v, with shape (responses, columns), for each row v of `values`."""
        dense = values @ self.dense.T
        return dense if self.sparse is None else self._merged(dense, (self.sparse.T @ values.T).T)

    def cross(self, other: Matrix, weights: Any) -> Any:
        """Return X'WZ, with shape (responses, columns, other's columns), for each diagonal W.

        A large X'WX is formed in single precision if the weights are.
        """
        width, n_rows = self.dense.shape
        is_large = width >= _SYMMETRIC_WIDTH and width * n_rows >= _SYMMETRIC_SIZE
        if is_large and other is self and len(weights) == 1 and weights.min() >= 0:
            scaled = np.multiply(self.dense, np.sqrt(weights), dtype=np.result_type(weights, 1.0))
            dense = np.dot(scaled, scaled.T)[None]  # Unlike @, dot always lets other threads run.
        elif len(weights) > len(other.dense):
            # For many responses, the products of all pairs of columns are the smaller array.
            shape = len(self.dense), len(other.dense)
            pairs = (self.dense[:, None] * other.dense).reshape(shape[0] * shape[1], self.n_rows)
            dense = (weights @ pairs.T).reshape(len(weights), *shape)
        else:
            dense = (self.dense * weights[:, None, :]) @ other.dense.T
        if self.sparse is None and other.sparse is None:
            return dense
        return np.stack([self._bordered(other, *pair) for pair in zip(dense, weights, strict=True)])

    def gram(self, weights: Any) -> Floats:
        """Return X'WX, with shape (responses, columns, columns), for each diagonal W."""
        product: Floats = self.cross(self, weights)
        return product

    def _bordered(self, other: Matrix, dense: Floats, weights: Floats) -> Floats:
        """Add the sparse columns of both matrices to the product of their dense ones."""
        upper = dense
        if other.sparse is not None:
            upper = other._merged(dense, (other.sparse.T @ (self.dense * weights).T).T)
        if self.sparse is None:
            return upper
        weighted = self.sparse.T.tocsr(copy=True)
        weighted.data *= weights[weighted.indices]
        lower = weighted @ other.dense.T
        if other.sparse is not None:
            lower = other._merged(lower, (weighted @ other.sparse).toarray())
        return self._merged(upper.T, lower.T).T

    def _merged(self, dense: Floats, sparse: Floats) -> Floats:
        """Put values for the dense and the sparse columns into column order, on the last axis."""
        assert self.sparse_at is not None
        merged = np.empty((len(self.sparse_at), len(dense)))
        merged[~self.sparse_at], merged[self.sparse_at] = dense.T, sparse.T
        return merged.T
