"""What a worker process does with one model and one contender."""

import fcntl
import statistics
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers as hf

from . import timeline
from .calls import Contender, seconds
from .cases import Workload
from .churn import churn
from .models import DEVICE, resident_bytes


class Check(NamedTuple):
    first_call_s: float
    peak_bytes: int
    logit_error: float | None
    """None for a pipeline, which returns no logits."""


class Profile(NamedTuple):
    """Per token, like wall time."""

    gpu_ms: float
    launches: float
    layer_launches: int
    description: list[str]


class _FileLock:
    """A lock among processes that a killed one cannot keep."""

    def __init__(self, path: str) -> None:
        self._file = open(path)  # noqa: SIM115 (lives as long as the process)

    def __enter__(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *error: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)


def be_quiet() -> None:
    hf.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", ".*Profiler clears events")


class Bench:
    """The parent calls these methods through `processes.Worker`."""

    def __init__(self) -> None:
        be_quiet()
        self._calls: dict[Workload, list[Callable[[], Any]]] = {}

    def take(self, name: str, model: Any) -> bool:
        self._name, self._model = name, model
        torch.zeros(1, device=DEVICE)
        return True

    def start_up(self, workload: Workload) -> list[float]:
        """Seconds from `torch.compile` to the end of the first call, and for the second call."""
        calls = []

        def first() -> None:
            calls.append(Contender(self._name, self._model).call_for(workload))
            calls[0]()

        return [seconds(first), seconds(calls[0])]

    def share_machine(self, lock: str) -> None:
        """Prepares to compile beside other workers."""
        from torch._inductor import config
        from torch._inductor.runtime.benchmarking import benchmarker

        config.compile_threads = 1  # The workers are the parallelism.
        self._alone, time_kernel = _FileLock(lock), benchmarker.benchmark_gpu

        def time_kernel_alone(*args: Any, **kwargs: Any) -> Any:
            """Inductor picks kernels by timing them, which another process's tuning would distort."""
            with self._alone:
                return time_kernel(*args, **kwargs)

        benchmarker.benchmark_gpu = time_kernel_alone  # type: ignore[method-assign]
        self._contender = Contender(self._name, self._model)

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
