"""Launch plans: what a call allocates and launches, worked out once per set of shapes and strides.

A decode step is bound by the host. Choosing tiles and going through Triton's argument binder on
every call would cost several times what the launch itself does.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver

from ..torch_internals import current_gpu, empty_strided_on_cpu, empty_strided_on_current_gpu, layout_check
from .access import ABSENT
from .card import card_of


class View(NamedTuple):
    """A kernel argument that arrives as `(pointer, stride, stride, ...)`; see `access.py`."""

    slot: int
    strides: tuple[Any, ...]


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor while a plan is made."""

    position: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def view(self, *shape: int) -> View:
        """The tensor as a kernel argument, which the kernel will index as if it had `shape`."""
        if self.shape != shape:
            raise ValueError(f"expected a tensor of shape {shape}, got {self.shape}")
        # An axis of size 1 has an arbitrary stride, which would only multiply kernel variants.
        strides = zip(shape, self.strides, strict=True)
        return View(self.position, tuple(stride if size != 1 else 0 for size, stride in strides))

    def broadcast(self, *shape: int) -> View:
        """As `view`, but axes that repeat have no stride, so that the kernel loads them once."""
        missing = len(shape) - len(self.shape)
        if missing < 0 or any(
            own not in (1, size) for own, size in zip(self.shape, shape[missing:], strict=True)
        ):
            raise ValueError(f"expected a tensor that broadcasts to {shape}, got {self.shape}")
        strides = (0,) * missing + self.view(*self.shape).strides
        return View(self.position, tuple(stride or ABSENT for stride in strides))


@functools.cache
def _binder(source: str) -> Callable[[Sequence[Any], Sequence[Any]], tuple[Any, ...]]:
    return eval(f"lambda pointers, constants: {source}")


class Launch:
    def __init__(self, kernel: Any, programs: int, arguments: dict[str, Any], options: dict[str, int]):
        self.kernel, self.programs, self.options = kernel, programs, options
        self._constants: list[Any] = []
        self._binder = _binder(f"({', '.join(self._source(arguments[name]) for name in kernel.arg_names)})")
        self._launcher: Callable[..., None] | None = None

    def _source(self, argument: Any) -> str:
        """An expression for an argument. A list becomes a tuple, in which None is a missing view."""
        if isinstance(argument, View):
            return f"(pointers[{argument.slot}], {''.join(f'{self._source(each)}, ' for each in argument.strides)})"
        if isinstance(argument, list):
            return f"({''.join(f'{self._source(each or (ABSENT,))}, ' for each in argument)})"
        self._constants.append(argument)
        return f"constants[{len(self._constants) - 1}]"

    def bind(self, pointers: Sequence[Any]) -> tuple[Any, ...]:
        """The kernel's arguments, given a tensor or an address for each slot."""
        return self._binder(pointers, self._constants)

    def run(self, tensors: list[Tensor], addresses: list[int], stream: int) -> None:
        if self._launcher:
            self._launcher(
                self.programs, 1, 1, stream, *self._handles, *self._binder(addresses, self._constants)
            )
        elif compiled := self.kernel[(self.programs,)](*self.bind(tensors), **self.options):
            self._handles = (compiled.function, compiled.packed_metadata, None, None, None)
            self._launcher = compiled.run


class Plan:
    """Planners fill one in through `empty` and `launch`, and set `results`."""

    def __init__(self, device: int, inputs: int) -> None:
        self.device, self.card = device, card_of(device)
        self.buffers: list[Slot] = []
        self.launches: list[Launch] = []
        self.results: list[Slot] = []
        self._inputs = inputs

    def empty(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Slot:
        """A new tensor, whose axes lie in memory in `order`, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], step = step, step * max(shape[axis], 1)
        self.buffers.append(Slot(self._inputs + len(self.buffers), tuple(shape), tuple(strides), dtype))
        return self.buffers[-1]

    def launch(self, kernel: Any, programs: int, warps: int, stages: int = 1, **arguments: Any) -> None:
        """Adds a launch. Grids have one axis, since only the first may exceed 65,535 programs."""
        if programs:
            options = {"num_warps": warps, "num_stages": stages}
            self.launches.append(Launch(kernel, programs, arguments, options))

    def run(
        self, tensors: list[Tensor], addresses: list[int], allocate: Callable[..., Tensor], stream: int
    ) -> list[Tensor]:
        for buffer in self.buffers:
            tensors.append(tensor := allocate(buffer.shape, buffer.strides, buffer.dtype))
            addresses.append(tensor.data_ptr())
        for launch in self.launches:
            launch.run(tensors, addresses, stream)
        return [tensors[slot.position] for slot in self.results]


Planner = Callable[..., None]
_Signature = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int, int]


@functools.lru_cache(maxsize=4096)
def _plan(
    planner: Planner, settings: tuple[Any, ...], counts: tuple[int, ...], signatures: tuple[_Signature, ...]
) -> Plan:
    devices = {signature[3] for signature in signatures}
    if len(devices) > 1:
        raise RuntimeError("Expected all tensors to be on the same device")
    plan = Plan(devices.pop(), len(signatures))
    slots = (Slot(index, tuple(each[0]), each[1], each[2]) for index, each in enumerate(signatures))
    planner(plan, *([next(slots) for _ in range(count)] for count in counts), *settings)
    return plan


_RECENT_PLANS: dict[Any, list[tuple[Callable[..., bool], Plan]]] = {}


def _find_plan(key: tuple[Any, ...], tensors: list[Tensor], addresses: list[int]) -> Plan:
    # Triton specialises a kernel on whether each pointer is 16-byte aligned.
    aligned = math.gcd(*addresses) % 16 == 0
    recent = _RECENT_PLANS.get(key, [])
    if aligned:
        for has_same_layout, plan in recent:
            if has_same_layout(*tensors):
                return plan
    signatures = tuple(
        (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % 16)
        for tensor, address in zip(tensors, addresses, strict=True)
    )
    plan = _plan(*key, signatures)
    if aligned:
        _RECENT_PLANS[key] = [(layout_check(tensors), plan), *recent[:7]]
    return plan


def run(planner: Planner, groups: Sequence[Sequence[Tensor]], *settings: Any) -> list[Tensor]:
    """Runs the plan that `planner(plan, *groups, *settings)` makes, with slots in place of tensors."""
    tensors = [*itertools.chain(*groups)]
    addresses = [*map(Tensor.data_ptr, tensors)]
    plan = _find_plan((planner, settings, tuple(map(len, groups))), tensors, addresses)
    if plan.device < 0:
        return plan.run(tensors, addresses, empty_strided_on_cpu, 0)
    stream = driver.active.get_current_stream(plan.device)
    if plan.device == current_gpu():
        return plan.run(tensors, addresses, empty_strided_on_current_gpu, stream)
    with torch.cuda.device(plan.device):
        return plan.run(tensors, addresses, empty_strided_on_current_gpu, stream)
