"""What the engine asks of a distribution for counts: a link, and derivatives row by row."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from itertools import combinations_with_replacement
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from negbin.errors import NegbinError, UndefinedError, one_of
from negbin.families.arrays import Array, gamma_excess, is_traced, namespace

Predictors: TypeAlias = Mapping[str, Array]
"""Linear predictors by name. They broadcast against each other and against the counts."""

MEAN = "mean"
"""The predictor link(mu)."""

DISPERSION = "dispersion"
"""The predictor log(theta)."""

POWER = "power"
"""The P of NB-P's variance, mu + mu^P / theta."""

ZERO = "zero"
"""The logit of a structural zero, or in a hurdle model of a positive count."""

LOG_MEAN_LIMIT = 200.0
"""Past this |log(mu)| the log-likelihood is a straight line in it, and exp would soon overflow."""

# The first guess is one IRLS step from a mean this far from the common rate toward each count.
_TOWARD_COUNT = 0.15


class Quantity(NamedTuple):
    """Something to predict, row by row, with its derivative in each predictor that moves it."""

    value: Array
    gradient: Predictors

    def times(self, other: "Quantity") -> "Quantity":
        """Return the product of two quantities."""
        gradient = {name: slope * other.value for name, slope in self.gradient.items()}
        for name, slope in other.gradient.items():
            gradient[name] = gradient.get(name, 0) + slope * self.value
        return Quantity(self.value * other.value, gradient)


class Derivatives(NamedTuple):
    """A function of the linear predictors, row by row. An entry that is absent is zero.

    Attributes
    ----------
    value
        The function itself.
    score
        Its first derivative in each predictor.
    information
        Minus its second derivative in each pair, named in the order of the family's predictors.
    """

    value: Array
    score: dict[str, Array]
    information: dict[tuple[str, str], Array]

    def plus(self, other: "Derivatives") -> "Derivatives":
        """Return the derivatives of the sum of two functions."""
        score, information = dict(self.score), dict(self.information)
        for name, values in other.score.items():
            score[name] = score[name] + values if name in score else values
        for pair, values in other.information.items():
            information[pair] = information[pair] + values if pair in information else values
        return Derivatives(self.value + other.value, score, information)

    def exponential(self) -> Quantity:
        """Return the quantity whose logarithm this function is."""
        value = namespace(self.value).exp(self.value)
        return Quantity(value, {name: value * slope for name, slope in self.score.items()})


class Link(StrEnum):
    """A link function. Each member equals its name, so that ``family.link == "log"``."""

    log = "log"
    sqrt = "sqrt"
    identity = "identity"

    @classmethod
    def _missing_(cls, value: object) -> None:
        one_of("link", value, [link.value for link in cls])

    @property
    def is_bounded(self) -> bool:
        """Whether the linear predictor must stay positive."""
        return self != "log"

    @property
    def _power(self) -> int:
        return 2 if self is Link.sqrt else 1

    def __call__(self, mu: Array) -> Array:
        """Return the linear predictor of a mean."""
        return mu ** (1 / self._power) if self.is_bounded else namespace(mu).log(mu)

    def check_exposure(self) -> None:
        """Refuse ``exposure=`` under a link that cannot take it as an offset."""
        if self.is_bounded:
            raise NegbinError(
                f"exposure= needs the log link; under the {self} link, multiply the columns by "
                "the exposure instead"
            )

    def inverse(self, eta: Array) -> Array:
        """Return the mean, or NaN where no mean has this linear predictor."""
        xp = namespace(eta)
        return xp.where(eta < 0, math.nan, eta**self._power) if self.is_bounded else xp.exp(eta)

    def slope(self, eta: Array) -> Array:
        """Return d mu / d eta."""
        return self._power * eta ** (self._power - 1) if self.is_bounded else self.inverse(eta)

    def log_mean(self, eta: Array) -> Array:
        """Return log(mu), the scale on which families write their derivatives."""
        return self._power * namespace(eta).log(eta) if self.is_bounded else eta

    def chain(self, terms: Derivatives, eta: Array) -> Derivatives:
        """Turn derivatives in log(mu) into derivatives in eta."""
        if not self.is_bounded:
            return terms
        slope = self._power / eta
        score = terms.score[MEAN] * slope
        information = {
            pair: values * slope ** pair.count(MEAN) for pair, values in terms.information.items()
        }
        information[MEAN, MEAN] = information[MEAN, MEAN] + score / eta
        return Derivatives(terms.value, {**terms.score, MEAN: score}, information)


