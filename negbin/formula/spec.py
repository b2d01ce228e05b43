"""The specification of a design: its fixed codings, with which any rows become its columns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from negbin.errors import DataError, one_of, quoted
from negbin.formula import checks
from negbin.formula.checks import text_fault
from negbin.formula.columns import (
    MISSING,
    UNSEEN,
    Array,
    BasisColumns,
    Column,
    Factor,
    as_factor,
    floats,
    is_missing,
    object_array,
)
from negbin.formula.contrasts import Coding, Style
from negbin.formula.evaluate import Evaluator
from negbin.formula.groups import evaluate_grouping
from negbin.formula.smooths import Smooth
from negbin.formula.table import DataTable, Rows, as_table
from negbin.formula.terms import RandomTerm
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Indices, Mask, Matrix, slices_of
from negbin.parallel import for_each

UNSEEN_CHOICES = ("raise", "nan", "reference")
# With more dummies than this, a term's products are faster sparse than dense.
MAX_DENSE_DUMMIES = 30
# Rows go by chunks of about this many cells, which stay in cache: a table stored by rows is then
# read from memory once, not once a column, and no temporary is as long as the data.
_CHUNK_CELLS = 2**19
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 2**12, 2**16


@dataclass(frozen=True, eq=False)
class CodedVariable:
    """One variable in one term: a number, a basis of `width` columns, or a coded factor.

    A variable such as ``i(year, treated)`` appears twice: as dummies, and as their multiplier.
    """

    key: str
    width: int = 1
    coding: Coding | None = None
    is_multiplier: bool = False

    @property
    def array_key(self) -> str:
        """Where its values are among the arrays that are encoded."""
        return _multiplier_key(self.key) if self.is_multiplier else self.key

    @property
    def is_dummies(self) -> bool:
        """Whether each row has a 1 in at most one column."""
        return self.coding is not None and self.coding.matrix is None


@dataclass(frozen=True, eq=False)
class CodedTerm:
    """The columns of one term: all products of its pieces' columns, the first varying fastest."""

    pieces: tuple[CodedVariable, ...]
    width: int
    n_dummies: int

    @classmethod
    def from_pieces(cls, pieces: Sequence[CodedVariable]) -> CodedTerm:
        """Count the columns that these pieces give."""
        width = n_dummies = 1
        for piece in pieces:
            width *= piece.width
            n_dummies *= piece.width if piece.is_dummies else 1
        return cls(tuple(pieces), width, n_dummies)

    @property
    def is_sparse(self) -> bool:
        """Whether the block is stored sparse."""
        return self.n_dummies > MAX_DENSE_DUMMIES


