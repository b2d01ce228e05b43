"""The weights and the names of contrasts among a table's rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, quoted
from negbin.matrix import Floats, Indices

# Each method, with the adjustment that emmeans gives it.
METHODS = {"control": "dunnett", "consecutive": "mvt", "pairwise": "tukey", "poly": "none"}
# All the pairs among a thousand means.
_MAX_CONTRASTS = 500_000
_DEGREES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")


@dataclass(frozen=True)
class Weights:
    """A matrix with few entries in each row: their columns and values, of shape (rows, entries).

    An estimate that a row gives no weight cannot spoil its sum, even if it is NaN.
    """

    columns: Indices
    values: Floats

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Indices) -> Weights:
        return Weights(self.columns[rows], self.values[rows])

    def __abs__(self) -> Weights:
        return Weights(self.columns, abs(self.values))

    def __matmul__(self, other: Floats) -> Floats:
        values = self.values if other.ndim == 1 else self.values[..., None]
        return np.asarray(np.sum(values * other[self.columns], axis=1, where=values != 0))

    def variances(self, covariance: Floats) -> Floats:
        """Return the variance of each weighted sum."""
        products = self.values[:, None] * self.values[..., None]
        entries = covariance[self.columns[:, None], self.columns[..., None]]
        return np.asarray(np.sum(products * entries, axis=(1, 2), where=products != 0))

    @classmethod
    def stacked(cls, parts: Sequence[Weights]) -> Weights:
        """Return the rows of several matrices."""
        shape = sum(map(len, parts)), max(part.values.shape[1] for part in parts)
        whole, start = cls(np.zeros(shape, np.intp), np.zeros(shape)), 0
        for part in parts:
            place = np.s_[start : (start := start + len(part)), : part.values.shape[1]]
            whole.columns[place], whole.values[place] = part.columns, part.values
        return whole


@dataclass(frozen=True)
class ContrastPlan:
    """Some contrasts: their labels, weights, default adjustment, and the rows of each family."""

    index: pd.Index[Any]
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
    if method == "pairwise":
        _check_count(sum(len(rows) * (len(rows) - 1) // 2 for rows in groups.values()))
    variables, names, blocks = [index.names[level] for level in compared], [], []
    for rows in groups.values():
        levels = [tuple(labels[row][level] for level in compared) for row in rows]
        own, weights = _family(variables, levels, method, sign, ref, reverse)
        blocks.append(Weights(np.array(rows)[weights.columns], weights.values))
        names += own
    sizes = list(map(len, blocks))
    columns = [
        (index.names[level], pd.Index([key[at] for key in groups]).repeat(sizes))
        for at, level in enumerate(within)
    ]
    name = "contrast" if "contrast" not in (name for name, _ in columns) else "interaction"
    return ContrastPlan(
        label_index([(name, names), *columns]),
        Weights.stacked(blocks),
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
) -> tuple[list[str], Weights]:
    """Return the names and the weights of the contrasts among one group's levels."""
    count, words = len(levels), [" ".join(map(_word, variables, level)) for level in levels]
    if isinstance(method, Mapping) or method == "poly":
        named = _polynomials(count) if method == "poly" else method
        if not named:
            raise NegbinError("give one or more contrasts, as in {'b - a': [-1, 1, 0]}")
        rows = np.array(
            [_read_weights(name, given, levels, words) for name, given in named.items()]
        )
        return list(map(str, named)), Weights(np.indices(rows.shape)[1], -rows if reverse else rows)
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
    weights = Weights(np.column_stack([first, second]), np.tile([1.0, -1.0], (len(first), 1)))
    return [f"{words[i]} {sign} {words[j]}" for i, j in zip(first, second, strict=True)], weights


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


def _check_count(n_pairs: int) -> None:
    if n_pairs > _MAX_CONTRASTS:
        raise NegbinError(
            f"there are {n_pairs:,} pairs, and the limit is {_MAX_CONTRASTS:,}; choose fewer "
            "levels with at=, or move a variable to by="
        )


def _word(variable: Any, value: Any) -> str:
    """A number alone would be unclear in a contrast's name, so as in R it follows its variable."""
    return f"{variable or ''}{spell(value, 12)}" if _is_number(value) else str(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)
