"""How often each default's 5% test rejects a true null, beside statsmodels' and R's.

    RSCRIPT=Rscript python -m benchmarks.studies.levels [DATA_SETS [WORD]]

A word picks the cases whose names have it. The peers are slower, so they get the first fifth of the
data sets. R needs MASS, sandwich, survey and fixest, and its column is empty without them. The
tables of `absorbed` and `many_tests` follow; the last needs R with edgeR. To add a case, add a line
to `CASES`.
"""

import subprocess
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm

import negbin as nb
from benchmarks.run import rscripts

LEVEL = 0.05
SEED = 20_272
PEERS_SHARE = 5
THETA = 2.0
SLOPE = 0.4
# statsmodels absorbs nothing, and is not given more dummies than this.
MOST_DUMMIES = 200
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


def staggered(n_groups: int, treated: int, periods: int, rng: np.random.Generator) -> pd.DataFrame:
    """Treat some groups from a random period on. Each group's mean is a random walk."""
    g, t = np.divmod(np.arange(periods * n_groups), periods)
    walks = rng.normal(0, 0.7 / periods**0.5, (n_groups, periods)).cumsum(axis=1).ravel()
    x = (g < treated) & (t >= periods * rng.uniform(0.25, 0.75, n_groups)[g])
    z = rng.normal(size=len(g))
    y = counts(8 * np.exp(0.3 * z + walks), rng)
    return pd.DataFrame({"y": y, "x": 1.0 * x, "z": z, "g": g, "t": t})


def two_way(n_groups: int, treated: int, rng: np.random.Generator) -> pd.DataFrame:
    """Observe each cluster in 12 periods, which have effects of their own."""
    data = clusters([12] * n_groups, treated, rng).assign(t=lambda d: d.index % 12)
    effects = rng.normal(0, 0.5, n_groups)[data["g"]] + rng.normal(0, 0.3, 12)[data["t"]]
    return data.assign(y=counts(3 * np.exp(0.3 * data["z"] + effects), rng))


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


def t_test(fit: nb.Results, data: pd.DataFrame) -> float:
    """Test that x has no effect, as the summary does."""
    return _rejects(fit.pvalues["x"])


def drop1(fit: nb.Results, data: pd.DataFrame) -> float:
    """Test the same by `drop1`."""
    return _rejects(fit.drop1(scope="x")["pvalue"].item())


def poisson_test(fit: nb.Results, data: pd.DataFrame) -> float:
    """Test that the counts are Poisson."""
    return _rejects(fit.test_poisson().pvalue)


def slope_interval(fit: nb.Results, data: pd.DataFrame) -> float:
    """Return 1 if the 95% interval misses the slope of x in a `short_panel`."""
    low, high = fit.conf_int(LEVEL).loc["x"]
    return float(not low <= SLOPE <= high)


def mean_intervals(fit: nb.Results, data: pd.DataFrame) -> float:
    """Return the share of the true means that lie outside their 95% intervals."""
    limits = fit.get_prediction().conf_int(LEVEL)
    return 1 - float(data["mu"].between(limits[0], limits[1]).mean())


def _rejects(pvalue: float) -> float:
    return np.nan if np.isnan(pvalue) else float(pvalue <= LEVEL)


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


def poisson_rows(rng: np.random.Generator) -> pd.DataFrame:
    """Draw Poisson counts, with weights near 1,000."""
    x, z = rng.normal(size=(2, 200))
    y = rng.poisson(3 * np.exp(0.3 * z))
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": rng.uniform(500, 1_500, 200)})


@dataclass(frozen=True)
class Case:
    """A design, and how it is analysed.

    Attributes
    ----------
    in_r
        The function of levels.R that is R's usual analysis, if R has one.
    outcome
        It is 1 for a false rejection, and NaN where there is no test.
    cost
        A slow case gets so many times fewer data sets.
    """

    draw: Callable[[np.random.Generator], pd.DataFrame]
    options: dict[str, Any] = field(default_factory=dict)
    in_r: str | None = None
    outcome: Callable[[nb.Results, pd.DataFrame], float] = t_test
    formula: str = "y ~ x + z"
    cost: int = 1


def _uniform(scale: float) -> Callable[..., Any]:
    return lambda y, rng: scale * rng.uniform(0.5, 1.5, len(y))


def _lognormal(sd: float) -> Callable[..., Any]:
    return lambda y, rng: rng.lognormal(0, sd, len(y))


