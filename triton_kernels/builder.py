"""Builds the kernels that plans launch: few of them, and side by side.

Triton makes a variant for every pattern of ones and multiples of 16 among its arguments. Most of those
patterns come and go with the batch size or the length and gain nothing, so a kernel is built for stand-in
arguments that keep only what matters, and is then launched with the real ones.
"""

import os
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime import driver

from ..garbage import no_collection
from .plan import Descriptor, Launch, Plan, Pointer, Slot, View, bound

# Triton's compiler and the C compiler do most of their work without the GIL.
_POOL = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "fxinject-build")
_BUILDS: dict[Hashable, Future] = {}
_FIRST_SIZES: dict[Hashable, tuple[object, set[Hashable]]] = {}
"""By family: the dry run that met it first, if one did, and its sizes there."""
_COMPLETED: set[Hashable] = set()


@dataclass(frozen=True)
class _Blocks:
    """All of a descriptor that shapes a kernel. Triton's own class cannot be part of a key."""

    dtype: torch.dtype
    block: tuple[int, ...]

    def descriptor(self) -> Any:
        return Descriptor(0, self.block, (*[16] * (len(self.block) - 1), 1), self.block).of(
            Pointer(self.dtype, True)
        )


def _integer_like(number: int, is_aligned: bool) -> int:
    return (16 if is_aligned else 3) + (0 if abs(number) < 2**31 else 2**32)


def _view_like(view: View, slot: Slot) -> tuple:
    # A load is a vector only if the address and all outer strides allow it.
    is_aligned = view.in_vectors and slot.is_aligned
    outer = [axis for axis, stride in enumerate(view.strides) if isinstance(stride, int) and stride != 1]
    is_aligned = is_aligned and all(view.strides[axis] % 16 == 0 for axis in outer)
    strides = (
        _integer_like(each, is_aligned) if axis in outer else each for axis, each in enumerate(view.strides)
    )
    # Triton refuses pointers to fp8 before sm_89, and kernels read it as bytes anyway.
    return Pointer(torch.int8 if slot.dtype == torch.float8_e4m3fn else slot.dtype, is_aligned), *strides


def _stand_ins(launch: Launch, slots: Sequence[Slot]) -> tuple:
    def stand_in(parameter: Any, argument: Any) -> Any:
        if type(argument) is int and not parameter.is_constexpr:
            return _integer_like(argument, argument % 16 == 0 and not parameter.do_not_specialize)
        if isinstance(argument, Descriptor):
            return _Blocks(slots[argument.slot].dtype, argument.block)
        return bound(argument, lambda view: _view_like(view, slots[view.slot]))

    return tuple(map(stand_in, launch.kernel.params, launch.arguments))


def _build(launch: Launch, arguments: tuple, device: int) -> Any:
    arguments = tuple(each.descriptor() if isinstance(each, _Blocks) else each for each in arguments)
    # A collection within `ast.parse` lets another thread parse too, and Python 3.11.7 then raises.
    with no_collection(), torch.cuda.device(device):
        kernel = launch.kernel.warmup(*arguments, grid=(1,), **launch.options)
    # Triton 3.6 compiles a launcher in C. This leaves it in Triton's cache, where the first launch finds it.
    driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel


def start_builds(plan: Plan, device: int) -> list[Future]:
    """The compiled kernel of each launch."""
    futures = []
    for launch in plan.launches:
        arguments = _stand_ins(launch, plan.slots)
        key = (launch.kernel, device, arguments, *launch.options.values())
        future = _BUILDS.get(key)
        if future is None or (future.done() and future.exception()):
            driver.active.get_current_target()  # Sets the driver up once, and not in each thread.
            future = _BUILDS[key] = _POOL.submit(_build, launch, arguments, device)
        futures.append(future)
    return futures


def start_family_builds(plan: Plan, device: int, dry_run: object = None) -> list[Future]:
    """A call that comes in a second size will come in more. Builds for them all, so that none pauses.

    Sizes within one `dry_run` count as one, since a graph may have several that never change.
    """
    if plan.family is None:
        return []
    identity = (plan.family.identity, plan.chained, device)
    first_run, sizes = _FIRST_SIZES.setdefault(identity, (dry_run, {plan.family.size}))
    if dry_run is first_run is not None:
        sizes.add(plan.family.size)
    if plan.family.size in sizes or identity in _COMPLETED:
        return []
    _COMPLETED.add(identity)
    others = Plan(plan.card, plan.slots, plan.chained)
    plan.family.plan_others(others)
    return start_builds(others, device)
