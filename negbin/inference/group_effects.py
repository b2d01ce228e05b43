"""The labelled effects of absorbed factors and random intercepts."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import (
    NegbinError,
    UndefinedError,
    one_of,
)
from negbin.fitting.absorbed import AbsorbedEstimate
from negbin.fitting.random import RANDOM_SD, RandomEstimate
from negbin.inference.fitted import Fitted
from negbin.inference.group_variance import sd_interval
from negbin.inference.wald import (
    TestResult,
    boundary_pvalue,
    critical_z,
)

# With more rows than this for each effect, theta's bias is under about 3%.
_LONG_PANEL = 50


def fixef(fit: Fitted) -> dict[str, pd.Series[float]]:
    """The absorbed effects: for each factor, a Series over its levels."""
    if not isinstance(fit.estimate, AbsorbedEstimate):
        raise UndefinedError(
            "fixef holds the effects of absorb=, and this fit has none; see params"
        )
    effects = zip(_levels(fit).items(), fit.estimate.levels, strict=True)
    return {name: pd.Series(values, levels, name=name) for (name, levels), values in effects}


def ranef(fit: Fitted) -> pd.DataFrame:
    """Each group's random intercept: its conditional mode, ``estimate``, and its ``sd``."""
    intercepts, (levels,) = _random(fit, "ranef").intercepts, _levels(fit).values()
    columns = {"estimate": intercepts.values, "sd": np.sqrt(intercepts.variances)}
    return pd.DataFrame({k: values[: len(levels)] for k, values in columns.items()}, levels)


def random_sd(fit: Fitted) -> float:
    """The standard deviation of the random intercepts. At its boundary it is exactly 0."""
    return _random(fit, "random_sd").sd


def random_sd_se(fit: Fitted) -> float:
    """The standard error of `random_sd`; NaN where that is 0."""
    _random(fit, "random_sd_se")
    return fit.constant_se(RANDOM_SD)


def random_sd_conf_int(fit: Fitted, alpha: float, method: str) -> tuple[float, float]:
    """Return an interval for `random_sd`."""
    estimate, z = _random(fit, "random_sd_conf_int"), critical_z(alpha)
    if one_of("method", method, ("profile", "wald")) == "profile":
        return sd_interval(estimate, z)
    if not estimate.sd:
        raise NegbinError("random_sd is 0, where Wald's interval fails; use method='profile'")
    with np.errstate(over="ignore"):
        low, high = estimate.sd * np.exp(np.array([-z, z]) * random_sd_se(fit) / estimate.sd)
    return float(low), float(high)


def test_random(fit: Fitted) -> TestResult:
    """Test that the groups do not differ, by the likelihood ratio to the fit without them."""
    estimate = _random(fit, "test_random")
    statistic = 2 * (estimate.varying_loglik - estimate.pooled_loglik) if estimate.sd else 0.0
    title = "Likelihood ratio test of no variance between groups"
    return TestResult(title, statistic, 1, boundary_pvalue(statistic, 1))


def _random(fit: Fitted, feature: str) -> RandomEstimate:
    if not isinstance(fit.estimate, RandomEstimate):
        raise UndefinedError(f"{feature} needs a random intercept, as in 'y ~ x + (1 | site)'")
    return fit.estimate


def _levels(fit: Fitted) -> dict[str, pd.Index[Any]]:
    """Return each factor's levels. Those of an interaction are a MultiIndex."""
    grouping, found = fit.model.grouping, {}
    for source, factor in zip(grouping.sources, grouping.factors(fit.model.frame), strict=True):
        name, levels = source.replace("`", ""), pd.Index(factor.levels.tolist())
        names = name.split(":", levels.nlevels - 1)
        found[name] = levels.set_names(names) if len(names) == levels.nlevels else levels
    return found


def theta_bias(fit: Fitted) -> str | None:
    """Say that theta is biased, if absorbed effects have few rows each."""
    estimate = fit.estimate
    if not (isinstance(estimate, AbsorbedEstimate) and estimate.family.estimates_theta):
        return None
    screened = estimate.effects.screened
    length = screened.rows.frequencies.sum() / screened.within.span.rank
    text = f"With {length:.1f} rows for each absorbed effect, theta is biased upward"
    return text if length < _LONG_PANEL else None
