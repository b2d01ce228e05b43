"""A fit's plots. matplotlib is imported when the first one is drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from negbin.diagnostics import residuals
from negbin.diagnostics.influence import get_influence, mean_rank
from negbin.diagnostics.quantile import frequencies, quantile_residuals, seed_from_counts
from negbin.errors import flag, one_of, whole_number
from negbin.inference.covariance import quasi_dispersion
from negbin.inference.fitted import Fitted
from negbin.inference.series import autocorrelations, read_periods
from negbin.inference.wald import critical_z
from negbin.prediction.covariates import Conditions
from negbin.report.plots import checks, estimates
from negbin.report.plots.effect import effect
from negbin.seeds import Seed

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Plots:
    """What `Results.plot` gives. Each plot draws on `ax`, or on a new figure, and returns it."""

    _fit: Fitted

    def diagnostics(self, which: str | None = None, *, seed: Seed = None, ax: Any = None) -> Any:
        """Check the model's assumptions, on randomised quantile residuals.

        Random and absorbed effects are taken at one draw given the data, and the residuals are
        drawn against the means of a typical group.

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
        seed = seed_from_counts(rows) if seed is None else seed
        columns, kind = {"fitted": fit.by_row(residuals.fitted)}, "quantile"
        if fit.family.is_quasi:
            spread = quasi_dispersion(fit.estimate) ** 0.5
            columns["quantile"], kind = fit.by_row(residuals.deviance) / spread, "deviance"
        else:
            draw = quantile_residuals(fit.estimate, seed, draws_absorbed=True)
            columns["quantile"] = fit.model.by_row(draw)
        if "leverage" in panels:
            influence = get_influence(fit)
            columns |= {"leverage": influence.hat_diag, "pearson": influence.standard_resid}
        is_used = rows.weighted(np.asarray(columns["fitted"])[None])[0] > 0
        if has_groups := any(term.codes is not None for term in rows.terms):
            columns["fitted"] = fit.by_row(residuals.fitted_in_typical_group)
        values = {name: np.asarray(column)[is_used] for name, column in columns.items()}
        labels = np.asarray(columns["fitted"].index)[is_used]
        found = checks.Residuals(labels, mean_rank(fit.estimate), kind, has_groups, **values)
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
        return checks.rootogram(*table, style, self._fit.model.endog_names or "count", ax)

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

        A model with an event study, ``i(year, treated, ref=2010)``, has that term drawn against
        time instead. Give its label or its variable as `names` to choose among several such terms,
        or a list of coefficients for the usual plot.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo + white", nb.datasets.medpar()).plot.coefficients().get_xlabel()
        'Rate ratio (95% interval)'
        """
        return estimates.coefficients(self._fit, names, exponentiate, alpha, ax)

    def effect(
        self,
        variable: str,
        by: str | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        offset: float | None = None,
        exposure: float | None = None,
        points: bool = False,
        rug: bool | None = None,
        alpha: float = 0.05,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the mean against a variable, with its confidence band, for each value of `by`.

        Other numbers stand at their means, and other factors in their shares of the data. A
        number in `by` is taken at its quartiles. `at`, `offset` and `exposure` are as in `emmeans`.

        Parameters
        ----------
        points
            Whether to draw the counts, scaled to the curve's exposure. The largest 2% may lie above
            the axis, and are then triangles at its edge.
        rug
            Whether to mark the values that the data have along the axis. By default a number has
            a rug, if the rows are in memory and no points are drawn.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("Days ~ Eth * Age", nb.datasets.quine()).plot.effect("Age", "Eth").get_ylabel()
        'Mean Days (95% interval)'
        """
        conditions = Conditions.from_call(self._fit, at, offset, exposure, "fitted")
        return effect(conditions, variable, by, points, rug, alpha, ax)

    def random(
        self,
        name: str | None = None,
        effect: str | None = None,
        *,
        alpha: float = 0.05,
        ax: Any = None,
    ) -> Any:
        """Draw each group's random effect in order of size, with its interval given the data.

        Parameters
        ----------
        name, effect
            A key of `Results.random`, and one of its effects. By default there is a panel for every
            effect of every term, and the result is an array of axes if there are several.
        ax
            Axes for each panel.

        Examples
        --------
        >>> import negbin as nb
        >>> fit = nb.fit("los ~ hmo + (1 | provnum)", nb.datasets.medpar())
        >>> fit.plot.random().get_title("left")
        'provnum: Intercept'
        """
        return estimates.random_effects(self._fit, name, effect, alpha, ax)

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
        return estimates.profile(self._fit, name, alpha, refit_theta, ax)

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
        walk = residuals.cumulative_residuals(*steps[:, weights * rows.frequencies > 0])
        name = variable if isinstance(variable, str) else getattr(variable, "name", None)
        label = "Fitted mean" if variable is None else str(name or "x")
        return checks.cure(walk.values, walk.total, z * walk.sd, label, alpha, ax)

    def acf(
        self,
        time: Any = None,
        *,
        maxlags: int | None = None,
        alpha: float = 0.05,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the autocorrelation of the Pearson residuals. If it is plain, use HAC errors.

        Parameters
        ----------
        time
            Numbers or dates, as for ``with_cov("HAC")``. They may have gaps, and the residuals of
            one time are pooled. By default the fit's own `time`, or else the order of the rows.
        maxlags
            The longest lag to draw; by default 10 log10 of the number of periods.
        alpha
            One less the coverage of the band.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo", nb.datasets.medpar()).plot.acf().get_xlabel()
        'Lag, in the order of the rows'
        """
        z, fit = critical_z(alpha), self._fit
        time = fit.cov_choice.asked.get("time") if time is None else time
        periods = read_periods(fit.model, time, maxlags, "plot.acf()")
        with np.errstate(all="ignore"):
            correlations, errors = autocorrelations(
                periods, partial(residuals.pearson, fit.estimate)
            )
        return checks.acf(correlations, z * errors, periods.order, alpha, ax)

    def smooths(
        self,
        names: str | Sequence[str] | None = None,
        *,
        residuals: bool = True,
        alpha: float = 0.05,
        ax: Any = None,
    ) -> Any:
        """Draw each smooth's part of its linear predictor: a curve with a band, or a surface.

        Parameters
        ----------
        names
            Those to draw, as `Results.smooths` names them; by default, all.
        residuals
            Whether a curve of the mean shows its partial residuals.
        ax
            Axes for each smooth.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("front ~ s(month)", nb.datasets.seatbelts()).plot.smooths().get_xlabel()
        'month'
        """
        return estimates.smooths(self._fit, names, flag("residuals", residuals), alpha, ax)

    def __repr__(self) -> str:
        return (
            "<Plots: .diagnostics(), .rootogram(), .coefficients(), .effect(), .profile(), "
            ".random(), .cure(), .acf(), .smooths()>"
        )
