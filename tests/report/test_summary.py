import math
from dataclasses import replace

import numpy as np
import pytest
from support import reference, without_call

from negbin.report.summary import Coefficients, FitReport, Parameter, r_summary, standard_summary

MODELS = reference("glm_nb")
TABLES = {name: case for name, case in reference("formats").items() if "lines" in case}
LAYOUTS = pytest.mark.parametrize("layout", [r_summary, standard_summary])


def report_of(name):
    """A report of R's own numbers, so that only the layout is under test."""
    model = MODELS[name]
    statistics = model["statistics"]
    columns = np.array([*model["coefficients"].values(), model["pvalues"]], dtype=float)
    if "theta" in statistics:
        theta = Parameter("theta", statistics["theta"], statistics["theta_se"])
    else:
        theta = Parameter("theta", model["options"]["theta"], fixed=True)
    shared = ("nobs", "aic", "bic", "deviance", "null_deviance", "df_resid")
    return FitReport(
        title="Negative binomial regression",
        formula=model["formula"],
        link="log",
        sections=[Coefficients("Coefficients", model["names"], *columns)],
        parameters=[theta],
        covariance="expected information",
        dropped=len(model["dropped"]),
        log_likelihood=statistics["llf"],
        df_null=model["df_null"],
        iterations=6,
        **{name: statistics[name] for name in shared},
    )


@pytest.mark.parametrize("name", MODELS)
def test_r_layout_is_rs_printout(name):
    lines = r_summary(report_of(name)).as_text().splitlines()
    assert without_call(lines) == without_call(MODELS[name]["summary"])


@pytest.mark.parametrize("case", TABLES.values(), ids=TABLES)
def test_coefficients_of_any_size_print_as_in_r(case):
    section = Coefficients("Coefficients", case["names"], *np.array(case["columns"], dtype=float))
    text = r_summary(replace(report_of("medpar"), sections=[section])).as_text()
    assert text.split("\n\n")[1].splitlines()[1:] == case["lines"]


def test_standard_layout_gives_the_dispersion_and_the_fit():
    report = report_of("medpar")
    alpha = Parameter("alpha", 0.44575671, 0.01981577)
    text = standard_summary(replace(report, parameters=[*report.parameters, alpha])).as_text()
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {
        "Formula: los ~ type2 + type3 + hmo + white",
        "Observations: 1495",
        "Covariance: expected information",
        "hmo -0.06796 0.05321 -1.277 0.202",
        "alpha 0.44576 0.01982",
        "Log-likelihood: -4797.477",
        "AIC: 9606.953",
        "Residual deviance: 1568.143 on 1490 degrees of freedom",
    } <= set(lines)


@LAYOUTS
def test_a_long_formula_is_folded_to_fit_a_terminal(layout):
    formula = "y ~ " + " + ".join(f"x{number}" for number in range(50))
    text = str(layout(replace(report_of("medpar"), formula=formula)))
    assert max(map(len, text.splitlines())) <= 80
    assert formula in " ".join(text.split())


def test_standard_layout_names_what_was_left_out():
    assert "determine them: type3." in standard_summary(report_of("aliased_dummies")).as_text()
    assert "111 (42 dropped" in standard_summary(report_of("missing_values")).as_text()
    assert "(fixed)" in standard_summary(report_of("fixed_theta")).as_text()


@LAYOUTS
def test_warnings_come_first_and_notes_last(layout):
    text = str(layout(replace(report_of("medpar"), warnings=["Stopped."], notes=["See below."])))
    assert text.startswith("Warning: Stopped.\n")
    assert text.endswith("\nSee below.")


@LAYOUTS
@pytest.mark.parametrize("se", [None, math.nan, math.inf])
def test_the_poisson_limit_is_stated(layout, se):
    report = replace(report_of("medpar"), parameters=[Parameter("theta", math.inf, se)])
    assert "this is the Poisson fit" in " ".join(str(layout(report)).split())


@LAYOUTS
def test_a_separated_coefficient_is_not_called_aliased(layout):
    report = replace(report_of("aliased_dummies"), separated=["type3"])
    assert "singularities" not in str(layout(report))


@LAYOUTS
def test_a_robust_covariance_is_named(layout):
    report = replace(report_of("medpar"), covariance="robust (HC3)", default_covariance=False)
    assert "robust (HC3)" in str(layout(report))


@LAYOUTS
def test_two_predictors_share_a_legend_and_need_no_deviance(layout):
    report = report_of("medpar")
    zero = Coefficients("Zero part", ["Intercept"], [0.1], [1.0], [0.1], [0.92])
    sections = [*report.sections, zero]
    text = str(layout(replace(report, sections=sections, deviance=None, null_deviance=None)))
    assert text.index("Coefficients:") < text.index("Zero part:") < text.index("Signif.")
    assert text.count("Signif.") == 1
    assert "deviance" not in text


@LAYOUTS
def test_a_model_of_an_offset_alone_has_no_table(layout):
    empty = Coefficients("Coefficients", [], [], [], [], [])
    assert "\nNo Coefficients\n" in str(layout(replace(report_of("medpar"), sections=[empty])))


@LAYOUTS
def test_t_tests_are_printed_with_their_degrees_of_freedom(layout):
    section = Coefficients("Coefficients", ["x"], [0.5], [0.25], [2.0], [0.13], df=[3.26])
    text = " ".join(str(layout(replace(report_of("medpar"), sections=[section]))).split())
    assert "t value df Pr(>|t|) x 0.50 0.25 2 3.3 0.13" in text
