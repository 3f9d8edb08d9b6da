"""The first `generate()` of a fresh process, in which each contender has its default compile workers."""

from pathlib import Path
from typing import Any

from .cases import LARGE, OURS, Workload
from .processes import Worker, replies

_PEER, _COLD, _WARM = "inductor-tuned, empty caches", f"{OURS}, empty caches", f"{OURS}, second process"


class Startup:
    """Starts its processes at once, so that their imports, which are not timed, cost no waiting."""

    def __init__(self, folder: Path, has_peer: bool) -> None:
        self.workers = {}
        for label in (_COLD, _WARM, _PEER) if has_peer else (_COLD, _WARM):
            caches = folder / label.partition(",")[0]
            self.workers[label] = Worker(
                "spawn", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton"
            )

    def measure(self, model: Any, workload: Workload, overlaps: bool, patience: float) -> bool:
        """With `overlaps`, the peer compiles while fxinject's two processes follow one another."""
        for label, worker in self.workers.items():
            worker.ask(label, "take", label.partition(",")[0], model)
        list(replies(self.workers.values(), patience))
        waiting, times = list(self.workers), {}

        def begin(label: str) -> None:
            if label in waiting:
                waiting.remove(label)
                self.workers[label].ask(label, "start_up", workload)

        begin(_COLD)
        if overlaps:
            begin(_PEER)
        for label, reply in replies(self.workers.values(), patience):
            print(f"startup: {LARGE}, {label}: {reply and [round(each, 1) for each in reply]} s", flush=True)
            times[label] = reply
            self.workers[label].stop(patience=10 * (label == _COLD))  # It may write caches as it exits.
            if label != _PEER and waiting:
                begin(waiting[0])

        print(f"\n## startup: {LARGE}, {workload}{', side by side' * overlaps}\n")
        print("| Runs on | First call, s | Of the peer's | Second call, s |\n|---|---|---|---|")
        for label in self.workers:
            own, peer = times[label], times.get(_PEER)
            share = f"{own[0] / peer[0]:.2f}" if own and peer else ""
            print(f"| {label} | {own[0]:.1f} | {share} | {own[1]:.2f} |" if own else f"| {label} | failed |")
        return all(times.values())
