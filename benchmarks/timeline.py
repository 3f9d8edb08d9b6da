"""What the GPU did during a call. Kernels overlap under dependent launch, so durations cannot be summed."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from .calls import seconds
from .models import DEVICE


class Event(NamedTuple):
    """A kernel or a copy. Times are in microseconds."""

    name: str
    idle: float
    """How long nothing ran before it."""
    busy: float
    """How long it ran after all earlier ones had ended. These add up to the time that anything ran."""


class Profile(NamedTuple):
    """Per token or per call, like wall time."""

    gpu_ms: float
    launches: float
    layer_launches: int
    description: list[str]


def trace(call: Callable[[], Any], alone: AbstractContextManager) -> list[Event]:
    """Holds `alone` only during the call, since starting and reading a profile take much longer."""
    kind = DEVICE.upper()
    with (
        torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile,
        alone,
    ):
        seconds(call)
    device = getattr(torch.autograd.DeviceType, kind)
    spans = sorted(
        (each.start_ns(), each.duration_ns(), each.name())
        for each in profile.profiler.kineto_results.events()  # type: ignore[union-attr]
        if each.device_type() == device and not each.is_user_annotation()
    )
    events, reached = [], spans[0][0]
    for start, duration, name in spans:
        end = max(start + duration, reached)
        events.append(Event(name[:70], max(0, start - reached) / 1e3, (end - max(start, reached)) / 1e3))
        reached = end
    return events


def _spans_from(marker: str, events: list[Event], every: int = 1) -> list[list[Event]]:
    """The runs from one `marker` to the next that have the most common length."""
    places = [place for place, event in enumerate(events) if event.name == marker][::every]
    runs = [events[first:stop] for first, stop in itertools.pairwise(places)]
    usual = statistics.mode(map(len, runs)) if runs else 0
    return [run for run in runs if len(run) == usual]


def launches_per_layer(events: list[Event], attentions: int) -> int:
    runs = _spans_from("fxinject_attention_step", events, attentions)
    return len(runs[0]) if runs else 0


def describe(events: list[Event], units: int, unit: str = "token") -> Iterator[str]:
    """Where the time goes: by kernel, by idle gap, and along the start and the end of the median step."""
    busy, idle, counts = Counter[str](), Counter[str](), Counter(event.name for event in events)
    for before, event in itertools.pairwise([events[0], *events]):
        busy[event.name] += event.busy  # type: ignore[assignment]
        idle[f"{before.name[:45]} -> {event.name[:45]}"] += event.idle  # type: ignore[assignment]
    yield f"busy, us/{unit}: {busy.total() / units:.1f}"
    for name, time in busy.most_common(10):
        yield f"{time / units:9.1f}  {counts[name] / units:6.1f} x {name}"
    yield f"idle between the first and the last kernel, us/{unit}: {idle.total() / units:.1f}"
    for gap, time in idle.most_common(5):
        yield f"{time / units:9.1f}  {gap}"
    step = list(zip(*_spans_from("fxinject_score", events), strict=True))
    if not step:
        return
    yield f"a step has {len(step)} launches; us idle before each, and busy:"
    for place, same in enumerate(step):
        if place < 24 or place >= len(step) - 8:
            names, idles, busies = zip(*same, strict=True)
            yield f"{place:5} {statistics.median(idles):7.1f} {statistics.median(busies):7.1f}  {names[0]}"
