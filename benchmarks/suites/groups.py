"""Absorbed fixed effects against fixest, and a random intercept against glmmTMB."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.case import Case, Python, R
from benchmarks.contenders import negbin
from benchmarks.data import covariates

COLUMNS = 5
MILLION = 1_000_000
TERMS = " + ".join(covariates(COLUMNS))
GRAVITY = ("origin_year", "destination_year", "pair")
_FIXEST_SETTINGS = "setFixest_nthreads(0); setFixest_notes(FALSE)"
SALAMANDERS = Path(__file__).parents[2] / "tests" / "data" / "Salamanders.csv.gz"


def _counts(rng: np.random.Generator, theta: float = 2.0, **groups: np.ndarray) -> pd.DataFrame:
    """Counts with a normal effect for each group, which the first covariate leans on."""
    effects = sum(rng.normal(scale=0.4, size=g.max() + 1)[g] for g in groups.values())
    x = rng.normal(size=(COLUMNS, len(effects)))
    x[0] += effects
    mu = np.exp(1.0 + effects + rng.normal(scale=0.2, size=COLUMNS) @ x)
    y = rng.negative_binomial(theta, theta / (theta + mu))
    return pd.DataFrame({"y": y, **groups, **dict(zip(covariates(COLUMNS), x, strict=True))})


def crossed(rows: int = 1_000_000, firms: int = 10_000, years: int = 50) -> pd.DataFrame:
    """Each row has a firm and a year at random."""
    rng = np.random.default_rng(0)
    return _counts(rng, firm=rng.integers(firms, size=rows), year=rng.integers(years, size=rows))


def careers(reach: int, workers: int = 20_000, firms: int = 2_000, years: int = 10) -> pd.DataFrame:
    """Firms stand in a ring. Each year 5% of workers move, to a firm no more than `reach` away."""
    rng = np.random.default_rng(0)
    moves = rng.integers(-reach, reach + 1, (workers, years)) * (
        rng.random((workers, years)) < 0.05
    )
    firm = (rng.integers(firms, size=(workers, 1)) + moves.cumsum(axis=1)) % firms
    return _counts(rng, worker=np.arange(workers).repeat(years), firm=firm.ravel())


def short_panel(workers: int = MILLION, years: int = 3) -> pd.DataFrame:
    """Each worker is seen in every year."""
    worker, year = np.divmod(np.arange(workers * years), years)
    return _counts(np.random.default_rng(0), worker=worker, year=year)


def gravity(countries: int = 50, years: int = 30) -> pd.DataFrame:
    """Each country trades with each in every year, as in the gravity model of trade."""
    origin, destination, year = np.indices((countries, countries, years)).reshape(3, -1)
    factors = {"origin_year": origin * years + year, "destination_year": destination * years + year}
    return _counts(np.random.default_rng(0), **factors, pair=origin * countries + destination)


def trade(countries: int = 70, years: int = 22) -> pd.DataFrame:
    """The same with countries of very unequal sizes, missing pairs, many zeros and text labels."""
    rng = np.random.default_rng(0)
    origin, destination, year = np.indices((countries, countries, years)).reshape(3, -1)
    pair, size = origin * countries + destination, rng.normal(scale=1.2, size=countries)
    growth = rng.normal(scale=0.1, size=(countries, years)).cumsum(axis=1) + size[:, None]
    x = rng.normal(size=(COLUMNS, len(pair)))
    x[0] = year >= rng.integers(3 * years, size=countries**2)[pair]  # A trade agreement begins.
    eta = growth[origin, year] + growth[destination, year] + rng.normal(size=countries**2)[pair]
    y = rng.negative_binomial(2, 2 / (2 + np.exp(eta + rng.normal(scale=0.2, size=COLUMNS) @ x)))
    codes = origin * years + year, destination * years + year, pair
    data = pd.DataFrame({"y": y, **dict(zip(covariates(COLUMNS), x, strict=True))})
    data = data.assign(**{name: c.astype(str) for name, c in zip(GRAVITY, codes, strict=True)})
    is_listed = (rng.random(countries**2) < 0.8)[pair] & (rng.random(len(pair)) < 0.9)
    return data[is_listed & (origin != destination)].sample(frac=1, random_state=0)


def rotation(rows: int = 100_000, years: int = 10) -> pd.DataFrame:
    """Workers pass through the firms in order, which links the firms only to their neighbours."""
    worker, year = np.divmod(np.arange(rows), years)
    firm = np.arange(rows) % round(rows / years / 23)
    return _counts(np.random.default_rng(0), worker=worker, year=year, firm=firm)


def four_factors(rows: int = 200_000, *, shuffled: bool) -> pd.DataFrame:
    """Groups of very unequal sizes, with text for labels."""
    rng, sizes = np.random.default_rng(0), {"a": rows // 20, "b": 450, "c": 60, "d": 12}
    codes = {name: (size * rng.random(rows) ** 2).astype(int) for name, size in sizes.items()}
    data = _counts(rng, **codes)
    data = data if shuffled else data.sort_values(list(sizes), ignore_index=True)
    return data.assign(**{name: name + data[name].astype(str) for name in sizes})


def sites(rows: int = 50_000, groups: int = 1_000) -> pd.DataFrame:
    """Each row has a site at random."""
    rng = np.random.default_rng(0)
    return _counts(rng, site=rng.integers(groups, size=rows))


def _absorbed(name: str, data: Callable[[], pd.DataFrame], *factors: str, **options: str) -> Case:
    """Time our default against fixest's maximum likelihood.

    Under NB2 ours goes on to the modified likelihood, and reports the ML fit's log-likelihood.
    """
    absorb = " + ".join(factors)
    function = "fepois" if options.get("family") == "poisson" else "fenegbin"
    vcov = f"~{options['cluster']}" if "cluster" in options else "'iid'"
    call = f"{function}(y ~ {TERMS} | {absorb}, d, vcov = {vcov}, fixef.rm = 'infinite_coef')"
    peer = R("fixest", f"fit <- {call}; se(fit); fit", prepare=_FIXEST_SETTINGS)
    return Case(name, data, negbin(f"y ~ {TERMS}", absorb=absorb, **options), {"fixest": peer})


def _random(name: str, data: Callable[[], pd.DataFrame], formula: str) -> Case:
    """Our default nodes against Laplace's one, so the log-likelihoods agree only roughly."""
    call = f"fit <- glmmTMB({formula}, d, family = nbinom2); sqrt(diag(vcov(fit)$cond)); fit"
    peers: dict[str, Python | R] = {"glmmTMB": R("glmmTMB", call)}
    return Case(name, data, negbin(formula), peers, tolerance=1e-4)


