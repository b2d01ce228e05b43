"""A formula's designs, learned over all partitions before the first iteration.

Each partition screens its own rows and picks a few sample rows. The formula layer then learns
levels, contrasts and names from that sample, as it would from the whole.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from negbin.dask.learning import SampleRows, TransformState, first_of_each_level, learner
from negbin.dask.partitions import Partitions, stacked, within
from negbin.errors import DataError, FormulaError, NegbinError
from negbin.formula import Factor, Formula, Frame, Spec, Style
from negbin.formula.bases import EXTRAPOLATED
from negbin.formula.checks import Caution, holding_cautions
from negbin.formula.columns import BasisColumns, Column, as_factor, is_same
from negbin.formula.evaluate import Evaluator
from negbin.formula.frame import (
    Request,
    Screened,
    assemble,
    encoded,
    expanded,
    screen,
)
from negbin.formula.groups import evaluate_grouping
from negbin.formula.learn import is_factor
from negbin.formula.smooths import read_knots, with_smooths_apart
from negbin.matrix import Mask, slices_of

# A partition is encoded in pieces of so many cells, so that its whole design never exists.
_PIECE_CELLS = 2**21
_FEWEST_PIECE_ROWS = 2**12


def pieces(partition: pd.DataFrame, specs: Sequence[Spec]) -> Iterator[pd.DataFrame]:
    """Cut a partition into runs of rows whose designs are small."""
    blocks = (block for spec in specs for block in spec.blocks)
    width = sum(block.width // (block.n_dummies if block.is_sparse else 1) for block in blocks)
    length = max(_FEWEST_PIECE_ROWS, _PIECE_CELLS // (width + len(specs)))
    return (partition.iloc[rows] for rows in slices_of(len(partition), length))


@dataclass(frozen=True, eq=False)
class Reader:
    """Turns the rows of any partition into frames."""

    request: Request
    transforms: TransformState
    specs: Sequence[Spec] = ()

    @property
    def sources(self) -> list[object]:
        """All that may name a column."""
        return _sources(self.request)

    def request_for(self, rows: pd.DataFrame) -> Request:
        """Return the request, with the values that these rows have of each Dask Series."""
        request, subset = self.request, self.request.subset
        return replace(
            request,
            given={role: within(source, rows) for role, source in request.given.items()},
            subset=subset.mask(rows) if isinstance(subset, SameRows) else within(subset, rows),
            groupings={key: within(source, rows) for key, source in request.groupings.items()},
        )

    def screened(self, rows: pd.DataFrame) -> tuple[Request, Evaluator, Screened]:
        """Screen rows in silence: their cautions were given when the designs were learned."""
        request, evaluator = self.request_for(rows), self.transforms.evaluator(rows)
        with holding_cautions():
            return request, evaluator, screen(request, evaluator)

    def frames(self, partition: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Frame]]:
        """Yield each piece of a partition that has rows to fit, with its frame."""
        for rows in pieces(partition, self.specs):
            request, evaluator, found = self.screened(rows)
            if len(found.rows):
                yield rows, encoded(request, evaluator, found, self.specs)


@dataclass(frozen=True)
class SameRows:
    """A subset: the rows that another fit used."""

    reader: Reader

    def mask(self, rows: pd.DataFrame) -> Mask:
        """Tell which of these rows it holds."""
        mask = np.zeros(len(rows), dtype=bool)
        mask[self.reader.screened(rows)[2].rows.of(np.arange(len(rows)))] = True
        return mask


@dataclass(frozen=True, eq=False)
class PartitionedFrame:
    """What a `Frame` is to rows in memory.

    Attributes
    ----------
    data
        All the columns, with any arguments that were Dask Series.
    partitions
        The columns that the model reads.
    sample
        The frame of the few rows from which the designs were learned.
    dropping
        The reader that dropped rows. After `add1` or `step`, that is the first fit's.
    """

    data: Partitions
    partitions: Partitions
    reader: Reader
    sample: Frame
    n_rows: int
    n_dropped: int
    n_weightless: int
    dropping: Reader

    def __getstate__(self) -> dict[str, Any]:
        """A pickle can read only the columns that the model used."""
        return vars(self) | {"data": self.partitions, "sample": self.sample.trimmed()}

    @property
    def response(self) -> str | None:
        """The name of the response."""
        return self.reader.request.response_name

    @property
    def scope(self) -> Mapping[str, Any]:
        """The caller's functions and constants that the formula used."""
        return self.reader.transforms.scope

    @property
    def dropped(self) -> Any:
        """The labels of the rows dropped for a missing value, as a lazy Dask Index."""
        reader = self.dropping

        def marks(rows: pd.DataFrame, number: int) -> pd.Series[bool]:
            return pd.Series(True, rows.index[reader.screened(rows)[2].dropped])

        return self.partitions.by_row(marks, pd.Series(dtype=bool)).index


