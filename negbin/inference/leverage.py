"""How strongly each row draws its own fitted mean: the diagonal of the hat matrix."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, orth, solve_triangular

from negbin.families import MEAN, Family, Predictors
from negbin.fitting import (
    SCALES,
    Block,
    Blocks,
    Estimate,
    MemoryBlocks,
    Term,
    consecutive,
    is_informative,
)
from negbin.fitting.effects import TermMatrix
from negbin.fitting.effects.span import Span
from negbin.inference.wald import variances
from negbin.matrix import Floats, Matrix, slices_of

FULL_LEVERAGE = 1 - 1e-6
"""A row or a cluster with more leverage than this is fitted exactly, and leaves no residual."""

UNTESTABLE_SHARE = 1e-3
"""A function has no test if more of its variance than this comes from what is fitted exactly."""

NO_INFORMATION = 1e-12
"""Less information than this, relative to the columns' own, is none."""

# Rounding leaves a redundant column less than this share of its own information.
_LEAST_PIVOT = 1e-11
# With fewer degrees of freedom than this, tests under very unequal weights seldom reject.
_FEWEST_DEGREES = 2
# Products with a design are formed for about this many of its entries at once.
_CELLS = 100_000


class WorkingProblem(NamedTuple):
    """A weighted least squares problem for each predictor.

    Attributes
    ----------
    designs
        Gives a block's working columns and weights, for each predictor.
    scores
        Gives a block's unweighted scores in all of those columns.
    free
        For each predictor, columns that span the directions in which it is estimated.
    """

    rows: Blocks
    designs: Callable[[Block], list[tuple[Matrix, Floats]]]
    scores: Callable[[Block], Matrix]
    free: list[Floats]

    @classmethod
    def from_columns(
        cls, rows: Block, designs: list[tuple[Matrix, Floats]], scores: Matrix, free: list[Floats]
    ) -> WorkingProblem:
        """Return the problem of rows in memory, which carry its columns in place of their own."""
        matrices = {str(index): design for index, (design, _) in enumerate(designs)}
        weights = {str(index): values for index, (_, values) in enumerate(designs)}
        rows = replace(
            rows, matrices=matrices | {"scores": scores}, extras={**rows.extras, **weights}
        )
        return cls(
            MemoryBlocks.from_rows(rows),
            lambda block: [(block.matrices[key], block.extras[key]) for key in weights],
            lambda block: block.matrices["scores"],
            free,
        )

    def in_memory(self) -> WorkingProblem:
        """Return the same columns and weights, worked out once for several passes. No scores."""
        rows = self.rows.collect("absorb=")
        no_scores = Matrix(np.empty((0, rows.n_rows)))
        return self.from_columns(rows, self.designs(rows), no_scores, self.free)

    @property
    def slices(self) -> list[slice]:
        """Where each predictor's columns stand among all of them."""
        return consecutive(map(len, self.free))


def working_problem(estimate: Estimate, rows: Blocks) -> WorkingProblem:
    """Return the least squares problems that an IRLS step from the estimate would solve."""
    layout = estimate.layout

    def designs(block: Block) -> list[tuple[Matrix, Floats]]:
        working, weights = estimate.working(block), _working_weights(estimate, block)
        columns = {name: working.design(name) for name in layout.slices}
        if scales := layout.slices.get(SCALES):  # They belong to groups, and no row bears on them.
            columns[SCALES] = Matrix(np.zeros((scales.stop - scales.start, block.n_rows)))
        return [(design, block.weighted(weights[name])[0]) for name, design in columns.items()]

    return WorkingProblem(
        rows, designs, estimate.scores, [_free(estimate, n) for n in layout.slices]
    )


def _working_weights(estimate: Estimate, block: Block) -> dict[str, Floats]:
    """Return what each row tells of each predictor, by itself.

    A plain mean has glm's weights, and the parts of other models their observed information.
    Every row that bears on theta, or on another such parameter, counts alike.
    """
    family, eta = estimate.family, estimate.predictors(block)
    if family.is_plain_count:
        weights = {MEAN: glm_weights(family, eta)}
    else:
        information = family.row_terms(block.y, eta).information
        weights = {name: np.fmax(information[name, name], 0) for name in family.formula_parts}
    counts = np.isfinite(eta[MEAN])
    for name, part in estimate.layout.slices.items():
        if name not in weights:
            typical = (
                abs(estimate.information[part, part].trace())
                / estimate.problem.metric[part, part].trace()
            )
            is_used = counts & (block.y > 0) if name in family.blind_to_zeros else counts
            weights[name] = is_used * typical / estimate.problem.moments.weight.max()
    return {
        n: np.broadcast_to(np.where(np.isfinite(w), w, 0.0), block.y.shape)
        for n, w in weights.items()
    }


