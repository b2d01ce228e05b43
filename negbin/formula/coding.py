"""How terms become columns: which factors get contrasts, by R's rules, and the matrix."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from negbin.errors import DataError, FormulaError, quoted
from negbin.formula.checks import text_fault
from negbin.formula.columns import UNSEEN, Array, BasisColumns, Column, Factor, as_factor, floats
from negbin.formula.contrasts import (
    POLYNOMIAL,
    TREATMENT,
    Coding,
    Contrast,
    Indicators,
    Style,
    all_dummies,
)
from negbin.formula.table import Rows
from negbin.formula.terms import FormulaTerm
from negbin.formula.variables import Variable
from negbin.matrix import Floats, Indices, Matrix, slices_of
from negbin.parallel import for_each

# The information matrix of this many columns takes 200 MB, and a second to factor.
MAX_COLUMNS = 5_000
# 8 GB of columns that are not in the data, but come from factors, bases and interactions.
MAX_EXPANDED_CELLS = 10**9
# With more dummies than this, a term's products are faster sparse than dense.
MAX_DENSE_DUMMIES = 30
# Rows go by chunks of about this many cells, which stay in cache: a table stored by rows is then
# read from memory once, not once a column, and no temporary is as long as the data.
_CHUNK_CELLS = 2**19
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 2**12, 2**16

Levels = Mapping[str, tuple[Any, ...]]
"""The levels of each variable that is a factor, by its key."""


class CodedVariable(NamedTuple):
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


class CodedTerm(NamedTuple):
    """The columns of one term: all products of its pieces' columns, the first varying fastest.

    Attributes
    ----------
    n_stored
        The numbers that are stored for each row. They are fewer than `width` if it `is_sparse`.
    """

    pieces: tuple[CodedVariable, ...]
    width: int
    is_sparse: bool
    n_stored: int

    @classmethod
    def from_pieces(cls, pieces: Sequence[CodedVariable]) -> CodedTerm:
        """Count the columns that these pieces give."""
        width = n_dummies = 1
        for piece in pieces:
            width *= piece.width
            n_dummies *= piece.width if piece.is_dummies else 1
        is_sparse = n_dummies > MAX_DENSE_DUMMIES
        return cls(tuple(pieces), width, is_sparse, width // n_dummies if is_sparse else width)


def code_terms(
    terms: Sequence[FormulaTerm],
    values: Mapping[str, Column],
    levels: Levels,
    style: Style,
    intercept: bool,
    keeps_reference: Callable[[FormulaTerm, Variable], bool],
) -> tuple[CodedTerm, ...]:
    """Return the coding of each term. A variable is coded once for all that use it alike.

    A factor has contrasts where the rest of its term is empty or lies within an earlier term.
    Otherwise it has a dummy for every level, as has the first factor if there is no intercept.
    """
    coded: dict[tuple[str, bool], CodedVariable] = {}
    blocks, spans_constant = [], intercept
    for index, term in enumerate(terms):
        pieces, multipliers = [], []
        for variable in term.factors:
            key, value, is_full = variable.key, values[variable.key], False
            if key not in levels:
                width = len(value.columns) if isinstance(value, BasisColumns) else 1
                pieces.append(CodedVariable(key, width))
                continue
            contrast = _contrast(value, style)
            if not isinstance(contrast, Indicators) or contrast.spans_constant:
                rest = term.variables - {key}
                if not spans_constant or (rest and not _lies_within(rest, terms[:index])):
                    is_full = not keeps_reference(term, variable)
                spans_constant = True
            if (key, is_full) not in coded:
                coded[key, is_full] = _coded(variable, contrast, levels[key], style, is_full)
            pieces.append(coded[key, is_full])
            if isinstance(value, Factor) and value.multiplier is not None:
                multipliers.append(CodedVariable(key, is_multiplier=True))
        blocks.append(CodedTerm.from_pieces(pieces + multipliers))
    return tuple(blocks)


def _lies_within(variables: frozenset[str], terms: Iterable[FormulaTerm]) -> bool:
    return any(variables <= term.variables for term in terms)


def _contrast(value: Column, style: Style) -> Contrast | Indicators:
    if not isinstance(value, Factor):
        return TREATMENT
    is_polynomial = value.ordered and style.ordered_as_polynomial
    return value.contrast or (POLYNOMIAL if is_polynomial else TREATMENT)


def _coded(
    variable: Variable,
    contrast: Contrast | Indicators,
    levels: Sequence[Any],
    style: Style,
    is_full: bool,
) -> CodedVariable:
    try:
        if isinstance(contrast, Indicators):
            coding = contrast.code(levels, style, is_full=is_full)
        else:
            coding = (all_dummies if is_full else contrast.code)(levels, style)
    except (ValueError, TypeError) as error:
        raise FormulaError(f"in {variable.text}: {error}") from error
    return CodedVariable(variable.key, len(coding.suffixes), coding)


def check_size(
    terms: Sequence[FormulaTerm],
    blocks: Sequence[CodedTerm],
    intercept: bool,
    n_rows: int,
    n_held: int,
) -> None:
    """Refuse a design for `n_rows` rows that is too large, if `n_held` of them are in memory."""
    n_columns, n_cells = int(intercept), 0
    for block in blocks:
        n_columns += block.width
        n_cells += 0 if block.width == len(block.pieces) == 1 else block.n_stored * n_held
    if n_columns > n_rows:
        fault = f"more columns ({n_columns:,}) than rows ({n_rows:,})"
    elif n_columns > MAX_COLUMNS:
        fault = f"{n_columns:,} columns, and the limit is {MAX_COLUMNS:,}"
    elif n_cells > MAX_EXPANDED_CELLS:
        fault = f"{n_cells:,} cells beyond the data's own, and the limit is {MAX_EXPANDED_CELLS:,}"
    else:
        return
    term, block = max(zip(terms, blocks, strict=True), key=lambda pair: pair[1].width)
    largest = f" ({term.text!r} alone has {block.width:,} columns)" if block.width > 1 else ""
    raise DataError(
        f"the design has {fault}{largest}; use fewer terms, merge levels, or pass a large factor "
        "as absorb="
    )


def column_names(
    term: FormulaTerm, block: CodedTerm, values: Mapping[str, Column], style: Style
) -> list[str]:
    """R names a term's variables in the formula's order, and patsy in the term's own."""
    labels: dict[str, list[str]] = {}
    for variable, piece in zip(term.factors, block.pieces, strict=False):
        name = variable.key if style.r_names else variable.name
        value = values[variable.key]
        if piece.coding is not None:
            prefix = "" if isinstance(_contrast(value, style), Indicators) else name
            labels[variable.key] = [prefix + suffix for suffix in piece.coding.suffixes]
        elif isinstance(value, BasisColumns) and piece.width > 1:
            numbered = tuple(f"[{position}]" for position in range(piece.width))
            labels[variable.key] = [name + end for end in style.spell(numbered, value.suffixes)]
        else:
            labels[variable.key] = [name]
    if len(labels) == 1:
        return labels[variable.key]
    keys = [*reversed(labels)]  # The first varies fastest.
    in_order = itemgetter(*[keys.index(v.key) for v in style.spell(term.written, term.factors)])
    return [":".join(in_order(cell)) for cell in itertools.product(*reversed(labels.values()))]


