"""The online softmax of both attention kernels, and the merge that joins the results of split keys.

A state is `(peak, mass, mixed)` for a block of rows: the largest score so far, and the sums of
`exp(score - peak)` and of the values weighted by that.
"""

import math

import torch
import triton
import triton.language as tl

from .access import dot, evaluate, load, store
from .chaining_kernel import release_next, wait_for_previous
from .plan import Plan, Slot, View
from .tiles import lanes_for


@triton.jit
def empty_state(ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    peak = tl.full((ROWS, 1), -float("inf"), tl.float32)
    return peak, tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, LANES), tl.float32)


@triton.jit
def first_state(
    sinks: tl.tuple, index: tl.tuple, limits: tl.tuple, split: tl.tensor, LANES: tl.constexpr
) -> tl.tuple:
    """For the rows at `index`. A sink is a key without a value, which the first split takes."""
    peak, mass, mixed = empty_state(index[1].shape[0], LANES)
    if len(sinks) > 0:
        peak = tl.where(split == 0, load(sinks[0], index, limits).to(tl.float32), peak)
        mass = tl.where(peak == -float("inf"), mass, 1.0)
    return peak, mass, mixed


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on results below 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _rescale(peak: tl.tensor, candidate: tl.tensor) -> tl.tuple:
    """The new peak, what to subtract from scores, and the old sums' factor."""
    new_peak = tl.maximum(peak, candidate)
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    return new_peak, shift, _exp(peak - shift)


@triton.jit
def attend(
    state: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    operands: tl.tuple,
    visible: tl.tensor,
    SCORE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The state after a block of keys and values, each [keys, lanes]. `operands` are loaded.

    Scores are [rows, keys], but those of a single row stand upright, as the keys do; see `along_keys`.
    """
    KEYS_AXIS: tl.constexpr = 0 if query.shape[0] == 1 else 1
    ON_TENSOR_CORES: tl.constexpr = query.shape[0] > 1 and key.shape[0] > 1
    if ON_TENSOR_CORES:
        products = dot(query, tl.trans(key), tl.zeros((query.shape[0], key.shape[0]), tl.float32), PRECISION)
    else:
        products = tl.sum(key.to(tl.float32) * query.to(tl.float32), 1, keep_dims=True)
    scores = tl.where(visible, evaluate(SCORE, (products,), operands), -float("inf"))
    peak, shift, factor = _rescale(state[0], tl.max(scores, KEYS_AXIS, keep_dims=True))
    weights = _exp(scores - shift)
    mass, mixed = state[1] * factor + tl.sum(weights, KEYS_AXIS, keep_dims=True), state[2] * factor
    if ON_TENSOR_CORES:
        mixed = dot(weights.to(value.dtype), value, mixed, PRECISION)
    elif key.shape[0] == 1:
        mixed += weights * value.to(tl.float32)
    else:
        mixed += tl.sum(weights * value.to(tl.float32), 0, keep_dims=True)
    return peak, mass, mixed


@triton.jit
def along_keys(columns: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The keys' numbers, shaped as the scores of `attend` are."""
    return tl.expand_dims(columns, 1 if ROWS == 1 else 0)


@triton.jit
def store_state(
    target: tl.tuple, state: tl.tuple, index: tl.tuple, limits: tl.tuple, ZERO_EMPTY_ROWS: tl.constexpr
) -> None:
    """`target` is `(result,)`, or a view for each part of the state if a merge follows."""
    peak, mass, mixed = state
    if len(target) > 1:
        store(target[1], (index[0], index[1], index[2]), (limits[0], limits[1]), peak)
        store(target[2], (index[0], index[1], index[2]), (limits[0], limits[1]), mass)
    else:
        mixed /= tl.where(mass == 0, 1.0, mass) if ZERO_EMPTY_ROWS else mass
    store(target[0], index, limits, mixed)


@triton.jit(do_not_specialize=["heads", "queries", "splits"])
def fxinject_attention_merge(
    parts: tl.tuple,
    result: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    ZERO_EMPTY_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    sequence, position = tl.program_id(0) // queries, tl.program_id(0) % queries + tl.zeros((1, 1), tl.int32)
    batch, head = sequence // heads, sequence % heads
    lanes, end = tl.arange(0, LANES)[None, :], (batch + 1) * splits
    peak, mass, mixed = empty_state(1, LANES)
    wait_for_previous(CHAINED)
    for first in range(batch * splits, end, STEP):
        part = first + tl.arange(0, STEP)[:, None]
        sums = load(parts[0], (part, head, position, lanes), (end, heads, queries, SIZE))
        peaks = load(parts[1], (part, head, position), (end, heads, queries))
        masses = load(parts[2], (part, head, position), (end, heads, queries))
        peaks = tl.where(part < end, peaks, -float("inf"))
        peak, shift, factor = _rescale(peak, tl.max(peaks, 0, keep_dims=True))
        weights = _exp(peaks - shift)
        mass = mass * factor + tl.sum(weights * masses, 0, keep_dims=True)
        mixed = mixed * factor + tl.sum(weights * sums, 0, keep_dims=True)
    index = (batch, head, position, lanes)
    store_state((result,), (peak, mass, mixed), index, (heads, queries, SIZE), ZERO_EMPTY_ROWS)


def plan_target(plan: Plan, result: Slot, splits: int) -> list[View]:
    """The `target` of `store_state`, in which split `s` of sequence `b` has row `b * splits + s`."""
    if splits == 1:
        return [result.view(*result.shape)]
    shape = (result.shape[0] * splits, *result.shape[1:])
    sums, peaks, masses = (plan.empty(each, torch.float32) for each in (shape, shape[:3], shape[:3]))
    return [sums.view(*shape), peaks.view(*shape[:3]).scattered(), masses.view(*shape[:3]).scattered()]


def plan_merge(plan: Plan, result: Slot, target: list[View], splits: int, zero_empty_rows: bool) -> None:
    _, heads, queries, size = result.shape
    plan.launch(
        fxinject_attention_merge,
        math.prod(result.shape[:3]) if splits > 1 else 0,
        warps=1 if splits <= 8 else 4,  # One warp needs no barriers.
        parts=target,
        result=result.view(*result.shape),
        heads=heads,
        queries=queries,
        splits=splits,
        SIZE=size,
        LANES=lanes_for(size),
        ZERO_EMPTY_ROWS=zero_empty_rows,
        STEP=8 if splits <= 8 else 32,
    )