BY_G, BY_W = {"cluster": "g"}, {"weights": "w"}
PANEL = {"absorb": "g + t", **BY_G}
CASES = {
    "4 equal clusters, 2 treated": Case(partial(clusters, [40] * 4, 2), BY_G, "clustered"),
    **{
        f"{n} unequal clusters, {treated} treated": Case(
            partial(clusters, UNEQUAL[n], treated), BY_G, "clustered"
        )
        for n, treated in [(4, 2), (6, 3), (10, 5), (20, 1), (20, 3)]
    },
    "6 unequal clusters, drop1": Case(partial(clusters, UNEQUAL[6], 3), BY_G, "dropped", drop1),
    "10 clusters, absorbed with 12 periods": Case(partial(staggered, 10, 5, 12), PANEL, "panel"),
    "50 clusters absorbed, intervals for the mean": Case(
        panel, {"absorb": "g", **BY_G}, "means", mean_intervals, cost=10
    ),
    "weights near 0.001": Case(partial(weighted, 100, _uniform(1e-3)), BY_W, "weighted"),
    "weights near 1,000": Case(partial(weighted, 100, _uniform(1e3)), BY_W, "weighted"),
    **{
        f"lognormal weights, sd {sd}": Case(partial(weighted, n, _lognormal(sd)), BY_W, "weighted")
        for n, sd in [(150, 1.2), (500, 2)]
    },
    "informative weights": Case(informative, BY_W, "weighted"),
    "weights near 1,000, test_poisson": Case(poisson_rows, BY_W, "overdispersed", poisson_test),
    "survey of 30 clusters in 15 strata": Case(survey, {"strata": "h", **BY_G, **BY_W}, "survey"),
    "quasi-Poisson, underdispersed": Case(underdispersed, {"family": "quasipoisson"}, "quasi"),
    **{
        f"NB{power}, {n:,} absorbed groups of {periods}, intervals for a slope": Case(
            partial(short_panel, n, periods, power),
            {"absorb": "g", "family": f"nb{power}"},
            "slope" if power == 2 else None,
            slope_interval,
            cost=5 if n > 100 else 2,
        )
        for power, n, periods in [(2, 100, 3), (2, 5_000, 3), (1, 100, 5), (1, 2_000, 3)]
    },
    **{
        f"plain sandwich: {n} by 12 two-way clusters, {treated} treated": Case(
            partial(two_way, n, treated), {"cluster": ["g", "t"]}, "two_way", cost=2
        )
        for n, treated in [(6, 3), (30, 15), (30, 3)]
    },
    **{
        f"plain sandwich: 10 clusters, absorbed with 120 periods, {treated} treated": Case(
            partial(staggered, 10, treated, 120), PANEL, "panel", cost=2
        )
        for treated in (1, 2, 5)
    },
    **{
        f"plain sandwich: 10 unequal clusters, 5 treated, {name}": Case(
            partial(clusters, UNEQUAL[10], 5), BY_G, formula=formula, cost=4
        )
        for name, formula in [("random term", "y ~ x + z + (1 | g)"), ("smooth", "y ~ x + s(z)")]
    },
}


def by_negbin(case: Case, data: pd.DataFrame) -> float:
    """Return the outcome of `nb.fit`, with no option but those that describe the design."""
    return case.outcome(nb.fit(case.formula, data, **case.options), data)


def by_statsmodels(case: Case, data: pd.DataFrame) -> float:
    """Return the outcome of statsmodels' GLM at the ML dispersion, with its nearest options."""
    absorbed = [name for name in case.options.get("absorb", "").split(" + ") if name]
    if sum(data[name].nunique() for name in absorbed) > MOST_DUMMIES:
        return np.nan
    formula = " + ".join([case.formula, *(f"C({name})" for name in absorbed)])
    family, weights = sm.families.Poisson(), data.get("w")
    is_quasi = case.options.get("family") == "quasipoisson"
    if not is_quasi and (alpha := nb.fit(formula, data, weights=weights).alpha):
        family = sm.families.NegativeBinomial(alpha=alpha)
    options = {"scale": "X2" if is_quasi else None}
    if "cluster" in case.options:
        groups = data[case.options["cluster"]].to_numpy()
        options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    fit = sm.GLM.from_formula(formula, data, family=family, var_weights=weights).fit(**options)
    if case.outcome is mean_intervals:
        low, high = fit.get_prediction().conf_int(alpha=LEVEL).T
        return 1 - float(data["mu"].between(low, high).mean())
    truth = SLOPE if case.outcome is slope_interval else 0
    return _rejects(fit.t_test(f"x = {truth}").pvalue)


def by_r(case: Case, tables: list[pd.DataFrame]) -> list[float]:
    """Return the outcomes of the first installation of R that has the packages, if any has."""
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder, "sets.csv"), Path(__file__).with_suffix(".R")
        pd.concat(tables, keys=range(len(tables)), names=["set", "row"]).to_csv(path)
        for rscript in rscripts():
            command = [rscript, script, case.in_r, path, str(LEVEL), str(SLOPE)]
            if not (answer := subprocess.run(command, capture_output=True, text=True)).returncode:
                return [float(word) for word in answer.stdout.split()]
    return []


def _rate(outcomes: list[float]) -> str:
    """A data set that has no test is not rejected."""
    return "" if np.isnan(outcomes).all() else f"{np.nansum(outcomes) / len(outcomes):.1%}"


def row(name: str, data_sets: int) -> list[str]:
    """Return the cells of a case: its number of data sets, and each package's rate."""
    case, rng = CASES[name], np.random.default_rng([SEED, zlib.crc32(name.encode())])
    tables = [case.draw(rng) for _ in range(max(1, data_sets // case.cost))]
    ours, first = [by_negbin(case, data) for data in tables], tables[: len(tables) // PEERS_SHARE]
    cells = [name, f"{len(tables):,}", _rate(ours) or "no test", "", ""]
    if case.in_r and first:
        cells[4] = _rate(by_r(case, first))
        if case.outcome not in (drop1, poisson_test):  # statsmodels' GLM has neither.
            cells[3] = _rate([by_statsmodels(case, data) for data in first])
    return cells


def main(data_sets: int = 1_000, word: str = "") -> None:
    """Print a table of the rates, and then those for absorbed effects and `fit_many`."""
    from benchmarks.studies import absorbed, many_tests

    warnings.simplefilter("ignore")
    print("| Design | Data sets | negbin | statsmodels | R |\n|---|--:|--:|--:|--:|")
    for name in CASES:
        if word in name:
            print(f"| {' | '.join(row(name, data_sets))} |", flush=True)
    if word in "absorb=":
        print()
        absorbed.main(max(1, data_sets // 5))
    if word in "fit_many" and rscripts():
        print()
        many_tests.main(200 * data_sets)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:3])
