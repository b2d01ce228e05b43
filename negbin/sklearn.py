"""Negative binomial regression as a scikit-learn estimator."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from copy import copy
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import kl_div

from negbin.errors import (
    ConvergenceWarning,
    DataError,
    NegbinError,
    SeparationWarning,
    flag,
    require,
    unknown_name,
    warn,
    whole_number,
)
from negbin.families import DISPERSION, MEAN, NegativeBinomial, Poisson
from negbin.families.nb2 import KnownTheta
from negbin.fitting import Block, MemoryBlocks, Stop, estimate
from negbin.fitting.elastic_net import ElasticNet, PenalisedFit
from negbin.matrix import Floats, Matrix, slices_of
from negbin.model.options import read_stop
from negbin.parallel import for_each

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, RegressorMixin  # noqa: E402
from sklearn.feature_selection import SequentialFeatureSelector  # noqa: E402
from sklearn.pipeline import Pipeline  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["NegativeBinomialRegressor", "RegularizationPath", "log_likelihood_scorer"]

# Where no maximum exists without a penalty, this one takes the separated means to nearly zero.
_FAINT_ALPHA = 1e-10
# Rows are transposed this many numbers at a time, which stay in cache.
_TRANSPOSED_CELLS = 32_768
_FEWEST_TRANSPOSED = 64
# The intercept takes up any centre, so a rough one will do.
_CENTRED_ROWS = 100
_FLOATS = [np.float64, np.float32]
# A path of wide data ends sooner, before the model has as many columns as rows.
_PATH_END, _WIDE_PATH_END = 1e-3, 1e-2
# A path begins this far above the first knot, so that its first coefficients are exactly zero.
_PAST_ROUNDING = 1.0001


class RegularizationPath(NamedTuple):
    """The fits at a sequence of penalties, from the strongest to the weakest.

    Attributes
    ----------
    alphas, intercepts, thetas : ndarray of shape (n_alphas,)
    coefs : ndarray of shape (n_alphas, n_features)
    """

    alphas: Floats
    coefs: Floats
    intercepts: Floats
    thetas: Floats


class NegativeBinomialRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Negative binomial regression with a log link and a ridge, lasso or elastic net penalty.

    It minimises, over the coefficients and theta::

        -loglik / sum(sample_weight)
        + alpha * l1_ratio * sum(abs(coef_))
        + alpha * (1 - l1_ratio) / 2 * sum(coef_ ** 2)

    At ``theta=inf`` and ``l1_ratio=0`` that is the objective of ``PoissonRegressor``.

    Parameters
    ----------
    alpha : float, default 1.0
        The strength of the penalty, as in scikit-learn. It is not the dispersion.
    l1_ratio : float, default 0.0
        The lasso's share of the penalty: 0 is the ridge, and 1 is the lasso. Above 0, some
        coefficients may be exactly zero.
    theta : float, optional
        Fixes theta in Var(Y) = mu + mu^2 / theta. By default it is estimated.
    exposure_column : str or int, optional
        The name or position of the column of `X` that holds the exposure. It multiplies the mean,
        and is not a predictor. Under ``RFE`` and ``RFECV`` it must be 0 or -1. A position is
        refused where a selector of features may put another column in its place.
    fit_intercept : bool, default True
        Whether to add a constant, which has no penalty.
    max_iter : int, default 200
        The most Newton steps to take.
    tol : float, default 1e-6
        Stop once a step would move the linear predictor by less than about this.
    warm_start : bool, default False
        Whether to start from the last fit's estimates.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        An exposure column is no predictor, so its entry is masked.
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
    >>> NegativeBinomialRegressor(alpha=0.03, l1_ratio=1).fit(X, medpar["los"]).coef_.round(2)
    array([0.1 , 0.46, 0.  , 0.  ])
    """

    _coef: Floats
    intercept_: float
    theta_: float

    # Under metadata routing, an exposure is wanted wherever one is passed.
    __metadata_request__fit: ClassVar = {"exposure": True}
    __metadata_request__predict: ClassVar = {"exposure": True}
    __metadata_request__score: ClassVar = {"exposure": True}

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        theta: float | None = None,
        exposure_column: str | int | None = None,
        fit_intercept: bool = True,
        max_iter: int = Stop.maxiter,
        tol: float = 1e-6,
        warm_start: bool = False,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.theta = theta
        self.exposure_column = exposure_column
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> Self:
        """Fit the model. `X` may be sparse, and may have more columns than rows if alpha > 0.

        `sample_weight` multiplies each row's log-likelihood, and `exposure` its mean.
        """
        alpha = _number("alpha", self.alpha)
        is_warm = flag("warm_start", self.warm_start) and hasattr(self, "_coef")
        data = self._training_data(X, y, sample_weight, exposure)
        given = data.start_from(self._coef, self.intercept_) if is_warm else None
        found = data.problem().path([alpha], given)[0] if alpha else data.unpenalised_fit()
        self._coef, self.intercept_, self.theta_ = data.estimates(found, alpha)
        self.n_iter_ = found.iterations
        self._exposure_at: int | None = data.exposure_at
        self._has_exposure: bool = MEAN in data.rows.offsets
        return self

    @property
    def coef_(self) -> Floats:
        """The coefficients, in a masked array if one of the columns is the exposure."""
        check_is_fitted(self)
        if self._exposure_at is None:
            return self._coef
        # RFE reads beneath the mask and drops the smallest. It keeps the largest, so a first or
        # last column stays in its place. Any other would move, and RFE refuses a NaN.
        stays = self.exposure_column in (0, -1)
        beneath = 1 + 2 * abs(self._coef).max() if stays else np.nan
        is_exposure = np.arange(len(self._coef)) == self._exposure_at
        return np.ma.array(np.where(is_exposure, beneath, self._coef), mask=is_exposure)

    def path(
        self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None, *, alphas: Any = 100
    ) -> RegularizationPath:
        """Fit at many penalties, each from the fit before. The estimator itself is not changed.

        `alphas` lists the penalties, or gives their number. A number of them fall in equal ratios
        from the least alpha that makes every coefficient zero to a thousandth of it, or to a
        hundredth if `X` has more columns than rows.
        """
        data = copy(self)._training_data(X, y, sample_weight, exposure)
        problem = data.problem()
        alphas = _read_alphas(alphas, problem)
        fits = map(data.estimates, problem.path(alphas), alphas)
        return RegularizationPath(alphas, *map(np.array, zip(*fits, strict=True)))

    def predict(self, X: Any, exposure: Any = None) -> Floats:
        """Return the mean counts.

        `exposure` takes the place of any exposure column, so ``exposure=1`` gives rates. A fit
        that was given `exposure` needs it here.
        """
        rates, exposure = self._rates(X, exposure)
        return np.asarray(rates * exposure)

    def score(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> float:
        """Return D^2, the share of the Poisson deviance of a constant rate that is explained.

        This is the score of ``PoissonRegressor``. It does not involve theta, so fits with
        different thetas can be compared by it.
        """
        rates, exposure = self._rates(X, exposure)
        mu = rates * exposure
        y, weights, exposure = _read_rows(
            _per_row(y, "y", len(mu)), sample_weight, exposure, fitting=False
        )
        weights = np.ones(len(y)) if weights is None else weights
        counted = (weights > 0) & (exposure > 0)
        constant = exposure * (weights @ y) / (weights @ exposure)
        with np.errstate(all="ignore"):
            fitted, null = (
                weights[counted] @ kl_div(y, means)[counted] for means in (mu, constant)
            )
            return float(1 - fitted / null)

    def __sklearn_clone__(self) -> Any:
        # A search may fit its clones in other processes, where its callers cannot be seen.
        _check_exposure_stays(self)
        return super().__sklearn_clone__()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.positive_only = True
        return tags

    def _training_data(self, X: Any, y: Any, sample_weight: Any, exposure: Any) -> _TrainingData:
        l1_ratio, family = _number("l1_ratio", self.l1_ratio, most=1), _family(self.theta)
        intercept = flag("fit_intercept", self.fit_intercept)
        stop = read_stop(self.max_iter, self.tol)
        X, y = validate_data(
            self, X, y, accept_sparse=["csr", "csc"], dtype=_FLOATS, y_numeric=True
        )
        at = _position(self.exposure_column, getattr(self, "feature_names_in_", None), X.shape[1])
        if at is not None:
            _check_exposure_stays(self)
            if exposure is not None:
                raise NegbinError("the exposure is given twice; drop exposure= or exposure_column=")
            exposure, X = _exposure_in(X, at), X[:, np.delete(np.arange(X.shape[1]), at)]
        y, weights, exposure = _read_rows(y, sample_weight, exposure)
        matrix, centre = _design(X, weights, intercept=intercept)
        with np.errstate(divide="ignore"):
            offsets = {} if exposure is None else {MEAN: np.log(exposure)[None]}
        rows = Block(y[None], {MEAN: matrix}, offsets, None if weights is None else weights[None])
        return _TrainingData(family, rows, stop, l1_ratio, intercept, centre, at)

    def _rates(self, X: Any, exposure: Any) -> tuple[Floats, Floats]:
        """Return each row's mean for a unit of exposure, and its exposure."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse=["csr", "csc"], dtype=_FLOATS, reset=False)
        if exposure is None and self._exposure_at is not None:
            exposure = _exposure_in(X, self._exposure_at)
        if exposure is None and self._has_exposure:
            raise DataError(
                "the fit had exposure=, so new rows need their own; pass exposure=1 for rates. For "
                "a search or a cross-validation, put the exposure in X and set exposure_column="
            )
        with np.errstate(over="ignore"):
            rates = np.exp(X @ self._coef + self.intercept_)
        return rates, _per_row(1 if exposure is None else exposure, "exposure", len(rates))


def log_likelihood_scorer(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Return the mean log-likelihood of held-out rows, at the fitted means and the fitted theta.

    Pass it as ``scoring=``. Unlike the default score it judges the whole distribution, so it
    counts against a model that is too sure of its means. `estimator` is a fitted
    `NegativeBinomialRegressor`, or a pipeline, search or ``RFE`` that ends in one.

    Examples
    --------
    >>> import negbin as nb
    >>> from negbin.sklearn import NegativeBinomialRegressor, log_likelihood_scorer
    >>> medpar = nb.datasets.medpar()
    >>> X, y = medpar[["type2", "type3", "hmo", "white"]], medpar["los"]
    >>> model = NegativeBinomialRegressor(alpha=0).fit(X, y)
    >>> round(log_likelihood_scorer(model, X, y) * len(y), 2)
    -4797.48
    """
    mu, theta = estimator.predict(X), _final_regressor(estimator).theta_
    y, weights, _ = _read_rows(_per_row(y, "y", len(mu)), sample_weight, None, fitting=False)
    weights = np.ones(len(y)) if weights is None else weights
    counted = weights > 0
    with np.errstate(all="ignore"):
        eta = {MEAN: np.log(mu[counted]), DISPERSION: np.log([theta])}
        loglik = NegativeBinomial().terms(y[counted], eta).value
    return float(np.average(loglik, weights=weights[counted]))


def _final_regressor(estimator: Any) -> NegativeBinomialRegressor:
    if isinstance(estimator, NegativeBinomialRegressor):
        return estimator
    if isinstance(estimator, Pipeline):
        return _final_regressor(estimator[-1])
    for name in ("best_estimator_", "estimator_"):
        if hasattr(estimator, name):
            return _final_regressor(getattr(estimator, name))
    raise NegbinError(
        f"the log-likelihood needs the theta of a NegativeBinomialRegressor, which "
        f"{type(estimator).__name__} lacks; compare such models by 'neg_mean_poisson_deviance'"
    )


class _TrainingData(NamedTuple):
    """Checked rows and settings. The columns lack any exposure, and have lost their `centre`."""

    family: NegativeBinomial | Poisson
    rows: Block
    stop: Stop
    l1_ratio: float
    intercept: bool
    centre: Floats
    exposure_at: int | None

    def problem(self) -> ElasticNet:
        return ElasticNet.from_rows(
            self.family, self.rows, self.stop, self.l1_ratio, intercept=self.intercept
        )

    def unpenalised_fit(self) -> PenalisedFit:
        if self.rows.matrices[MEAN].n_columns > self.rows.n_rows:
            raise DataError(
                f"there are more coefficients than the {self.rows.n_rows} samples, so the fit "
                "needs a penalty; set alpha above 0"
            )
        found = estimate(self.family, MemoryBlocks.from_rows(self.rows), self.stop)
        if not found.problem.separations:
            constants = np.array(list(found.constants.values()))
            return PenalisedFit(found.start[MEAN], constants, found.iterations, found.converged)
        warn(
            "Separation: the model can fit some zero counts exactly, so some coefficients have no "
            f"finite estimate. These are those at alpha={_FAINT_ALPHA:g}; set alpha above 0.",
            SeparationWarning,
        )
        return self._replace(l1_ratio=0.0).problem().path([_FAINT_ALPHA])[0]

    def estimates(self, found: PenalisedFit, alpha: float) -> tuple[Floats, float, float]:
        """Return the coefficients of the user's columns, the intercept and theta."""
        if not found.converged:
            warn(
                f"The fit at alpha={alpha:g} has not converged after {found.iterations} "
                "iterations. Raise max_iter or alpha, or scale the columns.",
                ConvergenceWarning,
            )
        coef = found.coefficients[self.intercept :]
        intercept = float(found.coefficients[0] - self.centre @ coef) if self.intercept else 0.0
        if self.exposure_at is not None:
            coef = np.insert(coef, self.exposure_at, 0)
        theta = math.exp(found.constants[0]) if self.family.estimates_theta else self.family.theta
        return coef, intercept, float(theta)

    def start_from(self, coef: Floats, intercept: float) -> Mapping[str, Floats] | None:
        """Undo `estimates`. A fit to another number of columns gives no start."""
        if len(coef) != len(self.centre) + (self.exposure_at is not None):
            return None
        coef = coef if self.exposure_at is None else np.delete(coef, self.exposure_at)
        # Theta starts afresh, since the Poisson limit may be a peak that a cold start would miss.
        return {MEAN: np.r_[[intercept + self.centre @ coef][: self.intercept], coef]}


def _number(name: str, value: Any, most: float = math.inf) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most):
        allowed = "a finite number, 0 or more" if most == math.inf else f"from 0 to {most}"
        raise NegbinError(f"{name} must be {allowed}, not {value!r}")
    return float(value)


