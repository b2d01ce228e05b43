"""Sending a function to the workers without the data that its closure can reach."""

from __future__ import annotations

import io
import pickle
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from negbin.errors import NegbinError
from negbin.fitting import MemoryBlocks
from negbin.formula.columns import is_dask
from negbin.formula.scope import KeptScope
from negbin.parallel import single_threaded_blas


class NotSerialised:
    """Marks what refers to all the data, as an estimate's blocks do. It is never shipped."""


class _LeftBehind:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a worker sees only its own partition, so it has no {name}")


class Task:
    """A function that Dask neither inspects nor hashes, and that runs as a pass in memory does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._token = function, uuid.uuid4().hex

    def __call__(self, *args: Any) -> Any:
        with np.errstate(all="ignore"), single_threaded_blas():
            return self._function(*args)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (_packed(self._function), self._token)


def _received(packed: bytes, token: str) -> Task:
    task = Task(pickle.loads(packed))
    task._token = token
    return task


def _packed(function: Callable[..., Any]) -> bytes:
    import cloudpickle

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, NotSerialised | MemoryBlocks) or is_dask(value):
                return _LeftBehind, ()
            if isinstance(value, KeptScope):  # A saved fit drops lambdas, but a worker needs them.
                return KeptScope, (dict(value),)
            return super().reducer_override(value)

    buffer = io.BytesIO()
    try:
        Packer(buffer).dump(function)
    except (pickle.PicklingError, TypeError) as error:
        raise NegbinError(
            f"the formula uses something that cannot be sent to Dask's workers ({error}); "
            "compute that term as a column first"
        ) from error
    return buffer.getvalue()
