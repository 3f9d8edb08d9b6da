"""The experts of several tokens, whose pairs are sorted by expert."""

import triton
import triton.language as tl

from .access import load, load_operands
from .chaining_kernel import release_next, wait_for_previous
from .experts_ends_kernel import experts_at, store_activated, store_mixed
from .narrow_products_kernel import narrow_products
from .products_kernel import of_expert, products_of_many_rows


@triton.jit(do_not_specialize=["tokens"])
def fxinject_experts_sort(
    ids: tl.tuple,
    order: tl.tuple,
    spans: tl.tuple,
    tokens: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each program lists one expert's pairs in `order`, and notes in `spans` where they start and stop."""
    release_next(CHAINED)
    wait_for_previous(CHAINED)
    expert, lanes, height = tl.program_id(0), tl.arange(0, BLOCK), tokens * CHOICES
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, height, BLOCK):
        pairs = start + lanes
        chosen = load(ids, (pairs // CHOICES, pairs % CHOICES), (tokens, CHOICES))
        earlier += ((chosen < expert) & (pairs < height)).to(tl.int32)
    place = tl.sum(earlier, 0)
    tl.store(spans[0] + expert, place)
    for start in range(0, height, BLOCK):
        pairs = start + lanes
        chosen = load(ids, (pairs // CHOICES, pairs % CHOICES), (tokens, CHOICES))
        is_own = (chosen == expert) & (pairs < height)
        tl.store(order[0] + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        place += tl.sum(is_own.to(tl.int32), 0)
    tl.store(spans[0] + spans[1] + expert, place)


@triton.jit
def _find_block(spans: tl.tuple, ACROSS: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tuple:
    """This program's expert, its span of `order`, and its block of columns. A spare one's span is empty.

    An expert's programs go down its rows first, so that those which share weights run at the same time.
    """
    lanes = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts = tl.load(spans[0] + lanes, lanes < EXPERTS, other=0)
    stops = tl.load(spans[0] + spans[1] + lanes, lanes < EXPERTS, other=0)
    blocks = tl.cdiv(stops - starts, ROWS)
    within = tl.program_id(0) - (tl.cumsum(blocks, 0) - blocks) * ACROSS
    is_own = (within >= 0) & (within < blocks * ACROSS)
    blocks = tl.maximum(blocks, 1)
    return (
        tl.sum(tl.where(is_own, lanes, 0), 0),
        tl.sum(tl.where(is_own, starts + within % blocks * ROWS, 0), 0),
        tl.sum(tl.where(is_own, stops, 0), 0),
        tl.sum(tl.where(is_own, within // blocks, 0), 0),
    )


@triton.jit(do_not_specialize=["height"])
def fxinject_experts_product(
    x: tl.tuple,
    order: tl.tuple,
    spans: tl.tuple,
    weights: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    result: tl.tuple,
    height: tl.tensor,
    EXPERTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    wait_for_previous(CHAINED)
    expert, start, stop, block = _find_block(spans, (WIDTH + COLUMNS - 1) // COLUMNS, ROWS, EXPERTS)
    if start < stop:
        places = start + tl.arange(0, ROWS)
        pairs = tl.load(order[0] + places, places < stop, other=height)[:, None]
        own, rows, limits = of_expert(weights, expert), pairs // PAIRS_A_ROW, (height // PAIRS_A_ROW, WIDTH)
        if FORMAT is None:
            columns = block * COLUMNS + tl.arange(0, COLUMNS)
            products = products_of_many_rows(
                x, own, rows, columns, limits[0], WIDTH, DEPTH, PRECISION, STEP, 1
            )
        else:
            own_scales = of_expert(scales, expert)
            products = narrow_products(
                x, own, own_scales, rows, block * COLUMNS, limits, (0, DEPTH), DEPTH, PRECISION, FORMAT, TILE
            )
        store_activated(
            result,
            products,
            biases,
            operands,
            expert,
            pairs,
            block * COLUMNS,
            (height, WIDTH),
            ACTIVATION,
            INTERLEAVED or len(weights) > 1,
            INTERLEAVED,
        )


@triton.jit
def fxinject_experts_mix(
    parts: tl.tuple,
    ids: tl.tuple,
    shares: tl.tuple,
    operands: tl.tuple,
    result: tl.tuple,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    wait_for_previous(CHAINED)
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token, choices = tl.program_id(0) // ACROSS, tl.arange(0, LANES)
    index = (token, tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :])
    exist = experts_at(ids, (token, choices), CHOICES, EXPERTS) >= 0
    own = load(parts, (token * CHOICES + choices[:, None], index[1]), (tl.where(exist, WIDTH, 0),))
    loaded, own_shares = load_operands(operands, index, (WIDTH,)), load(shares, (token, choices), (CHOICES,))
    store_mixed(result, own, own_shares, loaded, index, WIDTH, EPILOGUE)
