"""The rows of a Dask DataFrame. On a worker, each piece of a partition is a `MemorySource`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from negbin.errors import MOST_LISTED, DataError
from negbin.families.arrays import is_dask
from negbin.fitting import Block, Blocks, MemoryBlocks, add
from negbin.formula import Frame, Spec, parse
from negbin.formula.columns import Factor
from negbin.formula.contrasts import r_text
from negbin.formula.frame import encode_frame
from negbin.formula.screening import Request
from negbin.matrix import Floats, Mask, slices_of
from negbin.model.dask_learning import Reader, learn, sources_of
from negbin.model.options import STRATA_KEY, Recipe
from negbin.model.partitions import (
    Carried,
    PartitionedBlocks,
    Partitions,
    detached,
    needs_memory,
    within,
)
from negbin.model.rows import MemoryRows, NewRows
from negbin.model.source import Encode, MemorySource, SampledUnits, Source, other_data
from negbin.progress import counting_passes

_Result = TypeVar("_Result")

# A partition is encoded in pieces of so many cells, so that its whole design never exists.
_PIECE_CELLS = 2**21
_FEWEST_PIECE_ROWS = 2**12
# No partition has this many pieces, and no piece this many blocks.
_NUMBERS = 2**20


class DaskSource:
    """Rows that stay in their partitions, and are encoded anew in every pass.

    Attributes
    ----------
    data
        All the columns, with any arguments that were Dask Series.
    partitions
        The columns that the model reads.
    dropping
        The reader that dropped rows. After `add1` or `step`, that is the first fit's.
    """

    has_rows = True

    def __init__(self, data: Partitions, recipe: Recipe, scope: Mapping[str, Any]) -> None:
        if not recipe.grouping.is_plain:
            raise needs_memory("absorb=" if recipe.absorbed else recipe.grouping.label)
        rows: Any
        data, rows = data.carrying(recipe.rows)
        data, groupings = data.carrying(recipe.groupings)
        recipe = replace(recipe, rows=rows, groupings=groupings)
        request = recipe.request(data.blank(), scope)
        for smooth in (term for part in request.parts for term in part.smooths):
            raise needs_memory(smooth.label)
        with counting_passes("reading the data"), np.errstate(all="ignore"):
            self.data, self.reader, frame, counts = learn(data, request, scope, recipe.style)
        self.recipe: Recipe | None = recipe
        self.n_rows, self.n_dropped, self.n_weightless = counts[:3]
        sample = MemorySource(frame, recipe.predictors)
        self.specs, self.specimen, self.groups = sample.specs, sample.rows, sample.groups
        self.response, self.has_weights = sample.response, sample.has_weights
        self.partitions, self.dropping = self._reading(self.data, {}), self.reader
        self.blocks = self._blocks(self.partitions, {})

    def __getstate__(self) -> dict[str, Any]:
        """A pickle can read only the columns that the model used."""
        return vars(self) | {"data": self.partitions}

    @property
    def dropped(self) -> Any:
        """The labels of the rows dropped for a missing value, as a lazy Dask Index."""
        reader = self.dropping

        def marks(rows: pd.DataFrame, number: int) -> pd.Series[bool]:
            return pd.Series(True, rows.index[reader.screened(rows).dropped])

        return self.partitions.by_row(marks, pd.Series(dtype=bool)).index

    def in_memory(self, purpose: str) -> NoReturn:
        raise needs_memory(purpose)

    def fitted_rows(self, encode: Encode, changes: Mapping[str, Any]) -> NewRows:
        carried, sources = self.data.carrying(changes)

        def runs(partition: pd.DataFrame) -> Iterator[NewRows]:
            for rows, part in self._parts(partition):
                kept = rows if part.frame.rows is None else rows.take(part.frame.rows)
                yield part.fitted_rows(encode, within(sources, kept))

        return LazyRows.from_runs(self._reading(carried, sources), runs, self.specimen)

    def grouped_blocks(self, groupings: Mapping[str, object]) -> Blocks:
        data, sources = self.data.carrying(groupings)
        return self._blocks(self._reading(data, sources), sources)

    def whole_sample(self, groupings: Mapping[str, object]) -> SampledUnits:
        data, sources = self.data.carrying(groupings)
        request = Request(None, parse("~ 1").parts, self.reader.request.weights, sources, {})
        reader = replace(self.reader, request=request)

        def of_partition(partition: pd.DataFrame) -> SampledUnits:
            found = reader.screened(partition)
            codes = {key: _shared_codes(factor) for key, factor in found.groupings.items()}
            strata, repeats = found.groupings.get(STRATA_KEY), found.arguments.get("freq_weights")
            return SampledUnits.from_rows(strata, codes, repeats)

        return self._reading(data, sources).reduce(of_partition, SampledUnits.joined)[0]

    def reduce_frames(
        self,
        function: Callable[[Frame, Block], _Result],
        combine: Callable[[_Result, _Result], _Result],
        read: Mapping[str, Any],
    ) -> _Result:
        for role, source in read.items():
            if not isinstance(source, str | None):
                raise DataError(f"on a Dask DataFrame, {role}= here must name a column")

        def of_piece(piece: tuple[pd.DataFrame, MemorySource]) -> _Result:
            return function(piece[1].frame, piece[1].rows)

        return self._reading(self.data, read).reduce(of_piece, combine, self._parts)[0]

    def labels_where(self, chosen: Callable[[Block], Mask]) -> list[Any]:
        return self.reduce_frames(
            lambda frame, rows: list(frame.index[chosen(rows)][:MOST_LISTED].tolist()),
            lambda first, later: (first + later)[:MOST_LISTED],
            {},
        )

    def rebuilt(self, recipe: Recipe, scope: Mapping[str, Any], *, same_rows: bool) -> Source:
        scope, subset = {**scope, **self.reader.scope}, self.reader.request.subset
        if not same_rows:
            return DaskSource(self.data, recipe, scope)
        subset = subset if isinstance(subset, Reader) else self.reader
        source = DaskSource(self.data, recipe.with_subset(subset), scope)
        recipe.refuse_lost_rows(source.n_dropped)
        source.recipe, source.n_dropped, source.dropping = recipe, self.n_dropped, self.dropping
        return source

    def with_data(self, data: Any) -> Source:
        if not is_dask(data):
            raise DataError("this model was fitted to a Dask DataFrame; pass that as data=")
        assert self.recipe is not None
        carried = (*self.recipe.rows.values(), *self.recipe.groupings.values())
        series = {c.column: self.data.frame[c.column] for c in carried if isinstance(c, Carried)}
        partitions = Partitions.from_frame(data.assign(**series) if series else data)
        source = DaskSource(partitions, self.recipe, self.reader.scope)
        sums = [each.blocks.reduce(_column_sums) for each in (self, source)]
        if sums[0].shape != sums[1].shape or not np.allclose(sums[0], sums[1], rtol=1e-10):
            raise other_data()
        return source

    def portable(self, grouping: object, name: str) -> object:
        return detached(grouping) if is_dask(grouping) else grouping

    def refuse_changed_data(self) -> None:
        """Do nothing: every pass reads the partitions anew, so no copy can fall out of step."""

    def _reading(self, data: Partitions, sources: Mapping[str, Any]) -> Partitions:
        return data.reading([*sources_of(self.reader.request), *sources.values()])

    def _blocks(self, partitions: Partitions, groupings: Mapping[str, Any]) -> Blocks:
        codes = dict.fromkeys(groupings, self.specimen.y[0].astype(int))
        few = MemoryBlocks((replace(self.specimen, extras={**self.specimen.extras, **codes}),))
        unpack = partial(self._blocks_of, groupings)
        return PartitionedBlocks(partitions.parts, unpack, few, self.n_rows)

    def _blocks_of(self, groupings: Mapping[str, Any], partition: pd.DataFrame) -> Iterator[Block]:
        for rows, part in self._parts(partition):
            yield from part.grouped_blocks(within(groupings, rows), _shared_codes).parts

    def _parts(self, partition: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, MemorySource]]:
        """Yield each piece of a partition that has rows to fit, and those rows."""
        specs = list(self.specs.values())
        for rows in _pieces(partition, specs):
            if (found := self.reader.screened(rows)).n_rows:
                yield rows, MemorySource(encode_frame(found, specs), list(self.specs))


@dataclass(frozen=True)
class LazyRows(NewRows):
    """`NewRows` of a Dask DataFrame, whose results for each row are lazy.

    Attributes
    ----------
    runs
        The function from a partition to its rows, in pieces.
    specimen
        A few rows like them, which show what a function of a block gives.
    """

    partitions: Partitions
    runs: Callable[[pd.DataFrame], Iterator[NewRows]]
    specimen: Block

    @classmethod
    def from_runs(
        cls,
        partitions: Partitions,
        runs: Callable[[pd.DataFrame], Iterator[NewRows]],
        specimen: Block,
    ) -> LazyRows:
        """Make lazy rows, whose `blocks` are empty and refuse to be collected."""
        unheld = PartitionedBlocks((), iter, MemoryBlocks((specimen,)), n_rows=0)
        return cls(unheld, None, partitions, runs, specimen)

    @classmethod
    def from_frame(
        cls,
        data: Any,
        encode: Encode,
        specs: Sequence[Spec],
        groups: Iterable[str],
        changes: Mapping[str, Any],
        specimen: Block,
    ) -> LazyRows:
        """Take new rows, reading only the columns that the `specs`, `groups` and `changes` name."""
        partitions, sources = Partitions.from_frame(data).carrying(changes)
        table, named = partitions.blank(), [*groups, *sources.values()]
        for spec in specs:
            named += [*spec.reads, *spec.arguments.values()]
            if lacking := [name for name in spec.reads if name not in table]:
                raise table.no_column(lacking[0])
            numbers = [name for name, kind in spec.reads.items() if kind == "numbers"]
            partitions = partitions.with_numbers({*numbers, *filter(None, spec.arguments.values())})

        def runs(partition: pd.DataFrame) -> Iterator[NewRows]:
            for rows in _pieces(partition, specs):
                yield encode(rows, **within(sources, rows))

        return cls.from_runs(partitions.reading(named), runs, specimen)

    def by_row(
        self,
        values: Callable[[Block], Floats],
        columns: Sequence[Any] | None = None,
        *,
        is_random: bool = False,
    ) -> Any:
        few = MemoryRows(MemoryBlocks((self.specimen,)), None, pd.RangeIndex(self.specimen.n_rows))
        blank = few.by_row(values, columns).iloc[:0]
        of_partition = partial(_joined_runs, self.runs, values, columns)
        return self.partitions.by_row(of_partition, blank, numbered=is_random)

    def listed(self, blank: float = np.nan) -> LazyRows:
        runs = self.runs
        return replace(self, runs=lambda part: (rows.listed(blank) for rows in runs(part)))

    def reduce(self, function: Callable[[Block], _Result]) -> _Result:
        totals = self.partitions.reduce(lambda rows: rows.reduce(function), add, self.runs)
        return cast(_Result, totals[0]) if totals else function(self.specimen.take(slice(0)))


def _column_sums(block: Block) -> Floats:
    """Return sums that differ wherever the counts, weights or designs do."""
    weights = block.weighted(1 + block.y)
    return np.concatenate([abs(matrix).project(weights)[0] for matrix in block.matrices.values()])


def _joined_runs(
    runs: Callable[[pd.DataFrame], Iterator[NewRows]],
    values: Callable[[Block], Floats],
    columns: Sequence[Any] | None,
    partition: pd.DataFrame,
    number: int,
) -> Any:
    def numbered(piece: int, block: Block) -> Floats:
        return values(replace(block, number=(number * _NUMBERS + piece) * _NUMBERS + block.number))

    found = [rows.by_row(partial(numbered, i), columns) for i, rows in enumerate(runs(partition))]
    return pd.concat(found) if found else None


def _pieces(partition: pd.DataFrame, specs: Sequence[Spec]) -> Iterator[pd.DataFrame]:
    """Cut a partition into runs of rows whose designs are small."""
    width = sum(block.n_stored for spec in specs for block in spec.blocks)
    length = max(_FEWEST_PIECE_ROWS, _PIECE_CELLS // (width + len(specs)))
    return (partition.iloc[rows] for rows in slices_of(len(partition), length))


def _shared_codes(factor: Factor) -> NDArray[np.int64]:
    """Return a code for each row that depends on its label alone.

    A whole number is its own code. Any other label has a 64-bit hash, and the chance that two of
    a million labels share one is 3e-8.
    """
    labels = pd.Index(factor.levels, tupleize_cols=False).infer_objects().to_numpy()
    if labels.dtype.kind in "biu":
        codes = labels.astype(np.int64)
    elif labels.dtype.kind == "f":  # Whole numbers are floats in a partition that lacks some.
        whole = labels.astype(np.int64)
        codes = np.where(whole == labels, whole, labels.astype(np.float64).view(np.int64))
    else:
        texts = np.array(list(map(_text, factor.levels.tolist())), dtype=object)
        codes = pd.util.hash_array(texts, categorize=False).view(np.int64)
    return codes.take(factor.codes)


def _text(label: object) -> str:
    if isinstance(label, tuple):
        return repr(list(map(_text, label)))
    if isinstance(label, float):
        return str(int(label)) if label.is_integer() else repr(label)
    return r_text(label)
