"""Slips that would give a wrong number without a word."""

import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import negbin as nb

MEDPAR = nb.datasets.medpar().assign(t=lambda data: 1.0 + data.index % 5)


def test_a_reused_buffer_of_weights_does_not_reach_a_refit():
    weights = np.where(MEDPAR["white"] == 1, 1.0, 3.0)
    fit = nb.fit("los ~ hmo", MEDPAR, weights=weights)
    weights[:] = 1
    assert fit.update(". ~ .").llf == fit.llf


@pytest.mark.parametrize("column", ["los", "type3", "t", "provnum"])
@pytest.mark.parametrize(
    "method",
    [
        lambda fit: fit.add1("~ . + white"),
        lambda fit: fit.update(". ~ . + white"),
        lambda fit: fit.step(),
        lambda fit: fit.get_margeff(),
        lambda fit: fit.predict(exposure=1),
    ],
)
def test_data_that_were_changed_in_place_are_not_read_again(column, method):
    data = {name: values.to_numpy(copy=True) for name, values in MEDPAR.items()}
    fit = nb.fit("los ~ I(hmo - mean(hmo)) + type3 + C(provnum)", data, exposure="t")
    fitted = fit.fittedvalues
    data[column][:] = data[column][::-1].copy()
    with pytest.raises(nb.DataError, match="no longer give the values that were fitted"):
        method(fit)
    assert fit.fittedvalues.equals(fitted)


def test_naming_the_index_of_a_result_names_nothing_else():
    data = MEDPAR.copy(deep=True)
    fit = nb.fit("los ~ hmo", data)
    fit.fittedvalues.index.name = fit.predict(data).index.name = "row"
    assert data.index.name is None
    assert fit.fittedvalues.index.name is None


@pytest.mark.parametrize("label", ["30001", "030001", " 30001.0"])
def test_a_fitted_group_in_another_spelling_is_not_a_new_group(label):
    fit = nb.fit("los ~ hmo + (1 | provnum)", MEDPAR)
    with pytest.raises(nb.DataError, match="where the fit had 30001"):
        fit.predict({"hmo": [0], "provnum": [label]})
    new = fit.predict({"hmo": [0], "provnum": ["new"]})
    assert_allclose(new, np.exp(fit.params["Intercept"] + fit.random_sd**2 / 2))


def test_absorbing_a_level_for_each_row_is_refused():
    with pytest.raises(nb.DataError, match="'x' has a level for each row"):
        nb.fit("los ~ hmo", MEDPAR.assign(x=MEDPAR.index / 7), absorb="x")


def test_fits_with_different_exposures_get_no_p_value():
    with_exposure = nb.fit("los ~ hmo", MEDPAR, exposure="t")
    with pytest.warns(nb.NegbinWarning, match="different offsets"):
        table = nb.anova(with_exposure, nb.fit("los ~ hmo + white", MEDPAR))
    assert table["pvalue"].isna().all()


@pytest.mark.parametrize(
    "larger", ["los ~ hmo + log(t)", "los ~ hmo + white + offset(log(365 * t))"]
)
def test_an_offset_that_the_larger_design_makes_up_is_nested(larger):
    small, large = nb.fit("los ~ hmo", MEDPAR, exposure="t"), nb.fit(larger, MEDPAR)
    assert 0 <= nb.anova(small, large)["pvalue"].iloc[1] <= 1


@pytest.mark.parametrize(
    ("formula", "options", "given"),
    [
        ("los ~ hmo + offset(log(t))", {}, {"exposure": 1}),
        ("los ~ hmo", {"exposure": "t"}, {"offset": 0}),
    ],
)
def test_a_keyword_that_would_add_to_the_offset_is_refused(formula, options, given):
    with pytest.raises(nb.NegbinError, match="would add to, not replace"):
        nb.fit(formula, MEDPAR, **options).predict(MEDPAR, **given)


def test_series_are_matched_by_label_in_estimate_theta():
    fit = nb.fit("los ~ hmo + type3", MEDPAR)
    assert nb.estimate_theta(MEDPAR["los"], fit.fittedvalues[::-1]) == pytest.approx(fit.theta)
    with pytest.raises(nb.DataError, match="different indexes"):
        nb.estimate_theta(MEDPAR["los"], fit.fittedvalues.set_axis(MEDPAR.index + 1))


def test_the_derivatives_at_a_mean_of_zero_are_their_limits():
    # At y = 0 the log-likelihood is -theta * log(1 + mu / theta).
    family = nb.families.NegativeBinomial(theta=2.0)
    assert family.d_log_likelihood([0, 1], [0, 0]).tolist() == [-1, np.inf]
    assert family.d2_log_likelihood([0, 1], [0, 0]).tolist() == [0.5, -np.inf]
    with pytest.raises(nb.NegbinError, match="one mean for each count"):
        family.log_likelihood([0, 1], [1, 1, 2])


def test_a_column_named_as_a_zero_part_s_is_told_apart():
    data = MEDPAR.assign(los=MEDPAR["los"] - 1, zero_hmo=MEDPAR["white"])
    assert nb.hurdle("los ~ zero_hmo | hmo", data).params.index.is_unique


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_column_whose_square_overflows_is_refused(scale):
    with pytest.raises(nb.DataError, match=r"column 2 .*rescale"):
        nb.fit("los ~ x", MEDPAR.assign(x=MEDPAR["hmo"] * scale))


@pytest.mark.parametrize("scale", [1e-130, 1e130])
def test_a_column_short_of_that_is_fitted(scale):
    fit = nb.fit("los ~ x", MEDPAR.assign(x=MEDPAR["hmo"] * scale))
    assert_allclose(fit.tvalues, nb.fit("los ~ hmo", MEDPAR).tvalues)


@pytest.mark.parametrize("options", [{}, {"family": "nb1"}, {"dispersion": "~ hmo"}])
def test_what_a_model_lacks_is_not_an_attribute(options):
    fit = nb.fit("los ~ hmo", MEDPAR, **options)
    assert not hasattr(fit, "fixef")
    assert isinstance(dict(inspect.getmembers(fit))["params"], pd.Series)


def test_update_says_how_to_change_what_is_not_the_formula():
    with pytest.raises(nb.NegbinError, match="another data=, fit again"):
        nb.fit("los ~ hmo", MEDPAR).update(data=MEDPAR)


@pytest.mark.parametrize("function", [nb.fit, nb.glm_nb, nb.hurdle])
def test_a_reference_level_of_only_zeros_is_named(function):
    data = {"y": [0, 0, 0, 1, 5, 2, 3, 9, 0, 0, 14, 0], "g": list("aaabbbcccbcb")}
    with pytest.warns(nb.NegbinWarning) as caught:
        function("y ~ g", data)
    assert any("of g, 'a', has only zeros" in str(each.message) for each in caught)


def test_a_saturated_fit_says_that_no_row_is_left_to_show_overdispersion():
    summary = " ".join(str(nb.fit("y ~ g", {"y": [1, 5, 2], "g": list("abc")}).summary()).split())
    assert "no row is left" in summary
    assert "show no overdispersion" not in summary


@pytest.mark.parametrize("label", ["K\u00f6ln\t30001", "K\u00f6ln \n30001", "Ko\u0308ln 30001"])
def test_a_fitted_group_with_other_spaces_or_accents_is_not_a_new_group(label):
    data = MEDPAR.assign(site="K\u00f6ln " + MEDPAR["provnum"].astype(str))
    with pytest.raises(nb.DataError, match="where the fit had 'K\u00f6ln 30001'"):
        nb.fit("los ~ (1 | site)", data).predict({"site": [label]})
