"""What a fit predicts for some rows when variables are set to other values.

Margins and effects are all weighted sums of such predictions, over the fitted rows or at one
typical row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block, Estimate
from negbin.formula import DataTable, Factor, Frame, Spec
from negbin.formula.columns import Column
from negbin.formula.smooths import Smooth
from negbin.formula.spec import RandomSpec
from negbin.formula.variables import parse_variable
from negbin.matrix import Floats, Indices, Mask, Matrix
from negbin.model.rows import term_columns, with_term_columns
from negbin.model.source import smooth_rows
from negbin.prediction.delta import Scenario, in_null_space, is_inestimable, is_regular
from negbin.prediction.unknown_groups import predictors

Columns: TypeAlias = Mapping[str, Column]
# For each predictor: the design of some terms, where they lie, and their present columns.
_Terms: TypeAlias = dict[str, tuple[Spec, Mask, Matrix]]


class SettableRows(Protocol):
    """Rows whose variables can be set."""

    @property
    def block(self) -> Block:
        """The rows as they are."""

    def column(self, name: str) -> Column:
        """Return a variable's values."""

    def encode(self, columns: Columns, parts: Mapping[str, Spec] | None = None) -> Block:
        """Return the rows with some columns replaced; of the designs, only `parts` if given."""


class Scenarios:
    """The linear predictors of some rows, under any change to their variables."""

    def __init__(self, estimate: Estimate, specs: Mapping[str, Spec], rows: SettableRows) -> None:
        self.estimate, self.rows, self._coefficients = estimate, rows, estimate.start
        self._base = self._afresh(rows.block)
        self._outside_designs = set().union(
            *map(offset_columns, specs.values()), *effects_read(specs)
        )
        self._indexes = {name: _TermIndex(spec) for name, spec in specs.items()}
        self._last: tuple[Collection[str], _Terms | None] = (), {}

    def move(self, columns: Columns) -> Scenario:
        """Set some variables.

        Where it can, it encodes only the terms that read them, so that the work does not grow with
        the model.
        """
        if self._last[0] != tuple(columns):  # A variable is moved several times running.
            self._last = tuple(columns), self._terms(columns)
        if (terms := self._last[1]) is None:
            return self._afresh(self.rows.encode(columns))
        block = self.rows.encode(columns, {name: part for name, (part, _, _) in terms.items()})
        eta, changes = dict(self._base.eta), {}
        for name, (_, chosen, old) in terms.items():
            new = block.matrices[name]
            sparse = None if new.sparse is None or old.sparse is None else new.sparse - old.sparse
            change = Matrix(new.dense - old.dense, sparse, new.sparse_at)
            shift = change.predict(self._coefficients[name][None, chosen])
            eta[name] = eta[name] + shift + block.offsets.get(name, 0.0)
            changes[name] = chosen, change
        return self._base._replace(eta=eta, changes=changes)

    def _afresh(self, block: Block) -> Scenario:
        is_open = None if is_regular(self.estimate) else is_inestimable(self.estimate, block)
        return Scenario(block, predictors(self.estimate, block), {}, is_open)

    def _terms(self, names: Collection[str]) -> _Terms | None:
        """Return the terms that read some variables, or None if moving them needs the whole row.

        Offsets, random slopes, smooths, means of zero, and aliased or separated columns all do.
        """
        if self.estimate.edge or self._outside_designs.intersection(names):
            return None
        found = {}
        for name, index in self._indexes.items():
            if not index.positions.keys().isdisjoint(names):
                part, at = index.reading(names)
                if (
                    self._base.is_inestimable is not None
                    and in_null_space(self.estimate, name)[at].any()
                ):
                    return None
                found[name] = part, at, self.rows.block.matrices[name].select(at)
        return found


