"""What rests on a single cluster, and so has no test.

If one school of twenty is treated, the fit leaves that school no residual in the direction of the
treatment. No sandwich can then tell the treatment from the school's own variation.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, lapack, null_space

from negbin.families import MEAN
from negbin.fitting import Block, Blocks, Estimate
from negbin.inference.clusters import Totals, Way, crossed_terms
from negbin.inference.leverage import (
    UNTESTABLE_SHARE,
    WorkingProblem,
    inverse_root,
    net_of_terms,
    working_problem,
)
from negbin.inference.wald import Reference, variances
from negbin.matrix import Floats, Indices, Mask, Matrix

# Multiples of this, modulo 2^64, are spread evenly. It is 2^64 over the golden ratio.
_SPREADER = np.uint64(0x9E3779B97F4A7C15)
# Less variance than this among clusters' tags, or less information in a direction, is rounding.
_ROUNDING = 1e-9
_SAME_TAG = 1e-7
# X'WX is known to this relative error, which nearly collinear columns magnify.
_GRAM_ERROR = 1e-13
# A prediction keeps its interval unless this share of its variance rests on one cluster.
_UNTESTABLE_PREDICTION = 0.2
# A cluster that alone determines a coefficient beside crossing effects has at least this share of
# its variance, or else of all the weight.
_SUSPECT_SHARE = 0.2


class Directions(NamedTuple):
    """Combinations of a working problem's columns, which are orthonormal under its weights.

    Attributes
    ----------
    shared, exclusive
        Those that have values in several clusters, and those that have them in only one.
    is_common
        Which exclusive ones are merely effects of the kind that most clusters have in the model.
    """

    shared: Floats
    exclusive: Floats
    is_common: Mask


def split_directions(problem: WorkingProblem, way: Way) -> tuple[Directions, Floats]:
    """Find the exclusive directions of all the clusters at once. Return X'WX too.

    Give each cluster a different number as its tag, and let K = X'W diag(tag) X in scaled columns.
    An exclusive direction is an eigenvector of K, and the tag does not vary among its rows.
    """

    def tagged_grams(block: Block) -> tuple[Floats, ...]:
        assert way.codes is not None
        # The exponential keeps the mean of several tags from being another.
        tags = np.exp(way.codes(block).astype(np.uint64) * _SPREADER / 2.0**64)
        powers = np.array([np.ones(len(tags)), tags, tags**2])
        return tuple(
            np.array([design.gram(row[None])[0] for row in weights * powers])
            for design, weights in problem.designs(block)
        )

    moments = problem.rows.reduce(tagged_grams)
    shared, exclusive, owners = zip(*map(_split, moments, problem.free), strict=True)
    is_common = _is_common(np.concatenate(owners), way.n_units)
    gram = block_diag(*(moment[0] for moment in moments))
    return Directions(block_diag(*shared), block_diag(*exclusive), is_common), gram


def _split(moments: Floats, free: Floats) -> tuple[Floats, Floats, Floats]:
    """Return one predictor's shared and exclusive directions, and the tags of the latter."""
    gram, first, second = moments
    root = inverse_root(gram, free)
    half, errors = root.T @ first, _GRAM_ERROR * gram.diagonal()
    # Usually the tags vary in every direction, and no eigenvector need be found.
    _, is_singular = lapack.dpotrf(second - half.T @ half - _ROUNDING * gram - np.diag(errors))
    if not is_singular:
        return root, root[:, :0], np.empty(0)
    mean_tags, axes = np.linalg.eigh(half @ root)
    axes = root @ axes
    is_exclusive = variances(axes.T, second) - mean_tags**2 < _ROUNDING + errors @ axes**2
    return axes[:, ~is_exclusive], axes[:, is_exclusive], mean_tags[is_exclusive]


def _is_common(tags: Floats | Indices, n_clusters: int) -> Mask:
    """Tell which exclusive directions belong to clusters that have no more of them than most do."""
    if n_clusters <= 2 or 2 * len(tags) < n_clusters:
        return np.zeros(len(tags), dtype=bool)
    counts = (abs(tags[:, None] - tags) < _SAME_TAG).sum(axis=1)
    # A cluster with c directions appears c times in `counts`, so each stands for 1 / c clusters.
    return np.asarray((counts >= counts[:, None]) @ (1 / counts) > n_clusters / 2)


