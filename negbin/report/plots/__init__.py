"""A fit's plots: the numbers for each. matplotlib is imported when the first one is drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from negbin.diagnostics import residuals
from negbin.diagnostics.influence import mean_rank
from negbin.diagnostics.measures import get_influence
from negbin.diagnostics.quantile import frequencies, quantile_residuals, seed_from_counts
from negbin.diagnostics.smooths import smooth_views, smooths_table
from negbin.errors import NegbinError, flag, one_of, read_names, whole_number
from negbin.families import MEAN
from negbin.fitting import is_informative
from negbin.formula.columns import floats, read_column
from negbin.formula.spec import EventStudy
from negbin.inference.fitted import Fitted
from negbin.inference.group_effects import variance_components
from negbin.inference.intervals import conf_int, named_profile
from negbin.inference.seeds import Seed
from negbin.inference.series import autocorrelations, read_periods
from negbin.inference.wald import critical_t, critical_z
from negbin.matrix import Floats, Indices
from negbin.model.source import MemorySource
from negbin.prediction.covariates import Conditions, covariates, distinct_names, variable_names
from negbin.prediction.estimates import Estimates
from negbin.prediction.means import emmeans
from negbin.prediction.predictions import fewest_df
from negbin.report.plots import checks, estimates
from negbin.report.plots.smooths import smooths as draw_smooths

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
            columns["quantile"], kind = fit.by_row(residuals.deviance) / fit.scale**0.5, "deviance"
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

        A model with an event study, ``i(year, treated, ref=2010)``, has that term drawn against
        time instead. Give its label or its variable as `names` to choose among several such terms,
        or a list of coefficients for the usual plot.

        Examples
        --------
        >>> import negbin as nb
        >>> nb.fit("los ~ hmo + white", nb.datasets.medpar()).plot.coefficients().get_xlabel()
        'Rate ratio (95% interval)'
        """
        fit, model = self._fit, self._fit.model
        if (
            exponentiate is not None
            and flag("exponentiate", exponentiate)
            and fit.family.link.is_bounded
        ):
            raise NegbinError(
                f"under the {fit.family.link} link a coefficient is no log of a ratio"
            )
        study = _event_study(fit, names)
        if study:
            names = list(study[0].times)
        elif names is None:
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
        if study:
            return estimates.event_study(*study, values, notes, ratio, alpha, ax)
        return estimates.coefficients(chosen, values, notes, ratio, alpha, ax)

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
        fit, known = self._fit, variable_names(self._fit.model.specs)
        names = distinct_names("effect", [variable, *([by] if by else [])], known)
        is_curve = covariates(fit)[variable].is_continuous
        if one_of("rug", rug, (None, True, False)) and not is_curve:
            raise NegbinError(f"{variable!r} has levels, so it has no rug; use points=True")
        if not flag("points", points) and rug is None:
            rug = is_curve and isinstance(fit.model.source, MemorySource)
        if not isinstance(at, Mapping | None):
            raise NegbinError(f"at must be a dict such as {{'age': 40}}, not {at!r}")
        given = _curve_values(fit, variable, by, at or {})
        conditions = Conditions.from_call(fit, given, offset, exposure, "fitted")
        means = emmeans(conditions, names, None, "outer", "mean")
        values, curves = _curves(means, names, alpha)
        drawn, observed = dict(zip(names, values, strict=True)), None
        if points or rug:
            observed = _observed(fit, drawn, means.offset, points=points, rug=bool(rug))
        quantity = f"{'Rate of' if means.heading == 'rate' else 'Mean'} {self._response}"
        labels = estimates.EffectLabels(variable, quantity, by, values[-1], means.notes)
        return estimates.effect(values[0], curves, observed, labels, alpha, ax, is_curve=is_curve)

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
        terms, panels = variance_components(self._fit), {}
        names = list(terms) if name is None else [one_of("name", name, terms)]
        if effect is not None:
            one_of("effect", effect, {e: None for key in names for e in terms[key].sd.index})
        for key in names:
            table, effects = terms[key].effects, terms[key].sd.index
            modes, sds = table.to_numpy().T.reshape(2, len(effects), -1)
            for label, mode, margin in zip(effects, modes, critical_z(alpha) * sds, strict=True):
                if effect in (None, label):
                    panels[f"{key}: {label}"] = table.index, mode, margin
        return estimates.random_effects(panels, alpha, ax)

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
        profile = named_profile(self._fit, name, refit_theta)
        if np.isnan(z := critical_t(alpha, profile.df)):
            raise NegbinError(" ".join(self._fit.untestable_notes))
        is_theta = name not in self._fit.model.exog_names
        with np.errstate(all="ignore"):
            limits = profile.interval(z)
            low, high = _window(profile.interval(_PROFILE_REACH * z), profile.centre, profile.scale)
            values = np.linspace(low, high, _PROFILE_POINTS)
            roots = np.array([profile.root(value) for value in values.tolist()])
        known = ~np.isnan(roots)
        trace = estimates.Trace(
            values[known], roots[known], profile.centre, profile.scale, limits, z
        )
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
        edf = {str(label): edf for label, edf in smooths_table(self._fit)["edf"].items()}
        chosen = list(edf) if names is None else read_names("smooth", names, list(edf))
        if not chosen:
            raise NegbinError("there is no smooth to draw; name one or more")
        views, reach = [*smooth_views(self._fit, chosen)], critical_t(alpha, fewest_df(self._fit))
        flag("residuals", residuals)
        return draw_smooths(views, edf, alpha, float(reach), ax, residuals=residuals)

    def __repr__(self) -> str:
        return (
            "<Plots: .diagnostics(), .rootogram(), .coefficients(), .effect(), .profile(), "
            ".random(), .cure(), .acf(), .smooths()>"
        )

    @property
    def _response(self) -> str:
        return self._fit.model.endog_names or "count"


