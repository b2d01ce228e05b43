"""How often the default intervals cover a slope, in short panels with absorbed effects.

Run as ``python -m benchmarks.studies.absorbed [data sets] [word]``. A word picks the designs whose
names have it. "Warned" is the share of the summaries which say that the slope may be biased.
"""

import sys
import warnings
import zlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

import negbin as nb

SEED = 20_271
SLOPE = 0.4
# Either gives a mean of 4 a variance of about 14.
THETA = {"nb2": 1.6, "nb1": 0.4}
DISPERSION_SLOPE = 0.5
STRUCTURAL_ZEROS = 0.25


@dataclass(frozen=True)
class Panel:
    """A design in which x leans on the groups' effects, and the model that is right for it.

    Attributes
    ----------
    singles
        The number of further groups, which have one row each.
    second
        The number of levels of a second factor, to which rows belong at random.
    """

    groups: int
    periods: int
    family: str = "nb2"
    model: str = "fit"
    mean: float = 4.0
    singles: int = 0
    second: int = 0
    weights: bool = False
    dispersion: bool = False

    def draw(self, rng: np.random.Generator) -> pd.DataFrame:
        """Draw one data set."""
        g = np.arange(self.groups + self.singles)
        g = g.repeat(np.where(g < self.groups, self.periods, 1))
        h = rng.integers(max(self.second, 1), size=len(g))
        effect = rng.uniform(-1, 1, g[-1] + 1)[g] + rng.normal(0, 0.3, h.max() + 1)[h] * h.any()
        x, z = rng.normal(size=len(g)) + effect / 2, rng.normal(size=len(g))
        mu = self.mean * np.exp(SLOPE * x + effect)
        shape = THETA[self.family] * np.exp(DISPERSION_SLOPE * z * self.dispersion)
        shape *= mu if self.family == "nb1" else 1
        y = rng.negative_binomial(shape, shape / (shape + mu))
        if self.model in ("hurdle", "zeroinfl"):
            y *= rng.random(len(g)) > STRUCTURAL_ZEROS
        weights = rng.lognormal(6, 0.8, len(g))
        data = pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "h": h, "w": weights})
        return data[y > 0] if self.model == "truncated" else data

    def fit(self, data: pd.DataFrame) -> nb.Results:
        """Fit it with no option but those that state the model."""
        return getattr(nb, self.model)(
            "y ~ x + z" + " | 1" * (self.model in ("hurdle", "zeroinfl")),
            data,
            family=self.family,
            absorb="g + h" if self.second else "g",
            weights="w" if self.weights else None,
            dispersion="~ z" if self.dispersion else None,
        )


DESIGNS = {
    "NB2, 100 x 3": Panel(100, 3),
    "NB2, 5,000 x 3": Panel(5_000, 3),
    "NB2, 5,000 x 3, mean 1": Panel(5_000, 3, mean=1),
    "NB2, 5,000 x 3, mean 30": Panel(5_000, 3, mean=30),
    "NB2, 200 x 10 and 6,000 single rows": Panel(200, 10, singles=6_000),
    "NB2, 5,000 x 2": Panel(5_000, 2),
    "NB1, 100 x 3": Panel(100, 3, "nb1"),
    "NB1, 2,000 x 3": Panel(2_000, 3, "nb1"),
    "NB1, 2,000 x 3, mean 1": Panel(2_000, 3, "nb1", mean=1),
    "NB1, 2,000 x 3, mean 30": Panel(2_000, 3, "nb1", mean=30),
    "NB2, 2,000 x 3, and 10 levels of a second factor": Panel(2_000, 3, second=10),
    "NB2, 1,000 x 5, and 500 levels of a second factor": Panel(1_000, 5, second=500),
    "NB1, 1,000 x 5, and 500 levels of a second factor": Panel(1_000, 5, "nb1", second=500),
    "NB2, 2,000 x 3, weights": Panel(2_000, 3, weights=True),
    "NB1, 1,000 x 3, weights": Panel(1_000, 3, "nb1", weights=True),
    "NB2, 2,000 x 3, dispersion formula": Panel(2_000, 3, dispersion=True),
    "NB1, 1,000 x 3, dispersion formula": Panel(1_000, 3, "nb1", dispersion=True),
    "Truncated, 1,000 x 4": Panel(1_000, 4, model="truncated"),
    "Hurdle, 1,000 x 5": Panel(1_000, 5, model="hurdle"),
    "Zero-inflated, 1,000 x 3": Panel(1_000, 3, model="zeroinfl"),
    "Zero-inflated, 500 x 5": Panel(500, 5, model="zeroinfl"),
}


def outcomes(panel: Panel, rng: np.random.Generator) -> dict[str, float]:
    """Fit one data set, and compare the fit with the truth."""
    fit = panel.fit(panel.draw(rng))
    low, high = fit.conf_int().loc["x"]
    theta = np.exp(fit.params["disp_Intercept"]) if panel.dispersion else fit.theta
    return {
        "covered": low <= SLOPE <= high,
        "error": (fit.params["x"] - SLOPE) / fit.bse["x"],
        "theta": theta / THETA[panel.family],
        "warned": "family='poisson'" in str(fit.summary()),
        "converged": fit.converged,
    }


def main(data_sets: int = 200, word: str = "") -> None:
    """Print a table with a row for each design."""
    warnings.simplefilter("ignore")
    print("| Groups x periods | Covered | Bias / error | Theta / truth | Warned | Converged |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, panel in DESIGNS.items():
        if word in name:
            rng = np.random.default_rng([SEED, zlib.crc32(name.encode())])
            found = pd.DataFrame([outcomes(panel, rng) for _ in range(data_sets)])
            mean = found.mean()
            print(
                f"| {name} | {mean['covered']:.1%} | {mean['error']:.2f} | "
                f"{found['theta'].median():.2f} | {mean['warned']:.0%} | {mean['converged']:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:3])
