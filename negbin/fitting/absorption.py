"""The calls of `fit` that lead to the maximum of a model with absorbed effects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from negbin.families import MEAN
from negbin.fitting.effects import Correction, Modified
from negbin.fitting.effects.modified import has_anchor
from negbin.fitting.effects.span import Span
from negbin.fitting.fit import Maximum, fit
from negbin.fitting.problem import Problem
from negbin.fitting.rows import MemoryBlocks
from negbin.matrix import Floats, Matrix

# A modified maximum is about four steps from the ML one. A climb of this many has lost its way,
# unless it must walk out along a plateau, which takes longer.
_MOST_MODIFIED_STEPS, _MOST_STEPS_TO_PLATEAU = 30, 60
# Up to so many rows, and products in X'WX, a search with dummies costs less than one without.
_MOST_ROWS_FOR_DUMMIES, _MOST_DUMMY_PRODUCTS = 1_000, 3_000_000


def fit_absorbed(
    problem: Problem, start: Mapping[str, Floats] | None
) -> tuple[Maximum, Maximum, Correction | None]:
    """Return the maximum of the likelihood, that of the chosen method, and how the two differ.

    A modified likelihood rises without limit far from its anchor, where the scores there and here
    no longer correlate. If it has no peak nearer than that, the method becomes ML.
    """
    by_ml = _through_dummies(problem, start) or fit(problem, problem.start(start))
    if not (problem.terms and problem.criterion and problem.terms.method == "modified"):
        return by_ml, by_ml, None
    found, correction = _modified(by_ml)
    is_lost = by_ml.solution.converged[0] and not found.solution.converged[0]
    is_cut_short = problem.stop.maxiter < _most_steps(by_ml)
    if not is_lost or is_cut_short or has_anchor(problem.criterion.joint.rows):
        return by_ml, found, correction
    terms = replace(problem.terms, method="ml")
    criterion = replace(problem.criterion, terms=terms, visits=[])
    return fit_absorbed(replace(problem, terms=terms, criterion=criterion), start)


def _through_dummies(problem: Problem, start: Mapping[str, Floats] | None) -> Maximum | None:
    """Find the highest peak of a small absorbed model with its dummies written out, if in doubt.

    Their search climbs from all its starts at once, and the effects can have several peaks too.
    """
    screening, criterion = problem.screening, problem.criterion
    if not (screening and criterion) or criterion.terms.are_integrated:
        return None
    n_rows, width = screening.rows.n_rows, screening.span.rank + problem.layout.size
    is_small = n_rows <= _MOST_ROWS_FOR_DUMMIES and n_rows * width**2 <= _MOST_DUMMY_PRODUCTS
    if not is_small or (problem.is_concave and not problem.has_few_rows_beside_effects):
        return None
    span, kept, loadings = screening.span, screening.within.kept, screening.within.loadings
    rows, coding = screening.rows, _treatment_coding(span)
    design = np.vstack([span.dummies.spread(coding).T, rows.matrices[MEAN].to_numpy().T[kept]])
    rows = replace(rows, matrices={**rows.matrices, MEAN: Matrix(design)}, terms=())
    plain = Problem.from_blocks(problem.family, MemoryBlocks.from_rows(rows), problem.stop)
    if start and MEAN in start:
        effects = span.null.normalised(screening.first_effects - loadings @ (start[MEAN] * kept))
        contrasts = np.linalg.solve(coding[span.free], effects[span.free])
        start = {**start, MEAN: np.append(contrasts, start[MEAN][kept])}
    peak = fit(plain, plain.start(start)).solution
    values = {name: peak.params[0, at] for name, at in plain.layout.slices.items()}
    values |= {name: basis.transform @ values[name] for name, basis in plain.bases.items()}
    beta = np.zeros(len(kept))
    contrasts, beta[kept] = np.split(values[MEAN], [span.rank])
    effects = coding @ contrasts + loadings @ beta - screening.first_effects
    stop = problem.stop if peak.converged[0] else replace(problem.stop, maxiter=0)
    first = criterion.started_at(problem.start(values | {MEAN: beta}), effects)
    found = fit(replace(problem, stop=stop), first, scan=False)
    found.solution.iterations[:] += peak.iterations
    return found._replace(problem=problem)


def _treatment_coding(span: Span) -> Floats:
    """Return what the intercept and each dummy that a formula would make add to the effects."""
    free, intercept = span.free, np.zeros(len(span.free))
    intercept[span.elimination.pattern.parts[0].at] = 1
    others = np.setdiff1d(np.flatnonzero(free), np.argmax(intercept * free))
    return np.column_stack([intercept * free, np.arange(len(free))[:, None] == others])


def _modified(by_ml: Maximum) -> tuple[Maximum, Correction]:
    """Climb on from the maximum of the profile likelihood to that of the modified one.

    The adjustment holds only near its anchor, so no other peak is sought.
    """
    problem, anchor = by_ml.problem, by_ml
    brief = replace(problem.stop, maxiter=min(problem.stop.maxiter, _most_steps(by_ml)))

    def climbed(criterion: Modified, last: Maximum) -> Maximum:
        start, beta = criterion.start(last.solution), problem.layout.slices[MEAN]
        if last.plateau:  # No slope leads back from so far out.
            start = problem.start()
            start[:, beta] = last.solution.params[:, beta]
        found = fit(replace(problem, criterion=criterion, stop=brief), start, scan=False)
        found.solution.iterations[:] += last.solution.iterations
        found.solution.converged[:] &= last.solution.converged
        return found

    assert problem.criterion is not None
    criterion = Modified.after(problem.criterion, by_ml.solution)
    if criterion.is_singleton.any():  # They must not move the anchor either.
        anchor = climbed(profile := replace(criterion, anchor=None, visits=[]), by_ml)
        criterion = Modified.after(profile, anchor.solution)
    found = climbed(criterion, anchor)
    return found, criterion.correction(found.solution, anchor.solution)


def _most_steps(by_ml: Maximum) -> int:
    return _MOST_STEPS_TO_PLATEAU if by_ml.plateau else _MOST_MODIFIED_STEPS
