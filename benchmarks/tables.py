"""Markdown tables, and the figures that sum them up."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .cases import OURS


def row(*cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(title: str, *columns: str) -> str:
    return f"\n## {title}\n\n{row(*columns)}\n" + "|---" * len(columns) + "|"


def speed_up(trial: Any, times: Mapping[Any, float]) -> float | None:
    """fxinject's, against the fastest peer. A trial is a tuple that ends with its contender."""
    peers = [time for other, time in times.items() if other[:-1] == trial[:-1] and other[-1] != OURS]
    return min(peers) / times[trial] if peers and trial[-1] == OURS and trial in times else None


def summary(trials: Iterable[Any], times: Mapping[Any, float]) -> Iterator[str]:
    trials = list(trials)
    yield ""
    if len(known := [each for trial in trials if (each := speed_up(trial, times))]) > 1:
        mean = statistics.geometric_mean(known)
        yield f"Geometric mean of {len(known)} speed-ups: {mean:.2f}x. The least is {min(known):.2f}x."
    if failed := sum(trial not in times for trial in trials):
        yield f"{failed} of {len(trials)} trials failed, and count in no comparison."
