"""How the levels of a factor are ordered and coded as columns, and what those are called."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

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


@dataclass(frozen=True)
class Contrast:
    """A way to code a factor beside an intercept: one of the functions below, and its options.

    R's functions may also be told `n`, the factor's levels or their number, which must be right.
    """

    scheme: Callable[..., Coding]
    options: tuple[Any, ...] = ()
    n: Any = None

    def code(self, levels: Sequence[Any], style: Style) -> Coding:
        """The columns for these levels."""
        if self.n is not None:
            is_listed = isinstance(self.n, list | tuple | np.ndarray)
            told = list(map(r_text, self.n)) if is_listed else self.n
            if told != (list(map(r_text, levels)) if is_listed else len(levels)):
                raise FormulaError(
                    f"the contrast's first argument, {self.n!r}, must be the factor's "
                    f"{len(levels)} levels or their number; leave it out, and choose a reference "
                    "with base="
                )
        return self.scheme(levels, style, *self.options)


def all_dummies(levels: Sequence[Any], style: Style) -> Coding:
    """A dummy for every level."""
    return Coding(_level_suffixes("", levels, style))


def treatment(levels: Sequence[Any], style: Style, reference: object = None) -> Coding:
    """Compare each level with the reference: a level or, as in patsy, its position from 0."""
    omitted = 0 if reference is None else find_level(reference, levels)
    suffixes = _level_suffixes("T.", levels, style)
    del suffixes[omitted]
    return Coding(suffixes, omitted=(omitted,))


def r_treatment(levels: Sequence[Any], style: Style, base: int | str, numbered: bool) -> Coding:
    """R's ``contr.treatment``. Its base is a level's name, or a position from 1; -1 is the last."""
    if isinstance(base, str):
        reference = levels[find_level(base, levels)]
    elif base == -1 or base in range(1, len(levels) + 1):
        reference = levels[-1 if base == -1 else int(base) - 1]
    else:
        raise FormulaError(f"base={base} must be from 1 to {len(levels)}")
    coding = treatment(levels, style, reference)
    if numbered and style.r_names:
        return coding._replace(suffixes=[str(at + 1) for at in coding.kept])
    return coding


def sum_to_zero(levels: Sequence[Any], style: Style, omit: object = None) -> Coding:
    """Compare each level with the mean of all; `omit` is the one without a column."""
    omitted = len(levels) - 1 if omit is None else find_level(omit, levels)
    order = [*range(omitted), *range(omitted + 1, len(levels)), omitted]
    matrix = _matrix(ContrastsRegistry.sum(), len(levels))[:, np.argsort(order)]
    named = [f"[S.{patsy_text(levels[position])}]" for position in order[:-1]]
    return Coding(style.spell(named, _numbered(len(matrix))), matrix)


def helmert(levels: Sequence[Any], style: Style) -> Coding:
    """Compare each level with the mean of those before it."""
    named = [f"[H.{patsy_text(level)}]" for level in levels[1:]]
    matrix = _matrix(ContrastsRegistry.helmert(), len(levels))
    return Coding(style.spell(named, _numbered(len(matrix))), matrix)


def differences(levels: Sequence[Any], style: Style) -> Coding:
    """Compare each level with the one before it."""
    named = [f"[D.{patsy_text(level)}]" for level in levels[:-1]]
    steps = [f"{number + 1}-{number}" for number in range(1, len(levels))]
    return Coding(style.spell(named, steps), _matrix(ContrastsRegistry.diff(), len(levels)))


def custom(levels: Sequence[Any], style: Style, given: Any) -> Coding:
    """A matrix with a row for each level, or one of patsy's contrast objects."""
    if hasattr(given, "code_without_intercept"):
        given = given.code_without_intercept(list(levels))
    if isinstance(given, BasisColumns):
        given = given.columns.T
    matrix = np.array(getattr(given, "matrix", given), dtype=np.float64).T
    if matrix.ndim != 2 or matrix.shape[1] != len(levels) or not np.isfinite(matrix).all():
        raise FormulaError(f"a contrast matrix needs a row for each of {len(levels)} levels")
    named = getattr(given, "column_suffixes", [f"[custom{j}]" for j in range(len(matrix))])
    return Coding(style.spell(list(named), _numbered(len(matrix))), matrix)


def polynomial(levels: Sequence[Any], style: Style, scores: Any = None) -> Coding:
    """Orthogonal polynomials in the levels' scores, which are evenly spaced unless given."""
    if len(levels) > MAX_POLYNOMIAL_LEVELS:
        raise FormulaError(
            f"polynomial contrasts allow {MAX_POLYNOMIAL_LEVELS} levels, not {len(levels):,}; "
            "use an unordered factor"
        )
    scores = range(len(levels)) if scores is None else scores
    if not len(set(scores)) == len(scores) == len(levels):
        raise FormulaError(f"give a distinct score for each of the {len(levels)} levels")
    first = style.spell([".Linear", ".Quadratic", ".Cubic"], [".L", ".Q", ".C"])
    suffixes = [*first, *(f"^{degree}" for degree in range(4, len(levels)))]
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


def contr_treatment(n: object = None, base: int | str | None = None) -> Contrast:
    """R's ``contr.treatment``, which numbers its columns if `n` is a number."""
    if isinstance(n, str) and base is None:  # formulaic's spelling of the reference
        n, base = None, n
    return Contrast(r_treatment, (1 if base is None else base, isinstance(n, int | float)), n)


TREATMENT, POLYNOMIAL = Contrast(treatment), Contrast(polynomial)
# R's functions take the number of levels first, which the factor itself supplies here.
CONTRASTS: dict[str, Any] = {
    "Treatment": lambda reference=None: Contrast(treatment, (reference,)),
    "Sum": lambda omit=None: Contrast(sum_to_zero, (omit,)),
    "Helmert": lambda: Contrast(helmert),
    "Diff": lambda: Contrast(differences),
    "Poly": lambda scores=None: Contrast(polynomial, (scores,)),
    "contr.treatment": contr_treatment,
    "contr.SAS": lambda n=None: contr_treatment(n, -1),
    "contr.sum": lambda n=None: Contrast(sum_to_zero, n=n),
    "contr.helmert": lambda n=None: Contrast(helmert, n=n),
    "contr.sdif": lambda n=None: Contrast(differences, n=n),
    "contr.poly": lambda n=None, scores=None: Contrast(polynomial, (scores,), n),
}
