"""Evaluate the variables of a formula on a table."""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError, NegbinError
from negbin.formula import operators
from negbin.formula.columns import Basis, Column, Factor, is_dask, is_same, read_column, to_pandas
from negbin.formula.functions import (
    CONSTANTS,
    CONTRAST_NICKNAMES,
    LEARNING_FUNCTIONS,
    PLAIN_FUNCTIONS,
    RESERVED,
)
from negbin.formula.scope import KeptScope
from negbin.formula.site import Elsewhere, Site, UnlearnedError
from negbin.formula.style import Style
from negbin.formula.table import Table
from negbin.formula.variables import Variable

# After `from numpy import *` or `from patsy import bs`, a formula still gets our log and bs.
_LIBRARIES = frozenset({"numpy", "scipy", "statistics", "patsy", "formulaic", "sklearn", "pandas"})


@dataclass
class Evaluator:
    """Evaluates variables on one table, at the fit (`learning`) or on new rows.

    At the fit, every call that does not give a value for each row, such as ``mean(x)``, leaves
    its value in `state`. New rows take it from there.

    Attributes
    ----------
    columns
        Those read so far. At the fit, that includes the caller's own vectors.
    kept
        The caller's other names that were used.
    elsewhere
        The whole of the data, if `table` is only a specimen of it.
    factors_shown
        How many times code that is not ours was given a factor, and so could see its levels.
    """

    table: Table
    scope: Mapping[str, Any]
    style: Style
    state: dict[str, Any] = field(default_factory=dict)
    learning: bool = True
    columns: dict[str, Column] = field(default_factory=dict)
    kept: KeptScope = field(default_factory=KeptScope)
    elsewhere: Elsewhere | None = None
    reads: dict[str, tuple[str, ...]] = field(default_factory=dict)
    factors_shown: int = 0
    _values: dict[str, Column] = field(default_factory=dict)
    _trail: list[str] = field(default_factory=list)
    _ran_foreign_code: bool = False

    def value(self, variable: Variable) -> Column:
        """The variable's value for each row. `reads` then lists the columns behind it."""
        if variable.key not in self._values:
            self._trail, self._ran_foreign_code = [], False
            self._values[variable.key] = self._compute(variable)
            self.reads[variable.key] = tuple(dict.fromkeys(self._trail))
            if self.learning and self._ran_foreign_code and not self._is_row_by_row(variable):
                self._need_whole_column(variable.text)
                self.state[f"whole column for {variable.key}"] = True
        return self._values[variable.key]

    def unlearned(self, call: ast.expr) -> tuple[Any, ...]:
        """Return this table's share of the values that a call is still to learn from."""
        try:
            self._evaluate(call)
        except UnlearnedError as reached:
            return reached.values
        raise AssertionError(f"{ast.unparse(call)} has nothing to learn")

    def _need_whole_column(self, text: str) -> None:
        if self.elsewhere:
            raise FormulaError(
                f"{text} needs all the rows at once, or values from outside the data, and a Dask "
                "partition has neither; make it a column first, or use mean(), sd(), median(), "
                "quantile() or scale(), which are learned over all partitions"
            )

    def _is_row_by_row(self, variable: Variable) -> bool:
        """Whether a few rows alone get the values that they got among all, unlike a rank."""
        rows = np.unique(self.table.n_rows * np.array([2, 3, 4]) // 5)
        columns = {name: column[rows] for name, column in self.columns.items()}
        alone = Evaluator(self.table.take(rows), self.kept, self.style, self.state, False, columns)
        try:
            return is_same(alone.value(variable), self._values[variable.key][rows])
        except Exception:  # whatever stops it here would stop it on a few new rows too
            return False

    def _compute(self, variable: Variable) -> Column:
        if variable.column is not None and variable.column in self.table:
            return self._column(variable.column)
        if not self.learning and f"whole column for {variable.key}" in self.state:
            raise FormulaError(
                f"{variable.text} depends on other rows or on values outside the data, so on new "
                "rows it would mean something else; make it a column and fit again"
            )
        try:
            value = self._evaluate(variable.tree)
        except NegbinError as error:
            if variable.column is not None:
                raise
            raise type(error)(f"in {variable.text}: {error}") from None
        except Warning:
            raise  # the caller has made warnings into errors
        except Exception as error:
            if variable.column is not None:
                raise self.table.no_column(variable.column) from None
            raise FormulaError(
                f"cannot evaluate {variable.text}: {type(error).__name__}: {error}"
            ) from error
        if self._is_by_row(value):
            return read_column(value, variable.text)
        for name in sorted(variable.names - RESERVED.keys()):
            if name not in self.table and not self._trail and np.ndim(value) == 0:
                raise self.table.no_column(name)
        if isinstance(value, np.ndarray | pd.Series | list) and np.ndim(value):
            self._need_whole_column(variable.text)
            return self.table.align(value, variable.text)
        raise FormulaError(f"{variable.text} must give a value for each row, but it is {value}")

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._name(name)
            case ast.Call() | ast.Attribute() | ast.Subscript():
                return self._remembered(node)
            case ast.BinOp(left, ast.MatMult(), right):
                return operators.is_in(self._evaluate(left), self._evaluate(right))
            case ast.BinOp(left, op, right) if type(op) in operators.ARITHMETIC:
                operands = self._evaluate(left), self._evaluate(right)
                return operators.arithmetic(operators.ARITHMETIC[type(op)], *operands)
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return operators.negate(self._evaluate(operand))
            case ast.UnaryOp(op, operand):
                value = operators.arithmetic(
                    operators.ARITHMETIC[type(op)], self._evaluate(operand)
                )
                return value.item() if isinstance(value, np.generic) else value
            case ast.BoolOp(op, values):
                join = operators.both if isinstance(op, ast.And) else operators.either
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
        sides = pairwise(map(self._evaluate, (node.left, *node.comparators)))
        results = []
        for op, (left, right) in zip(node.ops, sides, strict=True):
            if isinstance(op, ast.In | ast.NotIn):
                results.append(operators.is_in(left, right) == isinstance(op, ast.In))
            else:
                relation = operators.COMPARISONS[type(op)]
                results.append(operators.compare(self._site(node), relation, left, right))
        return reduce(operators.both, results)

    def _column(self, name: str) -> Column:
        if name not in self.columns:
            self.columns[name] = self.table.column(name)
        self._trail.append(name)
        return self.columns[name]

    def _name(self, name: str) -> Any:
        """Look in the data, then in the caller's scope, then among our constants."""
        if name in RESERVED:
            return RESERVED[name]
        # New rows may have a column that the fitted ones lacked; it must not hide a constant.
        if name in self.columns or (self.learning and name in self.table):
            return self._column(name)
        if name in self.scope and not (name in CONSTANTS and _is_from_library(self.scope[name])):
            return self._from_scope(name)
        if name in CONSTANTS:
            return CONSTANTS[name]
        owner, _, attribute = name.rpartition(".")
        if owner:
            try:
                return self._from_outside(name, lambda: getattr(self._owner(owner), attribute))
            except (AttributeError, DataError):
                raise self.table.no_column(name) from None
        if name in ("int", "float", "str", "bool"):
            return getattr(builtins, name)
        raise self.table.no_column(name)

    def _owner(self, name: str) -> Any:
        return self._shown(self._name(name))

    def _shown(self, value: Any) -> Any:
        self.factors_shown += isinstance(value, Factor)
        return _for_user(value, self.table.n_rows)

    def _from_scope(self, name: str) -> Any:
        value = self.scope[name]
        if is_dask(value):
            raise FormulaError(f"{name!r} is a Dask collection; assign it to the data as a column")
        if self.learning and not self.elsewhere and self._has_our_rows(value):
            self.columns[name] = self.table.align(value, name)
            return self._column(name)
        self.kept[name] = value.copy() if isinstance(value, np.ndarray | list | dict) else value
        return value

    def _has_our_rows(self, value: Any) -> bool:
        if isinstance(value, pd.Series) and len(value) > self.table.n_rows:
            return self.table.has_labels and bool(self.table.index.isin(value.index).all())
        is_vector = isinstance(value, list) or self._is_by_row(value)
        return is_vector and len(value) == self.table.n_rows and not hasattr(value, "columns")

    def _remembered(self, node: ast.Call | ast.Attribute | ast.Subscript) -> Any:
        def compute() -> Any:
            if isinstance(node, ast.Call):
                return self._call(node)
            owner = self._evaluate(node.value)
            if isinstance(node, ast.Attribute):
                return self._foreign(node, operator.attrgetter(node.attr), owner)
            return self._foreign(node, operator.getitem, owner, self._evaluate(node.slice))

        return self._from_outside(ast.unparse(node), compute)

    def _from_outside(self, key: str, compute: Callable[[], Any]) -> Any:
        """Take in what a call or an attribute gives, and fix it if it is not by row."""
        key = f"value of {key}"
        if not self.learning and key in self.state:
            if self.state[key] is None:
                raise FormulaError(
                    "its values did not come from the data, so there are none for new rows; "
                    "make it a column and fit again"
                )
            return self.state[key][0]
        n_reads = len(self._trail)
        value = compute()
        if self._is_by_row(value) and len(self._trail) > n_reads:
            return read_column(value, key)
        if self._is_by_row(value) and self.learning and not self.elsewhere:
            self.state[key] = None
            return self.table.align(value, key)
        if self.learning and _is_plain_data(value):
            self.state[key] = (value,)
        return value

    def _call(self, node: ast.Call) -> Any:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        function = self._function(name) if name else self._evaluate(node.func)
        args = [self._argument(name, position, arg) for position, arg in enumerate(node.args)]
        if not all(keyword.arg for keyword in node.keywords):
            raise FormulaError("** is not supported in a call; name each argument")
        kwargs = {str(keyword.arg): self._evaluate(keyword.value) for keyword in node.keywords}
        if function is None:
            return self._call_ours(str(name), node, args, kwargs)
        if function is np.where and len(args) == 3:
            return operators.ifelse(*args)
        if isinstance(function, np.ufunc):
            if len(args) != function.nin or kwargs:
                raise FormulaError(f"{name} takes {function.nin} argument(s) in a formula")
            return operators.apply(function, *args)
        self._ran_foreign_code = True
        return self._foreign(node, function, *args, **kwargs)

    def _foreign(self, node: ast.expr, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run code that is not ours. It cannot summarise a column that is only a specimen."""
        given = (getattr(function, "__self__", None), *args, *kwargs.values())
        kwargs = {key: self._shown(value) for key, value in kwargs.items()}
        value = function(*map(self._shown, args), **kwargs)
        if (
            any(map(self._is_by_row, given))
            and _is_plain_data(value)
            and not self._is_by_row(value)
        ):
            self._need_whole_column(ast.unparse(node))
        return value

    def _argument(self, function: str | None, position: int, node: ast.expr) -> Any:
        if (function, position) == ("C", 1) and getattr(node, "id", None) in CONTRAST_NICKNAMES:
            return CONSTANTS[f"contr.{ast.unparse(node)}"]
        return self._evaluate(node)

    def _call_ours(self, name: str, node: ast.Call, args: list[Any], kwargs: dict[str, Any]) -> Any:
        kwargs = {key.replace(".", "_").lower(): value for key, value in kwargs.items()}
        if name == "Q":
            (column,) = args
            return self._name(column)
        if name in LEARNING_FUNCTIONS:
            return LEARNING_FUNCTIONS[name](self._site(node), *args, **kwargs)
        return PLAIN_FUNCTIONS[name](*args, **kwargs)

    def _function(self, name: str) -> Any:
        """Find a function, apart from the columns. None stands for one of ours."""
        theirs = self.scope.get(name)
        if name == "Q" or name in PLAIN_FUNCTIONS or name in LEARNING_FUNCTIONS:
            is_own = inspect.isfunction(theirs) and not _is_from_library(theirs)
            if not (is_own if self.learning else name in self.scope and callable(theirs)):
                return None
        if callable(theirs):
            self.kept[name] = theirs
            return theirs
        owner, _, attribute = name.rpartition(".")
        root = name.partition(".")[0]
        if owner and any(known in names for known in (root, owner) for names in self._spaces()):
            return getattr(self._owner(owner), attribute)
        if name in ("len", "list", "range", "pow"):
            return getattr(builtins, name)
        raise FormulaError(
            f"the function {name}() is not supported; define it in Python where the fit is called, "
            "or compute the term as a column"
        )

    def _spaces(self) -> tuple[Any, ...]:
        return self.table, self.scope, CONSTANTS

    def _site(self, node: ast.expr) -> Site:
        return Site(node, self.state, self.style, self.learning, self.elsewhere)

    def _is_by_row(self, value: Any) -> bool:
        if isinstance(value, Factor | Basis):
            return True
        shape = getattr(value, "shape", ())
        return isinstance(shape, tuple) and shape[:1] == (self.table.n_rows,)


def _for_user(value: Any, n_rows: int) -> Any:
    """Code that is not ours gets a Series, as under patsy, and a copy that it cannot harm."""
    is_vector = isinstance(value, np.ndarray) and value.shape == (n_rows,)
    return to_pandas(value) if is_vector or isinstance(value, Factor | Basis) else value


def _is_from_library(value: object) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


def _is_plain_data(value: object) -> bool:
    kinds = (int, float, str, list, tuple, np.generic, np.ndarray, pd.Series, pd.Timestamp)
    return isinstance(value, kinds)
