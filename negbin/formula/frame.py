"""The model frame: the designs that are learned from the screened rows, and those rows in them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError
from negbin.formula.checks import check_meant_as_factor, warn_of_near_levels
from negbin.formula.coding import (
    MAX_COLUMNS,
    MAX_DENSE_DUMMIES,
    Levels,
    check_size,
    code_terms,
    column_names,
    distinct_names,
    encode,
    to_arrays,
)
from negbin.formula.columns import Array, Column, Factor, as_factor, is_date, is_same, is_time
from negbin.formula.contrasts import Indicators, Style
from negbin.formula.evaluate import Evaluator
from negbin.formula.parsing import Formula
from negbin.formula.screening import (
    OFFSETS,
    Listing,
    Request,
    Screened,
    argument_name,
    read_numbers,
    refuse_infinite,
    refuse_missing,
    total_offset,
)
from negbin.formula.smooths import SmoothRows
from negbin.formula.spec import (
    Design,
    EventStudy,
    Predictor,
    RandomDesign,
    RandomSpec,
    Spec,
    TermColumns,
)
from negbin.formula.table import DataTable, Rows, bare_index, labels_of
from negbin.formula.terms import FormulaPart, FormulaTerm, SmoothTerm
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Indices
from negbin.parallel import cached_property, single_threaded_blas

_TOO_LATE_TO_DROP = (
    ", which the fit used; fill it in, or pass it to the fit itself, which then drops such rows"
)


@dataclass(eq=False, repr=False)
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
    listing
        Set if some rows have a weight of 0. They are left out as if they were not there.
    """

    designs: tuple[Design, ...]
    y: Floats | None
    response: str | None
    groupings: Mapping[str, Factor]
    table: DataTable
    rows: Indices | None
    dropped_labels: pd.Index[Any] | None
    scope: Mapping[str, Any]
    listing: Listing | None
    columns_read: tuple[str, ...]
    weights: Floats | None = None
    freq_weights: Floats | None = None
    offset: Floats | None = None
    exposure: Floats | None = None

    @property
    def n_rows(self) -> int:
        """The number of rows that are kept."""
        return self.table.n_rows if self.rows is None else len(self.rows)

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for a missing value."""
        return 0 if self.dropped_labels is None else len(self.dropped_labels)

    @property
    def n_weightless(self) -> int:
        """The number of rows left out for a weight of 0."""
        return 0 if self.listing is None else len(self.listing.labels) - self.n_rows

    @cached_property
    def index(self) -> pd.Index[Any]:
        """The labels of the rows that are kept."""
        return self.table.index if self.rows is None else self.table.index[self.rows]

    @property
    def dropped(self) -> pd.Index[Any]:
        """The labels of the rows dropped for a missing value."""
        return self.table.index[:0] if self.dropped_labels is None else self.dropped_labels

    def trimmed(self) -> Frame:
        """The same frame, whose table holds only the columns that were read and the kept rows."""
        table = self.table.copy(self.columns_read, self.rows)
        return replace(self, table=table, rows=None, dropped_labels=bare_index(self.dropped))

    def with_omissions_of(self, other: Frame) -> Frame:
        """The same frame, reporting the rows that another one dropped or found weightless."""
        return replace(self, dropped_labels=other.dropped, listing=other.listing)

    def has_values_of(self, other: Frame) -> bool:
        """Whether two frames of one formula hold the same numbers."""
        return all(map(np.array_equal, self._arrays(), other._arrays()))

    def _arrays(self) -> Iterator[Any]:
        yield from (self.y, self.weights, self.freq_weights)
        yield from (factor.codes for factor in self.groupings.values())
        for design in self.designs:
            yield from (design.offset, design.matrix.dense, *design.penalised)
            yield from (term.columns for term in design.random)
            sparse = design.matrix.sparse
            yield from (getattr(sparse, part, None) for part in ("data", "indices", "indptr"))

    def grouping(self, source: Any, name: str = "cluster") -> Factor:
        """Read one more grouping on the kept rows. An array may be of those, or of all."""
        evaluator, rows = self._reader_of(source)
        with np.errstate(all="ignore"):
            factor = evaluator.grouping(source, name)
        refuse_missing(argument_name(name, source), factor, rows, _TOO_LATE_TO_DROP)
        groups = rows.of(factor).drop_unused()
        warn_of_near_levels(argument_name(name, source), groups.levels)
        return groups

    def per_row(self, source: Any, name: str, *, may_lack: bool = False) -> Floats:
        """Read one more column of numbers on the kept rows. An array may be of those, or of all."""
        evaluator, rows = self._reader_of(source)
        with np.errstate(all="ignore"):
            column = evaluator.argument(name, source)
        if not may_lack:
            refuse_missing(argument_name(name, source), column, rows, _TOO_LATE_TO_DROP)
        return read_numbers(name, argument_name(name, source), column, rows)

    def _reader_of(self, source: Any) -> tuple[Evaluator, Rows]:
        """Values are paired with the kept rows alone, unless there is one for each row of all."""
        has_length = hasattr(source, "__len__") and not isinstance(source, str)
        is_labelled = has_length and labels_of(source) is not None and self.table.has_labels
        is_short = has_length and len(source) != self.table.n_rows
        is_short = is_short and (is_labelled or len(source) == self.n_rows)
        table = self.table.take(self.rows) if is_short else self.table
        spec = self.designs[0].spec
        evaluator = Evaluator(table, self.scope, spec.style, dict(spec.state))
        return evaluator, Rows(table, None if is_short else self.rows)


def build_frame(
    formula: Formula, table: DataTable, *, scope: Mapping[str, Any], style: Style, **options: Any
) -> Frame:
    """Evaluate a formula on a table, drop incomplete rows, check the rest and encode them.

    The `options` are those of `Request.from_formula`.

    Examples
    --------
    >>> from negbin.formula import R_STYLE, as_table, parse
    >>> data = as_table({"y": [1, 0, 4, 2], "g": ["a", "b", None, "b"]})
    >>> frame = build_frame(parse("y ~ g"), data, scope={}, style=R_STYLE)
    >>> frame.designs[0].spec.names, frame.n_dropped
    (('(Intercept)', 'gb'), 1)
    """
    request = Request.from_formula(formula, table, scope, **options)
    return learn_frame(request, Evaluator(table, scope, style))


def learn_frame(request: Request, evaluator: Evaluator, n_rows: int | None = None) -> Frame:
    """Learn the designs and build the frame. The table may be a sample of `n_rows` rows."""
    if not evaluator.table.n_rows:
        raise DataError("there are no rows to fit: the data is empty")
    with np.errstate(all="ignore"):
        found = Screened(request, evaluator)
        found.check_whole()
        (first, *others), n_rows = request.parts, n_rows or found.n_rows
        specs = [_learn_spec(first, found, n_rows, request.arguments, request.absorbed)]
        specs += [_learn_spec(part, found, n_rows, {}) for part in others]
        return encode_frame(found, specs)


def encode_frame(found: Screened, specs: Sequence[Spec]) -> Frame:
    """Build the frame of screened rows, with designs that are already learned."""
    request, evaluator = found.request, found.evaluator
    return Frame(
        designs=tuple(map(partial(_design, found), specs, request.parts)),
        y=found.y,
        response=request.response.name if request.response else None,
        groupings=found.groupings,
        table=evaluator.table,
        rows=found.rows.positions,
        dropped_labels=evaluator.table.index[found.dropped] if len(found.dropped) else None,
        scope=evaluator.kept,
        listing=found.listing,
        columns_read=tuple(evaluator.kinds),
        **found.arguments,
    )


def _design(found: Screened, spec: Spec, part: FormulaPart) -> Design:
    columns, rows, random = found.columns, found.rows, []
    refuse_infinite(spec.variables, found.unbounded, rows)
    offset = total_offset(spec.offsets, spec.arguments, columns, rows, found.y)
    arrays = to_arrays(spec.variables, columns, spec.levels, rows)
    matrix = encode(spec.adds_ones, spec.blocks, arrays, rows.positions, found.n_rows)
    for each in spec.random:
        effects = _design(found, each.effects, each.term.effects).matrix.to_numpy().T
        random.append(RandomDesign(each, found.groupings[each.term.key], effects))
    design = Design(matrix, offset, spec, tuple(random))
    return _with_smooths(design, part.smooths, arrays, found) if part.smooths else design


def _with_smooths(
    design: Design, terms: Sequence[SmoothTerm], arrays: Mapping[str, Array], found: Screened
) -> Design:
    """Learn a part's smooths. That gives their columns too, which are slow to evaluate twice."""
    spec, kept = design.spec, slice(None) if found.rows.positions is None else found.rows.positions
    read = {v.key: arrays[v.key][..., kept] for term in terms for v in term.variables}
    frequencies = found.arguments.get("freq_weights")
    fitted = SmoothRows(found.evaluator, read, spec.levels, frequencies, found.request.knots)
    with single_threaded_blas():  # The products are too small for its threads to pay.
        smooths, columns, points = zip(*fitted.learn(terms, len(spec.names)), strict=True)
    return replace(design, spec=replace(spec, smooths=smooths), points=points).with_smooths(columns)


