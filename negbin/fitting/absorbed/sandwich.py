"""A sandwich for the effects, (D'WD)^-1 M (D'WD)^-1, which is too large to write out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, vstack

from negbin.fitting.absorbed.factors import Factors
from negbin.fitting.absorbed.normal import CELLS, Normal
from negbin.matrix import Floats, slices_of
from negbin.parallel import cached_property

# Clusters that meet about this many levels or fewer are multiplied out.
_PRODUCTS_TO_FORM = 30


@dataclass(frozen=True)
class Sandwich:
    """The robust counterpart of `normal`'s inverse. Its meat is M = left' right."""

    normal: Normal
    left: Any
    right: Any

    @classmethod
    def of(cls, normal: Normal, parts: list[tuple[float, Any]]) -> Sandwich:
        """Take for M the sum of factor * R'R, where R has each cluster's score in each level.

        With small clusters R'R is about as sparse as D'WD. With large ones R is the smaller.
        """
        pairs = []
        for factor, scores in parts:
            products = np.square(np.diff(scores.indptr), dtype=float).sum()
            if products <= _PRODUCTS_TO_FORM * scores.nnz:
                pairs.append((eye_array(scores.shape[1]), factor * (scores.T @ scores)))
            else:
                pairs.append((scores, factor * scores))
        left, right = (csr_array(vstack(side)) for side in zip(*pairs, strict=True))
        return cls(normal, left, right)

    def covariance(self, totals: Floats) -> Floats:
        """Return the covariance of the sums of effects that the rows of `totals` describe."""
        solved = self.normal.solve(totals.T)
        return np.asarray((self.left @ solved).T @ (self.right @ solved))

    def variances(self, rows: Factors) -> Floats:
        """Return the variance of d'a for each of some rows d of dummies.

        (D'WD)^-1 d is e + T v: e is the row's level of the largest factor over its weight, and v
        solves the equations in the Schur complement S.
        """
        normal = self.normal
        normal.check_rows(rows.n_rows)
        if not normal.is_invertible:
            return self._solved_variances(rows)
        variances = np.zeros(rows.n_rows)
        for run, own, sides in normal.eliminated(rows):
            variances[run] = own.power(2) @ self._diagonal
            if sides.shape[1]:
                by_largest, by_rest, among_rest = self._reduced
                met = np.unique(own.indices)
                mixed = own[:, met] @ (by_largest[met] @ by_rest) * (sides @ normal.schur_inverse)
                variances[run] += 2 * mixed.sum(axis=1) + (sides * (sides @ among_rest)).sum(axis=1)
        return variances

    def _solved_variances(self, rows: Factors) -> Floats:
        variances = np.zeros(rows.n_rows)
        for run in slices_of(rows.n_rows, max(1, CELLS // max(self.left.shape))):
            solved = self.normal.solve(rows.dummies[run].toarray().T)
            variances[run] = ((self.left @ solved) * (self.right @ solved)).sum(axis=0)
        return variances

    @cached_property
    def _diagonal(self) -> Floats:
        """The diagonal of M for the largest factor."""
        return np.asarray((self.left * self.right).sum(axis=0)[self.normal.factors.largest])

    @cached_property
    def _reduced(self) -> tuple[Any, Any, Floats]:
        """Two factors of the largest factor's rows of M T, and S^-1 T'M T S^-1."""
        normal, factors = self.normal, self.normal.factors
        means = diags_array(normal.inverse) @ csr_array(normal.between)
        left, right = (
            side[:, factors.rest] - side[:, factors.largest] @ means
            for side in (self.left, self.right)
        )
        among_rest = normal.schur_inverse @ (left.T @ right).toarray() @ normal.schur_inverse
        return csr_array(self.left[:, factors.largest].T), right, among_rest
