"""What the responses say together about their dispersions.

Each theta is taken to be gamma distributed about a trend in the mean count. For large counts this
is the scaled inverse chi-squared prior of Smyth's (2004) moderated t test, and `df` has the same
meaning. The trend and `df` maximise the marginal likelihood: each response's adjusted profile
likelihood (Cox and Reid, 1987), integrated over theta.

That prior shrinks the estimates. The tail of a test depends on the few responses that are far more
dispersed than the rest, so tests use a distribution of theta that is free in shape.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from negbin.errors import ConvergenceWarning, DataError, warn
from negbin.families import nb2
from negbin.fitting import Objective, Proposal, Stop, maximize, solve_uphill
from negbin.many.batches import Batch, BatchPlan, collect
from negbin.many.fits import ROUGH_TOL, adjusted_rank, height
from negbin.matrix import Floats, Indices, Mask, slices_of
from negbin.parallel import single_threaded_blas

NO_RESIDUAL_DF = (
    "no response has more rows that bear on its fit than coefficients, as with one sample a group, "
    "so dispersions cannot be estimated; simplify the formula, or fix theta="
)

# The prior has few parameters, so a sample settles it: this many responses over df^1.5. With more
# residual df each response says more about the prior, and depends on it less.
_SAMPLE_SCALE = 44_000
_SAMPLE_RESPONSES = (100, 10_000)
# Profiles are traced at whole log(theta), from here to this far above the largest mean count.
_GRID_START = -6.0
_GRID_MARGIN = 4.0
# A batch of profiles may be this much larger than others, since it gets only one or two passes.
_PROFILE_ROOM = 4
# The trend is a broken line in log(mean count), with a knot for every so many responses.
_RESPONSES_A_KNOT = 25
_MOST_KNOTS = 7
# Neighbouring knots are expected to differ by about this much in log(theta). It only matters
# where the counts are too small to say.
_KNOT_SPREAD = 2.0
# A trend whose theta falls as counts rise must gain this much log-likelihood over one that never
# does. A chance dip would make a larger count less significant than a smaller one.
_GAIN_TO_FALL = 6.0
# The integral is a sum at this spacing in log(theta), which resolves the tightest prior.
_SPACING = 0.1
_LEAST_DF, _FIRST_DF, _MOST_DF = 1e-2, 4.0, 400.0
_LARGEST_FIRST_THETA = 100.0
# A few dispersions can agree by chance, so n responses may give at most ((n - 1) / this)^2 df.
_RESPONSES_A_ROOT_DF = 4
# So many bins of mean count follow the trend closely enough.
_BINS = 100
# A product of two densities at this logarithm is still a normal float.
_LEAST_LOG = -300.0
# The search ends within about a hundredth of a standard error, and takes no longer step than this.
_STOP = Stop(tol=1e-2)
_LONGEST_STEP = 1.0
# The free distribution begins at this log(theta / trend), and falls in steps no wider than this.
_MOST_LOG_RATIO, _WIDEST_SPACING = 3.5, 0.5
# It starts as the gamma, with this share spread evenly, and the gamma is worth so many responses.
_SPREAD_SHARE, _GAMMA_WEIGHT = 1e-4, 300
# Stopping the EM algorithm early keeps the distribution smooth.
_EM_STEPS = 20


@dataclass(frozen=True)
class ThetaPrior:
    """The trend of theta, and its spread about the trend.

    Attributes
    ----------
    knots, levels
        Some log mean counts, and log(theta) on the trend there.
    df
        The degrees of freedom of the gamma prior.
    ratios, chances
        The distribution of theta / trend, free in shape.
    """

    knots: Floats
    levels: Floats
    df: float
    ratios: Floats
    chances: Floats

    def trend(self, mean_count: Floats) -> Floats:
        """Return log(theta) on the trend, which is flat beyond its ends."""
        return np.asarray(np.interp(np.log(mean_count), self.knots, self.levels))


def learn_prior(plan: BatchPlan) -> ThetaPrior:
    """Estimate the trend of the dispersions, and their spread about it."""
    counted = plan.counted
    counted = counted[np.lexsort([plan.largest[counted], plan.mean_count[counted]])]
    residual_df = max(1, plan.columns.n_rows - plan.columns.n_columns)
    size = int(np.clip(_SAMPLE_SCALE / residual_df**1.5, *_SAMPLE_RESPONSES))
    sample = np.sort(counted[_spread_out(plan.mean_count[counted], size)])
    grid = np.arange(_GRID_START, np.log1p(plan.mean_count[counted[-1]]) + _GRID_MARGIN + 1)
    profiles, df = np.zeros((len(sample), len(grid))), np.zeros(len(sample))
    converged = np.zeros(len(sample), dtype=bool)
    groups = plan.groups(sample, len(grid) // _PROFILE_ROOM)
    collect(
        [np.searchsorted(sample, members) for members in groups],
        lambda places: _profiles(plan.batch(sample[places]), grid),
        (profiles, df, converged),
        "dispersion trend",
    )
    used = (df > 0) & np.isfinite(profiles).all(axis=1)
    if not used.any():
        raise DataError(f"{NO_RESIDUAL_DF} (a row counts as its weight)")
    n_responses = round(len(counted) * used.mean())
    with single_threaded_blas():
        position = np.log(plan.mean_count[sample[used]])
        prior, is_maximum = _estimate_prior(position, grid, profiles[used], n_responses)
    if not (is_maximum and converged[used].all()):
        warn(
            "the trend of the dispersions has not converged, so the tests may be off. Raise "
            "maxiter, simplify the model, or drop the responses that have very few counts.",
            ConvergenceWarning,
        )
    return prior


def _spread_out(mean_count: Floats, size: int) -> Indices:
    """Choose evenly from sorted mean counts, but fewer of those with few counts to go by."""
    if len(mean_count) <= size:
        return np.arange(len(mean_count))
    weight = np.cumsum(mean_count / (1 + mean_count))
    return np.unique(np.searchsorted(weight, (np.arange(size) + 0.5) / size * weight[-1]))


def _profiles(batch: Batch, grid: Floats) -> tuple[Floats, Floats, Mask]:
    """Return each response's adjusted profile on a grid, its residual df, and its convergence."""
    block, layout, shape = batch.rows, batch.problem.layout, (len(batch), len(grid))
    owner = np.repeat(np.arange(len(batch)), len(grid))
    starts = batch.fit_at_known_theta(batch.problem.start(), ROUGH_TOL).params[owner]
    starts[:, layout.log_theta] = np.tile(grid, len(batch))
    fits = batch.responses(owner).fit_at_known_theta(starts, ROUGH_TOL)
    distinct, codes = np.unique(block.y, return_inverse=True)
    table = nb2.theta_terms(distinct, np.exp(grid)[:, None]).value
    saturated = block.total(table[:, codes.reshape(block.y.shape)]).T
    log_det = np.linalg.slogdet(fits.information[:, layout.beta, layout.beta])[1].reshape(shape)
    adjustment = (adjusted_rank(batch) / np.maximum(1, batch.fitted_rank))[:, None] * log_det / 2
    profiles = height(fits).reshape(shape) + saturated - adjustment
    return profiles, batch.residual_df, np.asarray(fits.converged.reshape(shape).all(axis=1))


