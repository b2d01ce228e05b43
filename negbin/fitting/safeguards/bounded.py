"""Fits under the identity and sqrt links, whose linear predictor cannot fall below zero.

A positive count keeps its mean off zero by itself, but a zero count draws its mean toward that
edge. A tiny count in place of each zero is a logarithmic barrier (Fiacco and McCormick, 1968).
Shrinking it shows which rows end on the edge, and a last fit holds those there exactly.

A zero's term is convex in its mean, so each set of zeros that can lie on the edge together may
make a peak. Where the data say little, the barrier is also followed from starts around the edge.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag, null_space

from negbin.errors import DataError
from negbin.families import MEAN
from negbin.fitting.irls import Irls
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.basis import triangular_factor
from negbin.fitting.safeguards.peaks import Search, is_well_determined, other_starts
from negbin.fitting.solver import Iterate, Solution, maximize
from negbin.matrix import Floats, Mask

# A climb that takes longer than this is creeping along the edge.
_INTERIOR_STEPS = 15
# The counts that stand in for zero, as shares of the mean count or of 1, whichever is less.
_BARRIERS = 10.0 ** -np.arange(0, 11)
_BARRIER_TOL = 1e-6
# From this one on, the barrier is too low to change which peak in theta is the highest.
_THETA_STAGE = 3
# On the same scale, the mean under which the last barrier leaves a row that belongs on the edge.
# Under the sqrt link a row can rest just off it, so the next is tried if holding them all loses.
_ON_EDGE = np.array([1e-7, 1e-9, 1e-11])
# Where a row's shape shrinks with its mean, as in NB1, a tiny count holds it further off. Rows
# are then tried on the edge up to these multiples of the lowest predictor, the fewest first.
_NEAR_LOWEST = np.array([1.001, 1.5, 4.0, 30.0])
# The search for other peaks. docs/method.md gives its record against an independent one.
_MOST_ROWS_SEARCHED = 1_000
# On fewer, small standard errors are no sign that one zero cannot draw the fit to the edge.
_FEW_ROWS_A_PARAMETER = 10
_STARTS = 48
_SHARE_OF_WAY_TO_EDGE = 0.999
# The stages of the barrier that every start goes through. Higher ones would merge the peaks.
_SEARCH_STAGES = range(3, 7)
_SEARCH_STEPS = 30
# Among the rows on the edge, a smaller share than this is rounding.
_RANK = 1e-10


@dataclass(frozen=True)
class Edge:
    """The face of the parameter space on which some zero counts have a mean of exactly zero.

    Attributes
    ----------
    n_rows
        How many rows lie on it.
    subspace
        Columns that span the steps which keep them there.
    rounding
        A linear predictor nearer to zero than this is zero.
    """

    n_rows: int
    subspace: Floats
    rounding: float

    def pins(self, gradients: Floats) -> Mask:
        """Tell which functions of the mean's coefficients cannot move along the edge."""
        along = self.subspace[: gradients.shape[1]]
        return np.asarray((abs(gradients @ along) <= _RANK * (abs(gradients) @ abs(along))).all(1))


_Peak = tuple[Problem, Solution, Edge | None]


def bounded_maximum(
    problem: Problem, start: Floats, history: list[Iterate], search: Search
) -> _Peak:
    """Maximise for one response. The problem comes back without the rows on the edge."""
    start, objective = _feasible(problem, start), problem.objective()
    brief = replace(problem.stop, maxiter=min(problem.stop.maxiter, _INTERIOR_STEPS))
    best = maximize(objective, start, brief, history=history)
    if best.converged[0]:
        best = search(problem, objective, best.params, brief)._replace(iterations=best.iterations)
    if not best.converged[0] and problem.stop.maxiter > _INTERIOR_STEPS:
        best = _follow_barrier(problem, start, search)
    peak = _settled(problem, best, search)
    if _may_have_higher_peak(problem, peak) and (higher := _higher_point(problem, peak[1])):
        near = _follow_barrier(problem, higher.params, search, _SEARCH_STAGES.stop)
        inner, rival, edge = _settled(problem, near, search)
        if rival.loglik[0] > peak[1].loglik[0]:
            return inner, rival._replace(iterations=higher.iterations + rival.iterations), edge
    return peak


