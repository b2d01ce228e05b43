"""The one table of estimates, for margins, means, effects, their contrasts and the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, flag, one_of
from negbin.inference.multiplicity import ADJUSTMENTS, Comparisons, check_family
from negbin.inference.wald import Wald, errors_from
from negbin.matrix import Floats, Indices, Mask, slices_of
from negbin.parallel import cached_property, single_threaded_blas
from negbin.prediction.contrasts import Weights, plan_contrasts, spell
from negbin.prediction.delta import Linearised
from negbin.prediction.quantities import MAX_ESTIMATES, Scale, check_estimates
from negbin.tables import EstimateFrame, Summary, Table, estimate_frame, tidy_frame

# For each kind of contrast: the scale that it is taken on, and the sign in its name.
_CONTRASTS = {
    "ratio": (Scale.log, "/"),
    "difference": (Scale.identity, "-"),
    "odds_ratio": (Scale.logit, "/"),
    "link": (None, "-"),
}


class Uncertainty(Protocol):
    """How some parameters vary: those of one fit, or those pooled from several."""

    def covariance(self, functions: Linearised) -> Floats:
        """Return the covariance matrix of some functions of them."""

    def df(self, gradient: Floats, errors: Floats) -> Floats:
        """Return the degrees of freedom of functions with these gradients and standard errors."""

    def limits(self, functions: Linearised, scale: Scale) -> Floats:
        """Return what to add to each value: 0, an infinity, or NaN where it is undetermined."""
        return np.zeros(len(functions.value))

    def pins(self, gradient: Floats) -> Mask:
        """Tell which functions means of zero leave no freedom, and so no standard error."""
        return np.zeros(len(gradient), dtype=bool)


@dataclass(frozen=True)
class Joint:
    """The joint distribution of some estimates, which are nearly normal on a scale.

    Attributes
    ----------
    weights
        If the estimates are contrasts, their weights on `functions`. There may be far more
        contrasts than functions, so they are worked out a few at a time.
    """

    uncertainty: Uncertainty
    functions: Linearised
    scale: Scale = Scale.identity
    weights: Weights | None = None

    def wald(self) -> Wald:
        """Return the estimates on their scale, with errors and degrees of freedom."""
        with np.errstate(all="ignore"), single_threaded_blas():
            covariance = self.uncertainty.covariance(self.functions)
            if self.weights is None:
                return self._wald(self.functions, covariance.diagonal())
            functions, parts = self.functions._replace(totals=self.functions.totals[:, :0]), []
            for rows in slices_of(self.weights.shape[0], MAX_ESTIMATES):
                weights = self.weights[rows]
                variances = weights.multiply(weights @ covariance) @ np.ones(len(covariance))
                parts.append(self._wald(functions.combined(weights), np.asarray(variances)))
        values, errors, _, df = map(np.hstack, zip(*parts, strict=True))
        return Wald(values, errors, 0.0, df)

    def covariance(self, rows: Indices | slice = slice(None)) -> Floats:
        """Return the covariance matrix of some of the estimates, on their scale."""
        with np.errstate(all="ignore"):
            return self.uncertainty.covariance(self.flattened(rows))

    def flattened(self, rows: Indices | slice = slice(None)) -> Linearised:
        """Return some of the estimates as functions of their own."""
        if self.weights is None:
            return self.functions.take(rows)
        check_estimates((weights := self.weights[rows]).shape[0], "compare fewer estimates")
        return self.functions.combined(weights)

    def _wald(self, functions: Linearised, variances: Floats) -> Wald:
        values = functions.value + self.uncertainty.limits(functions, self.scale)
        has_error = np.isfinite(values) & ~self.uncertainty.pins(functions.gradient)
        errors = errors_from(np.where(has_error, variances, np.nan))
        return Wald(values, errors, 0.0, self.uncertainty.df(functions.gradient, errors))


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """A table of estimates, with their standard errors, tests and intervals.

    It prints with notes that say what it holds. An estimate that the data do not determine is NaN.

    Attributes
    ----------
    index
        The labels of the rows.
    wald
        The estimates on the `scale` on which their intervals are symmetric.
    notes
        Sentences that say what was averaged over, and at what exposure.
    column, heading
        What the estimates are called in `summary_frame`, and in print if that differs.
    offset
        The offset of the mean at which all the estimates stand, if there is one.
    compared
        The levels of `index` that `contrast` compares, within each combination of the others.
    families
        The rows of each set of comparisons that the method `adjust` allows for.
    """

    index: pd.Index[Any]
    wald: Wald
    joint: Joint | None
    _: KW_ONLY
    scale: Scale = Scale.identity
    title: str = ""
    notes: tuple[str, ...] = ()
    column: str = "predicted"
    heading: str = ""
    is_tested: bool = False
    offset: float | None = None
    compared: tuple[int, ...] = (0,)
    default_contrast: str = "difference"
    adjust: str = "none"
    families: Sequence[Indices] = ()

    _LATER_COLUMNS: ClassVar = ("se", "statistic", "pvalue", "ci_lower", "ci_upper")

    @classmethod
    def from_joint(cls, joint: Joint, index: pd.Index[Any], **fields: Any) -> Self:
        """Tabulate a joint distribution, and report its estimates on their usual scale."""
        return cls(index, joint.wald(), joint, **{"scale": joint.scale, **fields})

    @property
    def predicted(self) -> Any:
        """The estimates, as a Series; or as a number, for one overall average."""
        return self._labelled(self._values)

    @property
    def se(self) -> Any:
        """Their standard errors, by the delta method."""
        return self._labelled(self._slopes * self.wald.errors)

    @property
    def tvalues(self) -> Any:
        """Wald's statistic for each estimate. That of a ratio or a rate tests its logarithm."""
        return self._labelled(self.wald.statistics)

    @property
    def df(self) -> Any:
        """The degrees of freedom of each statistic: infinite for a z, and NaN for no test."""
        return self._labelled(self._df)

    @property
    def pvalues(self) -> Any:
        """The two-sided p-values, adjusted for multiplicity if the table's notes say so."""
        return self._labelled(self._pvalues())

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return Wald intervals, with columns 0 and 1."""
        return pd.DataFrame(self._limits(alpha), self.index.view(), [0, 1])

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the estimates."""
        slopes = np.where(np.isnan(self.wald.errors), np.nan, self._slopes)
        matrix = self._joint.covariance() * np.outer(slopes, slopes)
        return pd.DataFrame(matrix, self.index.view(), self.index.view())

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the estimates, ``se``, ``ci_lower`` and ``ci_upper``, as statsmodels names them.

        Effects and contrasts also have ``statistic`` and ``pvalue``.
        """
        shown, names = self._columns
        return pd.DataFrame(self._numbers(alpha)[:, shown], self.index.view(), names)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each estimate: its labels, and the columns of a fit's ``tidy()``."""
        return tidy_frame(self._numbers(alpha), self.index)

    def summary(self, alpha: float = 0.05) -> EstimateFrame:
        """Return `summary_frame`, as a frame that prints the table's notes."""
        numbers, notes = self._numbers(alpha), self._footer(alpha)
        return estimate_frame(numbers, self.index.view(), *self._columns, notes)

    def contrast(
        self,
        method: Any = "control",
        scale: str | None = None,
        *,
        ref: Any = None,
        adjust: str | None = None,
        reverse: bool = False,
    ) -> Estimates:
        """Compare the estimates, within each combination of ``by``.

        Parameters
        ----------
        method
            ``"control"`` compares each with one level, and so does the name of that level.
            ``"consecutive"`` compares each with the one before, ``"pairwise"`` each with every
            later one, and ``"poly"`` gives polynomial trends over equally spaced levels. A dict
            names contrasts of your own, each with a weight for every level, as a list or a dict.
        scale
            ``"ratio"``, ``"difference"``, ``"odds_ratio"``, or ``"link"`` for a difference on the
            scale of the table's intervals. By default means have ratios, effects have differences,
            and ``"poly"`` is on the link's scale.
        ref
            The control. By default it is the level called "control", or else the first.
        adjust
            How p-values and intervals allow for the number of comparisons: ``"dunnett"``,
            ``"mvt"``, ``"tukey"``, ``"bonferroni"``, ``"holm"``, ``"sidak"``, ``"fdr"`` or
            ``"none"``. As in emmeans, the first three are the defaults for ``"control"``,
            ``"consecutive"`` and ``"pairwise"``, and other contrasts are not adjusted.
        reverse
            Compare the other way round.

        Examples
        --------
        >>> import negbin as nb
        >>> margins = nb.fit("Days ~ Eth + Age", nb.datasets.quine()).margins("Eth")
        >>> margins.contrast("control", scale="difference").tidy().round(3)
          contrast  estimate  std_error  statistic  p_value  conf_low  conf_high
        0    N - A    -9.144      2.778     -3.292    0.001   -14.588     -3.699
        """
        is_poly = isinstance(method, str) and method == "poly"
        kind = ("link" if is_poly else self.default_contrast) if scale is None else scale
        taken_on, sign = _CONTRASTS[one_of("scale", kind, _CONTRASTS)]
        fault = f"some of these estimates have no {kind}; use scale='difference'"
        joint = self._on_scale(taken_on or self.scale, fault)
        found = plan_contrasts(
            self.index, self.compared, method, sign, ref=ref, reverse=flag("reverse", reverse)
        )
        adjust = found.adjust if adjust is None else one_of("adjust", adjust, ADJUSTMENTS)
        if adjust in ("tukey", "dunnett") and adjust != found.adjust:
            raise NegbinError(f"adjust={adjust!r} does not hold for these contrasts; use 'mvt'")
        check_family(adjust, max(map(len, found.families)))
        is_linked = kind == "link" and joint.scale is not Scale.identity
        return Estimates.from_joint(
            replace(joint, weights=found.weights),
            found.labels,
            scale=Scale.log if sign == "/" else Scale.identity,
            title=f"Contrasts of {self.title[:1].lower()}{self.title[1:]}",
            notes=self.notes + (f"On the {joint.scale.value} scale.",) * is_linked,
            column=kind if sign == "/" else "estimate",
            heading="estimate" if kind == "link" else kind,
            is_tested=True,
            compared=tuple(range(1, found.labels.nlevels)) or (0,),
            default_contrast="ratio" if sign == "/" else "difference",
            adjust=adjust,
            families=found.families,
        )

    def on_scale(self, scale: str) -> Estimates:
        """Return the table with intervals that are symmetric on another scale.

        On the ``"log"`` scale the limits of a rate stay positive, and on the ``"logit"`` scale
        those of a probability stay between 0 and 1. The estimates and their errors do not change.

        Examples
        --------
        >>> import negbin as nb
        >>> margins = nb.fit("Days ~ Eth + Age", nb.datasets.quine()).margins("Eth")
        >>> margins.on_scale("log").conf_int().loc["A"].round(2).tolist()
        [17.02, 26.64]
        """
        chosen = Scale(one_of("scale", scale, ("log", "logit", "identity")))
        if self.is_tested:
            raise NegbinError("these estimates are tested on their own scale, so they keep it")
        joint = self._on_scale(chosen, f"some of these estimates have no {scale}")
        return replace(self, wald=joint.wald(), joint=joint, scale=chosen)

    def pairs(
        self, adjust: str = "tukey", alpha: float = 0.05, *, reverse: bool = False
    ) -> EstimateFrame:
        """Return the frame of ``contrast("pairwise")``, which compares each with every later one.

        Its first column is ``ratio``. Marginal means of a probability have ``odds_ratio`` instead,
        and under the sqrt and identity links ``estimate``: a difference on the link's scale.
        """
        kind = {Scale.logit: "odds_ratio", Scale.sqrt: "link"}.get(self.scale)
        if self.scale is Scale.identity and self.column == "rate":
            kind = "link"
        return self.contrast("pairwise", kind, adjust=adjust, reverse=reverse).summary(alpha)

    def as_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the numbers of the printed table, under its headings."""
        frame = self.summary_frame(alpha).rename(columns={self.column: self.heading or self.column})
        if (self._df != np.inf).any():
            frame.insert(2, "df", self._df)
        return frame

    def as_text(self, alpha: float = 0.05) -> str:
        """Return the table and its notes as plain text."""
        return self._document(alpha).as_text()

    def as_html(self, alpha: float = 0.05) -> str:
        """Return the table and its notes as an HTML fragment."""
        return self._document(alpha).as_html()

    def as_latex(self, alpha: float = 0.05) -> str:
        """Return the table and its notes as a LaTeX fragment, which needs the package booktabs."""
        return self._document(alpha).as_latex()

    def as_markdown(self, alpha: float = 0.05) -> str:
        """Return the table and its notes as Markdown."""
        return self._document(alpha).as_markdown()

    def __repr__(self) -> str:
        return self._document(0.05, pd.get_option("display.max_rows")).as_text()

    def _repr_html_(self) -> str:
        return self._document(0.05, pd.get_option("display.max_rows")).as_html()

    @property
    def _values(self) -> Floats:
        with np.errstate(all="ignore"):
            is_negative = (self.scale is Scale.sqrt) & (self.wald.values < 0)
            return np.where(is_negative, np.nan, self.scale.inverse(self.wald.values))

    @property
    def _slopes(self) -> Floats:
        return self.scale.slope(self._values)

    @property
    def _df(self) -> Floats:
        return np.broadcast_to(self.wald.df, len(self.index))

    @property
    def _joint(self) -> Joint:
        if self.joint is None:
            raise NegbinError("the effects in each row have no joint covariance; use at='overall'")
        return self.joint

    def _labelled(self, values: Floats) -> Any:
        if not self.compared:
            return float(values[0])
        return pd.Series(values, self.index.view(), copy=True)

    @cached_property
    def _comparisons(self) -> list[tuple[Indices, Comparisons]]:
        """The rows of each family that have a test, and how they are adjusted."""
        has_test, found = ~np.isnan(self.wald.statistics), []
        for rows in (rows[has_test[rows]] for rows in self.families if self.adjust != "none"):
            covariance = self._joint.covariance(rows) if self.adjust == "mvt" else None
            found.append((rows, Comparisons(self.adjust, self._df[rows], covariance)))
        return found

    def _pvalues(self) -> Floats:
        statistics, pvalues = self.wald.statistics, self.wald.pvalues
        for rows, family in self._comparisons:
            pvalues[rows] = family.pvalues(statistics[rows])
        return pvalues

    def _limits(self, alpha: float) -> Floats:
        limits = self.wald.limits(alpha)
        for rows, family in self._comparisons:
            margins = family.critical_values(alpha) * self.wald.errors[rows]
            limits[rows] = self.wald.values[rows, None] + np.outer(margins, [-1, 1])
        with np.errstate(all="ignore"):
            return self.scale.inverse(limits)

    def _numbers(self, alpha: float) -> Floats:
        """Return the columns of `tidy`."""
        errors = self._slopes * self.wald.errors
        columns = self._values, errors, self.wald.statistics, self._pvalues(), self._limits(alpha)
        return np.column_stack(columns)

    @property
    def _columns(self) -> tuple[list[int], list[str]]:
        """Which of those `summary_frame` has, and their names there."""
        shown = [0, 1, 2, 3, 4, 5] if self.is_tested else [0, 1, 4, 5]
        return shown, [(self.column, *self._LATER_COLUMNS)[at] for at in shown]

    def _footer(self, alpha: float) -> tuple[str, ...]:
        notes = [*self.notes, f"Intervals are {spell(100 * (1 - alpha))}%."]
        if self.adjust != "none" and any(len(rows) > 1 for rows in self.families):
            within = ", within each group" if len(self.families) > 1 else ""
            notes[-1] += (
                f" They and the p-values are adjusted by {ADJUSTMENTS[self.adjust]}{within}."
            )
        is_mean = self.default_contrast == "ratio" and not self.is_tested
        if is_mean and (self._limits(alpha) < 0).any():
            notes.append("A limit is below 0; on_scale('log') gives intervals that stay positive.")
        if (np.isnan(self._df) & (self.wald.errors > 0)).any():
            notes.append("Where df is NA, too few clusters bear on the estimate to test it.")
        return tuple(notes)

    def _document(self, alpha: float, most: int | None = None) -> Summary:
        frame, footer = self.as_frame(alpha), self._footer(alpha)
        if most is not None and len(frame) > most:
            footer = (f"The first {most} of {len(frame):,} rows; tidy() has them all.", *footer)
            frame = frame.iloc[:most]
        return Summary([Table.from_frame(frame, self.title, footer)])

    def _on_scale(self, scale: Scale, fault: str) -> Joint:
        """Return the joint distribution of the estimates, as they stand on a scale."""
        uncertainty, functions = self._joint.uncertainty, self._joint.flattened()
        if scale is self.scale:
            return Joint(uncertainty, functions, scale)
        values = self._values
        is_outside = (values < 0) & scale.is_unbounded | (values > 1) & (scale is Scale.logit)
        if is_outside.any():
            raise NegbinError(fault)
        with np.errstate(all="ignore"):
            slopes = (self._slopes / scale.slope(values))[:, None]
            gradient, totals = slopes * functions.gradient, slopes * functions.totals
            linked = Linearised(scale.link(values), gradient, totals, gradient[:, :0])
        return Joint(uncertainty, linked, scale)
