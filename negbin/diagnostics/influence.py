"""What leaving out each row would do to a fit, by one step of Newton's method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from negbin.diagnostics import residuals
from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block, Estimate
from negbin.inference.covariance import inverse_information
from negbin.matrix import Floats
from negbin.parallel import cached_property

# A row whose leverage is this near 1 has a coefficient to itself, which without it has no value.
_OWN_COEFFICIENT = 1e-10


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
