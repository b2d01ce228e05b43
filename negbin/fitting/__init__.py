"""From a family and rows of numbers to an estimate. This layer knows no names and no pandas.

The other layers import only what is listed here, or from `effects` and `elastic_net`:

- Rows are a `Block`, or `Blocks` of them. `informative_rows` keeps those with weight and exposure.
- `estimate` fits one response, and returns an `Estimate`, which can `refit` itself. Its `Layout`
  names the parameters. A `Basis`, `Separation`, `Edge` or `Plateau` says what the safeguards found.
- Absorbed factors, random terms and smooths are `Terms`, and their estimates are its `effects`.
- For a batch of responses, make a `Problem`, give it the batch by `Problem.with_responses`, with
  any `Penalty`, and call `fit`.
- `RowLikelihood` gives the likelihood at any parameters, and `maximize` climbs any `Objective`.
"""

from negbin.fitting.effects import NEW, Effects, Term, Terms
from negbin.fitting.effects.terms import consecutive
from negbin.fitting.estimate import Estimate, estimate
from negbin.fitting.fit import Maximum, fit
from negbin.fitting.irls import RowLikelihood, solve_uphill
from negbin.fitting.likelihood import (
    SCALES,
    Expansion,
    Layout,
    Penalty,
    constant_loglik,
    row_logliks,
    row_scores,
)
from negbin.fitting.problem import Problem
from negbin.fitting.rows import (
    FREQUENCY,
    Block,
    Blocks,
    MemoryBlocks,
    TermRows,
    add,
    crossed_codes,
    informative_rows,
    is_informative,
)
from negbin.fitting.safeguards.basis import Basis, in_bases, is_well_conditioned
from negbin.fitting.safeguards.bounded import Edge
from negbin.fitting.safeguards.plateau import FAR, NEGLIGIBLE, Plateau
from negbin.fitting.safeguards.separation import Separation, find_separation, forced_limit
from negbin.fitting.solver import Objective, Proposal, Solution, Stop, maximize

__all__ = [
    "FAR",
    "FREQUENCY",
    "NEGLIGIBLE",
    "NEW",
    "SCALES",
    "Basis",
    "Block",
    "Blocks",
    "Edge",
    "Effects",
    "Estimate",
    "Expansion",
    "Layout",
    "Maximum",
    "MemoryBlocks",
    "Objective",
    "Penalty",
    "Plateau",
    "Problem",
    "Proposal",
    "RowLikelihood",
    "Separation",
    "Solution",
    "Stop",
    "Term",
    "TermRows",
    "Terms",
    "add",
    "consecutive",
    "constant_loglik",
    "crossed_codes",
    "estimate",
    "find_separation",
    "fit",
    "forced_limit",
    "in_bases",
    "informative_rows",
    "is_informative",
    "is_well_conditioned",
    "maximize",
    "row_logliks",
    "row_scores",
    "solve_uphill",
]
