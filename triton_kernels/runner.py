"""Runs launch plans.

A decode step is bound by the host. Planning and Triton's argument binder cost many times what a launch does,
so a plan's first run leaves behind a *replay*: a generated function that only checks, allocates and launches.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from ..torch_internals import current_gpu, empty_strided_on_cpu, empty_strided_on_current_gpu, layout_check
from .call_site import witness
from .card import card_of
from .chaining import mode
from .plan import Launch, Plan, Slot

Planner = Callable[..., None]
Replay = Callable[..., list[Tensor] | None]
"""Takes the input tensors. Returns None, having done nothing, unless they are laid out as planned."""

_MOST_RECENT = 8
_RECENT: dict[Any, list[Replay]] = {}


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
    # Triton specialises a kernel on whether each pointer is 16-byte aligned.
    layouts = tuple((each.shape, each.stride(), each.dtype, each.data_ptr() % 16) for each in tensors)
    known = _replays_for(key, device, layouts)
    if not (known and (results := known[0](*tensors))):
        card = card_of(device)
        plan = Plan(card, len(tensors), mode.chained and device >= 0 and card.capability >= 90)
        slots = (Slot(place, tuple(layout[0]), *layout[1:3]) for place, layout in enumerate(layouts))
        planner(plan, *([next(slots) for _ in group] for group in groups), *settings)
        buffers = [
            tensors[0].new_empty_strided(each.shape, each.strides, dtype=each.dtype) for each in plan.buffers
        ]
        everything = [*tensors, *buffers]
        compiled = [_launch(launch, everything) for launch in plan.launches]
        results = [everything[slot.position] for slot in plan.results]
        if not all(compiled):  # Triton's interpreter compiles nothing.
            return results
        known[:] = [_replay(plan, compiled, tensors, device)]
    _RECENT[key] = [*known, *_RECENT.get(key, ())][:_MOST_RECENT]
    return _witnessed(known[0], tensors, results)


def _witnessed(replay: Replay, tensors: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    if witness.replays is not None:
        witness.replays.append((replay, tensors, results))
    return results


@functools.lru_cache(maxsize=4096)
def _replays_for(*identity: Any) -> list[Replay]:
    """A place to keep one replay. The cache bounds how many there are, since each length has its own."""
    return []


def _launch(launch: Launch, tensors: list[Tensor]) -> Any:
    return launch.kernel[(launch.programs,)](*launch.bind(tensors.__getitem__), **launch.options)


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

    # The layout check refuses a tensor that comes twice, so a repeat is checked by identity.
    firsts = {id(each): slot for slot, each in reversed(list(enumerate(tensors)))}
    distinct = sorted(firsts.values())
    checks = [f"{constant(layout_check([tensors[slot] for slot in distinct]))}({_listed(distinct)})"]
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
    for buffer in plan.buffers:
        layout = tuple(map(constant, (buffer.shape, buffer.strides, buffer.dtype)))
        lines += [
            f"t{buffer.position} = {allocate}{layout}",
            f"p{buffer.position} = t{buffer.position}.data_ptr()",
        ]
    for launch, kernel in zip(plan.launches, compiled, strict=True):
        stream = _Name(f"{constant(driver.active.get_current_stream)}({device})")
        # The grid, the kernel's handles, and no metadata or hooks, as `JITFunction.run` passes them.
        head = (
            constant(launch.programs),
            1,
            1,
            stream,
            *map(constant, (kernel.function, kernel.packed_metadata)),
        )
        arguments = launch.bind(lambda slot: _Name(f"p{slot}"), constant)
        lines.append(f"{constant(kernel.run)}{(*head, None, None, None, *arguments)}")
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