def _family(theta: Any) -> NegativeBinomial | Poisson:
    """Return the family. With theta given, it skips the terms that are then constant."""
    if theta is None:
        return NegativeBinomial()
    if isinstance(theta, bool) or not isinstance(theta, Real) or not float(theta) > 0:
        raise NegbinError(f"theta must be a positive number, or None to estimate it, not {theta!r}")
    return Poisson() if theta == math.inf else KnownTheta(float(theta))


def _read_alphas(alphas: Any, problem: ElasticNet) -> Floats:
    if np.ndim(alphas):
        listed = sorted((_number("each of alphas", alpha) for alpha in alphas), reverse=True)
        if not listed or not listed[-1]:
            raise NegbinError("alphas must list penalties above 0; for none, fit with alpha=0")
        return np.array(listed)
    count = whole_number("alphas", alphas, 1)
    if not problem.l1_ratio:
        raise NegbinError("no ridge makes the coefficients zero; list alphas=, or set l1_ratio > 0")
    if not (largest := problem.largest_score() / problem.l1_ratio):
        raise DataError("every coefficient is zero at any alpha; check that the columns vary")
    is_wide = problem.layout.beta.stop > problem.stop.n_rows
    return (
        _PAST_ROUNDING * largest * np.geomspace(1, _WIDE_PATH_END if is_wide else _PATH_END, count)
    )


