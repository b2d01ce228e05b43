"""Adaptive Gauss-Hermite quadrature for a lone random intercept, with its exact derivatives.

A group adds sd * z to its rows' predictor. The nodes are z = m + s t, for the mode m of the log
integrand g, and s = (-g_zz)^-1/2 there (Liu and Pierce, 1994). Both move with the parameters p,
which matters when there are few nodes. How they move depends on the third and fourth derivatives
of g. Those are central differences in z of the second ones, so three more nodes around the mode,
the stencil, serve any family. docs/method-mixed.md has the formulas.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm

from negbin.families import MEAN, Derivatives, Family, Predictors
from negbin.fitting.effects.criterion import Climb, Criterion, Final, Visit, overflow_error
from negbin.fitting.effects.modes import Mode
from negbin.fitting.effects.terms import Term, TermMatrix
from negbin.fitting.irls import accumulate, accumulate_counts
from negbin.fitting.likelihood import SCALES, Expansion, Layout
from negbin.fitting.rows import Block, TermRows, add
from negbin.fitting.solver import Solution
from negbin.matrix import Floats, Indices
from negbin.parallel import cached_property, fold

# The rules that are tried in turn, until one gives what the one before it gave.
_RULES = (5, 9, 15, 25, 51, 101, 201)
MOST_NODES = _RULES[-1]
# Two rules agree if they differ by less than this in log-likelihood, and in standard errors.
_AGREEMENT = 1e-4
# The Newton decrement of each group's mode. With few nodes, its error counts at first order.
_DECREMENT, _DECREMENT_WITH_MANY = 1e-17, 1e-12
# The information is exact, so a last step with this Newton decrement leaves about its square.
_LAST_DECREMENT = 1e-6
# Each row is evaluated at a dozen nodes or so.
_RUN_ROWS = 4_096
# The stencil's half width, in units of s. Truncation and rounding are then both near 1e-8.
_WIDTH = 3e-4
_STENCIL = _WIDTH * np.array([-1.0, 0.0, 1.0])
_FIRST_DIFFERENCE = np.array([-0.5, 0.0, 0.5]) / _WIDTH
_SECOND_DIFFERENCE = np.array([1.0, -2.0, 1.0]) / _WIDTH**2
_AROUND, _MODE, _RULE = slice(0, 3), 1, slice(3, None)


@dataclass(eq=False)
class Quadrature(Criterion):
    """The marginal likelihood by a rule of `nodes` nodes. `refine` adds more until it settles."""

    nodes: int = field(init=False)

    passes = 6

    def __post_init__(self) -> None:
        self.nodes = self.terms.quadrature or _RULES[0]

    @property
    def least_tol(self) -> float:
        return math.sqrt(_LAST_DECREMENT / self.joint.rows.n_rows)

    def evaluate(self, params: Floats, near: Visit | None) -> Visit | None:
        if not (found := self._integrate(params, near)):
            return None
        _, expansion, groups = found
        return Visit(params, expansion, groups.modes, groups.drifts.T)

    def refine(self, best: Solution, climb: Climb) -> Solution:
        rules = () if self.terms.quadrature else _RULES[_RULES.index(self.nodes) + 1 :]
        is_settled, weight = not rules, self.joint.row_weight
        for nodes in rules:
            near, self.nodes = self.nearest(best.params[0]), nodes
            self.visits = [visit] if (visit := self.evaluate(best.params[0], near)) else []
            coarse, best = best, climb(best.params)
            best.iterations[0] += coarse.iterations[0] - 1
            shift = np.where(np.isfinite(best.params), best.params - coarse.params, 0)[0]
            errors = np.sqrt(abs(shift @ best.information[0] @ shift) / weight)
            if is_settled := max(errors, abs(best.loglik - coarse.loglik)[0] / weight) < _AGREEMENT:
                break
        params = self.on_boundary(best)
        if not (found := self._integrate(params, self.nearest(params))):
            raise overflow_error()
        mode, (loglik, _, information), groups = found
        scores = {0: groups.scores}
        self.final = Final(
            mode, mode.system, mode.profile, {}, scores, self.nodes, bool(is_settled)
        )
        return best._replace(params=params[None], loglik=loglik, information=information)

    def _integrate(
        self, params: Floats, near: Visit | None
    ) -> tuple[Mode, Expansion, _Groups] | None:
        joint, size = self.joint, self.joint.matrix.size
        each = _DECREMENT if self.nodes < _RULES[0] else _DECREMENT_WITH_MANY
        if not (mode := self.mode_from(near, params, each * size)):
            return None
        widths = mode.system.stages[0].whitener[0, 0]
        modes = mode.u + widths**2 * mode.gradient
        groups = _Groups(modes, *np.zeros((2, self.layout.size, size)))

        def of_run(run: _Run) -> Expansion:
            eta, own = self.layout.predictors(run.block, params[None]), run.groups
            integrand = _Integrand(joint.family, run, eta, float(mode.scaling.scales[0]))
            sums, *slopes = _integrate(integrand, self.layout, self.nodes, modes[own], widths[own])
            groups.drifts[:, own], groups.scores[:, own] = slopes
            return sums

        expansion = Expansion(*fold(of_run, self._runs, add))
        return (mode, expansion, groups) if np.isfinite(expansion.loglik[0]) else None

    @cached_property
    def _runs(self) -> list[_Run]:
        """The rows sorted by group, and cut between groups."""
        rows = self.joint.rows
        rows = rows.take(np.argsort(rows.terms[0].codes, kind="stable"))
        codes = rows.terms[0].codes
        edges = np.append(np.flatnonzero(np.diff(codes, prepend=-1)), rows.n_rows)
        marks = np.linspace(0, rows.n_rows, -(-rows.n_rows // _RUN_ROWS) + 1)
        return [
            _Run(rows.take(slice(edges[a], edges[b])), codes[edges[a:b]], edges[a:b] - edges[a])
            for a, b in pairwise(np.unique(np.searchsorted(edges, marks)))
        ]


class _Groups(NamedTuple):
    """Each group's mode m, and the derivatives of m and of its log-likelihood in each parameter."""

    modes: Floats
    drifts: Floats
    scores: Floats


