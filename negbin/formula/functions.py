"""The operators, functions and constants that every formula knows.

They follow R's rules: numbers are doubles, and a missing value gives a missing result.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from datetime import date, datetime, timedelta
from functools import partial, reduce
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import special

from negbin.errors import DataError, FormulaError
from negbin.formula.checks import text_fault
from negbin.formula.columns import (
    EXACT_INTEGERS,
    Array,
    BasisColumns,
    Factor,
    floats,
    is_date,
    is_missing,
    is_narrow,
    object_array,
    read_column,
    to_pandas,
    with_missing,
    zone_of,
)
from negbin.formula.contrasts import CONTRASTS, r_text
from negbin.formula.state import CallState, Extent, Sample
from negbin.matrix import Floats, Mask

ARITHMETIC: dict[type[ast.AST], np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# A sequence in a formula lists levels or breaks, so it is never this long.
MAX_SEQUENCE = 1_000_000
# R's seq() allows this much rounding in its count of steps.
_SEQUENCE_FUZZ = 1e-10

RESERVED: dict[str, Any] = {
    "TRUE": True,
    "FALSE": False,
    "True": True,
    "False": False,
    "NULL": None,
    "None": None,
    "NaN": np.nan,
    "NA": np.nan,
    "Inf": np.inf,
}
# Unlike the reserved words, these give way to a column or a variable of the caller.
CONSTANTS: dict[str, Any] = {"T": True, "F": False, "pi": math.pi, "np": np, "pd": pd, **CONTRASTS}
# R's C(g, sum) names a contrast without its prefix.
CONTRAST_NICKNAMES = ("treatment", "sum", "helmert", "poly", "SAS")


def numbers(value: Any) -> Floats:
    """A column or a constant as float64. A basis has shape (columns, rows)."""
    if isinstance(value, BasisColumns):
        return value.columns
    if isinstance(value, date | timedelta):
        value = read_column([value], "a time")[0]  # type: ignore[index]
    if isinstance(value, Factor):
        raise DataError(f"it needs numbers, but {text_fault(value)}")
    array = np.asanyarray(value)
    if array.dtype.kind not in "biufMm":
        raise DataError(f"it needs numbers, not {value!r}")
    return floats(array)


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function of floats to each row."""
    result = function(*map(numbers, operands))
    basis = next((operand for operand in operands if isinstance(operand, BasisColumns)), None)
    return result if basis is None else BasisColumns(result, basis.suffixes)


def arithmetic(function: np.ufunc, *operands: Any, widen: bool = True) -> Any:
    """Compute in floats, which cannot wrap round; whole numbers then stay whole, for labels.

    Without `widen`, columns of float32 keep their precision, as they do in pandas.
    """
    if _are_times(*operands):
        return _time_arithmetic(function, operands)
    if not widen and (narrow := _in_own_precision(*operands)):
        return function(*narrow)
    result = apply(function, *operands)
    if function is np.divide or not all(map(_is_integer, operands)):
        return result
    is_exact = (np.abs(result) < EXACT_INTEGERS) & (result == np.rint(result))
    return result.astype(np.int64) if is_exact.all() else result


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) or (hasattr(value, "dtype") and value.dtype.kind in "biu")


def _in_own_precision(*operands: Any) -> list[Array]:
    """Round constants as the float32 columns beside them were; empty if there are others."""
    columns = [
        value for value in operands if isinstance(value, Factor | BasisColumns) or np.ndim(value)
    ]
    if not columns or not all(map(is_narrow, columns)):
        return []
    return [numbers(value).astype(np.result_type(*columns)) for value in operands]


