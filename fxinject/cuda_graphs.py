"""CUDA graphs."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from .garbage import no_collection
from .lowering import runs_on_cuda
from .search import GENERATOR_LOCK
from .torch_internals import current_gpu, current_raw_stream, leave_pool

_CAPTURING = threading.Lock()
_FAILED: list[torch.cuda.CUDAGraph] = []


class _Lane:
    """What the graphs that replay on one stream share. They never overlap, so one pool serves them all."""

    def __init__(self, device: torch.device) -> None:
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._device = device

    def pool_and_stream(self, sibling: torch.cuda.CUDAGraph | None) -> tuple[Any, torch.cuda.Stream]:
        """cuBLAS keeps a stream's workspace in its first capture's pool, so a new pool gets a new stream."""
        if sibling:
            return sibling.pool(), self._stream
        # PyTorch hands out the same few streams again and again, but those of high priority hardly ever.
        self._stream: torch.cuda.Stream = torch.cuda.Stream(self._device, priority=-1)
        return torch.cuda.graph_pool_handle(), self._stream


@functools.cache
def _lane(stream: torch.cuda.Stream) -> _Lane:
    return _Lane(stream.device)


def can_record(inputs: Sequence[Any]) -> bool:
    """Other allocators keep no account of their memory."""
    return runs_on_cuda(inputs) and torch.cuda.get_allocator_backend() == "native"


def current_lane(device: torch.device) -> Hashable | None:
    """Tells the streams apart. None if nothing may be replayed now, as within the caller's own capture."""
    if device.index != current_gpu() or torch.cuda.is_current_stream_capturing():
        return None
    return current_raw_stream(device.index)


def ever_allocated(device: torch.device) -> tuple[int, int]:
    """Tensors, and bytes."""
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    return counts["allocation"]["all"]["allocated"], counts["allocated_bytes"]["all"]["allocated"]


def bytes_reserved(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture locks the generator that it begins with, which would fail other threads that sample."""
    generator = torch.cuda.default_generators[device.index]
    with GENERATOR_LOCK:
        own = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            yield
        finally:
            generator.graphsafe_set_state(own)


def record(work: Callable[[], object], device: torch.device) -> torch.cuda.CUDAGraph:
    """A graph of `work` for the current stream. It must have run before, and keep no new tensor."""
    # `torch.cuda.graph` would wait for the device and empty the allocator's cache first.
    lane, graph = _lane(torch.cuda.current_stream(device)), torch.cuda.CUDAGraph()
    # A collection might destroy another graph, which CUDA forbids during a capture.
    with _CAPTURING, no_collection(), contextlib.ExitStack() as stack:
        sibling = next(iter(lane.graphs), None)  # Held until the end, since it keeps the pool.
        pool, stream = lane.pool_and_stream(sibling)
        stack.enter_context(torch.cuda.stream(stream))
        with _spare_generator(device):
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                # PyTorch's allocator of pinned memory stays bound to this pool, and refers to this graph.
                leave_pool(device, pool)
                lane.graphs.clear()
                _FAILED.append(graph)
                raise
        lane.graphs.add(graph)
    return graph
