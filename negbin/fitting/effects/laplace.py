"""The marginal likelihood by Laplace's approximation, and the steps that climb it.

Long steps use the profile's information, with the average information for the scales (Gilmour,
Thompson and Cullis, 1995). Short ones are Newton's, and their information is what is reported.

Under REML the mean's coefficients are one more term, which has no prior and is integrated. Its
effects are what the coefficients among the parameters still lack.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np
from numpy.linalg import LinAlgError
from scipy.linalg import eigh

from negbin.families import DISPERSION, MEAN
from negbin.fitting.effects.criterion import (
    Climb,
    Criterion,
    Final,
    Visit,
    difference,
    overflow_error,
)
from negbin.fitting.effects.determinant import ExpectedZeros, Marginal
from negbin.fitting.effects.modes import Mode
from negbin.fitting.effects.pattern import Pattern
from negbin.fitting.effects.system import Elimination
from negbin.fitting.effects.terms import Scaling
from negbin.fitting.irls import solve_uphill
from negbin.fitting.likelihood import Expansion
from negbin.fitting.solver import Solution
from negbin.matrix import Floats, Mask
from negbin.parallel import cached_property

# The modes are sought to a Newton decrement that is this share of the last step's, and at most this
# for each effect. They are sought again if the next step's decrement turns out to be smaller.
_SHARE_OF_STEP, _ROUGH = 1e-3, 1e-3
# Holding the weights leaves out less than one part in the number of rows for each column of the
# smooths. Past the first of these that is good enough for a step, and past the second to report.
_FEW_ROWS, _MANY_ROWS = 5, 1_000
# Up to so many columns, steps with the weights held save less than the exact pass that must follow.
_MANY_COLUMNS = 50
# After a step of under this squared length in standard errors, a climb of smooths is all but over.
_NEARLY_LAST = 0.3
_MOST_TILTS = 50
# The information is exact in the coefficients while their columns hold so many numbers. Past that
# a few directions stand for all, unless they show that the approximation is off by over this share.
_MOST_SLOPES, _FEW_DIRECTIONS, _SMALL_MEND = 2_000_000, 10, 0.014
# A quadratic model holds over a step that moves no parameter further than this. A scale's move
# is measured against its size, or if it is small against this one.
_LOCAL, _SMALL_SCALE = 0.25, 0.25
# On more rows, the information changes less over the last step, which no pass follows. That step
# may be (rows / this)^2 standard errors, between two bounds.
_LAST_STEP_ROWS, _LAST_STEPS = 60_000, (3e-5, 5e-3)
# What the log-determinant adds to the information holds over a move of (rows / this)^2, to a limit.
_STEADY_ROWS, _STEADY = 300_000, 3e-3
# A random term's scales have at least this information, per unit of weight. It keeps rounding from
# moving those that no row bears on, as a separated level's.
_LEAST_INFORMATION = 1e-8
# What keeps a singular factor from being inverted.
_ROUNDING, _TINY = 1e-14, 1e-100
# Where a mode flattens and splits in two, as a zero part's can, the approximation rises without
# bound. It is taken to have failed once a conditional variance is this many times the prior's,
# or under REML once the variance of the mean's predictor, given the effects, is this large.
_FLAT_MODE = 10.0


class _Information(Enum):
    """How much of the criterion's curvature is found, from the cheapest to the dearest."""

    APPROXIMATE = auto()
    WEIGHTS_HELD = auto()
    EXACT = auto()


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
    _latest: Marginal | None = field(default=None, init=False, repr=False)
    _correction: tuple[Floats, Floats] | None = field(default=None, init=False, repr=False)

    passes = 6
    most_cuts = 8  # A step that is still too long then has met a jump of the modes.

    @property
    def least_tol(self) -> float:
        """A likelihood that may level off is followed further, for `find_plateau` to see that."""
        n_rows = self.joint.rows.n_rows
        is_peaked = self.joint.family.is_concave and DISPERSION not in self.joint.rows.matrices
        last_step = np.clip((n_rows / _LAST_STEP_ROWS) ** 2 if is_peaked else 0, *_LAST_STEPS)
        return float(last_step / n_rows**0.5)

    def evaluate(self, params: Floats, near: Visit | None) -> Visit | None:
        """Seek the modes only as closely as the step that is likely to follow needs."""
        length = _length(near, params) / self.joint.row_weight if near else np.inf
        goal = min(_ROUGH * self.joint.matrix.size, _SHARE_OF_STEP * length)
        is_short = near is not None and self._distance(params, near.params) < _LOCAL
        kind = self._after_short_step(length) if is_short else _Information.APPROXIMATE
        visit = self._visit(params, near, goal, kind)
        left = self._latest.decrement if self._latest else 0.0
        if visit and left > 3 * self._near and left > self._gain(visit):
            visit = self._visit(params, visit, 0.0, kind)
        if visit and not visit.is_sound and not (near and near.is_sound and is_short):
            # Only a climb that creeps up to a breakdown may end there. A leap is taken back.
            return replace(visit, expansion=visit.expansion._replace(loglik=np.array([-np.inf])))
        return visit

    def refine(self, best: Solution, climb: Climb) -> Solution:
        params = self.on_boundary(best)
        visit = self.nearest(params)
        if not (visit and self._serves(visit, params)):
            visit = self._visit(params, visit, 0.0, self._reported)
        if not (visit and (found := self._latest)):
            raise overflow_error()
        best.converged[0] &= visit.is_sound
        self.final = self._final(found, params, self.predicted(params, visit), visit.is_sound)
        loglik, score, information = visit.expansion
        loglik = loglik + score @ difference(params, visit.params) / 2
        return best._replace(params=params[None], loglik=loglik, information=information)

    def mode_near(self, params: Floats) -> Mode:
        if self._latest and self._distance(params, self._latest.mode.params) < _STEADY:
            return self._latest.mode
        return super().mode_near(params)

    def _serves(self, visit: Visit, params: Floats) -> bool:
        """Tell whether the latest point is exact, and no more than a last step from `params`."""
        if not (self._latest and self._latest.mode.params is visit.params and visit.is_exact):
            return False
        left = _length(visit, params) / self.joint.row_weight + self._latest.decrement
        return left < 4 * self._near and self._distance(params, visit.params) < _STEADY

    def _gain(self, visit: Visit) -> float:
        """Return a Newton decrement that counts only what is sure to be moved."""
        (_, score, information), moving = visit.expansion, self._outer(visit.params)
        moving[self.layout.beta.stop :] = False
        gains = score[0, moving] ** 2 / abs(information[0].diagonal()[moving])
        return float(gains.max(initial=0)) / self.joint.row_weight

    def _visit(
        self, params: Floats, near: Visit | None, goal: float, kind: _Information
    ) -> Visit | None:
        found = self._latest = self._marginal(params, near, max(goal, self._near))
        if not found:
            return None
        mode, score, drifts = found.mode, found.score.copy(), found.mode.profile.drifts
        modes, is_sound = mode.u + mode.step, not self._is_flat(found)
        if kind is _Information.APPROXIMATE or not is_sound:
            information = self._approximate_information(found)
        else:
            information = self._newton_information(found, kind)
        random = self.joint.scales.start + np.flatnonzero(mode.scaling.is_random)
        information[random, random] += _LEAST_INFORMATION * self.joint.row_weight
        del found.forms  # They have a value for each row, and have now served.
        if coefficients := self.joint.coefficients:
            # Any coefficients give the same criterion, so this only leads them to their modes.
            beta = self.layout.slices[MEAN]
            score[beta] = information[beta] = information[:, beta] = 0
            covariance = found.covariances[len(self.terms.members)][:, :, 0]
            cross = np.linalg.solve(covariance, drifts[coefficients]).T
            score -= cross @ modes[coefficients]
            information += cross @ drifts[coefficients]
        # A score of zero ends the climb where the approximation has failed.
        loglik = np.array([found.loglik + self.constant])
        expansion = Expansion(loglik, score[None] * is_sound, information[None])
        is_exact = is_sound and kind is self._reported
        return Visit(mode.params, expansion, modes, drifts, found.tilt, is_exact, is_sound)

    def _is_flat(self, found: Marginal) -> bool:
        """Tell whether h is too flat at its mode for the approximation to mean anything."""
        joint, mode, beta = self.joint, found.mode, self.layout.slices[MEAN]
        variances = (found.covariances[index].diagonal() for index in mode.scaling.factors)
        if not all(each.max() < _FLAT_MODE for each in variances):
            return True
        if joint.family.is_concave or not joint.coefficients:
            return False
        metric, covariance = self.metric[beta, beta], found.covariances[len(self.terms.members)]
        if np.vdot(metric, covariance) < _FLAT_MODE:
            return False
        # Loose effects, such as a curve over a run of zeros, also leave the predictor in doubt.
        given_effects = joint.summed(mode.derivatives).information[0, beta, beta]
        return not np.vdot(metric, np.linalg.pinv(given_effects)) < _FLAT_MODE

    def _marginal(self, params: Floats, near: Visit | None, decrement: float) -> Marginal | None:
        """Find the modes, and the criterion there.

        Effects that are not integrated maximise the criterion, as coefficients do, and not h. So h
        is tilted by the log-determinant's slope in them, until that slope settles.
        """
        self._latest = None  # That frees the last rows.
        u, tilt = self.predicted(params, near), near.tilt if near else 0.0
        approximation = ExpectedZeros if self.terms.expects_zeros else Marginal
        rate, last_gap = 1.0, None
        for _ in range(_MOST_TILTS):
            if not (mode := self.joint.mode(params, u, decrement=decrement, tilt=tilt)):
                return None
            try:
                found = approximation(mode, self._integrated)
            except LinAlgError:
                return None
            if self._integrated is self.joint.elimination:
                return found
            shift = mode.system.solve(gap := np.asarray(found.tilt - tilt))
            found.decrement = max(found.decrement, gap @ shift / self.joint.row_weight)
            if found.decrement <= decrement:
                return found
            if last_gap is not None:  # Aitken's acceleration, which also damps any swinging.
                solved = mode.system.solve(change := gap - last_gap)
                rate = float(np.clip(-rate * (last_gap @ solved) / (change @ solved), 0.05, 20))
            u, tilt, last_gap = mode.u + mode.step + rate * shift, tilt + rate * gap, gap
        return None

    def _newton_information(self, found: Marginal, kind: _Information) -> Floats:
        params, profile = found.mode.params, found.mode.profile.expansion.information[0]
        reach = min((self.joint.rows.n_rows / _STEADY_ROWS) ** 2, _STEADY)
        # Smooths have too few effects for the log-determinant's part to be steady.
        known = None if self._rows_a_column else self._correction
        if not (known and self._distance(params, known[0]) < reach):
            outer, exact = self._outer(params), profile.copy()
            width = np.count_nonzero(outer[self.layout.slices[MEAN]])
            is_wide = width > max(_MOST_SLOPES / self.joint.rows.n_rows, _FEW_DIRECTIONS)
            if is_wide and (mended := self._mended_in(_FEW_DIRECTIONS, found)) is not None:
                exact = mended
            elif outer.any():
                axes, is_held = np.eye(len(outer))[:, outer], kind is _Information.WEIGHTS_HELD
                exact[outer[:, None] & outer] = found.information(axes, hold_weights=is_held).flat
                exact = self._with_theta_bending(exact, found) if is_held else exact
            known = self._correction = params, exact - profile
        return np.asarray(profile + known[1])

    def _mended_in(self, count: int, found: Marginal) -> Floats | None:
        """Mend the approximate information in `count` combinations of many coefficients.

        Those that the effects leave least known need it most. The others have their mean for one
        more direction, and are all scaled as it is. None means that all need mending.
        """
        beta, information = self.layout.slices[MEAN], self._approximate_information(found)
        axes, outer = np.eye(len(information)), self._outer(found.mode.params)
        axes[beta, beta] = eigh(information[beta, beta], self.metric[beta, beta])[1]
        others, turned = np.arange(beta.start + count, beta.stop), axes.T @ information @ axes
        outer[others] = False
        directions = np.insert(axes[:, outer], count, axes[:, others].mean(axis=1), axis=1)
        exact, few = found.information(directions), directions.T[: count + 1]
        ratios = exact.diagonal()[: count + 1] / np.vecdot(few @ information, few)
        if abs(ratios - 1).max() > _SMALL_MEND:
            return None
        turned[others, others] *= ratios[count]
        turned[np.ix_(outer, outer)] = np.delete(np.delete(exact, count, 0), count, 1)
        return np.asarray(np.linalg.solve(axes.T, np.linalg.solve(axes.T, turned).T))

    def _approximate_information(self, found: Marginal) -> Floats:
        mode, scales = found.mode, self.joint.scales
        information = np.array(mode.profile.expansion.information[0])
        information[scales] /= 2
        information[:, scales] = information[scales].T
        information[scales, scales] += _bending(mode.scaling, found.by_factor)
        return self._with_theta_bending(information, found)

    def _with_theta_bending(self, information: Floats, found: Marginal) -> Floats:
        """Add an estimate of the log-determinant's curvature in log(theta).

        Near the Poisson limit it is a line in 1 / theta. Far from that, where each effect costs
        half of log(theta), it is a line in the logarithm.
        """
        if self.layout.has_theta:
            theta = self.layout.log_theta
            slope = found.score[theta] - found.mode.profile.expansion.score[0, theta]
            share = min(max(1 + 2 * slope / (found.edf + _TINY), 0), 1)
            information[theta, theta] += slope * share
        return information

    def _final(self, found: Marginal, params: Floats, u: Floats, is_sound: bool) -> Final:
        mode, level_scores = found.mode, {}
        for index, _, _, own in mode.scaling.priors:
            slopes = np.tensordot(mode.scaling.jacobians[index], found.by_factor[index])
            level_scores[index] = np.zeros((self.layout.size, slopes.shape[1]))
            level_scores[index][self.joint.scales][own] = slopes
        system, profile = mode.system, mode.profile
        if coefficients := self.joint.coefficients:
            system = mode.factor(self.joint.free & (np.arange(len(mode.u)) < coefficients.start))
            profile = mode.profile_over(system)
        profile, mode = profile._replace(step=u - mode.u), replace(mode, params=params)
        return Final(mode, system, profile, found.by_row, level_scores, is_settled=is_sound)

    def _distance(self, params: Floats, other: Floats) -> float:
        """Return how far apart two points are: in a predictor, or as a share of a scale."""
        scales, change = self.joint.scales, difference(params, other)
        change[scales] /= abs(params[scales]) + abs(other[scales]) + 2 * self._small_scale
        return float(np.fmin((change @ self.metric @ change) ** 0.5, np.inf))

    @cached_property
    def _small_scale(self) -> float:
        """The criterion bends near the least scale that a term's rows can tell from 0."""
        levels = (term.n_levels for term in self.terms.members if term.prior)
        return min(_SMALL_SCALE, (min(levels, default=np.inf) / self.joint.rows.n_rows) ** 0.5)

    @cached_property
    def _near(self) -> float:
        """The Newton decrement of the modes, or of the parameters, at which a climb ends."""
        return self.least_tol**2 * self.joint.rows.n_rows

    def _outer(self, params: Floats) -> Mask:
        """Tell which of the parameters are estimated, and not integrated out."""
        moving = self.moving(params)
        moving[self.layout.slices[MEAN]] &= not self.joint.coefficients
        return moving

    def _after_short_step(self, length: float) -> _Information:
        """Choose the information that follows a step of this squared length, in standard errors."""
        if self._rows_a_column > _MANY_ROWS:  # The average information needs fewer steps there.
            return self._reported if length < _NEARLY_LAST else _Information.APPROXIMATE
        if self._rows_a_column > _FEW_ROWS and self.joint.matrix.size > _MANY_COLUMNS:
            return _Information.WEIGHTS_HELD
        return _Information.EXACT

    @cached_property
    def _reported(self) -> _Information:
        return _Information.WEIGHTS_HELD if self._rows_a_column > _MANY_ROWS else _Information.EXACT

    @property
    def _rows_a_column(self) -> float:
        """The number of rows for each column of the terms if they are all smooths, or else 0."""
        rows, size = self.joint.rows, self.joint.matrix.size
        return all(term.codes is None for term in rows.terms) * rows.n_rows / max(size, 10)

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
    step = difference(params, visit.params)
    return float(np.fmin(abs(step @ visit.expansion.information[0] @ step), np.inf))


def _bending(scaling: Scaling, by_factor: dict[int, Floats]) -> Floats:
    """Return the curvature that comes of a covariance's being a square in its scales.

    It vanishes at an inner maximum, and is all that there is at a variance of 0.
    """
    bending = np.zeros((len(scaling.scales),) * 2)
    for index, _, _, own in scaling.priors:
        factor, jacobian = scaling.factors[index], scaling.jacobians[index]
        square = factor.T @ factor
        square += (_ROUNDING * square.trace() + _TINY) * np.eye(len(square))
        slope = by_factor[index].sum(axis=2) @ solve_uphill(square[None], factor.T[None])[0]
        bending[own, own] = np.einsum("aij,bij->ab", jacobian, slope @ jacobian)
    symmetric = (bending + bending.T) / 2
    values, vectors = np.linalg.eigh(np.where(np.isfinite(symmetric), symmetric, 0))
    return np.asarray(vectors * abs(values) @ vectors.T)
