"""PyTorch and JAX arrays are converted on entry, and fit as the same numbers do in NumPy."""

import numpy as np
import pandas as pd
import pytest
from support import assert_same_coefficients

import negbin as nb

N = 300
rng = np.random.default_rng(3)
X = np.column_stack([rng.normal(size=N), np.ones(N), rng.random(N) < 0.3])
T = rng.uniform(0.5, 2, N)
Y = rng.negative_binomial(2, 2 / (2 + T * np.exp(X @ [0.3, 0.7, -0.4])))
FIRM, YEAR = rng.integers(0, 40, (2, N))

CALLS = {
    "plain": lambda array: ({}, {}),
    "weights": lambda array: ({"weights": array(T), "exposure": array(T)}, {"cov_type": "HC1"}),
    "frequencies": lambda array: ({"freq_weights": array(1 + YEAR), "offset": array(T)}, {}),
    "clusters": lambda array: ({"subset": array(T) > 1}, {"cluster": [array(FIRM), array(YEAR)]}),
    "start": lambda array: ({}, {"start": array([0.3, 0.7, -0.4])}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_fit_to_tensors_is_the_fit_to_their_values(framework, name):
    def fit(array):
        model, options = CALLS[name](array)
        return nb.Model(array(Y), array(X), **model).fit(**options)

    assert_same_coefficients(fit(framework.array), fit(np.asarray))


def test_tensors_that_record_gradients_are_fitted_in_float64_and_left_alone():
    torch = pytest.importorskip("torch")
    y, x, t, start = (
        torch.tensor(values, dtype=torch.float32, requires_grad=True)
        for values in (Y, X, T, [0.3, 0.7, -0.4])
    )
    found = nb.Model(y, x, exposure=t).fit(start=start)
    single_x, single_t = X.astype(np.float32), T.astype(np.float32)
    expected = nb.Model(Y, single_x.astype(float), exposure=single_t.astype(float)).fit()
    assert_same_coefficients(found, expected)
    assert x.requires_grad
    assert np.array_equal(x.detach(), single_x)
    pd.testing.assert_series_equal(
        found.predict(x[:4], exposure=t[:4]), expected.predict(single_x[:4], exposure=single_t[:4])
    )


def test_a_fit_keeps_its_own_copy_of_a_tensor():
    torch = pytest.importorskip("torch")
    y, x = torch.tensor(Y, dtype=float), torch.tensor(X.T.copy()).T
    found = nb.Model(y, x).fit()
    y[:], x[:] = 0, 0
    assert_same_coefficients(found.with_cov("HC0"), nb.Model(Y, X).fit(cov_type="HC0"))
