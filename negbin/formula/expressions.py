"""The interpreter of one expression, such as ``log(x + 1)`` or ``day.dt.month``.

Our own operators and functions work on a `Column`. Any other code, such as the user's function or
a method of pandas, is given a Series with the column's own values, and its result is converted.
"""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from negbin.errors import DataError, FormulaError, NegbinError
from negbin.formula import functions
from negbin.formula.bases import BASIS_FUNCTIONS
from negbin.formula.columns import BasisColumns, Column, Factor, is_narrow, read_column, to_pandas
from negbin.formula.factors import FACTOR_FUNCTIONS
from negbin.formula.functions import CONSTANTS, CONTRAST_NICKNAMES, PLAIN_FUNCTIONS, RESERVED
from negbin.formula.scope import (
    Environment,
    is_from_library,
    is_safe_attribute,
    is_users_function,
    length_of,
)
from negbin.formula.state import source_of
from negbin.formula.table import as_table
from negbin.formula.variables import Variable
from negbin.matrix import Indices

# These take their `CallState` first.
LEARNING_FUNCTIONS = {**FACTOR_FUNCTIONS, **BASIS_FUNCTIONS, **functions.SUMMARY_FUNCTIONS}
# The state has this key if the formula came from a file.
FROM_FILE = "from a file"

_PLAIN_DATA = (int, float, str, list, tuple, range, date, timedelta)


class _DataColumn(NamedTuple):
    """A column of the data, which is yet to be read as a `Column` or as a Series."""

    name: str


class _Foreign(NamedTuple):
    """A value for each row, as code that is not ours returned it."""

    values: Any


