"""The modified profile likelihood, which allows for the number of absorbed effects.

Each effect is fitted to its own few rows, which biases the profile score by about as much for
every level, however many there are (Neyman and Scott, 1948). Severini (1998) adds for each level

    log(J) / 2 - log(I),

where J is the information on its effect, and I is the covariance between its score here and its
score at an anchor, the maximum likelihood fit. With several factors the biases add (Fernández-Val
and Weidner, 2016), and so do these terms. docs/method-effects.md has the derivation.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from negbin.families import (
    DISPERSION,
    MEAN,
    Derivatives,
    Family,
    NegativeBinomial,
    Predictors,
    Truncated,
)
from negbin.fitting.effects.criterion import Climb, Criterion, Visit
from negbin.fitting.effects.modes import JointLikelihood, Mode, by_runs, on_run, weighted
from negbin.fitting.irls import solve_uphill
from negbin.fitting.likelihood import Expansion
from negbin.fitting.rows import Block, add
from negbin.fitting.solver import Solution
from negbin.matrix import Floats, Mask, Matrix, equal_slices
from negbin.parallel import cached_property, fold

# The step in the mean's predictor for third and fourth derivatives, which are then good to 1e-6.
_STEP = 1e-3
# While climbing, the modes need be only this near, which errs by about its square. Any conjugate
# gradients need only this relative residual.
_NEAR, _ROUGH = 1e-3, 1e-4
# An adjustment that was found this near the final predictors, in root mean square, is not found
# again. Its curvature is a small part of the information.
_SAME_PREDICTOR = 3e-5
# A level whose total count has a smaller variance than this has an infinite effect.
_RUN_OFF = 1e-5
# In simulations the bias that is left is about this share of the correction, over one less than
# the number of positive counts for each effect. A model for the zeros leaves more.
_SHARE_LEFT, _SHARE_LEFT_WITH_ZEROS = 0.3, 0.5
# Rounding hides any smaller excess of the positive counts' mean over 1.
_LEAST_EXCESS = 1e-6
# Expectations are taken for so many rows at a time, which stay in cache.
_RUN_ROWS = 16_384


class Correction(NamedTuple):
    """What is kept of a modified fit.

    Attributes
    ----------
    loglik
        The maximum of the modified likelihood. It compares only with others of the same anchor.
    anchor
        The predictors of the fitted rows at the anchor.
    bias_left
        A rough size for the bias that remains in each of the mean's coefficients.
    rows_per_effect
        The length of the panel, without its singletons.
    """

    loglik: float
    anchor: Predictors
    bias_left: Floats
    rows_per_effect: float


def with_anchor(anchor: Predictors, rows: Block) -> Block:
    """Return rows whose modified fits take this anchor instead of their own, and so compare."""
    given = {f"anchor {name}": np.broadcast_to(v, rows.y.shape)[0] for name, v in anchor.items()}
    return replace(rows, extras={**rows.extras, **given})


def has_anchor(rows: Block) -> bool:
    """Tell whether rows come from `with_anchor`."""
    return f"anchor {MEAN}" in rows.extras


class _Adjustment(NamedTuple):
    """What the profile likelihood gains at some predictors, and each level's part of that score."""

    params: Floats
    eta: Predictors
    expansion: Expansion
    by_level: Floats

    def holds_at(self, eta: Predictors) -> bool:
        squares = (np.square(eta[name] - own).mean() for name, own in self.eta.items())
        return all(square < _SAME_PREDICTOR**2 for square in squares)


class _Rule(NamedTuple):
    """Some rows' counts, weights that give a covariance with the anchor's score, and its own."""

    run: slice
    counts: Floats
    weights: Floats
    variances: Floats


