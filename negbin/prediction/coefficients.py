"""Functions of one fit's coefficients, and Rubin's rules for those of several fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from negbin.errors import DataWarning, NegbinError, UndefinedError, quoted, unknown_name, warn
from negbin.families import DISPERSION
from negbin.inference.fitted import Fitted
from negbin.inference.hypotheses import testable_constraints
from negbin.inference.wald import Wald, variances
from negbin.matrix import Floats, Mask
from negbin.prediction.delta import Linearised
from negbin.prediction.estimates import Estimates, Joint, Uncertainty
from negbin.prediction.quantities import DIFFERENCE_STEP, Scale
from negbin.tables import EstimateFrame


@dataclass(frozen=True)
class _OfCoefficients(Uncertainty):
    """The uncertainty of a fit's parameters, without the effects of any groups."""

    fit: Fitted

    def covariance(self, functions: Linearised) -> Floats:
        return functions.gradient @ self.fit.covariance.matrix @ functions.gradient.T

    def df(self, gradient: Floats, errors: Floats) -> Floats:
        return self.fit.covariance.df(np.nan_to_num(gradient))

    def pins(self, gradient: Floats) -> Mask:
        return self.fit.estimate.pins(gradient)


@dataclass(frozen=True, eq=False, repr=False)
class Contrasts(Estimates):
    """What `t_test` returns. A value is a float for one constraint, and a Series for several."""

    effect, sd, pvalue = Estimates.predicted, Estimates.se, Estimates.pvalues
    statistic = tvalue = Estimates.tvalues

    _LATER_COLUMNS: ClassVar = ("sd", "statistic", "pvalue", "conf_low", "conf_high")


class _Coefficients(pd.Series):
    """Coefficients that can be named as in the formula: ``"I(x^2)"`` finds ``"I(x ^ 2)"``."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.index:
            matches = [name for name in self.index if unspaced(name) == unspaced(key)]
            if len(matches) != 1:
                raise unknown_name("coefficient", key, list(self.index))
            key = matches[0]
        return super().__getitem__(key)


def unspaced(name: str) -> str:
    """Return what is the same in all spellings of a coefficient's name."""
    return name.replace(" ", "").replace("**", "^")


def t_test(fit: Fitted, hypothesis: Any) -> Contrasts:
    """Test linear combinations of the coefficients one by one, with the fit's covariance."""
    matrix, null, labels = testable_constraints(fit, hypothesis)
    joint = _joint(fit, matrix @ fit.finite_coefficients, matrix @ fit.jacobian)
    wald, compared = joint.wald()._replace(null=null), (0,) if len(labels) > 1 else ()
    return Contrasts(
        pd.Index(labels), wald, joint, column="effect", is_tested=True, compared=compared
    )


def cov_params(fit: Fitted) -> pd.DataFrame:
    """Return the covariance matrix of the coefficients, with NaN for those that are not finite."""
    jacobian = np.where(np.isfinite(fit.coefficients)[:, None], fit.jacobian, np.nan)
    matrix = jacobian @ fit.covariance.matrix @ jacobian.T
    return pd.DataFrame(matrix, fit.names.view(), fit.names.view())


def delta_method(
    fit: Fitted, function: Callable[[pd.Series[float]], Any], null: float
) -> Estimates:
    """Return any function of the coefficients, with its error by the delta method."""
    if not callable(function):
        raise NegbinError("pass a function of the coefficients, such as lambda b: b['x'] / b['z']")
    if not (isinstance(null, Real) and math.isfinite(null)):
        raise NegbinError(f"null must be one finite number, not {null!r}")
    # The working parameters are well conditioned, so a small share of the error of each is a
    # step that moves no prediction far, however the covariates are scaled.
    steps = DIFFERENCE_STEP * np.sqrt(abs(fit.covariance.matrix.diagonal()))
    with np.errstate(all="ignore"):
        labels, centre = _evaluate(fit, function, 0.0)
        gradient = np.zeros((len(centre), len(steps)))
        for index in np.flatnonzero(steps * fit.jacobian.any(axis=0)):
            move = steps[index] * fit.jacobian[:, index]
            (_, low), (_, high) = _evaluate(fit, function, -move), _evaluate(fit, function, move)
            gradient[:, index] = (high - low) / (2 * steps[index])
    if not np.isfinite(gradient).all():
        warn(
            "The function has no finite value or slope at the estimates, so it has no standard "
            "error. It may use a coefficient that is aliased or separated.",
            DataWarning,
        )
    joint = _joint(fit, centre, gradient)
    return Estimates(
        pd.Index(labels),
        joint.wald()._replace(null=float(null)),
        joint,
        title="Delta method",
        notes=(f"The test is of the value {null:g}.",),
        column="estimate",
        is_tested=True,
    )


