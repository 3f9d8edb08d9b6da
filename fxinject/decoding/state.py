"""What transformers carries from one step to the next."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from ..parallel.shards import split_of
from ..passes.sharding import HEADS
from ..passes.stepping import Part, Role
from ..search import Unsupported
from ..transformers_internals import layers_of


class Item(NamedTuple):
    """Where a part of the state stands among the model's arguments, and all of its form that is fixed."""

    part: Part
    path: tuple[Any, ...]
    """An argument's name, then a field's name if it is in a mapping; for a cache, its layer's number."""
    shape: tuple[int | str, ...]
    dtype: torch.dtype


def _halves(cache: Any) -> list[Any]:
    if type(cache) is cache_utils.EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _emptied(cache: Any) -> Any:
    """A twin without tensors, for the trace to fill.

    Its layers have no windows, as in a `DynamicCache()`, or crossing one would need a second graph. The loop
    drops the positions that a window would.
    """
    twin = copy.copy(cache)
    if type(cache) is cache_utils.EncoderDecoderCache:
        twin.self_attention_cache, twin.cross_attention_cache = map(_emptied, _halves(cache))
        return twin
    twin.layers = [cache_utils.DynamicLayer() for _ in cache.layers]
    for new, old in zip(twin.layers, cache.layers, strict=True):
        vars(new).update(vars(old), keys=None, values=None)
    return twin


class State:
    """The model's arguments after the prompt and the first new token, split into the parts that vary."""

    def __init__(self, prompt: Tensor, before: dict[str, Any], after: dict[str, Any]) -> None:
        self.device, self.batch, self.length, self.source = prompt.device, len(prompt), prompt.shape[1] + 1, 0
        self.others = dict(after)
        self.items = [Item(Part(Role.TOKENS), (), ("batch", "room"), torch.int64)]
        self.tensors: dict[int, Tensor] = {}
        """The parts that are neither tokens nor caches, by their place among the items."""
        names = [name for name, each in after.items() if isinstance(each, cache_utils.Cache)]
        if len(names) != 1:
            raise Unsupported("the model keeps no cache that transformers knows")
        self.cache_name, self.cache = names[0], after[names[0]]
        self._add_cache(names[0])
        self.others[names[0]] = _emptied(self.cache)
        for name, each in after.items():
            if isinstance(each, Tensor) and each is not before.get(name):
                self._add_growing(name, each)
            elif self._is_source(each):
                self._add(Role.SOURCE, (name,), each, 1, "source")
            elif isinstance(each, Mapping) and each and all(map(self._is_source, each.values())):
                for field, tensor in each.items():
                    self._add(Role.SOURCE, (name, field), tensor, 1, "source")
                self.others[name] = type(each)

    def _is_source(self, each: Any) -> bool:
        return isinstance(each, Tensor) and each.shape[:2] == (self.batch, self.source)

    def _add(self, role: Role, path: tuple[str, ...], tensor: Tensor, axis: int, size: str) -> None:
        if tensor.device != self.device:
            raise Unsupported("the inputs are on more than one device")
        shape: list[int | str] = list(tensor.shape)
        if tensor.ndim > 1 and shape[0 if axis == 1 else -2] == self.batch:
            shape[0 if axis == 1 else -2] = "batch"
        shape[axis] = size
        self.tensors[len(self.items)] = tensor
        self.items.append(Item(Part(role), path, tuple(shape), tensor.dtype))
        self.others[path[0]] = None

    def _add_growing(self, name: str, tensor: Tensor) -> None:
        if tensor.shape[-1:] != (self.length,):
            raise Unsupported(f"{name} changes at each step, and is not as long as the tokens")
        self._add(Role.GROWING, (name,), tensor, -1, "room")

    def _add_cache(self, name: str) -> None:
        own, *_ = halves = _halves(self.cache)
        if any(type(half) is not cache_utils.DynamicCache or half.offloading for half in halves):
            raise Unsupported("the cache is not the default one")
        for number, layer in enumerate(layers_of(self.cache)):
            sliding, is_own = type(layer) is cache_utils.DynamicSlidingWindowLayer, number < len(own.layers)
            has_window = sliding and is_own and layer.sliding_window > 1
            if type(layer) is not cache_utils.DynamicLayer and not has_window:
                raise Unsupported(f"the cache has a {type(layer).__name__}")
            if not layer.is_initialized:
                continue
            length, window = layer.get_seq_length(), layer.sliding_window - 1 if sliding else 0
            self.source = self.source or (0 if is_own else length)
            if length != (self.length - 1 if is_own else self.source):
                raise Unsupported("the cache is not as long as the tokens, as after inputs_embeds")
            role = Role.OWN_CACHE if is_own else Role.SOURCE_CACHE
            for tensor in (layer.keys, layer.values):
                is_usual = tensor.ndim == 4 and len(tensor) == self.batch and tensor.numel()
                if not is_usual or tensor.device != self.device:
                    raise Unsupported("the cache is on another device, or has an unusual shape")
                shape = ("batch", tensor.shape[1], "past" if is_own else "source", tensor.shape[3])
                part = Part(role, window, (split_of(tensor) or {}).get(HEADS))
                self.items.append(Item(part, (name, number), shape, tensor.dtype))
        if len(self.items) == 1:
            raise Unsupported("the model leaves its cache empty")
