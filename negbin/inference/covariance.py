"""The kinds of covariance, each a function of an estimate."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from negbin.errors import DataError, DataWarning, warn
from negbin.fitting import SCALES, Block, Blocks, Estimate, informative_rows
from negbin.inference.bootstrap import bootstrap_covariance
from negbin.inference.clusters import Clusters, Way, meat
from negbin.inference.cr2 import cr2_sandwich
from negbin.inference.few_groups import FewGroups
from negbin.inference.leverage import MeanLeverage, leverage
from negbin.inference.lone import unless_lone
from negbin.inference.series import Periods
from negbin.inference.survey import Survey
from negbin.inference.wald import Covariance, conditioned, variances
from negbin.matrix import Floats, Matrix, compact

MODEL_BASED = {
    "nonrobust": "",
    "corrected": ", corrected for degrees of freedom",
    "quasi": " times the Pearson dispersion",
}
"""The kinds that take the model's variance as right up to a scale, and what that scale is."""

# The power of 1 - leverage that divides each row's score.
_LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}
# Nearer to 1 than this, 1 - leverage is rounding.
_FULL_LEVERAGE = 1 - 1e-9
_FEW_GROUPS = (
    "A coefficient that rests on few groups has a t test, whose degrees of freedom allow for the "
    "error of the variance components. cov_type='nonrobust' gives z tests."
)


@dataclass(frozen=True)
class CovarianceChoice:
    """Which covariance to report.

    Attributes
    ----------
    information
        ``"observed"`` or ``"expected"``: the matrix that is inverted, or is a sandwich's bread.
    kind
        One of `KINDS`.
    units
        What is taken as independent, unless that is each row.
    replicates, seed
        For the bootstrap.
    uses_t
        Whether a sandwich or a mixed model has degrees of freedom, as by default in `negbin.fit`.
        A covariance that is asked for by name keeps the z tests that other packages give it.
    notes
        What a summary should say of the choice.
    asked
        The keywords that led to this choice, which a refit is given again.
    """

    information: str
    kind: str = "nonrobust"
    units: Clusters | Survey | Periods | None = None
    replicates: int = 0
    seed: int = 0
    uses_t: bool = field(default=False, compare=False)
    notes: tuple[str, ...] = ()
    asked: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_robust(self) -> bool:
        """Whether it is a sandwich or a bootstrap, which do not trust the model's variance."""
        return self.kind not in MODEL_BASED

    def correction(self, estimate: Estimate) -> float:
        """Return the factor that multiplies the inverse information, or divides a ratio test."""
        if self.kind == "quasi":
            return estimate.pearson_dispersion
        return degrees_correction(estimate) if self.kind == "corrected" else 1.0

    def rows(self, estimate: Estimate) -> Blocks:
        """Return the informative rows, with the codes of their units."""
        return self.units.rows if self.units else estimate.data.apply(informative_rows)

    def ways(self, estimate: Estimate) -> list[Way]:
        """Return the ways in which a sandwich sums scores within independent units."""
        if isinstance(self.units, Clusters | Survey):
            return self.units.ways
        if self.kind == "HC1" and estimate.df_resid <= 0:
            raise DataError("HC1 needs more rows than coefficients; simplify the model")
        return [Way(estimate.nobs / estimate.df_resid if self.kind == "HC1" else 1.0)]

    def inflation(self, estimate: Estimate) -> Callable[[Block], Floats | None]:
        """Return the function from a block to the factor by which HC2 or HC3 raises its residuals.

        Leverage shrinks the residual of the mean alone, not a row's score for theta.
        """
        if not (power := _LEVERAGE_POWERS.get(self.kind)):
            return lambda block: None
        hat = leverage(estimate, self.information)

        def of_block(block: Block) -> Floats:
            if ((values := hat(block)) > _FULL_LEVERAGE).any():
                raise DataError(
                    "HC2 and HC3 divide by 1 - leverage, and some row has a leverage of 1, as the "
                    "only row of a level does; merge such levels, or use cov_type='HC1'"
                )
            return np.asarray((1 - values) ** -power)

        return of_block

    def applying(self, change: Callable[[Block], Block]) -> CovarianceChoice:
        """Return the choice for a fit to the same rows whose columns are changed."""
        if self.units is None:
            return self
        return replace(self, units=replace(self.units, rows=self.units.rows.apply(change)))


