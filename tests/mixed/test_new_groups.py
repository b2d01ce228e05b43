"""Predictions for fitted, typical, average and new groups, against direct integration."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import negbin as nb

Z = np.linspace(-10, 10, 40_001)
SHARES = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()
ROWS = pd.DataFrame({"x": [-1.0, 0.3, 1.5], "f": list("aba")})


@cache
def data():
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"g": np.arange(60).repeat(10), "x": rng.normal(size=600)})
    table["f"] = rng.choice(list("ab"), 600)
    a, b, c = rng.normal(0, [[0.8], [0.4], [1.2]], (3, 60))[:, table["g"]]
    mu = np.exp(2 + a + (0.3 + b) * table["x"] + 0.3 * (table["f"] == "b"))
    y = rng.negative_binomial(3, 3 / (3 + mu))
    return table.assign(y=y, z=y * (rng.random(600) < expit(1 + c)), big=rng.poisson(500 * mu))


@cache
def slopes():
    return nb.fit("y ~ x + f + (1 + x | g)", data())


def means_at_nodes(fit, rows):
    """Return each row's mean at each of `Z`."""
    columns = np.column_stack([np.ones(len(rows)), rows["x"]])
    sd = np.sqrt(np.vecdot(columns @ fit.random["g"].cov.to_numpy(), columns))
    return fit.predict(rows, groups="typical").to_numpy() * np.exp(np.outer(Z, sd))


def test_a_new_group_has_the_distribution_over_its_unknown_effects():
    fit, new = slopes(), ROWS.assign(g=999)
    given = stats.nbinom(fit.theta, fit.theta / (fit.theta + means_at_nodes(fit, ROWS)))
    found, mean = fit.get_distribution(new), SHARES @ given.mean()
    assert_allclose(found.mean(), mean, 1e-7)
    assert_allclose(found.var(), SHARES @ (given.var() + given.mean() ** 2) - mean**2, 1e-5)
    for k in (0, 3, 30, 400):
        assert_allclose(found.pmf(k), SHARES @ given.pmf(k), 1e-5)
        assert_allclose(found.sf(k), SHARES @ given.sf(k), 1e-5)
        assert_allclose(fit.predict(new, "prob", y_values=[k])[k], found.pmf(k))
    limit = found.ppf(0.9)
    assert ((found.cdf(limit) >= 0.9) & (found.cdf(limit - 1) < 0.9)).all()
    assert_allclose(found.rvs((20_000, 3), 0).mean(axis=0), mean, 0.05)
    for which in ("mean", "variance", "prob-zero", "link"):
        assert_allclose(fit.predict(new, which), fit.predict(ROWS, which, groups="average"))


def test_large_poisson_counts_are_integrated_as_well():
    fit = nb.fit("big ~ x + f + (1 + x | g)", data(), family="poisson")
    given, found = stats.poisson(means_at_nodes(fit, ROWS)), fit.get_distribution(ROWS.assign(g=-1))
    for k in (200, 4_000, 50_000):
        assert_allclose(found.pmf(k), SHARES @ given.pmf(k), 1e-4)
        assert_allclose(found.cdf(k), SHARES @ given.cdf(k), 1e-4)


def test_the_effects_of_a_zero_part_are_averaged_too():
    fit = nb.zeroinfl("z ~ x + f + (1 | g) | 1 + (1 | g)", data())
    zero = SHARES @ expit(fit.params["zero_Intercept"] + fit.random["zero_g"].sd.item() * Z)
    main = fit.predict(ROWS, "mean-main", groups="typical") * np.exp(
        fit.random["g"].sd.item() ** 2 / 2
    )
    assert_allclose(fit.predict(ROWS, "prob-structural", groups="average"), zero, 1e-5)
    assert_allclose(fit.predict(ROWS, groups="average"), (1 - zero) * main, 1e-5)
    limits = fit.get_prediction(ROWS.assign(g=999)).conf_int(obs=True)
    assert_allclose(limits[1], fit.get_distribution(ROWS, groups="average").ppf(0.975), 0.1)


def test_each_row_goes_by_its_own_label():
    fit, labels = slopes(), np.array([3, 999, None])
    each = [fit.predict(ROWS.assign(g=3))[0], fit.predict(ROWS, groups="average")[1]]
    each.append(fit.predict(ROWS, groups="typical")[2])
    assert_allclose(fit.predict(ROWS.assign(g=labels)), each)
    together = fit.get_prediction(ROWS.assign(g=labels)).summary_frame(obs=True)
    alone = [fit.get_prediction(ROWS[k : k + 1].assign(g=labels[k : k + 1])) for k in range(3)]
    assert_allclose(together, pd.concat([one.summary_frame(obs=True) for one in alone]))


def numerical_errors(fit, function):
    """Take the delta method by differences in the parameters, with the effects left at 0."""
    estimate, slopes = fit.estimate, []
    for step in 1e-5 * np.eye(len(estimate.params)):
        values = []
        for params in (estimate.params + step, estimate.params - step):
            moved = replace(
                estimate, params=params, effects=replace(estimate.effects, params=params)
            )
            values.append(np.ravel(function(nb.Results(replace(fit._fit, estimate=moved)))))
        slopes.append((values[0] - values[1]) / 2e-5)
    return np.sqrt(np.diag(np.transpose(slopes) @ fit._fit.covariance.matrix @ slopes))


