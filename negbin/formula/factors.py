"""The functions that make factors: R's ``factor`` and ``cut``, patsy's ``C``, fixest's ``i``."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError, whole_number
from negbin.formula.columns import (
    MISSING,
    NEW_LEVEL,
    UNSEEN,
    Factor,
    as_factor,
    factorized,
    is_narrow,
    object_array,
)
from negbin.formula.contrasts import (
    POLYNOMIAL,
    Contrast,
    Indicators,
    Selection,
    contr_treatment,
    custom,
    find_level,
    r_text,
)
from negbin.formula.functions import constants, is_in, numbers
from negbin.formula.state import CallState, Sample, source_of
from negbin.matrix import Floats

# R widens the range by this share before it cuts it into equal intervals.
_CUT_MARGIN = 1e-3
_MAX_LABEL_DIGITS = 12
# Far more digits than a float has.
_MAX_DIGITS = 50


def factor(
    call: CallState,
    x: Any,
    levels: Any = None,
    labels: Any = None,
    *,
    exclude: Any = np.nan,
    ordered: bool | None = None,
) -> Factor:
    """R's ``factor``. Values outside `levels` are missing."""
    made = replace(as_factor(x), declared=True)
    if exclude is None:
        raise FormulaError("exclude=NULL is not supported; fill the missing values in the data")
    if levels is None:
        made = made.drop_unused()
    else:
        made = _with_levels(made, constants(levels))
        made = replace(made, codes=np.maximum(made.codes, MISSING))
    if exclude is not np.nan:
        made = replace(made, codes=np.where(is_in(made, exclude), MISSING, made.codes))
    if labels is not None:
        made = _relabel(call.fix_levels(made) if levels is None else made, labels)
    if ordered is not None:
        made = replace(made, ordered=bool(ordered), contrast=POLYNOMIAL if ordered else None)
    return made


def _with_levels(made: Factor, levels: list[Any]) -> Factor:
    """Match as R does, by text, so that the level "1" finds the value 1."""
    texts = list(map(r_text, levels))
    if len(set(texts)) < len(texts):
        raise FormulaError(f"the levels {levels} have a repeat")
    as_text = replace(made, levels=object_array(map(r_text, made.levels.tolist())))
    return Factor(as_text.codes_in(texts), object_array(levels), made.ordered)


def _relabel(made: Factor, labels: Any) -> Factor:
    labels, n_levels = constants(labels), len(made.levels)
    if len(labels) == 1 and n_levels > 1:
        labels = [f"{labels[0]}{number + 1}" for number in range(n_levels)]
    if len(labels) != n_levels:
        raise FormulaError(f"there are {len(labels)} labels for {n_levels} levels")
    merged, levels = pd.factorize(object_array(labels))
    return replace(made, codes=np.append(merged, MISSING)[made.codes], levels=levels)


def ordered(call: CallState, x: Any, levels: Any = None, labels: Any = None) -> Factor:
    """R's ``ordered``, which asks for polynomial contrasts."""
    return factor(call, x, levels, labels, ordered=True)


def categorical(
    call: CallState, data: Any, contrast: Any = None, levels: Any = None, *, base: int | None = None
) -> Factor:
    """The ``C`` of patsy and of R. Values outside `levels` are an error."""
    made = replace(as_factor(data), declared=True)
    if isinstance(levels, int):
        raise FormulaError("R's how.many is not supported; the third argument of C is the levels")
    if levels is not None:
        values, made = made, _with_levels(made, constants(levels))
        if (is_new := made.codes == UNSEEN).any():
            if call.unseen == "raise":
                level = values.values()[np.argmax(is_new)]
                raise DataError(
                    f"the value {level!r} is not in levels=; add it, or drop those rows"
                )
            codes = np.where(is_new, len(made.levels), made.codes)
            made = Factor(codes, object_array([*made.levels, NEW_LEVEL]), made.ordered)
    if callable(contrast):
        contrast = contrast()
    if base is not None:
        if contrast is not None and contrast != contr_treatment():
            raise FormulaError("base= goes with a plain contr.treatment only")
        contrast = contr_treatment(base=base)
    if not isinstance(contrast, Contrast | None):
        contrast = Contrast(custom, (contrast,))
    return replace(made, contrast=contrast or made.contrast)


