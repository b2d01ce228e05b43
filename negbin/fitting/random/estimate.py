"""A finished fit with a random intercept, and the function that makes one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from negbin.families import MEAN, Family
from negbin.fitting.estimate import Estimate, estimate
from negbin.fitting.groups import NEW, codes_of
from negbin.fitting.likelihood import Layout
from negbin.fitting.problem import Problem
from negbin.fitting.random.intercepts import Intercepts
from negbin.fitting.random.likelihood import MarginalLikelihood
from negbin.fitting.random.runs import RANDOM_SD, Run, runs_of
from negbin.fitting.rows import Block, Blocks
from negbin.fitting.safeguards.peaks import global_maximum, highest_in_theta
from negbin.fitting.safeguards.plateau import find_plateau
from negbin.fitting.scores import RowWeights
from negbin.fitting.solver import Iterate, Solution, Stop, maximize
from negbin.matrix import Floats, Matrix
from negbin.parallel import cached_property, single_threaded_blas

# The rules that are tried in turn, until one gives what the one before it gave.
_RULES = (5, 9, 15, 25, 51, 101, 201)
MOST_NODES = _RULES[-1]
# Two rules agree if they differ by less than this in log-likelihood, and in standard errors.
_AGREEMENT = 1e-4
# A gain over the fit without groups, per unit of weight, that is only rounding.
_NO_GAIN = 1e-9
# The likelihood is level at an sd of zero, so no climb can start there.
_LEAST_FIRST_SD = 0.1
# Where the groups gain less log-likelihood than this, a second climb starts from a large sd.
_CLEAR_GAIN = 2.0
_LARGE_SD = 2.0


def estimate_random(
    family: Family,
    data: Blocks,
    n_groups: int,
    quadrature: int | None,
    stop: Stop,
    start: Mapping[str, Floats] | None = None,
) -> RandomEstimate:
    """Find the maximum of the marginal likelihood, by default with as many nodes as it needs."""
    start, history = dict(start or {}), list[Iterate]()
    first_sd = start.pop(RANDOM_SD, np.zeros(1))
    pooled = estimate(family, data, stop, start)
    with np.errstate(all="ignore"), single_threaded_blas():
        problem = replace(pooled.problem, layout=_with_sd(pooled.layout))
        runs = runs_of(problem.rows.collect("a random intercept"))
        at_sd = problem.layout.slices[RANDOM_SD].start
        rules = _RULES if quadrature is None else (quadrature,)
        likelihood = MarginalLikelihood(family, runs, problem.layout, rules[0])
        if first_sd[0] > 0:
            params = problem.start(start | {RANDOM_SD: first_sd})
        else:
            params = np.insert(pooled.params, at_sd, _first_sd(pooled, runs))[None]
        best = _highest_peak(problem, likelihood, params, pooled.varying_loglik, history)
        best, is_settled = _refined(problem, likelihood, best, rules[1:])
        if not best.loglik[0] > pooled.varying_loglik + _NO_GAIN * problem.stop.row_weight:
            params = np.insert(pooled.params, at_sd, 0.0)[None]
            loglik, _, information = likelihood.expand(params)
            best = best._replace(params=params, loglik=loglik, information=information)
            best.converged[0] &= pooled.converged
        if best.params[0, at_sd] < 0:  # Only its square counts, so a climb may end on either side.
            best.params[0, at_sd] *= -1
            best.information[0, at_sd] *= -1
            best.information[0, :, at_sd] *= -1
        is_regular = problem.is_concave or not best.converged[0]
        plateau = None if is_regular else find_plateau(problem, best.params[0], best.information[0])
    return RandomEstimate.at(
        data,
        problem,
        best,
        history,
        plateau=plateau,
        likelihood=likelihood,
        n_groups=n_groups,
        quadrature=quadrature,
        is_settled=is_settled,
        pooled_loglik=pooled.varying_loglik,
    )


def _with_sd(layout: Layout) -> Layout:
    """Make room for the sd, which stands before a constant log(theta)."""
    at = layout.size - layout.ends_in_theta
    before = {name: part for name, part in layout.slices.items() if part.stop <= at}
    after = {name: slice(at + 1, at + 2) for name in layout.slices.keys() - before.keys()}
    return replace(
        layout, slices=before | {RANDOM_SD: slice(at, at + 1)} | after, size=layout.size + 1
    )


def _first_sd(pooled: Estimate, runs: list[Run]) -> float:
    """Return the spread of the groups' log ratios of counts to the means fitted without groups."""

    def log_ratios(run: Run) -> Floats:
        means = pooled.family.mean(pooled.layout.predictors(run.block, pooled.params[None]))
        nudge = pooled.problem.stop.row_weight
        ratios = (run.totals(run.block.y)[0] + nudge) / (run.totals(means)[0] + nudge)
        return np.asarray(np.log(ratios))

    return max(_LEAST_FIRST_SD, float(np.concatenate([*map(log_ratios, runs)]).std()))


def _highest_peak(
    problem: Problem,
    likelihood: MarginalLikelihood,
    start: Floats,
    pooled_loglik: float,
    history: list[Iterate],
) -> Solution:
    """Climb from `start`, and if the groups gain little there, also from a large sd.

    Theta and the sd can each explain the same spread, and each explanation may be a peak.
    """
    problem = replace(problem, criterion=likelihood)
    objective = problem.objective()
    best = highest_in_theta(
        problem, objective, maximize(objective, start, problem.stop, history=history)
    )
    if not best.loglik[0] > pooled_loglik + _CLEAR_GAIN * problem.stop.row_weight:
        start, at_sd = start.copy(), problem.layout.slices[RANDOM_SD]
        start[:, at_sd] = _LARGE_SD
        if objective.moves_theta:
            start[:, -1] += _LARGE_SD
        rival = global_maximum(problem, objective, start, scan=False)
        if rival.converged[0] and not rival.loglik[0] < best.loglik[0] + problem.stop.same_peak:
            return rival
    return best


