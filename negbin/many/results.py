"""The labelled results of many responses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from negbin.api import Model
from negbin.errors import ConvergenceWarning, DataError, NegbinError, unknown_name, warn
from negbin.families import DISPERSION, MEAN
from negbin.families.arrays import Array
from negbin.fitting import Block
from negbin.formula import Formula, Frame
from negbin.inference.multiplicity import benjamini_hochberg
from negbin.inference.wald import Wald
from negbin.many.batches import BatchPlan, collect, usable
from negbin.many.fits import Fits
from negbin.many.plots import ManyPlots
from negbin.many.prior import ThetaPrior
from negbin.many.testing import (
    find_outliers,
    likelihood_ratios,
    log_ratios,
    moderated,
    read_contrasts,
)
from negbin.matrix import Floats, Indices, Mask
from negbin.model import STANDARD
from negbin.parallel import cached_property
from negbin.results import Results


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

    _plan: BatchPlan
    _fits: Fits
    _prior: ThetaPrior | None
    _names: pd.Index[Any]
    _formula: Formula
    _frame: Frame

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
        return self._by_coefficient(self._fits.coefficients + self._fits.limits)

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
        trend = self._learned_prior.trend(self._plan.mean_count)
        return self._by_response(np.exp(trend), "theta_trend")

    @property
    def prior_df(self) -> float:
        """The residual degrees of freedom that the trend is worth to a response of large counts."""
        return self._learned_prior.df

    @property
    def mean_count(self) -> pd.Series[float]:
        """The mean count, on which the trend depends."""
        return self._by_response(np.nan_to_num(self._plan.mean_count), "mean_count")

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
        return self._by_response(np.isnan(self._plan.mean_count), "all_zero")

    @property
    def separated(self) -> pd.Series[bool]:
        """Whether some coefficients have no finite estimate. `test` still holds."""
        return self._by_response(self._fits.separated, "separated")

    @property
    def at_boundary(self) -> pd.Series[bool]:
        """Whether theta was estimated, and is infinite: the fit is the Poisson one."""
        is_estimated = self._plan.responses.family.estimates_theta
        return self._by_response((self._fits.log_theta == np.inf) & is_estimated, "at_boundary")

    @property
    def outlier(self) -> pd.Series[bool]:
        """Whether one count is far above what the response's other counts predict."""
        return self._by_response(self._outliers, "outlier")

    @property
    def plot(self) -> ManyPlots:
        """The volcano, MA and dispersion plots."""
        return ManyPlots(self.test, self._dispersions)

    @property
    def dropped(self) -> pd.Index[Any]:
        """The labels of the rows that were dropped from every fit for missing values."""
        return self._frame.dropped

    def glance(self) -> pd.DataFrame:
        """Return each response's mean count, theta, log-likelihood and flags."""
        names = ("mean_count", "theta", "llf", "converged", "all_zero", "separated", "at_boundary")
        return pd.DataFrame({name: getattr(self, name).to_numpy() for name in names}, self._names)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each coefficient of each response, with its Wald test and interval.

        Under shrinkage the statistic is referred to a t distribution that counts how well theta
        is known. With few counts, the likelihood ratio of `test` is the better guide.
        """
        fits, names = self._fits, list(self._frame.designs[0].spec.names)
        estimates, df = self.params.to_numpy(), np.full(fits.errors.shape, np.inf)
        if self._prior:
            for at, z in enumerate((estimates / fits.errors).T):
                tests = moderated(z * z, np.ones(len(z)), fits, self._plan.mean_count, self._prior)
                df[:, at] = tests.df_denom
        wald = Wald(estimates.ravel(), fits.errors.ravel(), df=df.ravel())
        columns = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
        table = pd.DataFrame(wald.table(alpha), columns=columns)
        table.insert(0, "term", np.tile(names, len(self._names)))
        table.insert(0, "response", self._names.to_flat_index().repeat(len(names)))
        return table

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
            ``mean_count``, ``statistic``, ``df``, ``df_denom``, ``pvalue``, Benjamini and
            Hochberg's (1995) ``padj``, and ``outlier``. One coefficient or contrast also has its
            ``log2_ratio`` and ``log2_ratio_se``. Where a group has only zeros, that ratio is
            Firth's (1993), which gives the group half a count. A response that cannot be tested
            has NaN, and does not count toward ``padj``. Ratios and outliers need the log link.

        Examples
        --------
        >>> import negbin as nb
        >>> Y = {"rises": [3, 5, 4, 41, 50, 38], "flat": [20, 31, 24, 22, 30, 27]}
        >>> tests = nb.fit_many(Y, "~ g", {"g": list("aaabbb")}).test("g")
        >>> tests[["log2_ratio", "mean_count", "padj"]].round(2)
               log2_ratio  mean_count  padj
        rises        3.43       23.50  0.00
        flat         0.07       25.67  0.76
        """
        plan, fits = self._plan, self._fits
        contrasts = read_contrasts(hypothesis, self._frame.designs[0].spec, plan.responses.matrix)
        tests = likelihood_ratios(plan, fits, self._prior, contrasts)
        if failed := np.count_nonzero(np.isnan(tests.pvalue) & fits.converged):
            warn(
                f"{failed:,} responses have no test (NaN): their rows cannot tell the two models "
                "apart or leave nothing to estimate theta from, or a fit has not converged",
                ConvergenceWarning,
            )
        columns: dict[str, Array] = {"mean_count": self.mean_count.to_numpy(), **tests._asdict()}
        columns["padj"] = benjamini_hochberg(tests.pvalue)
        if not plan.responses.family.link.is_bounded:
            columns["outlier"] = self._outliers
            if len(contrasts) == 1:
                ratios = log_ratios(plan, fits, contrasts[0], is_shrunk=self._prior is not None)
                ratio, error = np.where(tests.df > 0, ratios, np.nan) / np.log(2)
                columns = {"log2_ratio": ratio, "log2_ratio_se": error, **columns}
        return pd.DataFrame(columns, index=self._names, copy=True)

    def fit(self, response: Any) -> Results:
        """Return one response as a full fit, with its summary, predictions and diagnostics.

        The coefficients and their errors are those of `params` and `bse`. Under shrinkage theta is
        fixed at its shrunken value, so the fit's p-values are smaller than those of `test`.

        Parameters
        ----------
        response
            Its name, or its position if `Y` had no names.

        Examples
        --------
        >>> import negbin as nb
        >>> Y = {"rises": [3, 5, 4, 41, 50, 38], "flat": [20, 31, 24, 22, 30, 27]}
        >>> nb.fit_many(Y, "~ g", {"g": list("aaabbb")}).fit("rises").params.round(2).to_dict()
        {'Intercept': 1.39, 'g[T.b]': 2.37}
        """
        at, frame, responses = self._position(response), self._frame, self._plan.responses
        if self.all_zero.iloc[at[0]]:
            raise DataError(f"{response!r} has only zeros, so it has no fit; choose another")
        block, table = responses.block(at), frame.table
        name = response if isinstance(response, str) and "`" not in response else "count"
        while name in table:
            name += "_"
        table = table.assign({name: np.where(usable(block), block.y, np.nan)[0]})
        options: dict[str, Any] = {"link": responses.family.link.name, "weights": frame.weights}
        options |= self._offset_options(block)
        if self._prior or not responses.family.estimates_theta:
            options["theta"] = float(np.exp(self._fits.log_theta[at[0]]))
        formula = f"{name if name.isidentifier() else f'`{name}`'} {self._formula}"
        model = Model.from_call(formula, table, options, frame.scope, STANDARD)
        return model.fit(
            cov_type="nonrobust", maxiter=responses.stop.maxiter, tol=responses.stop.tol
        )

    def _position(self, response: Any) -> Indices:
        """Return the position of one response, as an array."""
        at = np.flatnonzero([name == response for name in self._names])
        if len(at) > 1:
            raise NegbinError(f"{len(at)} responses are named {response!r}; make the names unique")
        if not len(at):
            raise unknown_name("response", response, list(map(str, self._names)))
        return at

    def _offset_options(self, block: Block) -> dict[str, Any]:
        """Return the `offset` and `exposure` of one response, by name where they were so given."""
        frame, (design,) = self._frame, self._frame.designs
        options = {
            role: text or getattr(frame, role) for role, text in design.spec.arguments.items()
        }
        if MEAN in block.offsets:
            own = block.offsets[MEAN][0] - (0 if design.offset is None else design.offset)
            if (own := np.where(usable(block)[0], own, 0)).any():
                # It came from a matrix, so at least one of the two keywords is free.
                options |= {"exposure": np.exp(own)} if "offset" in options else {"offset": own}
        return options

    def _dispersions(self) -> pd.DataFrame:
        columns = {"mean_count": self._plan.mean_count, "alpha": self.alpha.to_numpy()}
        if self._prior:
            columns["trend"] = 1 / self.theta_trend.to_numpy()
        return pd.DataFrame(columns).dropna()

    @cached_property
    def _outliers(self) -> Mask:
        if self._plan.responses.family.link.is_bounded:
            raise NegbinError("outliers are sought under the log link only; leave out link=")
        return find_outliers(self._plan, self._fits, self._prior)

    @property
    def _learned_prior(self) -> ThetaPrior:
        if self._prior is None:
            raise NegbinError(
                "these dispersions were not shrunk; fit with shrink=True and no theta="
            )
        return self._prior

    @cached_property
    def _llf(self) -> Floats:
        """Add the terms that fits and tests have no need of."""
        responses, family = self._plan.responses, self._plan.responses.family

        def completed(members: Indices) -> tuple[Floats]:
            block = responses.block(members)
            counts = Block(np.where(usable(block), block.y, 0), {}, weights=block.weights).tally
            terms = family.constant_term(counts.y)
            if self._prior is not None:
                eta = {DISPERSION: self._fits.log_theta[members, None]}
                terms = terms + family.count_terms(counts.y, eta).value
            return (self._fits.loglik[members] + counts.total(terms),)

        llf = np.full(len(responses), np.nan)
        collect(responses.cut(self._plan.counted), completed, [llf], "log-likelihoods")
        return llf

    def _by_response(self, values: Array, name: str) -> pd.Series[Any]:
        return pd.Series(values, index=self._names, name=name, copy=True)

    def _by_coefficient(self, values: Floats) -> pd.DataFrame:
        columns = list(self._frame.designs[0].spec.names)
        return pd.DataFrame(values, index=self._names, columns=columns, copy=True)
