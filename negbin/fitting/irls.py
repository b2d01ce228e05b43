"""One iteration: an IRLS update of the coefficients, then a maximum likelihood step of theta.

The theta step is taken on the profile likelihood, and the coefficients are corrected for it, so
the pair is Newton's method by block elimination.

Theta moves on the scale phi = log(1 + m / theta), for a typical count m: the log of the factor
by which the variance exceeds the Poisson's. The likelihood is nearly quadratic in phi, and the
Poisson limit, infinitely far off in log(theta), is the ordinary point phi = 0.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg.lapack import dposv

from negbin.fitting.likelihood import Expansion, Likelihood
from negbin.fitting.solver import Proposal
from negbin.matrix import Floats, Indices
from negbin.parallel import cached_property

# Far from the maximum the likelihood is almost straight, and Newton's step would overflow.
_LONGEST_PHI_STEP = 2.0
_LONGEST_PREDICTOR_STEP = 3.0
# Curvature below this share of the largest is rounding.
_LEAST_CURVATURE = 1e-14


@dataclass(frozen=True)
class Irls:
    """The objective that the solver climbs. Its points end in phi where parameters end in theta.

    Attributes
    ----------
    likelihood
        What is maximised.
    metric
        d'Md is the mean square by which a step d moves the predictors that can overflow.
    typical_count, theta_ceiling
        For each response: m above, and the theta past which the model is the Poisson one.
    hold_theta
        Whether a constant theta stays where it starts.
    subspace
        Columns that span the steps allowed to the coefficients; None allows all.
    """

    likelihood: Likelihood
    metric: Floats
    typical_count: Floats
    theta_ceiling: Floats
    hold_theta: bool = False
    subspace: Floats | None = None

    @property
    def moves_theta(self) -> bool:
        return self.likelihood.layout.ends_in_theta and not self.hold_theta

    def to_point(self, params: Floats) -> Floats:
        point = params.copy()
        if self.moves_theta:
            point[:, -1] = np.log1p(self.typical_count * np.exp(-params[:, -1]))
            point[:, -1] = np.maximum(point[:, -1], self._least_phi)
        return point

    def to_params(self, point: Floats) -> Floats:
        params = point.copy()
        if self.moves_theta:
            params[:, -1] = np.log(self.typical_count / np.expm1(point[:, -1]))
        return params

    def responses(self, members: Indices) -> Irls:
        if len(self.typical_count) == 1:
            return self
        return replace(
            self,
            likelihood=self.likelihood.responses(members),
            typical_count=self.typical_count[members],
            theta_ceiling=self.theta_ceiling[members],
        )

    def propose(self, point: Floats) -> Proposal:
        loglik, score, information = self.likelihood.expand(self.to_params(point))
        size = point.shape[1] - self.likelihood.layout.ends_in_theta
        # The score and its derivative in log(theta) are two right sides of one weighted solve.
        sides = np.concatenate([score[:, :size, None], information[:, :size, size:]], axis=2)
        solved = self._solve(information[:, :size, :size], sides)
        return self._proposal(point, Expansion(loglik, score, information), sides, solved)

    def _proposal(self, point: Floats, here: Expansion, sides: Floats, solved: Floats) -> Proposal:
        """Add the step in theta to the solved equations, from the last entries of `here`."""
        (loglik, score, information), size = here, sides.shape[1]
        products = sides.mT @ solved
        step = np.zeros(point.shape)
        step[:, :size], decrement = solved[:, :, 0], products[:, 0, 0]
        if self.moves_theta:
            slope = score[:, -1] - products[:, 1, 0]
            curvature = information[:, -1, -1] - products[:, 1, 1]
            step[:, -1], log_theta_step = self._theta_step(point[:, -1], slope, curvature)
            step[:, :size] -= solved[:, :, 1] * log_theta_step[:, None]
            decrement = decrement + slope * log_theta_step
        reach = self._length(step)
        if not reach.max() <= _LONGEST_PREDICTOR_STEP:
            # Predictors that are already far out may double, as one wild covariate can need.
            allowed = np.fmax(_LONGEST_PREDICTOR_STEP, self._length(np.nan_to_num(point)))
            step /= np.fmax(1, reach / allowed)[:, None]
        return Proposal(loglik, step, decrement, information)

    def _length(self, step: Floats) -> Floats:
        return np.asarray(np.sqrt(np.vecdot(step @ self.metric, step)))

    @cached_property
    def _least_phi(self) -> Floats:
        return np.log1p(self.typical_count / self.theta_ceiling)

    def _theta_step(self, phi: Floats, slope: Floats, curvature: Floats) -> tuple[Floats, Floats]:
        """Return Newton's step in phi, and its tangent in log(theta), from the profile."""
        rate = np.expm1(-phi)  # d phi / d log(theta)
        pull = rate * slope
        curvature = np.maximum(curvature - slope - pull, abs(pull) / _LONGEST_PHI_STEP + 1e-300)
        step = np.maximum(pull / curvature, self._least_phi - phi)
        return step, step / rate

    def _solve(self, information: Floats, sides: Floats) -> Floats:
        if self.subspace is None:
            return solve_uphill(information, sides)
        inside = self.subspace.T @ information @ self.subspace
        return self.subspace @ solve_uphill(inside, self.subspace.T @ sides)


def solve_uphill(information: Floats, sides: Floats) -> Floats:
    """Solve Newton's equations, with any curvature that points to a minimum turned over."""
    if len(information) == len(sides) == 1 and sides.size:
        # On one small system, NumPy's batched routines spend most of their time on checks.
        _, solved, failure = dposv(information[0], sides[0])
        if not failure:
            return np.asarray(solved[None])
    else:
        with suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(information)
            return np.asarray(np.linalg.solve(information, sides))
    scale = np.sqrt(abs(information.diagonal(axis1=1, axis2=2)))[:, :, None]
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(np.nan_to_num(information / (scale * scale.mT)))
    values = np.maximum(abs(values), _LEAST_CURVATURE)[:, :, None]
    return np.asarray(vectors @ (vectors.mT @ (sides / scale) / values) / scale)
