"""The solver: Newton steps with a line search, for several responses at once."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from negbin.matrix import Floats, Indices, Mask

# The log-likelihood's own rounding, as a share of it.
_RELATIVE_NOISE = 1e-12
# A decrement this small that has stopped falling fast has met rounding, or a flat edge.
_STALLED = 1e-9
# Newton's steps shrink quadratically. Once a step is this share of the one before, and is within
# `tol` over this share, the step after it would be under `tol`.
_FAST = 1e-2
# The information is not taken again after the last step, so it is off by as much as that moves.
_LARGEST_LAST_MOVE = 1e-6
# A step that overshoots is cut to this share.
_SHRINK = 0.25
# No climb gains more than a few times the Newton decrement, which is twice the predicted gain.
_MOST_GAIN = 4


class Proposal(NamedTuple):
    """What an objective knows at a point, with a leading axis of responses."""

    loglik: Floats
    step: Floats
    decrement: Floats
    information: Floats


class Objective(Protocol):
    """Something to climb. It may do so in coordinates of its own, called points.

    A subclass that has one response, and climbs in its parameters, need only `propose`.
    """

    def propose(self, point: Floats) -> Proposal: ...

    def to_point(self, params: Floats) -> Floats:
        return params

    def to_params(self, point: Floats) -> Floats:
        return point

    def largest_move(self, point: Floats, step: Floats) -> Floats:
        """Return the most by which any one parameter's step moves any row's predictor."""
        return np.full(len(point), np.inf)

    def responses(self, members: Indices) -> Objective:
        return self


@dataclass(frozen=True)
class Stop:
    """When to stop.

    Attributes
    ----------
    maxiter
        The most steps to take.
    tol
        Stop once the linear predictors have about this far left to move, which is a Newton
        decrement of tol^2 for each row. The step that was last proposed is still taken.
    n_rows, row_weight
        The number of rows and their mean weight, which set the scale of the log-likelihood.
    noise
        A smaller loss of log-likelihood, per unit of weight, is rounding and not overshooting.
    most_cuts
        Give up on a step that still overshoots after it has been cut so many times.
    is_refined
        Whether the information will be taken again after the last step.
    """

    maxiter: int = 200
    tol: float = 1e-8
    n_rows: float = 1
    row_weight: float = 1
    noise: float = 1e-7
    most_cuts: int = 19
    is_refined: bool = False

    @property
    def same_peak(self) -> float:
        """A gain in log-likelihood under this is the same peak reached again."""
        return self.noise * self.row_weight

    @property
    def small_decrement(self) -> float:
        """The decrement of a step that moves the predictors by about `tol`."""
        return self.row_weight * self.n_rows * self.tol**2

    @property
    def near_decrement(self) -> float:
        """The largest decrement of a step that may be the last because the next would be small."""
        return self.row_weight * self.n_rows * max(self.tol, self.last_move) ** 2

    @property
    def last_move(self) -> float:
        """The most that a last step may move a predictor, and leave the errors right to `tol`.

        A standard error is about 2 / sqrt(n_rows), and its relative change is under the move.
        If the errors are found afresh, it is enough that Newton's step squares the distance left.
        """
        if self.is_refined:
            return math.sqrt(self.tol)
        return min(self.tol * math.sqrt(self.n_rows) / 2, self.tol / _FAST, _LARGEST_LAST_MOVE)


class Iterate(NamedTuple):
    """A point that the solver accepted."""

    loglik: float
    decrement: float
    params: Floats


class Solution(NamedTuple):
    """Where the solver stopped, with a leading axis of responses."""

    params: Floats
    loglik: Floats
    decrement: Floats
    information: Floats
    converged: Mask
    iterations: Indices

    def take(self, members: Indices) -> Solution:
        """Return the solutions of some responses."""
        return Solution._make(values[members] for values in self)

    def put(self, members: Indices, other: Solution) -> None:
        """Overwrite the solutions of some responses."""
        for values, new in zip(self, other, strict=True):
            values[members] = new


def maximize(
    objective: Objective,
    start: Floats,
    stop: Stop,
    *,
    rival: Floats | None = None,
    history: list[Iterate] | None = None,
) -> Solution:
    """Climb from each row of `start` to a local maximum.

    A response leaves the batch when it is done, or plainly cannot beat the log-likelihood of
    its `rival`. The steps of a lone response are appended to `history`.
    """
    point = objective.to_point(start)
    climbs, solution = _Climbs(objective, stop, point, objective.propose(point)), None
    near = max(stop.near_decrement, stop.row_weight * _STALLED)
    safe_passes = min(stop.maxiter, stop.most_cuts) if rival is None else 0
    while True:
        # Most passes can end no climb, and one comparison shows that.
        if climbs.passes >= safe_passes or not _all(climbs.here.decrement > near):
            converged = climbs.have_converged()
            is_done = converged if _all(converged) else converged | climbs.are_hopeless(rival)
            if np.count_nonzero(is_done):
                if solution is None:
                    solution = climbs.solution(converged)
                else:
                    solution.put(climbs.members, climbs.solution(converged))
                if _all(is_done):
                    break
                climbs.keep(np.flatnonzero(~is_done))
        climbs.advance()
    if history is not None:
        history += climbs.history()
    return solution


class _Climbs:
    """The state of the responses that are still climbing.

    Attributes
    ----------
    members
        Their places among all the responses.
    point, here
        Where each stands, and what the objective proposes there.
    previous
        The decrement at the point before; NaN at the start.
    cuts, undone
        How often each one's present step has been cut, and how many of its passes were in vain.
    """

    def __init__(self, objective: Objective, stop: Stop, point: Floats, here: Proposal) -> None:
        self.objective, self.stop, self.passes = objective, stop, 0
        self.members, self.point, self.here = np.arange(len(point)), point, here
        self.previous = here.decrement * np.nan
        self.cuts, self.undone = np.zeros((2, len(point)), np.intp)
        self._trail = [(here.loglik, here.decrement, point)] if len(point) == 1 else []

    def advance(self) -> None:
        """Try each step. One that lowers the likelihood is undone, and is shorter next time."""
        here, trial = self.here, self.point + self.here.step
        there = self.objective.propose(trial)
        noise = _RELATIVE_NOISE * abs(here.loglik) + self.stop.same_peak
        better = (there.loglik >= here.loglik - noise) & np.isfinite(there.decrement)
        if _all(better):
            self.previous = here.decrement
            self.cuts.fill(0)
            if self._trail:
                self._trail.append((there.loglik, there.decrement, trial))
        else:
            for new, old in zip((trial, *there), (self.point, *here), strict=True):
                new[~better] = old[~better]
            there.step[~better] *= _SHRINK
            self.previous = np.where(better, here.decrement, self.previous)
            self.cuts, self.undone = np.where(better, 0, self.cuts + 1), self.undone + ~better
        self.point, self.here, self.passes = trial, there, self.passes + 1

    def have_converged(self) -> Mask:
        """Tell whose step is small enough, or has stalled, or will be followed by a small one."""
        decrement, stop = self.here.decrement, self.stop
        converged = decrement <= stop.small_decrement
        if _all(converged):
            return converged
        rate = decrement / self.previous
        is_fast = ~(converged | (rate > _FAST**2)) & (decrement <= stop.near_decrement)
        if np.count_nonzero(is_fast):
            move = self.objective.largest_move(self.point, self.here.step)
            converged |= is_fast & (move <= stop.last_move)
        return converged | ((decrement <= stop.row_weight * _STALLED) & (rate > 0.1))

    def are_hopeless(self, rival: Floats | None) -> Mask:
        """Tell which have run out of steps, can find no way up, or cannot reach their rival."""
        stop = self.stop
        hopeless = (self.passes - self.undone >= stop.maxiter) | (self.cuts > stop.most_cuts)
        hopeless |= np.isnan(self.here.decrement)  # The start has overflowed.
        if rival is not None:
            hopeless |= self.here.loglik + _MOST_GAIN * self.here.decrement < rival[self.members]
        return hopeless

    def solution(self, converged: Mask) -> Solution:
        """Return where each stands, after a last step if it has converged."""
        loglik, step, decrement, information = self.here
        point = np.where(converged[:, None], self.point + step, self.point)
        params, steps = self.objective.to_params(point), self.passes - self.undone + converged
        return Solution(params, loglik, decrement, information, converged, steps)

    def keep(self, going: Indices) -> None:
        """Go on with only some of the responses."""
        self.objective = self.objective.responses(going)
        self.here = Proposal._make(values[going] for values in self.here)
        self.members, self.point = self.members[going], self.point[going]
        self.cuts, self.undone = self.cuts[going], self.undone[going]
        self.previous = self.previous[going]

    def history(self) -> list[Iterate]:
        """Return the points that a lone response has passed through."""
        if not self._trail:
            return []
        logliks, decrements, points = map(np.concatenate, zip(*self._trail, strict=True))
        params = self.objective.to_params(points)
        return list(map(Iterate, logliks.tolist(), decrements.tolist(), params))


def _all(mask: Mask) -> bool:
    """Do as `mask.all()` does, in a quarter of its time on a short vector."""
    return bool(np.count_nonzero(mask) == len(mask))
