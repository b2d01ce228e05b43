"""Plots of what a model estimates."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from negbin.errors import NegbinError, require
from negbin.formula.spec import EventStudy
from negbin.matrix import Floats, Indices
from negbin.report.plots.canvas import (
    BLUE,
    COLOURS,
    GREY,
    GUIDE,
    MOST_VECTOR_POINTS,
    ORANGE,
    PALE,
    interval_name,
    log_axis,
    one_axes,
    plain,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INCHES_A_ROW = 0.28
_MOST_COEFFICIENTS = 400
# More groups than this are drawn without their labels.
_MOST_NAMED = 40
_PANELS_ACROSS = 3
# So that groups can be told apart in grey too.
_MARKERS = "os^Dv<>P"
_LINES = ("-", "--", "-.", ":")
# Levels whose names have more letters than this, in all, would run into each other.
_LETTERS_ACROSS = 48
_NOTE_LETTERS = 60
# A rug has at most this many marks, which is more than a printer can tell apart.
_RUG_SLOTS = 5_000
# A band that reaches past this many times the highest mean is cut off, to leave the curve readable.
_WIDEST_BAND = 2.5
# The axis takes in this share of the counts. A long tail would flatten the curve.
_SHARE_OF_COUNTS = 0.98


class EffectLabels(NamedTuple):
    """The words of an effect plot."""

    x: str
    y: str
    legend: str | None
    groups: Sequence[Any]
    notes: Sequence[str]


class Observed(NamedTuple):
    """The fitted rows in an effect plot: each one's place, its curve, and its count if drawn."""

    x: NDArray[Any]
    curve: Indices
    counts: Floats | None
    has_rug: bool


class Trace(NamedTuple):
    """A profile likelihood, as the signed root of its likelihood ratio statistic."""

    values: Floats
    roots: Floats
    centre: float
    standard_error: float
    limits: tuple[float, float]
    critical: float


def coefficients(
    names: Sequence[str],
    values: Floats,
    notes: Mapping[str, str],
    ratio: str | None,
    alpha: float,
    ax: Any,
) -> Axes:
    """Draw estimates with their lower and upper limits; exponentiated, if `ratio` names them."""
    if len(names) > _MOST_COEFFICIENTS:
        raise NegbinError(
            f"{len(names):,} coefficients do not fit on a page (the limit is "
            f"{_MOST_COEFFICIENTS}); name those to draw"
        )
    axes, rows = one_axes(ax, 1.0 + _INCHES_A_ROW * max(len(names), 3)), np.arange(len(names))
    estimate, low, high = _drawable(values, ratio)
    axes.axvline(1 if ratio else 0, **GUIDE)
    axes.hlines(rows, low, high, color=BLUE, linewidth=1.5)
    axes.plot(estimate, rows, "o", color=BLUE, markersize=5)
    for row, name in enumerate(names):
        if name in notes:
            where = axes.get_yaxis_transform()
            axes.text(
                0.02, row, notes[name], transform=where, color=GREY, va="center", style="italic"
            )
    axes.set_yticks(rows, [plain(name) for name in names])
    axes.set(
        ylim=(len(names) - 0.4, -0.6), xlabel=f"{ratio or 'Coefficient'} ({interval_name(alpha)})"
    )
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="y", color=PALE, linewidth=0.6)
    axes.set_axisbelow(True)
    if ratio:
        log_axis(axes, "x")
    return axes


