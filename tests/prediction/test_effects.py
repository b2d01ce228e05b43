"""Expected values are those of statsmodels and scipy, or have a closed form."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from support import load

import negbin as nb
from negbin.inference.multiplicity import Comparisons, range_tail

FORMULA = "art ~ kid5 + phd + ment"


@pytest.mark.parametrize("at", ["overall", "mean"])
@pytest.mark.parametrize("method", ["dydx", "eydx", "dyex", "eyex"])
def test_slopes_and_elasticities_are_those_of_statsmodels(articles, at, method):
    fit = nb.fit(FORMULA, articles)
    theirs = smf.negativebinomial(FORMULA, articles).fit(
        [*fit.params, fit.alpha], method="newton", disp=False
    )
    ours, expected = fit.get_margeff(at, method), theirs.get_margeff(at, method)
    assert_allclose(ours.margeff, expected.margeff, rtol=1e-7)
    assert_allclose(ours.margeff_se, expected.margeff_se, rtol=1e-6)


def test_a_variable_and_its_square_have_one_effect(articles):
    fit = nb.fit("art ~ ment + I(ment^2)", articles)
    _, linear, square = fit.params
    slopes = fit.fittedvalues * (linear + 2 * square * articles["ment"])
    assert fit.get_margeff().margeff.to_dict() == pytest.approx({"ment": slopes.mean()}, rel=1e-8)
    weighted = np.average(slopes, weights=articles["phd"])
    assert fit.get_margeff(weights="phd").margeff["ment"] == pytest.approx(weighted, rel=1e-8)
    at_ten = fit.predict({"ment": [10]})[0] * (linear + 20 * square)
    assert fit.get_margeff({"ment": 10}).margeff["ment"] == pytest.approx(at_ten, rel=1e-8)


def test_the_slope_through_a_log_holds_over_many_orders_of_magnitude():
    rng = np.random.default_rng(0)
    x = 10 ** rng.uniform(-3, 3, 400)
    fit = nb.fit("y ~ log(x)", {"x": x, "y": rng.negative_binomial(2, 2 / (2 + 3 * x**0.1))})
    expected = (fit.fittedvalues * fit.params.iloc[1] / x).mean()
    assert fit.get_margeff().margeff["x"] == pytest.approx(expected, rel=1e-7)


def test_a_dummy_has_a_difference_unless_a_slope_is_asked_for():
    fit = nb.fit("los ~ hmo", load("medpar"))
    assert fit.get_margeff().margeff["hmo"] == pytest.approx(
        np.diff(fit.predict({"hmo": [0, 1]}))[0]
    )
    slope = fit.params["hmo"] * fit.fittedvalues.mean()
    assert fit.get_margeff(dummy=False).margeff["hmo"] == pytest.approx(slope)


@pytest.mark.parametrize(
    "term", ["I(ment > 5)", "ifelse(ment > 5, 1, 0)", "cut(ment, c(-1, 5.5, 99))"]
)
def test_a_step_has_no_slope(articles, term):
    with pytest.warns(nb.DataWarning, match="jumps with 'ment'"):
        effects = nb.fit(f"art ~ {term} + phd", articles).get_margeff()
    assert effects.margeff.isna().to_dict() == {"ment": True, "phd": False}


@pytest.mark.parametrize("unit", ["D", "s"])
def test_a_date_has_a_slope_by_the_day_and_a_time_by_the_second(articles, unit):
    when = (
        np.datetime64("2020-01-01", unit) + np.timedelta64(50, unit) * articles["ment"].to_numpy()
    )
    fit = nb.fit("y ~ when", {"y": articles["art"].to_numpy(), "when": when})
    expected = fit.params["when"] * fit.fittedvalues.mean()
    assert fit.get_margeff().margeff["when"] == pytest.approx(expected, rel=1e-5)


def test_levels_of_any_type_have_effects_and_means(articles):
    data = articles.assign(band=pd.cut(articles["phd"], 3), is_man=articles["fem"] == "Men")
    text = data.astype({"band": str, "is_man": str})
    ours, expected = (nb.fit("art ~ band + is_man", each) for each in (data, text))
    for at in ("overall", "mean"):
        assert_frame_equal(*(fit.get_margeff(at).summary_frame() for fit in (ours, expected)))
    assert_frame_equal(ours.emmeans("band").pairs(), expected.emmeans("band").pairs())


def test_frequency_weights_give_the_results_of_repeated_rows(articles):
    formula = "art ~ fem * ment + log(phd)"
    weighted = nb.fit(formula, articles, freq_weights="kid5")
    repeated = nb.fit(formula, articles.loc[articles.index.repeat(articles["kid5"])])
    for table in (
        lambda fit: fit.get_margeff().summary_frame(),
        lambda fit: fit.get_margeff("mean").summary_frame(),
        lambda fit: fit.emmeans("fem", weights="outer").summary_frame(),
        lambda fit: fit.get_prediction(articles[:9]).summary_frame(obs=True),
    ):
        assert_frame_equal(table(weighted), table(repeated), rtol=1e-6)


def test_a_model_from_arrays_gives_the_results_of_the_formula(articles):
    exposure, columns = np.linspace(1, 2, len(articles)), ["kid5", "phd", "ment"]
    arrays = nb.Model(articles["art"], articles[columns].assign(const=1), exposure=exposure).fit()
    formula = nb.fit(FORMULA, articles, exposure=exposure)
    for table in (
        lambda fit: fit.get_margeff().summary_frame(),
        lambda fit: fit.emmeans("kid5", at={"kid5": [0, 2]}).summary_frame(),
        lambda fit: fit.vif(),
    ):
        assert_frame_equal(table(arrays), table(formula), rtol=1e-6)


def test_an_aliased_variable_has_no_effect_and_its_partners_a_warning():
    fit = nb.glm_nb("los ~ type1 + type2 + type3 + hmo", load("medpar"))
    with pytest.warns(nb.DataWarning) as caught:
        effects = fit.get_margeff().margeff
    assert effects.index[effects.isna()].tolist() == ["type3"]
    assert "'type1', 'type2' needs rows" in str(caught[1].message)


def test_a_ratio_is_found_where_separation_makes_both_means_zero(quine):
    data = quine.assign(Days=quine["Days"].where(quine["Age"] != "F3", 0))
    with pytest.warns(nb.SeparationWarning):
        fit = nb.fit("Days ~ Eth + Age", data)
    assert fit.emmeans("Eth").summary_frame()["rate"].tolist() == [0, 0]
    ratio = fit.emmeans("Eth").pairs(reverse=True).iloc[0]
    assert_allclose(ratio[["ratio", "se"]], fit.irr().loc["Eth[T.N]"][:2])
    assert fit.emmeans("Age").pairs().loc["F0 / F3", "ratio"] == np.inf


def test_a_grid_of_many_factors_is_not_built_in_full():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(2, size=(500, 40))).add_prefix("d")
    fit = nb.fit("y ~ .", data.assign(y=rng.negative_binomial(2, 0.3, 500)))
    expected = np.exp(fit.params.iloc[0] + fit.params.iloc[2:].sum() / 2)
    assert fit.emmeans("d0").summary_frame()["rate"].iloc[0] == pytest.approx(expected)


def test_a_sparse_factor_has_the_means_of_its_coefficients():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(2000) % 50, "y": rng.negative_binomial(2, 0.3, 2000)})
    fit = nb.fit("y ~ 0 + C(g)", data)
    assert_allclose(fit.emmeans("g").summary_frame().iloc[:, :2], fit.irr().iloc[:, :2])
    assert_allclose(fit.get_prediction(data[:50], "link").se, fit.bse)


def test_an_exposure_replaces_the_offset_however_it_was_given():
    data = load("epil")
    fits = [
        nb.fit("y ~ trt + offset(log(base))", data),
        nb.fit("y ~ trt", data, offset="log(base)"),
        nb.fit("y ~ trt", data, exposure=data["base"].to_numpy()),
    ]
    for fit in fits:
        rate = fit.emmeans("trt", exposure=10).summary_frame()["rate"].iloc[0]
        assert rate == pytest.approx(10 * np.exp(fit.params.iloc[0]))


@pytest.mark.parametrize("n_means", [2, 3, 10, 1000])
def test_the_range_of_normals_has_scipys_distribution(n_means):
    ranges = np.array([0, 0.5, 3, 6, 8])
    expected = stats.studentized_range.sf(ranges, n_means, np.inf)
    assert_allclose(range_tail(ranges, n_means), expected, atol=1e-10)


@pytest.mark.parametrize("n_means", [3, 1000])
@pytest.mark.parametrize("alpha", [1e-8, 0.05, 0.9])
def test_tukeys_critical_value_has_the_tail_that_was_asked_for(n_means, alpha):
    z = Comparisons("tukey", np.full(n_means * (n_means - 1) // 2, np.inf)).critical_values(alpha)[
        0
    ]
    assert_allclose(range_tail(np.sqrt([2]) * z, n_means), alpha, rtol=1e-11)


def test_the_far_tail_of_the_range_is_bonferronis():
    assert_allclose(range_tail(np.array([30.0]), 4), 12 * stats.norm.sf(30 / np.sqrt(2)), 1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.get_margeff(variables="eth"), "did you mean 'Eth'"),
        (lambda fit: fit.get_margeff("mode"), "use one of 'overall'"),
        (lambda fit: fit.get_margeff({"Eth": ["A", "N"]}), "one value"),
        (lambda fit: fit.get_margeff("mean", weights="Days"), "at='overall'"),
        (lambda fit: fit.get_margeff(weights="-Days"), "negative"),
        (lambda fit: fit.get_margeff(weights="0 * Days"), "nothing to average"),
        (lambda fit: fit.update(". ~ 1").get_margeff(), "no variable"),
        (lambda fit: fit.emmeans("Sex"), "no variable 'Sex'"),
        (lambda fit: fit.emmeans("Eth", by="Eth"), "none of those in by="),
        (lambda fit: fit.emmeans("Eth", at={"Age": "F9"}), "has not seen"),
        (lambda fit: fit.emmeans("Eth", at={"Age": None}), "missing"),
        (lambda fit: fit.emmeans("Eth", exposure=0), "positive number"),
        (lambda fit: fit.emmeans("Eth", at={"Eth": "A"}).pairs(), "only one mean"),
        (lambda fit: fit.emmeans("Eth").pairs("scheffe"), "use one of 'tukey'"),
    ],
)
def test_bad_arguments_are_refused_with_the_remedy(quine, call, message):
    with pytest.raises(nb.NegbinError, match=message):
        call(nb.fit("Days ~ Eth + Age", quine))


@pytest.mark.parametrize(
    ("term", "slope"),
    [("log(v)", lambda v: 1 / v), ("log(v + 1e-6)", lambda v: 1 / (v + 1e-6))],
)
def test_a_slope_stays_in_the_domain_of_a_variable_that_spans_many_orders(term, slope):
    rng = np.random.default_rng(0)
    v = np.exp(6 * rng.normal(size=300))
    fit = nb.fit(f"y ~ {term}", {"v": v, "y": rng.negative_binomial(2, 2 / (2 + 3 * v**0.1))})
    expected = np.mean(fit.fittedvalues * fit.params.iloc[1] * slope(v))
    assert fit.get_margeff().margeff["v"] == pytest.approx(expected, rel=1e-6)


def test_a_value_that_is_zero_but_for_rounding_does_not_spoil_a_slope(articles):
    rows = articles.assign(ment=articles["ment"] + 1e-17)
    fit = nb.fit("art ~ ment + I(ment^2)", rows)
    slopes = fit.params.iloc[1] + 2 * fit.params.iloc[2] * rows["ment"]
    expected = np.mean(fit.fittedvalues * slopes)
    assert fit.get_margeff().margeff["ment"] == pytest.approx(expected, rel=1e-3)
