"""The keywords that the ways of fitting share. `negbin.fit` describes each.

A keyword is one line here, ``name: Annotated[type, default]``. Type checkers read it through
``Unpack``, and `lists_keywords` puts it in the signature that ``help`` and notebooks show.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from numbers import Real
from typing import Annotated, Any, TypedDict, TypeVar, get_args

import numpy as np
import pandas as pd

from negbin.errors import NegbinError, UnknownKeywordError, whole_number
from negbin.families import DISPERSION, Family
from negbin.families.arrays import from_tensor
from negbin.fitting import Stop
from negbin.matrix import Floats

_Function = TypeVar("_Function", bound=Callable[..., Any])

CLUSTER_KEYS = ("cluster", "second cluster")
"""The names of the clusters' codes among a block's extras."""

STRATA_KEY, TIME_KEY = "strata", "time"

# A longer list of distinct texts is a label for each row, not the names of columns.
_MOST_NAMES = 4

_QUIET = "a fit prints nothing, so leave it out; fit.history has the iterations"
# What to write for the keywords of statsmodels and of R, as the manual's porting tables have it.
_PORTED = {
    "var_weights": "use weights=",
    "sample_weight": "use weights=",
    "alpha": "to fix the dispersion use theta=1 / alpha",
    "loglike_method": "use family='nb2' or family='nb1'",
    "dist": "use family='nb2' or family='poisson'",
    "p": "use family='nb1', 'nb2' or 'nbp'",
    "exog_infl": "write the zero part in the formula, as in nb.zeroinfl('y ~ x | z', data)",
    "ziformula": "write the zero part in the formula, as in nb.zeroinfl('y ~ x | z', data)",
    "dispformula": "use dispersion='~ z'",
    "start_params": "use start=",
    "cov_kwds": "for its groups use cluster=, and for a time series time= and maxlags=",
    "groups": "use cluster= for standard errors, or (1 | group) in the formula",
    "vcov": "use cov_type= or cluster=",
    "method": "there is one optimiser; method='reml' goes to nb.fit or Model.from_formula",
    "use_t": "tests are t or z as the covariance needs; fit.df has the degrees of freedom",
    "disp": _QUIET,
    "trace": _QUIET,
    "full_output": _QUIET,
    "maxit": "use maxiter=",
    "control": "use maxiter= and tol=",
    "na_action": "use missing='drop' or missing='raise'",
}


class FamilyOptions(TypedDict, total=False):
    """Which distribution."""

    family: Annotated[str | Family, "nb2"]
    link: Annotated[str | None, None]
    theta: Annotated[float | None, None]


class RowOptions(TypedDict, total=False):
    """Which rows, and what goes with each."""

    weights: Annotated[Any, None]
    freq_weights: Annotated[Any, None]
    offset: Annotated[Any, None]
    exposure: Annotated[Any, None]
    subset: Annotated[Any, None]
    missing: Annotated[str, "drop"]


class ArrayOptions(FamilyOptions, RowOptions, total=False):
    """The keywords of `Model`."""


class FormulaOptions(ArrayOptions, total=False):
    """The keywords of `Model.from_formula`."""

    dispersion: Annotated[str | None, None]
    absorb: Annotated[str | Sequence[str] | None, None]
    method: Annotated[str | None, None]
    quadrature: Annotated[int | None, None]
    knots: Annotated[Mapping[str, Any] | None, None]


class CovarianceSettings(TypedDict, total=False):
    """The keywords that go with a `cov_type`."""

    cluster: Annotated[Any, None]
    strata: Annotated[Any, None]
    time: Annotated[Any, None]
    maxlags: Annotated[int | None, None]
    information: Annotated[str | None, None]
    replicates: Annotated[int | None, None]
    seed: Annotated[int | np.random.Generator | None, None]


class CovarianceOptions(CovarianceSettings, total=False):
    """The keywords that choose a covariance."""

    cov_type: Annotated[str | None, None]


class FitOptions(CovarianceOptions, total=False):
    """The keywords of `Model.fit`."""

    start: Annotated[Any, None]
    maxiter: Annotated[int, Stop.maxiter]
    tol: Annotated[float, Stop.tol]


class Options(FormulaOptions, FitOptions, total=False):
    """The keywords of `negbin.fit`."""


def lists_keywords(options: type) -> Callable[[_Function], _Function]:
    """Return a decorator that spells out a function's ``**options`` in its signature."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *parameters, rest = signature.parameters.values()
        for name, hint in options.__annotations__.items():
            kind, default = get_args(hint)
            parameters.append(
                inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=kind)
            )
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate


def check_keywords(given: Collection[str], known: type, function: str) -> None:
    """Refuse any keyword that is not among the `known` options, naming the `function` called."""
    for keyword in given:
        if keyword not in known.__annotations__:
            raise UnknownKeywordError(
                f"{function}() got an unexpected keyword argument {keyword!r}; "
                + _remedy(keyword, list(known.__annotations__))
            )


