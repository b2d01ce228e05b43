"""Factors that never become dummies: clusters, absorbed effects and the groups of random terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from negbin.errors import DataError
from negbin.formula.checks import warn_of_near_levels
from negbin.formula.columns import BasisColumns, Column, Factor, as_factor
from negbin.formula.contrasts import PYTHON_STYLE
from negbin.formula.evaluate import Evaluator
from negbin.formula.factors import cross
from negbin.formula.parsing import parse_groupings
from negbin.formula.table import DataTable
from negbin.formula.terms import FormulaTerm
from negbin.formula.variables import Variable


def read_grouping(table: DataTable, source: Any, name: str = "grouping") -> Factor:
    """Read a column's name, an interaction such as ``"firm:year"``, or a value for each row.

    The levels are sorted; those of an interaction are tuples. A missing value has the code -1.
    For the new rows of a fit use `Spec.read_grouping`, which knows what the fit learned.
    """
    return evaluate_grouping(Evaluator(table, {}, PYTHON_STYLE), source, name)


def evaluate_grouping(evaluator: Evaluator, source: Any, name: str) -> Factor:
    """Read a grouping with the names that a formula knows. It may be the term after a bar."""
    if isinstance(source, FormulaTerm):
        return _crossed(evaluator, source.written)
    if not hasattr(source, "__len__"):
        raise DataError(f"{name}= takes a column's name or a value for each row, not {source!r}")
    if not isinstance(source, str):
        return _as_groups(evaluator.table.align(source, name), name)
    if source in evaluator.table or not any(mark in source for mark in ":^(`~."):
        return _as_groups(evaluator.column(source), source)
    terms = parse_groupings(source)
    if len(terms) != 1:
        raise DataError(f"{source!r} must be one factor, or one interaction such as 'firm:year'")
    return _crossed(evaluator, terms[0].written)


def warn_of_near_labels(name: str, groups: Factor) -> None:
    """Warn of groups whose labels may be one label, typed in two ways."""
    if groups.levels.dtype == object:
        warn_of_near_levels(name, groups.levels.tolist())


def _crossed(evaluator: Evaluator, variables: Sequence[Variable]) -> Factor:
    factors = [_as_groups(evaluator.value(variable), variable.text) for variable in variables]
    return factors[0] if len(factors) == 1 else cross(factors)


def _as_groups(column: Column, name: str) -> Factor:
    if isinstance(column, BasisColumns):
        raise DataError(f"{name!r} must be one column, but it has {len(column.columns)}")
    return PYTHON_STYLE.sort(as_factor(column))
