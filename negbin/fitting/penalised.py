"""The fit under a ridge penalty, which needs no basis, has no separation, and may be very wide."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting.block import Block
from negbin.fitting.blocks import Blocks, MemoryBlocks
from negbin.fitting.irls import Irls
from negbin.fitting.layout import Layout
from negbin.fitting.penalty import Penalised, Ridge
from negbin.fitting.problem import Problem, informative_rows
from negbin.fitting.search import global_maximum, no_suspects
from negbin.fitting.solver import Solution, Stop, maximize
from negbin.fitting.wide import MatrixFree, RowSpace
from negbin.matrix import Floats, Matrix
from negbin.parallel import single_threaded_blas

# Past this many columns, forming X'WX costs more than conjugate gradients do.
_WIDE = 200
# Up to this many columns a scan of theta's profile is cheap.
_SCANNED = 50
_PILOT_TOL = 1e-2


class RidgeFit(NamedTuple):
    """Where the solver stopped. `constants` holds log(theta), if the family has it."""

    coefficients: Floats
    constants: Floats
    iterations: int
    converged: bool


def ridge_maximum(
    family: Family, rows: Block, stop: Stop, alpha: float, *, intercept: bool
) -> RidgeFit:
    """Maximise the mean log-likelihood less alpha / 2 times the sum of squared coefficients.

    With `intercept`, the first column is constant and has no penalty. Nor has log(theta).
    """
    rows = informative_rows(rows)
    with np.errstate(all="ignore"):
        if space := RowSpace.of(rows.matrices[MEAN], n_free=intercept):
            rows = replace(rows, matrices={MEAN: space.matrix})
        with single_threaded_blas():
            best = _maximum(family, rows, stop, alpha, intercept)
        working, constants = np.split(best.params[0], [rows.matrices[MEAN].n_columns])
        coefficients = space.coefficients(working) if space else working
    return RidgeFit(coefficients, constants, int(best.iterations[0]), bool(best.converged[0]))


def _maximum(family: Family, rows: Block, stop: Stop, alpha: float, intercept: bool) -> Solution:
    width = rows.matrices[MEAN].n_columns
    layout = Layout.of(family, {MEAN: width})
    # The model of a constant alone has the same census, and gives the start.
    constant = replace(rows, matrices={MEAN: Matrix(np.ones((1, rows.n_rows)))})
    null = Problem.of(family, MemoryBlocks.of(constant), stop)
    strength, start = np.zeros(layout.size), np.zeros((1, layout.size))
    strength[intercept:width] = alpha
    start[0, :intercept] = np.log(null.census.rate)
    start[0, width:] = family.fixed.get(DISPERSION, np.log(null.census.first_theta))
    if width > _WIDE:
        problem = replace(null, rows=MemoryBlocks((rows,)), layout=layout)
        ridge = Ridge(strength * null.census.weight)
        return _better_end(problem, MatrixFree.of(problem, rows, ridge), start)
    blocks = MemoryBlocks.of(rows)
    pilot = blocks if null.pilot is null.rows else blocks.sample(null.pilot.n_rows)
    grams = {MEAN: pilot.reduce(lambda b: b.matrices[MEAN].gram(b.row_weights))}
    problem = replace(null, rows=blocks, layout=layout, pilot=pilot, grams=grams)
    if pilot is not blocks:
        rough = replace(null.stop, tol=_PILOT_TOL, n_rows=pilot.n_rows)
        first = maximize(_penalised(problem, pilot, strength), start, rough)
        start = first.params if first.converged[0] else start
    search = global_maximum if width <= _SCANNED else _better_end
    return search(problem, _penalised(problem, blocks, strength), start)


def _penalised(problem: Problem, rows: Blocks, strength: Floats) -> Irls:
    plain = problem.objective(rows)
    ridge = Ridge(strength * problem.stop.row_weight * rows.n_rows)
    return replace(plain, likelihood=Penalised(plain.likelihood, ridge))


def _better_end(problem: Problem, objective: Irls, start: Floats) -> Solution:
    """Climb from the overdispersed end of theta's range, and from the other if that is higher.

    Many columns can explain the spread of the counts in place of theta, which gives a second peak.
    """
    best = global_maximum(problem, objective, start, suspects=no_suspects)
    if not objective.moves_theta or np.isinf(best.params[0, -1]):
        return best
    limit = best.params.copy()
    limit[:, -1] = np.log(objective.theta_ceiling)
    poisson = maximize(replace(objective, hold_theta=True), limit, problem.stop, rival=best.loglik)
    if poisson.loglik[0] > best.loglik[0]:
        return global_maximum(problem, objective, poisson.params, suspects=no_suspects)
    return best
