"""Centres, knots and the like, learned over all partitions by the formula layer's own calls.

The formula is evaluated on a specimen of a few rows. Where a call such as ``scale(x)`` asks for a
statistic of its column, each partition evaluates as far as that call, and answers for its share.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from negbin.dask.partitions import Partitions, Reduction, stacked, within
from negbin.errors import DataError
from negbin.formula import Factor, Style, as_table
from negbin.formula.checks import holding_cautions
from negbin.formula.evaluate import Evaluator
from negbin.formula.frame import weightless_rows
from negbin.formula.learn import MAX_COLUMNS
from negbin.formula.state import Reduce
from negbin.matrix import Floats

# Enough rows to show whether a function of the caller's works row by row.
_SPECIMEN_ROWS = 64


@dataclass(frozen=True, eq=False)
class TransformState:
    """What the variables have learned, with which any rows are evaluated alike.

    Attributes
    ----------
    kinds
        What each column that is read holds. Partitions may differ, as where one is all missing.
    """

    scope: Mapping[str, Any]
    style: Style
    state: dict[str, Any]
    kinds: Mapping[str, str]

    @classmethod
    def from_evaluator(cls, evaluator: Evaluator) -> TransformState:
        """Take what an evaluator has learned so far."""
        return cls(evaluator.kept, evaluator.style, evaluator.state, dict(evaluator.kinds))

    def evaluator(self, rows: pd.DataFrame) -> Evaluator:
        """Return an evaluator of some rows."""
        state, kinds = dict(self.state), dict(self.kinds)
        return Evaluator(as_table(rows), self.scope, self.style, state, False, kinds)


def learner(
    partitions: Partitions, scope: Mapping[str, Any], style: Style, weights: Mapping[str, Any]
) -> Evaluator:
    """Return an evaluator of a specimen, whose calls learn from all the rows that have weight."""
    evaluator = Evaluator(as_table(_specimen(partitions)), scope, style)
    evaluator.remote = _AllPartitions(partitions, evaluator, {})
    for role, source in weights.items():
        if isinstance(source, str):
            evaluator.argument(role, source)
    evaluator.remote = _AllPartitions(partitions, evaluator, weights)
    return evaluator


def _specimen(partitions: Partitions) -> pd.DataFrame:
    """Return a few rows in which each column has a value, if it has one anywhere."""
    for parts in (partitions.parts[:1], partitions.parts):
        rows = Reduction.plan(
            parts, _telling_rows, lambda *two: _telling_rows(stacked(two))
        ).compute()
        if rows is not None and len(rows) >= _SPECIMEN_ROWS and rows.notna().any().all():
            break
    if rows is None:
        raise DataError("there are no rows to fit: the data is empty")
    specimen: pd.DataFrame = rows
    return specimen


def _telling_rows(rows: pd.DataFrame) -> pd.DataFrame:
    evenly = np.linspace(0, len(rows) - 1, _SPECIMEN_ROWS).astype(np.intp)
    return rows.take(np.union1d(evenly, rows.notna().to_numpy().argmax(axis=0)))


@dataclass(frozen=True)
class _AllPartitions:
    partitions: Partitions
    specimen: Evaluator = field(repr=False)
    weights: Mapping[str, Any]

    def holds(self, node: ast.expr, values: Floats) -> bool:
        return values.shape[-1:] == (self.specimen.table.n_rows,) and bool(self._reads(node))

    def column(self, node: ast.expr, position: int) -> Reduce:
        partitions, share = self._shares(node)

        def reduce(function: Callable[[Any], Any], combine: Callable[[Any, Any], Any]) -> Any:
            return partitions.reduce(lambda rows: function(share(rows)[position]), combine)

        return reduce

    def factor(self, node: ast.expr) -> Factor:
        partitions, share = self._shares(node)

        with_weight = partial(
            _with_weight, TransformState.from_evaluator(self.specimen), self.weights
        )

        def sample(rows: pd.DataFrame) -> SampleRows:
            rows = with_weight(rows)
            return SampleRows.from_positions(rows, {"levels": first_of_each_level(share(rows)[0])})

        found = partitions.reduce(sample, SampleRows.merged)
        assert found is not None
        factor: Factor = share(found.rows)[0]
        return factor

    def _reads(self, node: ast.expr) -> list[str]:
        text = ast.unparse(node)
        return [name for name in self.specimen.kinds if name in text]

    def _shares(self, node: ast.expr) -> tuple[Partitions, Callable[[pd.DataFrame], Any]]:
        """Return the columns that a call reads, and the function from rows to what it is given."""
        partitions = self.partitions.reading([*self._reads(node), *self.weights.values()])
        transforms = TransformState.from_evaluator(self.specimen)
        return partitions, partial(_share, transforms, self.weights, node)


def _share(
    transforms: TransformState, weights: Mapping[str, Any], node: ast.expr, rows: pd.DataFrame
) -> tuple[Any, ...]:
    with holding_cautions():
        return transforms.evaluator(_with_weight(transforms, weights, rows)).unlearned(node)


def _with_weight(
    transforms: TransformState, weights: Mapping[str, Any], rows: pd.DataFrame
) -> pd.DataFrame:
    own = {role: within(source, rows) for role, source in weights.items()}
    absent = weightless_rows(own, transforms.evaluator(rows))
    return rows if absent is None else rows[~absent]


# One level more than a design can have is enough to have a factor refused.
MOST_LEVELS = MAX_COLUMNS + 1


@dataclass(frozen=True, eq=False)
class SampleRows:
    """Rows, and for each topic the position of the first row that shows each of its values."""

    rows: pd.DataFrame
    positions: Mapping[Hashable, Mapping[Hashable, int]]

    @classmethod
    def from_positions(
        cls, rows: pd.DataFrame, positions: Mapping[Hashable, Mapping[Hashable, int]]
    ) -> SampleRows:
        """Keep just the rows that show something."""
        topics = {
            topic: dict(islice(shown.items(), MOST_LEVELS)) for topic, shown in positions.items()
        }
        kept = sorted({row for shown in topics.values() for row in shown.values()})
        place = {row: index for index, row in enumerate(kept)}
        moved = {
            t: {value: place[row] for value, row in shown.items()} for t, shown in topics.items()
        }
        return cls(rows.take(kept), moved)

    def merged(self, later: SampleRows) -> SampleRows:
        """Add the later rows that show something new."""
        positions = {topic: dict(shown) for topic, shown in self.positions.items()}
        for topic, shown in later.positions.items():
            known = positions.setdefault(topic, {})
            for value, row in shown.items():
                known.setdefault(value, len(self.rows) + row)
        return SampleRows.from_positions(stacked([self.rows, later.rows]), positions)


def first_of_each_level(factor: Factor) -> dict[Hashable, int]:
    """Return the first row at each level that occurs, and at None if a value is missing."""
    codes = pd.Series(factor.codes).drop_duplicates().iloc[:MOST_LEVELS]
    rows = codes.index.to_numpy(np.intp)
    return dict(zip(factor[rows].values().tolist(), rows.tolist(), strict=True))
