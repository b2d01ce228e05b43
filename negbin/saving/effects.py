"""Absorbed effects, random effects and smooths, to and from the values of a saved model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from negbin.errors import NegbinError
from negbin.fitting import Effects, Layout, Term
from negbin.fitting.effects.absorbed import NullDirection, Within
from negbin.fitting.effects.estimates import AbsorbedLevels
from negbin.fitting.effects.priors import Cholesky, Prior, Wiggliness
from negbin.fitting.effects.schur import DenseSchur, IterativeSchur, Schur, SparseSchur
from negbin.fitting.effects.system import Stage, System
from negbin.formula import value_from_json, value_to_json
from negbin.formula.columns import object_array
from negbin.inference.fitted import Fitted, effect_errors, informed_estimate
from negbin.inference.group_effects import absorbed_effects
from negbin.inference.group_errors import GroupErrors, Sandwich
from negbin.inference.smooth_errors import Adjustment
from negbin.inference.term_parts import level_variances
from negbin.matrix import Floats, Mask
from negbin.saving.estimates import Values
from negbin.saving.file import floats, from_triangle, mask, matrix, plain, plain_matrix, triangle


def write_effects(fit: Fitted) -> dict[str, Any] | None:
    """Give a fit's terms of effects, their estimates, and what their errors need."""
    effects = fit.estimate.effects
    if effects is None:
        return None
    informed = informed_estimate(fit).effects
    assert informed is not None
    # Absorbed effects have no errors of their own to report, so only the chosen ones are kept.
    own = effects if any(term.integrated for term in effects.terms) else informed
    return {
        "terms": [_write_term(term) for term in effects.terms],
        "spherical": plain(effects.u),
        "absorbed": effects.absorbed and _write_absorbed(fit, effects.absorbed),
        "quadrature_nodes": effects.nodes,
        "given_parameters": _write_conditional(own),
        "under_expected_information": None if own is informed else _write_conditional(informed),
        "errors": _write_errors(fit),
    }


def read_terms(saved: Values) -> tuple[Term, ...]:
    """Return the terms of the effects."""
    terms = []
    for term in saved["terms"]:
        width, basis = int(term["columns"]), term["basis"]
        prior = term["covariance"] and _read_prior(term["covariance"], width)
        shape = str(term["predictor"]), int(term["levels"]), width
        terms.append(Term(*shape, prior, prior is not None, basis and floats(basis, width, width)))
    if sum(term.size for term in terms) != len(saved["spherical"]):
        raise ValueError("its terms have another number of effects")
    return tuple(terms)


def read_levels(saved: Values) -> dict[str, Any]:
    """Return the levels of each absorbed factor, by its text."""
    factors = saved["absorbed"]["factors"] if saved["absorbed"] else []
    return {str(f["factor"]): object_array(value_from_json(list(f["levels"]))) for f in factors}


def read_effects(saved: Values, layout: Layout, params: Floats, n_columns: int) -> Effects:
    """Return the effects that go with some parameters, and with a design of the mean so wide."""
    terms, u = read_terms(saved), floats(saved["spherical"], -1)
    n_absorbed = sum(term.size for term in terms if term.is_absorbed)
    return Effects(
        terms=terms,
        layout=layout,
        params=params,
        u=u,
        absorbed=saved["absorbed"] and _read_absorbed(saved["absorbed"], n_absorbed, n_columns),
        level_scores={},
        nodes=int(saved["quadrature_nodes"]),
        is_settled=True,
        **_read_conditional(saved["given_parameters"], len(u), layout.size),
    )


