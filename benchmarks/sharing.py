"""What lets many worker processes compile side by side on one card."""

import fcntl
import warnings
from typing import Any

import torch
import transformers as hf

from .cases import OURS
from .models import DEVICE


class _FileLock:
    """A lock among processes that a killed one cannot keep."""

    def __init__(self, path: str) -> None:
        self._file = open(path)  # noqa: SIM115 (lives as long as the process)

    def __enter__(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *error: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)


def prepare_process() -> None:
    if OURS not in torch.compiler.list_backends():  # A clone that was never installed has no entry point.
        from fxinject.backend import compile_graph

        torch._dynamo.register_backend(compile_graph, OURS)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")


class Tenant:
    """What a worker process holds. The parent calls its methods through `processes.Worker`."""

    def __init__(self) -> None:
        prepare_process()

    def take(self, name: str, model: Any) -> bool:
        self._name, self._model = name, model
        torch.zeros(1, device=DEVICE)
        return True

    def share_machine(self, lock: str) -> None:
        """Prepares to compile beside other workers."""
        from torch._inductor import config
        from torch._inductor.runtime.benchmarking import benchmarker

        config.compile_threads = 1  # The workers are the parallelism.
        config.autotune_num_choices_displayed, config.max_autotune_report_choices_stats = 0, False
        self._alone, time_kernel = _FileLock(lock), benchmarker.benchmark_gpu

        def time_kernel_alone(*args: Any, **kwargs: Any) -> Any:
            """Inductor picks kernels by timing them, which another process's tuning would distort."""
            with self._alone:
                return time_kernel(*args, **kwargs)

        benchmarker.benchmark_gpu = time_kernel_alone  # type: ignore[method-assign]
