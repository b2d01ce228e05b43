"""NB2, the negative binomial distribution with variance mu + mu^2 / theta (Lawless, 1987).

The log-likelihood is written as the saturated model's less half the deviance. Both parts are
small where the textbook form subtracts huge numbers, and both tend to the Poisson's as theta
grows. Derivatives are in log(mu) and log(theta).
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Literal, Self

import numpy as np

from negbin.errors import NegbinError
from negbin.families.arrays import (
    Array,
    as_floats,
    gamma_excess,
    is_seen,
    like,
    log1p,
    log_ratio,
    namespace,
)
from negbin.families.family import (
    DISPERSION,
    LOG_MEAN_LIMIT,
    MEAN,
    Derivatives,
    Family,
    Link,
    Predictors,
    from_log_mean,
)

# An argument this near 1 has lost three digits, so the complement, ten times as slow, takes over.
_NEAR_ONE = 1e-3
# From about this mean on, SciPy's incomplete gamma function cuts its series short (it is 3% off at
# 1e7), while the incomplete beta function at a huge theta stays exact.
_LARGE_POISSON_MEAN = 1e5
# NumPy's Poisson generator loses digits at huge means, and refuses those over 9e18. From this mean
# on the skewness is under 1e-6, so a normal variable serves.
_NORMAL_MEAN = 1e12


def finite(theta: Array) -> Array:
    """Replace infinity by a theta so large that every formula gives the Poisson's value."""
    xp = namespace(theta)
    return xp.minimum(theta, like(xp.finfo(theta.dtype).max ** 0.25, theta))


def theta_from(log_theta: Array) -> Array:
    """Return the theta that the formulas take, from its predictor: never 0 or infinite."""
    xp = namespace(log_theta)
    limit = math.log(xp.finfo(log_theta.dtype).max) / 4
    return xp.exp(log_theta.clip(-limit, limit))


def mean_terms(y: Array, mu: Array, theta: Array, *, in_theta: bool = True) -> Derivatives:
    """Return minus half the unit deviance: all of the log-likelihood that depends on mu.

    Without `in_theta`, the derivatives in log(theta) are left out.
    """
    xp = namespace(mu)
    residual = y - mu
    y_theta = y + theta
    mu_theta = mu + theta
    q = mu / mu_theta  # 1 - p, in the textbook's P(Y = 0) = p^theta
    score, log_term, ratio = _score_parts(residual, y_theta, mu_theta, theta)
    # The last bits of theta keep the logarithm finite at y = 0, where it is multiplied by zero.
    below_theta = theta * (1 - 2 * xp.finfo(mu.dtype).eps)
    value = log_term - y * log1p(residual / mu * (below_theta / y_theta))
    information = theta * ratio * q
    if not in_theta:
        return Derivatives(value, {MEAN: score}, {(MEAN, MEAN): information})
    theta_score, negated = log_term - score, -score
    return Derivatives(
        value,
        {MEAN: score, DISPERSION: theta_score},
        {
            (MEAN, MEAN): information,
            (MEAN, DISPERSION): negated * q,
            (DISPERSION, DISPERSION): negated * score / y_theta - theta_score,
        },
    )


def _score_parts(
    residual: Array, y_theta: Array, mu_theta: Array, theta: Array
) -> tuple[Array, Array, Array]:
    """Return the score in log(mu), theta log(ratio), and the ratio (y + theta) / (mu + theta)."""
    # A true division gives exactly 1 once theta swamps both; theta would magnify any rounding.
    ratio, excess = y_theta / mu_theta, residual / mu_theta
    return theta * excess, theta * log_ratio(ratio, excess), ratio


def zero_terms(log_mu: Array, theta: Array) -> Derivatives:
    """Return log P(Y = 0), to full relative precision however near that probability is to 1."""
    xp = namespace(log_mu)
    odds = xp.exp(log_mu.clip(None, LOG_MEAN_LIMIT)) / theta
    p = 1 / (1 + odds)
    q = odds * p
    value, minus_score = -theta * xp.log1p(odds), theta * q
    theta_score, cross = value + minus_score, minus_score * q
    return Derivatives(
        value,
        {MEAN: -minus_score, DISPERSION: theta_score},
        {
            (MEAN, MEAN): minus_score * p,
            (MEAN, DISPERSION): cross,
            (DISPERSION, DISPERSION): -cross - theta_score,
        },
    )


