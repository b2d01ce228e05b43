"""Margins: what a fit predicts on average over its rows, with some variables set for them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from negbin.errors import DataWarning, NegbinError, quoted, warn
from negbin.families import MEAN
from negbin.fitting import Block
from negbin.formula import Factor, Frame
from negbin.formula.checks import Caution, holding_cautions
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats, Indices, slices_of
from negbin.parallel import fold, single_threaded_blas
from negbin.prediction.contrasts import label_index
from negbin.prediction.covariates import Conditions, covariates, distinct_names, settable_names
from negbin.prediction.delta import Averages, DeltaMethod, Linearised, RowFunction
from negbin.prediction.estimates import Estimates, Joint
from negbin.prediction.quantities import check_estimates, read_counts, read_quantities
from negbin.prediction.scenarios import FittedRows, Scenarios, collapsed, number_cells

_Result = TypeVar("_Result")

Key: TypeAlias = tuple[Any, ...]

# Rows are taken in runs of about this many values, one for each row and estimate or parameter.
_RUN_VALUES = 2**23
_SHORTEST_RUN, _LONGEST_RUN = 2**11, 2**16
# For more values of some variables than this, it pays to collapse the rows first.
MANY_VALUES = 8
FEWER_GROUPS = "use fewer groups in by=, or fewer values"


def margins(
    conditions: Conditions, variables: Any, by: Any, weights: Any, which: str, y_values: Any
) -> Estimates:
    """Return the average prediction, were every row at each combination of some variables."""
    fit, given, groupings = conditions.fit, conditions.at, read_by(by)
    names = distinct_names("variables", variables, settable_names(fit))
    if shared := [name for name in names if name in groupings]:
        raise NegbinError(f"{shared[0]!r} cannot both be set for every row and divide them in by=")
    focal = {name: given.get(name) or _all_values(fit, name) for name in names}
    focal |= {name: values for name, values in given.items() if len(values) > 1}
    conditions.check_offset(focal)
    conditions = replace(conditions, at={n: v for n, v in given.items() if n not in focal})
    counts = read_counts(fit, which, y_values, 1)
    count = len(counts or [None]) * math.prod(map(len, focal.values()))
    check_estimates(count, "choose fewer values with at= or y_values=")
    cells = [dict(zip(focal, c[::-1], strict=True)) for c in product(*reversed(focal.values()))]
    delta, quantities = DeltaMethod.from_fit(fit), read_quantities(fit, which, counts)

    def predictions(scenarios: Scenarios) -> Iterator[RowFunction]:
        for cell in cells:
            moved = scenarios.move(conditions.columns(cell, scenarios.rows.block.n_rows))
            yield from (RowFunction.from_quantity(quantity, moved) for quantity in quantities)

    population = Population(conditions, groupings, weights)
    power = quantities[0].power if len(cells) > MANY_VALUES else None
    with single_threaded_blas():
        keys, sums = population.sums(delta, predictions, count, focal, power)
        means = delta.averages(sums)
    of_counts = [(k,) for k in counts] if counts else [()]
    labels = [(*c.values(), *k, *key) for key, c, k in product(keys, cells, of_counts)]
    levels = [*focal, *["count"] * bool(counts), *groupings]
    # Contrasts compare the variables, or else the values of at=, the groups or the counts.
    compared = names or [*focal] or [*groupings] or levels
    return Estimates.from_joint(
        Joint(delta, _blank_inestimable(means)),
        label_index([*zip(levels, zip(*labels, strict=True), strict=True)]),
        title="Average predictions" + ("" if which == "mean" else f" of {which}"),
        notes=(population.note, *conditions.notes(focal)),
        compared=tuple(map(levels.index, compared)),
        default_contrast="difference" if which in ("link", "linear") else "ratio",
    )


def read_by(by: Any) -> dict[str, Any]:
    """Return the groupings of ``by=`` under their names: columns of the data, or one array."""
    if by is None or isinstance(by, str):
        return {} if by is None else {by: by}
    is_text = isinstance(by, list | tuple) and all(isinstance(name, str) for name in by)
    if is_text and len(set(by)) == len(by):  # Labels for rows repeat, and names of columns do not.
        return {name: name for name in by}
    return {str(getattr(by, "name", None) or "group"): by}


@dataclass(frozen=True)
class Population:
    """The fitted rows, as a table averages over them.

    Attributes
    ----------
    by
        The groupings within which to average, under their names.
    weights
        A number for each row, or a standard population: ``{column: {level: size}}``.
    """

    conditions: Conditions
    by: Mapping[str, Any]
    weights: Any = None

    @property
    def note(self) -> str:
        """A sentence that says which rows were averaged over."""
        rows, given = "Averaged over the fitted rows", self.weights
        if self.by:
            rows += f" within each {' and '.join(self.by)}"
        if isinstance(given, Mapping):
            rows += f", standardised to the given distribution of {next(iter(given))}"
        elif given is not None:
            rows += f", weighted by {given if isinstance(given, str) else 'the given weights'}"
        return f"{rows}."

    def sums(
        self,
        delta: DeltaMethod,
        functions: Callable[[Scenarios], Iterable[RowFunction]],
        count: int,
        moved: Collection[str],
        power: int | None,
    ) -> tuple[list[Key], Floats]:
        """Return the groups, and `DeltaMethod.sums` of `count` functions in each.

        Given the `power` of their `Estimand`, rows that respond alike to `moved` are collapsed.
        """
        conditions = self.conditions
        if isinstance(self.weights, Mapping):
            stratum, standard = _read_standard(self.weights)
            strata = Population(conditions, {**self.by, "stratum=": stratum})
            return _standardised(*strata.sums(delta, functions, count, moved, power), standard)
        fixed = {name: value for name, (value,) in conditions.at.items()}

        def of_run(run: FittedRows, groups: list[slice]) -> Floats:
            rows = run.at(conditions.columns(fixed, run.block.n_rows), conditions.offset)
            found = functions(Scenarios(delta.estimate, rows.specs, rows))
            return delta.sums(rows.block, found, count, rows.weights, groups)

        collapse = None
        if power is not None and len(conditions.fit.model.specs) == 1:
            collapse = partial(
                collapsed, delta.estimate, {*moved, *fixed}, conditions.offset, power
            )
        sums = self.reduce(of_run, np.add, count, collapse)
        return list(sums), np.array([*sums.values()])

    def reduce(
        self,
        work: Callable[[FittedRows, list[slice]], Iterable[_Result]],
        combine: Callable[[_Result, _Result], _Result],
        n_estimates: int = 1,
        collapse: Callable[[FittedRows, Indices], tuple[FittedRows, Indices]] | None = None,
    ) -> dict[Key, _Result]:
        """Combine results within each group.

        `work` takes a run of rows and where its groups lie, and gives a result for each of them.
        """
        fit, join = self.conditions.fit, partial(_ByGroup.plus, combine=combine)
        width = max(n_estimates, fit.estimate.layout.size)
        length = int(np.clip(_RUN_VALUES // width, _SHORTEST_RUN, _LONGEST_RUN))

        def of_frame(frame: Frame, block: Block) -> _ByGroup[_Result]:
            style = fit.model.specs[MEAN].style
            factors = [style.sort(frame.grouping(source, "by")) for source in self.by.values()]
            rows, levels = self._weighted(frame, block), [each.levels.tolist() for each in factors]
            if not rows.weights.any():
                return _ByGroup({}, levels)
            order, groups, keys = _in_groups(factors, np.flatnonzero(rows.weights))
            check_estimates(len(keys) * n_estimates, FEWER_GROUPS)
            if collapse:
                with np.errstate(all="ignore"), holding_cautions():
                    rows, groups = collapse(rows.take(order), groups)
                order = np.arange(len(groups))

            def of_run(at: slice) -> _ByGroup[_Result]:
                starts = _starts(groups[at])
                with np.errstate(all="ignore"), holding_cautions() as held:
                    found = work(rows.take(order[at]), [*map(slice, starts, [*starts[1:], None])])
                    results = dict(zip((keys[k] for k in groups[at][starts]), found, strict=True))
                return _ByGroup(results, levels, frozenset(c._replace(n_rows=0) for c in held))

            return fold(of_run, slices_of(len(groups), length), join)

        read = {f"by[{n}]" if len(self.by) > 1 else "by": v for n, v in enumerate(self.by.values())}
        read["weights"] = self.weights
        found: _ByGroup[_Result] = fit.model.reduce_frames(of_frame, join, **read)
        if not found.results:
            raise NegbinError("every one of the weights is zero, so there is nothing to average")
        check_estimates(len(found.results) * n_estimates, FEWER_GROUPS)
        for caution in sorted(found.cautions):
            caution.give()
        return found.in_order()

    def _weighted(self, frame: Frame, block: Block) -> FittedRows:
        model = self.conditions.fit.model
        block = model.grouping.in_groups(block, self.conditions.groups)
        rows = FittedRows.from_frame(model.specs, frame, block)
        if self.weights is None:
            return rows
        if ((weights := rows.weights * frame.per_row(self.weights, "weights")) < 0).any():
            raise NegbinError("weights cannot be negative")
        return replace(rows, weights=weights)


def _in_groups(factors: Sequence[Factor], rows: Indices) -> tuple[Indices, Indices, list[Key]]:
    """Sort some rows by group. Return them, the number of each one's group, and the groups."""
    groups = number_cells((factor.codes[rows] for factor in factors), len(rows))
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")
    rows, groups = rows[order], groups[order]
    labels = [factor.levels[factor.codes[rows[_starts(groups)]]].tolist() for factor in factors]
    return rows, groups, list(zip(*labels, strict=True)) or [()]


