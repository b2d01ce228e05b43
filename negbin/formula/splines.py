"""The bases of smooths, each with its penalty on wiggliness (Wood, 2017, chapter 5).

Every basis of one covariate is a cubic between knots, so all of them are evaluated as one kind of
piecewise polynomial. SciPy's interpolation is imported on first use, because it is slow to load.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, chain, count
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from negbin.matrix import Floats, slices_of
from negbin.parallel import for_each

MOST_KNOTS = 2_000
"""A thin-plate basis has a knot at each distinct point of the data, up to this many."""

# Rows are taken in runs of about this many values or distances to knots, which stay in cache.
_RUN_CELLS = 100_000
# So many rows, spread over the data, are enough to give the columns a convenient scale.
_ROWS_FOR_SCALE = 5_000
# Eigenvectors this accurate move a fit by far less than the digits that are printed.
_LANCZOS = 1e-7
# As in mgcv, a P-spline's knots reach this share of the range beyond each end of it.
_P_SPLINE_MARGIN = 0.001


@dataclass(frozen=True, eq=False)
class Curves:
    """Functions of one covariate that are cubic between breaks.

    Attributes
    ----------
    coefficients
        Shape (4, pieces, functions), from the highest power of the distance to a piece's start.
    is_cyclic
        Whether the functions repeat beyond the breaks. Otherwise the outer pieces go on.
    """

    breaks: Floats
    coefficients: Floats
    is_cyclic: bool = False

    @property
    def size(self) -> int:
        """The number of functions."""
        return int(self.coefficients.shape[2])

    def __call__(self, points: Floats) -> Floats:
        """Return the functions, with shape (rows, functions), at points of shape (1, rows)."""
        (x,), breaks = points, self.breaks
        if self.is_cyclic:
            x = breaks[0] + (x - breaks[0]) % (breaks[-1] - breaks[0])
        order, pieces = x.argsort(), np.empty(len(x), np.int32)
        pieces[order] = breaks[1:-1].searchsorted(x[order], "right")  # In order, it is far quicker.
        distances, n_pieces = x - breaks.take(pieces), len(breaks) - 1
        powers, places = np.ones((len(x), 4)), np.empty((len(x), 4), np.int32)
        for at in range(4):
            places[:, at] = pieces + at * n_pieces
        for at in (2, 1, 0):
            powers[:, at] = powers[:, at + 1] * distances
        # As a sparse product this is quicker than SciPy's PPoly, and lets other threads run.
        starts = np.arange(0, powers.size + 1, 4, dtype=np.int32)
        arrays: Any = powers.ravel(), places.ravel(), starts
        by_piece = csr_array(arrays, shape=(len(x), 4 * n_pieces))
        return np.asarray(by_piece @ self.coefficients.reshape(-1, self.size))

    def with_straight_ends(self) -> Curves:
        """Return the curves that go on as their tangents beyond the breaks."""
        (a, b, c, d), (slope, value) = self.coefficients[:, -1], self.coefficients[2:, 0]
        low, high, h = self.breaks[0], self.breaks[-1], self.breaks[-1] - self.breaks[-2]
        pieces = np.zeros((4, len(self.breaks) + 1, self.size))
        pieces[2:, 0] = slope, value - (high - low) * slope
        pieces[:, 1:-1] = self.coefficients
        pieces[2:, -1] = (3 * a * h + 2 * b) * h + c, ((a * h + b) * h + c) * h + d
        return Curves(np.hstack([low - (high - low), self.breaks, high + (high - low)]), pieces)

    def curvature_penalty(self) -> Floats:
        """Return the integral of f''(x) g''(x) for each pair of functions."""
        widths = np.diff(self.breaks)[:, None]
        rise = 6 * self.coefficients[0] * widths
        middle = 2 * self.coefficients[1] + rise / 2
        return np.asarray(middle.T @ (widths * middle) + rise.T @ (widths * rise) / 12)


@dataclass(frozen=True, eq=False)
class Surfaces:
    """Functions of two covariates: sums of r^2 log(r) about knots, then 1 and the covariates.

    Attributes
    ----------
    knots
        Shape (2, knots), measured from `centre`.
    weights
        Shape (knots, sums).
    """

    centre: Floats
    knots: Floats
    weights: Floats

    @property
    def size(self) -> int:
        """The number of functions."""
        return int(self.weights.shape[1]) + 3

    def __call__(self, points: Floats) -> Floats:
        """Return the functions, with shape (rows, functions), at points of shape (2, rows)."""
        points = points - self.centre[:, None]
        values = np.ones((points.shape[1], self.size))
        values[:, -2:] = points.T / abs(self.knots).max()
        for run in slices_of(len(values), _RUN_CELLS // len(self.weights)):
            values[run, :-3] = _radial(points[:, run], self.knots) @ self.weights
        return values


class Spline(NamedTuple):
    """A basis, the penalty on its coefficients, and how many directions that leaves free."""

    functions: Curves | Surfaces
    penalty: Floats
    null_size: int

    def by_values(self, low: float, high: float) -> Spline:
        """Return the curves whose coefficients are their values at even steps (Wood, 2006).

        A tensor product's penalty then measures wiggliness along each covariate, evenly across
        the others.
        """
        curves = self.functions
        assert isinstance(curves, Curves)
        inverse = np.linalg.inv(curves(np.linspace(low, high, len(self.penalty))[None]))
        curves = replace(curves, coefficients=curves.coefficients @ inverse)
        return Spline(curves, inverse.T @ self.penalty @ inverse, self.null_size)


def cubic_spline(knots: Floats) -> Spline:
    """Return the natural cubic spline whose coefficients are its values at the knots."""
    from scipy.interpolate import CubicSpline

    curves = Curves(knots, CubicSpline(knots, np.eye(len(knots)), bc_type="natural").c)
    return Spline(curves.with_straight_ends(), curves.curvature_penalty(), 2)


def cyclic_spline(knots: Floats) -> Spline:
    """Return the cubic spline whose first and last knots are the same point of a cycle."""
    from scipy.interpolate import CubicSpline

    values = np.eye(len(knots) - 1)[np.arange(len(knots)) % (len(knots) - 1)]
    curves = Curves(knots, CubicSpline(knots, values, bc_type="periodic").c, is_cyclic=True)
    return Spline(curves, curves.curvature_penalty(), 1)


def p_spline(low: float, high: float, size: int) -> Spline:
    """Return even cubic B-splines with a penalty on second differences (Eilers and Marx, 1996)."""
    from scipy.interpolate import BSpline

    margin = _P_SPLINE_MARGIN * (high - low)
    spacing = (high - low + 2 * margin) / (size - 3)
    knots = low - margin + spacing * np.arange(-3, size + 1)
    splines, breaks = BSpline(knots, np.eye(size), 3), knots[3:-3]
    taylor = [splines(breaks[:-1], order) / scale for order, scale in enumerate((1, 1, 2, 6))]
    differences = np.diff(np.eye(size), 2, axis=0)
    curves = Curves(breaks, np.array(taylor[::-1])).with_straight_ends()
    return Spline(curves, differences.T @ differences, 2)


def thin_plate_knots(points: Floats, centre: Floats) -> Floats:
    """Return the distinct points, with shape (covariates, knots), or a sample if they are many.

    The sample decides the basis, and another one can move a large fit by several standard errors.
    So it is the one that mgcv draws, which lists pairs of covariates in the order of their text.
    """
    distinct = np.unique(points[0])[None] if len(points) == 1 else np.unique(points, axis=1)
    if distinct.shape[1] <= MOST_KNOTS:
        return distinct
    if len(points) > 1:
        texts = [f"{x:.15g}*{z:.15g}" for x, z in (distinct.T - centre).tolist()]
        distinct = distinct[:, np.argsort(texts)]
    return distinct[:, sorted(_sample_as_in_r(distinct.shape[1], MOST_KNOTS))]


def _sample_as_in_r(population: int, size: int) -> list[int]:
    """Return the positions that R draws with ``set.seed(1); sample(population, size)``."""
    # R fills the Mersenne Twister's state from the seed by a linear congruential generator.
    seeds = accumulate(range(675), lambda seed, _: (69069 * seed + 1) % 2**32, initial=1)
    state = {"key": np.array([*seeds][-624:], dtype=np.uint32), "pos": 624}
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": state}  # type: ignore[typeddict-item]
    halves = chain.from_iterable((twister.random_raw(size) >> 16).tolist() for _ in count())
    drawn, moved = list[int](), dict[int, int]()
    while len(drawn) < size:
        bits, draw = (population - 1).bit_length(), next(halves)
        for _ in range(bits // 16):
            draw = draw << 16 | next(halves)
        if (position := draw % 2**bits) < population:
            population -= 1
            drawn.append(moved.get(position, position))
            moved[position] = moved.get(population, population)
    return drawn


def thin_plate_curves(knots: Floats, centre: float, size: int) -> Spline:
    """Return the thin-plate regression spline of one covariate (Wood, 2003), on sorted knots.

    Its kernel is |x - knot|^3, so a weighted sum of kernels is a cubic between knots, whose
    coefficients are cumulative sums. No matrix of knots by knots is needed.
    """
    scale = knots[-1] - knots[0]
    x = (knots - centre) / scale
    powers = np.array([x * x * x, x * x, x, np.ones_like(x)])
    binomial = 2 * np.array([[1], [-3], [3], [-1]]) * powers[::-1]
    # A cumulative sum waits for each addition, so it takes two sums as quickly as one.
    paired, conjugates = binomial[:2] + 1j * binomial[2:], powers[:2] - 1j * powers[2:]

    def about_zero(weights: Floats) -> Any:
        """Return the cubics to the right of each knot: real in x^3, x^2, imaginary in x and 1."""
        steps = paired * weights[..., None, :]
        steps[..., 0] -= np.dot(weights, paired.T) / 2
        return steps.cumsum(axis=-1, out=steps)

    def kernel_times(weights: Floats) -> Floats:
        return np.asarray(np.add(*(conjugates * about_zero(weights)).real))

    weights, penalty = _truncated(kernel_times, powers[:1:-1], size)
    cubics, sums = np.zeros((size, 4, len(x))), about_zero(weights.T)
    cubics[:-2, :2], cubics[:-2, 2:] = sums.real, sums.imag
    cubics[-2, 3], cubics[-1, 2] = 1, 1
    for power in (1, 2, 3, 1, 2, 1):  # Horner's scheme moves each cubic's origin to its knot.
        cubics[:, power] += cubics[:, power - 1] * x
    cubics *= scale ** np.arange(-3.0, 1)[:, None]
    curves = Curves(knots, cubics.transpose(1, 2, 0)[:, :-1])
    return Spline(curves.with_straight_ends(), penalty, 2)


def thin_plate_surfaces(knots: Floats, centre: Floats, size: int) -> Spline:
    """Return the thin-plate regression spline of two covariates, on knots of shape (2, knots)."""
    knots = knots - centre[:, None]
    kernel = _radial(knots, knots)
    planes = np.vstack([np.ones(knots.shape[1]), knots / abs(knots).max()])
    weights, penalty = _truncated(lambda weights: weights @ kernel, planes, size)
    return Spline(Surfaces(centre, knots, weights), penalty, 3)


def _radial(points: Floats, knots: Floats) -> Floats:
    from scipy.spatial.distance import cdist

    squares = cdist(points.T, knots.T, "sqeuclidean")
    return np.asarray(squares * np.log(squares + np.finfo(float).tiny))


def _truncated(
    kernel_times: Callable[[Floats], Floats], unpenalised: Floats, size: int
) -> tuple[Floats, Floats]:
    """Return the knots' weights in each penalised function, and the penalty of all `size`.

    The weights span the kernel's leading eigenvectors, and are orthogonal to the `unpenalised`
    functions. Each function has a root mean square of 1 on the knots.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh

    n_free, n_knots = unpenalised.shape
    if size == n_knots:
        values, vectors = np.linalg.eigh([kernel_times(unit) for unit in np.eye(size)])
    else:
        operator: Any = LinearOperator((n_knots, n_knots), kernel_times, dtype=float)
        start = np.random.default_rng(0).normal(size=(n_knots,))
        values, vectors = eigsh(operator, size, v0=start, ncv=2 * size, tol=_LANCZOS)
    # Householder's reflections, from the smallest eigenvalue up, give mgcv's very functions.
    allowed = np.linalg.qr((unpenalised @ vectors).T, mode="complete").Q[:, : n_free - 1 : -1]
    allowed = allowed / np.sqrt(values**2 @ allowed**2 / n_knots)
    penalty = np.zeros((size, size))
    penalty[:-n_free, :-n_free] = allowed.T * values @ allowed
    return (allowed.T @ vectors.T).T, penalty


