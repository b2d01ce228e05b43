"""A model from arrays, frames or ``patsy.dmatrices``, through the same checks as a formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError
from negbin.families.arrays import from_tensor
from negbin.formula.checks import text_fault
from negbin.formula.columns import Column, Factor, floats, refuse_dask
from negbin.formula.contrasts import PYTHON_STYLE
from negbin.formula.frame import Frame, build_frame
from negbin.formula.parsing import Formula, interaction_of
from negbin.formula.spec import Spec, TermColumns
from negbin.formula.table import DataTable, as_table, labels_of
from negbin.formula.terms import FormulaPart
from negbin.formula.variables import column_variable


class ArraySpec(Spec):
    """A design that was given as columns. New rows come as a frame by name, or as an array."""

    def table_of(self, data: Any) -> DataTable:
        """New rows as a table."""
        refuse_dask(data, "the data")
        if _has_names(data) or _is_record(data, self.names):
            return _numeric(as_table(data), self.names)
        array = np.asanyarray(from_tensor(data))
        if array.ndim == 1 and len(self.names) > 1:
            array = array[None]
        columns = _columns(array)
        if len(columns) != len(self.names):
            raise DataError(
                f"the new rows have {len(columns)} columns, but the fit had {len(self.names)}: "
                + ", ".join(self.names)
            )
        return _numeric(as_table(dict(zip(self.names, columns, strict=True))), self.names)


def frame_from_arrays(endog: Any, exog: Any, **options: Any) -> Frame:
    """Make a frame of a response and its columns, with the `options` of `build_frame`.

    No intercept is added.

    Examples
    --------
    >>> frame = frame_from_arrays([1, 0, 4], [[1, 0.5], [1, 0.2], [1, 0.9]])
    >>> frame.designs[0].spec.names
    ('const', 'x1')
    """
    refuse_dask(exog, "exog")
    refuse_dask(endog, "endog")
    table = _exog_table(exog)
    names, name = table.names, _response_name(endog)
    table = _numeric(table, names)
    key = name
    while key in table:
        key += "_"
    if endog is not None:
        table = table.assign({key: table.align(endog, name)}).beside(labels_of(endog), name)
    response = None if endog is None else replace(column_variable(key), text=name)
    variables = tuple(map(column_variable, names))
    part = FormulaPart(False, tuple(interaction_of([v], [v]) for v in variables), (), variables)
    formula = Formula(name, response, (part,), has_dot=False)
    frame = build_frame(formula, table, scope={}, style=PYTHON_STYLE, **options)
    (design,) = frame.designs
    constant = next((j for j, row in enumerate(design.matrix.dense) if _is_constant(row)), None)
    terms = _patsy_terms(exog.design_info) if hasattr(exog, "design_info") else design.spec.terms
    learned: dict[str, Any] = vars(design.spec) | {
        "constant": constant,
        "terms": tuple(
            t for t in terms if (t.columns.start, t.columns.stop - 1) != (constant,) * 2
        ),
        "predictors": {n: design.spec.predictors[n] for j, n in enumerate(names) if j != constant},
    }
    spec = ArraySpec(**learned)
    return replace(
        frame, response=name if response else None, designs=(replace(design, spec=spec),)
    )


def _has_names(data: Any) -> bool:
    return isinstance(data, DataTable | Mapping) or hasattr(data, "columns")


def _is_record(data: Any, names: Sequence[str]) -> bool:
    """Whether this is one row that names its values, or a list of such rows."""
    if isinstance(data, pd.Series):
        return any(name in data.index for name in names)
    return isinstance(data, list) and any(isinstance(record, Mapping) for record in data[:1])


def _exog_table(exog: Any) -> DataTable:
    if isinstance(exog, pd.Series):
        exog = exog.to_frame("x1" if exog.name is None else exog.name)
    if _has_names(exog):
        return as_table(exog)
    columns = _columns(np.asanyarray(from_tensor(exog)))
    if hasattr(exog, "design_info"):
        names = list(exog.design_info.column_names)
    else:
        constant = next((j for j, column in enumerate(columns) if _is_constant(column)), None)
        names = [f"x{number + 1}" for number in range(len(columns) - (constant is not None))]
        if constant is not None:
            names.insert(constant, "const")
    return as_table(dict(zip(names, columns, strict=True)))


def _columns(array: Any) -> list[Any]:
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise DataError(
            f"exog must be a dense array of shape (rows, columns), but its shape is {array.shape}"
        )
    array = array if isinstance(array, np.ma.MaskedArray) else np.asarray(array)
    return [array] if array.ndim == 1 else list(array.T)


def _numeric(table: DataTable, names: Sequence[str]) -> DataTable:
    """Without a formula, a logical is a 0 or a 1, and nothing is a factor."""
    converted: dict[str, Column] = {}
    for name in names:
        column = table.column(name)
        if isinstance(column, Factor):
            raise DataError(
                f"the column {name!r} of exog must be numbers, but {text_fault(column)}; "
                "for a factor, use a formula"
            )
        is_logical = isinstance(column, np.ndarray) and column.dtype.kind == "b"
        converted[name] = floats(np.asanyarray(column)) if is_logical else column
    return table.assign(converted)


def _is_constant(column: Any) -> bool:
    """The ends are compared first, so that few columns are read in full."""
    if len(column) == 0 or column.dtype.kind not in "biuf" or column[0] == 0:
        return False
    return bool(column[0] == column[-1] and (column == column[0]).all())


def _response_name(endog: Any) -> str:
    if hasattr(endog, "design_info"):
        return str(endog.design_info.column_names[0])
    if isinstance(endog, pd.DataFrame) and len(endog.columns):
        return str(endog.columns[0])
    return str(getattr(endog, "name", None) or "y")


def _patsy_terms(info: Any) -> list[TermColumns]:
    slices = info.term_name_slices
    terms = info.terms or [None] * len(slices)
    return [
        TermColumns(
            label, frozenset([f.name() for f in term.factors] if term else [label]), columns
        )
        for term, (label, columns) in zip(terms, slices.items(), strict=True)
    ]