def inverse_root(gram: Floats, free: Floats) -> Floats:
    """Return the T, within the span of `free`, for which T'(X'WX)T = I.

    Cholesky's method with pivoting leaves out the directions that have no information.
    """
    reduced = gram if np.array_equal(free, np.eye(len(free))) else free.T @ gram @ free
    scale = np.sqrt(np.where(reduced.diagonal() > 0, reduced.diagonal(), np.inf))
    if not np.isfinite(scale).any():
        return free[:, :0]
    factor, pivots, rank, _ = lapack.dpstrf(reduced / np.outer(scale, scale), tol=_LEAST_PIVOT)
    kept = (free / scale)[:, pivots[:rank] - 1]
    return np.asarray(solve_triangular(factor[:rank, :rank], kept.T, "T", check_finite=False).T)


def net_of_terms(
    columns: Floats, weights: Floats, rows: Block, terms: Mapping[int, Term]
) -> Floats:
    """Return columns of shape (rows, columns), less what some absorbed terms explain of them."""
    if not terms:
        return columns
    dummies = TermMatrix([*terms.values()], [rows.terms[index] for index in terms], rows.n_rows)
    system = Span.from_rows(dummies, weights > 0).weighted(weights)
    left = columns - dummies.spread(system.solve(dummies.sums(columns * weights[:, None])))
    # A column that they explain must be exactly zero, or its rounding would count as a direction.
    return np.asarray(left * (weights @ left**2 > NO_INFORMATION * (weights @ columns**2)))


@dataclass(frozen=True, eq=False)
class MeanLeverage:
    """Degrees of freedom for a sandwich of rows with sampling weights.

    A function whose variance comes from rows of mean leverage h rests on about 1 / h rows. From h
    is taken what any row has from the other coefficients, for which HC1 allows already.

    Attributes
    ----------
    forms
        Four quadratic forms in a gradient: its variance under the working model; that times the
        mean leverage which is left; that times the least it can be; and the part of the variance
        that comes from rows which are fitted exactly.
    most
        The scores of n rows sum to zero, so their squares have at most n - 1 degrees of freedom.
    """

    forms: Floats
    nobs: float
    most: float

    @classmethod
    def from_rows(cls, estimate: Estimate, rows: Blocks) -> MeanLeverage:
        """Sum the forms over the rows, in two passes."""
        problem, nobs = working_problem(estimate, rows), estimate.nobs
        problem = problem.in_memory() if estimate.effects else problem
        grams = problem.rows.reduce(
            lambda block: tuple(x.gram(w[None])[0] for x, w in problem.designs(block))
        )
        roots = list(map(inverse_root, grams, problem.free))
        breads = [root @ root.T for root in roots]

        def meats(block: Block, design: Matrix, weights: Floats, bread: Floats) -> Floats:
            hat = weights * abs(row_products(design, bread, design)) / block.frequencies
            parts, is_exact = weights * block.prior_weights, hat > FULL_LEVERAGE
            lone = design.gram(parts * is_exact) if is_exact.any() else 0 * bread[None]
            return np.concatenate([design.gram(parts), design.gram(parts * hat), lone])

        def of_block(block: Block) -> tuple[Floats, ...]:
            pairs = zip(problem.designs(block), breads, strict=True)
            return tuple(meats(block, *design, bread) for design, bread in pairs)

        forms = np.zeros((4, *[estimate.layout.size] * 2))
        each = zip(problem.slices, roots, breads, problem.rows.reduce(of_block), strict=True)
        for at, root, bread, sums in each:
            rank = max(1, root.shape[1])
            total, weighted, lone = (bread @ meat @ bread if meat.any() else meat for meat in sums)
            forms[:, at, at] = total, weighted - (rank - 1) / nobs * total, weighted / rank, lone
        return cls(forms, nobs, max(nobs - 1, _FEWEST_DEGREES))

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        total, left, least = (variances(gradients, form) for form in self.forms[:3])
        lone = variances(gradients, self.forms[3]) if self.forms[3].any() else 0.0
        with np.errstate(all="ignore"):
            df = np.where(total > 0, total / np.maximum(left, least), np.inf)
        df = df.clip(_FEWEST_DEGREES, self.most)
        return np.where(lone > UNTESTABLE_SHARE * total, np.nan, df)

    def joint_df(self, gradients: Floats) -> float:
        """Match a Wishart distribution, with the leverages summed over uncorrelated functions."""
        if np.isnan(self.df(gradients)).any():
            return np.nan
        total, count = gradients @ self.forms[0] @ gradients.T, len(gradients)
        scaled = inverse_root(total, np.eye(count)).T @ gradients
        left, least = (variances(scaled, form).sum() for form in self.forms[1:3])
        spread = max(left + count * (count - 1) / self.nobs, count * least)
        return float(np.clip(count * (count + 1) / 2 / spread, _FEWEST_DEGREES, self.most))


