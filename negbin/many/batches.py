"""Responses sorted into batches that go through the solver together.

A batch has one set of rows and columns. Where a response has gaps or separated rows, those get a
weight of zero, and the coefficients that the other rows then leave free are pinned. Separation
depends only on the span of the rows with y > 0, so it is sought once for each span.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.sparse import issparse

from negbin.families import MEAN, NegativeBinomial
from negbin.families.arrays import Array
from negbin.families.nb2 import KnownTheta
from negbin.fitting import (
    Basis,
    Block,
    Expansion,
    MemoryBlocks,
    Problem,
    Separation,
    Solution,
    Stop,
    find_separation,
    fit,
    in_bases,
    is_well_conditioned,
)
from negbin.matrix import Floats, Indices, Mask, Matrix, slices_of
from negbin.parallel import cached_property, fold, single_threaded_blas
from negbin.progress import Progress, tracked

# A batch holds about this many counts: enough to hide the interpreter, and a megabyte an array.
_BATCH_CELLS = 128_000
# Many columns make a response's information matrix its largest array.
_BATCH_INFORMATION = 1_000_000
# In an orthonormal basis, rows with less than this sum of squares may leave a direction free.
_SINGULAR = 1e-9
# A row is in a span, or plainly outside it, at these distances. Between them rounding could
# decide, so the response is fitted alone.
_INSIDE, _OUTSIDE = 1e-13, 1e-4
# Beside the information of a larger count, rounding would swamp a pin.
_LARGEST_PINNED = 1e8
# The kinds of response that share no separation. Any other kind is the number of its pattern.
_COMPLETE, _WITH_GAPS, _ALONE, _EMPTY = -1, -2, -3, -4


def _batch_size(n_rows: int, n_columns: int = 1) -> int:
    """Return how many responses to work on at once."""
    return max(1, min(_BATCH_CELLS // n_rows, _BATCH_INFORMATION // (1 + n_columns) ** 2))


def slices(n_responses: int, n_rows: int) -> list[slice]:
    """Cut all the responses, in their order, into runs of a batch's size."""
    return slices_of(n_responses, _batch_size(n_rows))


def is_sparse(values: Array) -> bool:
    """Tell whether a matrix is one of SciPy's, without narrowing its type to their bare base."""
    return issparse(values)


def dense(values: Array) -> Floats:
    """Return part of a dense or sparse matrix as floats."""
    return np.asarray(values.toarray() if is_sparse(values) else values, dtype=np.float64)


def usable(block: Block) -> Mask:
    """Tell which counts are known, and have both weight and exposure."""
    known: Mask = ~np.isnan(block.y)
    if block.weights is not None:
        known &= block.weights > 0
    if MEAN in block.offsets:
        known &= block.offsets[MEAN] > -np.inf
    return known


