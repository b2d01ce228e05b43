"""Variance components, comparisons of fits, and degrees of freedom in mixed models."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import load

import negbin as nb


@cache
def medpar(terms, method="ml"):
    return nb.fit(f"los ~ {terms}", load("medpar"), method=method)


def balanced(n_groups, seed=0):
    """Counts so large that the groups' log means are known, and an exact t test exists."""
    rng, group = np.random.default_rng(seed), np.arange(n_groups).repeat(6)
    data = pd.DataFrame({"g": group, "arm": group % 2, "x": np.tile([-1, 0, 1], 2 * n_groups)})
    a, b = rng.normal(0, 0.5, (2, n_groups))[:, group]
    means = np.exp(11 + 0.4 * data["arm"] + a)
    return data.assign(y=rng.poisson(means), sloped=rng.poisson(means * np.exp(b * data["x"])))


def test_random_is_a_mapping_by_part_and_groups():
    formula = "count ~ 1 + (1 | site/spp) | mined + (1 | site)"
    fit = nb.hurdle(formula, load("Salamanders"), family="poisson")
    assert list(fit.random) == ["site", "site:spp", "zero_site"]
    assert fit.random["site:spp"].effects.index.names == ["site", "spp"]
    assert fit.random.tidy()["group"].tolist() == list(fit.random)
    assert repr(fit.random) in fit.summary().as_text()
    with pytest.raises(KeyError, match="'zero_site'"):
        fit.random["spp"]
    with pytest.raises(nb.NegbinError, match=r"see fit\.random"):
        _ = fit.random_sd


def test_two_terms_on_the_same_groups_are_one_entry():
    (one,), (other,) = (
        medpar(f"died + {terms}").random.values()
        for terms in ("(1 + died || provnum)", "(1 | provnum) + (0 + died | provnum)")
    )
    assert_allclose(one.cov, other.cov, 1e-4)
    assert_allclose(one.effects, other.effects, atol=1e-5)
    assert one.corr.iloc[0, 1] == 0
    tails = stats.chi2.sf(one.test().statistic, [1, 2])
    assert_allclose([one.test().pvalue, other.test().pvalue], tails @ [0.5, 0.25], 1e-4)


def test_a_slope_is_on_a_boundary_and_a_correlation_is_not():
    terms = ("(1 | provnum)", "(1 + died || provnum)", "(1 + died | provnum)")
    fits = [medpar(f"died + {each}") for each in terms]
    table, direct = nb.anova(*fits), nb.anova(fits[0], fits[2]).iloc[1]
    assert_allclose(table["pvalue"][1:], stats.chi2.sf(table["statistic"][1:], 1) * [0.5, 1])
    assert_allclose(direct["pvalue"], stats.chi2.sf(direct["statistic"], [1, 2]).mean())


def test_random_terms_that_do_not_nest_get_no_pvalue():
    with pytest.warns(nb.NegbinWarning, match="random terms that are not nested"):
        table = nb.anova(medpar("died + (1 | type)"), medpar("died + (1 + died | provnum)"))
    assert table["pvalue"].isna().all()


def test_a_restricted_likelihood_is_never_compared_across_coefficients():
    terms = "hmo + died + (1 | provnum)"
    reml, ml = medpar(terms, "reml"), medpar(terms)
    for table in (nb.Results.drop1, nb.Results.anova, lambda fit: fit.add1("white")):
        assert_allclose(table(reml), table(ml), 1e-6)
    pairs = [(fit, medpar("died + (1 | provnum)", m)) for fit, m in ((reml, "reml"), (ml, "ml"))]
    assert_allclose(*(nb.anova(*pair)["llf"] for pair in pairs))
    assert_allclose(reml.llr, ml.llr)
    assert_allclose(reml.step().steps["aic"], ml.step().steps["aic"])
    assert_allclose(reml.step().llf, nb.fit(ml.step().formula, load("medpar"), method="reml").llf)
    sloped = medpar("hmo + died + (1 + died | provnum)", "reml")
    assert_allclose(nb.anova(reml, sloped)["llf"], [reml.llf, sloped.llf])


@pytest.mark.parametrize("method", ["ml", "reml"])
@pytest.mark.parametrize("n_groups", [8, 30])
def test_an_interval_between_groups_is_that_of_the_exact_t_test(n_groups, method):
    data = balanced(n_groups)
    fit = nb.fit("y ~ arm + x + (1 | g)", data, family="poisson", method=method)
    logs = np.log(data.groupby("g")["y"].mean())
    exact = stats.ttest_ind(logs[1::2], logs[::2]).confidence_interval()
    assert_allclose(fit.conf_int().loc["arm"], exact, atol=2e-3)
    assert_allclose(fit.conf_int(method="profile", names="arm").loc["arm"], exact, atol=4e-3)
    assert fit.df["x"] == np.inf


