"""What the effects of groups add to the error of a prediction, under each covariance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, diags_array

from negbin.errors import NegbinError
from negbin.fitting import Block, Estimate
from negbin.fitting.absorbed import AbsorbedEstimate
from negbin.fitting.absorbed.sandwich import Sandwich
from negbin.fitting.rows import informative_rows
from negbin.inference.covariance import CovarianceChoice, inverse_information
from negbin.inference.sandwich import cluster_factor, inflation, row_factor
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
    data = choice.clusters.rows if choice.clusters else estimate.data
    rows = informative_rows(data.collect("absorb="))
    stretch = inflation(estimate, choice.kind)(rows)
    in_params = estimate.scores(rows, stretch).to_numpy()
    in_levels = estimate.level_scores(rows, stretch)
    parts, cross = [], np.zeros((in_levels.shape[1], estimate.layout.size))
    for factor, members in _units(estimate, choice, rows):
        sums = csr_array(members @ in_levels)
        parts.append((factor, sums))
        cross += factor * (sums.T @ (members @ in_params))
    normal = estimate.effects.normal
    cross = normal.solve(cross) @ inverse_information(estimate)
    return _SandwichErrors(estimate=estimate, sandwich=Sandwich.of(normal, parts), cross=cross)


def _units(estimate: Estimate, choice: CovarianceChoice, rows: Block) -> list[tuple[float, Any]]:
    """Return each matrix that sums scores within independent units, with its factor."""
    if choice.clusters is None:
        weights = rows.prior_weights[0] * np.sqrt(rows.frequencies)
        return [(row_factor(estimate, choice.kind), diags_array(weights))]
    units = []
    for way in choice.clusters.ways:
        positions, clusters = pd.factorize(way.codes(rows))
        members = csr_array((rows.row_weights[0], (positions, np.arange(rows.n_rows))))
        units.append((cluster_factor(way, len(clusters)), members))
    return units
