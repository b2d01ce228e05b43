"""The caller's names that a formula may use."""

from __future__ import annotations

import importlib
import inspect
import pickle
import sys
from collections import ChainMap
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

from negbin.errors import FormulaError


def caller_scope(depth: int = 1) -> Mapping[str, Any]:
    """The locals and globals of a caller.

    A `depth` of 0 is the function that calls this one, and 1 is the function that called it.
    """
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame and frame.f_back
    return ChainMap(frame.f_locals, frame.f_globals) if frame else {}


class KeptScope(dict[str, Any]):
    """The names that a formula used. It pickles modules by name, and never fails to pickle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptScope, ({name: _picklable(name, value) for name, value in self.items()},)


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
