"""What penalised smooths change in inference: the degrees of freedom in AIC, and the errors.

The effects are scaled so that their penalty is the identity. An effect with the posterior variance
v has then used 1 - v degrees of freedom. Each allowance in the errors adds to the Bayesian
covariance a matrix whose rank is about the number of the smooths' columns.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, rq
from scipy.sparse import eye_array

from negbin.families import DISPERSION, MEAN
from negbin.fitting import SCALES, Block, Effects, Estimate
from negbin.fitting.effects.modes import pair_values
from negbin.fitting.effects.terms import Scaling
from negbin.inference.covariance import (
    CovarianceChoice,
    given_smoothness,
    inverse_information,
    quasi_dispersion,
    sandwich_meat,
)
from negbin.inference.few_groups import level_df
from negbin.inference.leverage import glm_weights
from negbin.inference.series import Periods
from negbin.inference.wald import Covariance, conditioned
from negbin.matrix import Floats, Indices, Matrix
from negbin.model import Regression
from negbin.parallel import cached_property

# The precision of a vague prior on each log smoothing parameter. Where a smooth is nearly a line
# the criterion is level in that parameter, which would otherwise have an infinite variance.
_VAGUE = 0.1
# AIC allows for the choice of the random terms' variances too, if they have no more effects than
# this. That needs their whole covariance, and among more effects it hardly matters.
_MOST_RANDOM_EFFECTS = 500
# Stands in for a standard deviation of 0, which would leave a Cholesky factor undetermined.
_LEAST_SD = 1e-7
# The share of a scale's variance that is added to its square. All of it would give the square's
# posterior mean, but the delta method counts the rest already.
_SHARE_OF_VARIANCE = 0.5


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


class Adjustment(NamedTuple):
    """What the joint covariance of the effects and the parameters gains: L `weights` L'.

    Attributes
    ----------
    effects, params
        The two parts of L. The effects are b, less what they owe to the parameters.
    """

    effects: Floats
    params: Floats
    weights: Floats

    @property
    def among_params(self) -> Floats:
        """What the covariance of the parameters gains."""
        return self.params @ self.weights @ self.params.T

    def taken_from_params(self) -> Adjustment:
        """Return the adjustment that takes `among_params` away again."""
        size = len(self.params)
        return Adjustment(np.zeros((len(self.effects), size)), np.eye(size), -self.among_params)

    def plus(self, other: Adjustment | None) -> Adjustment:
        """Return the sum of two adjustments."""
        if other is None:
            return self
        sides = np.hstack([self.effects, other.effects]), np.hstack([self.params, other.params])
        return Adjustment(*sides, block_diag(self.weights, other.weights))


@dataclass(frozen=True, eq=False)
class Allowance:
    """What `negbin.fit` adds to the errors because the smoothness was chosen from the data.

    Attributes
    ----------
    estimate, informed
        The fit, and the same under the information that its covariance uses.
    widens_coefficients
        Whether the coefficients' errors grow too. A term may be confounded with a curve that
        smoothing has flattened, but an intercept alone cannot be.
    """

    estimate: Estimate
    informed: Estimate
    widens_coefficients: bool

    def in_covariance(
        self, found: Covariance, choice: CovarianceChoice, jacobian: Floats
    ) -> Covariance:
        """Widen the parameters' covariance, and give HAC errors their degrees of freedom."""
        if isinstance(choice.units, Periods):
            reference = SmoothedSeries(self.estimate, choice.units, jacobian)
            found = replace(found, reference=reference, is_scaled=True)
        if self.widens_coefficients:
            found = replace(found, matrix=found.matrix + self._wider_priors.among_params)
        return found

    @property
    def in_tests(self) -> Adjustment | None:
        """What undoes the widening of the covariance, which the test of a smooth must not have."""
        return self._wider_priors.taken_from_params() if self.widens_coefficients else None

    @property
    def in_predictions(self) -> Adjustment:
        """What the errors of predictions and bands gain, beyond the parameters' covariance."""
        return self._wider_priors.plus(self.in_tests)

    @cached_property
    def _wider_priors(self) -> Adjustment:
        with np.errstate(all="ignore"):
            return _for_smoothness(self.informed)


