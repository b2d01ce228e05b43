"""An error names the column, the first bad value and the remedy."""

import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import negbin as nb
from negbin.errors import DataError, DataWarning, NegbinError


def with_value(data, name, value):
    column = data[name].astype(object if isinstance(value, str) else float)
    column[7] = value
    return data.assign(**{name: column})


@pytest.mark.parametrize(
    ("name", "value", "options", "message"),
    [
        ("y", -1, {}, "response 'y' is -1 in row 7.*negative; correct"),
        ("y", np.inf, {}, "response 'y' is inf in row 7.*infinite; correct"),
        ("y", "n/a", {}, "response 'y' must be numbers.*'n/a'.*to_numeric"),
        ("x", -np.inf, {}, "'x' is -inf in row 7.*correct"),
        ("x", np.nan, {"missing": "raise"}, "'x' is missing in row 7.*missing='drop'"),
        ("t", -2, {"weights": "t"}, "weights 't' is -2 in row 7.*negative"),
        ("t", np.inf, {"freq_weights": "t"}, "freq_weights 't' is inf in row 7"),
        ("t", -2, {"exposure": "t"}, "exposure 't' is -2 in row 7"),
        ("t", 0, {"exposure": "t"}, "exposure 't' is 0 in row 7, where the count is"),
        ("t", 0, {"offset": "log(t)"}, r"offset 'log\(t\)' is -inf in row 7"),
        *(
            ("x", text, {}, rf"'x' looks like numbers.*{text!r}.*to_numeric.*C\(x\)")
            for text in ("3,5", "1 200", ".", "n/a")
        ),
    ],
)
def test_a_bad_value_is_named(name, value, options, message, data, build):
    with pytest.raises(DataError, match=message):
        build("y ~ x", with_value(data.assign(y=data.y + 1), name, value), **options)


def test_a_bad_value_in_a_row_that_is_left_out_does_no_harm(data, build):
    data = with_value(with_value(data, "x", np.inf), "y", -1)
    assert build("y ~ x", data, subset=data.index != 7).n_rows == len(data) - 1


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("I(0 * y) ~ x", {}, "is 0 in every row"),
        ("y ~ x", {"weights": "y == 0"}, "is 0 in every row that is fitted"),
        ("y ~ x", {"subset": "x > 99"}, "no rows to fit: subset="),
        ("y ~ I(x * NA)", {}, r"no rows to fit.*'I\(x \* NA\)' is missing in 120"),
        ("y ~ many * a * b", {}, r"more columns \(204\) than rows \(120\).*'many:a'"),
        ("y ~ x", {"weights": [1, 2]}, "'weights' has 2 values, but the data has 120 rows"),
        ("y ~ x", {"subset": [0, 1] * 60}, r"astype\(bool\)"),
        ("y ~ x", {"subset": [500]}, "position 500"),
        ("y ~ x", {"missing": "none"}, "'drop', 'raise'"),
        ("y ~ a", {"subset": "a == 'p'"}, "'a' has only one level, 'p'"),
        ("y ~ solar_r", {}, "no column 'solar_r'.*did you mean 'Solar.R'"),
        ("y ~ log(Tied)", {}, "did you mean 'tied'"),
        ("y ~ x", {"weights": "A B"}, "did you mean 'a b'"),
        ("y ~ pi", {}, "no column 'pi'"),
        ("y ~ mean(x)", {}, "a value for each row"),
        ("y ~ log(k - 1)", {}, r"'log\(k - 1\)' is -inf in row"),
        ("y ~ scale(log(k - 1))", {}, "the value -inf"),
        ("y ~ log(a)", {}, r"in log\(a\): it needs numbers"),
        ("y ~ I(a > 'p')", {}, "ordered factor"),
        ("y ~ lo(x)", {}, r"function lo\(\) is not supported"),
        ("y ~ np.log(t, u)", {}, "takes 1 argument"),
        ("y ~ scale(x, robust=TRUE)", {}, "robust"),
        ("y ~ poly(k, 4)", {}, "distinct values, 4"),
        ("y ~ ns(x, df=1e9)", {}, "df must be a whole number from 1 to 500"),
        ("y ~ C(a, Treatment('z'))", {}, "'z' is not among the levels 'p', 'q', 'r'"),
        ("y ~ C(a, levels=['p', 'q'])", {}, "'r' is not in levels="),
        ("y ~ C(a, contr.sum(4))", {}, "must be the factor's 3 levels"),
        ("y ~ I(m - mean(m, na.rm=FALSE))", {}, "na.rm=FALSE"),
        ("y ~ poly(x, 2, degree=3)", {}, "given twice"),
        ("y ~ bs(x, Boundary.knots=c(-9, 9), lower_bound=-8)", {}, "not both"),
        ("y ~ bs(x[1:])", {}, "a value for each row, but it has 119"),
        ("y ~ factor(1:3, t)", {}, "one column of the data"),
        ("y ~ i(k, x, ref=7)", {}, "7 is not among the values of k"),
        ("y ~ x", {"subset": "~ x > 0"}, "could mean 'not'"),
    ],
)
def test_a_model_that_the_data_cannot_give_is_refused(formula, options, message, build):
    with pytest.raises(NegbinError, match=message):
        build(formula, **options)


def test_an_empty_table_is_refused(data, build):
    with pytest.raises(DataError, match="no rows to fit: the data is empty"):
        build("y ~ x", data[:0])


def test_a_column_that_is_there_twice_is_refused_only_if_it_is_used(data, build):
    data = pd.concat([data, data.x], axis=1)
    assert build("y ~ z", data).n_rows == len(data)
    with pytest.raises(DataError, match="more than one column 'x'"):
        build("y ~ x", data)


