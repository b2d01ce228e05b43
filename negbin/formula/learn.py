"""Learn a design's state from the fitted rows: levels, contrasts and names, by R's rules."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from negbin.errors import DataError, FormulaError
from negbin.formula import checks
from negbin.formula.columns import BasisColumns, Column, Factor, as_factor, is_date, is_same
from negbin.formula.contrasts import (
    Contrast,
    Indicators,
    Poly,
    Style,
    Treatment,
    all_dummies,
)
from negbin.formula.evaluate import Evaluator
from negbin.formula.spec import (
    MAX_DENSE_DUMMIES,
    CodedTerm,
    CodedVariable,
    EventStudy,
    Predictor,
    RandomSpec,
    Spec,
    TermColumns,
)
from negbin.formula.table import Rows
from negbin.formula.terms import FormulaPart, FormulaTerm
from negbin.formula.variables import Variable

# The information matrix of this many columns takes 200 MB, and a second to factor.
MAX_COLUMNS = 5_000
# 8 GB of columns that are not in the data, but come from factors, bases and interactions.
MAX_EXPANDED_CELLS = 10**9

_TREATMENT = Treatment()


@dataclass(frozen=True)
class TrainingRows:
    """What a design is learned from.

    Attributes
    ----------
    rows
        The rows that are fitted, or a sample that has every level of the `n_rows` that are.
    groups
        The groups of each random term on those rows, by the term's name.
    """

    evaluator: Evaluator
    rows: Rows
    n_rows: int
    groups: Mapping[str, Factor]


def learn_spec(
    part: FormulaPart,
    fitted: TrainingRows,
    arguments: Mapping[str, str | None],
    absorbed: Sequence[Factor] = (),
) -> Spec:
    """Fix the columns of `part` on the fitted rows. Nothing as large as the matrix is allocated."""
    evaluator, style = fitted.evaluator, fitted.evaluator.style
    used = [term.factors for term in part.terms] + [term.variables for term in part.smooths]
    variables = tuple({v.key: v for variables in used for v in variables}.values())
    values = {variable.key: evaluator.value(variable) for variable in variables}
    levels = {v.key: _model_levels(v, fitted) for v in variables if is_factor(values[v.key])}
    full = _without_contrasts(part, values, levels)
    if absorbed:
        full = [
            {key for key in keys if not _keeps_reference(term, key, fitted, absorbed)}
            for term, keys in zip(part.terms, full, strict=True)
        ]
    blocks = tuple(_coded_terms(part, values, levels, full, style))
    _check_size(part, blocks, fitted.n_rows, len(fitted.rows))
    names = [style.spell("Intercept", "(Intercept)")] if part.intercept else []
    terms = []
    for term, block in zip(part.terms, blocks, strict=True):
        columns = slice(len(names), len(names) + block.width)
        terms.append(TermColumns(style.spell(term.text, term.label), term.variables, columns))
        names += _names(term, block, values, style)
    random, every, all_levels = [], list(variables), dict(levels)
    for random_term in part.random:
        effects = learn_spec(random_term.effects, fitted, {})
        random.append(RandomSpec(random_term, effects, fitted.groups[random_term.name].levels))
        every += effects.variables
        all_levels |= effects.levels
    read = [name for v in (*every, *part.offsets) for name in evaluator.reads[v.key]]
    return Spec(
        names=distinct_names(names),
        constant=0 if part.intercept else None,
        terms=tuple(terms),
        predictors=_predictors(every, all_levels, fitted),
        reads={name: evaluator.kinds[name] for name in read},
        arguments=arguments,
        levels=levels,
        variables=variables,
        offsets=part.offsets,
        blocks=blocks,
        adds_ones=part.intercept,
        style=style,
        state=evaluator.state,
        scope=evaluator.kept,
        time_units=_time_units(part, values),
        event_studies=tuple(_event_studies(terms, blocks, values, levels)) if levels else (),
        random=tuple(random),
    )


def is_factor(value: Column) -> bool:
    """Whether a variable is coded by its levels."""
    return isinstance(value, Factor) or (isinstance(value, np.ndarray) and value.dtype.kind == "b")


def _model_levels(variable: Variable, fitted: TrainingRows) -> tuple[Any, ...]:
    """The levels that occur in the fitted rows. As in R, a logical always has both."""
    value, style = fitted.evaluator.value(variable), fitted.evaluator.style
    if not isinstance(value, Factor):
        return (False, True)
    name, rows, n_rows = variable.text, fitted.rows, fitted.n_rows
    used = rows.of(value).used()
    present = value.levels[used].tolist()
    n_levels = len(present)
    if variable.column or not value.declared:
        checks.check_meant_as_factor(name, present, declared=value.declared)
    if n_levels > MAX_COLUMNS or n_levels == n_rows > MAX_DENSE_DUMMIES:
        fault = "one for each row" if n_levels == n_rows else f"the limit is {MAX_COLUMNS:,}"
        at_least = "at least " if len(rows) < n_rows != n_levels else ""
        raise DataError(
            f"the factor {name!r} has {at_least}{n_levels:,} levels ({fault}), starting with "
            f"{present[0]!r}; if it is an id, leave it out, and if it is a "
            "group, pass it as absorb= or cluster="
        )
    levels = tuple(sorted(present, key=style.collate) if value.unsorted else present)
    if n_levels < 2:
        raise DataError(
            f"the factor {name!r} has only one level, {levels[0]!r}, in the rows that are fitted; "
            "remove it from the formula"
        )
    checks.warn_of_near_levels(name, levels)
    return levels


def _without_contrasts(
    part: FormulaPart, values: Mapping[str, Column], levels: Mapping[str, object]
) -> list[set[str]]:
    """The factors, by term, that get a column for every level.

    A factor has contrasts where the rest of its term is empty or lies within an earlier term.
    Without an intercept, the first factor that is met has none.
    """
    full: list[set[str]] = [set() for _ in part.terms]
    needs_constant = not part.intercept
    for index, term in enumerate(part.terms if levels else ()):
        for key in (variable.key for variable in term.factors if variable.key in levels):
            if (indicators := _indicators(values[key])) and not indicators.spans_constant:
                continue
            rest = term.variables - {key}
            earlier = itertools.islice(part.terms, index)
            if needs_constant or (rest and not any(rest <= other.variables for other in earlier)):
                full[index].add(key)
            needs_constant = False
    return full


def _keeps_reference(
    term: FormulaTerm, key: str, fitted: TrainingRows, absorbed: Sequence[Factor]
) -> bool:
    """Whether a factor's chosen reference counts, because the rest of its term is absorbed.

    In ``C(year, Treatment(2)):treated``, effects for each unit stand for ``treated``. With a
    column for every year, the last would be aliased and so become the reference.
    """

    def is_absorbed(variable: Variable, groups: Factor) -> bool:
        value = fitted.rows.of(fitted.evaluator.value(variable))
        example = np.empty(len(groups.levels), dtype=np.intp)
        example[groups.codes] = np.arange(len(groups))
        return is_same(value, value[example[groups.codes]])

    (own,) = (variable for variable in term.factors if variable.key == key)
    if not (getattr(fitted.evaluator.value(own), "contrast", None) or own.calls("relevel")):
        return False
    rest = [variable for variable in term.factors if variable is not own]
    return any(all(is_absorbed(variable, groups) for variable in rest) for groups in absorbed)


def _indicators(value: Column) -> Indicators | None:
    """How a variable is coded, if it is a call of ``i()``."""
    contrast = value.contrast if isinstance(value, Factor) else None
    return contrast if isinstance(contrast, Indicators) else None


def _coded_terms(
    part: FormulaPart,
    values: Mapping[str, Column],
    levels: Mapping[str, tuple[Any, ...]],
    full: Sequence[Collection[str]],
    style: Style,
) -> Iterator[CodedTerm]:
    """Yield the coding of each term. A variable is coded once for all that use it alike."""
    coded: dict[tuple[str, bool], CodedVariable] = {}
    for term, in_full in zip(part.terms, full, strict=True):
        pieces, multipliers = [], []
        for variable in term.factors:
            key, value, is_full = variable.key, values[variable.key], variable.key in in_full
            if (key, is_full) not in coded:
                coded[key, is_full] = _coded(variable, value, levels.get(key), style, is_full)
            pieces.append(coded[key, is_full])
            if isinstance(value, Factor) and value.multiplier is not None:
                multipliers.append(CodedVariable(key, is_multiplier=True))
        yield CodedTerm.from_pieces(pieces + multipliers)


def _coded(
    variable: Variable, value: Column, levels: Sequence[Any] | None, style: Style, is_full: bool
) -> CodedVariable:
    if levels is None:
        width = len(value.columns) if isinstance(value, BasisColumns) else 1
        return CodedVariable(variable.key, width)
    try:
        if indicators := _indicators(value):
            coding = indicators.code(levels, style, is_full=is_full)
        else:
            coding = (all_dummies if is_full else _contrast(value, style).code)(levels, style)
    except (ValueError, TypeError) as error:
        raise FormulaError(f"in {variable.text}: {error}") from error
    return CodedVariable(variable.key, len(coding.suffixes), coding)


def _contrast(value: Column, style: Style) -> Contrast:
    if not isinstance(value, Factor):
        return _TREATMENT
    is_polynomial = value.ordered and style.ordered_as_polynomial
    return value.contrast or (Poly() if is_polynomial else _TREATMENT)


def _check_size(part: FormulaPart, blocks: Sequence[CodedTerm], n_rows: int, n_held: int) -> None:
    n_columns = part.intercept + sum([block.width for block in blocks])
    stored = [
        block.width // block.n_dummies if block.is_sparse else block.width for block in blocks
    ]
    n_copied = sum([block.width == len(block.pieces) == 1 for block in blocks])
    n_cells = (sum(stored) - n_copied) * n_held
    if n_columns > n_rows:
        fault = f"more columns ({n_columns:,}) than rows ({n_rows:,})"
    elif n_columns > MAX_COLUMNS:
        fault = f"{n_columns:,} columns, and the limit is {MAX_COLUMNS:,}"
    elif n_cells > MAX_EXPANDED_CELLS:
        fault = f"{n_cells:,} cells beyond the data's own, and the limit is {MAX_EXPANDED_CELLS:,}"
    else:
        return
    term, block = max(zip(part.terms, blocks, strict=True), key=lambda pair: pair[1].width)
    largest = f" ({term.text!r} alone has {block.width:,} columns)" if block.width > 1 else ""
    raise DataError(
        f"the design has {fault}{largest}; use fewer terms, merge levels, or pass a large factor "
        "as absorb="
    )


def _names(
    term: FormulaTerm, block: CodedTerm, values: Mapping[str, Column], style: Style
) -> list[str]:
    """R names a term's variables in the formula's order, and patsy in the term's own."""
    labels = []
    for variable, piece in zip(term.factors, block.pieces, strict=False):
        name = style.spell(variable.column or variable.text, variable.key)
        value = values[variable.key]
        if piece.coding is not None:
            prefix = "" if _indicators(value) else name
            labels.append([prefix + suffix for suffix in piece.coding.suffixes])
        elif isinstance(value, BasisColumns) and piece.width > 1:
            numbered = (f"[{position}]" for position in range(piece.width))
            labels.append([name + end for end in style.spell(tuple(numbered), value.suffixes)])
        else:
            labels.append([name])
    if len(labels) == 1:
        return labels[0]
    order = [-1 - term.factors.index(v) for v in style.spell(term.written, term.factors)]
    return [":".join([cell[i] for i in order]) for cell in itertools.product(*reversed(labels))]


