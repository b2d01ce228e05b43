"""The fitted effects: what they add to any row, and how uncertain that is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from negbin.families import MEAN
from negbin.fitting.absorbed.factors import Factors
from negbin.fitting.absorbed.normal import Normal
from negbin.fitting.absorbed.sandwich import Sandwich
from negbin.fitting.absorbed.screening import ScreenedPanel
from negbin.fitting.groups import TYPICAL, codes_of
from negbin.fitting.likelihood import Layout
from negbin.fitting.rows import Block
from negbin.fitting.safeguards.basis import Basis, in_bases
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property


@dataclass(frozen=True)
class Effects:
    """The effects at a maximum. A typical row has their mean over the fitted rows.

    Attributes
    ----------
    values
        What each level adds to X b. A level that is held, or has only zeros, adds nothing.
    loadings
        Shape (levels, parameters): minus the derivative of `values` in the working parameters.
    normal
        The equations whose inverse is the covariance of `values`, were the parameters known.
    """

    screened: ScreenedPanel
    bases: Mapping[str, Basis]
    layout: Layout
    params: Floats
    values: Floats
    loadings: Floats
    normal: Normal

    def working(self, block: Block) -> Block:
        """Return rows with columns less what the effects explain, and the effects as an offset."""
        block, part = in_bases(self.bases, block), self.layout.slices[MEAN]
        explained = self.spread(block, self.loadings[:, part])
        columns = np.subtract(block.matrices[MEAN].to_numpy().T, explained.T, order="C")
        offset = self.spread(block, self.values) + explained @ self.params[part]
        return replace(
            block,
            matrices={**block.matrices, MEAN: Matrix(columns)},
            offsets={**block.offsets, MEAN: block.offsets.get(MEAN, 0) + offset[None]},
        )

    def limits(self, block: Block) -> Floats:
        """Return what each row's predictor gains: 0, minus infinity, or NaN if it is unsettled."""
        witness = self.screened.witness
        moves = block.matrices[MEAN].predict(witness.coefficients[None])[0]
        limits = witness.limits(moves + self.spread(block, witness.effects))
        limits[self._is_in_empty_group(block)] = -np.inf
        return limits

    def is_separated(self, block: Block) -> Mask:
        """Tell which rows have a mean of zero, although none of their groups has only zeros."""
        return np.isneginf(self.limits(block)) & ~self._is_in_empty_group(block)

    def aliased_shares(self, block: Block) -> Floats:
        """Return what the effects explain of each aliased combination of the rows' columns."""
        within, matrix = self.screened.within, block.matrices[MEAN]
        columns = matrix.to_numpy() - self.spread(block, within.loadings)
        moves = within.moves(columns, within.null).T * ~self._is_in_empty_group(block)
        return np.asarray(matrix.predict(within.null) - moves)

    @cached_property
    def other_loadings(self) -> Floats:
        """The loadings of the parameters that `working` does not account for, such as theta."""
        loadings = self.loadings.copy()
        loadings[:, self.layout.slices[MEAN]] = 0
        return loadings

    def spread(self, block: Block, values: Floats) -> Floats:
        """Return the sum of each row's levels' values, which run along the first axis."""
        factors, is_typical = self._factors(block)
        spread = factors.spread(values)
        if is_typical.any():
            spread[is_typical] = self._shares @ values
        return spread

    def totals(self, block: Block, slopes: Floats) -> Floats:
        """Return the sums of `slopes` over each level's rows, which run along the last axis."""
        factors, is_typical = self._factors(block)
        totals = factors.sums(np.where(is_typical, 0, slopes).T).T
        return np.asarray(totals + np.outer(slopes[:, is_typical].sum(axis=1), self._shares))

    def variances(self, block: Block, errors: Normal | Sandwich) -> Floats:
        """Return the variance of each row's effects, were the parameters known."""
        factors, is_typical = self._factors(block)
        variances = np.zeros(block.n_rows) if is_typical.all() else errors.variances(factors)
        if is_typical.any():
            variances[is_typical] = errors.covariance(self._shares[None])[0]
        return variances

    def dummies(self, block: Block) -> csr_array[np.float64]:
        """Return D for some fitted rows."""
        return self._factors(block)[0].dummies

    def _is_in_empty_group(self, block: Block) -> Mask:
        return self.spread(block, self.screened.is_empty.astype(float)) > 0

    def _factors(self, block: Block) -> tuple[Factors, Mask]:
        codes = codes_of(block)
        factors = Factors([np.maximum(each, 0) for each in codes], self.screened.sizes)
        return factors, codes[0] == TYPICAL

    @cached_property
    def _shares(self) -> Floats:
        frequencies = self.screened.rows.frequencies
        return self.normal.factors.sums(frequencies / frequencies.sum())
