"""The step under a lasso penalty, or on very many columns: proximal Newton (Lee and others, 2014).

It is the step of `irls.py` with one change. The weighted regression of the working response has
the penalty added, and is solved on a working set: the columns whose coefficients are not zero, and
those whose scores would move them from zero. Every step takes the score of every column, so the
iteration ends only where the optimality conditions hold for them all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting.irls import Irls, solve_uphill
from negbin.fitting.likelihood import Expansion
from negbin.fitting.rows import Block, Blocks, MemoryBlocks, add
from negbin.fitting.solver import Proposal
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property, fold

# Past this many columns, forming X'WX costs more than conjugate gradients do.
WIDE = 200
# The lasso solves with many subsets of the same columns, so a dense X'WX pays for longer.
_WIDE_DENSE_LASSO = 1_500
# A sparse X'WX costs the square of each row's length, and its factor the cube of the width.
_SHORT_ROW, _CUBES_AN_ENTRY = 20, 300
# Each system is solved this closely; the next Newton step mends the rest.
_CG_TOLERANCE = 1e-2
# Columns that need more than a few steps are nearly aliased, and X'WX is formed if it fits.
_FEW_CG_STEPS, _MOST_CG_STEPS = 100, 2_000
_MOST_FORMED = 2_500
# With a sample's X'WX as the preconditioner, more steps than this cost more than forming it.
_FEW_GUIDED_STEPS = 8
# This share of the diagonal makes aliased columns solvable. It changes the steps, not their limit.
_DAMPING = 1e-11
# A column joins the working set once its score is this share of the penalty.
_NEARLY_ACTIVE = 0.9
# A working set with this share of the columns takes them all, which saves copying them.
_NEARLY_ALL = 0.75
# The working set may double at each step, or grow by so many columns; by fewer once it is full.
_FEWEST_NEW, _FEWEST_SWAPPED = 100, 5
# A score must pass the penalty by more than rounding to move a coefficient from zero.
_ROUNDING = 1e-9
# The active set is left alone once a round adds less than this share to the gain.
_LEAST_GAIN = 1e-3
_MOST_ROUNDS = 100
_LENGTHS = 0.5 ** np.arange(6)
# Copying out the columns that have coefficients pays while they are under this share of all.
_FEW_COLUMNS = 0.25
_NO_INFORMATION = np.empty((1, 0, 0))


class NormalEquations:
    """The matrix H = X'WX + diag(ridge), given the columns X and the weights W of each block.

    Until it is formed, its memory is that of the design, and it is solved by conjugate gradients.

    Attributes
    ----------
    is_accurate
        Whether every solve so far has reached its tolerance.
    guide
        An estimate of H that is formed, to precondition with. Without one, its diagonal serves.
    """

    def __init__(
        self,
        rows: Blocks,
        columns: Mask,
        weights: list[Floats],
        ridge: Floats,
        guide: NormalEquations | None = None,
    ) -> None:
        designs = rows.reduce(lambda block: [_selected(block.matrices[MEAN], columns)])
        self._parts, self._ridge = list(zip(designs, weights, strict=True)), ridge[columns]
        self._formed: Floats | None = None
        self.guide = guide
        self.is_accurate = True

    def form_if_cheap(self, *, for_lasso: bool) -> bool:
        """Form H if that and its factor should cost less than conjugate gradients, and say so."""
        designs, width = [X for X, _ in self._parts], len(self._ridge)
        if stored := sum(X.sparse.nnz for X in designs if X.sparse is not None):
            is_short = stored <= _SHORT_ROW * sum(X.n_rows for X in designs)
            is_cheap = is_short and (width <= WIDE or width**3 <= _CUBES_AN_ENTRY * stored)
        else:
            is_cheap = width <= (_WIDE_DENSE_LASSO if for_lasso else WIDE)
        if is_cheap:
            self.form()
        return is_cheap

    def form(self) -> None:
        """Form H, so that each solve from now on is by Cholesky's method."""
        self._formed = self._summed(lambda X, W: X.gram(W)[0]) + np.diag(self._ridge)

    def times(self, vector: Floats) -> Floats:
        """Return H times a vector."""
        if self._formed is not None:
            return self._formed @ vector
        product = self._summed(lambda X, W: X.project(W * X.predict(vector[None]))[0])
        return product + self._ridge * vector

    def solve(self, free: Mask, side: Floats) -> Floats:
        """Solve the equations of the `free` columns, and return zeros for the others."""
        if self._formed is None:
            return self._conjugate_gradients(free, side)
        solved, part = np.zeros(len(side)), self._formed[free].compress(free, axis=1)
        if len(part):
            part.flat[:: len(part) + 1] *= 1 + _DAMPING
            solved[free] = solve_uphill(part.T[None], side[None, free, None])[0, :, 0]
        return solved

    def _conjugate_gradients(self, free: Mask, side: Floats) -> Floats:
        guide, can_form = self.guide, len(side) <= _MOST_FORMED
        scale = np.where(free, (guide or self)._diagonal ** -0.5, 0)
        unscale = np.where(free, 1 / scale, 0)
        operator = partial(LinearOperator, (len(side), len(side)), dtype=np.float64)
        scaled = operator(lambda x: scale * self.times(scale * x) + _DAMPING * x)
        inverse = operator(lambda x: unscale * guide.solve(free, unscale * x)) if guide else None
        most = _FEW_GUIDED_STEPS if guide else _FEW_CG_STEPS if can_form else _MOST_CG_STEPS
        solved, failure = cg(scaled, scale * side, rtol=_CG_TOLERANCE, maxiter=most, M=inverse)
        if failure and can_form:
            self.form()
            return self.solve(free, side)
        self.is_accurate &= not failure
        return np.asarray(scale * solved)

    @cached_property
    def _diagonal(self) -> Floats:
        if self._formed is not None:
            return self._formed.diagonal()
        return self._summed(lambda X, W: X.sums_of_squares(W[0])) + self._ridge

    def _summed(self, function: Callable[[Matrix, Floats], Floats]) -> Floats:
        return fold(lambda part: function(*part), self._parts, add)


