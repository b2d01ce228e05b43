"""A model that is ready to fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self, TypeVar, Unpack, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from negbin.conventions import STANDARD, Convention
from negbin.errors import DataError, NegbinError
from negbin.families import DISPERSION, MEAN, Family, resolve_family
from negbin.fitting import Block, Blocks, Estimate, MemoryBlocks, Stop
from negbin.fitting.likelihood import Expansion
from negbin.fitting.rows import add
from negbin.formula import (
    Factor,
    Formula,
    Frame,
    Spec,
    as_table,
    caller_scope,
    frame_from_arrays,
)
from negbin.formula.columns import is_dask
from negbin.formula.learn import distinct_names
from negbin.inference.alpha_scale import expand_in_alpha
from negbin.matrix import Floats, Mask
from negbin.model.grouping import Grouping
from negbin.model.options import (
    ArrayOptions,
    FamilyOptions,
    FitOptions,
    FormulaOptions,
    RowOptions,
    check_keywords,
    only,
)
from negbin.model.recipe import Recipe
from negbin.model.rows import NewRows, to_block
from negbin.model.solver_options import read_start, read_stop
from negbin.parallel import cached_property
from negbin.progress import counting_passes

_Result = TypeVar("_Result")


_PREFIXES = {MEAN: "", DISPERSION: "disp_"}


def _partitioned() -> Any:
    """Import the model of a Dask DataFrame, which builds on this one."""
    from negbin.model import partitioned

    return partitioned


class Model:
    """A count regression on a response and its columns. No intercept is added.

    Parameters
    ----------
    endog
        The counts.
    exog
        An array of shape (rows, columns), a data frame, or a patsy design matrix.
    **options
        `family`, `link`, `theta`, `weights`, `freq_weights`, `offset`, `exposure`, `subset` and
        `missing`, as for `negbin.fit`.

    Examples
    --------
    >>> import negbin as nb
    >>> medpar = nb.datasets.medpar().assign(const=1.0)
    >>> nb.Model(medpar["los"], medpar[["const", "hmo"]]).fit().params.round(3).to_dict()
    {'const': 2.31, 'hmo': -0.15}
    """

    row_attributes: ClassVar = ("rows", "blocks")
    """What is left behind when a fit is sent to Dask's workers."""

    def __init__(self, endog: Any, exog: Any, **options: Unpack[ArrayOptions]) -> None:
        check_keywords(options, ArrayOptions)
        if endog is None:
            raise DataError("endog is None; pass the counts")
        family = resolve_family(**only(options, FamilyOptions))
        self._read_arrays(endog, exog, family, only(options, RowOptions))

    def _read_arrays(self, endog: Any, exog: Any, family: Family, rows: RowOptions) -> None:
        self._set_up_from_arrays(frame_from_arrays(endog, exog, **rows), family)

    def _set_up_from_arrays(self, frame: Frame, family: Family) -> None:
        names, (design,) = family.formula_parts, frame.designs
        if len(names) > 1:  # Each part has the same columns, but offsets belong to the counts.
            bare = replace(design, offset=None, spec=replace(design.spec, arguments={}))
            frame = replace(frame, designs=(design, *[bare] * (len(names) - 1)))
        self._set_up(frame, names, family, STANDARD)

    @classmethod
    def from_formula(cls, formula: str, data: Any, **options: Unpack[FormulaOptions]) -> Self:
        """Make a model from a formula, with the keywords of `negbin.fit` that describe a model.

        Examples
        --------
        >>> import negbin as nb
        >>> model = nb.Model.from_formula("los ~ hmo", nb.datasets.medpar())
        >>> round(model.loglike([2.3, -0.15, 0.5]), 2)
        -4853.12
        """
        check_keywords(options, FormulaOptions)
        return cls.from_call(formula, data, options, caller_scope(), STANDARD)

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
        family = resolve_family(**only(options, FamilyOptions))
        if is_dask(data):
            kind = _partitioned().PartitionedModel
            return cast(Self, kind.of_call(formula, data, options, family, scope, convention))
        table, model = as_table(data), cls.__new__(cls)
        recipe = Recipe.of(formula, table, options)
        frame, names = recipe.build(family, table, scope, convention.style)
        model._set_up(frame, names, family, convention, recipe)
        return model

    def _set_up(
        self,
        frame: Frame,
        names: tuple[str, ...],
        family: Family,
        convention: Convention,
        recipe: Recipe | None = None,
    ) -> None:
        self.frame, self.family, self.convention, self.recipe = frame, family, convention, recipe
        self.grouping = Grouping() if recipe is None else recipe.grouping
        designs = dict(zip(names, frame.designs, strict=True))
        self.specs: dict[str, Spec] = {name: design.spec for name, design in designs.items()}
        if "exposure" in self.specs[MEAN].arguments:
            family.link.check_exposure()
        codes = self.grouping.codes(frame)
        assert frame.y is not None
        self.rows = to_block(frame.y, designs, codes, frame.weights, frame.freq_weights)
        self.blocks: Blocks = MemoryBlocks.from_rows(self.rows)

    @property
    def formula(self) -> Formula | None:
        """The parsed formula; None for a model made from arrays."""
        return None if self.recipe is None else self.recipe.formula

    @property
    def endog(self) -> Floats:
        """The counts, read-only."""
        assert self.frame.y is not None
        return np.broadcast_to(self.frame.y, self.frame.y.shape)

    @property
    def exog(self) -> Floats:
        """The design matrix of the mean, read-only."""
        matrix = self.rows.matrices[MEAN].to_numpy()
        return np.broadcast_to(matrix, matrix.shape)

    @property
    def endog_names(self) -> str | None:
        """The name of the response."""
        return self.frame.response

    @property
    def exog_names(self) -> list[str]:
        """The names of the coefficients."""
        prefixes = {name: self.prefix(name) for name in self.specs}
        names = [prefixes[key] + name for key, spec in self.specs.items() for name in spec.names]
        return list(distinct_names(names))

    def prefix(self, predictor: str) -> str:
        """Return what stands before the names of a predictor's coefficients and terms."""
        return _PREFIXES.get(predictor, f"{predictor}_")

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Where each predictor's coefficients stand among `exog_names`."""
        edges = accumulate((len(spec.names) for spec in self.specs.values()), initial=0)
        return {name: slice(*pair) for name, pair in zip(self.specs, pairwise(edges), strict=True)}

    def loglike(self, params: ArrayLike) -> float:
        """Return the log-likelihood at the coefficients, followed by alpha if it is estimated."""
        return float(self._expand(params).loglik)

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of `loglike`."""
        return self._expand(params).score

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the second derivatives of `loglike`."""
        return -self._expand(params).information

    def _expand(self, params: ArrayLike) -> Expansion:
        if self.grouping.sources:
            raise NegbinError(
                f"under {self.grouping.label} the likelihood depends on more than the coefficients "
                "and alpha; fit the model, and read llf or conf_int(method='profile')"
            )
        return expand_in_alpha(self.family, self.blocks, params)

    def fit(self, **options: Unpack[FitOptions]) -> Any:
        """Fit the model, with the keywords of `negbin.fit` for the solver and the covariance."""
        from negbin.inference.covariance_options import choose_covariance
        from negbin.inference.fitted import Fitted
        from negbin.results import reported

        check_keywords(options, FitOptions)
        choice = choose_covariance(self, options)
        stop = read_stop(options.get("maxiter", Stop.maxiter), options.get("tol", Stop.tol))
        start = options.get("start")
        if start is not None:
            takes_alpha = self.family.estimates_theta and DISPERSION not in self.specs
            start = read_start(start, self.exog_names, self.slices, takes_alpha=takes_alpha)
        return reported(Fitted(self, self.estimate(stop, start), choice))

    def estimate(self, stop: Stop, start: Mapping[str, Floats] | None = None) -> Estimate:
        """Find the maximum, without labels or warnings."""
        with counting_passes("fitting"):
            return self.grouping.estimate(self, stop, start)

    def updated(self, change: str, scope: Mapping[str, Any], *, same_rows: bool = False) -> Self:
        """Return the model whose formula is changed as by ``". ~ . - x"``."""
        if self.recipe is None:
            raise NegbinError("this model was made from arrays; use a formula to change its terms")
        formula = self.recipe.formula.update(change)
        quadrature = self.recipe.quadrature if formula.groups else None
        recipe = replace(self.recipe, formula=formula, quadrature=quadrature)
        rows = recipe.rows | {"subset": self.frame.rows} if same_rows else recipe.rows
        frame, names = replace(recipe, rows=rows).build(
            self.family, self.frame.table, {**scope, **self.frame.scope}, self.convention.style
        )
        if same_rows:
            recipe.refuse_lost_rows(frame.n_dropped)
            frame = replace(frame, dropped_rows=self.frame.dropped_rows)
        model = type(self).__new__(type(self))
        model._set_up(frame, names, self.family, self.convention, recipe)
        return model

    def grouped_blocks(self, groupings: Mapping[str, object]) -> Blocks:
        """Return the rows with the integer codes of each grouping among their extras."""
        codes = {key: self.factor(source, key).codes for key, source in groupings.items()}
        return MemoryBlocks.from_rows(replace(self.rows, extras={**self.rows.extras, **codes}))

    def factor(self, source: object, name: str) -> Factor:
        """Return a grouping of the fitted rows, which the frame may have read already."""
        known = {} if self.recipe is None else {**self.recipe.groupings, **self.grouping.keyed}
        for key, given in known.items():
            if given is source:
                return self.frame.groupings[key]
        return self.frame.grouping(source, name)

    def covariance_options(self, options: Any) -> Any:
        """Fill in this model's default covariance, and refuse one that it cannot have."""
        return self.grouping.covariance_options(self, options)

    def new_rows(
        self,
        data: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        typical_group: bool = False,
    ) -> NewRows:
        """Encode rows with the fit's levels, centres and knots; by default, the fitted rows.

        Rows of the `typical_group` need no columns that name their groups.
        """
        if is_dask(data):
            options = {"offset": offset, "exposure": exposure, "typical_group": typical_group}
            return cast(NewRows, _partitioned().lazy_new_rows(self, data, options))
        if data is None:
            if offset is None and exposure is None and not typical_group:
                return NewRows(self.blocks, self.frame.index)
            self.refuse_changed_data()
            data = self.frame.table.take(self.frame.rows)
            offset = self.frame.offset if offset is None else offset
            exposure = self.frame.exposure if exposure is None else exposure
        if exposure is not None:
            self.family.link.check_exposure()
        table = self.specs[MEAN].table_of(data)
        arguments = {MEAN: {"offset": offset, "exposure": exposure}}
        encoded = {n: spec.encode(table, **arguments.get(n, {})) for n, spec in self.specs.items()}
        codes, ungrouped = self.grouping.typical_codes(table.n_rows), None
        if not typical_group:
            codes, ungrouped = self.grouping.new_codes(self.frame, table)
        gaps = [gap for _, gap in (*encoded.values(), (codes, ungrouped)) if gap is not None]
        designs = {name: design for name, (design, _) in encoded.items()}
        block = to_block(np.zeros(table.n_rows), designs, codes)
        missing = reduce(np.logical_or, gaps) if gaps else None
        return NewRows(MemoryBlocks.from_rows(block), table.index, missing)

    def by_row(self, values: Callable[[Block], Floats]) -> pd.Series[float]:
        """Compute a value for each fitted row, on the data's index."""
        column: pd.Series[float] = self.new_rows().by_row(values)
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
        self.refuse_changed_data()
        return function(self.frame, self.rows)

    def refuse_changed_data(self) -> None:
        """Check that the table still gives the fitted values. Call it before `updated`."""
        if self.recipe is not None:
            self.recipe.refuse_changed_data(self.family, self.frame, self.convention.style)

    def labels_where(self, chosen: Callable[[Block], Mask]) -> list[Any]:
        """Return the labels of some of the fitted rows."""
        with np.errstate(all="ignore"):
            return list(self.frame.index[self.blocks.map(chosen)].tolist())
