"""Tables that test each term, by fitting other models to the same rows.

Every row of a table is a `Nested` pair of models, which gets Wald's test or the likelihood ratio.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from negbin.errors import NegbinError, one_of, warn
from negbin.families import DISPERSION
from negbin.fitting import Estimate
from negbin.inference.adequacy import rao_scott
from negbin.inference.bootstrap import read_replicates, simulated_pvalue
from negbin.inference.covariance import degrees_correction
from negbin.inference.covariance_options import refuse_bootstrap_options
from negbin.inference.few_groups import FewGroups
from negbin.inference.fitted import Fitted, score
from negbin.inference.hypotheses import term_test, untested_notes, zero_test
from negbin.inference.nesting import (
    check_same_rows,
    constraints_between,
    constraints_to,
    why_not_nested,
    with_comparable_likelihoods,
)
from negbin.inference.submodels import (
    LIKELIHOOD_RATIO,
    estimates_one_theta,
    likelihood_ratio,
    with_columns,
)
from negbin.inference.terms import (
    FittedTerm,
    additions,
    all_terms,
    columns_without,
    own_scope,
    read_scope,
    recoding_removal,
    refitted,
    terms_to_drop,
    without_terms,
)
from negbin.inference.wald import TestResult, no_test, upper_pvalue
from negbin.matrix import Floats
from negbin.progress import Progress, tracked
from negbin.seeds import Seed, read_seed
from negbin.tables import EstimateFrame


@dataclass(frozen=True)
class Nested:
    """A fit within a larger one.

    Attributes
    ----------
    term
        The one term by which the two differ, if that is known. Otherwise the constraints are found
        by comparing their columns.
    """

    smaller: Fitted
    larger: Fitted
    term: FittedTerm | None = None

    def constraints(self) -> tuple[Mapping[str, Floats], Floats | float] | None:
        """Return each predictor's R, and the q, for which R b = q gives the smaller model."""
        if self.term is None:
            return constraints_between(self.smaller, self.larger)
        estimate, name = self.larger.estimate, self.term.predictor
        others = np.delete(np.eye(len(estimate.jacobian(name))), self.term.columns, axis=1)
        return {name: constraints_to(estimate, name, others)}, 0.0

    def wald_test(self) -> TestResult:
        """Test the smaller model with the covariance of the larger."""
        smaller, larger = self.smaller, self.larger
        if self.term and larger.likelihood.is_conditional:
            return term_test(larger, self.term)
        if (constraints := self.constraints()) is not None:
            return zero_test(larger.estimate, larger.covariance, *constraints)
        ratio = likelihood_ratio(smaller.estimate, larger.estimate, is_nested=False)
        was_poisson = not smaller.estimate.family.estimates_theta and smaller.theta == math.inf
        if ratio.df == 1 and was_poisson and estimates_one_theta(larger.estimate):
            return rao_scott(larger, ratio.statistic)
        warn(
            f"{self} differ by more than coefficients, so no test of them can use the "
            f"{larger.covariance.description}. Change one thing at a time, or call "
            "with_cov('nonrobust') on both for the likelihood ratio."
        )
        return no_test(ratio.df or 0, "Wald")

    def ratio_test(
        self, scaling: Estimate | None, *, by_deviance: bool = False, is_nested: bool = True
    ) -> TestResult:
        """Return the likelihood ratio test, divided by the dispersion of the fit `scaling`, if any.

        Under quasi-likelihood that is an F test. R's ``drop1`` and ``add1`` estimate the dispersion
        from the deviance (`by_deviance`), and its other functions from Pearson's statistic.
        """
        fit = self.larger
        ratio = partial(likelihood_ratio, self.smaller.estimate, fit.estimate, is_nested=is_nested)
        if scaling is None:
            return ratio()
        if fit.estimate.correction:  # The ratio of modified fits is that of their ML fits.
            return ratio(degrees_correction(fit.estimate))
        if not fit.family.is_quasi:
            return ratio(fit.cov_choice.correction(scaling))
        scale, df_denom = scaling.pearson_dispersion, float(scaling.df_resid)
        if by_deviance and df_denom and not fit.model.convention.holds_level:
            scale = -2 * scaling.varying_loglik / df_denom
        found = ratio(scale)
        statistic = found.statistic / (found.df or 1)
        pvalue = upper_pvalue(statistic, found.df or 0, df_denom)
        return TestResult("quasi-likelihood", statistic, found.df, pvalue, df_denom=df_denom)

    def for_few_groups(self, ratio: TestResult) -> TestResult:
        """Refer a likelihood ratio to F if the groups are few, as the fit's t tests would."""
        fit = self.larger
        if not fit.model.grouping.random or fit.cov_choice.is_robust:
            return ratio
        groups = fit.covariance.reference
        if not (isinstance(groups, FewGroups) and (constraints := self.constraints())):
            return ratio
        matrices, _ = constraints
        jacobian = np.concatenate([fit.estimate.jacobian(name) for name in matrices])
        return groups.ratio_test(ratio, block_diag(*matrices.values()) @ np.nan_to_num(jacobian))

    def __str__(self) -> str:
        return f"{_described(self.smaller)!r} and {_described(self.larger)!r}"


