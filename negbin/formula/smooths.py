"""mgcv's ``s()`` and ``te()``: from a call in a formula to the columns of a smooth.

A smooth's null space joins its predictor's design, behind the columns that have names. Its other
columns are penalised, and travel apart. Its basis is learned from the rows that are fitted.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from negbin.errors import DataError, FormulaError, NegbinError, quoted, whole_number
from negbin.formula import splines
from negbin.formula.checks import Caution
from negbin.formula.columns import Array
from negbin.formula.contrasts import all_dummies
from negbin.formula.evaluate import Evaluator
from negbin.formula.scope import is_users_function
from negbin.formula.splines import SmoothBasis, Spline
from negbin.formula.terms import FormulaPart, SmoothTerm
from negbin.matrix import Floats, Mask

# Choosing the smoothness of so many columns takes about a minute.
MAX_SMOOTH_COLUMNS = 2_000
# mgcv's k for s() of one covariate, for s() of two, and for each margin of te().
_CURVE_SIZE, _SURFACE_SIZE, _MARGIN_SIZE = 10, 30, 5
_LEAST_SIZE = {"tp": 3, "cr": 3, "cc": 4, "ps": 4}


@dataclass(frozen=True, eq=False)
class Smooth:
    """One curve or surface. A term with a factor in ``by=`` has one for each level.

    Attributes
    ----------
    level
        The position of that level among the factor's; None without a factor.
    ranges
        The least and greatest fitted value of each covariate, with shape (covariates, 2).
    kinds
        The ``bs`` of each margin.
    null_columns
        Where its null space stands in the predictor's design.
    """

    label: str
    term: SmoothTerm
    level: int | None
    basis: SmoothBasis = field(repr=False)
    ranges: Floats = field(repr=False)
    kinds: tuple[str, ...]
    null_columns: slice

    @property
    def is_slope(self) -> bool:
        """Whether it is the varying slope of a number in ``by=``."""
        return self.term.by is not None and self.level is None

    def columns(self, arrays: Mapping[str, Array], complete: Mask | bool = True) -> list[Floats]:
        """Return its null and penalised columns, and warn of `complete` rows beyond its range."""
        points, by = _points(self.term, arrays), self.multiplier(arrays)
        counted = complete & (by != 0)
        kinds = np.resize(self.kinds, len(points))
        for variable, x, (low, high), kind in zip(
            self.term.covariates, points, self.ranges, kinds, strict=True
        ):
            if kind != "cc" and (((x < low) | (x > high)) & counted).any():
                reach = f" beyond the fitted {variable.text} of {low:.6g} to {high:.6g}"
                Caution(f"{self.term.label} is extrapolated", reach).give()
        return np.split(self.basis.columns(points) * by, [self.basis.null_size])

    def multiplier(self, arrays: Mapping[str, Array]) -> Any:
        """Return what ``by=`` multiplies each row's columns by."""
        if self.term.by is None:
            return 1.0
        values = arrays[self.term.by.key]
        return values if self.level is None else values == self.level


def with_smooths_apart(part: FormulaPart, scope: Mapping[str, Any]) -> FormulaPart:
    """Move the calls of ``s()`` and ``te()`` out of the terms, unless the caller defines them."""
    ours = [name for name in part.smoothers if not is_users_function(scope.get(name))]
    if not ours:
        return part
    smooths = {v.key: SmoothTerm.from_variable(v) for v in part.variables if v.function in ours}
    for random in part.random:
        if any(variable.function in ours for variable in random.effects.variables):
            raise FormulaError(
                f"a smooth cannot stand inside a random term, as in {random.label}; write "
                "s(x, by=g) for a curve in each group, or (ns(x, 3) | g) for random curves"
            )
    for term in part.terms:
        if len(term.variables) > 1 and not term.variables.isdisjoint(smooths):
            raise FormulaError(
                f"a smooth cannot interact, as in {term.text}; write s(x, by=g) for a curve in "
                "each group, or te(x, z) for a surface"
            )
    read = (smooths[v.key].variables if v.key in smooths else [v] for v in part.variables)
    return replace(
        part,
        terms=tuple(term for term in part.terms if term.label not in smooths),
        variables=tuple(variable for variables in read for variable in variables),
        smooths=tuple(smooths[term.label] for term in part.terms if term.label in smooths),
    )


def smoothed_names(part: FormulaPart) -> list[str]:
    """Return the covariates of a part's smooths, as ``knots=`` names them."""
    return [variable.name for term in part.smooths for variable in term.covariates]


