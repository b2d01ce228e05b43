"""The variables that a model reads: their summaries, and the values that a table gives them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, one_of, quoted, read_names
from negbin.families import MEAN
from negbin.fitting import Block
from negbin.formula import Factor, Frame, Spec
from negbin.formula.columns import (
    BasisColumns,
    Column,
    as_factor,
    floats,
    object_array,
    read_column,
)
from negbin.inference.fitted import Fitted, remembered
from negbin.matrix import Floats, Indices
from negbin.prediction.contrasts import spell
from negbin.prediction.scenarios import Columns, FittedRows, column_names, offset_columns

EXPOSURE = "exp(offset)="
"""The covariate that stands for the whole exposure, however its offset was spelt."""

GROUPS = {
    "fitted": "Each row keeps its own group's fitted effect.",
    "typical": "For a typical group, whose random effects are 0.",
    "average": "Averaged over the population of groups.",
}
"""The choices of ``groups=``, and what a table says of each."""

_LABELS = ("categories", "text")
_TIME_UNITS = {"dates": "D", "times": "us"}
_TICKS = {"dates": 1, "times": 10**6}


@dataclass(frozen=True)
class Covariate:
    """One column of the data. Its sums add up over parts of the rows.

    Attributes
    ----------
    kind
        What it holds, as in `Spec.reads`.
    levels
        Its levels, if the model uses it as a factor.
    counts
        The number of rows at each level; for numbers, that of all the rows.
    total
        The sum of the numbers.
    span
        The least and the greatest number, and between them one other if there is any.
    """

    kind: str
    levels: tuple[Any, ...] | None
    counts: Floats
    total: float = 0.0
    span: tuple[float, ...] = ()
    ordered: bool = False

    def plus(self, other: Covariate) -> Covariate:
        """Return the summary of the rows of both."""
        span = _span(np.array([*self.span, *other.span]))
        sums = self.counts + other.counts, self.total + other.total
        return Covariate(self.kind, self.levels, *sums, span, self.ordered)

    @property
    def mean(self) -> float:
        return self.span[0] if len(self.span) == 1 else self.total / float(self.counts[0])

    @property
    def is_dummy(self) -> bool:
        """Whether it is numbers that are all 0 or 1."""
        return self.span == (0, 1)

    @property
    def is_continuous(self) -> bool:
        """Whether it is numbers with more than two values."""
        return len(self.span) > 2

    @property
    def distinct(self) -> Sequence[Any]:
        """Its levels, or its numbers if there are at most two; or else nothing."""
        return self.levels or (() if self.is_continuous else self.span)

    def column(self, values: Sequence[Any], codes: Indices) -> Column:
        """Return a column of this kind, whose rows are the `values` at `codes`."""
        if self.kind in _LABELS:
            return Factor(codes, object_array(values), self.ordered, declared=self.kind != "text")
        if all(isinstance(value, datetime) and value.tzinfo is None for value in values):
            values = [value.isoformat() for value in values]  # Text is read in the column's zone.
        are_real = all(isinstance(value, Real) for value in values)  # An array is read sooner.
        column = read_column(np.array(values) if are_real else list(values), "at=")
        is_number = isinstance(column, np.ndarray) and column.dtype.kind in "iuf"
        return (self.from_numbers(np.asarray(column)) if is_number else column)[codes]

    def constant(self, value: Any, n_rows: int) -> Column:
        """Return a column of this kind that holds one value throughout."""
        return self.column([value], np.zeros(n_rows, dtype=np.intp))

    def from_numbers(self, values: Floats) -> Column:
        """Return numbers as a column of this kind: a date counts days, and a time seconds."""
        if self.kind not in _TIME_UNITS:
            return values
        ticks = np.rint(values * _TICKS[self.kind]).astype(np.int64)
        return ticks.astype(f"datetime64[{_TIME_UNITS[self.kind]}]")


@dataclass(frozen=True)
class Conditions:
    """What a table of margins, means or effects takes as given.

    Attributes
    ----------
    at
        The distinct values that the user has given some variables.
    offset
        A number that stands in for the whole of the mean's offset.
    groups
        Which effects of the groups count, as in ``predict``.
    """

    fit: Fitted
    at: Mapping[str, list[Any]] = field(default_factory=dict)
    offset: float | None = None
    groups: str = "fitted"

    @classmethod
    def from_call(
        cls, fit: Fitted, at: Any, offset: float | None, exposure: float | None, groups: str
    ) -> Conditions:
        """Check the keywords that have these names."""
        if not isinstance(at, Mapping | None):
            raise NegbinError(f"at must be a dict such as {{'age': 40}}, not {at!r}")
        if offset is not None and not (isinstance(offset, Real) and math.isfinite(offset)):
            raise NegbinError(f"offset must be one finite number here, not {offset!r}")
        if exposure is not None:
            if not (isinstance(exposure, Real) and 0 < exposure < math.inf):
                raise NegbinError(f"exposure must be one positive number here, not {exposure!r}")
            fit.family.link.check_exposure()
            offset = (offset or 0.0) + math.log(exposure)
        names = distinct_names("at", at, settable_names(fit))
        values = {name: _read_values(fit, name, (at or {})[name]) for name in names}
        return cls(fit, values, offset, read_groups(fit, groups))

    def check_offset(self, moved: Collection[str] = ()) -> None:
        """Refuse to set or move a variable that only a replaced offset would read."""
        mean, *others = self.fit.model.specs.values()
        unread = offset_columns(mean).difference(mean.predictors, *(spec.reads for spec in others))
        if self.offset is not None and (idle := sorted(unread & {*self.at, *moved})):
            raise NegbinError(
                f"exposure= and offset= replace the whole offset, so {idle[0]!r} would have no "
                "effect; set the exposure in one way only"
            )

    def columns(self, values: Mapping[str, Any], n_rows: int) -> Columns:
        """Return columns that each hold one value throughout."""
        return {name: covariates(self.fit)[name].constant(v, n_rows) for name, v in values.items()}

    def notes(self, moved: Collection[str] = ()) -> Iterator[str]:
        """Say what was set in the fitted rows, and what each kept of its own."""
        fit, spec = self.fit, self.fit.model.specs[MEAN]
        if self.at:
            yield f"With {', '.join(f'{n} = {spell(v[0])}' for n, v in self.at.items())}."
        if self.offset is not None:
            yield f"At {describe_offset(fit, self.offset)}."
        elif setting := sorted(offset_columns(spec) & {*self.at, *moved}):
            yield f"At the exposure that {' and '.join(setting)} gives."
        elif spec.offsets or spec.arguments:
            own = "offset" if fit.family.link.is_bounded else "exposure; exposure= sets one for all"
            yield f"Each row keeps its own {own}."
        if fit.model.grouping.sources:
            yield GROUPS[self.groups]


def read_groups(fit: Fitted, groups: str) -> str:
    """Check ``groups=``."""
    if one_of("groups", groups, GROUPS) != "fitted" and not fit.model.grouping.random:
        raise NegbinError(
            f"groups={groups!r} is for a fit with a random term, such as (1 | site); leave it out"
        )
    return groups


def describe_offset(fit: Fitted, offset: float) -> str:
    """Name the exposure that an offset stands for. Under other links than the log there is none."""
    if fit.family.link.is_bounded:
        return f"an offset of {spell(offset)}"
    return f"an exposure of {float(spell(np.exp(offset))):.12g}"


def _read_values(fit: Fitted, name: str, given: Any) -> list[Any]:
    values = list(given) if pd.api.types.is_list_like(given) else [given]
    if not values or pd.isna(pd.Series(values, dtype=object)).any():
        raise NegbinError(f"at= has no value, or a missing one, for {name!r}")
    levels = next((s.levels[name] for s in fit.model.specs.values() if name in s.levels), ())
    if covariates(fit)[name].kind in _LABELS and levels and not set(values) <= set(levels):
        raise NegbinError(
            f"at= gives {name!r} a level that the fit has not seen; use {quoted(levels)}"
        )
    return list(dict.fromkeys(values))


@remembered
def covariates(fit: Fitted) -> dict[str, Covariate]:
    """Summarise what the designs read, and the fit's arguments under names like ``"offset="``."""

    def of_frame(frame: Frame, block: Block) -> dict[str, Covariate]:
        return summarise(FittedRows.from_frame(fit.model.specs, frame, block), {})

    return fit.model.reduce_frames(of_frame, merged)


