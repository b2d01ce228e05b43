"""The search for a formula by adding and dropping one term at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from negbin.errors import NegbinError, one_of
from negbin.fitting import Estimate
from negbin.inference.likelihood_ratio import likelihood_ratio
from negbin.inference.terms import Move, Scope, additions, own_scope, read_scope, removals
from negbin.model import Regression
from negbin.progress import Progress

# A smaller fall of the criterion is rounding, and to follow it could lead in a circle.
_LEAST_GAIN = 1e-7


class Step(NamedTuple):
    """A move that was made, and the model that it led to. `aic` has the search's penalty."""

    move: str
    df: int
    statistic: float
    df_resid: float
    llf: float
    aic: float


class _Candidate(NamedTuple):
    move: Move
    model: Regression
    estimate: Estimate


@dataclass(frozen=True)
class Search:
    """The bounds of a search, its directions and its penalty.

    Attributes
    ----------
    names
        The caller's names, which a term of the scope may use.
    """

    lower: Scope
    upper: Scope
    direction: str
    k: float
    names: Mapping[str, Any]

    @classmethod
    def from_call(
        cls,
        model: Regression,
        scope: Any,
        direction: str | None,
        k: float,
        names: Mapping[str, Any],
    ) -> Search:
        """Check the arguments of ``step``."""
        if model.family.is_quasi:
            raise NegbinError(
                "step() searches by AIC, and a quasi-Poisson fit has none; use family='nb1', or "
                "drop1() for F tests"
            )
        if direction is None:
            direction = "backward" if scope is None else "both"
        one_of("direction", direction, ("both", "backward", "forward"))
        if not (isinstance(k, Real) and 0 <= k < math.inf):
            raise NegbinError(f"k must be a penalty such as 2 or log(nobs), not {k!r}")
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
        return cls(lower, read_scope(model, bounds.get("upper", ".")), direction, float(k), names)

    def run(
        self, model: Regression, estimate: Estimate
    ) -> tuple[Regression, Estimate, tuple[Step, ...]]:
        """Return the model at which no move lowers the criterion, and the path to it."""
        path = [self._step("start", 0, math.nan, estimate)]
        with Progress("step") as progress:
            while best := self._best(model, estimate, progress):
                pair = (best.estimate, estimate)
                ratio = likelihood_ratio(*(pair if best.move.sign == "-" else pair[::-1]))
                label = f"{best.move.sign} {best.move.label(model)}"
                _, model, estimate = best
                path.append(self._step(label, ratio.df or 0, ratio.statistic, estimate))
        return model, estimate, tuple(path)

    def _best(self, model: Regression, estimate: Estimate, progress: Progress) -> _Candidate | None:
        present = own_scope(model)
        # As in R, the last of the terms that add nothing is the first to go.
        moves = [] if self.direction == "forward" else removals(present, self.lower)[::-1]
        moves += [] if self.direction == "backward" else additions(present, self.upper)
        best, lowest = None, self._criterion(estimate) - _LEAST_GAIN
        for move in moves:
            other = model.updated(move.change(model), self.names, same_rows=True)
            found = estimate.refit(other.blocks)
            progress.advance()
            if found.n_params == estimate.n_params:
                if (
                    move.sign == "-"
                    and self._criterion(found) < self._criterion(estimate) + _LEAST_GAIN
                ):
                    return _Candidate(move, other, found)
            elif self._criterion(found) < lowest:
                best, lowest = _Candidate(move, other, found), self._criterion(found)
        return best

    def _criterion(self, estimate: Estimate) -> float:
        return self.k * estimate.n_params - 2 * estimate.loglik

    def _step(self, label: str, df: int, statistic: float, estimate: Estimate) -> Step:
        return Step(
            label, df, statistic, estimate.df_resid, estimate.loglik, self._criterion(estimate)
        )
