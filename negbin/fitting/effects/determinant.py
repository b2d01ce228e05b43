"""Laplace's approximation at the modes, h - log det(H) / 2, with its score and its information.

The log-determinant feels a parameter through Lambda, through each row's weight, and through the
modes' motion. One more solve, for the adjoint a, allows for that motion in both derivatives. The
symbols are those of "Laplace's approximation" in docs/method-mixed.md.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import combinations
from operator import add
from typing import NamedTuple, TypeVar

import numpy as np

from negbin.families import Derivatives, Predictors
from negbin.fitting.effects.modes import JointLikelihood, Mode, on_run, pair_values
from negbin.fitting.effects.pattern import PairValues, Tables
from negbin.fitting.effects.system import Elimination, System
from negbin.fitting.rows import Block
from negbin.matrix import Floats, slices_of
from negbin.parallel import cached_property, for_each

_Key = TypeVar("_Key")

# A family's third and fourth derivatives are differences of its second ones, over these steps in
# a predictor: one-sided for the score, and central for the information.
_STEP, _CENTRAL_STEP = 1e-6, 3e-4
# Probes are taken in groups whose products with the rows hold about this many numbers.
_CELLS = 1_000_000
# Crossed levels share probes where one each would take more products than this. The error of a
# trace is then about 1 / (levels sqrt(probes)) of it, and is held to this share.
_MOST_PRODUCTS, _FEWEST_PROBES, _PROBE_ERROR = 2_000_000, 8, 2e-3
# Keeps the odds of a certain zero finite.
_TINY = 1e-12


class Marginal:
    """The approximation at a mode of h + tilt'u, over the effects that `integrated` solves for.

    Attributes
    ----------
    decrement
        Newton's decrement for what `mode.u` lacks of the modes, per unit of weight.
    forms
        Each row's z'Lambda H^-1 Lambda'z, for each pair of predictors.
    covariances
        Each level's block of H^-1, by term.
    by_row, by_factor
        The criterion's derivative in each row's predictors, and in each level's block of Lambda.
    tilt
        The log-determinant's share of its slope in any effects that are not integrated.
    """

    def __init__(self, mode: Mode, integrated: Elimination) -> None:
        joint, scaling, pattern = mode.joint, mode.scaling, integrated.pattern

        def factored(weights: PairValues) -> tuple[Tables, System]:
            if integrated is joint.elimination and weights is mode.weights:
                return mode.gram, mode.system
            gram = pattern.gram(weights)
            return gram, integrated.factor(gram, joint.free, scaling)

        self.mode, self.pattern = mode, pattern
        self.gram, self.system = factored(self.weights)
        inverse = integrated.selected_inverse(self.system)
        self.forms = pattern.row_forms(pattern.scaled(inverse, scaling))
        self.covariances = pattern.level_blocks(inverse)

        c = self._through_weights()
        slope = scaling.times(mode.totals(c), transposed=True)
        self.adjoint = mode.system.solve(mode.gradient - mode.tilt + slope)
        self.decrement = float(mode.gradient @ mode.step) / joint.row_weight
        self.loglik = mode.value + float(mode.counts.loglik[0]) - self.system.logdet / 2
        # The step's effect on the log-determinant is tiny, unless H is all but singular.
        lag = float((self.adjoint - mode.step) @ (mode.gradient * joint.is_integrated))
        self.loglik += self.decrement * joint.row_weight / 2 + min(max(lag, -1), 1)

        self.tilt = mode.tilt
        if integrated is not joint.elimination:
            given = self.system if self.weights is mode.weights else factored(mode.weights)[1]
            net = self._net({name: v.copy() for name, v in c.items()}, given.solve(slope))
            self.tilt = scaling.times(mode.totals(net), transposed=True) * ~joint.is_integrated
        self.by_row = self._net(c, self.adjoint)
        for name, r in mode.derivatives.score.items():
            self.by_row[name] += r[0]
        self.totals = mode.totals(self.by_row)
        self._sum_score(pattern.level_products(self.gram, scaling, inverse))

    @cached_property
    def weights(self) -> PairValues:
        """The rows' weights in the determinant."""
        return self.mode.weights

    @property
    def edf(self) -> float:
        """The effective number of effects, which is the trace of the hat matrix."""
        W = self.weights
        return sum(float(s @ W[pair]) for pair, s in self.forms.items() if pair in W)

    def information(self, directions: Floats, *, hold_weights: bool = False) -> Floats:
        """Return minus the Hessian along some columns, which go by predictor as parameters do.

        The adjoint makes the criterion stationary in the modes. So its second derivatives can be
        taken along straight lines, on which the modes move by their drifts.

        With `hold_weights`, it leaves out how the rows' weights move. For smooths that saves a Z'WZ
        for each direction, and changes the result by about the edf over the number of rows.
        """
        mode, joint, scaling = self.mode, self.mode.joint, self.mode.scaling
        drifts, in_scales = mode.profile.drifts @ directions, directions[joint.scales]
        moved = scaling.times(drifts) + scaling.derivatives(mode.u) @ in_scales
        along = self._with_weights_held if hold_weights else self._with_weights_moving
        information, ZtW_slopes, dW = along(directions, moved)
        information += directions.T @ mode.counts.information[0] @ directions
        for _, _, at, _ in scaling.priors:
            information += drifts[at].T @ drifts[at]
        information -= in_scales.T @ scaling.curvature(self.by_factor) @ in_scales
        # Each of these has a row for each scale, and stands on both sides of the diagonal.
        half = scaling.derivatives(self.adjoint).T @ ZtW_slopes
        half -= scaling.derivatives(self.totals, transposed=True).T @ drifts
        length = len(drifts) if hold_weights else joint.rows.n_rows
        for probes, counts in self._probes(length * len(drifts.T)):
            mixed, squares = self._traces(probes, counts, dW, in_scales)
            half += mixed
            information -= squares / 2
        return np.asarray(information + in_scales.T @ half + half.T @ in_scales)

    # The score

    def _through_weights(self) -> dict[str, Floats]:
        """Return c, the derivative of -log det(H) / 2 in each row's predictors.

        Third derivatives are symmetric, so only the predictors that have terms need be moved.
        """
        mode, joint = self.mode, self.mode.joint
        c = {name: np.zeros(joint.rows.n_rows) for name in mode.derivatives.score}

        def add_run(moved: str, run: tuple[slice, Block]) -> None:
            at = run[0]
            eta = on_run(mode.eta, at)
            eta[moved] = eta[moved] + _STEP
            for (own, name), W in pair_values(joint.run_terms(eta, run)).items():
                if (own, moved) in self.forms:
                    fall = mode.weights[own, name][at] - W
                    c[name][at] += self.forms[own, moved][at] * fall * (0.5 / _STEP)

        for moved in dict.fromkeys(second for _, second in self.forms):
            for_each(partial(add_run, moved), joint.runs)
        return c

    def _net(self, by_row: dict[str, Floats], change: Floats) -> dict[str, Floats]:
        """Take from rows' scores in each predictor, in place, what a change in u would take."""
        moves = self.mode.moves(change)
        for (name, moved), W in self.mode.weights.items():
            for at, _ in self.mode.joint.runs if moved in moves else ():
                by_row[name][at] -= W[at] * moves[moved][at]
        return by_row

    def _sum_score(self, direct: dict[int, Floats]) -> None:
        """Set `score` and `by_factor`, given the `direct` slopes of log det(H) / 2 in Lambda."""
        mode, joint = self.mode, self.mode.joint
        terms = Derivatives(0.0, {name: values[None] for name, values in self.by_row.items()}, {})
        self.score = (joint.summed(terms).score + mode.counts.score)[0]
        self.by_factor: dict[int, Floats] = {}
        for index, _, at, own in mode.scaling.priors:
            jacobian = mode.scaling.jacobians[index]
            net, u, raw, a = (
                values[at].reshape(jacobian.shape[1], -1)
                for values in (self.totals, mode.u, mode.raw_score, self.adjoint)
            )
            slopes = self.by_factor[index] = net[:, None] * u + raw[:, None] * a - direct[index]
            self.score[joint.scales][own] = (jacobian * slopes.sum(axis=2)).sum(axis=(1, 2))

    # The information

    def _with_weights_moving(
        self, directions: Floats, moved: Floats
    ) -> tuple[Floats, Floats, PairValues]:
        """Return J'WJ, Z'WJ and the derivatives of W along J, which holds the predictors' slopes.

        The first W has the family's third and fourth derivatives added.
        """
        mode, joint, names = self.mode, self.mode.joint, self.mode.joint.matrix.predictors
        J = {name: _Slopes.direct(joint, name, directions) for name in mode.eta}
        for name in names:
            J[name] = J[name].added_to(joint.matrix.spread(moved, name).T.copy())
        W, dW = self._higher_derivatives(J)
        JtWJ = np.zeros((len(directions.T),) * 2)
        for a, b in mode.derivatives.information:
            JtWJ[J[a].at, J[b].at] += (block := J[a].values @ (W[a, b] * J[b].values).T)
            if a != b:
                JtWJ[J[b].at, J[a].at] += block.T
        ZtWJ = mode.totals({a: _along(mode.weights, a, J).T for a in names})
        return JtWJ, ZtWJ, dW

    def _higher_derivatives(self, J: Mapping[str, _Slopes]) -> tuple[PairValues, PairValues]:
        """Return the rows' weights in the information, and the derivatives of W along J."""
        mode, names = self.mode, self.mode.joint.matrix.predictors
        thirds, fourths = _differences(mode.joint.information, mode.eta, mode.weights, names)
        W = _contracted(mode.moves(self.adjoint), thirds)
        curved = _contracted(self.forms, fourths)
        W = {pair: mode.weights[pair] + W[pair] + curved[pair] / 2 for pair in W}
        return W, {(a, b): _along(thirds[a], b, J) for a in names for b in names}

    def _with_weights_held(
        self, directions: Floats, moved: Floats
    ) -> tuple[Floats, Floats, PairValues]:
        """Return the same for weights that do not move. The modes' own sums then give them."""
        mode, joint = self.mode, self.mode.joint
        direct, cross = joint.summed(mode.derivatives).information[0], mode.cross() @ directions
        ZtWJ = cross + joint.elimination.pattern.times(mode.gram, moved)
        return directions.T @ direct @ directions + moved.T @ ZtWJ + cross.T @ moved, ZtWJ, {}

    def _probes(self, cells: int) -> Iterator[tuple[Floats, Floats]]:
        """Give groups of probes, and how often each effect's part of their images counts.

        With H = L L', a matrix M = L^-1 dH L^-T has the blocks of an eliminated term on its
        diagonal. So that term's levels can share a probe, and what lies below them is counted
        from above. Very many crossed levels share probes too, with random signs (Hutchinson, 1989).
        """
        parts, n_chain, size = self.pattern.parts, self.pattern.n_chain, len(self.adjoint)
        most, stage = max(_FEWEST_PROBES, _MOST_PRODUCTS // cells), np.zeros(size)
        blocks = []
        for index, part in enumerate(parts):
            needed = max(most, int((part.n_levels * _PROBE_ERROR) ** -2))
            shared = 1 if index < n_chain else min(part.n_levels, needed)
            levels, is_mixed = np.arange(part.n_levels), 1 < shared < part.n_levels
            signs = np.random.default_rng(0).choice([-1, 1], len(levels)) if is_mixed else 1
            block = np.zeros((size, part.width * shared))
            columns = np.arange(part.width)[:, None] * shared + levels % shared
            block[np.arange(size)[part.at].reshape(part.width, -1), columns] = signs
            stage[part.at] = min(index, n_chain)
            blocks.append(block)
        probes = np.hstack(blocks)
        counts = 1 + np.sign(stage[abs(probes).argmax(axis=0)] - stage[:, None])
        for group in slices_of(len(probes.T), max(1, _CELLS // cells)):
            yield probes[:, group], counts[:, group]

    def _traces(
        self, probes: Floats, counts: Floats, dW: PairValues, in_scales: Floats
    ) -> tuple[Floats, Floats]:
        """Return some probes' shares of tr(H^-1 d2H) / 2 in the scales, and of tr(H^-1 dH H^-1 dH).

        The arrays run over the effects, the probes, and the scales or the directions.
        """
        scaling = self.mode.scaling
        Y = self.system.half_solve(probes, transposed=True)
        effects, turned = scaling.times(Y), scaling.derivatives(Y)
        size, count, n_scales = turned.shape
        sides = np.concatenate([effects[:, :, None], turned], axis=2).reshape(size, -1)
        ZtWZ_sides = self.pattern.times(self.gram, sides).reshape(size, count, -1)
        by_scales = np.dot(ZtWZ_sides[:, :, 1:].reshape(size * count, -1), in_scales)
        by_weights = self._moved_gram(dW, effects).reshape(by_scales.shape) if dW else 0.0
        mixed = turned.reshape(size * count, n_scales).T @ (by_weights + by_scales / 2)
        images = scaling.times((by_weights + by_scales).reshape(size, -1), transposed=True)
        turns = scaling.derivatives(ZtWZ_sides[:, :, 0], transposed=True).reshape(size * count, -1)
        images += np.dot(turns, in_scales).reshape(size, -1)
        M = self.system.half_solve(images).reshape(size * count, -1)
        return mixed, M.T @ (counts.reshape(-1, 1) * M)

    def _moved_gram(self, dW: PairValues, effects: Floats) -> Floats:
        """Return Z'dW Z times some columns of effects, for each direction's dW."""
        matrix = self.mode.joint.matrix
        E = {name: matrix.spread(effects, name).T[:, None].copy() for name in matrix.predictors}
        by_row = {a: reduce(add, (dW[a, b] * E[b] for b in E)) for a in E}
        return self.mode.totals({a: v.reshape(-1, v.shape[-1]).T for a, v in by_row.items()})


class ExpectedZeros(Marginal):
    """The same, but the determinant has Fisher's information on whether each count is zero.

    A zero that may be structural has a negative weight, which can make H singular. Its expected
    weight is positive, so this approximation stays bounded.
    """

    @cached_property
    def weights(self) -> PairValues:
        return self._expected(self.mode.eta)

    def _expected(self, eta: Predictors) -> PairValues:
        joint = self.mode.joint
        zero, W = joint.family.zero_terms(eta), joint.information(eta)
        odds, observed = 1 / np.expm1(-np.minimum(zero.value[0], -_TINY)), pair_values(zero)
        residuals = joint.rows.row_weights[0] * np.where(joint.rows.y[0] == 0, 1, -odds)
        return {
            (a, b): W[a, b] + residuals * (odds * zero.score[a][0] * zero.score[b][0] - own)
            for (a, b), own in observed.items()
        }

    @cached_property
    def _slopes(self) -> tuple[dict[str, PairValues], dict[tuple[str, str], PairValues]]:
        """These weights are not a Hessian, so they are differenced in every predictor."""
        return _differences(self._expected, self.mode.eta, self.weights, tuple(self.mode.eta))

    def _trace(self, W: PairValues) -> Floats:
        return np.asarray(sum(s * W[pair] for pair, s in self.forms.items()))

    def _through_weights(self) -> dict[str, Floats]:
        return {name: -self._trace(first) / 2 for name, first in self._slopes[0].items()}

    def _higher_derivatives(self, J: Mapping[str, _Slopes]) -> tuple[PairValues, PairValues]:
        mode, names, (firsts, seconds) = self.mode, self.mode.joint.matrix.predictors, self._slopes
        thirds, _ = _differences(mode.joint.information, mode.eta, mode.weights, names)
        W = _contracted(mode.moves(self.adjoint), thirds)
        W = {pair: mode.weights[pair] + W[pair] + self._trace(seconds[pair]) / 2 for pair in W}
        by_first = {a: {(b, c): firsts[c][a, b] for b, c in W} for a in names}
        return W, {(a, b): _along(by_first[a], b, J) for a in names for b in names}


class _Slopes(NamedTuple):
    """A predictor's derivative along the directions `at`, with shape (directions, rows)."""

    at: slice
    values: Floats

    @classmethod
    def direct(cls, joint: JointLikelihood, name: str, directions: Floats) -> _Slopes:
        """Return what the predictor owes to its own design."""
        own = directions[joint.layout.slices[name]]
        used = np.flatnonzero(own.any(axis=0))
        at = slice(used[0], used[-1] + 1) if len(used) else slice(0)
        return cls(at, joint.rows.design(name).predict(own[:, at].T))

    def added_to(self, values: Floats) -> _Slopes:
        """Add these to slopes along all the directions."""
        values[self.at] += self.values
        return _Slopes(slice(None), values)


def _along(W: PairValues, name: str, J: Mapping[str, _Slopes]) -> Floats:
    """Return a row of each W times J. The predictor `name` has slopes along all the directions."""
    product = W[name, name] * J[name].values
    for other, (at, values) in J.items():
        if other != name and (name, other) in W:
            product[at] += W[name, other] * values
    return product


def _contracted(factors: Mapping[_Key, Floats], W: Mapping[_Key, PairValues]) -> PairValues:
    """Sum some matrices of each row, each times its factor."""
    pairs = next(iter(W.values()))
    return {pair: reduce(add, (f * W[key][pair] for key, f in factors.items())) for pair in pairs}


def _differences(
    weights_at: Callable[[Predictors], PairValues],
    eta: Predictors,
    W: PairValues,
    names: Sequence[str],
) -> tuple[dict[str, PairValues], dict[tuple[str, str], PairValues]]:
    """Return the first and second derivatives of the weights, which are W at `eta`."""
    first: dict[str, PairValues] = {}
    second: dict[tuple[str, str], PairValues] = {}
    for moved in (*combinations(names, 1), *combinations(names, 2)):
        a, b, h = moved[0], moved[-1], _CENTRAL_STEP
        up, down = (weights_at({**eta, **{n: eta[n] + d for n in moved}}) for d in (h, -h))
        bend = {pair: (up[pair] + down[pair] - 2 * W[pair]) / h**2 for pair in W}
        if a == b:
            first[a] = {pair: (up[pair] - down[pair]) / (2 * h) for pair in W}
        else:
            bend = {k: (both - second[a, a][k] - second[b, b][k]) / 2 for k, both in bend.items()}
        second[a, b] = second[b, a] = bend
    return first, second
