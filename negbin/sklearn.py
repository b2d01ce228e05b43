"""Negative binomial regression as a scikit-learn estimator."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import kl_div

from negbin.errors import (
    ConvergenceWarning,
    DataError,
    NegbinError,
    SeparationWarning,
    one_of,
    require,
    warn,
)
from negbin.families import MEAN, Family, NegativeBinomial, Poisson
from negbin.families.nb2 import KnownTheta
from negbin.fitting import Block, MemoryBlocks, Stop, estimate
from negbin.fitting.ridge import RidgeFit, ridge_maximum
from negbin.matrix import Floats, Matrix, slices_of
from negbin.model.options import read_stop
from negbin.parallel import for_each

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, RegressorMixin  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["NegativeBinomialRegressor"]

# Where no maximum exists without a penalty, this one takes the separated means to nearly zero.
_FAINT_ALPHA = 1e-10
# Rows are transposed this many numbers at a time, which stay in cache.
_TRANSPOSED_CELLS = 32_768
_FEWEST_TRANSPOSED = 64
# The intercept takes up any centre, so a rough one will do.
_CENTRED_ROWS = 100
_FLOATS = [np.float64, np.float32]


class NegativeBinomialRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Negative binomial regression with a log link and a ridge penalty.

    It minimises ``-loglik / sum(sample_weight) + alpha / 2 * sum(coef_ ** 2)`` over the
    coefficients and theta. At ``theta=inf`` that is the objective of ``PoissonRegressor``.

    Parameters
    ----------
    alpha : float, default 1.0
        The strength of the penalty, as in scikit-learn. It is not the dispersion.
    theta : float, optional
        Fixes theta in Var(Y) = mu + mu^2 / theta. By default it is estimated.
    fit_intercept : bool, default True
        Whether to add a constant, which has no penalty.
    max_iter : int, default 200
        The most Newton steps to take.
    tol : float, default 1e-6
        Stop once a step would move the linear predictor by less than about this.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : float
    theta_ : float
        Infinite if the counts are no more spread about their means than a Poisson's.
    n_iter_ : int
    n_features_in_ : int
    feature_names_in_ : ndarray
        If `X` had names.

    Examples
    --------
    >>> import negbin as nb
    >>> from negbin.sklearn import NegativeBinomialRegressor
    >>> medpar = nb.datasets.medpar()
    >>> X = medpar[["type2", "type3", "hmo", "white"]]
    >>> round(NegativeBinomialRegressor(alpha=0).fit(X, medpar["los"]).theta_, 4)
    2.2434
    """

    # Under metadata routing, an exposure is wanted wherever one is passed.
    __metadata_request__fit: ClassVar = {"exposure": True}
    __metadata_request__predict: ClassVar = {"exposure": True}
    __metadata_request__score: ClassVar = {"exposure": True}

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        theta: float | None = None,
        fit_intercept: bool = True,
        max_iter: int = Stop.maxiter,
        tol: float = 1e-6,
    ) -> None:
        self.alpha = alpha
        self.theta = theta
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> Self:
        """Fit the model. `X` may be sparse, and may have more columns than rows if alpha > 0.

        `sample_weight` multiplies each row's log-likelihood, and `exposure` its mean.
        """
        if not isinstance(self.alpha, Real) or not 0 <= float(self.alpha) < math.inf:
            raise NegbinError(f"alpha must be a finite number, 0 or more, not {self.alpha!r}")
        intercept = bool(
            one_of("fit_intercept", self.fit_intercept, (True, False, np.True_, np.False_))
        )
        family = _family(self.theta)
        stop = read_stop(self.max_iter, self.tol)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=_FLOATS, y_numeric=True)
        y, weights, exposure = _read_rows(y, sample_weight, exposure)
        matrix, centre = _design(X, weights, intercept=intercept)
        with np.errstate(divide="ignore"):
            offsets = {} if exposure is None else {MEAN: np.log(exposure)[None]}
        rows = Block(y[None], {MEAN: matrix}, offsets, None if weights is None else weights[None])

        params, constants, self.n_iter_, converged = _maximum(
            family, rows, stop, self.alpha, intercept
        )
        if not converged:
            warn(
                f"The fit has not converged after {self.n_iter_} iterations. Raise max_iter or "
                "alpha, or scale the columns.",
                ConvergenceWarning,
            )
        self.coef_: Floats = params[intercept:]
        self.intercept_: float = float(params[0] - centre @ self.coef_) if intercept else 0.0
        self.theta_ = math.exp(constants[0]) if self.theta is None else float(self.theta)
        self._has_exposure: bool = exposure is not None
        return self

    def predict(self, X: Any, exposure: Any = None) -> Floats:
        """Return the mean counts. A fit that had `exposure` needs it here; 1 gives rates."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse=["csr", "csc"], dtype=_FLOATS, reset=False)
        if exposure is None and self._has_exposure:
            raise DataError(
                "the fit had exposure=, so new rows need their own; pass exposure=1 for rates. In "
                "a search or a cross-validation, call "
                "sklearn.set_config(enable_metadata_routing=True) and keep the default scoring. "
                "Before scikit-learn 1.8, also put the search inside any Pipeline, not around it"
            )
        with np.errstate(over="ignore"):
            rates: Floats = np.exp(X @ self.coef_ + self.intercept_)
        return rates if exposure is None else rates * _per_row(exposure, "exposure", len(rates))

    def score(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> float:
        """Return D^2, the share of the Poisson deviance of a constant rate that is explained.

        This is the score of ``PoissonRegressor``. It does not involve theta, so fits with
        different thetas can be compared by it.
        """
        mu = self.predict(X, exposure)
        y, weights, exposure = _read_rows(
            _per_row(y, "y", len(mu)), sample_weight, exposure, fitting=False
        )
        weights = np.ones(len(y)) if weights is None else weights
        exposure = np.ones(len(y)) if exposure is None else exposure
        counted = (weights > 0) & (exposure > 0)
        constant = exposure * (weights @ y) / (weights @ exposure)
        with np.errstate(all="ignore"):
            fitted, null = (
                weights[counted] @ kl_div(y, means)[counted] for means in (mu, constant)
            )
            return float(1 - fitted / null)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.positive_only = True
        return tags


def _family(theta: Any) -> Family:
    """Return no more of the likelihood than bears on the estimates."""
    if theta is None:
        return NegativeBinomial()
    if isinstance(theta, bool) or not isinstance(theta, Real) or not float(theta) > 0:
        raise NegbinError(f"theta must be a positive number, or None to estimate it, not {theta!r}")
    return Poisson() if theta == math.inf else KnownTheta(float(theta))


def _maximum(family: Family, rows: Block, stop: Stop, alpha: float, intercept: bool) -> RidgeFit:
    if alpha == 0:
        if rows.matrices[MEAN].n_columns > rows.n_rows:
            raise DataError(
                f"there are more coefficients than the {rows.n_rows} samples, so the fit needs a "
                "penalty; set alpha above 0"
            )
        found = estimate(family, MemoryBlocks.from_rows(rows), stop)
        if not found.problem.separations:
            constants = np.array(list(found.constants.values()))
            return RidgeFit(found.start[MEAN], constants, found.iterations, found.converged)
        warn(
            "Separation: the model can fit some zero counts exactly, so some coefficients have no "
            f"finite estimate. These are those at alpha={_FAINT_ALPHA:g}; set alpha above 0.",
            SeparationWarning,
        )
    return ridge_maximum(family, rows, stop, alpha or _FAINT_ALPHA, intercept=intercept)


def _design(X: Any, weights: Floats | None, *, intercept: bool) -> tuple[Matrix, Floats]:
    """Return the columns, and what was taken from each to keep them apart from the constant."""
    n_rows, width = X.shape
    if not isinstance(X, np.ndarray):
        is_sparse = np.arange(intercept + width) >= intercept
        sparse = csr_array(X, dtype=np.float64)
        sparse = sparse if sparse.has_canonical_format else sparse.tocoo().tocsr()  # Sums repeats.
        return Matrix(np.ones((int(intercept), n_rows)), sparse, is_sparse), np.zeros(width)
    centre = np.zeros(width)
    if intercept:
        counted = np.arange(n_rows) if weights is None else np.flatnonzero(weights)
        centre = X[counted[:: -(-len(counted) // _CENTRED_ROWS)]].mean(axis=0, dtype=np.float64)
    columns = np.empty((intercept + width, n_rows))
    columns[:intercept] = 1
    length = max(_FEWEST_TRANSPOSED, _TRANSPOSED_CELLS // width)

    def transpose(part: slice) -> None:
        columns[intercept:, part] = (X[part] - centre).T

    for_each(transpose, slices_of(n_rows, length))
    return Matrix(columns), centre


def _read_rows(
    y: Any, sample_weight: Any, exposure: Any, *, fitting: bool = True
) -> tuple[Floats, Floats | None, Floats | None]:
    y = _per_row(y, "y", len(y))
    weights = None if sample_weight is None else _per_row(sample_weight, "sample_weight", len(y))
    exposure = None if exposure is None else _per_row(exposure, "exposure", len(y))
    if weights is not None and not weights.any():
        raise DataError("sample_weight is zero in every row; some weights must be positive")
    counted = y if weights is None else y * weights
    if exposure is not None and (bad := (exposure == 0) & (counted > 0)).any():
        raise DataError(
            f"exposure is 0 in row {bad.argmax()}, where y is not; correct or drop such rows"
        )
    if fitting and not counted.any():
        raise DataError("y is 0 in every row that has weight, so no rate can be estimated")
    return y, weights, exposure


def _per_row(source: Any, name: str, n_rows: int) -> Floats:
    try:
        values = np.asarray(source, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be numbers, one for each row: {error}") from None
    if values.shape not in ((), (n_rows,)):
        raise DataError(
            f"{name} has shape {values.shape}; give one number for each of {n_rows} rows"
        )
    values = np.broadcast_to(values, n_rows)
    if (bad := ~((values >= 0) & (values < np.inf))).any():
        raise DataError(
            f"{name} is {values[bad][0]:g} in row {bad.argmax()}, but it must be finite and not "
            "negative; correct or drop such rows"
        )
    return values
