"""`fit_many`: from its arguments to the fits of many responses on one design."""

from typing import Annotated, Any, TypedDict, Unpack

import numpy as np

from negbin.errors import ConvergenceWarning, DataError, FormulaError, NegbinError, flag, warn
from negbin.families import MEAN, NegativeBinomial
from negbin.fitting import Stop
from negbin.formula import (
    PYTHON_STYLE,
    DataTable,
    Formula,
    Frame,
    as_table,
    build_frame,
    caller_scope,
    parse,
)
from negbin.many.batches import BatchPlan, Responses, collect
from negbin.many.fits import Fits, maximum_likelihood, shrunk_fits
from negbin.many.normalising import warn_of_unequal_depths
from negbin.many.prior import NO_RESIDUAL_DF, ThetaPrior, learn_prior
from negbin.many.reading import ResponseColumns, is_anndata, is_matrix, read_counts, read_offsets
from negbin.many.results import ManyResults
from negbin.matrix import Indices, Matrix
from negbin.model.options import RowOptions, check_keywords, lists_keywords, only, read_stop


class ManyOptions(TypedDict, total=False):
    """The keywords of `fit_many`."""

    shrink: Annotated[bool, True]
    layer: Annotated[str | None, None]
    offset: Annotated[Any, None]
    exposure: Annotated[Any, None]
    weights: Annotated[Any, None]
    subset: Annotated[Any, None]
    missing: Annotated[str, "drop"]
    link: Annotated[str, "log"]
    theta: Annotated[float | None, None]
    maxiter: Annotated[int, Stop.maxiter]
    tol: Annotated[float, Stop.tol]


@lists_keywords(ManyOptions)
def fit_many(Y: Any, formula: str, data: Any = None, **options: Unpack[ManyOptions]) -> ManyResults:
    """Fit a negative binomial regression to every column of `Y`, on one design.

    Parameters
    ----------
    Y : frame, array, sparse matrix or AnnData
        Counts, with a row for each row of `data` and a column for each response. A pandas frame
        is matched to `data` by its index. A NaN drops its row from that response alone.
    formula : str
        The terms, such as ``"~ batch + group"``.
    data : table
        The covariates, as for `negbin.fit`. For an AnnData they are by default its ``obs``.

    Other Parameters
    ----------------
    offset, exposure : str, vector or matrix, optional
        The same for all responses, or in the shape of `Y`. No size factors apply unless they are
        passed, as in ``exposure=nb.size_factors(Y)``.
    shrink : bool, default True
        Whether the dispersions get Cox and Reid's (1987) adjustment, and are shrunk toward their
        trend in the mean count. If not, each response gets the answer of `negbin.fit`.
    layer : str, optional
        The layer of an AnnData that holds the counts, if ``X`` does not.
    theta : float, optional
        Fixes theta for every response, which leaves nothing to shrink.
    weights, subset, missing, link, maxiter, tol : optional
        As for `negbin.fit`. A row of weight 2 counts as two rows, and there is no sandwich.
        Shrinkage needs the log link.

    Returns
    -------
    ManyResults

    Examples
    --------
    >>> import negbin as nb
    >>> quine = nb.datasets.quine()
    >>> nb.fit_many(quine[["Days"]], "~ Eth", quine, shrink=False).theta.round(3).to_dict()
    {'Days': 1.157}
    """
    check_keywords(options, ManyOptions, "fit_many")
    if isinstance(Y, str) or not isinstance(formula, str):
        raise NegbinError("the counts come first and the formula second: fit_many(Y, '~ x', data)")
    if data is None and not is_anndata(Y):
        raise NegbinError("pass the table of covariates too, as in fit_many(Y, '~ x', data)")
    columns = ResponseColumns.from_source(Y, "Y", options.get("layer"))
    table = as_table(Y.obs if data is None else data).beside(columns.index, "Y")
    terms = _read_terms(formula, table)
    responses, frame = _read_responses(columns, terms, table, options, caller_scope())
    _check_cells(responses, frame, columns, may_drop=options.get("missing") != "raise")
    plan = BatchPlan.from_responses(responses)
    prior = _prior(plan, flag("shrink", options.get("shrink", True)))
    if responses.offset is None and not responses.family.link.is_bounded:
        warn_of_unequal_depths(plan)
    return ManyResults(
        plan, _fit_each(plan, prior), prior, columns.names.copy(deep=True), terms, frame
    )


