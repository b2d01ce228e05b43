"""A `Spec` to and from plain JSON values, which hold no row and no object of any library.

A formula that is read back is evaluated under restrictions (see `scope.is_safe_attribute`), so
that a file can run no code of its own choosing.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from negbin.errors import FormulaError, NegbinError, quoted
from negbin.formula.arrays import ArraySpec
from negbin.formula.coding import CodedTerm, CodedVariable
from negbin.formula.columns import object_array
from negbin.formula.contrasts import PYTHON_STYLE, R_STYLE, Coding
from negbin.formula.evaluate import NEEDED_BY
from negbin.formula.expressions import FROM_FILE
from negbin.formula.parsing import parse, parse_groupings
from negbin.formula.scope import KeptScope
from negbin.formula.smooths import Smooth
from negbin.formula.spec import EventStudy, Predictor, RandomSpec, Spec, TermColumns
from negbin.formula.splines import Curves, SmoothBasis, Surfaces
from negbin.formula.state import source_of
from negbin.formula.terms import SmoothTerm
from negbin.formula.variables import Variable, column_variable, parse_argument, parse_variable

_STATE_PREFIXES = ("", "value of ", "type of ", "categories of ", "whole column for ", NEEDED_BY)
_STYLES = {"python": PYTHON_STYLE, "r": R_STYLE}


def value_to_json(value: Any) -> Any:
    """Write a level, or anything that a formula learned. What JSON lacks becomes {type: value}.

    Examples
    --------
    >>> value_to_json(["a", 2, date(2024, 3, 1), ("b", float("inf"))])
    ['a', 2, {'date': '2024-03-01'}, {'tuple': ['b', {'float': 'inf'}]}]
    """
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if type(value) in (str, bool, int, type(None)) or (
        type(value) is float and math.isfinite(value)
    ):
        return value
    if isinstance(value, list | range | pd.Index):
        return list(map(value_to_json, value))
    for name, (kinds, write, _) in _TYPES.items():
        if isinstance(value, kinds):
            return {name: value_to_json(write(value))}
    raise NegbinError(
        f"a value of the type {type(value).__name__}, {value!r:.60}, cannot be saved; "
        "convert it to text or numbers, and fit again"
    )


def value_from_json(stored: Any) -> Any:
    """Read what `value_to_json` wrote."""
    if isinstance(stored, list):
        return list(map(value_from_json, stored))
    if not isinstance(stored, dict):
        return stored
    ((name, inside),) = stored.items()
    return _TYPES[name][2](value_from_json(inside))


def _write_array(array: Any) -> list[Any]:
    array = np.asarray(array)
    kind = array.dtype.kind
    values = array.astype(str) if kind == "M" else array.astype(np.int64) if kind == "m" else array
    return [
        "object" if kind in "US" else array.dtype.name,
        list(array.shape),
        values.ravel().tolist(),
    ]


def _read_array(stored: list[Any]) -> Any:
    name, shape, values = stored
    if np.dtype(name).kind not in "biufMmO":
        raise ValueError(f"an array cannot have the type {name}")
    return (object_array(values) if name == "object" else np.array(values, name)).reshape(shape)[()]


def _write_zone(zone: tzinfo) -> str | float:
    if (offset := zone.utcoffset(None)) is not None:
        return offset.total_seconds()
    if str(zone) not in available_timezones():
        raise NegbinError(f"the time zone {zone} has no name to save; use one like 'Europe/Berlin'")
    return str(zone)


def _read_zone(stored: str | float) -> tzinfo:
    return ZoneInfo(stored) if isinstance(stored, str) else timezone(timedelta(seconds=stored))


# For each name: its classes, how to write one, and how to read it. A datetime is also a date.
_TYPES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "tuple": (tuple, list, tuple),
    "set": (set | frozenset, lambda items: sorted(items, key=repr), set),
    "dict": (dict, lambda items: list(map(list, items.items())), dict),
    "array": (np.ndarray | np.datetime64 | np.timedelta64, _write_array, _read_array),
    "series": (
        pd.Series,
        lambda series: [series.to_numpy(), series.index],
        lambda stored: pd.Series(stored[0], stored[1]),
    ),
    "time": (datetime, lambda moment: moment.isoformat(), pd.Timestamp),
    "date": (date, date.isoformat, date.fromisoformat),
    "time of day": (time, time.isoformat, time.fromisoformat),
    "duration": (timedelta, lambda span: str(pd.Timedelta(span)), pd.Timedelta),
    "time zone": (tzinfo, _write_zone, _read_zone),
    "period": (pd.Period, lambda p: [str(p.start_time), p.freqstr], lambda p: pd.Period(*p)),
    "interval": (pd.Interval, lambda i: [i.left, i.right, i.closed], lambda i: pd.Interval(*i)),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


def spec_to_json(spec: Spec, groupings: Sequence[str] = ()) -> dict[str, Any]:
    """Write a design, and what it takes to read these `groupings`, such as absorbed factors.

    The entry ``"functions"`` lists the user's own functions, which `spec_from_json` must be given.
    """
    variables = list(_evaluated(spec, groupings))
    state = _state_of(spec, variables)
    constants, functions = _outside_names(spec, variables)
    return {
        "style": "r" if spec.style.r_names else "python",
        "from_arrays": isinstance(spec, ArraySpec),
        "functions": functions,
        "constants": constants,
        "state": {key: value_to_json(value) for key, value in state.items()},
        **_write_design(spec),
    }


def spec_from_json(stored: Any, functions: Mapping[str, Any] | None = None) -> Spec:
    """Read what `spec_to_json` wrote, or refuse it if it is damaged."""
    functions = functions or {}
    try:
        if lacking := [name for name in stored["functions"] if name not in functions]:
            raise FormulaError(
                f"the formula uses {quoted(lacking)} of your own, which a file does not hold; "
                f"pass functions={{{lacking[0]!r}: ...}}"
            )
        scope = KeptScope({name: value_from_json(v) for name, v in stored["constants"].items()})
        scope.update({name: functions[name] for name in stored["functions"]})
        state = {key: value_from_json(value) for key, value in stored["state"].items()}
        shared = {
            "style": _STYLES[stored["style"]],
            "scope": scope,
            "state": state | {FROM_FILE: 1},
        }
        return _read_design(ArraySpec if stored["from_arrays"] else Spec, stored, shared)
    except NegbinError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise FormulaError(f"the saved design is damaged ({error!r}); save the fit again") from None


def _evaluated(spec: Spec, groupings: Sequence[str]) -> Iterator[Variable]:
    """Yield every variable that new rows need."""
    yield from (*spec.variables, *spec.offsets)
    for role, text in spec.arguments.items():
        if text is not None:
            yield column_variable(text)
            with suppress(FormulaError):  # Then it can only be the name of a column.
                yield parse_argument(role, text) or column_variable(text)
    for source in groupings:
        yield column_variable(source)
        with suppress(FormulaError):
            yield from (variable for term in parse_groupings(source) for variable in term.factors)
    for random in spec.random:
        yield from (*random.effects.variables, *random.term.grouping.factors)


def _state_of(spec: Spec, variables: Sequence[Variable]) -> dict[str, Any]:
    """The share of the state that these variables use. That of a subset, say, could name rows."""
    subjects = {*spec.reads, *(variable.key for variable in variables)}
    for node in (node for variable in variables for node in ast.walk(variable.tree)):
        if isinstance(node, ast.expr):
            subjects.add(source_of(node))
        if isinstance(name := getattr(node, "id", getattr(node, "value", None)), str):
            steps = name.split(".")
            subjects.update(".".join(steps[: n + 1]) for n in range(len(steps)))
    keys = {prefix + subject for prefix in _STATE_PREFIXES for subject in subjects}
    return {key: value for key, value in spec.state.items() if key in keys}


def _outside_names(spec: Spec, variables: Sequence[Variable]) -> tuple[dict[str, Any], list[str]]:
    """The caller's constants, written out, and the names of what cannot be: their functions."""
    constants, functions = {}, set()
    for variable in variables:
        for name in spec.state.get(NEEDED_BY + variable.key, ()):
            if name.startswith("."):
                raise FormulaError(
                    f"{variable.text} uses {name}, which a saved formula may not; make the term a "
                    "column, or put it in a function of your own, and fit again"
                )
            try:
                constants[name] = value_to_json(spec.scope[name])
            except (KeyError, NegbinError):
                functions.add(name)
    return constants, sorted(functions)


