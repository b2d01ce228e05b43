"""Plots of what a model estimates: coefficients, random effects, profiles and smooths."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from negbin.diagnostics.smooths import SmoothView, smooth_views, smooths_table
from negbin.errors import NegbinError, flag, one_of, read_names
from negbin.families import MEAN
from negbin.formula.spec import EventStudy
from negbin.inference.fitted import Fitted
from negbin.inference.group_effects import variance_components
from negbin.inference.intervals import named_profile
from negbin.inference.wald import critical_t, critical_z
from negbin.matrix import Floats
from negbin.prediction.covariates import covariates, distinct_names
from negbin.prediction.predictions import fewest_df
from negbin.report.plots.canvas import (
    BLUE,
    GREY,
    GUIDE,
    MOST_VECTOR_POINTS,
    ORANGE,
    PALE,
    interval_name,
    log_axis,
    name_levels,
    number_axis,
    one_axes,
    panels,
    plain,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INCHES_A_ROW = 0.28
_MOST_COEFFICIENTS = 400
# More groups than this are drawn without their labels.
_MOST_NAMED = 40
_PROFILE_POINTS = 25
# A profile is drawn this many times as far out, in z, as its interval reaches.
_PROFILE_REACH = 1.35
_PANEL = (3.7, 2.9)
_MOST_PANELS = 24
# More rows than this are thinned, or they would hide the curve and swell the file.
_MOST_POINTS = 3_000
# A surface is left blank this far from the data, as a share of the covariates' ranges.
_TOO_FAR = 0.1


def coefficients(fit: Fitted, names: Any, exponentiate: bool | None, alpha: float, ax: Any) -> Axes:
    """Draw coefficients or their exponentials: in rows, or for an event study against time."""
    model, has_ratios = fit.model, not fit.family.link.is_bounded
    if exponentiate is not None and flag("exponentiate", exponentiate) and not has_ratios:
        raise NegbinError(f"under the {fit.family.link} link a coefficient is no log of a ratio")
    study = _event_study(fit, names)
    if study:
        names = list(study[0].times)
    elif names is None:
        specs = model.specs.items()
        skip = {model.slices[n].start + s.constant for n, s in specs if s.constant is not None}
        names = [n for i, n in enumerate(model.exog_names) if i not in skip] or model.exog_names
    if not (chosen := distinct_names("names", names, model.exog_names, "coefficient")):
        raise NegbinError("there is no coefficient to draw; name one or more")
    is_ratio, quantity = has_ratios and exponentiate in (None, True), "Coefficient"
    if is_ratio:
        is_rates = set(chosen) <= set(model.exog_names[model.slices[MEAN]])
        quantity = "Rate ratio" if is_rates else "exp(coefficient)"
    values = fit.wald.table(alpha)[fit.names.get_indexer(pd.Index(chosen))][:, [0, 4, 5]].T
    with np.errstate(over="ignore"):
        shown = np.exp(values) if is_ratio else values
    shown = np.where(np.isfinite(values) & np.isfinite(shown), shown, np.nan)
    notes = dict.fromkeys(fit.aliased, "aliased") | dict.fromkeys(fit.separated, "separated")
    draw = partial(_against_time, *study) if study else partial(_in_rows, chosen)
    axes = draw(shown, notes, float(is_ratio), ax)
    (axes.set_ylabel if study else axes.set_xlabel)(f"{quantity} ({interval_name(alpha)})")
    if is_ratio:
        log_axis(axes, "y" if study else "x")
    return axes


def _event_study(fit: Fitted, asked: object) -> tuple[EventStudy, Sequence[Any]] | None:
    """Return the term ``i()`` that `asked` names, or else the first over time, with its levels."""
    spec = fit.model.specs[MEAN]
    for study in spec.event_studies:
        (key,) = next(term.variables for term in spec.terms if term.label == study.label)
        levels = spec.levels[key]
        name, time = next(iter(study.times.items()))
        # Text counts as time only where it is crossed with a treatment, as "2010Q1" might be.
        is_over_time = not isinstance(time, str | bool) or ":" in name.partition("::")[2]
        is_named = isinstance(asked, str) and asked in (study.label, study.time)
        if is_named or (asked is None and is_over_time):
            return study, levels
    return None


def _in_rows(
    names: list[str], values: Floats, notes: Mapping[str, str], null: float, ax: Any
) -> Axes:
    """Draw estimates with their lower and upper limits, one below the other."""
    if len(names) > _MOST_COEFFICIENTS:
        raise NegbinError(
            f"{len(names):,} coefficients do not fit on a page (the limit is "
            f"{_MOST_COEFFICIENTS}); name those to draw"
        )
    axes, rows = one_axes(ax, 1.0 + _INCHES_A_ROW * max(len(names), 3)), np.arange(len(names))
    estimate, low, high = values
    axes.axvline(null, **GUIDE)
    axes.hlines(rows, low, high, color=BLUE, linewidth=1.5)
    axes.plot(estimate, rows, "o", color=BLUE, markersize=5)
    where = axes.get_yaxis_transform()
    for row, note in ((row, notes[name]) for row, name in enumerate(names) if name in notes):
        axes.text(0.02, row, note, transform=where, color=GREY, va="center", style="italic")
    axes.set_yticks(rows, [plain(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="y", color=PALE, linewidth=0.6)
    axes.set_axisbelow(True)
    return axes


def _against_time(
    study: EventStudy,
    levels: Sequence[Any],
    values: Floats,
    notes: Mapping[str, str],
    null: float,
    ax: Any,
) -> Axes:
    """Draw estimates with their limits against time, and the reference periods at no effect."""
    axes = one_axes(ax)
    is_named = any(isinstance(time, str | bool) for time in levels)
    places = np.arange(len(levels)) if is_named else pd.Index(levels).to_numpy()
    estimated, reference = (
        places[[levels.index(time) for time in times]]
        for times in (study.times.values(), study.references)
    )
    estimate, low, high = values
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
        name_levels(axes, [plain(time) for time in levels])
    else:
        number_axis(axes, places)
    axes.set_xlabel(plain(study.time))
    return axes


def random_effects(fit: Fitted, name: str | None, effect: str | None, alpha: float, ax: Any) -> Any:
    """Draw a panel for each chosen effect of each chosen term, with the groups in order."""
    terms, found = variance_components(fit), {}
    names = list(terms) if name is None else [one_of("name", name, terms)]
    if effect is not None:
        one_of("effect", effect, {e: None for key in names for e in terms[key].sd.index})
    for key in names:
        table, effects = terms[key].effects, terms[key].sd.index
        modes, sds = table.to_numpy().T.reshape(2, len(effects), -1)
        for label, mode, margin in zip(effects, modes, critical_z(alpha) * sds, strict=True):
            if effect in (None, label):
                found[f"{key}: {label}"] = table.index, mode, margin
    most_named = max(len(groups) * (len(groups) <= _MOST_NAMED) for groups, _, _ in found.values())
    size = 2.8 + 1.6 / min(len(found), 3), max(3.0, 1.0 + 0.13 * most_named)
    remedy = "one for each effect; or choose one, as in plot.random('site', 'Intercept')"
    given, all_axes = panels(ax, len(found), size, remedy)
    for axes, (title, (groups, modes, margins)) in zip(all_axes, found.items(), strict=True):
        order, rows = np.argsort(modes), np.arange(len(modes))
        is_named = len(rows) <= _MOST_NAMED
        style: dict[str, Any] = {"rasterized": len(rows) > MOST_VECTOR_POINTS}
        modes, margins = modes[order], margins[order]
        axes.axvline(0, **GUIDE)
        axes.hlines(rows, modes - margins, modes + margins, BLUE, lw=1, alpha=0.45, **style)
        axes.plot(modes, rows, "o", color=BLUE, markersize=3.5 if is_named else 1.5, **style)
        axes.set_title(plain(title), loc="left")
        axes.set_xlabel(f"Effect ({interval_name(alpha)})")
        axes.locator_params(axis="x", nbins=4)
        if is_named:
            labels = (":".join(map(str, g)) if isinstance(g, tuple) else g for g in groups[order])
            axes.set_yticks(rows, [*map(plain, labels)], fontsize="small")
        else:
            axes.set(yticks=[], ylabel=f"{len(rows):,} groups, in order")
    return given


def profile(fit: Fitted, name: str, alpha: float, refit_theta: bool | None, ax: Any) -> Axes:
    """Draw a profile beside the parabola that Wald's interval assumes. Theta's is of its log."""
    from scipy.interpolate import PchipInterpolator

    trace = named_profile(fit, name, refit_theta)
    if np.isnan(z := critical_t(alpha, trace.df)):
        raise NegbinError(" ".join(fit.untestable_notes))
    is_theta = name not in fit.model.exog_names
    with np.errstate(all="ignore"):
        limits = trace.interval(z)
        low, high = _window(trace.interval(_PROFILE_REACH * z), trace.centre, trace.scale)
        values = np.linspace(low, high, _PROFILE_POINTS)
        roots = np.array([trace.root(value) for value in values.tolist()])
    values, roots = values[~np.isnan(roots)], roots[~np.isnan(roots)]
    axes, cut = one_axes(ax), z**2
    x = np.linspace(values[0], values[-1], 300)
    place = np.exp if is_theta else np.asarray
    squares = PchipInterpolator(values, roots)(x) ** 2  # The root is nearly straight.
    axes.plot(place(x), squares, color=BLUE, linewidth=1.6, label="Profile")
    if np.isfinite(trace.centre):
        parabola = ((x - trace.centre) / trace.scale) ** 2
        axes.plot(place(x), parabola, color=ORANGE, linewidth=1.1, linestyle="--", label="Wald")
    low, high = place(np.clip(limits, x[0], x[-1]))
    ends = " to ".join(f"{end:.3g}".replace("-", "\N{MINUS SIGN}") for end in place(limits))
    label = f"{interval_name(alpha)}: {ends}".replace("inf", "\N{INFINITY}")
    axes.axvspan(low, high, color=PALE, alpha=0.6, linewidth=0, zorder=0, label=label)
    axes.axhline(cut, **GUIDE)
    axes.set(xlabel=plain(name), ylabel="Likelihood ratio statistic", ylim=(0, 2 * cut))
    axes.margins(x=0)
    axes.legend(loc="upper center", fontsize="small", edgecolor="none", framealpha=1)
    if is_theta:
        log_axis(axes, "x")
    return axes


def _window(limits: tuple[float, float], centre: float, scale: float) -> tuple[float, float]:
    """Return the range to draw. A side on which the profile never falls gets a few steps."""
    known = [value for value in (*limits, centre) if np.isfinite(value)] or [0.0]
    reach = max(known) - min(known) if np.isfinite(centre) else 5 * scale
    low, high = limits
    return (
        low if np.isfinite(low) else min(known) - reach,
        high if np.isfinite(high) else max(known) + reach,
    )


def smooths(fit: Fitted, names: Any, residuals: bool, alpha: float, ax: Any) -> Any:
    """Draw each of the named smooths in a panel."""
    edf = {str(label): edf for label, edf in smooths_table(fit)["edf"].items()}
    chosen = list(edf) if names is None else read_names("smooth", names, list(edf))
    if not chosen:
        raise NegbinError("there is no smooth to draw; name one or more")
    views, reach = [*smooth_views(fit, chosen)], critical_t(alpha, fewest_df(fit))
    if ax is None and len(views) > _MOST_PANELS:
        raise NegbinError(f"{len(views)} smooths do not fit on a page; name up to {_MOST_PANELS}")
    for view in views:
        if len(view.axes) > 2:
            raise NegbinError(f"{view.label} has too many covariates to draw; use plot.effect()")
    given, all_axes = panels(ax, len(views), _PANEL, "one for each smooth that is drawn")
    for view, axes in zip(views, all_axes, strict=True):
        title = f"{plain(view.label)}, edf {edf[view.label]:.1f}"
        grid = _with_dates(fit, view, view.axes)
        rows = _with_dates(fit, view, view.points[:, _thinned(view)])
        if len(grid) == 1:
            _curve(axes, view, grid[0], rows[0], float(reach), residuals=residuals)
            axes.set_ylabel(f"Effect ({interval_name(alpha)})")
        else:
            _surface(axes, view, grid, rows)
        number_axis(axes, grid[0])
        axes.set_xlabel(plain(view.names[0]))
        axes.set_title(title, loc="left", fontsize="medium")
    return given


def _with_dates(fit: Fitted, view: SmoothView, values: Iterable[Floats]) -> list[Any]:
    """Return values of a smooth's covariates, with dates and times as such and not as numbers."""
    known, pairs = covariates(fit), zip(view.names, values, strict=True)
    return [known[name].from_numbers(x) if name in known else x for name, x in pairs]


