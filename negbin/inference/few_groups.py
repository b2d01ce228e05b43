"""Degrees of freedom for a mixed model whose variances rest on few groups.

The variance of a coefficient is a function of the variance components, so it is as uncertain as
they are (Satterthwaite, 1946; Giesbrecht and Burns, 1985). Maximum likelihood also makes it too
small. The standard errors are left as they are, and the degrees of freedom allow for both.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import fdtri

from negbin.fitting import SCALES, Estimate
from negbin.matrix import Floats, Mask

# From this many groups or degrees of freedom on, a z interval covers 94% of the time or more.
_MANY = 50
# The level at which the degrees of freedom make up exactly for a bias of the variance.
_LEVEL = 0.95
# Quantiles are interpolated between these degrees of freedom. No test has fewer than the last.
_DEGREES = np.geomspace(1e4, 1, 400)


@dataclass(frozen=True, eq=False)
class FewGroups:
    """A `Reference` for the model's own covariance. It holds no row of the data.

    Attributes
    ----------
    covariance, slopes
        The covariance of the parameters, and its derivative in each scale of the random terms.
    of_scales, bias
        The covariance of those scales, and how far their estimates fall short of REML's.
    """

    covariance: Floats
    slopes: Floats
    of_scales: Floats
    bias: Floats

    @classmethod
    def from_estimate(cls, estimate: Estimate, covariance: Floats) -> FewGroups | None:
        """Return the reference, unless every random term has many groups or no variance."""
        effects, terms = estimate.effects, estimate.problem.terms
        if not (effects and terms and np.isfinite(covariance).all()):
            return None
        if not any(
            effects.terms[k].n_levels < _MANY and effects.factor(k).any() for k in effects.random
        ):
            return None
        is_scale = np.zeros(len(covariance), dtype=bool)
        is_scale[estimate.layout.slices[SCALES]] = True
        given_scales, scaling = _given(covariance, is_scale), effects.scaling
        # Minus the derivative of the information in each scale: X'V^-1 dV V^-1 X.
        losses = np.zeros((len(scaling.scales), *covariance.shape))
        for index, _, at, own in scaling.priors:
            if index in effects.random:
                half = np.linalg.pinv(scaling.factors[index]) @ scaling.jacobians[index]
                drifts = effects.drifts[at].reshape(half.shape[-1], -1, len(covariance))
                products = np.tensordot(drifts, drifts, (1, 1))
                losses[own] = np.tensordot(half + half.mT, products, ([1, 2], [0, 2]))
        of_scales = _given(covariance, ~is_scale)[np.ix_(is_scale, is_scale)]
        # REML adds half the log-determinant of the coefficients' covariance to the likelihood.
        score = np.tensordot(losses, given_scales) / 2 * (terms.method != "reml")
        return cls(covariance, given_scales @ losses @ given_scales, of_scales, of_scales @ score)

    def df(self, gradients: Floats, *, conditional: bool) -> Floats:
        return _degrees(*self._errors(gradients), 1)

    def prediction_df(self, gradients: Floats, errors: Floats) -> Floats:
        """Return `df` where part of the `errors` is that of fitted effects, which is well known."""
        with np.errstate(all="ignore"):
            share = np.fmin(np.vecdot(gradients @ self.covariance, gradients) / errors**2, 1)
        spread, shortfall = self._errors(gradients)
        return _degrees(spread * share**2, shortfall * share, 1)

    def joint_df(self, gradients: Floats) -> float:
        """Average over combinations that are uncorrelated (after Fai and Cornelius, 1996)."""
        axes = np.linalg.eigh(gradients @ self.covariance @ gradients.T).eigenvectors
        spread, shortfall = np.mean(self._errors(axes.T @ gradients), axis=1)
        return float(_degrees(spread, shortfall, len(gradients)))

    def _errors(self, gradients: Floats) -> tuple[Floats, Floats]:
        """Return 1 / df of each function's variance, and the share by which it is too small."""
        variances = np.vecdot(gradients @ self.covariance, gradients)
        changes = np.array([np.vecdot(gradients @ slope, gradients) for slope in self.slopes])
        shares = changes.T / np.where(variances > 0, variances, np.inf)[:, None]
        return np.vecdot(shares @ self.of_scales, shares) / 2, np.maximum(shares @ self.bias, 0)


def _given(covariance: Floats, is_known: Mask) -> Floats:
    """Return the covariance that would be left, were some of the parameters known."""
    sds = np.sqrt(abs(covariance.diagonal()))
    is_known = is_known & (sds > 0)
    cross = covariance[is_known] / sds[is_known, None]
    inverse = np.linalg.pinv(cross[:, is_known] / sds[is_known], hermitian=True)
    return np.asarray(covariance - cross.T @ inverse @ cross)


def _degrees(spread: Floats, shortfall: Floats, count: int) -> Floats:
    """Return the degrees of freedom of an F test of `count` functions that holds its level.

    With G equal groups and p coefficients between them, `spread` is 1 / G and `shortfall` is p / G.
    The exact test multiplies the variance by G / (G - p), and has G - p degrees of freedom.
    """
    quantiles, kept = fdtri(count, _DEGREES, _LEVEL), np.maximum(1 - shortfall, 1 / _MANY)
    critical = np.interp(spread / kept, 1 / _DEGREES, quantiles) / kept
    df = 1 / np.interp(critical, quantiles, 1 / _DEGREES)
    return np.where(df > _MANY, np.inf, df)
