"""What every default sandwich owes to clusters: no test of a lone one, and a fair search."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import negbin as nb


@pytest.fixture(scope="module")
def data():
    rng, g = np.random.default_rng(1), np.arange(360) % 12
    x, means = rng.normal(size=360), np.exp(1.5 + rng.normal(0, 0.6, 12)[g])
    columns = {"g": g, "s": g // 3, "t": np.arange(360) // 36, "x": x, "one": 1 * (g == 0)}
    return pd.DataFrame(columns).assign(w=rng.uniform(1, 3, 360), y=rng.poisson(means * 1.4**x))


@pytest.mark.filterwarnings("ignore::negbin.BoundaryWarning")
@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("", {"cluster": "g", "weights": "w"}),
        ("", {"cluster": "g", "strata": "s"}),
        ("", {"cluster": ["t", "g"]}),
        ("+ (1 | g)", {"cluster": "g"}),
        ("+ (1 + x | g)", {"weights": "w"}),
    ],
)
def test_a_coefficient_that_rests_on_one_cluster_has_no_test(data, terms, options):
    fit = nb.fit(f"y ~ x + one {terms}", data, family="poisson", **options)
    assert list(fit.pvalues.isna()) == [False, False, True]
    assert list(fit.drop1()["pvalue"].isna()) == [False, True]
    assert "No test or interval exists" in fit.summary().as_text()


@pytest.fixture(scope="module")
def panel():
    rng, (g, t) = np.random.default_rng(2), np.divmod(np.arange(9 * 110), 110)
    x, noise = rng.normal(size=(2, len(g)))
    columns = {"g": g, "t": t, "era": t // 11, "x": x, "z": noise, "w": 1 + g % 3}
    means = np.exp(2 + 0.3 * x + rng.normal(0, 0.4, 9)[g])
    return pd.DataFrame(columns).assign(y=rng.poisson(means), one=1 * (g == 0) * (t > 54))


@pytest.mark.filterwarnings("ignore::negbin.BoundaryWarning", "ignore::negbin.DataWarning")
@pytest.mark.parametrize("treated", ["one", "I((era > 4) - one)"])
@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("", {"absorb": "g + era", "cluster": "g"}),
        ("", {"absorb": "g + era", "cluster": "g", "weights": "w"}),
        ("", {"absorb": "g + era", "cluster": "g", "weights": "1 + 200 * (g == 0)"}),
        ("", {"absorb": "g + t", "cluster": "g"}),
        ("", {"absorb": "g + era", "cluster": ["g", "era"]}),
        ("+ (1 | g)", {"absorb": "era", "cluster": "g"}),
        ("+ s(z, k=4)", {"absorb": "g + era", "cluster": "g"}),
        ("+ C(g)", {"absorb": "t", "cluster": "g"}),
        ("+ C(g) + C(era)", {"cluster": "g"}),
        ("+ C(g) + C(t) + C(t):z", {"cluster": "g", "weights": "w"}),
    ],
)
def test_one_treated_cluster_has_no_test_in_a_difference_in_differences(
    panel, treated, terms, options
):
    fit = nb.fit(f"y ~ x + {treated} {terms}", panel, family="poisson", **options)
    assert list(fit.pvalues[["x", treated]].isna()) == [False, True]
    assert np.isfinite(fit.get_prediction(panel.tail(3)).conf_int()).all(axis=None)
    if treated == "one":
        assert list(fit.get_margeff().pvalues[["x", "one"]].isna()) == [False, True]


@pytest.mark.parametrize("weight", [1e-8, 1e3])
def test_a_lone_cluster_is_found_though_it_is_light_or_heavy(data, weight):
    weights = np.where(data["one"], weight, 1)
    fit = nb.fit("y ~ x + one", data, family="poisson", cluster="g", weights=weights)
    assert np.isnan(fit.pvalues["one"])


def test_two_treated_clusters_have_a_test_in_a_difference_in_differences(panel):
    options = {"absorb": "g + t", "cluster": "g", "family": "poisson"}
    assert nb.fit("y ~ x + I((g < 2) * (t > 54))", panel, **options).pvalues.notna().all()


def test_a_search_does_not_depend_on_the_scale_of_sampling_weights(data):
    fits = [nb.fit("y ~ x + t", data, weights=scale * data["w"]) for scale in (1, 1000)]
    small, large = (fit.step() for fit in fits)
    assert small.formula == large.formula == "y ~ x"
    assert_allclose(1000 * small.steps["aic"], large.steps["aic"], 1e-6)


def test_a_search_by_the_plain_aic_warns_under_a_sandwich(data):
    with pytest.warns(nb.NegbinWarning, match="rests on the likelihood"):
        nb.glm_nb("y ~ x", data, cov_type="HC1").step()
