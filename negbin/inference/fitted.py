"""An estimate with its model and its covariance, which every statistic starts from."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from negbin.errors import NegbinError, UndefinedError, listed, one_of, read_names, warn
from negbin.families import DISPERSION, POWER, Family
from negbin.fitting import FREQUENCY, Block, Estimate
from negbin.inference.covariance import (
    KINDS,
    CovarianceChoice,
    inverse_information,
    quasi_dispersion,
)
from negbin.inference.covariance_options import choose_covariance
from negbin.inference.group_errors import GroupErrors, group_errors
from negbin.inference.series import Periods
from negbin.inference.smooth_errors import Adjustment, SmoothedSeries, for_smoothness
from negbin.inference.smooths import Score, conditional_score
from negbin.inference.submodels import holding_theta
from negbin.inference.wald import Covariance, Wald, errors_from, variances
from negbin.matrix import Floats, Mask
from negbin.model import Regression
from negbin.model.options import CLUSTER_KEYS, unit_groupings
from negbin.parallel import single_threaded_blas

_Value = TypeVar("_Value")


def remembered(statistic: Callable[[Fitted], _Value]) -> Callable[[Fitted], _Value]:
    """Compute a statistic once for each fit, and keep it in `Fitted.known` under its name."""

    @wraps(statistic)
    def recall(fit: Fitted) -> _Value:
        name = statistic.__name__
        if name not in fit.known:
            fit.known[name] = statistic(fit)
        return cast(_Value, fit.known[name])

    return recall


class LikelihoodKind(NamedTuple):
    """How a fit's likelihood may be used. Tests and searches ask this, and not the model's terms.

    Attributes
    ----------
    is_conditional
        Whether `llf` is taken at the estimated effects, and AIC counts effective degrees of
        freedom, as in mgcv. Each term is then tested given all the others.
    is_restricted
        Whether `llf` is REML's, which cannot compare models that have different coefficients.
    has_ratios
        Whether terms have likelihood ratio tests. They have none if each model chooses its own
        smoothness, or if there is no likelihood.
    prefers_wald
        Whether terms get Wald tests by default. So they also do under a modified likelihood,
        whose adjustment differs from model to model.
    needs_wald
        Whether there is no likelihood at all, as in a quasi-Poisson fit with random terms.
    """

    is_conditional: bool
    is_restricted: bool
    has_ratios: bool
    prefers_wald: bool
    needs_wald: bool

    @classmethod
    def from_fit(cls, model: Regression, estimate: Estimate) -> LikelihoodKind:
        """Work out the answers from a model's terms and its method."""
        is_conditional = bool(model.grouping.smooths)
        has_ratios = estimate.has_likelihood and not is_conditional
        return cls(
            is_conditional=is_conditional,
            is_restricted=model.grouping.method == "reml" and not is_conditional,
            has_ratios=has_ratios,
            prefers_wald=model.grouping.method == "modified" or not has_ratios,
            needs_wald=not estimate.has_likelihood,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """What the functions behind the methods of `Results` take.

    Attributes
    ----------
    known
        The `remembered` statistics that have been computed. A saved model has no rows, so it
        comes with those that need them already filled in.
    """

    model: Regression
    estimate: Estimate
    cov_choice: CovarianceChoice
    known: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def family(self) -> Family:
        return self.estimate.fitted_family

    @property
    def formula(self) -> str | None:
        return None if self.model.formula is None else str(self.model.formula)

    @property
    def likelihood(self) -> LikelihoodKind:
        return LikelihoodKind.from_fit(self.model, self.estimate)

    @property
    @remembered
    def nobs(self) -> float:
        return self.estimate.nobs

    @property
    @remembered
    def llf(self) -> float:
        return self._score.llf

    @property
    @remembered
    def n_params(self) -> float:
        return self._score.n_params

    @property
    @remembered
    def _score(self) -> Score:
        return score(self.model, self.estimate)

    @property
    def df_model(self) -> float:
        used: float = sum(self.estimate.ranks.values())
        used = self.nobs - self.df_resid if self.likelihood.is_conditional else used
        return used - sum(map(self.model.has_intercept, self.model.specs))

    @property
    @remembered
    def df_resid(self) -> float:
        return self._score.df_resid

    @property
    def aic(self) -> float:
        return 2 * self.n_params - 2 * self.llf

    @property
    @remembered
    def bic(self) -> float:
        n = self.nobs
        if self.model.convention.bic_counts_weightless:
            n = self.estimate.data.reduce(lambda block: float(block.frequencies.sum()))
            if FREQUENCY not in self.model.source.specimen.extras:
                n += self.model.source.n_weightless
        return math.log(n) * self.n_params - 2 * self.llf

    @property
    def has_intercept(self) -> bool:
        return self.model.has_intercept()

    @property
    def has_deviances(self) -> bool:
        if self.model.grouping.random:
            return False  # At the modes a deviance is no measure of the marginal likelihood.
        return self.family.has_deviance and DISPERSION not in self.estimate.problem.bases

    @property
    @remembered
    def names(self) -> pd.Index[str]:
        return pd.Index(self.model.exog_names, dtype=str)

    @property
    @remembered
    def coefficients(self) -> Floats:
        return self._named(self.estimate.coefficients)

    @property
    def finite_coefficients(self) -> Floats:
        return np.where(np.isfinite(self.coefficients), self.coefficients, 0.0)

    @property
    @remembered
    def is_separated(self) -> Mask:
        return self._named(self.estimate.is_separated)

    @property
    def is_aliased(self) -> Mask:
        return ~np.isfinite(self.coefficients) & ~self.is_separated

    @property
    def aliased(self) -> list[str]:
        return self.names_where(self.is_aliased)

    @property
    def separated(self) -> list[str]:
        return self.names_where(self.is_separated)

    @property
    @remembered
    def covariance(self) -> Covariance:
        """The covariance of the estimate's working parameters."""
        choice = self.cov_choice
        # After one product, BLAS's threads spin for a while and take a core from the next pass.
        with np.errstate(all="ignore"), single_threaded_blas():
            found = KINDS[choice.kind](informed_estimate(self), choice)
        found = replace(found, notes=choice.notes) if choice.notes else found
        if self.allows_for_smoothness and isinstance(choice.units, Periods):
            reference = SmoothedSeries(self.estimate, choice.units, self.jacobian)
            found = replace(found, reference=reference, is_scaled=True)
        if self.widens_coefficients:
            found = replace(found, matrix=found.matrix + smoothness_allowance(self).among_params)
        return found

    @property
    def allows_for_smoothness(self) -> bool:
        """Whether errors allow for a smoothness that was chosen from the data. R's do not."""
        return self.likelihood.is_conditional and self.model.convention.holds_level

    @property
    def widens_coefficients(self) -> bool:
        """A term may be confounded with a curve that smoothing has flattened; no intercept is."""
        return self.allows_for_smoothness and any(spec.terms for spec in self.model.specs.values())

    @property
    @remembered
    def jacobian(self) -> Floats:
        """The derivative of `params` in the estimate's working parameters."""
        return self._named(self.estimate.jacobian)

    @property
    @remembered
    def standard_errors(self) -> Floats:
        squares = variances(self.jacobian, self.covariance.matrix)
        squares[self.estimate.pins(self.jacobian)] = np.nan
        return errors_from(np.where(np.isfinite(self.coefficients), squares, np.nan))

    @property
    @remembered
    def df(self) -> Floats:
        """The degrees of freedom of each coefficient's t."""
        df = self.covariance.df(self.jacobian)
        if self.covariance.fixed_df is None:
            df[~np.isfinite(self.coefficients)] = np.nan
        return df

    @property
    def untestable_notes(self) -> list[str]:
        """Say which coefficients have an estimate but no test, and why."""
        names = self.names_where(np.isnan(self.df) & np.isfinite(self.coefficients))
        if not names:
            return []
        unit = "cluster" if self.cov_choice.units else "row"
        cause = (
            f"{'each' if names[1:] else 'it'} rests on a single {unit}, whose own variation "
            "cannot be told from the effect"
            if self.covariance.fixed_df is None
            else "no degrees of freedom are left"
        )
        return [f"No test or interval exists for {listed(names)}: {cause}."]

    @property
    def wald(self) -> Wald:
        df = self.covariance.fixed_df or self.df
        return Wald(self.coefficients, self.standard_errors, df=df)

    @property
    @remembered
    def scale(self) -> float:
        """The Pearson dispersion of a quasi-likelihood, and otherwise 1.

        Sampling weights say nothing of a row's variance, so they are taken at a mean of 1.
        """
        dispersion = quasi_dispersion(self.estimate)
        if self.family.is_quasi and self.model.source.has_weights and self.follows_sandwich:
            n_rows, weight, _, _ = self.estimate.pearson_sums
            return dispersion * n_rows / weight
        return dispersion

    @property
    def theta(self) -> float:
        if DISPERSION in self.estimate.problem.bases:
            raise UndefinedError(
                "theta varies from row to row; see the disp_ coefficients in params, "
                "or predict(which='theta')"
            )
        if self.runs_off(DISPERSION):
            return 0.0 if self.estimate.runaway(DISPERSION)[0] < 0 else math.nan
        family = self.family.count_family
        if hasattr(family, "theta"):
            return float(family.theta)
        return math.exp(self.estimate.constants.get(DISPERSION, math.nan))

    @property
    def theta_se(self) -> float:
        return self.theta * self.constant_se(DISPERSION)

    @property
    def alpha(self) -> float:
        return 1 / self.theta if self.theta else math.inf

    @property
    def alpha_se(self) -> float:
        return self.alpha * self.constant_se(DISPERSION)

    @property
    def power(self) -> float:
        if DISPERSION not in self.family.predictors:
            raise UndefinedError(f"a {self.family.title} fit has no power; use family='nbp'")
        given = self.estimate.family.count_family.variance_power
        return self.constant(POWER) if POWER in self.estimate.constants or given is None else given

    def runs_off(self, name: str) -> bool:
        """Tell whether a scalar parameter, such as log(theta), has no finite estimate."""
        estimate = self.estimate
        return bool(estimate.plateau and name in estimate.constants and estimate.runaway(name)[0])

    def constant(self, name: str) -> float:
        """Return the estimate of a scalar parameter, which is a predictor without a design."""
        return self.estimate.constants[name] + float(self.estimate.runaway(name)[0])

    def constant_se(self, name: str) -> float:
        """Return the standard error of a scalar parameter, such as log(theta)."""
        if name not in self.estimate.constants or self.runs_off(name):
            return math.nan
        index = self.estimate.layout.slices[name].start
        variance = self.covariance.matrix[index, index]
        return math.sqrt(variance) if variance > 0 else math.nan

    def _named(self, by_column: Callable[[str], NDArray[Any]]) -> NDArray[Any]:
        """Join the designs' values for the named columns. A smooth's columns have no names."""
        specs = self.model.specs
        return np.concatenate([by_column(name)[: len(specs[name].names)] for name in specs])

    def by_name(self, values: Floats) -> pd.Series[float]:
        return pd.Series(values.copy(), index=self.names.view(), copy=False)

    def names_where(self, chosen: Mask) -> list[str]:
        return [name for name, flag in zip(self.model.exog_names, chosen, strict=True) if flag]

    def chosen(self, names: Any) -> list[str]:
        known = self.model.exog_names
        return known if names is None else read_names("coefficient", names, known)

    def by_row(self, values: Callable[[Estimate, Block], Floats]) -> pd.Series[float]:
        return self.model.by_row(partial(values, self.estimate))

    @property
    @remembered
    def by_ml(self) -> Estimate:
        """The estimate, fitted again by maximum likelihood if its likelihood is restricted."""
        estimate = self.estimate
        return estimate.with_criterion("ml") if self.likelihood.is_restricted else estimate

    def design_effects(self, gradients: Floats) -> Floats:
        """Return the variance of some functions under the sandwich, over that under the model."""
        model = inverse_information(informed_estimate(self))
        return variances(gradients, self.covariance.matrix) / variances(gradients, model)

    @property
    def log_theta_gradient(self) -> Floats:
        return np.eye(self.estimate.layout.size)[self.estimate.layout.slices[DISPERSION]]

    def with_conditional_score(self) -> Fitted:
        """Return the same fit with the likelihood and AIC that compare with those of smooths."""
        fit = replace(self)
        fit.known["_score"] = score(self.model, self.estimate, conditional=True)
        return fit

    def to_refit(self, refit_theta: bool | None) -> Estimate:
        """Return the estimate to refit with other coefficients, which is never one by REML.

        Its refits estimate theta or hold it, as `refit_theta` or else the convention says.
        """
        self.estimate.require_comparable()
        if one_of("refit_theta", refit_theta, (None, True, False)) is None:
            # MASS holds theta, and glmmTMB does not.
            refit_theta = self.model.convention.refit_theta or bool(self.model.grouping.random)
        elif refit_theta and DISPERSION in self.model.family.fixed:
            raise NegbinError("theta was given, so no refit estimates it; leave out refit_theta=")
        elif not refit_theta and DISPERSION in self.model.specs:
            raise NegbinError(
                "theta varies from row to row, so it cannot be held; leave out refit_theta="
            )
        is_conditional = self.likelihood.is_conditional
        estimate = self.estimate.with_criterion("ml") if is_conditional else self.by_ml
        return estimate if refit_theta else holding_theta(estimate)

    @property
    def follows_sandwich(self) -> bool:
        """Whether term tests and profiles allow for a robust covariance. In R they ignore it."""
        return self.cov_choice.is_robust and self.model.convention.holds_level

    @property
    def needs_wald(self) -> bool:
        """Whether tests must use the covariance, since a likelihood ratio would miss its level."""
        return self.follows_sandwich or self.likelihood.needs_wald

    @property
    def prefers_wald(self) -> bool:
        """Whether terms get Wald tests unless another test is asked for."""
        return self.needs_wald or self.likelihood.prefers_wald

    def warn_if_robust(self, what: str, instead: str) -> None:
        if self.cov_choice.is_robust:
            warn(
                f"{what} rests on the likelihood, which takes the model as right and the rows as "
                f"independent. It does not use this fit's {self.covariance.description}; "
                f"{instead} does."
            )

    def with_cov(self, given: Mapping[str, Any]) -> Fitted:
        """Return the same estimate under the covariance that some keywords choose."""
        if not isinstance(given.get("cov_type"), str | None):
            raise NegbinError(
                "with_cov takes the name of a covariance, such as 'HC1', and not a matrix or other "
                "values; for groups write with_cov(cluster=...)"
            )
        given = {key: value for key, value in given.items() if value is not None}
        before = self.cov_choice.asked
        if given.keys() == {"information"}:
            given = {**before, **given}
        elif given.get("cov_type") != "bootstrap":
            given.setdefault("information", before.get("information"))
        fit = replace(self, cov_choice=choose_covariance(self.model, given))
        _ = fit.covariance  # A covariance that cannot be had is refused now, not at first use.
        return fit

    def with_data(self, data: Any) -> Fitted:
        """Return the same fit, whose model reads its columns from `data` if that is given."""
        if data is None:
            return self
        fit = replace(self, model=self.model.with_data(data))
        fit.known.update(self.known)
        return fit

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the clusters, strata and times for the fitted rows only."""
        asked = dict(self.cov_choice.asked)
        kept = {
            key: self.model.source.portable(given, key)
            for key, given in unit_groupings(asked).items()
        }
        if clusters := [kept.pop(key) for key in CLUSTER_KEYS if key in kept]:
            kept["cluster"] = clusters
        return vars(self) | {"cov_choice": replace(self.cov_choice, asked=asked | kept)}

    def like(self, model: Regression, estimate: Estimate) -> Fitted:
        """Return the fit of another model, under the covariance that this one was asked for."""
        return Fitted(model, estimate, choose_covariance(model, self.cov_choice.asked))


@remembered
def informed_estimate(fit: Fitted) -> Estimate:
    """Return the estimate under the information that its covariance uses."""
    return fit.estimate.under(fit.cov_choice.information)


@remembered
def smoothness_allowance(fit: Fitted) -> Adjustment:
    """Return what the errors gain because the smoothness was estimated."""
    with np.errstate(all="ignore"):
        return for_smoothness(informed_estimate(fit))


def errors_given_smoothness(fit: Fitted) -> GroupErrors:
    """Return what the effects add to an error, as the test of a smooth needs it: not widened."""
    with np.errstate(all="ignore"):
        errors = group_errors(informed_estimate(fit), fit.cov_choice)
    if fit.widens_coefficients:
        return errors.adjusted(smoothness_allowance(fit).taken_from_params())
    return errors


@remembered
def effect_errors(fit: Fitted) -> GroupErrors:
    """Return what the effects add to the error of a prediction."""
    errors = errors_given_smoothness(fit)
    return errors.adjusted(smoothness_allowance(fit)) if fit.allows_for_smoothness else errors


def score(
    model: Regression,
    estimate: Estimate,
    *,
    conditional: bool = False,
    dropped: Collection[int] = (),
) -> Score:
    """Return a fit's log-likelihood and its degrees of freedom.

    A fit with smooths has a conditional likelihood. So has one with random terms if `conditional`
    asks for it, to compare the two. `dropped` lists the model's smooths that the estimate lacks.
    """
    if (effects := estimate.effects) and (effects.smooths or (conditional and effects.random)):
        return conditional_score(model, estimate, dropped)
    return Score(estimate.loglik, estimate.n_params, estimate.df_resid)
