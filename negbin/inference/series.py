"""Rows in order of time: Newey and West's sandwich, and autocorrelations."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError, NegbinError, whole_number
from negbin.families import MEAN
from negbin.fitting import Block, Blocks, Estimate, MemoryBlocks, informative_rows
from negbin.inference.clusters import Way, extra_codes, totals_within
from negbin.matrix import Floats, Indices, Matrix
from negbin.model import Regression
from negbin.model.options import TIME_KEY, grouping_name

# In days: the shortest month, the average one, and a day that daylight saving has shortened.
_SHORTEST_MONTH, _MONTH, _SHORTEST_DAY = 28, 365.2425 / 12, 23 / 24
_SECONDS_A_DAY = 86_400
# Numbers that begin with one of these years may be dates, in the format that has as many digits.
_YEARS = range(1700, 2200)
_DATE_FORMATS = {
    6: "%Y%m",
    7: "%Y%j",
    8: "%Y%m%d",
    10: "%Y%m%d%H",
    12: "%Y%m%d%H%M",
    14: "%Y%m%d%H%M%S",
}
# Numbers of five or six digits that are not quarters or months may be seasons or weeks.
_MOST_A_YEAR = {5: 3, 6: 53}
# With fewer periods than this, z tests on HAC errors reject far too often.
_FEW_PERIODS = 30
# A plot has no room for more lags than this.
_MOST_DRAWN_LAGS = 1_000


@dataclass(frozen=True, eq=False, repr=False)
class Periods:
    """The times of the rows, for Newey and West's (1987) sandwich.

    Where times repeat, each period's scores are summed first (Driscoll and Kraay, 1998).

    Attributes
    ----------
    order
        How a summary says what orders the rows.
    steps
        The time of each code, in periods.
    maxlags
        The longest lag that counts, or None to choose it from the scores.
    """

    order: str
    steps: Floats
    maxlags: int | None
    rows: Blocks

    def __str__(self) -> str:
        return f"a series {self.order}"

    def caveats(self) -> tuple[str, ...]:
        """Return what a summary should say of a series that is short."""
        if len(self.steps) >= _FEW_PERIODS:
            return ()
        return (
            f"With only {len(self.steps)} periods, HAC errors are too small and their tests reject "
            "too often. For a short panel of independent units, use cluster= instead of time=.",
        )

    def meat(self, estimate: Estimate, by_row: Callable[[Block], Matrix]) -> tuple[Floats, int]:
        """Return the meat under Bartlett's weights, 1 - lag / (maxlags + 1), and `maxlags`.

        Two periods share that fraction of the windows of length maxlags + 1. So the meat is the
        mean square of a moving sum, which changes only where a period enters or leaves.
        The scores `by_row` begin with those of the parameters.
        """
        way = Way(1.0, partial(extra_codes, TIME_KEY), n_units=len(self.steps))
        ((codes, sums),) = totals_within(self.rows, [way], by_row)
        steps, scores = self.steps[codes], sums.to_numpy()
        maxlags = _chosen_lags(estimate, steps, scores) if self.maxlags is None else self.maxlags
        if maxlags > (span := round(np.ptp(steps)) + 1):  # The scores sum to zero.
            raise NegbinError(
                f"maxlags={maxlags} is more than the {span:,} periods that the series spans, which "
                "would shrink the errors toward zero; give fewer periods, or leave it out"
            )
        changes = np.concatenate([steps, steps + maxlags + 1])
        order = np.argsort(changes, kind="stable")
        moving = np.cumsum(np.concatenate([scores, -scores])[order[:-1]], axis=0)
        return moving.T * (np.diff(changes[order]) / (maxlags + 1)) @ moving, maxlags


def read_periods(model: Regression, time: Any, maxlags: Any, purpose: str) -> Periods:
    """Order a model's rows by `time`, or else take each as the period after the one before."""
    source = model.source.in_memory(purpose)
    rows = source.rows
    if time is not None:
        name, factor = grouping_name(time), source.factor(time, TIME_KEY)
        order, codes = f"by {name or 'time'}", factor.codes
        steps = _in_periods(factor.levels, repr(name) if name else "time=")
    elif source.frame.freq_weights is None:
        order, codes = "in the order of the rows", np.arange(rows.n_rows)
        steps = codes.astype(float)
    else:
        raise NegbinError(f"rows repeated by freq_weights= have no order, so {purpose} needs time=")
    maxlags = None if maxlags is None else whole_number("maxlags", maxlags, 0)
    timed = replace(rows, extras={**rows.extras, TIME_KEY: codes})
    return Periods(order, steps, maxlags, MemoryBlocks.from_rows(informative_rows(timed)))


