"""How strongly each row draws its own fitted mean: the diagonal of the hat matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, orth

from negbin.families import MEAN, Family, Predictors
from negbin.fitting import SCALES, Block, Blocks, Estimate, informative_rows, is_informative
from negbin.matrix import Floats, Matrix, slices_of

FULL_LEVERAGE = 1 - 1e-6
"""A row or a cluster with more leverage than this is fitted exactly, and leaves no residual."""

UNTESTABLE_SHARE = 1e-3
"""A function has no test if more of its variance than this comes from what is fitted exactly."""

NO_INFORMATION = 1e-12
"""Less information than this, relative to the columns' own, is none."""

# Rows that have this many times less than all the leverage count singly for degrees of freedom.
_MOST_SINGLE_ROWS = 500
# Rows times columns of a sparse design that are made dense at once.
_CELLS = 1_000_000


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

    def grams(self, block: Block) -> tuple[Floats, ...]:
        """Return each predictor's X'WX for a block."""
        return tuple(design.gram(weights[None])[0] for design, weights in self.designs(block))

    def inverse_roots(self, grams: Sequence[Floats]) -> list[Floats]:
        """Return for each predictor the T, within the span of `free`, for which T'(X'WX)T = I."""
        return list(map(_inverse_root, grams, self.free))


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


def _inverse_root(gram: Floats, free: Floats) -> Floats:
    reduced = free.T @ gram @ free
    scale = np.sqrt(np.where(reduced.diagonal() > 0, reduced.diagonal(), np.inf))
    values, axes = np.linalg.eigh(reduced / np.outer(scale, scale))
    kept = values > NO_INFORMATION
    return np.asarray(free / scale @ axes[:, kept] / np.sqrt(values[kept]))


def hat_values(designs: Sequence[tuple[Matrix, Floats]], roots: Sequence[Floats]) -> Floats:
    """Return the leverage of some rows, with a row of the result for each predictor."""
    pairs = zip(designs, roots, strict=True)
    return np.array([weights * row_products(x, root @ root.T, x) for (x, weights), root in pairs])


