"""What the names in a formula stand for: columns, the caller's variables, and libraries' code."""

from __future__ import annotations

import ast
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError
from negbin.families.arrays import is_dask
from negbin.formula.checks import text_fault
from negbin.formula.columns import (
    BasisColumns,
    Column,
    Factor,
    as_factor,
    floats,
    in_zone,
    is_date,
    is_missing,
    is_narrow,
    read_column,
    to_pandas,
    with_missing,
    zone_of,
)
from negbin.formula.contrasts import Style
from negbin.formula.functions import CONSTANTS
from negbin.formula.state import CallState, RemoteData
from negbin.formula.table import DataTable, Rows

# The kind of a column that only code other than ours can read, such as one of lists.
OBJECTS = "objects"
_KINDS = {"b": "logicals", "m": "durations", "M": "times"}

# After `from numpy import *` or `from patsy import bs`, a formula still gets our log and bs.
_LIBRARIES = frozenset({"numpy", "scipy", "statistics", "patsy", "formulaic", "sklearn", "pandas"})

# All that a formula from a file may reach, besides NumPy's ufuncs. None of these loads or
# evaluates code, or calls a method by its name, as `apply` and `agg` do.
SAFE_IN_NUMPY, SAFE_IN_PANDAS, SAFE_ON_COLUMNS = (
    frozenset(names.split())
    for names in (
        "clip digitize float64 int64 interp isin nan_to_num round select where",
        "Categorical cut isna notna to_datetime to_numeric",
        """
        abs astype between clip fillna isin isna map mask notna replace round to_numpy values where
        cat codes str contains endswith get len lower slice split startswith strip title upper
        dt ceil date day day_name day_of_week day_of_year dayofweek dayofyear days days_in_month
        floor hour is_month_end is_month_start isocalendar minute month month_name normalize
        quarter second strftime to_period total_seconds tz_convert tz_localize week weekday year
        """,
    )
)


def is_safe_attribute(owner: object, name: str) -> bool:
    """Whether a formula that was loaded from a file may read this attribute."""
    if owner is np:
        return name in SAFE_IN_NUMPY or isinstance(vars(np).get(name), np.ufunc)
    if owner is pd:
        return name in SAFE_IN_PANDAS
    library = type(owner).__module__.partition(".")[0]
    return library in ("numpy", "pandas") and name in SAFE_ON_COLUMNS


def is_from_library(value: object) -> bool:
    """Whether this is a library's function, which gives way to ours of the same name."""
    return callable(value) and str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


def is_users_function(value: object) -> bool:
    """Whether this is a function that the caller wrote, which hides ours of the same name."""
    return inspect.isfunction(value) and not is_from_library(value)


class KeptScope(dict[str, Any]):
    """The names that a formula used. It pickles modules by name, and never fails to pickle.

    A table, as in ``df.x``, is left out of a pickle, since it has columns that no model used.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {name: value for name, value in self.items() if not hasattr(value, "columns")}
        return KeptScope, ({name: _picklable(name, value) for name, value in kept.items()},)


def _picklable(name: str, value: object) -> object:
    if isinstance(value, ModuleType):
        return _Deferred(importlib.import_module, (value.__name__,))
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        if getattr(value, "__module__", None) != "__main__":
            return _Lost(name)
        # A worker of joblib has a script's functions by value, but the script has them by name.
        return _Deferred(_from_script, (name, getattr(value, "__qualname__", "")))
    return value


@dataclass
class _Deferred:
    """Is unpickled as the result of a call."""

    function: Callable[..., object]
    arguments: tuple[str, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _from_script(name: str, defined_as: str) -> object:
    return getattr(sys.modules["__main__"], defined_as, _Lost(name))


class _Lost:
    """Stands for a lambda or a local function, so that the rest of a fit can still be saved."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise FormulaError(
            f"the function {self.name!r} could not be pickled with the fit; define it with def at "
            "the top level of a module, and fit again"
        )