def _event_study(fit: Fitted, asked: object) -> tuple[EventStudy, Sequence[Any]] | None:
    """Return the term ``i()`` that `asked` names, or else the first over time, with its levels."""
    spec = fit.model.specs[MEAN]
    for study in spec.event_studies:
        (key,) = next(term.variables for term in spec.terms if term.label == study.label)
        levels = spec.levels[key]
        name, time = next(iter(study.times.items()))
        # Text counts as time only where it is crossed with a treatment, as "2010Q1" might be.
        is_over_time = not isinstance(time, str | bool) or ":" in name.partition("::")[2]
        is_named = isinstance(asked, str) and asked in (study.label, study.time)
        if is_named or (asked is None and is_over_time):
            return study, levels
    return None


def _curve_values(
    fit: Fitted, variable: str, by: str | None, at: Mapping[str, Any]
) -> dict[str, Any]:
    """Add to `at` a fine grid for a number along the axis, and quartiles for one in `by`."""
    known, given = covariates(fit), dict(at)
    if known[variable].is_continuous and variable not in given:
        steps = np.linspace(known[variable].span[0], known[variable].span[-1], _CURVE_POINTS)
        given[variable] = np.asarray(known[variable].from_numbers(steps))
    if by and by not in given and known[by].is_continuous:
        source = fit.model.source.in_memory("plot.effect() without at=")
        x, counts = source.frame.per_row(by, "by"), source.rows.frequencies
        quartiles = np.quantile(x, _QUARTILES, method="inverted_cdf", weights=counts)
        given[by] = np.asarray(known[by].from_numbers(quartiles.astype(float)))
    return given


def _curves(means: Estimates, names: list[str], alpha: float) -> tuple[list[list[Any]], Floats]:
    """Return the values of each of `names`, and an array of shape (groups, 3, values of x)."""
    table = means.summary_frame(alpha)[["rate", "ci_lower", "ci_upper"]]
    if not (table["rate"] > 0).any():
        raise NegbinError(
            "every mean is zero or undetermined, as when the average takes in a separated "
            "level or an empty cell; choose other levels with at="
        )
    # The factors that the first variable is nested in follow it in the index, and are left out.
    table = table.set_index([table.index.get_level_values(name) for name in names])
    if table.index.has_duplicates:
        raise NegbinError(f"{names[0]!r} is nested in another factor; name that one in by=")
    x, *groups = values = [table.index.unique(name).tolist() for name in names]
    if groups:
        if len(groups[0]) > _MOST_CURVES:
            raise NegbinError(
                f"{names[1]!r} has {len(groups[0])} values, and at most {_MOST_CURVES} curves can "
                f"be told apart; choose some with at={{{names[1]!r}: [...]}}"
            )
        table = table.reindex([(value, group) for group in groups[0] for value in x])
    return values, table.to_numpy().reshape(-1, len(x), 3).transpose(0, 2, 1)


def _observed(
    fit: Fitted, drawn: Mapping[str, list[Any]], offset: float | None, *, points: bool, rug: bool
) -> estimates.Observed:
    """Place the fitted rows among the values that are `drawn`, and leave out the others."""
    source, known = fit.model.source.in_memory("points= or rug="), covariates(fit)
    fit.model.refuse_changed_data()
    table, rows = source.frame.table.take(source.frame.rows), source.rows

    def numbers(name: str) -> tuple[Floats, Floats]:
        column, grid = np.asarray(table.column(name)), np.asarray(read_column(drawn[name], name))
        return floats(column), floats(grid.astype(column.dtype) if grid.dtype.kind == "M" else grid)

    def codes(name: str) -> Indices:
        return source.frame.grouping(name).codes_in(drawn[name])

    variable, *by = drawn
    if known[variable].is_continuous:
        along, (x, grid) = np.asarray(table.column(variable)), numbers(variable)
        is_drawn = (grid.min() <= x) & (x <= grid.max())
    else:
        along = codes(variable)
        is_drawn = along >= 0
    curve = np.zeros(len(along), dtype=np.intp)
    if by and known[by[0]].is_continuous:  # A row takes the colour of the nearest curve.
        curve = abs(np.subtract.outer(*numbers(by[0]))).argmin(axis=1)
    elif by:
        curve = codes(by[0])
    is_drawn &= (curve >= 0) & is_informative(rows).ravel()
    counts = rows.y[0][is_drawn]
    if offset is not None and not fit.family.link.is_bounded:
        counts = counts * np.exp(offset - rows.offsets[MEAN][0][is_drawn])
    return estimates.Observed(along[is_drawn], curve[is_drawn], counts if points else None, rug)


def _window(limits: tuple[float, float], centre: float, scale: float) -> tuple[float, float]:
    """Return the range to draw. A side on which the profile never falls gets a few steps."""
    known = [value for value in (*limits, centre) if np.isfinite(value)] or [0.0]
    reach = max(known) - min(known) if np.isfinite(centre) else 5 * scale
    low, high = limits
    return (
        low if np.isfinite(low) else min(known) - reach,
        high if np.isfinite(high) else max(known) + reach,
    )
