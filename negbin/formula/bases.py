"""Transforms that learn from the fitted rows: centres, orthogonal polynomials and splines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from formulaic import transforms  # type: ignore[import-untyped]

from negbin.errors import DataError, FormulaError
from negbin.formula.checks import Caution
from negbin.formula.columns import BasisColumns
from negbin.formula.functions import apply, numbers
from negbin.formula.state import CallState, Sample
from negbin.matrix import Floats

# Real bases have a few dozen columns at most.
MAX_BASIS_COLUMNS = 500
# R moves a knot that falls on the boundary by this share of the way to the next knot.
_KNOT_SHOVE = 1 / 8
EXTRAPOLATED = "bs() is extrapolated"


def scale(call: CallState, x: Any, center: Any = True, scale: Any = True) -> Any:
    """R's ``scale``, which divides by the standard deviation with n - 1."""
    return _standardize(call, x, center, scale, ddof=1)


def standardize(
    call: CallState, x: Any, center: Any = True, rescale: Any = True, ddof: int = 0
) -> Any:
    """The ``standardize`` of patsy, which takes the spread about the mean in every case."""
    return _standardize(call, x, center, rescale, ddof, about_mean=not center)


def _standardize(
    call: CallState, x: Any, center: Any, spread: Any, ddof: int, *, about_mean: bool = False
) -> Any:
    def moments(column: Sample) -> tuple[float, float]:
        mean = column.finite().mean()
        middle = mean if center is True else float(center)
        if not isinstance(spread, bool) or not spread:
            return middle, 1.0 if spread is False else float(spread)
        squares = column.squares(mean if about_mean else middle)
        if squares == 0 or (column.extent.low == column.extent.high and center is True):
            raise DataError("a constant cannot be scaled; remove it from the formula")
        return middle, math.sqrt(squares / max(column.extent.size - ddof, 1))

    values = numbers(x)
    learned = call.remember(lambda *each: np.array([*map(moments, each)]), *np.atleast_2d(values))
    middle, width = learned.T[..., None] if values.ndim == 2 else learned[0]
    return apply(lambda values: (values - middle) / width, x)


def poly(
    call: CallState, x: Any, *others: Any, degree: int | None = None, raw: bool = False
) -> BasisColumns:
    """R's ``poly``, of one variable or of several."""
    if len(others) == 1 and np.ndim(others[0]) == 0:
        if degree is not None:
            raise FormulaError("the degree is given twice")
        degree, others = others[0], ()
    columns = [numbers(column) for column in (x, *others)]
    degree = _count("degree", 1 if degree is None else degree, 1)
    _count("the number of columns", math.comb(degree + len(columns), degree) - 1, 1)
    if raw:
        powers = [[column**power for power in range(degree + 1)] for column in columns]
    else:
        learned = call.remember(lambda *each: [_recurrence(p, degree) for p in each], *columns)
        powers = [
            [values / math.sqrt(n) for values, n in zip(_monic(c, a, ns), ns, strict=True)]
            for c, (a, ns) in zip(columns, learned, strict=True)
        ]
    grid = list(_exponents(len(columns), degree))[1:]
    products = (
        math.prod(power[j] for power, j in zip(powers, exponents, strict=True) if j)
        for exponents in grid
    )
    return BasisColumns.from_columns(
        map(np.asarray, products), (".".join(map(str, row)) for row in grid)
    )


def _exponents(n_variables: int, degree: int) -> Iterable[tuple[int, ...]]:
    """Exponents with a sum of at most `degree`; the first varies fastest."""
    if n_variables == 0:
        return [()]
    return itertools.chain.from_iterable(
        [(*rest, last) for rest in _exponents(n_variables - 1, degree - last)]
        for last in range(degree + 1)
    )


def _recurrence(column: Sample, degree: int) -> tuple[list[float], list[float]]:
    """The centres and squared norms of the polynomials that are orthogonal on a column."""
    n_distinct = column.finite().n_distinct(degree + 1)
    if degree >= n_distinct:
        raise DataError(f"the degree must be less than the number of distinct values, {n_distinct}")
    centres: list[float] = []
    norms = [float(column.extent.size)]

    def sums(x: Floats) -> Floats:
        squares = _monic(x, centres, norms)[-1] ** 2
        return np.array([squares.sum(), (x * squares).sum()])

    centre = column.mean()
    for _ in range(degree):
        centres.append(centre)
        norm, moment = column.reduce(sums)
        norms.append(norm)
        centre = moment / norm
    return centres, norms


def _monic(x: Floats, centres: list[float], norms: list[float]) -> list[Floats]:
    """The polynomials of the three-term recurrence, from degree 0 to the number of centres."""
    terms = [np.ones_like(x)]
    for k, centre in enumerate(centres):
        terms.append((x - centre) * terms[k] - (norms[k] / norms[k - 1] * terms[k - 1] if k else 0))
    return terms


