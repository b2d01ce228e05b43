"""One pass over the partitions, as a graph for whichever scheduler Dask would use."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from negbin.errors import NegbinError
from negbin.matrix import slices_of
from negbin.partitioned.shipping import Task
from negbin.progress import Progress, count_pass

# Results are combined in a tree of this fan, so that no one machine holds them all.
_FAN = 16


class Reduction(NamedTuple):
    """The delayed result of each partition, and that of them all. None counts as no result."""

    leaves: Sequence[Any]
    root: Any

    @classmethod
    def of(
        cls,
        parts: Sequence[Any],
        function: Callable[[Any], Any],
        combine: Callable[[Any, Any], Any],
    ) -> Reduction:
        """Plan to combine `function` of each delayed part that has rows, in order."""
        from dask import delayed

        leaf = delayed(Task(partial(_attempt, function)), name=_key("pass"))
        branch = delayed(Task(partial(_merged, combine)), name=_key("sum"))
        leaves = level = [leaf(part, number) for number, part in enumerate(parts)]
        while len(level) > 1:
            level = [branch(*level[part]) for part in slices_of(len(level), _FAN)]
        return cls(leaves, level[0])

    def compute(self) -> Any:
        """Return the result, or raise the first error that a partition met."""
        result = self._run(lambda root: root.compute())
        if isinstance(result, NegbinError):
            raise result
        return result

    def persist(self) -> Any:
        """Return the result as a delayed value, which stays where it was computed."""
        return self._run(lambda root: root.persist())

    def _run(self, finish: Callable[[Any], Any]) -> Any:
        from dask.callbacks import Callback

        keys = {leaf.key for leaf in self.leaves}
        with (
            Progress("this pass, partitions", len(keys)) as progress,
            Callback(posttask=lambda key, *_: progress.advance(int(key in keys))),
        ):
            result = finish(self._followed_on_cluster(progress))
        count_pass()
        return result

    def _followed_on_cluster(self, progress: Progress) -> Any:
        """A cluster calls no callbacks, so each partition gets a small task that can be awaited."""
        import dask
        from dask.base import get_scheduler

        client = getattr(get_scheduler(collections=[self.root]), "__self__", None)
        if len(self.leaves) == 1 or not hasattr(client, "futures_of"):
            return self.root
        from distributed import as_completed, futures_of

        root, *marks = dask.persist(self.root, *map(dask.delayed(_done), self.leaves))
        for mark in as_completed(futures_of(marks), loop=client.loop):  # type: ignore[union-attr]
            if mark.status == "error":  # The root has failed with it, and will say why.
                break
            progress.advance()
        return root


def _done(result: object) -> None:
    return None


def _key(step: str) -> str:
    return f"negbin_{step}-{uuid.uuid4().hex}"


def _attempt(function: Callable[[Any], Any], part: Any, number: int) -> Any:
    """An error is a result, so that the first is raised whichever worker is the quickest."""
    if isinstance(part, NegbinError):
        return part
    try:
        return function(part) if part is not None and len(part) else None
    except NegbinError as error:
        return type(error)(f"{error} (in partition {number})")


def _merged(combine: Callable[[Any, Any], Any], *results: Any) -> Any:
    found = [result for result in results if result is not None]
    errors = [result for result in found if isinstance(result, NegbinError)]
    return errors[0] if errors else functools.reduce(combine, found) if found else None
