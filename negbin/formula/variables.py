"""The tokens of a formula, and its variables: their syntax trees and their spellings.

formulaic's tokenizer leaves the inside of a call as Python text. Users write R there too
(``Solar.R``, ``%%``, ``2L``, ``splines::ns``), so these tokens cover both languages.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from negbin.errors import FormulaError

# Far past any formula that a person writes, and well inside Python's recursion limit.
MAX_DEPTH = 50

_TOKEN = re.compile(
    r"""
    (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?L?(?![\w.]))
    | (?P<operator>%[\w*/]*%|\*\*|//|[<>=!]=|&&|\|\||[-+*/^:~|&!<>=,%$]|(?:and|or|not|in)(?![\w.]))
    | (?P<name>(?:(?:base|stats|splines)::)?(?:[^\W\d]|\.)[\w.]*|`[^`]+`)
    | (?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    | (?P<open>[(\[{])
    | (?P<close>[)\]}])
    | (?P<other>[\w.]+|\S)
    """,
    re.VERBOSE,
)
_PLAIN_NAME = re.compile(r"(?:[^\W\d]|\.(?!\d))[\w.]*")
CLOSERS = {"(": ")", "[": "]", "{": "}"}

# R's deparse puts no spaces round these.
_TIGHT_IN_R = frozenset({"^", "**", "/", ":", "$", "%%", "%/%"})
_TIGHT_IN_PATSY = frozenset({"=", ":", "$"})

# `and`, `or` and `not` have the precedence of R's `&`, `|` and `!`.
_PYTHON_OPERATORS = {
    "^": "**",
    "%%": "%",
    "%/%": "//",
    "%in%": "@",
    "$": ".",
    "&": "and",
    "&&": "and",
    "|": "or",
    "||": "or",
    "!": "not",
}
_FACTOR_MAKERS = (
    "C",
    "factor",
    "as.factor",
    "ordered",
    "as.ordered",
    "relevel",
    "interaction",
    "i",
)
_RELATIONS = frozenset({"<", "<=", ">", ">=", "==", "!=", "%in%", "in"})
_R_SPECIALS = frozenset({"%%", "%/%", "%in%"})
_BINDS_BEFORE_SPECIALS = _R_SPECIALS | {"^", "**", ":", "$"}


class Token(NamedTuple):
    """A name, number, string or operator; or an opening bracket with what it holds."""

    kind: str
    text: str
    inside: tuple[Token, ...] = ()


Tokens = Sequence[Token]


def tokenize(text: str) -> tuple[Token, ...]:
    """Return the outermost tokens of `text`."""
    opened: list[tuple[str, list[Token]]] = []
    tokens: list[Token] = []
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match.group()
        if kind == "open":
            opened.append((word, tokens))
            tokens = []
            if len(opened) > MAX_DEPTH:
                raise FormulaError(f"the formula nests brackets more than {MAX_DEPTH} deep")
        elif kind == "close":
            if not opened or CLOSERS[opened[-1][0]] != word:
                raise FormulaError(f"the {word!r} in {text!r} closes nothing")
            bracket, outer = opened.pop()
            outer.append(Token("brackets", bracket, tuple(tokens)))
            tokens = outer
        elif kind == "other":
            hint = "close the quote" if word in "\"'`" else "put an unusual name in `backticks`"
            raise FormulaError(f"cannot read {word!r} in {text!r}; {hint}")
        else:
            tokens.append(_classified(kind, word, tokens))
    if opened:
        raise FormulaError(f"a {opened[-1][0]!r} in {text!r} is never closed")
    return tuple(tokens)


def _classified(kind: str, word: str, before: Tokens) -> Token:
    """Tell a sign from a sum, and `f(x).mean` from a name, by what comes before."""
    follows_value = bool(before) and before[-1].kind not in ("operator", "prefix")
    if kind == "operator" and word in ("+", "-", "!", "~", "not") and not follows_value:
        return Token("prefix", word)
    if kind == "name" and word[0] == "." and word != "." and follows_value:
        return Token("attribute", word)
    if kind == "name" and word[0] == "`":
        return name_token(word[1:-1])
    return Token(kind, word)


def name_token(name: str) -> Token:
    """The token for a column's name, in backticks if it needs them."""
    plain = _PLAIN_NAME.fullmatch(name) and name not in (".", "and", "or", "not", "in")
    return Token("name", name if plain else f"`{name}`")


def name_of(token: Token) -> str:
    """The name that a token stands for, without backticks or an R package."""
    return token.text[1:-1] if token.text[0] == "`" else token.text.rpartition("::")[2]


def split(tokens: Tokens, separators: Collection[str]) -> list[tuple[Token, ...]]:
    """Cut `tokens` at each of these operators, outside brackets."""
    pieces: list[list[Token]] = [[]]
    for token in tokens:
        if token.text in separators:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return [tuple(piece) for piece in pieces]


def walk(tokens: Tokens) -> Iterator[Token]:
    """Every token, at any depth."""
    for token in tokens:
        yield token
        yield from walk(token.inside)


@dataclass(frozen=True)
class Variable:
    """One expression that gives a value for each row, such as ``x`` or ``log(x + 1)``.

    Attributes
    ----------
    key
        The expression as R prints it. Variables with the same key are the same.
    text
        The expression as it was written, spaced as patsy prints it.
    column
        The name, where the variable is just a name.
    names
        Every name in the expression that is not being called.
    function
        The name of the function, where the variable is a call such as ``offset(t)``.
    """

    key: str
    text: str = field(compare=False)
    column: str | None = field(compare=False)
    names: frozenset[str] = field(compare=False, repr=False)
    tree: ast.expr = field(compare=False, repr=False)
    function: str | None = field(default=None, compare=False, repr=False)

    @property
    def name(self) -> str:
        """What messages and patsy call it: its text, without backticks round a lone name."""
        return self.column or self.text

    def is_factor_of(self, column: str) -> bool:
        """Whether the expression makes a level of each of the column's values."""
        spellings = column, f"Q({column!r})"
        for function, args in self._calls():
            texts = list(map(ast.unparse, args))
            if function == "i":  # Its second argument is a number, unless it is marked as i.g.
                texts = texts[:1] + [text[2:] for text in texts[1:2] if text.startswith("i.")]
            if function in _FACTOR_MAKERS and any(text in spellings for text in texts):
                return True
        return False

    def names_in_first_argument(self) -> set[str]:
        """The names in the first argument of a call such as ``i(year, treated)``."""
        first = getattr(self.tree, "args", [])[:1] or [self.tree]
        return {node.id for node in ast.walk(first[0]) if isinstance(node, ast.Name)}

    def calls(self, function: str) -> bool:
        """Whether the expression calls a function of this name."""
        return any(name == function for name, _ in self._calls())

    def _calls(self) -> Iterator[tuple[str | None, list[ast.expr]]]:
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Call):
                yield getattr(node.func, "id", None), node.args


