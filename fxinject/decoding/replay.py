"""CUDA graphs."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator

import torch

from ..garbage import no_collection

_CAPTURING = threading.Lock()


class _Lane:
    """What the graphs that replay on one stream share. They never overlap, so one pool serves them all."""

    def __init__(self, device: torch.device) -> None:
        self.capture_stream = torch.cuda.Stream(device)
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


@functools.cache
def _lane(stream: torch.cuda.Stream) -> _Lane:
    return _Lane(stream.device)


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture locks the generator that it begins with, which would fail other threads that sample."""
    generator = torch.cuda.default_generators[device.index]
    own, spare = generator.graphsafe_get_state(), generator.clone_state()
    generator.graphsafe_set_state(spare)
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


def record(work: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """A graph of `work` for the current stream. It must have run before, and keep no new tensor."""
    # `torch.cuda.graph` would wait for the device and empty the allocator's cache first.
    lane, graph = _lane(torch.cuda.current_stream(device)), torch.cuda.CUDAGraph()
    # A collection might destroy another graph, which CUDA forbids during a capture.
    with _CAPTURING, no_collection(), torch.cuda.stream(lane.capture_stream):
        sibling = next(iter(lane.graphs), None)
        with _spare_generator(device):
            graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        lane.graphs.add(graph)
    return graph
