"""Estimated marginal means (Searle, Speed and Milliken, 1980), as in R's emmeans."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from negbin.errors import NegbinError, one_of
from negbin.families import MEAN, Family
from negbin.fitting import Block
from negbin.formula import Frame
from negbin.formula.columns import as_factor
from negbin.inference.fitted import Fitted, remembered
from negbin.matrix import Floats, Indices, Matrix
from negbin.model.rows import term_columns, with_term_columns
from negbin.parallel import single_threaded_blas
from negbin.prediction.contrasts import label_index
from negbin.prediction.covariates import (
    EXPOSURE,
    Conditions,
    covariates,
    distinct_names,
    variable_names,
)
from negbin.prediction.delta import DeltaMethod
from negbin.prediction.estimates import Estimates, Joint
from negbin.prediction.grid import (
    Grid,
    Setting,
    check_rows,
    combinations,
    common_offset,
    exposure_notes,
)
from negbin.prediction.quantities import Estimand, Scale, check_estimates, read_quantity
from negbin.prediction.scenarios import FittedRows, columns_read, offset_columns


def emmeans(conditions: Conditions, variables: Any, by: Any, weights: str, which: str) -> Estimates:
    """Return a quantity at the linear predictors, averaged over the other factors' levels."""
    fit, given, total, reason = conditions.fit, conditions.at, conditions.offset, ""
    conditions.check_offset()
    compared, within = _read_variables(fit, variables, by, given)
    focal, quantity = [*compared, *within], read_quantity(fit, which)
    balanced = one_of("weights", weights, ("equal", "outer")) == "equal"
    if total is None and not offset_columns(fit.model.specs[MEAN]) & given.keys():
        total, reason = _default_offset(fit, quantity)
    settings = _settings(fit, focal, balanced) | {n: Setting.equal(v) for n, v in given.items()}
    grid, delta = Grid(replace(conditions, offset=total), settings), DeltaMethod.from_fit(fit)
    with np.errstate(all="ignore"), single_threaded_blas():
        positions, cells = _cells(grid, focal)
        functions = delta.each_row(quantity.on_scale(quantity.scale), cells)
    is_count = which.startswith("mean")
    is_rate = (
        is_count and total is not None and _scales_with_exposure(fit.estimate.family, quantity)
    )
    notes = [*grid.notes(focal, "equally" if balanced else "in their observed shares")]
    notes += [f"{n} is nested in {' and '.join(nest.names[1:])}." for n, nest in nests(fit).items()]
    table = Estimates.from_joint(
        Joint(delta, functions, quantity.scale),
        label_index([(n, [settings[n].values[i] for i in positions[n]]) for n in focal]),
        title="Estimated marginal means" + ("" if which == "mean" else f" of {which}"),
        notes=(*notes, *exposure_notes(fit, cells, reason)),
        column="rate" if is_count else "predicted",
        heading="rate" if is_rate and not fit.family.link.is_bounded else which,
        offset=common_offset(cells),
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


def _default_offset(fit: Fitted, quantity: Estimand) -> tuple[float | None, str]:
    """Return the offset of a grid that was given none, and the reason if that is not zero."""
    known = covariates(fit)
    if EXPOSURE not in known or fit.family.link.is_bounded:
        return None, ""
    if not fit.model.convention.unit_exposure:
        return None, ", with the offset's variables at their means, as in R; exposure= sets another"
    if _scales_with_exposure(fit.estimate.family, quantity):
        return 0.0, ""
    reason = ", the mean exposure, since this quantity is not proportional to exposure"
    return math.log(known[EXPOSURE].mean), reason


def _scales_with_exposure(family: Family, quantity: Estimand) -> bool:
    """Tell whether a quantity is proportional to the exposure, or is free of it."""
    eta = {name: np.full(2, 0.5) for name in family.predictors} | {MEAN: np.array([-1.0, 0.0])}
    linked = quantity.on_scale(Scale.identity if quantity.scale is Scale.identity else Scale.log)
    slopes = linked.slopes(eta).get(MEAN, 0.0)
    return bool(np.allclose(slopes, 1) or np.allclose(slopes, 0))


def _cells(grid: Grid, focal: Sequence[str]) -> tuple[dict[str, Indices], Block]:
    """Return the positions in their settings of the `focal` variables' cells, and the rows.

    A cell is split by the combinations of nested factors that occur, and is the average of those.
    """
    nested, settings = nests(grid.conditions.fit), grid.settings
    crossed = [name for name in focal if all(name not in n.names for n in nested.values())]
    lengths = [len(settings[name].values) for name in crossed]
    check_estimates(math.prod(lengths), "choose fewer values with at=")
    positions = dict(zip(crossed, combinations(lengths), strict=True))
    if not nested:
        return positions, grid.encode({n: grid.values(n, at) for n, at in positions.items()})
    fine = pd.DataFrame(combinations(lengths).T, None, crossed)
    for nest in nested.values():
        present = nest.positions(settings)
        shared = [name for name in nest.names if name in fine]
        fine = fine.merge(present, on=shared) if shared else fine.merge(present, how="cross")
        check_rows(len(fine), 1)
    if not len(fine):
        raise NegbinError("at= leaves no combination of the nested factors that has rows")
    positions = {str(name): codes.to_numpy() for name, codes in fine.items()}
    cell, shares = fine.groupby(list(focal)[::-1]).ngroup().to_numpy(), np.ones(len(fine))
    check_estimates(cell.max() + 1, "choose fewer values with at=")
    for name in (name for name in positions if name not in focal):
        own = settings[name].shares[positions[name]]
        shares *= nested[name].within_parents(own, fine) if name in nested else own
    average = csr_array((shares / np.bincount(cell, shares)[cell], (cell, np.arange(len(fine)))))
    first = np.unique(cell, return_index=True)[1]
    rows = grid.encode({name: grid.values(name, at) for name, at in positions.items()})
    return {name: positions[name][first] for name in focal}, _collapsed(rows, first, average)


def _collapsed(cells: Block, first: Indices, average: csr_array[np.float64]) -> Block:
    """Return weighted means of some cells. In all else they are like the `first` of each."""
    matrices = {name: Matrix((average @ x.to_numpy()).T) for name, x in cells.matrices.items()}
    offsets = {name: (average @ offset.T).T for name, offset in cells.offsets.items()}
    means = [np.asarray(average @ columns.T).T for columns in term_columns(cells)]
    cells = replace(cells.take(first), matrices=matrices, offsets=offsets)
    return with_term_columns(cells, means)


class Nest(NamedTuple):
    """A factor that is nested in others: its name and theirs, and the combinations that occur."""

    names: tuple[str, ...]
    present: list[tuple[Any, ...]]

    def positions(self, settings: Mapping[str, Setting]) -> pd.DataFrame:
        """Return those combinations that lie within the settings, as positions in them."""
        places = [{v: at for at, v in enumerate(settings[name].values)} for name in self.names]
        found = [tuple(map(dict.get, places, values)) for values in self.present]
        return pd.DataFrame([each for each in found if None not in each], None, self.names, int)

    def within_parents(self, shares: Floats, cells: pd.DataFrame) -> Floats:
        """Scale the levels' shares in some cells so that they add to 1 under the same parents."""
        once = pd.Series(np.where(cells.duplicated(list(self.names)), 0.0, shares))
        totals = once.groupby([cells[name] for name in self.names[1:]]).transform("sum")
        return np.asarray(shares / totals)


@remembered
def nests(fit: Fitted) -> dict[str, Nest]:
    """Find the factors that are nested in others, so that some combinations never occur.

    As in emmeans, each level of such a factor goes with one level of its parent, or else the
    formula has it only beside its parent, as in ``kind / strain``.
    """
    known, found = covariates(fit), {}
    names = [name for name in variable_names(fit.model.specs) if len(known[name].distinct) > 1]
    if not fit.aliased or len(names) < 2:
        return {}

    def combinations_in(frame: Frame, block: Block) -> pd.DataFrame:
        sample = FittedRows.from_frame(fit.model.specs, frame, block)
        factors = {name: as_factor(sample.column(name)) for name in names}  # type: ignore[arg-type]
        codes = {name: factor.codes_in(known[name].distinct) for name, factor in factors.items()}
        return pd.DataFrame(codes)[sample.weights > 0].drop_duplicates()

    seen = fit.model.reduce_frames(
        combinations_in, lambda a, b: pd.concat([a, b]).drop_duplicates()
    )
    terms = {names for spec in fit.model.specs.values() for names in columns_read(spec)[:-1]}
    parents: dict[str, list[str]] = {name: [] for name in names}
    for parent, child in permutations(names, 2):
        if child not in parents[parent] and _is_nested(child, parent, seen, terms):
            parents[child].append(parent)
    for child in filter(parents.get, names):
        rows = seen[[child, *parents[child]]].drop_duplicates()
        levels = ([known[str(name)].distinct[code] for code in rows[name]] for name in rows)
        found[child] = Nest(tuple(rows.columns), list(zip(*levels, strict=True)))
    return found


def _is_nested(child: str, parent: str, codes: pd.DataFrame, terms: set[frozenset[str]]) -> bool:
    children, parents = codes[child].to_numpy(), codes[parent].to_numpy()
    n_children, n_parents = children.max() + 1, parents.max() + 1
    n_pairs = len(np.unique(children * n_parents + parents))
    with_child, with_parent = ({term for term in terms if name in term} for name in (child, parent))
    return n_pairs == n_children or (with_child < with_parent and n_pairs < n_children * n_parents)
