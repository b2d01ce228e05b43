"""Estimated marginal means (Searle, Speed and Milliken, 1980), as in R's emmeans."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from negbin.errors import NegbinError, one_of
from negbin.families import MEAN, Family
from negbin.fitting import Block
from negbin.inference.fitted import Fitted
from negbin.prediction.contrasts import label_index, spell
from negbin.prediction.covariates import (
    EXPOSURE,
    covariates,
    distinct_names,
    read_at,
    read_offset,
    variable_names,
)
from negbin.prediction.delta import DeltaMethod
from negbin.prediction.estimates import Estimates, Joint
from negbin.prediction.grid import Grid, Setting, nests
from negbin.prediction.margins import describe_offset
from negbin.prediction.scenarios import offset_columns
from negbin.prediction.targets import Scale, Target, read_target
from negbin.prediction.unknown_groups import groups_note, read_groups

_MOST_LISTED = 8


def emmeans(
    fit: Fitted,
    variables: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    weights: str = "equal",
    which: str = "mean",
    offset: float | None = None,
    exposure: float | None = None,
    groups: str = "fitted",
) -> Estimates:
    """Return a quantity at the linear predictors, averaged over the other factors' levels."""
    given, nested = read_at(fit, at), nests(fit)
    compared, within = _read_variables(fit, variables, by, given)
    focal, target = [*compared, *within], read_target(fit, which)
    balanced = one_of("weights", weights, ("equal", "outer")) == "equal"
    total, reason = read_offset(fit, offset, exposure, given), ""
    if total is None and not offset_columns(fit.model.specs[MEAN]) & given.keys():
        total, reason = _default_offset(fit, target)
    settings = _settings(fit, focal, balanced) | {n: Setting.equal(v) for n, v in given.items()}
    grid = Grid(
        fit.model, covariates(fit), settings, frozenset(given), total, read_groups(fit, groups)
    )
    delta = DeltaMethod.from_fit(fit)
    with np.errstate(all="ignore"):
        positions, cells = grid.cells(focal, nested)
        functions = delta.each_row(target.on_scale(target.scale), cells)
    is_count = which.startswith("mean")
    is_rate = is_count and total is not None and _scales_with_exposure(fit.estimate.family, target)
    notes = [*grid_notes(fit, grid, focal, "equally" if balanced else "in their observed shares")]
    notes += [f"{n} is nested in {' and '.join(nest.names[1:])}." for n, nest in nested.items()]
    table = Estimates.from_joint(
        Joint(delta, functions, target.scale),
        label_index([(n, [settings[n].values[i] for i in positions[n]]) for n in focal]),
        title="Estimated marginal means" + ("" if which == "mean" else f" of {which}"),
        notes=(*notes, *exposure_notes(fit, cells, reason)),
        column="rate" if is_count else "predicted",
        heading="rate" if is_rate and not fit.family.link.is_bounded else which,
        offset=_common_offset(cells),
        compared=tuple(range(len(compared))),
        default_contrast="difference" if which in ("link", "linear") else "ratio",
    )
    note = "A mean that is NA needs a cell that the data lack; choose levels with at=."
    return (
        replace(table, notes=(*table.notes, note)) if np.isnan(table.wald.values).any() else table
    )


