"""From a call's keywords to a choice of covariance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from negbin.errors import NegbinError, one_of, whole_number
from negbin.inference.clusters import Clusters
from negbin.inference.covariance import COV_TYPES, CovarianceChoice
from negbin.inference.replicates import MOST_REPLICATES, REPLICATES
from negbin.inference.seeds import read_seed
from negbin.model import Regression
from negbin.model.options import CovarianceOptions, cluster_groupings


def choose_covariance(model: Regression, options: Mapping[str, Any]) -> CovarianceChoice:
    """Check the keywords, and fill in the model's defaults."""
    asked = {key: options[key] for key in CovarianceOptions.__annotations__ if key in options}
    options = model.covariance_options(asked)
    information = options.get("information")
    information = model.convention.information if information is None else information
    one_of("information", information, ("observed", "expected"))
    groupings = cluster_groupings(options.get("cluster"))
    kind = _kind(options.get("cov_type"), has_clusters=bool(groupings))
    replicates = seed = 0
    if kind == "bootstrap":
        if asked.get("information") is not None:
            raise NegbinError("a bootstrap uses no information matrix; leave out information=")
        replicates = read_replicates(options.get("replicates"))
        seed = asked["seed"] = read_seed(options.get("seed"))
    else:
        refuse_bootstrap_options("cov_type", options.get("replicates"), options.get("seed"))
    clusters = None
    if groupings:
        clusters = Clusters.of(
            tuple(map(_name, groupings.values())), model.grouped_blocks(groupings)
        )
    return CovarianceChoice(information, kind, clusters, replicates, seed, asked)


def read_replicates(replicates: Any) -> int:
    """Check the number of bootstrap replicates."""
    if replicates is None:
        return REPLICATES
    return whole_number("replicates", replicates, 2, MOST_REPLICATES)


def refuse_bootstrap_options(argument: str, replicates: Any, seed: Any) -> None:
    """Refuse what only ``argument="bootstrap"`` would use."""
    if replicates is not None or seed is not None:
        raise NegbinError(
            f"replicates= and seed= are for the bootstrap; add {argument}='bootstrap', or leave "
            "them out"
        )


def _kind(cov_type: Any, *, has_clusters: bool) -> str:
    if cov_type is None:
        return "cluster" if has_clusters else "nonrobust"
    kind: str = one_of("cov_type", cov_type, COV_TYPES)
    if kind == "cluster" and not has_clusters:
        raise NegbinError("cov_type='cluster' needs the groups; add cluster='column'")
    if has_clusters and kind not in ("cluster", "bootstrap"):
        raise NegbinError(
            f"cov_type={kind!r} takes the rows as independent, so it would ignore cluster=; "
            "leave out one of the two"
        )
    return kind


def _name(source: object) -> str | None:
    name = source if isinstance(source, str) else getattr(source, "name", None)
    return name if isinstance(name, str) else None
