"""Write the columns of terms into a matrix, given codings that are already fixed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from negbin.formula.columns import Array
from negbin.formula.contrasts import Coding
from negbin.matrix import Floats, Indices, Matrix, slices_of
from negbin.parallel import for_each

# With more dummies than this, a term's products are faster sparse than dense.
MAX_DENSE_DUMMIES = 30
# Rows go by chunks of about this many cells, which stay in cache: a table stored by rows is then
# read from memory once, not once a column, and no temporary is as long as the data.
_CHUNK_CELLS = 2**19
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 2**12, 2**16


@dataclass(frozen=True, eq=False)
class Piece:
    """One variable in one term: a number, a basis of `width` columns, or a coded factor."""

    key: str
    width: int = 1
    coding: Coding | None = None

    @property
    def is_dummies(self) -> bool:
        """Whether each row has a 1 in at most one column."""
        return self.coding is not None and self.coding.matrix is None


@dataclass(frozen=True, eq=False)
class CodedTerm:
    """The columns of one term: all products of its pieces' columns, the first varying fastest."""

    pieces: tuple[Piece, ...]
    width: int
    n_dummies: int

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> CodedTerm:
        """Count the columns that these pieces give."""
        n_dummies = math.prod([piece.width for piece in pieces if piece.is_dummies])
        return cls(tuple(pieces), math.prod([piece.width for piece in pieces]), n_dummies)

    @property
    def is_sparse(self) -> bool:
        """Whether the block is stored sparse."""
        return self.n_dummies > MAX_DENSE_DUMMIES


def chunks(n_rows: int, sources: Iterable[Array], widest: int = 0) -> list[slice]:
    """Slices of rows for which the interleaved sources, or the widest temporary, fit in cache."""
    n_columns = max(sum([not source.flags.forc for source in sources]), widest, 1)
    step = min(max(_CHUNK_CELLS // n_columns, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    return slices_of(n_rows, step)


def encode(
    intercept: bool,
    blocks: Sequence[CodedTerm],
    values: Mapping[str, Array],
    rows: Indices | None,
    n_rows: int,
) -> Matrix:
    """Build the matrix of `n_rows` rows: those at the positions `rows`, or else all.

    `values` holds a vector of numbers or of codes, or a basis by columns, for each piece's key.
    """
    dense_blocks = [block for block in blocks if not block.is_sparse]
    widths = [block.width for block in dense_blocks]
    dense = np.empty((intercept + sum(widths), n_rows))

    def write(chunk: slice) -> None:
        picked = chunk if rows is None else rows[chunk]
        dense[:intercept, chunk] = 1.0
        start = int(intercept)
        for block in dense_blocks:
            dense[start : start + block.width, chunk] = _product(block.pieces, values, picked)
            start += block.width

    for_each(write, chunks(n_rows, values.values(), max(widths, default=0)))
    if len(dense_blocks) == len(blocks):
        return Matrix(dense)
    picked = slice(None) if rows is None else rows
    parts = [_sparse_block(block, values, picked, n_rows) for block in blocks if block.is_sparse]
    sparse_at = np.repeat(
        [False, *(block.is_sparse for block in blocks)],
        [int(intercept), *(block.width for block in blocks)],
    )
    stacked: Any = parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")
    return Matrix(dense, stacked, sparse_at)


def _product(pieces: Sequence[Piece], values: Mapping[str, Array], rows: slice | Indices) -> Array:
    product = _columns(pieces[0], values, rows)
    for piece in pieces[1:]:
        later = _columns(piece, values, rows)
        product = np.multiply(later[:, None], product, dtype=np.float64)
        product = product.reshape(-1, product.shape[-1])
    return product


def _columns(piece: Piece, values: Mapping[str, Array], rows: slice | Indices) -> Array:
    """A piece's columns for some rows, with shape (columns, rows)."""
    value = values[piece.key]
    if value.ndim == 2:
        return value[:, rows]
    if piece.coding is None:
        return value[rows][None]
    if piece.coding.matrix is not None:
        return piece.coding.matrix.take(value[rows], axis=1)
    omitted = piece.coding.omitted
    levels = [[level] for level in range(piece.width + (omitted is not None)) if level != omitted]
    return np.equal(value[rows], levels)


def _sparse_block(
    block: CodedTerm, values: Mapping[str, Array], rows: slice | Indices, n_rows: int
) -> sparse.csr_array[np.float64]:
    """The dummies choose one cell for each row; the other pieces give that cell's entries."""
    cell = np.zeros(n_rows, dtype=np.int32)
    has_cell = np.ones(n_rows, dtype=bool)
    offsets, stride = np.zeros(1, dtype=np.int32), 1
    for piece in block.pieces:
        if piece.coding is not None and piece.is_dummies:
            codes, omitted = values[piece.key][rows], piece.coding.omitted
            if omitted is not None:
                has_cell &= codes != omitted
                codes = codes - (codes > omitted)
            cell += stride * codes
        else:
            offsets = np.add.outer(stride * np.arange(piece.width, dtype=np.int32), offsets).ravel()
        stride *= piece.width
    columns = np.add.outer(cell[has_cell], offsets).ravel()
    entries: Floats = np.ones(len(columns))
    if others := [piece for piece in block.pieces if not piece.is_dummies]:
        entries[:] = _product(others, values, rows).T[has_cell].ravel()
    starts: NDArray[np.int32 | np.int64] = np.zeros(
        n_rows + 1, dtype=np.int32 if len(columns) < 2**31 else np.int64
    )
    np.cumsum(has_cell, out=starts[1:])
    starts *= len(offsets)
    return sparse.csr_array((entries, columns, starts), shape=(n_rows, block.width))
