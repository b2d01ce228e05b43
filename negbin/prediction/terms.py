"""Each term's part of a linear predictor, with its errors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from negbin.errors import UndefinedError
from negbin.fitting import Block
from negbin.formula.smooths import Smooth
from negbin.inference.fitted import Fitted
from negbin.inference.leverage import row_products
from negbin.inference.wald import critical_t, errors_from
from negbin.matrix import Floats, Mask, Matrix
from negbin.model.rows import NewRows
from negbin.prediction.delta import DeltaMethod, Linearised


@dataclass(frozen=True)
class TermPart:
    """What one term adds to its predictor: its columns times some coefficients.

    Attributes
    ----------
    columns
        Which of the predictor's design columns are its.
    index
        For a smooth, the place of its penalised columns among a block's terms.
    is_infinite
        Which of the coefficients have no finite estimate.
    """

    label: str
    predictor: str
    columns: Mask
    index: int | None
    coefficients: Floats
    covariance: Floats
    is_infinite: Mask

    def design(self, block: Block) -> Matrix:
        """Return its columns for some rows."""
        own = block.matrices[self.predictor].select(self.columns)
        return own if self.index is None else own.beside([block.terms[self.index].columns])

    def values(self, design: Matrix) -> Floats:
        """Return the part in each row, and its standard error."""
        errors = errors_from(row_products(design, self.covariance, design))
        is_open = abs(design).predict(self.is_infinite[None] * 1.0) > 0
        return np.where(is_open, np.nan, [design.predict(self.coefficients[None])[0], errors])


def _part(
    delta: DeltaMethod, label: str, predictor: str, at: slice, index: int | None = None
) -> TermPart:
    estimate, jacobian = delta.estimate, delta.estimate.jacobian(predictor)
    columns = np.zeros(len(jacobian), dtype=bool)
    columns[at] = True
    values, gradient = estimate.start[predictor][at], jacobian[at]
    totals = gradient[:, :0]
    if (effects := estimate.effects) and index is not None:
        values = np.append(values, effects.modes(index))
        totals = np.zeros((len(values), len(effects.u)))
        totals[len(gradient) :, effects.slices[index]] = np.eye(effects.terms[index].width)
        gradient = np.vstack([gradient, effects.shift(totals[len(gradient) :])])
    covariance = delta.covariance(Linearised(values, gradient, totals, gradient[:, :0]))
    is_infinite = estimate.is_separated(predictor)[at]
    is_infinite = np.pad(is_infinite, (0, len(values) - len(is_infinite)))
    label = delta.fit.model.prefix(predictor) + label
    return TermPart(label, predictor, columns, index, values, covariance, is_infinite)


def smooth_parts(delta: DeltaMethod) -> Iterator[tuple[Smooth, TermPart]]:
    """Give each smooth with its part."""
    effects, smooths = delta.estimate.effects, delta.fit.model.grouping.smooths
    for index, (name, smooth) in zip(effects.smooths if effects else (), smooths, strict=True):
        yield smooth, _part(delta, smooth.label, name, smooth.null_columns, index)


@dataclass(frozen=True, eq=False)
class TermPredictions:
    """What ``get_prediction(which="terms")`` returns. Each result has a column for each term."""

    _parts: list[TermPart] = field(repr=False)
    _rows: NewRows = field(repr=False)
    _df: float = field(repr=False)

    @classmethod
    def from_fit(cls, fit: Fitted, rows: NewRows) -> TermPredictions:
        """Take the terms that have coefficients, and then the smooths."""
        delta, specs = DeltaMethod.from_fit(fit), fit.model.specs
        parts = [
            _part(delta, t.label, name, t.columns) for name in specs for t in specs[name].terms
        ]
        parts += [part for _, part in smooth_parts(delta)]
        if not parts:
            raise UndefinedError("the model has no terms beside its intercept; use which='link'")
        return cls(parts, rows, fewest_df(fit))

    @property
    def predicted(self) -> Any:
        """What each term adds to its linear predictor."""
        return self._frame([[1, 0]])

    @property
    def se(self) -> Any:
        """The standard errors."""
        return self._frame([[0, 1]])

    def conf_int(self, alpha: float = 0.05) -> Any:
        """Return the lower limits under the heading 0, and the upper ones under 1."""
        reach = critical_t(alpha, self._df)
        return self._frame([[1, -reach], [1, reach]], [0, 1])

    def summary_frame(self, alpha: float = 0.05) -> Any:
        """Return ``predicted``, ``se``, ``ci_lower`` and ``ci_upper``, each for every term."""
        reach, names = critical_t(alpha, self._df), ["predicted", "se", "ci_lower", "ci_upper"]
        return self._frame([[1, 0], [0, 1], [1, -reach], [1, reach]], names)

    def _frame(self, combinations: Any, headings: Any = None) -> Any:
        """Return combinations of each term's value and standard error."""

        def of_block(block: Block) -> Floats:
            found = np.array([part.values(part.design(block)) for part in self._parts])
            return np.concatenate(np.tensordot(combinations, found, (1, 1)))

        labels: Any = [part.label for part in self._parts]
        labels = labels if headings is None else [(h, name) for h in headings for name in labels]
        return self._rows.by_row(of_block, labels)


def fewest_df(fit: Fitted) -> float:
    """Return degrees of freedom that are safe for any combination of a term's coefficients."""
    return fit.covariance.fixed_df or float(np.fmin.reduce(fit.df, initial=np.inf))
