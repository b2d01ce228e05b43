"""The rows of a model, as blocks. Every pass over the data goes through here."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import numpy as np

from negbin.families.arrays import Array
from negbin.fitting.block import Block
from negbin.parallel import fold

_Result = TypeVar("_Result")

# Long enough that threads seldom wait for the interpreter, short enough to stay in cache.
_BLOCK_ROWS = 32_768
_BLOCK_CELLS = 600_000
_FEWEST_ROWS = 2_048


def add(left: Any, right: Any) -> Any:
    """Add two results, which are arrays or tuples of them."""
    return tuple(map(operator.add, left, right)) if isinstance(left, tuple) else left + right


class Blocks(Protocol):
    """Rows that can be passed over, wherever they are kept."""

    @property
    def n_rows(self) -> int:
        """The number of rows, before any that `apply` leaves out."""

    @property
    def widths(self) -> dict[str, int]:
        """The number of columns in each predictor's design."""

    def reduce(
        self,
        function: Callable[[Block], _Result],
        combine: Callable[[_Result, _Result], _Result] = add,
    ) -> _Result:
        """Combine `function` of each block, in order. Results must not grow with the rows."""

    def map(self, function: Callable[[Block], Array]) -> Array:
        """Join `function` of each block along the last axis, which runs over rows."""

    def apply(self, function: Callable[[Block], Block]) -> Blocks:
        """Return these rows as `function` changes them, without holding a second copy."""

    def sample(self, n_rows: int) -> Blocks:
        """Return about so many rows from all over the data, the same ones every time."""

    def collect(self, purpose: str) -> Block:
        """Return all the rows at once, or refuse, naming the `purpose`, if they are elsewhere."""


@dataclass(frozen=True)
class MemoryBlocks:
    """Slices of arrays in memory."""

    parts: tuple[Block, ...]
    changes: tuple[Callable[[Block], Block], ...] = ()

    @classmethod
    def of(cls, rows: Block) -> MemoryBlocks:
        """Cut rows into blocks of equal length."""
        width = sum(len(matrix.dense) for matrix in rows.matrices.values())
        length = max(_FEWEST_ROWS, min(_BLOCK_ROWS, _BLOCK_CELLS // (width + 1)))
        if rows.n_rows <= length:
            return cls((rows,))
        count = 2 * -(-rows.n_rows // (2 * length))  # An even number keeps threads level.
        edges = np.linspace(0, rows.n_rows, count + 1).astype(int).tolist()
        parts = (rows.take(slice(*pair)) for pair in pairwise(edges))
        return cls(tuple(replace(part, number=number) for number, part in enumerate(parts)))

    @property
    def n_rows(self) -> int:
        return sum(part.n_rows for part in self.parts)

    @property
    def widths(self) -> dict[str, int]:
        first = self._changed(self.parts[0])
        return {name: matrix.n_columns for name, matrix in first.matrices.items()}

    def reduce(
        self,
        function: Callable[[Block], _Result],
        combine: Callable[[_Result, _Result], _Result] = add,
    ) -> _Result:
        return fold(lambda part: function(self._changed(part)), self.parts, combine)

    def map(self, function: Callable[[Block], Array]) -> Array:
        return np.concatenate(self.reduce(lambda block: [function(block)]), axis=-1)

    def apply(self, function: Callable[[Block], Block]) -> MemoryBlocks:
        if len(self.parts) == 1:
            return type(self)((function(self._changed(self.parts[0])),))
        return type(self)(self.parts, (*self.changes, function))

    def sample(self, n_rows: int) -> MemoryBlocks:
        share = n_rows / self.n_rows
        return MemoryBlocks.of(Block.joined(self.reduce(lambda block: [block.thinned(share)])))

    def collect(self, purpose: str) -> Block:
        parts = self.reduce(lambda block: [block])
        return parts[0] if len(parts) == 1 else Block.joined(parts)

    def _changed(self, block: Block) -> Block:
        for change in self.changes:
            block = change(block)
        return block
