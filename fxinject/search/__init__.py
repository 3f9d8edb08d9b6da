"""Token choice on the device: what `generate` does between one step's logits and the next step's input."""

import torch

from .base import Search
from .beams import BeamSearch
from .rules import Kind, Rules, Unsupported, read_rules
from .sampling import GENERATOR_LOCK, Sampling

__all__ = [
    "GENERATOR_LOCK",
    "BeamSearch",
    "Kind",
    "Rules",
    "Search",
    "Unsupported",
    "make_search",
    "read_rules",
]


def make_search(kind: Kind, rows: int, capacity: int, vocabulary: int, device: torch.device | str) -> Search:
    """`rows` counts every beam, and `capacity` is the most tokens that a row can hold."""
    return (BeamSearch if kind.beams > 1 else Sampling)(kind, rows, capacity, vocabulary, device)