def sequential_tests(fit: Fitted, *, refit_theta: bool | None) -> pd.DataFrame:
    """Test the terms in order, each against those before it."""
    model, terms = fit.model, all_terms(fit.model)
    labels = [term.label for term in terms]
    if fit.likelihood.is_conditional:
        return drop1(fit, None, None, None, scope=labels, refit_theta=refit_theta)
    full = _to_compare(fit, refit_theta).estimate
    fits, is_wald = [], _uses_wald(fit, "anova()", "wald_test_terms()")
    for later in tracked([terms[count:] for count in range(len(terms))], "anova"):
        choice = fit.cov_choice.applying(partial(with_columns, columns_without(model, later)))
        fits.append(Fitted(model, without_terms(model, full, later), choice))
    fits.append(fit if is_wald else replace(fit, estimate=full))
    tests = [
        pair.wald_test() if is_wald else pair.for_few_groups(pair.ratio_test(fit.estimate))
        for pair in map(Nested, fits, fits[1:], terms)
    ]
    return _table(fit, fits[1:], tests, labels)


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
    _refuse_ratio_options(fit, test, refit_theta)
    if is_simulated and refit_theta is None and fit.model.family.estimates_theta:
        refit_theta = True
    full, terms = _to_compare(fit, refit_theta), terms_to_drop(fit.model, scope)
    is_wald = test == "wald" or (test is None and fit.prefers_wald)
    if not is_wald:
        fit.warn_if_robust("drop1()", "drop1(test='wald')")
    nulls, tests = [], []
    with Progress("drop1", len(terms) * (1 + is_simulated * replicates)) as progress:
        for term in terms:
            pair = _without(full, term, refit_theta)
            if is_wald:
                found = (replace(pair, larger=fit) if pair.term else pair).wald_test()
            else:
                found = pair.ratio_test(fit.estimate, by_deviance=True)
                found = found if is_simulated else pair.for_few_groups(found)
            if is_simulated and found.df:
                rng = np.random.default_rng(seed)  # So that `scope` changes no p-value.
                estimates = full.estimate, pair.smaller.estimate
                found = replace(
                    found, pvalue=simulated_pvalue(*estimates, replicates, rng, progress)
                )
            nulls.append(pair.smaller)
            tests.append(found)
            progress.advance()
    return _table(fit, nulls, tests, [term.label for term in terms], terms)


def add1(
    fit: Fitted, scope: str | Sequence[str], *, refit_theta: bool | None, names: Mapping[str, Any]
) -> pd.DataFrame:
    """Test each term that could be added, on the same rows."""
    model = fit.model
    moves = additions(own_scope(model), read_scope(model, scope))
    if not moves:
        raise NegbinError(f"the model has every term of {scope!r}; name others, as in '~ . + x'")
    is_wald = _uses_wald(fit, "add1()", "wald_test_terms() on the larger fit")
    model.source.refuse_changed_data()
    base, fits, tests = _to_compare(fit, refit_theta), [], []
    for move in tracked(moves, "add1"):
        wider = model.updated(move.change(model), names, same_rows=True)
        larger = Fitted(wider, refitted(base.estimate, wider), fit.cov_choice)
        _refuse_ratio_options(larger, None, refit_theta)
        if is_wald or larger.likelihood.prefers_wald:
            larger = fit.like(wider, larger.estimate)
            term = move.term_of(wider) if larger.likelihood.is_conditional else None
            tests.append(Nested(base, larger, term).wald_test())
        else:
            pair = Nested(base, larger)
            tests.append(pair.for_few_groups(pair.ratio_test(larger.estimate, by_deviance=True)))
        fits.append(larger)
    return _table(fit, fits, tests, [move.label(model) for move in moves])


def nested_tests(fits: Sequence[Fitted]) -> pd.DataFrame:
    """Sort fits by their number of parameters, and test each against the one before it."""
    for other in fits[1:]:
        check_same_rows(fits[0], other)
    fits = with_comparable_likelihoods(fits)
    order = sorted(range(len(fits)), key=lambda index: fits[index].n_params)
    fits = [fits[index] for index in order]
    tests = _test_columns([_test_of_fits(*pair, fits[-1]) for pair in pairwise(fits)], order[1:])
    rows = [(_described(fit), _theta(fit), fit.df_resid, fit.llf, fit.aic) for fit in fits]
    return EstimateFrame(rows, order, ["model", "theta", "df_resid", "llf", "aic"]).join(tests)


