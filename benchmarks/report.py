"""Prints a case's results as a Markdown table, with the figures that sum it up."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

from .cases import CASES, OURS, Trial
from .schedule import Result

_COLUMNS = (
    *("Model", "Workload", "Runs on", "ms/token", "vs fastest peer", "GPU ms/token", "Of read ceiling"),
    *("Launches/token", "Launches/layer", "Peak GB", "Logit error", "Eager's error"),
)


def _speed_up(trial: Trial, results: dict[Trial, Result]) -> float | None:
    peers = [
        each.wall_ms for peer, each in results.items() if peer[:2] == trial[:2] and peer.contender != OURS
    ]
    return (
        min(peers) / results[trial].wall_ms
        if peers and trial.contender == OURS and trial in results
        else None
    )


def _cells(result: Result, speed_up: float | None, ceiling: float) -> Iterator[str]:
    profile, error = result.profile, result.check.logit_error
    yield f"{result.wall_ms:.3f}"
    yield f"{speed_up:.2f}x" if speed_up else ""
    yield f"{profile.gpu_ms:.3f}" if profile else ""
    yield f"{1e3 * result.bytes_per_token / ceiling / result.wall_ms:.1%}"
    yield from (f"{profile.launches:.0f}", f"{profile.layer_launches or ''}") if profile else ("", "")
    yield f"{result.check.peak_bytes / 1e9:.2f}"
    yield "" if error is None else f"{error:.3f}" + " DISAGREES" * (not result.agrees)
    yield f"{result.rounding:.3f}"


def report(case: str, trials: list[Trial], results: dict[Trial, Result], ceiling: float) -> Iterator[str]:
    yield f"\n## {case}: {CASES[case]}\n"
    yield f"| {' | '.join(_COLUMNS)} |\n" + "|---" * len(_COLUMNS) + "|"
    speed_ups = {trial: _speed_up(trial, results) for trial in trials}
    for trial in trials:
        cells = _cells(results[trial], speed_ups[trial], ceiling) if trial in results else ["failed"]
        yield f"| {' | '.join([*map(str, trial), *cells])} |"
    yield ""
    if len(known := [each for each in speed_ups.values() if each]) > 1:
        mean = statistics.geometric_mean(known)
        yield f"Geometric mean of {len(known)} speed-ups: {mean:.2f}x. The least is {min(known):.2f}x."
    if failed := sum(trial not in results for trial in trials):
        yield f"{failed} of {len(trials)} trials failed, and count in no comparison."
    for trial in trials:
        greedy = trial._replace(workload=replace(trial.workload, manner="greedy"))
        if trial != greedy and trial.contender == OURS and {trial, greedy} <= results.keys():
            extra = results[trial].wall_ms / results[greedy].wall_ms - 1
            yield f"{trial.model}, {trial.workload.manner}: {extra:+.1%} time against plain greedy search."
