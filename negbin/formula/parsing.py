"""A formula, expanded into terms by the rules of Wilkinson and Rogers (1973), as R applies them.

formulaic builds the tree from a table of operators. The expansion is written here, because R's
order of terms and its reading of ``%in%`` and of a nested ``- 1`` are not formulaic's.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import TypeAlias

from formulaic.errors import FormulaSyntaxError  # type: ignore[import-untyped]
from formulaic.parser import algos, types  # type: ignore[import-untyped]

from negbin.errors import FormulaError
from negbin.formula.table import DataTable
from negbin.formula.variables import (
    Token,
    Tokens,
    Variable,
    column_variable,
    spell_as_patsy,
    split,
    tokenize,
    variable_from,
)
from negbin.parallel import cached_property

# A model of this many columns already takes seconds an iteration; `.^9` would never finish.
MAX_TERMS = 5_000

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "^": 6, "**": 6}
_SIGN_PRECEDENCE = 5
# R applies these after `+`, so they make one logical variable of all that is round them.
_LOGICAL = frozenset({"<", "<=", ">", ">=", "==", "!=", "&"})

_DOT = Token("name", ".")
_BARS = frozenset({"|", "||"})
# glmmTMB's names for the covariance of a random term, and whether its effects are correlated.
_STRUCTURES = {"us": True, "diag": False}
_OTHER_STRUCTURES = frozenset(
    {"ar1", "cs", "exp", "gau", "homcs", "homdiag", "mat", "ou", "rr", "toep"}
)

_SMOOTHERS = frozenset({"s", "te", "ti", "t2"})

_Node: TypeAlias = types.ASTNode | types.Token
# The variables of a term in the order written, under the set of them.
_Terms = dict[frozenset[str], tuple[str, ...]]


@dataclass(frozen=True)
class FormulaTerm:
    """A variable, or the interaction of several.

    Attributes
    ----------
    factors
        In the order of their first appearance in the formula, which is R's.
    written
        The same, in the order in which the term was written, which is patsy's.
    """

    factors: tuple[Variable, ...] = field(compare=False, repr=False)
    written: tuple[Variable, ...] = field(compare=False, repr=False)
    variables: frozenset[str]

    @cached_property
    def label(self) -> str:
        """The term as R prints it."""
        return ":".join(variable.key for variable in self.factors)

    @cached_property
    def text(self) -> str:
        """The term as patsy prints it."""
        return ":".join(map(_as_operand, self.written))


@dataclass(frozen=True)
class FormulaPart:
    """The terms of one linear predictor.

    Attributes
    ----------
    variables
        All that the part mentions. As in R, one that is subtracted still decides which rows
        are complete.
    random
        The random terms.
    smooths
        The calls of ``s()`` and ``te()``, once a frame has taken them out of `terms`.
    """

    intercept: bool
    terms: tuple[FormulaTerm, ...]
    offsets: tuple[Variable, ...] = ()
    variables: tuple[Variable, ...] = field(default=(), compare=False)
    random: tuple[RandomTerm, ...] = ()
    smooths: tuple[SmoothTerm, ...] = ()

    @cached_property
    def smooth_calls(self) -> dict[Variable, str]:
        """The variables that are calls of one of mgcv's functions, with that function's name."""
        names = {v: getattr(getattr(v.tree, "func", None), "id", "") for v in self.variables}
        return {variable: name for variable, name in names.items() if name in _SMOOTHERS}

    def __str__(self) -> str:
        words = [term.text for term in self.terms] + [offset.text for offset in self.offsets]
        fixed = " + ".join(words) + ("" if self.intercept else " - 1")
        fixed = fixed if words else str(int(self.intercept))
        return " + ".join([fixed, *(term.label for term in self.random)])

    @cached_property
    def encoded(self) -> tuple[Variable, ...]:
        """The variables of the fixed terms and the smooths, each once."""
        used = (*(term.factors for term in self.terms), *(term.variables for term in self.smooths))
        return tuple({v.key: v for variables in used for v in variables}.values())

    def without_random(self) -> FormulaPart:
        """The same part with only its fixed terms."""
        return replace(self, random=())


@dataclass(frozen=True)
class RandomTerm:
    """A random term of lme4 (Bates and others, 2015), such as ``(1 + x | a:b)``.

    Attributes
    ----------
    effects
        What varies between the groups: the left of the bar.
    grouping
        The factors whose combinations are the groups.
    correlated
        Whether the effects of a group have a full covariance, as after ``|`` but not ``||``.
    """

    effects: FormulaPart
    grouping: FormulaTerm
    correlated: bool = True

    @property
    def name(self) -> str:
        """The grouping, as in ``"a:b"``."""
        return ":".join(variable.column or variable.text for variable in self.grouping.written)

    @property
    def label(self) -> str:
        """The term as a formula prints it."""
        effects = [str(int(self.effects.intercept)), *(term.text for term in self.effects.terms)]
        return f"({' + '.join(effects)} {'|' if self.correlated else '||'} {self.grouping.text})"


@dataclass(frozen=True)
class SmoothTerm:
    """A call of mgcv's ``s()`` or ``te()``, whose `options` are yet to be evaluated."""

    call: Variable
    is_tensor: bool = field(compare=False)
    covariates: tuple[Variable, ...] = field(compare=False)
    by: Variable | None = field(compare=False)
    options: Mapping[str, Variable] = field(compare=False)

    @classmethod
    def from_variable(cls, call: Variable) -> SmoothTerm:
        """Read the call, and refuse by name what is not supported."""
        function, brackets = tokenize(call.text)
        covariates, options = _arguments(brackets.inside)
        if function.text not in ("s", "te"):
            raise FormulaError(f"{function.text}(), as in {call.text}, is not supported; use te()")
        for name in sorted(options.keys() - {"k", "bs", "by"}):
            raise FormulaError(
                f"{name}=, as in {call.text}, is not supported; a smooth takes k=, bs= and by=, "
                "and ns() gives a spline without a penalty"
            )
        if not covariates or len(set(covariates)) < len(covariates):
            raise FormulaError(f"{call.text} must name each of its covariates once, as in s(x)")
        return cls(call, function.text == "te", covariates, options.pop("by", None), options)

    @property
    def variables(self) -> tuple[Variable, ...]:
        """What it reads from each row."""
        return (*self.covariates, self.by) if self.by else self.covariates

    @property
    def label(self) -> str:
        """The term as mgcv prints it."""
        inside = ",".join(variable.key for variable in self.covariates)
        return f"{'te' if self.is_tensor else 's'}({inside}){f':{self.by.key}' if self.by else ''}"


