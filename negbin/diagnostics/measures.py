"""A fit's measures of goodness of fit."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from negbin.diagnostics import residuals
from negbin.errors import UndefinedError, one_of
from negbin.families import DISPERSION, MEAN
from negbin.fitting import Block, Effects, informative_rows
from negbin.formula import Spec
from negbin.inference.fitted import Fitted, remembered
from negbin.inference.group_effects import random_specs
from negbin.inference.hypotheses import zero_test
from negbin.inference.nesting import constraints_to
from negbin.inference.submodels import null_estimate, random_null_estimate
from negbin.inference.wald import upper_pvalue
from negbin.matrix import Floats


@remembered
def llnull(fit: Fitted) -> float:
    """The log-likelihood with an intercept and any offset alone, theta estimated afresh."""
    return null_estimate(fit.estimate, fit.estimate.family, intercept=True).loglik


@remembered
def ml_loglik(fit: Fitted) -> float:
    """The log-likelihood that can be compared with `llnull`, which a restricted one cannot."""
    return fit.by_ml.loglik if fit.likelihood.is_restricted else fit.llf


def llr(fit: Fitted) -> float:
    """The likelihood ratio statistic against the model of `llnull`."""
    return 2 * (ml_loglik(fit) - llnull(fit))


def llr_pvalue(fit: Fitted) -> float:
    """The p-value for the hypothesis that the model of `llnull` is enough."""
    specs, family = fit.model.specs, fit.estimate.family
    constants = {name: _constant_combination(spec) for name, spec in specs.items()}
    if not all(c.any() or (name == MEAN and fit.has_intercept) for name, c in constants.items()):
        raise UndefinedError(
            "llr_pvalue compares with the intercept alone, and this model has none; use nb.anova"
        )
    if fit.model.grouping.smooths:
        raise UndefinedError("with smooths, llr has no known distribution; see smooths or drop1()")
    if not (fit.cov_choice.is_robust or family.is_quasi):
        df = fit.estimate.n_params - len(family.predictors) + len(family.fixed)
        return upper_pvalue(llr(fit), df)
    if fit.estimate.effects:
        raise UndefinedError("under a sandwich the groups' effects have no test; use wald_test")
    # Under the hypothesis, each predictor's coefficients are a multiple of its constant.
    matrices = {n: constraints_to(fit.estimate, n, c[:, None]) for n, c in constants.items()}
    if fit.is_separated.any():
        return math.nan
    return zero_test(fit.estimate, fit.covariance, matrices).pvalue


def _constant_combination(spec: Spec) -> Floats:
    """Return coefficients that give 1 in every row: the intercept, or a factor's every dummy."""
    found = np.zeros(len(spec.names))
    if spec.constant is not None:
        found[spec.constant] = 1
        return found
    for block, end in zip(spec.blocks, accumulate(b.width for b in spec.blocks), strict=True):
        if all(p.is_dummies and p.width == len(spec.levels[p.key]) for p in block.pieces):
            found[end - block.width : end] = 1
            break
    return found


def aicc(fit: Fitted) -> float:
    """Akaike's criterion for small samples. It is infinite if the parameters leave no row spare."""
    count = fit.aic / 2 + fit.llf  # The parameters, as `aic` counts them.
    spare = fit.nobs - round(count, 6) - 1
    return math.inf if spare <= 0 else fit.aic + 2 * count * (count + 1) / spare


@remembered
def deviance(fit: Fitted) -> float:
    """The residual deviance, at the fitted theta."""
    return residuals.sum_of_squares(fit.estimate, residuals.deviance)


@remembered
def null_deviance(fit: Fitted) -> float:
    """The deviance of the intercept and offset alone, at the fitted theta as in R."""
    if DISPERSION in fit.estimate.problem.bases:
        raise UndefinedError("the null deviance needs one theta for all rows; compare with llnull")
    if fit.family.link.is_bounded and not fit.has_intercept:
        return math.inf  # Every mean would be zero.
    null = null_estimate(fit.estimate, fit.family, intercept=fit.has_intercept)
    return residuals.sum_of_squares(null, residuals.deviance)


@remembered
def pearson_chi2(fit: Fitted) -> float:
    """The sum of the squared Pearson residuals."""
    return residuals.sum_of_squares(fit.estimate, residuals.pearson)


def pseudo_rsquared(fit: Fitted, kind: str) -> float:
    """Return Cox and Snell's pseudo R-squared (``"cs"``), or McFadden's (``"mcf"``)."""
    if one_of("kind", kind, ("cs", "mcf")) == "mcf":
        return 1 - ml_loglik(fit) / llnull(fit)
    return -math.expm1(2 * (llnull(fit) - ml_loglik(fit)) / fit.nobs)


