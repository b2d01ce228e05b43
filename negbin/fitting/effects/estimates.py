"""The fitted effects: what they add to any row, and how uncertain that is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from negbin.families import MEAN, Predictors
from negbin.fitting.effects.absorbed import NullDirection, Screening, Within, equations
from negbin.fitting.effects.criterion import Criterion, Final
from negbin.fitting.effects.system import System
from negbin.fitting.effects.terms import TYPICAL, Scaling, Term, TermMatrix, consecutive
from negbin.fitting.likelihood import SCALES, Layout, count_scores
from negbin.fitting.rows import Block, TermRows
from negbin.fitting.safeguards.basis import Basis
from negbin.matrix import Floats, Indices, Mask, Matrix
from negbin.parallel import cached_property

# An absorbed effect with less information than this, per unit of weight, has run off.
_RUN_OFF = 1e-7


class Errors(Protocol):
    """A covariance V of the spherical effects, such as the inverse of a `System`."""

    def solve(self, sides: Floats) -> Floats:
        """Return V times the columns of `sides`."""

    def row_covariances(self, left: Any, right: Any) -> Floats:
        """Return z'V x for each row z of one sparse matrix, and the same row x of another."""


@dataclass(frozen=True)
class AbsorbedLevels:
    """What predictions need to know of the absorbed terms, beside their effects.

    Attributes
    ----------
    is_empty, runs_off
        The levels that have only zeros, and the others whose effects go to minus infinity.
    shares
        The share of the fitted rows that each level has. A typical row has that mean effect.
    """

    is_empty: Mask
    runs_off: Mask
    shares: Floats
    within: Within
    null_direction: NullDirection


