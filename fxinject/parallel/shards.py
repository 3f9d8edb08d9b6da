"""Tensors of which this rank holds only a part.

The model's code goes by whole shapes, so it and Dynamo see a *hollow* tensor: whole in shape, but with a
storage that has no memory and raises a clear error on any access. The rank's part hangs on that storage.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..passes import splits
from ..passes.sharding import HEADS
from ..passes.splits import Share, Split
from ..torch_internals import as_plain_tensors, real_tensors, without_memory
from ..triton_kernels.all_gather import all_gather
from ..triton_kernels.cache import growing_strides
from ..triton_kernels.team import Team

WEIGHT_ERROR = (
    "fxinject: this weight belongs to a tensor-parallel model, so no rank holds all of it and only a compiled"
    " graph or its own layer's call can use it. To read, change, copy or save weights, do so before"
    " torch.compile, or load the checkpoint again."
)
_CACHE_ERROR = (
    "fxinject: these keys or values are split over the ranks by heads. They can be passed back to the model"
    " as they are; to read them, call .whole() on every rank."
)
_KEPT_WHOLE = WeakIdKeyDictionary()
"""The weights that a graph takes whole, and that a later graph therefore may not split."""


@dataclasses.dataclass
class _Held:
    part: Tensor
    """For a weight that has been moved or cast since its last use, still as it was before."""
    split: Split
    """Empty for a weight that waits for its first graph."""
    team: Team | None
    origin: int = 0
    """For a cache, the number of the call that made it."""
    layout: tuple[Any, ...] = ()


def _held(tensor: Tensor) -> _Held | None:
    held = getattr(tensor.untyped_storage(), "held", None)
    # A view shares the storage, but is no use to anyone.
    return held if held and held.layout == (tensor.shape, tensor.stride()) else None


def _hollow(held: _Held, shape: Sequence[int], strides: Sequence[int], like: Tensor, message: str) -> Tensor:
    tensor = without_memory(shape, strides, like.dtype, like.device, message)
    layout = (tensor.shape, tensor.stride())
    # The stock `is_shared` would abort the process.
    vars(tensor.untyped_storage()).update(held=dataclasses.replace(held, layout=layout), is_shared=bool)
    return tensor


def is_hollow(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "held")


def part_of(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor, which is all of an ordinary one."""
    held = _held(tensor)
    return held.part if held else tensor


def split_of(tensor: Any) -> Split | None:
    """None for a weight that no graph has read yet."""
    if isinstance(tensor, torch.nn.Parameter | SplitCache) and (held := _held(tensor)) and held.split:
        return held.split
    return None if isinstance(tensor, torch.nn.Parameter) and tensor not in _KEPT_WHOLE else {}


# Weights.


def is_stack(weight: Tensor) -> bool:
    """Whether it is several matrices, as experts have, and not a filter or a table with a batch axis."""
    return weight.ndim == 3 and len(weight) > 1 and min(weight.shape[1:]) >= 16


def converted_later(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """For `.to()`: a matrix or a stack moves only at its next use, when it is known which part must."""
    if not isinstance(tensor, torch.nn.Parameter) or tensor.is_meta:
        return convert(tensor)
    like, held = convert(tensor.new_empty(0)), _held(tensor)
    is_unchanged = (like.device, like.dtype) == (tensor.device, tensor.dtype)
    may_be_split = (tensor.ndim == 2 or is_stack(tensor)) and split_of(tensor) is None
    if is_unchanged or not (held or may_be_split):
        return convert(tensor)
    if held and like.dtype != tensor.dtype:  # A cast that is still due rounds the values first.
        held = dataclasses.replace(held, part=held.part.to(tensor.dtype))
    return _hollow(
        held or _Held(tensor.detach(), {}, None), tensor.shape, tensor.stride(), like, WEIGHT_ERROR
    )


def _own_copy(whole: Tensor, split: Split, rank: int, like: Tensor) -> Tensor:
    ((axis, share),) = split.items()
    runs = [whole.narrow(axis, run.start, len(run)).to(like.device, like.dtype) for run in share[rank]]
    return torch.cat(runs, axis).contiguous()


def _settle(weight: Tensor, split: Split, team: Team) -> None:
    """Brings this rank's part of a weight to its device, and lets go of the rest."""
    held = _held(weight)
    if held and held.split:
        held.part = held.part.to(weight.device, weight.dtype)
    elif split:
        part = _own_copy(part_of(weight).detach(), split, team.rank, weight)
        weight.data = _hollow(_Held(part, split, team), weight.shape, weight.stride(), weight, WEIGHT_ERROR)
    else:
        _KEPT_WHOLE[weight] = True
        if held:
            weight.data = weight.new_empty_strided(weight.shape, weight.stride()).copy_(held.part)


def taken(tensor: Tensor, split: Split, team: Team) -> Tensor:
    """What a graph that was compiled for `split` takes in place of a weight or a cache."""
    held = _held(tensor)
    if held and held.split and (held.split != split or held.team is not team):
        raise RuntimeError(
            "fxinject: a weight or a cache was split for another model or other ranks than these"
        )
    if held and held.split and (held.part.device, held.part.dtype) == (tensor.device, tensor.dtype):
        return held.part
    if held or split or tensor not in _KEPT_WHOLE:
        with real_tensors(), torch.inference_mode(tensor.is_inference()), torch.no_grad():
            _settle(tensor, split, team)
    return part_of(tensor)


# Caches.


def as_cache(part: Tensor, heads: Share, team: Team, origin: int) -> Tensor:
    """The hollow's strides tell Dynamo's guards which of two layouts the part has."""
    shape = (len(part), max(runs[-1].stop for runs in heads), *part.shape[2:])
    strides = growing_strides(shape)
    if part.stride() != growing_strides(part.shape):
        part, strides = part.contiguous(), torch.empty(shape, device="meta").stride()
    tensor = _hollow(_Held(part, {HEADS: heads}, team, origin), shape, strides, part, _CACHE_ERROR)
    tensor.__class__ = SplitCache
    return tensor


def alike(cache: Tensor) -> Callable[[Tensor], Tensor]:
    """Undoes `part_of` for tensors that are split as `cache` is. It does not keep `cache` alive."""
    if not (held := _held(cache)):
        return lambda part: part
    heads, team, origin = held.split[HEADS], held.team, held.origin
    assert team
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
    return bool((held := _held(cache)) and held.team and held.team.is_in_call)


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
        assert held and held.team
        share, rows = held.split[HEADS], held.part.movedim(HEADS, -1)
        pieces, widest = splits.sources(share), max(map(splits.length, share))
        with held.team.lock:
            (result,) = all_gather(rows.flatten(0, -2), pieces, widest, [], held.team.name)
            held.team.finish(self.device)
        return result.unflatten(0, rows.shape[:-1]).movedim(-1, HEADS).contiguous()
