"""The modes of the effects given the parameters, by penalised IRLS, and their profile likelihood.

The joint log-likelihood is h = l(X beta + Z Lambda u) - |u|^2 / 2. Let g be its gradient in u, H
minus its Hessian, and C the information between u and the parameters. Then the profile of h has
the score s - C'H^-1 g and the information I - C'H^-1 C, and the modes drift by -H^-1 C for each
unit of the parameters. So the modes follow each step, and one pass often serves an iteration.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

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
# An earlier factor of H serves while each step leaves no more than this share of the decrement.
# More is put up with where a new one would cost more than a pass, as it does past so many effects.
_CHORD_RATE, _COSTLY_CHORD_RATE, _COSTLY_SIZE = 1e-3, 0.1, 25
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
        if self.rows.weights is None:
            return Derivatives(float(terms.value.sum()), terms.score, terms.information)
        weights = self.rows.weights[:, at]
        return Derivatives(
            float(terms.value[0] @ weights[0]),
            {name: weights * values for name, values in terms.score.items()},
            {pair: weights * values for pair, values in terms.information.items()},
        )

    def derivatives(self, eta: Predictors) -> Derivatives:
        """Return each row's weighted derivatives, and as their `value` the sum over the rows."""
        if len(self.runs) == 1:
            return self.run_terms(eta, self.runs[0])
        joined = Derivatives(0.0, {}, {})

        def of_run(run: tuple[slice, Block]) -> float:
            terms = self.run_terms(on_run(eta, run[0]), run)
            pairs: Any = (joined.score, terms.score), (joined.information, terms.information)
            for whole, own in pairs:
                for key, values in own.items():
                    whole.setdefault(key, np.empty(self.rows.y.shape))[:, run[0]] = values
            return float(terms.value)

        return joined._replace(value=fold(of_run, self.runs, add))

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

    def at(
        self, params: Floats, scaling: Scaling, u: Floats, fixed: Predictors | None = None
    ) -> Mode:
        """Make one pass at some effects. `fixed` may hold the predictors without them."""
        eta = dict(fixed or self.layout.predictors(self.rows, params[None]))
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
        earlier: System | None = None,
        tilt: Floats | float = 0.0,
    ) -> Mode:
        """Maximise h + tilt'u, until Newton's `decrement` is this small for each unit of weight.

        Without one, stop as soon as the `profile` is good enough to step on. The steps use an
        `earlier` factor of H for as long as it serves.
        """
        fixed = self.layout.predictors(self.rows, params[None])
        climb = _Pirls(self, params, self.scaling(params), fixed, tilt, decrement, earlier)
        tol = Stop.tol * self.rows.n_rows**0.5 if decrement is None else decrement**0.5
        found = maximize(climb, start[None], Stop(tol=tol, row_weight=self.row_weight))
        climb.latest.is_reached &= bool(found.converged[0])
        return climb.latest


def on_run(eta: Predictors, at: slice) -> dict[str, Floats]:
    """Return the predictors of some rows."""
    return {name: values[:, at] if values.shape[1] > 1 else values for name, values in eta.items()}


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
    is_reached
        False if the search failed, or ended where H is not positive definite.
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
    is_reached: bool = True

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
        tables = joint.elimination.pattern.penalised(self.gram, self.scaling)
        return joint.elimination.factor(tables, free, least + _LEAST_INFORMATION * joint.row_weight)

    def profile_over(self, system: System) -> Profiled:
        """Profile out the effects that a system leaves free.

        A scale counts as the coefficient of the column Z dG Z'r, for its derivative dG of the
        effects' covariance. That gives the modes' drift exactly.
        """
        joint, scaling, scales = self.joint, self.scaling, self.joint.scales
        loglik, score, information = add(joint.summed(self.derivatives), self.counts)
        cross = self._cross()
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

    def _cross(self) -> Floats:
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
    scaling: Scaling
    fixed: Predictors
    tilt: Floats | float
    goal: float | None
    earlier: System | None
    previous: float = np.inf
    latest: Mode = field(init=False)

    def propose(self, point: Floats) -> Proposal:
        vars(self).pop("latest", None)  # Its rows are freed before the next are made.
        mode = self.latest = self.joint.at(self.params, self.scaling, point[0].copy(), self.fixed)
        mode.tilt, mode.tolerance = self.tilt, _ROUGH if self.goal is None else EXACT
        step = self._uphill()
        decrement = self.previous = float(mode.gradient @ step)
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
            return self._step()
        except LinAlgError:  # Away from their maximum, most families need not be concave.
            own = {(a, b): abs(W) for (a, b), W in self.latest.weights.items() if a == b}
            self.latest, self.earlier = replace(self.latest, weights=own, is_reached=False), None
        try:
            return self._step()
        except LinAlgError:  # The pass has overflowed, and the solver will step back.
            return np.full(len(self.latest.u), np.nan)

    def _step(self) -> Floats:
        if self.goal is None:
            return self.latest.profile.step
        if self.earlier:
            step = self.earlier.solve(gradient := self.latest.gradient)
            is_costly = len(self.earlier.rest) > _COSTLY_SIZE
            enough = self.previous * (_COSTLY_CHORD_RATE if is_costly else _CHORD_RATE)
            if self.goal * self.joint.row_weight < gradient @ step < enough:
                return step
        self.earlier = self.latest.system
        return self.latest.step

    def _allowed_error(self) -> float:
        _, score, information = self.latest.profile.expansion
        part = self.joint.layout.slices[MEAN]
        step = solve_uphill(information[:, part, part], score[:, part, None])
        return _NEAR_ENOUGH * float(score[0, part] @ step[0, :, 0])
