"""The host's part of decoding: it queues steps ahead of the device, and watches for the end."""

import contextlib
import zlib
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..search import Rules, Unsupported
from .caches import Caches
from .program import Step
from .recording import Recording, Recordings
from .state import State

_LEAST_CAPACITY = 256
_LEAST_SPARE_POSITIONS = 128
_STEPS_AHEAD_ON_CPU = 0
_LARGE_MODEL_BYTES = 4 * 10**9
_MOST_STATE_BYTES_KEPT = 2**25
"""A recording whose buffers hold more of a cache goes with its call."""


def _capacity_for(length: int) -> int:
    return max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())


def positions_to_hold(length: int, max_length: int) -> int:
    """Caches grow by a share, which keeps the cost of growing linear and memory near an exact fit."""
    return min(max_length - 1, length + max(_LEAST_SPARE_POSITIONS, length // 32))


class Loop:
    """One call. `length` counts tokens, and a step at that length chooses the next one."""

    def __init__(
        self, recordings: Recordings, step: Step, state: State, rules: Rules, keeps_logits: bool
    ) -> None:
        self._recordings, self._step, self.state, self._rules = recordings, step, state, rules
        last, source = rules.max_length - 1, state.source
        lengths = range(state.length, _capacity_for(last) + 1)
        self._limit = step.longest(lengths, source)
        if self._limit < last:
            raise Unsupported(f"the model's code changes its course after {self._limit} tokens")
        wider = _capacity_for(source)
        self._source_capacity = wider if source and step.longest(lengths, wider) >= self._limit else source
        self._stream = torch.cuda.current_stream(state.device) if state.device.type == "cuda" else None
        # A deep queue rides out the host's pauses, but wastes steps at the end, so only short ones get it.
        depth = 1 if step.program.weight_bytes > _LARGE_MODEL_BYTES else 3
        self._ahead = depth if self._stream else _STEPS_AHEAD_ON_CPU
        self._keeps_logits = keeps_logits
        self._buffered = [place for place in step.program.stepping.used if state.items[place].is_in_cache]
        self._wait_for = team.wait_for if (team := step.program.team) else torch.cuda.Event.synchronize
        self.scores: list[Tensor] = []
        self.logits: list[Tensor] = []

    def checksum(self) -> int:
        """Of all that decides which tokens are chosen and how many steps are queued."""
        return zlib.crc32(repr((self._limit, self._rules)).encode())

    def _borrow(self, length: int, vocabulary: int) -> Recording:
        capacity = min(self._limit, _capacity_for(positions_to_hold(length, self._rules.max_length)))
        sizes = (vocabulary, capacity, self._source_capacity)
        self._inputs = self._step.inputs_at(*sizes[1:])
        # Dynamo's guards have checked all about the weights except where they lie.
        addresses = [each.data_ptr() if isinstance(each, Tensor) else each for each in self._inputs]
        modes = (self._stream, torch.is_inference_mode_enabled(), self._keeps_logits)
        self._key = (self._step.program, self._rules.kind, self.state.batch, sizes, modes, addresses)
        recording = self._recordings.take(self._key)
        if not recording:
            recording = Recording(self._step, self.state, self._rules.kind, *sizes)
            recording.logits = torch.empty_like(recording.search.scores) if self._keeps_logits else None
        return recording

    def _outgrown(self, smaller: Recording, length: int, caches: Caches) -> Recording:
        key, larger = self._key, self._borrow(length, smaller.search.scores.shape[1])
        larger.search.continue_from(smaller.search)
        larger.load(smaller.parts, self.state.source)
        larger.places.copy_(caches.places())
        self._give_back(key, smaller)
        return larger

    def _queued(self, recording: Recording, logits: Tensor | None) -> Any:
        """Keeps what the step that was just queued leaves, and returns an event for its end."""
        if self._rules.kind.keeps_scores:
            self.scores.append(recording.search.scores.clone())
        if self._keeps_logits and logits is not None:
            self.logits.append(logits.to(torch.float32, copy=True))
        return self._stream and self._stream.record_event()

    def run(self, prompt: Tensor, logits: Tensor, streamer: Any, keeps_cache: bool) -> dict[str, Tensor]:
        """Decodes from the prompt's last `logits` on. If that fails, its recording is not used again."""
        with torch.cuda.device(self.state.device) if self._stream else contextlib.nullcontext():
            try:
                return self._run(prompt, logits, streamer, keeps_cache)
            except BaseException:
                if self._stream:  # Queued steps still write to the recording's host memory.
                    self._stream.synchronize()
                raise

    def _run(self, prompt: Tensor, logits: Tensor, streamer: Any, keeps_cache: bool) -> dict[str, Tensor]:
        length, max_length = self.state.length, self._rules.max_length
        recording = self._borrow(length, logits.shape[1])
        recording.search.start(self._rules, prompt)
        recording.search.prepare()
        recording.search.choose(logits)
        pending = deque([(length, self._queued(recording, logits))])
        caches = Caches(self.state, positions_to_hold(length, max_length), recording.parts)
        recording.load(self.state.tensors | caches.take_buffered(), self.state.source)
        recording.places.copy_(caches.places(), non_blocking=True)

        while True:
            if not pending and length > recording.capacity:
                recording = self._outgrown(recording, length, caches)
            # A surplus step advances a recurrent state, and after the first token rewrites the prompt's keys.
            ahead = 0 if keeps_cache and (self._buffered or length == self.state.length) else self._ahead
            if len(pending) <= ahead and length < max_length and length <= recording.capacity:
                if length > caches.positions:
                    caches.grow(positions_to_hold(length, max_length))
                    recording.places.copy_(caches.places(), non_blocking=True)
                recording.advance(self._inputs)
                length += 1
                pending.append((length, self._queued(recording, recording.logits)))
                continue
            reached, event = pending.popleft()
            if event:
                self._wait_for(event)
            if streamer is not None:
                streamer.put(recording.search.host_tokens(reached - 1))
            if recording.search.ended_at() == reached:
                break

        search = recording.search
        if pending and self._stream:
            self._wait_for(pending[-1][1])
        search.unprepare(len(pending))
        del self.scores[reached - prompt.shape[1] :], self.logits[reached - prompt.shape[1] :]
        result = search.result()
        if keeps_cache:
            origins = None if search.origins is None else search.final_origins()  # type: ignore[attr-defined]
            caches.hand_back(reached - 1, origins, recording.parts)
        self._give_back(self._key, recording)
        return result

    def _give_back(self, key: Any, recording: Recording) -> None:
        if sum(recording.parts[place].nbytes for place in self._buffered) <= _MOST_STATE_BYTES_KEPT:
            self._recordings.give_back(key, recording)
