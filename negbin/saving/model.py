"""A fit to and from the values of a saved model, whose entries ``docs/saving.md`` describes."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from negbin.conventions import STANDARD, R
from negbin.diagnostics import measures
from negbin.errors import ModelFileError, NegbinError, quoted, warn
from negbin.families import MEAN, Family
from negbin.fitting import Block, Estimate, Problem, Stop
from negbin.fitting.likelihood import Layout
from negbin.formula import Spec, parse, spec_from_json, spec_to_json
from negbin.inference.covariance import CovarianceChoice
from negbin.inference.fitted import Fitted
from negbin.inference.intervals import theta_df
from negbin.matrix import Matrix
from negbin.model import Regression
from negbin.model.recipe import Recipe
from negbin.prediction.targets import largest_count
from negbin.report import assembly
from negbin.saving import estimates, file
from negbin.saving.estimates import Values
from negbin.saving.file import floats, plain
from negbin.saving.source import Absent, AbsentBlocks, Anonymous, SavedSource

_CONVENTIONS = {"fit": STANDARD, "glm_nb": R}

# What needs the rows, and so is stored: its name in the file, and the `remembered` function.
_STATISTICS: dict[str, Any] = {
    "observations": Fitted.nobs.fget,  # type: ignore[attr-defined]
    "log_likelihood": Fitted.llf.fget,  # type: ignore[attr-defined]
    "bic": Fitted.bic.fget,  # type: ignore[attr-defined]
    "scale": Fitted.scale.fget,  # type: ignore[attr-defined]
    "theta_df": theta_df,
    "null_log_likelihood": measures.llnull,
    "deviance": measures.deviance,
    "null_deviance": measures.null_deviance,
    "pearson_chi2": measures.pearson_chi2,
    "largest_count": largest_count,
    "rows_without_exposure": assembly.n_uninformative,
}
# The coefficients that a file lists must be those that its parameters give, to within this.
_SAME = 1e-8


def save(fit: Fitted, path: str | os.PathLike[str]) -> None:
    """Write a fit, and name what `load` will have to be given."""
    if not fit.model.grouping.is_plain:
        raise NegbinError("a model with absorbed or random effects cannot be saved; pickle it")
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
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelFileError(
            f"{os.fspath(path)!r} has been altered, and is not a whole model ({error!r}); restore "
            "the original, or save the fit again"
        ) from error


def _write(fit: Fitted) -> dict[str, Any]:
    model, estimate, recipe = fit.model, fit.estimate, fit.model.recipe
    statistics = {}
    for name, statistic in _STATISTICS.items():
        with suppress(NegbinError):  # A model may have no deviance, for example.
            value = statistic(fit)
            statistics[name] = value if isinstance(value, int) else plain(value)
    columns = {"estimate": fit.coefficients, "std_error": fit.standard_errors, "df": fit.df}
    warnings, notes = _remarks(fit)
    return {
        "convention": next(n for n, known in _CONVENTIONS.items() if known == model.convention),
        "family": estimates.write_family(model.family),
        "formula": fit.formula,
        "dispersion": recipe and recipe.dispersion,
        "response": model.endog_names,
        "arguments": model.row_arguments,
        "coefficients": [
            {"name": name, **{key: plain(values[index]) for key, values in columns.items()}}
            for index, name in enumerate(model.exog_names)
        ],
        "predictors": [_write_predictor(fit, name) for name in estimate.layout.slices],
        "covariance": {
            "type": fit.cov_choice.kind,
            "information": fit.cov_choice.information,
            **estimates.write_covariance(fit.covariance),
        },
        **estimates.write_edges(estimate),
        "statistics": {
            **statistics,
            "rows_dropped": model.source.n_dropped,
            "rows_without_weight": model.source.n_weightless,
        },
        "converged": estimate.converged,
        "iterations": estimate.iterations,
        "warnings": warnings,
        "notes": notes,
    }


def _write_predictor(fit: Fitted, name: str) -> dict[str, Any]:
    spec, problem = fit.model.specs.get(name), fit.estimate.problem
    return {
        "name": name,
        "parameters": plain(fit.estimate.params[problem.layout.slices[name]]),
        "design": spec and spec_to_json(spec),
        "basis": spec and estimates.write_basis(problem.bases[name]),
        "separation": estimates.write_separation(problem.separations.get(name)),
    }


def _remarks(fit: Fitted) -> assembly.Remarks:
    """Return a summary's warnings and notes, without any label that could identify a row."""
    if not fit.model.source.has_rows:
        return assembly.remarks(fit)
    source: Any = Anonymous(fit.model.source)
    anonymous = replace(
        fit, model=fit.model.from_source(fit.model.family, fit.model.convention, source)
    )
    anonymous.known["covariance"] = fit.covariance
    return assembly.remarks(anonymous)


