"""Reference grids: a row for each combination of some variables, averaged over the others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block
from negbin.formula import DataTable, Spec, as_table
from negbin.formula.columns import Column, as_factor
from negbin.formula.smooths import Smooth
from negbin.inference.fitted import Fitted, remembered
from negbin.matrix import Floats, Indices, Matrix, slices_of
from negbin.model import Regression
from negbin.model.rows import term_columns, with_term_columns
from negbin.parallel import cached_property
from negbin.prediction.covariates import Covariate, covariates, variable_names
from negbin.prediction.scenarios import (
    Columns,
    FittedRows,
    argument_columns,
    check_estimates,
    encode_designs,
    offset_columns,
    random_slopes,
    reduce_groups,
    with_offset,
)

Positions: TypeAlias = dict[str, Indices]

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
    given
        The variables that the user has set. An ``offset=`` or ``exposure=`` that reads one of them
        is computed from the columns, and any other stands at its own setting.
    offset
        A number that stands in for the whole of the mean's offset.
    groups
        As in ``predict``. A cell belongs to no fitted group, so ``"fitted"`` is the typical one.
    """

    model: Regression
    covariates: Mapping[str, Covariate]
    settings: Mapping[str, Setting]
    given: frozenset[str] = frozenset()
    offset: float | None = None
    groups: str = "fitted"

    @cached_property
    def block(self) -> Block:
        return self.encode({})

    def column(self, name: str) -> Column:
        return self.covariates[name].column(self.settings[name].values, np.zeros(1, np.intp))

    def encode(self, columns: Columns, parts: Mapping[str, Spec] | None = None) -> Block:
        """Return a cell for each row of `columns`, averaged over the other variables.

        A term's columns are averaged over its own variables alone. That gives the average over
        the full grid, whose size grows exponentially.
        """
        specs = self.model.specs if parts is None else parts
        n_cells = max(map(len, columns.values()), default=1)
        if not specs:
            return Block(np.zeros((1, n_cells)), {})
        read = (name for spec in specs.values() for name in spec.reads) if parts else self.settings
        others = {name: self.settings[name] for name in read if name not in columns}
        averaged = {name for name, setting in others.items() if len(setting.values) > 1}
        reads = {
            name: [frozenset(names & averaged) for names in _columns_read(spec)]
            for name, spec in specs.items()
        }
        of_terms = [{*spec.effects.reads} for spec in random_slopes(specs)]
        of_terms += [_smooth_reads(spec, each) for spec in specs.values() for each in spec.smooths]
        terms = [frozenset(names & averaged) for names in of_terms]
        panels = list(dict.fromkeys(names for part in (*reads.values(), terms) for names in part))
        codes, weights = _panel_codes(others, panels, n_cells)
        length = weights.shape[1]
        table = {name: cells[np.arange(n_cells).repeat(length)] for name, cells in columns.items()}
        for name, setting in others.items():
            table[name] = self.covariates[name].column(
                setting.values, np.tile(codes[name], n_cells)
            )
        rows = encode_designs(parts, _table(table), {}) if parts else self._rows(table, columns)
        matrices, offsets = {}, {}
        for name, matrix in rows.matrices.items():
            *of_columns, of_offset = map(panels.index, reads[name])
            matrices[name] = _averaged(matrix, weights, np.array(of_columns, dtype=np.intp))
            if name in rows.offsets:
                is_used = weights[of_offset] > 0
                by_cell = rows.offsets[name].reshape(1, n_cells, -1)
                offsets[name] = by_cell[..., is_used] @ weights[of_offset, is_used]
        cells = replace(rows.take(np.arange(n_cells) * length), matrices=matrices, offsets=offsets)
        means = [
            _averaged(Matrix(columns), weights, np.full(len(columns), panels.index(names))).dense
            for names, columns in zip(terms, term_columns(rows), strict=True)
        ]
        cells = with_term_columns(cells, means)
        return cells if parts else with_offset(cells, self.offset)

    def cells(self, focal: Sequence[str], nests: Mapping[str, Nest]) -> tuple[Positions, Block]:
        """Return the positions in their settings of the `focal` variables' cells, and the rows."""
        crossed = [name for name in focal if all(name not in n.names for n in nests.values())]
        lengths = [len(self.settings[name].values) for name in crossed]
        check_estimates(math.prod(lengths), "choose fewer values with at=")
        if nests:
            return self._nested(pd.DataFrame(combinations(lengths).T, None, crossed), focal, nests)
        positions = dict(zip(crossed, combinations(lengths), strict=True))
        return positions, self._at(positions)

    def _nested(
        self, fine: pd.DataFrame, focal: Sequence[str], nests: Mapping[str, Nest]
    ) -> tuple[Positions, Block]:
        """Split each cell by the combinations of nested factors that occur, and average those."""
        for nest in nests.values():
            present = nest.positions(self.settings)
            shared = [name for name in nest.names if name in fine]
            fine = fine.merge(present, on=shared) if shared else fine.merge(present, how="cross")
            _check_rows(len(fine), 1)
        if not len(fine):
            raise NegbinError("at= leaves no combination of the nested factors that has rows")
        positions = {str(name): codes.to_numpy() for name, codes in fine.items()}
        cell, shares = fine.groupby(list(focal)[::-1]).ngroup().to_numpy(), np.ones(len(fine))
        check_estimates(cell.max() + 1, "choose fewer values with at=")
        for name in (name for name in positions if name not in focal):
            own = self.settings[name].shares[positions[name]]
            shares *= nests[name].within_parents(own, fine) if name in nests else own
        average = csr_array(
            (shares / np.bincount(cell, shares)[cell], (cell, np.arange(len(fine))))
        )
        first = np.unique(cell, return_index=True)[1]
        rows = _collapsed(self._at(positions), first, average)
        return {name: positions[name][first] for name in focal}, rows

    def _at(self, positions: Positions) -> Block:
        settings, known = self.settings, self.covariates
        return self.encode(
            {n: known[n].column(settings[n].values, at) for n, at in positions.items()}
        )

    def _rows(self, table: Columns, focal: Columns) -> Block:
        spec, moved = self.model.specs[MEAN], self.given.union(focal)
        arguments = {
            role: table[f"{role}="]
            for role in spec.arguments
            if not argument_columns(spec, role) & moved
        }
        rows = self.model.new_rows(
            _table(table), groups=self.groups, typical_group=True, **arguments
        )
        if rows.missing is not None:
            raise NegbinError(
                "a term has no value at some point of the grid, as log(x) has none below "
                "zero; choose other values with at="
            )
        return rows.blocks.collect("a reference grid")


