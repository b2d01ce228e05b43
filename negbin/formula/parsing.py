"""Expand a formula into terms, by the rules of Wilkinson and Rogers (1973) as R applies them.

formulaic is not used here, because R's order of terms and its reading of ``%in%`` and of a nested
``- 1`` are not formulaic's.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from negbin.errors import FormulaError, NegbinError
from negbin.formula.columns import Factor
from negbin.formula.table import DataTable
from negbin.formula.terms import FormulaPart, FormulaTerm, RandomTerm
from negbin.formula.variables import (
    Token,
    Tokens,
    Variable,
    column_variable,
    read_arguments,
    spell_as_patsy,
    split,
    tokenize,
    variable_from,
    walk,
)

# A model of this many columns already takes seconds an iteration; `.^9` would never finish.
MAX_TERMS = 5_000

# The operators that join terms, from those that R applies last. Signs and powers come before all.
_PRECEDENCE = (("+", "-"), ("*", "/"), ("%in%",), (":",))
# R applies these after `+`, so they make one logical variable of all that is round them.
_LOGICAL = frozenset({"<", "<=", ">", ">=", "==", "!=", "&"})

_DOT = Token("name", ".")
_BARS = frozenset({"|", "||"})
# glmmTMB's names for the covariance of a random term, besides us() and diag().
_OTHER_STRUCTURES = frozenset(
    {"ar1", "cs", "exp", "gau", "homcs", "homdiag", "mat", "ou", "rr", "toep"}
)

# The variables of a term in the order written, under the set of them.
_Terms = dict[frozenset[str], tuple[str, ...]]


@dataclass(frozen=True)
class Formula:
    """A parsed formula.

    Attributes
    ----------
    left
        The response, if there is one.
    parts
        The right side, split at ``|``.
    has_dot
        Whether a ``.`` still waits for `expand`. Until then it stands for no term.
    """

    text: str
    left: Variable | None
    parts: tuple[FormulaPart, ...]
    has_dot: bool

    def __str__(self) -> str:
        return self.text

    @property
    def response(self) -> str | None:
        """The text of the response."""
        return self.left.text if self.left else None

    @property
    def random(self) -> tuple[RandomTerm, ...]:
        """The random terms of all the parts."""
        return tuple(term for part in self.parts for term in part.random)

    def with_parts(self, n_parts: int) -> Formula:
        """Repeat a single part, as ``zeroinfl("y ~ x")`` does, but not its random terms."""
        if len(self.parts) >= n_parts:
            return self
        repeats = [replace(self.parts[-1], random=())] * (n_parts - len(self.parts))
        return replace(self, parts=(*self.parts, *repeats))

    def expand(
        self, table: DataTable, response: Variable | None = None, groups: Sequence[str] = ()
    ) -> Formula:
        """Replace ``.`` with every column that is not the response's, or one of the `groups`.

        A one-sided formula can be told the `response` of the model that it belongs to.
        """
        if not self.has_dot:
            return self
        left = self.left or response
        grouping = (factor.column for term in self.random for factor in term.grouping.factors)
        taken = {*groups, *(left.names if left else ()), *grouping}
        return _expand(self.text, tuple(name for name in table.names if name not in taken))

    def update(self, change: str) -> Formula:
        """Return the formula in which each ``.`` of `change` stands for what was there.

        A change without ``|`` applies to every part.

        Examples
        --------
        >>> str(parse("y ~ a * b + x").update(". ~ . - a:b + log(z)"))
        'y ~ a + b + x + log(z)'
        """
        if self.has_dot:
            raise FormulaError(f"expand the '.' in {self.text!r} on a table before updating it")
        left, rights = _sides(change if "~" in str(change) else f"~ {change}")
        olds = self.with_parts(len(rights)).parts
        if len(rights) == 1:
            rights *= len(olds)
        response = spell_as_patsy(
            list(_replace_dots(left or [_DOT], tokenize(self.response or "")))
        )
        parts = [
            spell_as_patsy(list(_replace_dots(right, tokenize(f"({old})"))))
            for right, old in zip(rights, olds, strict=False)
        ]
        return parse(parse(f"{response} ~ {' | '.join(parts)}")._spelled_out())

    def _spelled_out(self) -> str:
        return f"{self.response or ''} ~ {' | '.join(map(str, self.parts))}".lstrip()


def parse(text: str) -> Formula:
    """Read a formula.

    Examples
    --------
    >>> [term.label for term in parse("y ~ (a + b)^2 + I(x**2)").parts[0].terms]
    ['a', 'b', 'I(x^2)', 'a:b']
    """
    if not isinstance(text, str):
        raise FormulaError(
            f"a formula is text such as 'y ~ x', not a {type(text).__name__}; "
            "for arrays use nb.Model(y, X)"
        )
    return _parse(text, ())


@lru_cache(maxsize=256)
def _parse(text: str, columns: tuple[str, ...]) -> Formula:
    left, rights = _sides(text)
    response = variable_from(left) if left else None
    dot = list(map(column_variable, columns))
    parts = tuple(_expand_part(right, response, dot) for right in rights)
    return Formula(text.strip(), response, parts, any(map(_has_dot, rights)))


@lru_cache(maxsize=32)
def _expand(text: str, columns: tuple[str, ...]) -> Formula:
    formula = _parse(text, columns)
    # The parts are kept, not read again from the text, for the variables that were subtracted.
    return replace(formula, text=formula._spelled_out(), has_dot=False)


def _sides(text: str) -> tuple[Tokens, list[tuple[Token, ...]]]:
    sides = split(tokenize(text), {"~"})
    if len(sides) != 2:
        raise FormulaError(f"a formula has exactly one '~', as in 'y ~ x', but this is {text!r}")
    left, right = sides
    rights = split(right, {"|"})
    if not all(rights):
        raise FormulaError(f"{text!r} has no terms after a '~' or '|'; write 1 for an intercept")
    if any(token.text in ("+", "|") for token in left) or left[:1] == (Token("name", "cbind"),):
        raise FormulaError(
            f"the response {spell_as_patsy(left)!r} must be one count; write a sum as I(a + b), "
            "or fit several responses with nb.fit_many"
        )
    return left, rights


def _replace_dots(tokens: Tokens, replacement: Sequence[Token]) -> Iterator[Token]:
    for token in tokens:
        if token == _DOT:
            yield from replacement
        else:
            yield token._replace(inside=tuple(_replace_dots(token.inside, replacement)))


def _has_dot(tokens: Tokens) -> bool:
    return _DOT in walk(tokens)


def read_absorb(absorb: Any, table: DataTable) -> tuple[str, ...]:
    """Return the text of each factor in ``"firm + firm^year"``, or in a list of such texts."""
    texts = [absorb] if isinstance(absorb, str) else absorb
    is_listed = isinstance(texts, list | tuple) and 0 < len(texts) != table.n_rows
    if not is_listed or not all(isinstance(text, str) and text.strip("~ ") for text in texts):
        raise NegbinError("absorb= names columns of the data, as in absorb='firm + year'")
    sources: list[str] = []
    for text in texts:
        sources += [text] if text in table else [term.text for term in parse_groupings(text)]
    return tuple(dict.fromkeys(sources))


@lru_cache(maxsize=64)
def parse_groupings(text: str) -> list[FormulaTerm]:
    """Read text such as ``"firm + firm^year"``."""
    tokens = tokenize(text.strip().removeprefix("~"))
    if any(token.text in ("~", "|") for token in tokens):
        raise FormulaError(f"{text!r} must have only factors, as in 'firm + firm:year'")
    return _expand_groupings(tokens)


def _expand_groupings(tokens: Tokens) -> list[FormulaTerm]:
    """Return the factors and interactions that `tokens` name, in the order in which they do.

    ``a/b`` is ``a + a:b``, as in lme4, and ``a^b`` is ``a:b``, as in fixest.
    """
    text = spell_as_patsy(tokens)
    tokens = [
        Token("operator", ":") if token.text == "^" and after.kind != "number" else token
        for token, after in pairwise([*tokens, _DOT])
    ]
    if any(token.text == "[" for token in tokens):
        raise FormulaError(f"varying slopes, as in {text}, are not supported; write g:x as a term")
    part = _expand_part(tokens)
    if part.offsets or part.random or not part.terms or not part.intercept or _has_dot(tokens):
        raise FormulaError(f"{text!r} must have only factors, as in 'firm + firm:year'")
    # A formula puts interactions last, but the first absorbed factor is the one with the intercept.
    written = [spell_as_patsy(piece) for piece in split(tokens, {"+"})]
    return sorted(part.terms, key=lambda term: [*written, term.text].index(term.text))


def interaction_of(factors: Sequence[Variable], written: Sequence[Variable]) -> FormulaTerm:
    """Return the term of some variables, given in R's order and as they were written."""
    keys, text = [variable.key for variable in factors], ":".join(map(_as_operand, written))
    return FormulaTerm(tuple(factors), tuple(written), frozenset(keys), ":".join(keys), text)


