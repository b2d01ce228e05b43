"""The partitions of a Dask DataFrame, and the two ways to run a function on them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pandas as pd

from negbin.errors import DataError
from negbin.formula.columns import is_dask
from negbin.parallel import cached_property
from negbin.partitioned.reduction import Reduction
from negbin.partitioned.shipping import StaysHome, Task

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Carried:
    """An argument that was a Dask Series, and now travels as this column."""

    column: str


def within(source: Any, rows: pd.DataFrame) -> Any:
    """Return an argument as some rows of a partition see it."""
    return rows[source.column].array if isinstance(source, Carried) else source


@dataclass(frozen=True, eq=False)
class Partitions(StaysHome):
    """A Dask DataFrame. Its scheduler is whichever Dask would use."""

    frame: Any

    @classmethod
    def of(cls, data: Any) -> Partitions:
        """Take a Dask DataFrame, and refuse Dask's other collections."""
        if getattr(data, "ndim", None) != 2 or not hasattr(data, "map_partitions"):
            raise DataError(f"the data must be a Dask DataFrame, not a Dask {type(data).__name__}")
        return cls(data)

    def carrying(self, arguments: Mapping[str, Any]) -> tuple[Partitions, dict[str, Any]]:
        """Make a column of each argument that is a Dask Series; an array cannot be split."""
        frame, sources = self.frame, dict(arguments)
        for role, source in arguments.items():
            if is_dask(source) and hasattr(source, "to_frame"):
                sources[role] = Carried(f"{role}=")
                frame = frame.assign(**{f"{role}=": source})
            elif is_dask(source) or (hasattr(source, "__len__") and not isinstance(source, str)):
                raise DataError(
                    f"{role}= cannot be matched with the partitions of a Dask DataFrame; give a "
                    "column's name, an expression in the columns, or a Dask Series"
                )
        return Partitions(frame), sources

    def reading(self, sources: Iterable[object]) -> Partitions:
        """Keep the columns that some texts or `Carried` name, so that no others are read."""
        texts = (source.column if isinstance(source, Carried) else source for source in sources)
        text = "\n".join(each for each in texts if isinstance(each, str))
        names = dict.fromkeys(self.frame.columns)
        named = [n for n in names if re.search(rf"(?<!\w){re.escape(str(n))}(?!\w)", text)]
        return Partitions(self.frame[named or list(names)[:1]])

    def blank(self) -> pd.DataFrame:
        """Return a frame with these columns and no rows."""
        return pd.DataFrame(columns=self.frame.columns)

    @cached_property
    def parts(self) -> list[Any]:
        """A delayed pandas frame for each partition."""
        return list(self.frame.to_delayed())

    def reduce(
        self,
        function: Callable[[pd.DataFrame], _Result | None],
        combine: Callable[[_Result, _Result], _Result],
    ) -> _Result | None:
        """Combine `function` of each partition that has rows, in order, in one compute."""
        result: _Result | None = Reduction.of(self.parts, function, combine).compute()
        return result

    def by_row(self, function: Callable[[pd.DataFrame, int], Any], blank: Any) -> Any:
        """Return, lazily, `function` of each partition and its number, shaped like `blank`."""
        from dask.dataframe import map_partitions

        index = self.frame.index
        blank = blank.set_axis(pd.Index([], dtype=index.dtype, name=index.name))
        task = Task(partial(_rows_or_blank, function, blank))
        # Given a frame of some columns, Dask may read it apart from the rest, and merge its files
        # into other partitions. Series stay aligned with whatever the caller combines them with.
        columns = [self.frame[name] for name in dict.fromkeys(self.frame.columns)]
        return map_partitions(_numbered, *columns, task=task, meta=blank, enforce_metadata=False)


def stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join rows as Dask's own compute does, which unites the categories of partitions."""
    from dask.dataframe.dispatch import concat

    joined: pd.DataFrame = concat(list(frames), uniform=True)
    return joined


def _numbered(*columns: pd.Series[Any], task: Task, partition_info: Any = None) -> Any:
    return task(pd.concat(columns, axis=1), partition_info["number"] if partition_info else 0)


def _rows_or_blank(
    function: Callable[[pd.DataFrame, int], Any], blank: Any, rows: pd.DataFrame, number: int
) -> Any:
    found = function(rows, number) if len(rows) else None
    return blank.set_axis(rows.index[:0]) if found is None else found
