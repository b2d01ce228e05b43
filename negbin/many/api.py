"""Fitting many responses on one design."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from negbin.errors import ConvergenceWarning, NegbinError, one_of, warn
from negbin.formula import caller_scope
from negbin.many.arguments import ManyOptions, read_panel
from negbin.many.batch import Batch, collect
from negbin.many.fits import Fits, maximum_likelihood
from negbin.many.normalising import size_factors
from negbin.many.results import ManyResults
from negbin.many.shrinkage import learn_prior, shrunk_fits
from negbin.many.survey import Survey
from negbin.matrix import Indices
from negbin.model.options import check_keywords

__all__ = ["ManyResults", "fit_many", "size_factors"]


def fit_many(
    Y: Any, formula: str, data: Any, *, shrink: bool = True, **options: Unpack[ManyOptions]
) -> ManyResults:
    """Fit a negative binomial regression to every column of `Y`, on one design.

    Parameters
    ----------
    Y : frame, array or sparse matrix
        Counts, with a row for each row of `data` and a column for each response. A pandas frame
        is matched to `data` by its index. A NaN drops its row from that response alone.
    formula : str
        The terms, such as ``"~ batch + group"``.
    data : table
        The covariates, as for `negbin.fit`.
    shrink : bool, default True
        Whether dispersions are Cox-Reid adjusted and shrunk toward their trend in the mean
        count. If not, each response gets the answer of `negbin.fit`.

    Other Parameters
    ----------------
    offset, exposure : str, vector or matrix, optional
        The same for all responses, or in the shape of `Y`. No size factors apply unless they are
        passed, as in ``exposure=nb.size_factors(Y)``.
    theta : float, optional
        Fixes theta for every response, which leaves nothing to shrink.
    weights, subset, missing, link, maxiter, tol : optional
        As for `negbin.fit`. Shrinkage needs the log link, and counts a row of weight 2 as two.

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
    one_of("shrink", shrink, (True, False, np.True_, np.False_))
    panel, frame, names = read_panel(Y, formula, data, options, caller_scope())
    shrink = shrink and not panel.family.fixed
    if shrink and panel.family.link.is_bounded:
        raise NegbinError("dispersions are shrunk under the log link only; pass shrink=False")
    survey = Survey.of(panel)
    prior = learn_prior(survey) if shrink and survey.mean_count.any() else None

    def fit_batch(members: Indices) -> Fits:
        batch = Batch.of(survey, members)
        if prior is None:
            return maximum_likelihood(batch)
        return shrunk_fits(batch, prior.trend(survey.mean_count[members]), prior.df)

    fits = Fits.blank(len(panel), panel.matrix.n_columns)
    collect(survey.batches(), fit_batch, fits, "fits")
    if failed := np.count_nonzero(~fits.converged & (survey.mean_count > 0)):
        warn(
            f"{failed:,} of {len(panel):,} fits have not converged; see .converged. Raise maxiter, "
            "or simplify the model.",
            ConvergenceWarning,
        )
    return ManyResults(survey, frame, names, fits, prior)
