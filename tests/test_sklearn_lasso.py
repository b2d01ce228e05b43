"""The lasso and the elastic net against glum, and against the conditions for a minimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference.lasso import CASES, THETA, data
from scipy import sparse
from scipy.stats import nbinom
from sklearn.utils.estimator_checks import check_estimator
from support import reference

import negbin as nb
from negbin.sklearn import NegativeBinomialRegressor


def assert_optimal(fit, X, y, weights, exposure, atol=1e-6):
    """Each score equals the penalty's slope or, at a coefficient of zero, is no larger."""
    mu, l1 = fit.predict(X, exposure), fit.alpha * fit.l1_ratio
    residuals = weights * (y - mu) / (1 + mu / fit.theta_) / weights.sum()
    score = residuals @ X - (fit.alpha - l1) * fit.coef_
    slope = np.where(fit.coef_ == 0, score.clip(-l1, l1), l1 * np.sign(fit.coef_))
    assert_allclose(score, slope, rtol=0, atol=atol)
    assert not fit.fit_intercept or abs(residuals.sum()) < atol
    if fit.theta is None:
        assert fit.theta_ == pytest.approx(nb.estimate_theta(y, mu, weights=weights), rel=1e-4)


def test_the_elastic_net_passes_scikit_learns_checks():
    model = NegativeBinomialRegressor(alpha=0.1, l1_ratio=0.5, theta=2.0, warm_start=True)
    check_estimator(model, on_skip=None)


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize(("case", "expected"), list(zip(CASES, reference("lasso"), strict=True)))
def test_at_a_fixed_theta_it_has_glums_estimates_and_zeros(case, expected, container):
    X, *rest = data(*case[:2])
    fit = NegativeBinomialRegressor(alpha=case[2], l1_ratio=case[3], theta=THETA)
    fit.fit(container(X), *rest)
    assert_allclose(np.r_[fit.intercept_, fit.coef_], expected, rtol=0, atol=1e-5)
    assert_array_equal(fit.coef_ == 0, np.equal(expected[1:], 0))


DESIGNS = {
    "plain": lambda X: X,
    "repeated and constant columns": lambda X: np.c_[X, X[:, :2], np.ones(len(X)), 0 * X[:, 0]],
    "all the dummies": lambda X: np.eye(8)[np.argsort(X[:, :3], axis=0) % 8].reshape(len(X), -1),
    "nearly collinear": lambda X: X[:, :1] + X / 20,
}


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("seed", range(8))
def test_the_estimates_meet_the_optimality_conditions(design, seed):
    rng = np.random.default_rng(seed)
    X, *rest = data(rng.choice([12, 60, 300]), rng.choice([3, 30, 120]))
    X = DESIGNS[design](X)
    fit = NegativeBinomialRegressor(
        alpha=10 ** rng.uniform(-3, 0),
        l1_ratio=rng.choice([0.1, 0.7, 1]),
        theta=[None, None, 2.0, np.inf][seed % 4],
        fit_intercept=seed % 5 > 0,
    )
    assert_optimal(fit.fit(sparse.csr_array(X) if seed % 3 == 0 else X, *rest), X, *rest)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize(("n_rows", "n_levels"), [(40_000, 15), (4_000, 400)])
def test_sparse_factors_with_rare_levels_meet_the_optimality_conditions(n_rows, n_levels, l1_ratio):
    rng = np.random.default_rng(0)
    codes = rng.choice(n_levels, (2, n_rows), p=rng.dirichlet(np.full(n_levels, 0.5)))
    X = sparse.hstack([sparse.eye_array(n_levels, format="csr")[each] for each in codes]).tocsr()
    y = rng.negative_binomial(2, 2 / (2 + np.exp(X @ rng.normal(0, 0.5, 2 * n_levels))))
    fit = NegativeBinomialRegressor(alpha=1e-4, l1_ratio=l1_ratio).fit(X, y)
    assert_optimal(fit, X, y, np.ones(n_rows), None, atol=1e-7)


@pytest.mark.parametrize("shape", [(15, 30), (40, 90)])
@pytest.mark.parametrize("alpha", [0.05, 0.2, 0.5])
def test_no_fixed_theta_does_better_than_the_estimate(shape, alpha):
    X, y, _, _ = data(*shape)

    def objective(theta):
        fit = NegativeBinomialRegressor(alpha=alpha, l1_ratio=1, theta=theta).fit(X, y)
        theta = min(fit.theta_, 1e8)
        loglik = nbinom.logpmf(y, theta, theta / (theta + fit.predict(X))).mean()
        return loglik - alpha * abs(fit.coef_).sum()

    assert objective(None) > max(map(objective, [0.5, 1, 2, 4, 10, 50, np.inf])) - 1e-6


@pytest.mark.parametrize("shape", [(300, 12), (40, 90)])
def test_a_path_and_warm_starts_give_the_separate_fits(shape):
    rows = data(*shape)
    warm = NegativeBinomialRegressor(l1_ratio=0.8, warm_start=True)
    path = warm.path(*rows, alphas=8)
    assert not hasattr(warm, "n_features_in_")
    for alpha, coef, intercept, theta in zip(*path, strict=True):
        cold = NegativeBinomialRegressor(alpha=alpha, l1_ratio=0.8).fit(*rows)
        assert_allclose(np.r_[intercept, coef], np.r_[cold.intercept_, cold.coef_], atol=1e-5)
        assert theta == pytest.approx(cold.theta_, rel=1e-5)
        assert_allclose(warm.set_params(alpha=alpha).fit(*rows).coef_, coef, atol=1e-5)


def test_a_warm_start_saves_steps():
    model = NegativeBinomialRegressor(alpha=0.1, l1_ratio=1, theta=2, warm_start=True)
    assert model.fit(*data(40, 90)).n_iter_ > model.fit(*data(40, 90)).n_iter_ == 1


@pytest.mark.parametrize("intercept", [True, False])
def test_a_path_begins_where_the_first_coefficient_leaves_zero(intercept):
    rows = data(300, 12)
    model = NegativeBinomialRegressor(l1_ratio=0.5, fit_intercept=intercept)
    path = model.path(*rows, alphas=2)
    assert not path.coefs[0].any()
    assert np.count_nonzero(model.set_params(alpha=0.999 * path.alphas[0]).fit(*rows).coef_) == 1


def test_a_fit_that_runs_out_of_steps_says_so():
    with pytest.warns(nb.ConvergenceWarning, match="alpha=0.01"):
        NegativeBinomialRegressor(alpha=0.01, l1_ratio=1, theta=2, max_iter=1).fit(*data(40, 90))


def test_linear_solves_that_stop_short_do_not_pass_for_convergence(monkeypatch):
    monkeypatch.setattr("negbin.fitting.lasso._MOST_FORMED", 0)
    monkeypatch.setattr("negbin.fitting.lasso._MOST_CG_STEPS", 1)
    with pytest.warns(nb.ConvergenceWarning):
        NegativeBinomialRegressor(theta=2, tol=0.1, max_iter=20).fit(*data(200, 250))


@pytest.mark.parametrize(
    ("l1_ratio", "alphas", "message"),
    [(1.5, 5, "from 0 to 1"), (0, 5, "list alphas="), (1, [1, 0], "above 0"), (1, 0.1, "whole")],
)
def test_a_bad_path_is_refused_with_its_cause(l1_ratio, alphas, message):
    with pytest.raises(nb.NegbinError, match=message):
        NegativeBinomialRegressor(l1_ratio=l1_ratio).path(*data(20, 3), alphas=alphas)
