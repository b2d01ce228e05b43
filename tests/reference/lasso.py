"""Write lasso.json: glum's elastic nets at a fixed theta. Needs glum."""

import json
from pathlib import Path

import numpy as np

THETA = 1.5
# The rows, the columns, alpha and l1_ratio.
CASES = [(300, 12, 0.03, 1.0), (300, 12, 0.05, 0.4), (40, 90, 0.1, 1.0), (60, 250, 0.3, 0.3)]


def data(n_rows, width):
    """Return correlated columns with many zeros, counts, weights and exposures."""
    rng = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
    X = rng.normal(0.5, 1, (n_rows, width)) + rng.normal(0, 0.5, (n_rows, 1))
    X *= rng.random_sample(X.shape) < 0.5
    weights, exposure = rng.uniform(0.2, 3, (2, n_rows))
    mu = exposure * np.exp(1 + X[:, :3] @ [0.5, -0.4, 0.3])
    return X, rng.negative_binomial(THETA, THETA / (THETA + mu)), weights, exposure


def glum_fit(n_rows, width, alpha, l1_ratio):
    """Return the intercept, and then the coefficients."""
    from glum import GeneralizedLinearRegressor

    X, y, weights, exposure = data(n_rows, width)
    family = f"negative.binomial ({1 / THETA})"
    model = GeneralizedLinearRegressor(
        family=family, alpha=alpha, l1_ratio=l1_ratio, gradient_tol=1e-9, max_iter=1000
    )
    model.fit(X, y, sample_weight=weights, offset=np.log(exposure))
    return np.r_[model.intercept_, model.coef_].round(8).tolist()


if __name__ == "__main__":
    Path(__file__).with_suffix(".json").write_text(json.dumps([glum_fit(*c) for c in CASES]) + "\n")
