"""The specification of a design: its fixed codings, with which any rows become its columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from negbin.errors import DataError, one_of
from negbin.formula.coding import CodedTerm, encode, to_arrays
from negbin.formula.columns import (
    MISSING,
    UNSEEN,
    Array,
    Column,
    Factor,
    as_factor,
    object_array,
    positions_of,
)
from negbin.formula.contrasts import Style
from negbin.formula.evaluate import Evaluator
from negbin.formula.screening import find_missing, refuse_infinite, total_offset
from negbin.formula.smooths import Smooth
from negbin.formula.table import DataTable, Rows, as_table
from negbin.formula.terms import RandomTerm
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property

UNSEEN_CHOICES = ("raise", "nan", "reference")


class TermColumns(NamedTuple):
    """A term of a design, and which of the design's columns are its."""

    label: str
    variables: frozenset[str]
    columns: slice


@dataclass(frozen=True)
class EventStudy:
    """A term such as ``i(year, treated, ref=2010)``, whose coefficients belong to times.

    Attributes
    ----------
    time
        The text of the factor.
    times
        The factor's level for each of the term's columns, by the column's name.
    references
        The levels whose coefficients are 0 by construction.
    """

    label: str
    time: str
    times: Mapping[str, Any]
    references: tuple[Any, ...]


class Predictor(NamedTuple):
    """A column of the data that the terms read.

    Attributes
    ----------
    levels
        Its values in the fitted rows, in order, if it is used as a factor; or else None.
    variables
        The variables that read it, as they are named in a term's `variables`.
    """

    levels: tuple[Any, ...] | None
    variables: frozenset[str]


@dataclass(frozen=True, eq=False)
class Design:
    """One linear predictor on some rows: its columns, its offset, and what they mean.

    Attributes
    ----------
    penalised, points
        For each smooth, its columns that have a penalty, and on fitted rows its covariates.
    """

    matrix: Matrix
    offset: Floats | None
    spec: Spec
    random: tuple[RandomDesign, ...] = ()
    penalised: tuple[Floats, ...] = ()
    points: tuple[Floats, ...] = ()

    def with_smooths(self, columns: Sequence[Sequence[Floats]]) -> Design:
        """Add each smooth's null space to `matrix`, and its other columns as `penalised`."""
        null, penalised = zip(*columns, strict=True)
        return replace(self, matrix=self.matrix.beside(null), penalised=penalised)


@dataclass(frozen=True, eq=False)
class RandomDesign:
    """A random term on the fitted rows: their groups, and `columns` of shape (effects, rows)."""

    spec: RandomSpec
    groups: Factor
    columns: Floats


@dataclass(frozen=True, eq=False, repr=False)
class RandomSpec:
    """What a random term learned: the design of its `effects`, and the `levels` of its groups."""

    term: RandomTerm
    effects: Spec
    levels: Array

    @cached_property
    def positions(self) -> dict[object, int]:
        """The code of each group, by its label."""
        return positions_of(self.levels.tolist())

    def encode(self, table: DataTable, unseen: str = "raise") -> tuple[Floats, Mask | None]:
        """Return the columns of new rows, and which rows lack a value. It reads no group."""
        design, missing = self.effects.encode(table, unseen=unseen)
        return design.matrix.to_numpy().T, missing

    def read_groups(self, table: DataTable) -> Factor:
        """Return the groups of new rows. ``codes_by(positions)`` of these are the fit's codes."""
        return self.effects.read_grouping(table, self.term.grouping)


