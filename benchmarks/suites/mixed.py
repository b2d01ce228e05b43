"""Nested and crossed random terms, and random slopes, against glmmTMB and GPBoost."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.case import Case, Python, R
from benchmarks.contenders import negbin

GROUSE = Path(__file__).parents[2] / "tests" / "data" / "grouseticks.csv.gz"
COVARIATES = ["x1", "x2", "x3"]


def _counts(rng: np.random.Generator, a: np.ndarray, b: np.ndarray, slope: float = 0) -> Any:
    """Counts with theta 2, an intercept for each a and b, and a slope on x1 for each a."""
    x = rng.normal(size=(len(COVARIATES), len(a)))
    own, other = rng.normal(size=(2, a.max() + 1))
    eta = 1 + np.array([0.3, -0.2, 0.1]) @ x + 0.5 * own[a] + rng.normal(0, 0.3, b.max() + 1)[b]
    mu = np.exp(eta + slope * (0.5 * own + other)[a] * x[0])
    y = rng.negative_binomial(2, 2 / (2 + mu))
    return pd.DataFrame({"y": y, "a": a, "b": b, **dict(zip(COVARIATES, x, strict=True))})


def nested(rows: int = 15_000, inner: int = 960, outer: int = 80) -> pd.DataFrame:
    """Each row has an a at random, and each a lies in one b."""
    rng = np.random.default_rng(0)
    a = rng.integers(inner, size=rows)
    return _counts(rng, a, a % outer)


def crossed(rows: int = 40_000, first: int = 2_500, second: int = 350) -> pd.DataFrame:
    """Each row has an a and a b at random."""
    rng = np.random.default_rng(0)
    return _counts(rng, rng.integers(first, size=rows), rng.integers(second, size=rows))


def slopes(rows: int = 12_000, groups: int = 600) -> pd.DataFrame:
    """Each a has its own intercept, and a slope that is correlated with it."""
    rng = np.random.default_rng(0)
    return _counts(rng, rng.integers(groups, size=rows), np.zeros(rows, dtype=int), slope=0.25)


def grouse() -> pd.DataFrame:
    """Ticks on grouse chicks, in broods and locations, with the covariates centred."""
    data = pd.read_csv(GROUSE)
    columns = {"y": data["TICKS"], "a": data["BROOD"], "b": data["LOCATION"]}
    years = {f"x{k}": 1.0 * (data["YEAR"] == 95 + k) for k in (1, 2)}
    return pd.DataFrame(columns | years | {"x3": (data["HEIGHT"] - data["HEIGHT"].mean()) / 100})


def gpboost(**options: Any) -> Python:
    """``GPModel`` with an intercept for each a and b, and then its standard errors."""

    def prepare(data: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
        from gpboost import GPModel

        return GPModel, data

    def call(prepared: tuple[Any, pd.DataFrame]) -> Any:
        kind, data = prepared
        model = kind(group_data=data[["a", "b"]], likelihood="negative_binomial", **options)
        model.fit(y=data["y"], X=data[COVARIATES].assign(intercept=1.0))
        model.get_coef(std_err=True)
        return model

    return Python(call, lambda model: -model.get_current_neg_log_likelihood(), prepare)


def _case(name: str, data: Callable[[], pd.DataFrame], terms: str, *peers: str) -> Case:
    """GPBoost's default is stochastic, so its log-likelihood agrees only roughly."""
    formula = f"y ~ {' + '.join(COVARIATES)} + {terms}"
    call = f"fit <- glmmTMB({formula}, d, family = nbinom2); sqrt(diag(vcov(fit)$cond)); fit"
    known: dict[str, Python | R] = {
        "glmmTMB": R("glmmTMB", call),
        "GPBoost": gpboost(),
        "GPBoost, Cholesky": gpboost(matrix_inversion_method="cholesky"),
    }
    chosen = {key: peer for key, peer in known.items() if key.startswith(peers)}
    return Case(name, data, negbin(formula), chosen, tolerance=1e-3)


TWO = "(1 | a) + (1 | b)"
CASES = [
    _case("mixed-grouseticks", grouse, TWO, "glmmTMB", "GPBoost"),
    _case("mixed-nested", nested, TWO, "glmmTMB", "GPBoost"),
    _case("mixed-crossed", crossed, TWO, "glmmTMB", "GPBoost"),
    _case("mixed-crossed-300000", partial(crossed, 300_000, 15_000, 2_500), TWO, "GPBoost"),
    _case("mixed-slopes", slopes, "(1 + x1 | a)", "glmmTMB"),
]