@dataclass(frozen=True)
class _Run:
    """Whole groups, each of whose rows are together.

    Attributes
    ----------
    groups, starts
        The code of each group, and where its rows start.
    """

    block: Block
    groups: Indices
    starts: Indices

    @cached_property
    def sizes(self) -> Indices:
        return np.diff(self.starts, append=self.block.n_rows)

    def spread(self, values: Floats) -> Floats:
        """Give each row its group's value. Both run along the last axis."""
        return values.repeat(self.sizes, axis=-1)

    def totals(self, values: Floats) -> Floats:
        """Return the weighted sum over each group's rows. Both run along the last axis."""
        return np.add.reduceat(self.block.weighted(values), self.starts, axis=-1)

    def project(self, values: Mapping[str, Floats], layout: Layout, nodes: int) -> Floats:
        """Turn rows' derivatives in the predictors into groups' derivatives in the parameters.

        Each of `values` has shape (nodes, rows), and the result (parameters, nodes, groups).
        """
        sums = np.zeros((layout.size, nodes, len(self.groups)))
        for name, by_row in values.items():
            if name in self._projections:
                products = np.asarray(self._projections[name] @ by_row.T)
                sums[layout.slices[name]] = products.reshape(-1, len(self.groups), len(by_row)).mT
            else:
                sums[layout.slices[name]] = self.totals(by_row)
        return sums

    @cached_property
    def _projections(self) -> dict[str, Any]:
        """For each design, a matrix with one row for each of its columns in each group."""
        projections, codes = {}, np.arange(len(self.groups)).repeat(self.sizes)
        for name, matrix in self.block.matrices.items():
            slopes = Term(MEAN, len(self.groups), matrix.n_columns)
            rows = TermRows(codes, self.block.weighted(matrix.to_numpy().T))
            projections[name] = TermMatrix([slopes], [rows], len(codes)).to_sparse().T
            projections[name].eliminate_zeros()
        return projections


class _Integrand(NamedTuple):
    """A run's log-likelihood as a function of its groups' z."""

    family: Family
    run: _Run
    eta: Predictors
    sd: float

    def terms(self, z: Floats) -> Derivatives:
        """Return the rows' terms for each row of `z`, which has shape (nodes, groups)."""
        shifted = self.eta[MEAN] + self.run.spread(self.sd * z)
        return self.family.row_terms(self.run.block.y, {**self.eta, MEAN: shifted})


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


def _integrate(
    integrand: _Integrand, layout: Layout, count: int, modes: Floats, s: Floats
) -> tuple[Expansion, Floats, Floats]:
    """Integrate a run's groups with `count` nodes each. Also return their drifts and scores."""
    t, log_weights = _rule(count)
    z = modes + s * t
    terms = integrand.terms(z)
    at = _at_nodes(integrand, terms, z, layout)

    logs = at.g[_RULE] + log_weights
    highest = logs.max(axis=0)
    shares = np.exp(logs - highest)
    totals = shares.sum(axis=0)
    shares /= totals
    loglik = (highest + np.log(totals * s)).sum()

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
    return sums, drifts, scores


def _at_nodes(integrand: _Integrand, terms: Derivatives, z: Floats, layout: Layout) -> _Nodes:
    """Sum the rows' terms by group. In each group, the sd is a coefficient whose column is z."""
    run, sd, at_sd = integrand.run, integrand.sd, layout.slices[SCALES].start
    with_mean = {name: v for (first, name), v in terms.information.items() if first == MEAN}
    slope, bend = run.totals(terms.score[MEAN]), -run.totals(with_mean[MEAN])
    g_p, mixed = run.project(terms.score, layout, len(z)), -run.project(with_mean, layout, len(z))
    g_p[at_sd], mixed[at_sd] = z * slope, z * bend
    g_pz = sd * mixed
    g_pz[at_sd] += slope
    g = run.totals(terms.value) - z * z / 2
    return _Nodes(g, sd * slope - z, sd * sd * bend - 1, g_p, g_pz, z * mixed)


def _along_moves(
    integrand: _Integrand,
    terms: Derivatives,
    at: _Nodes,
    moves: Floats,
    weights: Floats,
    layout: Layout,
) -> Expansion:
    """Return the count terms, less a weighted sum of the Hessians of g as its nodes move."""
    block, size, at_sd = integrand.run.block, layout.size, layout.slices[SCALES].start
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
