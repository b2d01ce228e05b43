"""The plot of the mean against a variable, with the rows that it was fitted to."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from negbin.errors import NegbinError, flag, one_of
from negbin.families import MEAN
from negbin.fitting import is_informative
from negbin.formula.columns import floats, read_column
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats, Indices
from negbin.model.source import MemorySource
from negbin.prediction.covariates import Conditions, covariates, distinct_names, variable_names
from negbin.prediction.estimates import Estimates
from negbin.prediction.means import emmeans
from negbin.report.plots.canvas import (
    COLOURS,
    GREY,
    MOST_VECTOR_POINTS,
    interval_name,
    name_levels,
    number_axis,
    one_axes,
    plain,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_POINTS = 100
_MOST_CURVES = 8
_QUARTILES = (0.25, 0.5, 0.75)
# So that groups can be told apart in grey too.
_MARKERS = "os^Dv<>P"
_LINES = ("-", "--", "-.", ":")
_NOTE_LETTERS = 60
# A rug has at most this many marks, which is more than a printer can tell apart.
_RUG_SLOTS = 5_000
# A band that reaches past this many times the highest mean is cut off, to leave the curve readable.
_WIDEST_BAND = 2.5
# The axis takes in this share of the counts. A long tail would flatten the curve.
_SHARE_OF_COUNTS = 0.98


class Observed(NamedTuple):
    """The fitted rows in an effect plot: each one's place, its curve, and its count if drawn."""

    x: NDArray[Any]
    curve: Indices
    counts: Floats | None
    has_rug: bool


def effect(
    conditions: Conditions,
    variable: str,
    by: str | None,
    points: bool,
    rug: bool | None,
    alpha: float,
    ax: Any,
) -> Axes:
    """Draw marginal means against a variable: a curve for a number, and points for a factor."""
    fit = conditions.fit
    known = variable_names(fit.model.specs)
    names = distinct_names("effect", [variable, *([by] if by else [])], known)
    is_curve = covariates(fit)[variable].is_continuous
    if one_of("rug", rug, (None, True, False)) and not is_curve:
        raise NegbinError(f"{variable!r} has levels, so it has no rug; use points=True")
    if not flag("points", points) and rug is None:
        rug = is_curve and isinstance(fit.model.source, MemorySource)
    conditions = replace(conditions, at=_curve_values(fit, variable, by, conditions.at))
    means = emmeans(conditions, names, None, "outer", "mean")
    values, curves = _curves(means, names, alpha)
    drawn, observed = dict(zip(names, values, strict=True)), None
    if points or rug:
        observed = _observed(fit, drawn, means.offset, points=points, rug=bool(rug))
    axes = one_axes(ax)
    handles = _draw_means(axes, values[0], curves, observed, is_curve=is_curve)
    if by:
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        axes.legend(handles, [*map(plain, values[-1])], title=plain(by), alignment="left", **beside)
    response = fit.model.endog_names or "count"
    quantity = f"{'Rate of' if means.heading == 'rate' else 'Mean'} {response}"
    axes.set(xlabel=plain(variable), ylabel=f"{plain(quantity)} ({interval_name(alpha)})")
    if means.notes:
        note = textwrap.fill(plain(" ".join(means.notes)), _NOTE_LETTERS)
        axes.set_title(note, loc="left", fontsize="small", color=GREY)
    return axes


def _draw_means(
    axes: Axes, x: Sequence[Any], curves: Floats, observed: Observed | None, *, is_curve: bool
) -> list[Any]:
    """Draw means with their limits, of shape (groups, 3, len(x)), and return their handles."""
    curves, handles = np.where(np.isfinite(curves), curves, np.nan), []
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
        number_axis(axes, along)
    else:
        name_levels(axes, [plain(level) for level in x])
    bottom, top = _effect_limits(curves, observed.counts if observed else None)
    if observed:
        if not is_curve:  # Spread evenly by the golden ratio, so that equal counts can be seen.
            spread = np.arange(len(observed.x)) * 0.618034 % 1 - 0.5
            observed = observed._replace(
                x=observed.x + shifts[observed.curve] + 0.8 * step * spread
            )
        _draw_rows(axes, observed, top)
    axes.set_ylim(bottom - 0.07 * (top - bottom), top + 0.04 * (top - bottom))
    return handles


