"""Fits under the elastic net (Zou and Hastie, 2005), which has the ridge and the lasso as its ends.

Such a problem needs no basis, has no separation, and may have more columns than rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpotrf

from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting.fit import fit, may_have_second_peak
from negbin.fitting.irls import Irls, RowLikelihood
from negbin.fitting.lasso import WIDE, ColumnSquares, ProximalNewton
from negbin.fitting.likelihood import Expansion, Layout, Penalised
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block, Blocks, MemoryBlocks, informative_rows
from negbin.fitting.safeguards.basis import Basis
from negbin.fitting.solver import Solution, Stop, maximize
from negbin.fitting.start import Moments, fit_pilot, pilot_sample
from negbin.matrix import Floats, Indices, Matrix
from negbin.parallel import single_threaded_blas

# XX' pays for itself from so many columns a row, and up to so many rows.
_COLUMNS_A_ROW = 2
_MOST_ROWS = 3_000
# A row with less than this share of its sum of squares new would be lost in the rounding of XX'.
_LEAST_OWN_SHARE = 1e-6
# Sparse rows are cut into blocks from so many rows a column.
_FEWEST_ROWS_A_COLUMN = 100
# From this distance in the predictors, an exact step is usually the last.
_NEAR, _ROUGH_STEPS = 1e-4, 8
# Up to this many columns a scan of theta's profile is cheap.
_SCANNED = 50
# A line through two fits is followed for at most this many times the distance between them.
_FURTHEST_GUESS = 1.5
# No score reaches this penalty, so it leaves every coefficient at zero.
_OVERWHELMING = 1e200


@dataclass(frozen=True)
class Ridge:
    """Minus half the sum of the squared coefficients, each times its `strength`."""

    strength: Floats

    def add_to(self, sums: Expansion, params: Floats) -> None:
        # An unpenalised log(theta) stands after these, and may be infinite.
        at = np.arange(len(self.strength))
        beta = params[:, : len(at)]
        sums.loglik[:] -= beta**2 @ self.strength / 2
        sums.score[:, : len(at)] -= self.strength * beta
        sums.information[:, at, at] += self.strength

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


class PenalisedFit(NamedTuple):
    """Where the solver stopped. `constants` holds log(theta), if the family has it."""

    coefficients: Floats
    constants: Floats
    iterations: int
    converged: bool


@dataclass(frozen=True)
class ElasticNet(Problem):
    """The mean log-likelihood less alpha * (l1_ratio * |beta| + (1 - l1_ratio) * beta^2 / 2).

    Attributes
    ----------
    intercept
        Whether the first column is constant. It then has no penalty, and nor has log(theta).
    row_space
        What stands in for the columns of a wide ridge.
    squares
        The sizes of the columns, which the lasso's step needs; None under the usual step.
    """

    alpha: float = 0.0
    l1_ratio: float = 0.0
    intercept: bool = True
    row_space: RowSpace | None = None
    squares: ColumnSquares | None = None

    @classmethod
    def from_rows(
        cls, family: Family, rows: Block, stop: Stop, l1_ratio: float, *, intercept: bool
    ) -> ElasticNet:
        """Prepare what every alpha shares."""
        rows = informative_rows(rows)
        space = None if l1_ratio else RowSpace.from_matrix(rows.matrices[MEAN], n_free=intercept)
        matrix = space.matrix if space else rows.matrices[MEAN]
        rows, width = replace(rows, matrices={MEAN: matrix}), matrix.n_columns
        # A product does some work for every column, however sparse, and each block repeats it.
        is_whole = matrix.sparse is not None and width * _FEWEST_ROWS_A_COLUMN > rows.n_rows
        blocks = MemoryBlocks((rows,)) if is_whole else MemoryBlocks.from_rows(rows)
        pilot = cast("MemoryBlocks", pilot_sample(blocks, width) or blocks)
        moments, grams = Moments.from_blocks(blocks, family.link), {}
        if not l1_ratio and width <= WIDE and (matrix.sparse is None or pilot is blocks):
            with single_threaded_blas():
                grams[MEAN] = pilot.reduce(lambda b: b.matrices[MEAN].gram(b.row_weights))
        stop = replace(stop, n_rows=rows.n_rows, row_weight=moments.weight[0] / rows.n_rows)
        return cls(
            family=family,
            rows=blocks,
            bases={MEAN: Basis.plain(width)},
            separations={},
            layout=Layout.from_widths(family, {MEAN: width}),
            moments=moments,
            # The lasso's step reports no information, so only its estimates need be right.
            stop=replace(stop, is_refined=not grams),
            pilot=pilot,
            grams=grams,
            l1_ratio=l1_ratio,
            intercept=intercept,
            row_space=space,
            squares=None if grams else ColumnSquares.from_rows(blocks, pilot),
        )

    def objective(
        self,
        rows: Blocks | None = None,
        *,
        hold_theta: bool = False,
        subspace: Floats | None = None,
    ) -> Irls:
        """Return the usual step where the penalty is smooth and X'WX small, or else the lasso's."""
        blocks = rows or self.rows
        strength = np.full(self.layout.beta.stop, self.alpha * self.stop.row_weight * blocks.n_rows)
        strength[: self.intercept] = 0
        if self.squares is None:
            plain = super().objective(rows, hold_theta=hold_theta, subspace=subspace)
            return replace(plain, likelihood=Penalised(plain.likelihood, Ridge(strength)))
        assert subspace is None
        return ProximalNewton(
            RowLikelihood(self.family, blocks, self.layout),
            np.empty(0),
            lambda: np.full(self.layout.size, np.inf),
            self.moments.typical_count,
            self.theta_ceiling,
            hold_theta or DISPERSION in self.family.fixed,
            family=self.family,
            rows=cast("MemoryBlocks", blocks),
            pilot=cast("MemoryBlocks", self.pilot),
            l1=self.l1_ratio * strength,
            l2=(1 - self.l1_ratio) * strength,
            squares=self.squares,
            last_decrement=self.stop.near_decrement,
        )

    def start(self, given: Mapping[str, Floats] | None = None) -> Floats:
        """Return the constant model, or the pilot's fit. `given` holds parameters to begin from."""
        params = np.zeros((1, self.layout.size))
        params[0, : self.intercept] = np.log(self.moments.rate)
        params[0, self.layout.beta.stop :] = np.log(self.moments.first_theta)
        # The coordinates of a row space are not those of the design.
        given = {} if self.row_space or given is None else given
        known: dict[str, Floats | float] = {**given, **self.family.fixed}
        for name, values in known.items():
            if name in self.layout.slices:
                params[0, self.layout.slices[name]] = values
        if given or self.pilot is self.rows:
            return params
        pilot = fit_pilot(self.objective(self.pilot), params, self.pilot.n_rows, self.stop)
        return pilot.params if pilot.converged[0] else params

    def approached(self, start: Floats) -> Floats:
        """Climb with the pilot's X'WX, where that of all the rows costs several passes."""
        objective = None if self.pilot is self.rows else self.objective()
        if not (isinstance(objective, ProximalNewton) and objective.has_sampled_steps):
            return start
        rough = replace(self.stop, maxiter=_ROUGH_STEPS, tol=_NEAR, is_refined=False)
        return maximize(replace(objective, is_rough=True), start, rough).params

    def largest_score(self) -> float:
        """Return the least lasso penalty, alpha * l1_ratio, under which every coefficient is 0."""
        null = replace(self, alpha=_OVERWHELMING)
        with np.errstate(all="ignore"), single_threaded_blas():
            params = fit(null, scan=False).solution.params
            score = cast("ProximalNewton", null.objective()).row_sums(params).score
        return float(abs(score[self.intercept :]).max(initial=0) / self.moments.weight[0])

    def path(
        self, alphas: Iterable[float], given: Mapping[str, Floats] | None = None
    ) -> list[PenalisedFit]:
        """Fit at each alpha, starting from the fits before (Friedman and others, 2010)."""
        passed: list[tuple[float, Solution]] = []
        with np.errstate(all="ignore"), single_threaded_blas():
            for alpha in alphas:
                problem = replace(self, alpha=alpha)
                start = problem._extrapolated(*passed[-2:]) if passed else problem.start(given)
                passed.append((alpha, _maximum(problem, problem.approached(start))))
            return [self._restated(best) for _, best in passed]

    def _restated(self, best: Solution) -> PenalisedFit:
        beta, constants = best.params[0, self.layout.beta], best.params[0, self.layout.beta.stop :]
        beta = self.row_space.coefficients(beta) if self.row_space else beta
        return PenalisedFit(beta, constants, int(best.iterations[0]), bool(best.converged[0]))

    def _extrapolated(self, *fits: tuple[float, Solution]) -> Floats:
        """Continue the line through the last fits to this alpha, but not across a zero."""
        (first_alpha, (first, *_)), (last_alpha, (last, *_)) = fits[0], fits[-1]
        if not 0 < last_alpha - self.alpha < _FURTHEST_GUESS * (first_alpha - last_alpha):
            return last
        guess = last + (last - first) * (self.alpha - last_alpha) / (last_alpha - first_alpha)
        penalised = slice(self.intercept, self.layout.beta.stop)
        guess[:, penalised] *= guess[:, penalised] * last[:, penalised] > 0
        return np.where(np.isfinite(guess), guess, last)  # Theta may be infinite.


def _maximum(problem: ElasticNet, start: Floats) -> Solution:
    """Fit. Where the columns are too many to scan theta's profile, try its Poisson end instead.

    Many columns can explain the spread of the counts in place of theta, which gives a second peak.
    """
    layout = problem.layout
    scan = layout.beta.stop <= _SCANNED
    best = fit(problem, start, scan=scan).solution
    if scan or not layout.has_theta or problem.holds_theta(best.params[0]):
        return best
    if not may_have_second_peak(problem, best.params)[0]:
        return best
    limit = best.params.copy()
    limit[:, layout.log_theta] = np.log(problem.theta_ceiling)
    poisson = maximize(problem.objective(hold_theta=True), limit, problem.stop, rival=best.loglik)
    if poisson.loglik[0] > best.loglik[0]:
        return fit(problem, poisson.params, scan=False).solution
    return best
