"""The labelled effects of absorbed factors and random terms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from negbin.errors import NegbinError, UndefinedError, one_of, quoted
from negbin.families import DISPERSION, MEAN
from negbin.fitting import Effects, Estimate
from negbin.formula.coding import distinct_names
from negbin.formula.spec import RandomSpec
from negbin.inference.covariance import inverse_information
from negbin.inference.fitted import Fitted, remembered
from negbin.inference.profile import Profile
from negbin.inference.submodels import likelihood_ratio, submodel
from negbin.inference.wald import TestResult, critical_z, errors_from
from negbin.matrix import Floats
from negbin.tables import BROOM_COLUMNS, Summary, Table
from negbin.tables.numbers import format_column

# With more rows than this for each effect, theta's bias is under about 3%.
_LONG_PANEL = 50
# With T rows for each effect, a modified fit leaves about this much, over (T - 1)^2, in log(theta).
_THETA_BIAS_LEFT = 0.13
# A bias of this many standard errors takes the coverage of a 95% interval down to 92%.
_SMALL_BIAS = 0.5
# A step that makes a difference to a standard deviation, on the scale of a log link.
_FIRST_STEP = 0.25
# A squared correlation above this is 1 but for rounding, and so at its boundary.
_PERFECT = 1 - 1e-12
_DIGITS = 4


def fixef(fit: Fitted) -> dict[str, pd.Series[float]]:
    """The absorbed effects: for each factor, a Series over its levels."""
    effects, found = fit.estimate.effects, {}
    if not (effects and effects.absorbed):
        raise UndefinedError(
            "fixef holds the effects of absorb=, and this fit has none; see params"
        )
    for (key, source), at in zip(fit.model.grouping.keyed.items(), effects.slices, strict=False):
        name = source.replace("`", "")
        levels = level_index(name, fit.model.groups[key])
        found[name] = pd.Series(absorbed_effects(fit)[at], levels, name=name, copy=True)
    return found


@remembered
def absorbed_effects(fit: Fitted) -> Floats:
    """Return the effects of all the absorbed levels, with later factors' first levels at zero."""
    effects, screening = fit.estimate.effects, fit.estimate.problem.screening
    assert effects is not None
    assert effects.absorbed is not None
    assert screening is not None
    span = screening.span
    values = span.normalised(effects.u[: len(span.free)])
    values[span.dummies.sums(span.weights) == 0] = np.nan
    values[effects.absorbed.is_empty | effects.absorbed.runs_off] = -np.inf
    return values


def level_index(name: str, levels: Any) -> pd.Index[Any]:
    """Return a factor's levels as an index. Those of an interaction are a MultiIndex."""
    index: pd.Index[Any] = pd.Index(levels.tolist())
    names = name.split(":", index.nlevels - 1)
    return index.set_names(names) if len(names) == index.nlevels else index


def has_one_intercept(fit: Fitted) -> bool:
    """Tell whether the fit's only random term is an intercept in the mean."""
    kinds = [(name, term.effects.terms) for name, term in fit.model.grouping.random]
    return kinds == [(MEAN, ())]