def random_effects(
    panels: Mapping[str, tuple[pd.Index[Any], Floats, Floats]], alpha: float, ax: Any
) -> Any:
    """Draw a panel for each title, from the groups' labels, their effects and margins of error."""
    if ax is None:
        n_columns = min(len(panels), _PANELS_ACROSS)
        n_rows, named = -(-len(panels) // n_columns), [len(p[0]) for p in panels.values()]
        height = max(3.0, 1.0 + 0.13 * max(n if n <= _MOST_NAMED else 0 for n in named))
        size = (1.6 + 2.8 * n_columns, height * n_rows)
        figure = require("matplotlib.pyplot", "plot").figure(figsize=size, layout="constrained")
        ax = np.array([figure.add_subplot(n_rows, n_columns, k + 1) for k in range(len(panels))])
    if np.size(ax) != len(panels):
        raise NegbinError(
            f"ax must be {len(panels)} matplotlib Axes, one for each effect, not {np.size(ax)}; "
            "or choose one, as in plot.random('site', 'Intercept')"
        )
    for each, (title, (groups, modes, margins)) in zip(np.ravel(ax), panels.items(), strict=True):
        axes, order, rows = one_axes(each), np.argsort(modes), np.arange(len(modes))
        is_named = len(rows) <= _MOST_NAMED
        style: dict[str, Any] = {"rasterized": len(rows) > MOST_VECTOR_POINTS}
        modes, margins = modes[order], margins[order]
        axes.axvline(0, **GUIDE)
        axes.hlines(rows, modes - margins, modes + margins, BLUE, lw=1, alpha=0.45, **style)
        axes.plot(modes, rows, "o", color=BLUE, markersize=3.5 if is_named else 1.5, **style)
        axes.set_title(plain(title), loc="left")
        axes.set_xlabel(f"Effect ({interval_name(alpha)})")
        if is_named:
            labels = (":".join(map(str, g)) if isinstance(g, tuple) else g for g in groups[order])
            axes.set_yticks(rows, [*map(plain, labels)], fontsize="small")
        else:
            axes.set(yticks=[], ylabel=f"{len(rows):,} groups, in order")
    return np.ravel(ax)[0] if len(panels) == 1 else ax


def event_study(
    study: EventStudy,
    levels: Sequence[Any],
    values: Floats,
    notes: Mapping[str, str],
    ratio: str | None,
    alpha: float,
    ax: Any,
) -> Axes:
    """Draw estimates with their limits against time, and the reference periods at no effect."""
    axes, null = one_axes(ax), 1 if ratio else 0
    is_named = any(isinstance(time, str | bool) for time in levels)
    places = np.arange(len(levels)) if is_named else pd.Index(levels).to_numpy()
    estimated, reference = (
        places[[levels.index(time) for time in times]]
        for times in (study.times.values(), study.references)
    )
    estimate, low, high = _drawable(values, ratio)
    axes.axhline(null, **GUIDE)
    axes.vlines(estimated, low, high, color=BLUE, linewidth=1.5)
    axes.plot(estimated, estimate, "o", color=BLUE, markersize=5)
    if len(reference):
        hollow: dict[str, Any] = {"color": GREY, "markerfacecolor": "white", "markersize": 5}
        axes.plot(reference, np.full(len(reference), null), "o", label="Reference", **hollow)
        axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), handletextpad=0)
    for time, name in zip(estimated, study.times, strict=True):
        if name in notes:
            upright: dict[str, Any] = {"rotation": 90, "ha": "center", "va": "bottom"}
            axes.text(time, null, f" {notes[name]}", color=GREY, style="italic", **upright)
    if is_named:
        _name_levels(axes, [plain(time) for time in levels])
    else:
        _number_axis(axes, places)
    label = f"{ratio or 'Coefficient'} ({interval_name(alpha)})"
    axes.set(xlabel=plain(study.time), ylabel=label)
    if ratio:
        log_axis(axes, "y")
    return axes


def effect(
    x: Sequence[Any],
    curves: Floats,
    observed: Observed | None,
    labels: EffectLabels,
    alpha: float,
    ax: Any,
    *,
    is_curve: bool,
) -> Axes:
    """Draw means with their limits, from an array of shape (groups, 3, len(x))."""
    axes, handles = one_axes(ax), []
    curves = np.where(np.isfinite(curves), curves, np.nan)
    step = min(0.3 if observed else 0.15, 0.7 / len(curves))
    shifts = step * (np.arange(len(curves)) - (len(curves) - 1) / 2)
    dot: dict[str, Any] = {"markersize": 6, "markeredgecolor": "black" if observed else "none"}
    for number, (mean, low, high) in enumerate(curves):
        colour = COLOURS[number]
        if is_curve:
            order = np.argsort(along := np.array(x))
            along, mean, low, high = (values[order] for values in (along, mean, low, high))
            axes.fill_between(along, low, high, color=colour, alpha=0.18, linewidth=0)
            handles += axes.plot(along, mean, color=colour, linestyle=_LINES[number % len(_LINES)])
        else:
            along = np.arange(len(x)) + shifts[number]
            axes.vlines(along, low, high, color=colour, linewidth=1.5)
            handles += axes.plot(along, mean, _MARKERS[number], color=colour, **dot)
    if is_curve:
        _number_axis(axes, along)
    else:
        _name_levels(axes, [plain(level) for level in x])
    bottom, top = _effect_limits(curves, observed.counts if observed else None)
    if observed:
        if not is_curve:  # Spread evenly by the golden ratio, so that equal counts can be seen.
            spread = np.arange(len(observed.x)) * 0.618034 % 1 - 0.5
            observed = observed._replace(
                x=observed.x + shifts[observed.curve] + 0.8 * step * spread
            )
        _draw_rows(axes, observed, top)
    axes.set_ylim(bottom - 0.07 * (top - bottom), top + 0.04 * (top - bottom))
    if labels.legend:
        names, title = [plain(group) for group in labels.groups], plain(labels.legend)
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        axes.legend(handles, names, title=title, frameon=False, alignment="left", **beside)
    axes.set(xlabel=plain(labels.x), ylabel=f"{plain(labels.y)} ({interval_name(alpha)})")
    if labels.notes:
        note = textwrap.fill(plain(" ".join(labels.notes)), _NOTE_LETTERS)
        axes.set_title(note, loc="left", fontsize="small", color=GREY)
    return axes


