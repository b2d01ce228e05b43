"""The rows and columns that can bear on a fit with absorbed effects.

A group of only zeros has the effect minus infinity. Other zeros are separated if some change in
the effects and coefficients lowers their means, raises no mean, and moves no positive count's
(Correia, Guimarães and Zylkin, 2019).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack

from negbin.errors import DataError, NegbinError
from negbin.families import MEAN, Family
from negbin.fitting.effects.pattern import Pattern
from negbin.fitting.effects.span import Span
from negbin.fitting.effects.system import EXACT, Elimination, NullSpace
from negbin.fitting.effects.terms import Term, TermMatrix
from negbin.fitting.irls import solve_uphill
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.basis import independent_columns
from negbin.fitting.safeguards.separation import Separation
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property

# A rough solve shows that the effects are far from explaining the columns, as they usually are.
# Its error is no more than its tolerance times the root of the equations' condition number.
_TOLERANCES = (1e-4, EXACT, EXACT)
_WORST_CONDITION, _PLAINLY_NEW = 1e3, 1e-3
# What solving for the effects can leave of a column that they explain, relative to its spread,
# in units of the rounding that `independent_columns` allows for.
_SOLVE_ROUNDING = 1e5
# Rounding in a constant column must not pass for a spread.
_LEAST_SPREAD = 1e-7
# A direction does not move a row if it does so by less than this share of the terms summed.
_CANCELLED = 1e-7
# Sweeps go on until no predictor moves so far. Only a Poisson model gains by the nearer goal.
_NEAR_POISSON, _NEAR_OTHERS = 3e-5, 0.1
# They also end once a move is over this share of the one before.
_SLOW_SWEEP = 0.5
_SWEEPS_WITH_INFORMATION = 2
# No line search guards them, so no row's predictor may move further at once.
_LONGEST_MOVE = 3.0


@dataclass(frozen=True)
class Within:
    """The within transformation: what takes from the mean's columns all that the effects explain.

    Attributes
    ----------
    loadings
        The columns become X - D loadings.
    kept, null
        As for a `Basis`.
    spreads
        The root mean square of each column of X about its mean, or a little of that mean.
    """

    loadings: Floats
    kept: Mask
    null: Floats
    spreads: Floats

    def moves(self, columns: Floats, directions: Floats) -> Floats:
        """Return how each direction of the coefficients moves rows of transformed columns."""
        moves = columns @ directions.T
        sizes = (abs(columns) + self.spreads) @ abs(directions.T)
        return np.where(abs(moves) > _CANCELLED * sizes, moves, 0)


def _demeaned(rows: Block, span: Span) -> tuple[Within, Matrix]:
    """Return the transformation on the rows of a span, and the columns that it leaves."""
    dummies, design = span.dummies, rows.matrices[MEAN].to_numpy().T
    centre = design.mean(axis=1)
    columns = np.subtract(design, centre[:, None], order="C")
    spreads = np.sqrt(np.vecdot(columns, columns) / rows.n_rows) + _LEAST_SPREAD * abs(centre)
    loadings = np.zeros((dummies.size, len(centre)))
    loadings[dummies.slices[0]] = centre
    for tolerance in _TOLERANCES:
        change = span.regress(Matrix(columns), tolerance)
        loadings += change
        columns -= dummies.spread(change).T
        left = Matrix(columns).gram(span.weights[None] / span.weights.sum())[0]
        shares = np.linalg.eigvalsh(np.nan_to_num(left / np.outer(spreads, spreads)))
        if (shares > max(_PLAINLY_NEW, _WORST_CONDITION * tolerance) ** 2).all():
            kept = np.ones(len(centre), dtype=bool)
            return Within(loadings, kept, np.empty((0, len(kept))), spreads), Matrix(columns)
    sizes = np.sqrt(rows.n_rows) * (_SOLVE_ROUNDING * spreads + abs(centre))
    triangle = np.asarray(np.linalg.qr(columns[:, span.weights > 0].T, mode="r"))
    kept, _, null = independent_columns(triangle, sizes)
    null[abs(null) * spreads < _CANCELLED * (abs(null) @ spreads)[:, None]] = 0
    null[:, ~kept] = np.eye(len(null))
    return Within(loadings, kept, null, spreads), Matrix(columns)


def _backfit(
    rows: Block, dummies: TermMatrix, design: Matrix, goal: float
) -> tuple[Floats, Floats]:
    """Return effects and coefficients near the Poisson fit's, for the solver to start from.

    Each sweep matches the factors' totals in turn (Deming and Stephan, 1940), and takes a step of
    Newton's in the coefficients. It costs little, but gains little if the factors are entangled.
    """
    offset = rows.offsets[MEAN][0] if MEAN in rows.offsets else np.zeros(rows.n_rows)
    counts, means = rows.weighted(rows.y)[0], rows.weighted(np.exp(offset - offset.max())[None])[0]
    totals, effects, beta = dummies.sums(counts), np.zeros(dummies.size), np.zeros(design.n_columns)
    effects[dummies.slices[0]] = -offset.max()
    change = np.inf
    for sweep in itertools.count():
        for (codes, _), at in zip(dummies.rows, dummies.slices, strict=True):
            ratios = totals[at] / np.bincount(codes, means, at.stop - at.start)
            ratios[~np.isfinite(ratios) | (ratios == 0)] = 1
            means *= ratios.take(codes)
            effects[at] += np.log(ratios)
        if sweep < _SWEEPS_WITH_INFORMATION:  # It is taken about the columns' weighted means.
            sums = design.project(means[None])
            information = design.gram(means[None]) - sums.T @ sums / means.sum()
        step = solve_uphill(information, design.project((counts - means)[None])[..., None])[..., 0]
        moves = design.predict(step)[0]
        previous, change = change, abs(moves).max()
        if not goal < change < _SLOW_SWEEP * previous:
            break
        length = min(1, _LONGEST_MOVE / change)
        beta += length * step[0]
        means *= np.exp(length * moves)
    return effects, beta


@dataclass(frozen=True)
class NullDirection:
    """One random direction in the null space of the fitted rows.

    A row that it moves has no finite prediction. If it moves the row just as far as it moves a
    separated one, then so does every direction in that space, and the row's mean is zero too.
    """

    coefficients: Floats
    effects: Floats
    separated: Floats

    def limits(self, moves: Floats) -> Floats:
        """Return what rows that it moves so far gain: 0, minus infinity, or NaN if unsettled."""
        known, limits = np.append(self.separated, np.inf), np.zeros(moves.shape)
        moves = moves[is_moved := ~(abs(moves) < _CANCELLED)]
        is_separated = known[np.searchsorted(known[:-1], moves - _CANCELLED)] < moves + _CANCELLED
        limits[is_moved] = np.where(is_separated, -np.inf, np.nan)
        return limits


@dataclass(frozen=True)
class Screening:
    """The rows with weight and exposure, sorted into those that bear on the fit and the others.

    Attributes
    ----------
    every, rows, separated
        All of them; those that bear on the fit; and those left out although their groups have
        positive counts.
    is_empty
        Which levels are left out because all their counts are zeros.
    span, within
        The dummies and the columns on `rows`. Under a hurdle, only the positive counts count.
    first_effects, first_coefficients
        A start for the solver.
    """

    every: Block
    rows: Block
    separated: Block
    is_empty: Mask
    span: Span
    within: Within
    first_effects: Floats
    first_coefficients: Floats

    @classmethod
    def from_rows(
        cls, family: Family, every: Block, terms: Sequence[Term]
    ) -> tuple[Screening, Block]:
        """Screen some rows for these absorbed terms. Also return the rows that the solver needs.

        Those have the `first_effects` as an offset, and columns less what the effects explain.
        """
        if not every.y.any():
            raise DataError("no row of positive weight has a count above zero; check the weights")
        dummies, rows = TermMatrix.from_block(terms, every), every
        uses_zeros = MEAN not in family.blind_to_zeros
        is_empty = (dummies.sums(every.y[0]) == 0) & uses_zeros
        if is_empty.any():
            is_empty &= dummies.sums(np.ones(every.n_rows)) > 0
            rows = every.where(dummies.spread(is_empty.astype(float)) == 0)
            dummies = TermMatrix.from_block(terms, rows)
        is_positive, separated = rows.y[0] > 0, rows.take(slice(0))
        within, columns = _demeaned(rows, span := Span.from_rows(dummies, is_positive))
        # If no zero moves, the positive rows span as much as all do.
        if uses_zeros and (moves := _moves_of_zeros(span, within, columns)).nnz:
            is_separated = ~is_positive
            is_separated[~is_positive] = _can_fall(moves)
            separated, rows = rows.where(is_separated), rows.where(~is_separated)
            span = Span.from_rows(TermMatrix.from_block(terms, rows))
            within, columns = _demeaned(rows, span)
        columns.dense[~within.kept] = 0
        goal = _NEAR_POISSON if family.predictors == (MEAN,) else _NEAR_OTHERS
        effects, beta = _backfit(rows, span.dummies, columns, goal)
        offset = rows.offsets.get(MEAN, 0) + span.dummies.spread(effects)[None]
        offsets = {**rows.offsets, MEAN: offset}
        screening = cls(every, rows, separated, is_empty, span, within, effects, beta)
        return screening, replace(rows, matrices={**rows.matrices, MEAN: columns}, offsets=offsets)

    @cached_property
    def rank(self) -> int:
        """The rank of the dummies on every row, the ones set aside among them."""
        is_whole = self.rows.n_rows == self.every.n_rows
        return self.span.rank if is_whole else Span.from_rows(self._dummies(self.every)).rank

    @cached_property
    def directions(self) -> Floats:
        """The directions of the coefficients that move only the rows set aside."""
        within = self.within
        if within.kept.all() or self.rows.n_rows == self.every.n_rows:
            return within.null[:0]
        on_all, _ = _demeaned(self.every, Span.from_rows(self._dummies(self.every)))
        return within.null[on_all.kept[~within.kept]]

    @property
    def separation(self) -> Separation | None:
        """How the coefficients run off, if any do."""
        if not len(self.directions):
            return None
        moves, dummies = self._separated_moves()
        # A row that the effects can lower by themselves says nothing about a coefficient.
        moves = moves[np.diff(csr_array(dummies.to_sparse() @ self.span.null.basis).indptr) == 0]
        return Separation(self.directions, np.vstack([moves, np.zeros(len(self.directions))]))

    def null_direction(self) -> NullDirection:
        null, rng = self.span.null.basis, np.random.default_rng(0)
        moves, dummies = self._separated_moves()
        scales = abs(moves).max(axis=0, initial=0)
        spreads = self.every.matrices[MEAN].predict(self.directions).std(axis=1)
        scales = np.where(scales > 0, scales, spreads)
        coefficients = rng.uniform(1, 2, len(scales)) / scales @ self.directions
        effects = null @ rng.uniform(1, 2, null.shape[1]) - self.within.loadings @ coefficients
        by_columns = self.separated.matrices[MEAN].predict(coefficients[None])[0]
        return NullDirection(coefficients, effects, np.sort(by_columns + dummies.spread(effects)))

    def _separated_moves(self) -> tuple[Floats, TermMatrix]:
        dummies = self._dummies(self.separated)
        columns = self.separated.matrices[MEAN].to_numpy() - dummies.spread(self.within.loadings)
        return self.within.moves(columns, self.directions), dummies

    def _dummies(self, rows: Block) -> TermMatrix:
        return TermMatrix.from_block(self.span.dummies.terms, rows)


def equations(
    terms: tuple[Term, ...], rows: Block, screening: Screening | None
) -> tuple[Elimination, Mask]:
    """Return how the equations of some terms are solved on the fitted rows, and what is free."""
    if screening and terms == screening.span.dummies.terms:
        return screening.span.elimination, screening.span.free
    matrix, null = TermMatrix.from_block(terms, rows), None
    free = np.ones(matrix.size, dtype=bool)
    if screening:
        held, basis = screening.span.null
        null, free[held] = NullSpace(held, eye_array(matrix.size, basis.shape[0]) @ basis), False
    return Elimination(Pattern.from_matrix(matrix), null), free


def _moves_of_zeros(span: Span, within: Within, columns: Matrix) -> csr_array[np.float64]:
    """Return how each direction in the null space of the positive counts moves the zeros."""
    zeros = np.flatnonzero(span.weights == 0)
    if not len(span.null.held) + len(within.null):
        return csr_array((len(zeros), 0))
    by_effects = csr_array(span.dummies.to_sparse()[zeros] @ span.null.basis)
    by_effects.data[abs(by_effects.data) < _CANCELLED] = 0
    by_columns = np.empty((len(zeros), 0))
    if len(within.null):
        by_columns = within.moves(columns.to_numpy()[zeros], within.null)
        by_columns /= np.maximum(abs(by_columns).max(axis=0, initial=0), np.finfo(float).tiny)
    moves = csr_array(hstack([by_effects, csr_array(by_columns)]))
    moves.eliminate_zeros()
    return moves


def _can_fall(moves: csr_array[np.float64]) -> Mask:
    """Tell which rows some direction d with moves @ d <= 0 lowers.

    Such directions form a cone, so one of them lowers all those rows by at least 1.
    """
    from scipy.optimize import linprog

    can_fall = np.diff(moves.indptr) > 0
    moves = moves[np.flatnonzero(can_fall)][:, np.unique(moves.indices)]
    height, width = moves.shape
    limits: dict[str, Any] = {
        "A_ub": hstack([moves, eye_array(height)]),
        "b_ub": np.zeros(height),
        "bounds": np.repeat([[-np.inf, np.inf], [0.0, 1.0]], [width, height], axis=0),
    }
    program = linprog(np.repeat([0.0, -1.0], [width, height]), **limits)
    if program.x is None:
        raise NegbinError(f"the check for separation failed: {program.message}")
    can_fall[can_fall] = program.x[width:] > 0.5
    return can_fall
