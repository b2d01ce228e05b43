"""A fit's predictions, distributions and simulated counts, for any rows."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import (
    DataWarning,
    NegbinError,
    one_of,
    warn,
    whole_number,
)
from negbin.families import MEAN
from negbin.formula import Spec
from negbin.inference.fitted import Fitted
from negbin.inference.seeds import Seed
from negbin.model.rows import NewRows
from negbin.prediction import estimable
from negbin.prediction.distribution import Distribution
from negbin.prediction.effects import delta_method
from negbin.prediction.prediction import Prediction, predicted
from negbin.prediction.simulation import simulator
from negbin.prediction.targets import Target, named_targets, probabilities

# A table of probabilities or of simulated counts may have so many columns, and take 4 GB.
_MAX_COLUMNS = 1_000_000
_MAX_CELLS = 500_000_000


def predict(
    fit: Fitted, newdata: Any, which: str, *, offset: Any, exposure: Any, y_values: Any, exog: Any
) -> Any:
    """Predict for new rows, or for the fitted ones."""
    rows = _rows_to_predict(fit, _either(newdata, exog), offset, exposure)
    return predicted(fit.estimate, _target(fit, which, y_values, rows), rows)


def get_prediction(
    fit: Fitted, newdata: Any, which: str, *, offset: Any, exposure: Any, y_values: Any, exog: Any
) -> Prediction:
    """Predict with standard errors and intervals. The arguments are those of `predict`."""
    rows = _rows_to_predict(fit, _either(newdata, exog), offset, exposure)
    return Prediction(which, delta_method(fit), _target(fit, which, y_values, rows), rows)


def get_distribution(
    fit: Fitted, newdata: Any, *, offset: Any, exposure: Any, exog: Any
) -> Distribution:
    """Return each row's distribution at the estimates, with scipy's methods."""
    rows = _rows_to_predict(fit, _either(newdata, exog), offset, exposure)
    block = rows.blocks.collect("get_distribution()")
    gaps = np.zeros(block.n_rows) if rows.missing is None else np.where(rows.missing, np.nan, 0)
    with np.errstate(all="ignore"):
        eta = {name: v[0] + gaps for name, v in fit.estimate.predictors(block).items()}
    return Distribution(fit.estimate.family, eta)


def simulate(
    fit: Fitted, n: int, seed: Seed, *, newdata: Any, offset: Any, exposure: Any
) -> pd.DataFrame:
    """Draw `n` sets of counts at the estimates, as the columns ``sim_1``, ``sim_2``..."""
    n = whole_number("n", n, 1)
    rows = _rows_to_predict(fit, newdata, offset, exposure)
    _check_size(rows, n, "lower n")
    names = [f"sim_{number + 1}" for number in range(n)]
    counts: pd.DataFrame = rows.by_row(simulator(fit.estimate, n, seed), names, is_random=True)
    return counts


def _target(fit: Fitted, which: str, y_values: Any, rows: NewRows) -> Target:
    named = named_targets(fit.estimate.family)
    if one_of("which", which, [*named, "prob"]) != "prob":
        if y_values is not None:
            raise NegbinError(f"y_values= goes with which='prob', not with {which!r}")
        return named[which]
    if y_values is None:
        largest = fit.estimate.data.reduce(lambda block: block.y.max(initial=0), max)
        y_values = range(int(largest) + 1)
    counts = y_values if isinstance(y_values, range) else np.atleast_1d(y_values)
    _check_size(rows, len(counts), "choose fewer counts with y_values=")
    return probabilities(fit.estimate.family, _whole_numbers(np.asarray(counts)))


def _rows_to_predict(fit: Fitted, newdata: Any, offset: Any, exposure: Any) -> NewRows:
    """Encode the rows, and warn of any whose prediction the fit does not settle."""
    _refuse_added_offset(fit.model.specs[MEAN], offset=offset, exposure=exposure)
    rows = fit.model.new_rows(newdata, offset=offset, exposure=exposure)
    estimate, link = fit.estimate, fit.estimate.family.link
    is_doubted = newdata is not None and not estimable.is_regular(estimate)
    if is_doubted and (count := rows.count(partial(estimable.depends_on_aliasing, estimate))):
        warn(
            f"{count:,} of the new rows lie outside what the fitted rows determine, such as "
            "an empty cell. They are predicted, as in R, as if the aliased coefficients "
            "were zero, which is arbitrary.",
            DataWarning,
        )
    is_doubted = link.is_bounded and rows.blocks is not fit.model.blocks
    if is_doubted and (count := rows.count(lambda b: estimate.predictors(b)[MEAN][0] < 0)):
        warn(
            f"{count:,} of the new rows have a negative linear predictor, which under the "
            f"{link} link gives no distribution; their means are NaN.",
            DataWarning,
        )
    return rows


def _refuse_added_offset(spec: Spec, **given: Any) -> None:
    held = [*(f"offset({term.text})" for term in spec.offsets), *(f"{a}=" for a in spec.arguments)]
    for role, value in given.items():
        if held and value is not None and role not in spec.arguments:
            raise NegbinError(
                f"the fit has {' and '.join(held)}, which {role}= would add to, not replace; "
                "set those values in the new rows, or with the keyword that the fit had"
            )


def _either(newdata: Any, exog: Any) -> Any:
    if newdata is not None and exog is not None:
        raise NegbinError("exog= is another name for newdata; pass one of them")
    return exog if newdata is None else newdata


def _check_size(rows: NewRows, n_columns: int, remedy: str) -> None:
    if n_columns > _MAX_COLUMNS or n_columns * rows.blocks.n_rows > _MAX_CELLS:
        raise NegbinError(
            f"the result would have {rows.blocks.n_rows:,} rows of {n_columns:,} columns, and the "
            f"limits are {_MAX_COLUMNS:,} columns and {_MAX_CELLS:,} cells; {remedy}"
        )


def _whole_numbers(counts: Any) -> tuple[int, ...]:
    is_numbers = counts.ndim == 1 and len(counts) and counts.dtype.kind in "iuf"
    if not (
        is_numbers and (np.isfinite(counts) & (counts >= 0) & (counts == counts.round())).all()
    ):
        raise NegbinError("y_values must be one or more whole numbers from 0 up, as in range(10)")
    return tuple(map(int, counts))
