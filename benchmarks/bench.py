"""What a worker process does with `generate()` of one model and one contender."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from . import timeline
from .calls import Contender, seconds
from .cases import Workload
from .churn import churn
from .models import DEVICE, resident_bytes
from .sharing import Tenant
from .timeline import Profile


class Check(NamedTuple):
    first_call_s: float
    peak_bytes: int
    logit_error: float | None
    """None for a pipeline, which returns no logits."""


class Bench(Tenant):
    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Workload, list[Callable[[], Any]]] = {}

    @functools.cached_property
    def _contender(self) -> Contender:
        return Contender(self._name, self._model)

    def start_up(self, workload: Workload) -> list[float]:
        """Seconds from `torch.compile` to the end of the first call, and for the second call."""
        calls = []

        def first() -> None:
            calls.append(Contender(self._name, self._model).call_for(workload))
            calls[0]()

        return [seconds(first), seconds(calls[0])]

    def warm(self, workload: Workload) -> Check:
        budgets = [workload.tokens, workload.discount] if workload.discount else [workload.tokens]
        calls = self._calls[workload] = [
            self._contender.call_for(replace(workload, tokens=n)) for n in budgets
        ]
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        first_call = seconds(calls[0])
        # The weights belong to the parent process, so this one's allocator does not count them.
        peak = resident_bytes(self._model) + torch.cuda.max_memory_allocated()
        error = None if workload.manner == "pipeline" else self._contender.logit_error(workload)
        torch.cuda.empty_cache()
        for call in calls:
            seconds(call)
        return Check(first_call, peak, error)

    def time(self, workload: Workload, repeats: int) -> float:
        """Wall milliseconds a token."""
        whole, *rest = (
            statistics.median(seconds(each) for _ in range(repeats)) for each in self._calls[workload]
        )
        return 1e3 * (whole - sum(rest)) / (workload.tokens - workload.discount)

    def profile(self, workload: Workload) -> Profile:
        whole, *rest = (timeline.trace(call, self._alone) for call in self._calls[workload])
        discounted, tokens = rest[0] if rest else [], workload.tokens - workload.discount
        busy = sum(event.busy for event in whole) - sum(event.busy for event in discounted)
        return Profile(
            busy / 1e3 / tokens,
            (len(whole) - len(discounted)) / tokens,
            timeline.launches_per_layer(whole, 1 + self._model.config.is_encoder_decoder),
            list(timeline.describe(whole[len(discounted) :], tokens)),
        )

    def churn(self, calls: int, is_tiny: bool) -> list[str]:
        return churn(self._contender, calls, is_tiny, self._alone)
