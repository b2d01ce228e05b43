"""Hold the signs of a second peak to a scan of every fit.

From tests/: ``python -m hard.second_peaks DRAWS``, for so many draws of each kind with a log link.
"""

import sys
from collections import Counter
from importlib import import_module
from unittest.mock import patch

import numpy as np
from hard import kinds
from hard.study import fit

driver = import_module("negbin.fitting.fit")


def loglik_if(always, draw):
    """The log-likelihood reached if every fit is scanned, or if no converged one is."""
    with patch.object(driver, "may_have_second_peak", return_value=np.array([always])):
        return fit(draw).llf


def outcome(draw):
    with patch.object(driver, "scan_profile", wraps=driver.scan_profile) as scan:
        found = fit(draw).llf
    best = loglik_if(True, draw)
    lowest = best - 1e-6 - 1e-9 * abs(best)
    return Counter(
        draws=1,
        scanned=scan.called,
        second_peaks=loglik_if(False, draw) < lowest,
        missed=found < lowest,
    )


if __name__ == "__main__":
    total = Counter()
    for kind in kinds.KINDS:
        if not kind.endswith("_link"):
            counts = sum(
                (outcome(kinds.draw(kind, seed)) for seed in range(int(sys.argv[1]))), Counter()
            )
            total += counts
            print(kind, dict(counts), flush=True)
    print("all", dict(total))
