"""How often `check()` rejects a true model, and a model with each test's own fault.

Run ``python -m benchmarks.studies.checks [REPLICATES] [CASE ...]``.
"""

import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit

import negbin as nb

POISSON = {"family": "poisson"}


@dataclass(frozen=True)
class Case:
    """A model, and how its data are made. The last four fields are faults, or parts of it."""

    formula: str = "y ~ x"
    options: Mapping[str, Any] = field(default_factory=dict)
    function: Callable[..., Any] = nb.fit
    groups: int = 1
    length: int = 300
    mean: float = 3.0
    theta: float = 2.0
    sd: float = 0.0
    slope_sd: float = 0.0
    wave: float = 0.0
    zeros: float = 0.0
    outliers: int = 0
    serial: float = 0.0

    def draw(self, rng: np.random.Generator) -> pd.DataFrame:
        n, g = self.groups * self.length, np.arange(self.groups).repeat(self.length)
        x, z, exposure = rng.normal(size=n), rng.uniform(-1, 1, n), rng.uniform(0.5, 1.5, n)
        a, b = rng.normal(0, [[self.sd], [self.slope_sd]], (2, self.groups))
        if "absorb" in self.options:
            x += a[g]
        eta = a[g] + (0.5 + b[g]) * x + self.wave * np.sin(3 * z)
        eta += self.serial * lfilter([0.6], [1, -0.8], rng.normal(size=n))
        mu = self.mean * np.exp(eta) * (exposure if "exposure" in self.options else 1)
        y = rng.poisson(mu * rng.gamma(self.theta, 1 / self.theta, n))
        if self.zeros:
            y *= rng.random(n) > expit(np.log(self.zeros / (1 - self.zeros)) + z)
        y[: self.outliers] = 15 * (mu[: self.outliers] + 1)
        data = pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "t": np.arange(n) % self.length})
        data = data.assign(e=exposure, level=rng.integers(20, size=n).astype(str))
        return data[y > 0] if self.function is nb.truncated else data

    def fit(self, rng: np.random.Generator) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", nb.NegbinWarning)
            return self.function(self.formula, self.draw(rng), **self.options)

    def rejections(self, replicates: int, seed: int = 0) -> "pd.Series[float]":
        """Return the share of data sets in which each test rejects at 5%."""
        rng = np.random.default_rng(seed)
        pvalues = [self.fit(rng).check("t" if self.length > 2 else None) for _ in range(replicates)]
        return (pd.concat([table["pvalue"] for table in pvalues], axis=1) < 0.05).mean(axis=1)


_MIXED, _ABSORBED, _NO_THETA = "y ~ x + (1 | g)", {"absorb": "g"}, 1e9
TRUE = {
    "nb2": Case(options={"exposure": "e"}),
    "nb2-50-rows": Case(length=50),
    "poisson-21-columns": Case("y ~ x + level", POISSON, length=200, theta=_NO_THETA),
    "poisson-rare": Case(options=POISSON, mean=0.2, theta=_NO_THETA),
    "nb2-theta-0.3": Case(theta=0.3),
    "zeroinfl": Case("y ~ x | z", function=nb.zeroinfl, zeros=0.25),
    "hurdle": Case("y ~ x | x + z", POISSON, nb.hurdle, mean=20, theta=_NO_THETA, zeros=0.3),
    "truncated": Case(function=nb.truncated),
    "absorbed-5": Case(options=_ABSORBED, groups=200, length=5, sd=0.5),
    "absorbed-poisson-2": Case(
        options=_ABSORBED | POISSON, groups=300, length=2, mean=1, theta=_NO_THETA, sd=0.5
    ),
    "absorbed-two-way": Case(options={"absorb": "g + t"}, groups=40, length=10, sd=0.5),
    "mixed-2": Case(_MIXED, groups=150, length=2, sd=0.8),
    "mixed-poisson-3": Case(_MIXED, POISSON, groups=150, length=3, mean=0.5, theta=_NO_THETA, sd=1),
    "mixed-slopes": Case("y ~ x + (1 + x | g)", groups=30, length=10, sd=0.6, slope_sd=0.3),
    "mixed-crossed": Case("y ~ x + (1 | g) + (1 | level)", groups=12, length=25, sd=0.5),
    "mixed-zeroinfl": Case(_MIXED + " | z", {}, nb.zeroinfl, 25, 12, mean=6, sd=0.5, zeros=0.25),
    "additive": Case("y ~ x + s(z)", wave=0.8),
    "additive-poisson": Case("y ~ s(x) + s(z)", POISSON, length=150, theta=_NO_THETA, wave=0.8),
}
FAULTY = {
    "poisson-for-nb2": Case(options=POISSON, theta=8),
    "nb2-for-zeroinfl": Case(mean=6, theta=4, zeros=0.15),
    "three-outliers": Case(theta=5, outliers=3),
    "serial": Case(serial=0.5),
    "mixed-poisson-for-nb2": Case(_MIXED, POISSON, groups=60, length=5, theta=5, sd=0.6),
    "mixed-zeros": Case(_MIXED, groups=60, length=5, mean=6, theta=4, sd=0.6, zeros=0.15),
    "absorbed-poisson-for-nb2": Case(options=_ABSORBED | POISSON, groups=60, length=5, theta=5),
    "absorbed-serial": Case(options=_ABSORBED, groups=40, length=15, theta=5, serial=0.6),
}


def main(replicates: str = "400", *names: str) -> None:
    """Print the percentage of rejections in each case."""
    cases = TRUE | FAULTY
    for name in names or cases:
        shares = cases[name].rejections(int(replicates), seed=int(replicates))
        print(f"{name:26}", *(f"{test} {100 * v:5.1f}" for test, v in shares.items()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
