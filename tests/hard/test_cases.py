"""Every stored hard case gets its certified answer, with no option set."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import negbin as nb

FOLDER = Path(__file__).parent / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text(encoding="utf-8"))
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def fit(case, function=nb.fit):
    """The fit, and the categories of its warnings."""
    # pyarrow reads every digit, under every version of pandas.
    data = pd.read_csv(FOLDER / case["file"], engine="pyarrow")
    options = {name: case[name] for name in ("link", "weights", "offset")}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nb.NegbinWarning)
        return function(case["formula"], data, cov_type="nonrobust", **options), {
            it.category for it in caught
        }


def estimable(expected, field):
    return pd.Series(expected[field], dtype=float).dropna()


@each_case
def test_a_hard_case_gets_its_certified_answer(case):
    (result, warned), expected = fit(case), case["expected"]
    assert result.converged
    assert (result.aliased, result.separated) == (expected["aliased"], expected["separated"])
    assert (nb.SeparationWarning in warned) == bool(expected["separated"])
    assert result.at_boundary == expected["boundary"]
    assert abs(result.llf - expected["loglik"]) < 1e-6 + 1e-9 * abs(expected["loglik"])

    coefficients, errors = estimable(expected, "coef"), estimable(expected, "se")
    assert set(result.params.index[np.isfinite(result.params)]) == set(coefficients.index)
    assert (abs(result.params[errors.index] - coefficients) < 1e-4 * errors).all()
    assert_allclose(result.bse[errors.index], errors, rtol=1e-3)
    if expected["boundary"]:
        assert result.theta == np.inf
    else:
        assert abs(result.theta - expected["theta"]) < 1e-3 * expected["se_theta"]
        assert_allclose(result.theta_se, expected["se_theta"], rtol=1e-3)


@each_case
def test_a_hard_case_gets_its_expected_information_under_glm_nb(case):
    ours, theirs = fit(case, nb.glm_nb)[0], fit(case)[0]
    errors = estimable(case["expected"], "se_glmnb")
    assert_allclose(ours.bse.set_axis(theirs.bse.index)[errors.index], errors, rtol=1e-3)


@each_case
def test_the_summary_of_a_hard_case_says_what_happened(case):
    text, expected = re.sub(r"\s+", " ", str(fit(case)[0].summary())), case["expected"]
    assert ("Poisson" in text) == expected["boundary"]
    assert ("Separation" in text) == bool(expected["separated"])
    for name in expected["aliased"] + expected["separated"]:
        assert text.count(name) >= 2  # In its row, and in the remark on it.
