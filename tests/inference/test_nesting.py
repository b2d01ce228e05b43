"""`nb.anova` gives a p-value only where one model's designs lie within the other's."""

import numpy as np
import pandas as pd
import pytest

import negbin as nb


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(1), 600
    frame = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n)})
    frame["year"], frame["t"] = rng.integers(2000, 2020, n), rng.uniform(1, 3, n)
    frame["town"], frame["other"] = rng.integers(0, 12, n), rng.integers(0, 9, n)
    frame["region"] = frame["town"] // 4
    frame["y"] = rng.negative_binomial(2, 2 / (2 + frame["t"] * np.exp(1 + 0.3 * frame["x"])))
    return frame


PAIRS = [
    ("y ~ x", {}, "y ~ x + z", {}, True),
    ("y ~ x", {}, "y ~ poly(x, 3)", {}, True),
    ("y ~ year", {}, "y ~ C(year)", {}, True),
    ("y ~ poly(year, 2)", {}, "y ~ year + I(year^2) + x", {}, True),
    ("y ~ C(region)", {}, "y ~ 0 + C(town)", {}, True),
    ("y ~ I(x + z)", {}, "y ~ x + z", {}, True),
    ("y ~ x", {"exposure": "t"}, "y ~ x + log(t)", {}, True),
    ("y ~ x + C(region)", {}, "y ~ x", {"absorb": "town + other"}, True),
    ("y ~ x", {"absorb": "region"}, "y ~ x", {"absorb": "town"}, True),
    ("y ~ x", {"absorb": "region"}, "y ~ x + C(town)", {}, True),
    ("y ~ x", {}, "y ~ x", {"dispersion": "~ z"}, True),
    ("y ~ z", {}, "y ~ x + year", {}, False),
    ("y ~ year", {}, "y ~ x + z", {}, False),
    ("y ~ log(t)", {}, "y ~ x + poly(t, 2)", {}, False),
    ("y ~ x", {"absorb": "other"}, "y ~ x", {"absorb": "town"}, False),
    ("y ~ x", {"dispersion": "~ t"}, "y ~ x + t", {"dispersion": "~ x"}, False),
]


@pytest.mark.parametrize(("small", "few", "large", "many", "is_nested"), PAIRS)
def test_only_nested_designs_get_a_p_value(data, small, few, large, many, is_nested):
    fits = nb.fit(small, data, **few), nb.fit(large, data.iloc[::-1], **many)
    if is_nested:
        assert 0 <= nb.anova(*fits)["pvalue"].iloc[1] <= 1
    else:
        with pytest.warns(nb.NegbinWarning, match="are not nested"):
            assert nb.anova(*fits)["pvalue"].isna().all()


def test_a_column_that_was_replaced_under_its_name_is_another_column(data):
    small, large = nb.fit("y ~ z", data), nb.fit("y ~ z + x", data.assign(z=data["t"]))
    with pytest.warns(nb.NegbinWarning, match="are not nested"):
        nb.anova(small, large)


def test_designs_on_dask_are_checked_too(data):
    split = pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=2)
    large = nb.fit("y ~ poly(x, 2)", split)
    assert nb.anova(nb.fit("y ~ x", split), large)["pvalue"].iloc[1] > 0
    with pytest.warns(nb.NegbinWarning, match="are not nested"):
        nb.anova(nb.fit("y ~ z", split), large)
