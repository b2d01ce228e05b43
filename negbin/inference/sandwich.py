"""The meat of a sandwich covariance: the spread of the scores of rows, or of larger units."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from negbin.errors import DataError, listed
from negbin.fitting import Block, Blocks, Estimate, informative_rows
from negbin.inference.clusters import (
    Way,
    distinct_codes,
    extra_codes,
    paired_codes,
    totals_within,
)
from negbin.inference.leverage import leverage
from negbin.matrix import Floats, Indices, Matrix
from negbin.model.options import CLUSTER_KEYS, STRATA_KEY
from negbin.model.source import SampledUnits

# The power of 1 - leverage that divides each row's score.
_LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}
# Nearer to 1 than this, 1 - leverage is rounding.
_FULL_LEVERAGE = 1 - 1e-9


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
    return np.asarray(sum(terms))


def row_way(estimate: Estimate, kind: str) -> Way:
    """Return the rows as independent units, with the factor n / (n - k) for HC1."""
    if kind != "HC1":
        return Way(1.0)
    if estimate.df_resid <= 0:
        raise DataError("HC1 needs more rows than coefficients; simplify the model")
    return Way(estimate.nobs / estimate.df_resid)


def inflation(estimate: Estimate, kind: str, information: str) -> Callable[[Block], Floats | None]:
    """Return the function from a block to the factor by which HC2 or HC3 raises its residuals.

    Leverage shrinks the residual of the mean alone, not a row's score for theta.
    """
    if kind not in _LEVERAGE_POWERS:
        return lambda block: None
    hat = leverage(estimate, information)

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
        The sorted codes of the fitted strata, and the number of units sampled in each.
    n_units
        How many units have fitted rows.
    """

    names: dict[str, str | None]
    strata: Indices = field(compare=False, repr=False)
    sizes: Floats = field(compare=False, repr=False)
    n_units: float
    rows: Blocks = field(compare=False, repr=False)

    @classmethod
    def from_rows(cls, names: dict[str, str | None], rows: Blocks, sample: SampledUnits) -> Survey:
        """Count the units of each stratum, and refuse a stratum that has only one."""
        rows, has_clusters = rows.apply(informative_rows), CLUSTER_KEYS[0] in names
        groupings = [partial(codes, tuple(names)) for codes in (_stratum_codes, _unit_codes)]
        strata, units = distinct_codes(rows, groupings)
        is_fitted = np.isin(sample.strata, strata)
        positions = np.searchsorted(strata, sample.strata[is_fitted])
        sizes = np.bincount(positions, None if has_clusters else sample.sizes[is_fitted]).astype(
            float
        )
        _refuse_lone_units(names, [sample.labels.get(code) for code in strata[sizes < 2].tolist()])
        n_units = len(units) if has_clusters else rows.reduce(lambda b: float(b.frequencies.sum()))
        return cls(names, strata, sizes, n_units, rows)

    def __str__(self) -> str:
        def counted(count: float, noun: str, key: str) -> str:
            name = self.names.get(key)
            return f"{count:,.12g} {noun}" + (f" of {name}" if name else "")

        noun = "clusters" if CLUSTER_KEYS[0] in self.names else "rows"
        text = counted(self.n_units, noun, CLUSTER_KEYS[0])
        if STRATA_KEY in self.names:
            noun = "stratum" if len(self.strata) == 1 else "strata"
            text += f" in {counted(len(self.strata), noun, STRATA_KEY)}"
        sampled = self.sizes.sum()
        return text + (f", a domain of {sampled:,.12g} sampled" if sampled > self.n_units else "")

    @property
    def df(self) -> float:
        """The design's degrees of freedom; NaN if it has none."""
        return (
            float(self.n_units - len(self.strata)) if self.n_units > len(self.strata) else math.nan
        )

    @property
    def ways(self) -> list[Way]:
        """For n units in a stratum, n / (n - 1) times their squares about the stratum's mean."""
        keys, strata, sizes = tuple(self.names), self.strata, self.sizes
        stratum_codes = partial(_stratum_codes, keys)

        def by_stratum(squares: Floats, block: Block) -> Floats:
            return np.asarray(np.sqrt(squares)[np.searchsorted(strata, stratum_codes(block))])

        unit_codes = partial(_unit_codes, keys) if CLUSTER_KEYS[0] in keys else None
        return [
            Way(1.0, unit_codes, partial(by_stratum, sizes / (sizes - 1)), int(self.n_units)),
            Way(-1.0, stratum_codes, partial(by_stratum, 1 / (sizes - 1))),
        ]


def _stratum_codes(keys: tuple[str, ...], block: Block) -> Indices:
    return extra_codes(STRATA_KEY, block) if STRATA_KEY in keys else np.zeros(block.n_rows, np.intp)


def _unit_codes(keys: tuple[str, ...], block: Block) -> Indices:
    """A cluster's label need only tell it from the others of its stratum."""
    return paired_codes(keys, block) if len(keys) > 1 else extra_codes(keys[0], block)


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
