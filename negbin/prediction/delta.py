"""The delta method: from the covariance of the parameters to that of what they predict."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple, TypeAlias

import numpy as np

from negbin.families import MEAN, Predictors
from negbin.fitting import Block, Estimate
from negbin.fitting.safeguards.plateau import NEGLIGIBLE
from negbin.inference.covariance import CovarianceChoice
from negbin.inference.group_errors import GroupErrors, group_errors
from negbin.inference.leverage import row_products
from negbin.matrix import Floats, Matrix
from negbin.parallel import cached_property
from negbin.prediction.targets import Target

_Pairs: TypeAlias = dict[tuple[str, str], Floats]


class Linearised(NamedTuple):
    """Some functions of the parameters, to first order. Every field is linear in them.

    Attributes
    ----------
    value
        Shape (functions,).
    gradient
        Shape (functions, parameters).
    totals
        Shape (functions, groups): the gradient in the effects of any groups.
    """

    value: Floats
    gradient: Floats
    totals: Floats

    def combined(self, weights: Floats) -> Linearised:
        """Return the weighted sums that the rows of `weights` describe."""
        return Linearised(*(weights @ field for field in self))

    @staticmethod
    def stacked(parts: Collection[tuple[Floats, ...]]) -> Linearised:
        """Return the functions of several parts, in order."""
        return Linearised(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Uncertain:
    """An estimate, the covariance of its parameters, and how that was chosen."""

    estimate: Estimate
    covariance: Floats
    choice: CovarianceChoice

    @classmethod
    def of(cls, estimate: Estimate, covariance: Floats, choice: CovarianceChoice) -> Uncertain:
        """Let the effects of any groups follow the parameters as the chosen information says."""
        if estimate.has_groups:
            estimate = estimate.under(choice.information)
        return cls(estimate, covariance, choice)

    def predictor_covariances(self, block: Block, names: Collection[str]) -> _Pairs:
        """Return each row's covariance of each pair of predictors, in the order of `names`."""
        pairs = self._products(block, names, self.covariance)
        if MEAN not in names or not self.estimate.has_groups:
            return pairs
        pairs[MEAN, MEAN] = pairs[MEAN, MEAN] + self._groups.variances(block)
        if (cross := self._groups.with_params(block)) is not None:
            working = self.estimate.working(block)
            for name in names:
                parts = self._gradient_parts(block, working, name)
                shared = sum(np.vecdot(matrix.to_numpy(), cross[:, at]) for matrix, at in parts)
                pair = (MEAN, name) if (MEAN, name) in pairs else (name, MEAN)
                pairs[pair] = pairs[pair] + (2 * shared if name == MEAN else shared)
        return pairs

    def standard_errors(self, target: Target, block: Block, eta: Predictors) -> Floats:
        """Return the standard error of a quantity in each row; NaN where it is at an edge."""
        slopes = target.slopes(eta)
        errors = np.sqrt(_variances(slopes, self.predictor_covariances(block, slopes), block))
        if MEAN in slopes and not (is_finite := np.isfinite(eta[MEAN])).all():
            errors = np.where(is_finite | (block.offsets.get(MEAN, 0) == -np.inf), errors, np.nan)
        if plateau := self.estimate.plateau:
            along, across = (
                _variances(slopes, self._products(block, slopes, span @ span.T), block)
                for span in (plateau.flat, plateau.firm)
            )
            errors = np.where(along > NEGLIGIBLE**2 * across, np.nan, errors)
        return errors

    def covariance_of(self, functions: Linearised) -> Floats:
        """Return the covariance matrix of some functions."""
        gradient = functions.gradient + self.estimate.group_shift(functions.totals)
        extra = self._groups.covariance(functions.totals, gradient)
        return np.asarray(gradient @ self.covariance @ gradient.T + extra)

    @cached_property
    def _groups(self) -> GroupErrors:
        with np.errstate(all="ignore"):
            return group_errors(self.estimate, self.choice)

    def _products(self, block: Block, names: Collection[str], form: Floats) -> _Pairs:
        """Return a quadratic form in each row's gradients of each pair of predictors."""
        working, pairs = self.estimate.working(block), {}
        parts = {name: self._gradient_parts(block, working, name) for name in names}
        for first, second in combinations_with_replacement(names, 2):
            products = [
                row_products(left, form[rows, columns], right)
                for left, rows in parts[first]
                for right, columns in parts[second]
            ]
            pairs[first, second] = sum(products[1:], products[0])
        return pairs

    def _gradient_parts(
        self, block: Block, working: Block, name: str
    ) -> list[tuple[Matrix, slice]]:
        """Return matrices that add up to a predictor's gradient, and the parameters of each."""
        parts = [(working.design(name), self.estimate.layout.slices[name])]
        if name == MEAN and self.estimate.has_groups:
            shape = (self.estimate.layout.size, block.n_rows)
            through_groups = np.broadcast_to(self.estimate.group_gradient(block), shape)
            parts.append((Matrix(through_groups), slice(None)))
        return parts


def weighted_sums(
    estimate: Estimate, target: Target, block: Block, eta: Predictors, weights: Floats
) -> Linearised:
    """Sum a quantity over a block's rows, once for each row of `weights`."""
    working = estimate.working(block)
    slopes = {name: weights * values for name, values in target.slopes(eta).items()}
    gradient = np.zeros((len(weights), estimate.layout.size))
    for name, values in slopes.items():
        gradient[:, estimate.layout.slices[name]] = working.design(name).project(values)
    totals = estimate.group_totals(block, slopes.get(MEAN, 0 * weights))
    return Linearised((weights * target.value(eta)).sum(-1), gradient, totals)


def each_row(estimate: Estimate, target: Target, block: Block, eta: Predictors) -> Linearised:
    """Return a quantity for each of a few rows. One that is not finite spoils no other."""
    shape = (1, block.n_rows)
    value = np.broadcast_to(target.value(eta), shape)[0]
    slopes = {name: np.broadcast_to(v, shape)[0] for name, v in target.slopes(eta).items()}
    gradient, working = np.zeros((block.n_rows, estimate.layout.size)), estimate.working(block)
    for name, values in slopes.items():
        columns = working.design(name).to_numpy()
        gradient[:, estimate.layout.slices[name]] = values[:, None] * columns
    totals = estimate.group_totals(block, np.diag(slopes.get(MEAN, np.zeros(block.n_rows))))
    return Linearised(value, gradient, totals)


def _variances(slopes: Predictors, covariances: _Pairs, block: Block) -> Floats:
    """A predictor that is held, such as an infinite log(theta), adds nothing whatever its slope."""
    total = np.zeros((1, block.n_rows))
    for (first, second), values in covariances.items():
        share = slopes[first] * slopes[second] * (values if first == second else 2 * values)
        total = total + (share if values.all() else np.where(values == 0, 0.0, share))
    return total
