"""Iteratively reweighted least squares for beta, with a maximum likelihood step for theta.

This file follows "One iteration" in docs/method.md, in the same order and the same symbols:

1. `RowLikelihood` passes over the rows, and `accumulate` sums the normal equations X'WX and
   X'W(z - eta), for the weights W and the working response z (Nelder and Wedderburn, 1972).
2. `update_beta` solves them, which regresses the working response on X.
3. `update_theta` takes a Newton step on the profile likelihood of theta.
4. `Irls.propose` moves beta along with theta, so that the steps converge as Newton's do.

Every array has a leading axis of responses, so the same lines fit one response or thousands.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from negbin.families import DISPERSION, Derivatives, Family, Predictors
from negbin.fitting.likelihood import Expansion, Layout, Likelihood
from negbin.fitting.rows import Block, Blocks
from negbin.fitting.solver import Proposal
from negbin.matrix import Floats, Indices, slices_of
from negbin.parallel import cached_property

# Responses are taken in groups whose weighted designs hold about this many numbers.
_CELLS = 200_000
# Far from the maximum the likelihood is almost straight, and Newton's step would overflow.
_LONGEST_PHI_STEP = 2.0
_LONGEST_PREDICTOR_STEP = 3.0
# Curvature below this share of the largest is rounding.
_LEAST_CURVATURE = 1e-14
# On so many systems of so few equations, calling LAPACK for each costs more than solving it.
_MANY_SYSTEMS, _SMALL_SYSTEM = 100, 8
# Keeps 0 / 0 out of a step whose slope and curvature have both vanished.
_TINY = 1e-300


@dataclass(frozen=True)
class RowLikelihood:
    """The weighted sum of a family's log-likelihood over independent rows."""

    family: Family
    blocks: Blocks
    layout: Layout

    def expand(self, params: Floats) -> Expansion:
        return Expansion(*self.blocks.reduce(partial(self._expand_block, params)))

    def responses(self, members: Indices) -> RowLikelihood:
        return replace(self, blocks=self.blocks.apply(lambda block: block.responses(members)))

    def _expand_block(self, params: Floats, block: Block) -> Expansion:
        count, size = params.shape
        if count > 1 and count > (at_once := max(1, _CELLS // max(1, block.n_rows * size))):
            groups = slices_of(count, at_once)
            parts = (self._expand_block(params[g], block.responses(g)) for g in groups)
            return Expansion.joined(parts)
        eta = self.layout.predictors(block, params)
        sums = Expansion.zeros(count, size)
        accumulate(sums, self.family.row_terms(block.y, eta), block, self.layout)
        accumulate_counts(sums, self.family, eta, block, self.layout)
        return sums


def accumulate(sums: Expansion, terms: Derivatives, block: Block, layout: Layout) -> None:
    """Add a block's log-likelihood, its score X'W(z - eta) and its information X'WX to `sums`.

    `terms` holds each row's log-likelihood l, with its derivatives in the predictors. For a row
    with the prior weight w,

        the weight is            W = -w d2l/deta2,
        the working response is  z = eta + w (dl/deta) / W.

    A predictor without a design, such as a constant log(theta), has a column of ones for its X.
    """
    loglik, score, information = sums
    X, at = block.matrices, layout.slices
    loglik += block.total(terms.value)
    for name, dl_deta in terms.score.items():
        if name in X:
            # This is W (z - eta). The division by W is never made, since a weight can be zero.
            weighted_residual = block.weighted(dl_deta)
            score[:, at[name]] += X[name].project(weighted_residual)
        else:
            score[:, at[name].start] += block.total(dl_deta)
    for pair, curvature in terms.information.items():
        left, right = pair if pair[0] in X else pair[::-1]
        if left in X:
            W = block.weighted(curvature)
            XtWX = X[left].cross(X[right], W) if right in X else X[left].project(W)[:, :, None]
        else:
            XtWX = block.total(curvature)[:, None, None]
        total = information[:, at[left], at[right]]
        total += XtWX
        if left != right:
            information[:, at[right], at[left]] = total.mT


def accumulate_counts(
    sums: Expansion, family: Family, eta: Predictors, block: Block, layout: Layout
) -> None:
    """Add the family's gamma functions, on the distinct counts alone if theta is a constant."""
    if family.has_count_terms:
        counts = block if DISPERSION in block.matrices else block.tally
        accumulate(sums, family.count_terms(counts.y, eta), counts, layout)


def update_beta(
    sums: Expansion, layout: Layout, subspace: Floats | None = None
) -> tuple[Floats, Floats]:
    """Regress the working response z on X, with the weights W, and return u and v.

    The textbook's new beta is (X'WX)^-1 X'Wz. Regressing the working residual r = z - eta gives
    the change in beta instead, which keeps its digits as it shrinks:

        u = (X'WX)^-1 X'Wr          is the step in beta while theta is held, and
        v = (X'WX)^-1 I_beta_theta  is how far the best beta falls as log(theta) rises by 1.

    Given a `subspace`, both lie in the span of its columns.
    """
    beta = layout.beta
    XtWX, XtWr = sums.information[:, beta, beta], sums.score[:, beta]
    I_beta_theta = sums.information[:, beta, layout.log_theta] if layout.has_theta else 0 * XtWr
    sides = np.array([XtWr, I_beta_theta]).transpose(1, 2, 0)
    if subspace is None:
        solved = solve_uphill(XtWX, sides)
    else:
        solved = subspace @ solve_uphill(subspace.T @ XtWX @ subspace, subspace.T @ sides)
    return solved[:, :, 0], solved[:, :, 1]


class ThetaStep(NamedTuple):
    """A step in phi, its tangent in log(theta), and twice the gain that it should bring."""

    phi: Floats
    log_theta: Floats
    decrement: Floats


def update_theta(
    sums: Expansion, layout: Layout, u: Floats, v: Floats, phi: Floats, least_phi: Floats
) -> ThetaStep:
    """Take Newton's step on the profile likelihood of theta, in which beta is at its best.

    The step is taken in phi = log(1 + m / theta), for a typical count m. That is the logarithm of
    the factor by which the variance exceeds the Poisson's. The likelihood is nearly quadratic in
    phi, and the Poisson limit, infinitely far off in log(theta), is the ordinary point phi = 0.
    """
    theta = layout.log_theta
    s_theta, I_theta_theta = sums.score[:, theta], sums.information[:, theta, theta]
    I_theta_beta = sums.information[:, theta, layout.beta]
    slope = s_theta - np.vecdot(I_theta_beta, u)
    curvature = I_theta_theta - np.vecdot(I_theta_beta, v)

    # By the chain rule, Newton's step in phi is a * slope / (curvature - (1 + a) * slope).
    a = np.expm1(-phi)  # d phi / d log(theta)
    numerator = a * slope
    denominator = curvature - slope - numerator
    # Where the profile is straight or convex, the step is the longest allowed, and uphill.
    denominator = np.maximum(denominator, abs(numerator) / _LONGEST_PHI_STEP + _TINY)
    phi_step = np.maximum(numerator / denominator, least_phi - phi)
    delta = phi_step / a
    return ThetaStep(phi_step, delta, slope * delta)


@dataclass(frozen=True)
class Irls:
    """The objective that the solver climbs. Its points hold phi in place of an estimated theta.

    Attributes
    ----------
    likelihood
        What is maximised.
    metric
        M, for which d'Md is the mean square by which a step d moves the predictors that can
        overflow.
    column_maxima
        Finds the largest size in each parameter's column, which few climbs need.
    typical_count, theta_ceiling
        For each response: the m in phi, and the theta past which the model is the Poisson one.
    hold_theta
        Whether a constant theta stays where it starts.
    subspace
        Columns that span the steps allowed to beta; None allows all.
    """

    likelihood: Likelihood
    metric: Floats
    column_maxima: Callable[[], Floats]
    typical_count: Floats
    theta_ceiling: Floats
    hold_theta: bool = False
    subspace: Floats | None = None

    def propose(self, point: Floats) -> Proposal:
        """Pass over the rows once, and return the step from this point."""
        sums = self.likelihood.expand(self.to_params(point))
        u, v = update_beta(sums, self.layout, self.subspace)
        return self._proposal(point, sums, u, v)

    def _proposal(self, point: Floats, sums: Expansion, u: Floats, v: Floats) -> Proposal:
        """Add the step in theta to that in beta. The lasso finds its u and v in another way."""
        layout, step = self.layout, np.zeros(point.shape)
        decrement = np.vecdot(sums.score[:, layout.beta], u)
        if self.moves_theta:
            phi = point[:, layout.log_theta]
            theta_step = update_theta(sums, layout, u, v, phi, self._least_phi)
            step[:, layout.log_theta] = theta_step.phi
            u = u - v * theta_step.log_theta[:, None]
            decrement += theta_step.decrement
        step[:, layout.beta] = u
        return Proposal(sums.loglik, self._capped(step, point), decrement, sums.information)

    def to_point(self, params: Floats) -> Floats:
        point = params.copy()
        if self.moves_theta:
            at = self.layout.log_theta
            phi = np.log1p(self.typical_count * np.exp(-params[:, at]))
            point[:, at] = np.maximum(phi, self._least_phi)
        return point

    def to_params(self, point: Floats) -> Floats:
        params = point.copy()
        if self.moves_theta:
            at = self.layout.log_theta
            params[:, at] = np.log(self.typical_count / np.expm1(point[:, at]))
        return params

    def largest_move(self, point: Floats, step: Floats) -> Floats:
        change = self.to_params(point + step) - self.to_params(point)
        return np.asarray(np.fmax.reduce(abs(change) * self.column_maxima(), axis=1, initial=0))

    def responses(self, members: Indices) -> Irls:
        if len(self.typical_count) == 1:
            return self
        return replace(
            self,
            likelihood=self.likelihood.responses(members),
            typical_count=self.typical_count[members],
            theta_ceiling=self.theta_ceiling[members],
        )

    @cached_property
    def layout(self) -> Layout:
        return self.likelihood.layout

    @cached_property
    def moves_theta(self) -> bool:
        return self.layout.has_theta and not self.hold_theta

    @cached_property
    def _least_phi(self) -> Floats:
        return np.log1p(self.typical_count / self.theta_ceiling)

    def _capped(self, step: Floats, point: Floats) -> Floats:
        """Shorten a step that would move the predictors so far that they might overflow."""
        square = self._mean_square_move(step)
        if not np.count_nonzero(square > _LONGEST_PREDICTOR_STEP**2):
            return step
        # Predictors that are already far out may double, as one wild covariate can need.
        allowed = np.fmax(_LONGEST_PREDICTOR_STEP**2, self._mean_square_move(np.nan_to_num(point)))
        return np.asarray(step / np.sqrt(np.fmax(1, square / allowed))[:, None])

    def _mean_square_move(self, step: Floats) -> Floats:
        square: Floats = np.vecdot(step.dot(self.metric), step)
        return square


def solve_uphill(information: Floats, sides: Floats) -> Floats:
    """Solve Newton's equations, with any curvature that points to a minimum turned over."""
    if len(information) == len(sides) == 1 and sides.size:
        # On one small system, NumPy's batched routines spend most of their time on checks.
        _, solved, failure = dposv(information[0], sides[0])
        if not failure:
            return np.asarray(solved[None])
    elif information.shape[-1] <= _SMALL_SYSTEM and len(sides) >= _MANY_SYSTEMS:
        if (eliminated := _eliminate(information, sides)) is not None:
            return eliminated
    else:
        with suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(information)
            return np.asarray(np.linalg.solve(information, sides))
    scale = np.sqrt(abs(information.diagonal(axis1=1, axis2=2)))[:, :, None]
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(np.nan_to_num(information / (scale * scale.mT)))
    values = np.maximum(abs(values), _LEAST_CURVATURE)[:, :, None]
    return np.asarray(vectors @ (vectors.mT @ (sides / scale) / values) / scale)


def _eliminate(information: Floats, sides: Floats) -> Floats | None:
    """Do Gauss-Jordan elimination on all the systems at once; None unless all are definite."""
    count, size, _ = sides.shape
    table = np.empty((size, size + sides.shape[2], count))
    table[:, :size], table[:, size:] = information.transpose(1, 2, 0), sides.transpose(1, 2, 0)
    for j in range(size):
        if (table[j, j] <= 0).any():
            return None
        row = table[j, j + 1 :] / table[j, j]
        table[:, j + 1 :] -= table[:, j, None] * row
        table[j, j + 1 :] = row
    return table[:, size:].transpose(2, 0, 1)
