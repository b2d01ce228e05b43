"""Families that change another's probability of zero.

They are the zero-truncated model (Grogger and Carson, 1991), the hurdle (Mullahy, 1986) and zero
inflation (Lambert, 1992).
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from negbin.errors import DataError, NegbinError
from negbin.families.arrays import Array, is_seen, namespace
from negbin.families.family import (
    DISPERSION,
    MEAN,
    POWER,
    ZERO,
    Derivatives,
    Family,
    Link,
    Predictable,
    Predictors,
    Quantity,
)
from negbin.families.nb2 import NegativeBinomial, as_counts

# Below this log(mu), 1 - P(0) may underflow, and the likelihood is a straight line in it.
_LEAST_LOG_MEAN = -150.0
# Past this logit a probability is 1 to 35 digits; its exponential is finite in single precision.
_CERTAIN_LOGIT = 80.0
# It stands for a log(mu) of minus infinity, which would give NaN where it meets a slope of zero.
_FARTHEST = 2.0**52
# A variance this small has lost half of its digits, and P(2) / P(1) is then nearer the truth.
_NEARLY_CERTAIN = 1e-8
# From a probability nearer to 0 or 1 than this, Newton's first step overshoots.
_RARE = 0.15


@dataclass(frozen=True)
class Wrapper(Family):
    """A family that takes its positive counts, up to a factor, from the family `count`."""

    count: Family = field(default_factory=NegativeBinomial)

    link = Link.log
    adjective: ClassVar[str]
    """What goes before the count family's name."""

    def __post_init__(self) -> None:
        kind = self.adjective.lower()
        is_count = isinstance(self.count, Family) and not isinstance(self.count, Wrapper)
        if not is_count or self.count.is_quasi:
            raise NegbinError(
                f"a {kind} model is built on a plain count family, such as "
                f"nb.families.Poisson(), not on {self.count!r}"
            )
        if self.count.link.is_bounded:
            raise NegbinError(
                f"a {kind} model needs the log link, not the {self.count.link} link; leave "
                "out link=, which is the count part's (a zero part is always a logit)"
            )

    @property
    def title(self) -> str:
        return f"{self.adjective} {self.count.title.replace('Negative', 'negative')}"

    @property
    def predictors(self) -> tuple[str, ...]:
        return (*self.count.predictors, *self.formula_parts[1:])

    @property
    def count_family(self) -> Family:
        return self.count

    @property
    def fixed(self) -> Mapping[str, float]:
        return self.count.fixed

    def fixed_at(self, values: Mapping[str, float]) -> Self:
        return replace(self, count=self.count.fixed_at(values))

    def overdispersion(self, mu: Array) -> Array:
        return self.count.overdispersion(mu)

    def count_terms(self, y: Array, eta: Predictors) -> Derivatives:
        return self.count.count_terms(y, eta)

    def constant_term(self, y: Array) -> Array:
        return self.count.constant_term(y)

    def first_guess(self, y: Array, mu: Array, theta: Array) -> Predictors:
        return self.count.first_guess(y, mu, theta)

    def rough_equations(self, y: Array, eta: Predictors) -> dict[str, tuple[Array, Array]]:
        return {}

    def mean(self, eta: Predictors) -> Array:
        return self.expectation(eta).value

    def mean_gradient(self, eta: Predictors) -> Predictors:
        return self.expectation(eta).gradient

    @abstractmethod
    def expectation(self, eta: Predictors) -> Quantity: ...

    @property
    def quantities(self) -> Mapping[str, Predictable]:
        return {**super().quantities, "mean-main": self.count.expectation}


