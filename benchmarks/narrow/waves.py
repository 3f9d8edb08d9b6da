"""Which contenders compile at once: as many as the card's memory holds."""

import math
import os
from argparse import Namespace
from typing import Any

import torch

from ..cases import OURS, Workload
from ..models import DEVICE
from .cases import BITS, WHOLE, Entry, Trial, trials_of
from .weights import linears_of

_PROCESS_BYTES = 2e9
"""A CUDA context, and the cache and activations of Llama 8B at batch 16."""


def implied_bytes(model: Any, kind: str) -> float:
    return model.num_parameters() * BITS.get(kind, 8 * model.dtype.itemsize) / 8


def _needed_bytes(model: Any, trials: list[Trial]) -> float:
    entries = [entry for entry, _ in {trial.process for trial in trials}]
    sizes = [each.weight.numel() for each in linears_of(model)]
    own = sum(
        implied_bytes(model, each.kind) for each in entries if not each.is_torchao and each.kind != WHOLE
    )
    shared = sum(sum(sizes) * BITS[kind] / 8 for kind in {each.kind for each in entries if each.is_torchao})
    # In an eager prefill, torchao widens fp8 through two float32 copies.
    widening = 10 * max(sizes) * any(each.kind == "fp8" and each.contender != OURS for each in entries)
    return 1.02 * (own + shared) + widening + _PROCESS_BYTES * len(entries)


def next_wave(model: Any, waiting: list[Entry], base: Workload, options: Namespace) -> list[Trial]:
    """Where memory and cores are to spare, a contender's workloads compile side by side too."""
    free = torch.cuda.mem_get_info()[0] if DEVICE == "cuda" else math.inf
    free = min(free, options.memory * 1e9)

    def trials(entries: list[Entry], is_split: bool = False) -> list[Trial]:
        return [trial for entry in entries for trial in trials_of(entry, base, options, is_split)]

    chosen = waiting[:1]
    for entry in waiting[1:]:
        if _needed_bytes(model, trials([*chosen, entry])) <= free:
            chosen.append(entry)
    split = trials(chosen, is_split=True)
    has_cores = len({trial.process for trial in split}) < (os.cpu_count() or 1)
    return split if has_cores and _needed_bytes(model, split) <= free else trials(chosen)
