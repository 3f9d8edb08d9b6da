"""Tensors of which this rank holds only a part, which hangs on a hollow tensor of the whole shape."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..hollow import Held, Waiting, changing, converted, held_by, hollow, hollow_out, stop_waiting, values_of
from ..passes import splits
from ..passes.sharding import HEADS
from ..passes.splits import Share, Split
from ..torch_internals import as_plain_tensors
from ..triton_kernels.all_gather import all_gather
from ..triton_kernels.cache import growing_strides
from ..triton_kernels.team import Team

_KEPT_WHOLE = WeakIdKeyDictionary()
"""The weights that a graph takes whole, and that a later graph therefore may not split."""


@dataclasses.dataclass
class _Part(Held):
    part: Tensor
    """For a weight that has been moved or cast since its last use, still as it was before."""
    split: Split
    team: Team
    origin: int = 0
    """For a cache, the number of the call that made it."""
    error = (
        "fxinject: this weight belongs to a tensor-parallel model, so no rank holds all of it and only a"
        " compiled graph or its own layer's call can use it. To read, change, copy or save weights, do so"
        " before torch.compile, or load the checkpoint again."
    )

    def converted(self, tensor: Tensor, like: Tensor) -> Held:
        if narrow := held_by(self.part, Held):
            return dataclasses.replace(self, part=converted(self.part, narrow, like))
        # A cast that is still due rounds the values first.
        return (
            self if like.dtype == tensor.dtype else dataclasses.replace(self, part=self.part.to(tensor.dtype))
        )


class _CachePart(_Part):
    error = (
        "fxinject: these keys or values are split over the ranks by heads. They can be passed back to the"
        " model as they are; to read them, call .whole() on every rank."
    )


def _held(tensor: Tensor) -> _Part | None:
    return held_by(tensor, _Part)


def part_of(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor, which is all of an ordinary one."""
    held = _held(tensor)
    return held.part if held else values_of(tensor)


def split_of(tensor: Any) -> Split | None:
    """None for a weight that no graph has read yet."""
    if isinstance(tensor, torch.nn.Parameter | SplitCache) and (held := _held(tensor)):
        return held.split
    return None if isinstance(tensor, torch.nn.Parameter) and tensor not in _KEPT_WHOLE else {}


# Weights.


def _own_copy(whole: Tensor, split: Split, rank: int, like: Tensor) -> Tensor:
    ((axis, share),) = split.items()
    runs = [whole.narrow(axis, run.start, len(run)).to(like.device, like.dtype) for run in share[rank]]
    return torch.cat(runs, axis).contiguous()


def _settle(weight: Tensor, split: Split, team: Team) -> None:
    """Brings this rank's part of a weight to its device, and lets go of the rest."""
    if held := _held(weight):
        held.part = held.part.to(weight.device, weight.dtype)
    elif split:
        part = _own_copy(values_of(weight).detach(), split, team.rank, weight)
        hollow_out(weight, _Part(part, split, team))
    else:
        _KEPT_WHOLE[weight] = True
        stop_waiting(weight)


def taken(tensor: Tensor, split: Split, team: Team) -> Tensor:
    """What a graph that was compiled for `split` takes in place of a weight or a cache."""
    held = _held(tensor)
    if held and (held.split != split or held.team is not team):
        raise RuntimeError(
            "fxinject: a weight or a cache was split for another model or other ranks than these"
        )
    if held and (held.part.device, held.part.dtype) == (tensor.device, tensor.dtype):
        return held.part
    if held or split or tensor not in _KEPT_WHOLE or held_by(tensor, Waiting):
        with changing(tensor):
            _settle(tensor, split, team)
    return part_of(tensor)


# Caches.


def as_cache(part: Tensor, heads: Share, team: Team, origin: int) -> Tensor:
    """The hollow's strides tell Dynamo's guards which of two layouts the part has."""
    shape = (len(part), max(runs[-1].stop for runs in heads), *part.shape[2:])
    strides = growing_strides(shape)
    if part.stride() != growing_strides(part.shape):
        part, strides = part.contiguous(), torch.empty(shape, device="meta").stride()
    tensor = hollow(_CachePart(part, {HEADS: heads}, team, origin), shape, strides, part)
    tensor.__class__ = SplitCache
    return tensor


def alike(cache: Tensor) -> Callable[[Tensor], Tensor]:
    """Undoes `part_of` for tensors that are split as `cache` is. It does not keep `cache` alive."""
    if not (held := _held(cache)):
        return lambda part: part
    heads, team, origin = held.split[HEADS], held.team, held.origin
    return lambda part: as_cache(part, heads, team, origin)


def origin_of(cache: Tensor) -> int | None:
    return held.origin if (held := _held(cache)) else None


def _indexes_other_axes(index: Any) -> bool:
    """Whether the index picks sequences of the batch, or crops the positions."""
    items = index if isinstance(index, tuple) else (index, ...)
    if len(items) == 2 and items[1] is ...:
        return isinstance(items[0], Tensor | list) and torch.as_tensor(items[0]).ndim == 1
    everything = slice(None)
    crops = len(items) > 2 and all(isinstance(each, slice) or each is ... for each in items)
    return crops and items[-1] == everything and items[:-2] in ((...,), (everything, everything))


def _keeps_heads(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """What transformers does to a cache between steps: reorder, repeat, crop, clear, copy and move it."""
    if function in (Tensor.index_select, torch.index_select):
        return kwargs.get("dim", *args[1:2]) in (0, 2)
    if function is Tensor.repeat_interleave:
        return kwargs.get("dim") == 0
    if function is Tensor.__getitem__:
        return _indexes_other_axes(args[1])
    copies = (Tensor.clone, Tensor.contiguous, Tensor.detach, Tensor.to, Tensor.cpu, Tensor.cuda)
    return function in (*copies, Tensor.zero_)


def _is_in_call(cache: Tensor) -> bool:
    """All ranks then run the same code, as when a model's own `generate` takes its results apart."""
    return bool((held := _held(cache)) and held.team.is_in_call)


class SplitCache(Tensor):
    """Keys or values, as [batch, heads, length, size], of which each rank holds some heads."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            is_own = not torch.compiler.is_dynamo_compiling() and args and isinstance(args[0], SplitCache)
            if is_own and _keeps_heads(function, args, kwargs):
                return alike(args[0])(function(part_of(args[0]), *args[1:], **kwargs))
            if is_own and function is Tensor.__getitem__ and type(args[1]) is int and _is_in_call(args[0]):
                return alike(args[0])(part_of(args[0])[args[1], None]).whole()[0]  # type: ignore[attr-defined]
            if function is torch.cat and not torch.compiler.is_dynamo_compiling() and args:
                filled = [each for each in args[0] if each.numel()]
                if len(filled) == 1:  # As when a new cache is made from an old one's tensors.
                    return alike(filled[0])(part_of(filled[0]).clone())
            return function(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SplitCache(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def whole(self) -> Tensor:
        """An ordinary tensor with all heads. Every rank must call this."""
        held = _held(self)
        assert held
        share, rows = held.split[HEADS], held.part.movedim(HEADS, -1)
        pieces, widest = splits.sources(share), max(map(splits.length, share))
        with held.team.lock:
            (result,) = all_gather(rows.flatten(0, -2), pieces, widest, [], held.team.name)
            held.team.finish(self.device)
        return result.unflatten(0, rows.shape[:-1]).movedim(-1, HEADS).contiguous()
