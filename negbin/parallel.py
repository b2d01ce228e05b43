"""Work on threads, in a way that changes no digit and leaves the process as it was."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from threadpoolctl import LibController, ThreadpoolController

from negbin.progress import count_pass

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Ctrl-C during `start` leaves a thread that may be about to run, or may never.
_SECONDS_TO_START = 1.0
# What limits Apple's Accelerate, which threadpoolctl cannot control, and other libraries.
_THREAD_VARIABLES = (
    "VECLIB_MAXIMUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)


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


class _Blas:
    """One BLAS library, with the number of threads that it had before we lowered it.

    A limit may hold for the whole process (OpenBLAS) or for the thread that sets it (MKL, under
    threadpoolctl 3.8), so the first limit that we set is read back from another thread.
    """

    def __init__(self, controller: LibController) -> None:
        self._get, self._set = controller.get_num_threads, controller.set_num_threads
        self._is_shared: bool | None = None
        self._before: dict[int | None, int] = {}

    def lower(self) -> int:
        """Allow one thread, and return the number that this frees for work of our own."""
        if (threads := self._get()) > 1:
            elsewhere = _in_new_thread(self._get) if self._is_shared is None else None
            self._set(1)
            if self._get() == 1:  # While the user limits it from another thread, we cannot.
                if elsewhere is not None:
                    self._is_shared = _in_new_thread(self._get) != elsewhere
                self._before[self._scope] = threads
        return self._before.get(self._scope, 1)

    def restore(self, working: Collection[int]) -> None:
        """Undo `lower`, unless it still serves one of the threads that are working."""
        is_needed = working if self._is_shared else threading.get_ident() in working
        if not is_needed:
            self._set(self._before.pop(self._scope))

    @property
    def is_lowered(self) -> bool:
        return self._scope in self._before

    @property
    def _scope(self) -> int | None:
        return None if self._is_shared else threading.get_ident()


def _in_new_thread(function: Callable[[], int]) -> int:
    answers = []
    thread = threading.Thread(target=lambda: answers.append(function()))
    thread.start()
    thread.join()
    return answers[0]


# Finding the libraries that are loaded takes longer than a small fit.
_controller = functools.cache(ThreadpoolController)


@functools.cache
def _blas_libraries() -> list[_Blas]:
    found = _controller().select(user_api="blas").lib_controllers
    return [_Blas(library) for library in found if library.num_threads]


@functools.cache
def _no_libraries() -> ThreadpoolController:
    return _controller().select(user_api=[])


def _threads_without_blas() -> int:
    """Return the number of threads that the environment allows, where no BLAS can be asked."""
    settings = (os.environ.get(name, "").partition(",")[0] for name in _THREAD_VARIABLES)
    limits = [int(text) for text in settings if text.isdecimal() and int(text)]
    return min([os.cpu_count() or 1, *limits])


class _BlasLimit:
    """The limit that overlapping fits share. The last one to end lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[object, int] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_other_threads)

    @contextmanager
    def held(self) -> Iterator[int]:
        """Hold BLAS to one thread, and give the number that the user had allowed it."""
        with self._lock:  # Threads that came here first together would each get their own list.
            holder, libraries = object(), _blas_libraries()
        try:
            with self._lock:
                self._holders[holder] = threading.get_ident()
                freed = [library.lower() for library in libraries]
            yield min(freed) if freed else _threads_without_blas()
        finally:
            with self._lock:
                self._holders.pop(holder, None)
                if lowered := [library for library in libraries if library.is_lowered]:
                    # Under threadpoolctl 3.8, a thread that has set OpenBLAS's limit is the only
                    # one that can, until it leaves a `limit` block. This one has no other effect.
                    with _no_libraries().limit():
                        for library in lowered:
                            library.restore(self._holders.values())

    def _forget_other_threads(self) -> None:
        self._lock, forking = threading.Lock(), threading.get_ident()
        self._holders = {key: thread for key, thread in self._holders.items() if thread == forking}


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
            with single_threaded_blas():  # The caller's limit may hold for its own thread only.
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
