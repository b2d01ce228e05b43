"""What follows a fit: intervals, tests, searches and covariances. The fit itself is not timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import negbin as nb
from benchmarks.case import Case, Python, R
from benchmarks.data import NMES_FORMULA, covariates, real, simulated

_ROWS, _COLUMNS = 1_000_000, 10
_SAMPLE = 100_000
_LARGE_FORMULA = "y ~ " + " + ".join(covariates(_COLUMNS - 1))
_NMES_SCOPE = "~ . + region + age + married + income + employed"
# R's confint interpolates on a grid.
_PROFILE_TOLERANCE = 1e-4


def _nmes() -> pd.DataFrame:
    return real("AER", "NMES1988")


def _large() -> pd.DataFrame:
    rng = np.random.default_rng(1)
    groups = {"firm": rng.integers(10_000, size=_ROWS), "year": rng.integers(50, size=_ROWS)}
    return simulated(_ROWS, _COLUMNS - 1).assign(**groups)


def _sample() -> pd.DataFrame:
    rows = np.arange(_SAMPLE)
    design = {"psu": rows % 200, "stratum": rows % 20, "w": 1 + rows % 7, "time": rows}
    return simulated(_SAMPLE, _COLUMNS - 1).assign(**design, pair=rows // 2, site=rows % 301)


def _twelve() -> pd.DataFrame:
    return pd.DataFrame({"y": [3, 9, 1, 4, 0, 7, 12, 5, 21, 8, 3, 15], "g": [0] * 6 + [1] * 6})


def _mass(formula: str, call: str, value: str) -> R:
    return R("MASS", call, value, prepare=f"model <- glm.nb({formula}, d)")


def _refits(name: str, data: Callable[[], pd.DataFrame], formula: str, scope: str) -> list[Case]:
    """R would take many minutes on the large data, so there only ours is timed."""
    ours = partial(Python, prepare=partial(nb.glm_nb, formula))
    work = {
        "profile": (
            ours(lambda fit: fit.conf_int(method="profile"), lambda table: table.iloc[1, 1]),
            _mass(formula, "suppressMessages(confint(model))", "fit[2, 2]"),
        ),
        "drop1": (
            ours(lambda fit: fit.drop1(refit_theta=True), lambda table: table["statistic"].sum()),
            _mass(formula, 'dropterm(model, test = "Chisq")', "sum(fit$LRT[-1])"),
        ),
        "step": (
            ours(lambda fit: fit.step(scope)),
            _mass(formula, f"stepAIC(model, {scope}, trace = 0)", "logLik(fit)"),
        ),
    }
    return [
        Case(
            f"{kind}-{name}",
            data,
            call,
            {} if data is _large else {"MASS": peer},
            (_ROWS, _COLUMNS) if data is _large else None,
            tolerance=_PROFILE_TOLERANCE if kind == "profile" else Case.tolerance,
        )
        for kind, (call, peer) in work.items()
    ]


def _sandwich(name: str, ours: dict[str, Any], fixest: str, theirs: dict[str, Any]) -> Case:
    """Each contender gives the error of the first slope, with theta's uncertainty counted.

    fixest and statsmodels keep what they need from the fit; ours computes the scores afresh.
    """

    def statsmodels_fit(data: pd.DataFrame) -> tuple[Any, list[Any]]:
        from statsmodels.formula.api import negativebinomial

        fit = negativebinomial(_LARGE_FORMULA, data).fit(maxiter=1000, disp=False)
        return fit, [data[column].to_numpy() for column in theirs["groups"]]

    def statsmodels_call(prepared: tuple[Any, list[Any]]) -> Any:
        from statsmodels.stats import sandwich_covariance

        fit, groups = prepared
        return getattr(sandwich_covariance, theirs["function"])(fit, *groups, use_correction=False)

    def first_slope(matrix: Any) -> float:
        return float(np.sqrt((matrix[0] if isinstance(matrix, tuple) else matrix)[1, 1]))

    adjusted = 'ssc(K.adj = FALSE, G.df = "conventional")'
    peers: dict[str, Python | R] = {
        "fixest": R(
            "fixest",
            f"se(model, vcov = {fixest}, ssc = {adjusted})",
            "fit[2]",
            f"setFixest_nthreads(0); model <- fenegbin({_LARGE_FORMULA}, d)",
        ),
        "statsmodels": Python(statsmodels_call, first_slope, statsmodels_fit),
    }
    call = Python(
        lambda fit: fit.with_cov(**ours).bse,
        lambda errors: errors.iloc[1],
        partial(nb.fit, _LARGE_FORMULA),
    )
    # statsmodels is asked for no factor G / (G - 1), which is 1.02 for the 50 years.
    return Case(name, _large, call, peers, (_ROWS, _COLUMNS), tolerance=2e-2)


def _default(name: str, peer: R | None, more: str = "", **options: Any) -> Case:
    """Time a whole fit under one of the defaults that hold their level, up to its p-values."""
    call = Python(
        lambda data: nb.fit(_LARGE_FORMULA + more, data, family="poisson", **options).tidy(),
        lambda table: table["std_error"].iloc[1],
    )
    return Case(name, _sample, call, {peer.package: peer} if peer else {}, (_SAMPLE, _COLUMNS))


CASES = [
    *_refits("NMES1988", _nmes, NMES_FORMULA, _NMES_SCOPE),
    Case(
        "bootstrap-test-12",
        _twelve,
        Python(
            lambda fit: fit.drop1("bootstrap", seed=0),
            lambda table: table["statistic"].item(),
            partial(nb.fit, "y ~ g"),
        ),
        {},
    ),
    _default("CR2", None, cluster="psu"),
    _default("CR2-few-clusters", None, cluster="w"),
    _default("CR2-tiny-clusters", None, cluster="pair"),
    _default("CR2-dummies", None, " + C(site)", cluster="psu"),
    _default("weights", None, weights="w"),
    _default(
        "survey",
        R(
            "survey",
            f"svyglm({_LARGE_FORMULA}, svydesign(~psu, strata = ~stratum, weights = ~w, data = d), "
            "family = quasipoisson)",
            "SE(fit)[2]",
        ),
        weights="w",
        cluster="psu",
        strata="stratum",
    ),
    _default(
        "HAC",
        R(
            "sandwich",
            f"NeweyWest(glm({_LARGE_FORMULA}, poisson, d), lag = 12, prewhite = FALSE)",
            "sqrt(fit[2, 2])",
        ),
        time="time",
        maxlags=12,
    ),
    *_refits("1000000", _large, _LARGE_FORMULA, "~ . + year"),
    _sandwich(
        "HC0", {"cov_type": "HC0"}, '"hetero"', {"function": "cov_white_simple", "groups": []}
    ),
    _sandwich(
        "cluster",
        {"cov_type": "cluster", "cluster": "firm"},
        "~firm",
        {"function": "cov_cluster", "groups": ["firm"]},
    ),
    _sandwich(
        "two-way-cluster",
        {"cov_type": "cluster", "cluster": ["firm", "year"]},
        "~firm + year",
        {"function": "cov_cluster_2groups", "groups": ["firm", "year"]},
    ),
]
