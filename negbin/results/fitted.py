"""What every fit reports: its coefficients, dispersion, statistics and per-row values."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from negbin.diagnostics import residuals
from negbin.errors import UndefinedError
from negbin.families import DISPERSION, MEAN, POWER, Family
from negbin.fitting import Estimate
from negbin.inference.covariance import CovarianceChoice, covariance
from negbin.inference.normal import Wald, errors_from
from negbin.inference.null_model import null_estimate
from negbin.matrix import Floats, Mask
from negbin.parallel import cached_property

if TYPE_CHECKING:
    from negbin.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """The labelled values of an estimate. Each Series is the caller's own copy."""

    model: Model
    estimate: Estimate = field(repr=False)
    cov_choice: CovarianceChoice

    @property
    def params(self) -> pd.Series[float]:
        """The coefficients: NaN where aliased, and not finite where separated."""
        return self._by_name(self._coefficients)

    @property
    def bse(self) -> pd.Series[float]:
        """The standard errors of the coefficients."""
        return self._by_name(self._standard_errors)

    @property
    def tvalues(self) -> pd.Series[float]:
        """Wald's z for each coefficient."""
        return self._by_name(self._wald.z)

    @property
    def pvalues(self) -> pd.Series[float]:
        """The two-sided normal p-value of each z."""
        return self._by_name(self._wald.pvalues)

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients."""
        matrix = self._jacobian @ self._covariance @ self._jacobian.T
        is_finite = np.isfinite(self._coefficients)
        matrix[~is_finite], matrix[:, ~is_finite] = np.nan, np.nan
        return pd.DataFrame(matrix, index=self._names, columns=self._names)

    @property
    def theta(self) -> float:
        """Theta, in Var(Y) = mu + mu^`power` / theta. It is infinite at the Poisson limit.

        It is 0 where a truncated fit goes to that edge, and NaN where the data leave it open or
        the family has none.
        """
        if DISPERSION in self.estimate.problem.bases:
            raise UndefinedError(
                "theta varies from row to row; see the disp_ coefficients in params, "
                "or predict(which='theta')"
            )
        if self._runs_off(DISPERSION):
            return 0.0 if self.estimate.runaway(DISPERSION)[0] < 0 else math.nan
        family = self.family.count_family
        if hasattr(family, "theta"):
            return float(family.theta)
        return math.exp(self.estimate.constants.get(DISPERSION, math.nan))

    @property
    def theta_se(self) -> float:
        """The standard error of theta; NaN where theta is fixed or infinite."""
        return self.theta * self._constant_se(DISPERSION)

    @property
    def alpha(self) -> float:
        """1 / theta, the dispersion as Stata and statsmodels report it."""
        return 1 / self.theta if self.theta else math.inf

    @property
    def alpha_se(self) -> float:
        """The standard error of alpha."""
        return self.alpha * self._constant_se(DISPERSION)

    @property
    def power(self) -> float:
        """P, in NB-P's Var(Y) = mu + alpha * mu^P. It is 1 for NB1, and 2 for NB2."""
        if DISPERSION not in self.family.predictors:
            raise UndefinedError(f"a {self.family.title} fit has no power; use family='nbp'")
        given = self.estimate.family.count_family.variance_power
        return self._constant(POWER) if POWER in self.estimate.constants or given is None else given

    @property
    def power_se(self) -> float:
        """The standard error of `power`; NaN unless it was estimated."""
        return self._constant_se(POWER)

    @property
    def family(self) -> Family:
        """The family, with theta at its estimate."""
        return self.estimate.fitted_family

    @property
    def formula(self) -> str | None:
        """The formula; None for a model made from arrays."""
        return None if self.model.formula is None else str(self.model.formula)

    @property
    def llf(self) -> float:
        """The log-likelihood."""
        return self.estimate.loglik

    @cached_property
    def llnull(self) -> float:
        """The log-likelihood with an intercept and any offset alone, theta estimated afresh."""
        return null_estimate(self.estimate, self.estimate.family, intercept=True).loglik

    @property
    def aic(self) -> float:
        """Akaike's criterion. It counts theta unless that was fixed."""
        return 2 * self.estimate.n_params - 2 * self.llf

    @property
    def bic(self) -> float:
        """Schwarz's criterion. It counts theta unless that was fixed."""
        n = self.nobs
        if self.model.convention.bic_counts_weightless:
            n = self.estimate.data.reduce(lambda block: float(block.frequencies.sum()))
        return math.log(n) * self.estimate.n_params - 2 * self.llf

    @cached_property
    def deviance(self) -> float:
        """The residual deviance, at the fitted theta."""
        return residuals.sum_of_squares(self.estimate, residuals.deviance)

    @cached_property
    def null_deviance(self) -> float:
        """The deviance of the intercept and offset alone, at the fitted theta as in R."""
        if DISPERSION in self.estimate.problem.bases:
            raise UndefinedError(
                "the null deviance needs one theta for all rows; compare with llnull"
            )
        if self.family.link.is_bounded and not self._has_intercept:
            return math.inf  # Every mean would be zero.
        null = null_estimate(self.estimate, self.family, intercept=self._has_intercept)
        return residuals.sum_of_squares(null, residuals.deviance)

    @cached_property
    def pearson_chi2(self) -> float:
        """The sum of the squared Pearson residuals."""
        return residuals.sum_of_squares(self.estimate, residuals.pearson)

    @property
    def nobs(self) -> float:
        """The number of rows that count, each as often as its frequency weight."""
        return self.estimate.nobs

    @property
    def df_model(self) -> int:
        """The number of coefficients that are not aliased, less the intercepts."""
        intercepts = sum(spec.intercept for spec in self.model.specs.values())
        return sum(self.estimate.ranks.values()) - intercepts

    @property
    def df_resid(self) -> float:
        """`nobs` less the number of coefficients that are not aliased."""
        return self.estimate.df_resid

    @property
    def converged(self) -> bool:
        """Whether the solver reached a maximum."""
        return self.estimate.converged

    @property
    def history(self) -> pd.DataFrame:
        """The first climb, a row an iteration: ``llf``, ``theta`` and the Newton ``decrement``."""
        steps, constant = self.estimate.history, self.llf - self.estimate.varying_loglik
        columns: dict[str, Any] = {"llf": [step.loglik + constant for step in steps]}
        if self.estimate.layout.ends_in_theta:
            columns["theta"] = np.exp([step.params[-1] for step in steps])
        columns["decrement"] = [step.decrement for step in steps]
        return pd.DataFrame(columns).rename_axis("iteration")

    @property
    def at_boundary(self) -> bool:
        """Whether the data show no overdispersion, so that this is the Poisson fit."""
        return self.estimate.at_boundary

    @property
    def aliased(self) -> list[str]:
        """The columns that depend on those to their left."""
        return self._names_where(self._is_aliased)

    @property
    def separated(self) -> list[str]:
        """The coefficients that have no finite estimate."""
        return self._names_where(self._is_separated)

    @property
    def dropped(self) -> pd.Index[Any]:
        """The labels of the rows that were dropped for missing values."""
        return self.model.frame.dropped

    @property
    def fittedvalues(self) -> pd.Series[float]:
        """The fitted means."""
        return self._by_row(residuals.fitted)

    @property
    def resid_response(self) -> pd.Series[float]:
        """The counts less their fitted means."""
        return self._by_row(residuals.response)

    @property
    def resid_pearson(self) -> pd.Series[float]:
        """The response residuals in standard deviations, times the root of `weights`."""
        return self._by_row(residuals.pearson)

    @property
    def resid_deviance(self) -> pd.Series[float]:
        """The signed root of each row's part in the deviance."""
        return self._by_row(residuals.deviance)

    @property
    def resid_working(self) -> pd.Series[float]:
        """The response residuals on the scale of the linear predictor."""
        return self._by_row(residuals.working)

    @property
    def _has_intercept(self) -> bool:
        return self.model.specs[MEAN].intercept

    @cached_property
    def _names(self) -> pd.Index[str]:
        return pd.Index(self.model.exog_names, dtype=str)

    @cached_property
    def _coefficients(self) -> Floats:
        return np.concatenate([self.estimate.coefficients(name) for name in self.model.specs])

    @cached_property
    def _is_separated(self) -> Mask:
        return np.concatenate([self.estimate.is_separated(name) for name in self.model.specs])

    @property
    def _is_aliased(self) -> Mask:
        return ~np.isfinite(self._coefficients) & ~self._is_separated

    @cached_property
    def _covariance(self) -> Floats:
        """The covariance of the estimate's working parameters."""
        with np.errstate(all="ignore"):
            return covariance(self.estimate, self.cov_choice)

    @cached_property
    def _jacobian(self) -> Floats:
        """The derivative of `params` in the estimate's working parameters."""
        return np.concatenate([self.estimate.jacobian(name) for name in self.model.specs])

    @cached_property
    def _standard_errors(self) -> Floats:
        variances = np.vecdot(self._jacobian @ self._covariance, self._jacobian)
        return errors_from(np.where(np.isfinite(self._coefficients), variances, np.nan))

    @property
    def _wald(self) -> Wald:
        return Wald(self._coefficients, self._standard_errors)

    def _runs_off(self, name: str) -> bool:
        """Tell whether a predictor that has no design has no finite estimate either."""
        estimate = self.estimate
        return bool(estimate.plateau and name in estimate.constants and estimate.runaway(name)[0])

    def _constant(self, name: str) -> float:
        """Return the estimate of a predictor that has no design."""
        return self.estimate.constants[name] + float(self.estimate.runaway(name)[0])

    def _constant_se(self, name: str) -> float:
        """Return the standard error of a predictor that has no design, such as log(theta)."""
        if name not in self.estimate.constants or self._runs_off(name):
            return math.nan
        index = self.estimate.layout.slices[name].start
        variance = self._covariance[index, index]
        return math.sqrt(variance) if variance > 0 else math.nan

    def _by_name(self, values: Floats) -> pd.Series[float]:
        return pd.Series(values.copy(), index=self._names.view(), copy=False)

    def _names_where(self, chosen: Mask) -> list[str]:
        return [name for name, flag in zip(self.model.exog_names, chosen, strict=True) if flag]

    def _by_row(self, values: residuals.PerRow) -> pd.Series[float]:
        return self.model.by_row(partial(values, self.estimate))
