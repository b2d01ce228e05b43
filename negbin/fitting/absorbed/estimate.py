"""A finished fit with absorbed effects, and the function that makes one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array, diags_array

from negbin.errors import DataError
from negbin.families import MEAN, Family
from negbin.fitting.absorbed.effects import Effects
from negbin.fitting.absorbed.likelihood import ProfileLikelihood, ProfilePoint
from negbin.fitting.absorbed.screening import ScreenedPanel
from negbin.fitting.estimate import Estimate
from negbin.fitting.fit import fit
from negbin.fitting.irls import RowLikelihood
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block, Blocks, MemoryBlocks, informative_rows
from negbin.fitting.safeguards.plateau import find_plateau
from negbin.fitting.scores import RowWeights
from negbin.fitting.solver import Stop
from negbin.matrix import Floats, Matrix
from negbin.parallel import single_threaded_blas

ABSORBED = "absorbed"
"""The name of the effects among an estimate's `ranks`."""


def estimate_absorbed(
    family: Family,
    data: Blocks,
    sizes: tuple[int, ...],
    stop: Stop,
    start: Mapping[str, Floats] | None = None,
) -> AbsorbedEstimate:
    """Find the maximum likelihood estimate, with an effect for each level of factors so large."""
    with np.errstate(all="ignore"), single_threaded_blas():
        screened = ScreenedPanel.of(informative_rows(data.collect("absorb=")), sizes)
        span, guess = screened.within.span, _first_effects(screened)
        problem = Problem.from_blocks(
            family, MemoryBlocks.from_rows(_within_rows(screened, guess)), stop
        )
        likelihood = ProfileLikelihood(family, problem.rows, problem.layout, span, problem.stop)

        problem = replace(problem, criterion=likelihood)
        _, best, history, _, _ = fit(problem, problem.start(start))
        problem = replace(problem, criterion=None)
        profile, is_reached = likelihood.profile(best.params[0], is_final=True)
        effects = _fitted_effects(screened, problem, profile, guess)
        separations = {MEAN: screened.separation} if screened.separation else {}
        bases = {**problem.bases, MEAN: replace(problem.bases[MEAN], null=screened.within.null)}
        rows = MemoryBlocks.from_rows(screened.rows).apply(effects.working)
        problem = replace(problem, rows=rows, bases=bases, separations=separations)
        converged, information = best.converged[0] and is_reached, profile.expansion.information[0]
        is_regular = problem.is_concave or not converged
        plateau = None if is_regular else find_plateau(problem, profile.params, information)
    return AbsorbedEstimate(
        data,
        problem,
        profile.params,
        information,
        float(profile.expansion.loglik[0]),
        bool(converged),
        int(best.iterations[0]),
        tuple(history),
        plateau=plateau,
        effects=effects,
    )


def _first_effects(screened: ScreenedPanel) -> Floats:
    """Match each factor's totals in turn, as the Poisson fit without covariates would."""
    rows, factors = screened.rows, screened.within.span.factors
    offset = rows.offsets[MEAN][0] if MEAN in rows.offsets else np.zeros(rows.n_rows)
    highest, counts = offset.max(), rows.weighted(rows.y)[0]
    means, effects = rows.weighted(np.exp(offset - highest)[None])[0], []
    for codes, size in zip(factors.codes, factors.sizes, strict=True):
        ratios = np.bincount(codes, counts, size) / np.bincount(codes, means, size)
        ratios[~np.isfinite(ratios) | (ratios == 0)] = 1
        means = means * ratios.take(codes)
        effects.append(np.log(ratios))
    effects[0] -= highest
    return np.concatenate(effects)


def _within_rows(screened: ScreenedPanel, effects: Floats) -> Block:
    """Return the rows with the effects as an offset, and columns less what the effects explain."""
    rows, within = screened.rows, screened.within
    offset = rows.offsets.get(MEAN, 0) + within.span.factors.spread(effects)[None]
    matrices = {**rows.matrices, MEAN: Matrix(within.design)}
    return replace(rows, matrices=matrices, offsets={**rows.offsets, MEAN: offset})


def _fitted_effects(
    screened: ScreenedPanel, problem: Problem, profile: ProfilePoint, guess: Floats
) -> Effects:
    """Restate the effects for the user's columns, from which nothing has been taken."""
    if profile.normal is None:
        raise DataError("the absorbed effects overflow; check start= and the size of the offsets")
    within, part = screened.within, problem.layout.slices[MEAN]
    taken = within.loadings @ problem.bases[MEAN].transform
    values = guess + profile.effects - taken @ profile.params[part]
    loadings = profile.loadings.copy()
    loadings[:, part] += taken
    return Effects(
        screened, problem.bases, problem.layout, profile.params, values, loadings, profile.normal
    )


