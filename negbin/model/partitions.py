"""The partitions of a Dask DataFrame, and the two ways to run a function on them.

A reduction is a graph for whichever scheduler Dask would use. A result for each row stays lazy.
Either way, the function is sent to the workers without the data that its closure can reach.
"""

from __future__ import annotations

import functools
import io
import pickle
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NoReturn, TypeVar

import numpy as np
import pandas as pd

from negbin.errors import DataError, NegbinError
from negbin.families.arrays import is_dask
from negbin.fitting import Block, MemoryBlocks, add
from negbin.formula.scope import KeptScope
from negbin.formula.table import DataTable, as_table
from negbin.matrix import slices_of
from negbin.parallel import cached_property, single_threaded_blas
from negbin.progress import Progress, count_pass


def needs_memory(purpose: str) -> NegbinError:
    """Return the error that refuses to collect a Dask DataFrame."""
    return NegbinError(
        f"{purpose} needs all the rows in memory, so it cannot run on a Dask DataFrame; fit "
        "data.compute(), or a sample such as data.sample(frac=0.01).compute()"
    )


class NotSerialised:
    """Marks what refers to all the data, as an estimate's blocks do. It is never shipped."""


class _LeftBehind:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a worker sees only its own partition, so it has no {name}")


class Task:
    """A function that Dask neither inspects nor hashes, and that runs as a pass in memory does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._token = function, uuid.uuid4().hex

    def __call__(self, *args: Any) -> Any:
        with np.errstate(all="ignore"), single_threaded_blas():
            return self._function(*args)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (_packed(self._function), self._token)


def _received(packed: bytes, token: str) -> Task:
    task = Task(pickle.loads(packed))
    task._token = token
    return task


def _packed(function: Callable[..., Any]) -> bytes:
    import cloudpickle

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, NotSerialised | MemoryBlocks) or is_dask(value):
                return _LeftBehind, ()
            if isinstance(value, KeptScope):  # A saved fit drops lambdas, but a worker needs them.
                return KeptScope, (dict(value),)
            return super().reducer_override(value)

    buffer = io.BytesIO()
    try:
        Packer(buffer).dump(function)
    except (pickle.PicklingError, TypeError) as error:
        raise NegbinError(
            f"the formula uses something that cannot be sent to Dask's workers ({error}); "
            "compute that term as a column first"
        ) from error
    return buffer.getvalue()


_Result = TypeVar("_Result")
Unpacker = Callable[[Any], Iterable[Any]]
"""The function from a partition to its pieces, which are made one at a time."""


def _whole(part: Any) -> list[Any]:
    return [part]


@dataclass(frozen=True)
class Carried:
    """An argument that was a Dask Series, and now travels as this column."""

    column: str


def within(arguments: Mapping[str, Any], rows: pd.DataFrame) -> dict[str, Any]:
    """Return arguments as some rows of a partition see them."""
    return {
        role: rows[source.column].array if isinstance(source, Carried) else source
        for role, source in arguments.items()
    }


@dataclass(frozen=True, eq=False)
class Partitions(NotSerialised):
    """A Dask DataFrame. Its scheduler is whichever Dask would use."""

    frame: Any

    def __getstate__(self) -> dict[str, Any]:
        return {"frame": detached(self.frame)}

    @classmethod
    def from_frame(cls, data: Any) -> Partitions:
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

    def with_numbers(self, names: Iterable[str]) -> Partitions:
        """Undo Dask's conversion of object columns to text, in partitions that hold numbers."""
        restored = {
            name: self.frame[name].map_partitions(
                as_numbers, meta=(name, float), enforce_metadata=False
            )
            for name in names
            if isinstance(self.frame.dtypes.get(name), pd.StringDtype)
        }
        return Partitions(self.frame.assign(**restored)) if restored else self

    def blank(self) -> DataTable:
        """Return a table with these columns and no rows."""
        return as_table(pd.DataFrame(columns=self.frame.columns))

    @cached_property
    def parts(self) -> list[Any]:
        """A delayed pandas frame for each partition."""
        return list(self.frame.to_delayed())

    def reduce(
        self,
        function: Callable[[Any], _Result],
        combine: Callable[[_Result, _Result], _Result],
        unpack: Unpacker = _whole,
    ) -> list[_Result]:
        """Combine `function` of each partition, or of its pieces, as `reduce_parts` does."""
        return reduce_parts(self.parts, function, combine, unpack)

    def by_row(
        self, function: Callable[[pd.DataFrame, int], Any], blank: Any, *, numbered: bool = False
    ) -> Any:
        """Return, lazily, `function` of each partition and its number, shaped like `blank`.

        Only random draws need the number, so it is 0 unless it is asked for.
        """
        from dask.dataframe import map_partitions

        index = self.frame.index
        blank = blank.set_axis(pd.Index([], dtype=index.dtype, name=index.name))
        task = Task(partial(_rows_or_blank, function, blank))
        # Given a frame of some columns, Dask may read it apart from the rest, and merge its files
        # into other partitions. Series stay aligned with whatever the caller combines them with.
        columns = [self.frame[name] for name in dict.fromkeys(self.frame.columns)]
        number: Any = [0]
        if numbered:
            # Dask's own partition_info starts again from 0 in any selection, such as tail().
            number = columns[0].map_partitions(_one, meta=(None, int)).cumsum()
        return map_partitions(_run, number, *columns, task=task, meta=blank, enforce_metadata=False)


