"""How often the default 95% intervals of margins and their contrasts hold the truth.

Usage: python -m benchmarks.studies.margins_coverage [data sets for each line]
"""

import sys
import warnings

import numpy as np

import negbin as nb
from negbin.prediction.estimates import Estimates

_THETA, _SLOPE = 1.5, 0.5
_RATES = np.array([2.0, 2.0, 3.0, 4.0])


def covered(n_rows: int, n_clusters: int | None, rng: np.random.Generator) -> list[float]:
    """Fit one trial of four arms. A family of contrasts counts only if every interval covers."""
    x, t = rng.normal(size=n_rows), rng.uniform(0.5, 2, n_rows)
    site = np.arange(n_rows) % (n_clusters or n_rows)
    shocks = rng.gamma(10, 0.1, n_clusters)[site] if n_clusters else 1
    mean = t * _RATES[site % 4] * np.exp(_SLOPE * x) * shocks
    data = {"y": rng.negative_binomial(_THETA, _THETA / (_THETA + mean)), "arm": site % 4}
    data |= {"x": x, "t": t, "site": site}
    fit = nb.fit("y ~ C(arm) + x", data, exposure="t", cluster="site" if n_clusters else None)
    margins, truth = fit.margins("arm", exposure=1), _RATES * np.exp(_SLOPE * x).mean()

    def holds(table: Estimates, values: np.ndarray) -> np.ndarray:
        low, high = table.conf_int().to_numpy().T
        return (low <= values) & (values <= high)

    return [
        holds(margins, truth).mean(),
        holds(margins.on_scale("log"), truth).mean(),
        holds(margins.contrast("control"), truth[1:] / truth[0]).all(),
        holds(margins.contrast("control", "difference"), truth[1:] - truth[0]).all(),
        holds(margins.contrast("consecutive"), truth[1:] / truth[:-1]).all(),
    ]


def main(n_sets: str = "1000") -> None:
    """Print a table in Markdown."""
    warnings.simplefilter("ignore", nb.NegbinWarning)
    contrasts = "Ratios to control | Differences | Consecutive ratios"
    print(f"| Rows | Clusters | A margin | On the log scale | {contrasts} |")
    print("|--:" * 7 + "|")
    for n_clusters, sizes in ((None, (60, 400)), (16, (400,))):
        rng = np.random.default_rng(0)
        for n_rows in sizes:
            found = np.mean([covered(n_rows, n_clusters, rng) for _ in range(int(n_sets))], axis=0)
            cells = [n_rows, n_clusters or "none", *(f"{100 * share:.1f}" for share in found)]
            print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
