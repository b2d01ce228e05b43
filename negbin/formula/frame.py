"""The model frame: the rows that a fit uses, with their response, weights and designs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError, one_of
from negbin.formula import checks
from negbin.formula.columns import Column, Factor, is_missing, read_column
from negbin.formula.contrasts import Style
from negbin.formula.evaluate import Evaluator
from negbin.formula.groups import evaluate_grouping, warn_of_near_labels
from negbin.formula.learn import TrainingRows, learn_spec
from negbin.formula.parsing import Formula
from negbin.formula.smooths import SmoothRows, read_knots, with_smooths_apart
from negbin.formula.spec import Design, RandomDesign, Spec, encode, find_missing
from negbin.formula.table import DataTable, Rows, as_table, bare_index, labels_of
from negbin.formula.terms import FormulaPart
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Indices, Mask
from negbin.parallel import cached_property, single_threaded_blas

NO_GROUPINGS: Mapping[str, object] = MappingProxyType({})
WEIGHTS = ("weights", "freq_weights")


class Listing(NamedTuple):
    """The labels of the kept rows and of those of weight 0, and which of them are kept.

    Results for each row list both kinds, so that they line up with the data, as they do in R.
    """

    labels: pd.Index[Any]
    is_kept: Mask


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
    listing
        Set if some rows have a weight of 0. They are left out as if they were not there.
    """

    y: Floats | None = field(repr=False)
    response: str | None
    designs: tuple[Design, ...] = field(repr=False)
    weights: Floats | None = field(repr=False)
    freq_weights: Floats | None = field(repr=False)
    offset: Floats | None = field(repr=False)
    exposure: Floats | None = field(repr=False)
    groupings: Mapping[str, Factor] = field(repr=False)
    table: DataTable
    rows: Indices | None = field(repr=False)
    dropped_rows: Indices = field(repr=False)
    scope: Mapping[str, Any] = field(repr=False)
    listing: Listing | None = field(repr=False)
    columns_read: tuple[str, ...] = field(repr=False)
    _dropped_labels: pd.Index[Any] | None = field(default=None, repr=False)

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
            factor = evaluate_grouping(evaluator, source, name)
        _refuse_gaps(name_of(name, source), factor, rows)
        groups = rows.of(factor).drop_unused()
        warn_of_near_labels(name_of(name, source), groups)
        return groups

    def per_row(self, source: Any, name: str, *, may_lack: bool = False) -> Floats:
        """Read one more column of numbers on the kept rows. An array may be of those, or of all."""
        evaluator, rows = self._reader_of(source)
        with np.errstate(all="ignore"):
            column = evaluator.argument(name, source)
        if not may_lack:
            _refuse_gaps(name_of(name, source), column, rows)
        return checks.vector(name, name_of(name, source), column, rows)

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
    formula: Formula,
    table: DataTable,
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
    absorbed: Collection[str] = (),
    missing: str = "drop",
    state: Mapping[str, Any] | None = None,
    log_link: bool = True,
    knots: Any = None,
) -> Frame:
    """Evaluate a formula on a table, drop incomplete rows, check the rest and encode them.

    The designs are those of the formula's parts and then of the one-sided `extra_parts`.
    `absorbed` has the keys of the `groupings` whose effects join the first part. With the `state`
    of another frame's `Spec`, the centres and knots that it learned are used again.
    Only under a `log_link` is an offset expected to be a log.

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
    response, parts = expanded(formula, extra_parts, table)
    parts = [with_smooths_apart(part, scope) for part in parts]
    request = Request(
        response,
        parts,
        given,
        subset,
        groupings,
        missing,
        absorbed,
        log_link,
        {} if knots is None else read_knots(knots, parts),
    )
    with np.errstate(all="ignore"):
        return assemble(request, Evaluator(table, scope, style, dict(state or {})))


def expanded(
    formula: Formula, extra_parts: Sequence[Formula], table: DataTable
) -> tuple[Variable | None, list[FormulaPart]]:
    """Return the response and every part, with each ``.`` spelled out."""
    formula = formula.expand(table)
    parts = list(formula.parts)
    for extra in extra_parts:
        if extra.left or len(extra.parts) > 1:
            raise FormulaError(f"{extra.text!r} must have only terms, as in '~ x + g'")
        parts.append(extra.expand(table, formula.left).parts[0])
    return formula.left, parts


def assemble(request: Request, evaluator: Evaluator, n_rows: int | None = None) -> Frame:
    """Learn the designs and build the frame. The table may be only a sample of `n_rows`."""
    if not evaluator.table.n_rows:
        raise checks.no_rows({}, Rows(evaluator.table, None))
    found = screen(request, evaluator)
    if not len(found.rows):
        raise (
            request.no_weight()
            if found.n_weightless
            else checks.no_rows(found.columns, found.chosen)
        )
    if found.y is not None:
        checks.some_count(str(request.response_name), found.y)
    for key, source in request.groupings.items():
        warn_of_near_labels(name_of(key, source), found.groupings[key])
    for name, groups in found.random_groups.items():
        warn_of_near_labels(name, groups)
    fitted = TrainingRows(evaluator, found.rows, n_rows or len(found.rows), found.random_groups)
    # offset=, exposure= and absorb= belong to the first part alone.
    absorbed = [found.groupings[key] for key in request.absorbed]
    specs = [learn_spec(request.parts[0], fitted, request.offsets, absorbed)]
    specs += [learn_spec(part, fitted, {}) for part in request.parts[1:]]
    return encoded(request, evaluator, found, specs)


def encoded(
    request: Request, evaluator: Evaluator, found: Screened, specs: Sequence[Spec]
) -> Frame:
    """Build the frame of screened rows, with designs that are already learned."""
    arrays = {
        role: checks.vector(role, role, found.columns[f"{role}="], found.rows)
        for role, text in request.offsets.items()
        if text is None
    }
    designs = [_design(spec, found) for spec in specs]
    for index, part in enumerate(request.parts):
        if part.smooths:
            designs[index] = _with_smooths(designs[index], part, evaluator, found, request.knots)
    return Frame(
        y=found.y,
        response=request.response_name,
        designs=tuple(designs),
        weights=found.weights.get("weights"),
        freq_weights=found.weights.get("freq_weights"),
        offset=arrays.get("offset"),
        exposure=arrays.get("exposure"),
        groupings=found.groupings,
        table=evaluator.table,
        rows=found.rows.positions,
        dropped_rows=found.dropped,
        scope=evaluator.kept,
        listing=found.listing(),
        columns_read=tuple(evaluator.kinds),
    )


def _design(spec: Spec, found: Screened) -> Design:
    columns, rows = found.columns, found.rows
    checks.finite_covariates(spec.variables, columns, found.unbounded, rows)
    arguments = {f"{role}=": columns[f"{role}="] for role in spec.arguments}
    offset = spec.total_offset(columns, arguments, rows, found.y)
    arrays = spec.to_arrays(columns, rows)
    matrix = encode(spec.adds_ones, spec.blocks, arrays, rows.positions, len(rows))
    random = [
        RandomDesign(
            term,
            found.random_groups[term.term.name],
            _design(term.effects, found).matrix.to_numpy().T,
        )
        for term in spec.random
    ]
    return Design(matrix, offset, spec, tuple(random))


def _with_smooths(
    design: Design,
    part: FormulaPart,
    evaluator: Evaluator,
    found: Screened,
    knots: Mapping[str, Floats],
) -> Design:
    """Learn a part's smooths. That gives their columns too, which are slow to evaluate twice."""
    spec, rows = design.spec, found.rows
    arrays = spec.to_arrays(found.columns, rows)
    read = {v.key: arrays[v.key] for term in part.smooths for v in term.variables}
    if rows.positions is not None:
        read = {key: values[..., rows.positions] for key, values in read.items()}
    fitted = SmoothRows(evaluator, read, spec.levels, found.weights.get("freq_weights"), knots)
    with single_threaded_blas():  # The products are too small for its threads to pay.
        learned = list(fitted.learn(part.smooths, len(spec.names)))
    smooths, columns, points = zip(*learned, strict=True)
    return replace(design, spec=replace(spec, smooths=smooths), points=points).with_smooths(columns)


