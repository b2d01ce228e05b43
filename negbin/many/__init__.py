"""Many responses on one design. docs/method-many.md derives the methods.

- `api` has `fit_many`, and `reading` checks and copies the caller's matrices.
- `normalising` estimates size factors.
- `batches` sorts the responses into groups that the solver can take together.
- `prior` learns how the dispersions vary, and `fits` fits each response with or without it.
- `testing` gives moderated likelihood ratio tests, fold changes and the flag for outliers.
- `results` labels all of it, and `plots` draws it.
"""

from negbin.many.api import fit_many
from negbin.many.normalising import size_factors
from negbin.many.results import ManyResults

__all__ = ["ManyResults", "fit_many", "size_factors"]
