"""What the solver climbs in a model with effects: the likelihood with the effects taken out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np

from negbin.errors import DataError
from negbin.fitting.effects.modes import JointLikelihood, Mode, Profiled
from negbin.fitting.effects.system import System
from negbin.fitting.effects.terms import Terms
from negbin.fitting.irls import solve_uphill
from negbin.fitting.likelihood import Expansion, Layout
from negbin.fitting.rows import Blocks, MemoryBlocks
from negbin.fitting.solver import Solution, Stop
from negbin.matrix import Floats, Indices, Mask

AT_ZERO = 1e-3
"""A scale within so many standard errors of 0 may be taken to be 0."""

# So many visits are remembered at most, with so many numbers between them.
_MOST_VISITS, _MOST_REMEMBERED = 128, 2_000_000
# Rows that are only summed go in blocks of about so many numbers, to keep the peak memory low.
_SUMMED_CELLS = 100_000
# The distance to an infinite log(theta), and that between two points which are the same.
_FAR, _SAME = 50.0, 1e-12
# The modes follow a change in alpha in a straight line while it at most triples.
_MOST_ALPHA_GAIN = 2.0
# Under about this variance the data say little of an effect, and u follows the scales more
# nearly in a straight line than b does. Where a level has many rows, it is one over their number.
_SMALL_VARIANCE = 0.01
# Over a change in the scales of under this, either line will do.
_STRAIGHT = 1e-3
# A move of the scales to 0 may lose this much log-likelihood.
_NO_LOSS = 1e-7


@dataclass(frozen=True)
class Visit:
    """A point at which the criterion has been found. A search for the modes starts from one.

    Attributes
    ----------
    modes, drifts
        The spherical effects, and their derivative in each parameter.
    tilt
        The slope of the log-determinant in any effects that are not integrated.
    is_exact
        Whether an information that is often approximated is exact here.
    is_sound
        False where an approximation to the likelihood has broken down.
    """

    params: Floats
    expansion: Expansion
    modes: Floats
    drifts: Floats
    tilt: Floats | float = 0.0
    is_exact: bool = False
    is_sound: bool = True


class Final(NamedTuple):
    """What a criterion knows of the effects at its maximum, given all the parameters.

    Attributes
    ----------
    row_scores, level_scores
        Where there are random terms, two parts that add up to the score, less any `counts` of the
        mode. One is by row, in each predictor. The other is by level of each term, in `params`.
        An absorbed term's levels have only what a modified likelihood adds to the score.
    nodes, is_settled
        The number of quadrature nodes, and whether the approximation can be relied on.
    """

    mode: Mode
    system: System
    profile: Profiled
    row_scores: Mapping[str, Floats] = {}
    level_scores: Mapping[int, Floats] = {}
    nodes: int = 1
    is_settled: bool = True


class Climb(Protocol):
    """Goes from some parameters to the nearest maximum, or to the Poisson limit."""

    def __call__(self, start: Floats, *, hold_theta: bool = False) -> Solution: ...


@dataclass(eq=False)
class Criterion:
    """The profile likelihood: for given parameters, the greatest over the effects.

    It is the `Likelihood` of one response. A subclass adjusts it for the effects that are
    integrated, and for that defines `evaluate` and `refine`.
    """

    joint: JointLikelihood
    terms: Terms
    visits: list[Visit] = field(default_factory=list, repr=False)
    final: Final = field(init=False, repr=False)

    passes: ClassVar[int] = 1
    """About how many passes over the rows each point costs."""

    most_cuts: ClassVar[int] = Stop.most_cuts
    """How often the solver may shorten a step."""

    @property
    def layout(self) -> Layout:
        return self.joint.layout

    @property
    def least_tol(self) -> float:
        """The solver's tolerance past which it is quicker to leave the last digits to `refine`."""
        return 0.0

    @property
    def is_last(self) -> bool:
        """Whether its maximum is the fit, and not only the anchor of a modified likelihood."""
        return self.terms.method != "modified"

    def expand(self, params: Floats) -> Expansion:
        return Expansion.joined(self.visit(point.copy()).expansion for point in params)

    def responses(self, members: Indices) -> Self:
        return self

    def evaluate(self, params: Floats, near: Visit | None) -> Visit | None:
        """Find the criterion, starting from a visit nearby. None means that it overflows."""
        if not (mode := self.mode_from(near, params)):
            return None
        expansion, step, drifts = mode.profile
        return Visit(params, expansion, mode.u + step, drifts)

    def refine(self, best: Solution, climb: Climb) -> Solution:
        """Make exact whatever the climb took roughly, and set `final`."""
        if not self.is_last:  # The last step gained half its decrement.
            return best._replace(loglik=best.loglik + best.converged * best.decrement / 2)
        params, decrement = best.params[0], Stop.tol**2 * self.joint.rows.n_rows
        if not (mode := self.mode_from(self.nearest(params), params, decrement)):
            raise overflow_error()
        self.final = Final(mode, mode.system, mode.profile)
        loglik, _, information = mode.profile.expansion
        return best._replace(loglik=loglik, information=information)

    def visit(self, params: Floats) -> Visit:
        near = self.nearest(params)
        if near and _distances(near.params, params) < _SAME:
            return near
        found = self.evaluate(params, near) or (near and self.evaluate(params, None))
        if not found:
            failure = Expansion(*(np.nan * zeros for zeros in Expansion.zeros(1, len(params))))
            return Visit(params, failure, np.empty(0), np.empty(0))
        kept = min(2 + _MOST_REMEMBERED // max(1, found.drifts.size), _MOST_VISITS)
        if len(self.visits) >= kept:  # The highest stays, since every search returns to it.
            highest = np.argmax([visit.expansion.loglik[0] for visit in self.visits])
            del self.visits[0 if highest else 1]
        self.visits.append(found)
        return found

    def started_at(self, params: Floats, modes: Floats) -> Floats:
        """Make the first visit from these modes, which may be one peak of several."""
        no_drifts = np.zeros((len(modes), self.layout.size))
        guess = Visit(params[0], Expansion.zeros(*params.shape), modes, no_drifts)
        if found := self.evaluate(params[0].copy(), guess):
            self.visits.append(found)
        return params

    def screened(self, solutions: Solution) -> Solution:
        """Return solutions in which any climb to a breakdown has failed, and is the lowest."""
        is_sound = np.array(
            [not near or near.is_sound for near in map(self.nearest, solutions.params)]
        )
        loglik = np.where(is_sound, solutions.loglik, -np.inf)
        return solutions._replace(loglik=loglik, converged=solutions.converged & is_sound)

    def nearest(self, params: Floats) -> Visit | None:
        if len(self.visits) < 2:
            return self.visits[0] if self.visits else None
        known = np.array([visit.params for visit in reversed(self.visits)])
        return self.visits[-1 - int(_distances(known, params).argmin())]

    def mode_from(
        self, near: Visit | None, params: Floats, decrement: float | None = None
    ) -> Mode | None:
        """Seek the modes, as `JointLikelihood.mode` does, from those of a visit."""
        mode = self.joint.mode(params, self.predicted(params, near), decrement=decrement)
        if mode and near:
            mode.near_drifts = near.drifts
        return mode

    def predicted(self, params: Floats, near: Visit | None) -> Floats:
        """Carry the modes of a visit along to other parameters."""
        if near is None:
            return np.zeros(self.joint.matrix.size)
        change = params - near.params
        if self.layout.has_theta:
            theta = self.layout.log_theta
            gain = np.expm1(-change[theta]) if np.isfinite(near.params[theta]) else 0.0
            change[theta] = -min(gain, _MOST_ALPHA_GAIN)
        u = near.modes + near.drifts @ change
        if abs(change[self.joint.scales]).max(initial=0) < _STRAIGHT:
            return u
        old, new = self.joint.scaling(near.params), self.joint.scaling(params)
        b = old.times(u) + old.derivatives(near.modes) @ change[self.joint.scales]
        sides = new.times(b, transposed=True)
        for index, _, at, _ in new.priors:
            factor, levels = new.factors[index], self.terms.members[index].n_levels
            small = min(_SMALL_VARIANCE, levels / self.joint.rows.n_rows)
            square = factor.T @ factor + small * np.eye(len(factor))
            own = (sides[at] + small * u[at]).reshape(len(factor), -1)
            u[at] = solve_uphill(square[None], own[None]).ravel()
        return u

    def conditional_rows(self, params: Floats) -> Blocks:
        """Return the rows, with the effects that go with `params[0]` among their offsets."""
        rows, matrix = self.joint.rows, self.joint.matrix
        u = self.predicted(params[0], self.nearest(params[0]))
        effects, offsets = self.joint.scaling(params[0]).times(u), dict(rows.offsets)
        for name in matrix.predictors:
            offsets[name] = offsets.get(name, 0) + matrix.spread(effects, name)[None]
        return MemoryBlocks.from_rows(replace(rows, offsets=offsets, terms=()), _SUMMED_CELLS)

    def mode_near(self, params: Floats) -> Mode:
        """Return the joint likelihood at about the modes of some parameters."""
        return self.joint.at(params, self.predicted(params, self.nearest(params)))

    def moving(self, params: Floats) -> Mask:
        """Tell which parameters are estimated, and finite."""
        moving = np.isfinite(params)
        moving[self.joint.scales][list(self.terms.held)] = False
        for name in self.joint.family.fixed:
            moving[self.layout.slices[name]] = False
        return moving

    def on_boundary(self, best: Solution) -> Floats:
        """Return the parameters with 0 for the scales that the climb has taken to a boundary."""
        joint, params = self.joint, np.array(best.params[0])
        errors = abs(params) * np.sqrt(abs(best.information[0].diagonal()) / joint.row_weight)
        scales, found = params[joint.scales], best.params[0, joint.scales]
        scales[(self.moving(params) & (errors < AT_ZERO))[joint.scales]] = 0
        scales[:] = np.where(joint.scaling(params).at_boundary(), 0, found)
        if np.sum((scales - found) ** 2) * joint.rows.n_rows**0.5 < AT_ZERO**2:
            return params  # So short a move is not worth a pass to measure its loss.
        loss = best.loglik[0] - self.visit(params).expansion.loglik[0]
        return params if loss < _NO_LOSS * joint.row_weight else np.array(best.params[0])


def difference(params: Floats, other: Floats) -> Floats:
    """Subtract parameters. Two infinite thetas do not differ."""
    return np.where(params == other, 0, params - other)


def _distances(known: Floats, params: Floats) -> Floats:
    return np.asarray(np.fmin(abs(difference(known, params)), _FAR).sum(axis=-1))


def overflow_error() -> DataError:
    """Return the error for a fit that ends where the effects have no modes."""
    return DataError("the effects of the groups overflow; check start= and the size of the offsets")
