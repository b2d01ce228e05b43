"""The CR2 sandwich (Bell and McCaffrey, 2002) and its degrees of freedom.

They follow Pustejovsky and Tipton (2018), on the working least squares problem of each predictor.
With columns scaled so that X'WX = I, all that they need of cluster g is G = X_g' W_g X_g. Its
eigenvalues are the cluster's leverages. docs/method-inference.md derives each formula.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag, lapack
from scipy.sparse import csr_array, eye_array

from negbin.families import MEAN
from negbin.fitting import Block, Estimate
from negbin.fitting.effects import TermMatrix
from negbin.inference.clusters import ClusterGrams, Clusters, crossed_terms, totals_within
from negbin.inference.leverage import (
    FULL_LEVERAGE,
    NO_INFORMATION,
    WorkingProblem,
    net_of_terms,
    row_products,
    working_problem,
)
from negbin.inference.lone import LoneClusters, split_directions
from negbin.inference.wald import Reference, variances
from negbin.matrix import Floats, Indices, Matrix, slices_of
from negbin.parallel import cached_property, for_each

# Up to so many clusters, or one for so many rows, every cluster's G is worked out.
_FEWEST_EXACT = 500
_ROWS_FOR_EACH_EXACT = 200
# So is that of any cluster whose leverages sum to this.
_LARGE_LEVERAGE = 0.5
# Every G is decomposed if together they have at most so many entries, which takes 10 ms, and so
# many more for each row and for each entry of X'WX, which takes about as long as the fit did.
_FREE_ENTRIES, _ENTRIES_A_ROW, _ENTRIES_AN_ENTRY = 120_000, 2, 6
# It is decomposed at any cost if the largest leverages average h above this, since the degrees
# of freedom could otherwise be too many by a factor of 1 / (1 - h).
_MOST_WIDE_LEVERAGE = 0.25
# Lanczos's iteration ends at about this relative error, which takes four or five steps.
_LANCZOS_ERROR, _MOST_LANCZOS_STEPS = 1e-6, 16
# Leverages are small if their squares sum to under the square of this. Under the second, the
# error of I + G / 2 is about its square.
_SMALL_LEVERAGE, _NO_LEVERAGE = 0.5, 1e-6
# Arrays that are worked on at once hold about this many numbers.
_CELLS = 50_000
# A quartic form is the quicker up to so many pairs of directions for each cluster, and in all.
_PAIRS_A_CLUSTER, _MOST_PAIRS = 64, 4_000
# It is evaluated on about so many products at once, and on its rows (i, j) for so many values of j.
_QUARTIC_CELLS, _BAND = 400_000, 5
# A row is mostly zeros if its square has at most so many terms for each column.
_TERMS_A_COLUMN = 4
# The joint degrees of freedom take an array of up to this size, and past it a lower bound.
_MOST_JOINT_CELLS = 10_000_000


def cr2_sandwich(
    estimate: Estimate, clusters: Clusters, bread: Floats, scale: Callable[[], float]
) -> tuple[Floats, Reference]:
    """Return CR2 and its degrees of freedom. The `bread` is the inverse information.

    No residual shows the variance in a direction that rests on one cluster. It is left to the
    model, times the `scale` of the residuals.
    """
    problem, to_params = working_problem(estimate, clusters.rows), bread
    if estimate.effects:
        problem, loadings = _with_absorbed_terms(problem, estimate, clusters.keys[0])
        to_params = np.concatenate([loadings @ bread, bread])
    directions, gram = split_directions(problem, clusters.ways[0])
    scores, reference = _raised_scores(problem, directions.shared, clusters, estimate.nobs)
    influence = np.linalg.multi_dot([scores, directions.shared.T, gram, to_params])
    matrix, exclusive = influence.T @ influence, directions.exclusive[-len(bread) :]
    if not exclusive.size:
        return matrix, reference
    matrix = matrix + scale() * exclusive @ exclusive.T
    return matrix, LoneClusters(reference, matrix, directions)


def _with_absorbed_terms(
    problem: WorkingProblem, estimate: Estimate, key: str
) -> tuple[WorkingProblem, Floats]:
    """Give the mean's problem the leverages that it would have with dummies for absorbed factors.

    Factors that are nested in the clusters under `key` are projected out, which changes nothing
    (Pustejovsky and Tipton, 2018, theorem 2). The dummies of others go before all the columns.
    The matrix that is returned is what the dummies' scores add to those in the parameters.
    """
    effects, rows = estimate.effects, problem.rows.collect("absorb=")
    assert effects is not None
    crossed = crossed_terms(rows, rows.extras[key])
    nested = {k: term for k, term in enumerate(effects.terms) if k not in crossed}
    levels, ((design, weights), *others) = effects.positions(crossed), problem.designs(rows)
    units: Any = csr_array(eye_array(len(effects.u)))[levels]
    loadings = effects.shift(units)
    dummies = TermMatrix.from_block(effects.terms, rows).to_sparse()[:, levels].toarray()
    columns = net_of_terms(np.hstack([dummies, design.to_numpy()]), weights, rows, nested).T.copy()
    in_levels = columns[: len(levels)] * estimate.predictor_scores(rows)[MEAN]
    scores = np.vstack([in_levels, problem.scores(rows).to_numpy().T - loadings.T @ in_levels])
    free = [block_diag(np.eye(len(levels)), problem.free[0]), *problem.free[1:]]
    designs = [(Matrix(columns), weights), *others]
    widened = WorkingProblem.from_columns(rows, designs, Matrix(scores), free)
    return widened, loadings


def _raised_scores(
    problem: WorkingProblem, shared: Floats, units: Clusters, nobs: float
) -> tuple[Floats, Satterthwaite | WideSatterthwaite]:
    """Return each cluster's score in the shared directions, and their degrees of freedom.

    Each score is raised by (I - G)^(-1/2), which undoes the pull of the fit toward its cluster.
    Clusters outside the sample give way to a few rows that have the same sums of products.
    """
    (way,), (clusters,) = units.ways, units.codes
    assert way.codes is not None
    (totals,) = totals_within(problem.rows, [way], problem.scores)
    sums, leverage = totals.at(clusters), np.full(len(clusters), np.inf)
    most = max(_FEWEST_EXACT, nobs / _ROWS_FOR_EACH_EXACT)
    if len(clusters) > most:
        hat = partial(_row_leverages, problem, shared @ shared.T)
        leverage = totals_within(problem.rows, [way], hat)[0].at(clusters).dense[0]
    chosen, stands_for = _sample(leverage, min(shared.shape[1] / most, _LARGE_LEVERAGE))
    grams = ClusterGrams.from_rows(problem.rows, problem.designs, way.codes, clusters[chosen])
    affordable = _FREE_ENTRIES + _ENTRIES_A_ROW * nobs + _ENTRIES_AN_ENTRY * len(shared) ** 2
    scores = sums.take(chosen).predict(shared.T).T
    wide = WideSatterthwaite(shared, grams, stands_for)
    raised = wide.raised(scores) if len(chosen) * shared.shape[1] ** 2 > affordable else None
    reference: Satterthwaite | WideSatterthwaite = wide
    if raised is None:
        reference = exact = Satterthwaite(shared, grams.between(shared), stands_for)
        raised = exact.raised(scores)
    if len(chosen) == len(clusters):
        return raised, reference
    # The rest have little leverage, and gain in proportion to it, as those that stand in do.
    stand_ins = np.maximum(stands_for - 1, NO_INFORMATION)
    gains, lengths = np.vecdot(raised - scores, scores), np.vecdot(scores, scores)
    rate = stand_ins @ gains / (stand_ins @ (leverage[chosen] * lengths) + NO_INFORMATION)
    squares = np.square(1 + rate * leverage)
    squares[chosen] = 0
    return np.vstack([raised, _root(sums.gram(squares[None])[0]) @ shared]), reference


def _root(gram: Floats) -> Floats:
    """Return an R for which R'R is this matrix, which may be singular."""
    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    factor, pivots, rank, _ = lapack.dpstrf(gram / np.outer(scale, scale))
    return np.asarray(np.triu(factor[:rank])[:, np.argsort(pivots)] * scale)


