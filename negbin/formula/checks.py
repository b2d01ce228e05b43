"""Refuse or warn of bad values, naming the column, the first bad value and the remedy."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from scipy import special

from negbin.errors import DataError, DataWarning, warn
from negbin.formula.columns import (
    BasisColumns,
    Column,
    Factor,
    as_factor,
    floats,
    in_zone,
    is_date,
    is_missing,
    read_column,
    with_missing,
    zone_of,
)
from negbin.formula.table import DataTable, Rows
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Mask

# R's dnbinom takes a count this near to a whole number as whole.
WHOLE_TOLERANCE = 1e-7
# The kind of a column that only code other than ours can read, such as one of lists.
OBJECTS = "objects"
# Digits with any of the world's separators, and a sign, an accountant's brackets, a currency or a
# percent sign. "<5" and "65+" name classes, so they do not count.
_LOOKS_NUMERIC = re.compile(
    r"[-+\u2212($€£¥₹\s]*+(\d[\d\s,.'\u2019]*+|[.,]\d+)([eE][-+]?\d+)?[-)%$€£¥₹\s]*+"
)
_STARTS_AS_NUMBER = re.compile(r"\W*\d|[A-Za-z]{3,9}\.? \d")
_WHOLE = re.compile(r"-?\d+")
_CLEAN = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2}"
    r"|\d\d?[- ]?[a-z]{3,9}[- ]?(\d\d){1,2}|[a-z]{3,9}\.? \d\d?, \d{4})([ t]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
# Ordered classes such as 0, 1, 2 and "3 or more" are rarely as many as this; ages and incomes are.
_MOST_NUMERIC_CLASSES = 12
# Logs of real exposures span less than this, a factor of 5e21.
_WIDEST_LOG_RANGE = 50
# Under this span, an offset without its log is too like one with it to be told from it.
_NARROWEST_RAW_RANGE = 3
# So many rows tell an exposure from its log.
_OFFSET_SAMPLE = 10_000


class Caution(NamedTuple):
    """A warning that reads `topic`, then the number of rows if they were counted, then `detail`."""

    topic: str
    detail: str
    n_rows: int = 0

    def give(self) -> None:
        """Warn, or hand the warning to whoever is `holding_cautions`."""
        if (held := _held.get()) is not None:
            held.append(self)
        else:
            count = f" in {self.n_rows:,} row(s)" if self.n_rows else ""
            warn(self.topic + count + self.detail, DataWarning)


_held: ContextVar[list[Caution] | None] = ContextVar("cautions", default=None)


@contextmanager
def holding_cautions() -> Iterator[list[Caution]]:
    """Gather this thread's cautions in a list; `warnings.catch_warnings` would take every one's."""
    held: list[Caution] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def check_meant_as_factor(name: str, levels: Sequence[Any], *, declared: bool) -> None:
    """Refuse or warn of a column that would get a dummy for each date or number in it."""
    texts = list(map(str, levels))
    if not any(map(_STARTS_AS_NUMBER.match, texts)):
        return
    if not declared and 2 * sum(map(bool, map(_DATE.fullmatch, texts))) > len(texts):
        Caution(
            f"{name!r} looks like dates, but is text",
            f" such as {texts[0]!r}, so each date gets a dummy; convert it with "
            f"pandas.to_datetime, or write C({name}) if that is meant",
        ).give()
        return
    others = [text for text in texts if not _LOOKS_NUMERIC.fullmatch(text)]
    if 2 * len(others) >= len(texts):
        return
    if not declared and not all(map(_WHOLE.fullmatch, texts)):
        raise DataError(
            f"{name!r} looks like numbers, but {_text_fault(levels)}; "
            f"if it is meant as a factor, write C({name})"
        )
    if declared and others and len(texts) - len(others) > _MOST_NUMERIC_CLASSES:
        Caution(
            f"{name!r} is a Categorical of numbers",
            f" and labels such as {others[0]!r}, so each value gets a dummy; recode it as numbers "
            f"(read a Stata file with convert_categoricals=False), or write C({name})",
        ).give()


def text_fault(factor: Factor) -> str:
    """Say which value keeps a factor from being numbers, and how to convert it."""
    return _text_fault(factor.levels.tolist())


def _text_fault(levels: Sequence[Any]) -> str:
    if not all(isinstance(level, str) for level in levels) or not levels:
        return "it is categorical; convert it with .astype(float)"
    first = next((level for level in levels if not _CLEAN.fullmatch(level)), levels[0])
    return (
        f"it holds text such as {first!r}; convert it with pandas.to_numeric, or read the file "
        "with decimal=, thousands= or na_values="
    )


def vector(role: str, name: str, column: Column, rows: Rows) -> Floats:
    """A new float64 vector of these rows."""
    if isinstance(column, Factor):
        raise DataError(f"{called(role, name)} must be numbers, but {text_fault(column)}")
    if isinstance(column, BasisColumns):
        raise DataError(
            f"{called(role, name)} must be one column, but it has {len(column.columns)}"
        )
    if column.dtype.kind == "M":
        raise DataError(f"{called(role, name)} must be numbers, but it holds dates or times")
    if column.dtype.kind == "m" or isinstance(column, np.ma.MaskedArray):
        return floats(rows.of(column))
    return np.asarray(rows.of(column)).astype(np.float64, copy=rows.positions is None)


def not_duration(name: str, column: Column) -> Column:
    """Refuse a column of durations, whose unit is the user's to choose."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "m":
        raise DataError(
            f"{name!r} has the type {column.dtype}, which a model cannot use; divide it by a unit "
            f"of time, as in I({name} / pd.Timedelta(days=1))"
        )
    return column


