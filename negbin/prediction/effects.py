"""A fit's marginal effects and marginal means."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import (
    DataWarning,
    NegbinError,
    one_of,
    warn,
)
from negbin.fitting import Block
from negbin.inference.fitted import Fitted, remembered
from negbin.prediction import estimable
from negbin.prediction.covariates import Covariate, distinct_names, merged, survey, variable_names
from negbin.prediction.delta import Uncertain
from negbin.prediction.grid import Grid, Setting, typical
from negbin.prediction.marginal import MarginalEffects, MarginalMeans
from negbin.prediction.margins import METHODS, Change, Margins, Sums
from negbin.prediction.means import CellMeans


def get_margeff(
    fit: Fitted,
    at: str | Mapping[str, Any],
    method: str,
    *,
    variables: str | Sequence[str] | None,
    dummy: bool,
    weights: Any,
) -> MarginalEffects:
    """Return the effect of each variable on the mean, through every term that reads it."""
    names = variable_names(fit.model.specs)
    if variables is not None:
        offsets = (name for spec in fit.model.specs.values() for name in spec.reads)
        names = distinct_names("variables", variables, dict.fromkeys([*names, *offsets]))
    if not names:
        raise NegbinError("there is no variable to take the effect of; add one to the model")
    changes = [_change(fit, name, dummy=dummy) for name in names]
    method = one_of("method", method, METHODS)
    delta = delta_method(fit)
    margins = Margins(delta.estimate, fit.model.specs, covariates(fit), changes, method)
    with np.errstate(all="ignore"):
        sums = _sum_effects(fit, margins, at, weights)
        return _labelled_effects(margins, sums, delta)


def emmeans(
    fit: Fitted,
    variables: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    weights: str = "equal",
    offset: float | None = None,
    exposure: float | None = None,
) -> MarginalMeans:
    """Return estimated marginal means, as R's ``emmeans(fit, ..., type = "response")``."""
    known = variable_names(fit.model.specs)
    compared, within = (
        distinct_names("variables", variables, known),
        distinct_names("by", by, known),
    )
    if not compared or set(compared) & set(within):
        raise NegbinError("name one or more variables to compare, and none of those in by=")
    balanced = one_of("weights", weights, ("equal", "outer")) == "equal"
    grid = _grid(fit, at, offset, exposure, balanced=balanced)
    focal = {name: _values_of(fit, name, grid, at) for name in (*compared, *within)}
    with np.errstate(all="ignore"):
        cells = CellMeans.of(delta_method(fit), grid.cells(focal))
    return MarginalMeans(cells, focal, len(compared))


def delta_method(fit: Fitted) -> Uncertain:
    """Return the delta method at this fit's covariance."""
    return Uncertain.of(fit.estimate, fit.covariance.matrix, fit.cov_choice)


@remembered
def covariates(fit: Fitted) -> dict[str, Covariate]:
    """Return a description of each column that the terms read."""
    return fit.model.reduce_frames(partial(survey, fit.model.specs), merged)


def _change(fit: Fitted, name: str, *, dummy: bool) -> Change:
    covariate = covariates(fit)[name]
    return Change(name, (0, 1) if dummy and covariate.is_dummy else covariate.levels)


def _sum_effects(fit: Fitted, margins: Margins, at: str | Mapping[str, Any], weights: Any) -> Sums:
    if not isinstance(at, Mapping) and one_of("at", at, ("overall", "mean")) == "mean":
        if weights is not None:
            raise NegbinError("weights= is for an average over the rows; use at='overall'")
        return margins.at_typical_row(_grid(fit, None, None, None, balanced=False))
    settings = _read_at(fit, at if isinstance(at, Mapping) else None)
    if several := [name for name, values in settings.items() if len(values) > 1]:
        raise NegbinError(f"at= takes one value for {several[0]!r}; make a call for each")
    fixed = {name: values[0] for name, values in settings.items()}
    over_rows = partial(margins.over_rows, fixed, weights)
    sums = Sums(*fit.model.reduce_frames(over_rows, weights=weights))
    if not sums.weight.all():
        raise NegbinError("every one of the weights is zero, so there is nothing to average")
    return sums