def _refined(
    problem: Problem, likelihood: MarginalLikelihood, best: Solution, rules: tuple[int, ...]
) -> tuple[Solution, bool]:
    """Climb on under finer and finer rules, and tell whether the last changed nothing."""
    objective, weight = replace(problem.objective(), likelihood=likelihood), problem.stop.row_weight
    for nodes in rules:
        likelihood.nodes = nodes
        coarse, best = best, global_maximum(problem, objective, best.params, scan=False)
        best.iterations[0] += coarse.iterations[0] - 1
        shift = np.where(np.isfinite(best.params), best.params - coarse.params, 0)[0]
        errors = np.sqrt(abs(shift @ best.information[0] @ shift) / weight)
        if max(errors, abs(best.loglik - coarse.loglik)[0] / weight) < _AGREEMENT:
            return best, True
    return best, not rules


@dataclass(frozen=True, kw_only=True)
class RandomEstimate(Estimate):
    """The maximum of a marginal likelihood. Its predictors include the groups' conditional modes.

    Attributes
    ----------
    quadrature
        The number of nodes that was asked for, if any.
    is_settled
        False if even the finest rule changed the fit.
    pooled_loglik
        The `varying_loglik` of the fit without groups.
    stand_ins
        Intercepts to use instead of the conditional modes, such as random draws.
    """

    likelihood: MarginalLikelihood
    n_groups: int
    quadrature: int | None
    is_settled: bool
    pooled_loglik: float
    stand_ins: Intercepts | None = None

    has_groups: ClassVar[bool] = True

    @property
    def at_sd(self) -> int:
        """Where the standard deviation stands in `params`."""
        return int(self.layout.slices[RANDOM_SD].start)

    @property
    def sd(self) -> float:
        return float(self.params[self.at_sd])

    @property
    def has_lone_rows(self) -> bool:
        """Whether no group has more than one row."""
        return all(
            run.block.frequencies.sum() <= len(run.groups) == run.block.n_rows
            for run in self.likelihood.runs
        )

    @cached_property
    def free(self) -> Floats:
        free = super().free
        if not self.sd:
            free = np.delete(free, abs(free[self.at_sd]).argmax(), axis=1)
            free[self.at_sd] = 0
        return free

    @cached_property
    def intercepts(self) -> Intercepts:
        return self.stand_ins or Intercepts.at(self.params, self.likelihood, self.n_groups)

    def predictors(self, block: Block) -> dict[str, Floats]:
        eta = super().predictors(block)
        eta[MEAN] = eta[MEAN] + self.intercepts.values[codes_of(block)[0]]
        del eta[RANDOM_SD]
        return eta

    def scores(self, block: Block, inflation: Floats | None = None) -> Matrix:
        """Share each group's score among its rows. Only their sum over the group has a meaning."""
        assert inflation is None
        is_fitted = np.isfinite(self.predictors(block)[MEAN])
        return Matrix(self.intercepts.scores[:, codes_of(block)[0]] * is_fitted)

    def weighted_by(self, row_weights: RowWeights) -> Estimate:
        """Take the information of penalised least squares at the modes, given the sd and theta."""
        intercepts, fisher = self.intercepts.weighted_by(row_weights, self.params, self.likelihood)
        part, expected = self.layout.slices[MEAN], self.information.copy()
        expected[part], expected[:, part] = 0, 0
        expected[part, part] = fisher
        return replace(self, information=expected, stand_ins=intercepts)

    def group_gradient(self, block: Block) -> Floats:
        return self.intercepts.gradients[:, codes_of(block)[0]]

    def group_variance(self, block: Block) -> Floats:
        return self.intercepts.variances[codes_of(block)[0]]

    def group_totals(self, block: Block, slopes: Floats) -> Floats:
        width = self.n_groups - NEW
        codes = codes_of(block)[0] % width
        totals = [np.bincount(codes, row, width) for row in slopes]
        return np.array(totals, dtype=float).reshape(-1, width)

    def group_shift(self, totals: Floats) -> Floats:
        return totals @ self.intercepts.gradients.T

    def group_covariance(self, totals: Floats) -> Floats:
        return (totals * self.intercepts.variances) @ totals.T

    def redrawn(self, rng: np.random.Generator) -> RandomEstimate:
        draws = np.append(rng.normal(0, self.sd, self.n_groups + 1), 0)
        return replace(self, stand_ins=self.intercepts._replace(values=draws))

    def refit(
        self,
        data: Blocks,
        *,
        family: Family | None = None,
        start: Mapping[str, Floats] | None = None,
    ) -> RandomEstimate:
        family, stop = family or self.family, self.problem.stop
        return estimate_random(family, data, self.n_groups, self.quadrature, stop, start)

    def holding_sd(self, sd: float) -> RandomEstimate:
        """Return the maximum with the standard deviation held, for its profile."""
        likelihood, start = replace(self.likelihood), self.params[None].copy()
        start[0, self.at_sd] = sd
        others = np.delete(np.eye(self.layout.size - self.layout.ends_in_theta), self.at_sd, axis=1)
        objective = replace(self.problem.objective(), likelihood=likelihood, subspace=others)
        with np.errstate(all="ignore"), single_threaded_blas():
            best = global_maximum(self.problem, objective, start, scan=False)
        return replace(self, params=best.params[0], varying_loglik=float(best.loglik[0]))
