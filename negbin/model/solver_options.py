"""From a call's `start`, `maxiter` and `tol` to the solver's settings."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, whole_number
from negbin.families import DISPERSION
from negbin.families.arrays import from_tensor
from negbin.fitting import Stop
from negbin.matrix import Floats


def read_stop(maxiter: Any = Stop.maxiter, tol: Any = Stop.tol) -> Stop:
    """Check the rule for stopping."""
    steps = whole_number("maxiter", maxiter, 1)
    if not isinstance(tol, Real) or not 0 < float(tol) < 1:
        raise NegbinError(f"tol must be a small positive number, such as 1e-8, not {tol!r}")
    return Stop(steps, float(tol))


def read_start(
    start: Any, names: Sequence[str], slices: Mapping[str, slice], *, takes_alpha: bool
) -> dict[str, Floats]:
    """Split starting coefficients among the predictors. Alpha may follow them."""
    if isinstance(start, pd.Series) and set(start.index) == set(names):
        start = start[list(names)]
    values = np.asarray(pd.to_numeric(np.ravel(from_tensor(start)), errors="coerce"), dtype=float)
    if len(values) not in (len(names), len(names) + takes_alpha) or not np.isfinite(values).all():
        raise NegbinError(
            f"start must be a finite number for each of the {len(names)} coefficients"
            + (", and may end with alpha" if takes_alpha else "")
        )
    parts = {name: values[part] for name, part in slices.items()}
    if len(values) > len(names):
        if not values[-1] > 0:
            raise NegbinError(f"alpha, the last value of start, must be positive, not {values[-1]}")
        parts[DISPERSION] = -np.log(values[-1:])
    return parts
