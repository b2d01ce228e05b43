"""The searches for a higher peak: a second peak in theta, the Poisson limit, other starts.

Even NB2's profile in theta can have two peaks. Other families can have more: a zero may be
structural or a small count, and a large count may come from a high mean or a low theta. Where the
data say little, each way of explaining them can be a peak.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from negbin.families import DISPERSION, MEAN
from negbin.fitting.irls import Irls, solve_uphill
from negbin.fitting.likelihood import SCALES
from negbin.fitting.problem import Problem
from negbin.fitting.safeguards.basis import is_positive_definite
from negbin.fitting.solver import Solution, Stop, maximize
from negbin.matrix import Floats, Indices

# The grid in log(theta) reaches this far below both 0 and the fit, and above the largest count.
_GRID_MARGIN = 3.0
_GRID_SPACING = 0.6
_GRID_TOL = 1e-3

# A peak is taken as the only one if no predictor's root mean square error exceeds this.
_WELL_DETERMINED = 0.5
# On fewer rows, a handful of zeros at the rim of the design can make a peak of their own.
_FEW_ROWS, _WELL_DETERMINED_ON_FEW = 1_000, 0.4
# The starts times the rows that a search may cost, and bounds on the number of starts.
_BUDGET = 30_000
_FEWEST_STARTS, _MOST_STARTS = 3, 64
# The predictors' levels, and their changes over one standard deviation of the design.
_LEVELS = (-3.0, 0.0, 3.0)
_SLOPES = (1.5, 4.0, 12.0)
# A theta that leaves the spread of the counts to any random terms.
_LARGE_LOG_THETA = 3.0
# Every start climbs until it has about this much left to gain, and the best few go on.
_ROUGH_DECREMENT = 1e-3
_ROUGH_STEPS = 40
_FINALISTS = 4


Search: TypeAlias = Callable[[Problem, Irls, Floats, Stop], Solution]
"""The driver's climb from a start, which goes on to the highest peak in theta."""


def poisson_limit(objective: Irls, near: Solution, stop: Stop) -> Solution:
    """Maximise with theta infinite, from solutions whose theta is large."""
    limit = near.params.copy()
    limit[:, objective.layout.log_theta] = np.inf
    poisson = maximize(replace(objective, hold_theta=True), limit, stop)
    return poisson._replace(iterations=near.iterations)


def past_ceiling(objective: Irls, near: Solution, stop: Stop) -> Solution:
    """Go on to the Poisson limit, from climbs that the ceiling on theta has stopped."""
    limit = poisson_limit(objective, near, stop)
    # Another parameter may run off with theta, and keep the counts overdispersed.
    loss = near.loglik - limit.loglik
    lower = np.flatnonzero(loss > _GRID_TOL * stop.row_weight * stop.n_rows**0.5)
    limit.put(lower, near.take(lower))
    limit.converged[lower] = False
    return limit


def scan_profile(objective: Irls, best: Solution, largest_count: Floats, stop: Stop) -> Solution:
    """Trace each response's profile on a grid, climb every other peak, and keep the highest."""
    log_theta = best.params[:, objective.layout.log_theta]
    low, high = np.minimum(log_theta, 0) - _GRID_MARGIN, np.log1p(largest_count) + _GRID_MARGIN
    grid = np.linspace(low, high, int(np.max(high - low) / _GRID_SPACING) + 2, axis=1)
    grid = np.column_stack([grid, np.log(objective.theta_ceiling)])
    owner: Indices = np.repeat(np.arange(len(grid)), grid.shape[1])
    starts = best.params[owner]
    starts[:, objective.layout.log_theta] = grid.ravel()
    held = replace(objective.responses(owner), hold_theta=True)
    profile = maximize(held, starts, replace(stop, tol=_GRID_TOL), rival=best.loglik[owner])

    height = np.full((len(grid), grid.shape[1] + 2), -np.inf)
    height[:, 1:-1] = (profile.loglik + profile.decrement / 2).reshape(grid.shape)
    is_peak = (height[:, 1:-1] > height[:, :-2]) & (height[:, 1:-1] >= height[:, 2:])
    is_known = abs(grid - log_theta[:, None]) < _GRID_SPACING
    is_known &= (height[:, 1:-1] < best.loglik[:, None] + _GRID_TOL) & best.converged[:, None]
    peaks = np.flatnonzero(is_peak & ~is_known)
    if len(peaks):
        rivals = maximize(objective.responses(owner[peaks]), profile.params[peaks], stop)
        margin = np.where(best.converged, stop.same_peak, -stop.same_peak)
        winners = np.flatnonzero(rivals.loglik > (best.loglik + margin)[owner[peaks]])
        winners = winners[np.argsort(-rivals.loglik[winners])]
        members, first = np.unique(owner[peaks[winners]], return_index=True)
        best.put(members, rivals.take(winners[first]))
    return best


