"""Fixtures that tests of several layers share."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from support import load


@dataclass(frozen=True)
class Framework:
    """What the tests need from a library with autodiff."""

    array: Callable
    grad: Callable
    jit: Callable
    kind: type


@pytest.fixture(params=["torch", "jax"])
def framework(request):
    """PyTorch and JAX in turn, in float64."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        yield Framework(
            lambda values: module.tensor(np.array(values, dtype=float)),
            module.func.grad,
            lambda function: function,  # torch.compile needs a C++ compiler
            module.Tensor,
        )
        return
    before = module.config.jax_enable_x64
    module.config.update("jax_enable_x64", True)
    yield Framework(
        lambda values: module.numpy.asarray(values, dtype=float),
        module.grad,
        module.jit,
        module.Array,
    )
    module.config.update("jax_enable_x64", before)


@pytest.fixture(autouse=True)
def no_open_figures():
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(scope="module")
def quine():
    return load("quine")


@pytest.fixture(scope="module")
def articles():
    return load("bioChemists")
