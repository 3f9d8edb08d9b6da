"""Tensor parallelism around the graphs: the ranks' weights and caches, and their agreement on calls."""