@dataclass
class Interpreter:
    """Evaluates one expression, and notes what that took.

    Attributes
    ----------
    read
        The columns that were read.
    needed
        The caller's names that were used, and as ``.name`` any attribute that a file may not use.
    """

    env: Environment
    read: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    ran_foreign_code: bool = False

    def compute(self, variable: Variable) -> Column:
        """The value of a variable for each row. Whatever goes wrong is a `NegbinError`."""
        try:
            value = self.evaluate(variable.tree)
            if self.env.is_by_row(value):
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
        if is_vector and not isinstance(value, Factor | BasisColumns):
            self.env.need_whole_column(variable.text)
            return self.env.align(value, variable.text)
        for name in sorted(variable.names - RESERVED.keys()):
            if name not in self.env.table and not self.read:
                raise self.env.table.no_column(name)
        found = f"has {len(value):,}" if isinstance(value, Factor | BasisColumns) else f"is {value}"
        raise FormulaError(f"{variable.text} must give a value for each row, but it {found}")

    def evaluate(self, node: ast.expr, *, widen: bool = True) -> Any:
        """The value of an expression for our own functions."""
        return self._for_our_code(node, self._visit(node, widen))

    def _for_our_code(self, node: ast.expr, value: Any) -> Any:
        if isinstance(value, _DataColumn):
            return self.env.column(value.name)
        return read_column(value.values, source_of(node)) if isinstance(value, _Foreign) else value

    def _for_foreign_code(self, value: Any) -> Any:
        """A Series for a column, as under patsy, and a copy that the code cannot harm."""
        if isinstance(value, _Foreign):
            return value.values
        if isinstance(value, _DataColumn):
            return self.env.series(value.name)
        self.env.factors_shown += isinstance(value, Factor)
        if isinstance(value, BasisColumns):
            return to_pandas(value)
        is_vector = isinstance(value, np.ndarray) and value.shape == (self.env.table.n_rows,)
        if is_vector or (isinstance(value, Factor) and self.env.is_by_row(value)):
            return to_pandas(value).set_axis(self.env.table.index)
        return value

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
                return functions.is_in(self.evaluate(left), self.evaluate(right))
            case ast.BinOp(left, op, right) if type(op) in functions.ARITHMETIC:
                operands = [self.evaluate(side, widen=widen) for side in (left, right)]
                return functions.arithmetic(functions.ARITHMETIC[type(op)], *operands, widen=widen)
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return functions.negate(self.evaluate(operand))
            case ast.UnaryOp(op, operand):
                value = self.evaluate(operand, widen=widen)
                value = functions.arithmetic(functions.ARITHMETIC[type(op)], value, widen=widen)
                return value.item() if isinstance(value, np.generic) else value
            case ast.BoolOp(op, values):
                join = functions.both if isinstance(op, ast.And) else functions.either
                return reduce(join, map(self.evaluate, values))
            case ast.Compare():
                return self._compare(node)
            case ast.List(items) | ast.Set(items):
                return list(map(self.evaluate, items))
            case ast.Tuple(items):
                return tuple(map(self.evaluate, items))
            case ast.Dict(keys, values) if all(keys):
                pairs = zip(keys, values, strict=True)
                return {self.evaluate(key): self.evaluate(value) for key, value in pairs if key}
            case ast.Slice(lower, upper, step):
                return slice(*(end and self.evaluate(end) for end in (lower, upper, step)))
        raise FormulaError(f"{ast.unparse(node)} is not supported; compute it as a column first")

    def _compare(self, node: ast.Compare) -> Any:
        sides = list(map(self._comparable, (node.left, *node.comparators)))
        results = []
        for op, (left, right) in zip(node.ops, pairwise(sides), strict=True):
            if isinstance(op, ast.In | ast.NotIn):
                results.append(functions.is_in(left, right) == isinstance(op, ast.In))
            else:
                relation = functions.COMPARISONS[type(op)]
                results.append(functions.compare(self.env.call_state(node), relation, left, right))
        return reduce(functions.both, results)

    def _comparable(self, node: ast.expr) -> Any:
        """One side of a comparison, in the precision that pandas would give it."""
        n_read = len(self.read)
        visited = self._visit(node, widen=False)
        value = self._for_our_code(node, visited)
        if isinstance(visited, _DataColumn | _Foreign):
            is_column = isinstance(visited, _DataColumn)
            own = self.env.table.native(visited[0]) if is_column else visited[0]
            is_periods = isinstance(getattr(own, "dtype", None), pd.PeriodDtype)
            return self._for_foreign_code(visited) if is_periods else value
        read: list[Any] = [self.env.columns.get(name) for name in self.read[n_read:]]
        if read and all(map(is_narrow, read)) and getattr(value, "dtype", None) == np.float64:
            return value.astype(np.result_type(*read))
        return value

    def _remembered(self, text: str, compute: Callable[[], Any]) -> Any:
        """Take in what a call or an attribute gives, and fix it if it is not by row."""
        key = f"value of {text}"
        if self.env.state.get(key):
            return self.env.state[key][0]
        if not self.env.learning and key in self.env.state:
            raise FormulaError(
                "its values did not come from the data, so there are none for new rows; "
                "make it a column and fit again"
            )
        n_read, n_needed, n_known = len(self.read), len(self.needed), len(self.env.state)
        value = compute()
        if isinstance(value, _DataColumn) or not self.env.learning:
            return value
        if len(self.read) > n_read and (isinstance(value, _Foreign) or self.env.is_by_row(value)):
            return value
        value = value.values if isinstance(value, _Foreign) else value
        whole = self.env.taken_from.table if self.env.taken_from else self.env.table
        if length_of(value) == whole.n_rows and not self.env.remote:
            self.env.state[key] = None
            return self.env.align(value, text)
        if _is_plain_data(value):
            self.env.forget_since(n_known)
            del self.needed[n_needed:]
            self.env.state[key] = (value,)
        return value

    def _name(self, name: str) -> Any:
        """Look in the data, then in the caller's scope, then among our constants."""
        if name in RESERVED:
            return RESERVED[name]
        if self.env.is_column(name) or (name in self.env.scope and self.env.adopt_vector(name)):
            self.read.append(name)
            return _DataColumn(name)
        if name in self.env.scope and not (
            name in CONSTANTS and is_from_library(self.env.scope[name])
        ):
            value = self.env.scope[name]
            if value is not CONSTANTS.get(name, self):
                self.needed.append(name)
            self.env.kept[name] = (
                value.copy() if isinstance(value, np.ndarray | list | dict) else value
            )
            return value
        if name in CONSTANTS:
            return CONSTANTS[name]
        if self.env.has_known_owner(name):
            try:
                return self._remembered(name, lambda: self._result(name, self._dotted(name)))
            except AttributeError as error:
                raise DataError(f"{self.env.table.no_column(name)} ({error})") from None
        if name in ("int", "float", "str", "bool"):
            return getattr(builtins, name)
        raise self.env.table.no_column(name)

    def _dotted(self, name: str) -> Any:
        """Follow a name such as ``day.dt.month`` or ``special.expit``."""
        owner, _, attribute = name.rpartition(".")
        n_read, n_needed = len(self.read), len(self.needed)
        value = self._attribute(self._name(owner), attribute)
        if len(self.read) == n_read and len(self.needed) > n_needed:
            self.needed[n_needed:] = [name]
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        """Every attribute is read here, so a formula from a file can reach no other code."""
        shown = self._for_foreign_code(owner)
        if isinstance(owner, _DataColumn) and self.env.kinds.get(owner.name) == "dates":
            # Dates that are held as objects would have no .dt.
            shown = self._for_foreign_code(self.env.column(owner.name))
        if not is_safe_attribute(shown, name):
            if FROM_FILE in self.env.state:
                raise FormulaError(f"a formula that is loaded from a file may not use .{name}")
            self.needed.append(f".{name}")
        return getattr(shown, name)

    def _member(self, node: ast.Attribute | ast.Subscript) -> Any:
        owner = self._visit(node.value)
        if isinstance(node, ast.Attribute):
            return self._result(source_of(node), self._attribute(owner, node.attr))
        return self._call_foreign(node, operator.getitem, [owner, self._visit(node.slice)], {})

    def _call(self, node: ast.Call) -> Any:
        if not all(keyword.arg for keyword in node.keywords):
            raise FormulaError("** is not supported in a call; name each argument")
        name = node.func.id if isinstance(node.func, ast.Name) else None
        function = self._function(name) if name else self.evaluate(node.func)
        if function is None and name:
            return self._call_ours(name, node)
        if function is np.where and len(node.args) == 3 and not node.keywords:
            return functions.ifelse(*map(self.evaluate, node.args))
        if isinstance(function, np.ufunc):
            if len(node.args) != function.nin or node.keywords:
                raise FormulaError(f"{name} takes {function.nin} argument(s) in a formula")
            return functions.apply(function, *map(self.evaluate, node.args))
        self.ran_foreign_code = True
        kwargs = {str(keyword.arg): self._visit(keyword.value) for keyword in node.keywords}
        return self._call_foreign(node, function, list(map(self._visit, node.args)), kwargs)

    def _call_foreign(
        self, node: ast.expr, function: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        args = list(map(self._for_foreign_code, args))
        kwargs = {key: self._for_foreign_code(value) for key, value in kwargs.items()}
        value = function(*args, **kwargs)
        given = (getattr(function, "__self__", None), *args, *kwargs.values())
        if not any(map(self.env.is_by_row, given)):
            return self._result(source_of(node), value)
        if isinstance(value, list) and len(value) == self.env.table.n_rows:
            return _Foreign(pd.Series(value, self.env.table.index))
        if self._is_renumbered(value) and _follows_position(function, args, kwargs, value):
            value = value.set_axis(self.env.table.index)
        if _is_plain_data(value) and not self.env.is_by_row(value):
            self.env.need_whole_column(source_of(node))
        return self._result(source_of(node), value)

    def _is_renumbered(self, value: Any) -> bool:
        """Whether a result is labelled 0, 1, 2..., as a Series that was made from an array is."""
        if not (isinstance(value, pd.Series | pd.DataFrame) and self.env.is_by_row(value)):
            return False
        labels = value.index
        return isinstance(labels, pd.RangeIndex) and not labels.equals(self.env.table.index)

    def _result(self, text: str, value: Any) -> Any:
        """Mark what other code returned, if it is by row, in the order of the table's rows."""
        if not self.env.is_by_row(value):
            return value
        index = self.env.table.index
        if isinstance(value, pd.Series | pd.DataFrame) and not value.index.equals(index):
            if not (self.env.table.has_labels or self.read):
                return _Foreign(value)
            if not value.index.isin(index).all():  # A lookup table that happens to be as long.
                return value
            rows = as_table(pd.DataFrame(index=index))
            value = value.iloc[cast(Indices, rows.pair_rows(value.index, len(value), text))]
        return _Foreign(value)

    def _call_ours(self, name: str, node: ast.Call) -> Any:
        args = [self._argument(name, position, arg) for position, arg in enumerate(node.args)]
        kwargs = {
            str(keyword.arg).replace(".", "_").lower(): self.evaluate(keyword.value)
            for keyword in node.keywords
        }
        if len(kwargs) < len(node.keywords):
            raise FormulaError("an argument is given twice")
        if name == "Q":
            if kwargs or len(args) != 1:
                raise FormulaError("Q() takes one name, in quotes")
            return self._name(args[0])
        if name in LEARNING_FUNCTIONS:
            return LEARNING_FUNCTIONS[name](self.env.call_state(node), *args, **kwargs)
        return PLAIN_FUNCTIONS[name](*args, **kwargs)

    def _argument(self, function: str, position: int, node: ast.expr) -> Any:
        name = getattr(node, "id", "")
        if (function, position) == ("C", 1) and name in CONTRAST_NICKNAMES:
            return CONSTANTS[f"contr.{name}"]
        if (function, position) == ("i", 1) and name[:2] == "i." and not self.env.is_column(name):
            return FACTOR_FUNCTIONS["factor"](None, self.evaluate(ast.Name(name[2:])))
        return self.evaluate(node)

    def _function(self, name: str) -> Any:
        """Find a function, apart from the columns. None stands for one of ours."""
        theirs = self.env.scope.get(name)
        if name == "Q" or name in PLAIN_FUNCTIONS or name in LEARNING_FUNCTIONS:
            is_hidden = is_users_function if self.env.learning else callable
            if not is_hidden(theirs):
                return None
        if callable(theirs):
            self.env.kept[name] = theirs
            self.needed.append(name)
            return theirs
        if self.env.has_known_owner(name):
            return self._dotted(name)
        if name in ("len", "list", "range") and FROM_FILE not in self.env.state:
            return getattr(builtins, name)
        if name in ("s", "te"):
            raise FormulaError(f"{name}() must be a term of its own, as in y ~ z + {name}(x)")
        raise FormulaError(
            f"the function {name}() is not supported; define it in Python where the fit is called, "
            "or compute the term as a column"
        )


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