@dataclass
class Environment:
    """The table and the names on which expressions are evaluated, at the fit or on new rows.

    At the fit (`learning`), every call that does not give a value for each row, such as
    ``mean(x)``, leaves its value in `state`. New rows take it from there.

    Attributes
    ----------
    table
        The data. Any of the caller's vectors that a variable names become columns of it.
    kinds
        What each column that was read held at the fit. New rows are made to agree.
    kept
        The caller's other names that were used.
    remote
        The whole of the data, if `table` is only a few of its rows.
    taken_from
        The user's table, if `table` is that less its rows of weight 0.
    factors_shown
        How many times code that is not ours was given a factor, and so could see its levels.
    """

    table: DataTable
    scope: Mapping[str, Any]
    style: Style
    state: dict[str, Any] = field(default_factory=dict)
    learning: bool = True
    kinds: dict[str, str] = field(default_factory=dict)
    kept: KeptScope = field(default_factory=KeptScope)
    remote: RemoteData | None = None
    unseen: str = "raise"
    taken_from: Rows | None = None
    columns: dict[str, Column] = field(default_factory=dict, init=False)
    factors_shown: int = field(default=0, init=False)

    def column(self, name: str) -> Column:
        """A column of the data, of the kind that it had at the fit."""
        if name not in self.columns:
            column = self.table.column(name)
            if self.learning:
                self.kinds[name] = _kind_of(column)
                if detail := column.dtype.name if is_narrow(column) else zone_of(column):
                    self.state[f"type of {name}"] = detail
            elif name in self.kinds:
                fitted = self.kinds[name], self.state.get(f"type of {name}")
                given, column = column, _same_kind(self.table, name, column, *fitted)
                if column is not given:
                    self.table = self.table.with_column(name, column)
            self.columns[name] = column
        return self.columns[name]

    def series(self, name: str) -> Any:
        """A column as other code is given it: a copy of the user's own Series."""
        if self.learning:
            self.kinds.setdefault(name, OBJECTS)
            with suppress(DataError):  # Only other code can use a column of lists, for example.
                self.column(name)
        if self.kinds.get(name) != OBJECTS:
            if isinstance(column := self.column(name), BasisColumns):
                return to_pandas(column)
            self.factors_shown += isinstance(column, Factor)
        series, key = self.table.series(name), f"categories of {name}"
        if isinstance(series.dtype, pd.CategoricalDtype) and not self.remote:
            own = series.cat.categories.tolist()
            if self.learning:
                self.state.setdefault(key, (own, bool(series.cat.ordered)))
            fitted, ordered = self.state.get(key, (own, series.cat.ordered))
            # Codes and comparisons must mean what they did at the fit.
            if (own, series.cat.ordered) != (fitted, ordered):
                return series.cat.set_categories(list(dict.fromkeys(fitted + own)), ordered)
        return series

    def is_column(self, name: str) -> bool:
        """Whether a name stands for a column of the data."""
        # New rows may have a column that the fitted ones lacked; it must not hide a constant.
        is_hidden = not self.learning and (name in self.scope or name in CONSTANTS)
        return name in self.kinds or (name in self.table and not is_hidden)

    def has_known_owner(self, name: str) -> bool:
        """Whether a name such as ``day.dt.month`` starts with one that means something."""
        owners = [name[:at] for at, mark in enumerate(name) if mark == "." and at]
        spaces = self.table, self.kinds, self.scope, CONSTANTS
        return any(owner in names for owner in owners for names in spaces)

    def adopt_vector(self, name: str) -> bool:
        """Make a column of the caller's variable, if it has a value for each row."""
        value, table = self.scope[name], self.table
        if is_dask(value):
            raise FormulaError(f"{name!r} is a Dask collection; assign it to the data as a column")
        if not self.learning or self.remote or self.taken_from or hasattr(value, "columns"):
            return False
        if isinstance(value, pd.Series) and len(value) > table.n_rows:
            is_vector = table.has_labels and bool(table.index.isin(value.index).all())
        else:
            is_vector = (
                len(value) if isinstance(value, list) else length_of(value)
            ) == table.n_rows
        if is_vector:
            self.table = table.with_column(name, table.align(value, name)[np.arange(table.n_rows)])
        return is_vector

    def align(self, values: Any, name: str) -> Column:
        """Pair values from outside the data with the rows of the table that the user gave."""
        rows = self.taken_from or Rows(self.table, None)
        return rows.of(rows.table.align(values, name))

    def is_by_row(self, value: Any) -> bool:
        """Whether a value has one entry for each row."""
        return length_of(value) == self.table.n_rows

    def need_whole_column(self, text: str) -> None:
        """Refuse an expression that needs all the rows, if they are not at hand."""
        if self.remote:
            raise FormulaError(
                f"{text} needs all the rows at once, or values from outside the data, and a Dask "
                "partition has neither; make it a column first, or use mean(), sd(), median(), "
                "quantile() or scale(), which are learned over all partitions"
            )

    def forget_since(self, n_known: int) -> None:
        """Drop the values of intermediate steps, which new rows skip and which may hold rows."""
        for key in list(self.state)[n_known:]:
            if key.startswith("value of "):
                del self.state[key]

    def call_state(self, node: ast.expr) -> CallState:
        """The slot in the state that belongs to one call."""
        return CallState(node, self.state, self.style, self.learning, self.remote, self.unseen)


