"""Separation: directions in which the coefficients can run off while the likelihood rises.

Under the log link these are the directions d with x'd = 0 wherever y > 0 and x'd <= 0 wherever
y = 0 (Correia, Guimarães and Zylkin, 2019). The rows with x'd < 0 are separated. They end with a
mean of zero, and the others are fitted as if they were alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting.rows import Block, Blocks
from negbin.fitting.safeguards.basis import Basis, find_basis
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property

# x'd counts as zero below this share of the terms that were summed to give it.
_CANCELLED = 1e-10
# Rows of unit length that agree to so many decimals are one constraint.
_DECIMALS = 10
# Just above the tolerance to which the linear program holds its constraints.
_SLACK = 1e-8


@dataclass(frozen=True)
class Separation:
    """The null space of the rows that remain, and the cone in it that leads to the supremum.

    Attributes
    ----------
    directions
        Shape (k, columns): a basis of that null space, without the aliased columns' part.
    pushed
        Shape (m, k): the distinct separated rows, projected on `directions`. Along any sequence
        that nears the supremum, each of these goes to minus infinity.
    """

    directions: Floats
    pushed: Floats

    def touches(self, matrix: Matrix) -> Mask:
        """Tell which rows have no finite linear predictor."""
        return np.asarray(_components(matrix, self.directions).any(axis=1))

    def limits(self, matrix: Matrix) -> Floats:
        """Return what each row's linear predictor gains: 0, an infinity, or NaN if either."""
        components = _components(matrix, self.directions)
        touched = components.any(axis=1)
        distinct, inverse = np.unique(components[touched], axis=0, return_inverse=True)
        limits = np.zeros(len(components))
        of_distinct = [self._limit(row) for row in distinct]
        limits[touched] = np.array(of_distinct)[inverse.ravel()]
        return limits

    @cached_property
    def coefficient_limits(self) -> Floats:
        """What each of the design's coefficients gains: 0, an infinity, or NaN."""
        return self.limits(Matrix(np.eye(self.directions.shape[1])))

    @cached_property
    def _known(self) -> frozenset[bytes]:
        return frozenset(row.tobytes() for row in self.pushed)

    def _limit(self, row: Floats) -> float:
        for sign in (1, -1):
            if (sign * row + 0.0).tobytes() in self._known:
                return -sign * np.inf
        return forced_limit(self.pushed, -row, _SLACK)


def find_separation(blocks: Blocks, basis: Basis) -> Separation | None:
    """Find all the separated rows, given a basis for the mean's design on every row."""
    positive = blocks.apply(lambda block: block.where(block.y[0] > 0))
    candidates = _null_space(find_basis(positive, MEAN), basis)
    if not len(candidates):
        return None
    rows = _distinct_components(blocks, candidates)
    escape = _escape_direction(rows)
    if escape is None:
        return None

    def remaining(block: Block) -> Block:
        return block.where(_components(block.matrices[MEAN], candidates) @ escape > -_SLACK / 2)

    directions = _null_space(find_basis(blocks.apply(remaining), MEAN), basis)
    return Separation(directions, _distinct_components(blocks, directions))


def _null_space(of_some_rows: Basis, of_all_rows: Basis) -> Floats:
    """Return the null space of some rows, less that of all the rows."""
    assert of_some_rows.null is not None
    return of_some_rows.null[of_all_rows.kept[~of_some_rows.kept]]


def _components(matrix: Matrix, directions: Floats) -> Floats:
    """Return each row's products with the directions, scaled to length one or exactly zero."""
    products = matrix.predict(directions).T
    sizes = abs(matrix).predict(abs(directions)).T
    products[abs(products) <= _CANCELLED * sizes] = 0
    lengths = np.linalg.norm(products, axis=1, keepdims=True)
    units: Floats = np.round(products / np.where(lengths > 0, lengths, 1), _DECIMALS)
    return units + 0.0  # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.


def _distinct_components(blocks: Blocks, directions: Floats) -> Floats:
    def of_block(block: Block) -> Floats:
        components = _components(block.matrices[MEAN], directions)
        return np.unique(components[components.any(axis=1) & (block.y[0] == 0)], axis=0)

    return blocks.reduce(of_block, lambda *pair: np.unique(np.vstack(pair), axis=0))


def _escape_direction(rows: Floats) -> Floats | None:
    """Return d with rows @ d <= 0 that makes as many as possible negative, if any can be."""
    # Where levels have only zeros, a step against the mean row frees every row. That spares the
    # import of a linear program, which takes longer than fitting thousands of responses.
    if len(rows) and (rows @ (centre := rows.mean(axis=0)) > _SLACK).all():
        return np.asarray(-centre)
    from scipy.optimize import linprog

    escape, stuck = np.zeros(rows.shape[1]), np.ones(len(rows), dtype=bool)
    # A sum of feasible directions is feasible, so each round need only free some more rows.
    while stuck.any():
        program = linprog(
            rows[stuck].sum(axis=0),
            A_ub=rows,
            b_ub=np.zeros(len(rows)),
            bounds=(-1, 1),
            options={"primal_feasibility_tolerance": _SLACK / 10},
        )
        if program.x is None:
            raise NegbinError(f"the check for separation failed: {program.message}")
        freed = stuck & (rows @ program.x < -_SLACK)
        if not freed.any():
            break
        escape, stuck = escape + program.x, stuck & ~freed
    return None if stuck.all() else escape


def forced_limit(rising: Floats, function: Floats, slack: float) -> float:
    """Return the infinity that `function` must reach while all of `rising` rise; NaN if neither.

    By Farkas's lemma, it must rise only if it is a positive sum of them, to within `slack`.
    """
    from scipy.optimize import nnls

    for sign in (1, -1) if len(rising) else ():
        if nnls(rising.T, sign * function)[1] < slack:
            return sign * np.inf
    return np.nan
