"""A fit's summary, in our layout or in R's, and the same numbers as data frames."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from negbin.inference.group_effects import has_one_intercept, lone_intercept, variance_components
from negbin.matrix import Floats
from negbin.report.notices import remarks
from negbin.tables import (
    BROOM_COLUMNS,
    GAP,
    WIDTH,
    Element,
    EstimateFrame,
    Heading,
    Note,
    Summary,
    Table,
    Text,
    estimate_frame,
    folded,
    numbers,
)
from negbin.tables.numbers import format_column, format_estimates, format_number

_RATIOS = {MEAN: "Rate ratio", ZERO: "Odds ratio"}
_POISSON_FIT = "The counts show no overdispersion: theta is infinite, and this is the Poisson fit."
_POISSON_PART = "The count part shows no overdispersion: theta is infinite, so it is Poisson."
_SATURATED = (
    "The model is saturated: it has a coefficient for every row, so no row is left to tell whether "
    "the counts are overdispersed. These are the Poisson errors, which may be far too small."
)
_ARGUMENT_LABELS = {"zero": "Zero part", "absorb": "Absorbed", "freq_weights": "Frequencies"}


class Parameter(NamedTuple):
    """A parameter that is no coefficient, such as theta."""

    estimate: float
    se: float
    is_fixed: bool = False


def summary(fit: Fitted, alpha: float | None, irr: bool) -> Summary:
    """Return the summary, which has intervals if it shows ratios or `alpha` is given."""
    if flag("irr", irr) and alpha is None:
        alpha = 0.05
    table = coefficients(fit, 0.05 if alpha is None else alpha, as_ratios=irr)
    layout = _r_layout if fit.model.convention.prints_as_r else _standard_layout
    blocks = [
        *(Note(text, warning=True) for text in remarks(fit).warnings),
        *layout(fit, [*_coefficient_tables(fit, table, alpha, irr), *_term_tables(fit)]),
        *map(Note, _footnotes(fit)),
    ]
    return Summary(blocks, (table, fit.names))


def coefficients(fit: Fitted, alpha: float, *, as_ratios: bool = False) -> Floats:
    """Return the `BROOM_COLUMNS` of the coefficients, or of their exponentials."""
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
    return table


def irr(fit: Fitted, alpha: float) -> EstimateFrame:
    """Return the rate ratios of the mean and the odds ratios of a zero part."""
    rows = np.r_[*(part for name, part in fit.model.slices.items() if name in _RATIOS)]
    ratios, names = coefficients(fit, alpha, as_ratios=True)[rows], fit.names[rows]
    columns = ["irr", "std_error", "conf_low", "conf_high", "p_value"]
    notes = [*ratio_notes(fit), *unit_notes(fit)]
    return estimate_frame(ratios, names, [0, 1, 4, 5, 3], columns, notes)


def glance(fit: Fitted) -> pd.DataFrame:
    """Return one row of the statistics of the fit."""
    names = ["nobs", "df_model", "df_resid", "llf", "aic", "bic"]
    row = {name: getattr(fit, name) for name in names}
    if fit.has_deviances:
        row |= {"deviance": deviance(fit), "null_deviance": null_deviance(fit)}
    for name, parameter in parameters(fit).items():
        row |= {name: parameter.estimate, f"{name}_se": parameter.se}
    row |= {"pearson_chi2": pearson_chi2(fit), "converged": fit.estimate.converged}
    return pd.DataFrame([row])


def parameters(fit: Fitted) -> dict[str, Parameter]:
    """Return the parameters that have no design, such as theta."""
    found = {}
    if fit.estimate.layout.has_theta:
        is_fixed = DISPERSION in fit.estimate.family.fixed
        found["theta"] = Parameter(fit.theta, fit.theta_se, is_fixed)
        found["alpha"] = Parameter(fit.alpha, fit.alpha_se, is_fixed)
    if fit.estimate.family.is_quasi:
        found["scale"] = Parameter(fit.scale, math.nan)
    for name in fit.estimate.constants:
        if name != DISPERSION:
            found[name] = Parameter(fit.constant(name), fit.constant_se(name))
    if fit.model.grouping.random and has_one_intercept(fit):
        intercept = lone_intercept(fit, "random_sd")
        found["random_sd"] = Parameter(intercept.sd.item(), intercept.sd_se.item())
    return found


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


@remembered
def n_uninformative(fit: Fitted) -> int:
    """Count the fitted rows that have no exposure."""
    return fit.estimate.data.reduce(lambda block: int((~is_informative(block)).sum()))


def argument_label(keyword: str) -> str:
    """Return what a table calls a keyword of the fit."""
    return _ARGUMENT_LABELS.get(keyword, keyword.capitalize().replace("_", " "))


def coefficient_table(
    title: str,
    names: Sequence[str],
    table: Floats,
    df: Floats | None = None,
    alpha: float | None = None,
    label: str = "Estimate",
) -> Table:
    """Format `BROOM_COLUMNS` as R's ``printCoefmat``: t tests on `df`, and limits for `alpha`."""
    estimates, errors, statistics, pvalues, *limits = table.T.tolist()
    pair = format_estimates(estimates, errors)
    columns = dict(zip((label, "Std. Error"), pair, strict=True))
    width = max(map(len, pair[0] + pair[1]))
    columns = {heading: [cell.rjust(width) for cell in cells] for heading, cells in columns.items()}
    if alpha is not None:
        levels = (f"{100 * tail:g} %" for tail in (alpha / 2, 1 - alpha / 2))
        columns |= zip(levels, format_estimates(*limits), strict=True)
    letter = "z" if df is None else "t"
    columns[f"{letter} value"] = numbers.format_statistics(statistics)
    if df is not None:
        columns["df"] = format_column(round(each, 1) for each in df.tolist())
    columns[f"Pr(>|{letter}|)"] = numbers.format_pvalues(pvalues)
    align = "l" + "d" * len(columns)
    if any(marks := [*map(numbers.stars, pvalues)]):
        columns[""], align = marks, align + "s"
    return Table(list(zip(names, *columns.values(), strict=True)), ["", *columns], align, title)


