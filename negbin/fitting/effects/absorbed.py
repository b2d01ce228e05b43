"""The rows and columns that can bear on a fit with absorbed effects.

A group of only zeros has the effect minus infinity. Other zeros are separated if some change in
the effects and coefficients lowers their means, raises no mean, and moves no positive count's
(Correia, Guimarães and Zylkin, 2019).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack

from negbin.errors import DataError, NegbinError
from negbin.families import MEAN, Family
from negbin.fitting.effects.pattern import Pattern
from negbin.fitting.effects.span import Span
from negbin.fitting.effects.system import EXACT, Elimination
from negbin.fitting.effects.terms import Term, TermMatrix
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.basis import independent_columns
from negbin.fitting.safeguards.separation import Separation
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property

# A rough solve shows that the effects are far from explaining the columns, as they usually are.
_ROUGH = 1e-6
_PLAINLY_NEW = 1e-3
# What solving for the effects can leave of a column that they explain, relative to its spread,
# in units of the rounding that `independent_columns` allows for.
_SOLVE_ROUNDING = 1e5
# Rounding in a constant column must not pass for a spread.
_LEAST_SPREAD = 1e-7
# A direction does not move a row if it does so by less than this share of the terms summed.
_CANCELLED = 1e-7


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


def _demeaned(rows: Block, span: Span) -> tuple[Within, Floats]:
    """Return the transformation on the rows of a span, and its columns, as (rows, columns)."""
    dummies, chosen, design = span.dummies, span.weights > 0, rows.matrices[MEAN].to_numpy()
    centre = design.mean(axis=0)
    columns = np.subtract(design, centre, order="C")
    spreads = np.sqrt(np.einsum("ij,ij->j", columns, columns) / len(columns))
    spreads += _LEAST_SPREAD * abs(centre)
    loadings = np.zeros((dummies.size, len(centre)))
    loadings[dummies.slices[0]] = centre
    for tolerance in (_ROUGH, EXACT, EXACT):
        change = span.regress(columns, tolerance)
        loadings += change
        columns -= dummies.spread(change)
        units = columns[chosen] / (spreads * np.sqrt(np.count_nonzero(chosen)))
        if (np.linalg.eigvalsh(np.nan_to_num(units.T @ units)) > _PLAINLY_NEW**2).all():
            kept = np.ones(len(centre), dtype=bool)
            return Within(loadings, kept, np.empty((0, len(kept))), spreads), columns
    sizes = np.sqrt(len(columns)) * (_SOLVE_ROUNDING * spreads + abs(centre))
    triangle = np.asarray(np.linalg.qr(columns[chosen], mode="r"))
    kept, _, null = independent_columns(triangle, sizes)
    null[abs(null) * spreads < _CANCELLED * (abs(null) @ spreads)[:, None]] = 0
    null[:, ~kept] = np.eye(len(null))
    return Within(loadings, kept, null, spreads), columns


def _span(dummies: TermMatrix, chosen: Mask | None = None) -> Span:
    chosen = np.ones(dummies.n_rows, dtype=bool) if chosen is None else chosen
    return Span.from_rows(Elimination(Pattern.from_matrix(dummies)), chosen)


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
        known = np.append(self.separated, np.inf)
        is_separated = known[np.searchsorted(known[:-1], moves - _CANCELLED)] < moves + _CANCELLED
        return np.where(abs(moves) < _CANCELLED, 0.0, np.where(is_separated, -np.inf, np.nan))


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
    """

    every: Block
    rows: Block
    separated: Block
    is_empty: Mask
    span: Span
    within: Within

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
        within, columns = _demeaned(rows, span := _span(dummies, is_positive))
        # If no zero moves, the positive rows span as much as all do.
        if uses_zeros and (moves := _moves_of_zeros(span, within, columns)).nnz:
            is_separated = ~is_positive
            is_separated[~is_positive] = _can_fall(moves)
            separated, rows = rows.where(is_separated), rows.where(~is_separated)
            within, columns = _demeaned(rows, span := _span(TermMatrix.from_block(terms, rows)))
        screening = cls(every, rows, separated, is_empty, span, within)
        offset = rows.offsets.get(MEAN, 0) + span.dummies.spread(screening.first_effects)[None]
        matrices = {
            **rows.matrices,
            MEAN: Matrix(np.multiply(columns.T, within.kept[:, None], order="C")),
        }
        return screening, replace(rows, matrices=matrices, offsets={**rows.offsets, MEAN: offset})

    @cached_property
    def first_effects(self) -> Floats:
        """Effects that match each factor's totals in turn, as a Poisson fit would."""
        rows, dummies = self.rows, self.span.dummies
        offset = rows.offsets[MEAN][0] if MEAN in rows.offsets else np.zeros(rows.n_rows)
        highest, counts = offset.max(), rows.weighted(rows.y)[0]
        means, effects = rows.weighted(np.exp(offset - highest)[None])[0], []
        for (codes, _), term in zip(dummies.rows, dummies.terms, strict=True):
            ratios = np.bincount(codes, counts, term.size) / np.bincount(codes, means, term.size)
            ratios[~np.isfinite(ratios) | (ratios == 0)] = 1
            means = means * ratios.take(codes)
            effects.append(np.log(ratios))
        effects[0] -= highest
        return np.concatenate(effects)

    @cached_property
    def rank(self) -> int:
        """The rank of the dummies on every row, the ones set aside among them."""
        is_whole = self.rows.n_rows == self.every.n_rows
        return self.span.rank if is_whole else _span(self._dummies(self.every)).rank

    @cached_property
    def directions(self) -> Floats:
        """The directions of the coefficients that move only the rows set aside."""
        within = self.within
        if within.kept.all() or self.rows.n_rows == self.every.n_rows:
            return within.null[:0]
        on_all, _ = _demeaned(self.every, _span(self._dummies(self.every)))
        return within.null[on_all.kept[~within.kept]]

    @property
    def separation(self) -> Separation | None:
        """How the coefficients run off, if any do."""
        if not len(self.directions):
            return None
        moves, dummies = self._separated_moves()
        # A row that the effects can lower by themselves says nothing about a coefficient.
        moves = moves[np.diff(csr_array(dummies.to_sparse() @ self.span.null).indptr) == 0]
        return Separation(self.directions, np.vstack([moves, np.zeros(len(self.directions))]))

    def null_direction(self) -> NullDirection:
        null, rng = self.span.null, np.random.default_rng(0)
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
    free = np.ones(sum(term.size for term in terms), dtype=bool)
    if screening:
        free[: len(screening.span.free)] = screening.span.free
        if terms == screening.span.dummies.terms:
            return screening.span.elimination, free
    return Elimination(Pattern.from_matrix(TermMatrix.from_block(terms, rows))), free


def _moves_of_zeros(span: Span, within: Within, columns: Floats) -> csr_array[np.float64]:
    """Return how each direction in the null space of the positive counts moves the zeros."""
    zeros = np.flatnonzero(span.weights == 0)
    if not span.null.shape[1] + len(within.null):
        return csr_array((len(zeros), 0))
    by_effects = csr_array(span.dummies.to_sparse()[zeros] @ span.null)
    by_effects.data[abs(by_effects.data) < _CANCELLED] = 0
    by_columns = np.empty((len(zeros), 0))
    if len(within.null):
        by_columns = within.moves(columns[zeros], within.null)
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