def autocorrelations(
    periods: Periods, residuals: Callable[[Block], Floats]
) -> tuple[Floats, Floats]:
    """Return the autocorrelation at each lag from 1, and its standard error under independence.

    A period's residuals are pooled to one of the same variance. Without gaps this is R's ``acf``.
    """
    rows = periods.rows.collect("plot.acf()")
    seen, codes = np.unique(extra_codes(TIME_KEY, rows), return_inverse=True)
    totals, counts = (np.bincount(codes, v * rows.frequencies) for v in (residuals(rows), 1))
    steps, series = periods.steps[seen], totals / np.sqrt(counts)
    maxlags = int(10 * math.log10(len(series))) if periods.maxlags is None else periods.maxlags
    lags = np.arange(
        1, min(whole_number("maxlags", maxlags, 1, _MOST_DRAWN_LAGS), round(np.ptp(steps))) + 1
    )
    series -= series.mean()
    pairs = _lagged_products(steps, np.ones(len(series)), lags)
    correlations = _lagged_products(steps, series, lags) / (series @ series)
    return np.where(pairs > 0, correlations, np.nan), np.sqrt(pairs) / len(series)


def _lagged_products(steps: Floats, values: Floats, lags: Indices) -> Floats:
    """Sum the products of the values that are each of `lags` apart. A gap counts as zero."""
    steps, positions = np.unique(steps.round(), return_inverse=True)
    values, products = np.bincount(positions, values).astype(float), np.zeros(len(lags))
    for index, lag in enumerate(lags):
        later = np.searchsorted(steps, steps + lag).clip(max=len(steps) - 1)
        products[index] = values @ np.where(steps[later] == steps + lag, values[later], 0.0)
    return products


def _in_periods(times: Any, name: str) -> Floats:
    """Express numbers or dates in periods. A period is the longest step that fits their spacing."""
    values = pd.Index(times, tupleize_cols=False).infer_objects()
    if values.inferred_type == "string" and values.str.fullmatch(r"\d+").all():
        values = values.astype(float)
    if values.dtype.kind in "iuf":
        values = _coded_dates(values, name)
    if values.dtype.kind in "iuf":
        elapsed = (values - values.min()).to_numpy(float)
    else:
        elapsed = _elapsed(values, name)
    gaps = np.diff(np.unique(elapsed))
    if not len(gaps) or not np.isfinite(gaps).all():
        raise DataError(f"{name} must hold at least two times, all finite")
    period = gaps.min() if (gaps % 1).any() else np.gcd.reduce(gaps.astype(np.int64))
    return np.asarray(elapsed / period)


