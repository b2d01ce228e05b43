"""The result of testing linear combinations of coefficients one by one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pandas as pd

from negbin.inference.tabular import Tabular
from negbin.inference.wald import Wald
from negbin.matrix import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Contrasts(Tabular):
    """Wald's z test of each constraint. A value is a float for one, and a Series for several."""

    labels: list[str]
    _wald: Wald

    @property
    def effect(self) -> Any:
        """The estimate of the combination of coefficients."""
        return self._labelled(self._wald.values)

    @property
    def sd(self) -> Any:
        """Its standard error."""
        return self._labelled(self._wald.errors)

    @property
    def statistic(self) -> Any:
        """Its distance from the hypothesised value, in standard errors."""
        return self._labelled(self._wald.statistics)

    tvalue = statistic

    @property
    def pvalue(self) -> Any:
        """The two-sided normal p-value."""
        return self._labelled(self._wald.pvalues)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the Wald interval of each combination, with columns 0 and 1."""
        return pd.DataFrame(self._wald.limits(alpha), self.labels, [0, 1])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each constraint, with its test and interval."""
        return pd.DataFrame(
            self._wald.table(alpha),
            index=self.labels,
            columns=["effect", "sd", "statistic", "pvalue", "conf_low", "conf_high"],
        )

    def _labelled(self, values: Floats) -> Any:
        return float(values[0]) if len(values) == 1 else pd.Series(values, self.labels, copy=True)
