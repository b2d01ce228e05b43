"""The caller's matrices, checked and copied with a leading axis of responses."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from negbin.errors import DataError, DataWarning, NegbinError, quoted, warn
from negbin.families.arrays import Array
from negbin.formula import DataTable, as_table, labels_of
from negbin.formula.columns import refuse_dask
from negbin.formula.screening import WHOLE_TOLERANCE
from negbin.many.batches import dense, is_sparse, slices
from negbin.matrix import Floats, Indices


def is_anndata(source: Any) -> bool:
    """Tell an AnnData by its attributes, so that the package need not be imported."""
    return all(hasattr(type(source), name) for name in ("X", "obs", "var_names", "layers"))


@dataclass(frozen=True)
class ResponseColumns:
    """A matrix with a column for each response, in the caller's memory.

    Attributes
    ----------
    role
        The argument that it was given as.
    index, labels
        The labels of its rows and of its columns, where it has any.
    """

    role: str
    values: Array
    index: pd.Index[Any] | None
    labels: pd.Index[Any] | None

    @classmethod
    def from_source(cls, source: Any, role: str, layer: str | None = None) -> ResponseColumns:
        """Read an AnnData, any table that `negbin.fit` takes, or a dense or sparse array."""
        if is_anndata(source):
            values = _array_values(_layer(source, layer), role)
            return cls(role, values, source.obs_names, source.var_names)
        if layer is not None:
            raise NegbinError(f"layer= is for an AnnData, but {role} is a {type(source).__name__}")
        refuse_dask(source, role)
        index, labels = labels_of(source), None
        if isinstance(source, pd.Series):
            source = source.to_frame()
        if isinstance(source, dict) or hasattr(source, "schema"):
            table = as_table(source)
            source = pd.DataFrame({name: table.series(name) for name in table.names})
            index = table.index if table.has_labels else None
        if isinstance(source, pd.DataFrame):
            labels, source = source.columns, _frame_values(source, role)
        return cls(role, _array_values(source, role), index, labels)

    @property
    def names(self) -> pd.Index[Any]:
        """The labels of the columns, or else their positions."""
        return pd.RangeIndex(self.values.shape[1]) if self.labels is None else self.labels

    def label(self, row: int | np.integer[Any]) -> Any:
        """Return how a message names a row."""
        return row if self.index is None else self.index[int(row)]

    def rows_for(self, table: DataTable) -> Indices:
        """Return the row of this matrix that goes with each row of the data."""
        n_rows, n_columns = self.values.shape
        try:
            rows = table.pair_rows(self.index, n_rows, self.role)
        except DataError:
            if self.index is not None and table.has_labels:
                raise DataError(
                    f"{self.role} does not have one row for each label of the data's index; give "
                    "it that index, with samples in rows (transpose it if need be), or use "
                    ".to_numpy() to match by position"
                ) from None
            if n_rows == table.n_rows:
                raise
            remedy = "transpose it" if n_columns == table.n_rows else "give it a row for each"
            raise DataError(
                f"{self.role} has {n_rows:,} rows, but the data has {table.n_rows:,}; {remedy}, "
                "with a column for each response"
            ) from None
        return np.arange(n_rows) if rows is None else rows

    def columns_for(self, Y: ResponseColumns) -> Indices:
        """Return the column of this matrix that goes with each of Y's, or its only one."""
        own, wanted = self.labels, Y.labels
        count = self.values.shape[1]
        if own is not None and wanted is not None and count > 1 and not own.equals(wanted):
            if own.is_unique and wanted.isin(own).all():
                return own.get_indexer(wanted)
            # A frame that was made from a bare array has numbers, which are no names.
            if not any(names.equals(pd.RangeIndex(len(names))) for names in (own, wanted)):
                raise DataError(
                    f"{self.role} does not have one column for each of Y's; give it the same "
                    "names, or use .to_numpy() to match by position"
                )
        if count not in (1, len(Y.names)):
            raise DataError(
                f"{self.role} has {count:,} columns, but Y has {len(Y.names):,}; give one for "
                "each response, or a vector for all"
            )
        return np.arange(count)


def _layer(adata: Any, layer: str | None) -> Array:
    """Return the counts of an AnnData, read into memory if they are on disk."""
    layers = [name for name in adata.layers if name is not None]
    if (layer is None and adata.X is None) or (layer is not None and layer not in layers):
        lacking = "X" if layer is None else f"layer {layer!r}"
        raise DataError(
            f"the AnnData has no {lacking}; name the layer of counts with layer= (it has "
            f"{quoted(layers) or 'none'})"
        )
    values = adata.X if layer is None else adata.layers[layer]
    refuse_dask(values, "Y")
    return values.to_memory() if hasattr(values, "to_memory") else values


