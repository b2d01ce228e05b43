"""Tables that test each term, by fitting other models to the same rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import (
    NegbinError,
    one_of,
)
from negbin.fitting import Estimate
from negbin.inference.covariance_options import (
    read_replicates,
    refuse_bootstrap_options,
)
from negbin.inference.fitted import Fitted
from negbin.inference.likelihood_ratio import Ratio, likelihood_ratio
from negbin.inference.seeds import Seed, read_seed
from negbin.inference.simulated_ratio import simulated_pvalue
from negbin.inference.submodels import restricted
from negbin.inference.terms import (
    FittedTerm,
    additions,
    columns_without,
    fitted_terms,
    own_scope,
    read_scope,
    recoding_removal,
    terms_to_drop,
)
from negbin.progress import Progress, tracked


def sequential_tests(fit: Fitted, *, refit_theta: bool | None) -> pd.DataFrame:
    """Test the terms in order by the likelihood ratio, each against those before it."""
    fit.warn_if_robust("anova()", "wald_test_terms()")
    full, terms = fit.to_refit(refit_theta), fitted_terms(fit.model)
    factor = fit.cov_choice.correction(fit.estimate)
    fits = [
        restricted(full, columns_without(fit.model, terms[count:]))
        for count in tracked(range(len(terms)), "anova")
    ]
    rows = [_row(fit, full, b, likelihood_ratio(a, b, factor)) for a, b in pairwise([*fits, full])]
    return _table(rows, [term.label for term in terms])


def drop1(
    fit: Fitted,
    test: str,
    replicates: int | None,
    seed: Seed,
    *,
    scope: str | Sequence[str] | None,
    refit_theta: bool | None,
) -> pd.DataFrame:
    """Test each term by leaving it out, on the same rows."""
    is_simulated = one_of("test", test, ("lr", "bootstrap")) == "bootstrap"
    if not is_simulated:
        refuse_bootstrap_options("test", replicates, seed)
    replicates, seed = read_replicates(replicates), read_seed(seed) if is_simulated else 0
    refit_theta = True if is_simulated and refit_theta is None else refit_theta
    full, terms, rows = fit.to_refit(refit_theta), terms_to_drop(fit.model, scope), []
    fit.warn_if_robust("drop1()", "wald_test_terms()")
    with Progress("drop1", len(terms) * (1 + is_simulated * replicates)) as progress:
        for term in terms:
            null = _without(fit, full, term, refit_theta)
            ratio = likelihood_ratio(null, full, fit.cov_choice.correction(fit.estimate))
            if is_simulated and ratio.df:
                rng = np.random.default_rng(seed)  # So that `scope` changes no p-value.
                pvalue = simulated_pvalue(full, null, replicates, rng, progress)
                ratio = ratio._replace(pvalue=pvalue)
            rows.append(_row(fit, full, null, ratio))
            progress.advance()
    return _table(rows, [term.label for term in terms])


def add1(
    fit: Fitted, scope: str | Sequence[str], *, refit_theta: bool | None, names: Mapping[str, Any]
) -> pd.DataFrame:
    """Test each term that could be added, on the same rows, by the likelihood ratio."""
    model = fit.model
    moves = additions(own_scope(model), read_scope(model, scope))
    if not moves:
        raise NegbinError(f"the model has every term of {scope!r}; name others, as in '~ . + x'")
    fit.warn_if_robust("add1()", "wald_test_terms() on the larger fit")
    model.refuse_changed_data()
    base, rows = fit.to_refit(refit_theta), []
    for move in tracked(moves, "add1"):
        larger = base.refit(model.updated(move.change(model), names, same_rows=True).blocks)
        ratio = likelihood_ratio(base, larger, fit.cov_choice.correction(larger))
        rows.append(_row(fit, base, larger, ratio))
    return _table(rows, [move.label(model) for move in moves])


def _without(fit: Fitted, full: Estimate, term: FittedTerm, refit_theta: bool | None) -> Estimate:
    """Fit the formula less a term; or, as R's ``drop1`` does, the design less its columns."""
    model = fit.model
    if (refit_theta or model.convention.refit_theta) and (move := recoding_removal(model, term)):
        model.refuse_changed_data()
        return full.refit(model.updated(move.change(model), {}, same_rows=True).blocks)
    return restricted(full, columns_without(model, [term]))


def _row(fit: Fitted, base: Estimate, other: Estimate, ratio: Ratio) -> tuple[float, ...]:
    """Describe `other`. Its AIC counts a theta that is held, so that it compares with `aic`."""
    n_params = other.n_params + fit.estimate.n_params - base.n_params
    return (*ratio, other.df_resid, other.loglik, 2 * n_params - 2 * other.loglik)


def _table(rows: Sequence[tuple[float, ...]], labels: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), list(labels), [*Ratio._fields, "df_resid", "llf", "aic"])
