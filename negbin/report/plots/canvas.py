"""The look that the plots share. It is set on their axes, and never in matplotlib's settings."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from negbin.errors import NegbinError, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
BLUE, ORANGE = COLOURS[:2]
GREY, PALE = "#555555", "#E3E3E3"
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": (0, (4, 3)), "zorder": 1}
# Past this many points a vector file grows slow, so they are drawn as an image inside it.
MOST_VECTOR_POINTS = 5_000

# Inches: the text width of a page, and two thirds of it.
_ONE_PLOT = (5.2, 3.6)
_FOUR_PLOTS = (7.6, 6.2)
# The corners of four panels inside one axes, with room for the labels between them.
_QUARTERS = ((0.0, 0.6), (0.59, 0.6), (0.0, 0.0), (0.59, 0.0))
_QUARTER_SIZE = (0.41, 0.4)
_PANELS_ACROSS = 3
# Levels whose names have more letters than this, in all, would run into each other.
_LETTERS_ACROSS = 48
# A log axis gets ticks at these multiples of the powers of ten, by the decades that it spans.
_LOG_TICKS = ((1.0, (1, 1.5, 2, 3, 5, 7)), (2.5, (1, 2, 5)), (4.0, (1, 3)), (np.inf, (1,)))
_LEAST_LOG_DECADES = 0.55
# Evenly stepped ticks crowd toward the top of a log axis, so they are few.
_EVEN_TICKS = 5


def one_axes(ax: Any, height: float = _ONE_PLOT[1]) -> Axes:
    """Return the user's axes, or those of a new figure."""
    pyplot = require("matplotlib.pyplot", "plot")
    if ax is None:
        ax = pyplot.subplots(figsize=(_ONE_PLOT[0], height), layout="constrained")[1]
    if not isinstance(ax, pyplot.Axes):
        raise NegbinError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}")
    axes: Axes = ax
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def four_axes(ax: Any) -> tuple[Any, list[Axes]]:
    """Return what to give back to the user, and the four axes in it."""
    pyplot = require("matplotlib.pyplot", "plot")
    if ax is None:
        ax = pyplot.subplots(2, 2, figsize=_FOUR_PLOTS, layout="constrained")[1]
    if isinstance(ax, pyplot.Axes):
        ax.set_axis_off()
        return ax, [one_axes(ax.inset_axes((*corner, *_QUARTER_SIZE))) for corner in _QUARTERS]
    if np.size(ax) != len(_QUARTERS):
        raise NegbinError(f"ax must be one matplotlib Axes or four, not {np.size(ax)}")
    return ax, [one_axes(each) for each in np.ravel(ax)]


def panels(ax: Any, count: int, size: tuple[float, float], remedy: str) -> tuple[Any, list[Axes]]:
    """Return the user's axes, or new ones of this size each, and the `count` axes among them."""
    if ax is None:
        across = 2 if count == 4 else min(count, _PANELS_ACROSS)
        down = math.ceil(count / across)
        pyplot = require("matplotlib.pyplot", "plot")
        figure = pyplot.figure(figsize=(size[0] * across, size[1] * down), layout="constrained")
        ax = np.array([figure.add_subplot(down, across, number + 1) for number in range(count)])
    if np.size(ax) != count:
        raise NegbinError(f"ax must be {count} matplotlib Axes, not {np.size(ax)}: {remedy}")
    axes = [one_axes(each) for each in np.ravel(ax)]
    return axes[0] if count == 1 else ax, axes


def plain(text: object) -> str:
    """Keep a name from being read as mathematics, as what lies between two dollar signs is."""
    return (f"{text:.4g}" if isinstance(text, float) else str(text)).replace("$", r"\$")


def interval_name(alpha: float) -> str:
    """Return "95% interval" for 0.05."""
    return f"{100 * (1 - alpha):g}% interval"


def log_axis(ax: Axes, name: Literal["x", "y"]) -> None:
    """Make an axis logarithmic, once it has its data, with ticks that read as ordinary numbers."""
    from matplotlib import ticker

    ax.set(**{f"{name}scale": "log"})
    axis = ax.xaxis if name == "x" else ax.yaxis
    decades = abs(np.diff(np.log10(axis.get_view_interval()))[0])
    multiples = next(multiples for most, multiples in _LOG_TICKS if decades <= most)
    is_narrow = decades < _LEAST_LOG_DECADES
    even = ticker.MaxNLocator(_EVEN_TICKS, steps=[1, 2, 5, 10], min_n_ticks=3)
    axis.set_major_locator(even if is_narrow else ticker.LogLocator(subs=multiples))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_locator(ticker.NullLocator())


def number_axis(axes: Axes, x: NDArray[Any]) -> None:
    """Give the horizontal axis ticks that suit these numbers or dates."""
    if x.dtype.kind in "MO":
        dates = require("matplotlib.dates", "plot")
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        axes.locator_params(axis="x", nbins=6, integer=bool((x == np.round(x)).all()))


def name_levels(axes: Axes, names: list[str]) -> None:
    """Name the positions 0, 1, 2... of the horizontal axis."""
    is_crowded = max(map(len, names)) * len(names) > _LETTERS_ACROSS
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(names)), names, **(slant if is_crowded else {}))
    axes.set_xlim(-0.6, len(names) - 0.4)
