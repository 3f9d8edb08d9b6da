"""Prints a forward case's results."""

from collections.abc import Iterator

from ..tables import heading, row, speed_up, summary
from .cases import CASES, Trial
from .rounds import Result

_COLUMNS = (
    *("Model", "Workload", "Runs on", "ms/call", "vs fastest peer", "GPU ms/call", "Launches"),
    *("First pass, s", "Second, s", "Graphs", "Peak GB", "Peak KB/token", "Reserved GB", "Error (padding)"),
)


def _cells(trial: Trial, result: Result, ratio: float | None) -> Iterator[str]:
    profile, warmth, tokens = result.profile, result.warmth, trial.workload.batch * trial.workload.length
    yield f"{result.wall_ms:.3f}"
    yield f"{ratio:.2f}x" if ratio else ""
    yield from (f"{profile.gpu_ms:.3f}", f"{profile.launches:.0f}") if profile else ("", "")
    yield from (f"{warmth.first_pass_s:.1f}", f"{warmth.second_pass_s:.2f}", f"{warmth.graphs}")
    yield f"{warmth.peak_bytes / 1e9:.2f}" if warmth.peak_bytes else ""
    yield f"{warmth.peak_bytes / 1e3 / tokens:.1f}" if warmth.peak_bytes and tokens else ""
    yield f"{warmth.reserved_bytes / 1e9:.2f}" if warmth.reserved_bytes else ""
    yield f"{result.error}" + " DISAGREES" * (not result.agrees)


def report(case: str, trials: list[Trial], results: dict[Trial, Result]) -> Iterator[str]:
    times = {trial: result.wall_ms for trial, result in results.items()}
    yield heading(f"{case}: {CASES[case]}", *_COLUMNS)
    for trial in trials:
        yield row(
            *trial, *_cells(trial, results[trial], speed_up(trial, times)) if trial in results else ["failed"]
        )
    yield from summary(trials, times)