def distinct_names(names: list[str]) -> tuple[str, ...]:
    """R can give two columns one name, as `x` at level 1 and `x1`; the later get a number."""
    if len(set(names)) == len(names):
        return tuple(names)
    distinct: dict[str, None] = {}
    for name in names:
        candidates = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(1)))
        distinct[next(new for new in candidates if new not in distinct)] = None
    return tuple(distinct)


def _time_units(part: FormulaPart, values: Mapping[str, Column]) -> dict[str, str]:
    return {
        variable.text: "day" if is_date(value) else "second"
        for term in part.terms
        for variable in term.factors
        if isinstance(value := values[variable.key], np.ndarray) and value.dtype.kind in "Mm"
    }


def _event_studies(
    terms: Sequence[TermColumns],
    blocks: Sequence[CodedTerm],
    values: Mapping[str, Column],
    levels: Mapping[str, tuple[Any, ...]],
) -> Iterator[EventStudy]:
    """Yield the terms that are one call of ``i()`` with one factor."""
    for term, block in zip(terms, blocks, strict=True):
        key, coding = block.pieces[0].key, block.pieces[0].coding
        indicators = _indicators(values[key]) if len(term.variables) == 1 else None
        if coding and indicators and len(indicators.factors) == 1:
            (time,) = indicators.factors
            times = dict(zip(coding.suffixes, (levels[key][at] for at in coding.kept), strict=True))
            first = [levels[key][at] for at in coding.omitted if indicators.spans_constant]
            yield EventStudy(term.label, time.name, times, (*time.references(levels[key]), *first))


def _predictors(
    variables: Sequence[Variable], levels: Mapping[str, tuple[Any, ...]], fitted: TrainingRows
) -> dict[str, Predictor]:
    evaluator, rows = fitted.evaluator, fitted.rows
    readers = defaultdict(list)
    for variable in variables:
        for name in evaluator.reads[variable.key]:
            readers[name].append(variable)
    predictors = {}
    for name, using in readers.items():
        column, found = evaluator.columns.get(name), None
        if bare := [variable for variable in using if variable.column == name]:
            found = levels.get(bare[0].key)
        elif isinstance(column, np.ndarray | Factor) and (
            is_factor(column) or any(v.is_factor_of(name) for v in using)
        ):
            factor = evaluator.style.sort(as_factor(rows.of(column)).drop_unused())
            found = tuple(factor.levels.tolist())
        predictors[name] = Predictor(found, frozenset([variable.key for variable in using]))
    return predictors
