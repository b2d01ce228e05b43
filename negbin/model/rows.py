"""Rows to predict for, which give their results on the data's index."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from negbin.fitting import Block, Blocks, MemoryBlocks
from negbin.formula import Listing
from negbin.formula.table import bare_index
from negbin.matrix import Floats, Mask

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class NewRows(ABC):
    """Encoded rows to predict for, wherever they are kept.

    Attributes
    ----------
    blocks
        The rows. New rows hold filler for their counts, and for any value that is missing.
    missing
        Which rows lack a value, if they are in memory and any does.
    """

    blocks: Blocks
    missing: Mask | None

    @abstractmethod
    def by_row(
        self,
        values: Callable[[Block], Floats],
        columns: Sequence[Any] | None = None,
        *,
        is_random: bool = False,
    ) -> Any:
        """Compute a Series, or a frame from values of shape (columns, rows).

        Rows that are missing a value get NaN. A function that `is_random` is promised blocks with
        distinct numbers, by which to seed its draws.
        """

    @abstractmethod
    def reduce(self, function: Callable[[Block], _Result]) -> _Result:
        """Add up a function of each block of the complete rows."""

    @abstractmethod
    def listed(self, blank: float = np.nan) -> NewRows:
        """Return the same rows, for results that give any fitted row of weight 0 this value."""

    def count(self, chosen: Callable[[Block], Mask]) -> int:
        """Count the complete rows that a function of each block chooses."""
        return self.reduce(lambda block: int(np.count_nonzero(chosen(block))))


@dataclass(frozen=True)
class MemoryRows(NewRows):
    """`NewRows` in memory."""

    index: pd.Index[Any]
    listing: Listing | None = None
    blank: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"index": bare_index(self.index)}

    def listed(self, blank: float = np.nan) -> MemoryRows:
        return self if self.listing is None else replace(self, blank=blank)

    def spread(self, values: Floats) -> Floats:
        """Give the values of the rows, along the last axis, their places in a listing."""
        if self.listing is None or self.blank is None:
            return values
        listed = np.full((*values.shape[:-1], len(self.listing.labels)), self.blank)
        listed[..., self.listing.is_kept] = values
        return listed

    def by_row(
        self,
        values: Callable[[Block], Floats],
        columns: Sequence[Any] | None = None,
        *,
        is_random: bool = False,
    ) -> Any:
        with np.errstate(all="ignore"):
            found = self.blocks.map(values)
        if self.missing is not None:
            found = np.where(self.missing, np.nan, found)
        labels = self.index if self.listing is None or self.blank is None else self.listing.labels
        found, index = self.spread(found), labels.view()  # Its name is the caller's to change.
        if columns is None:
            return pd.Series(found, index=index, copy=False)
        return pd.DataFrame(found.T, index=index, columns=pd.Index(columns), copy=False)

    def reduce(self, function: Callable[[Block], _Result]) -> _Result:
        blocks = self.blocks
        if self.missing is not None:
            blocks = MemoryBlocks.from_rows(blocks.collect("a sum").where(~self.missing))
        with np.errstate(all="ignore"):
            return blocks.reduce(function)


def term_columns(block: Block) -> list[Floats]:
    """Return the columns of a block's random slopes, and then those of its smooths."""
    return [columns for _, columns in block.terms if columns is not None]


def with_term_columns(block: Block, columns: Iterable[Floats]) -> Block:
    """Return a block with others in place of all its `term_columns`."""
    given = iter(columns)
    terms = (t if t.columns is None else t._replace(columns=next(given)) for t in block.terms)
    return replace(block, terms=tuple(terms))
