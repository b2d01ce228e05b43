"""A covariance with its reference distribution, and the Wald tests that follow from the two."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.polynomial import Chebyshev
from scipy.linalg import solve_triangular
from scipy.special import chdtrc, fdtrc, ndtr, ndtri, stdtr, stdtrit

from negbin.errors import DataError, NegbinError
from negbin.matrix import Floats, Mask, compact

# A combination of standardised parameters with less variance than this has none.
_NO_VARIANCE = 1e-12
# A quantile of t takes microseconds. For more than this many, its logarithm is interpolated in
# 1 / df, by a polynomial whose degree gives ten digits. With many degrees of freedom, most of its
# terms are negligible.
_MOST_QUANTILES, _DEGREE, _NEGLIGIBLE_TERM = 1_000, 32, 1e-12


def critical_z(alpha: float) -> float:
    """Return the z that leaves `alpha` in the two tails together."""
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise NegbinError(f"alpha must be between 0 and 1, such as 0.05, not {alpha!r}")
    return float(-ndtri(alpha / 2))


def critical_t(alpha: float, df: Floats | float) -> Any:
    """Return the t that leaves `alpha` in the two tails together, for each of `df`."""
    z = critical_z(alpha)
    if np.all(df == math.inf):
        return z
    if np.size(df) > _MOST_QUANTILES and (fewest := np.fmin.reduce(df, None)) >= 1:
        span = 0, 1 / min(fewest, _MOST_QUANTILES)
        curve = Chebyshev.interpolate(lambda x: np.log(-stdtrit(1 / x, alpha / 2)), _DEGREE, span)
        return np.exp(curve.trim(_NEGLIGIBLE_TERM)(1 / df))
    return np.where(df == math.inf, z, -stdtrit(df, alpha / 2))[()]


def two_sided_pvalues(statistics: Floats, df: Floats | float) -> Floats:
    """Return the chance of a t that is further from zero than each statistic."""
    tail = ndtr(-abs(statistics)) if np.all(df == math.inf) else stdtr(df, -abs(statistics))
    return np.asarray(2 * tail)


def upper_pvalue(statistic: float, df: float, df_denom: float = math.inf) -> float:
    """Return the upper tail of F, or of chi-squared if `df_denom` is infinite.

    It is NaN where nothing was tested.
    """
    if not df > 0:
        return math.nan
    statistic = max(statistic, 0.0)
    return float(chdtrc(df, statistic) if df_denom == math.inf else fdtrc(df, df_denom, statistic))


def boundary_pvalue(
    statistic: float, df: int = 1, df_denom: float = math.inf, *, n_edges: int = 1
) -> float:
    """Return the p-value of a likelihood ratio when some of `df` parameters are at their edges.

    Half the time each of those estimates would lie past its edge, and then adds nothing (Self and
    Liang, 1987). For several edges that takes the estimates as independent.
    """
    tails = (
        upper_pvalue(statistic, df - lost, df_denom) if df > lost else float(statistic <= 0)
        for lost in range(n_edges + 1)
    )
    return float(sum(math.comb(n_edges, k) * tail for k, tail in enumerate(tails)) / 2**n_edges)


def variances(gradients: Floats, covariance: Floats) -> Floats:
    """Return the variance of each function of the parameters, whose gradients are these rows."""
    return np.asarray(np.einsum("ij,ij->i", compact(gradients) @ covariance, gradients))


def errors_from(squares: Floats) -> Floats:
    """Return standard errors; NaN for a negative variance, as two-way clustering can give."""
    return np.asarray(np.sqrt(np.where(squares >= 0, squares, np.nan)))


def conditioned(covariance: Floats, known: slice | Mask) -> Floats:
    """Return what is left of a covariance once some of its variables are known."""
    sds = np.sqrt(abs(covariance.diagonal()[known]))
    sds = np.where(sds > 0, sds, np.inf)
    cross = covariance[known] / sds[:, None]
    inverse = np.linalg.pinv(np.nan_to_num(cross[:, known] / sds), hermitian=True)
    return np.asarray(covariance - cross.T @ inverse @ cross)


class Wald(NamedTuple):
    """Estimates with their standard errors, and the values that they are tested against.

    `df` holds the degrees of freedom of each t. It is infinite for a normal z, and NaN where no
    test exists.
    """

    values: Floats
    errors: Floats
    null: Floats | float = 0.0
    df: Floats | float = math.inf

    @property
    def statistics(self) -> Floats:
        """The distances from `null` in standard errors; NaN for a value that has no test."""
        has_test = (self.errors > 0) & (self.df > 0)
        return np.asarray((self.values - self.null) / np.where(has_test, self.errors, np.nan))

    @property
    def pvalues(self) -> Floats:
        """The two-sided p-value of each statistic."""
        return two_sided_pvalues(self.statistics, self.df)

    def limits(self, alpha: float) -> Floats:
        """Return the intervals, with a row for each value."""
        margin = critical_t(alpha, self.df) * self.errors
        return np.column_stack([self.values - margin, self.values + margin])

    def table(self, alpha: float) -> Floats:
        """Return a row for each value: itself, its error, statistic, p-value and limits."""
        columns = self.values, self.errors, self.statistics, self.pvalues, self.limits(alpha)
        return np.column_stack(columns)


@dataclass(frozen=True, repr=False)
class TestResult:
    """A test of one hypothesis.

    Attributes
    ----------
    title : str
        What was tested, and how.
    statistic : float
        The test statistic: F if `df_denom` is finite, and otherwise chi-squared or z.
    df : int or None
        Its degrees of freedom; None for a normal z.
    pvalue : float
        The probability, under the hypothesis, of a statistic at least as extreme.
    df_denom : float
        The denominator degrees of freedom of F. It is NaN where no test exists.
    """

    __test__: ClassVar[bool] = False  # Its name would make pytest collect it.

    title: str
    statistic: float
    df: float | None
    pvalue: float
    df_denom: float = field(default=math.inf, kw_only=True)
    _is_f: bool = field(default=False, kw_only=True)

    @property
    def df_num(self) -> float | None:
        """`df`, as statsmodels calls it in an F test."""
        return self.df

    @property
    def fvalue(self) -> float:
        """The statistic on the scale of F."""
        is_f = self._is_f or self.df_denom < math.inf
        return self.statistic if is_f else self.statistic / (self.df or math.nan)

    def as_f(self) -> TestResult:
        """Return the same test with F as its statistic."""
        return replace(self, statistic=self.fvalue, _is_f=True)

    def __repr__(self) -> str:
        if math.isnan(self.df_denom):
            return (
                f"{self.title}\nNo test exists: this hypothesis rests on too few clusters or rows."
            )
        name = "z" if self.df is None else f"chi2({self.df})"
        if self._is_f or self.df_denom < math.inf:
            name = f"F({self.df}, {round(self.df_denom, 2):.10g})"
        pvalue = "< 1e-300" if self.pvalue < 1e-300 else f"= {self.pvalue:.3g}"  # It underflows.
        return f"{self.title}\n{name} = {self.statistic:.5g}, p {pvalue}"


def no_test(df: float, title: str = "") -> TestResult:
    """Return the result for a hypothesis that the data cannot test."""
    return TestResult(title, math.nan, df, math.nan, df_denom=math.nan)


class Reference(Protocol):
    """Degrees of freedom that depend on what is tested. Gradients have shape (k, parameters)."""

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        """Return the degrees of freedom of each function's variance, as `Covariance.df` does."""

    def joint_df(self, gradients: Floats) -> float:
        """Return those of the Wishart distribution that their covariance is taken to follow."""


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of an estimate's working parameters, with its degrees of freedom.

    Attributes
    ----------
    matrix
        It is zero for what is held fixed.
    description
        What a summary calls it.
    reference
        Its degrees of freedom: one number, which is infinite for z tests, or a `Reference`.
    is_scaled
        Whether it is a known function of a few estimated scales. A joint test is then an ordinary
        F test, and otherwise Hotelling's.
    notes
        Sentences for the foot of a summary.
    """

    matrix: Floats
    description: str
    reference: Reference | float = math.inf
    is_scaled: bool = False
    notes: tuple[str, ...] = ()

    @property
    def fixed_df(self) -> float | None:
        """The degrees of freedom, if they are the same for every function of the parameters."""
        return self.reference if isinstance(self.reference, float | int) else None

    def df(self, gradients: Floats, errors: Floats | None = None) -> Floats:
        """Return the degrees of freedom for each row of `gradients`; NaN where no test exists.

        Predictions give their standard `errors` too, which include those of any group effects.
        """
        if isinstance(self.reference, float | int):
            return np.full(len(gradients), float(self.reference))
        return self.reference.df(gradients, errors)

    def joint_test(self, effects: Floats, gradients: Floats, title: str = "") -> TestResult:
        """Test that functions with independent gradients are all zero."""
        count, df = len(effects), self.reference
        df = df if isinstance(df, float | int) else df.joint_df(gradients)
        df_denom = df if self.is_scaled else df - count + 1
        if not df_denom > 0:
            return no_test(count, title)
        statistic = _wald_statistic(effects, gradients, self.matrix)
        if df < math.inf:
            statistic *= df_denom / (df * count)
        pvalue = upper_pvalue(statistic, count, df_denom)
        return TestResult(title, statistic, count, pvalue, df_denom=float(df_denom))


def _wald_statistic(effects: Floats, gradients: Floats, covariance: Floats) -> float:
    """Return e'(G V G')^-1 e for effects e, whose gradients G in the parameters are independent.

    G V G' itself is never formed, since it squares the condition of nearly collinear columns.
    """
    spread = np.sqrt(abs(covariance.diagonal()))
    units = np.where(spread > 0, spread, 1)
    directions, triangle = np.linalg.qr((gradients * spread).T)
    correlation = directions.T @ (covariance / np.outer(units, units)) @ directions
    if not np.isfinite(correlation).all():
        return math.nan
    values, axes = np.linalg.eigh(correlation)
    if len(values) < len(effects) or values[0] < _NO_VARIANCE or not triangle.diagonal().all():
        raise DataError(
            f"the covariance of these {len(effects)} constraints is not positive definite, as "
            "when there are too few clusters or replicates; test fewer at once"
        )
    standardised = axes.T @ solve_triangular(triangle, effects, trans="T")
    return float(standardised @ (standardised / values))
