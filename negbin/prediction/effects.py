"""Marginal effects: how the mean responds to each variable, through every term that reads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from negbin.errors import DataWarning, NegbinError, flag, one_of, warn
from negbin.formula.checks import holding_cautions
from negbin.formula.columns import Column, floats
from negbin.inference.fitted import Fitted
from negbin.inference.wald import Wald
from negbin.matrix import Floats, Mask
from negbin.parallel import cached_property
from negbin.prediction.contrasts import label_index
from negbin.prediction.covariates import (
    Covariate,
    covariates,
    distinct_names,
    merged,
    read_at,
    read_offset,
    sample_columns,
    settable_names,
    summarise,
    variable_names,
)
from negbin.prediction.delta import DeltaMethod, Linearised, RowFunction
from negbin.prediction.estimates import Estimates, Joint
from negbin.prediction.grid import Grid, Setting
from negbin.prediction.margins import Sums, average, average_notes, constant_columns, row_notes
from negbin.prediction.means import exposure_notes, grid_notes
from negbin.prediction.scenarios import (
    FittedRows,
    Key,
    Scenarios,
    SettableRows,
    check_estimates,
    offset_columns,
    read_by,
    reduce_groups,
)
from negbin.prediction.targets import DIFFERENCE_STEP, Scale, Target, check_size, read_target
from negbin.prediction.unknown_groups import read_groups

METHODS = ("dydx", "eydx", "dyex", "eyex")
PLACES = ("overall", "mean", "median", "zero", "all")

# A step shrinks with its value, to stay inside the domain of log(x), but only to this share of
# the usual one: below it, rounding would swamp the difference. Where the domain ends nearer to
# zero than that, the share is lowered by a factor at a time.
_LEAST_SHARE = 1e-6
_LOWER = 1e-3
# A smooth function has the same slope over a step this many times as long; a jump does not.
_LONGER = 4
_SAME_SLOPE = 1e-3
# Each row's effect is kept with its error, degrees of freedom, checks and labels.
_VALUES_PER_EFFECT = 10


@dataclass(frozen=True, eq=False, repr=False)
class MarginalEffects(Estimates):
    """What `get_margeff` returns: a row for each number, and for each later level of a factor.

    With ``at="all"``, `margeff` and `margeff_se` are frames with a column for each effect.
    """

    method: str = "dydx"
    rows: pd.Index[Any] | None = None

    @property
    def margeff(self) -> Any:
        """The effects."""
        return self._by_effect(self.predicted)

    @property
    def margeff_se(self) -> Any:
        """Their standard errors, by the delta method."""
        return self._by_effect(self.se)

    @property
    def margeff_cov(self) -> pd.DataFrame:
        """Their covariance matrix."""
        return self.cov_params()

    def _by_effect(self, values: pd.Series[float]) -> Any:
        if self.rows is None:
            return values
        labels = self.index[:: len(self.rows)].get_level_values(0).rename(None)
        return pd.DataFrame(
            values.to_numpy().reshape(len(labels), -1).T, self.rows, labels, copy=True
        )


class Change(NamedTuple):
    """A variable to move through `levels`, the first being the base; or, if None, by a little."""

    name: str
    levels: Sequence[Any] | None

    @property
    def labels(self) -> list[str]:
        """The name of each of its effects."""
        if self.levels is None or list(map(repr, self.levels)) == ["0", "1"]:
            return [self.name]
        return [f"{self.name}[{level} - {self.levels[0]}]" for level in self.levels[1:]]


class RowEffect(NamedTuple):
    """One effect in each of some rows.

    Attributes
    ----------
    coarse
        The effect again, with a slope taken over a longer step.
    inestimable
        Which rows were moved to where the prediction depends on what is aliased.
    """

    function: RowFunction
    coarse: Floats
    inestimable: Mask


@dataclass(frozen=True)
class Differences:
    """Which effects to take, by one of `METHODS`: "e" stands for a logarithm, as in Stata."""

    delta: DeltaMethod
    target: Target
    changes: Sequence[Change]
    method: str
    groups: str

    @property
    def labels(self) -> list[str]:
        return [label for change in self.changes for label in change.labels]

    def summed(self, rows: SettableRows, weights: Floats) -> Sums:
        """Return the fields of the effects' `Linearised` sums, and the sums of their checks."""
        checks = []

        def functions() -> Iterator[RowFunction]:
            for function, coarse, inestimable in self._effects(rows):
                checks.append((weights @ coarse, inestimable.sum()))
                yield function

        sums = self.delta.sums(rows.block, functions(), len(self.labels), weights)
        return *sums, *np.transpose(checks)

    def in_each(self, rows: SettableRows) -> Floats:
        """Return the effects, errors, degrees of freedom and checks: shape (5, effects, rows)."""
        found = [
            (function.value, *self.delta.row_errors(function), coarse, inestimable)
            for function, coarse, inestimable in self._effects(rows)
        ]
        return np.array(found).swapaxes(0, 1)

    @cached_property
    def _transformed(self) -> set[str]:
        return _transformed(self.delta.fit)

    def _effects(self, rows: SettableRows) -> Iterator[RowEffect]:
        fit = self.delta.fit
        scenarios = Scenarios(self.delta.estimate, fit.model.specs, rows)
        for name, levels in self.changes:
            if levels is None:
                yield self._slope(scenarios, name)
                continue
            codes = (np.full(rows.block.n_rows, code) for code in range(len(levels)))
            columns = (covariates(fit)[name].column(levels, each) for each in codes)
            base, doubts = self._at(scenarios, name, next(columns), -1.0)
            for column in columns:
                level, more = self._at(scenarios, name, column, 1.0)
                yield RowEffect(change := level.plus(base), change.value, doubts | more)

    def _at(
        self, scenarios: Scenarios, name: str, column: Column, factor: Floats | float
    ) -> tuple[RowFunction, Mask]:
        # A step past the end of the data is no extrapolation that the user asked for.
        with holding_cautions():
            move = scenarios.move({name: column})
        return RowFunction.from_target(self.target, move, factor), scenarios.inestimable(move)

    def _slope(self, scenarios: Scenarios, name: str) -> RowEffect:
        """Take a central difference. A variable that every term takes as it is cannot jump."""
        covariate = covariates(self.delta.fit)[name]
        values = floats(np.asanyarray(scenarios.rows.column(name)))

        def difference(steps: Floats | float) -> tuple[RowFunction, Mask]:
            below, above = (covariate.from_numbers(values + sign * steps) for sign in (-1, 1))
            run = floats(np.asarray(above)) - floats(np.asarray(below))
            factor = (values if self.method.endswith("ex") else 1) / run
            low, doubts = self._at(scenarios, name, below, -factor)
            high, more = self._at(scenarios, name, above, factor)
            return high.plus(low), doubts | more

        is_bare = name not in self._transformed
        width = covariate.span[-1] - covariate.span[0] or abs(covariate.span[0]) or 1.0
        steps: Floats | float = 1.0 if covariate.kind == "dates" else DIFFERENCE_STEP * width
        if not is_bare and covariate.kind != "dates":
            steps = self._shrunken_steps(scenarios, name, values, width)
        slope, inestimable = difference(steps)
        coarse = slope if is_bare else difference(_LONGER * steps)[0]
        return RowEffect(slope, coarse.value, inestimable)

    def _shrunken_steps(
        self, scenarios: Scenarios, name: str, values: Floats, width: float
    ) -> Floats:
        def is_defined(value: float) -> bool:
            column = covariates(self.delta.fit)[name].from_numbers(np.full(len(values), value))
            return bool(np.isfinite(self._at(scenarios, name, column, 1.0)[0].value).all())

        smallest = np.min(abs(values), where=values != 0, initial=width)
        least = _LEAST_SHARE * width
        while least > smallest and not (is_defined(-least) and is_defined(least)):
            least *= _LOWER
        return DIFFERENCE_STEP * np.clip(abs(values), max(least, smallest), width)


