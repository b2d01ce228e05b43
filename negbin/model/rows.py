"""From the formula layer's designs to the engine's rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from negbin.fitting import Block, Blocks
from negbin.fitting.rows import FREQUENCY
from negbin.formula import Design
from negbin.matrix import Floats, Indices, Mask


@dataclass(frozen=True)
class NewRows:
    """Rows to predict for. Those that are `missing` a value hold filler, and so do the counts."""

    blocks: Blocks
    index: pd.Index[Any]
    missing: Mask | None = None

    def by_row(
        self, values: Callable[[Block], Floats], columns: Sequence[Any] | None = None
    ) -> Any:
        """Compute a Series, or a frame from values of shape (columns, rows).

        Rows that are missing a value get NaN.
        """
        with np.errstate(all="ignore"):
            found = self.blocks.map(values)
        if self.missing is not None:
            found = np.where(self.missing, np.nan, found)
        index = self.index.view()  # Its name is the caller's to change.
        if columns is None:
            return pd.Series(found, index=index, copy=False)
        return pd.DataFrame(found.T, index=index, columns=pd.Index(columns), copy=False)

    def count(self, chosen: Callable[[Block], Mask]) -> int:
        """Count the complete rows that a function of each block chooses."""
        return int(self.by_row(lambda block: np.where(chosen(block), 1.0, 0.0)).sum())


def to_block(
    y: Floats,
    designs: Mapping[str, Design],
    codes: Mapping[str, Indices],
    weights: Floats | None = None,
    freq_weights: Floats | None = None,
) -> Block:
    """Gather one response, the design of each predictor, and the codes of any groups."""
    extras: dict[str, Any] = dict(codes)
    if freq_weights is not None:
        extras[FREQUENCY] = freq_weights
        weights = freq_weights if weights is None else weights * freq_weights
    return Block(
        y[None],
        {name: design.matrix for name, design in designs.items()},
        {name: d.offset[None] for name, d in designs.items() if d.offset is not None},
        None if weights is None else weights[None],
        extras,
    )