def bs(
    call: CallState,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    intercept: bool = False,
    boundary_knots: Any = None,
    *,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> BasisColumns:
    """B-splines, with R's arguments or patsy's. Past the boundary the end pieces continue."""
    values, intercept = numbers(x), bool(intercept or include_intercept)
    degree = _count("degree", degree, 0)
    if boundary_knots is not None and (lower_bound, upper_bound) != (None, None):
        raise FormulaError("give Boundary.knots=, or lower_bound= and upper_bound=, but not both")
    bounds = (lower_bound, upper_bound) if boundary_knots is None else boundary_knots
    inner, low, high = call.remember(
        lambda column: _knots(column, df, degree + intercept, knots, bounds), values
    )
    if not call.learning and ((values < low) | (values > high)).any():
        Caution(EXTRAPOLATED, f" beyond its range of {low:g} to {high:g}").give()
    if degree == 0:  # A step includes its left end, so one that starts at the boundary has rows.
        high = np.nextafter(high, np.inf)
    # A knot on the boundary adds a B-spline that is 0 everywhere, which SciPy must not be shown.
    inside = inner[(low < inner) & (inner < high)]
    all_knots = np.concatenate([[low] * (degree + 1), inside, [high] * (degree + 1)])
    n_splines, n_before = len(inner) + degree + 1, int((inner == low).sum())
    coefficients = np.eye(len(inside) + degree + 1, n_splines, n_before)[:, 0 if intercept else 1 :]
    return BasisColumns.from_columns(_spline(all_knots, coefficients, degree)(values).T)


def ns(
    call: CallState,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    boundary_knots: Any = (None, None),
) -> BasisColumns:
    """R's natural cubic splines: B-splines with no curvature at or past the boundary."""

    def learn(column: Sample) -> tuple[Floats, Floats, Floats]:
        inner, low, high = _knots(column, df, 1 + intercept, knots, boundary_knots)
        all_knots = np.concatenate([[low] * 4, inner, [high] * 4])
        b_splines = np.eye(len(inner) + 4)[:, 0 if intercept else 1 :]
        curvature = _spline(all_knots, b_splines, 3)([low, high], nu=2)
        natural = b_splines @ np.linalg.qr(curvature.T, mode="complete").Q[:, 2:]
        return all_knots, natural, _spline(all_knots, natural, 3)([low, high], nu=1)

    values = numbers(x)
    all_knots, natural, slopes = call.remember(learn, values)
    nearest = np.minimum(np.maximum(values, all_knots[0]), all_knots[-1])
    columns = _spline(all_knots, natural, 3)(nearest).T
    if (beyond := values - nearest).any():
        columns += beyond * np.where(beyond < 0, slopes[0, :, None], slopes[1, :, None])
    return BasisColumns.from_columns(columns)


def _spline(knots: Floats, coefficients: Floats, degree: int) -> Any:
    from scipy.interpolate import BSpline  # It is slow to import, and seldom needed.

    return BSpline(knots, coefficients, degree)


def _knots(
    column: Sample, df: int | None, n_without_knots: int, knots: Any, bounds: Any
) -> tuple[Floats, float, float]:
    """The inner knots, which are quantiles unless they are given, and the two boundaries."""
    extent = column.finite().extent
    if len(bounds) != 2:
        raise FormulaError("Boundary.knots= takes two values")
    low = float(extent.low if bounds[0] is None else bounds[0])
    high = float(extent.high if bounds[1] is None else bounds[1])
    if not low < high:
        raise DataError(f"a spline needs a range, but this one is from {low:g} to {high:g}")
    if knots is not None:
        inner = np.sort(numbers(knots).ravel())
        if df is not None and df != len(inner) + n_without_knots:
            raise FormulaError(
                f"df={df} does not go with {len(inner)} knots; give only one of them"
            )
        if not ((low <= inner) & (inner <= high)).all():
            raise FormulaError(f"the knots must lie between the boundaries {low:g} and {high:g}")
        return inner, low, high
    n_inner = 0 if df is None else _count("df", df, n_without_knots) - n_without_knots
    inside = column.where(lambda values: (low <= values) & (values <= high))
    inner = inside.quantile(np.linspace(0, 1, n_inner + 2)[1:-1])
    for edge in (low, high):
        if (inner == edge).any() and (others := inner[inner != edge]).size:
            nearest = others[np.argmin(np.abs(others - edge))]
            inner[inner == edge] += (nearest - edge) * _KNOT_SHOVE
    return inner, low, high


def _regression_spline(
    spline: Callable[..., Any],
    call: CallState,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
) -> BasisColumns:
    """The ``cr`` and ``cc`` of patsy."""
    values = numbers(x)
    df = None if df is None else _count("df", df, 1)
    options = {
        "knots": knots,
        "lower_bound": lower_bound,
        "upper_bound": upper_bound,
        "constraints": constraints,
    }

    def learn(column: Sample) -> dict[str, Any]:
        state: dict[str, Any] = {}
        whole = column.finite().whole("the knots of cr() and cc()", "use ns() or bs()")
        spline(whole, df, **options, _state=state)
        return state

    state, missing = dict(call.remember(learn, values)), np.isnan(values)
    pieces = spline(np.where(missing, 0.0, values), df, **options, _state=state)
    return BasisColumns.from_columns(np.where(missing, np.nan, piece) for piece in pieces.values())


def _count(name: str, value: float, least: int) -> int:
    if not (least <= value <= MAX_BASIS_COLUMNS and value == int(value)):
        raise FormulaError(
            f"{name} must be a whole number from {least} to {MAX_BASIS_COLUMNS}, not {value}"
        )
    return int(value)


BASIS_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scale": scale,
    "center": lambda call, x: scale(call, x, scale=False),
    "standardize": standardize,
    "poly": poly,
    "bs": bs,
    "ns": ns,
    "cr": partial(_regression_spline, transforms.natural_cubic_spline),
    "cc": partial(_regression_spline, transforms.cyclic_cubic_spline),
}
