"""The model frame: the designs that are learned from the screened rows, and those rows in them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError
from negbin.formula.checks import check_meant_as_factor, warn_of_near_levels
from negbin.formula.coding import (
    MAX_COLUMNS,
    MAX_DENSE_DUMMIES,
    CodedTerm,
    Levels,
    check_size,
    code_terms,
    column_names,
    distinct_names,
    encode,
    indicators_of,
    to_arrays,
    without_contrasts,
)
from negbin.formula.columns import Array, Column, Factor, as_factor, is_date, is_same
from negbin.formula.contrasts import Style
from negbin.formula.evaluate import Evaluator
from negbin.formula.parsing import Formula
from negbin.formula.screening import (
    Listing,
    Request,
    Screened,
    argument_name,
    read_numbers,
    refuse_infinite,
    refuse_missing,
    screen,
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

    y: Floats | None
    response: str | None
    designs: tuple[Design, ...]
    weights: Floats | None
    freq_weights: Floats | None
    offset: Floats | None
    exposure: Floats | None
    groupings: Mapping[str, Factor]
    table: DataTable
    rows: Indices | None
    dropped_rows: Indices
    scope: Mapping[str, Any]
    listing: Listing | None
    columns_read: tuple[str, ...]
    _dropped_labels: pd.Index[Any] | None = None

    @property
    def n_rows(self) -> int:
        """The number of rows that are kept."""
        return self.table.n_rows if self.rows is None else len(self.rows)

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for a missing value."""
        return len(self.dropped_rows)

    @property
    def n_weightless(self) -> int:
        """The number of rows left out for a weight of 0."""
        return 0 if self.listing is None else len(self.listing.labels) - self.n_rows

    @cached_property
    def index(self) -> pd.Index[Any]:
        """The labels of the rows that are kept."""
        return self.table.index if self.rows is None else self.table.index[self.rows]

    @cached_property
    def dropped(self) -> pd.Index[Any]:
        """The labels of the rows dropped for a missing value."""
        labels = self._dropped_labels
        return self.table.index[self.dropped_rows] if labels is None else labels

    def trimmed(self) -> Frame:
        """The same frame, whose table holds only the columns that were read and the kept rows."""
        table = self.table.copy(self.columns_read, self.rows)
        return replace(self, table=table, rows=None, _dropped_labels=bare_index(self.dropped))

    def with_omissions_of(self, other: Frame) -> Frame:
        """The same frame, reporting the rows that another one dropped or found weightless."""
        return replace(
            self,
            dropped_rows=other.dropped_rows,
            _dropped_labels=other.dropped,
            listing=other.listing,
        )

    def has_values_of(self, other: Frame) -> bool:
        """Whether two frames of one formula hold the same numbers."""
        return all(map(np.array_equal, self._arrays(), other._arrays()))

    def _arrays(self) -> Iterator[Any]:
        yield from (self.y, self.weights, self.freq_weights)
        yield from (factor.codes for factor in self.groupings.values())
        for design in self.designs:
            yield from (design.offset, design.matrix.dense, *design.penalised)
            yield from (
                array for term in design.random for array in (term.groups.codes, term.columns)
            )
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
        found = screen(request, evaluator)
        found.check_whole()
        n_rows = n_rows or len(found.rows)
        arguments = {role: s if isinstance(s, str) else None for role, s in request.offsets.items()}
        absorbed = [found.groupings[key] for key in request.absorbed]
        specs = [_learn_spec(request.parts[0], found, n_rows, arguments, absorbed)]
        specs += [_learn_spec(part, found, n_rows, {}) for part in request.parts[1:]]
        return encode_frame(found, specs)


