"""A family, an estimate and a covariance, to and from the values of a saved model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from negbin.errors import ModelFileError, warn
from negbin.families import (
    Family,
    Hurdle,
    NegativeBinomial,
    NegativeBinomialP,
    Poisson,
    QuasiPoisson,
    Truncated,
    ZeroInflated,
)
from negbin.fitting import Basis, Edge, Estimate, Layout, Plateau, Separation, forced_limit
from negbin.inference.few_groups import FewGroups
from negbin.inference.fitted import Fitted, informed_estimate
from negbin.inference.leverage import MeanLeverage
from negbin.inference.smooths import SmoothedSeries
from negbin.inference.terms import fitted_terms
from negbin.inference.wald import Covariance, Reference
from negbin.matrix import Floats
from negbin.saving.file import floats, from_triangle, mask, plain, symmetric, triangle

Values = Mapping[str, Any]

_COUNTS: dict[str, Any] = {
    "nb2": NegativeBinomial,
    "nbp": NegativeBinomialP,
    "poisson": Poisson,
    "quasipoisson": QuasiPoisson,
}
_ZEROS: dict[str, Any] = {"truncated": Truncated, "hurdle": Hurdle, "inflated": ZeroInflated}
# The arguments of each family beside its link. They are numbers, or "estimate".
_ARGUMENTS = {"nb2": ("theta",), "nbp": ("theta", "power")}
# A vector of unit length lies in a cone if it is this near to it.
_IN_CONE = 1e-10
# A function involves a coefficient that has more than this share of its squared length.
_INVOLVED = 1e-13
_FEW_GROUPS = {"form": "few groups"}


def write_family(family: Family) -> dict[str, Any]:
    """Name a family. One of the user's own has only its class's name, under ``"own"``."""
    zeros = next((name for name, kind in _ZEROS.items() if type(family) is kind), None)
    count = family.count_family if zeros else family
    name = next((name for name, kind in _COUNTS.items() if type(count) is kind), None)
    if name is None:
        return {"own": type(count).__name__, "link": str(count.link), "zeros": zeros}
    given = {key: getattr(count, key) for key in _ARGUMENTS.get(name, ())}
    given = {key: value if value == "estimate" else plain(value) for key, value in given.items()}
    return {"name": name, "link": str(count.link), **given, "zeros": zeros}


def read_family(saved: Values, functions: Mapping[str, Any]) -> Family:
    """Return the family that `write_family` named."""
    if "own" in saved:
        count = functions.get(saved["own"])
        if not isinstance(count, Family) or str(count.link) != saved["link"]:
            raise ModelFileError(
                f"the model has a family of your own with the {saved['link']} link, which a file "
                f"does not hold; pass it as functions={{{saved['own']!r}: {saved['own']}(...)}}"
            )
    else:
        given = {key: saved[key] for key in _ARGUMENTS.get(saved["name"], ())}
        given = {
            key: value if value == "estimate" else float(value) for key, value in given.items()
        }
        count = _COUNTS[saved["name"]](**given, link=saved["link"])
    family: Family = count if saved["zeros"] is None else _ZEROS[saved["zeros"]](count)
    return family


def write_basis(basis: Basis) -> dict[str, Any] | None:
    """Say which columns were estimated, and on what scale; None if all were, as they are."""
    if basis.is_plain:
        return None
    return {
        "left_out": np.flatnonzero(~basis.kept).tolist(),
        "null_space": plain(basis.null),
        "centre": plain(basis.centre),
        "rotation": plain(basis.rotation),
    }


def read_basis(saved: Values | None, width: int) -> Basis:
    """Return the basis of a design of so many columns."""
    if saved is None:
        return Basis.plain(width)
    kept = ~mask(saved["left_out"], width)
    rank = int(kept.sum())
    shapes = {"centre": (rank,), "rotation": (rank, rank), "null_space": (width - rank, width)}
    arrays = (None if saved[k] is None else floats(saved[k], *shape) for k, shape in shapes.items())
    return Basis(kept, *arrays)


def write_separation(separation: Separation | None) -> dict[str, Any] | None:
    """Give the directions in which coefficients are infinite, and what settles their signs."""
    if separation is None:
        return None
    return {"directions": plain(separation.directions), "cone": _edges_of(separation.pushed)}


def read_separation(saved: Values, width: int) -> Separation:
    """Return the separation of a design of so many columns."""
    directions = floats(saved["directions"], -1, width)
    return Separation(directions, floats(saved["cone"], -1, len(directions)))


def write_edges(estimate: Estimate) -> dict[str, Any]:
    """Describe a maximum at which the likelihood is flat, or at which some means are zero."""
    plateau, edge = estimate.plateau, estimate.edge
    return {
        "plateau": plateau
        and {
            "flat": plain(plateau.flat),
            "firm": plain(plateau.firm),
            "cone": _edges_of(plateau.outward),
        },
        "zero_means": edge
        and {"rows": edge.n_rows, "free": plain(edge.subspace), "below": edge.rounding},
    }


def read_edges(saved: Values, layout: Layout) -> dict[str, Any]:
    """Return an estimate's `plateau` and `edge`."""
    plateau, edge = saved["plateau"], saved["zero_means"]
    if plateau is not None:
        flat, firm = (floats(plateau[key], layout.size, -1) for key in ("flat", "firm"))
        plateau = Plateau(flat, firm, floats(plateau["cone"], -1, flat.shape[1]))
    if edge is not None:
        edge = Edge(int(edge["rows"]), floats(edge["free"], -1, -1), float(edge["below"]))
    return {"plateau": plateau, "edge": edge}


def _edges_of(cone: Floats) -> Any:
    """Keep only a cone's extreme rays, since its vector for each row would reveal the data."""

    def is_needed(vector: Floats, others: list[Floats]) -> bool:
        return forced_limit(np.array(others), vector, _IN_CONE) != math.inf

    lengths = np.linalg.norm(cone, axis=1, keepdims=True)
    kept: list[Floats] = []
    for vector in np.unique(cone / np.where(lengths > 0, lengths, 1), axis=0):
        if is_needed(vector, kept):
            kept.append(vector)
    for index in reversed(range(len(kept))):
        if not is_needed(kept[index], kept[:index] + kept[index + 1 :]):
            del kept[index]
    return plain(kept)


def write_covariance(fit: Fitted) -> dict[str, Any]:
    """Give the lower triangle of a fit's covariance, and the distribution of its tests."""
    covariance = fit.covariance
    return {
        "type": fit.cov_choice.kind,
        "information": fit.cov_choice.information,
        "description": covariance.description,
        "df": write_degrees(fit),
        "one_scale": covariance.is_scaled,
        "notes": list(covariance.notes),
        "lower_triangle": triangle((covariance.matrix + covariance.matrix.T) / 2),
    }


def read_covariance(saved: Values, fit: Fitted, by_coefficient: Floats) -> Covariance:
    """Return a covariance, given the degrees of freedom of each coefficient."""
    matrix = symmetric(saved["lower_triangle"], fit.estimate.layout.size)
    reference = read_degrees(saved["df"], fit, matrix, by_coefficient)
    notes = tuple(map(str, saved["notes"]))
    return Covariance(matrix, str(saved["description"]), reference, bool(saved["one_scale"]), notes)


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
        return {"form": "mean leverage", "forms": forms, "rows": plain(reference.nobs)}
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
        return MeanLeverage(_stacked(saved["forms"], 4, len(matrix)), float(saved["rows"]))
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