@dataclass(frozen=True)
class Effects:
    """The effects at a maximum. They hold no row of the data.

    The blocks that the methods take have the user's columns, unless they say otherwise. In a
    random term, a `TYPICAL` row has effects of 0, and so has the row of a `NEW` group.

    Attributes
    ----------
    layout, params
        The estimate's.
    u, drifts
        The spherical effects, and their derivative in each of `params`.
    system
        The equations whose inverse is the covariance of `u`, were `params` known.
    level_scores
        For each random term, its levels' shares of the score in `params`, per unit of weight.
    nodes, is_settled
        The number of quadrature nodes, and False if even the finest rule changed the fit, or
        Laplace's approximation broke down.
    are_scales_known
        Whether errors take the scales as given, as those of the expected information do.
    dispersion
        A quasi-likelihood's, which multiplies the variance of `u` as it does that of the counts.
    """

    terms: tuple[Term, ...]
    layout: Layout
    params: Floats
    u: Floats
    drifts: Floats
    system: System
    absorbed: AbsorbedLevels | None
    level_scores: Mapping[int, Floats]
    nodes: int
    is_settled: bool
    are_scales_known: bool = False
    dispersion: float = 1.0

    @classmethod
    def from_criterion(
        cls, criterion: Criterion, screening: Screening | None, basis: Basis
    ) -> Effects:
        """Restate a criterion's final effects for columns from which nothing has been taken."""
        terms, final, absorbed = criterion.terms.members, criterion.final, None
        mode, size = final.mode, sum(term.size for term in terms)
        layout, u = mode.joint.layout, (mode.u + final.profile.step)[:size]
        drifts = final.profile.drifts[:size]
        if screening:
            taken, beta = screening.within.loadings @ basis.transform, layout.slices[MEAN]
            u[: len(taken)] += screening.first_effects - taken @ mode.params[beta]
            drifts[: len(taken), beta] -= taken
            absorbed = _absorbed_levels(screening, final)
        outcome = _level_scores(terms, final), final.nodes, final.is_settled
        return cls(terms, layout, mode.params, u, drifts, final.system, absorbed, *outcome)

    # Each term's estimates

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling(self.terms, self.params[self.layout.slices.get(SCALES, slice(0))])

    @cached_property
    def slices(self) -> list[slice]:
        """Where each term stands in `u`."""
        return consecutive(term.size for term in self.terms)

    @property
    def predictors(self) -> tuple[str, ...]:
        """The predictors that have terms."""
        return tuple(dict.fromkeys(term.predictor for term in self.terms))

    @property
    def random(self) -> list[int]:
        """The indices of the random terms."""
        return [index for index, term in enumerate(self.terms) if term.is_random]

    @property
    def smooths(self) -> list[int]:
        """The indices of the smooths, which come last."""
        return [k for k, term in enumerate(self.terms) if term.prior and not term.is_random]

    def positions(self, indices: Iterable[int]) -> Indices:
        """Return where the effects of some terms stand in `u`."""
        every = np.arange(len(self.u))
        return np.concatenate([every[:0], *(every[self.slices[index]] for index in indices)])

    def factor(self, index: int) -> Floats:
        """Return the matrix that takes a level's spherical effects to those of its own columns."""
        term = self.terms[index]
        factor = self.scaling.factors.get(index, np.eye(term.width))
        return factor if term.basis is None else term.basis @ factor

    def prior_factor(self, index: int) -> Floats:
        """Return the matrix F for which a level's effects have the covariance F F'."""
        return np.asarray(self.dispersion**0.5 * self.factor(index))

    def modes(self, index: int) -> Floats:
        """Return a term's effects, with shape (width, levels)."""
        return self.factor(index) @ self.u[self.slices[index]].reshape(self.terms[index].width, -1)

    def conditional_sds(self, index: int) -> Floats:
        """Return the standard deviations of `modes` given the data, were `params` known."""
        term = self.terms[index]
        units = np.eye(term.width).repeat(term.n_levels, axis=1)
        codes = np.tile(np.arange(term.n_levels), term.width)
        rows = TermRows(codes, units if term.basis is None else term.basis.T @ units)
        own = TermMatrix([term], [rows], term.size).to_sparse(term.predictor)
        own = own @ self._root[self.slices[index]]
        variances = self.dispersion * self.system.row_covariances(own, own)
        return np.sqrt(variances).reshape(term.width, -1)

    def term_covariance(self, index: int) -> Floats:
        """Return the covariance of a level's effects under the term's prior."""
        return self.prior_factor(index) @ self.prior_factor(index).T

    def term_covariance_gradient(self, index: int) -> Floats:
        """Return its derivative in `params`, with shape (width, width, params)."""
        term, gradient = self.terms[index], np.zeros((self.layout.size, *self.factor(index).shape))
        first = self.layout.slices[SCALES].start + sum(t.n_scales for t in self.terms[:index])
        half = self.scaling.jacobians[index] @ self.factor(index).T
        half = half if term.basis is None else term.basis @ half
        gradient[first : first + term.n_scales] = self.dispersion * (half + half.mT)
        return gradient.transpose(1, 2, 0)

    # What they add to rows

    def offsets(self, block: Block) -> dict[str, Floats]:
        """Return what the effects add to each predictor. It is finite; see `limits`."""
        matrix = TermMatrix.from_block(self.terms, block)
        return {name: self._spread(matrix, self._values, name)[None] for name in self.predictors}

    def limits(self, block: Block) -> Floats | float:
        """Return what the mean's predictor gains: 0, minus infinity, or NaN if it is unsettled."""
        if not self.absorbed:
            return 0.0
        direction, dummies = self.absorbed.null_direction, self._dummies(block)
        moves = block.matrices[MEAN].predict(direction.coefficients[None])[0]
        limits = direction.limits(moves + self._spread(dummies, direction.effects))
        return np.where(self.is_in_empty_group(block), -np.inf, limits)

    def is_in_empty_group(self, block: Block) -> Mask:
        """Tell which rows have an absorbed level that was set aside for having only zeros."""
        if not (self.absorbed and self.absorbed.is_empty.any()):
            return np.zeros(block.n_rows, dtype=bool)
        return self._dummies(block).spread(self.absorbed.is_empty.astype(float)) > 0

    def aliased_shares(self, block: Block, name: str) -> Floats | float:
        """Return what absorbed effects explain of the rows' products with a basis's `null`."""
        if not self.absorbed or name != MEAN:
            return 0.0
        within, design = self.absorbed.within, block.matrices[MEAN]
        columns = design.to_numpy() - self._spread(self._dummies(block), within.loadings)
        moves = within.moves(columns, within.null).T * ~self.is_in_empty_group(block)
        return np.asarray(design.predict(within.null) - moves)

    def working(self, block: Block) -> Block:
        """Add the effects to the offsets of rows that are in their bases.

        The mean's columns lose what any absorbed effects explain, which makes the two orthogonal.
        """
        added, matrices = self.offsets(block), dict(block.matrices)
        if self.absorbed:
            beta = self.layout.slices[MEAN]
            moves = self._spread(self._dummies(block), self.drifts[: self._n_absorbed, beta])
            matrices[MEAN] = Matrix(np.add(matrices[MEAN].to_numpy().T, moves.T, order="C"))
            added[MEAN] = added[MEAN] - moves @ self.params[beta]
        offsets = {name: block.offsets.get(name, 0) + values for name, values in added.items()}
        return replace(block, matrices=matrices, offsets={**block.offsets, **offsets})

    def gradient(self, block: Block, name: str) -> Floats:
        """Return what they add to a `working` predictor's derivative: (params, rows)."""
        return self.spread(block, self._gradient, name).T

    def scores(self, block: Block, direct: Matrix, by_row: Predictors) -> Matrix:
        """Return each row's share of the score, from its `direct` one and those in its predictors.

        Absorbed effects and smooths are shared by all rows, so each row's score is taken net of
        them. A random term's groups each have one score, of which only the sum has a meaning.
        """
        scores = np.zeros((self.layout.size, block.n_rows)) if self.random else direct.to_numpy().T
        for index, shares in self.level_scores.items():
            scores = scores + shares[:, block.terms[index].codes]
        if len(self.random) < len(self.terms):
            shared = self._gradient.copy()
            for index in self.random:
                shared[self.slices[index]] = 0
            for name in self.predictors if shared.any() else ():
                scores = scores + by_row[name] * self.spread(block, shared, name).T
        return Matrix(scores)

    def spread(self, block: Block, values: Floats, name: str = MEAN) -> Floats:
        """Return Z v, for a v that runs over the effects along its first axis."""
        if name not in self.predictors:
            return np.zeros((block.n_rows, *values.shape[1:]))
        return self._spread(TermMatrix.from_block(self.terms, block), values, name)

    # Their uncertainty

    def covariances(
        self, block: Block, first: str = MEAN, second: str = MEAN, errors: Errors | None = None
    ) -> Floats:
        """Return each row's covariance of its effects in two predictors, were `params` known."""
        if not {first, second} <= {*self.predictors}:
            return np.zeros(block.n_rows)
        errors, matrix = errors or self.system, TermMatrix.from_block(self.terms, block)
        rows = {name: matrix.to_sparse(name) @ self._root for name in {first, second}}
        covariances = np.zeros(block.n_rows)
        if rows[first].nnz:
            covariances = errors.row_covariances(rows[first], rows[second])
        if (is_typical := self._is_typical(matrix)).any():
            shares = self._shares @ self._root
            solved, left, right = errors.solve(shares), first == MEAN, second == MEAN
            typical = left * (rows[second] @ solved) + right * (rows[first] @ solved)
            covariances += is_typical * (typical + left * right * (shares @ solved))
        return covariances

    def totals(self, block: Block, slopes: Predictors) -> Floats:
        """Turn some quantities' slopes in the rows' predictors into slopes in the effects.

        Each of `slopes` has shape (quantities, rows). The result has a column for each effect.
        """
        matrix, count = TermMatrix.from_block(self.terms, block), len(next(iter(slopes.values())))
        slopes = {n: slopes.get(n, np.zeros((count, block.n_rows))) for n in self.predictors}
        totals = sum(matrix.sums(values.T, name).T for name, values in slopes.items())
        if (is_typical := self._is_typical(matrix)).any():
            totals = totals + np.outer(slopes[MEAN][:, is_typical].sum(axis=1), self._shares)
        return np.asarray(totals)

    def shift(self, totals: Floats) -> Floats:
        """Return what the effects add to the gradient of quantities with such `totals`."""
        return totals[:, : len(self.u)] @ self._gradient

    def covariance(self, totals: Floats, errors: Errors | None = None) -> Floats:
        """Return what they add to the covariance of those quantities, were `params` known.

        Any further columns of `totals` are slopes in the spherical effects of new groups.
        """
        known, new = totals[:, : len(self.u)] @ self._root, totals[:, len(self.u) :]
        of_known = known @ (errors or self.system).solve(known.T)
        return np.asarray(of_known + new @ new.T / self.dispersion)

    def solve(self, sides: Floats) -> Floats:
        """Multiply by the covariance of b, were `params` known."""
        return np.asarray(self._root @ self.system.solve(self._root.T @ sides))

    def inverse_columns(self, positions: Indices) -> Floats:
        """Return some columns of the covariance of `u`, were `params` known."""
        units = np.zeros((self.system.size, len(positions)))
        units[positions, np.arange(len(positions))] = 1
        return self.system.solve(units)[: len(self.u)]

    def drawn(self, rng: np.random.Generator) -> Effects:
        """Return the effects with those of every random term drawn afresh."""
        u = self.u.copy()
        for index in self.random:
            u[self.slices[index]] = rng.standard_normal(self.terms[index].size)
        return replace(self, u=u)

    def weighted(
        self, rows: Block, weights: Floats, screening: Screening | None
    ) -> tuple[Effects, Floats]:
        """Return the effects of penalised least squares in the mean, and X'WX net of them.

        `rows` are the fitted ones, as `working` gives them. Terms of other predictors keep only
        their priors.
        """
        elimination, free = equations(self.terms, rows, screening)
        pattern, design, beta = elimination.pattern, rows.matrices[MEAN], self.layout.slices[MEAN]
        system = elimination.factor(pattern.gram({(MEAN, MEAN): weights}), free, self.scaling)
        information, drifts = design.gram(weights[None])[0], np.zeros_like(self.drifts)
        if MEAN in self.predictors:
            sides = self.scaling.times(pattern.matrix.cross(design, weights), transposed=True)
            drifts[:, beta] = -system.solve(sides)
            information += sides.T @ drifts[:, beta]
        drifts[: self._n_absorbed, beta] += self.drifts[: self._n_absorbed, beta]
        return replace(self, drifts=drifts, system=system, are_scales_known=True), information

    @cached_property
    def _values(self) -> Floats:
        return self.scaling.times(self.u)

    @cached_property
    def _gradient(self) -> Floats:
        """The derivative of b in `params`, less the part that `working` puts in the columns."""
        gradient = self.scaling.times(self.drifts.copy())
        gradient[: self._n_absorbed, self.layout.slices[MEAN]] = 0
        if SCALES in self.layout.slices and not self.are_scales_known:
            gradient[:, self.layout.slices[SCALES]] += self.scaling.derivatives(self.u)
        return gradient

    @cached_property
    def _root(self) -> Any:
        """Lambda, with columns of zeros for what REML has added to the `system`."""
        root = self.scaling.to_sparse()
        root.resize((len(self.u), self.system.size))
        return root

    @property
    def _n_absorbed(self) -> int:
        return len(self.absorbed.shares) if self.absorbed else 0

    @property
    def _shares(self) -> Floats:
        assert self.absorbed is not None
        return np.append(self.absorbed.shares, np.zeros(len(self.u) - self._n_absorbed))

    def _dummies(self, block: Block) -> TermMatrix:
        return TermMatrix.from_block([term for term in self.terms if term.is_absorbed], block)

    def _is_typical(self, matrix: TermMatrix) -> Mask:
        """Tell which rows have the mean of the absorbed effects."""
        return matrix.rows[0].codes == TYPICAL if self.absorbed else np.zeros(matrix.n_rows, bool)

    def _spread(self, matrix: TermMatrix, values: Floats, name: str = MEAN) -> Floats:
        spread = matrix.spread(values, name)
        if self.absorbed and name == MEAN and (is_typical := self._is_typical(matrix)).any():
            spread[is_typical] += self.absorbed.shares @ values[: self._n_absorbed]
        return spread