def encode_frame(found: Screened, specs: Sequence[Spec]) -> Frame:
    """Build the frame of screened rows, with designs that are already learned."""
    arrays = {
        role: read_numbers(role, role, found.columns[f"{role}="], found.rows)
        for role, source in found.request.offsets.items()
        if not isinstance(source, str)
    }
    parts = zip(specs, found.request.parts, strict=True)
    return Frame(
        y=found.y,
        response=found.request.response_name,
        designs=tuple([_design(spec, part, found) for spec, part in parts]),
        weights=found.weights.get("weights"),
        freq_weights=found.weights.get("freq_weights"),
        offset=arrays.get("offset"),
        exposure=arrays.get("exposure"),
        groupings=found.groupings,
        table=found.evaluator.table,
        rows=found.rows.positions,
        dropped_rows=found.dropped,
        scope=found.evaluator.kept,
        listing=found.listing,
        columns_read=tuple(found.evaluator.kinds),
    )


def _design(spec: Spec, part: FormulaPart, found: Screened) -> Design:
    columns, rows = found.columns, found.rows
    refuse_infinite(spec.variables, columns, found.unbounded, rows)
    offset = total_offset(spec.offsets, spec.arguments, columns, rows, found.y)
    arrays = to_arrays(spec.variables, columns, spec.levels, rows)
    matrix = encode(spec.adds_ones, spec.blocks, arrays, rows.positions, len(rows))
    random = [
        RandomDesign(
            each,
            found.random_groups[each.term.name],
            _design(each.effects, each.term.effects, found).matrix.to_numpy().T,
        )
        for each in spec.random
    ]
    design = Design(matrix, offset, spec, tuple(random))
    return _with_smooths(design, part.smooths, arrays, found) if part.smooths else design


def _with_smooths(
    design: Design, terms: Sequence[SmoothTerm], arrays: Mapping[str, Array], found: Screened
) -> Design:
    """Learn a part's smooths. That gives their columns too, which are slow to evaluate twice."""
    spec, kept = design.spec, slice(None) if found.rows.positions is None else found.rows.positions
    read = {v.key: arrays[v.key][..., kept] for term in terms for v in term.variables}
    frequencies = found.weights.get("freq_weights")
    fitted = SmoothRows(found.evaluator, read, spec.levels, frequencies, found.request.knots)
    with single_threaded_blas():  # The products are too small for its threads to pay.
        smooths, columns, points = zip(*fitted.learn(terms, len(spec.names)), strict=True)
    return replace(design, spec=replace(spec, smooths=smooths), points=points).with_smooths(columns)


def _learn_spec(
    part: FormulaPart,
    found: Screened,
    n_rows: int,
    arguments: Mapping[str, str | None],
    absorbed: Sequence[Factor] = (),
) -> Spec:
    """Fix the columns of one part. Nothing as large as the matrix is allocated."""
    evaluator, style, values = found.evaluator, found.evaluator.style, found.columns
    used = [term.factors for term in part.terms] + [term.variables for term in part.smooths]
    variables = tuple({v.key: v for group in used for v in group}.values())
    levels = {v.key: _levels(v, found, n_rows) for v in variables if is_factor(values[v.key])}
    # Absorbed effects take the intercept's place, and factors are coded as they are beside one.
    intercept, adds_ones = part.intercept or bool(absorbed), part.intercept and not absorbed
    full = without_contrasts(part.terms, values, levels, intercept)
    full -= {(i, key) for i, key in full if _keeps_reference(part.terms[i], key, found, absorbed)}
    blocks = code_terms(part.terms, values, levels, full, style)
    check_size(part.terms, blocks, intercept, n_rows, len(found.rows))
    names, terms = _names(part.terms, blocks, values, style, adds_ones)
    random, every, all_levels = [], list(variables), dict(levels)
    for each in part.random:
        effects = _learn_spec(each.effects, found, n_rows, {})
        random.append(RandomSpec(each, effects, found.random_groups[each.name].levels))
        every += effects.variables
        all_levels |= effects.levels
    read = [name for v in (*every, *part.offsets) for name in evaluator.reads[v.key]]
    return Spec(
        names=names,
        constant=0 if adds_ones else None,
        terms=terms,
        predictors=_predictors(every, all_levels, found),
        reads={name: evaluator.kinds[name] for name in read},
        arguments=arguments,
        levels=levels,
        variables=variables,
        offsets=part.offsets,
        blocks=blocks,
        adds_ones=adds_ones,
        style=style,
        state=evaluator.state,
        scope=evaluator.kept,
        time_units=_time_units(part, values),
        event_studies=tuple(_event_studies(terms, blocks, values, levels)) if levels else (),
        random=tuple(random),
    )


