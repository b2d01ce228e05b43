"""Several fits side by side, as a paper shows them."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from negbin.errors import NegbinError, flag, unknown_name, whole_number
from negbin.families import MEAN
from negbin.inference.fitted import Fitted
from negbin.inference.wald import critical_z
from negbin.prediction.coefficients import unspaced
from negbin.report import summary
from negbin.report.notices import remarks
from negbin.tables import Summary, Table
from negbin.tables.numbers import format_number

Patterns: TypeAlias = str | Sequence[str] | None
Labels: TypeAlias = Mapping[str, str] | Callable[[str], str] | None

_DEFAULT_STARS = (0.05, 0.01, 0.001)
# A double has no more decimals to show.
_MOST_DIGITS = 15
# Past this, a number in fixed notation would set the width of the whole table.
_LARGEST_PLAIN = 1e7


class _Cell(NamedTuple):
    """One estimate of one fit."""

    estimate: float
    std_error: float
    statistic: float
    p_value: float
    conf_low: float
    conf_high: float


@dataclass(frozen=True)
class CellFormat:
    """How an estimate is written.

    Attributes
    ----------
    levels
        The p-values below which it gains a star, from the largest down.
    coverage
        That of the interval under it, or None for its standard error.
    """

    digits: int
    levels: tuple[float, ...]
    coverage: float | None
    irr: bool

    @classmethod
    def from_arguments(cls, digits: int, stars: Any, ci: Any, irr: bool) -> "CellFormat":
        """Check the arguments of `negbin.compare` that have these names."""
        if stars is None or isinstance(stars, bool | np.bool_):
            stars = _DEFAULT_STARS if stars else ()
        levels = list(stars) if is_list_like(stars) and not isinstance(stars, Mapping) else [stars]
        is_valid = all(isinstance(level, Real) and 0 < float(level) < 1 for level in levels)
        if not is_valid or len(set(levels)) < len(levels):
            raise NegbinError(
                f"stars must be True, False or p-values such as (0.1, 0.05, 0.01), not {stars!r}"
            )
        if isinstance(ci, bool | np.bool_):
            ci = 0.95 if ci else None
        elif not (isinstance(ci, Real) and 0.5 <= float(ci) < 1):
            raise NegbinError(f"ci must be True, False or a level such as 0.9, not {ci!r}")
        return cls(
            whole_number("digits", digits, 0, _MOST_DIGITS),
            tuple(sorted(levels, reverse=True)),
            ci,
            flag("irr", irr),
        )

    @property
    def alpha(self) -> float:
        return 1 - (self.coverage or 0.95)

    def lines(self, cell: _Cell | None) -> tuple[str, str]:
        """Return an estimate with its stars, and what stands under it."""
        if cell is None:
            return "", ""
        stars = "*" * sum(cell.p_value < level for level in self.levels)
        if self.coverage is None:
            below = "" if math.isnan(cell.std_error) else f"({self._number(cell.std_error)})"
        else:
            limits = f"[{self._number(cell.conf_low)}, {self._number(cell.conf_high)}]"
            below = "" if math.isnan(cell.conf_low) else limits
        return self._number(cell.estimate) + stars, below

    def _number(self, value: float) -> str:
        """Give the decimals asked for, unless they hide a small number or bloat a large one."""
        if not math.isfinite(value):
            return format_number(value)
        is_plain = value == 0 or 0.5 * 10.0**-self.digits <= abs(value) < _LARGEST_PLAIN
        return f"{value:.{self.digits}f}" if is_plain else f"{value:.{max(1, self.digits - 2)}e}"


@dataclass(frozen=True)
class RowChoice:
    """Which rows are shown, in what order and under what labels, as `negbin.compare` takes it."""

    keep: Patterns
    drop: Patterns
    order: Patterns
    rename: Labels

    def shown(self, coefficients: list[str], *others: list[str]) -> list[list[str]]:
        """Return the names to show in each section. Only a full name drops one of the `others`."""
        rest = [name for names in others for name in names]
        if isinstance(self.rename, Mapping):
            known = {*map(unspaced, coefficients + rest)}
            for name in (name for name in self.rename if unspaced(str(name)) not in known):
                raise unknown_name("row to rename", name, coefficients + rest)
        elif self.rename is not None and not callable(self.rename):
            raise NegbinError("rename must be a dict from names to labels, or a function")
        dropped = set(_matching("drop", self.drop, coefficients, rest))
        kept = (
            coefficients if self.keep is None else _matching("keep", self.keep, coefficients, rest)
        )
        first = _matching("order", self.order, coefficients, [])
        allowed = set(kept) & set(coefficients)
        kept = [name for name in dict.fromkeys([*first, *kept]) if name in allowed]
        return [[name for name in names if name not in dropped] for names in (kept, *others)]

    def label(self, name: str) -> str:
        """Return what a row is called."""
        if isinstance(self.rename, Mapping):
            alike = (v for key, v in self.rename.items() if unspaced(key) == unspaced(name))
            return str(self.rename[name] if name in self.rename else next(alike, name))
        return name if self.rename is None else str(self.rename(name))


def compare(
    fits: Sequence[Fitted],
    names: Sequence[str] | None,
    style: CellFormat,
    choice: RowChoice,
    rows: Mapping[str, Sequence[Any]] | None,
    caption: str | None,
) -> Summary:
    """Lay out a column for each fit, and a row for everything that any of them has."""
    headings = [f"({number + 1})" for number in range(len(fits))]
    if names is not None:
        headings = _for_each_fit("names", names, len(fits))
    if style.irr and any(fit.family.link.is_bounded for fit in fits):
        raise NegbinError("irr=True needs the log link in every fit; leave it out")
    if not isinstance(rows, Mapping | None):
        raise NegbinError("rows must be a dict, such as {'Sample': ['All', 'Women']}")
    if not isinstance(caption, str | None):
        raise NegbinError(f"caption must be text, not {caption!r}")
    coefficients = [dict(_coefficients(fit, style)) for fit in fits]
    parameters = [dict(_parameters(fit, style)) for fit in fits]
    own = {str(k): _for_each_fit(f"rows[{k!r}]", v, len(fits)) for k, v in (rows or {}).items()}
    facts = _descriptions(fits) | own | {k: v for k, v in _statistics(fits).items() if k not in own}
    shown = choice.shown(_union(coefficients), _union(parameters), list(facts))
    sections = [
        list(_estimate_rows(shown[0], coefficients, style, choice)),
        list(_estimate_rows(shown[1], parameters, style, choice)),
        [[choice.label(name), *facts[name]] for name in shown[2]],
    ]
    rates = {name for fit in fits for name in fit.names[fit.model.slices[MEAN]]}
    is_rates = rates.issuperset(shown[0])
    ratios = "Rate ratios" if is_rates else "Exponentiated coefficients"
    table = Table(
        rows=[row for section in sections for row in section],
        header=["", *headings],
        align="l" + "d" * len(fits),
        title=ratios if style.irr else "",
        caption=caption or "",
        footer=list(_footer(fits, headings, style, has_odds=style.irr and not is_rates)),
        rules=np.cumsum([len(section) for section in sections if section])[:-1].tolist(),
    )
    cells = [
        (heading, choice.label(name), column[name])
        for heading, column in zip(headings, coefficients, strict=True)
        for name in shown[0]
        if name in column
    ]
    index = pd.MultiIndex.from_tuples([cell[:2] for cell in cells], names=["model", "term"])
    return Summary([table], ([cell[2] for cell in cells], index))


def _for_each_fit(argument: str, values: Any, count: int) -> list[str]:
    if (
        not is_list_like(values)
        or isinstance(values, Mapping | set)
        or len(values := list(values)) != count
    ):
        raise NegbinError(f"{argument} must be a list with an entry for each of the {count} fits")
    return ["" if value is None else str(value) for value in values]


def _matching(
    argument: str, patterns: Patterns, names: list[str], others: Collection[str]
) -> list[str]:
    """Return, for each pattern in turn, the row of that name, or else the `names` that hold it."""
    found: list[str] = []
    given: Any = patterns if is_list_like(patterns) else [] if patterns is None else [patterns]
    for pattern in given:
        if not isinstance(pattern, str):
            raise NegbinError(f"{argument} takes the names of coefficients, not {pattern!r}")
        matches = [pattern] if pattern in names or pattern in others else _search(pattern, names)
        if not matches:
            raise unknown_name(f"row to {argument} matches", pattern, names)
        found += matches
    return found


def _search(pattern: str, names: list[str]) -> list[str]:
    """Match the pattern as plain text first, since names have brackets, and then as a regex."""
    holding = [name for name in names if unspaced(pattern) in unspaced(name)]
    try:
        whole = [name for name in holding if unspaced(name) == unspaced(pattern)]
        return whole or holding or [name for name in names if re.search(pattern, name)]
    except re.error:
        return []


def _union(named: Iterable[Collection[str]]) -> list[str]:
    """Merge the columns' names. A new name goes before the known name that follows it."""
    names: list[str] = []
    for column in named:
        known, ahead, new = set(names), {}, list[str]()
        for name in column:
            if name in known:
                ahead[name], new = new, []
            else:
                new.append(name)
        names = [name for old in names for name in (*ahead.get(old, ()), old)] + new
    return names


