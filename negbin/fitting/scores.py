"""Each row's score, and Fisher's information: what the covariances are made from."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.sparse import hstack

from negbin.families import DISPERSION, MEAN, Derivatives, Family, Predictors
from negbin.fitting.likelihood import Layout
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block
from negbin.matrix import Floats, Matrix

RowWeights: TypeAlias = Callable[[Predictors], Floats]
"""From the predictors to what each row tells of the mean's, such as Fisher's information."""


def row_scores(
    family: Family, layout: Layout, block: Block, eta: Predictors, inflation: Floats | None = None
) -> Matrix:
    """Return the unweighted scores of a block with working columns, a column a parameter.

    A row whose count is certain, as a separated one's is, has none. An `inflation` multiplies the
    score in the mean's predictor.
    """
    score = family.row_terms(block.y, eta).plus(count_terms(family, block, eta)).score
    dense, sparse, sparse_at = [], [], []
    for name in layout.slices:
        matrix = block.design(name)
        values = np.broadcast_to(score.get(name, 0.0), block.y.shape)
        values = np.where(np.isfinite(values), values, 0.0)
        if name == MEAN and inflation is not None:
            values = values * inflation
        dense.append(matrix.dense * values)
        if matrix.sparse is None or matrix.sparse_at is None:
            sparse_at.append(np.zeros(matrix.n_columns, dtype=bool))
        else:
            sparse.append(matrix.sparse.multiply(values.T))
            sparse_at.append(matrix.sparse_at)
    if not sparse:
        return Matrix(np.concatenate(dense))
    return Matrix(np.concatenate(dense), hstack(sparse, format="csr"), np.concatenate(sparse_at))


def count_terms(family: Family, block: Block, eta: Predictors) -> Derivatives:
    """Return what `row_terms` leaves out of each row's log-likelihood and score.

    It is computed on the distinct counts where that is shorter.
    """
    counts, rows = block.y, slice(None)
    if DISPERSION not in block.matrices and block.tally is not block:
        counts = np.arange(block.y.max() + 1)[None]
        rows = block.y[0].astype(np.intp)
    table = family.count_terms(counts, eta)
    value = table.value + family.constant_term(counts)
    return Derivatives(value[:, rows], {name: v[:, rows] for name, v in table.score.items()}, {})


def weighted_information(
    problem: Problem, params: Floats, observed: Floats, row_weights: RowWeights
) -> Floats:
    """Return X'WX as the information on the mean's coefficients, taken as orthogonal to theta.

    Theta's own has no closed form, so as in R it stays the observed one.
    """

    def of_block(block: Block) -> Floats:
        eta = problem.layout.predictors(block, params[None])
        weights = block.weighted(row_weights(eta))
        return np.asarray(block.matrices[MEAN].gram(weights)[0])

    part = problem.layout.slices[MEAN]
    information = observed.copy()
    information[part], information[:, part] = 0, 0
    with np.errstate(all="ignore"):
        information[part, part] = problem.rows.reduce(of_block)
    return information
