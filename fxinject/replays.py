"""Decides which of a graph's calls replay from CUDA graphs: the small ones, whose sizes and weights return.

The host cannot launch the kernels of such a call as fast as they run.
"""

import array
import logging
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from . import cuda_graphs
from .head_start import Budget, Weights
from .recorded_calls import RecordedCall, suits_buffers
from .report import first_line
from .torch_internals import is_profiling, is_weight
from .triton_kernels.chaining import chained_launches

log = logging.getLogger(__name__)

_MOST_BYTES_A_TENSOR = 48 * 2**20
"""A call whose tensors are larger on average keeps the GPU busy by itself."""
_MOST_ADDED_BYTES = 2**30
"""For the buffers and the pool of all recordings in the process."""
_MOST_RECORDINGS = 512
_MOST_REMEMBERED = 8192
_CALLS_PER_RECORDING = 64
"""The pace after the first `_MOST_RECORDINGS`. A recording costs a few calls, and may never be used."""
_MOST_FAILURES = 3

_LOCK = threading.Lock()
_TABLES: "weakref.WeakSet[_Table]" = weakref.WeakSet()
_STARTED: dict[Hashable, tuple[int, weakref.ref, list[weakref.ref]]] = {}
"""By lane: the thread, recording and inputs of a head start whose results are still in the buffers."""


class _Table:
    """What a graph has recorded for one set of weights. It refers to no weight, and goes when they do."""

    def __init__(self) -> None:
        self.recordings: OrderedDict[Hashable, RecordedCall] = OrderedDict()
        self.may_suit: OrderedDict[Hashable, bool] = OrderedDict()
        """Of the calls that have been seen."""
        self.credit = _MOST_RECORDINGS * _CALLS_PER_RECORDING
        self.added_bytes = 0
        """It never falls, since the pool keeps what a dropped recording has added."""
        _TABLES.add(self)

    def is_due(self, key: Hashable) -> bool:
        """Whether to record this call, which has no recording. Most sizes that come once never return."""
        if (may_suit := self.may_suit.get(key)) is None:
            _keep(self.may_suit, key, True, _MOST_REMEMBERED)
        if not may_suit or self.credit < _CALLS_PER_RECORDING:
            return False
        return sum(each.added_bytes for each in _TABLES) < _MOST_ADDED_BYTES


def _keep(table: OrderedDict, key: Hashable, entry: Any, most: int) -> None:
    table[key] = entry
    if len(table) > most:
        table.popitem(last=False)


def _key(lane: Hashable, addresses: bytes, copied: list[Tensor], sizes: list[int]) -> tuple:
    return (
        lane,
        torch.is_inference_mode_enabled(),
        addresses,
        *sizes,
        *[(x.shape, x.stride()) for x in copied],
    )


def _is_start_of(started: Any, recording: RecordedCall, copied: list[Tensor]) -> bool:
    if not started or started[0] != threading.get_ident() or started[1]() is not recording:
        return False
    return all(then() is now for then, now in zip(started[2], copied, strict=True))


def _drop_all_recordings() -> bool:
    """Returns whether there were any."""
    with _LOCK:
        tables = [each for each in _TABLES if each.recordings]
        for table in tables:
            table.recordings.clear()
            table.added_bytes = 0
    return bool(tables)


