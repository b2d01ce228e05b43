"""The labelled measures of each row's influence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from negbin.diagnostics.influence import Deletion, RowInfluence, mean_rank
from negbin.fitting import Block
from negbin.matrix import Floats
from negbin.model.rows import NewRows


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