@dataclass(frozen=True)
class Responses:
    """Counts with the design that they share. Arrays have a leading axis of responses, or of 1.

    Attributes
    ----------
    counts
        A dense array of any real type, or a CSR array. NaN marks a missing count.
    offset
        NaN marks a missing value, and minus infinity a row without exposure.
    """

    counts: Array
    matrix: Matrix
    offset: Floats | None
    weights: Floats | None
    family: NegativeBinomial
    stop: Stop

    def __len__(self) -> int:
        return int(self.counts.shape[0])

    def cut(self, members: Indices, repeats: int = 1) -> list[Indices]:
        """Cut some responses into batches of nearly equal size, with room for `repeats` of each."""
        size = max(1, _batch_size(self.matrix.n_rows, self.matrix.n_columns) // repeats)
        return np.array_split(members, -(-len(members) // size)) if len(members) else []

    def block(self, members: Indices) -> Block:
        """Return every row of some responses."""
        offsets = {}
        if self.offset is not None:
            offsets[MEAN] = self.offset if len(self.offset) == 1 else self.offset[members]
        return Block(dense(self.counts[members]), {MEAN: self.matrix}, offsets, self.weights)


@dataclass(frozen=True)
class _Pins:
    """Curvature for the directions in which a likelihood is flat, so that no step takes them."""

    curvature: Floats

    def add_to(self, sums: Expansion, params: Floats) -> None:
        size = self.curvature.shape[1]
        sums.information[:, :size, :size] += self.curvature

    def responses(self, members: Indices) -> _Pins:
        return self if len(self.curvature) == 1 else _Pins(self.curvature[members])


@dataclass(frozen=True)
class Batch:
    """A problem with a leading axis of responses.

    Attributes
    ----------
    fitted_rank
        The rank of each response's design, on the rows that are not separated.
    separations
        How each separated response is separated, by its place in the batch.
    """

    problem: Problem
    fitted_rank: Indices
    separations: Mapping[int, Separation] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.fitted_rank)

    @cached_property
    def rows(self) -> Block:
        """The rows, in working columns."""
        return self.problem.rows.reduce(lambda block: block)

    @property
    def basis(self) -> Basis:
        """The map between the design's columns and the working ones."""
        return self.problem.bases[MEAN]

    @property
    def rank(self) -> int:
        """The number of columns that are not aliased."""
        separation = self.problem.separations.get(MEAN)
        return self.basis.rank + (len(separation.directions) if separation else 0)

    @property
    def residual_df(self) -> Floats:
        """The total weight of each response's fitted rows, less their rank."""
        return np.maximum(self.problem.moments.weight - self.fitted_rank, 0)

    def responses(self, members: Indices) -> Batch:
        """Return some of the responses, for refits that need not know how they are separated."""
        rows, gram = MemoryBlocks((self.rows.responses(members),)), self.problem.grams[MEAN]
        pins = self.problem.penalty and self.problem.penalty.responses(members)
        grams = {MEAN: gram[members]} if len(gram) > 1 else None
        problem = self.problem.with_responses(rows, penalty=pins, grams=grams)
        return Batch(problem, self.fitted_rank[members])

    def with_rows(self, block: Block) -> Batch:
        """Return the batch with other counts or weights, which leave the same directions free."""
        grams, pins = {MEAN: self.gram(block.row_weights)}, self.problem.penalty
        problem = self.problem.with_responses(MemoryBlocks((block,)), penalty=pins, grams=grams)
        return replace(self, problem=problem)

    def gram(self, weights: Floats) -> Floats:
        """Return each response's X'WX, made invertible by any pins."""
        gram, pins = self.rows.matrices[MEAN].gram(weights), self.problem.penalty
        return gram + pins.curvature if isinstance(pins, _Pins) else gram

    def means(self, params: Floats) -> Floats:
        """Return the fitted means at some working parameters, under the log link."""
        return np.asarray(np.exp(self.problem.layout.predictors(self.rows, params)[MEAN]))

    def fit_at_known_theta(self, start: Floats, tol: float) -> Solution:
        """Minimise each response's deviance, with its theta held where it starts."""
        stop = replace(self.problem.stop, tol=tol)
        problem = replace(self.problem, family=KnownTheta(), stop=stop)
        return fit(problem, start, hold_theta=True).solution


@dataclass(frozen=True)
class _Pattern:
    """A separation, with the rows that end at a mean of zero, and the pins for the others."""

    separation: Separation
    separated: Mask
    pins: Floats


@dataclass(frozen=True)
class BatchPlan:
    """Responses, sorted by whether they have gaps and by how they are separated.

    Attributes
    ----------
    shared
        The problem of a response that is positive in every row.
    columns
        Orthonormal columns that span the design, and are zero on the rows without weight.
    mean_count
        Each response's mean count, or NaN if it has no positive count.
    """

    responses: Responses
    shared: Problem
    columns: Matrix
    mean_count: Floats
    largest: Floats
    kind: Indices
    patterns: Mapping[int, _Pattern]

    @classmethod
    def from_responses(cls, responses: Responses) -> BatchPlan:
        """Read every response once."""
        matrix, family = responses.matrix, responses.family
        ones = Block(np.ones((1, matrix.n_rows)), {MEAN: matrix}, {}, responses.weights)
        with np.errstate(all="ignore"), single_threaded_blas():
            shared = Problem.from_blocks(family, MemoryBlocks((ones,)), responses.stop)
            working = shared.bases[MEAN].apply(matrix)
            columns = Matrix(np.linalg.qr((working.dense * usable(ones)).T)[0].T)
            mean_count, largest = np.zeros((2, len(responses)))
            kind = np.empty(len(responses), dtype=np.intp)
            spans: dict[bytes, int] = {}
            for members in responses.cut(np.arange(len(responses))):
                block = responses.block(members)
                known = usable(block)
                y = block.y if known.all() else np.where(known, block.y, 0)
                mean_count[members] = block.total(y) / block.total(known)
                largest[members] = y.max(axis=1)
                has_gaps = (known != usable(ones)).any(axis=1)
                kind[members] = _kinds(y > 0, has_gaps, columns, spans)
            mean_count[kind == _EMPTY] = np.nan
            if family.link.is_bounded:  # Each has its own edge at which means are zero.
                kind[kind != _EMPTY] = _ALONE
            kind[(kind >= 0) & (largest > _LARGEST_PINNED)] = _ALONE
            return cls(responses, shared, columns, mean_count, largest, kind, {})._with_patterns()

    def _with_patterns(self) -> BatchPlan:
        """Seek separation in one response of each span."""
        matrix, basis, patterns = self.responses.matrix, self.shared.bases[MEAN], {}
        beta = self.shared.layout.beta
        working, gram = basis.apply(matrix), self.shared.metric[beta, beta]
        spans, firsts, inverse = np.unique(self.kind, return_index=True, return_inverse=True)
        for index in tracked(np.flatnonzero(spans >= 0), "separation"):
            block = self.responses.block(firsts[index : index + 1])
            known = usable(block)
            separation = find_separation(MemoryBlocks((block.where(known[0]),)), basis)
            if separation is None:
                spans[index] = _COMPLETE
                continue
            separated, directions = separation.touches(matrix), basis.working(separation.directions)
            factor = np.linalg.cholesky(directions @ gram @ directions.T)
            root = np.linalg.solve(factor, directions @ gram)
            pins = block.total(known)[0] * root.T @ root
            rest = working.gram(block.weighted(1.0 * (known & ~separated)))
            if is_well_conditioned(rest + pins).all():
                patterns[int(spans[index])] = _Pattern(separation, separated, pins)
            else:
                spans[index] = _ALONE
        return replace(self, kind=spans[inverse], patterns=patterns)

    @property
    def counted(self) -> Indices:
        """The responses that have a positive count."""
        return np.flatnonzero(self.kind != _EMPTY)

    def groups(self, among: Indices | None = None, repeats: int = 1) -> list[Indices]:
        """Return the responses that have a count, in batches with room for `repeats` of each."""
        members = np.arange(len(self.kind)) if among is None else among
        # Responses of like size need like numbers of steps, and have the same distinct counts.
        members = members[np.argsort(self.largest[members], stable=True)]
        kind = self.kind[members]
        return [
            *self.responses.cut(members[kind == _COMPLETE], repeats),
            *self.responses.cut(members[(kind == _WITH_GAPS) | (kind >= 0)], repeats),
            *members[kind == _ALONE][:, None],
        ]

    def batch(self, members: Indices) -> Batch:
        """Make one of the `groups` ready to fit."""
        responses, kinds = self.responses, self.kind[members]
        block = responses.block(members)
        if kinds[0] == _ALONE:
            rows = MemoryBlocks((block.where(usable(block)[0]),))
            problem = Problem.from_blocks(responses.family, rows, responses.stop)
            separations = {0: problem.separations[MEAN]} if problem.separations else {}
            return Batch(problem, np.array([problem.bases[MEAN].rank]), separations)
        if kinds[0] == _COMPLETE:
            return self._batch(block.where(usable(block.responses(slice(1)))[0]), {})
        patterns = {int(at): self.patterns[kinds[at]] for at in np.flatnonzero(kinds >= 0)}
        return self._batch(_without_gaps(block, patterns), patterns)

    def batch_of_all_rows(self, members: Indices) -> Batch:
        """Return some responses with their separated rows, for a fit to counts made positive."""
        return self._batch(_without_gaps(self.responses.block(members), {}), {})

    def _batch(self, block: Block, patterns: Mapping[int, _Pattern]) -> Batch:
        block, size = in_bases(self.shared.bases, block), self.shared.bases[MEAN].rank
        ranks, gram = np.full(len(block.y), size), block.matrices[MEAN].gram(block.row_weights)
        pins = None
        if patterns:
            pins = _Pins(np.zeros(gram.shape))
            for at, pattern in patterns.items():
                pins.curvature[at] = pattern.pins
                ranks[at] -= len(pattern.separation.directions)
            gram += pins.curvature
        rows = MemoryBlocks((block,))
        problem = self.shared.with_responses(rows, penalty=pins, grams={MEAN: gram})
        return Batch(problem, ranks, {at: pattern.separation for at, pattern in patterns.items()})


def _kinds(positive: Mask, has_gaps: Mask, columns: Matrix, spans: dict[bytes, int]) -> Indices:
    """Number the responses whose positive rows lack full rank by the rows outside their span."""
    counted = positive.any(axis=1)
    kinds = np.where(counted, np.where(has_gaps, _WITH_GAPS, _COMPLETE), _EMPTY)
    suspects = np.flatnonzero(counted & ~positive.all(axis=1))
    if not len(suspects) or not columns.n_columns:
        return kinds
    grams = columns.gram(positive[suspects].astype(float))
    singular = np.linalg.eigvalsh(grams)[:, 0] < _SINGULAR
    values, vectors = np.linalg.eigh(grams[singular])
    null_space = (vectors * (values < _SINGULAR)[:, None]).mT
    distance = np.linalg.norm(null_space @ columns.dense, axis=1)
    outside, suspects = distance > _INSIDE, suspects[singular]
    is_unsure = (outside & (distance < _OUTSIDE)).any(axis=1) | has_gaps[suspects]
    numbers = [spans.setdefault(row.tobytes(), len(spans)) for row in np.packbits(outside, axis=1)]
    kinds[suspects] = np.where(is_unsure, _ALONE, numbers)
    return kinds


def _without_gaps(block: Block, patterns: Mapping[int, _Pattern]) -> Block:
    """Give missing and separated counts no weight, and values that do no harm."""
    kept = usable(block)
    for at, pattern in patterns.items():
        kept[at] &= ~pattern.separated
    offsets = {name: np.where(kept, offset, 0) for name, offset in block.offsets.items()}
    weights = block.weighted(kept.astype(float))
    return Block(np.where(kept, block.y, 0), block.matrices, offsets, weights)


def collect(
    groups: Sequence[Indices],
    work: Callable[[Indices], Sequence[Array]],
    into: Sequence[Array],
    description: str,
) -> None:
    """Write the arrays that `work` gives for each group into the rows of its responses."""

    def run(members: Indices) -> int:
        for whole, part in zip(into, work(members), strict=True):
            whole[members] = part
        return len(members)

    # `fold` combines one result at a time, so the bar needs no lock of its own.
    def finish(unreported: int, count: int) -> int:
        progress.advance(unreported + count)
        return 0

    if groups:
        progress = Progress(description, sum(map(len, groups)))
        with progress, np.errstate(all="ignore"), single_threaded_blas():
            progress.advance(fold(run, groups, finish))
