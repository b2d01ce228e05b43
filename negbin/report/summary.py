"""What a fit has to report, and two layouts of it: R's and our own."""

import math
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from negbin.tables import WIDTH, Element, Heading, Note, Summary, Table, Text
from negbin.tables.numbers import (
    LEGEND,
    decimals_for,
    format_column,
    format_estimates,
    format_number,
    format_pvalues,
    format_statistics,
    stars,
)

Numbers = Sequence[float] | NDArray[np.float64]

POISSON_LIMIT = "The counts show no overdispersion: theta is infinite, and this is the Poisson fit."
_POISSON_PART = "The count part shows no overdispersion: theta is infinite, so it is Poisson."
_SATURATED = (
    "The model is saturated: it has a coefficient for every row, so no row is left to tell whether "
    "the counts are overdispersed. These are the Poisson errors, which may be far too small."
)
_ARGUMENT_LABELS = {"zero": "Zero part", "absorb": "Absorbed", "freq_weights": "Frequencies"}


@dataclass(frozen=True)
class Coefficients:
    """The coefficients of one linear predictor, with their Wald tests.

    The heading has no colon. An estimate is NaN where its column is aliased, and is not finite
    where it is separated.

    Attributes
    ----------
    df
        The degrees of freedom of each t; none for z tests.
    limits
        The lower and upper confidence limits by their headings, if they are to be shown.
    label
        What the estimates are called, such as ``"Rate ratio"``.
    """

    heading: str
    names: Sequence[str]
    estimates: Numbers
    standard_errors: Numbers
    statistics: Numbers
    p: Numbers
    df: Numbers | None = None
    limits: Mapping[str, Numbers] = field(default_factory=dict)
    label: str = "Estimate"


@dataclass(frozen=True)
class Parameter:
    """A parameter that is no coefficient, such as theta."""

    name: str
    estimate: float
    se: float | None = None
    fixed: bool = False


@dataclass(frozen=True, kw_only=True)
class FitReport:
    """The plain values in the summary of a fit.

    The layouts themselves remark on aliased coefficients, dropped rows and an infinite
    ``"theta"``. Anything else is for `warnings` or `notes` to say.

    Attributes
    ----------
    title : str
        The model, such as ``"Negative binomial regression"``.
    formula : str or None
        None for a model made from arrays.
    arguments : mapping of str to str
        What else defines the model, such as the exposure, by the keyword that sets it.
    family_arguments : mapping of str to str
        Those that choose a family other than the default. Only R's layout, which has no title,
        shows them.
    link : str
        The name of the link of the mean.
    variance : str or None
        The variance function, where the title leaves it in doubt.
    sections : sequence of Coefficients
        One for each linear predictor.
    parameters : sequence of Parameter
        R's layout shows only the one named ``"theta"``.
    extras : sequence of Element
        Further tables, such as variance components. They follow the coefficients.
    separated : sequence of str
        Coefficients with no finite estimate, which are not counted as aliased where they are NaN.
    covariance : str
        What the standard errors come from, such as ``"observed information"``.
    default_covariance : bool
        Whether that is the one R uses, which R's layout leaves unsaid.
    nobs, dropped, uninformative : number
        The rows used, those dropped for missing values, and those with no weight or exposure.
    log_likelihood, aic, bic : float
        Statistics of the fit.
    is_modified : bool
        Whether those belong to the ML fit, and the estimates to a modified likelihood.
    deviance, null_deviance, df_resid, df_null : float or None
        The deviances, where the model has them, and their degrees of freedom.
    iterations : int
        The steps that the solver took.
    warnings, notes : sequence of str
        Sentences for the top of the summary, and for the bottom.
    """

    title: str
    formula: str | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)
    family_arguments: Mapping[str, str] = field(default_factory=dict)
    link: str
    variance: str | None = None
    sections: Sequence[Coefficients]
    parameters: Sequence[Parameter] = ()
    extras: Sequence[Element] = ()
    separated: Sequence[str] = ()
    covariance: str
    default_covariance: bool = True
    nobs: float
    dropped: int = 0
    log_likelihood: float
    aic: float
    bic: float
    is_modified: bool = False
    deviance: float | None = None
    null_deviance: float | None = None
    df_resid: float | None = None
    df_null: float | None = None
    iterations: int
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    uninformative: int = 0


