"""The labelled results of many responses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import ConvergenceWarning, NegbinError, warn
from negbin.families import DISPERSION
from negbin.families.arrays import Array
from negbin.fitting import Block
from negbin.formula import Frame
from negbin.many.batch import collect
from negbin.many.fits import Fits
from negbin.many.hypotheses import read_contrasts
from negbin.many.panel import usable
from negbin.many.prior import Prior
from negbin.many.survey import Survey
from negbin.many.testing import likelihood_ratios
from negbin.matrix import Floats, Indices
from negbin.parallel import cached_property


@dataclass(frozen=True, eq=False, repr=False)
class ManyResults:
    """The fits of many responses to one design. Everything has a row for each response.

    Examples
    --------
    >>> import negbin as nb
    >>> Y = {"rises": [3, 5, 4, 41, 50, 38], "flat": [20, 31, 24, 22, 30, 27], "empty": [0] * 6}
    >>> fits = nb.fit_many(Y, "~ g", {"g": list("aaabbb")})
    >>> fits.params.round(2)
           Intercept  g[T.b]
    rises       1.39    2.37
    flat        3.22    0.05
    empty        NaN     NaN
    """

    _survey: Survey
    _frame: Frame
    _names: pd.Index[Any]
    _fits: Fits
    _prior: Prior | None

    def __repr__(self) -> str:
        flags = ("all_zero", "separated", "at_boundary")
        counts = {flag: getattr(self, flag).sum() for flag in flags}
        counts["not converged"] = (~self.converged & ~self.all_zero).sum()
        method = "unshrunk" if self._prior is None else f"shrunk with {self.prior_df:.3g} prior df"
        notes = "".join(f", {count:,} {flag}" for flag, count in counts.items() if count)
        responses = f"{len(self._names):,} response{'s' * (len(self._names) > 1)}"
        return f"<ManyResults: {responses}, dispersions {method}{notes}>"

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients: NaN where aliased, and not finite where separated."""
        return self._by_coefficient(self._fits.coefficients)

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors. With shrinkage, they take theta as known."""
        return self._by_coefficient(self._fits.errors)

    @property
    def theta(self) -> pd.Series[float]:
        """Theta, in Var(Y) = mu + mu^2 / theta. It is infinite at the Poisson limit."""
        return self._by_response(np.exp(self._fits.log_theta), "theta")

    @property
    def alpha(self) -> pd.Series[float]:
        """1 / theta, which is called the dispersion in genomics."""
        return self._by_response(np.exp(-self._fits.log_theta), "alpha")

    @property
    def theta_trend(self) -> pd.Series[float]:
        """The theta toward which each was shrunk."""
        prior, counts = (
            self._learned_prior,
            np.where(self.all_zero, np.nan, self._survey.mean_count),
        )
        return self._by_response(np.exp(prior.trend(counts)), "theta_trend")

    @property
    def prior_df(self) -> float:
        """The residual degrees of freedom that the trend is worth to a response of large counts."""
        return self._learned_prior.df

    @property
    def mean_count(self) -> pd.Series[float]:
        """The mean count, on which the trend depends."""
        return self._by_response(self._survey.mean_count, "mean_count")

    @property
    def llf(self) -> pd.Series[float]:
        """The log-likelihood at `params` and `theta`."""
        return self._by_response(self._llf, "llf")

    @property
    def converged(self) -> pd.Series[bool]:
        """Whether the solver reached a maximum. A response of only zeros has none."""
        return self._by_response(self._fits.converged, "converged")

    @property
    def all_zero(self) -> pd.Series[bool]:
        """Whether a response has no positive count, so that its row is NaN."""
        return self._by_response(self._survey.mean_count == 0, "all_zero")

    @property
    def separated(self) -> pd.Series[bool]:
        """Whether some coefficients have no finite estimate. `test` still holds."""
        return self._by_response(self._fits.separated, "separated")

    @property
    def at_boundary(self) -> pd.Series[bool]:
        """Whether theta was estimated, and is infinite: the fit is the Poisson one."""
        is_estimated = self._survey.panel.family.estimates_theta
        return self._by_response((self._fits.log_theta == np.inf) & is_estimated, "at_boundary")

    @property
    def dropped(self) -> pd.Index[Any]:
        """The labels of the rows that were dropped from every fit for missing values."""
        return self._frame.dropped

    def glance(self) -> pd.DataFrame:
        """Return each response's mean count, theta, log-likelihood and flags."""
        names = ("mean_count", "theta", "llf", "converged", "all_zero", "separated", "at_boundary")
        return pd.DataFrame({name: getattr(self, name).to_numpy() for name in names}, self._names)

    def test(self, hypothesis: Any) -> pd.DataFrame:
        """Test a term or a contrast in every response, by a likelihood ratio.

        With shrinkage, the smaller model keeps each response's theta, and ``statistic / df`` is
        referred to an F distribution that counts how well theta is known. Without, theta is
        refitted and the statistic is referred to chi-squared, as in ``nb.fit(...).drop1()``.

        Parameters
        ----------
        hypothesis : str, dict, array, or a list of these
            What is zero under the null: a term, a coefficient, a contrast such as
            ``"g[T.c] - g[T.b]"`` or ``{"g[T.c]": 1, "g[T.b]": -1}``, or rows with a weight for
            each coefficient. A list is tested jointly.

        Returns
        -------
        DataFrame
            ``statistic``, ``df``, ``df_denom``, ``pvalue`` and the Benjamini-Hochberg ``padj``.
            A response that cannot be tested has NaN, and does not count toward ``padj``.

        Examples
        --------
        >>> import negbin as nb
        >>> Y = {"rises": [3, 5, 4, 41, 50, 38], "flat": [20, 31, 24, 22, 30, 27]}
        >>> tests = nb.fit_many(Y, "~ g", {"g": list("aaabbb")}).test("g")
        >>> (tests["padj"] < 0.05).to_dict()
        {'rises': True, 'flat': False}
        """
        contrasts = read_contrasts(hypothesis, self._frame.designs[0].spec)
        is_shrunk = self._prior is not None
        tests = likelihood_ratios(self._survey, self._fits, contrasts, hold_theta=is_shrunk)
        if failed := np.count_nonzero(np.isnan(tests.pvalue) & self._fits.converged):
            warn(
                f"{failed:,} responses have no test (NaN): their rows cannot tell the two models "
                "apart, or the smaller one has not converged",
                ConvergenceWarning,
            )
        return pd.DataFrame(tests._asdict(), index=self._names)

    @property
    def _learned_prior(self) -> Prior:
        if self._prior is None:
            raise NegbinError(
                "these dispersions were not shrunk; fit with shrink=True and no theta="
            )
        return self._prior

    @cached_property
    def _llf(self) -> Floats:
        """Add the terms that fits and tests have no need of."""
        panel, family = self._survey.panel, self._survey.panel.family

        def completed(members: Indices) -> tuple[Floats]:
            block = panel.block(members)
            counts = Block(np.where(usable(block), block.y, 0), {}, weights=block.weights).tally
            terms = family.constant_term(counts.y)
            if self._prior is not None:
                eta = {DISPERSION: self._fits.log_theta[members, None]}
                terms = terms + family.count_terms(counts.y, eta).value
            return (self._fits.loglik[members] + counts.total(terms),)

        llf = np.full(len(panel), np.nan)
        collect(
            panel.cut(np.flatnonzero(self._survey.mean_count)), completed, [llf], "log-likelihoods"
        )
        return llf

    def _by_response(self, values: Array, name: str) -> pd.Series[Any]:
        return pd.Series(values, index=self._names, name=name, copy=True)

    def _by_coefficient(self, values: Floats) -> pd.DataFrame:
        columns = list(self._frame.designs[0].spec.names)
        return pd.DataFrame(values, index=self._names, columns=columns, copy=True)
