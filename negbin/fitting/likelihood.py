"""What the solver maximises: a log-likelihood, the order of its parameters, and any penalty.

Each row's own log-likelihood and score are here too, from which the sandwich covariances are made.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import hstack

from negbin.families import DISPERSION, MEAN, Family, Predictors
from negbin.families.arrays import Array
from negbin.fitting.rows import Block, Blocks
from negbin.matrix import Floats, Indices, Matrix
from negbin.parallel import cached_property

SCALES = "scales"
"""The name of the parameters of the effects' priors, such as a standard deviation."""

# No step that the damping alone limits is longer than this.
_LONGEST_DAMPED_STEP = 2.0


@dataclass(frozen=True)
class Layout:
    """Where each named group of parameters stands in the one vector that the solver moves.

    First come the coefficients of each design, then the constants, which are the predictors that
    have no design, then any scales. A constant log(theta) stands last.

    Attributes
    ----------
    slices
        The positions of each predictor's parameters, and of any scales.
    has_theta
        Whether one log(theta) serves every row.
    """

    slices: Mapping[str, slice]
    size: int
    has_theta: bool

    @classmethod
    def from_widths(cls, family: Family, widths: Mapping[str, int], n_scales: int = 0) -> Layout:
        """Lay out a family's predictors, given the widths of those that have designs."""
        has_theta = DISPERSION in family.predictors and DISPERSION not in widths
        sizes = {**widths, **{name: 1 for name in family.predictors if name not in widths}}
        if n_scales:
            sizes[SCALES] = n_scales
        if has_theta:
            sizes[DISPERSION] = sizes.pop(DISPERSION)
        slices, size = {}, 0
        for name, width in sizes.items():
            slices[name] = slice(size, size + width)
            size += width
        return cls(slices, size, has_theta)

    @cached_property
    def beta(self) -> slice:
        """The positions of all the parameters but a constant log(theta)."""
        return slice(0, self.size - self.has_theta)

    @cached_property
    def log_theta(self) -> int:
        """The position of log(theta), in a layout that `has_theta`."""
        return int(self.slices[DISPERSION].start)

    def predictors(self, block: Block, params: Floats) -> dict[str, Array]:
        """Return the linear predictors of a block, for each row of `params`."""
        eta = {name: params[:, part] for name, part in self.slices.items() if name != SCALES}
        for name, matrix in block.matrices.items():
            eta[name] = matrix.predict(eta[name])
        for name, offset in block.offsets.items():
            eta[name] = eta[name] + offset
        return eta


class Expansion(NamedTuple):
    """A log-likelihood to second order, with a leading axis of responses."""

    loglik: Floats
    score: Floats
    information: Floats

    @classmethod
    def zeros(cls, count: int, size: int) -> Expansion:
        """Return empty sums for so many responses and parameters."""
        return cls(np.zeros(count), np.zeros((count, size)), np.zeros((count, size, size)))

    @classmethod
    def joined(cls, parts: Iterable[Expansion]) -> Expansion:
        """Return the responses of several expansions as one."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Likelihood(Protocol):
    """A function to maximise, for several responses or several starts at once."""

    @property
    def layout(self) -> Layout:
        """Where its parameters stand."""

    def expand(self, params: Floats) -> Expansion:
        """Make one pass over the data. The family's constant term is left out."""

    def responses(self, members: Indices) -> Likelihood:
        """Return the function for some of the responses."""


def constant_loglik(family: Family, blocks: Blocks) -> Floats:
    """Return the part of each response's log-likelihood that no parameter changes."""
    sums: Floats = blocks.reduce(lambda b: b.tally.total(family.constant_term(b.tally.y)))
    return sums


def predictor_scores(
    family: Family, block: Block, eta: Predictors, inflation: Floats | None = None
) -> dict[str, Floats]:
    """Return each row's unweighted score in each predictor.

    A row whose count is certain, as a separated one's is, has none. An `inflation` multiplies the
    score in the mean's predictor.
    """
    scores = dict(family.row_scores(block.y, eta))
    for name, values in count_scores(family, block, eta).items():
        scores[name] = scores.get(name, 0.0) + values
    for name in family.predictors:
        values = np.broadcast_to(scores.get(name, 0.0), block.y.shape)
        is_finite = np.isfinite(values)
        scores[name] = values if is_finite.all() else np.where(is_finite, values, 0.0)
    if inflation is not None:
        scores[MEAN] = scores[MEAN] * inflation
    return scores


