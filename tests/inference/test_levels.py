"""A quick slice of benchmarks/studies/levels.py: the defaults reject about 5% of true nulls."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.studies.levels import CASES, by_negbin

DATA_SETS = 150


@pytest.mark.parametrize(
    "name", ["4 unequal clusters, 2 treated", "weights near 1,000", "lognormal weights, sd 1.2"]
)
def test_a_default_holds_its_level(name):
    case, rng = CASES[name], np.random.default_rng(7)
    rejected = sum(by_negbin(case, case.draw(rng)) for _ in range(DATA_SETS))
    low, high = stats.binom.ppf([0.001, 0.999], DATA_SETS, [0.03, 0.085])
    assert low <= rejected <= high