@dataclass(eq=False)
class Modified(Criterion):
    """The profile likelihood of the rows that are not singletons, adjusted at any `anchor`.

    A singleton is a row that an effect of its own fits exactly. It says nothing of the parameters,
    but its likelihood rises with theta. The first search for the modes starts from `origin`.
    """

    is_singleton: Mask = field(kw_only=True)
    origin: Visit | None = field(kw_only=True, repr=False)
    anchor: Predictors | None = field(kw_only=True, default=None)
    latest: _Adjustment | None = field(init=False, default=None, repr=False)

    @classmethod
    def after(cls, other: Criterion, best: Solution) -> Modified:
        """Go on from a criterion's maximum. That is the anchor, unless the rows bring one."""
        joint, rows = other.joint, other.conditional_rows(best.params).collect("absorb=")
        anchor = {
            name: rows.extras[key][None] if (key := f"anchor {name}") in rows.extras else eta
            for name, eta in joint.layout.predictors(rows, best.params).items()
        }
        origin, singletons = other.nearest(best.params[0]), _singletons(joint)
        return cls(joint, other.terms, is_singleton=singletons, origin=origin, anchor=anchor)

    @property
    def is_last(self) -> bool:
        return self.anchor is not None

    def start(self, best: Solution) -> Floats:
        """Return a maximum's parameters, with the variance raised by T / (T - 1) for T rows."""
        params, layout, family = best.params.copy(), self.layout, self.joint.family
        has_theta = layout.has_theta and family.estimates_theta and np.isfinite(params).all()
        if self.anchor is None or not has_theta:
            return params
        beta, theta = layout.beta, layout.log_theta
        excess = family.overdispersion(self.joint.rows.y.mean()) * np.exp(-params[0, theta])
        change = -np.log1p((1 + 1 / excess) / max(1, self._per_effect(self._frequencies) - 1))
        slopes = solve_uphill(best.information[:, beta, beta], best.information[:, beta, theta:])
        params[:, beta] -= change * slopes[..., 0]
        params[:, theta] += change
        return params

    def correction(self, best: Solution, anchor: Solution) -> Correction:
        """Describe the climb from the anchor to the modified maximum."""
        assert self.anchor is not None
        share = _SHARE_LEFT if self.joint.family.is_plain_count else _SHARE_LEFT_WITH_ZEROS
        spare = self._per_effect(self._frequencies * (self.joint.rows.y[0] > 0)) - 1
        bias_left = (best.params - anchor.params)[0] * share / max(spare, share)
        length = self._per_effect(self._frequencies)
        return Correction(float(best.loglik[0]), self.anchor, bias_left, length)

    def evaluate(self, params: Floats, near: Visit | None) -> Visit | None:
        decrement = _NEAR**2 * self.joint.rows.n_rows
        if not (mode := self.mode_from(near or self.origin, params, decrement)):
            return None
        mode.tolerance = _ROUGH
        self.latest = self._adjustment(mode)
        expansion, step, drifts = mode.profile
        expansion = Expansion(*add(expansion, self.latest.expansion))
        is_finite = all(np.isfinite(part).all() for part in expansion)
        return Visit(params, expansion, mode.u + step, drifts) if is_finite else None

    def refine(self, best: Solution, climb: Climb) -> Solution:
        best = super().refine(best, climb)
        if not self.is_last:
            return best
        if not (self.latest and self.latest.holds_at(self.final.mode.eta)):
            self.latest = self._adjustment(self.final.mode)
        params, _, change, by_level = self.latest
        moved = np.where(np.isfinite(params), best.params[0] - params, 0)
        loglik = best.loglik + change.loglik + change.score @ moved
        if isinstance(self.joint.family, NegativeBinomial):
            # The adjustment's curvature draws the slopes toward the anchor, which is no less
            # uncertain than they are. Counting it as information makes their errors too small.
            beta = self.layout.slices[MEAN]
            change.information[0, beta], change.information[0, :, beta], by_level[:, beta] = 0, 0, 0
        (largest,) = self.joint.elimination.pattern.parts[0].members
        level_scores = {largest: by_level[self.joint.matrix.slices[largest]].T}
        self.final = self.final._replace(level_scores=level_scores)
        information = best.information + change.information
        return best._replace(loglik=loglik, information=information)

    def _per_effect(self, frequencies: Floats) -> float:
        n_effects = np.count_nonzero(self.joint.free) - np.count_nonzero(self.is_singleton)
        return float(frequencies.sum() / n_effects) if n_effects > 0 else 1.0

    def _adjustment(self, mode: Mode) -> _Adjustment:
        """Sum the levels' terms, with their derivatives as the modes follow the parameters.

        The modes are a step short. That step counts as one more parameter, which is then set to 1.
        """
        dummies, information = self.joint.matrix, np.zeros((self.layout.size + 1,) * 2)
        by_row, parts = self._without_singletons(mode), []
        value, third = float(by_row.value), Derivatives(0, {}, {})
        if self.anchor is not None and self._is_orthogonal:
            parts = [(-0.5, self._expected_information(mode.eta))]
        elif self.anchor is not None:
            observed, third = self._observed_information(mode)
            parts = [(0.5, observed), (-1.0, self._score_covariance(mode.eta))]
        names = {name for terms in (by_row, *(t for _, t in parts)) for name in terms.score}
        jacobians = {name: _jacobian(mode, name) for name in names}

        def level_gradients(terms: Derivatives) -> Floats:
            gradients = np.zeros((dummies.size, len(information)))
            for name, slopes in terms.score.items():
                at, columns = jacobians[name]
                gradients[:, at] += dummies.cross(columns, slopes[0])
            return gradients

        for power, terms in parts:  # Each adds a multiple of the logarithm of its levels' sums.
            weights = power * self._level_weights
            sums = np.where(weights != 0, dummies.sums(terms.value[0]), 1)
            value += float(weights @ np.log(sums))
            gradients = level_gradients(terms)
            information += gradients.T @ (gradients * (weights / sums**2)[:, None])
            by_row = by_row.plus(weighted(terms, dummies.spread(weights / sums)))
        if third.information:  # The modes do not move in straight lines.
            adjoint = mode.system.solve(dummies.sums(by_row.score[MEAN][0]))
            by_row = by_row.plus(weighted(third, dummies.spread(adjoint)))
        for (first, second), W in by_row.information.items():
            (down, left), (across, right) = jacobians[first], jacobians[second]
            information[down, across] += (block := left.cross(right, W)[0])
            if first != second:
                information[across, down] += block.T
        by_level = level_gradients(by_row)
        score = by_level[dummies.slices[0]].sum(axis=0)
        value += score[-1] - information[-1, -1] / 2
        score, information = (score - information[-1])[None, :-1], information[None, :-1, :-1]
        expansion = Expansion(np.array([value]), score, information)
        return _Adjustment(mode.params, mode.eta, expansion, by_level[:, :-1])

    def _without_singletons(self, mode: Mode) -> Derivatives:
        """Return minus the singletons' likelihood. That of a hurdle's zero part is left in."""
        rows, at = self.joint.rows, np.flatnonzero(self.is_singleton)
        if not len(at):
            return Derivatives(0.0, {}, {})
        eta = {name: np.broadcast_to(v, rows.y.shape)[:, at] for name, v in mode.eta.items()}
        y, weights = rows.y[:, at], rows.row_weights[:, at]
        terms = weighted(
            self._family.row_terms(y, eta).plus(self._family.count_terms(y, eta)), -weights
        )

        def placed(values: Floats) -> Floats:
            return np.asarray(np.bincount(at, values[0], rows.n_rows)[None], dtype=float)

        score = {name: placed(values) for name, values in terms.score.items()}
        information = {pair: placed(values) for pair, values in terms.information.items()}
        return Derivatives(terms.value.sum(), score, information)

    def _expected_information(self, eta: Predictors) -> Derivatives:
        """Return NB2's J and I, which are the same in expectation, at the anchor's means.

        Its coefficients have no bias of the first order, so only theta is adjusted. This is the
        adjustment of Cox and Reid (1987), with the means held.
        """
        assert self.anchor is not None
        alpha = np.exp(-eta[DISPERSION])
        W = 1 / (np.exp(-self.anchor[MEAN]) + alpha)
        q = W * alpha  # mu / (mu + theta)
        W = W * self._squared_weights
        return Derivatives(W, {DISPERSION: W * q}, {(DISPERSION, DISPERSION): W * q * (1 - 2 * q)})

    def _observed_information(self, mode: Mode) -> tuple[Derivatives, Derivatives]:
        """Return each row's share of J, and the derivative of its information in the mean."""
        here = mode.derivatives.information
        up, down = (
            self.joint.derivatives({**mode.eta, MEAN: mode.eta[MEAN] + step}).information
            for step in (_STEP, -_STEP)
        )
        third = {pair: (up[pair] - down[pair]) / (2 * _STEP) for pair in here}
        bends = {pair: (2 * here[pair] - up[pair] - down[pair]) / _STEP**2 for pair in here}
        slopes = {second: values for (first, second), values in third.items() if first == MEAN}
        bends = {pair: values for pair, values in bends.items() if slopes.keys() >= {*pair}}
        J = Derivatives(here[MEAN, MEAN], slopes, bends)
        J = weighted(J, ~self.is_singleton) if self.is_singleton.any() else J
        return J, Derivatives(0, {}, {pair: third[pair] for pair in bends})

    def _score_covariance(self, eta: Predictors) -> Derivatives:
        """Return each row's share of I."""

        def of_run(rule: _Rule) -> Derivatives:
            own, counts, weights = on_run(eta, rule.run), rule.counts, rule.weights
            own[MEAN] = own[MEAN] + np.reshape([0, _STEP], (2, 1, 1))
            zero, positive = self._family.zero_terms(own), self._family.row_terms(counts, own)

            def summed(at_zero: Floats, at_counts: Floats) -> Any:
                return weights[0] * at_zero + (weights[1:] * at_counts).sum(-2, keepdims=True)

            W = {
                pair: summed(zero.information[pair], v) for pair, v in positive.information.items()
            }
            slopes = {second: -here for (first, second), (here, _) in W.items() if first == MEAN}
            bends = {pair: (up - here) / _STEP for pair, (here, up) in W.items()}
            return Derivatives(summed(zero.score[MEAN], positive.score[MEAN])[0], slopes, bends)

        return by_runs(of_run, self._rules)

    @cached_property
    def _rules(self) -> list[_Rule]:
        family, anchor, squared_weights = self._family, self.anchor, self._squared_weights
        assert anchor is not None

        def of_run(run: slice) -> list[_Rule]:
            counts, chances = _three_point_rule(family, eta := on_run(anchor, run))
            scores = np.vstack(
                [family.zero_terms(eta).score[MEAN], family.row_scores(counts, eta)[MEAN]]
            )
            weights = (
                chances * (scores - (chances * scores).sum(axis=0)) * squared_weights[..., run]
            )
            counts[~np.isfinite(counts)], weights[~np.isfinite(weights)] = 1, 0
            return [_Rule(run, counts, weights, np.nansum(weights * scores, axis=0))]

        return fold(of_run, equal_slices(self.joint.rows.n_rows, _RUN_ROWS), list.__add__)

    @cached_property
    def _level_weights(self) -> Floats:
        """How much each level's adjustment counts: its mean sampling weight, if it is fitted."""
        assert self.anchor is not None
        joint, dummies = self.joint, self.joint.matrix
        if self._is_orthogonal:
            variances = self._expected_information(self.anchor).value[0]
        else:
            variances = np.concatenate([rule.variances for rule in self._rules])
        totals = dummies.sums(variances / joint.rows.prior_weights[0])
        spreads = np.nan_to_num(self._family.response_variance(self.anchor)[0]) * self._frequencies
        is_fitted = (dummies.sums(spreads) > _RUN_OFF) & (totals > 0)
        shares = _independent_shares(joint, dummies.sums(self._frequencies) > 0, self.is_singleton)
        return np.where(is_fitted, shares * dummies.sums(variances) / totals, 0)

    @cached_property
    def _frequencies(self) -> Floats:
        return np.where(self.is_singleton, 0, _bearing_frequencies(self.joint))

    @cached_property
    def _squared_weights(self) -> Floats:
        """What multiplies the variance of each row's score."""
        return np.asarray(self._frequencies * self.joint.rows.prior_weights**2)

    @cached_property
    def _family(self) -> Family:
        """The distribution of the counts that bear on the effects."""
        family = self.joint.family
        return Truncated(family.count_family) if MEAN in family.blind_to_zeros else family

    @cached_property
    def _is_orthogonal(self) -> bool:
        """Whether only theta is biased, as in NB2 unless weights vary within the short groups."""
        rows, largest = self.joint.rows, self.joint.elimination.pattern.parts[0]
        is_nb2 = isinstance(self.joint.family, NegativeBinomial)
        if not is_nb2 or rows.weights is None:
            return is_nb2
        weights, of_level = rows.prior_weights[0], np.empty(largest.n_levels)
        of_level[largest.codes] = weights
        return np.allclose(of_level[largest.codes], weights, atol=0)


