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
# The standard deviations among which a smooth's first is chosen, over that of its best known part.
_FIRST_SCALES = np.geomspace(2, 2e4, 28)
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
        return np.asarray(self._units.diagonal(axis1=1, axis2=2) @ sds)

    @cached_property
    def _units(self) -> Floats:
        """For each scale, the matrix with a 1 where it stands. They go row by row."""
        identity = np.eye(self.width)
        rows, columns = np.nonzero(identity if self.diagonal else np.tri(self.width))
        return identity[rows, :, None] * identity[columns, None, :]


@dataclass(frozen=True, eq=False)
class Wiggliness:
    """The prior of a smooth whose penalties are diagonal. A scale is 1 / sqrt(lambda).

    Attributes
    ----------
    shares
        Shape (penalties, effects). An effect's precision is the sum of its shares over rho^2.
    """

    shares: Floats

    @property
    def size(self) -> int:
        return len(self.shares)

    def factor(self, rho: Floats) -> Floats:
        if self.size == 1:
            return np.asarray(self._unit[0] * rho[0])
        return np.diag(self._sds(_off_zero(rho)) * ((rho == 0) @ self.shares == 0))

    def jacobian(self, rho: Floats) -> Floats:
        if self.size == 1:
            return self._unit
        ratios = np.where(self.shares > 0, self._sds(_off_zero(rho)) / _off_zero(rho)[:, None], 0)
        return np.asarray((self.shares * ratios**3)[:, :, None] * np.eye(self.shares.shape[1]))

    def start(self, score: Floats, information: Floats) -> Floats:
        """Take the common scale under which the score is likeliest, were it normal."""
        values, vectors = np.linalg.eigh(information[:, :, 0])
        if not (values := abs(values)).any():  # Its rows were all set aside, as separated ones are.
            return np.zeros(self.size)
        variances = _FIRST_SCALES[:, None] ** 2 / values.max()
        inflation = 1 + variances * values
        gains = (variances * (score[:, 0] @ vectors) ** 2 / inflation - np.log(inflation)).sum(1)
        return np.full(self.size, np.sqrt(variances[gains.argmax(), 0]))

    @cached_property
    def _unit(self) -> Floats:
        """The factor at a scale of 1, if there is one penalty. It is then linear in the scale."""
        return np.diag(self.shares[0] ** -0.5)[None]

    def _sds(self, rho: Floats) -> Floats:
        """Each has the sign of its scales' product, so that it passes through 0 without a kink."""
        signs = np.where(self.shares > 0, np.sign(rho)[:, None], 1).prod(axis=0)
        return np.asarray(signs / np.sqrt(rho**-2 @ self.shares))


def _off_zero(rho: Floats) -> Floats:
    return np.where(abs(rho) < 1e-100, 1e-100, rho)
