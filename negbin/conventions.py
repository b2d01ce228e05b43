"""The two sets of conventions under which the one engine reports."""

from dataclasses import dataclass

from negbin.formula import PYTHON_STYLE, R_STYLE, Style


@dataclass(frozen=True)
class Convention:
    """All that differs between `fit` and `glm_nb`.

    Attributes
    ----------
    style
        How columns are named and factors are coded.
    information
        The information matrix behind the standard errors, unless another is asked for.
    refit_theta
        Whether tests and profile intervals estimate theta afresh, unless told otherwise.
    bic_counts_weightless
        Whether BIC counts the rows of weight zero, which `nobs` does not.
    unit_exposure
        Whether marginal means are rates for one unit of exposure, unless told otherwise.
    prints_as_r
        Whether a summary is laid out as R's is.
    holds_level
        Whether the defaults are those that hold their level, where these are not R's.
    """

    style: Style
    information: str
    refit_theta: bool
    bic_counts_weightless: bool
    unit_exposure: bool
    prints_as_r: bool
    holds_level: bool


STANDARD = Convention(
    PYTHON_STYLE,
    "observed",
    refit_theta=True,
    bic_counts_weightless=False,
    unit_exposure=True,
    prints_as_r=False,
    holds_level=True,
)
R = Convention(
    R_STYLE,
    "expected",
    refit_theta=False,
    bic_counts_weightless=True,
    unit_exposure=False,
    prints_as_r=True,
    holds_level=False,
)
