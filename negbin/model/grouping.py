"""From a model's absorbed factors and random terms to the engine's terms of effects."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import DataError, NegbinError, one_of, whole_number
from negbin.families import MEAN, Family
from negbin.fitting import Block, Term, TermRows, Terms
from negbin.fitting.effects import MOST_NODES, NEW, TYPICAL
from negbin.formula import MISSING, UNSEEN, DataTable, Factor, Frame, Spec
from negbin.formula.checks import folded
from negbin.formula.smooths import Smooth
from negbin.formula.spec import RandomDesign, RandomSpec
from negbin.formula.terms import RandomTerm
from negbin.matrix import Floats, Indices, Mask

# A column of a random term is redundant if less than this share of its length is its own.
_ALIASED = 1e-11
_ONLY_ABSORBED = (
    "method='modified' allows for the number of absorbed effects, so it needs absorb=, and no "
    "random term or smooth; leave out method=, or use 'reml'"
)
# The code that every row has in a random term, by the value of groups=.
_CODES = {"typical": TYPICAL, "average": NEW}


@dataclass
class Grouping:
    """A model's effects, in the order of the engine's terms. Most models have none.

    Attributes
    ----------
    absorbed
        The text of each absorbed factor, such as ``"firm:year"``.
    random
        Each random term with its predictor, in the order of the predictors.
    method, quadrature
        The keywords of the fit.
    smooths
        Each smooth with its predictor, once the designs have been learned.
    is_plain
        Whether the likelihood is that of independent rows, in the coefficients and theta.
    keyed
        The absorbed factors, under the names that they have among a frame's groupings.
    random_labels
        Each random term as a formula prints it, and its predictor unless that is the mean's.
    """

    absorbed: tuple[str, ...] = ()
    random: tuple[tuple[str, RandomTerm], ...] = ()
    method: str | None = None
    quadrature: int | None = None
    smooths: tuple[tuple[str, Smooth], ...] = ()

    def __post_init__(self) -> None:
        self.is_plain = not (self.absorbed or self.random or self.smooths or self.method == "reml")
        self.absorbs_intercept = bool(self.absorbed)
        self.keyed = {f"group {position}": text for position, text in enumerate(self.absorbed)}
        self.random_labels = [
            term.label if name == MEAN else f"{term.label} in the {name} part"
            for name, term in self.random
        ]

    def with_smooths(self, specs: Mapping[str, Spec]) -> Grouping:
        """Add the smooths of a model's designs. With any, the default method is REML."""
        smooths = tuple((name, smooth) for name in specs for smooth in specs[name].smooths)
        if self.method == "modified":
            raise NegbinError(_ONLY_ABSORBED)
        return replace(self, smooths=smooths, method=self.method or "reml")

    @property
    def label(self) -> str:
        """What the effects add to a formula's text."""
        absorbed = [f"absorb {' + '.join(self.absorbed)}"] if self.absorbed else []
        smooths = dict.fromkeys(smooth.term.label for _, smooth in self.smooths)
        return " + ".join([*smooths, *self.random_labels, *absorbed]) or f"method={self.method!r}"

    @property
    def sources(self) -> tuple[str, ...]:
        """The text of each term's groups."""
        return (*self.absorbed, *(term.grouping.text for _, term in self.random))

    def factors(self, frame: Frame) -> list[Factor]:
        """Return the absorbed factors on the fitted rows."""
        return [frame.groupings[key] for key in self.keyed]

    def check(self, family: Family) -> None:
        """Refuse keywords, or a family, that these effects cannot go with."""
        one_of("method", "ml" if self.method is None else self.method, ("ml", "reml", "modified"))
        if self.method == "modified" and (self.random or not self.absorbed):
            raise NegbinError(_ONLY_ABSORBED)
        if family.link.is_bounded and not self.is_plain:
            raise NegbinError(
                f"{'absorb=' if self.absorbed else self.label} needs the log link, since under the "
                f"{family.link} link an effect could make a mean negative; write a factor as an "
                "ordinary term, and a curve as ns(x, 4)"
            )
        if family.is_quasi and self.quadrature not in (None, 1):
            raise NegbinError("a quasi-likelihood has no integral for quadrature=; leave it out")
        if self.quadrature is not None:
            whole_number("quadrature", self.quadrature, 1, MOST_NODES)
            if not self.random:
                raise NegbinError(
                    "quadrature= is for a formula with a random term, such as (1 | site)"
                )

    def with_unit_weights(self, frame: Frame) -> Frame:
        """Scale sampling weights to a mean of 1 where their scale would move the estimates."""
        is_penalised = any(design.penalised for design in frame.designs)
        if frame.weights is None or not (self.random or self.method == "reml" or is_penalised):
            return frame
        mean = np.average(frame.weights, weights=frame.freq_weights)
        return frame if math.isclose(mean, 1) else replace(frame, weights=frame.weights / mean)

    def terms(self, frame: Frame) -> Terms | None:
        """Return what the engine is to fit beside the coefficients."""
        if self.is_plain:
            return None
        members = [Term(MEAN, len(factor.levels)) for factor in self.factors(frame)]
        for (name, _), design in zip(self.random, _random_designs(frame), strict=True):
            members.append(_random_term(name, design, frame.freq_weights))
        members += [Term.smooth(name, smooth.basis.shares) for name, smooth in self.smooths]
        terms = Terms(tuple(members), self.method or "ml", self.quadrature)
        if self.quadrature not in (None, 1) and not terms.is_lone_intercept:
            raise NegbinError(
                "quadrature= needs one random intercept in the mean, alone and with method='ml'; "
                "leave it out, and this model is fitted by Laplace's approximation"
            )
        return terms

    def rows(self, frame: Frame) -> tuple[TermRows, ...]:
        """Return the codes and columns of each term on the fitted rows."""
        rows = []
        for source, factor in zip(self.absorbed, self.factors(frame), strict=True):
            if len(factor.levels) == frame.n_rows and frame.freq_weights is None:
                raise DataError(
                    f"the absorbed factor {source!r} has a level for each row, which leaves "
                    "nothing to estimate; if it is a number, make it a term of the formula"
                )
            rows.append(TermRows(_indices(factor)))
        for design in _random_designs(frame):
            columns = None if _is_intercept(design.spec) else np.ascontiguousarray(design.columns)
            rows.append(TermRows(_indices(design.groups), columns))
        return tuple(rows)

    def new_rows(
        self,
        specs: Mapping[str, Spec],
        positions: Mapping[str, Mapping[object, int]],
        table: DataTable,
        unseen: str,
        *,
        groups: str,
        typical: bool,
    ) -> Iterator[tuple[TermRows, Mask | None]]:
        """Give each term's part of new rows, and which of those lack a value that it needs.

        `positions` has the codes of each absorbed factor's levels, by its key. Rows that are
        `typical` stand for no group in particular, and need name none. Nor need they name those of
        the random terms, unless `groups` is ``"fitted"``.
        """
        for key, source in self.keyed.items():
            if typical:
                yield TermRows(np.full(table.n_rows, TYPICAL)), None
            else:
                yield _absorbed_rows(specs[MEAN], source, positions[key], table, unseen)
        code = _CODES.get(groups, TYPICAL if typical else None)
        for spec in (random for part in specs.values() for random in part.random):
            columns, missing = (None, None) if _is_intercept(spec) else spec.encode(table, unseen)
            codes = _random_codes(spec, table) if code is None else np.full(table.n_rows, code)
            yield TermRows(codes, columns), missing

    def in_groups(self, block: Block, groups: str) -> Block:
        """Return fitted rows as those of the typical group or of an unknown one, if so asked."""
        terms, first = list(block.terms), len(self.absorbed)
        for index in range(first, first + len(self.random)) if groups in _CODES else ():
            terms[index] = terms[index]._replace(codes=np.full(block.n_rows, _CODES[groups]))
        return replace(block, terms=tuple(terms))


