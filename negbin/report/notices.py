"""What a user must be told about a fit: warnings, which also head its summary, and footnotes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from negbin.errors import (
    BoundaryWarning,
    ConvergenceWarning,
    DataWarning,
    NegbinWarning,
    SeparationWarning,
    listed,
)
from negbin.families import DISPERSION, MEAN, POWER, ZERO
from negbin.fitting import FAR, Block, Effects, Estimate, is_informative
from negbin.fitting.effects import Screening
from negbin.inference import group_effects
from negbin.inference.fitted import Fitted, remembered
from negbin.matrix import Mask

# With fewer rows than this for each effect, maximum likelihood overstates theta by a tenth or more.
_SHORT_PANEL = 20


class Remarks(NamedTuple):
    """The sentences at the top of a summary, and those about its groups at the foot."""

    warnings: list[str]
    notes: list[str]

    @classmethod
    def from_fit(cls, fit: Fitted, *, anonymous: bool = False) -> Remarks:
        """Write them. If they are `anonymous`, they hold no label that could identify a row."""
        return cls([*map(str, notices(fit, anonymous=anonymous))], [*_group_notes(fit)])


@remembered
def remarks(fit: Fitted) -> Remarks:
    """Return the warnings and notes that need the fitted rows. A saved model stores them."""
    return Remarks.from_fit(fit)


def notices(fit: Fitted, *, anonymous: bool = False) -> Iterator[NegbinWarning]:
    """Yield a warning for each fault of a fit, such as separation or a boundary."""
    estimate, effects = fit.estimate, fit.estimate.effects

    def has_zero_mean(block: Block) -> Mask:
        mean = fit.family.mean(estimate.predictors(block))[0]
        return np.asarray((mean == 0) & is_informative(block))

    if not estimate.converged and not _has_no_maximum(effects):
        steps = "1 iteration" if estimate.iterations == 1 else f"{estimate.iterations} iterations"
        yield ConvergenceWarning(
            f"The fit has not converged after {steps}, so these are not "
            f"the maximum likelihood estimates. {_remedy(fit)}"
        )
    if MEAN in estimate.problem.separations:
        rows = _labels(fit, has_zero_mean, anonymous)
        with np.errstate(all="ignore"):
            count = estimate.data.reduce(lambda block: int(np.count_nonzero(has_zero_mean(block))))
        yield SeparationWarning(
            f"Separation: no finite estimate exists for {listed(fit.separated)}, because the "
            f"model can fit {count} zero counts exactly (rows {listed(rows, count)}). The other "
            "estimates come from the remaining rows. Merge or drop the levels or columns involved."
            + "".join(_empty_references(fit, MEAN))
        )
    if estimate.edge:
        rows = _labels(fit, has_zero_mean, anonymous)
        yield BoundaryWarning(
            f"The maximum lies on the boundary mu = 0 of the {fit.family.link} link, for rows "
            f"{listed(rows, estimate.edge.n_rows)}. Standard errors take those means as known to "
            "be 0; the log link has no such boundary."
        )
    if estimate.plateau:
        yield from _edges(fit)
    if effects:
        yield from _group_notices(fit, effects, anonymous)


def _labels(fit: Fitted, chosen: Callable[[Block], Mask], anonymous: bool) -> list[Any]:
    """Name some rows. The numbers of a default index identify nobody, so they are always shown."""
    labels, source = fit.model.source.labels_where(chosen), fit.model.source
    if anonymous and not (source.dropped.name is None and all(type(x) is int for x in labels)):
        return ["?"] * len(labels)
    return labels


def _empty_references(fit: Fitted, name: str) -> Iterator[str]:
    """Name each reference level that has only zeros, which makes every contrast infinite."""
    spec, coefficients = fit.model.specs[name], fit.estimate.coefficients(name)
    if spec.constant is not None and coefficients[spec.constant] > -np.inf:
        return
    for term, block in zip(spec.terms, spec.blocks, strict=False):
        (variable, *others), own = block.pieces, coefficients[term.columns]
        if others or not variable.coding or not variable.is_dummies or not variable.coding.omitted:
            continue
        if np.isfinite(own).any() or not np.isposinf(own).any():
            continue
        levels = spec.levels[variable.key]
        reference, other = (
            levels[variable.coding.omitted[0]],
            levels[variable.coding.kept[np.isposinf(own).argmax()]],
        )
        yield (
            f" The reference level of {term.label}, {reference!r}, has only zeros, so every "
            f"comparison with it is infinite. Choose another, as in "
            f"relevel({term.label}, {other!r})."
        )


class _Runaway(NamedTuple):
    """A predictor's infinite parameters, and the numbers of rows in which it is infinite."""

    names: list[str]
    low: int
    high: int
    rows: int

    def goes(self, top: str) -> str:
        """Say where it goes, given the name of its upper limit."""
        return "goes " + " and ".join(
            f"to {limit} in {'every row' if n == self.rows else f'{n} of {self.rows} rows'}"
            for limit, n in (("0", self.low), (top, self.high))
            if n
        )

    @property
    def verdict(self) -> str:
        return f"No finite estimate exists for {listed(self.names)}."


