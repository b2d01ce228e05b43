"""What a formula model is made from, kept so that it can be made again with other terms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from negbin.errors import DataError, FormulaError, NegbinError
from negbin.families import DISPERSION, Family
from negbin.formula import Formula, Frame, Style, Table, build_frame, parse
from negbin.formula.cautions import holding_cautions
from negbin.model.grouping import Grouping, grouping_of, read_absorb
from negbin.model.options import RowOptions, cluster_groupings, copied, only
from negbin.parallel import cached_property


@dataclass(frozen=True)
class Recipe:
    """A formula, and the arguments that go with it."""

    formula: Formula
    dispersion: str | None
    rows: RowOptions
    groupings: Mapping[str, object]
    absorbed: tuple[str, ...] = ()
    quadrature: int | None = None

    @classmethod
    def of(cls, formula: str, table: Table, options: Mapping[str, Any]) -> Recipe:
        """Read the formula and the keywords of a call."""
        absorbed = read_absorb(options.get("absorb"), table)
        return cls(
            parse(formula).expand(table, groups=absorbed),
            options.get("dispersion"),
            copied(only(options, RowOptions)),
            cluster_groupings(options.get("cluster")),
            absorbed,
            options.get("quadrature"),
        )

    @cached_property
    def grouping(self) -> Grouping:
        """The absorbed effects or the random intercept, if there is either."""
        return grouping_of(self.formula, self.absorbed, self.quadrature)

    def build(
        self,
        family: Family,
        table: Table,
        scope: Mapping[str, Any],
        style: Style,
        builder: Callable[..., Any] = build_frame,
    ) -> tuple[Frame, tuple[str, ...]]:
        """Return the frame, and the predictor that each of its designs belongs to."""
        formula, names = self._with_every_part(family), family.formula_parts
        self.grouping.check(family)
        extra_parts = []
        if self.dispersion is not None:
            if not family.estimates_theta:
                raise NegbinError(
                    "dispersion= models theta, which this family does not estimate; "
                    "leave out dispersion=, or theta="
                )
            extra_parts, names = [parse(self.dispersion)], (*names, DISPERSION)
        frame = builder(
            formula,
            table,
            scope=scope,
            style=style,
            extra_parts=extra_parts,
            groupings={**self.groupings, **self.grouping.keyed},
            **self.rows,
        )
        return self.grouping.prepare(frame), names

    def refuse_changed_data(self, family: Family, frame: Frame, style: Style) -> None:
        """Refuse to read a frame's table again, if the caller has since written to it.

        The table shares the caller's memory, since a copy would double what a fit needs.
        """
        again = replace(self, rows=self.rows | {"subset": frame.rows})
        try:
            with holding_cautions():
                if again.build(family, frame.table, frame.scope, style)[0].has_values_of(frame):
                    return
        except DataError:
            pass
        raise DataError(
            "the data no longer give the values that were fitted, and this method reads them "
            "again; refit, and pass a copy of any data that you will change in place"
        )

    def refuse_lost_rows(self, n_lost: int) -> None:
        """Refuse a formula that cannot use all the rows of the fit that it is compared with."""
        if n_lost:
            raise DataError(
                f"{self.formula} has missing values in {n_lost} of the fitted rows, so the fits "
                "cannot be compared; drop those rows and fit again"
            )

    def _with_every_part(self, family: Family) -> Formula:
        formula, wanted = self.formula, len(family.formula_parts)
        if formula.response is None:
            raise FormulaError(f"{formula.text!r} has no response; write it as 'y ~ x'")
        if len(formula.parts) > wanted:
            raise FormulaError(
                f"{formula.text!r} has {len(formula.parts)} parts split by '|', but this model "
                f"takes {wanted}; for a zero part use nb.zeroinfl or nb.hurdle, for fixed "
                "effects absorb=, and for a logical 'or' write I(a | b)"
            )
        parts = (formula.parts * wanted)[:wanted]
        if self.grouping.absorbs_intercept:  # Factors are then coded as they are beside one.
            parts = (replace(parts[0], intercept=True), *parts[1:])
        return replace(formula, parts=parts)
