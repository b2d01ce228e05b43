"""Distributions for counts: the mathematics of one row."""

from typing import Literal

from negbin.errors import NegbinError, one_of
from negbin.families.family import (
    DISPERSION,
    MEAN,
    POWER,
    ZERO,
    Derivatives,
    Family,
    Link,
    Predictors,
    Quantity,
)
from negbin.families.nb2 import NegativeBinomial
from negbin.families.nbp import NegativeBinomialP
from negbin.families.poisson import Poisson, QuasiPoisson
from negbin.families.theta import estimate_theta
from negbin.families.zeros import Hurdle, Truncated, ZeroInflated

__all__ = [
    "DISPERSION",
    "MEAN",
    "POWER",
    "ZERO",
    "Derivatives",
    "Family",
    "Hurdle",
    "Link",
    "NegativeBinomial",
    "NegativeBinomialP",
    "Poisson",
    "Predictors",
    "Quantity",
    "QuasiPoisson",
    "Truncated",
    "ZeroInflated",
    "estimate_theta",
    "resolve_family",
]


def resolve_family(
    family: str | Family = "nb2", link: str | None = None, theta: float | None = None
) -> Family:
    """Return a family object, given one or its name."""
    if isinstance(family, Family):
        if link is not None or theta is not None:
            raise NegbinError(
                "a family object has its own link and theta; set them there, "
                "as in NegativeBinomial(theta=2.0, link='sqrt')"
            )
        return family
    link = "log" if link is None else link
    given: float | Literal["estimate"] = "estimate" if theta is None else theta
    match one_of("family", family, ("nb2", "nb1", "nbp", "poisson", "quasipoisson")):
        case "nb2":
            return NegativeBinomial(given, link)
        case "nb1":
            return NegativeBinomialP(given, 1, link)
        case "nbp":
            return NegativeBinomialP(given, "estimate", link)
    if theta is not None:
        raise NegbinError("the Poisson family has no theta; leave out theta=, or use family='nb2'")
    return Poisson(link) if family == "poisson" else QuasiPoisson(link)
