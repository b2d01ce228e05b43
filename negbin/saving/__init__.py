"""A fit as one JSON file that holds no row of the data, as ``docs/file-format.md`` describes it.

This module puts together what `estimates` and `effects` write and read, and `file` stores it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from negbin.diagnostics import measures
from negbin.diagnostics.smooths import smooth_statistics
from negbin.errors import ModelFileError, NegbinError, flag, quoted, warn
from negbin.families import MEAN, Family
from negbin.fitting import Block, Blocks, Estimate, Layout, Problem, Stop, Term, TermRows, Terms
from negbin.formula import Spec, Style, parse, spec_from_json, spec_to_json
from negbin.inference.covariance import CovarianceChoice
from negbin.inference.fitted import Fitted
from negbin.inference.intervals import theta_caveat, theta_df
from negbin.inference.smooth_tests import SmoothTest, smooth_tests
from negbin.matrix import Floats, Matrix
from negbin.model import STANDARD, R, Regression
from negbin.model.options import Recipe
from negbin.prediction.quantities import largest_count
from negbin.report.notices import Remarks, remarks
from negbin.report.summary import n_uninformative
from negbin.saving import effects, estimates, file
from negbin.saving.estimates import Values
from negbin.saving.file import floats, plain

_CONVENTIONS = {"fit": STANDARD, "glm_nb": R}

# The numbers that need the rows, by their names in the file. Each is `remembered`: first the
# attributes of a fit, and then the functions of one.
_ATTRIBUTES = {
    "observations": "nobs",
    "log_likelihood": "llf",
    "parameters": "n_params",
    "df_resid": "df_resid",
    "bic": "bic",
    "scale": "scale",
}
_STATISTICS: dict[str, Callable[[Fitted], Any]] = {
    "theta_df": theta_df,
    "null_log_likelihood": measures.llnull,
    "ml_log_likelihood": measures.ml_loglik,
    "latent_variances": measures.latent_variances,
    "deviance": measures.deviance,
    "null_deviance": measures.null_deviance,
    "pearson_chi2": measures.pearson_chi2,
    "largest_count": largest_count,
    "rows_without_exposure": n_uninformative,
}
# What reading an entry of the wrong type or shape can raise.
_DAMAGE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
# The coefficients that a file lists must be those that its parameters give, to within this.
_SAME = 1e-8


def save(fit: Fitted, path: str | os.PathLike[str], keep_values: bool) -> None:
    """Write a fit, and name what `load` will have to be given."""
    thin_plate = [smooth.label for _, smooth in fit.model.grouping.smooths if "tp" in smooth.kinds]
    if not flag("keep_values", keep_values) and thin_plate:
        raise NegbinError(
            f"{thin_plate[0]} is a thin-plate spline, whose basis holds the covariate's values in "
            'the fitted rows. Fit it with bs="cr", or a surface with te(), which hold only a few '
            "knots; or pass keep_values=True to write those values to the file"
        )
    saved = _write(fit)
    file.write(saved, path)
    designs = (predictor["design"] for predictor in saved["predictors"] if predictor["design"])
    needed = {name: None for design in designs for name in design["functions"]}
    if own := [*needed, *filter(None, [saved["family"].get("own")])]:
        warn(
            f"The file does not hold your own {quoted(own)}. To load it, write nb.load(path, "
            f"functions={{{', '.join(f'{name!r}: ...' for name in own)}}})."
        )


def load(
    path: str | os.PathLike[str], functions: Mapping[str, Any], kind: type[Regression]
) -> Fitted:
    """Read a fit, whose model is to be of this `kind`."""
    saved = file.read(path)
    try:
        with np.errstate(all="ignore"):
            return _read(saved, functions, kind)
    except NegbinError:
        raise
    except _DAMAGE as error:
        raise ModelFileError(
            f"{os.fspath(path)!r} has been altered, and is not a whole model ({error!r}); restore "
            "the original, or save the fit again"
        ) from error


def _write(fit: Fitted) -> dict[str, Any]:
    model, estimate, recipe = fit.model, fit.estimate, fit.model.recipe
    columns = {"estimate": fit.coefficients, "std_error": fit.standard_errors, "df": fit.df}
    has_rows = model.source.has_rows
    warnings, notes = Remarks.from_fit(fit, anonymous=True) if has_rows else remarks(fit)
    return {
        "convention": next(n for n, known in _CONVENTIONS.items() if known == model.convention),
        "family": estimates.write_family(model.family),
        "formula": fit.formula,
        "dispersion": recipe and recipe.dispersion,
        "method": model.grouping.method,
        "response": model.endog_names,
        "arguments": model.row_arguments,
        "coefficients": [
            {"name": name, **{key: plain(values[index]) for key, values in columns.items()}}
            for index, name in enumerate(model.exog_names)
        ],
        "predictors": [_write_predictor(fit, name) for name in estimate.layout.slices],
        "covariance": estimates.write_covariance(fit),
        **estimates.write_edges(estimate),
        "effects": effects.write_effects(fit),
        "statistics": _write_statistics(fit),
        "smooths": plain(smooth_statistics(fit)) if model.grouping.smooths else None,
        "converged": estimate.converged,
        "iterations": estimate.iterations,
        "theta_caveat": theta_caveat(fit),
        "warnings": warnings,
        "notes": notes,
    }


def _write_statistics(fit: Fitted) -> dict[str, Any]:
    found = {name: getattr(fit, attribute) for name, attribute in _ATTRIBUTES.items()}
    for name, statistic in _STATISTICS.items():
        with suppress(NegbinError):  # A model may have no deviance, for example.
            found[name] = statistic(fit)
    found["rows_dropped"] = fit.model.source.n_dropped
    found["rows_without_weight"] = fit.model.source.n_weightless
    return {name: value if type(value) is int else plain(value) for name, value in found.items()}


def _write_predictor(fit: Fitted, name: str) -> dict[str, Any]:
    spec, problem = fit.model.specs.get(name), fit.estimate.problem
    return {
        "name": name,
        "parameters": plain(fit.estimate.params[problem.layout.slices[name]]),
        "design": spec and spec_to_json(spec, fit.model.grouping.absorbed if name == MEAN else ()),
        "basis": spec and estimates.write_basis(problem.bases[name]),
        "separation": estimates.write_separation(problem.separations.get(name)),
    }


def _read(saved: Values, functions: Mapping[str, Any], kind: type[Regression]) -> Fitted:
    convention = _CONVENTIONS[saved["convention"]]
    family = estimates.read_family(saved["family"], functions)
    specs = {
        predictor["name"]: spec_from_json(predictor["design"], functions)
        for predictor in saved["predictors"]
        if predictor["design"] is not None
    }
    source = _read_source(saved, specs, family, convention.style)
    choice = CovarianceChoice(
        str(saved["covariance"]["information"]), str(saved["covariance"]["type"])
    )
    estimate = _read_estimate(saved, _read_problem(saved, family, source))
    fit = Fitted(kind.from_source(family, convention, source), estimate, choice)
    records = list(map(dict, saved["coefficients"]))
    listed = pd.DataFrame(records).reindex(columns=["estimate", "df"]).astype(float)
    _recall(fit, saved, listed["df"].to_numpy())
    scale = _SAME * np.nan_to_num(fit.standard_errors)
    if not np.allclose(fit.coefficients, listed["estimate"], _SAME, scale, equal_nan=True):
        raise ValueError("its coefficients are not those of its parameters")
    return fit


def _recall(fit: Fitted, saved: Values, degrees: Floats) -> None:
    """Give a loaded fit all that it would have worked out from the rows."""
    known, statistics = fit.known, saved["statistics"]
    known.update({attribute: _number(statistics[name]) for name, attribute in _ATTRIBUTES.items()})
    for name in _STATISTICS.keys() & statistics.keys():
        value = statistics[name]
        known[_STATISTICS[name].__name__] = (
            floats(value, -1) if type(value) is list else _number(value)
        )
    known[theta_caveat.__name__] = saved["theta_caveat"]
    texts = (list(map(str, saved[key])) for key in ("warnings", "notes"))
    known[remarks.__name__] = Remarks(*texts)
    if smooths := fit.model.grouping.smooths:
        known[smooth_statistics.__name__] = table = floats(saved["smooths"], len(smooths), -1)
        known[smooth_tests.__name__] = [
            SmoothTest(*row[: len(SmoothTest._fields)]) for row in table
        ]
    if saved["effects"] is not None:
        effects.recall_errors(fit, saved["effects"])
    known["covariance"] = estimates.read_covariance(saved["covariance"], fit, degrees)
    vars(fit.model)["row_arguments"] = {key: str(text) for key, text in saved["arguments"].items()}


def _read_source(
    saved: Values, specs: dict[str, Spec], family: Family, style: Style
) -> SavedSource:
    terms: tuple[Term, ...] = ()
    levels, recipe = {}, None
    if saved["effects"] is not None:
        levels, terms = effects.read_levels(saved["effects"]), effects.read_terms(saved["effects"])
    if saved["formula"] is not None:
        dispersion, method = (saved[key] and str(saved[key]) for key in ("dispersion", "method"))
        recipe = Recipe(
            parse(saved["formula"]), family, style, dispersion, {}, {}, tuple(levels), method=method
        )
    widths = {name: spec.n_columns for name, spec in specs.items()}
    matrices = {name: Matrix(np.zeros((width, 1))) for name, width in widths.items()}
    in_terms = tuple(TermRows(np.zeros(1, np.intp), np.zeros((term.width, 1))) for term in terms)
    return SavedSource(
        specs=specs,
        groups={key: levels[text] for key, text in recipe.grouping.keyed.items()} if recipe else {},
        response=saved["response"] and str(saved["response"]),
        recipe=recipe,
        blocks=AbsentBlocks(0, widths),
        specimen=Block(np.zeros((1, 1)), matrices, terms=in_terms),
        has_weights="weights" in saved["arguments"],
        n_dropped=int(saved["statistics"]["rows_dropped"]),
        n_weightless=int(saved["statistics"]["rows_without_weight"]),
    )


def _read_problem(saved: Values, family: Family, source: SavedSource) -> Problem:
    predictors = {predictor["name"]: predictor for predictor in saved["predictors"]}
    rows, widths, terms, screening = source.blocks, source.blocks.widths, None, None
    bases = {name: estimates.read_basis(predictors[name]["basis"], widths[name]) for name in widths}
    separations = {
        name: estimates.read_separation(predictor["separation"], widths[name])
        for name, predictor in predictors.items()
        if predictor["separation"] is not None
    }
    if of_effects := saved["effects"]:
        terms = Terms(effects.read_terms(of_effects), saved["method"] or "ml")
        screening = of_effects["absorbed"] and absent(rank=int(of_effects["absorbed"]["rank"]))
    ranks = {name: basis.rank for name, basis in bases.items()}
    layout = Layout.from_widths(family, ranks, terms.n_scales if terms else 0)
    if list(predictors) != list(layout.slices) or not {MEAN} <= {*bases} <= {*family.predictors}:
        raise ValueError("its predictors are not those of its family")
    return Problem(
        family=family,
        rows=rows,
        bases=bases,
        separations=separations,
        layout=layout,
        moments=absent(),
        stop=Stop(),
        pilot=rows,
        grams={},
        terms=terms,
        screening=screening,
    )


def _read_estimate(saved: Values, problem: Problem) -> Estimate:
    layout, width = problem.layout, problem.rows.widths[MEAN]
    places = zip(saved["predictors"], layout.slices.values(), strict=True)
    params = np.concatenate([floats(own["parameters"], at.stop - at.start) for own, at in places])
    fitted = saved["effects"] and effects.read_effects(saved["effects"], layout, params, width)
    estimate = Estimate(
        data=problem.rows,
        problem=problem,
        params=params,
        information=absent(),
        varying_loglik=math.nan,
        converged=bool(saved["converged"]),
        iterations=int(saved["iterations"]),
        history=absent(),
        effects=fitted and replace(fitted, dispersion=float(saved["statistics"]["scale"])),
        **estimates.read_edges(saved, layout),
    )
    statistics = saved["statistics"]
    vars(estimate).update(
        nobs=_number(statistics["observations"]), loglik=float(statistics["log_likelihood"])
    )
    return estimate


def _number(value: Any) -> float:
    return value if type(value) is int else float(value)


def needs_rows(purpose: str = "this") -> NegbinError:
    """Return the error for anything that would read the fitted rows."""
    return NegbinError(
        f"{purpose} needs the fitted rows, and a saved model holds none; use the fit itself, or "
        "pass new rows to predict(), get_prediction(), simulate() or evaluate()"
    )


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    raise needs_rows()


def absent(**kept: object) -> Any:
    """Return a stand-in for sums over the rows, of which a file has only these attributes."""
    stand_in = _Absent()
    vars(stand_in).update(kept)
    return stand_in


class _Absent:
    __array__ = __getitem__ = __iter__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else needs_rows()


@dataclass(frozen=True)
class AbsentBlocks:
    """`Blocks` over which no pass can be made."""

    n_rows: int
    widths: dict[str, int]

    reduce = map = sample = _refuse

    def apply(self, function: Callable[[Block], Block]) -> AbsentBlocks:
        return self

    def collect(self, purpose: str) -> NoReturn:
        raise needs_rows(purpose)


@dataclass
class SavedSource:
    """A `Source` that knows only what was learned from the rows.

    Its recipe is never built, since that would run the file's formula without restrictions.
    """

    specs: dict[str, Spec]
    groups: Mapping[str, Any]
    response: str | None
    recipe: Recipe | None
    blocks: Blocks
    specimen: Block
    has_weights: bool
    n_dropped: int
    n_weightless: int

    has_rows = False
    dropped = property(_refuse)
    fitted_rows = grouped_blocks = whole_sample = reduce_frames = labels_where = _refuse
    rebuilt = with_data = portable = refuse_changed_data = _refuse

    def in_memory(self, purpose: str) -> NoReturn:
        raise needs_rows(purpose)
