"""Simulation tests of a fitted model, which allow for all that it has estimated.

Each test adds up a measure over the rows, in the data and in responses simulated from the fit.
They are not refitted. As in Neyman's (1959) C(alpha) test, the part of each sum that the scores
explain is taken out, and what is left does not move with small errors in the parameters.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import null_space
from scipy.special import chdtrc, eval_sh_legendre, ndtr

from negbin.diagnostics.quantile import draw_effects, require_whole_counts, seed_from_counts
from negbin.errors import DataError, NegbinError
from negbin.families import MEAN, Predictors
from negbin.fitting import Block, Estimate, informative_rows, row_scores
from negbin.inference.bootstrap import draw_counts, written_out
from negbin.inference.clusters import Totals, extra_codes
from negbin.inference.fitted import Fitted
from negbin.inference.leverage import inverse_root
from negbin.inference.series import read_periods
from negbin.matrix import Floats, Indices, Matrix
from negbin.model.options import TIME_KEY
from negbin.parallel import single_threaded_blas
from negbin.seeds import Seed, generator
from negbin.tables import EstimateFrame

# Moments are pooled over the rows, so it is the number of simulated counts that sets their error.
_SIMULATED_COUNTS = 100_000
_FEWEST_DRAWS, _MOST_DRAWS = 4, 50
# The degrees of the polynomials in Neyman's (1937) smooth test, which are the first measures.
_DEGREES = (1, 2, 3, 4)
_PEARSON, _CAPPED, _ZEROS, _OUTLIERS, _AUTOCORRELATION = range(len(_DEGREES), len(_DEGREES) + 5)
# In the test of dispersion, a squared residual counts for at most this times the root of n, and for
# 4 in few rows. A few rows would otherwise rule the sum, and they are the test of outliers' job.
_CAP, _LEAST_CAP = 0.5, 4
# A row is extreme if its tail is under this over the root of n, so that a few outliers stand out.
_OUTLYING = 0.25
# One minus a probability is lost to rounding beyond this.
_LEAST_TAIL = 1e-15
# A variance this small, beside what it came from, is rounding.
_ROUNDING = 1e-10


def check(fit: Fitted, time: Any, seed: Seed) -> EstimateFrame:
    """Return the table of tests. That of autocorrelation needs a `time`."""
    rows, estimate = _rows_to_check(fit, time), _with_unbiased_theta(fit.estimate)
    rng = generator(seed_from_counts(rows) if seed is None else seed)
    with np.errstate(all="ignore"), single_threaded_blas():
        is_certain = ~np.isfinite(estimate.predictors(rows)[MEAN][0])  # As separated rows are.
        certain_zeros, rows = np.sum(rows.y[0, is_certain] == 0), rows.where(~is_certain)
        held = _longest_absorbed(estimate)
        eta = draw_effects(_draw_coefficients(estimate, rng), rows, rng, held).predictors(rows)
        groups = None if held is None else np.unique(rows.terms[held].codes, return_inverse=True)[1]
        series = None if time is None else _Series.from_rows(rows)
        simulation = _Simulation(estimate, rows, eta, groups, series, rng)
        tests = _tests(*simulation.sums(), rows.n_rows)
    table = EstimateFrame.from_dict(tests, "index", columns=["observed", "expected", "pvalue"])
    table.loc["zeros", ["observed", "expected"]] += certain_zeros
    table.notes = ["A small p-value says that the model is wrong in that respect."]
    return table


def _rows_to_check(fit: Fitted, time: Any) -> Block:
    if fit.family.is_quasi:
        raise NegbinError(
            "check() simulates counts, but a quasi-Poisson fit has no distribution to draw them "
            "from; check family='nb1', whose variance has the same form"
        )
    rows = fit.model.source.in_memory("check()").rows
    require_whole_counts(fit.estimate, "check()")
    if time is not None:
        periods = read_periods(fit.model, time, None, "check()")
        rows = periods.rows.collect("check()")
        ranks = periods.steps.argsort().argsort()[extra_codes(TIME_KEY, rows)]
        rows = replace(rows, extras={**rows.extras, TIME_KEY: ranks})
    return written_out(informative_rows(rows), "check()", "use plot.rootogram()")


def _with_unbiased_theta(estimate: Estimate) -> Estimate:
    """Refit where maximum likelihood, beside absorbed effects, has made theta too large."""
    terms = estimate.problem.terms
    is_biased = terms and terms.method == "ml" and terms.absorbed and not terms.are_integrated
    if is_biased and estimate.family.estimates_theta:
        return estimate.with_criterion("modified")
    return estimate


def _longest_absorbed(estimate: Estimate) -> int | None:
    """Return the index of the absorbed factor that has the most levels, if there is one."""
    absorbed = estimate.problem.terms.absorbed if estimate.problem.terms else ()
    return int(np.argmax([term.n_levels for term in absorbed])) if absorbed else None


def _draw_coefficients(estimate: Estimate, rng: np.random.Generator) -> Estimate:
    """Move the mean's coefficients by one draw of their error.

    The residuals then regain the degrees of freedom that fitting took from them.
    """
    if estimate.family.link.is_bounded:  # A draw could make a mean negative.
        return estimate
    beta, free = estimate.layout.slices[MEAN], estimate.free
    if estimate.plateau:
        free = free @ null_space(np.delete(free, beta, axis=0))
    else:
        free = np.eye(estimate.layout.size)[:, beta]
    values, vectors = np.linalg.eigh(free.T @ estimate.information @ free)
    error = free @ vectors @ np.where(values > 0, rng.standard_normal(len(values)) / values**0.5, 0)
    effects = estimate.effects
    effects = effects and replace(effects, u=effects.u + effects.drifts @ error)
    return replace(estimate, params=estimate.params + error, effects=effects)


@dataclass(frozen=True)
class _Series:
    """The rows in order of time. Those of one series at one time are pooled in a cell.

    Attributes
    ----------
    cells
        Each row's cell. They are numbered by series, and within a series by time.
    later, owners
        The cells that follow another of their series, and one row of each.
    """

    cells: Indices
    later: Indices
    owners: Indices

    @classmethod
    def from_rows(cls, rows: Block) -> _Series:
        """Take all rows as one series, or each group of a term, whichever gives most pairs."""
        times = extra_codes(TIME_KEY, rows).astype(np.int64)
        span, found = times.max() + 1, []
        for codes in (0, *(term.codes for term in rows.terms if term.codes is not None)):
            keys = codes * span + times
            keys, firsts, cells = np.unique(keys, return_index=True, return_inverse=True)
            later = np.flatnonzero(np.diff(keys // span) == 0) + 1
            found.append(cls(cells, later, firsts[later]))
        series = max(found, key=lambda each: len(each.later))
        if len(series.later) < 2:
            raise DataError("a test of autocorrelation needs three times or more; leave out time=")
        return series

    def products(self, residuals: Floats) -> Floats:
        """Return each row's share of the correlation between a cell and the one before it."""
        totals = np.bincount(self.cells, residuals - residuals.mean())
        pooled = totals / np.sqrt(np.bincount(self.cells))
        products = np.zeros(len(residuals))
        products[self.owners] = pooled[self.later] * pooled[self.later - 1] / len(self.later)
        return np.asarray(products / (np.mean(pooled**2) or 1))


