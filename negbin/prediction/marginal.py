"""The tables of marginal effects and of marginal means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, one_of
from negbin.families import Link
from negbin.inference.multiplicity import ADJUSTMENTS, adjusted_pvalues, critical_value
from negbin.inference.tabular import Tabular
from negbin.inference.wald import Wald, critical_z, errors_from
from negbin.matrix import Floats
from negbin.prediction.grid import combinations
from negbin.prediction.means import CellMeans
from negbin.prediction.targets import Scale

# All the pairs among a thousand means.
_MAX_PAIRS = 500_000


@dataclass(frozen=True, eq=False, repr=False)
class MarginalEffects(Tabular):
    """What `get_margeff` returns: a row for each number, and for each later level of a factor."""

    method: str
    _labels: tuple[str, ...]
    _values: Floats
    _covariance: Floats

    @property
    def margeff(self) -> pd.Series[float]:
        """The effects."""
        return self._labelled(self._values)

    @property
    def margeff_se(self) -> pd.Series[float]:
        """Their standard errors, by the delta method."""
        return self._labelled(self._wald.errors)

    @property
    def margeff_cov(self) -> pd.DataFrame:
        """Their covariance matrix."""
        labels = pd.Index(self._labels)
        return pd.DataFrame(self._covariance, index=labels, columns=labels, copy=True)

    @property
    def tvalues(self) -> pd.Series[float]:
        """Wald's z for each effect."""
        return self._labelled(self._wald.statistics)

    @property
    def pvalues(self) -> pd.Series[float]:
        """The two-sided normal p-value of each z."""
        return self._labelled(self._wald.pvalues)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return Wald intervals, with columns 0 and 1."""
        return pd.DataFrame(self._wald.limits(alpha), pd.Index(self._labels), [0, 1])

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``margeff``, ``se``, ``statistic``, ``pvalue``, ``ci_lower`` and ``ci_upper``."""
        return pd.DataFrame(
            self._wald.table(alpha),
            index=pd.Index(self._labels),
            columns=["margeff", "se", "statistic", "pvalue", "ci_lower", "ci_upper"],
        )

    @property
    def _wald(self) -> Wald:
        return Wald(self._values, errors_from(self._covariance.diagonal()))

    def _labelled(self, values: Floats) -> pd.Series[float]:
        return pd.Series(values, index=pd.Index(self._labels), copy=True)


@dataclass(frozen=True, eq=False, repr=False)
class MarginalMeans(Tabular):
    """What `emmeans` returns. A mean that the data do not determine is NaN."""

    _cells: CellMeans
    _focal: Mapping[str, Sequence[Any]]
    _n_compared: int

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``rate``, ``se``, ``ci_lower`` and ``ci_upper``, indexed by the variables."""
        z, link = critical_z(alpha), self._link
        with np.errstate(all="ignore"):
            linked, errors = self._cells.means()
            rate, errors = link.inverse(linked), link.slope(linked) * errors
            lower, upper = (Scale(link.value).shifted(rate, s * z * errors) for s in (-1, 1))
        columns = {"rate": rate, "se": errors, "ci_lower": lower, "ci_upper": upper}
        return pd.DataFrame(columns, index=_index(_crossed(self._focal)))

    def pairs(
        self, adjust: str = "tukey", alpha: float = 0.05, *, reverse: bool = False
    ) -> pd.DataFrame:
        """Compare each mean with each later one, within each combination of `by`.

        Parameters
        ----------
        adjust
            How p-values and intervals allow for the number of comparisons in each combination:
            ``"tukey"``, ``"bonferroni"``, ``"holm"``, ``"sidak"``, ``"fdr"`` or ``"none"``.
        reverse
            Put the later mean first.

        Returns
        -------
        DataFrame
            ``ratio``, ``se``, ``statistic``, ``pvalue``, ``ci_lower`` and ``ci_upper``. Under
            another link than the log, the first is ``estimate``: a difference on its scale.
        """
        one_of("adjust", adjust, ADJUSTMENTS)
        names, within = self._compared_and_within()
        first, second = (
            np.tril_indices(len(names), -1) if reverse else np.triu_indices(len(names), 1)
        )
        starts = np.arange(0, len(self._cells.finite), len(names))[:, None]
        with np.errstate(all="ignore"):
            gaps, errors = self._cells.differences(
                (starts + first).ravel(), (starts + second).ravel()
            )
            z = Wald(gaps, errors).statistics.reshape(len(starts), -1)
            pvalues = np.concatenate([adjusted_pvalues(family, adjust) for family in z])
            sizes = np.isfinite(z).sum(axis=1).tolist()
            critical = {size: critical_value(alpha, size, adjust) for size in set(sizes)}
            margins = np.repeat([critical[size] for size in sizes], len(first)) * errors
            values = np.array([gaps, gaps - margins, gaps + margins])
            if is_ratio := not self._link.is_bounded:
                values = np.exp(values)
                errors = values[0] * errors
        sign = "/" if is_ratio else "-"
        contrasts = [f"{names[i]} {sign} {names[j]}" for i, j in zip(first, second, strict=True)]
        columns = {"ratio" if is_ratio else "estimate": values[0], "se": errors}
        columns |= {"statistic": z.ravel(), "pvalue": pvalues}
        columns |= {"ci_lower": values[1], "ci_upper": values[2]}
        return pd.DataFrame(columns, index=_index(_crossed({"contrast": contrasts, **within})))

    @property
    def _link(self) -> Link:
        return self._cells.fit.estimate.family.link

    def _compared_and_within(self) -> tuple[list[str], dict[str, Sequence[Any]]]:
        """Return a name for each of the means that are compared, and the values of `by`."""
        items = list(self._focal.items())
        compared = _crossed(dict(items[: self._n_compared]))
        words = [[_word(name, value) for value in values] for name, values in compared.items()]
        names = [" ".join(cell) for cell in zip(*words, strict=True)]
        names = [f"({name})" if set(name) & set("+-*/") else name for name in names]
        if len(names) < 2:
            raise NegbinError("there is only one mean to compare; give two or more values in at=")
        if (n_pairs := len(self._cells.finite) * (len(names) - 1) // 2) > _MAX_PAIRS:
            raise NegbinError(
                f"there are {n_pairs:,} pairs, and the limit is {_MAX_PAIRS:,}; choose fewer "
                "levels with at=, or move a variable to by="
            )
        return names, dict(items[self._n_compared :])


def _crossed(values: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    positions = combinations([len(each) for each in values.values()]).tolist()
    return {n: [values[n][i] for i in picked] for n, picked in zip(values, positions, strict=True)}


def _index(columns: Mapping[str, list[Any]]) -> pd.Index[Any]:
    if len(columns) > 1:
        return pd.MultiIndex.from_arrays(list(columns.values()), names=list(columns))
    ((name, values),) = columns.items()
    index: pd.Index[Any] = pd.Index(values, name=name)
    return index


def _word(name: str, value: Any) -> str:
    """A number alone would be unclear in a contrast's name, so as in R it follows its variable."""
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return f"{name}{value:.12g}" if is_number else str(value)
