"""The rows and columns that can bear on a fit with absorbed effects.

A group of only zeros has the effect minus infinity. Other zeros are separated if some change in
the effects and coefficients lowers their means, raises no mean, and moves no positive count's.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack

from negbin.errors import DataError, NegbinError
from negbin.families import MEAN
from negbin.fitting.absorbed.factors import Factors
from negbin.fitting.absorbed.normal import EXACT, Equations
from negbin.fitting.absorbed.span import Span
from negbin.fitting.groups import codes_of
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.basis import independent_columns
from negbin.fitting.safeguards.separation import Separation
from negbin.matrix import Floats, Mask
from negbin.parallel import cached_property

# A rough solve shows that the effects are far from explaining the columns, as they usually are.
_ROUGH = 1e-6
_PLAINLY_NEW = 1e-3
# What solving for the effects can leave of a column that they explain, relative to its spread,
# in units of the rounding that `independent_columns` allows for.
_SOLVE_ROUNDING = 1e5
# Rounding in a constant column must not pass for a spread.
_LEAST_SPREAD = 1e-7
# A row does not feel a direction that moves it by less than this share of the terms summed.
_CANCELLED = 1e-7


@dataclass(frozen=True)
class Within:
    """The mean's columns, less what the effects explain of them on the rows of a span.

    Attributes
    ----------
    columns, loadings
        X - D loadings, with shape (rows, columns), and the loadings.
    kept, null
        As for a `Basis`.
    spreads
        The root mean square of each column of X about its mean, or a little of that mean.
    """

    span: Span
    columns: Floats
    loadings: Floats
    kept: Mask
    null: Floats
    spreads: Floats

    @classmethod
    def of(cls, rows: Block, equations: Equations, chosen: Mask) -> Within:
        """Partial out the effects, and find the columns that add nothing on the chosen rows."""
        span, factors = Span.of(equations, chosen), equations.factors
        design = rows.matrices[MEAN].to_numpy()
        centre = design.mean(axis=0)
        columns = np.subtract(design, centre, order="C")
        spreads = np.sqrt(np.einsum("ij,ij->j", columns, columns) / len(columns))
        spreads += _LEAST_SPREAD * abs(centre)
        loadings = np.zeros((factors.n_levels, len(centre)))
        loadings[factors.slices[0]] = centre
        for tolerance in (_ROUGH, EXACT, EXACT):
            change = span.regress(columns, tolerance)
            loadings += change
            columns -= factors.spread(change)
            units = columns[chosen] / (spreads * np.sqrt(np.count_nonzero(chosen)))
            if (np.linalg.eigvalsh(np.nan_to_num(units.T @ units)) > _PLAINLY_NEW**2).all():
                kept = np.ones(len(centre), dtype=bool)
                return cls(span, columns, loadings, kept, np.empty((0, len(kept))), spreads)
        sizes = np.sqrt(len(columns)) * (_SOLVE_ROUNDING * spreads + abs(centre))
        triangle = np.asarray(np.linalg.qr(columns[chosen], mode="r"))
        kept, _, null = independent_columns(triangle, sizes)
        null[abs(null) * spreads < _CANCELLED * (abs(null) @ spreads)[:, None]] = 0
        null[:, ~kept] = np.eye(len(null))
        return cls(span, columns, loadings, kept, null, spreads)

    @classmethod
    def on_all(cls, rows: Block, sizes: tuple[int, ...]) -> Within:
        """Partial out the effects on every row."""
        return cls.of(rows, Equations(Factors(codes_of(rows), sizes)), np.ones(rows.n_rows, bool))

    @cached_property
    def design(self) -> Floats:
        """The columns with shape (columns, rows), and exactly zero where they add nothing."""
        return np.multiply(self.columns.T, self.kept[:, None], order="C")

    def moves(self, columns: Floats, directions: Floats) -> Floats:
        """Return how each direction of the coefficients moves rows of partialled columns."""
        moves = columns @ directions.T
        sizes = (abs(columns) + self.spreads) @ abs(directions.T)
        return np.where(abs(moves) > _CANCELLED * sizes, moves, 0)


@dataclass(frozen=True)
class Witness:
    """One random direction among all that the fitted rows cannot feel.

    A row that feels it has no finite prediction. If the row feels it just as a separated row
    does, then it feels every such direction so, and its mean is zero too.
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
class ScreenedPanel:
    """The rows with weight and exposure, sorted into those that bear on the fit and the others.

    Attributes
    ----------
    every, rows, separated
        All of them; those that bear on the fit; and those left out although their groups have
        positive counts.
    is_empty
        Which levels have rows, all of them zeros.
    within
        The columns on `rows`.
    """

    every: Block
    rows: Block
    separated: Block
    is_empty: Mask
    within: Within

    @classmethod
    def of(cls, every: Block, sizes: tuple[int, ...]) -> ScreenedPanel:
        """Screen rows whose factors have so many levels."""
        if not every.y.any():
            raise DataError("no row of positive weight has a count above zero; check the weights")
        factors, rows = Factors(codes_of(every), sizes), every
        is_empty = factors.sums(every.y[0]) == 0
        if is_empty.any():
            is_empty &= factors.sums(np.ones(every.n_rows)) > 0
            rows = every.where(factors.spread(is_empty.astype(float)) == 0)
            factors = Factors(codes_of(rows), sizes)
        is_positive = rows.y[0] > 0
        within = Within.of(rows, Equations(factors), is_positive)
        moves = _moves_of_zeros(within, is_positive)
        if not moves.nnz:  # Then the positive rows span as much as all do.
            return cls(every, rows, rows.take(slice(0)), is_empty, within)
        is_separated = ~is_positive
        is_separated[~is_positive] = _can_fall(moves)
        separated, rows = rows.where(is_separated), rows.where(~is_separated)
        return cls(every, rows, separated, is_empty, Within.on_all(rows, sizes))

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.within.span.factors.sizes

    @cached_property
    def rank(self) -> int:
        """The rank of the dummies on every row, the ones set aside among them."""
        if self.rows.n_rows == self.every.n_rows:
            return self.within.span.rank
        equations = Equations(Factors(codes_of(self.every), self.sizes))
        return Span.of(equations, np.ones(self.every.n_rows, dtype=bool)).rank

    @cached_property
    def directions(self) -> Floats:
        """The directions of the coefficients that only the rows set aside can feel."""
        within = self.within
        if within.kept.all() or self.rows.n_rows == self.every.n_rows:
            return within.null[:0]
        return within.null[Within.on_all(self.every, self.sizes).kept[~within.kept]]

    @cached_property
    def separation(self) -> Separation | None:
        """How the coefficients run off, if any do."""
        if not len(self.directions):
            return None
        moves, factors = self._separated_moves
        # A row that the effects can lower by themselves says nothing about a coefficient.
        moves = moves[np.diff(csr_array(factors.dummies @ self.within.span.null).indptr) == 0]
        return Separation(self.directions, np.vstack([moves, np.zeros(len(self.directions))]))

    @cached_property
    def witness(self) -> Witness:
        within, rng = self.within, np.random.default_rng(0)
        moves, factors = self._separated_moves
        scales = abs(moves).max(axis=0, initial=0)
        spreads = self.every.matrices[MEAN].predict(self.directions).std(axis=1)
        scales = np.where(scales > 0, scales, spreads)
        coefficients = rng.uniform(1, 2, len(scales)) / scales @ self.directions
        null = within.span.null
        effects = null @ rng.uniform(1, 2, null.shape[1]) - within.loadings @ coefficients
        by_columns = self.separated.matrices[MEAN].predict(coefficients[None])[0]
        return Witness(coefficients, effects, np.sort(by_columns + factors.spread(effects)))

    @cached_property
    def _separated_moves(self) -> tuple[Floats, Factors]:
        factors = Factors(codes_of(self.separated), self.sizes)
        columns = self.separated.matrices[MEAN].to_numpy() - factors.spread(self.within.loadings)
        return self.within.moves(columns, self.directions), factors


def _moves_of_zeros(within: Within, is_positive: Mask) -> csr_array[np.float64]:
    """Return how each direction that no positive count feels moves the zeros."""
    zeros, span = np.flatnonzero(~is_positive), within.span
    by_effects = csr_array(span.factors.dummies[zeros] @ span.null)
    by_effects.data[abs(by_effects.data) < _CANCELLED] = 0
    by_columns = np.empty((len(zeros), 0))
    if len(within.null):
        by_columns = within.moves(within.columns[zeros], within.null)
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