def _refuse_gaps(name: str, column: Column, rows: Rows) -> None:
    if (row := rows.first(is_missing(column))) is not None:
        raise DataError(
            f"{name!r} is missing in row {rows.table.label(row)}, which the fit used; fill it in, "
            "or pass it to the fit itself, which then drops such rows"
        )


@dataclass(frozen=True, eq=False)
class Request:
    """What a frame is to hold: expanded parts, and the per-row arguments that are `given`."""

    response: Variable | None
    parts: Sequence[FormulaPart]
    given: Mapping[str, Any]
    subset: Any
    groupings: Mapping[str, object]
    missing: str
    absorbed: Collection[str] = ()
    log_link: bool = True
    knots: Mapping[str, Floats] = field(default_factory=dict)

    @property
    def variables(self) -> list[Variable]:
        """The response, and all that the parts mention."""
        first = [self.response] if self.response else []
        return [*first, *[variable for part in self.parts for variable in part.variables]]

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

    @property
    def weights(self) -> dict[str, Any]:
        """The kinds of weights that are given."""
        return {role: self.given[role] for role in WEIGHTS if self.given.get(role) is not None}

    def no_weight(self) -> DataError:
        """The error for weights that leave no row."""
        named = " or ".join(
            checks.called(role, name_of(role, s)) for role, s in self.weights.items()
        )
        return DataError(f"{named} is 0 in every row; some must be positive")


