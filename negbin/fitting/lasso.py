"""The step under a lasso penalty, or on very many columns: proximal Newton (Lee and others, 2014).

It is the step of `irls.py` with one change. The weighted regression of the working response has
the penalty added, and is solved on a working set: the columns whose coefficients are not zero, and
those whose scores would move them from zero. Every step takes the score of every column, so the
iteration ends only where the optimality conditions hold for them all.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting.irls import Irls, solve_uphill
from negbin.fitting.likelihood import Expansion
from negbin.fitting.rows import Block, MemoryBlocks, add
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
_STEP_ERROR = 1e-2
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
    error
        The share by which a solve so far may be off. It is 1 if one has stopped short.
    guide
        An estimate of H that is formed, to precondition with. Without one, its diagonal serves.
    """

    def __init__(
        self,
        rows: MemoryBlocks,
        columns: Mask,
        weights: list[Floats],
        ridge: Floats,
        guide: NormalEquations | None = None,
    ) -> None:
        designs = rows.reduce(lambda block: [_selected(block.matrices[MEAN], columns)])
        self._parts, self._ridge = list(zip(designs, weights, strict=True)), ridge[columns]
        self._formed: Floats | None = None
        self.columns, self.guide, self.error = columns, guide, 0.0

    def stands_in_for(self, columns: Mask, weights: list[Floats]) -> bool:
        """Tell whether H is formed, has these columns, and is near enough to that of the weights.

        It is off by at most the largest relative change in a weight, which becomes its `error`.
        """
        if self._formed is None or np.count_nonzero(columns & ~self.columns):
            return False
        pairs = zip(weights, self._parts, strict=True)
        self.error = float(np.max([abs(W / own - 1).max() for W, (_, own) in pairs]))
        return self.error < _STEP_ERROR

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
        solved, failure = cg(scaled, scale * side, rtol=_STEP_ERROR, maxiter=most, M=inverse)
        if failure and can_form:
            self.form()
            return self.solve(free, side)
        self.error = max(self.error, 1.0 if failure else _STEP_ERROR)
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
    if not np.count_nonzero(l1):
        return beta + H.solve(free, score)
    is_penalised, threshold = l1 > 0, l1 * (1 + _ROUNDING)
    for count in range(_MOST_ROUNDS):
        if may_enter:
            entering = ~free & (abs(score) > threshold)
            if count and not np.count_nonzero(entering):
                break
            free = free | entering
        signs = np.sign(np.where(beta == 0, score, beta)) * is_penalised
        slope = score - l1 * signs
        move = _projected_search(H, slope, beta, signs, H.solve(free, slope))
        beta, score, gained = beta + move.change, score - move.curvature, gained + move.gain
        free, may_enter = free & ~move.stopped, not np.count_nonzero(move.stopped)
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
    """What one pass gives: all but X'WX, in place of which it has the weights W of each block.

    `theta_information` is log(theta)'s row of the information.
    """

    loglik: Floats
    score: Floats
    weights: list[Floats]
    theta_score: Floats | float = 0.0
    theta_information: Floats | float = 0.0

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
    _latest: list[NormalEquations] = field(default_factory=list, init=False)

    def propose(self, point: Floats) -> Proposal:
        if len(point) == 1:
            return self._propose_one(point)
        proposals = (self._propose_one(each[None]) for each in point)
        return Proposal._make(map(np.concatenate, zip(*proposals, strict=True)))

    def largest_move(self, point: Floats, step: Floats) -> Floats:
        if len(point) > 1 or self.is_rough or not (self.l1.any() or self.has_sampled_steps):
            return np.full(len(point), np.inf)
        beta = self.layout.beta
        move = self.rows.reduce(lambda b: abs(_predict(b.matrices[MEAN], step[:, beta])).max(), max)
        # An inexact solve leaves a share of the step, which may exceed Newton's square.
        move = max(move, np.sqrt(self._latest[0].error * move))
        if self.moves_theta:
            change = self.to_params(point + step) - self.to_params(point)
            move = max(move, abs(change[0, self.layout.log_theta]))
        return np.array([move])

    def row_sums(self, params: Floats) -> RowSums:
        """Pass over the rows once."""
        return RowSums(*self.rows.reduce(partial(self._block_sums, params)))

    def _block_sums(self, params: Floats, block: Block) -> RowSums:
        X, eta = block.matrices[MEAN], {n: params[:, at] for n, at in self.layout.slices.items()}
        eta[MEAN] = _predict(X, eta[MEAN]) + block.offsets.get(MEAN, 0)
        terms = self.family.row_terms(block.y, eta)
        loglik, W = block.total(terms.value), block.weighted(terms.information[MEAN, MEAN])
        score = X.project(block.weighted(terms.score[MEAN]))[0]
        if not self.family.estimates_theta:
            return RowSums(loglik, score, [W])
        counts, twice = block.tally, (DISPERSION, DISPERSION)
        gammas = self.family.count_terms(counts.y, eta)
        loglik = loglik + counts.total(gammas.value)
        if not self.moves_theta:
            return RowSums(loglik, score, [W])
        I_beta_theta = X.project(block.weighted(terms.information[MEAN, DISPERSION]))[0]
        slope = block.total(terms.score[DISPERSION]) + counts.total(gammas.score[DISPERSION])
        curvature = block.total(terms.information[twice]) + counts.total(gammas.information[twice])
        return RowSums(loglik, score, [W], slope, np.append(I_beta_theta, curvature))

    def _propose_one(self, point: Floats) -> Proposal:
        params, beta = self.to_params(point), point[0, self.layout.beta]
        sums, size, l2_slope = self.row_sums(params), abs(beta), self.l2 * beta
        loglik = sums.loglik - (self.l1.dot(size) + l2_slope.dot(beta) / 2)
        score = sums.score - l2_slope
        if not math.isfinite(loglik[0] + score.sum()):  # The solver will shorten its step.
            return Proposal(loglik, 0 * point, np.full(1, np.nan), _NO_INFORMATION)
        H = self._normal_equations(params, self._working_set(beta, score, sums), sums)
        self._latest[:], working, moved = [H], H.columns, beta.copy()
        moved[working] = solve_lasso(H, score[working], beta[working], self.l1[working])
        u, v = (moved - beta)[None], np.zeros((1, len(beta)))
        # With the penalty's mean slope along u, score'u is the decrement of Tseng and Yun (2009).
        score -= self.l1 * np.where(moved == beta, 0, (abs(moved) - size) / u[0])
        here = Expansion(loglik, score[None], _NO_INFORMATION)
        if self.moves_theta:
            row, is_free = np.asarray(sums.theta_information), (moved != 0) | (self.l1 == 0)
            v[0, working] = H.solve(is_free[working], row[:-1][working])
            # Of the information, `update_theta` reads only log(theta)'s row.
            information = np.broadcast_to(row, (1, len(row), len(row)))
            here = Expansion(loglik, np.append(score, sums.theta_score)[None], information)
        _, step, decrement, _ = self._proposal(point, here, u, v)
        if self.moves_theta and (self.l1 * moved * (beta + step[0, :-1]) < 0).any():
            # Following theta would carry a coefficient across zero, where v no longer holds.
            _, step, decrement, _ = self._proposal(point, here, u, 0 * v)
        # An unfinished solve understates the gain, and must not pass for convergence.
        return Proposal(loglik, step, decrement if H.error < 1 else abs(loglik), _NO_INFORMATION)

    def _working_set(self, beta: Floats, score: Floats, sums: RowSums) -> Mask:
        working: Mask = (beta != 0) | (self.l1 == 0)
        if (size := np.count_nonzero(working)) <= _NEARLY_ALL * len(working):
            # No pass follows the last step, so it takes any column whose score it may move enough.
            reach = np.sqrt(sums.total_weight * self.last_decrement * self.squares.sampled)
            is_near = abs(score) > np.minimum(_NEARLY_ACTIVE * self.l1, self.l1 - reach)
            (waiting,), most = (is_near & ~working).nonzero(), max(_FEWEST_NEW, size)
            if not self.l2.any():  # The lasso alone keeps no more columns than there are rows.
                most = min(most, max(self.rows.n_rows - size, _FEWEST_SWAPPED))
            working[waiting[(-abs(score[waiting])).argsort()[:most]]] = True
        return working | (np.count_nonzero(working) > _NEARLY_ALL * len(working))

    def _normal_equations(self, params: Floats, working: Mask, sums: RowSums) -> NormalEquations:
        if self._latest and not self.is_rough:
            if (latest := self._latest.pop()).stands_in_for(working, sums.weights):
                return latest
            del latest  # Its columns are freed before the next are copied.
        has_lasso = bool(np.count_nonzero(self.l1))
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
    return X if np.count_nonzero(keep) == len(keep) else X.select(keep)


def _predict(X: Matrix, beta: Floats) -> Floats:
    used = beta[0] != 0
    if X.sparse is None and np.count_nonzero(used) < _FEW_COLUMNS * len(used):
        X, beta = X.select(used), beta[:, used]
    return np.asarray(X.predict(beta))
