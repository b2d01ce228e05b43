"""What effects add to the error of a prediction, under each covariance."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, vstack

from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block, Effects, Estimate
from negbin.fitting.effects.system import System
from negbin.fitting.effects.terms import TermMatrix
from negbin.inference.clusters import crossed_terms
from negbin.inference.covariance import (
    CovarianceChoice,
    inverse_information,
    quasi_dispersion,
    residual_scale,
)
from negbin.inference.smooth_errors import Adjustment, for_sandwich
from negbin.matrix import Floats
from negbin.model.options import CLUSTER_KEYS
from negbin.parallel import cached_property

# Clusters that meet about this many levels or fewer are multiplied out.
_PRODUCTS_TO_FORM = 30


@dataclass(frozen=True)
class GroupErrors:
    """The error that the effects would have, were the parameters known.

    Attributes
    ----------
    factor
        What multiplies the model's own account of it.
    sandwich, cross
        The account from the scores instead, and each effect's covariance with the parameters.
    adjustment
        What smooths add to all of that.
    """

    effects: Effects
    factor: float = 1.0
    sandwich: Sandwich | None = None
    cross: Floats | None = None
    adjustment: Adjustment | None = None

    def adjusted(self, adjustment: Adjustment) -> GroupErrors:
        """Return the errors with one more adjustment."""
        return replace(self, adjustment=adjustment.plus(self.adjustment))

    @cached_property
    def among_params(self) -> Floats | float:
        """What the covariance of the parameters gains, in a function of them and the effects."""
        return self.adjustment.among_params if self.adjustment else 0.0

    def covariances(self, block: Block, names: Iterable[str]) -> dict[tuple[str, str], Floats]:
        """Return its covariance in each row, for each pair of these predictors that have terms."""
        names = [name for name in names if name in self.effects.predictors]
        pairs = {
            pair: self.factor * self.effects.covariances(block, *pair, self.sandwich)
            for pair in combinations_with_replacement(names, 2)
        }
        if added := self.adjustment:
            moves = {name: self.effects.spread(block, added.effects, name) for name in names}
            for first, second in pairs:
                pairs[first, second] += np.vecdot(moves[first] @ added.weights, moves[second])
        return pairs

    def with_params(self, block: Block, names: Iterable[str]) -> dict[str, Floats]:
        """Return any covariance with the parameters, of shape (rows, params), by predictor."""
        cross, added = self.cross, self.adjustment
        if added:
            cross = added.effects @ (added.weights @ added.params.T)
        names = [name for name in names if name in self.effects.predictors]
        return {} if cross is None else {n: self.effects.spread(block, cross, n) for n in names}

    def covariance(self, totals: Floats, gradient: Floats) -> Floats:
        """Return what it adds to the covariance of functions of the effects and parameters."""
        own = self.factor * self.effects.covariance(totals, self.sandwich)
        if added := self.adjustment:
            moves = totals[:, : len(added.effects)] @ added.effects + gradient @ added.params
            return np.asarray(own + moves @ added.weights @ moves.T)
        if self.cross is None:
            return own
        mixed = totals @ self.cross @ gradient.T
        return np.asarray(own + mixed + mixed.T)


def group_errors(estimate: Estimate, choice: CovarianceChoice) -> GroupErrors:
    """Return the errors that go with a covariance, for an estimate under its information."""
    effects = estimate.effects
    assert effects is not None
    if not all(term.is_absorbed for term in effects.terms):
        # A random effect's error is its spread given the data, which no sampling scheme alters.
        errors = GroupErrors(effects, quasi_dispersion(estimate))
        is_adjusted = effects.smooths and choice.is_robust
        return errors.adjusted(for_sandwich(estimate, choice)) if is_adjusted else errors
    if not choice.is_robust:
        return GroupErrors(effects, choice.correction(estimate))
    if choice.kind == "bootstrap":
        raise NegbinError(
            "bootstrap replicates miss some absorbed levels, so they give no standard error for "
            "what depends on the effects, such as a prediction; use with_cov('HC1') or "
            "with_cov('cluster', cluster=...)"
        )
    rows = choice.rows(estimate).collect("absorb=")
    if _hides_effects(choice, rows):
        return GroupErrors(effects, residual_scale(estimate))
    stretch = choice.inflation(estimate)(rows)
    in_params = estimate.scores(rows, stretch).to_numpy()
    dummies = TermMatrix.from_block(effects.terms, rows).to_sparse()
    in_levels = diags_array(estimate.predictor_scores(rows, stretch)[MEAN][0]) @ dummies
    parts, cross = [], np.zeros((in_levels.shape[1], estimate.layout.size))
    for way in choice.ways(estimate):
        factor, members = way.factor, way.members(rows)
        sums = csr_array(members @ in_levels)
        parts.append((factor, sums))
        cross += factor * (sums.T @ (members @ in_params))
    cross = effects.system.solve(cross) @ inverse_information(estimate)
    return GroupErrors(effects, sandwich=Sandwich.from_scores(effects.system, parts), cross=cross)


def _hides_effects(choice: CovarianceChoice, rows: Block) -> bool:
    """Tell whether a sandwich would show no error in some effects, which is left to the model.

    The scores of a level sum to zero, so a cluster or a period that holds all its rows has none.
    ``cov_type="cluster"``, asked for by name, is what other packages give, and stays as it is.
    """
    if choice.kind == "cluster" and not choice.uses_t:
        return False
    units = [rows.extras[key] for key in CLUSTER_KEYS if key in rows.extras]
    is_nested = any(len(crossed_terms(rows, codes)) < len(rows.terms) for codes in units)
    return is_nested or choice.kind == "HAC"


@dataclass(frozen=True)
class Sandwich:
    """H^-1 M H^-1 for absorbed effects, which is too large to write out. M is left' right."""

    system: System
    left: Any
    right: Any

    @classmethod
    def from_scores(cls, system: System, parts: list[tuple[float, Any]]) -> Sandwich:
        """Take for M the sum of factor * R'R, where R has each cluster's score in each level.

        With small clusters R'R is about as sparse as H. With large ones R is the smaller.
        """
        pairs = []
        for factor, scores in parts:
            products = np.square(np.diff(scores.indptr), dtype=float).sum()
            if products <= _PRODUCTS_TO_FORM * scores.nnz:
                pairs.append((eye_array(scores.shape[1]), factor * (scores.T @ scores)))
            else:
                pairs.append((scores, factor * scores))
        padded: Any = eye_array(pairs[0][0].shape[1], system.size)  # REML adds the coefficients.
        left, right = (csr_array(vstack(side) @ padded) for side in zip(*pairs, strict=True))
        return cls(system, left, right)

    def solve(self, sides: Floats) -> Floats:
        """Multiply by the sandwich."""
        return self.system.solve(self.left.T @ (self.right @ self.system.solve(sides)))

    def row_covariances(self, left: Any, right: Any) -> Floats:
        """Return the variance of d'a for each row d of some dummies, which are both arguments.

        H^-1 d is e + T v, where e is the row's level of the largest factor over its weight, and v
        solves the equations in the Schur complement S.
        """
        system, variances = self.system, np.zeros(left.shape[0])
        if not system.is_invertible or len(system.stages) > 1:
            for run, solved in system.solved_rows(left):
                variances[run] = ((self.left @ solved) * (self.right @ solved)).sum(axis=0)
            return variances
        for run in system.runs(len(variances)):
            whitened, sides = system.eliminated(left[run])
            own = csr_array(whitened @ system.stages[0].sparse_whitener)
            variances[run] = own.power(2) @ self._diagonal
            if sides.shape[1]:
                by_largest, by_rest, among_rest = self._reduced
                met = np.unique(own.indices)
                mixed = own[:, met] @ (by_largest[met] @ by_rest) * (sides @ system.schur_inverse)
                variances[run] += 2 * mixed.sum(axis=1) + (sides * (sides @ among_rest)).sum(axis=1)
        return variances

    @cached_property
    def _diagonal(self) -> Floats:
        """The diagonal of M for the largest factor."""
        return np.asarray((self.left * self.right).sum(axis=0)[self.system.stages[0].at])

    @cached_property
    def _reduced(self) -> tuple[Any, Any, Floats]:
        """Two factors of the largest factor's rows of M T, and S^-1 T'M T S^-1."""
        system, (stage,) = self.system, self.system.stages
        means = stage.sparse_whitener @ csr_array(stage.couplings[0])
        left, right = (
            side[:, system.rest] - side[:, stage.at] @ means for side in (self.left, self.right)
        )
        among_rest = system.schur_inverse @ (left.T @ right).toarray() @ system.schur_inverse
        return csr_array(self.left[:, stage.at].T), right, among_rest