def _coded_dates(numbers: pd.Index[Any], name: str) -> Any:
    """Read numbers such as 200112, 20011231 or 2001.4 as dates, if every one of them is a date."""
    values = numbers.to_numpy(float)
    scales = (1, 10, 100) if values.max() < _YEARS.stop else (1,)
    scale = next((s for s in scales if np.array_equal((values * s).round() / s, values)), np.nan)
    if not 0 < values.min() * scale < values.max() * scale < 10 ** max(_DATE_FORMATS):
        return numbers
    codes = (values * scale).round().astype(np.int64)
    n_digits, step = len(str(codes.max())), np.diff(np.unique(codes)).min()
    if scale == 100 and step >= 100 // 12:  # Fractions of a year, a month or more apart.
        return numbers
    years, rest = np.divmod(codes, 10 ** max(n_digits - 4, 0))
    has_years = _YEARS.start <= years.min() <= years.max() < _YEARS.stop
    # 200112 is also a day of 2020, so two-digit years are read only where four make no sense.
    is_short = n_digits == 6 and (not has_years or np.ptp(years // 100))
    ends_in_days = (codes % 100).max() <= 31  # That spares a long counter from being parsed.
    if is_short and ends_in_days and (dates := _as_dates(codes, "%y%m%d")).notna().all():
        return dates
    if not (has_years and np.ptp(rest)):
        return numbers
    if n_digits == 5 and rest.min() > 0 and rest.max() == 4:
        return pd.Index(4 * years + rest)
    if layout := _DATE_FORMATS.get(n_digits):
        dates = _as_dates(codes, layout)
        if dates.notna().all() and (dates.year == years).all():
            return dates
    counts_from_first = rest.min() > 0 or scale == step == 1  # Weeks may begin with 00.
    if np.ptp(years) and counts_from_first and rest.max() <= _MOST_A_YEAR.get(n_digits, 0):
        raise DataError(
            f"{name} seems to hold a year and then a week or a season, as in {numbers.max()}, or "
            "a date with a two-digit year, so the gaps between its times are unclear; give dates, "
            "or number the periods 1, 2, 3 and so on"
        )
    return numbers


def _as_dates(codes: Indices, layout: str) -> pd.DatetimeIndex:
    return pd.to_datetime(pd.Index(codes).astype(str), format=layout, errors="coerce")


def _elapsed(values: pd.Index[Any], name: str) -> Floats:
    """Count days; or seconds if the times are closer, or months if they are whole months apart."""
    if values.inferred_type == "string":  # Quarters and weeks, as pandas writes its periods.
        values = values.str.replace(r"(?<=^\d{4})-?Q([1-4])$", _first_month, regex=True)
        values = values.str.replace(r"/\d{4}-\d\d-\d\d$", "", regex=True)
    try:
        dates = pd.to_datetime(values, format="ISO8601", utc=True)
    except (TypeError, ValueError):
        raise DataError(
            f"{name} must hold numbers or dates, to put the rows in order, but it has "
            f"{values[0]!r}; convert it, as with pd.to_datetime"
        ) from None
    moments = dates.to_numpy("datetime64[us]")  # A span in nanoseconds overflows after 292 years.
    days = (moments - moments.min()) / np.timedelta64(1, "D")
    if np.diff(np.unique(days)).min(initial=np.inf) < _SHORTEST_DAY * (1 - 1e-9):
        return np.asarray(np.round(days * _SECONDS_A_DAY, 3))
    gaps = np.diff(np.unique(days.round()))
    is_monthly = len(gaps) and gaps.min() >= _SHORTEST_MONTH and (gaps % gaps.min()).any()
    return np.asarray(np.round(days / _MONTH if is_monthly else days))


def _first_month(quarter: re.Match[str]) -> str:
    return f"-{3 * int(quarter[1]) - 2:02}"


def _chosen_lags(estimate: Estimate, steps: Floats, scores: Floats) -> int:
    """Apply Newey and West's (1994) rule to the sum of the slopes' scores, as R's does.

    Smooths take the slow part out of the scores, which the rule would answer with long lags and
    errors that are too small. They get the lags that the rule starts from.
    """
    first = int(4 * (len(steps) / 100) ** (2 / 9))
    if estimate.has_smooths:
        return first
    kept = estimate.problem.bases[MEAN].kept
    is_slope = estimate.data.reduce(lambda block: _differs_from_one(block.matrices[MEAN]))[kept] > 0
    weights = 1.0 * (is_slope | ~is_slope.any())
    in_params = np.linalg.pinv(estimate.jacobian(MEAN)[kept]) @ weights
    series = scores[:, : len(in_params)] @ in_params
    lags = np.arange(first + 1)
    products = _lagged_products(steps, series, lags)
    total = 2 * products.sum() - products[0]
    ratio = 2 * (lags @ products) / total if total else 0.0
    return int(min(1.1447 * (ratio**2 * len(steps)) ** (1 / 3), np.ptp(steps)))


def _differs_from_one(design: Matrix) -> Floats:
    """Return each column's sum of (x - 1)^2, which is zero for an intercept."""
    ones = np.ones((1, design.n_rows))
    return np.asarray(design.gram(ones)[0].diagonal() - 2 * design.project(ones)[0] + design.n_rows)
