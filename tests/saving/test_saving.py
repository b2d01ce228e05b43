"""A saved model answers as its fit does, holds no row, and survives a failed save."""

import json
import os
import warnings
from itertools import product

import numpy as np
import pandas as pd
import pytest
from crossing import CALLS, MODELS, NEW, answers, disagreements, table
from numpy.testing import assert_allclose
from scipy import stats

import negbin as nb
from negbin.families import NegativeBinomial

# What a loaded model must answer wherever its fit does. All else may ask for the rows.
PROMISED = """
    aic aicc alpha alpha_se bic bse conf_int converged cov_params delta_method df df_model df_resid
    evaluate f_test fixef get_distribution get_prediction glance irr llf llnull nobs params
    pearson_chi2 predict pvalues random random_sd ranef scale simulate
    icc r2 llr smooths edf t_test theta theta_se tidy tvalues
    wald_test wald_test_terms
""".split()  # noqa: SIM905

TABLES = {
    "regular": lambda: (table(), ""),
    "aliased": lambda: (table(), " + twin"),
    "unscaled": lambda: (table(), " + I(2000 + u) + I((2000 + u)^2)"),
    "separated": lambda: (table().assign(y=lambda d: d["y"].where(d["g"] != "c", 0)), ""),
    "poisson limit": lambda: (table().assign(y=lambda d: np.round(5 + d["x"] + 1.3 * d["u"])), ""),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def loaded(fit, path, **functions):
    fit.save(path)
    return nb.load(path, functions)


CASES = [
    *product(MODELS, ["regular"]),
    *product(
        ["nb2", "sqrt_link", "clustered", "hurdle", "absorbed", "random_intercept"],
        list(TABLES)[1:],
    ),
]


@pytest.mark.parametrize(("model", "condition"), CASES)
def test_a_loaded_model_gives_the_numbers_of_its_fit_or_asks_for_the_rows(model, condition, path):
    data, terms = TABLES[condition]()
    fit = MODELS[model].fit(data.reset_index(drop=True), terms, offset="o")
    copy = loaded(fit, path)
    assert str(copy.summary()) == str(fit.summary())
    found = answers(copy)
    asks = {name for name in found if "a saved model holds none" in str(found[name])}
    expected = answers(fit, [name for name in found if name in PROMISED or name not in asks])
    if '"by coefficient"' in path.read_text():
        # These use the smallest degrees of freedom.
        assert_allclose(copy.get_prediction(NEW).se, fit.get_prediction(NEW).se, 1e-10)
        del expected["get_prediction"]
        if condition == "unscaled":
            # On such columns a differenced gradient is too rough to pass for one coefficient's.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "A saved model has no rows")
                of_copy, of_fit = (CALLS["delta_method"](each).tidy() for each in (copy, fit))
            assert_allclose(of_copy["std_error"], of_fit["std_error"], 1e-10)
            del expected["delta_method"]
    expected = {
        name: value
        for name, value in expected.items()
        if name not in asks or not isinstance(value, Exception)
    }
    expected.pop("vif", None)  # It is as ill-conditioned as the columns that it describes.
    assert not list(disagreements(found, expected, 1e-10))
    assert str(loaded(copy, path).summary()) == str(fit.summary())


def test_a_new_contrast_of_a_cr2_fit_uses_the_smallest_degrees_of_freedom_and_says_so(path):
    fit = MODELS["clustered"].fit(table())
    copy = loaded(fit, path)
    assert_allclose(copy.t_test("x").pvalue, fit.pvalues["x"], 1e-10)
    with pytest.warns(nb.NegbinWarning, match="smallest of any coefficient"):
        test = copy.t_test("x + g[T.b]")
    assert_allclose(test.pvalue, 2 * stats.t.sf(abs(test.statistic), fit.df.min()), 1e-10)


@pytest.mark.parametrize(("n", "more"), [(20, ""), (300, "+ poly(w, 9)"), (20_000, "")])
def test_sampling_weights_keep_their_degrees_of_freedom(n, more, path):
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.uniform(1, 3, (n, 4)), columns=list("xzuw"))
    counts = rng.negative_binomial(2, 0.2, n)
    fit = nb.fit(f"y ~ x + z + u {more}", data.assign(y=counts), weights="w")
    copy = loaded(loaded(fit, path), path)
    assert_allclose(*(each.get_prediction(data[:5]).summary_frame() for each in (copy, fit)), 1e-10)
    assert_allclose(*(each.wald_test("x = z, u = 1").df_denom for each in (copy, fit)), 1e-10)


