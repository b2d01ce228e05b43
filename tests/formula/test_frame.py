import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import negbin as nb
from negbin.errors import DataError
from negbin.formula import UNSEEN, as_table, frame_from_arrays, parse


def test_one_mask_covers_every_part_argument_and_grouping(data, build):
    for row, name in enumerate(["x", "z", "w", "t", "u", "a", "y"]):
        data.loc[row, name] = None
    frame = build(
        "y ~ x | z",
        extra_parts=[parse("~ w")],
        weights="t",
        exposure=data.u.to_numpy(),
        groupings={"cluster": "a"},
    )
    assert frame.dropped.tolist() == list(range(7))
    assert [design.matrix.n_rows for design in frame.designs] == [len(data) - 7] * 3
    assert_array_equal(frame.designs[0].offset, np.log(data.u[7:]))
    assert frame.designs[1].offset is None
    assert_array_equal(frame.exposure, data.u[7:])
    assert_array_equal(frame.groupings["cluster"].values(), data.a[7:])


def test_offsets_of_every_kind_add_up(data, build):
    frame = build("y ~ offset(x)", offset="log(u)", exposure="t")
    assert_allclose(frame.designs[0].offset, data.x + np.log(data.u * data.t))


def test_no_exposure_is_allowed_where_nothing_was_counted(data, build):
    data["t"] = data.t.where(data.y > 0, 0)
    for frame in (build("y ~ x", exposure="t"), build("y ~ x + offset(log(t))")):
        assert_array_equal(np.isneginf(frame.designs[0].offset), data.y == 0)


def test_every_kind_of_subset_selects_the_same_rows(data, build):
    data.index += 1000
    mask = data.x > 0
    for subset in (mask, mask.tolist(), "x > 0", np.flatnonzero(mask), data.index[mask]):
        frame = build("y ~ m", subset=subset)
        assert frame.index.equals(data.index[mask & data.m.notna()])
        assert frame.dropped.equals(data.index[mask & data.m.isna()])


def test_a_level_lost_with_its_rows_has_no_column(build):
    assert build("y ~ a", subset="a != 'p'").designs[0].spec.names == ("Intercept", "a[T.r]")


def test_an_interaction_groups_by_the_pairs_that_occur(data, build):
    groups = build("y ~ x", groupings={"cell": "a:k"}).groupings["cell"]
    pairs = list(zip(data.a, data.k, strict=True))
    assert groups.values().tolist() == pairs
    assert groups.levels.tolist() == sorted(set(pairs))
    rows = as_table({"a": ["p", "z", None], "k": [2, 2, 2]})
    new = build("y ~ x").designs[0].spec.read_grouping(rows, "a:k")
    assert new.codes_in(groups.levels).tolist() == [1, UNSEEN, -1]


def test_a_later_grouping_follows_the_kept_rows(data, build):
    frame = build("y ~ m")
    kept = data.dropna(subset="m")
    for source in ("a", data.a, data.a.to_numpy(), kept.a.to_numpy(), kept.a[::-1]):
        assert_array_equal(frame.grouping(source).values(), kept.a)
    assert_array_equal(frame.per_row("log(t)", "offset"), np.log(kept.t))
    with pytest.raises(DataError, match="'h' is missing in row"):
        frame.grouping("h")


def test_a_large_factor_is_stored_sparse(build):
    matrix = build("y ~ x + many + z").designs[0].matrix
    assert matrix.dense.shape == (3, 120)
    assert matrix.dense.flags.c_contiguous
    assert matrix.sparse_at.tolist() == [False] * 2 + [True] * 33 + [False]


def test_a_frame_shares_no_memory_with_the_data(build):
    table = {name: np.arange(1.0, 6) / 5 for name in "yxwo"}
    frame = build("I(5 * y) ~ x", table, weights="w", offset=table["o"])
    (design,) = frame.designs
    for ours in (frame.y, frame.weights, frame.offset, design.offset, design.matrix.dense):
        assert not any(np.shares_memory(ours, theirs) for theirs in table.values())


def test_a_function_cannot_change_the_data(data, stored, build):
    def spoil(values):
        values[:] = 1
        return values

    build("y ~ spoil(x) + log(t, u)", exposure="t")
    pd.testing.assert_frame_equal(data, stored)


@pytest.mark.parametrize("order", ["C", "F"])
def test_many_rows_take_little_more_memory_than_the_matrix(order, build):
    values = np.asarray(np.random.default_rng(0).poisson(3, (300_000, 11)), float, order=order)
    values[::50, 4] = np.nan
    table = dict(zip("yabcdefghij", values.T, strict=True))
    tracemalloc.start()
    dense = build("y ~ .", table).designs[0].matrix.dense
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.3 * dense.nbytes
    assert_array_equal(dense[1:].T, values[~np.isnan(values[:, 4]), 1:])


def test_threads_build_the_same_design(build):
    def matrix(_):
        return build("y ~ poly(x, 2) * a + ns(z, 3)").designs[0].matrix.dense

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(matrix, range(12))
    assert all(np.array_equal(first, other) for other in others)


def test_only_the_names_that_are_used_are_kept(build):
    power, unused = 2, 3  # noqa: F841
    frame = pickle.loads(pickle.dumps(build("y ~ np.abs(x^power)")))
    assert frame.scope == {"np": np, "power": 2}


