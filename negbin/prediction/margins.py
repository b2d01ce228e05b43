"""Marginal effects: how the mean responds to each variable, through every term that reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from negbin.errors import NegbinError
from negbin.families import Link
from negbin.fitting import Block, Estimate, MemoryBlocks
from negbin.formula import Factor, Frame, Spec, Table
from negbin.formula.checks import holding_cautions
from negbin.formula.columns import Column, floats
from negbin.matrix import Floats, Mask
from negbin.prediction import estimable, targets
from negbin.prediction.covariates import Covariate
from negbin.prediction.delta import Linearised, each_row, weighted_sums
from negbin.prediction.grid import Grid
from negbin.prediction.targets import DIFFERENCE_STEP

METHODS = ("dydx", "eydx", "dyex", "eyex")

# A step shrinks with its value, to stay inside the domain of log(x), but only to this share of
# the usual one: below it, rounding would swamp the difference. Where the domain ends nearer to
# zero than that, the share is lowered by a factor at a time.
_LEAST_SHARE = 1e-6
_LOWER = 1e-3
# A smooth function has the same slope over a step this many times as long; a jump does not.
_LONGER = 4
_SAME_SLOPE = 1e-3
_WEIGHTS = "averaging weights"

_Total: TypeAlias = Callable[[str, Column, Floats | float], tuple[Linearised, int]]


class Change(NamedTuple):
    """A variable to move through `levels`, the first being the base; or, if None, by a little."""

    name: str
    levels: Sequence[Any] | None

    @property
    def labels(self) -> list[str]:
        """The name of each of its effects."""
        if self.levels is None or list(map(repr, self.levels)) == ["0", "1"]:
            return [self.name]
        return [f"{self.name}[{level} - {self.levels[0]}]" for level in self.levels[1:]]


class Sums(NamedTuple):
    """Sums over rows, with one entry for each effect.

    Attributes
    ----------
    weight
        What to divide by.
    doubtful
        How many rows were moved to where the prediction depends on which columns are aliased.
    coarse
        The effects again, with slopes taken over a longer step.
    """

    value: Floats
    gradient: Floats
    totals: Floats
    weight: Floats
    doubtful: Floats
    coarse: Floats

    @property
    def averages(self) -> Linearised:
        """The effects themselves."""
        return Linearised(self.value / self.weight, *(f / self.weight[:, None] for f in self[1:3]))

    def jumps(self, errors: Floats) -> Mask:
        """Tell which slopes are none, because the mean jumps at some row."""
        size = abs(self.value) + errors * self.weight
        return np.asarray(abs(self.value - self.coarse) > _SAME_SLOPE * size)


@dataclass(frozen=True)
class Margins:
    """Which effects to take, by one of `METHODS`: "e" stands for a logarithm, as in Stata."""

    estimate: Estimate
    specs: Mapping[str, Spec]
    covariates: Mapping[str, Covariate]
    changes: Sequence[Change]
    method: str

    def over_rows(self, at: Mapping[str, Any], weights: Any, frame: Frame, rows: Block) -> Sums:
        """Sum the effects over some fitted rows, with the variables of `at` set to its values."""
        table, first = frame.table.take(frame.rows), np.zeros(rows.n_rows, dtype=np.intp)
        read = {name: table.column(name) for spec in self.specs.values() for name in spec.reads}
        table = table.assign(read | {n: self.covariates[n].column([at[n]], first) for n in at})
        shares = rows.frequencies
        if weights is not None:
            shares = shares * frame.per_row(weights, "weights")
            if (shares < 0).any():
                raise NegbinError("weights cannot be negative")

        def total(name: str, column: Column, factor: Floats | float) -> tuple[Linearised, int]:
            block = self._encoded(frame, rows, table.assign({name: column}), shares * factor)
            *sums, doubtful = MemoryBlocks.from_rows(block).reduce(self._of_block)
            return Linearised(*sums), doubtful

        return self._effects(total, table.column, len(first), shares.sum())

    def at_typical_row(self, grid: Grid) -> Sums:
        """Take the effects in the one cell of a grid."""

        def total(name: str, column: Column, factor: Floats | float) -> tuple[Linearised, int]:
            values = column.values() if isinstance(column, Factor) else column
            cell = grid.cells({name: list(np.asarray(values))})
            found = each_row(self.estimate, self._target, cell, self.estimate.predictors(cell))
            doubtful = estimable.depends_on_aliasing(self.estimate, cell).sum()
            return found.combined(np.reshape(factor, (1, 1))), int(doubtful)

        def column_of(name: str) -> Column:
            return self.covariates[name].column(grid.settings[name].values, np.zeros(1, np.intp))

        return self._effects(total, column_of, 1, 1.0)

    def is_stepwise(self, name: str) -> bool:
        """Tell whether numbers enter through a factor, as in ``cut(age, 3)``."""
        uses = (s.predictors[name].variables & s.levels.keys() for s in self._reading(name))
        return self.covariates[name].levels is None and any(uses)

    @property
    def is_relative(self) -> bool:
        """Whether the effects are on log(mean)."""
        return self.method.startswith("ey")

    @property
    def _target(self) -> targets.Target:
        family = self.estimate.family
        return targets.linked_mean(family, Link.log) if self.is_relative else targets.mean(family)

    def _reading(self, name: str) -> Iterator[Spec]:
        return (spec for spec in self.specs.values() if name in spec.predictors)

    def _effects(
        self,
        total: _Total,
        column_of: Callable[[str], Column],
        n_rows: int,
        weight: float,
    ) -> Sums:
        """Take differences of `total`, the weighted sum of the quantity with a column replaced."""
        found = []
        for name, levels in self.changes:
            covariate = self.covariates[name]
            if levels is None:
                values = floats(np.asanyarray(column_of(name)))
                steps = self._steps(name, values, total)
                moves = self._nudges(name, values, steps)
            else:
                codes = (np.full(n_rows, code) for code in range(len(levels)))
                moves = ((covariate.column(levels, each), 1.0) for each in codes)
            sums, doubts = zip(*(total(name, *move) for move in moves), strict=True)
            effects = Linearised(*(field[1:] - field[0] for field in Linearised.stacked(sums)))
            coarse = effects.value
            if levels is None and not self._is_bare(name):
                moves = self._nudges(name, values, _LONGER * steps)
                low, high = (total(name, *move)[0] for move in moves)
                coarse = high.value - low.value
            doubtful = np.add(doubts[0], doubts[1:])
            found.append((*effects, np.full(len(coarse), weight), doubtful, coarse))
        return Sums(*map(np.concatenate, zip(*found, strict=True)))

    def _is_bare(self, name: str) -> bool:
        """Tell whether every term takes the variable as it is, so that it is linear in it."""
        offsets = (variable for spec in self.specs.values() for variable in spec.offsets)
        return not any(name in variable.names for variable in offsets) and all(
            variable.column == name
            for spec in self._reading(name)
            for variable in spec.variables
            if variable.key in spec.predictors[name].variables
        )

    def _steps(self, name: str, values: Floats, total: _Total) -> Floats | float:
        """Return how far to move each value for its slope."""
        covariate = self.covariates[name]
        if covariate.kind == "dates":
            return 1.0
        width = covariate.span[-1] - covariate.span[0] or abs(covariate.span[0]) or 1.0
        if self._is_bare(name):
            return DIFFERENCE_STEP * width

        def is_defined(value: float) -> bool:
            column = covariate.from_numbers(np.full(len(values), value))
            with holding_cautions():
                return bool(np.isfinite(total(name, column, 1.0)[0].value).all())

        smallest = np.min(abs(values), where=values != 0, initial=width)
        least = _LEAST_SHARE * width
        while least > smallest and not (is_defined(-least) and is_defined(least)):
            least *= _LOWER
        return DIFFERENCE_STEP * np.clip(abs(values), max(least, smallest), width)

    def _nudges(
        self, name: str, values: Floats, steps: Floats | float
    ) -> Iterator[tuple[Column, Floats | float]]:
        """Yield the values a step below and above, each with the weights that give a slope."""
        covariate = self.covariates[name]
        below, above = (covariate.from_numbers(values + sign * steps) for sign in (-1, 1))
        run = floats(np.asarray(above)) - floats(np.asarray(below))
        factor = (values if self.method.endswith("ex") else 1) / run
        yield from ((below, factor), (above, factor))

    def _encoded(self, frame: Frame, rows: Block, table: Table, weights: Floats) -> Block:
        matrices, offsets = {}, {}
        for name, spec in self.specs.items():
            arrays = {role: getattr(frame, role) for role in spec.arguments}
            design, missing = spec.encode(table, **arrays)
            matrices[name] = design.matrix
            if design.offset is not None:
                offsets[name] = design.offset[None]
            if missing is not None:
                weights = np.where(missing & (weights != 0), np.nan, weights)
        extras = {**rows.extras, _WEIGHTS: weights}
        return replace(rows, matrices=matrices, offsets=offsets, extras=extras)

    def _of_block(self, block: Block) -> tuple[Any, ...]:
        block, estimate = block.where(block.extras[_WEIGHTS] != 0), self.estimate
        eta, weights = estimate.predictors(block), block.extras[_WEIGHTS][None]
        doubtful = 0
        if not estimable.is_regular(estimate):
            doubtful = int(estimable.depends_on_aliasing(estimate, block).sum())
        return *weighted_sums(estimate, self._target, block, eta, weights), doubtful
