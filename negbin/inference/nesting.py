"""Whether two fits have the same rows, and whether one's designs lie within the other's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.linalg import null_space
from scipy.sparse import csr_array, hstack
from scipy.sparse.linalg import lsmr, norm

from negbin.errors import DataError
from negbin.families import DISPERSION, MEAN, POWER, ZERO
from negbin.fitting import Block, Estimate, informative_rows
from negbin.inference.fitted import Fitted
from negbin.inference.submodels import is_poisson
from negbin.inference.terms import additions, fitted_terms, own_scope
from negbin.matrix import Floats, Indices, Matrix
from negbin.model import Regression
from negbin.model.source import MemorySource

# Sums over the same rows, taken in another order, agree to this.
_SAME_SUMS = 1e-11
# Least squares leaves less than this share of a vector that lies in the span of the columns.
_UNEXPLAINED = 1e-7
# LSMR needs about as many steps as there are columns, or levels along the longest chain of groups.
_MOST_STEPS = 10_000


def check_same_rows(one: Fitted, other: Fitted) -> None:
    """Refuse two fits whose likelihoods are not of the same counts and weights."""
    is_same = _have_same(_count_sums, one, other)
    if is_same and _are_comparable(one.model, other.model):
        is_same = _pairing(one.model, other.model) is not None
    if not is_same:
        sizes = f"{one.nobs:,.12g} and {other.nobs:,.12g} rows"
        fault = "different rows, counts or weights" if one.nobs == other.nobs else sizes
        raise DataError(
            f"these fits have {fault}, so their likelihoods cannot be compared; fit each to "
            "the same rows, as by dropping those with missing values first"
        )


def why_not_nested(smaller: Fitted, larger: Fitted) -> str | None:
    """Say why the smaller model is not a special case of the larger, if it is not."""
    if fault := _why_not_in_family(smaller.estimate, larger.estimate):
        return fault
    if not _covariances(smaller.model) <= _covariances(larger.model):
        return "have random terms that are not nested"
    if not _are_comparable(smaller.model, larger.model):
        return _why_not_nested_by_terms(smaller, larger)
    rows, wide = smaller.model.rows.take(_paired(smaller.model, larger.model)), larger.model.rows
    for name in set(smaller.estimate.family.predictors) & set(larger.estimate.family.predictors):
        columns, effects = wide.design(name), _effects(larger.model, name)
        gap = _extra_offset(rows, wide, name)
        if np.isinf(gap).any() or not _is_spanned(gap, columns, effects, gap):
            return "have different offsets or exposures"
        probe, left = _probe(smaller.model, larger.model, name, rows)
        if not _is_spanned(left, columns, effects, probe):
            return "are not nested"
    return None


def _why_not_in_family(smaller: Estimate, larger: Estimate) -> str | None:
    """Say how two families differ, if their likelihood ratio then has no known distribution."""
    kinds = {None if e.family.is_plain_count else type(e.family) for e in (smaller, larger)}
    if len(kinds) > 1:
        return "differ by a zero part or by truncation"
    if smaller.family.is_quasi != larger.family.is_quasi:
        return "are not both quasi-Poisson"
    if smaller.family.link != larger.family.link:
        return "have different links"
    if is_poisson(smaller):
        is_open = POWER in larger.constants or larger.ranks.get(DISPERSION, 0) > 1
        return "differ by parameters that the Poisson model says nothing of" if is_open else None
    held = larger.family.fixed.get(DISPERSION)
    is_other_theta = held is not None and held != smaller.family.fixed.get(DISPERSION)
    powers = {e.family.count_family.variance_power for e in (smaller, larger)}
    is_other_power = POWER not in larger.constants and len(powers) > 1
    if is_poisson(larger) or is_other_theta or is_other_power:
        return "have variances that are not nested"
    return None


def _covariances(model: Regression) -> set[tuple[object, ...]]:
    """Name each variance and covariance that the random terms estimate.

    Beside an intercept, correlated effects of a factor are the same however it is coded.
    """
    found = set[tuple[object, ...]]()
    for name, term in model.grouping.random:
        effects = [each.variables for each in term.effects.terms]
        (spec, *_) = (own.effects for own in model.specs[name].random if own.term == term)
        has_constant = spec.intercept or (
            term.correlated and any(e <= spec.levels.keys() for e in effects)
        )
        effects += [frozenset()] * has_constant
        pairs = (
            product(effects, repeat=2) if term.correlated else zip(effects, effects, strict=True)
        )
        found |= {(name, term.grouping.variables, *pair) for pair in pairs}
    return found


def with_comparable_likelihoods(fits: Sequence[Fitted]) -> Sequence[Fitted]:
    """Refit where needed, so that all the fits have the same kind of likelihood.

    REML likelihoods compare only if the coefficients are the same. Quadrature does not compare with
    Laplace's approximation, whose error would pass for a difference between the models.
    """
    if any(fit.likelihood.is_conditional for fit in fits):
        return [fit.with_conditional_score() for fit in fits]  # They are compared by AIC alone.
    if all(fit.likelihood.is_restricted and _has_same_mean(fits[0], fit) for fit in fits):
        return fits
    estimates = [fit.by_ml for fit in fits]
    nodes = {e.effects.nodes for e in estimates if e.effects and e.effects.random}
    if 1 in nodes:
        estimates = [
            e.with_criterion("ml", 1) if e.effects and e.effects.nodes > 1 else e for e in estimates
        ]
    pairs = zip(fits, estimates, strict=True)
    return [fit if e is fit.estimate else replace(fit, estimate=e) for fit, e in pairs]


def _has_same_mean(one: Fitted, other: Fitted) -> bool:
    """Compare the designs' values too, since REML's likelihood depends on a column's units."""

    def sums(rows: Block) -> Floats:
        return np.append(_offset_sums(rows), abs(rows.matrices[MEAN]).project(1 + rows.y))

    names = [(f.model.specs[MEAN].names, f.model.grouping.absorbed) for f in (one, other)]
    return names[0] == names[1] and _have_same(sums, one, other)


