"""A model's terms, which of them may be dropped or added, and the stepwise search over them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, one_of, unknown_name
from negbin.fitting import Estimate
from negbin.formula import Formula, FormulaTerm, parse
from negbin.inference.fitted import Fitted, informed_estimate, score
from negbin.inference.smooths import Score
from negbin.inference.submodels import submodel, with_columns
from negbin.matrix import Mask
from negbin.model import Regression
from negbin.progress import Progress

# A smaller fall in AIC is rounding error, and accepting it could make the search cycle.
_LEAST_GAIN = 1e-7


class FittedTerm(NamedTuple):
    """A term that a model has, and its columns in the design of its predictor.

    For a smooth term, `columns` are its unpenalised ones and `smooths` are its positions among the
    model's smooths. A term with ``by=`` has several.
    """

    label: str
    predictor: str
    variables: frozenset[str]
    columns: slice
    smooths: tuple[int, ...] = ()


class Move(NamedTuple):
    """A term to add to (``+``) or drop from (``-``) one predictor's part of a formula."""

    sign: str
    predictor: str
    term: FormulaTerm

    def label(self, model: Regression) -> str:
        """Return the term's name in a table."""
        text = model.convention.style.spell(self.term.text, self.term.label)
        return model.prefix(self.predictor) + text

    def change(self, model: Regression) -> str:
        """Return the text with which ``update`` makes this move."""
        moved = f". {self.sign} {self.term.text}"
        parts = (moved if name == self.predictor else "." for name in model.family.formula_parts)
        return f". ~ {' | '.join(parts)}"

    def term_of(self, model: Regression) -> FittedTerm:
        """Return the term in a model that has it."""
        wanted = self.predictor, self.term.variables
        return next(t for t in all_terms(model) if (t.predictor, t.variables) == wanted)


Scope = Mapping[str, Sequence[FormulaTerm]]
"""Terms for each predictor that the formula describes."""


def fitted_terms(model: Regression) -> list[FittedTerm]:
    """Return every term but the intercepts, in the order of the coefficients."""
    return [
        FittedTerm(model.prefix(name) + term.label, name, term.variables, term.columns)
        for name, spec in model.specs.items()
        for term in spec.terms
    ]


def all_terms(model: Regression) -> list[FittedTerm]:
    """Return the `fitted_terms`, and then each call of ``s()`` or ``te()``."""
    terms, smooths = fitted_terms(model), enumerate(model.grouping.smooths)
    for (name, term), group in groupby(smooths, lambda found: (found[1][0], found[1][1].term)):
        members = {place: smooth.null_columns for place, (_, smooth) in group}
        columns = slice(members[min(members)].start, members[max(members)].stop)
        label, variables = model.prefix(name) + term.label, frozenset({term.call.key})
        terms.append(FittedTerm(label, name, variables, columns, tuple(members)))
    return terms


def refitted(estimate: Estimate, model: Regression) -> Estimate:
    """Fit a changed formula by the estimate's method. With smooths, the fit starts afresh."""
    if estimate.has_smooths or model.grouping.smooths:
        return model.estimate(estimate.problem.stop)
    return estimate.refit(model.blocks)


def terms_to_drop(model: Regression, scope: Any) -> list[FittedTerm]:
    """Return the terms that labels or a formula name; by default, those in no interaction."""
    terms = all_terms(model)
    if scope is None:
        return [term for term in terms if not any(_is_margin(term, other) for other in terms)]
    by_label = {term.label: term for term in terms}
    if isinstance(scope, str) and scope not in by_label and model.formula:
        named = {(n, t.variables): t.text for n, ts in read_scope(model, scope).items() for t in ts}
        chosen = [term for term in terms if (term.predictor, term.variables) in named]
        # A scope without '|' stands for every part, and one of them having the term is enough.
        found = {term.variables for term in chosen}
        unknown = [text for (_, variables), text in named.items() if variables not in found]
    else:
        labels = list(scope) if isinstance(scope, list | tuple | pd.Index) else [scope]
        chosen = [by_label[label] for label in labels if str(label) in by_label]
        unknown = [label for label in labels if str(label) not in by_label]
    if unknown:
        raise unknown_name("term", unknown[0], list(by_label))
    return chosen


def _is_margin(term: FittedTerm, other: FittedTerm) -> bool:
    return term.predictor == other.predictor and term.variables < other.variables