def _estimate_rows(
    names: list[str], columns: Sequence[Mapping[str, _Cell]], style: CellFormat, choice: RowChoice
) -> Iterator[list[str]]:
    """Give two rows for each label. Coefficients of different fits may share one."""
    sharing: dict[str, list[str]] = {}
    for name in names:
        sharing.setdefault(choice.label(name), []).append(name)
    for label, shared in sharing.items():
        found = [[column[name] for name in shared if name in column] for column in columns]
        if any(len(cells) > 1 for cells in found):
            raise NegbinError(
                f"rename calls two rows of one fit {label!r}; give each its own label"
            )
        above, below = zip(*(style.lines(next(iter(cells), None)) for cells in found), strict=True)
        yield [label, *above]
        if any(below):
            yield ["", *below]


def _coefficients(fit: Fitted, style: CellFormat) -> Iterator[tuple[str, _Cell]]:
    table = summary.coefficients(fit, style.alpha, as_ratios=style.irr).tolist()
    return zip(fit.model.exog_names, map(_Cell._make, table), strict=True)


def _parameters(fit: Fitted, style: CellFormat) -> Iterator[tuple[str, _Cell]]:
    for name, (value, se, _) in summary.parameters(fit).items():
        error = se or math.nan
        margins = critical_z(style.alpha) * error * np.array([-1, 1])
        with np.errstate(all="ignore"):  # Theta's interval is taken on the log scale.
            limits = value * np.exp(margins / value) if name == "theta" else value + margins
        if name != "alpha":
            yield name, _Cell(value, error, math.nan, math.nan, *limits.tolist())