def _curve(
    axes: Axes, view: SmoothView, x: Any, rows: Any, reach: float, *, residuals: bool
) -> None:
    low, high = view.values - reach * view.errors, view.values + reach * view.errors
    axes.axhline(0, **GUIDE)
    axes.fill_between(x, low, high, color=BLUE, alpha=0.2, linewidth=0, zorder=2)
    axes.plot(x, view.values, color=BLUE, linewidth=1.8, zorder=3)
    if residuals and view.residuals is not None:
        partial = view.residuals[_thinned(view)]
        axes.scatter(rows, partial, s=6, color=GREY, alpha=0.35, linewidths=0, zorder=1)
        # Working residuals have a long upper tail, which would flatten the curve.
        ends = np.r_[np.nanquantile(partial, [0.01, 0.97]), low, high]
        margin = 0.08 * (np.nanmax(ends) - np.nanmin(ends)) or 1.0
        axes.set_ylim(np.nanmin(ends) - margin, np.nanmax(ends) + margin)
    rug: dict[str, Any] = {"color": GREY, "alpha": 0.5, "linewidth": 0.5}
    axes.vlines(rows, 0, 0.025, transform=axes.get_xaxis_transform(), **rug)


def _surface(axes: Axes, view: SmoothView, grid: list[Any], rows: list[Any]) -> None:
    from scipy.spatial import KDTree

    spans = np.ptp(view.points, axis=1)
    nodes = np.stack(np.meshgrid(*view.axes, indexing="ij"), axis=-1)
    distances, _ = KDTree(view.points.T / spans).query(nodes / spans)
    values = np.ma.masked_where(distances > _TOO_FAR, view.values).T
    most = abs(values).max() or 1.0
    filled = axes.contourf(*grid, values, 12, cmap="RdBu_r", vmin=-most, vmax=most)
    axes.contour(filled, colors=GREY, linewidths=0.4)
    axes.scatter(rows[0], rows[1], s=2, color="black", alpha=0.4, linewidths=0)
    axes.figure.colorbar(filled, ax=axes, label="Effect")
    axes.set_ylabel(plain(view.names[1]))


def _thinned(view: SmoothView) -> slice:
    return slice(None, None, math.ceil(view.points.shape[1] / _MOST_POINTS))
