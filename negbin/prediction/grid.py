"""Reference grids: a row for each combination of some variables, averaged over the others."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from negbin.errors import NegbinError, listed
from negbin.families import MEAN
from negbin.fitting import Block
from negbin.formula import DataTable, Spec, as_table
from negbin.formula.columns import Column
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats, Indices, Matrix, slices_of
from negbin.model.rows import term_columns, with_term_columns
from negbin.parallel import cached_property
from negbin.prediction.contrasts import spell
from negbin.prediction.covariates import (
    GROUPS,
    Conditions,
    Covariate,
    covariates,
    describe_offset,
    variable_names,
)
from negbin.prediction.scenarios import (
    Columns,
    argument_columns,
    columns_read,
    effects_read,
    encode_designs,
    with_offset,
)

_MAX_ROWS = 5_000_000


class Setting(NamedTuple):
    """The values that a variable takes in a grid, and the share of each in an average."""

    values: Sequence[Any]
    shares: Floats

    @classmethod
    def equal(cls, values: Sequence[Any]) -> Setting:
        """Return values that count alike."""
        return cls(values, np.full(len(values), 1 / len(values)))

    @classmethod
    def observed(cls, covariate: Covariate) -> Setting:
        """Return a number's mean, or a factor's levels in the shares that they have in the data."""
        if covariate.levels is None:
            return cls.equal([covariate.mean])
        return cls(covariate.levels, covariate.counts / covariate.counts.sum())


@dataclass(frozen=True)
class Grid:
    """Where each variable stands, unless it is one that tells the cells apart.

    With no such variable the grid is one typical row, and serves as `SettableRows`.

    Attributes
    ----------
    conditions
        An ``offset=`` or ``exposure=`` that reads a variable of their `at` is computed from the
        columns, and any other stands at its own setting. A cell belongs to no fitted group, so
        their ``"fitted"`` stands for the typical one.
    """

    conditions: Conditions
    settings: Mapping[str, Setting]

    @cached_property
    def block(self) -> Block:
        return self.encode({})

    def column(self, name: str) -> Column:
        return self.values(name, np.zeros(1, np.intp))

    def values(self, name: str, positions: Indices) -> Column:
        """Return a column of a variable's values at some positions in its setting."""
        return covariates(self.conditions.fit)[name].column(self.settings[name].values, positions)

    def encode(self, columns: Columns, parts: Mapping[str, Spec] | None = None) -> Block:
        """Return a cell for each row of `columns`, averaged over the other variables.

        A term's columns are averaged over its own variables alone. That gives the average over
        the full grid, whose size grows exponentially.
        """
        specs = self.conditions.fit.model.specs if parts is None else parts
        n_cells = max(map(len, columns.values()), default=1)
        if not specs:
            return Block(np.zeros((1, n_cells)), {})
        read = (name for spec in specs.values() for name in spec.reads) if parts else self.settings
        others = {name: self.settings[name] for name in read if name not in columns}
        averaged = {name for name, setting in others.items() if len(setting.values) > 1}
        reads, effects = {n: columns_read(spec) for n, spec in specs.items()}, effects_read(specs)
        varying = {
            names: names & averaged for names in dict.fromkeys(chain(*reads.values(), effects))
        }
        panels = list(dict.fromkeys(varying.values()))
        panel_of = {names: panels.index(own) for names, own in varying.items()}
        codes, weights = _panel_codes(others, panels, n_cells)
        length = weights.shape[1]
        table = {name: cells[np.arange(n_cells).repeat(length)] for name, cells in columns.items()}
        table |= {name: self.values(name, np.tile(codes[name], n_cells)) for name in others}
        rows = encode_designs(parts, _table(table), {}) if parts else self._rows(table, columns)
        matrices, offsets = {}, {}
        for name, matrix in rows.matrices.items():
            *of_columns, of_offset = map(panel_of.__getitem__, reads[name])
            matrices[name] = _averaged(matrix, weights, np.array(of_columns, dtype=np.intp))
            if name in rows.offsets:
                is_used = weights[of_offset] > 0
                by_cell = rows.offsets[name].reshape(1, n_cells, -1)
                offsets[name] = by_cell[..., is_used] @ weights[of_offset, is_used]
        cells = replace(rows.take(np.arange(n_cells) * length), matrices=matrices, offsets=offsets)
        means = [
            _averaged(Matrix(columns), weights, np.full(len(columns), panel_of[names])).dense
            for names, columns in zip(effects, term_columns(rows), strict=True)
        ]
        cells = with_term_columns(cells, means)
        return cells if parts else with_offset(cells, self.conditions.offset)

    def notes(self, focal: Collection[str], shares: str) -> Iterator[str]:
        """Say where the variables stand that do not tell the cells apart."""
        fit, given = self.conditions.fit, self.conditions.at
        of_others = (n for key, spec in fit.model.specs.items() if key != MEAN for n in spec.reads)
        averaged, fixed = [], []
        for name in dict.fromkeys([*variable_names(fit.model.specs), *of_others, *sorted(given)]):
            (value, *more), covariate = self.settings[name].values, covariates(fit)[name]
            if name in focal:
                continue
            if more:
                averaged.append(
                    f"{name} ({', '.join(map(spell, given[name]))})" if name in given else name
                )
                continue
            if covariate.levels is None and isinstance(value, float):
                (value,) = np.asarray(covariate.from_numbers(np.array([value])))
            fixed.append(f"{name} = {spell(value)}")
        if averaged:
            yield f"Averaged {shares} over the levels of {listed(averaged)}."
        if fixed:
            yield f"With {listed(fixed)}."
        if self.conditions.groups == "average":
            yield GROUPS["average"]
        elif fit.model.grouping.sources:
            yield "For a typical group: a random effect of 0, or the mean absorbed effect."

    def _rows(self, table: Columns, focal: Columns) -> Block:
        spec, moved = self.conditions.fit.model.specs[MEAN], {*self.conditions.at, *focal}
        arguments = {
            role: table[f"{role}="]
            for role in spec.arguments
            if not argument_columns(spec, role) & moved
        }
        rows = self.conditions.fit.model.new_rows(
            _table(table), groups=self.conditions.groups, typical_group=True, **arguments
        )
        if rows.missing is not None:
            raise NegbinError(
                "a term has no value at some point of the grid, as log(x) has none below "
                "zero; choose other values with at="
            )
        return rows.blocks.collect("a reference grid")


