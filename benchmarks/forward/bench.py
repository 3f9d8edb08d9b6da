"""What a worker process does with plain calls of one model under one contender."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from .. import timeline
from ..accuracy import Error, error_of
from ..calls import seconds
from ..models import DEVICE
from ..sharing import Tenant
from .calls import Batch, batches_of, calls_for, checked, outputs_of, runner_for
from .cases import Forward

# CUDA graphs are recorded on a later call than the first.
_WARM_PASSES = 5


class Warmth(NamedTuple):
    first_pass_s: float
    second_pass_s: float
    graphs: int
    """How many Dynamo handed to the backend."""
    peak_bytes: int
    """The most that the warm-up added to what was allocated before it."""
    reserved_bytes: int


class ForwardBench(Tenant):
    def __init__(self) -> None:
        super().__init__()
        torch.set_grad_enabled(False)
        self._runners: dict[str, Any] = {}
        self._batches: dict[Forward, list[Batch]] = {}
        self._calls: dict[Forward, list[Callable[[], Any]]] = {}

    def _pass(self, workload: Forward) -> None:
        for call in self._calls[workload]:
            call()

    def warm(self, workload: Forward) -> Warmth:
        batches = self._batches[workload] = batches_of(self._model, workload)
        if workload.manner not in self._runners:
            self._runners[workload.manner] = runner_for(self._name, self._model, workload.manner)
        self._calls[workload] = calls_for(self._runners[workload.manner], workload, batches)
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        before, one_pass = torch.cuda.memory_allocated(), partial(self._pass, workload)
        counters["stats"].clear()
        first = seconds(one_pass)
        torch.cuda.empty_cache()
        # A long call would distort the others' tuning. A stream has short ones, and would keep them waiting.
        with self._alone if workload.batches == 1 else contextlib.nullcontext():
            second, *_ = [seconds(one_pass) for _ in range(_WARM_PASSES - 1)]
        peak, reserved = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        return Warmth(first, second, counters["stats"]["unique_graphs"], peak, reserved)

    def turn(self, workload: Forward, number: int, turns: int, duration: float) -> list[float]:
        """Seconds for each call. The turns divide a stream among them, and repeat a single batch."""
        calls = self._calls[workload]
        if len(calls) > 1:
            return [seconds(call) for call in calls[number::turns]]
        end = time.perf_counter() + duration
        times = [seconds(calls[0])]
        while time.perf_counter() < end:
            times.append(seconds(calls[0]))
        return times

    def check(self, workload: Forward, expected: list[list[Tensor]]) -> Error:
        """Comes after the timing, so that it sees what the timed calls computed."""
        calls, batches = self._calls[workload], self._batches[workload]
        # Lazily, since under CUDA graphs a call overwrites the results of the one before.
        outputs = (each for n in checked(workload) for each in outputs_of(calls[n](), workload, batches[n]))
        error = error_of(outputs, (each for batch in expected for each in batch))
        torch.cuda.empty_cache()
        return error

    def profile(self, workload: Forward) -> timeline.Profile:
        events = timeline.trace(partial(self._pass, workload), self._alone)
        torch.cuda.empty_cache()
        busy, calls = sum(event.busy for event in events), workload.batches
        return timeline.Profile(
            busy / 1e3 / calls, len(events) / calls, 0, [*timeline.describe(events, calls, "call")]
        )
