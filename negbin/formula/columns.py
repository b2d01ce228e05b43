"""The values of a variable: numbers, times, a factor or a basis.

Numbers are a NumPy vector in the column's own precision. A missing float is NaN; integers and
logicals with missing values are masked arrays, so that they stay integers and logicals.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from negbin.errors import DataError
from negbin.matrix import Floats, Indices, Mask

Array: TypeAlias = NDArray[Any]
MISSING, UNSEEN = -1, -2
# Stands in a factor for every level that the fit has not seen.
NEW_LEVEL = "<a new level>"
# Whole numbers below this are exact in float64.
EXACT_INTEGERS = 2**53
# So many rows usually show every level, and then the others need not be read.
_FIRST_ROWS = 2**14


@dataclass(frozen=True, eq=False)
class Factor:
    """A categorical variable.

    Attributes
    ----------
    codes
        The position of each row's value in `levels`, or -1 where it is missing.
    unsorted
        The levels are text in order of appearance; a style has yet to sort them.
    declared
        The user said that this is a factor; it is not just a column of text.
    contrast
        The `Contrast` that the formula chose for it, if any.
    multiplier
        A number for each row that multiplies its dummy, as in ``i(year, treated)``.
    """

    codes: NDArray[np.integer[Any]]
    levels: Array
    ordered: bool = False
    unsorted: bool = False
    declared: bool = True
    contrast: Any = None
    multiplier: Floats | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Indices | Mask | slice) -> Factor:
        multiplier = None if self.multiplier is None else self.multiplier[rows]
        return replace(self, codes=self.codes[rows], multiplier=multiplier)

    def used(self) -> Mask:
        """Which levels occur."""
        seen = np.zeros(len(self.levels) + 1, dtype=bool)  # the last is for the missing code
        seen.put(self.codes[:_FIRST_ROWS], True)
        if len(self.codes) > _FIRST_ROWS and not seen[:-1].all():
            seen.put(self.codes[_FIRST_ROWS:], True)
        return seen[:-1]

    def select(self, positions: Indices) -> Factor:
        """Keep the levels at these positions, in this order; the others become missing."""
        lookup = np.full(len(self.levels) + 1, MISSING)
        lookup[positions] = np.arange(len(positions))
        return replace(
            self, codes=lookup.take(self.codes), levels=self.levels[positions], unsorted=False
        )

    def drop_unused(self) -> Factor:
        """Keep the levels that occur."""
        if (used := self.used()).all():
            return self
        return replace(self.select(np.flatnonzero(used)), unsorted=self.unsorted)

    def codes_in(self, levels: Iterable[object]) -> Indices:
        """Each row's position among other `levels`: -1 if missing, -2 if it is not there."""
        position = {level: index for index, level in enumerate(levels)}
        lookup = [position.get(level, UNSEEN) for level in self.levels.tolist()]
        return np.array([*lookup, MISSING], dtype=np.intp).take(self.codes)

    def values(self) -> Array:
        """Each row's level, or None."""
        return np.append(self.levels.astype(object), np.array([None])).take(self.codes)


@dataclass(frozen=True, eq=False)
class BasisColumns:
    """A variable of several columns, such as a spline, and the suffixes that R gives them."""

    columns: Floats
    suffixes: tuple[str, ...]

    @classmethod
    def from_columns(cls, columns: Iterable[Array], suffixes: Iterable[str] = ()) -> BasisColumns:
        """Stack columns, which are numbered from 1 unless they have names."""
        rows = columns if isinstance(columns, np.ndarray) else list(columns)
        stacked = np.array(rows, dtype=np.float64, order="C")
        return cls(stacked, tuple(suffixes) or tuple(map(str, range(1, len(stacked) + 1))))

    def __len__(self) -> int:
        return int(self.columns.shape[1])

    def __getitem__(self, rows: Indices | Mask | slice) -> BasisColumns:
        return BasisColumns(self.columns[:, rows], self.suffixes)


