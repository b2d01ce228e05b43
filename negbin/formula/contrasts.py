"""How the levels of a factor are ordered and coded as columns, and what those are called."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from formulaic.transforms import ContrastsRegistry  # type: ignore[import-untyped]

from negbin.errors import FormulaError, quoted
from negbin.formula.columns import BasisColumns, Factor
from negbin.formula.variables import r_number
from negbin.matrix import Floats, Indices

_Spelling = TypeVar("_Spelling")

# The order of these characters in an English locale. They all come before digits and letters.
_PUNCTUATION = " _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$"
_ACCENTS = range(0x300, 0x370)
_PRIMARY: dict[int, int | None] = {
    **{ord(mark): rank for rank, mark in enumerate(_PUNCTUATION)},
    **dict.fromkeys(_ACCENTS),
}


@dataclass(frozen=True)
class Style:
    """The conventions that differ between `nb.fit` and `nb.glm_nb`.

    Attributes
    ----------
    collate
        The sort key of a text level.
    ordered_as_polynomial
        Whether an ordered Categorical gets polynomial contrasts.
    r_names
        Whether names are spelled as in R, or else as in patsy.
    """

    collate: Callable[[str], Any]
    ordered_as_polynomial: bool
    r_names: bool

    def spell(self, patsy: _Spelling, r: _Spelling) -> _Spelling:
        """Choose between two spellings."""
        return r if self.r_names else patsy

    def sort(self, factor: Factor) -> Factor:
        """Put text levels in order. Other levels already have theirs."""
        if not factor.unsorted:
            return factor
        keys = list(map(self.collate, factor.levels.tolist()))
        return factor.select(
            np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.intp)
        )


def r_text(level: object) -> str:
    """A value as R's ``as.character`` prints it."""
    if isinstance(level, bool | np.bool_):
        return "TRUE" if level else "FALSE"
    if isinstance(level, datetime):
        return str(level).removesuffix(" 00:00:00")
    return r_number(level) if isinstance(level, float) else str(level)


def patsy_text(level: object) -> str:
    """A level as patsy prints it."""
    return str(level) if isinstance(level, (str, np.generic)) else repr(level)


def _english(text: str) -> tuple[str, str, str]:
    """Letters count first, then accents, then case, with lower case before upper."""
    letters = unicodedata.normalize("NFD", text)
    folded = letters.casefold()
    return folded.translate(_PRIMARY), folded, letters.swapcase()


PYTHON_STYLE = Style(collate=str, ordered_as_polynomial=False, r_names=False)
R_STYLE = Style(collate=_english, ordered_as_polynomial=True, r_names=True)


# R's limit.
MAX_POLYNOMIAL_LEVELS = 95


class Coding(NamedTuple):
    """The columns of a factor in one term.

    Attributes
    ----------
    matrix
        Shape (columns, levels). None stands for a dummy for each level but those
        `omitted`, and is what lets a factor have thousands of levels.
    """

    suffixes: Sequence[str]
    matrix: Floats | None = None
    omitted: tuple[int, ...] = ()

    @property
    def kept(self) -> Indices:
        """The position of the level that each dummy stands for."""
        return _all_but(self.omitted, len(self.suffixes) + len(self.omitted))


@lru_cache(maxsize=64)
def _all_but(omitted: tuple[int, ...], n_levels: int) -> Indices:
    return np.delete(np.arange(n_levels), omitted)


@runtime_checkable
class Contrast(Protocol):
    """A way to code a factor beside an intercept."""

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""


def all_dummies(levels: Sequence[Any], style: Style) -> Coding:
    """A dummy for every level."""
    return Coding(_level_suffixes("", levels, style))


@dataclass(frozen=True)
class Treatment:
    """Compare each level with the reference: a level or, as in patsy, its position from 0."""

    reference: object = None

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        omitted = 0 if self.reference is None else find_level(self.reference, levels)
        suffixes = _level_suffixes("T.", levels, style)
        del suffixes[omitted]
        return Coding(suffixes, omitted=(omitted,))


@dataclass(frozen=True)
class Sum:
    """Compare each level with the mean of all; `omit` is the one without a column."""

    omit: object = None

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        omitted = len(levels) - 1 if self.omit is None else find_level(self.omit, levels)
        order = [*range(omitted), *range(omitted + 1, len(levels)), omitted]
        matrix = _matrix(ContrastsRegistry.sum(), len(levels))[:, np.argsort(order)]
        named = [f"[S.{patsy_text(levels[position])}]" for position in order[:-1]]
        return Coding(style.spell(named, _numbered(len(matrix))), matrix)


