"""Likelihood ratio tests between nested fits."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from negbin.errors import DataError, warn
from negbin.families import DISPERSION
from negbin.fitting import MemoryBlocks
from negbin.inference.fitted import Fitted
from negbin.inference.likelihood_ratio import Ratio, fingerprint, likelihood_ratio, why_untestable
from negbin.inference.offsets import offset_sums, spans_offsets
from negbin.model import Regression

# Sums over the same rows, taken in another order, agree to this.
_SAME_SUMS = 1e-11


def nested_tests(fits: Sequence[Fitted]) -> pd.DataFrame:
    """Sort fits by their number of parameters, and test each against the one before it."""
    _check_same_rows(fits)
    order = sorted(range(len(fits)), key=lambda index: fits[index].estimate.n_params)
    fits = tuple(fits[index] for index in order)
    tests = [Ratio(math.nan, math.nan, math.nan), *(_test(*pair) for pair in pairwise(fits))]
    rows = [
        (_described(fit), _theta(fit), fit.df_resid, fit.llf, fit.aic, *test)
        for fit, test in zip(fits, tests, strict=True)
    ]
    return pd.DataFrame(rows, order, ["model", "theta", "df_resid", "llf", "aic", *Ratio._fields])


def _check_same_rows(fits: Sequence[Fitted]) -> None:
    first, sums = fits[0], fingerprint(fits[0].estimate)
    for other in fits[1:]:
        has_same_sums = np.allclose(fingerprint(other.estimate), sums, rtol=_SAME_SUMS, atol=0)
        if not has_same_sums or _rows_differ(first.model, other.model):
            sizes = f"{first.nobs:,.12g} and {other.nobs:,.12g} rows"
            fault = "different rows, counts or weights" if first.nobs == other.nobs else sizes
            raise DataError(
                f"these fits have {fault}, so their likelihoods cannot be compared; fit each to "
                "the same rows, as by dropping those with missing values first"
            )


def _rows_differ(one: Regression, other: Regression) -> bool:
    """Compare row by row where that can be done: by label, if both come from as many rows."""
    if not _are_in_memory(one, other) or len(one.endog) != len(other.endog):
        return False
    index, counts = one.frame.index, one.endog
    if index.is_unique and one.frame.table.n_rows == other.frame.table.n_rows:
        positions = index.get_indexer(other.frame.index)
        if (positions < 0).any() and len(counts) < one.frame.table.n_rows:
            return True
        counts = counts if (positions < 0).any() else counts[positions]
    return not np.array_equal(counts, other.endog)


def _are_in_memory(*models: Regression) -> bool:
    return all(isinstance(model.blocks, MemoryBlocks) for model in models)


def _test(smaller: Fitted, larger: Fitted) -> Ratio:
    larger.warn_if_robust("nb.anova()", "wald_test()")
    is_of_coefficients = larger.estimate.ranks != smaller.estimate.ranks
    factor = larger.cov_choice.correction(larger.estimate) if is_of_coefficients else 1.0
    ratio = likelihood_ratio(smaller.estimate, larger.estimate, factor, is_nested=False)
    fault = why_untestable(smaller.estimate, larger.estimate)
    if fault is None and not _offsets_nest(smaller, larger):
        fault = "have different offsets or exposures"
    if ratio.statistic < 0 or (ratio.df == 0 and ratio.statistic != 0):
        fault = fault or "are not nested"
    if fault is None:
        return ratio
    warn(
        f"{_described(smaller)!r} and {_described(larger)!r} {fault}, so their likelihood ratio "
        "has no chi-squared distribution and gets no p-value. Compare them by aic."
    )
    return ratio._replace(pvalue=math.nan)


def _offsets_nest(smaller: Fitted, larger: Fitted) -> bool:
    """Tell whether the offsets are the same, or differ by what the larger design can fit."""
    sums = [fit.estimate.data.reduce(offset_sums) for fit in (smaller, larger)]
    if np.allclose(sums[0], sums[1], rtol=_SAME_SUMS, atol=0):
        return True
    one, other = smaller.model, larger.model
    if not _are_in_memory(one, other) or not one.frame.index.equals(other.frame.index):
        return False
    return spans_offsets(other.rows, one.rows, has_constant=other.grouping.absorbs_intercept)


def _described(fit: Fitted) -> str:
    model = fit.formula or " + ".join(fit.model.exog_names)
    grouping = fit.model.grouping
    return f"{model}, {grouping.label}" if grouping.absorbs_intercept else model


def _theta(fit: Fitted) -> float:
    return math.nan if DISPERSION in fit.model.specs else fit.theta
