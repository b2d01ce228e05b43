"""The less common members of statsmodels' results and models: a value, or ours to use."""

import math
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from negbin.errors import UndefinedError, one_of
from negbin.inference.fitted import Fitted

# Each takes the results, and the fit behind them.
_ALIASES: dict[str, Callable[[Any, Fitted], Any]] = {
    "bic_deviance": lambda results, fit: results.deviance - fit.df_resid * math.log(fit.nobs),
    "cov_type": lambda _, fit: fit.cov_choice.kind,
    "info_criteria": lambda results, _: lambda crit: getattr(results, _criterion(crit)),
    "k_constant": lambda _, fit: int(fit.has_intercept),
    "llf_scaled": lambda _, fit: fit.llf,
    "lnalpha": lambda _, fit: math.log(fit.alpha) if fit.alpha else -math.inf,
    "lnalpha_std_err": lambda _, fit: fit.alpha_se / fit.alpha if fit.alpha else math.nan,
    "mle_retvals": lambda results, fit: {
        "converged": results.converged,
        "iterations": fit.estimate.iterations,
    },
    "resid": lambda results, _: results.resid_response,
    "use_t": lambda _, fit: fit.covariance.fixed_df != math.inf,
}
_INSTEAD = {
    "cov_kwds": "with_cov(), whose keywords choose the covariance; summary() describes it",
    "fit_history": "history",
    "get_diagnostic": "test_poisson(), test_zeros() and plot.rootogram()",
    "im_ratio": "with_cov('HC0').cov_params(), beside cov_params()",
    "initialize": "update(), which returns a new fit",
    "load": "negbin.load()",
    "method": "history; every fit is by Newton's method",
    "mle_settings": "history, and the keywords maxiter=, tol= and start= of the fit",
    "normalized_cov_params": "with_cov('nonrobust').cov_params()",
    "null": "update('. ~ 1').fittedvalues",
    "plot_added_variable": "plot.effect() or plot.cure()",
    "plot_ceres_residuals": "plot.cure()",
    "plot_partial_residuals": "plot.effect() or plot.cure()",
    "predict_prob": "predict(which='prob')",
    "remove_data": "save(), whose file holds no row of the data",
    "resid_anscombe": "resid_quantile() or resid_deviance",
    "resid_anscombe_scaled": "resid_quantile() or resid_deviance",
    "resid_anscombe_unscaled": "resid_quantile() or resid_deviance",
    "score_test": "add1(), or wald_test()",
    "set_null_options": "update('. ~ 1'), with the keywords that you want",
    "summary2": "summary(), or tidy() for the coefficients as a frame",
    "t_test_pairwise": "emmeans(factor).pairs()",
}
_INSTEAD_ON_MODEL = {
    **dict.fromkeys(["df_model", "df_resid", "nobs"], "the fit's member of that name"),
    **dict.fromkeys(["predict", "get_distribution"], "the fit's method of that name"),
    **dict.fromkeys(["loglikeobs", "pdf", "cdf"], "the fit's get_distribution()"),
    **dict.fromkeys(["exposure", "offset", "freq_weights", "var_weights"], "your data's column"),
    "data": "endog, exog and exog_names, or the fit's dropped for the rows that it left out",
    "fit_constrained": "a formula with the constraint in it, as in I(a + b) or offset(2 * a)",
    "fit_regularized": "negbin.sklearn.NegativeBinomialRegressor(alpha=, l1_ratio=)",
    "information": "hessian(), whose negative it is",
    "score_obs": "score() for their sum, or the fit's with_cov() for a sandwich",
}


def statsmodels_member(results: object, fit: Fitted, name: str) -> Any:
    """Return a member that the results do not list, or raise an error that says what to use."""
    if name in _ALIASES:
        return _ALIASES[name](results, fit)
    raise _missing(results, "a fit", name, _INSTEAD)


def missing_on_model(model: object, name: str) -> AttributeError:
    """Return the error for a member that a model lacks, which says what to use."""
    return _missing(model, "a model", name, _INSTEAD_ON_MODEL)


def _missing(owner: object, noun: str, name: str, instead: dict[str, str]) -> AttributeError:
    if name in instead:
        return UndefinedError(f"statsmodels' {name} is not in negbin; use {instead[name]}")
    near = get_close_matches(name, [member for member in dir(owner) if member[0] != "_"], n=1)
    hint = f"; did you mean {near[0]!r}?" if near else ""
    return AttributeError(f"{noun} has no attribute {name!r}{hint}")


def _criterion(name: object) -> str:
    return one_of("crit", str(name).lower(), ("aic", "aicc", "bic"))
