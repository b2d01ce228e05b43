"""Absorbed effects, random effects and smooths: one mechanism for effects that are not parameters.

`terms` and `priors` say what the effects are. `pattern`, `system` and `schur` solve their
equations, and `modes` finds their best values for given parameters. The solver climbs a
`criterion` of the parameters alone: the profile likelihood, which may be `modified`, or the
marginal one by `quadrature` or by `laplace`, whose formulas are in `determinant`. `starts` says
where it begins. `span` and `absorbed` find what effects without a prior leave undetermined, and
`estimates` holds the outcome.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from negbin.families import MEAN, Family
from negbin.fitting.effects.absorbed import Screening, equations
from negbin.fitting.effects.criterion import Criterion
from negbin.fitting.effects.estimates import Effects
from negbin.fitting.effects.laplace import Laplace
from negbin.fitting.effects.modes import JointLikelihood
from negbin.fitting.effects.modified import Correction, Modified, with_anchor
from negbin.fitting.effects.priors import Cholesky, Prior
from negbin.fitting.effects.quadrature import MOST_NODES, Quadrature
from negbin.fitting.effects.starts import first_scales, other_scales
from negbin.fitting.effects.terms import NEW, TYPICAL, Term, TermMatrix, Terms
from negbin.fitting.likelihood import Layout
from negbin.fitting.rows import Block, TermRows
from negbin.fitting.safeguards.basis import Basis
from negbin.matrix import Floats

__all__ = [
    "MOST_NODES",
    "NEW",
    "TYPICAL",
    "Cholesky",
    "Correction",
    "Criterion",
    "Effects",
    "Modified",
    "Prior",
    "Screening",
    "Term",
    "TermMatrix",
    "Terms",
    "criterion_for",
    "first_scales",
    "other_scales",
    "with_anchor",
]


def criterion_for(
    terms: Terms,
    family: Family,
    rows: Block,
    layout: Layout,
    *,
    screening: Screening | None,
    basis: Basis,
    metric: Floats,
) -> Criterion:
    """Return what the solver is to climb, on rows whose mean has the columns of this `basis`."""
    members, is_restricted = terms.members, terms.method == "reml"
    if is_restricted:
        members = tuple(replace(t, integrated=True) if t.is_absorbed else t for t in members)
        if basis.rank:
            members = (*members, Term(MEAN, 1, basis.rank, integrated=True))
            rows = replace(
                rows, terms=(*rows.terms, TermRows(None, rows.matrices[MEAN].to_numpy().T))
            )
    row_weight = float(rows.row_weights.mean())
    joint = JointLikelihood(family, rows, layout, *equations(members, rows, screening), row_weight)
    if terms.is_lone_intercept:
        return Quadrature(joint, terms)
    if not (is_restricted or terms.are_integrated):
        return Criterion(joint, terms)
    if not is_restricted:
        return Laplace(joint, terms, metric=metric)
    # A flat prior has the density 1 in the user's coefficients, not in the working ones.
    n_flat = basis.rank + (screening.span.rank if screening else 0)
    stretch = np.linalg.slogdet(basis.transform[basis.kept]).logabsdet
    return Laplace(joint, terms, metric=metric, constant=n_flat * np.log(2 * np.pi) / 2 + stretch)
