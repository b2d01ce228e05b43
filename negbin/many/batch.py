"""Responses that go through the solver together, and the loop that works through them.

A batch has one set of rows and columns. Where a response has gaps or separated rows, they get a
weight of zero, and the directions that the other rows then leave open are pinned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from negbin.families import MEAN
from negbin.families.arrays import Array
from negbin.families.nb2 import KnownTheta
from negbin.fitting import Block, MemoryBlocks
from negbin.fitting.irls import Irls
from negbin.fitting.likelihood import Expansion, Layout, Likelihood
from negbin.fitting.problem import Moments, Problem
from negbin.fitting.safeguards.basis import in_bases
from negbin.many.panel import usable
from negbin.many.survey import ALONE, COMPLETE, Pattern, Survey
from negbin.matrix import Floats, Indices, Mask
from negbin.parallel import cached_property, fold, single_threaded_blas
from negbin.progress import Progress


@dataclass(frozen=True)
class Batch:
    """A problem with a leading axis of responses.

    Attributes
    ----------
    patterns
        The separated responses that `problem` does not know of, by their place in the batch.
    pins
        What is added to each response's information on its coefficients, if any has a pattern.
    """

    problem: Problem
    patterns: dict[int, Pattern]
    pins: Floats | None = None

    @classmethod
    def of(cls, survey: Survey, members: Indices) -> Batch:
        """Make one of `Survey.batches` ready to fit."""
        panel, shared, kinds = survey.panel, survey.shared, survey.kind[members]
        block = panel.block(members)
        if kinds[0] == ALONE:
            rows = MemoryBlocks((block.where(usable(block)[0]),))
            return cls(Problem.from_blocks(panel.family, rows, panel.stop), {})
        block, size = in_bases(shared.bases, block), shared.layout.size - 1
        patterns = {int(at): survey.patterns[kinds[at]] for at in np.flatnonzero(kinds >= 0)}
        pins = np.zeros((len(members), size, size)) if patterns else None
        if kinds[0] == COMPLETE:
            block = block.where(usable(block.responses(slice(1)))[0])
        else:
            bearing = usable(block)
            for at, pattern in patterns.items():
                assert pins is not None
                bearing[at] &= ~pattern.separated
                pins[at] = pattern.root.T @ pattern.root
            block = _weighted_by(block, bearing)
        rows, matrix = MemoryBlocks((block,)), block.matrices[MEAN]
        gram = matrix.gram(block.row_weights)
        grams = {MEAN: gram if pins is None else gram + pins}
        moments = Moments.from_blocks(rows, panel.family.link)
        return cls(
            replace(shared, rows=rows, pilot=rows, moments=moments, grams=grams), patterns, pins
        )

    def __len__(self) -> int:
        return len(self.problem.moments.y)

    @cached_property
    def rows(self) -> Block:
        """The rows, in working columns."""
        return self.problem.rows.reduce(lambda block: block)

    @cached_property
    def fitted_rank(self) -> Indices:
        """The number of directions that each response's unseparated rows feel."""
        ranks = np.full(len(self), self.problem.bases[MEAN].rank)
        for at, pattern in self.patterns.items():
            ranks[at] -= len(pattern.root)
        return ranks

    @property
    def rank(self) -> int:
        """The number of columns that are not aliased."""
        separation = self.problem.separations.get(MEAN)
        return self.problem.bases[MEAN].rank + (len(separation.directions) if separation else 0)

    @property
    def limits(self) -> Floats:
        """What each response's design coefficients gain: 0, or under separation not a number."""
        limits = np.zeros((len(self), len(self.problem.bases[MEAN].kept)))
        if separation := self.problem.separations.get(MEAN):
            limits[:] = separation.coefficient_limits
        for at, pattern in self.patterns.items():
            limits[at] = pattern.separation.coefficient_limits
        return limits

    def objective(self) -> Irls:
        """Return the log-likelihood, as the solver takes it."""
        return self._pinned(self.problem.objective())

    def at_known_theta(self) -> Irls:
        """Return minus half the deviance, with each theta held where it starts."""
        plain = replace(self.problem, family=KnownTheta()).objective()
        return self._pinned(replace(plain, hold_theta=True))

    def _pinned(self, objective: Irls) -> Irls:
        if self.pins is None:
            return objective
        return replace(objective, likelihood=_Pinned(objective.likelihood, self.pins))


def _weighted_by(block: Block, bearing: Mask) -> Block:
    """Give the other cells no weight, and values that do no harm."""
    offsets = {name: np.where(bearing, offset, 0) for name, offset in block.offsets.items()}
    weights = block.weighted(bearing.astype(float))
    return Block(np.where(bearing, block.y, 0), block.matrices, offsets, weights)


@dataclass(frozen=True)
class _Pinned:
    """A likelihood whose flat directions are given curvature, so that no step goes along them."""

    likelihood: Likelihood
    pins: Floats

    @property
    def layout(self) -> Layout:
        return self.likelihood.layout

    def expand(self, params: Floats) -> Expansion:
        expansion = self.likelihood.expand(params)
        expansion.information[:, :-1, :-1] += self.pins
        return expansion

    def responses(self, members: Indices) -> _Pinned:
        return _Pinned(self.likelihood.responses(members), self.pins[members])


def collect(
    batches: Sequence[Indices],
    work: Callable[[Indices], Sequence[Array]],
    into: Sequence[Array],
    description: str,
) -> None:
    """Write the arrays that `work` gives for each batch into the rows of its responses."""

    def run(members: Indices) -> int:
        for whole, part in zip(into, work(members), strict=True):
            whole[members] = part
        return len(members)

    # `fold` combines one result at a time, so the bar needs no lock of its own.
    def finish(unreported: int, count: int) -> int:
        progress.advance(unreported + count)
        return 0

    if batches:
        progress = Progress(description, sum(map(len, batches)))
        with progress, np.errstate(all="ignore"), single_threaded_blas():
            progress.advance(fold(run, batches, finish))
