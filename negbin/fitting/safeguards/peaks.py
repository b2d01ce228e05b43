"""The search for the global maximum: a second peak in theta, the Poisson limit, other starts.

Even NB2's profile in theta can have two peaks. Other families can have more: a zero may be
structural or a small count, and a large count may come from a high mean or a low theta. Where the
data say little, each way of explaining them can be a peak.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from negbin.families import MEAN
from negbin.fitting.irls import Irls, solve_uphill
from negbin.fitting.likelihood import SCALES
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.basis import is_positive_definite
from negbin.fitting.solver import Solution, Stop, maximize
from negbin.matrix import Floats, Indices, Mask

# The signs of a second peak. docs/method.md gives their record against a scan of every fit.
_FEW_ROWS_A_PARAMETER = 5
_TIGHT_LARGE_COUNTS = 0.6
_FEW_ROWS_BESIDE_EFFECTS = 100
# The modes of random effects can take up this share of the squared residuals, in groups of two.
_TAKEN_BY_MODES = 0.5
# The grid in log(theta) reaches this far below both 0 and the fit, and above the largest count.
_GRID_MARGIN = 3.0
_GRID_SPACING = 0.6
_GRID_TOL = 1e-3
# A climb that ends this near the ceiling of log(theta) was stopped by it.
_AT_CEILING = 1e-6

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


def global_maximum(
    problem: Problem, objective: Irls, start: Floats, *, scan: bool = True
) -> Solution:
    """Climb from `start`, and go on to the highest peak in theta."""
    return highest_in_theta(problem, objective, maximize(objective, start, problem.stop), scan=scan)


def highest_in_theta(
    problem: Problem, objective: Irls, best: Solution, *, scan: bool = True
) -> Solution:
    """Go from where each response's climb ended to its highest peak in theta.

    Where that is the Poisson limit, log(theta) comes back infinite. Without `scan`, only a
    response whose climb failed has its profile scanned for other peaks.
    """
    if not objective.moves_theta:
        return best
    stop, is_suspect = problem.stop, ~best.converged
    if scan:
        is_suspect |= may_have_second_peak(problem, best.params)
    if len(members := is_suspect.nonzero()[0]):
        largest = problem.moments.largest[members]
        higher = scan_profile(objective.responses(members), best.take(members), largest, stop)
        best.put(members, higher)
    log_theta = best.params[:, problem.layout.log_theta]
    if len(members := (log_theta > np.log(objective.theta_ceiling) - _AT_CEILING).nonzero()[0]):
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
    limit[:, objective.layout.log_theta] = np.inf
    poisson = maximize(replace(objective, hold_theta=True), limit, stop)
    return poisson._replace(iterations=near.iterations)


def may_have_second_peak(problem: Problem, params: Floats) -> Mask:
    """Look for the ways in which the profile in theta comes to have several peaks.

    So few rows may bear on theta that the coefficients can bend to fit them. Or the large counts
    may be tighter than this theta says, and favour a larger one. Or the small counts may be so
    loose that they could outvote the rows that chose it.
    """
    if _has_few_rows_beside_effects(problem):
        return np.ones(len(params), dtype=bool)
    family = problem.family

    def sums(block: Block) -> tuple[Floats, ...]:
        eta = problem.layout.predictors(block, params)
        mu, variance = family.mean(eta), family.response_variance(eta)
        squares = (block.y - mu) ** 2
        # This is nearly each row's information on alpha = 1 / theta.
        information = block.weighted((mu * family.overdispersion(mu) / variance) ** 2)
        totals = map(block.total, (variance, squares, squares / variance))
        return information.sum(-1), np.vecdot(information, information), *totals

    rows = problem.conditional_rows(params)
    information, information_squares, variance, squares, pearson = rows.reduce(sums)
    effective_rows = information * information / information_squares  # Kish (1965)
    if problem.terms and problem.terms.are_integrated:
        variance = variance * (1 - _TAKEN_BY_MODES)
    # Written so that a sum which overflowed counts as a sign.
    return ~(
        (effective_rows >= _FEW_ROWS_A_PARAMETER * problem.layout.size)
        & (squares >= _TIGHT_LARGE_COUNTS * variance)
        & (pearson - problem.moments.weight <= effective_rows * problem.stop.row_weight)
    )


def _has_few_rows_beside_effects(problem: Problem) -> bool:
    """Tell whether absorbed effects leave so few rows that they can bend to make another peak."""
    screening = problem.screening
    return bool(
        screening and screening.rows.n_rows - screening.span.rank < _FEW_ROWS_BESIDE_EFFECTS
    )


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


def highest_from_other_starts(problem: Problem, objective: Irls, best: Solution) -> Solution:
    """Climb from other starts, unless `best` is plainly the only peak of its one response."""
    stop, best = problem.stop, _screened(problem, best)
    if is_well_determined(problem, best, stop.n_rows):
        return best
    # Rows count as often as they stand for, so that writing them out changes nothing.
    nobs = problem.n_repeated_rows
    if is_well_determined(problem, best, nobs):
        return best
    passes = problem.criterion.passes if problem.criterion else 1
    count = max(min(_BUDGET // nobs, _MOST_STARTS) // passes, _FEWEST_STARTS)
    return _highest_from(other_starts(problem, int(count)), problem, objective, best)


def highest_in_scales(problem: Problem, objective: Irls, best: Solution) -> Solution:
    """Climb from other sizes of any random term whose variance is in doubt."""
    if not (problem.criterion and len(starts := problem.criterion.other_scales(best))):
        return best
    return _highest_from(starts, problem, objective, best, rival=best.loglik.repeat(len(starts)))


def _highest_from(
    starts: Floats, problem: Problem, objective: Irls, best: Solution, rival: Floats | None = None
) -> Solution:
    """Climb roughly from each start, let the best few go on, and keep any that beats `best`.

    Given the log-likelihood of a `rival`, only a start that has passed it goes on.
    """
    stop = problem.stop
    rough = replace(
        stop,
        maxiter=min(stop.maxiter // 2, _ROUGH_STEPS),
        tol=max(stop.tol, np.sqrt(_ROUGH_DECREMENT / stop.n_rows)),
    )
    climbs = _screened(problem, maximize(objective, starts, rough, rival=rival))
    heights = np.nan_to_num(climbs.loglik, nan=-np.inf)
    order = np.argsort(-heights)[:_FINALISTS]
    if rival is not None and best.converged[0] and not heights[order[0]] > rival[0]:
        return best
    remaining = replace(stop, maxiter=stop.maxiter - rough.maxiter)
    finals = _screened(problem, maximize(objective, climbs.params[order], remaining))
    winner = np.argsort(-np.nan_to_num(finals.loglik, nan=-np.inf))[:1]
    margin = stop.same_peak if best.converged[0] else -stop.same_peak
    if not finals.loglik[winner] > best.loglik + margin:
        return best
    found = finals.take(winner)
    if found.converged[0]:
        found = global_maximum(problem, objective, found.params)
    steps = climbs.iterations[order[winner]] + finals.iterations[winner]
    return found._replace(iterations=steps)


def _screened(problem: Problem, solutions: Solution) -> Solution:
    return problem.criterion.screened(solutions) if problem.criterion else solutions


def is_well_determined(problem: Problem, best: Solution, nobs: float) -> bool:
    """Tell whether a peak pins down every predictor, on the scale of a log link."""
    size = problem.layout.size - problem.holds_theta(best.params[0])
    error = _WELL_DETERMINED_ON_FEW if nobs < _FEW_ROWS else _WELL_DETERMINED
    floor = problem.metric[:size, :size] * (problem.moments.weight[0] / nobs / error**2)
    if _has_few_rows_beside_effects(problem):
        return False
    return bool(best.converged[0]) and is_positive_definite(
        best.information[0, :size, :size] - floor
    )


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
