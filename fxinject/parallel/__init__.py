"""Tensor parallelism around the graphs: the ranks' parts of weights and caches, and their agreement on calls."""
