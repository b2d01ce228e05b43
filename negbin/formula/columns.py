"""The values of a variable: numbers, a factor or a basis, from any library's column.

Numbers are a NumPy vector. A missing float is NaN; integers and logicals with missing values are
masked arrays, so that they stay integers and logicals.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from negbin.errors import DataError
from negbin.families.arrays import from_tensor
from negbin.matrix import Floats, Indices, Mask

if TYPE_CHECKING:
    from negbin.formula.contrasts import Contrast

Array: TypeAlias = NDArray[Any]
MISSING, UNSEEN = -1, -2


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
    """

    codes: NDArray[np.integer[Any]]
    levels: Array
    ordered: bool = False
    unsorted: bool = False
    declared: bool = True
    contrast: Contrast | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Indices | Mask | slice) -> Factor:
        return replace(self, codes=self.codes[rows])

    def used(self) -> Mask:
        """Which levels occur."""
        seen = np.zeros(len(self.levels) + 1, dtype=bool)  # the last is for the missing code
        seen.put(self.codes, True)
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
        return replace(self.select(np.flatnonzero(self.used())), unsorted=self.unsorted)

    def codes_in(self, levels: Iterable[object]) -> Indices:
        """Each row's position among other `levels`: -1 if missing, -2 if it is not there."""
        position = {level: index for index, level in enumerate(levels)}
        lookup = [position.get(level, UNSEEN) for level in self.levels.tolist()]
        return np.array([*lookup, MISSING], dtype=np.intp).take(self.codes)

    def values(self) -> Array:
        """Each row's level, or None."""
        return np.append(self.levels.astype(object), np.array([None])).take(self.codes)


@dataclass(frozen=True, eq=False)
class Basis:
    """A variable of several columns, such as a spline, and the suffixes that R gives them."""

    columns: Floats
    suffixes: tuple[str, ...]

    @classmethod
    def of(cls, columns: Iterable[Array], suffixes: Iterable[str] = ()) -> Basis:
        """Stack columns, which are numbered from 1 unless they have names."""
        stacked = np.array(list(columns), dtype=np.float64)
        return cls(stacked, tuple(suffixes) or tuple(map(str, range(1, len(stacked) + 1))))

    def __len__(self) -> int:
        return int(self.columns.shape[1])

    def __getitem__(self, rows: Indices | Mask | slice) -> Basis:
        return Basis(self.columns[:, rows], self.suffixes)


Column: TypeAlias = Array | Factor | Basis


def read_column(values: Any, name: str) -> Column:
    """Read a Series, an Arrow or NumPy array or a list, sharing its memory where possible."""
    if isinstance(values, (pd.Series, pd.Index)):
        values = values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    if isinstance(values, np.ndarray):
        return _from_numpy(values, name)
    if isinstance(values, pd.api.extensions.ExtensionArray):
        return _from_pandas(values, name)
    if isinstance(values, Factor | Basis):
        return values
    refuse_dask(values, repr(name))
    library = type(values).__module__.partition(".")[0]
    if library == "pyarrow":
        return read_column(values.to_pandas(types_mapper=pd.ArrowDtype), name)
    if library == "polars" and hasattr(values, "dtype"):
        return _from_polars(values, name)
    if isinstance(values, list | tuple) and any(isinstance(value, str) for value in values):
        return _from_numpy(object_array(values), name)
    try:
        return _from_numpy(np.asarray(from_tensor(values)), name)
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"cannot read {name!r} as one value a row: {error}") from error


def is_dask(values: object) -> bool:
    """Whether this is a Dask collection, which NumPy would silently compute."""
    return hasattr(type(values), "__dask_graph__")


def refuse_dask(values: object, name: str) -> None:
    """Refuse a Dask collection where the values must be in memory."""
    if is_dask(values):
        raise DataError(
            f"{name} is a Dask collection, but here it must be in memory; call .compute() on it, "
            "or fit a formula to a Dask DataFrame"
        )


def _from_numpy(values: Array, name: str) -> Column:
    if values.ndim == 2 and values.shape[1] == 1:
        values = np.ravel(values)
    if values.ndim == 2 and values.dtype.kind in "biuf":
        return Basis.of(floats(values).T)
    if values.ndim != 1:
        raise DataError(f"{name!r} must have one value a row, but its shape is {values.shape}")
    if values.dtype.kind in "biuM":
        return values
    if values.dtype.kind == "f":
        return floats(values) if isinstance(values, np.ma.MaskedArray) else values
    if values.dtype.kind in "OUST":
        return _from_objects(values.astype(str) if values.dtype.kind == "S" else values, name)
    remedy = "divide it by a unit of time" if values.dtype.kind == "m" else "convert it to floats"
    raise DataError(f"{name!r} has the type {values.dtype}, which a model cannot use; {remedy}")


def _from_objects(values: Array, name: str) -> Column:
    try:
        codes, levels = pd.factorize(values.astype(object, copy=False))
    except TypeError as error:
        raise DataError(f"{name!r} must hold one number or text a row ({error})") from error
    kind = pd.api.types.infer_dtype(levels)
    if kind == "string":
        return Factor(codes, levels, unsorted=True, declared=False)
    if kind in ("integer", "boolean"):
        return with_missing(np.array(levels.tolist())[codes], codes < 0)
    if kind in ("floating", "mixed-integer-float", "decimal", "empty"):
        return np.append(levels.astype(np.float64), np.nan)[codes]
    if kind == "date":
        return np.array([*levels, None], dtype="datetime64[D]")[codes]
    if kind in ("datetime", "datetime64"):
        return read_column(pd.to_datetime(values, utc=True), name)
    if kind == "timedelta":
        return read_column(pd.to_timedelta(values), name)
    merged, texts = pd.factorize(object_array(map(str, levels)))
    return Factor(np.append(merged, MISSING)[codes], texts, unsorted=True, declared=False)