def _descriptions(fits: Sequence[Fitted]) -> dict[str, list[str]]:
    """Return the rows that say what each model is, beyond its coefficients."""
    kinds = {
        "Response": [fit.model.endog_names or "" for fit in fits],
        "Family": [fit.estimate.family.title for fit in fits],
        "Link": [str(fit.family.link) for fit in fits],
    }
    rows = {name: values for name, values in kinds.items() if len(set(values)) > 1}
    arguments = [_row_arguments(fit) for fit in fits]
    for name in _union(arguments):
        rows[summary.argument_label(name)] = [given.get(name, "") for given in arguments]
    groups = [
        [*map("Absorbed: {}".format, own.absorbed), *map("Random: {}".format, own.random_labels)]
        for own in (fit.model.grouping for fit in fits)
    ]
    return rows | {
        name: ["Yes" if name in own else "No" for own in groups] for name in _union(groups)
    }


def _row_arguments(fit: Fitted) -> dict[str, str]:
    """Return the exposure, offset, weights and subset, with the formula's offsets included."""
    given = dict(fit.model.row_arguments)
    for part, spec in fit.model.specs.items():
        key = f"{fit.model.prefix(part)}offset"
        terms = [term.text.removeprefix("offset(").removesuffix(")") for term in spec.offsets]
        if terms:
            given[key] = " + ".join(filter(None, [given.get(key), *terms]))
    return given


