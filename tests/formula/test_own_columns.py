"""An expression gives what pandas gives on the same column, whichever library holds it."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import negbin as nb
from negbin.errors import DataError
from negbin.formula import R_STYLE, as_table

N = 60
ZONES = ("Europe/Berlin", "America/St_Johns", None)
# pandas itself compares these wrongly when Arrow holds them.
LOSSY = ("float32", "uint64")
LIBRARIES = {
    "pandas": lambda frame: frame.set_axis(np.random.default_rng(1).permutation(N) // 2),
    "arrow-backed": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow": pa.table,
    "polars": pl.from_pandas,
    "dict of arrays": lambda frame: {name: column.array for name, column in frame.items()},
}


def cases():
    """Yield columns, with expressions that are true or false and that pandas can evaluate too."""
    rng = np.random.default_rng(0)
    tenths, steps = rng.integers(0, 5, N) / 10, rng.integers(0, 5, N)
    for dtype in ("float32", "Float32", "float64"):
        tests = [
            "v <= 0.1",
            "v == 0.3",
            "v - 0.1 > 0",
            "v * 10 <= 1",
            "v.between(0.1, 0.3)",
            "np.abs(v) <= 0.1",
        ]
        yield pd.Series(tenths).astype(dtype), tests
    for dtype, start in (("int8", 120), ("uint16", 0), ("int64", 2**60), ("UInt64", 2**63)):
        column = pd.Series([start + int(step) for step in steps], dtype=dtype)
        yield column, [f"v == {start + 1}", f"v > {start + 2}", f"v.isin([{start + 3}])"]
    for zone, unit in zip(ZONES, ("ns", "us", "ms"), strict=True):
        times = pd.date_range("2024-03-29", periods=N, freq="5h", tz=zone, unit=unit)
        yield (
            pd.Series(times),
            [
                "v >= '2024-04-01'",
                "v == '2024-03-29 05:00'",
                "v.dt.day_name() == 'Monday'",
                "v.dt.hour < 3",
                "v.dt.floor('D') == '2024-04-02'",
                "(v - v.min()).dt.days > 4",
                "(v + pd.Timedelta(hours=9)).dt.day == 1",
            ],
        )
    durations = pd.Series(pd.to_timedelta(steps * 20, unit="h"))
    yield durations, ["v > pd.Timedelta(days=1)", "v.dt.days == 1", "v / pd.Timedelta('1h') > 30"]
    words = pd.Series(np.array(["lo", "mid", "hi", "Ünï", "x y"])[steps])
    yield words, ["v.str.len() == 2", "v.str.upper() == 'MID'"]
    yield words.astype("string"), ["v.str.startswith('h')"]
    yield pd.Series(steps > 1), ["v.astype(int) == 1"]


@pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
def test_a_term_a_subset_and_a_grouping_agree_with_pandas(convert, build):
    for column, tests in cases():
        table = convert(pd.DataFrame({"y": np.arange(N), "v": column}))
        if convert is LIBRARIES["arrow-backed"] and column.dtype.name.lower() in LOSSY:
            continue
        for test in tests:
            expected = eval(test, {"v": column, "np": np, "pd": pd}).to_numpy(bool)
            assert 0 < expected.sum() < N
            own = eval(f"lambda v: {test}", {"np": np, "pd": pd})  # noqa: F841
            is_unsupported = convert is LIBRARIES["arrow-backed"] and "'2024" in test
            second = f"I(1 * ({test}))" if is_unsupported else "own(v)"
            frame = build(f"y ~ I({test}) + {second}", table, groupings={"g": f"I({test})"})
            (design,) = frame.designs
            assert_array_equal(design.matrix.dense[1:], [expected] * 2, err_msg=test)
            assert_array_equal(frame.groupings["g"].codes, expected)
            if "min()" not in test:  # Inside a function it would depend on the other rows.
                assert_array_equal(design.spec.encode(table)[0].matrix.dense, design.matrix.dense)
            assert_array_equal(build("y ~ 1", table, subset=test).y, np.flatnonzero(expected))


@pytest.mark.parametrize("convert", [LIBRARIES[name] for name in ("pandas", "arrow", "polars")])
def test_a_function_is_given_the_column_itself(convert):
    others = [
        pd.Series([Decimal("0.10"), Decimal("2.50")] * (N // 2)),
        pd.Series(pd.Categorical(["b", "a"] * (N // 2), ["a", "b"])),
    ]
    for column in [*others, *(column for column, _ in cases())]:
        seen = as_table(convert(pd.DataFrame({"v": column}))).series("v")
        assert seen.tolist() == column.tolist()
        assert (seen.dtype.kind, str(getattr(seen.dtype, "tz", None))) == (
            column.dtype.kind,
            str(getattr(column.dtype, "tz", None)),
        )
        assert column.dtype.kind not in "iuf" or seen.dtype.itemsize == column.dtype.itemsize


def test_dask_gives_what_memory_gives():
    dd = pytest.importorskip("dask.dataframe")
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "y": rng.negative_binomial(2, 0.2, 400),
            "day": pd.date_range("2024-01-01", periods=400, tz="Europe/Berlin"),
            "dose": np.float32(rng.integers(0, 4, 400) / 10),
            "x": rng.lognormal(size=400),
            "w": rng.integers(0, 3, 400),
            "age": rng.integers(20, 30, 400).astype(object),
            "postcode": rng.choice(["10115", "20095", "80331"], 400),
        }
    )
    formula = "y ~ C(day.dt.day_name()) + I(day >= '2024-06-01') + C(dose) + ns(x, 3)"
    formula += " + age + C(postcode)"
    options = {"subset": "dose <= 0.2", "freq_weights": "w"}
    expected = nb.fit(formula, data[data.w > 0], **options)
    split = dd.from_pandas(data, npartitions=3)
    with pytest.raises(nb.DataError, match=r"'age' is whole numbers as text.* object column"):
        nb.fit(formula, split, **options)
    fit = nb.fit(formula, split.astype({"age": "Int64"}), **options)
    pd.testing.assert_series_equal(fit.params, expected.params, rtol=1e-6)


@pytest.mark.parametrize(
    "term",
    [
        "as.numeric(factor(a))",
        "as.numeric(C(a, levels=['p', 'r']))",
        "factor(a, labels=1:2)",
        "I(as.numeric(factor(a)) + a.str.len())",
    ],
)
def test_dask_learns_no_level_from_rows_of_weight_zero(term, data):
    dd = pytest.importorskip("dask.dataframe")
    data = data[["y", "a"]].assign(w=(data.a != "q").astype(int))
    data = data.sort_values("a", ignore_index=True)  # Some partitions then have no weight at all.
    fit = nb.fit(f"y ~ {term}", dd.from_pandas(data, npartitions=10), freq_weights="w")
    means = data.groupby("a").y.mean()  # The slope between two levels is their log rate ratio.
    assert_allclose(fit.params.iloc[1], np.log(means["r"] / means["p"]), rtol=1e-6)


def test_dask_reads_the_numbers_in_object_columns_and_leaves_codes_as_text(data):
    dd = pytest.importorskip("dask.dataframe")
    # Only the last partition has the leading zero that shows these to be codes.
    codes = np.where(np.arange(len(data)) < 110, np.resize(["10", "2"], len(data)), "07")
    data = data[["y", "x", "u", "t"]].astype(object).assign(code=codes)
    data.loc[3, "x"] = None
    formula, split = "y ~ x + log(u) + code", dd.from_pandas(data, npartitions=3)
    fit, expected = (nb.fit(formula, table, exposure="t") for table in (split, data))
    pd.testing.assert_series_equal(fit.params, expected.params, rtol=1e-6)
    assert_allclose(fit.predict(split).compute(), expected.predict(data), rtol=1e-6)


def test_a_result_is_paired_with_the_rows_whatever_its_labels(data, build):
    shuffled = data.sample(frac=1, random_state=0)
    functions = [
        lambda v: v * data.t,
        lambda v: (v * data.t).sort_values(),
        lambda v: pd.Series(v.to_numpy() * data.t[v.index].to_numpy()),
        lambda v: list(v * data.t[v.index]),
    ]
    for function in functions:  # noqa: B007
        column = build("y ~ function(x)", shuffled).designs[0].matrix.dense[1]
        assert_array_equal(column, shuffled.x * shuffled.t)


def test_float32_values_are_the_levels_and_breaks_that_the_user_sees(build):
    data = pd.DataFrame({"y": range(6), "dose": np.float32([0, 0.1, 0.2] * 2)})
    (design,) = build("y ~ C(dose, Treatment(0.1)) + cut(dose, c(-1, 0.1, 1))", data).designs
    assert design.spec.names[2].endswith("[T.0.2]")
    assert design.matrix.dense[3].tolist() == [0, 0, 1] * 2
    for row in ({"dose": 0.1}, data.iloc[1]):
        assert design.spec.encode(row)[0].matrix.to_numpy().tolist() == [[1, 0, 0, 0]]
    assert build("y ~ 1", data, subset="dose %in% c(0.1, 0.2)").n_rows == 4


def test_new_times_are_shown_in_the_zone_of_the_fit(build):
    times = pd.Series(pd.date_range("2024-01-01", periods=30, tz="Europe/Berlin"))
    frame = build("y ~ day.dt.day", {"y": range(30), "day": times})
    spec = pickle.loads(pickle.dumps(frame.trimmed())).designs[0].spec
    for new in (times.dt.tz_convert("UTC")[:1], times[0], "2024-01-01"):
        assert spec.encode({"day": new})[0].matrix.dense[1].tolist() == [1]
    with pytest.raises(DataError, match=r"time zone Europe/Berlin.*tz_localize"):
        spec.encode({"day": times.dt.tz_localize(None)})


def test_an_enum_is_coded_as_it_is_after_to_pandas(build):
    table = pl.DataFrame({"y": range(6), "e": ["lo", "mid", "hi"] * 2})
    table = table.cast({"e": pl.Enum(["lo", "mid", "hi"])})
    converted = table.to_pandas()
    converted["e"] = converted["e"].cat.as_ordered()  # The oldest polars leaves the order out.
    ours, theirs = (build("y ~ e", t, R_STYLE).designs[0] for t in (table, converted))
    assert ours.spec.names == theirs.spec.names == ("(Intercept)", "e.L", "e.Q")


class Subclass(pl.DataFrame):
    pass


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: {"v": pd.array([1, None, 2**63], "UInt64")}, [1, None, 2**63]),
        (lambda: {"v": np.array([1, 2, 300], ">i4")}, [1, 2, 300]),
        (lambda: {"v": [1, None, 2**70]}, [1, None, 2**70]),
        (lambda: {"v": pd.arrays.SparseArray([0, 0, 3])}, [0, 0, 3]),
        (lambda: pl.DataFrame({"v": pl.Series([1, None, 3], dtype=pl.Int128)}), [1, None, 3]),
        (lambda: Subclass({"v": [1, 2, 3]}), [1, 2, 3]),
        (lambda: pa.table({"v": pa.array(["b", None, "a"], pa.string_view())}), ["b", None, "a"]),
        (lambda: pa.record_batch({"v": [1.5, None, 3]}), [1.5, None, 3]),
    ],
)
def test_unusual_columns_are_read_as_their_values(make, expected, build):
    frame = build("~ 1", make(), groupings={"g": "v"})
    assert frame.groupings["g"].values().tolist() == [v for v in expected if v is not None]


def test_a_column_of_lists_can_be_used_through_a_function(build):
    table = pl.DataFrame({"y": [1, 2, 3], "tags": [["a"], ["a", "b"], []]})
    (design,) = build("y ~ tags.str.len()", table).designs
    assert_allclose(design.spec.encode(table)[0].matrix.dense[1], [1, 2, 0])


def test_periods_are_compared_as_periods(build):
    day = pd.Series(pd.date_range("2024-01-01", periods=100))
    table = {"y": range(100), "day": day, "quarter": day.dt.to_period("Q")}
    assert as_table(table).series("quarter").equals(table["quarter"])
    for test in ("quarter > '2024-03'", "day.dt.to_period('M') == '2024-04-30'"):
        assert build("y ~ 1", table, subset=test).y.tolist() == list(range(91, 100))
