"""The log-likelihood of independent rows, with its score and information."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from negbin.families import DISPERSION, Derivatives, Family
from negbin.families.arrays import Array
from negbin.families.family import Predictors
from negbin.fitting.rows import Block, Blocks
from negbin.matrix import Floats, Indices, slices_of


@dataclass(frozen=True)
class Layout:
    """The coefficients of each design in order, then the constants, of which log(theta) is last.

    A constant is a predictor without a design. It has one parameter: its value.
    """

    slices: Mapping[str, slice]
    size: int
    ends_in_theta: bool

    @classmethod
    def from_widths(cls, family: Family, widths: Mapping[str, int]) -> Layout:
        """Lay out a family's predictors, given the widths of those that have designs."""
        ends_in_theta = DISPERSION in family.predictors and DISPERSION not in widths
        slices, size = {}, 0
        constants = [name for name in family.predictors if name not in widths]
        for name in (*widths, *sorted(constants, key=lambda name: name == DISPERSION)):
            slices[name] = slice(size, size + widths.get(name, 1))
            size = slices[name].stop
        return cls(slices, size, ends_in_theta)

    def predictors(self, block: Block, params: Floats) -> dict[str, Array]:
        """Return the linear predictors of a block, for each row of `params`."""
        eta = {name: params[:, part] for name, part in self.slices.items()}
        for name, matrix in block.matrices.items():
            eta[name] = matrix.predict(eta[name])
        for name, offset in block.offsets.items():
            eta[name] = eta[name] + offset
        return eta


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


# No step that the damping alone limits is longer than this.
_LONGEST_STEP = 2.0


@dataclass(frozen=True)
class Damped:
    """A likelihood with more curvature in some parameters, the further it is from a maximum.

    Attributes
    ----------
    constants
        The positions of those parameters.
    scales
        The root mean square of each parameter's column.
    """

    likelihood: Likelihood
    constants: list[int]
    scales: Floats

    @property
    def layout(self) -> Layout:
        return self.likelihood.layout

    def expand(self, params: Floats) -> Expansion:
        sums = self.likelihood.expand(params)
        slope = abs(sums.score[:, : len(self.scales)] / self.scales).max(axis=1, keepdims=True)
        sums.information[:, self.constants, self.constants] += slope / _LONGEST_STEP
        return sums

    def responses(self, members: Indices) -> Damped:
        return replace(self, likelihood=self.likelihood.responses(members))


class Penalty(Protocol):
    """A sum of functions of one parameter each, added to a log-likelihood."""

    def terms(self, params: Floats) -> tuple[Floats, Floats, Floats]:
        """Return its value, its gradient, and minus the diagonal of its Hessian."""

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
        loglik, score, information = self.likelihood.expand(params)
        value, gradient, curvature = self.penalty.terms(params)
        diagonal = range(params.shape[1])
        information[:, diagonal, diagonal] += curvature
        return Expansion(loglik + value, score + gradient, information)

    def responses(self, members: Indices) -> Penalised:
        return Penalised(self.likelihood.responses(members), self.penalty.responses(members))


@dataclass(frozen=True)
class Ridge:
    """Minus half the sum of the squared parameters, each times its `strength`."""

    strength: Floats

    def terms(self, params: Floats) -> tuple[Floats, Floats, Floats]:
        # An unpenalised log(theta) may be infinite.
        penalised = np.where(self.strength > 0, params, 0)
        pull = self.strength * penalised
        return -np.vecdot(pull, penalised) / 2, -pull, self.strength

    def responses(self, members: Indices) -> Ridge:
        return self
