"""Finds where top-k and top-p cut a row, without sorting it.

Both keep the tokens from some key upwards (see `score_kernel.py`). Many programs first narrow the cut down to
a few *candidates*, and one program a row then finds it among them:

- With top-k, the k-th best peak of a group is at most the k-th best score. The candidates reach it.
- With top-p alone, tokens fall into bands by their distance from the best. Each pass weighs 16 runs of bands,
  and the next splits the run that holds the cut. The candidates fill the last band.

A token weighs `exp(score - best)`. Weights from different programs are summed as integers, so that every
program and every run gets the same sum, whatever the order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .score_kernel import (
    GROUPS,
    LOWEST_KEY,
    LOWEST_ORDER,
    WARPS,
    integer,
    key_of,
    lanes_for,
    order_of,
    own_part,
    real,
    score_of,
)

_PASSES = tl.constexpr(3)
_BANDS_PER_UNIT = tl.constexpr(128)  # The last of 16^3 bands starts at exp(-32), and holds all the rest.
_WEIGHT_UNIT = tl.constexpr(2.0**40)
_HIGHEST_KEY = tl.constexpr(2**63 - 1)
_FEW = tl.constexpr(128)
_CHUNK = tl.constexpr(1024)


@triton.jit
def best_score(bests: tl.tensor, row: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    parts = tl.arange(0, lanes_for(PARTS))
    return score_of(tl.max(tl.load(bests + row * PARTS + parts, parts < PARTS, other=LOWEST_KEY)))


@triton.jit
def _in_units(weight: tl.tensor) -> tl.tensor:
    return (weight * _WEIGHT_UNIT).to(tl.int64)


@triton.jit
def _to_drop(total: tl.tensor, state: tl.tensor) -> tl.tensor:
    return (total.to(tl.float64) * (1 - real(state, "top_p"))).to(tl.int64)


@triton.jit
def _band_of(distance: tl.tensor) -> tl.tensor:
    return tl.minimum(distance * _BANDS_PER_UNIT, 16.0**_PASSES - 1).to(tl.int32)


@triton.jit
def _run_with_cut(
    weights: tl.tensor, state: tl.tensor, row: tl.tensor, passes: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """The leading hexadecimal digits of the cut's band, one from each pass so far."""
    parts, digits = tl.arange(0, lanes_for(PARTS))[:, None], tl.arange(0, 16)
    run, to_drop = 0, tl.zeros((), tl.int64)
    for done in range(passes):
        each = weights + ((row * PARTS + parts) * _PASSES + done) * 16 + digits[None, :]
        weight = tl.sum(tl.load(each, parts < PARTS, other=0), 0)
        to_drop = tl.where(done == 0, _to_drop(tl.sum(weight), state), to_drop)
        # Whatever the rounding, the run that is chosen holds a token.
        nearest = tl.min(tl.where(weight > 0, digits, 15))
        onwards = tl.sum(tl.where(digits[None, :] >= digits[:, None], weight[None, :], 0), 1)
        digit = tl.max(tl.where((onwards > to_drop) & (weight > 0), digits, nearest))
        to_drop -= tl.sum(tl.where(digits > digit, weight, 0))
        run = run * 16 + digit
    return run