def _joint(fit: Fitted, values: Floats, gradient: Floats) -> Joint:
    return Joint(_OfCoefficients(fit), Linearised.from_gradient(values, gradient))


def _evaluate(fit: Fitted, function: Callable[..., Any], move: Any) -> tuple[Any, Floats]:
    """Return the labels and the values of a function, at coefficients that have been moved."""
    found = function(_Coefficients(fit.coefficients + move, fit.names.view(), copy=False))
    is_labelled = isinstance(found, Mapping | pd.Series)
    with suppress(TypeError, ValueError):
        values = np.array([v for _, v in found.items()] if is_labelled else found, ndmin=1)
        if values.ndim == 1 and len(values):
            numbers = [*range(len(values))] if is_labelled or np.ndim(found) else ["value"]
            labels = found.keys() if is_labelled else numbers
            return labels, values.astype(float, casting="same_kind")
    raise NegbinError("the function must return a number, or a list, dict or Series of numbers")


@dataclass(frozen=True)
class _RubinsRules(Uncertainty):
    """The covariances within and between imputations, and the degrees of freedom of each."""

    within: Floats
    between: Floats
    n_imputations: int
    complete_df: Floats

    @classmethod
    def from_estimates(cls, values: Floats, covariances: Floats, df: Floats) -> _RubinsRules:
        """Combine the imputations, which run along the first axis (Rubin, 1987)."""
        count = len(values)
        with np.errstate(all="ignore"):
            between = (1 + 1 / count) * np.atleast_2d(np.cov(values, rowvar=False))
        within = covariances.mean(axis=0)
        return cls(np.nan_to_num(within), np.nan_to_num(between), count, df.mean(axis=0))

    def covariance(self, functions: Linearised) -> Floats:
        return functions.gradient @ (self.within + self.between) @ functions.gradient.T

    def df(self, gradient: Floats, errors: Floats) -> Floats:
        """Return the degrees of freedom of Barnard and Rubin (1999)."""
        share = self.missing_share(gradient)
        complete = np.where(gradient != 0, self.complete_df, np.inf).min(axis=1)
        with np.errstate(all="ignore"):
            observed = (1 - share) * complete * (1 - 2 / (complete + 3))
            return np.asarray(1 / (share**2 / (self.n_imputations - 1) + 1 / observed))

    def missing_share(self, gradient: Floats) -> Floats:
        """Return the share of each function's variance that is due to the missing values."""
        within, between = (variances(gradient, v) for v in (self.within, self.between))
        with np.errstate(all="ignore"):
            return np.asarray(between / (within + between))


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Estimates):
    """What `negbin.pool` returns: a table of estimates that allows for the imputed values."""

    rules: _RubinsRules
    log_theta: Wald | None = None
    has_rate_ratios: bool = False

    params, bse = Estimates.predicted, Estimates.se

    @property
    def fmi(self) -> Any:
        """The fraction of the information about each estimate that is missing."""
        share = self.rules.missing_share(np.eye(len(self.index)))
        return self._labelled(share + (1 - share) * 2 / (self._df + 3))

    @property
    def theta(self) -> float:
        """Theta, pooled on the log scale."""
        return math.exp(self._log_theta.values[0])

    @property
    def theta_se(self) -> float:
        """The standard error of theta."""
        return self.theta * float(self._log_theta.errors[0])

    @property
    def alpha(self) -> float:
        """1 / theta."""
        return 1 / self.theta

    def theta_conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """Return an interval for theta, which is symmetric in its logarithm."""
        low, high = np.exp(self._log_theta.limits(alpha)[0]).tolist()
        return low, high

    def irr(self, alpha: float = 0.05) -> EstimateFrame:
        """Return exp(coefficient): the rate ratios, and a zero part's odds ratios."""
        if not self.has_rate_ratios:
            raise NegbinError("rate ratios come from pooled fits that have the log link")
        return replace(self, scale=Scale.log, column="irr").summary(alpha)

    @property
    def _log_theta(self) -> Wald:
        if self.log_theta is None:
            raise UndefinedError("theta is pooled only over fits that each have one theta")
        return self.log_theta


