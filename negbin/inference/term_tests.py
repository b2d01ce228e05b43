"""Tables that test each term, by fitting other models to the same rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from negbin.errors import NegbinError, one_of, warn
from negbin.families import DISPERSION
from negbin.fitting import Estimate
from negbin.inference import additive
from negbin.inference.bootstrap import (
    read_replicates,
    refuse_bootstrap_options,
    simulated_pvalue,
)
from negbin.inference.covariance import covariance, degrees_correction, pearson_dispersion
from negbin.inference.few_groups import FewGroups
from negbin.inference.fitted import Fitted
from negbin.inference.hypotheses import term_test, zero_test
from negbin.inference.likelihood_ratio import (
    LIKELIHOOD_RATIO,
    likelihood_ratio,
    rao_scott,
    why_untestable,
)
from negbin.inference.nesting import (
    check_same_rows,
    constraints_between,
    constraints_to,
    on_one_footing,
    why_not_nested,
)
from negbin.inference.seeds import Seed, read_seed
from negbin.inference.smooths import score
from negbin.inference.submodels import estimates_one_theta, restricted, with_columns
from negbin.inference.terms import (
    FittedTerm,
    additions,
    columns_without,
    fitted_terms,
    own_scope,
    read_scope,
    recoding_removal,
    refitted,
    smooth_terms,
    terms_to_drop,
)
from negbin.inference.wald import TestResult, no_test, upper_pvalue
from negbin.matrix import Floats, Mask
from negbin.model import Regression
from negbin.progress import Progress, tracked
from negbin.tables import EstimateFrame


def sequential_tests(fit: Fitted, *, refit_theta: bool | None) -> pd.DataFrame:
    """Test the terms in order, each against those before it."""
    if fit.model.grouping.smooths:  # As in mgcv, each is then tested given all the others.
        every = [term.label for term in fitted_terms(fit.model) + smooth_terms(fit.model)]
        return drop1(fit, None, None, None, scope=every, refit_theta=refit_theta)
    full, terms = fit.to_refit(refit_theta), fitted_terms(fit.model)
    is_wald = _uses_wald(fit, "anova()", "wald_test_terms()")
    kept = [columns_without(fit.model, terms[count:]) for count in range(len(terms) + 1)]
    fits = [restricted(full, keep) for keep in tracked(kept[:-1], "anova")] + [full]
    tests = [
        _wald_of_columns(fit, larger, keep, term)
        if is_wald
        else _for_few_groups(
            _ratio(fit, smaller, larger), fit, larger, partial(_columns, fit, larger, keep, term)
        )
        for term, keep, (smaller, larger) in zip(terms, kept[1:], pairwise(fits), strict=True)
    ]
    return _table(fit, full, fits[1:], tests, [term.label for term in terms])


def drop1(
    fit: Fitted,
    test: str | None,
    replicates: int | None,
    seed: Seed,
    *,
    scope: str | Sequence[str] | None,
    refit_theta: bool | None,
) -> pd.DataFrame:
    """Test each term by leaving it out, on the same rows."""
    is_simulated = one_of("test", test, (None, "lr", "wald", "bootstrap")) == "bootstrap"
    if not is_simulated:
        refuse_bootstrap_options("test", replicates, seed)
    replicates, seed = read_replicates(replicates), read_seed(seed) if is_simulated else 0
    if fit.model.grouping.smooths:
        additive.refuse_ratio_options(test, refit_theta)
        terms = terms_to_drop(fit.model, scope)
        others = [additive.without_term(fit, term) for term in tracked(terms, "drop1")]
        labels = [term.label for term in terms]
        return _table(fit, fit.estimate, others, [term_test(fit, t) for t in terms], labels)
    if is_simulated and refit_theta is None and fit.model.family.estimates_theta:
        refit_theta = True
    full, terms = fit.to_refit(refit_theta), terms_to_drop(fit.model, scope)
    is_wald, nulls, tests = test == "wald" or (test is None and _prefers_wald(fit)), [], []
    if not is_wald:
        fit.warn_if_robust("drop1()", "drop1(test='wald')")
    with Progress("drop1", len(terms) * (1 + is_simulated * replicates)) as progress:
        for term in terms:
            model, null = _without(fit, full, term, refit_theta)
            pair = model and (Fitted(model, null, fit.cov_choice), replace(fit, estimate=full))
            if not is_wald:
                tested = partial(_added, *pair) if pair else partial(_columns, fit, full, {}, term)
                found = _ratio(fit, null, full, by_deviance=True)
                found = found if is_simulated else _for_few_groups(found, fit, full, tested)
            elif pair:
                found = _wald_of_fits(*pair)
            else:
                found = _wald_of_columns(fit, fit.estimate, {}, term)
            if is_simulated and found.df:
                rng = np.random.default_rng(seed)  # So that `scope` changes no p-value.
                found = replace(
                    found, pvalue=simulated_pvalue(full, null, replicates, rng, progress)
                )
            nulls.append(null)
            tests.append(found)
            progress.advance()
    return _table(fit, full, nulls, tests, [term.label for term in terms])


def add1(
    fit: Fitted, scope: str | Sequence[str], *, refit_theta: bool | None, names: Mapping[str, Any]
) -> pd.DataFrame:
    """Test each term that could be added, on the same rows."""
    model = fit.model
    moves = additions(own_scope(model), read_scope(model, scope))
    if not moves:
        raise NegbinError(f"the model has every term of {scope!r}; name others, as in '~ . + x'")
    is_wald = _uses_wald(fit, "add1()", "wald_test_terms() on the larger fit")
    model.refuse_changed_data()
    base, fits, tests = fit.to_refit(refit_theta), [], []
    for move in tracked(moves, "add1"):
        wider = model.updated(move.change(model), names, same_rows=True)
        fits.append(larger := refitted(base, wider))
        if wider.grouping.smooths:
            additive.refuse_ratio_options(None, refit_theta)
            tests.append(additive.added_term_test(fit.like(wider, larger), move))
        elif is_wald:
            tests.append(_wald_of_fits(replace(fit, estimate=base), fit.like(wider, larger)))
        else:
            ratio = _ratio(fit, base, larger, larger, by_deviance=True)
            added = partial(
                _added, replace(fit, estimate=base), replace(fit, model=wider, estimate=larger)
            )
            tests.append(_for_few_groups(ratio, fit, larger, added))
    return _table(fit, base, fits, tests, [move.label(model) for move in moves])


def nested_tests(fits: Sequence[Fitted]) -> pd.DataFrame:
    """Sort fits by their number of parameters, and test each against the one before it."""
    for other in fits[1:]:
        check_same_rows(fits[0], other)
    fits = on_one_footing(fits)
    order = sorted(range(len(fits)), key=lambda index: fits[index].n_params)
    fits = [fits[index] for index in order]
    tests = _test_columns([_test_of_fits(*pair, fits[-1]) for pair in pairwise(fits)], order[1:])
    rows = [(_described(fit), _theta(fit), fit.df_resid, fit.llf, fit.aic) for fit in fits]
    return EstimateFrame(rows, order, ["model", "theta", "df_resid", "llf", "aic"]).join(tests)


def _uses_wald(fit: Fitted, what: str, instead: str) -> bool:
    if not fit.needs_wald:
        fit.warn_if_robust(what, instead)
    return _prefers_wald(fit)


def _prefers_wald(fit: Fitted) -> bool:
    """The modified likelihoods of two models have different anchors, and so do not compare."""
    return fit.needs_wald or bool(fit.estimate.correction)


def _ratio(
    fit: Fitted,
    smaller: Estimate,
    larger: Estimate,
    scaling: Estimate | None = None,
    *,
    by_deviance: bool = False,
    is_nested: bool = True,
) -> TestResult:
    """Return the likelihood ratio, on the scale of the residuals of `scaling` or of the fit.

    Under quasi-likelihood that is an F test. R's ``drop1`` and ``add1`` take its scale
    `by_deviance`, and its other functions from Pearson's statistic.
    """
    scaling = scaling or fit.estimate
    if not fit.family.is_quasi:
        # The ratio of modified fits is that of their ML fits, and takes the factor of those.
        is_modified = larger.correction is not None
        factor = degrees_correction(larger) if is_modified else fit.cov_choice.correction(scaling)
        return likelihood_ratio(smaller, larger, factor, is_nested=is_nested)
    scale, df_denom = pearson_dispersion(scaling), float(scaling.df_resid)
    if by_deviance and df_denom and not fit.model.convention.holds_level:
        scale = -2 * scaling.varying_loglik / df_denom
    ratio = likelihood_ratio(smaller, larger, scale, is_nested=is_nested)
    statistic = ratio.statistic / (ratio.df or 1)
    pvalue = upper_pvalue(statistic, ratio.df or 0, df_denom)
    return TestResult("quasi-likelihood", statistic, ratio.df, pvalue, df_denom=df_denom)


def _for_few_groups(
    ratio: TestResult, fit: Fitted, larger: Estimate, tested: Callable[[], Mapping[str, Floats]]
) -> TestResult:
    """Allow for few groups in the ratio of some `tested` coefficients, as the fit's t tests do."""
    if not (fit.model.grouping.random and fit.cov_choice.uses_t) or fit.cov_choice.is_robust:
        return ratio
    groups = covariance(larger, fit.cov_choice).reference
    if not (isinstance(groups, FewGroups) and (matrices := tested())):
        return ratio
    jacobian = np.concatenate([larger.jacobian(name) for name in matrices])
    return groups.ratio_test(ratio, block_diag(*matrices.values()) @ np.nan_to_num(jacobian))


