"""What a fit predicts for some rows when variables are set to other values.

Margins and effects are all weighted sums of such predictions, over the fitted rows or at one
typical row.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block, Estimate
from negbin.formula import DataTable, Frame, Spec
from negbin.formula.checks import Caution, holding_cautions
from negbin.formula.columns import Column
from negbin.formula.spec import RandomSpec
from negbin.formula.variables import parse_variable
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats, Indices, Mask, Matrix, slices_of
from negbin.model.rows import smooth_rows, term_columns, with_term_columns
from negbin.parallel import cached_property, fold
from negbin.prediction.delta import Scenario, is_inestimable, is_regular
from negbin.prediction.unknown_groups import predictors

_Result = TypeVar("_Result")

Columns: TypeAlias = Mapping[str, Column]
Key: TypeAlias = tuple[Any, ...]

# As many estimates as a design may have columns; their covariance matrix takes 200 MB.
MAX_ESTIMATES = 5_000
# Rows are taken in runs of about this many values, one for each row and estimate or parameter.
_RUN_VALUES = 2**23
_SHORTEST_RUN, _LONGEST_RUN = 2**11, 2**16


class SettableRows(Protocol):
    """Rows whose variables can be set."""

    @property
    def block(self) -> Block:
        """The rows as they are."""

    def column(self, name: str) -> Column:
        """Return a variable's values."""

    def encode(self, columns: Columns, parts: Mapping[str, Spec] | None = None) -> Block:
        """Return the rows with some columns replaced; of the designs, only `parts` if given."""


@dataclass(frozen=True)
class Scenarios:
    """The linear predictors of some rows, under any change to their variables."""

    estimate: Estimate
    specs: Mapping[str, Spec]
    rows: SettableRows

    def move(self, columns: Columns) -> Scenario:
        """Set some variables.

        Only the terms that read them are encoded again, so the work does not grow with the
        model. Offsets, random slopes, aliasing, separation and means of zero need the whole row.
        """
        estimate, base = self.estimate, self.rows.block
        if not columns:
            return Scenario(base, self._eta)
        if not self._is_additive or self._outside_designs & columns.keys():
            block = self.rows.encode(columns)
            return Scenario(block, predictors(estimate, block))
        terms = self._reading(tuple(columns))
        block = self.rows.encode(columns, {name: part for name, (part, _, _) in terms.items()})
        eta, changes = dict(self._eta), {}
        for name, (_, chosen, old) in terms.items():
            beta, new = self._coefficients[name][None, chosen], block.matrices[name]
            shift = new.predict(beta) - old.predict(beta) + block.offsets.get(name, 0.0)
            eta[name], changes[name] = eta[name] + shift, (chosen, old, new)
        return Scenario(base, eta, changes)

    def inestimable(self, move: Scenario) -> Mask:
        """Tell which rows were moved to where the prediction depends on what is aliased."""
        if self._is_additive:
            return np.zeros(move.block.n_rows, dtype=bool)
        return is_inestimable(self.estimate, move.block)

    @cached_property
    def _eta(self) -> dict[str, Floats]:
        return predictors(self.estimate, self.rows.block)

    @cached_property
    def _coefficients(self) -> dict[str, Floats]:
        return self.estimate.start

    @cached_property
    def _reading(self) -> Callable[[tuple[str, ...]], dict[str, tuple[Spec, Mask, Matrix]]]:
        """The function from some variables to the terms that read them, and their columns."""
        indexes, base = {n: _TermIndex(spec) for n, spec in self.specs.items()}, self.rows.block

        @lru_cache(maxsize=1)  # A variable is moved several times running.
        def reading(names: tuple[str, ...]) -> dict[str, tuple[Spec, Mask, Matrix]]:
            found = {n: i.reading(names) for n, i in indexes.items() if i.terms.keys() & {*names}}
            return {n: (part, at, base.matrices[n].select(at)) for n, (part, at) in found.items()}

        return reading

    @cached_property
    def _outside_designs(self) -> set[str]:
        """The columns that offsets and random slopes read."""
        slopes = (spec.effects.reads for spec in random_slopes(self.specs))
        return set().union(*map(offset_columns, self.specs.values()), *slopes)

    @cached_property
    def _is_additive(self) -> bool:
        has_smooths = any(spec.smooths for spec in self.specs.values())
        return is_regular(self.estimate) and not (self.estimate.edge or has_smooths)


