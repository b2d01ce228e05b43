"""nb.fit gives statsmodels' names and numbers, and the known fit of medpar."""

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from support import load

import negbin as nb

MEDPAR = "los ~ type2 + type3 + hmo + white"
MODELS = [
    ("medpar", MEDPAR),
    ("medpar", "los ~ C(type) * died + age80"),
    ("medpar", "los ~ C(type, Sum) + hmo"),
    ("quine", "Days ~ Eth + Sex*Age + Lrn"),
    ("quine", 'Days ~ C(Age, Treatment("F2")) + Eth'),
    ("quine", "Days ~ 0 + Age + Lrn"),
    ("NMES1988", "visits ~ hospital + health + chronic + gender + school + insurance"),
    ("bioChemists", "art ~ fem * center(phd) + np.log(ment + 1) + I(kid5 ** 2)"),
    ("airquality", 'Ozone ~ np.log(Q("Solar.R")) + Wind'),
    ("Salamanders", "count ~ spp + mined"),
]


def statsmodels_fit(formula, data, **options):
    """Newton's method, from where the default one stops, gives all the digits."""
    model = smf.negativebinomial(formula, data, **options)
    with np.errstate(all="ignore"):
        start = model.fit(disp=False, maxiter=1000).params
    return model.fit(start, method="newton", tol=1e-12, disp=False)


def assert_same_fit(ours, theirs):
    # patsy puts factors first, where negbin keeps R's order.
    names = list(ours.params.index)
    assert sorted([*names, "alpha"]) == sorted(theirs.params.index)
    assert_allclose([*ours.params, ours.alpha], theirs.params[[*names, "alpha"]], rtol=1e-6)
    assert_allclose([*ours.bse, ours.alpha_se], theirs.bse[[*names, "alpha"]], rtol=1e-6)
    assert_allclose(ours.cov_params(), theirs.cov_params().loc[names, names], rtol=1e-6, atol=1e-10)
    assert_allclose(ours.conf_int(), theirs.conf_int().loc[names], rtol=1e-6)
    assert_allclose(ours.fittedvalues, theirs.predict(), rtol=1e-6)
    for name in ("llf", "aic", "bic", "nobs", "df_resid"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-9, err_msg=name)


def test_medpar_is_right_to_eight_decimals():
    # As statsmodels and R give them, when run to full convergence.
    fit = nb.fit(MEDPAR, nb.datasets.medpar())
    assert list(fit.params.index) == ["Intercept", "type2", "type3", "hmo", "white"]
    estimates = [2.31027893, 0.22124897, 0.70615882, -0.06795522, -0.12906544, 0.44575671]
    errors = [0.06794736, 0.05059255, 0.07613111, 0.05326133, 0.06854179, 0.01981577]
    assert [round(value, 8) for value in (*fit.params, fit.alpha)] == estimates
    assert [round(value, 8) for value in (*fit.bse, fit.alpha_se)] == errors
    assert [round(x, 6) for x in (fit.llf, fit.aic, fit.theta)] == [
        -4797.476603,
        9606.953205,
        2.243376,
    ]
    assert round(fit.theta_se, 4) == 0.0997
    assert (round(fit.null_deviance, 1), round(fit.deviance, 1)) == (1691.1, 1568.1)
    assert (fit.df_model, fit.df_resid) == (4, 1490)


@pytest.mark.parametrize(("name", "formula"), MODELS)
def test_a_formula_gives_statsmodels_fit(name, formula):
    data = load(name)
    assert_same_fit(nb.fit(formula, data), statsmodels_fit(formula, data))


@pytest.mark.parametrize(("option", "column"), [("exposure", "base"), ("offset", "lbase")])
def test_an_exposure_or_offset_gives_statsmodels_fit(option, column):
    data = load("epil")
    options = {option: data[column].to_numpy()}
    formula = "y ~ trt + lage + V4"
    assert_same_fit(nb.fit(formula, data, **options), statsmodels_fit(formula, data, **options))


def test_frequency_weights_give_statsmodels_fit_of_the_repeated_rows():
    data = load("medpar")
    ours = nb.fit(MEDPAR, data, freq_weights="type")
    theirs = statsmodels_fit(MEDPAR, data.loc[data.index.repeat(data["type"])].reset_index())
    assert_allclose([*ours.params, ours.alpha], theirs.params, rtol=1e-6)
    assert_allclose([*ours.bse, ours.alpha_se], theirs.bse, rtol=1e-6)
    assert_allclose([ours.llf, ours.bic, ours.nobs], [theirs.llf, theirs.bic, theirs.nobs])


