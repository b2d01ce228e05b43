"""The quantities that a row can predict: functions of its linear predictors, with their slopes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit

from negbin.errors import NegbinError, one_of
from negbin.families import MEAN, Family, Predictors
from negbin.inference.fitted import Fitted, remembered
from negbin.matrix import Floats
from negbin.prediction.unknown_groups import (
    SPREADS,
    GroupNodes,
    has_spreads,
    integrate,
    total_variance,
)

# The cube root of the rounding error, at which a central difference keeps the most digits.
DIFFERENCE_STEP = 6e-6
# A table of probabilities or of simulated counts may have so many columns, and take 4 GB.
_MAX_COLUMNS = 1_000_000
_MAX_VALUES = 500_000_000
# As many estimates as a design may have columns; their covariance matrix takes 200 MB.
MAX_ESTIMATES = 5_000


class Scale(Enum):
    """A scale on which an estimate is nearly normal, so that its interval is symmetric there."""

    identity = "identity"
    log = "log"
    sqrt = "sqrt"
    logit = "logit"

    @property
    def is_unbounded(self) -> bool:
        """Whether the edges of the estimate's range are at infinity on this scale."""
        return self in (Scale.log, Scale.logit)

    def link(self, value: Floats) -> Floats:
        """Return values on this scale."""
        return np.asarray(_TRANSFORMS[self.value][0](value))

    def inverse(self, linked: Floats) -> Floats:
        """Return the values that stand at these points of the scale."""
        return np.asarray(_TRANSFORMS[self.value][1](linked))

    def slope(self, value: Floats) -> Floats:
        """Return the derivative of `inverse`, at the points where it gives these values."""
        return np.asarray(_TRANSFORMS[self.value][2](value))

    def shifted(self, value: Floats, change: Floats) -> Floats:
        """Move `value` on this scale as far as `change` would move it to first order."""
        moved = self.inverse(self.link(value) + change / self.slope(value))
        return np.where(change == 0, value, moved)


_TRANSFORMS: dict[str, tuple[Callable[[Floats], Any], ...]] = {
    "identity": (np.copy, np.copy, np.ones_like),
    "log": (np.log, np.exp, np.asarray),
    "sqrt": (np.sqrt, lambda root: np.maximum(root, 0) ** 2, lambda value: 2 * np.sqrt(value)),
    "logit": (logit, expit, lambda value: value * (1 - value)),
}


@dataclass(frozen=True)
class Estimand:
    """A quantity to predict: a function of the predictors, whose values broadcast to (1, rows).

    Attributes
    ----------
    slopes
        Its derivative in each predictor that it depends on.
    power
        If it depends on the mean's predictor alone, with a slope that is proportional to
        exp(power * eta): 1 for a mean under the log link, and 0 for the predictor itself.
    """

    value: Callable[[Predictors], Floats]
    slopes: Callable[[Predictors], Predictors]
    scale: Scale
    power: int | None = None

    def on_scale(self, scale: Scale) -> Estimand:
        """Return the function as it stands on a scale, such as its logarithm."""

        def slopes(eta: Predictors) -> Predictors:
            slope = scale.slope(self.value(eta))
            return {name: values / slope for name, values in self.slopes(eta).items()}

        power = 0 if scale is Scale.log and self.power == 1 else None
        return Estimand(lambda eta: scale.link(self.value(eta)), slopes, Scale.identity, power)

    def over_groups(self, family: Family, count: int | None = None) -> Estimand:
        """Return its mean over any unknown effects. It may be the probability of a `count`."""

        def value(eta: Predictors) -> Floats:
            if not has_spreads(eta):
                return self.value(eta)
            return integrate(lambda nodes: nodes.mean(self.value(nodes.eta)), family, eta, count)

        def slopes(eta: Predictors) -> Predictors:
            if not has_spreads(eta):
                return self.slopes(eta)
            moved = self.slopes({name: np.ravel(values)[:1] for name, values in eta.items()})
            keys = [key for key in eta if SPREADS.get(key, key) in moved]

            def means(nodes: GroupNodes) -> Floats:
                own = self.slopes(nodes.eta)
                factors = {key: nodes.z.get(key, float(key not in SPREADS)) for key in keys}
                found = [nodes.mean(own[SPREADS.get(key, key)] * factors[key]) for key in keys]
                return np.reshape(found, (len(keys), len(nodes.y)))

            return dict(zip(keys, integrate(means, family, eta, count), strict=True))

        return replace(self, value=value, slopes=slopes)


