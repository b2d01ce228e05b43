"""Wald's tests of linear hypotheses, given as text such as ``"a = b"`` or as a matrix."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import block_diag, qr

from negbin.errors import DataError, NegbinError, listed, one_of, unknown_name
from negbin.fitting import Estimate
from negbin.inference.fitted import Fitted
from negbin.inference.smooth_tests import smooth_term_test
from negbin.inference.terms import FittedTerm, all_terms
from negbin.inference.wald import Covariance, TestResult, no_test
from negbin.matrix import Floats
from negbin.tables import EstimateFrame

# Constraints whose coefficients agree to about ten digits are one constraint.
_REDUNDANT = 1e-10
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
# A name ends where an operator, a bracket that closes, or the text does.
_NAME_END = r"(?![^\s=,+\-*/)])"


class Constraints(NamedTuple):
    """The hypothesis ``matrix @ coefficients = values``, with a label for each row."""

    matrix: Floats
    values: Floats
    labels: list[str]


def wald_test(fit: Fitted, hypothesis: Any, *, scalar: bool) -> TestResult:
    """Test linear constraints jointly, with the fit's covariance. `t_test` gives their form."""
    one_of("scalar", scalar, (True,))
    constraints = testable_constraints(fit, hypothesis)
    matrix, values = independent_constraints(constraints.matrix, constraints.values)
    if fit.estimate.pins(gradients := matrix @ fit.jacobian).any():
        raise DataError(
            "fitted means of zero leave a constraint no freedom, so it has no Wald test; use "
            "drop1() or a profile interval"
        )
    effects = matrix @ fit.finite_coefficients - values
    title = f"Wald test of {', '.join(constraints.labels)}"
    test = fit.covariance.joint_test(effects, gradients, title)
    if len(matrix) > 1 and math.isnan(test.df_denom):
        raise DataError(
            f"too few clusters or rows bear on these {len(matrix)} constraints for a joint test "
            "to exist; test fewer at once"
        )
    return test


def zero_test(
    estimate: Estimate,
    covariance: Covariance,
    matrices: Mapping[str, Floats],
    values: Floats | float = 0.0,
) -> TestResult:
    """Test R b = `values`, given an R for some predictors. A separated coefficient has no test."""
    matrix = block_diag(*matrices.values())
    coefficients, is_separated, jacobian = (
        np.concatenate(list(map(of_predictor, matrices)))
        for of_predictor in (estimate.coefficients, estimate.is_separated, estimate.jacobian)
    )
    if len(matrix) and not matrix[:, is_separated].any():
        with suppress(DataError):
            effects = matrix @ np.where(np.isfinite(coefficients), coefficients, 0.0) - values
            return covariance.joint_test(effects, matrix @ jacobian, "Wald")
    return no_test(len(matrix), "Wald")


def term_test(fit: Fitted, term: FittedTerm) -> TestResult:
    """Test that one term is zero, given all the others, with the fit's covariance."""
    if term.smooths:
        return smooth_term_test(fit, term.smooths)
    is_aliased = fit.is_aliased[fit.model.slices[term.predictor]]
    units = np.eye(len(is_aliased), fit.model.specs[term.predictor].n_columns)
    matrix = units[term.columns][~is_aliased[term.columns]]
    return zero_test(fit.estimate, fit.covariance, {term.predictor: matrix})


def wald_test_terms(fit: Fitted) -> pd.DataFrame:
    """Test, for each term, that all of its coefficients are zero, with the fit's covariance."""
    covariance, rows = fit.covariance, {}
    for term in all_terms(fit.model):
        test = term_test(fit, term)
        rows[term.label] = (test.df, test.statistic, test.pvalue, test.df_denom)
    table = EstimateFrame([*rows.values()], [*rows], ["df", "statistic", "pvalue", "df_denom"])
    table.notes = untested_notes(table)
    return table.drop(columns="df_denom") if covariance.fixed_df == math.inf else table


def untested_notes(tests: pd.DataFrame) -> list[str]:
    """Say why a table has rows with constraints but no Wald test."""
    if not (is_untested := (tests["df"] > 0) & tests["df_denom"].isna()).any():
        return []
    return [
        f"No Wald test exists for {listed(list(tests.index[is_untested]))}: too few clusters or "
        "rows bear on its coefficients, or one of them has no standard error."
    ]


def testable_constraints(fit: Fitted, hypothesis: Any) -> Constraints:
    """Read a hypothesis, and refuse one about a coefficient that has no finite estimate."""
    constraints = read_constraints(hypothesis, fit.model.exog_names)
    is_used = constraints.matrix.any(axis=0)
    if lost := fit.names_where(is_used & ~np.isfinite(fit.coefficients)):
        is_aliased = lost[0] in fit.aliased
        raise NegbinError(
            f"{lost[0]!r} is {'aliased' if is_aliased else 'separated'}, so it has no Wald "
            f"test; {'leave it out' if is_aliased else 'use drop1() or a profile interval'}"
        )
    return constraints


def read_constraints(hypothesis: Any, names: Sequence[str]) -> Constraints:
    """Read text, a list of texts, a matrix R that stands for R b = 0, or a pair (R, q).

    Examples
    --------
    >>> read_constraints("2 * a = b + 1, c", ["a", "b", "c"]).labels
    ['2 * a - b = 1', 'c = 0']
    """
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    is_list = isinstance(texts, list | tuple | pd.Index) and len(texts) > 0
    with np.errstate(all="ignore"):
        if is_list and all(isinstance(text, str) for text in texts):
            rows = np.array([row for text in texts for row in _read_text(text, names)])
            matrix, values = rows[:, :-1], 0 - rows[:, -1]
        else:
            matrix, values = _read_numbers(hypothesis, names)
    if not (np.isfinite(matrix).all() and np.isfinite(values).all() and matrix.any(axis=1).all()):
        raise NegbinError("each constraint must involve a coefficient, and only finite numbers")
    labels = [_label(row, value, names) for row, value in zip(matrix, values, strict=True)]
    return Constraints(matrix, values, labels)