@dataclass(frozen=True, eq=False)
class LoneClusters:
    """A sandwich's degrees of freedom, which a function that rests on one cluster does not get."""

    reference: Reference | float
    covariance: Floats
    directions: Directions

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        found = self.reference
        degrees = found if isinstance(found, float) else found.df(gradients, errors)
        return np.where(self._is_lone(gradients, errors), np.nan, degrees)

    def joint_df(self, gradients: Floats) -> float:
        if self._is_lone(gradients, None).any():
            return np.nan
        found = self.reference
        return found if isinstance(found, float) else found.joint_df(gradients)

    def _is_lone(self, gradients: Floats, errors: Floats | None) -> Mask:
        """A prediction is taken as conditional on the effects that most clusters have."""
        shared, exclusive, is_common = self.directions
        if errors is not None and is_common.all():
            return np.zeros(len(gradients), dtype=bool)
        own = np.square(gradients @ exclusive[-gradients.shape[1] :])
        total = own.sum(axis=1) + np.square(gradients @ shared[-gradients.shape[1] :]).sum(axis=1)
        if errors is None:
            return np.asarray(own.sum(axis=1) > UNTESTABLE_SHARE * total)
        with np.errstate(all="ignore"):  # The rest of its error is that of absorbed effects.
            share = np.fmin(abs(variances(gradients, self.covariance)) / errors**2, 1)
        return np.asarray(share * (own @ ~is_common) > _UNTESTABLE_PREDICTION * total)


def unless_lone(
    df: float, covariance: Floats, estimate: Estimate, rows: Blocks, ways: Sequence[Way]
) -> Reference | float:
    """Return a plain sandwich's `df`, but for what rests on one cluster of any of these ways."""
    reference: Reference | float = df
    problem = working_problem(estimate, rows)
    if is_absorbed := bool(ways and estimate.effects and estimate.effects.absorbed):
        problem = problem.in_memory()
    for way in ways:
        found, _ = split_directions(problem, way)
        if is_absorbed:
            found = _beside_crossing_effects(found, estimate, problem, way)
        if found.exclusive.size:
            reference = LoneClusters(reference, covariance, found)
    return reference


def _beside_crossing_effects(
    found: Directions, estimate: Estimate, problem: WorkingProblem, way: Way
) -> Directions:
    """Add the directions of the mean that are exclusive once absorbed effects are allowed for.

    Year effects spread a treatment over all the clusters. So the columns are taken net of the
    effects once more without each suspect cluster, to see whether a direction is lost.
    """
    assert estimate.effects is not None
    assert way.codes is not None
    rows, terms = problem.rows.collect("absorb="), estimate.effects.terms
    absorbed = [index for index, term in enumerate(terms) if term.is_absorbed]
    clusters, part = way.codes(rows), problem.slices[0]
    if not ({*absorbed} & {*crossed_terms(rows, clusters)} and found.shared[part].any()):
        return found
    is_of_mean = found.shared[part].any(axis=0)
    root, (design, weights) = found.shared[:, is_of_mean], problem.designs(rows)[0]
    scaled = design.predict(root[part].T)
    influence = np.vstack([estimate.jacobian(MEAN) @ root @ scaled, np.ones(rows.n_rows)])
    labels, parts = Totals.from_rows(clusters, Matrix(influence**2), weights)
    is_suspect = parts.dense > _SUSPECT_SHARE * parts.dense.sum(axis=1, keepdims=True)
    lost = [np.empty((len(scaled), 0))]
    for suspect in labels[is_suspect.any(axis=0)]:
        without = weights * (clusters != suspect)
        net = net_of_terms(scaled.T, without, rows, {k: terms[k] for k in absorbed})
        information, axes = np.linalg.eigh(net.T * without @ net)
        lost.append(axes[:, information < _ROUNDING])
    owners, axes = np.repeat(np.arange(len(lost)), [len(own.T) for own in lost]), np.hstack(lost)
    if not len(owners):
        return found
    return Directions(
        np.hstack([root @ null_space(axes.T), found.shared[:, ~is_of_mean]]),
        np.hstack([found.exclusive, root @ axes]),
        np.append(found.is_common, _is_common(owners, way.n_units)),
    )
