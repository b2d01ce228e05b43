"""CR2, weights, surveys, time series and quasi-Poisson, against tests/reference/designs.R."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import load, reference

import negbin as nb

R = reference("designs")
SURVEYS = {
    "strata": {"cluster": "provnum", "strata": "stratum", "theta": 2, "family": "nb2"},
    "nested": {"cluster": "provnum", "strata": "type"},
    "clusters": {"cluster": "provnum"},
    "rows": {"strata": "stratum"},
    "domain": {"cluster": "provnum", "strata": "stratum", "subset": "(type2 == 1) & (stratum > 0)"},
    "row_domain": {"strata": "stratum", "subset": "type2 == 1"},
    "cluster_domain": {"cluster": "provnum", "subset": "type2 == 1"},
}
SERIES = "VanKilled ~ law + PetrolPrice + log(kms)"


def cases(prefix):
    return [name for name in R if name.startswith(prefix)]


@pytest.fixture(scope="module")
def medpar():
    data = load("medpar")
    stratum = (pd.factorize(data["provnum"], sort=True)[0] + 1) % 5
    return data.assign(w=1 + ((data.index + 1) * 7) % 11 + 3 * data["died"], stratum=stratum)


def clustered(n_clusters, size, treated, seed=0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(n_clusters), size)
    x, z = rng.normal(size=(2, len(g)))
    mu = np.exp(1 + 0.3 * x + rng.normal(0, 0.4, n_clusters)[g])
    y = rng.negative_binomial(2, 2 / (2 + mu))
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "treat": 1.0 * (g < treated)})


# CR2


@pytest.mark.parametrize("name", cases("cr2"))
def test_cr2_and_its_tests_are_clubsandwichs(name):
    r = R[name]
    family = {"theta": r["theta"]} if r["theta"] else {"family": "poisson"}
    fit = nb.fit(r["formula"], load(r["data"]), cluster=r["cluster"], **family)
    has_test = fit.df.notna().to_numpy()
    assert has_test.sum() == (2 if name == "cr2_dummies" else len(has_test))
    assert_allclose(fit.bse[has_test], np.array(r["se"])[has_test], rtol=1e-6)
    assert_allclose(fit.df[has_test], np.array(r["df"])[has_test], rtol=1e-6)
    test = fit.wald_test(np.eye(len(has_test))[r["joint"]])
    found = test.statistic, test.df_denom, test.pvalue
    assert_allclose(found, [r["f"], r["df_denom"], r["pvalue"]], rtol=1e-5)


def test_equal_clusters_of_two_arms_give_the_t_test_of_their_means():
    data = clustered(8, 10, 4)
    fit = nb.fit("y ~ treat", data, cluster="g", family="poisson", link="identity")
    means = data.groupby("g")["y"].mean()
    assert fit.tvalues["treat"] == pytest.approx(stats.ttest_ind(means[:4], means[4:]).statistic)


@pytest.mark.parametrize(("n_clusters", "size"), [(20, 15), (2, 100)])
def test_a_coefficient_that_rests_on_one_cluster_has_no_test_anywhere(n_clusters, size):
    fit = nb.fit("y ~ treat + x", clustered(n_clusters, size, 1), cluster="g")
    pairs = fit.emmeans("treat", at={"treat": [0, 1]}).pairs()
    missing = [
        fit.pvalues["treat"],
        *fit.conf_int().loc["treat"],
        *fit.conf_int(method="profile").loc["treat"],
        fit.t_test("treat").pvalue,
        fit.wald_test("treat").pvalue,
        fit.drop1().loc["treat", "pvalue"],
        fit.anova().loc["treat", "pvalue"],
        fit.get_margeff().pvalues["treat"],
        pairs["pvalue"].item(),
    ]
    assert np.isnan(missing).all()
    assert fit.pvalues["x"] < 1
    assert "treat: " in (text := " ".join(str(fit.summary()).split()))
    assert "rests on a single cluster" in text
    assert "(1): No test or interval exists for" in str(nb.compare(fit))


@pytest.mark.parametrize("fitter", [nb.fit, nb.hurdle, nb.zeroinfl])
def test_everything_downstream_uses_the_degrees_of_freedom(fitter):
    data = clustered(7, 60, 3).assign(y=lambda d: d["y"] * (d["z"] < 0.5))
    fit = fitter("y ~ treat + x", data, cluster="g")
    df, error, pvalue = fit.df["treat"], fit.bse["treat"], fit.pvalues["treat"]
    assert 2 < df < 6
    assert pvalue == pytest.approx(2 * stats.t.sf(abs(fit.params["treat"] / error), df))
    assert np.ptp(fit.conf_int().loc["treat"]) == pytest.approx(2 * stats.t.isf(0.025, df) * error)
    without = ". ~ . - treat" if fitter is nb.fit else ". ~ . - treat | ."
    tables = fit.drop1(), fit.wald_test_terms(), fit.update(without).add1("treat")
    tests = fit.t_test("treat"), fit.wald_test("treat"), fit.f_test("treat")
    assert_allclose(
        [t.pvalue for t in tests] + [t["pvalue"]["treat"] for t in tables], pvalue, 1e-5
    )
    assert pickle.loads(pickle.dumps(fit)).pvalues["treat"] == pvalue


@pytest.mark.parametrize("options", [{"cluster": "g"}, {"weights": "exp(z)"}], ids=str)
def test_a_prediction_has_the_degrees_of_its_contrast_however_many_rows_are_asked(options):
    data = clustered(9, 30, 3)
    fit = nb.fit("y ~ treat + x", data, **options)
    limits = fit.t_test(fit.model.exog[:2]).conf_int().to_numpy()
    assert_allclose(np.log(fit.get_prediction().conf_int()[:2]), limits, rtol=1e-9)
    assert_allclose(np.log(fit.get_prediction(data[:2]).conf_int()), limits, rtol=1e-9)


def test_many_clusters_come_near_the_exact_cr2_in_any_order_of_rows(monkeypatch):
    data = clustered(1500, np.arange(1500) % 7 + 1, 40)
    fit = nb.fit("y ~ treat + x + z", data, cluster="g")
    shuffled = nb.fit("y ~ treat + x + z", data.sample(frac=1, random_state=0), cluster="g")
    assert_allclose([shuffled.bse, shuffled.df], [fit.bse, fit.df], rtol=1e-7)
    monkeypatch.setattr("negbin.inference.cr2._FEWEST_EXACT", 2000)
    exact = fit.with_cov(cluster="g")
    assert_allclose(fit.bse, exact.bse, rtol=3e-4)
    assert_allclose(fit.df, exact.df, rtol=0.15)
    assert fit.df["treat"] == pytest.approx(exact.df["treat"], rel=0.01)


@pytest.mark.parametrize("levels", [8, 70])
def test_a_wide_design_comes_near_the_exact_cr2(monkeypatch, levels):
    data = clustered(14, np.arange(14) * 12 + 20, 3).assign(f=lambda d: d.index * 7 // 3 % levels)
    monkeypatch.setattr("negbin.inference.cr2._FREE_ENTRIES", np.inf)
    exact = nb.fit("y ~ treat + x + C(f)", data, cluster="g")
    expected = exact.bse, exact.df, exact.wald_test("treat, x").df_denom
    monkeypatch.setattr("negbin.inference.cr2._FREE_ENTRIES", -np.inf)
    monkeypatch.setattr("negbin.inference.cr2._MOST_WIDE_LEVERAGE", np.inf)
    wide = exact.with_cov(cluster="g")
    assert_allclose(wide.bse, expected[0], rtol=1e-6)
    assert_allclose(wide.df, expected[1], atol=1)
    assert wide.wald_test("treat, x").df_denom == pytest.approx(expected[2], abs=1)


def test_many_predictions_from_dummies_have_the_degrees_of_each_alone(monkeypatch):
    monkeypatch.setattr("negbin.inference.cr2._FREE_ENTRIES", -np.inf)
    data = clustered(30, 60, 10).assign(f=lambda d: d.index % 70, h=lambda d: d.index % 3)
    fit = nb.fit("y ~ treat + x + C(f) + C(h)", data, cluster="g")
    limits = fit.t_test(fit.model.exog[::97]).conf_int().to_numpy()
    assert_allclose(np.log(fit.get_prediction().conf_int()[::97]), limits, rtol=1e-9)


def test_many_columns_that_are_constant_within_clusters_keep_the_exact_df(monkeypatch):
    data = clustered(50, np.full(50, 40), 12).assign(f=lambda d: d.index % 19)
    traits = np.random.default_rng(1).normal(size=(50, 36))[data["g"]]
    data = data.join(pd.DataFrame(traits).add_prefix("z"))
    formula = "y ~ treat + C(f) + " + " + ".join(f"z{k}" for k in range(36))
    found = nb.fit(formula, data, cluster="g").df
    monkeypatch.setattr("negbin.inference.cr2._FREE_ENTRIES", np.inf)
    assert_allclose(found, nb.fit(formula, data, cluster="g").df)
    assert found["treat"] < 50 - 38


@pytest.mark.parametrize(("clusters", "rows"), [(12, 100), (900, 3)])
def test_a_sparse_factor_gives_the_cr2_of_its_dense_columns(clusters, rows):
    data = clustered(clusters, rows, 0).assign(f=lambda d: (d["g"] * 5 + d.index % 11) % 70)
    sparse = nb.fit("y ~ x + C(f)", data, cluster="g")
    dense = nb.Model(data["y"], sparse.model.exog).fit(cluster=data["g"])
    assert sparse.model.rows.matrices["mean"].sparse is not None
    assert_allclose([sparse.bse, sparse.df], [dense.bse, dense.df], rtol=1e-6)


@pytest.mark.parametrize("absorb", ["g", "year + g", "pair + g:half", "pair + year", "year"])
@pytest.mark.parametrize("family", ["nb2", "nb1"])
def test_absorbed_factors_give_the_cr2_of_their_dummies(absorb, family):
    data = clustered(8, np.arange(8) * 6 + 24, 3).assign(year=lambda d: d.index % 5)
    data = data.assign(pair=2 * data["g"] + data.index % 2, half=data.index % 3 == 0)
    dummies = " + ".join(":".join(f"C({n})" for n in f.split(":")) for f in absorb.split(" + "))
    options = {"cluster": "g", "family": family}
    ours = nb.fit("y ~ x + z", data, absorb=absorb, method="ml", **options)
    theirs = nb.fit(f"y ~ x + z + {dummies}", data, **options)
    assert_allclose([ours.bse, ours.df], [theirs.bse[["x", "z"]], theirs.df[["x", "z"]]], rtol=1e-5)


@pytest.mark.parametrize("family", ["nb2", "poisson"])
def test_intervals_cover_the_means_of_groups_that_are_absorbed_and_clustered(family):
    rng, g = np.random.default_rng(8), np.arange(2400) // 8
    a = rng.normal(0, 0.5, 300)[g]
    x = a + rng.normal(size=len(g))
    mu = 3 * np.exp(0.5 * x + a)
    data = {"y": rng.negative_binomial(1.5, 1.5 / (1.5 + mu)), "x": x, "g": g}
    limits = (
        nb.fit("y ~ x", data, absorb="g", cluster="g", family=family).get_prediction().conf_int()
    )
    assert 0.88 < ((limits[0] < mu) & (mu < limits[1])).mean() < 0.98


def test_beside_a_random_term_weights_have_a_mean_of_one_and_a_sandwich():
    data = clustered(12, 15, 5).assign(w=lambda d: np.exp(d["z"] / 2))
    small, large = (nb.fit("y ~ x + (1 | g)", data, weights=s * data["w"]) for s in (1e-3, 1e3))
    assert_allclose([small.params, small.bse], [large.params, large.bse], rtol=1e-6)
    assert (large.df == 11).all()
    assert "scaled to a mean of 1" in str(large.summary())
    as_given = nb.glm_nb("y ~ x + (1 | g)", data, weights=data["w"] / data["w"].mean())
    assert_allclose(as_given.params, large.params, rtol=1e-6)


def test_two_way_clusters_get_t_on_the_fewer_less_one():
    data = clustered(30, 12, 9).assign(year=lambda d: d.index % 12)
    fit = nb.fit("y ~ treat + x", data, cluster=["g", "year"])
    assert_allclose(fit.bse, fit.with_cov("cluster", cluster=["g", "year"]).bse)
    assert (fit.df == 11).all()
    assert "CR2 does not cover two-way clusters" in str(fit.summary())
    with pytest.raises(nb.NegbinError, match="CR2 does not cover"):
        fit.with_cov("CR2", cluster=["g", "year"])


# Weights


def test_the_scale_of_the_weights_changes_no_test(medpar):
    def answers(scale):
        fit = nb.fit("los ~ hmo + C(type)", medpar, weights=scale * medpar["w"])
        assert_allclose(fit.bse, fit.with_cov("HC1").bse)
        tables = fit.drop1(), fit.anova(), fit.add1("white"), nb.anova(fit, fit.update("~ hmo"))
        pvalues = np.concatenate([table["pvalue"].dropna() for table in tables])
        profile = fit.conf_int(method="profile", names="hmo").iloc[0]
        return [*fit.pvalues, *pvalues, *profile, fit.test_poisson().statistic]

    assert_allclose(answers(1e-3), answers(1e3), rtol=1e-4, atol=1e-12)


def test_weighted_degrees_of_freedom_follow_the_mean_leverage():
    data = clustered(1, 60, 0)
    fit = nb.fit("y ~ x", data, weights="exp(z)", family="poisson")
    x, w, mu = fit.model.exog, np.exp(data["z"].to_numpy()), fit.fittedvalues.to_numpy()
    influence = x @ np.linalg.inv(x.T * (w * mu) @ x)
    parts, hat = (w**2 * mu)[:, None] * influence**2, w * mu * np.vecdot(influence, x)
    assert_allclose(fit.df, 1 / (hat @ parts / parts.sum(0) - 1 / 60), rtol=1e-6)


@pytest.mark.parametrize("formula", ["los ~ 1", "los ~ died"])
def test_weighted_degrees_of_freedom_never_pass_those_of_students_t(medpar, formula, tmp_path):
    fit = nb.fit(formula, medpar, weights=np.full(len(medpar), 3.0))
    fit.save(tmp_path / "fit.json")
    for each in (fit, nb.load(tmp_path / "fit.json")):
        most = max(each.wald_test(name).df_denom for name in fit.params.index)
        assert each.df.max() == most == stats.ttest_1samp(medpar["los"], 0).df


def test_glm_nb_keeps_rs_errors_and_warns_where_they_mislead(medpar):
    with pytest.warns(nb.NegbinWarning, match="wrong for sampling weights"):
        assert (nb.glm_nb("los ~ hmo", medpar, weights="w").df == np.inf).all()
    with pytest.warns(nb.NegbinWarning, match="only 5 clusters"):
        assert (nb.glm_nb("los ~ hmo", medpar, cluster="stratum").df == np.inf).all()


# Tests of terms under a sandwich


@pytest.mark.filterwarnings("ignore::negbin.NegbinWarning")
@pytest.mark.parametrize("terms", ["C(type)", "0 + C(type)", "0 + urgent + C(type)"])
def test_llr_pvalue_under_a_sandwich_tests_equal_means_however_they_are_coded(medpar, terms):
    data = medpar.assign(urgent=1 * (medpar["type"] == 2))
    fit = nb.fit(f"los ~ {terms}", data, family="poisson", cov_type="HC0")
    stays = data.groupby("type")["los"]
    logs, precisions = np.log(stays.mean()), stays.size() * stays.mean() ** 2 / stays.var(ddof=0)
    wald = precisions @ (logs - np.average(logs, weights=precisions)) ** 2
    assert fit.llr_pvalue == pytest.approx(stats.chi2.sf(wald, 2), rel=1e-5, abs=0)


def test_a_table_says_why_a_term_has_no_test():
    quine = load("quine").assign(school=np.arange(146) % 4, day=np.arange(146) % 7)
    fit = nb.fit("Days ~ Eth + C(day)", quine, cluster="school")
    for table in (fit.drop1(), fit.anova(), fit.wald_test_terms()):
        assert list(table["pvalue"].isna()) == [False, True]
        assert "No Wald test exists for C(day): too few clusters" in str(table)
    assert "nan" not in nb.anova(fit.update("~ . - Eth"), fit).as_text()


def test_a_sequential_test_is_walds_in_the_model_that_ends_with_the_term(medpar):
    table = nb.fit("los ~ C(type) + hmo", medpar, cluster="provnum").anova()
    first = nb.fit("los ~ C(type)", medpar, cluster="provnum").wald_test_terms()
    assert_allclose(table[first.columns][:1], first, rtol=1e-6)
    assert set(table["test"]) == {"Wald F"}


@pytest.mark.parametrize(
    ("smaller", "larger", "hypothesis"),
    [
        ("los ~ I(type2 + type3)", "los ~ type2 + type3", "type2 = type3"),
        ("los ~ offset(log(w))", "los ~ log(w)", "log(w) = 1"),
        ("los ~ type", "los ~ type2 + type3", "type3 = 2 * type2"),
    ],
)
def test_nested_fits_are_tested_by_the_constraint_between_them(medpar, smaller, larger, hypothesis):
    fits = [nb.fit(formula, medpar, cluster="provnum") for formula in (smaller, larger)]
    assert nb.anova(*fits)["pvalue"][1] == pytest.approx(fits[1].t_test(hypothesis).pvalue)


def test_dropping_a_term_that_recodes_another_tests_the_same_hypothesis(medpar):
    with_, without = (
        nb.fit(f"los ~ {one} + C(type) + C(hmo)", medpar, cluster="provnum").drop1() for one in "10"
    )
    assert_allclose(without["pvalue"], with_["pvalue"], rtol=1e-6)


def test_the_test_of_the_poisson_model_is_divided_by_its_design_effect(medpar):
    plain = nb.fit("los ~ hmo", medpar)
    robust = plain.with_cov("HC0")
    test = robust.test_poisson()
    effect = (robust.theta_se / plain.theta_se) ** 2
    assert test.statistic == pytest.approx(plain.test_poisson().statistic / effect)
    assert "Rao-Scott" in test.title
    poisson = nb.fit("los ~ hmo", medpar, family="poisson", cov_type="HC0")
    assert nb.anova(poisson, robust)["statistic"][1] == pytest.approx(test.statistic)


# Surveys


@pytest.mark.parametrize("name", SURVEYS)
@pytest.mark.parametrize("is_partitioned", [False, True])
def test_a_survey_design_is_svyglms(medpar, name, is_partitioned):
    if is_partitioned:
        medpar = pytest.importorskip("dask.dataframe").from_pandas(medpar, npartitions=2)
    options = {"family": "quasipoisson", **SURVEYS[name]}
    fit, r = (
        nb.fit("los ~ hmo + white + age80", medpar, weights="w", **options),
        R[f"survey_{name}"],
    )
    assert_allclose([fit.params, fit.bse], [r["params"], r["se"]], rtol=1e-6)
    assert (fit.df == r["df"]).all()


def test_a_domain_keeps_its_design_in_every_refit(medpar):
    options = {"weights": "w", **SURVEYS["domain"]}
    small, large = (nb.fit(f, medpar, **options) for f in ("los ~ hmo", "los ~ hmo + white"))
    assert small.add1("white")["pvalue"].item() == pytest.approx(large.pvalues["white"])
    for start in (large, pickle.loads(pickle.dumps(large))):
        assert_allclose(start.update("~ hmo", data=medpar).bse, small.bse)


def test_a_stratum_with_one_cluster_is_named(medpar):
    data = medpar.assign(region=np.where(medpar["provnum"] == medpar["provnum"][0], "isle", "main"))
    with pytest.raises(nb.DataError, match="one cluster was sampled in stratum 'isle'"):
        nb.fit("los ~ hmo", data, cluster="provnum", strata="region")


# Time series


@pytest.fixture(scope="module")
def series():
    return nb.fit(SERIES, load("Seatbelts"), family="poisson")


def test_hac_is_neweywest_without_prewhitening(series):
    assert_allclose(series.with_cov("HAC", maxlags=5).bse, R["hac"]["five"], rtol=1e-6)
    assert_allclose(series.with_cov("HAC").bse, R["hac"]["chosen"], rtol=1e-6)
    fit = nb.glm_nb("DriversKilled ~ law + PetrolPrice", load("Seatbelts"), maxlags=12)
    assert_allclose(fit.bse, R["hac"]["nb"], rtol=1e-6)


@pytest.mark.parametrize("family", ["nb2", "quasipoisson"])
def test_a_profile_interval_follows_hac_at_any_scale_of_the_weights(family):
    for weight in (1e-4, 1e3):
        weights = weight * (1 + np.arange(192) % 3)
        fit = nb.fit(SERIES, load("Seatbelts"), family=family, weights=weights, maxlags=8)
        found, wald = (fit.conf_int(method=how, names=["law"]) for how in ("profile", "wald"))
        assert_allclose(found, wald, atol=0.1 * fit.bse["law"])


def test_the_summary_says_when_a_series_is_too_short_for_hac(series):
    short = nb.fit("y ~ trt", load("epil"), time="period")
    assert "With only 4 periods" in str(short.summary())
    assert "With only" not in str(series.with_cov("HAC").summary())


def test_repeated_times_give_driscoll_and_kraays_sandwich():
    fit = nb.fit("y ~ trt + lbase + V4", load("epil"), family="poisson", time="period", maxlags=1)
    assert_allclose(fit.bse, R["hac"]["panel"], rtol=1e-6)
    assert "Driscoll-Kraay" in str(fit.summary())


@pytest.mark.parametrize(
    "times",
    [
        np.arange(192),
        1969 + np.arange(192) / 12,
        5 * np.arange(192),
        pd.date_range("1969", periods=192, freq="MS"),
        pd.date_range("1969", periods=192, freq="QE").strftime("%Y-%m-%d"),
        pd.date_range("2020", periods=192, freq="W", tz="Europe/Berlin"),
        pd.date_range("2020", periods=192, freq="D", tz="Europe/Berlin"),
        pd.date_range("2020", periods=192, freq="h"),
        pd.period_range("1969", periods=192, freq="Q"),
        pd.period_range("1969", periods=192, freq="W"),
        pd.period_range("1969", periods=192, freq="M").strftime("%Y%m"),
        *(
            pd.period_range("1969-12-30", periods=192, freq=freq).strftime(layout).astype(kind)
            for freq, layout, kind in [
                ("M", "%Y%m", int),
                ("M", "%Y%m", float),
                ("M", "%Y.%m", float),
                ("M", "%Y%m01", int),
                ("Q", "%Y%q", int),
                ("Q", "%Y.%q", float),
                ("Y", "%Y12", int),
                ("D", "%Y%m%d", int),
                ("D", "%Y%j", int),
                ("W", "%Y%m%d", int),
                ("h", "%Y%m%d%H", int),
                ("min", "%Y%m%d%H%M", int),
            ]
        ),
        *(
            pd.date_range(first, periods=192, freq=freq).strftime("%y%m%d").astype(int)
            for first, freq in [("2018-11-01", "D"), ("2023", "D"), ("2018", "WOM-1MON")]
        ),
        (1700 + 2 * np.arange(192)) * 100 + 1,
        pd.date_range("1700", periods=192, freq="24MS"),
        200_000 + 50 * np.arange(192),
        200_001 + np.arange(192),
        20_011 + np.arange(192),
        1_900_000_000 + 3600 * np.arange(192),
    ],
    ids=lambda times: str(times[1]),
)
def test_lags_are_counted_across_gaps_in_any_kind_of_time(times):
    data = load("Seatbelts").assign(t=times).sample(150, random_state=1)
    plain = nb.fit(SERIES, data, family="poisson")
    scores = plain.model.exog * plain.resid_response.to_numpy()[:, None]
    lags = abs(np.subtract.outer(data.index.to_numpy(), data.index.to_numpy()))
    bread = plain.cov_params().to_numpy()
    expected = bread @ scores.T @ np.maximum(1 - lags / 5, 0) @ scores @ bread
    assert_allclose(plain.with_cov("HAC", time="t", maxlags=4).cov_params(), expected, rtol=1e-6)


@pytest.mark.parametrize("months", [2, 6])
def test_rounded_fractions_of_a_year_are_plain_numbers(months):
    years, month = np.divmod(np.arange(192), months)
    elapsed = np.round(years + (month + 0.5) / 12, 2)
    data = load("Seatbelts").assign(t=np.round(2001 + elapsed, 2), elapsed=elapsed)
    dated, plain = (nb.fit(SERIES, data, time=time, maxlags=3) for time in ("t", "elapsed"))
    assert_allclose(dated.bse, plain.bse, rtol=1e-8)


@pytest.mark.parametrize(("a_year", "spacing", "first"), [(52, 100, 1), (53, 100, 0), (2, 10, 1)])
def test_years_with_weeks_or_seasons_are_refused_as_times(a_year, spacing, first):
    years, rest = np.divmod(np.arange(192), a_year)
    data = load("Seatbelts").assign(t=(2001 + years) * spacing + rest + first)
    with pytest.raises(nb.DataError, match="'t' seems to hold a year and then a week"):
        nb.fit(SERIES, data, time="t")


def test_the_plot_of_autocorrelations_draws_rs(series):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    assert_allclose(
        series.plot.acf(ax=figure.subplots()).lines[0].get_ydata(), R["hac"]["acf"], 1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": ["spring", "autumn"] * 96}, "numbers or dates"),
        ({"time": np.ones(192)}, "at least two times"),
        ({"cov_type": "HAC", "maxlags": -1}, "maxlags must be"),
        ({"maxlags": 365}, "more than the 192 periods"),
        ({"time": np.arange(192), "cluster": "law"}, "keep cluster= alone"),
        ({"cov_type": "HC1", "maxlags": 2}, "would ignore maxlags="),
        ({"cov_type": "HAC", "cluster": "law"}, "would ignore cluster="),
        ({"cov_type": "CR2", "cluster": "rear", "strata": "law"}, "would ignore strata="),
        ({"cluster": ["rear", "front"], "strata": "law"}, "takes one grouping"),
    ],
)
def test_a_bad_design_is_refused_with_its_cause(series, options, message):
    with pytest.raises(nb.NegbinError, match=message):
        series.with_cov(**options)


# Quasi-Poisson


@pytest.mark.parametrize("name", cases("quasi"))
def test_a_quasi_poisson_fit_is_rs(name):
    r = R[name]
    fit = nb.glm_nb(r["formula"], load(r["data"]), family="quasipoisson")
    influence = fit.get_influence()
    found = {
        "scale": fit.scale,
        "se": fit.bse,
        "pvalues": fit.pvalues,
        "anova": fit.anova()["pvalue"],
        "drop1": fit.drop1()["pvalue"],
        "nested": nb.anova(fit, fit.update(r["add"]))["pvalue"][1],
        "prediction_se": fit.get_prediction().se[:3],
        "rstandard": influence.standard_deviance[:3],
        "rstudent": influence.student_resid[:3],
        "cooks": influence.cooks_d[:3],
        "dfbetas": influence.dfbetas.iloc[:3, 1],
    }
    for key, values in found.items():
        assert_allclose(values, r[key], rtol=1e-5, atol=1e-200, err_msg=key)
    limits = fit.conf_int(method="profile").iloc[1]
    assert_allclose(limits, r["profile"], atol=0.005 * fit.bse.iloc[1])
    assert f"quasipoisson family taken to be {r['scale']:.7g})" in str(fit.summary())


def test_the_scale_of_sampling_weights_changes_no_quasi_poisson_variance(medpar):
    options = {"family": "quasipoisson"}
    unit = nb.fit("los ~ hmo", medpar, weights="w / w.mean()", cov_type="nonrobust", **options)
    fit = nb.fit("los ~ hmo", medpar, weights="1000 * w", **options)
    assert_allclose(fit.scale, unit.scale)
    assert_allclose(fit.predict(which="variance"), unit.predict(which="variance"))
    assert_allclose(fit.get_influence().standard_resid, unit.get_influence().standard_resid)


def test_a_quasi_poisson_fit_has_a_variance_but_no_distribution():
    quine = load("quine")
    fit = nb.fit("Days ~ Eth", quine, family="quasipoisson")
    assert np.isnan([fit.llf, fit.aic, fit.bic]).all()
    assert_allclose(fit.predict(which="variance"), fit.scale * fit.fittedvalues)
    refused = (
        fit.simulate,
        fit.step,
        fit.test_zeros,
        fit.resid_quantile,
        lambda: fit.predict(which="prob"),
        lambda: fit.get_prediction().conf_int(obs=True),
        lambda: fit.drop1("bootstrap", 9),
        lambda: nb.hurdle("Days ~ Eth", quine, family="quasipoisson"),
    )
    for call in refused:
        with pytest.raises(nb.NegbinError, match=r"(?i)quasi"):
            call()
