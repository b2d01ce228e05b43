"""What a formula model is made from, kept so that it can be made again with other terms."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np

from negbin.conventions import Convention
from negbin.errors import DataError, FormulaError, NegbinError
from negbin.families import DISPERSION, Family
from negbin.formula import DataTable, Formula, Frame, Style, build_frame, parse, read_absorb
from negbin.formula.smooths import smoothed_names, with_smooths_apart
from negbin.formula.terms import FormulaPart
from negbin.model.grouping import Grouping
from negbin.model.options import RowOptions, copied, only, unit_groupings
from negbin.parallel import cached_property


@dataclass(frozen=True)
class Recipe:
    """A formula, and the arguments that go with it."""

    formula: Formula
    family: Family
    style: Style
    dispersion: str | None
    rows: RowOptions
    groupings: Mapping[str, object]
    absorbed: tuple[str, ...] = ()
    quadrature: int | None = None
    method: str | None = None
    holds_level: bool = False
    knots: Mapping[str, Any] | None = None

    @classmethod
    def from_call(
        cls,
        formula: str,
        table: DataTable,
        family: Family,
        convention: Convention,
        options: Mapping[str, Any],
    ) -> Recipe:
        """Read the formula and the keywords of a call."""
        absorbed = () if options.get("absorb") is None else read_absorb(options["absorb"], table)
        return cls(
            parse(formula).expand(table, groups=absorbed),
            family,
            convention.style,
            options.get("dispersion"),
            copied(only(options, RowOptions)),
            unit_groupings(options),
            absorbed,
            options.get("quadrature"),
            options.get("method"),
            convention.holds_level,
            deepcopy(options["knots"]) if "knots" in options else None,
        )

    @cached_property
    def grouping(self) -> Grouping:
        """The absorbed factors and the random terms."""
        parts = dict(zip(self.family.formula_parts, self.formula.parts, strict=False))
        if self.dispersion is not None:
            parts[DISPERSION] = parse(self.dispersion).parts[0]
        random = tuple((name, term) for name, part in parts.items() for term in part.random)
        method = self.method
        if self.absorbed and not random and not _smoothed_names(parts.values()):
            method = method or ("modified" if self.holds_level else None)
            # Poisson's slopes have no bias, and NB2's none of the first order, given theta.
            is_unbiased = self.family.has_expected_information and not self.family.estimates_theta
            method = "ml" if method == "modified" and is_unbiased else method
        return Grouping(self.absorbed, random, method, self.quadrature)

    @property
    def predictors(self) -> tuple[str, ...]:
        """The predictor that each design of the frame belongs to."""
        parts = self.family.formula_parts
        return parts if self.dispersion is None else (*parts, DISPERSION)

    def changed(self, change: str) -> Recipe:
        """Return the recipe whose formula is changed as by ``". ~ . - x"``."""
        formula = self.formula.update(change)
        recipe = replace(
            self, formula=formula, quadrature=self.quadrature if formula.random else None
        )
        if not self.knots:
            return recipe
        parts = [*formula.parts, *parse(self.dispersion or "~ 1").parts]
        kept = _smoothed_names(parts)
        return replace(recipe, knots={k: v for k, v in self.knots.items() if k in kept})

    @property
    def has_arrays(self) -> bool:
        """Whether an argument was given as values, and so cannot be read from another table."""
        given = (*self.rows.values(), *self.groupings.values())
        return any(map(_is_array, given))

    def on_rows_of(self, frame: Frame) -> Recipe:
        """Return the recipe with the values of its arguments for a frame's kept rows alone."""
        kept = {role: getattr(frame, role, None) for role in self.rows}
        kept["subset"] = np.arange(frame.n_rows)
        rows: Any = {
            role: kept[role] if _is_array(given) else given for role, given in self.rows.items()
        }
        groupings = {
            key: frame.groupings[key].codes if _is_array(given) else given
            for key, given in self.groupings.items()
        }
        return replace(self, rows=rows, groupings=groupings)

    def with_subset(self, subset: object) -> Recipe:
        """Return the recipe for other rows of the same table."""
        return replace(self, rows=self.rows | {"subset": subset})

    def build(
        self, table: DataTable, scope: Mapping[str, Any], builder: Callable[..., Any] = build_frame
    ) -> Any:
        """Return the frame that `builder` makes of a table."""
        formula = self._with_every_part()
        self.grouping.check(self.family)
        extra_parts = []
        if self.dispersion is not None:
            if not self.family.estimates_theta:
                raise NegbinError(
                    "dispersion= models theta, which this family does not estimate; "
                    "leave out dispersion=, or theta="
                )
            extra_parts = [parse(self.dispersion)]
        frame = builder(
            formula,
            table,
            scope=scope,
            style=self.style,
            extra_parts=extra_parts,
            groupings={**self.groupings, **self.grouping.keyed},
            absorbed=tuple(self.grouping.keyed),
            log_link=not self.family.link.is_bounded,
            knots=self.knots,
            **self.rows,
        )
        frame = self.grouping.prepare(frame)
        return self.grouping.with_unit_weights(frame) if self.holds_level else frame

    def refuse_lost_rows(self, n_lost: int) -> None:
        """Refuse a formula that cannot use all the rows of the fit that it is compared with."""
        if n_lost:
            raise DataError(
                f"{self.formula} has missing values in {n_lost} of the fitted rows, so the fits "
                "cannot be compared; drop those rows and fit again"
            )

    def _with_every_part(self) -> Formula:
        formula, wanted = self.formula, len(self.family.formula_parts)
        if formula.response is None:
            raise FormulaError(f"{formula.text!r} has no response; write it as 'y ~ x'")
        if len(formula.parts) > wanted:
            raise FormulaError(
                f"{formula.text!r} has {len(formula.parts)} parts split by '|', but this model "
                f"takes {wanted}; for a zero part use nb.zeroinfl or nb.hurdle, for fixed "
                "effects absorb=, and for a logical 'or' write I(a | b)"
            )
        parts = formula.with_parts(wanted).parts
        if self.grouping.absorbs_intercept:  # Factors are then coded as they are beside one.
            parts = (replace(parts[0], intercept=True), *parts[1:])
        return replace(formula, parts=parts)


def _smoothed_names(parts: Iterable[FormulaPart]) -> set[str]:
    return {name for part in parts for name in smoothed_names(with_smooths_apart(part, {}))}


def _is_array(argument: object) -> bool:
    return not isinstance(argument, str | Number | None)
