"""Replays a graph's small calls from CUDA graphs, since the host cannot launch their kernels fast enough.

A recording serves one set of sizes and one set of weights. It reads its inputs from buffers that all
recordings share, and leaves its results in others, of which the caller gets copies.
"""

import array
import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import cuda_graphs
from .report import first_line
from .torch_internals import copy_all, is_profiling, is_weight, restrided, storage_key
from .triton_kernels.chaining import chained_launches

log = logging.getLogger(__name__)

_MOST_COPIED_BYTES = 64 * 2**20
_MOST_WRITTEN_BYTES = 2 * 2**30
"""A call that allocates more than this in all keeps the GPU busy by itself."""
_MOST_POOL_BYTES = 2**30
_MOST_RECORDINGS = 512
_MOST_REMEMBERED = 8192
_CALLS_PER_RECORDING = 64
"""The pace after the first `_MOST_RECORDINGS`. A recording costs a few calls, and may never be used."""


class _Result(NamedTuple):
    """A view of one of a recording's storages."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Recording(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    storages: list[Tensor]
    results: list[Any]

    def run(self, inputs: list[Tensor]) -> list[Any]:
        copy_all(self.inputs, inputs)
        self.graph.replay()
        copies = [each.clone() for each in self.storages]
        return [
            restrided(copies[each[0]], *each[1:]) if type(each) is _Result else each for each in self.results
        ]


def _storages_of(results: Sequence[Any]) -> dict[int, Tensor]:
    """Each as one row. Results that share one go on sharing it."""
    return {
        storage_key(each): each.as_strided((each.untyped_storage().nbytes() // each.itemsize,), (1,), 0)
        for each in results
        if isinstance(each, Tensor)
    }


def _extent(x: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _suits_buffers(inputs: list[Tensor], results: Sequence[Any]) -> bool:
    # A copy cannot write an expanded tensor.
    if any(
        not x.numel() or any(size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True))
        for x in inputs
    ):
        return False
    copied = (*inputs, *_storages_of(results).values())
    return sum(_extent(x) * x.itemsize for x in copied) <= _MOST_COPIED_BYTES


class _Table:
    """What one set of weights has recorded. It refers to no weight, and goes when they do."""

    def __init__(self) -> None:
        self.recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self.may_suit: OrderedDict[Hashable, bool] = OrderedDict()
        """Of the calls that have been seen."""
        self.credit = _MOST_RECORDINGS * _CALLS_PER_RECORDING
        self.pool_bytes = 0
        self._buffers: dict[Hashable, Tensor] = {}

    def buffer_like(self, x: Tensor, role: Hashable) -> Tensor:
        """Older recordings keep the smaller buffers that they know, which take as much again at most."""
        key, size = (role, x.dtype), max(1, _extent(x))
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = torch.empty(1 << (size - 1).bit_length(), dtype=x.dtype, device=x.device)
        return restrided(self._buffers[key], tuple(x.shape), x.stride(), 0)

    def is_due(self, key: Hashable) -> bool:
        """Whether to record this call, which has no recording. Most sizes that come once never return."""
        has_suited = self.may_suit.get(key)
        if has_suited is None:
            _keep(self.may_suit, key, True, _MOST_REMEMBERED)
        return bool(has_suited) and self.credit >= _CALLS_PER_RECORDING and self.pool_bytes < _MOST_POOL_BYTES


def _keep(table: OrderedDict, key: Hashable, entry: Any, most: int) -> None:
    table[key] = entry
    if len(table) > most:
        table.popitem(last=False)


class Replays:
    """Stands in for `function`, which must have passed `passes/replayable.py`.

    A recording runs `recorded` in its place, with chained launches if it `chains`.
    """

    def __init__(
        self, function: Callable[..., Any], recorded: Callable[..., Any], inputs: Sequence[Any], chains: bool
    ) -> None:
        self._function, self._recorded, self._chains = function, recorded, chains
        tensors = [place for place, each in enumerate(inputs) if isinstance(each, Tensor)]
        self._weights = [place for place in tensors if is_weight(inputs[place])]
        self._copied = [place for place in tensors if not is_weight(inputs[place])]
        self._sizes = [place for place, each in enumerate(inputs) if not isinstance(each, Tensor)]
        self._device = inputs[tensors[0]].device
        self._tables: weakref.WeakKeyDictionary[Any, _Table] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._has_failed = False

    def __call__(self, *inputs: Any) -> Any:
        # A profile is to show the operators.
        if self._has_failed or is_profiling() or (lane := cuda_graphs.current_lane(self._device)) is None:
            return self._function(*inputs)
        weights, copied = ([inputs[place] for place in each] for each in (self._weights, self._copied))
        lane = (lane, torch.is_inference_mode_enabled())
        sizes = (*[inputs[place] for place in self._sizes], *[(x.shape, x.stride()) for x in copied])
        key = (lane, _addresses(weights), sizes)
        owner = weights[0].untyped_storage() if weights else self
        with self._lock:
            table = self._tables.get(owner) or self._tables.setdefault(owner, _Table())
            table.credit = min(table.credit + 1, _MOST_RECORDINGS * _CALLS_PER_RECORDING)
            if recording := table.recordings.get(key):
                table.recordings.move_to_end(key)
                return recording.run(copied)
            if table.is_due(key):
                return self._run_and_record(table, key, inputs, copied)
        return self._function(*inputs)

    def _run_and_record(self, table: _Table, key: tuple, inputs: Sequence[Any], copied: list[Tensor]) -> Any:
        before = cuda_graphs.bytes_ever_allocated(self._device)
        results = self._function(*inputs)
        written = cuda_graphs.bytes_ever_allocated(self._device) - before
        if written > _MOST_WRITTEN_BYTES or not _suits_buffers(copied, results):
            table.may_suit[key] = False
            return results
        table.credit -= _CALLS_PER_RECORDING
        try:
            _keep(table.recordings, key, self._record(table, key[0], inputs, results), _MOST_RECORDINGS)
        except torch.OutOfMemoryError:  # The call itself has succeeded, and memory is better spent on calls.
            table.may_suit[key] = False
        except RuntimeError as error:  # An operator waits for the device, or another thread did.
            self._has_failed = True
            log.warning("A graph's calls run without a CUDA graph: %s", first_line(error))
        return results

    def _record(
        self, table: _Table, lane: Hashable, inputs: Sequence[Any], results: Sequence[Any]
    ) -> _Recording:
        own = list(inputs)
        for place in self._copied:
            own[place] = table.buffer_like(inputs[place], (lane, "input", place)).copy_(inputs[place])
        found = _storages_of(results)
        storages = [table.buffer_like(x, (lane, "result", number)) for number, x in enumerate(found.values())]

        def work() -> None:
            with chained_launches(self._chains):
                copy_all(storages, list(_storages_of(self._recorded(*own)).values()))

        work()  # Nothing can be built or loaded during a capture.
        before = cuda_graphs.bytes_reserved(self._device)
        graph = cuda_graphs.record(work, self._device)
        table.pool_bytes += max(0, cuda_graphs.bytes_reserved(self._device) - before)
        numbers = {key: number for number, key in enumerate(found)}
        views = [
            _Result(numbers[storage_key(x)], tuple(x.shape), x.stride(), int(x.storage_offset()))
            if isinstance(x, Tensor)
            else x
            for x in results
        ]
        return _Recording(graph, [own[place] for place in self._copied], storages, views)


def _addresses(weights: list[Tensor]) -> bytes:
    """Packed, since thousands of keys are kept."""
    return array.array("Q", map(Tensor.data_ptr, weights)).tobytes()
