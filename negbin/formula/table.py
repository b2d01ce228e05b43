"""A pandas, polars or Arrow table or a dict of arrays, and how other rows pair with its own."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from negbin.errors import DataError, quoted
from negbin.families.arrays import is_dask
from negbin.formula.columns import (
    Column,
    Factor,
    constant_column,
    own_series,
    read_column,
    refuse_dask,
    to_pandas,
)
from negbin.matrix import Indices, Mask
from negbin.parallel import cached_property

_Column = TypeVar("_Column", bound=Column)


@dataclass(eq=False, repr=False)
class DataTable:
    """Named columns of equal length, each read only when it is asked for.

    A table shares memory with the data that it was made from. See `as_table`.

    Attributes
    ----------
    _source, _keys
        What gives a column for a key, and the key of each name.
    _rows
        The positions in the source of the rows that were taken, or None for all.
    _reordered
        The name of another part of the data, whose labels are these in another order.
    _copied_from
        For a `copy`, the number of rows in the original, and the positions of these.
    """

    n_rows: int
    _source: Any
    _keys: Mapping[str, Any]
    _labels: pd.Index[Any] | None = None
    _repeated: frozenset[str] = frozenset()
    _rows: Indices | None = None
    _reordered: str | None = None
    _are_positions: bool = False
    _copied_from: tuple[int, Indices | None] | None = None
    _assigned: Mapping[str, Column] = field(default_factory=dict)

    def __contains__(self, name: object) -> bool:
        return name in self._keys or name in self._assigned

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple({**self._keys, **self._assigned})

    @property
    def has_labels(self) -> bool:
        """Whether the rows have labels of their own, as those of a pandas frame do."""
        return self._labels is not None and not self._are_positions

    @cached_property
    def index(self) -> pd.Index[Any]:
        """The labels of the rows: the frame's index, or else their positions in the data."""
        if self._labels is None:
            return pd.RangeIndex(self.n_rows) if self._rows is None else pd.Index(self._rows)
        return self._labels.view() if self._rows is None else self._labels[self._rows]

    def column(self, name: str) -> Column:
        """Read a column. Its memory may be the caller's, so do not write to it."""
        if name in self._assigned:
            return self._assigned[name]
        column = read_column(self.native(name), name)
        return column if self._rows is None else column[self._rows]

    def series(self, name: str) -> pd.Series[Any]:
        """A copy of a column on the table's index, with its own values, precision and zone."""
        own = own_series(self.native(name))
        if own is None:
            own = to_pandas(self.column(name))
        elif self._rows is not None:
            own = own.iloc[self._rows]
        return pd.Series(own.array, self.index, name=name, copy=True)

    def detach(self) -> None:
        """Keep today's columns, whichever the caller later assigns to their frame or deletes."""
        if isinstance(self._source, pd.DataFrame):
            self._source = pd.DataFrame(self._source, copy=False)

    def is_assigned(self, name: str) -> bool:
        """Whether a column was added by `assign`, and is not the data's own."""
        return name in self._assigned

    def native(self, name: str) -> Any:
        """A column as its own library holds it, with any rows that were not taken."""
        if name in self._assigned:
            return self._assigned[name]
        if name not in self._keys:
            raise self.no_column(name)
        if name in self._repeated:
            raise DataError(f"the data has more than one column {name!r}; drop or rename one")
        return self._source[self._keys[name]]

    def copy(self, names: Iterable[str], rows: Indices | None = None) -> DataTable:
        """A table that has these columns and rows, and no trace of any other.

        It remembers where its rows stood, so that values for all the rows can still be paired.
        """
        if rows is not None:
            return replace(self.take(rows).copy(names), _copied_from=(self.n_rows, rows))
        origin = self._copied_from or (self.n_rows, None)
        columns = {name: self._copied(name) for name in names}
        table = DataTable(
            self.n_rows, columns, {name: name for name in columns}, bare_index(self.index)
        )
        return replace(table, _are_positions=not self.has_labels, _copied_from=origin)

    def _copied(self, name: str) -> Any:
        own = own_series(self.native(name))
        if own is not None and not hasattr(own, "cat") and "dictionary" not in own.dtype.name:
            return self.series(name).reset_index(drop=True)
        column = self.column(name)[np.arange(self.n_rows)]
        return column.drop_unused() if isinstance(column, Factor) else column

    def take(self, positions: Indices | None) -> DataTable:
        """The rows at these positions; None takes them all."""
        if positions is None:
            return self
        positions = np.asarray(positions, dtype=np.intp)
        return replace(
            self,
            n_rows=len(positions),
            _reordered=None,
            _copied_from=self._copied_from and (len(positions), None),
            _rows=positions if self._rows is None else self._rows[positions],
            _assigned={name: column[positions] for name, column in self._assigned.items()},
        )

    def assign(self, columns: Mapping[str, object]) -> DataTable:
        """A table with these columns added or replaced. A single value fills its column."""
        in_order = replace(self, _reordered=None) if self._reordered else self
        added = {name: in_order.align(values, name) for name, values in columns.items()}
        return replace(self, _assigned={**self._assigned, **added})

    def with_column(self, name: str, column: Column) -> DataTable:
        """A table with one more column, whose rows are already in the table's order."""
        return replace(self, _assigned={**self._assigned, name: column})

    def align(self, values: Any, name: str) -> Column:
        """Read values from outside the table, one for each row. A Series is matched by label."""
        if _is_single(values):
            return constant_column(values, name, self.n_rows)
        column = read_column(values, name)
        positions = self.pair_rows(labels_of(values), len(column), name)
        return column if positions is None else column[positions]

    def pair_rows(self, labels: pd.Index[Any] | None, n_rows: int, name: str) -> Indices | None:
        """Return the row of an argument that goes with each of the table's; None if in order.

        This is the one rule for every argument. Rows are paired by label where both sides have
        labels, and by position where either has none. Anything ambiguous is refused.

        Parameters
        ----------
        labels, n_rows
            The argument's labels, as `labels_of` gives them, and its length.
        """
        if labels is not None and self.has_labels:
            return None if labels.equals(self.index) else self._find(labels, name)
        if self._copied_from and n_rows == self._copied_from[0] != self.n_rows:
            return self._copied_from[1]
        if n_rows != self.n_rows:
            raise DataError(
                f"{name!r} has {n_rows:,} values, but the data has {self.n_rows:,} rows; "
                "give one value for each row"
            )
        if self._reordered:
            raise DataError(
                f"{name!r} has no labels, and could follow the order of {self._reordered!r} or "
                "that of the other data, which differ; sort them alike, or give it an index"
            )
        return None

    def _find(self, labels: pd.Index[Any], name: str) -> Indices:
        fault = "repeats labels"
        if labels.is_unique:
            positions = np.full(self.n_rows, -1)
            if labels.nlevels == self.index.nlevels:
                positions = labels.get_indexer(self.index)
            if (positions >= 0).all():
                return positions
            fault = f"has no label {self.label(np.argmin(positions))}"
        raise DataError(
            f"{name!r} cannot be aligned with the data, because its index {fault}; give it the "
            "data's index, or use .to_numpy() to match by position"
        )

    def beside(self, labels: pd.Index[Any] | None, name: str) -> DataTable:
        """The table as one half of the data, whose other half, such as the counts, has `labels`.

        A table without labels takes these. If the two halves are in different orders, an argument
        without labels could follow either, so `pair_rows` then refuses it.
        """
        if labels is None:
            return self
        if self._labels is None:
            return replace(self, _labels=labels) if len(labels) == self.n_rows else self
        is_reordered = len(labels) == self.n_rows and not labels.equals(self.index)
        return replace(self, _reordered=name) if is_reordered else self

    def no_column(self, name: str) -> DataError:
        """The error for a missing column, which suggests the nearest one."""
        if self._copied_from:
            return DataError(
                f"no column {name!r}: a pickled fit keeps only the columns that it used. Pass the "
                "table as data= to add1, step, update or with_cov, and to other methods pass the "
                "column's values"
            )
        if name in self.index.names:
            return DataError(
                f"{name!r} is in the data's index, and not a column; pass data.reset_index()"
            )
        for known in self.names:
            if name in re.split(r"[;,|\t]", known):
                return DataError(
                    f"no column {name!r} in the data, but {known[:60]!r} looks like a whole "
                    "header line; read the file with the right separator, as in sep=';'"
                )
        plain = {_plain(known): known for known in self.names}
        near = difflib.get_close_matches(_plain(name), plain, n=1)
        if near:
            known = plain[near[0]]
            quote = "" if known.isidentifier() else f" (in a formula, write `{known}`)"
            return DataError(f"no column {name!r} in the data; did you mean {known!r}?{quote}")
        listed = quoted(self.names)
        if "Unnamed: 1" in self:
            listed += "; if a title stands above the file's header, read it with skiprows="
        return DataError(f"no column {name!r} in the data; its columns are {listed or 'none'}")

    def label(self, position: int | np.integer[Any]) -> str:
        """How a message names a row."""
        return repr(self.index[[int(position)]].tolist()[0])


