"""Every model's tests and intervals on hard data, against fits to an easier equivalent."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import negbin as nb

pytestmark = pytest.mark.filterwarnings("ignore::negbin.SeparationWarning")

FITTERS = {
    "glm_nb": nb.glm_nb,
    "poisson": lambda f, d, **o: nb.fit(f, d, family="poisson", **o),
    "nb1": lambda f, d, **o: nb.fit(f, d, family="nb1", **o),
    "nbp": lambda f, d, **o: nb.fit(f, d, family="nbp", **o),
    "dispersion": lambda f, d, **o: nb.fit(f, d, dispersion="~ z", **o),
    "truncated": lambda f, d, **o: nb.truncated(f, d, subset="y > 0", **o),
    "hurdle": lambda f, d, **o: nb.hurdle(f"{f} | 1", d, **o),
    "inflated": lambda f, d, **o: nb.zeroinfl(f"{f} | 1", d, **o),
    "absorbed": lambda f, d, **o: nb.fit(
        f, d, absorb="site", method="ml", cov_type="nonrobust", **o
    ),
    "random": lambda f, d, **o: nb.fit(f"{f} + (1 | site)", d, quadrature=5, **o),
}


@pytest.fixture(params=FITTERS)
def fitter(request):
    return FITTERS[request.param]


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(3), 200
    site, (x, z) = np.arange(n) % 8, rng.normal(size=(2, n))
    mu = np.exp(1.8 + 0.4 * x + rng.normal(0, 0.4, 8)[site])
    y = rng.negative_binomial(3, 3 / (3 + mu)) * (rng.random(n) > 0.15)
    return pd.DataFrame({"y": y, "x": x, "z": z, "site": site, "f": rng.integers(3, size=n)})


def answers(fit):
    """Return what each kind of inference says of x."""
    limits = fit.conf_int(method="profile", names="x").iloc[0]
    tests = (fit.drop1(scope="x").loc["x"], fit.wald_test_terms().loc["x"])
    return [*limits, *(test["statistic"] for test in tests), fit.with_cov(cluster="site").bse["x"]]


def test_an_aliased_column_and_incomplete_or_weightless_rows_change_nothing(fitter, data):
    hard = data.assign(twin=2 * data["z"], w=1.0 * (data.index >= 10))
    hard.loc[10:19, "x"] = np.nan
    fit = fitter("y ~ x + z + twin", hard, weights="w")
    easy = fitter("y ~ x + z", hard[20:], weights="w")
    assert_allclose(answers(fit), answers(easy), rtol=1e-5)
    assert fit.drop1(scope="twin")["df"].item() == 0


def test_frequencies_are_repeated_rows(fitter, data):
    repeated = data.loc[data.index.repeat(data["f"])]
    expected = answers(fitter("y ~ x", repeated))
    assert_allclose(answers(fitter("y ~ x", data, freq_weights="f")), expected, rtol=1e-5)


def test_a_separated_level_has_the_limit_at_which_holding_it_costs_the_critical_value(fitter, data):
    least = int(fitter in (FITTERS["truncated"], FITTERS["hurdle"]))
    hard = data.assign(rare=1.0 * (data.index < 5), y=data["y"].mask(data.index < 5, least))
    fit = fitter("y ~ x + rare", hard)
    assert fit.separated == ["rare"]
    low, high = fit.conf_int(method="profile", names="rare", refit_theta=True).iloc[0]
    held = fitter("y ~ x", hard, offset=high * hard["rare"])
    assert low == -np.inf
    assert 2 * (fit.llf - held.llf) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-4)
    assert np.isnan(fit.wald_test_terms().loc["rare", "pvalue"])


@pytest.mark.parametrize("name", ["glm_nb", "nb1", "truncated", "hurdle", "absorbed"])
def test_at_the_poisson_limit_the_answers_are_the_poisson_models(name, data):
    tight = data.assign(y=np.random.default_rng(0).binomial(5, 0.5, len(data)))
    fit = FITTERS[name]("y ~ x + z", tight)
    assert fit.at_boundary
    poisson = FITTERS[name]("y ~ x + z", tight, theta=np.inf)
    assert_allclose(answers(fit), answers(poisson), rtol=1e-5)
    assert fit.test_poisson().pvalue == 1


def test_a_profile_whose_fits_stop_short_says_so(data):
    best = nb.fit("y ~ x + z", data)
    fit = nb.fit("y ~ x + z", data, start=[*best.params, best.alpha], maxiter=1)
    with pytest.warns(nb.ConvergenceWarning, match="may be too narrow"):
        fit.theta_conf_int(alpha=1e-12)


def test_theta_has_no_interval_where_the_power_is_undetermined():
    with pytest.warns(nb.BoundaryWarning):
        fit = nb.fit("y ~ x", {"y": [2, 3, 2, 3, 5, 6, 5, 6], "x": [0] * 4 + [1] * 4}, family="nbp")
    with pytest.raises(nb.NegbinError, match="power undetermined"):
        fit.theta_conf_int()


def test_a_fit_that_has_not_converged_has_no_profile(data):
    with pytest.warns(nb.ConvergenceWarning):
        fit = nb.fit("y ~ x + z", data, maxiter=1)
    for profile in (fit.theta_conf_int, lambda: fit.conf_int(method="profile")):
        with pytest.raises(nb.NegbinError, match="no maximum to profile from"):
            profile()
