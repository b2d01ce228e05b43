"""From a caller's `seed` to random numbers."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from negbin.errors import NegbinError, whole_number

Seed: TypeAlias = int | np.random.Generator | None


def generator(seed: Seed) -> np.random.Generator:
    """Return NumPy's generator for a seed, or refuse the seed."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise NegbinError(
            f"seed must be a whole number from 0 up, a NumPy Generator or None, not {seed!r}"
        ) from None


def read_seed(seed: Seed) -> int:
    """Settle on a number, so that a fit gives the same draws whenever it makes them."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(generator(seed).integers(2**63))
    return whole_number("seed", seed, 0)


def streams(seed: Seed) -> Callable[[int], np.random.Generator]:
    """Return independent generators by number, so that blocks can draw in any order."""
    entropy = generator(seed).integers(2**63, size=2).tolist()
    return lambda number: np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[number]))
