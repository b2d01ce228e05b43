"""General random terms against Laplace's approximation written out with dense matrices."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.stats import nbinom, norm
from support import load

import negbin as nb
from negbin.fitting.effects import determinant, laplace, system
from negbin.fitting.problem import Problem
from negbin.fitting.solver import Stop


def plots(seed=0, n=240):
    """Plots within blocks within regions, crossed with years and with observers."""
    rng = np.random.default_rng(seed)
    plot, year, seen = rng.integers([24, 6, 5], size=(n, 3)).T
    x, z = rng.normal(size=(2, n))
    data = pd.DataFrame({"plot": plot, "block": plot // 2, "region": plot // 6, "year": year})
    eta = 1.2 + 0.3 * x + sum(rng.normal(0, 0.5, 24)[codes] for codes in (*data.to_numpy().T, seen))
    eta += x * rng.normal(0, 0.4, 24)[plot] + z * rng.normal(0, 0.4, 6)[year]
    y = rng.poisson(np.exp(eta) * rng.gamma(4, 1 / 4, n))
    return data.assign(y=y, x=x, z=z, seen=seen, w=rng.integers(1, 4, n))


def dense_columns(effects, rows):
    """Z Lambda, from each term's covariance and rows."""
    blocks = []
    for index in effects.random:
        codes, columns = rows.terms[index]
        columns = np.ones((1, len(codes))) if columns is None else columns
        dummies = np.eye(effects.terms[index].n_levels)[codes]
        blocks += [column[:, None] * dummies for column in effects.factor(index).T @ columns]
    return np.hstack(blocks)


def dense_laplace(y, offset, columns, theta, n_flat=0):
    """The approximation for NB2, the modes and their covariance. The last columns have no prior."""
    prior = block_diag(np.eye(columns.shape[1] - n_flat), np.zeros((n_flat, n_flat)))
    y, u = np.asarray(y), np.zeros(columns.shape[1])
    for _ in range(15):
        mu = np.exp(offset + columns @ u)
        hessian = columns.T * (theta * mu * (y + theta) / (mu + theta) ** 2) @ columns + prior
        step = np.linalg.solve(hessian, columns.T @ (theta * (y - mu) / (mu + theta)) - prior @ u)
        u += step / max(1, abs(columns @ step).max())
    value = nbinom.logpmf(y, theta, theta / (theta + mu)).sum() - u @ prior @ u / 2
    value += (n_flat * np.log(2 * np.pi) - np.linalg.slogdet(hessian).logabsdet) / 2
    return value, u, np.linalg.inv(hessian)


def quiet_fit(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.BoundaryWarning)
        return nb.fit(*arguments, **options)


def dense_loglik(fit, params, chosen=slice(None)):
    """The dense approximation on some rows, at other values of the fit's working parameters."""
    rows, design = fit.model.rows.take(chosen), fit.model.exog[chosen]
    columns = dense_columns(replace(fit.estimate.effects, params=params), rows)
    offset, theta = design @ params[: design.shape[1]], np.exp(params[-1])
    return dense_laplace(rows.y[0], offset, columns, theta)[0]


TERMS = [
    "(1 | region/block/plot)",
    "(1 | plot) + (1 | year) + (1 | seen)",
    "(1 + x | plot)",
    "(1 + x || plot) + (1 | block)",
    "(1 + x | plot) + (1 | region) + (1 + z | year) + (1 | seen)",
]


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("terms", TERMS)
def test_a_fit_is_the_maximum_of_the_dense_approximation(monkeypatch, terms, is_sparse):
    if is_sparse:
        monkeypatch.setattr(system, "_SMALL_MATRIX", 0)
        monkeypatch.setattr(system, "_DENSE_ENTRIES", 0)
        monkeypatch.setattr(system, "CELLS", 100)
    fit = quiet_fit(f"y ~ x + {terms}", plots())
    params, free = fit.estimate.params, fit.estimate.free
    assert fit.converged
    assert fit.llf == pytest.approx(dense_loglik(fit, params), abs=1e-8)
    # One standard error in two random directions: no slope, and the curvature that is claimed.
    root = free @ np.linalg.inv(np.linalg.cholesky(free.T @ fit.estimate.information @ free)).T
    for draw in np.random.default_rng(0).normal(size=(2, root.shape[1])):
        step = 0.01 * root @ draw / np.linalg.norm(draw)
        up, down = (dense_loglik(fit, params + sign * step) - fit.llf for sign in (1, -1))
        assert abs(up - down) / 0.02 < 1e-4
        assert -(up + down) / 0.01**2 == pytest.approx(1, abs=2e-3)


