"""No argument is accepted and ignored: each refuses a value that can mean nothing."""

import inspect

import numpy as np
import pytest
from crossing import NEW, table

import negbin as nb

pytest.importorskip("matplotlib")

DATA = table()
FIT = nb.fit("y ~ x + g", DATA, exposure="w")
MIXED = nb.fit("y ~ x + g + (1 | site)", DATA)
MODEL = nb.Model(DATA["y"], DATA[["x", "w"]])


class Junk:
    """A value of no use to any parameter."""


# Each public callable, with the arguments that it needs.
CALLS = [
    *(
        (f, {"formula": "y ~ x", "data": DATA[DATA["y"] > 0]})
        for f in (nb.fit, nb.glm_nb, nb.truncated)
    ),
    *(
        (f, {"formula": "y ~ x", "data": DATA})
        for f in (nb.hurdle, nb.zeroinfl, nb.Model.from_formula)
    ),
    (nb.Model, {"endog": DATA["y"], "exog": DATA[["x"]]}),
    (MODEL.fit, {}),
    (nb.fit_many, {"Y": DATA[["y"]], "formula": "~ x", "data": DATA, "exposure": 1}),
    (nb.size_factors, {"Y": DATA[["y", "f"]]}),
    (nb.estimate_theta, {"y": DATA["y"], "mu": FIT.mu}),
    (MIXED.random_sd_conf_int, {}),
]
NEEDED = {
    "add1": {"scope": "u"},
    "delta_method": {"function": np.exp},
    "effect": {"variable": "x"},
    "emmeans": {"variables": "g"},
    "evaluate": {"newdata": NEW},
    "f_test": {"hypothesis": "x = 0"},
    "t_test": {"hypothesis": "x = 0"},
    "update": {"change": "~ . + u"},
    "wald_test": {"hypothesis": "x = 0"},
}
for owner in (FIT, FIT.plot, FIT.emmeans("g"), FIT.get_prediction(NEW), FIT.get_margeff()):
    for name, _ in inspect.getmembers(type(owner), inspect.isfunction):
        if not name.startswith("_") and name != "save":
            CALLS.append((getattr(owner, name), NEEDED.get(name, {})))

CASES = [
    pytest.param(call, needed, name, id=f"{call.__qualname__}-{name}")
    for call, needed in CALLS
    for name, parameter in inspect.signature(call).parameters.items()
    if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
]


@pytest.mark.parametrize(("call", "needed", "name"), CASES)
def test_a_meaningless_argument_is_refused(call, needed, name):
    with pytest.raises(nb.NegbinError):
        call(**{**needed, name: Junk()})


@pytest.mark.parametrize("function", [nb.fit, nb.glm_nb, nb.zeroinfl, nb.hurdle, nb.truncated])
def test_the_signature_lists_every_keyword_that_the_docstring_describes(function):
    parameters = inspect.signature(function).parameters
    assert {"family", "cluster", "absorb", "maxiter"} <= parameters.keys()
    assert all(name in nb.fit.__doc__ for name in parameters)


def test_the_signature_of_update_has_only_what_it_takes():
    assert list(inspect.signature(FIT.update).parameters) == ["change", "data"]
    with pytest.raises(nb.NegbinError, match="for another family=, fit again"):
        FIT.update(family="poisson")


def test_the_defaults_in_the_signature_are_those_that_apply():
    parameters = list(inspect.signature(nb.fit).parameters.values())[2:]
    spelt = nb.fit("y ~ x", DATA, **{parameter.name: parameter.default for parameter in parameters})
    assert str(spelt.summary()) == str(nb.fit("y ~ x", DATA).summary())


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("var_weights", "use weights="),
        ("use_t", "fit.df"),
        ("cov_kwds", "cluster="),
        ("start_params", "start="),
        ("disp", "prints nothing"),
        ("alpha", "theta=1 / alpha"),
        ("exposur", "did you mean exposure="),
    ],
)
def test_a_wrong_keyword_gets_the_name_of_ours(keyword, advice):
    with pytest.raises(TypeError, match=rf"glm_nb\(\) got .*{advice}"):
        nb.glm_nb("y ~ x", DATA, **{keyword: 1})