def _as_operand(variable: Variable) -> str:
    is_simple = isinstance(variable.tree, ast.Name | ast.Call | ast.Attribute | ast.Subscript)
    return variable.text if is_simple else f"({variable.text})"


def _expand_part(
    tokens: Tokens, response: Variable | None = None, dot: Sequence[Variable] = ()
) -> FormulaPart:
    expansion = _Expansion(tokens, dot, {response.key: response} if response else {})
    found = expansion.terms(tokens, adding=True)
    if response:
        found.pop(frozenset({response.key}), None)
    random = [term for term, key in expansion.random.items() if found.pop(frozenset({key}), None)]
    if not all(keys.isdisjoint(expansion.random.values()) for keys in found):
        raise FormulaError("a random term cannot interact; add it alone, as in y ~ x + (1 | site)")
    known = expansion.variables
    position = {key: index for index, key in enumerate(known)}
    offsets = {key: variable for key, variable in known.items() if variable.function == "offset"}
    _refuse_misplaced(offsets, found)
    terms = tuple(
        interaction_of(
            [known[key] for key in sorted(written, key=position.__getitem__)],
            [known[key] for key in written],
        )
        for written in sorted(found.values(), key=len)
        if offsets.keys().isdisjoint(written)
    )
    variables = [variable for variable in known.values() if variable is not response]
    variables += [v for term in random for v in (*term.effects.variables, *term.grouping.factors)]
    return FormulaPart(
        expansion.intercept, terms, tuple(offsets.values()), tuple(variables), tuple(random)
    )