def inverse_information(estimate: Estimate) -> Floats:
    """Invert the information, leaving out parameters that are fixed or on a boundary."""
    free = compact(estimate.free)
    try:
        return np.asarray(free @ np.linalg.inv(free.T @ estimate.information @ free) @ free.T)
    except np.linalg.LinAlgError:  # Only a fit that has not converged can be singular.
        return np.full(estimate.information.shape, np.nan)


def given_smoothness(estimate: Estimate) -> Floats:
    """Return the inverse information, conditional on the smoothing parameters."""
    assert estimate.effects is not None
    count = sum(estimate.effects.terms[index].n_scales for index in estimate.effects.smooths)
    last = estimate.layout.slices[SCALES].stop
    return conditioned(inverse_information(estimate), slice(last - count, last))


def sandwich_meat(
    estimate: Estimate, choice: CovarianceChoice, scores: Callable[[Block, Floats | None], Matrix]
) -> Floats:
    """Return the covariance of the summed `scores`, whose first columns are `Estimate.scores`."""
    if isinstance(choice.units, Periods):
        return choice.units.meat(estimate, lambda block: scores(block, None))[0]
    factors = choice.inflation(estimate)
    return meat(choice.rows(estimate), choice.ways(estimate), lambda b: scores(b, factors(b)))


def _model_based(estimate: Estimate, choice: CovarianceChoice) -> Covariance:
    factor, df, is_quasi = choice.correction(estimate), math.inf, choice.kind == "quasi"
    matrix = inverse_information(estimate) * factor
    description = f"{choice.information} information{MODEL_BASED[choice.kind]}"
    has_groups = estimate.effects and (choice.uses_t or is_quasi)
    if has_groups and (groups := FewGroups.from_estimate(estimate, matrix)):
        return Covariance(matrix, description, groups, is_scaled=True, notes=(_FEW_GROUPS,))
    if is_quasi:
        used = estimate.penalty / factor if estimate.penalty else 0.0
        df = float(estimate.df_resid - used) or math.nan
    return Covariance(matrix, description, df, is_scaled=is_quasi)


def _between_bread(estimate: Estimate, middle: Floats) -> Floats:
    """Return the sandwich whose meat is `middle`.

    With smooths, the penalty is added to the meat, and the smoothing parameters keep their
    model-based variance.
    """
    bread, effects = inverse_information(estimate), estimate.effects
    if not (effects and effects.smooths):
        return bread @ middle @ bread
    given, drifts = given_smoothness(estimate), effects.drifts[effects.positions(effects.smooths)]
    by_model = given @ drifts.T @ drifts @ given + bread - given
    return given @ middle @ given + quasi_dispersion(estimate) * by_model


def _sandwich(estimate: Estimate, choice: CovarianceChoice) -> Floats:
    return _between_bread(estimate, sandwich_meat(estimate, choice, estimate.scores))


def _by_row(estimate: Estimate, choice: CovarianceChoice) -> Covariance:
    matrix, description = _sandwich(estimate, choice), f"{choice.kind} sandwich"
    if not choice.uses_t:
        return Covariance(matrix, description)
    reference = MeanLeverage.from_rows(estimate, choice.rows(estimate))
    return Covariance(matrix, f"{description}, for sampling weights", reference)


def _by_cluster(estimate: Estimate, choice: CovarianceChoice) -> Covariance:
    assert isinstance(choice.units, Clusters)
    matrix, description = _sandwich(estimate, choice), f"sandwich over {choice.units}"
    _warn_of_negative_variances(estimate, choice.units, matrix)
    if not choice.uses_t:
        return Covariance(matrix, description)
    clusters, df = choice.units, choice.units.fewest - 1.0
    reference = unless_lone(df, matrix, estimate, clusters.rows, clusters.ways[:2])
    return Covariance(matrix, description, reference)


