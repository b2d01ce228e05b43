"""How much freedom smooths have used, and Wood's test that one is zero.

In the spherical effects the penalty is the identity. So an effect with the posterior variance v
has used 1 - v degrees of freedom.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import eye_array
from scipy.special import chdtrc

from negbin.families import MEAN
from negbin.fitting import SCALES, Block, Estimate
from negbin.fitting.effects.terms import consecutive
from negbin.inference.covariance import conditioned, inverse_information
from negbin.matrix import Floats

# The precision of a vague prior on each log smoothing parameter. Where a smooth is nearly a line
# the criterion is level in that parameter, which would otherwise have an infinite variance.
_VAGUE = 0.1
# A direction with less than this share of the largest variance is rounding.
_NO_VARIANCE = 1e-14


class EffectiveDf(NamedTuple):
    """The effective degrees of freedom of a fit with smooths (Wood, 2017, section 6.1.2).

    Attributes
    ----------
    posterior, sampling
        For each smooth, the covariance of its spherical effects given the data, and that of
        their estimates over repeated samples. The traces of I - posterior, and of that plus
        sampling, are those of the influence F and of 2F - FF.
    total
        The trace of F over all the coefficients and effects.
    corrected
        The total, with the allowance of Wood, Pya and Säfken (2016) for the choice of smoothness.
    """

    posterior: list[Floats]
    sampling: list[Floats]
    total: float
    corrected: float


class Score(NamedTuple):
    """What AIC is made of, and the rows that a fit leaves to spare."""

    llf: float
    n_params: float
    df_resid: float

    def penalised(self, k: float = 2.0) -> float:
        """Return AIC, or the like with another penalty for each parameter."""
        return k * self.n_params - 2 * self.llf


def score(estimate: Estimate, *, beside_smooths: bool = False) -> Score:
    """Assess a fit. As in mgcv, one with smooths is judged at its estimates, by their freedom.

    So is one with random terms that is to be compared with such a fit, `beside_smooths`.
    """
    has_random = estimate.effects and estimate.effects.random
    if not (estimate.has_smooths or (beside_smooths and has_random)):
        return Score(estimate.loglik, estimate.n_params, estimate.df_resid)

    def loglik(block: Block) -> float:
        eta = estimate.layout.predictors(block, estimate.params[None])
        return float(block.total(estimate.family.terms(block.y, eta).value)[0])

    df = effective_df(estimate)
    n_constants = len(estimate.constants.keys() - estimate.family.fixed.keys())
    with np.errstate(all="ignore"):
        llf = np.nan if estimate.family.is_quasi else estimate.problem.rows.reduce(loglik)
    return Score(llf, df.corrected + n_constants, estimate.nobs - df.total)


def effective_df(estimate: Estimate) -> EffectiveDf:
    """Measure the freedom that is used, with Fisher's weights where the model has them."""
    assert estimate.effects is not None
    is_glm = estimate.family.has_expected_information and estimate.effects.predictors == (MEAN,)
    given = estimate.under("expected" if is_glm else "observed")
    effects, scales = given.effects, estimate.layout.slices[SCALES]
    assert effects is not None
    smooth, random = effects.positions(effects.smooths), effects.positions(effects.random)
    # The covariance of the effects allows for that of the other parameters, given the scales.
    through = effects.drifts @ conditioned(inverse_information(given), scales)
    units = eye_array(effects.system.size, format="csr")
    among = effects.inverse_columns(smooth)[smooth] + through[smooth] @ effects.drifts[smooth].T
    of_random = np.vecdot(through[random], effects.drifts[random])
    of_random += effects.system.row_covariances(*[units[random]] * 2)

    total = sum(estimate.ranks.values()) + (1 - among.diagonal()).sum() + (1 - of_random).sum()
    sampling = among - among @ among
    allowance = _smoothness_allowance(estimate, among, sampling, effects.u[smooth])
    own = consecutive(effects.terms[k].width for k in effects.smooths)
    corrected = float(total + min(allowance, np.trace(sampling)))
    return EffectiveDf(
        [among[at, at] for at in own], [sampling[at, at] for at in own], float(total), corrected
    )


