"""What every search shares: its buffers, and how the host starts it and learns of its end."""

import abc
import itertools
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..triton_kernels.search_state import BOARD_STEPS, FAILED, FIELDS, OUTCOME, Mark, field
from .rules import Ids, Kind, Rules
from .source_grams import SourceGrams

_CALLS = itertools.count()


class Search(abc.ABC):
    """Serves one call at a time. Buffers keep their addresses, so a recording of `choose` lasts."""

    tokens: Tensor
    """The running sequences. Columns after `newest` hold valid ids that mean nothing."""
    origins: Tensor | None = None
    """For beams, the row that holds each position's key; see `attention_step.py`."""

    def __init__(self, kind: Kind, rows: int, vocabulary: int, device: torch.device | str) -> None:
        self.kind = kind
        self.scores = torch.zeros((rows, vocabulary), dtype=torch.float32, device=device)
        self._state = torch.zeros(FIELDS + 2 * rows, dtype=torch.int64, device=device)
        self.newest = field(self._state, "newest")
        self._marks = torch.zeros(vocabulary, dtype=torch.uint8, device=device)
        self._marked: dict[Mark, Ids] = {}
        self._board = self._on_host([0] * (1 + BOARD_STEPS * rows))
        self._board_view = self._board.numpy()
        self._call = 0
        self._grams = SourceGrams(rows, *kind.source_grams, device) if kind.source_grams else None

    def _on_host(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device="cpu", pin_memory=self._state.is_cuda)

    def start(self, rules: Rules, input_ids: Tensor) -> None:
        rows, prompt = input_ids.shape
        unpenalised = [rules.unpenalised] * rows if isinstance(rules.unpenalised, int) else rules.unpenalised
        if len(unpenalised) != rows:
            raise ValueError(f"prompt_ignore_length has {len(unpenalised)} entries for {rows} rows")
        self._rules, self._prompt = rules, prompt
        self._call = (1 + next(_CALLS) % (2**31 - 1)) << 32
        horizon = max(0, rules.hopes_until - prompt)
        state = rules.state._replace(newest=prompt - 1, end=self._call, prompt=prompt, horizon=horizon)
        self._state.copy_(self._on_host(state.pack(unpenalised)), non_blocking=True)
        self._mark(rules.marked if prompt <= 1 else {**rules.marked, Mark.FORCED_FIRST: ()})
        self.tokens.zero_()[:, :prompt] = input_ids
        if self._grams:
            self._grams.start(rules.source_grams)

    def _without_source_grams(self, scores: Tensor) -> Tensor:
        return self._grams.banned(scores, self.tokens, self.newest) if self._grams else scores

    def _mark(self, marked: dict[Mark, Ids]) -> None:
        if marked == self._marked:
            return
        marks = np.zeros(len(self._marks), np.uint8)
        for mark, ids in marked.items():
            # Forcing a token that does not exist is an IndexError, as in transformers. Banning one is not.
            is_forced = mark in (Mark.FORCED_FIRST, Mark.FORCED_LAST)
            marks[[each for each in ids if is_forced or 0 <= each < len(marks)]] |= mark.value
        self._marks.copy_(torch.from_numpy(marks))
        self._marked = marked

    def prepare(self) -> None:  # noqa: B027 (most searches have nothing to do)
        """The host's part of a step, which comes before `choose` and must not be recorded."""

    def unprepare(self, steps: int) -> None:  # noqa: B027
        """Takes back the last calls of `prepare`, which came after the end."""

    @abc.abstractmethod
    def choose(self, logits: Tensor) -> None:
        """Appends a token to each row and advances `newest`, all on the device.

        The step that ends the search leaves `newest` where it is, and later ones change only `scores`. So the
        host may run ahead, and the model then repeats its last step.
        """

    def _outcome(self) -> int:
        word = int(self._board_view[0])
        return word & OUTCOME if word & ~OUTCOME == self._call else 0

    def ended_at(self) -> int | None:
        """The final length, prompt included, once the search has ended. Never waits for the device."""
        return outcome & ~FAILED if (outcome := self._outcome()) else None

    def host_tokens(self, position: int) -> Tensor:
        """The tokens at one of the latest positions, whose step must have finished. Not for beams."""
        self._raise_if_failed(position + 1)
        return self._board[1:].view(BOARD_STEPS, -1)[position % BOARD_STEPS].clone()

    def continue_from(self, smaller: Self) -> None:
        """Takes over a search that has run out of capacity. The device must be idle."""
        self._rules, self._prompt, self._call = smaller._rules, smaller._prompt, smaller._call
        self._mark(smaller._marked)
        self._board.copy_(smaller._board)
        if self._grams:
            self._grams.start(self._rules.source_grams)
        for own, other in zip(self._progress(), smaller._progress(), strict=True):
            own[..., : other.shape[-1]] = other

    @abc.abstractmethod
    def _progress(self) -> list[Tensor]:
        """The device buffers that carry over from step to step."""

    def _raise_if_failed(self, length: int) -> None:
        if self._outcome() == FAILED + length:
            raise RuntimeError("cannot sample: a row's probabilities contain inf or nan, or are all zero")

    def _final_length(self) -> int:
        if (length := self.ended_at()) is None:
            raise RuntimeError("the search has not ended")
        self._raise_if_failed(length)
        return length

    @abc.abstractmethod
    def result(self) -> dict[str, Tensor]:
        """Copies of what `generate` returns, by transformers' names, once `ended_at` has an answer."""
