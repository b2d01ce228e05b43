"""The part of building a frame that goes row by row, and so can be done on any run of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from negbin.errors import DataError, one_of
from negbin.formula import checks
from negbin.formula.columns import Column, Factor
from negbin.formula.evaluate import Evaluator
from negbin.formula.groupings import read_grouping
from negbin.formula.rows import Rows, find_missing, read_argument, read_subset
from negbin.formula.table import Table
from negbin.formula.terms import Part
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Indices

WEIGHTS = ("weights", "freq_weights")


@dataclass(frozen=True, eq=False)
class Request:
    """What a frame is to hold: expanded parts, and the per-row arguments that are `given`."""

    response: Variable | None
    parts: Sequence[Part]
    given: Mapping[str, Any]
    subset: Any
    groupings: Mapping[str, object]
    missing: str

    @property
    def variables(self) -> list[Variable]:
        """The response, and all that the parts mention."""
        first = [self.response] if self.response else []
        return [*first, *(variable for part in self.parts for variable in part.variables)]

    @property
    def response_name(self) -> str | None:
        """How messages name the response."""
        return (self.response.column or self.response.text) if self.response else None

    @property
    def offsets(self) -> dict[str, str | None]:
        """For `offset` and `exposure`, if given: the text that names it, or None for values."""
        return {
            role: source if isinstance(source, str) else None
            for role, source in self.given.items()
            if source is not None and role not in WEIGHTS
        }


class Screened(NamedTuple):
    """The `rows` that are complete among those `chosen`, with the response and weights on them.

    `columns` and `groupings` are on all the table's rows, and `unbounded` ones may be infinite.
    """

    columns: dict[str, Column]
    groupings: dict[str, Factor]
    chosen: Rows
    rows: Rows
    dropped: Indices
    unbounded: set[str]
    y: Floats | None
    weights: dict[str, Floats]

    def weighted_counts(self) -> Floats:
        """Return the response times each kind of weight."""
        assert self.y is not None
        counts = self.y
        for factor in self.weights.values():
            counts = counts * factor
        return counts


def screen(request: Request, evaluator: Evaluator) -> Screened:
    """Evaluate the variables, set the incomplete rows aside, and check the counts and weights."""
    one_of("missing", request.missing, ("drop", "raise"))
    table, subset, groupings = evaluator.table, request.subset, request.groupings
    chosen = Rows(table, None if subset is None else read_subset(evaluator, subset))
    given = {role: source for role, source in request.given.items() if source is not None}
    if not table.has_labels:
        _refuse_different_orders(table, {**given, **groupings, "subset": subset})
    variables = request.variables
    columns = {variable.key: evaluator.value(variable) for variable in variables}
    columns |= {f"{role}=": read_argument(evaluator, role, given[role]) for role in given}
    factors = {key: read_grouping(table, source, key) for key, source in groupings.items()}
    columns |= {f"grouping {name_of(key, groupings[key])}": factors[key] for key in factors}
    rows, dropped, unbounded = _complete_rows(columns, chosen, request.missing)
    if len(dropped):
        _explain_drops(variables, evaluator, chosen)
    y, weights = None, {}
    if len(rows):
        weights = {
            role: checks.weights(role, name_of(role, source), columns[f"{role}="], rows)
            for role, source in given.items()
            if role in WEIGHTS
        }
        if request.response:
            y = checks.counts(str(request.response_name), columns[request.response.key], rows)
    return Screened(columns, factors, chosen, rows, dropped, unbounded, y, weights)


def name_of(role: str, source: object) -> str:
    """How messages name an argument: by its text, or else by its keyword."""
    return source if isinstance(source, str) else role


def _refuse_different_orders(table: Table, arguments: Mapping[str, object]) -> None:
    """Beside data without labels, each Series is taken by position, so their labels must agree."""
    labelled = [(n, v.index) for n, v in arguments.items() if isinstance(v, pd.Series)]
    for (name, labels), (other, others) in pairwise(labelled):
        is_full = len(labels) == len(others) == table.n_rows
        if is_full and not labels.equals(others) and labels.isin(others).all():
            raise DataError(
                f"{name!r} and {other!r} have the same labels in different orders, and the data "
                "has no labels to say which is its own; sort them alike, or use .to_numpy()"
            )


def _complete_rows(
    columns: Mapping[str, Column], chosen: Rows, missing: str
) -> tuple[Rows, Indices, set[str]]:
    """The chosen rows that are complete, the others, and the columns that may be infinite."""
    incomplete, unbounded = find_missing(columns, chosen.table.n_rows)
    if incomplete is None:
        return chosen, np.empty(0, dtype=np.intp), unbounded
    if missing == "raise":
        checks.no_missing(columns, chosen)
    if chosen.positions is None:
        kept, dropped = np.flatnonzero(~incomplete), np.flatnonzero(incomplete)
    else:
        incomplete = incomplete[chosen.positions]
        kept, dropped = chosen.positions[~incomplete], chosen.positions[incomplete]
    return Rows(chosen.table, kept), dropped, unbounded


def _explain_drops(variables: Sequence[Variable], evaluator: Evaluator, chosen: Rows) -> None:
    for variable in {variable.key: variable for variable in variables}.values():
        value = evaluator.value(variable)
        is_meant = variable.column or variable.names & {"NA", "NaN", "np.nan"}
        if not is_meant and not isinstance(value, Factor):
            inputs = [evaluator.columns[name] for name in evaluator.reads[variable.key]]
            checks.warn_of_new_nan(variable, value, inputs, chosen)