def distinct_names(names: list[str]) -> tuple[str, ...]:
    """R can give two columns one name, as `x` at level 1 and `x1`; the later get a number."""
    if len(set(names)) == len(names):
        return tuple(names)
    distinct: dict[str, None] = {}
    for name in names:
        candidates = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(1)))
        distinct[next(new for new in candidates if new not in distinct)] = None
    return tuple(distinct)


def to_arrays(
    variables: Iterable[Variable], values: Mapping[str, Column], levels: Levels, rows: Rows
) -> dict[str, Array]:
    """The variables as `encode` takes them. Only the given rows need have known levels."""
    arrays = {}
    for variable in variables:
        key, value = variable.key, values[variable.key]
        if key in levels:
            arrays[key] = _codes(variable, value, levels[key], rows)
            if isinstance(value, Factor) and value.multiplier is not None:
                arrays[_multiplier_key(key)] = value.multiplier
        elif isinstance(value, np.ndarray):
            arrays[key] = floats(value) if value.dtype.kind in "Mm" else np.asarray(value)
        elif isinstance(value, BasisColumns):
            arrays[key] = value.columns
        else:
            raise DataError(f"{variable.text!r} was numbers in the fit, but {text_fault(value)}")
    return arrays


def _codes(variable: Variable, value: Column, levels: tuple[Any, ...], rows: Rows) -> Array:
    if isinstance(value, BasisColumns):
        raise DataError(f"{variable.text!r} was a factor in the fit, but is now a matrix")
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
        picked, start = chunk if rows is None else rows[chunk], int(intercept)
        dense[:start, chunk] = 1.0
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


def chunks(n_rows: int, sources: Iterable[Array], widest: int = 0) -> list[slice]:
    """Slices of rows for which the interleaved sources, or the widest temporary, fit in cache."""
    if 0 < n_rows <= _MIN_CHUNK_ROWS:
        return [slice(n_rows)]
    n_columns = max(sum([not source.flags.forc for source in sources]), widest, 1)
    step = min(max(_CHUNK_CELLS // n_columns, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    return slices_of(n_rows, step)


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
    if piece.coding is None:
        value = values[piece.array_key]
        return value[:, rows] if value.ndim == 2 else value[None, rows]
    codes, matrix = values[piece.key][rows], piece.coding.matrix
    return codes == piece.coding.kept[:, None] if matrix is None else matrix.take(codes, axis=1)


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