def solve_lasso(H: NormalEquations, score: Floats, beta: Floats, l1: Floats) -> Floats:
    """Return the b that maximises score'd - d'Hd / 2 - l1'|b|, where d = b - beta.

    While no coefficient changes its sign, this is a linear system. Each round solves that, and
    stops at zero those that would cross it (Moré and Toraldo, 1991). Once none does, those whose
    scores exceed their penalties are freed. Every round gains, so that any of them may be the last.
    """
    gained, may_enter = 0.0, True
    free = (beta != 0) | (l1 == 0)
    if not l1.any():
        return beta + H.solve(free, score)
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


class ColumnSquares(NamedTuple):
    """Each column's mean square in a sample, and how far that is below half of the true one."""

    sampled: Floats
    missed: Floats

    @classmethod
    def from_rows(cls, rows: MemoryBlocks, pilot: MemoryBlocks) -> ColumnSquares:
        """Measure the columns. A sample misses only sparse ones, such as a rare level's."""

        def sums(block: Block) -> Floats:
            return block.matrices[MEAN].sums_of_squares(np.ones(block.n_rows))

        sampled = whole = pilot.reduce(sums) / pilot.n_rows
        if pilot is not rows and _is_sparse(rows):
            whole = rows.reduce(sums) / rows.n_rows
        return cls(sampled, np.maximum(whole / 2 - sampled, 0))


class RowSums(NamedTuple):
    """What one pass gives. All but X'WX is summed, and the weights W of each block are kept."""

    loglik: Floats
    score: Floats
    weights: list[Floats]
    theta_score: Floats | float = 0.0
    theta_information: Floats | float = 0.0
    I_beta_theta: Floats | float = 0.0

    @property
    def total_weight(self) -> float:
        return float(sum(W.sum() for W in self.weights))


