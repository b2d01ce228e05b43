"""P-values and critical values that allow for many comparisons."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import log_ndtr, ndtr

from negbin.inference.wald import critical_z
from negbin.matrix import Floats, slices_of

ADJUSTMENTS = ("tukey", "bonferroni", "holm", "sidak", "fdr", "none")

# The trapezoid rule converges exponentially on this smooth integrand: at this spacing it has
# twelve digits for a thousand means. The nodes are centred on half the range, where its mass is.
_SPACING = 0.125
_NODES = np.arange(-9, 9.01, _SPACING)
_AT_ONCE = 1_000
# Enough for twelve digits with a thousand means, at any alpha up to 0.9.
_NEWTON_STEPS = 10
_NUDGE = 1e-6


def adjusted_pvalues(z: Floats, adjust: str) -> Floats:
    """Return two-sided p-values for one family of comparisons. Those that are NaN do not count."""
    adjusted, is_known = np.full(len(z), np.nan), ~np.isnan(z)
    z = abs(z[is_known])
    p, count = 2 * ndtr(-z), len(z)
    order, ranks = np.argsort(p), np.arange(1, count + 1)
    match adjust:
        case "tukey" if count > 1:
            p = range_tail(math.sqrt(2) * z, _n_means(count))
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


def critical_value(alpha: float, count: int, adjust: str) -> float:
    """Return the z for simultaneous intervals. Stepwise methods have none, and use Bonferroni's."""
    alone = critical_z(alpha)
    if adjust == "none" or count <= 1:
        return alone
    if adjust == "sidak":
        return critical_z(-math.expm1(math.log1p(-alpha) / count))
    z = critical_z(alpha / count)
    # The log of the tail is concave, so Newton's method descends to Tukey's z from Bonferroni's.
    for _ in range(_NEWTON_STEPS if adjust == "tukey" else 0):
        here, beyond = np.log(range_tail(math.sqrt(2) * np.array([z, z + _NUDGE]), _n_means(count)))
        z += float(_NUDGE * (math.log(alpha) - here) / (beyond - here))
    return z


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