def columns_without(model: Regression, terms: Sequence[FittedTerm]) -> dict[str, Mask]:
    """Return which columns of each predictor are left when some terms go."""
    keep = {name: np.ones(spec.n_columns, dtype=bool) for name, spec in model.specs.items()}
    for term in terms:
        keep[term.predictor][term.columns] = False
    return {name: mask for name, mask in keep.items() if not mask.all()}


def without_terms(model: Regression, full: Estimate, terms: Sequence[FittedTerm]) -> Estimate:
    """Fit the same rows without some terms' columns, and without any smooths that they have."""
    smooths = full.effects.smooths if full.effects else []
    gone = [smooths[member] for term in terms for member in term.smooths]
    is_unpenalised = 0 < len(gone) == len(smooths) and not model.grouping.random
    narrowed = partial(with_columns, columns_without(model, terms))
    return submodel(full, narrowed, gone, by_ml=is_unpenalised)


def recoding_removal(model: Regression, term: FittedTerm) -> Move | None:
    """Return the move that drops a term, if the other terms may then need other columns.

    In ``0 + a + b``, say, the factor b gains a column once a is gone. That cannot happen in a
    formula that has its intercept and the margins of all its interactions.
    """
    if model.formula is None or term.predictor not in model.family.formula_parts:
        return None
    spec = model.specs[term.predictor]
    present = {other.variables for other in spec.terms}
    if model.has_intercept(term.predictor):
        present.add(frozenset())
    if all(variables - {one} in present for variables in present for one in variables):
        return None
    return next((m for m in removals(own_scope(model), {}) if m.term_of(model) == term), None)


def read_scope(model: Regression, scope: Any) -> Scope:
    """Read a formula, in which ``.`` is the model's own terms, or a list of terms."""
    if model.formula is None:
        raise NegbinError("this model was made from arrays; use a formula to change its terms")
    if isinstance(scope, list | tuple) and scope and all(isinstance(t, str) for t in scope):
        scope = " + ".join(scope)
    if not isinstance(scope, str):
        raise NegbinError(f"a scope is a formula such as '~ . + x', or a list of terms: {scope!r}")
    names = model.family.formula_parts
    formula = model.formula.update(scope)
    if len(formula.parts) > len(names):
        raise NegbinError(f"the scope {scope!r} has more parts split by '|' than the model has")
    if formula.response != parse(str(model.formula)).response:
        raise NegbinError(f"the scope {scope!r} has another response; write it as '~ . + x'")
    if _beside_terms(formula) - _beside_terms(model.formula):
        raise NegbinError(
            f"the scope {scope!r} adds a random term or an offset, which have no columns to test; "
            "add it with update(), and compare the two fits with nb.anova"
        )
    parts = formula.parts * len(names)
    return {name: part.terms for name, part in zip(names, parts, strict=False)}


def _beside_terms(formula: Formula) -> set[object]:
    return {*formula.random, *(offset for part in formula.parts for offset in part.offsets)}


def own_scope(model: Regression) -> Scope:
    """Return the terms of the model's formula."""
    return read_scope(model, ".")


def additions(present: Scope, upper: Scope) -> list[Move]:
    """Return the moves that add a term of `upper` whose own margins need no adding first."""
    moves = []
    for name, terms in upper.items():
        lacking = [term for term in terms if term not in present[name]]
        moves += [
            Move("+", name, term)
            for term in lacking
            if not any(other.variables < term.variables for other in lacking)
        ]
    return moves


def removals(present: Scope, lower: Scope) -> list[Move]:
    """Return the moves that drop a term which neither an interaction nor `lower` holds."""
    return [
        Move("-", name, term)
        for name, terms in present.items()
        for term in terms
        if term not in lower.get(name, ()) and not any(term.variables < t.variables for t in terms)
    ]


class Step(NamedTuple):
    """A move that was made, and the model that it led to. `aic` has the search's penalty."""

    move: str
    df: float
    statistic: float
    df_resid: float
    llf: float
    aic: float


class _Candidate(NamedTuple):
    model: Regression
    estimate: Estimate
    score: Score
    criterion: float

    def step(self, label: str, df: float, statistic: float) -> Step:
        return Step(label, df, statistic, self.score.df_resid, self.score.llf, self.criterion)