@dataclass(frozen=True, eq=False, repr=False)
class RandomEffects:
    """The random effects of one grouping factor, in one part of a model.

    Terms with the same groups, such as ``(1 | g) + (0 + x | g)``, are one set of effects, with no
    correlation between the terms.
    """

    name: str
    _fit: Fitted
    _specs: Mapping[int, RandomSpec]

    @property
    def cov(self) -> pd.DataFrame:
        """The covariance matrix of one group's effects."""
        matrix = block_diag(*map(self._fitted.term_covariance, self._specs))
        return pd.DataFrame(matrix, self._names, self._names)

    @property
    def sd(self) -> pd.Series[float]:
        """The standard deviation of each effect. At its boundary it is exactly 0."""
        return pd.Series(np.sqrt(np.diag(self.cov)), self._names, name="sd")

    @property
    def sd_se(self) -> pd.Series[float]:
        """The standard errors of `sd`; NaN where that is 0."""
        errors = [sd_error(self._fitted, *at, self._fit.covariance.matrix) for at in self._columns]
        return pd.Series(errors, self._names, name="sd_se")

    @property
    def corr(self) -> pd.DataFrame:
        """The correlations of the effects; NaN for an effect that does not vary."""
        variances = np.diag(self.cov)
        ratios: pd.DataFrame = self.cov / np.sqrt(np.outer(variances, variances))
        return ratios.clip(-1, 1)

    @property
    def effects(self) -> pd.DataFrame:
        """Each group's conditional modes, ``estimate``, and their conditional ``sd``.

        With several effects, each of the two is a frame with a column for every effect. As in
        lme4, the standard deviations take the model's parameters as known.
        """
        parts = {"estimate": self._fitted.modes, "sd": self._fitted.conditional_sds}
        values = np.concatenate([of_term(k) for of_term in parts.values() for k in self._specs])
        columns = pd.MultiIndex.from_product([list(parts), self._names])
        table = pd.DataFrame(values.T, self.groups, columns)
        return table if len(self._names) > 1 else table.droplevel(1, axis=1)

    @property
    def groups(self) -> pd.Index[Any]:
        """The labels of the groups."""
        spec = next(iter(self._specs.values()))
        return level_index(spec.term.name, spec.levels)

    def conf_int(self, alpha: float = 0.05, method: str = "profile") -> pd.DataFrame:
        """Return an interval for each of `sd`, with columns 0 and 1.

        With few groups, a fit by maximum likelihood gives intervals that lie too low. Those of a
        fit with ``method="reml"`` hold their level.

        Parameters
        ----------
        alpha : float, default 0.05
            One less the confidence level.
        method : {"profile", "wald"}, default "profile"
            The profile interval may reach 0. Wald's is on the log scale, as glmmTMB's is. It
            follows the fit's covariance, and is NaN at a standard deviation of 0.
        """
        z = critical_z(alpha)
        if one_of("method", method, ("profile", "wald")) == "profile":
            limits = [sd_interval(self._fit.estimate, *at, z) for at in self._columns]
            return pd.DataFrame(limits, self._names)
        with np.errstate(over="ignore"):
            factors = np.exp(np.outer(self.sd_se / self.sd, [-z, z]))
        return pd.DataFrame(factors, self._names).mul(self.sd, axis=0)

    def test(self) -> TestResult:
        """Test that the groups do not differ, by the likelihood ratio to the fit without them.

        A variance of 0 is on a boundary, so the p-value is that of a mixture of chi-squared
        distributions. To test one slope, compare two fits with `negbin.anova`.
        """
        full = self._fit.estimate
        full.require_comparable()
        without = submodel(full, lambda block: block, self._specs)
        test = likelihood_ratio(without, full, self._fit.cov_choice.correction(full))
        title = f"Likelihood ratio test of no variance between the groups of {self.name}"
        return replace(test, title=title)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each standard deviation and correlation, with its Wald interval.

        The intervals are symmetric in log(sd) and in Fisher's z. Wald's test does not hold at a
        boundary, so ``statistic`` and ``p_value`` are NaN; see `test`.
        """
        sds = np.column_stack([self.sd, self.sd_se, self.conf_int(alpha, "wald")])
        rows = dict(zip("sd__" + self._names, sds, strict=True))
        for first, second in self._pairs:
            value, error = self.corr.to_numpy()[first, second], self._correlation_se(first, second)
            with np.errstate(all="ignore"):
                margins = np.array([-1, 1]) * critical_z(alpha) * error / (1 - value**2)
                limits = np.tanh(np.arctanh(value) + margins)
            rows[f"cor__{self._names[first]}.{self._names[second]}"] = [value, error, *limits]
        known = ["estimate", "std_error", "conf_low", "conf_high"]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=known)
        table = table.assign(group=self.name, term=table.index).reset_index(drop=True)
        return table.reindex(columns=["group", "term", *BROOM_COLUMNS])

    def __repr__(self) -> str:
        return repr(VarianceComponents({self.name: self}))

    @property
    def _fitted(self) -> Effects:
        assert self._fit.estimate.effects is not None
        return self._fit.estimate.effects

    @property
    def _names(self) -> pd.Index[str]:
        names = [name for spec in self._specs.values() for name in spec.effects.names]
        return pd.Index(list(distinct_names(names)), dtype=str)

    @property
    def _columns(self) -> list[tuple[int, int]]:
        """The term of each effect, and its place in that term."""
        return [(k, column) for k in self._specs for column in range(self._fitted.terms[k].width)]

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        """The pairs of effects whose correlation is estimated."""
        terms = [index for index, _ in self._columns]
        return [
            (first, second)
            for first, second in combinations(range(len(terms)), 2)
            if terms[first] == terms[second] and self._specs[terms[first]].term.correlated
        ]

    def _correlation_se(self, first: int, second: int) -> float:
        (index, i), (_, j) = self._columns[first], self._columns[second]
        cov = self._fitted.term_covariance(index)
        if not cov[i, j] ** 2 < _PERFECT * cov[i, i] * cov[j, j]:
            return math.nan
        slopes = self._fitted.term_covariance_gradient(index)
        of_log_sds = (slopes[i, i] / cov[i, i] + slopes[j, j] / cov[j, j]) / 2
        gradient = slopes[i, j] - cov[i, j] * of_log_sds
        variance = gradient @ self._fit.covariance.matrix @ gradient
        return float(errors_from(variance / (cov[i, i] * cov[j, j])))


@dataclass(frozen=True, eq=False, repr=False)
class VarianceComponents(Mapping[str, RandomEffects]):
    """What `Results.random` gives: the `RandomEffects` of each grouping. It prints as a table."""

    _by_name: Mapping[str, RandomEffects]

    def __getitem__(self, name: str) -> RandomEffects:
        if name not in self._by_name:
            raise KeyError(f"no random term has the groups {name!r}; the fit has {quoted([*self])}")
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the rows of every grouping's `RandomEffects.tidy`."""
        return pd.concat([each.tidy(alpha) for each in self.values()], ignore_index=True)

    def summary(self) -> Summary:
        """Return the table, which has ``as_latex()``, ``as_markdown()`` and ``as_frame()``."""
        labels, correlations = [], []
        for name, each in self.items():
            corr, groups = each.corr.to_numpy(), [name, f"{len(each.groups):,}"]
            for row, effect in enumerate(each.sd.index):
                labels.append([*(("", "") if row else groups), effect])
                earlier = (corr[pair] for pair in each._pairs if pair[1] == row)
                correlations.append([f"{r:.3f}".replace("nan", "NA") for r in earlier])
        sds = format_column((sd for each in self.values() for sd in each.sd), _DIGITS)
        errors = format_column((se for each in self.values() for se in each.sd_se), _DIGITS)
        width = max(map(len, correlations))
        rows = [
            [*label, sd, error, *related, *[""] * (width - len(related))]
            for label, sd, error, related in zip(labels, sds, errors, correlations, strict=True)
        ]
        header = ["", "Groups", "Effect", "Std. Dev.", "Std. Error"]
        header += [f"Corr. {column + 1}" if width > 1 else "Corr." for column in range(width)]
        return Summary([Table(rows, header, "lrldd" + "d" * width, title="Random effects:")])

    def as_markdown(self) -> str:
        """The table as Markdown."""
        return self.summary().as_markdown()

    def as_frame(self) -> pd.DataFrame:
        """The cells of the table, as the text that is printed."""
        return self.summary().as_frame()

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def variance_components(fit: Fitted) -> VarianceComponents:
    """Gather the random terms by their predictor and their groups."""
    effects, gathered = fit.estimate.effects, dict[tuple[str, str], dict[int, RandomSpec]]()
    if not (effects and effects.random):
        raise UndefinedError("this fit has no random term; add one, as in 'y ~ x + (1 | site)'")
    for index, spec in random_specs(fit).items():
        gathered.setdefault((effects.terms[index].predictor, spec.term.name), {})[index] = spec
    names = distinct_names([fit.model.prefix(predictor) + name for predictor, name in gathered])
    pairs = zip(names, gathered.values(), strict=True)
    return VarianceComponents({name: RandomEffects(name, fit, specs) for name, specs in pairs})