def _added(smaller: Fitted, larger: Fitted) -> Mapping[str, Floats]:
    """Return the constraints that make one fit of another, if they differ by coefficients alone."""
    constraints = constraints_between(smaller, larger)
    return constraints[0] if constraints else {}


def _columns(
    fit: Fitted, estimate: Estimate, kept: Mapping[str, Mask], term: FittedTerm
) -> Mapping[str, Floats]:
    """Return the constraints that drop a term from an estimate that has the `kept` columns."""
    name = term.predictor
    others = np.ones(fit.model.specs[name].n_columns, dtype=bool)
    others[term.columns] = False
    others = others[kept.get(name, slice(None))]
    return {name: constraints_to(estimate, name, np.eye(len(others))[:, others])}


def _wald_of_columns(
    fit: Fitted, estimate: Estimate, kept: Mapping[str, Mask], term: FittedTerm
) -> TestResult:
    """Test a term in an estimate that has only the `kept` columns of the fit's model."""
    matrices = _columns(fit, estimate, kept, term)
    if not kept:
        return zero_test(fit.estimate, fit.covariance, matrices)
    with np.errstate(all="ignore"):
        found = covariance(estimate, fit.cov_choice.applying(partial(with_columns, kept)))
    return zero_test(estimate, found, matrices)