def _values_of(fit: Fitted, name: str, grid: Grid, at: Mapping[str, Any] | None) -> Sequence[Any]:
    """Return the values at which a variable tells cells apart."""
    if name in (at or {}):
        return grid.settings[name].values
    return typical(covariates(fit)[name], balanced=True).values


def _grid(
    fit: Fitted,
    at: Mapping[str, Any] | None,
    offset: float | None,
    exposure: float | None,
    *,
    balanced: bool,
) -> Grid:
    terms = variable_names(fit.model.specs)
    settings = {
        name: typical(covariate, balanced=balanced and name in terms)
        for name, covariate in covariates(fit).items()
    }
    settings |= {name: Setting.equal(values) for name, values in _read_at(fit, at).items()}

    def encode(columns: Any, **arguments: Any) -> Block:
        rows = fit.model.new_rows(columns, typical_group=True, **arguments)
        if rows.missing is not None:
            raise NegbinError(
                "a term has no value at some point of the grid, as log(x) has none below "
                "zero; choose other values with at="
            )
        return rows.blocks.collect("a reference grid")

    total = _whole_offset(fit, offset, exposure)
    return Grid(fit.model.specs, covariates(fit), encode, settings, total)


def _read_at(fit: Fitted, at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
    if not isinstance(at, Mapping | None):
        raise NegbinError(f"at must be a dict such as {{'age': 40}}, not {at!r}")
    settings = {}
    known = [name for spec in fit.model.specs.values() for name in spec.reads]
    for name in distinct_names("at", at, known):
        given = (at or {})[name]
        values = list(given) if pd.api.types.is_list_like(given) else [given]
        if not values or pd.isna(pd.Series(values, dtype=object)).any():
            raise NegbinError(f"at= has no value, or a missing one, for {name!r}")
        settings[name] = list(dict.fromkeys(values))
    return settings


def _whole_offset(fit: Fitted, offset: float | None, exposure: float | None) -> float | None:
    if offset is not None and not (isinstance(offset, Real) and math.isfinite(offset)):
        raise NegbinError(f"offset must be one finite number here, not {offset!r}")
    if exposure is None:
        return offset
    if not (isinstance(exposure, Real) and 0 < exposure < math.inf):
        raise NegbinError(f"exposure must be one positive number here, not {exposure!r}")
    fit.family.link.check_exposure()
    return (offset or 0.0) + math.log(exposure)


def _labelled_effects(margins: Margins, sums: Sums, fit: Uncertain) -> MarginalEffects:
    """Name the effects, and blank with a warning those that the model does not define."""
    names = np.array([change.name for change in margins.changes for _ in change.labels], object)
    labels = [label for change in margins.changes for label in change.labels]
    effects = sums.averages
    covariance = fit.covariance_of(effects)
    errors = np.sqrt(covariance.diagonal())
    jumps = sums.jumps(errors) | np.array([margins.is_stepwise(name) for name in names])
    is_blank = jumps | ((sums.doubtful > 0) & (errors == 0)) | ~np.isfinite(effects.value)
    if margins.is_relative:
        is_blank |= estimable.plateau_limits(fit.estimate, effects.gradient) != 0
    for flagged, fault in (
        (jumps, "The mean jumps with {}, which so has no slope; make the steps a column."),
        (
            is_blank & ~jumps,
            "The fit gives {} no finite effect: a coefficient is aliased or separated, or a term "
            "has no value, or a mean is negative, where the variable is moved to.",
        ),
        (
            (sums.doubtful > 0) & ~is_blank,
            "The effect of {} needs rows that the data do not determine, such as an empty cell. As "
            "in R, aliased coefficients are taken to be zero, which is arbitrary.",
        ),
    ):
        if flagged.any():
            warn(fault.format(", ".join(map(repr, dict.fromkeys(names[flagged])))), DataWarning)
    covariance[is_blank], covariance[:, is_blank] = np.nan, np.nan
    values = np.where(is_blank, np.nan, effects.value)
    return MarginalEffects(margins.method, tuple(labels), values, covariance)
