"""The fits of many responses, as arrays with a row for each."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from negbin.families import DISPERSION, MEAN
from negbin.fitting.irls import solve_uphill
from negbin.fitting.safeguards.bounded import bounded_maximum
from negbin.fitting.safeguards.peaks import global_maximum
from negbin.fitting.solver import Solution
from negbin.many.batch import Batch
from negbin.matrix import Floats, Indices, Mask


class Maxima(NamedTuple):
    """What a likelihood ratio needs of each response's fit.

    `loglik` lacks the terms that are the same in all the fits that are compared. `rank` counts
    the columns that are not aliased.
    """

    loglik: Floats
    rank: Indices
    converged: Mask

    @classmethod
    def blank(cls, count: int) -> Maxima:
        """Return the rows of responses that have no fit."""
        return cls(np.full(count, np.nan), np.zeros(count, np.intp), np.zeros(count, dtype=bool))

    @classmethod
    def of(cls, batch: Batch, solution: Solution) -> Maxima:
        """Read them from where the solver stopped."""
        loglik = solution.loglik + np.where(solution.converged, solution.decrement / 2, 0)
        return cls(loglik, np.full(len(loglik), batch.rank), solution.converged)


class Fits(NamedTuple):
    """`Maxima`, and the estimates.

    Doubt about theta makes a likelihood ratio `scale` times an F statistic with this `df`.
    """

    loglik: Floats
    rank: Indices
    converged: Mask
    coefficients: Floats
    errors: Floats
    log_theta: Floats
    separated: Mask
    df: Floats
    scale: Floats

    @classmethod
    def blank(cls, count: int, n_columns: int) -> Fits:
        """Return the rows of responses that have no fit."""
        coefficients, errors = np.full((2, count, n_columns), np.nan)
        log_theta, df, scale = np.full((3, count), np.nan)
        separated = np.zeros(count, dtype=bool)
        return cls(*Maxima.blank(count), coefficients, errors, log_theta, separated, df, scale)

    @classmethod
    def of(cls, batch: Batch, solution: Solution, subspace: Floats | None = None) -> Fits:
        """Lead a batch's working parameters back to the design's columns."""
        basis, limits, params = batch.problem.bases[MEAN], batch.limits, solution.params
        coefficients = np.where(basis.kept, params[:, :-1] @ basis.transform.T, np.nan)
        coefficients = np.where(limits == 0, coefficients, limits)
        variances = _variances(solution.information, basis.transform, subspace)
        errors = np.sqrt(np.where(np.isfinite(coefficients), variances, np.nan))
        maxima, separated = Maxima.of(batch, solution), np.asarray(limits.any(axis=1))
        df, scale = np.full(len(batch), np.inf), np.ones(len(batch))
        return cls(*maxima, coefficients, errors, params[:, -1], separated, df, scale)


def _variances(information: Floats, transform: Floats, subspace: Floats | None) -> Floats:
    """Return the coefficients' variances. A theta without information counts as known."""
    information = information.copy()
    information[information[:, -1, -1] == 0, -1, -1] = 1
    jacobian = np.pad(transform, ((0, 0), (0, 1)))
    if subspace is not None:
        free = block_diag(subspace, np.eye(1))
        information, jacobian = free.T @ information @ free, jacobian @ free
    sides = np.broadcast_to(jacobian.T, (len(information), *jacobian.T.shape))
    return np.asarray(np.einsum("gij,gij->gj", solve_uphill(information, sides), sides))


def maximum_likelihood(batch: Batch) -> Fits:
    """Fit a batch as `negbin.fit` would fit each of its responses."""
    problem, subspace = batch.problem, None
    if problem.family.link.is_bounded:
        problem, best, edge = bounded_maximum(problem, problem.start(), [])
        batch, subspace = replace(batch, problem=problem), edge.subspace if edge else None
    else:
        best = global_maximum(problem, batch.objective(), problem.start())
    is_known = np.isinf(best.params[:, -1]) | (DISPERSION in problem.family.fixed)
    best.information[is_known, -1], best.information[is_known, :, -1] = 0, 0
    return Fits.of(batch, best, subspace)