def test_modes_and_errors_of_predictions_are_the_dense_ones():
    data = plots()
    fit = quiet_fit(f"y ~ x + {TERMS[-1]}", data)
    effects, columns = fit.estimate.effects, dense_columns(fit.estimate.effects, fit.model.rows)
    _, u, covariance = dense_laplace(data["y"], fit.model.exog @ fit.params, columns, fit.theta)
    assert_allclose(effects.u, u, atol=1e-7)
    variances = np.vecdot(columns @ covariance, columns)
    assert_allclose(effects.covariances(fit.model.rows), variances, rtol=1e-6)
    root = np.kron(effects.factor(0), np.eye(24))
    sds = np.sqrt(np.diag(root @ covariance[:48, :48] @ root.T))
    assert_allclose(effects.conditional_sds(0).ravel(), sds, rtol=1e-6)
    copy = pickle.loads(pickle.dumps(fit))
    assert_allclose(copy.get_prediction(data).se, fit.get_prediction(data).se)


def test_reml_integrates_the_coefficients_too():
    data = plots().assign(x=lambda rows: 2000 + rows["x"])
    fit = quiet_fit("y ~ x + (1 | block/plot) + (1 | year)", data, method="reml")
    columns = np.column_stack(
        [dense_columns(fit.estimate.effects, fit.model.rows), np.ones(len(data)), data["x"] - 2000]
    )
    value, u, _ = dense_laplace(data["y"], 0, columns, fit.theta, n_flat=2)
    assert (fit.llf, fit.params["x"]) == pytest.approx((value, u[-1]), abs=1e-7)


@pytest.mark.parametrize("method", ["ml", "reml"])
def test_absorbed_effects_beside_random_ones_are_dummies(method):
    data, terms = plots(), "(1 + x | plot) + (1 | block)"
    absorbed = quiet_fit(f"y ~ x + {terms}", data, absorb="year + seen", method=method)
    dummies = quiet_fit(f"y ~ x + C(year) + C(seen) + {terms}", data, method=method)
    assert (absorbed.llf, absorbed.aic) == pytest.approx((dummies.llf, dummies.aic), abs=1e-7)
    assert_allclose(absorbed.fittedvalues, dummies.fittedvalues, rtol=1e-5)
    assert absorbed.bse["x"] == pytest.approx(dummies.bse["x"], rel=1e-3)
    assert_allclose(absorbed.get_prediction().se, dummies.get_prediction().se, rtol=0.02)


@pytest.mark.parametrize(("origin", "unit"), [(2000, 1), (1.7e9, 1e4), (0, 1e-6)])
def test_the_units_and_origin_of_a_slope_do_not_matter(origin, unit):
    data, formula = plots(), "y ~ x + (1 + x | plot) + (1 | year)"
    fit, moved = (nb.fit(formula, d) for d in (data, data.assign(x=origin + unit * data["x"])))
    assert moved.llf == pytest.approx(fit.llf, abs=1e-7)
    assert unit * moved.bse["x"] == pytest.approx(fit.bse["x"], rel=1e-4)
    assert_allclose(moved.get_prediction().se, fit.get_prediction().se, rtol=1e-4)


def test_frequencies_are_repeated_rows():
    data, formula = plots(), "y ~ x + (1 + x | plot) + (1 | year)"
    fit = nb.fit(formula, data, freq_weights="w")
    repeated = nb.fit(formula, data.loc[data.index.repeat(data["w"])])
    assert_allclose(
        [fit.llf, *fit.params, *fit.bse], [repeated.llf, *repeated.params, *repeated.bse], 1e-5
    )


def test_a_variance_of_zero_leaves_the_fit_without_that_term():
    data = pd.concat([plots().assign(copy=copy) for copy in range(3)])
    with pytest.warns(nb.BoundaryWarning, match=r"\(1 \| copy\) is at its boundary"):
        fit = nb.fit("y ~ x + (1 | plot) + (1 | year) + (1 | copy)", data)
    without = nb.fit("y ~ x + (1 | plot) + (1 | year)", data)
    assert_allclose(
        [fit.llf, *fit.params, *fit.bse], [without.llf, *without.params, *without.bse], 1e-5
    )


