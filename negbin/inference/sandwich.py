"""The meat of a sandwich covariance: the spread of the scores of rows, units or times."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError, listed
from negbin.families import MEAN
from negbin.fitting import Block, Blocks, Estimate
from negbin.fitting.problem import informative_rows
from negbin.inference.clusters import (
    Way,
    crossed_codes,
    distinct_codes,
    extra_codes,
    totals_within,
)
from negbin.inference.leverage import leverage
from negbin.matrix import Floats, Indices, Matrix
from negbin.model.options import CLUSTER_KEYS, STRATA_KEY, TIME_KEY

# The power of 1 - leverage that divides each row's score.
_LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}
# Nearer to 1 than this, 1 - leverage is rounding.
_FULL_LEVERAGE = 1 - 1e-9
# In days: the shortest month, the average one, and a day that daylight saving has shortened.
_SHORTEST_MONTH, _MONTH, _SHORTEST_DAY = 28, 365.2425 / 12, 23 / 24


def meat(rows: Blocks, ways: Sequence[Way], scores: Callable[[Block], Matrix]) -> Floats:
    """Return the sum, over some ways to form units, of the units' squared scores."""
    grouped = [way for way in ways if way.codes]
    totals = totals_within(rows, grouped, scores) if grouped else []
    terms = [
        way.factor * sums.gram(np.ones((1, sums.n_rows)))[0]
        for way, (_, sums) in zip(grouped, totals, strict=True)
    ]

    def of_rows(way: Way, block: Block) -> Floats:
        weights = way.weights(block)
        squares = np.ones(block.n_rows) if weights is None else np.square(weights)
        return np.asarray(way.factor * scores(block).gram(squares[None])[0])

    terms += [rows.reduce(partial(of_rows, way)) for way in ways if not way.codes]
    return sum(terms[1:], terms[0])


def row_way(estimate: Estimate, kind: str) -> Way:
    """Return the rows as independent units, with the factor n / (n - k) for HC1."""
    if kind != "HC1":
        return Way(1.0)
    if estimate.df_resid <= 0:
        raise DataError("HC1 needs more rows than coefficients; simplify the model")
    return Way(estimate.nobs / estimate.df_resid)


def inflation(estimate: Estimate, kind: str) -> Callable[[Block], Floats | None]:
    """Return the function from a block to the factor by which HC2 or HC3 raises its residuals.

    Leverage shrinks the residual of the mean alone, not a row's score for theta.
    """
    if kind not in _LEVERAGE_POWERS:
        return lambda block: None
    hat = leverage(estimate)

    def of_block(block: Block) -> Floats:
        if ((values := hat(block)) > _FULL_LEVERAGE).any():
            raise DataError(
                "HC2 and HC3 divide by 1 - leverage, and some row has a leverage of 1, as the only "
                "row of a level does; merge such levels, or use cov_type='HC1'"
            )
        return np.asarray((1 - values) ** -_LEVERAGE_POWERS[kind])

    return of_block


@dataclass(frozen=True)
class Survey:
    """A sample of clusters, or of rows, drawn with replacement within strata (Binder, 1983).

    The fitted rows may be a domain. A sampled unit that has none of them has a score of zero.

    Attributes
    ----------
    names
        What to call the strata and the clusters, if there are any, by the key of their codes.
    strata, sizes
        The sorted codes of the strata, and the number of units that were sampled in each.
    n_units, n_strata
        How many of each have fitted rows.
    """

    names: dict[str, str | None]
    strata: Indices = field(compare=False, repr=False)
    sizes: Floats = field(compare=False, repr=False)
    n_units: float
    n_strata: int
    rows: Blocks = field(compare=False, repr=False)

    @classmethod
    def from_rows(cls, names: dict[str, str | None], rows: Blocks, sample: pd.DataFrame) -> Survey:
        """Take the `sample` of `Source.whole_sample`, and refuse a stratum that has one unit."""
        rows, sample = rows.apply(informative_rows), sample.sort_index()
        (strata,) = distinct_codes(rows, [partial(_stratum_codes, tuple(names))])
        sample = sample.loc[strata]
        _refuse_lone_units(names, sample["label"][sample["size"] < 2].tolist())
        if CLUSTER_KEYS[0] in names:
            n_units: float = len(distinct_codes(rows, [partial(_unit_codes, tuple(names))])[0])
        else:
            n_units = rows.reduce(lambda block: float(block.frequencies.sum()))
        return cls(names, strata, sample["size"].to_numpy(float), n_units, len(strata), rows)

    def __str__(self) -> str:
        def counted(count: float, noun: str, key: str) -> str:
            name = self.names.get(key)
            return f"{count:,.12g} {noun}" + (f" of {name}" if name else "")

        noun = "clusters" if CLUSTER_KEYS[0] in self.names else "rows"
        text = counted(self.n_units, noun, CLUSTER_KEYS[0])
        if STRATA_KEY in self.names:
            text += f" in {counted(self.n_strata, 'strata', STRATA_KEY)}"
        sampled = self.sizes.sum()
        return text + (f", a domain of {sampled:,.12g} sampled" if sampled > self.n_units else "")

    @property
    def df(self) -> float:
        """The design's degrees of freedom; NaN if it has none."""
        return float(self.n_units - self.n_strata) if self.n_units > self.n_strata else math.nan

    @property
    def ways(self) -> list[Way]:
        """For n units in a stratum, n / (n - 1) times their squares about the stratum's mean."""
        keys, strata, sizes = tuple(self.names), self.strata, self.sizes
        stratum_codes = partial(_stratum_codes, keys)

        def by_stratum(squares: Floats, block: Block) -> Floats:
            return np.asarray(np.sqrt(squares)[np.searchsorted(strata, stratum_codes(block))])

        unit_codes = partial(_unit_codes, keys) if CLUSTER_KEYS[0] in keys else None
        return [
            Way(1.0, unit_codes, partial(by_stratum, sizes / (sizes - 1))),
            Way(-1.0, stratum_codes, partial(by_stratum, 1 / (sizes - 1))),
        ]


