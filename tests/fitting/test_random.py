"""A random intercept against glmmTMB, lme4, and integration on a fine grid."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import chi2, nbinom, norm
from support import load, reference

import negbin as nb
from negbin.fitting import Problem
from negbin.fitting.effects import quadrature

R = reference("groups")
SALAMANDERS = "count ~ spp + mined + (1 | site)"


def sites(seed=0, groups=25, size=6, sd=0.8, level=0.5, theta=2.0):
    rng = np.random.default_rng(seed)
    site, x = rng.permutation(np.arange(groups).repeat(size)), rng.normal(size=groups * size)
    mu = np.exp(level + sd * rng.normal(size=groups)[site] + 0.4 * x)
    return pd.DataFrame(
        {"y": rng.poisson(mu * rng.gamma(theta, 1 / theta, len(x))), "x": x, "site": site}
    )


def grid_logliks(data, intercept, slope, sd, log_theta):
    """Each group's log-likelihood by the trapezoid rule, from SciPy's densities."""
    z, theta = np.linspace(-9, 9, 721), np.exp(log_theta)
    mu = np.exp(intercept + slope * data[["x"]].to_numpy() + sd * z)
    rows = pd.DataFrame(nbinom.logpmf(data[["y"]].to_numpy(), theta, theta / (theta + mu)))
    groups = rows.groupby(data["site"].to_numpy()).sum().to_numpy()
    return logsumexp(groups + norm.logpdf(z), axis=1) + np.log(z[1] - z[0])


def differences(function, at, step=1e-3):
    units = step * np.eye(len(at))
    return np.array([(function(at + unit) - function(at - unit)) / (2 * step) for unit in units])


def point(fit):
    return np.array([*fit.params, fit.random_sd, np.log(fit.theta)])


@pytest.mark.parametrize("case", R["laplace"].values(), ids=R["laplace"])
def test_one_node_gives_glmmtmbs_fit(case):
    data = load(case["data"])
    options = {"family": case["family"], "weights": case["weights"] or None, "quadrature": 1}
    if case["dispersion"] != "~ 1":
        options["dispersion"] = case["dispersion"]
    fit = nb.glm_nb(case["formula"], data, **options)
    width = len(case["params"])
    assert (fit.llf, fit.aic) == pytest.approx((case["llf"], case["aic"]), abs=1e-5)
    assert_allclose(fit.params[:width], case["params"], atol=1e-4)
    assert_allclose(fit.bse[:width], case["bse"], rtol=1e-4)
    assert fit.random_sd == pytest.approx(case["sd"], rel=1e-4)
    assert_allclose(fit.random_sd_conf_int(method="wald"), case["sd_interval"], rtol=1e-4)
    if case["family"] != "poisson" and "dispersion" not in options:
        ours = fit.alpha if case["family"] == "nb1" else fit.theta
        assert ours == pytest.approx(case["sigma"], rel=1e-4)
    assert_allclose(fit.ranef["estimate"].rename(str)[case["groups"]], case["modes"], atol=1e-4)
    rows = data.iloc[[0, 29, 89]]
    for kind, new in {
        "known": rows,
        "typical": rows.assign(**{fit.ranef.index.name: None}),
    }.items():
        prediction = fit.get_prediction(new)
        assert_allclose(prediction.predicted, case[kind], rtol=1e-4)
        assert_allclose(prediction.se, case[f"{kind}_se"], rtol=1e-4)


@pytest.mark.parametrize("name", R["zeros"])
def test_one_node_gives_glmmtmbs_fit_of_a_model_for_zeros(name):
    case = R["zeros"][name]
    data = load(case["data"]).query("count > 0") if name == "truncated" else load(case["data"])
    zero = {"zeroinfl": " | FoodTreatment", "hurdle": " | mined", "truncated": ""}[name]
    fit = getattr(nb, name)(case["formula"] + zero, data, quadrature=1)
    assert (fit.llf, fit.aic) == pytest.approx((case["llf"], case["aic"]), abs=1e-5)
    assert (fit.theta, fit.random_sd) == pytest.approx((case["sigma"], case["sd"]), rel=1e-4)
    prediction = fit.get_prediction(data.iloc[[0, 29, 89]])
    assert_allclose(prediction.predicted, case["known"], rtol=1e-4)
    assert_allclose(prediction.se, case["known_se"], rtol=1e-4)


@pytest.mark.parametrize("case", R["quadrature"].values(), ids=R["quadrature"])
def test_a_poisson_fit_equals_glmers_with_as_many_nodes(case):
    fit = nb.glm_nb(case["formula"], load(case["data"]), family="poisson", quadrature=case["nodes"])
    assert_allclose([*fit.params, fit.random_sd], [*case["params"], case["sd"]], atol=1e-5)
    assert_allclose(fit.bse, case["bse"], rtol=1e-4)
    modes = fit.ranef.rename(str).loc[case["groups"]]
    assert_allclose(modes, np.transpose([case["modes"], case["mode_sds"]]), atol=1e-5)


@pytest.mark.parametrize(
    "design",
    [{}, {"size": 2, "groups": 60, "sd": 2.5, "level": -1.5}, {"size": 20, "level": 3, "sd": 0.3}],
    ids=["ordinary", "skewed", "tight"],
)
def test_the_default_nodes_give_the_maximum_of_the_true_likelihood(design):
    data = sites(**design)
    fit = nb.fit("y ~ x + (1 | site)", data)

    def loglik(at):
        return grid_logliks(data, *at).sum()

    assert fit.llf == pytest.approx(loglik(point(fit)), abs=2e-5)
    covariance = np.linalg.inv(-differences(lambda at: differences(loglik, at), point(fit)))
    errors = np.sqrt(covariance.diagonal())
    assert abs(covariance @ differences(loglik, point(fit), 1e-4) / errors).max() < 1e-4
    assert_allclose([*fit.bse, fit.random_sd_se, fit.theta_se / fit.theta], errors, rtol=1e-4)


@pytest.mark.parametrize("nodes", [1, 2, 3, 8])
def test_score_and_information_are_the_derivatives_of_the_rule_itself(nodes):
    found = nb.fit("y ~ x + (1 | site)", sites(size=2), quadrature=nodes).estimate
    problem = Problem.from_blocks(found.family, found.data, found.problem.stop, found.problem.terms)
    likelihood = problem.likelihood()
    at = np.array([0.2, 0.6, 1.3, 0.4])
    exact = likelihood.expand(at[None])
    score = differences(lambda p: likelihood.expand(p[None]).loglik[0], at, 1e-4)
    hessian = differences(lambda p: likelihood.expand(p[None]).score[0], at, 1e-4)
    assert_allclose(exact.score[0], score, atol=1e-5)
    assert_allclose(exact.information[0], -hessian, atol=1e-5)


def test_the_cluster_sandwich_is_made_of_the_groups_scores():
    data = sites()
    fit = nb.fit("y ~ x + (1 | site)", data, cluster="site")
    scores = differences(lambda at: grid_logliks(data, *at), point(fit))
    bread = np.linalg.inv(fit.estimate.information)
    sandwich = bread @ scores @ scores.T @ bread * 25 / 24
    assert_allclose(fit.bse, np.sqrt(sandwich.diagonal())[:2], rtol=1e-4)


def test_the_profile_interval_of_the_sd_is_tmbs():
    fit = nb.fit(SALAMANDERS, load("Salamanders"), quadrature=1)
    assert_allclose(fit.random_sd_conf_int(), R["profile_sd"], rtol=1e-4)


def test_the_test_of_no_variance_halves_the_chi_squared_p_value():
    data = sites(sd=0.3)
    fit = nb.fit("y ~ x + (1 | site)", data)
    test, statistic = fit.test_random(), 2 * (fit.llf - nb.fit("y ~ x", data).llf)
    assert statistic > 0.1
    assert (test.statistic, test.pvalue) == pytest.approx((statistic, chi2.sf(statistic, 1) / 2))


def test_groups_that_are_alike_give_a_variance_on_its_boundary():
    one = sites(groups=1, size=30)
    data = pd.concat([one.assign(site=site) for site in range(5)])
    with pytest.warns(nb.BoundaryWarning, match="boundary of 0"):
        fit = nb.fit("y ~ x + (1 | site)", data)
    plain = nb.fit("y ~ x", data)
    assert fit.converged
    assert fit.random_sd == 0
    assert np.isnan(fit.random_sd_se)
    assert (fit.ranef == 0).all(axis=None)
    assert_allclose([*fit.params, *fit.bse, fit.llf], [*plain.params, *plain.bse, plain.llf])
    assert fit.aic == pytest.approx(plain.aic + 2)
    assert (fit.test_random().statistic, fit.test_random().pvalue) == (0, 1)
    low, high = fit.random_sd_conf_int()
    held = fit.estimate.refit(
        fit.estimate.data, terms=fit.estimate.problem.terms.holding_sd(0, 0, high)
    )
    drop = fit.llf - held.loglik
    assert (low, 2 * drop) == pytest.approx((0, chi2.ppf(0.95, 1)), rel=1e-5)
    assert "boundary" in fit.summary().as_text()


def test_overdispersion_that_the_groups_explain_leaves_the_poisson_fit():
    data = sites(level=2).assign(y=lambda d: d["y"].groupby(d["site"]).transform("mean").round())
    fit, poisson = (nb.fit("y ~ x + (1 | site)", data, family=name) for name in ("nb2", "poisson"))
    assert fit.at_boundary
    assert_allclose([*fit.bse, fit.random_sd], [*poisson.bse, poisson.random_sd], rtol=1e-5)


def test_theta_fixed_at_its_estimate_changes_no_other_estimate():
    fit = nb.fit("y ~ x + (1 | site)", sites())
    fixed = nb.fit("y ~ x + (1 | site)", sites(), theta=fit.theta)
    assert_allclose(point(fixed), point(fit), atol=1e-6)
    assert fixed.aic == pytest.approx(fit.aic - 2)


def test_frequencies_are_repeated_rows_of_the_same_group():
    data = sites().assign(n=lambda d: d.index % 3)
    fit = nb.fit("y ~ x + (1 | site)", data, freq_weights="n")
    repeated = nb.fit("y ~ x + (1 | site)", data.loc[data.index.repeat(data["n"])])
    assert_allclose(
        [*point(fit), *fit.bse, fit.bic], [*point(repeated), *repeated.bse, repeated.bic], 1e-6
    )


def test_the_length_of_the_runs_changes_nothing(monkeypatch):
    whole = nb.fit("y ~ x + (1 | site)", sites())
    monkeypatch.setattr(quadrature, "_RUN_ROWS", 4)
    cut = nb.fit("y ~ x + (1 | site)", sites())
    assert_allclose([*point(cut), *cut.bse], [*point(whole), *whole.bse], rtol=1e-7)
    assert_allclose(cut.ranef, whole.ranef, atol=1e-7)


def test_separated_and_aliased_columns_are_found_as_without_groups():
    data = sites().assign(twice=lambda d: 2 * d["x"], s=lambda d: (d["y"] == 0) * (d["site"] < 9))
    with pytest.warns(nb.SeparationWarning):
        fit = nb.fit("y ~ x + twice + s + (1 | site)", data)
    rest = nb.fit("y ~ x + (1 | site)", data[~data["s"]])
    assert (fit.aliased, fit.separated) == (["twice"], ["s[T.True]"])
    assert_allclose(
        [fit.llf, fit.random_sd, fit.bse["x"]], [rest.llf, rest.random_sd, rest.bse["x"]], 1e-6
    )


def test_a_new_group_has_the_typical_mean_and_the_variance_of_the_intercepts_besides():
    fit = nb.fit("y ~ x + (1 | site)", sites())
    link = fit.get_prediction({"x": [0, 0, 0], "site": [3, 999, None]}, which="link")
    intercept, error = fit.params["Intercept"], fit.bse["Intercept"]
    assert_allclose(link.predicted, intercept + np.array([fit.ranef["estimate"][3], 0, 0]))
    assert_allclose(link.se[1:], [np.hypot(error, fit.random_sd), error])


def test_simulation_draws_the_intercepts_afresh():
    fit = nb.fit("y ~ 1 + (1 | site)", sites(level=2))
    marginal_mean = np.exp(fit.params["Intercept"] + fit.random_sd**2 / 2)
    assert_allclose(np.mean(fit.simulate(1500, seed=0), axis=1), marginal_mean, rtol=0.2)


def test_groups_of_one_row_are_reported_unless_the_counts_are_poisson():
    data = sites(size=1, groups=80, level=2, theta=5.0)
    with pytest.warns(nb.NegbinWarning) as caught:
        nb.fit("y ~ x + (1 | site)", data)
    assert "has one row" in str(caught[0].message)
    assert "one row" not in nb.fit("y ~ x + (1 | site)", data, family="poisson").summary().as_text()


def test_a_rule_that_has_not_settled_is_reported(monkeypatch):
    monkeypatch.setattr(quadrature, "_RULES", (1, 3))
    with pytest.warns(nb.ConvergenceWarning, match="still changed at 3 quadrature nodes"):
        nb.fit("y ~ x + (1 | site)", sites())