def needs_memory(purpose: str) -> NegbinError:
    """Return the error that refuses to collect a Dask DataFrame."""
    return NegbinError(
        f"{purpose} needs all the rows in memory, so it cannot run on a Dask DataFrame; fit "
        "data.compute(), or a sample such as data.sample(frac=0.01).compute()"
    )


def build_partitioned_frame(
    data: Partitions,
    formula: Formula,
    table: Any,
    *,
    scope: Mapping[str, Any],
    style: Style,
    extra_parts: Sequence[Formula],
    groupings: Mapping[str, object],
    subset: Any = None,
    absorbed: Collection[str] = (),
    missing: str = "drop",
    log_link: bool = True,
    knots: Any = None,
    **given: Any,
) -> PartitionedFrame:
    """Do for partitions what `build_frame` does for a table, which here has only the names."""
    response, parts = expanded(formula, extra_parts, table)
    for smooth in (term for part in parts for term in with_smooths_apart(part, scope).smooths):
        raise needs_memory(smooth.label)
    read_knots({} if knots is None else knots, parts)
    request = Request(
        response,
        parts,
        given,
        subset,
        groupings,
        missing,
        absorbed,
        log_link,
    )
    partitions = data.reading(_sources(request))
    with np.errstate(all="ignore"):
        reader = Reader(request, _learn(request, partitions, table, scope, style))
        screening = partitions.reduce(partial(_Screening.from_rows, reader), _Screening.merged)
        assert screening is not None
        if screening.n_weightless and not screening.n_rows:
            raise request.no_weight()
        screening.report()
        rows = screening.sample.rows
        with holding_cautions():
            evaluator = reader.transforms.evaluator(rows)
            sample_frame = assemble(reader.request_for(rows), evaluator, screening.n_rows)
        if evaluator.factors_shown:
            partitions.reduce(partial(_refuse_own_levels, reader, rows), max)
    reader = replace(reader, specs=[design.spec for design in sample_frame.designs])
    for spec in reader.specs:
        _refuse_numbers_as_text(spec, rows)
    return PartitionedFrame(
        data,
        partitions,
        reader,
        sample_frame,
        screening.n_rows,
        screening.n_dropped,
        screening.n_weightless,
        reader,
    )


def _sources(request: Request) -> list[object]:
    subset = request.subset
    names = [name for variable in request.variables for name in variable.names]
    subsets = subset.reader.sources if isinstance(subset, SameRows) else [subset]
    return [*names, *request.given.values(), *request.groupings.values(), *subsets]


def _learn(
    request: Request, partitions: Partitions, table: Any, scope: Mapping[str, Any], style: Style
) -> TransformState:
    # The table has every name, so that it can answer a misspelt one with the right one.
    for name in filter(None, (variable.column for variable in request.variables)):
        owner = name.partition(".")[0]
        if name not in table and owner not in table and owner not in scope:
            raise table.no_column(name)
    evaluator = learner(partitions, scope, style, request.weights)
    for variable in request.variables:
        evaluator.value(variable)
    for role, source in (*request.given.items(), ("subset", request.subset)):
        if isinstance(source, str):
            evaluator.argument(role, source)
    for key, source in request.groupings.items():
        if isinstance(source, str):
            evaluate_grouping(evaluator, source, key)
    return TransformState.from_evaluator(evaluator)


