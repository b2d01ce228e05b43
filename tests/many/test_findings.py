"""The table of a test: its order, ratios and flag for outliers, and what is drawn from it."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import minimize
from scipy.stats import chi2, nbinom

import negbin as nb

GROUPS = {"g": list("aaabbb")}


def draw(rng, mu, theta):
    return rng.negative_binomial(theta, theta / (theta + mu))


@pytest.fixture(scope="module")
def cell_lines():
    """Small and widely scattered dispersions, with the first tenth changed eightfold."""
    rng = np.random.default_rng(0)
    mu = np.outer(np.ones(6), rng.lognormal(4, 2, 3000))
    mu[3:, :300] *= 8
    return draw(rng, mu, 50 * rng.chisquare(4, 3000) / 4)


@pytest.fixture(scope="module")
def three_groups(experiment):
    Y, data, _ = experiment(200, 12, means=(5, 500))
    Y[data.g == "b", 0], Y[data.g == "a", 1] = 0, 0
    counts = pd.DataFrame(Y).add_prefix("gene ")
    return counts, data, nb.fit_many(counts, "~ g + x", data, exposure="depth")


def test_the_level_holds_far_into_the_tail_for_low_counts():
    rng = np.random.default_rng(1)
    mean = np.exp(rng.uniform(np.log(3), np.log(3000), 60_000))
    Y = draw(rng, np.outer(np.ones(6), mean), 30 * rng.chisquare(3, len(mean)) / 3)
    pvalues = nb.fit_many(Y, "~ g", GROUPS).test("g").pvalue
    for half in (mean < 100, mean >= 100):
        assert 0.04 < (pvalues[half] < 0.05).mean() < 0.06
        assert 0.5e-3 < (pvalues[half] < 1e-3).mean() < 1.5e-3
        assert (pvalues[half] < 1e-4).sum() <= 8  # 3 are expected


@pytest.mark.parametrize("ratio", [2, 8])
def test_at_one_ratio_and_dispersion_larger_counts_are_more_significant(cell_lines, ratio):
    pattern = np.outer([1, ratio], [0.9, 1, 1.1]).ravel()
    probes = np.rint(np.outer(pattern, [10, 30, 100, 1000, 10_000]))
    pvalues = nb.fit_many(np.c_[cell_lines, probes], "~ g", GROUPS).test("g").pvalue
    assert (np.diff(pvalues.iloc[-5:]) < 0).all()


@pytest.mark.parametrize("scatter", [0.2, 0.25])
def test_nor_are_they_less_significant_where_they_scatter_more_than_the_trend(cell_lines, scatter):
    ratios, sizes = [1.5, 2, 4, 8], [10, 20, 40, 100, 1000, 100_000]
    patterns = [np.outer([1, ratio], [1 - scatter, 1, 1 + scatter]).ravel() for ratio in ratios]
    probes = np.hstack([np.outer(pattern, sizes).round() for pattern in patterns])
    pvalues = nb.fit_many(np.c_[cell_lines, probes], "~ g", GROUPS).test("g").pvalue[3000:]
    assert (np.diff(pvalues.to_numpy().reshape(len(ratios), -1)) < 0).all()


def test_the_level_holds_where_a_tenth_are_far_more_dispersed():
    rng = np.random.default_rng(2)
    theta = np.where(rng.random(40_000) < 0.1, 2, 50)
    Y = draw(rng, np.full((6, len(theta)), 1000), theta)
    pvalues = nb.fit_many(Y, "~ g", GROUPS).test("g").pvalue
    for level in (0.05, 0.01, 0.001):
        assert 0.6 < (pvalues < level).mean() / level < 1.4


def test_a_dispersed_response_among_poisson_ones_keeps_its_own_theta():
    rng = np.random.default_rng(3)
    Y = rng.poisson(2000, (6, 3000))
    Y[:, :60] = draw(rng, np.full((6, 60), 2000), 2)
    fits = nb.fit_many(Y, "~ g", GROUPS)
    assert fits.theta[:60].max() < 100
    assert fits.test("g").padj.min() > 0.05


def test_a_statistic_whose_p_value_underflows_keeps_its_size():
    rng, group = np.random.default_rng(4), np.arange(1000) % 2
    mu = np.full((1000, 30), 100.0)
    mu[group == 1, 0] *= 5
    data = pd.DataFrame({"g": group})
    fits = nb.fit_many(Y := draw(rng, mu, 10), "~ g", data)
    alone = nb.fit("y ~ g", data.assign(y=Y[:, 0]), theta=fits.theta[0])
    found = fits.test("g").loc[0]
    assert found.pvalue == 0
    assert found.statistic == pytest.approx(alone.null_deviance - alone.deviance, rel=0.1)


def test_strong_counts_lead_the_list(cell_lines):
    tests = nb.fit_many(cell_lines, "~ g", GROUPS).test("g")
    assert tests.nsmallest(30, "pvalue").mean_count.median() > 2 * tests.mean_count[:300].median()


def test_the_ratio_of_a_contrast_and_its_error_are_statsmodels(three_groups):
    counts, data, fits = three_groups
    X = np.column_stack([np.ones(12), data.g == "b", data.g == "c", data.x]) * 1.0
    for hypothesis, weights in [("g[T.c] - g[T.b]", [0, -1, 1, 0]), ("x", [0, 0, 0, 1])]:
        table = fits.test(hypothesis)
        for name in counts.columns[2:5]:
            family = sm.families.NegativeBinomial(alpha=fits.alpha[name])
            glm = sm.GLM(counts[name], X, family, exposure=data.depth.to_numpy()).fit(
                method="newton"
            )
            expected = glm.t_test(weights)
            found = table.loc[name, ["log2_ratio", "log2_ratio_se"]].astype(float) * np.log(2)
            np.testing.assert_allclose(found, [expected.effect[0], expected.sd[0, 0]], rtol=1e-3)
    assert "log2_ratio" not in fits.test("g")


def test_a_group_of_zeros_gets_the_mode_under_jeffreys_prior(three_groups):
    counts, data, fits = three_groups
    X = np.column_stack([np.ones(12), data.g == "b", data.g == "c", data.x]) * 1.0
    y, theta = counts["gene 0"], fits.theta["gene 0"]

    def loss(beta):
        mu = np.exp(X @ beta) * data.depth.to_numpy()
        jeffreys = np.linalg.slogdet(X.T * (mu / (1 + mu / theta)) @ X)[1] / 2
        return -nbinom.logpmf(y, theta, theta / (theta + mu)).sum() - jeffreys

    mode = minimize(loss, [3, -3, 0, 0]).x
    table = fits.test("g[T.b]")
    assert table.log2_ratio["gene 0"] == pytest.approx(mode[1] / np.log(2), rel=1e-3)
    assert np.isfinite(table[["log2_ratio", "log2_ratio_se"]]).all(axis=None)


def test_a_ratio_that_the_zeros_do_not_touch_is_not_moderated(three_groups):
    counts, data, fits = three_groups
    rest = data.assign(y=counts["gene 1"]).query("g != 'a'")
    alone = nb.fit("y ~ g + x", rest, exposure="depth", theta=fits.theta["gene 1"])
    found = fits.test("g[T.c] - g[T.b]").log2_ratio["gene 1"]
    assert found == pytest.approx(alone.params["g[T.c]"] / np.log(2), rel=1e-5)


@pytest.mark.parametrize(("samples", "options"), [(6, {}), (12, {}), (12, {"shrink": False})])
def test_one_count_times_twenty_is_flagged_and_a_true_change_is_not(experiment, samples, options):
    Y, data, _ = experiment(900, samples, means=(50, 2000))
    group = np.arange(samples) % 2
    Y[0, :60] *= 20
    Y[group == 1, -100:] *= 5
    table = nb.fit_many(Y, "~ g", data.assign(g=group), exposure="depth", **options).test("g")
    assert table.outlier[:60].mean() > 0.85
    assert table.outlier[60:].mean() < 0.035


def test_without_an_intercept_a_factor_is_tested_as_drop1_tests_it(experiment):
    Y, data, _ = experiment(3, 12)
    data["b"] = list("uv") * 6
    found = nb.fit_many(Y, "~ 0 + g + b", data, shrink=False).test("g")
    for j, y in enumerate(Y.T):
        full, null = (nb.fit(f, data.assign(y=y)) for f in ("y ~ 0 + g + b", "y ~ 0 + b"))
        assert found.pvalue[j] == pytest.approx(chi2.sf(2 * (full.llf - null.llf), 2), rel=1e-5)


def test_tidy_has_a_row_for_each_coefficient_of_each_response(three_groups):
    counts, data, _ = three_groups
    tidy = nb.fit_many(counts.iloc[:, 2:5], "~ g + x", data, shrink=False).tidy(alpha=0.1)
    one = nb.fit("y ~ g + x", data.assign(y=counts["gene 3"])).tidy(alpha=0.1)
    found = tidy[tidy.response == "gene 3"].drop(columns="response").reset_index(drop=True)
    pd.testing.assert_frame_equal(found, one, rtol=1e-3, check_frame_type=False)


@pytest.mark.parametrize("shrink", [True, False])
@pytest.mark.parametrize("kind", ["name", "vector", "matrix"])
def test_one_response_as_a_full_fit_has_the_same_estimates(three_groups, shrink, kind):
    counts, data, _ = three_groups
    counts = counts.iloc[:, 2:30].astype(float)
    counts.iloc[3, 1] = np.nan
    exposure = {"name": "depth", "vector": data.depth, "matrix": np.outer(data.depth, [2] * 28)}
    options = {"exposure": exposure[kind], "weights": np.resize([1, 2, 0, 1], 12), "shrink": shrink}
    fits = nb.fit_many(counts, "~ g + I(x**2)", data, **options)
    one = fits.fit("gene 3")
    np.testing.assert_allclose(one.params, fits.params.loc["gene 3"], rtol=1e-5)
    np.testing.assert_allclose(one.bse, fits.bse.loc["gene 3"], rtol=1e-3)
    assert one.llf == pytest.approx(fits.llf["gene 3"])
    with pytest.raises(nb.NegbinError, match="did you mean 'gene 3'"):
        fits.fit("gene3")


def test_the_plots_draw_the_table(three_groups):
    fits = three_groups[2]
    table = fits.test("g[T.b]")
    expected = {
        fits.plot.volcano("g[T.b]", names=1): (table.log2_ratio, -np.log10(table.pvalue)),
        fits.plot.ma(table): (table.mean_count, table.log2_ratio),
        fits.plot.dispersion(): (fits.mean_count, fits.alpha),
    }
    for axes, columns in expected.items():
        points = np.vstack([drawn.get_offsets() for drawn in axes.collections])
        np.testing.assert_allclose(np.sort(points, axis=0), np.sort(np.transpose(columns), axis=0))
    assert [text.get_text() for text in next(iter(expected)).texts] == [table.pvalue.idxmin()]
    with pytest.raises(nb.NegbinError, match="one coefficient or contrast"):
        fits.plot.volcano("g")
    plt.close("all")


def test_a_response_of_only_zeros_has_no_full_fit():
    Y = {"silent": [0] * 6, "flat": [20, 31, 24, 22, 30, 27]}
    with pytest.raises(nb.DataError, match="'silent' has only zeros"):
        nb.fit_many(Y, "~ g", {"g": list("aaabbb")}).fit("silent")
