"""What transformers carries from one step to the next."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.generation.utils import ALL_CACHE_NAMES

from ..parallel.shards import split_of
from ..passes.sharding import HEADS
from ..passes.stepping import Part, Role
from ..search import Unsupported


class Item(NamedTuple):
    """Where a part of the state stands among the model's arguments, and all of its form that is fixed."""

    part: Part
    path: tuple[Any, ...]
    """An argument's name, then the keys, indices or attributes that lead to the tensor."""
    shape: tuple[int | str, ...]
    dtype: torch.dtype

    @property
    def is_in_cache(self) -> bool:
        return self.part.role not in (Role.TOKENS, Role.GROWING, Role.SOURCE)


_HYBRID = cache_utils.LinearAttentionAndFullAttentionLayer
_TWINS = {
    cache_utils.DynamicSlidingWindowLayer: cache_utils.DynamicLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer: _HYBRID,
}
"""The kind of layer that a trace sees. It has no window, or crossing one would need a second graph.

The loop drops the positions that a window would.
"""
_INDEXED = getattr(cache_utils, "DynamicIndexedLayer", _HYBRID)  # Later releases lack it.
_TWINS |= {kind: kind for kind in (*_TWINS.values(), _INDEXED, cache_utils.LinearAttentionLayer)}
_LAYERS = (cache_utils.CacheLayerMixin, cache_utils.LinearAttentionCacheLayerMixin)
Path = tuple[Any, ...]


def read_at(holder: Any, path: Path) -> Any:
    """Dynamo traces this and `write_at`, and some releases cannot trace a union of types."""
    for key in path:
        holder = holder[key] if isinstance(holder, (list, tuple, dict)) else getattr(holder, key)
    return holder


def write_at(root: Any, path: Path, tensor: Tensor | None) -> None:
    holder = read_at(root, path[:-1])
    if isinstance(holder, (list, dict)):
        holder[path[-1]] = tensor
    elif not isinstance(holder, tuple):
        setattr(holder, path[-1], tensor)
    elif tensor is not None:
        holder[path[-1]].copy_(tensor)


class State:
    """The model's arguments after the prompt and the first new token, split into the parts that vary."""

    def __init__(self, prompt: Tensor, before: dict[str, Any], after: dict[str, Any]) -> None:
        self.device, self.batch, self.length, self.source = prompt.device, len(prompt), prompt.shape[1] + 1, 0
        self.others, self.positions = dict(after), after.get("position_ids")
        self.items = [Item(Part(Role.TOKENS), (), ("batch", "room"), torch.int64)]
        self.tensors: dict[int, Tensor] = {}
        """The parts that are neither tokens nor caches, by their place among the items."""
        names = [
            name
            for name, each in after.items()
            if isinstance(each, cache_utils.Cache) or (name in ALL_CACHE_NAMES and each is not None)
        ]
        if len(names) != 1:
            raise Unsupported("the model keeps no cache that transformers knows")
        self.cache_name, self.cache = names[0], after[names[0]]
        self.has_stock_cache = type(self.cache) in (cache_utils.DynamicCache, cache_utils.EncoderDecoderCache)
        self.others[names[0]] = self._emptied(self.cache, (names[0],))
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

    def _emptied(self, given: Any, path: Path) -> Any:
        """Adds the tensors in a part of the cache, and returns a twin without them for the trace to fill."""
        if isinstance(given, Tensor):
            return self._add_field(Part(Role.RECURRENT), path, given, {})
        if isinstance(given, list | tuple):
            return [self._emptied(each, (*path, place)) for place, each in enumerate(given)]
        if isinstance(given, dict):
            return {key: self._emptied(each, (*path, key)) for key, each in given.items()}
        if not isinstance(given, cache_utils.Cache) and path[-2:-1] not in ((), ("layers",)):
            return given
        if getattr(given, "offloading", False) or getattr(given, "record_past", False):
            raise Unsupported("the cache is not the default one")
        fields = vars(given) | (self._add_layer(given, path) if isinstance(given, _LAYERS) else {})
        twin = object.__new__(_TWINS.get(type(given), type(given)))
        for name, each in fields.items():
            vars(twin)[name] = each if name[0] == "_" else self._emptied(each, (*path, name))
        return twin

    def _add_layer(self, layer: Any, path: Path) -> dict[str, None]:
        """Returns the fields that grow."""
        if type(layer) not in _TWINS:
            raise Unsupported(f"the cache is not the default one: it has a {type(layer).__name__}")
        if not getattr(layer, "is_initialized", False):
            return {}
        slides, is_own = _TWINS[type(layer)] is not type(layer), "cross_attention_cache" not in path
        if slides and not (is_own and layer.sliding_window > 1):
            raise Unsupported("the cache has a window over the source, or over one position")
        length, window = layer.get_seq_length(), layer.sliding_window - 1 if slides else 0
        self.source = self.source or (0 if is_own else length)
        if length != (self.length - 1 if is_own else self.source):
            raise Unsupported("the cache is not as long as the tokens, as after inputs_embeds")
        role, size = (Role.OWN_CACHE, "room") if is_own else (Role.SOURCE_CACHE, "source")
        for field in ("keys", "values"):
            if (tensor := getattr(layer, field)).ndim != 4 or len(tensor) != self.batch:
                raise Unsupported("the cache has an unusual shape")
            self._add_field(
                Part(role, window, (split_of(tensor) or {}).get(HEADS)), (*path, field), tensor, {2: size}
            )
        if getattr(layer, "indexer_keys", None) is None:
            return {"keys": None, "values": None}
        self._add_field(Part(Role.HISTORY), (*path, "indexer_keys"), layer.indexer_keys, {1: "room"})
        return {"keys": None, "values": None, "indexer_keys": None}

    def _add_field(self, part: Part, path: Path, tensor: Tensor, lengths: dict[int, str]) -> None:
        if not tensor.numel() or tensor.device != self.device or not (part.heads or type(tensor) is Tensor):
            raise Unsupported("the cache is on another device, or has an unusual part")
        batch = {0: "batch"} if tensor.shape[:1] == (self.batch,) else {}
        sizes = dict(enumerate(tensor.shape)) | batch | lengths
        self.items.append(Item(part, path, tuple(sizes.values()), tensor.dtype))
