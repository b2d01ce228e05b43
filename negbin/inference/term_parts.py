"""Each term's part of a linear predictor, with its covariance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from negbin.fitting import Block
from negbin.formula.smooths import Smooth
from negbin.inference.fitted import Fitted, effect_errors, informed_estimate, remembered
from negbin.inference.group_errors import GroupErrors
from negbin.inference.leverage import row_products
from negbin.inference.smooth_errors import mean_level_variance
from negbin.inference.wald import errors_from
from negbin.matrix import Floats, Mask, Matrix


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
    level_variance
        What its band adds for the predictor's mean level.
    """

    label: str
    predictor: str
    columns: Mask
    index: int | None
    coefficients: Floats
    covariance: Floats
    is_infinite: Mask
    level_variance: float = 0.0

    def design(self, block: Block) -> Matrix:
        """Return its columns for some rows."""
        own = block.matrices[self.predictor].select(self.columns)
        return own if self.index is None else own.beside([block.terms[self.index].columns])

    def values(self, design: Matrix) -> Floats:
        """Return the part in each row, and its standard error."""
        variances = row_products(design, self.covariance, design)
        errors = errors_from(variances + self.level_variance * (variances != 0))
        is_open = abs(design).predict(self.is_infinite[None] * 1.0) > 0
        return np.where(is_open, np.nan, [design.predict(self.coefficients[None])[0], errors])


def term_part(
    fit: Fitted,
    label: str,
    predictor: str,
    at: slice,
    index: int | None = None,
    errors: GroupErrors | None = None,
) -> TermPart:
    """Return the part of some design columns, and of any smooth whose null space they are."""
    estimate = informed_estimate(fit) if fit.estimate.effects else fit.estimate
    jacobian = estimate.jacobian(predictor)
    columns = np.zeros(len(jacobian), dtype=bool)
    columns[at] = True
    values, gradient = estimate.start[predictor][at], jacobian[at]
    of_effects: Floats | float = 0.0
    if (effects := estimate.effects) and index is not None:
        values = np.append(values, effects.modes(index))
        totals = np.zeros((len(values), len(effects.u)))
        totals[len(gradient) :, effects.slices[index]] = np.eye(effects.terms[index].width)
        gradient = np.vstack([gradient, effects.shift(totals[len(gradient) :])])
        of_effects = (errors or effect_errors(fit)).covariance(totals, gradient)
    covariance = gradient @ fit.covariance.matrix @ gradient.T + of_effects
    is_infinite = estimate.is_separated(predictor)[at]
    is_infinite = np.pad(is_infinite, (0, len(values) - len(is_infinite)))
    label = fit.model.prefix(predictor) + label
    return TermPart(label, predictor, columns, index, values, covariance, is_infinite)


def smooth_parts(
    fit: Fitted, errors: GroupErrors | None = None
) -> Iterator[tuple[Smooth, TermPart]]:
    """Yield each smooth with its part. The `errors` default to those of its confidence band."""
    effects, smooths = fit.estimate.effects, fit.model.grouping.smooths
    for index, (name, smooth) in zip(effects.smooths if effects else (), smooths, strict=True):
        part = term_part(fit, smooth.label, name, smooth.null_columns, index, errors)
        if fit.model.convention.holds_level and smooth.basis.null_size and not smooth.is_slope:
            part = replace(part, level_variance=level_variances(fit)[name])
        yield smooth, part


@remembered
def level_variances(fit: Fitted) -> dict[str, float]:
    """Return the variance of the mean level of each predictor that has smooths.

    Where a centred smooth may be nearly a line, its band is too narrow at the crossing of zero,
    unless it counts that variance (Marra and Wood, 2012).
    """
    names = dict.fromkeys(name for name, _ in fit.model.grouping.smooths)
    with np.errstate(all="ignore"):
        return {name: mean_level_variance(fit.estimate, name) for name in names}