NO_EFFECTS = Grouping()


def _random_designs(frame: Frame) -> list[RandomDesign]:
    return [random for design in frame.designs for random in design.random]


def _indices(factor: Factor) -> Indices:
    return factor.codes.astype(np.intp, copy=False)


def _is_intercept(spec: RandomSpec) -> bool:
    return not spec.term.effects.terms


def _random_term(predictor: str, design: RandomDesign, repeats: Floats | None) -> Term:
    term, n_groups = design.spec.term, len(design.groups.levels)
    if n_groups < 2:
        raise DataError(f"{term.label} needs two groups or more, but the rows have only one")
    if _is_intercept(design.spec):
        return Term.random(predictor, n_groups, None)
    lengths = np.linalg.norm(design.columns, axis=1)
    own = np.zeros(len(lengths)) if term.correlated else lengths
    if term.correlated:
        own[: design.columns.shape[1]] = abs(np.diagonal(np.linalg.qr(design.columns.T, mode="r")))
    for column in np.flatnonzero(own <= _ALIASED * lengths):
        raise DataError(
            f"in {term.label}, the column {design.spec.effects.names[column]!r} is zero or a "
            "combination of those before it, so it has no variance of its own; leave it out"
        )
    columns = (
        design.columns if repeats is None else design.columns * np.sqrt(repeats / repeats.mean())
    )
    return Term.random(predictor, n_groups, columns, correlated=term.correlated)