def test_a_loaded_model_of_absorbed_effects_alone_has_the_intervals_of_its_fit(path):
    fit = nb.fit("y ~ 1", table(), absorb="g", cluster="site")
    limits = [each.get_prediction(table()[:3]).conf_int() for each in (loaded(fit, path), fit)]
    assert np.isfinite(limits).all()
    assert_allclose(*limits, 1e-10)


def test_a_loaded_model_with_absorbed_effects_has_walds_interval_for_theta(path):
    fit = MODELS["absorbed_clustered"].fit(table())
    assert_allclose(loaded(fit, path).theta_conf_int(), fit.theta_conf_int(), 1e-10)


def test_a_clustered_model_of_absorbed_effects_alone_is_saved(path):
    fit = nb.fit("y ~ 1", table(), absorb="g", cluster="site")
    assert str(loaded(fit, path).summary()) == str(fit.summary())


def test_a_file_holds_no_value_or_label_of_a_row(path):
    rng, n = np.random.default_rng(0), 2_000
    data = pd.DataFrame(rng.normal(size=(n, 26)), [f"SECRET{i}" for i in range(n)]).add_prefix("x")
    data = data.assign(g=rng.choice(list("abcd"), n), unit=np.arange(n) % 50, ssn="SECRET")
    data["x0"] += 1e5
    data["y"] = np.where(data["g"] == "d", 0, rng.negative_binomial(2, 0.3, n))
    with pytest.warns(nb.SeparationWarning, match="SECRET"):
        fit = nb.fit("y ~ g + " + " + ".join(data.columns[:26]), data, cluster="unit")
    fit.save(path)
    assert len(fit.params) == 30
    assert path.stat().st_size < 50_000
    assert "SECRET" not in path.read_text()
    assert not any(repr(value) in path.read_text() for value in data["x1"].tolist())


def test_a_separated_zero_part_keeps_only_the_edges_of_its_cone(path):
    data = table().assign(y=lambda d: np.where(d["z"] > 0, 0, d["y"] + 1))
    with pytest.warns(nb.SeparationWarning):
        fit = nb.hurdle("y ~ x | z", data)
    assert loaded(fit, path).params.equals(fit.params)
    assert len(json.loads(path.read_text())["model"]["plateau"]["cone"]) <= 2


def test_a_model_from_arrays_and_one_from_dask_are_saved_too(path):
    fit = nb.Model(table()["y"], table()[["x", "w"]], exposure=table()["w"]).fit()
    assert_allclose(
        loaded(fit, path).predict([[1, 2]], exposure=3), fit.predict([[1, 2]], exposure=3)
    )
    split = pytest.importorskip("dask.dataframe").from_pandas(table(), 2, sort=False)
    copy = loaded(fit := nb.fit("y ~ scale(x) + g", split), path)
    assert_allclose(copy.predict(split).compute(), fit.fittedvalues.compute(), 1e-10)


def test_functions_of_the_users_are_named_by_save_and_passed_to_load(path):
    def mine(values):
        return values**2

    fit = nb.fit("y ~ mine(x)", table())
    with pytest.warns(nb.NegbinWarning, match="functions={'mine'"):
        fit.save(path)
    with pytest.raises(nb.FormulaError, match="'mine'"):
        nb.load(path)
    assert_allclose(nb.load(path, functions={"mine": mine}).predict(NEW), fit.predict(NEW))


def test_a_family_of_the_users_is_passed_to_load(path):
    class Mine(NegativeBinomial):
        title = "Mine"

    fit = nb.hurdle("y ~ x", table(), family=Mine())
    with pytest.warns(nb.NegbinWarning, match="'Mine'"):
        fit.save(path)
    with pytest.raises(nb.ModelFileError, match="family of your own"):
        nb.load(path)
    assert_allclose(nb.load(path, {"Mine": Mine()}).predict(NEW), fit.predict(NEW))


def test_a_failed_save_leaves_the_earlier_file_whole(path, monkeypatch):
    nb.fit("y ~ x", table()).save(path)
    path.chmod(0o600)
    before, other = path.read_bytes(), nb.fit("y ~ z", table())

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match=r"No space.*model\.json"):
            other.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    other.save(path)
    assert path.stat().st_mode & 0o777 == 0o600 or os.name == "nt"