def random_specs(fit: Fitted) -> dict[int, RandomSpec]:
    """Return what each random term learned, by its index among the terms of effects."""
    specs = (random for spec in fit.model.specs.values() for random in spec.random)
    return dict(enumerate(specs, start=len(fit.model.grouping.absorbed)))


def lone_intercept(fit: Fitted, feature: str) -> RandomEffects:
    """Return the fit's one random intercept, or refuse the `feature` that needs it."""
    if not has_one_intercept(fit):
        raise UndefinedError(
            f"{feature} needs a random intercept, and no other random term, as in "
            "'y ~ x + (1 | site)'" + ("; see fit.random" if fit.model.grouping.random else "")
        )
    (found,) = variance_components(fit).values()
    return found


def random_sd_conf_int(fit: Fitted, alpha: float, method: str) -> tuple[float, float]:
    """Return an interval for the standard deviation of a lone random intercept."""
    intercept = lone_intercept(fit, "random_sd_conf_int")
    low, high = intercept.conf_int(alpha, method).to_numpy()[0].tolist()
    if method == "wald" and not intercept.sd.item():
        raise NegbinError("random_sd is 0, where Wald's interval fails; use method='profile'")
    return low, high


def sd_error(effects: Effects, index: int, column: int, covariance: Floats) -> float:
    """Return the standard error of a random term's standard deviation; NaN where that is 0."""
    gradient = effects.term_covariance_gradient(index)[column, column]
    of_variance = gradient @ covariance @ gradient
    if not of_variance > 0:
        return math.nan
    return math.sqrt(of_variance / effects.term_covariance(index)[column, column]) / 2


