"""A design that is written as JSON and read back encodes as it did, and runs no other code."""

import json
from datetime import date, time
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import special

from negbin.errors import NegbinError
from negbin.formula import (
    R_STYLE,
    as_table,
    frame_from_arrays,
    spec_from_json,
    spec_to_json,
    value_from_json,
    value_to_json,
)


def written(spec, *groupings):
    return json.loads(json.dumps(spec_to_json(spec, groupings), allow_nan=False))


@pytest.fixture
def rich(data):
    return data.assign(
        when=pd.date_range("2024-03-01", periods=len(data), freq="7h", tz="Europe/Berlin"),
        band=pd.cut(data.x, [-np.inf, 0, 1, np.inf]),
        dose=np.float32(data.k / 10),
    )


@pytest.mark.parametrize(
    "right",
    [
        "a * x + o + bo + many + day + `a b` + offset(log(t))",
        "poly(x, z, degree=2) + scale(t) + ns(u, 3) + bs(w, df=5)",
        "cr(x, df=4) + cc(z, df=4, constraints='center')",
        "C(a, Sum) + relevel(factor(k), 2) + cut(x, c(-Inf, 0, Inf)) + cut(z, 3)",
        "I(x - x.mean()) + I(z > quantile(z, 0.3)) + np.log(t) + I(u^power) + a.map(scores)",
        "C(when.dt.day_name()) + I(when > '2024-03-20') + band + C(dose) + o.cat.codes",
        "I((when - when.min()) / pd.Timedelta(days=1)) + C(k, levels=list(range(4, 0, -1)))",
        "i(k, x, ref=2) + a.map(x.groupby(a).mean()) + (1 + scale(z) | a/b)",
    ],
)
def test_a_design_survives_json(right, rich, build):
    power, scores = 2, {"p": 1, "q": 4, "r": 9}  # noqa: F841
    (design,) = build(f"y ~ {right}", rich, R_STYLE, exposure="2 * t").designs
    stored = written(design.spec)
    spec = spec_from_json(stored)
    assert written(spec) == stored
    assert (spec.names, spec.terms) == (design.spec.names, design.spec.terms)
    assert (spec.predictors, spec.event_studies) == (
        design.spec.predictors,
        design.spec.event_studies,
    )
    again, _ = spec.encode(rich[5:9])
    assert_array_equal(again.matrix.to_numpy(), design.matrix.to_numpy()[5:9])
    assert_array_equal(again.offset, design.offset[5:9])
    for term, fitted in zip(spec.random, design.random, strict=True):
        assert_array_equal(term.encode(as_table(rich))[0], fitted.columns)
        codes = term.read_groups(as_table(rich)).codes_in(term.levels.tolist())
        assert_array_equal(codes, fitted.groups.codes)


def test_a_design_of_arrays_survives_json(data):
    (design,) = frame_from_arrays(data.y, np.c_[data.x, np.ones(len(data))]).designs
    assert spec_from_json(written(design.spec)).encode([3, 1])[0].matrix.dense.tolist() == [
        [3],
        [1],
    ]


@pytest.mark.parametrize(
    "level",
    [
        *("1", 1, 1.0, True, 2**70, -np.inf, ("a", 1), b"\xff", Decimal("0.10")),
        *(date(2024, 2, 29), time(8, 30), pd.Timedelta("-1D 3ns"), pd.Period("2024Q2")),
        *(pd.Timestamp("2024-10-27 02:30+01:00"), pd.Interval(0, 1.5, "left")),
    ],
    ids=repr,
)
def test_a_level_keeps_its_type(level):
    again = value_from_json(json.loads(json.dumps(value_to_json(level), allow_nan=False)))
    assert (again, type(again)) == (level, type(level))


def test_no_row_is_written(data, build):
    data["id"] = [f"SECRET{number}" for number in range(len(data))]
    data["x"] += 7777
    chosen = data.id[10:]  # noqa: F841
    frame = build("y ~ I(x - x[a == 'p'].mean()) + ns(z, 3)", subset="id %in% list(chosen)")
    text = json.dumps(written(frame.designs[0].spec))
    assert "SECRET" not in text
    assert text.count("777") == 1


def test_the_users_functions_are_named_and_must_be_passed(data, build):
    twice = lambda values: 2 * values  # noqa: E731
    (design,) = build("y ~ twice(x) + special.expit(z)").designs
    stored = written(design.spec)
    assert stored["functions"] == ["special.expit", "twice"]
    with pytest.raises(NegbinError, match=r"'special.expit', 'twice'.*functions="):
        spec_from_json(stored)
    spec = spec_from_json(stored, {"twice": twice, "special.expit": special.expit})
    assert_array_equal(spec.encode(data)[0].matrix.dense, design.matrix.dense)


def test_a_method_that_a_file_may_not_call_is_refused_when_it_is_saved(build):
    with pytest.raises(NegbinError, match=r"uses \.apply.*function of your own"):
        spec_to_json(build("y ~ x.apply(np.exp)").designs[0].spec)


@pytest.mark.parametrize(
    "expression",
    [
        "x.to_csv('{path}')",
        "x.agg('to_csv', 0, '{path}')",
        "x.values.tofile('{path}')",
        "np.savetxt('{path}', x)",
        "I(np).savetxt('{path}', x)",
        "Q('np.savetxt')('{path}', x)",
        "pd.DataFrame(x).to_csv('{path}')",
        "open('{path}', 'w')",
        "I(x.__class__)",
        "I(Treatment.__init__)",
        "x.map('{{}}'.format)",
        "I(len(list(range(3))) + x)",
    ],
)
@pytest.mark.parametrize("place", ["variable", "exposure"])
def test_an_altered_file_reaches_no_other_code(expression, place, data, build, tmp_path):
    path = tmp_path / "written"
    stored = written(build("y ~ x").designs[0].spec)
    expression = expression.format(path=path.as_posix())
    if place == "variable":
        stored["offsets"] = [{"expression": expression}]
    else:
        stored["arguments"] = {"exposure": expression}
    with pytest.raises(NegbinError, match=r"may not use|not supported"):
        spec_from_json(stored).encode(data)
    assert not path.exists()


def test_a_damaged_design_is_refused_or_still_encodes(data, build):
    stored = written(build("y ~ C(a, Sum) * poly(x, 2) + b + i(k, z) + (1 | a)").designs[0].spec)
    rng, n_refused = np.random.default_rng(0), 0
    for _ in range(400):
        node = altered = json.loads(json.dumps(stored))
        while True:
            key = rng.choice(list(node)) if isinstance(node, dict) else rng.integers(len(node))
            if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.2:
                break
            node = node[key]
        node[key] = [None, -1, 10**9, "x", [], {}, [[]], 0.5][rng.integers(8)]
        try:
            spec = spec_from_json(altered)
            assert spec.encode(data)[0].matrix.to_numpy().shape == (len(data), len(spec.names))
        except NegbinError:
            n_refused += 1
    assert n_refused > 150
