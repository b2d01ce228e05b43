"""Estimates of theta for means that are already known."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from negbin.errors import NegbinError, one_of
from negbin.families import nb2
from negbin.families.arrays import (
    Array,
    as_floats,
    detached,
    is_seen,
    is_traced,
    like,
    namespace,
    repeat_while,
)
from negbin.families.family import DISPERSION, Derivatives

_LONGEST_STEP = 2.0
_MOST_STEPS = 200
# The likelihood can have several peaks. A grid in log(theta) looks for them, from this far below
# 0 to as far above the largest count.
_GRID_POINTS = 16
_GRID_MARGIN = 3.0


def estimate_theta(
    y: Array,
    mu: Array,
    method: str = "ml",
    *,
    weights: Array = None,
    df_resid: float | None = None,
) -> Array:
    """Estimate theta from counts and their fitted means.

    Parameters
    ----------
    y, mu
        NumPy, PyTorch or JAX arrays. The answer is of the same kind, and autodiff and `jit`
        work through it.
    method
        ``"ml"`` maximises the likelihood. ``"moments"`` is sum(mu^2) / sum((y - mu)^2 - mu).
        ``"pearson"`` and ``"deviance"`` set that statistic equal to `df_resid` (Breslow, 1984).
    weights
        A weight for each row.
    df_resid
        The residual degrees of freedom, for ``"pearson"`` and ``"deviance"``.

    Returns
    -------
    scalar
        Theta, which is infinite where the counts are not overdispersed.

    Examples
    --------
    >>> round(float(estimate_theta([0, 1, 2, 9], [3.0] * 4)), 4)
    0.8113
    >>> float(estimate_theta([2, 3, 3, 4], [3.0] * 4))
    inf
    """
    one_of("method", method, ("ml", "moments", "pearson", "deviance"))
    if (df_resid is None) == (method in ("pearson", "deviance")):
        need = "needs" if df_resid is None else "does not take"
        raise NegbinError(f"method={method!r} {need} df_resid=, the residual degrees of freedom")
    if df_resid is not None and not df_resid > 0:
        raise NegbinError(f"df_resid must be positive, not {df_resid!r}")
    y, mu, weights = _checked(*as_floats(y, mu, 1.0 if weights is None else weights))
    xp = namespace(y)
    if method == "moments":
        excess = xp.sum(weights * ((y - mu) ** 2 - mu))
        theta = xp.sum(weights * mu * mu) / xp.where(excess > 0, excess, 1.0)
        return xp.where(excess > 0, theta, math.inf)[()]

    equation = partial(_EQUATIONS[method], df_resid)
    # The search is hidden from autodiff; one last Newton step carries the derivative of the root.
    hidden = _Counts.from_arrays(detached(y), detached(mu), detached(weights))
    root = _highest_peak(hidden) if method == "ml" else _root(equation, hidden, hidden.low_start)
    found = root < hidden.ceiling
    gap, slope = equation(hidden._replace(y=y, mu=mu, weights=weights), root)
    theta = xp.exp(root + xp.where(found, gap, 0.0) / xp.where(found, slope, 1.0))
    return xp.where(found, theta, math.inf)[()]


def _checked(y: Array, mu: Array, weights: Array) -> list[Array]:
    xp = namespace(y)
    for name, values in (("y", y), ("mu", mu), ("weights", weights)):
        if values.ndim > 1 or values.shape not in ((), y.shape):
            raise NegbinError(
                f"{name} has shape {tuple(values.shape)}; give one value for each count"
            )
        if is_seen(~(xp.isfinite(values) & (values >= 0))):
            raise NegbinError(f"{name} has negative, missing or infinite values; leave them out")
    y, mu, weights = xp.broadcast_arrays(xp.reshape(y, (-1,)), mu, weights)
    if is_seen(xp.all(weights * y == 0)):
        raise NegbinError("y has no count above zero, so it says nothing about theta")
    if is_seen((mu == 0) & (weights * y > 0)):
        raise NegbinError("mu is 0 where y is positive, which no theta allows; check mu")
    # A zero count with mean zero has the same likelihood under any theta.
    return [y, xp.where(mu > 0, mu, 1.0), xp.where(mu > 0, weights, 0.0)]


class _Counts(NamedTuple):
    """The data, with ``counts[at] == y``, so that gamma functions are taken once for each count."""

    y: Array
    mu: Array
    weights: Array
    counts: Array
    at: Array

    @classmethod
    def from_arrays(cls, y: Array, mu: Array, weights: Array) -> "_Counts":
        if is_traced(y):  # The number of distinct counts is not known while JAX compiles.
            return cls(y, mu, weights, y, slice(None))
        return cls(y, mu, weights, *namespace(y).unique_inverse(y))

    @property
    def precision(self) -> float:
        return math.sqrt(namespace(self.y).finfo(self.y.dtype).eps)

    @property
    def log_largest(self) -> Array:
        xp = namespace(self.y)
        return xp.log1p(xp.max(xp.maximum(self.y, self.mu)))

    @property
    def ceiling(self) -> Array:
        """The log(theta) from which the variance is the Poisson's, to the equations' precision."""
        return self.log_largest - 0.75 * math.log(self.precision)

    @property
    def low_start(self) -> Array:
        """A log(theta) that counts Poisson noise as dispersion, and so lies below the root."""
        xp = namespace(self.y)
        squares = self.weights * (self.y - self.mu) ** 2 / (self.mu * (self.mu + 1))
        spread = xp.sum(squares) / xp.sum(self.weights)
        return xp.minimum(-xp.log(spread + self.precision), self.ceiling)


class _Sums(NamedTuple):
    value: Array
    score: Array
    information: Array


def _summed(terms: Derivatives, weights: Array, at: Array = slice(None)) -> _Sums:
    rows = terms.value, terms.score[DISPERSION], terms.information[DISPERSION, DISPERSION]
    return _Sums(*((weights * values[at]).sum() for values in rows))


def _likelihood(rows: _Counts, log_theta: Array) -> _Sums:
    theta = nb2.theta_from(log_theta)
    of_means = _summed(nb2.mean_terms(rows.y, rows.mu, theta), rows.weights)
    of_counts = _summed(nb2.theta_terms(rows.counts, theta), rows.weights, rows.at)
    return _Sums(*map(operator.add, of_means, of_counts))


# Each equation in log(theta) is positive below its root, and comes with minus its derivative.
_Equation = Callable[[_Counts, Array], tuple[Array, Array]]


def _ml(_: None, rows: _Counts, log_theta: Array) -> tuple[Array, Array]:
    return _likelihood(rows, log_theta)[1:]


def _pearson(df: float, rows: _Counts, log_theta: Array) -> tuple[Array, Array]:
    q = rows.mu / (rows.mu + nb2.theta_from(log_theta))
    squares = rows.weights * (rows.y - rows.mu) ** 2 / rows.mu * (1 - q)
    return df - squares.sum(), (squares * q).sum()


def _deviance(df: float, rows: _Counts, log_theta: Array) -> tuple[Array, Array]:
    sums = _summed(nb2.mean_terms(rows.y, rows.mu, nb2.theta_from(log_theta)), rows.weights)
    return df + 2 * sums.value, -2 * sums.score


_EQUATIONS: dict[str, Callable[..., tuple[Array, Array]]] = {
    "ml": _ml,
    "pearson": _pearson,
    "deviance": _deviance,
}


def _highest_peak(rows: _Counts) -> Array:
    """Climb from the two highest peaks on a grid, and keep the better, or the Poisson limit."""
    xp = namespace(rows.y)
    steps = like([k / (_GRID_POINTS - 1) for k in range(_GRID_POINTS)], rows.y)
    grid = steps * (rows.log_largest + 2 * _GRID_MARGIN) - _GRID_MARGIN
    heights = xp.stack([_likelihood(rows, point).value for point in grid])
    edge = like([-math.inf], rows.y)
    is_peak = heights >= xp.maximum(xp.concat([edge, heights[:-1]]), xp.concat([heights[1:], edge]))
    first, second = xp.argsort(xp.where(is_peak, -heights, math.inf))[:2]
    best = _root(partial(_ml, None), rows, grid[first])
    rival = _root(partial(_ml, None), rows, xp.where(is_peak[second], grid[second], best))
    limit, *peaks = (_likelihood(rows, point).value for point in (-edge[0], best, rival))
    return xp.where(
        xp.maximum(*peaks) > limit, xp.where(peaks[1] > peaks[0], rival, best), rows.ceiling
    )


class _Bracket(NamedTuple):
    point: Array
    low: Array
    high: Array
    moved: Array
    steps: Array


def _root(equation: _Equation, rows: _Counts, start: Array) -> Array:
    """Find a root by Newton steps inside a shrinking bracket, or stop at the ceiling."""
    xp, precision, ceiling = namespace(start), rows.precision, rows.ceiling

    def advance(now: _Bracket) -> _Bracket:
        gap, slope = equation(rows, now.point)
        low, high = xp.where(gap > 0, now.point, now.low), xp.where(gap > 0, now.high, now.point)
        step = gap / xp.maximum(slope, abs(gap) / _LONGEST_STEP + precision**4)
        point = now.point + step
        point = xp.where((point >= low) & (point <= high), point, (low + high) / 2)
        point = xp.minimum(point, ceiling)
        return _Bracket(point, low, high, abs(point - now.point), now.steps + 1)

    far = like(math.inf, start)
    last = repeat_while(
        lambda now: (now.moved > precision) & (now.steps < _MOST_STEPS),
        advance,
        _Bracket(start, -far, far, far, like(0, start)),
    )
    if is_seen(last.moved > precision):
        raise NegbinError("the search for theta did not converge; check that mu is on y's scale")
    return last.point