def standard_summary(report: FitReport) -> Summary:
    """Lay out a fit much as R does, with its covariance named and its dispersion in full."""
    return Summary(
        [
            *_warnings(report),
            Heading(report.title),
            _description(report),
            *_coefficient_tables(report, as_r=False),
            *report.extras,
            *([_parameter_table(report.parameters)] if report.parameters else []),
            _statistics(report),
            *_aliasing_notes(report),
            *_notes(report),
        ]
    )


def r_summary(report: FitReport) -> Summary:
    """Lay out a fit as R prints the summary of ``MASS::glm.nb``."""
    theta = _theta(report)
    scale = next((p.estimate for p in report.parameters if p.name == "scale"), None)
    family, taken = ("poisson", "1") if scale is None else ("quasipoisson", format_number(scale))
    if theta:
        family = f"Negative Binomial({format_number(round(theta.estimate, 4))})"
    model = f"glm_nb(formula = {report.formula}" if report.formula else "Model(endog, exog"
    arguments = {**report.arguments, **report.family_arguments, "link": report.link}
    call = ", ".join([model, *(f"{name} = {value}" for name, value in arguments.items())]) + ")"
    return Summary(
        [
            *_warnings(report),
            Text(["", "Call:", *_fold(call, WIDTH, indent="    ")]),
            *_coefficient_tables(report, as_r=True),
            *report.extras,
            *([] if report.default_covariance else [Note(f"Std. errors: {report.covariance}")]),
            Text([f"(Dispersion parameter for {family} family taken to be {taken})"]),
            Text(_r_statistics(report)),
            Text([f"Number of Fisher Scoring iterations: {report.iterations}"]),
            *_r_theta(theta, report.log_likelihood),
            *_notes(report),
        ]
    )


def argument_label(keyword: str) -> str:
    """Return what a table calls a keyword of the fit."""
    return _ARGUMENT_LABELS.get(keyword, keyword.capitalize().replace("_", " "))


def _coefficient_tables(report: FitReport, *, as_r: bool) -> list[Element]:
    """A table for each predictor, and the legend under the last of them if any has a star."""
    tables = [
        _coefficient_table(section, len(_aliased(section, report)))
        for section in report.sections
        if len(section.names)
    ]
    if not tables:
        return [Text(["No Coefficients"])]
    if any(stars(p) for section in report.sections for p in section.p):
        tables[-1] = replace(tables[-1], footer=[_r_legend() if as_r else LEGEND])
    return [replace(table, gap=1, as_in_r=True) if as_r else table for table in tables]


def _r_legend() -> str:
    """R curls its quotation marks where it prints in UTF-8, and nowhere else."""
    if str(getattr(sys.stdout, "encoding", None)).lower() not in ("utf-8", "utf8"):
        return LEGEND
    return re.sub("'(.+?)'", lambda quoted: f"\u2018{quoted[1]}\u2019", LEGEND)


def _coefficient_table(section: Coefficients, aliased: int) -> Table:
    estimates, errors = format_estimates(section.estimates, section.standard_errors)
    width = max(map(len, estimates + errors))
    columns = {
        section.label: [cell.rjust(width) for cell in estimates],
        "Std. Error": [cell.rjust(width) for cell in errors],
    }
    if section.limits:
        low, high = section.limits.values()
        columns |= zip(section.limits, format_estimates(low, high), strict=True)
    letter = "z" if section.df is None else "t"
    columns[f"{letter} value"] = format_statistics(section.statistics)
    if section.df is not None:
        columns["df"] = format_column(round(float(df), 1) for df in section.df)
    columns[f"Pr(>|{letter}|)"] = format_pvalues(section.p)
    align = "l" + "d" * len(columns)
    if any(marks := [stars(p) for p in section.p]):
        columns[""], align = marks, align + "s"
    remark = f" ({aliased} not defined because of singularities)" if aliased else ""
    rows = list(zip(section.names, *columns.values(), strict=True))
    return Table(rows, ["", *columns], align, title=f"{section.heading}:{remark}")


def _description(report: FitReport) -> Table:
    unused = {
        "dropped for missing values": report.dropped,
        "more with no weight or exposure": report.uninformative,
    }
    remarks = ", ".join(f"{count} {reason}" for reason, count in unused.items() if count)
    rows_used = _count(report.nobs) + (f" ({remarks})" if remarks else "")
    facts = {
        "Formula:": report.formula,
        **{f"{argument_label(name)}:": text for name, text in report.arguments.items()},
        "Link:": report.link,
        "Variance:": report.variance,
        "Observations:": rows_used,
        "Covariance:": report.covariance,
        "Iterations:": str(report.iterations),
    }
    room = WIDTH - max(len(label) for label, fact in facts.items() if fact) - Table.gap
    rows = [
        ("" if number else label, line)
        for label, fact in facts.items()
        for number, line in enumerate(_fold(fact or "", room))
    ]
    return Table(rows, align="ll")


