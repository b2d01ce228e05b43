"""The arguments of a fit: its keywords, which `negbin.fit` describes, and their `Recipe`.

A keyword is one line here, ``name: Annotated[type, default]``. Type checkers read it through
``Unpack``, and `lists_keywords` puts it in the signature that ``help`` and notebooks show.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from numbers import Number, Real
from typing import Annotated, Any, Self, TypedDict, TypeVar, get_args

import numpy as np
import pandas as pd

from negbin.errors import (
    DataError,
    FormulaError,
    NegbinError,
    UnknownKeywordError,
    one_of,
    whole_number,
)
from negbin.families import (
    DISPERSION,
    Family,
    NegativeBinomial,
    NegativeBinomialP,
    Poisson,
    QuasiPoisson,
)
from negbin.fitting import Stop
from negbin.formula.contrasts import Style
from negbin.formula.evaluate import Evaluator
from negbin.formula.frame import Frame, learn_frame
from negbin.formula.parsing import Formula, parse, read_absorb, with_re_respelled
from negbin.formula.screening import Request
from negbin.formula.smooths import smoothed_names, with_smooths_apart
from negbin.formula.table import DataTable
from negbin.formula.terms import FormulaPart
from negbin.model.grouping import NO_EFFECTS, Grouping
from negbin.parallel import cached_property

_Function = TypeVar("_Function", bound=Callable[..., Any])

CLUSTER_KEYS = ("cluster", "second cluster")
"""The names of the clusters' codes among a block's extras."""

STRATA_KEY, TIME_KEY = "strata", "time"

# A longer list of distinct texts is a label for each row, not the names of columns.
_MOST_NAMES = 4

_QUIET = "a fit prints nothing, so leave it out; fit.history has the iterations"
# What to write for the keywords of statsmodels and of R, as the manual's porting tables have it.
_PORTED = {
    "var_weights": "use weights=",
    "sample_weight": "use weights=",
    "alpha": "to fix the dispersion use theta=1 / alpha",
    "loglike_method": "use family='nb2' or family='nb1'",
    "dist": "use family='nb2' or family='poisson'",
    "p": "use family='nb1', 'nb2' or 'nbp'",
    "exog_infl": "write the zero part in the formula, as in nb.zeroinfl('y ~ x | z', data)",
    "ziformula": "write the zero part in the formula, as in nb.zeroinfl('y ~ x | z', data)",
    "dispformula": "use dispersion='~ z'",
    "start_params": "use start=",
    "cov_kwds": "for its groups use cluster=, and for a time series time= and maxlags=",
    "groups": "use cluster= for standard errors, or (1 | group) in the formula",
    "vcov": "use cov_type= or cluster=",
    "method": "there is one optimiser; method='reml' goes to nb.fit or Model.from_formula",
    "use_t": "tests are t or z as the covariance needs; fit.df has the degrees of freedom",
    "disp": _QUIET,
    "trace": _QUIET,
    "full_output": _QUIET,
    "maxit": "use maxiter=",
    "control": "use maxiter= and tol=",
    "na_action": "use missing='drop' or missing='raise'",
}


class FamilyOptions(TypedDict, total=False):
    """Which distribution."""

    family: Annotated[str | Family, "nb2"]
    link: Annotated[str | None, None]
    theta: Annotated[float | None, None]


class RowOptions(TypedDict, total=False):
    """Which rows, and what goes with each."""

    weights: Annotated[Any, None]
    freq_weights: Annotated[Any, None]
    offset: Annotated[Any, None]
    exposure: Annotated[Any, None]
    subset: Annotated[Any, None]
    missing: Annotated[str, "drop"]


class ArrayOptions(FamilyOptions, RowOptions, total=False):
    """The keywords of `Model`."""


class FormulaOptions(ArrayOptions, total=False):
    """The keywords of `Model.from_formula`."""

    dispersion: Annotated[str | None, None]
    absorb: Annotated[str | Sequence[str] | None, None]
    method: Annotated[str | None, None]
    quadrature: Annotated[int | None, None]
    knots: Annotated[Mapping[str, Any] | None, None]


class CovarianceSettings(TypedDict, total=False):
    """The keywords that go with a `cov_type`."""

    cluster: Annotated[Any, None]
    strata: Annotated[Any, None]
    time: Annotated[Any, None]
    maxlags: Annotated[int | None, None]
    information: Annotated[str | None, None]
    replicates: Annotated[int | None, None]
    seed: Annotated[int | np.random.Generator | None, None]


class CovarianceOptions(CovarianceSettings, total=False):
    """The keywords that choose a covariance."""

    cov_type: Annotated[str | None, None]


class FitOptions(CovarianceOptions, total=False):
    """The keywords of `Model.fit`."""

    start: Annotated[Any, None]
    maxiter: Annotated[int, Stop.maxiter]
    tol: Annotated[float, Stop.tol]


class Options(FormulaOptions, FitOptions, total=False):
    """The keywords of `negbin.fit`."""


def lists_keywords(options: type) -> Callable[[_Function], _Function]:
    """Return a decorator that spells out a function's ``**options`` in its signature."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *parameters, rest = signature.parameters.values()
        for name, hint in options.__annotations__.items():
            kind, default = get_args(hint)
            parameters.append(
                inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=kind)
            )
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate


