"""Predictions for some rows, with their standard errors and intervals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import NegbinError
from negbin.fitting import Block, Estimate
from negbin.inference.wald import critical_z
from negbin.matrix import Floats
from negbin.model.rows import NewRows
from negbin.prediction.delta import Uncertain
from negbin.prediction.quantiles import predictive_limits
from negbin.prediction.targets import Target


def predicted(estimate: Estimate, target: Target, rows: NewRows) -> Any:
    """Return a quantity's values on the rows' index."""
    return _labelled(target, rows, lambda block: target.value(estimate.predictors(block)))


@dataclass(frozen=True, eq=False)
class Prediction:
    """What `get_prediction` returns. For ``which="prob"``, each result has a column a count."""

    which: str
    _fit: Uncertain = field(repr=False)
    _target: Target = field(repr=False)
    _rows: NewRows = field(repr=False)

    @property
    def predicted(self) -> Any:
        """The predictions."""
        return predicted(self._fit.estimate, self._target, self._rows)

    @property
    def se(self) -> Any:
        """Their standard errors, by the delta method."""
        return _labelled(self._target, self._rows, lambda block: self._with_errors(block)[1])

    predicted_mean, se_mean = predicted, se  # as statsmodels' GLM spells them

    def conf_int(self, alpha: float = 0.05, *, obs: bool = False) -> pd.DataFrame:
        """Return limits, in the columns 0 and 1.

        Parameters
        ----------
        alpha
            One less the coverage.
        obs
            Give an interval for a new count, and not for its mean. It is a pair of counts, and
            allows for the parameters' uncertainty.
        """
        z = critical_z(alpha)
        if obs:
            limits = self._for_counts(alpha)
            return self._frame([0, 1], lambda block: [*limits(block)[:, None]])
        return self._frame([0, 1], lambda block: self._limits(*self._with_errors(block), z))

    def summary_frame(self, alpha: float = 0.05, *, obs: bool = False) -> pd.DataFrame:
        """Return the predictions, standard errors and limits, under statsmodels' names.

        The columns are ``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper``, and with
        `obs` also ``obs_ci_lower`` and ``obs_ci_upper``. For anything but the mean they are
        ``predicted``, ``se``, ``ci_lower`` and ``ci_upper``.
        """
        z, limits = critical_z(alpha), self._for_counts(alpha) if obs else None
        names = ["predicted", "se", "ci_lower", "ci_upper"]
        if self.which == "mean":
            names = ["mean", *(f"mean_{name}" for name in names[1:])]

        def columns(block: Block) -> list[Floats]:
            value, error = self._with_errors(block)
            for_counts = [*limits(block)[:, None]] if limits else []
            return [value, error, *self._limits(value, error, z), *for_counts]

        return self._frame(names + obs * ["obs_ci_lower", "obs_ci_upper"], columns)

    def _with_errors(self, block: Block) -> tuple[Floats, Floats]:
        eta = self._fit.estimate.predictors(block)
        errors = self._fit.standard_errors(self._target, block, eta)
        value = np.broadcast_to(self._target.value(eta), errors.shape)
        return value, np.where(np.isnan(value), np.nan, errors)

    def _limits(self, value: Floats, error: Floats, z: float) -> list[Floats]:
        return [self._target.scale.shifted(value, sign * z * error) for sign in (-1, 1)]

    def _for_counts(self, alpha: float) -> Callable[[Block], Floats]:
        if self.which != "mean":
            raise NegbinError(
                f"obs=True gives an interval for a count, which goes with which='mean', "
                f"not {self.which!r}"
            )
        return lambda block: predictive_limits(self._fit, block, (alpha / 2, 1 - alpha / 2))

    def _frame(self, names: list[Any], columns: Callable[[Block], list[Floats]]) -> pd.DataFrame:
        outputs = self._target.outputs
        labels: Any = names if outputs is None else list(product(names, outputs))
        frame: pd.DataFrame = self._rows.by_row(lambda b: np.concatenate(columns(b)), labels)
        return frame


def _labelled(target: Target, rows: NewRows, values: Callable[[Block], Floats]) -> Any:
    if target.outputs is not None:
        return rows.by_row(values, target.outputs)
    return rows.by_row(lambda block: np.broadcast_to(values(block), (1, block.n_rows))[0])
