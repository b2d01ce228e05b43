"""The table of a fit's smooths: how wiggly each is, its test, and whether its k is enough."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

from negbin.diagnostics.residuals import pearson, working
from negbin.errors import UndefinedError
from negbin.families import MEAN
from negbin.inference.fitted import Fitted, remembered
from negbin.inference.smooth_tests import smooth_tests
from negbin.inference.smooths import covariate_values
from negbin.inference.term_parts import smooth_parts
from negbin.matrix import Floats, Matrix

# A curve is drawn at so many points, and a surface at a quarter as many each way.
_STEPS = 240
_COLUMNS = ("edf", "statistic", "pvalue", "max_edf", "k_index", "k_pvalue")


def smooths_table(fit: Fitted) -> pd.DataFrame:
    """Return a row for each smooth, with its freedom, its test and the check of its basis."""
    if not fit.model.grouping.smooths:
        raise UndefinedError("this fit has no smooths; add one, as in 'y ~ s(x)'")
    labels = [fit.model.prefix(name) + smooth.label for name, smooth in fit.model.grouping.smooths]
    return pd.DataFrame(smooth_statistics(fit), labels, list(_COLUMNS), copy=True)


@remembered
def smooth_statistics(fit: Fitted) -> Floats:
    """Compute the rows of `smooths_table`."""
    rows, statistics = fit.estimate.data.collect("smooths"), []
    with np.errstate(all="ignore"):
        residuals = np.nan_to_num(pearson(fit.estimate, rows))
    for (_, part), points, test in zip(
        smooth_parts(fit), covariate_values(fit.model), smooth_tests(fit), strict=True
    ):
        design = part.design(rows)
        is_used = design.dense.any(axis=0)
        check = _basis_check(points[:, is_used], residuals[is_used])
        statistics.append([*test, design.n_columns, *check])
    return np.array(statistics)


def _basis_check(points: Floats, residuals: Floats) -> tuple[float, float]:
    """Compare the residuals of neighbours with those of any two rows (Wood, 2017, section 5.9).

    A basis that is too small leaves a pattern, so neighbours are alike and the ratio is under 1.
    Its p-value is that of a permutation test, by the normal approximation.
    """
    from scipy.spatial import KDTree

    # Rows that tie may stand in an order of their own, such as time, which is no fault of k.
    order = np.random.default_rng(0).permutation(len(residuals))
    points, residuals = points[:, order], residuals[order] - residuals.mean()
    if len(points) > 1:
        order = KDTree((points / np.ptp(points, axis=1)[:, None].clip(1e-300)).T, 1).indices
    else:
        order = np.argsort(points[0], kind="stable")
    residuals, n = residuals[order], len(residuals)
    with np.errstate(all="ignore"):
        index = np.mean(np.diff(residuals) ** 2) / 2 / np.var(residuals, ddof=1)
    return float(index), float(ndtr((index - 1) * np.sqrt(n)))


class SmoothView(NamedTuple):
    """What a plot shows of one smooth.

    Attributes
    ----------
    axes
        The values of each covariate at which it is drawn.
    values, errors
        The smooth and its standard error, with a dimension for each covariate.
    points, residuals
        The covariates of the rows that bear on it, and their partial residuals if it has any.
    """

    label: str
    names: list[str]
    axes: list[Floats]
    values: Floats
    errors: Floats
    points: Floats
    residuals: Floats | None


def smooth_views(fit: Fitted, labels: Collection[str]) -> Iterator[SmoothView]:
    """Evaluate the smooths that have these labels, over the range of their covariates."""
    rows = fit.estimate.data.collect("plot.smooths()")
    for (smooth, part), points in zip(smooth_parts(fit), covariate_values(fit.model), strict=True):
        if part.label not in labels:
            continue
        design = part.design(rows)
        points = points[:, (is_used := design.dense.any(axis=0))]
        axes = [np.linspace(x.min(), x.max(), _STEPS // len(points) ** 2) for x in points]
        grid = np.meshgrid(*axes, indexing="ij")
        drawn = part.values(Matrix(smooth.basis.columns(np.reshape(grid, (len(axes), -1)))))
        residuals = None
        if part.predictor == MEAN and not smooth.is_slope:
            with np.errstate(all="ignore"):
                fitted = design.predict(part.coefficients[None])[0]
                residuals = (fitted + working(fit.estimate, rows))[is_used]
        names = [variable.name for variable in smooth.term.covariates]
        values, errors = drawn.reshape(2, *grid[0].shape)
        yield SmoothView(part.label, names, axes, values, errors, points, residuals)
