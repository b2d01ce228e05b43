"""Whatever is typed, a formula gives a design or a `NegbinError`."""

import random
import warnings
from contextlib import suppress

import pandas as pd
import pytest

from negbin.errors import NegbinError
from negbin.formula import PYTHON_STYLE, R_STYLE, as_table, read_absorb
from negbin.formula.expressions import LEARNING_FUNCTIONS
from negbin.formula.functions import PLAIN_FUNCTIONS

N_FORMULAS = 800
FUNCTIONS = [*PLAIN_FUNCTIONS, *LEARNING_FUNCTIONS, "np.log", "np.where", "pd.cut", "Q", "len"]
FUNCTIONS.remove(":")
COLUMNS, CONSTANTS, KEYWORDS, OPERATORS, SUFFIXES = map(
    str.split,
    (
        "x t k m a h o bo day when span digits nothing",
        "0 1 2 -1 0.5 3L 1e9 NA NULL TRUE FALSE Inf 'p' '2020-01-05' '' 1:3 Sum [] {1:2}",
        "df degree knots levels labels ref keep base na.rm center breaks scores raw by",
        "+ - * / ^ %% %in% == < >= & | : ~ , $",
        "[1:] [0] [bo] .mean() .dt.day .str.len() .values .unique() .to_frame() .shape",
    ),
)


def expression(rng, depth):
    kind = rng.random() if depth else 0.5 * rng.random()
    if kind < 0.5:
        return rng.choice(COLUMNS if kind < 0.3 else CONSTANTS)
    if kind < 0.57:
        return rng.choice(COLUMNS) + rng.choice(SUFFIXES)
    if kind < 0.7:
        left, right = expression(rng, depth - 1), expression(rng, depth - 1)
        return f"({left} {rng.choice(OPERATORS)} {right})"
    return call(rng, depth)


def call(rng, depth):
    arguments = [rng.choice([*COLUMNS, expression(rng, depth - 1)] * 2 + CONSTANTS[:3])]
    arguments += [expression(rng, depth - 1) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    if rng.random() < 0.3:
        arguments.append(f"{rng.choice(KEYWORDS)}={expression(rng, depth - 1)}")
    return f"{rng.choice([*FUNCTIONS, *['C', 'i', 'I', 'factor'] * 6])}({', '.join(arguments)})"


def text(rng):
    made = call(rng, 3) if rng.random() < 0.6 else expression(rng, 2)
    if rng.random() < 0.1:
        at = rng.randrange(len(made))
        made = made[:at] + rng.choice(["", *"()[]'`.,|~ \\\0é"]) + made[at + rng.randrange(2) :]
    return made


@pytest.mark.parametrize("seed", [0, 1])
def test_no_other_error_leaves_the_formula_layer(seed, data, build):
    rng, n_built = random.Random(seed), 0
    data["when"] = pd.date_range("2020-01-01", periods=len(data), tz="Asia/Tokyo")
    data["span"] = data.when - data.when[0]
    for _ in range(N_FORMULAS):
        drawn, place = text(rng), rng.choice(["weights", "offset", "subset", "group", *[""] * 8])
        options = {"groupings": {"g": drawn}} if place == "group" else {place: drawn}
        formula = rng.choice(["y ~ {}"] * 4 + ["y ~ a:{}", "{} ~ x", "y ~ ({0} | a) + (1 | {0})"])
        with suppress(NegbinError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            style = rng.choice([R_STYLE, PYTHON_STYLE])
            frame = (
                build("y ~ x", data, **options)
                if place
                else build(formula.format(drawn), data, style)
            )
            n_built += 1
            frame.designs[0].spec.encode(data[: rng.randrange(4)], unseen="nan")
            read_absorb(drawn, as_table(data))
    assert n_built > N_FORMULAS / 20
