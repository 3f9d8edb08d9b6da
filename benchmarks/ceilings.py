"""The most that the card delivers, as measured."""

from typing import NamedTuple

import torch

from .models import DEVICE


class Ceilings(NamedTuple):
    bytes_a_second: float
    operations_a_second: float


def measure_ceilings(dtype: torch.dtype) -> Ceilings:
    """From a sum over 4 GB and a product of two random matrices of 8,192 x 8,192. Stand-ins on a CPU."""
    if DEVICE != "cuda":
        return Ceilings(1e11, 1e12)
    from triton.testing import do_bench

    data = torch.randn(2**30, device=DEVICE)
    a, b = torch.randn(2, 8192, 8192, device=DEVICE, dtype=dtype)
    reading, multiplying = (do_bench(call, return_mode="median") for call in (data.sum, lambda: a @ b.T))
    return Ceilings(data.nbytes / reading * 1e3, 2 * len(a) ** 3 / multiplying * 1e3)