def for_sandwich(estimate: Estimate, choice: CovarianceChoice) -> Adjustment:
    """Replace the smooths' Bayesian covariance by H^-1 (meat + penalty) H^-1.

    The penalty stands for the bias of smoothing, as it does in the Bayesian covariance. Any other
    effects follow the smooths, and otherwise keep the model's errors.
    """
    effects, n_params = estimate.effects, estimate.layout.size
    assert effects is not None
    smooth, dispersion = effects.positions(effects.smooths), quasi_dispersion(estimate)
    columns = effects.inverse_columns(smooth)
    model, responses = columns[smooth], effects.scaling.times(columns)
    shared = responses.copy()
    shared[effects.positions(effects.random)] = 0  # Within a cluster these have a score of zero.

    def errors(block: Block, inflation: Floats | None) -> Matrix:
        by_row = estimate.predictor_scores(block, inflation)
        own = sum(by_row[n] * effects.spread(block, shared, n).T for n in effects.predictors)
        return Matrix(np.vstack([estimate.scores(block, inflation).to_numpy().T, own]))

    meat = sandwich_meat(estimate, choice, errors)[n_params:]
    among = meat[:, n_params:] + dispersion * (model @ model - model)
    cross = meat[:, :n_params] + dispersion * model @ effects.drifts[smooth]
    cross = cross @ given_smoothness(estimate)
    return Adjustment(
        np.pad(np.linalg.solve(model, responses.T).T, [(0, 0), (n_params, 0)]),
        np.eye(n_params, n_params + len(smooth)),
        np.block([[np.zeros((n_params, n_params)), cross.T], [cross, among]]),
    )


@dataclass(frozen=True, eq=False)
class SmoothedSeries:
    """The degrees of freedom of HAC errors in a model with smooths.

    A smooth removes the low frequencies from the residuals. That biases the errors downward, and
    makes them noisy for a term such as a step. As in Bell and McCaffrey (2002), the bias and the
    noise are worked out for independent rows. `coefficients` has each named coefficient's gradient.
    """

    estimate: Estimate
    periods: Periods
    coefficients: Floats

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        if errors is not None:  # A prediction rests on the smooths too, so it takes the fewest.
            return np.full(len(gradients), self.fewest)
        spread, shortfall = self._errors(gradients)
        return level_df(spread, shortfall, 1)

    def joint_df(self, gradients: Floats) -> float:
        spread, shortfall = np.mean(self._errors(gradients), axis=1)
        return float(level_df(spread, shortfall, len(gradients)))

    @cached_property
    def fewest(self) -> float:
        """The fewest degrees of freedom of any coefficient."""
        return float(self.df(self.coefficients).min(initial=np.inf))

    def _errors(self, gradients: Floats) -> Floats:
        """Return 1 / df of each function's variance, and the share by which it is too small."""
        estimate, beta = self.estimate, self.estimate.layout.slices[MEAN]
        gram = self.periods.rows.reduce(lambda rows: (x := _whitened(estimate, rows)) @ x.T)
        is_penalised = np.arange(len(gram)) >= beta.stop - beta.start
        inverse = np.linalg.pinv(gram + np.diag(is_penalised), hermitian=True)
        # The residuals of independent rows have the covariance I - X fitted X'.
        fitted, errors = 2 * inverse - inverse @ gram @ inverse, np.zeros((2, len(gradients)))

        def products(direction: Floats, rows: Block) -> Matrix:
            influence = direction @ (columns := _whitened(estimate, rows))
            return Matrix(influence * np.vstack([columns, influence]))

        for at, gradient in enumerate(np.nan_to_num(gradients[:, beta])):
            direction = gradient @ inverse[~is_penalised]
            if (variance := direction[~is_penalised] @ gradient) > 0:
                by_row = partial(products, direction / np.sqrt(variance))
                meat, lags = self.periods.meat(estimate, by_row)
                squared = (2 + (lags + 1) ** -2) / 3  # Bartlett's weights squared, over their sum.
                errors[:, at] = squared * meat[-1, -1], np.vdot(fitted, meat[:-1, :-1])
        return errors