class Nest(NamedTuple):
    """A factor that is nested in others: its name and theirs, and the combinations that occur."""

    names: tuple[str, ...]
    present: list[tuple[Any, ...]]

    def positions(self, settings: Mapping[str, Setting]) -> pd.DataFrame:
        """Return those combinations that lie within the settings, as positions in them."""
        places = [{v: at for at, v in enumerate(settings[name].values)} for name in self.names]
        found = [tuple(map(dict.get, places, values)) for values in self.present]
        return pd.DataFrame([each for each in found if None not in each], None, self.names, int)

    def within_parents(self, shares: Floats, cells: pd.DataFrame) -> Floats:
        """Scale the levels' shares in some cells so that they add to 1 under the same parents."""
        once = pd.Series(np.where(cells.duplicated(list(self.names)), 0.0, shares))
        totals = once.groupby([cells[name] for name in self.names[1:]]).transform("sum")
        return np.asarray(shares / totals)


@remembered
def nests(fit: Fitted) -> dict[str, Nest]:
    """Find the factors that are nested in others, so that some combinations never occur.

    As in emmeans, each level of such a factor goes with one level of its parent, or else the
    formula has it only beside its parent, as in ``kind / strain``.
    """
    known, found = covariates(fit), {}
    names = [name for name in variable_names(fit.model.specs) if len(known[name].distinct) > 1]
    if not fit.aliased or len(names) < 2:
        return {}

    def combinations_in(sample: FittedRows) -> pd.DataFrame:
        factors = {name: as_factor(sample.column(name)) for name in names}  # type: ignore[arg-type]
        codes = {name: factor.codes_in(known[name].distinct) for name, factor in factors.items()}
        return pd.DataFrame(codes).drop_duplicates()

    seen = reduce_groups(fit, combinations_in, lambda a, b: pd.concat([a, b]).drop_duplicates())[()]
    terms = {frozenset(t) for spec in fit.model.specs.values() for t in [*_columns_read(spec)][:-1]}
    parents: dict[str, list[str]] = {name: [] for name in names}
    for parent, child in permutations(names, 2):
        if child not in parents[parent] and _is_nested(child, parent, seen, terms):
            parents[child].append(parent)
    for child in filter(parents.get, names):
        rows = seen[[child, *parents[child]]].drop_duplicates()
        levels = ([known[str(name)].distinct[code] for code in rows[name]] for name in rows)
        found[child] = Nest(tuple(rows.columns), list(zip(*levels, strict=True)))
    return found


