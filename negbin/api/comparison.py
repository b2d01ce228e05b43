"""Functions of several fits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from negbin.errors import NegbinError
from negbin.inference.term_tests import nested_tests
from negbin.prediction.coefficients import Pooled, pool_fits, pool_tables
from negbin.prediction.estimates import Estimates
from negbin.report import compare as side_by_side
from negbin.results import Results
from negbin.tables import Summary

__all__ = ["anova", "compare", "pool"]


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