def rival_starts(problem: Problem, best: Solution, tried: Floats) -> Floats:
    """Return starts other than the one `tried`; none if `best` is plainly the only peak."""
    if is_well_determined(problem, best, problem.stop.n_rows):  # That needs no pass.
        return best.params[:0]
    # Rows count as often as they stand for, so that writing them out changes nothing.
    if is_well_determined(problem, best, problem.n_repeated_rows):
        return best.params[:0]
    passes = problem.criterion.passes if problem.criterion else 1
    count = min(_BUDGET // problem.n_repeated_rows, _MOST_STARTS) // passes
    starts = other_starts(problem, max(int(count), _FEWEST_STARTS))
    # What a criterion finds depends on where it has been, so it may do better at a second try.
    return starts if problem.criterion else starts[(starts != tried).any(axis=1)]


def highest_from(
    starts: Floats,
    problem: Problem,
    objective: Irls,
    best: Solution,
    search: Search,
    *,
    must_lead: bool = False,
) -> Solution:
    """Climb roughly from each start, let the best few go on, and keep any that beats `best`.

    If they `must_lead`, none goes on unless one has already passed `best`.
    """
    stop, rival = problem.stop, best.loglik.repeat(len(starts)) if must_lead else None
    rough = replace(
        stop,
        maxiter=min(stop.maxiter // 2, _ROUGH_STEPS),
        tol=max(stop.tol, np.sqrt(_ROUGH_DECREMENT / stop.n_rows)),
    )
    climbs = problem.screened(maximize(objective, starts, rough, rival=rival))
    heights = np.nan_to_num(climbs.loglik, nan=-np.inf)
    order = np.argsort(-heights)[:_FINALISTS]
    is_ahead = best.converged[0] and not heights[order[0]] > best.loglik[0] + stop.same_peak
    if is_ahead and (must_lead or _are_at_peak(climbs.take(order), best, stop)):
        return best
    remaining = replace(stop, maxiter=stop.maxiter - rough.maxiter)
    finals = problem.screened(maximize(objective, climbs.params[order], remaining))
    winner = np.argsort(-np.nan_to_num(finals.loglik, nan=-np.inf))[:1]
    margin = stop.same_peak if best.converged[0] else -stop.same_peak
    if not finals.loglik[winner] > best.loglik + margin:
        return best
    found = finals.take(winner)
    if found.converged[0]:
        found = search(problem, objective, found.params, stop)
    steps = climbs.iterations[order[winner]] + finals.iterations[winner]
    return found._replace(iterations=steps)


def _are_at_peak(climbs: Solution, peak: Solution, stop: Stop) -> bool:
    """Tell whether all these climbs have ended at a known peak, by its curvature and by theirs."""
    gaps = np.where(climbs.params == peak.params, 0, climbs.params - peak.params)[:, None]
    squares = [abs(gaps @ each.information @ gaps.mT) for each in (climbs, peak)]
    return bool((np.add(*squares) < _ROUGH_DECREMENT * stop.row_weight).all())


def is_well_determined(problem: Problem, best: Solution, nobs: float) -> bool:
    """Tell whether a peak pins down every predictor, on the scale of a log link."""
    if problem.has_few_rows_beside_effects or not best.converged[0]:
        return False
    size = problem.layout.size - problem.holds_theta(best.params[0])
    error = _WELL_DETERMINED_ON_FEW if nobs < _FEW_ROWS else _WELL_DETERMINED
    floor = problem.metric * (problem.moments.weight[0] / nobs / error**2)
    return is_positive_definite((best.information[0] - floor)[:size, :size])


def other_starts(problem: Problem, count: int) -> Floats:
    """Return the usual start, and the same with other predictors beside the mean's."""
    starts = np.tile(problem.start()[0], (count, 1))
    rng = np.random.default_rng(0)
    for name, part in problem.layout.slices.items():
        if name in (MEAN, SCALES, *problem.family.fixed):
            continue
        if name in problem.grams:
            starts[1:, part] = [*_tilts(problem, name, count - 1, rng)]
        else:
            starts[1:, part] += rng.normal(size=(count - 1, 1))
    layout = problem.layout
    if SCALES in layout.slices and layout.has_theta and problem.family.estimates_theta:
        # The usual start lets theta explain the spread of the counts. This one lets the effects.
        return np.vstack([starts, problem.start({DISPERSION: np.array([_LARGE_LOG_THETA])})])
    return starts


def _tilts(problem: Problem, name: str, count: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Give coefficients that make a predictor level, and then ones that tilt it at random."""
    gram = problem.grams[name][0] / (problem.stop.row_weight * problem.pilot.n_rows)
    sums = problem.pilot.reduce(lambda block: block.matrices[name].project(block.row_weights)[0])
    means = sums / (problem.stop.row_weight * problem.pilot.n_rows)
    ones = solve_uphill(gram[None], means[None, :, None])[0, :, 0]
    whitener = np.linalg.inv(np.linalg.cholesky(gram)).T
    for index in range(count):
        if index < len(_LEVELS):
            yield _LEVELS[index] * ones
            continue
        tilt = whitener @ rng.normal(size=len(gram))
        tilt -= (means @ tilt) * ones
        spread = np.sqrt(tilt @ gram @ tilt)
        slope = _SLOPES[index % len(_SLOPES)]
        yield slope * ((tilt / spread if spread > 1e-6 else 0) - rng.uniform(0, 2) * ones)