def read_knots(knots: Any, parts: Sequence[FormulaPart]) -> dict[str, Floats]:
    """Check ``knots=``, which gives numbers for some of the smooths' covariates."""
    if not isinstance(knots, Mapping):
        raise NegbinError(f"knots must be a dict such as {{'month': (0.5, 12.5)}}, not {knots!r}")
    known = [name for part in parts for name in smoothed_names(part)]
    found = {}
    for name, given in knots.items():
        if name not in known:
            remedy = f"name one of {quoted(known)}" if known else "leave out knots="
            raise NegbinError(f"knots= has {name!r}, which is in no s() or te(); {remedy}")
        try:
            found[name] = np.array(given, dtype=float)
        except (TypeError, ValueError):
            found[name] = np.empty(0)
        if found[name].ndim != 1 or len(found[name]) < 2 or not np.isfinite(found[name]).all():
            raise NegbinError(f"the knots of {name!r} must be two or more numbers, not {given!r}")
    return found


@dataclass(frozen=True)
class SmoothRows:
    """What smooths are learned from: their variables on the fitted rows, and ``knots=``."""

    evaluator: Evaluator
    arrays: Mapping[str, Array]
    levels: Mapping[str, tuple[Any, ...]]
    frequencies: Floats | None
    knots: Mapping[str, Floats]

    def learn(
        self, terms: Sequence[SmoothTerm], n_named: int
    ) -> Iterator[tuple[Smooth, list[Floats], Floats]]:
        """Yield each smooth, its columns and its covariates. The design has `n_named` columns.

        The covariates are kept only for checks and plots, so they are shares of their `ranges`, in
        single precision.
        """
        n_columns, labels = 0, set()
        for term in terms:
            try:
                kinds, sizes = self._options(term)
                n_columns += np.prod(sizes, dtype=float) * len(self._by_levels(term))
                if n_columns > MAX_SMOOTH_COLUMNS:
                    raise DataError(
                        f"the smooths have {n_columns:,.0f} columns or more, and the limit is "
                        f"{MAX_SMOOTH_COLUMNS:,}; lower k, or use fewer levels in by="
                    )
                basis, columns, points = self._basis(term, kinds, sizes)
            except NegbinError as error:
                raise type(error)(f"in {term.call.text}: {error}") from None
            if term.label in labels:
                raise FormulaError(f"the formula has {term.label} twice; keep one of them")
            labels.add(term.label)
            ranges = np.column_stack([points.min(axis=1), points.max(axis=1)])
            points = ((points - ranges[:, :1]) / np.diff(ranges)).astype(np.float32)
            for level, suffix in self._by_levels(term).items():
                null = slice(n_named, n_named := n_named + basis.null_size)
                smooth = Smooth(term.label + suffix, term, level, basis, ranges, kinds, null)
                own = [c * smooth.multiplier(self.arrays) for c in columns] if term.by else columns
                yield smooth, own, points

    def _by_levels(self, term: SmoothTerm) -> dict[int | None, str]:
        """The levels that get a smooth. As in mgcv, the first of an ordered factor gets none."""
        if term.by is None or term.by.key not in self.levels:
            return {None: ""}
        style, value = self.evaluator.style, self.evaluator.value(term.by)
        names = all_dummies(self.levels[term.by.key], style).suffixes
        return dict([*enumerate(names)][getattr(value, "ordered", False) :])

    def _options(self, term: SmoothTerm) -> tuple[tuple[str, ...], tuple[int, ...]]:
        """Return ``bs`` and ``k`` for each margin."""
        n_covariates = len(term.covariates)
        n_margins = n_covariates if term.is_tensor else 1
        is_surface = n_margins < n_covariates
        size = _MARGIN_SIZE if term.is_tensor else _SURFACE_SIZE if is_surface else _CURVE_SIZE

        def for_each_margin(name: str, default: Any) -> list[Any]:
            given = self.evaluator.constant(term.options[name]) if name in term.options else default
            values = np.ravel(np.array(given, dtype=object)).tolist()
            if len(values) not in (1, n_margins):
                raise FormulaError(f"{name} must be one value, or in te() one for each covariate")
            return list(values * (n_margins // len(values)))

        kinds, sizes = for_each_margin("bs", "cr" if term.is_tensor else "tp"), []
        for kind, k in zip(kinds, for_each_margin("k", size), strict=True):
            if not isinstance(kind, str) or kind not in _LEAST_SIZE:
                raise FormulaError(
                    f"bs={kind!r} is not supported here; use 'tp', 'cr', 'cc' or 'ps', or write "
                    "s(g, bs='re') for a random intercept"
                )
            if is_surface and (kind != "tp" or n_covariates > 2):
                raise FormulaError("s() takes one covariate, or two with bs='tp'; use te()")
            k = size if k == -1 else int(k) if isinstance(k, float) and k.is_integer() else k
            sizes.append(whole_number("k", k, _LEAST_SIZE[kind] + is_surface))
        return tuple(kinds), tuple(sizes)

    def _basis(
        self, term: SmoothTerm, kinds: Sequence[str], sizes: Sequence[int]
    ) -> tuple[SmoothBasis, list[Floats], Floats]:
        for variable in term.variables:
            is_factor = variable.key in self.levels and variable is not term.by
            if is_factor or self.arrays[variable.key].ndim > 1:
                raise FormulaError(
                    f"{variable.text} must be one column of numbers. For a factor g, write "
                    "s(x, by=g) for a curve in each group, or s(g, bs='re') for a random intercept"
                )
        by = self.arrays[term.by.key] if term.by and term.by.key not in self.levels else np.ones(1)
        if not by.any():
            raise DataError("by= is 0 in all the fitted rows; remove the term")
        points = _points(term, self.arrays)
        margins = [
            self._spline(kind, size, points[at], [term.covariates[i].name for i in at])
            for kind, size, at in zip(
                kinds, sizes, np.split(np.arange(len(points)), len(kinds)), strict=True
            )
        ]
        if term.is_tensor:
            margins = [
                spline if kind in ("cr", "cc") else spline.by_values(x.min(), x.max())
                for spline, kind, x in zip(margins, kinds, points, strict=True)
            ]
        # A number in by= that varies gives the smooth's constant a meaning of its own.
        centred = not np.ptp(by)
        return *splines.learn_basis(margins, points, self.frequencies, centred=centred), points

    def _spline(self, kind: str, size: int, points: Floats, names: Sequence[str]) -> Spline:
        given = [self.knots[name] for name in names if name in self.knots]
        if not np.ptp(points, axis=1).all():
            (name, *_) = compress(names, np.ptp(points, axis=1) == 0)
            raise DataError(f"{name} has one value in all the fitted rows; remove the term")
        if kind == "tp":
            return self._thin_plate(size, points, given, " and ".join(names))
        x, knots = points[0], np.unique(given[0]) if given else None
        if knots is not None and len(knots) not in {"cr": [size], "cc": [2, size], "ps": [2]}[kind]:
            ends, every = "the two ends of its range", f"k={size} distinct knots"
            wanted = {"cr": every, "cc": f"the two ends of its cycle, or {every}", "ps": ends}[kind]
            raise DataError(f"knots= must give {names[0]} {wanted}")
        if knots is not None and len(knots) == 2 and (x.min() < knots[0] or x.max() > knots[1]):
            raise DataError(
                f"{names[0]} goes from {x.min():g} to {x.max():g}, beyond its knots; widen them"
            )
        if kind == "ps":
            low, high = (x.min(), x.max()) if knots is None else knots
            return splines.p_spline(low, high, size)
        if knots is None or len(knots) != size:
            distinct = np.unique(x if knots is None else np.append(knots, x))
            _check_distinct(len(distinct), size, names[0])
            knots = np.quantile(distinct, np.linspace(0, 1, size))
        return splines.cubic_spline(knots) if kind == "cr" else splines.cyclic_spline(knots)

    def _thin_plate(self, size: int, points: Floats, given: list[Floats], name: str) -> Spline:
        centre = np.average(points, axis=1, weights=self.frequencies)
        if given and (len(given) < len(points) or len(given[0]) != len(given[-1])):
            raise DataError(f"knots= must give {name} the same number of values, or neither any")
        knots = splines.thin_plate_knots(np.array(given) if given else points, centre)
        _check_distinct(knots.shape[1], size, f"knots= for {name}" if given else name)
        if len(points) == 1:
            return splines.thin_plate_curves(knots[0], centre[0], size)
        if abs(np.corrcoef(knots)).min() > 1 - 1e-12:
            raise DataError(f"{name} lie on one line, so they span no surface; smooth one of them")
        return splines.thin_plate_surfaces(knots, centre, size)


def _check_distinct(n_distinct: int, size: int, name: str) -> None:
    if n_distinct < size:
        remedy = f"set k={n_distinct}, or " if n_distinct >= max(_LEAST_SIZE.values()) else ""
        raise DataError(
            f"{name} has {n_distinct} distinct values, which are too few for k={size}; "
            f"{remedy}use an ordinary term"
        )


def _points(term: SmoothTerm, arrays: Mapping[str, Array]) -> Floats:
    return np.array([arrays[variable.key] for variable in term.covariates], dtype=float)