@dataclass(frozen=True, kw_only=True)
class ProximalNewton(Irls):
    """The objective less l1'|beta| + l2'beta^2 / 2. It reports no information matrix.

    Attributes
    ----------
    pilot
        The rows on which the length of a step is measured. So is X'WX, if the step `is_rough`.
    last_decrement
        The largest decrement of a step that may be the last.
    """

    family: Family
    rows: MemoryBlocks
    pilot: MemoryBlocks
    l1: Floats
    l2: Floats
    squares: ColumnSquares
    last_decrement: float
    is_rough: bool = False

    def propose(self, point: Floats) -> Proposal:
        if len(point) == 1:
            return self._propose_one(point)
        proposals = (self._propose_one(each[None]) for each in point)
        return Proposal._make(map(np.concatenate, zip(*proposals, strict=True)))

    def largest_move(self, point: Floats, step: Floats) -> Floats:
        if len(point) > 1 or self.is_rough or not (self.l1.any() or self.has_sampled_steps):
            return np.full(len(point), np.inf)
        change, beta = self.to_params(point + step) - self.to_params(point), self.layout.beta
        move = self.rows.reduce(lambda b: abs(_predict(b.matrices[MEAN], step[:, beta])).max(), max)
        if _is_sparse(self.rows) or np.count_nonzero(step) > _WIDE_DENSE_LASSO:
            # Conjugate gradients leave a share of the step, which may exceed Newton's square.
            move = max(move, np.sqrt(_CG_TOLERANCE * move))
        return np.asarray(np.fmax.reduce(abs(change[:, beta.stop :]), axis=1, initial=move))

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
        params, beta = self.to_params(point), point[0, self.layout.beta]
        sums = self.row_sums(params)
        loglik = sums.loglik - self.l1 @ abs(beta) - self.l2 @ beta**2 / 2
        score, (u, v) = sums.score - self.l2 * beta, np.zeros((2, len(beta)))
        if not np.isfinite(loglik + score.sum()):  # The solver will shorten the last step.
            return Proposal(loglik, 0 * point, np.full(1, np.nan), _NO_INFORMATION)
        working = self._working_set(beta, score, sums.total_weight)
        H, l1 = self._normal_equations(params, working, sums), self.l1[working]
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

    def _working_set(self, beta: Floats, score: Floats, total_weight: float) -> Mask:
        working: Mask = (beta != 0) | (self.l1 == 0)
        # No pass follows the last step, so it takes every column whose score it could move enough.
        reach = np.sqrt(total_weight * self.last_decrement * self.squares.sampled)
        is_near = abs(score) > np.minimum(_NEARLY_ACTIVE * self.l1, self.l1 - reach)
        waiting = np.flatnonzero(is_near & ~working)
        size = np.count_nonzero(working)
        most = max(_FEWEST_NEW, size)
        if not self.l2.any():  # The lasso alone keeps no more columns than there are rows.
            most = min(most, max(self.rows.n_rows - size, _FEWEST_SWAPPED))
        working[waiting[np.argsort(-abs(score[waiting]))[:most]]] = True
        return working | (np.count_nonzero(working) > _NEARLY_ALL * len(working))

    def _normal_equations(self, params: Floats, working: Mask, sums: RowSums) -> NormalEquations:
        has_lasso = bool(self.l1.any())
        # The lasso solves many times with one matrix, so its exact steps gain nothing by a guide.
        if self.is_rough or (self.has_sampled_steps and not has_lasso):
            sampled = RowSums(*self.pilot.reduce(partial(self._block_sums, params))).weights
            scaled_up = [W * (self.rows.n_rows / self.pilot.n_rows) for W in sampled]
            ridge = self.l2 + sums.total_weight * self.squares.missed
            guide = NormalEquations(self.pilot, working, scaled_up, ridge)
            if guide.form_if_cheap(for_lasso=has_lasso) and not self.is_rough:
                return NormalEquations(self.rows, working, sums.weights, self.l2, guide)
            if self.is_rough:
                return guide
        H = NormalEquations(self.rows, working, sums.weights, self.l2)
        H.form_if_cheap(for_lasso=has_lasso)
        return H

    @property
    def has_sampled_steps(self) -> bool:
        """Whether X'WX costs several passes, so that the pilot's is worth having."""
        return self.pilot is not self.rows and _is_sparse(self.rows)

    def _mean_square_move(self, step: Floats) -> Floats:
        def squares(block: Block) -> Floats:
            moves = _predict(block.matrices[MEAN], step[:, self.layout.beta])
            return np.asarray(np.vecdot(moves, moves))

        return self.pilot.reduce(squares) / self.pilot.n_rows


def _is_sparse(rows: MemoryBlocks) -> bool:
    return rows.parts[0].matrices[MEAN].sparse is not None


def _selected(X: Matrix, keep: Mask) -> Matrix:
    return X if keep.all() else X.select(keep)


def _predict(X: Matrix, beta: Floats) -> Floats:
    used = beta[0] != 0
    if X.sparse is None and np.count_nonzero(used) < _FEW_COLUMNS * len(used):
        X, beta = X.select(used), beta[:, used]
    return np.asarray(X.predict(beta))