def leverage(estimate: Estimate, information: str) -> Callable[[Block], Floats]:
    """Return the function from a block of the user's rows to R's ``hatvalues`` for them.

    A row with a frequency has the leverage of one of its repeats. One that does not bear on the
    fit, for its weight or its fitted mean is zero, has none. `information` says which the
    estimate holds; the expected one is already that of glm's weights.
    """
    if information != "expected":
        estimate = estimate.weighted_by(partial(glm_weights, estimate.family))
    part, effects = estimate.layout.slices[MEAN], estimate.effects
    root = inverse_root(estimate.information[part, part], _free(estimate, MEAN))
    inverse = root @ root.T

    def of_block(block: Block) -> Floats:
        columns, of_effects = estimate.working(block).matrices[MEAN], np.zeros(block.n_rows)
        if effects:  # The columns are taken net of the effects, which have a leverage of their own.
            columns = Matrix(columns.to_numpy().T + effects.gradient(block, MEAN)[part])
            of_effects = effects.covariances(block)
        spread = abs(row_products(columns, inverse, columns) + of_effects)  # 0 may round below.
        (weights,) = glm_weights(estimate.family, estimate.predictors(block)) * block.prior_weights
        return np.where(is_informative(block) & (weights > 0), weights * spread, 0.0)

    return of_block


def row_products(left: Matrix, form: Floats, right: Matrix) -> Floats:
    """Return the diagonal of ``left @ form @ right.T``, without the rest of it."""
    if right.sparse is None or right.sparse_at is None:
        products = np.empty(left.n_rows)
        for run in slices_of(left.n_rows, max(1_000, _CELLS // max(1, *form.shape))):
            products[run] = np.einsum(
                "ji,ji->i", left.take(run).predict(form.T), right.dense[:, run]
            )
        return products
    if left.sparse is None or left.sparse_at is None:
        return row_products(right, form.T, left)
    with_dense = row_products(left, form[:, ~right.sparse_at], Matrix(right.dense))
    form = form[:, right.sparse_at]
    mixed = np.vecdot(np.asarray(right.sparse @ form[~left.sparse_at].T), left.dense.T)
    # Each entry of the one sparse part meets those in the same row of the other.
    second = right.sparse.tocoo()
    first = left.sparse[second.row].tocoo()
    pairs = form[left.sparse_at][first.col, second.col[first.row]] * second.data[first.row]
    among_sparse = np.bincount(second.row[first.row], first.data * pairs, left.n_rows)
    return np.asarray(with_dense + mixed + among_sparse)


def _free(estimate: Estimate, name: str) -> Floats:
    """Return columns that span the directions in which one predictor is estimated."""
    part = estimate.layout.slices[name]
    free = estimate.free[part]
    free = free[:, free.any(axis=0)]
    if estimate.plateau and free.size:  # Its directions mix the predictors, so some are redundant.
        scale = np.sqrt(estimate.problem.metric.diagonal()[part, None])
        free = orth(free * scale) / scale
    return np.asarray(free)


def row_weights(estimate: Estimate, rows: Block) -> Floats:
    """Return the `glm_weights` of some of the user's rows, times their own weights."""
    with np.errstate(all="ignore"):
        return np.asarray(rows.weighted(glm_weights(estimate.family, estimate.predictors(rows))))


def glm_weights(family: Family, eta: Predictors) -> Floats:
    """Return (d E(Y) / d eta)^2 / Var(Y), or zero where the count is certain."""
    slope, variance = family.mean_gradient(eta)[MEAN], family.response_variance(eta)
    return np.where(variance > 0, slope * (slope / variance), 0.0)