def _is_nested(child: str, parent: str, codes: pd.DataFrame, terms: set[frozenset[str]]) -> bool:
    children, parents = codes[child].to_numpy(), codes[parent].to_numpy()
    n_children, n_parents = children.max() + 1, parents.max() + 1
    n_pairs = len(np.unique(children * n_parents + parents))
    with_child, with_parent = ({term for term in terms if name in term} for name in (child, parent))
    return n_pairs == n_children or (with_child < with_parent and n_pairs < n_children * n_parents)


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
    _check_rows(n_cells, sum(sizes))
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


def _check_rows(n_cells: int, length: int) -> None:
    if n_cells * length > _MAX_ROWS:
        raise NegbinError(
            f"the grid has {n_cells:,} cells of {length:,} rows each, and the limit is "
            f"{_MAX_ROWS:,} rows; choose fewer values with at="
        )


def _columns_read(spec: Spec) -> Iterator[set[str]]:
    """Yield the data's columns behind each of a design's, and last those behind its offset."""
    if spec.adds_ones:
        yield set()
    for block in spec.blocks:
        keys = {piece.key for piece in block.pieces}
        names = {name for name, used in spec.predictors.items() if used.variables & keys}
        yield from [names] * block.width
    for smooth in spec.smooths:
        yield from [_smooth_reads(spec, smooth)] * smooth.basis.null_size
    yield offset_columns(spec)


def _smooth_reads(spec: Spec, smooth: Smooth) -> set[str]:
    keys = {variable.key for variable in smooth.term.variables}
    return {name for name, used in spec.predictors.items() if used.variables & keys}


def _averaged(matrix: Matrix, weights: Floats, panel_of_column: Indices) -> Matrix:
    length, columns = weights.shape[1], np.arange(matrix.n_columns)
    cells = map(matrix.take, slices_of(matrix.n_rows, length))
    return Matrix(np.array([cell.project(weights)[panel_of_column, columns] for cell in cells]).T)


def _collapsed(cells: Block, first: Indices, average: csr_array[np.float64]) -> Block:
    """Return weighted means of some cells. In all else they are like the `first` of each."""
    matrices = {name: Matrix((average @ x.to_numpy()).T) for name, x in cells.matrices.items()}
    offsets = {name: (average @ offset.T).T for name, offset in cells.offsets.items()}
    means = [np.asarray(average @ columns.T).T for columns in term_columns(cells)]
    cells = replace(cells.take(first), matrices=matrices, offsets=offsets)
    return with_term_columns(cells, means)
