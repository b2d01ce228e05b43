"""Plots of smooths: curves with their bands, and surfaces as contours."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from negbin.diagnostics.smooths import SmoothView
from negbin.errors import NegbinError, require
from negbin.report.plots.canvas import BLUE, GREY, GUIDE, interval_name, one_axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANEL = (3.7, 2.9)
_MOST_PANELS = 24
# More rows than this are thinned, or they would hide the curve and swell the file.
_MOST_POINTS = 3_000
# A surface is left blank this far from the data, as a share of the covariates' ranges.
_TOO_FAR = 0.1


def smooths(
    views: Sequence[SmoothView],
    edf: Mapping[str, float],
    alpha: float,
    reach: float,
    ax: Any,
    *,
    residuals: bool,
) -> Any:
    """Draw each smooth in a panel. Bands `reach` so many standard errors each way."""
    for view in views:
        if len(view.axes) > 2:
            raise NegbinError(f"{view.label} has too many covariates to draw; use plot.effect()")
    given = _panels(len(views)) if ax is None else ax
    if np.size(given) != len(views):
        raise NegbinError(f"ax must have {len(views)} Axes, one for each smooth that is drawn")
    for view, axes in zip(views, map(one_axes, np.ravel(given)), strict=True):
        title = f"{plain(view.label)}, edf {edf[view.label]:.1f}"
        if len(view.axes) == 1:
            _curve(axes, view, reach, residuals=residuals)
            axes.set_ylabel(f"Effect ({interval_name(alpha)})")
        else:
            _surface(axes, view)
        axes.set_xlabel(plain(view.names[0]))
        axes.set_title(title, loc="left", fontsize="medium")
    return given


def _panels(count: int) -> Any:
    if count > _MOST_PANELS:
        raise NegbinError(f"{count} smooths do not fit on a page; name up to {_MOST_PANELS}")
    across = count if count <= 3 else 2 if count == 4 else 3
    down = math.ceil(count / across)
    size = _PANEL[0] * across, _PANEL[1] * down
    figure = require("matplotlib.pyplot", "plot").figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(down, across, number + 1) for number in range(count)]
    return np.array(panels) if count > 1 else panels[0]


def _curve(axes: Axes, view: SmoothView, reach: float, *, residuals: bool) -> None:
    (x,), few = view.axes, _thinned(view)
    low, high = view.values - reach * view.errors, view.values + reach * view.errors
    axes.axhline(0, **GUIDE)
    axes.fill_between(x, low, high, color=BLUE, alpha=0.2, linewidth=0, zorder=2)
    axes.plot(x, view.values, color=BLUE, linewidth=1.8, zorder=3)
    rows = view.points[0, few]
    if residuals and view.residuals is not None:
        partial = view.residuals[few]
        axes.scatter(rows, partial, s=6, color=GREY, alpha=0.35, linewidths=0, zorder=1)
        # Working residuals have a long upper tail, which would flatten the curve.
        ends = np.r_[np.nanquantile(partial, [0.01, 0.97]), low, high]
        margin = 0.08 * (np.nanmax(ends) - np.nanmin(ends))
        axes.set_ylim(np.nanmin(ends) - margin, np.nanmax(ends) + margin)
    rug: dict[str, Any] = {"color": GREY, "alpha": 0.5, "linewidth": 0.5}
    axes.vlines(rows, 0, 0.025, transform=axes.get_xaxis_transform(), **rug)


def _surface(axes: Axes, view: SmoothView) -> None:
    from scipy.spatial import KDTree

    spans = np.ptp(view.points, axis=1)
    grid = np.stack(np.meshgrid(*view.axes, indexing="ij"), axis=-1)
    distances, _ = KDTree(view.points.T / spans).query(grid / spans)
    values = np.ma.masked_where(distances > _TOO_FAR, view.values).T
    most = abs(values).max() or 1.0
    filled = axes.contourf(*view.axes, values, 12, cmap="RdBu_r", vmin=-most, vmax=most)
    axes.contour(filled, colors=GREY, linewidths=0.4)
    x, z = view.points[:, _thinned(view)]
    axes.scatter(x, z, s=2, color="black", alpha=0.4, linewidths=0)
    axes.figure.colorbar(filled, ax=axes, label="Effect")
    axes.set_ylabel(plain(view.names[1]))


def _thinned(view: SmoothView) -> slice:
    return slice(None, None, math.ceil(view.points.shape[1] / _MOST_POINTS))
