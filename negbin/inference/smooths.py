"""How much freedom smooths have used, and the likelihood that AIC charges for it.

In the spherical effects the penalty is the identity. So an effect with the posterior variance v
has used 1 - v degrees of freedom.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, rq
from scipy.sparse import eye_array

from negbin.families import MEAN
from negbin.fitting import SCALES, Block, Effects, Estimate
from negbin.inference.covariance import conditioned, inverse_information
from negbin.matrix import Floats, Indices
from negbin.model import Regression

# The precision of a vague prior on each log smoothing parameter. Where a smooth is nearly a line
# the criterion is level in that parameter, which would otherwise have an infinite variance.
_VAGUE = 0.1
# AIC allows for the choice of the random terms' variances too, if they have no more effects than
# this. That needs their whole covariance, and among more effects it hardly matters.
_MOST_RANDOM_EFFECTS = 500
# Stands in for a standard deviation of 0, which would leave a Cholesky factor undetermined.
_LEAST_SD = 1e-7


class Score(NamedTuple):
    """What AIC is made of, and the rows that a fit leaves to spare."""

    llf: float
    n_params: float
    df_resid: float


class Posterior(NamedTuple):
    """The covariance of the spherical effects given the data and the scales.

    Attributes
    ----------
    effects, params
        The effects under Fisher's weights if the model has them, and the parameters' covariance.
    """

    effects: Effects
    params: Floats

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> Posterior:
        """Take the weights that ``gam`` does."""
        given = estimate.under("expected" if _is_gam(estimate) else "observed")
        assert given.effects is not None
        scales = estimate.layout.slices[SCALES]
        return cls(given.effects, conditioned(inverse_information(given), scales))

    def among(self, positions: Indices) -> Floats:
        """Return the covariance of some effects."""
        drifts = self.effects.drifts[positions]
        return self.effects.inverse_columns(positions)[positions] + drifts @ self.params @ drifts.T

    def variances(self, positions: Indices) -> Floats:
        """Return the diagonal of `among`, for any number of effects."""
        system, drifts = self.effects.system, self.effects.drifts[positions]
        units = eye_array(system.size, format="csr")[positions]
        return np.asarray(
            system.row_covariances(units, units) + np.vecdot(drifts @ self.params, drifts)
        )


def conditional_score(model: Regression, estimate: Estimate, dropped: Collection[int]) -> Score:
    """Judge a fit as mgcv does: at its estimates, and by its effective degrees of freedom.

    Those are the trace of the influence F, with the allowance of Wood, Pya and Säfken (2016) for
    the choice of smoothness, up to the trace of 2F - FF. The estimate lacks the `dropped` smooths.
    """

    def loglik(block: Block) -> float:
        eta = estimate.layout.predictors(block, estimate.params[None])
        return float(block.total(estimate.family.terms(block.y, eta).value)[0])

    effects, _ = posterior = Posterior.from_estimate(estimate)
    random = effects.positions(effects.random)
    terms = effects.smooths + effects.random * (len(random) <= _MOST_RANDOM_EFFECTS)
    among, edf = posterior.among(effects.positions(terms)), float(sum(estimate.ranks.values()))
    edf += np.sum(1 - among.diagonal())
    if len(random) > _MOST_RANDOM_EFFECTS:
        edf += np.sum(1 - posterior.variances(random))
    root = None
    if _is_gam(estimate) and not model.convention.holds_level:
        root = _root_as_in_mgcv(estimate, posterior, terms, _to_mgcv(model, dropped))
    allowance = _smoothness_allowance(estimate, terms, among, root)
    n_constants = len(estimate.constants.keys() - estimate.family.fixed.keys())
    with np.errstate(all="ignore"):
        llf = np.nan if estimate.family.is_quasi else estimate.problem.rows.reduce(loglik)
    return Score(llf, float(edf + allowance + n_constants), float(estimate.nobs - edf))


def _is_gam(estimate: Estimate) -> bool:
    """Tell whether the fit is a penalised GLM, which has Fisher's weights."""
    predictors = {term.predictor for term in estimate.problem.terms or ()}
    return estimate.family.has_expected_information and predictors == {MEAN}