def _statistics(fits: Sequence[Fitted]) -> dict[str, list[str]]:
    criteria = {"Log-likelihood": "llf", "AIC": "aic", "BIC": "bic"}
    rows = {"Observations": [f"{fit.nobs:,.12g}" for fit in fits]}
    scored = [_comparable(fit, fits) for fit in fits]
    for label, name in criteria.items():
        values = [getattr(fit, name) if fit else math.nan for fit in scored]
        if not all(map(math.isnan, values)):
            rows[label] = ["" if math.isnan(value) else f"{value:.1f}" for value in values]
    return rows


def _has_incomparable_reml(fits: Sequence[Fitted]) -> bool:
    """Tell whether a REML fit is shown beside an ML fit, or one with other coefficients."""
    kinds = {
        (fit.likelihood.is_restricted, *fit.model.specs[MEAN].names, *fit.model.grouping.absorbed)
        for fit in fits
    }
    has_reml = any(fit.likelihood.is_restricted and math.isfinite(fit.llf) for fit in fits)
    return has_reml and len(kinds) > 1


def _integrates_effects(fit: Fitted) -> bool:
    return bool(fit.model.grouping.random) and not fit.likelihood.is_conditional


def _has_both_likelihoods(fits: Sequence[Fitted]) -> bool:
    """Tell whether a mixed model without smooths is shown beside a model with them."""
    with_likelihood = [fit for fit in fits if math.isfinite(fit.llf)]
    has_smooths = any(fit.likelihood.is_conditional for fit in with_likelihood)
    return has_smooths and any(map(_integrates_effects, with_likelihood))


def _comparable(fit: Fitted, fits: Sequence[Fitted]) -> Fitted | None:
    """Give a fit a likelihood that compares with the others'. That takes the fit's rows."""
    has_rows = fit.model.source.has_rows
    if _integrates_effects(fit) and _has_both_likelihoods(fits):
        return fit.with_conditional_score() if has_rows else None
    if fit.likelihood.is_restricted and _has_incomparable_reml(fits):
        return replace(fit, estimate=fit.by_ml) if has_rows else None
    return fit


def _footer(
    fits: Sequence[Fitted], headings: list[str], style: CellFormat, *, has_odds: bool
) -> Iterator[str]:
    users: dict[str, list[str]] = {}
    for fit, heading in zip(fits, headings, strict=True):
        users.setdefault(fit.covariance.description, []).append(heading)
    kinds = (k if len(users) == 1 else f"{k} for {', '.join(names)}" for k, names in users.items())
    below = "Standard errors in parentheses"
    if style.coverage:
        below = f"{100 * style.coverage:g}% confidence intervals in brackets"
    yield f"{below}: {'; '.join(kinds)}."
    if style.levels:
        marks = [f"{'*' * count} p < {level:g}" for count, level in enumerate(style.levels, 1)]
        yield ", ".join(reversed(marks))
    if _has_both_likelihoods(fits):
        yield "To compare with smooths, every likelihood is taken at the estimated random effects."
    elif _has_incomparable_reml(fits):
        yield "REML's likelihoods do not compare here, so those shown are by maximum likelihood."
    notes: dict[str, list[str]] = {}
    for fit, heading in zip(fits, headings, strict=True):
        texts = [*remarks(fit).warnings, *fit.untestable_notes, *summary.unit_notes(fit)]
        for text in [*texts, *(summary.ratio_notes(fit) if has_odds else ())]:
            notes.setdefault(text, []).append(heading)
    yield from (f"{', '.join(names)}: {text}" for text, names in notes.items())
