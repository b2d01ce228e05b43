"""The value of each variable of a formula on a table, and whether it holds for other rows."""

from __future__ import annotations

import ast
import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from negbin.errors import DataError, FormulaError, NegbinError
from negbin.formula.checks import holding_cautions
from negbin.formula.columns import (
    BasisColumns,
    Column,
    Factor,
    as_factor,
    floats,
    is_missing,
    is_same,
)
from negbin.formula.contrasts import PYTHON_STYLE
from negbin.formula.expressions import Interpreter
from negbin.formula.factors import cross
from negbin.formula.parsing import parse_groupings
from negbin.formula.scope import Environment
from negbin.formula.state import UnlearnedError, source_of
from negbin.formula.table import Rows
from negbin.formula.terms import FormulaTerm
from negbin.formula.variables import Variable, parse_argument
from negbin.matrix import Indices

# In the state, this prefix marks the caller's names that a variable needs.
NEEDED_BY = "needed by "


def caller_scope(depth: int = 1) -> Mapping[str, Any]:
    """The locals and globals of a caller.

    A `depth` of 0 is the function that calls this one, and 1 is the function that called it.
    """
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame and frame.f_back
    return ChainMap(frame.f_locals, frame.f_globals) if frame else {}


@dataclass
class Evaluator(Environment):
    """Evaluates each variable once.

    Attributes
    ----------
    present
        The rows that variables are computed on and learn from, if some have a weight of 0.
    reads
        The columns behind each variable that has been evaluated.
    """

    present: Indices | None = None
    reads: dict[str, tuple[str, ...]] = field(default_factory=dict, init=False)
    _values: dict[str, Column] = field(default_factory=dict, init=False)

    def value(self, variable: Variable) -> Column:
        """The variable's value for each row. `reads` then lists the columns behind it."""
        if variable.key not in self._values:
            if variable.column is not None and variable.column in self.table:
                value = _not_duration(variable.column, self.column(variable.column))
                read: tuple[str, ...] = (variable.column,)
            elif self.present is None:
                value, read = self._learn(variable)
            else:
                value, read = self._on_present_rows(variable, self.present)
            self._values[variable.key], self.reads[variable.key] = value, read
        return self._values[variable.key]

    def argument(self, role: str, argument: Any) -> Column:
        """Read an argument: a column's name, an expression in the columns, or values."""
        if not isinstance(argument, str):
            return _not_duration(role, self.table.align(argument, role))
        variable = None if argument in self.table else parse_argument(role, argument)
        if variable is None or (variable.column and "." not in variable.column):
            name = (variable and variable.column) or argument
            return _not_duration(name, self.column(name))
        return self.value(variable)

    def grouping(self, source: Any, name: str) -> Factor:
        """Read a column's name, a term such as ``firm:year``, or a value for each row.

        The levels are sorted; those of an interaction are tuples. A missing value has the code -1.
        """
        if isinstance(source, FormulaTerm):
            factors = [_as_groups(self.value(v), v.text) for v in source.written]
            return factors[0] if len(factors) == 1 else cross(factors)
        if not hasattr(source, "__len__"):
            raise DataError(
                f"{name}= takes a column's name or a value for each row, not {source!r}"
            )
        if not isinstance(source, str):
            return _as_groups(self.table.align(source, name), name)
        if source in self.table or not any(mark in source for mark in ":^(`~."):
            return _as_groups(self.column(source), source)
        if len(terms := parse_groupings(source)) != 1:
            raise DataError(
                f"{source!r} must be one factor, or one interaction such as 'firm:year'"
            )
        return self.grouping(terms[0], name)

    def constant(self, variable: Variable) -> Any:
        """The value of an option, such as the ``k`` of a smooth."""
        try:
            return Interpreter(self).evaluate(variable.tree)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormulaError(f"cannot evaluate {variable.text}: {error}") from None

    def unlearned(self, call: ast.expr) -> tuple[Any, ...]:
        """Return this table's share of the values that a call is still to learn from."""
        try:
            Interpreter(self).evaluate(call)
        except UnlearnedError as reached:
            return reached.values
        raise AssertionError(f"{source_of(call)} has nothing to learn")

    def _on_present_rows(
        self, variable: Variable, present: Indices
    ) -> tuple[Column, tuple[str, ...]]:
        """Compute as if the other rows were not there. They get filler, which is never read."""
        for name in {*variable.names, *(name.partition(".")[0] for name in variable.names)}:
            if self.learning and name not in self.table and name in self.scope:
                self.adopt_vector(name)
        whole = Rows(self.table, present)
        inner = replace(self, table=self.table.take(present), present=None, taken_from=whole)
        value = inner.value(variable)
        self.factors_shown += inner.factors_shown
        for name in inner.columns:
            self.column(name)
        places = np.zeros(self.table.n_rows, dtype=np.intp)
        places[present] = np.arange(len(present))
        return value[places], inner.reads[variable.key]

    def _learn(self, variable: Variable) -> tuple[Column, tuple[str, ...]]:
        """Compute an expression, and note what it will take to compute it on other rows."""
        if not self.learning and f"whole column for {variable.key}" in self.state:
            raise _depends_on_other_rows(variable)
        n_known, run = len(self.state), Interpreter(self)
        value = run.compute(variable)
        read = tuple(dict.fromkeys(run.read))
        if run.ran_foreign_code and not self._is_row_by_row(variable, value, read):
            if not self.learning:
                raise _depends_on_other_rows(variable)
            self.need_whole_column(variable.text)
            self.forget_since(n_known)
            self.state[f"whole column for {variable.key}"] = True
        elif self.learning and run.needed:
            self.state[NEEDED_BY + variable.key] = list(dict.fromkeys(run.needed))
        return value, read

    def _is_row_by_row(self, variable: Variable, value: Column, read: tuple[str, ...]) -> bool:
        """Whether a few rows alone get the values that they got among all, unlike a rank."""
        columns = [self.columns[name] for name in read if name in self.columns]
        scope = self.kept if self.learning else self.scope
        for rows in _telling_rows(columns, self.table.n_rows, gaps_only=not self.learning):
            few = Evaluator(self.table.take(rows), scope, self.style, self.state, False, self.kinds)
            few.unseen = self.unseen
            try:
                with holding_cautions():
                    if not is_same(Interpreter(few).compute(variable), value[rows]):
                        return False
            except (NegbinError, Warning):  # It would stop on a few new rows too.
                return False
        return True


