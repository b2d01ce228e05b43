"""The modes of the effects given the parameters, by penalised IRLS, and their profile likelihood.

The joint log-likelihood is h = l(X beta + Z Lambda u) - |u|^2 / 2. Let g be its gradient in u, H
minus its Hessian, and C the information between u and the parameters. Then the profile of h has
the score s - C'H^-1 g and the information I - C'H^-1 C, and the modes drift by -H^-1 C for each
unit of the parameters. So the modes follow each step, and one pass often serves an iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.linalg import LinAlgError

from negbin.families import DISPERSION, MEAN, Derivatives, Family, Predictors
from negbin.fitting.effects.pattern import PairValues, Tables
from negbin.fitting.effects.system import EXACT, Elimination, System
from negbin.fitting.effects.terms import Scaling, TermMatrix
from negbin.fitting.irls import accumulate, accumulate_counts, solve_uphill
from negbin.fitting.likelihood import SCALES, Expansion, Layout
from negbin.fitting.rows import Block, add
from negbin.fitting.solver import Objective, Proposal, Stop, maximize
from negbin.matrix import Floats, Mask, equal_slices
from negbin.parallel import cached_property, fold

_Run = TypeVar("_Run", bound=tuple[Any, ...])

# Far from its maximum a level's likelihood is almost straight, and Newton's step would overflow.
_LONGEST_LEVEL_STEP = 2.0
_LONGEST_ROW_STEP = 6.0
# Below this logarithm, a mean is as good as 0.
_VANISHED = -10.0
# A step with no more than this Newton decrement, per unit of weight, is not so long.
_SHORT_STEP = 0.01
# An effect that runs off to infinity stops where its information, per unit of weight, is this.
_LEAST_INFORMATION = 1e-12
# An error in the drifts reaches the information squared, so steps need only a rough solve.
_ROUGH = 1e-4
# The modes are near enough for the profile once the error of their quadratic model is under this
# share of the Newton decrement of the coefficients.
_NEAR_ENOUGH = 0.1
# A pass goes in runs whose columns hold about so many numbers, within bounds on their rows.
_RUN_CELLS, _RUN_ROWS = 600_000, (8_192, 32_768)


@dataclass(frozen=True, eq=False)
class JointLikelihood:
    """The log-likelihood h of the counts and the effects, of which those that are `free` move."""

    family: Family
    rows: Block
    layout: Layout
    elimination: Elimination
    free: Mask
    row_weight: float

    @property
    def matrix(self) -> TermMatrix:
        return self.elimination.pattern.matrix

    @property
    def scales(self) -> slice:
        """Where the scales stand among the parameters."""
        return self.layout.slices.get(SCALES, slice(0, 0))

    @property
    def moves_counts(self) -> bool:
        """Whether the effects reach the family's count terms, which then are taken row by row."""
        return DISPERSION in self.matrix.predictors

    @cached_property
    def coefficients(self) -> slice | None:
        """Under REML, where the mean's coefficients stand among the effects."""
        is_flat = self.matrix.terms[-1].prior is None and self.matrix.rows[-1].codes is None
        return self.matrix.slices[-1] if is_flat else None

    @cached_property
    def is_integrated(self) -> Mask:
        terms = self.matrix.terms
        return np.repeat([term.integrated for term in terms], [term.size for term in terms])

    @cached_property
    def runs(self) -> list[tuple[slice, Block]]:
        """The rows in blocks that stay in cache, without weights, for summing what has them."""
        rows = replace(self.rows, weights=None, terms=())
        width = sum(term.width for term in self.matrix.terms) + self.layout.size
        length = min(max(_RUN_CELLS // width, _RUN_ROWS[0]), _RUN_ROWS[1])
        return [(at, rows.take(at)) for at in equal_slices(rows.n_rows, length)]

    def scaling(self, params: Floats) -> Scaling:
        return self._scalings(tuple(params[self.scales].tolist()))

    @cached_property
    def _scalings(self) -> Callable[[tuple[float, ...]], Scaling]:
        """A step needs the factors at both its ends, several times each."""
        terms = self.matrix.terms
        return lru_cache(maxsize=2)(lambda scales: Scaling(terms, np.array(scales)))

    def run_terms(self, eta: Predictors, run: tuple[slice, Block]) -> Derivatives:
        """Return the weighted derivatives of one of the `runs` at its own `eta`, and their sum."""
        at, y = run[0], run[1].y
        terms = self.family.row_terms(y, eta)
        if self.moves_counts:
            terms = terms.plus(self.family.count_terms(y, eta))
        if self.rows.weights is not None:
            terms = weighted(terms, self.rows.weights[:, at])
        return terms._replace(value=terms.value.sum())

    def derivatives(self, eta: Predictors) -> Derivatives:
        """Return each row's weighted derivatives, and as their `value` the sum over the rows."""
        terms = by_runs(lambda run: self.run_terms(on_run(eta, run[0]), run), self.runs)
        return terms._replace(value=float(terms.value.sum()))

    def information(self, eta: Predictors) -> PairValues:
        """Return each row's weighted information in each pair of predictors."""
        return pair_values(self.derivatives(eta))

    def summed(self, terms: Derivatives) -> Expansion:
        """Turn what `derivatives` gives into derivatives in the parameters, at fixed effects."""

        def of_run(run: tuple[slice, Block]) -> Expansion:
            (at, block), sums = run, Expansion.zeros(1, self.layout.size)
            score = {name: values[:, at] for name, values in terms.score.items()}
            information = {pair: values[:, at] for pair, values in terms.information.items()}
            accumulate(sums, Derivatives(np.zeros((1, 1)), score, information), block, self.layout)
            return sums

        return Expansion(*fold(of_run, self.runs, add))

    def at(self, params: Floats, u: Floats, fixed: Predictors | None = None) -> Mode:
        """Make one pass at some effects. `fixed` may hold the predictors without them."""
        eta = dict(fixed or self.layout.predictors(self.rows, params[None]))
        scaling = self.scaling(params)
        effects = scaling.times(u)
        for name in self.matrix.predictors:
            eta[name] = eta[name] + self.matrix.spread(effects, name)
        terms = self.derivatives(eta)
        return Mode(self, params, scaling, u, eta, terms, pair_values(terms))

    def mode(
        self,
        params: Floats,
        start: Floats,
        *,
        decrement: float | None = None,
        tilt: Floats | float = 0.0,
    ) -> Mode | None:
        """Maximise h + tilt'u, until Newton's `decrement` is this small for each unit of weight.

        Without one, stop as soon as the `profile` is good enough to step on. None means that the
        search failed, or ended where H is not positive definite.
        """
        fixed = self.layout.predictors(self.rows, params[None])
        climb = _Pirls(self, params, fixed, tilt, decrement)
        tol = Stop.tol * self.rows.n_rows**0.5 if decrement is None else decrement**0.5
        found = maximize(climb, start[None], Stop(tol=tol, row_weight=self.row_weight))
        return climb.latest if found.converged[0] and climb.is_concave else None


def on_run(eta: Predictors, at: slice) -> dict[str, Floats]:
    """Return the predictors of some rows."""
    return {name: values[:, at] if values.shape[1] > 1 else values for name, values in eta.items()}


def by_runs(function: Callable[[_Run], Derivatives], runs: Sequence[_Run]) -> Derivatives:
    """Join the derivatives of some runs, each of which begins with the slice of its rows."""
    if len(runs) == 1:
        return function(runs[0])
    joined, shape = Derivatives(0.0, {}, {}), (1, runs[-1][0].stop)

    def of_run(run: _Run) -> list[Floats]:
        terms = function(run)
        pairs: Any = (joined.score, terms.score), (joined.information, terms.information)
        for whole, own in pairs:
            for key, values in own.items():
                whole.setdefault(key, np.empty(shape))[:, run[0]] = values
        return [terms.value]

    return joined._replace(value=np.hstack(fold(of_run, runs, add)))


def weighted(terms: Derivatives, weights: Floats | Mask) -> Derivatives:
    """Multiply each row's value and derivatives by its weight."""
    return Derivatives(
        terms.value * weights,
        {name: values * weights for name, values in terms.score.items()},
        {pair: values * weights for pair, values in terms.information.items()},
    )


def pair_values(terms: Derivatives) -> PairValues:
    """Return the rows' information for each pair of predictors, named in both orders."""
    return {
        names: values[0]
        for pair, values in terms.information.items()
        for names in (pair, pair[::-1])
    }


class Profiled(NamedTuple):
    """The profile of h, Newton's step to the modes, and their derivative in each parameter."""

    expansion: Expansion
    step: Floats
    drifts: Floats


@dataclass(eq=False)
class Mode:
    """The joint likelihood at effects `u`, which are one short Newton step from their modes.

    Attributes
    ----------
    tilt
        A slope in u that is added to h.
    weights
        W, from which H is made. It is the rows' information unless that gives no maximum.
    tolerance
        How closely any conjugate gradients solve for the `profile`.
    near_drifts
        Those of a point nearby, from which they can start.
    """

    joint: JointLikelihood
    params: Floats
    scaling: Scaling
    u: Floats
    eta: Predictors
    derivatives: Derivatives
    weights: PairValues
    tilt: Floats | float = 0.0
    tolerance: float = EXACT
    near_drifts: Floats | None = None

    @property
    def value(self) -> float:
        """The part of h that the effects change."""
        penalised = (self.u[at] for _, _, at, _ in self.scaling.priors)
        return float(self.derivatives.value - sum(u.dot(u) for u in penalised) / 2)

    @cached_property
    def raw_score(self) -> Floats:
        """Z'r: the log-likelihood's gradient in the effects b."""
        return self.totals({name: values[0] for name, values in self.derivatives.score.items()})

    @cached_property
    def gradient(self) -> Floats:
        gradient = self.scaling.times(self.raw_score, transposed=True) + self.tilt
        for _, _, at, _ in self.scaling.priors:
            gradient[at] -= self.u[at]
        return gradient

    @cached_property
    def gram(self) -> Tables:
        return self.joint.elimination.pattern.gram(self.weights)

    @cached_property
    def system(self) -> System:
        return self.factor(self.joint.free)

    @cached_property
    def step(self) -> Floats:
        """Newton's step to the modes."""
        return self.system.solve(self.gradient, _ROUGH)

    @cached_property
    def counts(self) -> Expansion:
        """The family's count terms, unless they are among the `derivatives`."""
        joint, sums = self.joint, Expansion.zeros(1, self.joint.layout.size)
        if not joint.moves_counts:
            accumulate_counts(sums, joint.family, self.eta, joint.rows, joint.layout)
        return sums

    @cached_property
    def profile(self) -> Profiled:
        return self.profile_over(self.system)

    def totals(self, by_row: Predictors) -> Floats:
        """Return Z'v, summed over the predictors."""
        matrix = self.joint.matrix
        first, *others = (matrix.sums(by_row[name], name) for name in matrix.predictors)
        return sum(others, first)

    def moves(self, change: Floats) -> dict[str, Floats]:
        """Return how a change in u moves each predictor."""
        matrix, change = self.joint.matrix, self.scaling.times(change)
        return {name: matrix.spread(change, name) for name in matrix.predictors}

    def factor(self, free: Mask) -> System:
        """Factor H, with enough on its diagonal that no level's step can be very long."""
        joint, factors, least = self.joint, self.scaling.factors, np.zeros(len(self.u))
        for index, at in enumerate(joint.matrix.slices):
            if joint.matrix.rows[index].codes is not None:
                least[at] = abs(factors[index]).max() if index in factors else 1
        least *= abs(self.gradient) / _LONGEST_LEVEL_STEP
        least += _LEAST_INFORMATION * joint.row_weight
        return joint.elimination.factor(self.gram, free, self.scaling, least)

    def profile_over(self, system: System) -> Profiled:
        """Profile out the effects that a system leaves free.

        A scale counts as the coefficient of the column Z dG Z'r, for its derivative dG of the
        effects' covariance. That gives the modes' drift exactly.
        """
        joint, scaling, scales = self.joint, self.scaling, self.joint.scales
        loglik, score, information = add(joint.summed(self.derivatives), self.counts)
        cross = self.cross()
        if len(scaling.scales):
            # Z'r is small at the modes, beside what the last step to them takes from it.
            step, pattern = self.step, joint.elimination.pattern
            raw = self.raw_score - pattern.times(self.gram, scaling.times(step)[:, None])[:, 0]
            turns = scaling.derivatives(raw, transposed=True)
            columns = scaling.derivatives(self.u + step) + scaling.times(turns)
            cross[:, scales] = pattern.times(self.gram, columns)
            information[0, scales] = columns.T @ cross
            information[0, :, scales] = information[0, scales].T
        sides = np.concatenate([self.gradient[:, None], scaling.times(cross, transposed=True)], 1)
        near = self.near_drifts
        guess = None if near is None else np.concatenate([self.step[:, None], -near], 1)
        solved = system.solve(sides, self.tolerance, guess)
        products = sides.T @ solved
        products = (products + products.T) / 2
        drifts = -solved[:, 1:]
        if len(scaling.scales):
            drifts[:, scales] += turns
        loglik = loglik + self.value + products[0, 0] / 2
        expansion = Expansion(loglik, score - products[0, 1:], information - products[1:, 1:])
        return Profiled(expansion, solved[:, 0], drifts)

    def cross(self) -> Floats:
        """Return the information between the effects b and the predictors' own parameters."""
        joint, matrix = self.joint, self.joint.matrix
        cross = np.zeros((len(self.u), joint.layout.size))
        if at := joint.coefficients:  # X is among the terms, so Z'WX is in Z'WZ.
            units = np.eye(len(self.u), at.stop - at.start, -at.start)
            cross[:, joint.layout.slices[MEAN]] = joint.elimination.pattern.times(self.gram, units)
        for (own, other), W in pair_values(self.derivatives).items():
            if own in matrix.predictors and not (at and other == MEAN):
                design = joint.rows.matrices.get(other)
                sums = matrix.cross(design, W, own) if design else matrix.sums(W[:, None], own)
                cross[:, joint.layout.slices[other]] += sums
        return cross


@dataclass(eq=False)
class _Pirls(Objective):
    """The objective of the effects alone. `JointLikelihood.mode` describes the fields."""

    joint: JointLikelihood
    params: Floats
    fixed: Predictors
    tilt: Floats | float
    goal: float | None
    latest: Mode = field(init=False)
    is_concave: bool = field(init=False)

    def propose(self, point: Floats) -> Proposal:
        vars(self).pop("latest", None)  # Its rows are freed before the next are made.
        mode = self.latest = self.joint.at(self.params, point[0].copy(), self.fixed)
        mode.tilt, mode.tolerance = self.tilt, _ROUGH if self.goal is None else EXACT
        step = self._uphill()
        decrement = float(mode.gradient @ step)
        if self.goal is None or decrement > _SHORT_STEP * self.joint.row_weight:
            moves = mode.moves(step)
            if (reach := max(abs(each).max() for each in moves.values())) > _LONGEST_ROW_STEP:
                step = step / max(1, *(self._excess(*each) for each in moves.items()))
            if self.goal is None and reach < 1 and decrement * reach <= self._allowed_error():
                decrement = 0.0
        value = mode.value + np.add.reduce(self.tilt * mode.u)
        return Proposal(np.array([value]), step[None], np.array([decrement]), np.zeros(1))

    def _excess(self, name: str, moves: Floats) -> float:
        """Return how many times too long a predictor's moves are.

        A zero whose mean has vanished no longer bears on the fit. It may fall as far as it likes,
        as it does where a curve dives, and may rise freely until its mean comes back.
        """
        depth = (_VANISHED - self.latest.eta[name]).clip(0) * (self.joint.rows.y == 0)
        depth *= name == MEAN
        lengths = np.where(depth > 0, moves, abs(moves))
        return float((lengths / (depth + _LONGEST_ROW_STEP)).max())

    def _uphill(self) -> Floats:
        try:
            self.is_concave = True
            return self._step()
        except LinAlgError:  # Away from their maximum, most families need not be concave.
            own = {(a, b): abs(W) for (a, b), W in self.latest.weights.items() if a == b}
            self.latest, self.is_concave = replace(self.latest, weights=own), False
        try:
            return self._step()
        except LinAlgError:  # The pass has overflowed, and the solver will step back.
            return np.full(len(self.latest.u), np.nan)

    def _step(self) -> Floats:
        return self.latest.profile.step if self.goal is None else self.latest.step

    def _allowed_error(self) -> float:
        _, score, information = self.latest.profile.expansion
        part = self.joint.layout.slices[MEAN]
        step = solve_uphill(information[:, part, part], score[:, part, None])
        return _NEAR_ENOUGH * float(score[0, part] @ step[0, :, 0])
