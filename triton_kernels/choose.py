"""`fxinject::choose`: one step of greedy search or sampling, from logits to the stop flags.

It scores the logits as `score.py` does. Without `noise` it takes the first best token. With exponential
`noise` it applies top-k, top-p and min-p and takes `argmax(probabilities / noise)`, as `torch.multinomial`
does. It then appends to `tokens`, and either advances `newest` or records the end in `state` and on the
`board` (see `search_state.py`). After the end it writes only `scores`.

`sieve` names the first of "top_k" and "top_p" that is in use, or is empty. `scores` is scratch space unless
`keeps_scores` is set.
"""

import math

from torch import Tensor

from . import score
from .registry import define_operator
from .search_state import BOARD_STEPS, FAILED, OUTCOME, Mark, State, field, row_fields, unpack


def _filter(scores: Tensor, now: State) -> None:
    if 0 < now.top_k < scores.shape[1]:
        scores.masked_fill_(scores < scores.topk(now.top_k).values[:, -1:], -math.inf)
    if now.top_p < 1:
        # The cut may fall among equal scores. CUDA's sort is stable, so there those of lower index go.
        rising, order = scores.sort()
        goes = rising.softmax(1).cumsum(1)[:, :-1] <= 1 - now.top_p
        scores.scatter_(1, order[:, :-1], rising[:, :-1].masked_fill(goes, -math.inf))
    if now.min_p > 0:
        chances = scores.softmax(1)
        scores.masked_fill_(chances < now.min_p * chances.amax(1, keepdim=True), -math.inf)


def reference(
    logits: Tensor,
    tokens: Tensor,
    state: Tensor,
    marks: Tensor,
    scores: Tensor,
    board: Tensor,
    noise: Tensor | None,
    sieve: str,
    keeps_scores: bool,
) -> None:
    now, (finished, _) = unpack(state), row_fields(state)
    if now.end & OUTCOME:
        return
    position = now.newest + 1

    def end(outcome: int) -> None:
        board[0] = field(state, "end").add_(outcome)

    score.reference(logits, tokens, state, marks, scores)
    if noise is None:
        best = scores.argmax(1)
    else:
        _filter(scores, now)
        chances = scores.softmax(1)
        if chances.isnan().any():
            return end(FAILED + position + 1)
        best = (chances / noise).argmax(1)
    tokens[:, position] = chosen = best.where(finished == 0, now.pad)
    board[1:].view(BOARD_STEPS, -1)[position % BOARD_STEPS] = chosen
    finished |= marks[best] & Mark.STOPS != 0
    if position + 1 >= now.max_length or finished.all():
        return end(position + 1)
    field(state, "newest").add_(1)


choose = define_operator(
    "choose(Tensor logits, Tensor(a!) tokens, Tensor(b!) state, Tensor marks, Tensor(c!) scores,"
    " Tensor(d!) board, Tensor? noise, str sieve, bool keeps_scores) -> ()",
    reference,
    lambda *args: None,
)
