"""Mixed models of real data, against glmmTMB and performance (tests/reference/mixed.R)."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2
from support import load, reference

import negbin as nb
from negbin.families import Hurdle, Poisson, Truncated, ZeroInflated

CASES = reference("mixed")
WORKFLOW = CASES.pop("workflow")
FAMILIES = {
    "truncated": Truncated(),
    "hurdle": Hurdle(),
    "zeroinfl": ZeroInflated(),
    "zip": ZeroInflated(Poisson()),
}
SALAMANDERS = "count ~ mined + Wtemp + (1 | site) + (1 | spp)"
CLOSE = 5e-3

# One model has a correlation of 1, for which performance gives no shares.
pytestmark = pytest.mark.filterwarnings("ignore:.*with a correlation of 1:negbin.BoundaryWarning")
HAVE_SHARES = [name for name, case in CASES.items() if all(case.get("icc", [None]))]


@cache
def fitted(name):
    case = CASES[name]
    family, data = case.get("family", "nb2"), load(case["data"])
    if family == "truncated":
        data = data[data[case["formula"].split()[0]] > 0]
    return data, nb.glm_nb(
        case["formula"] + (f" | {case['zero']}" if "zero" in case else ""),
        data,
        family=FAMILIES.get(family, family),
        dispersion=f"~ {case['dispersion']}" if "dispersion" in case else None,
        weights=case.get("weights"),
        absorb=case.get("absorb"),
        method="reml" if case.get("reml") else "ml",
        cov_type="nonrobust",
        quadrature=1,
    )


@pytest.mark.parametrize("name", CASES)
def test_a_fit_is_glmmtmbs(name):
    case, (data, fit) = CASES[name], fitted(name)
    assert_allclose([fit.llf, fit.aic], [case["llf"], case["aic"]], 1e-6)
    # glmmTMB's hurdle models the chance of a zero, and ours that of a positive count.
    is_turned = fit.params.index.str.startswith("zero_") & (case.get("family") == "hurdle")
    assert_allclose(np.where(is_turned, -fit.params, fit.params), case["params"], CLOSE)
    assert_allclose(fit.bse, case["bse"], CLOSE)
    table = fit.random.tidy()
    for kind, key in {"sd": "sd", "cor": "corr"}.items():
        found = table["estimate"][table["term"].str.startswith(kind)]
        assert_allclose(np.sort(found), np.sort([v for v in case.get(key, []) if v]), CLOSE)
    # With re.form=NA, glmmTMB keeps a zero part's effects, and under REML moves the coefficients.
    has_typical = not case.get("reml") and "|" not in case.get("zero", "")
    for groups in ["fitted"] + ["typical"] * has_typical:
        prediction = fit.get_prediction(data.iloc[[0, 29, 89]], groups=groups)
        assert_allclose(prediction.predicted, case[groups]["fit"], CLOSE)
        assert_allclose(prediction.se, case[groups]["se.fit"], CLOSE)


@pytest.mark.parametrize("name", HAVE_SHARES)
def test_r2_and_icc_are_those_of_performance(name):
    _, fit = fitted(name)
    assert_allclose([*fit.r2(), *fit.icc()], [*CASES[name]["r2"], *CASES[name]["icc"]], 1e-3)


def test_the_tests_of_terms_and_of_variances_are_glmmtmbs():
    fit = nb.glm_nb(SALAMANDERS, load("Salamanders"))
    assert_allclose(fit.drop1()["statistic"], WORKFLOW["drop1"], 1e-4)
    test, between = fit.random["spp"].test(), nb.anova(fit, fit.update(". ~ . - (1 | spp)"))
    assert_allclose([test.statistic, between["statistic"].iloc[1]], WORKFLOW["without_spp"], 1e-6)
    assert_allclose([test.pvalue, between["pvalue"].iloc[1]], chi2.sf(test.statistic, 1) / 2, 1e-4)
    assert_allclose(fit.random["spp"].effects["estimate"], WORKFLOW["modes"], atol=1e-4)
    assert_allclose(fit.random["spp"].conf_int().iloc[0], WORKFLOW["profile_spp"], CLOSE)


def test_the_intervals_of_correlated_effects_are_glmmtmbs():
    effects = fitted("slope")[1].random["provnum"]
    assert_allclose(effects.conf_int(), WORKFLOW["profile_slopes"], CLOSE)
    assert_allclose(effects.conf_int(method="wald"), WORKFLOW["wald_slopes"], CLOSE)
