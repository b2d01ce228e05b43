"""What a user must be told about a fit, both as a warning and at the top of its summary."""

from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from negbin.errors import (
    BoundaryWarning,
    ConvergenceWarning,
    NegbinWarning,
    SeparationWarning,
    listed,
)
from negbin.families import DISPERSION, MEAN, ZERO, Family
from negbin.fitting import FAR, Block, Estimate, is_informative
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats, Mask


class Notice(NamedTuple):
    """A message, and the category of its warning."""

    text: str
    category: type[NegbinWarning]


def notices(fit: Fitted) -> Iterator[Notice]:
    """Give each reason for which a fit cannot be read as usual."""
    estimate = fit.estimate

    def has_zero_mean(block: Block) -> Mask:
        mean: Floats = fit.family.mean(estimate.predictors(block))[0]
        chosen: Mask = (mean == 0) & is_informative(block)
        return chosen

    effects = estimate.effects  # Where Laplace's approximation fails, another notice says so.
    if not estimate.converged and not (effects and effects.nodes == 1 and not effects.is_settled):
        steps = "1 iteration" if estimate.iterations == 1 else f"{estimate.iterations} iterations"
        yield Notice(
            f"The fit has not converged after {steps}, so these are not "
            "the maximum likelihood estimates. Raise maxiter, or simplify the model.",
            ConvergenceWarning,
        )
    if MEAN in estimate.problem.separations:
        rows = fit.model.labels_where(has_zero_mean)
        with np.errstate(all="ignore"):
            count = estimate.data.reduce(lambda block: int(np.count_nonzero(has_zero_mean(block))))
        yield Notice(
            f"Separation: no finite estimate exists for {listed(fit.separated)}, because the "
            f"model can fit {count} zero counts exactly (rows {listed(rows, count)}). The other "
            "estimates come from the remaining rows. Merge or drop the levels or columns involved."
            + "".join(_empty_references(fit, MEAN)),
            SeparationWarning,
        )
    if estimate.edge:
        rows = fit.model.labels_where(has_zero_mean)
        yield Notice(
            f"The maximum lies on the boundary mu = 0 of the {fit.family.link} link, for rows "
            f"{listed(rows, estimate.edge.n_rows)}. Standard errors take those means as known to "
            "be 0; the log link has no such boundary.",
            BoundaryWarning,
        )
    if estimate.plateau:
        yield from _edges(fit)


def _empty_references(fit: Fitted, name: str) -> Iterator[str]:
    """Name each reference level that has only zeros, against which every other is infinite."""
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
    """A predictor's parameters that have no finite estimate, and the rows in which it runs off."""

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


def _edges(fit: Fitted) -> Iterator[Notice]:
    """Say, for each predictor that runs off, in which rows and what follows."""
    runaways = {name: _runaway(fit, name) for name in fit.estimate.family.predictors}
    flat = [
        name
        for name, found in runaways.items()
        if name not in (MEAN, DISPERSION, ZERO) or not found.low + found.high
    ]
    if names := [name for predictor in flat for name in runaways[predictor].names]:
        text = f"The likelihood is flat: these data do not determine {listed(names)}."
        yield Notice(f"{text} Use a simpler family or fewer terms.", BoundaryWarning)
    far = {name: found for name, found in runaways.items() if found.names and name not in flat}
    mean, theta = far.get(MEAN), far.get(DISPERSION)
    if mean and theta and mean.low and theta.low and DISPERSION in fit.family.blind_to_zeros:
        theta = theta._replace(names=mean.names + theta.names)
        yield Notice(
            f"Theta {theta.goes('infinity')}, and the mean before truncation with it: the "
            f"positive counts follow the logarithmic series distribution. {theta.verdict} The "
            "other estimates and the fitted values still hold.",
            BoundaryWarning,
        )
        mean = theta = None
    if mean:
        text = f"The mean of the count part {mean.goes('infinity')}. {mean.verdict}"
        yield Notice(f"{text} The fitted values still hold.", SeparationWarning)
    if theta:
        text = f"Theta {theta.goes('infinity (the Poisson limit)')}. {theta.verdict}"
        yield Notice(f"{text} The fitted values still hold.", BoundaryWarning)
    if zero := far.get(ZERO):
        text, category = _zero_edge(fit.family, zero)
        is_hurdle = MEAN in fit.family.blind_to_zeros
        yield Notice(text + "".join(_empty_references(fit, ZERO) if is_hurdle else ()), category)


def _zero_edge(family: Family, zero: _Runaway) -> Notice:
    text = f"probability of {family.zero_event} {zero.goes('1')}"
    if zero.rows in (zero.low, zero.high):
        remedy = "nb.truncated" if MEAN in family.blind_to_zeros else "nb.fit"
        return Notice(
            f"The {text}, so this is the count part's own fit. {zero.verdict} Use {remedy}.",
            BoundaryWarning,
        )
    return Notice(
        f"Separation in the zero part: the {text}. {zero.verdict} Give the zero part fewer "
        "terms, or merge the levels involved.",
        SeparationWarning,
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