def stepwise(
    fit: Fitted, scope: Any, direction: str | None, k: float, names: Mapping[str, Any]
) -> tuple[Fitted, tuple[Step, ...]]:
    """Return the fit at which no move lowers AIC with the penalty `k`, and the path to it.

    A term of the scope may use the caller's `names`.
    """
    if fit.family.is_quasi:
        raise NegbinError(
            "step() searches by AIC, and a quasi-Poisson fit has none; use family='nb1', or "
            "drop1() for F tests"
        )
    if not (isinstance(k, Real) and 0 <= k < math.inf):
        raise NegbinError(f"k must be a penalty such as 2 or log(nobs), not {k!r}")
    lower, upper, direction = _read_bounds(fit.model, scope, direction)
    # All are compared by conditional AIC if any model in the scope has smooths.
    variables = (v for terms in upper.values() for term in terms for v in term.factors)
    may_gain_smooth = any(v.calls("s") or v.calls("te") for v in variables)
    conditional = fit.likelihood.is_conditional or may_gain_smooth
    uses_sandwich = fit.needs_wald and not conditional and fit.cov_choice.kind != "bootstrap"
    if not uses_sandwich:
        fit.warn_if_robust("step()", "wald_test_terms()")
    fit.model.source.refuse_changed_data()

    def assessed(model: Regression, estimate: Estimate) -> _Candidate:
        found = score(model, estimate, conditional=conditional)
        counted = found.n_params
        if uses_sandwich:  # A parameter counts as its design effect (Lumley and Scott, 2015).
            other = fit.like(model, estimate)
            counted = float(np.vdot(informed_estimate(other).information, other.covariance.matrix))
        return _Candidate(model, estimate, found, float(k) * counted - 2 * found.llf)

    def neighbours(current: _Candidate) -> Iterator[tuple[Move, _Candidate]]:
        model, present = current.model, own_scope(current.model)
        # As in R, the last of the terms that add nothing is the first to go.
        moves = [] if direction == "forward" else removals(present, lower)[::-1]
        for move in moves + ([] if direction == "backward" else additions(present, upper)):
            other = model.updated(move.change(model), names, same_rows=True)
            yield move, assessed(other, refitted(current.estimate, other))
            progress.advance()

    current = assessed(fit.model, fit.by_ml)
    path = [current.step("start", 0, math.nan)]
    with Progress("step") as progress:
        while found := _best_move(current, neighbours(current)):
            (move, best), sign = found, 1 if found[0].sign == "+" else -1
            df = sign * (best.score.n_params - current.score.n_params)
            statistic = 2 * sign * (best.score.llf - current.score.llf)
            path.append(best.step(f"{move.sign} {move.label(fit.model)}", df, statistic))
            current = best
    if (model := current.model) is not fit.model:
        is_restricted = fit.likelihood.is_restricted
        fit = fit.like(model, refitted(fit.estimate, model) if is_restricted else current.estimate)
    return fit, tuple(path)


def _read_bounds(model: Regression, scope: Any, direction: str | None) -> tuple[Scope, Scope, str]:
    """Return the terms that a search must keep, those that it may add, and its direction."""
    if direction is None:
        direction = "backward" if scope is None else "both"
    one_of("direction", direction, ("both", "backward", "forward"))
    bounds = scope if isinstance(scope, Mapping) else {} if scope is None else {"upper": scope}
    if unknown := bounds.keys() - {"lower", "upper"}:
        raise NegbinError(f"a scope has 'lower' and 'upper', not {unknown.pop()!r}")
    if direction == "forward" and "upper" not in bounds:
        raise NegbinError("a forward search needs terms to add; pass scope='~ . + x + z'")
    lower = read_scope(model, bounds.get("lower", "1"))
    if lacking := additions(own_scope(model), lower):
        raise NegbinError(
            f"the lower scope has {lacking[0].label(model)!r}, which the model lacks; add it "
            "with update() first"
        )
    return lower, read_scope(model, bounds.get("upper", ".")), direction


def _best_move(
    current: _Candidate, others: Iterable[tuple[Move, _Candidate]]
) -> tuple[Move, _Candidate] | None:
    """Return the move that lowers the criterion most, unless one drops an aliased term."""
    best, lowest = None, current.criterion - _LEAST_GAIN
    for move, found in others:
        if found.estimate.n_params == current.estimate.n_params:
            if move.sign == "-" and found.criterion < current.criterion + _LEAST_GAIN:
                return move, found
        elif found.criterion < lowest:
            best, lowest = (move, found), found.criterion
    return best