def pool_fits(fits: Sequence[Fitted]) -> Pooled:
    """Pool the coefficients of one model's fits to several imputed tables, and log(theta)."""
    first = fits[0]
    if len({(fit.family.title, fit.family.link, fit.model.endog_names) for fit in fits}) > 1:
        raise NegbinError(
            "the fits differ in their family, link or response; fit one model to each"
        )
    tables = []
    for fit in fits:
        joint = _joint(fit, fit.coefficients, fit.jacobian)
        # As in mice, a z test has the residual degrees of freedom for the complete data's.
        wald = fit.wald._replace(df=np.minimum(fit.wald.df, fit.df_resid))
        tables.append(
            Estimates(
                fit.names, wald, joint, title="Coefficients", column="estimate", is_tested=True
            )
        )
    pooled = replace(pool_tables(tables), has_rate_ratios=not first.family.link.is_bounded)
    if not all(DISPERSION in fit.estimate.constants for fit in fits):
        return pooled
    with np.errstate(divide="ignore"):
        logs = np.log([[fit.theta] for fit in fits])
    squares = np.array([[[fit.constant_se(DISPERSION) ** 2]] for fit in fits])
    df = np.array([[min(fit.covariance.fixed_df or math.inf, fit.df_resid)] for fit in fits])
    log_theta = _pooled_joint(logs, squares, df, Scale.log)[0].wald()
    if np.isnan(squares).any():
        log_theta = log_theta._replace(errors=np.full(1, np.nan))
    pooled = replace(pooled, log_theta=log_theta)
    note = f"Theta, pooled on the log scale: {pooled.theta:.4g} (se {pooled.theta_se:.3g})."
    if n_poisson := sum(fit.estimate.at_boundary for fit in fits):
        note = f"Theta is infinite in {n_poisson} of the fits, so it has no finite pooled value."
    return replace(pooled, notes=(*pooled.notes, note))


def pool_tables(tables: Sequence[Estimates]) -> Pooled:
    """Pool one table's estimates over the imputations, on the scale of its intervals."""
    first = tables[0]
    for table in tables[1:]:
        if (table.scale, table.title) != (first.scale, first.title):
            raise NegbinError("the tables are of different kinds; make the same call on each fit")
        if not table.index.equals(first.index):
            odd = first.index.symmetric_difference(table.index).tolist()
            fault = f"only some have {quoted(odd)}" if odd else "they come in different orders"
            raise NegbinError(f"the same estimates are needed from each imputation, but {fault}")
    values, errors, df = np.swapaxes([(*table.wald[:2], table._df) for table in tables], 0, 1)
    covariances = np.array([table._joint.covariance() for table in tables])
    is_known = np.isfinite(errors).all(axis=0)
    joint, rules = _pooled_joint(np.where(is_known, values, np.nan), covariances, df, first.scale)
    if (lost := np.isfinite(errors).any(axis=0) & ~is_known).any():
        warn(
            f"{quoted(first.index[lost].tolist())} cannot be pooled, because some imputations give "
            "no finite estimate, as when a coefficient is aliased or separated.",
            DataWarning,
        )
    look = {field.name: getattr(first, field.name) for field in fields(Estimates)}
    shared = [note for note in first.notes if all(note in table.notes for table in tables)]
    look["notes"] = (*shared, f"Pooled over {len(tables)} imputations by Rubin's rules.")
    look |= {"wald": joint.wald()._replace(null=first.wald.null), "joint": joint}
    return Pooled(**look, rules=rules)


def _pooled_joint(
    values: Floats, covariances: Floats, df: Floats, scale: Scale
) -> tuple[Joint, _RubinsRules]:
    rules = _RubinsRules.from_estimates(values, covariances, df)
    means = Linearised.from_gradient(values.mean(axis=0), np.eye(values.shape[1]))
    return Joint(rules, means, scale), rules
