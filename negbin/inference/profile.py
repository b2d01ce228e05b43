"""Profile likelihoods, and the intervals within which they stay near their maximum."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from negbin.errors import ConvergenceWarning, DataError, NegbinError, warn
from negbin.families import DISPERSION, POWER
from negbin.fitting import Block, Estimate
from negbin.inference.covariance import inverse_information
from negbin.inference.submodels import roughly, with_log_theta
from negbin.matrix import Floats

# The signed root is nearly a straight line, so interpolation from a point this near the target
# lands within about 1e-6 standard errors of it.
_NEAR = 3e-4
# So does one from this near, if a line and a parabola agree to so many standard errors.
_FAIRLY_NEAR = 0.05
_AGREEMENT = 1e-5
_INTERPOLATIONS = 5
_NODES = 3
# A profile that has not fallen after the step has doubled so often is flat.
_DOUBLINGS = 12
# In standard errors.
_TOLERANCE = 1e-8
# A likelihood ratio statistic further below zero than this is no rounding.
_HIGHER_PEAK = -1e-3
# Stands in for the root at a value which no fit can have, such as a negative mean.
_IMPOSSIBLE = 1e3


class _LevelsOffError(Exception):
    """Ends the search for a limit once the profile is found to be flat short of it."""


@dataclass(frozen=True)
class Profile:
    """The greatest log-likelihood for each value of one parameter.

    Attributes
    ----------
    estimate
        The unrestricted maximum.
    refit
        Finds the maximum with the parameter held at a value.
    centre
        The parameter's estimate. It may be infinite.
    scale
        Its standard error; or, if the centre is infinite, a step that makes a difference.
    anchor
        Where to begin looking if the centre is infinite.
    levels_off
        Tells whether another parameter has taken this one's place in a refit. The profile is flat
        from there on, so an interval that reaches so far is open.
    design_effect, df
        The factor by which the likelihood overstates what is known of the parameter, and the
        degrees of freedom of the t that the root then follows.
    """

    estimate: Estimate
    refit: Callable[[float], Estimate]
    centre: float
    scale: float
    anchor: float = 0.0
    levels_off: Callable[[Estimate], bool] | None = None
    design_effect: float = 1.0
    df: float = math.inf
    _roots: dict[float, float] = field(default_factory=dict, repr=False)
    _flat: set[float] = field(default_factory=set, repr=False)
    _failures: set[float] = field(default_factory=set, repr=False)

    def root(self, value: float) -> float:
        """Return the root of the likelihood ratio statistic, signed as value - centre.

        It is NaN where the fit fails, which does not tell on which side of a limit the value is.
        """
        if not self.estimate.converged:
            raise NegbinError(
                "this fit has not converged, so there is no maximum to profile from; raise "
                "maxiter, or simplify the model"
            )
        if value not in self._roots:
            if math.isnan(distance := self._distance(value)):
                return distance
            self._roots[value] = math.copysign(distance, value - self.centre)
        return self._roots[value]

    def widened(self, design_effect: float, df: float = math.inf) -> Profile:
        """Return the profile whose likelihood ratios are divided by a design effect."""
        is_known = 0 < design_effect < math.inf
        scale = self.scale * math.sqrt(design_effect) if is_known else self.scale
        return replace(self, scale=scale, design_effect=design_effect, df=df, _roots={})

    def interval(self, z: float) -> tuple[float, float]:
        """Return where `root` is -z and z; an infinity on a side where it never gets there."""
        if not z * self.design_effect > 0:
            return math.nan, math.nan
        if math.isfinite(self.centre):  # Each side's first point sharpens the other's limit.
            self.root(self._interpolated(z))
        return self.limit(-z), self.limit(z)

    def _distance(self, value: float) -> float:
        try:
            found = self.refit(value)
        except DataError:
            if not self.estimate.family.link.is_bounded:
                raise
            return _IMPOSSIBLE
        if self.levels_off and self.levels_off(found):
            self._flat.add(value)
        if not found.converged:
            self._failures.add(value)
        statistic = 2 * (self.estimate.height - found.height)
        if statistic < _HIGHER_PEAK * self.estimate.problem.stop.row_weight:
            warn(
                "Profiling found a higher likelihood than the fit's, so the fit is not at its "
                "maximum and this interval is too wide. Fit again from another start=.",
                ConvergenceWarning,
            )
        return float(
            np.minimum(np.sqrt(np.maximum(statistic, 0) / self.design_effect), _IMPOSSIBLE)
        )

    def limit(self, target: float) -> float:
        """Return where `root` is `target`, or an infinity if it never gets there."""
        try:
            limit = self._solved(target)
        except _LevelsOffError:
            return target * math.inf
        if math.isnan(limit):
            warn(
                "The fits near a limit of this profile interval have failed, so that limit is NaN. "
                "Use a Wald interval, or simplify the model.",
                ConvergenceWarning,
            )
            return limit
        # A fit that stops short is too low, so the profile seems to fall where it does not.
        beyond = [value for value, root in self._roots.items() if root / target > 1 - _FAIRLY_NEAR]
        if beyond and min(beyond, key=lambda value: abs(value - limit)) in self._failures:
            warn(
                "The fit at a limit of this profile interval has not converged, so the interval "
                "may be too narrow. Raise maxiter, or simplify the model.",
                ConvergenceWarning,
            )
        return limit

    def _solved(self, target: float) -> float:
        if not math.isfinite(self.centre):
            is_open = math.isnan(self.centre) or self.centre * target > 0
            return target * math.inf if is_open else self._bracketed(target, self.anchor)
        for _ in range(_INTERPOLATIONS):
            value = self._interpolated(target)
            if self._is_settled(target):
                return value
            is_plausible = 0.1 < (value - self.centre) / (target * self.scale) < 10
            if not is_plausible or math.isnan(self.root(value)) or value in self._flat:
                break
        return self._bracketed(target, self.centre)

    def _is_settled(self, target: float) -> bool:
        gap = min((abs(root - target) for root in self._roots.values()), default=math.inf)
        if gap < _NEAR or gap > _FAIRLY_NEAR or len(self._roots) < 2:
            return gap < _NEAR
        doubt = self._interpolated(target) - self._interpolated(target, _NODES - 1)
        return abs(doubt) < _AGREEMENT * self.scale

    def _interpolated(self, target: float, n_nodes: int = _NODES) -> float:
        """Interpolate (value - centre) / root, which is the standard error at a root of zero."""
        nodes = {r: (value - self.centre) / r for value, r in self._roots.items() if r}
        nodes[0.0] = self.scale
        nearest = sorted(nodes, key=lambda root: abs(root - target))[:n_nodes]
        ratio = sum(
            nodes[root] * math.prod((target - r) / (root - r) for r in nearest if r != root)
            for root in nearest
        )
        return self.centre + target * ratio

    def _bracketed(self, target: float, start: float) -> float:
        """Walk from `start` in doubling steps until the target is passed, then close in on it."""
        from scipy.optimize import brentq

        def excess(value: float) -> float:
            root = 0.0 if value == self.centre else self.root(value)
            if value in self._flat and root / target < 1:
                raise _LevelsOffError
            return root - target

        if math.isnan(excess(start)):
            return math.nan
        step, has_failed = -math.copysign(self.scale, excess(start)), False
        for _ in range(_DOUBLINGS):
            if math.isnan(beyond := excess(start + step)):  # The limit may lie short of there.
                step, has_failed = step / 2, True
            elif excess(start) * beyond > 0:
                start, step = start + step, 2 * step
            else:
                with suppress(ValueError):  # Brent's method refuses a NaN.
                    return brentq(excess, start, start + step, xtol=_TOLERANCE * self.scale)
                return math.nan
        return math.nan if has_failed else step * math.inf


def coefficient_profile(estimate: Estimate, name: str, index: int) -> Profile:
    """Return the profile of one design coefficient, not aliased, of the predictor `name`."""
    estimate, coefficients = estimate.anchored(), estimate.coefficients(name)
    centre, unit = float(coefficients[index]), np.eye(1, len(coefficients), index)
    # An aliased column stays out, or it could stand in for the one that is held.
    others = (np.isfinite(coefficients) | estimate.is_separated(name)) & (unit[0] == 0)
    gradient = estimate.jacobian(name)[index]
    trace = inverse_information(estimate) @ gradient
    variance = float(gradient @ trace)
    is_pinned = estimate.pins(gradient[None])[0]
    is_regular, rough = math.isfinite(centre) and variance > 0 and not is_pinned, roughly(estimate)

    def refit(value: float) -> Estimate:
        def held(block: Block) -> Block:
            matrix = block.matrices[name]
            offset = block.offsets.get(name, 0) + matrix.predict(value * unit)
            matrices = {**block.matrices, name: matrix.select(others)}
            return replace(block, matrices=matrices, offsets={**block.offsets, name: offset})

        start = None
        if is_regular:
            start = _along(estimate, trace * ((value - centre) / variance))
            start[name] = start[name][others]
        return rough.refit(estimate.data.apply(held), start=start)

    if is_regular:
        return Profile(estimate, refit, centre, math.sqrt(variance))

    def extremes(block: Block) -> Floats:
        column = block.matrices[name].predict(unit)
        return np.array([column.max(initial=-np.inf), (-column).max(initial=-np.inf)])

    # An intercept takes up a column's origin, so it is the range that makes a step matter.
    ends = estimate.data.reduce(extremes, lambda a, b: np.maximum(a, b))
    return Profile(estimate, refit, centre, 1 / float(ends.sum() or ends.max()))


def theta_profile(estimate: Estimate) -> Profile:
    """Return the profile of log(theta), which must be one estimated number."""
    estimate, ceiling = estimate.anchored(), math.log(estimate.problem.theta_ceiling[0])

    def refit(value: float) -> Estimate:
        # Past these the likelihood no longer changes, or is plainly too low; exp would overflow.
        log_theta = math.inf if value > ceiling else max(value, -2 * ceiling)
        family = with_log_theta(estimate, log_theta)
        return estimate.refit(estimate.data, family=family, start=estimate.start)

    centre, variance = estimate.constants[DISPERSION], inverse_information(estimate)[-1, -1]
    scale = math.sqrt(variance) if math.isfinite(centre) and variance > 0 else 1.0
    has_power = POWER in estimate.constants.keys() - estimate.family.fixed.keys()
    return Profile(estimate, refit, centre, scale, levels_off=_runs_off if has_power else None)


def _runs_off(found: Estimate) -> bool:
    """Near the Poisson limit, NB-P's power can undo any theta by going to an infinity."""
    return not found.converged or bool(found.runaway(POWER).any())


def _along(estimate: Estimate, change: Floats) -> dict[str, Floats]:
    """Return the start that lies on the quadratic approximation to a profile's trace."""
    if estimate.layout.has_theta:  # Near the Poisson limit it holds only for a short way.
        change[-1] = np.clip(change[-1], -1, 1)
    return replace(estimate, params=estimate.params + change).start