def recall_errors(fit: Fitted, saved: Values) -> None:
    """Give a loaded fit what it would have worked out about its effects from the rows."""
    effects = fit.estimate.effects
    assert effects is not None
    size, n_params = len(effects.u), effects.layout.size
    if expected := saved["under_expected_information"]:
        effects = replace(effects, **_read_conditional(expected, size, n_params))
    fit.known[informed_estimate.__name__] = replace(fit.estimate, effects=effects)
    if errors := saved["errors"]:
        sandwich = cross = None
        if meat := errors["meat"]:
            sides = (matrix(meat[side], -1, effects.system.size) for side in ("left", "right"))
            sandwich = Sandwich(effects.system, *sides)
            cross = floats(errors["with_parameters"], size, n_params)
        found = GroupErrors(effects, float(errors["factor"]), sandwich, cross)
        if added := errors.get("smooths"):
            rank = len(added["weights"])
            shapes = zip(Adjustment._fields, (size, n_params, rank), strict=True)
            found = found.adjusted(Adjustment(*(floats(added[k], n, rank) for k, n in shapes)))
        fit.known[effect_errors.__name__] = found
        levels = errors.get("level_variances", {})
        fit.known[level_variances.__name__] = {name: float(levels[name]) for name in levels}
    if absorbed := saved["absorbed"]:
        values = [floats(f["effects"], len(f["levels"])) for f in absorbed["factors"]]
        fit.known[absorbed_effects.__name__] = np.concatenate(values)


def _write_term(term: Term) -> dict[str, Any]:
    return {
        "predictor": term.predictor,
        "levels": term.n_levels,
        "columns": term.width,
        "covariance": term.prior and _write_prior(term.prior),
        "basis": plain(term.basis),
    }


def _write_prior(prior: Prior) -> dict[str, Any]:
    if isinstance(prior, Cholesky):
        return {"form": "diagonal" if prior.diagonal else "unstructured"}
    if isinstance(prior, Wiggliness):
        return {"form": "smooth", "penalties": plain(prior.shares)}
    raise NegbinError(
        f"effects with a {type(prior).__name__} prior cannot be saved; pickle the fit"
    )


def _read_prior(saved: Values, width: int) -> Prior:
    if saved["form"] == "smooth":
        return Wiggliness(floats(saved["penalties"], -1, width))
    return Cholesky(width, {"diagonal": True, "unstructured": False}[saved["form"]])


def _write_absorbed(fit: Fitted, levels: AbsorbedLevels) -> dict[str, Any]:
    effects, screening = fit.estimate.effects, fit.estimate.problem.screening
    assert effects is not None
    assert screening is not None
    within, direction = levels.within, levels.null_direction
    places = zip(fit.model.grouping.keyed.items(), effects.slices, strict=False)
    aliasing = {
        "left_out": _positions(~within.kept),
        "null_space": plain(within.null),
        "loadings": plain(within.loadings),
        "spreads": plain(within.spreads),
    }
    return {
        "factors": [
            {
                "factor": text,
                "levels": value_to_json(fit.model.groups[key].tolist()),
                "effects": plain(absorbed_effects(fit)[at]),
            }
            for (key, text), at in places
        ],
        "rank": screening.rank,
        "shares": plain(levels.shares),
        "only_zeros": _positions(levels.is_empty),
        "infinite": _positions(levels.runs_off),
        "aliasing": aliasing if len(within.null) else None,
        "undetermined": {
            "coefficients": plain(direction.coefficients),
            "effects": plain(direction.effects),
            "zero_means": plain(np.unique(direction.separated)),
        },
    }


def _read_absorbed(saved: Values, size: int, width: int) -> AbsorbedLevels:
    within = Within(
        np.zeros((size, width)), np.ones(width, bool), np.empty((0, width)), np.ones(width)
    )
    if aliasing := saved["aliasing"]:
        within = Within(
            floats(aliasing["loadings"], size, width),
            ~mask(aliasing["left_out"], width),
            floats(aliasing["null_space"], -1, width),
            floats(aliasing["spreads"], width),
        )
    shapes = {"coefficients": width, "effects": size, "zero_means": -1}
    direction = NullDirection(*(floats(saved["undetermined"][k], n) for k, n in shapes.items()))
    flags = mask(saved["only_zeros"], size), mask(saved["infinite"], size)
    return AbsorbedLevels(*flags, floats(saved["shares"], size), within, direction)


