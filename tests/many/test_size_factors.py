"""Size factors against the depths that made the counts, and the warning where none are given."""

import numpy as np
import pytest
from scipy import sparse

import negbin as nb

GROUP = np.arange(30) % 2


def sparse_counts(seed, change=1):
    """Every response has zeros, the typical mean is 0.2, and a tenth may change in group 1."""
    rng = np.random.default_rng(seed)
    depths = rng.lognormal(0, 0.2, 30) * np.where(GROUP, 1.7, 0.6)
    mu = np.outer(depths, rng.lognormal(np.log(0.2), 0.8, 6000))
    mu[GROUP == 1, :600] *= change
    return rng.negative_binomial(3, 3 / (3 + mu)), depths


def errors(factors, depths):
    ratios = np.log(factors / depths)
    return np.expm1(abs(ratios - ratios.mean()))


@pytest.mark.parametrize("change", [1, 5, 1 / 5])
def test_sparse_counts_give_the_true_depths_though_a_tenth_change(change):
    Y, depths = sparse_counts(0, change)
    factors = nb.size_factors(Y)
    assert errors(factors, depths).max() < 0.15
    ratios = factors / depths
    assert ratios[GROUP == 1].mean() / ratios[GROUP == 0].mean() == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(nb.size_factors(sparse.csr_array(Y), zeros="skip_count"), factors)


def test_missing_counts_do_not_lower_a_samples_size():
    Y, depths = sparse_counts(1)
    Y = Y.astype(float)
    Y[0, ::2] = np.nan
    assert errors(nb.size_factors(Y), depths).max() < 0.15


def test_what_has_no_size_is_refused():
    Y = np.array([[1, 4, 0], [4, 0, 9], [0, 16, 1]])
    with pytest.raises(nb.DataError, match="every response has a zero"):
        nb.size_factors(Y, zeros="skip_response")
    with pytest.raises(nb.DataError, match="row 1 of Y has no positive count"):
        nb.size_factors(Y * [[1], [0], [1]])


def test_totals_that_follow_the_design_are_named_unless_there_is_an_exposure():
    rng = np.random.default_rng(0)
    Y, data = rng.poisson(np.outer(1 + GROUP[:6], rng.lognormal(4, 1, 200))), {"g": GROUP[:6]}
    with pytest.warns(nb.DataWarning, match=r"totals .*nb.size_factors.* exposure=1"):
        nb.fit_many(Y, "~ g", data)
    assert (nb.fit_many(Y, "~ g", data, exposure=1).test("g").padj < 0.05).mean() > 0.9