def get_margeff(
    fit: Fitted,
    at: str | Mapping[str, Any],
    method: str,
    *,
    variables: str | Sequence[str] | None,
    dummy: bool,
    weights: Any,
    by: Any,
    which: str,
    offset: float | None,
    exposure: float | None,
    groups: str,
) -> MarginalEffects:
    """Return the effect of each variable on a quantity, through every term that reads it."""
    place = "overall" if isinstance(at, Mapping) else one_of("at", at, PLACES)
    given, groupings = read_at(fit, at if isinstance(at, Mapping) else None), read_by(by)
    if several := [name for name, values in given.items() if len(values) > 1]:
        raise NegbinError(f"at= takes one value for {several[0]!r}; make a call for each")
    if weights is not None and place != "overall":
        raise NegbinError("weights= is for an average over the rows; use at='overall'")
    changes, fixed = (
        _read_changes(fit, variables, flag("dummy", dummy)),
        {n: v[0] for n, v in given.items()},
    )
    total = read_offset(fit, offset, exposure, {*given, *(change.name for change in changes)})
    target = read_target(fit, which)
    if one_of("method", method, METHODS).startswith("ey"):
        target = target.on_scale(Scale.log)
    effects = Differences(
        DeltaMethod.from_fit(fit), target, changes, method, read_groups(fit, groups)
    )
    title = f"Marginal effects ({method})" + ("" if which == "mean" else f" on {which}")
    look = {
        "title": title,
        "column": "margeff",
        "heading": method,
        "method": method,
        "is_tested": True,
    }
    with np.errstate(all="ignore"):
        if place == "all" and not groupings:
            return _for_each_row(effects, total, look)
        if place in ("overall", "all"):

            def of_sample(sample: FittedRows) -> Sums:
                rows = sample.at(constant_columns(fit, fixed, sample), total)
                return effects.summed(rows, rows.weights)

            keys, fields = average(fit, of_sample, groupings, weights, len(effects.labels), groups)
            notes = average_notes(fit, groupings, weights, fixed, total, groups)
        else:
            keys, fields, notes = _at_typical_rows(effects, place, groupings, total)
        return _by_group(effects, [*groupings], keys, fields, look | {"notes": notes})