def _smoothness_allowance(
    estimate: Estimate, terms: Sequence[int], posterior: Floats, root: Floats | None
) -> float:
    """Return what the uncertainty of some terms' log smoothing parameters adds to the trace of F.

    They move the estimates, and they move a square root of the estimates' covariance. That is the
    symmetric one, which depends on no basis, unless the effects' rows of a triangular are given.
    """
    effects, scales = estimate.effects, estimate.layout.slices[SCALES]
    assert effects is not None
    scaling, rho, positions = effects.scaling, estimate.params[scales], effects.positions(terms)
    # Each smoothing parameter's share of each effect's prior precision.
    shares = np.zeros((len(rho), len(effects.u)))
    for index, _, at, own in scaling.priors:
        sds = scaling.factors[index].diagonal()
        slopes = scaling.jacobians[index].diagonal(axis1=1, axis2=2) * rho[own, None]
        by_column = slopes / np.where(sds == 0, np.inf, sds)
        shares[own, at] = by_column.repeat(effects.terms[index].n_levels, axis=1)
    shares, u, rho = shares[:, positions], effects.u[positions], np.where(rho == 0, np.inf, rho)
    variances = 4 * inverse_information(estimate)[scales, scales] / np.outer(rho, rho)
    tempered = np.linalg.solve(np.eye(len(rho)) + _VAGUE * variances, variances)
    sampling = posterior - posterior @ posterior
    total = np.vdot(variances, (shares * u) @ sampling @ (shares * u).T)
    if root is None:
        total += np.vdot(tempered, shares @ (posterior * sampling) @ shares.T) / 4
    else:
        for share, combined in zip(shares, tempered @ shares, strict=True):
            first, second = (_upper_half(root.T * each @ root) for each in (share, combined))
            total += np.vdot(first, second) - np.vdot(root @ first, root @ second)
    return max(0.0, min(float(total), float(np.trace(sampling))))


def _upper_half(matrix: Floats) -> Floats:
    """Return the upper triangular U for which U + U' is a symmetric matrix."""
    return np.triu(matrix) - np.diag(matrix.diagonal()) / 2


def _to_mgcv(model: Regression, dropped: Collection[int]) -> list[Floats]:
    """Return, for each smooth that is left, the matrix that gives mgcv's coefficients."""
    points = (points for design in model.frame.designs for points in design.points)
    return [
        smooth.basis.to_mgcv(
            own, standardised=smooth.kinds == ("tp",) and not smooth.term.is_tensor
        )
        for place, ((_, smooth), own) in enumerate(zip(model.grouping.smooths, points, strict=True))
        if place not in dropped
    ]


def _root_as_in_mgcv(
    estimate: Estimate, posterior: Posterior, terms: Sequence[int], to_mgcv: Sequence[Floats]
) -> Floats:
    """Return the effects' rows of the root of the covariance that is triangular in mgcv's basis.

    There the smooths follow the other coefficients, and each has its null space within it.
    """
    effects, jacobian = posterior.effects, estimate.jacobian(MEAN)
    positions = effects.positions(terms)
    n_nulls = [
        len(matrix) - effects.terms[k].width for k, matrix in zip(terms, to_mgcv, strict=False)
    ]
    n_null = sum(n_nulls)
    gradients = np.vstack([jacobian[len(jacobian) - n_null :], effects.drifts[positions]])
    covariance = gradients @ posterior.params @ gradients.T
    covariance[n_null:, n_null:] = posterior.among(positions)
    values, vectors = np.linalg.eigh(covariance)
    root = vectors * np.sqrt(values.clip(0))
    of_null, of_effects = [np.empty((0, 0))], [np.empty((0, 0))]
    for index, matrix, count in zip(terms, to_mgcv, n_nulls, strict=False):
        sds = effects.factor(index).diagonal()
        of_null.append(matrix[:, :count])
        of_effects.append(matrix[:, count:] * np.where(abs(sds) > _LEAST_SD, sds, _LEAST_SD))
    change = np.hstack([block_diag(*of_null), block_diag(*of_effects)])
    change = block_diag(change, np.eye(len(root) - len(change)))
    return np.asarray(root[n_null:] @ rq(change @ root)[1].T)