def exposure_notes(fit: Fitted, cells: Block, reason: str) -> list[str]:
    """Say at what exposure some cells stand, if the model has one."""
    if MEAN not in cells.offsets:
        return []
    if (offset := common_offset(cells)) is None:
        return ["At the exposure that each cell's variables give."]
    if not offset and not fit.family.link.is_bounded:
        return ["Per unit of exposure: at an exposure of 1."]
    return [f"At {describe_offset(fit, offset)}{reason}."]


def common_offset(cells: Block) -> float | None:
    """Return the offset of the mean, if all the cells have the same one."""
    offsets = cells.offsets[MEAN][0] if MEAN in cells.offsets else None
    return None if offsets is None or not np.allclose(offsets, offsets[0]) else float(offsets[0])


def combinations(lengths: Sequence[int]) -> Indices:
    """Return the positions in every combination, of shape (lists, combinations), first fastest."""
    return np.indices(lengths[::-1]).reshape(len(lengths), math.prod(lengths))[::-1]


def _table(columns: Columns) -> DataTable:
    """Make a table of assigned columns, whose times are read as UTC under any zone of the fit."""
    return as_table(columns).assign(columns)


def _panel_codes(
    settings: Mapping[str, Setting], panels: Sequence[frozenset[str]], n_cells: int
) -> tuple[dict[str, Indices], Floats]:
    """Lay out one cell's rows: a panel for each set of variables that is averaged over."""
    sizes = [math.prod(len(settings[name].values) for name in names) for names in panels]
    check_rows(n_cells, sum(sizes))
    codes = {name: np.zeros(sum(sizes), dtype=np.intp) for name in settings}
    weights, start = np.zeros((len(panels), sum(sizes))), 0
    for shares, names, size in zip(weights, map(sorted, panels), sizes, strict=True):
        panel, start = slice(start, start + size), start + size
        shares[panel] = 1
        lengths = [len(settings[name].values) for name in names]
        for name, positions in zip(names, combinations(lengths), strict=True):
            codes[name][panel] = positions
            shares[panel] *= settings[name].shares[positions]
    return codes, weights


def check_rows(n_cells: int, length: int) -> None:
    """Refuse a grid that would not fit in memory."""
    if n_cells * length > _MAX_ROWS:
        raise NegbinError(
            f"the grid has {n_cells:,} cells of {length:,} rows each, and the limit is "
            f"{_MAX_ROWS:,} rows; choose fewer values with at="
        )


def _averaged(matrix: Matrix, weights: Floats, panel_of_column: Indices) -> Matrix:
    length, columns = weights.shape[1], np.arange(matrix.n_columns)
    cells = map(matrix.take, slices_of(matrix.n_rows, length))
    return Matrix(np.array([cell.project(weights)[panel_of_column, columns] for cell in cells]).T)
