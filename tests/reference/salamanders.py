"""Print the exact maximum of a zero-inflated model with a site's effect in both parts.

    python tests/reference/salamanders.py

Each site's two effects are integrated out on a grid of Gauss-Hermite nodes.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, roots_hermitenorm
from scipy.stats import nbinom

data = pd.read_csv(Path(__file__).parents[1] / "data" / "Salamanders.csv.gz")
table = pd.crosstab(data["site"], data["count"])
counts, is_mined = table.columns.to_numpy(), data.groupby("site")["mined"].first() == "yes"
(u, u_weights), (v, v_weights) = roots_hermitenorm(7), roots_hermitenorm(31)
weights = np.outer(u_weights, v_weights) / (2 * np.pi)


def loglik(params):
    """The arrays run over the sites, the two effects and the distinct counts."""
    intercept, slope, zero_intercept, zero_slope, sd, zero_sd, log_theta = params
    mined, theta = is_mined.to_numpy()[:, None, None, None], np.exp(log_theta)
    mu = np.exp(intercept + slope * mined + sd * u[:, None, None])
    structural = expit(zero_intercept + zero_slope * mined + zero_sd * v[:, None])
    chances = (1 - structural) * nbinom.pmf(counts, theta, theta / (theta + mu))
    logs = np.log(chances + structural * (counts == 0) + 1e-300)
    by_node = (logs * table.to_numpy()[:, None, None]).sum(axis=3)
    return logsumexp(by_node, axis=(1, 2), b=weights).sum()


best = minimize(lambda params: -loglik(params), [1, -1, -2, 3, 0.2, 1, 0])
print(round(-best.fun, 3), best.x.round(3))
