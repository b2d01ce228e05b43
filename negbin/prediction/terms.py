"""Predictions of each term's part of a linear predictor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from negbin.errors import UndefinedError
from negbin.fitting import Block
from negbin.inference.fitted import Fitted
from negbin.inference.term_parts import TermPart, smooth_parts, term_part
from negbin.inference.wald import critical_t
from negbin.matrix import Floats
from negbin.model.rows import NewRows


@dataclass(frozen=True, eq=False)
class TermPredictions:
    """What ``get_prediction(which="terms")`` returns. Each result has a column for each term."""

    _parts: list[TermPart] = field(repr=False)
    _rows: NewRows = field(repr=False)
    _df: float = field(repr=False)

    @classmethod
    def from_fit(cls, fit: Fitted, rows: NewRows) -> TermPredictions:
        """Take the terms that have coefficients, and then the smooths."""
        specs = fit.model.specs
        parts = [
            term_part(fit, t.label, name, t.columns) for name in specs for t in specs[name].terms
        ]
        parts += [part for _, part in smooth_parts(fit)]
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
