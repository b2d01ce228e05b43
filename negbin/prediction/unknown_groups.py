"""Averages over the random effects of groups that the fit has not seen.

In one row, those effects add a normal variable to each predictor that has random terms, and the
variables are independent. Their standard deviations travel with the predictors, under the names
in `SPREADS`, so the delta method treats them as it does any predictor.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from negbin.families import DISPERSION, MEAN, ZERO, Family, Predictors
from negbin.fitting import NEW, SCALES, Block, Effects, Estimate
from negbin.matrix import Floats, slices_of

SPREADS = {f"sd of {name}": name for name in (MEAN, ZERO, DISPERSION)}
"""The name of each standard deviation, and the predictor that it spreads."""

# Nodes for the mean's predictor, and for each other. They give probabilities to about 1e-6.
_MEAN_NODES, _OTHER_NODES = 48, 16
# In standard deviations: how far a rule reaches, and the farthest that it is centred.
_REACH, _FARTHEST = 7.0, 25.0
# Rows are taken in runs of about this many nodes in all.
_CELLS = 2**18


def unknown_columns(effects: Effects | None, block: Block) -> dict[int, Floats]:
    """Return what multiplies the spherical effects of new groups, by term: (rows, width)."""
    found = {}
    for index in effects.random if effects else ():
        codes, columns = block.terms[index]
        if effects and (is_new := codes <= NEW).any():
            factor = effects.prior_factor(index)
            found[index] = is_new[:, None] * (factor if columns is None else columns.T @ factor)
    return found


def predictors(estimate: Estimate, block: Block) -> dict[str, Floats]:
    """Return the rows' linear predictors, and the `SPREADS` of those that have unknown effects."""
    return estimate.predictors(block) | spreads(estimate.effects, block)


def spreads(effects: Effects | None, block: Block) -> dict[str, Floats]:
    """Return the standard deviation of what unknown effects add to each predictor."""
    columns, found = unknown_columns(effects, block), {}
    for key, name in SPREADS.items():
        if own := [z for k, z in columns.items() if effects and effects.terms[k].predictor == name]:
            found[key] = np.linalg.norm(np.hstack(own), axis=1)[None]
    return found


def spread_gradient(effects: Effects, block: Block, key: str) -> Floats:
    """Return the derivative of one of `spreads` in the scales, with shape (scales, rows)."""
    scales = effects.layout.slices[SCALES]
    of_variance = np.zeros((scales.stop - scales.start, block.n_rows))
    for index in effects.random:
        if effects.terms[index].predictor == SPREADS[key]:
            codes, columns = block.terms[index]
            z = (codes <= NEW) * (np.ones((1, 1)) if columns is None else columns)
            slopes = effects.term_covariance_gradient(index)[..., scales]
            of_variance += np.einsum("ir,ijs,jr->sr", z, slopes, z)
    sd = spreads(effects, block)[key]
    return of_variance / np.where(sd > 0, 2 * sd, np.inf)


class GroupNodes(NamedTuple):
    """A quadrature rule for each of some rows. Arrays broadcast to (nodes, rows).

    Attributes
    ----------
    y, eta
        Any counts, and the predictors at each node.
    z
        The standard normal variables behind them, under the names of their `SPREADS`.
    """

    y: Floats
    eta: Predictors
    z: Mapping[str, Floats]
    weights: Floats

    def mean(self, values: Floats) -> Floats:
        """Average some values over the nodes."""
        return np.asarray((self.weights * values).sum(axis=0))


def has_spreads(eta: Predictors) -> bool:
    """Tell whether any row of these predictors may be of an unknown group."""
    return not SPREADS.keys().isdisjoint(eta)


def average(
    function: Callable[[Floats, Predictors], Floats], family: Family, y: Floats, eta: Predictors
) -> Floats:
    """Return the mean of a probability of the counts `y` over any unknown effects."""
    if not has_spreads(eta):
        return function(y, eta)
    return integrate(lambda nodes: nodes.mean(function(nodes.y, nodes.eta)), family, eta, y)


