"""Margins, rates, contrasts and pooling, against `predict`, a closed form or an equal call."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from prediction.test_models import DATA, FORMULA, MODELS, each_model, fitted
from support import load

import negbin as nb

BROOM = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
LOGGED = DATA.assign(log_t=np.log(DATA["t"]))


def spellings(fitter):
    return [
        fitter(f"{FORMULA} + offset(log(t))" + " | 1" * (fitter is not nb.fit), LOGGED),
        *(
            fitter(FORMULA + " | 1" * (fitter is not nb.fit), LOGGED, **given)
            for given in (
                {"exposure": "t"},
                {"offset": "log_t"},
                {"offset": "log(t)"},
                {"offset": LOGGED["log_t"].to_numpy()},
            )
        ),
    ]


@pytest.mark.parametrize("fitter", [nb.fit, nb.zeroinfl, nb.hurdle])
def test_a_marginal_mean_does_not_depend_on_how_the_offset_was_spelt(fitter):
    fits, t = spellings(fitter), DATA["t"].mean() if fitter is nb.hurdle else 1
    expected = fits[0].predict({"g": ["a", "b", "c"], "x": DATA["x"].mean(), "t": t})
    for fit in fits:
        means = fit.emmeans("g")
        assert_allclose(means.predicted, expected, rtol=1e-7)
        assert ("mean exposure" if fitter is nb.hurdle else "Per unit of exposure") in str(means)
        assert (" rate " in str(means)) == (fitter is not nb.hurdle)


def test_at_sets_the_variable_of_an_exposure_or_offset():
    in_formula, by_exposure, _, by_offset, _ = spellings(nb.fit)
    for fit in (in_formula, by_exposure, by_offset):
        for table in (fit.emmeans, fit.margins):
            assert_allclose(table("g", at={"t": 7}).predicted, table("g", exposure=7).predicted)
        effects = fit.get_margeff({"t": 7}), fit.get_margeff(exposure=7)
        assert_frame_equal(*(each.summary_frame() for each in effects))


@each_model
def test_a_margin_is_a_mean_of_predictions_and_its_difference_an_effect(name):
    fit = fitted(name)
    rows = DATA.loc[fit.fittedvalues.index]
    sides = (rows["x"] > 0).rename("side")
    expected = [fit.predict(rows.assign(g=g))[sides == s].mean() for s in (0, 1) for g in "abc"]
    assert_allclose(fit.margins("g", by=sides).predicted, expected)
    differences = fit.margins("g").contrast(scale="difference", adjust="none").tidy()
    assert_allclose(differences[BROOM], fit.get_margeff(variables="g").tidy()[BROOM], rtol=1e-7)
    average = fit.get_prediction(rows.assign(g="b"), average=True).tidy()
    assert_allclose(average[BROOM], fit.margins(at={"g": "b"}).tidy()[BROOM], rtol=1e-7)


@each_model
def test_the_effects_in_a_row_are_those_of_a_group_with_that_row_alone(name):
    fit = fitted(name)
    rows, each = fit.fittedvalues.index, fit.get_margeff("all")
    alone = fit.get_margeff(by=np.minimum(np.arange(len(rows)), 1))
    assert_allclose(each.margeff.mean(), fit.get_margeff().margeff, rtol=1e-7)
    assert_allclose(each.margeff_se.loc[rows[0]], alone.margeff_se.xs(0, level=1), rtol=1e-6)


def test_the_effects_of_all_rows_are_averaged_within_groups():
    fit = nb.fit("y ~ g + x", DATA)
    means = fit.get_margeff("all").margeff["x"].groupby(DATA["g"]).mean()
    assert_allclose(fit.get_margeff("all", by="g", variables="x").margeff, means)


def test_on_the_log_scale_the_margin_of_one_cell_has_the_interval_of_its_prediction():
    fit = nb.fit("y ~ g", DATA)
    margins, rows = fit.margins("g"), fit.get_prediction({"g": ["a", "b", "c"]})
    assert_allclose(margins.on_scale("log").summary_frame(), rows.summary_frame())
    assert_frame_equal(margins.on_scale("log").contrast().tidy(), margins.contrast().tidy())


def test_a_margin_with_a_negative_limit_names_the_remedy():
    fit = nb.fit("y ~ g", {"y": [0, 0, 0, 1, 3, 5, 2, 4], "g": list("aaaabbbb")})
    assert "on_scale('log')" in str(fit.margins("g"))
    assert "on_scale" not in str(fit.margins("g").on_scale("log"))


def test_a_random_slope_moves_with_its_variable():
    rng = np.random.default_rng(0)
    mean = np.exp(1 + DATA["x"] * rng.normal(0.2, 0.4, 12)[DATA["site"]])
    data = DATA.assign(y=rng.negative_binomial(4, 4 / (4 + mean)))
    fit = nb.fit("y ~ x + (0 + x | site)", data)
    low, high = (fit.predict(data.assign(x=data["x"] + step)) for step in (-1e-5, 1e-5))
    each, alone = fit.get_margeff("all"), fit.get_margeff(by=np.minimum(data.index, 1))
    assert_allclose(each.margeff["x"], (high - low) / 2e-5, rtol=1e-6)
    assert each.margeff_se.iloc[0, 0] == pytest.approx(alone.margeff_se.iloc[0])
    average = fit.get_prediction(data.assign(x=1), average=True)
    assert_frame_equal(fit.margins(at={"x": 1}).tidy(), average.tidy())


@pytest.mark.parametrize("options", [{"cov_type": "nonrobust"}, {"cov_type": "HC0"}])
def test_absorbed_effects_give_the_margins_that_dummies_give(options):
    absorbed = nb.fit(FORMULA, DATA, absorb="site", method="ml", **options)
    dummies = nb.fit(f"{FORMULA} + C(site)", DATA, **options)
    for table in (
        lambda fit: fit.margins("g", by="site").contrast("consecutive"),
        lambda fit: fit.margins(by="g", which="prob", y_values=[0, 1]),
        lambda fit: fit.get_margeff("all", variables=["x", "g"]),
    ):
        assert_frame_equal(table(absorbed).tidy(), table(dummies).tidy(), rtol=1e-5)


def test_a_standard_population_weights_the_rate_of_each_stratum():
    fit, standard = nb.fit("y ~ g * x", DATA, exposure="t"), {"a": 1, "b": 3, "c": 6}
    rates = 100 * fit.predict(DATA, exposure=1).groupby([DATA["site"] % 2, DATA["g"]]).mean()
    table = fit.margins(by=DATA["site"] % 2, weights={"g": standard}, exposure=100)
    assert_allclose(table.predicted, rates.unstack() @ (pd.Series(standard) / 10))
    assert "standardised" in str(table)


def test_labelled_weights_and_groups_are_paired_by_label():
    fit, shuffled = fitted("nb1"), DATA.sample(frac=1, random_state=0)
    paired = fit.margins("g", by=shuffled["site"], weights=shuffled["t"])
    assert_frame_equal(paired.tidy(), fit.margins("g", by="site", weights="t").tidy())


TABLES = [
    lambda fit: fit.margins("g", by="site").tidy(),
    lambda fit: fit.emmeans("g", weights="outer").tidy(),
    lambda fit: fit.get_prediction(average=True).tidy(),
    lambda fit: fit.get_prediction(average=True, exposure=2).tidy(),
    lambda fit: fit.empirical_bayes("site"),
    *(lambda fit, at=at: fit.get_margeff(at).tidy() for at in ("overall", "mean", "median")),
]


@pytest.mark.parametrize("table", TABLES)
def test_frequencies_give_the_tables_of_repeated_rows_and_zero_none(table):
    data = DATA.assign(f=np.arange(len(DATA)) % 3)
    data.loc[0, ["x", "y", "t"]] = 20, 9999, 500
    weighted = nb.fit(FORMULA, data, exposure="t", freq_weights="f")
    repeated = nb.fit(FORMULA, data.loc[data.index.repeat(data["f"])], exposure="t")
    assert_frame_equal(table(weighted), table(repeated), rtol=1e-6)


@pytest.mark.parametrize("at", ["median", "zero", "all"])
def test_effects_at_other_places_are_those_of_statsmodels(articles, at):
    fit = nb.fit(formula := "art ~ kid5 + phd + ment", articles)
    model = smf.negativebinomial(formula, articles)
    theirs = model.fit([*fit.params, fit.alpha], method="newton", disp=False)
    assert_allclose(fit.get_margeff(at).margeff, theirs.get_margeff(at).margeff, rtol=1e-6)


def test_statsmodels_members_have_its_values_or_name_ours(articles):
    fit = nb.fit(formula := "art ~ kid5 + phd", articles)
    model = smf.negativebinomial(formula, articles)
    theirs = model.fit([*fit.params, fit.alpha], method="newton", disp=False)
    for name in ("llr", "llr_pvalue", "resid", "lnalpha", "lnalpha_std_err", "k_constant", "use_t"):
        assert_allclose(getattr(fit, name), getattr(theirs, name), rtol=1e-4, err_msg=name)
    assert fit.info_criteria("bic") == pytest.approx(theirs.info_criteria("bic"))
    ours, expected = (each.get_prediction(average=True) for each in (fit, theirs))
    assert list(ours.summary_frame()) == list(expected.summary_frame())
    assert_allclose(ours.summary_frame(), expected.summary_frame(), rtol=1e-6)
    for name in {*dir(theirs), *dir(smf.glm(formula, articles).fit())} - {"save"}:
        if name[0] != "_" and not hasattr(fit, name):
            with pytest.raises(nb.NegbinError, match="; use "):
                getattr(fit, name)


def test_the_overall_test_does_not_depend_on_the_coding_and_follows_a_sandwich():
    fit = nb.fit("y ~ g", DATA)
    assert nb.fit("y ~ 0 + g", DATA).llr_pvalue == pytest.approx(fit.llr_pvalue)
    robust = fit.with_cov("HC1")
    assert robust.llr_pvalue == pytest.approx(robust.wald_test_terms().loc["g", "pvalue"])
    assert nb.fit("y ~ 0 + g", DATA, cov_type="HC1").llr_pvalue == pytest.approx(robust.llr_pvalue)
    with pytest.raises(nb.NegbinError, match="intercept"):
        _ = nb.fit("y ~ 0 + x", DATA).llr_pvalue


def test_every_table_follows_the_degrees_of_freedom_of_the_covariance():
    fit = nb.fit("y ~ g", DATA, cluster="site")
    assert np.isfinite(fit.df).all()
    coefficient = fit.tidy().iloc[[1]][BROOM]
    for table in (
        fit.emmeans("g").contrast({"b": [-1, 1, 0]}, "link"),
        fit.delta_method(lambda b: b.iloc[1]),
        fit.t_test("g[T.b]"),
    ):
        assert_allclose(table.tidy()[BROOM], coefficient, rtol=1e-6)
    assert_allclose(fit.margins("g").contrast(adjust="none").conf_int(), np.exp(fit.conf_int()[1:]))
    assert_allclose(fit.get_prediction({"g": ["a"]}).conf_int(), np.exp(fit.conf_int()[:1]))


def test_the_slope_of_a_spline_warns_only_where_the_user_extrapolates():
    fit = nb.fit("y ~ bs(x, 3) + g", DATA)
    fit.get_margeff(), fit.get_margeff("all")
    for table in (lambda: fit.get_margeff({"x": 9}), lambda: fit.margins("g", at={"x": [0, 9]})):
        with warnings.catch_warnings(record=True, action="always") as caught:
            table()
        assert len(caught) == 1


def test_a_time_that_is_set_keeps_the_zone_of_its_column():
    days = pd.date_range("2024-01-01", periods=len(DATA), tz="Europe/Berlin")
    fit = nb.fit("y ~ x + C(day.dt.day_name())", DATA.assign(day=days))
    expected = fit.predict(DATA.assign(day=days[0]))
    assert fit.margins(at={"day": days[0]}).predicted == pytest.approx(expected.mean())
    local = days[0].tz_localize(None)
    assert fit.margins(at={"day": local}).predicted == pytest.approx(expected.mean())
    typical = fit.predict({"x": [0.0], "day": days[:1]})
    assert_allclose(fit.emmeans("day", at={"day": days[0], "x": 0}).predicted, typical)


def test_a_margin_outside_a_nest_is_nan_with_a_warning():
    fit = nb.fit("y ~ g / strain", DATA.assign(strain=DATA["g"] + (DATA["site"] % 2).astype(str)))
    with pytest.warns(nb.DataWarning, match="name its factor in by="):
        assert fit.margins("g").predicted.isna().all()
    assert fit.margins(by="g").se.notna().all()


def test_a_separated_level_has_a_margin_of_zero_and_spoils_no_other_ratio():
    with pytest.warns(nb.SeparationWarning):
        fit = nb.fit(FORMULA, DATA.assign(y=DATA["y"] * (DATA["g"] != "c")))
    ratios = fit.margins("g").contrast().tidy()
    assert_allclose(ratios["estimate"], [np.exp(fit.params["g[T.b]"]), 0])
    assert ratios["p_value"].isna().tolist() == [False, True]


def test_the_control_is_the_level_of_that_name():
    fit = nb.fit("y ~ g", DATA.assign(g=DATA["g"].replace("b", "Control")))
    assert list(fit.margins("g").contrast("control").index) == ["a / Control", "c / Control"]


def test_the_delta_method_keeps_its_digits_with_uncentred_covariates():
    def peak(data):
        fit = nb.fit("y ~ x + I(x^2)", data)
        return fit.delta_method(lambda b: -b["x"] / (2 * b["I(x^2)"])).se

    assert_allclose(peak(DATA.assign(x=DATA["x"] + 2000)), peak(DATA), rtol=1e-4)


def test_pooled_contrasts_are_the_contrasts_of_pooled_means():
    rng = np.random.default_rng(0)
    tables = [DATA.assign(g=DATA["g"].mask(rng.random(len(DATA)) < 0.1, "a")) for _ in range(4)]
    fits = [MODELS["nb1"](table) for table in tables]
    first = nb.pool([fit.emmeans("g") for fit in fits]).contrast().tidy()
    assert_frame_equal(first, nb.pool(fit.emmeans("g").contrast() for fit in fits).tidy())
    assert_allclose(first["estimate"], nb.pool(fits).irr()["irr"].iloc[2:])


def test_a_table_renders_its_labels_as_text():
    table = nb.fit("y ~ g", DATA.assign(g=DATA["g"].replace("b", "<b>&"))).margins("g")
    assert "<b>&" not in table.as_html() + table.as_markdown() + table.as_latex()
    assert_allclose(table.as_frame(), table.summary_frame())


def test_a_dispersion_near_its_limit_widens_an_interval_by_no_more_than_its_error():
    rng = np.random.default_rng(24)
    fit = nb.fit("y ~ 1", {"y": rng.poisson(50, 60)})
    assert 3 < fit.theta_se / fit.theta < np.inf
    wide = nb.fit("y ~ 1", {"y": fit.model.endog}, theta=1 / (fit.alpha + fit.alpha_se))
    narrow = nb.fit("y ~ 1", {"y": fit.model.endog}, family="poisson")
    upper = [f.get_prediction().conf_int(1e-4, obs=True).iloc[0, 1] for f in (narrow, fit, wide)]
    assert upper == sorted(upper)


@pytest.mark.parametrize("mean", [1e3, 1e9, 1e14])
def test_a_huge_quantile_is_the_least_count_that_reaches_its_level(mean):
    fit = nb.zeroinfl("y ~ x | x", DATA, exposure="t")
    distribution, levels = fit.get_distribution(DATA[:9], exposure=mean), [[0.1], [0.4], [0.99]]
    counts = distribution.ppf(levels)
    assert (distribution.cdf(counts) >= levels).all()
    assert (distribution.cdf(np.floor(counts * (1 - 1e-12) - 0.5)) < levels).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.margins("x"), "choose some, as in at="),
        (lambda fit: fit.margins("g", by="g"), "cannot both"),
        (lambda fit: fit.margins("g", at={"t": 2}, exposure=1), "one way only"),
        (lambda fit: fit.margins(at={"x": range(6000)}), "the limit is 5,000"),
        (lambda fit: fit.margins(weights={"g": {"a": 1}}), "lacks 'b', 'c'"),
        (lambda fit: fit.margins(weights={"g": dict.fromkeys("abcd", 1)}), "level 'd'"),
        (lambda fit: fit.margins(weights={"a": 1, "b": 2}), "one column"),
        (lambda fit: fit.margins().contrast(), "only one mean"),
        (lambda fit: fit.margins("g").contrast("placebo"), "none of the levels"),
        (lambda fit: fit.margins("g").contrast("poly", ref="a"), "goes with"),
        (lambda fit: fit.margins("g").contrast({"k": [1, -1]}), "a finite weight for each"),
        (lambda fit: fit.margins("g").contrast(adjust="tukey"), "does not hold"),
        (lambda fit: fit.margins("g").contrast(scale="odds_ratio"), "no odds_ratio"),
        (lambda fit: fit.get_margeff("all").contrast(), "at='overall'"),
        (lambda fit: fit.emmeans("g", which="prob"), "use one of 'mean'"),
        (lambda fit: fit.delta_method(lambda b: b["X"]), "no coefficient 'X'"),
        (lambda fit: fit.delta_method(lambda b: "text"), "must return a number"),
        (lambda fit: nb.pool([fit]), "two or more"),
        (lambda fit: nb.pool([fit, fit.update(". ~ g")]), "only some have 'x'"),
        (lambda fit: nb.pool([fit, fitted("poisson")]), "differ in their family"),
    ],
)
def test_bad_arguments_are_refused_with_the_remedy(call, message):
    with pytest.raises(nb.NegbinError, match=message):
        call(fitted("nb1"))


def test_a_nested_factor_is_plotted():
    pytest.importorskip("matplotlib").use("agg")
    data = load("Salamanders")
    fit = nb.fit("count ~ mined / site", data[data.groupby("site")["count"].transform("sum") > 0])
    assert len(fit.plot.effect("mined").get_xticks()) == 2
    assert fit.plot.effect("site", "mined").has_data()


def test_groups_that_are_scattered_over_several_runs_get_the_averages_of_their_own_rows():
    rng, n = np.random.default_rng(3), 70_000
    data = pd.DataFrame({"x": rng.normal(size=n), "k": rng.integers(3, size=n)})
    fit = nb.fit("y ~ x", data.assign(y=rng.poisson(np.exp(data["x"] / 3))), family="poisson")
    own = [fit.get_prediction(rows, average=True).tidy() for _, rows in data.groupby("k")]
    assert_allclose(fit.margins(by="k").tidy()[BROOM], pd.concat(own)[BROOM], rtol=1e-10)


def test_an_average_of_no_complete_row_is_refused():
    with pytest.raises(nb.NegbinError, match="no complete row"):
        nb.fit("y ~ x", DATA).get_prediction({"x": [np.nan]}, average=True)


def test_a_slope_in_time_names_its_unit():
    times = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(len(DATA)), "h")
    fit = nb.fit("y ~ when", DATA.assign(when=times))
    assert "The slope of when is per second." in str(fit.get_margeff())
