"""How often each default's 5% test rejects a true null, beside statsmodels' and R's.

Run as ``python -m benchmarks.studies.levels [data sets] [word]``. A word picks the cases whose
names have it. R's column is that of `nb.glm_nb`, which the tests hold equal to ``MASS::glm.nb``
with ``sandwich``. To add a case, add a line to `CASES`.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm

import negbin as nb

LEVEL = 0.05
SEED = 20_261
THETA = 2.0
SLOPE = 0.4
UNEQUAL = {
    4: [12, 25, 50, 110],
    6: [8, 12, 25, 40, 70, 140],
    10: [6, 8, 10, 14, 20, 28, 40, 55, 80, 150],
    20: np.geomspace(5, 80, 20).astype(int),
}


def counts(mu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw NB2 counts."""
    return rng.negative_binomial(THETA, THETA / (THETA + mu))


def clusters(sizes: Any, treated: int, rng: np.random.Generator) -> pd.DataFrame:
    """Give a treatment with no effect to some clusters, whose log means have an sd of 0.5."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    z = rng.normal(size=len(g))
    mu = 3 * np.exp(0.3 * z + rng.normal(0, 0.5, len(sizes))[g])
    x = (rng.permutation(len(sizes)) < treated)[g]
    return pd.DataFrame({"y": counts(mu, rng), "x": 1.0 * x, "z": z, "g": g})


def staggered(n_groups: int, treated: int, rng: np.random.Generator) -> pd.DataFrame:
    """Treat some groups from a random one of 12 periods. Each group's mean is a random walk."""
    g, t = np.divmod(np.arange(12 * n_groups), 12)
    walks = rng.normal(0, 0.2, (n_groups, 12)).cumsum(axis=1).ravel()
    x = (g < treated) & (t >= rng.integers(3, 10, n_groups)[g])
    z = rng.normal(size=len(g))
    y = counts(8 * np.exp(0.3 * z + walks), rng)
    return pd.DataFrame({"y": y, "x": 1.0 * x, "z": z, "g": g, "t": t})


def weighted(n_rows: int, weights: Callable[..., Any], rng: np.random.Generator) -> pd.DataFrame:
    """Draw independent rows, with weights that may depend on the counts."""
    x, z = rng.normal(size=(2, n_rows))
    y = counts(3 * np.exp(0.3 * z), rng)
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": weights(y, rng)})


def informative(rng: np.random.Generator) -> pd.DataFrame:
    """Keep the rows with large x and large counts more often, which alone would suggest a slope."""
    data = weighted(1_500, lambda y, rng: 1.0, rng)
    chance = np.where((data["x"] > 0) & (data["y"] > 3), 0.6, 0.15)
    return data.assign(w=1 / chance)[rng.random(len(data)) < chance]


def survey(rng: np.random.Generator) -> pd.DataFrame:
    """Draw two clusters in each of 15 strata, with a covariate that varies mostly among them."""
    data = clusters([15] * 30, 15, rng)
    return data.assign(h=data["g"] // 2, w=rng.uniform(50, 400, 30)[data["g"]])


def underdispersed(rng: np.random.Generator) -> pd.DataFrame:
    """Draw 30 counts whose variance is half their mean."""
    x, z = rng.normal(size=(2, 30))
    return pd.DataFrame({"y": rng.binomial(10, 0.5, 30), "x": x, "z": z})


def slope_pvalue(fit: nb.Results, data: pd.DataFrame) -> float:
    """Return the summary's p-value for x."""
    return float(fit.pvalues["x"])


def drop1_pvalue(fit: nb.Results, data: pd.DataFrame) -> float:
    """Return the p-value that drop1 gives x."""
    return float(fit.drop1(scope="x")["pvalue"].item())


def mean_misses(fit: nb.Results, data: pd.DataFrame) -> float:
    """Return the share of the true means that lie outside their 95% intervals."""
    limits = fit.get_prediction().conf_int(LEVEL)
    return 1 - float(data["mu"].between(limits[0], limits[1]).mean())


def panel(rng: np.random.Generator) -> pd.DataFrame:
    """Draw 50 groups of 8 periods, with their true means."""
    g = np.arange(400) // 8
    effect = rng.normal(0, 0.5, 50)[g]
    x, z = rng.normal(size=(2, 400)) + effect
    mu = 3 * np.exp(0.5 * x + effect)
    return pd.DataFrame({"y": counts(mu, rng), "x": x, "z": z, "g": g, "mu": mu})


def short_panel(n_groups: int, periods: int, power: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw NB1 or NB2 counts in which x, which leans on the groups' effects, has the slope 0.4."""
    g = np.arange(n_groups * periods) // periods
    effect = rng.uniform(-1, 1, n_groups)[g]
    x = rng.normal(size=len(g)) + effect / 2
    z = 1.0 * (x + rng.normal(size=len(g)) > 0)
    mu = 4 * np.exp(SLOPE * x + effect)
    shape = THETA if power == 2 else mu / 2
    y = rng.negative_binomial(shape, shape / (shape + mu))
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g})


def slope_misses(fit: nb.Results, data: pd.DataFrame) -> float:
    """Return 1 if the 95% interval misses the slope of x in a `short_panel`."""
    low, high = fit.conf_int(LEVEL).loc["x"]
    return float(not low <= SLOPE <= high)


