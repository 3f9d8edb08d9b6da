"""One plain call as a CUDA graph.

It reads its inputs from buffers that all recordings on its stream share, and leaves its results in others,
of which the caller gets copies. So only one may be made or run at a time.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import cuda_graphs
from .torch_internals import copy_all, elements_spanned, restrided, storage_key

_MOST_COPIED_BYTES = 64 * 2**20
_BUFFERS: weakref.WeakValueDictionary[Hashable, torch.UntypedStorage] = weakref.WeakValueDictionary()
"""The largest for each role. Older recordings keep smaller ones, which take as much again at most."""


class _Result(NamedTuple):
    """A view of one of a recording's storages."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def _storages_of(results: Sequence[Any]) -> dict[int, Tensor]:
    """Each as one row. Results that share one go on sharing it."""
    return {
        storage_key(each): each.as_strided((each.untyped_storage().nbytes() // each.itemsize,), (1,), 0)
        for each in results
        if isinstance(each, Tensor)
    }


def _extent(x: Tensor) -> int:
    """In bytes."""
    return x.itemsize * elements_spanned(x.shape, x.stride())


def suits_buffers(inputs: Sequence[Tensor], results: Sequence[Any]) -> bool:
    storages = _storages_of(results)
    is_expanded = any(
        size > 1 and not step for x in inputs for size, step in zip(x.shape, x.stride(), strict=True)
    )
    is_reinterpreted = any(
        isinstance(x, Tensor) and x.dtype != storages[storage_key(x)].dtype for x in results
    )
    if is_expanded or is_reinterpreted or not all(map(Tensor.numel, inputs)):
        return False
    return sum(map(_extent, (*inputs, *storages.values()))) <= _MOST_COPIED_BYTES


class RecordedCall:
    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        copied: list[int],
        results: Sequence[Any],
        lane: Hashable,
    ) -> None:
        """`copied` are the places of the inputs that each call brings. `results` are an earlier call's."""
        self.added_bytes = 0
        found, given = _storages_of(results), [inputs[place] for place in copied]
        self._inputs = [self._buffer_like(x, (lane, "input", number)) for number, x in enumerate(given)]
        self._storages = [
            self._buffer_like(x, (lane, "result", number)) for number, x in enumerate(found.values())
        ]
        numbers = {key: number for number, key in enumerate(found)}
        self._results = [
            _Result(numbers[storage_key(x)], tuple(x.shape), x.stride(), int(x.storage_offset()))
            if isinstance(x, Tensor)
            else x
            for x in results
        ]
        own = dict(enumerate(inputs)) | dict(zip(copied, self._inputs, strict=True))

        def work() -> None:
            copy_all(self._storages, list(_storages_of(function(*own.values())).values()))

        copy_all(self._inputs, given)
        work()  # Nothing can be built or loaded during a capture.
        device = self._storages[0].device
        before = cuda_graphs.bytes_reserved(device)
        self._graph = cuda_graphs.record(work, device)
        self.added_bytes += max(0, cuda_graphs.bytes_reserved(device) - before)

    def _buffer_like(self, x: Tensor, role: Hashable) -> Tensor:
        storage = _BUFFERS.get(key := (x.device, role))
        if storage is None or storage.nbytes() < _extent(x):
            size = 1 << max(0, _extent(x) - 1).bit_length()
            storage = _BUFFERS[key] = torch.UntypedStorage(size, device=x.device)
            self.added_bytes += size
        return torch.empty(0, dtype=x.dtype, device=x.device).set_(storage, 0, x.shape, x.stride())

    def takes(self, inputs: list[Any]) -> bool:
        """For inputs that have the right sizes, but that no guard has seen yet."""
        return all(
            type(x) is Tensor and x.dtype is own.dtype and x.device == own.device and not x.requires_grad
            for x, own in zip(inputs, self._inputs, strict=True)
        )

    def start(self, inputs: list[Tensor]) -> None:
        copy_all(self._inputs, inputs)
        self._graph.replay()

    def results(self) -> list[Any]:
        copies = [each.clone() for each in self._storages]
        return [restrided(copies[x[0]], *x[1:]) if type(x) is _Result else x for x in self._results]
