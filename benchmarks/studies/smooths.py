"""The coverage of a smooth's bands, and the level of its test, under the defaults of nb.fit.

Run ``python -m benchmarks.studies.smooths [replicates]``.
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
}
# The curve, the basis, the rows, the typical mean and theta.
DESIGNS = [
    ("wave", "tp", 100, 5, 2),
    ("wave", "cc", 300, 1, 1),
    ("bump", "tp", 500, 8, 5),
    ("bump", "ps", 200, 2, 0.7),
    ("nearly a line", "cr", 200, 5, 3),
]


def outcome(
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


def step_outcome(rng: np.random.Generator, correlation: float) -> tuple[bool, bool]:
    """Tell whether the model's errors, and HAC's, find a step that a series does not have."""
    t, shocks = np.arange(192), rng.normal(0, 0.2 * np.sqrt(1 - correlation**2), 242)
    noise = lfilter([1], [1, -correlation], shocks)[-len(t) :]
    y = rng.poisson(np.exp(4 + 0.2 * np.sin(t / 35) + noise))
    fit = nb.fit("y ~ step + s(t, bs='cr')", {"y": y, "t": t, "step": 1 * (t >= 130)})
    return fit.pvalues["step"] < 0.05, fit.with_cov(time="t").pvalues["step"] < 0.05


def row(trial: Callable[..., Any], design: tuple[Any, ...], number: int, replicates: int) -> str:
    """Return a design and its mean outcomes, as a row of a table."""
    rng = np.random.default_rng([replicates, number])
    shares = np.mean([trial(rng, *design) for _ in range(replicates)], axis=0)
    return "| " + " | ".join([*map(str, design), *(f"{share:.1%}" for share in shares)]) + " |"


def main(replicates: int = 1_000) -> None:
    """Print a row for each design."""
    warnings.simplefilter("ignore", nb.NegbinWarning)
    print("| Curve | Basis | Rows | Mean | Theta | Mean covered | Smooth covered | Rejects |")
    for number, design in enumerate(DESIGNS):
        print(row(outcome, design, number, replicates))
    print("| Autocorrelation | The model's errors | HAC |")
    for number, correlation in enumerate((0, 0.5)):
        print(row(step_outcome, (correlation,), number, replicates))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
