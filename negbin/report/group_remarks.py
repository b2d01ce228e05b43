"""What a user must be told about absorbed effects and random terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from negbin.errors import (
    BoundaryWarning,
    ConvergenceWarning,
    DataWarning,
    SeparationWarning,
    listed,
)
from negbin.families import MEAN
from negbin.fitting import Block, Effects
from negbin.fitting.effects import Screening
from negbin.inference.fitted import Fitted
from negbin.inference.group_effects import (
    biased_slopes,
    has_one_intercept,
    random_specs,
    theta_bias,
    variance_components,
)
from negbin.matrix import Mask
from negbin.report.notices import Notice, notices
from negbin.tables import Element

# With fewer rows than this for each effect, maximum likelihood overstates theta by a tenth or more.
_SHORT_PANEL = 20


def all_notices(fit: Fitted) -> tuple[Notice, ...]:
    """Give every reason for which a fit cannot be read as usual, its groups' among them."""
    return (*notices(fit), *_group_notices(fit))


def _group_notices(fit: Fitted) -> Iterator[Notice]:
    """Give each reason, to do with its groups, for which a fit cannot be read as usual."""
    effects, screening = fit.estimate.effects, fit.estimate.problem.screening
    if effects and screening and screening.separated.n_rows and not fit.separated:

        def is_separated(block: Block) -> Mask:
            return np.asarray(
                np.isneginf(effects.limits(block)) & ~effects.is_in_empty_group(block)
            )

        rows = fit.model.labels_where(is_separated)
        yield Notice(
            f"Separation: the absorbed effects can fit {len(rows)} of the zero counts exactly "
            f"(rows {listed(rows)}), so some differences in fixef have no finite estimate. The "
            "coefficients come from the remaining rows.",
            SeparationWarning,
        )
    is_default_ml = (
        screening and fit.model.grouping.method is None and not fit.model.grouping.random
    )
    if is_default_ml and (bias := theta_bias(fit, _SHORT_PANEL)):
        yield Notice(
            f"{bias}, and the slopes may be biased too, as they are in R. nb.fit corrects both; "
            "method='ml' keeps this fit without the warning.",
            DataWarning,
        )
    if effects and effects.nodes == 1 and not effects.is_settled:
        yield Notice(
            "Laplace's approximation has no maximum here, so these estimates are not reliable. "
            "Some effect has two likely values, as when a group's zeros may be structural or not, "
            "or under REML has no finite one. Drop any random term of the zero part, use "
            "nb.hurdle, or use method='ml'.",
            ConvergenceWarning,
        )
    if effects:
        for index, label in zip(effects.random, fit.model.grouping.random_labels, strict=True):
            yield from _random_notices(fit, effects, index, label)


def _random_notices(fit: Fitted, effects: Effects, index: int, label: str) -> Iterator[Notice]:
    term, is_alone = effects.terms[index], has_one_intercept(fit)
    is_intercept = term.predictor == MEAN and term.basis is None
    if is_intercept and fit.estimate.family.estimates_theta and term.n_levels >= fit.nobs:
        yield Notice(
            f"Each group of {label} has one row, so theta and its variance describe the same "
            "spread, and the data can barely tell them apart. Drop the term, or use "
            "family='poisson'.",
            DataWarning,
        )
    factor = effects.factor(index)
    if not factor.any():
        interval = "random_sd_conf_int()" if is_alone else "conf_int() of its entry in fit.random"
        yield Notice(
            f"The variance of {label} is at its boundary of 0, so this is the fit without that "
            f"term. See {interval} for how large it could be.",
            BoundaryWarning,
        )
    elif not factor.any(axis=1).all():
        columns = random_specs(fit)[index].effects.names
        names = [name for name, row in zip(columns, factor, strict=True) if not row.any()]
        yield Notice(
            f"In {label} the variance of {listed(names)} is at its boundary of 0, so this is the "
            "fit without that effect.",
            BoundaryWarning,
        )
    elif not factor.any(axis=0).all():
        edge = "a correlation of 1 or -1" if term.width == 2 else "a singular covariance"
        yield Notice(
            f"The effects of {label} are at a boundary, with {edge}. The other estimates are "
            "valid, but the data do not support so many variances; consider || or fewer slopes.",
            BoundaryWarning,
        )
    elif not effects.is_settled and effects.nodes > 1:
        yield Notice(
            f"The fit still changed at {effects.nodes} quadrature nodes, so its last digits are "
            "unsure. The groups differ too much for a normal intercept; consider absorb=.",
            ConvergenceWarning,
        )