def total_variance(family: Family, eta: Predictors, scale: float = 1.0) -> Floats:
    """Return Var(Y): the mean variance within groups, plus the variance of their means."""
    if not has_spreads(eta):
        return np.asarray(scale * family.response_variance(eta))

    def variance(nodes: GroupNodes) -> Floats:
        means = family.mean(nodes.eta)
        return nodes.mean(
            scale * family.response_variance(nodes.eta) + (means - nodes.mean(means)) ** 2
        )

    return integrate(variance, family, eta)


def integrate(
    reduce: Callable[[GroupNodes], Floats],
    family: Family,
    eta: Predictors,
    y: Floats | float | None = None,
) -> Floats:
    """Apply a function of the nodes, whose last axis is the rows, to predictors of any shape.

    If it rests on the probability of some counts `y`, the nodes gather where they are likely.
    """
    counts, *arrays = np.broadcast_arrays(np.nan if y is None else y, *eta.values())
    flat = {name: values.ravel() for name, values in zip(eta, arrays, strict=True)}
    sizes = {k: _MEAN_NODES if SPREADS[k] == MEAN else _OTHER_NODES for k in SPREADS if k in eta}
    is_unknown, results, order = np.any([flat[key] != 0 for key in sizes], axis=0), [], []
    for rows, rules in ((np.flatnonzero(is_unknown), sizes), (np.flatnonzero(~is_unknown), {})):
        length = max(1, _CELLS // int(np.prod([*rules.values()])))
        for run in (rows[part] for part in slices_of(len(rows), length) or [slice(0)]):
            own = {name: values[run] for name, values in flat.items()}
            results.append(reduce(_nodes(family, counts.flat[run], own, rules)))
            order.append(run)
    joined = np.concatenate(results, axis=-1)
    found = np.empty_like(joined)
    found[..., np.concatenate(order)] = joined
    return found.reshape(*found.shape[:-1], *counts.shape)


def _nodes(family: Family, y: Floats, eta: Predictors, sizes: Mapping[str, int]) -> GroupNodes:
    """Cross a rule for each predictor that has a spread."""
    moved = {name: values[None] for name, values in eta.items() if name not in SPREADS}
    z, weights = {}, np.ones((1, len(y)))
    for key, positions in zip(sizes, np.indices([*sizes.values()]), strict=True):
        name, sd = SPREADS[key], abs(eta[key])
        place = _place(family, y, eta, sd) if name == MEAN else (np.zeros(1), 1.0, 0.0)
        centre, width, extra = place
        z[key], shares = (
            part[positions.ravel()] for part in _rule(centre, width, extra, sizes[key])
        )
        moved[name], weights = moved[name] + sd * z[key], weights * shares
    return GroupNodes(
        y, dict(zip(moved, np.broadcast_arrays(*moved.values()), strict=True)), z, weights
    )


def _place(family: Family, y: Floats, eta: Predictors, sd: Floats) -> tuple[Floats, ...]:
    """Return the centre, width and extra reach of the rule for the mean's effect.

    A count's likelihood can be far narrower than the effect's distribution, so the rule follows
    their product. Without counts it follows the mean, and reaches as far as its square needs.
    """
    likely = {**eta, MEAN: np.log(y + 0.5)}
    noise = family.count_family.response_variance(likely) / (y + 0.5) ** 2
    centre = sd * (likely[MEAN] - eta[MEAN]) / (sd**2 + noise)
    width, has_count = np.sqrt(noise / (sd**2 / 4 + noise)), np.isfinite(centre)
    centre = np.clip(np.where(has_count, centre, sd), -_FARTHEST, _FARTHEST)
    return centre, np.where(has_count, width, 1.0), np.where(has_count, 0.0, sd)


def _rule(
    centre: Floats, width: Floats | float, extra: Floats | float, size: int
) -> tuple[Floats, Floats]:
    """Return nodes and weights for a standard normal, by the trapezoid rule in asinh(z).

    Its nodes are dense near the centre, and still span the whole distribution.
    """
    below = np.maximum(_REACH + centre, _REACH * width)
    above = np.maximum(_REACH - centre, _REACH * width) + extra
    steps = np.linspace(-np.arcsinh(below / width), np.arcsinh(above / width), size)
    z = centre + width * np.sinh(steps)
    weights = np.cosh(steps) * np.exp(-(z**2) / 2)
    return z, weights / weights.sum(axis=0)
