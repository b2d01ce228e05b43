"""From a family and rows of numbers to an estimate."""

from negbin.fitting.estimate import Estimate, estimate
from negbin.fitting.rows import Block, Blocks, MemoryBlocks
from negbin.fitting.solver import Stop

__all__ = ["Block", "Blocks", "Estimate", "MemoryBlocks", "Stop", "estimate"]