def _jacobian(mode: Mode, name: str) -> tuple[slice, Matrix]:
    """Return the parameters that move a predictor, and its slopes in them as the modes follow."""
    joint, (_, step, drifts) = mode.joint, mode.profile
    at, design = joint.layout.slices[name], joint.rows.design(name)
    if name != MEAN:
        return at, design
    slopes = joint.matrix.spread(np.column_stack([drifts, step])).T
    slopes[at] += design.dense
    return slice(None), Matrix(slopes)


def _three_point_rule(family: Family, eta: Predictors) -> tuple[Floats, Floats]:
    """Return two positive counts, and chances of 0 and of them, that match the mean and variance.

    The positive counts get Gauss's two points, with the skewness of a negative binomial that
    starts at 1. The rule is exact where their score is linear in the count, as NB2's is.
    """
    zero = family.zero_probability(eta).value
    mean = family.mean(eta) / (1 - zero)
    excess = np.maximum(mean - 1, _LEAST_EXCESS)
    variance = family.response_variance(eta) / (1 - zero) - zero * mean**2
    variance = np.maximum(variance, excess * (1 - excess))
    lean = variance / excess - 0.5
    reach = np.sqrt(lean**2 + variance)
    counts = 1 + excess + lean + np.concatenate([-reach, reach])
    lower = (1 - zero) * (1 + lean / reach) / 2
    return counts, np.concatenate([zero, lower, 1 - zero - lower])