def counts(name: str, column: Column, rows: Rows) -> Floats:
    """The response."""
    y = _not_negative("response", name, column, rows, "counts")
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and (y != np.rint(y)).any():
        fractional = np.abs(y - np.rint(y)) > WHOLE_TOLERANCE * np.maximum(y, 1)
        if fractional.any():
            Caution(
                f"the response {name!r} is not a whole number",
                f": it {_first(y, fractional, rows)}. "
                "If it is a rate, fit the count with exposure=",
            ).give()
    return y


def weights(role: str, name: str, column: Column, rows: Rows) -> Floats:
    """Either kind of weights."""
    values = _not_negative(role, name, column, rows, "weights")
    if role == "freq_weights" and (fractional := values != np.rint(values)).any():
        Caution(
            called(role, name),
            f" {_first(values, fractional, rows)}, but it counts rows; "
            "for sampling weights use weights=",
        ).give()
    return values


def some_count(name: str, y: Floats) -> None:
    """Refuse a response that is all zero."""
    if y.max() == 0:
        raise DataError(
            f"the response {name!r} is 0 in every row that is fitted, so no rate can be estimated; "
            "the data needs a positive count"
        )


def offset(name: str, column: Column, rows: Rows, y: Floats | None) -> Floats:
    """An offset. It may be -inf, the log of no exposure, where nothing was counted."""
    values = vector("offset", name, column, rows)
    if not np.isfinite(values.sum()):
        bad = np.isposinf(values) if y is None else np.isposinf(values) | np.isinf(values) & (y > 0)
        if bad.any():
            raise DataError(
                f"{called('offset', name)} {_first(values, bad, rows)}; an exposure must be "
                "finite, and positive where the count is: correct or drop those rows"
            )
    return values


def warn_of_unlogged_offset(name: str, column: Column, rows: Rows, y: Floats | None) -> None:
    """Warn of an offset that is on the scale of an exposure, and not of its log."""
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "iuf":
        return
    step = len(rows) // _OFFSET_SAMPLE + 1
    values = floats(rows.of(column)[::step])
    low, high = values.min(), values.max()
    if low < 0 or not _NARROWEST_RAW_RANGE <= high - low < np.inf:
        return
    if high - low < _WIDEST_LOG_RANGE:
        if re.search(r"log|ln", name, re.IGNORECASE):
            return
        is_whole = (values == np.rint(values)).all()
        if not (is_whole if y is None else _fits_better_as_exposure(values, y[::step], is_whole)):
            return
    Caution(
        f"{called('offset', name)} looks like an exposure without its log",
        f": it runs from {low:g} to {high:g}, and multiplies the mean by its exponential. "
        "Pass days, populations and the like as exposure=, or take their log",
    ).give()


