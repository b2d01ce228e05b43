"""Additive models against mgcv's gam, as tests/reference/smooths.R stored its fits."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import load, reference

import negbin as nb

GAM = reference("smooths")


@pytest.fixture(scope="module", params=GAM)
def fits(request):
    gam = GAM[request.param]
    data = load(gam["data"])
    if gam["data"] == "Seatbelts":
        data = data.assign(t=np.arange(1, 193), month=np.arange(192) % 12 + 1)
    options = {name: gam[name] or None for name in ("method", "family", "knots", "weights")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weights= as numbers of repeats")
        return nb.glm_nb(gam["formula"], data, **options), gam


def test_fitted_values_and_their_errors_are_gam_s(fits):
    fit, gam = fits
    link, rows = fit.get_prediction(which="link"), gam["rows"]
    # Under ML, gam's coefficients maximise the penalised likelihood, and ours the criterion.
    errors = 1e-3 if gam["method"] == "reml" else 0.1
    assert (abs(link.predicted.iloc[rows] - gam["link"]) < errors * np.array(gam["link_se"])).all()
    assert_allclose(link.se.iloc[rows], gam["link_se"], rtol=1e-3)


def test_the_coefficients_are_gam_s_parametric_ones(fits):
    fit, gam = fits
    assert list(fit.params.index) == gam["names"]
    assert (abs(fit.params - gam["params"]) < 0.1 * np.array(gam["bse"])).all()
    assert_allclose(fit.bse, gam["bse"], rtol=1e-3)
    assert fit.llf == pytest.approx(gam["llf"], abs=5e-3)


def test_the_table_of_smooths_is_gam_s(fits):
    fit, gam = fits
    table, count = fit.smooths, len(fit.smooths)  # gam lists its random terms too, last.
    assert list(table.index) == gam["smooths"][:count]
    assert_allclose(table["edf"], gam["edf"][:count], rtol=2e-3)
    assert_allclose(table["pvalue"], gam["pvalue"][:count], rtol=0.01, atol=1e-4)
    assert fit.edf == pytest.approx(gam["total_edf"], rel=2e-3)


def test_aic_is_gam_s(fits):
    fit, gam = fits
    assert fit.aic == pytest.approx(gam["aic"], abs=3e-3 if gam["method"] == "reml" else 0.02)


def test_a_smooth_s_part_of_the_predictor_is_gam_s(fits):
    fit, gam = fits
    terms, label, rows = fit.get_prediction(which="terms"), gam["smooths"][0], gam["rows"]
    gaps = abs(terms.predicted[label].iloc[rows] - gam["term"])
    assert (gaps <= 0.1 * np.array(gam["term_se"])).all()
    assert_allclose(terms.se[label].iloc[rows], gam["term_se"], rtol=2e-3)


def survey(seed=0, n=240):
    """Counts of a species along a gradient, in three habitats."""
    rng = np.random.default_rng(seed)
    x, habitat = rng.uniform(size=n), rng.choice(list("abc"), n)
    y = rng.poisson(np.exp(2 + np.sin(5 * x)) * rng.gamma(1, 1, n))
    return pd.DataFrame({"y": y, "x": x, "habitat": habitat})


@pytest.mark.parametrize("family", ["nb2", "poisson", "quasipoisson", "nb1"])
def test_a_curve_may_dive_over_a_run_of_zeros(family):
    data = survey().assign(y=lambda rows: rows["y"] * (rows["x"] > 0.4))
    fit = nb.fit("y ~ s(x)", data, family=family)
    assert fit.converged
    assert fit.fittedvalues[data["x"] < 0.25].max() < 0.05
    assert fit.fittedvalues.sum() == pytest.approx(data["y"].sum(), rel=0.1)


def test_a_level_of_only_zeros_leaves_the_other_curves_as_they_are_without_it():
    data = survey().assign(y=lambda rows: rows["y"] * (rows["habitat"] != "b"))
    with pytest.warns(nb.SeparationWarning):
        fit = nb.fit("y ~ habitat + s(x, by=habitat)", data)
    others = nb.fit("y ~ habitat + s(x, by=habitat)", data[data["habitat"] != "b"]).smooths
    assert_allclose(fit.smooths["edf"][others.index], others["edf"], rtol=1e-3)
    assert fit.smooths["edf"].iloc[1] == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    ("term", "message"),
    [("(s(x) | habitat)", "inside a random term"), ("s(x, by=nil)", "0 in all the fitted rows")],
)
def test_a_smooth_without_a_meaning_is_refused(term, message):
    with pytest.raises(nb.NegbinError, match=message):
        nb.fit(f"y ~ {term}", survey().assign(nil=0.0))
