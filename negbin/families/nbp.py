"""NB-P, whose variance grows as any power of the mean (Greene, 2008).

A row's distribution is NB2's with the shape theta * mu^(2 - P), so its derivatives are NB2's
carried through that change of variables.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Literal, Self

import numpy as np

from negbin.errors import NegbinError
from negbin.families import nb2
from negbin.families.arrays import Array, namespace
from negbin.families.family import (
    DISPERSION,
    LOG_MEAN_LIMIT,
    MEAN,
    POWER,
    Derivatives,
    Link,
    Predictors,
    from_log_mean,
)

# Halfway between NB1 and NB2.
_FIRST_POWER = 1.5
# While the power is free no theta is large enough to rule out overdispersion in some row.
_ANY_OVERDISPERSION = 1e30


@dataclass(frozen=True, init=False)
class NegativeBinomialP(nb2.GammaMixture):
    """The negative binomial distribution with Var(Y) = mu + mu^P / theta (NB-P).

    Parameters
    ----------
    theta
        A positive number, or ``"estimate"``. Its inverse is alpha.
    power
        P: a number, or ``"estimate"``. NB1 has ``power=1``.
    link
        ``"log"``, ``"sqrt"`` or ``"identity"``.

    Examples
    --------
    >>> import negbin as nb
    >>> nb1 = NegativeBinomialP(power=1)
    >>> round(nb.fit("los ~ hmo", nb.datasets.medpar(), family=nb1).alpha, 3)
    4.817
    """

    theta: float | Literal["estimate"]
    power: float | Literal["estimate"]
    link: Link

    def __init__(
        self,
        theta: float | Literal["estimate"] = "estimate",
        power: float | Literal["estimate"] = "estimate",
        link: str = "log",
    ) -> None:
        if isinstance(power, Real) and not isinstance(power, bool) and math.isfinite(power):
            power = float(power)
        elif not (isinstance(power, str) and power == "estimate"):
            raise NegbinError(f"power must be a finite number or 'estimate', not {power!r}")
        object.__setattr__(self, "theta", nb2.read_theta(theta))
        object.__setattr__(self, "power", power)
        object.__setattr__(self, "link", Link(link))

    def __repr__(self) -> str:
        return (
            f"NegativeBinomialP(theta={self.theta!r}, power={self.power!r}, "
            f"link={self.link.value!r})"
        )

    @property
    def title(self) -> str:
        return f"Negative binomial ({'NB1' if self.power == 1 else 'NB-P'})"

    @property
    def variance_formula(self) -> str:
        power = "^power" if self.power == "estimate" else f"^{self.power:g}" * (self.power != 1)
        return f"mu + mu{power} / theta"

    @property
    def variance_power(self) -> float | None:
        return None if self.power == "estimate" else self.power

    @property
    def predictors(self) -> tuple[str, ...]:
        return (MEAN, DISPERSION, POWER) if self.power == "estimate" else (MEAN, DISPERSION)

    def fixed_at(self, values: Mapping[str, float]) -> Self:
        is_new = DISPERSION in values and not self.fixed
        with np.errstate(over="ignore"):  # Where P runs off, theta does too.
            theta = max(float(np.exp(values[DISPERSION])), math.ulp(0)) if is_new else self.theta
        return type(self)(theta, values.get(POWER, self.power), self.link)

    def overdispersion(self, mu: Array) -> Array:
        return _ANY_OVERDISPERSION + 0 * mu if self.power == "estimate" else mu ** (self.power - 1)

    def row_terms(self, y: Array, eta: Predictors) -> Derivatives:
        def whole(log_mu: Array, shape: Array) -> Derivatives:
            return from_log_mean(nb2.mean_terms, y, log_mu, shape).plus(nb2.theta_terms(y, shape))

        return self._through_shape(whole, eta)

    def zero_terms(self, eta: Predictors) -> Derivatives:
        return self._through_shape(nb2.zero_terms, eta)

    def first_guess(self, y: Array, mu: Array, theta: Array) -> Predictors:
        xp = namespace(theta)
        power = _FIRST_POWER if self.power == "estimate" else self.power
        typical = xp.sum(mu, axis=-1, keepdims=True) / max(1, mu.shape[-1])
        guess = {DISPERSION: xp.log(theta * typical ** (power - 2)), POWER: power + 0 * theta}
        guess |= super().first_guess(y, mu, theta)
        return {name: guess[name] for name in self.predictors}

    def _log_mean(self, eta: Predictors) -> Array:
        return self.link.log_mean(eta[MEAN]).clip(-LOG_MEAN_LIMIT, LOG_MEAN_LIMIT)

    def _exponent(self, eta: Predictors) -> Array:
        return 2 - (eta[POWER] if self.power == "estimate" else self.power)

    def shape(self, eta: Predictors) -> Array:
        return nb2.theta_from(eta[DISPERSION] + self._exponent(eta) * self._log_mean(eta))

    def _through_shape(
        self, of_nb2: Callable[[Array, Array], Derivatives], eta: Predictors
    ) -> Derivatives:
        """Turn derivatives in log(mu) and the log of the shape into those in the predictors."""
        value, first, second = of_nb2(self.link.log_mean(eta[MEAN]), self.shape(eta))
        exponent, slope = self._exponent(eta), first[DISPERSION]
        curvature, mixed = second[DISPERSION, DISPERSION], second[MEAN, DISPERSION]
        cross = mixed + exponent * curvature
        score = {MEAN: first[MEAN] + exponent * slope, DISPERSION: slope}
        information = {
            (MEAN, MEAN): second[MEAN, MEAN] + exponent * (mixed + cross),
            (MEAN, DISPERSION): cross,
            (DISPERSION, DISPERSION): curvature,
        }
        if self.power == "estimate":
            by_power = -self._log_mean(eta)
            score[POWER] = by_power * slope
            information[MEAN, POWER] = by_power * cross + slope
            information[DISPERSION, POWER] = by_power * curvature
            information[POWER, POWER] = by_power * information[DISPERSION, POWER]
        return self.link.chain(Derivatives(value, score, information), eta[MEAN])
