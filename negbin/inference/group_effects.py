"""The labelled effects of absorbed factors and random terms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, UndefinedError, one_of
from negbin.families import MEAN
from negbin.fitting import Effects, Estimate
from negbin.inference.covariance import inverse_information
from negbin.inference.fitted import Fitted
from negbin.inference.profile import Profile
from negbin.inference.wald import TestResult, boundary_pvalue, critical_z
from negbin.matrix import Floats

# With more rows than this for each effect, theta's bias is under about 3%.
_LONG_PANEL = 50
# A step that makes a difference to a standard deviation, on the scale of a log link.
_FIRST_STEP = 0.25


def fixef(fit: Fitted) -> dict[str, pd.Series[float]]:
    """The absorbed effects: for each factor, a Series over its levels."""
    effects, screening = fit.estimate.effects, fit.estimate.problem.screening
    if not (effects and effects.absorbed and screening):
        raise UndefinedError(
            "fixef holds the effects of absorb=, and this fit has none; see params"
        )
    span, found = screening.span, {}
    values = span.normalised(effects.u[: len(span.free)])
    values[span.dummies.sums(span.weights) == 0] = np.nan
    values[effects.absorbed.is_empty | effects.absorbed.runs_off] = -np.inf
    for (key, source), at in zip(fit.model.grouping.keyed.items(), effects.slices, strict=False):
        name = source.replace("`", "")
        found[name] = pd.Series(values[at], level_index(name, fit.model.groups[key]), name=name)
    return found


def level_index(name: str, levels: Any) -> pd.Index[Any]:
    """Return a factor's levels as an index. Those of an interaction are a MultiIndex."""
    index = pd.Index(levels.tolist())
    names = name.split(":", index.nlevels - 1)
    return index.set_names(names) if len(names) == index.nlevels else index


def has_one_intercept(fit: Fitted) -> bool:
    """Tell whether the fit's only random term is an intercept in the mean."""
    kinds = [(name, term.effects.terms) for name, term in fit.model.grouping.random]
    return kinds == [(MEAN, ())]


def ranef(fit: Fitted) -> pd.DataFrame:
    """Each group's random intercept: its conditional mode, ``estimate``, and its ``sd``."""
    (effects, index), (spec,) = _intercept(fit, "ranef"), fit.model.specs[MEAN].random
    columns = {"estimate": effects.modes(index)[0], "sd": effects.conditional_sds(index)[0]}
    return pd.DataFrame(columns, level_index(spec.term.name, spec.levels))


def random_sd(fit: Fitted) -> float:
    """The standard deviation of the random intercepts. At its boundary it is exactly 0."""
    effects, index = _intercept(fit, "random_sd")
    return math.sqrt(effects.term_covariance(index)[0, 0])


def random_sd_se(fit: Fitted) -> float:
    """The standard error of `random_sd`; NaN where that is 0."""
    return sd_error(*_intercept(fit, "random_sd_se"), 0, fit.covariance.matrix)


def random_sd_conf_int(fit: Fitted, alpha: float, method: str) -> tuple[float, float]:
    """Return an interval for `random_sd`."""
    (_, index), z, sd = _intercept(fit, "random_sd_conf_int"), critical_z(alpha), random_sd(fit)
    if one_of("method", method, ("profile", "wald")) == "profile":
        return sd_interval(fit.estimate, index, 0, z)
    if not sd:
        raise NegbinError("random_sd is 0, where Wald's interval fails; use method='profile'")
    with np.errstate(over="ignore"):
        low, high = sd * np.exp(np.array([-z, z]) * random_sd_se(fit) / sd)
    return float(low), float(high)


def test_random(fit: Fitted) -> TestResult:
    """Test that the groups do not differ, by the likelihood ratio to the fit without them."""
    (_, index), statistic = _intercept(fit, "test_random"), 0.0
    if random_sd(fit):
        statistic = 2 * (
            fit.estimate.varying_loglik - fit.estimate.without_term(index).varying_loglik
        )
    title = "Likelihood ratio test of no variance between groups"
    return TestResult(title, statistic, 1, boundary_pvalue(statistic, 1))


def sd_error(effects: Effects, index: int, column: int, covariance: Floats) -> float:
    """Return the standard error of a random term's standard deviation; NaN where that is 0."""
    gradient = effects.term_covariance_gradient(index)[column, column]
    of_variance = gradient @ covariance @ gradient
    if not of_variance > 0:
        return math.nan
    return math.sqrt(of_variance / effects.term_covariance(index)[column, column]) / 2


def sd_interval(estimate: Estimate, index: int, column: int, z: float) -> tuple[float, float]:
    """Return the standard deviations that a likelihood ratio under z^2 does not rule out."""
    effects, terms = estimate.effects, estimate.problem.terms
    assert effects is not None
    assert terms is not None

    def refit(sd: float) -> Estimate:
        # The likelihood is even in the sd. Below zero it is held level, or it would rise again.
        held = terms.holding_sd(index, column, max(sd, 0))
        return estimate.refit(estimate.data, start=estimate.start, terms=held)

    basis = terms.members[index].basis
    step = _FIRST_STEP * (1 if basis is None else np.linalg.norm(basis[column]))
    scale = float(np.fmin(sd_error(effects, index, column, inverse_information(estimate)), step))
    centre = math.sqrt(effects.term_covariance(index)[column, column])
    profile = Profile(estimate, refit, centre, scale)
    return 0.0 if not centre or profile.root(0.0) >= -z else profile.limit(-z), profile.limit(z)


def _intercept(fit: Fitted, feature: str) -> tuple[Effects, int]:
    """Return the effects, and the index of their one random term."""
    if not (fit.estimate.effects and has_one_intercept(fit)):
        raise UndefinedError(
            f"{feature} needs a random intercept, and no other random term, as in "
            "'y ~ x + (1 | site)'"
        )
    return fit.estimate.effects, fit.estimate.effects.random[0]


def theta_bias(fit: Fitted) -> str | None:
    """Say that theta is biased, if absorbed effects have few rows each."""
    screening, family = fit.estimate.problem.screening, fit.estimate.family
    if not (screening and family.estimates_theta) or fit.model.grouping.method == "reml":
        return None
    length = screening.rows.frequencies.sum() / screening.span.rank
    text = f"With {length:.1f} rows for each absorbed effect, theta is biased upward"
    return text if length < _LONG_PANEL else None
