"""Each method of a result, on fits with absorbed effects and with a random intercept."""

import pickle
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2, nbinom, norm

import negbin as nb

RANDOM = "y ~ x + g + (1 | firm)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(100), 5)
    x, z = rng.normal(size=(2, 100))
    mu = np.exp(1.5 + rng.normal(scale=0.7, size=20)[firm] + 0.1 * year + 0.4 * x)
    y, g = rng.negative_binomial(2, 2 / (2 + mu)), rng.choice(list("abc"), 100)
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "firm": firm, "year": year})


@pytest.fixture(scope="module")
def absorbed(data):
    return nb.fit("y ~ x + g", data, absorb="firm + year", method="ml", cov_type="nonrobust")


@pytest.fixture(scope="module")
def dummies(data):
    return nb.fit("y ~ C(firm) + C(year) + x + g", data)


@pytest.fixture(scope="module")
def mixed(data):
    return nb.fit(RANDOM, data)


AS_WITH_DUMMIES = {
    "glance": lambda fit: fit.glance(),
    "irr": lambda fit: fit.irr().loc["x"],
    "theta_conf_int": lambda fit: fit.theta_conf_int(),
    "t_test": lambda fit: fit.t_test("x = 0.3").pvalue,
    "wald_test_terms": lambda fit: fit.wald_test_terms().statistic[["x", "g"]],
    "test_poisson": lambda fit: fit.test_poisson().statistic,
    "anova": lambda fit: fit.anova().loc[["x", "g"]],
    "drop1": lambda fit: fit.drop1(scope=["x", "g"]),
    "add1": lambda fit: fit.add1("~ . + z"),
    "update": lambda fit: fit.update(". ~ . - g").llf,
    "get_prediction": lambda fit: fit.get_prediction().summary_frame(obs=True),
    "probabilities": lambda fit: fit.predict(which="prob"),
    "get_distribution": lambda fit: fit.get_distribution().var(),
    "margeff": lambda fit: fit.get_margeff().summary_frame().loc["x"],
    "margeff at the mean": lambda fit: fit.get_margeff(at="mean").summary_frame().loc["x"],
    "emmeans": lambda fit: fit.emmeans("g").summary_frame(),
    "pairs": lambda fit: fit.emmeans("g").pairs(),
    "influence": lambda fit: fit.get_influence().summary_frame()[["hat_diag", "cooks_d"]],
    "empirical_bayes": lambda fit: fit.empirical_bayes(),
    "resid_quantile": lambda fit: fit.resid_quantile(seed=0),
}


@pytest.mark.parametrize("method", AS_WITH_DUMMIES.values(), ids=AS_WITH_DUMMIES)
def test_a_method_gives_what_it_gives_with_dummies(absorbed, dummies, method):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*theta is biased upward")
        ours, theirs = (np.asarray(method(fit), float) for fit in (absorbed, dummies))
    assert_allclose(ours, theirs, rtol=1e-5, atol=1e-8)


def errors_of(fit, data):
    new = data.head(12).assign(year=lambda rows: rows["year"][::-1].to_numpy())
    predictions = [fit.get_prediction(new, which).se for which in ("mean", "variance")]
    means = fit.emmeans("g", weights="outer").summary_frame()["se"]
    slope = fit.get_margeff(variables="x").summary_frame().iloc[:, 1]
    return np.concatenate([*predictions, means, slope, [fit.bse["x"]]])


COVARIANCES = [
    *({"cov_type": kind} for kind in ("corrected", "HC0", "HC1", "HC2", "HC3")),
    *(
        {"cov_type": "cluster", "cluster": name}
        for name in ("firm", "year", "g", "half", "firm + block")
    ),
    {"cov_type": "nonrobust", "information": "expected"},
    {"cov_type": "HC3", "information": "expected"},
    {"cov_type": "HC3", "dispersion": "~ z"},
    {"cov_type": "HC3", "family": "nb1"},
    {"cov_type": "HC1", "freq_weights": 1 + np.arange(100) % 2},
]


