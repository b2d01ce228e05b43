"""From a call's keywords to a choice of covariance, with the defaults that hold their level."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from negbin.errors import DataError, NegbinError, one_of, warn
from negbin.inference.bootstrap import read_replicates
from negbin.inference.clusters import Clusters, crossed_terms, is_nested
from negbin.inference.covariance import KINDS, MODEL_BASED, CovarianceChoice
from negbin.inference.series import Periods, read_periods
from negbin.inference.survey import Survey
from negbin.model import Regression
from negbin.model.options import (
    CLUSTER_KEYS,
    TIME_KEY,
    CovarianceOptions,
    grouping_name,
    only,
    unit_groupings,
)
from negbin.seeds import read_seed

# With fewer clusters than this, z tests on a cluster sandwich reject far too often.
_FEW_CLUSTERS = 30
# CR2 holds a few arrays of clusters x columns. This many numbers take 240 MB.
_MOST_CR2_CELLS = 30_000_000
# A design as narrow as this takes more memory than those arrays do.
_NARROW = 100
# It writes out the dummies of absorbed factors that cross the clusters, such as years.
_MOST_CROSSED_LEVELS = 100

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
    groupings = unit_groupings(asked)
    if not groupings and "cov_type" not in asked and _has_sampling_weights(model):
        groupings = _outermost_groups(model)
    is_default = "cov_type" not in asked
    kind = _default_kind(model, asked, groupings) if is_default else _read_kind(asked["cov_type"])
    _check_keywords(kind, asked, groupings)
    _check_terms(model, kind, groupings)
    units, notes = _units(model, kind, groupings, asked.get("maxlags")), _weight_notes(model, kind)
    if kind == "CR2" and isinstance(units, Clusters) and (reason := _why_not_cr2(model, units)):
        if not is_default:
            raise NegbinError(
                f"CR2 does not cover {reason}; leave out cov_type=, for the cluster sandwich with "
                "t tests"
            )
        kind, notes = "cluster", (*notes, _plain_sandwich_note(reason, units.fewest))
    if isinstance(units, Periods):
        notes += units.caveats()
    if kind == "nonrobust" and model.family.is_quasi:
        kind = "quasi"
    replicates = seed = 0
    if kind == "bootstrap":
        replicates = read_replicates(asked.get("replicates"))
        seed = asked["seed"] = read_seed(asked.get("seed"))
    information = _default_information(model, kind)
    if "information" in asked:
        information = one_of("information", asked["information"], ("observed", "expected"))
    if is_default and not model.convention.holds_level:
        _warn_of_level(model, kind, units)
    uses_t = is_default and model.convention.holds_level
    return CovarianceChoice(information, kind, units, replicates, seed, uses_t, notes, asked)


def refuse_bootstrap_options(argument: str, replicates: Any, seed: Any) -> None:
    """Refuse what only ``argument="bootstrap"`` would use."""
    if replicates is not None or seed is not None:
        raise NegbinError(
            f"replicates= and seed= are for the bootstrap; add {argument}='bootstrap', or leave "
            "them out"
        )


def _read_kind(cov_type: Any) -> str:
    """A quasi-likelihood's scale goes with its family, and is not asked for by name."""
    return str(one_of("cov_type", cov_type, tuple(kind for kind in KINDS if kind != "quasi")))


def _plain_sandwich_note(reason: str, n_clusters: int) -> str:
    return (
        f"CR2 does not cover {reason}, so these are the errors of cov_type='cluster', with t on "
        f"{n_clusters - 1:,} degrees of freedom. Such a test rejects too often if only a few "
        "clusters bear on its coefficient, as when few are treated."
    )


def _has_sampling_weights(model: Regression) -> bool:
    return model.source.has_weights and model.convention.holds_level


def _default_kind(model: Regression, asked: Mapping[str, Any], groupings: Mapping[str, Any]) -> str:
    has_weights = _has_sampling_weights(model)
    if "time" in asked or "maxlags" in asked:
        return "HAC"
    if "strata" in asked or (has_weights and "cluster" in asked and len(groupings) == 1):
        return "survey"
    if groupings:
        return "CR2" if model.convention.holds_level else "cluster"
    if has_weights and not model.grouping.random:
        return "HC1"
    is_profiled = not model.grouping.random and model.grouping.method in (None, "ml")
    is_corrected = model.grouping.absorbed and is_profiled and not model.family.is_quasi
    return "corrected" if is_corrected else "nonrobust"