@dataclass(eq=False)
class Rows:
    """Some rows of a table: those at `positions`, or else all."""

    table: DataTable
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


def bare_index(index: pd.Index[Any]) -> pd.Index[Any]:
    """A copy of an index without the labels of the rows that were taken out of it."""
    if isinstance(index, pd.MultiIndex):
        index = index.remove_unused_levels()
        return index.set_levels(cast(Any, [bare_index(level) for level in index.levels]))
    is_coded = isinstance(index, pd.CategoricalIndex)
    return cast(Any, index).remove_unused_categories() if is_coded else index.copy(deep=True)


def labels_of(values: object) -> pd.Index[Any] | None:
    """The labels of an argument's rows. Only a pandas Series or DataFrame has any."""
    return values.index if isinstance(values, pd.Series | pd.DataFrame) else None


def as_table(data: Any) -> DataTable:
    """Wrap a pandas, polars or pyarrow table, or a dict of arrays, without copying its values.

    A Series, or a dict of single values, is one row. A list of dicts has a row for each.

    Examples
    --------
    >>> as_table({"x": [1.0, 2.0], "g": "a"}).names
    ('x', 'g')
    """
    if isinstance(data, DataTable):
        return data
    if isinstance(data, pd.DataFrame):
        return _table(data, data.columns.to_numpy(object).tolist(), len(data.index), data.index)
    if isinstance(data, Mapping):
        return _from_mapping(data)
    if isinstance(data, pd.Series):
        return _from_record(data)
    if isinstance(data, list | tuple) and data and all(isinstance(r, Mapping) for r in data):
        names = {name: None for record in data for name in record}
        return _from_mapping({name: [record.get(name) for record in data] for name in names})
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _table(data, list(data.dtype.names), len(data))
    refuse_dask(data, "the data")
    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(
        data, pyarrow.Table | pyarrow.RecordBatch
    ):  # narwhals refuses a table with a repeated name, even where no model reads it.
        return _table(pyarrow.table(data), data.column_names, data.num_rows)
    if isinstance(frame := nw.from_native(data, eager_only=True, pass_through=True), nw.DataFrame):
        return _table(frame.clone().to_native(), frame.columns, len(frame))
    remedy = (
        "call .collect() on it" if hasattr(data, "collect") else "for arrays use nb.Model(y, X)"
    )
    raise DataError(
        "the data must be a pandas, polars or pyarrow table or a dict of arrays, "
        f"not a {type(data).__name__}; {remedy}"
    )


