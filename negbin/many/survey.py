"""One pass that finds each response's size, and the rows that are separated in it.

Separation depends only on the span of the rows with y > 0, so it is sought once for each span.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from negbin.families import MEAN
from negbin.fitting import Block, MemoryBlocks
from negbin.fitting.problem import Problem
from negbin.fitting.safeguards.basis import is_well_conditioned
from negbin.fitting.safeguards.separation import Separation, find_separation
from negbin.many.panel import Panel, usable
from negbin.matrix import Floats, Indices, Mask, Matrix
from negbin.parallel import single_threaded_blas
from negbin.progress import tracked

# In an orthonormal basis, rows with less than this sum of squares may leave a direction open.
_OPEN = 1e-9
# A row is in a span, or plainly outside it, at these distances. Between them rounding could
# decide, so the response is fitted alone.
_INSIDE, _OUTSIDE = 1e-13, 1e-4
# Beside the information of a larger count, rounding would swamp a pin.
_LARGEST_PINNED = 1e8

COMPLETE, WITH_GAPS, ALONE, EMPTY = -1, -2, -3, -4
"""The kinds of response that have no `Pattern`. Any other kind is the position of its own."""


@dataclass(frozen=True)
class Pattern:
    """A separation, as the responses that share it need it.

    Attributes
    ----------
    separated
        The rows that end with a mean of zero.
    root
        R, for which the pin R'R fills in the directions that the other rows leave open.
    """

    separation: Separation
    separated: Mask
    root: Floats


@dataclass(frozen=True)
class Survey:
    """A panel, sorted into kinds.

    Attributes
    ----------
    shared
        The problem of a response that is positive in every row.
    columns
        Orthonormal columns that span the design, and are zero on the rows without weight.
    """

    panel: Panel
    shared: Problem
    columns: Matrix
    mean_count: Floats
    largest: Floats
    kind: Indices
    patterns: Mapping[int, Pattern]

    @classmethod
    def of(cls, panel: Panel) -> Survey:
        """Read every response once."""
        with np.errstate(all="ignore"), single_threaded_blas():
            ones = Block(np.ones((1, panel.matrix.n_rows)), {MEAN: panel.matrix}, {}, panel.weights)
            shared = Problem.from_blocks(panel.family, MemoryBlocks((ones,)), panel.stop)
            working = shared.bases[MEAN].apply(panel.matrix)
            columns = Matrix(np.linalg.qr((working.dense * usable(ones)).T)[0].T)
            mean_count, largest = np.zeros((2, len(panel)))
            kind = np.empty(len(panel), dtype=np.intp)
            spans: dict[bytes, int] = {}
            for members in panel.cut(np.arange(len(panel))):
                block = panel.block(members)
                known = usable(block)
                y = block.y if known.all() else np.where(known, block.y, 0)
                mean_count[members] = y.sum(axis=1) / np.maximum(1, known.sum(axis=1))
                largest[members] = y.max(axis=1)
                has_gaps = (known != usable(ones)).any(axis=1)
                kind[members] = _kinds(y > 0, has_gaps, columns, spans)
            if panel.family.link.is_bounded:  # Each has its own edge at which means are zero.
                kind[kind != EMPTY] = ALONE
            kind[(kind >= 0) & (largest > _LARGEST_PINNED)] = ALONE
            return cls(panel, shared, columns, mean_count, largest, kind, {})._with_patterns()

    def _with_patterns(self) -> Survey:
        """Seek separation in one response of each span."""
        basis, patterns = self.shared.bases[MEAN], {}
        working, gram = basis.apply(self.panel.matrix), self.shared.objective().metric[:-1, :-1]
        spans, firsts, inverse = np.unique(self.kind, return_index=True, return_inverse=True)
        for index in tracked(np.flatnonzero(spans >= 0), "separation"):
            block = self.panel.block(firsts[index : index + 1])
            known = usable(block)
            separation = find_separation(MemoryBlocks((block.where(known[0]),)), basis)
            if separation is None:
                spans[index] = COMPLETE
                continue
            separated, directions = separation.touches(self.panel.matrix), separation.directions
            directions = basis.working(directions)
            factor = np.linalg.cholesky(directions @ gram @ directions.T)
            root = np.linalg.solve(factor, directions @ gram) * np.sqrt(block.total(known)[0])
            rest = working.gram(block.weighted(1.0 * (known & ~separated)))
            if is_well_conditioned(rest + root.T @ root).all():
                patterns[int(spans[index])] = Pattern(separation, separated, root)
            else:
                spans[index] = ALONE
        return replace(self, kind=spans[inverse], patterns=patterns)

    def batches(self, among: Indices | None = None, repeats: int = 1) -> list[Indices]:
        """Return the responses that have a count, in batches with room for `repeats` of each."""
        members = np.arange(len(self.kind)) if among is None else among
        # Responses of like size need like numbers of steps, and have the same distinct counts.
        members = members[np.argsort(self.largest[members], stable=True)]
        kind = self.kind[members]
        return [
            *self.panel.cut(members[kind == COMPLETE], repeats),
            *self.panel.cut(members[(kind == WITH_GAPS) | (kind >= 0)], repeats),
            *members[kind == ALONE][:, None],
        ]


def _kinds(positive: Mask, has_gaps: Mask, columns: Matrix, spans: dict[bytes, int]) -> Indices:
    """Number the responses whose positive rows lack full rank by the rows outside their span."""
    counted = positive.any(axis=1)
    kinds = np.where(counted, np.where(has_gaps, WITH_GAPS, COMPLETE), EMPTY)
    suspects = np.flatnonzero(counted & ~positive.all(axis=1))
    if not len(suspects) or not columns.n_columns:
        return kinds
    grams = columns.gram(positive[suspects].astype(float))
    singular = np.linalg.eigvalsh(grams)[:, 0] < _OPEN
    values, vectors = np.linalg.eigh(grams[singular])
    distance = np.linalg.norm((vectors * (values < _OPEN)[:, None]).mT @ columns.dense, axis=1)
    outside, suspects = distance > _INSIDE, suspects[singular]
    is_unsure = (outside & (distance < _OUTSIDE)).any(axis=1) | has_gaps[suspects]
    numbers = [spans.setdefault(row.tobytes(), len(spans)) for row in np.packbits(outside, axis=1)]
    kinds[suspects] = np.where(is_unsure, ALONE, numbers)
    return kinds
