"""Rows that stay in the partitions of a Dask DataFrame.

- `partitions` runs a function on each, and `shipping` sends that function to the workers;
- `learning` fixes centres and knots, and `frame` levels and names, with the formula layer;
- `blocks` gives the engine its passes.

Dask is imported only where a Dask DataFrame is already at hand.
"""