def _cr2(estimate: Estimate, choice: CovarianceChoice) -> Covariance:
    assert isinstance(choice.units, Clusters)
    bread, scale = inverse_information(estimate), partial(residual_scale, estimate)
    matrix, reference = cr2_sandwich(estimate, choice.units, bread, scale)
    return Covariance(matrix, f"CR2 sandwich over {choice.units}", reference)


def _survey(estimate: Estimate, choice: CovarianceChoice) -> Covariance:
    assert isinstance(choice.units, Survey)
    design, matrix = choice.units, _sandwich(estimate, choice)
    clusters = [way for way in design.ways[:1] if way.codes and choice.uses_t]
    reference = unless_lone(design.df, matrix, estimate, design.rows, clusters)
    return Covariance(matrix, f"survey design, {design}", reference)


def _newey_west(estimate: Estimate, choice: CovarianceChoice) -> Covariance:
    periods = choice.units
    assert isinstance(periods, Periods)
    middle, maxlags = periods.meat(estimate, estimate.scores)
    authors = "Driscoll-Kraay" if len(periods.steps) < periods.rows.n_rows else "Newey-West"
    description = f"HAC ({authors}) {periods.order}, {maxlags:,} lag{'s' * (maxlags != 1)}"
    return Covariance(_between_bread(estimate, middle), description)


def _bootstrap(estimate: Estimate, choice: CovarianceChoice) -> Covariance:
    clusters = choice.units if isinstance(choice.units, Clusters) else None
    matrix = bootstrap_covariance(estimate, choice.replicates, choice.seed, clusters)
    _warn_of_negative_variances(estimate, clusters, matrix)
    description = f"bootstrap of {clusters or 'rows'}, {choice.replicates:,} replicates"
    return Covariance(matrix, description)


KINDS: Mapping[str, Callable[[Estimate, CovarianceChoice], Covariance]] = {
    **dict.fromkeys(MODEL_BASED, _model_based),
    **dict.fromkeys(("HC0", "HC1", "HC2", "HC3"), _by_row),
    "CR2": _cr2,
    "cluster": _by_cluster,
    "survey": _survey,
    "HAC": _newey_west,
    "bootstrap": _bootstrap,
}
"""Each `cov_type`, and its function of an estimate under the chosen information."""


def _warn_of_negative_variances(
    estimate: Estimate, clusters: Clusters | None, matrix: Floats
) -> None:
    if clusters is None or len(clusters.keys) < 2:
        return
    jacobian = np.concatenate([estimate.jacobian(name) for name in estimate.problem.bases])
    if count := np.count_nonzero(variances(jacobian, matrix) < 0):
        warn(
            f"Two-way clustering subtracts one covariance from others, and here leaves {count} of "
            "the variances negative, so those standard errors are NaN. This happens with few "
            "clusters; cluster by one grouping only.",
            DataWarning,
        )


def quasi_dispersion(estimate: Estimate) -> float:
    """Return what multiplies the family's variance: 1, unless it is a quasi-likelihood."""
    return estimate.pearson_dispersion if estimate.family.is_quasi else 1.0


def residual_scale(estimate: Estimate) -> float:
    """Return the factor by which the scores of independent rows vary more than the model says."""
    n, weight, _, squares = estimate.pearson_sums
    spare = n - estimate.fitted_rank
    return squares / weight * n / spare if spare > 0 else math.nan


def degrees_correction(estimate: Estimate) -> float:
    """Return the factor by which the information understates the coefficients' variance.

    Maximum likelihood sets theta so that the residuals of n rows have n degrees of freedom, where
    k coefficients and effects leave them n - k. That gives n / (n - k). Where theta is fixed or
    infinite it has not adapted to the residuals, so they are measured by Pearson's statistic.
    Rows that are fitted exactly as zeros do not count, nor does what they alone determine.
    With no row to spare the counts are fitted exactly, and Pearson's factor has its least value.
    """
    n, weight, pearson, _ = estimate.pearson_sums
    spare = n - estimate.fitted_rank
    if not spare > 0:
        return 1.0
    if estimate.family.estimates_theta and not estimate.at_boundary:
        return n / spare
    return max(1.0, pearson / weight * n / spare)
