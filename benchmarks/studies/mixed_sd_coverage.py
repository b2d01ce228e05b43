"""Coverage of the 95% profile interval of the groups' standard deviation, by ML and by REML.

python -m benchmarks.studies.mixed_sd_coverage [replicates] [groups]
"""

import sys
import warnings

import numpy as np

import negbin as nb
from benchmarks.studies.mixed_coverage import DESIGNS, simulate


def main(replicates: int = 300, n_groups: int = 8) -> None:
    """Print a row for each design with random intercepts alone."""
    warnings.simplefilter("ignore", nb.NegbinWarning)
    print("| Design | Groups | ML | REML |\n|---|--:|--:|--:|")
    for number, (name, design) in enumerate(DESIGNS.items()):
        if design.slope_sd:
            continue
        rng, hits = np.random.default_rng([replicates, n_groups, number]), {"ml": 0, "reml": 0}
        for _ in range(replicates):
            data = simulate(n_groups, design, rng)
            for method in hits:
                fit = nb.fit(f"y ~ treated + x + {design.terms}", data, method=method)
                low, high = fit.random["group"].conf_int().loc["Intercept"]
                hits[method] += low <= design.sd <= high
        cells = (f"{100 * count / replicates:.1f}" for count in hits.values())
        print(f"| {name} | {n_groups} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