class ZonedTimes(np.ndarray[Any, Any]):
    """Times in UTC, with the time zone in which their column shows them."""

    zone: tzinfo | None

    def __array_finalize__(self, source: Any) -> None:
        self.zone = getattr(source, "zone", None)

    def __array_wrap__(self, result: Any, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(result)

    def __reduce__(self) -> tuple[Any, ...]:
        return in_zone, (np.asarray(self), self.zone)


def in_zone(utc: Array, zone: tzinfo | None) -> Array:
    """Attach a time zone to times in UTC."""
    times = utc.view(ZonedTimes)
    times.zone = zone
    return times


def zone_of(column: object) -> tzinfo | None:
    """The time zone of a column, if it has one."""
    return column.zone if isinstance(column, ZonedTimes) else None


Column: TypeAlias = Array | Factor | BasisColumns


def object_array(items: Iterable[object]) -> Array:
    """A vector of the items as they are, even if they are tuples."""
    return np.fromiter(items, dtype=object)


def with_missing(values: Array, missing: Mask) -> Array:
    """Mark integers or logicals as missing."""
    return np.ma.MaskedArray(values, missing) if missing.any() else values


def floats(values: Array) -> Floats:
    """Numbers as float64. As in R, a date counts days and a time seconds, from 1970."""
    if values.dtype.kind in "Mm":
        elapsed = values - np.datetime64("1970-01-01") if values.dtype.kind == "M" else values
        return np.asarray(elapsed / np.timedelta64(1, "D" if is_date(values) else "s"))
    converted = values.astype(np.float64, copy=False)
    return converted.filled(np.nan) if isinstance(converted, np.ma.MaskedArray) else converted


def is_narrow(value: object) -> bool:
    """Whether this is an array of floats with fewer than 64 bits."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize < 8


def is_date(values: Array) -> bool:
    """Whether times are whole days."""
    return np.datetime_data(values.dtype)[0] in ("D", "W", "M", "Y")


def is_missing(column: Column) -> Mask:
    """Which rows have no value."""
    if isinstance(column, Factor):
        return column.codes < 0
    if isinstance(column, BasisColumns):
        return np.asarray(np.isnan(column.columns).any(axis=0))
    return np.isnan(column) if column.dtype.kind in "fMm" else np.ma.getmaskarray(column)


def is_same(first: Column, second: Column) -> bool:
    """Whether two columns have the same values, but for rounding."""
    if isinstance(first, Factor) and isinstance(second, Factor):
        return np.array_equal(first.values(), second.values()) and (
            first.multiplier is None
            or second.multiplier is None
            or is_same(first.multiplier, second.multiplier)
        )
    if isinstance(first, Factor) or isinstance(second, Factor):
        return bool(is_missing(first).all() and is_missing(second).all())
    left, right = (s.columns if isinstance(s, BasisColumns) else floats(s) for s in (first, second))
    return left.shape == right.shape and np.allclose(left, right, atol=0, equal_nan=True)


def as_factor(column: Array | Factor) -> Factor:
    """Make a level of each distinct value. A logical always has both of its levels."""
    if isinstance(column, Factor):
        return column
    if not isinstance(column, np.ndarray) or column.ndim != 1:
        raise DataError("a factor is made from one column of the data")
    if column.dtype.kind == "b":
        return Factor(np.ma.filled(column.astype(np.intp), MISSING), np.array([False, True]))
    values = np.asarray(column)
    codes, levels = factorized(floats(values) if values.dtype.kind == "f" else values)
    if values.dtype.kind in "Mm":
        times = to_pandas(in_zone(levels, zone) if (zone := zone_of(column)) else levels)
        is_day = values.dtype.kind == "M" and is_date(values)
        return Factor(codes, (times.dt.date if is_day else times).to_numpy(object))
    if is_narrow(values):  # The level is the 0.1 that the user sees, not 0.10000000149.
        return Factor(codes, levels.astype(values.dtype).astype(str).astype(np.float64))
    if isinstance(column, np.ma.MaskedArray):
        return Factor(np.where(is_missing(column), MISSING, codes), levels).drop_unused()
    return Factor(codes, levels)


def factorized(values: Array) -> tuple[Indices, Array]:
    """Return codes and sorted levels. Small whole numbers index a table, which beats hashing."""
    if values.dtype.kind != "i" or not (
        values.min(initial=0) == 0 <= values.max(initial=-1) < 2 * len(values)
    ):
        return pd.factorize(values, sort=True)
    is_level = np.bincount(values) > 0
    return (np.cumsum(is_level) - 1).take(values), np.flatnonzero(is_level).astype(values.dtype)


def to_pandas(column: Column) -> Any:
    """A copy of the column as a Series, or of a basis as an array."""
    if isinstance(column, BasisColumns):
        return column.columns.T.copy()
    if isinstance(column, Factor) and not column.declared:
        return pd.Series(column.values())
    if isinstance(column, Factor) and column.unsorted:
        return pd.Series(column.values(), dtype="category")
    if isinstance(column, Factor):
        dtype = pd.CategoricalDtype(column.levels.tolist(), column.ordered)
        return pd.Series(pd.Categorical.from_codes(column.codes, dtype=dtype), copy=True)
    if zone := zone_of(column):
        return pd.Series(np.asarray(column), copy=True).dt.tz_localize(UTC).dt.tz_convert(zone)
    if not isinstance(column, np.ma.MaskedArray):
        return pd.Series(column, copy=True)
    if column.dtype.kind == "b":
        return pd.Series(pd.arrays.BooleanArray(column.data, is_missing(column), copy=True))
    if (np.abs(floats(column)) >= EXACT_INTEGERS).any():
        return pd.Series(pd.arrays.IntegerArray(column.data, is_missing(column), copy=True))
    return pd.Series(floats(column))