def _write_design(spec: Spec) -> dict[str, Any]:
    return {
        "names": list(spec.names),
        "intercept": spec.constant,
        "adds_ones": spec.adds_ones,
        "terms": [
            {
                "label": t.label,
                "variables": sorted(t.variables),
                "columns": [t.columns.start, t.columns.stop],
            }
            for t in spec.terms
        ],
        "variables": list(map(_write_variable, spec.variables)),
        "offsets": list(map(_write_variable, spec.offsets)),
        "arguments": dict(spec.arguments),
        "reads": dict(spec.reads),
        "predictors": {
            name: {"levels": _write_levels(p.levels), "variables": sorted(p.variables)}
            for name, p in spec.predictors.items()
        },
        "levels": {key: _write_levels(levels) for key, levels in spec.levels.items()},
        "codings": [list(map(_write_coded, block.pieces)) for block in spec.blocks],
        "time_units": dict(spec.time_units),
        "event_studies": [
            value_to_json([e.label, e.time, dict(e.times), e.references])
            for e in spec.event_studies
        ],
        "random": [
            {
                "term": r.term.label,
                "levels": value_to_json(r.levels),
                "effects": _write_design(r.effects),
            }
            for r in spec.random
        ],
        "smooths": list(map(_write_smooth, spec.smooths)),
    }


