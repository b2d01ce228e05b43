"""Degrees of freedom for a mixed model whose variances rest on few groups.

The variance of a coefficient is a function of the variance components, so it is as uncertain as
they are (Satterthwaite, 1946; Giesbrecht and Burns, 1985). Maximum likelihood also makes it too
small. The standard errors are left as they are, and the degrees of freedom allow for both.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import exprel, fdtri

from negbin.fitting import SCALES, Estimate, informative_rows
from negbin.inference.clusters import Totals
from negbin.inference.wald import TestResult, conditioned, upper_pvalue
from negbin.matrix import Floats

# From this many groups or degrees of freedom on, a z interval covers 94% of the time or more.
_MANY = 50
# The level at which the degrees of freedom make up exactly for a bias of the variance.
_LEVEL = 0.95
# Quantiles are interpolated between these degrees of freedom. No test has fewer than the last.
_DEGREES = np.geomspace(1e4, 1, 400)
# A column with less than this share of its squares within groups is constant within them.
_CONSTANT = 1e-9


@dataclass(frozen=True, eq=False)
class FewGroups:
    """A `Reference` for the model's own covariance. It holds no row of the data.

    Attributes
    ----------
    covariance, slopes
        The covariance of the parameters, and its derivative in each scale of the random terms.
    of_scales, bias
        The covariance of those scales, and how far their estimates fall short of REML's.
    floors
        See `between_floors`.
    """

    covariance: Floats
    slopes: Floats
    of_scales: Floats
    bias: Floats
    floors: Floats

    @classmethod
    def from_estimate(
        cls, estimate: Estimate, covariance: Floats, floors: Floats | None = None
    ) -> FewGroups | None:
        """Return the reference, unless nothing rests on a variance between few groups.

        A saved model has no rows, so it gives its `floors`.
        """
        effects, terms = estimate.effects, estimate.problem.terms
        if not (effects and terms and np.isfinite(covariance).all()):
            return None
        floors = between_floors(estimate, covariance) if floors is None else floors
        few = (index for index in effects.random if effects.terms[index].n_levels < _MANY)
        if not (floors.any() or any(effects.factor(index).any() for index in few)):
            return None
        is_scale = np.zeros(len(covariance), dtype=bool)
        is_scale[estimate.layout.slices[SCALES]] = True
        given_scales, scaling = conditioned(covariance, is_scale), effects.scaling
        # Minus the derivative of the information in each scale: X'V^-1 dV V^-1 X.
        losses = np.zeros((len(scaling.scales), *covariance.shape))
        for index, _, at, own in scaling.priors:
            if index in effects.random:
                half = np.linalg.pinv(scaling.factors[index]) @ scaling.jacobians[index]
                drifts = effects.drifts[at].reshape(half.shape[-1], -1, len(covariance))
                products = np.tensordot(drifts, drifts, (1, 1)) / effects.dispersion
                losses[own] = np.tensordot(half + half.mT, products, ([1, 2], [0, 2]))
        of_scales = conditioned(covariance, ~is_scale)[np.ix_(is_scale, is_scale)]
        # REML adds half the log-determinant of the coefficients' covariance to the likelihood.
        score = np.tensordot(losses, given_scales) / 2 * (terms.method != "reml")
        slopes = given_scales @ losses @ given_scales
        return cls(covariance, slopes, of_scales, of_scales @ score, floors)

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        """Part of a prediction's `errors` is that of fitted effects, which is well known."""
        if errors is None:
            return level_df(*self._errors(gradients), 1)
        with np.errstate(all="ignore"):
            share = np.fmin(np.vecdot(gradients @ self.covariance, gradients) / errors**2, 1)
        spread, shortfall = self._errors(gradients)
        return level_df(spread * share**2, shortfall * share, 1)

    def joint_df(self, gradients: Floats) -> float:
        return float(level_df(*self._joint_errors(gradients), len(gradients)))

    def ratio_test(self, ratio: TestResult, gradients: Floats) -> TestResult:
        """Give a likelihood ratio of some functions the p-value that allows for few groups.

        With G equal groups the ratio is G log(1 + W / G), where W is Wald's statistic.
        """
        count = len(gradients)
        if not count or (df := self.joint_df(gradients)) == np.inf:
            return ratio
        spread, _ = self._joint_errors(gradients)
        with np.errstate(over="ignore"):
            wald = float(ratio.statistic * exprel(spread * ratio.statistic))
        return replace(ratio, pvalue=upper_pvalue(wald / count, count, df), df_denom=df)

    def profile_scale(self, gradients: Floats) -> tuple[float, float]:
        """Return the design effect and df with which a 95% profile ends where `ratio_test` does."""
        df, (spread, _) = self.joint_df(gradients), self._joint_errors(gradients)
        growth = float(spread * fdtri(1, df, _LEVEL)) if df < np.inf else 0.0
        return np.log1p(growth) / growth if growth else 1.0, df

    def _joint_errors(self, gradients: Floats) -> tuple[Floats, Floats]:
        """Average over combinations that are uncorrelated (after Fai and Cornelius, 1996)."""
        axes = np.linalg.eigh(gradients @ self.covariance @ gradients.T).eigenvectors
        spread, shortfall = np.mean(self._errors(axes.T @ gradients), axis=1)
        return spread, shortfall

    def _errors(self, gradients: Floats) -> tuple[Floats, Floats]:
        """Return 1 / df of each function's variance, and the share by which it is too small."""
        variances = np.vecdot(gradients @ self.covariance, gradients)
        forms = *self.floors, *self.slopes
        changes = np.array([np.vecdot(gradients @ form, gradients) for form in forms])
        shares = changes.T / np.where(variances > 0, variances, np.inf)[:, None]
        floors, shares = shares[:, :2].T, shares[:, 2:]
        spread = np.vecdot(shares @ self.of_scales, shares) / 2
        return np.maximum(spread, floors[0]), np.maximum(shares @ self.bias, floors[1].clip(0))


