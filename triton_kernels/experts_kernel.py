"""The Triton side of `fxinject::experts`. No launch depends on the routing, so the host never reads it.

One token takes two launches of plain multiply-adds. More take four: their pairs are sorted by expert, each
expert multiplies its own in blocks, once up and once down, and each token's parts are summed.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import apply_formula, evaluate, load, load_operands, locate, store
from .card import card_of, dot_precision
from .chaining_kernel import release_next, wait_for_previous
from .experts import reference
from .experts_tiles import FEW_PAIRS, block_tile, one_token_tiles, token_classes
from .formula_kernel import triton_function
from .plan import Family, Plan, Slot, View
from .products_kernel import load_step, products_of_many_rows, products_of_one_row
from .runner import run
from .tiles import Tile, ceil_div, lanes_for

_MOST_TOKENS_IN_A_STEP = 256


@triton.jit
def _of_expert(stacks: tl.tuple, expert: tl.tensor) -> tl.tuple:
    """Views without their first axis. A block of experts gives a block of pointers."""
    views: tl.tuple = ()
    for number in tl.static_range(len(stacks)):
        stack = stacks[number]
        views = views + ((stack[0] + expert.to(tl.int64) * stack[1], stack[2], stack[3]),)  # noqa: RUF005
    return views


@triton.jit
def _store_activated(
    result: tl.tuple,
    products: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    expert: tl.tensor,
    pairs: tl.tensor,
    first_column: tl.tensor,
    limits: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    product, up = products
    height, width = limits
    columns = first_column + tl.arange(0, product.shape[1])[None, :]
    if len(biases) > 0:
        product += load(biases[0], (expert, columns), (width,)).to(tl.float32)
    if len(biases) > 1:
        up += load(biases[1], (expert, columns), (width,)).to(tl.float32)
    if INTERLEAVED:
        product, up = tl.split(tl.reshape(product, (product.shape[0], product.shape[1] // 2, 2)))
        columns, width = first_column // 2 + tl.arange(0, product.shape[1])[None, :], width // 2
    if ACTIVATION is not None:
        inputs = (product, up) if GATED else (product,)
        product = apply_formula(ACTIVATION, inputs, operands, (pairs, columns), (height, width))
    store(result, (pairs, columns), (height, width), product)


@triton.jit
def fxinject_experts_up(
    x: tl.tuple,
    ids: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    result: tl.tuple,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One token: a block of columns of one of its experts."""
    wait_for_previous(CHAINED)
    release_next(CHAINED)  # Only now, so that the next kernel may read `ids` and its weights at once.
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    pair, first_column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    expert = tl.load(ids[0] + pair * ids[2])
    if (expert >= 0) & (expert < EXPERTS):
        own, columns = _of_expert(weights, expert), first_column + tl.arange(0, COLUMNS)
        first_step = load_step(own, (), columns, tl.arange(0, STEP)[None, :], (WIDTH, DEPTH))
        products = products_of_one_row(
            x, own, (), None, first_step, columns, WIDTH, DEPTH, None, False, STEP, STEP
        )
        _store_activated(
            result,
            products,
            biases,
            operands,
            expert,
            tl.full((1, 1), pair, tl.int32),
            first_column,
            (CHOICES, WIDTH),
            ACTIVATION,
            INTERLEAVED or len(weights) > 1,
            INTERLEAVED,
        )


