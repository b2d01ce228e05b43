"""The counts against their fitted distributions: quantile residuals, and a rootogram's table."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, ndtri_exp

from negbin.errors import DataError
from negbin.families import Family, Predictors
from negbin.fitting import Block, Estimate, row_logliks
from negbin.inference.seeds import Seed, streams
from negbin.matrix import Floats

# Nearer than this to 0 or 1, a probability is taken from its own tail, as a logarithm.
_TAIL = 1e-5
# More bars than this cannot be told apart, so counts then share them.
_MOST_BARS = 60
_MOST_UNASKED_SHARE = 0.995


def quantile_residuals(estimate: Estimate, seed: Seed) -> Callable[[Block], Floats]:
    """Return the function from a block to normal quantiles of draws between F(y - 1) and F(y)."""
    require_whole_counts(estimate, "a quantile residual")
    family, stream = estimate.family, streams(seed)

    def of_block(block: Block) -> Floats:
        eta, share = estimate.predictors(block), stream(block.number).random(block.y.shape)
        log_mass = row_logliks(family, block, eta)
        level = family.cdf(block.y - 1, eta) + share * np.exp(log_mass)
        found = ndtri(level)
        if (is_far := (level < _TAIL) | (level > 1 - _TAIL)).any():
            far = {name: np.broadcast_to(v, level.shape)[is_far] for name, v in eta.items()}
            found[is_far] = _in_tails(family, block.y[is_far], far, share[is_far], log_mass[is_far])
        return np.asarray(found[0])

    return of_block


def require_whole_counts(estimate: Estimate, purpose: str) -> None:
    """Refuse a fit to a response that no count distribution could have given."""
    if estimate.data.reduce(lambda block: int((block.y != np.floor(block.y)).sum())):
        raise DataError(
            f"{purpose} needs whole counts, but the response has fractions; "
            "use resid_pearson or resid_deviance"
        )


def _in_tails(
    family: Family, y: Floats, eta: Predictors, share: Floats, log_mass: Floats
) -> Floats:
    below = np.logaddexp(np.log(family.cdf(y - 1, eta)), np.log(share) + log_mass)
    above = np.logaddexp(np.log(family.sf(y, eta)), np.log1p(-share) + log_mass)
    return np.where(below < above, ndtri_exp(below), -ndtri_exp(above))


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
