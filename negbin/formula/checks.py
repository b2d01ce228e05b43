"""Warnings about the data, and the checks of levels and offsets that are likely mistakes."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from negbin.errors import DataError, DataWarning, warn
from negbin.formula.columns import Array, Column, Factor, floats
from negbin.formula.table import Rows
from negbin.matrix import Floats

# Digits with any of the world's separators, and a sign, an accountant's brackets, a currency or a
# percent sign. "<5" and "65+" name classes, so they do not count.
_LOOKS_NUMERIC = re.compile(
    r"[-+\u2212($€£¥₹\s]*+(\d[\d\s,.'\u2019]*+|[.,]\d+)([eE][-+]?\d+)?[-)%$€£¥₹\s]*+"
)
_STARTS_AS_NUMBER = re.compile(r"\W*\d|[A-Za-z]{3,9}\.? \d")
_WHOLE = re.compile(r"-?[0-9]+")  # A digit of another script would be a level of its own.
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
            f"{name!r} looks like numbers, but {text_fault(levels)}; "
            f"if it is meant as a factor, write C({name})"
        )
    if declared and others and len(texts) - len(others) > _MOST_NUMERIC_CLASSES:
        Caution(
            f"{name!r} is a Categorical of numbers",
            f" and labels such as {others[0]!r}, so each value gets a dummy; recode it as numbers "
            f"(read a Stata file with convert_categoricals=False), or write C({name})",
        ).give()


def text_fault(factor: Factor | Sequence[Any]) -> str:
    """Say which of a factor's levels keeps it from being numbers, and how to convert it."""
    levels = factor.levels.tolist() if isinstance(factor, Factor) else factor
    if not all(isinstance(level, str) for level in levels) or not levels:
        return "it is categorical; convert it with .astype(float)"
    first = next((level for level in levels if not _CLEAN.fullmatch(level)), levels[0])
    return (
        f"it holds text such as {first!r}; convert it with pandas.to_numeric, or read the file "
        "with decimal=, thousands= or na_values="
    )


def warn_of_near_levels(name: str, levels: Sequence[Any] | Array) -> None:
    """Warn of levels that differ only in letter case, in spaces, or in how accents are encoded."""
    if not isinstance(next(iter(levels), None), str | tuple):
        return
    if isinstance(levels[0], tuple):  # The cells of an interaction.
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


def called(role: str, name: str) -> str:
    """How a message names an argument."""
    return f"{role}=" if name == role else f"the {role} {name!r}"
