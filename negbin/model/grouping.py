"""What a model's groups change: nothing, absorbed effects, or a random intercept."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from negbin.errors import DataError, FormulaError, NegbinError, whole_number
from negbin.families import Family
from negbin.fitting import Blocks, Estimate, Stop, estimate
from negbin.fitting.absorbed import estimate_absorbed
from negbin.fitting.groups import NEW, TYPICAL, group_key
from negbin.fitting.random import MOST_NODES, estimate_random
from negbin.formula import (
    MISSING,
    UNSEEN,
    Design,
    Factor,
    Formula,
    Frame,
    Spec,
    Table,
)
from negbin.matrix import Floats, Indices, Mask
from negbin.model.options import cluster_groupings

Levels = Mapping[str, Any]
"""The levels of each grouping in the fit, by its key."""


@dataclass(frozen=True)
class Grouping:
    """A model without group effects. Its subclasses have them.

    Attributes
    ----------
    sources
        The text of each factor, such as ``"firm:year"``.
    """

    sources: tuple[str, ...] = ()

    absorbs_intercept: ClassVar[bool] = False

    @property
    def label(self) -> str:
        """What the groups add to a formula's text."""
        return ""

    @property
    def keyed(self) -> dict[str, str]:
        """The sources, under the names that their codes have among a block's extras."""
        return {group_key(position): source for position, source in enumerate(self.sources)}

    def factors(self, frame: Frame) -> list[Factor]:
        """Return the factors on the fitted rows."""
        return [frame.groupings[key] for key in self.keyed]

    def codes(self, frame: Frame) -> dict[str, Indices]:
        """Return the extras of the fitted rows."""
        return {key: frame.groupings[key].codes.astype(np.intp, copy=False) for key in self.keyed}

    def typical_codes(self, n_rows: int) -> dict[str, Indices]:
        """Return the extras of rows that stand for no group in particular."""
        return {key: np.full(n_rows, TYPICAL) for key in self.keyed}

    def new_codes(
        self, spec: Spec, levels: Levels, table: Table, unseen: str
    ) -> tuple[dict[str, Indices], Mask | None]:
        """Return the extras of new rows, and which of those rows lack a value that they need."""
        return {}, None

    def check(self, family: Family) -> None:
        """Refuse a family that these groups cannot go with."""

    def prepare(self, frame: Frame) -> Frame:
        """Return the frame that is to be fitted."""
        return frame

    def estimate(
        self,
        family: Family,
        blocks: Blocks,
        levels: Levels,
        stop: Stop,
        start: Mapping[str, Floats] | None,
    ) -> Estimate:
        """Find the maximum."""
        return estimate(family, blocks, stop, start)

    def covariance_options(self, factor: Callable[[object, str], Factor], options: Any) -> Any:
        """Fill in the default covariance, and refuse one that the groups rule out."""
        return options


@dataclass(frozen=True)
class Absorbed(Grouping):
    """Fixed effects that are estimated but not listed. They take the intercept's place."""

    absorbs_intercept: ClassVar[bool] = True

    @property
    def label(self) -> str:
        return f"absorb {' + '.join(self.sources)}"

    def new_codes(
        self, spec: Spec, levels: Levels, table: Table, unseen: str
    ) -> tuple[dict[str, Indices], Mask | None]:
        codes = {}
        for key, source in self.keyed.items():
            given = spec.read_grouping(table, source)
            codes[key] = given.codes_in(levels[key].tolist())
            if unseen != "raise":
                codes[key][codes[key] == UNSEEN] = MISSING if unseen == "nan" else 0
            if len(new := np.flatnonzero(codes[key] == UNSEEN)):
                raise DataError(
                    f"{source!r} has the level {given[new[:1]].values()[0]!r} in row "
                    f"{table.label(new[0])}, whose effect the fit has not estimated; drop such "
                    f"rows, or fit (1 | {source}), which can predict for new groups"
                )
        missing = np.logical_or.reduce([each == MISSING for each in codes.values()])
        return codes, missing if missing.any() else None

    def check(self, family: Family) -> None:
        _require_log_link("absorb=", family)
        if not family.is_plain_count:
            raise NegbinError(
                f"absorb= cannot go with the family {family.title!r}, where a group's effect can "
                "be infinite in ways that are not detected; put the factor in the formula instead"
            )

    def prepare(self, frame: Frame) -> Frame:
        for source, factor in zip(self.sources, self.factors(frame), strict=True):
            if len(factor.levels) == frame.n_rows and frame.freq_weights is None:
                raise DataError(
                    f"the absorbed factor {source!r} has a level for each row, which leaves "
                    "nothing to estimate; if it is a number, make it a term of the formula"
                )
        return replace(frame, designs=(_without_intercept(frame.designs[0]), *frame.designs[1:]))

    def estimate(
        self,
        family: Family,
        blocks: Blocks,
        levels: Levels,
        stop: Stop,
        start: Mapping[str, Floats] | None,
    ) -> Estimate:
        sizes = tuple(map(len, levels.values()))
        return estimate_absorbed(family, blocks, sizes, stop, start)

    def covariance_options(self, factor: Callable[[object, str], Factor], options: Any) -> Any:
        is_chosen = options.get("cov_type") is not None or options.get("cluster") is not None
        return options if is_chosen else {**options, "cov_type": "corrected"}