@dataclass(frozen=True, kw_only=True)
class AbsorbedEstimate(Estimate):
    """The maximum of a profile likelihood. Its working columns are orthogonal to the effects."""

    effects: Effects

    has_groups: ClassVar[bool] = True

    @property
    def ranks(self) -> dict[str, int]:
        return super().ranks | {ABSORBED: self.effects.screened.rank}

    @property
    def fitted_rank(self) -> int:
        return super().fitted_rank + self.effects.screened.within.span.rank

    @property
    def levels(self) -> list[Floats]:
        """The effect of each level of each factor; minus infinity where it has only zeros.

        In each connected set, the first level of every factor but the first has the effect zero.
        """
        screened = self.effects.screened
        span = screened.within.span
        values = span.normalised(self.effects.values)
        is_fitted = span.factors.sums(span.weights) > 0
        values = np.where(screened.is_empty, -np.inf, np.where(is_fitted, values, np.nan))
        return [values[part] for part in span.factors.slices]

    def working(self, block: Block) -> Block:
        return self.effects.working(block)

    def predictors(self, block: Block) -> dict[str, Floats]:
        eta = self.layout.predictors(self.working(block), self.params[None])
        eta[MEAN] = np.where(eta[MEAN] == -np.inf, -np.inf, eta[MEAN] + self.effects.limits(block))
        return eta

    def scores(self, block: Block, inflation: Floats | None = None) -> Matrix:
        direct = super().scores(block, inflation).to_numpy().T
        return Matrix(direct + self._mean_scores(block, inflation) * self.group_gradient(block))

    def level_scores(self, block: Block, inflation: Floats | None) -> csr_array[np.float64]:
        """Return `scores` for the effects, with a column a level."""
        values = diags_array(self._mean_scores(block, inflation)[0])
        return csr_array(values @ self.effects.dummies(block))

    def weighted_by(self, row_weights: RowWeights) -> Estimate:
        return Estimate.weighted_by(self._orthogonal_under(row_weights), row_weights)

    def group_gradient(self, block: Block) -> Floats:
        return -self.effects.spread(block, self.effects.other_loadings).T

    def group_share(self, block: Block, name: str) -> Floats | float:
        return self.effects.aliased_shares(block) if name == MEAN else 0.0

    def group_variance(self, block: Block) -> Floats:
        return self.effects.variances(block, self.effects.normal)

    def group_totals(self, block: Block, slopes: Floats) -> Floats:
        return self.effects.totals(block, slopes)

    def group_shift(self, totals: Floats) -> Floats:
        return -totals @ self.effects.other_loadings

    def group_covariance(self, totals: Floats) -> Floats:
        return self.effects.normal.covariance(totals)

    def refit(
        self,
        data: Blocks,
        *,
        family: Family | None = None,
        start: Mapping[str, Floats] | None = None,
    ) -> AbsorbedEstimate:
        sizes = self.effects.screened.sizes
        return estimate_absorbed(family or self.family, data, sizes, self.problem.stop, start)

    def _mean_scores(self, block: Block, inflation: Floats | None) -> Floats:
        score = self.family.row_terms(block.y, self.predictors(block)).score[MEAN]
        score = np.where(np.isfinite(score), score, 0.0)
        return score if inflation is None else score * inflation

    def _orthogonal_under(self, row_weights: RowWeights) -> AbsorbedEstimate:
        """Make the columns orthogonal to the effects under other weights, and theta too."""
        screened, part = self.effects.screened, self.layout.slices[MEAN]
        span, rows = screened.within.span, self.problem.rows.collect("absorb=")
        with np.errstate(all="ignore"):
            eta = self.layout.predictors(rows, self.params[None])
            weights = rows.weighted(row_weights(eta))[0]
            held = RowLikelihood(self.family, self.problem.rows, self.layout)
            information = held.expand(self.params[None]).information[0]
        normal = span.equations.weighted(weights, span.free)
        sides = span.factors.sums(rows.matrices[MEAN].to_numpy() * weights[:, None])
        loadings = np.zeros_like(self.effects.loadings)
        loadings[:, part] = self.effects.loadings[:, part] + normal.solve(sides)
        effects = replace(self.effects, loadings=loadings, normal=normal)
        problem = replace(
            self.problem, rows=MemoryBlocks.from_rows(screened.rows).apply(effects.working)
        )
        return replace(self, problem=problem, information=information, effects=effects)