@dataclass(frozen=True)
class Truncated(Wrapper):
    """A count family given that the count is positive: P(y) = f(y) / (1 - f(0)).

    Parameters
    ----------
    count
        The family f, NB2 by default. Its mean is the one that the coefficients describe.

    Examples
    --------
    >>> import negbin as nb
    >>> Truncated(nb.families.Poisson()).title
    'Zero-truncated Poisson'
    """

    adjective = "Zero-truncated"
    blind_to_zeros = (MEAN, DISPERSION, POWER)

    def check_counts(self, y: Array) -> None:
        if (y < 1).any():
            raise DataError(
                f"a truncated count is at least 1, but the response has {float(y.min()):g}; "
                "leave those rows out with subset=, or model zeros with nb.hurdle"
            )

    def row_terms(self, y: Array, eta: Predictors) -> Derivatives:
        inside = _inside(eta)
        value, score, information = self.count.row_terms(y, inside).plus(self._divisor(inside))
        beyond = (eta[MEAN] - inside[MEAN]).clip(-_FARTHEST)
        return Derivatives(value + score[MEAN] * beyond, score, information)

    def terms(self, y: Array, eta: Predictors) -> Derivatives:
        terms = super().terms(y, eta)
        return terms._replace(value=namespace(terms.value).where(y == 0, -np.inf, terms.value))

    def rough_equations(self, y: Array, eta: Predictors) -> dict[str, tuple[Array, Array]]:
        score, weight = self.count.rough_equations(y, eta)[MEAN]
        divisor = self._divisor(eta)
        return {MEAN: (score + divisor.score[MEAN], weight + divisor.information[MEAN, MEAN])}

    def _divisor(self, eta: Predictors) -> Derivatives:
        """Return -log(1 - f(0))."""
        zero = self.count.zero_terms(eta)
        xp = namespace(zero.value)
        factor = -1 / xp.expm1(zero.value)
        odds = factor - 1  # f(0) / (1 - f(0))
        score = {name: odds * slope for name, slope in zero.score.items()}
        information = {
            (a, b): odds * zero.information.get((a, b), 0) - score[a] * (score[b] + zero.score[b])
            for a, b in self.count.pairs
        }
        return Derivatives(xp.log(factor), score, information)

    def expectation(self, eta: Predictors) -> Quantity:
        inside = _inside(eta)
        return self.count.expectation(inside).times(self._divisor(inside).exponential())

    def zero_probability(self, eta: Predictors) -> Quantity:
        return Quantity(namespace(eta[MEAN]).zeros_like(eta[MEAN]), {})

    def response_variance(self, eta: Predictors) -> Array:
        inside = _inside(eta)
        log_zero = self.count.zero_terms(inside).value
        xp = namespace(log_zero)
        positive = -xp.expm1(log_zero)
        mean = self.count.mean(inside) / positive
        spread = self.count.response_variance(inside) / positive - mean * mean * xp.exp(log_zero)
        if is_seen(is_lost := spread < _NEARLY_CERTAIN):
            one, two = (self.count.terms(k + 0 * spread, inside).value for k in (1, 2))
            return xp.where(is_lost, xp.exp(two - one), spread)
        return spread

    def cdf(self, y: Array, eta: Predictors) -> Array:
        y, zero, *values = np.broadcast_arrays(
            y, self.count.zero_probability(eta).value, *eta.values()
        )
        # Each form keeps its digits where the other would subtract nearly equal numbers.
        rare, lower = zero < 0.5, np.empty(y.shape)
        at_rare, at_common = (
            {name: v[rows] for name, v in zip(eta, values, strict=True)} for rows in (rare, ~rare)
        )
        lower[rare] = (self.count.cdf(y[rare], at_rare) - zero[rare]) / (1 - zero[rare])
        lower[~rare] = 1 - self.sf(y[~rare], at_common)
        return np.where(y < 1, 0.0, np.minimum(lower, 1))

    def sf(self, y: Array, eta: Predictors) -> Array:
        inside = _inside(eta)
        positive = -np.expm1(self.count.zero_terms(inside).value)
        return np.where(y < 1, 1.0, np.minimum(self.count.sf(y, inside) / positive, 1))

    def sample(self, eta: Predictors, rng: np.random.Generator) -> Array:
        draws = np.array(self.count.sample(_inside(eta), rng), dtype=float)
        again = draws == 0
        # Drawing until the count is positive would never end where f(0) is nearly 1.
        rest = {name: np.broadcast_to(values, draws.shape)[again] for name, values in eta.items()}
        draws[again] = self._upper_quantile(1 - rng.random(np.count_nonzero(again)), rest)
        return as_counts(draws)

    def _upper_quantile(self, tail: Array, eta: Predictors) -> Array:
        """Return the least count beyond which no more than `tail` is left, by bisection."""
        low, high = np.zeros(len(tail)), np.full(len(tail), np.inf)
        rows = np.arange(len(tail))
        while len(rows):
            trial = np.minimum(2 * low[rows] + 1, np.floor((low[rows] + high[rows]) / 2))
            is_short = self.sf(trial, {name: v[rows] for name, v in eta.items()}) > tail[rows]
            low[rows[is_short]], high[rows[~is_short]] = trial[is_short], trial[~is_short]
            rows = rows[high[rows] - low[rows] > np.maximum(1, np.spacing(low[rows]))]
        return high


