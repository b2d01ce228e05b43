"""Dunn and Smyth's randomised quantile residuals, which are normal if the model is right."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri, ndtri_exp

from negbin.errors import DataError
from negbin.families import Family, Predictors
from negbin.fitting import Block, Estimate, row_logliks
from negbin.inference.seeds import Seed, streams
from negbin.matrix import Floats

# Nearer than this to 0 or 1, a probability is taken from its own tail, as a logarithm.
_TAIL = 1e-5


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
