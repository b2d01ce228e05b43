"""Marginal effects: how the mean responds to each variable, through every term that reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from negbin.errors import DataWarning, NegbinError, flag, one_of, warn
from negbin.formula.checks import holding_cautions
from negbin.formula.columns import Column, floats
from negbin.inference.fitted import Fitted
from negbin.inference.wald import Wald
from negbin.matrix import Floats
from negbin.parallel import cached_property, single_threaded_blas
from negbin.prediction.contrasts import label_index
from negbin.prediction.covariates import (
    Conditions,
    Covariate,
    covariates,
    distinct_names,
    merged,
    sample_columns,
    settable_names,
    summarise,
    variable_names,
)
from negbin.prediction.delta import DeltaMethod, RowFunction
from negbin.prediction.estimates import Estimates, Joint
from negbin.prediction.grid import Grid, Setting, exposure_notes
from negbin.prediction.margins import FEWER_GROUPS, MANY_VALUES, Key, Population, read_by
from negbin.prediction.quantities import (
    DIFFERENCE_STEP,
    Estimand,
    Scale,
    check_estimates,
    check_size,
    read_quantity,
)
from negbin.prediction.scenarios import FittedRows, Scenarios, offset_columns

METHODS = ("dydx", "eydx", "dyex", "eyex")
PLACES = ("overall", "mean", "median", "zero", "all")
_UNITS = {"dates": "day", "times": "second"}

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

    _: KW_ONLY
    column: str = "margeff"
    is_tested: bool = True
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


@dataclass(frozen=True)
class Differences:
    """Which effects to take, by one of `METHODS`: "e" stands for a logarithm, as in Stata."""

    delta: DeltaMethod
    quantity: Estimand
    changes: Sequence[Change]
    method: str

    @property
    def fit(self) -> Fitted:
        return self.delta.fit

    @property
    def labels(self) -> list[str]:
        return [label for change in self.changes for label in change.labels]

    @property
    def units(self) -> tuple[str, ...]:
        """A note on each slope in a date or a time, which is unreadable without its unit."""
        kinds = {c.name: covariates(self.fit)[c.name].kind for c in self.changes if not c.levels}
        return tuple(
            f"The slope of {n} is per {_UNITS[k]}." for n, k in kinds.items() if k in _UNITS
        )

    def __call__(self, scenarios: Scenarios) -> Iterator[RowFunction]:
        """Yield each effect in some rows."""
        for name, levels in self.changes:
            if levels is None:
                yield self._slope(scenarios, name)
                continue
            n_rows = scenarios.rows.block.n_rows
            columns = (covariates(self.fit)[name].constant(level, n_rows) for level in levels)
            base = self._at(scenarios, name, next(columns), -1.0)
            yield from (self._at(scenarios, name, column, 1.0).plus(base) for column in columns)

    def is_stepwise(self, name: str) -> bool:
        """Tell whether numbers enter through a factor, as in ``cut(age, 3)``."""
        if name not in self._transformed or covariates(self.fit)[name].levels:
            return False
        return any(
            s.steps_with(name) for s in self.fit.model.specs.values() if name in s.predictors
        )

    @cached_property
    def _transformed(self) -> set[str]:
        """The variables that some term or offset does not take as they are."""
        specs = self.fit.model.specs.values()
        bare = {variable.key for spec in specs for variable in spec.variables if variable.column}
        found = {n for spec in specs for n, use in spec.predictors.items() if use.variables - bare}
        return found.union(*map(offset_columns, specs))

    def _at(self, scenarios: Scenarios, name: str, column: Column, factor: Any) -> RowFunction:
        # A step past the end of the data is no extrapolation that the user asked for.
        with holding_cautions():
            return RowFunction.from_quantity(self.quantity, scenarios.move({name: column}), factor)

    def _slope(self, scenarios: Scenarios, name: str) -> RowFunction:
        """Take a central difference. A variable that every term takes as it is cannot jump."""
        covariate = covariates(self.fit)[name]
        values = floats(np.asanyarray(scenarios.rows.column(name)))

        def difference(steps: Floats | float) -> RowFunction:
            below, above = (covariate.from_numbers(values + sign * steps) for sign in (-1, 1))
            run = floats(np.asarray(above)) - floats(np.asarray(below))
            factor = (values if self.method.endswith("ex") else 1) / run
            low = self._at(scenarios, name, below, -factor)
            return self._at(scenarios, name, above, factor).plus(low)

        is_bare = name not in self._transformed
        width = covariate.span[-1] - covariate.span[0] or abs(covariate.span[0]) or 1.0
        steps: Floats | float = 1.0 if covariate.kind == "dates" else DIFFERENCE_STEP * width
        if not is_bare and covariate.kind != "dates":
            steps = self._shrunken_steps(scenarios, name, values, width)
        coarse = None if is_bare else difference(_LONGER * steps).value
        return difference(steps)._replace(coarse=coarse)

    def _shrunken_steps(
        self, scenarios: Scenarios, name: str, values: Floats, width: float
    ) -> Floats:
        def is_defined(value: float) -> bool:
            column = covariates(self.fit)[name].from_numbers(np.full(len(values), value))
            return bool(np.isfinite(self._at(scenarios, name, column, 1.0).value).all())

        smallest = np.min(abs(values), where=values != 0, initial=width)
        least = _LEAST_SHARE * width
        while least > smallest and not (is_defined(-least) and is_defined(least)):
            least *= _LOWER
        return DIFFERENCE_STEP * np.clip(abs(values), max(least, smallest), width)


def get_margeff(
    conditions: Conditions,
    place: Any,
    method: str,
    variables: Any,
    dummy: bool,
    *,
    by: Any,
    weights: Any,
    which: str,
) -> MarginalEffects:
    """Return the effect of each variable on a quantity, through every term that reads it."""
    fit = conditions.fit
    if one_of("at", place, PLACES) != "overall" and weights is not None:
        raise NegbinError("weights= is for an average over the rows; use at='overall'")
    if several := [name for name, values in conditions.at.items() if len(values) > 1]:
        raise NegbinError(f"at= takes one value for {several[0]!r}; make a call for each")
    changes = _read_changes(fit, variables, flag("dummy", dummy))
    quantity = read_quantity(fit, which)
    conditions.check_offset([change.name for change in changes])
    if one_of("method", method, METHODS).startswith("ey"):
        quantity = quantity.on_scale(Scale.log)
    effects = Differences(DeltaMethod.from_fit(fit), quantity, changes, method)
    population = Population(conditions, read_by(by), weights)
    title = f"Marginal effects ({method})" + ("" if which == "mean" else f" on {which}")
    table = partial(MarginalEffects, title=title, heading=method, method=method)
    with np.errstate(all="ignore"), single_threaded_blas():
        if place == "all" and not population.by:
            index, wald, rows = _in_each_row(effects, population)
            notes = ("For each of the fitted rows.", *conditions.notes())
            return table(index, wald, None, notes=notes + effects.units, rows=rows)
        if place in ("overall", "all"):
            keys, sums = _over_rows(effects, population)
            notes = (population.note, *conditions.notes())
        else:
            keys, sums, notes = _at_typical_rows(effects, population, place)
        index, wald, joint = _by_effect(effects, [*population.by], keys, sums)
    compared = tuple(range(1, index.nlevels)) or (0,)
    return table(index, wald, joint, notes=notes + effects.units, compared=compared)


def _read_changes(fit: Fitted, variables: Any, dummy: bool) -> list[Change]:
    names, known = variable_names(fit.model.specs), covariates(fit)
    if variables is not None:
        names = distinct_names("variables", variables, settable_names(fit))
    if not names:
        raise NegbinError("there is no variable to take the effect of; add one to the model")
    return [Change(n, (0, 1) if dummy and known[n].is_dummy else known[n].levels) for n in names]


def _over_rows(effects: Differences, population: Population) -> tuple[list[Key], Floats]:
    """Sum the effects over each group's rows. A factor of many levels gets a pass of its own."""

    def alone(change: Change) -> list[str]:
        return [change.name] if len(change.levels or ()) > MANY_VALUES else []

    parts = []
    for moved, changes in groupby(effects.changes, alone):
        some = replace(effects, changes=list(changes))
        power = effects.quantity.power if moved else None
        keys, sums = population.sums(effects.delta, some, len(some.labels), moved, power)
        check_estimates(len(keys) * len(effects.labels), FEWER_GROUPS)
        parts.append(sums)
    return keys, np.concatenate(parts, axis=1)


