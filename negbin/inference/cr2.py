"""The CR2 sandwich (Bell and McCaffrey, 2002) and its degrees of freedom.

They follow Pustejovsky and Tipton (2018), on the working least squares problem of each predictor.
With columns scaled so that X'WX = I, all that they need of cluster g is G = X_g' W_g X_g. Its
eigenvalues are the cluster's leverages. docs/method-inference.md derives each formula.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag, null_space
from scipy.sparse import csc_array, csr_array, eye_array, hstack

from negbin.families import MEAN
from negbin.fitting import Block, Estimate, MemoryBlocks
from negbin.fitting.effects.span import Span
from negbin.fitting.effects.terms import Term, TermMatrix
from negbin.inference.clusters import (
    Codes,
    Totals,
    Way,
    crossed_terms,
    distinct_codes,
    totals_within,
)
from negbin.inference.leverage import (
    FULL_LEVERAGE,
    NO_INFORMATION,
    UNTESTABLE_SHARE,
    WorkingProblem,
    hat_values,
)
from negbin.matrix import Floats, Indices, Matrix, slices_of
from negbin.parallel import cached_property

_NET_COLUMNS = "net of nested effects"
# Up to so many clusters, or one for so many rows, every cluster's leverages are worked out.
_FEWEST_EXACT = 500
_ROWS_FOR_EACH_EXACT = 200
# So are those of any cluster whose leverages sum to this.
_LARGE_LEVERAGE = 0.5
# Arrays that are worked on at once hold about this many numbers.
_CELLS = 250_000
# Other sandwiches look for what rests on one cluster in designs of up to so many columns.
_MOST_CHECKED_COLUMNS = 200
# The joint degrees of freedom take an array of up to this size, and past it a lower bound.
_MOST_JOINT_CELLS = 10_000_000


def with_absorbed_terms(
    problem: WorkingProblem, estimate: Estimate, key: str
) -> tuple[WorkingProblem, Floats]:
    """Give the mean's problem the leverages that it would have with dummies for absorbed factors.

    Factors that are nested in the clusters under `key` are projected out, which changes nothing
    (Pustejovsky and Tipton, 2018, theorem 2). The dummies of others go before all the columns.
    The matrix that is returned takes the scores of all those to the scores in the parameters.
    """
    effects, rows = estimate.effects, problem.rows.collect("absorb=")
    assert effects is not None
    crossed = crossed_terms(rows, rows.extras[key])
    levels = [level for k in crossed for level in range(len(effects.u))[effects.slices[k]]]
    units: Any = csr_array(eye_array(len(effects.u)))[levels]
    loadings = effects.shift(units)
    columns = Matrix(_net_columns(rows, effects.terms, crossed, *problem.designs(rows)[0]).T.copy())

    def plain(block: Block) -> Block:
        return replace(block, matrices={name: block.matrices[name] for name in rows.matrices})

    def designs(block: Block) -> list[tuple[Matrix, Floats]]:
        (_, weights), *others = problem.designs(plain(block))
        return [(block.matrices[_NET_COLUMNS], weights), *others]

    def scores(block: Block) -> Matrix:
        own = problem.scores(plain(block))
        if not levels:
            return own
        dummies = block.matrices[_NET_COLUMNS].dense[: len(levels)]
        in_levels = dummies * estimate.predictor_scores(plain(block))[MEAN]
        return Matrix(np.concatenate([in_levels, own.to_numpy().T - loadings.T @ in_levels]))

    carrying = replace(rows, matrices={**rows.matrices, _NET_COLUMNS: columns})
    free = [block_diag(np.eye(len(levels)), problem.free[0]), *problem.free[1:]]
    widened = WorkingProblem(MemoryBlocks.from_rows(carrying), designs, scores, free)
    return widened, np.concatenate([loadings, np.eye(estimate.layout.size)])


def _net_columns(
    rows: Block, terms: Sequence[Term], crossed: list[int], design: Matrix, weights: Floats
) -> Floats:
    """Return the `crossed` terms' dummies and the design, less what the other terms explain."""

    def dummies_of(chosen: list[int]) -> TermMatrix:
        return TermMatrix([terms[k] for k in chosen], [rows.terms[k] for k in chosen], rows.n_rows)

    columns = design.to_numpy()
    if crossed:
        columns = np.hstack([dummies_of(crossed).to_sparse().toarray(), columns])
    if len(crossed) == len(terms):
        return columns
    dummies = dummies_of([index for index in range(len(terms)) if index not in crossed])
    system = Span.from_rows(dummies, weights > 0).weighted(weights)
    left = columns - dummies.spread(system.solve(dummies.sums(columns * weights[:, None])))
    # A column that they explain must be exactly zero, or its rounding would count as a direction.
    return np.asarray(left * (weights @ left**2 > NO_INFORMATION * (weights @ columns**2)))


