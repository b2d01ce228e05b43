import pytest

from negbin.errors import FormulaError
from negbin.formula import as_table, parse


def labels(part):
    return [term.label for term in part.terms]


def test_bars_split_parts_and_mark_random_terms():
    formula = parse("y ~ x + (1 | site) + offset(log(t)) | z - 1")
    assert formula.response == "y"
    assert [term.label for term in formula.random] == ["(1 | site)"]
    assert [labels(part) for part in formula.parts] == [["x"], ["z"]]
    assert [part.intercept for part in formula.parts] == [True, False]
    assert [offset.key for offset in formula.parts[0].offsets] == ["offset(log(t))"]


def test_marginality_is_a_subset_test_whatever_the_spelling():
    square, interaction = parse("~ I(x**2) + g:I(x ^ 2)").parts[0].terms
    assert square.variables < interaction.variables


@pytest.mark.parametrize(
    ("old", "change", "new"),
    [
        # As R's update() prints them.
        ("y ~ a*b", ". ~ . - a:b", "y ~ a + b"),
        ("y ~ a + b", "~ .^2", "y ~ a + b + a:b"),
        ("y ~ x - 1", "~ . + z", "y ~ x + z - 1"),
        ("y ~ x + offset(t) + z", ". ~ . + w", "y ~ x + z + w + offset(t)"),
        ("y ~ x + offset(t)", ". ~ (. + z)^2", "y ~ x + z + x:z + offset(t)"),
        ("y ~ x", "log(.) ~ . - x", "log(y) ~ 1"),
        # Beyond R's.
        ("y ~ x + z | x", ". ~ . - x", "y ~ z | 1"),
        ("y ~ x + z | x", ". ~ . - x | .", "y ~ z | x"),
        ("y ~ x + (1|g)", ". ~ . - x", "y ~ 1 + (1 | g)"),
        ("y ~ x + (1|g)", ". ~ . - (1 | g)", "y ~ x"),
        ("~ x + `a b`", "~ . - x", "~ `a b`"),
    ],
)
def test_update(old, change, new):
    assert str(parse(old).update(change)) == new


def test_a_dot_stands_for_the_columns_that_the_response_does_not_read():
    table = as_table({"x": [1], "a b": [1], "y": [1], "t": [1]})
    assert str(parse("I(y / t) ~ .").expand(table)) == "I(y / t) ~ x + `a b`"


def test_a_sum_of_thousands_of_terms_is_read():
    assert len(parse("y ~ " + " + ".join(f"x{j}" for j in range(3000))).parts[0].terms) == 3000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y + x", "exactly one '~'"),
        ("y ~ x ~ z", "exactly one '~'"),
        ("y ~", "no terms"),
        ("y ~ x +", "missing or doubled"),
        ("y ~ my age", "'my age'.*backticks"),
        ("y ~ x * * z", "missing or doubled"),
        ("y ~ log(x", "never closed"),
        ("y ~ x)", "closes nothing"),
        ("y ~ C(g, 'a)", "close the quote"),
        ("y ~ 2nd", "backticks"),
        ("y ~ 2 * x", r"inside I\(\)"),
        ("y ~ 1 / x", r"inside I\(\)"),
        ("y ~ k %% 2", r"inside I\(\)"),
        ("y ~ x^0.5", r"I\(x\^0.5\)"),
        ("y ~ 'x'", "not a term"),
        ("y ~ I(x %o% z)", "%o%.*not supported"),
        ("y ~ I(x z)", "missing operator"),
        ("y ~ x:(1 | g)", "cannot interact"),
        ("y + z ~ x", "one count"),
        ("cbind(y, z) ~ x", "one count"),
        ("y ~ " + "(" * 99 + "x" + ")" * 99, "deep"),
        ("y ~ " + "*".join(f"x{j}" for j in range(40)), "more than 5,000 terms"),
        ("y ~ (" + "+".join(f"x{j}" for j in range(60)) + ")^60", "more than 5,000 terms"),
        (3, "is text"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_cannot_be_read_is_refused(text, message):
    with pytest.raises(FormulaError, match=message):
        parse(text)


@pytest.mark.parametrize("terms", ["x:offset(t)", "z + offset(t)/x", "x - offset(t)"])
def test_an_offset_can_only_be_added(terms):
    with pytest.raises(FormulaError, match=r"offset\(t\) can only be added"):
        parse(f"y ~ {terms}")
