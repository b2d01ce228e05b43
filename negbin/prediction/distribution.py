"""The fitted distribution of each row's count: probabilities, quantiles and random draws."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from numpy.typing import ArrayLike, NDArray
from scipy.special import logsumexp, ndtri

from negbin.errors import NegbinError
from negbin.families import MEAN, Family, Predictors
from negbin.fitting import NEW, Block, Estimate
from negbin.matrix import Floats, Indices
from negbin.prediction.delta import Pairs
from negbin.prediction.unknown_groups import (
    SPREADS,
    GroupNodes,
    average,
    has_spreads,
    integrate,
    total_variance,
    unknown_columns,
)
from negbin.seeds import Seed, generator, streams

# Nodes for the mean's predictor, by the largest ratio of the mean's variance to the count's (or
# to the mean's square) at which they still give a tail probability to about 1e-4.
_NODES = ((0.02, 2), (0.5, 8), (np.inf, 48))
# A first guess at a quantile is often off by about this share of a standard deviation.
_FIRST_STRIDE = 0.05
# Floats stop holding every whole number at 2^53.
_RESOLUTION = 2.0**-50
# NumPy's Poisson generator stops at 9e18, and a gamma variable may be thousands of its means.
_LARGEST_MEAN = 1e15


@dataclass(frozen=True, eq=False)
class Distribution:
    """A distribution for each row, with the methods of a frozen one of ``scipy.stats``.

    Arguments broadcast against the rows, which are the last axis. The row of a new group has the
    distribution over that group's unknown effects.

    Examples
    --------
    >>> import negbin as nb
    >>> fit = nb.fit("los ~ hmo", nb.datasets.medpar())
    >>> fit.get_distribution({"hmo": [0, 1]}).ppf([[0.5], [0.9]])
    array([[ 8.,  7.],
           [20., 18.]])
    """

    family: Family
    eta: Mapping[str, Floats] = field(repr=False)

    def mean(self) -> Floats:
        """Return E(Y)."""
        return self._at(0, lambda _, eta: _mean(self.family, eta))

    def var(self) -> Floats:
        """Return Var(Y)."""
        return self._at(0, lambda _, eta: total_variance(self.family, eta))

    def std(self) -> Floats:
        """Return the standard deviation."""
        return np.sqrt(self.var())

    def median(self) -> Floats:
        """Return the median."""
        return self.ppf(0.5)

    def logpmf(self, k: ArrayLike) -> Floats:
        """Return log P(Y = k)."""

        def of_counts(y: Floats, eta: Mapping[str, Floats]) -> Floats:
            is_impossible = (y < 0) | (y > np.floor(y)) | (y == np.inf)
            value = loglik(self.family, np.where(is_impossible, 0.0, y), eta)
            return np.where(is_impossible, -np.inf, value)

        return self._at(k, of_counts)

    def pmf(self, k: ArrayLike) -> Floats:
        """Return P(Y = k)."""
        return np.exp(self.logpmf(k))

    def cdf(self, k: ArrayLike) -> Floats:
        """Return P(Y <= k)."""
        cdf = partial(average, self.family.cdf, self.family)
        return self._at(k, lambda y, eta: np.where(y == np.inf, 1.0, np.minimum(cdf(y, eta), 1)))

    def sf(self, k: ArrayLike) -> Floats:
        """Return P(Y > k)."""
        sf = partial(average, self.family.sf, self.family)
        return self._at(k, lambda y, eta: np.where(y == np.inf, 0.0, np.minimum(sf(y, eta), 1)))

    def ppf(self, q: ArrayLike) -> Floats:
        """Return the least count k with P(Y <= k) >= q."""
        if ((levels := np.asarray(q, dtype=float)) < 0).any() or (levels > 1).any():
            raise NegbinError(f"a probability must be between 0 and 1, not {q!r}")
        return self._at(levels, lambda flat, eta: quantiles(self.family, eta, flat))

    def interval(self, confidence: float) -> tuple[Floats, Floats]:
        """Return limits with equal tails that hold at least this share of the probability."""
        if not 0 <= confidence <= 1:
            raise NegbinError(f"confidence must be between 0 and 1, not {confidence!r}")
        return self.ppf((1 - confidence) / 2), self.ppf((1 + confidence) / 2)

    def rvs(
        self, size: int | tuple[int, ...] | None = None, random_state: Seed = None
    ) -> NDArray[Any]:
        """Draw a count for each row, or an array of shape `size`, whose last axis is the rows."""
        shape = self._shape(np.atleast_1d(1 if size is None else size).tolist())
        eta, rng = dict(self.eta), generator(random_state)
        for key in [key for key in SPREADS if key in eta]:
            eta[SPREADS[key]] = eta[SPREADS[key]] + eta.pop(key) * rng.standard_normal(shape)
        with np.errstate(all="ignore"):
            return draw(self.family, eta, shape, rng)

    def _shape(self, given: list[int]) -> tuple[int, ...]:
        rows = self.eta[MEAN].shape
        try:
            return np.broadcast_shapes(rows, tuple(given))
        except ValueError:
            raise NegbinError(
                f"the shape {tuple(given)} does not go with {rows[0]:,} rows, which are the last "
                "axis; for several values in each row, pass a column such as k[:, None]"
            ) from None

    def _at(
        self, argument: ArrayLike, function: Callable[[Floats, Mapping[str, Floats]], Floats]
    ) -> Floats:
        values = np.asarray(argument, dtype=float)
        shape = self._shape(list(values.shape))
        eta = {name: np.broadcast_to(v, shape).ravel() for name, v in self.eta.items()}
        with np.errstate(all="ignore"):
            found = function(np.broadcast_to(values, shape).ravel(), eta)
        return np.where(np.isnan(eta[MEAN]), np.nan, found).reshape(shape)


def loglik(family: Family, y: Floats, eta: Predictors) -> Floats:
    """Return the log-likelihood of each count on its own, over any unknown effects."""
    if not has_spreads(eta):
        return np.asarray(family.terms(y, eta).value)

    def of_nodes(nodes: GroupNodes) -> Floats:
        return np.asarray(logsumexp(family.terms(nodes.y, nodes.eta).value, 0, nodes.weights))

    return integrate(of_nodes, family, eta, y)


def _mean(family: Family, eta: Predictors) -> Floats:
    return average(lambda _, at: family.mean(at), family, np.array(np.nan), eta)


def draw(
    family: Family, eta: Mapping[str, Floats], shape: tuple[int, ...], rng: np.random.Generator
) -> NDArray[Any]:
    """Draw counts of this shape. They are integers, unless NaN must stand for a missing mean."""
    mean = family.mean(eta)
    is_known = np.isfinite(mean)
    if (largest := np.max(mean, where=is_known, initial=0)) > _LARGEST_MEAN:
        raise NegbinError(
            f"a mean of {largest:.3g} is too large to draw counts from; check the new rows' units"
        )
    if is_known.all():
        return np.asarray(
            family.sample({n: np.broadcast_to(v, shape) for n, v in eta.items()}, rng)
        )
    is_known, counts = np.broadcast_to(is_known, shape), np.full(shape, np.nan)
    known = {name: np.broadcast_to(values, shape)[is_known] for name, values in eta.items()}
    counts[is_known] = family.sample(known, rng)
    return counts


def simulator(estimate: Estimate, n: int, seed: Seed) -> Callable[[Block], NDArray[Any]]:
    """Return the function from a block to `n` sets of counts for its rows."""
    stream, effects = streams(seed), estimate.effects
    shared = stream(0)  # A group may span blocks, so its effects are drawn once for them all.
    worlds = [estimate.redrawn(shared) for _ in range(n)] if effects else [estimate]
    entropy = int(shared.integers(2**63))

    def of_new_groups(block: Block) -> Iterator[tuple[str, Floats]]:
        """Yield what each term adds in each set. A new group's code seeds its effects."""
        for index, columns in unknown_columns(effects, block).items():
            assert effects is not None
            codes, groups = np.unique(
                np.minimum(block.terms[index].codes, NEW), return_inverse=True
            )
            generators = (np.random.default_rng([entropy, index, -code]) for code in codes.tolist())
            u = np.array([rng.standard_normal((n, columns.shape[1])) for rng in generators])
            yield effects.terms[index].predictor, np.einsum("rsw,rw->sr", u[groups], columns)

    def of_block(block: Block) -> NDArray[Any]:
        rng, shape = stream(1 + block.number), (n // len(worlds), block.n_rows)
        new, parts = list(of_new_groups(block)), []
        for number, world in enumerate(worlds):
            eta = world.predictors(block)
            for name, added in new:
                eta[name] = eta[name] + added[number]
            parts.append(draw(estimate.family, eta, shape, rng))
        return np.concatenate(parts)

    return of_block


def quantiles(family: Family, eta: Mapping[str, Floats], levels: Floats) -> Floats:
    """Return the least counts whose cdf reaches `levels`. All the arrays are flat and alike."""

    def cdf(counts: Floats, rows: Indices) -> Floats:
        return average(family.cdf, family, counts, {name: v[rows] for name, v in eta.items()})

    return _search(cdf, levels, _mean(family, eta), total_variance(family, eta))


def predictive_quantiles(
    family: Family, eta: Predictors, covariances: Pairs, levels: Sequence[float]
) -> Floats:
    """Return quantiles of a new count in each row, with shape (levels, rows).

    The count's distribution is averaged over the normal approximation to the row's predictors.
    The mean's comes first in `eta`, and in the pairs of `covariances`.
    """
    names, n_rows = [name for name in eta if name not in SPREADS], len(covariances[MEAN, MEAN])
    eta = {name: np.broadcast_to(values, (1, n_rows))[0] for name, values in eta.items()}
    loadings = _loadings(covariances, names)
    mean, variance = _mean(family, eta), total_variance(family, eta)
    of_mean = (family.mean_gradient(eta)[MEAN] * loadings[0, 0]) ** 2
    ratio = np.nan_to_num(of_mean / np.minimum(variance, mean**2))
    tiers = np.searchsorted([largest for largest, _ in _NODES], ratio)
    limits = np.empty((len(levels), n_rows))
    for tier in np.unique(tiers):
        rows = np.flatnonzero(tiers == tier)
        centres = {name: values[rows] for name, values in eta.items()}
        cdf = _mixture(family, centres, loadings[..., rows], _NODES[tier][1])
        for found, level in zip(limits, levels, strict=True):
            wanted = np.full(len(rows), level)
            found[rows] = _search(cdf, wanted, mean[rows], (variance + of_mean)[rows])
    return limits


def _loadings(covariances: Pairs, names: Sequence[str]) -> Floats:
    """Return each row's Cholesky factor, of shape (names, names, rows). It may be singular."""
    factor = np.zeros((len(names), len(names), len(covariances[MEAN, MEAN])))
    for i, later in enumerate(names):
        for j, earlier in enumerate(names[: i + 1]):
            rest = covariances[earlier, later] - (factor[i, :j] * factor[j, :j]).sum(0)
            if i == j:
                factor[i, i] = np.sqrt(np.maximum(rest, 0))
            else:
                factor[i, j] = np.where(factor[j, j] == 0, 0.0, rest / factor[j, j])
    return factor


def _mixture(
    family: Family, centres: Predictors, loadings: Floats, n_nodes: int
) -> Callable[[Floats, Indices], Floats]:
    """Return the cdf averaged by a Gauss-Hermite rule, with two nodes for each later predictor."""
    sizes = [(2 if j else n_nodes) if loadings[:, j].any() else 1 for j in range(len(loadings))]
    nodes, weights = zip(*map(hermegauss, sizes), strict=True)
    shares = np.prod(list(product(*weights)), axis=1)
    shares /= shares.sum()
    uncertain = (name for name in centres if name not in SPREADS)
    moves = dict(zip(uncertain, np.array(list(product(*nodes))) @ loadings, strict=True))
    # Near its limit, log(theta) or a logit has a huge error and is far from normal, while alpha or
    # the odds stay close to normal. A step of m errors multiplies those by 1 + m, and not by e^m.
    # Theta and NB-P's power offset each other, so they are scaled together.
    of_counts = [name for name in family.count_family.predictors if name != MEAN]
    for names in filter(None, [of_counts, *([n] for n in moves if n not in (MEAN, *of_counts))]):
        size = np.max([abs(moves[name]) for name in names], axis=0)
        moves |= {
            name: moves[name] * np.where(size > 0, np.log1p(size) / size, 1) for name in names
        }
    eta = {name: centre[None] + moves.get(name, 0) for name, centre in centres.items()}
    if family.link.is_bounded:  # No mean is negative, so that part of the normal lies at zero.
        eta[MEAN] = np.maximum(eta[MEAN], 0)

    def cdf(counts: Floats, rows: Indices) -> Floats:
        own = {name: values[:, rows] for name, values in eta.items()}
        return np.asarray(shares @ average(family.cdf, family, counts, own))

    return cdf


def _search(
    cdf: Callable[[Floats, Indices], Floats], levels: Floats, mean: Floats, variance: Floats
) -> Floats:
    """Gallop from a guess until each quantile is bracketed, and then close in on it.

    Both go by shares of the count, so that a huge mean takes only a few more steps.
    """
    rows = np.flatnonzero(np.isfinite(mean) & (levels >= 0) & (levels < 1))
    low, high = np.full(len(levels), -1.0), np.where(levels == 1, np.inf, np.nan)
    high[rows] = np.inf
    # How far the cdf is from its level at each end of the bracket, as a normal deviate.
    under, over = np.full((2, len(levels)), np.nan)
    trial, step = _gamma_quantiles(levels[rows], mean[rows], variance[rows]), 1.0
    was_reached, deviates = np.zeros(len(rows), dtype=bool), ndtri(levels)
    spread = np.sqrt(np.fmin(variance, mean**2))
    while len(rows):
        found = cdf(trial, rows)
        is_reached, gap = found >= levels[rows], ndtri(found) - deviates[rows]
        up, down = rows[is_reached], rows[~is_reached]
        high[up], low[down] = trial[is_reached], trial[~is_reached]
        # The Illinois rule halves the gap at an end that stays put (Dowell and Jarratt, 1971).
        under[rows[is_reached & was_reached]] /= 2
        over[rows[~is_reached & ~was_reached]] /= 2
        over[up], under[down] = gap[is_reached], gap[~is_reached]
        high[rows[np.isnan(found)]] = np.nan
        is_open = high[rows] - low[rows] > np.maximum(1, _RESOLUTION * low[rows])
        rows, was_reached = rows[is_open], is_reached[is_open]
        below, above = low[rows], high[rows]
        stride = step * np.maximum(1, _FIRST_STRIDE * spread[rows])
        share = under[rows] / (under[rows] - over[rows])
        share = np.where((share > 0) & (share < 1), share, 0.5)
        inside = (below + 1) * ((above + 1) / (below + 1)) ** share - 1
        trial = np.where(
            above == np.inf, below + stride, np.where(below < 0, above - stride, inside)
        )
        trial, step = np.clip(np.round(trial), below + 1, above - 1), 4 * step
    return high


def _gamma_quantiles(levels: Floats, mean: Floats, variance: Floats) -> Floats:
    """Return Wilson and Hilferty's approximation for a gamma of these moments, as counts."""
    spread = variance / (9 * (mean + 0.5) ** 2)
    guess = (mean + 0.5) * (1 - spread + ndtri(levels) * np.sqrt(spread)) ** 3
    return np.where(np.isfinite(guess) & (guess > 0), np.floor(guess), 0.0)
