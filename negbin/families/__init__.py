"""Distributions for counts: the mathematics of one row."""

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
]