def relevel(call: CallState, x: Any, ref: Any) -> Factor:
    """Put the level `ref` first. A number is a position from 1, as in R."""

    def reference(whole: Factor) -> Any:
        levels = whole.levels.tolist()
        if isinstance(ref, str | bool):
            return levels[find_level(ref, levels)]
        if ref in range(1, len(levels) + 1):
            return levels[int(ref) - 1]
        raise FormulaError(f"ref={ref} is a position from 1 to {len(levels)}; quote a level's name")

    made = call.style.sort(replace(as_factor(x), declared=True))
    # The other levels are not remembered, since some may belong to rows outside the subset.
    first = call.remember_levels(reference, made)
    return made.select(np.argsort([level != first for level in made.levels], kind="stable"))


def indicators(
    call: CallState,
    factor_var: Any,
    var: Any = None,
    ref: Any = None,
    keep: Any = None,
    *,
    ref2: Any = None,
    keep2: Any = None,
) -> Factor:
    """The ``i`` of fixest: a dummy for each level, times `var` or crossed with it."""

    def selection(position: int, keyword: str, *chosen: Any) -> Selection:
        node = cast(ast.Call, call.node)
        named = [argument.value for argument in node.keywords if argument.arg == keyword]
        name = source_of((named or node.args[position:])[0]).removeprefix("i.")
        return Selection(
            name, *(None if levels is None else constants(levels) for levels in chosen)
        )

    if var is not None and not isinstance(var, np.ndarray | Factor):  # As in i(year, 2010).
        if ref is not None:
            raise FormulaError("the second argument must be one column, as in i(year, treated)")
        var, ref = None, var
    made = replace(call.style.sort(as_factor(factor_var)), declared=True)
    first = selection(0, "factor_var", ref, keep)
    if isinstance(var, Factor):
        contrast = Indicators((first, selection(1, "var", ref2, keep2)))
        return replace(cross([made, call.style.sort(var)]), contrast=contrast)
    if ref2 is not None or keep2 is not None:
        raise FormulaError("ref2= and keep2= are for a second factor, as in i(year, factor(g))")
    if var is None:
        return replace(made, contrast=Indicators((first,)))
    multiplier = numbers(var)
    codes = np.where(np.isnan(multiplier), MISSING, made.codes)
    contrast = Indicators((first,), selection(1, "var").name)
    return replace(made, codes=codes, contrast=contrast, multiplier=multiplier)


def interaction(call: CallState, *columns: Any, drop: bool = False, sep: str = ".") -> Factor:
    """A level for each combination that occurs; the first column varies fastest.

    Unused levels never reach a model, so `drop` changes nothing.
    """
    crossed = cross([call.style.sort(as_factor(column)) for column in reversed(columns)])
    labels = [sep.join(map(r_text, reversed(cell))) for cell in crossed.levels.tolist()]
    return _relabel(crossed, labels)


def cross(factors: Sequence[Factor]) -> Factor:
    """The combinations that occur, as tuples, with the last factor varying fastest."""
    is_complete = np.logical_and.reduce([made.codes >= 0 for made in factors])
    complete = slice(None) if is_complete.all() else np.flatnonzero(is_complete)
    cells, labels = factors[0].codes[complete].astype(np.intp), [factors[0].levels]
    for made in factors[1:]:
        # Renumbering at each step keeps the product of the sizes from overflowing.
        cells, distinct = factorized(cells * len(made.levels) + made.codes[complete])
        earlier, last = np.divmod(distinct, len(made.levels))
        labels = [*(levels[earlier] for levels in labels), made.levels[last]]
    codes = np.full(len(is_complete), MISSING)
    codes[complete] = cells
    return Factor(codes, object_array(zip(*(levels.tolist() for levels in labels), strict=True)))