class Replays:
    """Stands in for `function`, which must have passed `passes/replayable.py`.

    A recording runs `chained` in its place, with chained launches, if that is given.
    """

    def __init__(
        self, function: Callable[..., Any], chained: Callable[..., Any] | None, inputs: Sequence[Any]
    ) -> None:
        self._function, self._chained = function, chained
        tensors = [place for place, each in enumerate(inputs) if isinstance(each, Tensor)]
        self._is_weight = [*map(is_weight, inputs)]
        self._copied = [place for place in tensors if not is_weight(inputs[place])]
        self._sizes = [place for place, each in enumerate(inputs) if not isinstance(each, Tensor)]
        self._budget = Budget()
        self._latest: tuple[Weights, weakref.ref[_Table]] | None = None
        self._device = inputs[tensors[0]].device
        self._tables: weakref.WeakKeyDictionary[Any, _Table] = weakref.WeakKeyDictionary()
        self._failures = 0

    def __call__(self, *inputs: Any) -> Any:
        try:
            return self._replay_or_run(inputs)
        except torch.OutOfMemoryError:
            if not _drop_all_recordings():
                raise
        return self._function(*inputs)  # It has no side effects.

    @property
    def brought(self) -> list[int]:
        """The places of the inputs that `start_early` needs."""
        return [*self._copied, *self._sizes]

    def start_early(self, read: Callable[[], list[Any]]) -> None:
        """Must come before each call, if before any. See `head_start.py`."""
        if (lane := self._lane()) is None:
            return
        with _LOCK:
            _STARTED.pop(lane, None)
            if not (self._latest and self._budget.allows_start()):
                return
            if not (table := self._latest[1]()):
                self._latest = None
                return
            brought, weights = read(), self._latest[0]
            copied, sizes = brought[: len(self._copied)], brought[len(self._copied) :]
            recording = table.recordings.get(_key(lane, weights.addresses, copied, sizes))
            if not (recording and recording.takes(copied)):
                return
            if not weights.can_be_read():
                self._latest = None
                return
            self._budget.note_start()
            recording.start(copied)
            _STARTED[lane] = threading.get_ident(), weakref.ref(recording), [*map(weakref.ref, copied)]

    def _lane(self) -> Hashable | None:
        """A profile is to show the operators."""
        return None if is_profiling() else cuda_graphs.current_lane(self._device)

    def _replay_or_run(self, inputs: Sequence[Any]) -> Any:
        if (lane := self._lane()) is None:
            return self._function(*inputs)
        weights, copied = [*compress(inputs, self._is_weight)], [inputs[place] for place in self._copied]
        addresses = array.array("Q", map(Tensor.data_ptr, weights)).tobytes()  # Thousands of keys are kept.
        key = _key(lane, addresses, copied, [inputs[place] for place in self._sizes])
        owner = weights[0].untyped_storage() if weights else self
        with _LOCK:
            started = _STARTED.pop(lane, None)
            table = self._tables.get(owner) or self._tables.setdefault(owner, _Table())
            table.credit = min(table.credit + 1, _MOST_RECORDINGS * _CALLS_PER_RECORDING)
            if recording := table.recordings.get(key):
                table.recordings.move_to_end(key)
                if not (was_started := _is_start_of(started, recording, copied)):
                    recording.start(copied)
                self._budget.note_call(was_started)
                if not (self._latest and self._latest[0].addresses == addresses):
                    self._latest = Weights(weights, addresses), weakref.ref(table)
                return recording.results()
            if self._failures < _MOST_FAILURES and table.is_due(key):
                return self._run_and_record(table, key, inputs, copied)
        return self._function(*inputs)

    def _run_and_record(self, table: _Table, key: tuple, inputs: Sequence[Any], copied: list[Tensor]) -> Any:
        before = cuda_graphs.ever_allocated(self._device)
        results = self._function(*inputs)
        tensors, written = map(operator.sub, cuda_graphs.ever_allocated(self._device), before)
        if written > tensors * _MOST_BYTES_A_TENSOR or not suits_buffers(copied, results):
            table.may_suit[key] = False
            return results
        table.credit -= _CALLS_PER_RECORDING
        try:
            with chained_launches(self._chained is not None):
                recording = RecordedCall(
                    self._chained or self._function, inputs, self._copied, results, lane=key[0]
                )
        except torch.OutOfMemoryError:  # The call itself has succeeded, and memory is better spent on calls.
            table.may_suit[key] = False
        except RuntimeError as error:  # An operator waits for the device, or another thread did.
            self._failures += 1
            log.warning("A call could not be recorded as a CUDA graph: %s", first_line(error))
        else:
            _keep(table.recordings, key, recording, _MOST_RECORDINGS)
            table.added_bytes += recording.added_bytes
        return results
