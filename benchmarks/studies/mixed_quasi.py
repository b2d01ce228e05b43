"""Coverage of the 95% intervals of quasi-Poisson fits with a random intercept.

    python -m benchmarks.studies.mixed_quasi [replicates]

Half of the groups are treated, and x varies within them. The counts are negative binomial or
binomial, with a variance that is a multiple of the mean.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import negbin as nb
from benchmarks.studies.mixed_coverage import TRUTH, covers

SD, ROWS_IN_A_GROUP = 0.5, 12
# The number of groups, the typical mean, and the scale.
DESIGNS = [(8, 6, 3), (30, 6, 3), (30, 1, 2), (30, 10, 0.6)]


def simulate(n_groups: int, mean: float, scale: float, rng: np.random.Generator) -> pd.DataFrame:
    """Draw one table."""
    group = rng.integers(n_groups, size=ROWS_IN_A_GROUP * n_groups)
    data = pd.DataFrame({"group": group, "treated": group % 2, "x": rng.normal(size=len(group))})
    mu = mean * np.exp(data[TRUTH.index] @ TRUTH + rng.normal(0, SD, n_groups)[group])
    if scale > 1:
        return data.assign(y=rng.negative_binomial(mu / (scale - 1), 1 / scale))
    trials = np.ceil(mu / (1 - scale)).astype(int)
    return data.assign(y=rng.binomial(trials, mu / trials))


def main(replicates: int = 200) -> None:
    """Print a row for each design."""
    warnings.simplefilter("ignore", nb.NegbinWarning)
    print("| Groups | Mean | Scale | `treated` | `x` | Mean estimate of the scale | Of the sd |")
    print("|--:" * 7 + "|")
    for number, design in enumerate(DESIGNS):
        rng, rows = np.random.default_rng(number), []
        for _ in range(replicates):
            data = simulate(*design, rng)
            fit = nb.fit("y ~ treated + x + (1 | group)", data, family="quasipoisson")
            rows.append([*(100 * covers(fit)), fit.scale, fit.random_sd])
        cells = (*design, *(f"{value:.3g}" for value in np.mean(rows, axis=0)))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