def _coefficient_tables(
    fit: Fitted, table: Floats, alpha: float | None, irr: bool
) -> Sequence[Element]:
    """Return a table for each predictor, with the legend under the last if any has a star."""
    model, event, tables = fit.model, fit.estimate.family.zero_event, []
    headings = {
        MEAN: "Count part" if ZERO in model.specs else "Coefficients",
        ZERO: f"Zero part (the {'odds' if irr else 'logit'} of {event})",
        DISPERSION: "Theta" if irr else "Coefficients of log(theta)",
    }
    names, has_t = model.exog_names, (fit.df != np.inf).any()
    for name, at in model.slices.items():
        title = headings.get(name, f"Coefficients of {name}") + ":"
        if n_aliased := np.count_nonzero(fit.is_aliased[at]):
            title += f" ({n_aliased} not defined because of singularities)"
        label, df = _RATIOS.get(name, "Ratio") if irr else "Estimate", fit.df[at] if has_t else None
        if names[at]:
            tables.append(coefficient_table(title, names[at], table[at], df, alpha, label))
    is_r, legend = model.convention.prints_as_r, numbers.LEGEND
    if is_r and str(getattr(sys.stdout, "encoding", None)).lower() in ("utf-8", "utf8"):
        legend = re.sub("'(.+?)'", "\u2018\\1\u2019", legend)  # R curls them where it can.
    if any("s" in each.align for each in tables):
        tables[-1] = replace(tables[-1], footer=[legend])
    return [replace(each, as_in_r=is_r) for each in tables] or [Text(["No Coefficients"])]


def _term_tables(fit: Fitted) -> Iterator[Element]:
    """Give the tables of random terms and smooths. A lone intercept is listed with theta."""
    if fit.model.grouping.random and not has_one_intercept(fit):
        yield from variance_components(fit).summary().blocks
    if fit.model.grouping.smooths:
        table = smooths_table(fit)
        cramped = table.index[(table["edf"] > 0.8 * table["max_edf"]) & (table["k_pvalue"] < 0.01)]
        notes = [f"The basis of {label} may be too small; try doubling k." for label in cramped]
        yield Table.from_frame(table[["edf", "max_edf", "statistic", "pvalue"]], "Smooths:", notes)


def _footnotes(fit: Fitted) -> Iterator[str]:
    if fit.estimate.at_boundary and fit.theta == math.inf:
        limit = _POISSON_FIT if len(fit.model.specs) == 1 else _POISSON_PART
        yield _SATURATED if fit.df_resid <= 0 else limit
    yield from (*remarks(fit).notes, *fit.covariance.notes, *fit.untestable_notes, *unit_notes(fit))


def _arguments(fit: Fitted) -> dict[str, str]:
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


def _deviances(fit: Fitted) -> list[tuple[str, float, str]]:
    """Return the label, value and degrees of freedom of each deviance that the model has."""
    if not fit.has_deviances:
        return []
    return [
        ("Null deviance:", null_deviance(fit), _count(fit.nobs - fit.has_intercept)),
        ("Residual deviance:", deviance(fit), _count(fit.df_resid)),
    ]


def _count(number: float) -> str:
    """A count in full. Frequency weights and smooths can make it fractional."""
    return f"{round(number, 2):.12g}"


