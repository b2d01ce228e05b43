"""What users call: the ways to fit or load a model, and the functions of several fits."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

import pandas as pd
from numpy.typing import ArrayLike

from negbin.errors import DataError, NegbinError, names_replacements
from negbin.families import Family, Hurdle, Truncated, ZeroInflated
from negbin.fitting import Expansion, Stop
from negbin.formula import caller_scope, frame_from_arrays
from negbin.inference.alpha_scale import expand_in_alpha
from negbin.inference.covariance_options import choose_covariance
from negbin.inference.fitted import Fitted
from negbin.inference.term_tests import nested_tests
from negbin.matrix import Floats
from negbin.model import STANDARD, Convention, R, Regression
from negbin.model.options import (
    ArrayOptions,
    FitOptions,
    FormulaOptions,
    Options,
    RowOptions,
    check_keywords,
    described,
    lists_keywords,
    only,
    read_family,
    read_stop,
)
from negbin.model.source import MemorySource
from negbin.prediction.coefficients import Pooled, pool_fits, pool_tables
from negbin.prediction.estimates import Estimates
from negbin.report import compare as side_by_side
from negbin.report.statsmodels import ON_MODEL
from negbin.results import Results, reported
from negbin.saving import load as load_fit
from negbin.tables import Summary


@lists_keywords(Options)
def fit(formula: str, data: Any, **options: Unpack[Options]) -> Results:
    """Fit a negative binomial regression by maximum likelihood.

    Standard errors, tests and intervals all count the uncertainty of theta.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + g"``, written for R or for statsmodels. It is run as Python code, so
        never take one from a stranger. ``"y ~ x + (1 | site)"`` adds a normal random intercept,
        and ``"y ~ s(x) + te(u, v)"`` a smooth curve and a surface, as in mgcv.
    data : table
        A pandas, polars or pyarrow table, or a dict of arrays. It is never changed. A Dask
        DataFrame is fitted a partition at a time, and gives lazy results for each row.

    Other Parameters
    ----------------
    family : str or Family, optional
        ``"nb2"`` (the default), ``"nb1"`` or ``"nbp"``, in which Var(Y) = mu + mu^P / theta with
        P equal to 2, 1 or estimated; or ``"poisson"`` or ``"quasipoisson"``.
    link : str, optional
        The scale on which the mean is linear: ``"log"`` (the default), ``"sqrt"``, ``"identity"``.
    theta : float, optional
        Fixes theta, which is otherwise estimated.
    dispersion : str, optional
        A linear model for log(theta), such as ``"~ x"``.
    absorb : str or list of str, optional
        Factors whose fixed effects are estimated but not listed, such as ``"firm + year"`` or
        ``"firm:year"``. They replace the intercept, and are in the result's `fixef`.
    method : {"ml", "reml", "modified"}, optional
        ``"ml"`` is maximum likelihood. ``"reml"`` also integrates out the mean's coefficients,
        which makes the variances of random terms less biased; it is the default with a smooth.
        ``"modified"`` corrects theta and the slopes for the number of absorbed effects; it is the
        default with `absorb` and no random term, except in `glm_nb`. Any other default is ``"ml"``.
    quadrature : int, optional
        The nodes of adaptive Gauss-Hermite quadrature for a lone random intercept; 1 is Laplace's
        approximation, which all other random terms get. By default there are so many that more
        would not change the summary.
    knots : dict, optional
        Knots for the covariates of smooths, such as ``{"month": (0.5, 12.5)}`` for the ends of
        the cycle of ``s(month, bs="cc")``.
    weights : str or array, optional
        Sampling weights, of any scale. They multiply each row's log-likelihood, and the errors
        are a sandwich. `nobs` still counts rows.
    freq_weights : str or array, optional
        Each row stands for this many.
    offset : str or array, optional
        Added to the linear predictor.
    exposure : str or array, optional
        Its logarithm is added to the linear predictor. For the log link only.
    subset : str or array, optional
        The rows to use.
    missing : str, optional
        What to do with rows that have a missing value: ``"drop"`` (the default) or ``"raise"``.
    information : str, optional
        The matrix behind the standard errors: ``"observed"`` (the default) or ``"expected"``.
    cov_type : str, optional
        ``"nonrobust"``, ``"corrected"`` (for degrees of freedom), ``"HC0"`` to ``"HC3"``,
        ``"CR2"``, ``"cluster"``, ``"survey"``, ``"HAC"`` or ``"bootstrap"``. The default follows
        from the other keywords, and the summary names it.
    cluster : str, array or a list of two, optional
        The groups within which rows may be correlated. The errors are then CR2, with t tests.
    strata : str or array, optional
        The strata of a survey. With this, or with both `weights` and `cluster`, the errors are
        those of R's ``svyglm``, and `subset` estimates a domain.
    time : str or array, optional
        Numbers or dates, for Newey and West's ``"HAC"`` errors. They may have gaps, or repeat.
    maxlags : int, optional
        The longest lag that ``"HAC"`` counts. By default it is chosen from the data.
    replicates, seed : int, optional
        For the bootstrap.
    start : array, optional
        Starting coefficients, which alpha = 1 / theta may follow.
    maxiter : int, optional
        The most iterations to take; 200 by default.
    tol : float, optional
        Stop once the linear predictor would move by less than about this; 1e-8 by default.

    Returns
    -------
    Results
        The fit, with its tests, predictions and diagnostics.

    Examples
    --------
    >>> import negbin as nb
    >>> result = nb.fit("los ~ type2 + type3 + hmo + white", data=nb.datasets.medpar())
    >>> round(result.theta, 4), round(result.aic, 2)
    (2.2434, 9606.95)
    """
    return _fit("fit", formula, data, options, STANDARD)


@lists_keywords(Options)
def glm_nb(formula: str, data: Any, **options: Unpack[Options]) -> Results:
    """Fit as `fit` does, but report R's numbers and names, as ``MASS::glm.nb`` gives them.

    Standard errors come from the expected information at the fitted theta, and tests and profile
    intervals hold theta there. The keywords are those of `fit`.

    Examples
    --------
    >>> import negbin as nb
    >>> nb.glm_nb("Days ~ Eth", nb.datasets.quine()).bse.round(4).to_dict()
    {'(Intercept)': 0.1149, 'EthN': 0.1597}
    """
    return _fit("glm_nb", formula, data, options, R)


@lists_keywords(Options)
def zeroinfl(formula: str, data: Any, **options: Unpack[Options]) -> Results:
    """Fit a zero-inflated model: a count family, and a logit for P(structural zero).

    Parameters
    ----------
    formula : str
        ``"y ~ x | z"``, with the terms of the count part and then those of the zero part.
        ``"y ~ x"`` puts the same terms in both. Either part may hold ``offset(...)``.
    data : table
        As for `fit`.
    **options
        Those of `fit`. `family`, `theta`, `offset` and `exposure` describe the count part.

    Returns
    -------
    Results
        The zero part's coefficients follow the count part's, with the prefix ``zero_``.

    Examples
    --------
    >>> import negbin as nb
    >>> nb.zeroinfl("Days ~ Eth | 1", nb.datasets.quine()).params.round(3).to_dict()
    {'Intercept': 3.061, 'Eth[T.N]': -0.537, 'zero_Intercept': -4.199}
    """
    return _fit("zeroinfl", formula, data, options, STANDARD, ZeroInflated)


@lists_keywords(Options)
def hurdle(formula: str, data: Any, **options: Unpack[Options]) -> Results:
    """Fit a hurdle model: a logit for P(y > 0), and a truncated family for the positive counts.

    The arguments and the result are those of `zeroinfl`.

    Examples
    --------
    >>> import negbin as nb
    >>> nb.hurdle("Days ~ Eth | 1", nb.datasets.quine()).params.round(3).to_dict()
    {'Intercept': 3.044, 'Eth[T.N]': -0.481, 'zero_Intercept': 2.723}
    """
    return _fit("hurdle", formula, data, options, STANDARD, Hurdle)


@lists_keywords(Options)
def truncated(formula: str, data: Any, **options: Unpack[Options]) -> Results:
    """Fit a model for counts of which the zeros cannot be observed.

    The arguments are those of `fit`. The coefficients describe the mean before truncation, and
    fitted values the mean after it.

    Examples
    --------
    >>> import negbin as nb
    >>> round(nb.truncated("los ~ hmo", nb.datasets.medpar()).theta, 3)
    1.631
    """
    return _fit("truncated", formula, data, options, STANDARD, Truncated)


def load(path: str | os.PathLike[str], functions: Mapping[str, Any] | None = None) -> Results:
    """Read a model that `Results.save` wrote, in this or any earlier version of negbin.

    Neither loading nor predicting runs code of the file's choosing.

    Parameters
    ----------
    path
        The JSON file.
    functions
        Your own functions that the formula uses, by name; and any family of your own, under the
        name of its class.

    Returns
    -------
    Results
        It has the fit's summary and Wald tests, and predicts, simulates and evaluates for new rows.
        A method that needs the fitted rows raises an error that says so.
    """
    if not isinstance(functions, Mapping | None):
        raise NegbinError("functions must be a dict of names, as in functions={'mine': mine}")
    return Results(load_fit(path, functions or {}, Model))


def _fit(
    function: str,
    formula: str,
    data: Any,
    options: Mapping[str, Any],
    convention: Convention,
    wrap: Callable[[Family], Family] | None = None,
) -> Results:
    """Make the model of a call to one of the functions above, and fit it."""
    check_keywords(options, Options, function)
    if wrap is not None:
        family = wrap(read_family(options))
        options = {**options, "family": family, "link": None, "theta": None}
    model = Model.from_call(formula, data, options, caller_scope(depth=2), convention)
    return model.fit(**only(options, FitOptions))


@names_replacements(ON_MODEL)
class Model(Regression):
    """A count regression on a response and its columns. No intercept is added.

    Parameters
    ----------
    endog
        The counts.
    exog
        An array of shape (rows, columns), a data frame, or a patsy design matrix.
    **options
        `family`, `link`, `theta`, `weights`, `freq_weights`, `offset`, `exposure`, `subset` and
        `missing`, as for `negbin.fit`.

    Examples
    --------
    >>> import negbin as nb
    >>> medpar = nb.datasets.medpar().assign(const=1.0)
    >>> nb.Model(medpar["los"], medpar[["const", "hmo"]]).fit().params.round(3).to_dict()
    {'const': 2.31, 'hmo': -0.15}
    """

    @lists_keywords(ArrayOptions)
    def __init__(self, endog: Any, exog: Any, **options: Unpack[ArrayOptions]) -> None:
        check_keywords(options, ArrayOptions, "Model")
        if endog is None:
            raise DataError("endog is None; pass the counts")
        family = read_family(options)
        frame = frame_from_arrays(
            endog, exog, log_link=not family.link.is_bounded, **only(options, RowOptions)
        )
        names, (design,) = family.formula_parts, frame.designs
        if len(names) > 1:  # Each part has the same columns, but offsets belong to the counts.
            bare = replace(design, offset=None, spec=replace(design.spec, arguments={}))
            frame = replace(frame, designs=(design, *[bare] * (len(names) - 1)))
        super().__init__(family, STANDARD, MemorySource(frame, names))
        self.row_arguments = described(options)

    @classmethod
    @lists_keywords(FormulaOptions)
    def from_formula(cls, formula: str, data: Any, **options: Unpack[FormulaOptions]) -> Self:
        """Make a model from a formula, with the keywords of `negbin.fit` that describe a model.

        Examples
        --------
        >>> import negbin as nb
        >>> model = nb.Model.from_formula("los ~ hmo", nb.datasets.medpar())
        >>> round(model.loglike([2.3, -0.15, 0.5]), 2)
        -4853.12
        """
        check_keywords(options, FormulaOptions, "Model.from_formula")
        return cls.from_call(formula, data, options, caller_scope(), STANDARD)

    def loglike(self, params: ArrayLike) -> float:
        """Return the log-likelihood at the coefficients, followed by alpha if it is estimated."""
        return float(self._expand(params).loglik)

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of `loglike`."""
        return self._expand(params).score

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the second derivatives of `loglike`."""
        return -self._expand(params).information

    def _expand(self, params: ArrayLike) -> Expansion:
        if not self.grouping.is_plain:
            raise NegbinError(
                f"under {self.grouping.label} the likelihood depends on more than the coefficients "
                "and alpha; fit the model, and read llf or conf_int(method='profile')"
            )
        return expand_in_alpha(self.family, self.blocks, params)

    @lists_keywords(FitOptions)
    def fit(self, **options: Unpack[FitOptions]) -> Results:
        """Fit the model, with the keywords of `negbin.fit` for the solver and the covariance."""
        check_keywords(options, FitOptions, "Model.fit")
        choice = choose_covariance(self, options)
        stop = read_stop(options.get("maxiter", Stop.maxiter), options.get("tol", Stop.tol))
        return reported(Fitted(self, self.estimate(stop, options.get("start")), choice))


def anova(*fits: Results) -> pd.DataFrame:
    """Test nested fits to the same rows by the likelihood ratio, each with its own theta.

    As in R, the fits are sorted by their number of parameters, and each is tested against the
    one before it. A Poisson fit within a negative binomial one gets the boundary correction.
    A single fit gives its own ``anova()``.

    Returns
    -------
    DataFrame
        A row a fit, labelled by its place in the call: `model`, `theta`, `df_resid`, `llf`,
        `aic`, and the test's `df`, `statistic` and `pvalue`.

    Examples
    --------
    >>> import negbin as nb
    >>> small = nb.fit("Days ~ Eth", nb.datasets.quine())
    >>> nb.anova(small, small.update("~ . + Age"))[["model", "theta", "df", "pvalue"]].round(3)
                  model  theta   df  pvalue
    0        Days ~ Eth  1.157  NaN     NaN
    1  Days ~ Eth + Age  1.249  3.0   0.013
    """
    _check_fits("anova", fits)
    if len(fits) == 1:
        return fits[0].anova()
    return nested_tests([fit._fit for fit in fits])


def compare(
    *fits: Results,
    names: Sequence[str] | None = None,
    digits: int = 3,
    stars: bool | Sequence[float] = True,
    irr: bool = False,
    ci: bool | float = False,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    order: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    rows: Mapping[str, Sequence[Any]] | None = None,
    caption: str | None = None,
) -> Summary:
    """Set fits side by side, as a table for a paper.

    Parameters
    ----------
    *fits : Results
        A column each. They need not be nested, or have the same rows.
    names : list of str, optional
        The headings; by default ``(1)``, ``(2)`` and so on.
    digits : int, default 3
        The decimals of the estimates.
    stars : bool or list of float, default True
        The p-values below which an estimate gains a star. True means ``(0.05, 0.01, 0.001)``.
    irr : bool, default False
        Whether to show exp(coefficient), which for the mean is a rate ratio.
    ci : bool or float, default False
        Whether to show 95% intervals in place of standard errors; or another level, such as 0.9.
    keep, drop : str or list of str, optional
        The coefficients to show, in this order, and those to leave out. Each entry is a full
        name, or else a part of several names, or else a regular expression. A full name also drops
        one of the other rows, such as ``"BIC"``.
    order : str or list of str, optional
        The coefficients to put first, chosen in the same way.
    rename : dict or function, optional
        The labels of rows, by their names. Coefficients of different fits that get the same label
        share a row.
    rows : dict, optional
        Further rows, each with an entry for every fit, as in ``{"Sample": ["All", "Women"]}``.
    caption : str, optional
        The table's caption. In LaTeX it makes the table a numbered float.

    Returns
    -------
    Summary
        It prints as text, shows as HTML in a notebook, and has ``as_latex()``, ``as_markdown()``
        and ``as_frame()``.

    Examples
    --------
    >>> import negbin as nb
    >>> small = nb.fit("los ~ hmo", nb.datasets.medpar())
    >>> print(nb.compare(small, small.update("~ . + white")))
                         (1)         (2)
    Intercept          2.310***    2.481***
                      (0.022)     (0.067)
    hmo               -0.150**    -0.141*
    ...
    """
    _check_fits("compare", fits)
    style = side_by_side.CellFormat.from_arguments(digits, stars, ci, irr)
    choice = side_by_side.RowChoice(keep, drop, order, rename)
    return side_by_side.compare([fit._fit for fit in fits], names, style, choice, rows, caption)


def pool(fits: Iterable[Results] | Iterable[Estimates]) -> Pooled:
    """Combine one model's fits to several imputed tables by Rubin's rules, as R's ``mice::pool``.

    Theta is pooled on the log scale. In place of the fits, pass the same table from each of them,
    such as its margins or a contrast, to pool that.

    Examples
    --------
    >>> import negbin as nb
    >>> medpar = nb.datasets.medpar()
    >>> tables = [medpar.assign(hmo=medpar["hmo"].mask(medpar.index < 50, v)) for v in (0, 1)]
    >>> nb.pool([nb.fit("los ~ hmo", table) for table in tables]).params.round(2).to_dict()
    {'Intercept': 2.31, 'hmo': -0.16}
    """
    given: list[Any] = list(fits) if isinstance(fits, Iterable) else []
    if len(given) > 1 and all(isinstance(each, Results) for each in given):
        return pool_fits([fit._fit for fit in given])
    if len(given) > 1 and all(isinstance(each, Estimates) for each in given):
        return pool_tables(given)
    raise NegbinError("nb.pool takes a list of two or more fits, or of the same table from each")


def _check_fits(function: str, fits: Sequence[Any]) -> None:
    if not fits or not all(isinstance(fit, Results) for fit in fits):
        raise NegbinError(
            f"nb.{function} takes fits, as in nb.{function}(a, b); for a list, write "
            f"nb.{function}(*fits)"
        )