def _read_changes(fit: Fitted, variables: Any, dummy: bool) -> list[Change]:
    names, known = variable_names(fit.model.specs), covariates(fit)
    if variables is not None:
        names = distinct_names("variables", variables, settable_names(fit))
    if not names:
        raise NegbinError("there is no variable to take the effect of; add one to the model")
    return [Change(n, (0, 1) if dummy and known[n].is_dummy else known[n].levels) for n in names]


def _by_group(
    effects: Differences, by: list[str], keys: list[Key], fields: list[Floats], look: dict[str, Any]
) -> MarginalEffects:
    """Make the table of effects that come group by group, and list them effect by effect."""
    labels = effects.labels
    order = np.arange(len(keys) * len(labels)).reshape(len(keys), -1).T.ravel()
    *linear, coarse, doubts = (field[order] for field in fields)
    joint = Joint(effects.delta, Linearised(*linear))
    wald = joint.wald()
    if effects.method.startswith("ey"):
        wald = wald._replace(values=wald.values + effects.delta.limits(joint.functions, Scale.log))
    wald = _blank_undefined(effects, wald, coarse, doubts)
    columns = [(name, [key[i] for key in keys] * len(labels)) for i, name in enumerate(by)]
    index = label_index([("term" if by else None, np.repeat(labels, len(keys)).tolist()), *columns])
    joint = replace(joint, functions=joint.functions._replace(value=wald.values))
    return MarginalEffects(
        index, wald, joint, compared=tuple(range(1, index.nlevels)) or (0,), **look
    )


def _for_each_row(
    effects: Differences, offset: float | None, look: dict[str, Any]
) -> MarginalEffects:
    fit, labels = effects.delta.fit, effects.labels
    check_size(fit.model.blocks.n_rows, _VALUES_PER_EFFECT * len(labels), "choose fewer variables=")

    def of_sample(sample: FittedRows) -> list[tuple[pd.Index[Any], Floats]]:
        return [(sample.table.index, effects.in_each(sample.at({}, offset)))]

    indexes, runs = zip(
        *reduce_groups(fit, of_sample, list.__add__, groups=effects.groups)[()], strict=True
    )
    rows = indexes[0].append(list(indexes[1:]))
    values, errors, df, coarse, doubts = np.concatenate(runs, -1).reshape(5, -1)
    wald = _blank_undefined(effects, Wald(values, errors, 0.0, df), coarse, doubts)
    terms = pd.CategoricalIndex(labels, labels)
    index = pd.MultiIndex.from_product([terms, rows.to_flat_index()], names=["term", "row"])
    notes = ("For each of the fitted rows.", *row_notes(fit, {}, offset, effects.groups))
    return MarginalEffects(index, wald, None, notes=notes, rows=rows, **look)


def _at_typical_rows(
    effects: Differences, place: str, groupings: Mapping[str, Any], offset: float | None
) -> tuple[list[Key], list[Floats], tuple[str, ...]]:
    """Take the effects at one row of means, medians or zeros for each group."""
    fit, by = effects.delta.fit, [*groupings.values()]
    known = covariates(fit)
    groups: dict[Key, dict[str, Covariate]] = {(): known}
    if by:
        groups = reduce_groups(fit, partial(summarise, known=known), merged, by)
    check_estimates(len(groups) * len(effects.labels), "use fewer groups in by=")
    medians = _medians(fit, by) if place == "median" else {}
    grid = partial(Grid, fit.model, known, offset=offset, groups=effects.groups)
    grids = [
        grid(_typical(fit, place, summaries, medians.get(key, {})))
        for key, summaries in groups.items()
    ]
    sums = [effects.summed(each, np.ones(1)) for each in grids]
    notes = [
        f"At the {place} of the variables within each {' and '.join(groupings)}, exposure included."
    ]
    if not by:
        notes = grid_notes(fit, grids[0], (), "in their observed shares")
    if not by or offset is not None:
        notes += exposure_notes(fit, grids[0].block, "")
    return list(groups), [np.concatenate(field) for field in zip(*sums, strict=True)], tuple(notes)