def _arguments(tokens: Tokens) -> tuple[tuple[Variable, ...], dict[str, Variable]]:
    """Return the arguments of a call that go by position, and those that go by name."""
    pieces = [piece for piece in split(tokens, {","}) if piece]
    named = [piece for piece in pieces if piece[2:] and piece[1].text == "="]
    by_name = {piece[0].text: variable_from(piece[2:]) for piece in named}
    if len(by_name) < len(named):
        raise FormulaError(f"an argument is given twice in ({spell_as_patsy(tokens)})")
    return tuple(variable_from(piece) for piece in pieces if piece not in named), by_name


def _in_lme4_spelling(tokens: Tokens) -> Tokens:
    """Respell mgcv's ``s(g, bs="re")`` as ``(1 | g)``, and leave anything else as it is."""
    if len(tokens) != 2 or tokens[0].text != "s" or tokens[1].text != "(":
        return tokens
    if not any(token.text in ("'re'", '"re"') for token in tokens[1].inside):
        return tokens
    groupings, options = _arguments(tokens[1].inside)
    if "bs" not in options:
        return tokens
    if len(groupings) != 1 or options.keys() - {"bs", "by"}:
        raise FormulaError(
            f"{spell_as_patsy(tokens)} is not supported; with bs='re' give one factor, or write "
            "(0 + x | g) for a random slope, and (1 | a:b) for an interaction"
        )
    effects = f"0 + {_as_operand(options['by'])}" if "by" in options else "1"
    return tokenize(f"({effects} || {_as_operand(groupings[0])})")


def _as_operand(variable: Variable) -> str:
    is_simple = isinstance(variable.tree, ast.Name | ast.Call | ast.Attribute | ast.Subscript)
    return variable.text if is_simple else f"({variable.text})"


class _Operators(types.OperatorResolver):  # type: ignore[misc]
    @property
    def operators(self) -> list[types.Operator]:
        infix = [
            types.Operator(symbol, arity=2, precedence=precedence, associativity="left")
            for symbol, precedence in _PRECEDENCE.items()
        ]
        signs = [
            types.Operator(f"sign{sign}", arity=1, precedence=_SIGN_PRECEDENCE, fixity="prefix")
            for sign in "+-"
        ]
        return infix + signs


_OPERATORS = _Operators()


