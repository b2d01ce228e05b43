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
    _reordered: str | None = field(default=None, repr=False)
    _assigned: Mapping[str, Column] = field(default_factory=dict, repr=False)

    def __contains__(self, name: object) -> bool:
        return name in self._keys or name in self._assigned

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple({**self._keys, **self._assigned})

    @property
    def has_labels(self) -> bool:
        """Whether the rows have labels of their own, as those of a pandas frame do."""
        return self._labels is not None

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
            _reordered=None,
            _rows=positions if self._rows is None else self._rows[positions],
            _assigned={name: column[positions] for name, column in self._assigned.items()},
        )

    def assign(self, columns: Mapping[str, object]) -> Table:
        """A table with these columns added or replaced. A single value fills its column."""
        in_order = replace(self, _reordered=None) if self._reordered else self
        added = {name: in_order.align(values, name) for name, values in columns.items()}
        return replace(self, _assigned={**self._assigned, **added})

    def align(self, values: Any, name: str) -> Column:
        """Read values from outside the table, one for each row. A Series is matched by label."""
        refuse_dask(values, repr(name))
        if _is_single(values):
            return read_column([values], name)[np.zeros(self.n_rows, dtype=np.intp)]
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
        if labels is not None and self._labels is not None:
            return None if labels.equals(self.index) else self._find(labels, name)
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

    def beside(self, labels: pd.Index[Any] | None, name: str) -> Table:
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


def labels_of(values: object) -> pd.Index[Any] | None:
    """The labels of an argument's rows. Only a pandas Series or DataFrame has any."""
    return values.index if isinstance(values, pd.Series | pd.DataFrame) else None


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
    for key, values in data.items():
        blank = blank.beside(labels_of(values), str(key))
    table = _table(_Aligned(dict(data), blank), list(data), n_rows, labels)
    return replace(table, _reordered=blank._reordered) if blank._reordered else table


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
