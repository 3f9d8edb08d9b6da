"""Times calls on the device alone: from a CUDA graph, with nothing of theirs in the L2 cache."""

import contextlib
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..calls import seconds
from ..models import DEVICE

_REPLAYS = 15
_MOST_SETS = 64


def _cache_bytes() -> int:
    return torch.cuda.get_device_properties().L2_cache_size if DEVICE == "cuda" else 0


def sets_for(moved_bytes: float) -> int:
    """How many sets of inputs a graph goes through. Short calls need many to outweigh its launch."""
    return max(2, min(_MOST_SETS, round(8 * _cache_bytes() / moved_bytes)))


@contextlib.contextmanager
def never_waiting() -> Iterator[None]:
    """Raises where the host waits for the device. In a capture, that would spoil the process's later ones."""
    if DEVICE != "cuda":
        yield
        return
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def device_seconds(calls: list[Callable[[], Any]]) -> tuple[float, Any]:
    """The median for one call, and the last call's result. All have run before, on the current stream."""
    results: list[Any] = []  # Kept, so that no call writes to memory that the cache still holds.

    def run() -> None:
        results.extend(call() for call in calls)

    if DEVICE != "cuda":
        return seconds(run) / len(calls), results[-1]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run()
    # The memory may hold another contender's result.
    tree_map_only(torch.Tensor, lambda result: result.fill_(torch.nan), results[-1])
    # Reading it empties the cache and leaves no line to write back. Meanwhile the host launches the graph.
    filler = torch.ones(4 * _cache_bytes(), device=DEVICE)
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    for start, end in spans:
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3 / len(calls), results[-1]