def _by_effect(
    effects: Differences, by: list[str], keys: list[Key], sums: Floats
) -> tuple[pd.Index[Any], Wald, Joint]:
    """Return the labels, tests and distribution of the effects, each with its groups together."""
    delta, labels = effects.delta, effects.labels
    functions, inestimable, jumps = delta.averages(sums.swapaxes(0, 1))
    wald = Joint(delta, functions).wald()
    if effects.method.startswith("ey"):
        wald = wald._replace(values=wald.values + delta.limits(functions, Scale.log))
    wald = _blank_undefined(effects, wald, inestimable, jumps)
    columns = [(name, [key[i] for key in keys] * len(labels)) for i, name in enumerate(by)]
    index = label_index([("term" if by else None, np.repeat(labels, len(keys)).tolist()), *columns])
    return index, wald, Joint(delta, functions._replace(value=wald.values))


def _in_each_row(
    effects: Differences, population: Population
) -> tuple[pd.Index[Any], Wald, pd.Index[Any]]:
    """Return the labels of the effects in every fitted row, their tests, and the rows' labels."""
    delta, labels, offset = effects.delta, effects.labels, population.conditions.offset
    n_rows = effects.fit.model.blocks.n_rows
    check_size(n_rows, _VALUES_PER_EFFECT * len(labels), "choose fewer variables=")

    def of_run(run: FittedRows, _: object) -> Iterator[list[tuple[pd.Index[Any], Floats]]]:
        found = effects(Scenarios(delta.estimate, run.specs, run.at({}, offset)))
        columns = [np.broadcast_arrays(f.value, *delta.row_errors(f), *f.checks) for f in found]
        yield [(run.table.index, np.swapaxes(columns, 0, 1))]

    indexes, runs = zip(*population.reduce(of_run, list.__add__)[()], strict=True)
    rows = indexes[0].append(list(indexes[1:]))
    values, errors, df, *checks = np.concatenate(runs, -1).reshape(5, -1)
    terms = pd.CategoricalIndex(labels, labels)
    index = pd.MultiIndex.from_product([terms, rows.to_flat_index()], names=["term", "row"])
    return index, _blank_undefined(effects, Wald(values, errors, 0.0, df), *checks), rows