def check_keywords(given: Collection[str], known: type, function: str) -> None:
    """Refuse any keyword that is not among the `known` options, naming the `function` called."""
    for keyword in given:
        if keyword not in known.__annotations__:
            raise UnknownKeywordError(
                f"{function}() got an unexpected keyword argument {keyword!r}; "
                + _remedy(keyword, list(known.__annotations__))
            )


def _remedy(keyword: str, known: Sequence[str]) -> str:
    if keyword in _PORTED:
        return _PORTED[keyword]
    if keyword in Options.__annotations__:
        return "it is a keyword of nb.fit"
    near = get_close_matches(keyword, known, n=1)
    return f"did you mean {near[0]}=?" if near else f"it takes {', '.join(known)}"


def described(options: Mapping[str, Any]) -> dict[str, str]:
    """Name the arguments that scale, weigh or choose the rows, without any of their values."""

    def text(value: object) -> str:
        # A Series keeps its name through arithmetic, so the name alone would pass log(t) off as t.
        name = getattr(value, "name", None)
        return value if isinstance(value, str) else f"(from {name})" if name else "(given)"

    keys = ("exposure", "offset", "weights", "freq_weights", "subset")
    return {key: text(options[key]) for key in keys if options.get(key) is not None}


def only(options: Mapping[str, Any], kind: type) -> Any:
    """Return the options of one kind."""
    return {key: value for key, value in options.items() if key in kind.__annotations__}


def unit_groupings(options: Mapping[str, Any]) -> dict[str, object]:
    """Return the groupings that a covariance needs: any strata, clusters and times."""
    groupings: dict[str, object] = {}
    for keys in ((STRATA_KEY,), (TIME_KEY,), CLUSTER_KEYS):
        if options.get(keys[0]) is not None:
            sources = _sources(options[keys[0]])
            if not 1 <= len(sources) <= len(keys):
                raise NegbinError(
                    f"{keys[0]}= takes one grouping{' or two' if keys[1:] else ''}, not "
                    f"{len(sources)}; for their intersection, write 'firm:year'"
                )
            groupings |= zip(keys, sources, strict=False)
    return groupings


def grouping_name(source: object) -> str | None:
    """Return what a summary calls a grouping: its text, or the name of its Series."""
    name = source if isinstance(source, str) else getattr(source, "name", None)
    return name if isinstance(name, str) else None


def _sources(cluster: Any) -> list[Any]:
    if isinstance(cluster, str):
        names = _split_sum(cluster.removeprefix("~"))
        return names if len(names) > 1 or "~" in cluster else [cluster]
    if isinstance(cluster, pd.DataFrame):
        return [column for _, column in cluster.items()]
    if isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        return list(cluster.T)
    if isinstance(cluster, list | tuple) and len(cluster) <= _MOST_NAMES:
        names = [item for item in cluster if isinstance(item, str)]
        if all(hasattr(item, "__len__") for item in cluster) and len(set(names)) == len(names):
            return list(cluster)
    return [cluster]