def _refuse_misplaced(offsets: Collection[str], terms: _Terms) -> None:
    """R adds any offset that is named, and drops its interactions, as ``(. + z)^2`` needs."""
    for offset in offsets:
        crossed = {key for keys in terms if offset in keys for key in keys}
        kept = {key for keys in terms if keys.isdisjoint(offsets) for key in keys}
        if not crossed or not crossed <= {*kept, *offsets}:
            raise FormulaError(
                f"{offset} can only be added, as in y ~ x + {offset}; write a sign or a product "
                "inside its brackets, and for a model without it write the formula without it"
            )


@dataclass
class _Expansion:
    """Expands the tokens of one part, and gathers its variables in the order of their mention."""

    whole: Tokens
    dot: Sequence[Variable]
    variables: dict[str, Variable]
    intercept: bool = True
    random: dict[RandomTerm, str] = field(default_factory=dict)

    def terms(self, tokens: Tokens, adding: bool) -> _Terms:
        """Expand a sum. `adding` is false under a minus, where ``1`` and ``0`` swap roles."""
        texts = [token.text for token in tokens]
        if not _LOGICAL.isdisjoint(texts):
            return self._variable(tokens)
        if "!" in texts:  # It negates all that follows it.
            at = texts.index("!")
            tokens = [*tokens[:at], Token("negation", "!", tuple(tokens[at:]))]
        return self._joined(tokens, adding, 0)

    def _joined(self, tokens: Tokens, adding: bool, level: int) -> _Terms:
        """Apply the operators of one level of precedence, from left to right."""
        if level == len(_PRECEDENCE):
            return self._signed(tokens, adding)
        operators = [Token("operator", symbol) for symbol in _PRECEDENCE[level]]
        cuts = [at for at, token in enumerate(tokens) if token in operators]
        pieces = [tokens[start + 1 : stop] for start, stop in pairwise([-1, *cuts, len(tokens)])]
        if level and cuts and any(_number(piece) is not None for piece in pieces):
            raise FormulaError(
                f"outside I(), {tokens[cuts[0]].text} joins terms, not numbers; write arithmetic "
                "inside I()"
            )
        terms = self._joined(pieces[0], adding, level + 1)
        for cut, piece in zip(cuts, pieces[1:], strict=True):
            symbol = tokens[cut].text
            right = self._joined(piece, adding != (symbol == "-"), level + 1)
            terms = _combine(symbol, terms, right)
        return terms

    def _signed(self, tokens: Tokens, adding: bool) -> _Terms:
        """Expand an operand with its signs and powers. After a minus sign it leaves no term."""
        signs = [*takewhile(lambda token: token.text in ("+", "-"), tokens)]
        n_minus = signs.count(Token("prefix", "-"))
        base, *exponents = split(tokens[len(signs) :], {"^", "**"})
        terms = self._operand(base, adding != bool(n_minus % 2))
        for exponent in exponents:
            terms = _power(terms, _number(exponent) or 0)
        return {} if n_minus else terms

    def _operand(self, tokens: Tokens, adding: bool) -> _Terms:
        for token in tokens:
            if token.kind in ("operator", "prefix") and token.text != "$":
                raise FormulaError(
                    f"{token.text!r} cannot join the terms of a formula; write arithmetic "
                    "inside I()"
                )
        if not _is_one_operand(tokens):
            raise FormulaError(
                f"cannot read {spell_as_patsy(self.whole)!r} as terms; look for a missing or "
                "doubled operator, and put a name that has spaces in `backticks`"
            )
        first = tokens[0]
        if (number := _number(tokens)) is not None:
            if number not in (0, 1):
                raise FormulaError(
                    f"the number {number:g} is not a term; write arithmetic inside I()"
                )
            self.intercept = adding == (number == 1)
            return {}
        if first.kind == "negation":
            return self._variable(first.inside)
        if random := _random_terms(tokens):
            return _distinct((self.random.setdefault(term, term.label),) for term in random)
        if len(tokens) > 1 or first.kind == "name":
            return self._variable(tokens)
        if first.text != "(" or not first.inside:
            raise FormulaError(
                f"{spell_as_patsy(tokens)} is not a term; write a name in `backticks`, and "
                "arithmetic inside I()"
            )
        return self.terms(first.inside, adding)

    def _variable(self, tokens: Tokens) -> _Terms:
        variables = self.dot if [*tokens] == [_DOT] else [variable_from(tokens)]
        for variable in variables:
            self.variables.setdefault(variable.key, variable)
        return _distinct((variable.key,) for variable in variables)