@dataclass(frozen=True)
class FittedRows:
    """Some of the fitted rows, with the data that they came from.

    Attributes
    ----------
    arguments
        The values of the fit's ``offset=`` and ``exposure=``.
    weights
        What each row counts for in an average.
    offset
        A number that stands in for the whole of the mean's offset.
    excess
        For rows that `collapsed` gave, what each has beyond the row of `table` that stands for it:
        in the mean's dense columns, and last in its offset. Its shape is (columns + 1, rows).
    """

    specs: Mapping[str, Spec]
    table: DataTable
    block: Block
    arguments: Mapping[str, Floats]
    weights: Floats
    offset: float | None = None
    excess: Floats | None = None

    @classmethod
    def from_frame(cls, specs: Mapping[str, Spec], frame: Frame, block: Block) -> FittedRows:
        """Read text once, for all the runs. Numbers and times keep their precision and zone."""
        table = frame.table.take(frame.rows)
        kinds = {name: kind for spec in specs.values() for name, kind in spec.reads.items()}
        names = [name for name, kind in kinds.items() if kind in ("text", "categories")]
        arguments = {
            role: getattr(frame, role) if source is None else frame.per_row(source, role)
            for role, source in specs[MEAN].arguments.items()
        }
        table = table.assign({name: table.column(name) for name in names})
        return cls(specs, table, block, arguments, block.frequencies)

    def take(self, positions: Indices) -> FittedRows:
        """Return some of the rows."""
        is_run = (np.diff(positions) == 1).all()
        if is_run and len(positions) == self.block.n_rows:
            return self
        rows = slice(positions[0], positions[-1] + 1) if is_run else positions
        arguments = {role: values[rows] for role, values in self.arguments.items()}
        table, block = self.table.take(positions), self.block.take(rows)
        excess = None if self.excess is None else self.excess[:, rows]
        return FittedRows(
            self.specs, table, block, arguments, self.weights[rows], self.offset, excess
        )

    def column(self, name: str) -> Column:
        return self.table.column(name)

    def at(self, columns: Columns, offset: float | None) -> FittedRows:
        """Return the rows with some variables, or the whole offset, set for good."""
        if not columns and offset == self.offset:
            return self
        sample = replace(self, offset=offset)
        block = sample.encode(columns) if columns else with_offset(self.block, offset)
        arguments = self.arguments_beside(columns)
        return replace(sample, table=self.table.assign(columns), block=block, arguments=arguments)

    def encode(self, columns: Columns, parts: Mapping[str, Spec] | None = None) -> Block:
        table = self.table
        for name, column in columns.items():
            table = table.with_column(name, column)
        if parts is not None:
            return encode_designs(parts, table, {})
        found = encode_designs(self.specs, table, self.arguments_beside(columns))
        block = replace(self.block, matrices=found.matrices, offsets=found.offsets)
        slopes = [spec.encode(table)[0] for spec in random_slopes(self.specs)]
        block = with_offset(with_term_columns(block, slopes + term_columns(found)), self.offset)
        if self.excess is None:
            return block
        design = replace(block.matrices[MEAN], dense=block.matrices[MEAN].dense + self.excess[:-1])
        offset = block.offsets.get(MEAN, 0.0) + self.excess[-1:]
        return replace(block, matrices={MEAN: design}, offsets={MEAN: offset})

    def arguments_beside(self, columns: Collection[str]) -> dict[str, Floats]:
        """Leave out an argument that must be computed again from these columns."""
        spec = self.specs[MEAN]
        return {
            r: v for r, v in self.arguments.items() if not argument_columns(spec, r) & {*columns}
        }


def number_cells(keys: Iterable[Any], n_rows: int) -> Indices:
    """Number the combinations of some columns' values, in the order in which they appear."""
    cells = np.zeros(n_rows, dtype=np.intp)
    for key in keys:
        values = key.codes if isinstance(key, Factor) else np.asarray(key)
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        cells = pd.factorize(cells * len(distinct) + codes)[0] if cells.any() else codes
    return cells