@triton.jit(do_not_specialize=["done"])
def fxinject_weigh(
    scores: tl.tensor,
    state: tl.tensor,
    bests: tl.tensor,
    weights: tl.tensor,
    done: tl.tensor,
    VOCABULARY: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row, part, index = own_part()
    score = tl.load(scores + row * VOCABULARY + index, index < VOCABULARY, other=float("-inf"))
    distance = best_score(bests, row, PARTS) - score
    run = _run_with_cut(weights, state, row, done, PARTS)
    digit, digits = (_band_of(distance) >> 4 * (_PASSES - 1 - done)) - 16 * run, tl.arange(0, 16)
    weight = tl.sum(tl.where(digit[None, :] == digits[:, None], tl.exp(-distance)[None, :], 0.0), 1)
    tl.store(weights + (part * _PASSES + done) * 16 + digits, _in_units(weight))


@triton.jit
def _floor_of_top_k(peaks: tl.tensor, state: tl.tensor, row: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The k-th best peak, rounded down to 20 bits, which are found one by one."""
    groups = tl.arange(0, lanes_for(COUNT))
    peak = tl.load(peaks + row * COUNT + groups, groups < COUNT, other=LOWEST_ORDER) >> 12
    top_k, floor = integer(state, "top_k"), -(1 << 19)
    for bit in range(20):
        higher = floor + (1 << (19 - bit))
        floor = tl.where(tl.sum((peak >= higher).to(tl.int32)) >= top_k, higher, floor)
    return floor << 12


@triton.jit
def fxinject_shortlist(
    scores: tl.tensor,
    state: tl.tensor,
    bests: tl.tensor,
    hints: tl.tensor,
    tallies: tl.tensor,
    candidates: tl.tensor,
    VOCABULARY: tl.constexpr,
    PARTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """A row's tallies are its number of candidates, and the weights that top-p sees below and above them."""
    row, _, index = own_part()
    tallies += 3 * row
    score = tl.load(scores + row * VOCABULARY + index, index < VOCABULARY, other=float("-inf"))
    if TOP_K:
        listed = order_of(score) >= _floor_of_top_k(hints, state, row, PARTS * GROUPS)
    else:
        distance = best_score(bests, row, PARTS) - score
        beyond, weight = (
            _band_of(distance) - _run_with_cut(hints, state, row, _PASSES, PARTS),
            tl.exp(-distance),
        )
        tl.atomic_add(tallies + 1, _in_units(tl.sum(tl.where(beyond > 0, weight, 0.0))), sem="relaxed")
        tl.atomic_add(tallies + 2, _in_units(tl.sum(tl.where(beyond < 0, weight, 0.0))), sem="relaxed")
        listed = beyond == 0
    listed &= score > float("-inf")
    count = tl.sum(listed.to(tl.int32))
    if count > 0:
        places = tl.atomic_add(tallies, count.to(tl.int64), sem="relaxed") + tl.cumsum(listed.to(tl.int32), 0)
        tl.store(candidates + row * VOCABULARY + places - 1, key_of(score, index), listed)


@triton.jit
def _read(shortlist: tl.tuple, at: tl.tensor, WEIGHED: tl.constexpr) -> tl.tuple:
    """Keys, whether they are still in the running, and their weights, which are 1 unless `WEIGHED`."""
    candidates, count, floor, best = shortlist
    key = tl.load(candidates + at, at < count, other=LOWEST_KEY)
    running = (at < count) & (key >= floor)
    weight = _in_units(tl.exp(score_of(key) - best)) if WEIGHED else tl.full(key.shape, 1, tl.int64)
    return key, running, tl.where(running, weight, 0)


@triton.jit
def _split(shortlist: tl.tuple, pivot: tl.tensor, WEIGHED: tl.constexpr) -> tl.tuple:
    """The weight up to the pivot, the last key up to it, and the first key after it."""
    weights = tl.zeros((_CHUNK,), tl.int64)
    last, first = tl.full((_CHUNK,), LOWEST_KEY, tl.int64), tl.full((_CHUNK,), _HIGHEST_KEY, tl.int64)
    for start in range(0, shortlist[1], _CHUNK):
        key, running, weight = _read(shortlist, start + tl.arange(0, _CHUNK), WEIGHED)
        weights += tl.where(key <= pivot, weight, 0)
        last = tl.where(running & (key <= pivot), tl.maximum(last, key), last)
        first = tl.where(running & (key > pivot), tl.minimum(first, key), first)
    return tl.sum(weights), tl.max(last), tl.min(first)


@triton.jit
def _first_kept(shortlist: tl.tuple, to_drop: tl.tensor, high: tl.tensor, WEIGHED: tl.constexpr) -> tl.tensor:
    """The lowest key that, with those below it, outweighs `to_drop`. If none does, the highest: `high`."""
    to_drop = tl.maximum(to_drop, 0)
    if shortlist[1] <= _FEW:
        key, running, weight = _read(shortlist, tl.arange(0, _FEW), WEIGHED)
        up_to = tl.sum(tl.where(key[:, None] <= key[None, :], weight[:, None], 0), 0)
        low = tl.min(tl.where(running & (up_to > to_drop), key, high))
    else:
        # The bounds jump to keys that exist, so this takes about log2(count) turns.
        low = shortlist[2]
        while low < high:
            below, last, first = _split(shortlist, (low & high) + ((low ^ high) >> 1), WEIGHED)
            low, high = tl.where(below > to_drop, low, first), tl.where(below > to_drop, last, high)
    return low


@triton.jit
def fxinject_cut(
    state: tl.tensor,
    bests: tl.tensor,
    tallies: tl.tensor,
    candidates: tl.tensor,
    cuts: tl.tensor,
    VOCABULARY: tl.constexpr,
    PARTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    candidates, tallies = candidates + row * VOCABULARY, tallies + 3 * row
    count, below, above = tl.load(tallies).to(tl.int32), tl.load(tallies + 1), tl.load(tallies + 2)
    best, top_p = best_score(bests, row, PARTS), real(state, "top_p")
    cut, highest = tl.full((), LOWEST_KEY, tl.int64), tl.full((), _HIGHEST_KEY, tl.int64)
    if TOP_K:
        shortlist = (candidates, count, cut, best)
        _, high, _ = _split(shortlist, highest, False)
        # Clearing the index keeps every token that ties with the k-th.
        cut = _first_kept(shortlist, count - integer(state, "top_k"), high, False) >> 32 << 32
    if top_p < 1:
        shortlist = (candidates, count, cut, best)
        weight, high, _ = _split(shortlist, highest, True)
        to_drop = _to_drop(below + weight + above, state) - below
        cut = _first_kept(shortlist, to_drop, high, True)
    tl.store(cuts + row, cut)


def find_cuts(scores: Tensor, state: Tensor, bests: Tensor, peaks: Tensor, has_top_k: bool) -> Tensor:
    """Each row's lowest key that passes."""
    rows, parts = grid = tuple(bests.shape)
    settings = {"VOCABULARY": scores.shape[1], "PARTS": parts, "num_warps": WARPS, "num_stages": 1}
    hints = peaks
    if not has_top_k:
        hints = state.new_empty((*grid, _PASSES.value, 16))
        for done in range(_PASSES.value):
            fxinject_weigh[grid](scores, state, bests, hints, done, **settings)
    tallies, cuts = state.new_zeros((rows, 3)), state.new_empty(rows)
    candidates = torch.empty_like(scores, dtype=torch.int64)
    fxinject_shortlist[grid](scores, state, bests, hints, tallies, candidates, TOP_K=has_top_k, **settings)
    fxinject_cut[(rows,)](state, bests, tallies, candidates, cuts, TOP_K=has_top_k, **settings)
    return cuts
