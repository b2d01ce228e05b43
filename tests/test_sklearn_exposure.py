"""An exposure column under scikit-learn's tools, against fits that are handed the exposure."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.stats import nbinom, poisson
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import (
    RFE,
    RFECV,
    SelectFromModel,
    SelectKBest,
    SequentialFeatureSelector,
)
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import negbin as nb
from negbin.sklearn import NegativeBinomialRegressor, log_likelihood_scorer

rng = np.random.default_rng(0)
Z, YEARS = rng.normal(0, 0.3, (400, 4)), rng.uniform(0.2, 5, 400)
Y = rng.negative_binomial(3, 3 / (3 + YEARS * np.exp(1 + 2 * Z[:, 1] - 3 * Z[:, 3])))
FRAME = pd.DataFrame(np.insert(Z, 2, YEARS, axis=1), columns=["a", "b", "years", "c", "d"])
TABLES = {
    "frame": (FRAME, "years"),
    "array": (FRAME.to_numpy(), 2),
    "sparse": (sparse.csr_matrix(FRAME), -3),
}


def model(column=None, **settings):
    return NegativeBinomialRegressor(**{"alpha": 0.01, "exposure_column": column} | settings)


@pytest.mark.parametrize("table", TABLES)
def test_the_column_is_the_exposure_and_no_predictor(table):
    X, column = TABLES[table]
    fit, expected = model(column).fit(X, Y), model().fit(Z, Y, exposure=YEARS)
    assert_allclose(fit.coef_.filled(0), np.insert(expected.coef_, 2, 0))
    assert_allclose(fit.predict(X), expected.predict(Z, YEARS))
    assert_allclose(fit.predict(X, exposure=1), expected.predict(Z, 1))
    assert fit.score(X, Y) == pytest.approx(expected.score(Z, Y, exposure=YEARS))


@pytest.mark.parametrize("table", TABLES)
def test_cross_validation_and_scorers_see_the_held_out_exposure(table):
    X, column = TABLES[table]
    train, test = next(KFold(2).split(Z))
    fold = model().fit(Z[train], Y[train], exposure=YEARS[train])
    mu, theta = fold.predict(Z[test], YEARS[test]), fold.theta_
    assert_allclose(cross_val_predict(model(column), X, Y, cv=2)[test], mu)
    scoring = {"deviance": "neg_mean_poisson_deviance", "loglik": log_likelihood_scorer}
    scores = cross_validate(model(column), X, Y, cv=2, scoring=scoring)
    assert scores["test_deviance"][0] == pytest.approx(-mean_poisson_deviance(Y[test], mu))
    expected = nbinom.logpmf(Y[test], theta, theta / (theta + mu)).mean()
    assert scores["test_loglik"][0] == pytest.approx(expected)


@pytest.mark.parametrize("container", [pd.DataFrame, np.asarray, sparse.csr_array])
@pytest.mark.parametrize("at", [0, -1])
def test_elimination_keeps_the_exposure_although_other_coefficients_exceed_one(container, at):
    X = container(np.c_[YEARS, Z] if at == 0 else np.c_[Z, YEARS])
    search = RFECV(model(at), cv=2, scoring=log_likelihood_scorer).fit(X, Y)
    assert search.support_[at]
    assert search.estimator_.coef_[at] is np.ma.masked
    kept = np.delete(search.support_, at)
    assert kept[[1, 3]].all()
    expected = model().fit(Z[:, kept], Y, exposure=YEARS).predict(Z[:, kept], YEARS)
    assert_allclose(search.predict(X), expected)
    assert RFE(model(at), n_features_to_select=1).fit(X, Y).support_[at]


@pytest.mark.parametrize(("column", "message"), [("years", "0 or -1|NaN"), (2, "NaN")])
def test_elimination_that_would_take_another_column_for_the_exposure_is_refused(column, message):
    with pytest.raises(ValueError, match=message):
        RFE(model(column), n_features_to_select=4).fit(abs(FRAME), Y)


def test_sequential_selection_which_would_drop_the_exposure_is_refused():
    with pytest.raises(ValueError, match="no column names"):
        SequentialFeatureSelector(model("years"), cv=2).fit(abs(FRAME), Y)


@pytest.mark.parametrize("estimator", [model(0), model(-1), make_pipeline(model(0))])
def test_so_is_sequential_selection_with_the_exposure_at_a_position(estimator):
    with pytest.raises(nb.NegbinError, match="without the exposure"):
        SequentialFeatureSelector(estimator, cv=2, n_jobs=2).fit(abs(FRAME), Y)


@pytest.mark.skipif(sklearn.__version__ < "1.8", reason="The selector routes nothing before.")
def test_sequential_selection_works_with_a_routed_exposure():
    with sklearn.config_context(enable_metadata_routing=True):
        selector = SequentialFeatureSelector(model(), n_features_to_select=2, cv=2)
        assert selector.fit(Z, Y, exposure=YEARS).get_support(indices=True).tolist() == [1, 3]


@pytest.mark.parametrize("at", [0, -1])
def test_a_pipeline_is_refused_only_if_its_selector_drops_the_exposure(at):
    X = np.c_[YEARS, abs(Z)] if at == 0 else np.c_[abs(Z), YEARS]
    keeps, drops = (SelectKBest(lambda X, y, s=s: s * X.mean(axis=0), k=3) for s in (1, -1))
    fit = make_pipeline(keeps, model(at)).fit(X, Y)
    assert_allclose(fit.predict(X) / fit.predict(X, exposure=1), YEARS)
    for last in (model(at), GridSearchCV(model(at), {"alpha": [0.1, 1]})):
        with pytest.raises(nb.NegbinError, match="after the step 'selectkbest'"):
            make_pipeline(drops, last).fit(X, Y)


@pytest.mark.parametrize("selector", [RFE, SelectFromModel])
def test_one_estimator_may_both_select_and_end_a_pipeline(selector):
    X, last = np.c_[Z, YEARS], model(-1, alpha=0.1, l1_ratio=1)
    fit = make_pipeline(selector(last), last).fit(X, Y)
    assert_allclose(fit.predict(X) / fit.predict(X, exposure=1), YEARS)


def test_selection_by_the_lasso_keeps_the_exposure():
    selector = SelectFromModel(model(2, alpha=0.1, l1_ratio=1), threshold=1e-5).fit(FRAME, Y)
    assert list(selector.get_feature_names_out()) == ["b", "years", "d"]


@pytest.mark.parametrize("table", ["frame", "array"])  # These two take no sparse matrix.
def test_inspection_works(table):
    X, column = TABLES[table]
    fit = model(column).fit(X, Y)
    importances = permutation_importance(fit, X, Y, n_repeats=2, random_state=0).importances_mean
    assert set(np.argsort(importances)[-3:]) == {1, 2, 4}
    curve = partial_dependence(fit, X, [2], grid_resolution=3)
    assert_allclose(curve.average[0], curve.grid_values[0] * fit.predict(X, exposure=1).mean())


def test_a_search_over_a_pipeline_finds_the_column_by_name():
    columns = make_column_transformer(
        (StandardScaler(), list("abcd")), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(columns, model("years")).set_output(transform="pandas")
    grid = {"negativebinomialregressor__alpha": [0.01, 10]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring=log_likelihood_scorer).fit(FRAME, Y)
    scaled = StandardScaler().fit_transform(Z)
    expected = model().fit(scaled, Y, exposure=YEARS)
    assert_allclose(search.predict(FRAME), expected.predict(scaled, YEARS))
    assert log_likelihood_scorer(search, FRAME, Y) == pytest.approx(search.score(FRAME, Y))


def test_the_scorer_takes_weights_the_poisson_limit_and_rows_without_exposure():
    fit = model("years", theta=np.inf).fit(FRAME, Y)
    new, y, weights = FRAME[:3].assign(years=[0, 1, 2]), [0, 4, 7], [1, 2, 3]
    expected = np.average(poisson.logpmf(y, fit.predict(new)), weights=weights)
    assert log_likelihood_scorer(fit, new, y, weights) == pytest.approx(expected)
    assert log_likelihood_scorer(fit, new, [1, 4, 7]) == -np.inf


def test_the_scorer_refuses_a_model_without_a_theta():
    with pytest.raises(nb.NegbinError, match="PoissonRegressor lacks"):
        log_likelihood_scorer(PoissonRegressor().fit(Z, Y), Z, Y)


@pytest.mark.parametrize(
    ("column", "X", "exposure", "message"),
    [
        ("year", FRAME, None, "did you mean 'years'"),
        ("years", Z, None, "no column names"),
        (5, FRAME, None, "X has 5 columns"),
        (True, FRAME, None, "name or position"),
        ("years", FRAME, YEARS, "given twice"),
        ("years", FRAME - FRAME.mean(), None, "pass through any scaler"),
    ],
)
def test_a_bad_column_is_refused_with_its_cause(column, X, exposure, message):
    with pytest.raises(nb.NegbinError, match=message):
        model(column).fit(X, Y, exposure=exposure)