def theta_terms(y: Array, theta: Array) -> Derivatives:
    """Return the saturated log-likelihood less the Poisson's: the part in y and theta alone."""
    xp = namespace(theta)
    y_theta = y + theta
    # One call for both arguments, since on small data a call costs more than its arithmetic.
    both = xp.concat([theta.reshape(-1), y_theta.reshape(-1)])
    split, lower, upper = math.prod(theta.shape), theta.shape, y_theta.shape
    value, slope, curvature = [
        part[split:].reshape(upper) - part[:split].reshape(lower) for part in gamma_excess(both)
    ]
    score = theta * slope
    information = -theta * (theta * curvature + slope)
    return Derivatives(value, {DISPERSION: score}, {(DISPERSION, DISPERSION): information})


def cdf(y: Array, mu: Array, theta: Array) -> Array:
    """Return P(Y <= y), for NumPy arrays."""
    return np.where(y < 0, 0.0, _tail(y, mu, theta, upper=False))


def sf(y: Array, mu: Array, theta: Array) -> Array:
    """Return P(Y > y), for NumPy arrays."""
    return np.where(y < 0, 1.0, _tail(y, mu, theta, upper=True))


def _tail(y: Array, mu: Array, theta: Array, *, upper: bool) -> Array:
    """Return either tail to full relative precision, as an incomplete beta function."""
    from scipy.special import betainc, betaincc, pdtr, pdtrc

    count, mu, theta = np.broadcast_arrays(np.maximum(np.floor(y), 0), mu, theta)
    a, b = (count + 1, theta) if upper else (theta, count + 1)
    x, rest = (part / (mu + theta) for part in ((mu, theta) if upper else (theta, mu)))
    is_poisson = (mu + theta == theta) & (theta > 1) & (mu < _LARGE_POISSON_MEAN)
    is_near_one = (rest < _NEAR_ONE) & ~is_poisson
    is_plain, tail = ~(is_poisson | is_near_one), np.empty(count.shape)
    tail[is_plain] = betainc(a[is_plain], b[is_plain], x[is_plain])
    tail[is_near_one] = betaincc(b[is_near_one], a[is_near_one], rest[is_near_one])
    tail[is_poisson] = (pdtrc if upper else pdtr)(count[is_poisson], mu[is_poisson])
    return tail


def poisson_draws(mu: Array, rng: np.random.Generator) -> Array:
    """Draw Poisson counts with means of any size, for NumPy arrays."""
    if not (is_huge := np.asarray(mu > _NORMAL_MEAN)).any():
        return rng.poisson(mu)
    normal = np.round(mu + np.sqrt(mu) * rng.standard_normal(is_huge.shape))
    return as_counts(np.where(is_huge, normal, rng.poisson(np.where(is_huge, 0, mu))))


def as_counts(draws: Array) -> Array:
    """Return whole numbers as integers, unless one is too large for them."""
    return draws.astype(np.int64) if (draws < 2.0**63).all() else draws


class GammaMixture(Family):
    """A Poisson count whose mean is gamma distributed. A subclass gives each row's `shape`."""

    theta: float | Literal["estimate"]

    @abstractmethod
    def shape(self, eta: Predictors) -> Array:
        """Return the k in Var(Y) = mu + mu^2 / k."""

    @property
    def fixed(self) -> Mapping[str, float]:
        return {} if self.theta == "estimate" else {DISPERSION: math.log(self.theta)}

    def response_variance(self, eta: Predictors) -> Array:
        mu = self.mean(eta)
        return mu + mu * mu / self.shape(eta)

    def cdf(self, y: Array, eta: Predictors) -> Array:
        return cdf(y, self.mean(eta), self.shape(eta))

    def sf(self, y: Array, eta: Predictors) -> Array:
        return sf(y, self.mean(eta), self.shape(eta))

    def sample(self, eta: Predictors, rng: np.random.Generator) -> Array:
        mu, shape = np.broadcast_arrays(self.mean(eta), self.shape(eta))
        return poisson_draws(mu / shape * rng.standard_gamma(shape), rng)


