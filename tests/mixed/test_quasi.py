"""Quasi-Poisson fits with random terms."""

import pytest
from numpy.testing import assert_allclose
from support import load

import negbin as nb

FORMULA = "y ~ lbase + trt + V4 + (1 | subject)"


@pytest.fixture(scope="module")
def fit():
    return nb.fit(FORMULA, load("epil"), family="quasipoisson")


def test_the_fit_is_near_that_of_penalised_quasi_likelihood(fit):
    """MASS::glmmPQL(y ~ lbase + trt + V4, ~ 1 | subject, quasipoisson, epil) linearises."""
    errors = [0.10873, 0.10043, 0.15010, 0.07670]
    assert (abs(fit.params - [1.8718, 1.0016, -0.2940, -0.1598]) < 0.2 * fit.bse).all()
    assert_allclose(fit.bse, errors, rtol=0.01)
    assert_allclose([fit.random_sd, fit.scale], [0.4715, 1.9409], rtol=0.025)


def test_the_unit_of_the_counts_changes_only_the_intercept_and_the_scale():
    data, options = load("epil"), {"family": "quasipoisson", "method": "reml"}
    new = data[:2].assign(subject=[1, 999])
    one, ten = (nb.fit(FORMULA, data.assign(y=k * data["y"]), **options) for k in (1, 10))
    assert_allclose([ten.scale / 10, *ten.bse], [one.scale, *one.bse], rtol=1e-3)
    assert_allclose(ten.ranef, one.ranef, atol=1e-3)
    assert_allclose(ten.random["subject"].sd_se, one.random["subject"].sd_se, rtol=1e-3)
    assert_allclose(ten.get_prediction(new).se / 10, one.get_prediction(new).se, rtol=1e-3)


def test_terms_get_wald_tests_and_no_likelihood_is_compared(fit):
    assert_allclose(fit.drop1()["pvalue"], fit.pvalues[["lbase", "trt[T.progabide]", "V4"]])
    for method in (fit.test_random, fit.random_sd_conf_int, lambda: fit.conf_int(method="profile")):
        with pytest.raises(nb.NegbinError, match="no likelihood to compare"):
            method()


def test_a_loaded_fit_predicts_a_new_group_alike(fit, tmp_path):
    fit.save(tmp_path / "model.json")
    new = load("epil")[:2].assign(subject=[1, 999])
    found, expected = (m.get_prediction(new) for m in (nb.load(tmp_path / "model.json"), fit))
    assert_allclose([found.predicted, found.se], [expected.predicted, expected.se])


@pytest.mark.filterwarnings("ignore::negbin.errors.BoundaryWarning")
def test_a_saturated_fit_has_no_dispersion_and_says_so():
    data = {"y": [3, 9, 4], "x": [0, 1, 2], "g": [0, 1, 1]}
    saturated = nb.fit("y ~ C(x) + (1 | g)", data, family="quasipoisson")
    assert_allclose(saturated.fittedvalues, data["y"])
    assert "no degrees of freedom are left" in " ".join(str(saturated.summary()).split())
