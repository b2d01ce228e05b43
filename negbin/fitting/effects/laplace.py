"""Laplace's approximation to the marginal likelihood: h - log det(H) / 2 at the modes.

The score is exact. The log-determinant feels a parameter through each row's weight, by z'H^-1 z
times a third derivative, and through the modes' motion, which takes one more solve. The steps use
the profile's information, with the average information for the scales (Gilmour, Thompson and
Cullis, 1995) and a secant correction (Dennis, Gay and Welsch, 1981). The information that is
reported comes from differences of the score.

Under REML the mean's coefficients are one more term, which has no prior and is integrated. Its
effects are what the coefficients among the parameters still lack.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from negbin.families import MEAN, Derivatives, Predictors
from negbin.fitting.effects.criterion import Climb, Criterion, Final, Visit, overflow_error
from negbin.fitting.effects.modes import Mode, pair_values
from negbin.fitting.effects.pattern import PairValues, Pattern
from negbin.fitting.effects.system import Elimination, System
from negbin.fitting.effects.terms import Scaling
from negbin.fitting.irls import solve_uphill
from negbin.fitting.likelihood import Expansion
from negbin.fitting.rows import Block
from negbin.fitting.solver import Solution
from negbin.matrix import Floats, Mask
from negbin.parallel import cached_property, for_each

# The modes are sought to this Newton decrement. What is left is allowed for to first order.
_ROUGH, _NEAR, _EXACT = 1e-2, 1e-8, 1e-14
# It may be this share of the last step's, so long as it is under this share of the next one's.
_SHARE_OF_STEP, _SHARE_OF_GAIN = 1e-6, 0.05
# The more rows, the less the information changes over a last step of a given length.
_TOL_A_ROW, _FEW_ROWS, _ROUGHEST_TOL = 2e-9, 500, 3e-5
# Third derivatives are differences of second ones, over this step in a predictor.
_PREDICTOR_STEP = 1e-6
# The score is differenced over this share of a standard error, or of a unit of the predictors.
_SCORE_STEP = 1e-4
# On so many rows, an information on the coefficients that is within this share can be mended.
_MANY_ROWS, _GOOD_ENOUGH = 10_000, 0.03
# The approximation leaves out about one part in this many of the information of a smooth's fit.
_MANY_ROWS_AN_EFFECT = 1_000
_MOST_TILTS = 50
# After a longer step in a scale or log(theta), what the last point taught is forgotten.
_LOCAL = 0.5
# In squared standard errors: a step under the first is rounding, and the information holds over
# a step under the second.
_TOO_SHORT, _SAME_INFORMATION = 1e-12, 1e-5
_MOST_REFINEMENTS = 4
# What keeps a singular factor from being inverted.
_ROUNDING, _TINY = 1e-14, 1e-100
# An information that misjudges a step by more than this share is found by differences instead.
_TRUSTED = 0.3
# Where a mode flattens and splits in two, as a zero part's can, the approximation rises without
# bound. It is taken to have failed once a conditional variance is this many times the prior's,
# or under REML once the variance of the mean's predictor is this large.
_FLAT_MODE = 10.0


class LogDeterminant(NamedTuple):
    """Minus half the log-determinant of H, with its derivatives at fixed effects b.

    Attributes
    ----------
    by_row, by_factor
        Its derivative in each row's predictors, and in each level's block of Lambda, by term.
    covariances
        Each level's block of H^-1, by term.
    edf
        The effective number of effects: the trace of the hat matrix.
    """

    value: float
    by_row: dict[str, Floats]
    by_factor: dict[int, Floats]
    covariances: dict[int, Floats]
    edf: float


class Marginal(NamedTuple):
    """The criterion and its score at one point.

    Attributes
    ----------
    step, decrement
        What `mode.u` lacks of the modes, and Newton's decrement for that per unit of weight.
    by_row, by_factor
        As for the `determinant`, but of the whole criterion, with the modes free to move.
    """

    mode: Mode
    determinant: LogDeterminant
    loglik: float
    score: Floats
    step: Floats
    decrement: float
    tilt: Floats | float
    by_row: dict[str, Floats]
    by_factor: dict[int, Floats]


@dataclass(eq=False)
class Laplace(Criterion):
    """The marginal likelihood, or the restricted one.

    Attributes
    ----------
    metric
        The problem's: how far a change in the parameters moves the predictors.
    constant
        What integrating effects without a prior adds, whatever the parameters.
    """

    metric: Floats = field(kw_only=True)
    constant: float = field(kw_only=True, default=0.0)
    _last: tuple[Floats, System] | None = field(default=None, init=False, repr=False)
    _visited: Marginal | None = field(default=None, init=False, repr=False)

    passes = 6

    @property
    def least_tol(self) -> float:
        return min(_TOL_A_ROW * (self.joint.rows.n_rows + _FEW_ROWS), _ROUGHEST_TOL)

    def evaluate(self, params: Floats, near: Visit | None) -> Visit | None:
        """Seek the modes only as closely as the step that is likely to follow needs."""
        weight, decrement = self.joint.row_weight, _ROUGH
        if near:
            decrement = min(_ROUGH, _NEAR + _SHARE_OF_STEP * _length(near, params) / weight)
        visit = self._visit(params, near, decrement)
        left = self._visited.decrement if self._visited else decrement
        if visit and left > 2 * _NEAR and left * weight > _SHARE_OF_GAIN * self._gain(visit):
            return self._visit(params, replace(visit, secant=None), _NEAR)
        return visit

    def _gain(self, visit: Visit) -> float:
        """Return a Newton decrement that counts only what is sure to be moved."""
        if not visit.secant:
            return 0.0
        (score, approximate, _), moving = visit.secant, self._differenced(visit.params)
        moving[self.layout.beta.stop :] = False
        gains = score[moving] ** 2 / abs(approximate.diagonal()[moving])
        return float(gains.max(initial=0))

    def _visit(self, params: Floats, near: Visit | None, decrement: float) -> Visit | None:
        if not (found := self._marginal(params, near, decrement)):
            return None
        self._visited = found
        mode, score, drifts = found.mode, found.score, found.mode.profile.drifts
        modes, approximate = mode.u + found.step, self._approximate_information(found)
        correction, is_trusted = self._correction(params, score, approximate, near)
        secant, information = (score, approximate, correction), approximate + correction
        if coefficients := self.joint.coefficients:
            # Any coefficients give the same criterion, so this only leads them to their modes.
            covariance = found.determinant.covariances[len(self.terms.members)][:, :, 0]
            pulls = np.linalg.solve(covariance, drifts[coefficients]).T
            score = score - pulls @ modes[coefficients]
            information = information + pulls @ drifts[coefficients]
        expansion = Expansion(np.array([found.loglik]), score[None], information[None])
        visit = Visit(params, expansion, modes, drifts, found.tilt, secant)
        if self._is_flat(found):
            # A score of zero ends the climb here.
            return replace(
                visit, expansion=expansion._replace(score=0 * score[None]), is_sound=False
            )
        is_higher = near is not None and found.loglik > near.expansion.loglik[0]
        return self._with_exact_information(visit) if is_higher and not is_trusted else visit

    def _is_flat(self, found: Marginal) -> bool:
        """Tell whether h is too flat at its mode for the approximation to mean anything."""
        for index, covariance in found.determinant.covariances.items():
            if index in found.mode.scaling.factors:
                variance = covariance.diagonal().max()
            elif index == len(self.terms.members):  # The mean square error of the predictor.
                beta = self.layout.slices[MEAN]
                variance = (self.metric[beta, beta] * covariance[:, :, 0]).sum()
            else:
                continue
            if not variance < _FLAT_MODE:
                return True
        return False

    def refine(self, best: Solution, climb: Climb) -> Solution:
        for _ in range(_MOST_REFINEMENTS):
            near = self.nearest(params := best.params[0])
            visit = near if near and self._is_close(near, params) else self.visit(params)
            if not (visit.secant and visit.is_sound) or self._has_many_rows_an_effect:
                break
            self.visits = [visit := self._with_exact_information(visit)]
            if best.converged[0]:
                steps = best.iterations - 1
                best = climb(visit.params[None], hold_theta=not np.isfinite(visit.params).all())
                best = best._replace(iterations=steps + best.iterations)
            best = best._replace(information=visit.expansion.information)
            if not best.converged[0] or self._is_close(visit, best.params[0]):
                break
        params = self.on_boundary(best)
        if not (found := self._marginal(params, self.nearest(params), _NEAR)):
            raise overflow_error()
        best.converged[0] &= visit.is_sound
        self.final = self._final(found)._replace(is_settled=visit.is_sound)
        return best._replace(params=params[None], loglik=np.array([found.loglik]))

    def _marginal(self, params: Floats, near: Visit | None, decrement: float) -> Marginal | None:
        """Find the modes, and the criterion there.

        Effects that are not integrated maximise the criterion, as coefficients do, and not h. So h
        is tilted by the log-determinant's slope in them, until that slope settles.
        """
        if self._has_just_found(params, decrement):
            return self._visited
        self._visited = None  # Its rows are freed before the next are made.
        u, tilt = self.predicted(params, near), near.tilt if near else 0.0
        rate, last_gap = 1.0, None
        for _ in range(_MOST_TILTS):
            earlier = (
                self._last[1] if self._last and self._is_local(params, self._last[0]) else None
            )
            mode = self.joint.mode(params, u, decrement=decrement, earlier=earlier, tilt=tilt)
            if not mode.is_reached:
                return None
            self._last = params, mode.system
            found = self._at_mode(mode, tilt)
            if self._integrated is self.joint.elimination:
                return found
            gap = np.asarray(found.tilt - tilt)
            shift = mode.system.solve(gap)
            if (left := float(gap @ shift) / self.joint.row_weight) <= decrement:
                return found._replace(decrement=max(found.decrement, left))
            if last_gap is not None:  # Aitken's acceleration, which also damps any swinging.
                change = gap - last_gap
                solved = mode.system.solve(change)
                rate = float(np.clip(-rate * (last_gap @ solved) / (change @ solved), 0.05, 20))
            u, tilt, last_gap = mode.u + found.step + rate * shift, tilt + rate * gap, gap
        return None

    def _has_just_found(self, params: Floats, decrement: float) -> bool:
        last = self._visited
        return bool(last and last.decrement <= decrement and (last.mode.params == params).all())

    def _at_mode(self, mode: Mode, tilt: Floats | float) -> Marginal:
        joint, scaling = self.joint, mode.scaling
        system, determinant = self._log_determinant(mode)
        slope = scaling.times(mode.totals(determinant.by_row), transposed=True)
        sides = np.array([mode.gradient + tilt, mode.gradient + slope]).T
        step, adjoint = mode.system.solve(sides).T
        loglik = mode.value + mode.counts.loglik[0] + determinant.value + self.constant
        loglik += sides[:, 0] @ step / 2
        # The last step's effect on the log-determinant is tiny, unless H is all but singular.
        loglik += min(max((adjoint - step) @ (mode.gradient * self._is_integrated), -1), 1)
        by_row = _net_of(mode, determinant.by_row, adjoint)
        by_row = {name: r[0] + by_row.get(name, 0) for name, r in mode.derivatives.score.items()}
        terms = Derivatives(0.0, {name: values[None] for name, values in by_row.items()}, {})
        score = (joint.summed(terms).score + mode.counts.score)[0]
        by_factor, totals = {}, mode.totals(by_row)
        for index, _, at, own in scaling.priors:
            jacobian = scaling.jacobians[index]
            net, u, raw, v = (
                values[at].reshape(jacobian.shape[1], -1)
                for values in (totals, mode.u, mode.raw_score, adjoint)
            )
            by_factor[index] = net[:, None] * u + raw[:, None] * v + determinant.by_factor[index]
            score[joint.scales][own] = (jacobian * by_factor[index].sum(axis=2)).sum(axis=(1, 2))
        if self.joint.coefficients:
            score[self.layout.slices[MEAN]] = 0
        if system is not mode.system:
            net = _net_of(mode, determinant.by_row, system.solve(slope))
            tilt = scaling.times(mode.totals(net), transposed=True) * ~self._is_integrated
        left = float(sides[:, 0] @ step) / joint.row_weight
        return Marginal(
            mode, determinant, float(loglik), score, step, left, tilt, by_row, by_factor
        )

    def _log_determinant(self, mode: Mode) -> tuple[System, LogDeterminant]:
        elimination, scaling = self._integrated, mode.scaling
        pattern, gram, system = elimination.pattern, mode.gram, mode.system
        if elimination is not self.joint.elimination:
            gram = pattern.gram(mode.weights)
            system = elimination.factor(pattern.penalised(gram, scaling), self.joint.free)
        inverse = elimination.selected_inverse(system)
        forms = pattern.row_forms(pattern.scaled(inverse, scaling))
        by_factor = {
            k: -slope for k, slope in pattern.level_products(gram, scaling, inverse).items()
        }
        edf = sum(
            float(s @ mode.weights[pair]) for pair, s in forms.items() if pair in mode.weights
        )
        by_row, covariances = self._through_weights(mode, forms), pattern.level_blocks(inverse)
        return system, LogDeterminant(-system.logdet / 2, by_row, by_factor, covariances, edf)

    def _through_weights(self, mode: Mode, forms: PairValues) -> dict[str, Floats]:
        """Return the derivative of minus half of each row's sum of s W, in each predictor.

        Third derivatives are symmetric, so only the predictors that have terms need be moved.
        """
        slopes = {name: np.zeros(self.joint.rows.n_rows) for name in mode.derivatives.score}

        def add_run(eta: Predictors, moved: str, run: tuple[slice, Block]) -> None:
            at = run[0]
            for (own, name), W in pair_values(self.joint.run_terms(eta, run)).items():
                if (own, moved) in forms:
                    fall = mode.weights[own, name][at] - W
                    slopes[name][at] += forms[own, moved][at] * fall * (0.5 / _PREDICTOR_STEP)

        for moved in dict.fromkeys(second for _, second in forms):
            eta = {**mode.eta, moved: mode.eta[moved] + _PREDICTOR_STEP}
            for_each(partial(add_run, eta, moved), self.joint.runs)
        return slopes

    def _approximate_information(self, found: Marginal) -> Floats:
        mode, scales = found.mode, self.joint.scales
        _, score, information = mode.profile.expansion
        information = np.array(information[0])
        information[scales] /= 2
        information[:, scales] = information[scales].T
        information[scales, scales] += _bending(mode.scaling, found.by_factor)
        if self.layout.has_theta:
            # Near the Poisson limit the log-determinant is a line in 1 / theta. Far from it, where
            # each effect costs half of log(theta), it is a line in that.
            theta = self.layout.log_theta
            slope = found.score[theta] - score[0, theta]
            share = min(max(1 + 2 * slope / (found.determinant.edf + _TINY), 0), 1)
            information[theta, theta] += slope * share
        if self.joint.coefficients:
            information[self.layout.slices[MEAN]] = information[:, self.layout.slices[MEAN]] = 0
        return information

    def _correction(
        self, params: Floats, score: Floats, approximate: Floats, near: Visit | None
    ) -> tuple[Floats, bool]:
        """Change the last correction as little as will explain the change in the score.

        Also tell whether that change was small enough for the outcome to be trusted.
        """
        if not (near and near.secant and self._is_local(params, near.params)):
            return np.zeros(approximate.shape), True
        last_score, last_approximate, correction = near.secant
        moving = self._differenced(params)
        step = np.where(moving, params - near.params, 0)
        information = (approximate + last_approximate) / 2 + correction
        expected = information @ step * moving
        residual, length = (last_score - score) * moving - expected, expected @ step
        if not abs(length) > _TOO_SHORT * self.joint.row_weight:
            return correction, True
        solved = solve_uphill(
            information[np.ix_(moving, moving)][None], residual[None, moving, None]
        )
        if not residual[moving] @ solved[0, :, 0] < _TRUSTED**2 * length:
            return correction, False
        half = np.outer(residual - expected * (residual @ step) / (2 * length), expected) / length
        return correction + half + half.T, True

    def _with_exact_information(self, visit: Visit) -> Visit:
        """Difference the score, along directions that whiten the approximate information.

        On many rows, those of the coefficients after the first are tried all together. Where that
        shows the approximation to be good, it only has its diagonal mended (Hutchinson, 1989).
        """
        assert visit.secant is not None
        (score, approximate, correction), weight = visit.secant, self.joint.row_weight
        moving = self._differenced(visit.params)
        block, sizes = np.ix_(moving, moving), np.sqrt(self.metric.diagonal()[moving])
        scaled = approximate[block] / weight / np.outer(sizes, sizes)
        root = np.linalg.cholesky(_absolute(scaled) + self.metric[block] / np.outer(sizes, sizes))
        root *= sizes[:, None]
        whitener = np.linalg.inv(root)

        def error(direction: Floats) -> Floats:
            params, step = visit.params.copy(), direction @ whitener
            params[moving] += _SCORE_STEP * step
            there = self._marginal(params, visit, _EXACT)
            slope = (score - there.score)[moving] / _SCORE_STEP if there else np.nan * step
            return np.asarray(whitener @ (slope - approximate[block] @ step))

        errors, units = np.zeros(root.shape), np.eye(len(root))
        slopes = np.arange(1, np.count_nonzero(moving[: self.joint.scales.start]))
        is_known, own = np.zeros(len(root), dtype=bool), np.zeros(len(root))
        if self.joint.rows.n_rows > _MANY_ROWS and len(slopes) > 1:
            signs = np.random.default_rng(0).choice([-1, 1], len(slopes)) @ units[slopes]
            own = signs * error(signs)
            is_known[slopes] = abs(own).max() < _GOOD_ENOUGH * weight
        for index in np.flatnonzero(~is_known):
            errors[index] = error(units[index])
        errors[is_known] = errors[:, is_known].T + np.diag(own)[is_known]
        exact = np.zeros(approximate.shape)
        exact[block] = root @ (errors + errors.T) @ root.T / 2
        information = visit.expansion.information + (exact - correction)
        expansion = visit.expansion._replace(information=information)
        return replace(visit, expansion=expansion, secant=(score, approximate, exact))

    def _final(self, found: Marginal) -> Final:
        mode, level_scores = found.mode, {}
        for index, _, _, own in mode.scaling.priors:
            slopes = np.tensordot(mode.scaling.jacobians[index], found.by_factor[index])
            level_scores[index] = np.zeros((self.layout.size, slopes.shape[1]))
            level_scores[index][self.joint.scales][own] = slopes
        system = mode.system
        if coefficients := self.joint.coefficients:
            system = mode.factor(self.joint.free & (np.arange(len(mode.u)) < coefficients.start))
        profile = mode.profile_over(system)._replace(step=found.step)
        return Final(mode, system, profile, found.by_row, level_scores)

    def _is_local(self, params: Floats, other: Floats) -> bool:
        """Tell whether two points have much the same scales and theta."""
        scales, change = self.joint.scales, np.where(params == other, 0, abs(params - other))
        change[scales] /= abs(params[scales]) + abs(other[scales]) + _LOCAL
        return bool(change[scales.start :].max(initial=0) < _LOCAL / 2)

    def _is_close(self, visit: Visit, params: Floats) -> bool:
        reach = max(_SAME_INFORMATION, 4 * self.joint.rows.n_rows * self.least_tol**2)
        return _length(visit, params) < reach * self.joint.row_weight

    def _differenced(self, params: Floats) -> Mask:
        """Tell in which of the parameters the information is not known exactly."""
        moving = self.moving(params)
        moving[self.layout.slices[MEAN]] &= not self.joint.coefficients
        return moving

    @property
    def _has_many_rows_an_effect(self) -> bool:
        """Whether smooths have so many rows that the approximate information is as good."""
        rows, size = self.joint.rows, self.joint.matrix.size
        is_dense = all(term.codes is None for term in rows.terms)
        return is_dense and rows.n_rows > _MANY_ROWS_AN_EFFECT * max(size, 10)

    @cached_property
    def _is_integrated(self) -> Mask:
        terms = self.joint.matrix.terms
        return np.repeat([term.integrated for term in terms], [term.size for term in terms])

    @cached_property
    def _integrated(self) -> Elimination:
        """The equations of the effects that are integrated, if they are not all of them."""
        matrix = self.joint.matrix
        members = [index for index, term in enumerate(matrix.terms) if term.integrated]
        if len(members) == len(matrix.terms):
            return self.joint.elimination
        return Elimination(Pattern.from_matrix(matrix, members))


def _length(visit: Visit, params: Floats) -> float:
    """Return the square of the distance from a visit, in standard errors."""
    step = np.where(params == visit.params, 0, params - visit.params)
    return float(np.fmin(abs(step @ visit.expansion.information[0] @ step), np.inf))


def _net_of(mode: Mode, by_row: dict[str, Floats], change: Floats) -> dict[str, Floats]:
    """Return rows' scores in each predictor, less what a change in u takes from them."""
    net, moves = dict(by_row), mode.moves(change)
    for (name, moved), W in mode.weights.items():
        if moved in moves:
            net[name] = net[name] - W * moves[moved]
    return net


def _bending(scaling: Scaling, by_factor: dict[int, Floats]) -> Floats:
    """Return the curvature that comes of a covariance's being a square in its scales.

    It vanishes at an inner maximum, and is all that there is at a variance of 0.
    """
    bending = np.zeros((len(scaling.scales),) * 2)
    for index, _, _, own in scaling.priors:
        factor, jacobian = scaling.factors[index], scaling.jacobians[index]
        square = factor.T @ factor
        square += (_ROUNDING * square.trace() + _TINY) * np.eye(len(square))
        slope = by_factor[index].sum(axis=2) @ np.linalg.solve(square, factor.T)
        bending[own, own] = np.einsum("aij,bij->ab", jacobian, slope @ jacobian)
    return _absolute((bending + bending.T) / 2)


def _absolute(symmetric: Floats) -> Floats:
    values, vectors = np.linalg.eigh(np.where(np.isfinite(symmetric), symmetric, 0))
    return np.asarray(vectors * abs(values) @ vectors.T)
