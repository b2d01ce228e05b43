"""What `fit_many`, its `test` and `size_factors` take, and what they refuse."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal
from scipy import sparse
from threadpoolctl import threadpool_limits

import negbin as nb
from negbin.fitting import Stop

NAMES = [f"r{j}" for j in range(12)]
CONTAINERS = {
    "floats": lambda Y: Y.astype(np.float32),
    "lists": lambda Y: Y.tolist(),
    "fortran": np.asfortranarray,
    "pandas": lambda Y: pd.DataFrame(Y, columns=NAMES),
    "shuffled": lambda Y: pd.DataFrame(Y)[::-1],
    "nullable": lambda Y: pd.DataFrame(Y, dtype="Int64"),
    "sparse frame": lambda Y: pd.DataFrame(Y).astype(pd.SparseDtype(int, 0)),
    "polars": lambda Y: pl.DataFrame(Y, schema=NAMES, orient="row"),
    "pyarrow": lambda Y: pa.table(dict(zip(NAMES, Y.T, strict=True))),
    "csr": sparse.csr_array,
    "csc": sparse.csc_matrix,
    "coo": sparse.coo_array,
}


@pytest.fixture(scope="module")
def small(experiment):
    Y, data, _ = experiment(12, 9, means=(1, 300))
    return Y, data, nb.fit_many(Y, "~ g + x", data, exposure="depth")


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_answer(small, container):
    Y, data, expected = small
    fits = nb.fit_many(CONTAINERS[container](Y), "~ g + x", data, exposure="depth")
    np.testing.assert_array_equal(fits.params, expected.params)
    np.testing.assert_array_equal(fits.test("g"), expected.test("g"))
    factors = nb.size_factors(CONTAINERS[container](Y))
    np.testing.assert_allclose(pd.Series(factors).sort_index(), nb.size_factors(Y))


def test_offsets_are_vectors_or_matrices_and_frames_are_matched_by_label(small):
    Y, data, expected = small
    scale = np.arange(1.0, 13)
    exposure = pd.DataFrame(np.outer(data.depth, scale), columns=NAMES)
    counts = pd.DataFrame(Y, columns=NAMES)
    for options in (
        {"exposure": exposure.iloc[::-1, ::-1]},
        {"offset": np.log(exposure).to_numpy()},
    ):
        fits = nb.fit_many(counts, "~ g + x", data, **options)
        assert list(fits.params.index) == NAMES
        shifted = fits.params["Intercept"] + np.log(scale)
        np.testing.assert_allclose(shifted, expected.params["Intercept"], atol=1e-4)
    in_formula = nb.fit_many(Y, "~ g + x + offset(log(depth))", data)
    assert_frame_equal(in_formula.params, expected.params)


def test_a_hypothesis_can_be_written_in_many_ways(small):
    Y, data, fits = small
    for same in (["g[T.b]", "g[T.c]"], [[0, 1, 1, 0], [0, 1, -1, 0], [0, 2, 0, 0]]):
        assert_frame_equal(fits.test(same), fits.test("g"), rtol=1e-5)
    releveled = data.assign(g=pd.Categorical(data.g, ["b", "a", "c"]))
    expected = nb.fit_many(Y, "~ g + x", releveled, exposure="depth").test("g[T.c]")
    for same in ({"g[T.c]": 1, "g[T.b]": -1}, [0, -1, 1, 0], "g[T.c] - g[T.b]", "g[T.c] = g[T.b]"):
        assert_frame_equal(fits.test(same), expected, rtol=1e-4)
    expected[["log2_ratio", "log2_ratio_se"]] *= 3
    assert_frame_equal(fits.test([0, -3, 3, 0]), expected, rtol=1e-4)


def test_results_are_picklable_and_share_nothing_with_the_caller(small):
    Y, data, expected = small
    own = Y.astype(float)
    fits = nb.fit_many(own, "~ g + x", data, exposure="depth")
    np.testing.assert_array_equal(own, Y)
    own[:] = 1
    params = fits.params
    params.iloc[:] = 0
    restored = pickle.loads(pickle.dumps(fits))
    assert_frame_equal(restored.params, expected.params)
    assert_frame_equal(restored.test("g"), expected.test("g"))


def with_value(Y, value):
    changed = Y.astype(float)
    changed[2, 5] = value
    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda Y: {"Y": Y.T}, "12 rows, but the data has 9; transpose"),
        (lambda Y: {"Y": Y[:, 0]}, "a column for each response"),
        (lambda Y: {"Y": with_value(Y, -1)}, "Y is -1 in row 2, column 5"),
        (lambda Y: {"Y": sparse.csr_array(with_value(Y, np.inf))}, "Y is inf in row 2, column 5"),
        (lambda Y: {"Y": with_value(Y, np.nan), "missing": "raise"}, "row 2, the response 5"),
        (lambda Y: {"Y": pd.DataFrame(Y).assign(gene="a")}, "'gene' of Y must be numbers"),
        (lambda Y: {"Y": pd.DataFrame(Y, index=range(1, 10))}, "row for each label"),
        (lambda Y: {"offset": np.ones((9, 5))}, "5 columns, but Y has 12"),
        (lambda Y: {"exposure": -np.ones(Y.shape)}, "exposure is -1"),
        (lambda Y: {"exposure": np.arange(9)}, "a count but no exposure"),
        (lambda Y: {"formula": "y ~ g"}, "only terms"),
        (lambda Y: {"formula": "~ C(x)"}, "dispersions cannot be estimated"),
        (lambda Y: {"formula": "~ C(x)", "shrink": False}, "dispersions cannot be estimated"),
        (lambda Y: {"layer": "counts"}, "layer= is for an AnnData"),
        (lambda Y: {"data": None}, "pass the table of covariates"),
        (lambda Y: {"link": "sqrt"}, "shrink=False"),
        (lambda Y: {"shrink": "no"}, "shrink='no'"),
        (lambda Y: {"ofset": 1}, "did you mean offset"),
    ],
)
def test_bad_input_is_refused_with_its_cause(small, change, message):
    Y, data, _ = small
    with pytest.raises(nb.NegbinError, match=message):
        nb.fit_many(**{"Y": Y, "formula": "~ g", "data": data} | change(Y))


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("h", "no term 'h'"),
        ([1, 0], "5 columns"),
        ([0] * 5, "must involve a coefficient"),
        ({"x": np.inf}, "finite numbers"),
        ("x", "aliased"),
        ("g[T.b] = 1", "zero"),
    ],
)
def test_a_hypothesis_that_cannot_be_tested_is_refused(small, hypothesis, message):
    Y, data, _ = small
    with pytest.raises(nb.NegbinError, match=message):
        nb.fit_many(Y, "~ g + x + I(2 * x)", data).test(hypothesis)


def test_fractions_and_unfinished_fits_warn_once(small):
    Y, data, _ = small
    with pytest.warns(nb.DataWarning, match="0.5 in row 2, column 5"):
        nb.fit_many(with_value(Y, 0.5), "~ g", data)
    with pytest.warns(nb.ConvergenceWarning, match="of 12 fits") as caught:
        nb.fit_many(Y, "~ g + x", data, shrink=False, maxiter=1)
    assert len(caught) == 1


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
def test_memory_stays_far_under_one_dense_array_of_floats(container, monkeypatch):
    monkeypatch.setattr("negbin.many.batches._BATCH_CELLS", 8_000)
    rng = np.random.default_rng(0)
    Y, data = container(rng.poisson(0.03, (500, 1200))), {"x": rng.normal(size=500)}
    with threadpool_limits(1):
        tracemalloc.start()
        nb.fit_many(Y, "~ x", data, theta=2).test("x")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 * np.prod(Y.shape) * 0.7


def test_each_stage_reports_its_progress_to_the_end(small, monkeypatch):
    finished = {}

    def record(progress, *_):
        finished[progress.description] = (progress.done, progress.total)

    monkeypatch.setattr("negbin.progress.Progress.__exit__", record)
    nb.fit_many(small[0], "~ g", small[1]).test("g")
    assert finished["dispersion trend"] == finished["fits"] == finished["tests"] == (12, 12)


def test_size_factors_are_medians_of_ratios_to_geometric_means(small):
    from scipy.stats import gmean

    Y = small[0]
    positive = Y[:, Y.all(axis=0)]
    ratios = np.log(positive / gmean(positive))
    np.testing.assert_allclose(nb.size_factors(Y), np.exp(np.median(ratios, axis=1)))


def test_a_bare_matrix_of_exposures_is_in_the_order_of_y(small):
    Y, data, expected = small
    counts, exposure = pd.DataFrame(Y)[::-1], np.outer(data.depth[::-1], np.ones(12))
    assert_frame_equal(nb.fit_many(counts, "~ g + x", data, exposure=exposure).bse, expected.bse)
    with pytest.raises(nb.DataError, match="no labels"):
        nb.fit_many(counts, "~ g + x", data, exposure=exposure[:, 0])


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_an_anndata_brings_its_counts_covariates_and_names(small, container):
    anndata = pytest.importorskip("anndata")
    Y, data, expected = small
    obs, var = data.rename(index="cell{}".format), pd.DataFrame(index=NAMES)
    adata = anndata.AnnData(container(Y * 1.0), obs, var, layers={"twice": container(2 * Y)})
    fits = nb.fit_many(adata, "~ g + x", exposure="depth")
    assert_frame_equal(fits.test("x"), expected.test("x").set_axis(NAMES), check_index_type=False)
    twice = nb.fit_many(adata, "~ g", layer="twice")
    np.testing.assert_allclose(twice.mean_count, 2 * expected.mean_count)
    assert list(nb.size_factors(adata).index) == list(obs.index)
    with pytest.raises(nb.DataError, match="it has 'twice'"):
        nb.fit_many(adata, "~ g", layer="counts")


def test_a_row_of_weight_zero_is_an_absent_row(small):
    Y, data, expected = small
    more = pd.concat([data, data[:1].assign(g="z", x=50)], ignore_index=True)
    weights = [1] * 9 + [0]
    fits = nb.fit_many(np.r_[Y, Y[:1] * 99], "~ g + x", more, exposure="depth", weights=weights)
    assert_frame_equal(fits.test("x"), expected.test("x"))
    assert_frame_equal(fits.tidy(), expected.tidy())


def test_a_pickle_holds_only_the_columns_and_rows_that_were_used(small):
    Y, data, _ = small
    data = data.assign(name="SECRET").set_axis([*"abcdefgh", "LEFT OUT"])
    counts = pd.DataFrame(np.r_[Y[:8], np.full((1, 12), 12345.0)], data.index)
    saved = pickle.dumps(nb.fit_many(counts, "~ g", data, subset=data.index != "LEFT OUT"))
    for secret in (
        b"SECRET",
        b"LEFT OUT",
        np.float64(12345).tobytes(),
        data.x[:1].values.tobytes(),
    ):
        assert secret not in saved
    assert pickle.loads(saved).fit(0).nobs == 8


def test_a_trend_that_has_not_converged_is_reported(small, monkeypatch):
    monkeypatch.setattr("negbin.many.prior._STOP", Stop(maxiter=1))
    with pytest.warns(nb.ConvergenceWarning, match="trend of the dispersions"):
        nb.fit_many(small[0], "~ g + x", small[1])
