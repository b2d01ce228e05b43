"""A model of PyTorch or JAX arrays, whose passes run on their device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from negbin.families import Family
from negbin.fitting import Block, Blocks
from negbin.fitting.device import DeviceBlocks, is_foreign, to_host
from negbin.matrix import Mask
from negbin.model.device_rows import DeviceFrame
from negbin.model.model import Model
from negbin.model.options import RowOptions
from negbin.model.rows import NewRows
from negbin.parallel import cached_property
from negbin.results.notices import MOST_LISTED


class DeviceModel(Model):
    """What `Model` makes where `exog` is a PyTorch or JAX array."""

    frame: DeviceFrame  # type: ignore[assignment]

    def _read_arrays(self, endog: Any, exog: Any, family: Family, rows: RowOptions) -> None:
        frame = DeviceFrame.of(exog, endog=endog, **rows)
        self._set_up_from_arrays(frame.witness, family)
        del self.rows
        self.frame = frame
        self.blocks = self.grouped_blocks({})

    @cached_property
    def rows(self) -> Block:  # type: ignore[override]
        """A NumPy copy of the rows, for the methods that need them all at once."""
        return self.blocks.collect("a NumPy copy")

    def grouped_blocks(self, groupings: Mapping[str, object]) -> Blocks:
        codes = {key: self.frame.codes(source, key) for key, source in groupings.items()}
        return DeviceBlocks.of(self.frame.block(tuple(self.specs), codes))

    def new_rows(self, data: Any = None, **options: Any) -> NewRows:
        return super().new_rows(to_host(data) if is_foreign(data) else data, **to_host(options))

    def labels_where(self, chosen: Callable[[Block], Mask]) -> list[Any]:
        """Return the first few positions of some of the fitted rows."""
        first, places = 0, []
        with np.errstate(all="ignore"):
            for size, found in self.blocks.reduce(
                lambda block: [(block.n_rows, np.flatnonzero(chosen(block))[:MOST_LISTED])]
            ):
                places += (first + found).tolist()
                first += size
        rows = np.flatnonzero(self.frame.kept)[np.array(places[:MOST_LISTED], dtype=np.intp)]
        return list(to_host(rows).tolist())