@triton.jit
def _store_mixed(
    result: tl.tuple,
    parts: tl.tensor,
    shares: tl.tensor,
    loaded: tl.tuple,
    index: tl.tuple,
    WIDTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """`parts` has a row for each of a token's choices."""
    total = tl.sum(parts.to(tl.float32) * shares.to(tl.float32)[:, None], 0, keep_dims=True)
    if EPILOGUE is not None:
        total = evaluate(EPILOGUE, (total,), loaded)
    store(result, index, (WIDTH,), total)


@triton.jit
def _experts_at(
    ids: tl.tuple, index: tl.tuple, CHOICES: tl.constexpr, EXPERTS: tl.constexpr, EARLY: tl.constexpr = False
) -> tl.tensor:
    """A column of experts, with -1 where there is none. Before the wait, L1 may still hold older ones."""
    pointer, inside = locate(ids, index, (CHOICES,))
    experts = tl.load(pointer, inside, other=-1, cache_modifier=".cg" if EARLY else "")
    return tl.where((experts >= 0) & (experts < EXPERTS), experts, -1).to(tl.int32)[:, None]


@triton.jit
def fxinject_experts_down(
    inner: tl.tuple,
    ids: tl.tuple,
    shares: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    result: tl.tuple,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One token: the same columns of all its experts, stacked as the rows of one tile."""
    release_next(CHAINED)
    token, first_column = tl.zeros((), tl.int32), tl.program_id(0) * COLUMNS
    choices, stacked = tl.arange(0, LANES), tl.arange(0, LANES * COLUMNS)
    pairs, columns = stacked // COLUMNS, first_column + stacked % COLUMNS
    # All programs ask L2 for the same line. Without the reduction, a thread would ask once for each row.
    early = _experts_at(ids, (token, choices), CHOICES, EXPERTS, True)
    experts = tl.max(tl.where(choices[:, None] == pairs[None, :], early, -1), 0)[:, None]
    own, width = _of_expert(weights, experts), tl.where(experts >= 0, WIDTH, 0)
    first_step = load_step(own, (), columns, tl.arange(0, STEP)[None, :], (width, DEPTH))
    wait_for_previous(CHAINED)

    index = (token, first_column + tl.arange(0, COLUMNS)[None, :])
    loaded, own_shares = load_operands(operands, index, (WIDTH,)), load(shares, (token, choices), (CHOICES,))
    experts = _experts_at(ids, (token, choices), CHOICES, EXPERTS)
    exist = experts >= 0
    rows = (inner[0] + tl.minimum(pairs, CHOICES - 1)[:, None] * inner[1], inner[1], inner[2])
    parts, _ = products_of_one_row(
        rows, own, (), None, first_step, columns, width, DEPTH, None, False, STEP, STEP
    )
    parts = tl.reshape(parts, (LANES, COLUMNS))
    if len(biases) > 0:
        parts += load(biases[0], (experts, index[1]), (tl.where(exist, WIDTH, 0),)).to(tl.float32)
    _store_mixed(result, tl.where(exist, parts, 0.0), own_shares, loaded, index, WIDTH, EPILOGUE)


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
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    wait_for_previous(CHAINED)
    expert, start, stop, block = _find_block(spans, (WIDTH + COLUMNS - 1) // COLUMNS, ROWS, EXPERTS)
    if start < stop:
        places = start + tl.arange(0, ROWS)
        pairs = tl.load(order[0] + places, places < stop, other=height)[:, None]
        products = products_of_many_rows(
            x,
            _of_expert(weights, expert),
            pairs // PAIRS_A_ROW,
            block * COLUMNS + tl.arange(0, COLUMNS),
            height // PAIRS_A_ROW,
            WIDTH,
            DEPTH,
            PRECISION,
            STEP,
            1,
        )
        _store_activated(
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
    exist = _experts_at(ids, (token, choices), CHOICES, EXPERTS) >= 0
    own = load(parts, (token * CHOICES + choices[:, None], index[1]), (tl.where(exist, WIDTH, 0),))
    loaded, own_shares = load_operands(operands, index, (WIDTH,)), load(shares, (token, choices), (CHOICES,))
    _store_mixed(result, own, own_shares, loaded, index, WIDTH, EPILOGUE)


class _Layer(NamedTuple):
    """One of the MLPs' two products."""

    weights: list[Slot]
    biases: list[Slot]
    operands: list[Slot]
    activation: str = ""
    interleaved: bool = False

    def arguments(self, tile: Tile, result: Slot) -> dict[str, Any]:
        experts, width, depth = self.weights[0].shape
        return {
            "weights": [each.view(experts, width, depth) for each in self.weights],
            "biases": [each.view(experts, width) for each in self.biases],
            "operands": [each.broadcast(*result.shape) for each in self.operands],
            "result": result.view(*result.shape),
            "EXPERTS": experts,
            "WIDTH": width,
            "DEPTH": depth,
            "ACTIVATION": triton_function(self.activation),
            "INTERLEAVED": self.interleaved,
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "STEP": tile.step,
        }

    def across(self, tile: Tile) -> int:
        return ceil_div(self.weights[0].shape[1], tile.columns)


def _plan_sorted(
    plan: Plan, x: Slot, ids: View, choices: int, layers: list[_Layer], results: list[Slot], precision: str
) -> None:
    tokens, experts = x.shape[0], layers[0].weights[0].shape[0]
    height = tokens * choices
    order = plan.empty([height], torch.int32).view(height)
    spans = plan.empty([2, experts], torch.int32).view(2, experts)
    block, warps = (512, 4) if height <= FEW_PAIRS * experts else (4096, 8)
    plan.launch(
        fxinject_experts_sort,
        experts,
        warps,
        ids=ids,
        order=order,
        spans=spans,
        tokens=tokens,
        CHOICES=choices,
        BLOCK=block,
    )
    for layer, rows, result in zip(layers, (x, results[0]), results, strict=True):
        tile = block_tile(plan.card, height, layer.weights)
        most_blocks = min(height, (height + experts * (tile.rows - 1)) // tile.rows)
        plan.launch(
            fxinject_experts_product,
            most_blocks * layer.across(tile),
            tile.warps,
            tile.stages,
            **layer.arguments(tile, result),
            x=rows.view(*rows.shape),
            order=order,
            spans=spans,
            height=height,
            PAIRS_A_ROW=height // rows.shape[0],
            PRECISION=precision,
        )


def _plan_launches(
    plan: Plan,
    inputs: list[Slot],
    ups: list[Slot],
    up_biases: list[Slot],
    inner_operands: list[Slot],
    downs: list[Slot],
    down_biases: list[Slot],
    operands: list[Slot],
    activation: str,
    interleaved: bool,
    epilogue: str,
    dtype: torch.dtype,
    precision: str,
) -> None:
    x, ids, shares = inputs
    (tokens, choices), (experts, width, inner_width) = ids.shape, downs[0].shape
    up, down = _Layer(ups, up_biases, inner_operands, activation, interleaved), _Layer(downs, down_biases, [])
    (result,) = plan.results = [plan.empty((tokens, width), dtype)]
    if not tokens:
        return
    inner, chosen = (
        plan.empty((tokens * choices, inner_width), x.dtype),
        ids.view(tokens, choices).scattered(),
    )
    lanes = triton.next_power_of_2(choices)
    mixing = {
        "ids": chosen,
        "shares": shares.view(tokens, choices).scattered(),
        "operands": [operand.broadcast(tokens, width) for operand in operands],
        "result": result.view(tokens, width),
        "EXPERTS": experts,
        "CHOICES": choices,
        "WIDTH": width,
        "EPILOGUE": triton_function(epilogue),
        "LANES": lanes,
    }
    if tokens == 1 and (tiles := one_token_tiles(ups, downs[0], lanes)):
        first, second = tiles
        plan.launch(
            fxinject_experts_up,
            choices * up.across(first),
            first.warps,
            **up.arguments(first, inner),
            x=x.view(1, ups[0].shape[2]),
            ids=chosen,
            CHOICES=choices,
        )
        arguments = down.arguments(second, result) | mixing
        plan.launch(
            fxinject_experts_down,
            down.across(second),
            second.warps,
            **arguments,
            inner=inner.view(*inner.shape),
        )
        return
    parts = plan.empty((tokens * choices, width), x.dtype)
    _plan_sorted(plan, x, chosen, choices, [up, down], [inner, parts], precision)
    columns = min(lanes_for(width), max(16, 4096 // lanes))
    programs = tokens * ceil_div(width, columns)
    plan.launch(fxinject_experts_mix, programs, 4, **mixing, parts=parts.view(*parts.shape), COLUMNS=columns)


def plan_experts(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    (inputs, *parameters, operands), settings = arguments[:7], arguments[7:]
    (tokens, choices), experts = inputs[1].shape, parameters[0][0].shape[0]

    def plan_others(plan: Plan) -> None:
        for other in token_classes(experts, choices, plan.chained):
            rows, own = ([each.resized(-2, tokens, other) for each in group] for group in (inputs, operands))
            resized: tuple[Any, ...] = (rows, *parameters, own, *settings)
            _plan_launches(plan, *resized)

    if tokens > 1:  # One row does not show which operands have a row each.
        layouts = tuple((each.shape, each.strides) for group in parameters for each in group)
        dtypes = tuple(each.dtype for each in (*inputs, *operands))
        plan.family = Family((settings, dtypes, layouts, choices), tokens, plan_others)


def launch(*arguments: Any) -> list[Tensor]:
    x, ids, shares, ups, up_biases, inner_operands, activation, interleaved = arguments[:8]
    down, down_bias, operands, epilogue, dtype, scales = arguments[8:]
    # cuBLAS uses tensor cores where Triton cannot, but needs the routing on the host, as only a prompt may.
    if len(x) > _MOST_TOKENS_IN_A_STEP and not card_of(x.get_device()).has_tensor_cores:
        return reference(*arguments)
    down_biases = [] if down_bias is None else [down_bias]
    groups = ((x, ids, shares), ups, up_biases, inner_operands, (down,), down_biases, operands)
    return run(plan_experts, groups, activation, interleaved, epilogue, dtype, dot_precision(x.dtype))