@dataclass(frozen=True)
class _Simulation:
    """Responses drawn at the predictors `eta`, and what the tests measure in them.

    The independent units are the rows, or else the `groups` of an absorbed factor.
    """

    estimate: Estimate
    rows: Block
    eta: Predictors
    groups: Indices | None
    series: _Series | None
    rng: np.random.Generator

    def sums(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return each measure's observed sum, and what is not expected of it.

        The covariance and the third cumulants of that surplus follow.
        """
        count = int(np.clip(_SIMULATED_COUNTS // self.rows.n_rows, _FEWEST_DRAWS, _MOST_DRAWS))
        responses = np.concatenate([self.rows.y, self._responses(count)])
        batches = np.array_split(responses, np.clip(responses.size // _SIMULATED_COUNTS, 1, count))
        measures, scores = map(np.concatenate, zip(*map(self._measure, batches), strict=True))
        observed = measures[0].sum(axis=1)
        measures -= measures[1:].mean(axis=0)
        before = np.einsum("dmu,dmu->m", measures[1:], measures[1:])
        self._take_out_scores(measures, scores)
        covariance = (measures[1:] @ measures[1:].mT).sum(axis=0)
        is_free = covariance.diagonal() >= _ROUNDING * before
        third = np.einsum("dmu,dmu,dmu->m", *[measures[1:]] * 3)
        unseen = np.flatnonzero(before == 0)  # If no draw has a zero, say, one draw might have.
        covariance[unseen, unseen] = third[unseen] = 1
        # The simulated mean has an error of its own, and has narrowed the draws around itself.
        covariance = covariance * (count + 1) / (count * (count - 1))
        third = third * count / ((count - 1) * (count - 2))
        return observed, measures[0].sum(axis=1) * is_free, covariance, third

    def _responses(self, count: int) -> Floats:
        """Draw responses that, in each absorbed group, would give the effect that the data give.

        An effect that rests on few rows has an error too large to be taken out as a small one.
        So the tests are conditional on it: each group keeps the draws whose score is nearest to
        its own. In a Poisson model those are the draws with the group's own total.
        """
        family, rows, groups = self.estimate.family, self.rows, self.groups
        if groups is None:
            return draw_counts(family, self.eta, (count, rows.n_rows), self.rng)

        def score(y: Floats) -> Floats:
            scores = family.row_scores(y[None], self.eta)[MEAN][0]
            return np.asarray(np.bincount(groups, scores), dtype=float)

        # The bias that is left, in standard errors, goes as the root of the number of groups over
        # the square of the number of tries.
        tries, own = count * round(6 + 2 * groups.max() ** 0.25), score(rows.y[0])
        pool = draw_counts(family, self.eta, (tries, rows.n_rows), self.rng)
        nearest = np.argpartition([abs(score(y) - own) for y in pool], count, axis=0)[:count]
        return np.take_along_axis(pool, nearest[:, groups], axis=0)

    def _measure(self, y: Floats) -> tuple[Floats, Floats]:
        """Return, for each response, what each unit adds to each test, and the rows' scores."""
        family, groups = self.estimate.family, self.groups
        loglik, score, _ = family.terms(y, self.eta)
        below, mass = family.cdf(y - 1, self.eta), np.exp(loglik)
        uniform, middle = below + self.rng.random(y.shape) * mass, below + mass / 2
        tail = 2 * np.minimum(middle, 1 - middle).clip(_LEAST_TAIL)
        variance = family.response_variance(self.eta)
        squares = np.where(variance > 0, (y - family.mean(self.eta)) ** 2 / variance, 0.0)
        columns = [
            *(np.sqrt(2 * degree + 1) * eval_sh_legendre(degree, uniform) for degree in _DEGREES),
            squares,
            squares.clip(max=max(_LEAST_CAP, _CAP * np.sqrt(self.rows.n_rows))),
            y == 0,
            np.log(_OUTLYING / np.sqrt(self.rows.n_rows) / tail).clip(0),
        ]
        if self.series:
            columns.append([self.series.products(each) for each in middle])
        if groups is not None:
            columns = [[np.bincount(groups, each) for each in column] for column in columns]
        scores = np.stack([score.get(name, 0 * y) for name in family.predictors], axis=1)
        return np.stack(columns, axis=1), np.where(np.isfinite(scores), scores, 0.0)

    def _take_out_scores(self, measures: Floats, scores: Floats) -> None:
        """Leave in `measures` their residuals from a regression on the units' scores."""
        scores -= scores[1:].mean(axis=0)
        working, free = self.estimate.working(self.rows), self.estimate.free
        ones = np.ones((1, measures.shape[-1]))
        gram, cross = np.zeros((len(free), len(free))), np.zeros((measures.shape[1], len(free)))
        for own, design in zip(measures[1:], self._by_unit(working, scores[1:]), strict=True):
            gram, cross = gram + design.gram(ones)[0], cross + design.project(own)
        root = inverse_root(gram, free)
        slopes = cross @ root @ root.T
        for own, design in zip(measures, self._by_unit(working, scores), strict=True):
            own -= design.predict(slopes)

    def _by_unit(self, working: Block, scores: Floats) -> Iterator[Matrix]:
        """Yield, for each response, the units' scores in the parameters."""
        for each in scores:
            by_name = dict(zip(self.estimate.family.predictors, each[:, None], strict=True))
            by_row = row_scores(self.estimate.layout, working, by_name)
            yield by_row if self.groups is None else Totals.from_rows(self.groups, by_row, None)[1]


def _tests(
    observed: Floats, surplus: Floats, covariance: Floats, third: Floats, n_rows: int
) -> dict[str, tuple[float, float, float]]:
    """Return each test's observed statistic, its expectation and its p-value."""
    sd, expected = np.sqrt(covariance.diagonal()), observed - surplus

    def test(
        at: int, *, is_count: bool = False, two_sided: bool = True
    ) -> tuple[float, float, float]:
        if not surplus[at]:  # The fit reproduces it, as a hurdle does the number of zeros.
            return observed[at], observed[at], 1.0
        # A sum of rare events moves in steps of about 1, and gets a continuity correction.
        skew, step = third[at] / sd[at] ** 3, is_count * min(1, sd[at])
        above, below = (
            _gamma_tail((s * surplus[at] - step / 2) / sd[at], s * skew) for s in (1, -1)
        )
        return observed[at], expected[at], min(1, 2 * above, 2 * below) if two_sided else above

    smooth = covariance[:_PEARSON, :_PEARSON] / n_rows
    statistic, mean = np.sum(surplus[:_PEARSON] ** 2) / n_rows, np.trace(smooth)
    scale = np.sum(smooth**2) / mean  # Satterthwaite's (1946) approximation.
    tests = {
        "uniformity": (statistic, mean, chdtrc(mean / scale, statistic / scale)),
        "dispersion": (observed[_PEARSON] / expected[_PEARSON], 1.0, test(_CAPPED)[2]),
        "zeros": test(_ZEROS, is_count=True),
        "outliers": test(_OUTLIERS, is_count=True, two_sided=False),
    }
    if len(observed) > _AUTOCORRELATION:
        tests["autocorrelation"] = test(_AUTOCORRELATION)
    return tests


def _gamma_tail(z: float, skew: float) -> float:
    """Return P(Z > z) for a standardised gamma variable, by Wilson and Hilferty's cube root."""
    root = np.cbrt(1 + skew * z / 2)
    return float(ndtr(-3 * z / (1 + root + root**2) - skew / 6))
