"""What each row, and each term, does to the coefficients: influence and collinearity.

A row's influence is found by one step of Newton's method without it (Pregibon, 1981).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from negbin.diagnostics import residuals
from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block, Estimate
from negbin.inference.covariance import inverse_information
from negbin.matrix import Floats, Indices
from negbin.model.rows import NewRows
from negbin.parallel import cached_property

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
    jacobian, standard_errors
        Those of the coefficients; NaN marks one that has no estimate.
    deviance
        Given only to follow R's ``lm.influence``, which takes a step from the deviance residual
        and scales it by a dispersion estimated without the row.
    scale
        The dispersion of a quasi-likelihood, and otherwise 1.
    """

    estimate: Estimate
    jacobian: Floats
    standard_errors: Floats
    leverage: Callable[[Block], Floats]
    deviance: float | None
    scale: float

    @property
    def as_in_r(self) -> bool:
        return self.deviance is not None

    @property
    def has_row_scores(self) -> bool:
        """Whether the likelihood is a sum over rows: it has no random term."""
        return not (self.estimate.effects and self.estimate.effects.random)

    @cached_property
    def response_to_score(self) -> Floats:
        """How far each coefficient moves for a unit of each parameter's score."""
        response = self.jacobian @ inverse_information(self.estimate)
        return np.where(np.isnan(self.standard_errors)[:, None], np.nan, response)


class RowInfluence:
    """The measures for one block. Each is computed once, when another first needs it."""

    def __init__(self, deletion: Deletion, block: Block) -> None:
        self._all, self._estimate, self._block = deletion, deletion.estimate, block
        self.hat_diag = deletion.leverage(block)
        self._rest = np.where(1 - self.hat_diag > _OWN_COEFFICIENT, 1 - self.hat_diag, np.nan)
        self._known: dict[residuals.PerRow, Floats] = {}

    @property
    def standard_resid(self) -> Floats:
        return np.asarray(self._pearson / np.sqrt(self._rest * self._all.scale))

    @property
    def standard_deviance(self) -> Floats:
        return np.asarray(self._deviance / np.sqrt(self._rest * self._all.scale))

    @property
    def student_resid(self) -> Floats:
        """Williams's approximation to the root of the deviance that the row adds to the fit."""
        squares = self._deviance**2 + self.hat_diag * self._pearson**2 / self._rest
        return np.asarray(np.sign(self._deviance) * np.sqrt(squares) / self._scale)

    @property
    def cooks_d(self) -> Floats:
        squares = self.standard_resid**2 * self.hat_diag / self._rest
        return np.asarray(squares / mean_rank(self._estimate))

    @property
    def dffits(self) -> Floats:
        residual = self._deviance if self._all.as_in_r else self._pearson
        return np.asarray(residual * np.sqrt(self.hat_diag) / (self._rest * self._scale))

    @property
    def dfbeta(self) -> Floats:
        """The coefficients less those without the row, with shape (coefficients, rows)."""
        if not self._all.has_row_scores:
            raise NegbinError(
                "rows that share a random effect have no influence of their own on the "
                "coefficients; use cooks_d, or fit again without a group"
            )
        factor = self._block.prior_weights[0] / self._rest
        if self._all.as_in_r:
            factor = factor * np.where(self._pearson == 0, 1.0, self._deviance / self._pearson)
        scores = self._estimate.scores(self._block)
        changes: Floats = scores.predict(self._all.response_to_score)
        changes *= factor
        return changes

    @property
    def dfbetas(self) -> Floats:
        unscaled = self._all.standard_errors[:, None] / self._all.scale**0.5
        return np.asarray(self.dfbeta / unscaled / self._scale)

    @property
    def _pearson(self) -> Floats:
        return self._residual(residuals.pearson)

    @property
    def _deviance(self) -> Floats:
        return self._residual(residuals.deviance)

    @property
    def _scale(self) -> Floats | float:
        if self._all.deviance is None:
            return float(np.sqrt(self._all.scale))
        df = self._estimate.df_resid - 1
        return np.asarray(np.sqrt((self._all.deviance - self._deviance**2 / self._rest) / df))

    def _residual(self, kind: residuals.PerRow) -> Floats:
        if kind not in self._known:
            self._known[kind] = kind(self._estimate, self._block)
        return self._known[kind]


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
        tail = self._rows.by_row(lambda b: fdtrc(rank, df, RowInfluence(deletion, b).cooks_d))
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
        if not self._deletion.has_row_scores:
            return self._frame(measures, measures)
        return self._frame(["dfbetas", *measures], [*(f"dfb_{n}" for n in self._names), *measures])

    def __repr__(self) -> str:
        return "<The influence of each row; see .summary_frame()>"

    def _series(self, measure: str) -> pd.Series[float]:
        deletion = self._deletion
        series: pd.Series[float] = self._rows.by_row(
            lambda block: getattr(RowInfluence(deletion, block), measure)
        )
        return series

    def _frame(self, measures: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
        deletion = self._deletion

        def stacked(block: Block) -> Floats:
            rows = RowInfluence(deletion, block)
            return np.vstack([getattr(rows, measure) for measure in measures])

        frame: pd.DataFrame = self._rows.by_row(stacked, columns)
        return frame


def inflation(covariance: Floats, terms: Sequence[Indices]) -> Floats:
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
