"""The step under a lasso penalty, or on very many columns: proximal Newton (Lee and others, 2014).

It is the step of `irls.py` with one change. The weighted regression of the working response has
the penalty added, and is solved on a working set: the columns whose coefficients are not zero, and
those whose scores would move them from zero. Every step takes the score of every column, so the
iteration ends only where the optimality conditions hold for them all.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting.irls import Irls, solve_uphill
from negbin.fitting.likelihood import Expansion
from negbin.fitting.rows import Block, MemoryBlocks, add
from negbin.fitting.solver import Proposal
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import fold

# Past this many columns, forming X'WX costs more than conjugate gradients do.
WIDE = 200
# The lasso solves with many subsets of the same columns, so a dense X'WX pays for longer.
_WIDE_DENSE_LASSO = 1_500
# Each system is solved this closely; the next Newton step mends the rest.
_CG_TOLERANCE = 1e-2
_MOST_CG_STEPS = 2_000
# This share of the diagonal makes aliased columns solvable. It changes the steps, not their limit.
_DAMPING = 1e-11
# A column joins the working set once its score is this share of the penalty.
_NEARLY_ACTIVE = 0.9
# The working set may double at each step, or grow by this many columns.
_FEWEST_NEW = 100
# A score must pass the penalty by more than rounding to move a coefficient from zero.
_ROUNDING = 1e-9
# The active set is left alone once a round adds less than this share to the gain.
_LEAST_GAIN = 1e-3
_MOST_ROUNDS = 100
_LENGTHS = 0.5 ** np.arange(6)
# Copying out the columns that have coefficients pays while they are under this share of all.
_FEW_COLUMNS = 0.25
_NO_INFORMATION = np.empty((1, 0, 0))


class NormalEquations(Protocol):
    """The matrix H = X'WX + diag(ridge), on the working set."""

    @property
    def is_accurate(self) -> bool:
        """Whether every solve so far has reached its tolerance."""

    def times(self, vector: Floats) -> Floats:
        """Return H times a vector."""

    def solve(self, free: Mask, side: Floats) -> Floats:
        """Solve the equations of the `free` columns, and return zeros for the others."""


@dataclass(frozen=True)
class Cholesky:
    """Normal equations that are formed and factored."""

    matrix: Floats
    is_accurate = True

    def times(self, vector: Floats) -> Floats:
        return self.matrix @ vector

    def solve(self, free: Mask, side: Floats) -> Floats:
        solved, part = np.zeros(len(side)), self.matrix[free][:, free]
        if free.any():
            part.flat[:: len(part) + 1] *= 1 + _DAMPING
            solved[free] = solve_uphill(part[None], side[None, free, None])[0, :, 0]
        return solved


@dataclass
class ConjugateGradients:
    """Normal equations that are never formed, so that their memory is that of the design."""

    parts: list[tuple[Matrix, Floats]]
    ridge: Floats
    diagonal: Floats
    is_accurate: bool = True

    @classmethod
    def from_parts(cls, parts: list[tuple[Matrix, Floats]], ridge: Floats) -> ConjugateGradients:
        """Take the columns and the weights of each block of rows."""
        diagonal = fold(lambda part: part[0].sums_of_squares(part[1][0]), parts, add) + ridge
        return cls(parts, ridge + _DAMPING * diagonal, diagonal)

    def times(self, vector: Floats) -> Floats:
        def of_part(part: tuple[Matrix, Floats]) -> Floats:
            X, W = part
            return np.asarray(X.project(W * X.predict(vector[None]))[0])

        return fold(of_part, self.parts, add) + self.ridge * vector

    def solve(self, free: Mask, side: Floats) -> Floats:
        scale = np.where(free, self.diagonal**-0.5, 0)
        shape = len(scale), len(scale)
        scaled = LinearOperator(shape, lambda x: scale * self.times(scale * x), dtype=np.float64)
        solved, failure = cg(scaled, scale * side, rtol=_CG_TOLERANCE, maxiter=_MOST_CG_STEPS)
        self.is_accurate &= not failure
        return np.asarray(scale * solved)