def _inside(eta: Predictors) -> Predictors:
    return {**eta, MEAN: eta[MEAN].clip(_LEAST_LOG_MEAN)}


@dataclass(frozen=True)
class _Mixture(Wrapper):
    """A count that is drawn from `_main` with some probability, and is otherwise zero."""

    formula_parts = (MEAN, ZERO)

    @property
    def _main(self) -> Family:
        return self.count

    def _main_probability(self, eta: Predictors) -> Quantity:
        return _probability(eta, -1)

    @property
    def quantities(self) -> Mapping[str, Predictable]:
        return {
            **super().quantities,
            "prob-main": self._main_probability,
            "mean-nonzero": Truncated(self.count).expectation,
        }

    def expectation(self, eta: Predictors) -> Quantity:
        return self._main.expectation(eta).times(self._main_probability(eta))

    def response_variance(self, eta: Predictors) -> Array:
        share, rest, _ = _logistic(eta[ZERO])
        spread = self._main_probability(eta).value * self._main.response_variance(eta)
        return spread + share * rest * self._main.mean(eta) ** 2

    def cdf(self, y: Array, eta: Predictors) -> Array:
        main = self._main_probability(eta).value
        other = self._main_probability({ZERO: -eta[ZERO]}).value
        return np.where(y < 0, 0.0, np.minimum(other + main * self._main.cdf(y, eta), 1))

    def sf(self, y: Array, eta: Predictors) -> Array:
        return np.where(y < 0, 1.0, self._main_probability(eta).value * self._main.sf(y, eta))

    def sample(self, eta: Predictors, rng: np.random.Generator) -> Array:
        eta = dict(zip(eta, np.broadcast_arrays(*eta.values()), strict=True))
        draws = self._main.sample(eta, rng)
        return draws * (rng.random(draws.shape) < self._main_probability(eta).value)


@dataclass(frozen=True)
class ZeroInflated(_Mixture):
    """A count family with extra, structural zeros, whose probability has a logit model.

    Parameters
    ----------
    count
        The family of the other counts, which may be zero too. NB2 by default.

    Examples
    --------
    >>> ZeroInflated().title
    'Zero-inflated negative binomial'
    """

    adjective = "Zero-inflated"
    zero_event = "a structural zero"

    @property
    def quantities(self) -> Mapping[str, Predictable]:
        return {**super().quantities, "prob-structural": _probability}

    def row_terms(self, y: Array, eta: Predictors) -> Derivatives:
        count, is_zero = self.count.row_terms(y, eta), y == 0
        xp = namespace(count.value)
        prior, prior_rest, normaliser = _logistic(eta[ZERO])
        # The probabilities, given the count, that it came from each source.
        main, structural, log_sum = _logistic(count.value - eta[ZERO])
        structural = xp.where(is_zero, structural, 0.0)
        main = xp.where(is_zero, main, 1.0)
        value = xp.where(is_zero, log_sum + eta[ZERO], count.value) - normaliser

        score = {name: main * slope for name, slope in count.score.items()}
        cross = {name: structural * slope for name, slope in score.items()}
        information = {
            (a, b): main * count.information.get((a, b), 0) - cross[a] * count.score[b]
            for a, b in self.count.pairs
        }
        information |= {(name, ZERO): values for name, values in cross.items()}
        information[ZERO, ZERO] = prior * prior_rest - main * structural
        score[ZERO] = structural * prior_rest - main * prior
        return Derivatives(value, score, information)

    def first_guess(self, y: Array, mu: Array, theta: Array) -> Predictors:
        return {**super().first_guess(y, mu, theta), ZERO: 1 - 3 * namespace(y).sign(y)}


