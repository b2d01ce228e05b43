"""Likelihood ratio tests between nested fits."""

import math
from collections.abc import Sequence
from itertools import pairwise

import pandas as pd

from negbin.errors import warn
from negbin.families import DISPERSION
from negbin.inference.fitted import Fitted
from negbin.inference.likelihood_ratio import Ratio, likelihood_ratio, why_untestable
from negbin.inference.nesting import check_same_rows, why_not_nested


def nested_tests(fits: Sequence[Fitted]) -> pd.DataFrame:
    """Sort fits by their number of parameters, and test each against the one before it."""
    for other in fits[1:]:
        check_same_rows(fits[0], other)
    order = sorted(range(len(fits)), key=lambda index: fits[index].estimate.n_params)
    fits = tuple(fits[index] for index in order)
    tests = [Ratio(math.nan, math.nan, math.nan), *(_test(*pair) for pair in pairwise(fits))]
    rows = [
        (_described(fit), _theta(fit), fit.df_resid, fit.llf, fit.aic, *test)
        for fit, test in zip(fits, tests, strict=True)
    ]
    return pd.DataFrame(rows, order, ["model", "theta", "df_resid", "llf", "aic", *Ratio._fields])


def _test(smaller: Fitted, larger: Fitted) -> Ratio:
    larger.warn_if_robust("nb.anova()", "wald_test()")
    is_of_coefficients = larger.estimate.ranks != smaller.estimate.ranks
    factor = larger.cov_choice.correction(larger.estimate) if is_of_coefficients else 1.0
    ratio = likelihood_ratio(smaller.estimate, larger.estimate, factor, is_nested=False)
    fault = why_untestable(smaller.estimate, larger.estimate) or why_not_nested(smaller, larger)
    if ratio.statistic < 0 or (ratio.df == 0 and ratio.statistic != 0):
        fault = fault or "are not nested"
    if fault is None:
        return ratio
    warn(
        f"{_described(smaller)!r} and {_described(larger)!r} {fault}, so their likelihood ratio "
        "has no chi-squared distribution and gets no p-value. Compare them by aic."
    )
    return ratio._replace(pvalue=math.nan)


def _described(fit: Fitted) -> str:
    model = fit.formula or " + ".join(fit.model.exog_names)
    grouping = fit.model.grouping
    return f"{model}, {grouping.label}" if grouping.absorbs_intercept else model


def _theta(fit: Fitted) -> float:
    return math.nan if DISPERSION in fit.model.specs else fit.theta
