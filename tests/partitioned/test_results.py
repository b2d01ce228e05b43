"""Every method of a fit to partitions gives the answer in memory, lazily, or is refused by name."""

import numpy as np
import pandas as pd
import pytest

import negbin as nb
from negbin.errors import DataWarning

dask = pytest.importorskip("dask")
FORMULA = "y ~ x + g"


@pytest.fixture(scope="module")
def fits(data, parts):
    return [nb.fit(FORMULA, source, exposure="t") for source in (parts, data)]


def assert_same(found, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-6)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(found, expected, rtol=1e-6)
    elif isinstance(expected, str):
        assert found == expected
    else:
        assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "result",
    [
        lambda fit: fit.summary().as_text(),
        lambda fit: fit.glance(),
        lambda fit: fit.llnull,
        lambda fit: fit.model.loglike([0.5, 0.1, 0.1, 0.3, 0.5]),
        lambda fit: fit.with_cov(cluster="town").bse,
        lambda fit: fit.with_cov("HC2").wald_test_terms().pvalue,
        lambda fit: fit.theta_conf_int(),
        lambda fit: fit.test_poisson().statistic,
        lambda fit: fit.test_zeros().statistic,
        lambda fit: fit.drop1(scope="x"),
        lambda fit: fit.add1("~ . + scale(z)"),
        lambda fit: fit.update(". ~ . - x + z").params,
        lambda fit: nb.anova(fit, fit.update(". ~ . + z")),
        lambda fit: fit.get_margeff(weights="w").summary_frame(),
        lambda fit: fit.emmeans("g").summary_frame(),
        lambda fit: fit.margins("g", by="k", weights="w").contrast().summary_frame(),
        lambda fit: fit.margins(
            weights={"g": {"a": 1, "b": 2, "C": 3}}, exposure=1
        ).summary_frame(),
        lambda fit: fit.get_prediction(average=True, exposure=2).summary_frame(),
        lambda fit: fit.get_margeff("median", by="g").summary_frame(),
        lambda fit: fit.get_margeff("all").margeff_se,
        lambda fit: fit.vif(),
        lambda fit: fit.predict({"x": [0.5], "g": ["a"], "t": [2.0]}),
    ],
)
def test_what_comes_from_sums_equals_the_answer_in_memory(fits, result):
    assert_same(*map(result, fits))


@pytest.mark.parametrize(
    "result",
    [
        lambda fit, data: fit.fittedvalues,
        lambda fit, data: fit.resid_deviance,
        lambda fit, data: fit.predict(exposure=data.t * 2),
        lambda fit, data: fit.predict(data, "link"),
        lambda fit, data: fit.predict(data, "prob", y_values=[0, 1], exposure=3.0),
        lambda fit, data: fit.get_prediction(data).summary_frame(),
    ],
)
def test_per_row_results_are_lazy_and_equal_those_in_memory(fits, data, parts, result):
    with dask.config.set(scheduler=pytest.fail):
        lazy = result(fits[0], parts)
    assert_same(lazy.compute(), result(fits[1], data))


def test_influence_and_dropped_labels_are_lazy(fits):
    found, expected = fits
    assert_same(
        found.get_influence().summary_frame().compute(), expected.get_influence().summary_frame()
    )
    assert_same(
        found.get_influence().cooks_distance[1].compute(),
        expected.get_influence().cooks_distance[1],
    )
    assert (
        found.dropped.compute().tolist() == expected.dropped.tolist() == [105, 110, 700, 701, 950]
    )


def test_a_fit_in_memory_predicts_for_partitions_as_a_column_of_theirs(fits, data, parts):
    scored = parts.assign(mean=fits[1].predict(parts)).compute()
    assert_same(scored["mean"].rename(None), fits[1].predict(data))


def test_predictions_that_the_fit_does_not_settle_are_warned_of(data, parts):
    fit = nb.fit("y ~ z + I(2 * z) + k", data.assign(k=1))
    with pytest.warns(DataWarning, match="lie outside what the fitted rows determine"):
        fit.predict(parts)


def test_random_draws_repeat_with_a_seed_and_differ_between_partitions(data):
    dd = pytest.importorskip("dask.dataframe")
    twice = dd.from_pandas(pd.concat([data, data], ignore_index=True), npartitions=2)
    fit = nb.fit("y ~ z", twice)
    for draws in (lambda: fit.resid_quantile(seed=1), lambda: fit.simulate(1, seed=1)["sim_1"]):
        drawn = draws().compute().to_numpy().reshape(2, -1)
        assert (drawn[0] != drawn[1]).mean() > 0.5
        np.testing.assert_array_equal(draws().compute(), drawn.ravel())


@pytest.mark.parametrize(
    ("result", "name"),
    [
        (lambda fit: fit.with_cov("bootstrap"), "cov_type='bootstrap'"),
        (lambda fit: fit.drop1(test="bootstrap", scope="x"), "test='bootstrap'"),
        (lambda fit: fit.get_distribution(), r"get_distribution\(\)"),
        (lambda fit: fit.plot.diagnostics(), r"plot.diagnostics\(\)"),
        (lambda fit: fit.plot.cure("x"), r"plot.cure\(\)"),
        (lambda fit: fit.model.endog, "endog"),
        (lambda fit: fit.model.exog, "exog"),
    ],
)
def test_what_needs_all_the_rows_is_refused_by_name(fits, result, name):
    with pytest.raises(nb.NegbinError, match=f"{name}.* cannot run on a Dask DataFrame"):
        result(fits[0])


def test_per_row_results_line_up_with_other_columns_of_parquet_files(data, tmp_path):
    """Dask merges files by the share of their columns that is read, and labels may repeat."""
    dd = pytest.importorskip("dask.dataframe")
    for number in range(9):
        data.iloc[100 * number :][:100].to_parquet(tmp_path / f"{number}.parquet", index=False)
    parts = dd.read_parquet(tmp_path)
    mean = nb.fit("y ~ z + t + k", data).predict(parts)
    expected = nb.fit("y ~ z + t + k", data).fittedvalues
    picked = parts.assign(mean=mean)[["z", "mean"]].compute()
    np.testing.assert_allclose(picked, np.column_stack([data.z, expected]))
    np.testing.assert_allclose((parts.t - mean).compute(), data.t - expected)
    assert parts[mean > 3].firm.compute().tolist() == data.firm[expected > 3].tolist()


@pytest.mark.parametrize("by", ["town", "firm:town"])
def test_sites_may_be_a_column_that_the_model_does_not_read(fits, data, by):
    assert_same(*(fit.empirical_bayes(by=by) for fit in fits))
    with pytest.raises(nb.DataError, match="by= here must name a column"):
        fits[0].empirical_bayes(by=data["town"])