@dataclass(frozen=True)
class FittedRows:
    """Some of the fitted rows, with the data that they came from.

    Attributes
    ----------
    arguments
        The values of the fit's ``offset=`` and ``exposure=``.
    weights
        What each row counts for in an average.
    offset
        A number that stands in for the whole of the mean's offset.
    """

    specs: Mapping[str, Spec]
    table: DataTable
    block: Block
    arguments: Mapping[str, Floats]
    weights: Floats
    offset: float | None = None

    @classmethod
    def from_frame(cls, specs: Mapping[str, Spec], frame: Frame, block: Block) -> FittedRows:
        """Read text once, for all the runs. Numbers and times keep their precision and zone."""
        table = frame.table.take(frame.rows)
        kinds = {name: kind for spec in specs.values() for name, kind in spec.reads.items()}
        names = [name for name, kind in kinds.items() if kind in ("text", "categories")]
        arguments = {
            role: getattr(frame, role) if source is None else frame.per_row(source, role)
            for role, source in specs[MEAN].arguments.items()
        }
        table = table.assign({name: table.column(name) for name in names})
        return cls(specs, table, block, arguments, block.frequencies)

    def take(self, positions: Indices) -> FittedRows:
        """Return some of the rows, whose positions ascend."""
        if len(positions) == self.block.n_rows:
            return self
        is_run = positions[-1] - positions[0] == len(positions) - 1
        rows = slice(positions[0], positions[-1] + 1) if is_run else positions
        return replace(
            self,
            table=self.table.take(positions),
            block=self.block.take(rows),
            arguments={role: values[rows] for role, values in self.arguments.items()},
            weights=self.weights[rows],
        )

    def column(self, name: str) -> Column:
        return self.table.column(name)

    def at(self, columns: Columns, offset: float | None) -> FittedRows:
        """Return the rows with some variables, or the whole offset, set for good."""
        sample = replace(self, offset=offset)
        block = sample.encode(columns) if columns else with_offset(self.block, offset)
        arguments = self._arguments_beside(columns)
        return replace(sample, table=self.table.assign(columns), block=block, arguments=arguments)

    def encode(self, columns: Columns, parts: Mapping[str, Spec] | None = None) -> Block:
        table = self.table.assign(columns)
        if parts is not None:
            return encode_designs(parts, table, {})
        found = encode_designs(self.specs, table, self._arguments_beside(columns))
        block = replace(self.block, matrices=found.matrices, offsets=found.offsets)
        slopes = [spec.encode(table)[0] for spec in random_slopes(self.specs)]
        return with_offset(with_term_columns(block, slopes + term_columns(found)), self.offset)

    def _arguments_beside(self, columns: Columns) -> dict[str, Floats]:
        """Leave out an argument that must be computed again from these columns."""
        spec = self.specs[MEAN]
        return {
            r: v for r, v in self.arguments.items() if not argument_columns(spec, r) & {*columns}
        }


@dataclass(frozen=True)
class ByGroup(Generic[_Result]):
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

    def plus(self, other: ByGroup[_Result], combine: Callable[..., _Result]) -> ByGroup[_Result]:
        """Return the results for the rows of both."""
        results = dict(self.results)
        for key, result in other.results.items():
            results[key] = combine(results[key], result) if key in results else result
        orders = [max(pair, key=len) for pair in zip(self.orders, other.orders, strict=True)]
        return ByGroup(results, orders, self.cautions | other.cautions)

    def in_order(self) -> dict[Key, _Result]:
        """Return the results with the first grouping varying fastest."""
        ranks = []
        for position, order in enumerate(self.orders):
            levels = {key[position] for key in self.results}
            known = order if levels <= set(order) else sorted(levels)
            ranks.append({level: rank for rank, level in enumerate(known)})
        keys = sorted(self.results, key=lambda k: [*map(dict.get, ranks, k)][::-1])
        return {key: self.results[key] for key in keys}


