"""Random terms, absorbed factors and fixest's ``i()``."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import negbin as nb
from negbin.errors import DataWarning, NegbinError
from negbin.formula import UNSEEN, as_table, parse, read_absorb


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("(1|a/b/c)", ["(1 | a)", "(1 | a:b)", "(1 | a:b:c)"]),
        ("(x|g) + (1 + x|g)", ["(1 + x | g)"]),
        ("(1|a:b) + (1|b:a)", ["(1 | a:b)"]),
        ("(1|g) + (x - 1|g)", ["(1 | g)", "(0 + x | g)"]),
        ("(x*z||g) + diag(f|h) + (1||k)", ["(1 + x + z + x:z || g)", "(1 + f || h)", "(1 | k)"]),
        ("(1|a/b) - (1|a)", ["(1 | a:b)"]),
    ],
)
def test_random_terms_are_expanded(text, labels):
    formula = parse(f"y ~ w + {text}")
    assert [term.label for term in formula.random] == labels
    assert formula.update(". ~ . - w").random == formula.random


def test_each_part_has_its_own_random_terms():
    formula = parse("y ~ x + (1|g) | z + (z|h)").update(". ~ . + (1|k) | . - z")
    assert str(formula) == "y ~ x + (1 | g) + (1 | k) | 1 + (1 + z | h)"
    assert [len(part.random) for part in parse("y ~ x + (1|g)").with_parts(2).parts] == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(0|g)", "no effect"),
        ("(1|1)", "only factors"),
        ("(1|g|h)", "random term is written"),
        ("(offset(t)|g)", "no offset"),
        ("ar1(0 + t|g)", r"ar1\(\) is not supported"),
    ],
)
def test_a_random_term_that_cannot_be_read_is_refused(text, message):
    with pytest.raises(NegbinError, match=message):
        parse(f"y ~ x + {text}")


def test_random_terms_are_evaluated_on_the_complete_rows(data, build):
    frame = build("y ~ x + (1 + m | a/h)", extra_parts=[parse("~ (0 + b | k)")])
    kept = data.dropna(subset=["m", "h"])
    (outer, inner), (other,) = (design.random for design in frame.designs)
    assert (outer.spec.term.name, inner.spec.term.name) == ("a", "a:h")
    assert inner.spec.effects.names == ("Intercept", "m")
    assert_array_equal(inner.columns, [np.ones(len(kept)), kept.m])
    assert inner.groups.values().tolist() == list(zip(kept.a, kept.h, strict=True))
    assert_array_equal(other.columns.T, pd.get_dummies(kept.b))
    new = as_table({"m": [2.0, np.nan], "a": ["q", "z"]})
    columns, missing = outer.spec.encode(new)
    assert (columns[:, 0].tolist(), missing.tolist()) == ([1, 2], [False, True])
    assert outer.spec.read_groups(new).codes_in(outer.spec.levels).tolist() == [1, UNSEEN]


def test_a_caret_crosses_absorbed_factors(data):
    assert read_absorb("~ a^b^k + h", as_table(data)) == ("a:b:k", "h")
    with pytest.raises(NegbinError, match="varying slopes"):
        read_absorb("a[x]", as_table(data))


@pytest.mark.parametrize("text", ["I(k + (j + 1) %% 2)", "~ `k + j`"])
def test_a_plus_within_one_grouping_does_not_split_it(text, data):
    groups = data["k + j"] = data.k + (data.j + 1) % 2
    for written, given in ((text, groups), (f"{text} + many", [groups, data.many])):
        ours, by_pandas = (nb.fit("y ~ x", data, cluster=c) for c in (written, given))
        assert_allclose(ours.bse, by_pandas.bse)


def test_a_grouping_of_new_rows_uses_what_the_fit_learned(data):
    fit = nb.fit("y ~ z", data, absorb="cut(x, 3)")
    assert_allclose(fit.predict(data[:4]), fit.fittedvalues[:4])


@pytest.mark.parametrize("spelling", ["a ", "A", "Ko\u0308ln"])
@pytest.mark.parametrize("where", ["formula", "keyword"])
def test_labels_that_nearly_repeat_get_a_warning(spelling, where, data, build):
    data["g"] = np.resize(["a", "Köln", "b", spelling], len(data))
    with pytest.warns(DataWarning, match="'g(:k)?' has levels that differ only"):
        build("y ~ (1 | g)") if where == "formula" else build("y ~ 1", groupings={"a": "g:k"})


@pytest.mark.parametrize(
    ("right", "names"),
    [
        # As fixest's feols names them.
        ("i(k)", "Intercept k::2 k::3 k::4"),
        ("0 + i(k) + i(a)", "k::1 k::2 k::3 k::4 a::q a::r"),
        ("0 + i(k, ref=2)", "k::1 k::3 k::4"),
        ("i(k, 2)", "Intercept k::1 k::3 k::4"),
        ("i(k, ref=c(2, 4))", "Intercept k::1 k::3"),
        ("i(k, keep=2:3)", "Intercept k::2 k::3"),
        ("i(k, x)", "Intercept k::1:x k::2:x k::3:x k::4:x"),
        ("i(k, bo, ref=2)", "Intercept k::1:bo k::3:bo k::4:bo"),
        ("i(k, x, ref=TRUE)", "Intercept k::2:x k::3:x k::4:x"),
        ("i(k, a, ref=1:2, ref2='p')", "Intercept k::3:a::q k::3:a::r k::4:a::q k::4:a::r"),
        ("i(a, i.k, keep='q', ref2=1)", "Intercept a::q:k::2 a::q:k::3 a::q:k::4"),
    ],
)
def test_indicators_have_the_columns_of_fixest(right, names, data, build):
    (design,) = build(f"y ~ {right}").designs
    assert design.spec.names == tuple(names.split())
    for name, column in zip(design.spec.names, design.matrix.to_numpy().T, strict=True):
        expected = np.ones(len(data))
        for piece in name.replace("::", "=").split(":") if name != "Intercept" else ():
            variable, _, level = piece.partition("=")
            expected *= data[variable].astype(str) == level if level else data[variable]
        assert_array_equal(column, expected)


def test_an_event_study_of_many_times_is_sparse_and_records_them(data, build):
    (design,) = build("y ~ i(many, m, ref='s2')").designs
    (study,) = design.spec.event_studies
    kept = data.dropna(subset="m")
    assert (study.time, study.references, study.times["many::s1:m"]) == ("many", ("s2",), "s1")
    expected = pd.get_dummies(kept.many).drop(columns="s2").mul(kept.m, axis=0)
    assert_array_equal(design.matrix.sparse.toarray(), expected)


@pytest.mark.parametrize("term", ["C(year, Treatment(2))", "relevel(factor(year), '2')"])
def test_a_chosen_reference_holds_beside_absorbed_effects(term):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.arange(200) // 5, "year": np.arange(200) % 5})
    data = data.assign(treat=data.id % 2, y=rng.negative_binomial(3, 0.3, 200))
    fit = nb.fit(f"y ~ {term}:treat", data, absorb="id + year", family="poisson")
    dummies = nb.fit("y ~ i(year, treat, ref=2) + C(id) + C(year)", data, family="poisson")
    assert_allclose(fit.params, dummies.params.filter(like="treat"), atol=1e-6)


def test_the_slopes_of_indicators_have_marginal_effects(data):
    ours, written_out = (nb.fit(f"y ~ {right}", data) for right in ("i(a, x)", "a:x"))
    assert_allclose(ours.get_margeff().margeff, written_out.get_margeff().margeff, rtol=1e-6)
