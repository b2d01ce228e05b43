"""The names outside the data that a formula may use: the caller's, and those of libraries."""

from __future__ import annotations

import importlib
import inspect
import pickle
import sys
from collections import ChainMap
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from negbin.errors import FormulaError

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


def caller_scope(depth: int = 1) -> Mapping[str, Any]:
    """The locals and globals of a caller.

    A `depth` of 0 is the function that calls this one, and 1 is the function that called it.
    """
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame and frame.f_back
    return ChainMap(frame.f_locals, frame.f_globals) if frame else {}


class KeptScope(dict[str, Any]):
    """The names that a formula used. It pickles modules by name, and never fails to pickle.

    A table, as in ``df.x``, is left out of a pickle, since it has columns that no model used.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {name: value for name, value in self.items() if not hasattr(value, "columns")}
        return KeptScope, ({name: _picklable(name, value) for name, value in kept.items()},)


def _picklable(name: str, value: object) -> object:
    if isinstance(value, ModuleType):
        return _Import(value.__name__)
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        # A worker of joblib has a script's functions by value, but the script has them by name.
        is_in_script = getattr(value, "__module__", None) == "__main__"
        return _InScript(name, getattr(value, "__qualname__", "")) if is_in_script else _Lost(name)
    return value


class _Import:
    def __init__(self, module: str) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.module,)


class _InScript:
    def __init__(self, name: str, defined_as: str) -> None:
        self.name, self.defined_as = name, defined_as

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_script, (self.name, self.defined_as)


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