def _refuse_numbers_as_text(spec: Spec, sample: pd.DataFrame) -> None:
    """Dask turns an object column into text, and then nothing tells ages from postcodes."""
    for variable in spec.variables:
        name = variable.column
        is_text = name in sample and isinstance(sample[name].dtype, pd.StringDtype)
        if is_text and sample[name].dropna().str.fullmatch(r"-?(?:0|[1-9][0-9]*)").all():
            raise DataError(
                f"{name!r} is whole numbers as text, which is also what Dask makes of numbers in "
                f"an object column; for a slope convert it with .astype({{{name!r}: 'Int64'}}), "
                f"and for a factor write C({variable.text})"
            )


def _refuse_own_levels(reader: Reader, sample: pd.DataFrame, rows: pd.DataFrame) -> bool:
    """Refuse a variable whose values in a partition change once every level is beside them."""
    alone, joined = map(reader.transforms.evaluator, (rows, stacked([sample, rows])))
    for variable in reader.request.variables:
        with holding_cautions(), np.errstate(all="ignore"):
            own, shared = alone.value(variable), joined.value(variable)[len(sample) :]
        if not is_same(own, shared):
            raise FormulaError(
                f"{variable.text} depends on which categories a Dask partition has; make them the "
                "same in all with data.categorize(), or compute the term as a column first"
            )
    return True


class _Screening(NamedTuple):
    """What screening finds in some partitions."""

    n_rows: int
    n_dropped: int
    n_weightless: int
    cautions: dict[str, Caution]
    sample: SampleRows

    @classmethod
    def from_rows(cls, reader: Reader, rows: pd.DataFrame) -> _Screening:
        request, evaluator = reader.request_for(rows), reader.transforms.evaluator(rows)
        with holding_cautions() as held:
            found = screen(request, evaluator)
        shown = {
            topic: {value: found.rows.position(row) for value, row in firsts.items()}
            for topic, firsts in (
                _rows_to_sample(request, evaluator, found) if len(found.rows) else ()
            )
        }
        cautions = {caution.topic: caution for caution in held if caution.topic != EXTRAPOLATED}
        return cls(
            len(found.rows),
            len(found.dropped),
            found.n_weightless,
            cautions,
            SampleRows.from_positions(rows, shown),
        )

    def merged(self, later: _Screening) -> _Screening:
        cautions = dict(self.cautions)
        for topic, caution in later.cautions.items():
            first = cautions.get(topic, caution._replace(n_rows=0))
            cautions[topic] = first._replace(n_rows=first.n_rows + caution.n_rows)
        totals = self.n_rows + later.n_rows, self.n_dropped + later.n_dropped
        return _Screening(
            *totals,
            self.n_weightless + later.n_weightless,
            cautions,
            self.sample.merged(later.sample),
        )

    def report(self) -> None:
        if not self.n_rows:
            gaps = "each has a missing value; fill them in, or leave their column out of the model"
            cause = gaps if self.n_dropped else "subset= selects none"
            raise DataError(f"there are no rows to fit: {cause}")
        for caution in self.cautions.values():
            caution.give()


def _rows_to_sample(
    request: Request, evaluator: Evaluator, found: Screened
) -> Iterator[tuple[Hashable, dict[Hashable, int]]]:
    """Yield, by topic, the kept rows that learning a design and checking the whole can need."""
    assert found.y is not None
    row = int(found.y.argmax())
    yield "response", {bool(found.y[row] > 0): row}
    factors: dict[Hashable, Column] = {}
    for variable in request.variables:
        if isinstance(value := evaluator.value(variable), Factor):
            factors["variable", variable.key] = value
        for name in () if variable.column else evaluator.reads[variable.key]:
            column = evaluator.columns.get(name)
            if column is not None and (is_factor(column) or variable.is_factor_of(name)):
                factors["column", name] = column
    for topic, column in factors.items():
        if not isinstance(column, BasisColumns):
            yield topic, first_of_each_level(as_factor(found.rows.of(column)))
