"""An estimate with its model and its covariance, which every statistic starts from."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from negbin.errors import (
    NegbinError,
    UndefinedError,
    listed,
    one_of,
    read_names,
    warn,
)
from negbin.families import DISPERSION, POWER, Family
from negbin.fitting import FREQUENCY, Block, Estimate
from negbin.inference.covariance import CovarianceChoice, covariance, quasi_dispersion
from negbin.inference.covariance_options import (
    choose_covariance,
)
from negbin.inference.group_errors import GroupErrors, group_errors
from negbin.inference.series import Periods
from negbin.inference.smooths import (
    Adjustment,
    Score,
    SmoothedSeries,
    conditional_score,
    for_smoothness,
)
from negbin.inference.submodels import holding_theta
from negbin.inference.wald import Covariance, Wald, errors_from, variances
from negbin.matrix import Floats, Mask
from negbin.model import Regression
from negbin.model.options import CLUSTER_KEYS, unit_groupings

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
        used = self.nobs - self.df_resid if self.model.grouping.smooths else used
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
        with np.errstate(all="ignore"):
            found = covariance(self.estimate, self.cov_choice)
        return _beside_smooths(self, found) if _doubts_smoothness(self) else found

    @property
    @remembered
    def jacobian(self) -> Floats:
        """The derivative of `params` in the estimate's working parameters."""
        return self._named(self.estimate.jacobian)

    @property
    @remembered
    def standard_errors(self) -> Floats:
        squares = variances(self.jacobian, self.covariance.matrix)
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
        """Tell whether a predictor that has no design has no finite estimate either."""
        estimate = self.estimate
        return bool(estimate.plateau and name in estimate.constants and estimate.runaway(name)[0])

    def constant(self, name: str) -> float:
        """Return the estimate of a predictor that has no design."""
        return self.estimate.constants[name] + float(self.estimate.runaway(name)[0])

    def constant_se(self, name: str) -> float:
        """Return the standard error of a predictor that has no design, such as log(theta)."""
        if name not in self.estimate.constants or self.runs_off(name):
            return math.nan
        index = self.estimate.layout.slices[name].start
        variance = self.covariance.matrix[index, index]
        return math.sqrt(variance) if variance > 0 else math.nan

    def _named(self, by_column: Callable[[str], NDArray[Any]]) -> NDArray[Any]:
        """Join the designs' values, less those of the smooths' null spaces, which have no names."""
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
    def is_restricted(self) -> bool:
        """Whether `llf` is REML's, which says nothing against that of other coefficients."""
        return self.model.grouping.method == "reml" and not self.model.grouping.smooths

    @property
    @remembered
    def by_ml(self) -> Estimate:
        """The estimate, fitted again by maximum likelihood if it `is_restricted`."""
        return self.estimate.with_criterion("ml") if self.is_restricted else self.estimate

    def to_refit(self, refit_theta: bool | None) -> Estimate:
        """Return the estimate whose refits treat theta as asked, or as the convention does.

        It is to be compared with fits that have other coefficients, so it is never REML's.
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
        estimate = self.by_ml
        if self.model.grouping.smooths:
            estimate = estimate.with_criterion("ml")
        return estimate if refit_theta else holding_theta(estimate)

    @property
    def follows_sandwich(self) -> bool:
        """Whether a robust covariance is carried beyond the Wald tests, as R would not."""
        return self.cov_choice.is_robust and self.model.convention.holds_level

    @property
    def needs_wald(self) -> bool:
        """Whether tests must use the covariance, since a likelihood ratio would miss its level."""
        return self.follows_sandwich or self.estimate.is_mixed_quasi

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
        """Of the groupings that the covariance was given, keep only the fitted rows' values."""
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
def effect_errors(fit: Fitted) -> GroupErrors:
    """Return what the effects add to the error of a prediction."""
    errors = errors_at_smoothness(fit)
    return errors.adjusted(_smoothness_doubt(fit)) if _doubts_smoothness(fit) else errors


def errors_at_smoothness(fit: Fitted) -> GroupErrors:
    """Return the same without the wider priors of `for_smoothness`, even in the parameters."""
    with np.errstate(all="ignore"):
        errors = group_errors(informed_estimate(fit), fit.cov_choice)
    if _widens_coefficients(fit):
        return errors.adjusted(_smoothness_doubt(fit).taken_from_params())
    return errors


def _doubts_smoothness(fit: Fitted) -> bool:
    return bool(fit.model.grouping.smooths) and fit.model.convention.holds_level


def _widens_coefficients(fit: Fitted) -> bool:
    """A term may be confounded with a curve that was missed. A lone intercept is not."""
    return _doubts_smoothness(fit) and any(spec.terms for spec in fit.model.specs.values())


def _beside_smooths(fit: Fitted, found: Covariance) -> Covariance:
    """Allow for curves that smoothing may have missed, and for noise that it has followed."""
    if isinstance(periods := fit.cov_choice.units, Periods):
        reference = SmoothedSeries(fit.estimate, periods, fit.jacobian)
        found = replace(found, reference=reference, is_scaled=True)
    if _widens_coefficients(fit):
        found = replace(found, matrix=found.matrix + _smoothness_doubt(fit).among_params)
    return found


@remembered
def _smoothness_doubt(fit: Fitted) -> Adjustment:
    with np.errstate(all="ignore"):
        return for_smoothness(informed_estimate(fit))


def score(
    model: Regression,
    estimate: Estimate,
    *,
    beside_smooths: bool = False,
    dropped: Collection[int] = (),
) -> Score:
    """Assess a fit, which lacks any `dropped` smooths of its model.

    One with smooths is judged at its estimates. So is one with random terms that is to be compared
    with such a fit, `beside_smooths`.
    """
    if (effects := estimate.effects) and (effects.smooths or (beside_smooths and effects.random)):
        return conditional_score(model, estimate, dropped)
    return Score(estimate.loglik, estimate.n_params, estimate.df_resid)
