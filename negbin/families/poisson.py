"""The Poisson family: the limit of every negative binomial one as theta grows."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from negbin.errors import UndefinedError
from negbin.families import nb2
from negbin.families.arrays import Array, log1p, namespace
from negbin.families.family import MEAN, Derivatives, Family, Link, Predictors, from_log_mean

_POISSON_THETA = nb2.finite(np.array(math.inf))


@dataclass(frozen=True, init=False)
class Poisson(Family):
    """The Poisson distribution, with Var(Y) = mu.

    Parameters
    ----------
    link
        ``"log"``, ``"sqrt"`` or ``"identity"``.

    Examples
    --------
    >>> import negbin as nb
    >>> round(nb.fit("los ~ hmo", nb.datasets.medpar(), family=Poisson()).llf, 2)
    -7287.33
    """

    link: Link

    title = "Poisson"
    predictors = (MEAN,)
    is_concave = True
    theta = math.inf

    def __init__(self, link: str = "log") -> None:
        object.__setattr__(self, "link", Link(link))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(link={self.link.value!r})"

    def row_terms(self, y: Array, eta: Predictors) -> Derivatives:
        terms = from_log_mean(_mean_terms, y, self.link.log_mean(eta[MEAN]))
        return self.link.chain(terms, eta[MEAN])

    def zero_terms(self, eta: Predictors) -> Derivatives:
        mu = self.mean(eta)
        return self.link.chain(Derivatives(-mu, {MEAN: -mu}, {(MEAN, MEAN): mu}), eta[MEAN])

    def response_variance(self, eta: Predictors) -> Array:
        return self.mean(eta)

    def cdf(self, y: Array, eta: Predictors) -> Array:
        return nb2.cdf(y, self.mean(eta), _POISSON_THETA)

    def sf(self, y: Array, eta: Predictors) -> Array:
        return nb2.sf(y, self.mean(eta), _POISSON_THETA)

    def sample(self, eta: Predictors, rng: np.random.Generator) -> Array:
        return nb2.poisson_draws(self.mean(eta), rng)

    def unit_deviance(self, y: Array, eta: Predictors) -> Array:
        return -2 * self.row_terms(y, eta).value

    def expected_information(self, eta: Predictors) -> Array:
        return self.row_terms(self.mean(eta), eta).information[MEAN, MEAN]


class QuasiPoisson(Poisson):
    """The Poisson estimates, with Var(Y) = scale * mu for any scale (Wedderburn, 1974).

    It states a mean and a variance but no distribution, so its log-likelihood is NaN.

    Examples
    --------
    >>> import negbin as nb
    >>> round(nb.fit("los ~ hmo", nb.datasets.medpar(), family="quasipoisson").scale, 3)
    7.821
    """

    title = "Quasi-Poisson"
    variance_formula = "scale * mu"
    is_quasi = True
    theta = math.nan

    def constant_term(self, y: Array) -> Array:
        return y * math.nan

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UndefinedError(
            "a quasi-Poisson fit has a mean and a variance but no distribution, so it gives no "
            "probabilities or random counts; family='nb1' has the same form of variance, and does"
        )

    terms = zero_terms = cdf = sf = sample = _refuse


def _mean_terms(y: Array, mu: Array) -> Derivatives:
    """Return minus half the unit deviance, with derivatives in log(mu)."""
    xp = namespace(mu)
    residual = y - mu
    # The factor keeps the logarithm finite at y = 0, where it is multiplied by zero.
    excess = residual / mu * (1 - xp.finfo(mu.dtype).eps)
    return Derivatives(residual - y * log1p(excess), {MEAN: residual}, {(MEAN, MEAN): mu})
