"""Launch plans: what a call allocates and launches, worked out once per set of shapes and strides.

A decode step is bound by the host. Choosing tiles and going through Triton's argument binder on
every call would cost several times what the launch itself does.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver

from .card import Card, card_of


class View(NamedTuple):
    """A kernel argument that arrives as `(pointer, stride, stride, ...)`; see `access.py`."""

    slot: int
    strides: tuple[int | None, ...]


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
        if missing < 0 or any(own not in (1, size) for own, size in zip(self.shape, shape[missing:], strict=True)):
            raise ValueError(f"expected a tensor that broadcasts to {shape}, got {self.shape}")
        strides = (0,) * missing + self.view(*self.shape).strides
        return View(self.position, tuple(stride or None for stride in strides))


class Launch:
    def __init__(self, kernel: Any, programs: int, arguments: dict[str, Any], options: dict[str, int]):
        self.kernel, self.programs, self.options = kernel, programs, options
        self._arguments = [arguments[name] for name in kernel.arg_names]
        numbered = list(enumerate(self._arguments))
        self._views = [(place, *value) for place, value in numbered if isinstance(value, View)]
        self._lists = [(place, value) for place, value in numbered if isinstance(value, list)]
        self._compiled: Any = None

    def bind(self, pointers: Sequence[Any]) -> list[Any]:
        """The kernel's arguments, given a tensor or an address for each slot."""
        arguments = self._arguments.copy()
        for place, slot, strides in self._views:
            arguments[place] = (pointers[slot], *strides)
        for place, views in self._lists:
            arguments[place] = tuple([view and (pointers[view[0]], *view[1]) for view in views])
        return arguments

    def run(self, tensors: list[Tensor], addresses: list[int], stream: int) -> None:
        compiled = self._compiled
        if compiled is None:
            self._compiled = self.kernel[(self.programs,)](*self.bind(tensors), **self.options)
        else:
            handles = (stream, compiled.function, compiled.packed_metadata)
            compiled.run(self.programs, 1, 1, *handles, None, None, None, *self.bind(addresses))


class Plan:
    """Planners fill one in through `empty` and `launch`, and set `results`."""

    def __init__(self, card: Card, inputs: int) -> None:
        self.card = card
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


Planner = Callable[..., None]
_Signature = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int, int]


@functools.lru_cache(maxsize=4096)
def _plan(
    planner: Planner, settings: tuple[Any, ...], counts: tuple[int, ...], signatures: tuple[_Signature, ...]
) -> Plan:
    devices = {signature[3] for signature in signatures}
    if len(devices) > 1:
        raise RuntimeError("Expected all tensors to be on the same device")
    plan = Plan(card_of(devices.pop()), len(signatures))
    slots = (Slot(index, tuple(each[0]), each[1], each[2]) for index, each in enumerate(signatures))
    planner(plan, *([next(slots) for _ in range(count)] for count in counts), *settings)
    return plan


def run(planner: Planner, groups: Sequence[Sequence[Tensor]], *settings: Any) -> list[Tensor]:
    """Runs the plan that `planner(plan, *groups, *settings)` makes, with slots in place of tensors."""
    tensors = [tensor for group in groups for tensor in group]
    addresses = [tensor.data_ptr() for tensor in tensors]
    # Triton specialises a kernel on whether each pointer is 16-byte aligned.
    signatures = [
        (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address & 15)
        for tensor, address in zip(tensors, addresses, strict=True)
    ]
    plan = _plan(planner, settings, tuple(map(len, groups)), tuple(signatures))
    for buffer in plan.buffers:
        tensor = tensors[0].new_empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype)
        tensors.append(tensor)
        addresses.append(tensor.data_ptr())
    _launch_all(plan, tensors, addresses, device=signatures[0][3])
    return [tensors[slot.position] for slot in plan.results]


def _launch_all(plan: Plan, tensors: list[Tensor], addresses: list[int], device: int) -> None:
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _launch_all(plan, tensors, addresses, device)
    stream = driver.active.get_current_stream(device) if device >= 0 else 0
    for launch in plan.launches:
        launch.run(tensors, addresses, stream)