@dataclass(frozen=True)
class RandomIntercept(Grouping):
    """A normal intercept for each group, which is integrated out with `quadrature` nodes."""

    quadrature: int | None = None

    @property
    def label(self) -> str:
        return f"(1 | {self.sources[0]})"

    def new_codes(
        self, spec: Spec, levels: Levels, table: Table, unseen: str
    ) -> tuple[dict[str, Indices], Mask | None]:
        ((key, source),) = self.keyed.items()
        try:
            given = spec.read_grouping(table, source)
        except DataError as error:
            raise DataError(
                f"{error}. New rows need their group: a label that the fit has not seen for a new "
                "group, or None for the typical one"
            ) from error
        known = levels[key].tolist()
        codes = given.codes_in(known)
        _refuse_respelled(source, given[codes == UNSEEN].drop_unused().levels.tolist(), known)
        return {key: np.select([codes == UNSEEN, codes == MISSING], [NEW, TYPICAL], codes)}, None

    def check(self, family: Family) -> None:
        _require_log_link(self.label, family)

    def prepare(self, frame: Frame) -> Frame:
        if len(self.factors(frame)[0].levels) < 2:
            raise DataError(f"{self.label} needs two groups or more, but the rows have only one")
        return frame

    def estimate(
        self,
        family: Family,
        blocks: Blocks,
        levels: Levels,
        stop: Stop,
        start: Mapping[str, Floats] | None,
    ) -> Estimate:
        (n_groups,) = map(len, levels.values())
        return estimate_random(family, blocks, n_groups, self.quadrature, stop, start)

    def covariance_options(self, factor: Callable[[object, str], Factor], options: Any) -> Any:
        cov_type, cluster = options.get("cov_type"), options.get("cluster")
        if cov_type == "bootstrap":
            raise NegbinError(
                f"cov_type='bootstrap' reweights rows, which under {self.label} would make a group "
                f"larger, not draw it twice; use the sandwich, with cluster={self.sources[0]!r} "
                "and no cov_type"
            )
        if cov_type in ("HC0", "HC1", "HC2", "HC3"):
            raise NegbinError(
                f"cov_type={cov_type!r} works row by row, but under {self.label} the rows of a "
                f"group are not independent; use cluster={self.sources[0]!r}"
            )
        groups = factor(self.sources[0], "groups")
        for key, source in cluster_groupings(cluster).items():
            clusters = factor(source, key).codes
            of_group = np.empty(len(groups.levels), dtype=clusters.dtype)
            of_group[groups.codes] = clusters
            if (of_group[groups.codes] != clusters).any():
                raise DataError(
                    f"under {self.label} each group must lie within one cluster, since its rows "
                    f"share one score; cluster by {self.sources[0]!r}, or by sets of its groups"
                )
        return {**options, "information": options.get("information") or "observed"}


def grouping_of(formula: Formula, absorbed: tuple[str, ...], quadrature: Any) -> Grouping:
    """Return what a formula's random term and `absorb=` ask for, or refuse it."""
    if not formula.random:
        if quadrature is not None:
            raise NegbinError("quadrature= is for a formula with a random term, such as (1 | site)")
        return Absorbed(absorbed) if absorbed else Grouping()
    terms, first = [term.label for term in formula.random], formula.random[0]
    if first.effects.terms:
        raise FormulaError(f"random slopes, as in {first.label}, are not supported")
    if first not in formula.parts[0].random:
        raise FormulaError(f"a random term must come before the first '|' in {formula.text!r}")
    if len(terms) > 1:
        raise FormulaError(
            f"a second grouping factor, as in {' + '.join(terms)}, is not supported; keep one "
            "random intercept, and make the other factor a term of the formula"
        )
    if absorbed:
        raise FormulaError(
            f"absorb= cannot go with {terms[0]}; make the absorbed factors terms of the formula"
        )
    nodes = None if quadrature is None else whole_number("quadrature", quadrature, 1, MOST_NODES)
    return RandomIntercept((first.grouping.text,), nodes)


def _refuse_respelled(source: str, unseen: list[Any], known: list[Any]) -> None:
    """Refuse to take a fitted group for a new one because it is now text, or in other letters."""

    def plain(label: Any) -> Any:
        if isinstance(label, tuple):
            return tuple(map(plain, label))
        return str(label).strip().casefold().removesuffix(".0").lstrip("0")

    spellings = {plain(label): label for label in known} if unseen else {}
    for label in unseen:
        if (fitted := spellings.get(plain(label))) is not None:
            raise DataError(
                f"{source!r} has the label {label!r} where the fit had {fitted!r}; give the "
                "column the type and spelling that it had, or a new group another label"
            )


def _require_log_link(what: str, family: Family) -> None:
    if family.link.is_bounded:
        raise NegbinError(
            f"{what} needs the log link, since under the {family.link} link a group's effect "
            "could make a mean negative; put the factor in the formula instead"
        )


def _without_intercept(design: Design) -> Design:
    """Drop the first column, and leave factors coded as they were beside it."""
    spec = design.spec
    terms = tuple(
        replace(term, columns=slice(term.columns.start - 1, term.columns.stop - 1))
        for term in spec.terms
    )
    return Design(
        design.matrix.select(np.arange(len(spec.names)) > 0),
        design.offset,
        replace(spec, names=spec.names[1:], constant=None, terms=terms, adds_ones=False),
    )
