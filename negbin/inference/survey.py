"""The design of a survey: its strata, and the units that were sampled within them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from negbin.errors import DataError, listed
from negbin.fitting import Block, Blocks, informative_rows
from negbin.inference.clusters import Way, distinct_codes, extra_codes, paired_codes
from negbin.matrix import Floats, Indices
from negbin.model.options import CLUSTER_KEYS, STRATA_KEY
from negbin.model.source import SampledUnits


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """A sample of clusters, or of rows, drawn with replacement within strata (Binder, 1983).

    The fitted rows may be a domain. A sampled unit that has none of them has a score of zero.

    Attributes
    ----------
    names
        What to call the strata and the clusters, if there are any, by the key of their codes.
    strata, sizes
        The sorted codes of the fitted strata, and the number of units sampled in each.
    n_units
        How many units have fitted rows.
    """

    names: dict[str, str | None]
    strata: Indices
    sizes: Floats
    n_units: float
    rows: Blocks

    @classmethod
    def from_rows(cls, names: dict[str, str | None], rows: Blocks, sample: SampledUnits) -> Survey:
        """Count the units of each stratum, and refuse a stratum that has only one."""
        rows, has_clusters = rows.apply(informative_rows), CLUSTER_KEYS[0] in names
        groupings = [partial(codes, tuple(names)) for codes in (_stratum_codes, _unit_codes)]
        strata, units = distinct_codes(rows, groupings)
        is_fitted = np.isin(sample.strata, strata)
        positions = np.searchsorted(strata, sample.strata[is_fitted])
        sizes = np.bincount(positions, None if has_clusters else sample.sizes[is_fitted]).astype(
            float
        )
        _refuse_lone_units(names, [sample.labels.get(code) for code in strata[sizes < 2].tolist()])
        n_units = len(units) if has_clusters else rows.reduce(lambda b: float(b.frequencies.sum()))
        return cls(names, strata, sizes, n_units, rows)

    def __str__(self) -> str:
        def counted(count: float, noun: str, key: str) -> str:
            name = self.names.get(key)
            return f"{count:,.12g} {noun}" + (f" of {name}" if name else "")

        noun = "clusters" if CLUSTER_KEYS[0] in self.names else "rows"
        text = counted(self.n_units, noun, CLUSTER_KEYS[0])
        if STRATA_KEY in self.names:
            noun = "stratum" if len(self.strata) == 1 else "strata"
            text += f" in {counted(len(self.strata), noun, STRATA_KEY)}"
        sampled = self.sizes.sum()
        return text + (f", a domain of {sampled:,.12g} sampled" if sampled > self.n_units else "")

    @property
    def df(self) -> float:
        """The design's degrees of freedom; NaN if it has none."""
        return (
            float(self.n_units - len(self.strata)) if self.n_units > len(self.strata) else math.nan
        )

    @property
    def ways(self) -> list[Way]:
        """For n units in a stratum, n / (n - 1) times their squares about the stratum's mean."""
        keys, strata, sizes = tuple(self.names), self.strata, self.sizes
        stratum_codes = partial(_stratum_codes, keys)

        def by_stratum(squares: Floats, block: Block) -> Floats:
            return np.asarray(np.sqrt(squares)[np.searchsorted(strata, stratum_codes(block))])

        unit_codes = partial(_unit_codes, keys) if CLUSTER_KEYS[0] in keys else None
        return [
            Way(1.0, unit_codes, partial(by_stratum, sizes / (sizes - 1)), int(self.n_units)),
            Way(-1.0, stratum_codes, partial(by_stratum, 1 / (sizes - 1))),
        ]


def _stratum_codes(keys: tuple[str, ...], block: Block) -> Indices:
    return extra_codes(STRATA_KEY, block) if STRATA_KEY in keys else np.zeros(block.n_rows, np.intp)


def _unit_codes(keys: tuple[str, ...], block: Block) -> Indices:
    """A cluster's label need only tell it from the others of its stratum."""
    return paired_codes(keys, block) if len(keys) > 1 else extra_codes(keys[0], block)


def _refuse_lone_units(names: dict[str, str | None], lone: list[Any]) -> None:
    unit = "cluster" if CLUSTER_KEYS[0] in names else "row"
    if lone and STRATA_KEY not in names:
        raise DataError(
            f"cluster= puts every row in one {unit}, and a variance needs at least two; use "
            "another grouping, or cov_type='HC1'"
        )
    if lone:
        raise DataError(
            f"only one {unit} was sampled in {'strata' if lone[1:] else 'stratum'} "
            f"{listed([*map(repr, lone)])}, and a stratum's variance needs two; merge each with a "
            "similar stratum. To study part of a sample, pass all of it, with subset="
        )