def _smoothness_allowance(
    estimate: Estimate, posterior: Floats, sampling: Floats, u: Floats
) -> float:
    """Return what the uncertainty of the log smoothing parameters adds to the trace of F.

    They move the estimates, and they move the root of the estimates' covariance.
    """
    effects, scales = estimate.effects, estimate.layout.slices[SCALES]
    assert effects is not None
    scaling, rho = effects.scaling, estimate.params[scales]
    # Each smoothing parameter's share of each effect's prior precision.
    shares = np.zeros((len(rho), len(effects.u)))
    for index, _, at, own in scaling.priors:
        if index in effects.smooths:
            sds = scaling.factors[index].diagonal()
            slopes = scaling.jacobians[index].diagonal(axis1=1, axis2=2)
            shares[own, at] = slopes * rho[own, None] / np.where(sds == 0, np.inf, sds)
    shares, rho = shares[:, len(effects.u) - len(u) :], np.where(rho == 0, np.inf, rho)
    variances = 4 * inverse_information(estimate)[scales, scales] / np.outer(rho, rho)
    tempered = np.linalg.solve(np.eye(len(rho)) + _VAGUE * variances, variances)
    of_estimates = variances * ((shares * u) @ sampling @ (shares * u).T)
    of_root = tempered * (shares @ (posterior * sampling) @ shares.T) / 4
    return max(0.0, float(np.sum(of_estimates + of_root)))


def smooth_test(values: Floats, covariance: Floats, rank: float) -> tuple[float, float]:
    """Return the statistic and p-value of Wood (2013), for a smooth in orthonormal coordinates.

    It is Wald's test in the directions of the largest variances, of which it takes `rank`. A
    fraction of a direction counts in part, and the sign of that direction is averaged over.
    """
    variances, directions = np.linalg.eigh(covariance)
    is_kept = variances > _NO_VARIANCE * variances[-1]
    if not is_kept.any():
        return 0.0, 1.0
    z = (values @ directions[:, is_kept] / np.sqrt(variances[is_kept]))[::-1]
    whole, fraction = divmod(min(max(rank, 1.0), len(z)), 1)
    whole = int(whole)
    statistic = float(z[:whole] @ z[:whole])
    if not fraction:
        return statistic, float(chdtrc(whole, statistic))
    statistic += fraction * z[whole] ** 2
    crossed = np.sqrt(2 * fraction * (1 - fraction)) * z[whole - 1] * z[whole]
    spread = np.sqrt(1 - fraction**2)
    weights = np.append(np.ones(whole - 1), (1 + fraction + np.array([spread, -spread])) / 2)
    tails = [_chi2_sum_tail(statistic + sign * crossed, weights) for sign in (-1, 1)]
    return float(statistic), float(np.mean(tails))


def penalised_test(u: Floats, posterior: Floats, sampling: Floats) -> tuple[float, float]:
    """Return the statistic and p-value of Wood (2013b), for a smooth without a null space.

    Such a smooth vanishes as its variance does, which puts the hypothesis on a boundary. So
    u'V^-1 u, for the `posterior` covariance V, is referred to its `sampling` distribution.
    """
    whitener = np.linalg.inv(np.linalg.cholesky(posterior))
    statistic = float(np.square(whitener @ u).sum())
    weights = np.asarray(np.linalg.eigvalsh(whitener @ sampling @ whitener.T), dtype=float)
    return statistic, _chi2_sum_tail(statistic, weights)


def _chi2_sum_tail(statistic: float, weights: Floats) -> float:
    """Return the chance that a weighted sum of chi2(1) variables exceeds a statistic.

    The moment generating function is inverted along a parabola through its saddlepoint (Rice,
    1980), which keeps the digits of a small p-value.
    """
    from scipy.integrate import quad
    from scipy.optimize import brentq

    if statistic < _NO_VARIANCE:
        return 1.0
    x, weights = statistic / weights.max(), weights.clip(0) / weights.max()
    saddle = brentq(
        lambda s: np.sum(weights / (1 - 2 * weights * s)) - x - 1 / s, 1e-15, 0.5 - 1e-15
    )
    width = (2 * np.sum((weights / (1 - 2 * weights * saddle)) ** 2) + saddle**-2) ** -0.5
    bend = width**2 / (2 - 4 * saddle)

    def integrand(t: float) -> float:
        s = saddle + 1j * width * t + bend * t * t
        density = np.exp(-np.log(1 - 2 * weights * s).sum() / 2 - s * x) / s
        return float((density * (1j * width + 2 * bend * t)).imag)

    return min(1.0, quad(integrand, 0, np.inf, epsabs=0, epsrel=1e-6, limit=200)[0] / np.pi)
