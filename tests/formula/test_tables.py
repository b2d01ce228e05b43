"""An untidy table gives the clean table's design."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from negbin.errors import DataError
from negbin.formula import as_table, frame_from_arrays

FORMULA = "y ~ x + m + h + digits + bo + C(k) + I(j^5) + a:z + day + o"
COLUMNS = ["y", "x", "m", "h", "digits", "bo", "k", "j", "a", "z", "day", "o"]


def assert_same(frame, expected):
    assert frame.designs[0].spec.names == expected.designs[0].spec.names
    assert_array_equal(frame.designs[0].matrix.to_numpy(), expected.designs[0].matrix.to_numpy())
    assert_array_equal(frame.y, expected.y)


def to_polars(data):
    table = pl.from_pandas(data)
    return table.with_columns(
        pl.col("o").cast(pl.String).cast(pl.Enum(["lo", "mid", "hi"])),
        pl.col("a").cast(pl.Categorical),
        pl.col("m").fill_null(np.nan),
    )


CONVERSIONS = {
    "nullable": lambda data: data.convert_dtypes(),
    "arrow-backed": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda data: data.astype(dict.fromkeys(data.columns.drop("o"), object)),
    "categories": lambda data: data.astype({"h": "category", "digits": "category"}),
    "repeated index": lambda data: data.set_axis(np.arange(len(data)) % 7),
    "multi-index": lambda data: data.set_index(["a", "k"], drop=False),
    "pyarrow": pa.table,
    "polars": to_polars,
    "dict": lambda data: {name: column.array for name, column in data.items()},
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize("n_empty", [0, 3])
def test_every_kind_of_table_gives_the_same_design(convert, n_empty, data, build):
    data = data[COLUMNS]
    padded = data.astype({"k": "Int8", "bo": "boolean"}).reindex(range(len(data) + n_empty))
    frame = build(FORMULA, convert(padded if n_empty else data))
    expected = build(FORMULA, data)
    assert_same(frame, expected)
    assert frame.n_dropped == expected.n_dropped + n_empty


@pytest.mark.parametrize("dtype", ["int8", "uint8", "Int8", "float16", "float32"])
def test_small_numbers_are_computed_as_doubles(dtype, build):
    k = np.array([20, 100, 3, 7, 90, 41, 5, 64])
    table = pd.DataFrame({"y": k, "k": k, "j": k[::-1]}).astype(dtype)
    matrix = (
        build("y ~ 0 + I(k^2) + I(-k) + log(k) + np.power(k, 3) + k:j", table).designs[0].matrix
    )
    assert_array_equal(matrix.dense, [k**2, -k, np.log(k), k**3, k * k[::-1]])


def test_large_whole_numbers_do_not_wrap(build):
    table = {"y": [1, 2, 3], "k": [3_000_000, 2, 5]}
    assert build("y ~ I(k**3)", table).designs[0].matrix.dense[1, 0] == 2.7e19


def test_times_count_seconds(build):
    times = pd.to_datetime(["1970-01-02", "1970-01-03", None, "1970-01-01"], utc=True)
    frame = build("y ~ when", pd.DataFrame({"y": [1, 2, 3, 4], "when": times}))
    assert_array_equal(frame.designs[0].matrix.dense[1], [86400, 172800, 0])


def test_a_series_is_aligned_on_the_index(data, build):
    shuffled = data.sample(frac=1, random_state=0)
    outside = shuffled.w  # noqa: F841
    frame = build("y ~ outside", data[10:], weights=shuffled.t, subset=shuffled.x > 0)
    kept = data[10:].query("x > 0")
    assert_array_equal(frame.weights, kept.t)
    assert_array_equal(frame.designs[0].matrix.dense[1], kept.w)
    assert frame.index.equals(kept.index)


def test_a_series_with_other_labels_is_refused(data, build):
    with pytest.raises(DataError, match=r"'weights'.*no label 0.*to_numpy"):
        build("y ~ x", weights=data.t.set_axis(data.index + 1))


def test_take_and_assign_leave_the_table_as_it_was(data):
    table = as_table(data)
    changed = table.assign({"x": np.arange(len(data))}).take([5, 2]).assign({"a": "q"})
    assert changed.series("x").to_dict() == {5: 5, 2: 2}
    assert changed.series("a").tolist() == ["q", "q"]
    assert changed.series("z").equals(data.z[[5, 2]])
    assert table.series("x").equals(data.x)


def test_a_tensor_that_records_gradients_is_read_as_its_values():
    torch = pytest.importorskip("torch")
    table = as_table({"x": torch.tensor([1.0, 2.5], requires_grad=True)})
    assert_array_equal(table.column("x"), [1.0, 2.5])


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, lambda d: d.to_dict("list")])
def test_rows_without_labels_are_paired_by_position(convert, data, build):
    shuffled = data[["y", "x", "t"]].sample(frac=1, random_state=0)
    table = convert(shuffled.reset_index(drop=True))
    assert_array_equal(build("y ~ x", table, weights=shuffled.t).weights, shuffled.t)
    with pytest.raises(DataError, match="same labels in different orders"):
        build("y ~ x", table, weights=shuffled.t, offset=data.z)
    with pytest.raises(DataError, match="have none"):
        build("y ~ x", table, subset=shuffled.index[:50])


def test_an_array_beside_data_in_two_orders_is_refused(data, build):
    backwards = data.y[::-1]
    assert_array_equal(frame_from_arrays(backwards, data[["x"]], weights=data.t).y, data.y)
    with pytest.raises(DataError, match="could follow the order of 'y'"):
        frame_from_arrays(backwards, data[["x"]], weights=data.t.to_numpy())
    with pytest.raises(DataError, match="could follow the order of 'y'"):
        build("y ~ x + z", {"x": data.x, "y": backwards, "z": data.z.to_numpy()})


@pytest.mark.parametrize("column", [0, 2])
def test_a_gap_in_a_table_stored_by_rows_drops_its_row_only_if_the_column_is_used(build, column):
    block = np.random.default_rng(0).random((50, 3))
    block[7, column] = np.nan
    table = pd.DataFrame(block, columns=["a", "b", "unused"], copy=False)
    assert list(build("~ a + b", table).dropped) == [7] * (column == 0)