def chunks(n_rows: int, sources: Iterable[Array], widest: int = 0) -> list[slice]:
    """Slices of rows for which the interleaved sources, or the widest temporary, fit in cache."""
    n_columns = max(sum([not source.flags.forc for source in sources]), widest, 1)
    step = min(max(_CHUNK_CELLS // n_columns, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    return slices_of(n_rows, step)


def encode(
    intercept: bool,
    blocks: Sequence[CodedTerm],
    values: Mapping[str, Array],
    rows: Indices | None,
    n_rows: int,
) -> Matrix:
    """Build the matrix of `n_rows` rows: those at the positions `rows`, or else all.

    `values` holds a vector of numbers or of codes, or a basis by columns, for each piece's key.
    """
    dense_blocks = [block for block in blocks if not block.is_sparse]
    widths = [block.width for block in dense_blocks]
    dense = np.empty((intercept + sum(widths), n_rows))

    def write(chunk: slice) -> None:
        picked = chunk if rows is None else rows[chunk]
        dense[:intercept, chunk] = 1.0
        start = int(intercept)
        for block in dense_blocks:
            dense[start : start + block.width, chunk] = _product(block.pieces, values, picked)
            start += block.width

    for_each(write, chunks(n_rows, values.values(), max(widths, default=0)))
    if len(dense_blocks) == len(blocks):
        return Matrix(dense)
    picked = slice(None) if rows is None else rows
    parts = [_sparse_block(block, values, picked, n_rows) for block in blocks if block.is_sparse]
    sparse_at = np.repeat(
        [False, *(block.is_sparse for block in blocks)],
        [int(intercept), *(block.width for block in blocks)],
    )
    stacked: Any = parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")
    return Matrix(dense, stacked, sparse_at)


def _product(
    pieces: Sequence[CodedVariable], values: Mapping[str, Array], rows: slice | Indices
) -> Array:
    product = _columns(pieces[0], values, rows)
    for piece in pieces[1:]:
        later = _columns(piece, values, rows)
        product = np.multiply(later[:, None], product, dtype=np.float64)
        product = product.reshape(-1, product.shape[-1])
    return product


def _columns(piece: CodedVariable, values: Mapping[str, Array], rows: slice | Indices) -> Array:
    """A piece's columns for some rows, with shape (columns, rows)."""
    value = values[piece.array_key]
    if value.ndim == 2:
        return value[:, rows]
    if piece.coding is None:
        return value[rows][None]
    if piece.coding.matrix is not None:
        return piece.coding.matrix.take(value[rows], axis=1)
    return np.equal(value[rows], piece.coding.kept[:, None])


def _sparse_block(
    block: CodedTerm, values: Mapping[str, Array], rows: slice | Indices, n_rows: int
) -> sparse.csr_array[np.float64]:
    """The dummies choose one cell for each row; the other pieces give that cell's entries."""
    cell = np.zeros(n_rows, dtype=np.int32)
    has_cell = np.ones(n_rows, dtype=bool)
    offsets, stride = np.zeros(1, dtype=np.int32), 1
    for piece in block.pieces:
        if piece.coding is not None and piece.is_dummies:
            dummy_of = np.full(piece.width + len(piece.coding.omitted), -1, dtype=np.int32)
            dummy_of[piece.coding.kept] = np.arange(piece.width)
            dummies = dummy_of.take(values[piece.key][rows])
            has_cell &= dummies >= 0
            cell += stride * dummies
        else:
            offsets = np.add.outer(stride * np.arange(piece.width, dtype=np.int32), offsets).ravel()
        stride *= piece.width
    columns = np.add.outer(cell[has_cell], offsets).ravel()
    entries: Floats = np.ones(len(columns))
    if others := [piece for piece in block.pieces if not piece.is_dummies]:
        entries[:] = _product(others, values, rows).T[has_cell].ravel()
    starts: NDArray[np.int32 | np.int64] = np.zeros(
        n_rows + 1, dtype=np.int32 if len(columns) < 2**31 else np.int64
    )
    np.cumsum(has_cell, out=starts[1:])
    starts *= len(offsets)
    return sparse.csr_array((entries, columns, starts), shape=(n_rows, block.width))


def find_missing(columns: Mapping[str, Column], n_rows: int) -> tuple[Mask | None, set[str]]:
    """Return the rows where any column is missing, and the columns that may be infinite.

    A sum is finite only if all its terms are, so clean floats cost one reduction.
    """
    suspects, vectors = set(), {}
    for key, column in columns.items():
        if isinstance(column, Factor):
            if n_rows and column.codes.min() < 0:
                suspects.add(key)
            if column.multiplier is not None:
                vectors[key] = column.multiplier
        elif isinstance(column, BasisColumns):
            vectors[key] = column.columns.T
        elif column.dtype.kind == "f":
            vectors[key] = column
        elif column.dtype.kind in "Mm" or isinstance(column, np.ma.MaskedArray):
            suspects.add(key)
    for chunk in chunks(n_rows, vectors.values()) if vectors else ():
        for key, vector in vectors.items():
            if not math.isfinite(np.add.reduce(vector[chunk], axis=None)):
                suspects.add(key)
    if not suspects:
        return None, suspects
    missing = np.zeros(n_rows, dtype=bool)
    for key in suspects:
        missing |= is_missing(columns[key])
    return missing if missing.any() else None, suspects & vectors.keys()


@dataclass(frozen=True)
class TermColumns:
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


@dataclass(frozen=True)
class Predictor:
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


@dataclass(frozen=True, eq=False)
class RandomSpec:
    """What a random term learned: the design of its `effects`, and the `levels` of its groups."""

    term: RandomTerm
    effects: Spec
    levels: Array = field(repr=False)

    def encode(self, table: DataTable, unseen: str = "raise") -> tuple[Floats, Mask | None]:
        """Return the columns of new rows, and which rows lack a value. It reads no group."""
        design, missing = self.effects.encode(table, unseen=unseen)
        return design.matrix.to_numpy().T, missing

    def read_groups(self, table: DataTable) -> Factor:
        """Return the groups of new rows. ``codes_in(levels)`` of these are the fit's codes."""
        return self.effects.read_grouping(table, self.term.grouping)


@dataclass(frozen=True, eq=False)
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
    predictors: Mapping[str, Predictor] = field(repr=False)
    reads: Mapping[str, str] = field(repr=False)
    arguments: Mapping[str, str | None] = field(repr=False)
    levels: Mapping[str, tuple[Any, ...]] = field(repr=False)
    variables: tuple[Variable, ...] = field(repr=False)
    offsets: tuple[Variable, ...] = field(repr=False)
    blocks: tuple[CodedTerm, ...] = field(repr=False)
    adds_ones: bool = field(repr=False)
    style: Style = field(repr=False)
    state: dict[str, Any] = field(repr=False)
    scope: Mapping[str, Any] = field(repr=False)
    time_units: Mapping[str, str] = field(repr=False)
    event_studies: tuple[EventStudy, ...] = field(repr=False)
    random: tuple[RandomSpec, ...] = field(repr=False)
    smooths: tuple[Smooth, ...] = field(default=(), repr=False)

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
            missing, unbounded = find_missing({**values, **arguments}, table.n_rows)
            complete = Rows(table, None if missing is None else np.flatnonzero(~missing))
            checks.finite_covariates(self.variables, values, unbounded, complete)
            total = self.total_offset(values, arguments, complete)
            arrays = self.to_arrays(values, complete)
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
            return evaluate_grouping(self._evaluator(table), source, "grouping")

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

    def total_offset(
        self,
        values: Mapping[str, Column],
        arguments: Mapping[str, Column],
        rows: Rows,
        y: Floats | None = None,
    ) -> Floats | None:
        """The sum of the ``offset()`` terms, ``offset=`` and the log of ``exposure=``."""
        addends = [checks.offset(v.text, values[v.key], rows, y) for v in self.offsets]
        for role, check in (("offset", checks.offset), ("exposure", checks.log_exposure)):
            if (argument := arguments.get(f"{role}=")) is not None:
                addends.append(check(self.arguments.get(role) or role, argument, rows, y))
        return sum(addends[1:], addends[0]) if addends else None

    def _read_arguments(self, evaluator: Evaluator, **given: Any) -> dict[str, Column]:
        arguments = {}
        for role, argument in given.items():
            source = self.arguments.get(role) if argument is None else argument
            if source is None and role in self.arguments:
                raise DataError(
                    f"the fit's {role} was an array, so new rows need their own: pass {role}="
                )
            if source is not None:
                arguments[f"{role}="] = evaluator.argument(role, source)
        return arguments

    def to_arrays(self, values: Mapping[str, Column], rows: Rows) -> dict[str, Array]:
        """The variables as `encode` takes them. Only the given rows need have known levels."""
        arrays = {}
        for variable in self.variables:
            value = values[variable.key]
            arrays[variable.key] = self._to_array(variable, value, rows)
            if isinstance(value, Factor) and value.multiplier is not None:
                arrays[_multiplier_key(variable.key)] = value.multiplier
        return arrays

    def _check_widths(self, arrays: Mapping[str, Array]) -> None:
        """Refuse a user's function, such as ``get_dummies``, whose columns depend on the rows."""
        for piece in (p for block in self.blocks for p in block.pieces if p.coding is None):
            array = arrays[piece.array_key]
            if (width := len(array) if array.ndim == 2 else 1) != piece.width:
                raise DataError(
                    f"{piece.key} has {width} column(s) in these rows, but had {piece.width} in "
                    "the fit; make it columns of the data, and fit again"
                )

    def _to_array(self, variable: Variable, value: Column, rows: Rows) -> Array:
        levels = self.levels.get(variable.key)
        if isinstance(value, BasisColumns):
            if levels is not None:
                raise DataError(f"{variable.text!r} was a factor in the fit, but is now a matrix")
            return value.columns
        if levels is None:
            if isinstance(value, Factor):
                raise DataError(
                    f"{variable.text!r} was numbers in the fit, but {text_fault(value)}"
                )
            return floats(value) if value.dtype.kind in "Mm" else np.asarray(value)
        factor = as_factor(value)
        if tuple(factor.levels.tolist()) == levels:
            return factor.codes
        codes = factor.codes_in(levels)
        if (row := rows.first(codes == UNSEEN)) is not None:
            raise DataError(
                f"{variable.text!r} has the level {factor[row : row + 1].values()[0]!r} in row "
                f"{rows.table.label(row)}, which the fit has not seen; drop those rows, recode "
                f"them as one of {quoted(levels, 10)}, or predict with unseen='nan'"
            )
        return codes


def _multiplier_key(key: str) -> str:
    return f"multiplier of {key}"