def expand_part(
    tokens: Tokens, response: Variable | None = None, dot: Sequence[Variable] = ()
) -> FormulaPart:
    """Return the part that `tokens` describe."""
    expansion = _Expansion(dot, {response.key: response} if response else {})
    try:
        tree = algos.tokens_to_ast(list(expansion.operands(tokens)), _OPERATORS)
    except FormulaSyntaxError:
        tree = None
    if tree is None:
        raise FormulaError(
            f"cannot read {spell_as_patsy(tokens)!r} as terms; look for a missing or doubled "
            "operator, and put a name that has spaces in `backticks`"
        )
    found = expansion.terms(tree, adding=True)
    if response:
        found.pop(frozenset({response.key}), None)
    random = [term for key, term in expansion.random.items() if found.pop(frozenset({key}), None)]
    if not all(keys.isdisjoint(expansion.random) for keys in found):
        raise FormulaError("a random term cannot interact; add it alone, as in y ~ x + (1 | site)")
    known = expansion.variables
    position = {key: index for index, key in enumerate(known)}
    offsets = {key: variable for key, variable in known.items() if variable.is_offset}
    _refuse_misplaced(offsets, found)
    terms = tuple(
        FormulaTerm(
            tuple(known[key] for key in sorted(written, key=position.__getitem__)),
            tuple(known[key] for key in written),
            keys,
        )
        for keys, written in sorted(found.items(), key=lambda item: len(item[0]))
        if keys.isdisjoint(offsets)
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


def expand_groupings(tokens: Tokens) -> list[FormulaTerm]:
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
    part = expand_part(tokens)
    if part.offsets or part.random or not part.terms or not part.intercept or _has_dot(tokens):
        raise FormulaError(f"{text!r} must have only factors, as in 'firm + firm:year'")
    # A formula puts interactions last, but the first absorbed factor is the one with the intercept.
    written = [spell_as_patsy(piece) for piece in split(tokens, {"+"})]
    return sorted(part.terms, key=lambda term: [*written, term.text].index(term.text))


def _random_terms(tokens: Tokens, correlated: bool) -> list[RandomTerm]:
    """Read what the brackets of a random term hold. A nested grouping gives several terms."""
    sides, text = split(tokens, _BARS), spell_as_patsy(tokens)
    if len(sides) != 2 or not all(sides):
        raise FormulaError(f"cannot read ({text}); a random term is written as in (1 + x | site)")
    effects = expand_part(sides[0])
    if effects.random or effects.offsets or _has_dot(sides[0]):
        raise FormulaError(f"the left of ({text}) must name its terms, with no offset or other bar")
    if not (effects.terms or effects.intercept):
        raise FormulaError(f"({text}) has no effect; write 1 for a random intercept")
    correlated = not effects.terms or (correlated and Token("operator", "||") not in tokens)
    return [RandomTerm(effects, grouping, correlated) for grouping in expand_groupings(sides[1])]


def _is_random(token: Token) -> bool:
    """Whether a token is brackets round a bar that is not a logical 'or'."""
    inside = {each.text for each in token.inside}
    return token.text == "(" and not inside.isdisjoint(_BARS) and inside.isdisjoint(_LOGICAL)


@dataclass
class _Expansion:
    dot: Sequence[Variable]
    variables: dict[str, Variable]
    intercept: bool = True
    random: dict[str, RandomTerm] = field(default_factory=dict)

    def operands(self, tokens: Tokens) -> Iterator[types.Token]:
        """Regroup tokens as formulaic's: a call or a comparison is one operand."""
        if any(token.text in _LOGICAL for token in tokens):
            yield self._operand(tokens)
            return
        start = 0
        while start < len(tokens):
            token, stop = tokens[start], _operand_end(tokens, start)
            if token.text == "!":
                stop = len(tokens)
                yield self._operand(tokens[start:])
            elif token.kind in ("operator", "prefix"):
                yield _operator(token)
            elif stop <= start + 2 and (random := self._random(tokens[start:stop])):
                yield from random
            elif stop > start + 1 or token.kind == "name":
                yield self._operand(tokens[start:stop])
            elif token.kind == "number":
                yield types.Token(token.text.removesuffix("L"), kind="value")
            elif token.text == "(" and token.inside:
                yield from self._bracketed(token.inside)
            else:
                raise FormulaError(
                    f"{spell_as_patsy([token])} is not a term; write a name in `backticks`, "
                    "and arithmetic inside I()"
                )
            start = stop

    def _bracketed(self, tokens: Tokens) -> Iterator[types.Token]:
        if any(token.text in _BARS for token in tokens):
            yield self._operand(tokens)
        else:
            yield from _in_brackets(self.operands(tokens))

    def _random(self, tokens: Tokens) -> list[types.Token]:
        """The operands of ``(1 | a/b)`` or ``diag(1 + x | g)``; none for anything else."""
        tokens = _in_lme4_spelling(tokens)
        structure = tokens[0].text if len(tokens) == 2 else "us"
        if not _is_random(tokens[-1]) or structure not in {*_STRUCTURES, *_OTHER_STRUCTURES}:
            return []
        if structure not in _STRUCTURES:
            raise FormulaError(
                f"the covariance structure {structure}() is not supported; a random term has a "
                "full covariance, as in (1 + x | g), or a diagonal one, as in (1 + x || g)"
            )
        operands = []
        for term in _random_terms(tokens[-1].inside, _STRUCTURES[structure]):
            key = next((key for key, known in self.random.items() if known == term), term.label)
            self.random.setdefault(key, term)
            operands += [types.Token("+", kind="operator"), types.Token(key, kind="python")]
        return list(_in_brackets(operands[1:]))

    def _operand(self, tokens: Tokens) -> types.Token:
        if len(tokens) == 1 and tokens[0].text == ".":
            for variable in self.dot:
                self.variables.setdefault(variable.key, variable)
            return types.Token(".", kind="name")
        variable = variable_from(tokens)
        self.variables.setdefault(variable.key, variable)
        return types.Token(variable.key, kind="python")

    def terms(self, node: _Node, adding: bool) -> _Terms:
        """Expand a tree. `adding` is false under a minus, where ``1`` and ``0`` swap roles."""
        # A long sum is a deep tree, so its left edge is walked without recursion.
        pending = []
        while isinstance(node, types.ASTNode) and node.operator.arity == 2:
            symbol = node.operator.symbol
            node, right = node.args
            if symbol not in ("+", "-", "^", "**") and (_is_number(node) or _is_number(right)):
                raise FormulaError(
                    f"outside I(), {symbol} joins terms, not numbers; write arithmetic inside I()"
                )
            pending.append((symbol, right))
        terms = self._leaf(node, adding)
        for symbol, right in reversed(pending):
            if symbol in ("^", "**"):
                terms = _power(terms, right)
            else:
                terms = _combine(symbol, terms, self.terms(right, adding != (symbol == "-")))
        return terms

    def _leaf(self, node: _Node, adding: bool) -> _Terms:
        if isinstance(node, types.ASTNode):
            (operand,) = node.args
            if node.operator.symbol == "sign+":
                return self.terms(operand, adding)
            self.terms(operand, not adding)
            return {}
        if _is_number(node):
            if float(node.token) not in (0.0, 1.0):
                raise FormulaError(
                    f"the number {node.token} is not a term; write arithmetic inside I()"
                )
            self.intercept = adding == (float(node.token) == 1)
            return {}
        keys = [variable.key for variable in self.dot] if node.token == "." else [node.token]
        return _distinct((key,) for key in keys)


def _in_brackets(operands: Iterable[types.Token]) -> Iterator[types.Token]:
    yield types.Token("(", kind="context")
    yield from operands
    yield types.Token(")", kind="context")


def _operator(token: Token) -> types.Token:
    if token.kind == "prefix" and token.text in "+-":
        return types.Token(f"sign{token.text}", kind="operator")
    if token.text not in _PRECEDENCE:
        raise FormulaError(
            f"{token.text!r} cannot join the terms of a formula; write arithmetic inside I()"
        )
    return types.Token(token.text, kind="operator")


def _is_number(node: _Node) -> bool:
    return isinstance(node, types.Token) and node.kind is types.Token.Kind.VALUE


def _operand_end(tokens: Tokens, start: int) -> int:
    """Where a name ends, with the calls, subscripts and attributes that follow it."""
    stop = start + 1
    if tokens[start].kind in ("name", "brackets"):
        while stop < len(tokens):
            if tokens[stop].text == "$":
                stop += 2
            elif tokens[stop].kind in ("brackets", "attribute"):
                stop += 1
            else:
                break
    return stop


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


def _power(terms: _Terms, exponent: _Node) -> _Terms:
    order = float(exponent.token) if _is_number(exponent) else 0.0
    if order < 1 or not order.is_integer():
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
        repeats = [self.parts[-1].without_random()] * (n_parts - len(self.parts))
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
    parts = tuple(expand_part(right, response, dot) for right in rights)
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


def _has_dot(tokens: Tokens) -> bool:
    return any(token == _DOT or _has_dot(token.inside) for token in tokens)


def _replace_dots(tokens: Tokens, replacement: Sequence[Token]) -> Iterator[Token]:
    for token in tokens:
        if token == _DOT:
            yield from replacement
        else:
            yield token._replace(inside=tuple(_replace_dots(token.inside, replacement)))