def detached(collection: Any) -> Any:
    """Return a Dask frame or series whose graph has no trace of columns that were not selected."""
    from dask.dataframe import from_delayed
    from dask.dataframe.utils import make_meta

    meta, divisions = make_meta(collection), collection.divisions
    return from_delayed(collection.to_delayed(), meta, divisions, verify_meta=False)


def stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join rows as Dask's own compute does, which unites the categories of partitions."""
    from dask.dataframe.dispatch import concat

    joined: pd.DataFrame = concat(list(frames), uniform=True)
    return joined


def as_numbers(column: pd.Series[Any]) -> pd.Series[Any]:
    """Return text as numbers if all of it is as Python prints them, and otherwise as it is."""
    is_printed = column.dropna().str.fullmatch(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[-+][0-9]+)?")
    return pd.to_numeric(column) if is_printed.all() else column


def _one(column: pd.Series[Any]) -> pd.Series[int]:
    return pd.Series([1])


def _run(number: Sequence[int], *columns: pd.Series[Any], task: Task) -> Any:
    return task(pd.concat(columns, axis=1), int(number[0]))


def _rows_or_blank(
    function: Callable[[pd.DataFrame, int], Any], blank: Any, rows: pd.DataFrame, number: int
) -> Any:
    found = function(rows, number) if len(rows) else None
    return blank.set_axis(rows.index[:0]) if found is None else found


# Results are combined in a tree of this fan, so that no one machine holds them all.
_FAN = 16


def reduce_parts(
    parts: Sequence[Any],
    function: Callable[[Any], _Result],
    combine: Callable[[_Result, _Result], _Result],
    unpack: Unpacker = _whole,
) -> list[_Result]:
    """Combine `function` of each piece of each delayed part, in order; or raise the first error.

    The result is in a list of one. The list is empty where there were no rows to give a result.
    """
    result: list[_Result] | NegbinError = _one_pass("compute", parts, function, combine, unpack)
    if isinstance(result, NegbinError):
        raise result
    return result


def _one_pass(
    finish: str, parts: Sequence[Any], function: Any, combine: Any, unpack: Unpacker
) -> Any:
    """Build the tree of a reduction, and ``"compute"`` or ``"persist"`` its root."""
    from dask import delayed
    from dask.callbacks import Callback

    leaf = delayed(Task(partial(_attempt, function, combine, unpack)), name=_key("pass"))
    branch = delayed(Task(partial(_merged, combine)), name=_key("sum"))
    leaves = level = [leaf(part, number) for number, part in enumerate(parts)]
    while len(level) > 1:
        level = [branch(*level[part]) for part in slices_of(len(level), _FAN)]
    keys = {leaf.key for leaf in leaves}
    with (
        Progress("this pass, partitions", len(keys)) as progress,
        Callback(posttask=lambda key, *_: progress.advance(int(key in keys))),
    ):
        result = getattr(_followed_on_cluster(level[0], leaves, progress), finish)()
    count_pass()
    return result