def _read_terms(formula: str, table: DataTable) -> Formula:
    terms = parse(formula)
    if terms.response is not None or terms.random or len(terms.parts) > 1:
        raise FormulaError(
            f"{formula!r} must have only terms, as in '~ x + g'; Y has the responses"
        )
    return terms.expand(table)


def _read_responses(
    Y: ResponseColumns, terms: Formula, table: DataTable, options: ManyOptions, scope: Any
) -> tuple[Responses, Frame]:
    """Return the counts with their design, and the frame that the design was made from."""
    theta = options.get("theta")
    family = NegativeBinomial("estimate" if theta is None else theta, options.get("link", "log"))
    stop = read_stop(options.get("maxiter", Stop.maxiter), options.get("tol", Stop.tol))
    if options.get("exposure") is not None:
        family.link.check_exposure()
    rows, by_row = Y.rows_for(table), only(options, RowOptions)
    matrices = {r: by_row.pop(r) for r in ("offset", "exposure") if is_matrix(by_row.get(r))}
    frame = build_frame(terms, table, scope=scope, style=PYTHON_STYLE, **by_row)
    for smooth in frame.designs[0].spec.smooths:
        raise FormulaError(f"fit_many cannot fit {smooth.label}; use a spline such as ns(x, 4)")
    (design,), kept = frame.designs, slice(None) if frame.rows is None else frame.rows
    counts = read_counts(Y, rows[kept])
    offset = None if design.offset is None else design.offset[None]
    for role, source in matrices.items():
        values = read_offsets(ResponseColumns.from_source(source, role), Y, table, kept)
        offset = values if offset is None else offset + values
    weights = None if frame.weights is None else frame.weights[None]
    matrix = Matrix(np.ascontiguousarray(design.matrix.to_numpy().T))
    return Responses(counts, matrix, offset, weights, family, stop), frame.trimmed()


def _check_cells(responses: Responses, frame: Frame, Y: ResponseColumns, *, may_drop: bool) -> None:
    """Refuse a count that has no exposure, and a missing value unless it may be dropped."""
    if may_drop and (responses.offset is None or np.isfinite(responses.offset.sum())):
        return
    for members in responses.cut(np.arange(len(responses))):
        block = responses.block(members)
        offset = block.offsets.get(MEAN, 0.0)
        faults = {
            "has a count but no exposure; correct it, or drop the row": (block.y > 0)
            & (offset == -np.inf),
            "has a missing count or offset; fill it in, or pass missing='drop'": (not may_drop)
            & (np.isnan(block.y) | np.isnan(offset)),
        }
        for fault, cells in faults.items():
            if cells.any():
                response, row = np.argwhere(cells)[0]
                raise DataError(
                    f"in row {frame.index[row]}, the response {Y.names[members[response]]} {fault}"
                )


def _prior(plan: BatchPlan, shrink: bool) -> ThetaPrior | None:
    """Return the prior of the dispersions, if they are to be estimated and shrunk."""
    family = plan.responses.family
    if not (family.estimates_theta and len(plan.counted)):
        return None
    if not shrink and plan.shared.moments.n_rows <= plan.columns.n_columns:
        raise DataError(NO_RESIDUAL_DF)
    if shrink and family.link.is_bounded:
        raise NegbinError("dispersions are shrunk under the log link only; pass shrink=False")
    return learn_prior(plan) if shrink else None


def _fit_each(plan: BatchPlan, prior: ThetaPrior | None) -> Fits:
    def fit_batch(members: Indices) -> Fits:
        if prior is None:
            return maximum_likelihood(plan.batch(members))
        return shrunk_fits(plan.batch(members), prior.trend(plan.mean_count[members]), prior.df)

    count = len(plan.responses)
    fits = Fits.blank(count, plan.responses.matrix.n_columns)
    collect(plan.groups(), fit_batch, fits, "fits")
    if failed := np.count_nonzero(~fits.converged[plan.counted]):
        warn(
            f"{failed:,} of {count:,} fits have not converged; see .converged. Raise maxiter, "
            "or simplify the model.",
            ConvergenceWarning,
        )
    return fits
