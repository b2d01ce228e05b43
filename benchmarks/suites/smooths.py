"""Additive models against mgcv's gam, and its bam on discretised covariates."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.case import Case, Python, R
from benchmarks.contenders import negbin

FOUR = "y ~ s(x0) + s(x1) + s(x2) + s(x3)"
SIXTEEN = "y ~ " + " + ".join(f"s(x{number}, bs='cr')" for number in range(16))


def four_curves(rows: int) -> pd.DataFrame:
    """The test functions of Gu and Wahba (1991), of which the last is zero."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(4, rows))
    bumps = 0.2 * x[2] ** 11 * (10 * (1 - x[2])) ** 6 + 10 * (10 * x[2]) ** 3 * (1 - x[2]) ** 10
    mu = np.exp(0.2 * (2 * np.sin(np.pi * x[0]) + np.exp(2 * x[1]) + bumps))
    columns = {f"x{number}": values for number, values in enumerate(x)}
    return pd.DataFrame({"y": rng.negative_binomial(3, 3 / (3 + mu)), **columns})


def many_curves(rows: int, count: int) -> pd.DataFrame:
    """Waves of four lengths, of which one is flat."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(count, rows))
    mu = np.exp(1 + 0.15 * np.sin(2 * (np.arange(count)[:, None] % 4) * x).sum(axis=0))
    columns = {f"x{number}": values for number, values in enumerate(x)}
    return pd.DataFrame({"y": rng.negative_binomial(3, 3 / (3 + mu)), **columns})


def monitors(sites: int = 100, days: int = 1_000) -> pd.DataFrame:
    """Daily counts at a network of sites, with a trend, a season and a pattern in space."""
    rng = np.random.default_rng(0)
    site, day = np.divmod(np.arange(sites * days), days)
    east, north = rng.uniform(size=(2, sites))[:, site]
    season = 0.4 * np.cos(2 * np.pi * day / 365)
    mu = np.exp(2 - (day / days) ** 2 + season + np.sin(4 * east) * north)
    y = rng.negative_binomial(4, 4 / (4 + mu))
    return pd.DataFrame({"y": y, "t": day, "day": day % 365, "east": east, "north": north})


def _case(
    name: str, data: Callable[[], pd.DataFrame], formula: str, shape: tuple[int, int]
) -> Case:
    """Discretising moves bam's fit a little, so the log-likelihoods agree only roughly."""
    calls = {"bam": f"bam({formula}, nb(), d, discrete = TRUE, nthreads = 2)"}
    if shape[0] < 10_000:
        calls["gam"] = f"gam({formula}, nb(), d, method = 'REML')"
    peers: dict[str, Python | R] = {
        peer: R("mgcv", f"fit <- {call}; sqrt(diag(vcov(fit))); fit")
        for peer, call in calls.items()
    }
    return Case(name, data, negbin(formula), peers, design=shape, tolerance=1e-3)


CASES = [
    _case("smooths-1500", partial(four_curves, 1_500), FOUR, (1_500, 37)),
    _case("smooths-250000", partial(four_curves, 250_000), FOUR, (250_000, 37)),
    _case("smooths-sixteen", partial(many_curves, 10_000, 16), SIXTEEN, (10_000, 145)),
    _case(
        "smooths-monitors",
        monitors,
        "y ~ s(t, bs='cr') + s(day, bs='cc') + te(east, north)",
        (100_000, 42),
    ),
]
