"""The log-likelihood of independent rows, with its score and information."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from negbin.families import DISPERSION, Derivatives, Family
from negbin.families.family import Predictors
from negbin.fitting.block import Block
from negbin.fitting.blocks import Blocks
from negbin.fitting.layout import Layout
from negbin.matrix import Floats, Indices, slices_of

# Responses are taken in groups whose weighted designs hold about this many numbers.
_CELLS = 200_000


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
    """A function to maximise, for several responses at once."""

    @property
    def layout(self) -> Layout:
        """Where its parameters stand."""

    def expand(self, params: Floats) -> Expansion:
        """Make one pass over the data. The family's constant term is left out."""

    def responses(self, members: Indices) -> Likelihood:
        """Return the function for some of the responses."""


@dataclass(frozen=True)
class RowLikelihood:
    """The weighted sum of a family's log-likelihood over the rows."""

    family: Family
    blocks: Blocks
    layout: Layout

    def expand(self, params: Floats) -> Expansion:
        return Expansion(*self.blocks.reduce(lambda block: self._of_block(block, params)))

    def responses(self, members: Indices) -> RowLikelihood:
        return replace(self, blocks=self.blocks.apply(lambda block: block.responses(members)))

    def _of_block(self, block: Block, params: Floats) -> Expansion:
        count, size = params.shape
        at_once = max(1, _CELLS // max(1, block.n_rows * size))
        if count > at_once:
            groups = slices_of(count, at_once)
            return Expansion.joined(self._of_block(block.responses(g), params[g]) for g in groups)
        sums, eta = Expansion.zeros(count, size), self.layout.predictors(block, params)
        accumulate(sums, self.family.row_terms(block.y, eta), block, self.layout)
        accumulate_counts(sums, self.family, eta, block, self.layout)
        return sums


def constant_loglik(family: Family, blocks: Blocks) -> Floats:
    """Return the part of each response's log-likelihood that no parameter changes."""
    sums: Floats = blocks.reduce(lambda b: b.tally.total(family.constant_term(b.tally.y)))
    return sums


def accumulate_counts(
    sums: Expansion, family: Family, eta: Predictors, block: Block, layout: Layout
) -> None:
    """Add the family's count terms, on the distinct counts where theta is a constant."""
    counts = block if DISPERSION in block.matrices else block.tally
    accumulate(sums, family.count_terms(counts.y, eta), counts, layout)


def accumulate(sums: Expansion, terms: Derivatives, block: Block, layout: Layout) -> None:
    """Add per-row derivatives in the predictors to sums of derivatives in the parameters."""
    loglik, score, information = sums
    matrices, slices = block.matrices, layout.slices
    loglik += block.total(terms.value)
    for name, values in terms.score.items():
        if name in matrices:
            score[:, slices[name]] += matrices[name].project(block.weighted(values))
        else:
            score[:, slices[name].start] += block.total(values)
    for pair, values in terms.information.items():
        left, right = pair if pair[0] in matrices else pair[::-1]
        if right in matrices:
            part = matrices[left].cross(matrices[right], block.weighted(values))
        elif left in matrices:
            part = matrices[left].project(block.weighted(values))[:, :, None]
        else:
            part = block.total(values)[:, None, None]
        total = information[:, slices[left], slices[right]]
        total += part
        if left != right:
            information[:, slices[right], slices[left]] = total.mT