def _may_have_higher_peak(problem: Problem, peak: _Peak) -> bool:
    """Tell whether the rows are few, and those off the edge leave a predictor in doubt."""
    if problem.stop.n_rows > _MOST_ROWS_SEARCHED or problem.stop.maxiter <= _INTERIOR_STEPS:
        return False
    link, best, rate = problem.family.link, peak[1], float(problem.moments.rate[0])
    per_log_mean = np.ones(problem.layout.size)
    per_log_mean[problem.layout.slices[MEAN]] = rate / link.slope(link(rate))
    relative = best._replace(information=best.information * np.outer(per_log_mean, per_log_mean))
    nobs = problem.n_repeated_rows
    is_small = nobs < _FEW_ROWS_A_PARAMETER * problem.layout.size
    return is_small or not is_well_determined(problem, relative, nobs)


def _higher_point(problem: Problem, best: Solution) -> Solution | None:
    """Lower the barrier from many starts at once. Return the best, if it is above `best`."""
    params, steps = _starts_around_edge(problem), np.zeros(_STARTS, np.intp)
    for barrier in _scale(problem) * _BARRIERS[_SEARCH_STAGES]:
        # The solver's last step is unchecked, and stays inside if it gains less than the barrier.
        tol = 0.1 * np.sqrt(barrier / problem.stop.n_rows)
        stop = replace(problem.stop, maxiter=_SEARCH_STEPS, tol=tol)
        climbs = maximize(_barred(problem, barrier), params, stop)
        params, steps = climbs.params, steps + climbs.iterations
    heights = np.nan_to_num(problem.likelihood().expand(params).loglik, nan=-np.inf)
    winner = np.argsort(-heights)[:1]
    is_higher = heights[winner] > best.loglik + problem.stop.same_peak
    return climbs._replace(iterations=steps).take(winner) if is_higher else None


def _starts_around_edge(problem: Problem) -> Floats:
    """Go from level means in random directions, until some mean is nearly zero."""
    starts, part = other_starts(problem, _STARTS), problem.layout.slices[MEAN]
    starts[:, part] = 0
    starts[:, part] = _feasible(problem, starts[:1])[:, part]
    whitener = np.linalg.inv(np.linalg.cholesky(problem.metric[part, part]))
    moves = np.zeros_like(starts)
    moves[:, part] = np.random.default_rng(1).normal(size=(_STARTS, len(whitener))) @ whitener
    moves *= problem.family.link(float(problem.moments.rate[0]))

    def greatest_fall(block: Block) -> Floats:
        before, after = (
            problem.layout.predictors(block, p)[MEAN] for p in (starts, starts + moves)
        )
        return np.asarray((1 - after / before).max(axis=1, initial=0.1))

    falls: Floats = problem.rows.reduce(greatest_fall, lambda a, b: np.maximum(a, b))
    return np.asarray(starts + moves * (_SHARE_OF_WAY_TO_EDGE / falls[:, None]))


def _settled(problem: Problem, best: Solution, search: Search) -> _Peak:
    """Finish a climb, on the edge if it has come near that."""
    stop = problem.stop
    for least_mean in _scale(problem) * _ON_EDGE:
        held = _held_on_edge(problem, best, least_mean, search)
        # The likelihood is NaN where the last barrier's last step has crossed the edge.
        if held and not held[1].loglik[0] < best.loglik[0] - stop.same_peak * stop.n_rows:
            return held
    inside = best if best.converged[0] else search(problem, problem.objective(), best.params, stop)
    if not inside.converged[0]:
        eta = partial(_mean_predictor, problem, best.params)
        lowest = problem.rows.reduce(lambda block: eta(block).min(initial=np.inf), min)
        for least_mean in problem.family.link.inverse(lowest * _NEAR_LOWEST):
            held = _held_on_edge(problem, best, least_mean, search)
            if held and held[1].loglik[0] > inside.loglik[0] - stop.same_peak:
                return held
    return problem, inside, None


def _follow_barrier(
    problem: Problem, params: Floats, search: Search, first_stage: int = 0
) -> Solution:
    loose, steps = replace(problem.stop, tol=_BARRIER_TOL), 0
    for stage in range(first_stage, len(_BARRIERS)):
        climb = partial(search, problem) if stage == _THETA_STAGE else maximize
        solution = climb(_barred(problem, _scale(problem) * _BARRIERS[stage]), params, loose)
        params, steps = solution.params, steps + solution.iterations[0]
    return solution._replace(iterations=np.array([steps]), converged=np.array([False]))