def row_scores(layout: Layout, block: Block, scores: Predictors) -> Matrix:
    """Turn `predictor_scores` into a column for each parameter, for rows with working columns."""
    is_sparse, sparse = np.zeros(layout.size, dtype=bool), []
    designs = {name: block.design(name) for name in layout.slices if name in scores}
    for name, design in designs.items():
        if design.sparse is not None:
            is_sparse[layout.slices[name]] = design.sparse_at
            sparse.append(design.sparse.multiply(scores[name].T))
    dense = np.empty((np.count_nonzero(~is_sparse), block.n_rows))
    for name, part in layout.slices.items():
        first, last = (np.count_nonzero(~is_sparse[:end]) for end in (part.start, part.stop))
        columns = designs[name].dense if name in designs else 0.0
        np.multiply(columns, scores.get(name, 0.0), out=dense[first:last])
    return Matrix(dense, hstack(sparse, format="csr"), is_sparse) if sparse else Matrix(dense)


def count_scores(family: Family, block: Block, eta: Predictors) -> dict[str, Floats]:
    """Return what `row_terms` leaves out of each row's scores."""
    counts, rows = _distinct_counts(block)
    return {name: v.take(rows, 1) for name, v in family.count_terms(counts, eta).score.items()}


def row_logliks(family: Family, block: Block, eta: Predictors) -> Floats:
    """Return each row's whole log-likelihood, unweighted."""
    counts, rows = _distinct_counts(block)
    of_counts = family.count_terms(counts, eta).value + family.constant_term(counts)
    return np.asarray(family.row_terms(block.y, eta).value + of_counts.take(rows, 1))


def _distinct_counts(block: Block) -> tuple[Floats, Indices]:
    """Return the counts on which to compute the count terms, and which of them each row has."""
    largest = block.y.max(initial=0)
    if largest < block.n_rows and DISPERSION not in block.matrices:
        counts = block.y[0].astype(np.intp)
        if (counts == block.y).all():
            return np.arange(largest + 1)[None], counts
    return block.y, np.arange(block.n_rows)


class Penalty(Protocol):
    """Something that is added to a log-likelihood, such as the logarithm of a prior."""

    def add_to(self, sums: Expansion, params: Floats) -> None:
        """Add its value, its gradient and minus its Hessian to the likelihood's."""

    def responses(self, members: Indices) -> Penalty:
        """Return the penalty of some of the responses."""


@dataclass(frozen=True)
class Penalised:
    """The sum of a log-likelihood and a penalty."""

    likelihood: Likelihood
    penalty: Penalty

    @property
    def layout(self) -> Layout:
        return self.likelihood.layout

    def expand(self, params: Floats) -> Expansion:
        sums = self.likelihood.expand(params)
        self.penalty.add_to(sums, params)
        return sums

    def responses(self, members: Indices) -> Penalised:
        return Penalised(self.likelihood.responses(members), self.penalty.responses(members))


@dataclass(frozen=True)
class Damping:
    """More curvature in some constants, the further the likelihood is from a maximum.

    An aliased column is found before the fit, but a constant has no column. NB-P's power is one:
    where the means are all alike, theta can undo any change in it, and the likelihood has a level
    ridge on which Newton's equations are singular. Curvature in proportion to the score, as in
    Levenberg's (1944) method, keeps the steps along that ridge short. It vanishes at a maximum,
    so it changes no estimate and no standard error.

    Attributes
    ----------
    constants
        The positions of those parameters.
    column_sizes
        The root mean square of each parameter's column.
    """

    constants: list[int]
    column_sizes: Floats

    def add_to(self, sums: Expansion, params: Floats) -> None:
        slopes = abs(sums.score[:, : len(self.column_sizes)] / self.column_sizes)
        curvature = slopes.max(axis=1, keepdims=True) / _LONGEST_DAMPED_STEP
        sums.information[:, self.constants, self.constants] += curvature

    def responses(self, members: Indices) -> Damping:
        return self