@pytest.mark.parametrize("factors", [["firm"], ["firm", "year"]], ids=" + ".join)
@pytest.mark.parametrize("options", COVARIANCES, ids=lambda options: "-".join(options))
def test_the_chosen_covariance_reaches_the_effects(data, factors, options):
    data = data.assign(half=data.index % 2, block=data.index // 3, w=1000.0 + 30 * data.index)
    terms = " + ".join(f"C({name})" for name in factors)
    ours = nb.fit("y ~ x + g", data, absorb=factors, method="ml", weights="w", **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Two-way clustering")
        theirs = nb.fit(f"y ~ {terms} + x + g", data, weights="w", **options)
        assert_allclose(errors_of(ours, data), errors_of(theirs, data), rtol=1e-5)


@pytest.mark.parametrize("is_invertible", [False, True])
@pytest.mark.parametrize("cluster", ["g", "z"])
def test_robust_errors_with_three_factors_and_a_group_of_zeros(
    data, monkeypatch, is_invertible, cluster
):
    monkeypatch.setattr("negbin.fitting.effects.system.System.is_invertible", is_invertible)
    monkeypatch.setattr("negbin.inference.group_errors._PRODUCTS_TO_FORM", 4)
    data = data.assign(y=data["y"].where(data["firm"] != 19, 0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.SeparationWarning)
        ours = nb.fit(
            "y ~ x",
            data,
            absorb="year + firm + g",
            method="ml",
            cov_type="cluster",
            cluster=cluster,
        )
        theirs = nb.fit("y ~ x + C(year) + C(firm) + g", data, cov_type="cluster", cluster=cluster)
    assert_allclose(ours.get_prediction().se, theirs.get_prediction().se, rtol=1e-5)


def test_a_bootstrap_gives_the_effects_no_errors(data):
    fit = nb.fit("y ~ x", data, absorb="year", cov_type="bootstrap", replicates=5, seed=0)
    with pytest.raises(nb.NegbinError, match="miss some absorbed levels"):
        fit.get_prediction(data).summary_frame()


@pytest.mark.parametrize("family", ["nb1", "nbp"])
def test_leverage_needs_no_expected_information(data, family):
    ours = nb.fit("y ~ x", data, absorb="firm", family=family, method="ml").get_influence().hat_diag
    theirs = nb.fit("y ~ x + C(firm)", data, family=family).get_influence().hat_diag
    assert_allclose(ours, theirs, rtol=1e-5)
    mixed = nb.fit("y ~ x + (1 | firm)", data, family=family).get_influence().hat_diag
    assert 2 < mixed.sum() < ours.sum() == pytest.approx(21)


@pytest.mark.parametrize("absorb", ["firm", None])
def test_a_profile_limit_is_where_the_likelihood_ratio_is_critical(data, absorb):
    options = {"absorb": absorb, "method": "ml", "cov_type": "nonrobust"} if absorb else {}
    term = "1" if absorb else "(1 | firm)"
    fit = nb.fit(f"y ~ x + {term}", data, **options)
    for limit in fit.conf_int(method="profile").loc["x"]:
        held = nb.fit(f"y ~ {term}", data, offset=limit * data["x"], **options)
        assert 2 * (fit.llf - held.llf) == pytest.approx(chi2.ppf(0.95, 1), abs=1e-3)


def test_likelihood_ratios_follow_the_default_correction(data, absorbed):
    corrected = nb.fit("y ~ x + g", data, absorb="firm + year", method="ml")
    factor = (corrected.bse["x"] / absorbed.bse["x"]) ** 2
    assert_allclose(corrected.drop1()["statistic"] * factor, absorbed.drop1()["statistic"])


def test_tests_of_terms_keep_the_random_intercept(data, mixed):
    without = {"x": "y ~ g + (1 | firm)", "g": "y ~ x + (1 | firm)", "z": f"{RANDOM} + z"}
    ratios = {term: 2 * abs(mixed.llf - nb.fit(text, data).llf) for term, text in without.items()}
    found = pd.concat([mixed.drop1(), mixed.add1("~ . + z")])["statistic"]
    assert found.to_dict() == pytest.approx(ratios, abs=1e-3)
    assert mixed.anova()["statistic"]["g"] == pytest.approx(ratios["g"], abs=1e-3)
    assert ratios["z"] < 2 < 4 < min(ratios["x"], ratios["g"])  # So AIC drops z alone.
    assert nb.fit(without["z"], data).step().formula == RANDOM
    poisson = nb.fit(RANDOM, data, family="poisson")
    assert mixed.test_poisson().statistic == pytest.approx(2 * (mixed.llf - poisson.llf), abs=1e-3)


def test_update_adds_and_removes_a_random_intercept(data, mixed):
    plain = nb.fit("y ~ x + g", data)
    assert plain.update(". ~ . + (1 | firm)").llf == pytest.approx(mixed.llf)
    assert mixed.update(". ~ . - (1 | firm)").llf == pytest.approx(plain.llf)
    assert nb.anova(plain, mixed)["pvalue"].iloc[1] == pytest.approx(mixed.test_random().pvalue)


def test_effects_are_at_the_modes_and_marginal_means_at_the_typical_group(data, mixed):
    slope = mixed.get_margeff().summary_frame().loc["x"].iloc[0]
    assert slope == pytest.approx(mixed.params["x"] * mixed.fittedvalues.mean())
    typical = mixed.get_prediction({"x": [data["x"].mean()], "g": ["a"], "firm": [None]})
    means = mixed.emmeans("g").summary_frame().iloc[0]
    assert_allclose(means[["rate", "se"]].astype(float), [*typical.predicted, *typical.se])


def test_the_interval_for_a_count_in_a_new_group_allows_for_its_intercept(mixed):
    new = {"x": [0.0], "g": ["a"], "firm": ["unseen"]}
    link = mixed.get_prediction(new, which="link")
    mu = np.exp(norm.ppf(np.linspace(0, 1, 2001)[1:-1], link.predicted[0], link.se[0]))
    high = mixed.get_prediction(new).conf_int(obs=True).iloc[0, 1]
    beyond = nbinom.sf(high, mixed.theta, mixed.theta / (mixed.theta + mu)).mean()
    assert 0.02 < beyond <= 0.026


@pytest.mark.parametrize("kind", ["absorbed", "mixed"])
def test_each_plot_is_drawn(request, kind):
    plt.switch_backend("agg")
    plot = request.getfixturevalue(kind).plot
    drawn = [plot.rootogram(), plot.coefficients(), plot.effect("x"), plot.cure("x")]
    drawn += [plot.profile(), *plot.diagnostics().flat]
    plt.close("all")
    assert all(axes.has_data() for axes in drawn)


@pytest.mark.parametrize("kind", ["absorbed", "mixed"])
def test_a_pickled_fit_predicts_and_prints_the_same(request, data, kind):
    fit = request.getfixturevalue(kind)
    copy = pickle.loads(pickle.dumps(fit))
    assert_allclose(copy.get_prediction(data).se, fit.get_prediction(data).se)
    assert copy.summary().as_text() == fit.summary().as_text()


def test_the_tables_of_a_random_intercept_have_its_sd_once_and_no_deviance(mixed):
    text = mixed.summary().as_text()
    assert text.count(f"{mixed.random_sd_se:.4f}") == 1
    assert "deviance" not in text + " ".join(mixed.glance())
    assert mixed.glance()["random_sd"].item() == mixed.random_sd


def test_an_interval_for_theta_warns_of_its_bias_in_a_short_panel(absorbed):
    with pytest.warns(nb.NegbinWarning, match="4.2 rows for each absorbed effect"):
        absorbed.theta_conf_int()


def test_a_dot_leaves_out_the_groups(data):
    few = data[["y", "x", "firm"]]
    assert nb.fit("y ~ .", few, absorb="firm").params.index.tolist() == ["x"]
    assert nb.fit("y ~ . + (1 | firm)", few).params.index.tolist() == ["Intercept", "x"]


@pytest.mark.parametrize("absorb", ["`a b`:g + year", "~ `a b`:g + year", ["`a b`:g", "year"]])
def test_factors_keep_the_order_in_which_they_are_written(data, absorb):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.SeparationWarning)
        fit = nb.fit("y ~ x", data.rename(columns={"firm": "a b"}), absorb=absorb)
    assert list(fit.fixef) == ["a b:g", "year"]


@pytest.mark.parametrize(
    ("kind", "method", "reason"),
    [
        ("absorbed", lambda fit: fit.test_zeros(), "group effects adapt"),
        ("mixed", lambda fit: fit.test_zeros(), "group effects adapt"),
        ("absorbed", lambda fit: fit.ranef, "needs a random intercept"),
        ("absorbed", lambda fit: fit.test_random(), "needs a random intercept"),
        ("mixed", lambda fit: fit.fixef, "effects of absorb="),
        ("absorbed", lambda fit: fit.model.loglike([0, 0, 0, 1]), "depends on more than"),
        ("mixed", lambda fit: fit.with_cov(cov_type="HC1"), "not independent"),
        ("mixed", lambda fit: fit.with_cov(cov_type="bootstrap", cluster="firm"), "draw it twice"),
        ("mixed", lambda fit: fit.with_cov(cluster="year"), "within one cluster"),
        ("mixed", lambda fit: fit.predict({"x": [0], "g": ["a"]}), "None for the typical"),
        (
            "absorbed",
            lambda fit: fit.predict({"x": [0], "g": ["a"], "firm": [99], "year": [0]}),
            "'firm' has the level 99",
        ),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(request, kind, method, reason):
    with pytest.raises(nb.NegbinError, match=reason):
        method(request.getfixturevalue(kind))


@pytest.mark.parametrize(
    ("formula", "options", "reason"),
    [
        ("y ~ x + (x | firm)", {"quadrature": 5}, "needs one random intercept"),
        ("y ~ (x + I(2 * x) | firm)", {}, "combination of those before it"),
        (RANDOM, {"method": "REML"}, "method"),
        (RANDOM, {"quadrature": 0}, "from 1 to 201"),
        (RANDOM, {"quadrature": 10**9}, "from 1 to 201"),
        (RANDOM, {"link": "sqrt"}, "needs the log link"),
        (RANDOM, {"subset": np.arange(100) < 5}, "two groups or more"),
        ("y ~ x", {"quadrature": 5}, "for a formula with a random term"),
        ("y ~ x", {"absorb": "firm", "link": "identity"}, "needs the log link"),
        ("y ~ x", {"absorb": "frim"}, "did you mean 'firm'"),
        ("y ~ x", {"absorb": np.arange(100)}, "names columns"),
        ("y ~ x", {"absorb": "firm + offset(z)"}, "only factors"),
    ],
)
def test_a_model_that_is_not_supported_is_refused_by_name(data, formula, options, reason):
    with pytest.raises(nb.NegbinError, match=reason):
        nb.fit(formula, data, **options)


def test_a_fit_with_no_row_to_spare_has_the_intervals_of_the_dummy_fit():
    few = {"y": [2, 5, 3, 0, 0], "x": [0, 1, 0, 0, 1], "z": [0, 0, 0, 1, 0], "s": list("aabbc")}
    with pytest.warns(nb.NegbinWarning):
        fits = nb.fit("y ~ x + z", few, absorb="s"), nb.fit("y ~ x + z + s", few)
    ours, theirs = (fit.conf_int(method="profile", names=["x", "z"]) for fit in fits)
    assert_allclose(ours, theirs, rtol=1e-4)
    assert ours.loc["z", 0] == -np.inf < ours.loc["z", 1] < np.inf
    assert fits[0].bse["x"] == pytest.approx(np.sqrt(1 / 2 + 1 / 5))
