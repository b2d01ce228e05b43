"""What lets one formula serve NumPy, PyTorch and JAX arrays."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from array_api_compat import array_namespace, device, is_jax_array, is_torch_array

from negbin.errors import DataError

Array: TypeAlias = Any
_State = TypeVar("_State")
_NUMPY = (np.ndarray, np.generic)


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