@pytest.mark.parametrize("return_type", ["matrix", "dataframe"])
def test_patsy_matrices_give_statsmodels_fit(return_type):
    data, formula = load("quine"), "Days ~ Eth + Age"
    ours = nb.Model(*patsy.dmatrices(formula, data, return_type=return_type)).fit()
    assert_same_fit(ours, statsmodels_fit(formula, data))


def test_a_fixed_theta_gives_statsmodels_glm():
    data = load("medpar")
    theirs = smf.glm(MEDPAR, data, family=sm.families.NegativeBinomial(alpha=0.5)).fit(tol=1e-14)
    ours = nb.fit(MEDPAR, data, theta=2, information="expected")
    for name in ("params", "bse", "llf", "aic", "deviance", "null_deviance", "pearson_chi2"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6, err_msg=name)


def test_the_likelihood_and_its_derivatives_are_statsmodels_away_from_the_maximum():
    data = load("medpar")
    # Until it has been fitted by Newton's method, statsmodels' model takes log(alpha).
    ours, theirs = nb.Model.from_formula(MEDPAR, data), statsmodels_fit(MEDPAR, data).model
    point = np.array([2.0, 0.1, 0.5, 0.1, -0.3, 0.8])
    for name in ("loglike", "score", "hessian"):
        assert_allclose(getattr(ours, name)(point), getattr(theirs, name)(point), rtol=1e-9)


def analysis(res, new):
    """A script as it is written for `smf.glm`, from the line after the fit."""
    print(res.summary())
    prediction, influence = res.get_prediction(new), res.get_influence()
    return {
        "coefficients": pd.concat([res.params, res.bse, res.tvalues, res.pvalues], axis=1),
        "rate ratios": np.exp(res.conf_int(alpha=0.1)),
        "covariance": res.cov_params(),
        "fit": [res.llf, res.aic, res.bic_llf, res.deviance, res.null_deviance],
        "sizes": [res.nobs, res.df_model, res.df_resid, res.scale, res.converged],
        "dispersion": res.pearson_chi2 / res.df_resid,
        "means": [res.fittedvalues, res.mu, res.predict()],
        "residuals": [res.resid_response, res.resid_pearson, res.resid_deviance, res.resid_working],
        "new": [res.predict(new), res.predict(exog=new), res.predict(new, which="linear")],
        "intervals": prediction.summary_frame(alpha=0.1),
        "errors": [prediction.predicted_mean, prediction.se_mean],
        "t": res.t_test("type2 = type3").pvalue,
        "wald": res.wald_test("hmo = 0, white = 0", scalar=True).statistic,
        "design": res.model.exog[:5],
        "counts": res.model.endog,
        "positions": [res.model.exog_names.index(name) for name in ("Intercept", "hmo")],
        "leverage": influence.hat_matrix_diag.sum(),
        "slopes": res.get_margeff(dummy=False).margeff,
    }


def test_a_script_for_statsmodels_glm_ports_by_changing_the_fitting_line():
    data = load("medpar")
    theirs = smf.glm(MEDPAR, data, family=sm.families.NegativeBinomial(alpha=0.5)).fit(tol=1e-14)
    ours = nb.fit(MEDPAR, data, theta=1 / 0.5, information="expected")
    found, expected = (analysis(res, data.iloc[::300]) for res in (ours, theirs))
    for name, values in expected.items():
        assert_allclose(np.squeeze(found[name]), np.squeeze(values), rtol=1e-6, err_msg=name)
    assert list(found["intervals"]) == list(expected["intervals"])


@pytest.mark.parametrize("name", ["predict", "df_resid", "fit_regularized", "score_obs"])
def test_what_a_model_lacks_of_statsmodels_members_names_ours(name):
    model = nb.Model.from_formula("los ~ hmo", nb.datasets.medpar())
    with pytest.raises(AttributeError, match=f"statsmodels' {name} is not in negbin; use "):
        getattr(model, name)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda fit: fit.summary().tables, r"use tidy\(\)"),
        (lambda fit: fit.summary(xname=["a", "b"]), "rename="),
        (lambda fit: fit.predict(transform=False), "nb.Model"),
        (lambda fit: fit.get_margeff(atexog={1: 0}), "use at="),
        (lambda fit: fit.t_test(r_matrix=[0, 1]), "first argument"),
        (lambda fit: fit.get_prediction().linpred, "which='link'"),
        (lambda fit: fit.get_prediction().conf_int(method="delta"), "link's scale"),
        (lambda fit: fit.conf_int(level=0.9), r"^conf_int\(\) .* it takes alpha, method"),
    ],
)
def test_a_member_or_keyword_that_a_result_lacks_names_ours(call, remedy):
    with pytest.raises(nb.NegbinError, match=remedy):
        call(nb.fit("los ~ hmo", nb.datasets.medpar()))
