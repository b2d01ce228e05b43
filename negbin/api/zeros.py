"""Models for counts with too many zeros, or with none."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from negbin.api.fit import fit_call
from negbin.conventions import STANDARD
from negbin.families import Family, Hurdle, Truncated, ZeroInflated, resolve_family
from negbin.formula import caller_scope
from negbin.model.options import FamilyOptions, Options, only
from negbin.results import Results

__all__ = ["hurdle", "truncated", "zeroinfl"]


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
    return _fit_wrapped(ZeroInflated, formula, data, options, caller_scope())


def hurdle(formula: str, data: Any, **options: Unpack[Options]) -> Results:
    """Fit a hurdle model: a logit for P(y > 0), and a truncated family for the positive counts.

    The arguments and the result are those of `zeroinfl`.

    Examples
    --------
    >>> import negbin as nb
    >>> nb.hurdle("Days ~ Eth | 1", nb.datasets.quine()).params.round(3).to_dict()
    {'Intercept': 3.044, 'Eth[T.N]': -0.481, 'zero_Intercept': 2.723}
    """
    return _fit_wrapped(Hurdle, formula, data, options, caller_scope())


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
    return _fit_wrapped(Truncated, formula, data, options, caller_scope())


def _fit_wrapped(
    wrap: Callable[[Family], Family],
    formula: str,
    data: Any,
    options: Mapping[str, Any],
    scope: Mapping[str, Any],
) -> Results:
    of_count = only(options, FamilyOptions)
    others = {key: value for key, value in options.items() if key not in of_count}
    family = wrap(resolve_family(**of_count))
    return fit_call(formula, data, {**others, "family": family}, scope, STANDARD)
