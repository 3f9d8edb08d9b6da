"""What the passes fused, and what they left and why."""

import contextlib
import contextvars
import dataclasses
from collections import Counter
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True)
class Miss:
    """A near match that was left as it was."""

    rule: str
    reason: str
    source: str = ""
    """The model's file and line, where known."""

    def __str__(self) -> str:
        return f"{self.rule}: {self.reason}" + (f" ({self.source})" if self.source else "")


@dataclasses.dataclass
class Report:
    fused: Counter[str] = dataclasses.field(default_factory=Counter)
    """Matches by rule, and "cache" for cache appends. A layer's "experts" also count as one "mlp"."""
    missed: list[Miss] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {rule}" for rule, count in sorted(self.fused.items()))
        misses = (f"\n  left {count} x {miss}" for miss, count in Counter(self.missed).items())
        return f"fused {counts or 'nothing'}" + "".join(misses)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def combined(reports: list[Report]) -> Report:
    fused: Counter[str] = sum((report.fused for report in reports), Counter())
    return Report(fused, [miss for report in reports for miss in report.missed])


_RECORDINGS: contextvars.ContextVar[tuple[list[Report], ...]] = contextvars.ContextVar(
    "recordings", default=()
)


@contextlib.contextmanager
def record() -> Iterator[list[Report]]:
    """Collects a report for each graph that this thread compiles inside the block."""
    reports: list[Report] = []
    token = _RECORDINGS.set((*_RECORDINGS.get(), reports))
    try:
        yield reports
    finally:
        _RECORDINGS.reset(token)


def publish(report: Report) -> None:
    for reports in _RECORDINGS.get():
        reports.append(report)
