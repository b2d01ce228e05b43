"""Intervals for a fit's coefficients and for theta."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, one_of, warn
from negbin.families import DISPERSION, POWER
from negbin.inference.few_groups import FewGroups
from negbin.inference.fitted import Fitted, remembered
from negbin.inference.group_effects import theta_bias
from negbin.inference.profile import Profile, coefficient_profile, theta_profile
from negbin.inference.submodels import estimates_one_theta
from negbin.inference.wald import critical_t, critical_z
from negbin.matrix import Floats
from negbin.progress import counting_passes, tracked


def conf_int(
    fit: Fitted,
    alpha: float = 0.05,
    method: str = "wald",
    *,
    names: Any = None,
    refit_theta: bool | None = None,
) -> pd.DataFrame:
    """Return confidence intervals for the coefficients, with columns 0 and 1."""
    critical_z(alpha)
    chosen = fit.chosen(names)
    if one_of("method", method, ("wald", "profile")) == "wald":
        if refit_theta is not None:
            raise NegbinError(
                "refit_theta= is for method='profile'; a Wald interval refits nothing"
            )
        table = pd.DataFrame(fit.wald.limits(alpha), index=fit.names.view(), columns=[0, 1])
        return table if names is None else table.loc[chosen]
    _warn_unless_rescaled(fit, "conf_int()")
    aliased = set(fit.aliased)
    intervals = [
        (math.nan,) * 2
        if name in aliased
        else _limits(named_profile(fit, name, refit_theta), alpha)
        for name in tracked(chosen, "profiles")
    ]
    return pd.DataFrame(intervals, index=chosen, columns=[0, 1], dtype=float)


def theta_conf_int(fit: Fitted, alpha: float, method: str | None) -> tuple[float, float]:
    """Return a confidence interval for theta. The upper limit may be infinite."""
    _check_one_theta(fit)
    if method is None:
        method = "wald" if fit.cov_choice.is_robust and not fit.estimate.at_boundary else "profile"
    if one_of("method", method, ("profile", "wald")) == "profile":
        _warn_unless_rescaled(fit, "theta_conf_int(method='wald')")
        with counting_passes("profile"):
            limits = _limits(_theta_profile(fit), alpha)
    elif fit.estimate.at_boundary:
        raise NegbinError("theta is infinite, so it has no Wald interval; use method='profile'")
    else:
        margin = critical_t(alpha, theta_df(fit)) * fit.constant_se(DISPERSION)
        limits = (fit.constant(DISPERSION) - margin, fit.constant(DISPERSION) + margin)
    with np.errstate(over="ignore"):
        low, high = np.exp(limits).tolist()
    if bias := theta_caveat(fit):
        warn(f"{bias}, so this interval may miss it. A random intercept has no such bias.")
    return low, high


@remembered
def theta_caveat(fit: Fitted) -> str | None:
    """Say why an interval for theta may miss it, if there is a reason."""
    return theta_bias(fit)


@remembered
def theta_df(fit: Fitted) -> float:
    """Return the degrees of freedom of the Wald interval of log(theta)."""
    _check_one_theta(fit)
    return fit.covariance.df(fit.log_theta_gradient).item() if _is_rescaled(fit) else math.inf


def named_profile(fit: Fitted, name: str, refit_theta: bool | None = None) -> Profile:
    """Return the profile of a coefficient, or for ``"theta"`` that of log(theta)."""
    known = fit.model.exog_names
    if name == "theta" and name not in known:
        if refit_theta is not None:
            raise NegbinError("refit_theta= is for the profile of a coefficient; leave it out")
        _check_one_theta(fit)
        return _theta_profile(fit)
    position = known.index(fit.chosen(name)[0])
    if name in fit.aliased:
        raise NegbinError(f"{name!r} is aliased, so it has no profile; leave it out")
    predictor, part = next(pair for pair in fit.model.slices.items() if position < pair[1].stop)
    profile = coefficient_profile(fit.to_refit(refit_theta), predictor, position - part.start)
    if _is_rescaled(fit):
        return _rescaled(fit, profile, fit.jacobian[[position]])
    if fit.model.grouping.random:
        groups = replace(fit, estimate=profile.estimate).covariance.reference
        if isinstance(groups, FewGroups):
            gradient = profile.estimate.jacobian(predictor)[[position - part.start]]
            return profile.widened(*groups.profile_scale(gradient))
    return profile.widened(fit.cov_choice.correction(fit.estimate))


def _is_rescaled(fit: Fitted) -> bool:
    """Tell whether profiles follow the sandwich (Rao and Scott, 1984).

    They follow one that has degrees of freedom, and under `negbin.fit` that of a time series.
    """
    if fit.cov_choice.kind == "HAC":
        return fit.follows_sandwich
    return fit.cov_choice.is_robust and fit.covariance.fixed_df != math.inf


def _warn_unless_rescaled(fit: Fitted, instead: str) -> None:
    if not _is_rescaled(fit):
        fit.warn_if_robust("A profile interval", instead)


def _rescaled(fit: Fitted, profile: Profile, gradients: Floats) -> Profile:
    """An infinite estimate has no variance, so it goes by the finite coefficients."""
    if not math.isfinite(profile.centre) and np.isfinite(fit.coefficients).any():
        gradients = fit.jacobian[np.isfinite(fit.coefficients)]
    effect = fit.design_effects(gradients).mean()
    return profile.widened(float(effect), float(fit.covariance.df(gradients).min()))


def _limits(profile: Profile, alpha: float) -> tuple[float, float]:
    return profile.interval(critical_t(alpha, profile.df))


def _check_one_theta(fit: Fitted) -> None:
    if DISPERSION in fit.model.specs:
        raise NegbinError("theta varies from row to row; see the disp_ coefficients instead")
    if not estimates_one_theta(fit.estimate):
        raise NegbinError(
            "this fit does not estimate theta; use family='nb2' or 'nb1', without theta="
        )
    if fit.runs_off(DISPERSION):
        raise NegbinError("theta has no finite estimate here, as the fit's warning explains")
    if fit.runs_off(POWER):
        raise NegbinError(
            "the data leave NB-P's power undetermined, and theta has no scale without it; use "
            "family='nb2' or 'nb1'"
        )


def _theta_profile(fit: Fitted) -> Profile:
    profile = theta_profile(fit.estimate)
    return _rescaled(fit, profile, fit.log_theta_gradient) if _is_rescaled(fit) else profile
