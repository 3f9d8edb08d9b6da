"""A step and a search with buffers of their own, recorded once and lent to one call after another."""

import logging
import threading
from typing import Any

import torch
from torch import Tensor

from ..cuda_graphs import record
from ..passes.stepping import CACHES, PLACE_WIDTH, Role
from ..report import first_line
from ..search import Kind, make_search
from ..torch_internals import autocast_disabled, profiler_range
from ..triton_kernels.chaining import chained_launches
from ..triton_kernels.fallback import kernels_only
from .program import Step
from .state import State

log = logging.getLogger(__name__)

_MOST_FAILURES = 3
_MOST_KEPT = 32
_MOST_ROWS_KEPT = 256
"""A recording's memory is mostly a few rows of scores for each sequence."""


class Recording:
    """Serves steps up to `capacity` tokens. It holds neither weights nor caches, so both can be freed."""

    def __init__(
        self, step: Step, state: State, kind: Kind, vocabulary: int, capacity: int, source_capacity: int
    ) -> None:
        def zeros(*shape: Any, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=state.device)

        self.capacity = capacity
        self.search = make_search(kind, state.batch, capacity + 1, vocabulary, state.device)
        self.logits: Tensor | None = None
        sizes: dict[Any, int] = {"batch": state.batch, "room": capacity + 1, "source": source_capacity}
        used = {place: state.items[place] for place in step.program.stepping.used}
        self.parts = {
            place: zeros(*(sizes.get(size, size) for size in item.shape), dtype=item.dtype)
            for place, item in used.items()
            if item.part.role is not Role.TOKENS
        }
        self.source_length = zeros()
        self.places = zeros(sum(item.part.role in CACHES for item in state.items) // 2, PLACE_WIDTH)
        self._own_inputs = [self.parts.get(place, self.search.tokens) for place in used]
        self._own_inputs += [self.search.newest, self.source_length, self.places]
        self._own_inputs += [] if self.search.origins is None else [self.search.origins]
        self._program, self._can_record = step.program, state.device.type == "cuda"
        self._can_record &= step.program.failed_recordings < _MOST_FAILURES
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pool_keeper: torch.cuda.CUDAGraph | None = None
        """Never replayed. It keeps the graphs' memory pool from one call to the next."""

    def load(self, parts: dict[int, Tensor], source_length: int) -> None:
        for place, buffer in self.parts.items():
            buffer[tuple(map(slice, parts[place].shape))] = parts[place]
        if source_length:
            self.source_length.fill_(source_length)

    def _work(self, inputs: list[Any]) -> None:
        with chained_launches(self._program.facts.has_stable_weights), autocast_disabled(), kernels_only():
            (logits,) = self._program.run(*inputs, *self._own_inputs)
            if self.logits is not None:
                self.logits.copy_(logits)
            self.search.choose(logits)

    def _record(self, inputs: list[Any]) -> None:
        team, device = self._program.team, self.places.device
        before = team and team.recorded_messages
        self._graph = record(lambda: self._work(inputs), device)
        # `destroy_process_group` would wait for ever for a graph that holds an NCCL call.
        if team and team.recorded_messages != before:
            team.at_end_of_call.callback(setattr, self, "_graph", None)
            self._pool_keeper = self._pool_keeper or record(self.source_length.zero_, device)

    def advance(self, inputs: list[Any]) -> None:
        """Queues one step. `inputs` must be those that the recording was lent for."""
        self.search.prepare()
        with profiler_range("fxinject::decode_step"):
            self._graph.replay() if self._graph else self._work(inputs)
        if self._can_record and not self._graph:
            try:
                self._record(inputs)
            except torch.OutOfMemoryError:  # It passes, so it does not count against the program.
                raise
            except RuntimeError as error:  # An operator waits for the device, or another thread did.
                self._can_record = False
                self._program.failed_recordings += 1
                log.warning("The decode step runs without a CUDA graph: %s", first_line(error))


class Recordings:
    """The idle ones, least recently used first."""

    def __init__(self) -> None:
        self._idle: list[tuple[Any, Recording]] = []
        self._lock = threading.Lock()

    def take(self, key: Any) -> Recording | None:
        with self._lock:
            for place in reversed(range(len(self._idle))):
                if self._idle[place][0] == key:
                    return self._idle.pop(place)[1]
        return None

    def give_back(self, key: Any, recording: Recording) -> None:
        with self._lock:
            self._idle.append((key, recording))
            rows = sum(len(each.search.tokens) for _, each in self._idle)
            while len(self._idle) > _MOST_KEPT or (rows > _MOST_ROWS_KEPT and len(self._idle) > 1):
                rows -= len(self._idle.pop(0)[1].search.tokens)
