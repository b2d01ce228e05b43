"""What a fit predicts for some rows when variables are set to other values.

Margins and effects are all weighted sums of such predictions, over the fitted rows or at one
typical row.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block, Estimate
from negbin.formula import DataTable, Frame, Spec
from negbin.formula.columns import Column
from negbin.formula.smooths import Smooth
from negbin.formula.spec import RandomSpec
from negbin.formula.variables import parse_variable
from negbin.matrix import Floats, Indices, Mask, Matrix
from negbin.model.rows import term_columns, with_term_columns
from negbin.model.source import smooth_rows
from negbin.prediction.delta import Scenario, is_inestimable, is_regular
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
            *map(offset_columns, specs.values()), *term_reads(specs)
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
        doubts = None if is_regular(self.estimate) else is_inestimable(self.estimate, block)
        return Scenario(block, predictors(self.estimate, block), {}, doubts)

    def _terms(self, names: Collection[str]) -> _Terms | None:
        """Return the terms that read some variables, or None if moving them needs the whole row.

        Offsets, random slopes, smooths, means of zero, and aliased or separated columns all do.
        """
        if self.estimate.edge or self._outside_designs.intersection(names):
            return None
        found = {}
        for name, index in self._indexes.items():
            if index.terms.keys() & {*names}:
                (part, at), null = index.reading(names), self.estimate.problem.bases[name].null
                if null is not None and null[:, at].any():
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
    """

    specs: Mapping[str, Spec]
    table: DataTable
    block: Block
    arguments: Mapping[str, Floats]
    weights: Floats
    offset: float | None = None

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
        return FittedRows(self.specs, table, block, arguments, self.weights[rows])

    def column(self, name: str) -> Column:
        return self.table.column(name)

    def at(self, columns: Columns, offset: float | None) -> FittedRows:
        """Return the rows with some variables, or the whole offset, set for good."""
        sample = replace(self, offset=offset)
        block = sample.encode(columns) if columns else with_offset(self.block, offset)
        arguments = self._arguments_beside(columns)
        return replace(sample, table=self.table.assign(columns), block=block, arguments=arguments)

    def encode(self, columns: Columns, parts: Mapping[str, Spec] | None = None) -> Block:
        table = self.table.assign(columns)
        if parts is not None:
            return encode_designs(parts, table, {})
        found = encode_designs(self.specs, table, self._arguments_beside(columns))
        block = replace(self.block, matrices=found.matrices, offsets=found.offsets)
        slopes = [spec.encode(table)[0] for spec in random_slopes(self.specs)]
        return with_offset(with_term_columns(block, slopes + term_columns(found)), self.offset)

    def _arguments_beside(self, columns: Columns) -> dict[str, Floats]:
        """Leave out an argument that must be computed again from these columns."""
        spec = self.specs[MEAN]
        return {
            r: v for r, v in self.arguments.items() if not argument_columns(spec, r) & {*columns}
        }


def column_names(specs: Mapping[str, Spec]) -> list[str]:
    """Return the columns that the terms, offsets and exposure read."""
    names = (
        name for spec in specs.values() for name in (*spec.reads, *sorted(offset_columns(spec)))
    )
    return list(dict.fromkeys(names))


def random_slopes(specs: Mapping[str, Spec]) -> list[RandomSpec]:
    """Return the random terms that are more than an intercept."""
    return [each for spec in specs.values() for each in spec.random if each.term.effects.terms]


def term_reads(specs: Mapping[str, Spec]) -> list[set[str]]:
    """Return the columns that each random slope reads, and then those that each smooth does."""
    smooths = (smooth_reads(spec, smooth) for spec in specs.values() for smooth in spec.smooths)
    return [*({*each.effects.reads} for each in random_slopes(specs)), *smooths]


def smooth_reads(spec: Spec, smooth: Smooth) -> set[str]:
    """Return the columns that a smooth reads."""
    keys = {variable.key for variable in smooth.term.variables}
    return {name for name, used in spec.predictors.items() if used.variables & keys}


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
    """Which of a design's terms read each column of the data, and the other way round."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.variables = spec, {variable.key: variable for variable in spec.variables}
        self.names: dict[str, list[str]] = {key: [] for key in self.variables}
        for name, used in spec.predictors.items():
            for key in used.variables & self.names.keys():
                self.names[key].append(name)
        self.terms: dict[str, list[int]] = {}
        for position, block in enumerate(spec.blocks):
            for name in (name for piece in block.pieces for name in self.names[piece.key]):
                self.terms.setdefault(name, []).append(position)
        self.edges = np.cumsum([spec.adds_ones, *(block.width for block in spec.blocks)])

    def reading(self, names: Collection[str]) -> tuple[Spec, Mask]:
        """Return the design of only the terms that read some columns, and where it lies in all."""
        spec, chosen = self.spec, np.zeros(self.spec.n_columns, dtype=bool)
        positions = sorted({at for name in names for at in self.terms.get(name, ())})
        for at in positions:
            chosen[self.edges[at] : self.edges[at + 1]] = True
        keys = dict.fromkeys(piece.key for at in positions for piece in spec.blocks[at].pieces)
        read = dict.fromkeys(name for key in keys for name in self.names[key])
        part = replace(
            spec,
            predictors={name: spec.predictors[name] for name in read},
            reads={name: spec.reads[name] for name in read},
            levels={key: spec.levels[key] for key in keys if key in spec.levels},
            variables=tuple(self.variables[key] for key in keys),
            blocks=tuple(spec.blocks[at] for at in positions),
            arguments={},
            offsets=(),
            random=(),
            smooths=(),
            adds_ones=False,
        )
        return part, chosen
