"""Run each contender in a process of its own, so that none inherits caches or threads."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.case import Case, R
from benchmarks.rscript import write_script


@dataclass(frozen=True)
class Outcome:
    """A contender's times in seconds and its value, or the reason why there are none."""

    best: float = math.nan
    first: float = math.nan
    value: float = math.nan
    peak_bytes: float = math.nan
    problem: str = ""


def run(case: Case, name: str, budget: float, limit: float) -> Outcome:
    """Repeat a contender's call for `budget` seconds, and stop its process after `limit`."""
    contender = case.contenders[name]
    if not isinstance(contender, R):
        worker = [sys.executable, "-m", "benchmarks.worker", case.name, name, str(budget)]
        return _outcome(worker, limit)
    outcome = Outcome(problem="missing")
    with tempfile.TemporaryDirectory() as folder:
        for rscript in rscripts():
            script = write_script(contender, case.data(), budget, Path(folder))
            outcome = _outcome([rscript, str(script)], limit)
            if outcome.problem != "missing":
                break
    return outcome


def rscripts() -> list[str]:
    """The installations of R to look in for a package: those in RSCRIPT, then that on PATH."""
    candidates = [*os.environ.get("RSCRIPT", "").split(os.pathsep), "Rscript"]
    return [path for candidate in candidates if (path := shutil.which(candidate))]


def _outcome(command: list[str], limit: float) -> Outcome:
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return Outcome(problem=f"over {limit:g} s")
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        return Outcome(problem="failed")
    return Outcome(**json.loads(process.stdout.splitlines()[-1]))