def _remedy(keyword: str, known: Sequence[str]) -> str:
    if keyword in _PORTED:
        return _PORTED[keyword]
    if keyword in Options.__annotations__:
        return "it is a keyword of nb.fit"
    near = get_close_matches(keyword, known, n=1)
    return f"did you mean {near[0]}=?" if near else f"it takes {', '.join(known)}"


def copied(options: Mapping[str, Any]) -> Any:
    """Return the options with arrays of their own, for a model that will read them again."""
    return {
        name: value.copy() if isinstance(value, np.ndarray | pd.Series | list) else value
        for name, value in options.items()
    }


def described(options: Mapping[str, Any]) -> dict[str, str]:
    """Name the arguments that scale, weigh or choose the rows, without any of their values."""

    def text(value: object) -> str:
        # A Series keeps its name through arithmetic, so the name alone would pass log(t) off as t.
        name = getattr(value, "name", None)
        return value if isinstance(value, str) else f"(from {name})" if name else "(given)"

    keys = ("exposure", "offset", "weights", "freq_weights", "subset")
    return {key: text(options[key]) for key in keys if options.get(key) is not None}


def only(options: Mapping[str, Any], kind: type) -> Any:
    """Return the options of one kind."""
    return {key: value for key, value in options.items() if key in kind.__annotations__}


def unit_groupings(options: Mapping[str, Any]) -> dict[str, object]:
    """Return the groupings that a covariance needs: any strata, clusters and times."""
    given = {key: options[key] for key in (STRATA_KEY, TIME_KEY) if options.get(key) is not None}
    for key, source in given.items():
        sources = _sources(source)
        if len(sources) != 1:
            raise NegbinError(f"{key}= takes one grouping; for an intersection, write 'a:b'")
        given[key] = sources[0]
    return given | cluster_groupings(options.get("cluster"))


def cluster_groupings(cluster: Any) -> dict[str, object]:
    """Return the one or two groupings that `cluster=` names, for the frame to read."""
    if cluster is None:
        return {}
    sources = _sources(cluster)
    if not 1 <= len(sources) <= len(CLUSTER_KEYS):
        raise NegbinError(
            f"cluster= takes one grouping or two, not {len(sources)}; for their intersection, "
            "write 'firm:year'"
        )
    return dict(zip(CLUSTER_KEYS, sources, strict=False))


def grouping_name(source: object) -> str | None:
    """Return what a summary calls a grouping: its text, or the name of its Series."""
    name = source if isinstance(source, str) else getattr(source, "name", None)
    return name if isinstance(name, str) else None


def _sources(cluster: Any) -> list[Any]:
    if isinstance(cluster, str):
        return (
            [name.strip() for name in cluster.removeprefix("~").split("+")]
            if "+" in cluster or "~" in cluster
            else [cluster]
        )
    if isinstance(cluster, pd.DataFrame):
        return [column for _, column in cluster.items()]
    if isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        return list(cluster.T)
    if isinstance(cluster, list | tuple) and len(cluster) <= _MOST_NAMES:
        names = [item for item in cluster if isinstance(item, str)]
        if all(hasattr(item, "__len__") for item in cluster) and len(set(names)) == len(names):
            return list(cluster)
    return [cluster]


def read_stop(maxiter: Any = Stop.maxiter, tol: Any = Stop.tol) -> Stop:
    """Check the rule for stopping."""
    steps = whole_number("maxiter", maxiter, 1)
    if not isinstance(tol, Real) or not 0 < float(tol) < 1:
        raise NegbinError(f"tol must be a small positive number, such as 1e-8, not {tol!r}")
    return Stop(steps, float(tol))


def read_start(
    start: Any, names: Sequence[str], slices: Mapping[str, slice], *, takes_alpha: bool
) -> dict[str, Floats]:
    """Split starting coefficients among the predictors. Alpha may follow them."""
    if isinstance(start, pd.Series) and set(start.index) == set(names):
        start = start[list(names)]
    values = np.asarray(pd.to_numeric(np.ravel(from_tensor(start)), errors="coerce"), dtype=float)
    if len(values) not in (len(names), len(names) + takes_alpha) or not np.isfinite(values).all():
        raise NegbinError(
            f"start must be a finite number for each of the {len(names)} coefficients"
            + (", and may end with alpha" if takes_alpha else "")
        )
    parts = {name: values[part] for name, part in slices.items()}
    if len(values) > len(names):
        if not values[-1] > 0:
            raise NegbinError(f"alpha, the last value of start, must be positive, not {values[-1]}")
        parts[DISPERSION] = -np.log(values[-1:])
    return parts