def _learn_spec(
    part: FormulaPart,
    found: Screened,
    n_rows: int,
    arguments: Mapping[str, object],
    absorbed: Collection[str] = (),
) -> Spec:
    """Fix the columns of one part. Nothing as large as the matrix is allocated."""
    evaluator, style, values = found.evaluator, found.evaluator.style, found.columns
    levels, time_units = {}, {}
    for variable in part.covariates:
        if is_factor(value := values[variable.key]):
            levels[variable.key] = _levels(variable, found, n_rows)
        elif is_time(value) and any(variable in term.factors for term in part.terms):
            time_units[variable.text] = "day" if is_date(value) else "second"
    # Absorbed effects take the intercept's place, and factors are coded as they are beside one.
    intercept, adds_ones = part.intercept or bool(absorbed), part.intercept and not absorbed
    keeps_reference = partial(_keeps_reference, found, absorbed)
    blocks = code_terms(part.terms, values, levels, style, intercept, keeps_reference)
    check_size(part.terms, blocks, intercept, n_rows, found.n_rows)

    names, terms, studies = ["(Intercept)" if style.r_names else "Intercept"] * adds_ones, [], []
    for term, block in zip(part.terms, blocks, strict=True):
        label, first = term.label if style.r_names else term.text, block.pieces[0]
        terms.append(TermColumns(label, term.variables, slice(n := len(names), n + block.width)))
        names += column_names(term, block, values, style)
        contrast = getattr(values[first.key], "contrast", None)
        if isinstance(contrast, Indicators) and len(term.factors) == len(contrast.factors) == 1:
            studies.append(_event_study(label, contrast, first.coding, levels[first.key]))

    random, variables, all_levels = [], part.covariates, levels
    for each in part.random:
        effects = _learn_spec(each.effects, found, n_rows, {})
        random.append(RandomSpec(each, effects, found.groupings[each.key].levels))
        variables, all_levels = variables + effects.variables, {**all_levels, **effects.levels}
    reads = {}
    for variable in variables + part.offsets:
        for name in evaluator.reads[variable.key]:
            reads[name] = evaluator.kinds[name]
    return Spec(
        names=distinct_names(names),
        constant=0 if adds_ones else None,
        terms=tuple(terms),
        predictors=_predictors(variables, all_levels, found),
        reads=reads,
        arguments={
            role: source if isinstance(source, str) else None
            for role, source in arguments.items()
            if role in OFFSETS
        },
        levels=levels,
        variables=part.covariates,
        offsets=part.offsets,
        blocks=blocks,
        adds_ones=adds_ones,
        style=style,
        state=evaluator.state,
        scope=evaluator.kept,
        time_units=time_units,
        event_studies=tuple(studies),
        random=tuple(random),
    )