def _absorbed_levels(screening: Screening, final: Final) -> AbsorbedLevels:
    span, joint = screening.span, final.mode.joint
    runs_off = np.zeros(span.dummies.size, dtype=bool)
    if not joint.family.is_plain_count:
        information = span.dummies.sums(final.mode.weights[MEAN, MEAN])
        is_fitted = span.dummies.sums(span.weights) > 0
        runs_off = is_fitted & (abs(information) < _RUN_OFF * joint.row_weight)
    frequencies = screening.rows.frequencies
    if MEAN in joint.family.blind_to_zeros:
        frequencies = frequencies * span.weights
    shares = span.dummies.sums(frequencies / frequencies.sum())
    direction = screening.null_direction()
    return AbsorbedLevels(screening.is_empty, runs_off, shares, screening.within, direction)


def _level_scores(terms: tuple[Term, ...], final: Final) -> dict[int, Floats]:
    """Share the score among the levels of the terms. The first random one takes the rows'."""
    joint, shares = final.mode.joint, dict[int, Floats]()
    rows, by_row = joint.rows, dict(final.row_scores)
    for index in (k for k, t in enumerate(terms) if t.n_levels > 1 and k in final.level_scores):
        codes, scores = rows.terms[index].codes, final.level_scores[index].copy()
        levels = TermMatrix([Term(MEAN, len(scores.T))], [TermRows(codes)], rows.n_rows)
        if terms[index].is_random and not shares:
            if not joint.moves_counts:
                for name, values in count_scores(joint.family, rows, final.mode.eta).items():
                    by_row[name] = by_row.get(name, 0) + rows.weighted(values)[0]
            for name, values in by_row.items():
                scores[joint.layout.slices[name]] += levels.cross(rows.design(name), values).T
        weights = np.bincount(codes, rows.row_weights[0], len(scores.T))
        shares[index] = scores / np.where(weights > 0, weights, np.inf)
    return shares
