"""Size factors, which put samples of different depth on one scale."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import expit, fdtrc, logit

from negbin.errors import DataError, DataWarning, one_of, warn
from negbin.families.arrays import Array
from negbin.many.batches import BatchPlan, dense, is_sparse, slices
from negbin.many.reading import ResponseColumns, read_counts
from negbin.matrix import Floats, Indices

# A table is dense if this share of its responses has no zero. So it is if a smaller share has
# none, provided that they are many, and their counts are large enough for ratios to mean much.
_MOSTLY_COMPLETE = 0.75
_LEAST_COMPLETE_SHARE, _ENOUGH_COMPLETE, _LARGE_COUNT = 0.1, 50, 10
# Each round finds one way in which the samples fall into two groups.
_ROUNDS = 4
_POWER_STEPS = 25
# Fewer responses cannot show what is usual among them.
_ENOUGH_RESPONSES = 50
# The log ratios by which responses may differ between two groups, and the first guess of how many.
_CHANGES, _FIRST_CHANGED = np.log([1, 5, 1 / 5, 25, 1 / 25]), 0.03
_EM_STEPS = 40
# No response is ruled out altogether, so a sample that has only changed ones still has a size.
_LEAST_LOG = -50.0
# Responses differ a little even where no test could tell, so no large one may rule a total.
_LEAST_ALPHA = 0.05
# Depths that follow the design by this factor are named if chance is unlikely to have made them,
# and by the larger factor in any case.
_UNEQUAL, _UNLIKELY, _VERY_UNEQUAL = 1.2, 0.01, 1.8


def size_factors(Y: Any, *, zeros: str | None = None, layer: str | None = None) -> Any:
    """Estimate each sample's relative depth, to pass to `fit_many` as its exposure.

    On a dense table, a sample's factor is the median over the responses of its count divided by
    that response's geometric mean (Anders and Huber, 2010), as in DESeq2. That needs responses
    without a zero. On a sparse table, the factor is a weighted total of the responses that do not
    differ between groups of samples. Unlike a plain total, neither is swayed by a minority of
    responses that differ.

    Parameters
    ----------
    Y : frame, array, sparse matrix or AnnData
        Counts, with a row for each sample and a column for each response.
    zeros : {"skip_response", "skip_count"}, optional
        Forces a method. The first is the median of ratios, which skips each response that has a
        zero. The second is the method for sparse tables, in which a zero adds nothing to a total.
    layer : str, optional
        The layer of an AnnData that holds the counts, if ``X`` does not.

    Returns
    -------
    Series or ndarray
        A factor for each row; a Series if the rows of `Y` have labels.

    Examples
    --------
    >>> import negbin as nb
    >>> nb.size_factors([[10, 30, 0], [40, 120, 7]])
    array([0.5, 2. ])
    """
    one_of("zeros", zeros, (None, "skip_response", "skip_count"))
    columns = ResponseColumns.from_source(Y, "Y", layer)
    counts = read_counts(columns, np.arange(columns.values.shape[0]))
    if len(empty := np.flatnonzero(_totals(counts) == 0)):
        raise DataError(
            f"row {columns.label(empty[0])} of Y has no positive count, so no size; drop it"
        )
    factors = _depths(counts, zeros)
    return (
        factors if columns.index is None else pd.Series(factors, columns.index, name="size_factor")
    )


def _totals(counts: Array) -> Floats:
    """Return each sample's total of the counts that are known."""
    parts = (np.nansum(dense(counts[part]), axis=0) for part in slices(*counts.shape))
    return np.asarray(sum(parts))


def _depths(counts: Array, zeros: str | None) -> Floats:
    """Return the size factors of counts that have a row for each response."""
    centres, is_counted = np.empty(counts.shape[0]), np.empty(counts.shape[0], dtype=bool)
    with np.errstate(all="ignore"):
        for part in slices(*counts.shape):
            y = dense(counts[part])
            centres[part], is_counted[part] = np.log(y).mean(axis=1), (y > 0).any(axis=1)
        complete = np.flatnonzero(np.isfinite(centres))
        if zeros == "skip_count" or not (zeros or _is_dense(centres[complete], is_counted.sum())):
            return _trimmed_totals(csr_array(counts[np.flatnonzero(is_counted)], dtype=float))
    if not len(complete):
        raise DataError("every response has a zero, so none has a geometric mean; leave out zeros=")
    return _medians_of_ratios(counts, complete, centres[complete])


def _is_dense(log_means: Floats, n_responses: int) -> bool:
    """Tell whether the responses without a zero, whose log means are given, can stand for all."""
    enough = max(_LEAST_COMPLETE_SHARE * n_responses, min(_ENOUGH_COMPLETE, n_responses / 2))
    if len(log_means) < enough:
        return False
    is_large = np.median(log_means) >= np.log(_LARGE_COUNT)
    return bool(is_large or len(log_means) >= _MOSTLY_COMPLETE * n_responses)


