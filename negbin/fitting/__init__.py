"""From a family and rows of numbers to an estimate. This layer knows no names and no pandas.

The other layers use what is listed here:

- Rows are a `Block`, or `Blocks` of them.
- `estimate` fits one response, and returns an `Estimate`, which can `refit` itself.
- Absorbed factors, random terms and smooths are `Terms`, and their estimates are its `effects`.
- For a batch of responses, make a `Problem`, give it the batch by `Problem.with_responses`, with
  any `Penalty`, and call `fit`.
"""

from negbin.fitting.effects import Effects, Term, Terms
from negbin.fitting.estimate import Estimate, estimate
from negbin.fitting.fit import Maximum, fit
from negbin.fitting.likelihood import Expansion, Penalty
from negbin.fitting.problem import Problem
from negbin.fitting.rows import (
    FREQUENCY,
    Block,
    Blocks,
    MemoryBlocks,
    TermRows,
    add,
    informative_rows,
    is_informative,
)
from negbin.fitting.solver import Solution, Stop

__all__ = [
    "FREQUENCY",
    "Block",
    "Blocks",
    "Effects",
    "Estimate",
    "Expansion",
    "Maximum",
    "MemoryBlocks",
    "Penalty",
    "Problem",
    "Solution",
    "Stop",
    "Term",
    "TermRows",
    "Terms",
    "add",
    "estimate",
    "fit",
    "informative_rows",
    "is_informative",
]