def _fits_better_as_exposure(values: Floats, y: Floats, is_whole: bool) -> bool:
    """Compare the Poisson deviances of one rate, with the values as offset and as exposure."""
    as_offset, as_exposure = (
        special.kl_div(y, shares * (y.sum() / shares.sum())).sum()
        for shares in (np.exp(values - values.max()), values)
    )
    # Counts that rise less than in proportion also favour the exposure, but not by this much.
    return bool(as_offset > as_exposure * (1 if is_whole else 2))


def log_exposure(name: str, column: Column, rows: Rows, y: Floats | None) -> Floats:
    """The offset that an exposure stands for."""
    values = _not_negative("exposure", name, column, rows, "exposures")
    if y is not None and not values.all() and (bad := (values == 0) & (y > 0)).any():
        raise DataError(
            f"{called('exposure', name)} {_first(values, bad, rows)}, where the count is "
            f"{y[bad][0]:g}; it must be positive where the count is: correct or drop those rows"
        )
    return np.log(values, out=values)


def _not_negative(role: str, name: str, column: Column, rows: Rows, plural: str) -> Floats:
    values = vector(role, name, column, rows)
    if len(values) and (values.min() < 0 or values.max() == np.inf):
        bad = (values < 0) | np.isinf(values)
        fault = "negative" if values[bad][0] < 0 else "infinite"
        raise DataError(
            f"{called(role, name)} {_first(values, bad, rows)}, but {plural} cannot be {fault}; "
            "correct those rows, or make them missing (NaN) to drop them"
        )
    return values


def finite_covariates(
    variables: Iterable[Variable],
    values: Mapping[str, Column],
    suspects: Collection[str],
    rows: Rows,
) -> None:
    """Refuse an infinite value in any of the variables that are under suspicion."""
    for variable in variables:
        value = values[variable.key]
        if variable.key not in suspects:
            continue
        if isinstance(value, Factor):
            value = cast(Floats, value.multiplier)
        for column in value.columns if isinstance(value, BasisColumns) else [value]:
            if (row := rows.first(np.isinf(column))) is not None:
                hint = (
                    " (the log of 0 is -inf)"
                    if "log" in variable.key and not variable.column
                    else ""
                )
                raise DataError(
                    f"{variable.text!r} is {column[row]} in row {rows.table.label(row)}{hint}, but "
                    "a covariate cannot be infinite; correct those rows, or make them missing (NaN)"
                )


def no_missing(columns: Mapping[str, Column], rows: Rows) -> None:
    """Refuse the first missing value, under ``missing="raise"``."""
    for name, column in columns.items():
        if (row := rows.first(is_missing(column))) is not None:
            raise DataError(
                f"{name!r} is missing in row {rows.table.label(row)}; fill it in, or pass "
                "missing='drop' to leave such rows out"
            )


def no_rows(columns: Mapping[str, Column], chosen: Rows) -> DataError:
    """The error that says why no rows are left."""
    if not len(chosen):
        cause = "subset= selects none" if chosen.table.n_rows else "the data is empty"
        return DataError(f"there are no rows to fit: {cause}")
    gaps = {name: np.count_nonzero(chosen.of(is_missing(v))) for name, v in columns.items()}
    worst = max(gaps, key=gaps.__getitem__)
    return DataError(
        f"there are no rows to fit: each has a missing value ({worst!r} is missing in "
        f"{gaps[worst]:,} of {len(chosen):,}); fill it in, or leave it out of the model"
    )