def _default_information(model: Regression, kind: str) -> str:
    """CR2 and survey errors are defined on the working least squares problem, as glm's are."""
    is_mixed = model.grouping.random and not model.grouping.smooths
    if kind == "bootstrap" or is_mixed or not model.family.has_expected_information:
        return "observed"
    is_working = kind in ("CR2", "survey", "quasi")
    return "expected" if is_working else model.convention.information


def _outermost_groups(model: Regression) -> dict[str, object]:
    """Return, as clusters, the groups of a random term within which all the others lie."""
    sources = [term.grouping.text for _, term in model.grouping.random]
    codes = [model.factor(source, "groups").codes for source in sources]
    for source, outer in zip(sources, codes, strict=True):
        if all(is_nested(inner, outer) for inner in codes):
            return {CLUSTER_KEYS[0]: source}
    return {}


def _weight_notes(model: Regression, kind: str) -> tuple[str, ...]:
    if not (_has_sampling_weights(model) and model.grouping.random):
        return ()
    note = "The weights are scaled to a mean of 1."
    if kind == "nonrobust" and not _outermost_groups(model):
        note += " Crossed groups have no sandwich, so the errors may be too small for them."
    return (note,)


def _check_terms(model: Regression, kind: str, groupings: Mapping[str, Any]) -> None:
    """The rows of a random term's group share one score, so a sandwich must keep it whole."""
    if kind == "bootstrap" and model.grouping.smooths:
        raise NegbinError(
            "a smooth would follow the rows that a bootstrap repeats, so its replicates are too "
            "wiggly; use cov_type='HC1', or cluster= without cov_type"
        )
    for label, (_, term) in zip(model.grouping.random_labels, model.grouping.random, strict=True):
        source = term.grouping.text
        if kind == "bootstrap":
            raise NegbinError(
                f"cov_type='bootstrap' reweights rows, which under {label} would make a group "
                f"larger, not draw it twice; use the sandwich, with cluster={source!r} "
                "and no cov_type"
            )
        if kind not in MODEL_BASED and CLUSTER_KEYS[0] not in groupings:
            raise NegbinError(
                f"cov_type={kind!r} works row by row, but under {label} the rows of a "
                f"group are not independent; use cluster={source!r}"
            )
        for key, units in groupings.items():
            if not is_nested(model.factor(source, "groups").codes, model.factor(units, key).codes):
                raise DataError(
                    f"under {label} each group must lie within one cluster, since its rows share "
                    f"one score; cluster by {source!r}, or by sets of its groups"
                )


def _check_keywords(kind: str, asked: Mapping[str, Any], groupings: Mapping[str, Any]) -> None:
    if kind == "HAC" and "cov_type" not in asked and asked.keys() & {"cluster", "strata"}:
        raise NegbinError(
            "time= and maxlags= ask for HAC errors, which do not combine with cluster= or strata=. "
            "Clusters already allow for any autocorrelation within them, so for a panel of "
            "independent units keep cluster= alone; for shocks that units share, keep time= alone"
        )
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
        return Survey.from_rows(names, model.source.grouped_blocks(groupings), sample)
    return Clusters.from_rows(names, model.source.grouped_blocks(groupings)) if groupings else None


def _why_not_cr2(model: Regression, clusters: Clusters) -> str | None:
    if len(clusters.keys) > 1:
        return "two-way clusters"
    width = sum(len(spec.names) for spec in model.specs.values())
    if not model.grouping.is_plain and (terms := model.grouping.terms(model.frame)):
        if terms.are_integrated or terms.method == "reml":
            return "random terms, smooths or REML"
        rows = clusters.rows.collect("absorb=")
        crossed = crossed_terms(rows, rows.extras[clusters.keys[0]])
        levels = sum(terms.members[index].size for index in crossed)
        if levels > _MOST_CROSSED_LEVELS or levels * rows.n_rows > _MOST_CR2_CELLS:
            return "large absorbed factors that are not nested in the clusters"
        width += levels
    if width > _NARROW and width * clusters.fewest > _MOST_CR2_CELLS:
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
