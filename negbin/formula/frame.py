"""A formula and a table to the rows, the response and the designs of a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError
from negbin.formula import checks
from negbin.formula.columns import Column, Factor, is_missing
from negbin.formula.encoding import encode
from negbin.formula.evaluate import Evaluator
from negbin.formula.groupings import read_grouping
from negbin.formula.learn import learn_spec
from negbin.formula.parsing import Formula
from negbin.formula.rows import Rows, read_argument
from negbin.formula.screening import Request, Screened, name_of, screen
from negbin.formula.spec import Design, Spec
from negbin.formula.style import Style
from negbin.formula.table import Table, as_table
from negbin.formula.terms import Part
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Indices
from negbin.parallel import cached_property

NO_GROUPINGS: Mapping[str, object] = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class Frame:
    """All that a fit needs, on the rows that it uses. Its arrays are its own.

    Attributes
    ----------
    table
        The data, with any of the caller's vectors that the formula used as further columns.
    rows
        The positions in `table` of the rows that are kept, or None for all.
    offset, exposure
        These arguments on the kept rows, if they were arrays. They are in the first design's
        offset already; they are here to be passed to `Spec.encode` with the same rows.
    scope
        The caller's functions and constants that the formula used.
    """

    y: Floats | None = field(repr=False)
    response: str | None
    designs: tuple[Design, ...] = field(repr=False)
    weights: Floats | None = field(repr=False)
    freq_weights: Floats | None = field(repr=False)
    offset: Floats | None = field(repr=False)
    exposure: Floats | None = field(repr=False)
    groupings: Mapping[str, Factor] = field(repr=False)
    table: Table
    rows: Indices | None = field(repr=False)
    dropped_rows: Indices = field(repr=False)
    scope: Mapping[str, Any] = field(repr=False)

    row_attributes: ClassVar = (
        "y",
        "designs",
        "weights",
        "freq_weights",
        "offset",
        "exposure",
        "table",
        "rows",
        "index",
    )
    """What is left behind when a fit is sent to Dask's workers."""

    @property
    def n_rows(self) -> int:
        """The number of rows that are kept."""
        return self.table.n_rows if self.rows is None else len(self.rows)

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for a missing value."""
        return len(self.dropped_rows)

    @cached_property
    def index(self) -> pd.Index[Any]:
        """The labels of the rows that are kept."""
        return self.table.index if self.rows is None else self.table.index[self.rows]

    @cached_property
    def dropped(self) -> pd.Index[Any]:
        """The labels of the rows dropped for a missing value."""
        return self.table.index[self.dropped_rows]

    def has_values_of(self, other: Frame) -> bool:
        """Whether two frames of one formula hold the same numbers."""
        return all(map(np.array_equal, self._arrays(), other._arrays()))

    def _arrays(self) -> Iterator[Any]:
        yield from (self.y, self.weights, self.freq_weights)
        yield from (factor.codes for factor in self.groupings.values())
        for design in self.designs:
            yield from (design.offset, design.matrix.dense)
            sparse = design.matrix.sparse
            yield from (getattr(sparse, part, None) for part in ("data", "indices", "indptr"))

    def grouping(self, source: Any, name: str = "cluster") -> Factor:
        """Read one more grouping on the kept rows. An array may be of those, or of all."""
        table, rows = self._table_for(source)
        factor = read_grouping(table, source, name)
        _refuse_gaps(source if isinstance(source, str) else name, factor, rows)
        return rows.of(factor).drop_unused()

    def per_row(self, source: Any, name: str) -> Floats:
        """Read one more column of numbers on the kept rows. An array may be of those, or of all."""
        table, rows = self._table_for(source)
        evaluator = Evaluator(table, self.scope, self.designs[0].spec.style)
        with np.errstate(all="ignore"):
            column = read_argument(evaluator, name, source)
        _refuse_gaps(name_of(name, source), column, rows)
        return checks.vector(name, name_of(name, source), column, rows)

    def _table_for(self, source: Any) -> tuple[Table, Rows]:
        has_length = hasattr(source, "__len__") and not isinstance(source, str)
        is_short = has_length and len(source) == self.n_rows != self.table.n_rows
        table = self.table.take(self.rows) if is_short else self.table
        return table, Rows(table, None if is_short else self.rows)


def build_frame(
    formula: Formula,
    table: Table,
    *,
    scope: Mapping[str, Any],
    style: Style,
    extra_parts: Sequence[Formula] = (),
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    subset: Any = None,
    groupings: Mapping[str, object] = NO_GROUPINGS,
    missing: str = "drop",
) -> Frame:
    """Evaluate a formula on a table, drop incomplete rows, check the rest and encode them.

    The designs are those of the formula's parts and then of the one-sided `extra_parts`.
    Random terms are not read here: name their factors in `groupings`.

    Examples
    --------
    >>> from negbin.formula import R_STYLE, parse
    >>> data = as_table({"y": [1, 0, 4, 2], "g": ["a", "b", None, "b"]})
    >>> frame = build_frame(parse("y ~ g"), data, scope={}, style=R_STYLE)
    >>> frame.designs[0].spec.names, frame.n_dropped
    (('(Intercept)', 'gb'), 1)
    """
    table = as_table(table)
    given = {
        "weights": weights,
        "freq_weights": freq_weights,
        "offset": offset,
        "exposure": exposure,
    }
    request = Request(*expanded(formula, extra_parts, table), given, subset, groupings, missing)
    with np.errstate(all="ignore"):
        return assemble(request, Evaluator(table, scope, style))


def expanded(
    formula: Formula, extra_parts: Sequence[Formula], table: Table
) -> tuple[Variable | None, list[Part]]:
    """Return the response and every part, with each ``.`` spelled out."""
    formula = formula.expand(table)
    parts = list(formula.parts)
    for extra in extra_parts:
        if extra.left or extra.groups or len(extra.parts) > 1:
            raise FormulaError(f"{extra.text!r} must have only terms, as in '~ x + g'")
        parts.append(extra.expand(table, formula.left).parts[0])
    return formula.left, parts


def assemble(request: Request, evaluator: Evaluator, n_rows: int | None = None) -> Frame:
    """Learn the designs and build the frame. The table may only stand witness for `n_rows`."""
    if not evaluator.table.n_rows:
        raise checks.no_rows({}, Rows(evaluator.table, None))
    found = screen(request, evaluator)
    if not len(found.rows):
        raise checks.no_rows(found.columns, found.chosen)
    for role, values in found.weights.items():
        checks.some_weight(role, name_of(role, request.given[role]), values)
    if request.response:
        checks.some_count(str(request.response_name), found.weighted_counts())
    n_rows = n_rows or len(found.rows)
    # offset= and exposure= belong to the first part alone.
    specs = [
        learn_spec(part, evaluator, found.rows, {} if i else request.offsets, n_rows)
        for i, part in enumerate(request.parts)
    ]
    return encoded(request, evaluator, found, specs)


def encoded(
    request: Request, evaluator: Evaluator, found: Screened, specs: Sequence[Spec]
) -> Frame:
    """Build the frame of screened rows, with designs that are already learned."""
    columns, rows = found.columns, found.rows
    arrays = {
        role: checks.vector(role, role, columns[f"{role}="], rows)
        for role, text in request.offsets.items()
        if text is None
    }
    for spec in specs:
        checks.finite_covariates(spec.variables, columns, found.unbounded, rows)
    return Frame(
        y=found.y,
        response=request.response_name,
        designs=tuple([_design(spec, columns, rows, found.y) for spec in specs]),
        weights=found.weights.get("weights"),
        freq_weights=found.weights.get("freq_weights"),
        offset=arrays.get("offset"),
        exposure=arrays.get("exposure"),
        groupings={key: rows.of(factor).drop_unused() for key, factor in found.groupings.items()},
        table=_with_callers_vectors(evaluator),
        rows=rows.positions,
        dropped_rows=found.dropped,
        scope=evaluator.kept,
    )


def _design(spec: Spec, columns: Mapping[str, Column], rows: Rows, y: Floats | None) -> Design:
    arguments = {f"{role}=": columns[f"{role}="] for role in spec.arguments}
    offset = spec.total_offset(columns, arguments, rows, y)
    arrays = {v.key: spec.to_array(v, columns[v.key], rows) for v in spec.variables}
    matrix = encode(spec.adds_ones, spec.blocks, arrays, rows.positions, len(rows))
    return Design(matrix, offset, spec)


def _with_callers_vectors(evaluator: Evaluator) -> Table:
    table = evaluator.table
    outside: dict[str, Any] = {n: c for n, c in evaluator.columns.items() if n not in table}
    if not outside:
        return table
    every_row = np.arange(table.n_rows)
    return table.assign({name: column[every_row] for name, column in outside.items()})


def _refuse_gaps(name: str, column: Column, rows: Rows) -> None:
    if (row := rows.first(is_missing(column))) is not None:
        raise DataError(
            f"{name!r} is missing in row {rows.table.label(row)}, which the fit used; fill it in, "
            "or pass it to the fit itself, which then drops such rows"
        )
