"""Where to start the scales of random terms and smooths, and where else they may have a peak."""

from __future__ import annotations

import numpy as np
from numpy.linalg import LinAlgError

from negbin.fitting.effects.criterion import AT_ZERO, Criterion
from negbin.fitting.effects.modes import JointLikelihood
from negbin.fitting.effects.terms import Scaling, TermPrior
from negbin.fitting.irls import solve_uphill
from negbin.fitting.solver import Solution
from negbin.matrix import Floats

# A standard deviation within so many standard errors of 0 may have another peak. It is sought
# from this large a value, and from this share of the estimate.
_WEAK, _LARGE_SD, _SMALL_SHARE = 3.0, 2.0, 0.02
# In groups of fewer rows than this theta can mimic it, so that it is in doubt for longer.
_SMALL_GROUP, _WEAK_IN_SMALL_GROUPS = 4, 4.5
# A smooth is climbed again from scales that promise this much more log-likelihood.
_WORTH_A_CLIMB = 0.05
# The design holds a column that has less than the first share of its mean square to itself, and
# can nearly stand in for one that has less than the second.
_IN_DESIGN, _LIKE_DESIGN = 1e-12, 0.5


def first_scales(criterion: Criterion, params: Floats) -> Floats:
    """Return a start with a guess for each scale that is 0, where no climb can begin."""
    joint, held, params = criterion.joint, criterion.terms.held, np.array(params[0])
    scales, scaling = params[joint.scales], joint.scaling(params)
    if len(scales) and (not scales.any() or scaling.at_boundary().any()):
        mode = joint.at(params, np.zeros(joint.matrix.size))
        information = joint.elimination.pattern.level_blocks(mode.gram)
        for index, prior, at, own in scaling.priors:
            score = mode.raw_score[at].reshape(len(information[index]), -1)
            guess = prior.start(score, information[index])
            scales[own] = np.where(scales[own] == 0, guess, scales[own])
    scales[list(held)] = list(held.values())
    return params[None]


def other_scales(criterion: Criterion, best: Solution) -> Floats:
    """Return starts from which the scales may reach a higher peak than `best`.

    Theta and each random term can explain the same spread, and each explanation may be a peak. So
    a term that the data barely show is tried large, and small. A smooth may have one peak as a
    line, and another as a curve.
    """
    joint, params = criterion.joint, best.params[0]
    if not criterion.terms.n_scales:
        return best.params[:0]
    z, scaling, found = _z_values(criterion, best), joint.scaling(params), []
    scales = scaling.scales
    for placed in scaling.priors:
        term, own = joint.matrix.terms[placed.term], placed.scales
        if not term.is_random:
            found += _other_smoothness(criterion, params, placed) if max(z[own]) < _WEAK else []
            continue
        is_small = joint.rows.frequencies.sum() < _SMALL_GROUP * term.n_levels
        is_weak = scaling.is_sd & (z < (_WEAK_IN_SMALL_GROUPS if is_small else _WEAK))
        if len(at := np.arange(len(scales))[own][is_weak[own]]):
            large, small = scales.copy(), scales.copy()
            large[at], small[at] = _LARGE_SD, _SMALL_SHARE * scales[at]
            found += [large, small] if abs(scales[at]).max() > AT_ZERO else [large]
    found += _slopes_as_coefficients(criterion, params)
    starts = np.tile(params, (len(found), 1))
    starts[:, joint.scales] = np.reshape(found, (-1, len(scales)))
    return starts


def _z_values(criterion: Criterion, best: Solution) -> Floats:
    """Return how many standard errors each scale is from 0; infinitely many if it is held."""
    params, z = best.params[0], np.full(best.params.size, np.inf)
    moving = criterion.moving(params)
    information = best.information[:, moving][:, :, moving] / criterion.joint.row_weight
    covariance = solve_uphill(information, np.eye(information.shape[-1])[None])[0]
    z[moving] = np.nan_to_num(abs(params[moving]) / np.sqrt(covariance.diagonal()))
    return z[criterion.joint.scales]


def _other_smoothness(criterion: Criterion, params: Floats, smooth: TermPrior) -> list[Floats]:
    """Return scales at which a smooth would fit better, were the likelihood normal."""
    joint, mode, (index, prior, at, own) = criterion.joint, criterion.mode_near(params), smooth
    scales, factor, found = params[joint.scales].copy(), mode.scaling.factors[index], []
    # At scales of 1, its block of H^-1 shows its information net of the other effects.
    scales[own], units = 1, np.eye(len(mode.u), len(factor), -at.start)
    try:
        system = joint.elimination.factor(
            mode.gram, joint.free, Scaling(joint.matrix.terms, scales)
        )
        information = np.linalg.pinv(system.solve(units)[at]) - units[at]
    except LinAlgError:  # The likelihood is not concave here, so it is far from normal.
        return []
    score = mode.raw_score[at] + information @ factor @ mode.u[at]
    guess = prior.start(score[:, None], information[:, :, None])
    enough = _normal_gain(factor, score, information) + _WORTH_A_CLIMB
    for rho in (guess, _SMALL_SHARE * guess):
        if _normal_gain(prior.factor(rho), score, information) > enough:
            scales[own] = rho
            found.append(scales.copy())
    return found


def _normal_gain(factor: Floats, score: Floats, information: Floats) -> float:
    """Return what effects with this prior `factor` add to a quadratic log-likelihood."""
    H, g = factor.T @ information @ factor + np.eye(len(factor)), score @ factor
    return float(g @ np.linalg.solve(H, g) - np.linalg.slogdet(H)[1]) / 2


def _slopes_as_coefficients(criterion: Criterion, params: Floats) -> list[Floats]:
    """Return scales at which random slopes stand in for a coefficient that the model lacks.

    Far from its origin, a covariate's slopes can act as intercepts, with a small variance. They
    may have another peak at a large one, where all of them are near the missing coefficient.
    """
    joint, scaling = criterion.joint, criterion.joint.scaling(params)
    random = [index for index, term in enumerate(criterion.terms) if term.is_random]
    shares = [share for index in random for share in _unexplained_shares(joint, index)]
    least = min((share for share in shares if share > _IN_DESIGN), default=1.0)
    if least > _LIKE_DESIGN:
        return []
    moves = scaling.is_random & criterion.moving(params)[joint.scales]
    return [np.where(moves, scaling.is_sd / np.sqrt(least), scaling.scales)]


def _unexplained_shares(joint: JointLikelihood, index: int) -> Floats:
    """Return the share of each of a term's columns that the coefficients do not explain."""
    if (columns := joint.matrix.rows[index].columns) is None:
        return np.empty(0)
    design = joint.rows.matrices[joint.matrix.terms[index].predictor]
    centred = columns - columns.mean(axis=1, keepdims=True)
    cross, gram = design.project(centred), design.gram(np.ones((1, design.n_rows)))[0]
    explained = np.vecdot(cross @ np.linalg.pinv(gram, hermitian=True), cross)
    return np.asarray((np.vecdot(centred, centred) - explained) / design.n_rows)
