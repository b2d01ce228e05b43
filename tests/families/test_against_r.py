"""The other families against pscl and glmmTMB, as tests/reference/families.R stored them."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import load, reference

import negbin as nb

REFERENCE = reference("families")
PSCL = [name for name in REFERENCE if name.startswith("pscl")]
GLMMTMB = [name for name in REFERENCE if name.startswith("glmmTMB")]


@cache
def fitted(name):
    entry = REFERENCE[name]
    data = load(entry["data"])
    if entry["kind"] == "truncated":
        data = data[data[entry["formula"].split()[0]] > 0]
    return getattr(nb, entry["kind"])(
        entry["formula"], data, cov_type="nonrobust", **entry["options"]
    )


@pytest.mark.parametrize("name", REFERENCE)
def test_the_maximum_is_r_s(name):
    fit, entry = fitted(name), REFERENCE[name]
    assert fit.converged
    assert fit.llf == pytest.approx(entry["llf"], rel=1e-10)
    assert fit.aic == pytest.approx(entry["aic"], rel=1e-8)


@pytest.mark.parametrize("name", PSCL)
def test_estimates_are_pscl_s(name):
    fit, entry = fitted(name), REFERENCE[name]
    assert_allclose((fit.params - entry["params"]) / entry["bse"], 0, atol=1e-5)
    # pscl differentiates its gradient numerically, with steps of 1e-3.
    assert_allclose(fit.bse, entry["bse"], rtol=1e-3)
    assert fit.theta == pytest.approx(entry["theta"] or np.inf, rel=1e-6)


@pytest.mark.parametrize("name", PSCL)
def test_predictions_are_pscl_s(name):
    fit, entry = fitted(name), REFERENCE[name]
    new = load(entry["data"]).iloc[entry["rows"]]
    assert_allclose(fit.predict(new), entry["mean"], rtol=1e-6)
    assert_allclose(fit.predict(new, which="mean-main"), entry["count"], rtol=1e-6)
    assert_allclose(fit.predict(new, which="prob-zero"), np.array(entry["prob"])[:, 0], rtol=1e-5)
    assert_allclose(fit.predict(new, which="prob").iloc[:, :4], entry["prob"], rtol=1e-5)
    assert_allclose(fit.resid_pearson.iloc[entry["rows"]], entry["pearson"], atol=1e-5)


@pytest.mark.parametrize("name", GLMMTMB)
def test_estimates_are_glmmtmb_s(name):
    fit, entry = fitted(name), REFERENCE[name]
    assert_allclose(fit.params, entry["params"], rtol=1e-7, atol=1e-9)
    assert_allclose(fit.bse, entry["bse"], rtol=1e-6)
    # Its predictions come from where its own optimiser stopped.
    assert_allclose(fit.fittedvalues.iloc[entry["rows"]], entry["mean"], rtol=1e-4)
    if entry["theta"]:
        assert fit.theta == pytest.approx(entry["theta"], rel=1e-7)
        assert fit.theta_se / fit.theta == pytest.approx(entry["log_theta_se"], rel=1e-6)


def test_the_power_maximises_the_profile_of_statsmodels():
    discrete = pytest.importorskip("statsmodels.discrete.discrete_model")
    fit = nb.fit("visits ~ hospital + chronic + school", load("NMES1988"), family="nbp")

    def profile(power):
        model = discrete.NegativeBinomialP(fit.model.endog, fit.model.exog, p=power)
        return model.fit([*fit.params, fit.alpha], method="newton", disp=False)

    step = 0.01
    below, at, above = (profile(fit.power + shift) for shift in (-step, 0, step))
    assert at.llf == pytest.approx(fit.llf, rel=1e-12)
    assert_allclose(at.params, [*fit.params, fit.alpha], rtol=1e-7)
    assert (above.llf - below.llf) / (2 * step) == pytest.approx(0, abs=1e-2)
    curvature = (2 * at.llf - below.llf - above.llf) / step**2
    assert curvature**-0.5 == pytest.approx(fit.power_se, rel=1e-3)
