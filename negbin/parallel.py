"""Running blocks on threads, with BLAS held to one thread meanwhile."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from threadpoolctl import ThreadpoolController

from negbin.progress import count_pass

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Ctrl-C during `start` leaves a thread that may be about to run, or may never.
_SECONDS_TO_START = 1.0


class _CachedProperty(functools.cached_property[Any]):  # noqa: TID251
    """A cached property that takes no lock.

    Python 3.11's has one lock for all instances of a class, so a slow property of one fit blocks
    that property of every other, and hangs a process that is forked meanwhile.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        value = vars(instance)[self.attrname] = self.func(instance)  # type: ignore[index]
        return value


if TYPE_CHECKING:  # Type checkers treat only the standard one as a property.
    from functools import cached_property as cached_property  # noqa: TID251
else:
    cached_property = _CachedProperty


@functools.cache
def _blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _BlasLimit:
    """The limit is process-wide, so fits that overlap share it, and the last one lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._allowed: list[int] = []

    @contextmanager
    def held(self) -> Iterator[int]:
        """Hold BLAS to one thread, and give the number that the user had allowed it."""
        holder, libraries = object(), _blas_libraries()
        try:
            with self._lock:
                self._holders.add(holder)
                if not self._allowed:
                    self._allowed = [library.get_num_threads() for library in libraries]
                    for library in libraries:
                        library.set_num_threads(1)
            yield min(self._allowed) if libraries else os.cpu_count() or 1
        finally:
            with self._lock:
                self._holders.discard(holder)
                if not self._holders:
                    for library, threads in zip(libraries, self._allowed, strict=False):
                        library.set_num_threads(threads)
                    self._allowed = []


single_threaded_blas = _BlasLimit().held


class _Fold(Generic[_Item, _Result]):
    """Work that threads share. Each takes the next item, and combines the results that are due."""

    def __init__(
        self,
        function: Callable[[_Item], _Result],
        items: Sequence[_Item],
        combine: Callable[[_Result, _Result], _Result],
    ) -> None:
        self._function, self._combine = function, combine
        self._waiting = deque(enumerate(items))
        self._early: dict[int, _Result] = {}
        self._due = 0
        self._lock = threading.Lock()
        self._errors: list[BaseException] = []

    def run(self, n_threads: int) -> _Result:
        # The caller works too: a thread that only waits would still vie for the interpreter.
        # Its context carries NumPy's error state to the others.
        others = {
            threading.Thread(target=copy_context().run, args=(self._assist, done)): done
            for done in (threading.Event() for _ in range(n_threads - 1))
        }
        try:
            for thread in others:
                thread.start()
            self._work()
            # Ctrl-C during `join` would leave a thread running that Python counts as ended.
            for done in others.values():
                done.wait()
        finally:
            self._cancel()
            for thread in others.keys() & threading.enumerate():
                if thread.is_alive() or others[thread].wait(_SECONDS_TO_START):
                    thread.join()
        if self._errors:
            raise self._errors[0]
        return self._total

    def _assist(self, done: threading.Event) -> None:
        try:
            self._work()
        except BaseException as error:
            self._errors.append(error)
            self._cancel()
        done.set()

    def _work(self) -> None:
        for index, item in iter(self._take, None):
            result = self._function(item)
            with self._lock:
                self._early[index] = result
                while self._due in self._early:
                    result = self._early.pop(self._due)
                    self._total: _Result = (
                        self._combine(self._total, result) if self._due else result
                    )
                    self._due += 1

    def _take(self) -> tuple[int, _Item] | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def _cancel(self) -> None:
        with self._lock:
            self._waiting.clear()


def fold(
    function: Callable[[_Item], _Result],
    items: Sequence[_Item],
    combine: Callable[[_Result, _Result], _Result],
) -> _Result:
    """Combine `function` of each item in order, so that the number of threads cannot matter."""
    if len(items) == 1:
        return function(items[0])
    count_pass()
    with single_threaded_blas() as threads:
        return _Fold(function, items, combine).run(min(threads, len(items)))


def for_each(function: Callable[[_Item], None], items: Sequence[_Item]) -> None:
    """Call `function` on each item, for what it writes."""
    if items:
        fold(function, items, lambda *_: None)