def independent_constraints(matrix: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Leave out of ``matrix @ b = values`` the rows that follow from the others."""
    sizes = abs(matrix).max(axis=0)
    scaled = matrix / np.where(sizes > 0, sizes, 1)
    lengths = np.linalg.norm(scaled, axis=1)
    scaled, targets = scaled / lengths[:, None], values / lengths
    triangle, order = qr(scaled.T, mode="r", pivoting=True)
    kept = np.sort(order[: np.count_nonzero(abs(triangle.diagonal()) > _REDUNDANT)])
    if len(kept) < len(matrix):
        solution = np.linalg.lstsq(scaled[kept], targets[kept])[0]
        if (abs(scaled @ solution - targets) > math.sqrt(_REDUNDANT) * abs(targets).max()).any():
            raise NegbinError("these constraints contradict each other; remove one of them")
    return matrix[kept], values[kept]


def _read_numbers(hypothesis: Any, names: Sequence[str]) -> tuple[Floats, Floats]:
    is_pair = isinstance(hypothesis, tuple) and len(hypothesis) == 2
    is_pair = is_pair and hasattr(hypothesis[0], "__len__")
    matrix, values = hypothesis if is_pair else (hypothesis, 0.0)
    if isinstance(matrix, Mapping | pd.Series):
        matrix = pd.DataFrame([dict(matrix)])
    if isinstance(matrix, pd.DataFrame):
        if unknown := [str(name) for name in matrix if name not in names]:
            raise unknown_name("coefficient", unknown[0], names)
        matrix = matrix.reindex(columns=list(names), fill_value=0)
    try:
        matrix = np.array(matrix, dtype=float, ndmin=2)
        values = np.broadcast_to(np.ravel(values).astype(float), len(matrix))
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.shape[1:] != (len(names),) or not matrix.size:
        raise NegbinError(
            f"a hypothesis is text such as 'a = b', a matrix R with {len(names)} columns, one for "
            "each coefficient, or a pair (R, q) with a value for each row of R"
        )
    return matrix, np.asarray(values)


def _read_text(text: str, names: Sequence[str]) -> Iterator[Floats]:
    """Give each constraint as its coefficients and then a constant, which together are zero."""
    unreadable = NegbinError(
        f"cannot read {text!r} as linear constraints; write them as in 'a = b, 2 * c + d = 1'"
    )
    try:
        tree = ast.parse(_as_python(text, names), mode="eval").body
        for node in tree.elts if isinstance(tree, ast.Tuple) else [tree]:
            is_equation = isinstance(node, ast.Compare)
            sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else [node]
            forms = [_linear(side, len(names)) for side in sides]
            yield from (left - right for left, right in pairwise(forms)) if is_equation else forms
    except (SyntaxError, RecursionError):
        raise unreadable from None


def _as_python(text: str, names: Sequence[str]) -> str:
    """Write the n-th name as ``bn``, since a coefficient's name may hold any character."""
    words = sorted((n for n in names if not re.fullmatch(_NUMBER, n)), key=len, reverse=True)
    known = "|".join(re.escape(word) for word in words if word in text) or "(?!)"
    pattern = rf"(?P<name>{known}){_NAME_END}|(?P<number>{_NUMBER})|(?P<sign>==?|[-+*/(),])"
    pieces = []
    for match in re.finditer(rf"{pattern}|(?P<other>[^\s=,+\-*/]+)", text):
        if match["other"] in ("<", ">", "!", "^"):
            raise SyntaxError
        if match["other"]:
            raise unknown_name("coefficient", match["other"], names)
        if match["name"]:
            pieces.append(f"b{names.index(match['name'])}")
        else:
            pieces.append("==" if match["sign"] == "=" else match[0])
    return " ".join(pieces)


def _linear(node: ast.expr, size: int) -> Floats:
    """Return an expression's coefficient on each name, and then its constant."""
    match node:
        case ast.Name(id=name):
            return np.eye(1, size + 1, int(name[1:])).ravel()
        case ast.Constant(value=int() | float() as number):
            return np.append(np.zeros(size), float(str(number)))
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign):
            return (-1 if isinstance(sign, ast.USub) else 1) * _linear(node.operand, size)
        case ast.BinOp(op=operator):
            left, right = _linear(node.left, size), _linear(node.right, size)
            if isinstance(operator, ast.Add | ast.Sub):
                return left + right if isinstance(operator, ast.Add) else left - right
            if isinstance(operator, ast.Mult) and not left[:-1].any():
                return np.asarray(left[-1] * right)
            if isinstance(operator, ast.Mult | ast.Div) and not right[:-1].any():
                return left * right[-1:] if isinstance(operator, ast.Mult) else left / right[-1:]
    raise SyntaxError


def _label(row: Floats, value: float, names: Sequence[str]) -> str:
    words = []
    for at in np.flatnonzero(row).tolist():
        times = "" if abs(row[at]) == 1 else f"{abs(row[at]):g} * "
        words.append(f"{'-' if row[at] < 0 else '+'} {times}{names[at]}")
    return f"{' '.join(words).removeprefix('+ ')} = {value:g}"
