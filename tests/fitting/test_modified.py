"""The modified profile likelihood, which is the default with absorbed effects."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.stats import nbinom

import negbin as nb

SLOPE, THETA = 0.5, {"nb2": 1.5, "nb1": 0.3}


def panel(groups, periods, family="nb2", seed=0, mean=3):
    rng = np.random.default_rng(seed)
    g, t = np.divmod(np.arange(groups * periods), periods)
    effect = rng.normal(0, 0.5, groups)[g]
    x, z = rng.normal(size=(2, len(g))) + effect
    mu = mean * np.exp(SLOPE * x + effect)
    shape = THETA[family] * (mu if family == "nb1" else 1)
    y = rng.negative_binomial(shape, shape / (shape + mu))
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "t": t})


def said(fit):
    return " ".join(str(fit.summary()).split())


def estimates(fit):
    return [*fit.params, *fit.bse, fit.theta]


def test_theta_maximises_cox_and_reids_likelihood_as_scipy_gives_it():
    data = panel(25, 4).query("g.map(y.groupby(g).sum()) > 0")
    anchor = nb.fit("y ~ x", data, absorb="g", method="ml").fittedvalues

    def loss(theta):
        mu = nb.fit("y ~ x + C(g)", data, theta=theta).fittedvalues
        information = (anchor * theta / (anchor + theta)).groupby(data["g"]).sum()
        loglik = nbinom.logpmf(data["y"], theta, theta / (theta + mu)).sum()
        return np.log(information).sum() / 2 - loglik

    theta = minimize_scalar(loss, bounds=(0.3, 10), options={"xatol": 1e-6}).x
    assert nb.fit("y ~ x", data, absorb="g").theta == pytest.approx(theta, rel=1e-5)


@pytest.mark.parametrize("family", ["nb2", "nb1"])
def test_three_periods_are_enough_for_the_slope_and_theta(family):
    fit = nb.fit("y ~ x", panel(3_000, 3, family, seed=5), absorb="g + t", family=family)
    assert abs(fit.params["x"] - SLOPE) < 2 * fit.bse["x"]
    assert fit.theta == pytest.approx(THETA[family], rel=0.12)


def test_intervals_and_tests_hold_their_level():
    fits = [nb.fit("y ~ x + z", panel(60, 3, seed=seed), absorb="g") for seed in range(60)]
    errors = np.array([(fit.params - [SLOPE, 0]) / fit.bse for fit in fits])
    assert (abs(errors) > 1.96).mean() < 0.1


@pytest.mark.parametrize("family", ["nb2", "nb1"])
def test_singletons_and_redundant_factors_change_nothing(family):
    data, alone = panel(40, 5, family), panel(300, 1, seed=1).eval("g = g + 100")
    both = pd.concat([data, alone], ignore_index=True)
    fit = nb.fit("y ~ x", data, absorb="g + t", family=family)
    with_singletons = nb.fit("y ~ x", both, absorb="t + g", family=family)
    nested = nb.fit("y ~ x", data.eval("h = g // 4"), absorb="h + t + g", family=family)
    assert_allclose(estimates(with_singletons), estimates(fit), rtol=1e-5)
    assert_allclose(estimates(nested), estimates(fit), rtol=1e-5)


@pytest.mark.parametrize("family", ["nb2", "nb1"])
def test_frequencies_are_repeats_and_the_scale_of_weights_is_immaterial(family):
    data = panel(40, 4, family).assign(n=np.random.default_rng(0).integers(1, 3, 160))
    repeated = data.loc[data.index.repeat(data["n"])].reset_index()

    def found(rows, **options):
        return estimates(nb.fit("y ~ x", rows, absorb="g", family=family, **options))

    assert_allclose(found(data, freq_weights="n"), found(repeated), rtol=1e-5)
    assert_allclose(found(data, weights="n"), found(data, weights=500 * data["n"]), rtol=1e-5)


def test_weights_that_vary_within_groups_leave_the_slope_unbiased():
    data = panel(6_000, 3, mean=1)
    weights = np.random.default_rng(1).lognormal(size=len(data))
    fit = nb.fit("y ~ x", data, absorb="g", weights=weights)
    assert abs(fit.params["x"] - SLOPE) < 2 * fit.bse["x"]


def test_the_likelihood_is_the_ml_fits_and_is_labelled_so():
    fit, by_ml = (nb.fit("y ~ x", panel(50, 4), absorb="g", method=m) for m in (None, "ml"))
    assert (fit.llf, fit.aic) == pytest.approx((by_ml.llf, by_ml.aic))
    assert "of the ML fit" in said(fit)
    assert "corrected for degrees" in said(by_ml)
    assert "corrected for degrees" not in said(fit)


@pytest.mark.parametrize("family", ["nb2", "nb1"])
def test_profiles_and_tests_agree_with_the_summary(family):
    fit, smaller, poisson = (
        nb.fit(formula, panel(300, 3, family), absorb="g", family=name)
        for formula, name in [("y ~ x + z", family), ("y ~ x", family), ("y ~ x + z", "poisson")]
    )
    assert_allclose(fit.conf_int(method="profile"), fit.conf_int(), atol=0.1 * fit.bse.min())
    assert_allclose(fit.theta_conf_int(), fit.theta_conf_int(method="wald"), rtol=0.03)
    assert_allclose(fit.drop1()["pvalue"], fit.pvalues)
    assert nb.anova(smaller, fit)["pvalue"].iloc[1] == pytest.approx(fit.pvalues["z"])
    statistic = nb.anova(poisson, fit)["statistic"].iloc[1]
    assert statistic == pytest.approx(fit.test_poisson().statistic)


@pytest.mark.parametrize("fit", [nb.hurdle, nb.zeroinfl])
def test_two_part_models_are_corrected_too(fit):
    data = panel(500, 8)
    data["y"] *= np.random.default_rng(1).random(len(data)) > 0.2
    assert fit("y ~ x | 1", data, absorb="g").theta == pytest.approx(THETA["nb2"], rel=0.15)


def test_the_summary_names_poisson_where_the_bias_is_not_small():
    advice = "family='poisson' with cluster='g'"
    assert advice in said(nb.fit("y ~ x", panel(20_000, 2), absorb="g"))
    assert advice not in said(nb.fit("y ~ x", panel(500, 3), absorb="g"))


def test_the_summary_names_poisson_for_sparse_nb1_panels_and_not_for_others():
    fits = (
        nb.fit("y ~ x", panel(2_000, 3, "nb1", mean=m), absorb="g", family="nb1") for m in (0.5, 5)
    )
    assert ["family='poisson'" in said(fit) for fit in fits] == [True, False]


def test_glm_nb_keeps_maximum_likelihood_and_warns():
    with pytest.warns(nb.NegbinWarning, match="theta is biased upward"):
        fit = nb.glm_nb("y ~ x", panel(50, 4), absorb="g")
    assert fit.theta == pytest.approx(nb.fit("y ~ x", panel(50, 4), absorb="g", method="ml").theta)


@pytest.mark.parametrize(("formula", "absorb"), [("y ~ x", None), ("y ~ x + (1 | t)", "g")])
def test_the_method_needs_absorbed_effects_alone(formula, absorb):
    with pytest.raises(nb.NegbinError, match="needs absorb="):
        nb.fit(formula, panel(20, 4), absorb=absorb, method="modified")


def test_a_modified_fit_follows_a_dispersion_formula_to_its_limit():
    rng = np.random.default_rng(7004)
    g, (x, z) = np.arange(40) // 8, rng.normal(size=(2, 40))
    mu = np.exp(1 + 0.5 * x + rng.normal(0, 0.5, 5)[g])
    data = {"y": rng.negative_binomial(2, 2 / (2 + mu)), "x": x, "z": z, "g": g}
    with pytest.warns(nb.BoundaryWarning, match="No finite estimate exists for disp_"):
        fit = nb.fit("y ~ x", data, absorb="g", dispersion="~ z")
    assert fit.converged
    assert fit.params["disp_z"] == np.inf


@pytest.mark.parametrize("seed", [14, 18, 26])
def test_a_modified_likelihood_without_a_peak_gives_way_to_the_fit_with_dummies(seed):
    rng = np.random.default_rng(seed)
    g, (x, _) = np.arange(40) // 8, rng.normal(size=(2, 40))
    mu = np.exp(1 + 0.5 * x + rng.normal(0, 0.5, 5)[g])
    data = {"y": rng.negative_binomial(2, 2 / (2 + mu)), "x": x, "g": g}
    with pytest.warns(nb.ConvergenceWarning, match="modified likelihood has no maximum"):
        fit = nb.fit("y ~ x", data, absorb="g", family="nbp")
    dummies = nb.fit("y ~ x + C(g)", data, family="nbp")
    assert fit.converged
    assert_allclose([fit.params["x"], fit.theta], [dummies.params["x"], dummies.theta], rtol=1e-5)
    assert "theta is biased upward, and these standard errors are too small" in said(fit)
    assert "maximise a modified" not in said(fit)
    with pytest.warns(nb.ConvergenceWarning, match="maxiter"):
        assert not nb.fit("y ~ x", data, absorb="g", family="nbp", maxiter=10).converged
