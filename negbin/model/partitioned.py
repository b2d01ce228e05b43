"""A model of a Dask DataFrame. On a worker, each piece of a partition is an ordinary `Model`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import pandas as pd

from negbin.conventions import Convention
from negbin.errors import MOST_LISTED, DataError
from negbin.families import Family
from negbin.fitting import Block, Blocks, MemoryBlocks
from negbin.fitting.rows import add
from negbin.formula import Frame, as_table
from negbin.matrix import Floats, Mask
from negbin.model.model import Model
from negbin.model.recipe import Recipe
from negbin.model.rows import NewRows
from negbin.partitioned import PartitionedBlocks, Partitions, SameRows, Settled, settle
from negbin.partitioned.clusters import shared_codes
from negbin.partitioned.partitions import Carried, within
from negbin.partitioned.settling import needs_memory, pieces
from negbin.progress import counting_passes

_Result = TypeVar("_Result")

# No partition has this many pieces, and no piece this many blocks.
_NUMBERS = 2**20


class PartitionedModel(Model):
    """A `Model` whose rows stay in their partitions. `negbin.fit` makes one of a Dask DataFrame."""

    frame: Settled  # type: ignore[assignment]
    recipe: Recipe

    @classmethod
    def of_call(
        cls,
        formula: str,
        frame: Any,
        options: Mapping[str, Any],
        family: Family,
        scope: Mapping[str, Any],
        convention: Convention,
    ) -> Self:
        """Read a call from the names of the columns alone, and then settle its designs."""
        table = as_table(Partitions.of(frame).blank())
        if options.get("absorb") is not None:
            raise needs_memory("absorb=")
        return cls.of(frame, Recipe.of(formula, table, options), family, scope, convention)

    @classmethod
    def of(
        cls,
        frame: Any,
        recipe: Recipe,
        family: Family,
        scope: Mapping[str, Any],
        convention: Convention,
    ) -> Self:
        """Settle the designs over all the partitions."""
        if recipe.grouping.sources:
            raise needs_memory(recipe.grouping.label)
        rows: Any
        data, rows = Partitions.of(frame).carrying(recipe.rows)
        data, groupings = data.carrying(recipe.groupings)
        model = cls.__new__(cls)
        model._settle(
            data, replace(recipe, rows=rows, groupings=groupings), family, scope, convention
        )
        return model

    def _settle(
        self,
        data: Partitions,
        recipe: Recipe,
        family: Family,
        scope: Mapping[str, Any],
        convention: Convention,
    ) -> None:
        settled: Any
        with counting_passes("reading the data"):
            table = as_table(data.blank())
            settled, names = recipe.build(
                family, table, scope, convention.style, partial(settle, data)
            )
        self.frame, self.family, self.convention, self.recipe = settled, family, convention, recipe
        self._names, self.grouping = names, recipe.grouping
        witness = self._part(settled.witness)
        self.specs, self.specimen = witness.specs, witness.rows
        self.blocks = self._blocks(settled.partitions, partial(self._blocks_of, {}), self.specimen)

    @property
    def endog(self) -> NoReturn:
        """Refused: the counts are never in one place."""
        raise needs_memory("endog")

    @property
    def rows(self) -> NoReturn:  # type: ignore[override]
        """Refused, and `exog` with it: the rows are never in one place."""
        raise needs_memory("exog, the design matrix,")

    def refuse_changed_data(self) -> None:
        """Do nothing: every pass reads the partitions anew, so no copy can fall out of step."""

    def updated(self, change: str, scope: Mapping[str, Any], *, same_rows: bool = False) -> Self:
        old, rows = self.frame, self.recipe.rows
        if same_rows and not isinstance(rows.get("subset"), SameRows):
            rows = rows | {"subset": SameRows(old.reader)}
        recipe = replace(self.recipe, formula=self.recipe.formula.update(change), rows=rows)
        model = self.of(
            old.data.frame, recipe, self.family, {**scope, **old.scope}, self.convention
        )
        if same_rows:
            recipe.refuse_lost_rows(model.frame.n_dropped)
            model.frame = replace(model.frame, n_dropped=old.n_dropped, dropping=old.dropping)
            model.recipe = replace(recipe, rows=self.recipe.rows)
        return model

    def grouped_blocks(self, groupings: Mapping[str, object]) -> Blocks:
        data, sources = self.frame.data.carrying(groupings)
        codes = dict.fromkeys(sources, self.specimen.y[0].astype(int))
        specimen = replace(self.specimen, extras={**self.specimen.extras, **codes})
        return self._blocks(
            self._reading(data, sources), partial(self._blocks_of, sources), specimen
        )

    def new_rows(self, data: Any = None, **options: Any) -> NewRows:
        if data is not None:
            return super().new_rows(data, **options)
        carried, sources = self.frame.data.carrying(options)

        def runs(partition: pd.DataFrame) -> Iterator[NewRows]:
            for rows, part in self._parts(partition):
                yield part.new_rows(**_arguments(sources, rows, part.frame))

        return LazyRows.of(self._reading(carried, sources), runs, self.specimen)

    def reduce_frames(
        self,
        function: Callable[[Frame, Block], _Result],
        combine: Callable[[_Result, _Result], _Result] = add,
        **read: Any,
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
        """Return the first few labels of some of the fitted rows."""
        return self.reduce_frames(
            lambda frame, rows: list(frame.index[chosen(rows)][:MOST_LISTED].tolist()),
            lambda first, later: (first + later)[:MOST_LISTED],
        )

    def _reading(self, data: Partitions, sources: Mapping[str, Any]) -> Partitions:
        return data.reading([*self.frame.reader.sources, *sources.values()])

    def _blocks(
        self, partitions: Partitions, unpack: Callable[[Any], Iterator[Block]], specimen: Block
    ) -> Blocks:
        few = MemoryBlocks((specimen,))
        return PartitionedBlocks(partitions.parts, unpack, few, self.frame.n_rows)

    def _blocks_of(self, groupings: Mapping[str, Any], partition: pd.DataFrame) -> Iterator[Block]:
        for rows, part in self._parts(partition):
            factors = {k: part.frame.grouping(within(s, rows), k) for k, s in groupings.items()}
            codes = {key: shared_codes(factor) for key, factor in factors.items()}
            yield from MemoryBlocks.from_rows(
                replace(part.rows, extras={**part.rows.extras, **codes})
            ).parts

    def _parts(self, partition: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Model]]:
        return ((rows, self._part(frame)) for rows, frame in self.frame.reader.frames(partition))

    def _part(self, frame: Frame) -> Model:
        part = Model.__new__(Model)
        part._set_up(frame, self._names, self.family, self.convention)
        return part


@dataclass(frozen=True)
class LazyRows:
    """Rows of a Dask DataFrame to predict for, which stand in for `NewRows`.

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
    def of(cls, *fields: Any) -> NewRows:
        """Make them under the type that they stand in for."""
        return cls(*fields)  # type: ignore[return-value]

    def by_row(
        self, values: Callable[[Block], Floats], columns: Sequence[Any] | None = None
    ) -> Any:
        """Return a lazy Dask Series, or a frame from values of shape (columns, rows)."""
        few = NewRows(MemoryBlocks((self.specimen,)), pd.RangeIndex(self.specimen.n_rows))
        blank = few.by_row(values, columns).iloc[:0]
        return self.partitions.by_row(partial(_joined_runs, self.runs, values, columns), blank)

    def count(self, chosen: Callable[[Block], Mask]) -> int:
        """Count the complete rows that a function of each block chooses. It takes a pass."""
        runs = self.runs
        return self.partitions.reduce(lambda p: sum(r.count(chosen) for r in runs(p)), add) or 0

    @property
    def blocks(self) -> _Unheld:
        """Enough of `Blocks` to tell that no row is held, and that none can be."""
        return _Unheld()


class _Unheld:
    n_rows = 0

    def collect(self, purpose: str) -> NoReturn:
        raise needs_memory(purpose)


def lazy_new_rows(model: Model, data: Any, options: Mapping[str, Any]) -> NewRows:
    """Return the rows of a Dask DataFrame, to be encoded as any model's new rows are."""
    partitions, sources = Partitions.of(data).carrying(options)
    specs, table = list(model.specs.values()), as_table(partitions.blank())
    named = [*model.grouping.sources, *sources.values()]
    for spec in specs:
        named += [*spec.reads, *spec.arguments.values()]
        if lacking := [name for name in spec.reads if name not in table]:
            raise table.no_column(lacking[0])

    def runs(partition: pd.DataFrame) -> Iterator[NewRows]:
        for rows in pieces(partition, specs):
            yield model.new_rows(rows, **_arguments(sources, rows))

    is_partitioned = isinstance(model, PartitionedModel)
    specimen = model.specimen if is_partitioned else model.rows.take(slice(2))  # type: ignore[attr-defined]
    return LazyRows.of(partitions.reading(named), runs, specimen)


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
