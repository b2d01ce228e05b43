"""A fit's marginal effects and marginal means."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataWarning, NegbinError, one_of, warn
from negbin.fitting import Block
from negbin.parallel import cached_property
from negbin.prediction import estimable
from negbin.prediction.covariates import Covariate, distinct_names, merged, survey, variable_names
from negbin.prediction.delta import Uncertain
from negbin.prediction.grid import Grid, Setting, typical
from negbin.prediction.margins import METHODS, Change, Margins, Sums
from negbin.prediction.means import CellMeans
from negbin.results.fitted import Fitted
from negbin.results.marginal import MarginalEffects, MarginalMeans


class Effects(Fitted):
    """The methods of `Results` that describe the effect of a variable on the mean."""

    def get_margeff(
        self,
        at: str | Mapping[str, Any] = "overall",
        method: str = "dydx",
        *,
        variables: str | Sequence[str] | None = None,
        dummy: bool = True,
        weights: Any = None,
    ) -> MarginalEffects:
        """Return the effect of each variable on the mean, through every term that reads it.

        A number has a slope. A factor has a difference from its first level to each other one.

        Parameters
        ----------
        at
            ``"overall"`` averages over the fitted rows, and a dict does so with some variables
            set to its values. ``"mean"`` takes numbers at their means and factors in their shares.
        method
            ``"dydx"``; ``"eydx"`` for the effect on log(mean); ``"dyex"`` and ``"eyex"`` for
            slopes in log(x). Differences between levels are the same with ``dx`` and ``ex``.
        variables
            Those to report; by default, all but those that only an ``offset()`` term reads.
        dummy
            Whether a number that is always 0 or 1 has the difference between those, not a slope.
        weights
            A column or an array to weight the average by. Frequency weights always count.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("Days ~ Eth * Sex", nb.datasets.quine())
        >>> fit.get_margeff().margeff.round(2).to_dict()
        {'Eth[N - A]': -9.06, 'Sex[M - F]': 2.78}
        """
        names = variable_names(self.model.specs)
        if variables is not None:
            offsets = (name for spec in self.model.specs.values() for name in spec.reads)
            names = distinct_names("variables", variables, dict.fromkeys([*names, *offsets]))
        if not names:
            raise NegbinError("there is no variable to take the effect of; add one to the model")
        changes = [self._change(name, dummy=dummy) for name in names]
        method = one_of("method", method, METHODS)
        fit = self._uncertain
        margins = Margins(fit.estimate, self.model.specs, self._covariates, changes, method)
        with np.errstate(all="ignore"):
            sums = self._sum_effects(margins, at, weights)
            return _labelled_effects(margins, sums, fit)

    def emmeans(
        self,
        variables: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        weights: str = "equal",
        offset: float | None = None,
        exposure: float | None = None,
    ) -> MarginalMeans:
        """Return estimated marginal means, as R's ``emmeans(fit, ..., type = "response")``.

        The linear predictor is averaged over the levels of the other factors, with numbers at
        their means. A number that has only two values is treated as a factor.

        Parameters
        ----------
        variables
            Those whose combinations get a mean.
        by
            Further variables, within whose combinations `pairs` compares.
        at
            A value, or several, for any variable, in place of its mean or of all its levels.
        weights
            ``"equal"`` averages levels alike, and ``"outer"`` by their shares in the data.
        offset, exposure
            A number in place of the whole of the fit's offset: ``exposure=1`` gives rates for a
            unit. By default, what the offset is made from stands at its mean.

        Examples
        --------
        >>> import negbin as nb
        >>> means = nb.fit("Days ~ Eth + Age", nb.datasets.quine()).emmeans("Eth")
        >>> means.summary_frame().round(2)
              rate    se  ci_lower  ci_upper
        Eth
        A    21.15  2.45     16.86     26.54
        N    12.07  1.30      9.77     14.91
        >>> means.pairs()[["ratio", "se", "pvalue"]].round(4)
                   ratio      se  pvalue
        contrast
        A / N     1.7526  0.2782  0.0004
        """
        known = variable_names(self.model.specs)
        compared, within = (
            distinct_names("variables", variables, known),
            distinct_names("by", by, known),
        )
        if not compared or set(compared) & set(within):
            raise NegbinError("name one or more variables to compare, and none of those in by=")
        balanced = one_of("weights", weights, ("equal", "outer")) == "equal"
        grid = self._grid(at, offset, exposure, balanced=balanced)
        focal = {name: self._values_of(name, grid, at) for name in (*compared, *within)}
        with np.errstate(all="ignore"):
            cells = CellMeans.of(self._uncertain, grid.cells(focal))
        return MarginalMeans(cells, focal, len(compared))

    @property
    def _uncertain(self) -> Uncertain:
        return Uncertain.of(self.estimate, self._covariance, self.cov_choice)

    @cached_property
    def _covariates(self) -> dict[str, Covariate]:
        return self.model.reduce_frames(partial(survey, self.model.specs), merged)

    def _change(self, name: str, *, dummy: bool) -> Change:
        covariate = self._covariates[name]
        return Change(name, (0, 1) if dummy and covariate.is_dummy else covariate.levels)

    def _sum_effects(self, margins: Margins, at: str | Mapping[str, Any], weights: Any) -> Sums:
        if not isinstance(at, Mapping) and one_of("at", at, ("overall", "mean")) == "mean":
            if weights is not None:
                raise NegbinError("weights= is for an average over the rows; use at='overall'")
            return margins.at_typical_row(self._grid(None, None, None, balanced=False))
        settings = self._read_at(at if isinstance(at, Mapping) else None)
        if several := [name for name, values in settings.items() if len(values) > 1]:
            raise NegbinError(f"at= takes one value for {several[0]!r}; make a call for each")
        fixed = {name: values[0] for name, values in settings.items()}
        over_rows = partial(margins.over_rows, fixed, weights)
        sums = Sums(*self.model.reduce_frames(over_rows, weights=weights))
        if not sums.weight.all():
            raise NegbinError("every one of the weights is zero, so there is nothing to average")
        return sums

    def _values_of(self, name: str, grid: Grid, at: Mapping[str, Any] | None) -> Sequence[Any]:
        """Return the values at which a variable tells cells apart."""
        if name in (at or {}):
            return grid.settings[name].values
        return typical(self._covariates[name], balanced=True).values

    def _grid(
        self,
        at: Mapping[str, Any] | None,
        offset: float | None,
        exposure: float | None,
        *,
        balanced: bool,
    ) -> Grid:
        terms = variable_names(self.model.specs)
        settings = {
            name: typical(covariate, balanced=balanced and name in terms)
            for name, covariate in self._covariates.items()
        }
        settings |= {name: Setting.equal(values) for name, values in self._read_at(at).items()}

        def encode(columns: Any, **arguments: Any) -> Block:
            rows = self.model.new_rows(columns, typical_group=True, **arguments)
            if rows.missing is not None:
                raise NegbinError(
                    "a term has no value at some point of the grid, as log(x) has none below "
                    "zero; choose other values with at="
                )
            return rows.blocks.collect("a reference grid")

        total = self._whole_offset(offset, exposure)
        return Grid(self.model.specs, self._covariates, encode, settings, total)

    def _read_at(self, at: Mapping[str, Any] | None) -> dict[str, list[Any]]:
        if not isinstance(at, Mapping | None):
            raise NegbinError(f"at must be a dict such as {{'age': 40}}, not {at!r}")
        settings = {}
        known = [name for spec in self.model.specs.values() for name in spec.reads]
        for name in distinct_names("at", at, known):
            given = (at or {})[name]
            values = list(given) if pd.api.types.is_list_like(given) else [given]
            if not values or pd.isna(pd.Series(values, dtype=object)).any():
                raise NegbinError(f"at= has no value, or a missing one, for {name!r}")
            settings[name] = list(dict.fromkeys(values))
        return settings

    def _whole_offset(self, offset: float | None, exposure: float | None) -> float | None:
        if offset is not None and not (isinstance(offset, Real) and math.isfinite(offset)):
            raise NegbinError(f"offset must be one finite number here, not {offset!r}")
        if exposure is None:
            return offset
        if not (isinstance(exposure, Real) and 0 < exposure < math.inf):
            raise NegbinError(f"exposure must be one positive number here, not {exposure!r}")
        self.family.link.check_exposure()
        return (offset or 0.0) + math.log(exposure)


def _labelled_effects(margins: Margins, sums: Sums, fit: Uncertain) -> MarginalEffects:
    """Name the effects, and blank with a warning those that the model does not define."""
    names = np.array([change.name for change in margins.changes for _ in change.labels], object)
    labels = [label for change in margins.changes for label in change.labels]
    effects = sums.averages
    covariance = fit.covariance_of(effects)
    errors = np.sqrt(covariance.diagonal())
    jumps = sums.jumps(errors) | np.array([margins.is_stepwise(name) for name in names])
    is_blank = jumps | ((sums.doubtful > 0) & (errors == 0)) | ~np.isfinite(effects.value)
    if margins.is_relative:
        is_blank |= estimable.plateau_limits(fit.estimate, effects.gradient) != 0
    for flagged, fault in (
        (jumps, "The mean jumps with {}, which so has no slope; make the steps a column."),
        (
            is_blank & ~jumps,
            "The fit gives {} no finite effect: a coefficient is aliased or separated, or a term "
            "has no value, or a mean is negative, where the variable is moved to.",
        ),
        (
            (sums.doubtful > 0) & ~is_blank,
            "The effect of {} needs rows that the data do not determine, such as an empty cell. As "
            "in R, aliased coefficients are taken to be zero, which is arbitrary.",
        ),
    ):
        if flagged.any():
            warn(fault.format(", ".join(map(repr, dict.fromkeys(names[flagged])))), DataWarning)
    covariance[is_blank], covariance[:, is_blank] = np.nan, np.nan
    values = np.where(is_blank, np.nan, effects.value)
    return MarginalEffects(margins.method, tuple(labels), values, covariance)