def variable_from(tokens: Tokens) -> Variable:
    """Read one variable."""
    text = spell_as_patsy(tokens)
    if len(tokens) == 1 and tokens[0].kind == "name":
        return column_variable(name_of(tokens[0]))
    for token in walk(tokens):
        if token.text[0] == "%" and token.text not in (*_R_SPECIALS, "%"):
            raise FormulaError(f"the operator {token.text} in {text!r} is not supported")
    try:
        tree = ast.parse(_as_python(tokens, "("), mode="eval").body
    except (SyntaxError, RecursionError, ValueError, MemoryError):
        raise FormulaError(
            f"cannot read {text!r}; look for a missing operator or comma, or compute it as a column"
        ) from None
    names = _restore_names(tree)
    function = getattr(tree.func, "id", None) if isinstance(tree, ast.Call) else None
    return Variable(spell_as_r(tokens), text, None, names, tree, function)


def read_arguments(tokens: Tokens) -> tuple[tuple[Variable, ...], dict[str, Variable]]:
    """Return the arguments of a call that go by position, and those that go by name."""
    pieces = [piece for piece in split(tokens, {","}) if piece]
    named = [piece for piece in pieces if piece[2:] and piece[1].text == "="]
    by_name = {piece[0].text: variable_from(piece[2:]) for piece in named}
    if len(by_name) < len(named):
        raise FormulaError(f"an argument is given twice in ({spell_as_patsy(tokens)})")
    return tuple(variable_from(piece) for piece in pieces if piece not in named), by_name


def column_variable(name: str) -> Variable:
    """The variable that is just this column."""
    text = name_token(name).text
    return Variable(text, text, name, frozenset({name}), ast.Name(name, ast.Load()))


def parse_variable(text: str) -> Variable:
    """Read text that holds one expression."""
    return variable_from(tokenize(text))


@lru_cache(maxsize=256)
def parse_argument(role: str, text: str) -> Variable | None:
    """Read the text of an argument such as ``offset=``; None if it can only be a column's name.

    A leading ``~`` makes a one-sided formula, as in fixest. Only in a subset can it mean "not".
    """
    try:
        tokens = tokenize(text)
        variable = variable_from(tokens)
    except FormulaError:
        if any(mark in text for mark in "()<>=!&|*/+-~"):
            raise
        return None
    if tokens[0].text != "~":
        return variable
    if role != "subset":
        return variable_from(tokens[1:])
    if (len(tokens) == 2 and tokens[1].kind == "name") or any(
        t.text in _RELATIONS for t in tokens[:3]
    ):
        raise FormulaError(
            f"in subset={text!r}, the ~ could mean 'not', or start a formula; leave it out, or "
            "write ! for 'not'"
        )
    return variable


