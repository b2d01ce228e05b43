"""Plots that check a model against its data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri

from negbin.matrix import Floats
from negbin.report.plots.canvas import (
    BLUE,
    GREY,
    GUIDE,
    MOST_VECTOR_POINTS,
    ORANGE,
    PALE,
    four_axes,
    interval_name,
    log_axis,
    one_axes,
    plain,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_QQ_POINTS = 2_000
_SMOOTHER_BINS = 200
# The smoother's standard deviation, as a share of the range of x.
_BANDWIDTH = 0.12
# The smoother is not drawn where its kernel holds the weight of fewer rows than this.
_LEAST_SUPPORT = 8
_NAMED_ROWS = 3
# The width and height that a label needs, as shares of the panel.
_LABEL_ROOM = (0.2, 0.06)
_COOKS_CONTOURS = (0.5, 1.0)
# E sqrt|Z|, for a standard normal Z.
_MEAN_ROOT = 0.8222


@dataclass(frozen=True)
class Residuals:
    """Per-row values for the diagnostic panels. `pearson` is standardised by the leverage.

    A model without a distribution has residuals of another `kind` in place of `quantile`.
    In one that `has_groups`, the `fitted` means are those of a typical group.
    """

    labels: NDArray[Any]
    rank: int
    kind: str
    has_groups: bool
    fitted: Floats
    quantile: Floats
    leverage: Floats | None = None
    pearson: Floats | None = None


def diagnostics(rows: Residuals, panels: Sequence[str], ax: Any) -> Any:
    """Draw one of `PANELS`, or all four."""
    given, axes = four_axes(ax) if len(panels) > 1 else (only := one_axes(ax), [only])
    for name, each in zip(panels, axes, strict=True):
        PANELS[name](rows, each)
    return given


def rootogram(
    edges: Floats, observed: Floats, expected: Floats, style: str, name: str, ax: Any
) -> Axes:
    """Draw a rootogram (Kleiber and Zeileis, 2016), whose bars all have about the same noise."""
    axes = one_axes(ax)
    shared = edges[-1] - edges[-2]  # The zeros' bar is drawn as wide as the others.
    centres, width = edges[1:] - (shared + 1) / 2, 0.85 * shared
    seen, wanted = np.sqrt(observed), np.sqrt(expected)
    is_difference, axes.use_sticky_edges = style == "suspended", style == "standing"
    axes.bar(
        centres,
        wanted - seen if is_difference else seen,
        width,
        bottom=wanted - seen if style == "hanging" else 0,
        color="#C9D6DF",
        edgecolor=GREY,
        linewidth=0.5,
        label="Expected less observed" if is_difference else "Observed",
    )
    axes.plot(centres, wanted, "o-", color=ORANGE, markersize=3, linewidth=1.3, label="Expected")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.locator_params(axis="x", integer=True)
    if shared > 1:
        name = f"{name} (the zeros, then {shared:,.0f} counts to a bar)"
    axes.set(xlabel=plain(name), ylabel="Square root of frequency")
    axes.legend(frameon=False, reverse=True)
    return axes


def cure(x: Floats, total: Floats, margin: Floats, name: str, alpha: float, ax: Any) -> Axes:
    """Draw cumulative residuals inside the band of a random walk."""
    axes, as_image = one_axes(ax), len(x) > MOST_VECTOR_POINTS
    axes.fill_between(
        x, -margin, margin, color=PALE, linewidth=0, label=interval_name(alpha), rasterized=as_image
    )
    axes.axhline(0, **GUIDE)
    axes.plot(x, total, color=BLUE, linewidth=1.3, label="Cumulative residual")
    axes.locator_params(axis="x", nbins=6)
    axes.set(xlabel=plain(name), ylabel="Sum of observed less fitted")
    axes.legend(frameon=False, reverse=True, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return axes


def acf(correlations: Floats, margins: Floats, name: str, alpha: float, ax: Any) -> Axes:
    """Draw autocorrelations from lag 1 on, with the band in which independent residuals stay."""
    axes, lags = one_axes(ax), np.arange(1, len(correlations) + 1)
    edges, band = np.append(lags - 0.5, lags[-1] + 0.5), np.append(margins, margins[-1])
    label = f"{interval_name(alpha)} under independence"
    axes.fill_between(edges, -band, band, step="post", color=PALE, linewidth=0, label=label)
    axes.vlines(lags, 0, correlations, color=BLUE, linewidth=1.3)
    axes.plot(lags, correlations, "o", color=BLUE, markersize=4)
    axes.axhline(0, **GUIDE)
    axes.locator_params(axis="x", integer=True)
    axes.margins(x=0)
    axes.set(xlabel=plain(f"Lag, {name}"), ylabel="Autocorrelation of Pearson residuals")
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    return axes


def _residuals(rows: Residuals, ax: Axes) -> None:
    _against_fitted(ax, rows, rows.quantile, 0.0)
    ax.set(title="Residuals", ylabel=f"{rows.kind.title()} residual")


def _scale(rows: Residuals, ax: Axes) -> None:
    _against_fitted(ax, rows, np.sqrt(abs(rows.quantile)), _MEAN_ROOT)
    ax.set(title="Spread", ylabel=f"Root of |{rows.kind} residual|")


def _qq(rows: Residuals, ax: Axes) -> None:
    """Draw the ordered residuals in the band that holds each one 95% of the time."""
    ordered, n = np.sort(rows.quantile), len(rows.quantile)
    ranks = np.arange(n)
    if n > _QQ_POINTS:  # Every rank in the tails, and ever fewer toward the middle.
        half = np.geomspace(1, (n + 1) / 2, _QQ_POINTS).astype(int) - 1
        ranks = np.union1d(half, n - 1 - half)
    low, middle, high = ndtri(betaincinv(ranks + 1, n - ranks, [[0.025], [0.5], [0.975]]))
    ax.fill_between(middle, low, high, color=PALE, linewidth=0)
    ax.plot(middle[[0, -1]], middle[[0, -1]], **GUIDE)
    _points(ax, middle, ordered[ranks])
    ax.set(title="Normal Q-Q", xlabel="Normal quantile", ylabel=f"{rows.kind.title()} residual")


def _leverage(rows: Residuals, ax: Axes) -> None:
    """Draw contours of Cook's distance where they come into view, and name the worst rows."""
    assert rows.leverage is not None
    assert rows.pearson is not None
    is_known = np.isfinite(rows.pearson)
    h, residual, labels = rows.leverage[is_known], rows.pearson[is_known], rows.labels[is_known]
    ax.axhline(0, **GUIDE)
    _points(ax, h, residual)
    ax.margins(0.1)
    ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    x = np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    for distance in _COOKS_CONTOURS:
        y = np.sqrt(distance * rows.rank * (1 - x) / x)
        for side in (y, -y):
            if ax.get_ylim()[0] < side[-1] < ax.get_ylim()[1]:
                ax.plot(x, side, color=ORANGE, linewidth=0.8, linestyle=":")
                inward = "top" if side[-1] > 0 else "bottom"
                _note(ax, f"D = {distance:g}", (x[-1], side[-1]), ORANGE, ha="right", va=inward)
    worst = np.argsort(-(residual**2) * h / (1 - h))[:_NAMED_ROWS]
    worst = worst[np.argsort(h[worst])]  # Labels that share a text read from left to right.
    _name_points(ax, np.column_stack([h[worst], residual[worst]]), labels[worst])
    ax.locator_params(axis="x", nbins=4)
    ax.set(title="Influence", xlabel="Leverage", ylabel="Standardised residual")