def summarise(sample: FittedRows, known: Mapping[str, Covariate]) -> dict[str, Covariate]:
    """Summarise some rows. A factor keeps the levels that it has in `known`, or in the model."""
    specs, found = sample.specs.values(), {}
    kinds = {name: kind for spec in specs for name, kind in spec.reads.items()}
    levels = {n: used.levels for s in specs for n, used in s.predictors.items() if used.levels}
    levels |= {name: each.levels for name, each in known.items() if each.levels}
    for name, column in sample_columns(sample).items():
        kind = kinds.get(name, "text" if isinstance(column, Factor) else "numbers")
        found[name] = _summary(name, kind, levels.get(name), column, sample.weights)
    return found


def sample_columns(sample: FittedRows) -> dict[str, Column]:
    """Return the values of each covariate in some rows."""
    names = [name for name in column_names(sample.specs) if name in sample.table]
    columns = {name: sample.column(name) for name in names}
    columns |= {f"{role}=": values for role, values in sample.arguments.items()}
    if MEAN in sample.block.offsets:
        with np.errstate(over="ignore"):
            columns[EXPOSURE] = np.exp(sample.block.offsets[MEAN][0])
    return columns


def merged(left: dict[str, Covariate], right: dict[str, Covariate]) -> dict[str, Covariate]:
    """Combine the summaries of two parts of the rows."""
    return {name: covariate.plus(right[name]) for name, covariate in left.items()}


