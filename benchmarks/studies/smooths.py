"""The coverage of a smooth's bands, and the level of its test, under the defaults of nb.fit.

Run ``python -m benchmarks.studies.smooths [replicates]``.
"""

import sys
import warnings

import numpy as np
import pandas as pd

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


def main(replicates: int = 1_000) -> None:
    """Print a row for each design."""
    print("| Curve | Basis | Rows | Mean | Theta | Mean covered | Smooth covered | Rejects |")
    warnings.simplefilter("ignore", nb.NegbinWarning)
    for number, design in enumerate(DESIGNS):
        rng = np.random.default_rng([replicates, number])
        shares = np.mean([outcome(rng, *design) for _ in range(replicates)], axis=0)
        print("|", " | ".join([*map(str, design), *(f"{share:.1%}" for share in shares)]), "|")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
