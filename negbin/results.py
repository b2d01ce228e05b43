"""The labelled face of a fit. Each method is a docstring and a call to a lower layer."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypedDict, Unpack, cast

import pandas as pd

from negbin.diagnostics import checks, influence, measures, residuals
from negbin.diagnostics.influence import Influence
from negbin.diagnostics.quantile import quantile_residuals
from negbin.diagnostics.smooths import smooths_table
from negbin.errors import (
    ModelFileError,
    NegbinError,
    UndefinedError,
    flag,
    names_replacements,
    running_version,
    warn,
)
from negbin.families import POWER, Family
from negbin.fitting import Block, Estimate
from negbin.formula import caller_scope
from negbin.inference import adequacy, group_effects, hypotheses, intervals, term_tests
from negbin.inference.adequacy import ZerosTest
from negbin.inference.fitted import Fitted
from negbin.inference.terms import Step, stepwise
from negbin.inference.wald import TestResult
from negbin.matrix import Floats
from negbin.model import Regression
from negbin.model.options import CovarianceSettings, check_keywords, lists_keywords
from negbin.prediction import coefficients, effects, margins, means, predictions
from negbin.prediction.covariates import Conditions
from negbin.prediction.distribution import Distribution
from negbin.prediction.estimates import Estimates
from negbin.prediction.evaluation import evaluate
from negbin.report import summary
from negbin.report.notices import notices
from negbin.report.plots import Plots
from negbin.report.statsmodels import ON_RESULTS, SHARED_METHODS
from negbin.saving import save
from negbin.seeds import Seed
from negbin.tables import EstimateFrame, Summary, tidy_frame


def reported(fit: Fitted) -> Results:
    """Warn of anything that is unusual in a new fit, and return its results."""
    for notice in notices(fit):
        warn(str(notice), type(notice))
    return Results(fit)


class _NoOptions(TypedDict):
    """`Results.update` accepts further keywords only to say why it refuses them."""


class _VersionStamp:
    """The first item of a pickle, so that the version is checked before any class is imported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _check_version, (f"negbin {running_version()}",)


def _check_version(writer: str) -> None:
    if writer != f"negbin {running_version()}":
        raise ModelFileError(
            f"this fit was pickled by {writer}, and a pickle opens only in the version that "
            f"wrote it, not in this one ({running_version()}); fit it again, and keep it with "
            "fit.save(), which later versions can read"
        )


def _unpickled(stamp: None, fit: Fitted, path: tuple[Step, ...]) -> Results:
    return Results(fit, path)


