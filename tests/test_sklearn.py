"""The estimator against scikit-learn's checks, PoissonRegressor, and SciPy's optimiser."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import digamma
from scipy.stats import nbinom
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import negbin as nb
from negbin.families import MEAN
from negbin.fitting import MemoryBlocks, Stop, Term, TermRows, Terms, estimate
from negbin.sklearn import NegativeBinomialRegressor

VERSION = tuple(map(int, sklearn.__version__.split(".")[:2]))
SHAPES = [(200, 5), (40, 90), (60, 400), (400, 250)]


def problem(n_rows, width, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(0.5, 1, (n_rows, width)) * (rng.random((n_rows, width)) < 0.5)
    weights, exposure = rng.uniform(0.2, 3, (2, n_rows))
    mu = exposure * np.exp(1.5 + X @ rng.normal(0, 0.6 / np.sqrt(width), width))
    return X, rng.negative_binomial(1.5, 1.5 / (1.5 + mu)), weights, exposure


@pytest.mark.parametrize("theta", [None, 2.0])
def test_it_passes_scikit_learns_checks(theta):
    check_estimator(NegativeBinomialRegressor(theta=theta), on_skip=None)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("shape", "alpha"), list(zip(SHAPES, [0.1, 20, 100, 0.5], strict=True)))
def test_it_reaches_the_minimum_that_scipy_finds(shape, alpha, container):
    X, y, weights, exposure = problem(*shape)
    share = weights / weights.sum()

    def loss(params):
        coef, theta = params[1:-1], np.exp(params[-1])
        mu = exposure * np.exp(params[0] + X @ coef)
        p = theta / (theta + mu)
        in_mean = share * p * (y - mu)
        in_theta = theta * share @ (digamma(y + theta) - digamma(theta) + np.log(p)) - in_mean.sum()
        gradient = np.r_[-in_mean.sum(), alpha * coef - in_mean @ X, -in_theta]
        return alpha / 2 * coef @ coef - share @ nbinom.logpmf(y, theta, p), gradient

    start = np.r_[2, np.zeros(shape[1] + 1)]
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 0, "gtol": 1e-9}).x
    fit = NegativeBinomialRegressor(alpha=alpha).fit(container(X), y, weights, exposure)
    assert_allclose(np.r_[fit.intercept_, fit.coef_, np.log(fit.theta_)], best, atol=1e-5)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("container", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("shape", SHAPES)
def test_at_infinite_theta_it_is_poisson_regressor(shape, container, intercept):
    X, y, weights, _ = problem(*shape)
    options = {"alpha": 0.3, "fit_intercept": intercept}
    ours = NegativeBinomialRegressor(theta=np.inf, **options).fit(container(X), y, weights)
    theirs = PoissonRegressor(solver="newton-cholesky", tol=1e-12, **options).fit(X, y, weights)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    assert_allclose(ours.predict(container(X)), theirs.predict(X), rtol=1e-6)
    assert ours.score(X, y, weights) == pytest.approx(theirs.score(X, y, weights))


@pytest.mark.parametrize("shape", [(15, 30), (40, 90), (60, 400)])
@pytest.mark.parametrize("alpha", [0.01, 0.1, 0.3, 1])
def test_no_fixed_theta_does_better_than_the_estimate(shape, alpha):
    X, y, _, _ = problem(*shape)

    def objective(theta):
        fit = NegativeBinomialRegressor(alpha=alpha, theta=theta).fit(X, y)
        theta = min(fit.theta_, 1e8)
        loglik = nbinom.logpmf(y, theta, theta / (theta + fit.predict(X))).mean()
        return loglik - alpha / 2 * fit.coef_ @ fit.coef_

    assert objective(None) > max(map(objective, [0.5, 1, 2, 4, 10, 50, np.inf])) - 1e-6


@pytest.mark.parametrize(
    ("shape", "change"),
    [
        ((70_000, 3), lambda X: X),
        ((30, 100), lambda X: X),
        ((30, 100), lambda X: X[np.arange(30) // 2]),
        ((30, 100), lambda X: X * np.r_[1e6, np.ones(99)]),
    ],
    ids=["tall", "wide", "wide with repeated rows", "wide with a huge column"],
)
def test_the_fit_meets_the_conditions_for_a_minimum(shape, change):
    X, y, _, _ = problem(*shape)
    X = change(X)
    fit = NegativeBinomialRegressor(alpha=0.2).fit(X, y)
    mu = fit.predict(X)
    gradient = (y - mu) / (1 + mu / fit.theta_) @ X / len(y) - 0.2 * fit.coef_
    assert_allclose(gradient / np.maximum(1, X.std(axis=0)), 0, atol=1e-9)
    assert fit.theta_ == pytest.approx(nb.estimate_theta(y, mu))


def test_the_ridge_is_a_term_of_effects_with_a_given_scale():
    X, y, _, _ = problem(200, 5)
    ridge = NegativeBinomialRegressor(alpha=0.1).fit(X, y)
    sd = (0.1 * len(y)) ** -0.5
    given = SimpleNamespace(
        size=0,
        factor=lambda rho: sd * np.eye(5),
        jacobian=lambda rho: np.zeros((0, 5, 5)),
        start=lambda score, information: np.zeros(0),
    )
    model = nb.Model.from_formula("y ~ 1", {"y": y})
    rows = MemoryBlocks.from_rows(replace(model.rows, terms=(TermRows(None, X.T.copy()),)))
    found = estimate(model.family, rows, Stop(), terms=Terms((Term(MEAN, 1, 5, given),)))
    assert_allclose(found.params, [ridge.intercept_, np.log(ridge.theta_)], atol=1e-6)
    assert_allclose(sd * found.effects.u, ridge.coef_, atol=1e-6)


def test_without_a_penalty_it_is_the_ordinary_fit():
    X, y, weights, exposure = problem(200, 5)
    ours = NegativeBinomialRegressor(alpha=0).fit(np.c_[X, X[:, 0]], y, weights, exposure)
    theirs = nb.Model(y, np.c_[np.ones(200), X], weights=weights, exposure=exposure).fit()
    assert_allclose(np.r_[ours.intercept_, ours.coef_], [*theirs.params, 0], atol=1e-8)
    assert ours.theta_ == pytest.approx(theirs.theta)


def test_separation_without_a_penalty_warns_and_still_predicts():
    X, y = np.repeat([[0], [1]], 4, axis=0), [1, 9, 2, 4, 0, 0, 0, 0]
    with pytest.warns(nb.SeparationWarning):
        fit = NegativeBinomialRegressor(alpha=0).fit(X, y)
    assert_allclose(fit.predict([[0], [1]]), [4, 0], atol=1e-6)


def test_a_search_over_a_pipeline_picks_the_penalty_that_predicts_best():
    X, y, _, _ = problem(200, 5)
    pipeline = make_pipeline(StandardScaler(), NegativeBinomialRegressor())
    search = GridSearchCV(pipeline, {"negativebinomialregressor__alpha": [1e4, 0.1]}, cv=2)
    assert search.fit(X, y).best_index_ == 1


def test_a_search_inside_a_pipeline_routes_weights_and_exposure():
    X, y, weights, exposure = problem(200, 5)
    with sklearn.config_context(enable_metadata_routing=True):
        model = NegativeBinomialRegressor().set_fit_request(sample_weight=True)
        search = GridSearchCV(model.set_score_request(sample_weight=True), {"alpha": [0.1]}, cv=2)
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        make_pipeline(scaler, search).fit(X, y, sample_weight=weights, exposure=exposure)
    rows = scaler.transform(X), y, weights, exposure
    train, test = ([values[part] for values in rows] for part in next(KFold(2).split(X)))
    expected = NegativeBinomialRegressor(alpha=0.1).fit(*train).score(*test)
    assert search.cv_results_["split0_test_score"][0] == pytest.approx(expected)


@pytest.mark.skipif(VERSION < (1, 8), reason="a search did not route to a Pipeline's score")
def test_a_search_over_a_pipeline_routes_weights_and_exposure():
    X, y, weights, exposure = problem(200, 5)
    with sklearn.config_context(enable_metadata_routing=True):
        model = NegativeBinomialRegressor().set_fit_request(sample_weight=True)
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = make_pipeline(scaler, model.set_score_request(sample_weight=True))
        search = GridSearchCV(pipeline, {"negativebinomialregressor__alpha": [0.1, 100]}, cv=2)
        search.fit(X, y, sample_weight=weights, exposure=exposure)
        best = search.best_estimator_
        assert_allclose(best.predict(X, exposure=exposure), exposure * best.predict(X, exposure=1))
    train, test = next(KFold(2).split(X))
    Z = (X - X[train].mean(axis=0)) / X[train].std(axis=0)
    fit = NegativeBinomialRegressor(alpha=0.1).fit(
        Z[train], y[train], weights[train], exposure[train]
    )
    expected = fit.score(Z[test], y[test], weights[test], exposure[test])
    assert search.cv_results_["split0_test_score"][0] == pytest.approx(expected)


def test_an_exposure_is_never_dropped_silently():
    X, y, _, exposure = problem(50, 2)
    with pytest.raises(nb.DataError, match="exposure=1"):
        NegativeBinomialRegressor().fit(X, y, exposure=exposure).predict(X)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"alpha": -1}, {}, "alpha must be"),
        ({"theta": 0}, {}, "theta must be"),
        ({"max_iter": 0}, {}, "positive whole number"),
        ({"alpha": 0}, {"X": np.eye(3)}, "needs a penalty"),
        ({}, {"y": [1, -2, 3]}, "y is -2 in row 1"),
        ({}, {"y": [0, 0, 0]}, "y is 0 in every row"),
        ({}, {"exposure": [1, 0, 1]}, "exposure is 0 in row 1"),
        ({}, {"sample_weight": [1, 1]}, "each of 3 rows"),
    ],
)
def test_bad_input_is_refused_with_its_cause(settings, arguments, message):
    with pytest.raises(nb.NegbinError, match=message):
        NegativeBinomialRegressor(**settings).fit(
            **{"X": [[1], [2], [4]], "y": [1, 2, 3]} | arguments
        )
