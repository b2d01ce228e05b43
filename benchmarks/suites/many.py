"""Many responses on one design: dispersions, fits and a test of one term, with adjusted p-values.

The libraries moderate dispersions in different ways, so their p-values cannot be equal. They must
agree on the mean size of the estimated effects.
"""

from typing import Any

import numpy as np
import pandas as pd

import negbin as nb
from benchmarks.case import Case, Python, R


def experiment(responses: int, samples: int, typical_count: float) -> dict[str, Any]:
    """Two groups at uneven depths, in which a tenth of the responses differ."""
    rng = np.random.default_rng(0)
    group, offset = np.arange(samples) % 2, rng.normal(0, 0.3, samples)
    mean = typical_count * np.exp(rng.normal(0, 1.7, responses))
    theta = np.exp(rng.normal(0, 0.5, responses)) / (0.1 + 1 / np.sqrt(4 + 10 * mean))
    effect = rng.normal(size=responses) * (rng.random(responses) < 0.1)
    mu = mean * np.exp(offset[:, None] + group[:, None] * effect)
    counts = rng.negative_binomial(theta, theta / (theta + mu))
    table = pd.DataFrame({"group": pd.Categorical.from_codes(group, pd.Index(["a", "b"]))})
    return {"Y": counts, "samples": table, "offset": offset, "large": mean > 10}


def _ours(data: dict[str, Any]) -> tuple[Any, Any]:
    fit = nb.fit_many(data["Y"], "~ group", data["samples"], offset=data["offset"])
    return fit.test("group"), fit.params.loc[data["large"], "group[T.b]"]


_PREPARE = "Y <- t(d$Y); storage.mode(Y) <- 'integer'; X <- model.matrix(~ group, d$samples)"
_PEERS: dict[str, Python | R] = {
    "edgeR": R(
        "edgeR",
        """y <- DGEList(Y); y$offset <- makeCompressedMatrix(d$offset, dim(Y), byrow = TRUE)
        y <- estimateDisp(y, X, tagwise = FALSE)
        fit <- glmQLFit(y, X, prior.count = 0)
        topTags(glmQLFTest(fit, coef = 2), n = Inf, sort.by = "none"); fit""",
        value="mean(abs(fit$coefficients[d$large == 1, 2]))",
        prepare=_PREPARE,
    ),
    "glmGamPoi": R(
        "glmGamPoi",
        """fit <- glm_gp(Y, X, size_factors = exp(d$offset), on_disk = FALSE)
        test_de(fit, contrast = c(0, 1)); fit""",
        value="mean(abs(fit$Beta[d$large == 1, 2]))",
        prepare=_PREPARE,
    ),
}


def _case(responses: int, samples: int, typical_count: float) -> Case:
    return Case(
        f"many-{responses}x{samples}",
        lambda: experiment(responses, samples, typical_count),
        Python(_ours, value=lambda result: result[1].abs().mean()),
        _PEERS,
        design=(samples, responses),
        tolerance=1e-2,
    )


CASES = [_case(15_000, 12, 50), _case(20_000, 24, 50), _case(2_000, 2_000, 2)]
