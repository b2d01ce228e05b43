"""From PyTorch or JAX arrays to rows on their device, through the checks that any arrays get.

The checks run on the host, on a few witness rows: the first to show each kind of value.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError
from negbin.families.arrays import is_traced
from negbin.fitting import Block
from negbin.fitting.device import DeviceArray, is_foreign, to_host
from negbin.formula import Design, Frame, Table, as_table, checks, frame_from_arrays, read_grouping
from negbin.formula.cautions import holding_cautions
from negbin.formula.columns import floats
from negbin.formula.evaluate import Evaluator
from negbin.formula.rows import Rows, read_argument, read_subset
from negbin.formula.screening import WEIGHTS
from negbin.formula.style import PYTHON_STYLE
from negbin.matrix import Matrix
from negbin.model.rows import to_block
from negbin.parallel import cached_property


@dataclass(frozen=True, eq=False)
class DeviceFrame:
    """The kept rows, as float64 copies on the device. It stands in for a `Frame`.

    Any other attribute of a frame comes from a NumPy copy, which is made on first use.

    Attributes
    ----------
    witness
        The frame of the few rows that were checked.
    vectors
        The counts as ``"endog"``, and each of the weights and offsets that was given.
    kept, lacking
        Which of the caller's rows are fitted, and which were dropped for a missing value.
    """

    witness: Frame
    design: Any
    vectors: Mapping[str, Any]
    kept: Any
    lacking: Any

    @classmethod
    def of(cls, exog: Any, subset: Any = None, missing: str = "drop", **given: Any) -> DeviceFrame:
        """Check the arrays, and drop the incomplete rows."""
        design = _design(exog)
        vectors = {role: _vector(design, v, role) for role, v in given.items() if v is not None}
        chosen = _chosen(design, subset)
        gaps = reduce(np.logical_or, map(np.isnan, vectors.values()), np.isnan(design).any(1))
        kept, lacking = chosen & ~gaps, chosen & gaps
        if not kept.any():  # The host refuses these, and says why.
            _checked(design, vectors, np.arange(len(design)), subset=chosen, missing=missing)
        rows: Any = np.flatnonzero(kept)
        is_whole = len(rows) == len(design)
        fitted = (design, vectors) if is_whole else _taken(design, vectors, rows)
        few = np.union1d(*to_host((rows[_witnesses(*fitted)], np.flatnonzero(lacking)[:1])))
        witness = _checked(*_taken(design, vectors, few), few, missing=missing)
        return cls(witness, fitted[0].astype(float, copy=is_whole), fitted[1], kept, lacking)

    def block(self, names: tuple[str, ...], codes: Mapping[str, Any]) -> Block:
        """Return the rows, with the design for each of the predictors that are named."""
        vectors, matrix, spec = self.vectors, Matrix(self.design.T), self.witness.designs[0].spec
        offset = vectors.get("offset")
        if "exposure" in vectors:
            offset = np.log(vectors["exposure"]) + (0 if offset is None else offset)
        designs = {n: Design(matrix, offset if n == names[0] else None, spec) for n in names}
        return to_block(vectors["endog"], designs, codes, *map(vectors.get, WEIGHTS))

    def codes(self, source: Any, name: str) -> Any:
        """Return a code for the group of each kept row. `source` may be of those, or of all."""
        is_short = hasattr(source, "__len__") and np.shape(source)[:1] == (self.n_rows,)
        size = self.n_rows if is_short else len(self.kept)
        if is_foreign(source):
            labels = _placed(self.design, source, size, name)
        else:
            codes = read_grouping(_blank_table(size), source, name).codes
            labels = self.design.beside(np.where(codes < 0, np.nan, codes))
        labels = labels if is_short else labels[self.kept]
        if (labels != labels).any():
            raise DataError(f"{name!r} is missing in some row that the fit uses; fill it in")
        return np.unique(labels, return_inverse=True)[1].astype(np.intp)

    @property
    def n_rows(self) -> int:
        """The number of rows that are kept."""
        return len(self.design)

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for a missing value."""
        return int(np.count_nonzero(self.lacking))

    @property
    def response(self) -> str | None:
        """The name of the response."""
        return self.witness.response

    @cached_property
    def index(self) -> pd.Index[Any]:
        """The positions of the rows that are kept."""
        is_whole = self.n_rows == len(self.kept)
        return pd.RangeIndex(self.n_rows) if is_whole else _positions(self.kept)

    @property
    def dropped(self) -> pd.Index[Any]:
        """The positions of the rows dropped for a missing value."""
        return _positions(self.lacking)

    @cached_property
    def on_host(self) -> Frame:
        """A NumPy copy of the kept rows."""
        with holding_cautions():
            return _checked(self.design, self.vectors, self.index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name in Frame.__annotations__ or hasattr(Frame, name)):
            raise AttributeError(name)
        return getattr(self.on_host, name)


