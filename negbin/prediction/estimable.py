"""Which combinations of the coefficients the data determine."""

import numpy as np

from negbin.fitting import Block, Estimate
from negbin.fitting.safeguards.plateau import NEGLIGIBLE
from negbin.matrix import Floats, Mask, Matrix

# x'd counts as zero below this share of the terms that were summed to give it, as in emmeans.
_CANCELLED = 1e-8


def is_regular(estimate: Estimate) -> bool:
    """Tell whether no column is aliased or separated, so that every combination is determined."""
    return all(
        basis.null is None or not len(basis.null) for basis in estimate.problem.bases.values()
    )


def limits(estimate: Estimate, name: str, combinations: Matrix) -> Floats:
    """Return what to add to each x'b: zero, an infinity under separation, NaN if undetermined."""
    found = _separated_limits(estimate, name, combinations)
    return np.where((found == 0) & _leaves_span(estimate, name, combinations), np.nan, found)


def plateau_limits(estimate: Estimate, gradients: Floats) -> Floats:
    """Return what some logarithms of means gain as the parameters run on along a plateau."""
    found = np.zeros(len(gradients))
    if plateau := estimate.plateau:
        runs = np.linalg.norm(gradients @ plateau.flat, axis=1) > NEGLIGIBLE
        found[runs] = plateau.limits(gradients[runs])
    return found


def depends_on_aliasing(estimate: Estimate, block: Block) -> Mask:
    """Tell which rows would be predicted otherwise, had other columns been the aliased ones."""
    found = np.zeros(block.n_rows, dtype=bool)
    for name, matrix in block.matrices.items():
        is_finite = _separated_limits(estimate, name, matrix) == 0
        found |= is_finite & _leaves_span(estimate, name, matrix, estimate.group_share(block, name))
    return found


def _separated_limits(estimate: Estimate, name: str, matrix: Matrix) -> Floats:
    separation = estimate.problem.separations.get(name)
    return separation.limits(matrix) if separation else np.zeros(matrix.n_rows)


def _leaves_span(
    estimate: Estimate, name: str, matrix: Matrix, share: Floats | float = 0.0
) -> Mask:
    """Tell which rows are no combination of those fitted. Group effects take up `share`."""
    null = estimate.problem.bases[name].null
    if null is None or not len(null):
        return np.zeros(matrix.n_rows, dtype=bool)
    sizes = abs(matrix).predict(abs(null))
    return np.asarray(
        (abs(matrix.predict(null) - share) > _CANCELLED * (sizes + abs(share))).any(axis=0)
    )