def _is_one_operand(tokens: Tokens) -> bool:
    """Whether this is one token, or a name with the calls, subscripts and attributes after it."""
    return len(tokens) == 1 or (
        bool(tokens)
        and tokens[0].kind in ("name", "brackets")
        and all(
            token.kind in ("brackets", "attribute") or "$" in (before.text, token.text)
            for before, token in pairwise(tokens)
        )
    )


def _number(tokens: Tokens) -> float | None:
    """The number that the tokens are, in any brackets; None if they are anything else."""
    if len(tokens) != 1:
        return None
    kind, text, inside = tokens[0]
    if text == "(":
        return _number(inside)
    return float(text.removesuffix("L")) if kind == "number" else None


def _combine(symbol: str, left: _Terms, right: _Terms) -> _Terms:
    if symbol == "-":
        return {keys: term for keys, term in left.items() if keys not in right}
    if symbol == "+":
        return _extend(left, right.values())
    if not left:
        return {}
    if symbol == "%in%":
        return _distinct(term + _all_variables(right) for term in left.values())
    if symbol == "/":
        return _extend(dict(left), (_all_variables(left) + term for term in right.values()))
    products = (first + second for first in left.values() for second in right.values())
    return _extend(_extend(dict(left), right.values()) if symbol == "*" else {}, products)


def _power(terms: _Terms, order: float) -> _Terms:
    if order < 1 or order % 1:
        raise FormulaError(
            "outside I(), ^ takes a whole number and crosses terms, as in (a + b)^2; "
            "write a power as I(x^0.5)"
        )
    crossed = terms
    for _ in range(min(int(order), len(terms)) - 1):
        crossed = _combine(":", terms, crossed)
    return crossed


def _all_variables(terms: _Terms) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for term in terms.values() for key in term))


def _distinct(terms: Iterable[tuple[str, ...]]) -> _Terms:
    return _extend({}, terms)