def group_notes(fit: Fitted) -> Iterator[str]:
    """Describe the groups, for the foot of a summary."""
    effects, screening = fit.estimate.effects, fit.estimate.problem.screening
    if effects and screening:
        yield from _absorbed_notes(fit, effects, screening)
    if effects and effects.random:
        yield from _random_notes(fit, effects)
    if fit.model.grouping.smooths:
        yield (
            f"Smoothness chosen by {str(fit.model.grouping.method).upper()}. The log-likelihood is "
            "that at the estimates, and AIC counts effective degrees of freedom."
        )
    if fit.is_restricted:
        yield (
            "Fitted by REML, whose likelihood and AIC cannot compare models with other "
            "coefficients. Likelihood ratio tests of terms and step() therefore refit by ML."
        )


def _absorbed_notes(fit: Fitted, effects: Effects, screening: Screening) -> Iterator[str]:
    assert effects.absorbed is not None
    places = dict(zip(fit.model.grouping.absorbed, effects.slices, strict=False))

    def counted(chosen: Mask) -> str:
        counts = {name: np.count_nonzero(chosen[at]) for name, at in places.items()}
        return " and ".join(f"{n:,} of {name}" for name, n in counts.items() if n)

    sizes = (f"{name} ({at.stop - at.start:,})" for name, at in places.items())
    yield f"Absorbed effects (levels): {', '.join(sizes)}; {screening.rank:,} are estimated."
    if groups := counted(screening.is_empty):
        rows = screening.every.n_rows - screening.rows.n_rows - screening.separated.n_rows
        yield (
            f"Groups with only zeros are set aside: {groups}, with {rows:,} rows. They bear on no "
            "other estimate."
        )
    if groups := counted(effects.absorbed.runs_off):
        yield f"The counts of some groups are too low for a finite effect: {groups}."
    if MEAN in fit.family.blind_to_zeros and (groups := counted(effects.absorbed.shares == 0)):
        yield f"Groups with only zeros have no effect in the count part, and no mean: {groups}."
    if fit.estimate.correction:
        yield (
            "The estimates maximise a modified profile likelihood, which allows for the number of "
            "effects. The log-likelihood, AIC and BIC are those of the ML fit (method='ml')."
        )
    if names := biased_slopes(fit):
        largest = max(places, key=lambda name: places[name].stop - places[name].start)
        yield (
            f"The groups are so short, or so many, that the bias left in {listed(names)} may not "
            "be small beside the standard error. Poisson's slopes have no such bias: use "
            f"family='poisson' with cluster={largest!r}."
        )
    if bias := theta_bias(fit):
        is_naive = fit.cov_choice.kind == "nonrobust" and not fit.estimate.correction
        yield f"{bias}, and these standard errors are too small." if is_naive else f"{bias}."


def _random_notes(fit: Fitted, effects: Effects) -> Iterator[str]:
    nodes = effects.nodes
    rule = f"adaptive quadrature with {nodes} nodes" if nodes > 1 else "Laplace's approximation"
    if not has_one_intercept(fit):
        yield f"The random effects are integrated out by {rule}."
        return
    (intercept,) = variance_components(fit).values()
    yield (
        f"Random intercept for {intercept.name}: {len(intercept.groups):,} groups, standard "
        f"deviation {intercept.sd.item():.4g}, by {rule}."
    )


def variance_table(fit: Fitted) -> Sequence[Element]:
    """Return the table of variance components. A lone intercept is listed with theta instead."""
    if not fit.model.grouping.random or has_one_intercept(fit):
        return ()
    return variance_components(fit).summary().blocks