def _stratum_codes(keys: tuple[str, ...], block: Block) -> Indices:
    return extra_codes(STRATA_KEY, block) if STRATA_KEY in keys else np.zeros(block.n_rows, np.intp)


def _unit_codes(keys: tuple[str, ...], block: Block) -> Indices:
    """A cluster's label need only tell it from the others of its stratum."""
    return crossed_codes(keys, block) if len(keys) > 1 else extra_codes(keys[0], block)


def _refuse_lone_units(names: dict[str, str | None], lone: list[Any]) -> None:
    unit = "cluster" if CLUSTER_KEYS[0] in names else "row"
    if lone and STRATA_KEY not in names:
        raise DataError(
            f"cluster= puts every row in one {unit}, and a variance needs at least two; use "
            "another grouping, or cov_type='HC1'"
        )
    if lone:
        raise DataError(
            f"only one {unit} was sampled in {'strata' if lone[1:] else 'stratum'} "
            f"{listed([*map(repr, lone)])}, and a stratum's variance needs two; merge each with a "
            "similar stratum. To study part of a sample, pass all of it, with subset="
        )


@dataclass(frozen=True)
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
    steps: Floats = field(compare=False, repr=False)
    maxlags: int | None
    rows: Blocks = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"a series {self.order}"

    def meat(self, estimate: Estimate) -> tuple[Floats, int]:
        """Return the meat under Bartlett's weights, 1 - lag / (maxlags + 1), and `maxlags`.

        Two periods share that fraction of the windows of length maxlags + 1. So the meat is the
        mean square of a moving sum, which changes only where a period enters or leaves.
        """
        way = Way(1.0, partial(extra_codes, TIME_KEY))
        ((codes, sums),) = totals_within(self.rows.apply(informative_rows), [way], estimate.scores)
        steps, scores = self.steps[codes], sums.to_numpy()
        maxlags = _chosen_lags(estimate, steps, scores) if self.maxlags is None else self.maxlags
        changes = np.concatenate([steps, steps + maxlags + 1])
        order = np.argsort(changes, kind="stable")
        moving = np.cumsum(np.concatenate([scores, -scores])[order[:-1]], axis=0)
        return moving.T * (np.diff(changes[order]) / (maxlags + 1)) @ moving, maxlags


def in_periods(times: Any, name: str) -> Floats:
    """Express numbers or dates in periods. A period is the longest step that fits their spacing."""
    values = pd.Index(times, tupleize_cols=False).infer_objects()
    if values.dtype.kind in "iuf":
        elapsed = (values - values.min()).to_numpy(float)
    else:
        elapsed = _elapsed_days(values, name)
    gaps = np.diff(np.unique(elapsed))
    if not len(gaps) or not np.isfinite(gaps).all():
        raise DataError(f"{name} must hold at least two times, all finite, for cov_type='HAC'")
    period = gaps.min() if (gaps % 1).any() else np.gcd.reduce(gaps.astype(np.int64))
    return np.asarray(elapsed / period)


def _elapsed_days(values: pd.Index[Any], name: str) -> Floats:
    """Count days, or calendar months where the dates are about whole months apart."""
    try:
        if isinstance(values, pd.PeriodIndex):
            return np.asarray(values.astype("int64"), float)
        dates = pd.to_datetime(values, format="ISO8601", utc=True)
    except (TypeError, ValueError):
        raise DataError(
            f"{name} must hold numbers or dates, to put the rows in order, but it has "
            f"{values[0]!r}; convert it, as with pd.to_datetime"
        ) from None
    days = ((dates - dates.min()) / pd.Timedelta(days=1)).to_numpy(float)
    if np.diff(np.unique(days)).min(initial=np.inf) < _SHORTEST_DAY * (1 - 1e-9):
        return np.round(days * 86_400, 3)  # In seconds, whose common divisor is the period.
    gaps = np.diff(np.unique(days.round()))
    is_monthly = len(gaps) and gaps.min() >= _SHORTEST_MONTH and (gaps % gaps.min()).any()
    return np.round(days / _MONTH if is_monthly else days)


def _chosen_lags(estimate: Estimate, steps: Floats, scores: Floats) -> int:
    """Apply Newey and West's (1994) rule to the sum of the slopes' scores, as R's does."""
    jacobian = estimate.jacobian(MEAN)[estimate.problem.bases[MEAN].kept]
    is_constant = (
        estimate.data.reduce(lambda block: abs(block.matrices[MEAN].to_numpy() - 1).sum(axis=0))[
            estimate.problem.bases[MEAN].kept
        ]
        == 0
    )
    weights = 1.0 * (~is_constant | is_constant.all())
    series = pd.Series(scores @ np.linalg.pinv(jacobian) @ weights).groupby(steps.round()).sum()
    count = np.count_nonzero(scores.any(axis=1))
    lags = np.arange(1, int(4 * (count / 100) ** (2 / 9)) + 1)
    products = [series.to_numpy() @ series.reindex(series.index + k, fill_value=0) for k in lags]
    total = series @ series + 2 * np.sum(products)
    ratio = 2 * (lags @ products) / total if total else 0.0
    return int(min(1.1447 * (ratio**2 * count) ** (1 / 3), np.ptp(steps)))