def bias_reduced(
    problem: WorkingProblem, way: Way, clusters: Indices, nobs: float
) -> tuple[Floats, Satterthwaite]:
    """Return the CR2 meat, and its degrees of freedom.

    Each cluster's score is raised by (I - G)^(-1/2), which undoes the pull of the fit toward it.
    """
    assert way.codes is not None
    grams = problem.rows.reduce(problem.grams)
    roots = problem.inverse_roots(grams)
    root = block_diag(*roots)
    (totals,) = totals_within(problem.rows, [way], problem.scores)
    scores = _rows_for(totals, clusters).predict(root.T).T
    most = max(_FEWEST_EXACT, nobs / _ROWS_FOR_EACH_EXACT)
    leverage = np.full(len(clusters), np.inf)
    if len(clusters) > most:
        leverage = _total_leverage(problem, way, clusters, roots)
    chosen, stands_for = _sample(leverage, min(root.shape[1] / most, _LARGE_LEVERAGE))
    values, vectors = _spectra(problem, way.codes, clusters[chosen], roots)
    is_full = values > FULL_LEVERAGE
    inflation = np.where(is_full, 0.0, 1 / np.sqrt(1 - np.where(is_full, 0.0, values)))
    exact = scores[chosen] + _spectral(vectors, inflation - 1, scores[chosen, :, None])[..., 0]
    if len(chosen) < len(clusters):
        # The rest have little leverage, which is taken to be spread as in those that stand in.
        stand_ins = np.maximum(stands_for - 1, NO_INFORMATION)
        spread = stand_ins @ np.square(values).sum(1) / (stand_ins @ np.square(leverage[chosen]))
        scores /= np.sqrt(1 - np.minimum(spread * leverage, _LARGE_LEVERAGE))[:, None]
    scores[chosen] = exact
    scores = scores @ (root.T @ block_diag(*grams))
    exclusive = vectors[is_full]
    shared = null_space(exclusive) if len(exclusive) else np.eye(root.shape[1])
    reference = Satterthwaite(
        root @ shared,
        root @ exclusive.T,
        np.where(is_full, 0.0, values),
        vectors @ shared if len(exclusive) else vectors,
        stands_for,
        has_cluster_effects=bool(len(clusters) > 2 and is_full.any(axis=1).all()),
    )
    return scores.T @ scores, reference


