"""Transform state: what a call such as ``scale(x)`` learns at the fit, and keeps for new rows."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from negbin.errors import DataError, FormulaError
from negbin.formula.columns import MISSING, UNSEEN, Factor
from negbin.formula.contrasts import Style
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
    def from_values(cls, values: Floats) -> Extent:
        """Measure values that are all there."""
        low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
        return cls(len(values), values.sum(), low, high)

    def merged(self, other: Extent) -> Extent:
        """Return the extent of both sets."""
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Extent(self.size + other.size, self.total + other.total, low, high)


@dataclass(frozen=True)
class Sample:
    """The values that a transform learns from. `source` holds them, or reduces over them."""

    source: Floats | Reduce

    def where(self, keep: Callable[[Floats], Any]) -> Sample:
        """Return the values that pass a test."""
        source = self.source
        if isinstance(source, np.ndarray):
            return Sample(source[keep(source)])
        return Sample(lambda function, combine: source(lambda x: function(x[keep(x)]), combine))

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
        extent = self.reduce(Extent.from_values, Extent.merged)
        if not extent.size:
            raise DataError("all of its values are missing; fill them in, or remove the term")
        return extent

    def finite(self) -> Sample:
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


class RemoteData(Protocol):
    """The whole of the data, where the table at hand is only a few of its rows."""

    def holds(self, node: ast.expr, values: Floats) -> bool:
        """Tell whether what a call was given is a column, and not a constant."""

    def column(self, node: ast.expr, position: int) -> Reduce:
        """Return the way to reduce over one of the columns that a call learns from."""

    def factor(self, node: ast.expr) -> Factor:
        """Return the factor that a call learns from, on rows that have all its levels."""


class UnlearnedError(Exception):
    """A part of the data has reached a call that is still to learn from `values`."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values


@dataclass(frozen=True)
class CallState:
    """One call, such as ``scale(x)``, with its slot in the state of a design.

    Attributes
    ----------
    unseen
        What becomes of a level that the fit has not seen: see `Spec.encode`.
    """

    node: ast.expr
    state: dict[str, Any]
    style: Style
    learning: bool
    remote: RemoteData | None = None
    unseen: str = "raise"

    def remember(
        self, learn: Callable[..., _Result], *columns: Floats, skip_missing: bool = True
    ) -> _Result:
        """At the fit, call `learn` with a `Sample` of each column; later, return what it gave.

        What is learned must be numbers, text or arrays, or lists and dicts of them, to be saved.
        """
        samples = (self._sample(values, at, skip_missing) for at, values in enumerate(columns))
        return self._once(lambda: learn(*samples), columns)

    def remember_levels(self, learn: Callable[[Factor], _Result], factor: Factor) -> _Result:
        """As `remember`, but `learn` is given a factor that has every level, in order."""

        def from_whole() -> _Result:
            return learn(self.style.sort(self.remote.factor(self.node) if self.remote else factor))

        return self._once(from_whole, (factor,))

    def fix_levels(self, factor: Factor) -> Factor:
        """Give a factor the levels that it had at the fit, for uses that depend on their order."""
        levels, ordered = self.remember_levels(lambda whole: (whole.levels, whole.ordered), factor)
        codes = factor.codes_in(levels.tolist())
        if (is_new := codes == UNSEEN).any():
            if self.unseen == "raise":
                raise DataError(
                    f"the fit has not seen the level {factor.values()[np.argmax(is_new)]!r}; "
                    "drop or recode those rows, or predict with unseen='nan'"
                )
            codes[is_new] = MISSING if self.unseen == "nan" else 0
        return Factor(codes, levels, ordered, contrast=factor.contrast)

    def _once(self, learn: Callable[[], _Result], values: tuple[Any, ...]) -> _Result:
        key = source_of(self.node)
        if key not in self.state:
            if not self.learning:
                raise UnlearnedError(values)
            self.state[key] = learn()
        return cast(_Result, self.state[key])

    def _sample(self, values: Floats, position: int, skip_missing: bool) -> Sample:
        sample = Sample(values)
        if self.remote and self.remote.holds(self.node, values):
            sample = Sample(self.remote.column(self.node, position))
        if not skip_missing and sample.reduce(lambda values: np.isnan(values).sum()):
            raise DataError("a value is missing, so with na.rm=FALSE the result is missing too")
        return sample.where(lambda values: ~np.isnan(values))


@lru_cache(maxsize=1024)
def source_of(node: ast.expr) -> str:
    """The text of an expression, which is its key in the state."""
    return ast.unparse(node)
