"""Special functions, in forms that do not cancel at large arguments."""

import math

import numpy as np

from negbin.families.arrays import Array, like, namespace
from negbin.matrix import slices_of

# Arguments are raised by this much, where seven terms of Stirling's series reach 1e-15.
_SHIFT = 8
_SHIFTS = np.arange(_SHIFT, dtype=np.float64)[:, None]
_ONES = np.ones(_SHIFT)
_STIRLING = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156])
_ODD = -np.arange(1.0, 2 * len(_STIRLING), 2)
# The series, z times its slope and z^2 times its curvature, in powers of z. The power 0 brings in
# the constant term, and the derivatives of -log(z) / 2.
_POWERS = np.append(_ODD, 0)[:, None]
_SERIES = np.array(
    [
        [*_STIRLING, math.log(2 * math.pi) / 2 - _SHIFT],
        [*_STIRLING * _ODD, -0.5],
        [*_STIRLING * _ODD * (_ODD - 1), 0.5],
    ]
)
# Each argument takes about 30 temporary numbers; this many at a time stay in cache.
_AT_ONCE = 8192
# From this length on, an array's arithmetic costs more than the calls that do it.
_LONG = 2_000
# Past this logit a probability is 1 to 35 digits; its exponential is finite in single precision.
_CERTAIN_LOGIT = 80.0
# NumPy's Poisson generator loses digits at huge means, and refuses those over 9e18. From this mean
# on the skewness is under 1e-6, so a normal variable serves.
_NORMAL_MEAN = 1e12


def gamma_excess(x: Array) -> tuple[Array, Array, Array]:
    """Return g(x) = log Gamma(x) - x log(x) + x and its first two derivatives, for a vector x.

    The likelihood needs differences of log-gamma, digamma and trigamma at nearby large
    arguments. Without their leading terms, which cancel against the rest of the likelihood,
    the differences keep their digits.
    """
    xp = namespace(x)
    if xp is np and len(x) > _AT_ONCE:
        parts = [gamma_excess(x[part]) for part in slices_of(len(x), _AT_ONCE)]
        value, slope, curvature = map(np.concatenate, zip(*parts, strict=True))
        return value, slope, curvature
    z = x + _SHIFT
    log_z, inverse_z, gap = xp.log(z), 1 / z, _SHIFT / x
    log_gap = xp.log1p(gap)
    series = like(_SERIES, x) @ xp.exp(like(_POWERS, x) * log_z)
    inverses, ones = 1 / (like(_SHIFTS, x) + x), like(_ONES, x)
    return (
        series[0] - 0.5 * log_z + x * log_gap + xp.log((z * inverses).prod(0)),
        series[1] * inverse_z + log_gap - ones @ inverses,
        (series[2] * inverse_z - gap) * inverse_z + ones @ (inverses * inverses),
    )


def log_ratio(ratio: Array, excess: Array) -> Array:
    """Return log(ratio), given also `excess` = ratio - 1 computed without cancellation.

    `log` loses digits near ratio = 1, and `log1p` near ratio = 0. The second term restores what
    rounding took from the ratio; it is zero in exact arithmetic, so autodiff is undisturbed.
    """
    return namespace(ratio).log(ratio) + (excess - (ratio - 1)) / (1 + 0.5 * excess)


def log1p(x: Array) -> Array:
    """Return log(1 + x). On long arrays, NumPy's own takes longer than `log` and a correction."""
    if (xp := namespace(x)) is not np or x.size < _LONG:
        return xp.log1p(x)
    ratio = 1 + x
    return np.log(ratio) + (x - (ratio - 1)) / ratio


def poisson_saturated(y: Array) -> Array:
    """Return log P(Y = y) for a Poisson variable whose mean is y."""
    xp = namespace(y)
    excess = xp.reshape(gamma_excess(xp.reshape(y + 1, (-1,)))[0], y.shape)
    value = 1 - excess - xp.log1p(y) - y * xp.log1p(1 / (y + xp.finfo(y.dtype).smallest_normal))
    return value * (y != 0)  # Rounding must not make a certain zero less than certain.


def logistic(x: Array) -> tuple[Array, Array, Array]:
    """Return p = 1 / (1 + exp(-x)), 1 - p and log(1 + exp(x)), none of them by subtraction."""
    xp = namespace(x)
    inside = x.clip(None, _CERTAIN_LOGIT)
    odds = xp.exp(inside)
    rest = 1 / (1 + odds)
    return odds * rest, rest, log1p(odds) + (x - inside)


def poisson_draws(mu: Array, rng: np.random.Generator) -> Array:
    """Draw Poisson counts with means of any size, for NumPy arrays."""
    if not (is_huge := np.asarray(mu > _NORMAL_MEAN)).any():
        return rng.poisson(mu)
    normal = np.round(mu + np.sqrt(mu) * rng.standard_normal(is_huge.shape))
    return as_counts(np.where(is_huge, normal, rng.poisson(np.where(is_huge, 0, mu))))


def as_counts(draws: Array) -> Array:
    """Return whole numbers as integers, unless one is too large for them."""
    return draws.astype(np.int64) if (draws < 2.0**63).all() else draws
