"""The right side of a formula, expanded into terms by R's rules.

formulaic builds the tree from a table of operators. The expansion is written here, because R's
order of terms and its reading of ``%in%`` and of a nested ``- 1`` are not formulaic's.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from formulaic.errors import FormulaSyntaxError  # type: ignore[import-untyped]
from formulaic.parser import algos, types  # type: ignore[import-untyped]

from negbin.errors import FormulaError
from negbin.formula.tokens import Token, Tokens, split
from negbin.formula.variables import Variable, spell_as_patsy, variable_from
from negbin.parallel import cached_property

# A model of this many columns already takes seconds an iteration; `.^9` would never finish.
MAX_TERMS = 5_000

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "^": 6, "**": 6}
_SIGN_PRECEDENCE = 5
# R applies these after `+`, so they make one logical variable of all that is round them.
_LOGICAL = frozenset({"<", "<=", ">", ">=", "==", "!=", "&"})

_Node: TypeAlias = types.ASTNode | types.Token
# The variables of a term in the order written, under the set of them.
_Terms = dict[frozenset[str], tuple[str, ...]]


@dataclass(frozen=True)
class Term:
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
class Part:
    """The terms of one linear predictor.

    Attributes
    ----------
    variables
        All that the part mentions. As in R, one that is subtracted still decides which rows
        are complete.
    """

    intercept: bool
    terms: tuple[Term, ...]
    offsets: tuple[Variable, ...] = ()
    variables: tuple[Variable, ...] = ()

    def __str__(self) -> str:
        words = [term.text for term in self.terms] + [offset.text for offset in self.offsets]
        if not words:
            return "1" if self.intercept else "0"
        return " + ".join(words) + ("" if self.intercept else " - 1")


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
    tokens: Tokens, response: Variable | None, dot: Sequence[Variable]
) -> tuple[Part, list[tuple[str, str]]]:
    """Return the part that `tokens` describe, and the random terms among them."""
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
    groups = [group for key, group in expansion.groups.items() if found.pop(frozenset({key}), None)]
    if not all(keys.isdisjoint(expansion.groups) for keys in found):
        raise FormulaError("a random term cannot interact; add it alone, as in y ~ x + (1 | site)")
    known = expansion.variables
    position = {key: index for index, key in enumerate(known)}
    offsets = {key: variable for key, variable in known.items() if variable.is_offset}
    terms = tuple(
        Term(
            tuple(known[key] for key in sorted(written, key=position.__getitem__)),
            tuple(known[key] for key in written),
            keys,
        )
        for keys, written in sorted(found.items(), key=lambda item: len(item[0]))
        if keys.isdisjoint(offsets)
    )
    variables = tuple(variable for variable in known.values() if variable is not response)
    return Part(expansion.intercept, terms, tuple(offsets.values()), variables), groups


@dataclass
class _Expansion:
    dot: Sequence[Variable]
    variables: dict[str, Variable]
    intercept: bool = True
    groups: dict[str, tuple[str, str]] = field(default_factory=dict)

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
        sides = split(tokens, {"|", "||"})
        if len(sides) == 1:
            yield types.Token("(", kind="context")
            yield from self.operands(tokens)
            yield types.Token(")", kind="context")
        elif any(token.text in _LOGICAL for token in tokens):
            yield self._operand(tokens)
        elif len(sides) == 2 and all(sides):
            group = (spell_as_patsy(sides[0]), spell_as_patsy(sides[1]))
            key = "({} | {})".format(*group)
            self.groups[key] = group
            yield types.Token(key, kind="python")
        else:
            raise FormulaError(
                f"cannot read ({spell_as_patsy(tokens)}); a random intercept is written (1 | site)"
            )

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