def _name_points(ax: Axes, points: Floats, labels: NDArray[Any]) -> None:
    """Write each label above its point. Points too near to be named apart share one text."""
    places = ax.transLimits.transform(points)
    is_near = (abs(places[:, None] - places) < _LABEL_ROOM).all(axis=-1)
    leaders = np.array([row.argmax() for row in is_near @ is_near])  # Neighbours' neighbours too.
    for leader in np.unique(leaders):
        text = ", ".join(map(plain, labels[leaders == leader]))
        _note(ax, text, tuple(points[leader]), GREY, ha="center", va="bottom")


def _note(ax: Axes, text: str, point: tuple[float, float], colour: str, ha: str, va: str) -> None:
    shift = (0, 3 if va == "bottom" else -3)
    ax.annotate(text, point, shift, textcoords="offset points", size=8, color=colour, ha=ha, va=va)


def _against_fitted(ax: Axes, rows: Residuals, values: Floats, expected: float) -> None:
    ax.axhline(expected, **GUIDE)
    _points(ax, rows.fitted, values)
    log_x, smooth = _smoothed(np.log(rows.fitted), values)
    ax.plot(np.exp(log_x), smooth, color=ORANGE, linewidth=1.5)
    ax.set_xlabel("Fitted mean in a typical group" if rows.has_groups else "Fitted mean")
    log_axis(ax, "x")


def _points(ax: Axes, x: Floats, y: Floats) -> None:
    crowding = max(1.0, len(x) / 150)
    ax.plot(
        x,
        y,
        "o",
        color=BLUE,
        markersize=max(2.0, 4 / crowding**0.12),
        markeredgewidth=0,
        alpha=max(0.2, 0.7 / crowding**0.2),
        rasterized=len(x) > MOST_VECTOR_POINTS,
    )


def _smoothed(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return a running mean with a normal kernel, from the sums in narrow bins."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if not (len(x) and np.ptp(x) > 1e-8):
        return x[:0], y[:0]
    counts, edges = np.histogram(x, _SMOOTHER_BINS)
    sums, grid = np.histogram(x, _SMOOTHER_BINS, weights=y)[0], (edges[1:] + edges[:-1]) / 2
    kernel = np.exp(-0.5 * (np.subtract.outer(grid, grid) / (_BANDWIDTH * np.ptp(x))) ** 2)
    support = kernel @ counts
    return grid, np.where(support > _LEAST_SUPPORT, kernel @ sums / support, np.nan)


PANELS: dict[str, Callable[[Residuals, Axes], None]] = {
    "residuals": _residuals,
    "qq": _qq,
    "scale": _scale,
    "leverage": _leverage,
}