def cut(
    call: CallState,
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
) -> Any:
    """R's ``cut``: the interval of each value, or missing outside them all."""
    values = numbers(x)
    edges = call.remember(lambda column: _edges(column, numbers(breaks).ravel()), values)
    # A float32 of 0.1 must fall on the break at 0.1.
    limits = edges.astype(x.dtype).astype(np.float64) if is_narrow(x) else edges
    codes = np.searchsorted(limits, values, side="left" if right else "right") - 1
    if include_lowest:
        codes[values == limits[0 if right else -1]] = 0 if right else len(edges) - 2
    codes[(codes == len(edges) - 1) | np.isnan(values)] = MISSING
    if labels is False:
        if ordered_result:
            raise FormulaError("labels=FALSE gives numbers, which cannot be an ordered_result")
        return np.where(codes < 0, np.nan, codes + 1)
    names = _interval_names(edges, include_lowest, right, dig_lab)
    contrast = POLYNOMIAL if ordered_result else None
    made = Factor(codes, object_array(names), bool(ordered_result), contrast=contrast)
    return made if labels is None else _relabel(made, labels)


def _edges(column: Sample, breaks: Floats) -> Floats:
    if len(breaks) > 1:
        if len(np.unique(breaks)) < len(breaks):
            raise FormulaError(f"the breaks {breaks.tolist()} have a repeat; use fewer")
        return np.sort(breaks)
    size, _, low, high = column.extent
    if not 2 <= breaks[0] <= size or breaks[0] % 1:
        raise FormulaError("the number of intervals must be whole, from 2 to the number of rows")
    if not 0 < high - low < np.inf:
        raise DataError(f"values from {low} to {high} cannot be cut evenly; give the breaks")
    edges = np.linspace(low, high, int(breaks[0]) + 1)
    edges[[0, -1]] += np.array([-1, 1]) * _CUT_MARGIN * (high - low)
    return edges


def _interval_names(edges: Floats, include_lowest: bool, right: bool, digits: int) -> list[str]:
    digits = whole_number("dig.lab", digits, 0, _MAX_DIGITS)
    for precision in range(digits, max(digits, _MAX_LABEL_DIGITS) + 1):
        texts = [f"{edge + 0.0:.{precision}g}" for edge in edges]
        if len(set(texts)) == len(texts):
            break
    else:
        return [f"Range_{number}" for number in range(1, len(edges))]
    # R pads Inf to the width of -Inf where it has both.
    infinite = {"inf": " Inf" if "-inf" in texts else "Inf", "-inf": "-Inf"}
    texts = [infinite.get(text, text) for text in texts]
    names = [("({},{}]" if right else "[{},{})").format(*ends) for ends in pairwise(texts)]
    if include_lowest:
        end = 0 if right else -1
        names[end] = f"[{names[end][1:-1]}]"
    return names


def as_numeric(call: CallState, x: Any) -> Floats:
    """R's ``as.numeric``: text is parsed, and a factor gives the position of its level."""
    if not isinstance(x, Factor):
        return numbers(x)
    if x.declared:
        codes = call.fix_levels(x).codes
        return np.where(codes < 0, np.nan, codes + 1.0)
    parsed: Floats = np.append(pd.to_numeric(x.levels, errors="coerce"), np.nan)
    return parsed.take(x.codes)


def as_character(call: CallState, x: Any) -> Factor:
    """R's ``as.character``."""
    made = as_factor(x)
    texts = _relabel(made, list(map(r_text, made.levels.tolist())))
    return Factor(texts.codes, texts.levels, unsorted=True, declared=False)


FACTOR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "C": categorical,
    "factor": factor,
    "as.factor": lambda call, x: categorical(call, x),
    "ordered": ordered,
    "as.ordered": ordered,
    "relevel": relevel,
    "i": indicators,
    "droplevels": lambda call, x: as_factor(x).drop_unused(),
    "interaction": interaction,
    "cut": cut,
    "as.numeric": as_numeric,
    "as.double": as_numeric,
    "as.integer": lambda call, x: np.trunc(as_numeric(call, x)),
    "as.character": as_character,
}