@dataclass(frozen=True)
class Hurdle(_Mixture):
    """A logit model for whether the count is positive, and a truncated family for how large.

    Parameters
    ----------
    count
        The family that is truncated, NB2 by default.

    Examples
    --------
    >>> Hurdle().predictors
    ('mean', 'dispersion', 'zero')
    """

    adjective = "Hurdle"
    zero_event = "a positive count"
    blind_to_zeros = (MEAN, DISPERSION, POWER)

    @property
    def _main(self) -> Family:
        return Truncated(self.count)

    def _main_probability(self, eta: Predictors) -> Quantity:
        return _probability(eta)

    def zero_probability(self, eta: Predictors) -> Quantity:
        return _probability(eta, -1)

    def check_counts(self, y: Array) -> None:
        if ((y > 0) & (y < 1)).any():
            raise DataError(
                "a count that clears the hurdle is at least 1, but the response has values "
                "between 0 and 1; give whole counts, with exposure= if these are rates"
            )

    def row_terms(self, y: Array, eta: Predictors) -> Derivatives:
        cleared = namespace(y).sign(y)
        # A zero is given the terms of a 1, which are finite, and then none of their weight.
        count = self._main.row_terms(y + (1 - cleared), eta)
        sign = 1 - 2 * cleared
        other, observed, surprise = _logistic(sign * eta[ZERO])
        score = {name: cleared * slope for name, slope in count.score.items()}
        information = {pair: cleared * values for pair, values in count.information.items()}
        score[ZERO], information[ZERO, ZERO] = -sign * other, other * observed
        return Derivatives(cleared * count.value - surprise, score, information)

    def first_guess(self, y: Array, mu: Array, theta: Array) -> Predictors:
        cleared = namespace(y).sign(y)
        count = super().first_guess(y + (1 - cleared) * mu, mu, theta)
        # Newton's first step from the common probability.
        share = (cleared.sum(-1)[..., None] / max(1, y.shape[-1])).clip(_RARE, 1 - _RARE)
        logit = namespace(y).log(share / (1 - share))
        return {**count, ZERO: logit + (cleared - share) / (share * (1 - share))}

    def rough_equations(self, y: Array, eta: Predictors) -> dict[str, tuple[Array, Array]]:
        cleared, share = np.sign(y), 1 / (1 + np.exp(-eta[ZERO]))
        score, weight = self._main.rough_equations(y, eta)[MEAN]
        of_logit = cleared - share, share * (1 - share)
        return {MEAN: (cleared * score, cleared * weight), ZERO: of_logit}


def _probability(eta: Predictors, sign: int = 1) -> Quantity:
    """Return the probability that the zero part models, or with `sign` -1 its complement."""
    share, rest, _ = _logistic(sign * eta[ZERO])
    return Quantity(share, {ZERO: sign * share * rest})


def _logistic(x: Array) -> tuple[Array, Array, Array]:
    """Return p = 1 / (1 + exp(-x)), 1 - p and log(1 + exp(x)), none of them by subtraction."""
    xp = namespace(x)
    inside = x.clip(None, _CERTAIN_LOGIT)
    odds = xp.exp(inside)
    total = 1 + odds
    return odds / total, 1 / total, xp.log(total) + (x - inside)
