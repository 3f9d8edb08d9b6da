"""Greedy search and sampling, in which each row goes its own way."""

import threading
from collections import deque
from typing import Self

import torch
from torch import Tensor

from ..triton_kernels.choose import choose
from ..triton_kernels.search_state import BOARD_STEPS
from .base import Search
from .rules import Kind, Rules

GENERATOR_LOCK = threading.Lock()
"""Held by whoever reads or sets the state of the CUDA generator."""


class Sampling(Search):
    def __init__(
        self, kind: Kind, rows: int, capacity: int, vocabulary: int, device: torch.device | str
    ) -> None:
        super().__init__(kind, rows, vocabulary, device)
        self.tokens = self._state.new_zeros((rows, capacity))
        self._noise = torch.ones_like(self.scores) if kind.samples else None
        # The generator's seed and offset, before and after each of the latest draws.
        self._draws: deque[tuple[tuple[int, int], tuple[int, int]]] = deque(maxlen=BOARD_STEPS)

    def start(self, rules: Rules, input_ids: Tensor) -> None:
        super().start(rules, input_ids)
        self._draws.clear()

    def _generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.tokens.device.index]

    def _generator_state(self) -> tuple[int, int]:
        generator = self._generator()
        return generator.initial_seed(), generator.get_offset()

    def prepare(self) -> None:
        if self._noise is None:
            return
        with GENERATOR_LOCK:
            before = self._noise.is_cuda and self._generator_state()
            self._noise.exponential_()  # The very draw that `torch.multinomial` makes.
            if before:
                self._draws.append((before, self._generator_state()))

    def unprepare(self, steps: int) -> None:
        with GENERATOR_LOCK:
            for _ in range(min(steps, len(self._draws))):
                before, after = self._draws.pop()
                if self._generator_state() != after:  # Someone else has drawn, and would get those again.
                    return
                self._generator().set_offset(before[1])

    def choose(self, logits: Tensor) -> None:
        buffers = (self.tokens, self._state, self._marks, self.scores, self._board, self._noise)
        choose(self._without_source_grams(logits), *buffers, self.kind.sieve, self.kind.keeps_scores)

    def continue_from(self, smaller: Self) -> None:
        super().continue_from(smaller)
        self._draws = smaller._draws.copy()

    def _progress(self) -> list[Tensor]:
        return [self._state, self.tokens, *([] if self._noise is None else [self._noise])]

    def result(self) -> dict[str, Tensor]:
        sequences = self.tokens[:, : self._final_length()]
        return {"sequences": sequences.clone(memory_format=torch.contiguous_format)}