def test_a_slope_that_varies_by_group_has_the_degrees_of_freedom_of_the_groups():
    data = balanced(8)
    fit = nb.fit("sloped ~ x + (1 + x | g)", data, family="poisson", method="reml")
    assert_allclose(fit.df, 7, 0.01)


def test_a_variance_of_zero_leaves_a_treatment_the_degrees_of_freedom_of_its_groups(tmp_path):
    data = {"y": np.tile([3, 4, 5, 4], 8), "x": np.tile([0, 1, 1, 0], 8), "g": np.arange(32) // 4}
    with pytest.warns(nb.BoundaryWarning):
        fit = nb.fit("y ~ x + I(g %% 2) + (1 | g)", data, family="poisson")
    assert_allclose(fit.df.iloc[1:], [np.inf, 8 - 2], 0.01)
    fit.save(tmp_path / "fit.json")
    assert_allclose(nb.load(tmp_path / "fit.json").conf_int(), fit.conf_int())


def test_z_tests_stay_with_many_groups_under_glm_nb_and_on_request():
    formula, data = "y ~ arm + (1 | g)", balanced(8)
    fits = [
        nb.fit(formula, balanced(50), family="poisson"),
        nb.glm_nb(formula, data, family="poisson"),
        nb.fit(formula, data, family="poisson", cov_type="nonrobust"),
    ]
    assert all((fit.df == np.inf).all() for fit in fits)


def test_only_what_rests_on_the_variance_has_t_intervals():
    fit = nb.fit("y ~ arm + (1 | g)", balanced(8), family="poisson")
    rows = {"arm": [0] * 3, "g": [0, 99, None]}
    link = fit.get_prediction(rows, "link")
    critical = (link.conf_int()[1] - link.predicted) / link.se
    of_intercept = stats.t.ppf(0.975, fit.df["Intercept"])
    assert_allclose(critical, [stats.norm.ppf(0.975), of_intercept, of_intercept], 1e-3)


def test_r2_does_not_depend_on_the_unit_of_exposure():
    formula, owls = "SiblingNegotiation ~ FoodTreatment + (1 | Nest)", load("Owls")
    fits = [nb.fit(formula, owls, exposure=unit * owls["BroodSize"]) for unit in (1, 1000)]
    assert_allclose(*(fit.r2() for fit in fits), 1e-5)


def test_the_plot_has_the_effects_in_order_with_a_panel_for_each():
    pyplot, fit = pytest.importorskip("matplotlib.pyplot"), medpar("died + (1 + died | provnum)")
    modes = fit.random["provnum"].effects["estimate"]
    for axes, effect in zip(fit.plot.random(), modes, strict=True):
        assert_allclose(axes.lines[-1].get_xdata(), np.sort(modes[effect]))
    assert fit.plot.random("provnum", "died").get_title("left") == "provnum: died"
    pyplot.close("all")


def test_a_smooth_can_be_dropped_beside_random_slopes():
    formula = "count ~ mined + (0 + mined | spp)"
    fit = nb.fit(f"{formula} + s(DOY, k=4, bs='cr')", load("Salamanders"))
    assert fit.drop1()["pvalue"].between(0, 1).all()


@pytest.mark.parametrize("method", ["ml", "reml"])
def test_likelihood_ratios_between_few_groups_are_the_exact_t_test(method):
    data = balanced(8)
    logs = np.log(data.groupby("g")["y"].mean())
    data["y"] = (data["y"] * np.exp(0.5 * data["arm"])).round()
    exact = stats.ttest_ind(logs[1::2] + 0.5, logs[::2]).pvalue
    small, fit = (
        nb.fit(f"y ~ x {arm} + (1 | g)", data, family="poisson", method=method)
        for arm in ("", "+ arm")
    )
    tables = fit.drop1(), fit.anova(), small.add1("~ . + arm"), nb.anova(small, fit)
    assert_allclose([table["pvalue"].iloc[-1] for table in tables], exact, atol=0.006)
    assert list(tables[0]["test"]) == ["likelihood ratio chi2", "likelihood ratio, few groups"]


def test_a_correlated_slope_costs_a_treatment_of_whole_groups_a_degree_of_freedom(tmp_path):
    data = balanced(8)
    fit = nb.fit("sloped ~ arm + x + (1 + x | g)", data, family="poisson", method="reml")
    assert_allclose(fit.df["arm"], 8 - 3, 0.02)
    fit.save(tmp_path / "fit.json")
    loaded = nb.load(tmp_path / "fit.json")
    assert_allclose(loaded.t_test("2 * arm + x").pvalue, fit.t_test("2 * arm + x").pvalue)
