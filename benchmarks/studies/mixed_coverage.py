"""Coverage of 95% intervals, and the level of 5% likelihood ratio tests, with few groups.

    python -m benchmarks.studies.mixed_coverage [replicates] [groups ...]

Half of the groups are treated, and x varies within them. The first two cells give the percentage of
intervals that cover the truth: by default, and in brackets with z tests as in glmmTMB. The third is
how often drop1() finds the treatment, which has no effect, and in brackets by chi-squared.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import chi2

import negbin as nb

TRUTH = pd.Series({"treated": 0.0, "x": 0.3})
SITES_IN_A_GROUP = 3


class Design(NamedTuple):
    """The random terms; the sd of groups, their slopes and sites within them; and the counts."""

    terms: str
    sd: float
    slope_sd: float = 0.0
    site_sd: float = 0.0
    correlation: float = 0.0
    rows_in_a_group: int = 18
    mean: float = 3.3
    theta: float = 3.0


DESIGNS = {
    "intercept, sd 0.5": Design("(1 | group)", 0.5),
    "intercept, sd 0.15": Design("(1 | group)", 0.15),
    "small groups, low counts": Design("(1 | group)", 0.8, rows_in_a_group=6, mean=1.5, theta=1.5),
    "nested": Design("(1 | group/site)", 0.5, site_sd=0.3),
    "slope": Design("(1 + x | group)", 0.5, 0.3),
    "correlated slope": Design("(1 + x | group)", 0.35, 0.4, 0, 0.6, 30, mean=8, theta=6),
}


def simulate(n_groups: int, design: Design, rng: np.random.Generator) -> pd.DataFrame:
    """Draw groups of unequal sizes."""
    usual, theta, correlation = design.rows_in_a_group, design.theta, design.correlation
    group = np.arange(n_groups).repeat(rng.integers(usual // 3, 5 * usual // 3 + 1, n_groups))
    site, x = rng.integers(SITES_IN_A_GROUP, size=len(group)), rng.normal(size=len(group))
    a, b = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], n_groups)[group].T
    sites = rng.normal(0, design.site_sd, (n_groups, SITES_IN_A_GROUP))[group, site]
    data = pd.DataFrame({"group": group, "site": site, "treated": group % 2, "x": x})
    eta = data[TRUTH.index] @ TRUTH + design.sd * a + design.slope_sd * b * x + sites
    return data.assign(y=rng.negative_binomial(theta, theta / (theta + design.mean * np.exp(eta))))


def covers(fit: nb.Results) -> pd.Series:
    """Tell which intervals hold the truth."""
    limits = fit.conf_int().loc[TRUTH.index]
    return TRUTH.between(limits[0], limits[1])


def outcome(fit: nb.Results) -> list[list[bool]]:
    """Return the three cells of one data set: by default, and as if the groups were many."""
    test = fit.drop1(scope="treated").iloc[0]
    return [
        [*covers(fit), test["pvalue"] < 0.05],
        [*covers(fit.with_cov("nonrobust")), test["statistic"] > chi2.isf(0.05, 1)],
    ]


def main(replicates: int = 1000, *group_counts: int) -> None:
    """Print a row for each design and number of groups."""
    warnings.simplefilter("ignore", nb.NegbinWarning)
    print("| Design | Groups | `treated` | `x` | `drop1` rejects |\n|---|--:|--:|--:|--:|")
    for n_groups in group_counts or (8, 30):
        for number, (name, design) in enumerate(DESIGNS.items()):
            rng = np.random.default_rng([replicates, n_groups, number])
            tables = (simulate(n_groups, design, rng) for _ in range(replicates))
            hits = [outcome(nb.fit(f"y ~ treated + x + {design.terms}", data)) for data in tables]
            cells = (f"{ours:.1f} ({z:.1f})" for ours, z in 100 * np.mean(hits, axis=0).T)
            print(f"| {name} | {n_groups} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
