"""What each row, and each term, does to the coefficients: influence and collinearity.

A row's influence is found by one step of Newton's method without it (Pregibon, 1981).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from negbin.diagnostics import residuals
from negbin.diagnostics.measures import deviance
from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block, Estimate
from negbin.inference.covariance import inverse_information, quasi_dispersion
from negbin.inference.fitted import Fitted, informed_estimate
from negbin.inference.leverage import leverage
from negbin.matrix import Floats, Indices
from negbin.model.rows import NewRows
from negbin.parallel import single_threaded_blas

# A row whose leverage is this near 1 has a coefficient to itself, which without it has no value.
_OWN_COEFFICIENT = 1e-10
# Below this share of the largest, an eigenvalue of a correlation matrix is rounding.
_SINGULAR = 1e-15


def mean_rank(estimate: Estimate) -> int:
    """Return the number of coefficients in the mean's predictor, with any that are absorbed."""
    others = set(estimate.family.predictors) - {MEAN}
    return sum(rank for name, rank in estimate.ranks.items() if name not in others)


@dataclass(frozen=True)
class Deletion:
    """What the measures share over all the rows.

    Attributes
    ----------
    estimate
        The fit, with the information that Newton's step takes.
    response
        How far each coefficient moves for a unit of each parameter's score; NaN without an error.
    deviance
        Given only to follow R's ``lm.influence``, which takes a step from the deviance residual
        and scales it by a dispersion estimated without the row.
    scale
        The dispersion of a quasi-likelihood, and otherwise 1.
    """

    estimate: Estimate
    response: Floats
    standard_errors: Floats
    leverage: Callable[[Block], Floats]
    deviance: float | None
    scale: float

    def measures(self, names: Sequence[str], block: Block) -> Floats:
        """Return the measures of these names for some rows, one above another."""
        estimate, hat = self.estimate, self.leverage(block)
        rest = np.where(1 - hat > _OWN_COEFFICIENT, 1 - hat, np.nan)
        step = pearson = residuals.pearson(estimate, block)
        sigma, found = np.sqrt(self.scale), {"hat_diag": hat}
        if self.deviance is not None or {"standard_deviance", "student_resid"} & {*names}:
            root = residuals.deviance(estimate, block)
            if self.deviance is not None:
                step = root
                sigma = np.sqrt((self.deviance - root**2 / rest) / (estimate.df_resid - 1))
            # Williams's (1987) approximation to the deviance that the row adds.
            added = root**2 + hat * pearson**2 / rest
            found["student_resid"] = np.sign(root) * np.sqrt(added) / sigma
            found["standard_deviance"] = root / np.sqrt(rest * self.scale)
        found["standard_resid"] = standard = pearson / np.sqrt(rest * self.scale)
        found["cooks_d"] = standard**2 * hat / (rest * mean_rank(estimate))
        found["dffits"] = step * np.sqrt(hat) / (rest * sigma)
        stretch = np.where(pearson == 0, 1.0, step / pearson) * block.prior_weights[0] / rest
        if "dfbeta" in names:
            found["dfbeta"] = self._changes(block, 1.0, stretch)
        if "dfbetas" in names:
            unscaled = self.standard_errors[:, None] / np.sqrt(self.scale)
            found["dfbetas"] = self._changes(block, unscaled, stretch / sigma)
        return np.vstack([found[name] for name in names])

    def _changes(self, block: Block, units: Floats | float, stretch: Floats) -> Floats:
        """Return the coefficients less those without each row, with shape (coefficients, rows)."""
        if self.estimate.effects and self.estimate.effects.random:
            raise NegbinError(
                "rows that share a random effect have no influence of their own on the "
                "coefficients; use cooks_d, or fit again without a group"
            )
        changes: Floats = self.estimate.scores(block).predict(self.response / units)
        changes *= stretch
        return changes


@single_threaded_blas()
def get_influence(fit: Fitted, *, listed: bool = False) -> Influence:
    """Return each row's leverage, Cook's distance, DFBETAs and standardised residuals."""
    estimate, errors = informed_estimate(fit), fit.standard_errors
    response = fit.jacobian @ inverse_information(estimate)
    response[np.isnan(errors)] = np.nan
    as_in_r = not fit.model.convention.refit_theta and fit.family.has_deviance
    total = deviance(fit) if as_in_r else None
    hat = leverage(estimate, fit.cov_choice.information)
    deletion = Deletion(estimate, response, errors, hat, total, quasi_dispersion(estimate))
    rows = fit.model.new_rows()  # A row of weight 0 is listed as having no influence.
    rows, again = rows.listed(0.0) if listed else rows, partial(get_influence, fit, listed=listed)
    return Influence(deletion, rows, fit.model.exog_names, again)


