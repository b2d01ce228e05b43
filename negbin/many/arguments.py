"""From the arguments of `fit_many` to the counts of many responses, with their design."""

from __future__ import annotations

from typing import Any, TypedDict

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError
from negbin.families import MEAN, NegativeBinomial
from negbin.fitting import Stop
from negbin.formula import PYTHON_STYLE, Frame, as_table, build_frame, parse
from negbin.many.panel import Panel
from negbin.many.reading import Columns, is_matrix, read_counts, read_offsets
from negbin.matrix import Matrix
from negbin.model.options import read_stop


class ManyOptions(TypedDict, total=False):
    """The keywords of `fit_many` that it shares with `negbin.fit`."""

    offset: Any
    exposure: Any
    weights: Any
    subset: Any
    missing: str
    link: str
    theta: float | None
    maxiter: int
    tol: float


def read_panel(
    Y: Any, formula: str, data: Any, options: ManyOptions, scope: Any
) -> tuple[Panel, Frame, pd.Index[Any]]:
    """Return the panel, the frame of its design, and the names of its responses."""
    theta = options.get("theta")
    family = NegativeBinomial("estimate" if theta is None else theta, options.get("link", "log"))
    stop = read_stop(options.get("maxiter", Stop.maxiter), options.get("tol", Stop.tol))
    if options.get("exposure") is not None:
        family.link.check_exposure()
    terms, table, columns = parse(formula), as_table(data), Columns.of(Y, "Y")
    if terms.response is not None or terms.random or len(terms.parts) > 1:
        raise FormulaError(
            f"{formula!r} must have only terms, as in '~ x + g'; Y has the responses"
        )
    given: dict[str, Any] = dict(options)
    matrices = {r: given.pop(r) for r in ("offset", "exposure") if is_matrix(given.get(r))}
    by_row = {
        k: given[k] for k in given.keys() & {"offset", "exposure", "weights", "subset", "missing"}
    }
    frame = build_frame(terms, table, scope=scope, style=PYTHON_STYLE, **by_row)
    (design,) = frame.designs
    counts = read_counts(columns, columns.rows_for(table, frame.rows))
    offset = None if design.offset is None else design.offset[None]
    for role, source in matrices.items():
        by_cell = Columns.of(source, role)
        values = read_offsets(by_cell, by_cell.rows_for(table, frame.rows), columns.names)
        offset = values if offset is None else offset + values
    weights = None if frame.weights is None else frame.weights[None]
    matrix = Matrix(np.ascontiguousarray(design.matrix.to_numpy().T))
    panel = Panel(counts, matrix, offset, weights, family, stop)
    _check_cells(panel, frame, columns.names, may_drop=options.get("missing") != "raise")
    return panel, frame, columns.names


def _check_cells(panel: Panel, frame: Frame, names: pd.Index[Any], *, may_drop: bool) -> None:
    """Refuse a count that has no exposure, and a missing value unless it may be dropped."""
    if may_drop and (panel.offset is None or np.isfinite(panel.offset.sum())):
        return
    for members in panel.cut(np.arange(len(panel))):
        block = panel.block(members)
        offset = block.offsets.get(MEAN, 0.0)
        faults = {
            "has a count but no exposure; correct it, or drop the row": (block.y > 0)
            & (offset == -np.inf),
            "has a missing count or offset; fill it in, or pass missing='drop'": (not may_drop)
            & (np.isnan(block.y) | np.isnan(offset)),
        }
        for fault, cells in faults.items():
            if cells.any():
                response, row = np.argwhere(cells)[0]
                raise DataError(
                    f"in row {frame.index[row]}, the response {names[members[response]]} {fault}"
                )
