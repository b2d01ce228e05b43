"""A formula's designs, learned over all partitions by the formula layer's own functions.

The formula is first evaluated on a specimen of a few rows. Where a call such as ``scale(x)`` asks
for a statistic of its column, each partition evaluates as far as that call, and answers for its
share. Each partition then screens its own rows and picks a few that show every level, from which
levels, contrasts and names are learned as they would be from the whole.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from pandas.api.types import is_integer_dtype, is_numeric_dtype

from negbin.errors import DataError, FormulaError
from negbin.fitting import add
from negbin.formula.bases import EXTRAPOLATED
from negbin.formula.checks import Caution, holding_cautions
from negbin.formula.coding import MAX_COLUMNS
from negbin.formula.columns import BasisColumns, Column, Factor, as_factor, is_same
from negbin.formula.contrasts import Style
from negbin.formula.evaluate import Evaluator
from negbin.formula.frame import Frame, is_factor, learn_frame
from negbin.formula.screening import Request, Screened, weightless_rows
from negbin.formula.state import Reduce
from negbin.formula.table import as_table
from negbin.matrix import Floats, Indices
from negbin.model.partitions import Partitions, as_numbers, reduce_parts, stacked, within

# Enough rows to show whether a function of the caller's works row by row.
_SPECIMEN_ROWS = 64
# One level more than a design can have is enough to have a factor refused.
_MOST_LEVELS = MAX_COLUMNS + 1


@dataclass(frozen=True, eq=False)
class Reader:
    """A request with the state of its transforms, so that every partition is evaluated alike.

    Attributes
    ----------
    kinds
        What each column that is read holds. Partitions may differ, as where one is all missing.
    """

    request: Request
    scope: Mapping[str, Any]
    style: Style
    state: Mapping[str, Any]
    kinds: Mapping[str, str]

    @classmethod
    def from_evaluator(cls, request: Request, evaluator: Evaluator) -> Reader:
        """Take what an evaluator has learned so far."""
        return cls(request, evaluator.kept, evaluator.style, evaluator.state, {**evaluator.kinds})

    def evaluator(self, rows: pd.DataFrame) -> Evaluator:
        """Return an evaluator of some rows."""
        state, kinds = dict(self.state), dict(self.kinds)
        return Evaluator(as_table(rows), self.scope, self.style, state, False, kinds)

    def request_for(self, rows: pd.DataFrame) -> Request:
        """Return the request, with the values that these rows have of each Dask Series."""
        request, subset = self.request, self.request.subset
        if isinstance(subset, Reader):  # The rows that another fit used.
            positions = np.arange(len(rows))
            subset = np.isin(positions, subset.screened(rows).rows.of(positions))
        else:
            subset = within({"subset": subset}, rows)["subset"]
        return replace(
            request,
            arguments=within(request.arguments, rows),
            groupings=within(request.groupings, rows),
            subset=subset,
        )

    def screened(self, rows: pd.DataFrame) -> Screened:
        """Screen rows in silence: their cautions were given when the designs were learned."""
        with holding_cautions():
            return Screened(self.request_for(rows), self.evaluator(rows))

    def with_weight(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows whose weights are not 0."""
        absent = weightless_rows(within(self.request.weights, rows), self.evaluator(rows))
        return rows if absent is None else rows[~absent]


def sources_of(request: Request) -> list[object]:
    """Return the variables' names and the arguments, any of which may name a column."""
    subset = request.subset
    return [
        *(name for variable in request.variables for name in variable.names),
        *request.arguments.values(),
        *request.groupings.values(),
        *(sources_of(subset.request) if isinstance(subset, Reader) else [subset]),
    ]