@dataclass(frozen=True, init=False)
class NegativeBinomial(GammaMixture):
    """The negative binomial distribution with Var(Y) = mu + mu^2 / theta (NB2).

    Methods that take `mu` accept NumPy, PyTorch or JAX arrays and answer in the same kind, so
    autodiff and `jit` work through them. Each takes `theta` to override the family's own.

    Parameters
    ----------
    theta
        A positive number, ``math.inf`` for the Poisson limit, or ``"estimate"``.
    link
        ``"log"``, ``"sqrt"`` or ``"identity"``.

    Examples
    --------
    >>> family = NegativeBinomial(theta=2.0)
    >>> family.variance([1.0, 4.0])
    array([ 1.5, 12. ])
    >>> round(float(family.log_likelihood([0, 3], [2.0, 2.0])), 4)
    -3.4657
    """

    theta: float | Literal["estimate"]
    link: Link

    title = "Negative binomial"
    predictors = (MEAN, DISPERSION)
    is_concave = True

    def __init__(self, theta: float | Literal["estimate"] = "estimate", link: str = "log") -> None:
        object.__setattr__(self, "theta", read_theta(theta))
        object.__setattr__(self, "link", Link(link))

    def __repr__(self) -> str:
        return f"NegativeBinomial(theta={self.theta!r}, link={self.link.value!r})"

    def initialize(self, y: Array) -> Array:
        """Return R's starting means: the counts, with 1/6 in place of zero."""
        (y,) = as_floats(y)
        return namespace(y).where(y == 0, 1 / 6, y)

    def variance(self, mu: Array, theta: Array = None) -> Array:
        """Return mu + mu^2 / theta."""
        mu, theta = self._with_theta(theta, mu)
        return mu + mu * mu / theta

    def log_likelihood(self, y: Array, mu: Array, theta: Array = None) -> Array:
        """Return the log-likelihood, summed over the rows."""
        y, mu, theta = self._with_theta(theta, y, mu)
        saturated = theta_terms(y, theta).value + self.constant_term(y)
        return (saturated - _unit_deviance(y, mu, theta) / 2).sum()

    def deviance(self, y: Array, mu: Array, theta: Array = None) -> Array:
        """Return the deviance, summed over the rows."""
        return _unit_deviance(*self._with_theta(theta, y, mu)).sum()

    def d_log_likelihood(self, y: Array, mu: Array, theta: Array = None) -> Array:
        """Return the first derivative of each row's log-likelihood with respect to mu."""
        y, mu, theta = self._with_theta(theta, y, mu)
        return namespace(mu).where(y == 0, -1.0, _over_mean(y - mu, mu)) * (theta / (mu + theta))

    def d2_log_likelihood(self, y: Array, mu: Array, theta: Array = None) -> Array:
        """Return the second derivative of each row's log-likelihood with respect to mu."""
        y, mu, theta = self._with_theta(theta, y, mu)
        count_term = _over_mean(_over_mean(y, mu) * (2 * mu + theta), mu)
        return theta / (mu + theta) ** 2 * (1 - count_term)

    def _with_theta(self, theta: Array, *values: Array) -> tuple[Array, ...]:
        if theta is None and self.theta == "estimate":
            raise NegbinError(
                "this family's theta is still to be estimated; pass theta=, or use a fit's .family"
            )
        *arrays, theta = as_floats(*values, self.theta if theta is None else theta)
        if is_seen(~(theta > 0)):
            raise NegbinError(f"theta must be positive, not {theta}")
        try:
            np.broadcast_shapes(*(array.shape for array in (*arrays, theta)))
        except ValueError as error:
            raise NegbinError(f"give one mean for each count: {error}") from None
        for array in arrays:
            if is_seen(array < 0):
                raise NegbinError("counts and means cannot be negative; check y and mu")
        return (*arrays, finite(theta))

    # What the engine uses; `Family` describes each.

    def shape(self, eta: Predictors) -> Array:
        return theta_from(eta[DISPERSION])

    def fixed_at(self, values: Mapping[str, float]) -> Self:
        if self.fixed or DISPERSION not in values:
            return self
        return type(self)(math.exp(values[DISPERSION]), self.link)

    def row_terms(self, y: Array, eta: Predictors) -> Derivatives:
        log_mu, theta = self.link.log_mean(eta[MEAN]), theta_from(eta[DISPERSION])
        return self.link.chain(from_log_mean(mean_terms, y, log_mu, theta), eta[MEAN])

    def row_scores(self, y: Array, eta: Predictors) -> Predictors:
        if self.link.is_bounded:
            return super().row_scores(y, eta)
        mu = namespace(y).exp(eta[MEAN].clip(-LOG_MEAN_LIMIT, LOG_MEAN_LIMIT))
        theta = theta_from(eta[DISPERSION])
        score, log_term, _ = _score_parts(y - mu, y + theta, mu + theta, theta)
        return {MEAN: score, DISPERSION: log_term - score}

    def zero_terms(self, eta: Predictors) -> Derivatives:
        log_mu, theta = self.link.log_mean(eta[MEAN]), theta_from(eta[DISPERSION])
        return self.link.chain(zero_terms(log_mu, theta), eta[MEAN])

    def count_terms(self, y: Array, eta: Predictors) -> Derivatives:
        return theta_terms(y, theta_from(eta[DISPERSION]))

    def first_guess(self, y: Array, mu: Array, theta: Array) -> Predictors:
        return {**super().first_guess(y, mu, theta), DISPERSION: namespace(theta).log(theta)}

    def rough_equations(self, y: Array, eta: Predictors) -> dict[str, tuple[Array, Array]]:
        mu, theta = self.mean(eta), self.shape(eta)
        total = mu + theta
        q, excess, ratio = mu / total, (y - mu) / total, (y + theta) / total
        score = theta * excess
        equations = {MEAN: (score, theta * q * ratio)}
        if self.theta == "estimate":
            # Theta's is by moments. The square root makes it resist outliers, as a deviance does.
            equations[DISPERSION] = q - score * excess / np.sqrt(ratio), q * q
        return equations

    def unit_deviance(self, y: Array, eta: Predictors) -> Array:
        return -2 * self.row_terms(y, eta).value

    def expected_information(self, eta: Predictors) -> Array:
        return self.row_terms(self.mean(eta), eta).information[MEAN, MEAN]


