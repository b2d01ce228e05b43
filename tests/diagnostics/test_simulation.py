"""`check()`, and the quantile residuals of mixed models, on data whose truth is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import negbin as nb
from benchmarks.studies.checks import FAULTY, TRUE
from negbin.diagnostics.quantile import draw_effects

TESTS = ["uniformity", "dispersion", "zeros", "outliers"]


def drawn(case, seed=0, **changes):
    return replace(case, **changes).draw(np.random.default_rng(seed))


def test_drawn_effects_have_the_distribution_that_integration_gives():
    # Groups of zeros under a wide prior, where the mode is far from the mean.
    data = drawn(TRUE["mixed-poisson-3"], groups=6000, length=2, sd=2)
    fit = nb.fit("y ~ (1 | g)", data, family="poisson")
    effects = draw_effects(fit.estimate, fit.model.rows, np.random.default_rng(0)).effects
    totals, sd = data.groupby("g")["y"].sum().to_numpy(), abs(effects.factor(0).item())
    grid = np.linspace(-6 * sd, 6 * sd, 4001)
    for total in (0, 1, 4):
        rate = 2 * np.exp(fit.params["Intercept"] + grid)
        cdf = (stats.poisson.pmf(total, rate) * stats.norm.pdf(grid, 0, sd)).cumsum()
        levels = np.interp(effects.modes(0)[0, totals == total], grid, cdf / cdf[-1])
        assert stats.kstest(levels, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixed-2", {}),
        ("mixed-poisson-3", {"sd": 1.5}),
        ("mixed-slopes", {"length": 3, "options": {"method": "reml"}}),
    ],
)
def test_a_true_mixed_model_has_standard_normal_residuals_without_a_trend(name, changes):
    fit = replace(TRUE[name], groups=1500, **changes).fit(np.random.default_rng(1))
    residuals, error = fit.resid_quantile(seed=0), fit.nobs**-0.5
    assert abs(residuals.std() - 1) < 2.5 * error
    assert abs(residuals.mean()) < 3 * error
    assert abs(stats.spearmanr(residuals, fit.predict(groups="typical")).statistic) < 3 * error


@pytest.mark.parametrize("name", ["mixed-2", "absorbed-5"])
def test_residuals_are_plotted_against_a_typical_group(name):
    ax = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    fit = TRUE[name].fit(np.random.default_rng(2))
    means, residuals = fit.plot.diagnostics("residuals", ax=ax).lines[1].get_data()
    x = drawn(TRUE[name], 2)["x"][fit.fittedvalues > 0]
    assert np.ptp(np.log(means) - fit.params["x"] * x) < 1e-8
    assert abs(residuals.std() - 1) < 0.1


@pytest.mark.parametrize("name", ["poisson-21-columns", "absorbed-poisson-2", "mixed-2"])
def test_a_true_model_is_seldom_rejected(name):
    assert TRUE[name].rejections(15).max() <= 0.2


@pytest.mark.parametrize(
    ("name", "test"),
    [
        ("poisson-for-nb2", "dispersion"),
        ("nb2-for-zeroinfl", "zeros"),
        ("nb2-for-zeroinfl", "uniformity"),
        ("three-outliers", "outliers"),
        ("serial", "autocorrelation"),
        ("mixed-poisson-for-nb2", "dispersion"),
        ("absorbed-poisson-for-nb2", "dispersion"),
        ("absorbed-serial", "autocorrelation"),
    ],
)
def test_each_test_finds_its_own_fault(name, test):
    assert FAULTY[name].rejections(3)[test] > 0.5


def test_the_table_is_the_same_each_time_unless_the_seed_differs():
    fit = nb.fit("y ~ x", data := drawn(TRUE["nb2"]))
    table = fit.check()
    assert (list(table.index), list(table)) == (TESTS, ["observed", "expected", "pvalue"])
    assert table.loc["zeros", "observed"] == (data["y"] == 0).sum()
    assert_frame_equal(table, fit.check())
    assert not table.equals(fit.check(seed=1))


def test_time_orders_the_rows_whether_it_is_dates_or_numbers():
    data = drawn(FAULTY["serial"]).sample(frac=1, random_state=0)
    fit = nb.fit("y ~ x", data.assign(day=pd.to_datetime(data["t"], unit="D")))
    assert_frame_equal(fit.check("day"), fit.check(data["t"]))
    assert fit.check("day").loc["autocorrelation", "pvalue"] < 0.01


def test_frequencies_give_the_table_of_the_rows_written_out():
    table = drawn(TRUE["nb2"]).value_counts(["y", "level"]).reset_index()
    rows = table.loc[table.index.repeat(table["count"])].reset_index()
    counted, written = nb.fit("y ~ level", table, freq_weights="count"), nb.fit("y ~ level", rows)
    assert_allclose(counted.check(seed=0), written.check(seed=0), rtol=1e-4)


def test_zeros_that_no_simulation_has_are_found():
    data = drawn(TRUE["poisson-rare"], mean=200)
    assert nb.fit("y ~ x", data, family="poisson").check().loc["zeros", "pvalue"] == 1
    data.loc[:2, "y"] = 0
    assert nb.fit("y ~ x", data, family="poisson").check().loc["zeros", "pvalue"] < 0.001


def test_a_wrong_shape_is_not_called_a_wrong_dispersion():
    fit = nb.fit("los ~ type2 + type3 + hmo + white", nb.datasets.medpar())  # No stay is 0 days.
    table = fit.check()
    assert table.observed["dispersion"] == pytest.approx(fit.pearson_chi2 / fit.nobs, rel=0.02)
    assert table.pvalue["zeros"] < 1e-6 < 0.05 < table.pvalue["dispersion"]


def test_a_hurdle_reproduces_its_zeros():
    assert nb.hurdle("y ~ x", drawn(TRUE["zeroinfl"])).check().loc["zeros", "pvalue"] == 1


def test_what_cannot_be_checked_is_refused(tmp_path):
    data = drawn(TRUE["nb2"])
    with pytest.raises(nb.NegbinError, match="no distribution"):
        nb.fit("y ~ x", data, family="quasipoisson").check()
    with pytest.raises(nb.DataError, match="sum to at most"):
        nb.fit("y ~ x", data.assign(f=10**6), freq_weights="f").check()
    fit = nb.fit("y ~ x", data)
    with pytest.raises(nb.DataError, match="three times or more"):
        fit.check(data["t"] % 2)
    fit.save(path := tmp_path / "fit.negbin")
    with pytest.raises(nb.NegbinError, match=r"check\(\)"):
        nb.load(path).check()