def _names(
    terms: Sequence[FormulaTerm],
    blocks: Sequence[CodedTerm],
    values: Mapping[str, Column],
    style: Style,
    adds_ones: bool,
) -> tuple[tuple[str, ...], tuple[TermColumns, ...]]:
    """Name the columns, and say which belong to each term."""
    names, places = ["(Intercept)" if style.r_names else "Intercept"] * adds_ones, []
    for term, block in zip(terms, blocks, strict=True):
        own = slice(len(names), len(names) + block.width)
        places.append(TermColumns(term.label if style.r_names else term.text, term.variables, own))
        names += column_names(term, block, values, style)
    return distinct_names(names), tuple(places)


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
    term: FormulaTerm, key: str, found: Screened, absorbed: Sequence[Factor]
) -> bool:
    """Whether a factor's chosen reference counts, because the rest of its term is absorbed.

    In ``C(year, Treatment(2)):treated``, effects for each unit stand for ``treated``. With a
    column for every year, the last would be aliased and so become the reference.
    """

    def is_absorbed(variable: Variable, groups: Factor) -> bool:
        value = found.rows.of(found.columns[variable.key])
        example = np.empty(len(groups.levels), dtype=np.intp)
        example[groups.codes] = np.arange(len(groups))
        return is_same(value, value[example[groups.codes]])

    (own,) = (variable for variable in term.factors if variable.key == key)
    if not (getattr(found.columns[key], "contrast", None) or own.calls("relevel")):
        return False
    rest = [variable for variable in term.factors if variable is not own]
    return any(all(is_absorbed(variable, groups) for variable in rest) for groups in absorbed)


def _time_units(part: FormulaPart, values: Mapping[str, Column]) -> dict[str, str]:
    return {
        variable.text: "day" if is_date(value) else "second"
        for term in part.terms
        for variable in term.factors
        if isinstance(value := values[variable.key], np.ndarray) and value.dtype.kind in "Mm"
    }


def _event_studies(
    terms: Sequence[TermColumns],
    blocks: Sequence[CodedTerm],
    values: Mapping[str, Column],
    levels: Levels,
) -> Iterator[EventStudy]:
    """Yield the terms that are one call of ``i()`` with one factor."""
    for term, block in zip(terms, blocks, strict=True):
        key, coding = block.pieces[0].key, block.pieces[0].coding
        indicators = indicators_of(values[key]) if len(term.variables) == 1 else None
        if coding and indicators and len(indicators.factors) == 1:
            (time,) = indicators.factors
            times = dict(zip(coding.suffixes, (levels[key][at] for at in coding.kept), strict=True))
            first = [levels[key][at] for at in coding.omitted if indicators.spans_constant]
            yield EventStudy(term.label, time.name, times, (*time.references(levels[key]), *first))


def _predictors(
    variables: Sequence[Variable], levels: Levels, found: Screened
) -> dict[str, Predictor]:
    evaluator, rows = found.evaluator, found.rows
    readers = defaultdict(list)
    for variable in variables:
        for name in evaluator.reads[variable.key]:
            readers[name].append(variable)
    predictors = {}
    for name, using in readers.items():
        column, own = evaluator.columns.get(name), None
        if bare := [variable for variable in using if variable.column == name]:
            own = levels.get(bare[0].key)
        elif isinstance(column, np.ndarray | Factor) and (
            is_factor(column) or any(v.is_factor_of(name) for v in using)
        ):
            factor = evaluator.style.sort(as_factor(rows.of(column)).drop_unused())
            own = tuple(factor.levels.tolist())
        predictors[name] = Predictor(own, frozenset([variable.key for variable in using]))
    return predictors