def _wald_of_fits(smaller: Fitted, larger: Fitted) -> TestResult:
    if (constraints := constraints_between(smaller, larger)) is not None:
        return zero_test(larger.estimate, larger.covariance, *constraints)
    estimate = larger.estimate.under(larger.cov_choice.information)
    ratio = likelihood_ratio(smaller.estimate, larger.estimate, is_nested=False)
    gains_theta = estimates_one_theta(estimate) and not smaller.estimate.family.estimates_theta
    if ratio.df == 1 and gains_theta and smaller.theta == math.inf:
        return rao_scott(ratio.statistic, estimate, larger.covariance)
    warn(
        f"{_described(smaller)!r} and {_described(larger)!r} differ by more than coefficients, so "
        f"no test of them can use the {larger.covariance.description}. Change one thing at a "
        "time, or call with_cov('nonrobust') on both for the likelihood ratio."
    )
    return no_test(ratio.df or 0, "Wald")


def _test_of_fits(smaller: Fitted, larger: Fitted, largest: Fitted) -> TestResult:
    """A sandwich on either fit says that the likelihood ratio would miss its level."""
    if smaller.model.grouping.smooths or larger.model.grouping.smooths:
        warn(
            "Fits with smooths each choose their own smoothness, so their likelihood ratio gets "
            "no p-value. Compare them by aic, or test a term with drop1() on the larger fit."
        )
        df, gain = larger.n_params - smaller.n_params, larger.llf - smaller.llf
        return TestResult(LIKELIHOOD_RATIO, 2 * gain, df, math.nan)
    if smaller.needs_wald and not larger.cov_choice.is_robust:
        larger = smaller.like(larger.model, larger.estimate)
    is_wald = _uses_wald(larger, "nb.anova()", "wald_test()")
    pair = smaller.estimate, larger.estimate
    if larger.family.is_quasi:  # As in R, the largest fit gives every row its scale.
        test = _ratio(larger, *pair, largest.estimate, is_nested=False)
    elif larger.estimate.ranks != smaller.estimate.ranks:
        test = _ratio(larger, *pair, is_nested=False)
    else:
        test = likelihood_ratio(*pair, is_nested=False)
    fault = why_untestable(*pair) or why_not_nested(smaller, larger)
    if test.statistic < 0 or (test.df == 0 and test.statistic != 0):
        fault = fault or "are not nested"
    if fault is None:
        if is_wald and not larger.needs_wald:
            is_wald = constraints_between(smaller, larger) is not None
        if is_wald:
            return _wald_of_fits(smaller, larger)
        return _for_few_groups(test, larger, larger.estimate, partial(_added, smaller, larger))
    warn(
        f"{_described(smaller)!r} and {_described(larger)!r} {fault}, so their likelihood ratio "
        "has no chi-squared distribution and gets no p-value. Compare them by aic."
    )
    return replace(test, pvalue=math.nan)