def test_a_correlation_of_one_is_reached_and_named():
    rng = np.random.default_rng(3)
    g, x = np.arange(300) % 15, rng.normal(size=300)
    y = rng.poisson(np.exp(1.5 + rng.normal(0, 0.5, 15)[g] * (1 + 0.5 * x)))
    with pytest.warns(nb.BoundaryWarning, match="correlation of 1"):
        fit = nb.fit("y ~ x + (1 + x | g)", {"y": y, "x": x, "g": g}, family="poisson")
    covariance = fit.estimate.effects.term_covariance(0)
    assert covariance[0, 1] ** 2 == pytest.approx(covariance.diagonal().prod(), rel=1e-12)
    assert np.isfinite(fit.bse).all()


def test_the_poisson_limit_is_the_poisson_fit():
    data = plots()
    data["y"] = data.groupby("plot")["y"].transform("mean").round()
    fit, poisson = (
        quiet_fit("y ~ x + (1 | block/plot)", data, family=name) for name in ("nb2", "poisson")
    )
    assert fit.at_boundary
    assert_allclose([fit.llf, *fit.bse], [poisson.llf, *poisson.bse], rtol=1e-5)


def test_separated_rows_leave_the_fit_of_the_others():
    data = plots().assign(s=lambda rows: 1.0 * ((rows["y"] == 0) & (rows["year"] < 4)))
    with pytest.warns(nb.SeparationWarning):
        fit = nb.fit("y ~ x + s + (1 | plot) + (1 | year)", data)
    rest = nb.fit("y ~ x + (1 | plot) + (1 | year)", data[data["s"] == 0])
    assert_allclose([fit.llf, fit.bse["x"]], [rest.llf, rest.bse["x"]], rtol=1e-5)


def test_the_cluster_sandwich_is_made_of_the_clusters_own_scores():
    data = plots()
    fit = nb.fit("y ~ x + (1 + x | plot) + (1 | block)", data, cluster="region")
    params, block = fit.estimate.params, fit.model.rows
    scores = pd.DataFrame(fit.estimate.scores(block).to_numpy()).groupby(data["region"]).sum()
    first = np.flatnonzero(data["region"] == 0)
    slopes = [
        (dense_loglik(fit, params + step, first) - dense_loglik(fit, params - step, first)) / 2e-5
        for step in 1e-5 * np.eye(len(params))
    ]
    assert_allclose(scores.loc[0], slopes, atol=1e-5)


@pytest.mark.parametrize("column", [0, 1])
def test_a_standard_deviation_can_be_held(column):
    estimate = nb.fit("y ~ x + (1 + x | plot)", plots()).estimate
    sd = np.sqrt(estimate.effects.term_covariance(0)[column, column])
    same, wider = (
        estimate.refit(estimate.data, terms=estimate.problem.terms.holding_sd(0, column, value))
        for value in (sd, 1.5 * sd)
    )
    assert same.loglik == pytest.approx(estimate.loglik, abs=1e-7)
    assert wider.effects.term_covariance(0)[column, column] == pytest.approx((1.5 * sd) ** 2)
    assert wider.loglik < estimate.loglik
    assert wider.n_params == estimate.n_params - 1


def test_zeros_that_leave_no_maximum_are_given_their_expected_information():
    """The exact maximum is from tests/reference/salamanders.py, by quadrature in two dimensions."""
    data, formula = load("Salamanders"), "count ~ mined + (1 | site) | mined + (1 | site)"
    with pytest.warns(nb.BoundaryWarning, match="expected information on the zeros"):
        fit = nb.zeroinfl(formula, data)
    assert fit.converged
    assert fit.llf == pytest.approx(-856.643, abs=0.2)
    exact = np.array([0.955, -1.115, -2.285, 3.135])
    assert (abs(fit.params - exact) < 0.2 * fit.bse).all()
    assert_allclose([term.sd.item() for term in fit.random.values()], [0.179, 1.225], rtol=0.06)


