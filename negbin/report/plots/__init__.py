"""A fit's plots: the numbers for each. matplotlib is imported when the first one is drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np

from negbin.diagnostics import residuals
from negbin.diagnostics.counts import frequencies
from negbin.diagnostics.influence import mean_rank
from negbin.diagnostics.measures import get_influence
from negbin.diagnostics.quantile import quantile_residuals
from negbin.diagnostics.safety import cumulative_residuals
from negbin.errors import NegbinError, one_of, whole_number
from negbin.families import MEAN
from negbin.inference.fitted import Fitted
from negbin.inference.intervals import conf_int, named_profile
from negbin.inference.seeds import Seed
from negbin.inference.wald import critical_z
from negbin.prediction.covariates import covariates, distinct_names, variable_names
from negbin.prediction.means import emmeans
from negbin.report.plots import checks, estimates

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_POINTS = 100
_PROFILE_POINTS = 25
# A profile is drawn this many times as far out, in z, as its interval reaches.
_PROFILE_REACH = 1.35
_MOST_CURVES = 8
_QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True, eq=False, repr=False)
class Plots:
    """What `Results.plot` gives. Each plot draws on `ax`, or on a new figure, and returns it."""

    _fit: Fitted

    def diagnostics(self, which: str | None = None, *, seed: Seed = None, ax: Any = None) -> Any:
        """Check the model's assumptions, on randomised quantile residuals.

        Parameters
        ----------
        which
            One panel: ``"residuals"`` against the fitted means, ``"qq"``, ``"scale"`` or
            ``"leverage"``. By default, all four.
        seed
            For the residuals. By default it is made from the counts, so that the same data always
            give the same figure.
        ax
            Axes for each panel, or a single one to divide among them.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth + Age", nb.datasets.quine()).plot.diagnostics().shape
        (2, 2)
        """
        fit = self._fit
        panels = list(checks.PANELS) if which is None else [one_of("which", which, checks.PANELS)]
        rows = fit.estimate.data.collect("plot.diagnostics()")
        # One fixed seed would give the same row an extreme draw in every set of data.
        seed = crc32(rows.y.tobytes()) if seed is None else seed
        columns = {
            "fitted": fit.by_row(residuals.fitted),
            "quantile": fit.model.by_row(quantile_residuals(fit.estimate, seed)),
        }
        if "leverage" in panels:
            influence = get_influence(fit)
            columns |= {"leverage": influence.hat_diag, "pearson": influence.standard_resid}
        is_used = rows.weighted(np.asarray(columns["fitted"])[None])[0] > 0
        values = {name: np.asarray(column)[is_used] for name, column in columns.items()}
        labels = np.asarray(columns["fitted"].index)[is_used]
        found = checks.Residuals(labels=labels, rank=mean_rank(fit.estimate), **values)
        return checks.diagnostics(found, panels, ax)

    def rootogram(
        self, max_count: int | None = None, *, style: str = "hanging", ax: Axes | None = None
    ) -> Axes:
        """Compare how often each count occurs with how often the model expects it.

        Parameters
        ----------
        max_count
            Where to stop; by default, past 99.5% of the rows. Beyond 60 bars, the positive
            counts share them. The zeros always have their own.
        style
            ``"hanging"`` bars hang from the expected curve, and reach zero where the model fits.
            ``"standing"`` bars stand on zero, and ``"suspended"`` ones are the differences.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo", nb.datasets.medpar()).plot.rootogram(30).get_xlabel()
        'los'
        """
        one_of("style", style, ("hanging", "standing", "suspended"))
        largest = None if max_count is None else whole_number("max_count", max_count, 0)
        table = frequencies(self._fit.estimate, largest)
        return checks.rootogram(*table, style, self._response, ax)

    def coefficients(
        self,
        names: str | Sequence[str] | None = None,
        *,
        exponentiate: bool | None = None,
        alpha: float = 0.05,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw coefficients with their Wald intervals; by default, all but the intercepts.

        Under the log link they are exponentiated, to rate ratios, unless `exponentiate` is false.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo + white", nb.datasets.medpar()).plot.coefficients().get_xlabel()
        'Rate ratio (95% interval)'
        """
        fit, model = self._fit, self._fit.model
        if exponentiate and fit.family.link.is_bounded:
            raise NegbinError(
                f"under the {fit.family.link} link a coefficient is no log of a ratio"
            )
        if names is None:
            specs = model.specs.items()
            skip = {model.slices[n].start + s.constant for n, s in specs if s.constant is not None}
            names = [n for i, n in enumerate(model.exog_names) if i not in skip] or model.exog_names
        if not (chosen := distinct_names("names", names, model.exog_names, "coefficient")):
            raise NegbinError("there is no coefficient to draw; name one or more")
        values = np.column_stack(
            [fit.by_name(fit.coefficients)[chosen], conf_int(fit, alpha).loc[chosen]]
        ).T
        ratio = None
        if not fit.family.link.is_bounded and exponentiate in (None, True):
            is_rates = set(chosen) <= set(model.exog_names[model.slices[MEAN]])
            ratio = "Rate ratio" if is_rates else "exp(coefficient)"
        notes = dict.fromkeys(fit.aliased, "aliased") | dict.fromkeys(fit.separated, "separated")
        return estimates.coefficients(chosen, values, notes, ratio, alpha, ax)

    def effect(
        self,
        variable: str,
        by: str | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        offset: float | None = None,
        exposure: float | None = None,
        alpha: float = 0.05,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the mean against a variable, with its confidence band, for each value of `by`.

        Other numbers stand at their means, and other factors in their shares of the data. A
        number in `by` is taken at its quartiles. `at`, `offset` and `exposure` are as in `emmeans`.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth * Age", nb.datasets.quine()).plot.effect("Age", "Eth").get_ylabel()
        'Mean Days (95% interval)'
        """
        fit, given = self._fit, dict(at or {})
        names = distinct_names(
            "effect", [variable, *([by] if by else [])], variable_names(fit.model.specs)
        )
        covariate = covariates(fit)[variable]
        if covariate.is_continuous and variable not in given:
            steps = np.linspace(covariate.span[0], covariate.span[-1], _CURVE_POINTS)
            given[variable] = np.asarray(covariate.from_numbers(steps))
        if by and by not in given and covariates(fit)[by].is_continuous:
            given[by] = self._quartiles(by)
        means = emmeans(fit, names, at=given, weights="outer", offset=offset, exposure=exposure)
        table = means.summary_frame(alpha)[["rate", "ci_lower", "ci_upper"]]
        if not (table["rate"] > 0).any():
            raise NegbinError(
                "every mean is zero or undetermined, as when the average takes in a separated "
                "level or an empty cell; choose other levels with at="
            )
        # The factors that `variable` is nested in follow it in the index, and are left out.
        table = table.set_index([table.index.get_level_values(name) for name in names])
        x, *groups = (table.index.unique(name).tolist() for name in names)
        if table.index.has_duplicates:
            raise NegbinError(f"{variable!r} is nested in another factor; name that one in by=")
        if groups:
            table = table.reindex([(value, group) for group in groups[0] for value in x])
        if groups and len(groups[0]) > _MOST_CURVES:
            raise NegbinError(
                f"{by!r} has {len(groups[0])} values, and at most {_MOST_CURVES} curves can be "
                f"told apart; choose some with at={{{by!r}: [...]}}"
            )
        curves = table.to_numpy().reshape(-1, len(x), 3).transpose(0, 2, 1)
        labels = estimates.EffectLabels(
            variable, f"Mean {self._response}", by, groups[0] if by else [""]
        )
        return estimates.effect(x, curves, labels, alpha, ax, is_curve=covariate.is_continuous)

    def profile(
        self,
        name: str = "theta",
        *,
        alpha: float = 0.05,
        refit_theta: bool | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the profile likelihood of theta or of a coefficient, with its interval.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth", nb.datasets.quine()).plot.profile("Eth[T.N]").get_xlabel()
        'Eth[T.N]'
        """
        z, profile = critical_z(alpha), named_profile(self._fit, name, refit_theta)
        is_theta = name not in self._fit.model.exog_names
        with np.errstate(all="ignore"):
            limits = profile.interval(z)
            low, high = _window(profile.interval(_PROFILE_REACH * z), profile.centre, profile.scale)
            values = np.linspace(low, high, _PROFILE_POINTS)
            roots = np.array([profile.root(value) for value in values.tolist()])
        trace = estimates.Trace(values, roots, profile.centre, profile.scale, limits)
        return estimates.profile(trace, name, alpha, ax, is_log=is_theta)

    def cure(self, variable: Any = None, *, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
        """Draw cumulative residuals against a variable; by default, against the fitted means.

        A walk that stays outside its band shows a range where the model is biased. `variable` is
        any numeric column of the data, an expression in the columns, or an array.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo", nb.datasets.medpar()).plot.cure("type").get_xlabel()
        'type'
        """
        z, fit = critical_z(alpha), self._fit
        rows = fit.estimate.data.collect("plot.cure()")
        mean, weights = fit.by_row(residuals.fitted).to_numpy(), rows.prior_weights[0]
        x = mean if variable is None else fit.model.frame.per_row(variable, "variable")
        steps = np.array([x, weights * (rows.y[0] - mean), rows.frequencies])
        walk = cumulative_residuals(*steps[:, weights * rows.frequencies > 0])
        name = variable if isinstance(variable, str) else getattr(variable, "name", None)
        label = "Fitted mean" if variable is None else str(name or "x")
        return checks.cure(walk.values, walk.total, z * walk.sd, label, alpha, ax)

    def __repr__(self) -> str:
        return (
            "<Plots: .diagnostics(), .rootogram(), .coefficients(), .effect(), .profile(), .cure()>"
        )

    def _quartiles(self, name: str) -> Any:
        fit = self._fit
        counts = fit.estimate.data.collect("plot.effect() without at=").frequencies
        x = fit.model.frame.per_row(name, "by")
        quartiles = np.quantile(x, _QUARTILES, method="inverted_cdf", weights=counts)
        return np.asarray(covariates(fit)[name].from_numbers(quartiles))

    @property
    def _response(self) -> str:
        return self._fit.model.endog_names or "count"


def _window(limits: tuple[float, float], centre: float, scale: float) -> tuple[float, float]:
    """Return the range to draw. A side on which the profile never falls gets a few steps."""
    known = [value for value in (*limits, centre) if np.isfinite(value)] or [0.0]
    reach = max(known) - min(known) if np.isfinite(centre) else 5 * scale
    low, high = limits
    return (
        low if np.isfinite(low) else min(known) - reach,
        high if np.isfinite(high) else max(known) + reach,
    )
