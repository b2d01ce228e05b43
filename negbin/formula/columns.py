"""The values of a variable: numbers, times, a factor or a basis, from any library's column.

Numbers are a NumPy vector in the column's own precision. A missing float is NaN; integers and
logicals with missing values are masked arrays, so that they stay integers and logicals.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo
from typing import Any, TypeAlias, TypeGuard

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from negbin.errors import DataError
from negbin.families.arrays import from_tensor, is_dask
from negbin.matrix import Floats, Indices, Mask

Array: TypeAlias = NDArray[Any]
MISSING, UNSEEN = -1, -2
# Stands in a factor for every level that the fit has not seen.
NEW_LEVEL = "<a new level>"
# Whole numbers below this are exact in float64.
EXACT_INTEGERS = 2**53
# So many rows for each level usually show them all, and then the others need not be read.
_ROWS_A_LEVEL = 16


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
        first = _ROWS_A_LEVEL * len(seen)
        seen.put(self.codes[:first], True)
        if np.count_nonzero(seen[:-1]) < len(self.levels):
            seen[self.codes[first:]] = True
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
        return self.codes_by(positions_of(levels))

    def codes_by(self, position: Mapping[object, int]) -> Indices:
        """The same, where the `position` of each of those levels is at hand."""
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


def positions_of(levels: Iterable[object]) -> dict[object, int]:
    """The position of each level."""
    return {level: index for index, level in enumerate(levels)}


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


def is_narrow(value: object) -> TypeGuard[Array]:
    """Whether this is an array of floats with fewer than 64 bits."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize < 8


