"""What the errors of smooths need: for a sandwich, and for the doubt in their smoothness.

The effects' own equations give the model's covariance at the estimated smoothness. Each change adds
to that a matrix whose rank is about the number of the smooths' columns.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from negbin.families import DISPERSION, MEAN
from negbin.fitting import SCALES, Block, Effects, Estimate
from negbin.fitting.effects.modes import pair_values
from negbin.fitting.effects.terms import Scaling
from negbin.inference.covariance import (
    CovarianceChoice,
    given_smoothness,
    quasi_dispersion,
    sandwich_meat,
)
from negbin.inference.few_groups import level_df
from negbin.inference.leverage import row_weights
from negbin.inference.series import Periods
from negbin.matrix import Floats, Matrix
from negbin.parallel import cached_property

# The share of a scale's variance that is added to its square. All of it would give the square's
# posterior mean, but the delta method counts the rest already.
_SHARE_OF_VARIANCE = 0.5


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
    return np.asarray(np.vstack(columns) * np.sqrt(row_weights(estimate, rows)))


def for_smoothness(estimate: Estimate) -> Adjustment:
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
