"""The normal distributions of effects, in spherical form (Bates and others, 2015).

A level's effects are b = factor(rho) u, where u is standard normal. Their covariance is then
positive semidefinite for every rho, and a variance of 0 is an ordinary point. The entries of rho
are called scales.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from negbin.matrix import Floats
from negbin.parallel import cached_property

# The likelihood is level at a standard deviation of zero, so no climb can start there.
_LEAST_FIRST_SD = 0.1
# The first guess weights the levels as would be best if their variance were this.
_USUAL_VARIANCE = 0.25


class Prior(Protocol):
    """The covariance of one level's effects, as a function of some scales."""

    @property
    def size(self) -> int:
        """The number of scales."""

    def factor(self, rho: Floats) -> Floats:
        """Return a square matrix F for which the covariance is F F'. It may be singular."""

    def jacobian(self, rho: Floats) -> Floats:
        """Return the derivative of `factor` in each scale, with shape (scales, width, width)."""

    def start(self, score: Floats, information: Floats) -> Floats:
        """Guess the scales from a fit without the effects.

        `score` is Z'r there, with shape (width, levels), and `information` is Z'WZ for each
        level, with shape (width, width, levels).
        """


@dataclass(frozen=True)
class Cholesky:
    """Any covariance, or any diagonal one. The scales are the entries of its Cholesky factor."""

    width: int = 1
    diagonal: bool = False

    @property
    def size(self) -> int:
        return len(self._units)

    def factor(self, rho: Floats) -> Floats:
        return self._units.transpose(1, 2, 0) @ rho

    def jacobian(self, rho: Floats) -> Floats:
        return self._units

    def start(self, score: Floats, information: Floats) -> Floats:
        """Take each variance from the excess of the squared scores over their expectation."""
        expected = abs(information.diagonal().T)
        weights = (1 + _USUAL_VARIANCE * expected) ** -2
        excess = np.vecdot(weights, score**2 - expected) / np.vecdot(weights, expected**2)
        # That is the variance of exp(b), as a share of its squared mean.
        sds = np.fmax(np.sqrt(np.log1p(np.fmax(excess, 0))), _LEAST_FIRST_SD)
        return self._units.diagonal(axis1=1, axis2=2) @ sds

    @cached_property
    def _units(self) -> Floats:
        """For each scale, the matrix with a 1 where it stands. They go row by row."""
        identity = np.eye(self.width)
        rows, columns = np.nonzero(identity if self.diagonal else np.tri(self.width))
        return identity[rows, :, None] * identity[columns, None, :]