def _curve_values(
    fit: Fitted, variable: str, by: str | None, at: Mapping[str, Any]
) -> dict[str, Any]:
    """Add to `at` a fine grid for a number along the axis, and quartiles for one in `by`."""
    known, given = covariates(fit), dict(at)
    if known[variable].is_continuous and variable not in given:
        steps = np.linspace(known[variable].span[0], known[variable].span[-1], _CURVE_POINTS)
        given[variable] = [*np.unique(np.asarray(known[variable].from_numbers(steps)))]
    if by and by not in given and known[by].is_continuous:
        source = fit.model.source.in_memory("plot.effect() without at=")
        x, counts = source.frame.per_row(by, "by"), source.rows.frequencies
        quartiles = np.quantile(x, _QUARTILES, method="inverted_cdf", weights=counts)
        given[by] = [*np.asarray(known[by].from_numbers(np.unique(quartiles).astype(float)))]
    return given


def _curves(means: Estimates, names: list[str], alpha: float) -> tuple[list[list[Any]], Floats]:
    """Return the values of each of `names`, and an array of shape (groups, 3, values of x)."""
    table = means.summary_frame(alpha)[["rate", "ci_lower", "ci_upper"]]
    if not (table["rate"] > 0).any():
        raise NegbinError(
            "every mean is zero or undetermined, as when the average takes in a separated "
            "level or an empty cell; choose other levels with at="
        )
    # The factors that the first variable is nested in follow it in the index, and are left out.
    table = table.set_index([table.index.get_level_values(name) for name in names])
    if table.index.has_duplicates:
        raise NegbinError(f"{names[0]!r} is nested in another factor; name that one in by=")
    x, *groups = values = [table.index.unique(name).tolist() for name in names]
    if groups:
        if len(groups[0]) > _MOST_CURVES:
            raise NegbinError(
                f"{names[1]!r} has {len(groups[0])} values, and at most {_MOST_CURVES} curves can "
                f"be told apart; choose some with at={{{names[1]!r}: [...]}}"
            )
        table = table.reindex([(value, group) for group in groups[0] for value in x])
    return values, table.to_numpy().reshape(-1, len(x), 3).transpose(0, 2, 1)


def _observed(
    fit: Fitted, drawn: Mapping[str, list[Any]], offset: float | None, *, points: bool, rug: bool
) -> Observed:
    """Place the fitted rows among the values that are `drawn`, and leave out the others."""
    source, known = fit.model.source.in_memory("points= or rug="), covariates(fit)
    fit.model.source.refuse_changed_data()
    table, rows = source.frame.table.take(source.frame.rows), source.rows

    def numbers(name: str) -> tuple[Floats, Floats]:
        column, grid = np.asarray(table.column(name)), np.asarray(read_column(drawn[name], name))
        return floats(column), floats(grid.astype(column.dtype) if grid.dtype.kind == "M" else grid)

    def codes(name: str) -> Indices:
        return source.frame.grouping(name).codes_in(drawn[name])

    variable, *by = drawn
    if known[variable].is_continuous:
        along, (x, grid) = np.asarray(table.column(variable)), numbers(variable)
        is_drawn = (grid.min() <= x) & (x <= grid.max())
    else:
        along = codes(variable)
        is_drawn = along >= 0
    curve = np.zeros(len(along), dtype=np.intp)
    if by and known[by[0]].is_continuous:  # A row takes the colour of the nearest curve.
        curve = abs(np.subtract.outer(*numbers(by[0]))).argmin(axis=1)
    elif by:
        curve = codes(by[0])
    is_drawn &= (curve >= 0) & is_informative(rows).ravel()
    counts = rows.y[0][is_drawn]
    if offset is not None and not fit.family.link.is_bounded:
        counts = counts * np.exp(offset - rows.offsets[MEAN][0][is_drawn])
    return Observed(along[is_drawn], curve[is_drawn], counts if points else None, rug)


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