def _estimate_prior(
    position: Floats, grid: Floats, profiles: Floats, n_responses: int
) -> tuple[ThetaPrior, bool]:
    """Fit the prior to the profiles of a sample from `n_responses`, and tell if that converged."""
    points = np.arange(grid[0], grid[-1], _SPACING)
    curves = profiles @ _spline_weights(grid, points)
    curves -= curves.max(axis=1, keepdims=True)
    knots = _knots(position)
    first = min(np.median(points[curves.argmax(axis=1)]), np.log(_LARGEST_FIRST_THETA))
    most_df = min(_MOST_DF, ((n_responses - 1) / _RESPONSES_A_ROOT_DF) ** 2)
    if not most_df:
        return ThetaPrior(knots, np.full(len(knots), first), 0.0, np.ones(1), np.ones(1)), True
    bins, n_steps = _bin(position, knots, curves), len(knots) - 1
    upper = np.r_[grid[-1], np.full(n_steps, np.inf), np.log(most_df)]
    start = np.r_[first, np.zeros(n_steps), np.log(min(most_df, _FIRST_DF))][None]
    found = []
    for least_step in (0, -np.inf):
        lower = np.r_[grid[0], np.full(n_steps, least_step), np.log(_LEAST_DF)]
        found.append(maximize(_MarginalLikelihood(*bins, points, lower, upper), start, _STOP))
        start = found[-1].params
    rising, free = found
    best = free if free.loglik[0] > rising.loglik[0] + _GAIN_TO_FALL else rising
    *steps, log_df = best.params[0]
    levels, df = np.cumsum(steps), float(np.exp(log_df))
    spread = _free_spread(curves, np.interp(position, knots, levels) - points[0], df)
    return ThetaPrior(knots, levels, df, *spread), bool(best.converged[0])


def _free_spread(curves: Floats, trend: Floats, df: float) -> tuple[Floats, Floats]:
    """Estimate the distribution of theta / trend on a grid, by the EM algorithm (Laird, 1978).

    `trend` is each response's log(theta) on the trend, measured from the start of its curve.
    """
    spacing = min(_WIDEST_SPACING, np.sqrt(2 / df))
    log_ratios = np.arange(_MOST_LOG_RATIO, -trend.max() - spacing, -spacing)
    at = np.rint((trend[:, None] + log_ratios) / _SPACING).astype(np.intp)
    curves = np.take_along_axis(curves, at.clip(0, curves.shape[1] - 1), axis=1)
    likelihoods = np.exp(np.maximum(curves, _LEAST_LOG))
    gamma = np.exp(np.maximum(df / 2 * (log_ratios - np.expm1(log_ratios)), _LEAST_LOG))
    gamma /= gamma.sum()
    chances = gamma + _SPREAD_SHARE / len(gamma)
    for _ in range(_EM_STEPS):
        counts = chances * ((1 / (likelihoods @ chances)) @ likelihoods) + _GAMMA_WEIGHT * gamma
        chances = counts / counts.sum()
    return np.exp(log_ratios), chances


