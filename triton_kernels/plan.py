"""Launch plans: what a call allocates and launches, as a function of its tensors' shapes and strides."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .access import ABSENT
from .card import Card


class View(NamedTuple):
    """A kernel argument that arrives as `(pointer, stride, stride, ...)`; see `access.py`."""

    slot: int
    strides: tuple[Any, ...]
    in_vectors: bool = True

    def scattered(self) -> "View":
        """For a tensor that is read element by element, so that its layout makes no kernel variants."""
        return self._replace(in_vectors=False)


@dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor."""

    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return 16 if self.is_aligned else self.dtype.itemsize


class Descriptor(NamedTuple):
    """A kernel argument that arrives as a tensor descriptor.

    It is filled in on the host and passed by value, so it needs no scratch memory, and a CUDA graph keeps it.
    """

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]

    def of(self, tensor: Any) -> TensorDescriptor:
        return TensorDescriptor(tensor, list(self.shape), list(self.strides), list(self.block))

    def maker(self, dtype: torch.dtype) -> Callable[[Any], TensorDescriptor]:
        """`of`, without repeating Triton's checks, which take longer than a launch."""
        fields = vars(self.of(Pointer(dtype, True)))

        def make(tensor: Any) -> TensorDescriptor:
            made = object.__new__(TensorDescriptor)
            vars(made).update(fields, base=tensor)
            return made

        return make


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor while a plan is made."""

    position: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_aligned: bool = True
    """Whether its address is a multiple of 16."""

    def resized(self, axis: int, old: int, new: int) -> "Slot":
        """What a call of another size would pass. `axis` counts from the end, and may be a broadcast one."""
        if -axis > len(self.shape) or self.shape[axis] != old:
            return self
        shape = list(self.shape)
        shape[axis] = new
        order = sorted(
            (each for each in range(len(shape)) if self.strides[each]), key=lambda each: -self.strides[each]
        )
        return replace(self, shape=tuple(shape), strides=_dense_strides(shape, order))

    def view(self, *shape: int) -> View:
        """The tensor as a kernel argument, which the kernel will index as if it had `shape`."""
        if self.shape != shape:
            raise ValueError(f"expected a tensor of shape {shape}, got {self.shape}")
        # An axis of size 1 has an arbitrary stride, which would only multiply kernel variants.
        strides = zip(shape, self.strides, strict=True)
        return View(self.position, tuple(stride if size != 1 else 0 for size, stride in strides))

    def with_known_rows(self) -> View:
        """For a matrix of fixed width. Triton notes only whether a stride is a multiple of 16, though 16
        bytes are enough for vector loads. So such a stride becomes a constant."""
        view = self.view(*self.shape)
        is_between = self.shape[1] % 16 and self.shape[1] * self.dtype.itemsize % 16 == 0
        if is_between and view.strides == (self.shape[1], 1):
            return view._replace(strides=(tl.constexpr(self.shape[1]), 1))
        return view

    def broadcast(self, *shape: int) -> View:
        """As `view`, but axes that repeat have no stride, so that the kernel loads them once."""
        missing = len(shape) - len(self.shape)
        if missing < 0 or any(
            own not in (1, size) for own, size in zip(self.shape, shape[missing:], strict=True)
        ):
            raise ValueError(f"expected a tensor that broadcasts to {shape}, got {self.shape}")
        strides = (0,) * missing + self.view(*self.shape).strides
        return View(self.position, tuple(stride or ABSENT for stride in strides))

    def batched(self, *shape: int) -> View:
        """As `broadcast`, but all batch sizes share a kernel, as do all widths that rule out vectors."""
        first, *others = self.broadcast(*shape).strides
        return View(self.position, (0 if first is ABSENT else first, *others), shape[-1] % 16 == 0)

    def by_row(self, *shape: int) -> View:
        """For a tensor that broadcasts to one column: without that axis, and read element by element."""
        return View(self.position, self.batched(*shape, 1).strides[:-1], in_vectors=False)

    def transposed(self) -> "Slot":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def _outer_strides(self) -> list[int]:
        """An axis of size 1 has an arbitrary stride, which a descriptor might refuse."""
        pairs = zip(self.shape[:-1], self.strides, strict=False)
        return [stride if size > 1 else 16 * self.shape[-1] for size, stride in pairs]

    @property
    def allows_descriptor(self) -> bool:
        """Whether it has dense rows that do not overlap, each at a multiple of 16 bytes."""
        return (
            self.is_aligned
            and self.strides[-1] == 1
            and all(0 < size < 2**31 for size in self.shape)
            and all(self.shape[-1] <= apart < 2**31 for apart in self._outer_strides)
            and all(apart * self.dtype.itemsize % 16 == 0 for apart in self._outer_strides)
        )

    def descriptor(self, *block: int) -> Descriptor:
        return Descriptor(self.position, self.shape, (*self._outer_strides, 1), block)


def bound(
    argument: Any, view: Callable[[View], tuple], constant: Callable[[Any], Any] = lambda given: given
) -> Any:
    """An argument as the kernel takes it, with each view and constant passed through a function."""
    if isinstance(argument, View):
        return view(argument)
    if isinstance(argument, list):
        return tuple(bound(each or (ABSENT,), view, constant) for each in argument)
    return constant(argument)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: list[Any]
    """Views, lists of views in which None is a missing one, descriptors, and constants."""
    options: dict[str, int]

    def bind(
        self,
        pointer: Callable[[int], Any],
        descriptor: Callable[[Descriptor], Any],
        constant: Callable[[Any], Any] = lambda given: given,
    ) -> tuple:
        def view(given: View) -> tuple:
            return pointer(given.slot), *map(constant, given.strides)

        return tuple(
            descriptor(each) if isinstance(each, Descriptor) else bound(each, view, constant)
            for each in self.arguments
        )


class Call(NamedTuple):
    """PyTorch operators between launches. They are part of the replay, which so still does all the work."""

    function: Callable[..., None]
    slots: tuple[int, ...]


class Family(NamedTuple):
    """The calls that differ from one only in `size`."""

    identity: Hashable
    size: Hashable
    plan_others: Callable[["Plan"], None]
    """Plans enough of them to meet every kernel that they need."""


class Plan:
    """Planners fill one in through `empty`, `launch` and `call`, and set `results` and perhaps `family`."""

    def __init__(self, card: Card, inputs: Sequence[Slot], chained: bool = False) -> None:
        self.card = card
        self.chained = chained
        self.slots = list(inputs)
        self.steps: list[Launch | Call] = []
        self.results: list[Slot] = []
        self.family: Family | None = None

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def affords_descriptors(self, operations: int) -> bool:
        """Each adds microseconds to a launch. A chain is launched once, and a long kernel hides them."""
        return self.card.is_hopper and (self.chained or operations >= 2**34)

    def call(self, function: Callable[..., None], *slots: Slot) -> None:
        """Adds a call with these tensors, which writes into some of them and never waits for the device."""
        self.steps.append(Call(function, tuple(slot.position for slot in slots)))

    def empty(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Slot:
        """A new tensor, whose axes lie in memory in `order`, outermost first."""
        strides = _dense_strides(shape, order or range(len(shape)))
        self.slots.append(Slot(len(self.slots), tuple(shape), strides, dtype))
        return self.slots[-1]

    def launch(
        self, kernel: Any, programs: int, warps: int, stages: int = 1, registers: int = 0, **arguments: Any
    ) -> None:
        """Adds a launch. Grids have one axis, since only the first may exceed 65,535 programs.

        Told that a thread may have so many `registers`, ptxas spends them on loads in flight.
        """
        if programs:
            options = {"num_warps": warps, "num_stages": stages}
            if registers:
                options["maxnreg"] = registers
            if self.chained and "CHAINED" in kernel.arg_names:  # See `chaining_kernel.py`.
                options["launch_pdl"] = True
            arguments["CHAINED"] = self.chained
            ordered = [arguments[name] for name in kernel.arg_names]
            self.steps.append(Launch(kernel, programs, ordered, options))
