"""The level and power of `fit_many(...).test`, beside edgeR's quasi-likelihood test.

Run as ``python -m benchmarks.studies.many_tests [RESPONSES [SEED]]``. RSCRIPT may name an R that
has edgeR. Both libraries get the same counts, design and offsets.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

import negbin as nb

LEVELS = (0.05, 1e-3, 1e-4)
SHARE_THAT_DIFFER = 0.1
# Power needs far fewer responses than a level of 1e-4 does, and edgeR is slow.
COMPARED = 15_000
TOP = 100

EDGER = """
suppressMessages(library(edgeR))
arguments <- commandArgs(TRUE)
setwd(arguments[1])
samples <- read.csv("samples.csv")
Y <- matrix(readBin("counts", "double", file.size("counts") / 8), ncol = nrow(samples))
X <- model.matrix(as.formula(arguments[2]), samples)
y <- DGEList(Y)
y$offset <- makeCompressedMatrix(samples$offset, dim(Y), byrow = TRUE)
fit <- glmQLFit(estimateDisp(y, X, tagwise = FALSE), X)
writeBin(glmQLFTest(fit, coef = grep("^group", colnames(X)))$table$PValue, "pvalues")
"""

Dispersions = Callable[[np.random.Generator, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Regime:
    """How 1 / theta goes with the mean, the number of samples, the means, and the design."""

    alpha: Dispersions
    samples: int
    means: tuple[float, float] = (2, 5_000)
    formula: str = "~ group"
    groups: int = 2


def _lognormal(typical: float, spread: float, trend: float = 0) -> Dispersions:
    return lambda rng, mean: (typical + trend / mean) * rng.lognormal(0, spread, len(mean))


def _gamma(theta: float, df: float) -> Dispersions:
    return lambda rng, mean: df / (theta * rng.chisquare(df, len(mean)))


def _contaminated(share: float, wild: float, usual: float) -> Dispersions:
    return lambda rng, mean: np.where(rng.random(len(mean)) < share, wild, usual)


REGIMES = {
    "cell lines": Regime(_gamma(100, 3), 6),
    "two replicates": Regime(_gamma(30, 5), 4),
    "pairs": Regime(_lognormal(0.01, 0.9, trend=0.3), 8, formula="~ pair + group"),
    "patients": Regime(_lognormal(0.2, 0.7, trend=1), 16),
    "three groups, a covariate": Regime(_gamma(15, 8), 9, formula="~ x + group", groups=3),
    "sparse": Regime(_lognormal(3, 0.5), 40, means=(0.3, 100)),
    "3% far more dispersed": Regime(_contaminated(0.03, 0.5, 0.05), 8),
    "Poisson, but for 3%": Regime(_contaminated(0.03, 0.5, 1e-5), 6),
}


def simulate(
    regime: Regime, responses: int, rng: np.random.Generator
) -> tuple[np.ndarray, pd.DataFrame, np.ndarray]:
    """Return counts, their samples, and which responses differ between the groups."""
    n = regime.samples
    group, pair = np.arange(n) % regime.groups, np.arange(n) // 2
    offset, x = rng.normal(0, 0.3, n), rng.normal(size=n)
    mean = np.exp(rng.uniform(*np.log(regime.means), responses))
    differs = rng.random(responses) < SHARE_THAT_DIFFER
    effect = differs * rng.choice([-1, 1], responses) * rng.uniform(0.3, 1.5, responses)
    eta = offset[:, None] + ((group == 1) - 0.5)[:, None] * effect
    if "pair" in regime.formula:
        eta += rng.normal(0, 0.4, (n // 2, responses))[pair]
    if "x" in regime.formula:
        eta += x[:, None] * rng.normal(0, 0.3, responses)
    theta = 1 / regime.alpha(rng, mean)
    counts = rng.negative_binomial(theta, theta / (theta + mean * np.exp(eta)))
    labels = {"group": [f"g{k}" for k in group], "pair": [f"p{k}" for k in pair]}
    seen = counts.any(axis=0)
    return counts[:, seen], pd.DataFrame({**labels, "x": x, "offset": offset}), differs[seen]


def edger(counts: np.ndarray, formula: str, samples: pd.DataFrame) -> np.ndarray:
    """Return the p-values of estimateDisp, glmQLFit and glmQLFTest."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        counts.astype(float).tofile(folder / "counts")
        samples.to_csv(folder / "samples.csv")
        (folder / "test.R").write_text(EDGER)
        rscript = os.environ.get("RSCRIPT", "Rscript").split(os.pathsep)[-1]
        subprocess.run([rscript, folder / "test.R", folder, formula], check=True)
        return np.fromfile(folder / "pvalues")


def pvalues(counts: np.ndarray, formula: str, samples: pd.DataFrame) -> np.ndarray:
    """Return the p-values of `fit_many` under its defaults."""
    fits = nb.fit_many(counts, formula, samples, offset="offset")
    return fits.test("group")["pvalue"].to_numpy()


def sizes(counts: np.ndarray, found: np.ndarray, differs: np.ndarray) -> dict[str, list[float]]:
    """Return the share of true nulls that each level rejects, in each half of the mean counts."""
    is_low = counts.mean(axis=0) < np.median(counts.mean(axis=0))
    halves = {"low": found[is_low & ~differs], "high": found[~is_low & ~differs]}
    return {half: [np.mean(p < level) for level in LEVELS] for half, p in halves.items()}


def power(found: np.ndarray, differs: np.ndarray) -> list[float]:
    """Return the share of the changes that is found at p < 5%, and at a 5% false discovery rate."""
    found = np.nan_to_num(found, nan=1.0)
    return [np.mean(p[differs] < LEVELS[0]) for p in (found, false_discovery_control(found))]


def _multiples(found: dict[str, list[float]]) -> list[str]:
    triples = zip(found["low"], found["high"], LEVELS, strict=True)
    return [f"{low / level:.2f} / {high / level:.2f}" for low, high, level in triples]


def main(responses: int = 200_000, seed: int = 4) -> None:
    """Print a Markdown table. Sizes are multiples of the level, for low and then high counts."""
    levels = " | ".join(f"Size at {level:g}" for level in LEVELS)
    compared = f"edgeR's size at {LEVELS[1]} | Power | Found at 5% FDR | Top {TOP} shared"
    print(f"| Design | Samples | {levels} | {compared} |")
    print("|---" * (6 + len(LEVELS)) + "|")
    for number, (name, regime) in enumerate(REGIMES.items()):
        rng = np.random.default_rng([seed, number])
        counts, samples, differs = simulate(regime, responses, rng)
        cells = _multiples(sizes(counts, pvalues(counts, regime.formula, samples), differs))
        counts, differs = counts[:, :COMPARED], differs[:COMPARED]
        both = [test(counts, regime.formula, samples) for test in (pvalues, edger)]
        cells.append(_multiples(sizes(counts, both[1], differs))[1])
        ours, theirs = (power(found, differs) for found in both)
        cells += [f"{100 * a:.1f} / {100 * b:.1f}" for a, b in zip(ours, theirs, strict=True)]
        shared = np.intersect1d(*(np.argsort(found)[:TOP] for found in both))
        print(f"| {name} | {regime.samples} | {' | '.join(cells)} | {len(shared)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
