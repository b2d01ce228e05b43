"""Blocks whose passes run on a device, and hand only their results to the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from negbin.families.arrays import Array
from negbin.fitting.block import Block
from negbin.fitting.blocks import MemoryBlocks, add
from negbin.fitting.device.array import to_host
from negbin.matrix import slices_of
from negbin.progress import count_pass

_Result = TypeVar("_Result")

# A row costs its columns, and about this many temporaries.
_TEMPORARIES = 16
# On an accelerator, 1 GB a block hides the cost of starting each operation. On a processor a
# block of 32 MB does, and larger ones lose more to fresh memory than they gain.
_ACCELERATOR_CELLS, _PROCESSOR_CELLS = 2**27, 2**22


@dataclass(frozen=True)
class DeviceBlocks(MemoryBlocks):
    """Blocks of `DeviceArray`, worked on in turn: the device has its own parallelism."""

    @classmethod
    def of(cls, rows: Block) -> DeviceBlocks:
        """Cut rows into blocks. All but the last are alike, since JAX compiles for each shape."""
        cells = _PROCESSOR_CELLS if rows.y.library.on_cpu(rows.y.values) else _ACCELERATOR_CELLS
        width = sum(matrix.n_columns for matrix in rows.matrices.values())
        length = math.ceil(rows.n_rows / math.ceil(rows.n_rows * (width + _TEMPORARIES) / cells))
        parts = map(rows.take, slices_of(rows.n_rows, length))
        return cls(tuple(replace(part, number=number) for number, part in enumerate(parts)))

    def reduce(
        self,
        function: Callable[[Block], _Result],
        combine: Callable[[_Result, _Result], _Result] = add,
    ) -> _Result:
        results = (to_host(function(self._changed(part))) for part in self.parts)
        total: _Result = functools.reduce(combine, results)
        count_pass()
        return total

    def map(self, function: Callable[[Block], Array]) -> Array:
        """Work on a NumPy copy of each block in turn, since the answer is for the host."""
        return np.concatenate(self.reduce(lambda block: [function(to_host(block))]), axis=-1)

    def sample(self, n_rows: int) -> DeviceBlocks:
        share = n_rows / self.n_rows
        thinned = [self._changed(part).thinned(share) for part in self.parts]
        return DeviceBlocks((Block.joined(thinned),))
