"""Negative binomial regression, with R's numbers and statsmodels' manners.

Examples
--------
>>> import negbin as nb
>>> result = nb.fit("los ~ type2 + type3 + hmo + white", data=nb.datasets.medpar())
>>> round(result.alpha, 4)
0.4458
"""

from negbin import datasets, families
from negbin.api import Model, anova, compare, fit, glm_nb, hurdle, load, pool, truncated, zeroinfl
from negbin.errors import (
    BoundaryWarning,
    ConvergenceWarning,
    DataError,
    DataWarning,
    FormulaError,
    MissingPackageError,
    ModelFileError,
    NegbinError,
    NegbinWarning,
    SeparationWarning,
)
from negbin.families import estimate_theta
from negbin.many import ManyResults, fit_many, size_factors
from negbin.results import Results

__version__ = "0.2.1"

__all__ = [
    "BoundaryWarning",
    "ConvergenceWarning",
    "DataError",
    "DataWarning",
    "FormulaError",
    "ManyResults",
    "MissingPackageError",
    "Model",
    "ModelFileError",
    "NegbinError",
    "NegbinWarning",
    "Results",
    "SeparationWarning",
    "anova",
    "compare",
    "datasets",
    "estimate_theta",
    "families",
    "fit",
    "fit_many",
    "glm_nb",
    "hurdle",
    "load",
    "pool",
    "size_factors",
    "truncated",
    "zeroinfl",
]