def collapsed(
    estimate: Estimate,
    moved: Collection[str],
    given_offset: float | None,
    power: int,
    rows: FittedRows,
    groups: Indices,
) -> tuple[FittedRows, Indices]:
    """Merge the rows of each group that respond alike to `moved`, and return their groups too.

    Under the log link, setting a factor multiplies such rows' means alike. Their average is then
    the mean of one row, whose columns are theirs weighted by their means. So a table of a thousand
    levels reads the rows once, and not a thousand times. `power` is that of the `Estimand`.
    """
    rows = rows.at({}, given_offset)
    spec, design = rows.specs[MEAN], rows.block.matrices[MEAN]
    cells = number_cells([groups, *_held_apart(rows, estimate, moved)], len(groups))
    first = np.unique(cells, return_index=True)[1]

    # The offset counts as one more column, whose coefficient is 1.
    is_dense = np.ones(design.n_columns, bool) if design.sparse_at is None else ~design.sparse_at
    beta = np.append(estimate.start[MEAN][is_dense], 1.0)
    offset = rows.block.offsets.get(MEAN, np.zeros((1, len(cells))))
    columns = np.vstack([design.dense, np.where(np.isfinite(offset), offset, 0.0)])
    reads = compress(columns_read(spec), [*is_dense, True])
    columns[[not names.isdisjoint(moved) for names in reads]] = 0
    columns -= columns[:, first[cells]]

    slopes = rows.weights * np.exp(power * (beta @ columns))
    totals, sizes = np.bincount(cells, slopes), np.bincount(cells, rows.weights)
    excess = columns @ csr_array((slopes / totals[cells], (np.arange(len(cells)), cells)))
    excess[-1] += power * (np.log(totals / sizes) - beta @ excess)
    merged = replace(rows.take(first), weights=sizes.astype(float), excess=excess)
    return replace(merged, block=merged.encode({})), groups[first]


def _held_apart(rows: FittedRows, estimate: Estimate, moved: Collection[str]) -> Iterator[Any]:
    """Yield the values in which rows must agree, if they are to be merged.

    Those are what interacts with a moved variable, what decides whether a row is estimable, and
    all that is not averaged: sparse columns, and the groups and columns of effects.
    """
    spec, block = rows.specs[MEAN], rows.block
    reads, sparse_at = columns_read(spec), block.matrices[MEAN].sparse_at
    is_kept = in_null_space(estimate, MEAN) | (False if sparse_at is None else sparse_at)
    interacting = (names for names in reads if not names.isdisjoint(moved))
    names = set().union(*interacting, *compress(reads, is_kept), *effects_read(rows.specs))
    yield from (rows.column(name) for name in names.difference(moved) if name in rows.table)
    yield from (term.codes for term in block.terms if term.codes is not None)
    yield from (np.isfinite(offset[0]) for offset in block.offsets.values())
    if not offset_columns(spec).isdisjoint(moved):
        yield from rows.arguments_beside(moved).values()


def column_names(specs: Mapping[str, Spec]) -> list[str]:
    """Return the columns that the terms, offsets and exposure read."""
    names = (
        name for spec in specs.values() for name in (*spec.reads, *sorted(offset_columns(spec)))
    )
    return list(dict.fromkeys(names))


def terms_read(spec: Spec) -> list[frozenset[str]]:
    """Return the data's columns behind each of a design's terms."""
    behind = defaultdict(set)
    for name, used in spec.predictors.items():
        for key in used.variables:
            behind[key].add(name)
    return [
        frozenset(n for piece in term.pieces for n in behind[piece.key]) for term in spec.blocks
    ]


def columns_read(spec: Spec) -> list[frozenset[str]]:
    """Return the data's columns behind each of a design's own, and last those behind its offset."""
    reads = [frozenset[str]()] * spec.adds_ones
    for term, names in zip(spec.blocks, terms_read(spec), strict=True):
        reads += [names] * term.width
    for smooth in spec.smooths:
        reads += [smooth_reads(spec, smooth)] * smooth.basis.null_size
    return [*reads, frozenset(offset_columns(spec))]