def _frame_values(frame: pd.DataFrame, role: str) -> Array:
    kinds = set(frame.dtypes)
    for dtype in kinds:
        if dtype.kind not in "biuf":
            name = frame.columns[(frame.dtypes == dtype).to_numpy()][0]
            raise DataError(
                f"the column {name!r} of {role} must be numbers, but it is {dtype}; drop it, or "
                "make it the index"
            )
    if kinds and all(isinstance(d, pd.SparseDtype) and d.fill_value == 0 for d in kinds):
        return cast(Any, frame.sparse).to_coo()
    if len(kinds) == 1 and isinstance(next(iter(kinds)), np.dtype):
        return frame.to_numpy()
    return frame.to_numpy(dtype=np.float64, na_value=np.nan)


def _array_values(source: Any, role: str) -> Array:
    if isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(np.float64), np.nan)
    try:
        values = source if is_sparse(source) else np.asarray(source)
    except ValueError:
        raise DataError(f"{role} must be a matrix, but its rows differ in length") from None
    if values.ndim != 2 or 0 in values.shape:
        raise DataError(
            f"{role} must have a row for each sample and a column for each response, but its shape "
            f"is {values.shape}"
        )
    if values.dtype.kind not in "biuf":
        raise DataError(f"{role} must be numbers, but its type is {values.dtype}; convert it")
    return values


def read_counts(columns: ResponseColumns, rows: Indices) -> Array:
    """Check some rows of the counts, and copy them, transposed, in the narrowest exact type."""
    source = columns.values
    parts = slices(source.shape[1], len(rows))
    if is_sparse(source):
        counts: Array = csr_array(source)[rows].T.tocsr().astype(np.float64)
        counts.sum_duplicates()
        _check_counts(columns, rows, ((part, counts[part].T) for part in parts))
        return counts
    selected = slice(None) if np.array_equal(rows, np.arange(len(source))) else rows
    dtype = _check_counts(columns, rows, ((part, source[selected, part]) for part in parts))
    counts = np.empty((source.shape[1], len(rows)), dtype)
    for part in parts:
        counts[part] = source[selected, part].T
    return counts


def _check_counts(
    columns: ResponseColumns, rows: Indices, pieces: Iterable[tuple[slice, Array]]
) -> np.dtype[Any]:
    """Refuse what cannot be counts, warn of a fraction, and return a type that holds them all."""
    largest, is_exact, fraction = 0.0, True, None
    for part, piece in pieces:
        values = piece.data if is_sparse(piece) else piece
        largest = max(largest, float(np.fmax.reduce(values, axis=None, initial=0)))
        if largest == np.inf or np.fmin.reduce(values, axis=None, initial=0) < 0:
            y = dense(piece)
            raise DataError(
                f"{_first(columns, rows, part, y, (y < 0) | (y == np.inf))}, but counts cannot be "
                "negative or infinite; correct such values, or make them missing (NaN) to drop them"
            )
        if not fraction and values.dtype.kind == "f" and (values != np.rint(values)).any():
            is_exact, y = False, dense(piece)
            if (bad := abs(y - np.rint(y)) > WHOLE_TOLERANCE * np.maximum(y, 1)).any():
                fraction = _first(columns, rows, part, y, bad)
    if fraction:
        warn(
            f"{fraction}, which is not a whole number. Fit raw counts, and give the sizes of the "
            "samples as exposure=.",
            DataWarning,
        )
    return np.min_scalar_type(int(largest)) if is_exact and largest < 2**32 else np.dtype(float)


def _first(columns: ResponseColumns, rows: Indices, part: slice, values: Floats, bad: Array) -> str:
    row, column = np.argwhere(bad)[0]
    label = columns.label(rows[row])
    return (
        f"{columns.role} is {values[row, column]:.15g} in row {label}, column "
        f"{columns.names[part][column]}"
    )


def is_matrix(argument: Any) -> bool:
    """Tell whether a per-row argument has a value for each response."""
    return is_sparse(argument) or hasattr(argument, "schema") or np.ndim(argument) > 1


def read_offsets(
    columns: ResponseColumns, Y: ResponseColumns, table: DataTable, kept: Indices | slice
) -> Floats:
    """Copy the kept rows of a matrix of offsets or exposures, as offsets, transposed.

    A matrix in the shape of Y and without labels is in the order of Y.
    """
    follows_Y = columns.index is None and columns.values.shape == Y.values.shape
    rows, chosen = (Y if follows_Y else columns).rows_for(table)[kept], columns.columns_for(Y)
    values = dense(columns.values).T[np.ix_(chosen, rows)]
    least = 0 if columns.role == "exposure" else -np.inf
    if (bad := (values < least) | (values == np.inf)).any():
        response, row = np.argwhere(bad)[0]
        raise DataError(
            f"{columns.role} is {values[response, row]:.15g} in row {columns.label(rows[row])}, "
            f"column {Y.names[response]}, but an exposure must be finite and not negative; "
            "correct it"
        )
    with np.errstate(divide="ignore"):
        return np.log(values, out=values) if columns.role == "exposure" else values
