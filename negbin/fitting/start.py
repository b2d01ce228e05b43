"""Cheap ways to a good start: moments, first steps of IRLS, a fit to a sample, and rough passes.

Nothing here bears on the estimates. The solver goes on from this start in double precision, with
the exact information, until it has converged.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from negbin.families import DISPERSION, MEAN, Derivatives, Family, Link
from negbin.families.arrays import Array
from negbin.fitting.irls import Irls, RowLikelihood, accumulate, accumulate_counts, solve_uphill
from negbin.fitting.likelihood import Expansion, Layout
from negbin.fitting.rows import Block, Blocks, MemoryBlocks, add
from negbin.fitting.solver import Iterate, Solution, Stop, maximize
from negbin.matrix import Floats

# Keeps the square of an exposure finite, whatever the offset.
_LARGEST_OFFSET = 300.0
# Outside these bounds, moments about a common rate say little about the fitted theta.
_FIRST_ALPHA = (0.01, 4.0)
# The share of the overdispersion that covariates typically leave.
_UNEXPLAINED = 2 / 3
# No line search guards the first steps. One may move a predictor so far, and alpha by this factor.
_LONGEST_FIRST_STEP = 1.0
_ALPHA_FACTOR = 3.0
# After a step this short, the first pass squares the distance left and the second ends the fit.
_MOST_FIRST_STEPS, _LAST_FIRST_STEP = 4, 0.015
# Moments and likelihood differ on alpha by about this share, so a smaller change is no gain.
_ALPHA_ACCURACY = 0.1
# A pilot fit to a sample saves two or three full passes, for the price of a third of one.
_PILOT_SHARE = 1 / 20
_PILOT_ROWS = 2_000
_PILOT_ROWS_A_COLUMN = 50
_LARGEST_PILOT_SHARE = 1 / 6
_PILOT_STEPS = 20
# A pilot is fitted this closely, or more roughly if it leaves out random terms or smooths.
PILOT_TOL, TOL_WITHOUT_EFFECTS = 1e-2, 0.1
# Distances from the maximum, in the predictors. The pilot's X'WX leads to about the first. That
# of all the rows is formed down to the second. From the third, one exact pass ends the fit.
_PILOT_REACH, _NEAR, _ONE_PASS_AWAY = 6e-3, 2e-2, 3e-7
# The largest value of a normal covariate is about so many times its root mean square.
_USUAL_EXTREME = 5.0
# Where a borrowed X'WX needs more steps than this, it is too far off to help.
_BORROWED_STEPS = 3
# In single precision, a loss of so much log-likelihood a row may be rounding.
_SINGLE_NOISE = 1e-5


def exposure(block: Block, link: Link) -> Array:
    """Return what the means are proportional to before any covariate is known."""
    if link.is_bounded or MEAN not in block.offsets:
        return None
    return np.exp(np.clip(block.offsets[MEAN], -_LARGEST_OFFSET, _LARGEST_OFFSET))


class Moments(NamedTuple):
    """Weighted sums of the counts y and the exposures e, with one entry for each response."""

    largest: Floats
    n_rows: int
    weight: Floats
    y: Floats
    yy: Floats
    e: Floats
    ye: Floats
    ee: Floats

    @classmethod
    def from_blocks(cls, blocks: Blocks, link: Link) -> Moments:
        """Count the rows, in one pass."""
        return blocks.reduce(lambda block: cls._from_block(block, link), cls._merged)

    @classmethod
    def _from_block(cls, block: Block, link: Link) -> Moments:
        y, e = block.y, exposure(block, link)
        weight, total, squares = map(block.total, (np.ones(y.shape), y, y * y))
        exposures = (weight, total, weight) if e is None else map(block.total, (e, y * e, e * e))
        return cls(y.max(-1, initial=0), block.n_rows, weight, total, squares, *exposures)

    def _merged(self, other: Moments) -> Moments:
        return Moments(np.maximum(self.largest, other.largest), *add(self[1:], other[1:]))

    @property
    def rate(self) -> Floats:
        """The count for each unit of exposure."""
        return self.y / self.e

    @property
    def typical_count(self) -> Floats:
        """The mean count, as the counted events see it."""
        return self.yy / self.y

    @property
    def first_theta(self) -> Floats:
        """A rough moment estimate, made without the covariates."""
        rate = self.rate
        alpha = (self.yy - 2 * rate * self.ye - self.y) / (rate * rate * self.ee) + 1
        alpha = np.fmin(np.fmax(_UNEXPLAINED * alpha, _FIRST_ALPHA[0]), _FIRST_ALPHA[1])
        return np.asarray(1 / alpha)


def regressed_guess(
    family: Family, rows: Blocks, grams: Mapping[str, Floats], moments: Moments
) -> dict[str, Floats]:
    """Regress the family's first guess of each predictor on its design, whose X'X is given."""
    rate, theta = moments.rate[:, None], moments.first_theta[:, None]

    def projections(block: Block) -> dict[str, Floats]:
        e = exposure(block, family.link)
        guess = dict(family.first_guess(block.y, rate if e is None else rate * e, theta))
        for name in guess.keys() & block.matrices.keys():
            target = guess[name] - block.offsets[name] if name in block.offsets else guess[name]
            target = np.broadcast_to(target, block.y.shape) if target.shape[-1] == 1 else target
            guess[name] = block.matrices[name].project(block.weighted(target))
        return guess

    def combine(left: dict[str, Floats], right: dict[str, Floats]) -> dict[str, Floats]:
        return left | {name: left[name] + right[name] for name in grams if name in left}

    return {
        name: solve_uphill(grams[name], sums[..., None])[..., 0] if name in grams else sums
        for name, sums in rows.reduce(projections, combine).items()
    }


def improved_guess(
    family: Family, rows: Blocks, layout: Layout, metric: Floats, guess: Floats
) -> Floats:
    """Take steps of IRLS in each predictor, on the family's `rough_equations`.

    Each costs about a third of a pass, and usually saves a whole one.
    """

    def normal_equations(block: Block) -> dict[str, tuple[Floats, Floats]]:
        eta, sums = layout.predictors(block, guess), {}
        for name, (score, W) in family.rough_equations(block.y, eta).items():
            if name not in settled:
                X = block.design(name)
                sums[name] = X.gram(block.weighted(W)), X.project(block.weighted(score))
        return sums

    settled: set[str] = set()
    # Theta's rough equation is one of moments, so with it a second step comes no nearer.
    for _ in range(1 if family.estimates_theta else _MOST_FIRST_STEPS):
        params, equations = guess.copy(), rows.reduce(normal_equations, _add_by_name)
        for name, (XtWX, XtWr) in equations.items():
            at = layout.slices[name]
            if name == DISPERSION and layout.has_theta:
                params[0, at] += _log_theta_step((XtWr / XtWX).item())
                continue
            step = solve_uphill(XtWX, XtWr[:, :, None])[0, :, 0]
            square = step.dot(metric[at, at]).dot(step)
            if not square < _LONGEST_FIRST_STEP**2:
                return guess
            if square < _LAST_FIRST_STEP**2:
                settled.add(name)
            params[0, at] += step
        guess = params
        if settled >= equations.keys():
            break
    return guess


def _log_theta_step(newton_step: float) -> float:
    """Solve the moment equation, which is linear in alpha, from Newton's step in log(theta)."""
    if not abs(newton_step) > _ALPHA_ACCURACY:
        return 0.0
    return -math.log(min(max(1 - newton_step, 1 / _ALPHA_FACTOR), _ALPHA_FACTOR))