def _scale(problem: Problem) -> float:
    return min(1.0, float(problem.moments.rate[0]))


def _barred(problem: Problem, barrier: float) -> Irls:
    def with_barrier(block: Block) -> Block:
        return replace(block, y=np.where(block.y > 0, block.y, barrier))

    return problem.objective(problem.rows.apply(with_barrier))


def _mean_predictor(problem: Problem, params: Floats, block: Block) -> Floats:
    eta: Floats = problem.layout.predictors(block, params)[MEAN][0]
    return eta


def _held_on_edge(
    problem: Problem, near: Solution, least_mean: float, search: Search
) -> _Peak | None:
    """Put the zeros whose means are under `least_mean` on the edge, and maximise along it."""

    def on_edge(block: Block) -> Mask:
        eta = _mean_predictor(problem, near.params, block)
        return np.asarray((eta < problem.family.link(least_mean)) & (block.y[0] == 0))

    rows = problem.rows.apply(lambda block: replace(block.where(on_edge(block)), weights=None))
    n_rows = rows.reduce(lambda block: block.n_rows)
    if not n_rows:
        return None

    def columns_and_gap(block: Block) -> Floats:
        gap = _mean_predictor(problem, near.params, block)
        return np.column_stack([block.matrices[MEAN].to_numpy(), gap])

    factor = triangular_factor(rows, columns_and_gap)
    part = problem.layout.slices[MEAN]
    scale = np.sqrt(problem.grams[MEAN][0].diagonal())
    columns, gaps = factor[:, :-1] / scale, factor[:, -1]
    start = near.params.copy()
    start[0, part] -= np.linalg.lstsq(columns, gaps, rcond=_RANK)[0] / scale
    along = null_space(columns, rcond=_RANK)
    along = np.where(abs(along) > _RANK, along, 0) / scale[:, None]
    subspace = block_diag(along, np.eye(problem.layout.beta.stop - part.stop))

    inner = replace(problem, rows=problem.rows.apply(lambda block: block.where(~on_edge(block))))
    best = search(inner, inner.objective(subspace=subspace), start, problem.stop)
    if not best.converged[0]:
        return None
    rounding = 1e-12 * problem.family.link(float(problem.moments.largest[0]))
    best = best._replace(iterations=best.iterations + near.iterations)
    return inner, best, Edge(n_rows, subspace, rounding)


def _feasible(problem: Problem, start: Floats) -> Floats:
    """Return a start with every mean positive: this one, if it has that."""
    eta = partial(_mean_predictor, problem)

    def is_feasible(params: Floats) -> bool:
        return not problem.rows.reduce(lambda block: np.count_nonzero(~(eta(params, block) > 0)))

    if is_feasible(start):
        return start
    level = problem.family.link(float(problem.moments.rate[0]))
    inside = start.copy()
    for find in (_flat_coefficients, _deepest_coefficients):
        inside[0, problem.layout.slices[MEAN]] = find(problem, level)
        if is_feasible(inside):
            return inside
    raise DataError(
        f"under the {problem.family.link} link no coefficients give every row a positive mean; "
        "add an intercept, or use the log link"
    )


def _flat_coefficients(problem: Problem, level: float) -> Floats:
    """Return the coefficients nearest to a constant, high enough to clear any offset."""

    def sums(block: Block) -> tuple[Floats, Floats]:
        matrix, ones = block.matrices[MEAN], np.ones_like(block.y)
        return matrix.gram(ones)[0], matrix.project(ones)[0]

    lowest = problem.rows.reduce(lambda b: np.min(b.offsets.get(MEAN, 0), initial=0), min)
    return np.asarray((level - lowest) * np.linalg.solve(*problem.rows.reduce(sums)))


def _deepest_coefficients(problem: Problem, level: float) -> Floats:
    """Return the coefficients whose least linear predictor is greatest, up to `level`."""
    from scipy.optimize import linprog

    rows = problem.rows.collect(f"the {problem.family.link} link without an intercept")
    columns, offset = rows.matrices[MEAN].to_numpy(), rows.offsets.get(MEAN, 0 * rows.y)[0]
    width = columns.shape[1]
    program = linprog(
        -np.eye(1, width + 1, width)[0],
        A_ub=np.column_stack([-columns, np.ones(len(columns))]),
        b_ub=offset,
        bounds=[(None, None)] * width + [(None, level)],
    )
    return np.zeros(width) if program.x is None else program.x[:width]
