"""``drop1`` and ``add1`` for models with smooths.

Each fit chooses its own smoothness, so no likelihood ratio has a known distribution. The tests are
Wald's, in the larger model, and the other model is fitted for its AIC.
"""

from __future__ import annotations

from dataclasses import replace

from negbin.errors import NegbinError
from negbin.fitting import Block, Estimate, estimate
from negbin.inference.fitted import Fitted
from negbin.inference.hypotheses import term_test
from negbin.inference.submodels import with_columns
from negbin.inference.terms import FittedTerm, Move, columns_without, fitted_terms, smooth_terms
from negbin.inference.wald import TestResult


def refuse_ratio_options(test: str | None, refit_theta: bool | None) -> None:
    """Refuse what only a likelihood ratio would use."""
    if test in ("lr", "bootstrap") or refit_theta is not None:
        given = "refit_theta=" if refit_theta is not None else f"test={test!r}"
        raise NegbinError(f"terms beside smooths get Wald tests, so leave out {given}")


def without_term(fit: Fitted, term: FittedTerm) -> Estimate:
    """Fit the same rows without a term's columns, and without any smooths that it has."""
    full, keep = fit.estimate, columns_without(fit.model, [term])
    assert full.effects is not None
    assert full.problem.terms is not None
    gone = [full.effects.smooths[member] for member in term.smooths]
    kept = [index for index in range(len(full.effects.terms)) if index not in gone]

    def smaller(block: Block) -> Block:
        return replace(with_columns(keep, block), terms=tuple(block.terms[k] for k in kept))

    members = tuple(full.problem.terms.members[index] for index in kept)
    terms = replace(full.problem.terms, members=members) if members else None
    if terms and not terms.are_integrated:
        terms = replace(terms, method="ml")
    return estimate(full.family, full.data.apply(smaller), full.problem.stop, None, terms)


def added_term_test(larger: Fitted, move: Move) -> TestResult:
    """Test the term that a move has added."""
    terms, wanted = fitted_terms(larger.model) + smooth_terms(larger.model), move.term.variables
    (term,) = (t for t in terms if (t.predictor, t.variables) == (move.predictor, wanted))
    return term_test(larger, term)