def constraints_between(smaller: Fitted, larger: Fitted) -> tuple[dict[str, Floats], Floats] | None:
    """Return the constraints R b = q, with an R for each predictor, that give the smaller model.

    There are none if the two differ by more than columns and offsets, or cannot be compared.
    """
    matrices, values = {}, []
    for name in larger.model.specs:
        if (found := _in_columns_of(smaller, larger, name)) is None:
            return None
        matrices[name] = constraints_to(larger.estimate, name, found[:, 1:])
        values.append(matrices[name] @ found[:, 0])
    is_all = sum(map(len, values)) == larger.estimate.n_params - smaller.estimate.n_params
    return (matrices, np.concatenate(values)) if is_all else None


def constraints_to(estimate: Estimate, name: str, span: Floats) -> Floats:
    """Return the estimable R for which R b = 0 confines a predictor's coefficients to a span."""
    null = estimate.problem.bases[name].null
    if null is not None:  # What only the separated rows tell apart is not aliased.
        null = null[~null[:, estimate.is_separated(name)].any(axis=1)]
    directions = span.T if null is None else np.concatenate([span.T, null])
    directions = directions[directions.any(axis=1)]
    if not len(directions):
        return np.eye(len(span))
    matrix = null_space(directions / abs(directions).max(axis=1, keepdims=True), _UNEXPLAINED).T
    return np.where(abs(matrix) < _SAME_SUMS, 0.0, matrix)


def _in_columns_of(smaller: Fitted, larger: Fitted, name: str) -> Floats | None:
    """Express the smaller model's extra offset, and then its columns, in the larger's columns."""
    own = smaller.model.specs[name].names if name in smaller.model.specs else None
    theirs = larger.model.specs[name].names
    if own is not None and set(own) <= set(theirs) and _have_same(_offset_sums, smaller, larger):
        return np.pad(np.eye(len(theirs))[:, [*map(theirs.index, own)]], [(0, 0), (1, 0)])
    if not _are_comparable(smaller.model, larger.model):
        return None
    rows, wide = smaller.model.rows.take(_paired(smaller.model, larger.model)), larger.model.rows
    gap = _extra_offset(rows, wide, name)
    is_known, design = ~np.isnan(gap), wide.design(name).to_numpy()
    targets = np.column_stack([gap, rows.design(name).to_numpy()])[is_known]
    sizes = np.where(design.any(axis=0), abs(design).max(axis=0), 1)
    found = np.linalg.lstsq(design[is_known] / sizes, targets)[0] / sizes[:, None]
    left = np.linalg.norm(targets - design[is_known] @ found, axis=0)
    return found if (left <= _UNEXPLAINED * np.linalg.norm(targets, axis=0)).all() else None


def _extra_offset(rows: Block, other: Block, name: str) -> Floats:
    """Rows without exposure are infinite in both blocks, and so get NaN."""
    with np.errstate(invalid="ignore"):
        return np.ravel(rows.offsets.get(name, 0 * rows.y) - other.offsets.get(name, 0))


def _are_comparable(one: Regression, other: Regression) -> bool:
    """Tell whether two models can be compared row by row."""
    in_memory = all(isinstance(model.source, MemorySource) for model in (one, other))
    return in_memory and len(one.endog) == len(other.endog)


def _pairing(one: Regression, other: Regression) -> Indices | None:
    """Return the row of `one` that is each row of `other`; by label, if their data are as long."""
    index, size = one.frame.index, one.frame.table.n_rows
    positions = np.arange(len(index))
    if index.is_unique and size == other.frame.table.n_rows:
        by_label = index.get_indexer(other.frame.index)
        if (by_label >= 0).all():
            positions = by_label
        elif len(index) < size:
            return None
    return positions if np.array_equal(one.endog[positions], other.endog) else None