def icc(fit: Fitted) -> pd.Series[float]:
    """Return the groups' share of the variance: beside the noise alone, and beside all of it."""
    fixed, random, residual = latent_variances(fit)
    shares = random / (random + residual), random / (fixed + random + residual)
    return pd.Series(shares, ["adjusted", "unadjusted"], name="icc")


def r2(fit: Fitted) -> pd.Series[float]:
    """Return the share of the variance that the coefficients explain, alone and with groups."""
    fixed, random, _ = parts = latent_variances(fit)
    return pd.Series([fixed, fixed + random], ["marginal", "conditional"], name="r2") / sum(parts)


@remembered
def latent_variances(fit: Fitted) -> Floats:
    """Split the variance of the log mean into its fixed, random and residual parts.

    They are those of Nakagawa, Johnson and Schielzeth (2017), with the lognormal approximation. A
    term that has a group for each row is overdispersion, and so is residual.
    """
    estimate, effects = fit.estimate, fit.estimate.effects
    if not (effects and any(effects.terms[k].predictor == MEAN for k in effects.random)):
        raise UndefinedError(
            "icc() and r2() need a random term in the mean, as in 'y ~ x + (1 | site)'; for other "
            "fits see pseudo_rsquared()"
        )
    rows = informative_rows(fit.model.grouping.in_groups(fit.model.rows, "typical"))
    with np.errstate(all="ignore"):
        eta = estimate.predictors(replace(rows, offsets={}))
        rows = rows.where(is_finite := np.isfinite(eta[MEAN][0]))  # Separated rows have no log.
        centre = {
            n: _row_mean(rows, np.broadcast_to(v[0], is_finite.shape)[is_finite])
            for n, v in eta.items()
        }
        fixed = _row_mean(rows, (eta[MEAN][0, is_finite] - centre[MEAN]) ** 2) / (1 - 1 / fit.nobs)
        centre[MEAN] = _log_overall_mean(fit, rows)
        at = {name: np.array([value]) for name, value in centre.items()}
        noise = fit.scale * fit.family.response_variance(at) / fit.family.mean(at) ** 2
    random, of_rows = _random_variances(effects, rows, fit.nobs)
    return np.array([fixed, random, math.log1p(noise.item()) + of_rows])


def _log_overall_mean(fit: Fitted, rows: Block) -> float:
    """Return the log of the mean count, under the model that has only the random terms.

    R's performance package takes it at an exposure of 1 and with every slope's variable at 0, which
    makes it depend on their units and origins. `glm_nb` does the same.
    """
    null, first = random_null_estimate(fit.estimate), len(fit.model.grouping.absorbed)
    assert null.effects is not None
    terms = list(rows.terms[first:])
    offset = _row_mean(rows, rows.offsets.get(MEAN, 0 * rows.y)[0])
    if not fit.model.convention.holds_level:
        for index, spec in enumerate(random_specs(fit).values()):
            is_constant = np.arange(len(spec.effects.names)) == spec.effects.constant
            terms[index] = terms[index]._replace(
                columns=np.outer(is_constant, np.ones(rows.n_rows))
            )
        offset = 0.0
    variance, _ = _random_variances(null.effects, replace(rows, terms=tuple(terms)), fit.nobs)
    return float(null.coefficients(MEAN)[0] + offset + variance / 2)


def _random_variances(effects: Effects, rows: Block, nobs: float) -> tuple[float, float]:
    """Return the mean variance that terms add to the log mean: of groups, and of single rows."""
    totals = [0.0, 0.0]
    for index in effects.random:
        term, columns = effects.terms[index], rows.terms[index].columns
        if term.predictor == MEAN:
            z = np.ones((1, rows.n_rows)) if columns is None else columns
            variances = np.square(effects.prior_factor(index).T @ z).sum(axis=0)
            totals[term.n_levels >= nobs] += _row_mean(rows, variances)
    return totals[0], totals[1]


def _row_mean(rows: Block, values: Floats) -> float:
    return float(np.average(values, weights=rows.frequencies))


def history(fit: Fitted) -> pd.DataFrame:
    """The first climb, a row an iteration: ``llf``, ``theta`` and the Newton ``decrement``."""
    steps, constant = fit.estimate.history, fit.llf - fit.estimate.varying_loglik
    columns: dict[str, Any] = {"llf": [step.loglik + constant for step in steps]}
    if fit.estimate.layout.has_theta:
        columns["theta"] = np.exp([step.params[-1] for step in steps])
    columns["decrement"] = [step.decrement for step in steps]
    return pd.DataFrame(columns).rename_axis("iteration")
