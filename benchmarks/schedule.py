"""The order of every benchmark: all workers compile at once, then each is timed alone on a quiet machine."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .cases import OURS
from .processes import Worker, replies
from .sharing import Tenant

_BEGAN = time.monotonic()


def note(*words: Any) -> None:
    print(f"[{time.monotonic() - _BEGAN:3.0f} s]", *words, file=sys.stderr, flush=True)


def start_method(model: Any) -> str:
    """A library that touches CUDA as it is imported would leave forked workers without it."""
    probe = Worker("forkserver")
    probe.ask(None, "take", "eager", model)
    ((_, works),) = replies([probe], 300)
    probe.stop()
    if not works:
        note("forked workers cannot use the GPU, so each will import for itself")
    return "forkserver" if works else "spawn"


class Machine(NamedTuple):
    start_method: str
    lock: str
    """The file whose lock gives a process the card to itself."""
    patience: float


class Crew:
    """Workers that share the machine, one for each key. They are stopped at the end of a `with` block."""

    def __init__(self, machine: Machine, kind: type[Tenant], keys: Iterable[Any]) -> None:
        self._machine, self._kind, self._keys = machine, kind, dict.fromkeys(keys)
        self.workers: dict[Any, Worker] = {}

    def __enter__(self) -> "Crew":
        for key in self._keys:
            worker = Worker(self._machine.start_method, f"{self._kind.__module__}:{self._kind.__name__}")
            worker.ask(None, "share_machine", self._machine.lock)
            self.workers[key] = worker
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self.workers.values():
            worker.stop()

    def replies(self) -> Iterator[tuple[Any, Any]]:
        """The answers to all that was asked under a tag, as they come."""
        return (each for each in replies(self.workers.values(), self._machine.patience) if each[0])

    def answer(self, key: Any, method: str, *arguments: Any) -> Any:
        """Waits for one worker, while the others rest. None after a failure."""
        self.workers[key].ask(method, method, *arguments)
        return dict(self.replies())[method]

    def profile(self, results: dict[Any, Any], options: Namespace) -> None:
        """Adds to each trial's result. Comes last, since a profiled process launches more slowly."""
        for trial in results:
            if options.profile == "all" or (options.profile == OURS == trial.contender):
                self.workers[trial.process].ask(trial, "profile", trial.workload)
        for trial, profile in self.replies():
            results[trial].profile = profile
            note(trial, f"{profile.gpu_ms:.3f} GPU ms" if profile else "has no profile")
            if profile and options.kernels and trial.contender == OURS:
                print(f"\n{trial}", *profile.description, sep="\n  ", flush=True)