class Screened(NamedTuple):
    """The `rows` that are complete among those `chosen`, with the response and weights on them.

    `columns` are on all the table's rows, and the `unbounded` ones may be infinite.
    """

    columns: dict[str, Column]
    chosen: Rows
    rows: Rows
    dropped: Indices
    with_weightless: Indices | None
    unbounded: set[str]
    y: Floats | None
    weights: dict[str, Floats]
    groupings: dict[str, Factor]
    random_groups: dict[str, Factor]

    @property
    def n_weightless(self) -> int:
        """The number of rows that the subset has, but that have a weight of 0."""
        return 0 if self.with_weightless is None else len(self.with_weightless) - len(self.chosen)

    def listing(self) -> Listing | None:
        """The rows that results list, if those are more than the rows that are kept."""
        if self.with_weightless is None or self.rows.positions is None or not self.n_weightless:
            return None
        listed = self.with_weightless[~np.isin(self.with_weightless, self.dropped)]
        labels = bare_index(self.rows.table.index[listed])
        return Listing(labels, np.isin(listed, self.rows.positions))


def screen(request: Request, evaluator: Evaluator) -> Screened:
    """Evaluate the variables, set the incomplete rows aside, and check the counts and weights."""
    one_of("missing", request.missing, ("drop", "raise"))
    given = {role: source for role, source in request.given.items() if source is not None}
    if not evaluator.table.has_labels:
        arguments = {**given, **request.groupings, "subset": request.subset}
        _refuse_different_orders(evaluator.table, arguments)
    chosen, with_weightless = _chosen_rows(request, evaluator)
    variables = request.variables
    columns = {variable.key: evaluator.value(variable) for variable in variables}
    for role, source in given.items():
        columns[f"{role}="] = evaluator.argument(role, source)
    groupings, random_groups = {}, {}
    for key, source in request.groupings.items():
        groupings[key] = evaluate_grouping(evaluator, source, key)
        columns[f"grouping {name_of(key, source)}"] = groupings[key]
    rows, dropped, unbounded = _complete_rows(columns, chosen, request.missing)
    if len(dropped):
        _explain_drops(variables, evaluator, chosen)
    y, weights = _counts_and_weights(request, columns, rows) if len(rows) else (None, {})
    for key, groups in groupings.items():
        groupings[key] = rows.of(groups).drop_unused()
    for part in request.parts:
        for term in part.random:
            groups = evaluate_grouping(evaluator, term.grouping, term.name)
            random_groups[term.name] = rows.of(groups).drop_unused()
    return Screened(
        columns,
        chosen,
        rows,
        dropped,
        with_weightless,
        unbounded,
        y,
        weights,
        groupings,
        random_groups,
    )


