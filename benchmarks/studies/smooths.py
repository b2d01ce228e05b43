"""The coverage of a smooth's bands, and the level of tests beside it, under nb.fit's defaults.

Run ``python -m benchmarks.studies.smooths [replicates] [bands | steps | sandwiches]``.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import negbin as nb

CURVES = {
    "wave": lambda x: 0.6 * np.sin(2 * np.pi * x),
    "bump": lambda x: 0.9 * np.exp(-30 * (x - 0.6) ** 2),
    "nearly a line": lambda x: 0.6 * x + 0.3 * x**2,
    "plateau": lambda x: 1.2 * x / (x + 0.15),
    "hockey stick": lambda x: 2 * np.maximum(x - 0.5, 0),
    "two seasons": lambda x: 0.5 * np.cos(2 * np.pi * x) + 0.3 * np.sin(4 * np.pi * x),
}
# The curve, the basis, the rows, the typical mean and theta.
DESIGNS = [
    ("wave", "tp", 100, 5, 2),
    ("wave", "cc", 300, 1, 1),
    ("bump", "ps", 200, 2, 0.7),
    ("nearly a line", "cr", 200, 5, 3),
    ("plateau", "tp", 400, 10, 4),
    ("hockey stick", "cr", 250, 3, 5),
    ("two seasons", "cc", 150, 20, 6),
]
TRENDS = {
    "slow wave": lambda t: 0.2 * np.sin(5.5 * t),
    "rise and fall": lambda t: 0.5 * np.exp(-12 * (t - 0.35) ** 2),
    "fall at the step": lambda t: -0.3 * np.tanh(6 * (t - 0.6)),
}
# The trend, the periods, and the autocorrelation of the noise in the log mean.
SERIES = [
    ("slow wave", 192, 0),
    ("slow wave", 192, 0.5),
    ("rise and fall", 120, 0),
    ("rise and fall", 300, 0.6),
    ("fall at the step", 192, 0),
]
# The clusters, their fewest and most rows, and the share of the covariate's variance between them.
SAMPLES = [
    (12, 8, 8, 1),
    (25, 3, 40, 1),
    (80, 5, 5, 1),
    (25, 3, 40, 0.5),
    (8, 20, 20, 0),
    (40, 3, 15, 0),
]


def band_outcome(
    rng: np.random.Generator, curve: str, basis: str, rows: int, mean: float, theta: float
) -> tuple[float, float, bool]:
    """Return the share of rows that the mean's band covers, that the smooth's does, and a test."""
    x, noise = rng.uniform(size=(2, rows))
    effect = CURVES[curve](x) - CURVES[curve](x).mean()
    mu = mean * np.exp(effect)
    y = rng.negative_binomial(theta, theta / (theta + mu))
    data = pd.DataFrame({"y": y, "x": x, "noise": noise})
    fit = nb.fit(f"y ~ s(x, bs='{basis}') + s(noise, bs='{basis}')", data)
    band, own = fit.get_prediction().conf_int(), fit.get_prediction(which="terms").conf_int()
    return (
        np.mean((band[0] <= mu) & (mu <= band[1])),
        np.mean((own[0, "s(x)"] <= effect) & (effect <= own[1, "s(x)"])),
        fit.smooths.pvalue["s(noise)"] < 0.05,
    )


def step_outcome(
    rng: np.random.Generator, trend: str, periods: int, correlation: float
) -> tuple[bool, bool]:
    """Tell whether the model's errors, and HAC's, find a step that a series does not have."""
    t = np.linspace(0, 1, periods)
    shocks = rng.normal(0, 0.2 * np.sqrt(1 - correlation**2), periods + 50)
    noise = lfilter([1], [1, -correlation], shocks)[-periods:]
    data = {"y": rng.poisson(np.exp(4 + TRENDS[trend](t) + noise)), "t": np.arange(periods)}
    fit = nb.fit("y ~ step + s(t, bs='cr')", data | {"step": 1 * (t >= 0.68)})
    return fit.pvalues["step"] < 0.05, fit.with_cov(time="t").pvalues["step"] < 0.05


def sandwich_outcome(
    rng: np.random.Generator, clusters: int, fewest: int, most: int, between: float
) -> tuple[bool, bool]:
    """Tell whether the model's test, and the clustered one, find a curve that is not there."""
    g = np.arange(clusters).repeat(rng.integers(fewest, most + 1, clusters))
    shared, own = rng.uniform(size=clusters)[g], rng.uniform(size=len(g))
    z = np.sqrt(between) * shared + np.sqrt(1 - between) * own
    y = rng.negative_binomial(4, 4 / (4 + 6 * rng.lognormal(0, 0.4, clusters)[g]))
    fit = nb.fit("y ~ s(z, k=8)", {"y": y, "z": z, "g": g}, cluster="g")
    return fit.with_cov("nonrobust").smooths.pvalue.item() < 0.05, fit.smooths.pvalue.item() < 0.05


STUDIES: dict[str, tuple[Callable[..., Any], list[Any], str]] = {
    "bands": (
        band_outcome,
        DESIGNS,
        "| Curve | Basis | Rows | Mean | Theta | Mean covered | Smooth covered | Rejects |",
    ),
    "steps": (step_outcome, SERIES, "| Trend | Periods | Autocorrelation | The model's | HAC |"),
    "sandwiches": (
        sandwich_outcome,
        SAMPLES,
        "| Clusters | Fewest rows | Most rows | Between | The model's | cluster= |",
    ),
}


def main(replicates: str = "400", *names: str) -> None:
    """Print a row for each design, with its mean outcomes."""
    warnings.simplefilter("ignore", nb.NegbinWarning)
    for trial, designs, header in map(STUDIES.__getitem__, names or STUDIES):
        print(header)
        for number, design in enumerate(designs):
            rng = np.random.default_rng([int(replicates), number])
            shares = np.mean([trial(rng, *design) for _ in range(int(replicates))], axis=0)
            print("", *design, *(f"{share:.1%}" for share in shares), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
