"""How much freedom smooths have used, and the likelihood that AIC charges for it.

In the spherical effects the penalty is the identity. So an effect with the posterior variance v
has used 1 - v degrees of freedom.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, rq
from scipy.sparse import eye_array

from negbin.families import MEAN
from negbin.fitting import SCALES, Block, Effects, Estimate
from negbin.inference.covariance import inverse_information
from negbin.inference.wald import conditioned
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
    """A log-likelihood, the parameters that AIC counts, and the residual degrees of freedom."""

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
        """Use Fisher's weights where mgcv's ``gam`` does, and otherwise the observed ones."""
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
    """Return mgcv's conditional log-likelihood and effective degrees of freedom.

    Those are the trace of the influence F, with the allowance of Wood, Pya and Säfken (2016) for
    the choice of smoothness, up to the trace of 2F - FF. The estimate lacks the `dropped` smooths.
    """

    def loglik(block: Block) -> float:
        eta = estimate.layout.predictors(block, estimate.params[None])
        return float(block.total(estimate.family.terms(block.y, eta).value)[0])

    effects, _ = posterior = Posterior.from_estimate(estimate)
    random = effects.positions(effects.random)
    terms = effects.smooths + effects.random * (len(random) <= _MOST_RANDOM_EFFECTS)
    among = posterior.among(positions := effects.positions(terms))
    edf = sum(estimate.ranks.values()) + np.sum(1 - among.diagonal())
    if len(random) > _MOST_RANDOM_EFFECTS:
        edf += np.sum(1 - posterior.variances(random))
    shares, variances = _smoothing_parameters(estimate, positions)
    tempered = np.linalg.solve(np.eye(len(variances)) + _VAGUE * variances, variances)
    sampling, slopes = among - among @ among, shares * effects.u[positions]
    # The smoothing parameters move the estimates, and a square root of their covariance.
    if terms and _is_gam(estimate) and not model.convention.holds_level:
        root = _root_as_in_mgcv(estimate, posterior, terms, _to_mgcv(model, dropped))
        allowance = _moves_as_in_mgcv(estimate) + _moves_of_root(root, shares, tempered)
    else:  # The symmetric root depends on no basis, and on no order of the terms.
        allowance = np.vdot(variances, slopes @ sampling @ slopes.T)
        allowance += np.vdot(tempered, shares @ (among * sampling) @ shares.T) / 4
    allowance = max(0.0, min(allowance, np.trace(sampling)))
    n_constants = len(estimate.constants.keys() - estimate.family.fixed.keys())
    with np.errstate(all="ignore"):
        llf = np.nan if estimate.family.is_quasi else estimate.problem.rows.reduce(loglik)
    return Score(llf, float(edf + allowance + n_constants), float(estimate.nobs - edf))


def covariate_values(model: Regression) -> Iterator[Floats]:
    """Yield each smooth's covariates on the fitted rows, with shape (covariates, rows)."""
    for design in model.frame.designs:
        for smooth, shares in zip(design.spec.smooths, design.points, strict=True):
            yield smooth.ranges[:, :1] + np.diff(smooth.ranges) * shares


def _is_gam(estimate: Estimate) -> bool:
    """Tell whether the fit is a penalised GLM, which has Fisher's weights."""
    predictors = {term.predictor for term in estimate.problem.terms or ()}
    return estimate.family.has_expected_information and predictors == {MEAN}


def _smoothing_parameters(estimate: Estimate, positions: Indices) -> tuple[Floats, Floats]:
    """Return each smoothing parameter's share of the effects' penalty, and its log's covariance."""
    effects, scales = estimate.effects, estimate.layout.slices[SCALES]
    assert effects is not None
    scaling, rho = effects.scaling, estimate.params[scales]
    shares = np.zeros((len(rho), len(effects.u)))
    for index, _, at, own in scaling.priors:
        sds = scaling.factors[index].diagonal()
        slopes = scaling.jacobians[index].diagonal(axis1=1, axis2=2) * rho[own, None]
        by_column = slopes / np.where(sds == 0, np.inf, sds)
        shares[own, at] = by_column.repeat(effects.terms[index].n_levels, axis=1)
    rho = np.where(rho == 0, np.inf, rho)
    variances = 4 * inverse_information(estimate)[scales, scales] / np.outer(rho, rho)
    return shares[:, positions], variances


def _moves_as_in_mgcv(estimate: Estimate) -> Any:
    """Return the variance that theta and the scales give the predictor, in Fisher's weights."""
    covariance, effects = inverse_information(estimate), estimate.effects
    assert effects is not None
    beta = estimate.layout.slices[MEAN]
    moved = covariance - conditioned(covariance, slice(beta.stop, None))

    def of_block(block: Block) -> Any:
        gradient = effects.gradient(block, MEAN)
        gradient[beta] += block.design(MEAN).to_numpy().T
        eta = estimate.layout.predictors(block, estimate.params[None])
        weights = block.weighted(estimate.family.expected_information(eta))
        return np.vdot(moved, gradient * weights @ gradient.T)

    return estimate.problem.rows.reduce(of_block)


def _moves_of_root(root: Floats, shares: Floats, variances: Any) -> float:
    """Return what the log smoothing parameters add to the trace of F through a triangular root."""

    def slope(share: Floats) -> Floats:
        change = root.T * share @ root
        return np.triu(change) - np.diag(change.diagonal()) / 2

    pairs = zip(map(slope, shares), map(slope, variances @ shares), strict=True)
    return float(sum(np.vdot(a, b) - np.vdot(root @ a, root @ b) for a, b in pairs))


def _to_mgcv(model: Regression, dropped: Collection[int]) -> list[Floats]:
    """Return, for each smooth that is left, the matrix that gives mgcv's coefficients."""
    pairs = enumerate(zip(model.grouping.smooths, covariate_values(model), strict=True))
    return [
        smooth.basis.to_mgcv(
            points, standardised="tp" in smooth.kinds and not smooth.term.is_tensor
        )
        for place, ((_, smooth), points) in pairs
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
