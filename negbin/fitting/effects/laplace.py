"""The marginal likelihood by Laplace's approximation, and the steps that climb it.

Long steps use the profile's information, with the average information for the scales (Gilmour,
Thompson and Cullis, 1995). Short ones use the exact information, which is also what is reported.

Under REML the mean's coefficients are one more term, which has no prior and is integrated. Its
effects are what the coefficients among the parameters still lack.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from negbin.families import MEAN
from negbin.fitting.effects.criterion import Climb, Criterion, Final, Visit, overflow_error
from negbin.fitting.effects.determinant import Marginal
from negbin.fitting.effects.pattern import Pattern
from negbin.fitting.effects.system import Elimination, System
from negbin.fitting.effects.terms import Scaling
from negbin.fitting.likelihood import Expansion
from negbin.fitting.solver import Solution
from negbin.matrix import Floats, Mask
from negbin.parallel import cached_property

# The modes are sought to this Newton decrement. What is left is allowed for to first order.
_ROUGH, _NEAR = 1e-2, 1e-8
# It may be this share of the last step's, so long as it is under this share of the next one's.
_SHARE_OF_STEP, _SHARE_OF_GAIN = 1e-6, 0.05
# The approximation leaves out about one part in this many of the information of a smooth's fit.
_MANY_ROWS_AN_EFFECT = 1_000
_MOST_TILTS = 50
# A longer step in a scale or log(theta) leaves the region in which a quadratic model holds.
_LOCAL = 0.5
# The information holds over a step of this many standard errors for each row, up to a limit.
_REACH_A_ROW, _LONGEST_REACH = 1e-7, 1e-2
# What keeps a singular factor from being inverted.
_ROUNDING, _TINY = 1e-14, 1e-100
# Where a mode flattens and splits in two, as a zero part's can, the approximation rises without
# bound. It is taken to have failed once a conditional variance is this many times the prior's,
# or under REML once the variance of the mean's predictor is this large.
_FLAT_MODE = 10.0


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
        return (
            max((1e-6 / self.joint.rows.n_rows) ** 0.5, 3e-5)
            if self.joint.family.is_concave
            else (1e-9 / self.joint.rows.n_rows) ** 0.5
        )

    def evaluate(self, params: Floats, near: Visit | None) -> Visit | None:
        """Seek the modes only as closely as the step that is likely to follow needs."""
        weight, decrement = self.joint.row_weight, _ROUGH
        if near:
            decrement = min(_ROUGH, _NEAR + _SHARE_OF_STEP * _length(near, params) / weight)
        if not (found := self._marginal(params, near, decrement)):
            return None
        is_short = near and self._is_local(params, near.params)
        is_higher = (
            near and found.loglik + self.constant > near.expansion.loglik[0] - _NEAR * weight
        )
        visit = self._visit(found, exact=bool(is_short and is_higher))
        if found.decrement > 2 * _NEAR and found.decrement * weight > _SHARE_OF_GAIN * self._gain(
            visit
        ):
            del found
            found = self._marginal(params, visit, _NEAR)
            return found and self._visit(found, exact=bool(is_short and is_higher))
        return visit

    def refine(self, best: Solution, climb: Climb) -> Solution:
        params = self.on_boundary(best)
        near = self.nearest(params)
        if not (found := self._marginal(params, near, _NEAR)):
            raise overflow_error()
        reach = min(_REACH_A_ROW * self.joint.rows.n_rows, _LONGEST_REACH)
        if not (
            near and near.is_exact and _length(near, params) < reach**2 * self.joint.row_weight
        ):
            near = self._visit(found, exact=True)
        best.converged[0] &= near.is_sound
        self.final = self._final(found)._replace(is_settled=near.is_sound)
        loglik = np.array([found.loglik + self.constant])
        return best._replace(
            params=params[None], loglik=loglik, information=near.expansion.information
        )

    def _gain(self, visit: Visit) -> float:
        """Return a Newton decrement that counts only what is sure to be moved."""
        (_, score, information), moving = visit.expansion, self._outer(visit.params)
        moving[self.layout.beta.stop :] = False
        gains = score[0, moving] ** 2 / abs(information[0].diagonal()[moving])
        return float(gains.max(initial=0))

    def _visit(self, found: Marginal, *, exact: bool) -> Visit:
        mode, score, drifts = found.mode, found.score.copy(), found.mode.profile.drifts
        modes, is_sound = mode.u + found.step, not self._is_flat(found)
        if (
            exact
            and is_sound
            and self._outer(mode.params).any()
            and not self._has_many_rows_an_effect
        ):
            moving, information = (
                self._outer(mode.params),
                mode.profile.expansion.information[0].copy(),
            )
            information[np.ix_(moving, moving)] = found.information(moving)
        else:
            information = self._approximate_information(found)
        if coefficients := self.joint.coefficients:
            # Any coefficients give the same criterion, so this only leads them to their modes.
            beta = self.layout.slices[MEAN]
            score[beta] = information[beta] = information[:, beta] = 0
            covariance = found.covariances[len(self.terms.members)][:, :, 0]
            pulls = np.linalg.solve(covariance, drifts[coefficients]).T
            score -= pulls @ modes[coefficients]
            information += pulls @ drifts[coefficients]
        # A score of zero ends the climb where the approximation has failed.
        loglik = np.array([found.loglik + self.constant])
        expansion = Expansion(loglik, score[None] * is_sound, information[None])
        return Visit(mode.params, expansion, modes, drifts, found.tilt, exact, is_sound)

    def _is_flat(self, found: Marginal) -> bool:
        """Tell whether h is too flat at its mode for the approximation to mean anything."""
        for index, covariance in found.covariances.items():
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
            found = Marginal(mode, self._integrated, tilt)
            if self._integrated is self.joint.elimination:
                self._visited = found
                return found
            gap = np.asarray(found.tilt - tilt)
            shift = mode.system.solve(gap)
            if (left := float(gap @ shift) / self.joint.row_weight) <= decrement:
                self._visited, found.decrement = found, max(found.decrement, left)
                return found
            if last_gap is not None:  # Aitken's acceleration, which also damps any swinging.
                change = gap - last_gap
                solved = mode.system.solve(change)
                rate = float(np.clip(-rate * (last_gap @ solved) / (change @ solved), 0.05, 20))
            u, tilt, last_gap = mode.u + found.step + rate * shift, tilt + rate * gap, gap
        return None

    def _has_just_found(self, params: Floats, decrement: float) -> bool:
        last = self._visited
        return bool(last and last.decrement <= decrement and (last.mode.params == params).all())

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
            share = min(max(1 + 2 * slope / (found.edf + _TINY), 0), 1)
            information[theta, theta] += slope * share
        return information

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

    def _outer(self, params: Floats) -> Mask:
        """Tell which of the parameters are estimated, and not integrated out."""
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