def reduce_groups(
    fit: Fitted,
    work: Callable[[FittedRows], _Result],
    combine: Callable[[_Result, _Result], _Result],
    by: Sequence[Any] = (),
    *,
    weights: Any = None,
    n_estimates: int = 1,
    groups: str = "fitted",
) -> dict[Key, _Result]:
    """Combine `work` over runs of the fitted rows, within each combination of the groupings.

    A row that counts for nothing by `weights` is left out. `groups` is as in ``predict``.
    """
    specs, grouping = fit.model.specs, fit.model.grouping
    join = partial(ByGroup.plus, combine=combine)
    width = max(n_estimates, fit.estimate.layout.size)
    length = int(np.clip(_RUN_VALUES // width, _SHORTEST_RUN, _LONGEST_RUN))

    def of_frame(frame: Frame, block: Block) -> ByGroup[_Result]:
        sample = FittedRows.from_frame(specs, frame, grouping.in_groups(block, groups))
        if weights is not None:
            sample = replace(sample, weights=sample.weights * frame.per_row(weights, "weights"))
            if (sample.weights < 0).any():
                raise NegbinError("weights cannot be negative")
        factors = [specs[MEAN].style.sort(frame.grouping(source, "by")) for source in by]
        levels = [factor.levels.tolist() for factor in factors]
        members = dict(_members([f.codes for f in factors], np.flatnonzero(sample.weights)))
        check_estimates(len(members) * n_estimates, "use fewer groups in by=, or fewer values")

        def of_run(run: tuple[Key, Indices]) -> ByGroup[_Result]:
            key = tuple(map(list.__getitem__, levels, run[0]))
            with np.errstate(all="ignore"), holding_cautions() as held:
                result = work(sample.take(run[1]))
            return ByGroup({key: result}, levels, frozenset(c._replace(n_rows=0) for c in held))

        runs = [(k, at[run]) for k, at in members.items() for run in slices_of(len(at), length)]
        return fold(of_run, runs, join) if runs else ByGroup({}, levels)

    groupings = {"by" if len(by) == 1 else f"by[{n}]": source for n, source in enumerate(by)}
    found: ByGroup[_Result] = fit.model.reduce_frames(of_frame, join, weights=weights, **groupings)
    if not found.results:
        raise NegbinError("every one of the weights is zero, so there is nothing to average")
    for caution in sorted(found.cautions):
        caution.give()
    return found.in_order()


def read_by(by: Any) -> dict[str, Any]:
    """Return the groupings of ``by=`` under their names: columns of the data, or one array."""
    if by is None or isinstance(by, str):
        return {} if by is None else {by: by}
    is_text = isinstance(by, list | tuple) and all(isinstance(name, str) for name in by)
    if is_text and len(set(by)) == len(by):  # Labels for rows repeat, and names of columns do not.
        return {name: name for name in by}
    return {str(getattr(by, "name", None) or "group"): by}


def check_estimates(count: int, remedy: str) -> None:
    """Refuse a table whose covariance matrix would be too large."""
    if count > MAX_ESTIMATES:
        raise NegbinError(
            f"the table would have {count:,} cells, and the limit is {MAX_ESTIMATES:,}; {remedy}"
        )


def column_names(specs: Mapping[str, Spec]) -> list[str]:
    """Return the columns that the terms, offsets and exposure read."""
    names = (
        name for spec in specs.values() for name in (*spec.reads, *sorted(offset_columns(spec)))
    )
    return list(dict.fromkeys(names))


def random_slopes(specs: Mapping[str, Spec]) -> list[RandomSpec]:
    """Return the random terms that are more than an intercept."""
    return [each for spec in specs.values() for each in spec.random if each.term.effects.terms]


def offset_columns(spec: Spec) -> set[str]:
    """Return the columns that a design's offset is made from."""
    in_terms = (variable.names & spec.reads.keys() for variable in spec.offsets)
    return set().union(*in_terms, *(argument_columns(spec, role) for role in spec.arguments))


def argument_columns(spec: Spec, role: str) -> set[str]:
    """Return the columns that ``offset=`` or ``exposure=`` names."""
    if (source := spec.arguments[role]) is None:
        return set()
    try:
        return {source, *parse_variable(source).names} - spec.scope.keys()
    except NegbinError:  # The name of a column need not be an expression.
        return {source}


def encode_designs(
    specs: Mapping[str, Spec], table: DataTable, arguments: Mapping[str, Any]
) -> Block:
    """Return the designs of a table's rows. Where a term has no value, the offset is NaN."""
    matrices, offsets, smooths = {}, {}, []
    for name, spec in specs.items():
        design, missing = spec.encode(table, **(arguments if name == MEAN else {}))
        matrices[name], offset = design.matrix, design.offset
        smooths += smooth_rows([design])
        if missing is not None:
            offset = np.where(missing, np.nan, 0.0 if offset is None else offset)
        if offset is not None:
            offsets[name] = offset[None]
    return Block(np.zeros((1, table.n_rows)), matrices, offsets, terms=tuple(smooths))


def with_offset(block: Block, offset: float | None) -> Block:
    """Return the rows with one number for the mean's offset, if one is given."""
    if offset is None:
        return block
    is_undefined = np.isnan(block.offsets.get(MEAN, block.y))
    return replace(block, offsets={**block.offsets, MEAN: np.where(is_undefined, np.nan, offset)})


class _TermIndex:
    """Which of a design's terms read each column of the data, and the other way round."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.variables = spec, {variable.key: variable for variable in spec.variables}
        self.names: dict[str, list[str]] = {key: [] for key in self.variables}
        for name, used in spec.predictors.items():
            for key in used.variables & self.names.keys():
                self.names[key].append(name)
        self.terms: dict[str, list[int]] = {}
        for position, block in enumerate(spec.blocks):
            for name in (name for piece in block.pieces for name in self.names[piece.key]):
                self.terms.setdefault(name, []).append(position)
        self.edges = np.cumsum([spec.adds_ones, *(block.width for block in spec.blocks)])

    def reading(self, names: Collection[str]) -> tuple[Spec, Mask]:
        """Return the design of only the terms that read some columns, and where it lies in all."""
        spec, chosen = self.spec, np.zeros(self.edges[-1], dtype=bool)
        positions = sorted({at for name in names for at in self.terms.get(name, ())})
        for at in positions:
            chosen[self.edges[at] : self.edges[at + 1]] = True
        keys = dict.fromkeys(piece.key for at in positions for piece in spec.blocks[at].pieces)
        read = dict.fromkeys(name for key in keys for name in self.names[key])
        part = replace(
            spec,
            predictors={name: spec.predictors[name] for name in read},
            reads={name: spec.reads[name] for name in read},
            levels={key: spec.levels[key] for key in keys if key in spec.levels},
            variables=tuple(self.variables[key] for key in keys),
            blocks=tuple(spec.blocks[at] for at in positions),
            arguments={},
            offsets=(),
            random=(),
            adds_ones=False,
        )
        return part, chosen


def _members(codes: Sequence[Any], counted: Indices) -> Iterator[tuple[Key, Indices]]:
    """Yield each combination of codes that some of the `counted` rows have, with those rows."""
    if not codes:
        yield (), counted
        return
    groups = pd.Series(counted).groupby([each[counted] for each in codes]).indices
    yield from (
        (key if isinstance(key, tuple) else (key,), counted[at]) for key, at in groups.items()
    )
