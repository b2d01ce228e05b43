"""Polynomials whose terms all have degree four, for evaluating at many points.

A pair (i, j) has i <= j, and pairs stand in the order of `np.triu_indices`.
"""

import numpy as np

from negbin.matrix import Floats, Indices, slices_of
from negbin.parallel import for_each

# The products of pairs are formed for about this many numbers at once.
_CELLS = 400_000
# The rows (i, j) for so many values of j are multiplied together, without their empty columns.
_BAND = 5


def quartic_coefficients(form: Floats, size: int) -> Floats:
    """Collect the like terms of a quadratic form in the products of pairs of variables.

    The term in i <= j <= k <= l gets row (i, j) and column (k, l), so most of the matrix is empty.
    """
    (first, second), places = np.triu_indices(size), _places(size)
    lowest, highest = np.minimum.outer(first, first), np.maximum.outer(second, second)
    middle = np.maximum.outer(first, first), np.minimum.outer(second, second)
    terms = places[lowest, np.minimum(*middle)] * len(form) + places[np.maximum(*middle), highest]
    return np.asarray(np.bincount(terms.ravel(), form.ravel(), form.size).reshape(form.shape))


def quartic_values(coefficients: Floats, points: Floats) -> Floats:
    """Evaluate at each row of `points`. A variable that is always zero costs nothing."""
    used = np.flatnonzero(points.any(axis=0))
    first, second = np.triu_indices(len(used))
    starts, pairs = (
        np.flatnonzero(first == second),
        _places(points.shape[1])[used[first], used[second]],
    )
    values, blocks = np.zeros(len(points)), []
    for band, start in enumerate(starts[::_BAND]):
        rows = np.flatnonzero(second // _BAND == band)
        blocks.append((rows, start, coefficients[np.ix_(pairs[rows], pairs[start:])]))

    def add_run(run: slice) -> None:
        x = points[run].T[used]
        products = np.empty((len(pairs), x.shape[1]))
        for i, start in enumerate(starts):
            np.multiply(x[i], x[i:], out=products[start : start + len(x) - i])
        for rows, start, block in blocks:
            values[run] += np.einsum("pn,pn->n", np.dot(block, products[start:]), products[rows])

    for_each(add_run, slices_of(len(points), 1 + _CELLS // (1 + len(pairs))))
    return values


def _places(size: int) -> Indices:
    """Return the position of each pair (i, j) among them all."""
    return np.asarray(np.triu(np.ones((size, size), np.intp)).cumsum().reshape(size, size) - 1)