def _edges(fit: Fitted) -> Iterator[NegbinWarning]:
    """Warn of each predictor that goes to infinity, and say what still holds."""
    runaways = {name: _runaway(fit, name) for name in fit.estimate.family.predictors}
    flat = [
        name
        for name, found in runaways.items()
        if name not in (MEAN, DISPERSION, ZERO) or not found.low + found.high
    ]
    if names := [name for predictor in flat for name in runaways[predictor].names]:
        text = f"The likelihood is flat: these data do not determine {listed(names)}."
        yield BoundaryWarning(f"{text} Use a simpler family or fewer terms.")
    far = {name: found for name, found in runaways.items() if found.names and name not in flat}
    mean, theta = far.get(MEAN), far.get(DISPERSION)
    if mean and theta and mean.low and theta.low and DISPERSION in fit.family.blind_to_zeros:
        theta = theta._replace(names=mean.names + theta.names)
        yield BoundaryWarning(
            f"Theta {theta.goes('infinity')}, and the mean before truncation with it: the "
            f"positive counts follow the logarithmic series distribution. {theta.verdict} The "
            "other estimates and the fitted values still hold."
        )
        mean = theta = None
    if mean:
        text = f"The mean of the count part {mean.goes('infinity')}. {mean.verdict}"
        yield SeparationWarning(f"{text} The fitted values still hold.")
    if theta:
        text = f"Theta {theta.goes('infinity (the Poisson limit)')}. {theta.verdict}"
        yield BoundaryWarning(f"{text} The fitted values still hold.")
    if zero := far.get(ZERO):
        yield _zero_edge(fit, zero)


def _zero_edge(fit: Fitted, zero: _Runaway) -> NegbinWarning:
    text = f"probability of {fit.family.zero_event} {zero.goes('1')}"
    is_hurdle = MEAN in fit.family.blind_to_zeros
    references = "".join(_empty_references(fit, ZERO) if is_hurdle else ())
    if zero.rows in (zero.low, zero.high):
        return BoundaryWarning(
            f"The {text}, so this is the count part's own fit. {zero.verdict} Use "
            f"{'nb.truncated' if is_hurdle else 'nb.fit'}.{references}"
        )
    return SeparationWarning(
        f"Separation in the zero part: the {text}. {zero.verdict} Give the zero part fewer "
        f"terms, or merge the levels involved.{references}"
    )


def _runaway(fit: Fitted, name: str) -> _Runaway:
    names = ["theta" if name == DISPERSION else name]
    if name in fit.model.slices:
        names = fit.model.exog_names[fit.model.slices[name]]
    names = list(compress(names, fit.estimate.runaway(name) != 0))
    if not names:
        return _Runaway(names, 0, 0, 0)
    return _Runaway(
        names, *fit.estimate.problem.rows.reduce(partial(_far_rows, fit.estimate, name))
    )


def _far_rows(estimate: Estimate, name: str, block: Block) -> tuple[int, int, int]:
    """Count the rows in which a predictor is far below zero, far above it, and all of them."""
    eta = estimate.layout.predictors(block, estimate.params[None])[name] + 0 * block.y
    return int(np.count_nonzero(eta < -FAR)), int(np.count_nonzero(eta > FAR)), block.n_rows


def _group_notices(fit: Fitted, effects: Effects, anonymous: bool) -> Iterator[NegbinWarning]:
    """Yield the warnings about absorbed and random effects."""
    screening, grouping = fit.estimate.problem.screening, fit.model.grouping
    if screening and screening.separated.n_rows and not fit.separated:

        def is_separated(block: Block) -> Mask:
            return np.asarray(
                np.isneginf(effects.limits(block)) & ~effects.is_in_empty_group(block)
            )

        rows = _labels(fit, is_separated, anonymous)
        yield SeparationWarning(
            f"Separation: the absorbed effects can fit {len(rows)} of the zero counts exactly "
            f"(rows {listed(rows)}), so some differences in fixef have no finite estimate. The "
            "coefficients come from the remaining rows."
        )
    is_default_ml = screening and grouping.method is None and not grouping.random
    if is_default_ml and (bias := group_effects.theta_bias(fit, _SHORT_PANEL)):
        yield DataWarning(
            f"{bias}, and the slopes may be biased too, as they are in R. nb.fit corrects both; "
            "method='ml' keeps this fit without the warning."
        )
    terms = fit.estimate.problem.terms
    is_unmodified = grouping.method == "modified" and terms and terms.method == "ml"
    if is_unmodified and fit.estimate.df_resid > 0:
        yield ConvergenceWarning(
            "The modified likelihood has no maximum here, as these data say too little of some "
            "parameter. This is the ML fit, whose standard errors may be too small. Use a simpler "
            "family, or method='ml', which corrects them."
        )
    if _has_no_maximum(effects):
        yield ConvergenceWarning(
            "Laplace's approximation has no maximum here, so these estimates are not reliable. "
            "Some effect has two likely values, as when a group's zeros may be structural or not, "
            "or under REML has no finite one. Drop any random term of the zero part, use "
            "nb.hurdle, or use method='ml'."
        )
    if fit.estimate.problem.terms and fit.estimate.problem.terms.expects_zeros:
        yield BoundaryWarning(
            "With the observed information, Laplace's approximation has no maximum here, since "
            "some group's zeros may be structural or not. This fit takes the expected information "
            "on the zeros instead, so its log-likelihood differs a little from glmmTMB's."
        )
    for index, label in zip(effects.random, grouping.random_labels, strict=True):
        yield from _random_notices(fit, effects, index, label)


