"""Rows that stay in the partitions of a Dask DataFrame.

- `partitions` sends a function to the workers, and runs it on each;
- `learning` fixes centres and knots, and `frame` levels and names, with the formula layer;
- `blocks` gives the engine its passes.

Dask is imported only where a Dask DataFrame is already at hand.
"""