def _is_time(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "Mm"
    return is_array or isinstance(value, date | timedelta | pd.offsets.BaseOffset)


def _are_times(*operands: Any) -> bool:
    """Whether the operands are times or durations, some of which may be written as text."""
    return any(map(_is_time, operands)) and all(_is_time(v) or isinstance(v, str) for v in operands)


def _as_pandas_times(*operands: Any) -> list[Any]:
    """Make Series of the columns. A constant without a zone is in the local time of the column."""
    zone = next(filter(None, map(zone_of, operands)), None)
    has_duration = any(isinstance(v, np.ndarray) and v.dtype.kind == "m" for v in operands)

    def converted(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return to_pandas(value)
        if isinstance(value, str) and has_duration:
            return pd.Timedelta(value)
        if not isinstance(value, str | date | np.datetime64):
            return value
        time = pd.Timestamp(value)
        return time if time.tzinfo else time.tz_localize(zone)

    return list(map(converted, operands))


def _time_arithmetic(function: np.ufunc, operands: tuple[Any, ...]) -> Any:
    """Leave the calendar to pandas. What comes of dates alone still counts days."""
    result = function(*_as_pandas_times(*operands))
    if not isinstance(result, pd.Series):
        return result
    column = cast(Array, read_column(result, "a time"))
    has_clock = any(
        not is_date(value) if isinstance(value, np.ndarray) else isinstance(value, datetime)
        for value in operands
    )
    if has_clock or column.dtype.kind not in "Mm":
        return column
    days = column.astype(f"{column.dtype.kind}8[D]")
    return days if np.array_equal(days, column, equal_nan=True) else column


def compare(call: CallState, relation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Compare by row, in the columns' own precision; the answer is missing where either side is."""
    if isinstance(left, Factor) or isinstance(right, Factor):
        return _compare_levels(call, relation, left, right)
    if isinstance(left, pd.Series) or isinstance(right, pd.Series):  # Periods are left to pandas.
        return _compare_in_pandas(relation, left, right)
    if _are_times(left, right):
        return _compare_in_pandas(relation, *_as_pandas_times(left, right))
    if relation in (operator.eq, operator.ne):
        left, right = (float(side) if isinstance(side, str) else side for side in (left, right))
    sides = _in_own_precision(left, right) or [numbers(left), numbers(right)]
    missing = np.isnan(sides[0]) | np.isnan(sides[1])
    if _is_integer(left) and _is_integer(right):  # Floats would merge identifiers of 17 digits.
        sides = [np.asarray(left), np.asarray(right)]
    return with_missing(relation(*sides), missing)


def _compare_in_pandas(relation: Callable[[Any, Any], Any], left: Any, right: Any) -> Array:
    missing = np.asarray(pd.isna(left) | pd.isna(right))
    return with_missing(np.asarray(relation(left, right)), missing)


def _compare_levels(
    call: CallState, relation: Callable[[Any, Any], Any], left: Any, right: Any
) -> Any:
    sides = (left, right)
    factors = [side for side in sides if isinstance(side, Factor)]
    missing = np.logical_or.reduce([is_missing(factor) for factor in factors])
    if relation in (operator.eq, operator.ne):
        if len(factors) == 2:
            same = left.codes_in(right.levels.tolist()) == right.codes
        else:
            other = right if left is factors[0] else left
            if np.ndim(other):
                raise DataError("it compares a factor with numbers; use %in% for several values")
            same = is_in(factors[0], [other])
        return with_missing(relation(same, True), missing)
    factor = call.fix_levels(factors[0])
    if len(factors) == 2 or not factor.ordered:
        raise DataError(f"< and > need numbers or an ordered factor, but {text_fault(factor)}")
    texts = list(map(r_text, factor.levels.tolist()))
    ranks = [factor.codes if side is factors[0] else texts.index(r_text(side)) for side in sides]
    return with_missing(relation(*ranks), missing)


def is_in(value: Any, choices: Any) -> Mask:
    """R's ``%in%``, which is never missing and matches numbers with their text."""
    choices = constants(choices)
    if isinstance(value, pd.Series):
        return np.asarray(np.any([value == choice for choice in choices], axis=0))
    if isinstance(value, Factor):
        texts = {r_text(choice) for choice in choices if choice == choice}
        found = [r_text(level) in texts for level in value.levels.tolist()]
        lookup: Mask = np.array([*found, any(choice != choice for choice in choices)])
        return lookup.take(value.codes)
    if _are_times(value, *choices):
        times, *wanted = _as_pandas_times(value, *choices)
        return np.asarray(times.isin(wanted))
    if _is_integer(value) and all(map(_is_integer, choices)):
        return np.asarray(np.isin(np.asarray(value), choices) & ~is_missing(np.asanyarray(value)))
    values = value if is_narrow(value) else numbers(value)
    among = np.array(choices, dtype=values.dtype)
    return np.asarray(np.isin(values, among) | (np.isnan(values) & np.isnan(among).any()))


def constants(value: Any) -> list[Any]:
    """One constant or several, as a list."""
    if isinstance(value, Factor):
        return list(value.values())
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)


def truth(value: Any) -> tuple[Mask, Mask]:
    """Where a value is known to be true, and where it is known to be false."""
    values = numbers(value)
    return np.abs(values) > 0, values == 0


def negate(value: Any) -> Array:
    """R's ``!``."""
    true, false = truth(value)
    return with_missing(false, ~(true | false))


def both(left: Any, right: Any) -> Array:
    """R's ``&``: false if either is false, even where the other is missing."""
    (left_true, left_false), (right_true, right_false) = truth(left), truth(right)
    true, false = left_true & right_true, left_false | right_false
    return with_missing(true, ~(true | false))


def either(left: Any, right: Any) -> Array:
    """R's ``|``."""
    return negate(both(negate(left), negate(right)))


def ifelse(test: Any, yes: Any, no: Any) -> Any:
    """Choose by row; the answer is missing where the test is."""
    true, false = truth(test)
    if any(isinstance(value, str | Factor) for value in (yes, no)):
        chosen = np.where(true, _texts(yes), np.where(false, _texts(no), np.array(None)))
        return read_column(chosen, "ifelse")
    result = np.where(true, numbers(yes), np.where(false, numbers(no), np.nan))
    kinds = {np.asanyarray(value).dtype.kind for value in (yes, no) if value is not np.nan}
    if kinds and kinds <= set("biu"):
        missing = np.isnan(result)
        whole = np.where(missing, 0, result).astype(bool if kinds == {"b"} else np.int64)
        return with_missing(whole, missing)
    return result


def _texts(value: Any) -> Array:
    return object_array(
        None if item is None or item != item else r_text(item) for item in constants(value)
    )


_BY_ROW: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "sqrt", "floor", "trunc", "exp")},
    **{name: getattr(np, name) for name in ("expm1", "log1p", "log2", "log10")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "ceiling": np.ceil,
    "gamma": special.gamma,
    "lgamma": special.gammaln,
    "plogis": special.expit,
    "qlogis": special.logit,
    "pnorm": special.ndtr,
    "qnorm": special.ndtri,
}
# A summary skips the missing values, unless it is given na.rm=FALSE.
_SUMMARIES: dict[str, Callable[[Sample], Any]] = {
    "mean": Sample.mean,
    "median": lambda column: column.quantile(0.5)[()],
    "sd": lambda column: np.sqrt(column.variance()),
    "var": Sample.variance,
    "IQR": lambda column: np.ptp(column.quantile([0.25, 0.75])),
}