def _typical(
    fit: Fitted, place: str, summaries: Mapping[str, Covariate], medians: Mapping[str, float]
) -> dict[str, Setting]:
    """Say where each variable stands. An exposure of zero gives nothing, so it keeps its mean."""
    specs, values = fit.model.specs, dict[str, Any](medians)
    if place == "median":
        values |= {n: c.levels[c.counts.argmax()] for n, c in summaries.items() if c.levels}
    elif place == "zero":
        names = set(variable_names(specs)).difference(*map(offset_columns, specs.values()))
        values = {name: (summaries[name].levels or [0.0])[0] for name in names}
    settings = {name: Setting.observed(each) for name, each in summaries.items()}
    return settings | {name: Setting.equal([value]) for name, value in values.items()}


def _medians(fit: Fitted, by: Sequence[Any]) -> dict[Key, dict[str, float]]:
    """Return the median of each number in each group. Their values are gathered in memory."""
    names = [name for name, covariate in covariates(fit).items() if covariate.levels is None]

    def values_in(sample: FittedRows) -> list[Floats]:
        columns = sample_columns(sample)
        return [np.array([sample.weights, *(floats(np.asanyarray(columns[n])) for n in names)])]

    def median(values: Floats, weights: Floats) -> float:
        lower = partial(np.quantile, q=0.5, method="inverted_cdf", weights=weights)
        return float(lower(values) - lower(-values)) / 2

    found = {}
    for key, runs in reduce_groups(fit, values_in, list.__add__, by).items():
        weights, *columns = np.concatenate(runs, axis=1)
        found[key] = {name: median(x, weights) for name, x in zip(names, columns, strict=True)}
    return found


def _transformed(fit: Fitted) -> set[str]:
    """Return the variables that some term or offset does not take as they are."""
    specs = fit.model.specs.values()
    bare = {variable.key for spec in specs for variable in spec.variables if variable.column}
    found = {
        name for spec in specs for name, used in spec.predictors.items() if used.variables - bare
    }
    return found.union(*map(offset_columns, specs))


def _is_stepwise(fit: Fitted, name: str) -> bool:
    """Tell whether numbers enter through a factor, as in ``cut(age, 3)``."""
    specs = (spec for spec in fit.model.specs.values() if name in spec.predictors)
    is_factor = any(spec.steps_with(name) for spec in specs)
    return is_factor and covariates(fit)[name].levels is None


def _blank_undefined(effects: Differences, wald: Wald, coarse: Floats, doubts: Floats) -> Wald:
    """Give NaN, with a warning, for effects that the model does not define."""
    names = [change.name for change in effects.changes for _ in change.labels]
    values, errors, coarse, doubts = (
        v.reshape(len(names), -1) for v in (*wald[:2], coarse, doubts)
    )
    jumps = abs(values - coarse) > _SAME_SLOPE * (abs(values) + errors)
    jumps |= np.array([[_is_stepwise(effects.delta.fit, name)] for name in names])
    is_blank = jumps | ((doubts > 0) & (errors == 0)) | ~np.isfinite(values)
    for flagged, fault in (
        (jumps, "The mean jumps with {}, so there is no slope; make the steps a column."),
        (
            is_blank & ~jumps,
            "The fit gives {} no finite effect: a coefficient is aliased or separated, or a term "
            "has no value, or a mean is negative, where the variable is moved to.",
        ),
        (
            (doubts > 0) & ~is_blank,
            "The effect of {} needs rows that the data do not determine, such as an empty cell. As "
            "in R, aliased coefficients are taken to be zero, which is arbitrary.",
        ),
    ):
        if chosen := dict.fromkeys(n for n, row in zip(names, flagged, strict=True) if row.any()):
            warn(fault.format(", ".join(map(repr, chosen))), DataWarning)
    blanks = np.where(is_blank.ravel(), np.nan, 0.0)
    return wald._replace(values=wald.values + blanks, errors=wald.errors + blanks)