def weightless_rows(weights: Mapping[str, Any], evaluator: Evaluator) -> Mask | None:
    """Tell which rows have a weight of 0, if any do."""
    absent = None
    for role, source in weights.items():
        column = evaluator.argument(role, source)
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            is_zero = np.ma.filled(column == 0, False)
            absent = is_zero if absent is None else absent | is_zero
    return absent if absent is not None and absent.any() else None


def _chosen_rows(request: Request, evaluator: Evaluator) -> tuple[Rows, Indices | None]:
    """The rows of the subset that have weight; and all its rows, if some have none."""
    absent = weightless_rows(request.weights, evaluator)
    if absent is not None and not absent.all():
        evaluator.present = np.flatnonzero(~absent)
    positions = None if request.subset is None else read_subset(evaluator, request.subset)
    if absent is None:
        return Rows(evaluator.table, positions), None
    positions = np.arange(len(absent)) if positions is None else positions
    return Rows(evaluator.table, positions[~absent[positions]]), positions


def _counts_and_weights(
    request: Request, columns: Mapping[str, Column], rows: Rows
) -> tuple[Floats | None, dict[str, Floats]]:
    weights = {
        role: checks.weights(role, name_of(role, source), columns[f"{role}="], rows)
        for role, source in request.weights.items()
    }
    y = None
    if request.response:
        y = checks.counts(str(request.response_name), columns[request.response.key], rows)
    if request.log_link:
        for offset in request.parts[0].offsets:
            checks.warn_of_unlogged_offset(offset.text, columns[offset.key], rows, y)
        if "offset=" in columns:
            source = request.given["offset"]
            name = name_of("offset", getattr(source, "name", source))
            checks.warn_of_unlogged_offset(name, columns["offset="], rows, y)
    return y, weights


def name_of(role: str, source: object) -> str:
    """How messages name an argument: by its text, or else by its keyword."""
    return source if isinstance(source, str) else role


def _refuse_different_orders(table: DataTable, arguments: Mapping[str, object]) -> None:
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
            read = evaluator.columns.keys() & evaluator.reads[variable.key]
            inputs = [evaluator.columns[name] for name in read]
            checks.warn_of_new_nan(variable, value, inputs, chosen)


def read_subset(evaluator: Evaluator, subset: Any) -> Indices:
    """The positions that a mask, an expression, positions or an Index of labels select."""
    table = evaluator.table
    if isinstance(subset, pd.Index) and subset.dtype != bool:
        if not table.has_labels:
            raise DataError(
                "subset is an Index of labels, but the rows of this data have none; pass a mask, "
                "or an array of positions"
            )
        if not (known := subset.isin(table.index)).all():
            raise DataError(f"subset has the label {subset[~known][0]!r}, which the data lacks")
        return np.flatnonzero(table.index.isin(subset))
    is_text = isinstance(subset, str)
    values = evaluator.argument("subset", subset) if is_text else read_column(subset, "subset")
    if isinstance(values, np.ndarray) and values.dtype.kind == "b":
        mask: Any = values if is_text else table.align(subset, "subset")
        return np.flatnonzero(np.ma.filled(mask, False))
    if len(values) == 0:
        return np.empty(0, dtype=np.intp)
    if is_text or type(values) is not np.ndarray or values.dtype.kind not in "iu":
        raise DataError("subset must be true or false for each row, or whole-number positions")
    if len(values) == table.n_rows > 2 and values.max() <= 1:
        raise DataError("subset has only 0 and 1; for a mask, convert it with .astype(bool)")
    if (outside := (values < 0) | (values >= table.n_rows)).any():
        raise DataError(
            f"subset has the position {values[outside][0]}; positions go from 0 to "
            f"{table.n_rows - 1}"
        )
    return values.astype(np.intp)