def _read_design(kind: type[Spec], stored: Mapping[str, Any], shared: Mapping[str, Any]) -> Spec:
    spec = kind(
        names=tuple(map(str, stored["names"])),
        constant=stored["intercept"],
        adds_ones=bool(stored["adds_ones"]),
        terms=tuple(
            TermColumns(str(t["label"]), frozenset(t["variables"]), slice(*map(int, t["columns"])))
            for t in stored["terms"]
        ),
        variables=tuple(map(_read_variable, stored["variables"])),
        offsets=tuple(map(_read_variable, stored["offsets"])),
        arguments={role: text and str(text) for role, text in stored["arguments"].items()},
        reads={name: str(kind) for name, kind in stored["reads"].items()},
        predictors={
            name: Predictor(_read_levels(p["levels"]), frozenset(p["variables"]))
            for name, p in stored["predictors"].items()
        },
        levels={key: _read_levels(levels) or () for key, levels in stored["levels"].items()},
        blocks=tuple(CodedTerm.from_pieces(list(map(_read_coded, b))) for b in stored["codings"]),
        time_units=dict(stored["time_units"]),
        event_studies=tuple(EventStudy(*value_from_json(e)) for e in stored["event_studies"]),
        random=tuple(
            RandomSpec(
                parse(f"~ {r['term']}").random[0],
                _read_design(Spec, r["effects"], shared),
                value_from_json(r["levels"]),
            )
            for r in stored["random"]
        ),
        smooths=tuple(map(_read_smooth, stored["smooths"])),
        **shared,
    )
    if not _is_consistent(spec):
        raise ValueError("its columns do not match its terms")
    return spec


