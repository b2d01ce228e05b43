"""The statistics that transforms learn from a column, which may be spread over partitions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from negbin.errors import DataError, FormulaError
from negbin.matrix import Floats, Indices
from negbin.parallel import cached_property

_Result = TypeVar("_Result")
Reduce: TypeAlias = Callable[[Callable[[Any], Any], Callable[[Any, Any], Any]], Any]
"""Combines a function of each part of something."""

# A pass settles so many of a float's 64 bits, with a histogram of 16 kB for each rank.
_DIGITS = (11, 11, 11, 11, 10, 10)
_SIGN = np.uint64(1 << 63)


class Extent(NamedTuple):
    """What one pass tells of some numbers."""

    size: int
    total: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Floats) -> Extent:
        """Measure values that are all there."""
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
        return cls(len(values), values.sum(), low, high)

    def merged(self, other: Extent) -> Extent:
        """Return the extent of both sets."""
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Extent(self.size + other.size, self.total + other.total, low, high)


@dataclass(frozen=True)
class Pool:
    """The values of a column that are not missing. `source` holds them, or reduces over them."""

    source: Floats | Reduce

    @classmethod
    def of(cls, source: Floats | Reduce) -> Pool:
        """Pool a column, less its missing values."""
        return cls(source).where(lambda values: ~np.isnan(values))

    def where(self, keep: Callable[[Floats], Any]) -> Pool:
        """Return the values that pass a test."""
        source = self.source
        if isinstance(source, np.ndarray):
            return Pool(source[keep(source)])
        return Pool(lambda function, combine: source(lambda x: function(x[keep(x)]), combine))

    def reduce(
        self,
        function: Callable[[Floats], _Result],
        combine: Callable[[_Result, _Result], _Result] = operator.add,
    ) -> _Result:
        """Combine `function` of each part."""
        if isinstance(self.source, np.ndarray):
            return function(self.source)
        result: _Result = self.source(function, combine)
        return result

    def whole(self, purpose: str, remedy: str) -> Floats:
        """Return all the values, if they are in memory."""
        if not isinstance(self.source, np.ndarray):
            raise FormulaError(f"{purpose} cannot be learned across Dask partitions; {remedy}")
        return self.source

    @cached_property
    def extent(self) -> Extent:
        """The count, sum and range."""
        extent = self.reduce(Extent.of, Extent.merged)
        if not extent.size:
            raise DataError("all of its values are missing; fill them in, or remove the term")
        return extent

    def finite(self) -> Pool:
        """Refuse an infinite value, which would turn every row into NaN."""
        for end in (self.extent.low, self.extent.high):
            if np.isinf(end):
                raise DataError(
                    f"it is given the value {end}; drop those rows or make them missing"
                )
        return self

    def mean(self) -> float:
        """Return the mean."""
        return self.extent.total / self.extent.size

    def squares(self, middle: float) -> float:
        """Return the sum of the squared distances from `middle`."""
        return self.reduce(lambda values: np.sum((values - middle) ** 2))

    def variance(self, ddof: int = 1) -> float:
        """Return the variance, with n - `ddof` as the divisor."""
        return self.squares(self.mean()) / (self.extent.size - ddof)

    def n_distinct(self, most: int) -> int:
        """Count the distinct values, up to `most`."""
        return len(self.reduce(lambda x: np.unique(x)[:most], lambda *x: np.union1d(*x)[:most]))

    def quantile(self, probabilities: ArrayLike) -> Floats:
        """Return exact quantiles, interpolated as by R and NumPy."""
        shares, size = np.asarray(probabilities, dtype=float), self.extent.size
        if not ((shares >= 0) & (shares <= 1)).all():
            raise FormulaError("the probabilities of quantiles must be from 0 to 1")
        positions = shares.ravel() * (size - 1)
        ranks = np.array([np.floor(positions), np.ceil(positions)], dtype=np.intp)
        below, above = self._ranked(ranks.ravel()).reshape(ranks.shape)
        between = below + (above - below) * (positions - ranks[0])
        quantiles: Floats = np.where(below == above, below, between)
        return quantiles.reshape(shares.shape)

    def _ranked(self, ranks: Indices) -> Floats:
        """Return the values that a sort would put at these positions."""
        if not len(ranks):
            return np.empty(0)
        if isinstance(self.source, np.ndarray):
            return np.partition(self.source, ranks)[ranks]
        # Radix selection: histograms settle each value's bits from the top, and no row moves.
        found, left, unknown = np.zeros(len(ranks), np.uint64), ranks.copy(), 64
        for width in _DIGITS:
            unknown -= width
            prefixes, which = np.unique(found, return_inverse=True)
            counts = self.reduce(partial(_histograms, prefixes, unknown, width))[which]
            passed = counts.cumsum(axis=1) <= left[:, None]
            left -= (counts * passed).sum(axis=1)
            found = found << np.uint64(width) | passed.sum(axis=1).astype(np.uint64)
        return np.where(found & _SIGN, found ^ _SIGN, ~found).view(np.float64)


def _histograms(prefixes: NDArray[np.uint64], shift: int, width: int, values: Floats) -> Indices:
    """Count the next `width` bits of the values that start with each prefix."""
    bits = values.view(np.uint64)
    keys = np.where(bits & _SIGN, ~bits, bits | _SIGN) >> np.uint64(shift)  # Ordered as floats.
    heads, digits = keys >> np.uint64(width), keys.astype(np.intp) & ((1 << width) - 1)
    return np.array([np.bincount(digits[heads == p], minlength=1 << width) for p in prefixes])
