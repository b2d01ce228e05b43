"""The data sets and the stored references that tests share."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

import negbin.datasets

TESTS = Path(__file__).parent


def load(name: str) -> pd.DataFrame:
    """A new frame of a data set in tests/data, or of one that ships with the package."""
    if name in negbin.datasets.__all__:
        return getattr(negbin.datasets, name)()
    return pd.read_csv(TESTS / "data" / f"{name}.csv.gz")


def reference(name: str) -> Any:
    """What the script tests/reference/<name>.R stored."""
    return json.loads((TESTS / "reference" / f"{name}.json").read_text(encoding="utf-8"))


def without_call(lines: list[str]) -> list[str]:
    """The lines of R's printed summary, less the call and the number of iterations."""
    start = next(i for i, line in enumerate(lines) if line.startswith("Coefficients"))
    text = re.sub(r"(?<=iterations: )\d+", "", "\n".join(lines[start:]))
    return text.rstrip("\n").splitlines()


def assert_same_coefficients(found: Any, expected: Any) -> None:
    """Compare two fits of the same rows, which were kept in different places."""
    pd.testing.assert_series_equal(found.params, expected.params, rtol=1e-8, atol=1e-10)
    pd.testing.assert_series_equal(found.bse, expected.bse, rtol=1e-8, atol=0)
