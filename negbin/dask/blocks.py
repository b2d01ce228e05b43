"""The engine's passes, each as one Dask compute that returns sums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from negbin.dask.frame import needs_memory
from negbin.dask.partitions import NotSerialised, Reduction
from negbin.fitting import Block, MemoryBlocks, add
from negbin.formula import Factor
from negbin.formula.contrasts import r_text

_Result = TypeVar("_Result")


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
    unpack: Callable[[Any], Iterable[Block]]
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
        result: _Result
        (result,) = self._pass(function, combine).compute()
        return result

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
        kept = self._pass(lambda block: [block.thinned(share)], add).persist()
        sample = replace(self, parts=[kept], unpack=_regrouped)
        return replace(sample, n_rows=sample.reduce(lambda block: block.n_rows))

    def _pass(
        self, function: Callable[[Block], Any], combine: Callable[[Any, Any], Any]
    ) -> Reduction:
        """Each result is in a list of one, to tell a result of None from a lack of rows."""
        of_part = partial(_folded, self.unpack, function, combine)
        return Reduction.plan(self.parts, of_part, lambda left, right: [combine(*left, *right)])


def _folded(
    unpack: Callable[[Any], Iterable[Block]],
    function: Callable[[Block], _Result],
    combine: Callable[[_Result, _Result], _Result],
    part: Any,
) -> list[_Result] | None:
    results = map(function, unpack(part))
    for first in results:
        return [functools.reduce(combine, results, first)]
    return None


def _changed(
    change: Callable[[Block], Block], unpack: Callable[[Any], Iterable[Block]], part: Any
) -> Iterator[Block]:
    return map(change, unpack(part))


def _regrouped(result: list[list[Block]]) -> Sequence[Block]:
    return MemoryBlocks.from_rows(Block.joined(*result)).parts


def shared_codes(factor: Factor) -> NDArray[np.int64]:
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
