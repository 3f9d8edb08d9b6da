"""The Triton side of `fxinject::score`, and the pieces that the other kernels of a search share.

A program takes one *part* of one row. Scores are compared through their *order*, an int32 that sorts as they
do, and through *keys*, which add a token's index below the order, so that no two tokens are equal.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import search_state
from .search_state import Mark, State

PART = tl.constexpr(2048)
GROUPS = tl.constexpr(32)
"""Each part also reports the best order in this many groups of its tokens; see `sieve_kernel.py`."""
WARPS = 8
_RECALLED = tl.constexpr(512)

NAN_ORDER = tl.constexpr(2**31 - 1)
LOWEST_ORDER = tl.constexpr(-0x7F800000)
LOWEST_KEY = tl.constexpr(-0x7F800000 << 32)
FIELDS = tl.constexpr(search_state.FIELDS)

# As a constant, the layout is part of each kernel's cache key.
_NAMES = tl.constexpr(" ".join(State._fields))
_BELOW_MIN_LENGTH = tl.constexpr(Mark.BELOW_MIN_LENGTH.value)
_BELOW_MIN_NEW = tl.constexpr(Mark.BELOW_MIN_NEW.value)
_FORCED_FIRST = tl.constexpr(Mark.FORCED_FIRST.value)
_FORCED_LAST = tl.constexpr(Mark.FORCED_LAST.value)
_SUPPRESSED = tl.constexpr(Mark.SUPPRESSED.value)
_SUPPRESSED_ONCE = tl.constexpr(Mark.SUPPRESSED_ONCE.value)


@triton.constexpr_function
def _place(names: str, name: str) -> int:
    return names.split().index(name)


@triton.constexpr_function
def lanes_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def field(state: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return state + _place(_NAMES, NAME)


@triton.jit
def integer(state: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(field(state, NAME))


@triton.jit
def real(state: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return integer(state, NAME).to(tl.float64, bitcast=True)


@triton.jit
def order_of(score: tl.tensor) -> tl.tensor:
    """NaN comes above everything, as in `argmax`, and the two zeros are equal."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(score != score, NAN_ORDER, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


@triton.jit
def score_of(key: tl.tensor) -> tl.tensor:
    order = (key >> 32).to(tl.int32)
    size = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size)


@triton.jit
def key_of(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (order_of(score).to(tl.int64) << 32) + index


@triton.jit
def best_key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The index is mirrored, so that the first of equal scores wins."""
    return tl.max(key_of(score, 0x7FFFFFFF - index))


@triton.jit
def token_of(best: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (best & 0x7FFFFFFF)


@triton.jit
def own_part() -> tl.tuple:
    """The program's row, its number among all parts of all rows, and its tokens."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    return row, row * tl.num_programs(1) + part, part * PART + tl.arange(0, PART)


@triton.jit
def _recall(history: tl.tensor, at: tl.tensor, length: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    """Earlier tokens, and whether they lie in the program's own part."""
    ids = tl.load(history + at, at < length, other=-1)
    first = tl.program_id(1) * PART
    return ids, (ids >= first) & (ids < tl.minimum(first + PART, VOCABULARY))


@triton.jit(do_not_specialize=["logits", "row_stride", "stride", "capacity", "stores"])
def fxinject_score(
    logits: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    state: tl.tensor,
    marks: tl.tensor,
    scores: tl.tensor,
    stores: tl.tensor,
    bests: tl.tensor,
    peaks: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    row, part, index = own_part()
    inside = index < VOCABULARY
    logits, history, scores = logits + row * row_stride, tokens + row * capacity, scores + row * VOCABULARY
    score = tl.load(logits + index.to(tl.int64) * stride, inside, other=0).to(tl.float32)
    mark = tl.load(marks + index, inside, other=0).to(tl.int32)
    length, ngram = (integer(state, "newest") + 1).to(tl.int32), integer(state, "ngram").to(tl.int32)
    penalty, temperature = real(state, "penalty").to(tl.float32), real(state, "temperature").to(tl.float32)
    early_bans = tl.where(length < integer(state, "min_length"), _BELOW_MIN_LENGTH, 0)
    early_bans |= tl.where(length < integer(state, "min_new_length"), _BELOW_MIN_NEW, 0)
    forced = tl.where(length == integer(state, "force_first_at"), _FORCED_FIRST, 0)
    forced = tl.where(length == integer(state, "force_last_at"), _FORCED_LAST, forced)
    late_bans = tl.where(length == integer(state, "suppress_at"), _SUPPRESSED_ONCE, 0) | _SUPPRESSED

    if (penalty != 1) | (ngram > 0):
        # These scatter, so the part goes through memory. A token that comes twice gets the same value twice.
        tl.store(scores + index, score, inside)
        tl.debug_barrier()
        if penalty != 1:
            for start in range(tl.load(state + FIELDS + 2 * row + 1).to(tl.int32), length, _RECALLED):
                ids, own = _recall(history, start + tl.arange(0, _RECALLED), length, VOCABULARY)
                plain = tl.load(logits + ids * stride, own, other=0).to(tl.float32)
                tl.store(scores + ids, plain * tl.where(plain < 0, penalty, tl.div_rn(1.0, penalty)), own)
        tl.debug_barrier()
        if ngram > 0:
            for start in range(ngram - 1, length, _RECALLED):
                at = start + tl.arange(0, _RECALLED)
                ids, own = _recall(history, at, length, VOCABULARY)
                for back in range(1, ngram):
                    own &= tl.load(history + at - back, own, other=0) == tl.load(history + length - back)
                tl.store(scores + ids, float("-inf"), own)
        tl.debug_barrier()
        score = tl.load(scores + index, inside, other=0)

    score = tl.where((mark & early_bans) != 0, float("-inf"), score)
    score = tl.where(forced != 0, tl.where((mark & forced) != 0, 0.0, float("-inf")), score)
    score = tl.where((mark & late_bans) != 0, float("-inf"), score)
    # PyTorch's CUDA kernels also divide by a number through its reciprocal.
    score = tl.where(inside, score * tl.div_rn(1.0, temperature), float("-inf"))
    tl.store(scores + index, score, inside & (stores != 0))
    tl.store(bests + part, best_key(score, index))
    groups = tl.reshape(order_of(score), (PART // GROUPS, GROUPS))
    tl.store(peaks + part * GROUPS + tl.arange(0, GROUPS), tl.max(groups, 0))


def score_parts(
    logits: Tensor, tokens: Tensor, state: Tensor, marks: Tensor, scores: Tensor, stores: bool
) -> tuple[Tensor, Tensor]:
    """Returns each part's best key, and the peaks of its groups."""
    if logits.shape != scores.shape:
        raise ValueError(f"expected logits of shape {tuple(scores.shape)}, got {tuple(logits.shape)}")
    rows, vocabulary = scores.shape
    grid = (rows, triton.cdiv(vocabulary, PART.value))
    bests, peaks = state.new_empty(grid), state.new_empty((*grid, GROUPS.value), dtype=torch.int32)
    inputs = (logits, *logits.stride(), tokens, tokens.stride(0), state, marks)
    fxinject_score[grid](
        *inputs, scores, int(stores), bests, peaks, vocabulary, num_warps=WARPS, num_stages=1
    )
    return bests, peaks


def launch(logits: Tensor, tokens: Tensor, state: Tensor, marks: Tensor, scores: Tensor) -> None:
    with torch.cuda.device_of(scores):
        score_parts(logits, tokens, state, marks, scores, True)
