"""Compare our mixed models with glmmTMB's on generated problems, many of them awkward.

    RSCRIPT=Rscript python -m benchmarks.studies.mixed FOLDER [SEEDS [FIRST_SEED]]

The problems are small or moderate. Variances are often 0, covariates are often unscaled, and the
counts often come from another model than the one that is fitted. glmmTMB's answers are left in
FOLDER, and a run that finds them there fits only negbin.
"""

import json
import os
import subprocess
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import negbin as nb

TERMS = [
    "(1 | a) + (1 | b)",
    "(1 | top/a)",
    "(1 + x | a)",
    "(1 + x || a)",
    "(1 + x | a) + (1 | b)",
    "(0 + f | a)",
    "(1 + x + z | a)",
    "(1 | top/a) + (1 | b)",
    "(1 | a) + (1 | row)",
]
# Near the Poisson limit glmmTMB's log-likelihood has about this much rounding.
_TIE = 1e-4

Record = dict[str, Any]


def generated(seed: int) -> Record:
    """Return a problem: the data, and what both sides are to fit."""
    rng = np.random.default_rng(seed)
    n, family = rng.choice([30, 60, 120, 300]), rng.choice(["nb2", "nb2", "nb1", "poisson"])
    kind = rng.choice(["fit", "truncated", "hurdle", "zeroinfl"], p=[0.7, 0.08, 0.11, 0.11])
    data = _counts(rng, n, is_inflated=kind in ("hurdle", "zeroinfl"))
    if kind == "truncated":
        data = {name: values[data["y"] > 0] for name, values in data.items()}
    zero = rng.choice(["1", "z", "(1 | b)"]) if kind in ("hurdle", "zeroinfl") else "0"
    has_dispersion = family != "poisson" and rng.random() < 0.15
    return {
        "seed": seed,
        "data": {name: values.tolist() for name, values in data.items()},
        "formula": f"y ~ x + f + {rng.choice(TERMS)}",
        "family": family,
        "kind": kind,
        "zero": zero,
        "dispersion": rng.choice(["~ z", "~ (1 | b)"]) if has_dispersion else "~ 1",
        "method": "reml" if rng.random() < 0.2 else "ml",
    }


def _counts(rng: np.random.Generator, n: int, *, is_inflated: bool) -> dict[str, np.ndarray]:
    groups = max(4, n // rng.choice([3, 6, 15]))
    a = rng.choice(groups, n, p=rng.dirichlet(np.full(groups, rng.choice([1, 20]))))
    a[:4], b = range(4), rng.permutation(n) % rng.choice([3, 6, 12])
    top, f, (x, z) = a % max(2, groups // 4), rng.permutation(n) % 2, rng.normal(size=(2, n))
    eta = rng.choice([-0.5, 1, 3]) + 0.4 * x + 0.3 * f
    for codes, column in ((a, 1), (top, 1), (b, 1), (a, x / 2)):
        draws = rng.standard_t(rng.choice([4, 100]), codes.max() + 1)
        eta = eta + rng.choice([0, 0, 0.3, 0.9]) * draws[codes] * column
    theta = rng.choice([0.7, 3, 20, 1e6])
    y = rng.poisson(np.exp(eta) * rng.gamma(theta, 1 / theta, n))
    y[0] += rng.random() < 0.1 and 20 * (1 + y[0])
    y *= rng.random(n) > 0.25 * is_inflated
    x = 2000 + 5 * x if rng.random() < 0.15 else x
    columns = {"y": y, "x": x, "z": z, "f": np.array(["u", "v"])[f]}
    return columns | {"a": a, "top": top, "b": b, "row": np.arange(n)}


def by_negbin(problem: Record) -> Record:
    """Fit as a user would."""
    formula = problem["formula"] + (f" | {problem['zero']}" if problem["zero"] != "0" else "")
    options = {key: str(problem[key]) for key in ("family", "method")}
    if problem["dispersion"] != "~ 1":
        options["dispersion"] = problem["dispersion"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit = getattr(nb, problem["kind"])(formula, problem["data"], **options)
        except nb.NegbinError:
            return {"llf": None, "converged": False, "se": None, "has_said": True}
    se = float(fit.bse["x"]) if np.isfinite(fit.bse["x"]) else None
    return {"llf": fit.llf, "converged": fit.converged, "se": se, "has_said": bool(caught)}


def findings(ours: Record, theirs: Record) -> list[str]:
    """Name all that is to be counted of one problem."""
    found = []
    for name, answer in {"negbin": ours, "glmmTMB": theirs}.items():
        if answer["llf"] is None or not answer["converged"]:
            found.append(f"{name} {'fails' if answer['llf'] is None else 'does not converge'}")
        if answer["llf"] is not None and answer["se"] is None:
            found.append(f"{name} has no standard error")
    if not (ours["has_said"] or (ours["converged"] and ours["se"])):
        found.append("negbin fails in silence")
    if ours["llf"] is None or theirs["llf"] is None:
        return found
    gain = ours["llf"] - theirs["llf"]
    if gain > _TIE:
        return [*found, "glmmTMB is lower"]
    if gain < -_TIE:
        return [
            *found,
            f"negbin is lower than a {'' if theirs['converged'] else 'non-'}converged fit",
        ]
    if ours["se"] and theirs["se"] and abs(ours["se"] / theirs["se"] - 1) > 0.005:
        found.append("negbin's error differs by over 0.5%")
    return [*found, "the likelihoods agree"]


def main(folder: str, seeds: str = "500", first: str = "0") -> None:
    """Print each problem that counts against negbin, and then both sides' counts."""
    problems = [generated(seed) for seed in range(int(first), int(first) + int(seeds))]
    asked, answered = (Path(folder) / f"{name}-{first}-{seeds}.jsonl" for name in ("ask", "answer"))
    if not answered.exists():
        asked.parent.mkdir(exist_ok=True)
        asked.write_text("".join(f"{json.dumps(problem)}\n" for problem in problems))
        script = Path(__file__).with_suffix(".R")
        subprocess.run([os.environ.get("RSCRIPT", "Rscript"), script, asked, answered], check=True)
    counts: Counter[str] = Counter()
    for problem, line in zip(problems, answered.read_text().splitlines(), strict=True):
        start, theirs = time.process_time(), json.loads(line)
        counts.update(found := findings(ours := by_negbin(problem), theirs))
        if any(finding.startswith("negbin") for finding in found):
            model = [value for key, value in problem.items() if key != "data"]
            seconds = f"{time.process_time() - start:.1f} s"
            print(*model, seconds, found, ours, theirs, sep="; ", flush=True)
    for finding, count in sorted(counts.items()):
        print(f"{count:5}  {finding}")


if __name__ == "__main__":
    main(*sys.argv[1:])
