"""Prints a case's results as a Markdown table, with the figures that sum it up."""

from collections.abc import Iterator
from dataclasses import replace

from .cases import CASES, OURS, Trial
from .rounds import Result
from .tables import heading, row, speed_up, summary

_COLUMNS = (
    *("Model", "Workload", "Runs on", "ms/token", "vs fastest peer", "GPU ms/token", "Of read ceiling"),
    *("Launches/token", "Launches/layer", "Peak GB", "Logit error", "Eager's error"),
)


def _cells(result: Result, ratio: float | None, ceiling: float) -> Iterator[str]:
    profile, error = result.profile, result.check.logit_error
    yield f"{result.wall_ms:.3f}"
    yield f"{ratio:.2f}x" if ratio else ""
    yield f"{profile.gpu_ms:.3f}" if profile else ""
    yield f"{1e3 * result.bytes_per_token / ceiling / result.wall_ms:.1%}"
    yield from (f"{profile.launches:.0f}", f"{profile.layer_launches or ''}") if profile else ("", "")
    yield f"{result.check.peak_bytes / 1e9:.2f}"
    yield "" if error is None else f"{error:.3f}" + " DISAGREES" * (not result.agrees)
    yield f"{result.rounding:.3f}"


def report(case: str, trials: list[Trial], results: dict[Trial, Result], ceiling: float) -> Iterator[str]:
    times = {trial: result.wall_ms for trial, result in results.items()}
    yield heading(f"{case}: {CASES[case]}", *_COLUMNS)
    for trial in trials:
        cells = _cells(results[trial], speed_up(trial, times), ceiling) if trial in results else ["failed"]
        yield row(*trial, *cells)
    yield from summary(trials, times)
    for trial in trials:
        greedy = trial._replace(workload=replace(trial.workload, manner="greedy"))
        if trial != greedy and trial.contender == OURS and {trial, greedy} <= results.keys():
            extra = results[trial].wall_ms / results[greedy].wall_ms - 1
            yield f"{trial.model}, {trial.workload.manner}: {extra:+.1%} time against plain greedy search."
