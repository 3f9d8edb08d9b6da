"""The Triton side of `fxinject::choose`: score, for sampling find the cut and race, then append."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import search_state
from .score_kernel import (
    FIELDS,
    LOWEST_KEY,
    NAN_ORDER,
    WARPS,
    best_key,
    field,
    integer,
    key_of,
    lanes_for,
    own_part,
    real,
    score_parts,
    token_of,
)
from .sieve_kernel import best_score, find_cuts

_BOARD_STEPS = tl.constexpr(search_state.BOARD_STEPS)
_FAILED = tl.constexpr(search_state.FAILED)
_OUTCOME = tl.constexpr(search_state.OUTCOME)
_STOPS = tl.constexpr(search_state.Mark.STOPS.value)
_ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=["stores"])
def fxinject_race(
    scores: tl.tensor,
    stores: tl.tensor,
    noise: tl.tensor,
    state: tl.tensor,
    bests: tl.tensor,
    cuts: tl.tensor,
    winners: tl.tensor,
    VOCABULARY: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Each part's best ratio of weight to noise. Weights need not sum to 1, since that moves no winner."""
    row, part, index = own_part()
    inside, at = index < VOCABULARY, row * VOCABULARY + index
    score, wait = tl.load(scores + at, inside, other=float("-inf")), tl.load(noise + at, inside, other=1)
    best = best_score(bests, row, PARTS)
    weight = tl.exp(score - best)
    kept = weight >= real(state, "min_p").to(tl.float32)
    if cuts is not None:
        kept &= key_of(score, index) >= tl.load(cuts + row)
    tl.store(scores + at, float("-inf"), inside & ~kept & (stores != 0))
    # A row whose best score is not finite has no distribution, which its winner shows by being NaN.
    ratio = tl.where(tl.abs(best) < float("inf"), tl.where(kept, weight / wait, 0.0), float("nan"))
    tl.store(winners + part, best_key(ratio, index))


@triton.jit(do_not_specialize=["capacity", "height", "samples"])
def fxinject_append(
    winners: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    state: tl.tensor,
    marks: tl.tensor,
    board: tl.tensor,
    height: tl.tensor,
    samples: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """One program takes all rows, since the end depends on all of them."""
    position, end = integer(state, "newest") + 1, integer(state, "end")
    pad, max_length = integer(state, "pad"), integer(state, "max_length")
    is_live = (end & _OUTCOME) == 0
    parts = tl.arange(0, lanes_for(PARTS))[None, :]
    # For each lane: 0 if its rows have finished, 1 if one goes on, 2 if one could not be sampled.
    status = tl.zeros((_ROWS,), tl.int32)
    for start in range(0, height, _ROWS):
        rows = start + tl.arange(0, _ROWS)
        inside = rows < height
        keys = tl.load(winners + rows[:, None] * PARTS + parts, inside[:, None] & (parts < PARTS), LOWEST_KEY)
        flags = state + FIELDS + 2 * rows
        was_finished = tl.load(flags, inside, other=1) != 0
        winner = tl.max(keys, 1)
        is_finished = was_finished | ((tl.load(marks + token_of(winner), inside, other=0) & _STOPS) != 0)
        has_failed = (samples != 0) & (winner >> 32 == NAN_ORDER)
        status = tl.maximum(status, tl.where(has_failed, 2, tl.where(is_finished, 0, 1)))
        token = tl.where(was_finished, pad, token_of(winner))
        tl.debug_barrier()  # Several warps read each number of the state, and one writes it.
        writes = inside & is_live
        tl.store(tokens + rows.to(tl.int64) * capacity + position, token, writes & (position < capacity))
        tl.store(board + 1 + position % _BOARD_STEPS * height + rows, token, writes)
        tl.store(flags, is_finished.to(tl.int64), writes)
    worst = tl.max(status)
    ends = (worst != 1) | (position + 1 >= max_length)
    end += tl.where(worst == 2, position + _FAILED, position) + 1
    tl.store(field(state, "end"), end, is_live & ends)
    tl.store(board, end, is_live & ends)
    tl.store(field(state, "newest"), position, is_live & ~ends)


def launch(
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
    samples = noise is not None
    with torch.cuda.device_of(scores):
        winners, peaks = score_parts(logits, tokens, state, marks, scores, keeps_scores or samples)
        rows, parts = winners.shape
        if samples:
            bests, winners = winners, torch.empty_like(winners)
            cuts = find_cuts(scores, state, bests, peaks, sieve == "top_k") if sieve else None
            arguments = (
                scores,
                int(keeps_scores),
                noise,
                state,
                bests,
                cuts,
                winners,
                scores.shape[1],
                parts,
            )
            fxinject_race[rows, parts](*arguments, num_warps=WARPS)
        fxinject_append[(1,)](
            winners, tokens, tokens.stride(0), state, marks, board, rows, int(samples), parts, num_stages=1
        )
