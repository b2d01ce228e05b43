"""Evaluate the variables of a formula on a table.

Our own operators and functions work on a `Column`. Any other code, such as the user's function or
a method of pandas, is given a Series with the column's own values, and its result is converted.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError, NegbinError
from negbin.formula import checks, functions
from negbin.formula.bases import BASIS_FUNCTIONS
from negbin.formula.columns import (
    Basis,
    Column,
    Factor,
    floats,
    is_dask,
    is_missing,
    is_narrow,
    is_same,
    read_column,
    to_pandas,
    zone_of,
)
from negbin.formula.contrasts import Style
from negbin.formula.factors import FACTOR_FUNCTIONS
from negbin.formula.functions import CONSTANTS, CONTRAST_NICKNAMES, PLAIN_FUNCTIONS, RESERVED
from negbin.formula.scope import KeptScope, is_from_library, is_safe_attribute
from negbin.formula.state import CallState, RemoteData, UnlearnedError, source_of
from negbin.formula.table import Rows, Table, as_table
from negbin.formula.variables import Variable, parse_argument
from negbin.matrix import Indices

# These take their `CallState` first.
LEARNING_FUNCTIONS = {**FACTOR_FUNCTIONS, **BASIS_FUNCTIONS, **functions.SUMMARY_FUNCTIONS}
# Keys of the state: the formula came from a file; the outside names that a variable needs.
FROM_FILE, NEEDED_BY = "from a file", "needed by "

_PLAIN_DATA = (int, float, str, list, tuple, range, date, timedelta)


class _DataColumn(NamedTuple):
    """A column of the data, which is yet to be read as a `Column` or as a Series."""

    name: str


class _Foreign(NamedTuple):
    """A value for each row, as code that is not ours returned it."""

    values: Any


@dataclass
class Evaluator:
    """Evaluates variables on one table, at the fit (`learning`) or on new rows.

    At the fit, every call that does not give a value for each row, such as ``mean(x)``, leaves
    its value in `state`. New rows take it from there.

    Attributes
    ----------
    table
        The data. Any of the caller's vectors that a variable names become columns of it.
    kinds
        What each column that was read held at the fit. New rows are made to agree.
    kept
        The caller's other names that were used.
    remote
        The whole of the data, if `table` is only a few of its rows.
    present
        The rows that variables are computed on and learn from, if some have a weight of 0.
    factors_shown
        How many times code that is not ours was given a factor, and so could see its levels.
    """

    table: Table
    scope: Mapping[str, Any]
    style: Style
    state: dict[str, Any] = field(default_factory=dict)
    learning: bool = True
    kinds: dict[str, str] = field(default_factory=dict)
    kept: KeptScope = field(default_factory=KeptScope)
    remote: RemoteData | None = None
    unseen: str = "raise"
    present: Indices | None = None
    columns: dict[str, Column] = field(default_factory=dict, init=False)
    reads: dict[str, tuple[str, ...]] = field(default_factory=dict, init=False)
    factors_shown: int = field(default=0, init=False)
    _taken_from: Rows | None = None
    _values: dict[str, Column] = field(default_factory=dict, init=False)
    # What the variable at hand has used so far.
    _read: list[str] = field(default_factory=list, init=False)
    _needed: list[str] = field(default_factory=list, init=False)
    _ran_foreign_code: bool = field(default=False, init=False)

    def value(self, variable: Variable) -> Column:
        """The variable's value for each row. `reads` then lists the columns behind it."""
        if variable.key not in self._values:
            self._read, self._needed, self._ran_foreign_code = [], [], False
            if variable.column is not None and variable.column in self.table:
                value = checks.not_duration(variable.column, self.column(variable.column))
                self._read.append(variable.column)
            elif self.present is None:
                value = self._learn(variable)
            else:
                value = self._on_present_rows(variable, self.present)
            self._values[variable.key] = value
            self.reads[variable.key] = tuple(dict.fromkeys(self._read))
        return self._values[variable.key]

    def column(self, name: str) -> Column:
        """A column of the data, of the kind that it had at the fit."""
        if name not in self.columns:
            column = self.table.column(name)
            if self.learning:
                self.kinds[name] = checks.kind_of(column)
                if isinstance(column, np.ndarray) and (is_narrow(column) or zone_of(column)):
                    self.state[f"type of {name}"] = zone_of(column) or column.dtype.name
            elif name in self.kinds:
                fitted = self.kinds[name], self.state.get(f"type of {name}")
                given, column = column, checks.same_kind(self.table, name, column, *fitted)
                if column is not given:
                    self.table = self.table.with_column(name, column)
            self.columns[name] = column
        return self.columns[name]

    def argument(self, role: str, argument: Any) -> Column:
        """Read an argument: a column's name, an expression in the columns, or values."""
        if not isinstance(argument, str):
            return checks.not_duration(role, self.table.align(argument, role))
        variable = None if argument in self.table else parse_argument(role, argument)
        if variable is None or (variable.column and "." not in variable.column):
            name = (variable and variable.column) or argument
            return checks.not_duration(name, self.column(name))
        return self.value(variable)

    def constant(self, variable: Variable) -> Any:
        """The value of an option, such as the ``k`` of a smooth."""
        try:
            return self._evaluate(variable.tree)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormulaError(f"cannot evaluate {variable.text}: {error}") from None

    def unlearned(self, call: ast.expr) -> tuple[Any, ...]:
        """Return this table's share of the values that a call is still to learn from."""
        try:
            self._evaluate(call)
        except UnlearnedError as reached:
            return reached.values
        raise AssertionError(f"{source_of(call)} has nothing to learn")

    # Whole variables

    def _on_present_rows(self, variable: Variable, present: Indices) -> Column:
        """Compute as if the other rows were not there. They get filler, which is never read."""
        for name in {*variable.names, *(name.partition(".")[0] for name in variable.names)}:
            if self.learning and name not in self.table and name in self.scope:
                self._adopt_vector(name)
        whole = Rows(self.table, present)
        inner = replace(self, table=self.table.take(present), present=None, _taken_from=whole)
        value = inner.value(variable)
        self._read, self.factors_shown = inner._read, self.factors_shown + inner.factors_shown
        for name in inner.columns:
            self.column(name)
        places = np.zeros(self.table.n_rows, dtype=np.intp)
        places[present] = np.arange(len(present))
        return value[places]

    def _learn(self, variable: Variable) -> Column:
        """Compute an expression, and note what it will take to compute it on other rows."""
        if not self.learning and f"whole column for {variable.key}" in self.state:
            raise _depends_on_other_rows(variable)
        n_known = len(self.state)
        value = self._compute(variable)
        if self._ran_foreign_code and not self._is_row_by_row(variable, value):
            if not self.learning:
                raise _depends_on_other_rows(variable)
            self._need_whole_column(variable.text)
            self._forget_since(n_known)
            self.state[f"whole column for {variable.key}"] = True
        elif self.learning and self._needed:
            self.state[NEEDED_BY + variable.key] = list(dict.fromkeys(self._needed))
        return value

    def _is_row_by_row(self, variable: Variable, value: Column) -> bool:
        """Whether a few rows alone get the values that they got among all, unlike a rank."""
        columns = [self.columns[name] for name in set(self._read) if name in self.columns]
        scope = self.kept if self.learning else self.scope
        for rows in _telling_rows(columns, self.table.n_rows, gaps_only=not self.learning):
            few = Evaluator(self.table.take(rows), scope, self.style, self.state, False, self.kinds)
            few.unseen = self.unseen
            try:
                with checks.holding_cautions():
                    if not is_same(few._compute(variable), value[rows]):
                        return False
            except (NegbinError, Warning):  # It would stop on a few new rows too.
                return False
        return True

    def _need_whole_column(self, text: str) -> None:
        if self.remote:
            raise FormulaError(
                f"{text} needs all the rows at once, or values from outside the data, and a Dask "
                "partition has neither; make it a column first, or use mean(), sd(), median(), "
                "quantile() or scale(), which are learned over all partitions"
            )

    def _forget_since(self, n_known: int) -> None:
        """Drop the values of intermediate steps, which new rows skip and which may hold rows."""
        for key in list(self.state)[n_known:]:
            if key.startswith("value of "):
                del self.state[key]

    def _compute(self, variable: Variable) -> Column:
        try:
            value = self._evaluate(variable.tree)
            if self._is_by_row(value):
                return read_column(value, variable.text)
        except NegbinError as error:
            if variable.column is not None:
                raise
            raise type(error)(f"in {variable.text}: {error}") from None
        except Warning:
            raise  # The caller has made warnings into errors.
        except Exception as error:
            raise FormulaError(
                f"cannot evaluate {variable.text}: {type(error).__name__}: {error}"
            ) from error
        is_vector = isinstance(value, pd.Series | list) or getattr(value, "ndim", 0) > 0
        if is_vector and not isinstance(value, Factor | Basis):
            self._need_whole_column(variable.text)
            return self._align(value, variable.text)
        for name in sorted(variable.names - RESERVED.keys()):
            if name not in self.table and not self._read:
                raise self.table.no_column(name)
        found = f"has {len(value):,}" if isinstance(value, Factor | Basis) else f"is {value}"
        raise FormulaError(f"{variable.text} must give a value for each row, but it {found}")

    # Expressions

    def _evaluate(self, node: ast.expr, *, widen: bool = True) -> Any:
        """The value of an expression for our own functions."""
        return self._for_our_code(node, self._visit(node, widen))

    def _for_our_code(self, node: ast.expr, value: Any) -> Any:
        if isinstance(value, _DataColumn):
            return self.column(value.name)
        return read_column(value.values, source_of(node)) if isinstance(value, _Foreign) else value

    def _for_foreign_code(self, value: Any) -> Any:
        """A Series for a column, as under patsy, and a copy that the code cannot harm."""
        if isinstance(value, _Foreign):
            return value.values
        if isinstance(value, _DataColumn):
            return self._series(value.name)
        self.factors_shown += isinstance(value, Factor)
        if isinstance(value, Basis):
            return to_pandas(value)
        is_vector = isinstance(value, np.ndarray) and value.shape == (self.table.n_rows,)
        if is_vector or (isinstance(value, Factor) and self._is_by_row(value)):
            return to_pandas(value).set_axis(self.table.index)
        return value

    def _series(self, name: str) -> Any:
        if self.learning:
            self.kinds.setdefault(name, checks.OBJECTS)
            with suppress(DataError):  # Only other code can use a column of lists, for example.
                self.column(name)
        if self.kinds.get(name) != checks.OBJECTS:
            if isinstance(column := self.column(name), Basis):
                return to_pandas(column)
            self.factors_shown += isinstance(column, Factor)
        series, key = self.table.series(name), f"categories of {name}"
        if isinstance(series.dtype, pd.CategoricalDtype) and not self.remote:
            own = series.cat.categories.tolist()
            if self.learning:
                self.state.setdefault(key, (own, bool(series.cat.ordered)))
            fitted, ordered = self.state.get(key, (own, series.cat.ordered))
            # Codes and comparisons must mean what they did at the fit.
            if (own, series.cat.ordered) != (fitted, ordered):
                return series.cat.set_categories(list(dict.fromkeys(fitted + own)), ordered)
        return series

    def _visit(self, node: ast.expr, widen: bool = True) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._name(name)
            case ast.Call():
                return self._remembered(source_of(node), lambda: self._call(node))
            case ast.Attribute() | ast.Subscript():
                return self._remembered(source_of(node), lambda: self._member(node))
            case ast.BinOp(left, ast.MatMult(), right):
                return functions.is_in(self._evaluate(left), self._evaluate(right))
            case ast.BinOp(left, op, right) if type(op) in functions.ARITHMETIC:
                operands = [self._evaluate(side, widen=widen) for side in (left, right)]
                return functions.arithmetic(functions.ARITHMETIC[type(op)], *operands, widen=widen)
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return functions.negate(self._evaluate(operand))
            case ast.UnaryOp(op, operand):
                value = self._evaluate(operand, widen=widen)
                value = functions.arithmetic(functions.ARITHMETIC[type(op)], value, widen=widen)
                return value.item() if isinstance(value, np.generic) else value
            case ast.BoolOp(op, values):
                join = functions.both if isinstance(op, ast.And) else functions.either
                return reduce(join, map(self._evaluate, values))
            case ast.Compare():
                return self._compare(node)
            case ast.List(items) | ast.Set(items):
                return list(map(self._evaluate, items))
            case ast.Tuple(items):
                return tuple(map(self._evaluate, items))
            case ast.Dict(keys, values) if all(keys):
                pairs = zip(keys, values, strict=True)
                return {self._evaluate(key): self._evaluate(value) for key, value in pairs if key}
            case ast.Slice(lower, upper, step):
                return slice(*(end and self._evaluate(end) for end in (lower, upper, step)))
        raise FormulaError(f"{ast.unparse(node)} is not supported; compute it as a column first")

    def _compare(self, node: ast.Compare) -> Any:
        sides = list(map(self._comparable, (node.left, *node.comparators)))
        results = []
        for op, (left, right) in zip(node.ops, pairwise(sides), strict=True):
            if isinstance(op, ast.In | ast.NotIn):
                results.append(functions.is_in(left, right) == isinstance(op, ast.In))
            else:
                relation = functions.COMPARISONS[type(op)]
                results.append(functions.compare(self._call_state(node), relation, left, right))
        return reduce(functions.both, results)

    def _comparable(self, node: ast.expr) -> Any:
        """One side of a comparison, in the precision that pandas would give it."""
        n_read = len(self._read)
        visited = self._visit(node, widen=False)
        value = self._for_our_code(node, visited)
        if isinstance(visited, _DataColumn | _Foreign):
            is_column = isinstance(visited, _DataColumn)
            own = self.table.native(visited[0]) if is_column else visited[0]
            is_periods = isinstance(getattr(own, "dtype", None), pd.PeriodDtype)
            return self._for_foreign_code(visited) if is_periods else value
        read: list[Any] = [self.columns.get(name) for name in self._read[n_read:]]
        if read and all(map(is_narrow, read)) and getattr(value, "dtype", None) == np.float64:
            return value.astype(np.result_type(*read))
        return value

    def _remembered(self, text: str, compute: Callable[[], Any]) -> Any:
        """Take in what a call or an attribute gives, and fix it if it is not by row."""
        key = f"value of {text}"
        if self.state.get(key):
            return self.state[key][0]
        if not self.learning and key in self.state:
            raise FormulaError(
                "its values did not come from the data, so there are none for new rows; "
                "make it a column and fit again"
            )
        n_read, n_needed, n_known = len(self._read), len(self._needed), len(self.state)
        value = compute()
        if isinstance(value, _DataColumn) or not self.learning:
            return value
        if len(self._read) > n_read and (isinstance(value, _Foreign) or self._is_by_row(value)):
            return value
        value = value.values if isinstance(value, _Foreign) else value
        whole = self._taken_from.table if self._taken_from else self.table
        if _n_rows(value) == whole.n_rows and not self.remote:
            self.state[key] = None
            return self._align(value, text)
        if _is_plain_data(value):
            self._forget_since(n_known)
            del self._needed[n_needed:]
            self.state[key] = (value,)
        return value

    def _align(self, values: Any, name: str) -> Column:
        """Pair values from outside the data with the rows of the table that the user gave."""
        rows = self._taken_from or Rows(self.table, None)
        return rows.of(rows.table.align(values, name))

    def _is_by_row(self, value: Any) -> bool:
        return _n_rows(value) == self.table.n_rows

    # Names

    def _name(self, name: str) -> Any:
        """Look in the data, then in the caller's scope, then among our constants."""
        if name in RESERVED:
            return RESERVED[name]
        if self._is_column(name) or (name in self.scope and self._adopt_vector(name)):
            self._read.append(name)
            return _DataColumn(name)
        if name in self.scope and not (name in CONSTANTS and is_from_library(self.scope[name])):
            value = self.scope[name]
            if value is not CONSTANTS.get(name, self):
                self._needed.append(name)
            self.kept[name] = value.copy() if isinstance(value, np.ndarray | list | dict) else value
            return value
        if name in CONSTANTS:
            return CONSTANTS[name]
        if self._has_known_owner(name):
            try:
                return self._remembered(name, lambda: self._result(name, self._dotted(name)))
            except AttributeError as error:
                raise DataError(f"{self.table.no_column(name)} ({error})") from None
        if name in ("int", "float", "str", "bool"):
            return getattr(builtins, name)
        raise self.table.no_column(name)

    def _is_column(self, name: str) -> bool:
        # New rows may have a column that the fitted ones lacked; it must not hide a constant.
        is_hidden = not self.learning and (name in self.scope or name in CONSTANTS)
        return name in self.kinds or (name in self.table and not is_hidden)

    def _has_known_owner(self, name: str) -> bool:
        """Whether a name such as ``day.dt.month`` starts with one that means something."""
        owners = [name[:at] for at, mark in enumerate(name) if mark == "." and at]
        spaces = self.table, self.kinds, self.scope, CONSTANTS
        return any(owner in names for owner in owners for names in spaces)

    def _adopt_vector(self, name: str) -> bool:
        """Make a column of the caller's variable, if it has a value for each row."""
        value, table = self.scope[name], self.table
        if is_dask(value):
            raise FormulaError(f"{name!r} is a Dask collection; assign it to the data as a column")
        if not self.learning or self.remote or self._taken_from or hasattr(value, "columns"):
            return False
        if isinstance(value, pd.Series) and len(value) > table.n_rows:
            is_vector = table.has_labels and bool(table.index.isin(value.index).all())
        else:
            is_vector = (len(value) if isinstance(value, list) else _n_rows(value)) == table.n_rows
        if is_vector:
            self.table = table.with_column(name, table.align(value, name)[np.arange(table.n_rows)])
        return is_vector

    def _dotted(self, name: str) -> Any:
        """Follow a name such as ``day.dt.month`` or ``special.expit``."""
        owner, _, attribute = name.rpartition(".")
        n_read, n_needed = len(self._read), len(self._needed)
        value = self._attribute(self._name(owner), attribute)
        if len(self._read) == n_read and len(self._needed) > n_needed:
            self._needed[n_needed:] = [name]
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        """Every attribute is read here, so a formula from a file can reach no other code."""
        shown = self._for_foreign_code(owner)
        if isinstance(owner, _DataColumn) and self.kinds.get(owner.name) == "dates":
            shown = self._for_foreign_code(self.column(owner.name))  # Objects would have no .dt.
        if not is_safe_attribute(shown, name):
            if FROM_FILE in self.state:
                raise FormulaError(f"a formula that is loaded from a file may not use .{name}")
            self._needed.append(f".{name}")
        return getattr(shown, name)

    def _member(self, node: ast.Attribute | ast.Subscript) -> Any:
        owner = self._visit(node.value)
        if isinstance(node, ast.Attribute):
            return self._result(source_of(node), self._attribute(owner, node.attr))
        return self._call_foreign(node, operator.getitem, [owner, self._visit(node.slice)], {})

    # Calls

    def _call(self, node: ast.Call) -> Any:
        if not all(keyword.arg for keyword in node.keywords):
            raise FormulaError("** is not supported in a call; name each argument")
        name = node.func.id if isinstance(node.func, ast.Name) else None
        function = self._function(name) if name else self._evaluate(node.func)
        if function is None and name:
            return self._call_ours(name, node)
        if function is np.where and len(node.args) == 3 and not node.keywords:
            return functions.ifelse(*map(self._evaluate, node.args))
        if isinstance(function, np.ufunc):
            if len(node.args) != function.nin or node.keywords:
                raise FormulaError(f"{name} takes {function.nin} argument(s) in a formula")
            return functions.apply(function, *map(self._evaluate, node.args))
        self._ran_foreign_code = True
        kwargs = {str(keyword.arg): self._visit(keyword.value) for keyword in node.keywords}
        return self._call_foreign(node, function, list(map(self._visit, node.args)), kwargs)

    def _call_foreign(
        self, node: ast.expr, function: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        args = list(map(self._for_foreign_code, args))
        kwargs = {key: self._for_foreign_code(value) for key, value in kwargs.items()}
        value = function(*args, **kwargs)
        given = (getattr(function, "__self__", None), *args, *kwargs.values())
        if not any(map(self._is_by_row, given)):
            return self._result(source_of(node), value)
        if isinstance(value, list) and len(value) == self.table.n_rows:
            return _Foreign(pd.Series(value, self.table.index))
        if self._is_renumbered(value) and _follows_position(function, args, kwargs, value):
            value = value.set_axis(self.table.index)
        if _is_plain_data(value) and not self._is_by_row(value):
            self._need_whole_column(source_of(node))
        return self._result(source_of(node), value)

    def _is_renumbered(self, value: Any) -> bool:
        """Whether a result is labelled 0, 1, 2..., as a Series that was made from an array is."""
        if not (isinstance(value, pd.Series | pd.DataFrame) and self._is_by_row(value)):
            return False
        labels = value.index
        return isinstance(labels, pd.RangeIndex) and not labels.equals(self.table.index)

    def _result(self, text: str, value: Any) -> Any:
        """Mark what other code returned, if it is by row, in the order of the table's rows."""
        if not self._is_by_row(value):
            return value
        index = self.table.index
        if isinstance(value, pd.Series | pd.DataFrame) and not value.index.equals(index):
            if not (self.table.has_labels or self._read):
                return _Foreign(value)
            if not value.index.isin(index).all():  # A lookup table that happens to be as long.
                return value
            rows = as_table(pd.DataFrame(index=index))
            value = value.iloc[cast(Indices, rows.pair_rows(value.index, len(value), text))]
        return _Foreign(value)

    def _call_ours(self, name: str, node: ast.Call) -> Any:
        args = [self._argument(name, position, arg) for position, arg in enumerate(node.args)]
        kwargs = {
            str(keyword.arg).replace(".", "_").lower(): self._evaluate(keyword.value)
            for keyword in node.keywords
        }
        if len(kwargs) < len(node.keywords):
            raise FormulaError("an argument is given twice")
        if name == "Q":
            if kwargs or len(args) != 1:
                raise FormulaError("Q() takes one name, in quotes")
            return self._name(args[0])
        if name in LEARNING_FUNCTIONS:
            return LEARNING_FUNCTIONS[name](self._call_state(node), *args, **kwargs)
        return PLAIN_FUNCTIONS[name](*args, **kwargs)

    def _argument(self, function: str, position: int, node: ast.expr) -> Any:
        name = getattr(node, "id", "")
        if (function, position) == ("C", 1) and name in CONTRAST_NICKNAMES:
            return CONSTANTS[f"contr.{name}"]
        if (function, position) == ("i", 1) and name[:2] == "i." and not self._is_column(name):
            return FACTOR_FUNCTIONS["factor"](None, self._evaluate(ast.Name(name[2:])))
        return self._evaluate(node)

    def _function(self, name: str) -> Any:
        """Find a function, apart from the columns. None stands for one of ours."""
        theirs = self.scope.get(name)
        if name == "Q" or name in PLAIN_FUNCTIONS or name in LEARNING_FUNCTIONS:
            is_own = inspect.isfunction(theirs) and not is_from_library(theirs)
            if not (is_own if self.learning else callable(theirs)):
                return None
        if callable(theirs):
            self.kept[name] = theirs
            self._needed.append(name)
            return theirs
        if self._has_known_owner(name):
            return self._dotted(name)
        if name in ("len", "list", "range") and FROM_FILE not in self.state:
            return getattr(builtins, name)
        if name in ("s", "te"):
            raise FormulaError(f"{name}() must be a term of its own, as in y ~ z + {name}(x)")
        raise FormulaError(
            f"the function {name}() is not supported; define it in Python where the fit is called, "
            "or compute the term as a column"
        )

    def _call_state(self, node: ast.expr) -> CallState:
        return CallState(node, self.state, self.style, self.learning, self.remote, self.unseen)


def _n_rows(value: Any) -> int | None:
    if isinstance(value, Factor | Basis):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _is_plain_data(value: object) -> bool:
    return isinstance(value, (*_PLAIN_DATA, np.generic, np.ndarray, pd.Series))


def _follows_position(function: Any, args: list[Any], kwargs: dict[str, Any], value: Any) -> bool:
    """Whether a result is in the order of the arguments. One that pandas aligned is not."""

    def backwards(given: Any) -> Any:
        return given.iloc[::-1] if isinstance(given, pd.Series) else given

    if isinstance(getattr(function, "__self__", None), pd.Series):
        return bool(function.__name__ == "reset_index")
    again = function(*map(backwards, args), **{key: backwards(kwargs[key]) for key in kwargs})
    return not value.equals(again)


def _telling_rows(columns: list[Column], n_rows: int, *, gaps_only: bool) -> Iterator[Indices]:
    """Yield small sets of rows on which a function of the whole column would give itself away.

    Ranks and centres show on any rows, trimming on the extremes, and imputation on missing ones.
    """
    if not gaps_only:
        yield np.unique(n_rows * np.array([2, 3, 4]) // 5)
    for column in columns:
        missing = is_missing(column)
        if isinstance(column, Basis) or missing.all() or (gaps_only and not missing.any()):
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