def _design(exog: Any) -> Any:
    if is_traced(exog):
        raise DataError("a fit cannot be traced by jax.jit or jax.grad; call it outside them")
    design = _real(exog, "exog")
    if design.ndim not in (1, 2) or not design.size:
        raise DataError(f"exog must have the shape (rows, columns), but it has {design.shape}")
    return design if design.ndim == 2 else design[:, None]


def _real(source: Any, name: str) -> Any:
    array = DeviceArray(source)
    is_real = array.library.xp.isdtype(source.dtype, ("bool", "integral", "real floating"))
    if not is_real or "sparse" in str(getattr(source, "layout", "")):
        raise DataError(f"{name} must be a dense array of real numbers; convert it")
    try:
        float(array.beside(1.0))
    except (TypeError, RuntimeError) as error:
        raise DataError(
            f"{name} is on the device {source.device}, which cannot compute in float64; move it "
            "to the CPU or to a CUDA device"
        ) from error
    # NumPy has no name for some of the short types.
    return array.astype(np.float32) if source.dtype.itemsize < 4 else array


def _vector(design: Any, source: Any, name: str) -> Any:
    """Return a float64 copy of one value a row, on the device of the design."""
    if is_foreign(source):
        return _placed(design, source, len(design), name).astype(float)
    evaluator = _blank_evaluator(len(design))
    column = read_argument(evaluator, name, source)
    column = floats(column) if isinstance(column, np.ma.MaskedArray) else column
    return design.beside(checks.vector(name, name, column, Rows(evaluator.table, None)))


def _placed(design: Any, source: Any, n_rows: int, name: str) -> Any:
    if is_traced(source) or source.device != design.values.device:
        raise DataError(f"{name} and exog must be arrays of one library on one device; move one")
    values = _real(source, name)
    if values.shape not in ((n_rows,), (n_rows, 1), ()):
        raise DataError(
            f"{name} has the shape {values.shape}, but exog has {n_rows:,} rows; give one value "
            "for each row"
        )
    return np.broadcast_to(values.ravel(), (n_rows,))


def _chosen(design: Any, subset: Any) -> Any:
    if subset is None:
        return np.ones_like(design[:, 0], bool)
    if is_foreign(subset) and str(subset.dtype).endswith("bool"):
        return _placed(design, subset, len(design), "subset").astype(bool)
    positions = read_subset(_blank_evaluator(len(design)), to_host(subset))
    if (np.diff(positions) <= 0).any():
        raise DataError("with arrays on a device, the positions of subset= must rise; use a mask")
    return design.beside(np.isin(np.arange(len(design)), positions))


def _blank_table(n_rows: int) -> Table:
    return as_table(pd.DataFrame(index=pd.RangeIndex(n_rows)))


def _blank_evaluator(n_rows: int) -> Evaluator:
    return Evaluator(_blank_table(n_rows), {}, PYTHON_STYLE)


def _positions(mask: Any) -> pd.Index[Any]:
    return pd.Index(np.asarray(np.flatnonzero(mask)))


def _taken(design: Any, vectors: Mapping[str, Any], rows: Any) -> tuple[Any, dict[str, Any]]:
    return design[rows], {role: values[rows] for role, values in vectors.items()}


def _witnesses(design: Any, vectors: Mapping[str, Any]) -> Any:
    """Return rows that could be refused or warned of. The extremes show what is constant."""
    enough = np.arange(min(design.shape))  # Fewer rows than columns would be refused.
    flagged = np.stack([np.argmax(flag) for flag in _flags(vectors)])
    return np.concatenate([enough, flagged, design.argmin(0), design.argmax(0)])


def _flags(vectors: Mapping[str, Any]) -> Iterator[Any]:
    counted = vectors["endog"] > 0
    for values in vectors.values():
        gap = abs(values - np.rint(values))
        yield from (values < 0, values > 0, values == np.inf, gap > 0)
        yield gap > checks.WHOLE_TOLERANCE * np.maximum(values, 1)
        yield counted & ((values == 0) | np.isinf(values))
    yield reduce(np.logical_and, (vectors[r] > 0 for r in WEIGHTS if r in vectors), counted)


def _checked(design: Any, vectors: Mapping[str, Any], labels: Any, **options: Any) -> Frame:
    given = to_host({**vectors, **options})
    return frame_from_arrays(pd.Series(given.pop("endog"), index=labels), to_host(design), **given)