@dataclass(frozen=True, eq=False)
class Satterthwaite:
    """Degrees of freedom that match the first two moments of CR2 under the working model.

    Attributes
    ----------
    shared, exclusive
        They take a gradient to the scaled directions that several clusters inform, and to those
        that rest on one.
    values, vectors
        Each cluster's leverages, and their shared directions: (clusters, leverages, directions).
    stands_for
        The number of clusters that each stands for. It is 1 unless there are very many.
    has_cluster_effects
        Whether every cluster has an effect of its own in the model.
    """

    shared: Floats
    exclusive: Floats
    values: Floats
    vectors: Floats
    stands_for: Floats
    has_cluster_effects: bool

    def df(self, gradients: Floats, *, conditional: bool) -> Floats:
        contrasts = gradients @ self.shared[-gradients.shape[1] :]
        own = np.square(gradients @ self.exclusive[-gradients.shape[1] :]).sum(1)
        total = np.vecdot(contrasts, contrasts) + own
        most = self.stands_for.sum() - 1
        with np.errstate(all="ignore"):
            contrasts = contrasts / np.sqrt(total)[:, None]
            mean = np.vecdot(contrasts @ self._mean, contrasts)
            df = np.clip(mean**2 / self._half_variance(contrasts), 1, most)
        df[(mean < NO_INFORMATION) | (total == 0)] = most
        if not (conditional and self.has_cluster_effects):
            df[own > UNTESTABLE_SHARE * total] = np.nan
        return np.asarray(df)

    def joint_df(self, gradients: Floats) -> float:
        """Return the degrees of freedom of Hotelling's approximation (Tipton and Pustejovsky)."""
        count, weights = len(gradients), self.stands_for
        if count >= weights.sum() or np.isnan(self.df(gradients, conditional=False)).any():
            return np.nan
        contrasts = np.linalg.qr((gradients @ self.shared[-gradients.shape[1] :]).T)[0]
        values, axes = np.linalg.eigh(contrasts.T @ self._mean @ contrasts)
        if len(values) < count or not values[0] > NO_INFORMATION:
            return np.nan
        contrasts = contrasts @ axes / np.sqrt(values)
        own = contrasts.T @ _spectral(self.vectors, self.values, contrasts)
        spilt = _spectral(self.vectors, self._spill, contrasts) * np.sqrt(weights)[:, None, None]
        flat = spilt.reshape(len(spilt), -1)
        if flat.shape[1] ** 2 <= _MOST_JOINT_CELLS:
            moments = (flat.T @ flat).reshape(spilt.shape[1:] * 2)
            between = np.square(moments).sum() + np.einsum("isjt,itjs->", moments, moments)
        else:
            between = _squared_gram(flat) + _squared_gram(np.concatenate(spilt, axis=1))
        variance = weights @ _wishart_sum(own) + between - _wishart_sum(spilt.mT @ spilt).sum()
        return float(np.clip(count * (count + 1) / variance, 1, weights.sum() - 1))

    @cached_property
    def _spill(self) -> Floats:
        """The eigenvalues of B = G (I - G)^(-1/2), through which clusters' residuals correlate."""
        return np.asarray(self.values / np.sqrt(1 - self.values))

    @cached_property
    def _mean(self) -> Floats:
        """The expectation of CR2. It is the identity, unless a sample stands for the clusters."""
        weighted = self.vectors * (self.stands_for[:, None] * self.values)[..., None]
        return np.asarray(np.tensordot(weighted, self.vectors, ((0, 1), (0, 1))), float)

    def _half_variance(self, contrasts: Floats) -> Floats:
        """Return half the variance of CR2 for each contrast, which is a quartic form in it.

        For many contrasts of few parameters it is quicker to sum over the clusters first.
        """
        count, size = contrasts.shape
        weights, found = self.stands_for, np.empty(count)
        if size**2 < min(count, 4 * len(weights)):
            first, second, form = self._quartic
            for part in slices_of(count, _CELLS // max(1, len(form))):
                columns = contrasts[part].T.copy()
                products = columns[first] * columns[second]
                found[part] = np.einsum("ij,ij->j", form @ products, products)
            return found
        # A run as long as a cluster has leverages needs no more memory than `vectors` does.
        length = max(1, self.values.shape[1], _CELLS // max(1, len(weights) * size))
        spill = (self._spill * np.sqrt(weights)[:, None])[:, None]
        for part in slices_of(count, length):
            along = contrasts[part] @ self.vectors.mT
            own = np.vecdot(along * self.values[:, None], along)
            along *= spill
            between = _squared_gram((along @ self.vectors).swapaxes(0, 1))
            found[part] = weights @ own**2 + between - np.square(np.vecdot(along, along)).sum(0)
        return found

    @cached_property
    def _quartic(self) -> tuple[Indices, Indices, Floats]:
        """Pairs of a contrast's entries, and `_half_variance` as a form in their products."""
        size, roots = self.vectors.shape[2], np.sqrt(self.stands_for)[:, None]
        own, spilt, squared = (
            _spectral(self.vectors, values, np.eye(size)).reshape(len(roots), -1)
            for values in (roots * self.values, roots * self._spill, (roots * self._spill) ** 2)
        )
        between = (spilt.T @ spilt).reshape((size,) * 4).swapaxes(1, 2).reshape(size**2, size**2)
        form = (own.T @ own - squared.T @ squared + between.T @ between).reshape((size,) * 4)
        first, second = np.triu_indices(size)
        halves = np.where(first == second, 0.5, 1.0)
        form = (form + form.swapaxes(0, 1))[first, second]
        form = (form + form.swapaxes(1, 2))[:, first, second]
        return first, second, form * np.outer(halves, halves)


@dataclass(frozen=True, eq=False)
class LoneClusters:
    """Fixed degrees of freedom, and none for a function that rests on one cluster.

    Attributes
    ----------
    scaled, exclusive
        They take a gradient to all the scaled directions, and to those that rest on one cluster.
    """

    degrees: float
    scaled: Floats
    exclusive: Floats
    has_cluster_effects: bool

    def df(self, gradients: Floats, *, conditional: bool) -> Floats:
        own, total = (np.square(gradients @ to).sum(1) for to in (self.exclusive, self.scaled))
        is_given = conditional and self.has_cluster_effects
        return np.where((own > UNTESTABLE_SHARE * total) & (not is_given), np.nan, self.degrees)

    def joint_df(self, gradients: Floats) -> float:
        return float(self.df(gradients, conditional=False).min())


def unless_lone(
    df: float, problem: WorkingProblem, groupings: Sequence[Codes]
) -> LoneClusters | float:
    """Return a cluster sandwich's `df`, which a function that rests on one cluster does not get."""
    if sum(map(len, problem.free)) > _MOST_CHECKED_COLUMNS:
        return df
    roots = problem.inverse_roots(problem.rows.reduce(problem.grams))
    exclusive, has_cluster_effects = [], False
    for codes, clusters in zip(groupings, distinct_codes(problem.rows, groupings), strict=True):
        leverage = _total_leverage(problem, Way(1.0, codes, n_units=len(clusters)), clusters, roots)
        if len(suspects := clusters[leverage > FULL_LEVERAGE]):
            values, vectors = _spectra(problem, codes, suspects, roots)
            is_full = values > FULL_LEVERAGE
            exclusive += list(vectors[is_full])
            has_cluster_effects |= 2 < len(clusters) == is_full.any(axis=1).sum()
    if not exclusive:
        return df
    root = block_diag(*roots)
    return LoneClusters(df, root, root @ np.transpose(exclusive), has_cluster_effects)


def _spectral(vectors: Floats, values: Floats, columns: Floats) -> Floats:
    """Multiply columns by each cluster's matrix that has these eigenvectors and eigenvalues."""
    return np.asarray(vectors.mT @ (values[..., None] * (vectors @ columns)))


def _squared_gram(rows: Floats) -> Any:
    """Return the sum of the squares of A'A for each matrix A. That of AA' is the same."""
    gram = rows @ rows.mT if rows.shape[-2] < rows.shape[-1] else rows.mT @ rows
    return np.einsum("...ij,...ij->...", gram, gram)


def _wishart_sum(matrices: Floats) -> Floats:
    """Return tr(A)^2 + tr(AA) for each symmetric matrix."""
    return np.asarray(np.square(matrices.trace(0, 1, 2)) + np.square(matrices).sum((1, 2)))


def _rows_for(totals: Totals, clusters: Indices) -> Matrix:
    order = np.argsort(totals.codes)
    return totals.sums.take(order[np.searchsorted(totals.codes, clusters, sorter=order)])


def _total_leverage(
    problem: WorkingProblem, way: Way, clusters: Indices, roots: list[Floats]
) -> Floats:
    """Return the sum of each cluster's leverages."""

    def hat(block: Block) -> Matrix:
        return Matrix(
            hat_values(problem.designs(block), roots).sum(axis=0)[None] / block.row_weights
        )

    (totals,) = totals_within(problem.rows, [way], hat)
    return np.asarray(_rows_for(totals, clusters).dense[0])


def _sample(leverage: Floats, certain: float) -> tuple[Indices, Floats]:
    """Choose clusters in proportion to their leverage, and say how many each stands for.

    All are taken whose leverage is `certain`. The rest are sampled systematically in order of
    leverage, so that the choice depends neither on chance nor on the order of the rows.
    """
    chances = np.minimum(leverage / certain, 1.0)
    order = np.argsort(chances)
    is_taken = np.diff(np.floor(np.cumsum(chances[order]) + 0.5), prepend=0) > 0
    chosen = np.sort(order[is_taken | (chances[order] == 1)])
    return chosen, 1 / chances[chosen]


def _spectra(
    problem: WorkingProblem, codes: Codes, clusters: Indices, roots: list[Floats]
) -> tuple[Floats, Floats]:
    """Return some clusters' leverages, and their directions in the scaled columns."""

    def of_block(block: Block) -> tuple[Any, ...]:
        own = codes(block)
        is_chosen = np.isin(own, clusters)
        positions = np.searchsorted(clusters, own[is_chosen])
        designs = problem.designs(block.where(is_chosen))
        return tuple(_stacked_grams(*design, positions, len(clusters)) for design in designs)

    stacks = problem.rows.reduce(of_block)
    values, vectors = zip(*map(partial(_eigen, count=len(clusters)), stacks, roots), strict=True)
    joined = np.zeros((len(clusters), *np.sum([part.shape[1:] for part in vectors], axis=0)))
    row = column = 0
    for part in vectors:
        joined[:, row : row + part.shape[1], column : column + part.shape[2]] = part
        row, column = row + part.shape[1], column + part.shape[2]
    return np.concatenate(values, axis=1).clip(0, 1), joined


def _stacked_grams(design: Matrix, weights: Floats, positions: Indices, count: int) -> Any:
    """Return each cluster's X'WX, one above the next. It is sparse if the design is."""
    n_rows, width = design.n_rows, design.n_columns
    rows: Any = np.ascontiguousarray(design.dense.T)
    if design.sparse is None or design.sparse_at is None:
        values, starts = (rows * weights[:, None]).ravel(), width * np.arange(n_rows + 1)
        at = (width * positions[:, None] + np.arange(width)).ravel()
    else:
        order = np.argsort(np.argsort(design.sparse_at, kind="stable"))
        rows = hstack([csr_array(rows), design.sparse], format="csr")[:, order]
        starts, owners = rows.indptr, np.repeat(np.arange(n_rows), np.diff(rows.indptr))
        values, at = rows.data * weights[owners], width * positions[owners] + rows.indices
    return csc_array((values, at, starts), shape=(count * width, n_rows)) @ rows


def _eigen(stack: Any, root: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the eigenvalues and vectors of T'(X_g'WX_g)T, on the columns that g has values in."""
    width, rank = root.shape
    if not rank:
        return np.empty((count, 0)), np.empty((count, 0, 0))
    is_used = np.reshape(abs(stack).sum(axis=1), (count, width)) > 0
    size = max(1, is_used.sum(axis=1).max())
    if size >= rank:
        grams = stack if isinstance(stack, np.ndarray) else stack.toarray()
        values, vectors = np.linalg.eigh(root.T @ grams.reshape(count, width, width) @ root)
        return values, vectors.mT
    used = np.argsort(~is_used, axis=1, kind="stable")[:, :size]
    at = np.broadcast_arrays((width * np.arange(count)[:, None] + used)[..., None], used[:, None])
    grams = (stack if isinstance(stack, np.ndarray) else csr_array(stack))[
        at[0].ravel(), at[1].ravel()
    ]
    axes, triangle = np.linalg.qr(root[used].mT)
    values, vectors = np.linalg.eigh(triangle @ grams.reshape(count, size, size) @ triangle.mT)
    return values, (axes @ vectors).mT