def is_time(value: object) -> TypeGuard[Array]:
    """Whether this is an array of dates, times or durations."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "Mm"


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


def read_column(values: Any, name: str) -> Column:
    """Read a Series of any library, an array or a list, sharing its memory where possible."""
    if isinstance(values, (pd.Series, pd.Index)):
        values = values.values if isinstance(values.dtype, np.dtype) else values.array
    elif isinstance(values, (Factor, BasisColumns)):
        return values
    if isinstance(values, np.ndarray):
        return _from_numpy(values, name)
    if isinstance(values, pd.api.extensions.ExtensionArray):
        return _from_pandas(values, name)
    refuse_dask(values, repr(name))
    _refuse_expression(values, name)
    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(values, pyarrow.Array):
        values = pyarrow.chunked_array([values])
    if isinstance(series := nw.from_native(values, series_only=True, pass_through=True), nw.Series):
        return _from_narwhals(series, name)
    if isinstance(values, list | tuple) and any(isinstance(value, str) for value in values):
        return _from_numpy(object_array(values), name)
    try:
        array = np.asarray(from_tensor(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"cannot read {name!r} as one value a row: {error}") from error
    return _from_numpy(array, name)


def constant_column(value: Any, name: str, n_rows: int) -> Column:
    """A column with the same value in every row."""
    if isinstance(value, str):
        return Factor(np.zeros(n_rows, np.intp), np.array([value], object), False, True, False)
    _refuse_expression(value, name)
    one = np.array([value if isinstance(value, (int, float)) else from_tensor(value)])
    return _from_numpy(one if n_rows == 1 else one.repeat(n_rows, axis=0), name)


def refuse_dask(values: object, name: str) -> None:
    """Refuse a Dask collection where the values must be in memory."""
    if is_dask(values):
        raise DataError(
            f"{name} is a Dask collection, but here it must be in memory; call .compute() on it, "
            "or fit a formula to a Dask DataFrame"
        )


def _refuse_expression(values: object, name: str) -> None:
    if (polars := nw.dependencies.get_polars()) and isinstance(values, polars.Expr):
        raise DataError(
            f"{name!r} is a polars expression; write it as text, such as 'age > 60', or pass the "
            "column that it gives"
        )


def _from_numpy(values: Array, name: str) -> Column:
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if values.ndim == 2 and values.shape[1] == 1:
        values = np.ravel(values)
    if values.ndim == 2 and values.dtype.kind in "biuf":
        return BasisColumns.from_columns(floats(values).T)
    if values.ndim != 1:
        raise DataError(f"{name!r} must have one value a row, but its shape is {values.shape}")
    if values.dtype.kind in "biu":
        return values
    if isinstance(values, np.ma.MaskedArray):
        blank: Any = {"f": np.nan, "M": "NaT", "m": "NaT"}.get(values.dtype.kind)
        return _from_numpy(
            values.filled(blank) if blank else np.where(values.mask, np.array(None), values), name
        )
    if values.dtype.kind in "fMm":
        return values
    if values.dtype.kind in "OUST":
        return _from_objects(np.char.decode(values) if values.dtype.kind == "S" else values, name)
    raise DataError(f"{name!r} has the type {values.dtype}, which a model cannot use; convert it")


def _from_objects(values: Array, name: str) -> Column:
    try:
        codes, levels = pd.factorize(values.astype(object, copy=False))
    except TypeError as error:
        raise DataError(f"{name!r} must hold one number or text a row ({error})") from error
    kind = pd.api.types.infer_dtype(levels)
    if kind == "string":
        return Factor(codes, levels, unsorted=True, declared=False)
    if kind in ("integer", "boolean") and (whole := np.array(levels.tolist())).dtype.kind in "biu":
        return with_missing(whole[codes], codes < 0)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal", "empty"):
        numbers = levels.astype(np.float64)
        if kind == "integer" and len(np.unique(numbers)) < len(numbers):
            raise DataError(f"{name!r} has whole numbers beyond 64 bits; convert labels to text")
        return np.append(numbers, np.nan)[codes]
    if kind == "date":
        return np.array([*levels, None], dtype="datetime64[D]")[codes]
    if kind in ("datetime", "datetime64"):
        zones = {str(zone := getattr(time, "tzinfo", None)): zone for time in levels}
        utc = np.asarray(pd.to_datetime(values, utc=True).tz_convert(None))
        zone = zones.popitem()[1] if len(zones) == 1 else UTC
        return utc if zone is None else in_zone(utc, zone)
    if kind in ("timedelta", "timedelta64"):
        return np.asarray(pd.to_timedelta(values))
    merged, texts = pd.factorize(object_array(map(str, levels)))
    return Factor(np.append(merged, MISSING)[codes], texts, unsorted=True, declared=False)


def _from_pandas(values: Any, name: str) -> Column:
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return Factor(values.codes, np.asarray(dtype.categories, object), bool(dtype.ordered))
    if isinstance(dtype, pd.StringDtype):
        codes, levels = values.factorize()
        return Factor(codes, np.asarray(levels, dtype=object), unsorted=True, declared=False)
    if isinstance(dtype, pd.ArrowDtype):
        return read_column(values.__arrow_array__(), name)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return in_zone(np.asarray(values.tz_convert(None)), dtype.tz)
    own = getattr(dtype, "numpy_dtype", None)
    if own is None or dtype.kind not in "biuf":
        return _from_numpy(np.asarray(values), name)
    if dtype.kind == "f":
        return np.asarray(values.to_numpy(own, na_value=np.nan))
    return with_missing(values.to_numpy(own, na_value=own.type()), np.asarray(values.isna()))


def _from_narwhals(series: nw.Series[Any], name: str) -> Column:
    """Read a column of polars or Arrow, which need not have each other installed."""
    dtype = series.dtype
    if isinstance(dtype, nw.Enum):  # It is ordered, as it is after ``to_pandas``.
        codes = series.to_native().to_physical().cast(int).fill_null(MISSING).to_numpy()
        return Factor(codes, object_array(dtype.categories), ordered=True)
    if dtype == nw.Categorical and series.implementation.is_pyarrow():
        return read_column(series.to_native().to_pandas(), name)
    if dtype in (nw.String, nw.Categorical):  # Its own library codes it, with no object a row.
        if series.implementation.is_pyarrow():
            coded = read_column(series.to_native().to_pandas(strings_to_categorical=True), name)
        else:
            levels = series.unique(maintain_order=True).drop_nulls().to_list()
            coded = _from_narwhals(series.cast(nw.String).cast(nw.Enum(levels)), name)
        if isinstance(coded, Factor):
            return Factor(coded.codes, coded.levels, unsorted=True, declared=dtype != nw.String)
    if dtype in (nw.Int128, nw.UInt128):
        return _from_objects(object_array(series.to_list()), name)
    if (dtype == nw.Boolean or dtype.is_integer()) and series.null_count():
        filled = series.fill_null(False if dtype == nw.Boolean else 0).to_numpy()
        return with_missing(filled, series.is_null().to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return in_zone(series.to_numpy(), pd.Timestamp(0, tz=dtype.time_zone).tz)
    return _from_numpy(series.to_native().to_numpy(), name)


def own_series(values: Any) -> pd.Series[Any] | None:
    """A column as a Series of its own values, where reading it as a `Column` would change them."""
    if isinstance(values, pd.Series):
        is_swapped = isinstance(values.dtype, np.dtype) and not values.dtype.isnative
        return None if is_swapped else values
    if isinstance(values := nw.from_native(values, series_only=True, pass_through=True), nw.Series):
        dtype = values.dtype
        if dtype.is_nested() or dtype.is_decimal() or dtype in (nw.Time, nw.Binary, nw.Object):
            return pd.Series(object_array(values.to_list()))
    return None
