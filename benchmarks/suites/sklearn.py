"""The scikit-learn estimator, from arrays to coefficients.

No peer estimates theta under a penalty. So theta is estimated without one, and the penalty is
timed at a fixed theta (glum, glmnet) and at the Poisson limit (those and ``PoissonRegressor``).
Contenders must agree on the size of the coefficient vector. Peers run each of their solvers.

The insurance and housing cases have the shapes of glum's own benchmarks, with simulated data.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.case import Case, Python, R

# The default of the peers, 1e-4, stops them short of three digits.
_PEER_TOL = 1e-6
_THETA = 2.0
# glmnet's default, 1e-7, is a change in the deviance, and can stop it short of three digits too.
_GLMNET_TOL = 1e-9
_PATH_LENGTH = 50
_POLICIES, _HOUSES = 678_000, 21_600
_FACTORS = (6, 6, 3, 7, 11, 2, 22)


def arrays(rows: int, columns: int) -> dict[str, Any]:
    """Counts, and columns of unit variance that correlate as measurements do."""
    rng = np.random.default_rng(0)
    X = np.sqrt(0.7) * rng.normal(size=(rows, columns)) + np.sqrt(0.3) * rng.normal(size=(rows, 1))
    mu = np.exp(1 + X @ rng.normal(0, 0.6 / np.sqrt(columns), columns))
    return {"X": X, "y": rng.negative_binomial(_THETA, _THETA / (_THETA + mu)).astype(float)}


def few_effects(rows: int, columns: int, density: float = 1.0) -> dict[str, Any]:
    """Counts that few columns bear on, and a path of penalties. Sparse columns are 0 or 1."""
    rng, beta = np.random.default_rng(0), np.zeros(columns)
    if density < 1:
        ones = sparse.random_array((rows, columns), density=density, random_state=rng)
        data = {"i": ones.row, "j": ones.col}
        beta[: columns // 10] = rng.normal(0, 0.5, columns // 10)
    else:
        data = arrays(rows, columns)
        beta[:10] = rng.normal(0, 0.2, 10)
    X = _columns(data)
    y = rng.negative_binomial(_THETA, _THETA / (_THETA + np.exp(1 + X @ beta))).astype(float)
    largest = abs((y - y.mean()) / (1 + y.mean() / _THETA) @ X).max() / rows
    alphas = largest * np.geomspace(1, 0.05 if columns > rows else 0.01, _PATH_LENGTH)
    return data | {"y": y, "alphas": alphas, "alpha": alphas[[2 * _PATH_LENGTH // 3]]}


def policies(*interactions: tuple[int, int]) -> dict[str, Any]:
    """Rare claims, and the dummies of some unbalanced rating factors and of their interactions."""
    rng = np.random.default_rng(0)
    codes = [rng.choice(k, _POLICIES, p=rng.dirichlet(np.full(k, 3))) for k in _FACTORS]
    effects = sum(rng.normal(0, 0.2, k)[c] for k, c in zip(_FACTORS, codes, strict=True))
    codes += [codes[a] * _FACTORS[b] + codes[b] for a, b in interactions]
    firsts = np.cumsum([0, *(c.max() + 1 for c in codes[:-1])])
    return {
        "i": np.tile(np.arange(_POLICIES), len(codes)),
        "j": (np.array(codes) + firsts[:, None]).ravel(),
        "y": rng.negative_binomial(_THETA, _THETA / (_THETA + np.exp(effects - 2))).astype(float),
        "alpha": np.array([1e-4]),
    }


def houses() -> dict[str, Any]:
    """A few dense measurements."""
    return arrays(_HOUSES, 10) | {"alpha": np.array([1e-3])}


def _columns(data: dict[str, Any]) -> Any:
    if "X" in data:
        return data["X"]
    at = data["i"].astype(np.int32), data["j"].astype(np.int32)
    return sparse.csc_matrix((np.ones(len(at[0])), at))


def _factors(data: dict[str, Any]) -> pd.DataFrame:
    """The dummies of `policies` as categorical columns, on which glum is at its fastest."""
    return pd.DataFrame(data["j"].reshape(-1, _POLICIES).T).rename(columns=str).astype("category")


def _estimator(module: str, name: str, **settings: Any) -> Python:
    def prepare(data: dict[str, Any]) -> Callable[[], Any]:
        estimator = getattr(import_module(module), name)
        return lambda: estimator(**settings).fit(data["X"], data["y"])

    return Python(lambda fit: fit(), lambda fit: float(np.linalg.norm(fit.coef_)), prepare)


_ours = partial(_estimator, "negbin.sklearn", "NegativeBinomialRegressor")


def _glum(family: str, alpha: float, *solvers: str) -> dict[str, Python | R]:
    glum = partial(_estimator, "glum", "GeneralizedLinearRegressor", gradient_tol=_PEER_TOL)
    settings = {"family": family, "alpha": alpha, "l1_ratio": 0, "max_iter": 1000}
    return {f"glum-{solver}": glum(solver=solver, **settings) for solver in solvers}


def _poisson(alpha: float, *solvers: str) -> dict[str, Python | R]:
    poisson = partial(_estimator, "sklearn.linear_model", "PoissonRegressor", tol=_PEER_TOL)
    return {f"sklearn-{s}": poisson(solver=s, alpha=alpha, max_iter=1000) for s in solvers}


def _ridge(size: str, shape: tuple[int, int], alpha: float) -> list[Case]:
    is_wide = shape[1] > shape[0]  # Solvers that form X'WX are then far behind.
    glum = ("lbfgs",) if is_wide else ("lbfgs", "irls-ls")
    poisson = ("lbfgs",) if is_wide else ("lbfgs", "newton-cholesky")
    case = partial(Case, data=partial(arrays, *shape), design=shape, tolerance=1e-3)
    return [
        case(
            f"ridge-{size}",
            ours=_ours(alpha=alpha, theta=_THETA),
            peers=_glum(f"negative.binomial ({1 / _THETA})", alpha, *glum),
        ),
        case(
            f"ridge-poisson-{size}",
            ours=_ours(alpha=alpha, theta=math.inf),
            peers=_glum("poisson", alpha, *glum) | _poisson(alpha, *poisson),
        ),
    ]


def _unpenalised(size: str, shape: tuple[int, int]) -> Case:
    fastglm = R("fastglm", "fastglm_nb(x, d$y)", "sqrt(sum(coef(fit)[-1]^2))", "x <- cbind(1, d$X)")
    data = partial(arrays, *shape)
    return Case(f"sklearn-{size}", data, _ours(alpha=0), {"fastglm": fastglm}, shape, 1e-3)


def _net(
    name: str,
    data: Callable[[], dict[str, Any]],
    *,
    penalties: str = "alpha",
    l1_ratio: float = 1.0,
    theta: float = _THETA,
    forms: tuple[Callable[[dict[str, Any]], Any], ...] = (_columns,),
) -> Case:
    """An elastic net at the `penalties` that the data list. glum gets X in each of `forms`."""
    is_poisson = theta == math.inf

    def ours(data: dict[str, Any]) -> Callable[[], Any]:
        regressor = import_module("negbin.sklearn").NegativeBinomialRegressor
        alphas, X = data[penalties], _columns(data)
        model = regressor(alpha=alphas[0], l1_ratio=l1_ratio, theta=theta)
        if len(alphas) == 1:
            return lambda: model.fit(X, data["y"]).coef_
        return lambda: model.path(X, data["y"], alphas=alphas).coefs[-1]

    def glum(form: Callable[[dict[str, Any]], Any], data: dict[str, Any]) -> Callable[[], Any]:
        alphas, X = data[penalties].tolist(), form(data)
        model = import_module("glum").GeneralizedLinearRegressor(
            family="poisson" if is_poisson else f"negative.binomial ({1 / theta})",
            alpha=alphas if len(alphas) > 1 else alphas[0],
            alpha_search=len(alphas) > 1,
            l1_ratio=l1_ratio,
            gradient_tol=10 * _PEER_TOL,
        )
        return lambda: model.fit(X, data["y"]).coef_

    # Among aliased dummies the lasso's coefficients are not unique, but their total size is.
    timed = partial(Python, lambda fit: fit(), lambda coef: abs(coef).sum())
    peers: dict[str, Python | R] = {
        "glum" if form is _columns else "glum-categorical": timed(partial(glum, form))
        for form in forms
    }
    family = "'poisson'" if is_poisson else f"MASS::negative.binomial({theta})"
    peers["glmnet"] = R(
        "glmnet",
        f"glmnet(x, d$y, {family}, alpha = {l1_ratio}, lambda = d${penalties}, "
        f"standardize = FALSE, thresh = {_GLMNET_TOL})",
        "sum(abs(fit$beta[, ncol(fit$beta)]))",
        "x <- if (is.null(d$X)) Matrix::sparseMatrix(d$i + 1, d$j + 1, x = 1) else d$X",
    )
    return Case(name, data, timed(ours), peers, tolerance=1e-3)


_LASSO_DATA = {
    "small": partial(few_effects, 1_000, 10),
    "tall": partial(few_effects, 100_000, 100),
    "wide": partial(few_effects, 500, 5_000),
    "sparse": partial(few_effects, 50_000, 5_000, 0.002),
}
_POLICY_DATA = {
    "narrow": partial(policies),
    "wide": partial(policies, (0, 1), (1, 4), (3, 4), (0, 6)),
}
_SHAPES = {"small": (1_000, 10), "large": (300_000, 30)}
CASES = [
    *(_unpenalised(size, shape) for size, shape in _SHAPES.items()),
    *(case for size, shape in _SHAPES.items() for case in _ridge(size, shape, alpha=0.01)),
    *_ridge("wide", (500, 5_000), alpha=1.0),
    *(_net(f"lasso-{size}", data) for size, data in _LASSO_DATA.items()),
    *(_net(f"lasso-path-{size}", data, penalties="alphas") for size, data in _LASSO_DATA.items()),
    *(
        _net(f"lasso-path-poisson-{size}", data, penalties="alphas", theta=math.inf)
        for size, data in _LASSO_DATA.items()
    ),
    *(
        _net(f"insurance-{size}-{penalty}", data, l1_ratio=ratio, forms=(_columns, _factors))
        for size, data in _POLICY_DATA.items()
        for penalty, ratio in (("ridge", 0.0), ("lasso", 1.0))
    ),
    _net("housing-net", houses, l1_ratio=0.5),
]
