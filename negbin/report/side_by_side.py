"""What `compare` says of each fit."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, whole_number
from negbin.inference.fitted import Fitted
from negbin.report import Summary
from negbin.report.assembly import parameters
from negbin.report.compare import Cell, FitColumn, comparison
from negbin.report.group_remarks import all_notices

# A double has no more decimals to show.
_MOST_DIGITS = 15


def side_by_side(
    fits: Sequence[Fitted], names: Sequence[str] | None, digits: int, stars: bool, irr: bool
) -> Summary:
    """Return the table with a column for each fit."""
    names = [f"({number + 1})" for number in range(len(fits))] if names is None else names
    if not pd.api.types.is_list_like(names) or len(names) != len(fits):
        raise NegbinError(f"names must be a list with a heading for each of the {len(fits)} fits")
    digits = whole_number("digits", digits, 0, _MOST_DIGITS)
    if irr and any(fit.family.link.is_bounded for fit in fits):
        raise NegbinError("irr=True needs the log link in every fit; leave it out")
    facts = _facts(fits)
    columns = [_column(*one, irr) for one in zip(fits, map(str, names), facts, strict=True)]
    return comparison(columns, digits, stars, "Exponentiated coefficients" if irr else "")


def _facts(fits: Sequence[Fitted]) -> list[dict[str, str]]:
    """Return each fit's statistics, after whatever tells the models apart."""
    kinds = {
        "Response": [fit.model.endog_names or "" for fit in fits],
        "Family": [fit.estimate.family.title for fit in fits],
        "Link": [str(fit.family.link) for fit in fits],
    }
    facts = {name: values for name, values in kinds.items() if len(set(values)) > 1}
    if any(groups := [fit.model.grouping.label for fit in fits]):
        facts["Groups"] = groups
    facts["Observations"] = [f"{fit.nobs:,.12g}" for fit in fits]
    for name, attribute in (("Log-likelihood", "llf"), ("AIC", "aic"), ("BIC", "bic")):
        facts[name] = [f"{getattr(fit, attribute):.1f}" for fit in fits]
    return [dict(zip(facts, values, strict=True)) for values in zip(*facts.values(), strict=True)]


def _column(fit: Fitted, name: str, facts: dict[str, str], irr: bool) -> FitColumn:
    estimates, errors = fit.coefficients, fit.standard_errors
    if irr:
        with np.errstate(all="ignore"):
            estimates, errors = np.exp(estimates), np.exp(estimates) * errors
    cells = map(Cell, estimates.tolist(), errors.tolist(), fit.wald.pvalues.tolist())
    constants = {
        parameter.name: Cell(parameter.estimate, parameter.se or math.nan)
        for parameter in parameters(fit)
        if parameter.name != "alpha"
    }
    coefficients = dict(zip(fit.model.exog_names, cells, strict=True))
    warnings = [notice.text for notice in all_notices(fit)]
    return FitColumn(name, coefficients, constants, facts, fit.covariance.description, warnings)