def _bearing_frequencies(joint: JointLikelihood) -> Floats:
    """Return how often each row counts toward its effects."""
    frequencies: Floats = joint.rows.frequencies
    is_blind = MEAN in joint.family.blind_to_zeros
    return np.where(joint.rows.y[0] > 0, frequencies, 0) if is_blind else frequencies


def _singletons(joint: JointLikelihood) -> Mask:
    """Find the rows that are alone in a level, and those that are left alone once they are gone."""
    dummies, frequencies = joint.matrix, _bearing_frequencies(joint)
    repeats, is_left = np.maximum(frequencies, 1), frequencies > 0
    while (is_alone := dummies.sums(repeats * is_left) == 1).any():
        is_left &= dummies.spread(is_alone.astype(float)) == 0
    return np.asarray((frequencies > 0) & ~is_left)


def _independent_shares(joint: JointLikelihood, is_used: Mask, is_singleton: Mask) -> Floats:
    """Return how much of a free effect each level has, so that between them they have the rank.

    The factors with the most levels count first. One in which another is nested has none.
    """
    pattern, shares = joint.elimination.pattern, np.zeros(len(is_used))
    nesting = {b for (a, b), cells in pattern.cells.items() if a != b and cells.are_levels}
    places = [part.at for b, part in enumerate(pattern.parts) if b not in nesting]
    sizes = np.array([np.count_nonzero(is_used[at]) for at in places])
    rank = np.count_nonzero(joint.free) - np.count_nonzero(is_singleton)
    for at, size in zip(places, sizes, strict=True):
        shares[at] = (rank - sizes[sizes > size].sum()) / max(1, sizes[sizes == size].sum())
    return shares.clip(0, 1)