def _read_variables(
    fit: Fitted, variables: Any, by: Any, given: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the variables to compare and to compare within, each with any that it is nested in."""
    known, nested = dict.fromkeys([*variable_names(fit.model.specs), *given]), nests(fit)
    compared = distinct_names("variables", variables, known)
    within = distinct_names("by", by, known)
    if not compared or set(compared) & set(within):
        raise NegbinError("name one or more variables to compare, and none of those in by=")
    for names in (within, compared):
        parents = dict.fromkeys(p for name in names if name in nested for p in nested[name].names)
        names += [parent for parent in parents if parent not in (*compared, *within)]
    return compared, within


def grid_notes(fit: Fitted, grid: Grid, focal: Collection[str], shares: str) -> list[str]:
    """Say where the variables stand that do not tell a grid's cells apart."""
    of_others = (
        name for key, spec in fit.model.specs.items() if key != MEAN for name in spec.reads
    )
    names = dict.fromkeys([*variable_names(fit.model.specs), *of_others, *sorted(grid.given)])
    others = {name: grid.settings[name].values for name in names if name not in focal}
    averaged = [
        f"{name} ({', '.join(map(spell, values))})" if name in grid.given else name
        for name, values in others.items()
        if len(values) > 1
    ]
    fixed = [
        f"{name} = {_value_of(grid, name)}" for name, values in others.items() if len(values) == 1
    ]
    notes = [f"Averaged {shares} over the levels of {_listed(averaged)}."] if averaged else []
    if fixed:
        notes.append(f"With {_listed(fixed)}.")
    if grid.groups == "average":
        notes.append(groups_note(grid.groups))
    elif fit.estimate.effects:
        notes.append("For a typical group: a random effect of 0, or the mean absorbed effect.")
    return notes


def exposure_notes(fit: Fitted, cells: Block, reason: str) -> list[str]:
    """Say at what exposure some cells stand, if the model has one."""
    if MEAN not in cells.offsets:
        return []
    if (offset := _common_offset(cells)) is None:
        return ["At the exposure that each cell's variables give."]
    if not offset and not fit.family.link.is_bounded:
        return ["Per unit of exposure: at an exposure of 1."]
    return [f"At {describe_offset(fit, offset)}{reason}."]


def _common_offset(cells: Block) -> float | None:
    offsets = cells.offsets[MEAN][0] if MEAN in cells.offsets else None
    return None if offsets is None or not np.allclose(offsets, offsets[0]) else float(offsets[0])


def _settings(fit: Fitted, focal: Collection[str], balanced: bool) -> dict[str, Setting]:
    """As in emmeans, a number that has two values is a factor, if levels count alike."""
    known = covariates(fit)
    settings = {name: Setting.observed(covariate) for name, covariate in known.items()}
    nested = {name for nest in nests(fit).values() for name in nest.names}
    for name in variable_names(fit.model.specs):
        if values := known[name].distinct:
            if balanced or name in focal:
                settings[name] = Setting.equal(values)
            elif name in nested and known[name].levels is None:
                high = (known[name].mean - values[0]) / (values[1] - values[0])
                settings[name] = Setting(values, np.array([1 - high, high]))
    return settings


def _default_offset(fit: Fitted, target: Target) -> tuple[float | None, str]:
    """Return the offset of a grid that was given none, and the reason if that is not zero."""
    known = covariates(fit)
    if EXPOSURE not in known or fit.family.link.is_bounded:
        return None, ""
    if not fit.model.convention.unit_exposure:
        return None, ", with the offset's variables at their means, as in R; exposure= sets another"
    if _scales_with_exposure(fit.estimate.family, target):
        return 0.0, ""
    reason = ", the mean exposure, since this quantity is not proportional to exposure"
    return math.log(known[EXPOSURE].mean), reason


def _scales_with_exposure(family: Family, target: Target) -> bool:
    """Tell whether a quantity is proportional to the exposure, or is free of it."""
    eta = {name: np.full(2, 0.5) for name in family.predictors} | {MEAN: np.array([-1.0, 0.0])}
    linked = target.on_scale(Scale.identity if target.scale is Scale.identity else Scale.log)
    slopes = linked.slopes(eta).get(MEAN, 0.0)
    return bool(np.allclose(slopes, 1) or np.allclose(slopes, 0))


def _value_of(grid: Grid, name: str) -> str:
    (value,), covariate = grid.settings[name].values, grid.covariates[name]
    is_number = covariate.levels is None and isinstance(value, float)
    return spell(np.asarray(covariate.from_numbers(np.array([value])))[0] if is_number else value)


def _listed(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
