"""Where a formula, data and a family meet: a design for each predictor, and a source of rows.

- `options` reads the arguments of a call, and `grouping` its absorbed factors and random terms;
- `source` holds the fitted rows in memory, and `rows` any that are to be predicted;
- `dask_source` does both for a Dask DataFrame. `dask_learning` learns its designs, and
  `partitions` runs functions on it. Dask is imported only where its DataFrame is already at hand.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from negbin.errors import NegbinError
from negbin.families import DISPERSION, MEAN, Family
from negbin.families.arrays import from_tensor, is_dask
from negbin.fitting import Block, Blocks, Estimate, MemoryBlocks, Stop, add, estimate
from negbin.formula import PYTHON_STYLE, R_STYLE, Factor, Formula, Frame, Style, as_table
from negbin.formula.coding import distinct_names
from negbin.formula.columns import positions_of
from negbin.matrix import Floats
from negbin.model.dask_source import DaskSource, LazyRows
from negbin.model.grouping import NO_EFFECTS
from negbin.model.options import Recipe, described, read_family
from negbin.model.partitions import Partitions
from negbin.model.rows import MemoryRows, NewRows
from negbin.model.source import MemorySource, Source, to_block
from negbin.parallel import cached_property
from negbin.progress import counting_passes

_Result = TypeVar("_Result")
_PREFIXES = {MEAN: "", DISPERSION: "disp_"}


@dataclass(frozen=True)
class Convention:
    """All that differs between `fit` and `glm_nb`.

    Attributes
    ----------
    style
        How columns are named and factors are coded.
    information
        The information matrix behind the standard errors, unless another is asked for.
    refit_theta
        Whether tests and profile intervals estimate theta afresh, unless told otherwise.
    bic_counts_weightless
        Whether BIC counts the rows of weight zero, which `nobs` does not.
    unit_exposure
        Whether marginal means are rates for one unit of exposure, unless told otherwise.
    prints_as_r
        Whether a summary is laid out as R's is.
    holds_level
        Whether the defaults are those that hold their level, where these are not R's.
    """

    style: Style
    information: str
    refit_theta: bool
    bic_counts_weightless: bool
    unit_exposure: bool
    prints_as_r: bool
    holds_level: bool


STANDARD = Convention(
    PYTHON_STYLE,
    "observed",
    refit_theta=True,
    bic_counts_weightless=False,
    unit_exposure=True,
    prints_as_r=False,
    holds_level=True,
)
R = Convention(
    R_STYLE,
    "expected",
    refit_theta=False,
    bic_counts_weightless=True,
    unit_exposure=False,
    prints_as_r=True,
    holds_level=False,
)


class Regression:
    """All of `negbin.Model` that a fit's statistics read. That class adds the ways to fit it."""

    def __init__(self, family: Family, convention: Convention, source: Source) -> None:
        self.family, self.convention, self.source = family, convention, source
        self.specs, self.groups = source.specs, source.groups
        self.grouping = NO_EFFECTS if source.recipe is None else source.recipe.grouping
        if any(spec.smooths for spec in self.specs.values()):
            self.grouping = self.grouping.with_smooths(self.specs)
            self.grouping.check(family)
        if "exposure" in self.specs[MEAN].arguments:
            family.link.check_exposure()

    @classmethod
    def from_source(cls, family: Family, convention: Convention, source: Source) -> Self:
        """Make a model of rows that are already encoded."""
        model = cls.__new__(cls)  # The constructor of `negbin.Model` takes arrays.
        Regression.__init__(model, family, convention, source)
        return model

    @classmethod
    def from_call(
        cls,
        formula: str,
        data: Any,
        options: Mapping[str, Any],
        scope: Mapping[str, Any],
        convention: Convention,
    ) -> Self:
        """Make the model of a call to any of the fitting functions."""
        family = read_family(options)
        partitions = Partitions.from_frame(data) if is_dask(data) else None
        table = as_table(data) if partitions is None else partitions.blank()
        style, holds_level = convention.style, convention.holds_level
        recipe = Recipe.from_call(formula, table, family, style, options, holds_level=holds_level)
        if partitions is not None:
            return cls.from_source(family, convention, DaskSource(partitions, recipe, scope))
        source = MemorySource(recipe.build(table, scope), recipe.predictors, recipe)
        return cls.from_source(family, convention, source)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"row_arguments": self.row_arguments}  # The source then forgets them.

    @property
    def recipe(self) -> Recipe | None:
        """What the model was made from, unless that was arrays."""
        return self.source.recipe

    @property
    def blocks(self) -> Blocks:
        """The fitted rows, for passes over them."""
        return self.source.blocks

    @property
    def frame(self) -> Frame:
        """The fitted rows with the data that they came from, if they are in memory."""
        return self.source.in_memory("this").frame

    @property
    def rows(self) -> Block:
        """The fitted rows as one block, if they are in memory."""
        return self.source.in_memory("this").rows

    @property
    def formula(self) -> Formula | None:
        """The parsed formula; None for a model made from arrays."""
        return None if self.recipe is None else self.recipe.formula

    @cached_property
    def row_arguments(self) -> dict[str, str]:
        """The exposure, offset, weights and subset, as a summary names them."""
        return described(self.recipe.rows if self.recipe else {})

    @property
    def endog(self) -> Floats:
        """The counts, read-only."""
        counts = self.source.in_memory("endog").rows.y[0]
        return np.broadcast_to(counts, counts.shape)

    @property
    def exog(self) -> Floats:
        """The design matrix of the mean, read-only."""
        matrix = self.source.in_memory("exog, the design matrix,").rows.matrices[MEAN].to_numpy()
        return np.broadcast_to(matrix, matrix.shape)

    @property
    def endog_names(self) -> str | None:
        """The name of the response."""
        return self.source.response

    @property
    def exog_names(self) -> list[str]:
        """The names of the coefficients."""
        prefixes = {name: self.prefix(name) for name in self.specs}
        names = [prefixes[key] + name for key, spec in self.specs.items() for name in spec.names]
        return list(distinct_names(names))

    def has_intercept(self, predictor: str = MEAN) -> bool:
        """Whether a predictor has a constant column, or absorbed effects in its place."""
        is_absorbed = predictor == MEAN and self.grouping.absorbs_intercept
        return is_absorbed or self.specs[predictor].constant is not None

    def prefix(self, predictor: str) -> str:
        """Return what stands before the names of a predictor's coefficients and terms."""
        return _PREFIXES.get(predictor, f"{predictor}_")

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Where each predictor's coefficients stand among `exog_names`."""
        edges = accumulate((len(spec.names) for spec in self.specs.values()), initial=0)
        return {name: slice(*pair) for name, pair in zip(self.specs, pairwise(edges), strict=True)}

    def estimate(self, stop: Stop, start: Any = None) -> Estimate:
        """Find the maximum, without labels or warnings."""
        terms = None if self.grouping.is_plain else self.grouping.terms(self.frame)
        start = None if start is None else self._read_start(start)
        with counting_passes("fitting"):
            return estimate(self.family, self.blocks, stop, start, terms)

    def _read_start(self, start: Any) -> dict[str, Floats]:
        """Split starting coefficients among the predictors. Alpha may follow them."""
        names = self.exog_names
        takes_alpha = self.family.estimates_theta and DISPERSION not in self.specs
        if isinstance(start, pd.Series) and set(start.index) == set(names):
            start = start[names]
        values = np.asarray(pd.to_numeric(np.ravel(from_tensor(start)), errors="coerce"), float)
        if len(values) - len(names) not in (0, takes_alpha) or not np.isfinite(values).all():
            raise NegbinError(
                f"start must be a finite number for each of the {len(names)} coefficients"
                + (", and may end with alpha" if takes_alpha else "")
            )
        parts = {name: values[part] for name, part in self.slices.items()}
        for alpha in values[len(names) :]:
            if not alpha > 0:
                raise NegbinError(f"alpha, the last value of start, must be positive, not {alpha}")
            parts[DISPERSION] = -np.log([alpha])
        return parts

    def updated(self, change: str, scope: Mapping[str, Any], *, same_rows: bool = False) -> Self:
        """Return the model whose formula is changed as by ``". ~ . - x"``."""
        if self.recipe is None:
            raise NegbinError("this model was made from arrays; use a formula to change its terms")
        return self._with(
            self.source.rebuilt(self.recipe.changed(change), scope, same_rows=same_rows)
        )

    def with_data(self, data: Any) -> Self:
        """Return the same model, able to read any column of the table that it was fitted to."""
        return self._with(self.source.with_data(data))

    def _with(self, source: Source) -> Self:
        model = self.from_source(self.family, self.convention, source)
        vars(model)["row_arguments"] = self.row_arguments
        return model

    def factor(self, source: object, name: str) -> Factor:
        """Return a grouping of the fitted rows, if they are in memory."""
        return self.source.in_memory(f"{name}=").factor(source, name)

    def new_rows(self, data: Any = None, **changes: Any) -> NewRows:
        """Encode rows with the fit's levels, centres and knots; by default, the fitted rows.

        The `changes` are keywords of `encode`.
        """
        changes = {
            key: value for key, value in changes.items() if value is not None and value is not False
        }
        if data is None:
            return self.source.fitted_rows(self.encode, changes)
        if is_dask(data):
            specs, groups = list(self.specs.values()), self.grouping.sources
            specs += [term.effects for spec in specs for term in spec.random]
            return LazyRows.from_frame(
                data, self.encode, specs, groups, changes, self.source.specimen
            )
        return self.encode(data, **changes)

    def encode(
        self,
        data: Any,
        *,
        offset: Any = None,
        exposure: Any = None,
        unseen: str = "raise",
        groups: str = "fitted",
        typical_group: bool = False,
    ) -> NewRows:
        """Encode a table in memory. Rows of the `typical_group` need not name their groups."""
        if exposure is not None:
            self.family.link.check_exposure()
        table = self.specs[MEAN].table_of(data)
        arguments = {MEAN: {"offset": offset, "exposure": exposure}}
        encoded = {
            n: spec.encode(table, unseen=unseen, **arguments.get(n, {}))
            for n, spec in self.specs.items()
        }
        found = self.grouping.new_rows(
            self.specs, self._positions, table, unseen, groups=groups, typical=typical_group
        )
        terms = list(found)
        gaps = [gap for _, gap in (*encoded.values(), *terms) if gap is not None]
        designs = {name: design for name, (design, _) in encoded.items()}
        block = to_block(np.zeros(table.n_rows), designs, tuple(rows for rows, _ in terms))
        missing = reduce(np.logical_or, gaps) if gaps else None
        return MemoryRows(MemoryBlocks.from_rows(block), missing, table.index)

    @cached_property
    def _positions(self) -> dict[str, dict[object, int]]:
        return {key: positions_of(levels.tolist()) for key, levels in self.groups.items()}

    def by_row(
        self, values: Callable[[Block], Floats], *, is_random: bool = False
    ) -> pd.Series[float]:
        """Compute a value for each fitted row, on the data's index."""
        column: pd.Series[float] = self.new_rows().by_row(values, is_random=is_random)
        return column

    def reduce_frames(
        self,
        function: Callable[[Frame, Block], _Result],
        combine: Callable[[_Result, _Result], _Result] = add,
        **read: Any,
    ) -> _Result:
        """Combine `function` of each part of the fitted rows, given with the data it came from.

        Pass each argument that the function will `read` from the data: Dask reads only those.
        """
        return self.source.reduce_frames(function, combine, read)
