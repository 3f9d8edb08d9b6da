"""Runs a graph's host part (`passes/host_part.py`) once for each size, and keeps its results on the GPU."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from . import cuda_graphs
from .passes.host_part import HostPart
from .torch_internals import fake_tensors, is_weight

_MOST_KEPT_BYTES = 256 * 2**20
_MOST_KEPT_SIZES = 512


def _bytes_of(tables: list[Tensor]) -> int:
    return sum(each.untyped_storage().nbytes() for each in tables)


class HostTables:
    def __init__(self, part: HostPart, inputs: Sequence[Any]) -> None:
        self._compute, self._places = part.module.forward, part.places
        with fake_tensors():
            self.examples: list[Tensor] = self._compute(*(inputs[place] for place in part.places))
        self._device = self.examples[0].device
        self._kept: dict[Hashable, list[Tensor]] = {}
        self._weight = next((place for place, each in enumerate(inputs) if is_weight(each)), None)

    def _key(self, inputs: Sequence[Any] | Mapping[int, Any]) -> tuple:
        """A table stays with its stream, or its memory could be reused while another stream reads it."""
        return cuda_graphs.current_lane(self._device), *[inputs[place] for place in self._places]

    def kept(self, sizes: Mapping[int, Any]) -> list[Tensor]:
        """Raises `KeyError` where it would have to compute them."""
        return self._kept[self._key(sizes)]

    def _tables(self, inputs: Sequence[Any]) -> list[Tensor]:
        lane, *sizes = key = self._key(inputs)
        if tables := self._kept.get(key):
            return tables
        tables = self._compute(*sizes)
        if lane is not None and _bytes_of(tables) <= _MOST_KEPT_BYTES:
            wanted = [tables, *self._kept.values()]
            if len(wanted) > _MOST_KEPT_SIZES or sum(map(_bytes_of, wanted)) > _MOST_KEPT_BYTES:
                self._kept.clear()
            self._kept[key] = tables
            if self._weight is not None:  # Dynamo's graphs outlive their model.
                self._watch = weakref.ref(
                    inputs[self._weight].untyped_storage(), lambda _: self._kept.clear()
                )
        return tables

    def supplying(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: function(*inputs, *self._tables(inputs))
