"""Tails and draws keep their digits at extreme means and thetas."""

import math

import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from negbin.families import Hurdle, NegativeBinomial, Poisson, Truncated, ZeroInflated


def eta(mu, theta=math.inf, zero=0.0):
    values = {"mean": math.log(mu), "dispersion": math.log(theta), "zero": zero}
    return {name: np.array([value]) for name, value in values.items()}


def poisson_upper_tail(k, mu):
    """P(Y > k), summed from the first probability, which is mpmath's."""
    with mp.workdps(40):
        first = float(mp.exp((k + 1) * mp.log(mu) - mu - mp.loggamma(k + 2)))
    return first * (1 + np.cumprod(mu / (k + 2 + np.arange(int(20 * mu**0.5)))).sum())


@pytest.mark.parametrize("family", [Poisson(), NegativeBinomial(), Truncated(Poisson())], ids=repr)
@pytest.mark.parametrize("mu", [9e4, 1e6, 1e7, 1e9])
@pytest.mark.parametrize("z", [0, 5, 10])
def test_the_poisson_upper_tail_is_exact_at_huge_means(family, mu, z):
    k = np.array([round(mu + z * mu**0.5)], dtype=float)
    expected = poisson_upper_tail(int(k[0]), mu)
    # SciPy 1.13's incomplete beta function has seven digits at 1e9; later ones have ten.
    assert family.sf(k, eta(mu)) == pytest.approx(expected, rel=1e-7, abs=0)
    assert family.cdf(k, eta(mu)) == pytest.approx(1 - expected, rel=1e-7)


@pytest.mark.parametrize(
    ("family", "zero"), [(Truncated, 0.0), (Hurdle, 100.0), (ZeroInflated, -100.0)]
)
def test_a_small_lower_tail_is_not_one_less_the_upper(family, zero):
    found = family(Poisson()).cdf(np.array([10.0]), eta(80, zero=zero))
    assert found == pytest.approx(stats.poisson.cdf(10, 80), rel=1e-9, abs=0)


@pytest.mark.parametrize("mu", [1e-6, 1e-9, 1e-20])
def test_a_truncated_count_that_is_nearly_always_one_keeps_its_variance(mu):
    with mp.workdps(80):
        positive = 1 - (1 + mp.mpf(mu) / 2) ** -2
        expected = float((mu + 1.5 * mp.mpf(mu) ** 2) / positive - (mu / positive) ** 2)
    assert Truncated().response_variance(eta(mu, 2)) == pytest.approx(expected, rel=1e-7, abs=0)


@pytest.mark.parametrize("family", [NegativeBinomial(), Truncated(), ZeroInflated()], ids=repr)
def test_draws_with_a_tiny_theta_reach_past_the_largest_integer(family):
    one, n = eta(1e17, 1e-3), 4_000
    draws = family.sample({k: np.repeat(v, n) for k, v in one.items()}, np.random.default_rng(0))
    for limit in (0.0, 1e10, 1e19):
        tail = family.sf(np.array([limit]), one)[0]
        assert stats.binomtest(int((draws > limit).sum()), n, tail).pvalue > 1e-3


def test_poisson_draws_at_a_huge_mean_have_its_variance():
    draws = Poisson().sample({"mean": np.full(20_000, 40.0)}, np.random.default_rng(0))
    assert draws.dtype.kind == "i"
    assert draws.var() == pytest.approx(math.exp(40), rel=0.04)
