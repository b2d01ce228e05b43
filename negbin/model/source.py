"""Where a model's rows are kept: the seam, and its kind for rows in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import pandas as pd

from negbin.errors import DataError
from negbin.families import MEAN
from negbin.fitting import FREQUENCY, Block, Blocks, MemoryBlocks, TermRows, crossed_codes
from negbin.formula import DataTable, Factor, Frame, Spec, as_table, build_frame, parse
from negbin.formula.checks import holding_cautions
from negbin.formula.spec import Design
from negbin.formula.table import bare_index
from negbin.matrix import Floats, Indices, Mask
from negbin.model.grouping import NO_EFFECTS
from negbin.model.options import STRATA_KEY, Recipe, RowOptions
from negbin.model.partitions import NotSerialised
from negbin.model.rows import MemoryRows, NewRows

_Result = TypeVar("_Result")

Encode = Callable[..., NewRows]
"""The function from a table, and the keywords of `Regression.new_rows`, to its encoded rows."""

Origin = tuple[int, Indices | None]


class Source(Protocol):
    """The fitted rows of a model, and all that needs to know where they are."""

    has_rows: bool
    has_weights: bool
    blocks: Blocks
    specs: dict[str, Spec]
    response: str | None
    n_dropped: int
    n_weightless: int
    recipe: Recipe | None

    @property
    def groups(self) -> Mapping[str, Any]:
        """The levels of each absorbed factor, by its key."""

    @property
    def specimen(self) -> Block:
        """A few rows, which show what a function of a block gives."""

    @property
    def dropped(self) -> Any:
        """The labels of the rows that were dropped for a missing value."""

    def in_memory(self, purpose: str) -> MemorySource:
        """Return this source if it is in memory, or else refuse, naming the `purpose`."""

    def fitted_rows(self, encode: Encode, changes: Mapping[str, Any]) -> NewRows:
        """Return the fitted rows, encoded afresh if there are `changes`, such as an exposure."""

    def grouped_blocks(self, groupings: Mapping[str, object]) -> Blocks:
        """Return the rows with the integer codes of each grouping among their extras."""

    def whole_sample(self, groupings: Mapping[str, object]) -> SampledUnits:
        """Return a survey's units in all the data, with the rows that the fit leaves out."""

    def reduce_frames(
        self,
        function: Callable[[Frame, Block], _Result],
        combine: Callable[[_Result, _Result], _Result],
        read: Mapping[str, Any],
    ) -> _Result:
        """Combine `function` of each part of the rows, given with the data that it came from."""

    def labels_where(self, chosen: Callable[[Block], Mask]) -> list[Any]:
        """Return the labels of some of the rows; only the first few, if they are elsewhere."""

    def rebuilt(self, recipe: Recipe, scope: Mapping[str, Any], *, same_rows: bool) -> Source:
        """Return the source of another formula on the same data."""

    def with_data(self, data: Any) -> Source:
        """Return the same rows, which may now read any column of the table that they came from."""

    def portable(self, grouping: object, name: str) -> object:
        """Return a grouping in a form that a pickle can read, and that holds no other rows."""

    def refuse_changed_data(self) -> None:
        """Check that the data still give the fitted values, before they are read again."""


