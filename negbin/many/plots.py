"""The plots of many responses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, whole_number
from negbin.inference.wald import critical_z
from negbin.report.plots.canvas import BLUE, COLOURS, GREY, GUIDE, ORANGE, log_axis, one_axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Thousands of points stay legible, and a PDF of them stays small.
_POINTS: dict[str, Any] = {"s": 7, "linewidths": 0, "rasterized": True}
_MEAN_COUNT, _LOG_RATIO = "Mean count", r"$\log_2$ ratio"
# A p-value that has underflowed to zero is drawn here.
_LEAST_PVALUE = np.finfo(float).smallest_subnormal
# The height of a response's name, as a share of the axes.
_NAME_HEIGHT = 0.05


@dataclass(frozen=True, repr=False)
class ManyPlots:
    """The plots of `ManyResults.plot`. Each draws on `ax` or a new figure, and returns the axes."""

    _test: Callable[[Any], pd.DataFrame]
    _dispersions: Callable[[], pd.DataFrame]

    def __repr__(self) -> str:
        return "<plots: volcano, ma, dispersion>"

    def volcano(
        self, hypothesis: Any, *, alpha: float = 0.05, names: int = 5, ax: Any = None
    ) -> Axes:
        """Plot each response's p-value against its log2 ratio.

        Parameters
        ----------
        hypothesis
            One coefficient or contrast, as for `ManyResults.test`, or the table that it returned.
        alpha
            Responses whose `padj` is under this are coloured.
        names
            How many of the responses with the smallest p-values to name.
        """
        table, names = self._table(hypothesis), whole_number("names", names, 0)
        heights = -np.log10(np.maximum(table["pvalue"], _LEAST_PVALUE))
        table = table.assign(x=table["log2_ratio"], y=heights)
        axes = _findings(table, alpha, ax)
        axes.axvline(0, **GUIDE)
        axes.set(xlabel=_LOG_RATIO, ylabel=r"$-\log_{10} p$")
        _name(axes, table.nlargest(names, "y"))
        return axes

    def ma(self, hypothesis: Any, *, alpha: float = 0.05, ax: Any = None) -> Axes:
        """Plot each response's log2 ratio against its mean count, with the arguments of `volcano`.

        The cloud should be centred on 0. If it is not, the exposures are probably wrong.
        """
        table = self._table(hypothesis)
        axes = _findings(table.assign(x=table["mean_count"], y=table["log2_ratio"]), alpha, ax)
        axes.axhline(0, **GUIDE)
        axes.set(xlabel=_MEAN_COUNT, ylabel=_LOG_RATIO)
        log_axis(axes, "x")
        return axes

    def dispersion(self, *, ax: Any = None) -> Axes:
        """Plot each response's dispersion, 1 / theta, against its mean count, with any trend."""
        table, axes = self._dispersions().sort_values("mean_count"), one_axes(ax)
        shown = table[table["alpha"] > 0]
        label = "Shrunken estimate" if "trend" in table else "Estimate"
        if n_poisson := (table["alpha"] == 0).sum():
            label += f" ({n_poisson:,} more are 0)"
        axes.scatter(shown["mean_count"], shown["alpha"], c=BLUE, alpha=0.4, label=label, **_POINTS)
        if "trend" in table:
            axes.plot(table["mean_count"], table["trend"], color=ORANGE, label="Trend")
        axes.set(xlabel=_MEAN_COUNT, ylabel=r"Dispersion, $1 / \theta$")
        if len(shown):
            log_axis(axes, "x")
            log_axis(axes, "y")
        _legend(axes)
        return axes

    def _table(self, hypothesis: Any) -> pd.DataFrame:
        is_table = isinstance(hypothesis, pd.DataFrame) and "padj" in hypothesis
        table: pd.DataFrame = hypothesis if is_table else self._test(hypothesis)
        if "log2_ratio" not in table:
            raise NegbinError(
                "this plot needs a log2 ratio, which only one coefficient or contrast has, under "
                "the log link; name one of params.columns, or a difference of two"
            )
        return table.dropna(subset=["log2_ratio", "pvalue"])


def _findings(table: pd.DataFrame, alpha: float, ax: Any) -> Axes:
    """Draw the columns x and y, with the significant responses in colour."""
    critical_z(alpha)  # It refuses a level that is not between 0 and 1.
    axes, is_found = one_axes(ax), table["padj"] < alpha
    kinds = [
        ("Not significant", ~is_found, COLOURS[-1], "o"),
        (f"Adjusted p < {alpha:g}", is_found & ~table["outlier"], BLUE, "o"),
        ("The same, with an outlier", is_found & table["outlier"], ORANGE, "^"),
    ]
    for label, chosen, colour, marker in kinds:
        if chosen.any():
            x, y, label = table["x"][chosen], table["y"][chosen], f"{label} ({chosen.sum():,})"
            axes.scatter(x, y, c=colour, marker=marker, alpha=0.7, label=label, **_POINTS)
    _legend(axes)
    return axes


def _legend(axes: Axes) -> None:
    """Put the legend above the axes, since the points may reach any corner."""
    if axes.get_legend_handles_labels()[0]:
        look: dict[str, Any] = {"frameon": False, "fontsize": "small", "handletextpad": 0.3}
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, markerscale=2, **look)


def _name(axes: Axes, table: pd.DataFrame) -> None:
    """Name points from the top down, on the side toward 0, each below the last on its side."""
    spacing, lowest = _NAME_HEIGHT * np.ptp(axes.get_ylim()), {True: np.inf, False: np.inf}
    shift = _NAME_HEIGHT * np.ptp(axes.get_xlim())
    line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
    backing = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 0.5}
    look: dict[str, Any] = {"va": "center", "fontsize": "x-small", "bbox": backing}
    for name, x, y in table[["x", "y"]].itertuples():
        is_right = bool(x > 0)
        lowest[is_right] = min(y, lowest[is_right] - spacing)
        place = (x - shift if is_right else x + shift, lowest[is_right])
        side, arrow = "right" if is_right else "left", {**line, "relpos": (is_right, 0.5)}
        axes.annotate(plain(name), (x, y), place, ha=side, arrowprops=arrow, **look)