def _read(saved: Values, functions: Mapping[str, Any], kind: type[Regression]) -> Fitted:
    convention = _CONVENTIONS[saved["convention"]]
    family = estimates.read_family(saved["family"], functions)
    specs = {
        predictor["name"]: spec_from_json(predictor["design"], functions)
        for predictor in saved["predictors"]
        if predictor["design"] is not None
    }
    recipe = None
    if saved["formula"] is not None:
        dispersion = saved["dispersion"] and str(saved["dispersion"])
        recipe = Recipe(parse(saved["formula"]), family, convention.style, dispersion, {}, {})
    source = _read_source(saved, specs, recipe)
    choice = CovarianceChoice(*(str(saved["covariance"][key]) for key in ("information", "type")))
    estimate = _read_estimate(saved, family, source)
    fit = Fitted(kind.from_source(family, convention, source), estimate, choice)
    vars(fit.model)["row_arguments"] = {key: str(text) for key, text in saved["arguments"].items()}
    listed = pd.DataFrame(saved["coefficients"]).reindex(columns=["estimate", "df"]).astype(float)
    covariance = estimates.read_covariance(
        saved["covariance"], fit.jacobian, listed["df"].to_numpy()
    )
    fit.known.update(
        {
            known.__name__: _number(saved["statistics"][name])
            for name, known in _STATISTICS.items()
            if name in saved["statistics"]
        },
        covariance=covariance,
        remarks=assembly.Remarks(*(list(map(str, saved[key])) for key in ("warnings", "notes"))),
    )
    scale = _SAME * np.nan_to_num(fit.standard_errors)
    if not np.allclose(fit.coefficients, listed["estimate"], _SAME, scale, equal_nan=True):
        raise ValueError("its coefficients are not those of its parameters")
    return fit


def _read_source(saved: Values, specs: dict[str, Spec], recipe: Recipe | None) -> SavedSource:
    widths, statistics = (
        {name: spec.n_columns for name, spec in specs.items()},
        saved["statistics"],
    )
    matrices = {name: Matrix(np.zeros((width, 1))) for name, width in widths.items()}
    return SavedSource(
        specs=specs,
        groups={},
        response=saved["response"] and str(saved["response"]),
        recipe=recipe,
        blocks=AbsentBlocks(0, widths),
        specimen=Block(np.zeros((1, 1)), matrices),
        has_weights="weights" in saved["arguments"],
        n_dropped=int(statistics["rows_dropped"]),
        n_weightless=int(statistics["rows_without_weight"]),
    )


def _read_estimate(saved: Values, family: Family, source: SavedSource) -> Estimate:
    predictors = {predictor["name"]: predictor for predictor in saved["predictors"]}
    rows, widths = source.blocks, source.blocks.widths
    bases = {name: estimates.read_basis(predictors[name]["basis"], widths[name]) for name in widths}
    separations = {
        name: estimates.read_separation(predictor["separation"], widths[name])
        for name, predictor in predictors.items()
        if predictor["separation"] is not None
    }
    layout = Layout.from_widths(family, {name: basis.rank for name, basis in bases.items()})
    if (
        list(predictors) != list(layout.slices)
        or set(predictors) != set(family.predictors)
        or MEAN not in bases
    ):
        raise ValueError("its predictors are not those of its family")
    params = [
        floats(predictors[n]["parameters"], at.stop - at.start) for n, at in layout.slices.items()
    ]
    absent: Any = Absent()
    problem = Problem(
        family=family,
        rows=rows,
        bases=bases,
        separations=separations,
        layout=layout,
        moments=absent,
        stop=Stop(),
        pilot=rows,
        grams={},
    )
    estimate = Estimate(
        data=rows,
        problem=problem,
        params=np.concatenate(params),
        information=absent,
        varying_loglik=math.nan,
        converged=bool(saved["converged"]),
        iterations=int(saved["iterations"]),
        history=absent,
        **estimates.read_edges(saved, layout),
    )
    statistics = saved["statistics"]
    vars(estimate).update(
        nobs=_number(statistics["observations"]), loglik=float(statistics["log_likelihood"])
    )
    return estimate


def _number(value: Any) -> float:
    return value if type(value) is int else float(value)
