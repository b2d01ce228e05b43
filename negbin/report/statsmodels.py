"""The less common members and keywords of statsmodels' classes: a value, or ours to use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from negbin.errors import one_of

# The methods that statsmodels has too. Its keywords for them get advice, and not a bare TypeError.
SHARED_METHODS = (
    *("predict", "get_prediction", "get_distribution", "get_margeff", "summary", "save"),
    *("conf_int", "cov_params", "t_test", "f_test", "wald_test", "wald_test_terms"),
    *("get_influence", "get_hat_matrix_diag"),
)
# Its less common members and keywords: a function that gives the value, or what to use instead.
ON_RESULTS: dict[str, str | Callable[[Any], Any]] = {
    "bic_deviance": lambda fit: fit.deviance - fit.df_resid * math.log(fit.nobs),
    "cov_type": lambda fit: fit._fit.cov_choice.kind,
    "info_criteria": lambda fit: lambda crit: getattr(fit, _criterion(crit)),
    "k_constant": lambda fit: int(fit._fit.has_intercept),
    "llf_scaled": lambda fit: fit.llf,
    "lnalpha": lambda fit: math.log(fit.alpha) if fit.alpha else -math.inf,
    "lnalpha_std_err": lambda fit: fit.alpha_se / fit.alpha if fit.alpha else math.nan,
    "mle_retvals": lambda fit: {"converged": fit.converged, "iterations": fit.estimate.iterations},
    "resid": lambda fit: fit.resid_response,
    "use_t": lambda fit: fit._fit.covariance.fixed_df != math.inf,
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
    "agg_weights=": "use margins(weights=), which averages over the fitted rows",
    "atexog=": "use at=, with the variables' names, as in at={'age': 40}",
    "column=": "select from the result, as in cov_params().loc[names, names]",
    "count=": "use margins(at={'x': [0, 1, 2]}).contrast('consecutive', 'difference')",
    "fname=": "use path=",
    "linear=": "use which='link'",
    "observed=": "the leverages are those of statsmodels' observed=False, so leave it out",
    "r_matrix=": "give it as the first argument of t_test(), wald_test() or f_test()",
    "remove_data=": "the file never holds a row of the data, so leave it out",
    "row_labels=": "the result has the index of the new rows, so label those",
    "transform=": "new rows always go through the formula; for arrays, fit with nb.Model",
    "use_f=": "use f_test() for an F statistic",
    "use_t=": "tests are t or z as the covariance needs; fit.df has the degrees of freedom",
    **dict.fromkeys(["scalar=", "skip_single="], "the result is a frame of all the terms"),
    **dict.fromkeys(["combine_terms=", "extra_constraints="], "use wald_test() for those"),
    **dict.fromkeys(["cov_p=", "invcov=", "scale="], "choose the covariance by with_cov() first"),
    **dict.fromkeys(["title=", "xname=", "yname="], "use nb.compare(fit, caption=, rename=)"),
}
# What to use for each member of statsmodels' models that `Model` lacks.
ON_MODEL = {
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


def _criterion(name: object) -> str:
    return one_of("crit", str(name).lower(), ("aic", "aicc", "bic"))
