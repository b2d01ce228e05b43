"""Every kind of model predicts rightly: the references are statsmodels, dummies and differences."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import negbin as nb

FORMULA = "y ~ x + g"


def simulated(n=400):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=n), "g": rng.choice(list("abc"), n)})
    data = data.assign(site=rng.integers(12, size=n), t=rng.uniform(0.5, 2, n))
    effects = 0.4 * data["x"] + 0.3 * (data["g"] == "b") + rng.normal(0, 0.4, 12)[data["site"]]
    counts = rng.negative_binomial(4, 4 / (4 + data["t"] * np.exp(1.3 + effects)))
    return data.assign(y=counts * (rng.random(n) > 0.2))


DATA = simulated()
NEW = DATA.drop_duplicates("g").sort_values("g")
MODELS = {
    "nb1": lambda data: nb.fit(FORMULA, data, family="nb1", exposure="t"),
    "nbp": lambda data: nb.fit(FORMULA, data, family="nbp"),
    "poisson": lambda data: nb.fit(FORMULA, data, family="poisson", exposure="t"),
    "dispersion": lambda data: nb.fit(FORMULA, data, dispersion="~ x"),
    "truncated": lambda data: nb.truncated(FORMULA, data[data["y"] > 0], exposure="t"),
    "hurdle": lambda data: nb.hurdle(FORMULA + " | x", data, exposure="t"),
    "zeroinfl": lambda data: nb.zeroinfl(FORMULA + " | x", data, exposure="t"),
    "absorb": lambda data: nb.fit(FORMULA, data, absorb="site", method="ml", cov_type="nonrobust"),
    "random": lambda data: nb.fit(FORMULA + " + (1 | site)", data, exposure="t"),
}
each_model = pytest.mark.parametrize("name", MODELS)


@cache
def fitted(name):
    return MODELS[name](DATA)


@each_model
def test_the_probabilities_have_the_predicted_moments_and_quantiles(name):
    fit, counts = fitted(name), np.arange(600)
    distribution = fit.get_distribution(NEW)
    chances = distribution.pmf(counts[:, None]).T
    assert_allclose(fit.predict(NEW, "prob", y_values=range(5)), chances[:, :5])
    assert_allclose(chances.sum(axis=1), 1)
    assert_allclose(fit.predict(NEW), mean := chances @ counts)
    assert_allclose(fit.predict(NEW, "variance"), chances @ counts**2 - mean**2)
    assert_allclose(distribution.ppf(0.9), (chances.cumsum(axis=1) < 0.9).sum(axis=1))
    # The parameters' uncertainty widens the interval, and at 400 rows by little.
    upper = fit.get_prediction(NEW).conf_int(obs=True)[1]
    assert ((distribution.ppf(0.975) <= upper) & (upper <= distribution.ppf(0.99))).all()


@each_model
def test_an_effect_is_the_mean_change_in_the_predictions(name):
    fit = fitted(name)
    rows = DATA.loc[fit.fittedvalues.index]

    def mean(**changes):
        return fit.predict(rows.assign(**changes)).mean()

    slope = (mean(x=rows["x"] + 1e-4) - mean(x=rows["x"] - 1e-4)) / 2e-4
    expected = [slope, mean(g="b") - mean(g="a"), mean(g="c") - mean(g="a")]
    assert_allclose(fit.get_margeff().margeff, expected, rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("absorb", "random")])
def test_a_marginal_mean_with_nothing_to_average_is_a_prediction(name):
    fit = fitted(name)
    means = fit.emmeans("g", at={"x": 0.5}, offset=0).summary_frame()
    assert_allclose(means, fit.get_prediction(NEW.assign(x=0.5, t=1)).summary_frame())


@pytest.mark.parametrize("name", [name for name in MODELS if name != "random"])
def test_dfbeta_is_near_what_refitting_gives(name):
    fit = fitted(name)
    for row in fit.resid_pearson.index[[10, 50]]:
        exact = (fit.params - MODELS[name](DATA.drop(row)).params) / fit.bse
        assert_allclose(fit.get_influence().dfbetas.loc[row], exact, rtol=0.1, atol=5e-3)


@each_model
def test_quantile_residuals_of_the_models_own_draws_are_normal(name):
    fit = fitted(name)
    rows = DATA.loc[fit.fittedvalues.index]
    again = MODELS[name](rows.assign(y=fit.simulate(seed=1)["sim_1"]))
    assert stats.kstest(again.resid_quantile(seed=2), "norm").pvalue > 0.05


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("which", ["mean", "mean-main", "prob-main", "prob-zero", "var"])
def test_zero_inflated_standard_errors_are_those_of_statsmodels(which):
    fit, exog = nb.zeroinfl("y ~ x | x", DATA), sm.add_constant(DATA[["x"]].to_numpy())
    model = sm.ZeroInflatedNegativeBinomialP(DATA["y"].to_numpy(), exog, exog_infl=exog)
    start = [*fit.params.iloc[[2, 3, 0, 1]], fit.alpha]
    theirs = model.fit(start, method="newton", disp=False)
    expected = theirs.get_prediction(exog[:3], exog_infl=exog[:3], which=which)
    ours = fit.get_prediction(DATA[:3], which)
    assert_allclose(ours.predicted, expected.predicted, rtol=1e-6)
    assert_allclose(ours.se, expected.se, rtol=1e-4)  # Its Hessian is numerical.


@pytest.mark.parametrize(
    "table",
    [
        lambda fit: fit.get_prediction(NEW).summary_frame(obs=True),
        lambda fit: fit.get_margeff(variables=["x", "g"]).summary_frame(),
        lambda fit: fit.emmeans("g").pairs(),
        lambda fit: fit.get_influence().summary_frame()[["dfb_x", "hat_diag", "cooks_d"]],
        lambda fit: fit.empirical_bayes("site"),
    ],
)
def test_absorbed_effects_give_what_dummies_give(table):
    dummies = nb.fit(FORMULA + " + C(site)", DATA)
    assert_frame_equal(table(fitted("absorb")), table(dummies), rtol=1e-6)


def test_a_new_group_has_a_zero_intercept_with_its_whole_variance():
    fit = fitted("random")
    link = fit.get_prediction({"x": [0], "g": ["a"], "t": [1], "site": [99]}, "link")
    assert link.predicted[0] == pytest.approx(fit.params["Intercept"])
    assert link.se[0] == pytest.approx(np.hypot(fit.bse["Intercept"], fit.random_sd))


def test_a_probability_at_its_edge_has_no_standard_error_but_the_mean_has():
    data = DATA.assign(y=DATA["y"] + (DATA["g"] == "c"))
    with pytest.warns(nb.SeparationWarning):
        fit = nb.hurdle(FORMULA + " | g + x", data)
    assert fit.get_prediction(NEW, "prob-main").se.isna().tolist() == [False, False, True]
    positive = nb.truncated(FORMULA, data[data["y"] > 0]).get_prediction(NEW[2:]).summary_frame()
    assert_frame_equal(fit.get_prediction(NEW[2:]).summary_frame(), positive, rtol=1e-5)
    assert fit.emmeans("g").pairs().notna().all(axis=None)


@pytest.mark.parametrize("fitter", [nb.hurdle, nb.zeroinfl])
def test_a_mean_that_the_zero_part_takes_to_zero_has_no_test(fitter):
    with pytest.warns(nb.SeparationWarning):
        fit = fitter("y ~ x | g", DATA.assign(y=DATA["y"] * (DATA["g"] != "c")))
    assert fit.get_prediction(NEW).se.isna().tolist() == [False, False, True]
    means = fit.emmeans("g")
    assert means.summary_frame().loc["c", "rate"] == 0
    assert means.pairs()["pvalue"].isna().tolist() == [False, True, True]
    assert means.pairs().loc["a / c", "ratio"] == np.inf
    with pytest.warns(nb.DataWarning, match="no finite effect"):
        assert fit.get_margeff(method="eydx").margeff.isna().tolist() == [False, False, True]
