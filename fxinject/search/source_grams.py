"""`encoder_no_repeat_ngram_size`: a ban on every token that would complete an n-gram of the source."""

import math

import torch
from torch import Tensor

Grams = tuple[tuple[tuple[int, ...], ...], ...]
"""Each source's n-grams."""


class SourceGrams:
    def __init__(self, rows: int, room: int, size: int, device: torch.device | str) -> None:
        self._grams = torch.zeros((rows, room, size), dtype=torch.int64, device=device)
        self._offsets = torch.arange(2 - size, 1, device=device)

    def start(self, grams: Grams) -> None:
        rows, room, size = self._grams.shape
        padded = torch.tensor([each + ((-1,) * size,) * (room - len(each)) for each in grams], device="cpu")
        self._grams.copy_(padded.repeat_interleave(rows // len(grams), 0))

    def banned(self, scores: Tensor, tokens: Tensor, newest: Tensor) -> Tensor:
        positions, ends = newest + self._offsets, self._grams[..., -1]
        latest = tokens.index_select(1, positions.clamp(min=0)).masked_fill(positions < 0, -2)
        repeats = (self._grams[..., :-1] == latest[:, None]).all(2) & (ends >= 0) & (ends < scores.shape[1])
        # The n-grams that do not apply go to a spare column.
        wider = torch.nn.functional.pad(scores, (0, 1))
        return wider.scatter_(1, ends.where(repeats, scores.shape[1]), -math.inf)[:, :-1]
