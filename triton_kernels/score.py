"""`fxinject::score`: the logits processors that treat each token by itself.

Writes float32 `scores` from `logits`, in this order: repetition penalty, n-gram ban, minimum lengths, forced
tokens, suppressed tokens, temperature. `search_state.py` describes `state` and `marks`. Ids in `tokens` that
lie beyond the vocabulary are neither penalised nor banned.
"""

import math

import torch
from torch import Tensor

from .registry import define_operator
from .search_state import Mark, row_fields, unpack


def _among(history: Tensor, counted: Tensor, vocabulary: int) -> Tensor:
    """Which tokens of the vocabulary each row's counted history holds."""
    counted = counted & (history >= 0) & (history < vocabulary)
    found = counted.new_zeros(len(history), vocabulary + 1)
    return found.scatter_(1, history.where(counted, vocabulary), True)[:, :-1]


def reference(logits: Tensor, tokens: Tensor, state: Tensor, marks: Tensor, scores: Tensor) -> None:
    now, vocabulary = unpack(state), logits.shape[1]
    length = now.newest + 1
    history = tokens[:, :length]
    scores.copy_(logits)

    def ban(mark: int) -> None:
        scores.masked_fill_(marks & mark != 0, -math.inf)

    if now.penalty != 1:
        counted = torch.arange(length, device=tokens.device) >= row_fields(state)[1][:, None]
        penalised = torch.where(scores < 0, scores * now.penalty, scores / now.penalty)
        scores.copy_(penalised.where(_among(history, counted, vocabulary), scores))
    if 0 < now.ngram <= length:
        grams = history.unfold(1, now.ngram, 1)
        would_repeat = (grams[:, :, :-1] == grams[:, -1:, 1:]).all(2)
        scores.masked_fill_(_among(grams[:, :, -1], would_repeat, vocabulary), -math.inf)
    ban(
        Mark.BELOW_MIN_LENGTH * (length < now.min_length) | Mark.BELOW_MIN_NEW * (length < now.min_new_length)
    )
    for at, mark in ((now.force_first_at, Mark.FORCED_FIRST), (now.force_last_at, Mark.FORCED_LAST)):
        if length == at:
            scores.copy_(torch.where(marks & mark != 0, 0.0, -math.inf))
    ban(Mark.SUPPRESSED | Mark.SUPPRESSED_ONCE * (length == now.suppress_at))
    scores /= now.temperature


score = define_operator(
    "score(Tensor logits, Tensor tokens, Tensor state, Tensor marks, Tensor(a!) scores) -> ()",
    reference,
    lambda *args: None,
)
