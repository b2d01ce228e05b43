"""With shrink=False, every row is what `nb.fit` gives for that column."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hard.kinds import KINDS, draw
from support import TESTS

import negbin as nb

FOLDER = TESTS / "hard" / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text(encoding="utf-8"))


def companions(y, rng):
    """A response among others that take different paths through the solver."""
    thinned = y * (rng.random(len(y)) < 0.15)
    return np.column_stack([rng.poisson(4, len(y)), y, 0 * y, np.ceil(y / 3), thinned, y])


def assert_rows_are_single_fits(many, Y, formula, data, **options):
    for j, y in enumerate(np.asarray(Y, dtype=float).T):
        own = {k: v[:, j] if np.ndim(v) == 2 else v for k, v in options.items()}
        try:
            one = nb.fit(
                "response " + formula, data.assign(response=y), cov_type="nonrobust", **own
            )
        except nb.DataError:
            assert many.all_zero[j]
            assert many.params.loc[j].isna().all()
            continue
        flags = many.glance().loc[j]
        assert (flags.converged, flags.at_boundary) == (one.converged, one.at_boundary)
        assert (flags.separated, flags.all_zero) == (bool(one.separated), False)
        assert list(many.params) == list(one.params.index)
        is_finite = np.isfinite(one.params)
        np.testing.assert_array_equal(many.params.loc[j][~is_finite], one.params[~is_finite])
        gap = abs(many.params.loc[j] - one.params)[is_finite]
        errors = one.bse[is_finite].fillna(0)  # Means of zero may pin a coefficient.
        assert (gap <= 1e-6 * errors + 1e-7 * abs(one.params[is_finite]) + 1e-12).all()
        np.testing.assert_allclose(many.bse.loc[j], one.bse, rtol=1e-5, atol=1e-12)
        assert flags.theta == pytest.approx(one.theta, rel=1e-5)
        assert flags.llf == pytest.approx(one.llf, rel=1e-8, abs=1e-7)


@pytest.fixture(autouse=True)
def _quiet():
    """The single fits warn of what `fit_many` flags."""
    with warnings.catch_warnings():
        for category in (nb.SeparationWarning, nb.BoundaryWarning, nb.DataWarning):
            warnings.simplefilter("ignore", category)
        yield


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_hard_case_gets_its_certified_answer_among_other_responses(case):
    data = pd.read_csv(FOLDER / case["file"], engine="pyarrow")
    formula = "~" + case["formula"].partition("~")[2]
    options = {key: case[key] for key in ("link", "weights", "offset")}
    Y = companions(data["y"].to_numpy(), np.random.default_rng(0))
    many = nb.fit_many(Y, formula, data, shrink=False, **options)
    assert many.llf[1] == pytest.approx(case["expected"]["loglik"], rel=1e-8)
    assert many.at_boundary[1] == case["expected"]["boundary"]
    assert_rows_are_single_fits(many, Y, formula, data, **options)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_hard_data_gets_the_single_fit(kind, seed):
    drawn = draw(kind, seed)
    data = pd.DataFrame(drawn.X).add_prefix("x")
    formula = "~ 0 + " + " + ".join(data)
    Y = companions(drawn.y, np.random.default_rng(seed))
    many = nb.fit_many(Y, formula, data, shrink=False, **drawn.options)
    assert_rows_are_single_fits(many, Y, formula, data, **drawn.options)


@pytest.mark.parametrize("formula", ["~ g", "~ g + b", "~ g + x", "~ 0 + g", "~ 1"])
def test_sparse_counts_with_every_pattern_of_zeros_get_the_single_fits(formula):
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": list("abc") * 4, "b": list("uv") * 6, "x": rng.normal(size=12)})
    Y = rng.negative_binomial(0.5, 0.5, (12, 40))
    offset = rng.normal(0, 0.3, Y.shape)
    many = nb.fit_many(Y, formula, data, offset=offset, shrink=False)
    assert many.separated.any() == (formula != "~ 1")
    assert_rows_are_single_fits(many, Y, formula, data, offset=offset)


def test_a_gap_or_no_exposure_drops_a_row_from_its_own_response_alone():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=30), "w": rng.uniform(0, 2, 30)})
    Y, exposure = rng.negative_binomial(2, 0.2, (30, 6)) * 1.0, rng.uniform(1, 2, (30, 6))
    data.loc[0, "x"] = Y[1, :2] = Y[2, 2] = exposure[3, 3] = np.nan
    Y[4, 4] = exposure[4, 4] = data.loc[5, "w"] = 0
    options = {"exposure": exposure, "weights": "w", "subset": "x < 1.5"}
    many = nb.fit_many(Y, "~ x", data, shrink=False, **options)
    assert_rows_are_single_fits(many, Y, "~ x", data, **options)


@pytest.mark.parametrize("theta", [2.0, np.inf])
def test_a_fixed_theta_is_kept(theta):
    data = nb.datasets.quine()
    Y = companions(data["Days"].to_numpy(), np.random.default_rng(3))
    many = nb.fit_many(Y, "~ Eth + Age", data, theta=theta)
    assert_rows_are_single_fits(many, Y, "~ Eth + Age", data, theta=theta)


@pytest.mark.parametrize(
    ("formula", "term", "smaller", "link"),
    [
        ("~ Eth + Age", "Age", "~ Eth", "log"),
        ("~ Eth + Age", "Age", "~ Eth", "sqrt"),
        ("~ Eth * Sex", "Sex:Eth", "~ Eth + Sex", "log"),
        ("~ 1", "Intercept", "~ 0", "log"),
    ],
)
def test_the_test_is_the_likelihood_ratio_of_single_fits(formula, term, smaller, link):
    from scipy.stats import chi2

    data = nb.datasets.quine()
    data["lacking"] = data["Days"] * (data["Age"] != "F1")
    tests = nb.fit_many(data[["Days", "lacking"]], formula, data, shrink=False, link=link).test(
        term
    )
    for name, row in tests.iterrows():
        full, null = (nb.fit(name + f, data, link=link) for f in (formula, smaller))
        ratio, df = 2 * (full.llf - null.llf), len(full.params) - len(null.params)
        assert (row.statistic, row.df) == (pytest.approx(ratio, rel=1e-8), df)
        assert row.pvalue == pytest.approx(chi2.sf(ratio, df), rel=1e-5)