def settable_names(fit: Fitted) -> list[str]:
    """Return the columns that the terms or the offsets read."""
    known = covariates(fit)
    return [name for name in column_names(fit.model.specs) if name in known]


def variable_names(specs: Mapping[str, Spec]) -> list[str]:
    """Return the columns that the terms read, in order."""
    return list({name: None for spec in specs.values() for name in spec.predictors})


def distinct_names(
    argument: str, given: Any, known: Collection[str], kind: str = "variable"
) -> list[str]:
    """Return the names that an argument gives, each of which must be `known` and given once."""
    names = read_names(kind, given, list(known))
    if len(set(names)) < len(names):
        raise NegbinError(f"{argument} names a {kind} twice; name each once")
    return names


def _summary(
    name: str, kind: str, levels: tuple[Any, ...] | None, column: Column, weights: Floats
) -> Covariate:
    if isinstance(column, BasisColumns):
        raise NegbinError(
            f"{name!r} is a matrix, which has no value to vary; give its columns their own names"
        )
    if levels is None and not isinstance(column, Factor):
        is_counted = np.isfinite(values := floats(column))
        if not is_counted.all():
            values, weights = values[is_counted], weights[is_counted]
        total = float(weights @ values)
        return Covariate(kind, None, weights.sum(keepdims=True), total, _span(values))
    factor = as_factor(column)
    levels = levels or tuple(factor.drop_unused().levels.tolist())
    codes = factor.codes_in(levels)
    counts = np.bincount(codes[codes >= 0], weights[codes >= 0], len(levels)).astype(float)
    return Covariate(kind, levels, counts, ordered=factor.ordered)


def _span(values: Floats) -> tuple[float, ...]:
    if not len(values):
        return ()
    low, high = values.min(), values.max()
    between = values[np.argmax((values > low) & (values < high))]
    return tuple(sorted({float(low), float(between), float(high)}))