@dataclass(frozen=True)
class Helmert:
    """Compare each level with the mean of those before it."""

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        named = [f"[H.{patsy_text(level)}]" for level in levels[1:]]
        matrix = _matrix(ContrastsRegistry.helmert(), len(levels))
        return Coding(style.spell(named, _numbered(len(matrix))), matrix)


@dataclass(frozen=True)
class Diff:
    """Compare each level with the one before it."""

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        named = [f"[D.{patsy_text(level)}]" for level in levels[:-1]]
        steps = [f"{number + 1}-{number}" for number in range(1, len(levels))]
        return Coding(style.spell(named, steps), _matrix(ContrastsRegistry.diff(), len(levels)))


@dataclass(frozen=True)
class Poly:
    """Orthogonal polynomials in the levels' scores, which are evenly spaced unless given."""

    scores: Sequence[float] | None = None

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        if len(levels) > MAX_POLYNOMIAL_LEVELS:
            raise FormulaError(
                f"polynomial contrasts allow {MAX_POLYNOMIAL_LEVELS} levels, not {len(levels):,}; "
                "use an unordered factor"
            )
        if self.scores is not None and not len(set(self.scores)) == len(self.scores) == len(levels):
            raise FormulaError(f"give a distinct score for each of the {len(levels)} levels")
        first = style.spell([".Linear", ".Quadratic", ".Cubic"], [".L", ".Q", ".C"])
        suffixes = [*first, *(f"^{degree}" for degree in range(4, len(levels)))]
        scores = range(len(levels)) if self.scores is None else self.scores
        matrix = _orthonormal_polynomials(np.array(scores, dtype=np.float64))[1:]
        return Coding(suffixes[: len(matrix)], matrix)


def _orthonormal_polynomials(scores: Floats) -> Floats:
    """A row for each degree, by Arnoldi's iteration (Brubeck, Nakatsukasa and Trefethen, 2021).

    Powers of the scores, and the three-term recurrence, both lose orthogonality at high degrees.
    """
    centred = scores - scores.mean()
    rows = np.full((len(scores), len(scores)), len(scores) ** -0.5)
    for degree in range(1, len(scores)):
        row, lower = centred * rows[degree - 1], rows[:degree]
        for _ in range(2):  # The second pass removes the rounding errors of the first.
            row -= (lower @ row) @ lower
        rows[degree] = row / np.linalg.norm(row)
    return rows


@dataclass(frozen=True)
class NumberedTreatment:
    """R's ``contr.treatment``. Its base is a level's name, or a position from 1; -1 is the last."""

    base: int | str = 1
    numbered: bool = False

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        if isinstance(self.base, str):
            base = levels[find_level(self.base, levels)]
        elif self.base == -1 or self.base in range(1, len(levels) + 1):
            base = levels[-1 if self.base == -1 else int(self.base) - 1]
        else:
            raise FormulaError(f"base={self.base} must be from 1 to {len(levels)}")
        coding = Treatment(base).code(levels, style)
        numbers = [str(at + 1) for at in coding.kept] if self.numbered else coding.suffixes
        return Coding(style.spell(coding.suffixes, numbers), omitted=coding.omitted)


@dataclass(frozen=True)
class Sized:
    """One of R's contrasts, which was told the factor's levels or their number."""

    contrast: Contrast
    n: Any

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        is_listed = isinstance(self.n, list | tuple | np.ndarray)
        told = list(map(r_text, self.n)) if is_listed else self.n
        if told != (list(map(r_text, levels)) if is_listed else len(levels)):
            raise FormulaError(
                f"the contrast's first argument, {self.n!r}, must be the factor's {len(levels)} "
                "levels or their number; leave it out, and choose a reference with base="
            )
        return self.contrast.code(levels, style)


@dataclass(frozen=True)
class Selection:
    """The levels of one factor of ``i()`` that get no column: `ref`, and all but `keep`."""

    name: str
    ref: Sequence[Any] | None = None
    keep: Sequence[Any] | None = None

    def references(self, levels: Sequence[Any]) -> list[Any]:
        """The levels that `ref` names. As in fixest, TRUE is the first."""
        if self.ref is not None and len(self.ref) == 1 and self.ref[0] is True:
            return [levels[0]] if levels[0] is not False else [True]
        return self._among(self.ref or (), levels)

    def left_out(self, levels: Sequence[Any]) -> set[Any]:
        """The levels without a column."""
        kept = levels if self.keep is None else self._among(self.keep, levels)
        return {*self.references(levels), *set(levels).difference(kept)}

    def _among(self, wanted: Sequence[Any], levels: Sequence[Any]) -> list[Any]:
        by_text = {r_text(level): level for level in levels}
        for level in wanted:
            if r_text(level) not in by_text:
                raise FormulaError(
                    f"{level!r} is not among the values of {self.name}: {quoted(levels, 10)}"
                )
        return [by_text[r_text(level)] for level in wanted]


