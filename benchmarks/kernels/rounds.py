"""Builds all chosen kernels and their peers side by side, then prints each shape's row as it is timed."""

import os
from argparse import Namespace
from collections.abc import Iterator

import torch

from ..cases import OURS
from ..ceilings import Ceilings
from ..models import DEVICE
from ..schedule import Crew, Machine, note
from ..tables import heading, row, speed_up, summary
from .bench import KernelBench, Measurement
from .cases import CASES, Shape, shapes_of

_COLUMNS = (
    "Shape",
    "Peers, us",
    "fxinject, us",
    "vs fastest peer",
    "Of ceiling",
    "Error (padding)",
    "Eager's",
)
# Enough that each shape has its own on a GPU machine, where a peer's fault spoils the whole process.
_WORKERS = (os.cpu_count() or 1) * (3 if DEVICE == "cuda" else 1)


def _cells(found: Measurement, ratio: float | None, ceilings: Ceilings) -> Iterator[str]:
    ours = found.timings[OURS]
    yield ", ".join(
        f"{name} {each.seconds * 1e6:.1f}" + " DISAGREES" * (not each.agrees)
        for name, each in found.timings.items()
        if name != OURS
    )
    yield from (f"{ours.seconds * 1e6:.1f}", f"{ratio:.2f}x" if ratio else "")
    reading, multiplying = (
        found.bytes / ceilings.bytes_a_second,
        found.operations / ceilings.operations_a_second,
    )
    yield f"{max(reading, multiplying) / ours.seconds:.0%} {'read' if reading > multiplying else 'matmul'}"
    yield from (f"{ours.error}" + " DISAGREES" * (not ours.agrees), f"{found.eager_error}")


def run_kernels(cases: list[str], machine: Machine, ceilings: Ceilings, options: Namespace) -> bool:
    """Returns whether each of fxinject's kernels ran and agreed with eager."""
    shapes, dtype = {case: shapes_of(case, options.tiny) for case in cases}, getattr(torch, options.dtype)
    tasks = [(case, shape) for case in cases for shape in shapes[case]]
    workers = {task: number % _WORKERS for number, task in enumerate(tasks)}
    is_good = True
    with Crew(machine, KernelBench, workers.values()) as crew:
        for task, number in workers.items():
            crew.workers[number].ask(task, "build", *task, dtype, bool(options.against))
        built = {task for task, is_built in crew.replies() if is_built}
        note(f"built {len(built)} of {len(tasks)} shapes")
        for case in cases:
            print(heading(f"{case}: {CASES[case]}", *_COLUMNS), flush=True)
            times: dict[tuple[Shape, str], float] = {}
            for shape in shapes[case]:
                found = (case, shape) in built and crew.answer(
                    workers[case, shape], "measure", case, shape, dtype
                )
                is_good &= bool(found and found.timings[OURS].agrees)
                if found:
                    times |= {(shape, name): each.seconds for name, each in found.timings.items()}
                cells = _cells(found, speed_up((shape, OURS), times), ceilings) if found else ["failed"]
                print(row(shape, *cells), flush=True)
            print(*summary(((shape, OURS) for shape in shapes[case]), times), sep="\n", flush=True)
    return is_good
