"""P-values and critical values that allow for many comparisons."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import chdtrc, fdtrc, log_ndtr, ndtri

from negbin.errors import NegbinError
from negbin.inference.wald import critical_t, two_sided_pvalues
from negbin.matrix import Floats, slices_of
from negbin.parallel import cached_property

ADJUSTMENTS = {
    "tukey": "Tukey's method",
    "dunnett": "Dunnett's method, as emmeans approximates it",
    "mvt": "the multivariate t",
    "bonferroni": "Bonferroni's method",
    "holm": "Holm's method (the intervals by Bonferroni's)",
    "sidak": "Sidak's method",
    "fdr": "the false discovery rate (the intervals by Bonferroni's method)",
    "none": "no method",
}

# The trapezoid rule converges exponentially on this smooth integrand: at this spacing it has
# twelve digits for a thousand means. The nodes are centred on half the range, where its mass is.
_SPACING = 0.125
_NODES = np.arange(-9, 9.01, _SPACING)
# The same rule in log(s), for an estimated standard error s. With few degrees of freedom its
# left tail is long, so the nodes spread out as sinh does.
_SCALE_NODES = np.arange(-4.5, 4.51, 0.04)
# The log of the range's tail is interpolated between these, to ten digits. Past them it underflows.
_RANGES = np.arange(0, 52, 0.02, dtype=np.float64)
_AT_ONCE = 1_000
# Enough for twelve digits with a thousand means, at any alpha up to 0.9.
_NEWTON_STEPS = 10
_NUDGE = 1e-6
# The multivariate t is integrated over 2^16 directions, which gives about four decimals. Their
# reaches are averaged in bins, and the work grows with the square of the comparisons.
_DIRECTIONS_LOG2, _BINS = 16, 512
_MOST_CORRELATED = 200


@dataclass(frozen=True)
class Comparisons:
    """A family of comparisons, with the degrees of freedom of each and one of `ADJUSTMENTS`.

    Only ``"mvt"`` needs their covariance matrix.
    """

    adjust: str
    df: Floats
    covariance: Floats | None = None

    def pvalues(self, t: Floats) -> Floats:
        """Return the two-sided p-value of each statistic."""
        p, count = two_sided_pvalues(t, self.df), len(t)
        if self.adjust == "holm":
            order = np.argsort(p)
            p[order] = np.maximum.accumulate(np.arange(count, 0, -1) * p[order])
        elif self.adjust == "fdr":
            p = benjamini_hochberg(p)
        elif self.adjust == "bonferroni":
            p = count * p
        elif self.adjust != "none" and count > 1:
            p = self._largest_tail(abs(t), self.df)
        return np.minimum(p, 1)

    def critical_values(self, alpha: float) -> Any:
        """Return the t of simultaneous intervals. Stepwise methods have none: use Bonferroni's."""
        count = len(self.df)
        if self.adjust == "none" or count <= 1:
            return critical_t(alpha, self.df)
        if self.adjust in ("bonferroni", "holm", "fdr"):
            return critical_t(alpha / count, self.df)
        df, positions = np.unique(self.df, return_inverse=True)
        t = np.broadcast_to(critical_t(alpha / count, df), df.shape)
        # The log of the tail is concave, so Newton's method descends to the root from Bonferroni's.
        for _ in range(_NEWTON_STEPS):
            tails = self._largest_tail(np.concatenate([t, t * math.exp(_NUDGE)]), np.tile(df, 2))
            here, beyond = np.log(tails).reshape(2, -1)
            t = t * np.exp(step := _NUDGE * (math.log(alpha) - here) / (beyond - here))
            if abs(step).max() < _NUDGE / 10:  # The error that is left is far below the last step.
                break
        return t[positions]

    def _largest_tail(self, t: Floats, df: Floats) -> Floats:
        """Return the chance that some statistic of the family is further from zero than each t."""
        count = len(self.df)
        if self.adjust in ("tukey", "dunnett"):
            tukey = studentized_range_tail(math.sqrt(2) * t, (1 + math.sqrt(1 + 8 * count)) / 2, df)
            if self.adjust == "tukey":
                return tukey
        alone = two_sided_pvalues(t, df)
        with np.errstate(divide="ignore"):
            sidak: Floats = -np.expm1(count * np.log1p(-alone))
        if self.adjust == "dunnett":  # Dunnett's (1955) lies between the two, as emmeans has it.
            return tukey + (sidak - tukey) / count
        if self.adjust == "mvt":
            # Far in the tail, where directions are too few, the bounds take over.
            return np.clip(self._multivariate_tail(t, df), alone, sidak)
        return sidak

    def _multivariate_tail(self, t: Floats, df: Floats) -> Floats:
        """Along each direction, the tail is that of F (Genz and Bretz, 2002)."""
        rank, reaches = self._reaches
        radii, df = (t[:, None] / reaches) ** 2, df[:, None]
        tails = np.where(df == math.inf, chdtrc(rank, radii), fdtrc(rank, df, radii / rank))
        return np.asarray(tails.mean(axis=1))

    @cached_property
    def _reaches(self) -> tuple[int, Floats]:
        """The family's rank, and its largest statistic along each of many unit directions."""
        from scipy.stats import qmc

        assert self.covariance is not None
        errors = np.sqrt(self.covariance.diagonal())
        variances, axes = np.linalg.eigh(self.covariance / np.outer(errors, errors))
        is_kept = variances > _NUDGE**2 * variances[-1]
        loadings = (axes[:, is_kept] * np.sqrt(variances[is_kept]))[:, ::-1]
        points = qmc.Sobol(loadings.shape[1], seed=0).random_base2(_DIRECTIONS_LOG2)
        directions = ndtri(np.maximum(points, np.finfo(float).eps))
        reaches = abs(directions @ loadings.T).max(axis=1) / np.linalg.norm(directions, axis=1)
        return loadings.shape[1], np.sort(reaches).reshape(_BINS, -1).mean(axis=1)


def check_family(adjust: str, count: int) -> None:
    """Refuse more comparisons than a method can take."""
    if adjust == "mvt" and count > _MOST_CORRELATED:
        raise NegbinError(
            f"adjust='mvt' takes at most {_MOST_CORRELATED} comparisons, and there are {count:,}; "
            "use adjust='sidak' or 'holm'"
        )


def benjamini_hochberg(pvalues: Floats) -> Floats:
    """Return the least false discovery rate at which each is rejected. NaN is not a test."""
    order = np.argsort(pvalues)[: np.count_nonzero(~np.isnan(pvalues))]
    scaled = pvalues[order] * len(order) / np.arange(1, len(order) + 1)
    adjusted = np.full(len(pvalues), np.nan)
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return adjusted


def studentized_range_tail(ranges: Floats, n_means: float, df: Floats) -> Floats:
    """Return `range_tail` where the standard error is estimated, on each of `df` (Tukey, 1953)."""
    if (df == math.inf).all():
        return range_tail(ranges, n_means)
    log_tail = _log_range_tail(n_means)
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


@lru_cache(maxsize=1)  # Each of Newton's steps to a critical value asks for the same curve.
def _log_range_tail(n_means: float) -> Any:
    from scipy.interpolate import CubicSpline

    return CubicSpline(_RANGES, np.log(range_tail(_RANGES, n_means)))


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