@names_replacements(ON_RESULTS, SHARED_METHODS)
@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A fitted model. It never changes, and computes what few users read on first use.

    Each Series or frame that it returns is the caller's own copy. To keep it, use `save`. A pickle
    passes it between processes that run one version of negbin, and holds the columns and rows
    that it used.
    """

    _fit: Fitted
    _path: tuple[Step, ...] = ()
    model: Regression = field(init=False)
    """The `Model` that was fitted."""
    estimate: Estimate = field(init=False)

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        """Refuse a pickle that names no version, which makes the object before its fields."""
        if not fields and not named:
            _check_version("an earlier negbin")
        return super().__new__(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (_VersionStamp(), self._fit, self._path)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It never changes, and a copy by way of a pickle would lose columns.

    def __post_init__(self) -> None:
        vars(self).update(model=self._fit.model, estimate=self._fit.estimate)

    def __repr__(self) -> str:
        model = self.formula or f"{len(self.model.exog_names)} columns"
        return f"<{self.family.title} fit of {model}, {self.nobs:g} rows; see .summary()>"

    # Estimates, statistics and residuals

    @property
    def params(self) -> pd.Series[float]:
        """The coefficients: NaN where aliased, and not finite where separated."""
        return self._fit.by_name(self._fit.coefficients)

    @property
    def bse(self) -> pd.Series[float]:
        """The standard errors of the coefficients."""
        return self._fit.by_name(self._fit.standard_errors)

    @property
    def tvalues(self) -> pd.Series[float]:
        """Wald's statistic for each coefficient: a t on `df` degrees of freedom, or a z."""
        return self._fit.by_name(self._fit.wald.statistics)

    @property
    def df(self) -> pd.Series[float]:
        """The degrees of freedom of each coefficient: infinite for a z, and NaN for no test."""
        return self._fit.by_name(self._fit.df)

    @property
    def pvalues(self) -> pd.Series[float]:
        """The two-sided p-value of each of `tvalues`."""
        return self._fit.by_name(self._fit.wald.pvalues)

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients."""
        return coefficients.cov_params(self._fit)

    @property
    def theta(self) -> float:
        """Theta, in Var(Y) = mu + mu^`power` / theta. It is infinite at the Poisson limit.

        It is 0 where a truncated fit goes to that edge, and NaN where the data leave it open or
        the family has none.
        """
        return self._fit.theta

    @property
    def theta_se(self) -> float:
        """The standard error of theta; NaN where theta is fixed or infinite."""
        return self._fit.theta_se

    @property
    def alpha(self) -> float:
        """1 / theta, the dispersion as Stata and statsmodels report it."""
        return self._fit.alpha

    @property
    def alpha_se(self) -> float:
        """The standard error of alpha."""
        return self._fit.alpha_se

    @property
    def power(self) -> float:
        """P, in NB-P's Var(Y) = mu + alpha * mu^P. It is 1 for NB1, and 2 for NB2."""
        return self._fit.power

    @property
    def power_se(self) -> float:
        """The standard error of `power`; NaN unless it was estimated."""
        return self._fit.constant_se(POWER)

    @property
    def family(self) -> Family:
        """The family, with theta at its estimate."""
        return self._fit.family

    @property
    def formula(self) -> str | None:
        """The formula; None for a model made from arrays."""
        return self._fit.formula

    @property
    def llf(self) -> float:
        """The log-likelihood."""
        return self._fit.llf

    @property
    def llnull(self) -> float:
        """The log-likelihood with an intercept and any offset alone, theta estimated afresh."""
        return measures.llnull(self._fit)

    @property
    def llr(self) -> float:
        """The likelihood ratio statistic against the model of `llnull`."""
        return measures.llr(self._fit)

    @property
    def llr_pvalue(self) -> float:
        """Its chi-squared p-value. Under a sandwich, that of Wald's test of the same hypothesis.

        The null model has no random or absorbed effects, so this tests those too.
        """
        return measures.llr_pvalue(self._fit)

    @property
    def aicc(self) -> float:
        """`aic` with Hurvich and Tsai's (1989) correction for small samples."""
        return measures.aicc(self._fit)

    @property
    def aic(self) -> float:
        """Akaike's criterion. It counts theta unless that was fixed."""
        return self._fit.aic

    @property
    def bic(self) -> float:
        """Schwarz's criterion. It counts theta unless that was fixed."""
        return self._fit.bic

    @property
    def deviance(self) -> float:
        """The residual deviance, at the fitted theta."""
        return measures.deviance(self._fit)

    @property
    def null_deviance(self) -> float:
        """The deviance of the intercept and offset alone, at the fitted theta as in R."""
        return measures.null_deviance(self._fit)

    @property
    def pearson_chi2(self) -> float:
        """The sum of the squared Pearson residuals."""
        return measures.pearson_chi2(self._fit)

    @property
    def nobs(self) -> float:
        """The number of rows that count, each as often as its frequency weight."""
        return self._fit.nobs

    @property
    def df_model(self) -> float:
        """The number of coefficients and absorbed effects not aliased, less the intercepts."""
        return self._fit.df_model

    @property
    def df_resid(self) -> float:
        """`nobs` less the number of coefficients that are not aliased."""
        return self._fit.df_resid

    @property
    def converged(self) -> bool:
        """Whether the solver reached a maximum."""
        return self.estimate.converged

    @property
    def history(self) -> pd.DataFrame:
        """The first climb, a row an iteration: ``llf``, ``theta`` and the Newton ``decrement``."""
        return measures.history(self._fit)

    @property
    def at_boundary(self) -> bool:
        """Whether the data show no overdispersion, so that this is the Poisson fit."""
        return self.estimate.at_boundary

    @property
    def aliased(self) -> list[str]:
        """The columns that depend on those to their left."""
        return self._fit.aliased

    @property
    def separated(self) -> list[str]:
        """The coefficients that have no finite estimate."""
        return self._fit.separated

    @property
    def dropped(self) -> pd.Index[Any]:
        """The labels of the rows that were dropped for missing values."""
        labels: pd.Index[Any] = self.model.source.dropped
        return labels

    @property
    def fittedvalues(self) -> pd.Series[float]:
        """The fitted means."""
        return self._listed(residuals.fitted)

    @property
    def resid_response(self) -> pd.Series[float]:
        """The counts less their fitted means."""
        return self._listed(residuals.response)

    @property
    def resid_pearson(self) -> pd.Series[float]:
        """The response residuals in standard deviations, times the root of `weights`."""
        return self._listed(residuals.pearson)

    @property
    def resid_deviance(self) -> pd.Series[float]:
        """The signed root of each row's part in the deviance."""
        return self._listed(residuals.deviance)

    @property
    def resid_working(self) -> pd.Series[float]:
        """The response residuals on the scale of the linear predictor."""
        return self._listed(residuals.working)

    def _listed(self, values: Callable[[Estimate, Block], Floats]) -> pd.Series[float]:
        """Compute a value for each fitted row. A row of weight 0 is listed, with NaN."""
        rows = self.model.new_rows().listed()
        return cast("pd.Series[float]", rows.by_row(partial(values, self.estimate)))

    # statsmodels' other names

    @property
    def mu(self) -> pd.Series[float]:
        """The fitted means: `fittedvalues`."""
        return self.fittedvalues

    @property
    def scale(self) -> float:
        """The Pearson dispersion of a quasi-Poisson fit. For other families it is 1.

        Sampling weights are taken at a mean of 1, so their scale does not change it.
        """
        return self._fit.scale

    @property
    def bic_llf(self) -> float:
        """Schwarz's criterion from the log-likelihood: `bic`."""
        return self.bic

    @property
    def prsquared(self) -> float:
        """McFadden's pseudo R-squared, as Stata prints it."""
        return self.pseudo_rsquared("mcf")

    def pseudo_rsquared(self, kind: str = "cs") -> float:
        """Return Cox and Snell's pseudo R-squared (``"cs"``), or McFadden's (``"mcf"``).

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ type2 + type3 + hmo + white", nb.datasets.medpar())
        >>> round(fit.pseudo_rsquared("mcf"), 4)
        0.0122
        """
        return measures.pseudo_rsquared(self._fit, kind)

    # Summaries and tables

    def summary(self, alpha: float | None = None, *, irr: bool = False) -> Summary:
        """Return the summary, which prints as text and shows as HTML in a notebook.

        It also has ``as_text()``, ``as_html()``, ``as_latex()``, ``as_markdown()`` and
        ``as_frame()``.

        Parameters
        ----------
        alpha
            Adds confidence intervals: 0.05 gives 95% ones.
        irr
            Whether to show rate ratios, and a zero part's odds ratios, with their intervals.
        """
        return summary.summary(self._fit, alpha, irr)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each coefficient, with its Wald test and interval.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo", nb.datasets.medpar()).tidy().round(3)
                term  estimate  std_error  statistic  p_value  conf_low  conf_high
        0  Intercept      2.31      0.022    106.901    0.000     2.268      2.353
        1        hmo     -0.15      0.055     -2.746    0.006    -0.257     -0.043
        """
        return tidy_frame(summary.coefficients(self._fit, alpha), self._fit.names)

    def glance(self) -> pd.DataFrame:
        """Return one row of the statistics of the fit."""
        return summary.glance(self._fit)

    def irr(self, alpha: float = 0.05) -> EstimateFrame:
        """Return incidence rate ratios, exp(coefficient), with their Wald intervals.

        The rows of a zero part follow, and are odds ratios. The table is a data frame that also
        has ``tidy()``, ``as_markdown()`` and ``as_latex()``.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo", nb.datasets.medpar()).irr().round(3)
                      irr  std_error  conf_low  conf_high  p_value
        Intercept  10.079      0.218     9.661     10.515    0.000
        hmo         0.861      0.047     0.773      0.958    0.006
        """
        return summary.irr(self._fit, alpha)

    # Intervals and tests

    def conf_int(
        self,
        alpha: float = 0.05,
        method: str = "wald",
        *,
        names: Any = None,
        refit_theta: bool | None = None,
    ) -> pd.DataFrame:
        """Return confidence intervals for the coefficients, with columns 0 and 1.

        Parameters
        ----------
        alpha : float
            One less the level.
        method : {"wald", "profile"}
            A Wald interval uses the fit's covariance. A profile interval holds the values that
            a likelihood ratio test would not reject, as R's ``confint`` does. It is better in
            small samples, and gives a separated coefficient its one finite limit.
        names : str or list of str, optional
            The coefficients that are wanted; by default all.
        refit_theta : bool, optional
            Whether a profile estimates theta afresh. It does under `fit`, and not under `glm_nb`.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.glm_nb("Days ~ Eth", nb.datasets.quine()).conf_int(method="profile").round(3)
                         0      1
        (Intercept)  2.838  3.289
        EthN        -0.870 -0.243
        """
        return intervals.conf_int(self._fit, alpha, method, names=names, refit_theta=refit_theta)

    def theta_conf_int(self, alpha: float = 0.05, method: str | None = None) -> tuple[float, float]:
        """Return a confidence interval for theta. The upper limit may be infinite.

        Parameters
        ----------
        alpha : float
            One less the level.
        method : {"profile", "wald"}, optional
            The Wald interval is symmetric in log(theta), as Stata's is. It is the default under
            a robust covariance, which a profile of the likelihood cannot use.

        Examples
        --------
        >>> import negbin as nb
        >>> low, high = nb.fit("Days ~ Eth", nb.datasets.quine()).theta_conf_int()
        >>> round(low, 3), round(high, 3)
        (0.905, 1.469)
        """
        return intervals.theta_conf_int(self._fit, alpha, method)

    def t_test(self, hypothesis: Any) -> coefficients.Contrasts:
        """Test linear combinations of the coefficients one by one, with the fit's covariance.

        Parameters
        ----------
        hypothesis : str, list of str, matrix, or (matrix, values)
            Such as ``"a = b"`` or ``"a + 2 * b = 1, c"``, in the names of `params`. Without
            ``=``, or without values, a combination is tested against zero.

        Returns
        -------
        Contrasts
            With `effect`, `sd`, `statistic`, `pvalue`, ``conf_int()`` and ``summary_frame()``.

        Examples
        --------
        >>> import negbin as nb
        >>> test = nb.fit("los ~ type2 + type3", nb.datasets.medpar()).t_test("type2 = type3")
        >>> round(test.effect, 3), round(test.statistic, 2)
        (-0.488, -5.73)
        """
        return coefficients.t_test(self._fit, hypothesis)

    def wald_test(self, hypothesis: Any, *, scalar: bool = True) -> TestResult:
        """Test linear constraints jointly, with the fit's covariance. `t_test` gives their form.

        The statistic is always one number, which scripts for statsmodels ask for by `scalar`.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ type2 + type3", nb.datasets.medpar()).wald_test("type2 = type3 = 0")
        Wald test of type2 - type3 = 0, type3 = 0
        chi2(2) = 104.13, p = 2.45e-23
        """
        return hypotheses.wald_test(self._fit, hypothesis, scalar=scalar)

    def f_test(self, hypothesis: Any) -> TestResult:
        """Test linear constraints jointly, as `wald_test` does, and always give the statistic as F.

        Where the covariance has z tests, F is chi-squared over its degrees of freedom, and
        `df_denom` is infinite.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ type2 + type3", nb.datasets.medpar(), cluster="provnum")
        >>> fit.f_test("type2 = 0, type3 = 0")
        Wald test of type2 = 0, type3 = 0
        F(2, 11.63) = 9.4503, p = 0.00365
        """
        return hypotheses.wald_test(self._fit, hypothesis, scalar=True).as_f()

    def wald_test_terms(self) -> pd.DataFrame:
        """Test, for each term, that all of its coefficients are zero, with the fit's covariance.

        A term that cannot be tested, because it is separated or has as many columns as there
        are clusters, gets NaN.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth + Age", nb.datasets.quine()).wald_test_terms().round(3)
             df  statistic  pvalue
        Eth   1     12.496   0.000
        Age   3     11.722   0.008
        """
        return hypotheses.wald_test_terms(self._fit)

    def test_poisson(self) -> TestResult:
        """Test the Poisson model against this one, by the likelihood ratio.

        Since alpha = 0 is the edge of its range, the p-value is half the chi-squared one. Under a
        sandwich the ratio is first divided by its design effect (Rao and Scott, 1984).

        Examples
        --------
        >>> import negbin as nb
        >>> round(nb.fit("Days ~ Eth", nb.datasets.quine()).test_poisson().statistic, 1)
        1373.8
        """
        return adequacy.test_poisson(self._fit)

    def test_zeros(self, alternative: str = "two-sided") -> ZerosTest:
        """Test whether the data have as many zeros as the fit expects.

        The statistic is a normal z, positive for a surplus. Its variance allows for the estimated
        coefficients and theta.

        Parameters
        ----------
        alternative : {"two-sided", "greater", "less"}
            ``"greater"`` looks for zero inflation alone.

        Examples
        --------
        >>> import negbin as nb
        >>> test = nb.fit("Days ~ Eth", nb.datasets.quine()).test_zeros()
        >>> test.observed, round(test.expected, 1), round(test.pvalue, 2)
        (9.0, 6.8, 0.2)
        """
        return adequacy.test_zeros(self._fit, alternative)

    # Other fits to the same data

    @lists_keywords(CovarianceSettings)
    def with_cov(
        self,
        cov_type: str | None = None,
        *,
        data: Any = None,
        **options: Unpack[CovarianceSettings],
    ) -> Results:
        """Return the same fit with another covariance, as if these keywords had been the fit's.

        Parameters
        ----------
        cov_type : str, optional
            Any that `negbin.fit` takes.
        data : table, optional
            The table that was fitted, with any further columns. A pickled fit needs it to read a
            column that it did not use.
        **options
            `cluster`, `strata`, `time`, `maxlags`, `information`, `replicates` and `seed`. The
            information stays the fit's unless it is given; given alone, it is all that changes.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ hmo", nb.datasets.medpar())
        >>> fit.with_cov(cluster="provnum").bse.round(4).to_dict()
        {'Intercept': 0.0592, 'hmo': 0.073}
        """
        check_keywords(options, CovarianceSettings, "with_cov")
        return Results(
            self._fit.with_data(data).with_cov({"cov_type": cov_type, **options}), self._path
        )

    @lists_keywords(_NoOptions)
    def update(
        self, change: str = ". ~ .", *, data: Any = None, **options: Unpack[_NoOptions]
    ) -> Results:
        """Fit a changed formula with the same data and options.

        As in R, the rows are chosen afresh, so a term with missing values changes them. For another
        covariance use `with_cov`. To change any other keyword of the fit, fit again.

        Parameters
        ----------
        change : str
            The new formula, in which each ``.`` stands for what was there, as in ``". ~ . + x"``.
        data : table, optional
            The table that was fitted, with any further columns. A pickled fit needs it to read a
            column that it did not use.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth * Sex", nb.datasets.quine()).update(". ~ . - Eth:Sex + Lrn").formula
        'Days ~ Eth + Sex + Lrn'
        """
        is_for_data_alone = data is not None and change == ". ~ ."
        for keyword in [*options, *["data"] * is_for_data_alone]:
            raise NegbinError(
                f"update changes the formula alone; for another {keyword}=, fit again, as in "
                "nb.fit(fit.formula, data, ...), or for another covariance use with_cov"
            )
        if not isinstance(change, str):
            raise NegbinError(f"update takes text such as '. ~ . - x', not {change!r}")
        old = self._fit.with_data(data).model
        old.source.refuse_changed_data()
        model = old.updated(change, caller_scope())
        return reported(self._fit.like(model, model.estimate(self.estimate.problem.stop)))

    def anova(self, *, refit_theta: bool | None = None) -> pd.DataFrame:
        """Test the terms in order, each against those before it.

        The test is the likelihood ratio; under a sandwich Wald's, and for quasi-Poisson F. Those
        two add the columns `df_denom` and `test`.

        Parameters
        ----------
        refit_theta : bool, optional
            Whether each model has its own theta. It does under `fit`, and not under `glm_nb`.

        Returns
        -------
        DataFrame
            A row a term: `df`, `statistic` and `pvalue`; and `df_resid`, `llf` and `aic` of the
            model that ends with it.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.glm_nb("Days ~ Eth + Age", nb.datasets.quine()).anova().round(3).iloc[:, :3]
             df  statistic  pvalue
        Eth   1      12.98   0.000
        Age   3      11.22   0.011
        """
        return term_tests.sequential_tests(self._fit, refit_theta=refit_theta)

    def drop1(
        self,
        test: str | None = None,
        replicates: int | None = None,
        seed: Seed = None,
        *,
        scope: str | Sequence[str] | None = None,
        refit_theta: bool | None = None,
    ) -> pd.DataFrame:
        """Test each term by leaving it out, on the same rows.

        Parameters
        ----------
        test : {"lr", "wald", "bootstrap"}, optional
            By default the likelihood ratio, or under a sandwich or a bootstrap Wald's test.
            The likelihood ratio is referred to the chi-squared distribution, or to its values
            on responses drawn from the fit without the term. The bootstrap holds its level in
            small samples.
        replicates : int, default 999
            For the bootstrap.
        seed : int or Generator, optional
            For the bootstrap.
        scope : str or list of str, optional
            The terms to test; by default, all that no interaction contains.
        refit_theta : bool, optional
            Whether each model has its own theta. It does under `fit` and in a bootstrap.
            Otherwise `glm_nb` holds it, as R's ``drop1`` does; True gives MASS's ``dropterm``.

        Returns
        -------
        DataFrame
            A row a term: `df`, `statistic` and `pvalue`; and `df_resid`, `llf` and `aic` of the
            model without it.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("Days ~ Eth + Sex * Age", nb.datasets.quine())
        >>> fit.drop1().round(3).iloc[:, :3]
                 df  statistic  pvalue
        Eth       1     11.992   0.001
        Sex:Age   3      9.207   0.027
        """
        return term_tests.drop1(
            self._fit, test, replicates, seed, scope=scope, refit_theta=refit_theta
        )

    def add1(
        self, scope: str | Sequence[str], *, refit_theta: bool | None = None, data: Any = None
    ) -> pd.DataFrame:
        """Test each term that could be added, on the same rows, as `anova` would.

        Parameters
        ----------
        scope : str or list of str
            The candidates, as in ``"~ .^2 + x"`` or ``["x", "a:b"]``. An interaction is passed
            over while one of its margins is itself a candidate.
        refit_theta : bool, optional
            Whether each model has its own theta. It does under `fit`. `glm_nb` holds it, as R's
            ``add1`` does; True gives MASS's ``addterm``.
        data : table, optional
            The table that was fitted, with any further columns. A pickled fit needs it to read a
            column that it did not use.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("Days ~ Eth + Sex", nb.datasets.quine())
        >>> fit.add1("~ .^2 + Age").round(3).iloc[:, :3]
                 df  statistic  pvalue
        Age       3      9.202   0.027
        Eth:Sex   1      1.183   0.277
        """
        return term_tests.add1(
            self._fit.with_data(data), scope, refit_theta=refit_theta, names=caller_scope()
        )

    def step(
        self,
        scope: str | Sequence[str] | Mapping[str, str] | None = None,
        direction: str | None = None,
        k: float = 2.0,
        *,
        data: Any = None,
    ) -> Results:
        """Add and drop terms one at a time while the AIC falls, as MASS's ``stepAIC`` does.

        Every model has the same rows and its own theta, and no interaction loses its margins.
        The result's `steps` gives the path. Its p-values take no account of the search.
        Under a sandwich, each parameter counts as its design effect (Lumley and Scott, 2015).

        Parameters
        ----------
        scope : str, list of str or dict, optional
            The largest model, as in ``"~ .^2"``; or ``{"lower": "~ a", "upper": "~ a * b"}``.
        direction : {"both", "backward", "forward"}, optional
            By default both ways with a scope, and backward without.
        k : float, default 2
            The penalty for each parameter. ``log(nobs)`` gives BIC.
        data : table, optional
            The table that was fitted, with any further columns. A pickled fit needs it to read a
            column that it did not use.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth + Sex + Age", nb.datasets.quine()).step().formula
        'Days ~ Eth + Age'
        """
        fit = self._fit.with_data(data)
        best, path = stepwise(fit, scope, direction, k, caller_scope())
        found = self if best is fit else reported(best)
        return replace(found, _path=path)

    @property
    def steps(self) -> pd.DataFrame:
        """The path by which `step` reached this fit: a row a move, after one for the start."""
        if not self._path:
            raise UndefinedError("only a fit that step() returned has steps")
        return pd.DataFrame(self._path).set_index("move")

    # Predictions

    def predict(
        self,
        newdata: Any = None,
        which: str = "mean",
        *,
        offset: Any = None,
        exposure: Any = None,
        unseen: str = "raise",
        groups: str = "fitted",
        y_values: Any = None,
        exog: Any = None,
    ) -> Any:
        """Predict for new rows, or for the fitted ones.

        Parameters
        ----------
        newdata
            A table of any kind that a fit takes; for a model made from arrays, also an array.
            A row with a missing value gets NaN.
        which
            ``"mean"``, ``"link"`` (the linear predictor, with its offset), ``"variance"``,
            ``"prob"`` (the probability of each count), or a name in ``family.quantities``.
            ``"terms"`` gives a column for each term and smooth, with its part of the predictor.
        offset, exposure
            Replace the fit's arguments of these names. If the fit named a column, it is read from
            the new rows; if it had an array, the new rows need their own.
        unseen
            What becomes of a row with a level that the fit has not seen: ``"raise"`` refuses it,
            ``"nan"`` gives it NaN, and ``"reference"`` counts it as the factor's reference level.
        groups
            For random terms. ``"fitted"`` reads each row's groups: a fitted label has its own
            effects, a new one is averaged over its unknown effects, and None has effects of 0.
            ``"typical"`` gives every row effects of 0, and ``"average"`` averages every row over
            the population of groups. Those two need no group columns.
        y_values
            The counts for ``which="prob"``; by default, 0 to the largest that was fitted.
        exog
            statsmodels' name for `newdata`.

        Returns
        -------
        Series or DataFrame
            On the rows' index; for ``"prob"``, with a column for each count.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ hmo", nb.datasets.medpar())
        >>> fit.predict({"hmo": [0, 1]}).round(2).tolist()
        [10.08, 8.67]
        >>> fit.predict({"hmo": [0, 1]}, "prob", y_values=[0, 1, 2]).round(3)
               0      1      2
        0  0.026  0.044  0.056
        1  0.034  0.056  0.069
        """
        rows = predictions.new_rows(self._fit, newdata, offset, exposure, unseen, groups, exog)
        return predictions.predict(self._fit, rows, which, y_values)

    def get_prediction(
        self,
        newdata: Any = None,
        which: str = "mean",
        *,
        offset: Any = None,
        exposure: Any = None,
        unseen: str = "raise",
        groups: str = "fitted",
        y_values: Any = None,
        exog: Any = None,
        average: bool = False,
    ) -> Any:
        """Predict with standard errors and intervals. The arguments are those of `predict`.

        Returns
        -------
        Prediction
            For each row. With ``average=True``, `Estimates` of the mean over the rows.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ hmo", nb.datasets.medpar())
        >>> fit.get_prediction({"hmo": [0, 1]}).summary_frame(obs=True).round(2)
            mean  mean_se  mean_ci_lower  mean_ci_upper  obs_ci_lower  obs_ci_upper
        0  10.08     0.22           9.66          10.51           0.0          30.0
        1   8.67     0.44           7.86           9.57           0.0          26.0
        """
        rows = predictions.new_rows(self._fit, newdata, offset, exposure, unseen, groups, exog)
        if flag("average", average):
            return predictions.average_prediction(
                self._fit, rows, which, y_values, groups, offset=offset, exposure=exposure
            )
        return predictions.get_prediction(self._fit, rows, which, y_values, groups)

    def get_distribution(
        self,
        newdata: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        unseen: str = "raise",
        groups: str = "fitted",
        exog: Any = None,
    ) -> Distribution:
        """Return each row's distribution at the estimates, with scipy's methods.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ hmo", nb.datasets.medpar())
        >>> fit.get_distribution({"hmo": [0, 1]}).sf(30).round(4)
        array([0.0215, 0.0104])
        """
        rows = predictions.new_rows(self._fit, newdata, offset, exposure, unseen, groups, exog)
        return predictions.get_distribution(self._fit, rows)

    def simulate(
        self,
        n: int = 1,
        seed: Seed = None,
        *,
        newdata: Any = None,
        offset: Any = None,
        exposure: Any = None,
        unseen: str = "raise",
    ) -> pd.DataFrame:
        """Draw `n` sets of counts at the estimates, as the columns ``sim_1``, ``sim_2``...

        Random effects are drawn afresh for each set. The other arguments are those of `predict`.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo", nb.datasets.medpar()).simulate(200, seed=1).shape
        (1495, 200)
        """
        rows = predictions.new_rows(self._fit, newdata, offset, exposure, unseen)
        return predictions.simulate(self._fit, rows, n, seed)

    def evaluate(
        self,
        newdata: Any,
        y: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        weights: Any = None,
        unseen: str = "raise",
    ) -> pd.Series[float]:
        """Score the fit on rows that it has not seen.

        Parameters
        ----------
        newdata
            A table in memory, with the response. Rows with a missing value are left out.
        y
            The counts, as a column's name or as values, if they are not the fit's response.
        weights
            A column or values. By default the fit's `weights` and `freq_weights` are read from the
            new rows.
        offset, exposure
            As in `predict`.
        unseen
            What to do with a level that the fit has not seen, as in `predict`.

        Returns
        -------
        Series
            ``nobs``, the sum of the weights, and ``n_dropped``; the log-likelihood ``llf`` and the
            ``deviance``, each also as a ``mean_`` for one row; ``mae`` and ``rmse``; and the
            calibration: the ``observed`` and ``expected`` totals and their ratio, the
            ``calibration_slope`` of the counts on the log of the predictions, the
            ``pearson_dispersion``, and ``observed_zeros`` beside ``expected_zeros``. The ratio,
            the slope and the dispersion are near 1 if the model holds. A score that the family
            lacks, such as a hurdle's deviance, is NaN.

        Examples
        --------
        >>> import negbin as nb
        >>> medpar = nb.datasets.medpar()
        >>> fit = nb.fit("los ~ hmo + type2 + type3", medpar.iloc[::2])
        >>> fit.evaluate(medpar.iloc[1::2])[["mean_llf", "observed_to_expected"]].round(2).tolist()
        [-3.24, 1.04]
        """
        return evaluate(
            self._fit, newdata, y, weights, offset=offset, exposure=exposure, unseen=unseen
        )

    def save(self, path: str | os.PathLike[str], *, keep_values: bool = False) -> None:
        """Write the model as one JSON file that holds no row of the data; `negbin.load` reads it.

        If the save fails, an earlier file at `path` is left whole. A warning names any functions
        of your own that the formula uses, since `load` must be given them.

        Parameters
        ----------
        path
            The file to write.
        keep_values
            A thin-plate smooth holds its covariate's values, and is refused unless this is true.
            ``bs="cr"`` and ``te()`` hold only a few knots.

        Examples
        --------
        >>> import negbin as nb, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.json")
        ...     nb.fit("los ~ hmo", nb.datasets.medpar()).save(path)
        ...     nb.load(path).predict({"hmo": 1}).round(2).tolist()
        [8.67]
        """
        save(self._fit, path, keep_values)

    # Margins, effects and means

    def margins(
        self,
        variables: str | Sequence[str] | None = None,
        by: Any = None,
        *,
        at: Mapping[str, Any] | None = None,
        weights: Any = None,
        which: str = "mean",
        y_values: Any = None,
        offset: float | None = None,
        exposure: float | None = None,
        groups: str = "fitted",
    ) -> Estimates:
        """Return average predictions over the fitted rows, as Stata's ``margins``.

        Parameters
        ----------
        variables
            Every row is set to each combination of their levels in turn, and keeps its other
            values. Without them, the rows stay as they are.
        by
            Columns of the data, or an array, that divide the rows into groups to average over.
        at
            A value for any variable, to set in every row. Several values give a margin each.
        weights
            A column or an array to weight the rows by, or a standard population such as
            ``{"age": {"young": 70, "old": 30}}``. Frequency weights always count.
        which
            What to predict, as in `predict`.
        y_values
            The counts whose probabilities ``which="prob"`` gives.
        groups
            Which random effects the rows have, as in `predict`.
        offset, exposure
            A number in place of the whole of each row's own offset: ``exposure=1000`` gives rates
            per thousand.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth + Age", nb.datasets.quine()).margins("Eth").summary_frame().round(2)
             predicted    se  ci_lower  ci_upper
        Eth
        A        21.29  2.43     16.53     26.06
        N        12.15  1.34      9.53     14.77
        """
        conditions = Conditions.from_call(self._fit, at, offset, exposure, groups)
        return margins.margins(conditions, variables, by, weights, which, y_values)

    def get_margeff(
        self,
        at: str | Mapping[str, Any] = "overall",
        method: str = "dydx",
        *,
        variables: str | Sequence[str] | None = None,
        dummy: bool = True,
        weights: Any = None,
        by: Any = None,
        which: str = "mean",
        offset: float | None = None,
        exposure: float | None = None,
        groups: str = "fitted",
    ) -> effects.MarginalEffects:
        """Return the effect of each variable on the mean, through every term that reads it.

        A number has a slope. A factor has a difference from its first level to each other one.

        Parameters
        ----------
        at
            ``"overall"`` averages over the fitted rows, and a dict does so with some variables
            set to its values. ``"all"`` gives the effects in each row. ``"mean"`` takes numbers at
            their means and factors in their shares, ``"median"`` at their medians and commonest
            levels, and ``"zero"`` at zero and their first levels.
        method
            ``"dydx"``; ``"eydx"`` for the effect on log(mean); ``"dyex"`` and ``"eyex"`` for
            slopes in log(x). Differences between levels are the same with ``dx`` and ``ex``.
        variables
            Those to report; by default, all but those that only the offset reads.
        dummy
            Whether a number that is always 0 or 1 has the difference between those, not a slope.
        weights, by, offset, exposure
            As in `margins`. With ``at="all"``, `by` averages the rows' effects in each group.
        which
            The quantity whose effects are wanted, as in `predict`.
        groups
            Which random effects the rows have, as in `predict`.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("Days ~ Eth * Sex", nb.datasets.quine())
        >>> fit.get_margeff().margeff.round(2).to_dict()
        {'Eth[N - A]': -9.06, 'Sex[M - F]': 2.78}
        """
        place, values = ("overall", at) if isinstance(at, Mapping) else (at, None)
        conditions = Conditions.from_call(self._fit, values, offset, exposure, groups)
        return effects.get_margeff(
            conditions, place, method, variables, dummy, by=by, weights=weights, which=which
        )

    def emmeans(
        self,
        variables: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        which: str = "mean",
        offset: float | None = None,
        exposure: float | None = None,
        groups: str = "fitted",
    ) -> Estimates:
        """Return estimated marginal means, as R's ``emmeans(fit, ..., type = "response")``.

        The linear predictor is averaged over the levels of the other factors, with numbers at
        their means. A number that has only two values is treated as a factor, and a nested factor
        is averaged over the levels that occur.

        Parameters
        ----------
        variables
            Those whose combinations get a mean.
        by
            Further variables, within whose combinations ``contrast`` and ``pairs`` compare.
        at
            A value, or several, for any variable, in place of its mean or of all its levels.
        weights
            ``"equal"`` averages levels alike, and ``"outer"`` by their shares in the data.
        which
            What to predict, as in `predict`: ``"mean-main"`` is a two-part model's count part.
        offset, exposure
            A number in place of the whole of the fit's offset. By default the means are rates for
            one unit of exposure. What is not proportional to exposure, such as a hurdle's mean,
            stands at the mean exposure. `glm_nb` puts the offset's variables at their means.
        groups
            For random terms, ``"average"`` gives means over the population of groups. Otherwise
            they are for the typical group, since a cell of the grid belongs to no fitted one.

        Examples
        --------
        >>> import negbin as nb
        >>> means = nb.fit("Days ~ Eth + Age", nb.datasets.quine()).emmeans("Eth")
        >>> means.summary_frame().round(2)
              rate    se  ci_lower  ci_upper
        Eth
        A    21.15  2.45     16.86     26.54
        N    12.07  1.30      9.77     14.91
        >>> means.pairs()["ratio"].round(4).to_dict()
        {'A / N': 1.7526}
        """
        conditions = Conditions.from_call(self._fit, at, offset, exposure, groups)
        return means.emmeans(conditions, variables, by, weights, which)

    def delta_method(
        self, function: Callable[[pd.Series[float]], Any], *, null: float = 0.0
    ) -> Estimates:
        """Estimate any function of the coefficients, with its error by the delta method.

        Parameters
        ----------
        function
            It takes a Series like `params`, and returns a number, or a list or dict of them.
        null
            The value to test against.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ type2 + type3", nb.datasets.medpar())
        >>> fit.delta_method(lambda b: b["type3"] / b["type2"]).tidy().iloc[:, :3].round(2)
            term  estimate  std_error
        0  value      3.06       0.68
        """
        return coefficients.delta_method(self._fit, function, null)

    # Diagnostics

    @property
    def plot(self) -> Plots:
        """The plots: ``diagnostics``, ``rootogram``, ``coefficients``, ``effect`` and others."""
        return Plots(self._fit)

    def resid_quantile(self, seed: Seed = None) -> pd.Series[float]:
        """Return randomised quantile residuals, which are standard normal if the model is right.

        A mixed model's effects are taken at one draw from their distribution given the data.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("Days ~ Eth + Age", nb.datasets.quine())
        >>> round(float(fit.resid_quantile(seed=1).std()), 1)
        1.0
        """
        rows, draw = self.model.new_rows().listed(), quantile_residuals(self.estimate, seed)
        return cast("pd.Series[float]", rows.by_row(draw, is_random=True))

    def check(self, time: Any = None, *, seed: Seed = None) -> EstimateFrame:
        """Test the model against counts simulated from it, as R's DHARMa package does.

        The tests are of ``uniformity``, ``dispersion``, ``zeros`` and ``outliers``. Each allows
        for the estimated parameters and effects, and has its ``observed`` and ``expected``
        statistic and a ``pvalue``.

        Parameters
        ----------
        time
            A column's name, or numbers or dates, which add a test of ``autocorrelation``. In a
            panel, each random or absorbed group is a series of its own.
        seed
            By default it is made from the counts, so that the same data give the same table.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("Days ~ Eth + Age", nb.datasets.quine(), family="poisson")
        >>> bool(fit.check().loc["dispersion", "pvalue"] < 0.001)
        True
        """
        return checks.check(self._fit, time, seed)

    def get_influence(self) -> Influence:
        """Return each row's leverage, Cook's distance, DFBETAs and standardised residuals.

        Examples
        --------
        >>> import negbin as nb
        >>> influence = nb.glm_nb("Days ~ Eth + Age", nb.datasets.quine()).get_influence()
        >>> round(float(influence.hat_diag.sum()), 6), int(influence.cooks_d.idxmax())
        (5.0, 71)
        """
        return influence.get_influence(self._fit, listed=True)

    def get_hat_matrix_diag(self) -> pd.Series[float]:
        """Return each row's leverage."""
        return self.get_influence().hat_diag

    def vif(self) -> pd.DataFrame:
        """Return each term's generalised variance inflation factor, as R's ``car::vif``.

        Returns
        -------
        DataFrame
            ``gvif``; ``df``, the number of the term's coefficients that have a standard error; and
            ``gvif_adjusted``, or gvif^(1 / (2 df)), the factor by which a standard error is
            inflated. A term that is wholly aliased has infinity, and one wholly separated NaN.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.glm_nb("Days ~ Age + Lrn", nb.datasets.quine()).vif().round(2)
             gvif  df  gvif_adjusted
        Age  1.42   3           1.06
        Lrn  1.42   1           1.19
        """
        return influence.vif(self._fit)

    def empirical_bayes(self, by: Any = None) -> pd.DataFrame:
        """Estimate each site's own mean, between its count and the model's prediction for it.

        Parameters
        ----------
        by
            A column or an array that says which rows are periods of one site. Their counts and
            predictions are summed first. By default each row is a site.

        Returns
        -------
        DataFrame
            ``observed``; ``predicted``; the prediction's ``weight``, 1 / (1 + predicted / theta);
            the estimate, ``expected``; its ``se``, with the parameters taken as known; and
            ``excess``, which is expected - predicted, by which sites are ranked for treatment.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth", nb.datasets.quine()).empirical_bayes().head(1).round(2)
           observed  predicted  weight  expected    se  excess
        0       2.0      21.23    0.05      2.99  1.69  -18.24
        """
        return residuals.empirical_bayes(self._fit, by)

    # Smooths, and absorbed and random effects

    @property
    def smooths(self) -> pd.DataFrame:
        """A row for each smooth.

        ``edf`` is its effective degrees of freedom, which is 1 for a straight line. ``statistic``
        and ``pvalue`` are Wood's (2013) test that it is zero everywhere. The other columns check
        its basis: raise ``k`` if ``edf`` is near ``max_edf`` and ``k_pvalue`` is small, for then
        neighbouring residuals are more alike (``k_index`` under 1) than chance would make them.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("DriversKilled ~ law + s(month)", nb.datasets.seatbelts())
        >>> fit.smooths[["edf", "pvalue"]].round(1)
                  edf  pvalue
        s(month)  3.9     0.0
        """
        return smooths_table(self._fit)

    @property
    def edf(self) -> float:
        """The effective degrees of freedom that the fit has used: `nobs` less `df_resid`."""
        return self._fit.nobs - self._fit.df_resid

    @property
    def fixef(self) -> dict[str, pd.Series[float]]:
        """The absorbed effects: for each factor, a Series over its levels.

        The first factor's include the intercept. Each later factor's first level is zero, in
        every set of levels that rows connect. A level with only zeros has minus infinity.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("Days ~ Eth", nb.datasets.quine(), absorb="Age + Sex", method="ml")
        >>> fit.fixef["Sex"].round(3).to_dict()
        {'F': 0.0, 'M': 0.064}
        """
        return group_effects.fixef(self._fit)

    @property
    def random(self) -> group_effects.VarianceComponents:
        """The random terms, by their groups: ``"a"``, ``"a:b"``, ``"zero_a"`` or ``"disp_a"``.

        It prints as a table, and has ``tidy()``. Each entry has ``sd``, ``corr``, ``cov``,
        ``effects``, ``conf_int()`` and ``test()``.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ died + (1 + died | provnum)", nb.datasets.medpar())
        >>> fit.random["provnum"].sd.round(2).to_dict()
        {'Intercept': 0.32, 'died': 0.21}
        """
        return group_effects.variance_components(self._fit)

    def icc(self) -> pd.Series[float]:
        """Return the intraclass correlation of Nakagawa, Johnson and Schielzeth (2017).

        It is the random terms' share of the variance of the log mean. The ``adjusted`` one leaves
        out what the coefficients explain, and the ``unadjusted`` one does not.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ died + (1 | provnum)", nb.datasets.medpar()).icc().round(2).to_dict()
        {'adjusted': 0.2, 'unadjusted': 0.19}
        """
        return measures.icc(self._fit)

    def r2(self) -> pd.Series[float]:
        """Return the R-squared of Nakagawa, Johnson and Schielzeth (2017), for a mixed model.

        The ``marginal`` one is the share of the variance of the log mean that the coefficients
        explain. The ``conditional`` one adds that of the random terms.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ died + (1 | provnum)", nb.datasets.medpar()).r2().round(2).to_dict()
        {'marginal': 0.03, 'conditional': 0.22}
        """
        return measures.r2(self._fit)

    @property
    def ranef(self) -> pd.DataFrame:
        """Each group's random intercept: its conditional mode, ``estimate``, and its ``sd``.

        The conditional standard deviation takes the coefficients and `random_sd` as known.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ hmo + (1 | provnum)", nb.datasets.medpar())
        >>> fit.ranef.loc[30001].round(3).to_dict()
        {'estimate': -0.261, 'sd': 0.094}
        """
        return group_effects.lone_intercept(self._fit, "ranef").effects

    @property
    def random_sd(self) -> float:
        """The standard deviation of the random intercepts. At its boundary it is exactly 0."""
        return group_effects.lone_intercept(self._fit, "random_sd").sd.item()

    @property
    def random_sd_se(self) -> float:
        """The standard error of `random_sd`; NaN where that is 0."""
        return group_effects.lone_intercept(self._fit, "random_sd_se").sd_se.item()

    def random_sd_conf_int(
        self, alpha: float = 0.05, method: str = "profile"
    ) -> tuple[float, float]:
        """Return an interval for `random_sd`.

        Parameters
        ----------
        alpha : float, default 0.05
            One less the confidence level.
        method : {"profile", "wald"}, default "profile"
            The profile interval may reach 0. Wald's is on the log scale, as glmmTMB's, and
            follows the fit's covariance.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ hmo + (1 | provnum)", nb.datasets.medpar())
        >>> [round(limit, 3) for limit in fit.random_sd_conf_int()]
        [0.229, 0.406]
        """
        return group_effects.random_sd_conf_int(self._fit, alpha, method)

    def test_random(self) -> TestResult:
        """Test that the groups do not differ, by the likelihood ratio to the fit without them.

        A variance of 0 is on a boundary, so the p-value is half that of chi-squared with 1
        degree of freedom.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ hmo + (1 | provnum)", nb.datasets.medpar())
        >>> round(fit.test_random().statistic, 2)
        121.02
        """
        return group_effects.lone_intercept(self._fit, "test_random").test()
