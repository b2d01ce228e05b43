"""The rows of a Dask DataFrame. On a worker, each piece of a partition is a `MemorySource`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import pandas as pd

from negbin.conventions import Convention
from negbin.dask.blocks import PartitionedBlocks, shared_codes
from negbin.dask.frame import (
    PartitionedFrame,
    SameRows,
    build_partitioned_frame,
    needs_memory,
    pieces,
)
from negbin.dask.partitions import Carried, Partitions, detached, within
from negbin.errors import MOST_LISTED, DataError
from negbin.families import Family
from negbin.fitting import Block, Blocks, MemoryBlocks, add
from negbin.formula import Frame, Spec, as_table, parse
from negbin.formula.columns import is_dask
from negbin.formula.frame import Request
from negbin.matrix import Floats, Mask
from negbin.model.options import STRATA_KEY
from negbin.model.recipe import Recipe
from negbin.model.rows import MemoryRows, NewRows
from negbin.model.source import Encode, MemorySource, SampledUnits, Source, other_data
from negbin.parallel import counting_passes

_Result = TypeVar("_Result")

# No partition has this many pieces, and no piece this many blocks.
_NUMBERS = 2**20


class DaskSource:
    """Rows that stay in their partitions, and are encoded anew in every pass."""

    has_rows = True

    def __init__(self, frame: PartitionedFrame, recipe: Recipe) -> None:
        self.frame, self._predictors = frame, recipe.predictors
        self.recipe: Recipe | None = recipe
        self.response, self.n_dropped = frame.response, frame.n_dropped
        self.n_weightless = frame.n_weightless
        sample = MemorySource(frame.sample, recipe.predictors)
        self.specs, self.specimen = sample.specs, sample.rows
        self.has_weights = sample.has_weights
        self.blocks = self._blocks(frame.partitions, {})

    @classmethod
    def from_call(
        cls,
        formula: str,
        data: Any,
        family: Family,
        convention: Convention,
        options: Mapping[str, Any],
        scope: Mapping[str, Any],
    ) -> DaskSource:
        """Read a call from the names of the columns alone, and then learn its designs."""
        if options.get("absorb") is not None:
            raise needs_memory("absorb=")
        table = as_table(Partitions.from_frame(data).blank())
        return cls.from_recipe(
            data, Recipe.from_call(formula, table, family, convention, options), scope
        )

    @classmethod
    def from_recipe(cls, data: Any, recipe: Recipe, scope: Mapping[str, Any]) -> DaskSource:
        """Learn the designs over all the partitions."""
        if not recipe.grouping.is_plain:
            raise needs_memory(recipe.grouping.label)
        rows: Any
        partitions, rows = Partitions.from_frame(data).carrying(recipe.rows)
        partitions, groupings = partitions.carrying(recipe.groupings)
        recipe = replace(recipe, rows=rows, groupings=groupings)
        with counting_passes("reading the data"):
            builder = partial(build_partitioned_frame, partitions)
            return cls(recipe.build(as_table(partitions.blank()), scope, builder), recipe)

    @property
    def groups(self) -> Mapping[str, Any]:
        return {}

    @property
    def dropped(self) -> Any:
        return self.frame.dropped

    def in_memory(self, purpose: str) -> NoReturn:
        raise needs_memory(purpose)

    def fitted_rows(self, encode: Encode, changes: Mapping[str, Any]) -> NewRows:
        carried, sources = self.frame.data.carrying(changes)

        def runs(partition: pd.DataFrame) -> Iterator[NewRows]:
            for rows, part in self._parts(partition):
                yield part.fitted_rows(encode, _arguments(sources, rows, part.frame))

        return LazyRows.from_runs(self._reading(carried, sources), runs, self.specimen)

    def grouped_blocks(self, groupings: Mapping[str, object]) -> Blocks:
        data, sources = self.frame.data.carrying(groupings)
        return self._blocks(self._reading(data, sources), sources)

    def whole_sample(self, groupings: Mapping[str, object]) -> SampledUnits:
        data, sources = self.frame.data.carrying(groupings)
        fitted = self.frame.reader
        weights = {key: fitted.request.given.get(key) for key in ("weights", "freq_weights")}
        request = Request(None, parse("~ 1").parts, weights, None, sources, "drop")
        reader = replace(fitted, request=request)

        def of_partition(partition: pd.DataFrame) -> SampledUnits:
            found = reader.screened(partition)[2]
            codes = {key: shared_codes(factor) for key, factor in found.groupings.items()}
            strata, repeats = found.groupings.get(STRATA_KEY), found.weights.get("freq_weights")
            return SampledUnits.from_rows(strata, codes, repeats)

        units = self._reading(data, sources).reduce(of_partition, SampledUnits.joined)
        assert units is not None
        return units

    def reduce_frames(
        self,
        function: Callable[[Frame, Block], _Result],
        combine: Callable[[_Result, _Result], _Result],
        read: Mapping[str, Any],
    ) -> _Result:
        for role, source in read.items():
            if not isinstance(source, str | None):
                raise DataError(f"on a Dask DataFrame, {role}= here must name a column")

        def of_partition(partition: pd.DataFrame) -> _Result | None:
            results = [function(part.frame, part.rows) for _, part in self._parts(partition)]
            return functools.reduce(combine, results) if results else None

        result = self._reading(self.frame.data, read).reduce(of_partition, combine)
        assert result is not None
        return result

    def labels_where(self, chosen: Callable[[Block], Mask]) -> list[Any]:
        return self.reduce_frames(
            lambda frame, rows: list(frame.index[chosen(rows)][:MOST_LISTED].tolist()),
            lambda first, later: (first + later)[:MOST_LISTED],
            {},
        )

    def rebuilt(self, recipe: Recipe, scope: Mapping[str, Any], *, same_rows: bool) -> Source:
        old, scope = self.frame, {**scope, **self.frame.scope}
        if not same_rows:
            return self.from_recipe(old.data.frame, recipe, scope)
        subset = old.reader.request.subset
        subset = subset if isinstance(subset, SameRows) else SameRows(old.reader)
        frame = self.from_recipe(old.data.frame, recipe.with_subset(subset), scope).frame
        recipe.refuse_lost_rows(frame.n_dropped)
        return DaskSource(replace(frame, n_dropped=old.n_dropped, dropping=old.dropping), recipe)

    def with_data(self, data: Any) -> Source:
        if not is_dask(data):
            raise DataError("this model was fitted to a Dask DataFrame; pass that as data=")
        assert self.recipe is not None
        carried = (*self.recipe.rows.values(), *self.recipe.groupings.values())
        series = {
            c.column: self.frame.data.frame[c.column] for c in carried if isinstance(c, Carried)
        }
        source = self.from_recipe(
            data.assign(**series) if series else data, self.recipe, self.frame.scope
        )
        sums = [each.blocks.reduce(_column_sums) for each in (self, source)]
        if sums[0].shape != sums[1].shape or not np.allclose(sums[0], sums[1], rtol=1e-10):
            raise other_data()
        return source

    def portable(self, grouping: object, name: str) -> object:
        return detached(grouping) if is_dask(grouping) else grouping

    def refuse_changed_data(self) -> None:
        """Do nothing: every pass reads the partitions anew, so no copy can fall out of step."""

    def _reading(self, data: Partitions, sources: Mapping[str, Any]) -> Partitions:
        return data.reading([*self.frame.reader.sources, *sources.values()])

    def _blocks(self, partitions: Partitions, groupings: Mapping[str, Any]) -> Blocks:
        codes = dict.fromkeys(groupings, self.specimen.y[0].astype(int))
        few = MemoryBlocks((replace(self.specimen, extras={**self.specimen.extras, **codes}),))
        unpack = partial(self._blocks_of, groupings)
        return PartitionedBlocks(partitions.parts, unpack, few, self.frame.n_rows)

    def _blocks_of(self, groupings: Mapping[str, Any], partition: pd.DataFrame) -> Iterator[Block]:
        for rows, part in self._parts(partition):
            factors = {k: part.frame.grouping(within(s, rows), k) for k, s in groupings.items()}
            codes = {key: shared_codes(factor) for key, factor in factors.items()}
            yield from MemoryBlocks.from_rows(
                replace(part.rows, extras={**part.rows.extras, **codes})
            ).parts

    def _parts(self, partition: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, MemorySource]]:
        for rows, frame in self.frame.reader.frames(partition):
            yield rows, MemorySource(frame, self._predictors)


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
        """Make them with blocks that tell that no row is held, and that none can be."""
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
        table, named = as_table(partitions.blank()), [*groups, *sources.values()]
        for spec in specs:
            named += [*spec.reads, *spec.arguments.values()]
            if lacking := [name for name in spec.reads if name not in table]:
                raise table.no_column(lacking[0])

        def runs(partition: pd.DataFrame) -> Iterator[NewRows]:
            for rows in pieces(partition, specs):
                yield encode(rows, **_arguments(sources, rows))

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
        runs = self.runs

        def of_partition(partition: pd.DataFrame) -> _Result | None:
            sums = [rows.reduce(function) for rows in runs(partition)]
            return functools.reduce(add, sums) if sums else None

        total = self.partitions.reduce(of_partition, add)
        return function(self.specimen.take(slice(0))) if total is None else total


def _column_sums(block: Block) -> Floats:
    """Return sums that differ wherever the counts, weights or designs do."""
    weights = block.weighted(1 + block.y)
    return np.concatenate([abs(matrix).project(weights)[0] for matrix in block.matrices.values()])


def _arguments(
    sources: Mapping[str, Any], rows: pd.DataFrame, kept: Frame | None = None
) -> dict[str, Any]:
    """Return the keywords of `new_rows` for a piece, or for those of its rows that a fit `kept`."""
    if kept and kept.rows is not None and any(isinstance(s, Carried) for s in sources.values()):
        rows = rows.take(kept.rows)
    return {role: within(source, rows) for role, source in sources.items()}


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