class MemorySource(NotSerialised):
    """Rows in memory: a frame, the predictor of each of its designs, and any recipe for it.

    A pickle of it holds only the columns and rows that were used.

    Attributes
    ----------
    origin
        None while the frame's table is the whole data. Once it has only the kept rows, this is
        the number of rows in the whole, and the positions of those.
    """

    has_rows = True

    def __init__(
        self,
        frame: Frame,
        predictors: Sequence[str],
        recipe: Recipe | None = None,
        origin: Origin | None = None,
    ) -> None:
        self.frame, self.recipe, self.origin = frame, recipe, origin
        self.response, self.n_dropped = frame.response, frame.n_dropped
        self.n_weightless = frame.n_weightless
        self.has_weights = frame.weights is not None
        designs = dict(zip(predictors, frame.designs, strict=True))
        self.specs = {name: design.spec for name, design in designs.items()}
        grouping = NO_EFFECTS if recipe is None else recipe.grouping
        self.groups = {key: frame.groupings[key].levels for key in grouping.keyed}
        terms = () if grouping.is_plain else grouping.rows(frame)
        frame.table.detach()
        assert frame.y is not None
        self.rows = to_block(frame.y, designs, terms, frame.weights, frame.freq_weights)
        self.blocks: Blocks = MemoryBlocks.from_rows(self.rows)

    @property
    def specimen(self) -> Block:
        return self.rows.take(slice(2))

    @property
    def dropped(self) -> Any:
        return self.frame.dropped

    def in_memory(self, purpose: str) -> MemorySource:
        return self

    def fitted_rows(self, encode: Encode, changes: Mapping[str, Any]) -> NewRows:
        frame = self.frame
        if not changes:
            return MemoryRows(self.blocks, None, frame.index, frame.listing)
        self.refuse_changed_data()
        own = {"offset": frame.offset, "exposure": frame.exposure}
        for role in own.keys() & changes.keys():
            if np.ndim(changes[role]):
                changes = {**changes, role: frame.per_row(changes[role], role, may_lack=True)}
        rows = encode(frame.table.take(frame.rows), **{**own, **changes})
        rows = replace(cast(MemoryRows, rows), listing=frame.listing)
        if frame.freq_weights is None:
            return rows
        block = rows.blocks.collect("the fitted rows")
        block = replace(block, extras={**block.extras, FREQUENCY: frame.freq_weights})
        return replace(rows, blocks=MemoryBlocks.from_rows(block))

    def grouped_blocks(
        self, groupings: Mapping[str, object], code: Callable[[Factor], Any] = attrgetter("codes")
    ) -> MemoryBlocks:
        codes = {key: code(self.factor(source, key)) for key, source in groupings.items()}
        return MemoryBlocks.from_rows(replace(self.rows, extras={**self.rows.extras, **codes}))

    def whole_sample(self, groupings: Mapping[str, object]) -> SampledUnits:
        frame = self.frame
        if self.origin and frame.n_rows + frame.n_weightless < self.origin[0]:
            raise DataError(
                "a survey design counts the rows that the fit left out, which a pickled fit does "
                "not keep; pass the whole table as data=, or fit again"
            )
        fitted = factors = {key: self.factor(source, key) for key, source in groupings.items()}
        lengths = [len(cast(Sized, s)) for s in groupings.values() if not isinstance(s, str)]
        if frame.n_rows + frame.n_weightless < frame.table.n_rows and frame.n_rows not in lengths:
            given = self.recipe.rows if self.recipe else RowOptions()
            frame = build_frame(
                parse("~ 1"),
                frame.table,
                scope=frame.scope,
                style=self.specs[MEAN].style,
                weights=given.get("weights"),
                freq_weights=given.get("freq_weights"),
                groupings=groupings,
            )
            factors = dict(frame.groupings)
        codes = {key: factor.codes for key, factor in factors.items()}
        if STRATA_KEY in codes:
            codes[STRATA_KEY] = factors[STRATA_KEY].codes_in(fitted[STRATA_KEY].levels.tolist())
        return SampledUnits.from_rows(factors.get(STRATA_KEY), codes, frame.freq_weights)

    def factor(self, source: object, name: str) -> Factor:
        """Return a grouping of the fitted rows, which the frame may have read already."""
        known = {**self.recipe.groupings, **self.recipe.grouping.keyed} if self.recipe else {}
        for key, given in known.items():
            if given is source:
                return self.frame.groupings[key]
        return self.frame.grouping(source, name)

    def reduce_frames(
        self,
        function: Callable[[Frame, Block], _Result],
        combine: Callable[[_Result, _Result], _Result],
        read: Mapping[str, Any],
    ) -> _Result:
        self.refuse_changed_data()
        return function(self.frame, self.rows)

    def labels_where(self, chosen: Callable[[Block], Mask]) -> list[Any]:
        with np.errstate(all="ignore"):
            return list(self.frame.index[self.blocks.map(chosen)].tolist())

    def rebuilt(self, recipe: Recipe, scope: Mapping[str, Any], *, same_rows: bool) -> Source:
        old = self.frame
        if not same_rows and self.origin is None:
            return MemorySource(
                recipe.build(old.table, {**scope, **old.scope}), recipe.predictors, recipe
            )
        frame = self._on_same_rows(recipe, scope)
        if same_rows:
            recipe.refuse_lost_rows(frame.n_dropped)
        elif frame.n_dropped or (
            old.n_dropped and not {*old.columns_read} <= {*frame.columns_read}
        ):
            raise DataError(
                f"{recipe.formula} may use other rows than the fit did, and a pickled fit keeps "
                "only its own; pass the table as data="
            )
        return MemorySource(frame.with_omissions_of(old), recipe.predictors, recipe, self.origin)

    def with_data(self, data: Any) -> Source:
        table, old = as_table(data), self.frame
        rows, recipe, origin = self._rows_in(table), self.recipe, None
        lacking = [name for name in old.columns_read if name not in table]
        is_whole = table.n_rows == self._origin[0] and not lacking
        if is_whole and recipe is not None and not recipe.has_arrays:
            frame = replace(old, table=table, rows=rows)
        else:
            own = old.table.take(old.rows)
            table = table.take(rows).assign({name: own.column(name) for name in lacking})
            frame, origin = replace(old, table=table, rows=None), self._origin
            recipe = recipe and recipe.on_rows_of(old)
        source = MemorySource(frame.with_omissions_of(old), list(self.specs), recipe, origin)
        if not source._gives_fitted_values():
            raise other_data()
        return source

    def portable(self, grouping: object, name: str) -> object:
        if self.recipe and isinstance(grouping, str) and grouping in self.frame.columns_read:
            return grouping
        label = grouping if isinstance(grouping, str) else getattr(grouping, "name", None)
        values = self.factor(grouping, name).values()
        return pd.Series(values, bare_index(self.frame.index), name=label)

    def refuse_changed_data(self) -> None:
        """The table shares the caller's memory, since a copy would double what a fit needs."""
        if not self._gives_fitted_values():
            raise DataError(
                "the data no longer give the values that were fitted, and this method reads them "
                "again; refit, and pass a copy of any data that you will change in place"
            )

    def __getstate__(self) -> dict[str, Any]:
        recipe = self.recipe and self.recipe.on_rows_of(self.frame)
        return vars(self) | {
            "frame": self.frame.trimmed(),
            "recipe": recipe,
            "origin": self._origin,
        }

    @property
    def _origin(self) -> Origin:
        return self.origin or (self.frame.table.n_rows, self.frame.rows)

    def _rows_in(self, table: DataTable) -> Indices | None:
        """Find the kept rows in a table that has all the rows of the data, or just those."""
        own, (n_rows, positions) = self.frame.table.take(self.frame.rows), self._origin
        if table.n_rows == n_rows:
            is_labelled = table.has_labels and own.has_labels
            if not is_labelled or table.take(positions).index.equals(own.index):
                return positions
        return own.pair_rows(table.index if table.has_labels else None, table.n_rows, "data")

    def _on_same_rows(self, recipe: Recipe, scope: Mapping[str, Any]) -> Frame:
        """Build a frame of the kept rows, with the centres and knots that all the rows gave."""
        old, state = self.frame, self.specs[MEAN].state
        return recipe.with_subset(old.rows).build(old.table, {**scope, **old.scope}, state)

    def _gives_fitted_values(self) -> bool:
        if self.recipe is None:
            return True
        with suppress(DataError), holding_cautions():
            return self._on_same_rows(self.recipe, {}).has_values_of(self.frame)
        return False


