"""How often each count occurs, in the data and under the model."""

from typing import NamedTuple

import numpy as np

from negbin.diagnostics.quantile import require_whole_counts
from negbin.fitting import Block, Estimate
from negbin.matrix import Floats

# More bars than this cannot be told apart, so counts then share them.
_MOST_BARS = 60
_MOST_UNASKED_SHARE = 0.995


class Frequencies(NamedTuple):
    """Rows by count. Bin i holds the counts from ``edges[i]`` up to, but not, ``edges[i + 1]``."""

    edges: Floats
    observed: Floats
    expected: Floats


def frequencies(estimate: Estimate, largest: int | None) -> Frequencies:
    """Tabulate the counts up to `largest`; by default, all but the last half of a percent."""
    require_whole_counts(estimate, "a rootogram")
    largest = _most_counts(estimate) if largest is None else largest
    width = -(-(largest + 1) // _MOST_BARS)
    # The zeros, which are what a model most often gets wrong, are never pooled with other counts.
    edges = np.append(0.0, np.arange(1, largest + width + 1, width))

    def of_block(block: Block) -> tuple[Floats, Floats]:
        eta, weights = estimate.predictors(block), block.row_weights[0]
        observed = np.histogram(block.y[0], edges - 0.5, weights=weights)[0]
        if width == 1:  # A probability costs a fraction of a cdf.
            chances = (np.exp(estimate.family.terms(y, eta).value) for y in edges[:-1, None, None])
            return observed, np.concatenate([chance @ weights for chance in chances])
        below = [estimate.family.cdf(y - 1, eta) @ weights for y in edges[:, None, None]]
        return observed, np.maximum(np.diff(np.concatenate(below)), 0)

    with np.errstate(all="ignore"):
        return Frequencies(edges, *estimate.data.reduce(of_block))


def _most_counts(estimate: Estimate) -> int:
    def tallied(y: Floats, weights: Floats) -> Floats:
        values, positions = np.unique(y, return_inverse=True)
        return np.array([values, np.bincount(positions, weights)])

    values, weights = estimate.data.reduce(
        lambda block: tallied(block.y[0], block.row_weights[0]),
        lambda *two: tallied(*np.hstack(two)),
    )
    return int(values[np.searchsorted(weights.cumsum(), _MOST_UNASKED_SHARE * weights.sum())])