@dataclass(frozen=True)
class Indicators:
    """The dummies of fixest's ``i()`` (Bergé, 2018). Their suffixes are their whole names.

    Attributes
    ----------
    factors
        One factor, or two whose levels come in pairs.
    multiplier
        The text of the number that multiplies the dummies, if there is one.
    """

    factors: tuple[Selection, ...]
    multiplier: str | None = None

    @property
    def spans_constant(self) -> bool:
        """Whether the dummies add up to 1, so that beside an intercept the first must go."""
        return not self.multiplier and all(f.ref is f.keep is None for f in self.factors)

    def code(self, levels: Sequence[Any], style: Style, *, is_full: bool = False) -> Coding:
        """The columns for these levels."""
        cells = levels if len(self.factors) > 1 else [(level,) for level in levels]
        omitted = {0} if self.spans_constant and not is_full else set()
        for factor, values in zip(self.factors, zip(*cells, strict=True), strict=True):
            left_out = factor.left_out(list(dict.fromkeys(values)))
            omitted.update(at for at, value in enumerate(values) if value in left_out)
        names = [self._name(cell) for at, cell in enumerate(cells) if at not in omitted]
        if not names:
            raise FormulaError("ref= and keep= leave no level to estimate")
        return Coding(names, omitted=tuple(sorted(omitted)))

    def _name(self, cell: tuple[Any, ...]) -> str:
        words = [f"{f.name}::{r_text(v)}" for f, v in zip(self.factors, cell, strict=True)]
        return ":".join([*words, self.multiplier] if self.multiplier else words)


@dataclass(frozen=True, eq=False)
class Custom:
    """A matrix with a row for each level, or one of patsy's contrast objects."""

    given: Any

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        given = self.given
        if hasattr(given, "code_without_intercept"):
            given = given.code_without_intercept(list(levels))
        if isinstance(given, BasisColumns):
            given = given.columns.T
        matrix = np.array(getattr(given, "matrix", given), dtype=np.float64).T
        if matrix.ndim != 2 or matrix.shape[1] != len(levels) or not np.isfinite(matrix).all():
            raise FormulaError(f"a contrast matrix needs a row for each of {len(levels)} levels")
        named = getattr(given, "column_suffixes", [f"[custom{j}]" for j in range(len(matrix))])
        return Coding(style.spell(list(named), _numbered(len(matrix))), matrix)


def find_level(wanted: object, levels: Sequence[Any]) -> int:
    """The position of a level that is given as itself, as R's text for it, or by position."""
    if wanted in levels:
        return levels.index(wanted)
    texts = list(map(r_text, levels))
    if wanted in texts:
        return texts.index(str(wanted))
    if isinstance(wanted, int | np.integer) and -len(levels) <= wanted < len(levels):
        return int(wanted) % len(levels)
    raise FormulaError(f"the reference {wanted!r} is not among the levels {quoted(levels, 10)}")


def _level_suffixes(mark: str, levels: Sequence[Any], style: Style) -> list[str]:
    if style.r_names:
        return list(map(r_text, levels))
    return [f"[{mark}{text}]" for text in map(patsy_text, levels)]


def _matrix(contrasts: Any, n_levels: int) -> Floats:
    return np.array(contrasts.get_coding_matrix(range(n_levels)), dtype=np.float64).T


def _numbered(n_columns: int) -> list[str]:
    return [str(number + 1) for number in range(n_columns)]


def _sized(contrast: Contrast, n: object) -> Contrast:
    return contrast if n is None else Sized(contrast, n)


def _contr_treatment(n: object = None, base: int | str | None = None) -> Contrast:
    if isinstance(n, str) and base is None:  # formulaic's spelling of the reference
        return NumberedTreatment(n)
    return _sized(NumberedTreatment(1 if base is None else base, isinstance(n, int | float)), n)


# R's functions take the number of levels first, which the factor itself supplies here.
CONTRASTS: dict[str, Any] = {
    "Treatment": Treatment,
    "Sum": Sum,
    "Helmert": Helmert,
    "Diff": Diff,
    "Poly": Poly,
    "contr.treatment": _contr_treatment,
    "contr.SAS": lambda n=None: _sized(NumberedTreatment(-1, isinstance(n, int | float)), n),
    "contr.sum": lambda n=None: _sized(Sum(), n),
    "contr.helmert": lambda n=None: _sized(Helmert(), n),
    "contr.sdif": lambda n=None: _sized(Diff(), n),
    "contr.poly": lambda n=None, scores=None: _sized(Poly(scores), n),
}
