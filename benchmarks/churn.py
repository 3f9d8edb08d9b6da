"""Many calls of random batch and length, to see whether compiling stops and memory levels off."""

import contextlib
import random
from contextlib import AbstractContextManager
from unittest import mock

import torch

from .calls import Contender, seconds
from .cases import Workload

_SETTLING = 10


def churn(contender: Contender, calls: int, is_tiny: bool, alone: AbstractContextManager) -> list[str]:
    """A table of running totals. Sizes are log-uniform: batch to 32, prompt to 1,024, tokens to 256."""
    from triton import knobs

    import fxinject

    builds: list[None] = []
    draw, slowest = random.Random(0), 0.0
    knobs.compilation.listener = lambda **details: builds.append(None)  # Also told of loads from disk.
    capture = torch.cuda.CUDAGraph.capture_begin
    lines = [
        "| Calls | Graphs compiled | Triton builds | CUDA graphs recorded | Slowest call since, s"
        " | Allocated GB | Reserved GB |",
        "|---" * 7 + "|",
    ]
    with (
        fxinject.record() as graphs,
        mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", autospec=True, side_effect=capture) as spy,
    ):
        recordings = 0
        for done in range(1, calls + 1):
            batch, prompt, tokens = (round(2 ** draw.uniform(0, 3 if is_tiny else top)) for top in (5, 10, 8))
            call = contender.call_for(Workload(batch, prompt, tokens, is_padded=draw.random() < 0.5))
            # The first calls mostly compile, and must not keep others off the GPU meanwhile.
            with alone if done > _SETTLING else contextlib.nullcontext():
                slowest = max(slowest, seconds(call))
            recordings += spy.call_count
            spy.reset_mock()  # It would keep every graph alive.
            if done in (_SETTLING, calls) or done % 25 == 0:
                memory = (
                    f"{torch.cuda.memory_allocated() / 1e9:.3f} | {torch.cuda.memory_reserved() / 1e9:.3f}"
                )
                lines.append(
                    f"| {done} | {len(graphs)} | {len(builds)} | {recordings} | {slowest:.2f} | {memory} |"
                )
                slowest = 0.0
    return lines
