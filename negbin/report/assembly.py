"""What a fit's summary and tables say, gathered for the code that lays it out."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from negbin.diagnostics.measures import (
    deviance,
    null_deviance,
    pearson_chi2,
)
from negbin.errors import (
    NegbinError,
)
from negbin.families import DISPERSION, MEAN, ZERO
from negbin.fitting.rows import is_informative
from negbin.inference.covariance import CovarianceChoice
from negbin.inference.fitted import Fitted
from negbin.report import Coefficients, FitReport, Parameter, Summary
from negbin.report.group_remarks import all_notices, group_notes
from negbin.report.summary import r_summary, standard_summary


def summary(fit: Fitted) -> Summary:
    """Return the summary, which prints as text and shows as HTML in a notebook."""
    layout = r_summary if fit.model.convention.prints_as_r else standard_summary
    return layout(fit_report(fit))


def tidy(fit: Fitted, alpha: float) -> pd.DataFrame:
    """Return a row for each coefficient, with its Wald test and interval."""
    columns = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
    table = pd.DataFrame(fit.wald.table(alpha), fit.names.view(), columns)
    return table.rename_axis("term").reset_index()


def glance(fit: Fitted) -> pd.DataFrame:
    """Return one row of the statistics of the fit."""
    names = ["nobs", "df_model", "df_resid", "llf", "aic", "bic"]
    row = {name: getattr(fit, name) for name in names}
    if fit.has_deviances:
        row |= {"deviance": deviance(fit), "null_deviance": null_deviance(fit)}
    for parameter in parameters(fit):
        row |= {parameter.name: parameter.estimate, f"{parameter.name}_se": parameter.se}
    row |= {"pearson_chi2": pearson_chi2(fit), "converged": fit.estimate.converged}
    return pd.DataFrame([row])


def irr(fit: Fitted, alpha: float) -> pd.DataFrame:
    """Return incidence rate ratios, exp(coefficient), with their Wald intervals."""
    if fit.family.link.is_bounded:
        raise NegbinError(
            f"under the {fit.family.link} link a coefficient is not the log of a rate ratio; "
            "use the log link, or get_margeff()"
        )
    table = tidy(fit, alpha).set_index("term").rename_axis(None)
    table = table.iloc[: len(fit.model.specs[MEAN].names)]
    with np.errstate(over="ignore"):
        ratios = table[["estimate", "conf_low", "conf_high"]].apply(np.exp)
    ratios.insert(1, "std_error", ratios["estimate"] * table["std_error"])
    return ratios.rename(columns={"estimate": "irr"}).assign(p_value=table["p_value"])


def fit_report(fit: Fitted) -> FitReport:
    """Gather all that a summary prints."""
    has_deviance = fit.has_deviances
    return FitReport(
        title=f"{fit.estimate.family.title} regression",
        formula=fit.formula,
        link=fit.family.link,
        variance=fit.estimate.family.count_family.variance_formula,
        sections=list(_sections(fit)),
        parameters=list(parameters(fit)),
        separated=fit.separated,
        covariance=fit.covariance.description,
        default_covariance=fit.cov_choice == CovarianceChoice("expected"),
        nobs=fit.nobs,
        dropped=fit.model.source.n_dropped,
        uninformative=fit.estimate.data.reduce(lambda b: int((~is_informative(b)).sum())),
        log_likelihood=fit.llf,
        aic=fit.aic,
        bic=fit.bic,
        deviance=deviance(fit) if has_deviance else None,
        null_deviance=null_deviance(fit) if has_deviance else None,
        df_resid=fit.df_resid,
        df_null=fit.nobs - fit.has_intercept,
        iterations=fit.estimate.iterations,
        warnings=[notice.text for notice in all_notices(fit)],
        notes=list(group_notes(fit)),
    )


def _sections(fit: Fitted) -> Iterator[Coefficients]:
    names = fit.model.exog_names
    wald = fit.wald
    columns = np.array([wald.values, wald.errors, wald.statistics, wald.pvalues])
    headings = {
        MEAN: "Count part" if ZERO in fit.model.specs else "Coefficients",
        ZERO: f"Zero part (the logit of {fit.family.zero_event})",
        DISPERSION: "Coefficients of log(theta)",
    }
    for name, part in fit.model.slices.items():
        heading = headings.get(name, f"Coefficients of {name}")
        yield Coefficients(heading, names[part], *columns[:, part])


def parameters(fit: Fitted) -> Iterator[Parameter]:
    """Give the parameters that have no design, such as theta."""
    if fit.estimate.layout.ends_in_theta:
        is_fixed = DISPERSION in fit.estimate.family.fixed
        yield Parameter("theta", fit.theta, fit.theta_se, is_fixed)
        yield Parameter("alpha", fit.alpha, fit.alpha_se, is_fixed)
    for name in fit.estimate.constants:
        if name != DISPERSION:
            yield Parameter(name, fit.constant(name), fit.constant_se(name))
