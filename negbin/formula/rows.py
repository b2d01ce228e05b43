"""Which rows a model uses: the subset, less those with a missing value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from negbin.errors import DataError
from negbin.formula.columns import Basis, Column, Factor, is_missing, read_column
from negbin.formula.encoding import chunks
from negbin.formula.evaluate import Evaluator
from negbin.formula.table import Table
from negbin.formula.variables import parse_variable
from negbin.matrix import Indices, Mask

_Column = TypeVar("_Column", bound=Column)


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a table: those at `positions`, or else all."""

    table: Table
    positions: Indices | None

    def __len__(self) -> int:
        return self.table.n_rows if self.positions is None else len(self.positions)

    def of(self, column: _Column) -> _Column:
        """These rows of one of the table's columns."""
        return column if self.positions is None else cast(_Column, column[self.positions])

    def first(self, flagged: Mask) -> int | None:
        """The position in the table of the first of these rows that is flagged."""
        ours = self.of(flagged)
        if not np.count_nonzero(ours):
            return None
        return self.position(int(np.argmax(ours)))

    def position(self, row: int) -> int:
        """Where the given one of these rows lies in the table."""
        return row if self.positions is None else int(self.positions[row])


def read_argument(evaluator: Evaluator, role: str, argument: Any) -> Column:
    """Read a column's name, an expression in the columns, or values for each row."""
    table = evaluator.table
    if not isinstance(argument, str):
        return table.align(argument, role)
    if argument in table or not any(mark in argument for mark in "()<>=!&|*/+-"):
        return table.column(argument)
    return evaluator.value(parse_variable(argument))


def find_missing(columns: Mapping[str, Column], n_rows: int) -> tuple[Mask | None, set[str]]:
    """Return the rows where any column is missing, and the columns that may be infinite.

    A sum is finite only if all its terms are, so clean floats cost one reduction.
    """
    suspects, vectors = set(), {}
    for key, column in columns.items():
        if isinstance(column, Factor):
            if n_rows and column.codes.min() < 0:
                suspects.add(key)
        elif isinstance(column, Basis):
            vectors[key] = column.columns.T
        elif column.dtype.kind == "f":
            vectors[key] = column
        elif column.dtype.kind == "M" or isinstance(column, np.ma.MaskedArray):
            suspects.add(key)
    for chunk in chunks(n_rows, vectors.values()):
        for key, vector in vectors.items():
            if not math.isfinite(np.add.reduce(vector[chunk], axis=None)):
                suspects.add(key)
    if not suspects:
        return None, suspects
    missing = np.zeros(n_rows, dtype=bool)
    for key in suspects:
        missing |= is_missing(columns[key])
    return missing if missing.any() else None, suspects & vectors.keys()


def read_subset(evaluator: Evaluator, subset: Any) -> Indices:
    """The positions that a mask, an expression, positions or an Index of labels select."""
    table = evaluator.table
    if isinstance(subset, pd.Index) and subset.dtype != bool:
        if not table.has_labels:
            raise DataError(
                "subset is an Index of labels, but the rows of this data have none; pass a mask, "
                "or an array of positions"
            )
        if not (known := subset.isin(table.index)).all():
            raise DataError(f"subset has the label {subset[~known][0]!r}, which the data lacks")
        return np.flatnonzero(table.index.isin(subset))
    is_text = isinstance(subset, str)
    values = (
        read_argument(evaluator, "subset", subset) if is_text else read_column(subset, "subset")
    )
    if isinstance(values, np.ndarray) and values.dtype.kind == "b":
        mask: Any = values if is_text else table.align(subset, "subset")
        return np.flatnonzero(np.ma.filled(mask, False))
    if len(values) == 0:
        return np.empty(0, dtype=np.intp)
    if is_text or type(values) is not np.ndarray or values.dtype.kind not in "iu":
        raise DataError("subset must be true or false for each row, or whole-number positions")
    if len(values) == table.n_rows > 2 and values.max() <= 1:
        raise DataError("subset has only 0 and 1; for a mask, convert it with .astype(bool)")
    if (outside := (values < 0) | (values >= table.n_rows)).any():
        raise DataError(
            f"subset has the position {values[outside][0]}; positions go from 0 to "
            f"{table.n_rows - 1}"
        )
    return values.astype(np.intp)