def _standard_layout(fit: Fitted, tables: Sequence[Element]) -> Iterator[Element]:
    """Lay out a fit much as R does, with its covariance named and its dispersion in full."""
    yield from (Heading(f"{fit.estimate.family.title} regression"), _description(fit), *tables)
    rows = []
    for name, parameter in parameters(fit).items():
        (estimate,), (error,) = format_estimates([parameter.estimate], [parameter.se])
        rows.append((name, estimate, "(fixed)" if parameter.is_fixed else error))
    if rows:
        yield Table(rows, ["", "Estimate", "Std. Error"], "ldd")
    criteria = {"Log-likelihood:": fit.llf, "AIC:": fit.aic, "BIC:": fit.bic}
    source = "of the ML fit" if fit.model.grouping.method == "modified" else ""
    rows = [(label, f"{v:.3f}", source) for label, v in criteria.items() if not math.isnan(v)]
    rows += [(label, f"{v:.3f}", f"on {df} degrees of freedom") for label, v, df in _deviances(fit)]
    yield Table(rows, align="lrl")
    if names := ", ".join(fit.aliased):
        # A column may differ from the others only in rows that say nothing of its coefficient.
        where = " in the rows that count" if fit.separated or len(fit.model.specs) > 1 else ""
        yield Note(f"Not estimated, as the other columns determine them{where}: {names}.")


def _description(fit: Fitted) -> Table:
    family, source = fit.estimate.family, fit.model.source
    unused = {
        "dropped for missing values": source.n_dropped,
        "more with no weight or exposure": source.n_weightless + n_uninformative(fit),
    }
    reasons = ", ".join(f"{count} {reason}" for reason, count in unused.items() if count)
    facts = {
        "Formula:": fit.formula,
        **{f"{argument_label(name)}:": text for name, text in _arguments(fit).items()},
        "Link:": str(family.link),
        "Variance:": family.count_family.variance_formula,
        "Observations:": _count(fit.nobs) + (f" ({reasons})" if reasons else ""),
        "Covariance:": fit.covariance.description,
        "Iterations:": str(fit.estimate.iterations),
    }
    room = WIDTH - max(len(label) for label, fact in facts.items() if fact) - GAP
    rows = [
        ("" if number else label, line)
        for label, fact in facts.items()
        for number, line in enumerate(folded(fact or "", room))
    ]
    return Table(rows, align="ll")


def _r_layout(fit: Fitted, tables: Sequence[Element]) -> Iterator[Element]:
    """Lay out a fit as R prints the summary of ``MASS::glm.nb``."""
    family, theta = fit.estimate.family, parameters(fit).get("theta")
    yield from (Text(["", "Call:", *folded(_r_call(fit), WIDTH, indent="    ")]), *tables)
    if fit.cov_choice != CovarianceChoice("expected", "quasi" if family.is_quasi else "nonrobust"):
        yield Note(f"Std. errors: {fit.covariance.description}")
    name, scale = "quasipoisson" if family.is_quasi else "poisson", format_number(fit.scale)
    if theta:
        name = f"Negative Binomial({format_number(round(theta.estimate, 4))})"
    yield Text([f"(Dispersion parameter for {name} family taken to be {scale})"])
    yield Text([*_r_deviances(fit), f"AIC: {format_number(fit.aic, 5)}"])
    yield Text([f"Number of Fisher Scoring iterations: {fit.estimate.iterations}"])
    if theta and not theta.is_fixed:
        yield _r_theta(theta, fit.llf)


def _r_call(fit: Fitted) -> str:
    """R's layout has no title, so its call names any family but the default."""
    family, given = fit.estimate.family, _arguments(fit)
    if not isinstance(family, NegativeBinomial):
        given["family"] = family.title
    if family.is_plain_count and not family.estimates_theta and DISPERSION in family.fixed:
        given["theta"] = f"{fit.theta:g}"
    model = f"glm_nb(formula = {fit.formula}" if fit.formula else "Model(endog, exog"
    return ", ".join([model, *(f"{k} = {v}" for k, v in given.items()), f"link = {family.link})"])


def _r_deviances(fit: Fitted) -> Iterator[str]:
    if deviances := _deviances(fit):
        labels, values, dfs = zip(*deviances, strict=True)
        columns = labels, format_column(values, 5), dfs
        aligned = ([cell.rjust(max(map(len, cells))) for cell in cells] for cells in columns)
        yield from map("{} {}  on {}  degrees of freedom".format, *aligned)
    if count := fit.model.source.n_dropped:
        yield f"  ({count} observation{'s' * (count > 1)} deleted due to missingness)"


def _r_theta(theta: Parameter, log_likelihood: float) -> Text:
    """Show theta to three digits of its standard error."""
    se = theta.se or math.nan
    decimals = max(0, numbers.decimals_for(se, 3)) if math.isfinite(se) else 3

    def show(value: float, places: int = decimals) -> str:
        return format_number(round(float(value), places), min_decimals=decimals)

    return Text(
        [
            "",
            f"              Theta:  {show(theta.estimate)} ",
            f"          Std. Err.:  {show(se)} ",
            "",
            f" 2 x log-likelihood:  {show(2 * log_likelihood, places=3)} ",
        ]
    )