def _medians_of_ratios(counts: Array, complete: Indices, centres: Floats) -> Floats:
    by_sample = counts[complete].T
    by_sample = by_sample.tocsr() if is_sparse(by_sample) else by_sample
    parts = slices(*by_sample.shape)
    medians = [np.median(np.log(dense(by_sample[part])) - centres, axis=1) for part in parts]
    return np.asarray(np.exp(np.concatenate(medians)))


def _trimmed_totals(counts: Array) -> Floats:
    """Return weighted totals of a CSR array, in which the responses that differ count little.

    Single counts are too small to show which responses differ. So the samples are split in two
    where their composition differs most, and each half is pooled, after Lun and others (2016).
    """
    gaps = np.flatnonzero(np.isnan(counts.data))
    gap_response, gap_sample = (axis[gaps] for axis in counts.tocoo().coords)
    counts.data[gaps] = 0
    known_totals, depths = counts.sum(axis=1), counts.sum(axis=0) / counts.sum()
    unchanged = np.ones(len(known_totals))
    for step in range(_ROUNDS + 1):
        totals = known_totals / (1 - np.bincount(gap_response, depths[gap_sample], len(unchanged)))
        counts.data[gaps] = totals[gap_response] * depths[gap_sample]
        precision = _precisions(counts, totals, depths, unchanged)
        if step and len(totals) >= _ENOUGH_RESPONSES:
            half = _leading_split(counts, unchanged * precision / totals, depths)
            if 0 < half.sum() < len(half):
                first, second = precision * (counts @ half), precision * (counts @ (1 - half))
                unchanged *= _chances_unchanged(first, second, unchanged, depths @ half)
        sums = (unchanged * precision) @ counts
        depths = sums / sums.sum()
    return np.asarray(depths / np.exp(np.log(depths).mean()))


def _precisions(counts: Array, totals: Floats, depths: Floats, weights: Floats) -> Floats:
    """Return the Poisson's variance as a share of each response's, under one theta for all."""
    means = totals * (depths @ depths)
    # Given its total t, a Poisson response expects y (y - 1) to be t (t - 1) depth^2.
    observed = counts.multiply(counts).sum(axis=1) - totals
    expected = means * (totals - 1)
    weights = weights / (1 + means) ** 2
    alpha = weights @ observed / (weights @ expected) - 1
    return np.asarray(1 / (1 + means * np.fmax(alpha, _LEAST_ALPHA)))


def _leading_split(counts: Array, weights: Floats, depths: Floats) -> Floats:
    """Return 1 for the samples on one side of the first axis of a correspondence analysis."""
    axis = np.log(depths)
    for _ in range(_POWER_STEPS):
        axis -= depths @ axis
        axis = (weights * (counts @ axis)) @ counts / depths
        axis /= abs(axis).max()
    return np.asarray(1.0 * (axis > depths @ axis))


def _chances_unchanged(first: Floats, second: Floats, weights: Floats, share: float) -> Floats:
    """Return each response's chance of having the usual ratio between two pools of samples.

    Given its total, a response's count in the first pool is binomial. Its log odds are the usual
    ones, or shifted by one of `_CHANGES`. The EM algorithm fits that mixture.
    """
    log_odds, mixture = logit(share), np.where(_CHANGES == 0, 1, _FIRST_CHANGED)
    for _ in range(_EM_STEPS):
        shares = expit(log_odds + _CHANGES)[:, None]
        loglik = np.log(shares) * first + np.log1p(-shares) * second
        chances = mixture[:, None] * np.exp(np.maximum(loglik - loglik.max(axis=0), _LEAST_LOG))
        chances /= chances.sum(axis=0)
        mixture = chances @ weights + 1
        usual = weights * chances[0]
        log_odds = np.log(usual @ first / (usual @ second))
    return np.asarray(chances[0])


def warn_of_unequal_depths(plan: BatchPlan) -> None:
    """Warn where no exposure is given, although the depths of the samples follow the design."""
    counts, Q = plan.responses.counts, plan.columns.dense
    totals = _totals(counts)
    if len(plan.counted) < _ENOUGH_RESPONSES or not totals.all():
        return
    # Totals are cheap, but a few large responses can move them.
    if _follows_design(totals, Q) and _follows_design(_depths(counts, None), Q):
        warn(
            f"the totals of the samples run from {totals.min():,.0f} to {totals.max():,.0f} and "
            "follow the design, so most responses will seem to differ. If they reflect depth or "
            "effort, pass exposure=nb.size_factors(Y); if they are a real effect, pass exposure=1.",
            DataWarning,
        )


def _follows_design(depths: Floats, Q: Floats) -> bool:
    """Tell whether the design, whose orthonormal columns are Q, explains differences in depth."""
    centred = np.log(depths) - np.log(depths).mean()
    fitted, df, df_denom = Q @ centred @ Q, len(Q) - 1, len(depths) - len(Q)
    with np.errstate(all="ignore"):
        pvalue = fdtrc(df, df_denom, fitted.var() * df_denom / ((centred - fitted).var() * df))
    return bool(np.ptp(fitted) > np.log(_UNEQUAL if pvalue < _UNLIKELY else _VERY_UNEQUAL))