def _effect_limits(curves: Floats, counts: Floats | None) -> tuple[float, float]:
    """Return the range that shows the means, their bands within reason, and most of the counts."""
    bottom = float(np.nanmin(curves))
    top = float(min(np.nanmax(curves), _WIDEST_BAND * np.nanmax(curves[:, 0])))
    if counts is not None and len(counts):
        most = float(np.quantile(counts, _SHARE_OF_COUNTS, method="higher"))
        bottom, top = min(bottom, counts.min()), max(top, most)
    return bottom, top if top > bottom else bottom + 1


def _draw_rows(axes: Axes, rows: Observed, top: float) -> None:
    """Draw a rug and the counts. One that lies above the axis is a triangle at its edge."""
    crowding = max(1.0, len(rows.x) / 150)
    style: dict[str, Any] = {
        "alpha": max(0.12, 0.45 / crowding**0.25),
        "rasterized": len(rows.x) > MOST_VECTOR_POINTS,
        "zorder": 0.9,
    }
    for number in np.unique(rows.curve):
        chosen = rows.curve == number
        x, style["color"] = rows.x[chosen], COLOURS[number]
        if rows.has_rug:
            slots = np.digitize(at := x.astype(float), np.histogram_bin_edges(at, _RUG_SLOTS))
            places, floor = x[np.unique(slots, return_index=True)[1]], axes.get_xaxis_transform()
            marks: dict[str, Any] = {**style, "alpha": 0.5, "linewidth": 0.8}
            axes.vlines(places, 0, 0.025, transform=floor, **marks)
        if rows.counts is not None:
            y = rows.counts[chosen]
            axes.scatter(x[y <= top], y[y <= top], s=10, linewidths=0, **style)
            axes.scatter(x[y > top], np.minimum(y[y > top], top), s=16, marker="^", **style)


def profile(trace: Trace, name: str, alpha: float, ax: Any, *, is_log: bool) -> Axes:
    """Draw a profile beside the parabola that Wald's interval assumes. `is_log` of log(theta)."""
    from scipy.interpolate import PchipInterpolator

    axes, cut = one_axes(ax), trace.critical**2
    x = np.linspace(trace.values[0], trace.values[-1], 300)
    place = np.exp if is_log else np.asarray
    squares = PchipInterpolator(trace.values, trace.roots)(x) ** 2  # The root is nearly straight.
    axes.plot(place(x), squares, color=BLUE, linewidth=1.6, label="Profile")
    if np.isfinite(trace.centre):
        parabola = ((x - trace.centre) / trace.standard_error) ** 2
        axes.plot(place(x), parabola, color=ORANGE, linewidth=1.1, linestyle="--", label="Wald")
    low, high = place(np.clip(trace.limits, x[0], x[-1]))
    ends = " to ".join(f"{end:.3g}".replace("-", "\N{MINUS SIGN}") for end in place(trace.limits))
    label = f"{interval_name(alpha)}: {ends}".replace("inf", "\N{INFINITY}")
    axes.axvspan(low, high, color=PALE, alpha=0.6, linewidth=0, zorder=0, label=label)
    axes.axhline(cut, **GUIDE)
    axes.set(xlabel=plain(name), ylabel="Likelihood ratio statistic", ylim=(0, 2 * cut))
    axes.margins(x=0)
    axes.legend(loc="upper center", fontsize="small", edgecolor="none", framealpha=1)
    if is_log:
        log_axis(axes, "x")
    return axes


def _drawable(values: Floats, ratio: str | None) -> Floats:
    """Return coefficients or their exponentials, with NaN for those that are not finite."""
    with np.errstate(over="ignore"):
        shown = np.exp(values) if ratio else values
    return np.where(np.isfinite(values) & np.isfinite(shown), shown, np.nan)


def _number_axis(axes: Axes, x: NDArray[Any]) -> None:
    if x.dtype.kind in "MO":
        formatter = require("matplotlib.dates", "plot").ConciseDateFormatter
        axes.xaxis.set_major_formatter(formatter(axes.xaxis.get_major_locator()))
    else:
        axes.locator_params(axis="x", nbins=6, integer=bool((x == np.round(x)).all()))


def _name_levels(axes: Axes, names: list[str]) -> None:
    is_crowded = max(map(len, names)) * len(names) > _LETTERS_ACROSS
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(names)), names, **(slant if is_crowded else {}))
    axes.set_xlim(-0.6, len(names) - 0.4)