def _by_row(function: Callable[..., Any]) -> Callable[..., Any]:
    """Take one argument only: a second would be NumPy's `out`."""
    return lambda x: apply(function, x)


def _summary(function: Callable[[Sample], Any]) -> Callable[..., Any]:
    return lambda call, x, *, na_rm=True: call.remember(function, numbers(x), skip_missing=na_rm)


def _of_extent(field: str) -> Callable[..., Any]:
    """A summary of any number of columns and constants together."""

    def learn(*columns: Sample) -> Any:
        return getattr(reduce(Extent.merged, (column.extent for column in columns)), field)

    return lambda call, *values, na_rm=True: call.remember(
        learn, *map(numbers, values), skip_missing=na_rm
    )


def _log(x: Any, base: Any = None) -> Any:
    if base is None:
        return apply(np.log, x)
    return apply(lambda x, base: np.log(x) / np.log(base), x, base)


def _combine(*values: Any) -> list[Any]:
    return [item for value in values for item in constants(value)]


def _seq(
    start: Any = None, to: Any = None, by: Any = None, length_out: Any = None, **named: Any
) -> list[Any]:
    # A name that repeats a position stays in `named`, and is refused.
    start = named.pop("from", 1) if start is None else start
    length_out = named.pop("length", None) if length_out is None else length_out
    if named or (to, by, length_out).count(None) not in (1, 2) or (to is None and by is None):
        raise FormulaError("write seq(from, to), with by= or length.out= if needed")
    if length_out is None:
        by = by if by is not None else 1 if to >= start else -1
        length_out = math.floor((to - start) / by + _SEQUENCE_FUZZ) + 1
    elif by is None:
        by = (to - start) / max(length_out - 1, 1)
    if not 0 < length_out <= MAX_SEQUENCE:
        raise FormulaError(f"a sequence must have from 1 to {MAX_SEQUENCE:,} values")
    return constants(start + by * np.arange(length_out))


def _quantile(
    call: CallState, x: Any, probs: Any = (0, 0.25, 0.5, 0.75, 1), *, na_rm: bool = True
) -> Any:
    return call.remember(
        lambda column: column.quantile(probs).tolist(), numbers(x), skip_missing=na_rm
    )


def _parallel(pair: np.ufunc, skipping: np.ufunc) -> Callable[..., Any]:
    return lambda *values, na_rm=False: reduce(skipping if na_rm else pair, map(numbers, values))


PLAIN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _by_row(function) for name, function in _BY_ROW.items()},
    **CONTRASTS,
    "I": lambda x: x,
    "offset": lambda x: x,
    "log": _log,
    "pow": lambda x, power: arithmetic(np.power, x, power),
    "atan2": lambda y, x: apply(np.atan2, y, x),
    "round": lambda x, digits=0: apply(partial(np.round, decimals=digits), x),
    "ifelse": ifelse,
    "pmin": _parallel(np.minimum, np.fmin),
    "pmax": _parallel(np.maximum, np.fmax),
    "is.na": is_missing,
    "xor": lambda x, y: both(either(x, y), negate(both(x, y))),
    "as.logical": lambda x: negate(negate(x)),
    "c": _combine,
    "seq": _seq,
    ":": lambda start, to: _seq(start, to),
}
# These take their `CallState` first.
SUMMARY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _summary(function) for name, function in _SUMMARIES.items()},
    "min": _of_extent("low"),
    "max": _of_extent("high"),
    "sum": _of_extent("total"),
    "quantile": _quantile,
}