def is_factor(value: Column) -> bool:
    """Whether a variable is coded by its levels."""
    return isinstance(value, Factor) or (isinstance(value, np.ndarray) and value.dtype.kind == "b")


def _levels(variable: Variable, found: Screened, n_rows: int) -> tuple[Any, ...]:
    """The levels that occur in the fitted rows. As in R, a logical always has both."""
    name, value, rows = variable.text, found.columns[variable.key], found.rows
    if not isinstance(value, Factor):
        return (False, True)
    present = value.levels[rows.of(value).used()].tolist()
    n_levels = len(present)
    if variable.column or not value.declared:
        check_meant_as_factor(name, present, declared=value.declared)
    if n_levels > MAX_COLUMNS or n_levels == n_rows > MAX_DENSE_DUMMIES:
        fault = "one for each row" if n_levels == n_rows else f"the limit is {MAX_COLUMNS:,}"
        at_least = "at least " if len(rows) < n_rows != n_levels else ""
        raise DataError(
            f"the factor {name!r} has {at_least}{n_levels:,} levels ({fault}), starting with "
            f"{present[0]!r}; if it is an id, leave it out, and if it is a "
            "group, pass it as absorb= or cluster="
        )
    collate = found.evaluator.style.collate
    levels = tuple(sorted(present, key=collate) if value.unsorted else present)
    if n_levels < 2:
        raise DataError(
            f"the factor {name!r} has only one level, {levels[0]!r}, in the rows that are fitted; "
            "remove it from the formula"
        )
    warn_of_near_levels(name, levels)
    return levels