def test_a_formula_without_a_response_has_none(build):
    frame = build("~ a")
    assert (frame.y, frame.response) == (None, None)


def test_arrays_get_the_names_of_statsmodels(data):
    exog = np.column_stack([data.x, np.ones(len(data)), data.m])
    frame = frame_from_arrays(data.y.set_axis(data.index + 5), exog)
    spec = frame.designs[0].spec
    assert (spec.names, spec.constant) == (("x1", "const", "x2"), 1)
    assert [term.label for term in spec.terms] == ["x1", "x2"]
    assert frame.dropped.equals(data.index[data.m.isna()] + 5)
    assert_array_equal(spec.encode([2, 1, 3])[0].matrix.to_numpy(), [[2, 1, 3]])
    with pytest.raises(DataError, match="2 columns, but the fit had 3"):
        spec.encode([[2, 1]])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_a_frame_of_columns_is_matched_by_name(convert, data):
    frame = frame_from_arrays(data.y, convert(data[["a b", "bo"]]))
    (design,) = frame.designs
    assert (design.spec.names, design.spec.intercept) == (("a b", "bo"), False)
    assert_array_equal(design.spec.encode(data)[0].matrix.dense, design.matrix.dense)
    with pytest.raises(DataError, match=r"'a' of exog must be numbers.*formula"):
        frame_from_arrays(data.y, convert(data[["x", "a"]]))


@pytest.mark.parametrize("role", ["weights", "freq_weights"])
def test_a_row_of_weight_zero_plays_no_part_in_what_is_learned(role, data, build):
    outside = data.u.to_numpy()
    formula = "y ~ a + scale(x) + ns(z, 3) + I(t - t.mean()) + t.rank() + center(outside) + data.w"
    spoilt = data.assign(weight=np.arange(len(data)) % 5)
    spoilt.loc[spoilt.weight == 0, ["y", "a", "x", "z", "t"]] = [-1, "odd", np.inf, 1e6, 99]
    frame = build(formula, spoilt, **{role: "weight"})
    data, outside = spoilt[spoilt.weight > 0], outside[spoilt.weight > 0]
    expected = build(formula, data, **{role: "weight"})
    assert frame.has_values_of(expected)
    assert (frame.n_weightless, frame.n_dropped) == (24, 0)


def test_results_list_a_row_of_weight_zero_as_missing(data):
    weights = np.arange(len(data)) % 3
    fit = nb.fit("y ~ m", data, freq_weights=weights, exposure="t")
    kept = nb.fit("y ~ m", data[weights > 0], freq_weights=weights[weights > 0], exposure="t")
    listed = data.index[data.m.notna() | (weights == 0)]
    for values in (fit.fittedvalues, fit.predict(), fit.predict(exposure=data.t.to_numpy())):
        pd.testing.assert_series_equal(values, kept.fittedvalues.reindex(listed))
    assert_allclose(fit.get_distribution().mean(), fit.fittedvalues)


def test_a_trimmed_frame_holds_only_what_was_used(data, build):
    data = data.assign(ssn="SECRET", a=data.a.where(data.x > -1, "SECRET").astype("category"))
    frame = build("y ~ a + ns(z, 3)", data, subset="x > -1")
    stored = pickle.dumps(frame.trimmed())
    assert b"SECRET" not in stored
    (design,) = frame.designs
    again, _ = design.spec.encode(pickle.loads(stored).table)
    assert_array_equal(again.matrix.dense, design.matrix.dense)


@pytest.mark.parametrize("text", ["~log(t)", "~ log(t)", "log(t^2) / 2"])
def test_an_argument_can_be_a_one_sided_formula(text, data, build):
    assert_allclose(build("y ~ x", offset=text).designs[0].offset, np.log(data.t))


def test_a_reference_can_be_named_in_the_contrast_of_r(build):
    for contrast in ("contr.treatment('q')", "contr.treatment(3, base='q')"):
        assert build(f"y ~ C(a, {contrast})").designs[0].spec.names[1].endswith("[T.p]")


@pytest.mark.parametrize("n_levels", [5, 50, 95])
def test_polynomial_contrasts_are_the_orthogonal_polynomials(n_levels, build):
    columns = build("~ ordered(k)", {"k": np.arange(n_levels).repeat(2)}).designs[0].matrix.dense
    polynomials = columns[1:, ::2]
    assert_allclose(polynomials @ polynomials.T, np.eye(n_levels - 1), atol=1e-13)
    # The polynomial of the highest degree on even steps has alternating binomial coefficients.
    last = np.array([(-1.0) ** k * math.comb(n_levels - 1, k) for k in range(n_levels)])[::-1]
    assert_allclose(polynomials[-1], last / np.linalg.norm(last), atol=1e-13)


def test_a_step_may_start_at_the_upper_boundary(data, build):
    x = np.arange(len(data)) % 4
    (design,) = build("y ~ bs(x, degree=0, knots=c(1, 3))", data.assign(x=x)).designs
    assert (design.matrix.to_numpy()[:, 1:] == np.c_[(x == 1) | (x == 2), x == 3]).all()