def between_floors(estimate: Estimate, covariance: Floats) -> Floats:
    """Return two forms that bound a variance's spread and shortfall, by the count of the groups.

    They are for coefficients that are constant within groups. At a variance of 0 or near a
    correlation of 1, the variance seems better known than the groups allow, but is not. Each of a
    group's other correlated effects costs a degree of freedom, as in an analysis of covariance.
    """
    effects, floors = estimate.effects, np.zeros((2, *covariance.shape))
    assert effects is not None
    assert estimate.problem.terms is not None
    for index in effects.random:
        term, is_zero = effects.terms[index], not effects.factor(index).any()
        is_correlated, is_intercept = term.n_scales > term.width, term.basis is None
        if term.n_levels >= _MANY or not (is_correlated or (is_zero and is_intercept)):
            continue
        within, part = _within_groups(estimate, index), estimate.layout.slices[term.predictor]
        if (n_between := len(within) - within.shape[1]) > 1:
            own = covariance[part, part]
            between = own - own @ within @ np.linalg.pinv(within.T @ own @ within) @ within.T @ own
            lost = min(n_between + term.width - 1, term.n_levels - 1)
            if estimate.problem.terms.method == "reml" or is_zero:
                floors[0, part, part] += between / (term.n_levels - lost)
            else:
                floors[:, part, part] += np.multiply.outer([1, lost], between / term.n_levels)
    return floors


def _within_groups(estimate: Estimate, index: int) -> Floats:
    """Return the directions in which a random term's predictor varies within its groups."""
    assert estimate.effects is not None
    rows = estimate.data.apply(informative_rows).collect("a random term")
    design = estimate.working(rows).design(estimate.effects.terms[index].predictor)
    codes = rows.terms[index].codes
    groups, sums = Totals.from_rows(codes, design, None)
    total = design.gram(np.ones((1, design.n_rows)))[0]
    between = sums.gram(1 / np.maximum(np.bincount(codes)[groups], 1)[None])[0]
    sizes = np.sqrt(np.where(total.diagonal() > 0, total.diagonal(), 1))
    values, axes = np.linalg.eigh((total - between) / np.outer(sizes, sizes))
    return np.asarray(sizes[:, None] * axes[:, values > _CONSTANT])


def level_df(spread: Floats, shortfall: Floats, count: int) -> Floats:
    """Return the degrees of freedom of an F test of `count` functions that holds its level.

    With G equal groups and p coefficients between them, `spread` is 1 / G and `shortfall` is p / G.
    The exact test multiplies the variance by G / (G - p), and has G - p degrees of freedom.
    """
    quantiles, kept = fdtri(count, _DEGREES, _LEVEL), np.maximum(1 - shortfall, 1 / _MANY)
    critical = np.interp(spread / kept, 1 / _DEGREES, quantiles) / kept
    df = 1 / np.interp(critical, quantiles, 1 / _DEGREES)
    return np.where(df > _MANY, np.inf, df)
