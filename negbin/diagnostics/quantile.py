"""The counts against their fitted distributions: quantile residuals, and a rootogram's table."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from zlib import crc32

import numpy as np
from scipy.special import ndtri, ndtri_exp

from negbin.errors import DataError
from negbin.families import MEAN, Family, Predictors
from negbin.fitting import Block, Estimate, TermRows, informative_rows, row_logliks
from negbin.fitting.effects import TermMatrix
from negbin.matrix import Floats
from negbin.seeds import Seed, generator, streams

# Nearer than this to 0 or 1, a probability is taken from its own tail, as a logarithm.
_TAIL = 1e-5
# Each sweep proposes new effects for every level, with this correlation to the old ones. Most
# proposals are taken, so a dozen sweeps leave no trace of the start.
_SWEEPS, _PERSISTENCE = 12, 0.5
# More bars than this cannot be told apart, so counts then share them.
_MOST_BARS = 60
_MOST_UNASKED_SHARE = 0.995


def quantile_residuals(
    estimate: Estimate, seed: Seed, *, draws_absorbed: bool = False
) -> Callable[[Block], Floats]:
    """Return the function from a block to normal quantiles of draws between F(y - 1) and F(y).

    These are the residuals of Dunn and Smyth (1996). A mixed model's effects are taken at one
    draw given the data, since their estimates lie nearer to the counts than the truth does.
    Absorbed effects alone are taken as dummies would be, unless it `draws_absorbed`.
    """
    require_whole_counts(estimate, "a quantile residual")
    family, stream = estimate.family, streams(rng := generator(seed))
    if (effects := estimate.effects) and (effects.random or (draws_absorbed and effects.absorbed)):
        rows = informative_rows(estimate.data.collect("a quantile residual"))
        with np.errstate(all="ignore"):
            estimate = draw_effects(estimate, rows, rng.spawn(1)[0])

    def of_block(block: Block) -> Floats:
        eta, share = estimate.predictors(block), stream(block.number).random(block.y.shape)
        log_mass = row_logliks(family, block, eta)
        level = family.cdf(block.y - 1, eta) + share * np.exp(log_mass)
        found = ndtri(level)
        if (is_far := (level < _TAIL) | (level > 1 - _TAIL)).any():
            far = {name: np.broadcast_to(v, level.shape)[is_far] for name, v in eta.items()}
            found[is_far] = _in_tails(family, block.y[is_far], far, share[is_far], log_mass[is_far])
        return np.asarray(found[0])

    return of_block


def seed_from_counts(rows: Block) -> int:
    """Return a default seed. A fixed one would give the same row an extreme draw in all data."""
    return crc32(rows.y.tobytes())


def draw_effects(
    estimate: Estimate, rows: Block, rng: np.random.Generator, held: int | None = None
) -> Estimate:
    """Return the estimate with its effects, but for one `held` term, drawn given the counts.

    The counts and such a draw are together a sample from the model (Waagepetersen, 2006). With few
    or small counts the distribution is far from normal, so it is sampled by Metropolis's method.
    """
    if not (effects := estimate.effects):
        return estimate
    rows = rows.where(np.isfinite(estimate.predictors(rows)[MEAN][0]))
    eta, u = estimate.predictors(rows), effects.u.copy()
    chains = {
        index: _Levels(estimate, index, rows, eta)
        for index in range(len(effects.terms))
        if index != held
    }
    for _ in range(_SWEEPS):
        for index, chain in chains.items():
            chain.step(u[effects.slices[index]].reshape(effects.terms[index].width, -1), eta, rng)
    return replace(estimate, effects=replace(effects, u=u))


class _Levels:
    """One term's levels, which given the other terms are independent, and so move all at once."""

    def __init__(self, estimate: Estimate, index: int, rows: Block, eta: Predictors) -> None:
        assert estimate.effects is not None
        self.family, self.rows, self.term = estimate.family, rows, estimate.effects.terms[index]
        codes, columns = rows.terms[index]
        self.codes = np.zeros(rows.n_rows, np.intp) if codes is None else codes
        columns = np.ones((1, rows.n_rows)) if columns is None else columns
        z, name = estimate.effects.factor(index).T @ columns, self.term.predictor
        self.matrix = TermMatrix([self.term], [TermRows(codes, z)], rows.n_rows)
        weights = rows.weighted(self.family.terms(rows.y, eta).information[name, name])[0]
        gram = self.matrix.sums((z * np.nan_to_num(weights).clip(0)).T, name)
        gram = gram.reshape(len(z), -1, len(z)).swapaxes(0, 1)
        # The identity is the prior's precision. It only shortens an absorbed effect's steps.
        self.root = np.linalg.inv(np.linalg.cholesky(gram + np.eye(len(z))))

    def step(self, u: Floats, eta: dict[str, Floats], rng: np.random.Generator) -> None:
        """Move `u` and `eta` where a Langevin proposal is taken (Roberts and Tweedie, 1996)."""
        name, spread = self.term.predictor, np.sqrt(1 - _PERSISTENCE**2)
        density, drift = self._density(u, eta)
        noise = rng.standard_normal(u.shape)
        whitened = drift + spread * noise
        move = np.einsum("lji,jl->il", self.root, whitened)
        moved = eta[name] + self.matrix.spread(move.ravel(), name)
        new_density, new_drift = self._density(u + move, {**eta, name: moved})
        back = (whitened + new_drift) / spread
        log_ratio = new_density - density + (noise**2 - back**2).sum(axis=0) / 2
        is_taken = log_ratio > -rng.standard_exponential(len(log_ratio))
        u += np.where(is_taken, move, 0.0)
        eta[name] = np.where(is_taken[self.codes], moved, eta[name])

    def _density(self, u: Floats, eta: Predictors) -> tuple[Floats, Floats]:
        """Return each level's log density, and the mean of its whitened proposal."""
        rows, name, precision = self.rows, self.term.predictor, 1.0 - self.term.is_absorbed
        terms = (self.family.row_terms if name == MEAN else self.family.terms)(rows.y, eta)
        loglik = np.bincount(self.codes, rows.weighted(terms.value)[0], u.shape[1])
        score = self.matrix.sums(rows.weighted(terms.score[name])[0], name).reshape(u.shape)
        drift = (1 - _PERSISTENCE) * np.einsum("lij,jl->il", self.root, score - precision * u)
        return loglik - precision * (u**2).sum(axis=0) / 2, drift


