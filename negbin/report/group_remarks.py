"""What a user must be told about absorbed effects and random intercepts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from negbin.errors import (
    BoundaryWarning,
    ConvergenceWarning,
    DataWarning,
    SeparationWarning,
)
from negbin.fitting.absorbed import AbsorbedEstimate
from negbin.fitting.random import RandomEstimate
from negbin.inference.fitted import Fitted
from negbin.inference.group_effects import theta_bias
from negbin.report.notices import Notice, listed, notices


def all_notices(fit: Fitted) -> tuple[Notice, ...]:
    """Give every reason for which a fit cannot be read as usual, its groups' among them."""
    return (*notices(fit), *_group_notices(fit))


def _group_notices(fit: Fitted) -> Iterator[Notice]:
    """Give each reason, to do with its groups, for which a fit cannot be read as usual."""
    estimate = fit.estimate
    if isinstance(estimate, AbsorbedEstimate):
        effects = estimate.effects
        if effects.screened.separated.n_rows and not fit.separated:
            rows = fit.model.labels_where(effects.is_separated)
            yield Notice(
                f"Separation: the absorbed effects can fit {len(rows)} of the zero counts exactly "
                f"(rows {listed(rows)}), so some differences in fixef have no finite estimate. The "
                "coefficients come from the remaining rows.",
                SeparationWarning,
            )
    if isinstance(estimate, RandomEstimate):
        if estimate.family.estimates_theta and estimate.has_lone_rows:
            yield Notice(
                f"Each group of {fit.model.grouping.label} has one row, so theta and random_sd "
                "describe the same spread, and the data can barely tell them apart. Drop the "
                "term, or use family='poisson'.",
                DataWarning,
            )
        if not estimate.sd:
            yield Notice(
                f"The variance of {fit.model.grouping.label} is at its boundary of 0, so this is "
                "the fit without that term. See random_sd_conf_int() for how large it could be.",
                BoundaryWarning,
            )
        elif not estimate.is_settled:
            yield Notice(
                f"The fit still changed at {estimate.likelihood.nodes} quadrature nodes, so its "
                "last digits are unsure. The groups differ too much for a normal intercept; "
                "consider absorb=.",
                ConvergenceWarning,
            )


def group_notes(fit: Fitted) -> Iterator[str]:
    """Describe the groups, for the foot of a summary."""
    if isinstance(fit.estimate, AbsorbedEstimate):
        yield from _absorbed_notes(fit, fit.estimate)
    if isinstance(fit.estimate, RandomEstimate):
        yield _random_note(fit, fit.estimate)


def _absorbed_notes(fit: Fitted, estimate: AbsorbedEstimate) -> Iterator[str]:
    screened, sources = estimate.effects.screened, fit.model.grouping.sources
    sizes = (f"{name} ({size:,})" for name, size in zip(sources, screened.sizes, strict=True))
    yield f"Absorbed effects (levels): {', '.join(sizes)}; {screened.rank:,} are estimated."
    empty = [np.count_nonzero(np.isneginf(values)) for values in estimate.levels]
    if any(empty):
        groups = (f"{n:,} of {name}" for name, n in zip(sources, empty, strict=True) if n)
        rows = screened.every.n_rows - screened.rows.n_rows - screened.separated.n_rows
        yield (
            f"Groups with only zeros are set aside: {' and '.join(groups)}, with {rows:,} "
            "rows. They bear on no other estimate."
        )
    if bias := theta_bias(fit):
        is_naive = fit.cov_choice.kind == "nonrobust"
        yield f"{bias}, and these standard errors are too small." if is_naive else f"{bias}."


def _random_note(fit: Fitted, estimate: RandomEstimate) -> str:
    nodes = estimate.likelihood.nodes
    rule = f"adaptive quadrature with {nodes} nodes" if nodes > 1 else "Laplace's approximation"
    return (
        f"Random intercept for {fit.model.grouping.sources[0]}: {estimate.n_groups:,} groups, "
        f"standard deviation {estimate.sd:.4g}, by {rule}."
    )
