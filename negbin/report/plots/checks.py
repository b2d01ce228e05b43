"""Plots that check a model against its data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri

from negbin.diagnostics import residuals
from negbin.diagnostics.influence import get_influence, mean_rank
from negbin.diagnostics.quantile import frequencies, quantile_residuals, seed_from_counts
from negbin.errors import one_of, whole_number
from negbin.inference.covariance import quasi_dispersion
from negbin.inference.fitted import Fitted
from negbin.inference.series import autocorrelations, read_periods
from negbin.inference.wald import critical_z
from negbin.matrix import Floats, Mask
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
from negbin.seeds import Seed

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
class _Rows:
    """The fitted rows that count, as the diagnostic panels show them.

    Attributes
    ----------
    fitted
        Their means; in a model that `has_groups`, those of a typical group.
    residuals, kind
        Quantile residuals, or for a model without a distribution those of the deviance.
    """

    fit: Fitted
    is_used: Mask
    has_groups: bool
    fitted: Floats
    residuals: Floats
    kind: str

    @classmethod
    def from_fit(cls, fit: Fitted, seed: Seed) -> _Rows:
        """Draw the residuals. By default their seed is made from the counts."""
        rows, means = fit.estimate.data.collect("plot.diagnostics()"), fit.by_row(residuals.fitted)
        if fit.family.is_quasi:
            spread = quasi_dispersion(fit.estimate) ** 0.5
            values, kind = fit.by_row(residuals.deviance) / spread, "deviance"
        else:
            seed = seed_from_counts(rows) if seed is None else seed
            draw = quantile_residuals(fit.estimate, seed, draws_absorbed=True)
            values, kind = fit.model.by_row(draw), "quantile"
        used = rows.weighted(np.asarray(means)[None])[0] > 0
        if has_groups := any(term.codes is not None for term in rows.terms):
            means = fit.by_row(residuals.fitted_in_typical_group)
        return cls(fit, used, has_groups, np.asarray(means)[used], np.asarray(values)[used], kind)


def diagnostics(fit: Fitted, which: str | None, seed: Seed, ax: Any) -> Any:
    """Draw one panel, or all four."""
    panels = {"residuals": _residuals, "qq": _qq, "scale": _scale, "leverage": _leverage}
    names = list(panels) if which is None else [one_of("which", which, panels)]
    rows = _Rows.from_fit(fit, seed)
    given, axes = four_axes(ax) if which is None else (only := one_axes(ax), [only])
    for name, each in zip(names, axes, strict=True):
        panels[name](rows, each)
    return given


def rootogram(fit: Fitted, max_count: int | None, style: str, ax: Any) -> Axes:
    """Draw a rootogram (Kleiber and Zeileis, 2016), whose bars all have about the same noise."""
    one_of("style", style, ("hanging", "standing", "suspended"))
    largest = None if max_count is None else whole_number("max_count", max_count, 0)
    edges, observed, expected = frequencies(fit.estimate, largest)
    axes, name = one_axes(ax), fit.model.endog_names or "count"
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


def cure(fit: Fitted, variable: Any, alpha: float, ax: Any) -> Axes:
    """Draw cumulative residuals inside the band of a random walk."""
    z, rows = critical_z(alpha), fit.estimate.data.collect("plot.cure()")
    mean, weights = fit.by_row(residuals.fitted).to_numpy(), rows.prior_weights[0]
    along = mean if variable is None else fit.model.frame.per_row(variable, "variable")
    steps = np.array([along, weights * (rows.y[0] - mean), rows.frequencies])
    walk = residuals.cumulative_residuals(*steps[:, weights * rows.frequencies > 0])
    x, margin = walk.values, z * walk.sd
    name = variable if isinstance(variable, str) else getattr(variable, "name", None)
    name = "Fitted mean" if variable is None else str(name or "x")
    axes, as_image = one_axes(ax), len(x) > MOST_VECTOR_POINTS
    axes.fill_between(
        x, -margin, margin, color=PALE, linewidth=0, label=interval_name(alpha), rasterized=as_image
    )
    axes.axhline(0, **GUIDE)
    axes.plot(x, walk.total, color=BLUE, linewidth=1.3, label="Cumulative residual")
    axes.locator_params(axis="x", nbins=6)
    axes.set(xlabel=plain(name), ylabel="Sum of observed less fitted")
    axes.legend(frameon=False, reverse=True, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return axes


def acf(fit: Fitted, time: Any, maxlags: int | None, alpha: float, ax: Any) -> Axes:
    """Draw autocorrelations from lag 1 on, with the band in which independent residuals stay."""
    z, time = critical_z(alpha), fit.cov_choice.asked.get("time") if time is None else time
    periods = read_periods(fit.model, time, maxlags, "plot.acf()")
    with np.errstate(all="ignore"):
        correlations, errors = autocorrelations(periods, partial(residuals.pearson, fit.estimate))
    axes, lags = one_axes(ax), np.arange(1, len(correlations) + 1)
    edges, band = np.append(lags - 0.5, lags[-1] + 0.5), z * np.append(errors, errors[-1])
    label = f"{interval_name(alpha)} under independence"
    axes.fill_between(edges, -band, band, step="post", color=PALE, linewidth=0, label=label)
    axes.vlines(lags, 0, correlations, color=BLUE, linewidth=1.3)
    axes.plot(lags, correlations, "o", color=BLUE, markersize=4)
    axes.axhline(0, **GUIDE)
    axes.locator_params(axis="x", integer=True)
    axes.margins(x=0)
    axes.set(xlabel=plain(f"Lag, {periods.order}"), ylabel="Autocorrelation of Pearson residuals")
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    return axes


def _residuals(rows: _Rows, ax: Axes) -> None:
    _against_fitted(ax, rows, rows.residuals, 0.0)
    ax.set(title="Residuals", ylabel=f"{rows.kind.title()} residual")


def _scale(rows: _Rows, ax: Axes) -> None:
    _against_fitted(ax, rows, np.sqrt(abs(rows.residuals)), _MEAN_ROOT)
    ax.set(title="Spread", ylabel=f"Root of |{rows.kind} residual|")


def _qq(rows: _Rows, ax: Axes) -> None:
    """Draw the ordered residuals in the band that holds each one 95% of the time."""
    ordered, n = np.sort(rows.residuals), len(rows.residuals)
    ranks = np.arange(n)
    if n > _QQ_POINTS:  # Every rank in the tails, and ever fewer toward the middle.
        half = np.geomspace(1, (n + 1) / 2, _QQ_POINTS).astype(int) - 1
        ranks = np.union1d(half, n - 1 - half)
    low, middle, high = ndtri(betaincinv(ranks + 1, n - ranks, [[0.025], [0.5], [0.975]]))
    ax.fill_between(middle, low, high, color=PALE, linewidth=0)
    ax.plot(middle[[0, -1]], middle[[0, -1]], **GUIDE)
    _points(ax, middle, ordered[ranks])
    ax.set(title="Normal Q-Q", xlabel="Normal quantile", ylabel=f"{rows.kind.title()} residual")


def _leverage(rows: _Rows, ax: Axes) -> None:
    """Draw contours of Cook's distance where they come into view, and name the worst rows."""
    influence, rank = get_influence(rows.fit), mean_rank(rows.fit.estimate)
    pearson = influence.standard_resid
    columns = influence.hat_diag, pearson, pearson.index
    h, residual, labels = (np.asarray(c)[rows.is_used & np.isfinite(pearson)] for c in columns)
    ax.axhline(0, **GUIDE)
    _points(ax, h, residual)
    ax.margins(0.1)
    ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    x = np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    for distance in _COOKS_CONTOURS:
        y = np.sqrt(distance * rank * (1 - x) / x)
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


def _against_fitted(ax: Axes, rows: _Rows, values: Floats, expected: float) -> None:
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
