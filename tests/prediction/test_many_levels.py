"""Margins and effects of a factor with many levels, for which the rows are collapsed."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import negbin as nb
from negbin.prediction.scenarios import Scenarios


def table(n_rows=900, n_levels=35):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=n_rows), "u": rng.uniform(1, 3, n_rows)})
    data["g"] = pd.Categorical(np.arange(n_rows) % n_levels)
    data = data.assign(h=rng.choice(["p", "q"], n_rows), site=rng.integers(6, size=n_rows))
    mu = data["u"] * np.exp(1 + 0.4 * data["x"] + 0.2 * data["site"])
    return data.assign(y=rng.negative_binomial(3, 3 / (3 + mu)), f=rng.integers(1, 3, n_rows))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + g", {}),
        ("y ~ poly(x, 2) + g * h", {"exposure": "u", "freq_weights": "f"}),
        ("y ~ x * g + offset(log(u))", {}),
        ("y ~ x + h + g + I(2 * x)", {}),
        ("y ~ x + g", {"absorb": "site", "method": "ml"}),
        ("y ~ x + g + (1 + x | site)", {}),
        ("y ~ x + g + s(u, bs='cr', k=4)", {}),
    ],
)
@pytest.mark.parametrize("which", ["mean", "link"])
def test_a_margin_is_the_average_of_every_rows_prediction(formula, options, which):
    data = table()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nb.BoundaryWarning)
        fit = nb.fit(formula, data, **options)
    found = fit.margins("g", by="h", which=which)
    for level, half in [(0, "p"), (20, "q")]:
        rows = data[data["h"] == half].assign(g=level)
        rows = rows.loc[rows.index.repeat(rows["f"])] if "freq_weights" in options else rows
        expected = fit.get_prediction(rows, which, average=True)
        assert_allclose(found.predicted[level, half], expected.predicted, rtol=1e-10)
        assert_allclose(found.se[level, half], expected.se, rtol=1e-8)


def test_effects_and_their_errors_are_those_of_the_delta_method_by_hand():
    data = table()
    fit = nb.fit("y ~ x + g + h", data)
    beta, designs = fit.params.to_numpy(), []
    for level in range(35):
        dummies = np.tile(np.arange(1, 35) == level, (len(data), 1))
        designs.append(np.c_[np.ones(len(data)), data["x"], dummies, data["h"] == "q"])
    means = np.array([np.exp(x @ beta).mean() for x in designs])
    gradients = np.array([np.exp(x @ beta) @ x / len(x) for x in designs])
    gradients = gradients[1:] - gradients[0]
    found = fit.get_margeff()
    assert found.index[[0, 1, -1]].tolist() == ["x", "g[1 - 0]", "h[q - p]"]
    assert_allclose(found.margeff[1:-1], means[1:] - means[0], rtol=1e-9)
    covariance = gradients @ fit.cov_params().to_numpy() @ gradients.T
    assert_allclose(found.margeff_cov.iloc[1:-1, 1:-1], covariance, rtol=1e-8)
    assert_allclose(fit.get_margeff(method="eydx").margeff[1:-1], beta[2:-1], rtol=1e-9)


def test_a_level_with_only_zeros_has_a_margin_of_zero():
    data = table()
    data["y"] *= data["g"] != 4
    with pytest.warns(nb.SeparationWarning):
        fit = nb.fit("y ~ x + g", data)
    b = fit.params.to_numpy()
    expected = np.exp(b[0] + b[1] * data["x"]).mean() * np.exp(np.r_[0, b[2:]])
    assert expected[4] == 0
    assert_allclose(fit.margins("g").predicted, expected, rtol=1e-10)


def test_the_work_for_each_level_does_not_grow_with_the_rows(monkeypatch):
    sizes, move = [], Scenarios.move

    def counted(self, columns):
        sizes.append(self.rows.block.n_rows)
        return move(self, columns)

    monkeypatch.setattr(Scenarios, "move", counted)
    fit = nb.fit("y ~ x + g", table())
    fit.margins("g")
    fit.get_margeff(variables="g")
    assert sizes == [1] * 70


def test_partitions_give_the_margins_of_the_same_rows_in_memory():
    dd = pytest.importorskip("dask.dataframe")
    data, standard = table(), {"h": {"p": 1, "q": 3}}
    expected, found = (
        nb.fit("y ~ x + g + h", rows, exposure="u").margins("g", weights=standard, exposure=10)
        for rows in (data, dd.from_pandas(data, npartitions=3))
    )
    assert_allclose(found.summary_frame(), expected.summary_frame(), rtol=1e-6)