def _parameter_table(parameters: Sequence[Parameter]) -> Table:
    def row(parameter: Parameter) -> tuple[str, str, str]:
        se = math.nan if parameter.se is None else parameter.se
        (estimate,), (error,) = format_estimates([parameter.estimate], [se])
        return parameter.name, estimate, "(fixed)" if parameter.fixed else error

    return Table([*map(row, parameters)], header=["", "Estimate", "Std. Error"], align="ldd")


def _statistics(report: FitReport) -> Table:
    criteria = {"Log-likelihood:": report.log_likelihood, "AIC:": report.aic, "BIC:": report.bic}
    source = "of the ML fit" if report.is_modified else ""
    rows = [(label, f"{v:.3f}", source) for label, v in criteria.items() if not math.isnan(v)]
    rows += [
        (label, f"{deviance:.3f}", f"on {_count(df)} degrees of freedom")
        for label, deviance, df in _deviances(report)
    ]
    return Table(rows, align="lrl")


def _r_statistics(report: FitReport) -> list[str]:
    lines = []
    if deviances := _deviances(report):
        labels, values, dfs = zip(*deviances, strict=True)
        columns = map(_right_aligned, (labels, format_column(values, 5), [*map(_count, dfs)]))
        lines += [
            f"{label} {value}  on {df}  degrees of freedom"
            for label, value, df in zip(*columns, strict=True)
        ]
    if report.dropped:
        noun = "observation" if report.dropped == 1 else "observations"
        lines.append(f"  ({report.dropped} {noun} deleted due to missingness)")
    return [*lines, f"AIC: {format_number(report.aic, 5)}"]


def _r_theta(theta: Parameter | None, log_likelihood: float) -> Iterator[Text]:
    """Theta to three digits of its standard error. R's `glm` shows nothing for a fixed one."""
    if theta is None or theta.fixed:
        return
    se = theta.se or math.nan
    decimals = max(0, decimals_for(se, 3)) if math.isfinite(se) else 3

    def show(value: float, places: int = decimals) -> str:
        return format_number(round(float(value), places), min_decimals=decimals)

    yield Text(
        [
            "",
            f"              Theta:  {show(theta.estimate)} ",
            f"          Std. Err.:  {show(se)} ",
            "",
            f" 2 x log-likelihood:  {show(2 * log_likelihood, places=3)} ",
        ]
    )


def _warnings(report: FitReport) -> list[Note]:
    return [Note(text, warning=True) for text in report.warnings]


def _aliasing_notes(report: FitReport) -> Iterator[Note]:
    if names := [name for section in report.sections for name in _aliased(section, report)]:
        # A column may differ from the others only in rows that say nothing of its coefficient.
        where = " in the rows that count" if report.separated or len(report.sections) > 1 else ""
        yield Note(
            f"Not estimated, as the other columns determine them{where}: {', '.join(names)}."
        )


def _notes(report: FitReport) -> Iterator[Note]:
    theta = _theta(report)
    if theta and not theta.fixed and math.isinf(theta.estimate):
        limit = POISSON_LIMIT if len(report.sections) == 1 else _POISSON_PART
        yield Note(_SATURATED if report.df_resid is not None and report.df_resid <= 0 else limit)
    yield from map(Note, report.notes)


def _theta(report: FitReport) -> Parameter | None:
    return next((parameter for parameter in report.parameters if parameter.name == "theta"), None)


def _aliased(section: Coefficients, report: FitReport) -> list[str]:
    separated = set(report.separated)
    pairs = zip(section.names, section.estimates, strict=True)
    return [name for name, estimate in pairs if math.isnan(estimate) and name not in separated]


def _deviances(report: FitReport) -> list[tuple[str, float, float]]:
    rows = [
        ("Null deviance:", report.null_deviance, report.df_null),
        ("Residual deviance:", report.deviance, report.df_resid),
    ]
    return [(label, value, df) for label, value, df in rows if value is not None and df is not None]


def _count(number: float) -> str:
    """A count in full. Frequency weights and smooths can make it fractional."""
    return f"{round(number, 2):.12g}"


def _right_aligned(cells: Sequence[str]) -> list[str]:
    return [cell.rjust(max(map(len, cells))) for cell in cells]


def _fold(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