def random_slopes(specs: Mapping[str, Spec]) -> list[RandomSpec]:
    """Return the random terms that are more than an intercept."""
    return [each for spec in specs.values() for each in spec.random if each.term.effects.terms]


def effects_read(specs: Mapping[str, Spec]) -> list[frozenset[str]]:
    """Return the columns that each random slope reads, and then those that each smooth does."""
    smooths = (smooth_reads(spec, smooth) for spec in specs.values() for smooth in spec.smooths)
    return [*(frozenset(each.effects.reads) for each in random_slopes(specs)), *smooths]


def smooth_reads(spec: Spec, smooth: Smooth) -> frozenset[str]:
    """Return the columns that a smooth reads."""
    keys = {variable.key for variable in smooth.term.variables}
    return frozenset(name for name, used in spec.predictors.items() if used.variables & keys)


def offset_columns(spec: Spec) -> set[str]:
    """Return the columns that a design's offset is made from."""
    in_terms = (variable.names & spec.reads.keys() for variable in spec.offsets)
    return set().union(*in_terms, *(argument_columns(spec, role) for role in spec.arguments))


def argument_columns(spec: Spec, role: str) -> set[str]:
    """Return the columns that ``offset=`` or ``exposure=`` names."""
    if (source := spec.arguments[role]) is None:
        return set()
    try:
        return {source, *parse_variable(source).names} - spec.scope.keys()
    except NegbinError:  # The name of a column need not be an expression.
        return {source}


def encode_designs(
    specs: Mapping[str, Spec], table: DataTable, arguments: Mapping[str, Any]
) -> Block:
    """Return the designs of a table's rows. Where a term has no value, the offset is NaN."""
    matrices, offsets, smooths = {}, {}, []
    for name, spec in specs.items():
        design, missing = spec.encode(table, **(arguments if name == MEAN else {}))
        matrices[name], offset = design.matrix, design.offset
        smooths += smooth_rows([design])
        if missing is not None:
            offset = np.where(missing, np.nan, 0.0 if offset is None else offset)
        if offset is not None:
            offsets[name] = offset[None]
    return Block(np.zeros((1, table.n_rows)), matrices, offsets, terms=tuple(smooths))


def with_offset(block: Block, offset: float | None) -> Block:
    """Return the rows with one number for the mean's offset, if one is given."""
    if offset is None:
        return block
    is_undefined = np.isnan(block.offsets.get(MEAN, block.y))
    return replace(block, offsets={**block.offsets, MEAN: np.where(is_undefined, np.nan, offset)})


class _TermIndex:
    """Which of a design's terms read each column of the data, so that no move searches them all."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.reads = spec, terms_read(spec)
        self.variables = {variable.key: variable for variable in spec.variables}
        self.edges = list(accumulate((t.width for t in spec.blocks), initial=int(spec.adds_ones)))
        self.positions: dict[str, list[int]] = {}
        for position, names in enumerate(self.reads):
            for name in names:
                self.positions.setdefault(name, []).append(position)

    def reading(self, names: Collection[str]) -> tuple[Spec, Mask]:
        """Return the design of only the terms that read some columns, and where it lies in all."""
        spec, chosen = self.spec, np.zeros(self.spec.n_columns, dtype=bool)
        positions = sorted({at for name in names for at in self.positions.get(name, ())})
        for at in positions:
            chosen[self.edges[at] : self.edges[at + 1]] = True
        keys = dict.fromkeys(piece.key for at in positions for piece in spec.blocks[at].pieces)
        read = sorted({name for at in positions for name in self.reads[at]})
        part = replace(
            spec,
            predictors={name: spec.predictors[name] for name in read},
            reads={name: spec.reads[name] for name in read},
            variables=tuple(self.variables[key] for key in keys),
            blocks=tuple(spec.blocks[at] for at in positions),
            arguments={},
            offsets=(),
            random=(),
            smooths=(),
            adds_ones=False,
        )
        return part, chosen