@pytest.mark.parametrize("model", ["nb2", "poisson", "hurdle", "zeroinfl", "dispersion"])
def test_on_the_fitted_rows_evaluate_gives_the_fits_own_statistics(model):
    fit = MODELS[model].fit(table(), freq_weights="f", exposure="w")
    scores = fit.evaluate(table())
    assert_allclose(scores[["nobs", "llf"]], [fit.nobs, fit.llf])
    assert_allclose(scores["pearson_dispersion"], fit.pearson_chi2 / fit.nobs)
    if model == "poisson":  # Its score equations make it calibrated, an offset aside.
        scores = MODELS[model].fit(table()).evaluate(table())
        assert_allclose(scores[["observed_to_expected", "calibration_slope"]], 1)


def test_held_out_scores_are_scipys_and_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    fit, new = nb.fit("y ~ x + g", table()[:100]), table()[100:]
    mean, y, theta = fit.predict(new), new["y"], fit.theta
    law = stats.nbinom(theta, theta / (theta + mean))
    slope = sm.GLM(y, sm.add_constant(np.log(mean)), sm.families.Poisson()).fit().params.iloc[1]
    expected = {
        "llf": law.logpmf(y).sum(),
        "deviance": sm.families.NegativeBinomial(alpha=1 / theta).deviance(y, mean),
        "rmse": np.sqrt(((y - mean) ** 2).mean()),
        "observed_to_expected": y.sum() / mean.sum(),
        "calibration_slope": slope,
        "expected_zeros": law.pmf(0).sum(),
    }
    gaps = pd.concat([new, new[:1].assign(y=np.nan), new[:1].assign(g="new")], ignore_index=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.DataWarning)
        scores = fit.evaluate(gaps, unseen="nan")
    assert_allclose(scores[list(expected)], list(expected.values()), 1e-7)
    assert scores["n_dropped"] == 2
    with pytest.raises(nb.DataError, match="no column 'y'"):
        fit.evaluate(new.drop(columns="y"))


@pytest.mark.parametrize(
    ("formula", "options", "n_levels"),
    [
        ("y ~ x + (1 | a/b)", {}, 12),
        ("y ~ x + (1 + x || a) + (1 | b)", {"information": "expected"}, 12),
        ("y ~ x + (1 | b)", {"absorb": "a", "dispersion": "~ (1 | b)"}, 12),
        ("y ~ x + I(a + b)", {"absorb": "a + b", "cov_type": "HC1"}, 150),
        ("y ~ x", {"absorb": "a + b", "family": "poisson"}, 1_200),
    ],
)
@pytest.mark.filterwarnings("ignore::negbin.NegbinWarning")
def test_every_form_of_effects_keeps_its_predictions_and_their_errors(
    formula, options, n_levels, path
):
    rng, n = np.random.default_rng(2), 6 * n_levels + 400
    data = pd.DataFrame(rng.integers(0, n_levels, (n, 2)), columns=["a", "b"]).assign(
        x=rng.normal(size=n)
    )
    effects = rng.normal(0, 0.5, (2, n_levels))
    mu = np.exp(
        0.3 * data["x"] + effects[0, data["a"]] + effects[1, data["b"]] + (n_levels > 1_000)
    )
    fit = nb.fit(formula, data.assign(y=rng.negative_binomial(4, 4 / (4 + mu))), **options)
    new = data[:20].assign(b=np.roll(data["b"][:20], 1))
    found, expected = (
        each.get_prediction(new).summary_frame() for each in (loaded(fit, path), fit)
    )
    assert expected["mean_se"].notna().sum() > 10
    assert_allclose(found, expected, 1e-10)


@pytest.mark.parametrize("function", [nb.fit, nb.glm_nb])
def test_a_thin_plate_smooth_is_saved_only_on_request(function, path):
    fit = function("y ~ s(x, k=5) + s(u, z, k=6) + (1 | site)", table())
    with pytest.raises(nb.NegbinError, match=r'thin-plate.*bs="cr".*te\(\)'):
        fit.save(path)
    assert not path.exists()
    fit.save(path, keep_values=True)
    copy = nb.load(path)
    assert str(copy.summary()) == str(fit.summary())
    assert_allclose(copy.get_prediction(NEW).se, fit.get_prediction(NEW).se, 1e-10)
    assert_allclose(copy.predict(NEW, "terms"), fit.predict(NEW, "terms"), 1e-10)


def test_a_surface_takes_under_fifty_kilobytes(tmp_path):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(size=(2, 400))
    fit = nb.fit("y ~ te(x, z)", {"y": rng.poisson(rng.gamma(3, 1 + x * z)), "x": x, "z": z})
    fit.save(tmp_path / "surface.json")
    assert (tmp_path / "surface.json").stat().st_size < 50_000
