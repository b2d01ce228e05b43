"""What a fit's summary and tables say, gathered for the code that lays it out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from negbin.diagnostics.measures import deviance, null_deviance, pearson_chi2
from negbin.diagnostics.smooths import smooths_table
from negbin.errors import NegbinError, flag
from negbin.families import DISPERSION, MEAN, ZERO, NegativeBinomial
from negbin.fitting import is_informative
from negbin.inference.covariance import CovarianceChoice
from negbin.inference.fitted import Fitted, remembered
from negbin.inference.group_effects import has_one_intercept, lone_intercept
from negbin.report.group_remarks import all_notices, group_notes, variance_table
from negbin.report.summary import Coefficients, FitReport, Parameter, r_summary, standard_summary
from negbin.tables import BROOM_COLUMNS, Element, EstimateFrame, Summary, Table


def _smooth_tables(fit: Fitted) -> Iterator[Element]:
    if fit.model.grouping.smooths:
        table = smooths_table(fit)
        cramped = table.query("edf > 0.8 * max_edf and k_pvalue < 0.01").index
        notes = [f"The basis of {label} may be too small; try doubling k." for label in cramped]
        shown = table[["edf", "max_edf", "statistic", "pvalue"]]
        yield Table.from_frame(shown, "Smooths:", notes)


EXTRA_TABLES: tuple[Callable[[Fitted], Iterable[Element]], ...] = (variance_table, _smooth_tables)
"""Each gives the tables, if any, that a kind of term adds to a summary below the coefficients."""

_RATIOS = {MEAN: "Rate ratio", ZERO: "Odds ratio"}


def summary(fit: Fitted, alpha: float | None, irr: bool) -> Summary:
    """Return the summary, which prints as text and shows as HTML in a notebook."""
    layout = r_summary if fit.model.convention.prints_as_r else standard_summary
    if flag("irr", irr) and alpha is None:
        alpha = 0.05
    estimates = estimate_table(fit, 0.05 if alpha is None else alpha, as_ratios=irr)
    return Summary(layout(fit_report(fit, alpha, irr)).blocks, estimates.rename_axis("term"))


def tidy(fit: Fitted, alpha: float) -> pd.DataFrame:
    """Return a row for each coefficient, with its Wald test and interval."""
    return estimate_table(fit, alpha, as_ratios=False).rename_axis("term").reset_index()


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


def irr(fit: Fitted, alpha: float) -> EstimateFrame:
    """Return the rate ratios of the mean and the odds ratios of a zero part."""
    estimates = estimate_table(fit, alpha, as_ratios=True)
    parts = (part for name, part in fit.model.slices.items() if name in _RATIOS)
    estimates = pd.concat([estimates.iloc[part] for part in parts])
    shown = estimates[["estimate", "std_error", "conf_low", "conf_high", "p_value"]]
    table = EstimateFrame(shown.rename(columns={"estimate": "irr"}))
    table.estimates, table.notes = estimates, [*ratio_notes(fit), *unit_notes(fit)]
    return table


def estimate_table(fit: Fitted, alpha: float, *, as_ratios: bool) -> pd.DataFrame:
    """Return the coefficients or their exponentials, whose errors come from the delta method."""
    table = fit.wald.table(alpha)
    if as_ratios:
        if fit.family.link.is_bounded:
            raise NegbinError(
                f"under the {fit.family.link} link a coefficient is not the log of a rate ratio; "
                "use the log link, or get_margeff()"
            )
        on_scale = [BROOM_COLUMNS.index(name) for name in ("estimate", "conf_low", "conf_high")]
        with np.errstate(all="ignore"):
            table[:, on_scale] = np.exp(table[:, on_scale])
            table[:, 1] *= table[:, 0]
    return pd.DataFrame(table, fit.names.view(), BROOM_COLUMNS)


def ratio_notes(fit: Fitted) -> Iterator[str]:
    """Say which of the exponentiated coefficients are not rate ratios."""
    if ZERO in fit.model.specs:
        yield f"The {fit.model.prefix(ZERO)} rows are odds ratios of {fit.family.zero_event}."


def unit_notes(fit: Fitted) -> Iterator[str]:
    """Give the unit of each time that enters as a number, since its slope is unreadable without."""
    units = {k: unit for spec in fit.model.specs.values() for k, unit in spec.time_units.items()}
    for name, unit in units.items():
        yield (
            f"The slope of {name} is per {unit}. For another unit, "
            "add a column such as the years since the study began."
        )


def arguments(fit: Fitted) -> dict[str, str]:
    """Return what defines a model beside its formula and family, by the keyword that sets it."""
    model, found = fit.model, {}
    recipe = model.recipe
    if recipe and ZERO in model.specs:
        found["zero"] = f"~ {recipe.formula.with_parts(2).parts[-1]}"
    if recipe and recipe.dispersion:
        found["dispersion"] = recipe.dispersion
    if model.grouping.absorbs_intercept:
        found["absorb"] = " + ".join(model.grouping.absorbed)
    return found | model.row_arguments


def group_labels(fit: Fitted) -> list[str]:
    """Name each absorbed factor and random term."""
    grouping = fit.model.grouping
    absorbed = [f"Absorbed: {source}" for source in grouping.absorbed]
    return [*absorbed, *(f"Random: {label}" for label in grouping.random_labels)]


class Remarks(NamedTuple):
    """The sentences at the top of a summary, and those about its groups at the foot."""

    warnings: list[str]
    notes: list[str]


@remembered
def remarks(fit: Fitted) -> Remarks:
    """Return what a summary says that only the rows can tell."""
    return Remarks([notice.text for notice in all_notices(fit)], list(group_notes(fit)))


@remembered
def n_uninformative(fit: Fitted) -> int:
    """Count the fitted rows that have no exposure."""
    return fit.estimate.data.reduce(lambda block: int((~is_informative(block)).sum()))


def _family_arguments(fit: Fitted) -> dict[str, str]:
    family = fit.estimate.family
    if family.is_plain_count and not family.estimates_theta and DISPERSION in family.fixed:
        given = {"theta": f"{fit.theta:g}"}
    else:
        given = {}
    return given if isinstance(family, NegativeBinomial) else {"family": family.title, **given}


def fit_report(fit: Fitted, alpha: float | None = None, irr: bool = False) -> FitReport:
    """Gather all that a summary prints."""
    has_deviance = fit.has_deviances
    return FitReport(
        title=f"{fit.estimate.family.title} regression",
        formula=fit.formula,
        arguments=arguments(fit),
        family_arguments=_family_arguments(fit),
        link=fit.family.link,
        variance=fit.estimate.family.count_family.variance_formula,
        sections=list(_sections(fit, alpha, irr)),
        extras=[table for tables in EXTRA_TABLES for table in tables(fit)],
        parameters=list(parameters(fit)),
        separated=fit.separated,
        covariance=fit.covariance.description,
        default_covariance=fit.cov_choice
        == CovarianceChoice("expected", "quasi" if fit.family.is_quasi else "nonrobust"),
        nobs=fit.nobs,
        dropped=fit.model.source.n_dropped,
        uninformative=fit.model.source.n_weightless + n_uninformative(fit),
        log_likelihood=fit.llf,
        aic=fit.aic,
        bic=fit.bic,
        is_modified=fit.model.grouping.method == "modified",
        deviance=deviance(fit) if has_deviance else None,
        null_deviance=null_deviance(fit) if has_deviance else None,
        df_resid=fit.df_resid,
        df_null=fit.nobs - fit.has_intercept,
        iterations=fit.estimate.iterations,
        warnings=remarks(fit).warnings,
        notes=[*remarks(fit).notes, *fit.covariance.notes, *fit.untestable_notes, *unit_notes(fit)],
    )


def _sections(fit: Fitted, alpha: float | None, irr: bool) -> Iterator[Coefficients]:
    table = estimate_table(fit, 0.05 if alpha is None else alpha, as_ratios=irr).to_numpy().T
    df = np.broadcast_to(fit.wald.df, len(fit.names))
    headings = {
        MEAN: "Count part" if ZERO in fit.model.specs else "Coefficients",
        ZERO: f"Zero part (the logit of {fit.family.zero_event})",
        DISPERSION: "Coefficients of log(theta)",
    }
    if irr:
        headings |= {ZERO: f"Zero part (the odds of {fit.family.zero_event})", DISPERSION: "Theta"}
    levels = [] if alpha is None else [f"{100 * tail:g} %" for tail in (alpha / 2, 1 - alpha / 2)]
    for name, part in fit.model.slices.items():
        estimates, errors, statistics, pvalues, *limits = table[:, part]
        yield Coefficients(
            headings.get(name, f"Coefficients of {name}"),
            fit.model.exog_names[part],
            estimates,
            errors,
            statistics,
            pvalues,
            df=None if (df == np.inf).all() else df[part],
            limits=dict(zip(levels, limits, strict=False)),
            label=_RATIOS.get(name, "Ratio") if irr else "Estimate",
        )


def parameters(fit: Fitted) -> Iterator[Parameter]:
    """Give the parameters that have no design, such as theta."""
    if fit.estimate.layout.has_theta:
        is_fixed = DISPERSION in fit.estimate.family.fixed
        yield Parameter("theta", fit.theta, fit.theta_se, is_fixed)
        yield Parameter("alpha", fit.alpha, fit.alpha_se, is_fixed)
    if fit.family.is_quasi:
        yield Parameter("scale", fit.scale, np.nan)
    for name in fit.estimate.constants:
        if name != DISPERSION:
            yield Parameter(name, fit.constant(name), fit.constant_se(name))
    if has_one_intercept(fit):
        intercept = lone_intercept(fit, "random_sd")
        yield Parameter("random_sd", intercept.sd.item(), intercept.sd_se.item())
