"""Margins: what a fit predicts on average over its rows, with some variables set for them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from negbin.errors import DataWarning, NegbinError, quoted, warn
from negbin.families import MEAN
from negbin.fitting import add
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats
from negbin.prediction.contrasts import label_index, spell
from negbin.prediction.covariates import (
    covariates,
    distinct_names,
    read_at,
    read_offset,
    settable_names,
)
from negbin.prediction.delta import DeltaMethod, Linearised, RowFunction
from negbin.prediction.estimates import Estimates, Joint
from negbin.prediction.scenarios import (
    Columns,
    FittedRows,
    Key,
    Scenarios,
    check_estimates,
    offset_columns,
    read_by,
    reduce_groups,
)
from negbin.prediction.targets import Target, read_targets
from negbin.prediction.unknown_groups import groups_note, read_groups

Sums: TypeAlias = tuple[Any, ...]


def margins(
    fit: Fitted,
    variables: Any,
    by: Any,
    *,
    at: Mapping[str, Any] | None,
    weights: Any,
    which: str,
    y_values: Any,
    offset: float | None,
    exposure: float | None,
    groups: str,
) -> Estimates:
    """Return the average prediction, were every row at each combination of some variables."""
    given, groupings, groups = read_at(fit, at), read_by(by), read_groups(fit, groups)
    names = distinct_names("variables", variables, settable_names(fit))
    if shared := [name for name in names if name in groupings]:
        raise NegbinError(f"{shared[0]!r} cannot both be set for every row and divide them in by=")
    focal = {name: given.get(name) or _all_values(fit, name) for name in names}
    focal |= {name: values for name, values in given.items() if len(values) > 1}
    fixed = {name: values[0] for name, values in given.items() if name not in focal}
    total = read_offset(fit, offset, exposure, {*focal, *fixed})
    targets = read_targets(fit, which, y_values, 1)
    count = len(targets) * math.prod(map(len, focal.values()))
    check_estimates(count, "choose fewer values with at= or y_values=")
    cells = [dict(zip(focal, c[::-1], strict=True)) for c in product(*reversed(focal.values()))]
    delta = DeltaMethod.from_fit(fit)

    def of_sample(sample: FittedRows) -> Sums:
        rows = sample.at(constant_columns(fit, fixed, sample), total)
        return _summed(delta, rows, cells, list(targets.values()))

    keys, (*fields, doubts) = average(fit, of_sample, groupings, weights, count, groups)
    counts = [] if None in targets else ["count"]
    labels = [
        (*c.values(), *[k][: len(counts)], *key) for key, c, k in product(keys, cells, targets)
    ]
    # Contrasts compare the variables, or else the values of at=, or else the groups.
    first = 0 if focal else len(counts)
    return Estimates.from_joint(
        Joint(delta, _blank_inestimable(Linearised(*fields), doubts > 0)),
        label_index([*zip([*focal, *counts, *groupings], zip(*labels, strict=True), strict=True)]),
        title="Average predictions" + ("" if which == "mean" else f" of {which}"),
        notes=average_notes(fit, groupings, weights, fixed, total, groups, focal),
        compared=tuple(range(first, first + len(names or focal or groupings)))
        or (0,) * len(counts),
        default_contrast="difference" if which in ("link", "linear") else "ratio",
    )


def _summed(
    delta: DeltaMethod, rows: FittedRows, cells: list[dict[str, Any]], targets: list[Target]
) -> Sums:
    """Sum each target with the rows set to each cell, and count the rows that are inestimable."""
    scenarios, doubts = Scenarios(delta.estimate, rows.specs, rows), []

    def functions() -> Iterator[RowFunction]:
        for cell in cells:
            moved = scenarios.move(constant_columns(delta.fit, cell, rows))
            doubts.append(scenarios.inestimable(moved).sum())
            yield from (RowFunction.from_target(target, moved) for target in targets)

    sums = delta.sums(rows.block, functions(), len(cells) * len(targets), rows.weights)
    return *sums, np.repeat(doubts, len(targets))


def average(
    fit: Fitted,
    work: Callable[[FittedRows], Sums],
    groupings: Mapping[str, Any],
    weights: Any,
    n_estimates: int,
    groups: str,
) -> tuple[list[Key], list[Floats]]:
    """Return the groups of the fitted rows, and the means of the sums that `work` gives in each.

    `weights` has a number for each row, or is a standard population: ``{column: {level: size}}``.
    """
    by, standard = list(groupings.values()), None
    if isinstance(weights, Mapping):
        stratum, standard = _read_standard(weights)
        by, weights = [*by, stratum], None

    def with_weight(sample: FittedRows) -> Sums:
        return *work(sample), sample.weights.sum()

    sums = reduce_groups(
        fit, with_weight, add, by, weights=weights, n_estimates=n_estimates, groups=groups
    )
    check_estimates(len(sums) * n_estimates, "use fewer groups in by=, or fewer values")
    keys = list(sums)
    means = [np.array([s[i] / s[-1] for s in sums.values()]) for i in range(len(sums[keys[0]]) - 1)]
    if standard is not None:
        keys, shares = _standardising(keys, standard)
        means = [(shares @ m.reshape(len(m), -1)).reshape(len(keys), *m.shape[1:]) for m in means]
    return keys, [np.concatenate(mean) for mean in means]


def constant_columns(fit: Fitted, values: Mapping[str, Any], rows: FittedRows) -> Columns:
    """Return columns for some rows, each of which holds one value throughout."""
    first, known = np.zeros(rows.block.n_rows, dtype=np.intp), covariates(fit)
    return {name: known[name].column([value], first) for name, value in values.items()}


def _blank_inestimable(means: Linearised, is_inestimable: Any) -> Linearised:
    """Give NaN, and say why, for averages that the fit does not determine."""
    if is_inestimable.any():
        warn(
            f"{is_inestimable.sum():,} of the averages need rows that the data do not determine, "
            "such as an empty cell or a level outside the factor that it is nested in, and are "
            "NaN. To average over the rows that a level really has, name its factor in by=.",
            DataWarning,
        )
    elif np.isnan(means.value).any():
        warn(
            "Some averages are NaN, because in some rows a term has no value, a mean is negative, "
            "or a separated coefficient has no limit; choose other values with at=.",
            DataWarning,
        )
    return means._replace(value=np.where(is_inestimable, np.nan, means.value))


def average_notes(
    fit: Fitted,
    groupings: Mapping[str, Any],
    weights: Any,
    fixed: Mapping[str, Any],
    offset: float | None,
    groups: str,
    moved: Any = (),
) -> tuple[str, ...]:
    """Say which rows were averaged over, and at what exposure."""
    rows = "Averaged over the fitted rows"
    if groupings:
        rows += f" within each {' and '.join(groupings)}"
    if isinstance(weights, Mapping):
        rows += f", standardised to the given distribution of {next(iter(weights))}"
    elif weights is not None:
        rows += f", weighted by {weights if isinstance(weights, str) else 'the given weights'}"
    return (f"{rows}.", *row_notes(fit, fixed, offset, groups, moved))


def row_notes(
    fit: Fitted, fixed: Mapping[str, Any], offset: float | None, groups: str, moved: Any = ()
) -> list[str]:
    """Say what was set in the fitted rows, and what each kept of its own."""
    spec, notes = fit.model.specs[MEAN], []
    if fixed:
        notes.append(f"With {', '.join(f'{n} = {spell(v)}' for n, v in fixed.items())}.")
    if offset is not None:
        notes.append(f"At {describe_offset(fit, offset)}.")
    elif setting := sorted(offset_columns(spec) & {*fixed, *moved}):
        notes.append(f"At the exposure that {' and '.join(setting)} gives.")
    elif spec.offsets or spec.arguments:
        is_exposure = not fit.family.link.is_bounded
        notes.append(
            "Each row keeps its own exposure; exposure= sets one for all."
            if is_exposure
            else "Each row keeps its own offset."
        )
    if fit.estimate.effects:
        notes.append(groups_note(groups))
    return notes


def describe_offset(fit: Fitted, offset: float) -> str:
    """Name the exposure that an offset stands for. Under other links than the log there is none."""
    if fit.family.link.is_bounded:
        return f"an offset of {spell(offset)}"
    return f"an exposure of {float(spell(np.exp(offset))):.12g}"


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


def _standardising(
    keys: Sequence[Key], standard: pd.Series[float]
) -> tuple[list[Key], csr_array[np.float64]]:
    """Return the groups, and the share in each of every stratum, which ends each of the keys."""
    shares = dict(standard / standard.sum())
    if unknown := [*dict.fromkeys(key[-1] for key in keys if key[-1] not in shares)]:
        raise NegbinError(
            f"the standard population lacks {quoted(unknown)}; give each level a size"
        )
    groups, places = list(dict.fromkeys(k[:-1] for k in keys)), {k: i for i, k in enumerate(keys)}
    matrix = np.zeros((len(groups), len(keys)))
    for row, group in zip(matrix, groups, strict=True):
        for level in filter(shares.get, shares):
            if (*group, level) not in places:
                raise NegbinError(
                    f"no fitted row{f' of {quoted(group)}' if group else ''} has the standard "
                    f"population's level {level!r}; leave that level out, or merge it with another"
                )
            row[places[*group, level]] = shares[level]
    return groups, csr_array(matrix)