def _at_typical_rows(
    effects: Differences, population: Population, place: str
) -> tuple[list[Key], Floats, tuple[str, ...]]:
    """Take the effects at one row of means, medians or zeros for each group."""
    fit, delta, count = effects.fit, effects.delta, len(effects.labels)
    groups = {(): covariates(fit)}
    if population.by:
        work = _each_group(partial(summarise, known=covariates(fit)))
        groups = population.reduce(work, merged, count)
    medians, sums = _medians(population) if place == "median" else {}, []
    for key, summaries in groups.items():
        grid = Grid(population.conditions, _typical(fit, place, summaries, medians.get(key, {})))
        found = effects(Scenarios(delta.estimate, fit.model.specs, grid))
        sums.append(delta.sums(grid.block, found, count, np.ones(1)))
    if by := " and ".join(population.by):
        notes = [f"At the {place} of the variables within each {by}, exposure included."]
    else:
        notes = [*grid.notes((), "in their observed shares")]
    if not by or population.conditions.offset is not None:
        notes += exposure_notes(fit, grid.block, "")
    return list(groups), np.concatenate(sums), tuple(notes)


def _each_group(work: Callable[[FittedRows], Any]) -> Callable[[FittedRows, list[slice]], Any]:
    return lambda run, groups: (work(run.take(np.arange(run.block.n_rows)[at])) for at in groups)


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


def _medians(population: Population) -> dict[Key, dict[str, float]]:
    """Return the median of each number in each group. Their values are gathered in memory."""
    names = [
        name for name, each in covariates(population.conditions.fit).items() if not each.levels
    ]

    def values_in(sample: FittedRows) -> list[Floats]:
        columns = sample_columns(sample)
        return [np.array([sample.weights, *(floats(np.asanyarray(columns[n])) for n in names)])]

    def median(values: Floats, weights: Floats) -> float:
        lower = partial(np.quantile, q=0.5, method="inverted_cdf", weights=weights)
        return float(lower(values) - lower(-values)) / 2

    found = {}
    for key, runs in population.reduce(_each_group(values_in), list.__add__).items():
        weights, *columns = np.concatenate(runs, axis=1)
        found[key] = {name: median(x, weights) for name, x in zip(names, columns, strict=True)}
    return found


def _blank_undefined(effects: Differences, wald: Wald, inestimable: Floats, gaps: Floats) -> Wald:
    """Give NaN, with a warning, for effects that the model does not define."""
    names = [change.name for change in effects.changes for _ in change.labels]
    values, errors, inestimable, gaps = (
        v.reshape(len(names), -1) for v in (*wald[:2], inestimable, gaps)
    )
    jumps = abs(gaps) > _SAME_SLOPE * (abs(values) + errors)
    jumps |= np.array([[effects.is_stepwise(name)] for name in names])
    is_blank = jumps | ((inestimable > 0) & (errors == 0)) | ~np.isfinite(values)
    for flagged, fault in (
        (jumps, "The mean jumps with {}, so there is no slope; make the steps a column."),
        (
            is_blank & ~jumps,
            "The fit gives {} no finite effect: a coefficient is aliased or separated, or a term "
            "has no value, or a mean is negative, where the variable is moved to.",
        ),
        (
            (inestimable > 0) & ~is_blank,
            "The effect of {} needs rows that the data do not determine, such as an empty cell. As "
            "in R, aliased coefficients are taken to be zero, which is arbitrary.",
        ),
    ):
        if chosen := dict.fromkeys(n for n, row in zip(names, flagged, strict=True) if row.any()):
            warn(fault.format(", ".join(map(repr, chosen))), DataWarning)
    blanks = np.where(is_blank.ravel(), np.nan, 0.0)
    return wald._replace(values=wald.values + blanks, errors=wald.errors + blanks)