def _paired(one: Regression, other: Regression) -> Indices | slice:
    positions = _pairing(one, other)
    assert positions is not None
    return slice(None) if (np.diff(positions) == 1).all() else positions


def _effects(model: Regression, predictor: str) -> csr_array:
    """Return the dummies of a predictor's absorbed effects."""
    n_rows, is_absorbed = len(model.endog), predictor == MEAN and model.grouping.absorbs_intercept
    dummies = [
        csr_array((np.ones(n_rows), (np.arange(n_rows), factor.codes)))
        for factor in (model.grouping.factors(model.frame) if is_absorbed else ())
    ]
    return csr_array(hstack(dummies)) if dummies else csr_array((n_rows, 0))


def _probe(
    smaller: Regression, larger: Regression, name: str, rows: Block
) -> tuple[Floats, Floats]:
    """Return a linear predictor of the smaller model with random coefficients, and a residual.

    If the larger model spans this predictor, it almost surely spans every other. The residual is
    what is left after subtracting the columns and effects that the two models share by name.
    """
    rng, own, theirs = np.random.default_rng(0), rows.design(name), larger.rows.design(name)
    sizes = abs(own).project(np.ones((1, rows.n_rows)))[0] / rows.n_rows
    beta = rng.uniform(1, 2, own.n_columns) / np.where(sizes > 0, sizes, 1)
    probe = own.predict(beta[None])[0]
    if smaller.grouping.absorbed != larger.grouping.absorbed:
        effects = _effects(smaller, name)
        probe = probe + (effects @ rng.normal(size=effects.shape[1]))[_paired(smaller, larger)]
    names = [model.specs[name].names if name in model.specs else () for model in (smaller, larger)]
    by_name, shared = dict(zip(names[0], beta, strict=False)), np.zeros(theirs.n_columns)
    shared[: len(names[1])] = [by_name.get(column, 0.0) for column in names[1]]
    return probe, probe - theirs.predict(shared[None])[0]


def _is_spanned(vector: Floats, columns: Matrix, effects: csr_array, whole: Floats) -> bool:
    """Tell whether a vector lies in the span of columns and effects, to a share of `whole`.

    Rows where the vector is NaN do not count. LSMR is that of Fong and Saunders (2011).
    """
    is_known = ~np.isnan(vector)
    vector, negligible = vector[is_known], _UNEXPLAINED * np.linalg.norm(np.nan_to_num(whole))
    if np.linalg.norm(vector) <= negligible:
        return True
    parts = [csr_array(columns.dense.T), columns.sparse, effects]
    design = csr_array(hstack([part for part in parts if part is not None]))[is_known]
    lengths = norm(design, axis=0)
    design = csr_array(design / np.where(lengths > 0, lengths, 1))
    beta = lsmr(design, vector, atol=1e-14, btol=1e-10, conlim=0, maxiter=_MOST_STEPS)[0]
    return bool(np.linalg.norm(vector - design @ beta) <= negligible)


def _why_not_nested_by_terms(smaller: Fitted, larger: Fitted) -> str | None:
    """Where rows cannot be paired, add the smaller model's terms, and see if the rank grows."""
    if not _have_same(_offset_sums, smaller, larger):
        return "have different offsets or exposures"
    if smaller.model.formula is None or larger.model.formula is None:
        return "have rows that cannot be paired, to see whether they are nested"
    union, scope = larger.model, smaller.model.specs[MEAN].scope
    while moves := additions(own_scope(union), own_scope(smaller.model)):
        try:
            union = union.updated(moves[0].change(union), scope, same_rows=True)
        except DataError:
            return "are not nested"
    is_wider = union is not larger.model and (
        larger.estimate.refit(union.blocks).n_params > larger.estimate.n_params
    )
    few, many = (
        {term.variables for term in fitted_terms(fit.model) if term.predictor == DISPERSION}
        for fit in (smaller, larger)
    )
    return "are not nested" if is_wider or few - many else None


def _have_same(sums: Callable[[Block], Floats], one: Fitted, other: Fitted) -> bool:
    """Tell whether some sums over the informative rows are the same in two fits."""
    first, second = (f.estimate.data.apply(informative_rows).reduce(sums) for f in (one, other))
    return np.allclose(first, second, rtol=_SAME_SUMS, atol=0)


def _count_sums(block: Block) -> Floats:
    """Return sums that differ where the counts or weights do, whatever the order of the rows."""
    y = block.y
    return np.concatenate([*map(block.total, (np.ones_like(y), y, np.sqrt(y), 1 / (1 + y)))])


def _offset_sums(block: Block) -> Floats:
    """Return sums that differ where the offsets do, whatever the order of the rows."""
    sums = []
    for name in (MEAN, ZERO, DISPERSION):
        offset = block.offsets.get(name, 0 * block.y)
        offset = np.where(np.isfinite(offset), offset, 0.0)
        sums += [block.total(offset * offset), block.total(offset * (1 + block.y))]
    return np.concatenate(sums)