@pytest.mark.parametrize(
    "table",
    [
        lambda fit: fit.get_prediction(ROWS, groups="average"),
        lambda fit: fit.get_prediction(ROWS, "variance", groups="average"),
        lambda fit: fit.get_prediction(ROWS, "prob", y_values=[4], groups="average"),
        lambda fit: fit.emmeans("f", at={"x": 1.0}, groups="average"),
        lambda fit: fit.margins("f", groups="average"),
        lambda fit: fit.get_margeff(groups="average"),
        lambda fit: fit.get_margeff("mean", groups="average"),
    ],
)
def test_the_error_of_an_average_counts_that_of_the_variances(table):
    expected = numerical_errors(slopes(), lambda fit: table(fit).predicted)
    assert_allclose(np.ravel(table(slopes()).se), expected, 2e-4)


@pytest.mark.parametrize("groups", ["fitted", "typical", "average"])
def test_margins_and_effects_move_random_slopes_with_their_variable(groups):
    fit, rows = slopes(), data()
    means = [fit.predict(rows.assign(x=x), groups=groups).mean() for x in (0, 2)]
    assert_allclose(fit.margins(at={"x": [0, 2]}, groups=groups).predicted, means)
    low, high = (fit.predict(rows.assign(x=rows["x"] + h), groups=groups) for h in (-1e-4, 1e-4))
    each = fit.get_margeff("all", variables="x", groups=groups).margeff["x"]
    assert_allclose(each, (high - low) / 2e-4, 1e-5, 1e-6)
    assert_allclose(fit.get_margeff(groups=groups).margeff["x"], each.mean())
    assert_allclose(fit.predict(groups=groups), fit.predict(rows, groups=groups))


def test_marginal_means_are_for_the_typical_group_unless_averaged():
    fit, cells = slopes(), {"x": [2.0, 2.0], "f": ["a", "b"]}
    typical, average = (fit.predict(cells, groups=groups) for groups in ("typical", "average"))
    assert_allclose(fit.emmeans("f", at={"x": 2}).predicted, typical)
    assert_allclose(fit.emmeans("f", at={"x": 2}, groups="average").predicted, average)


def test_intervals_for_a_new_group_cover_its_mean_and_its_counts():
    fit, row = slopes(), ROWS[2:]
    found = fit.get_prediction(row.assign(g=999)).summary_frame(obs=True).iloc[0]
    means = means_at_nodes(fit, row)[:, 0]
    is_inside = (means > found["mean_ci_lower"]) & (means < found["mean_ci_upper"])
    counts = stats.nbinom(fit.theta, fit.theta / (fit.theta + means))
    assert SHARES @ is_inside == pytest.approx(0.95, abs=0.005)
    assert SHARES @ counts.sf(found["obs_ci_upper"]) == pytest.approx(0.025, abs=0.003)


def test_distinct_new_labels_are_distinct_groups():
    fit, rows = slopes(), pd.DataFrame({"x": 0.0, "f": "a", "g": [100, 100, 101]})
    related = np.corrcoef(np.log1p(fit.simulate(1000, 0, newdata=rows)))
    assert related[0, 1] > 0.4
    assert abs(related[0, 2]) < 0.1
    links = fit.get_prediction(rows, "link", average=True)
    of_groups = fit.random["g"].sd["Intercept"] ** 2 * 5 / 9
    assert_allclose(links.se**2, fit.bse["Intercept"] ** 2 + of_groups)


def test_held_out_groups_are_scored_as_unknown():
    fit, rows = slopes(), data()[:40].assign(g=999)
    scores, found = fit.evaluate(rows), fit.get_distribution(rows)
    assert_allclose(scores["llf"], found.logpmf(rows["y"]).sum())
    saturated = stats.nbinom(fit.theta, fit.theta / (fit.theta + rows["y"])).logpmf(rows["y"])
    assert_allclose(scores["deviance"], 2 * (saturated.sum() - scores["llf"]))


def test_partitions_agree_on_new_groups():
    dd = pytest.importorskip("dask.dataframe")
    fit, rows = slopes(), pd.concat([ROWS] * 2, ignore_index=True).assign(g=[70, 71, 3, 71, 70, 72])
    lazy = dd.from_pandas(rows, npartitions=2)
    assert_allclose(*(fit.get_prediction(r, average=True).se for r in (rows, lazy)))
    averages = fit.predict(lazy[["x", "f"]], groups="average").compute()
    assert_allclose(averages, fit.predict(rows, groups="average"))


def test_groups_needs_a_random_term_and_a_known_choice():
    with pytest.raises(nb.NegbinError, match="with a random term"):
        nb.fit("y ~ x", data()).predict(ROWS, groups="average")
    with pytest.raises(nb.NegbinError, match="'typical'"):
        slopes().margins("f", groups="new")
    with pytest.raises(nb.DataError, match="groups='average'"):
        slopes().predict(ROWS)
