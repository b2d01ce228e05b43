"""The one driver. Every model is a `Problem`, and is maximised here with the same safeguards.

It climbs to a peak, and looks for signs that this may not be the highest. Only on such a sign does
it call the searches in `safeguards`, so ordinary data pay little for them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from negbin.fitting.effects import other_scales
from negbin.fitting.irls import Irls
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.bounded import Edge, bounded_maximum
from negbin.fitting.safeguards.peaks import (
    highest_from,
    past_ceiling,
    poisson_limit,
    rival_starts,
    scan_profile,
)
from negbin.fitting.safeguards.plateau import Plateau, find_plateau
from negbin.fitting.solver import Iterate, Solution, Stop, maximize
from negbin.matrix import Floats, Mask

# The signs of a second peak. docs/method.md gives their record against a scan of every fit.
_FEW_ROWS_A_PARAMETER = 5
_TIGHT_LARGE_COUNTS = 0.6
# The modes of random effects can take up this share of the squared residuals, in groups of two.
_TAKEN_BY_MODES = 0.5
# A climb that ends this near the ceiling of log(theta) was stopped by it.
_AT_CEILING = 1e-6


class Maximum(NamedTuple):
    """The highest point of a problem's likelihood, for each of its responses.

    Attributes
    ----------
    problem
        The problem, less any rows that lie on the `edge`.
    history
        The steps of a lone response's first climb.
    edge
        Where an identity or sqrt fit has means of exactly zero.
    plateau
        The directions in which the likelihood levels off instead of falling.
    """

    problem: Problem
    solution: Solution
    history: list[Iterate]
    edge: Edge | None = None
    plateau: Plateau | None = None


def fit(
    problem: Problem, start: Floats | None = None, *, hold_theta: bool = False, scan: bool = True
) -> Maximum:
    """Find the global maximum. Call it with BLAS held to one thread.

    Aliased columns and separated rows were set aside when the problem was made. A problem may have
    a batch of responses only if it `is_concave` and has the log link.

    Parameters
    ----------
    start
        The working parameters of each response; by default `problem.start()`.
    hold_theta
        Keep each response's theta where it starts.
    scan
        Look for a second peak, in theta or from other starts, where there are signs of one.
    """
    history: list[Iterate] = []
    with np.errstate(all="ignore"):
        start = problem.start() if start is None else start
        objective, edge, plateau = problem.objective(hold_theta=hold_theta), None, None
        if problem.family.link.is_bounded:
            problem, best, edge = bounded_maximum(problem, start, history, _climb)
        else:
            best = maximize(objective, start, problem.stop, history=history)
            best = _highest_in_theta(problem, objective, best, problem.stop, scan=scan)
        if problem.criterion and len(starts := other_scales(problem.criterion, best)):
            best = highest_from(starts, problem, objective, best, _climb, must_lead=True)
        is_regular = problem.is_concave or edge
        if scan and not is_regular:
            best = problem.screened(best)
            if len(starts := rival_starts(problem, best, start)):
                best = highest_from(starts, problem, objective, best, _climb)
        best = _refined(problem, objective, best)
        if not is_regular:
            best, plateau = _with_plateau(problem, objective, best)
        if problem.pilot is not problem.rows and not (problem.criterion or edge):
            best = best._replace(information=_final_information(problem, best, history))
    return Maximum(problem, best, history, edge, plateau)


def _climb(
    problem: Problem, objective: Irls, start: Floats, stop: Stop, *, scan: bool = True
) -> Solution:
    """Climb from `start`, and go on to the highest peak in theta."""
    return _highest_in_theta(problem, objective, maximize(objective, start, stop), stop, scan=scan)


def _highest_in_theta(
    problem: Problem, objective: Irls, best: Solution, stop: Stop, *, scan: bool
) -> Solution:
    """Go from where each response's climb ended to its highest peak in theta.

    Where that is the Poisson limit, log(theta) comes back infinite. Without `scan`, only a
    response whose climb failed has its profile scanned for other peaks.
    """
    if not objective.moves_theta:
        return best
    is_suspect = ~best.converged
    if scan:
        is_suspect |= may_have_second_peak(problem, best.params)
    if len(members := is_suspect.nonzero()[0]):
        largest = problem.moments.largest[members]
        higher = scan_profile(objective.responses(members), best.take(members), largest, stop)
        best.put(members, higher)
    log_theta = best.params[:, problem.layout.log_theta]
    if len(members := (log_theta > np.log(objective.theta_ceiling) - _AT_CEILING).nonzero()[0]):
        best.put(members, past_ceiling(objective.responses(members), best.take(members), stop))
    return best


def may_have_second_peak(problem: Problem, params: Floats) -> Mask:
    """Look for the ways in which the profile in theta comes to have several peaks.

    So few rows may bear on theta that the coefficients can bend to fit them. Or the large counts
    may be tighter than this theta says, and favour a larger one. Or the small counts may be so
    loose that they could outvote the rows that chose it.
    """
    if problem.has_few_rows_beside_effects:
        return np.ones(len(params), dtype=bool)
    family = problem.family

    def sums(block: Block) -> tuple[Floats, ...]:
        eta = problem.layout.predictors(block, params)
        mu, variance = family.mean(eta), family.response_variance(eta)
        squares = np.square(block.y - mu)
        # This is nearly each row's information on alpha = 1 / theta.
        information = block.weighted(np.square(mu * family.overdispersion(mu) / variance))
        totals = map(block.total, (variance, squares, squares / variance))
        return np.add.reduce(information, -1), np.vecdot(information, information), *totals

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


def _refined(problem: Problem, objective: Irls, best: Solution) -> Solution:
    """Let a criterion make exact what it took roughly on the way, such as its information."""

    def climb(start: Floats, *, hold_theta: bool = False) -> Solution:
        held = replace(objective, hold_theta=hold_theta or objective.hold_theta)
        return _climb(problem, held, start, problem.stop, scan=False)

    return problem.criterion.refine(best, climb) if problem.criterion else best


def _with_plateau(
    problem: Problem, objective: Irls, best: Solution
) -> tuple[Solution, Plateau | None]:
    """Find the flat directions at a maximum. Where they lead to the Poisson limit, go there."""
    if not best.converged[0]:
        return best, None
    plateau = find_plateau(problem, best.params[0], best.information[0])
    if plateau and objective.moves_theta and not problem.holds_theta(best.params[0]):
        limit = poisson_limit(objective, best, problem.stop)
        if limit.converged[0] and limit.loglik[0] > best.loglik[0] - problem.stop.same_peak:
            return _with_plateau(problem, objective, _refined(problem, objective, limit))
    return best, plateau


def _final_information(problem: Problem, best: Solution, history: list[Iterate]) -> Floats:
    """Bring the information of a large fit up to date with the last step, which no pass followed.

    That step depends on the pilot's rows, and so on how the data were partitioned. Under a concave
    likelihood it changes the information by under a millionth, which those rows measure well.
    """
    if not problem.is_concave:
        return problem.likelihood().expand(best.params).information
    last = history[-1]
    is_from_first_climb = last.loglik == best.loglik[0] and best.information.size
    if not is_from_first_climb or last.decrement <= problem.stop.small_decrement:
        return best.information
    ends = np.array([last.params, best.params[0]])
    before, after = problem.likelihood(problem.pilot).expand(ends).information
    return np.asarray(
        best.information + (after - before) * problem.stop.n_rows / problem.pilot.n_rows
    )
