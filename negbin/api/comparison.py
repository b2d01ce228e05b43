"""Functions of several fits."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from negbin.errors import NegbinError
from negbin.inference.nested import nested_tests
from negbin.report import Summary
from negbin.report.side_by_side import side_by_side
from negbin.results import Results

__all__ = ["anova", "compare"]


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
    stars: bool = True,
    irr: bool = False,
) -> Summary:
    """Set fits side by side, with each one's standard errors in parentheses.

    Parameters
    ----------
    *fits : Results
        A column each. They need not be nested, or have the same rows.
    names : list of str, optional
        The headings; by default ``(1)``, ``(2)`` and so on.
    digits : int, default 3
        The decimals of the estimates.
    stars : bool, default True
        Whether to mark small p-values.
    irr : bool, default False
        Whether to show exp(coefficient), which for the mean is a rate ratio.

    Returns
    -------
    Summary
        It prints as text, shows as HTML in a notebook, and has ``as_latex()``.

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
    return side_by_side([fit._fit for fit in fits], names, digits, stars, irr)


def _check_fits(function: str, fits: Sequence[Any]) -> None:
    if not fits or not all(isinstance(fit, Results) for fit in fits):
        raise NegbinError(
            f"nb.{function} takes fits, as in nb.{function}(a, b); for a list, write "
            f"nb.{function}(*fits)"
        )
