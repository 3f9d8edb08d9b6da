"""One call's keys and values. The step finds them through a table, so no recording holds on to them."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..parallel.shards import alike, part_of
from ..passes.stepping import CACHES, PLACE_WIDTH, Role
from ..torch_internals import restrided
from ..triton_kernels.cache import growing_strides, is_growing
from .state import State, read_at, write_at


@dataclasses.dataclass
class _Layer:
    owner: Any
    """The layer of transformers' cache."""
    grows: bool
    window: int
    memory: list[Tensor]
    """Keys and values, as [slots, batch, heads, size]."""
    as_given: Callable[[Tensor], Tensor]
    """Gives a tensor with this rank's heads the whole shape again."""

    def slots_for(self, positions: int) -> int:
        return min(positions, self.window + 1) if self.window else positions


def _adopted(cache: Tensor, length: int, slots: int) -> Tensor:
    """Memory with `slots` slots that holds `cache`, which ends at position `length`."""
    batch, heads, live, size = cache.shape
    shape, strides = (slots, batch, heads, size), growing_strides(cache.shape)
    in_place = (
        is_growing(cache) and cache.stride() == strides and live == length and not cache.storage_offset()
    )
    if in_place and cache.untyped_storage().nbytes() >= slots * strides[2] * cache.itemsize:
        return restrided(cache, shape, (strides[2], *strides[:2], 1), 0)
    memory = cache.new_empty(shape)
    if live == length:
        memory[:live] = cache.permute(2, 0, 1, 3)
    else:
        memory[torch.arange(length - live, length, device=cache.device) % slots] = cache.permute(2, 0, 1, 3)
    return memory


class Caches:
    def __init__(self, state: State, positions: int, buffered: Collection[int]) -> None:
        """Takes the tensors out of the state's cache, with room for `positions` in all.

        The items at the places `buffered` live in the recording's buffers instead.
        """
        self._root, self.positions, self._layers = {state.cache_name: state.cache}, positions, []
        self._buffered = {place: state.items[place] for place in buffered if state.items[place].is_in_cache}
        self._rows = [place for place, item in enumerate(state.items) if item.part.role in CACHES][::2]
        for item in (state.items[place] for place in self._rows if place not in buffered):
            owner = read_at(self._root, item.path[:-1])
            layer = _Layer(owner, item.part.role is Role.OWN_CACHE, item.part.window, [], alike(owner.keys))
            sizes = (state.length - 1, layer.slots_for(positions)) if layer.grows else (state.source,) * 2
            layer.memory = [_adopted(part_of(each), *sizes) for each in (owner.keys, owner.values)]
            owner.keys = owner.values = None
            self._layers.append(layer)

    def take_buffered(self) -> dict[int, Tensor]:
        taken = {place: read_at(self._root, item.path) for place, item in self._buffered.items()}
        for item in self._buffered.values():
            write_at(self._root, item.path, None)
        return taken

    def places(self) -> Tensor:
        table = np.zeros((len(self._rows), PLACE_WIDTH), np.int64)
        rows = (row for row, place in zip(table, self._rows, strict=True) if place not in self._buffered)
        for row, layer in zip(rows, self._layers, strict=True):
            row[:3] = *map(Tensor.data_ptr, layer.memory), len(layer.memory[0])
        return torch.from_numpy(table)

    def grow(self, positions: int) -> None:
        """One tensor at a time, to keep the peak low. A ring that has wrapped has its full size."""
        self.positions = positions
        for layer in self._layers:
            for number, old in enumerate(layer.memory):
                if layer.grows and len(old) < (slots := layer.slots_for(positions)):
                    layer.memory[number] = old.new_empty((slots, *old.shape[1:]))
                    layer.memory[number][: len(old)] = old

    def hand_back(self, length: int, origins: Tensor | None, buffers: dict[int, Tensor]) -> None:
        """Fills transformers' cache as eager would have left it after `length` positions."""
        live: Any
        for place, item in self._buffered.items():
            live = buffers[place][tuple(slice(length if size == "room" else None) for size in item.shape)]
            live = live if origins is None or "batch" not in item.shape else live[origins[:, length - 1]]
            write_at(self._root, item.path, live.clone(memory_format=torch.contiguous_format))
        while self._layers:
            layer = self._layers.pop()
            keys = layer.memory[0]
            live = slice(None)
            if layer.grows:
                first = max(0, length - layer.window) if layer.window else 0
                live = torch.arange(first, length, device=keys.device) % len(keys)
                live = live if origins is None else (live[:, None], origins[:, first:length].T)
            layer.owner.keys, layer.owner.values = (
                layer.as_given(each[live].permute(1, 2, 0, 3).clone(memory_format=torch.contiguous_format))
                for each in layer.memory
            )
            if layer.window:
                layer.owner.cumulative_length = length