def _keeps_reference(
    found: Screened, absorbed: Collection[str], term: FormulaTerm, own: Variable
) -> bool:
    """Whether a factor's chosen reference counts, because the rest of its term is absorbed.

    In ``C(year, Treatment(2)):treated``, effects for each unit stand for ``treated``. With a
    column for every year, the last would be aliased and so become the reference.
    """

    def is_absorbed(variable: Variable, key: str) -> bool:
        value, groups = found.rows.of(found.columns[variable.key]), found.groupings[key]
        example = np.empty(len(groups.levels), dtype=np.intp)
        example[groups.codes] = np.arange(len(groups))
        return is_same(value, value[example[groups.codes]])

    if not (getattr(found.columns[own.key], "contrast", None) or own.calls("relevel")):
        return False
    rest = [variable for variable in term.factors if variable is not own]
    return any(all(is_absorbed(variable, key) for variable in rest) for key in absorbed)


def _event_study(
    label: str, indicators: Indicators, coding: Any, levels: Sequence[Any]
) -> EventStudy:
    """Give the times of a term that is one call of ``i()`` with one factor."""
    (time,) = indicators.factors
    times = dict(zip(coding.suffixes, (levels[at] for at in coding.kept), strict=True))
    first = [levels[at] for at in coding.omitted if indicators.spans_constant]
    return EventStudy(label, time.name, times, (*time.references(levels), *first))


def _predictors(
    variables: Sequence[Variable], levels: Levels, found: Screened
) -> dict[str, Predictor]:
    """Say which variables read each column of the data, and give its levels if it has any."""
    evaluator = found.evaluator
    predictors: dict[str, Predictor] = {}
    for variable in variables:
        for name in evaluator.reads[variable.key]:
            own, keys = predictors.get(name, (None, frozenset()))
            column = evaluator.columns.get(name)
            if variable.column == name:
                own = levels.get(variable.key)
            elif (
                own is None
                and isinstance(column, np.ndarray | Factor)
                and (is_factor(column) or variable.is_factor_of(name))
                and not any(other.column == name for other in variables)
            ):
                factor = evaluator.style.sort(as_factor(found.rows.of(column)).drop_unused())
                own = tuple(factor.levels.tolist())
            predictors[name] = Predictor(own, keys | {variable.key})
    return predictors