def learn(
    data: Partitions, request: Request, scope: Mapping[str, Any], style: Style
) -> tuple[Partitions, Reader, Frame, ScreeningTotals]:
    """Return the data as it is to be read, its reader, a sample's frame, and the rows' counts."""
    table, sources = data.blank(), sources_of(request)
    # The blank table has every name, so that it can answer a misspelt one with the right one.
    for name in filter(None, (variable.column for variable in request.variables)):
        owner = name.partition(".")[0]
        if name not in table and owner not in table and owner not in scope:
            raise table.no_column(name)
    partitions = data.reading(sources)
    specimen = _specimen(partitions)
    if numbers := _numbers_as_text(partitions, specimen, request, scope):
        data = data.with_numbers(numbers)
        partitions = data.reading(sources)
        specimen = _specimen(partitions)
    # The specimen may have rows of weight 0, at levels that no transform learns.
    learner = Evaluator(as_table(specimen), scope, style, unseen="nan")
    reader = _learn_transforms(partitions, request, learner)
    (screening,) = partitions.reduce(
        partial(ScreeningTotals.from_rows, reader), partial(ScreeningTotals.merged, reader=reader)
    )
    if not screening.n_rows:
        raise request.no_rows(screening.n_weightless, "" if screening.n_dropped else None)
    for caution in screening.cautions.values():
        caution.give()
    rows = _sample(reader.screened(screening.sample), screening.sample)
    evaluator = reader.evaluator(rows)
    with holding_cautions():
        sample = learn_frame(reader.request_for(rows), evaluator, screening.n_rows)
    if evaluator.factors_shown:
        partitions.reduce(partial(_refuse_own_levels, reader, rows), max)
    return data, reader, sample, screening


def _specimen(partitions: Partitions) -> pd.DataFrame:
    """Return a few rows in which each column has a value, if it has one anywhere."""
    for parts in (partitions.parts[:1], partitions.parts):
        found = reduce_parts(parts, _specimen_rows, lambda *two: _specimen_rows(stacked(two)))
        if found and len(found[0]) >= _SPECIMEN_ROWS and found[0].notna().any().all():
            break
    if not found:
        raise DataError("there are no rows to fit: the data is empty")
    return found[0]


def _specimen_rows(rows: pd.DataFrame) -> pd.DataFrame:
    evenly = np.linspace(0, len(rows) - 1, _SPECIMEN_ROWS).astype(np.intp)
    return rows.take(np.union1d(evenly, rows.notna().to_numpy().argmax(axis=0)))


def _numbers_as_text(
    partitions: Partitions, specimen: pd.DataFrame, request: Request, scope: Mapping[str, Any]
) -> set[str]:
    """Find the columns that are used as numbers, and are numbers that Dask may have made text."""

    def printed(names: Iterable[Any], rows: pd.DataFrame) -> set[str]:
        texts: set[Any] = {n for n, kind in rows.dtypes.items() if isinstance(kind, pd.StringDtype)}
        return {name for name in texts & {*names} if is_numeric_dtype(as_numbers(rows[name]))}

    used = list(request.arguments.values())
    for v in request.variables:
        if not inspect.isfunction(scope.get(v.function or "")):  # It may be meant for text.
            used += [name for name in v.names if not (v.is_factor_of(name) or f"{name}." in v.text)]
    if found := printed(used, specimen):
        (found,) = partitions.reduce(partial(printed, found), set.intersection)
    for name in sorted(found & {v.column for part in request.parts for v in part.variables}):
        if is_integer_dtype(as_numbers(specimen[name].dropna())):
            # Nothing tells ages from postcodes here, and either guess would give a wrong model.
            raise DataError(
                f"{name!r} is whole numbers as text, which is also what Dask makes of numbers in "
                f"an object column; for a slope convert it with .astype({{{name!r}: 'Int64'}}), "
                f"and for a factor write C({name})"
            )
    return found


def _learn_transforms(partitions: Partitions, request: Request, specimen: Evaluator) -> Reader:
    """Evaluate the variables on the specimen, taking each transform's state from all the rows."""
    specimen.remote = _AllPartitions(partitions, specimen, replace(request, arguments={}))
    for role, source in request.weights.items():
        if isinstance(source, str):
            specimen.argument(role, source)
    specimen.remote = _AllPartitions(partitions, specimen, request)
    for variable in request.variables:
        specimen.value(variable)
    for role, source in (*request.arguments.items(), ("subset", request.subset)):
        if isinstance(source, str):
            specimen.argument(role, source)
    for key, source in request.groupings.items():
        if isinstance(source, str):
            specimen.grouping(source, key)
    return Reader.from_evaluator(request, specimen)