def solve_lasso(H: NormalEquations, score: Floats, beta: Floats, l1: Floats) -> Floats:
    """Return the b that maximises score'd - d'Hd / 2 - l1'|b|, where d = b - beta.

    While no coefficient changes its sign, this is a linear system. Each round solves that, and
    stops at zero those that would cross it (Moré and Toraldo, 1991). Once none does, those whose
    scores exceed their penalties are freed. Every round gains, so that any of them may be the last.
    """
    gained, may_enter = 0.0, True
    free = (beta != 0) | (l1 == 0)
    for count in range(_MOST_ROUNDS):
        entering = may_enter & ~free & (abs(score) > l1 * (1 + _ROUNDING))
        if count and may_enter and not entering.any():
            break
        free = free | entering
        signs = np.sign(np.where(beta == 0, score, beta)) * (l1 > 0)
        slope = score - l1 * signs
        move = _projected_search(H, slope, beta, signs, H.solve(free, slope))
        beta, score, gained = beta + move.change, score - move.curvature, gained + move.gain
        free, may_enter = free & ~move.stopped, not move.stopped.any()
        if move.length == 1 and move.gain < _LEAST_GAIN * gained:
            break
    return beta


class _Move(NamedTuple):
    """A share of Newton's step, with H times it, and the coefficients that it stops at zero."""

    length: float
    change: Floats
    curvature: Floats
    gain: float
    stopped: Mask


def _projected_search(
    H: NormalEquations, slope: Floats, beta: Floats, signs: Floats, step: Floats
) -> _Move:
    """Take the longest share of a step that does better than stopping at the first zero."""
    reach = np.where(step * signs < 0, -beta / step, np.inf)
    first = float(reach.min(initial=1))
    assured = first * (1 - first / 2) * (slope @ step)
    for length in (*_LENGTHS[first < _LENGTHS], first):
        stopped = reach <= length
        change = np.where(stopped, -beta, length * step)
        curvature = H.times(change)
        if (gain := float(change @ (slope - curvature / 2))) > assured:
            break
    return _Move(length, change, curvature, gain, stopped)


class RowSums(NamedTuple):
    """What one pass gives. All but X'WX is summed, and the weights W of each block are kept."""

    loglik: Floats
    score: Floats
    weights: list[Floats]
    theta_score: Floats | float = 0.0
    theta_information: Floats | float = 0.0
    I_beta_theta: Floats | float = 0.0


