"""Blocks, the pilot sample and sparse factors change nothing but the time."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hard import kinds
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from threadpoolctl import threadpool_limits

import negbin as nb

pytestmark = pytest.mark.filterwarnings("ignore::negbin.NegbinWarning")


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_many_copies_of_hard_rows_give_the_fit_of_one(kind):
    draw = kinds.draw(kind, 0)
    times = 70_000 // len(draw.y)
    # Sorted copies make each block, and any sample, unlike the rest.
    rows = np.repeat(np.argsort(draw.y), times)
    options = {k: v if np.ndim(v) == 0 else v[rows] for k, v in draw.options.items()}
    large = nb.Model(draw.y[rows], draw.X[rows], **options).fit(cov_type="nonrobust")
    small = nb.Model(draw.y, draw.X, **draw.options).fit(cov_type="nonrobust")
    assert large.converged
    assert (large.aliased, large.separated) == (small.aliased, small.separated)
    assert_allclose(large.llf / times, small.llf, rtol=1e-9, atol=1e-6)
    finite = np.isfinite(small.params)
    assert_array_equal(large.params[~finite], small.params[~finite])
    assert (abs(large.params - small.params) <= 1e-4 * small.bse + 1e-12)[finite].all()
    assert_allclose(large.bse * times**0.5, small.bse, rtol=1e-4, atol=1e-12)
    assert_allclose(large.theta, small.theta, rtol=1e-5)


def factor_data(rows, levels):
    rng = np.random.default_rng(0)
    g, x = rng.integers(levels, size=rows), rng.normal(size=rows)
    y = kinds.counts(rng, np.exp(1 + 0.3 * x + rng.normal(0, 0.4, levels)[g]), 2)
    return pd.DataFrame({"y": y, "x": x, "g": pd.Categorical(g), "h": pd.Categorical(g // 2)})


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x * g", "y ~ h + I(x + 2000) + g"])
@pytest.mark.parametrize("empty_levels", [[], [0], [7, 30]])
def test_a_sparse_factor_gives_the_fit_of_its_dummies(formula, empty_levels):
    data = factor_data(3_000, 70)
    data.loc[data["g"].isin(empty_levels), "y"] = 0
    sparse = nb.fit(formula, data)
    dense = nb.Model(data["y"], sparse.model.exog).fit()
    assert_allclose(sparse.params, dense.params, rtol=1e-7, atol=1e-9)
    assert_allclose(sparse.bse, dense.bse, rtol=1e-6)
    assert_allclose(sparse.fittedvalues, dense.fittedvalues, rtol=1e-8)


def test_a_rare_level_that_the_pilot_misses_is_estimated():
    data = factor_data(100_000, 3).assign(rare=0.0)
    data.loc[[13, 14], ["rare", "y", "x", "g"]] = [[1.0, 90, 0, 0], [1.0, 110, 0, 0]]
    # Rows that share a mean of their own are fitted by their average.
    assert_allclose(nb.fit("y ~ x + g + rare", data).fittedvalues[13], 100, rtol=1e-8)


@pytest.mark.parametrize(("rows", "columns"), [(40_000, 3), (30_000, 40)])
@pytest.mark.parametrize("family", ["nb2", "poisson"])
def test_the_rough_start_of_a_large_fit_leaves_no_trace(rows, columns, family):
    """The score, by statsmodels, is zero at the estimates, and its Hessian gives the errors."""
    sm = pytest.importorskip("statsmodels.api")
    draw = kinds.plain(np.random.default_rng(1), n=rows, p=columns, slope=0.1)
    fit = nb.Model(draw.y, draw.X, family=family).fit()
    theirs = (sm.NegativeBinomialP if family == "nb2" else sm.Poisson)(draw.y, draw.X)
    params = np.append(fit.params, [fit.alpha] if family == "nb2" else [])
    covariance = np.linalg.inv(-theirs.hessian(params))
    assert_allclose(covariance @ theirs.score(params), 0, atol=1e-10)
    assert_allclose(fit.bse, np.sqrt(covariance.diagonal())[: len(fit.bse)], rtol=5e-8)


def test_a_large_model_may_have_nothing_to_estimate():
    data = factor_data(20_000, 3)
    fit = nb.fit("y ~ 0 + offset(x)", data, family="poisson")
    assert_allclose(fit.llf, stats.poisson.logpmf(data["y"], np.exp(data["x"])).sum(), rtol=1e-12)


def test_outlying_rows_leave_no_trace_of_the_rough_start():
    """Newton's step by statsmodels' score and Hessian is zero at the estimates."""
    sm = pytest.importorskip("statsmodels.api")
    rng = np.random.default_rng(2)
    X = np.column_stack([np.ones(40_000), rng.standard_t(3, (40_000, 13))])
    y = kinds.counts(rng, np.exp(0.2 * X[:, 1].clip(-8, 8)), 1.0)
    fit, theirs = nb.Model(y, X).fit(), sm.NegativeBinomialP(y, X)
    params = np.append(fit.params, fit.alpha)
    covariance = np.linalg.inv(-theirs.hessian(params))
    assert_allclose(covariance @ theirs.score(params), 0, atol=1e-10)
    assert_allclose(fit.bse, np.sqrt(covariance.diagonal())[:-1], rtol=1e-6)


def test_memory_stays_under_one_and_a_half_designs():
    draw = kinds.plain(np.random.default_rng(0), n=600_000, p=19, slope=0.1)
    data = pd.DataFrame(draw.X[:, 1:]).add_prefix("x").assign(y=draw.y)
    with threadpool_limits(2):
        tracemalloc.start()
        nb.fit("y ~ .", data).summary()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 1.5 * draw.X.nbytes
