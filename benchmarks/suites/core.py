"""One negative binomial fit, from a formula and a data frame to standard errors."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from benchmarks.case import Case
from benchmarks.contenders import fixest, negbin, peers
from benchmarks.data import NMES_FORMULA, covariates, real, simulated


def _case(name: str, formula: str, data: Callable[[], pd.DataFrame], *design: int) -> Case:
    rows, columns = design
    return Case(name, data, negbin(formula), peers(formula), design=(rows, columns))


def numeric(rows: int, columns: int) -> Case:
    """The intercept is one of the columns."""
    formula = "y ~ " + " + ".join(covariates(columns - 1))
    return _case(f"{rows}x{columns}", formula, lambda: simulated(rows, columns - 1), rows, columns)


def factor(rows: int, levels: int, columns: int = 5) -> Case:
    """Only fixest absorbs the factor; the others list every level with its standard error."""
    formula = "y ~ " + " + ".join(covariates(columns))
    case = _case(
        f"{levels}-levels",
        f"{formula} + g",
        lambda: simulated(rows, columns, levels),
        rows,
        columns + levels,
    )
    return replace(case, peers={**case.peers, "fixest": fixest(f"{formula} | g")})


CASES = [
    _case("quine", "Days ~ Eth + Sex*Age + Lrn", lambda: real("MASS", "quine"), 146, 10),
    _case("medpar", "los ~ type2 + type3 + hmo + white", lambda: real("COUNT", "medpar"), 1495, 5),
    _case("NMES1988", NMES_FORMULA, lambda: real("AER", "NMES1988"), 4406, 8),
    numeric(900_000, 12),
    numeric(80_000, 90),
    factor(100_000, 300),
]