def require_whole_counts(estimate: Estimate, purpose: str) -> None:
    """Refuse a fit to a response that no count distribution could have given."""
    if estimate.data.reduce(lambda block: int((block.y != np.floor(block.y)).sum())):
        raise DataError(
            f"{purpose} needs whole counts, but the response has fractions; "
            "use resid_pearson or resid_deviance"
        )


def _in_tails(
    family: Family, y: Floats, eta: Predictors, share: Floats, log_mass: Floats
) -> Floats:
    below = np.logaddexp(np.log(family.cdf(y - 1, eta)), np.log(share) + log_mass)
    above = np.logaddexp(np.log(family.sf(y, eta)), np.log1p(-share) + log_mass)
    return np.where(below < above, ndtri_exp(below), -ndtri_exp(above))


class Frequencies(NamedTuple):
    """Rows by count. Bin i holds the counts from ``edges[i]`` up to, but not, ``edges[i + 1]``."""

    edges: Floats
    observed: Floats
    expected: Floats


def frequencies(estimate: Estimate, largest: int | None) -> Frequencies:
    """Tabulate the counts up to `largest`; by default, all but the last half of a percent."""
    require_whole_counts(estimate, "a rootogram")
    largest = _most_counts(estimate) if largest is None else largest
    width = -(-(largest + 1) // _MOST_BARS)
    # The zeros, which are what a model most often gets wrong, are never pooled with other counts.
    edges = np.append(0.0, np.arange(1, largest + width + 1, width))

    def of_block(block: Block) -> tuple[Floats, Floats]:
        eta, weights = estimate.predictors(block), block.row_weights[0]
        observed = np.histogram(block.y[0], edges - 0.5, weights=weights)[0]
        if width == 1:  # A probability costs a fraction of a cdf.
            chances = (np.exp(estimate.family.terms(y, eta).value) for y in edges[:-1, None, None])
            return observed, np.concatenate([chance @ weights for chance in chances])
        below = [estimate.family.cdf(y - 1, eta) @ weights for y in edges[:, None, None]]
        return observed, np.maximum(np.diff(np.concatenate(below)), 0)

    with np.errstate(all="ignore"):
        return Frequencies(edges, *estimate.data.reduce(of_block))


def _most_counts(estimate: Estimate) -> int:
    def tallied(y: Floats, weights: Floats) -> Floats:
        values, positions = np.unique(y, return_inverse=True)
        return np.array([values, np.bincount(positions, weights)])

    values, weights = estimate.data.reduce(
        lambda block: tallied(block.y[0], block.row_weights[0]),
        lambda *two: tallied(*np.hstack(two)),
    )
    return int(values[np.searchsorted(weights.cumsum(), _MOST_UNASKED_SHARE * weights.sum())])
