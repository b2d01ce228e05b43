"""The search for the global maximum: a second peak in theta, the Poisson limit, other starts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from negbin.families import MEAN
from negbin.fitting.irls import Irls, solve_uphill
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.plateau import is_above
from negbin.fitting.solver import Iterate, Solution, Stop, maximize
from negbin.matrix import Floats, Indices, Mask

# The signs of a second peak. docs/method.md gives their record against a scan of every fit.
_FEW_ROWS_A_PARAMETER = 5
_TIGHT_LARGE_COUNTS = 0.6
# The grid in log(theta) reaches this far below both 0 and the fit, and above the largest count.
_GRID_MARGIN = 3.0
_GRID_SPACING = 0.6
_GRID_TOL = 1e-3


def global_maximum(
    problem: Problem,
    objective: Irls,
    start: Floats,
    history: list[Iterate] | None = None,
    suspects: Callable[[Problem, Floats], Mask] | None = None,
) -> Solution:
    """Maximise for each response. Where the Poisson limit wins, log(theta) comes back infinite."""
    stop = problem.stop
    best = maximize(objective, start, stop, history=history)
    if not objective.moves_theta:
        return best
    is_suspect = (suspects or may_have_second_peak)(problem, best.params)
    members = np.flatnonzero(is_suspect | ~best.converged)
    if len(members):
        largest = problem.moments.largest[members]
        best.put(members, scan(objective.responses(members), best.take(members), largest, stop))
    members = np.flatnonzero(best.params[:, -1] > np.log(objective.theta_ceiling) - 1e-6)
    if len(members):
        near = best.take(members)
        limit = poisson_limit(objective.responses(members), near, stop)
        # Another parameter may run off with theta, and keep the counts overdispersed.
        is_lower = limit.loglik < near.loglik - _GRID_TOL * stop.row_weight * stop.n_rows**0.5
        best.converged[members[is_lower]] = False
        best.put(members[~is_lower], limit.take(np.flatnonzero(~is_lower)))
    return best


def poisson_limit(objective: Irls, near: Solution, stop: Stop) -> Solution:
    """Maximise with theta infinite, from solutions whose theta is large."""
    limit = near.params.copy()
    limit[:, -1] = np.inf
    poisson = maximize(replace(objective, hold_theta=True), limit, stop)
    return poisson._replace(iterations=near.iterations)


def may_have_second_peak(problem: Problem, params: Floats) -> Mask:
    """Look for the ways in which the profile in theta comes to have several peaks.

    So few rows may bear on theta that the coefficients can bend to fit them. Or the large counts
    may be tighter than this theta says, and favour a larger one. Or the small counts may be so
    loose that they could outvote the rows that chose it.
    """
    family = problem.family

    def sums(block: Block) -> tuple[Floats, ...]:
        eta = problem.layout.predictors(block, params)
        mu, variance = family.mean(eta), family.response_variance(eta)
        squares = (block.y - mu) ** 2
        # Nearly a row's information on alpha.
        say = block.weighted((mu * family.overdispersion(mu) / variance) ** 2)
        totals = map(block.total, (variance, squares, squares / variance))
        return say.sum(-1), np.vecdot(say, say), *totals

    say, say_squares, variance, squares, pearson = problem.rows.reduce(sums)
    rows = say * say / say_squares
    # Written so that a sum which overflowed counts as a sign.
    return ~(
        (rows >= _FEW_ROWS_A_PARAMETER * problem.layout.size)
        & (squares >= _TIGHT_LARGE_COUNTS * variance)
        & (pearson - problem.moments.weight <= rows * problem.stop.row_weight)
    )


def no_suspects(problem: Problem, params: Floats) -> Mask:
    """Stand in for `may_have_second_peak` where no scan is wanted."""
    return np.zeros(len(params), dtype=bool)


def scan(objective: Irls, best: Solution, largest_count: Floats, stop: Stop) -> Solution:
    """Trace each response's profile on a grid, climb every other peak, and keep the highest."""
    log_theta = best.params[:, -1]
    low, high = np.minimum(log_theta, 0) - _GRID_MARGIN, np.log1p(largest_count) + _GRID_MARGIN
    grid = np.linspace(low, high, int(np.max(high - low) / _GRID_SPACING) + 2, axis=1)
    grid = np.column_stack([grid, np.log(objective.theta_ceiling)])
    owner: Indices = np.repeat(np.arange(len(grid)), grid.shape[1])
    starts = best.params[owner]
    starts[:, -1] = grid.ravel()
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
# Every start climbs until it has about this much left to gain, and the best few go on.
_ROUGH_DECREMENT = 1e-3
_ROUGH_STEPS = 40
_FINALISTS = 4


def highest_peak(problem: Problem, best: Solution) -> Solution:
    """Climb from other starts, unless `best` is plainly the only peak of its one response."""
    stop = problem.stop
    if is_well_determined(problem, best, stop.n_rows):
        return best
    # Rows count as often as they stand for, so that writing them out changes nothing.
    nobs = problem.n_repeated_rows
    if is_well_determined(problem, best, nobs):
        return best
    objective, count = problem.objective(), np.clip(_BUDGET // nobs, _FEWEST_STARTS, _MOST_STARTS)
    rough = replace(
        stop,
        maxiter=min(stop.maxiter // 2, _ROUGH_STEPS),
        tol=max(stop.tol, np.sqrt(_ROUGH_DECREMENT / stop.n_rows)),
    )
    climbs = maximize(objective, other_starts(problem, int(count)), rough)
    heights = np.nan_to_num(climbs.loglik, nan=-np.inf)
    order = np.argsort(-heights)[:_FINALISTS]
    remaining = replace(stop, maxiter=stop.maxiter - rough.maxiter)
    finals = maximize(objective, climbs.params[order], remaining)
    winner = np.argsort(-np.nan_to_num(finals.loglik, nan=-np.inf))[:1]
    margin = stop.same_peak if best.converged[0] else -stop.same_peak
    if not finals.loglik[winner] > best.loglik + margin:
        return best
    found = finals.take(winner)
    if found.converged[0]:
        found = global_maximum(problem, objective, found.params)
    steps = climbs.iterations[order[winner]] + finals.iterations[winner]
    return found._replace(iterations=steps)


def is_well_determined(problem: Problem, best: Solution, nobs: float) -> bool:
    """Tell whether a peak pins down every predictor, on the scale of a log link."""
    size = problem.layout.size - problem.holds_theta(best.params[0])
    error = _WELL_DETERMINED_ON_FEW if nobs < _FEW_ROWS else _WELL_DETERMINED
    floor = problem.metric[:size, :size] * (problem.moments.weight[0] / nobs / error**2)
    return bool(best.converged[0]) and is_above(best.information[0, :size, :size], floor)


def other_starts(problem: Problem, count: int) -> Floats:
    """Return the usual start, and the same with other predictors beside the mean's."""
    starts = np.tile(problem.start()[0], (count, 1))
    rng = np.random.default_rng(0)
    for name, part in problem.layout.slices.items():
        if name in problem.family.fixed or name == MEAN:
            continue
        if name in problem.grams:
            starts[1:, part] = [*_tilts(problem, name, count - 1, rng)]
        else:
            starts[1:, part] += rng.normal(size=(count - 1, 1))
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