def test_a_full_width_digit_among_codes_is_not_a_level_of_its_own(data, build):
    data["x"] = ["\uff11", *(str(row % 2) for row in range(1, len(data)))]
    with pytest.raises(DataError, match="'x' looks like numbers"):
        build("y ~ x", data)


@pytest.mark.parametrize("negative", ["({})", "{}-", "$ ({})", "-${}", "\u2212{}"])
def test_negative_numbers_as_accountants_write_them_are_not_a_factor(negative, data, build):
    data["x"] = [negative.format(round(value, 2)) for value in abs(data.x)]
    with pytest.raises(DataError, match="'x' looks like numbers"):
        build("y ~ x", data)


def test_classes_with_open_ends_are_a_factor(data, build):
    data["age"] = np.resize(["<18", "18-64", "65+"], len(data))
    assert len(build("y ~ age", data).designs[0].spec.names) == 3


@pytest.mark.parametrize(
    ("text", "remedy"),
    [("y;x\n1;2\n", "sep="), ("y\tx\n1\t2\n", "sep="), ("Title,\ny,x\n1,2\n", "skiprows=")],
)
def test_a_misread_header_is_named_as_the_cause(text, remedy, build):
    with pytest.raises(DataError, match=remedy):
        build("y ~ x", pd.read_csv(io.StringIO(text)))


def test_text_numbers_are_a_factor_where_the_user_says_so(data, build):
    data["dose"] = (data.k / 2).astype(str)
    assert len(build("y ~ C(dose)").designs[0].spec.names) == 4
    assert len(build("y ~ dose", data.astype({"dose": "category"})).designs[0].spec.names) == 4


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("C(id)", r"'C\(id\)' has 300,000 levels \(one for each row\).*absorb="),
        ("C(id %% 6000)", "6,000 levels .the limit is 5,000"),
        ("C(id %% 100):C(id %% 99)", "9,901 columns, and the limit is 5,000"),
        ("C(id %% 70, Sum) * C(id %% 71, Sum)", "cells"),
    ],
)
def test_a_design_past_a_limit_is_refused_before_it_is_allocated(right, message, build):
    table = {"y": np.ones(300_000), "id": np.arange(300_000)}
    tracemalloc.start()
    with pytest.raises(DataError, match=message):
        build(f"y ~ {right}", table)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize(
    ("name", "value", "formula", "message"),
    [
        ("y", 2.5, "y ~ x", "'y' is not a whole number: it is 2.5 in row 7"),
        ("a", "P ", "y ~ a", "'a' has levels that differ only in case or spaces: 'P ' and 'p'"),
        ("t", -1, "y ~ log(t)", r"log\(t\) is not defined \(NaN\) in 1 row.*row 7"),
    ],
)
def test_doubtful_data_gets_a_warning(name, value, formula, message, data, build):
    with pytest.warns(DataWarning, match=message):
        build(formula, with_value(data, name, value))


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%d.%m.%y", "%d %b %Y", "%F %R"])
def test_dates_that_were_left_as_text_get_a_warning(spelling, data, build):
    data["date"] = pd.to_datetime(data.k, unit="D").dt.strftime(spelling)
    with pytest.warns(DataWarning, match=r"'date' looks like dates.*to_datetime.*C\(date\)"):
        build("y ~ date")
    build("y ~ C(date)")


def test_top_coded_numbers_in_a_categorical_get_a_warning(data, build):
    data["age"] = pd.Categorical(np.resize(np.array([*range(60, 89), "89+"], object), len(data)))
    with pytest.warns(DataWarning, match=r"'age' is a Categorical of numbers.*'89\+'"):
        build("y ~ age")
    data["children"] = pd.Categorical(np.resize(["0", "1", "2", "3+"], len(data)))
    build("y ~ C(age) + children")


@pytest.mark.parametrize("low, high, digits", [(1, 14, 0), (0.1, 10, 2), (1e3, 1e6, 0)])  # noqa: PT006
def test_an_exposure_is_told_from_its_log(low, high, digits, build):
    rng = np.random.default_rng(0)
    size = np.exp(rng.uniform(np.log(low), np.log(high), 300)).round(digits)
    table = {"y": rng.negative_binomial(2, 2 / (2 + 9 * size / high)), "size": size}
    for formula, options in (("y ~ offset(size)", {}), ("y ~ 1", {"offset": size})):
        with pytest.warns(DataWarning, match=r"offset.*without its log.*exposure="):
            build(formula, table, **options)
    build("y ~ 1", table, offset=np.log(size / low))


def test_a_warning_about_the_data_points_at_the_call(data):
    with pytest.warns(nb.DataWarning, match="is not defined") as warned:
        nb.fit("y ~ log(x)", data)
    assert warned[0].filename == __file__


@pytest.mark.parametrize("keyword", ["absorb", "cluster", "time"])
def test_a_name_in_a_panels_index_is_not_called_missing(keyword):
    panel = nb.datasets.medpar().set_index(["provnum", "type"])
    with pytest.raises(nb.DataError, match=r"'provnum' is in the data's index.*reset_index"):
        nb.fit("los ~ hmo", panel, **{keyword: "provnum"})


@pytest.mark.parametrize("keyword", ["subset", "weights", "exposure"])
def test_a_polars_expression_is_refused_with_what_to_write(keyword):
    polars = pytest.importorskip("polars")
    data = polars.DataFrame({"y": [1, 5, 0, 2], "x": [1, 2, 3, 4]})
    with pytest.raises(nb.DataError, match="is a polars expression; write it as text"):
        nb.fit("y ~ x", data, **{keyword: polars.col("x") > 1})
