"""What a parsed formula is made of: its fixed, random and smooth terms, part by part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from negbin.errors import FormulaError
from negbin.formula.variables import Variable, read_arguments, tokenize
from negbin.parallel import cached_property

SMOOTHERS = frozenset({"s", "te", "ti", "t2"})
"""The names of mgcv's functions."""


@dataclass(frozen=True)
class FormulaTerm:
    """A variable, or the interaction of several.

    Attributes
    ----------
    factors
        In the order of their first appearance in the formula, which is R's.
    written
        The same, in the order in which the term was written, which is patsy's.
    label, text
        The term as R prints it, and as patsy does.
    """

    factors: tuple[Variable, ...] = field(compare=False, repr=False)
    written: tuple[Variable, ...] = field(compare=False, repr=False)
    variables: frozenset[str]
    label: str = field(compare=False, repr=False)
    text: str = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        """The term as the name of a grouping, such as ``"a:b"``."""
        return ":".join(variable.name for variable in self.written)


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
    def smoothers(self) -> frozenset[str]:
        """Which of mgcv's functions it calls."""
        return SMOOTHERS.intersection(variable.function for variable in self.variables)

    @cached_property
    def covariates(self) -> tuple[Variable, ...]:
        """The variables of its fixed terms and smooths, each once."""
        used = [term.factors for term in self.terms] + [term.variables for term in self.smooths]
        return tuple({v.key: v for variables in used for v in variables}.values())

    def __str__(self) -> str:
        words = [term.text for term in self.terms] + [offset.text for offset in self.offsets]
        fixed = " + ".join(words) + ("" if self.intercept else " - 1")
        fixed = fixed if words else str(int(self.intercept))
        return " + ".join([fixed, *(term.label for term in self.random)])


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
        return self.grouping.name

    @property
    def key(self) -> str:
        """Where its groups are among a frame's groupings."""
        return f"| {self.name}"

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
        covariates, options = read_arguments(brackets.inside)
        if function.text not in ("s", "te"):
            raise FormulaError(f"{function.text}(), as in {call.text}, is not supported; use te()")
        for name in sorted(options.keys() - {"k", "bs", "by"}):
            raise FormulaError(
                f"{name}=, as in {call.text}, is not supported; a smooth takes k=, bs= and by=, "
                "and ns() gives a spline without a penalty"
            )
        if not covariates or len(set(covariates)) < len(covariates):
            raise FormulaError(f"{call.text} must name each of its covariates once, as in s(x)")
        by = options.pop("by", None)
        if any(token.text == ":" for token in brackets.inside):
            raise FormulaError(
                f"':' has no meaning inside {call.text}; write te(x, z) for a surface, or "
                "by=interaction(f, g) for a curve in each combination of two factors"
            )
        return cls(call, function.text == "te", covariates, by, options)

    @property
    def variables(self) -> tuple[Variable, ...]:
        """What it reads from each row."""
        return (*self.covariates, self.by) if self.by else self.covariates

    @property
    def label(self) -> str:
        """The term as mgcv prints it."""
        inside = ",".join(variable.key for variable in self.covariates)
        return f"{'te' if self.is_tensor else 's'}({inside}){f':{self.by.key}' if self.by else ''}"
