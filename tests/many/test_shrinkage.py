"""Adjusted and shrunk dispersions, against statsmodels' fits and against simulated truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import minimize_scalar
from scipy.stats import f, false_discovery_control

import negbin as nb


def glm(y, X, theta, data):
    family = sm.families.NegativeBinomial(alpha=1 / theta)
    model = sm.GLM(y, X, family, exposure=data["depth"].to_numpy())
    return model.fit(method="newton", tol=1e-12)


def design(data):
    return np.column_stack([np.ones(len(data)), data.g == "b", data.g == "c", data.x]) * 1.0


def posterior_mode(y, X, data, trend=1.0, prior_df=0.0):
    def loss(log_theta):
        theta = np.exp(log_theta)
        fit = glm(y, X, theta, data)
        volume = np.linalg.slogdet(X.T * np.asarray(fit.mu / (1 + fit.mu / theta)) @ X)[1]
        return volume / 2 - fit.llf - prior_df / 2 * (log_theta - theta / trend)

    return np.exp(minimize_scalar(loss, bounds=(-2, 6), options={"xatol": 1e-4}).x)


def test_a_lone_response_gets_the_cox_reid_estimate(experiment):
    Y, data, _ = experiment(1, 12)
    fits = nb.fit_many(Y, "~ g + x", data, exposure="depth")
    assert fits.prior_df == 0
    assert fits.theta[0] == pytest.approx(posterior_mode(Y[:, 0], design(data), data), rel=5e-3)


def test_theta_is_the_posterior_mode_and_the_rest_is_the_fit_at_that_theta(experiment):
    Y, data, _ = experiment(300, 12, means=(5, 500))
    fits, X = nb.fit_many(Y, "~ g + x", data, exposure="depth"), design(data)
    tests = fits.test("g")
    for j in range(4):
        mode = posterior_mode(Y[:, j], X, data, fits.theta_trend[j], fits.prior_df)
        assert fits.theta[j] == pytest.approx(mode, rel=5e-3)
        full, null = (glm(Y[:, j], Z, fits.theta[j], data) for Z in (X, X[:, [0, 3]]))
        np.testing.assert_allclose(fits.params.loc[j], full.params, atol=1e-7)
        np.testing.assert_allclose(fits.bse.loc[j], full.bse, rtol=1e-3)
        assert fits.llf[j] == pytest.approx(full.llf, abs=1e-7)
        assert (
            1 < 2 * (full.llf - null.llf) / tests.statistic[j] < 1.05
        )  # The factors for small samples
    np.testing.assert_allclose(tests.pvalue, f.sf(tests.statistic / 2, 2, tests.df_denom))


def test_the_prior_that_made_the_dispersions_is_recovered(experiment):
    Y, data, theta = experiment(3000, 9)
    fits = nb.fit_many(Y, "~ g", data, exposure="depth")
    assert fits.prior_df == pytest.approx(8, rel=0.2)
    assert np.log(fits.theta_trend / 10).abs().mean() < 0.06
    alone = nb.fit_many(Y[:, :300], "~ g", data, exposure="depth", shrink=False)
    errors = [np.log(fit.theta[:300] / theta[:300]).abs().median() for fit in (fits, alone)]
    assert errors[0] < 0.6 * errors[1]


def test_a_trend_in_the_mean_is_followed(experiment):
    Y, data, theta = experiment(3000, 9, means=(3, 3000), theta=lambda m: 1 / (0.02 + 2 / m))
    fits = nb.fit_many(Y, "~ g", data, exposure="depth")
    assert np.log(fits.theta / theta).abs().mean() < 0.12


def test_a_handful_of_responses_hardly_shrink_each_other(experiment):
    Y, data, _ = experiment(4, 24)
    together = nb.fit_many(Y, "~ g", data, exposure="depth")
    alone = [nb.fit_many(Y[:, [j]], "~ g", data, exposure="depth").theta[0] for j in range(4)]
    assert together.prior_df < 1
    np.testing.assert_allclose(together.theta, alone, rtol=0.05)


@pytest.mark.parametrize("samples", [6, 12, 24])
def test_four_to_six_percent_of_true_nulls_are_rejected(experiment, samples):
    Y, data, _ = experiment(8000, samples, means=(5, 2000))
    tests = nb.fit_many(Y, "~ g", data, exposure="depth").test("g")
    assert 0.04 < (tests.pvalue < 0.05).mean() < 0.06


def test_odd_responses_are_flagged_and_stop_nothing(experiment):
    Y, data, _ = experiment(100, 12)
    Y[:, 0], Y[data.g == "b", 1], Y[1:, 2], Y[:, 3], Y[0, 4] = 0, 0, 0, 7, 10**12
    fits = nb.fit_many(Y, "~ g + x", data)
    tests = fits.test("g")
    assert fits.all_zero.tolist() == (~fits.converged).tolist() == [True] + [False] * 99
    assert np.flatnonzero(fits.separated).tolist() == [1, 2]
    assert fits.params.loc[1, "g[T.b]"] == -np.inf
    assert tests.padj[1] < 1e-3
    assert np.isnan(tests.padj[0])
    np.testing.assert_allclose(tests.padj[1:], false_discovery_control(tests.pvalue[1:]))


def test_a_lone_response_without_overdispersion_is_at_the_poisson_limit():
    fits = nb.fit_many([[9], [10], [11], [20], [21], [19]], "~ g", {"g": list("aaabbb")})
    assert fits.at_boundary[0]
    np.testing.assert_allclose(fits.bse.loc[0], np.sqrt([1 / 30, 1 / 30 + 1 / 60]), rtol=1e-4)


def test_a_lone_separated_response_is_fitted():
    fits = nb.fit_many([[0], [0], [0], [2], [90], [19]], "~ g", {"g": list("aaabbb")})
    assert fits.test("g").log2_ratio[0] == pytest.approx(np.log2(111.5 / 0.5), rel=1e-4)


def test_whole_weights_are_repeated_rows(experiment):
    Y, data, _ = experiment(40, 9)
    twice = np.repeat(np.arange(9), 2)
    weighted = nb.fit_many(Y, "~ g", data, weights=np.full(9, 2))
    repeated = nb.fit_many(Y[twice], "~ g", data.iloc[twice].reset_index())
    np.testing.assert_allclose(weighted.theta, repeated.theta, rtol=1e-3)
    pd.testing.assert_frame_equal(weighted.test("g"), repeated.test("g"), rtol=1e-3)


def test_the_order_of_responses_and_the_size_of_batches_do_not_matter(experiment, monkeypatch):
    Y, data, _ = experiment(200, 9, means=(0.3, 100))
    first = nb.fit_many(Y, "~ g", data)
    monkeypatch.setattr("negbin.many.batches._BATCH_CELLS", 400)
    second = nb.fit_many(Y[:, ::-1], "~ g", data)
    np.testing.assert_allclose(first.theta, second.theta[::-1], rtol=1e-3)
    np.testing.assert_allclose(first.test("g").pvalue, second.test("g").pvalue[::-1], rtol=1e-3)