def sd_interval(estimate: Estimate, index: int, column: int, z: float) -> tuple[float, float]:
    """Return the standard deviations that a likelihood ratio under z^2 does not rule out."""
    estimate.require_comparable()
    effects, terms = estimate.effects, estimate.problem.terms
    assert effects is not None
    assert terms is not None

    def refit(sd: float) -> Estimate:
        # The likelihood is even in the sd. Below zero it is held level, or it would rise again.
        held = terms.holding_sd(index, column, max(sd, 0))
        return estimate.refit(estimate.data, start=estimate.start, terms=held)

    basis = terms.members[index].basis
    step = _FIRST_STEP * (1 if basis is None else np.linalg.norm(basis[column]))
    scale = float(np.fmin(sd_error(effects, index, column, inverse_information(estimate)), step))
    centre = math.sqrt(effects.term_covariance(index)[column, column])
    profile = Profile(estimate, refit, centre, scale)
    return 0.0 if not centre or profile.root(0.0) >= -z else profile.limit(-z), profile.limit(z)


def theta_bias(fit: Fitted, long_panel: int = _LONG_PANEL) -> str | None:
    """Say that theta is biased, if absorbed effects have few rows each."""
    screening, family = fit.estimate.problem.screening, fit.estimate.family
    if not (screening and family.estimates_theta) or fit.model.grouping.method == "reml":
        return None
    length = screening.rows.frequencies.sum() / screening.span.rank
    is_biased = length < long_panel
    if correction := fit.estimate.correction:
        length, at = correction.rows_per_effect, fit.estimate.layout.slices[DISPERSION]
        variance = np.vdot(fit.estimate.problem.metric[at, at], fit.covariance.matrix[at, at])
        error = np.sqrt(variance) if variance > 0 else 0.0  # Off the maximum it may be negative.
        is_biased = 0 < _SMALL_BIAS * error * (length - 1) ** 2 < _THETA_BIAS_LEFT
    amount = "still biased a little upward" if correction else "biased upward"
    return (
        f"With {length:.1f} rows for each absorbed effect, theta is {amount}" if is_biased else None
    )


def biased_slopes(fit: Fitted) -> list[str]:
    """Name the mean's coefficients whose bias after a modified fit is large beside their error."""
    if not (correction := fit.estimate.correction):
        return []
    beta = fit.estimate.layout.slices[MEAN]
    left = abs(fit.jacobian[:, beta] @ correction.bias_left[beta])
    return fit.names_where(left > _SMALL_BIAS * fit.standard_errors)