def warn_of_new_nan(
    variable: Variable, value: Column, inputs: Iterable[Column], rows: Rows
) -> None:
    """Warn where a transform, not the data, made a value missing."""
    made = is_missing(value)
    for column in inputs:
        made = made & ~is_missing(column)
    if (row := rows.first(made)) is not None:
        Caution(
            f"{variable.text} is not defined (NaN)",
            f", first in row {rows.table.label(row)}; they are dropped as missing",
            int(np.count_nonzero(rows.of(made))),
        ).give()


def warn_of_near_levels(name: str, levels: Sequence[Any]) -> None:
    """Warn of levels that differ only in letter case, in spaces, or in how accents are encoded."""
    if levels and isinstance(levels[0], tuple):  # The cells of an interaction.
        for values in zip(*levels, strict=True):
            warn_of_near_levels(name, list(dict.fromkeys(values)))
        return
    texts = [level for level in levels if isinstance(level, str)]
    plain = folded(texts)
    if len(set(plain)) < len(plain) == len(texts):
        alike = defaultdict(list)
        for key, text in zip(plain, texts, strict=True):
            alike[key].append(text)
        sets = [" and ".join(map(_spelled, same)) for same in alike.values() if len(same) > 1]
        Caution(
            f"{name!r} has levels that differ only in case or spaces",
            f": {'; '.join(sets[:5])}{'; ...' if len(sets) > 5 else ''}. If they are the same, "
            "merge them with .str.normalize('NFC').str.lower().str.split().str.join(' ')",
        ).give()


def folded(texts: Iterable[str]) -> list[str]:
    """Spell each text with one letter case, one encoding of accents, and single spaces."""
    # One string is normalised several times faster than each of many thousands.
    words = unicodedata.normalize("NFC", "\0".join(texts)).casefold().split()
    return " ".join(words).replace(" \0", "\0").replace("\0 ", "\0").split("\0")


def _spelled(text: str) -> str:
    """Quote text so that an accent that is a character of its own shows."""
    return repr(text) if unicodedata.is_normalized("NFC", text) else ascii(text)


def kind_of(column: Column) -> str:
    """What a column holds, as far as new rows must agree with the fitted ones."""
    if isinstance(column, Factor):
        return "categories" if column.declared else "text"
    if isinstance(column, BasisColumns):
        return f"{len(column.columns)} columns"
    if column.dtype.kind == "M":
        return "dates" if is_date(column) else "times"
    return {"b": "logicals", "m": "durations"}.get(column.dtype.kind, "numbers")


def called(role: str, name: str) -> str:
    """How a message names an argument."""
    return f"{role}=" if name == role else f"the {role} {name!r}"


def _first(values: Floats, bad: Mask, rows: Rows) -> str:
    row = int(np.argmax(bad))
    return f"is {values[row]:.15g} in row {rows.table.label(rows.position(row))}"


def same_kind(table: DataTable, name: str, column: Column, kind: str, detail: Any = None) -> Column:
    """Give a column of new rows the kind that it had at the fit, or refuse it.

    The `detail` is the fitted column's time zone, or its type if that was a narrow float.
    """
    found = kind_of(column)
    if kind in ("dates", "times"):
        return _same_times(name, column, kind, detail, is_utc=table.is_assigned(name))
    if found != kind:
        column = _converted(name, column, kind, is_ours=table.is_assigned(name))
    if detail and isinstance(column, np.ndarray) and column.dtype == np.float64:
        narrow = column.astype(detail)  # A row of a table has widened them, but lost nothing.
        return narrow if np.array_equal(narrow, column, equal_nan=True) else column
    return column


def _converted(name: str, column: Column, kind: str, *, is_ours: bool) -> Column:
    found = kind_of(column)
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
    found, unit = kind_of(column), "datetime64[D]" if kind == "dates" else "datetime64[us]"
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
    column = column if kind_of(column) == kind else column.astype(unit)
    return column if zone_of(column) == zone else in_zone(column, zone)


def _other_kind(name: str, kind: str, found: str) -> DataError:
    return DataError(f"{name!r} was {kind} in the fit, but is {found} in the new rows; convert it")
