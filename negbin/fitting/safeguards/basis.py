"""Well-conditioned columns that span a design, and the aliased columns that they leave out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpotrf

from negbin.errors import DataError
from negbin.fitting.rows import Block, Blocks
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property

# The normal equations keep about nine digits while no eigenvalue is under this, once the columns
# are scaled to length one. Each column then has at least this share of its squares to itself.
_LEAST_EIGENVALUE = 5e-7
# A column is aliased if less than this share of its length is new, as in R's glm.
_ALIASED = 1e-11
# What rounding alone leaves of an exact dependence, relative to the columns that it involves.
_ROUNDING = 1e-14
# Information and variances go as the square of a column's size, and must not overflow.
_LARGEST_SIZE = 1e140


def is_positive_definite(matrix: Floats) -> bool:
    """Tell whether a symmetric matrix has a finite Cholesky factor."""
    factor, failure = dpotrf(matrix)
    # Whatever is not finite reaches the last pivot.
    return not len(matrix) or (not failure and math.isfinite(factor[-1, -1]))


def is_well_conditioned(gram: Floats) -> np.bool_:
    """Tell whether the columns of this X'WX have full rank, and can be used as they are."""
    square = gram.reshape(gram.shape[-2:])
    return np.bool_(is_positive_definite(square - np.diag(_LEAST_EIGENVALUE * square.diagonal())))


@dataclass(frozen=True)
class Basis:
    """The working columns (X[:, kept] - centre) @ rotation that stand in for a design X.

    Attributes
    ----------
    kept
        The columns that do not depend on those to their left.
    centre, rotation
        None where the kept columns are well conditioned as they are.
    null
        For each column left out, coefficients that give X b = 0; shape (left out, columns).
    """

    kept: Mask
    centre: Floats | None = None
    rotation: Floats | None = None
    null: Floats | None = None

    @classmethod
    def plain(cls, width: int) -> Basis:
        """Return the basis that uses all the columns as they are."""
        return cls(np.ones(width, dtype=bool))

    @cached_property
    def rank(self) -> int:
        return int(np.count_nonzero(self.kept))

    @property
    def is_plain(self) -> bool:
        return self.rotation is None and self.rank == len(self.kept)

    @cached_property
    def transform(self) -> Floats:
        """The matrix that takes working coefficients to the design's; zero for those left out."""
        if self.is_plain:
            return np.eye(self.rank)
        transform = np.zeros((len(self.kept), self.rank))
        transform[self.kept] = np.eye(self.rank) if self.rotation is None else self.rotation
        if self.centre is not None:
            transform[0] -= self.centre @ transform[self.kept]
        return transform

    def apply(self, matrix: Matrix) -> Matrix:
        """Return the working columns for some rows of the design."""
        if self.rank < len(self.kept):
            matrix = matrix.select(self.kept)
        if self.centre is None or self.rotation is None:
            return matrix
        return Matrix(self.rotation.T @ (matrix.to_numpy() - self.centre).T)

    def working(self, coefficients: Floats) -> Floats:
        """Return working coefficients with the same X b, on the last axis."""
        if self.null is not None:
            coefficients = coefficients - coefficients[..., ~self.kept] @ self.null
        kept = coefficients[..., self.kept]
        if self.centre is None or self.rotation is None:
            return kept
        kept[..., 0] += kept @ self.centre
        return np.asarray(solve_triangular(self.rotation, kept.T, check_finite=False).T)


def in_bases(bases: Mapping[str, Basis], block: Block) -> Block:
    """Return a block with working columns in place of its designs."""
    if all(basis.is_plain for basis in bases.values()):
        return block
    matrices = {name: bases[name].apply(matrix) for name, matrix in block.matrices.items()}
    return replace(block, matrices=matrices)


def find_basis(blocks: Blocks, name: str) -> Basis:
    """Find a basis for the design of one predictor, by a QR decomposition of the blocks."""
    centre = _centre(blocks, name)
    factor = triangular_factor(blocks, lambda block: block.matrices[name].to_numpy() - centre)
    raw = factor + np.outer(factor[:, 0], centre)
    _refuse_extreme_scales(abs(raw).max(axis=0, initial=0))
    raw_lengths = np.linalg.norm(raw, axis=0)
    kept, triangle, null = independent_columns(factor, raw_lengths)
    null[:, 0] -= null @ centre
    null[abs(null) * raw_lengths < _ALIASED * (abs(null) @ raw_lengths)[:, None]] = 0
    null[:, ~kept] = np.eye(len(null))
    if is_well_conditioned(raw[:, kept].T @ raw[:, kept]):
        return Basis(kept, null=null)
    return Basis(kept, centre[kept], solve_triangular(triangle, np.eye(len(triangle))), null)


def _refuse_extreme_scales(sizes: Floats) -> None:
    is_extreme = (sizes > _LARGEST_SIZE) | ((sizes > 0) & (sizes < 1 / _LARGEST_SIZE))
    for column in np.flatnonzero(is_extreme):
        raise DataError(
            f"column {column + 1} of the design has a size of about {sizes[column]:.0e}, whose "
            "square a double cannot hold; rescale that variable"
        )


def triangular_factor(blocks: Blocks, columns: Callable[[Block], Floats]) -> Floats:
    """Return R of the QR decomposition of weighted columns, one block at a time."""

    def of_block(block: Block) -> Floats:
        values = columns(block)
        scaled = values if block.weights is None else values * np.sqrt(block.weights[0, :, None])
        return _triangle(scaled)

    return blocks.reduce(of_block, lambda *pair: _triangle(np.vstack(pair)))


def _triangle(columns: Floats) -> Floats:
    return np.asarray(np.linalg.qr(columns, mode="r"))


def _centre(blocks: Blocks, name: str) -> Floats:
    """Return what can be taken from each column: its mean, if the first is an intercept."""

    def sums(block: Block) -> tuple[Floats, int, int]:
        matrix = block.matrices[name]
        first = matrix.predict(np.eye(1, matrix.n_columns))
        return matrix.project(np.ones_like(first))[0], block.n_rows, int((first != 1).sum())

    total, n_rows, not_ones = blocks.reduce(sums)
    centre = np.zeros_like(total) if not_ones or not n_rows else total / n_rows
    centre[0] = 0
    return centre


def independent_columns(factor: Floats, raw_lengths: Floats) -> tuple[Mask, Floats, Floats]:
    """Orthogonalise columns from left to right, passing over those that add nothing.

    Returns the kept columns, their triangular factor, and the dependence of each other one.
    """
    width = factor.shape[1]
    kept = np.zeros(width, dtype=bool)
    units, triangle = np.zeros((width, len(factor))), np.zeros((width, width))
    null, rank = [], 0
    for index, column in enumerate(factor.T):
        rest, loadings = column, np.zeros(rank)
        for _ in range(2):  # Gram-Schmidt needs a second sweep to be as accurate as Householder.
            overlap = units[:rank] @ rest
            rest, loadings = rest - overlap @ units[:rank], loadings + overlap
        dependence = np.zeros(width)
        dependence[index] = 1
        if rank:
            dependence[kept] = -dtrsv(triangle[:rank, :rank], loadings)
        length = np.linalg.norm(rest)
        if length <= _ALIASED * np.linalg.norm(column) + _ROUNDING * abs(dependence) @ raw_lengths:
            null.append(dependence)
            continue
        kept[index] = True
        units[rank], triangle[:rank, rank], triangle[rank, rank] = rest / length, loadings, length
        rank += 1
    return kept, triangle[:rank, :rank], np.reshape(null, (-1, width))