def _starts(numbers: Indices) -> list[int]:
    """Return where each run of equal numbers begins."""
    return [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()]


@dataclass(frozen=True)
class _ByGroup(Generic[_Result]):
    """A result for each group of the fitted rows.

    Attributes
    ----------
    orders
        For each grouping, the order of its levels in the part of the rows that had most of them.
    cautions
        The warnings that setting the variables gave.
    """

    results: dict[Key, _Result]
    orders: Sequence[list[Any]]
    cautions: frozenset[Caution] = frozenset()

    def plus(self, other: _ByGroup[_Result], combine: Callable[..., _Result]) -> _ByGroup[_Result]:
        """Return the results for the rows of both."""
        results = dict(self.results)
        for key, result in other.results.items():
            results[key] = combine(results[key], result) if key in results else result
        orders = [max(pair, key=len) for pair in zip(self.orders, other.orders, strict=True)]
        return _ByGroup(results, orders, self.cautions | other.cautions)

    def in_order(self) -> dict[Key, _Result]:
        """Return the results with the first grouping varying fastest."""
        ranks = []
        for position, order in enumerate(self.orders):
            levels = {key[position] for key in self.results}
            known = order if levels <= set(order) else sorted(levels)
            ranks.append({level: rank for rank, level in enumerate(known)})
        keys = sorted(self.results, key=lambda k: [*map(dict.get, ranks, k)][::-1])
        return {key: self.results[key] for key in keys}


