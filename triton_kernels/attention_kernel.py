"""The Triton side of `fxinject::attention`: flash attention, split along the keys when queries are few.

A program serves one key head. Its rows are (query position, query head) pairs, so that the heads of a
group read their keys once, and even a single query fills part of a tensor-core tile.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .access import is_present, load, load_operands
from .attention import LARGEST_HEAD, RESULT_ORDER
from .cache import make_room
from .card import dot_precision
from .formula_kernel import triton_function
from .plan import Family, Plan, Slot
from .rotary_kernel import fill_cache, load_rotated, plan_fill, table_arguments
from .runner import run
from .softmax_kernel import attend, first_state, plan_merge, plan_target, store_state
from .tiles import FEW_ROWS, attention_tile, ceil_div, keys_per_split, lanes_for


@triton.jit(do_not_specialize=["key_heads", "queries", "past_length", "splits", "split_length"])
def fxinject_attention(
    q: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    operands: tl.tuple,
    q_tables: tl.tuple,
    k_tables: tl.tuple,
    new: tl.tuple,
    past: tl.tuple,
    sinks: tl.tuple,
    target: tl.tuple,
    key_heads: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    past_length: tl.tensor,
    splits: tl.tensor,
    split_length: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    SCORE: tl.constexpr,
    CAUSAL: tl.constexpr,
    ZERO_EMPTY_ROWS: tl.constexpr,
    Q_ROTATION: tl.constexpr,
    K_ROTATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row_blocks = tl.cdiv(queries * GROUP, ROWS)
    rest, row_block = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks
    sequence, split = rest // splits, rest % splits
    batch, key_head = sequence // key_heads, sequence % key_heads
    rows = row_block * ROWS + tl.arange(0, ROWS)[:, None]
    head, position = key_head * GROUP + rows % GROUP, rows // GROUP
    key_lanes, value_lanes = tl.arange(0, KEY_LANES), tl.arange(0, VALUE_LANES)[None, :]
    start = split * split_length * STEP
    stop = tl.minimum(start + split_length * STEP, length)

    index = (batch, head, position, key_lanes[None, :])
    query = load_rotated(q, q_tables, index, (queries, KEY_SIZE), Q_ROTATION)
    # With one block of rows, no other program reads these positions, so this one may write them first.
    if is_present(new[0][0]):
        fill_cache(
            keys,
            past[0],
            new[0],
            k_tables,
            batch,
            key_head,
            start,
            stop,
            past_length,
            KEY_SIZE,
            KEY_LANES,
            K_ROTATION,
        )
        if is_present(new[1][0]):
            fill_cache(
                values,
                past[1],
                new[1],
                (),
                batch,
                key_head,
                start,
                stop,
                past_length,
                VALUE_SIZE,
                VALUE_LANES,
                (),
            )
        tl.debug_barrier()

    if CAUSAL:
        stop = tl.minimum(stop, (row_block * ROWS + ROWS - 1) // GROUP + 1)
    state = first_state(sinks, (batch, head, position), (queries,), split, VALUE_LANES)
    for first in range(start, stop, STEP):
        columns = first + tl.arange(0, STEP)
        key = load(keys, (batch, key_head, columns[:, None], key_lanes[None, :]), (length, KEY_SIZE))
        value = load(values, (batch, key_head, columns[:, None], value_lanes), (length, VALUE_SIZE))
        loaded = load_operands(operands, (batch, head, position, columns[None, :]), (queries, length))
        visible = columns[None, :] < length
        if CAUSAL:
            visible &= columns[None, :] <= position
        state = attend(state, query, key, value, loaded, visible, SCORE, PRECISION)
    index = (batch * splits + split, head, position, value_lanes)
    store_state(target, state, index, (key_heads * GROUP, queries, VALUE_SIZE), ZERO_EMPTY_ROWS)


def _plan_launches(
    plan: Plan,
    inputs: list[Slot],
    operands: list[Slot],
    q_tables: list[Slot],
    k_tables: list[Slot],
    caches: list[Slot],
    past: list[Slot],
    sinks: list[Slot],
    score: str,
    causal: bool,
    zero_empty_rows: bool,
    rotary_width: int,
    interleaved: bool,
    precision: str,
) -> None:
    """`caches` are filled from `past`, where that is given, and from the new keys and values."""
    q, k, v = inputs
    batch, heads, queries, key_size = q.shape
    key_heads, sizes = k.shape[1], (key_size, v.shape[3])
    if heads % key_heads or max(sizes) > LARGEST_HEAD:
        raise ValueError(f"cannot attend with queries {q.shape}, keys {k.shape} and values {v.shape}")
    if k_tables and not caches:
        caches = [plan.empty(k.shape, k.dtype)]
    keys, values = (*caches, *(k, v)[len(caches) :])
    length, group = keys.shape[2], heads // key_heads
    past_length = length - k.shape[2]
    shape = (batch, heads, queries, sizes[1])
    result = plan.empty(shape, q.dtype, RESULT_ORDER)
    plan.results = [result]

    operand_bytes = sum(operand.dtype.itemsize for operand in operands)
    tile = attention_tile(plan.card, queries * group, *sizes, q.dtype.itemsize, operand_bytes)
    row_blocks = ceil_div(queries * group, tile.rows)
    pending: list[tuple[Slot, Slot | None]] = list(
        zip((k, v)[: len(caches)], past or (None, None), strict=False)
    )
    if max(queries * group, k.shape[2]) > FEW_ROWS or row_blocks != 1 or not length:
        for cache, (new, old), tables in zip(caches, pending, (k_tables, []), strict=False):
            plan_fill(plan, cache, old, new, tables, rotary_width, interleaved)
        pending, k_tables = [], []
    new_views = [
        new.view(batch, key_heads, k.shape[2], size) for (new, _), size in zip(pending, sizes, strict=False)
    ]
    past_views = [old and old.view(batch, key_heads, past_length, new.shape[3]) for new, old in pending]

    programs = batch * key_heads * row_blocks
    steps = keys_per_split(plan.card, programs, queries, length, tile.step) // tile.step
    splits = max(1, ceil_div(length, steps * tile.step))
    target = plan_target(plan, result, splits)
    q_views, q_rotation = table_arguments(q, q_tables, rotary_width, interleaved)
    k_views, k_rotation = table_arguments(k, k_tables, rotary_width, interleaved)
    plan.launch(
        fxinject_attention,
        programs * splits,
        tile.warps,
        tile.stages,
        q=q.view(*q.shape),
        keys=keys.view(batch, key_heads, length, sizes[0]),
        values=values.view(batch, key_heads, length, sizes[1]),
        operands=[operand.batched(batch, heads, queries, length) for operand in operands],
        q_tables=q_views,
        k_tables=k_views,
        new=[*new_views, None, None][:2],
        past=[*past_views, None, None][:2],
        sinks=[sink.by_row(batch, heads, queries) for sink in sinks],
        target=target,
        key_heads=key_heads,
        queries=queries,
        length=length,
        past_length=past_length,
        splits=splits,
        split_length=steps,
        GROUP=group,
        KEY_SIZE=sizes[0],
        VALUE_SIZE=sizes[1],
        KEY_LANES=lanes_for(sizes[0]),
        VALUE_LANES=lanes_for(sizes[1]),
        SCORE=triton_function(score),
        CAUSAL=causal,
        ZERO_EMPTY_ROWS=zero_empty_rows,
        Q_ROTATION=q_rotation,
        K_ROTATION=k_rotation,
        PRECISION=precision,
        ROWS=tile.rows,
        STEP=tile.step,
    )
    plan_merge(plan, result, target, splits, zero_empty_rows)


def plan_attention(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    ((q, k, v), operands, q_tables, k_tables, caches, _, sinks), settings = arguments[:7], arguments[7:]
    (batch, _, queries, _), length = q.shape, k.shape[2]
    if length < 2 or (caches and caches[0].shape[2] != length):
        return  # Decode steps meet their few kernels within 16 tokens.

    def plan_others(plan: Plan) -> None:
        for other in (2, 16, 65, 128, 1023, 1024):
            rows = other if queries == length else queries

            def resized(slots: list[Slot], old: int, new: int) -> list[Slot]:
                return [slot.resized(-4, batch, 1).resized(-2, old, new) for slot in slots]

            inputs = resized([q], queries, rows) + resized([k, v], length, other)
            masks = [each.resized(-1, length, other) for each in resized(operands, queries, rows)]
            tables = resized(q_tables, queries, rows), resized(k_tables, length, other)
            _plan_launches(
                plan,
                inputs,
                masks,
                *tables,
                resized(caches, length, other),
                [],
                resized(sinks, queries, rows),
                *settings,
            )

    dtypes = tuple(each.dtype for each in (q, *operands, *q_tables, *k_tables, *sinks))
    heads = (q.shape[1], k.shape[1], q.shape[3], v.shape[3])
    plan.family = Family((settings, dtypes, heads, len(caches), queries == length), length, plan_others)


def launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: list[Tensor],
    score: str,
    causal: bool,
    zero_empty_rows: bool,
    q_tables: list[Tensor],
    k_tables: list[Tensor],
    rotary_width: int,
    interleaved: bool,
    past: list[Tensor],
    cache: str,
    sinks: Sequence[Tensor] = (),
) -> list[Tensor]:
    caches = []
    if cache != "none":
        keys, holds_past_keys = make_room(past[0] if past else None, k, cache == "grow")
        values, holds_past_values = make_room(past[1] if past else None, v, cache == "grow")
        caches = [keys, values]
        if holds_past_keys and holds_past_values:
            past = []
    groups = ((q, k, v), operands, q_tables, k_tables, caches, past, sinks)
    settings = (score, causal, zero_empty_rows, rotary_width, interleaved, dot_precision(q.dtype))
    return run(plan_attention, groups, *settings) + caches