def _table(
    source: Any, keys: list[Any], n_rows: int, labels: pd.Index[Any] | None = None
) -> DataTable:
    by_name = dict(zip(map(str, keys), keys, strict=True))
    if len(by_name) == len(keys):
        return DataTable(n_rows, source, by_name, labels)
    names = pd.Index(map(str, keys))
    return DataTable(n_rows, source, by_name, labels, frozenset(names[names.duplicated()]))


def _from_mapping(data: Mapping[Any, Any]) -> DataTable:
    vectors = {key: values for key, values in data.items() if not _is_single(values)}
    indexes = {key: v.index for key, v in vectors.items() if isinstance(v, pd.Series)}
    sized = [values for values in (indexes or vectors).values() if not is_dask(values)]
    n_rows = len(sized[0]) if sized else 1
    blank = DataTable(n_rows, {}, {})
    for key, labels in indexes.items():
        blank = blank.beside(labels, str(key))
    table = _table(_Aligned(dict(data), blank), list(data), n_rows, blank._labels)
    return replace(table, _reordered=blank._reordered) if blank._reordered else table


def _from_record(record: pd.Series[Any]) -> DataTable:
    keys = record.index.tolist()
    values = _Aligned(dict(zip(keys, record.to_numpy(object), strict=True)), DataTable(1, {}, {}))
    return _table(values, keys, 1, None if record.name is None else pd.Index([record.name]))


@dataclass(frozen=True)
class _Aligned:
    """A dict whose values are matched to the rows when read, so that unused ones do no harm."""

    values: dict[Any, Any]
    rows: DataTable

    def __getitem__(self, key: object) -> Any:
        values = self.values[key]
        if not isinstance(values, pd.Series):
            return self.rows.align(values, str(key))
        positions = self.rows.pair_rows(values.index, len(values), str(key))
        return values if positions is None else values.iloc[positions]


def _is_single(values: object) -> bool:
    if isinstance(values, (str, float, int, bytes)):
        return True
    has_rows = hasattr(values, "__len__") and getattr(values, "ndim", None) != 0
    return not (has_rows or is_dask(values))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
