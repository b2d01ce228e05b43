"""The functions that let one formula serve NumPy, PyTorch and JAX arrays.

They are those that the array API standard lacks: conversions, loops that JAX can compile, and
logarithms and gamma functions in forms that do not cancel.
"""

import math
import operator
from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from array_api_compat import array_namespace, device, is_jax_array, is_torch_array

from negbin.errors import DataError
from negbin.matrix import slices_of

Array: TypeAlias = Any
_State = TypeVar("_State")
_NUMPY = (np.ndarray, np.generic)

# Arguments are raised by this much, where seven terms of Stirling's series reach 1e-15.
_SHIFT = 8
_SHIFTS = np.arange(_SHIFT, dtype=np.float64)[:, None]
_ONES = np.ones(_SHIFT)
_STIRLING = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156])
_ODD = -np.arange(1.0, 2 * len(_STIRLING), 2)
# The series, z times its slope and z^2 times its curvature, in the powers z^-1, z^-3, ...
_SERIES = np.array([_STIRLING, _STIRLING * _ODD, _STIRLING * _ODD * (_ODD - 1)])
_STIRLING_CONSTANT = math.log(2 * math.pi) / 2 - _SHIFT
# Each argument takes about 30 temporary numbers. More at a time would leave the cache, and fewer
# would keep threads waiting for the interpreter.
_AT_ONCE = 16_384
# From this length on, an array's arithmetic costs more than the calls that do it.
_LONG = 2_000


def namespace(array: Array) -> Any:
    """Return the module whose functions apply to `array`."""
    return np if isinstance(array, _NUMPY) else array_namespace(array)


def like(values: Any, template: Array) -> Array:
    """Return constants as an array of the kind, type and device of `template`."""
    if isinstance(template, _NUMPY):
        return np.asarray(values, dtype=template.dtype)
    return namespace(template).asarray(values, dtype=template.dtype, device=device(template))


def as_floats(*values: Any) -> tuple[Array, ...]:
    """Return all `values` as floating-point arrays of one kind."""
    values = _aligned(values)
    foreign = [value for value in values if is_torch_array(value) or is_jax_array(value)]
    if not foreign:
        try:
            return tuple(np.asarray(value, dtype=np.float64) for value in values)
        except (TypeError, ValueError) as error:
            raise DataError(f"the counts, means and weights must be numbers: {error}") from None
    xp = namespace(foreign[0])
    floating = [value for value in foreign if xp.isdtype(value.dtype, "real floating")]
    template = max(floating or [foreign[0] * 1.0], key=lambda value: xp.finfo(value.dtype).bits)
    return tuple(
        # astype, unlike asarray, keeps a tensor in its autodiff graph.
        xp.astype(value, template.dtype, copy=False)
        if is_torch_array(value) or is_jax_array(value)
        else like(np.array(value, dtype=np.float64), template)
        for value in values
    )


def _aligned(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Put every pandas Series in the order of the first."""
    labels: Any = next((value.index for value in values if hasattr(value, "reindex")), None)

    def in_order(value: Any) -> Any:
        if not hasattr(value, "reindex") or value.index.equals(labels):
            return value
        if value.index.is_unique and len(value) == len(labels) and value.index.isin(labels).all():
            return value.reindex(labels)
        raise DataError(
            "these Series have different indexes; give them the same labels, or use .to_numpy() "
            "to match them by position"
        )

    return tuple(map(in_order, values))


def is_traced(array: Array) -> bool:
    """Tell whether JAX is compiling or differentiating, so that values cannot be read."""
    if isinstance(array, np.ndarray) or not is_jax_array(array):
        return False
    import jax

    return isinstance(array, jax.core.Tracer)


def is_seen(condition: Array) -> bool:
    """Tell whether a condition holds anywhere. While JAX compiles, nothing can be seen."""
    holds = condition.any()
    return not is_traced(holds) and bool(holds)


def detached(array: Array) -> Array:
    """Return the same values, hidden from autodiff."""
    if is_jax_array(array):
        import jax

        return jax.lax.stop_gradient(array)
    return array.detach() if is_torch_array(array) else array


def is_dask(values: object) -> bool:
    """Whether this is a Dask collection, which NumPy would silently compute."""
    return hasattr(type(values), "__dask_graph__")


def from_tensor(values: Any) -> Any:
    """Return a PyTorch or JAX array as a NumPy array, and anything else as it is."""
    if is_torch_array(values):
        return values.numpy(force=True)
    return np.asarray(values) if is_jax_array(values) else values


def repeat_while(
    unfinished: Callable[[_State], Array], step: Callable[[_State], _State], state: _State
) -> _State:
    """Run a loop whose length depends on the data, in a form that `jax.jit` can compile."""
    if is_jax_array(unfinished(state)):
        import jax

        return cast(_State, jax.lax.while_loop(unfinished, step, state))
    while unfinished(state):
        state = step(state)
    return state


def log_ratio(ratio: Array, excess: Array) -> Array:
    """Return log(ratio), given also `excess` = ratio - 1 computed without cancellation.

    `log` loses digits near ratio = 1, and `log1p` near ratio = 0. The second term restores what
    rounding took from the ratio; it is zero in exact arithmetic, so autodiff is undisturbed.
    """
    return namespace(ratio).log(ratio) + (excess - (ratio - 1)) / (1 + 0.5 * excess)


def log1p(x: Array) -> Array:
    """Return log(1 + x). On long arrays, NumPy's own takes longer than `log` and a correction."""
    if (xp := namespace(x)) is not np or x.size < _LONG:
        return xp.log1p(x)
    ratio = 1 + x
    return np.log(ratio) + (x - (ratio - 1)) / ratio


def gamma_excess(x: Array) -> tuple[Array, Array, Array]:
    """Return g(x) = log Gamma(x) - x log(x) + x and its first two derivatives, for a vector x.

    The likelihood needs differences of log-gamma, digamma and trigamma at nearby large
    arguments. Without their leading terms, which cancel against the rest of the likelihood,
    the differences keep their digits.
    """
    xp = namespace(x)
    if xp is np and len(x) > _AT_ONCE:
        parts = [gamma_excess(x[part]) for part in slices_of(len(x), _AT_ONCE)]
        value, slope, curvature = map(np.concatenate, zip(*parts, strict=True))
        return value, slope, curvature
    z, gap = x + _SHIFT, _SHIFT / x
    u, log_gap = 1 / z, xp.log1p(gap)
    square = u * u
    powers = xp.concat([*accumulate([square] * (len(_ODD) - 1), operator.mul, initial=u)])
    series = like(_SERIES, x) @ powers.reshape(len(_ODD), len(x))
    # The recurrence Gamma(x + 1) = x Gamma(x) leads back from z to x.
    ratios, ones = z / (like(_SHIFTS, x) + x), like(_ONES, x)
    return (
        series[0] + _STIRLING_CONSTANT + x * log_gap + xp.log(ratios.prod(0) * xp.sqrt(u)),
        (series[1] - 0.5 - ones @ ratios) * u + log_gap,
        (series[2] + 0.5 + ones @ (ratios * ratios)) * square - gap * u,
    )