def from_log_mean(
    of_mean: Callable[..., Derivatives], y: Array, log_mu: Array, *others: Array
) -> Derivatives:
    """Return ``of_mean(y, mu, *others)``, also where mu itself would overflow or underflow."""
    xp = namespace(log_mu)
    if not is_traced(log_mu) and not xp.count_nonzero(abs(log_mu) > LOG_MEAN_LIMIT):
        return of_mean(y, xp.exp(log_mu), *others)
    inside = log_mu.clip(-LOG_MEAN_LIMIT, LOG_MEAN_LIMIT)
    terms = of_mean(y, xp.exp(inside), *others)
    # A zero count at mu = 0 is certain, and gains nothing more.
    beyond = xp.where((log_mu == -math.inf) & (y == 0), 0.0, log_mu - inside)
    line = Derivatives(terms.score[MEAN] * beyond, {}, {})
    if DISPERSION in terms.score:
        cross = terms.information[MEAN, DISPERSION] * beyond
        line = Derivatives(line.value, {DISPERSION: -cross}, {(DISPERSION, DISPERSION): cross})
    return terms.plus(line)


Predictable: TypeAlias = Callable[[Predictors], Quantity]


class Family(ABC):
    """A distribution for a count, given named linear predictors. It holds no fitted state.

    A row's log-likelihood is ``row_terms + count_terms + constant_term``. The split is for
    speed: while only the mean's predictor varies, the last two are needed on the distinct counts
    alone. Every method works row by row, and broadcasts over leading axes.

    A new family sets `link`, `title` and `predictors`, and defines `row_terms`,
    `response_variance`, `cdf` and `sample`. `constant_term` is the saturated Poisson
    log-likelihood unless it is overridden. At y = 0, `row_terms` must be the whole of it.
    """

    link: Link

    formula_parts: ClassVar[tuple[str, ...]] = (MEAN,)
    """The predictors that the parts of ``y ~ x | z`` describe."""

    zero_event: ClassVar[str] = "a zero"
    """What a zero part, if there is one, gives the probability of."""

    is_concave: ClassVar[bool] = False
    """Whether the log-likelihood at any one theta is concave in log(mu), so that it has one peak.

    Any other family is climbed from several starts, and its maximum is checked for edges.
    """

    is_quasi: ClassVar[bool] = False
    """Whether the variance is known only up to a scale, so that there is no likelihood."""

    blind_to_zeros: ClassVar[tuple[str, ...]] = ()
    """The predictors that the likelihood of a zero count does not depend on."""

    @property
    @abstractmethod
    def title(self) -> str:
        """The family's name in a summary."""

    @property
    def variance_formula(self) -> str | None:
        """The variance as a summary gives it, where the title leaves it in doubt."""
        return None

    @property
    def variance_power(self) -> float | None:
        """The P of Var(Y) = mu + mu^P / theta, in a family with a theta; None until estimated."""
        return 2.0

    @property
    @abstractmethod
    def predictors(self) -> tuple[str, ...]:
        """The names of the linear predictors, the mean's first."""

    @property
    def pairs(self) -> Iterable[tuple[str, str]]:
        """Each pair of predictors, as `Derivatives.information` names them."""
        return combinations_with_replacement(self.predictors, 2)

    @property
    def count_family(self) -> "Family":
        """The family before any truncation, hurdle or inflation."""
        return self

    @property
    def is_plain_count(self) -> bool:
        """Whether the family is not truncated, inflated or behind a hurdle."""
        return self.count_family is self

    @property
    def fixed(self) -> Mapping[str, float]:
        """The predictors whose values are given, not estimated."""
        return {}

    @property
    def estimates_theta(self) -> bool:
        """Whether the family has a theta that is not given."""
        return DISPERSION in self.predictors and DISPERSION not in self.fixed

    def fixed_at(self, values: Mapping[str, float]) -> Self:
        """Return the family that records these values of its constant predictors."""
        return self

    def check_counts(self, y: Array) -> None:
        """Refuse counts that a family which is not plain cannot give."""
        return

    def overdispersion(self, mu: Array) -> Array:
        """Return Var(Y) / mu - 1 at theta = 1, which sets the scale on which theta is sought."""
        return mu

    @abstractmethod
    def row_terms(self, y: Array, eta: Predictors) -> Derivatives:
        """Return the part of the log-likelihood that depends on the mean."""

    def row_scores(self, y: Array, eta: Predictors) -> Predictors:
        """Return the first derivatives of `row_terms`, which is all that a sandwich needs."""
        return self.row_terms(y, eta).score

    def count_terms(self, y: Array, eta: Predictors) -> Derivatives:
        """Return the part that depends on the count and on log(theta) alone."""
        return Derivatives(0 * y, {}, {})

    @property
    def has_count_terms(self) -> bool:
        """Whether the family, or the one that it wraps, defines `count_terms`."""
        return type(self.count_family).count_terms is not Family.count_terms

    def constant_term(self, y: Array) -> Array:
        """Return the part that depends on the count alone: log P(Y = y) under Poisson(y)."""
        xp = namespace(y)
        excess = xp.reshape(gamma_excess(xp.reshape(y + 1, (-1,)))[0], y.shape)
        tiny = xp.finfo(y.dtype).smallest_normal
        value = 1 - excess - xp.log1p(y) - y * xp.log1p(1 / (y + tiny))
        return value * (y != 0)  # Rounding must not make a certain zero less than certain.

    def terms(self, y: Array, eta: Predictors) -> Derivatives:
        """Return each row's whole log-likelihood with its derivatives."""
        constant = Derivatives(self.constant_term(y), {}, {})
        return self.row_terms(y, eta).plus(self.count_terms(y, eta)).plus(constant)

    def zero_terms(self, eta: Predictors) -> Derivatives:
        """Return log P(Y = 0) with its derivatives."""
        return self.row_terms(namespace(eta[MEAN]).zeros_like(eta[MEAN]), eta)

    def first_guess(self, y: Array, mu: Array, theta: Array) -> Predictors:
        """Return values to regress on the designs for a start, given a rough mu and theta.

        A predictor that is left out starts at zero.
        """
        anchor = (1 - _TOWARD_COUNT) * mu + _TOWARD_COUNT * y
        eta = self.link(anchor)
        slope = self.link.slope(eta) if self.link.is_bounded else anchor
        return {MEAN: eta + (y - anchor) / slope}

    def rough_equations(self, y: Array, eta: Predictors) -> dict[str, tuple[Array, Array]]:
        """Return a cheap score and weight in some predictors, to improve a start by one step.

        They serve the log link. The Poisson's are consistent for the mean, whatever the variance.
        """
        mu = self.mean(eta)
        return {MEAN: (y - mu, mu)}

    def mean(self, eta: Predictors) -> Array:
        """Return E(Y)."""
        return self.link.inverse(eta[MEAN])

    def mean_gradient(self, eta: Predictors) -> Predictors:
        """Return the derivatives of E(Y) in the predictors that it depends on."""
        return {MEAN: self.link.slope(eta[MEAN])}

    @property
    def quantities(self) -> Mapping[str, Predictable]:
        """What can be predicted with a standard error, by the name that ``which=`` takes."""
        named = {"mean": self.expectation, "prob-zero": self.zero_probability}
        return named | ({"theta": _theta} if DISPERSION in self.predictors else {})

    def expectation(self, eta: Predictors) -> Quantity:
        """Return E(Y) with its gradient."""
        return Quantity(self.mean(eta), self.mean_gradient(eta))

    def zero_probability(self, eta: Predictors) -> Quantity:
        """Return P(Y = 0) with its gradient."""
        return self.zero_terms(eta).exponential()

    @abstractmethod
    def response_variance(self, eta: Predictors) -> Array:
        """Return Var(Y)."""

    @abstractmethod
    def cdf(self, y: Array, eta: Predictors) -> Array:
        """Return P(Y <= y), for NumPy arrays."""

    def sf(self, y: Array, eta: Predictors) -> Array:
        """Return P(Y > y), for NumPy arrays."""
        return 1 - self.cdf(y, eta)

    @abstractmethod
    def sample(self, eta: Predictors, rng: np.random.Generator) -> Array:
        """Draw one count for each row, for NumPy arrays."""

    @property
    def has_deviance(self) -> bool:
        """Whether the family defines `unit_deviance`."""
        return type(self).unit_deviance is not Family.unit_deviance

    def unit_deviance(self, y: Array, eta: Predictors) -> Array:
        """Return twice the log-likelihood that each row would gain from a mean of its own."""
        raise UndefinedError(f"{self.title} has no deviance; compare fits by llf or aic")

    @property
    def has_expected_information(self) -> bool:
        """Whether the family defines `expected_information`."""
        return type(self).expected_information is not Family.expected_information

    def expected_information(self, eta: Predictors) -> Array:
        """Return each row's Fisher information on the mean's predictor.

        Only a family whose mean is orthogonal to its other parameters defines it.
        """
        raise NegbinError(f"{self.title} has no expected information; use information='observed'")


def _theta(eta: Predictors) -> Quantity:
    xp = namespace(eta[MEAN])
    theta = xp.exp(eta[DISPERSION]) + xp.zeros_like(eta[MEAN])
    return Quantity(theta, {DISPERSION: theta})
