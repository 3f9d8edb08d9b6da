"""The Triton side of `fxinject::attention_step`.

A program serves some query heads of one key head, over one split of the earlier keys. It holds its first
block of them before the previous kernel has finished. The new key is attended to from registers, so no
program reads what another writes.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .access import load, load_operands, store
from .attention import LARGEST_HEAD
from .card import dot_precision
from .chaining_kernel import release_next, wait_for_previous
from .formula_kernel import triton_function
from .mixing import RESULT_ORDER
from .plan import Family, Plan, Slot, View
from .rotary_kernel import load_rotated, table_arguments
from .runner import run
from .softmax_kernel import along_keys, attend, first_state, plan_merge, plan_target, store_state
from .tiles import FEW_KEYS, attention_step_tile, ceil_div, lanes_for

_NOWHERE = tl.constexpr(2**31 - 1)
"""The entry of a key that is not to be touched. An entry is one head's key or value at one position."""


@triton.jit
def _cache_at(place: tl.tuple, NUMBER: tl.constexpr, like: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The keys or the values, as a view of [entries, size]."""
    return tl.multiple_of(tl.load(place[0] + NUMBER * place[1]).to(like.dtype), 16), SIZE, 1


@triton.jit
def _entries(ring: tl.tuple, row: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    lap_start, slots, batch_size, key_heads, key_head = ring
    slot = positions - lap_start
    slot = tl.where(slot < slots, slot, slot - slots)
    return tl.where(wanted, (slot * batch_size + row) * key_heads + key_head, _NOWHERE)


@triton.jit
def _within(positions: tl.tensor, live: tl.tuple) -> tl.tensor:
    return (positions >= live[0]) & (positions < live[1])


@triton.jit
def _load_earlier(
    caches: tl.tuple,
    ring: tl.tuple,
    origins: tl.tuple,
    batch: tl.tensor,
    positions: tl.tensor,
    live: tl.tuple,
    lanes: tl.tuple,
) -> tl.tuple:
    row = batch
    if origins is not None:
        row = load(origins, (batch, positions), (live[1],)).to(tl.int32)
    entries = _entries(ring, row, positions, _within(positions, live))
    key = load(caches[0], (entries[:, None], lanes[0][None, :]), (_NOWHERE, caches[0][1]))
    return key, load(caches[1], (entries[:, None], lanes[1][None, :]), (_NOWHERE, caches[1][1]))


@triton.jit(do_not_specialize=["batch_size", "window", "splits"])
def fxinject_attention_step(
    q: tl.tuple,
    new: tl.tuple,
    operands: tl.tuple,
    q_tables: tl.tuple,
    k_tables: tl.tuple,
    place: tl.tuple,
    seen: tl.tuple,
    origins: tl.tuple,
    sinks: tl.tuple,
    target: tl.tuple,
    batch_size: tl.tensor,
    window: tl.tensor,
    operand_width: tl.tensor,
    splits: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    SCORE: tl.constexpr,
    ZERO_EMPTY_ROWS: tl.constexpr,
    Q_ROTATION: tl.constexpr,
    K_ROTATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LOOPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Heads lie side by side in the cache, so programs that run together read neighbouring memory.
    ROW_BLOCKS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    rest, row_block = tl.program_id(0) // ROW_BLOCKS, tl.program_id(0) % ROW_BLOCKS
    part, key_head = rest // KEY_HEADS, rest % KEY_HEADS
    batch, split = part // splits, part % splits
    head = key_head * GROUP + row_block * ROWS + tl.arange(0, ROWS)[:, None]
    heads_end, zero = (key_head + 1) * GROUP, tl.zeros((1, 1), tl.int32)
    lanes = (tl.arange(0, KEY_LANES), tl.arange(0, VALUE_LANES))
    key_lanes, value_lanes = lanes[0][None, :], lanes[1][None, :]

    caches = (_cache_at(place, 0, q[0], KEY_SIZE), _cache_at(place, 1, q[0], VALUE_SIZE))
    slots, position = tl.load(place[0] + 2 * place[1]).to(tl.int32), tl.load(seen[0]).to(tl.int32)
    first = tl.where(window > 0, tl.maximum(position - window, 0), 0)
    ring = (first - first % slots, slots, batch_size, KEY_HEADS, key_head)
    # Blocks begin at multiples of 16, so that operands load as vectors.
    share = tl.cdiv(position - first // 16 * 16, splits * STEP) * STEP
    start = first // 16 * 16 + split * share
    live, early = (first, tl.minimum(start + share, position)), start + tl.arange(0, STEP)
    key, value = _load_earlier(caches, ring, origins, batch, early, live, lanes)
    early = along_keys(early, ROWS)
    wait_for_previous(CHAINED)
    release_next(CHAINED)  # Any sooner, the next kernel's weights would compete with these keys.

    # All loads come before the first product, so that their latencies overlap.
    limits = (heads_end, 1, operand_width)
    if len(new) > 0:
        own = load_operands(operands, (batch, head, zero, position + zero), limits)
        new_value = load(new[1], (batch, key_head, zero, value_lanes), (VALUE_SIZE,))
        new_key = load_rotated(new[0], k_tables, (batch, key_head, zero, key_lanes), (KEY_SIZE,), K_ROTATION)
    query = load_rotated(q, q_tables, (batch, head, zero, key_lanes), (heads_end, 1, KEY_SIZE), Q_ROTATION)
    given = load_operands(operands, (batch, head, zero, early), limits)

    state = first_state(sinks, (batch, head, zero), (heads_end, 1), split, VALUE_LANES)
    if len(new) > 0:
        state = attend(state, query, new_key, new_value, own, split == 0, SCORE, PRECISION)
        entry = _entries(ring, batch, position + zero, (split == 0) & (row_block == 0))
        store(caches[0], (entry, key_lanes), (_NOWHERE, KEY_SIZE), new_key)
        store(caches[1], (entry, value_lanes), (_NOWHERE, VALUE_SIZE), new_value)
    state = attend(state, query, key, value, given, _within(early, live), SCORE, PRECISION)
    if LOOPS:
        for begin in range(start + STEP, live[1], STEP):
            block = tl.multiple_of(begin, 16) + tl.arange(0, STEP)
            keys, values = _load_earlier(caches, ring, origins, batch, block, live, lanes)
            block = along_keys(block, ROWS)
            loaded = load_operands(operands, (batch, head, zero, block), limits)
            state = attend(state, query, keys, values, loaded, _within(block, live), SCORE, PRECISION)
    store_state(target, state, (part, head, zero, value_lanes), (heads_end, 1, VALUE_SIZE), ZERO_EMPTY_ROWS)


def _plan_launches(
    plan: Plan,
    inputs: list[Slot],
    operands: list[Slot],
    q_tables: list[Slot],
    k_tables: list[Slot],
    state: list[Slot],
    sinks: list[Slot],
    most_keys: int,
    window: int,
    score: str,
    zero_empty_rows: bool,
    rotary_width: int,
    interleaved: bool,
    key_heads: int,
    value_size: int,
    precision: str,
) -> None:
    (q, *new), (place, seen, *origins) = inputs, state
    batch, heads, _, key_size = q.shape
    sizes, group = (key_size, value_size), heads // key_heads
    if heads % key_heads or max(sizes) > LARGEST_HEAD:
        raise ValueError(f"cannot attend with queries {q.shape} and {key_heads} values of size {value_size}")
    plan.results = [result := plan.empty((batch, heads, 1, value_size), q.dtype, RESULT_ORDER)]
    operand_bytes = sum(operand.dtype.itemsize for operand in operands)
    most_live = min(most_keys, window + 16) if window else most_keys  # A block may begin 15 keys early.
    tile, splits = attention_step_tile(
        plan.card, batch, key_heads, group, most_live, *sizes, q.dtype.itemsize, operand_bytes
    )
    widths = [operand.shape[-1] if operand.shape else 1 for operand in operands]
    q_views, q_rotation = table_arguments(q, q_tables, rotary_width, interleaved)
    k_views, k_rotation = table_arguments(new[0] if new else q, k_tables, rotary_width, interleaved)
    target = plan_target(plan, result, splits)
    plan.launch(
        fxinject_attention_step,
        batch * splits * key_heads * ceil_div(group, tile.rows),
        tile.warps,
        tile.stages,
        q=q.view(batch, heads, 1, key_size),
        new=[each.view(batch, key_heads, 1, size) for each, size in zip(new, sizes, strict=False)],
        operands=[each.batched(batch, heads, 1, width) for each, width in zip(operands, widths, strict=True)],
        q_tables=q_views,
        k_tables=k_views,
        place=place.view(3).scattered(),
        seen=View(seen.position, ()).scattered(),
        origins=origins[0].view(batch, origins[0].shape[1]).scattered() if origins else None,
        sinks=[sink.by_row(batch, heads, 1) for sink in sinks],
        target=target,
        batch_size=batch,
        window=window,
        operand_width=min((width for width in widths if width != 1), default=0),
        splits=splits,
        KEY_HEADS=key_heads,
        GROUP=group,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        KEY_LANES=lanes_for(key_size),
        VALUE_LANES=lanes_for(value_size),
        SCORE=triton_function(score),
        ZERO_EMPTY_ROWS=zero_empty_rows,
        Q_ROTATION=q_rotation,
        K_ROTATION=k_rotation,
        PRECISION=precision,
        ROWS=tile.rows,
        STEP=tile.step,
        LOOPS=most_live > min(FEW_KEYS, splits * tile.step),
    )
    plan_merge(plan, result, target, splits, zero_empty_rows)


def plan_attention_step(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    (inputs, operands, q_tables, k_tables, state, sinks, most_keys), settings = arguments[:7], arguments[7:]
    batch, *head_shape = inputs[0].shape

    def plan_others(plan: Plan) -> None:
        for size, keys in itertools.product((1, 2, 4, 8, 16, 32, 64), (256, 512, 1024, 2048, 32768)):
            masks = [operand.resized(-1, most_keys, keys) for operand in operands]
            tensors, masks, for_q, for_k, own_sinks = (
                [each.resized(-4, batch, size) for each in group]
                for group in (inputs, masks, q_tables, k_tables, sinks)
            )
            places = [each.resized(-2, batch, size) for each in state]
            _plan_launches(plan, tensors, masks, for_q, for_k, places, own_sinks, keys, *settings)

    dtypes = tuple(each.dtype for group in arguments[:6] for each in group)
    plan.family = Family((settings, dtypes, *head_shape), (batch, most_keys), plan_others)


def launch(
    q: Tensor,
    new: list[Tensor],
    operands: list[Tensor],
    score: str,
    zero_empty_rows: bool,
    q_tables: list[Tensor],
    k_tables: list[Tensor],
    rotary_width: int,
    interleaved: bool,
    place: Tensor,
    seen: Tensor,
    origins: Tensor | None,
    window: int,
    most_keys: int,
    key_heads: int,
    value_size: int,
    sinks: Sequence[Tensor] = (),
) -> list[Tensor]:
    state = (place, seen) if origins is None else (place, seen, origins)
    groups = ((q, *new), operands, q_tables, k_tables if new else (), state, sinks)
    settings = (most_keys, window, score, zero_empty_rows, rotary_width, interleaved, key_heads, value_size)
    return run(plan_attention_step, groups, *settings, dot_precision(q.dtype))