def _whitened(estimate: Estimate, rows: Block) -> Floats:
    """Return W^(1/2) X, where X has the mean's working columns and then its smooths' columns."""
    effects = estimate.effects
    assert effects is not None
    in_mean = (index for index in effects.smooths if effects.terms[index].predictor == MEAN)
    columns = [estimate.working(rows).design(MEAN).to_numpy().T]
    columns += [effects.factor(index).T @ rows.terms[index].columns for index in in_mean]
    with np.errstate(all="ignore"):
        weights = rows.weighted(glm_weights(estimate.family, estimate.predictors(rows)))
    return np.asarray(np.vstack(columns) * np.sqrt(weights))


def _for_smoothness(estimate: Estimate) -> Adjustment:
    """Raise each smooth's prior variance from its estimate towards its posterior mean.

    The delta method allows nothing for a scale that is estimated as 0, though the data seldom
    rule out a curve.
    """
    effects = estimate.effects
    assert effects is not None
    smooth = effects.positions(effects.smooths)
    wiggles = np.zeros((len(effects.u), len(smooth)))
    wiggles[smooth, np.arange(len(smooth))] = _added_sds(estimate, effects)
    totals, in_params = _information_with(estimate, wiggles)
    # The effects and the coefficients take over what they can of each added wiggle.
    taken = effects.solve(totals.T)
    in_designs = np.vstack([*map(estimate.jacobian, estimate.problem.bases)]).any(axis=0)
    free = estimate.free[:, estimate.free[in_designs].any(axis=0)]
    moves = free @ np.linalg.pinv(free.T @ estimate.information @ free) @ (in_params @ free).T
    values, vectors = np.linalg.eigh(totals @ (wiggles - taken) - in_params @ moves)
    posterior = vectors / (1 + values.clip(0)) @ vectors.T
    return Adjustment(wiggles - taken, -moves, quasi_dispersion(estimate) * posterior)


def mean_level_variance(estimate: Estimate, name: str) -> float:
    """Return the variance that a predictor's mean level would have, were all else known."""
    information = estimate.problem.rows.reduce(
        lambda block: float(np.sum(_row_information(estimate, block).get((name, name), 0.0)))
    )
    return quasi_dispersion(estimate) / information if information > 0 else 0.0


def _added_sds(estimate: Estimate, effects: Effects) -> Floats:
    """Return the square root of the variance that is added to each smooth effect's prior."""
    scaling, scales = effects.scaling, estimate.layout.slices[SCALES]
    information = np.nan_to_num(abs(estimate.information[scales, scales].diagonal()))
    variances = quasi_dispersion(estimate) / np.where(information > 0, information, np.inf)
    wider = Scaling(effects.terms, np.sqrt(scaling.scales**2 + _SHARE_OF_VARIANCE * variances))
    gains = [(wider.factors[k] ** 2 - scaling.factors[k] ** 2).diagonal() for k in effects.smooths]
    return np.asarray(np.sqrt(np.concatenate(gains).clip(0)))


def _information_with(estimate: Estimate, changes: Floats) -> tuple[Floats, Floats]:
    """Multiply changes in the effects by the rows' information in the effects and parameters."""
    effects, layout = estimate.effects, estimate.layout
    assert effects is not None

    def of_block(block: Block) -> tuple[Floats, Floats]:
        moves = {name: effects.spread(block, changes, name).T for name in effects.predictors}
        weighted_moves: dict[str, Floats] = {}
        for (name, moved), weights in _row_information(estimate, block).items():
            if moved in moves and name in estimate.problem.bases:
                weighted_moves[name] = weighted_moves.get(name, 0.0) + weights * moves[moved]
        direct = np.zeros((changes.shape[1], layout.size))
        for name, values in weighted_moves.items():
            direct[:, layout.slices[name]] = block.design(name).project(values)
        return effects.totals(block, weighted_moves), direct

    totals, direct = estimate.problem.rows.reduce(of_block)
    return totals, direct + effects.shift(totals)


def _row_information(estimate: Estimate, block: Block) -> dict[tuple[str, str], Floats]:
    """Return the weighted information of some working rows in each pair of predictors."""
    eta, family = estimate.layout.predictors(block, estimate.params[None]), estimate.family
    terms = family.row_terms(block.y, eta)
    if DISPERSION in estimate.problem.bases:
        terms = terms.plus(family.count_terms(block.y, eta))
    return {pair: block.weighted(values[None]) for pair, values in pair_values(terms).items()}
