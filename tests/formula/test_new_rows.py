import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from negbin.errors import DataError, DataWarning, FormulaError


@pytest.mark.parametrize("centred", ["x - mean(x)", "x - x.mean()", "x - np.mean(x)", "center(x)"])
def test_a_centre_is_that_of_the_fit(centred, data, build):
    design, _ = build(f"y ~ I({centred})").designs[0].spec.encode({"x": [5.0, 7.0]})
    assert_allclose(design.matrix.dense[1], np.array([5, 7]) - data.x.mean())


def test_missing_rows_are_kept_and_flagged(build):
    spec = build("y ~ many + a + poly(x, 2) + offset(z)").designs[0].spec
    new = {"many": ["s1", None, "s2"], "a": "p", "x": [0, 1, None], "z": [4, np.nan, 1]}
    design, missing = spec.encode(new)
    assert missing.tolist() == [False, True, True]
    assert np.isfinite(design.matrix.to_numpy()).all()
    assert design.offset.tolist() == [4, 0, 0]


def test_no_new_rows_give_an_empty_design(data, build):
    design, _ = build("y ~ many + a * x").designs[0].spec.encode(data[:0])
    assert design.matrix.to_numpy().shape == (0, 39)


def test_plain_values_stand_for_a_categorical(data, build):
    data["k"] = data.k.astype("category")
    design, _ = (
        build("y ~ k + bo + I(o > 'lo')").designs[0].spec.encode({"k": 3, "bo": 1, "o": "hi"})
    )
    assert design.matrix.to_numpy().tolist() == [[1, 0, 1, 0, 1, 1]]


def test_a_new_column_does_not_hide_a_constant(build):
    power = 2  # noqa: F841
    design, _ = build("y ~ I(x^power)").designs[0].spec.encode({"x": 3, "power": 5})
    assert design.matrix.dense[1, 0] == 9


def test_named_offsets_are_read_and_arrays_are_asked_for(data, build):
    spec = build("y ~ 1", exposure="t", offset=data.x).designs[0].spec
    assert_allclose(spec.encode({"t": [1, 2]}, offset=[3, 4])[0].offset, [3, 4 + np.log(2)])
    assert_array_equal(spec.encode({"z": [1, 2]}, offset=0, exposure=1)[0].offset, [0, 0])
    with pytest.raises(DataError, match="pass offset="):
        spec.encode({"t": [1, 2]})
    with pytest.raises(DataError, match="no column 't'"):
        spec.encode({"z": [1, 2]}, offset=0)


def test_the_spec_says_which_columns_are_factors(build):
    spec = build("y ~ x + I(x^2) + a + C(k) + cut(z, 2) + bo + offset(t)").designs[0].spec
    levels = {name: predictor.levels for name, predictor in spec.predictors.items()}
    assert levels == {
        "x": None,
        "a": tuple("pqr"),
        "k": (1, 2, 3, 4),
        "z": None,
        "bo": (False, True),
    }
    assert spec.predictors["x"].variables == {"x", "I(x^2)"}


def test_a_spline_warns_beyond_its_range(build):
    with pytest.warns(DataWarning, match="extrapolated"):
        build("y ~ bs(x, df=4)").designs[0].spec.encode({"x": 99})


def test_a_lambda_does_not_stop_a_frame_from_being_pickled(data, build):
    twice = lambda values: 2 * values  # noqa: E731, F841
    spec = pickle.loads(pickle.dumps(build("y ~ twice(x)"))).designs[0].spec
    with pytest.raises(FormulaError, match="'twice' could not be pickled"):
        spec.encode(data)


@pytest.mark.parametrize("term", ["x.rank()", "centred(x)", "pd.qcut(x, 3)", "np.cumsum(x)"])
def test_a_function_of_the_whole_column_is_refused_on_new_rows(term, data, build):
    def centred(values):
        return values - values.mean()

    with pytest.raises(FormulaError, match="depends on other rows"):
        build(f"y ~ {term}").designs[0].spec.encode(data[:9])


@pytest.mark.parametrize("term", ["data.x", "log(data['t'])", "data$x", "np.arange(120)"])
def test_values_from_outside_are_never_reused_for_new_rows(term, data, build):
    with pytest.raises(FormulaError, match="make it a column"):
        build(f"y ~ {term}").designs[0].spec.encode(data)


