"""What a worker process does with its share of the kernels' shapes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import fxinject
from fxinject.report import first_line

from ..accuracy import Error, error_of, in_float32
from ..cases import OURS
from ..models import DEVICE
from ..schedule import note
from ..sharing import Tenant
from . import attention, layers
from .cases import Shape
from .problem import Problem
from .timing import device_seconds, never_waiting, sets_for

_PROBLEMS: dict[str, Callable[[Any, torch.dtype], Problem]] = {
    "attention": attention.attention,
    "step": attention.step,
    "linear": layers.linear,
    "norm": layers.norm,
    "rotary": layers.rotary,
    "mixture": layers.mixture,
}


class Timing(NamedTuple):
    seconds: float
    error: Error
    agrees: bool


class Measurement(NamedTuple):
    timings: dict[str, Timing]
    eager_error: Error
    bytes: float
    operations: float


@contextmanager
def _unless_refused(problem: Problem, shape: Shape, name: str) -> Iterator[None]:
    """Not every peer takes every shape. One that fails is dropped, with its reason."""
    try:
        with warnings.catch_warnings():
            if name != OURS:
                warnings.simplefilter("ignore")  # SDPA explains itself for each backend that is switched off.
            yield
    except Exception as error:
        if name == OURS:
            raise
        note(f"{shape}: no {name}: {first_line(error)[:100]}")
        del problem.routes[name]


class KernelBench(Tenant):
    def __init__(self) -> None:
        super().__init__()
        torch.set_grad_enabled(False)
        torch._dynamo.config.recompile_limit = 256  # Shapes and contenders share their functions' code.
        warnings.filterwarnings("error", "fxinject: a kernel")  # Or a reference would be timed in its place.
        warnings.filterwarnings("ignore", "fxinject fused nothing")  # A lone product counts as nothing.
        if DEVICE == "cuda":  # The default stream cannot be captured.
            torch.cuda.set_stream(torch.cuda.Stream())
        self._problems: dict[tuple[str, Shape], Problem] = {}

    def build(self, case: str, shape: Shape, dtype: torch.dtype, has_peers: bool) -> bool:
        problem = self._problems[case, shape] = _PROBLEMS[case](shape, dtype)
        if not has_peers:
            problem.routes = {OURS: problem.routes[OURS]}
        self._build(problem, shape)
        torch.cuda.empty_cache()
        return True

    def _build(self, problem: Problem, shape: Shape) -> None:
        inputs = problem.inputs()
        for name, route in list(problem.routes.items()):
            with _unless_refused(problem, shape, name), fxinject.record() as reports:
                call = route(*inputs)
                call()
                if unfused := [report for report in reports if report.missed and not report.fused]:
                    raise RuntimeError(f"{shape}: {unfused[0]}")
                if name != OURS:
                    with never_waiting():
                        call()

    def measure(self, case: str, shape: Shape, dtype: torch.dtype) -> Measurement:
        try:
            return self._measure(self._problems[case, shape], shape, dtype)
        finally:
            torch.cuda.empty_cache()

    def _measure(self, problem: Problem, shape: Shape, dtype: torch.dtype) -> Measurement:
        sets = [problem.inputs() for _ in range(sets_for(problem.bytes))]
        with in_float32():
            expected = [each.values for each in problem.outputs(problem.function(*sets[-1]), *sets[-1])]
        eager, timings = error_of(problem.outputs(problem.function(*sets[-1]), *sets[-1]), expected), {}
        for name, route in list(problem.routes.items()):
            with _unless_refused(problem, shape, name):
                calls = [route(*inputs) for inputs in sets]
                for call in calls:
                    call()
                time, result = device_seconds(calls)
                error = error_of(problem.outputs(result, *sets[-1]), expected)
                timings[name] = Timing(
                    time, error, error.is_within(eager, dtype, counts_padding=name == OURS)
                )
        return Measurement(timings, eager, problem.bytes, problem.operations)