def _from_pandas(values: Any, name: str) -> Column:
    dtype = values.dtype
    if isinstance(dtype, pd.StringDtype):
        codes, levels = values.factorize()
        return Factor(codes, np.asarray(levels, dtype=object), unsorted=True, declared=False)
    if isinstance(values, pd.Categorical):
        return Factor(values.codes, np.asarray(dtype.categories.array, object), bool(dtype.ordered))
    if isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "index_type"):
        return read_column(values.__arrow_array__().to_pandas(), name)
    if dtype.kind == "f":
        return np.asarray(values.to_numpy(np.float64, na_value=np.nan))
    if dtype.kind in "biu":
        kind = bool if dtype.kind == "b" else int
        filled = values.to_numpy(kind, na_value=kind())
        return with_missing(filled, np.asarray(values.isna()))
    if isinstance(dtype, pd.DatetimeTZDtype):
        return np.asarray(values.tz_convert(None))
    return _from_objects(values.to_numpy(dtype=object), name)


def _from_polars(values: Any, name: str) -> Column:
    kind = values.dtype.base_type().__name__
    if kind == "Enum":
        codes = values.to_physical().cast(int).fill_null(MISSING).to_numpy()
        return Factor(codes, values.dtype.categories.to_numpy())
    if values.has_nulls() and (kind == "Boolean" or values.dtype.is_integer()):
        filled = values.fill_null(strategy="zero").to_numpy()
        return with_missing(filled, values.is_null().to_numpy())
    column = _from_numpy(values.to_numpy(), name)
    if kind == "Categorical" and isinstance(column, Factor):
        return replace(column, declared=True)
    return column


def object_array(items: Iterable[object]) -> Array:
    """A vector of the items as they are, even if they are tuples."""
    return np.fromiter(items, dtype=object)


def with_missing(values: Array, missing: Mask) -> Array:
    """Mark integers or logicals as missing."""
    return np.ma.MaskedArray(values, missing) if missing.any() else values


def floats(values: Array) -> Floats:
    """Numbers as float64. As in R, a date counts days and a time seconds, from 1970."""
    if values.dtype.kind == "M":
        unit = np.timedelta64(1, "D") if is_date(values) else np.timedelta64(1, "s")
        return np.asarray((values - np.datetime64("1970-01-01")) / unit)
    converted = values.astype(np.float64, copy=False)
    return converted.filled(np.nan) if isinstance(converted, np.ma.MaskedArray) else converted


def is_date(values: Array) -> bool:
    """Whether times are whole days."""
    return np.datetime_data(values.dtype)[0] in ("D", "W", "M", "Y")


def is_missing(column: Column) -> Mask:
    """Which rows have no value."""
    if isinstance(column, Factor):
        return column.codes < 0
    if isinstance(column, Basis):
        return np.asarray(np.isnan(column.columns).any(axis=0))
    return np.isnan(column) if column.dtype.kind in "fM" else np.ma.getmaskarray(column)


def is_same(first: Column, second: Column) -> bool:
    """Whether two columns have the same values, but for rounding."""
    if isinstance(first, Factor) and isinstance(second, Factor):
        return np.array_equal(first.values(), second.values())
    if isinstance(first, Factor) or isinstance(second, Factor):
        return False
    left, right = (s.columns if isinstance(s, Basis) else floats(s) for s in (first, second))
    return left.shape == right.shape and np.allclose(left, right, atol=0, equal_nan=True)


def as_factor(column: Array | Factor) -> Factor:
    """Make a level of each distinct value. A logical always has both of its levels."""
    if isinstance(column, Factor):
        return column
    values = np.ma.getdata(column)
    if values.dtype.kind == "b":
        return Factor(np.ma.filled(column.astype(np.intp), MISSING), np.array([False, True]))
    codes, levels = pd.factorize(floats(values) if values.dtype.kind == "f" else values, sort=True)
    if values.dtype.kind == "M":
        times = pd.DatetimeIndex(levels)
        return Factor(codes, times.date if is_date(values) else times.to_numpy(object))
    if isinstance(column, np.ma.MaskedArray):
        return Factor(np.where(is_missing(column), MISSING, codes), levels).drop_unused()
    return Factor(codes, levels)


def to_pandas(column: Column) -> Any:
    """A copy of the column, as a Series (or a basis as an array), for a user's own functions."""
    if isinstance(column, Basis):
        return column.columns.T.copy()
    if isinstance(column, Factor) and column.unsorted:
        return pd.Series(column.values())
    if isinstance(column, Factor):
        dtype = pd.CategoricalDtype(column.levels.tolist(), column.ordered)
        return pd.Series(pd.Categorical.from_codes(column.codes, dtype=dtype), copy=True)
    if isinstance(column, np.ma.MaskedArray) and column.dtype.kind == "b":
        return pd.Series(pd.arrays.BooleanArray(column.data, np.ma.getmaskarray(column), True))
    if isinstance(column, np.ma.MaskedArray) or column.dtype.kind == "f":
        return pd.Series(floats(column), copy=True)
    return pd.Series(column.astype(np.int64) if column.dtype.kind in "iu" else column, copy=True)
