"""The rank of the absorbed terms' dummies D, and the null space of their effects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr
from scipy.sparse import csc_array, csr_array, hstack

from negbin.errors import DataError
from negbin.families import MEAN
from negbin.fitting.effects.system import Elimination, System
from negbin.fitting.effects.terms import TermMatrix
from negbin.matrix import Floats, Indices, Mask
from negbin.parallel import cached_property

# Random vectors are projected on the null space, with a few more of them than it has dimensions.
_FIRST_PROBES = 6
_SPARE_PROBES = 4
_MOST_PROBE_CELLS = 10**8
# Up to so many dependences between pairs of factors, in so many numbers, are handled densely.
_MOST_COARSE, _MOST_KNOWN_CELLS = 1_000, 3 * 10**7
# Far below the least curvature of any connected design, and far above rounding.
_RIDGE = 1e-11
_PROBE_TOLERANCES = (1e-11, 1e-2)
# A probe keeps a length of about 1 in each null direction, and under 1e-6 in any other.
_SURVIVED = 1e-3
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Span:
    """The dummies on the rows that `weights` gives a 1.

    Attributes
    ----------
    free, held
        Levels whose dummies are a basis, and the others, whose effects need not move.
    null
        Shape (levels, held levels): a basis of the effects with D a = 0, each 1 at its own level.
    """

    elimination: Elimination
    weights: Floats
    free: Mask
    held: Indices
    null: csc_array[np.float64]

    @classmethod
    def from_rows(cls, elimination: Elimination, chosen: Mask) -> Span:
        """Find the span on some rows. In each connected set, a later factor's first level is held.

        Connected sets settle the rank of one or two factors. More can have other dependences.
        """
        dummies, weights = elimination.pattern.matrix, chosen.astype(float)
        counts = dummies.sums(weights)
        codes = [rows.codes if chosen.all() else rows.codes[chosen] for rows in dummies.rows]
        unused = np.flatnonzero(counts[dummies.slices[0]] == 0)
        held = [unused]
        null = [_columns(unused, np.arange(len(unused)), 1.0, (dummies.size, len(unused)))]
        spare = []
        for later in range(1, len(codes)):
            options = (_connected_sets(dummies, codes, earlier, later) for earlier in range(later))
            (levels, shifts), *others = sorted(options, key=lambda option: -len(option[0]))
            held, null = [*held, levels], [*null, shifts]
            spare += [shifts for _, shifts in others]
        free = np.ones(dummies.size, dtype=bool)
        free[np.concatenate(held)] = False
        span = cls(elimination, weights, free, np.concatenate(held), csc_array(hstack(null)))
        if not spare:
            return span
        # The other pairs of factors show more dependences, which then need not be probed for.
        known = csc_array(hstack([*null[1:], *spare]))
        if known.shape[1] <= _MOST_COARSE and known.shape[1] * dummies.size <= _MOST_KNOWN_CELLS:
            span = replace(span, elimination=replace(elimination, coarse=known))
            span = span._holding(span.normalised(hstack(spare).toarray()))
        return span._holding(_other_dependences(span.elimination, weights, counts, span.free))

    def _holding(self, dependences: Floats) -> Span:
        """Hold a level for each dimension that some dependences among the free levels have."""
        values, vectors = np.linalg.eigh(dependences.T @ dependences)
        if not (is_new := values > _SURVIVED**2).any():
            return self
        null = dependences @ (vectors[:, is_new] / np.sqrt(values[is_new]))
        held = qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]].astype(np.intp)
        null, free = null @ np.linalg.inv(null[held]), self.free.copy()
        free[held] = False
        both = csc_array(hstack([self.null, csc_array(np.where(abs(null) > _ROUNDING, null, 0))]))
        return replace(self, free=free, held=np.append(self.held, held), null=both)

    @property
    def dummies(self) -> TermMatrix:
        return self.elimination.pattern.matrix

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.free))

    def normalised(self, effects: Floats) -> Floats:
        """Return the effects that give each row the same sum, and are zero at the held levels."""
        from scipy.sparse.linalg import spsolve

        if not len(self.held):
            return effects
        shifts = spsolve(csc_array(self.null[self.held]), effects[self.held])
        moved = effects - self.null @ shifts.reshape(effects[self.held].shape)
        return np.where(self.free, moved.T, 0.0).T

    def regress(self, columns: Floats, tolerance: float) -> Floats:
        """Return the effects that best fit columns of shape (rows, columns) on the chosen rows."""
        return self._system.solve(self.dummies.sums(columns * self.weights[:, None]), tolerance)

    @cached_property
    def _system(self) -> System:
        return _factor(self.elimination, self.weights, self.free)


def _factor(
    elimination: Elimination, weights: Floats, free: Mask, least_diagonal: Floats | None = None
) -> System:
    return elimination.factor(
        elimination.pattern.gram({(MEAN, MEAN): weights}), free, least_diagonal
    )


def _connected_sets(
    dummies: TermMatrix, codes: Sequence[Indices], earlier: int, later: int
) -> tuple[Indices, csc_array[np.float64]]:
    """Return the later factor's first level in each set that the rows of two factors connect.

    Also return each set's shift: up for the later factor's levels, and down for the earlier's.
    """
    from scipy.sparse.csgraph import connected_components

    ups, downs = (np.arange(dummies.size)[dummies.slices[k]] for k in (later, earlier))
    size = len(ups) + len(downs)
    edges = (codes[earlier] + len(ups), codes[later])
    graph = csr_array((np.ones(len(edges[0])), edges), shape=(size, size))
    count, labels = connected_components(graph, connection="weak")
    sets, firsts = np.unique(labels[: len(ups)], return_index=True)
    signs = np.repeat([1.0, -1.0], [len(ups), len(downs)])
    levels, shape = np.concatenate([ups, downs]), (dummies.size, count)
    shifts = _columns(levels, labels.astype(np.intp), signs, shape)
    return ups[firsts], shifts[:, sets]


def _other_dependences(
    elimination: Elimination, weights: Floats, counts: Floats, free: Mask
) -> Floats:
    """Return a basis of the dependences that are left among the free levels.

    Regressing D z on D, under a slight ridge, recovers all of z but its part in the null space.
    """
    dummies, rng = elimination.pattern.matrix, np.random.default_rng(0)
    system = _factor(elimination, weights, free, counts * (1 + _RIDGE))

    def survivor(probes: Floats) -> Floats:
        for tolerance in _PROBE_TOLERANCES:
            sides = dummies.sums(weights[:, None] * dummies.spread(probes))
            probes = probes - system.solve(sides, tolerance)
            if np.linalg.norm(probes) < _SURVIVED:
                break
        return probes

    found, batches = np.empty((len(free), 0)), 1
    while found.size * 2 <= _MOST_PROBE_CELLS:
        draws = (rng.normal(size=(len(free), _FIRST_PROBES)) for _ in range(batches))
        found = np.hstack([found, *(survivor(free[:, None] * draw) for draw in draws)])
        vectors, lengths, _ = np.linalg.svd(found, full_matrices=False)
        null = vectors[:, lengths > _SURVIVED]
        if null.shape[1] <= found.shape[1] - _SPARE_PROBES:
            return null
        batches = found.shape[1] // _FIRST_PROBES
    raise DataError(
        f"the absorbed factors depend on each other in over {found.shape[1] - _SPARE_PROBES} ways "
        "that no two of them explain; absorb fewer factors, or drop the levels with very few rows"
    )


def _columns(
    levels: Indices, columns: Indices, values: Floats | float, shape: tuple[int, int]
) -> csc_array[np.float64]:
    return csc_array((values * np.ones(len(levels)), (levels, columns)), shape=shape)
