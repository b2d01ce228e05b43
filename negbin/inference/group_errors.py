"""What the effects of groups add to the error of a prediction, under each covariance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from negbin.errors import NegbinError
from negbin.fitting import Block, Estimate
from negbin.fitting.absorbed import AbsorbedEstimate
from negbin.fitting.absorbed.sandwich import Sandwich
from negbin.inference.covariance import CovarianceChoice, inverse_information
from negbin.inference.sandwich import inflation
from negbin.matrix import Floats


@dataclass(frozen=True)
class GroupErrors:
    """The error that the effects would have, were the parameters known, as the model states it."""

    estimate: Estimate
    factor: float = 1.0

    def variances(self, block: Block) -> Floats | float:
        """Return its variance in each row."""
        return self.factor * self.estimate.group_variance(block)

    def with_params(self, block: Block) -> Floats | None:
        """Return its covariance with the parameters, of shape (rows, params), if it has any."""
        return None

    def covariance(self, totals: Floats, gradient: Floats) -> Floats | float:
        """Return what it adds to the covariance of functions of the effects and parameters."""
        return self.factor * self.estimate.group_covariance(totals)


@dataclass(frozen=True, kw_only=True)
class _SandwichErrors(GroupErrors):
    """The same from the scores. `cross` is each level's covariance with the parameters."""

    estimate: AbsorbedEstimate
    sandwich: Sandwich
    cross: Floats

    def variances(self, block: Block) -> Floats:
        return self.estimate.effects.variances(block, self.sandwich)

    def with_params(self, block: Block) -> Floats:
        return self.estimate.effects.spread(block, self.cross)

    def covariance(self, totals: Floats, gradient: Floats) -> Floats:
        mixed = totals @ self.cross @ gradient.T
        return np.asarray(self.sandwich.covariance(totals) + mixed + mixed.T)


def group_errors(estimate: Estimate, choice: CovarianceChoice) -> GroupErrors:
    """Return the errors that go with a covariance, for an estimate under its information."""
    if not isinstance(estimate, AbsorbedEstimate):
        # A random intercept's error is its spread given the data, which no sampling scheme alters.
        return GroupErrors(estimate)
    if not choice.is_robust:
        return GroupErrors(estimate, choice.correction(estimate))
    if choice.kind == "bootstrap":
        raise NegbinError(
            "bootstrap replicates miss some absorbed levels, so they give no standard error for "
            "what depends on the effects, such as a prediction; use with_cov('HC1') or "
            "with_cov('cluster', cluster=...)"
        )
    rows = choice.rows(estimate).collect("absorb=")
    stretch = inflation(estimate, choice.kind)(rows)
    in_params = estimate.scores(rows, stretch).to_numpy()
    in_levels = estimate.level_scores(rows, stretch)
    parts, cross = [], np.zeros((in_levels.shape[1], estimate.layout.size))
    for way in choice.ways(estimate):
        factor, members = way.factor, way.members(rows)
        sums = csr_array(members @ in_levels)
        parts.append((factor, sums))
        cross += factor * (sums.T @ (members @ in_params))
    normal = estimate.effects.normal
    cross = normal.solve(cross) @ inverse_information(estimate)
    return _SandwichErrors(estimate=estimate, sandwich=Sandwich.of(normal, parts), cross=cross)
