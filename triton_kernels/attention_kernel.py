"""The Triton side of `fxinject::attention`: flash attention, split along the keys when queries are few.

A program serves one key head. Its rows are (query position, query head) pairs, so that the heads of a
group read their keys once, and even a single query fills part of a tensor-core tile.

Blocks of keys are *open* where nothing is hidden from any of the rows, and take neither masks nor bounds.
The blocks around them are *edges*. The rest are skipped, unless a row turns out to have only masked keys.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .access import is_present, load, load_operands
from .attention import LARGEST_HEAD
from .attention_cudnn import plan_cudnn, suits_cudnn
from .cache import make_room
from .card import dot_precision, on_tensor_cores
from .chaining_kernel import release_next, wait_for_previous
from .formula_kernel import triton_function
from .mixing import RESULT_ORDER
from .plan import Family, Plan, Slot
from .rotary_kernel import fill_cache, load_rotated, plan_fill, table_arguments
from .runner import run
from .softmax_kernel import attend, first_state, plan_merge, plan_target, store_state
from .spans import SPAN_WIDTH
from .spans_kernel import FAR_ABOVE_HIDDEN, shared_ranges
from .tiles import ATTENTION_LENGTHS, FEW_ROWS, attention_tile, ceil_div, keys_per_split, lanes_for

_BAND_BYTES = 16 * 2**20
"""So many keys and values stay in L2."""


@triton.jit
def _load_block(
    source: tl.tuple, corner: tl.tuple, limits: tl.tuple, STEP: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """`source` is a view or a descriptor."""
    batch, key_head, first = corner
    if isinstance(source, tl.tensor_descriptor):
        return source.load([batch, key_head, first, 0]).reshape(STEP, LANES)
    else:
        index = (batch, key_head, first + tl.arange(0, STEP)[:, None], tl.arange(0, LANES)[None, :])
        return load(source, index, limits)


@triton.jit
def _attend_block(
    state: tl.tuple,
    query: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    operands: tl.tuple,
    place: tl.tuple,
    limits: tl.tuple,
    block: tl.tensor,
    STEP: tl.constexpr,
    SCORE: tl.constexpr,
    IS_EDGE: tl.constexpr,
    CAUSAL: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    batch, key_head, head, position = place
    corner, columns = (batch, key_head, block * STEP), block * STEP + tl.arange(0, STEP)
    if IS_EDGE:
        key = _load_block(keys, corner, (limits[1], KEY_SIZE), STEP, query.shape[1])
        value = _load_block(values, corner, (limits[1], VALUE_SIZE), STEP, state[2].shape[1])
        visible = columns[None, :] < limits[1]
        if CAUSAL:
            visible &= columns[None, :] <= position
    else:
        key = _load_block(keys, corner, (KEY_SIZE,), STEP, query.shape[1])
        value = _load_block(values, corner, (VALUE_SIZE,), STEP, state[2].shape[1])
        visible = True
    loaded = load_operands(operands, (batch, head, position, columns[None, :]), limits)
    return attend(state, query, key, value, loaded, visible, SCORE, PRECISION)


@triton.jit
def _between(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _blocks(
    spans: tl.tuple, start: tl.tensor, stop: tl.tensor, open_stop: tl.tensor, STEP: tl.constexpr
) -> tl.tuple:
    """Three ranges of blocks, each within the one before: finite, live and open, as in `spans.py`."""
    first = start // STEP
    finite = (first, tl.maximum(tl.cdiv(stop, STEP), first))
    live, open_start = finite, start
    if spans is not None:
        finite_keys, live_keys, open_keys = spans
        low = _between(finite_keys[0] // STEP, finite[0], finite[1])
        finite = (low, _between(tl.cdiv(finite_keys[1], STEP), low, finite[1]))
        low = _between(live_keys[0] // STEP, finite[0], finite[1])
        live = (low, _between(tl.cdiv(live_keys[1], STEP), low, finite[1]))
        open_start, open_stop = open_keys[0], tl.minimum(open_stop, open_keys[1])
    low = _between(tl.cdiv(open_start, STEP), live[0], live[1])
    return finite, live, (low, _between(open_stop // STEP, low, live[1]))


@triton.jit
def _own_rows(row_blocks: tl.tensor, band: tl.tensor) -> tl.tuple:
    """Which split of which sequence, and which block of its rows.

    Programs run through a band of those at a time, last rows first: under a causal mask these take longest.
    """
    first, within = tl.program_id(0) // (band * row_blocks) * band, tl.program_id(0) % (band * row_blocks)
    width = tl.minimum(tl.num_programs(0) // row_blocks - first, band)
    return first + within % width, row_blocks - 1 - within // width


@triton.jit(do_not_specialize=["key_heads", "queries", "past_length", "splits", "split_length", "band"])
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
    spans: tl.tuple,
    target: tl.tuple,
    key_heads: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    past_length: tl.tensor,
    splits: tl.tensor,
    split_length: tl.tensor,
    band: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    SCORE: tl.constexpr,
    OPEN_SCORE: tl.constexpr,
    CAUSAL: tl.constexpr,
    ZERO_EMPTY_ROWS: tl.constexpr,
    Q_ROTATION: tl.constexpr,
    K_ROTATION: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    rest, row_block = _own_rows(tl.cdiv(queries * GROUP, ROWS), band)
    sequence, split = rest // splits, rest % splits
    batch, key_head = sequence // key_heads, sequence % key_heads
    rows = row_block * ROWS + tl.arange(0, ROWS)[:, None]
    head, position = key_head * GROUP + rows % GROUP, rows // GROUP
    key_lanes, value_lanes = tl.arange(0, KEY_LANES), tl.arange(0, VALUE_LANES)[None, :]
    start = split * split_length * STEP
    stop = tl.minimum(start + split_length * STEP, length)

    wait_for_previous(CHAINED)
    own_spans = None
    if len(spans) > 0:
        runs: tl.tuple = ()
        for first in tl.static_range(0, ROWS, 32):
            own = tl.minimum(row_block * ROWS + first + tl.arange(0, min(ROWS, 32)), queries * GROUP - 1)
            runs = runs + ((batch, key_head * GROUP + own % GROUP, own // GROUP),)  # noqa: RUF005
        own_spans = shared_ranges(spans[0], runs)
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

    open_stop = stop
    if CAUSAL:
        open_stop = tl.minimum(stop, row_block * ROWS // GROUP + 1)
        stop = tl.minimum(stop, (row_block * ROWS + ROWS - 1) // GROUP + 1)
    outer, around, inner = _blocks(own_spans, start, stop, open_stop, STEP)

    state = first_state(sinks, (batch, head, position), (queries,), split, VALUE_LANES)
    place, limits = (batch, key_head, head, position), (queries, length)
    for block in range(inner[0], inner[1]):
        state = _attend_block(
            state,
            query,
            keys,
            values,
            operands,
            place,
            limits,
            block,
            STEP,
            OPEN_SCORE,
            False,
            False,
            KEY_SIZE,
            VALUE_SIZE,
            PRECISION,
        )
    # Each turn takes the blocks `around` less those in `inner`. As a loop, the two turns share their code.
    for _ in range(1 + len(spans)):
        hole = inner[1] - inner[0]
        for block in range(around[0], around[1] - hole):
            state = _attend_block(
                state,
                query,
                keys,
                values,
                operands,
                place,
                limits,
                tl.where(block < inner[0], block, block + hole),
                STEP,
                SCORE,
                True,
                CAUSAL,
                KEY_SIZE,
                VALUE_SIZE,
                PRECISION,
            )
        if len(spans) > 0:
            is_low = tl.min(tl.where(position < queries, state[0], 0.0)) <= FAR_ABOVE_HIDDEN
            inner = around
            around = (tl.where(is_low, outer[0], inner[0]), tl.where(is_low, outer[1], inner[1]))
    index = (batch * splits + split, head, position, value_lanes)
    store_state(target, state, index, (key_heads * GROUP, queries, VALUE_SIZE), ZERO_EMPTY_ROWS)


def _may_be_dense(operand: Slot, queries: int) -> bool:
    return operand.shape[-2] == queries and operand.shape[-1] > 1


def _plan_launches(
    plan: Plan,
    inputs: list[Slot],
    operands: list[Slot],
    q_tables: list[Slot],
    k_tables: list[Slot],
    caches: list[Slot],
    past: list[Slot],
    sinks: list[Slot],
    spans: list[Slot],
    score: str,
    open_score: str,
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

    operand_bytes = sum(each.dtype.itemsize for each in operands if _may_be_dense(each, queries))
    tile = attention_tile(
        plan.card, batch * key_heads, queries * group, length, *sizes, q.dtype.itemsize, operand_bytes
    )
    row_blocks = ceil_div(queries * group, tile.rows)
    pending: list[tuple[Slot, Slot | None]] = list(
        zip((k, v)[: len(caches)], past or (None, None), strict=False)
    )
    if max(queries * group, k.shape[2]) > FEW_ROWS or row_blocks != 1 or not length:
        for cache, (new, old), tables in zip(caches, pending, (k_tables, []), strict=False):
            plan_fill(plan, cache, old, new, tables, rotary_width, interleaved)
        pending, k_tables = [], []
    if not (operands or causal or sinks or pending) and suits_cudnn(plan.card, q, keys, values, score):
        rotated = plan.empty(q.shape, q.dtype, RESULT_ORDER) if q_tables else q
        if q_tables:
            plan_fill(plan, rotated, None, q, q_tables, rotary_width, interleaved)
        plan_cudnn(plan, result, rotated, keys, values, score)
        return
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
    pairs = list(zip((keys, values), sizes, strict=True))
    sources: list[Any] = [each.view(batch, key_heads, length, size) for each, size in pairs]
    by_descriptors = (
        (tile.rows >= 64 and q.dtype.itemsize == 2 and not pending)
        and (keys.allows_descriptor and values.allows_descriptor)
        and plan.affords_descriptors(2 * batch * heads * queries * length * sum(sizes))
    )
    if by_descriptors:
        sources = [each.descriptor(1, 1, tile.step, lanes_for(size)) for each, size in pairs]
    band = _BAND_BYTES // (steps * tile.step * sum(sizes) * q.dtype.itemsize)
    plan.launch(
        fxinject_attention,
        programs * splits,
        tile.warps,
        tile.stages,
        tile.registers if by_descriptors else 0,  # Addresses would spill.
        q=q.view(*q.shape),
        keys=sources[0],
        values=sources[1],
        operands=[operand.batched(batch, heads, queries, length) for operand in operands],
        q_tables=q_views,
        k_tables=k_views,
        new=[*new_views, None, None][:2],
        past=[*past_views, None, None][:2],
        sinks=[sink.by_row(batch, heads, queries) for sink in sinks],
        spans=[each.batched(batch, heads, queries, SPAN_WIDTH).scattered() for each in spans],
        target=target,
        key_heads=key_heads,
        queries=queries,
        length=length,
        past_length=past_length,
        splits=splits,
        split_length=steps,
        band=max(1, min(band, batch * key_heads * splits)),
        GROUP=group,
        KEY_SIZE=sizes[0],
        VALUE_SIZE=sizes[1],
        KEY_LANES=lanes_for(sizes[0]),
        VALUE_LANES=lanes_for(sizes[1]),
        SCORE=triton_function(score),
        OPEN_SCORE=triton_function(open_score if spans else score),
        CAUSAL=causal,
        ZERO_EMPTY_ROWS=zero_empty_rows,
        Q_ROTATION=q_rotation,
        K_ROTATION=k_rotation,
        PRECISION=on_tensor_cores(precision, q.dtype) if tile.rows >= 64 else precision,
        ROWS=tile.rows,
        STEP=tile.step,
    )
    plan_merge(plan, result, target, splits, zero_empty_rows)


def plan_attention(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    ((q, k, v), operands, q_tables, k_tables, caches, _, sinks, spans), settings = (
        arguments[:8],
        arguments[8:],
    )
    (batch, _, queries, _), length = q.shape, k.shape[2]
    if length < 2 or (caches and caches[0].shape[2] != length):
        return  # Decode steps meet their few kernels within 16 tokens.

    def plan_other(plan: Plan, sequences: int, other: int) -> None:
        rows = other if queries == length else queries

        def resized(slots: list[Slot], old: int, new: int) -> list[Slot]:
            return [slot.resized(-4, batch, sequences).resized(-2, old, new) for slot in slots]

        inputs = resized([q], queries, rows) + resized([k, v], length, other)
        masks = [each.resized(-1, length, other) for each in resized(operands, queries, rows)]
        tables = resized(q_tables, queries, rows), resized(k_tables, length, other)
        by_row = resized(sinks, queries, rows), resized(spans, queries, rows)
        _plan_launches(plan, inputs, masks, *tables, resized(caches, length, other), [], *by_row, *settings)

    def plan_others(plan: Plan) -> None:
        # For each tile, a length that allows vectors and one that does not.
        lengths = (2, 16, *(end + step for end in ATTENTION_LENGTHS for step in (-1, 0, 1, 16)))
        for sequences, other in itertools.product((1, 256), lengths):
            plan_other(plan, sequences, other)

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
    spans: Sequence[Tensor] = (),
    open_score: str = "",
) -> list[Tensor]:
    caches = []
    if cache != "none":
        keys, holds_past_keys = make_room(past[0] if past else None, k, cache == "grow")
        values, holds_past_values = make_room(past[1] if past else None, v, cache == "grow")
        caches = [keys, values]
        if holds_past_keys and holds_past_values:
            past = []
    groups = ((q, k, v), operands, q_tables, k_tables, caches, past, sinks, spans)
    settings = (score, open_score, causal, zero_empty_rows, rotary_width, interleaved, dot_precision(q.dtype))
    return run(plan_attention, groups, *settings) + caches
