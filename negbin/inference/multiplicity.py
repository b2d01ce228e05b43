"""P-values and critical values that allow for many comparisons."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy.special import log_ndtr

from negbin.inference.wald import critical_t, two_sided_pvalues
from negbin.matrix import Floats, slices_of

ADJUSTMENTS = ("tukey", "bonferroni", "holm", "sidak", "fdr", "none")

# The trapezoid rule converges exponentially on this smooth integrand: at this spacing it has
# twelve digits for a thousand means. The nodes are centred on half the range, where its mass is.
_SPACING = 0.125
_NODES = np.arange(-9, 9.01, _SPACING)
# The same rule in log(s), for an estimated standard error s. With few degrees of freedom its
# left tail is long, so the nodes spread out as sinh does.
_SCALE_NODES = np.arange(-4.5, 4.51, 0.04)
# The log of the range's tail is interpolated between these, to ten digits. Past them it underflows.
_RANGES = np.arange(0, 52, 0.02)
_AT_ONCE = 1_000
# Enough for twelve digits with a thousand means, at any alpha up to 0.9.
_NEWTON_STEPS = 10
_NUDGE = 1e-6


def adjusted_pvalues(t: Floats, adjust: str, df: Floats | float = math.inf) -> Floats:
    """Return two-sided p-values for one family of comparisons. Those that are NaN do not count."""
    adjusted, is_known = np.full(len(t), np.nan), ~np.isnan(t + 1 / df)
    t, df = abs(t[is_known]), np.broadcast_to(df, len(t))[is_known]
    p, count = two_sided_pvalues(t, df), len(t)
    order, ranks = np.argsort(p), np.arange(1, count + 1)
    match adjust:
        case "tukey" if count > 1:
            p = studentized_range_tail(math.sqrt(2) * t, _n_means(count), df)
        case "bonferroni":
            p = count * p
        case "sidak":
            p = -np.expm1(count * np.log1p(-p))
        case "holm":
            p[order] = np.maximum.accumulate(ranks[::-1] * p[order])
        case "fdr":
            p = benjamini_hochberg(p)
    adjusted[is_known] = np.minimum(p, 1)
    return adjusted


def benjamini_hochberg(pvalues: Floats) -> Floats:
    """Return the least false discovery rate at which each is rejected. NaN is not a test."""
    order = np.argsort(pvalues)[: np.count_nonzero(~np.isnan(pvalues))]
    scaled = pvalues[order] * len(order) / np.arange(1, len(order) + 1)
    adjusted = np.full(len(pvalues), np.nan)
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return adjusted


def critical_value(alpha: float, count: int, adjust: str, df: Floats | float = math.inf) -> Any:
    """Return the t for simultaneous intervals, for each of `df`.

    Stepwise methods have none, and use Bonferroni's.
    """
    alone = critical_t(alpha, df)
    if adjust == "none" or count <= 1:
        return alone
    if adjust == "sidak":
        return critical_t(-math.expm1(math.log1p(-alpha) / count), df)
    distinct, positions = np.unique(df, return_inverse=True)
    t = np.broadcast_to(critical_t(alpha / count, distinct), distinct.shape)
    # The log of the tail is concave, so Newton's method descends to Tukey's t from Bonferroni's.
    for _ in range(_NEWTON_STEPS if adjust == "tukey" else 0):
        ranges = math.sqrt(2) * np.concatenate([t, t * math.exp(_NUDGE)])
        tails = studentized_range_tail(ranges, _n_means(count), np.tile(distinct, 2))
        here, beyond = np.log(tails).reshape(2, -1)
        t = t * np.exp(_NUDGE * (math.log(alpha) - here) / (beyond - here))
    return t[positions].reshape(np.shape(df))[()]


def studentized_range_tail(ranges: Floats, n_means: float, df: Floats) -> Floats:
    """Return `range_tail` where the standard error is estimated, on each of `df` (Tukey, 1953)."""
    if (df == math.inf).all():
        return range_tail(ranges, n_means)
    from scipy.interpolate import CubicSpline

    log_tail = CubicSpline(_RANGES, np.log(range_tail(_RANGES, n_means)))
    tails = np.empty(len(ranges))
    for part in slices_of(len(ranges), _AT_ONCE):
        width, degrees = ranges[part, None], np.minimum(df[part, None], 1 / np.finfo(float).eps)
        # A wide range most likely comes from a small s, so the nodes are centred there.
        centre = -np.log1p(width**2 / (2 * degrees)) / 2
        around = np.sinh(_SCALE_NODES) / np.sqrt(2 * degrees)
        given_s = log_tail(np.minimum(width * np.exp(centre + around), _RANGES[-1]))
        density, total = (degrees * (u - np.expm1(2 * u) / 2) for u in (centre + around, around))
        weights = np.cosh(_SCALE_NODES)
        tails[part] = (np.exp(density + given_s) @ weights) / (np.exp(total) @ weights)
    return tails


def range_tail(ranges: Floats, n_means: float) -> Floats:
    """Return the chance that so many standard normals span more than each range.

    With the greatest at x, the rest must not all lie within the range below it.
    """
    tails = np.empty(len(ranges))
    for part in slices_of(len(ranges), _AT_ONCE):
        width = ranges[part, None]
        x = width / 2 + _NODES
        below = log_ndtr(x)
        with np.errstate(all="ignore"):
            all_within = (n_means - 1) * np.log1p(-np.exp(log_ndtr(x - width) - below))
        density = n_means * np.exp((n_means - 1) * below - x * x / 2) / math.sqrt(2 * math.pi)
        tails[part] = _SPACING * (-np.expm1(all_within) * density).sum(axis=1)
    return np.where(ranges == np.inf, 0.0, tails)


def _n_means(n_pairs: int) -> float:
    return (1 + math.sqrt(1 + 8 * n_pairs)) / 2
