"""Degrees of freedom that come from the rows, in forms that show none of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from negbin.errors import warn
from negbin.inference.few_groups import FewGroups
from negbin.inference.fitted import Fitted, informed_estimate
from negbin.inference.leverage import MeanLeverage
from negbin.inference.smooth_errors import SmoothedSeries
from negbin.inference.terms import fitted_terms
from negbin.inference.wald import Reference
from negbin.matrix import Floats
from negbin.saving.file import from_triangle, plain, symmetric, triangle

# A function involves a coefficient that has more than this share of its squared length.
_INVOLVED = 1e-13
_FEW_GROUPS = {"form": "few groups"}


def write_degrees(fit: Fitted) -> Any:
    """Give the degrees of freedom as one number, or as sums that reveal no row of the data."""
    reference = fit.covariance.reference
    if isinstance(reference, float | int):
        return plain(reference)
    if isinstance(reference, FewGroups):
        floors = [triangle(floor) for floor in reference.floors if floor.any()]
        return {**_FEW_GROUPS, "floors": floors} if floors else _FEW_GROUPS
    if isinstance(reference, MeanLeverage):
        forms = [triangle(form) for form in reference.forms if form.any()]
        rows, most = plain(reference.nobs), plain(reference.most)
        return {"form": "mean leverage", "forms": forms, "rows": rows, "most": most}
    if isinstance(reference, RowMoments | StoredDegrees):
        return reference.saved
    positions, is_estimated = (
        np.arange(len(fit.coefficients)),
        np.count_nonzero(fit.jacobian, axis=1) > 0,
    )
    terms = [positions[fit.model.slices[t.predictor]][t.columns] for t in fitted_terms(fit.model)]
    groups = {tuple(at[is_estimated[at]].tolist()) for at in [*terms, np.r_[positions[:0], *terms]]}
    joint = [
        {"coefficients": list(at), "df": plain(reference.joint_df(fit.jacobian[list(at)]))}
        for at in sorted(groups)
        if len(at) > 1 and np.isfinite(fit.coefficients[list(at)]).all()
    ]
    of_effects = reference.df(np.zeros((1, fit.estimate.layout.size))).item()
    saved = {"form": "by coefficient", "joint": joint, "effects": plain(of_effects)}
    if isinstance(reference, SmoothedSeries):
        return saved | {"predictions": plain(reference.fewest)}
    return saved


def read_degrees(
    saved: Any, fit: Fitted, matrix: Floats, by_coefficient: Floats
) -> Reference | float:
    """Read what `write_degrees` wrote, for a fit whose covariance is `matrix`."""
    if not isinstance(saved, dict):
        return float(saved)
    if saved["form"] == _FEW_GROUPS["form"]:
        floors = _stacked(saved.get("floors", ()), 2, len(matrix))
        if few := FewGroups.from_estimate(informed_estimate(fit), matrix, floors):
            return few
    if saved["form"] == "mean leverage":
        forms = _stacked(saved["forms"], 4, len(matrix))
        return MeanLeverage(forms, float(saved["rows"]), float(saved.get("most", "inf")))
    if saved["form"] == "sampling weights":
        return RowMoments.from_saved(saved, len(matrix))
    joint = {tuple(test["coefficients"]): float(test["df"]) for test in saved.get("joint", ())}
    return StoredDegrees(
        fit.jacobian, by_coefficient, joint, float(saved.get("effects", "inf")), saved
    )


def _stacked(triangles: Sequence[Any], count: int, size: int) -> Floats:
    """Read symmetric matrices, of which the last were left out if they are zero."""
    matrices = np.zeros((count, size, size))
    for matrix, lower in zip(matrices, triangles, strict=False):
        matrix += symmetric(lower, size)
    return matrices


@dataclass(frozen=True, eq=False)
class StoredDegrees:
    """The degrees of freedom of each coefficient and term. The smallest serves anything else.

    Where no coefficient has any, a prediction has those `of_effects`.
    """

    jacobian: Floats
    degrees: Floats
    joint: Mapping[tuple[int, ...], float]
    of_effects: float
    saved: Any

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        if errors is not None and "predictions" in self.saved:
            return np.full(len(gradients), float(self.saved["predictions"]))
        involved = self._involved(gradients)
        smallest = np.fmin.reduce(self.degrees[self.jacobian.any(axis=1)], initial=np.nan)
        smallest = self.of_effects if np.isnan(smallest) else smallest
        is_new = involved.sum(axis=1) > 1
        if is_new.any():
            warn(
                "A saved model has no rows from which to work out new degrees of freedom, so this "
                "uses the smallest of any coefficient."
            )
        df = np.full(len(gradients), smallest)
        functions, coefficients = np.nonzero(involved & ~is_new[:, None])
        df[functions] = self.degrees[coefficients]
        if errors is None:
            df[involved[:, np.isnan(self.degrees)].any(axis=1)] = np.nan
        return df

    def joint_df(self, gradients: Floats) -> float:
        tested = tuple(np.flatnonzero(self._involved(gradients).any(axis=0)).tolist())
        if len(tested) == len(gradients) and tested in self.joint:
            return self.joint[tested]
        return float(self.df(gradients).min())

    def _involved(self, gradients: Floats) -> Any:
        """Tell which coefficients each function depends on."""
        lengths = np.linalg.norm(self.jacobian, axis=1)
        with np.errstate(all="ignore"):
            squares = np.square(gradients @ np.linalg.pinv(self.jacobian) * lengths)
            return squares > _INVOLVED * squares.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class RowMoments:
    """Satterthwaite's degrees of freedom for sampling weights, as version 0.2.0 saved them.

    docs/file-format.md gives the formula, under the form "sampling weights".
    """

    total: Floats
    rest: Floats
    kurtosis: float
    moments: Floats
    saved: Any

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any], size: int) -> RowMoments:
        """Read the form, for a model with so many parameters."""
        n_pairs, total = size * (size + 1) // 2, symmetric(saved["total"], size)
        moments, rest = np.empty((n_pairs, 0)), total
        if heavy := saved["heavy"]:
            moments, rest = from_triangle(heavy["moments"], n_pairs), symmetric(heavy["rest"], size)
        return cls(total, rest, float(saved["kurtosis"]), moments, saved)

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        total, rest = (np.vecdot(gradients @ form, gradients) for form in (self.total, self.rest))
        squares = self.kurtosis * rest**2 + np.square(self._parts(gradients)).sum(axis=1)
        with np.errstate(all="ignore"):
            return np.where(total > 0, np.maximum(total**2 / squares, 1), np.inf)

    def joint_df(self, gradients: Floats) -> float:
        count, root = len(gradients), np.linalg.cholesky(gradients @ self.total @ gradients.T)
        scaled = np.linalg.solve(root, gradients)
        rest = scaled @ self.rest @ scaled.T
        squares = self.kurtosis * (rest.trace() ** 2 + 2 * np.square(rest).sum()) / 3
        squares += np.square(self._parts(scaled).sum(axis=0)).sum()
        return float(max(1.0, count * (count + 1) / 2 / squares))

    def _parts(self, gradients: Floats) -> Floats:
        first, second = np.tril_indices(len(self.total))
        return np.asarray(gradients[:, first] * gradients[:, second] @ self.moments)