def _remedy(fit: Fitted) -> str:
    """Advise more steps only to a climb that used all that it had."""
    is_cut_short = fit.estimate.iterations >= fit.estimate.problem.stop.maxiter
    advice = "Raise maxiter, or simplify" if is_cut_short else "More steps will not help; simplify"
    if POWER in fit.estimate.family.predictors:
        return f"{advice} the model. NB-P's power may have no finite estimate; try 'nb1' or 'nb2'."
    return f"{advice} the model."


def _has_no_maximum(effects: Effects | None) -> bool:
    """Tell whether Laplace's approximation has failed, which has a notice of its own."""
    return bool(effects and effects.nodes == 1 and not effects.is_settled)


def _random_notices(
    fit: Fitted, effects: Effects, index: int, label: str
) -> Iterator[NegbinWarning]:
    term, is_alone = effects.terms[index], group_effects.has_one_intercept(fit)
    is_intercept = term.predictor == MEAN and term.basis is None
    if is_intercept and fit.estimate.family.estimates_theta and term.n_levels >= fit.nobs:
        yield DataWarning(
            f"Each group of {label} has one row, so theta and its variance describe the same "
            "spread, and the data can barely tell them apart. Drop the term, or use "
            "family='poisson'."
        )
    factor = effects.factor(index)
    if not factor.any():
        interval = "random_sd_conf_int()" if is_alone else "conf_int() of its entry in fit.random"
        yield BoundaryWarning(
            f"The variance of {label} is at its boundary of 0, so this is the fit without that "
            f"term. See {interval} for how large it could be."
        )
    elif not factor.any(axis=1).all():
        columns = group_effects.random_specs(fit)[index].effects.names
        names = [name for name, row in zip(columns, factor, strict=True) if not row.any()]
        yield BoundaryWarning(
            f"In {label} the variance of {listed(names)} is at its boundary of 0, so this is the "
            "fit without that effect."
        )
    elif not factor.any(axis=0).all():
        edge = "a correlation of 1 or -1" if term.width == 2 else "a singular covariance"
        yield BoundaryWarning(
            f"The effects of {label} are at a boundary, with {edge}. The other estimates are "
            "valid, but the data do not support so many variances; consider || or fewer slopes."
        )
    elif not effects.is_settled and effects.nodes > 1:
        yield ConvergenceWarning(
            f"The fit still changed at {effects.nodes} quadrature nodes, so its last digits are "
            "unsure. The groups differ too much for a normal intercept; consider absorb=."
        )


def _group_notes(fit: Fitted) -> Iterator[str]:
    """Describe the groups, for the foot of a summary."""
    effects, screening = fit.estimate.effects, fit.estimate.problem.screening
    if effects and screening:
        yield from _absorbed_notes(fit, effects, screening)
    if effects and effects.random:
        yield from _random_notes(fit, effects)
    if fit.likelihood.is_conditional:
        chosen = f"Smoothness chosen by {str(fit.model.grouping.method).upper()}."
        scored = (
            " The log-likelihood is that at the estimates, and AIC counts effective degrees of "
            "freedom."
        )
        yield chosen if fit.family.is_quasi else chosen + scored
    if fit.likelihood.is_restricted:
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
    if names := group_effects.biased_slopes(fit):
        largest = max(places, key=lambda name: places[name].stop - places[name].start)
        yield (
            f"The groups are so short, or so many, that the bias left in {listed(names)} may not "
            "be small beside the standard error. Poisson's slopes have no such bias: use "
            f"family='poisson' with cluster={largest!r}."
        )
    if bias := group_effects.theta_bias(fit):
        is_naive = fit.cov_choice.kind == "nonrobust" and not fit.estimate.correction
        yield f"{bias}, and these standard errors are too small." if is_naive else f"{bias}."


def _random_notes(fit: Fitted, effects: Effects) -> Iterator[str]:
    nodes = effects.nodes
    rule = f"adaptive quadrature with {nodes} nodes" if nodes > 1 else "Laplace's approximation"
    if not group_effects.has_one_intercept(fit):
        yield f"The random effects are integrated out by {rule}."
        return
    (intercept,) = group_effects.variance_components(fit).values()
    yield (
        f"Random intercept for {intercept.name}: {len(intercept.groups):,} groups, standard "
        f"deviation {intercept.sd.item():.4g}, by {rule}."
    )
