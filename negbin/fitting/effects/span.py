"""The rank of the absorbed terms' dummies D, and the null space of their effects.

Connected sets settle both for one or two factors (Abowd, Creecy and Kramarz, 2002). More factors
can depend on each other in other ways, which random vectors reveal.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy.linalg import qr
from scipy.sparse import csr_array, hstack

from negbin.errors import DataError
from negbin.families import MEAN
from negbin.fitting.effects.pattern import Pattern, Tables
from negbin.fitting.effects.schur import squared
from negbin.fitting.effects.system import Elimination, NullSpace, System
from negbin.fitting.effects.terms import TermMatrix
from negbin.matrix import Floats, Indices, Mask, Matrix
from negbin.parallel import cached_property

# Random vectors are projected on the null space, with a few more of them than it has dimensions.
_SPARE_PROBES = 4
_MOST_PROBE_CELLS = 10**8
# Up to so many dependences between pairs of factors are tried before any random vector.
_MOST_CANDIDATES = 1_000
# Far below the least curvature of any connected design, and far above rounding.
_RIDGE = 1e-11
_PROBE_TOLERANCES = (1e-11, 1e-2)
# A probe keeps a length of about 1 in each null direction, and under `_ROUNDING` in any other.
_SURVIVED, _ROUNDING = 1e-3, 1e-6


@dataclass(frozen=True)
class Span:
    """The dummies on the rows that `weights` gives a 1.

    Attributes
    ----------
    elimination
        How their equations are solved, under any weights. It knows the null space.
    gram
        D'D.
    sets
        For each pair of factors, in both orders, the connected set of each of the first's levels.
    """

    elimination: Elimination
    weights: Floats
    gram: Tables
    sets: dict[tuple[int, int], Indices]

    @classmethod
    def from_rows(cls, dummies: TermMatrix, chosen: Mask | None = None) -> Span:
        """Find the span on the chosen rows, or on all."""
        pattern = Pattern.from_matrix(dummies)
        weights = np.ones(dummies.n_rows) if chosen is None else chosen.astype(float)
        gram = pattern.gram({(MEAN, MEAN): weights})
        unused = np.r_[pattern.parts[0].at][gram[0, 0].ravel() == 0]
        null = NullSpace(unused, _columns(unused, np.arange(len(unused)), 1.0, dummies.size))
        span = cls(Elimination(pattern, null), weights, gram, _connected_sets(pattern, gram))
        order, spare = [next(iter(part.members)) for part in pattern.parts], list[Any]()
        for place in range(1, len(order)):
            best, *others = span._shifts(order[place], order[:place])
            span, spare = span._holding(*best), [*spare, *(shifts for _, shifts in others)]
        if not spare:
            return span
        candidates = span.null.normalised(hstack(spare, format="csr"))
        if candidates.shape[1] <= min(_MOST_CANDIDATES, _MOST_PROBE_CELLS / dummies.size):
            span = span._holding_independent(candidates)
        return span._holding_independent(span._other_dependences())

    @property
    def dummies(self) -> TermMatrix:
        return self.elimination.pattern.matrix

    @property
    def null(self) -> NullSpace:
        assert self.elimination.null is not None
        return self.elimination.null

    @property
    def rank(self) -> int:
        return self.dummies.size - len(self.null.held)

    @cached_property
    def free(self) -> Mask:
        """Levels whose dummies are a basis. The effects of the others need not move."""
        free = np.ones(self.dummies.size, dtype=bool)
        free[self.null.held] = False
        return free

    def normalised(self, effects: Floats) -> Floats:
        """Return the same effects, with each later factor's first level in each set at zero."""
        effects = self.null.normalised(effects)
        for later in range(len(self.dummies.terms) - 1, 0, -1):
            effects = self._shifts(later, range(later))[0].normalised(effects)
        return np.asarray(effects)

    def regress(self, columns: Matrix, tolerance: float) -> Floats:
        """Return the effects that best fit each of some columns on the chosen rows."""
        return self._system.solve(self.dummies.cross(columns, self.weights), tolerance)

    def weighted(self, weights: Floats) -> System:
        """Return D'WD, ready to solve, for weights that are positive on the chosen rows."""
        gram = self.elimination.pattern.gram({(MEAN, MEAN): weights})
        return self.elimination.factor(gram, self.free)

    @cached_property
    def _system(self) -> System:
        """D'D under a slight ridge, which lets it be solved while some dependences are unknown."""
        least = self.dummies.sums(self.weights) * (1 + _RIDGE)
        return self.elimination.factor(self.gram, self.free, least_diagonal=least)

    def _shifts(self, later: int, earlier: Iterable[int]) -> list[NullSpace]:
        """Return the dependences of one factor with each of some others, the most numerous first.

        In each connected set, the one factor's effects can all rise as the other's fall.
        """
        dummies, found = self.dummies, []
        ups = np.r_[dummies.slices[later]]
        for other in earlier:
            sets, firsts = np.unique(self.sets[later, other], return_index=True)
            labels = np.concatenate([self.sets[later, other], self.sets[other, later]])
            signs = np.repeat([1.0, -1.0], [len(ups), len(labels) - len(ups)])
            shifts = _columns(np.r_[ups, dummies.slices[other]], labels, signs, dummies.size)
            found.append(NullSpace(ups[firsts], shifts[:, sets]))
        return sorted(found, key=lambda null: -len(null.held))

    def _holding(self, levels: Indices, dependences: Any) -> Span:
        """Add to the null space some dependences, each of which is 1 at its own level."""
        new = NullSpace(levels, self.null.normalised(dependences))
        basis = hstack([new.normalised(self.null.basis), new.basis], format="csr")
        null = NullSpace(np.append(self.null.held, levels), basis)
        return replace(self, elimination=replace(self.elimination, null=null))

    def _holding_independent(self, dependences: Any) -> Span:
        """Hold a level for each dimension that some dependences among the free levels have."""
        values, vectors = np.linalg.eigh(squared(dependences))
        if not (is_new := values > _SURVIVED**2).any():
            return self
        null = dependences @ (vectors[:, is_new] / np.sqrt(values[is_new]))
        rest = self.elimination.rest
        held = rest[qr(null[rest].T, mode="r", pivoting=True)[1][: null.shape[1]]]
        null = null @ np.linalg.inv(null[held])
        null[held] = np.eye(len(held))
        return self._holding(held, csr_array(np.where(abs(null) > _ROUNDING, null, 0)))

    def _other_dependences(self) -> Floats:
        """Return a basis of the dependences that are left among the free levels.

        Regressing D z on D recovers all of z but its part in the null space.
        """
        rng = np.random.default_rng(0)

        def survivors(count: int) -> Floats:
            probes = self.free[:, None] * rng.normal(size=(len(self.free), count))
            for tolerance in _PROBE_TOLERANCES:
                if np.linalg.norm(probes) > _ROUNDING:
                    probes -= self.regress(Matrix(self.dummies.spread(probes).T), tolerance)
            return probes

        if np.linalg.norm(found := survivors(1)) < _ROUNDING:
            return found[:, :0]
        while found.size * 2 <= _MOST_PROBE_CELLS:
            more = (survivors(_SPARE_PROBES + 1) for _ in range(0, found.shape[1], _SPARE_PROBES))
            found = np.hstack([found, *more])
            vectors, lengths, _ = np.linalg.svd(found, full_matrices=False)
            null = vectors[:, lengths > _SURVIVED]
            if null.shape[1] <= found.shape[1] - _SPARE_PROBES:
                return null
        raise DataError(
            f"the absorbed factors depend on each other in over {found.shape[1] - _SPARE_PROBES} "
            "ways that no two of them explain; absorb fewer factors, or drop the levels with very "
            "few rows"
        )


def _connected_sets(pattern: Pattern, gram: Tables) -> dict[tuple[int, int], Indices]:
    """Label the sets of levels that the rows of each two factors connect."""
    from scipy.sparse.csgraph import connected_components

    sets: dict[tuple[int, int], Any] = {}
    for a, b in combinations(range(len(pattern.parts)), 2):
        first, second, cells = pattern.parts[a], pattern.parts[b], pattern.cells[a, b]
        met, size = np.flatnonzero(gram[a, b]), first.size + second.size
        starts = np.searchsorted(cells.down[met], np.arange(size + 1))
        edges = np.ones(len(met)), first.size + cells.across[met], starts
        labels = connected_components(csr_array(edges, shape=(size, size)))[1]
        (i,), (j,) = first.members, second.members
        sets[i, j], sets[j, i] = np.split(labels, [first.size])
    return sets


def _columns(levels: Indices, columns: Indices, values: Floats | float, size: int) -> Any:
    shape = (size, columns.max(initial=-1) + 1)
    return csr_array((values * np.ones(len(levels)), (levels, columns)), shape=shape)
