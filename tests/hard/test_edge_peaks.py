"""Identity and sqrt fits reach the highest of several peaks. `edge_peaks.py` takes thousands."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hard import edge_peaks
from hard.kinds import Draw, counts, design
from hard.oracle import POWERS
from hard.study import fit
from scipy.stats import nbinom

import negbin as nb
from negbin.fitting.safeguards import bounded

pytestmark = pytest.mark.filterwarnings("ignore::negbin.BoundaryWarning")
# One climb ends at a lower peak on these: on the edge, or for 264, 315, 359 and 1471 off it.
SECOND_PEAKS = [("identity", seed) for seed in (2, 18, 21, 59, 264, 359, 1471)] + [
    ("sqrt", seed) for seed in (107, 386, 315)
]
# A zero's mean rests within 1e-7 of the edge, and not on it.
JUST_INSIDE = [("sqrt", seed) for seed in (136, 348, 660)]


def one_climb():
    return patch.object(bounded, "_may_have_higher_peak", return_value=False)


@pytest.fixture
def level_of_zeros():
    """The best fit has both rows of level c at zero, and a lower peak has one of them."""
    return pd.DataFrame(
        {
            "y": [8, 0, 0, 5, 2, 0, 1, 1, 2, 2, 0, 11],
            "g": list("abcbaabaaaca"),
            "x": [0.14, -0.4, 0.69, -0.99, 0.1, -1.34, 0.2, -1.78, 0.13, 0.43, -2.32, 0.17],
            "w": [1.89, 0.71, 1.13, 1.8, 0.92, 1.62, 1.58, 1.83, 0.78, 1.41, 1.39, 1.29],
        }
    )


@pytest.mark.parametrize(("link", "seed"), SECOND_PEAKS + JUST_INSIDE)
def test_no_start_of_slsqp_finds_a_higher_peak(link, seed):
    draw = edge_peaks.draw(link, seed)
    result = fit(draw)
    eta, theta = draw.X @ result.params.to_numpy(), result.theta
    assert result.converged
    assert eta.min() > -1e-10
    terms = nbinom.logpmf(draw.y, theta, theta / (theta + eta.clip(0) ** POWERS[link]))
    weights = 1 if draw.weights is None else draw.weights
    assert result.llf == pytest.approx(np.sum(weights * terms), abs=1e-7)
    assert result.llf > edge_peaks.highest_loglik(draw) - edge_peaks.LOSS


def test_a_fit_is_no_lower_than_a_model_within_it(level_of_zeros):
    larger, smaller = (
        nb.fit(formula, level_of_zeros, link="identity", weights="w")
        for formula in ("y ~ x + g", "y ~ g")
    )
    assert larger.llf == pytest.approx(smaller.llf, abs=1e-8)
    assert larger.params["x"] == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize("origin", [0, 1e5])
def test_a_coefficient_that_means_of_zero_pin_has_a_profile_but_no_wald_interval(
    level_of_zeros, origin
):
    data = level_of_zeros.assign(x=level_of_zeros["x"] + origin)
    result = nb.fit("y ~ x + g", data, link="identity", freq_weights=np.full(12, 2))
    assert result.params["x"] == pytest.approx(0, abs=1e-9)
    assert result.tidy().set_index("term").loc["x"].drop("estimate").isna().all()
    assert result.bse.drop("x").gt(0).all()
    assert result.get_prediction(data).se_mean[data["g"] == "c"].eq(0).all()
    low, high = result.conf_int(method="profile").loc["x"]
    assert -5 < low < -0.01
    assert 0.01 < high < 5


def test_no_function_of_a_pinned_coefficient_has_a_wald_interval(level_of_zeros):
    result = nb.fit("y ~ x + g", level_of_zeros, link="identity", freq_weights=np.full(12, 2))
    tables = (
        result.t_test("x, g[T.b]"),
        result.delta_method(lambda b: [2 * b["x"], b["g[T.b]"]]),
        result.get_margeff(),
    )
    for table in tables:
        assert np.isnan(np.asarray(table.conf_int())[0]).all()
        assert table.se.iloc[1] == pytest.approx(result.bse["g[T.b]"], rel=1e-6)
    with pytest.raises(nb.DataError, match="means of zero"):
        result.wald_test("x = 1")


@pytest.mark.parametrize("table", ["drop1", "add1", "anova"])
def test_a_negative_likelihood_ratio_warns(level_of_zeros, table):
    formula, arguments = ("y ~ g", ["x"]) if table == "add1" else ("y ~ g + x", [])
    with one_climb():
        result = nb.fit(formula, level_of_zeros, link="identity", weights="w", cov_type="nonrobust")
        with pytest.warns(nb.ConvergenceWarning, match="statistic is negative"):
            assert getattr(result, table)(*arguments).loc["x", "statistic"] < -1


@pytest.mark.parametrize("link", POWERS)
def test_well_determined_fits_and_large_ones_are_not_searched(link):
    rng = np.random.default_rng(0)
    X = design(rng, 2000, 1)
    y = counts(rng, (5 + 0.5 * X[:, 1]) ** POWERS[link], 2)
    is_empty = np.arange(2000) < 5
    large = Draw(y * ~is_empty, np.column_stack([X, is_empty]), link=link)
    with patch.object(bounded, "_higher_point") as search:
        assert fit(large).converged
        assert fit(replace(large, y=y[:200], X=X[:200])).converged
    search.assert_not_called()
