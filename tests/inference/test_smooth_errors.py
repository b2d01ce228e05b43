"""The errors of smooths under a sandwich, a quasi-likelihood, and doubt about the smoothness."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import load, reference

import negbin as nb

GAM = reference("smooth_errors")
SANDWICHES = {
    "HC0": {"cov_type": "HC0"},
    "HAC": {"time": "t", "maxlags": 4},
    "cluster": {"cov_type": "cluster", "cluster": "year"},
}


@pytest.fixture(scope="module")
def months():
    t = np.arange(192)
    return load("Seatbelts").assign(t=t + 1, month=t % 12 + 1, year=t // 12)


@pytest.fixture(scope="module")
def line():
    x, treated = np.linspace(0, 1, 120), np.arange(120) % 2
    return pd.DataFrame({"y": np.round(np.exp(2 + x + 0.3 * treated)), "x": x, "g": treated})


def assert_errors(fit, expected, rtol):
    assert_allclose(fit.bse, expected["bse"], rtol=rtol)
    found = fit.get_prediction(which="link").se.iloc[GAM["rows"]]
    assert_allclose(found, expected["link_se"], rtol=rtol)


@pytest.mark.parametrize("kind", SANDWICHES)
def test_a_sandwich_reaches_the_smooths_and_counts_their_penalty(months, kind):
    fit = nb.glm_nb(GAM["formula"], months, family="poisson", **SANDWICHES[kind])
    assert_errors(fit, GAM[kind], 1e-4)


def test_quasi_poisson_chooses_the_smoothness_at_its_dispersion(months):
    fit, gam = nb.glm_nb(GAM["formula"], months, family="quasipoisson"), GAM["quasi"]
    # gam chooses the smoothness by the deviance, and reports Fletcher's dispersion.
    assert_allclose([fit.scale, *fit.smooths.edf], [gam["scale"], *gam["edf"]], rtol=5e-3)
    assert_errors(fit, gam, 5e-3)


def test_the_band_of_a_fitted_line_leaves_room_for_a_curve(line):
    smooth, plain = (nb.fit(f"y ~ g + {x}", line, family="poisson") for x in ("s(x)", "x"))
    assert smooth.smooths.edf.tolist() == pytest.approx([1])
    assert (smooth.get_prediction().se > 1.01 * plain.get_prediction().se).mean() > 0.5
    assert smooth.smooths.pvalue["s(x)"] == pytest.approx(plain.pvalues["x"], rel=1e-3)


def test_a_step_beside_a_fitted_line_has_a_larger_error_than_beside_a_given_line(line):
    smooth, plain = (nb.fit(f"y ~ I(x > 0.7) + {x}", line, family="poisson") for x in ("s(x)", "x"))
    assert smooth.smooths.edf.tolist() == pytest.approx([1])
    assert smooth.bse.iloc[1] > 1.1 * plain.bse.iloc[1]


def test_hac_beside_a_smooth_has_the_degrees_of_freedom_of_the_whole_matrices(months):
    fit = nb.fit("DriversKilled ~ law + s(t, bs='cr')", months, time="t", maxlags=4)
    rows, mu = fit.model.rows, fit.fittedvalues.to_numpy()
    wiggly = rows.terms[0].columns.T @ fit.estimate.effects.factor(0)
    x = np.c_[rows.design("mean").to_numpy(), wiggly] / np.sqrt(1 / mu + fit.alpha)[:, None]
    inverse = np.linalg.inv(x.T @ x + np.diag(np.arange(x.shape[1]) > 2))
    influence, residual = x @ inverse[1], np.eye(192) - x @ inverse @ x.T
    kernel = (1 - abs(np.subtract.outer(*[np.arange(192)] * 2)) / 5).clip(0)
    form = influence[:, None] * kernel * influence / inverse[1, 1]
    kept = 1 - np.trace(form) + np.trace(residual @ form @ residual)
    critical = stats.t.ppf(0.975, kept / np.sum(form**2)) / np.sqrt(kept)
    assert stats.t.ppf(0.975, fit.df["law"]) == pytest.approx(critical, rel=0.02)


def test_a_contrast_of_predictions_has_the_error_of_its_coefficient(line):
    fit = nb.fit("y ~ C(g) + s(x)", line, family="poisson")
    assert fit.emmeans("g").pairs("none").pvalue.iloc[0] == pytest.approx(fit.pvalues.iloc[1])


@pytest.mark.parametrize("options", [{}, {"time": "t"}, {"family": "quasipoisson"}])
def test_a_saved_fit_gives_the_same_bands(months, options, tmp_path):
    fit = nb.fit("VanKilled ~ law + s(t, bs='cr') + s(month, bs='cc')", months, **options)
    fit.save(tmp_path / "fit.json")
    for which in ("mean", "terms"):
        kept, loaded = (
            each.get_prediction(months, which=which).conf_int()
            for each in (fit, nb.load(tmp_path / "fit.json"))
        )
        assert_allclose(loaded, kept, rtol=1e-8, atol=1e-12)


def test_every_route_to_an_error_agrees(months):
    formula = "DriversKilled ~ s(t, k=6) + s(month, bs='cc') + (1 | year)"
    fit, row = nb.fit(formula, months, cluster="year"), months.iloc[[7]]
    by_row, averaged = (fit.get_prediction(row, average=flag).se for flag in (False, True))
    assert np.ravel(averaged) == pytest.approx(np.ravel(by_row))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ s(x)", {"cov_type": "bootstrap"}, "cov_type='HC1'"),
        ("y ~ x + (1 | g)", {"family": "quasipoisson", "quadrature": 5}, "leave it out"),
    ],
)
def test_what_has_no_sound_errors_is_refused(line, formula, options, message):
    with pytest.raises(nb.NegbinError, match=message):
        nb.fit(formula, line, **options)


def clustered_curve(seed, height):
    """Counts in 30 clusters that share noise, and a covariate that is constant within each."""
    rng, g = np.random.default_rng(seed), np.arange(240) // 8
    z, noise = rng.uniform(size=30)[g], rng.normal(0, 0.5, 30)[g]
    mu = 5 * np.exp(noise + height * np.sin(6 * z))
    return {"y": rng.negative_binomial(4, 4 / (4 + mu)), "z": z, "g": g}


def test_a_smooth_that_follows_the_noise_of_clusters_is_seldom_significant():
    fits = [
        nb.fit("y ~ s(z, bs='cr')", clustered_curve(seed, 0), cluster="g") for seed in range(40)
    ]
    by_model = [fit.with_cov("nonrobust").smooths.pvalue.item() for fit in fits]
    assert np.less(by_model, 0.05).mean() > 0.4
    assert sum(fit.smooths.pvalue.item() < 0.05 for fit in fits) <= stats.binom.ppf(0.99, 40, 0.05)


def test_a_real_curve_between_clusters_is_found_and_is_named_an_f_test():
    fit = nb.fit("y ~ s(z, bs='cr')", clustered_curve(0, 1.5), cluster="g")
    row = fit.drop1().iloc[0]
    assert (row["test"], row["df_denom"]) == ("Wald F", 29)
    assert row["pvalue"] == pytest.approx(fit.smooths.pvalue.item())
    assert row["pvalue"] < 0.01
