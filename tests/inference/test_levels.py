"""A quick slice of benchmarks/studies/levels.py: the defaults reject about 5% of true nulls."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.studies.levels import CASES, rates

DATA_SETS = 150


@pytest.mark.parametrize(
    "name", ["4 unequal clusters, 2 treated", "weights near 1,000", "informative weights"]
)
def test_a_default_holds_its_level(name):
    rejected = DATA_SETS * rates(CASES[name], DATA_SETS, np.random.default_rng(7), peers=False)
    low, high = stats.binom.ppf([0.001, 0.999], DATA_SETS, [0.03, 0.085])
    assert low <= rejected["negbin"] <= high
    assert rejected["no test"] == 0
