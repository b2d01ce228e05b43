"""Adaptive Gauss-Hermite quadrature of each group's likelihood, with its exact derivatives.

The nodes are z = m + s t, for the mode m of the log integrand g, and s = (-g_zz)^-1/2 there. Both
move with the parameters p, which matters when there are few nodes. How they move depends on the
third and fourth derivatives of g. Those are central differences in z of the second ones, so three
more nodes around the mode, the stencil, serve any family. docs/groups.md has the formulas.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm

from negbin.families import MEAN, Derivatives
from negbin.fitting.irls import accumulate, accumulate_counts
from negbin.fitting.likelihood import Expansion, Layout
from negbin.fitting.random.modes import Integrand
from negbin.fitting.random.runs import RANDOM_SD
from negbin.matrix import Floats

# The stencil's half width, in units of s. Truncation and rounding are then both near 1e-8.
_WIDTH = 3e-4
_STENCIL = _WIDTH * np.array([-1.0, 0.0, 1.0])
_FIRST_DIFFERENCE = np.array([-0.5, 0.0, 0.5]) / _WIDTH
_SECOND_DIFFERENCE = np.array([1.0, -2.0, 1.0]) / _WIDTH**2
_AROUND, _MODE, _RULE = slice(0, 3), 1, slice(3, None)


class Groups(NamedTuple):
    """What the integral tells of each group, along the last axis.

    Attributes
    ----------
    modes, variances
        m and s^2.
    drifts
        The derivative of m in each parameter.
    scores
        The derivative of the group's log-likelihood, less the count terms, in each parameter.
    """

    modes: Floats
    variances: Floats
    drifts: Floats
    scores: Floats


class _Nodes(NamedTuple):
    """g and its derivatives, with shape (nodes, groups), behind an axis of parameters if in p."""

    g: Floats
    g_z: Floats
    g_zz: Floats
    g_p: Floats
    g_pz: Floats
    g_p_sd: Floats


@cache
def _rule(count: int) -> tuple[Floats, Floats]:
    """Return t for the stencil and the rule, and the log weights of the rule for exp(g)."""
    t, weights = roots_hermitenorm(count)
    log_weights = np.log(weights / math.sqrt(2 * math.pi)) + t * t / 2
    return np.append(_STENCIL, t)[:, None], log_weights[:, None]


def integrate(
    integrand: Integrand, layout: Layout, count: int, start: Floats
) -> tuple[Expansion, Groups]:
    """Integrate a run's groups with `count` nodes each, given a guess of their modes."""
    modes, curvatures, is_found = integrand.modes(start)
    (t, log_weights), s = _rule(count), curvatures**-0.5
    z = modes + s * t
    terms = integrand.terms(z)
    at = _at_nodes(integrand, terms, z, layout)

    logs = at.g[_RULE] + log_weights
    highest = logs.max(axis=0)
    shares = np.exp(logs - highest)
    totals = shares.sum(axis=0)
    shares /= totals
    loglik = (highest + np.log(totals * s)).sum() if is_found else np.nan

    # The derivatives in p of m, of log(s), of each node, and of each node's part in the sum.
    drifts = at.g_pz[:, _MODE] * s**2
    g_zzz = _FIRST_DIFFERENCE @ at.g_zz[_AROUND] / s
    stretches = (_FIRST_DIFFERENCE @ at.g_pz[:, _AROUND] / s + g_zzz * drifts) * (s**2 / 2)
    reach = s * t
    reach[_AROUND] = 0
    moves = drifts[:, None] + reach * stretches[:, None]
    slopes = at.g_p[:, _RULE] + at.g_z[_RULE] * moves[:, _RULE] + stretches[:, None]
    scores = (shares * slopes).sum(axis=1)

    # What the sum gains as m and log(s) grow. An exact rule would make both zero.
    by_mode = (shares * at.g_z[_RULE]).sum(axis=0)
    by_scale = 1 + (shares * at.g_z[_RULE] * reach[_RULE]).sum(axis=0)
    around = np.outer(_FIRST_DIFFERENCE, s * (by_mode + by_scale * g_zzz * s**2 / 2))
    around += np.outer(_SECOND_DIFFERENCE, by_scale / 2)
    sums = _along_moves(integrand, terms, at, moves, np.vstack([around, shares]), layout)
    deviations = slopes - scores[:, None]
    sums.information[0] -= _cross(shares * deviations, deviations)
    sums.information[0] -= _cross((3 * by_scale - 1) * stretches, stretches)
    sums.score[0] += scores.sum(axis=1)
    sums.loglik[0] += loglik
    return sums, Groups(modes, s**2, drifts, scores)


def _at_nodes(integrand: Integrand, terms: Derivatives, z: Floats, layout: Layout) -> _Nodes:
    """Sum the rows' terms by group. In each group, the sd is a coefficient whose column is z."""
    run, sd, at_sd = integrand.run, integrand.sd, layout.slices[RANDOM_SD].start
    with_mean = {name: v for (first, name), v in terms.information.items() if first == MEAN}
    slope, bend = run.totals(terms.score[MEAN]), -run.totals(with_mean[MEAN])
    g_p, mixed = run.project(terms.score, layout, len(z)), -run.project(with_mean, layout, len(z))
    g_p[at_sd], mixed[at_sd] = z * slope, z * bend
    g_pz = sd * mixed
    g_pz[at_sd] += slope
    g = run.totals(terms.value) - z * z / 2
    return _Nodes(g, sd * slope - z, sd * sd * bend - 1, g_p, g_pz, z * mixed)


def _along_moves(
    integrand: Integrand,
    terms: Derivatives,
    at: _Nodes,
    moves: Floats,
    weights: Floats,
    layout: Layout,
) -> Expansion:
    """Return the count terms, less a weighted sum of the Hessians of g as its nodes move."""
    block, size, at_sd = integrand.run.block, layout.size, layout.slices[RANDOM_SD].start
    by_row = integrand.run.spread(weights)
    mixed = {k: np.einsum("kn,kn->n", by_row, v)[None] for k, v in terms.information.items()}
    sums = Expansion.zeros(1, size)
    accumulate(sums, Derivatives(0 * block.y, {}, mixed), block, layout)
    accumulate_counts(sums, integrand.family, integrand.eta, block, layout)
    half = _cross(weights * (at.g_pz + at.g_zz * moves / 2), moves)
    half[at_sd] += at.g_p_sd.reshape(size, -1) @ weights.ravel()
    half[at_sd, at_sd] -= np.vdot(weights, at.g_p_sd[at_sd]) / 2
    sums.information[0] -= half + half.T
    return sums


def _cross(left: Floats, right: Floats) -> Floats:
    """Sum the outer products of the first axes over all the others."""
    return left.reshape(len(left), -1) @ right.reshape(len(right), -1).T
