"""The source of a model that was loaded from a file: it has no rows, and says so."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from negbin.errors import NegbinError
from negbin.fitting import Block
from negbin.formula import Spec
from negbin.matrix import Mask
from negbin.model.recipe import Recipe
from negbin.model.source import Source


def needs_rows(purpose: str = "this") -> NegbinError:
    """Return the error for anything that would read the fitted rows."""
    return NegbinError(
        f"{purpose} needs the fitted rows, and a saved model holds none; use the fit itself, or "
        "pass new rows to predict(), get_prediction(), simulate() or evaluate()"
    )


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    raise needs_rows()


def absent(**kept: object) -> Any:
    """Return a stand-in for sums over the rows, of which a file has only these attributes."""
    stand_in = _Absent()
    vars(stand_in).update(kept)
    return stand_in


class _Absent:
    __array__ = __getitem__ = __iter__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else needs_rows()


@dataclass(frozen=True)
class AbsentBlocks:
    """`Blocks` over which no pass can be made."""

    n_rows: int
    widths: dict[str, int]

    reduce = map = sample = _refuse

    def apply(self, function: Callable[[Block], Block]) -> AbsentBlocks:
        return self

    def collect(self, purpose: str) -> NoReturn:
        raise needs_rows(purpose)


@dataclass(frozen=True)
class SavedSource:
    """A `Source` that knows only what was learned from the rows.

    Its recipe is never built, since that would run the file's formula without restrictions.
    """

    specs: dict[str, Spec]
    groups: Mapping[str, Any]
    response: str | None
    recipe: Recipe | None
    blocks: AbsentBlocks
    specimen: Block
    has_weights: bool
    n_dropped: int
    n_weightless: int

    has_rows = False
    dropped = property(_refuse)
    fitted_rows = grouped_blocks = whole_sample = reduce_frames = labels_where = _refuse
    rebuilt = with_data = portable = refuse_changed_data = _refuse

    def in_memory(self, purpose: str) -> NoReturn:
        raise needs_rows(purpose)


@dataclass(frozen=True)
class Anonymous:
    """A source that names its rows only if their labels are the numbers of a default index."""

    source: Source

    def labels_where(self, chosen: Callable[[Block], Mask]) -> list[Any]:
        labels = self.source.labels_where(chosen)
        is_numbered = self.source.dropped.name is None and all(type(x) is int for x in labels)
        return labels if is_numbered else ["?"] * len(labels)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)