def poisson_rows(rng: np.random.Generator) -> pd.DataFrame:
    """Draw Poisson counts, with weights near 1,000."""
    x, z = rng.normal(size=(2, 200))
    y = rng.poisson(3 * np.exp(0.3 * z))
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": rng.uniform(500, 1_500, 200)})


@dataclass(frozen=True)
class Case:
    """A design, the keywords of its fit, and the outcome: a p-value, or else a share of misses."""

    draw: Callable[[np.random.Generator], pd.DataFrame]
    options: dict[str, Any] = field(default_factory=dict)
    outcome: Callable[[nb.Results, pd.DataFrame], float] = slope_pvalue
    is_pvalue: bool = True
    formula: str = "y ~ x + z"


def _uniform(scale: float) -> Callable[..., Any]:
    return lambda y, rng: scale * rng.uniform(0.5, 1.5, len(y))


def _lognormal(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.lognormal(0, 1.2, len(y))


BY_G, BY_W = {"cluster": "g"}, {"weights": "w"}
CASES = {
    "4 equal clusters, 2 treated": Case(partial(clusters, [40] * 4, 2), BY_G),
    **{
        f"{n} unequal clusters, {n // 2} treated": Case(partial(clusters, UNEQUAL[n], n // 2), BY_G)
        for n in (4, 6, 10)
    },
    **{
        f"20 unequal clusters, {treated} treated": Case(
            partial(clusters, UNEQUAL[20], treated), BY_G
        )
        for treated in (1, 2, 3)
    },
    "6 unequal clusters, drop1": Case(partial(clusters, UNEQUAL[6], 3), BY_G, drop1_pvalue),
    "10 clusters, absorbed with 12 periods": Case(
        partial(staggered, 10, 5), {"absorb": "g + t", **BY_G}
    ),
    "50 clusters absorbed, intervals for the mean": Case(
        panel, {"absorb": "g", **BY_G}, mean_misses, is_pvalue=False
    ),
    "weights near 0.001": Case(partial(weighted, 100, _uniform(1e-3)), BY_W),
    "weights near 1,000": Case(partial(weighted, 100, _uniform(1e3)), BY_W),
    "lognormal weights": Case(partial(weighted, 150, _lognormal), BY_W),
    "informative weights": Case(informative, BY_W),
    "weights near 1,000, test_poisson": Case(
        poisson_rows, BY_W, lambda fit, data: fit.test_poisson().pvalue
    ),
    "survey of 30 clusters in 15 strata": Case(survey, {"strata": "h", **BY_G, **BY_W}),
    **{
        f"NB{power}, {n:,} absorbed groups of {periods}, intervals for a slope": Case(
            partial(short_panel, n, periods, power),
            {"absorb": "g", "family": f"nb{power}"},
            slope_misses,
            is_pvalue=False,
        )
        for power, n, periods in [(2, 100, 3), (2, 5_000, 3), (1, 100, 5), (1, 2_000, 3)]
    },
    "quasi-Poisson, underdispersed": Case(underdispersed, {"family": "quasipoisson"}),
}


def statsmodels_pvalue(case: Case, data: pd.DataFrame, alpha: float) -> float:
    """Return the p-value of statsmodels' GLM at the fitted alpha, with its nearest options."""
    absorbed = [f"C({name})" for name in case.options.get("absorb", "").split(" + ") if name]
    is_quasi = case.options.get("family") == "quasipoisson"
    model = sm.GLM.from_formula(
        " + ".join([case.formula, *absorbed]),
        data,
        family=sm.families.NegativeBinomial(alpha=alpha) if alpha > 0 else sm.families.Poisson(),
        var_weights=data.get("w"),
    )
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": data.get("g")}}
    options = clustered if "cluster" in case.options else {"scale": "X2" if is_quasi else None}
    return float(model.fit(**options).pvalues["x"])


def rates(case: Case, data_sets: int, rng: np.random.Generator, *, peers: bool = True) -> pd.Series:
    """Return each package's rate of rejection, and the share of our fits that give no test."""
    found = []
    for _ in range(data_sets):
        data = case.draw(rng)
        fit = nb.fit(case.formula, data, **case.options)
        row = {"negbin": case.outcome(fit, data)}
        if peers:
            row["R"] = case.outcome(nb.glm_nb(case.formula, data, **case.options), data)
        if peers and case.outcome is slope_pvalue:
            row["statsmodels"] = statsmodels_pvalue(case, data, fit.alpha)
        found.append(row)
    outcomes = pd.DataFrame(found)
    shares = (outcomes <= LEVEL if case.is_pvalue else outcomes).mean()
    shares["no test"] = outcomes["negbin"].isna().mean()
    return shares


def main(data_sets: int = 500, word: str = "") -> None:
    """Print a table of the rates, and then that of `fit_many`."""
    warnings.simplefilter("ignore")
    error = np.sqrt(LEVEL * (1 - LEVEL) / data_sets)
    print(f"{data_sets:,} data sets a row; a rate near 5% has a standard error of {error:.2%}\n")
    columns = ["negbin", "no test", "statsmodels", "R"]
    print(f"| Design | {' | '.join(columns)} |\n|---|--:|--:|--:|--:|")
    for number, (name, case) in enumerate(CASES.items()):
        if word in name:
            shares = rates(case, data_sets, np.random.default_rng([SEED, number]))
            cells = [f"{shares[key]:.1%}" if key in shares else "" for key in columns]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if word in "fit_many":
        from benchmarks.studies import many_tests

        print()
        many_tests.main(400 * data_sets)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:3])
