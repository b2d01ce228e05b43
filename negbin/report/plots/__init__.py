"""A fit's plots. matplotlib is imported when the first one is drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from negbin.errors import flag
from negbin.inference.fitted import Fitted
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
        return checks.diagnostics(self._fit, which, seed, ax)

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
        return checks.rootogram(self._fit, max_count, style, ax)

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
        return checks.cure(self._fit, variable, alpha, ax)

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
        return checks.acf(self._fit, time, maxlags, alpha, ax)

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
