"""Each row's score, from which the sandwich covariances are made."""

import numpy as np
from scipy.sparse import hstack

from negbin.families import DISPERSION, MEAN, Family, Predictors
from negbin.fitting.likelihood import Layout
from negbin.fitting.rows import Block
from negbin.matrix import Floats, Indices, Matrix


def predictor_scores(
    family: Family, block: Block, eta: Predictors, inflation: Floats | None = None
) -> dict[str, Floats]:
    """Return each row's unweighted score in each predictor.

    A row whose count is certain, as a separated one's is, has none. An `inflation` multiplies the
    score in the mean's predictor.
    """
    scores = dict(family.row_scores(block.y, eta))
    for name, values in count_scores(family, block, eta).items():
        scores[name] = scores.get(name, 0.0) + values
    for name in family.predictors:
        values = np.broadcast_to(scores.get(name, 0.0), block.y.shape)
        is_finite = np.isfinite(values)
        scores[name] = values if is_finite.all() else np.where(is_finite, values, 0.0)
    if inflation is not None:
        scores[MEAN] = scores[MEAN] * inflation
    return scores


def row_scores(layout: Layout, block: Block, scores: Predictors) -> Matrix:
    """Turn `predictor_scores` into a column for each parameter, for rows with working columns."""
    is_sparse, sparse = np.zeros(layout.size, dtype=bool), []
    designs = {name: block.design(name) for name in layout.slices if name in scores}
    for name, design in designs.items():
        if design.sparse is not None:
            is_sparse[layout.slices[name]] = design.sparse_at
            sparse.append(design.sparse.multiply(scores[name].T))
    dense = np.empty((np.count_nonzero(~is_sparse), block.n_rows))
    for name, part in layout.slices.items():
        first, last = (np.count_nonzero(~is_sparse[:end]) for end in (part.start, part.stop))
        columns = designs[name].dense if name in designs else 0.0
        np.multiply(columns, scores.get(name, 0.0), out=dense[first:last])
    return Matrix(dense, hstack(sparse, format="csr"), is_sparse) if sparse else Matrix(dense)


def count_scores(family: Family, block: Block, eta: Predictors) -> dict[str, Floats]:
    """Return what `row_terms` leaves out of each row's scores."""
    counts, rows = _distinct_counts(block)
    return {name: v.take(rows, 1) for name, v in family.count_terms(counts, eta).score.items()}


def row_logliks(family: Family, block: Block, eta: Predictors) -> Floats:
    """Return each row's whole log-likelihood, unweighted."""
    counts, rows = _distinct_counts(block)
    of_counts = family.count_terms(counts, eta).value + family.constant_term(counts)
    return np.asarray(family.row_terms(block.y, eta).value + of_counts.take(rows, 1))


def _distinct_counts(block: Block) -> tuple[Floats, Indices]:
    """Return the counts on which to compute the count terms, and which of them each row has."""
    largest = block.y.max(initial=0)
    if largest < block.n_rows and DISPERSION not in block.matrices:
        counts = block.y[0].astype(np.intp)
        if (counts == block.y).all():
            return np.arange(largest + 1)[None], counts
    return block.y, np.arange(block.n_rows)
