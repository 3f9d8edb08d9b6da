"""Prints one model's results on narrow weights as a Markdown table."""

from collections.abc import Iterator
from typing import Any

from ..cases import OURS
from ..models import DEVICE
from ..tables import heading, row
from .cases import BITS, PEERS, WHOLE, Entry, Trial
from .rounds import Result
from .waves import implied_bytes

_COLUMNS = (
    *("Workload", "Weights", "ms/token", "vs whole", "vs torchao", "Resident GB", "Implied GB"),
    *("Over implied", "Logit error", "Eager's error"),
)


def report(name: str, model: Any, trials: list[Trial], results: dict[Trial, Result]) -> Iterator[str]:
    times = {(trial.entry, trial.workload): result.wall_ms for trial, result in results.items()}
    workloads = list(dict.fromkeys(trial.workload for trial in trials))

    def place(trial: Trial) -> tuple[Any, ...]:
        entry = trial.entry
        kind = [WHOLE, *BITS].index(entry.kind)
        return workloads.index(trial.workload), kind, entry.is_torchao, entry.contender != OURS

    def against(trial: Trial, other: Entry) -> str:
        theirs = times.get((other, trial.workload))
        return f"{theirs / results[trial].wall_ms:.2f}x" if theirs and other != trial.entry else ""

    yield heading(f"narrow: {name}", *_COLUMNS)
    for trial in sorted(trials, key=place):
        if not (result := results.get(trial)):
            yield row(trial.workload, trial.entry, "failed")
            continue
        resident, implied = result.warm.resident_bytes, implied_bytes(model, trial.entry.kind)
        memory = f"{resident / 1e9:.2f}", f"{implied / 1e9:.2f}", f"{resident / implied - 1:+.1%}"
        yield row(
            trial.workload,
            trial.entry,
            f"{result.wall_ms:.3f}",
            against(trial, Entry(WHOLE)),
            against(trial, Entry(trial.entry.kind, PEERS["torchao"], True)),
            *(memory if DEVICE == "cuda" else ("", memory[1], "")),  # Only CUDA's allocator counts.
            f"{result.logit_error:.3f}" + " DISAGREES" * (not result.agrees),
            f"{result.rounding:.3f}",
        )