@dataclass(frozen=True, eq=False)
class EffectiveRows:
    """Satterthwaite's degrees of freedom for a sandwich of rows with sampling weights.

    A row's part a in a variance grows as its weight squared, so a few rows may hold most of it.
    The degrees of freedom are (sum of a)^2 / (sum of a^2).

    Attributes
    ----------
    influence
        What the rows that weigh most do to the parameters: (predictors, rows, parameters).
    repeats
        Each one's frequency, or zero if it is fitted exactly.
    total, rest
        The covariance that all the rows give, and the part of it from the lighter ones.
    rest_kurtosis
        The lighter rows' sum of a^2 over the square of their sum of a, were their columns normal.
    """

    influence: Floats
    repeats: Floats
    total: Floats
    rest: Floats
    rest_kurtosis: float

    def parts(self, gradients: Floats) -> Floats:
        """Return each heavy row's part in the variance of each function: (rows, functions)."""
        return np.asarray(np.square(self.influence @ gradients.T).sum(axis=0))

    def df(self, gradients: Floats, *, conditional: bool) -> Floats:
        total, rest = (np.vecdot(gradients @ form, gradients) for form in (self.total, self.rest))
        squares = self.rest_kurtosis * rest**2
        for run in slices_of(len(gradients), _CELLS // (1 + 4 * len(self.repeats))):
            parts = self.parts(gradients[run])
            is_exact = parts[self.repeats == 0].sum(axis=0) > UNTESTABLE_SHARE * total[run]
            squares[run] += np.where(is_exact, np.nan, self.repeats @ parts**2)
        with np.errstate(all="ignore"):
            return np.where(total > 0, np.maximum(total**2 / squares, 1), np.inf)

    def joint_df(self, gradients: Floats) -> float:
        if np.isnan(self.df(gradients, conditional=False)).any():
            return np.nan
        scaled = (
            _inverse_root(gradients @ self.total @ gradients.T, np.eye(len(gradients))).T
            @ gradients
        )
        parts, rest = self.parts(scaled).sum(axis=1), scaled @ self.rest @ scaled.T
        squares = self.rest_kurtosis * (rest.trace() ** 2 + 2 * np.square(rest).sum()) / 3
        return max(
            1.0, len(scaled) * (len(scaled) + 1) / 2 / float(squares + self.repeats @ parts**2)
        )


def effective_rows(problem: WorkingProblem) -> EffectiveRows:
    """Find the rows that weigh most in a sandwich, and sum up the others. It takes two passes."""

    def squared(block: Block, designs: list[tuple[Matrix, Floats]]) -> list[tuple[Matrix, Floats]]:
        return [(design, weights * block.prior_weights[0]) for design, weights in designs]

    def both_grams(block: Block) -> tuple[Floats, ...]:
        designs = problem.designs(block)
        return tuple(x.gram(w[None])[0] for x, w in designs + squared(block, designs))

    grams, count = problem.rows.reduce(both_grams), len(problem.free)
    roots, squared_roots = (
        problem.inverse_roots(grams[:count]),
        problem.inverse_roots(grams[count:]),
    )
    rank = sum(root.shape[1] for root in roots)

    def split(block: Block) -> tuple[Floats, list[Block]]:
        hat = hat_values(squared(block, problem.designs(block)), squared_roots).sum(axis=0)
        is_heavy = hat > block.frequencies * min(rank / _MOST_SINGLE_ROWS, 0.1)
        light = np.where(is_heavy, 0.0, hat)
        sums = np.array([light.sum(), light @ (light / block.frequencies)])
        return sums, [block.take(np.flatnonzero(is_heavy))]

    (light, light_squares), blocks = problem.rows.reduce(split)
    heavy = Block.joined(blocks)
    designs, repeats = problem.designs(heavy), heavy.frequencies
    bread = block_diag(*(root @ root.T for root in roots))
    scores = (x.to_numpy() * np.sqrt(w / repeats)[:, None] for x, w in squared(heavy, designs))
    influence = (block_diag(*scores) @ bread).reshape(count, heavy.n_rows, len(bread))
    hat = hat_values(designs, roots).max(axis=0) / repeats
    total = bread @ block_diag(*grams[count:]) @ bread
    return EffectiveRows(
        influence,
        np.where(hat > FULL_LEVERAGE, 0.0, repeats),
        total,
        total - np.tensordot(influence * repeats[:, None], influence, ((0, 1), (0, 1))),
        3 * rank / (rank + 2) * light_squares / light**2 if light else 0.0,
    )


def leverage(estimate: Estimate) -> Callable[[Block], Floats]:
    """Return the function from a block of the user's rows to R's ``hatvalues`` for them.

    A row with a frequency has the leverage of one of its repeats. One that does not bear on the
    fit, for its weight or its fitted mean is zero, has none.
    """
    spread = _grouped_spread(estimate) if estimate.effects else _spread(estimate)

    def of_block(block: Block) -> Floats:
        weights = _row_weights(estimate, block)
        values = weights * block.prior_weights[0] * abs(spread(block))  # A zero may round below.
        return np.where(is_informative(block) & (weights > 0), values, 0.0)

    return of_block


def row_products(left: Matrix, form: Floats, right: Matrix) -> Floats:
    """Return the diagonal of ``left @ form @ right.T``, without the rest of it."""
    length = max(1, _CELLS // max(1, left.n_columns, right.n_columns))
    runs = slices_of(left.n_rows, length)
    values = [
        np.einsum("ji,ij->i", left.take(run).predict(form.T), right.take(run).to_numpy())
        for run in runs
    ]
    return np.concatenate([np.empty(0), *values])


def _spread(estimate: Estimate) -> Callable[[Block], Floats]:
    """Return the function from a block of the user's rows to x'(X'WX)^-1 x for each."""

    def gram(block: Block) -> Floats:
        weights = block.weighted(_row_weights(estimate, block)[None])
        return estimate.working(block).matrices[MEAN].gram(weights)

    with np.errstate(all="ignore"):
        inverse = _inverse(estimate, estimate.data.apply(informative_rows).reduce(gram)[0])

    def of_block(block: Block) -> Floats:
        matrix = estimate.working(block).matrices[MEAN]
        return row_products(matrix, inverse, matrix)

    return of_block


def _grouped_spread(estimate: Estimate) -> Callable[[Block], Floats]:
    """Return `_spread` where the columns are to be taken net of group effects."""
    estimate = estimate.weighted_by(partial(glm_weights, estimate.family))
    part = estimate.layout.slices[MEAN]
    inverse = _inverse(estimate, estimate.information[part, part])

    def of_block(block: Block) -> Floats:
        assert estimate.effects is not None
        shift = estimate.effects.gradient(block, MEAN)
        net = Matrix(estimate.working(block).matrices[MEAN].to_numpy().T + shift[part])
        return row_products(net, inverse, net) + estimate.effects.covariances(block)

    return of_block


def _inverse(estimate: Estimate, gram: Floats) -> Floats:
    free = _free(estimate, MEAN)
    return np.asarray(free @ np.linalg.solve(free.T @ gram @ free, free.T))


def _free(estimate: Estimate, name: str) -> Floats:
    """Return columns that span the directions in which one predictor is estimated."""
    part = estimate.layout.slices[name]
    free = estimate.free[part]
    free = free[:, free.any(axis=0)]
    if estimate.plateau and free.size:  # Its directions mix the predictors, so some are redundant.
        scale = np.sqrt(estimate.problem.metric.diagonal()[part, None])
        free = orth(free * scale) / scale
    return np.asarray(free)


def _row_weights(estimate: Estimate, block: Block) -> Floats:
    weights = glm_weights(estimate.family, estimate.predictors(block))
    return np.broadcast_to(weights, (1, block.n_rows)).ravel()


def glm_weights(family: Family, eta: Predictors) -> Floats:
    """Return (d E(Y) / d eta)^2 / Var(Y), or zero where the count is certain."""
    slope, variance = family.mean_gradient(eta)[MEAN], family.response_variance(eta)
    return np.where(variance > 0, slope * (slope / variance), 0.0)
