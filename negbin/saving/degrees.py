"""Degrees of freedom that come from the rows, in forms that show none of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from negbin.errors import warn
from negbin.inference.few_groups import FewGroups
from negbin.inference.fitted import Fitted, informed_estimate
from negbin.inference.leverage import EffectiveRows
from negbin.inference.terms import fitted_terms
from negbin.inference.wald import Reference
from negbin.matrix import Floats
from negbin.saving.file import from_triangle, plain, symmetric, triangle

# A function involves a coefficient that has more than this share of its squared length.
_INVOLVED = 1e-13
# The moments of heavy rows grow as the fourth power of the parameters. These take 35 kB.
_MOST_PARAMETERS = 10
_FEW_GROUPS = {"form": "few groups"}


def write_degrees(fit: Fitted) -> Any:
    """Give one number, or what the degrees of freedom of any test can be worked out from."""
    reference = fit.covariance.reference
    if isinstance(reference, float | int):
        return plain(reference)
    if isinstance(reference, FewGroups):
        floors = [triangle(floor) for floor in reference.floors if floor.any()]
        return {**_FEW_GROUPS, "floors": floors} if floors else _FEW_GROUPS
    if isinstance(reference, EffectiveRows) and (pooled := _write_pooled(reference)):
        return pooled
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
    return {"form": "by coefficient", "joint": joint}


def read_degrees(
    saved: Any, fit: Fitted, matrix: Floats, by_coefficient: Floats
) -> Reference | float:
    """Read what `write_degrees` wrote, for a fit whose covariance is `matrix`."""
    if not isinstance(saved, dict):
        return float(saved)
    if saved["form"] == _FEW_GROUPS["form"]:
        floors = np.zeros((2, *matrix.shape))
        for floor, lower in zip(floors, saved.get("floors", ()), strict=False):
            floor += symmetric(lower, len(matrix))
        if few := FewGroups.from_estimate(informed_estimate(fit), matrix, floors):
            return few
    if saved["form"] == "sampling weights":
        return _read_pooled(saved, fit.estimate.layout.size)
    joint = {tuple(test["coefficients"]): float(test["df"]) for test in saved.get("joint", ())}
    return StoredDegrees(fit.jacobian, by_coefficient, joint)


@dataclass(frozen=True, eq=False)
class StoredDegrees:
    """The degrees of freedom of each coefficient and term. The smallest serves anything else."""

    jacobian: Floats
    degrees: Floats
    joint: Mapping[tuple[int, ...], float]

    def df(self, gradients: Floats, *, conditional: bool) -> Floats:
        involved = self._involved(gradients)
        smallest = np.fmin.reduce(self.degrees[self.jacobian.any(axis=1)], initial=np.nan)
        is_new = involved.sum(axis=1) > 1
        if is_new.any():
            warn(
                "A saved model has no rows from which to work out new degrees of freedom, so this "
                "uses the smallest of any coefficient."
            )
        df = np.full(len(gradients), smallest)
        functions, coefficients = np.nonzero(involved & ~is_new[:, None])
        df[functions] = self.degrees[coefficients]
        if not conditional:
            df[involved[:, np.isnan(self.degrees)].any(axis=1)] = np.nan
        return df

    def joint_df(self, gradients: Floats) -> float:
        tested = tuple(np.flatnonzero(self._involved(gradients).any(axis=0)).tolist())
        if len(tested) == len(gradients) and tested in self.joint:
            return self.joint[tested]
        return float(self.df(gradients, conditional=False).min())

    def _involved(self, gradients: Floats) -> Any:
        """Tell which coefficients each function depends on."""
        lengths = np.linalg.norm(self.jacobian, axis=1)
        with np.errstate(all="ignore"):
            squares = np.square(gradients @ np.linalg.pinv(self.jacobian) * lengths)
            return squares > _INVOLVED * squares.sum(axis=1, keepdims=True)


class PooledRows(EffectiveRows):
    """`EffectiveRows` whose `influence` is a square root of the heavy rows' fourth moments.

    Its parts belong to no row, but their squares have the same sum as those of the rows.
    """

    def parts(self, gradients: Floats) -> Floats:
        first, second = np.tril_indices(len(self.total))
        return np.asarray(self.influence @ (gradients[:, first] * gradients[:, second]).T)


def _write_pooled(rows: EffectiveRows) -> dict[str, Any] | None:
    """Return None if the moments would be large, or are of so few rows that they show them."""
    size, n_heavy = len(rows.total), len(rows.repeats)
    saved = {"form": "sampling weights", "total": triangle(rows.total), "heavy": None}
    saved["kurtosis"] = plain(rows.rest_kurtosis)
    if not n_heavy:
        return saved
    root = rows.influence
    if not isinstance(rows, PooledRows):
        if size > _MOST_PARAMETERS or n_heavy < size * (size + 1) or not rows.repeats.all():
            return None
        first, second = np.tril_indices(size)
        products = (root[..., first] * root[..., second]).sum(axis=0) * (1 + (first != second))
        root = np.asarray(np.linalg.qr(products * np.sqrt(rows.repeats)[:, None], mode="r"))
    return {**saved, "heavy": {"rest": triangle(rows.rest), "moments": triangle(root.T)}}


def _read_pooled(saved: Mapping[str, Any], size: int) -> PooledRows:
    n_pairs, total = size * (size + 1) // 2, symmetric(saved["total"], size)
    root, rest = np.empty((0, n_pairs)), total
    if heavy := saved["heavy"]:
        root, rest = from_triangle(heavy["moments"], n_pairs).T, symmetric(heavy["rest"], size)
    return PooledRows(root, np.ones(len(root)), total, rest, float(saved["kurtosis"]))