@dataclass(eq=False, repr=False)
class Spec:
    """All that a design learned from the fitted rows. It holds none of them.

    Attributes
    ----------
    names
        The names of the columns.
    constant
        The position of the intercept's column, if there is one. It belongs to no term.
    predictors
        The columns of the data that the terms read.
    reads
        Those, and the ones that ``offset()`` terms read, with the kind of each.
    arguments
        For ``"offset"`` and ``"exposure"``, if the fit had them: the text that named the
        column, or None for an array.
    levels
        The levels of each variable that is a factor.
    time_units
        For each variable that is a date or a time, the unit of its slope.
    random
        The random terms. `reads` and `predictors` include the columns of their effects.
    smooths
        The curves and surfaces. Their null spaces are further columns, which have no `names`.
    """

    names: tuple[str, ...]
    constant: int | None
    terms: tuple[TermColumns, ...]
    predictors: Mapping[str, Predictor]
    reads: Mapping[str, str]
    arguments: Mapping[str, str | None]
    levels: Mapping[str, tuple[Any, ...]]
    variables: tuple[Variable, ...]
    offsets: tuple[Variable, ...]
    blocks: tuple[CodedTerm, ...]
    adds_ones: bool
    style: Style
    state: dict[str, Any]
    scope: Mapping[str, Any]
    time_units: Mapping[str, str]
    event_studies: tuple[EventStudy, ...]
    random: tuple[RandomSpec, ...]
    smooths: tuple[Smooth, ...] = ()

    @property
    def intercept(self) -> bool:
        """Whether one of the columns is constant."""
        return self.constant is not None

    def steps_with(self, name: str) -> bool:
        """Whether a column decides a factor's level, and does not only multiply its dummies."""
        multiplied = {p.key for block in self.blocks for p in block.pieces if p.is_multiplier}
        factors = self.predictors[name].variables & self.levels.keys()
        return any(
            v.key not in multiplied or name in v.names_in_first_argument()
            for v in self.variables
            if v.key in factors
        )

    @property
    def n_columns(self) -> int:
        """The width of the design, with the smooths' null spaces."""
        return self.smooths[-1].null_columns.stop if self.smooths else len(self.names)

    def encode(
        self, table: Any, *, offset: Any = None, exposure: Any = None, unseen: str = "raise"
    ) -> tuple[Design, Mask | None]:
        """Return the design of new rows, and which of them have a missing value, if any do.

        Those rows are kept, and hold finite filler. `offset` and `exposure` replace the fit's.
        A level that the fit has not seen is refused, or with `unseen` is missing (``"nan"``) or
        counts as the factor's ``"reference"``.
        """
        table = self.table_of(table)
        evaluator = self._evaluator(table, one_of("unseen", unseen, UNSEEN_CHOICES))
        with np.errstate(all="ignore"):
            values = {v.key: evaluator.value(v) for v in (*self.variables, *self.offsets)}
            if unseen != "raise":
                values |= {key: self._seen(key, values[key], unseen) for key in self.levels}
            arguments = self._read_arguments(evaluator, offset=offset, exposure=exposure)
            values |= {f"{role}=": column for role, column in arguments.items()}
            missing, unbounded = find_missing(values, table.n_rows)
            complete = Rows(table, None if missing is None else np.flatnonzero(~missing))
            refuse_infinite(self.variables, unbounded, complete)
            names = {role: self.arguments.get(role) for role in arguments}
            total = total_offset(self.offsets, names, values, complete)
            arrays = to_arrays(self.variables, values, self.levels, complete)
            self._check_widths(arrays)
            if missing is not None:
                arrays = {key: np.where(missing, 0, array) for key, array in arrays.items()}
            matrix = encode(self.adds_ones, self.blocks, arrays, None, table.n_rows)
        if total is not None and missing is not None:
            total, known = np.zeros(table.n_rows), total
            total[~missing] = known
        design = Design(matrix, total, self)
        if self.smooths:
            is_complete = True if missing is None else ~missing
            design = design.with_smooths([s.columns(arrays, is_complete) for s in self.smooths])
        return design, missing

    def read_grouping(self, table: DataTable, source: Any) -> Factor:
        """Read a grouping of new rows, with the functions and the state of the fit."""
        with np.errstate(all="ignore"):
            return self._evaluator(table).grouping(source, "grouping")

    def read_argument(self, table: DataTable, role: str, source: Any) -> Column:
        """Read a column, an expression or values that go with new rows, such as their counts."""
        with np.errstate(all="ignore"):
            return self._evaluator(table).argument(role, source)

    def table_of(self, data: Any) -> DataTable:
        """New rows as a table. A Series is one row, unless it is the one column that is read."""
        if isinstance(data, pd.Series) and [data.name] == list(self.reads):
            return as_table(data if data.name in data.index else data.to_frame())
        return as_table(data)

    def _evaluator(self, table: DataTable, unseen: str = "raise") -> Evaluator:
        kinds = dict(self.reads)
        return Evaluator(table, self.scope, self.style, self.state, False, kinds, unseen=unseen)

    def _seen(self, key: str, value: Any, unseen: str) -> Factor:
        """Give a factor the fit's levels, and its other rows the reference or no level."""
        factor, levels = as_factor(value), self.levels[key]
        codings = (p.coding for block in self.blocks for p in block.pieces if p.key == key)
        reference = next((c.omitted[0] for c in codings if c and c.omitted), 0)
        codes = factor.codes_in(levels)
        codes[codes == UNSEEN] = MISSING if unseen == "nan" else reference
        return replace(factor, codes=codes, levels=object_array(levels))

    def _read_arguments(self, evaluator: Evaluator, **given: Any) -> dict[str, Column]:
        arguments = {}
        for role, argument in given.items():
            source = self.arguments.get(role) if argument is None else argument
            if source is None and role in self.arguments:
                raise DataError(
                    f"the fit's {role} was an array, so new rows need their own: pass {role}="
                )
            if source is not None:
                arguments[role] = evaluator.argument(role, source)
        return arguments

    def _check_widths(self, arrays: Mapping[str, Array]) -> None:
        """Refuse a user's function, such as ``get_dummies``, whose columns depend on the rows."""
        for piece in (p for block in self.blocks for p in block.pieces if p.coding is None):
            array = arrays[piece.array_key]
            if (width := len(array) if array.ndim == 2 else 1) != piece.width:
                raise DataError(
                    f"{piece.key} has {width} column(s) in these rows, but had {piece.width} in "
                    "the fit; make it columns of the data, and fit again"
                )
