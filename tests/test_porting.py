"""The rows of docs/from-statsmodels.md, each run in statsmodels and here."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from support import load

import negbin as nb

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels", "ignore::RuntimeWarning")

DATA = load("bioChemists").assign(w=lambda d: 1 + d.index % 3, g=lambda d: d.index // 15)
FORMULA = "art ~ phd + ment"
Y, X = DATA["art"], sm.add_constant(DATA[["phd", "ment"]])
POSITIVE = Y > 0
CLUSTERS = {"cov_type": "cluster", "cov_kwds": {"groups": DATA["g"]}}


def converged(model, **options):
    start = model.fit(disp=False, maxiter=1000).params
    return model.fit(start, method="newton", tol=1e-12, disp=False, **options)


def glm(formula=FORMULA, cov=None, **options):
    family = sm.families.NegativeBinomial(alpha=0.5)
    return smf.glm(formula, DATA, family=family, **options).fit(tol=1e-14, **cov or {})


def like_glm(formula=FORMULA, **options):
    return nb.fit(formula, DATA, **{"theta": 2, "information": "expected", **options})


FITS = {
    "nb1": (
        lambda: converged(smf.negativebinomial(FORMULA, DATA, loglike_method="nb1")),
        lambda: nb.fit(FORMULA, DATA, family="nb1"),
    ),
    "poisson": (
        lambda: converged(smf.poisson(FORMULA, DATA)),
        lambda: nb.fit(FORMULA, DATA, family="poisson"),
    ),
    "arrays": (lambda: converged(sm.NegativeBinomial(Y, X)), lambda: nb.Model(Y, X).fit()),
    "truncated": (
        lambda: converged(sm.TruncatedLFNegativeBinomialP(Y[POSITIVE], X[POSITIVE])),
        lambda: nb.truncated(FORMULA, DATA[POSITIVE]),
    ),
    "freq_weights": (lambda: glm(freq_weights=DATA["w"]), lambda: like_glm(freq_weights="w")),
    "var_weights": (
        lambda: glm(var_weights=DATA["w"]),
        lambda: like_glm(weights="w", cov_type="nonrobust"),
    ),
    "a GLM's sandwich": (
        lambda: glm(cov={"cov_type": "HC0"}),
        lambda: like_glm(cov_type="HC0", information="observed"),
    ),
    "HC3 is HC0": (
        lambda: converged(smf.negativebinomial(FORMULA, DATA), cov_type="HC3"),
        lambda: nb.fit(FORMULA, DATA, cov_type="HC0"),
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fitting_line_gives_the_same_estimates_and_errors(name):
    theirs, ours = (make() for make in FITS[name])
    assert_allclose(ours.params, theirs.params[:3], rtol=1e-5)
    assert_allclose(ours.bse, theirs.bse[:3], rtol=1e-5)


def test_statsmodels_puts_the_zero_part_first():
    theirs = converged(sm.ZeroInflatedNegativeBinomialP(Y, X, exog_infl=X[["const", "ment"]]))
    ours = nb.zeroinfl(f"{FORMULA} | ment", DATA)
    assert_allclose([*np.roll(ours.params, 2), ours.alpha], theirs.params, rtol=1e-4)


def test_statsmodels_has_a_further_factor_on_clusters():
    ours = like_glm(cluster="g", cov_type="cluster", information="observed")
    factor = (len(DATA) - 1) / (len(DATA) - 3)
    assert_allclose(factor * ours.cov_params(), glm(cov=CLUSTERS).cov_params(), rtol=1e-6)


def test_nobs_counts_frequencies_where_statsmodels_counts_rows():
    assert glm(freq_weights=DATA["w"]).nobs == len(DATA)
    assert like_glm(freq_weights="w").nobs == DATA["w"].sum()


def test_without_an_intercept_statsmodels_null_model_still_has_one():
    assert glm("art ~ 0 + phd").null_deviance == pytest.approx(like_glm().null_deviance)
    at_zero = nb.families.NegativeBinomial(2).deviance(Y, 1.0)
    assert like_glm("art ~ 0 + phd").null_deviance == pytest.approx(at_zero)


def test_the_familys_argument_is_theta_where_statsmodels_is_alpha():
    theirs = sm.families.NegativeBinomial(alpha=0.5).variance(3.0)
    assert nb.families.NegativeBinomial(2).variance(3.0) == pytest.approx(theirs)


def test_pairs_are_statsmodels_once_reversed_and_left_unadjusted():
    theirs = glm("art ~ C(kid5)").t_test_pairwise("C(kid5)").result_frame
    ours = like_glm("art ~ C(kid5)").emmeans("kid5").pairs("none", reverse=True)
    assert_allclose(np.sort(np.log(ours["ratio"])), np.sort(theirs["coef"]), rtol=1e-6)
    assert_allclose(np.sort(ours["pvalue"]), np.sort(theirs["P>|z|"]), rtol=1e-6)


def test_the_likelihood_ratio_against_the_null_model_is_statsmodels():
    theirs, ours = converged(smf.negativebinomial(FORMULA, DATA)), nb.fit(FORMULA, DATA)
    found = [2 * (ours.llf - ours.llnull), ours.prsquared, ours.llr, ours.llr_pvalue]
    assert_allclose(found, [theirs.llr, theirs.prsquared, theirs.llr, theirs.llr_pvalue], rtol=1e-5)


def test_hc0_takes_a_frequency_as_that_many_rows_as_statas_robust_does():
    repeated = DATA.loc[DATA.index.repeat(DATA["w"])].reset_index()
    theirs = converged(smf.negativebinomial(FORMULA, repeated), cov_type="HC0")
    ours = nb.fit(FORMULA, DATA, freq_weights="w", cov_type="HC0")
    assert_allclose(ours.bse, theirs.bse[:3], rtol=1e-6)


def test_statas_null_model_after_zinb_keeps_the_zero_part():
    fit = nb.zeroinfl(f"{FORMULA} | ment", DATA)
    assert fit.update(". ~ 1 | .").llf == pytest.approx(nb.zeroinfl("art ~ 1 | ment", DATA).llf)
