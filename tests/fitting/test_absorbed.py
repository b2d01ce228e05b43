"""Absorbed effects against fixest, and against the same model with dummies."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import load, reference

import negbin as nb
from negbin.fitting.effects import schur, system

FIXEST = reference("groups")["absorbed"]


def panel(seed=0, firms=30, years=5, level=1.5):
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(firms * years), years)
    x, z, size = rng.normal(size=(3, len(firm)))
    mu = np.exp(level + 0.5 * rng.normal(size=firms)[firm] + 0.1 * year + 0.4 * x)
    y = rng.negative_binomial(1.5, 1.5 / (1.5 + mu))
    return pd.DataFrame({"y": y, "x": x, "z": z, "firm": firm, "year": year, "w": np.exp(size / 3)})


def both(terms, data, absorb, **options):
    """The absorbed fit, and the fit whose dummies come first, so that covariates are aliased."""
    dummies = [f"C({name})" for name in absorb.split(" + ")]
    options = {"cov_type": None if "cluster" in options else "nonrobust"} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.SeparationWarning)
        return (
            nb.fit(f"y ~ {terms}", data, absorb=absorb, method="ml", **options),
            nb.fit(f"y ~ {' + '.join(dummies)} + {terms}", data, **options),
        )


def assert_same(absorbed, dummies, rtol=1e-6):
    names = absorbed.params.index
    assert absorbed.converged
    finite = [fit.params[names].replace([-np.inf, np.inf], np.nan) for fit in (absorbed, dummies)]
    assert_allclose(*finite, rtol, 1e-9)
    assert_allclose(absorbed.bse, dummies.bse[names], rtol)
    counts = dummies.fittedvalues.notna()
    assert_allclose(absorbed.fittedvalues[counts], dummies.fittedvalues[counts], rtol, 1e-9)
    for name in ("llf", "aic", "bic", "llnull", "nobs", "df_model", "df_resid", "pearson_chi2"):
        assert getattr(absorbed, name) == pytest.approx(getattr(dummies, name), rtol), name
    assert absorbed.separated == [name for name in dummies.separated if name in names]
    assert absorbed.aliased == [name for name in dummies.aliased if name in names]


@pytest.mark.parametrize("case", FIXEST.values(), ids=FIXEST)
def test_a_fit_equals_fixests(case):
    options = {"absorb": case["absorb"], "method": "ml", "cov_type": "nonrobust"}
    fit = nb.fit(case["formula"], load(case["data"]), **options)
    assert fit.llf == pytest.approx(case["llf"], abs=1e-6)
    assert fit.theta == pytest.approx(case["theta"], rel=1e-5)
    assert_allclose(np.sort(fit.params), np.sort(case["params"]), atol=1e-5)
    assert_allclose(np.sort(fit.bse), np.sort(case["bse"]), rtol=1e-5)
    assert_allclose(fit.fittedvalues[case["rows"]], case["fitted"], rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"theta": 2.0},
        {"family": "poisson"},
        {"family": "nb1"},
        {"family": "nbp"},
        {"dispersion": "~ z"},
        {"weights": "w", "offset": "z"},
        {"exposure": "w"},
        {"freq_weights": "year"},
        {"information": "expected"},
        {"cov_type": "corrected"},
        {"cov_type": "HC1", "weights": "w"},
        {"cov_type": "HC3", "information": "expected"},
        {"cluster": "firm"},
        {"cluster": "year", "family": "nb1"},
    ],
    ids=str,
)
def test_a_fit_equals_the_one_with_dummies(options):
    absorbed, dummies = both("x + z", panel(), "firm + year", **options)
    assert_same(absorbed, dummies)
    if "dispersion" not in options:
        assert_allclose(*([fit.theta, fit.theta_se] for fit in (absorbed, dummies)), rtol=1e-6)


def awkward(seed):
    """Few rows, sparse counts, factors that split or depend on each other, and odd columns."""
    rng = np.random.default_rng(seed)
    n = rng.choice([40, 100])
    data = pd.DataFrame({g: rng.integers(n // rng.choice([5, 10, 20]), size=n) for g in "fgh"})
    if rng.random() < 0.3:
        data["g"] += 100 * (data["f"] % 2)
    if rng.random() < 0.3:
        data["h"] = data["f"] + data["g"]
    data["x"], data["rare"] = rng.normal(size=n), 1.0 * (rng.random(n) < 0.08)
    data["c"] = rng.normal(size=n)[data["f"]] if rng.random() < 0.3 else rng.normal(2000, 1, n)
    eta = rng.choice([-1, 1, 6]) + rng.normal(size=n)[data["f"]] + data["x"] / 2
    data["y"] = rng.poisson(np.exp(eta) * rng.gamma(2, 1 / 2, n))
    return data, " + ".join("fgh"[: rng.integers(1, 4)])


@pytest.mark.parametrize("seed", range(25))
def test_awkward_designs_equal_the_fit_with_dummies(seed):
    assert_same(*both("x + rare + c", *awkward(seed)), rtol=1e-5)


def test_groups_that_are_not_connected_each_lose_a_degree_of_freedom():
    data = panel().assign(year=lambda d: d["year"] + 10 * (d["firm"] % 3))
    absorbed, dummies = both("x", data, "firm + year")
    assert_same(absorbed, dummies)
    assert absorbed.df_resid == 150 - 1 - (30 + 15 - 3)
    assert (absorbed.fixef["year"][[0, 10, 20]] == 0).all()
    across = absorbed.predict(pd.DataFrame({"x": 0, "firm": [0, 0], "year": [1, 11]}))
    assert across.isna().tolist() == [False, True]


def test_age_period_and_cohort_lose_one_more_degree_of_freedom():
    data = panel(firms=12, years=12).assign(cohort=lambda d: d["year"] - d["firm"])
    absorbed, dummies = both("x", data, "firm + year + cohort")
    assert_same(absorbed, dummies)
    assert absorbed.df_model == 1 + (12 + 12 + 23 - 3) - 1
    effects = sum(values[data[name]].to_numpy() for name, values in absorbed.fixef.items())
    assert_allclose(np.exp(effects + absorbed.params["x"] * data["x"]), dummies.fittedvalues)


@pytest.mark.parametrize("products", [(1e9, 1e9), (1e9, 0), (0, 0)], ids=["lu", "cg", "unformed"])
def test_each_way_of_solving_for_the_effects_gives_the_dummy_fit(monkeypatch, products):
    monkeypatch.setattr(system, "DENSE_LEVELS", 1)
    monkeypatch.setattr(schur, "_MOST_TO_FORM", products[0])
    monkeypatch.setattr(schur, "_PRODUCTS_TO_FACTOR", products[1])
    data = panel(firms=60, years=6)
    data["plant"] = (data["firm"] + data["year"] // 2) // 2
    absorbed, dummies = both("x + z", data, "firm + plant + year")
    assert_same(absorbed, dummies)
    errors = [fit.get_prediction().se for fit in (pickle.loads(pickle.dumps(absorbed)), dummies)]
    assert_allclose(*errors, rtol=1e-6)


def test_many_levels_satisfy_the_score_equations():
    data = panel(firms=30_000, years=3)
    fit = nb.fit("y ~ x", data, absorb="firm + year")
    score = fit.resid_response / (1 + fit.fittedvalues / fit.theta)
    assert abs(score.groupby(data["firm"]).sum()).max() < 1e-7
    assert abs(score @ data["x"]) < 1e-6


def test_memory_grows_with_the_rows_and_not_with_the_pairs_of_levels():
    def peak(workers):
        data = panel(firms=workers, years=3, level=4)
        data["plant"] = np.random.default_rng(0).integers(workers // 5, size=len(data))
        tracemalloc.start()
        try:
            nb.fit("y ~ x", data, absorb="firm + plant").summary()
            return tracemalloc.get_traced_memory()[1] / len(data)
        finally:
            tracemalloc.stop()

    assert peak(30_000) < 1.2 * peak(7_500) < 1_000


def test_fixef_holds_the_dummies_coefficients():
    absorbed, dummies = both("x", panel(), "firm + year")
    params = dummies.params
    firms = params["Intercept"] + np.append(0, params.filter(like="firm"))
    assert_allclose(absorbed.fixef["firm"], firms, atol=1e-7)
    assert_allclose(absorbed.fixef["year"], np.append(0, params.filter(like="year")), atol=1e-7)


def test_an_interaction_is_the_factor_of_its_cells():
    data = panel(years=8).assign(half=lambda d: d["year"] // 4)
    fit = nb.fit("y ~ x", data, absorb="firm:half + year")
    cells = nb.fit("y ~ x", data.assign(cell=2 * data["firm"] + data["half"]), absorb="cell + year")
    assert fit.llf == pytest.approx(cells.llf)
    assert fit.fixef["firm:half"].loc[3, 1] == pytest.approx(cells.fixef["cell"][7])
    assert_allclose(fit.predict(data.tail(5)), cells.fittedvalues.tail(5))


def test_a_factor_in_the_formula_keeps_its_reference_level():
    for formula in ("y ~ C(year)", "y ~ 0 + C(year)"):
        names = nb.fit(formula, panel(years=3), absorb="firm").params.index
        assert names.tolist() == ["C(year)[T.1]", "C(year)[T.2]"]


def test_effects_alone_can_be_fitted():
    absorbed, dummies = both("1", panel(), "firm + year")
    assert_same(absorbed, dummies)
    assert "No Coefficients" in absorbed.summary().as_text()


def test_groups_of_zeros_are_set_aside_without_a_warning_and_counted():
    data = panel().assign(y=lambda d: d["y"].where(d["firm"] > 2, 0))
    fit = nb.fit("y ~ x", data, absorb="firm + year")
    without = nb.fit("y ~ x", data[data["firm"] > 2], absorb="firm + year")
    assert_allclose([*fit.params, *fit.bse, fit.llf], [*without.params, *without.bse, without.llf])
    assert np.isneginf(fit.fixef["firm"][:3]).all()
    assert (fit.predict(data.head(15)) == 0).all()
    assert "3 of firm, with 15 rows" in " ".join(fit.summary().as_text().split())
    assert_same(*both("x", data, "firm + year"))


def test_a_covariate_that_the_effects_explain_is_aliased():
    data = panel().assign(age=lambda d: 1e3 * np.sin(d["firm"]) + d["year"] / 7)
    fit = nb.fit("y ~ age + x", data, absorb="firm + year")
    assert fit.aliased == ["age"]
    assert_allclose(fit.predict(data), fit.fittedvalues)
    assert_same(*both("age + x", data, "firm + year"))


def test_a_covariate_that_separates_only_with_the_effects_is_found():
    data = panel()
    data["s"] = np.cos(data["firm"]) + data["year"] + (data["y"] == 0) * (data["firm"] < 15)
    with pytest.warns(nb.SeparationWarning, match="no finite estimate exists for s"):
        fit = nb.fit("y ~ x + s", data, absorb="firm + year")
    assert fit.params["s"] == -np.inf
    assert_same(*both("x + s", data, "firm + year"))


def test_zeros_that_alone_link_two_sets_of_groups_are_separated():
    data = panel().assign(year=lambda d: d["year"] + 10 * (d["firm"] % 2))
    data.loc[150] = data.loc[0].to_dict() | {"y": 0, "year": 11}
    with pytest.warns(nb.SeparationWarning, match=r"effects can fit 1 of the zero .*rows 150"):
        fit = nb.fit("y ~ x", data, absorb="firm + year")
    assert fit.fittedvalues[150] == 0
    assert_same(*both("x", data, "firm + year"))


def test_the_default_covariance_is_corrected_for_degrees_of_freedom():
    fit = nb.fit("y ~ x", panel(years=3, level=3), absorb="firm", method="ml")
    assert_allclose(fit.bse, fit.with_cov(cov_type="nonrobust").bse * np.sqrt(90 / (90 - 31)))
    text = " ".join(fit.summary().as_text().split())
    assert "corrected for degrees of freedom" in text
    assert "theta is biased upward" in text


def test_a_poisson_fit_is_corrected_by_pearsons_statistic():
    fit = nb.fit("y ~ x", panel(level=3), absorb="firm", family="poisson")
    scale = fit.pearson_chi2 / fit.df_resid
    assert_allclose(fit.bse, fit.with_cov(cov_type="nonrobust").bse * np.sqrt(scale))
    assert "biased" not in fit.summary().as_text()


def small_panel(seed):
    rng = np.random.default_rng(seed)
    g, (x, z) = np.arange(40) // 8, rng.normal(size=(2, 40))
    mu = np.exp(1 + 0.5 * x + rng.normal(0, 0.5, 5)[g])
    return pd.DataFrame({"y": rng.negative_binomial(2, 2 / (2 + mu)), "x": x, "z": z, "g": g})


def fits_with_and_without_dummies(fit, data, zero="", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.NegbinWarning)
        return (
            fit(f"y ~ x{zero}", data, absorb="g", method="ml", cov_type="nonrobust", **options),
            fit(f"y ~ x + C(g){zero}", data, **options),
        )


@pytest.mark.parametrize("seed", [*range(20, 26), 107, 115])
@pytest.mark.parametrize("options", [{"dispersion": "~ z"}, {"family": "nb1"}], ids=str)
def test_small_data_reach_the_peak_that_dummies_do(seed, options):
    absorbed, dummies = fits_with_and_without_dummies(nb.fit, small_panel(seed), **options)
    assert absorbed.llf == pytest.approx(dummies.llf, abs=1e-6)
    assert absorbed.params["x"] == pytest.approx(dummies.params["x"], abs=1e-4)


@pytest.mark.parametrize("lowest", [None, 0, 1], ids=["regular", "zeros", "ones"])
@pytest.mark.parametrize("fit", [nb.truncated, nb.hurdle, nb.zeroinfl])
def test_a_model_for_zeros_absorbs_in_its_count_part(fit, lowest):
    data = panel(firms=12, years=25).rename(columns={"firm": "g"})
    data["y"] *= np.random.default_rng(1).random(len(data)) > 0.3
    if lowest is not None:
        data["y"] = data["y"].where(data["g"] != 3, data["y"].clip(upper=lowest))
    if fit is nb.truncated:
        data = data[data["y"] > 0]
    absorbed, dummies = fits_with_and_without_dummies(
        fit, data, "" if fit is nb.truncated else " | z"
    )
    names = absorbed.params.index
    assert absorbed.converged
    assert (absorbed.llf, absorbed.aic) == pytest.approx((dummies.llf, dummies.aic), abs=1e-6)
    assert_allclose(absorbed.params, dummies.params[names], rtol=1e-5)
    assert_allclose(absorbed.bse, dummies.bse[names], rtol=1e-5)
    robust = [each.with_cov("HC0").bse[names] for each in (absorbed, dummies)]
    assert_allclose(*robust, rtol=1e-5)
    others = data[data["g"] != 3]
    errors = [each.get_prediction(others).se for each in (absorbed, dummies)]
    assert_allclose(*errors, rtol=1e-5)
    if lowest == 1 and fit is not nb.zeroinfl:
        assert absorbed.fixef["g"][3] == -np.inf
        assert "too low for a finite effect: 1 of g" in " ".join(str(absorbed.summary()).split())


@pytest.mark.parametrize("share", [1.0, 0.6])
def test_conjugate_gradients_on_a_gravity_model_give_the_fit_with_dummies(share, monkeypatch):
    monkeypatch.setattr("negbin.fitting.effects.system.DENSE_LEVELS", 0)
    monkeypatch.setattr("negbin.fitting.effects.system.narrow_order", lambda *_: None)
    rng = np.random.default_rng(0)
    origin, destination, year = np.indices((6, 6, 6)).reshape(3, -1)
    x = rng.normal(size=len(year))
    data = pd.DataFrame({"a": 6 * origin + year, "b": 6 * destination + year, "x": x})
    data = data.assign(pair=6 * origin + destination, y=rng.poisson(20 * np.exp(0.3 * x)))
    data = data[rng.random(len(data)) < share]
    assert_same(*both("x", data, "a + b + pair", family="poisson"))


def test_workers_who_rotate_through_firms_get_a_factored_schur_complement():
    data = panel(firms=2_000, years=20).eval("plant = index % 1_501")
    fit = nb.fit("y ~ x", data, absorb="firm + year + plant", family="poisson")
    assert isinstance(fit._fit.estimate.effects.system.schur, schur.SparseSchur)
    assert abs(fit.resid_response.groupby(data["plant"]).sum()).max() < 1e-6