def _write_conditional(effects: Effects) -> dict[str, Any]:
    system = effects.system
    positions = np.arange(system.size)
    return {
        "slopes": plain(effects.drifts),
        "scales_known": effects.are_scales_known,
        "size": system.size,
        "blocks": [
            {
                "positions": positions[stage.at].tolist(),
                "inverse_cholesky": plain(stage.whitener),
                "couplings": list(map(plain_matrix, stage.couplings)),
            }
            for stage in system.stages
        ],
        "rest": {"positions": system.rest.tolist(), **_write_schur(system.schur)},
    }


def _read_conditional(saved: Values, n_effects: int, n_params: int) -> dict[str, Any]:
    places = [
        np.array(part["positions"], dtype=np.intp) for part in (*saved["blocks"], saved["rest"])
    ]
    size = int(saved["size"])
    if not n_effects <= size <= n_effects + n_params or not set(
        np.concatenate(places).tolist()
    ) <= set(range(size)):
        raise ValueError("the blocks of its effects are not those of its terms")
    stages = []
    for index, block in enumerate(saved["blocks"]):
        own, *later = map(len, places[index:])
        width = len(block["inverse_cholesky"])
        whitener = floats(block["inverse_cholesky"], width, width, own // width)
        couplings = (matrix(c, own, n) for c, n in zip(block["couplings"], later, strict=True))
        stages.append(Stage(places[index], whitener, tuple(couplings)))
    system = System(size, tuple(stages), places[-1], _read_schur(saved["rest"], stages))
    drifts = floats(saved["slopes"], n_effects, n_params)
    return {"drifts": drifts, "system": system, "are_scales_known": bool(saved["scales_known"])}


def _write_schur(schur: Schur) -> dict[str, Any]:
    assert isinstance(schur, DenseSchur | SparseSchur | IterativeSchur)
    saved = {"held": _positions(~schur.free)}
    if isinstance(schur, DenseSchur):
        return {**saved, "cholesky": triangle(schur.cholesky)}
    if isinstance(schur, SparseSchur):
        return {**saved, "matrix": plain_matrix(schur.matrix), "order": schur.order.tolist()}
    return {
        **saved,
        "matrix": plain_matrix(schur.matrix),
        "less_coupling": schur.coupling is not None,
    }


def _read_schur(saved: Values, stages: Sequence[Stage]) -> Schur:
    size = len(saved["positions"])
    free = ~mask(saved["held"], size)
    if "cholesky" in saved:
        return DenseSchur(from_triangle(saved["cholesky"], size), free)
    square = matrix(saved["matrix"], size, size)
    if "order" in saved:
        return SparseSchur(square, free, np.array(saved["order"], dtype=np.intp))
    return IterativeSchur(square, free, stages[0].couplings[-1] if saved["less_coupling"] else None)


def _write_errors(fit: Fitted) -> dict[str, Any] | None:
    with suppress(NegbinError):  # A bootstrap gives none, and the loaded model says so too.
        errors = effect_errors(fit)
        meat = errors.sandwich and {
            "left": plain_matrix(errors.sandwich.left),
            "right": plain_matrix(errors.sandwich.right),
        }
        saved = {"factor": errors.factor, "meat": meat, "with_parameters": plain(errors.cross)}
        if added := errors.adjustment and _triangular(errors.adjustment):
            saved["smooths"] = {name: plain(values) for name, values in added._asdict().items()}
            saved["level_variances"] = level_variances(fit)
        return saved
    return None


def _triangular(added: Adjustment) -> Adjustment:
    """Restate L W L' with a W of signs and a triangular L, which has a third of the numbers."""
    if not np.isfinite(added.weights).all():
        return added
    values, vectors = np.linalg.eigh(added.weights)
    root = np.vstack([added.effects, added.params]) @ (vectors * np.sqrt(abs(values)))
    parts = [np.linalg.qr(root.T[chosen])[1] for chosen in (values >= 0, values < 0)]
    signs = np.repeat([1.0, -1.0], [*map(len, parts)])
    effects, params = np.vsplit(np.vstack(parts).T, [len(added.effects)])
    return Adjustment(effects, params, np.diag(signs))


def _positions(chosen: Mask) -> Any:
    return np.flatnonzero(chosen).tolist()