def _absorbed_rows(
    spec: Spec, source: str, positions: Mapping[object, int], table: DataTable, unseen: str
) -> tuple[TermRows, Mask | None]:
    given = spec.read_grouping(table, source)
    codes = given.codes_by(positions)
    if unseen != "raise":
        codes[codes == UNSEEN] = MISSING if unseen == "nan" else 0
    if len(new := np.flatnonzero(codes == UNSEEN)):
        raise DataError(
            f"{source!r} has the level {given[new[:1]].values()[0]!r} in row "
            f"{table.label(new[0])}, whose effect the fit has not estimated; drop such "
            f"rows, or fit (1 | {source}), which can predict for new groups"
        )
    missing = codes == MISSING
    return TermRows(np.where(missing, 0, codes)), missing if missing.any() else None


def _random_codes(spec: RandomSpec, table: DataTable) -> Indices:
    try:
        given = spec.read_groups(table)
    except DataError as error:
        raise DataError(
            f"{error}. New rows need their group: a label that the fit has not seen for a new "
            "group, or None for the typical one. Or pass groups='typical' or groups='average'"
        ) from error
    codes = given.codes_by(spec.positions)
    found = np.where(codes == MISSING, TYPICAL, codes).astype(np.int64)
    if UNSEEN not in codes:
        return found
    new = given[codes == UNSEEN].drop_unused()
    _refuse_respelled(spec.term.name, labels := new.levels.tolist(), spec.levels.tolist())
    # A new group's code comes from its label alone, so that all partitions of the rows agree on it.
    hashes = pd.util.hash_array(np.array([*map(repr, labels)], dtype=object)) >> 2
    found[codes == UNSEEN] = NEW - hashes.astype(np.int64)[new.codes]
    return found


def _refuse_respelled(source: str, unseen: list[Any], known: list[Any]) -> None:
    """Refuse to take a fitted group for a new one because it is now text, or in other letters."""

    def plain(labels: Sequence[Any]) -> list[Any]:
        if isinstance(labels[0], tuple):  # The cells of an interaction.
            return list(zip(*map(plain, zip(*labels, strict=True)), strict=True))
        return [text.removesuffix(".0").lstrip("0") for text in folded(map(str, labels))]

    spellings = dict(zip(plain(known), known, strict=False))
    for label, spelling in zip(unseen, plain(unseen), strict=False):
        if (fitted := spellings.get(spelling)) is not None:
            raise DataError(
                f"{source!r} has the label {label!r} where the fit had {fitted!r}; give the "
                "column the type and spelling that it had, or a new group another label"
            )
