"""The rows of a model, in blocks. Every pass over the data goes through here."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from negbin.families import MEAN
from negbin.families.arrays import Array
from negbin.matrix import Indices, Mask, Matrix
from negbin.parallel import cached_property, fold

FREQUENCY = "frequency"
"""The extra that says how many rows each stands for. It is a factor of the weights."""

# 2^64 over the golden ratio. Its multiples lie so far apart modulo 2^64 that no two pairs of
# codes under 2^31 are mixed to the same number.
_MIXER = np.int64(0x9E3779B97F4A7C15 - 2**64)
_MOST_PLAIN_CODES = 2**31
# Two cache lines, which the processor fetches together, hold this many numbers.
_RUN = 16


class TermRows(NamedTuple):
    """What some rows have of one term of effects, such as a random slope.

    Attributes
    ----------
    codes
        Each row's level; None if the term has only one.
    columns
        Shape (width, rows); None stands for one column of ones.
    """

    codes: Any
    columns: Any = None

    def take(self, rows: slice | Indices) -> TermRows:
        """Return some of the rows."""
        return TermRows(*(None if part is None else part[..., rows] for part in self))

    @staticmethod
    def joined(parts: Sequence[TermRows]) -> TermRows:
        """Return the rows of several as one."""
        fields = zip(*parts, strict=True)
        return TermRows(*(None if own[0] is None else np.hstack(own) for own in fields))


@dataclass(frozen=True)
class Block:
    """Some rows of a model's data. Arrays have shape (responses, rows) or (1, rows).

    Attributes
    ----------
    y
        The counts.
    matrices
        The design of each predictor that has one. Any other predictor is a constant.
    offsets
        What is added to each predictor.
    weights
        What multiplies each row's log-likelihood; None stands for ones.
    extras
        Other vectors that travel with the rows, such as frequencies or cluster codes.
    number
        Its place among the blocks, which seeds random draws.
    terms
        The codes and columns of each of the model's terms of effects.
    """

    y: Array
    matrices: Mapping[str, Matrix]
    offsets: Mapping[str, Array] = field(default_factory=dict)
    weights: Array | None = None
    extras: Mapping[str, Array] = field(default_factory=dict)
    number: int = 0
    terms: tuple[TermRows, ...] = ()

    @property
    def n_rows(self) -> int:
        return int(self.y.shape[-1])

    @property
    def frequencies(self) -> Array:
        """How many rows each row stands for."""
        if FREQUENCY in self.extras:
            return self.extras[FREQUENCY]
        return np.ones(self.n_rows)

    @property
    def prior_weights(self) -> Array:
        """The weight of each one of the rows that a row stands for."""
        if self.weights is None:
            return self.row_weights
        return self.weights / np.where(self.frequencies > 0, self.frequencies, 1.0)

    @property
    def row_weights(self) -> Array:
        """The weights, or ones if there are none."""
        return np.ones((1, self.n_rows)) if self.weights is None else self.weights

    def design(self, name: str) -> Matrix:
        """Return a predictor's design, which for a constant is a column of ones."""
        return self.matrices.get(name) or Matrix(np.ones((1, self.n_rows)))

    def weighted(self, values: Array) -> Array:
        """Multiply per-row values by the weights."""
        return values if self.weights is None else self.weights * values

    def total(self, values: Array) -> Array:
        """Return the weighted sum of per-row values, for each response."""
        if self.weights is not None:
            return np.vecdot(self.weights, values)
        # NumPy's sum is slow on many short rows.
        return np.add.reduce(values, -1) if len(values) == 1 else values @ np.ones(values.shape[-1])

    def take(self, rows: slice | Indices) -> Block:
        """Return some of the rows."""
        return Block(
            self.y[:, rows],
            {name: matrix.take(rows) for name, matrix in self.matrices.items()},
            {name: offset[:, rows] for name, offset in self.offsets.items()},
            None if self.weights is None else self.weights[:, rows],
            {name: values[rows] for name, values in self.extras.items()},
            self.number,
            tuple(term.take(rows) for term in self.terms),
        )

    def where(self, keep: Mask) -> Block:
        """Return the rows that a mask keeps."""
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def thinned(self, share: float) -> Block:
        """Return this share of the rows, in short runs, which are cheap to copy."""
        runs = max(1, round(share * self.n_rows / _RUN))
        starts = np.linspace(0, self.n_rows, runs, endpoint=False).astype(np.intp)
        rows = (starts[:, None] + np.arange(_RUN)).ravel()
        return self.take(rows[rows < self.n_rows])

    @staticmethod
    def joined(blocks: Sequence[Block]) -> Block:
        """Return the rows of several blocks as one."""
        first, join = blocks[0], partial(np.concatenate, axis=-1)
        return Block(
            join([block.y for block in blocks]),
            {key: Matrix.joined([b.matrices[key] for b in blocks]) for key in first.matrices},
            {key: join([block.offsets[key] for block in blocks]) for key in first.offsets},
            None if first.weights is None else join([block.weights for block in blocks]),
            {key: join([block.extras[key] for block in blocks]) for key in first.extras},
            terms=tuple(map(TermRows.joined, zip(*(b.terms for b in blocks), strict=True))),
        )

    def responses(self, members: slice | Indices) -> Block:
        """Return some of the responses. What they all share stays shared."""
        if all(v is None or len(v) == 1 for v in (self.y, self.weights, *self.offsets.values())):
            return self

        def pick(values: Array) -> Array:
            return values if values is None or len(values) == 1 else values[members]

        offsets = {name: pick(offset) for name, offset in self.offsets.items()}
        return replace(self, y=pick(self.y), offsets=offsets, weights=pick(self.weights))

    @cached_property
    def tally(self) -> Block:
        """The distinct counts, weighted by how often each occurs, if that is shorter."""
        if not self.n_rows or not (largest := self.y.max()) < self.n_rows:
            return self
        counts = self.y.astype(np.intp)
        if np.count_nonzero(counts != self.y):
            return self
        size, weights = int(largest) + 1, self.weights
        if weights is not None:
            counts, weights = np.broadcast_arrays(counts, weights)
            weights = weights.ravel()
        if len(counts) > 1:  # Each response gets bins of its own.
            counts = counts + size * np.arange(len(counts))[:, None]
        totals = np.bincount(counts.ravel(), weights, size * len(counts)).astype(float)
        totals = totals.reshape(-1, size)
        (seen,) = np.add.reduce(totals).nonzero()
        return Block(seen[None].astype(float), {}, weights=totals.take(seen, axis=1))


