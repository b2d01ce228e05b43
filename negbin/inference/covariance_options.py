"""From a call's keywords to a choice of covariance, with the defaults that hold their level."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from negbin.errors import NegbinError, one_of, warn
from negbin.inference.clusters import Clusters
from negbin.inference.covariance import KINDS, CovarianceChoice
from negbin.inference.replicates import read_replicates, refuse_bootstrap_options
from negbin.inference.sandwich import Survey
from negbin.inference.seeds import read_seed
from negbin.inference.series import Periods, read_periods
from negbin.model import Regression
from negbin.model.options import (
    CLUSTER_KEYS,
    STRATA_KEY,
    TIME_KEY,
    CovarianceOptions,
    grouping_name,
    only,
    unit_groupings,
)

# With fewer clusters than this, z tests on a cluster sandwich reject far too often.
_FEW_CLUSTERS = 30
# CR2 holds a few arrays of clusters x columns x leverages. This many numbers take 240 MB.
_MOST_CR2_CELLS = 30_000_000
_MOST_CR2_COLUMNS = 1_000

# The keywords that only some kinds use, and those kinds.
_USED_BY = {
    "cluster": ("CR2", "cluster", "survey", "bootstrap"),
    "strata": ("survey",),
    "time": ("HAC",),
    "maxlags": ("HAC",),
}


def choose_covariance(model: Regression, options: Mapping[str, Any]) -> CovarianceChoice:
    """Check the keywords, and fill in the model's defaults."""
    asked = {k: v for k, v in only(options, CovarianceOptions).items() if v is not None}
    options = model.covariance_options(asked)
    groupings = unit_groupings(asked)
    kind = asked.get("cov_type") or _default_kind(model, asked, groupings)
    _check_keywords(one_of("cov_type", kind, tuple(KINDS)), asked, groupings)
    units, why_not_cr2 = _units(model, kind, groupings, asked.get("maxlags")), None
    if (
        kind == "CR2"
        and isinstance(units, Clusters)
        and (why_not_cr2 := _why_not_cr2(model, units))
    ):
        if "cov_type" in asked:
            raise NegbinError(
                f"CR2 does not cover {why_not_cr2}; leave out cov_type=, for the cluster sandwich "
                "with t tests"
            )
        kind = "cluster"
    if kind == "nonrobust" and model.family.is_quasi:
        kind = "quasi"
    replicates = seed = 0
    if kind == "bootstrap":
        replicates = read_replicates(asked.get("replicates"))
        seed = asked["seed"] = read_seed(asked.get("seed"))
    information = options.get("information", _default_information(model, kind))
    one_of("information", information, ("observed", "expected"))
    if "cov_type" not in asked and not model.convention.holds_level:
        _warn_of_level(model, kind, units)
    return CovarianceChoice(information, kind, units, replicates, seed, why_not_cr2, asked)


def _default_kind(model: Regression, asked: Mapping[str, Any], groupings: Mapping[str, Any]) -> str:
    holds_level, has_weights = model.convention.holds_level, model.source.has_weights
    if "time" in asked or "maxlags" in asked:
        return "HAC"
    if STRATA_KEY in groupings or (holds_level and has_weights and len(groupings) == 1):
        return "survey"
    if groupings:
        return "CR2" if holds_level else "cluster"
    if holds_level and has_weights and not model.grouping.random:
        return "HC1"
    is_profiled = not model.grouping.random and model.grouping.method != "reml"
    is_corrected = model.grouping.absorbed and is_profiled and not model.family.is_quasi
    return "corrected" if is_corrected else "nonrobust"


def _default_information(model: Regression, kind: str) -> str:
    """CR2 and survey errors are defined on the working least squares problem, as glm's are."""
    if kind == "bootstrap" or not model.family.has_expected_information:
        return "observed"
    is_working = kind in ("CR2", "survey", "quasi")
    return "expected" if is_working else model.convention.information


def _check_keywords(kind: str, asked: Mapping[str, Any], groupings: Mapping[str, Any]) -> None:
    for keyword, kinds in _USED_BY.items():
        if keyword in asked and kind not in kinds:
            raise NegbinError(
                f"cov_type={kind!r} would ignore {keyword}=, which goes with "
                f"{' or '.join(map(repr, kinds))}; leave out one of the two"
            )
    if kind in ("CR2", "cluster", "survey") and not groupings:
        raise NegbinError(f"cov_type={kind!r} needs the groups; add cluster='column'")
    if kind == "survey" and CLUSTER_KEYS[1] in groupings:
        raise NegbinError(
            "a survey design takes one grouping as cluster=; give the primary sampling units"
        )
    if kind != "bootstrap":
        refuse_bootstrap_options("cov_type", asked.get("replicates"), asked.get("seed"))
    elif "information" in asked:
        raise NegbinError("a bootstrap uses no information matrix; leave out information=")


def _units(
    model: Regression, kind: str, groupings: Mapping[str, Any], maxlags: Any
) -> Clusters | Survey | Periods | None:
    names = {key: grouping_name(source) for key, source in groupings.items()}
    if kind == "HAC":
        return read_periods(model, groupings.get(TIME_KEY), maxlags, "cov_type='HAC'")
    if kind == "survey":
        sample = model.source.whole_sample(groupings)
        return Survey.from_rows(names, model.grouped_blocks(groupings), sample)
    return Clusters.from_rows(names, model.grouped_blocks(groupings)) if groupings else None


def _why_not_cr2(model: Regression, clusters: Clusters) -> str | None:
    if len(clusters.keys) > 1:
        return "two-way clusters"
    if not model.grouping.is_plain:
        return "group effects"
    width = sum(len(spec.names) for spec in model.specs.values())
    leverages = min(width * clusters.fewest, 2 * width**2, clusters.rows.n_rows)
    if width > _MOST_CR2_COLUMNS or width * leverages > _MOST_CR2_CELLS:
        return f"as many as {width:,} coefficients on these clusters"
    return None


def _warn_of_level(model: Regression, kind: str, units: object) -> None:
    """Say where R's default, which `glm_nb` keeps, rejects too often."""
    if model.source.has_weights and kind in ("nonrobust", "corrected"):
        warn(
            "As in R, these standard errors take weights= as numbers of repeats, so they are wrong "
            "for sampling weights. Use nb.fit or cov_type='HC1'; for repeats, use freq_weights=."
        )
    if isinstance(units, Clusters) and units.fewest < _FEW_CLUSTERS:
        warn(
            f"With only {units.fewest} clusters, R's cluster sandwich rejects too often. "
            "Use nb.fit, or cov_type='CR2'."
        )
