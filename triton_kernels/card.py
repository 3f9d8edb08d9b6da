"""What the tile heuristics need to know about a GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    capability: int
    processors: int
    shared_memory: int
    """The most bytes that one program may use."""

    @property
    def has_tensor_cores(self) -> bool:
        """As far as Triton is concerned: it emits no tensor-core instructions below sm_80."""
        return self.capability >= 80

    def has_half_cores_for(self, dtype: torch.dtype) -> bool:
        return self.has_tensor_cores and dtype.itemsize == 2

    @property
    def is_hopper(self) -> bool:
        """Later cards take tensor descriptors too, but no other card's tiles have been measured."""
        return self.capability == 90


KNOWN_CARDS = {
    "T4": Card(75, 40, 64 * 1024),
    "A100": Card(80, 108, 163 * 1024),
    "L4": Card(89, 58, 99 * 1024),
    "H100": Card(90, 132, 227 * 1024),
}


@functools.cache
def card_of(device_index: int) -> Card:
    if device_index < 0:  # Triton's interpreter, on CPU tensors.
        return KNOWN_CARDS["H100"]
    properties: Any = torch.cuda.get_device_properties(device_index)
    capability = 10 * properties.major + properties.minor
    return Card(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)


def dot_precision(dtype: torch.dtype) -> str:
    """Triton multiplies float32 as TF32 unless told otherwise; PyTorch's setting decides."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def on_tensor_cores(precision: str, dtype: torch.dtype) -> str:
    """Three TF32 products of each number's halves come nearer to the exact sum than cuBLAS's float32 does."""
    return "tf32x3" if (precision, dtype) == ("ieee", torch.float32) else precision
