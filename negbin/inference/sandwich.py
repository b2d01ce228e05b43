"""The meat of a sandwich covariance: the spread of the score, by row or by cluster."""

from collections.abc import Callable

import numpy as np

from negbin.errors import DataError
from negbin.fitting import Block, Estimate
from negbin.fitting.rows import informative_rows
from negbin.inference.clusters import Clusters, Way, totals_within
from negbin.inference.leverage import leverage
from negbin.matrix import Floats

# The power of 1 - leverage that divides each row's score.
_LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}
# Nearer to 1 than this, 1 - leverage is rounding.
_FULL_LEVERAGE = 1 - 1e-9


def row_meat(estimate: Estimate, kind: str) -> Floats:
    """Return the sum of the rows' squared scores, with the correction of HC0 to HC3."""
    inflation_of = inflation(estimate, kind)

    def of_block(block: Block) -> Floats:
        weights = block.prior_weights**2 * block.frequencies
        return np.asarray(estimate.scores(block, inflation_of(block)).gram(weights)[0])

    return estimate.data.apply(informative_rows).reduce(of_block) * row_factor(estimate, kind)


def cluster_meat(estimate: Estimate, clusters: Clusters) -> Floats:
    """Return the sum of the clusters' squared scores."""
    by_way = totals_within(clusters.rows, clusters.ways, estimate.scores)
    meat = np.zeros((estimate.layout.size,) * 2)
    for way, sums in zip(clusters.ways, by_way, strict=True):
        meat += cluster_factor(way, sums.n_rows) * sums.gram(np.ones((1, sums.n_rows)))[0]
    return meat


def inflation(estimate: Estimate, kind: str) -> Callable[[Block], Floats | None]:
    """Return the function from a block to the factor by which HC2 or HC3 raises its residuals.

    Leverage shrinks the residual of the mean alone, not a row's say on theta.
    """
    if kind not in _LEVERAGE_POWERS:
        return lambda block: None
    hat = leverage(estimate)
    return lambda block: _room(hat(block)) ** -_LEVERAGE_POWERS[kind]


def row_factor(estimate: Estimate, kind: str) -> float:
    """Return n / (n - k) for HC1, and otherwise 1."""
    if kind != "HC1":
        return 1.0
    if estimate.df_resid <= 0:
        raise DataError("HC1 needs more rows than coefficients; simplify the model")
    return estimate.nobs / estimate.df_resid


def cluster_factor(way: Way, count: int) -> float:
    """Return G / (G - 1) for G clusters, with the sign of their way."""
    return way.sign * count / (count - 1)


def _room(leverage: Floats) -> Floats:
    if (leverage > _FULL_LEVERAGE).any():
        raise DataError(
            "HC2 and HC3 divide by 1 - leverage, and some row has a leverage of 1, as the only "
            "row of a level does; merge such levels, or use cov_type='HC1'"
        )
    return 1 - leverage
