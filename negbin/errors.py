"""The exceptions and warnings of negbin, and the checks of arguments that every layer shares."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import wraps
from numbers import Integral
from types import FrameType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np

_Option = TypeVar("_Option")
_Class = TypeVar("_Class", bound=type)

MOST_LISTED = 10
"""A message lists so many rows, so no more labels are fetched from rows kept elsewhere."""


class NegbinError(ValueError):
    """The base of every error that negbin raises."""


class FormulaError(NegbinError):
    """A formula cannot be read, or asks for something that is not supported."""


class DataError(NegbinError):
    """The data cannot give the model that was asked for."""


class ModelFileError(NegbinError):
    """A saved or pickled model cannot be opened."""


class UndefinedError(NegbinError, AttributeError):
    """A quantity has no meaning for this model, so that `hasattr` says that it has none."""


class UnknownKeywordError(NegbinError, TypeError):
    """A call has a keyword that it does not take."""


class MissingPackageError(NegbinError, ImportError):
    """An optional package is not installed."""


class NegbinWarning(UserWarning):
    """The base of every warning that negbin gives."""


class DataWarning(NegbinWarning):
    """The data can be fitted, but may not be what was meant."""


class SeparationWarning(NegbinWarning):
    """Some coefficients have no finite estimate."""


class BoundaryWarning(NegbinWarning):
    """The maximum lies on an edge, where the usual standard errors do not hold."""


class ConvergenceWarning(NegbinWarning):
    """A fit stopped before it reached the maximum."""


def running_version() -> str:
    """Return the package's version, which its top level holds."""
    return str(sys.modules["negbin"].__version__)


def warn(message: str, category: type[NegbinWarning] = NegbinWarning) -> None:
    """Warn, pointing at the first line outside this package."""
    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "negbin":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def one_of(argument: str, value: _Option, options: Collection[object]) -> _Option:
    """Return `value`, or refuse it if it is not among `options`."""
    if not any(isinstance(value, type(option)) and value == option for option in options):
        listed = ", ".join(map(repr, options))
        raise NegbinError(f"{argument}={value!r} is not known; use one of {listed}")
    return value


def flag(argument: str, value: object) -> bool:
    """Return a switch as a bool, or refuse a value such as ``"no"``, which would count as true."""
    if not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
        raise NegbinError(f"{argument}={value!r} is not known; use True or False")
    return bool(value)


def whole_number(argument: str, value: object, least: int, most: int | None = None) -> int:
    """Return `value`, or refuse it if it is not a whole number within these limits."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    kind = f"whole number from {least:,} " + ("up" if most is None else f"to {most:,}")
    if (least, most) == (1, None):
        kind = "positive whole number"
    raise NegbinError(f"{argument} must be a {kind}, not {value!r}")


def quoted(items: Sequence[object], most: int = 12) -> str:
    """Quote the first few items, for a message."""
    return ", ".join(map(repr, items[:most])) + (", ..." if len(items) > most else "")


def unknown_name(kind: str, name: object, names: Sequence[str]) -> NegbinError:
    """Return the error for a name that the fit lacks, which suggests the nearest ones."""
    near = [known for known in names if known.startswith(str(name))][:5]
    near = near or get_close_matches(str(name), names, n=1)
    if near:
        return NegbinError(f"no {kind} {name!r}; did you mean {' or '.join(map(repr, near))}?")
    return NegbinError(f"no {kind} {name!r}; the fit has {quoted(names) or 'none'}")


def read_names(kind: str, given: object, known: Sequence[str]) -> list[str]:
    """Return one name or several as a list, or refuse any that is not among those `known`."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    names = list(cast(Iterable[str], given if is_many else [] if given is None else [given]))
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise unknown_name(kind, name, known)
    return names


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or give the command that installs the `extra` that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"this needs {module}, which could not be imported ({error}); "
            f'install it with: pip install "negbin[{extra}]"'
        ) from error


def listed(items: Sequence[object], total: int | None = None) -> str:
    """Name the first few items, and count the rest. `total` counts any that were left out."""
    rest = (len(items) if total is None else total) - MOST_LISTED
    return ", ".join(map(str, items[:MOST_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def names_replacements(
    instead: Mapping[str, str | Callable[[Any], Any]], methods: Collection[str] = ()
) -> Callable[[_Class], _Class]:
    """Return a decorator for a class that stands where one of statsmodels' would.

    For each member that the class lacks, `instead` says what to use, or has a function that gives
    its value. Keys such as ``"transform="`` say the same for the keywords of the `methods`.
    """

    def missing(self: object, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)  # A property that refuses says why.
        if callable(found := instead.get(name)):
            return found(self)
        if found:
            raise UndefinedError(f"statsmodels' {name} is not in negbin; use {found}")
        near = get_close_matches(name, [member for member in dir(self) if member[0] != "_"], n=1)
        hint = f"; did you mean {near[0]!r}?" if near else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def checked(method: Callable[..., Any]) -> Callable[..., Any]:
        _, *known = inspect.signature(method).parameters

        @wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            for keyword in (keyword for keyword in keywords if keyword not in known):
                remedy = instead.get(f"{keyword}=") or f"it takes {', '.join(known) or 'none'}"
                raise UnknownKeywordError(
                    f"{method.__name__}() got an unexpected keyword argument {keyword!r}; {remedy}"
                )
            return method(*arguments, **keywords)

        return call

    def decorate(kind: Any) -> Any:
        kind.__getattr__ = missing
        for name in methods:
            setattr(kind, name, checked(getattr(kind, name)))
        return kind

    return decorate
