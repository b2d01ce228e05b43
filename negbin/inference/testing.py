"""A fit's Wald tests, and its tests of the distribution."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import (
    DataError,
    NegbinError,
    one_of,
    warn,
)
from negbin.inference.adequacy import ZerosTest, poisson_test, zeros_test
from negbin.inference.constraints import Constraints, independent_constraints, read_constraints
from negbin.inference.fitted import Fitted
from negbin.inference.terms import (
    fitted_terms,
)
from negbin.inference.wald import (
    TestResult,
)


def wald_test(fit: Fitted, hypothesis: Any, *, scalar: bool) -> TestResult:
    """Test linear constraints jointly, with the fit's covariance. `t_test` gives their form."""
    one_of("scalar", scalar, (True,))
    constraints = testable_constraints(fit, hypothesis)
    matrix, values = independent_constraints(constraints.matrix, constraints.values)
    effects = matrix @ fit.finite_coefficients - values
    title = f"Wald test of {', '.join(constraints.labels)}"
    return fit.covariance.joint_test(effects, matrix @ fit.jacobian, title)


def wald_test_terms(fit: Fitted) -> pd.DataFrame:
    """Test, for each term, that all of its coefficients are zero, with the fit's covariance."""
    is_aliased = fit.is_aliased
    covariance, rows = fit.covariance, {}
    for term in fitted_terms(fit.model):
        at = np.arange(len(is_aliased))[fit.model.slices[term.predictor]][term.columns]
        at = at[~is_aliased[at]]
        test = TestResult("", math.nan, len(at), math.nan, df_denom=math.nan)
        if len(at) and not fit.is_separated[at].any():
            with suppress(DataError):
                test = covariance.joint_test(fit.coefficients[at], fit.jacobian[at])
        rows[term.label] = (test.df, test.statistic, test.pvalue, test.df_denom)
    table = pd.DataFrame(list(rows.values()), list(rows), ["df", "statistic", "pvalue", "df_denom"])
    return table.drop(columns="df_denom") if covariance.fixed_df == math.inf else table


def test_poisson(fit: Fitted) -> TestResult:
    """Test the Poisson model against this one, by the likelihood ratio."""
    test = poisson_test(fit.estimate)
    fit.warn_if_robust("test_poisson()", "theta_conf_int()")
    return test


def test_zeros(fit: Fitted, alternative: str) -> ZerosTest:
    """Test whether the data have as many zeros as the fit expects."""
    test = zeros_test(fit.estimate, alternative)
    if fit.cov_choice.clusters:
        warn(
            f"test_zeros() takes the rows as independent, not as {fit.cov_choice.clusters}, "
            "so its p-value may be too small."
        )
    return test


def testable_constraints(fit: Fitted, hypothesis: Any) -> Constraints:
    """Read a hypothesis, and refuse one about a coefficient that has no finite estimate."""
    constraints = read_constraints(hypothesis, fit.model.exog_names)
    is_used = constraints.matrix.any(axis=0)
    if lost := fit.names_where(is_used & ~np.isfinite(fit.coefficients)):
        is_aliased = lost[0] in fit.aliased
        raise NegbinError(
            f"{lost[0]!r} is {'aliased' if is_aliased else 'separated'}, so it has no Wald "
            f"test; {'leave it out' if is_aliased else 'use drop1() or a profile interval'}"
        )
    return constraints
