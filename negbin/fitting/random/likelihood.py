"""The marginal likelihood: the sum over groups of the log of each one's integral."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from negbin.families import MEAN, Family
from negbin.fitting.likelihood import Expansion, Layout
from negbin.fitting.random.modes import Integrand
from negbin.fitting.random.quadrature import Groups, integrate
from negbin.fitting.random.runs import RANDOM_SD, Run
from negbin.fitting.rows import Blocks, MemoryBlocks, add
from negbin.matrix import Floats, Indices
from negbin.parallel import fold


@dataclass(eq=False)
class MarginalLikelihood:
    """A `Likelihood` of one response. Each search for the modes starts from the `last`."""

    family: Family
    runs: Sequence[Run]
    layout: Layout
    nodes: int
    last: tuple[Floats, list[Groups]] | None = field(default=None, repr=False)

    def expand(self, params: Floats) -> Expansion:
        return Expansion.joined(self.integrate(point)[0] for point in params)

    def responses(self, members: Indices) -> MarginalLikelihood:
        return self

    def integrate(self, params: Floats) -> tuple[Expansion, list[Groups]]:
        """Make one pass. Return the expansion, and what it tells of each run's groups."""

        def of_run(task: tuple[Run, Floats]) -> tuple[Floats, Floats, Floats, list[Groups]]:
            run, start = task
            integrand = Integrand(self.family, run, self.layout.predictors(run.block, params[None]))
            sums, groups = integrate(integrand, self.layout, self.nodes, start)
            return *sums, [groups]

        tasks = list(zip(self.runs, self._starts(params), strict=True))
        loglik, score, information, groups = fold(of_run, tasks, add)
        if np.isfinite(loglik[0]):
            self.last = params, groups
        return Expansion(loglik, score, information), groups

    def conditional_rows(self, params: Floats) -> Blocks:
        """Return the rows with the last intercepts as an offset."""
        if self.last is None:
            return MemoryBlocks(tuple(run.block for run in self.runs))
        sd, blocks = self.last[0][self.layout.slices[RANDOM_SD]], []
        for run, groups in zip(self.runs, self.last[1], strict=True):
            offset = run.block.offsets.get(MEAN, 0) + run.spread(sd * groups.modes)[None]
            blocks.append(replace(run.block, offsets={**run.block.offsets, MEAN: offset}))
        return MemoryBlocks(tuple(blocks))

    def _starts(self, params: Floats) -> list[Floats]:
        if self.last is None:
            return [np.zeros(len(run.groups)) for run in self.runs]
        # The modes follow the parameters in a straight line for a short way only.
        change = np.nan_to_num(params - self.last[0]).clip(-1, 1)
        return [groups.modes + (change @ groups.drifts).clip(-1, 1) for groups in self.last[1]]
