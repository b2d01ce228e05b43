"""Laplace's approximation at the modes, h - log det(H) / 2, with its score and its information.

The log-determinant feels a parameter through Lambda, through each row's weight, and through the
modes' motion. One more solve, for the adjoint a, allows for that motion in both derivatives. The
symbols are those of "Laplace's approximation" in docs/method-mixed.md.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from negbin.families import Derivatives, Predictors
from negbin.fitting.effects.modes import Mode, pair_values
from negbin.fitting.effects.pattern import PairValues
from negbin.fitting.effects.system import Elimination
from negbin.fitting.rows import Block
from negbin.matrix import Floats, Mask, slices_of
from negbin.parallel import for_each

# A family's third and fourth derivatives are differences of its second ones, over these steps in
# a predictor: one-sided for the score, and central for the information.
_STEP, _CENTRAL_STEP = 1e-6, 3e-4
# Probes are taken in groups whose products with the rows hold about this many numbers.
_CELLS = 1_000_000
# Crossed levels share probes where one each would take more products than this, but no fewer.
_MOST_PRODUCTS, _FEWEST_PROBES = 2_000_000, 8


class Marginal:
    """The approximation at a mode of h + tilt'u, over the effects that `integrated` solves for.

    Attributes
    ----------
    step, decrement
        What `mode.u` lacks of the modes, and Newton's decrement for that per unit of weight.
    forms
        Each row's z'Lambda H^-1 Lambda'z, for each pair of predictors.
    covariances
        Each level's block of H^-1, by term.
    by_row, by_factor
        The criterion's derivative in each row's predictors, and in each level's block of Lambda.
    tilt
        The log-determinant's share of its slope in any effects that are not integrated.
    """

    def __init__(self, mode: Mode, integrated: Elimination, tilt: Floats | float) -> None:
        joint, scaling, pattern = mode.joint, mode.scaling, integrated.pattern
        self.mode, self.pattern, self.system, gram = mode, pattern, mode.system, mode.gram
        if integrated is not joint.elimination:
            gram = pattern.gram(mode.weights)
            self.system = integrated.factor(pattern.penalised(gram, scaling), joint.free)
        inverse = integrated.selected_inverse(self.system)
        self.forms = pattern.row_forms(pattern.scaled(inverse, scaling))
        self.covariances = pattern.level_blocks(inverse)

        c = self._through_weights()
        slope = scaling.times(mode.totals(c), transposed=True)
        sides = np.array([mode.gradient + tilt, mode.gradient + slope]).T
        self.step, self.adjoint = mode.system.solve(sides).T
        self.decrement = float(sides[:, 0] @ self.step) / joint.row_weight
        self.loglik = mode.value + float(mode.counts.loglik[0]) - self.system.logdet / 2
        # The step's effect on the log-determinant is tiny, unless H is all but singular.
        lag = float((self.adjoint - self.step) @ (mode.gradient * joint.is_integrated))
        self.loglik += self.decrement * joint.row_weight / 2 + min(max(lag, -1), 1)

        self.moves = mode.moves(self.adjoint)
        net = self._net(c, self.moves)
        self.by_row = {name: r[0] + net[name] for name, r in mode.derivatives.score.items()}
        self.totals = mode.totals(self.by_row)
        self._sum_score(pattern.level_products(gram, scaling, inverse))
        if self.system is not mode.system:
            net = self._net(c, mode.moves(self.system.solve(slope)))
            tilt = scaling.times(mode.totals(net), transposed=True) * ~joint.is_integrated
        self.tilt = tilt

    @property
    def edf(self) -> float:
        """The effective number of effects, which is the trace of the hat matrix."""
        W = self.mode.weights
        return sum(float(s @ W[pair]) for pair, s in self.forms.items() if pair in W)

    def information(self, moving: Mask) -> Floats:
        """Return minus the Hessian in some of the parameters.

        The adjoint makes the criterion stationary in the modes. So its second derivatives can be
        taken along straight lines, on which the modes move by their drifts.
        """
        mode, joint, scaling = self.mode, self.mode.joint, self.mode.scaling
        units = np.eye(len(moving))[:, moving]
        drifts, in_scales = mode.profile.drifts @ units, units[joint.scales]
        moved = scaling.times(drifts) + scaling.derivatives(mode.u) @ in_scales
        J = {
            name: joint.rows.design(name).predict(units[joint.layout.slices[name]].T)
            for name in mode.eta
        }
        for name in joint.matrix.predictors:
            J[name] += joint.matrix.spread(moved, name).T
        W, dW = self._higher_derivatives(J)

        information = units.T @ mode.counts.information[0] @ units
        for name, product in _times(W, J).items():
            information += product @ J[name].T
        for _, _, at, _ in scaling.priors:
            information += drifts[at].T @ drifts[at]
        information -= in_scales.T @ scaling.curvature(self.by_factor) @ in_scales
        # Each of these has a row for each scale, and stands on both sides of the diagonal.
        pulls = mode.totals({name: v.T for name, v in _times(mode.weights, J).items()})
        half = scaling.derivatives(self.adjoint).T @ pulls
        half -= scaling.derivatives(self.totals, transposed=True).T @ drifts
        for probes, counts in self._probes(len(drifts.T)):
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

        def add_run(eta: Predictors, moved: str, run: tuple[slice, Block]) -> None:
            at = run[0]
            for (own, name), W in pair_values(joint.run_terms(eta, run)).items():
                if (own, moved) in self.forms:
                    fall = mode.weights[own, name][at] - W
                    c[name][at] += self.forms[own, moved][at] * fall * (0.5 / _STEP)

        for moved in dict.fromkeys(second for _, second in self.forms):
            eta = {**mode.eta, moved: mode.eta[moved] + _STEP}
            for_each(partial(add_run, eta, moved), joint.runs)
        return c

    def _net(self, by_row: Predictors, moves: Predictors) -> dict[str, Floats]:
        """Return rows' scores in each predictor, less what some moves of these take from them."""
        taken = _times(self.mode.weights, moves)
        return {name: values - taken.get(name, 0) for name, values in by_row.items()}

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

    def _higher_derivatives(self, J: Predictors) -> tuple[PairValues, PairValues]:
        """Return the rows' weights in the information, and the derivatives of W along J."""
        mode, names = self.mode, self.mode.joint.matrix.predictors
        thirds, fourths = {}, {}
        for name in names:
            thirds[name], fourths[name] = self._differences({name})
        W = dict(mode.weights)
        for name, third in thirds.items():
            W = {pair: values + self.moves[name] * third[pair] for pair, values in W.items()}
        for (a, b), s in self.forms.items():
            fourth = fourths[a]
            if a != b:
                both = self._differences({a, b})[1]
                fourth = {pair: (both[pair] - fourth[pair] - fourths[b][pair]) / 2 for pair in W}
            W = {pair: values + s * fourth[pair] / 2 for pair, values in W.items()}
        dW = {(a, b): v for a in names for b, v in _times(thirds[a], J, names).items()}
        return W, dW

    def _differences(self, moved: Collection[str]) -> tuple[PairValues, PairValues]:
        """Return the first and second derivatives of W, as some predictors move together."""
        mode, h = self.mode, _CENTRAL_STEP
        up, down = (
            pair_values(mode.joint.derivatives({**mode.eta, **{n: mode.eta[n] + d for n in moved}}))
            for d in (h, -h)
        )
        first = {pair: (up[pair] - down[pair]) / (2 * h) for pair in up}
        return first, {k: (up[k] + down[k] - 2 * W) / h**2 for k, W in mode.weights.items()}

    def _probes(self, n_directions: int) -> Iterator[tuple[Floats, Floats]]:
        """Give groups of probes, and how often each effect's part of their images counts.

        With H = L L', a matrix M = L^-1 dH L^-T has the blocks of an eliminated term on its
        diagonal. So that term's levels can share a probe, and what lies below them is counted
        from above. Very many crossed levels share probes too, with random signs (Hutchinson, 1989).
        """
        parts, n_chain, size = self.pattern.parts, self.pattern.n_chain, len(self.step)
        cells = self.mode.joint.rows.n_rows * n_directions
        most, stage = max(_FEWEST_PROBES, _MOST_PRODUCTS // cells), np.zeros(size)
        blocks = []
        for index, part in enumerate(parts):
            shared = 1 if index < n_chain else min(part.n_levels, most)
            levels = np.arange(part.n_levels)
            signs = np.random.default_rng(0).choice([-1, 1], len(levels)) if shared > 1 else 1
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
        mode, joint, scaling = self.mode, self.mode.joint, self.mode.scaling
        Y = self.system.half_solve(probes, transposed=True)
        effects, turned = scaling.times(Y), scaling.derivatives(Y)
        size, count, n_scales = turned.shape
        E = {n: joint.matrix.spread(effects, n).T[:, None].copy() for n in joint.matrix.predictors}
        by_row = {n: v.reshape(-1, joint.rows.n_rows).T for n, v in _times(dW, E).items()}
        by_weights = mode.totals(by_row).reshape(size, count, -1)
        sides = np.concatenate([effects[:, :, None], turned], axis=2).reshape(size, -1)
        pulled = joint.elimination.pattern.times(mode.gram, sides).reshape(size, count, -1)
        by_scales = np.dot(pulled[:, :, 1:].reshape(size * count, -1), in_scales)
        by_weights = by_weights.reshape(by_scales.shape)
        mixed = turned.reshape(size * count, n_scales).T @ (by_weights + by_scales / 2)
        images = scaling.times((by_weights + by_scales).reshape(size, -1), transposed=True)
        turns = scaling.derivatives(pulled[:, :, 0], transposed=True).reshape(size * count, -1)
        images += np.dot(turns, in_scales).reshape(size, -1)
        M = self.system.half_solve(images).reshape(size * count, -1)
        return mixed, M.T @ (counts.reshape(-1, 1) * M)


def _times(
    W: PairValues, moves: Predictors, names: Collection[str] | None = None
) -> dict[str, Floats]:
    """Multiply each row's matrix W by the moves of its predictors. Keep the rows `names`."""
    products: dict[str, Floats] = {}
    for (name, moved), values in W.items():
        if moved in moves and (names is None or name in names):
            product = values * moves[moved]
            products[name] = products[name] + product if name in products else product
    return products