def to_block(
    y: Floats,
    designs: Mapping[str, Design],
    terms: tuple[TermRows, ...],
    weights: Floats | None = None,
    freq_weights: Floats | None = None,
) -> Block:
    """Gather one response, the design of each predictor, and the rows of any terms of groups."""
    extras: dict[str, Any] = {}
    if freq_weights is not None:
        extras[FREQUENCY] = freq_weights
        weights = freq_weights if weights is None else weights * freq_weights
    matrices, offsets = {}, {}
    for name, design in designs.items():
        matrices[name] = design.matrix
        if design.offset is not None:
            offsets[name] = design.offset[None]
    terms = (*terms, *smooth_rows(designs.values()))
    by_row = None if weights is None else weights[None]
    return Block(y[None], matrices, offsets, by_row, extras, terms=terms)


def smooth_rows(designs: Iterable[Design]) -> list[TermRows]:
    """Return the penalised columns of the smooths, which are the last of a block's terms."""
    return [TermRows(None, columns) for design in designs for columns in design.penalised]


def other_data() -> DataError:
    """Return the error for a `data=` that is not the table that was fitted."""
    return DataError(
        "data= does not give the values that were fitted; pass the table that the model was "
        "fitted to, with any further columns, or for another data=, fit again"
    )


class SampledUnits(NamedTuple):
    """A survey's clusters, or else its rows, with the code of each one's stratum.

    Attributes
    ----------
    keys, sizes
        A code for each cluster within its stratum, or else for each stratum; and its rows.
    labels
        The label of each stratum, by its code.
    """

    keys: Indices
    strata: Indices
    sizes: Floats
    labels: dict[int, Any]

    @classmethod
    def from_rows(
        cls, strata: Factor | None, codes: Mapping[str, Any], repeats: Floats | None
    ) -> SampledUnits:
        """Take the `codes` of some rows' strata and clusters, by their keys."""
        keys = reduce(crossed_codes, codes.values())
        in_strata = codes.get(STRATA_KEY, np.zeros_like(keys))
        labels = {}
        if strata is not None:
            by_level = np.empty(len(strata.levels), dtype=np.int64)
            by_level[strata.codes] = in_strata
            labels = dict(zip(by_level.tolist(), strata.levels.tolist(), strict=True))
        sizes = np.ones(len(keys)) if repeats is None else repeats
        return cls(keys, in_strata, sizes, labels).distinct()

    def distinct(self) -> SampledUnits:
        """Return the units with each key once."""
        positions, keys = pd.factorize(self.keys)
        strata = np.empty_like(keys)
        strata[positions] = self.strata
        return SampledUnits(
            keys, strata, np.bincount(positions, self.sizes).astype(float), self.labels
        )

    def joined(self, other: SampledUnits) -> SampledUnits:
        """Return the units of two runs of rows."""
        keys, strata = np.append(self.keys, other.keys), np.append(self.strata, other.strata)
        sizes = np.append(self.sizes, other.sizes)
        return SampledUnits(keys, strata, sizes, self.labels | other.labels).distinct()
