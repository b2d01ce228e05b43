"""Fitting a formula in one call."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from negbin.api.model import Model
from negbin.conventions import STANDARD, Convention, R
from negbin.errors import NegbinError
from negbin.families import Family, Hurdle, Truncated, ZeroInflated, resolve_family
from negbin.formula import caller_scope
from negbin.model.options import (
    FamilyOptions,
    FitOptions,
    Options,
    check_keywords,
    lists_keywords,
    only,
)
from negbin.results import Results
from negbin.saving import model as saving


@lists_keywords(Options)
def fit(formula: str, data: Any, **options: Unpack[Options]) -> Results:
    """Fit a negative binomial regression by maximum likelihood.

    Standard errors, tests and intervals all count the uncertainty of theta.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + g"``, written for R or for statsmodels. It is run as Python code, so
        never take one from a stranger. ``"y ~ x + (1 | site)"`` adds a normal random intercept.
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
    method : {"ml", "reml"}, optional
        ``"ml"``, the default, is maximum likelihood. ``"reml"`` also integrates out the mean's
        coefficients, which makes the variances of random terms less biased.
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
    return Results(saving.load(path, functions or {}, Model))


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
        family = wrap(resolve_family(**only(options, FamilyOptions)))
        options = {**options, "family": family, "link": None, "theta": None}
    model = Model.from_call(formula, data, options, caller_scope(depth=2), convention)
    return model.fit(**only(options, FitOptions))
