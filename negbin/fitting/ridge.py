"""The fit under a ridge penalty, which needs no basis, has no separation, and may be very wide."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpotrf
from scipy.sparse.linalg import LinearOperator, cg

from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting.irls import Irls, RowLikelihood
from negbin.fitting.likelihood import Expansion, Layout, Penalised
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block, Blocks, MemoryBlocks, informative_rows
from negbin.fitting.safeguards.peaks import global_maximum
from negbin.fitting.solver import Proposal, Solution, Stop, maximize
from negbin.matrix import Floats, Indices, Matrix
from negbin.parallel import single_threaded_blas

# Each Newton step is solved this closely; the next one mends the rest.
_CG_TOLERANCE = 1e-2
_MOST_CG_STEPS = 2_000
# XX' pays for itself from so many columns a row, and up to so many rows.
_COLUMNS_A_ROW = 2
_MOST_ROWS = 3_000
# A row with less than this share of its sum of squares new would be lost in the rounding of XX'.
_LEAST_OWN_SHARE = 1e-6


@dataclass(frozen=True)
class Ridge:
    """Minus half the sum of the squared parameters, each times its `strength`."""

    strength: Floats

    def terms(self, params: Floats) -> tuple[Floats, Floats]:
        # An unpenalised log(theta) may be infinite.
        penalised = np.where(self.strength > 0, params, 0)
        gradient = -self.strength * penalised
        return np.vecdot(gradient, penalised) / 2, gradient

    def add_to(self, sums: Expansion, params: Floats) -> None:
        value, gradient = self.terms(params)
        sums.loglik[:] += value
        sums.score[:] += gradient
        sums.information[:] += np.diag(self.strength)

    def responses(self, members: Indices) -> Ridge:
        return self


@dataclass(frozen=True)
class RowSpace:
    """Orthonormal combinations of the penalised columns, one for each row.

    A ridge leaves every other combination at zero. With XX' = LL', these have the design L.
    """

    penalised: Floats
    factor: Floats
    matrix: Matrix

    @classmethod
    def from_matrix(cls, matrix: Matrix, n_free: int) -> RowSpace | None:
        """Return it where it saves work and keeps the digits. The first columns have no penalty."""
        most_rows = min(_MOST_ROWS, matrix.n_columns / _COLUMNS_A_ROW)
        if matrix.sparse is not None or matrix.n_rows > most_rows:
            return None
        # A penalised copy of a free column stays at zero, and restores the rank that centring took.
        gram = matrix.dense.T @ matrix.dense
        factor, failure = dpotrf(gram, lower=True)
        if failure or (factor.diagonal() ** 2 < _LEAST_OWN_SHARE * gram.diagonal()).any():
            return None
        return cls(matrix.dense[n_free:], factor, Matrix(np.r_[matrix.dense[:n_free], factor.T]))

    def coefficients(self, working: Floats) -> Floats:
        """Return the coefficients of the design, given those of `matrix`."""
        free, rest = np.split(working, [-len(self.factor)])
        by_row = solve_triangular(self.factor, rest, lower=True, trans="T")
        return np.append(free, self.penalised @ by_row)


@dataclass(frozen=True)
class MatrixFree(Irls):
    """The same iteration, with each weighted solve by conjugate gradients.

    It never forms X'WX, so its memory is that of the design. The information that it reports is
    log(theta)'s alone.
    """

    family: Family = field(kw_only=True)
    rows: Block = field(kw_only=True)
    squares: Matrix = field(kw_only=True)
    ridge: Ridge = field(kw_only=True)

    @classmethod
    def from_problem(cls, problem: Problem, rows: Block, ridge: Ridge) -> MatrixFree:
        """Return the objective on one block of rows."""
        matrix, family = rows.matrices[MEAN], problem.family
        sparse = None if matrix.sparse is None else matrix.sparse.power(2)
        return cls(
            RowLikelihood(family, problem.rows, problem.layout),
            np.empty(0),
            lambda: np.full(problem.layout.size, np.inf),
            problem.moments.typical_count,
            problem.theta_ceiling,
            hold_theta=DISPERSION in family.fixed,
            family=family,
            rows=rows,
            squares=Matrix(matrix.dense**2, sparse, matrix.sparse_at),
            ridge=ridge,
        )

    def propose(self, point: Floats) -> Proposal:
        rows, params = self.rows, self.to_params(point)
        matrix, eta = rows.matrices[MEAN], self.likelihood.layout.predictors(rows, params)
        terms = self.family.row_terms(rows.y, eta).plus(self.family.count_terms(rows.y, eta))
        value, gradient = self.ridge.terms(params)
        columns = [matrix.project(rows.weighted(terms.score[MEAN])) + gradient[:, self._own]]
        slope, curvature = np.zeros((2, len(point)))
        if self.moves_theta:
            columns.append(matrix.project(rows.weighted(terms.information[MEAN, DISPERSION])))
            slope = rows.total(terms.score[DISPERSION])
            curvature = rows.total(terms.information[DISPERSION, DISPERSION])
        sides, weights = np.stack(columns, axis=2), rows.weighted(terms.information[MEAN, MEAN])
        solved = np.stack(
            [self._conjugate_gradients(*each) for each in zip(weights, sides, strict=True)]
        )
        shape = (len(point), self.layout.size)
        score, last_row = np.zeros((2, *shape))
        score[:, -1], last_row[:, -1] = slope, curvature
        score[:, self._own], last_row[:, self._own] = sides[:, :, 0], sides[:, :, -1]
        information = np.broadcast_to(last_row[:, None], (*shape, shape[1]))
        here = Expansion(rows.total(terms.value) + value, score, information)
        proposal = self._proposal(point, here, solved[:, :, 0], solved[:, :, -1])
        return proposal._replace(information=curvature[:, None, None])

    @property
    def _own(self) -> slice:
        return self.likelihood.layout.slices[MEAN]

    def _conjugate_gradients(self, weights: Floats, sides: Floats) -> Floats:
        if not np.isfinite(sides).all():  # The step has overflowed, and the solver will go back.
            return np.full(sides.shape, np.nan)
        matrix, strength = self.rows.matrices[MEAN], self.ridge.strength[self._own]
        scale = (self.squares.project(weights[None])[0] + strength) ** -0.5

        def times(vector: Floats) -> Floats:
            step = scale * vector
            product = matrix.project(weights * matrix.predict(step[None]))[0]
            return np.asarray(scale * (product + strength * step))

        operator = LinearOperator((len(scale), len(scale)), matvec=times, dtype=np.float64)
        steps = [
            cg(operator, scale * side, rtol=_CG_TOLERANCE, maxiter=_MOST_CG_STEPS)[0]
            for side in sides.T
        ]
        return np.asarray((scale * steps).T)

    def _mean_square_move(self, step: Floats) -> Floats:
        moves = self.rows.matrices[MEAN].predict(step[:, self._own])
        return np.asarray(np.mean(moves * moves, axis=1))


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
        if space := RowSpace.from_matrix(rows.matrices[MEAN], n_free=intercept):
            rows = replace(rows, matrices={MEAN: space.matrix})
        with single_threaded_blas():
            best = _maximum(family, rows, stop, alpha, intercept)
        working, constants = np.split(best.params[0], [rows.matrices[MEAN].n_columns])
        coefficients = space.coefficients(working) if space else working
    return RidgeFit(coefficients, constants, int(best.iterations[0]), bool(best.converged[0]))


def _maximum(family: Family, rows: Block, stop: Stop, alpha: float, intercept: bool) -> Solution:
    width = rows.matrices[MEAN].n_columns
    layout = Layout.from_widths(family, {MEAN: width})
    # The model of a constant alone has the same moments, and gives the start.
    constant = replace(rows, matrices={MEAN: Matrix(np.ones((1, rows.n_rows)))})
    null = Problem.from_blocks(family, MemoryBlocks.from_rows(constant), stop)
    strength, start = np.zeros(layout.size), np.zeros((1, layout.size))
    strength[intercept:width] = alpha
    start[0, :intercept] = np.log(null.moments.rate)
    start[0, width:] = family.fixed.get(DISPERSION, np.log(null.moments.first_theta))
    if width > _WIDE:
        problem = replace(null, rows=MemoryBlocks((rows,)), layout=layout)
        ridge = Ridge(strength * null.moments.weight)
        return _better_end(problem, MatrixFree.from_problem(problem, rows, ridge), start)
    blocks = MemoryBlocks.from_rows(rows)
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
    best = global_maximum(problem, objective, start, scan=False)
    if not objective.moves_theta or np.isinf(best.params[0, -1]):
        return best
    limit = best.params.copy()
    limit[:, -1] = np.log(objective.theta_ceiling)
    poisson = maximize(replace(objective, hold_theta=True), limit, problem.stop, rival=best.loglik)
    if poisson.loglik[0] > best.loglik[0]:
        return global_maximum(problem, objective, poisson.params, scan=False)
    return best
