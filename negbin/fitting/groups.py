"""How the groups of rows travel with them, for absorbed effects and random intercepts."""

from itertools import count, takewhile

from negbin.fitting.rows import Block
from negbin.matrix import Indices

TYPICAL = -1
"""The code of a row that stands for no group in particular, as in a reference grid."""

NEW = -2
"""The code of a group that the fit has not seen."""


def group_key(position: int) -> str:
    """Return the name under which a factor's codes travel among a block's extras."""
    return f"group {position}"


def codes_of(block: Block) -> list[Indices]:
    """Return the codes of each grouping factor."""
    keys = takewhile(block.extras.__contains__, map(group_key, count()))
    return [block.extras[key] for key in keys]
