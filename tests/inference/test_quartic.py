"""The degrees of freedom of many rows at once, which come from a quartic form."""

import numpy as np
import pytest

from negbin.inference.cr2 import Satterthwaite, quartic_coefficients, quartic_values


@pytest.mark.parametrize(("size", "unused"), [(1, []), (3, [0, 1, 2]), (7, [2]), (13, [0, 12])])
def test_collecting_terms_keeps_the_values(size, unused):
    rng, (first, second) = np.random.default_rng(size), np.triu_indices(size)
    form, points = rng.normal(size=(len(first), len(first))), rng.normal(size=(50, size))
    points[:, unused] = 0
    products = points[:, first] * points[:, second]
    found = quartic_values(quartic_coefficients(form, size), points)
    np.testing.assert_allclose(found, np.vecdot(products @ form, products), atol=1e-10)


def test_many_rows_have_the_degrees_of_freedom_of_each_alone():
    rng = np.random.default_rng(0)
    columns = np.linalg.qr(rng.lognormal(sigma=2, size=(90, 12))).Q.reshape(9, 10, 12)
    reference = Satterthwaite(np.eye(12), columns.mT @ columns, np.ones(9))
    gradients = rng.normal(size=(200, 12))
    alone = np.concatenate([reference.df(row[None]) for row in gradients])
    np.testing.assert_allclose(reference.df(gradients), alone, rtol=1e-9)
