"""Coverage of 95% intervals in mixed models with few groups.

    python -m benchmarks.studies.mixed_coverage [replicates]

Half of the groups are treated, and x varies within them. Each cell gives the percentage of
intervals that cover the truth: by default, and in brackets with z tests as in glmmTMB.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import negbin as nb

TRUTH = pd.Series({"treated": 0.5, "x": 0.3})
THETA, ROWS_IN_A_GROUP, SITES_IN_A_GROUP = 3.0, 18, 3

# The random terms, and the standard deviations of groups, their slopes, and sites within them.
DESIGNS = {
    "intercept, sd 0.5": ("(1 | group)", 0.5, 0.0, 0.0),
    "intercept, sd 0.15": ("(1 | group)", 0.15, 0.0, 0.0),
    "nested": ("(1 | group/site)", 0.5, 0.0, 0.3),
    "slope": ("(1 + x | group)", 0.5, 0.3, 0.0),
}


def simulate(n_groups: int, sds: list[float], rng: np.random.Generator) -> pd.DataFrame:
    """Draw groups of unequal sizes."""
    sizes = rng.integers(ROWS_IN_A_GROUP // 3, 5 * ROWS_IN_A_GROUP // 3, n_groups, endpoint=True)
    group = np.arange(n_groups).repeat(sizes)
    site, x = rng.integers(SITES_IN_A_GROUP, size=len(group)), rng.normal(size=len(group))
    intercepts, slopes = (rng.normal(0, sd, n_groups)[group] for sd in sds[:2])
    sites = rng.normal(0, sds[2], (n_groups, SITES_IN_A_GROUP))[group, site]
    data = pd.DataFrame({"group": group, "site": site, "treated": group % 2, "x": x})
    mu = np.exp(1.2 + data[TRUTH.index] @ TRUTH + intercepts + slopes * x + sites)
    return data.assign(y=rng.negative_binomial(THETA, THETA / (THETA + mu)))


def covers(fit: nb.Results) -> pd.Series:
    """Tell which intervals hold the truth."""
    limits = fit.conf_int().loc[TRUTH.index]
    return TRUTH.between(limits[0], limits[1])


def main(replicates: int = 1000) -> None:
    """Print a row for each design and number of groups."""
    warnings.simplefilter("ignore", nb.BoundaryWarning)
    print("| Design | Groups | `treated` | `x` |\n|---|--:|--:|--:|")
    for name, (terms, *sds) in DESIGNS.items():
        for n_groups in (8, 30):
            rng, hits = np.random.default_rng(n_groups), []
            for _ in range(replicates):
                fit = nb.fit(f"y ~ treated + x + {terms}", simulate(n_groups, sds, rng))
                hits.append([covers(fit), covers(fit.with_cov("nonrobust"))])
            cells = (f"{ours:.1f} ({z:.1f})" for ours, z in 100 * np.mean(hits, axis=0).T)
            print(f"| {name} | {n_groups} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
