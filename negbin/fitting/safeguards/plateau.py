"""Directions in which a likelihood levels off instead of falling: its edges.

A probability of zero inflation may go to 0, a zero part may be separated, theta may go to 0 or
to infinity in some rows. On each such tail Newton's method gains a constant factor a step, and
stops far out, within rounding of the supremum. The parameters stay there, where they give every
row its limiting distribution. This module finds out which of them were still running.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from negbin.fitting.likelihood import SCALES
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.basis import is_positive_definite
from negbin.fitting.safeguards.separation import forced_limit
from negbin.matrix import Floats, Matrix

FAR = 8.0
"""A tail is not flat before its predictor is this far from zero."""
NEGLIGIBLE = 1e-3
"""Shares of a direction below this are the error of its eigenvector."""

# A direction is flat if moving some predictor by its own size, or by 1, meets less curvature
# than this for each unit of weight: a standard error of 100 times the estimate.
_FLAT = 1e-4

# Far out, the metric too may be singular to rounding.
_JITTER = 1e-12
# The rows that run off matter only for the cone that they span, which so many of them outline.
_MOST_ROWS = 2_000


@dataclass(frozen=True)
class Plateau:
    """The flat directions at a maximum, in the working parameters.

    Attributes
    ----------
    flat, firm
        Columns that span the flat directions, and the others that were estimated.
    outward
        Shape (rows, flat directions): combinations that must go to infinity to reach the supremum.
    """

    flat: Floats
    firm: Floats
    outward: Floats

    def limits(self, gradients: Floats) -> Floats:
        """Return what linear functions of the parameters gain: 0, an infinity, or NaN if either."""
        along = gradients @ self.flat
        lengths, others = (np.linalg.norm(part, axis=1) for part in (along, gradients @ self.firm))
        limits = np.zeros(len(gradients))
        for index in np.flatnonzero(lengths > NEGLIGIBLE * others):
            limits[index] = forced_limit(self.outward, along[index] / lengths[index], NEGLIGIBLE)
        return limits


def find_plateau(problem: Problem, params: Floats, information: Floats) -> Plateau | None:
    """Find the flat directions at one response's maximum, if it has any."""
    size = problem.layout.size - problem.holds_theta(params)
    information = information[:size, :size] / problem.stop.row_weight
    # No row moves by more than all of them together, which spares most fits the passes below.
    if is_positive_definite(
        information - _FLAT * problem.stop.n_rows * problem.metric[:size, :size]
    ):
        return None
    rows = problem.conditional_rows(params[None])
    metric = rows.reduce(lambda block: _relative_metric(problem, params, block))
    scale = np.sqrt(metric.diagonal()[:size])
    scales = np.outer(scale, scale)
    curvatures, vectors = eigh(
        information / scales, metric[:size, :size] / scales + _JITTER * np.eye(size)
    )
    directions = np.eye(problem.layout.size, size) @ (vectors / scale[:, None])

    def largest_moves(block: Block) -> Floats:
        moves = (abs(m).max(-1, initial=0) for _, m in _moves(problem, params, directions, block))
        return np.asarray(np.max([*moves], axis=0))

    largest = rows.reduce(largest_moves, lambda a, b: np.maximum(a, b))
    is_flat = abs(curvatures) < _FLAT * largest**2
    if not is_flat.any():
        return None
    flat = directions[:, is_flat]
    outward = rows.reduce(
        lambda block: _outward(problem, params, flat, largest[is_flat].min(), block),
        lambda *pair: _thinned(np.vstack(pair)),
    )
    return Plateau(flat, directions[:, ~is_flat], outward)


def _relative_units(
    problem: Problem, params: Floats, block: Block
) -> Iterator[tuple[str, Matrix, Floats, Floats]]:
    """Give each predictor's design and values, and what makes a move relative to its size."""
    weight = np.minimum(block.row_weights / problem.stop.row_weight, 1)
    for name, eta in problem.layout.predictors(block, params[None]).items():
        counted = weight * (block.y > 0) if name in problem.family.blind_to_zeros else weight
        yield (
            name,
            block.design(name),
            eta * np.ones_like(block.y),
            np.sqrt(counted) / (1 + abs(eta)),
        )


def _relative_metric(problem: Problem, params: Floats, block: Block) -> Floats:
    metric = np.zeros((problem.layout.size,) * 2)
    if scales := problem.layout.slices.get(SCALES):  # Each counts as a constant predictor would.
        metric[scales, scales] = np.diag(block.n_rows / (1 + abs(params[scales])) ** 2)
    for name, matrix, _, unit in _relative_units(problem, params, block):
        part = problem.layout.slices[name]
        metric[part, part] = matrix.gram(unit * unit)[0]
    return metric


def _moves(
    problem: Problem, params: Floats, directions: Floats, block: Block
) -> Iterator[tuple[Floats, Floats]]:
    """Give each predictor, and its relative move along each direction."""
    for name, matrix, eta, unit in _relative_units(problem, params, block):
        yield eta[0], matrix.predict(directions[problem.layout.slices[name]].T) * unit


def _outward(problem: Problem, params: Floats, flat: Floats, unit: float, block: Block) -> Floats:
    found = []
    for eta, moves in _moves(problem, params, flat, block):
        lengths = np.sqrt((moves * moves).sum(0))
        runs = (abs(eta) > FAR) & (lengths > NEGLIGIBLE * unit)
        found.append(np.asarray((moves * np.sign(eta) / lengths)[:, runs]).T)
    return _thinned(np.vstack(found))


def _thinned(rows: Floats) -> Floats:
    distinct = np.unique(rows.round(6), axis=0)
    return distinct[:: 1 + len(distinct) // _MOST_ROWS]