def _followed_on_cluster(root: Any, leaves: Sequence[Any], progress: Progress) -> Any:
    """A cluster calls no callbacks, so each partition gets a small task that can be awaited."""
    import dask
    from dask.base import get_scheduler

    client = getattr(get_scheduler(collections=[root]), "__self__", None)
    if len(leaves) == 1 or not hasattr(client, "futures_of"):
        return root
    from distributed import as_completed, futures_of

    root, *marks = dask.persist(root, *map(dask.delayed(_done), leaves))
    for mark in as_completed(futures_of(marks), loop=client.loop):  # type: ignore[union-attr]
        if mark.status == "error":  # The root has failed with it, and will say why.
            break
        progress.advance()
    return root


def _done(result: object) -> None:
    return None


def _key(step: str) -> str:
    return f"negbin_{step}-{uuid.uuid4().hex}"


def _attempt(function: Any, combine: Any, unpack: Unpacker, part: Any, number: int) -> Any:
    """An error is a result, so that the first is raised whichever worker is the quickest."""
    if isinstance(part, NegbinError):
        return part
    try:
        return _folded(combine, map(function, unpack(part) if len(part) else ()))
    except NegbinError as error:
        return type(error)(f"{error} (in partition {number})")


def _merged(combine: Callable[[Any, Any], Any], *results: Any) -> Any:
    errors = [result for result in results if isinstance(result, NegbinError)]
    return errors[0] if errors else _folded(combine, chain(*results))


def _folded(combine: Callable[[Any, Any], Any], results: Iterator[Any]) -> list[Any]:
    return [functools.reduce(combine, results, first) for first in islice(results, 1)]


# A sample is held on one worker, in at most 64 MB. A larger one would save no pass.
_SAMPLE_CELLS = 8_000_000


@dataclass(frozen=True, eq=False)
class PartitionedBlocks(NotSerialised):
    """Blocks that are made from each partition when a pass needs them, and then let go.

    Attributes
    ----------
    parts
        A delayed value for each partition.
    unpack
        The function from such a value to its blocks.
    specimen
        A few rows with the same columns.
    """

    parts: Sequence[Any]
    unpack: Unpacker
    specimen: MemoryBlocks
    n_rows: int

    @property
    def widths(self) -> dict[str, int]:
        return self.specimen.widths

    def reduce(
        self,
        function: Callable[[Block], _Result],
        combine: Callable[[_Result, _Result], _Result] = add,
    ) -> _Result:
        return reduce_parts(self.parts, function, combine, self.unpack)[0]

    def map(self, function: Callable[[Block], Any]) -> NoReturn:
        raise needs_memory("an array with a value for each row")

    def collect(self, purpose: str) -> NoReturn:
        raise needs_memory(purpose)

    def apply(self, function: Callable[[Block], Block]) -> PartitionedBlocks:
        unpack = partial(_changed, function, self.unpack)
        return replace(self, unpack=unpack, specimen=self.specimen.apply(function))

    def sample(self, n_rows: int) -> PartitionedBlocks:
        width = sum(len(matrix.dense) for matrix in self.specimen.parts[0].matrices.values())
        share = min(n_rows, _SAMPLE_CELLS // (width + 1)) / self.n_rows
        kept = _one_pass(
            "persist", self.parts, lambda rows: [rows.thinned(share)], add, self.unpack
        )
        sample = replace(self, parts=[kept], unpack=_regrouped)
        return replace(sample, n_rows=sample.reduce(lambda block: block.n_rows))


def _changed(change: Callable[[Block], Block], unpack: Unpacker, part: Any) -> Iterator[Block]:
    return map(change, unpack(part))


def _regrouped(result: list[list[Block]]) -> Sequence[Block]:
    return MemoryBlocks.from_rows(Block.joined(*result)).parts
