"""Fitted values and residuals of a block of the user's rows, as R's ``glm`` defines them.

Hauer's (1997) tools for road safety are here too: empirical Bayes and cumulative residuals.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from negbin.errors import NegbinError
from negbin.families import MEAN
from negbin.fitting import Block, Estimate
from negbin.fitting.effects import TYPICAL
from negbin.formula import Frame
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats

PerRow: TypeAlias = Callable[[Estimate, Block], Floats]
_BAYES = ["observed", "predicted", "weight", "expected", "se", "excess"]


def fitted(estimate: Estimate, block: Block) -> Floats:
    """Return E(Y)."""
    mean: Floats = estimate.family.mean(estimate.predictors(block))[0]
    return mean


def fitted_in_typical_group(estimate: Estimate, block: Block) -> Floats:
    """Return E(Y) without the effects of the rows' own groups, which echo their counts."""
    codes = np.full(block.n_rows, TYPICAL)
    terms = (term if term.codes is None else term._replace(codes=codes) for term in block.terms)
    return fitted(estimate, replace(block, terms=tuple(terms)))


def response(estimate: Estimate, block: Block) -> Floats:
    """Return y - E(Y)."""
    residual: Floats = block.y[0] - fitted(estimate, block)
    return residual


def working(estimate: Estimate, block: Block) -> Floats:
    """Return the response residual on the scale of the mean's linear predictor."""
    eta = estimate.predictors(block)
    mean, slope = estimate.family.mean(eta), estimate.family.mean_gradient(eta)[MEAN]
    at_zero = 0.0 if estimate.family.link.is_bounded else -1.0  # The limit as the mean vanishes.
    return np.asarray(np.where(mean == 0, at_zero, (block.y - mean) / slope)[0])


def pearson(estimate: Estimate, block: Block) -> Floats:
    """Return the response residual in standard deviations."""
    eta = estimate.predictors(block)
    residual = block.y - estimate.family.mean(eta)
    return _signed_root(block, residual, residual**2 / estimate.family.response_variance(eta))


def deviance(estimate: Estimate, block: Block) -> Floats:
    """Return the signed root of each row's part in the deviance."""
    eta = estimate.predictors(block)
    residual = block.y - estimate.family.mean(eta)
    return _signed_root(block, residual, estimate.family.unit_deviance(block.y, eta))


def sum_of_squares(estimate: Estimate, residual: PerRow) -> float:
    """Return the sum of a residual's squares, with each row counted as often as it stands for."""

    def of_block(block: Block) -> float:
        return float(block.frequencies @ residual(estimate, block) ** 2)

    with np.errstate(all="ignore"):
        return estimate.data.reduce(of_block)


def _signed_root(block: Block, residual: Floats, squares: Floats) -> Floats:
    weights = block.prior_weights
    roots = np.sign(residual) * np.sqrt(weights * np.maximum(squares, 0))
    signed: Floats = np.where((residual == 0) | (weights == 0), 0.0, roots)[0]
    return signed


class CumulativeResiduals(NamedTuple):
    """The sum of the residuals up to each distinct value, and its standard deviation."""

    values: Floats
    total: Floats
    sd: Floats


def cumulative_residuals(x: Floats, residual: Floats, frequency: Floats) -> CumulativeResiduals:
    """Sum residuals in the order of `x`. Tied rows go together, so their order cannot matter."""
    values, positions = np.unique(x, return_inverse=True)
    total, squares = (np.bincount(positions, frequency * residual**k).cumsum() for k in (1, 2))
    # Hauer and Bamfo's random walk, which is tied to end at zero.
    spread = squares * (1 - squares / squares[-1]) if squares[-1] else squares
    return CumulativeResiduals(values, total, np.sqrt(spread))


def empirical_bayes(fit: Fitted, by: Any) -> pd.DataFrame:
    """Estimate each site's own mean, between its count and the model's prediction for it."""
    estimate = fit.estimate
    if not fit.family.is_plain_count:
        raise NegbinError(
            "empirical Bayes estimates need Poisson counts with gamma means, which a "
            "truncated, hurdle or zero-inflated model does not have; use nb.fit"
        )
    if by is None:
        rows = fit.model.new_rows().listed()
        table: pd.DataFrame = rows.by_row(lambda b: _posterior(_moments(estimate, b)), _BAYES)
        return table
    of_part = partial(_site_sums, estimate, by)
    sums = fit.model.reduce_frames(of_part, lambda a, b: a.add(b, fill_value=0), by=by).sort_index()
    table = pd.DataFrame(_posterior(sums.to_numpy().T).T, sums.index, _BAYES)
    if not isinstance(by, str):
        return table
    return table.rename_axis(by.split(":") if table.index.nlevels > 1 else by)


def _moments(estimate: Estimate, block: Block) -> Floats:
    """Return y, E(Y), and E(Y) / theta: the three that add up over the periods of one site."""
    eta = estimate.predictors(block)
    mean, variance = estimate.family.mean(eta), estimate.family.response_variance(eta)
    return np.concatenate([block.y, mean, np.where(mean > 0, variance / mean - 1, 0.0)])


def _posterior(moments: Floats) -> Floats:
    """Describe the gamma distribution of each site's own mean, given its count."""
    observed, predicted, extra_variance = moments
    weight = 1 / (1 + extra_variance)
    expected = weight * predicted + (1 - weight) * observed
    error = np.sqrt((1 - weight) * expected)
    return np.array([observed, predicted, weight, expected, error, expected - predicted])


def _site_sums(estimate: Estimate, by: Any, frame: Frame, rows: Block) -> pd.DataFrame:
    sites = frame.grouping(by, "by")
    with np.errstate(all="ignore"):
        moments = rows.frequencies * _moments(estimate, rows)
    sums = [np.bincount(sites.codes, values, len(sites.levels)) for values in moments]
    return pd.DataFrame(np.transpose(sums), index=pd.Index(sites.levels.tolist()))