def read_theta(theta: object) -> float | Literal["estimate"]:
    """Check a family's theta."""
    if isinstance(theta, Real) and not isinstance(theta, bool) and float(theta) > 0:
        return float(theta)
    if isinstance(theta, str) and theta == "estimate":
        return "estimate"
    raise NegbinError(f"theta must be a positive number or 'estimate', not {theta!r}")


def _over_mean(values: Array, mu: Array) -> Array:
    """Divide by the mean. At a mean of zero, zero stays zero and all else is infinite."""
    xp = namespace(mu)
    return xp.where((mu == 0) & (values > 0), math.inf, values / xp.where(mu == 0, 1.0, mu))


def _unit_deviance(y: Array, mu: Array, theta: Array) -> Array:
    xp = namespace(mu)
    at_zero = mu == 0
    deviance = -2 * mean_terms(y, xp.where(at_zero, 1.0, mu), theta).value
    return xp.where(at_zero, xp.where(y > 0, math.inf, y), deviance)


class KnownTheta(NegativeBinomial):
    """NB2 under the log link, for a fit that does not estimate theta.

    Its log-likelihood is minus half the deviance, which has the same maximum in the coefficients
    and needs no gamma functions.
    """

    def row_terms(self, y: Array, eta: Predictors) -> Derivatives:
        theta = theta_from(eta[DISPERSION])
        return from_log_mean(partial(mean_terms, in_theta=False), y, eta[MEAN], theta)

    def count_terms(self, y: Array, eta: Predictors) -> Derivatives:
        return Derivatives(np.zeros((1, y.shape[-1])), {}, {})
