"""One face for a pandas, polars or Arrow table, or a dict of arrays."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError, quoted
from negbin.formula.columns import Column, read_column, refuse_dask, to_pandas
from negbin.matrix import Indices
from negbin.parallel import cached_property


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of equal length, each read only when it is asked for.

    A table shares memory with the data that it was made from. See `as_table`.
    """

    n_rows: int
    _source: Any = field(repr=False)
    _keys: Mapping[str, Any] = field(repr=False)
    _labels: pd.Index[Any] | None = field(default=None, repr=False)
    _repeated: frozenset[str] = field(default=frozenset(), repr=False)
    _rows: Indices | None = field(default=None, repr=False)
    _assigned: Mapping[str, Column] = field(default_factory=dict, repr=False)

    def __contains__(self, name: object) -> bool:
        return name in self._keys or name in self._assigned

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple({**self._keys, **self._assigned})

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
        if name not in self._keys:
            raise self.no_column(name)
        if name in self._repeated:
            raise DataError(f"the data has more than one column {name!r}; drop or rename one")
        column = read_column(self._source[self._keys[name]], name)
        return column if self._rows is None else column[self._rows]

    def series(self, name: str) -> pd.Series[Any]:
        """A copy of a column, as a Series on the table's index."""
        series: pd.Series[Any] = to_pandas(self.column(name))
        return series.set_axis(self.index).rename(name)

    def take(self, positions: Indices | None) -> Table:
        """The rows at these positions; None takes them all."""
        if positions is None:
            return self
        positions = np.asarray(positions, dtype=np.intp)
        return replace(
            self,
            n_rows=len(positions),
            _rows=positions if self._rows is None else self._rows[positions],
            _assigned={name: column[positions] for name, column in self._assigned.items()},
        )

    def labelled(self, index: pd.Index[Any]) -> Table:
        """The whole table, with these labels for its rows."""
        return replace(self, _labels=index)

    def assign(self, columns: Mapping[str, object]) -> Table:
        """A table with these columns added or replaced. A single value fills its column."""
        added = {name: self.align(values, name) for name, values in columns.items()}
        return replace(self, _assigned={**self._assigned, **added})

    def align(self, values: Any, name: str) -> Column:
        """Read values from outside the table, one for each row. A Series is matched by label."""
        refuse_dask(values, repr(name))
        if _is_single(values):
            return read_column([values], name)[np.zeros(self.n_rows, dtype=np.intp)]
        column = read_column(values, name)
        if isinstance(values, pd.Series | pd.DataFrame) and not values.index.equals(self.index):
            positions = np.full(self.n_rows, -1)
            if values.index.is_unique:
                positions = values.index.get_indexer(self.index)
            if (positions >= 0).all() and (self._labels is not None or len(column) == self.n_rows):
                return column[positions]
            if self._labels is not None:
                label = self.index[positions < 0].tolist()[0]
                fault = f"has no label {label!r}" if values.index.is_unique else "repeats labels"
                raise DataError(
                    f"{name!r} is a Series that cannot be aligned with the data, because its index "
                    f"{fault}; give it the data's index, or use .to_numpy() to match by position"
                )
        if len(column) != self.n_rows:
            raise DataError(
                f"{name!r} has {len(column):,} values, but the data has {self.n_rows:,} rows; "
                "give one value for each row"
            )
        return column

    def no_column(self, name: str) -> DataError:
        """The error for a missing column, which suggests the nearest one."""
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


def as_table(data: Any) -> Table:
    """Wrap a pandas, polars or pyarrow table, or a dict of arrays, without copying its values.

    Examples
    --------
    >>> as_table({"x": [1.0, 2.0], "g": "a"}).names
    ('x', 'g')
    """
    if isinstance(data, Table):
        return data
    if isinstance(data, pd.DataFrame):
        keys = data.columns.to_numpy(object).tolist()
        return _table(data.copy(deep=False), keys, len(data), data.index)
    if isinstance(data, Mapping):
        return _from_mapping(data)
    refuse_dask(data, "the data")
    library = type(data).__module__.partition(".")[0]
    if library == "polars" and hasattr(data, "height"):
        return _table(data.clone(), data.columns, data.height)
    if library == "pyarrow" and hasattr(data, "column_names"):
        return _table(data, data.column_names, data.num_rows)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _table(data, list(data.dtype.names), len(data))
    remedy = "call .collect() on it" if library == "polars" else "for arrays use nb.Model(y, X)"
    raise DataError(
        "the data must be a pandas, polars or pyarrow table or a dict of arrays, "
        f"not a {type(data).__name__}; {remedy}"
    )


def _table(source: Any, keys: list[Any], n_rows: int, labels: pd.Index[Any] | None = None) -> Table:
    by_name = dict(zip(map(str, keys), keys, strict=True))
    if len(by_name) == len(keys):
        return Table(n_rows, source, by_name, labels)
    names = pd.Index(map(str, keys))
    return Table(n_rows, source, by_name, labels, frozenset(names[names.duplicated()]))


def _from_mapping(data: Mapping[Any, Any]) -> Table:
    vectors = [values for values in data.values() if not _is_single(values)]
    labels = next((values.index for values in vectors if isinstance(values, pd.Series)), None)
    n_rows = len(labels) if labels is not None else len(vectors[0]) if vectors else 1
    blank = Table(n_rows, {}, {}, labels)
    return _table(_Aligned(dict(data), blank), list(data), n_rows, labels)


@dataclass(frozen=True)
class _Aligned:
    """A dict whose values are matched to the rows when read, so that unused ones do no harm."""

    values: dict[Any, Any]
    rows: Table

    def __getitem__(self, key: object) -> Column:
        return self.rows.align(self.values[key], str(key))


def _is_single(values: object) -> bool:
    is_text = isinstance(values, str | bytes)
    return is_text or not hasattr(values, "__len__") or getattr(values, "ndim", None) == 0


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