@dataclass(frozen=True, kw_only=True)
class ProximalNewton(Irls):
    """The objective less l1'|beta| + l2'beta^2 / 2. It reports no information matrix.

    The length of a step is measured on the rows of `pilot`.
    """

    family: Family
    rows: MemoryBlocks
    pilot: MemoryBlocks
    l1: Floats
    l2: Floats

    def propose(self, point: Floats) -> Proposal:
        proposals = (self._propose_one(each[None]) for each in point)
        return Proposal._make(map(np.concatenate, zip(*proposals, strict=True)))

    def largest_move(self, point: Floats, step: Floats) -> Floats:
        """Return about how far the step after this one would move a predictor: its square.

        No information is reported, so the lasso's last step need only leave the estimates right.
        """
        if len(point) > 1 or not self.l1.any():
            return np.full(len(point), np.inf)
        change, beta = self.to_params(point + step) - self.to_params(point), self.layout.beta
        move = self.rows.reduce(lambda b: abs(_predict(b.matrices[MEAN], step[:, beta])).max(), max)
        return np.asarray(np.fmax.reduce(abs(change[:, beta.stop :]), axis=1, initial=move) ** 2)

    def row_sums(self, params: Floats) -> RowSums:
        """Pass over the rows once."""
        return RowSums(*self.rows.reduce(partial(self._block_sums, params)))

    def _block_sums(self, params: Floats, block: Block) -> RowSums:
        X, counts = block.matrices[MEAN], block.tally
        eta = {name: params[:, part] for name, part in self.layout.slices.items()}
        eta[MEAN] = _predict(X, eta[MEAN]) + block.offsets.get(MEAN, 0)
        terms, gammas = self.family.row_terms(block.y, eta), self.family.count_terms(counts.y, eta)
        loglik = block.total(terms.value) + counts.total(gammas.value)
        weights, residual = block.weighted(terms.information[MEAN, MEAN]), terms.score[MEAN]
        if not self.moves_theta:
            return RowSums(loglik, X.project(block.weighted(residual))[0], [weights])
        twice, sides = (DISPERSION, DISPERSION), (residual, terms.information[MEAN, DISPERSION])
        score, I_beta_theta = (X.project(block.weighted(side))[0] for side in sides)
        slope = block.total(terms.score[DISPERSION]) + counts.total(gammas.score[DISPERSION])
        curvature = block.total(terms.information[twice]) + counts.total(gammas.information[twice])
        return RowSums(loglik, score, [weights], slope, curvature, I_beta_theta)

    def _propose_one(self, point: Floats) -> Proposal:
        sums, beta = self.row_sums(self.to_params(point)), point[0, self.layout.beta]
        loglik = sums.loglik - self.l1 @ abs(beta) - self.l2 @ beta**2 / 2
        score, (u, v) = sums.score - self.l2 * beta, np.zeros((2, len(beta)))
        if not np.isfinite(loglik + score.sum()):  # The solver will shorten the last step.
            return Proposal(loglik, 0 * point, np.full(1, np.nan), _NO_INFORMATION)
        working = self._working_set(beta, score)
        H, l1 = self._normal_equations(working, sums.weights), self.l1[working]
        solved = solve_lasso(H, score[working], beta[working], l1)
        u[working] = solved - beta[working]
        if self.moves_theta:
            v[working] = H.solve((solved != 0) | (l1 == 0), np.asarray(sums.I_beta_theta)[working])
        # With the penalty's mean slope along u, score'u is the decrement of Tseng and Yun (2009).
        score -= self.l1 * np.where(u == 0, 0, (abs(beta + u) - abs(beta)) / u)
        here = self._expansion(sums, loglik, score)
        proposal = self._proposal(point, here, u[None], v[None])
        moved = beta + proposal.step[0, self.layout.beta]
        if v.any() and (self.l1 * moved * (beta + u) < 0).any():
            # Following theta would carry a coefficient across zero, where v no longer holds.
            proposal = self._proposal(point, here, u[None], 0 * v[None])
        # An unfinished solve understates the gain, and must not pass for convergence.
        decrement = proposal.decrement if H.is_accurate else abs(loglik)
        return Proposal(loglik, proposal.step, decrement, _NO_INFORMATION)

    def _expansion(self, sums: RowSums, loglik: Floats, score: Floats) -> Expansion:
        """Return the sums as `update_theta` reads them, with log(theta)'s row in every row."""
        size, beta = self.layout.size, self.layout.beta
        scores, row = np.zeros((2, 1, size))
        scores[0, beta], scores[0, beta.stop :] = score, sums.theta_score
        row[0, beta], row[0, beta.stop :] = sums.I_beta_theta, sums.theta_information
        return Expansion(loglik, scores, np.broadcast_to(row, (1, size, size)))

    def _working_set(self, beta: Floats, score: Floats) -> Mask:
        working: Mask = (beta != 0) | (self.l1 == 0)
        waiting = np.flatnonzero(~working & (abs(score) > _NEARLY_ACTIVE * self.l1))
        most = max(_FEWEST_NEW, np.count_nonzero(working))
        working[waiting[np.argsort(-abs(score[waiting]))[:most]]] = True
        return working

    def _normal_equations(self, working: Mask, weights: list[Floats]) -> NormalEquations:
        designs = [block.matrices[MEAN] for block in self.rows.parts]
        parts, ridge = list(zip(designs, weights, strict=True)), self.l2[working]

        def chosen(X: Matrix) -> Matrix:
            return X if working.all() else X.select(working)

        is_dense_lasso = designs[0].sparse is None and self.l1.any()
        if len(ridge) > (_WIDE_DENSE_LASSO if is_dense_lasso else WIDE):
            return ConjugateGradients.from_parts([(chosen(X), W) for X, W in parts], ridge)
        XtWX = fold(lambda part: chosen(part[0]).gram(part[1])[0], parts, add)
        return Cholesky(XtWX + np.diag(ridge))

    def _mean_square_move(self, step: Floats) -> Floats:
        def squares(block: Block) -> Floats:
            moves = _predict(block.matrices[MEAN], step[:, self.layout.beta])
            return np.asarray(np.vecdot(moves, moves))

        return self.pilot.reduce(squares) / self.pilot.n_rows


def _predict(X: Matrix, beta: Floats) -> Floats:
    used = beta[0] != 0
    if X.sparse is None and np.count_nonzero(used) < _FEW_COLUMNS * len(used):
        X, beta = X.select(used), beta[:, used]
    return np.asarray(X.predict(beta))