def _telling_rows(columns: list[Column], n_rows: int, *, gaps_only: bool) -> Iterator[Indices]:
    """Yield small sets of rows on which a function of the whole column would give itself away.

    Ranks and centres show on any rows, trimming on the extremes, and imputation on missing ones.
    """
    if not gaps_only:
        yield np.unique(n_rows * np.array([2, 3, 4]) // 5)
    for column in columns:
        missing = is_missing(column)
        if isinstance(column, BasisColumns) or missing.all() or (gaps_only and not missing.any()):
            continue
        if isinstance(column, Factor):
            sizes = np.where(missing, np.nan, np.bincount(column.codes + 1)[column.codes + 1])
        else:
            sizes = floats(column)
        for extreme in (np.nanargmin(sizes), np.nanargmax(sizes)):
            yield np.append(np.flatnonzero(missing)[:1], extreme)


def _depends_on_other_rows(variable: Variable) -> FormulaError:
    return FormulaError(
        f"{variable.text} depends on other rows or on values outside the data, so on new "
        "rows it would mean something else; make it a column and fit again"
    )


def _as_groups(column: Column, name: str) -> Factor:
    if isinstance(column, BasisColumns):
        raise DataError(f"{name!r} must be one column, but it has {len(column.columns)}")
    return PYTHON_STYLE.sort(as_factor(column))


def _not_duration(name: str, column: Column) -> Column:
    """Refuse a column of durations, whose unit is the user's to choose."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "m":
        raise DataError(
            f"{name!r} has the type {column.dtype}, which a model cannot use; divide it by a unit "
            f"of time, as in I({name} / pd.Timedelta(days=1))"
        )
    return column