@dataclass(frozen=True, eq=False)
class SmoothBasis:
    """The columns of a smooth, in coordinates in which every penalty is diagonal.

    The first columns are the null space, which no penalty touches. The coefficients of the others
    are independent, with the precisions sum_m shares[m] / sd[m]^2. At sds of 1 the wiggly part has
    a root mean square of about 1, whatever the covariates' units.

    Attributes
    ----------
    margins
        The functions of each covariate in a tensor product, or the only ones.
    transform
        From the products of the margins' functions to the columns.
    shares
        Shape (penalties, penalised columns). Each column's shares add up to 1.
    """

    margins: tuple[Curves | Surfaces, ...]
    transform: Floats
    shares: Floats

    @property
    def null_size(self) -> int:
        """The number of columns that have no penalty."""
        return int(self.transform.shape[1] - self.shares.shape[1])

    def columns(self, points: Floats) -> Floats:
        """Return the columns, with shape (columns, rows), at points of shape (covariates, rows)."""
        return np.asarray(self.transform.T @ _products(self.margins, points))

    def to_mgcv(self, points: Floats, *, standardised: bool) -> Floats:
        """Return the matrix that takes the columns' coefficients to mgcv's, fitted at `points`.

        mgcv centres a smooth by one reflection, once any thin-plate functions are `standardised`.
        """
        products = _products(self.margins, points)
        sizes = np.linalg.norm(products, axis=1, keepdims=True) if standardised else 1.0
        if self.transform.shape[1] == len(products):
            return sizes * self.transform
        reflection = np.linalg.qr(products.sum(axis=1, keepdims=True) / sizes, mode="complete").Q
        return np.asarray(reflection.T[1:] @ (sizes * self.transform))


