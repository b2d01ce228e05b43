"""The profile likelihood: for given coefficients and theta, the greatest over the effects.

With C for the information between the effects and the parameters, and the loadings
L = (D'WD)^-1 C, the profile has the score s - L'D'r and the information I - C'L. The effects move
by -L for each unit of the parameters, so one pass over the rows usually serves a whole step.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from negbin.families import MEAN, Derivatives, Family
from negbin.fitting.absorbed.normal import EXACT, Normal
from negbin.fitting.absorbed.span import Span
from negbin.fitting.groups import codes_of
from negbin.fitting.irls import accumulate, accumulate_counts, solve_uphill
from negbin.fitting.likelihood import Expansion, Layout
from negbin.fitting.rows import Block, Blocks, MemoryBlocks
from negbin.fitting.solver import Objective, Proposal, Stop, maximize
from negbin.matrix import Floats, Indices

# An error in the loadings reaches the information squared, so steps need only a rough solve.
_ROUGH = 1e-4
# Far from its maximum a level's likelihood is almost straight, and Newton's step would overflow.
_LONGEST_LEVEL_STEP = 2.0
_LONGEST_ROW_STEP = 6.0
# The effects are near enough once the error of their quadratic model is under this share of the
# Newton decrement of the coefficients.
_NEAR_ENOUGH = 0.1
# The effects follow a change in alpha in a straight line while it at most triples.
_MOST_ALPHA_GAIN = 2.0


class ProfilePoint(NamedTuple):
    """The profile likelihood at `params`, from one pass at nearly the best effects.

    Attributes
    ----------
    effects
        The effects after Newton's step from those of the pass.
    normal
        The equations in D'WD, unless the pass overflowed.
    """

    params: Floats
    expansion: Expansion
    effects: Floats
    loadings: Floats
    normal: Normal | None


@dataclass(eq=False)
class ProfileLikelihood:
    """A `Likelihood` of one response. Each search for the effects starts from the `last`."""

    family: Family
    rows: Blocks
    layout: Layout
    span: Span
    stop: Stop
    last: ProfilePoint | None = field(default=None, repr=False)

    def expand(self, params: Floats) -> Expansion:
        return Expansion.joined(self.profile(p, is_final=False)[0].expansion for p in params)

    def responses(self, members: Indices) -> ProfileLikelihood:
        return self

    def conditional_rows(self, params: Floats) -> Blocks:
        effects = self.profile(params[0], is_final=False)[0].effects
        rows = self.rows.collect("absorb=")
        offset = rows.offsets[MEAN] + self.span.factors.spread(effects)
        return MemoryBlocks.from_rows(replace(rows, offsets={**rows.offsets, MEAN: offset}))

    def profile(self, params: Floats, *, is_final: bool) -> tuple[ProfilePoint, bool]:
        """Maximise over the effects, and tell whether their maximum was reached."""
        climb, stop = (
            _EffectsObjective(self, params, is_final),
            replace(self.stop, maxiter=Stop.maxiter),
        )
        is_reached = bool(maximize(climb, self._start(params)[None], stop).converged[0])
        if is_reached:
            self.last = climb.latest
        return climb.latest, is_reached

    def _start(self, params: Floats) -> Floats:
        if self.last is None:
            return np.zeros(self.span.factors.n_levels)
        change = np.nan_to_num(params - self.last.params)
        if self.layout.ends_in_theta:
            change[-1] = -min(np.expm1(-change[-1]), _MOST_ALPHA_GAIN)
        return self.last.effects - self.last.loadings @ change

    def sums(self, params: Floats, effects: Floats) -> tuple[Expansion, Floats, Floats]:
        """Make one pass. Return the expansion at fixed effects, W, and (D'r, C) side by side."""
        factors, size = self.span.factors, self.layout.size

        def of_block(block: Block) -> tuple[Floats, Floats, Floats, list[Floats], list[Floats]]:
            eta = self.layout.predictors(block, params[None])
            for codes, part in zip(codes_of(block), factors.slices, strict=True):
                eta[MEAN] = eta[MEAN] + effects[part].take(codes)
            sums, terms = Expansion.zeros(1, size), self.family.row_terms(block.y, eta)
            accumulate(sums, terms, block, self.layout)
            accumulate_counts(sums, self.family, eta, block, self.layout)
            weights = block.weighted(terms.information[MEAN, MEAN])[0]
            return *sums, [weights], [_row_sides(terms, block, self.layout)]

        loglik, score, information, weights, sides = self.rows.reduce(of_block)
        by_level = factors.sums(np.concatenate(sides))
        return Expansion(loglik, score, information), np.concatenate(weights), by_level


def _row_sides(terms: Derivatives, block: Block, layout: Layout) -> Floats:
    """Return each row's score in its effects, then their information with each parameter."""
    sides = np.zeros((block.n_rows, 1 + layout.size))
    sides[:, 0] = block.weighted(terms.score[MEAN])[0]
    for (first, name), values in terms.information.items():
        if first == MEAN:
            columns = block.matrices[name].to_numpy() if name in block.matrices else 1.0
            np.multiply(columns, block.weighted(values).T, out=sides[:, 1:][:, layout.slices[name]])
    return sides


def _solve(span: Span, weights: Floats, sides: Floats, tolerance: float) -> tuple[Normal, Floats]:
    """Solve for the effects' step, from their score in the first of `sides`, and the loadings."""

    def solve(weights: Floats) -> tuple[Normal, Floats]:
        diagonal = np.maximum(span.factors.sums(weights), abs(sides[:, 0]) / _LONGEST_LEVEL_STEP)
        normal = span.equations.weighted(weights, span.free, diagonal)
        return normal, normal.solve(sides, tolerance)

    try:
        return solve(weights)
    except LinAlgError:  # Away from the maximum, NB1 and NB-P need not be concave.
        return solve(abs(weights))


@dataclass(eq=False)
class _EffectsObjective(Objective):
    """The objective of the effects alone. Until the final pass, near enough counts as there."""

    likelihood: ProfileLikelihood
    params: Floats
    is_final: bool
    latest: ProfilePoint = field(init=False)

    def propose(self, point: Floats) -> Proposal:
        span = self.likelihood.span
        held, weights, sides = self.likelihood.sums(self.params, point[0])
        try:
            normal, solved = _solve(span, weights, sides, EXACT if self.is_final else _ROUGH)
        except LinAlgError:  # The pass has overflowed, and the solver will step back.
            normal, solved = None, np.full(sides.shape, np.nan)
        step, products = solved[:, 0], sides.T @ solved
        products = (products + products.T) / 2
        decrement = products[0, 0]
        profile = Expansion(
            held.loglik + decrement / 2,
            held.score - products[0, 1:],
            held.information - products[1:, 1:],
        )
        self.latest = ProfilePoint(self.params, profile, point[0] + step, solved[:, 1:], normal)
        reach = sum(abs(step[part]).max() for part in span.factors.slices)
        if reach > _LONGEST_ROW_STEP:
            reach = abs(span.factors.spread(step)).max()
            step = step / max(1, reach / _LONGEST_ROW_STEP)
        if not self.is_final and reach < 1 and decrement * reach <= self._allowed_error(profile):
            decrement = 0.0
        return Proposal(held.loglik, step[None], np.array([decrement]), np.zeros(1))

    def _allowed_error(self, profile: Expansion) -> float:
        part = self.likelihood.layout.slices[MEAN]
        score = profile.score[:, part, None]
        step = solve_uphill(profile.information[:, part, part], score)
        return _NEAR_ENOUGH * float((score * step).sum())