def _split_sum(text: str) -> list[str]:
    """Cut text at each plus that is outside brackets and backticks."""
    names: list[str] = []
    for piece in text.split("+"):
        last = names[-1] if names else ""
        is_open = last.count("(") > last.count(")") or last.count("`") % 2
        names.append(f"{names.pop()}+{piece}" if is_open else piece)
    return [name.strip() for name in names]


def read_family(options: Mapping[str, Any]) -> Family:
    """Return the family that the `FamilyOptions` name, or give as an object."""
    family, link, theta = options.get("family", "nb2"), options.get("link"), options.get("theta")
    if isinstance(family, Family):
        if link is not None or theta is not None:
            raise NegbinError(
                "a family object has its own link and theta; set them there, "
                "as in NegativeBinomial(theta=2.0, link='sqrt')"
            )
        return family
    link = "log" if link is None else link
    given: Any = "estimate" if theta is None else theta
    match str(family):
        case "nb2":
            return NegativeBinomial(given, link)
        case "nb1":
            return NegativeBinomialP(given, 1, link)
        case "nbp":
            return NegativeBinomialP(given, "estimate", link)
    one_of("family", family, ("nb2", "nb1", "nbp", "poisson", "quasipoisson"))
    if theta is not None:
        raise NegbinError("the Poisson family has no theta; leave out theta=, or use family='nb2'")
    return Poisson(link) if family == "poisson" else QuasiPoisson(link)


def read_stop(maxiter: Any = Stop.maxiter, tol: Any = Stop.tol) -> Stop:
    """Check the rule for stopping."""
    if maxiter is Stop.maxiter and tol is Stop.tol:
        return Stop()
    steps = whole_number("maxiter", maxiter, 1)
    if not isinstance(tol, Real) or not 0 < float(tol) < 1:
        raise NegbinError(f"tol must be a small positive number, such as 1e-8, not {tol!r}")
    return Stop(steps, float(tol))


