"""A progress bar that only long work ever shows."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from time import monotonic
from typing import Any, Self, TypeVar

_Item = TypeVar("_Item")

# Seconds of work before a bar appears; a shorter wait needs no reassurance.
PATIENCE = 2.0


class Progress:
    """Counts the steps of some work, and draws a bar once it has run for a while.

    The bar is drawn in a terminal or a notebook, never in a log, and is erased at the end.

    Parameters
    ----------
    description : str
        What is being done.
    total : int, optional
        The number of steps, where it is known.

    Examples
    --------
    >>> with Progress("bootstrap", total=999) as progress:
    ...     progress.advance(500)
    >>> progress.done
    500
    """

    def __init__(self, description: str, total: int | None = None) -> None:
        self.description = description
        self.total = total
        self.done = 0
        self._due = monotonic() + PATIENCE
        self._bar: Any = None

    def advance(self, steps: int = 1) -> None:
        """Record that more steps are done."""
        self.done += steps
        if self._bar is not None:
            self._bar.update(steps)
        elif self.done != self.total and monotonic() >= self._due and _watched():
            # Without ipywidgets, tqdm.auto warns in a notebook before it settles for text.
            tqdm = import_module("tqdm.auto" if find_spec("ipywidgets") else "tqdm").tqdm
            self._bar = tqdm(
                desc=self.description, total=self.total, initial=self.done, leave=False
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


def tracked(items: Collection[_Item], description: str) -> Iterator[_Item]:
    """Yield the items, each as one step of a `Progress`.

    Examples
    --------
    >>> list(tracked("abc", "profiles"))
    ['a', 'b', 'c']
    """
    with Progress(description, len(items)) as progress:
        for item in items:
            yield item
            progress.advance()


def _watched() -> bool:
    """Whether a person is likely to see the output: in a terminal or a notebook."""
    try:
        return sys.stderr.isatty() or "ipykernel" in sys.modules
    except (AttributeError, ValueError):  # There is no stream, or it is a logger's, or closed.
        return False


@dataclass
class _Passes:
    """The passes of some work. Work on a single block counts none, and needs no bar."""

    description: str
    progress: Progress | None = None


_passes: ContextVar[_Passes | None] = ContextVar("passes", default=None)


@contextmanager
def counting_passes(description: str) -> Iterator[None]:
    """Count the passes that are made meanwhile, and show the count if they take long."""
    token = _passes.set(passes := _Passes(description))
    try:
        yield
    finally:
        _passes.reset(token)
        if passes.progress:
            passes.progress.__exit__()


def count_pass() -> None:
    """Record a pass over several blocks."""
    if passes := _passes.get():
        passes.progress = passes.progress or Progress(f"{passes.description}, passes")
        passes.progress.advance()