def _blank_inestimable(means: Averages) -> Linearised:
    """Give NaN, and say why, for averages that the fit does not determine."""
    values, is_inestimable = means.functions.value, means.inestimable > 0
    if is_inestimable.any():
        warn(
            f"{is_inestimable.sum():,} of the averages need rows that the data do not determine, "
            "such as an empty cell or a level outside the factor that it is nested in, and are "
            "NaN. To average over the rows that a level really has, name its factor in by=.",
            DataWarning,
        )
    elif np.isnan(values).any():
        warn(
            "Some averages are NaN, because in some rows a term has no value, a mean is negative, "
            "or a separated coefficient has no limit; choose other values with at=.",
            DataWarning,
        )
    return means.functions._replace(value=np.where(is_inestimable, np.nan, values))


def _all_values(fit: Fitted, name: str) -> Sequence[Any]:
    if not (values := covariates(fit)[name].distinct):
        raise NegbinError(
            f"{name!r} is a number with many values; choose some, as in at={{{name!r}: [1, 2]}}"
        )
    return values


def _read_standard(weights: Mapping[str, Any]) -> tuple[str, pd.Series[float]]:
    stratum, sizes = next(iter(weights.items()), (None, None))
    if (
        len(weights) > 1
        or not isinstance(stratum, str)
        or not isinstance(sizes, Mapping | pd.Series)
    ):
        raise NegbinError(
            "a standard population gives the size of each level of one column, as in "
            "weights={'age': {'young': 70, 'old': 30}}"
        )
    standard = pd.to_numeric(pd.Series(sizes), errors="coerce").astype(float)
    if not (
        standard.index.is_unique and standard.between(0, np.inf, "left").all() and standard.any()
    ):
        raise NegbinError("a standard population needs one size, of 0 or more, for each level")
    return stratum, standard


def _standardised(
    keys: Sequence[Key], sums: Floats, standard: pd.Series[float]
) -> tuple[list[Key], Floats]:
    """Weight the means of each group's strata, which end its keys, by the standard's shares."""
    shares = dict(standard / standard.sum())
    if unknown := [*dict.fromkeys(key[-1] for key in keys if key[-1] not in shares)]:
        raise NegbinError(
            f"the standard population lacks {quoted(unknown)}; give each level a size"
        )
    means = dict(zip(keys, sums / sums[..., :1], strict=True))
    groups, levels = list(dict.fromkeys(k[:-1] for k in keys)), list(filter(shares.get, shares))
    for group, level in product(groups, levels):
        if (*group, level) not in means:
            raise NegbinError(
                f"no fitted row{f' of {quoted(group)}' if group else ''} has the standard "
                f"population's level {level!r}; leave that level out, or merge it with another"
            )
    return groups, np.array([sum(shares[s] * means[*group, s] for s in levels) for group in groups])
