"""Choose the rows that a fit uses, and check their counts, weights, offsets and covariates.

An error names the column, the first bad value and the remedy.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError, one_of
from negbin.formula.checks import (
    Caution,
    called,
    text_fault,
    warn_of_near_levels,
    warn_of_unlogged_offset,
)
from negbin.formula.coding import chunks
from negbin.formula.columns import (
    Array,
    BasisColumns,
    Column,
    Factor,
    floats,
    is_missing,
    read_column,
)
from negbin.formula.evaluate import Evaluator
from negbin.formula.parsing import Formula
from negbin.formula.smooths import read_knots, with_smooths_apart
from negbin.formula.table import DataTable, Rows, bare_index
from negbin.formula.terms import FormulaPart, FormulaTerm
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Indices, Mask
from negbin.parallel import fold, single_threaded_blas

# R's dnbinom takes a count this near to a whole number as whole.
WHOLE_TOLERANCE = 1e-7

WEIGHTS, OFFSETS = ("weights", "freq_weights"), ("offset", "exposure")
# To read one number, the processor fetches a cache line of so many.
_LINE = 8
# On more numbers OpenBLAS wakes its threads, which then spin on the cores that the fit needs.
_UNTHREADED = 10_000
_NO_ROWS = np.empty(0, dtype=np.intp)


@dataclass(eq=False)
class Request:
    """What a frame is to hold.

    Attributes
    ----------
    parts
        The terms of each design. Offsets, exposures and absorbed effects belong to the first.
    arguments
        The weights and offsets that were given, such as ``{"exposure": "years"}``.
    groupings
        Clusters and other factors that never become columns, by any keys.
    absorbed
        The keys of the groupings whose effects take the place of the first part's intercept.
    log_link
        Whether an offset is expected to be a log.
    """

    response: Variable | None
    parts: Sequence[FormulaPart]
    arguments: Mapping[str, Any]
    groupings: Mapping[str, object]
    knots: Mapping[str, Floats]
    subset: Any = None
    missing: str = "drop"
    absorbed: Collection[str] = ()
    log_link: bool = True

    def __post_init__(self) -> None:
        self.variables = [self.response] if self.response else []
        for part in self.parts:
            self.variables += part.variables

    @classmethod
    def from_formula(
        cls,
        formula: Formula,
        table: DataTable,
        scope: Mapping[str, Any],
        *,
        extra_parts: Sequence[Formula] = (),
        groupings: Mapping[str, object] | None = None,
        knots: Any = None,
        **options: Any,
    ) -> Request:
        """Ask for the parts of a formula, and then for the one-sided `extra_parts`.

        The `options` are the keywords for rows that `negbin.fit` has, and this class's attributes.
        """
        if "missing" in options:
            one_of("missing", options["missing"], ("drop", "raise"))
        formula = formula.expand(table)
        parts, groupings, arguments = list(formula.parts), dict(groupings or {}), {}
        for extra in extra_parts:
            if extra.left or len(extra.parts) > 1:
                raise FormulaError(f"{extra.text!r} must have only terms, as in '~ x + g'")
            parts.append(extra.expand(table, formula.left).parts[0])
        for index, part in enumerate(parts):
            parts[index] = with_smooths_apart(part, scope)
            for term in part.random:
                groupings[term.key] = term.grouping
        for role in WEIGHTS + OFFSETS:
            if (given := options.pop(role, None)) is not None:
                arguments[role] = given
        knots = {} if knots is None else read_knots(knots, parts)
        return cls(formula.left, parts, arguments, groupings, knots, **options)

    @property
    def weights(self) -> dict[str, Any]:
        """The arguments that are weights."""
        return {role: source for role, source in self.arguments.items() if role in WEIGHTS}

    def no_rows(self, n_weightless: int, gaps: str | None) -> DataError:
        """The error for a table that has rows, but none to fit. `gaps` tells of missing values."""
        if n_weightless:
            named = [called(role, argument_name(role, s)) for role, s in self.weights.items()]
            return DataError(f"{' or '.join(named)} is 0 in every row; some must be positive")
        cause = "subset= selects none"
        if gaps is not None:
            cause = f"each has a missing value{gaps}; fill it in, or leave it out of the model"
        return DataError(f"there are no rows to fit: {cause}")


class Listing(NamedTuple):
    """The labels of the kept rows and of those of weight 0, and which of them are kept.

    Results for each row list both kinds, so that they line up with the data, as they do in R.
    """

    labels: pd.Index[Any]
    is_kept: Mask


class Screened:
    """The rows that are chosen, complete and have weight, with the counts and groups on them.

    Attributes
    ----------
    columns
        Each variable, argument and grouping, on all the table's rows.
    unbounded
        The numbers of those that may be infinite.
    dropped
        The positions of the chosen rows that lack a value.
    arguments
        The weights on the kept rows, and any offset or exposure that was given as values.
    """

    listing: Listing | None = None
    y: Floats | None = None

    def __init__(self, request: Request, evaluator: Evaluator) -> None:
        self.request, self.evaluator = request, evaluator
        if (request.arguments or request.groupings) and not evaluator.table.has_labels:
            given = {**request.arguments, **request.groupings, "subset": request.subset}
            _refuse_different_orders(evaluator.table, given)
        self.rows, with_weightless = _chosen_rows(request, evaluator)
        self.columns = {variable.key: evaluator.value(variable) for variable in request.variables}
        for role, source in request.arguments.items():
            self.columns[f"{role}="] = evaluator.argument(role, source)
        self.groupings: dict[str, Factor] = {}
        for key, source in request.groupings.items():
            self.groupings[key] = evaluator.grouping(source, key)
            self.columns[f"grouping {argument_name(key, source)}"] = self.groupings[key]
        incomplete, self.unbounded = find_missing(self.columns, evaluator.table.n_rows)
        self.dropped = _NO_ROWS if incomplete is None else self._drop(incomplete)
        if with_weightless is not None:
            listed = with_weightless[~np.isin(with_weightless, self.dropped)]
            is_kept = np.isin(listed, cast(Indices, self.rows.positions))
            self.listing = Listing(bare_index(self.rows.table.index[listed]), is_kept)
        self.n_rows = len(self.rows)
        self.arguments: dict[str, Floats] = {}
        if self.n_rows:
            self._read_counts_and_arguments()
        for key, groups in self.groupings.items():
            self.groupings[key] = self.rows.of(groups).drop_unused()

    @property
    def n_weightless(self) -> int:
        """The number of rows that the subset has, but that have a weight of 0."""
        return 0 if self.listing is None else len(self.listing.labels) - self.n_rows

    def check_whole(self) -> None:
        """Make the checks that hold for all the data, and need not for a part of it."""
        if not self.n_rows:
            gaps = {k: int(is_missing(v)[self.dropped].sum()) for k, v in self.columns.items()}
            worst, n_dropped = max(gaps, key=gaps.__getitem__, default=""), len(self.dropped)
            told = f" ({worst!r} is missing in {gaps.get(worst, 0):,} of {n_dropped:,})"
            raise self.request.no_rows(self.n_weightless, told if n_dropped else None)
        response, y = self.request.response, self.y
        if response and y is not None and not y[y.argmax()]:
            raise DataError(
                f"the response {response.name!r} is 0 in every row that is fitted, "
                "so no rate can be estimated; the data needs a positive count"
            )
        for key, source in self.request.groupings.items():
            warn_of_near_levels(argument_name(key, source), self.groupings[key].levels)

    def _drop(self, incomplete: Mask) -> Indices:
        """Set rows aside, or refuse them if so asked. Warn where a transform made the gap."""
        chosen, columns, evaluator = self.rows, self.columns, self.evaluator
        for name, column in columns.items() if self.request.missing == "raise" else ():
            remedy = "; fill it in, or pass missing='drop' to leave such rows out"
            refuse_missing(name, column, chosen, remedy)
        for variable in dict.fromkeys(self.request.variables):
            is_meant = variable.column or variable.names & {"NA", "NaN", "np.nan"}
            if is_meant or isinstance(columns[variable.key], Factor):
                continue
            made = is_missing(columns[variable.key])
            for name in evaluator.columns.keys() & evaluator.reads[variable.key]:
                made = made & ~is_missing(evaluator.columns[name])
            if (row := chosen.first(made)) is not None:
                Caution(
                    f"{variable.text} is not defined (NaN)",
                    f", first in row {chosen.table.label(row)}; they are dropped as missing",
                    int(np.count_nonzero(chosen.of(made))),
                ).give()
        positions = chosen.of(np.arange(len(incomplete)))
        is_dropped = incomplete[positions]
        self.rows = Rows(chosen.table, positions[~is_dropped])
        return positions[is_dropped]

    def _read_counts_and_arguments(self) -> None:
        request, columns, rows = self.request, self.columns, self.rows
        for role, source in request.arguments.items():
            name, column = argument_name(role, source), columns[f"{role}="]
            if role in WEIGHTS:
                self.arguments[role] = read_weights(role, name, column, rows)
            elif not isinstance(source, str):
                self.arguments[role] = read_numbers(role, name, column, rows)
        if request.response:
            self.y = read_counts(request.response.name, columns[request.response.key], rows)
        for offset in request.parts[0].offsets if request.log_link else ():
            warn_of_unlogged_offset(offset.text, columns[offset.key], rows, self.y)
        if request.log_link and (source := request.arguments.get("offset")) is not None:
            name = argument_name("offset", getattr(source, "name", source))
            warn_of_unlogged_offset(name, columns["offset="], rows, self.y)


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


def _chosen_rows(request: Request, evaluator: Evaluator) -> tuple[Rows, Indices | None]:
    """The rows of the subset that have weight; and all its rows, if some have none."""
    absent = weightless_rows(request.arguments, evaluator)
    if absent is not None and absent.all():  # As in some partitions. No level can then matter.
        evaluator.unseen = "nan"
    elif absent is not None:
        evaluator.present = np.flatnonzero(~absent)
    positions = None if request.subset is None else _read_subset(evaluator, request.subset)
    if absent is None:
        return Rows(evaluator.table, positions), None
    positions = np.arange(len(absent)) if positions is None else positions
    with_weight = positions[~absent[positions]]
    listed = positions if len(with_weight) < len(positions) else None
    return Rows(evaluator.table, with_weight), listed


def weightless_rows(arguments: Mapping[str, Any], evaluator: Evaluator) -> Mask | None:
    """Tell which rows have a weight of 0, if any do."""
    absent = None
    for role, source in arguments.items():
        column = evaluator.argument(role, source) if role in WEIGHTS else None
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            is_zero = np.ma.filled(column == 0, False)
            absent = is_zero if absent is None else absent | is_zero
    return absent if absent is not None and absent.any() else None


def _read_subset(evaluator: Evaluator, subset: Any) -> Indices:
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
        return _NO_ROWS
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


def find_missing(
    columns: Mapping[str, Column], n_rows: int
) -> tuple[Mask | None, dict[str, Floats]]:
    """Return the rows where any column is missing, and the floats of any that may be infinite."""
    suspects, vectors = set(), {}
    for key, column in columns.items():
        if isinstance(column, Factor):
            if n_rows and column.codes[column.codes.argmin()] < 0:
                suspects.add(key)
            if column.multiplier is not None:
                vectors[key] = column.multiplier
        elif isinstance(column, BasisColumns):
            vectors[key] = column.columns
        elif column.dtype.kind == "f":
            vectors[key] = column
        elif column.dtype.kind in "Mm" or isinstance(column, np.ma.MaskedArray):
            suspects.add(key)

    def not_finite(chunk: slice) -> set[str]:
        return {key for key, values in vectors.items() if not _is_finite(values[..., chunk])}

    unbounded: dict[str, Floats] = {}
    if vectors and n_rows and not _is_finite_block(vectors.values()):
        keys: set[str] = fold(not_finite, chunks(n_rows, vectors.values()), set.union)
        unbounded = {key: vectors[key] for key in keys}
    if not (suspects or unbounded):
        return None, unbounded
    missing = reduce(np.logical_or, (is_missing(columns[key]) for key in {*suspects, *unbounded}))
    return missing if missing.any() else None, unbounded


def _is_finite_block(vectors: Collection[Array]) -> bool:
    """Test the columns of one array that is stored by rows at once, as each is slow to read."""
    first = next(iter(vectors))
    block = first.base
    if first.flags.forc or not all(vector.base is block for vector in vectors):
        return False
    if type(block) is not np.ndarray or block.dtype != first.dtype or not block.flags.c_contiguous:
        return False
    is_worth_it = block.size <= _LINE * first.size * len(vectors)
    return is_worth_it and _is_finite(block)


def _is_finite(values: Array) -> bool:
    """A sum of squares is finite only if all its terms are, and BLAS is quick to take it."""
    if values.size <= _UNTHREADED:
        return math.isfinite(np.vdot(values, values))
    with single_threaded_blas():
        return math.isfinite(np.vdot(values, values))


def read_counts(name: str, column: Column, rows: Rows) -> Floats:
    """The response on some rows."""
    y = _not_negative("response", name, column, rows, "counts")
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and (y != np.rint(y)).any():
        fractional = np.abs(y - np.rint(y)) > WHOLE_TOLERANCE * np.maximum(y, 1)
        if fractional.any():
            Caution(
                f"the response {name!r} is not a whole number",
                f": it {_first(y, fractional, rows)}. "
                "If it is a rate, fit the count with exposure=",
            ).give()
    return y


def read_weights(role: str, name: str, column: Column, rows: Rows) -> Floats:
    """Either kind of weights on some rows."""
    values = _not_negative(role, name, column, rows, "weights")
    if role == "freq_weights" and (fractional := values != np.rint(values)).any():
        Caution(
            called(role, name),
            f" {_first(values, fractional, rows)}, but it counts rows; "
            "for sampling weights use weights=",
        ).give()
    return values


def _not_negative(role: str, name: str, column: Column, rows: Rows, plural: str) -> Floats:
    values = read_numbers(role, name, column, rows)
    if len(values) and (values[values.argmin()] < 0 or values[values.argmax()] == np.inf):
        bad = (values < 0) | np.isinf(values)
        fault = "negative" if values[bad][0] < 0 else "infinite"
        raise DataError(
            f"{called(role, name)} {_first(values, bad, rows)}, but {plural} cannot be {fault}; "
            "correct those rows, or make them missing (NaN) to drop them"
        )
    return values


def read_numbers(role: str, name: str, column: Column, rows: Rows) -> Floats:
    """A new float64 vector of these rows."""
    if isinstance(column, Factor):
        raise DataError(f"{called(role, name)} must be numbers, but {text_fault(column)}")
    if isinstance(column, BasisColumns):
        raise DataError(
            f"{called(role, name)} must be one column, but it has {len(column.columns)}"
        )
    if column.dtype.kind == "M":
        raise DataError(f"{called(role, name)} must be numbers, but it holds dates or times")
    if column.dtype.kind == "m" or isinstance(column, np.ma.MaskedArray):
        return floats(rows.of(column))
    return np.asarray(rows.of(column)).astype(np.float64, copy=rows.positions is None)


def total_offset(
    terms: Iterable[Variable],
    arguments: Mapping[str, str | None],
    columns: Mapping[str, Column],
    rows: Rows,
    y: Floats | None = None,
) -> Floats | None:
    """The sum of ``offset()`` terms, and of any ``offset=`` and log of ``exposure=``."""
    addends = [_offset(term.text, columns[term.key], rows, y) for term in terms]
    for role, text in arguments.items():
        read = _offset if role == "offset" else _log_exposure
        addends.append(read(text or role, columns[f"{role}="], rows, y))
    return sum(addends[1:], addends[0]) if addends else None


def _offset(name: str, column: Column, rows: Rows, y: Floats | None) -> Floats:
    """An offset. It may be -inf, the log of no exposure, where nothing was counted."""
    values = read_numbers("offset", name, column, rows)
    if not np.isfinite(values.sum()):
        bad = np.isposinf(values) if y is None else np.isposinf(values) | np.isinf(values) & (y > 0)
        if bad.any():
            raise DataError(
                f"{called('offset', name)} {_first(values, bad, rows)}; an exposure must be "
                "finite, and positive where the count is: correct or drop those rows"
            )
    return values


def _log_exposure(name: str, column: Column, rows: Rows, y: Floats | None) -> Floats:
    """The offset that an exposure stands for."""
    values = _not_negative("exposure", name, column, rows, "exposures")
    if y is not None and not values.all() and (bad := (values == 0) & (y > 0)).any():
        raise DataError(
            f"{called('exposure', name)} {_first(values, bad, rows)}, where the count is "
            f"{y[bad][0]:g}; it must be positive where the count is: correct or drop those rows"
        )
    return np.log(values, out=values)


def refuse_infinite(
    variables: Iterable[Variable], unbounded: Mapping[str, Floats], rows: Rows
) -> None:
    """Refuse an infinite value in any of the variables that `find_missing` has put in doubt."""
    for variable in variables:
        for column in np.atleast_2d(unbounded[variable.key]) if variable.key in unbounded else ():
            if (row := rows.first(np.isinf(column))) is not None:
                is_log = "log" in variable.key and not variable.column
                raise DataError(
                    f"{variable.text!r} is {column[row]} in row {rows.table.label(row)}"
                    f"{' (the log of 0 is -inf)' if is_log else ''}, but a covariate cannot be "
                    "infinite; correct those rows, or make them missing (NaN)"
                )


def refuse_missing(name: str, column: Column, rows: Rows, remedy: str) -> None:
    """Refuse the first missing value among some rows."""
    if (row := rows.first(is_missing(column))) is not None:
        raise DataError(f"{name!r} is missing in row {rows.table.label(row)}{remedy}")


def argument_name(role: str, source: object) -> str:
    """How messages name an argument: by its text, or else by its keyword."""
    if isinstance(source, FormulaTerm):
        return source.name
    return source if isinstance(source, str) else role


def _first(values: Floats, bad: Mask, rows: Rows) -> str:
    row = int(np.argmax(bad))
    return f"is {values[row]:.15g} in row {rows.table.label(rows.position(row))}"