def learn_basis(
    splines: Sequence[Spline], points: Floats, frequencies: Floats | None, *, centred: bool
) -> tuple[SmoothBasis, list[Floats]]:
    """Return the basis of one spline or of their tensor product, and its columns at `points`.

    A `centred` smooth sums to zero over the rows, which leaves the constant to the intercept. The
    null space and the penalised columns are two arrays, so that the first can be freed.
    """
    margins = tuple(spline.functions for spline in splines)
    products = _products(margins, points)
    rotation, penalties = _diagonalised(splines)
    is_null = ~penalties.any(axis=0)
    null, wiggly, penalties = rotation[:, is_null], rotation[:, ~is_null], penalties[:, ~is_null]
    if centred:
        totals = products.sum(axis=1) if frequencies is None else products @ frequencies
        null, wiggly = _centred(null, wiggly, totals)

    few = products[:, :: 1 + points.shape[1] // _ROWS_FOR_SCALE].T.copy()
    squares = np.mean((few @ wiggly) ** 2, axis=0)
    for penalty in penalties:
        penalty *= np.sum(squares[penalty > 0] / penalty[penalty > 0])
    precisions = penalties.sum(axis=0)
    null = null / np.sqrt(np.mean((few @ null) ** 2, axis=0))
    transform = np.hstack([null, wiggly / np.sqrt(precisions)])
    basis = SmoothBasis(margins, transform, penalties / precisions)
    return basis, _combine_in_place(basis, products)


def _products(margins: Sequence[Curves | Surfaces], points: Floats) -> Floats:
    """Return each product of one function from each margin, with shape (products, rows)."""
    products = np.empty((math.prod(margin.size for margin in margins), points.shape[1]))

    def fill(run: slice) -> None:
        first, *others = map(lambda f, x: f(x).T, margins, np.split(points[:, run], len(margins)))
        for other in others:
            first = (first[:, None] * other).reshape(len(first) * len(other), -1)
        products[:, run] = first

    for_each(fill, _runs(products))
    return products


def _combine_in_place(basis: SmoothBasis, products: Floats) -> list[Floats]:
    """Return the null space and the penalised columns, which take over the products' memory."""
    null = np.empty((basis.null_size, products.shape[1]))
    n_penalised = basis.shares.shape[1]

    def fill(run: slice) -> None:
        columns = basis.transform.T @ products[:, run]
        null[:, run], products[:n_penalised, run] = np.split(columns, [basis.null_size])

    for_each(fill, _runs(products))
    products.resize(n_penalised, products.shape[1], refcheck=False)  # No view of it is left.
    return [null, products]


def _runs(products: Floats) -> list[slice]:
    return slices_of(products.shape[1], max(1, _RUN_CELLS // len(products)))


def _diagonalised(splines: Sequence[Spline]) -> tuple[Floats, Floats]:
    """Return the eigenvectors that all the margins' penalties share, and each one's eigenvalues."""
    spectra = [np.linalg.eigh(spline.penalty) for spline in splines]
    for (values, _), spline in zip(spectra, splines, strict=True):
        # Very uneven knots leave the smallest eigenvalues to rounding, which may be negative.
        np.maximum(values, np.finfo(float).eps * values[-1], out=values)
        values[: spline.null_size] = 0
    penalties = np.meshgrid(*(values for values, _ in spectra), indexing="ij")
    rotation = reduce(np.kron, (vectors for _, vectors in spectra))
    return rotation, np.reshape(penalties, (len(splines), -1))


def _centred(null: Floats, wiggly: Floats, totals: Floats) -> tuple[Floats, Floats]:
    """Make every direction's total zero, by adding directions that have no penalty.

    The wiggly ones stay orthogonal to the null space that is left, as in mgcv. That choice moves
    no REML fit, but it decides what maximum likelihood integrates out.
    """
    along = totals @ null
    left = null @ np.linalg.svd(along[None])[2][1:].T
    return left, wiggly - np.outer(null @ along, totals @ wiggly) / (along @ along)
