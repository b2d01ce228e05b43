import math

import numpy as np
import pytest
from support import reference

from negbin.tables.numbers import format_column, format_estimates, format_pvalues, stars

COLUMNS = {name: case for name, case in reference("formats").items() if "cells" in case}


@pytest.mark.parametrize("case", COLUMNS.values(), ids=COLUMNS)
def test_a_column_is_formatted_as_r_formats_it(case):
    assert format_column(case["values"], case["digits"]) == case["cells"]


def test_values_that_are_not_finite_leave_the_others_alone():
    assert format_column([-math.inf, 1.25, math.nan, math.inf]) == ["-Inf", "1.25", "NA", "Inf"]
    assert format_estimates([-math.inf], [math.nan]) == (["-Inf"], ["NA"])
    assert format_pvalues([math.nan, 0.0, 1.0]) == ["NA", "<2e-16", "1"]


def test_zero_has_no_sign():
    assert format_column([-0.0, 1.5]) == ["0.0", "1.5"]


def test_every_estimate_keeps_four_digits_whatever_its_neighbours():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.normal(size=6) * 10.0 ** rng.integers(-300, 300, size=rng.choice([1, 6]))
        estimates, errors = format_estimates(values[:3], values[3:])
        np.testing.assert_allclose(np.array(estimates + errors, dtype=float), values, rtol=6e-4)


def test_stars_follow_the_legend():
    pvalues = [0, 0.001, 0.0011, 0.011, 0.051, 0.11, math.nan]
    assert [stars(p) for p in pvalues] == ["***", "***", "**", "*", ".", "", ""]
