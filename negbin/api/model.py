"""A model that is ready to fit."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self, Unpack

from numpy.typing import ArrayLike

from negbin.conventions import STANDARD
from negbin.errors import DataError, NegbinError
from negbin.families import DISPERSION, resolve_family
from negbin.fitting import Expansion, Stop
from negbin.formula import (
    caller_scope,
    frame_from_arrays,
)
from negbin.inference.alpha_scale import expand_in_alpha
from negbin.inference.covariance_options import choose_covariance
from negbin.inference.fitted import Fitted
from negbin.matrix import Floats
from negbin.model import Regression
from negbin.model.options import (
    ArrayOptions,
    FamilyOptions,
    FitOptions,
    FormulaOptions,
    RowOptions,
    check_keywords,
    described,
    lists_keywords,
    only,
    read_start,
    read_stop,
)
from negbin.model.source import MemorySource
from negbin.results import Results, reported


class Model(Regression):
    """A count regression on a response and its columns. No intercept is added.

    Parameters
    ----------
    endog
        The counts.
    exog
        An array of shape (rows, columns), a data frame, or a patsy design matrix.
    **options
        `family`, `link`, `theta`, `weights`, `freq_weights`, `offset`, `exposure`, `subset` and
        `missing`, as for `negbin.fit`.

    Examples
    --------
    >>> import negbin as nb
    >>> medpar = nb.datasets.medpar().assign(const=1.0)
    >>> nb.Model(medpar["los"], medpar[["const", "hmo"]]).fit().params.round(3).to_dict()
    {'const': 2.31, 'hmo': -0.15}
    """

    @lists_keywords(ArrayOptions)
    def __init__(self, endog: Any, exog: Any, **options: Unpack[ArrayOptions]) -> None:
        check_keywords(options, ArrayOptions, "Model")
        if endog is None:
            raise DataError("endog is None; pass the counts")
        family = resolve_family(**only(options, FamilyOptions))
        frame = frame_from_arrays(
            endog, exog, log_link=not family.link.is_bounded, **only(options, RowOptions)
        )
        names, (design,) = family.formula_parts, frame.designs
        if len(names) > 1:  # Each part has the same columns, but offsets belong to the counts.
            bare = replace(design, offset=None, spec=replace(design.spec, arguments={}))
            frame = replace(frame, designs=(design, *[bare] * (len(names) - 1)))
        super().__init__(family, STANDARD, MemorySource(frame, names))
        self.row_arguments = described(options)

    @classmethod
    @lists_keywords(FormulaOptions)
    def from_formula(cls, formula: str, data: Any, **options: Unpack[FormulaOptions]) -> Self:
        """Make a model from a formula, with the keywords of `negbin.fit` that describe a model.

        Examples
        --------
        >>> import negbin as nb
        >>> model = nb.Model.from_formula("los ~ hmo", nb.datasets.medpar())
        >>> round(model.loglike([2.3, -0.15, 0.5]), 2)
        -4853.12
        """
        check_keywords(options, FormulaOptions, "Model.from_formula")
        return cls.from_call(formula, data, options, caller_scope(), STANDARD)

    def loglike(self, params: ArrayLike) -> float:
        """Return the log-likelihood at the coefficients, followed by alpha if it is estimated."""
        return float(self._expand(params).loglik)

    def score(self, params: ArrayLike) -> Floats:
        """Return the gradient of `loglike`."""
        return self._expand(params).score

    def hessian(self, params: ArrayLike) -> Floats:
        """Return the second derivatives of `loglike`."""
        return -self._expand(params).information

    def _expand(self, params: ArrayLike) -> Expansion:
        if not self.grouping.is_plain:
            raise NegbinError(
                f"under {self.grouping.label} the likelihood depends on more than the coefficients "
                "and alpha; fit the model, and read llf or conf_int(method='profile')"
            )
        return expand_in_alpha(self.family, self.blocks, params)

    @lists_keywords(FitOptions)
    def fit(self, **options: Unpack[FitOptions]) -> Results:
        """Fit the model, with the keywords of `negbin.fit` for the solver and the covariance."""
        check_keywords(options, FitOptions, "Model.fit")
        choice = choose_covariance(self, options)
        stop = read_stop(options.get("maxiter", Stop.maxiter), options.get("tol", Stop.tol))
        start = options.get("start")
        if start is not None:
            takes_alpha = self.family.estimates_theta and DISPERSION not in self.specs
            start = read_start(start, self.exog_names, self.slices, takes_alpha=takes_alpha)
        return reported(Fitted(self, self.estimate(stop, start), choice))
