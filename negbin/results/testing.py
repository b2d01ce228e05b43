"""A fit's intervals, and its tests of coefficients and of the distribution."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError, NegbinError, one_of, read_names, warn
from negbin.families import DISPERSION, POWER
from negbin.fitting import Estimate
from negbin.inference.adequacy import ZerosTest, poisson_test, zeros_test
from negbin.inference.constraints import Constraints, read_constraints
from negbin.inference.hypotheses import (
    TestResult,
    chi2_pvalue,
    independent_constraints,
    wald_statistic,
)
from negbin.inference.normal import Wald, critical_z, errors_from
from negbin.inference.profile import Profile, coefficient_profile, theta_profile
from negbin.inference.submodels import estimates_one_theta, holding_theta
from negbin.matrix import Floats
from negbin.progress import counting_passes, tracked
from negbin.results.contrasts import Contrasts
from negbin.results.fitted import Fitted
from negbin.results.terms import fitted_terms


class Testing(Fitted):
    """The methods of `Results` that give intervals and tests."""

    __test__ = False  # Its name would make pytest collect it.

    def conf_int(
        self,
        alpha: float = 0.05,
        method: str = "wald",
        *,
        names: Any = None,
        refit_theta: bool | None = None,
    ) -> pd.DataFrame:
        """Return confidence intervals for the coefficients, with columns 0 and 1.

        Parameters
        ----------
        alpha : float
            One less the level.
        method : {"wald", "profile"}
            A Wald interval uses the fit's covariance. A profile interval holds the values that
            a likelihood ratio test would not reject, as R's ``confint`` does. It is better in
            small samples, and gives a separated coefficient its one finite limit.
        names : str or list of str, optional
            The coefficients that are wanted; by default all.
        refit_theta : bool, optional
            Whether a profile estimates theta afresh. It does under `fit`, and not under `glm_nb`.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.glm_nb("Days ~ Eth", nb.datasets.quine()).conf_int(method="profile").round(3)
                         0      1
        (Intercept)  2.838  3.289
        EthN        -0.870 -0.243
        """
        z = critical_z(alpha)
        chosen = self._chosen(names)
        if one_of("method", method, ("wald", "profile")) == "wald":
            if refit_theta is not None:
                raise NegbinError(
                    "refit_theta= is for method='profile'; a Wald interval refits nothing"
                )
            table = pd.DataFrame(self._wald.limits(alpha), index=self._names.view(), columns=[0, 1])
            return table if names is None else table.loc[chosen]
        self._warn_if_robust("A profile interval", "conf_int()")
        aliased = set(self.aliased)
        z *= math.sqrt(self.cov_choice.correction(self.estimate))
        intervals = [
            (math.nan,) * 2 if name in aliased else self._profile(name, refit_theta).interval(z)
            for name in tracked(chosen, "profiles")
        ]
        return pd.DataFrame(intervals, index=chosen, columns=[0, 1], dtype=float)

    def theta_conf_int(self, alpha: float = 0.05, method: str | None = None) -> tuple[float, float]:
        """Return a confidence interval for theta. The upper limit may be infinite.

        Parameters
        ----------
        alpha : float
            One less the level.
        method : {"profile", "wald"}, optional
            The Wald interval is symmetric in log(theta), as Stata's is. It is the default under
            a robust covariance, which a profile of the likelihood cannot use.

        Examples
        --------
        >>> import negbin as nb
        >>> low, high = nb.fit("Days ~ Eth", nb.datasets.quine()).theta_conf_int()
        >>> round(low, 3), round(high, 3)
        (0.905, 1.469)
        """
        z = critical_z(alpha)
        profile = self._theta_profile()
        if method is None:
            method = "wald" if self.cov_choice.is_robust else "profile"
        if one_of("method", method, ("profile", "wald")) == "profile":
            self._warn_if_robust("A profile interval", "theta_conf_int(method='wald')")
            with counting_passes("profile"):
                limits = profile.interval(z)
        elif self.at_boundary:
            raise NegbinError("theta is infinite, so it has no Wald interval; use method='profile'")
        else:
            margin = z * self._constant_se(DISPERSION)
            limits = (profile.centre - margin, profile.centre + margin)
        with np.errstate(over="ignore"):
            low, high = np.exp(limits).tolist()
        return low, high

    def t_test(self, hypothesis: Any) -> Contrasts:
        """Test linear combinations of the coefficients one by one, with the fit's covariance.

        Parameters
        ----------
        hypothesis : str, list of str, matrix, or (matrix, values)
            Such as ``"a = b"`` or ``"a + 2 * b = 1, c"``, in the names of `params`. Without
            ``=``, or without values, a combination is tested against zero.

        Returns
        -------
        Contrasts
            With `effect`, `sd`, `statistic`, `pvalue`, ``conf_int()`` and ``summary_frame()``.

        Examples
        --------
        >>> import negbin as nb
        >>> test = nb.fit("los ~ type2 + type3", nb.datasets.medpar()).t_test("type2 = type3")
        >>> round(test.effect, 3), round(test.statistic, 2)
        (-0.488, -5.73)
        """
        matrix, values, labels = self._constraints(hypothesis)
        gradients = matrix @ self._jacobian
        errors = errors_from(np.vecdot(gradients @ self._covariance, gradients))
        return Contrasts(labels, Wald(matrix @ self._finite_coefficients, errors, values))

    def wald_test(self, hypothesis: Any, *, scalar: bool = True) -> TestResult:
        """Test linear constraints jointly, with the fit's covariance. `t_test` gives their form.

        The statistic is always one number, which scripts for statsmodels ask for by `scalar`.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ type2 + type3", nb.datasets.medpar()).wald_test("type2 = type3 = 0")
        Wald test of type2 - type3 = 0, type3 = 0
        chi2(2) = 104.13, p = 2.45e-23
        """
        one_of("scalar", scalar, (True,))
        constraints = self._constraints(hypothesis)
        matrix, values = independent_constraints(constraints.matrix, constraints.values)
        effects = matrix @ self._finite_coefficients - values
        statistic = wald_statistic(effects, matrix @ self._jacobian, self._covariance)
        title = f"Wald test of {', '.join(constraints.labels)}"
        return TestResult(title, statistic, len(matrix), chi2_pvalue(statistic, len(matrix)))

    def wald_test_terms(self) -> pd.DataFrame:
        """Test, for each term, that all of its coefficients are zero, with the fit's covariance.

        A term that cannot be tested, because it is separated or has as many columns as there
        are clusters, gets NaN.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth + Age", nb.datasets.quine()).wald_test_terms().round(3)
             df  statistic  pvalue
        Eth   1     12.496   0.000
        Age   3     11.722   0.008
        """
        is_aliased = self._is_aliased
        covariance, rows = self._covariance, {}
        for term in fitted_terms(self.model):
            at = np.arange(len(is_aliased))[self.model.slices[term.predictor]][term.columns]
            at, statistic = at[~is_aliased[at]], math.nan
            if len(at) and not self._is_separated[at].any():
                with suppress(DataError):
                    statistic = wald_statistic(
                        self._coefficients[at], self._jacobian[at], covariance
                    )
            rows[term.label] = (len(at), statistic, chi2_pvalue(statistic, len(at)))
        return pd.DataFrame(list(rows.values()), list(rows), ["df", "statistic", "pvalue"])

    def test_poisson(self) -> TestResult:
        """Test the Poisson model against this one, by the likelihood ratio.

        Since alpha = 0 is the edge of its range, the p-value is half the chi-squared one.

        Examples
        --------
        >>> import negbin as nb
        >>> round(nb.fit("Days ~ Eth", nb.datasets.quine()).test_poisson().statistic, 1)
        1373.8
        """
        test = poisson_test(self.estimate)
        self._warn_if_robust("test_poisson()", "theta_conf_int()")
        return test

    def test_zeros(self, alternative: str = "two-sided") -> ZerosTest:  # noqa: PT028
        """Test whether the data have as many zeros as the fit expects.

        The statistic is a normal z, positive for a surplus. Its variance allows for the estimated
        coefficients and theta.

        Parameters
        ----------
        alternative : {"two-sided", "greater", "less"}
            ``"greater"`` looks for zero inflation alone.

        Examples
        --------
        >>> import negbin as nb
        >>> test = nb.fit("Days ~ Eth", nb.datasets.quine()).test_zeros()
        >>> test.observed, round(test.expected, 1), round(test.pvalue, 2)
        (9.0, 6.8, 0.2)
        """
        test = zeros_test(self.estimate, alternative)
        if self.cov_choice.clusters:
            warn(
                f"test_zeros() takes the rows as independent, not as {self.cov_choice.clusters}, "
                "so its p-value may be too small."
            )
        return test

    @property
    def _finite_coefficients(self) -> Floats:
        return np.where(np.isfinite(self._coefficients), self._coefficients, 0.0)

    def _chosen(self, names: Any) -> list[str]:
        known = self.model.exog_names
        return known if names is None else read_names("coefficient", names, known)

    def _constraints(self, hypothesis: Any) -> Constraints:
        constraints = read_constraints(hypothesis, self.model.exog_names)
        is_used = constraints.matrix.any(axis=0)
        if lost := self._names_where(is_used & ~np.isfinite(self._coefficients)):
            is_aliased = lost[0] in self.aliased
            raise NegbinError(
                f"{lost[0]!r} is {'aliased' if is_aliased else 'separated'}, so it has no Wald "
                f"test; {'leave it out' if is_aliased else 'use drop1() or a profile interval'}"
            )
        return constraints

    def _to_refit(self, refit_theta: bool | None) -> Estimate:
        """Return the estimate whose refits treat theta as asked, or as the convention does."""
        if one_of("refit_theta", refit_theta, (None, True, False)) is None:
            refit_theta = self.model.convention.refit_theta
        elif not refit_theta and DISPERSION in self.model.specs:
            raise NegbinError(
                "theta varies from row to row, so it cannot be held; leave out refit_theta="
            )
        return self.estimate if refit_theta else holding_theta(self.estimate)

    def _profile(self, name: str, refit_theta: bool | None = None) -> Profile:
        """Return the profile of a coefficient, or for ``"theta"`` that of log(theta)."""
        known = self.model.exog_names
        if name == "theta" and name not in known:
            return self._theta_profile()
        position = known.index(self._chosen(name)[0])
        if name in self.aliased:
            raise NegbinError(f"{name!r} is aliased, so it has no profile; leave it out")
        predictor, part = next(
            pair for pair in self.model.slices.items() if position < pair[1].stop
        )
        return coefficient_profile(self._to_refit(refit_theta), predictor, position - part.start)

    def _theta_profile(self) -> Profile:
        if DISPERSION in self.model.specs:
            raise NegbinError("theta varies from row to row; see the disp_ coefficients instead")
        if not estimates_one_theta(self.estimate):
            raise NegbinError("this fit does not estimate theta; fit one that does, without theta=")
        if self._runs_off(DISPERSION):
            raise NegbinError("theta has no finite estimate here, as the fit's warning explains")
        if self._runs_off(POWER):
            raise NegbinError(
                "the data leave NB-P's power undetermined, and theta has no scale without it; use "
                "family='nb2' or 'nb1'"
            )
        return theta_profile(self.estimate)

    def _warn_if_robust(self, what: str, instead: str) -> None:
        if self.cov_choice.is_robust:
            warn(
                f"{what} rests on the likelihood, which takes the model as right and the rows as "
                f"independent. It does not use this fit's {self.cov_choice.description}; "
                f"{instead} does."
            )