def _is_consistent(spec: Spec) -> bool:
    """Whether the codings, the levels and the names describe the same columns."""
    keys = {variable.key for variable in spec.variables}
    multiplied = {variable.key for variable in spec.variables if variable.calls("i")}
    for piece in (piece for block in spec.blocks for piece in block.pieces):
        coding, n_levels = piece.coding, len(spec.levels.get(piece.key, ()))
        if coding is None:
            fits = piece.key in (multiplied if piece.is_multiplier else keys - spec.levels.keys())
        elif coding.matrix is None:
            fits = len(coding.kept) == piece.width == n_levels - len(coding.omitted)
        else:
            fits = coding.matrix.shape == (piece.width, n_levels)
        if not fits or piece.width < 1:
            return False
    n_columns = spec.adds_ones + sum(block.width for block in spec.blocks)
    return (
        n_columns == len(spec.names)
        and all(block.pieces for block in spec.blocks)
        and spec.levels.keys() <= keys
        and spec.arguments.keys() <= {"offset", "exposure"}
        and spec.constant in (None, *range(n_columns))
        and all(0 <= t.columns.start < t.columns.stop <= n_columns for t in spec.terms)
    )


def _write_smooth(smooth: Smooth) -> dict[str, Any]:
    def numbers(value: Any) -> dict[str, Any]:
        return {f.name: np.asarray(getattr(value, f.name)).tolist() for f in fields(value)}

    return {
        "label": smooth.label,
        "call": smooth.term.call.text,
        "level": smooth.level,
        "bs": list(smooth.kinds),
        "ranges": smooth.ranges.tolist(),
        "null_columns": [smooth.null_columns.start, smooth.null_columns.stop],
        "margins": list(map(numbers, smooth.basis.margins)),
        "transform": smooth.basis.transform.tolist(),
        "shares": smooth.basis.shares.tolist(),
    }


def _read_smooth(stored: Mapping[str, Any]) -> Smooth:
    def numbers(values: Any) -> Any:
        return values if isinstance(values, bool) else np.array(values, dtype=np.float64)

    margins = tuple(
        (Curves if "breaks" in margin else Surfaces)(**{k: numbers(v) for k, v in margin.items()})
        for margin in stored["margins"]
    )
    smooth = Smooth(
        str(stored["label"]),
        SmoothTerm.from_variable(parse_variable(stored["call"])),
        None if stored["level"] is None else int(stored["level"]),
        SmoothBasis(margins, numbers(stored["transform"]), numbers(stored["shares"])),
        numbers(stored["ranges"]).reshape(-1, 2),
        tuple(map(str, stored["bs"])),
        slice(*map(int, stored["null_columns"])),
    )
    smooth.basis.columns(smooth.ranges)  # Arrays that do not fit together fail here, not in use.
    return smooth


def _write_variable(variable: Variable) -> dict[str, str]:
    return {"expression": variable.text} if variable.column is None else {"column": variable.column}


def _read_variable(stored: Mapping[str, str]) -> Variable:
    if "column" in stored:
        return column_variable(stored["column"])
    return parse_variable(stored["expression"])


def _write_levels(levels: Sequence[Any] | None) -> Any:
    return None if levels is None else value_to_json(list(levels))


def _read_levels(stored: list[Any] | None) -> tuple[Any, ...] | None:
    return None if stored is None else tuple(dict.fromkeys(value_from_json(list(stored))))


def _write_coded(piece: CodedVariable) -> dict[str, Any]:
    if piece.is_multiplier:
        return {"multiplier of": piece.key}
    if (coding := piece.coding) is None:
        return {"variable": piece.key, "width": piece.width}
    return {
        "variable": piece.key,
        "suffixes": list(coding.suffixes),
        "omitted": list(map(int, coding.omitted)),
        "matrix": None if coding.matrix is None else coding.matrix.tolist(),
    }


def _read_coded(stored: Mapping[str, Any]) -> CodedVariable:
    if "multiplier of" in stored:
        return CodedVariable(stored["multiplier of"], is_multiplier=True)
    if "width" in stored:
        return CodedVariable(stored["variable"], int(stored["width"]))
    matrix = None if stored["matrix"] is None else np.array(stored["matrix"], dtype=np.float64)
    coding = Coding(list(map(str, stored["suffixes"])), matrix, tuple(map(int, stored["omitted"])))
    return CodedVariable(stored["variable"], len(coding.suffixes), coding)