CASES = [
    _absorbed("absorb-10000x50", crossed, "firm", "year"),
    _absorbed("absorb-near-moves", lambda: careers(reach=5), "worker", "firm"),
    _absorbed("absorb-far-moves", lambda: careers(reach=1_000), "worker", "firm"),
    _absorbed("absorb-gravity", gravity, *GRAVITY),
    _absorbed("absorb-gravity-poisson", gravity, *GRAVITY, family="poisson"),
    _absorbed("absorb-gravity-cluster", gravity, *GRAVITY, family="poisson", cluster="pair"),
    _absorbed("absorb-gravity-750000", lambda: gravity(158), *GRAVITY, family="poisson"),
    _absorbed("absorb-trade", trade, *GRAVITY, cluster="pair"),
    _absorbed("absorb-trade-poisson", trade, *GRAVITY, family="poisson", cluster="pair"),
    _absorbed("absorb-rotation", rotation, "worker", "year", "firm", family="poisson"),
    _absorbed("absorb-four-sorted", lambda: four_factors(shuffled=False), *"abcd"),
    _absorbed("absorb-four-shuffled", lambda: four_factors(shuffled=True), *"abcd"),
    _absorbed(
        "absorb-four-poisson", lambda: four_factors(shuffled=True), *"abcd", family="poisson"
    ),
    Case(
        "absorb-million-levels",
        short_panel,
        negbin(f"y ~ {TERMS}", absorb="worker + year"),
        peers={},
        design=(3 * MILLION, COLUMNS),
    ),
    _random("Salamanders", lambda: pd.read_csv(SALAMANDERS), "count ~ spp + mined + (1 | site)"),
    _random("random-50000", sites, f"y ~ {TERMS} + (1 | site)"),
]