def test_an_approximation_without_a_maximum_is_reported():
    """These counts favour the logarithmic series, in which the mean's intercept is not finite."""
    data = {"y": np.random.default_rng(0).logseries(0.9, 60) ** 2, "a": np.arange(60) % 6}
    with pytest.warns(nb.NegbinWarning) as caught:
        fit = nb.truncated("y ~ (1 | a)", data, family="nb1", method="reml")
    assert any("has no maximum" in str(warning.message) for warning in caught)
    assert not fit.converged


@pytest.mark.parametrize("expects_zeros", [False, True])
def test_the_information_with_terms_in_three_predictors_is_that_of_the_likelihood(expects_zeros):
    data = plots().assign(y=lambda rows: rows["y"] * (rows["z"] + rows["seen"] / 2 < 1.8))
    formula = "y ~ te(x, z, k=3) + (1 | plot) | x + (1 | seen)"
    with warnings.catch_warnings(action="ignore"):
        fit = nb.zeroinfl(formula, data, dispersion="~ (1 | year)", weights="w", maxiter=1)
    terms = replace(fit.estimate.problem.terms, expects_zeros=expects_zeros, method="ml")
    problem = Problem.from_blocks(fit.estimate.family, fit.estimate.data, Stop(), terms)
    with np.errstate(all="ignore"):
        params, criterion = problem.start()[0], problem.criterion
    step = 1e-3 * np.random.default_rng(0).normal(size=len(params))
    for _ in range(4):  # The modes are found roughly at first.
        criterion.visits = [criterion.evaluate(params, criterion.nearest(params))]
    _, (score,), (information,) = criterion.visits[0].expansion
    up, down = (criterion.evaluate(params + s * step, criterion.visits[0]) for s in (1, -1))
    assert (up.expansion.loglik - down.expansion.loglik) / 2 == pytest.approx(score @ step, 1e-3)
    change = (down.expansion.score - up.expansion.score)[0] / 2
    assert_allclose(information @ step, change, atol=1e-4 * abs(change).max())


def test_the_shortcuts_of_large_data_move_the_errors_by_under_one_percent(monkeypatch):
    rng, n = np.random.default_rng(0), 3000
    data = dict(zip("fab", rng.integers([25, 300, 150], size=(n, 3)).T, strict=True))
    eta = 1 + sum(rng.normal(0, 0.4, 300)[codes] for codes in data.values())
    data["y"] = rng.negative_binomial(3, 3 / (3 + np.exp(eta)))
    errors = []
    for limit in (10**9, 0):
        monkeypatch.setattr(laplace, "_MOST_SLOPES", limit)
        monkeypatch.setattr(determinant, "_MOST_PRODUCTS", limit)
        fit = nb.fit("y ~ C(f) + (1 | a) + (1 | b)", data)
        errors.append([*fit.bse, *fit.random.tidy()["std_error"]])
    assert errors[0] != errors[1]
    assert_allclose(*errors, rtol=0.01)


@pytest.mark.parametrize(("n", "k"), [(20_000, 6), (1_500, 30)])
def test_smooths_with_the_weights_held_have_the_exact_errors(monkeypatch, n, k):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(size=(2, n))
    data = pd.DataFrame({"x": x, "z": z})
    data["y"] = rng.negative_binomial(3, 3 / (3 + np.exp(1 + np.sin(4 * x) / 3 + z**2 / 9)))
    formula = f"y ~ s(x, bs='cr', k={k}) + s(z, bs='cr', k={k})"
    monkeypatch.setattr(laplace, "_LAST_STEPS", (1e-6, 1e-6))  # Both end at the same point.
    held = nb.fit(formula, data).get_prediction(data[:50]).summary_frame()
    monkeypatch.setattr(laplace, "_FEW_ROWS", np.inf)
    monkeypatch.setattr(laplace, "_MANY_ROWS", np.inf)
    exact = nb.fit(formula, data).get_prediction(data[:50]).summary_frame()
    assert not held.equals(exact)
    assert_allclose(held, exact, rtol=1e-4)


def test_a_tiny_variance_over_many_rows_has_its_information_taken_afresh(monkeypatch):
    rng, n = np.random.default_rng(2), 30_000
    data = {"a": rng.integers(8, size=n), "b": rng.integers(6, size=n)}
    eta = 5 + rng.normal(0, 0.002, 8)[data["a"]] + rng.normal(0, 0.002, 6)[data["b"]]
    data["y"] = rng.poisson(np.exp(eta))
    errors = []
    for steady in (laplace._STEADY, 1e-9):
        monkeypatch.setattr(laplace, "_STEADY", steady)
        fit = nb.fit("y ~ (1 | a) + (1 | b)", data, family="poisson")
        errors.append([*fit.bse, *fit.random.tidy()["std_error"]])
    assert_allclose(*errors, rtol=1e-3)


