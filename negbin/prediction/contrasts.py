"""The weights and the names of contrasts among a table's rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from negbin.errors import NegbinError, quoted
from negbin.matrix import Floats, Indices

# Each method, with the adjustment that emmeans gives it.
METHODS = {"control": "dunnett", "consecutive": "mvt", "pairwise": "tukey", "poly": "none"}
# All the pairs among a thousand means.
_MAX_CONTRASTS = 500_000
_DEGREES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")


Weights: TypeAlias = "csr_array[np.float64]"
"""Contrasts are sparse, so that an estimate which is NaN spoils only those that it is in."""


class ContrastPlan(NamedTuple):
    """Some contrasts: their labels, weights, default adjustment, and the rows of each family."""

    labels: pd.Index[Any]
    weights: Weights
    adjust: str
    families: list[Indices]


def plan_contrasts(
    index: pd.Index[Any],
    compared: Sequence[int],
    method: Any,
    sign: str,
    *,
    ref: Any,
    reverse: bool,
) -> ContrastPlan:
    """Contrast the rows by the `compared` levels of their index, within each of the others."""
    is_method = isinstance(method, Mapping) or (isinstance(method, str) and method in METHODS)
    if ref is not None and not (is_method and method == "control"):
        raise NegbinError("ref= names the control, so it goes with the method 'control'")
    method, ref = (method, ref) if is_method else ("control", method)
    labels = index.tolist() if index.nlevels > 1 else [(label,) for label in index]
    within = [level for level in range(index.nlevels) if level not in compared]
    groups: dict[tuple[Any, ...], list[int]] = {}
    for row, label in enumerate(labels):
        groups.setdefault(tuple(label[level] for level in within), []).append(row)
    groups = {key: rows for key, rows in groups.items() if len(rows) > 1}
    if not compared or not groups:
        raise NegbinError("there is only one mean to compare; give two or more values in at=")
    n_pairs = sum(math.comb(len(rows), 2) for rows in groups.values())
    if method == "pairwise" and n_pairs > _MAX_CONTRASTS:
        raise NegbinError(
            f"there are {n_pairs:,} pairs, and the limit is {_MAX_CONTRASTS:,}; choose fewer "
            "levels with at=, or move a variable to by="
        )
    variables, names, entries, sizes = [index.names[at] for at in compared], list[str](), [], []
    for rows in groups.values():
        levels = [tuple(labels[row][level] for level in compared) for row in rows]
        own, places, values = _family(variables, levels, method, sign, ref, reverse)
        used = values.nonzero()
        entries.append((values[used], len(names) + used[0], np.array(rows)[places[used]]))
        names += own
        sizes.append(len(own))
    weights, contrasts, estimates = map(np.concatenate, zip(*entries, strict=True))
    columns = [
        (index.names[level], pd.Index([key[at] for key in groups]).repeat(sizes))
        for at, level in enumerate(within)
    ]
    name = "contrast" if "contrast" not in (name for name, _ in columns) else "interaction"
    return ContrastPlan(
        label_index([(name, names), *columns]),
        csr_array((weights, (contrasts, estimates)), (len(names), len(index))),
        "none" if isinstance(method, Mapping) else METHODS[method],
        np.split(np.arange(len(names)), np.cumsum(sizes)[:-1]),
    )


def label_index(columns: Sequence[tuple[Any, Any]]) -> pd.Index[Any]:
    """Return an index with a level for each name and its values. With none it has one row."""
    if len(columns) > 1:
        names, values = zip(*columns, strict=True)
        return pd.MultiIndex.from_arrays(values, names=names)
    name, labels = columns[0] if columns else (None, ["overall"])
    index: pd.Index[Any] = pd.Index(list(labels), name=name, tupleize_cols=False)
    return index


def spell(value: Any, digits: int = 6) -> str:
    """Write a level, or a number to so many digits."""
    return f"{value:.{digits}g}" if _is_number(value) else str(value)


def _family(
    variables: Sequence[Any],
    levels: list[tuple[Any, ...]],
    method: Any,
    sign: str,
    ref: Any,
    reverse: bool,
) -> tuple[list[str], Indices, Floats]:
    """Return the names of the contrasts among one group's levels, and their levels and weights."""
    count, words = len(levels), [" ".join(map(_word, variables, level)) for level in levels]
    if isinstance(method, Mapping) or method == "poly":
        named = _polynomials(count) if method == "poly" else method
        if not named:
            raise NegbinError("give one or more contrasts, as in {'b - a': [-1, 1, 0]}")
        rows = np.array(
            [_read_weights(name, given, levels, words) for name, given in named.items()]
        )
        return list(map(str, named)), np.indices(rows.shape)[1], -rows if reverse else rows
    if method == "pairwise":
        first, second = np.tril_indices(count, -1) if reverse else np.triu_indices(count, 1)
    else:
        first, second = np.arange(1, count), np.arange(count - 1)
        if method == "control":
            called = [word.casefold() == "control" for word in words]
            control = int(np.argmax(called)) if ref is None else _position(ref, levels, words)
            first, second = np.delete(np.arange(count), control), np.full(count - 1, control)
        first, second = (second, first) if reverse else (first, second)
    words = [f"({word})" if set(word) & set("+-*/") else word for word in words]
    names = [f"{words[i]} {sign} {words[j]}" for i, j in zip(first, second, strict=True)]
    return names, np.column_stack([first, second]), np.tile([1.0, -1.0], (len(first), 1))


def _polynomials(count: int) -> dict[str, list[int]]:
    """Return orthogonal polynomials in the smallest whole numbers (Fisher and Yates, 1938)."""
    x = np.arange(1 - count, count, 2).astype(object)  # Python's integers do not overflow.
    before, current, found = 0 * x, 0 * x + 1, {}
    for name in _DEGREES[: count - 1]:
        later = x * current * (before @ before or 1) - before * ((x * current) @ before)
        before, current = current, later // np.gcd.reduce(later)
        found[name] = current.tolist()
    return found


def _read_weights(name: Any, given: Any, levels: list[tuple[Any, ...]], words: list[str]) -> Floats:
    if isinstance(given, Mapping | pd.Series):
        places = {_position(level, levels, words): weight for level, weight in given.items()}
        given = [places.get(position, 0) for position in range(len(levels))]
    weights = np.asarray(given)
    is_numbers = weights.shape == (len(levels),) and all(map(_is_number, weights.tolist()))
    if not (is_numbers and np.isfinite(weights := weights.astype(float)).all() and weights.any()):
        raise NegbinError(
            f"the contrast {name!r} needs a finite weight for each of {quoted(words)}, and not "
            "only zeros"
        )
    return weights


def _position(level: Any, levels: list[tuple[Any, ...]], words: list[str]) -> int:
    for position, (known, word) in enumerate(zip(levels, words, strict=True)):
        if pd.api.types.is_hashable(level) and level in {known, word, *known[: len(known) == 1]}:
            return position
    raise NegbinError(
        f"{level!r} is none of the levels {quoted(words)}. A method of contrast is a level, "
        f"{quoted(list(METHODS))}, or a dict of named weights"
    )


def _word(variable: Any, value: Any) -> str:
    """A number alone would be unclear in a contrast's name, so as in R it follows its variable."""
    return f"{variable or ''}{spell(value, 12)}" if _is_number(value) else str(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)