@dataclass(eq=False)
class Recipe:
    """A formula and the arguments of its call, kept to make the model again with other terms."""

    formula: Formula
    family: Family
    style: Style
    dispersion: str | None
    rows: RowOptions
    groupings: Mapping[str, object]
    absorbed: tuple[str, ...] = ()
    quadrature: int | None = None
    method: str | None = None
    holds_level: bool = False
    knots: Mapping[str, Any] | None = None

    @classmethod
    def from_call(
        cls,
        formula: str,
        table: DataTable,
        family: Family,
        style: Style,
        options: Mapping[str, Any],
        *,
        holds_level: bool,
    ) -> Self:
        """Read the formula and the keywords of a call."""
        absorbed = () if options.get("absorb") is None else read_absorb(options["absorb"], table)
        return cls(
            parse(with_re_respelled(formula, table)).expand(table, groups=absorbed),
            family,
            style,
            with_re_respelled(options.get("dispersion"), table),
            _row_options(options),
            unit_groupings(options),
            absorbed,
            options.get("quadrature"),
            options.get("method"),
            holds_level,
            deepcopy(options["knots"]) if "knots" in options else None,
        )

    @cached_property
    def grouping(self) -> Grouping:
        """The absorbed factors and the random terms."""
        parts = dict(zip(self.family.formula_parts, self.formula.parts, strict=False))
        if self.dispersion is not None:
            parts[DISPERSION] = parse(self.dispersion).parts[0]
        random = tuple([(name, term) for name, part in parts.items() for term in part.random])
        if not (self.absorbed or random) and self.method is None and self.quadrature is None:
            return NO_EFFECTS
        method = self.method
        if self.absorbed and not random and not _smoothed_names(parts.values()):
            method = method or ("modified" if self.holds_level else None)
            # Poisson's slopes have no bias, and NB2's none of the first order, given theta.
            is_unbiased = self.family.has_expected_information and not self.family.estimates_theta
            method = "ml" if method == "modified" and is_unbiased else method
        return Grouping(self.absorbed, random, method, self.quadrature)

    @property
    def predictors(self) -> tuple[str, ...]:
        """The predictor that each design of the frame belongs to."""
        parts = self.family.formula_parts
        return parts if self.dispersion is None else (*parts, DISPERSION)

    def changed(self, change: str) -> Self:
        """Return the recipe whose formula is changed as by ``". ~ . - x"``."""
        formula = self.formula.update(change)
        recipe = replace(
            self, formula=formula, quadrature=self.quadrature if formula.random else None
        )
        if not self.knots:
            return recipe
        parts = [*formula.parts, *parse(self.dispersion or "~ 1").parts]
        kept = _smoothed_names(parts)
        return replace(recipe, knots={k: v for k, v in self.knots.items() if k in kept})

    @property
    def has_arrays(self) -> bool:
        """Whether an argument was given as values, and so cannot be read from another table."""
        given = (*self.rows.values(), *self.groupings.values())
        return any(map(_is_array, given))

    def on_rows_of(self, frame: Frame) -> Self:
        """Return the recipe with the values of its arguments for a frame's kept rows alone."""
        kept = {role: getattr(frame, role, None) for role in self.rows}
        kept["subset"] = np.arange(frame.n_rows)
        rows: Any = {
            role: kept[role] if _is_array(given) else given for role, given in self.rows.items()
        }
        groupings = {
            key: frame.groupings[key].codes if _is_array(given) else given
            for key, given in self.groupings.items()
        }
        return replace(self, rows=rows, groupings=groupings)

    def with_subset(self, subset: object) -> Self:
        """Return the recipe for other rows of the same table."""
        return replace(self, rows=self.rows | {"subset": subset})

    def request(self, table: DataTable, scope: Mapping[str, Any]) -> Request:
        """Check that the arguments go together, and say what the frame is to hold."""
        formula, grouping, wanted = self.formula, self.grouping, len(self.family.formula_parts)
        if formula.left is None:
            raise FormulaError(f"{formula.text!r} has no response; write it as 'y ~ x'")
        if len(formula.parts) > wanted:
            raise FormulaError(
                f"{formula.text!r} has {len(formula.parts)} parts split by '|', but this model "
                f"takes {wanted}; for a zero part use nb.zeroinfl or nb.hurdle, for fixed "
                "effects absorb=, and for a logical 'or' write I(a | b)"
            )
        if grouping is not NO_EFFECTS:
            grouping.check(self.family)
        if self.dispersion is not None and not self.family.estimates_theta:
            raise NegbinError(
                "dispersion= models theta, which this family does not estimate; "
                "leave out dispersion=, or theta="
            )
        return Request.from_formula(
            formula.with_parts(wanted),
            table,
            scope,
            extra_parts=() if self.dispersion is None else [parse(self.dispersion)],
            knots=self.knots,
            groupings={**self.groupings, **grouping.keyed},
            absorbed=grouping.keyed,
            log_link=not self.family.link.is_bounded,
            **self.rows,
        )

    def build(self, table: DataTable, scope: Mapping[str, Any], state: Any = ()) -> Frame:
        """Make the frame. With the `state` of another, its centres and knots are used again."""
        evaluator = Evaluator(table, scope, self.style, dict(state))
        frame = learn_frame(self.request(table, scope), evaluator)
        is_scaled = self.holds_level and frame.weights is not None
        return self.grouping.with_unit_weights(frame) if is_scaled else frame

    def refuse_lost_rows(self, n_lost: int) -> None:
        """Refuse a formula that cannot use all the rows of the fit that it is compared with."""
        if n_lost:
            raise DataError(
                f"{self.formula} has missing values in {n_lost} of the fitted rows, so the fits "
                "cannot be compared; drop those rows and fit again"
            )


def _smoothed_names(parts: Iterable[FormulaPart]) -> set[str]:
    return {name for part in parts for name in smoothed_names(with_smooths_apart(part, {}))}


def _is_array(argument: object) -> bool:
    return not isinstance(argument, str | Number | None)


def _row_options(options: Mapping[str, Any]) -> Any:
    """Return the `RowOptions` with arrays of their own, for a model that will read them again."""
    return {
        name: value.copy() if isinstance(value, np.ndarray | pd.Series | list) else value
        for name, value in options.items()
        if name in RowOptions.__annotations__
    }
