"""The core's large cases at ten times the size, to set beside them. No peer runs."""

from dataclasses import replace

from benchmarks.suites.core import factor, numeric

CASES = [
    replace(numeric(9_000_000, 12), peers={}),
    replace(numeric(800_000, 90), peers={}),
    replace(factor(1_000_000, 300), name="300-levels-1000000", peers={}),
]
