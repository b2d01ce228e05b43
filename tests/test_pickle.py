"""A pickled fit holds only what it used, and takes `data=` for the rest."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from crossing import MODELS, answers, disagreements, table
from numpy.testing import assert_allclose
from support import TESTS

import negbin as nb

ODD = 1234.56789


def again(fit):
    return pickle.loads(pickle.dumps(fit))


@pytest.fixture(scope="module")
def data():
    """Secrets stand in an unused column, and in every part of the rows outside the subset."""
    outside = (
        table().head(6).assign(x=ODD, w=ODD, g="SECRET", keep=False).rename("SECRET {}".format)
    )
    rows = pd.concat([outside, table().assign(keep=True)]).assign(ssn="SECRET")
    return rows.assign(unit=np.where(rows["keep"], rows["site"].astype(str), "SECRET"))


CALLS = {
    "names": lambda d: nb.fit(
        "y ~ ns(u, 3) + x + g", d, subset="keep", weights="w", cluster="unit"
    ),
    "series": lambda d: nb.fit("y ~ x + C(g)", d, subset=d.keep, exposure=d.w, cluster=d.unit),
    "arrays": lambda d: nb.fit(
        "y ~ x", d, subset=d.keep.values, offset=d.w.values / 1e3, cluster=d.unit.values
    ),
    "relevel": lambda d: nb.fit("y ~ relevel(g, 'b')", d, subset="keep"),
    "categories": lambda d: nb.fit("y ~ x + g", d.astype({"g": "category"}), subset="keep"),
    "zero weights": lambda d: nb.hurdle("y ~ x + g", d.reset_index(), freq_weights="1 * keep"),
    "with_cov": lambda d: nb.fit("y ~ x", d, subset="keep").with_cov(cluster=["unit", d.g]),
    "survey": lambda d: nb.fit("y ~ x", d, subset="keep", weights="w", strata="g"),
    "absorbed": lambda d: nb.fit("y ~ x", d, subset="keep", absorb="unit"),
    "random": lambda d: nb.fit("y ~ x + (1 | unit)", d, subset="keep"),
    "model": lambda d: nb.Model(d.y, d[["x", "w"]], subset=d.keep).fit(cluster=d.unit),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_pickle_has_no_unused_column_or_row(data, name):
    fit = CALLS[name](data)
    summary = str(fit.summary())
    for held in (fit, fit.model, fit.get_influence(), fit.get_prediction(), again(fit)):
        packed = pickle.dumps(held)
        assert b"SECRET" not in packed
        assert np.float64(ODD).tobytes() not in packed
    assert again(fit.get_prediction(None, "prob", y_values=2)).se.equals(
        fit.get_prediction(None, "prob", y_values=2).se
    )
    assert str(again(fit).summary()) == summary
    assert_allclose(again(fit.get_influence()).hat_diag, fit.get_influence().hat_diag)


@pytest.mark.parametrize("model", ["nb2", "clustered", "hurdle", "absorbed"])
def test_a_pickled_fit_answers_as_the_fit_does_unless_it_needs_another_column(model):
    pytest.importorskip("matplotlib")
    fit = MODELS[model].fit(table(), subset="u > -1", exposure=table()["w"])
    found, expected = answers(again(fit)), answers(fit)
    lacking = {name for name in found if "a pickled fit keeps only" in str(found[name])}
    assert lacking <= {"add1", "step", "with_cov", "empirical_bayes"}
    expected = {name: value for name, value in expected.items() if name not in lacking}
    assert not list(disagreements(found, expected, 1e-9))


@pytest.mark.parametrize("name", ["names", "series", "arrays", "survey"])
@pytest.mark.parametrize("passed", [lambda d: d, lambda d: d[::-1]], ids=["as it was", "reversed"])
def test_data_gives_a_pickled_fit_the_other_columns(data, name, passed):
    fit = CALLS[name](data)
    opened, given = again(fit), passed(data)
    with pytest.raises(nb.DataError, match="data="):
        opened.add1("z")
    assert_allclose(opened.add1("z", data=given)["statistic"], fit.add1("z")["statistic"], 1e-6)
    assert_allclose(opened.update("~ . + z", data=given).bse, fit.update("~ . + z").bse, 1e-6)
    assert_allclose(
        opened.with_cov(cluster="f", data=given).bse, fit.with_cov(cluster="f").bse, 1e-6
    )
    if name != "survey":
        assert_allclose(opened.step("~ . + z", data=given).bse, fit.step("~ . + z").bse, 1e-6)


def test_a_pickled_fit_keeps_the_knots_and_clusters_of_the_fit(data):
    fit = nb.fit("y ~ ns(x, 3) + z", table(), subset="x < 1").with_cov(cluster="site")
    assert_allclose(again(fit).update("~ . - z").bse, fit.update("~ . - z").bse, 1e-9)


def test_what_needs_the_rows_that_were_left_out_asks_for_them(data):
    gappy = table().assign(z=lambda d: d["z"].where(d["u"] < 1))
    with pytest.raises(nb.DataError, match="data="):
        again(nb.fit("y ~ x + z", gappy)).update("~ . - z")
    with pytest.raises(nb.DataError, match="survey design counts the rows"):
        again(CALLS["survey"](data)).update("~ . - x")
    with pytest.raises(nb.DataError, match="does not give the values that were fitted"):
        again(nb.fit("y ~ x", table())).add1("z", data=table().assign(x=table()["u"]))


def test_a_large_factor_stays_sparse():
    rng, n = np.random.default_rng(0), 20_000
    rows = pd.DataFrame({"g": rng.integers(0, 400, n), "x": rng.normal(size=n)})
    fit = nb.fit("y ~ x + C(g)", rows.assign(y=rng.negative_binomial(2, 0.3, n)))
    fit.summary()
    assert len(pickle.dumps(fit)) < n * 400 * 8 / 5


@pytest.mark.parametrize("keys", [["unit"], ["unit", "site"]])
def test_a_pickle_has_no_unused_category_of_the_index(data, keys):
    fit = nb.fit("y ~ x", data.astype({"unit": "category"}).set_index(keys), subset="keep")
    for held in (fit, fit.get_influence(), fit.get_prediction(), fit.get_distribution()):
        assert b"SECRET" not in pickle.dumps(held)
    assert again(fit).fittedvalues.to_dict() == fit.fittedvalues.to_dict()


def test_a_pickle_of_a_dask_fit_has_no_unused_column(data):
    split = pytest.importorskip("dask.dataframe").from_pandas(
        table().reset_index(drop=True).assign(ssn="SECRET"), 2
    )
    fit = nb.fit("y ~ x", split, cluster=split["site"])
    assert b"SECRET" not in pickle.dumps(fit)
    assert_allclose(again(fit).fittedvalues.compute(), fit.fittedvalues.compute())
    assert_allclose(again(fit).add1("z", data=split)["statistic"], fit.add1("z")["statistic"])


def test_another_version_says_so(monkeypatch):
    packed = pickle.dumps(nb.fit("y ~ x", table()))
    monkeypatch.setattr(nb, "__version__", "99.0")
    with pytest.raises(nb.ModelFileError, match=r"pickled by negbin .* not in this one \(99.0\)"):
        pickle.loads(packed)


SCRIPT = """
import joblib, negbin as nb
def twice(values): return 2 * values
def work(data): return nb.fit("los ~ twice(hmo)", data) if twice else None
(fit,) = joblib.Parallel(2)([joblib.delayed(work)(nb.datasets.medpar())])
print(fit.predict({"hmo": [1]}).round(2).item())
"""


def test_a_function_of_the_script_survives_a_return_from_joblib():
    pytest.importorskip("joblib")
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, cwd=TESTS.parent
    )
    assert run.stdout.strip() == "8.67", run.stderr


def test_values_for_all_the_rows_are_paired_with_those_that_a_pickle_kept(data):
    fit, sites = nb.fit("y ~ x", data, subset="keep"), data["site"].to_numpy()
    assert_allclose(again(again(fit)).with_cov(cluster=sites).bse, fit.with_cov(cluster=sites).bse)


def test_a_deep_copy_keeps_every_column():
    fit = nb.fit("y ~ x", table())
    assert copy.deepcopy(fit).add1("z").equals(fit.add1("z"))