def _row_leverages(problem: WorkingProblem, inverse: Floats, block: Block) -> Matrix:
    """Return each row's leverage in all the predictors together, for one unit of its weight."""
    parts = zip(problem.designs(block), problem.slices, strict=True)
    hat = sum(w * row_products(x, inverse[at, at], x) for (x, w), at in parts)
    return Matrix(hat / block.row_weights)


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


@dataclass(frozen=True, eq=False)
class Satterthwaite:
    """Degrees of freedom that match the first two moments of CR2 under the working model.

    Attributes
    ----------
    shared
        It takes a gradient to the scaled directions that several clusters inform. Its first rows
        may belong to absorbed dummies, which no gradient has.
    grams
        Each cluster's G in those directions.
    stands_for
        The number of clusters that each stands for. It is 1 unless there are very many.
    """

    shared: Floats
    grams: Floats
    stands_for: Floats

    def raised(self, scores: Floats) -> Floats:
        """Multiply each cluster's score by (I - G)^(-1/2)."""
        return np.asarray((self._inflations @ scores[..., None])[..., 0])

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        contrasts = _unit_contrasts(gradients, self.shared)
        mean = variances(contrasts, self._mean)
        return _degrees(mean, self._half_variance(contrasts), self.stands_for)

    def joint_df(self, gradients: Floats) -> float:
        """Return the degrees of freedom of Hotelling's approximation (Tipton and Pustejovsky)."""
        count, weights = len(gradients), self.stands_for
        contrasts = np.linalg.qr(_unit_contrasts(gradients, self.shared).T)[0]
        values, axes = np.linalg.eigh(contrasts.T @ self._mean @ contrasts)
        if count >= weights.sum() or len(values) < count or not values[0] > NO_INFORMATION:
            return np.nan
        contrasts = contrasts @ axes / np.sqrt(values)
        own, spilt = contrasts.T @ self.grams @ contrasts, self._spills @ contrasts
        flat = spilt.reshape(len(spilt), -1)
        if flat.shape[1] ** 2 <= _MOST_JOINT_CELLS:
            moments = (flat.T @ flat).reshape(spilt.shape[1:] * 2)
            between = np.square(moments).sum() + np.einsum("isjt,itjs->", moments, moments)
        else:
            between = _squared_gram(flat) + _squared_gram(np.concatenate(spilt, axis=1))
        variance = weights @ _wishart_sum(own) + between - _wishart_sum(spilt.mT @ spilt).sum()
        return float(np.clip(count * (count + 1) / variance, 1, weights.sum() - 1))

    @cached_property
    def _inflations(self) -> Floats:
        return _inflation(self.grams)

    @cached_property
    def _spills(self) -> Floats:
        """B = G (I - G)^(-1/2), through which clusters' residuals correlate, with its weight."""
        return np.asarray(self.grams @ self._inflations * np.sqrt(self.stands_for)[:, None, None])

    @cached_property
    def _mean(self) -> Floats:
        """The expectation of CR2. It is the identity, unless a sample stands for the clusters."""
        return np.asarray(np.tensordot(self.stands_for, self.grams, 1))

    def _half_variance(self, contrasts: Floats) -> Floats:
        """Return half the variance of CR2 for each contrast, which is a quartic form in it.

        For many contrasts of few parameters it is quicker to sum over the clusters first.
        """
        (count, size), weights = contrasts.shape, self.stands_for
        if size**2 < min(count, _PAIRS_A_CLUSTER * len(weights), _MOST_PAIRS):
            return quartic_values(self._quartic, contrasts)
        found = np.empty(count)
        # A run of as many contrasts as directions needs no more memory than `grams` does.
        for run in slices_of(count, 1 + max(size, _CELLS // (1 + len(weights) * size))):
            own = np.vecdot(contrasts[run] @ self.grams, contrasts[run])
            spilt = contrasts[run] @ self._spills
            within = np.square(np.vecdot(spilt, spilt)).sum(axis=0)
            found[run] = weights @ own**2 + _squared_gram(spilt.swapaxes(0, 1)) - within
        return found

    @cached_property
    def _quartic(self) -> Floats:
        """The `quartic_coefficients` of `_half_variance`."""
        count, size, _ = self.grams.shape
        first, second = np.triu_indices(size)
        repeats, spilt = 1 + (first != second), self._spills.reshape(count, size**2)
        own, squared = (
            m[:, first, second] * repeats for m in (self.grams, self._spills @ self._spills)
        )
        # Each entry of the sum of Bcc'B over the clusters is a quadratic form in the contrast c.
        entries = (spilt.T @ spilt).reshape((size,) * 4)[first, :, second]
        entries = (entries[:, first, second] + entries[:, second, first]) * (repeats / 2)
        form = own.T * self.stands_for @ own - squared.T @ squared + entries.T * repeats @ entries
        return quartic_coefficients(form, size)


@dataclass(frozen=True, eq=False)
class WideSatterthwaite:
    """`Satterthwaite` for a design so wide that no cluster's G is decomposed, or even made dense.

    The degrees of freedom take each G within the span of what is tested. That changes only how
    clusters' residuals correlate, which is worth about one degree of freedom at low leverages.
    """

    shared: Floats
    grams: ClusterGrams
    stands_for: Floats

    def raised(self, scores: Floats) -> Floats | None:
        """Multiply each cluster's score by (I - G)^(-1/2), in Lanczos's (1950) basis for it.

        Return None if that shows leverages too large for these degrees of freedom to be right.
        """
        residual, reach, steps = _unit_rows(scores), np.ones(len(scores)), 0
        vectors, images = np.empty((2, _MOST_LANCZOS_STEPS, *scores.shape))
        while reach.max() > _LANCZOS_ERROR and steps < _MOST_LANCZOS_STEPS:
            vectors[steps] = _unit_rows(residual) * (reach > _LANCZOS_ERROR)[:, None]
            image = images[steps] = self.grams.times(vectors[steps] @ self.shared.T) @ self.shared
            steps += 1
            basis = vectors[:steps].swapaxes(0, 1)
            residual = image - (image[:, None] @ basis.mT @ basis)[:, 0]
            reach *= np.sqrt(np.vecdot(residual, residual))
        grams = basis @ images[:steps].transpose(1, 2, 0)
        largest = np.linalg.eigvalsh(grams)[:, -1]
        if np.average(largest, weights=self.stands_for) > _MOST_WIDE_LEVERAGE:
            return None
        return np.asarray((scores[:, None] @ basis.mT @ _inflation(grams) @ basis)[:, 0])

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        weights, found = self.stands_for, np.empty(len(gradients))
        for run, parts in self._variances(gradients):
            own = parts[1:] / np.where(parts[0] > 0, parts[0], 1)
            spilt = (squares := own**2) / (1 - np.minimum(own, FULL_LEVERAGE))
            variance = weights @ squares + (weights @ spilt) ** 2 - weights**2 @ spilt**2
            found[run] = _degrees(weights @ own, variance, weights)
        return found

    def _variances(self, gradients: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield runs of functions, with each one's variance above every cluster's part in that.

        These are quadratic forms. Many predictions from dummies share a few products of two
        coefficients, so the forms are then worked out for those products alone.
        """
        root, length = self.shared[-gradients.shape[1] :], max(64, _CELLS // len(self.stands_for))

        def forms(left: Floats, right: Floats) -> Floats:
            u = left @ self.shared.T
            v = u if right is left else right @ self.shared.T
            return np.vstack([np.vecdot(left, right), self.grams.forms(u, v)])

        if (few := _few_products(gradients)) is None:
            for run in slices_of(len(gradients), length):
                yield run, forms(contrasts := gradients[run] @ root, contrasts)
            return
        first, second, products = few
        runs = slices_of(len(first), length)
        by_product = np.hstack(
            [forms(root[first[run]], root[second[run]]) for run in runs]
        ).T.copy()
        for run in slices_of(len(gradients), length):
            yield run, (products[run] @ by_product).T

    def joint_df(self, gradients: Floats) -> float:
        if len(gradients) >= self.stands_for.sum():
            return np.nan
        span, triangle = np.linalg.qr(_unit_contrasts(gradients, self.shared).T)
        grams = self.grams.between(self.shared @ span)
        return Satterthwaite(np.eye(len(triangle)), grams, self.stands_for).joint_df(triangle.T)


def _few_products(rows: Floats) -> tuple[Indices, Indices, Any] | None:
    """Return the pairs of columns that meet in some row, and the terms of each row's square.

    Return None unless the rows are mostly zeros, and outnumber those pairs.
    """
    is_zero, width = rows == 0, rows.shape[1]
    most = width - int(is_zero.sum(axis=1).min(initial=width))
    if not 0 < most**2 < _TERMS_A_COLUMN * width or len(rows) < most * width:
        return None
    columns = np.argsort(is_zero, axis=1, kind="stable")[:, :most]
    values, (i, j) = np.take_along_axis(rows, columns, axis=1), np.triu_indices(most)
    positions, pairs = pd.factorize((width * columns[:, i] + columns[:, j]).ravel())
    terms = (values[:, i] * values[:, j] * (1 + (i != j))).ravel()
    products = csr_array((terms, positions, len(i) * np.arange(len(rows) + 1)))
    return (pairs // width, pairs % width, products) if len(pairs) < len(rows) else None


def _inflation(grams: Floats) -> Floats:
    """Return (I - G)^(-1/2) for each G.

    Where the leverages are small, Newton and Schulz's iteration is quicker than eigenvalues. Each
    step takes out the factor I + E / 2, and leaves the same problem for an E that is about E^2.
    """
    found, is_small = np.empty(grams.shape), np.square(grams).sum((1, 2)) < _SMALL_LEVERAGE**2
    left, identity = grams[is_small], np.eye(grams.shape[1])
    product = identity + left / 2
    while left.max(initial=0) > _NO_LEVERAGE:
        left = left @ left @ (3 * identity + left) / 4
        product = product @ (identity + left / 2)
    leverages, axes = np.linalg.eigh(grams[~is_small])
    found[is_small] = product
    found[~is_small] = axes / np.sqrt(1 - leverages.clip(0, FULL_LEVERAGE))[:, None] @ axes.mT
    return found


def _degrees(mean: Floats, half_variance: Floats, stands_for: Floats) -> Floats:
    """A contrast on which no cluster bears has the most that there can be."""
    most = stands_for.sum() - 1
    with np.errstate(all="ignore"):
        return np.where(mean > NO_INFORMATION, np.clip(mean**2 / half_variance, 1, most), most)


def _unit_contrasts(gradients: Floats, shared: Floats) -> Floats:
    return _unit_rows(gradients @ shared[len(shared) - gradients.shape[1] :])


def _unit_rows(rows: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return np.asarray(rows / np.where(lengths > 0, lengths, 1)[:, None])


def _squared_gram(rows: Floats) -> Any:
    """Return the sum of the squares of A'A for each matrix A. That of AA' is the same."""
    gram = rows @ rows.mT if rows.shape[-2] < rows.shape[-1] else rows.mT @ rows
    return np.einsum("...ij,...ij->...", gram, gram)


def _wishart_sum(matrices: Floats) -> Floats:
    """Return tr(A)^2 + tr(AA) for each symmetric matrix."""
    return np.asarray(np.square(matrices.trace(0, 1, 2)) + np.square(matrices).sum((1, 2)))


def quartic_coefficients(form: Floats, size: int) -> Floats:
    """Collect the like terms of a quadratic form in the products of pairs of variables.

    A pair (i, j) has i <= j, and pairs stand in the order of `np.triu_indices`.
    The term in i <= j <= k <= l gets row (i, j) and column (k, l), so most of the matrix is empty.
    """
    (first, second), places = np.triu_indices(size), _places(size)
    lowest, highest = np.minimum.outer(first, first), np.maximum.outer(second, second)
    middle = np.maximum.outer(first, first), np.minimum.outer(second, second)
    terms = places[lowest, np.minimum(*middle)] * len(form) + places[np.maximum(*middle), highest]
    return np.asarray(np.bincount(terms.ravel(), form.ravel(), form.size).reshape(form.shape))


def quartic_values(coefficients: Floats, points: Floats) -> Floats:
    """Evaluate a quartic at each row of `points`. A variable that is always zero costs nothing."""
    used = np.flatnonzero(points.any(axis=0))
    first, second = np.triu_indices(len(used))
    starts, pairs = (
        np.flatnonzero(first == second),
        _places(points.shape[1])[used[first], used[second]],
    )
    values, blocks = np.zeros(len(points)), []
    for band, start in enumerate(starts[::_BAND]):
        rows = np.flatnonzero(second // _BAND == band)
        blocks.append((rows, start, coefficients[np.ix_(pairs[rows], pairs[start:])]))

    def add_run(run: slice) -> None:
        x = points[run].T[used]
        products = np.empty((len(pairs), x.shape[1]))
        for i, start in enumerate(starts):
            np.multiply(x[i], x[i:], out=products[start : start + len(x) - i])
        for rows, start, block in blocks:
            values[run] += np.einsum("pn,pn->n", np.dot(block, products[start:]), products[rows])

    for_each(add_run, slices_of(len(points), 1 + _QUARTIC_CELLS // (1 + len(pairs))))
    return values


def _places(size: int) -> Indices:
    """Return the position of each pair (i, j) among them all."""
    return np.asarray(np.triu(np.ones((size, size), np.intp)).cumsum().reshape(size, size) - 1)
