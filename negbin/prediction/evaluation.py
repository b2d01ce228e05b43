"""Scores of a fit on rows that it has not seen."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError, UndefinedError
from negbin.families import MEAN, Poisson
from negbin.fitting import Block, MemoryBlocks, Stop, estimate
from negbin.formula import DataTable
from negbin.formula.columns import is_missing
from negbin.formula.screening import read_counts, read_weights
from negbin.formula.table import Rows
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats, Mask, Matrix
from negbin.prediction.distribution import loglik
from negbin.prediction.predictions import get_distribution, new_rows
from negbin.prediction.unknown_groups import has_spreads

# Predictions whose logs differ by less than this are the same, and give no slope.
_SAME = 1e-10


def evaluate(fit: Fitted, newdata: Any, y: Any, weights: Any, **options: Any) -> pd.Series[float]:
    """Return the held-out likelihood, errors and calibration. `options` are those of `predict`."""
    table = fit.model.specs[MEAN].table_of(newdata)
    distribution = get_distribution(fit, new_rows(fit, table, **options))
    mean = distribution.mean()
    counts, weight, is_complete = _outcomes(fit, table, y, weights, ~np.isnan(mean))
    used = weight > 0
    if not used.any():
        raise DataError("no new row is complete and has weight, so there is nothing to evaluate")

    def total(per_row: Callable[[], Any]) -> float:
        try:
            with np.errstate(all="ignore"):
                return float(weight[used] @ np.broadcast_to(per_row(), used.shape)[used])
        except UndefinedError:
            return math.nan

    n, errors = total(lambda: 1.0), counts - mean
    family, eta = distribution.family, distribution.eta
    llf = total(lambda: loglik(family, counts, eta))
    deviance = total(lambda: family.unit_deviance(counts, eta))
    if has_spreads(eta):  # The saturated likelihood is the same, whatever is known of the group.
        deviance += 2 * (total(lambda: family.terms(counts, eta).value) - llf)
    observed, expected = total(lambda: counts), total(lambda: mean)
    pearson = total(lambda: np.where(errors == 0, 0.0, errors**2 / distribution.var()))
    scores = {
        "nobs": n,
        "n_dropped": np.count_nonzero(~is_complete),
        "llf": llf,
        "mean_llf": llf / n,
        "deviance": deviance,
        "mean_deviance": deviance / n,
        "mae": total(lambda: abs(errors)) / n,
        "rmse": math.sqrt(total(lambda: errors**2) / n),
        "observed": observed,
        "expected": expected,
        "observed_to_expected": observed / expected if expected else math.nan,
        "calibration_slope": _calibration_slope(counts[used], mean[used], weight[used]),
        "pearson_dispersion": pearson / n / fit.scale,
        "observed_zeros": total(lambda: counts == 0),
        "expected_zeros": total(lambda: distribution.pmf(0)),
    }
    return pd.Series(scores, dtype=float)


def _outcomes(
    fit: Fitted, table: DataTable, y: Any, weights: Any, is_predicted: Mask
) -> tuple[Floats, Floats, Mask]:
    """Return the counts and weights, which are 0 in incomplete rows, and which are complete."""
    named = fit.model.row_arguments
    sources: dict[str, Any] = {
        role: named[role] for role in ("weights", "freq_weights") if role in named
    }
    if weights is not None:
        sources = {"weights": weights}
    elif any(text == "(given)" or text.startswith("(from ") for text in sources.values()):
        raise DataError(
            "the fit's weights were an array, so new rows need their own: pass weights="
        )
    if y is None and fit.model.formula is None:
        raise DataError("this model was made from arrays, so pass the new counts as y")
    sources["y"] = fit.model.endog_names if y is None else y
    spec = fit.model.specs[MEAN]
    columns = {role: spec.read_argument(table, role, source) for role, source in sources.items()}
    is_complete = is_predicted & ~np.any([is_missing(c) for c in columns.values()], axis=0)
    rows = Rows(table, np.flatnonzero(is_complete))
    counts, weight = np.zeros(table.n_rows), is_complete.astype(float)
    for role, column in columns.items() if len(rows) else ():
        name = sources[role] if isinstance(sources[role], str) else role
        if role == "y":
            counts[is_complete] = read_counts(name, column, rows)
        else:
            weight[is_complete] *= read_weights(role, name, column, rows)
    return counts, weight, is_complete


def _calibration_slope(counts: Floats, mean: Floats, weight: Floats) -> float:
    """Return the slope in a Poisson regression of the counts on log(mean) (after Cox, 1958)."""
    kept = (mean > 0) & np.isfinite(mean)
    logs = np.log(mean[kept])
    if not counts[kept].any() or np.ptp(logs) < _SAME:
        return math.nan
    design = {MEAN: Matrix(np.array([np.ones_like(logs), logs - logs.mean()]))}
    rows = Block(counts[None, kept], design, weights=weight[None, kept])
    return float(estimate(Poisson(), MemoryBlocks.from_rows(rows), Stop()).coefficients(MEAN)[1])
