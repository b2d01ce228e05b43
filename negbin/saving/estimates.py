"""A family, an estimate and a covariance, to and from the values of a saved model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from negbin.errors import ModelFileError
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
from negbin.inference.fitted import Fitted
from negbin.inference.wald import Covariance
from negbin.matrix import Floats
from negbin.saving.degrees import read_degrees, write_degrees
from negbin.saving.file import floats, mask, plain, symmetric, triangle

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