@dataclass(frozen=True, eq=False, repr=False)
class Influence:
    """What `get_influence` returns. Each measure is on the data's index.

    A row with a frequency has the influence of one of its repeats. A row of leverage 1 has NaN for
    every other measure, because without it a coefficient has no estimate.
    """

    _deletion: Deletion
    _rows: NewRows
    _names: Sequence[str]
    _again: Callable[[], Influence]

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again, ()

    @property
    def hat_diag(self) -> pd.Series[float]:
        """Leverage, as R's ``hatvalues``."""
        return self._series("hat_diag")

    @property
    def cooks_d(self) -> pd.Series[float]:
        """Cook's distance."""
        return self._series("cooks_d")

    @property
    def standard_resid(self) -> pd.Series[float]:
        """The Pearson residuals over the root of one less the leverage."""
        return self._series("standard_resid")

    @property
    def standard_deviance(self) -> pd.Series[float]:
        """The deviance residuals over the root of one less the leverage, as R's ``rstandard``."""
        return self._series("standard_deviance")

    @property
    def student_resid(self) -> pd.Series[float]:
        """The likelihood residuals, as R's ``rstudent``."""
        return self._series("student_resid")

    @property
    def dffits(self) -> pd.Series[float]:
        """How far each row moves its own linear predictor, in standard errors."""
        return self._series("dffits")

    @property
    def dfbeta(self) -> pd.DataFrame:
        """Each coefficient less its value without the row."""
        return self._frame(["dfbeta"], self._names)

    @property
    def dfbetas(self) -> pd.DataFrame:
        """`dfbeta` in standard errors."""
        return self._frame(["dfbetas"], self._names)

    @property
    def cooks_distance(self) -> tuple[pd.Series[float], pd.Series[float]]:
        """Cook's distance and its upper tail in the F distribution: the pair of statsmodels."""
        deletion, rank = self._deletion, mean_rank(self._deletion.estimate)
        df = deletion.estimate.nobs - rank
        tail = self._rows.by_row(lambda b: fdtrc(rank, df, deletion.measures(["cooks_d"], b)[0]))
        return self.cooks_d, tail

    # As statsmodels spells them.
    hat_matrix_diag, resid_studentized, d_params = hat_diag, standard_resid, dfbeta

    def summary_frame(self) -> pd.DataFrame:
        """Return `dfbetas` as ``dfb_<name>``, and a column for each measure of one value a row.

        These are ``cooks_d``, ``standard_resid``, ``hat_diag``, ``dffits``, and if the family has
        a deviance ``student_resid``.
        """
        measures = ["cooks_d", "standard_resid", "hat_diag", "dffits"]
        if self._deletion.estimate.family.has_deviance:
            measures.append("student_resid")
        if (effects := self._deletion.estimate.effects) and effects.random:
            return self._frame(measures, measures)
        return self._frame(["dfbetas", *measures], [*(f"dfb_{n}" for n in self._names), *measures])

    def __repr__(self) -> str:
        return "<The influence of each row; see .summary_frame()>"

    def _series(self, measure: str) -> pd.Series[float]:
        return self._frame([measure], [measure])[measure].rename(None)

    @single_threaded_blas()
    def _frame(self, measures: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
        frame: pd.DataFrame = self._rows.by_row(partial(self._deletion.measures, measures), columns)
        return frame


def vif(fit: Fitted) -> pd.DataFrame:
    """Return each term's generalised variance inflation factor, as R's ``car::vif``."""
    if fit.untestable_notes:
        raise NegbinError(
            "the sandwich is singular where a coefficient rests on one cluster or row, so it has "
            "no inflation factors; call with_cov('nonrobust') first"
        )
    covariance = fit.jacobian @ fit.covariance.matrix @ fit.jacobian.T
    has_error, labels, factors, sizes = fit.standard_errors > 0, [], [], list[int]()
    for name, spec in fit.model.specs.items():
        positions = np.arange(len(has_error))[fit.model.slices[name]]
        columns = [positions[term.columns] for term in spec.terms]
        usable = [own[has_error[own]] for own in columns]
        found = _inflation(covariance, usable) if usable else np.empty(0)
        for own, factor in zip(columns, found, strict=True):
            is_lost = factor == np.inf and fit.is_separated[own].any()
            factors.append(np.nan if is_lost else factor)
        labels += [fit.model.prefix(name) + term.label for term in spec.terms]
        sizes += map(len, usable)
    if not labels:
        raise NegbinError("the model has no terms whose variance could be inflated")
    gvif, df = np.array(factors), np.array(sizes)
    table = {"gvif": gvif, "df": df, "gvif_adjusted": gvif ** (0.5 / np.maximum(df, 1))}
    return pd.DataFrame(table, index=labels, copy=False)


def _inflation(covariance: Floats, terms: Sequence[Indices]) -> Floats:
    """Return each term's generalised variance inflation factor (Fox and Monette, 1992).

    `terms` holds each one's positions in `covariance`. One without any is wholly collinear.
    """
    used = np.concatenate(terms)
    errors = np.sqrt(covariance.diagonal()[used])
    correlation = covariance[np.ix_(used, used)] / np.outer(errors, errors)
    is_usable = np.isfinite(correlation).all()
    values, vectors = np.linalg.eigh(correlation if is_usable else 0 * np.eye(len(used)))
    if len(used) and values[0] <= _SINGULAR * len(used) * values[-1]:
        raise NegbinError(
            "the coefficients' covariance matrix is singular, as it is with fewer clusters than "
            "coefficients; use .with_cov(cov_type='nonrobust').vif(), and centre any powers"
        )
    inverse, factors, first = (vectors / values) @ vectors.T, [], 0
    for size in map(len, terms):
        part, first = slice(first, first + size), first + size
        logs = (np.linalg.slogdet(matrix[part, part])[1] for matrix in (correlation, inverse))
        factors.append(np.exp(sum(logs)) if size else np.inf)
    return np.array(factors)