def spell_as_patsy(tokens: Tokens) -> str:
    """Print tokens with patsy's spacing."""
    return _spell(tokens, _TIGHT_IN_PATSY, lambda token: token.text)


def spell_as_r(tokens: Tokens) -> str:
    """Print tokens as R's ``deparse`` does."""
    return _spell(tokens, _TIGHT_IN_R, _r_word)


def r_number(number: float) -> str:
    """Print a number as R does: 15 digits, in the shorter of the two notations."""
    if not np.isfinite(number):
        return "Inf" if number > 0 else "-Inf"
    rounded = float(f"{number:.15g}") + 0.0
    fixed = np.format_float_positional(rounded, trim="-")
    scientific = np.format_float_scientific(rounded, trim="-")
    return fixed if len(fixed) <= len(scientific) else scientific


def _r_word(token: Token) -> str:
    if token.kind == "number":
        return r_number(float(token.text.removesuffix("L")))
    if token.kind == "string" and token.text[0] == "'":
        return '"' + token.text[1:-1].replace("\\'", "'").replace('"', '\\"') + '"'
    return "^" if token.text == "**" else token.text


def _spell(
    tokens: Tokens, tight: frozenset[str], word: Callable[[Token], str], in_dict: bool = False
) -> str:
    words = []
    for before, token in pairwise([Token("operator", ""), *tokens]):
        if token.kind == "brackets":
            inside = _spell(token.inside, tight, word, in_dict=token.text == "{")
            words.append(token.text + inside + CLOSERS[token.text])
        elif token.text in (",:" if in_dict else ",") or token == Token("prefix", "not"):
            words.append(token.text + " ")
        elif token.kind == "operator" and token.text not in tight:
            words.append(f"{'' if before.text == 'not' else ' '}{word(token)} ")
        elif token.kind != "attribute" and not {before.kind, token.kind} & {"operator", "prefix"}:
            words.append(" " + word(token))
        else:
            words.append(word(token))
    return "".join(words).strip()


def _as_python(tokens: Tokens, bracket: str) -> str:
    """Respell tokens so that Python's parser gives them the precedence that R does."""
    words = []
    for run in _runs(tokens):
        has_range = bracket == "(" and any(token.text == ":" for token in run)
        if has_range or any(token.text in _R_SPECIALS for token in run):
            specials = [_python_word(token) for token in run if token.text in _R_SPECIALS]
            operands = [_operand_as_python(piece) for piece in split(run, _R_SPECIALS)]
            pairs = zip(["", *specials], operands, strict=True)
            words.append("(" + " ".join(word for pair in pairs for word in pair) + ")")
        else:
            words.extend(map(_python_word, run))
    return " ".join(words)


def _runs(tokens: Tokens) -> Iterator[list[Token]]:
    """Cut before and after each operator that R applies later than ``%%``."""
    run: list[Token] = []
    for token in tokens:
        is_looser = token.kind == "operator" and token.text not in _BINDS_BEFORE_SPECIALS
        if is_looser or token.text in ("!", "not"):
            yield from (run, [token])
            run = []
        else:
            run.append(token)
    yield run


def _operand_as_python(tokens: Tokens) -> str:
    ends = [" ".join(map(_python_word, end)) for end in split(tokens, {":"})]
    return ends[0] if len(ends) == 1 else f"{_disguise(':')}({' , '.join(ends)})"


def _python_word(token: Token) -> str:
    if token.kind == "brackets":
        return token.text + _as_python(token.inside, token.text) + CLOSERS[token.text]
    if token.kind == "name":
        return _disguise(name_of(token))
    if token.kind == "attribute":
        return ".".join(part and _disguise(part) for part in token.text.split("."))
    if token.kind == "number":
        digits = token.text.removesuffix("L")
        return str(int(digits)) if digits.isdecimal() else digits
    return _PYTHON_OPERATORS.get(token.text, token.text)


def _disguise(name: str) -> str:
    """A Python identifier for any name, be it ``Solar.R`` or ``lambda``."""
    return "_" + name.encode().hex()


def _restore_names(tree: ast.expr) -> frozenset[str]:
    """Undo `_disguise` in place, and return the names of values in the tree."""
    names: set[str] = set()
    called: set[ast.AST] = set()
    for node in ast.walk(tree):
        for attribute in ("id", "attr", "arg"):
            if disguised := getattr(node, attribute, None):
                setattr(node, attribute, bytes.fromhex(disguised[1:]).decode())
        match node:
            case ast.Call(func=function):
                called.add(function)
            case ast.Name(id=name) if node not in called:
                names.update({name, name.removeprefix("i.")})
            case ast.Name(id=name) if "." in name:
                names.add(name.partition(".")[0])
            case ast.Constant(value=str(name)) if any(
                getattr(function, "id", None) == "Q" for function in called
            ):
                names.add(name)
    return frozenset(names)