def test_many_coefficients_beside_pairs_with_low_counts_keep_exact_errors(monkeypatch):
    rng, n = np.random.default_rng(0), 1000
    data = {"f": rng.integers(20, size=n), "a": np.arange(n) // 2}
    eta = rng.normal(0, 0.5, 20)[data["f"]] + rng.normal(-1, 1.5, n)[data["a"]]
    data["y"] = rng.negative_binomial(3, 3 / (3 + np.exp(eta)))
    exact = nb.fit("y ~ C(f) + (1 | a)", data, quadrature=1).bse
    monkeypatch.setattr(laplace, "_MOST_SLOPES", 0)
    assert_allclose(nb.fit("y ~ C(f) + (1 | a)", data, quadrature=1).bse, exact, rtol=1e-5)


def test_too_many_crossed_levels_are_refused_before_any_fit():
    rng = np.random.default_rng(0)
    data = {"y": rng.poisson(2, 60_000), "a": np.arange(60_000) % 12_000}
    with pytest.raises(nb.DataError, match="the limit is 10,000"):
        nb.fit("y ~ (1 | a) + (1 | b)", data | {"b": rng.integers(11_000, size=60_000)})


@pytest.mark.parametrize("terms", ["(1 | plot)", "(1 | block/plot)"])
def test_the_zeros_of_a_hurdle_have_their_share_of_the_score(terms):
    fit = nb.hurdle(f"y ~ x + {terms} | z", plots())
    scores = fit.estimate.scores(fit.model.rows).to_numpy()
    assert_allclose(scores.sum(axis=0), 0, atol=1e-4)


def test_reml_reaches_a_very_large_variance_among_few_groups():
    group = np.arange(36) % 4
    y = np.random.default_rng(0).poisson(np.exp([-9.0, -9.0, 3.0, 7.0])[group])
    fit = nb.fit("y ~ (1 | group)", {"y": y, "group": group}, family="poisson", method="reml")
    assert fit.converged
    assert fit.random_sd > 7


@pytest.mark.parametrize("term", ["(year | block)", "(0 + year | block)"])
@pytest.mark.parametrize("method", ["ml", "reml"])
def test_random_slopes_on_a_separated_level_leave_the_other_errors_right(term, method):
    data = plots(n=150).assign(year=lambda rows: (rows["year"] % 3).astype(str))
    data["y"] *= data["year"] != "1"
    with warnings.catch_warnings(action="ignore"):
        fit, without = (
            nb.fit(f"y ~ x + year + {term}", rows, method=method)
            for rows in (data, data[data["year"] != "1"])
        )
    assert fit.converged
    assert fit.llf == pytest.approx(without.llf, abs=1e-5)
    assert_allclose(fit.bse[without.bse.index], without.bse, rtol=1e-3)
    assert fit.random["block"].sd.max() < 10


@pytest.mark.parametrize("term", ["(0 + x | g)", "(1 + x || g)"])
def test_slopes_without_their_coefficient_reach_the_peak_where_they_stand_in_for_it(term):
    rng, g = np.random.default_rng(0), np.arange(300) // 15
    x = rng.normal(40, 1, 300)
    y = rng.negative_binomial(10, 10 / (10 + 30 * np.exp(0.8 * (x - 40))))
    # The likelihood at one point, by a sum over a grid of slopes whose sd is 0.8.
    slopes = np.arange(0.75, 0.85, 2e-4)
    mu = 30 * np.exp(np.outer(slopes, x) - 32)
    by_group = nbinom.logpmf(y, 10, 10 / (10 + mu)).reshape(-1, 20, 15).sum(axis=2)
    at_point = np.log(2e-4 * norm.pdf(slopes, 0, 0.8) @ np.exp(by_group)).sum()
    with warnings.catch_warnings(action="ignore", category=nb.BoundaryWarning):
        assert nb.fit(f"y ~ {term}", {"y": y, "x": x, "g": g}).llf > at_point
