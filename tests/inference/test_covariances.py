"""Covariances under nb.fit, and the keywords that choose them."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from support import load

import negbin as nb

FORMULA = "los ~ type2 + type3 + hmo + white"
CHOICES = [
    *({"cov_type": kind} for kind in ("HC0", "HC1", "HC2", "HC3")),
    {"cluster": "provnum"},
    {"cluster": ["provnum", "week"]},
    {"cov_type": "bootstrap", "replicates": 20, "seed": 3},
    {"cov_type": "bootstrap", "replicates": 20, "seed": 3, "cluster": "provnum"},
]


@pytest.fixture(scope="module")
def medpar():
    return load("medpar").assign(week=lambda d: d.index % 37)


@pytest.fixture(scope="module")
def fit(medpar):
    return nb.fit(FORMULA, medpar)


def joint_errors(fit):
    return np.append(fit.bse, fit.alpha_se)


def statsmodels_errors(data, **options):
    model = smf.negativebinomial(FORMULA, data)
    start = model.fit(disp=False, maxiter=200).params
    return model.fit(start, method="newton", disp=False, **options).bse


def test_the_sandwich_counts_theta_as_statsmodels_does(fit, medpar):
    expected = statsmodels_errors(medpar, cov_type="HC0")
    assert_allclose(joint_errors(fit.with_cov("HC0")), expected, rtol=1e-6)


def test_the_cluster_sandwich_is_statsmodels_with_statas_factor(fit, medpar):
    groups, count = pd.factorize(medpar["provnum"])[0], medpar["provnum"].nunique()
    keywords = {"groups": groups, "use_correction": False}
    expected = statsmodels_errors(medpar, cov_type="cluster", cov_kwds=keywords)
    expected *= np.sqrt(count / (count - 1))
    assert_allclose(joint_errors(fit.with_cov("cluster", cluster="provnum")), expected, rtol=1e-6)


@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_a_choice_at_the_fit_is_the_same_afterwards_and_from_arrays(fit, medpar, choice):
    expected = joint_errors(nb.fit(FORMULA, medpar, **choice))
    assert not np.allclose(expected, joint_errors(fit))
    assert_allclose(joint_errors(fit.with_cov(**choice)), expected, rtol=1e-12)
    arrays = choice | ({"cluster": medpar[choice["cluster"]]} if "cluster" in choice else {})
    from_arrays = nb.Model(medpar["los"], fit.model.exog).fit(**arrays)
    assert_allclose(joint_errors(from_arrays), expected, rtol=1e-7)


@pytest.mark.parametrize("choice", CHOICES, ids=str)
@pytest.mark.parametrize("fitter", [nb.fit, nb.glm_nb])
def test_frequencies_are_repeated_rows(medpar, choice, fitter):
    data = medpar.iloc[::3].assign(f=lambda d: np.arange(len(d)) % 4)
    options = {"weights": "type", **choice}
    repeated = fitter("los ~ hmo + died", data.loc[data.index.repeat(data["f"])], **options)
    weighted = fitter("los ~ hmo + died", data, freq_weights="f", **options)
    assert_allclose(joint_errors(weighted), joint_errors(repeated), rtol=1e-6)


@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_rows_of_weight_zero_are_rows_left_out(medpar, choice):
    kept = np.arange(len(medpar)) >= 300  # Whole clusters go.
    weighted = nb.fit(FORMULA, medpar, weights=1.0 * kept, **choice)
    without = nb.fit(FORMULA, medpar[kept], weights=np.ones(kept.sum()), **choice)
    assert_allclose(weighted.bse, without.bse, rtol=1e-6)


@pytest.mark.parametrize("choice", [{"cov_type": "HC3"}, {"cluster": "provnum"}], ids=str)
def test_a_separated_level_leaves_the_other_errors_as_without_its_rows(medpar, choice):
    data = medpar.assign(rare=np.arange(len(medpar)) % 100 == 0)
    data.loc[data["rare"], "los"] = 0
    with pytest.warns(nb.SeparationWarning):
        errors = nb.fit(f"{FORMULA} + rare", data, **choice).bse
    assert np.isnan(errors.iloc[-1])
    assert_allclose(errors.iloc[:-1], nb.fit(FORMULA, data[~data["rare"]], **choice).bse, rtol=1e-6)


def test_at_the_poisson_limit_the_sandwich_is_the_poisson_one():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=80), "y": rng.binomial(6, 0.5, 80)})
    fit = nb.fit("y ~ x", data, cov_type="HC0")
    assert fit.at_boundary
    assert_allclose(fit.bse, smf.poisson("y ~ x", data).fit(disp=0, cov_type="HC0").bse, rtol=1e-6)


def test_blocks_and_sparse_factors_give_the_sandwich_of_dense_sums():
    rng = np.random.default_rng(1)
    n, theta = 70_000, 2.0
    data = pd.DataFrame({"g": rng.integers(70, size=n), "x": rng.normal(size=n)})
    data = data.assign(a=rng.integers(5_000, size=n), y=rng.negative_binomial(2, 0.4, n))
    fit = nb.fit("y ~ C(g) + x", data, theta=theta)
    bread, mu = fit.cov_params().to_numpy(), fit.fittedvalues.to_numpy()
    scores = pd.DataFrame(
        fit.model.exog * ((data["y"].to_numpy() - mu) / (1 + mu / theta))[:, None]
    )

    def meat(*keys):
        sums = scores.groupby([data[key] for key in keys]).sum().to_numpy()
        return sums.T @ sums * len(sums) / (len(sums) - 1)

    expected = bread @ (scores.T @ scores).to_numpy() @ bread
    assert_allclose(fit.with_cov("HC0").cov_params(), expected, rtol=1e-6, atol=1e-12)
    data["b"] = np.arange(n) % 900
    expected = bread @ (meat("a") + meat("b") - meat("a", "b")) @ bread
    actual = fit.with_cov(cluster=data[["a", "b"]]).cov_params()
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("link", ["log", "sqrt"])
def test_the_bootstrap_is_the_spread_of_ordinary_fits_to_drawn_rows(link):
    quine, rng = load("quine"), np.random.default_rng(5)
    draws = (quine.iloc[rng.integers(len(quine), size=len(quine))] for _ in range(15))
    params = [nb.fit("Days ~ Eth + Sex", rows, link=link).params for rows in draws]
    fit = nb.fit("Days ~ Eth + Sex", quine, link=link, cov_type="bootstrap", replicates=15, seed=5)
    assert_allclose(fit.cov_params(), np.cov(params, rowvar=False), rtol=1e-5)


def test_replicates_that_miss_a_level_are_left_out_with_a_warning():
    data = load("quine").assign(rare=lambda d: d.index < 2)
    with pytest.warns(nb.DataWarning, match="bootstrap replicates have no finite estimate"):
        fit = nb.fit("Days ~ rare", data).with_cov("bootstrap", replicates=60, seed=0)
    assert (fit.bse < 2).all()


def test_an_unseeded_bootstrap_is_the_same_after_pickling(medpar):
    fit = nb.fit(FORMULA, medpar, cov_type="bootstrap", replicates=5, cluster="provnum")
    assert_allclose(pickle.loads(pickle.dumps(fit)).bse, fit.bse, rtol=0)


def test_every_spelling_of_two_groupings_is_the_same(fit, medpar):
    both = medpar[["provnum", "week"]]
    arrays = [both["provnum"].to_list(), both["week"].to_numpy()]
    expected = fit.with_cov(cluster=["provnum", "week"]).bse
    for cluster in ("provnum + week", "~ provnum+week", both, both.to_numpy(), arrays):
        assert_allclose(fit.with_cov(cluster=cluster).bse, expected, rtol=1e-12)


def test_a_missing_cluster_drops_its_row_at_the_fit_and_is_refused_afterwards(medpar):
    data = medpar.assign(provnum=medpar["provnum"].where(medpar.index != 7))
    assert list(nb.fit(FORMULA, data, cluster="provnum").dropped) == [7]
    with pytest.raises(nb.DataError, match="missing in row 7"):
        nb.fit(FORMULA, data).with_cov(cluster="provnum")


def test_everything_downstream_uses_the_chosen_covariance(fit):
    robust = fit.with_cov("cluster", cluster="provnum")
    error = robust.bse["hmo"]
    assert robust.t_test("hmo").sd == pytest.approx(error)
    assert robust.wald_test("hmo").pvalue == pytest.approx(robust.pvalues["hmo"])
    assert robust.wald_test_terms().pvalue["hmo"] == pytest.approx(robust.pvalues["hmo"])
    assert np.ptp(robust.conf_int().loc["hmo"]) == pytest.approx(2 * 1.959964 * error)
    low, high = np.log(robust.theta_conf_int())
    assert high - low == pytest.approx(2 * 1.959964 * robust.theta_se / robust.theta)
    for derived in (robust, robust.update("~ . - hmo"), robust.step()):
        assert "54 clusters of provnum" in str(derived.summary())


def test_rs_likelihood_ratio_warns_that_it_ignores_a_robust_covariance(medpar):
    robust = nb.glm_nb(FORMULA, medpar, cov_type="HC0")
    profile = partial(robust.conf_int, method="profile")
    for call in (robust.drop1, robust.anova, robust.test_poisson, profile):
        with pytest.warns(nb.NegbinWarning, match="does not use this fit's HC0 sandwich"):
            call()


def test_with_cov_keeps_the_information_and_changes_it_alone(fit, medpar):
    expected = nb.glm_nb(FORMULA, medpar, cluster="provnum").bse.to_numpy()
    by_cluster = {"cov_type": "cluster", "cluster": "provnum"}
    assert_allclose(fit.with_cov(information="expected").with_cov(**by_cluster).bse, expected)
    assert_allclose(fit.with_cov(**by_cluster).with_cov(information="expected").bse, expected)
    assert_allclose(fit.with_cov(cluster="provnum").with_cov("nonrobust").bse, fit.bse)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "hc1"}, "use one of"),
        ({"cov_type": "cluster"}, "needs the groups"),
        ({"cov_type": "HC1", "cluster": "provnum"}, "would ignore cluster="),
        ({"cluster": ["provnum", "week", "hmo"]}, "one grouping or two, not 3"),
        ({"cluster": np.ones(1495)}, "every row in one cluster"),
        ({"cluster": "provnom"}, "did you mean 'provnum'"),
        ({"cov_type": "HC0", "seed": 1}, "are for the bootstrap"),
        ({"cov_type": "bootstrap", "replicates": 1}, "replicates must be"),
        ({"cov_type": "bootstrap", "replicates": 10**9}, "replicates must be"),
        ({"cov_type": "bootstrap", "seed": -1}, "seed must be"),
        ({"cov_type": "bootstrap", "information": "expected"}, "uses no information"),
        ({"clusters": "provnum"}, "did you mean '?cluster"),
    ],
)
def test_a_bad_choice_is_refused_with_its_cause(fit, medpar, options, message):
    with pytest.raises(nb.NegbinError, match=message):
        fit.with_cov(**options)
    with pytest.raises(nb.NegbinError, match=message):
        nb.fit(FORMULA, medpar, **options)


def test_hc3_is_refused_where_a_row_has_a_level_to_itself(medpar):
    fit = nb.fit("los ~ alone", medpar.assign(alone=medpar.index == 0))
    with pytest.raises(nb.DataError, match="leverage of 1"):
        fit.with_cov("HC3")