def _spline_weights(grid: Floats, points: Floats) -> Floats:
    """Return the matrix that takes values on a grid to their natural cubic spline at some points.

    Importing SciPy's splines would take longer than fitting thousands of responses.
    """

    def basis(x: Floats) -> Floats:
        return np.vstack([abs(x - grid[:, None]) ** 3, np.ones(len(x)), x])

    system = np.hstack([basis(grid), np.pad(basis(grid)[-2:].T, ((0, 2), (0, 0)))])
    return np.asarray(np.linalg.solve(system, basis(points))[: len(grid)])


def _knots(position: Floats) -> Floats:
    """Place knots halfway between even and quantile spacing, so that long tails get their own."""
    count = min(_MOST_KNOTS, 1 + len(position) // _RESPONSES_A_KNOT)
    quantiles = np.quantile(position, np.linspace(0.01, 0.99, count))
    return np.asarray(np.unique(quantiles + np.linspace(quantiles[0], quantiles[-1], count)) / 2)


def _bin(position: Floats, knots: Floats, curves: Floats) -> tuple[Floats, Floats]:
    """Return the `ramps` and `likelihoods` of bins of responses with like mean counts."""
    size = -(-len(position) // _BINS)
    order = np.lexsort([curves[:, 0], position])  # Ties must not go by the order of Y.
    bins = [order[part] for part in slices_of(len(order), size)]
    likelihoods = np.ones((len(bins), size, curves.shape[1]))
    for filled, members in zip(likelihoods, bins, strict=True):
        filled[: len(members)] = np.exp(np.maximum(curves[members], _LEAST_LOG))
    centres = [position[members].mean() for members in bins]
    ramps = [np.interp(centres, knots, rise) for rise in np.tri(len(knots)).T]
    return np.column_stack(ramps), likelihoods


@dataclass(frozen=True)
class _MarginalLikelihood(Objective):
    """The likelihood of the prior: its first level, the steps to the others, and log(df).

    Attributes
    ----------
    ramps
        Shape (bins, knots): how much of the first level, and of each step, is in a bin's trend.
    likelihoods
        Shape (bins, responses, points). Bins are filled up with flat ones, which say nothing.
    lower, upper
        Bounds on the parameters.
    """

    ramps: Floats
    likelihoods: Floats
    points: Floats
    lower: Floats
    upper: Floats

    def to_params(self, point: Floats) -> Floats:
        return point.clip(self.lower, self.upper)

    def propose(self, point: Floats) -> Proposal:
        """Return Newton's step in the parameters that no bound holds."""
        params = self.to_params(point)[0]
        loglik, score, information = self._expand(params)
        free = np.where(score > 0, params < self.upper, params > self.lower)
        step, among = np.zeros(len(params)), information[free][:, free]
        step[free] = solve_uphill(among[None], score[None, free, None]).ravel()
        decrement = step @ score
        step /= max(1, abs(step).max() / _LONGEST_STEP)
        return Proposal(*(np.array([x]) for x in (loglik, params + step - point[0], decrement, 0)))

    def _expand(self, params: Floats) -> tuple[float, Floats, Floats]:
        """Return the log-likelihood with its score and information, by Louis's (1982) identity."""
        shape, size = np.exp(params[-1]) / 2, self.likelihoods.shape[1]
        distance = self.points - (self.ramps @ params[:-1])[:, None]
        ratio = np.exp(distance)
        exponent = shape * (distance - ratio + 1)
        density = np.exp(np.maximum(exponent - exponent.max(axis=1, keepdims=True), _LEAST_LOG))
        density /= density.sum(axis=1, keepdims=True)
        # The exponent's derivatives in a bin's trend and in log(df), less their means in the prior.
        slopes = np.stack([shape * (ratio - 1), exponent], axis=2)
        slopes -= density[:, None] @ slopes
        marginal = self.likelihoods @ density[:, :, None]
        scores = self.likelihoods @ (density[:, :, None] * slopes) / marginal
        surplus = density * (((1 / marginal).mT @ self.likelihoods)[:, 0] - size)
        score = scores.sum(axis=1)
        information = scores.mT @ scores - (surplus[:, :, None] * slopes).mT @ slopes
        information[:, 0, 0] += score[:, 0]
        information[:, 1] -= score
        information[:, 0, 1] -= score[:, 0]

        jacobian = np.zeros((len(self.ramps), 2, len(params)))
        jacobian[:, 0, :-1], jacobian[:, 1, -1] = self.ramps, 1
        precision = np.r_[0, np.full(len(params) - 2, _KNOT_SPREAD**-2), 0]
        return (
            float(np.log(marginal).sum() - precision @ params**2 / 2),
            np.einsum("bi,bij->j", score, jacobian) - precision * params,
            (jacobian.mT @ information @ jacobian).sum(axis=0) + np.diag(precision),
        )
