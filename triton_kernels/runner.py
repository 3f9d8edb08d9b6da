"""Runs launch plans.

A decode step is bound by the host. Planning and Triton's argument binder cost many times what a launch does,
so a plan becomes a *replay*: a generated function that only checks, allocates and launches.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from ..torch_internals import current_gpu, empty_strided_on_cpu, empty_strided_on_current_gpu, layout_check
from .access import INTERPRETED
from .builder import start_builds, start_family_builds
from .call_site import witness
from .card import card_of
from .chaining import mode
from .plan import Call, Descriptor, Plan, Slot

Planner = Callable[..., None]
Replay = Callable[..., list[Tensor] | None]
"""Takes the input tensors. Returns None, having done nothing, unless they are laid out as planned."""

_MOST_RECENT = 8
_RECENT: dict[Any, list[Replay]] = {}


class _DryRun(threading.local):
    builds: list[Future] | None = None


_dry_run = _DryRun()


@contextlib.contextmanager
def only_building() -> Iterator[None]:
    """In the block, calls start building their kernels, launch nothing and return zeros.

    The kernels are built side by side, and are ready when the block ends. A failure shows at the real call.
    """
    builds: list[Future] = []
    before, _dry_run.builds = _dry_run.builds, builds
    try:
        yield
    finally:
        _dry_run.builds = before
    wait(builds)


def is_dry_run() -> bool:
    return _dry_run.builds is not None


def run(planner: Planner, groups: Sequence[Sequence[Tensor]], *settings: Any) -> list[Tensor]:
    """Runs the plan that `planner(plan, *groups, *settings)` makes, with slots in place of tensors."""
    tensors = [*itertools.chain(*groups)]
    key = (planner, settings, mode.chained, *map(len, groups))
    for replay in _RECENT.get(key, ()):
        if results := replay(*tensors):
            return _witnessed(replay, tensors, results)

    if len({tensor.device for tensor in tensors}) > 1:
        raise RuntimeError("Expected all tensors to be on the same device")
    device = tensors[0].get_device()
    if device >= 0 and device != current_gpu():
        with torch.cuda.device(device):
            return run(planner, groups, *settings)
    layouts = tuple((each.shape, each.stride(), each.dtype, each.data_ptr() % 16) for each in tensors)
    known = _replays_for(key, device, layouts)
    if not (known and (results := known[0](*tensors))):
        slots = [
            Slot(position, tuple(shape), strides, dtype, offset == 0)
            for position, (shape, strides, dtype, offset) in enumerate(layouts)
        ]
        card, remaining = card_of(device), iter(slots)
        plan = Plan(card, slots, mode.chained and card.capability >= 90 and not INTERPRETED)
        planner(plan, *([next(remaining) for _ in group] for group in groups), *settings)
        if INTERPRETED:
            return _without_replay(plan, tensors)
        builds, others = start_builds(plan, device), start_family_builds(plan, device, _dry_run.builds)
        if _dry_run.builds is not None:
            _dry_run.builds += builds + others
            # A call site that saw no replay would stop looking for one.
            return _witnessed(lambda *_: None, tensors, _without_replay(plan, tensors))
        wait(others)
        known[:] = [_replay(plan, [build.result() for build in builds], tensors, device)]
        results = known[0](*tensors)
        assert results is not None
    _RECENT[key] = [*known, *_RECENT.get(key, ())][:_MOST_RECENT]
    return _witnessed(known[0], tensors, results)


def _without_replay(plan: Plan, tensors: list[Tensor]) -> list[Tensor]:
    """Runs a plan in Triton's interpreter, or in a dry run not at all."""
    buffers = plan.slots[len(tensors) :]
    everything = tensors + [
        tensors[0].new_empty_strided(each.shape, each.strides, dtype=each.dtype) for each in buffers
    ]
    results = [everything[slot.position] for slot in plan.results]
    if is_dry_run():
        return [result.zero_() for result in results]
    for step in plan.steps:
        if isinstance(step, Call):
            step.function(*(everything[slot] for slot in step.slots))
        else:
            arguments = step.bind(everything.__getitem__, lambda given: given.of(everything[given.slot]))
            step.kernel[(step.programs,)](*arguments, **step.options)
    return results