@pytest.mark.parametrize(
    ("right", "new", "message"),
    [
        ("a", {"a": ["p", "zz"]}, r"'a' has the level 'zz' in row 1.*'p', 'q', 'r'"),
        ("a", {"a": [1]}, "level 1 in row 0"),
        ("C(k)", {"k": [9]}, "level 9"),
        ("as.numeric(o)", {"o": ["top"]}, "level 'top'"),
        ("x", {"x": ["1,5"]}, "'x' was numbers.*'1,5'"),
        ("x", {"x": [np.inf]}, "'x' is inf in row 0"),
        ("x", {"X": [1]}, "did you mean 'X'"),
        ("bo", {"bo": [2]}, "'bo' was logicals"),
        ("day", {"day": [3]}, "'day' was dates"),
    ],
)
def test_new_rows_that_do_not_fit_are_refused(right, new, message, build):
    with pytest.raises(DataError, match=message):
        build(f"y ~ {right}").designs[0].spec.encode(new)


@pytest.mark.parametrize(
    "function",
    [
        lambda v: v.fillna(v.median()),
        lambda v: v.ffill(),
        lambda v: v.clip(*v.quantile([0.02, 0.98])),
    ],
)
def test_a_function_that_changes_only_a_few_rows_is_found_out(function, data, build):
    with pytest.raises(FormulaError, match="depends on other rows"):
        build("y ~ function(m)").designs[0].spec.encode(data[:9])


def test_an_imputation_that_the_fit_never_needed_is_refused_when_new_rows_do(build):
    impute = lambda v: v.fillna(v.median())  # noqa: E731, F841
    spec = build("y ~ impute(x)").designs[0].spec
    assert spec.encode({"x": [1.0, 2.0]})[0].matrix.dense[1].tolist() == [1, 2]
    with pytest.raises(FormulaError, match="depends on other rows"):
        spec.encode({"x": [1.0, 9.0, np.nan]})


def test_the_codes_of_a_categorical_are_those_of_the_fit(build):
    spec = build("y ~ o.cat.codes").designs[0].spec
    assert spec.encode({"o": ["hi", "mid"]})[0].matrix.dense[1].tolist() == [2, 1]


def test_a_row_can_be_a_series_a_dict_or_a_record(data, build):
    (design,) = build("y ~ a * x + o + bo + day + C(k)").designs
    rows = design.matrix.to_numpy()
    for new in (data.iloc[3], data.iloc[3].to_dict(), data[3:4].to_dict("records")):
        assert_array_equal(design.spec.encode(new)[0].matrix.to_numpy(), rows[3:4])
    as_json = {**data.iloc[3], "day": data.day[3].isoformat()}
    assert_array_equal(design.spec.encode(as_json)[0].matrix.to_numpy(), rows[3:4])
    assert design.spec.table_of(data.iloc[3]).index.tolist() == [3]
    assert build("y ~ x").designs[0].spec.table_of(data.x).n_rows == len(data)


@pytest.mark.parametrize(
    ("term", "reference"),
    [
        ("a", "p"),
        ("C(a, Treatment('q'))", "q"),
        ("C(a, levels=['r', 'q', 'p'])", "r"),
        ("relevel(a, 'r')", "r"),
        ("C(a, Sum)", "p"),
        ("i(a, x, ref='q')", "q"),
        ("as.numeric(factor(a))", "p"),
    ],
)
def test_an_unseen_level_can_be_missing_or_the_reference(term, reference, build):
    spec = build(f"y ~ {term}").designs[0].spec
    new = {"a": ["r", "new", "q"], "x": 2.0}
    expected = spec.encode({**new, "a": ["r", reference, "q"]})[0].matrix.to_numpy()
    design, missing = spec.encode(new, unseen="reference")
    assert missing is None
    assert_array_equal(design.matrix.to_numpy(), expected)
    design, missing = spec.encode(new, unseen="nan")
    assert missing.tolist() == [False, True, False]
    assert_array_equal(design.matrix.to_numpy()[::2], expected[::2])