def _without(
    fit: Fitted, full: Estimate, term: FittedTerm, refit_theta: bool | None
) -> tuple[Regression | None, Estimate]:
    """Fit the design less a term's columns; or the formula less the term, if that recodes others.

    Only the second makes a new model. R's ``drop1``, which holds theta, always does the first.
    """
    model = fit.model
    if (refit_theta or model.convention.refit_theta) and (move := recoding_removal(model, term)):
        model.refuse_changed_data()
        model = model.updated(move.change(model), {}, same_rows=True)
        return model, full.refit(model.blocks)
    return None, restricted(full, columns_without(model, [term]))


def _table(
    fit: Fitted,
    base: Estimate,
    others: Sequence[Estimate],
    tests: Sequence[TestResult],
    labels: Sequence[str],
) -> pd.DataFrame:
    """Describe each test's other model. Its AIC counts a held theta, to compare with `aic`."""
    held = fit.estimate.n_params - base.n_params
    scores = [score(other, beside_smooths=base.has_smooths) for other in others]
    rows = [(found.df_resid, found.llf, found.penalised() + 2 * held) for found in scores]
    described = pd.DataFrame(rows, list(labels), ["df_resid", "llf", "aic"])
    return pd.concat([_test_columns(tests, labels), described], axis=1)


def _test_columns(tests: Sequence[TestResult], labels: Sequence[object]) -> pd.DataFrame:
    """Tabulate tests, and name them unless all are plain likelihood ratios."""
    rows = [(t.df, t.statistic, t.pvalue, t.df_denom, _name(t)) for t in tests]
    table = EstimateFrame(rows, list(labels), ["df", "statistic", "pvalue", "df_denom", "test"])
    is_usual = all(test.title == LIKELIHOOD_RATIO and test.df_denom == math.inf for test in tests)
    return table.drop(columns=["df_denom", "test"]) if is_usual else table


def _name(test: TestResult) -> str:
    if test.title == LIKELIHOOD_RATIO and test.df_denom < math.inf:
        return f"{test.title}, few groups"
    return f"{test.title} {'chi2' if test.df_denom == math.inf else 'F'}"


def _described(fit: Fitted) -> str:
    model = fit.formula or " + ".join(fit.model.exog_names)
    grouping = fit.model.grouping
    return f"{model}, absorb {' + '.join(grouping.absorbed)}" if grouping.absorbed else model


def _theta(fit: Fitted) -> float:
    return math.nan if DISPERSION in fit.model.specs else fit.theta
