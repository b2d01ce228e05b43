"""The likelihood as a function of the user's coefficients and alpha = 1 / theta."""

import numpy as np
from numpy.typing import ArrayLike

from negbin.errors import NegbinError
from negbin.families import DISPERSION, Family
from negbin.fitting import (
    Blocks,
    Expansion,
    Layout,
    RowLikelihood,
    constant_loglik,
    informative_rows,
)


def expand_in_alpha(family: Family, data: Blocks, params: ArrayLike) -> Expansion:
    """Return the whole log-likelihood, score and information at (coefficients, alpha).

    Alpha is left out where theta is fixed or has a design of its own.
    """
    layout, rows = Layout.from_widths(family, data.widths), data.apply(informative_rows)
    is_fixed = DISPERSION in family.fixed
    size, point = layout.size - is_fixed, np.array(params, dtype=float)
    has_alpha = layout.has_theta and not is_fixed
    if point.shape != (size,):
        order = "the coefficients, then alpha" if has_alpha else "the coefficients"
        raise NegbinError(f"params must be {size} numbers ({order}), not of shape {point.shape}")
    alpha = point[-1] if has_alpha else 1.0
    if not alpha > 0:
        raise NegbinError(f"alpha, the last of params, must be positive, not {alpha}")
    if layout.has_theta:
        point = np.append(point[: layout.size - 1], family.fixed.get(DISPERSION, -np.log(alpha)))
    with np.errstate(all="ignore"):
        sums = RowLikelihood(family, rows, layout).expand(point[None])
    score, information = sums.score[0, :size], sums.information[0, :size, :size]
    if has_alpha:
        information[-1, -1] -= score[-1]
        slope = np.append(np.ones(size - 1), -1 / alpha)
        score, information = score * slope, information * np.outer(slope, slope)
    return Expansion(sums.loglik[0] + constant_loglik(family, rows)[0], score, information)
