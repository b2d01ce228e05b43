"""nb.glm_nb gives R's answers, as tests/reference/glm_nb.R stored them."""

import numpy as np
import pandas as pd
import pytest
from support import load, reference, without_call

import negbin as nb

MODELS = reference("glm_nb")
RTOL = 1e-6


@pytest.fixture(scope="module", params=MODELS)
def r(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def fit(r):
    data = load(r["data"])
    subset = {"subset": data.eval(r["subset"])} if "subset" in r else {}
    return nb.glm_nb(r["formula"], data, **r.get("options", {}), **subset)


def assert_close(actual, expected, name, rtol=RTOL):
    # The absolute part serves values that are zero but for rounding.
    expected = np.array(expected, dtype=float)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-12, err_msg=name)


def test_names_are_rs(fit, r):
    assert list(fit.params.index) == r["names"]


def test_coefficients_and_standard_errors_are_rs(fit, r):
    for name, expected in r["coefficients"].items():
        assert_close(getattr(fit, name), expected, name)


def test_pvalues_are_rs(fit, r):
    # In the far tail a p-value magnifies the relative error of z by z squared.
    z, expected = np.array([r["coefficients"]["tvalues"], r["pvalues"]], dtype=float)
    known = ~np.isnan(z)
    error = np.abs(fit.pvalues.to_numpy() - expected)
    assert np.all((error <= RTOL * (1 + z**2) * expected + 1e-300)[known])
    assert fit.pvalues[~known].isna().all()


def test_theta_and_the_fit_statistics_are_rs(fit, r):
    assert fit.converged
    for name, expected in r["statistics"].items():
        assert_close(getattr(fit, name), expected, name)


def test_the_same_rows_and_columns_are_left_out(fit, r):
    estimates = zip(r["names"], r["coefficients"]["params"], strict=True)
    assert list(fit.aliased) == [name for name, estimate in estimates if estimate is None]
    assert list(fit.dropped) == r["dropped"]


def test_fitted_values_and_residuals_are_rs(fit, r):
    for name, expected in r["per_row"].items():
        assert_close(getattr(fit, name).loc[r["rows"]], expected, name)


def test_predictions_for_new_rows_are_rs(fit, r):
    for which, expected in r["predicted"].items():
        assert_close(fit.predict(pd.DataFrame(r["new"]), which=which), expected, which)


def test_the_summary_is_rs_line_for_line(fit, r):
    assert without_call(str(fit.summary()).splitlines()) == without_call(r["summary"])