def length_of(value: Any) -> int | None:
    """The number of rows of a column, an array or a table; None for anything else."""
    if isinstance(value, Factor | BasisColumns):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _kind_of(column: Column) -> str:
    """What a column holds, as far as new rows must agree with the fitted ones."""
    if isinstance(column, Factor):
        return "categories" if column.declared else "text"
    if isinstance(column, BasisColumns):
        return f"{len(column.columns)} columns"
    kind = _KINDS.get(column.dtype.kind, "numbers")
    return "dates" if kind == "times" and is_date(column) else kind


def _same_kind(table: DataTable, name: str, column: Column, kind: str, detail: Any) -> Column:
    """Give a column of new rows the kind and detail that it had at the fit, or refuse it."""
    found = _kind_of(column)
    if kind in ("dates", "times"):
        return _same_times(name, column, kind, detail, is_utc=table.is_assigned(name))
    if found != kind:
        column = _converted(name, column, kind, is_ours=table.is_assigned(name))
    if detail and isinstance(column, np.ndarray) and column.dtype == np.float64:
        narrow = column.astype(detail)  # A row of a table has widened them, but lost nothing.
        return narrow if np.array_equal(narrow, column, equal_nan=True) else column
    return column


def _converted(name: str, column: Column, kind: str, *, is_ours: bool) -> Column:
    found = _kind_of(column)
    if kind in ("categories", "text") and not isinstance(column, BasisColumns):
        return replace(as_factor(column), declared=kind == "categories")
    if isinstance(column, Factor) and kind in ("numbers", "logicals"):
        column = read_column(column.values(), name)
        if isinstance(column, Factor):
            raise DataError(f"{name!r} was {kind} in the fit, but {text_fault(column)}")
    if isinstance(column, np.ndarray) and column.dtype.kind not in "Mm":
        if kind == "numbers":
            return floats(column)
        if kind == "logicals" and np.isin(floats(column)[~is_missing(column)], (0, 1)).all():
            return with_missing(floats(column) == 1, is_missing(column))
        if kind == "durations" and (is_ours or is_missing(column).all()):
            return np.asarray(pd.to_timedelta(floats(column), unit="s"))
    raise _other_kind(name, kind, found)


def _same_times(name: str, column: Column, kind: str, zone: Any, *, is_utc: bool) -> Column:
    """Times keep their instants, and are shown in the fit's zone. ISO text is in local time."""
    found, unit = _kind_of(column), "datetime64[D]" if kind == "dates" else "datetime64[us]"
    if found not in ("dates", "times") and is_missing(column).all():
        column, is_utc = np.full(len(column), "NaT", unit), True
    elif isinstance(column, Factor):
        try:
            times = pd.to_datetime(column.values(), format="ISO8601")
            column = read_column(times if times.tz else times.tz_localize(zone), name)
        except Exception:  # pandas and its libraries of time zones each have errors of their own.
            raise _other_kind(name, kind, found) from None
    if not isinstance(column, np.ndarray) or column.dtype.kind != "M":
        raise _other_kind(name, kind, found)
    if (zone is None) != (zone_of(column) is None) and not (is_utc and zone):
        raise DataError(
            f"{name!r} had {f'the time zone {zone}' if zone else 'no time zone'} in the fit, but "
            f"has {zone_of(column) or 'none'} in the new rows; convert it with .dt.tz_localize()"
        )
    column = column if _kind_of(column) == kind else column.astype(unit)
    return column if zone_of(column) == zone else in_zone(column, zone)


def _other_kind(name: str, kind: str, found: str) -> DataError:
    return DataError(f"{name!r} was {kind} in the fit, but is {found} in the new rows; convert it")
