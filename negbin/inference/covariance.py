"""The covariance of an estimate's working parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from negbin.errors import DataWarning, warn
from negbin.fitting import Estimate
from negbin.inference.clusters import Clusters
from negbin.inference.correction import degrees_correction
from negbin.inference.resampling import bootstrap_covariance
from negbin.inference.sandwich import cluster_meat, row_meat
from negbin.inference.wald import Covariance
from negbin.matrix import Floats

COV_TYPES = ("nonrobust", "corrected", "HC0", "HC1", "HC2", "HC3", "cluster", "bootstrap")


@dataclass(frozen=True)
class CovarianceChoice:
    """Which covariance to report.

    Attributes
    ----------
    information
        ``"observed"`` or ``"expected"``: the matrix that is inverted, or is a sandwich's bread.
    kind
        One of `COV_TYPES`.
    clusters
        The groups whose scores are summed, or which are resampled whole.
    replicates, seed
        For the bootstrap.
    asked
        The keywords that led to this choice, which a refit is given again.
    """

    information: str
    kind: str = "nonrobust"
    clusters: Clusters | None = None
    replicates: int = 0
    seed: int = 0
    asked: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_robust(self) -> bool:
        """Whether it does without the likelihood's own account of the variance."""
        return self.kind not in ("nonrobust", "corrected")

    def correction(self, estimate: Estimate) -> float:
        """Return the factor by which the likelihood overstates what is known of coefficients."""
        return degrees_correction(estimate) if self.kind == "corrected" else 1.0

    @property
    def description(self) -> str:
        if self.kind == "bootstrap":
            return f"bootstrap of {self.clusters or 'rows'}, {self.replicates:,} replicates"
        if self.clusters:
            return f"sandwich over {self.clusters}"
        if self.is_robust:
            return f"{self.kind} sandwich"
        corrected = ", corrected for degrees of freedom" if self.kind == "corrected" else ""
        return f"{self.information} information{corrected}"


def covariance(estimate: Estimate, choice: CovarianceChoice) -> Covariance:
    """Return the covariance of `estimate.params`; it is zero for what is held fixed."""
    if choice.kind == "bootstrap":
        matrix = bootstrap_covariance(estimate, choice.replicates, choice.seed, choice.clusters)
    else:
        estimate = estimate.under(choice.information)
        matrix = inverse_information(estimate) * choice.correction(estimate)
        if choice.is_robust:
            matrix = matrix @ _meat(estimate, choice) @ matrix
    if choice.clusters and len(choice.clusters.names) > 1:
        _warn_of_negative_variances(estimate, matrix)
    return Covariance(matrix, choice.description)


def inverse_information(estimate: Estimate) -> Floats:
    """Invert the estimate's information in the directions in which it is uncertain."""
    free = estimate.free
    try:
        return free @ np.linalg.inv(free.T @ estimate.information @ free) @ free.T
    except np.linalg.LinAlgError:  # Only a fit that has not converged can be singular.
        return np.full(estimate.information.shape, np.nan)


def _meat(estimate: Estimate, choice: CovarianceChoice) -> Floats:
    if choice.clusters is None:
        return row_meat(estimate, choice.kind)
    return cluster_meat(estimate, choice.clusters)


def _warn_of_negative_variances(estimate: Estimate, matrix: Floats) -> None:
    jacobian = np.concatenate([estimate.jacobian(name) for name in estimate.problem.bases])
    if count := np.count_nonzero(np.vecdot(jacobian @ matrix, jacobian) < 0):
        warn(
            f"Two-way clustering subtracts one covariance from others, and here leaves {count} of "
            "the variances negative, so those standard errors are NaN. This happens with few "
            "clusters; cluster by one grouping only.",
            DataWarning,
        )
