"""The level of drop1, anova and step under the default sandwiches.

    python -m benchmarks.studies.term_tests [replicates]

The model has a number x, and two terms without an effect: `arm`, which with clusters is given to
whole clusters, and a factor `kind` of three levels. The cells are the percentages of 5% tests that
reject, and of searches that keep `arm`. Under the model's own covariance AIC keeps 15.7%.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import negbin as nb

ROWS, THETA = 300, 2.0
# The keywords of the fit, the number of clusters, and the sd of their effects.
DESIGNS = {
    "8 clusters": ({"cluster": "g"}, 8, 0.4),
    "30 clusters": ({"cluster": "g"}, 30, 0.4),
    "sampling weights": ({"weights": "w"}, ROWS, 0.0),
    "survey, 20 clusters": ({"weights": "w", "cluster": "g"}, 20, 0.4),
}


def outcome(
    rng: np.random.Generator, options: dict[str, str], clusters: int, sd: float
) -> list[bool]:
    """Fit one data set with clusters of unequal sizes."""
    g = rng.choice(clusters, ROWS, p=rng.dirichlet(np.full(clusters, 5)))
    x, kind = rng.normal(size=ROWS), rng.choice(list("abc"), ROWS)
    mu = 4 * np.exp(0.3 * x + rng.normal(0, sd, clusters)[g])
    y, w = rng.negative_binomial(THETA, THETA / (THETA + mu)), rng.uniform(200, 1800, ROWS)
    data = pd.DataFrame({"y": y, "x": x, "arm": g % 2, "kind": kind, "g": g, "w": w})
    fit = nb.fit("y ~ x + arm + kind", data, **options)
    pvalues = *fit.drop1().pvalue[["arm", "kind"]], fit.anova().pvalue["arm"]
    kept = fit.step({"lower": "~ x + kind"}).formula
    return [*(pvalue < 0.05 for pvalue in pvalues), "arm" in kept]


def main(replicates: int = 1000) -> None:
    """Print a row for each design."""
    warnings.simplefilter("ignore", nb.NegbinWarning)
    print("| Design | `drop1`, arm | `drop1`, kind | `anova`, arm | `step` keeps arm |")
    for number, (name, design) in enumerate(DESIGNS.items()):
        rng = np.random.default_rng([replicates, number])
        shares = np.mean([outcome(rng, *design) for _ in range(replicates)], axis=0)
        print("|", name, *(f"| {100 * share:.1f}" for share in shares), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