_Result = TypeVar("_Result")

# Long enough that threads seldom wait for the interpreter, short enough to stay in cache.
_BLOCK_ROWS = 50_000
_BLOCK_CELLS = 1_000_000
# A sample is worked on several times, so it pays to share even a small one between threads.
_SAMPLE_CELLS = 300_000
_FEWEST_ROWS = 2_048
# On more rows than this, a second thread saves more than it costs to start.
_UNDIVIDED_ROWS = 32_768
# Until a large array has been freed, glibc gives a pass's temporary arrays back to the system, and
# the next pass faults them in again (M_MMAP_THRESHOLD in mallopt(3)). This one is never touched.
np.empty(16 << 20, np.uint8)


def is_informative(block: Block) -> Mask:
    """Tell which rows have both weight and exposure."""
    keep = np.ones(block.n_rows, bool)
    if block.weights is not None:
        keep &= (block.weights > 0).any(axis=0)
    if MEAN in block.offsets:
        keep &= (block.offsets[MEAN] > -np.inf).any(axis=0)
    return keep


def informative_rows(block: Block) -> Block:
    """Return the rows that have both weight and exposure."""
    return (
        block.where(is_informative(block)) if block.offsets or block.weights is not None else block
    )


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
    """Slices of arrays in memory, and the `whole` from which they were cut, if that is known."""

    parts: tuple[Block, ...]
    changes: tuple[Callable[[Block], Block], ...] = ()
    whole: Block | None = None

    @classmethod
    def from_rows(cls, rows: Block, cells: int = _BLOCK_CELLS) -> MemoryBlocks:
        """Cut rows into blocks of equal length, each with at most about so many numbers."""
        width = sum(len(matrix.dense) for matrix in rows.matrices.values())
        length = max(_FEWEST_ROWS, min(_BLOCK_ROWS, cells // (width + 1)))
        if rows.n_rows <= min(length, _UNDIVIDED_ROWS):
            return cls((rows,))
        count = 2 * -(-rows.n_rows // (2 * length))  # An even number keeps threads level.
        edges = np.linspace(0, rows.n_rows, count + 1).astype(int).tolist()
        parts = (rows.take(slice(*pair)) for pair in pairwise(edges))
        return cls(tuple(replace(part, number=k) for k, part in enumerate(parts)), whole=rows)

    @cached_property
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
        if len(self.parts) == 1 and not self.changes:
            return function(self.parts[0])
        return fold(lambda part: function(self._changed(part)), self.parts, combine)

    def map(self, function: Callable[[Block], Array]) -> Array:
        return np.concatenate(self.reduce(lambda block: [function(block)]), axis=-1)

    def apply(self, function: Callable[[Block], Block]) -> MemoryBlocks:
        if len(self.parts) == 1:
            return type(self)((function(self._changed(self.parts[0])),))
        return type(self)(self.parts, (*self.changes, function), self.whole)

    def sample(self, n_rows: int) -> MemoryBlocks:
        share = n_rows / self.n_rows
        parts = self.reduce(lambda block: [block.thinned(share)])
        return MemoryBlocks.from_rows(Block.joined(parts), _SAMPLE_CELLS)

    def collect(self, purpose: str) -> Block:
        parts = self.reduce(lambda block: [block])
        if self.whole and all(map(operator.is_, parts, self.parts)):
            return self.whole
        return parts[0] if len(parts) == 1 else Block.joined(parts)

    def _changed(self, block: Block) -> Block:
        for change in self.changes:
            block = change(block)
        return block


def crossed_codes(first: Indices, second: Indices, span: int | None = None) -> Indices:
    """Return a code for each pair. They lie close together if the second's `span` is given."""
    spacing = _MIXER if span is None or span >= _MOST_PLAIN_CODES else span | 1  # Odd loses no bit.
    return first * spacing + second