def _witnessed(replay: Replay, tensors: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    if witness.replays is not None:
        witness.replays.append((replay, tensors, results))
    return results


@functools.lru_cache(maxsize=4096)
def _replays_for(*identity: Any) -> list[Replay]:
    """A place to keep one replay. The cache bounds how many there are, since each length has its own."""
    return []


class _Name(str):
    """Prints without quotes, also inside a tuple."""

    __repr__ = str.__str__


def _listed(slots: Iterable[int]) -> str:
    return ", ".join(f"t{slot}" for slot in slots)


def _replay(plan: Plan, compiled: list[Any], tensors: list[Tensor], device: int) -> Replay:
    constants: list[Any] = []

    def constant(given: Any) -> _Name:
        constants.append(given)
        return _Name(f"c{len(constants) - 1}")

    def descriptor(given: Descriptor) -> _Name:
        return _Name(f"{constant(given.maker(plan.slots[given.slot].dtype))}(t{given.slot})")

    # The layout check refuses a tensor that comes twice, so a repeat is checked by identity.
    firsts = {id(each): slot for slot, each in reversed(list(enumerate(tensors)))}
    distinct = sorted(firsts.values())
    # A call site goes straight to its replay, so the replay itself checks the modes.
    checks = [f"{constant(mode)}.chained == {constant(mode.chained)}", f"{constant(_dry_run)}.builds is None"]
    checks += [f"{constant(layout_check([tensors[slot] for slot in distinct]))}({_listed(distinct)})"]
    checks += [
        f"t{slot} is t{first}" for slot, each in enumerate(tensors) if (first := firsts[id(each)]) != slot
    ]
    checks += [f"{constant(current_gpu)}() == {device}"] if device >= 0 else []
    offsets = (each.data_ptr() % 16 for each in tensors)
    aligned = " | ".join(
        f"p{slot} - {offset}" if offset else f"p{slot}" for slot, offset in enumerate(offsets)
    )
    allocate = constant(empty_strided_on_current_gpu if device >= 0 else empty_strided_on_cpu)
    lines = [
        f"if not ({' and '.join(checks)}): return None",
        *(f"p{slot} = t{slot}.data_ptr()" for slot in range(len(tensors))),
        f"if ({aligned}) & 15: return None",
    ]
    for buffer in plan.slots[len(tensors) :]:
        layout = tuple(map(constant, (buffer.shape, buffer.strides, buffer.dtype)))
        lines += [
            f"t{buffer.position} = {allocate}{layout}",
            f"p{buffer.position} = t{buffer.position}.data_ptr()",
        ]
    kernels = iter(compiled)
    for step in plan.steps:
        if isinstance(step, Call):
            lines.append(f"{constant(step.function)}({_listed(step.slots)})")
            continue
        kernel = next(kernels)
        start = constant(kernel.run)  # Asking for this loads the kernel, which sets its `function`.
        stream = _Name(f"{constant(driver.active.get_current_stream)}({device})")
        # The grid, the kernel's handles, and no metadata or hooks, as `JITFunction.run` passes them.
        head = (
            constant(step.programs),
            1,
            1,
            stream,
            *map(constant, (kernel.function, kernel.packed_metadata)),
        )
        arguments = step.bind(lambda slot: _Name(f"p{slot}"), descriptor, constant)
        lines.append(f"{start}{(*head, None, None, None, *arguments)}")
    lines.append(f"return [{_listed(slot.position for slot in plan.results)}]")
    return _factory(len(constants), _listed(range(len(tensors))), tuple(lines))(*constants)


@functools.cache
def _factory(constants: int, inputs: str, lines: tuple[str, ...]) -> Callable[..., Replay]:
    """Compiles a replay's source, which plans that differ only in their constants share."""
    body = "".join(f"        {line}\n" for line in lines)
    names = ", ".join(f"c{number}" for number in range(constants))
    namespace: dict[str, Any] = {}
    exec(f"def factory({names}):\n    def replay({inputs}):\n{body}    return replay", namespace)
    return namespace["factory"]