def _extend(terms: _Terms, more: Iterable[tuple[str, ...]]) -> _Terms:
    for term in more:
        keys = frozenset(term)
        if keys not in terms:
            terms[keys] = tuple(dict.fromkeys(term))
            if len(terms) > MAX_TERMS:
                raise FormulaError(
                    f"the formula expands to more than {MAX_TERMS:,} terms, which is the limit; "
                    "lower the order of the interactions, as in (a + b + c)^2"
                )
    return terms


def _random_terms(tokens: Tokens) -> list[RandomTerm]:
    """Read ``(1 | a/b)`` or ``diag(1 + x | g)``, with a term for each grouping; or else none."""
    *function, brackets = _in_lme4_spelling(tokens)
    structure, marks = spell_as_patsy(function) or "us", {each.text for each in brackets.inside}
    if brackets.text != "(" or marks.isdisjoint(_BARS) or not marks.isdisjoint(_LOGICAL):
        return []
    if structure in _OTHER_STRUCTURES:
        raise FormulaError(
            f"the covariance structure {structure}() is not supported; a random term has a "
            "full covariance, as in (1 + x | g), or a diagonal one, as in (1 + x || g)"
        )
    if structure not in ("us", "diag"):
        return []
    sides, text = split(brackets.inside, _BARS), spell_as_patsy(brackets.inside)
    if len(sides) != 2 or not all(sides):
        raise FormulaError(f"cannot read ({text}); a random term is written as in (1 + x | site)")
    effects = _expand_part(sides[0])
    if effects.random or effects.offsets or _has_dot(sides[0]):
        raise FormulaError(f"the left of ({text}) must name its terms, with no offset or other bar")
    if not (effects.terms or effects.intercept):
        raise FormulaError(f"({text}) has no effect; write 1 for a random intercept")
    correlated = not effects.terms or (structure == "us" and "||" not in marks)
    return [RandomTerm(effects, grouping, correlated) for grouping in _expand_groupings(sides[1])]


def with_re_respelled(text: Any, table: DataTable) -> Any:
    """Respell each ``s(g, x, bs="re")`` of a formula. Only the table tells groups from slopes."""
    if not isinstance(text, str) or not ("'re'" in text or '"re"' in text):
        return text
    respelled: list[Token] = []
    for token in tokenize(text):
        call = [*respelled[-1:], token]
        has_several = call[0].text == "s" and len(read_arguments(token.inside)[0]) > 1
        respelled[-1:] = _in_lme4_spelling(call, table) if has_several else call
    return text if respelled == list(tokenize(text)) else spell_as_patsy(respelled)


def _in_lme4_spelling(tokens: Tokens, table: DataTable | None = None) -> Tokens:
    """Respell mgcv's ``s(g, bs="re")`` as ``(1 | g)``, and leave anything else as it is."""
    if len(tokens) != 2 or tokens[0].text != "s" or tokens[1].text != "(":
        return tokens
    if not any(token.text in ("'re'", '"re"') for token in tokens[1].inside):
        return tokens
    variables, options = read_arguments(tokens[1].inside)
    if "bs" not in options:
        return tokens
    groups = _groups_among(variables, table)
    if not groups or options.keys() - {"bs", "by"}:
        raise FormulaError(
            f"cannot tell the groups and slopes of {spell_as_patsy(tokens)}; write (0 + x | g) for "
            "a random slope, and (1 | a:b) for the groups of two factors"
        )
    slopes = [v for v in (*variables, options.get("by")) if v and v not in groups]
    effects = f"0 + {':'.join(map(_as_operand, slopes))}" if slopes else "1"
    return tokenize(f"({effects} || {':'.join(map(_as_operand, groups))})")


def _groups_among(variables: Sequence[Variable], table: DataTable | None) -> Sequence[Variable]:
    """Return the factors; or without any, the only variable, or the only column of integers."""
    if len(variables) == 1 or table is None:
        return variables if len(variables) == 1 else []
    columns = {v: table.column(v.column) for v in variables if v.column}
    factors = [
        v
        for v in variables
        if isinstance(columns.get(v), Factor) or any(map(v.is_factor_of, v.names))
    ]
    whole = [v for v, x in columns.items() if isinstance(x, np.ndarray) and x.dtype.kind in "iu"]
    return factors or (whole if len(whole) == 1 else [])