@dataclass(frozen=True)
class _AllPartitions:
    """The `RemoteData` of a specimen."""

    partitions: Partitions
    specimen: Evaluator
    request: Request

    def holds(self, node: ast.expr, values: Floats) -> bool:
        return values.shape[-1:] == (self.specimen.table.n_rows,) and bool(self._reads(node))

    def column(self, node: ast.expr, position: int) -> Reduce:
        partitions, reader = self._reading(node)

        def reduce(function: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
            def of_rows(rows: pd.DataFrame) -> Any:
                return function(_unlearned_arguments(reader, node, rows)[position])

            return partitions.reduce(of_rows, combine)[0]

        return reduce

    def factor(self, node: ast.expr) -> Factor:
        partitions, reader = self._reading(node)

        def factor_of(rows: pd.DataFrame) -> Factor:
            return cast(Factor, _unlearned_arguments(reader, node, rows)[0])

        def sample(rows: pd.DataFrame) -> pd.DataFrame:
            return reader.with_weight(rows).take(_first_of_each_level(factor_of(rows)))

        return factor_of(partitions.reduce(sample, lambda *two: sample(stacked(two)))[0])

    def _reads(self, node: ast.expr) -> list[str]:
        text = ast.unparse(node)
        return [name for name in self.specimen.kinds if name in text]

    def _reading(self, node: ast.expr) -> tuple[Partitions, Reader]:
        """Return the columns that a call needs, and a reader with what has been learned so far."""
        partitions = self.partitions.reading([*self._reads(node), *self.request.weights.values()])
        return partitions, Reader.from_evaluator(self.request, self.specimen)


def _unlearned_arguments(reader: Reader, node: ast.expr, rows: pd.DataFrame) -> tuple[Any, ...]:
    """Evaluate the arguments of a transform such as ``scale(x)``, in the rows that have weight."""
    with holding_cautions():
        return reader.evaluator(reader.with_weight(rows)).unlearned(node)


def _refuse_own_levels(reader: Reader, sample: pd.DataFrame, rows: pd.DataFrame) -> bool:
    """Refuse a variable whose values depend on which levels its partition happens to have."""
    if not len(rows := reader.with_weight(rows)):
        return True
    alone, joined = map(reader.evaluator, (rows, stacked([sample, rows])))
    for variable in reader.request.variables:
        with holding_cautions():
            own, shared = alone.value(variable), joined.value(variable)[len(sample) :]
        if not is_same(own, shared):
            raise FormulaError(
                f"{variable.text} depends on which categories a Dask partition has; make them the "
                "same in all with data.categorize(), or compute the term as a column first"
            )
    return True


class ScreeningTotals(NamedTuple):
    """What screening finds in some partitions. The `sample` of their rows has every level."""

    n_rows: int
    n_dropped: int
    n_weightless: int
    cautions: dict[str, Caution]
    sample: pd.DataFrame

    @classmethod
    def from_rows(cls, reader: Reader, rows: pd.DataFrame) -> ScreeningTotals:
        """Screen one partition."""
        with holding_cautions() as held:
            found = Screened(reader.request_for(rows), reader.evaluator(rows))
        cautions = {caution.topic: caution for caution in held if caution.topic != EXTRAPOLATED}
        counts = found.n_rows, len(found.dropped), found.n_weightless
        return cls(*counts, cautions, _sample(found, rows))

    def merged(self, later: ScreeningTotals, reader: Reader) -> ScreeningTotals:
        """Add what later partitions found."""
        cautions = dict(self.cautions)
        for topic, caution in later.cautions.items():
            first = cautions.get(topic, caution._replace(n_rows=0))
            cautions[topic] = first._replace(n_rows=first.n_rows + caution.n_rows)
        n_rows, n_dropped, n_weightless = add(self[:3], later[:3])
        rows = stacked([self.sample, later.sample])
        if len(rows) > _MOST_LEVELS:
            rows = _sample(reader.screened(rows), rows)
        return ScreeningTotals(n_rows, n_dropped, n_weightless, cautions, rows)


def _sample(found: Screened, rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the first fitted row at each level of each factor, and one with a positive count."""
    if found.y is None:
        return rows.iloc[:0]
    factors: list[Column] = []
    for variable in found.request.variables:
        if isinstance(value := found.columns[variable.key], Factor):
            factors.append(value)
        for name in () if variable.column else found.evaluator.reads[variable.key]:
            column = found.evaluator.columns.get(name)
            if column is not None and (is_factor(column) or variable.is_factor_of(name)):
                factors.append(column)
    firsts = [
        _first_of_each_level(as_factor(found.rows.of(column)))
        for column in factors
        if not isinstance(column, BasisColumns)
    ]
    kept = np.unique(np.concatenate([[found.y.argmax()], *firsts]))
    return rows.take(list(map(found.rows.position, kept)))


def _first_of_each_level(factor: Factor) -> Indices:
    """Return the first row at each level that occurs, and the first that lacks a value."""
    return pd.Series(factor.codes).drop_duplicates().index.to_numpy(np.intp)[:_MOST_LEVELS]