def _position(column: Any, names: Any, width: int) -> int | None:
    """Find the exposure among the columns of X."""
    if column is None:
        return None
    if isinstance(column, str):
        if names is None:
            raise DataError(
                f"exposure_column={column!r} is a name, but X has no column names. Give a "
                "position, or in a Pipeline keep the names with set_output(transform='pandas'). "
                "RFE and RFECV need the exposure first or last in X, as position 0 or -1"
            )
        if column not in names:
            raise unknown_name("column", column, list(names))
        return list(names).index(column)
    if not isinstance(column, Integral) or isinstance(column, bool):
        raise NegbinError(f"exposure_column must be a column's name or position, not {column!r}")
    if not -width <= int(column) < width:
        raise DataError(f"exposure_column={column} is out of range, since X has {width} columns")
    return int(column) % width


def _check_exposure_stays(regressor: NegativeBinomialRegressor) -> None:
    """Refuse a position of the exposure that a selector of features hands to another column.

    Selectors pass on bare arrays, and scikit-learn does not tell an estimator which columns it got.
    So the only evidence is among the callers.
    """
    at, frame, being_fitted = regressor.exposure_column, inspect.currentframe(), []
    while isinstance(at, int | np.integer) and frame and (frame := frame.f_back):
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "fit" else None
        being_fitted.append(caller)
        if isinstance(caller, SequentialFeatureSelector) and _holds(caller, regressor):
            raise NegbinError(
                "SequentialFeatureSelector tries sets of columns without the exposure, in which "
                f"exposure_column={at} is another column. Use RFECV or the lasso, or take the "
                "exposure out of X and route exposure= to the selector's fit"
            )
        if isinstance(caller, Pipeline) and _holds(caller[-1], regressor):
            for name, step in caller.steps[:-1]:
                if step not in being_fitted and _moves_column(step, int(at)):
                    raise NegbinError(
                        f"after the step {name!r} has dropped columns, exposure_column={at} is "
                        "another column. Let the exposure pass around that step, in a "
                        "ColumnTransformer"
                    )


def _holds(estimator: Any, regressor: NegativeBinomialRegressor) -> bool:
    parts = estimator.get_params().values() if isinstance(estimator, BaseEstimator) else ()
    return any(part is regressor for part in (estimator, *parts))


def _moves_column(step: Any, at: int) -> bool:
    try:
        kept = np.asarray(step.get_support())  # It may be masked, like `coef_`.
    except AttributeError:  # It is no selector, or one that is yet to be fitted.
        return False
    return not (kept[at:] if at < 0 else kept[: at + 1]).all()


def _exposure_in(X: Any, at: int) -> Floats:
    column = X[:, at] if isinstance(X, np.ndarray) else X[:, [at]].toarray()[:, 0]
    if (column < 0).any():
        raise DataError(
            f"the exposure column is {column.min():g} in row {column.argmin()}, but it cannot be "
            "negative. In a Pipeline, let it pass through any scaler unchanged"
        )
    return np.asarray(column, dtype=np.float64)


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
    length = max(_FEWEST_TRANSPOSED, _TRANSPOSED_CELLS // (width + 1))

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