def read_counts(fit: Fitted, which: str, y_values: Any, n_rows: int) -> list[int] | None:
    """Return the counts of ``which="prob"``, or None for a quantity that has one value a row."""
    if one_of("which", which, [*_names(fit), "prob"]) != "prob":
        if y_values is not None:
            raise NegbinError(f"y_values= goes with which='prob', not with {which!r}")
        return None
    if y_values is None:
        y_values = range(largest_count(fit) + 1)
    given = y_values if isinstance(y_values, range) else np.atleast_1d(y_values)
    check_size(n_rows, len(given), "choose fewer counts with y_values=")
    counts = np.asarray(given)
    is_numbers = counts.ndim == 1 and len(counts) and counts.dtype.kind in "iuf"
    if not (is_numbers and (np.isfinite(counts) & (counts == abs(counts.round()))).all()):
        raise NegbinError("y_values must be one or more whole numbers from 0 up, as in range(10)")
    return list(dict.fromkeys(map(int, counts)))


def read_quantities(fit: Fitted, which: str, counts: Sequence[int] | None) -> list[Estimand]:
    """Return the probability of each of `counts`, or else the one quantity."""
    if counts is None:
        return [read_quantity(fit, which)]
    family = fit.estimate.family
    return [_probability(family, count).over_groups(family, count) for count in counts]


def read_quantity(fit: Fitted, which: str) -> Estimand:
    """Return a quantity that has one value a row."""
    family = fit.estimate.family
    if one_of("which", which, _names(fit)) in ("link", "linear"):
        return Estimand(lambda eta: eta[MEAN], lambda eta: {MEAN: 1.0}, Scale.identity, power=0)
    if which in ("variance", "var"):
        variance = partial(total_variance, family, scale=fit.scale)
        return Estimand(variance, partial(_variance_slopes, family, fit.scale), Scale.log)
    if which == "mean":
        is_exponential = type(family).mean is Family.mean and not family.link.is_bounded
        power = 1 if is_exponential else None
        found = Estimand(family.mean, family.mean_gradient, Scale(family.link.value), power)
    else:
        own, scale = (
            family.quantities[which],
            Scale.logit if which.startswith("prob") else Scale.log,
        )
        found = Estimand(lambda eta: own(eta).value, lambda eta: own(eta).gradient, scale)
    return found.over_groups(family)


def _names(fit: Fitted) -> list[str]:
    """The last two are statsmodels' spellings."""
    return [
        *dict.fromkeys(
            ["mean", *fit.estimate.family.quantities, "link", "variance", "linear", "var"]
        )
    ]


@remembered
def largest_count(fit: Fitted) -> int:
    """Return the largest of the fitted counts."""
    return int(fit.estimate.data.reduce(lambda block: block.y.max(initial=0), max))


def check_size(n_rows: int, n_columns: int, remedy: str) -> None:
    """Refuse a result that would not fit in memory."""
    if n_columns > _MAX_COLUMNS or n_columns * n_rows > _MAX_VALUES:
        raise NegbinError(
            f"the result would have {n_rows:,} rows of {n_columns:,} columns, and the "
            f"limits are {_MAX_COLUMNS:,} columns and {_MAX_VALUES:,} cells; {remedy}"
        )


def check_estimates(count: int, remedy: str) -> None:
    """Refuse a table whose covariance matrix would be too large."""
    if count > MAX_ESTIMATES:
        raise NegbinError(
            f"the table would have {count:,} cells, and the limit is {MAX_ESTIMATES:,}; {remedy}"
        )


def _probability(family: Family, count: int) -> Estimand:
    y = np.full((1, 1), float(count))

    def slopes(eta: Predictors) -> Predictors:
        terms = family.terms(y, eta)
        chance = np.exp(terms.value)
        return {n: np.where(chance > 0, chance * score, 0.0) for n, score in terms.score.items()}

    return Estimand(lambda eta: np.exp(family.terms(y, eta).value), slopes, Scale.logit)


def _variance_slopes(family: Family, scale: float, eta: Predictors) -> Predictors:
    """Take central differences, which spares every family a formula that little else needs."""
    slopes = {}
    for name, centre in eta.items():
        has_units = name == MEAN and family.link.is_bounded
        step = DIFFERENCE_STEP * (centre if has_units else 1.0)
        low, high = (
            total_variance(family, {**eta, name: centre + s}, scale) for s in (-step, step)
        )
        slopes[name] = np.where(np.isinf(centre) | (step == 0), 0.0, (high - low) / (2 * step))
    return slopes