def _add_by_name(left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    return {name: add(sums, right[name]) for name, sums in left.items()}


def pilot_sample(rows: Blocks, width: int) -> Blocks | None:
    """Return a sample to start from, unless the rows are too few for that to pay."""
    size = max(_PILOT_SHARE * rows.n_rows, _PILOT_ROWS, _PILOT_ROWS_A_COLUMN * width)
    if size > _LARGEST_PILOT_SHARE * rows.n_rows:
        return None
    without_effects = rows.apply(lambda block: replace(block, terms=()))
    return without_effects.sample(int(size))


def fit_pilot(
    objective: Irls, start: Floats, n_rows: int, stop: Stop, tol: float = PILOT_TOL
) -> Solution:
    """Climb the objective on a sample of so many rows, about as far as a sample can tell."""
    return maximize(objective, start, Stop(_PILOT_STEPS, tol, n_rows, stop.row_weight))


def rough_steps(
    objective: Irls, of_pilot: Irls, start: Floats, n_sampled: int, stop: Stop
) -> Floats:
    """Fit a pilot of so many rows, and then climb on all of them in single precision.

    X'WX is formed as seldom as will do. A step with a borrowed one leaves a part of the distance,
    which is that matrix's relative error. The likelihood must be concave, or that part is large.
    """
    sampling_error = math.sqrt(max(1, start.size) / n_sampled)  # of the pilot's predictors
    pilot = fit_pilot(of_pilot, start, n_sampled, stop, sampling_error)
    if not pilot.converged[0]:
        return start
    exact = objective.likelihood
    # Only a plain sum over rows in memory gains by this: any other pass has larger costs.
    if not (isinstance(exact, RowLikelihood) and isinstance(exact.blocks, MemoryBlocks)):
        return pilot.params
    rough = replace(stop, maxiter=_PILOT_STEPS, noise=_SINGLE_NOISE * stop.n_rows, most_cuts=0)

    def using(borrowed: Floats | None) -> Irls:
        likelihood = _RoughLikelihood(exact.family, exact.blocks, exact.layout, borrowed)
        return replace(objective, likelihood=likelihood)

    def borrowing(information: Floats, start: Floats, tol: float) -> Floats:
        steps: list[Iterate] = []
        brief = replace(rough, maxiter=_BORROWED_STEPS, tol=tol)
        found = maximize(using(information), start, brief, history=steps)
        return found.params if found.decrement[0] <= steps[0].decrement else start

    # A step moves outlying rows further. That makes a borrowed X'WX worse, and the last step's
    # limit harder to meet.
    extremes = objective.column_maxima() / np.sqrt(objective.metric.diagonal())
    tails = extremes[exact.layout.beta].max(initial=_USUAL_EXTREME) / _USUAL_EXTREME
    scaled_up = pilot.information * (stop.n_rows / n_sampled)
    start = borrowing(scaled_up, pilot.params, _PILOT_REACH / sampling_error)
    near = maximize(using(None), start, replace(rough, tol=_NEAR / tails))
    # The X'WX of that last pass is off by about the length of its step.
    length = np.sqrt(near.decrement[0] / (stop.row_weight * stop.n_rows))
    error, goal = length * tails, _ONE_PASS_AWAY / tails
    if not (near.converged[0] and length * error > goal):
        return near.params
    return borrowing(near.information, near.params, goal / error)


@dataclass(frozen=True)
class _RoughLikelihood(RowLikelihood):
    """The same sum, with each row's terms in single precision.

    Given `borrowed` information, it returns that, and finds only the score. No step can then be
    checked against the log-likelihood, so the caller must see that the decrement has fallen.
    """

    borrowed: Floats | None = None

    def expand(self, params: Floats) -> Expansion:
        sums = super().expand(params)
        if self.borrowed is None:
            return sums
        return Expansion(0 * sums.loglik, sums.score, self.borrowed.copy())

    def _expand_block(self, params: Floats, block: Block) -> Expansion:
        eta, sums = self.layout.predictors(block, params), Expansion.zeros(*params.shape)
        single = {name: values.astype(np.float32) for name, values in eta.items()}
        y = block.y.astype(np.float32)
        if self.borrowed is None:
            terms = self.family.row_terms(y, single)
        else:
            terms = Derivatives(0 * y, dict(self.family.row_scores(y, single)), {})
        accumulate(sums, terms, block, self.layout)
        accumulate_counts(sums, self.family, eta, block, self.layout)
        return sums