def _uses_wald(fit: Fitted, what: str, instead: str) -> bool:
    """Tell whether terms get Wald tests, and warn if a robust covariance will be ignored."""
    if not fit.needs_wald:
        fit.warn_if_robust(what, instead)
    return fit.prefers_wald


def _refuse_ratio_options(fit: Fitted, test: str | None, refit_theta: bool | None) -> None:
    if fit.likelihood.is_conditional and (test in ("lr", "bootstrap") or refit_theta is not None):
        given = "refit_theta=" if refit_theta is not None else f"test={test!r}"
        raise NegbinError(f"terms beside smooths get Wald tests, so leave out {given}")


def _to_compare(fit: Fitted, refit_theta: bool | None) -> Fitted:
    """Return the fit to refit for likelihood ratios, or the fit itself if it has no such tests."""
    return replace(fit, estimate=fit.to_refit(refit_theta)) if fit.likelihood.has_ratios else fit


def _without(full: Fitted, term: FittedTerm, refit_theta: bool | None) -> Nested:
    """Fit the model without a term's columns.

    If other terms would be coded differently without it, the formula is evaluated again instead.
    R's ``drop1``, which holds theta, and mgcv's tests never do that.
    """
    model, estimate = full.model, full.estimate
    may_recode = (
        refit_theta or model.convention.refit_theta
    ) and not full.likelihood.is_conditional
    if may_recode and (move := recoding_removal(model, term)):
        model.source.refuse_changed_data()
        model = model.updated(move.change(model), {}, same_rows=True)
        return Nested(Fitted(model, refitted(estimate, model), full.cov_choice), full)
    return Nested(replace(full, estimate=without_terms(model, estimate, [term])), full, term)


def _test_of_fits(smaller: Fitted, larger: Fitted, largest: Fitted) -> TestResult:
    """Test one fit against the next. If either has a sandwich, the test is Wald's."""
    if smaller.likelihood.is_conditional or larger.likelihood.is_conditional:
        warn(
            "Fits with smooths each choose their own smoothness, so their likelihood ratio gets "
            "no p-value. Compare them by aic, or test a term with drop1() on the larger fit."
        )
        df, gain = larger.n_params - smaller.n_params, larger.llf - smaller.llf
        return TestResult(LIKELIHOOD_RATIO, 2 * gain, df, math.nan)
    if smaller.needs_wald and not larger.cov_choice.is_robust:
        larger = smaller.like(larger.model, larger.estimate)
    is_wald, pair = _uses_wald(larger, "nb.anova()", "wald_test()"), Nested(smaller, larger)
    scaling = larger.estimate if larger.estimate.ranks != smaller.estimate.ranks else None
    # As in R, the largest quasi-Poisson fit gives every row its scale.
    test = pair.ratio_test(largest.estimate if larger.family.is_quasi else scaling, is_nested=False)
    fault = why_not_nested(smaller, larger)
    if fault or test.statistic < 0 or (test.df == 0 and test.statistic != 0):
        warn(
            f"{pair} {fault or 'are not nested'}, so their likelihood ratio has no chi-squared "
            "distribution and gets no p-value. Compare them by aic."
        )
        return replace(test, pvalue=math.nan)
    if larger.needs_wald or (is_wald and pair.constraints()):
        return pair.wald_test()
    return pair.for_few_groups(test)


def _table(
    fit: Fitted,
    others: Sequence[Fitted],
    tests: Sequence[TestResult],
    labels: Sequence[str],
    dropped: Sequence[FittedTerm] = (),
) -> pd.DataFrame:
    """Tabulate each test with its other model, whose AIC counts theta even if that was held."""
    conditional, rows = any(each.likelihood.is_conditional for each in (fit, *others)), []
    for other, gone in zip_longest(others, [term.smooths for term in dropped]):
        found = score(other.model, other.estimate, conditional=conditional, dropped=gone or ())
        n_held = len(other.estimate.family.fixed) - len(fit.estimate.family.fixed)
        rows.append((found.df_resid, found.llf, 2 * (found.n_params + n_held - found.llf)))
    described = pd.DataFrame(rows, list(labels), ["df_resid", "llf", "aic"])
    table = EstimateFrame(pd.concat([_test_columns(tests, labels), described], axis=1))
    table.notes = untested_notes(table) if "df_denom" in table else []
    return table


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
