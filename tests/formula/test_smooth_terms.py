"""What s() and te() mean in every model, and what they refuse."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import negbin as nb
from negbin.formula.splines import thin_plate_knots
from negbin.inference.smooth_tests import smooth_test


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    x, z, w = rng.uniform(size=(3, 400))
    g = rng.choice(list("abcd"), 400)
    mu = np.exp(1.5 + np.sin(2 * np.pi * x) + 0.8 * z + 0.4 * (g == "b"))
    y = rng.negative_binomial(4, 4 / (4 + mu))
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": w, "g": g, "n": rng.integers(1, 4, 400)})


@pytest.fixture(scope="module")
def fit(data):
    return nb.fit("y ~ g + s(x) + s(w, k=5)", data)


@pytest.mark.parametrize("basis", ["tp", "cr", "ps", "cc"])
def test_a_covariate_s_units_and_origin_change_nothing(data, basis):
    fits = [nb.fit(f"y ~ s({x}, bs='{basis}')", data) for x in ("x", "I(1e9 + 3e7 * x)")]
    assert_allclose(fits[1].fittedvalues, fits[0].fittedvalues, rtol=1e-5)
    assert_allclose(fits[1].smooths.to_numpy(), fits[0].smooths.to_numpy(), rtol=1e-4, atol=1e-9)


def test_a_smooth_that_is_a_line_is_the_fit_of_that_line(data):
    line = data.assign(y=np.round(np.exp(1 + 2 * data.z)))
    smooth, plain = (nb.fit(f"y ~ {t}", line, family="poisson") for t in ("s(z)", "z"))
    assert smooth.smooths.edf.tolist() == pytest.approx([1], abs=1e-9)
    assert_allclose(smooth.fittedvalues, plain.fittedvalues, rtol=1e-7)
    assert smooth.aic == pytest.approx(plain.aic)


def test_the_scale_of_sampling_weights_does_not_move_a_smooth(data):
    small, large = (nb.fit("y ~ s(x)", data, weights=scale * data.n) for scale in (1, 100))
    assert_allclose(small.edf, large.edf, rtol=1e-6)


def test_frequency_weights_stand_for_repeated_rows(data):
    weighted = nb.fit("y ~ z + s(x)", data, freq_weights="n")
    repeated = nb.fit("y ~ z + s(x)", data.loc[data.index.repeat(data.n)])
    assert_allclose(weighted.params, repeated.params, rtol=1e-5)
    assert_allclose(weighted.smooths.edf, repeated.smooths.edf, rtol=1e-5)


def test_absorbed_effects_are_dummies_beside_a_smooth(data, fit):
    absorbed = nb.fit("y ~ s(x) + s(w, k=5)", data, absorb="g")
    assert_allclose(absorbed.fittedvalues, fit.fittedvalues, rtol=1e-5)
    assert absorbed.aic == pytest.approx(fit.aic, abs=1e-3)


def test_re_is_another_spelling_of_a_random_term(data):
    one, other = (nb.fit(f"y ~ s(x) + {t}", data) for t in ("s(g, bs='re')", "(1 | g)"))
    assert one.llf == other.llf


@pytest.mark.parametrize(
    ("mgcv", "lme4"),
    [
        ("s(g, z, bs='re')", "(0 + z | g)"),
        ('s(z, g, bs="re")', "(0 + z | g)"),
        ("s(z, n, bs='re')", "(0 + z | n)"),
        ("s(g, factor(n), bs='re')", "(1 | g:factor(n))"),
    ],
)
def test_the_table_tells_the_groups_of_re_from_its_slopes(data, mgcv, lme4):
    one, other = (nb.fit(f"y ~ x + {term}", data) for term in (mgcv, lme4))
    assert one.llf == pytest.approx(other.llf)
    assert list(one.random) == list(other.random)


def test_the_terms_and_the_intercept_add_up_to_the_predictor(data, fit):
    terms = fit.predict(data.head(), which="terms")
    assert list(terms) == ["g", "s(x)", "s(w)"]
    assert_allclose(terms.sum(axis=1) + fit.params["Intercept"], fit.predict(data.head(), "link"))


def test_a_marginal_effect_is_the_slope_of_the_predictions(data, fit):
    with pytest.warns(nb.DataWarning, match="extrapolated"):
        up, down = (fit.predict(data.assign(x=data.x + h)).mean() for h in (1e-5, -1e-5))
    assert fit.get_margeff().margeff["x"] == pytest.approx((up - down) / 2e-5, rel=1e-5)


def test_marginal_means_average_the_curves_of_by(data):
    fit = nb.fit("y ~ g + s(x, by=g, k=6)", data)
    grid = pd.DataFrame({"x": 0.3, "g": list("abcd")})
    mean = fit.emmeans("x", at={"x": 0.3}).tidy().estimate[0]
    assert mean == pytest.approx(np.exp(fit.predict(grid, "link").mean()))


def test_drop1_gives_wood_s_test_and_the_aic_without_the_smooth(data, fit):
    table = fit.drop1()
    assert_allclose(table.pvalue[["s(x)", "s(w)"]], fit.smooths.pvalue)
    assert table.aic["s(w)"] == pytest.approx(nb.fit("y ~ g + s(x)", data).aic, abs=1e-4)
    assert table.pvalue["g"] == pytest.approx(fit.wald_test_terms().pvalue["g"])


def test_without_its_only_smooth_a_fit_has_the_aic_of_the_plain_model(data):
    table = nb.fit("y ~ g + s(x)", data).drop1()
    assert table.aic["s(x)"] == pytest.approx(nb.fit("y ~ g", data).aic)


def test_add1_and_drop1_give_a_smooth_one_test_and_one_aic(data):
    larger, added = nb.glm_nb("y ~ g + s(w)", data), nb.glm_nb("y ~ g", data).add1("~ . + s(w)")
    assert added.aic.item() == pytest.approx(larger.aic)
    assert added.pvalue.item() == pytest.approx(larger.drop1().pvalue["s(w)"])


def test_step_finds_the_smooth_that_matters(data):
    assert "s(x)" in nb.fit("y ~ z", data).step("~ . + s(x) + g").formula


def test_a_prediction_beyond_the_data_warns_unless_it_is_on_a_cycle(data, fit):
    with pytest.warns(nb.DataWarning, match=r"s\(x\) is extrapolated beyond the fitted x"):
        fit.predict({"g": ["a"], "x": [1.5], "w": [0.5]})
    cyclic = nb.fit("y ~ s(x, bs='cc')", data, knots={"x": (0, 1)})
    assert cyclic.predict({"x": [0.2, 1.2]}).diff()[1] == pytest.approx(0, abs=1e-9)


def test_a_basis_that_is_too_small_is_found_out(data):
    wavy = data.assign(y=np.random.default_rng(0).poisson(np.exp(2 + np.sin(25 * data.x))))
    small, large = (nb.fit(f"y ~ s(x, k={k})", wavy).smooths.k_pvalue.iloc[0] for k in (6, 30))
    assert small < 0.001 < 0.01 < large


def test_the_caller_s_own_s_comes_first(data):
    def s(values):
        return values**2

    assert list(nb.fit("y ~ s(x)", data).params.index) == ["Intercept", "s(x)"]


def test_many_distinct_values_get_the_knots_that_mgcv_draws():
    # R: set.seed(1); sample(6000, 5)
    knots = thin_plate_knots(np.arange(1.0, 6001)[None], np.zeros(1))
    assert knots.shape == (1, 2000)
    assert {1017, 4775, 2177, 5026, 1533} <= set(knots[0])


@pytest.mark.parametrize("z", [0.3, 2.0, 9.0])
def test_a_fractional_rank_has_the_tail_of_its_mixture(z):
    a, b = (1.6 + np.array([0.8, -0.8])) / 2  # Wood's (2013) weights at a rank of 1.6.

    def given_angle(angle):
        return stats.chi2.sf(z * z / (a * np.cos(angle) ** 2 + b * np.sin(angle) ** 2), 2)

    expected = integrate.quad(given_angle, 0, np.pi, epsabs=0)[0] / np.pi
    found = smooth_test(np.array([0, 2 * z]), np.diag([1.0, 4.0]), 1.6)
    assert found == pytest.approx((z * z, expected), rel=1e-5)


def test_curves_and_surfaces_get_a_panel_each(data):
    plt = pytest.importorskip("matplotlib.pyplot")
    curve, surface = nb.fit("y ~ s(x) + te(z, w, k=4)", data).plot.smooths()
    assert (curve.get_xlabel(), surface.get_xlabel(), surface.get_ylabel()) == ("x", "z", "w")
    plt.close("all")


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("ti(x, z)", {}, r"ti\(\)"),
        ("s(x, bs='ad')", {}, "bs='ad' is not supported"),
        ("s(x, fx=TRUE)", {}, "fx="),
        ("s(x, z, w)", {}, r"use te\(\)"),
        ("s(x):g", {}, "by=g"),
        ("s(x, by=g:g)", {}, "interaction"),
        ("s(g)", {}, "bs='re'"),
        ("s(x, z, bs='re')", {}, "cannot tell the groups"),
        ("s(n)", {}, "3 distinct values"),
        ("s(x, k=2)", {}, "k must be"),
        ("s(x, k=100000)", {}, "the limit is"),
        ("s(x) + s(x, k=5)", {}, "twice"),
        ("exp(s(x))", {}, "a term of its own"),
        ("s(x)", {"knots": {"z": (0, 1)}}, "in no s"),
        ("x", {"knots": {"x": (0, 1)}}, "leave out knots="),
        ("s(x, bs='cc')", {"knots": {"x": (0.2, 1)}}, "beyond its knots"),
        ("s(x)", {"link": "sqrt"}, "log link"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(data, terms, options, message):
    with pytest.raises(nb.NegbinError, match=message):
        nb.fit(f"y ~ {terms}", data, **options)
