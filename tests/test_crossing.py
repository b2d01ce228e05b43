"""Every model, under every condition of the data, in every method.

Two calls that mean the same model must agree, or both be refused. The models are listed in
`crossing.py`.
"""

from functools import lru_cache

import numpy as np
import pandas as pd
import pytest
from crossing import MEMBERS, MODELS, answers, disagreements, table

import negbin as nb

pytest.importorskip("matplotlib")


def with_strays(**columns):
    """The table, among rows that would move every result, one of them in a level of its own."""
    strays = table().head(3).assign(x=20.0, y=9999, g=["a", "b", "stray"])
    strays = strays.assign(**columns).rename("stray {}".format)
    return pd.concat([strays[:2], table()[:70], strays[2:], table()[70:]])


def separated():
    return table().assign(y=lambda d: d["y"].where(d["g"] != "c", 0))


def underdispersed():
    return table().assign(y=lambda d: np.round(4 * np.exp(0.4 * d["x"]) + 1.3 * d["u"]))


def repeated(data):
    return data.loc[data.index.repeat(data["f"])]


def call(data, terms="", **options):
    """A call on these rows; unless it says otherwise, with frequencies and an offset."""
    return lambda kind: kind.fit(data, terms, **{"freq_weights": "f", "offset": "o", **options})


USUAL = call(table())
DRAWS = {"check", "resid_quantile"}  # Each repeat of a row has a draw of its own.
# With its twin in the model, g can neither be dropped alone nor be moved alone.
NEED_G_ALONE = {"drop1", "update", "vif", "emmeans", "margins", "get_margeff"}

# These models take long to refit, so their simpler kin stand for them in the members that refit.
SLOW = {"crossed", "random_hurdle", "random_slopes"}
REFITS = {"add1", "anova", "drop1", "step", "test_poisson", "theta_conf_int", "update"}

# The call under test, a call that means the same, and the members that may differ.
CONDITIONS = {
    "frequency weights": (call(repeated(table()), freq_weights=None), USUAL, DRAWS),
    "zero weights": (call(with_strays(f=0, site=[0, 1, 99])), USUAL, set()),
    "offset": (call(table(), " + offset(o)", offset=None), USUAL, set()),
    "subset": (call(with_strays(), subset="y < 9999"), USUAL, set()),
    "missing rows": (call(with_strays(x=np.nan)), USUAL, set()),
    "aliasing": (call(table(), " + twin"), USUAL, NEED_G_ALONE),
    "separation": (call(repeated(separated())[::-1], freq_weights=None), call(separated()), DRAWS),
    "poisson limit": (call(underdispersed()[::-1]), call(underdispersed()), DRAWS),
}


def members(model):
    return [name for name in MEMBERS if model not in SLOW or name not in REFITS]


@lru_cache(2)  # A model's conditions run in a row, and most are compared with USUAL.
def outcome(fitting, model):
    try:
        return answers(fitting(MODELS[model]), members(model))
    except nb.NegbinError as error:
        return error


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("model", MODELS)
def test_calls_that_mean_the_same_model_agree_or_are_both_refused(model, condition):
    one, other, exempt = CONDITIONS[condition]
    found, expected = outcome(one, model), outcome(other, model)
    if isinstance(found, Exception) or isinstance(expected, Exception):
        assert type(found) is type(expected), (found, expected)
        assert condition in ("separation", "poisson limit"), found
        return
    expected = {name: expected[name] for name in members(model) if name not in exempt}
    assert sum(isinstance(numbers, dict) and bool(numbers) for numbers in expected.values()) > 30
    faults = list(disagreements(found, expected, tolerance=1e-5))
    assert not faults, "\n".join(faults)
