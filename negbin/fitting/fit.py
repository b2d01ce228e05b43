"""The one driver. Every model is a `Problem`, and is maximised here with the same safeguards."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from negbin.fitting.irls import Irls
from negbin.fitting.problem import Problem
from negbin.fitting.safeguards.bounded import Edge, bounded_maximum
from negbin.fitting.safeguards.peaks import (
    global_maximum,
    highest_from_other_starts,
    highest_in_scales,
    highest_in_theta,
    poisson_limit,
)
from negbin.fitting.safeguards.plateau import Plateau, find_plateau
from negbin.fitting.solver import Iterate, Solution, maximize
from negbin.matrix import Floats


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
        objective, edge = problem.objective(hold_theta=hold_theta), None
        if problem.family.link.is_bounded:
            problem, best, edge = bounded_maximum(problem, start, history)
        else:
            best = maximize(objective, start, problem.stop, history=history)
            best = highest_in_theta(problem, objective, best, scan=scan)
            best = highest_in_scales(problem, objective, best)
        if problem.is_concave or edge:
            best, plateau = _refined(problem, objective, best), None
        else:
            best = highest_from_other_starts(problem, objective, best) if scan else best
            best, plateau = _with_plateau(problem, objective, best)
        if problem.pilot is not problem.rows and not (problem.criterion or edge):
            best = best._replace(information=_final_information(problem, best, history))
    return Maximum(problem, best, history, edge, plateau)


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


def _refined(problem: Problem, objective: Irls, best: Solution) -> Solution:
    """Let a criterion make exact what it took roughly on the way, such as its information."""

    def climb(start: Floats, *, hold_theta: bool = False) -> Solution:
        held = replace(objective, hold_theta=hold_theta or objective.hold_theta)
        return global_maximum(problem, held, start, scan=False)

    return problem.criterion.refine(best, climb) if problem.criterion else best


def _with_plateau(
    problem: Problem, objective: Irls, best: Solution
) -> tuple[Solution, Plateau | None]:
    """Find the flat directions at a maximum. Where they lead to the Poisson limit, go there."""
    best = _refined(problem, objective, best)
    if not best.converged[0]:
        return best, None
    plateau = find_plateau(problem, best.params[0], best.information[0])
    if plateau and objective.moves_theta and not problem.holds_theta(best.params[0]):
        limit = poisson_limit(objective, best, problem.stop)
        if limit.converged[0] and limit.loglik[0] > best.loglik[0] - problem.stop.same_peak:
            return _with_plateau(problem, objective, limit)
    return best, plateau
