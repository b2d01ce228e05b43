"""How strongly each row draws its own fitted mean: the diagonal of the hat matrix."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import orth

from negbin.families import MEAN, Family, Predictors
from negbin.fitting import Block, Estimate
from negbin.fitting.rows import informative_rows, is_informative
from negbin.matrix import Floats, Matrix, slices_of

# Rows times columns of a sparse design that are made dense at once.
_CELLS = 1_000_000


def leverage(estimate: Estimate) -> Callable[[Block], Floats]:
    """Return the function from a block of the user's rows to R's ``hatvalues`` for them.

    A row with a frequency has the leverage of one of its repeats. One that does not bear on the
    fit, for its weight or its fitted mean is zero, has none.
    """
    spread = _grouped_spread(estimate) if estimate.has_groups else _spread(estimate)

    def of_block(block: Block) -> Floats:
        weights = _row_weights(estimate, block)
        values = weights * block.prior_weights[0] * spread(block)
        return np.where(is_informative(block) & (weights > 0), values, 0.0)

    return of_block


def row_products(left: Matrix, form: Floats, right: Matrix) -> Floats:
    """Return the diagonal of ``left @ form @ right.T``, without the rest of it."""
    length = max(1, _CELLS // max(1, left.n_columns, right.n_columns))
    runs = slices_of(left.n_rows, length)
    values = [
        np.einsum("ji,ij->i", left.take(run).predict(form.T), right.take(run).to_numpy())
        for run in runs
    ]
    return np.concatenate([np.empty(0), *values])


def _spread(estimate: Estimate) -> Callable[[Block], Floats]:
    """Return the function from a block of the user's rows to x'(X'WX)^-1 x for each."""

    def gram(block: Block) -> Floats:
        weights = block.weighted(_row_weights(estimate, block)[None])
        return estimate.working(block).matrices[MEAN].gram(weights)

    with np.errstate(all="ignore"):
        inverse = _inverse(estimate, estimate.data.apply(informative_rows).reduce(gram)[0])

    def of_block(block: Block) -> Floats:
        matrix = estimate.working(block).matrices[MEAN]
        return row_products(matrix, inverse, matrix)

    return of_block


def _grouped_spread(estimate: Estimate) -> Callable[[Block], Floats]:
    """Return `_spread` where the columns are to be taken net of group effects."""
    estimate = estimate.weighted_by(partial(_glm_weights, estimate.family))
    part = estimate.layout.slices[MEAN]
    inverse = _inverse(estimate, estimate.information[part, part])

    def of_block(block: Block) -> Floats:
        shift = np.broadcast_to(
            estimate.group_gradient(block), (estimate.layout.size, block.n_rows)
        )
        net = Matrix(estimate.working(block).matrices[MEAN].to_numpy().T + shift[part])
        return row_products(net, inverse, net) + estimate.group_variance(block)

    return of_block


def _inverse(estimate: Estimate, gram: Floats) -> Floats:
    part = estimate.layout.slices[MEAN]
    free = estimate.free[part]
    free = free[:, free.any(axis=0)]
    if estimate.plateau and free.size:  # Its directions mix the predictors, so some are redundant.
        scale = np.sqrt(estimate.problem.metric.diagonal()[part, None])
        free = orth(free * scale) / scale
    return np.asarray(free @ np.linalg.solve(free.T @ gram @ free, free.T))


def _row_weights(estimate: Estimate, block: Block) -> Floats:
    weights = _glm_weights(estimate.family, estimate.predictors(block))
    return np.broadcast_to(weights, (1, block.n_rows)).ravel()


def _glm_weights(family: Family, eta: Predictors) -> Floats:
    """Return (d E(Y) / d eta)^2 / Var(Y), or zero where the count is certain."""
    slope, variance = family.mean_gradient(eta)[MEAN], family.response_variance(eta)
    return np.where(variance > 0, slope * (slope / variance), 0.0)
