"""The keywords that the ways of fitting share. `negbin.fit` describes each."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from negbin.errors import NegbinError
from negbin.families import Family
from negbin.inference.clusters import CLUSTER_KEYS
from negbin.inference.seeds import Seed

# A longer list of distinct texts is a label for each row, not the names of columns.
_MOST_NAMES = 4


class CovarianceOptions(TypedDict, total=False):
    """The keywords that choose a covariance; `negbin.fit` describes each."""

    information: str | None
    cov_type: str | None
    cluster: Any
    replicates: int | None
    seed: Seed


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


class FamilyOptions(TypedDict, total=False):
    """Which distribution."""

    family: str | Family
    link: str | None
    theta: float | None


class RowOptions(TypedDict, total=False):
    """Which rows, and what goes with each."""

    weights: Any
    freq_weights: Any
    offset: Any
    exposure: Any
    subset: Any
    missing: str


class ArrayOptions(FamilyOptions, RowOptions, total=False):
    """The keywords of `Model`."""


class FormulaOptions(ArrayOptions, total=False):
    """The keywords of `Model.from_formula`."""

    dispersion: str | None
    absorb: str | Sequence[str] | None
    quadrature: int | None


class FitOptions(CovarianceOptions, total=False):
    """The keywords of `Model.fit`."""

    start: Any
    maxiter: int
    tol: float


class Options(FormulaOptions, FitOptions, total=False):
    """The keywords of `negbin.fit`."""


class UnknownKeywordError(NegbinError, TypeError):
    """A call has a keyword that it does not take."""


def check_keywords(given: Collection[str], known: type, function: str = "fit") -> None:
    """Refuse any keyword that is not among the `known` options."""
    for keyword in given:
        if keyword not in known.__annotations__:
            near = get_close_matches(keyword, list(known.__annotations__), n=1)
            remedy = f"did you mean {near[0]}=?" if near else f"see help(negbin.{function})"
            raise UnknownKeywordError(f"unexpected keyword argument {keyword!r}; {remedy}")


def copied(options: Mapping[str, Any]) -> Any:
    """Return the options with arrays of their own, for a model that will read them again."""
    return {
        name: value.copy() if isinstance(value, np.ndarray | pd.Series | list) else value
        for name, value in options.items()
    }


def only(options: Mapping[str, Any], kind: type) -> Any:
    """Return the options of one kind."""
    return {key: value for key, value in options.items() if key in kind.__annotations__}
