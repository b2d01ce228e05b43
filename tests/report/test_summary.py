"""The layout of a summary. tests/test_glm_nb.py holds R's layout to R, line for line."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from support import load, reference

import negbin as nb
from negbin.report.summary import coefficient_table

TABLES = {name: case for name, case in reference("formats").items() if "lines" in case}
LAYOUTS = pytest.mark.parametrize("fit", [nb.glm_nb, nb.fit])
MEDPAR = nb.datasets.medpar()


def words(fit):
    return " ".join(str(fit.summary()).split())


@pytest.mark.parametrize("case", TABLES.values(), ids=TABLES)
def test_coefficients_of_any_size_print_as_in_r(case):
    table = coefficient_table("", case["names"], np.array(case["columns"], dtype=float).T)
    lines = replace(table, as_in_r=True).as_text().splitlines()
    assert lines == case["lines"][: -2 if "---" in case["lines"] else None]


def test_standard_layout_gives_the_dispersion_and_the_fit():
    # The numbers are R's.
    text = words(nb.fit("los ~ type2 + type3 + hmo + white", MEDPAR, information="expected"))
    for line in (
        "Formula: los ~ type2 + type3 + hmo + white",
        "Observations: 1495",
        "Covariance: expected information",
        "hmo -0.06796 0.05321 -1.277 0.202",
        "Log-likelihood: -4797.477",
        "AIC: 9606.953",
        "Residual deviance: 1568.143 on 1490 degrees of freedom",
    ):
        assert line in text
    assert "alpha 0.44576 0.01982" in words(nb.fit("los ~ type2 + type3 + hmo + white", MEDPAR))


@LAYOUTS
def test_a_long_formula_is_folded_to_fit_a_terminal(fit):
    rng = np.random.default_rng(0)
    columns = {f"x{number}": rng.normal(size=len(MEDPAR)) for number in range(30)}
    formula = "los ~ " + " + ".join(columns)
    found = fit(formula, MEDPAR.assign(**columns))
    assert max(map(len, str(found.summary()).splitlines())) <= 80
    assert formula in words(found)


def test_standard_layout_names_what_was_left_out():
    assert "determine them: type3." in words(nb.fit("los ~ C(type) + type3", MEDPAR))
    assert "111 (42 dropped" in words(nb.fit("Ozone ~ `Solar.R`", load("airquality")))
    assert "(fixed)" in words(nb.fit("los ~ hmo", MEDPAR, theta=2))


@LAYOUTS
def test_a_warning_comes_first_and_a_separated_coefficient_is_not_called_aliased(fit):
    with pytest.warns(nb.SeparationWarning):
        text = words(fit("los ~ hmo", MEDPAR.assign(los=MEDPAR["los"] * (1 - MEDPAR["hmo"]))))
    assert text.startswith("Warning: Separation")
    assert "singularities" not in text


@LAYOUTS
def test_the_poisson_limit_is_stated_last(fit):
    with warnings.catch_warnings(action="ignore"):
        assert words(fit("y ~ 1", {"y": [3, 4] * 20})).endswith("this is the Poisson fit.")


@LAYOUTS
def test_a_robust_covariance_is_named(fit):
    assert "HC3" in words(fit("los ~ hmo", MEDPAR, cov_type="HC3"))


def test_two_predictors_share_a_legend_and_need_no_deviance():
    text = words(nb.hurdle("Days ~ Eth", nb.datasets.quine()))
    assert text.index("Count part:") < text.index("Zero part (") < text.index("Signif.")
    assert text.count("Signif.") == 1
    assert "deviance" not in text


@LAYOUTS
def test_a_model_of_an_offset_alone_has_no_table(fit):
    assert "\nNo Coefficients\n" in str(fit("los ~ 0 + offset(type)", MEDPAR).summary())


def test_t_tests_are_printed_with_their_degrees_of_freedom():
    table = coefficient_table("", ["x"], np.array([[0.5, 0.25, 2.0, 0.13]]), np.array([3.26]))
    assert "t value df Pr(>|t|) x 0.50 0.25 2 3.3 0.13" in " ".join(table.as_text().split())
