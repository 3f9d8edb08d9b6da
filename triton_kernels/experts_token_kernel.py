"""The experts of a single token."""

import triton
import triton.language as tl

from .access import load, load_operands
from .chaining_kernel import release_next, wait_for_previous
from .experts_ends_kernel import experts_at, store_activated, store_mixed
from .narrow_row_kernel import load_row_step, narrow_products_of_one_row
from .products_kernel import load_step, of_expert, products_of_one_row


@triton.jit
def fxinject_experts_up(
    x: tl.tuple,
    ids: tl.tuple,
    weights: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    result: tl.tuple,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One token: a block of columns of one of its experts. It serves both products of narrow ones."""
    wait_for_previous(CHAINED)
    release_next(CHAINED)  # Only now, so that the next kernel may read `ids` and its weights at once.
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    pair, first_column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    expert = tl.load(ids[0] + pair * ids[2])
    if (expert >= 0) & (expert < EXPERTS):
        own, columns = of_expert(weights, expert), first_column + tl.arange(0, COLUMNS)
        if FORMAT is None:
            first_step = load_step(own, (), columns, tl.arange(0, STEP)[None, :], (WIDTH, DEPTH))
            products = products_of_one_row(x, own, ((),), first_step, columns, WIDTH, DEPTH, None, STEP)
        else:
            own_scales, row = of_expert(scales, expert), tl.full((1, 1), pair // PAIRS_A_ROW, tl.int32)
            first_step = load_row_step(own, own_scales, (first_column, 0), WIDTH, DEPTH, FORMAT, TILE)
            products = narrow_products_of_one_row(
                x, own, own_scales, ((),), first_step, (row, first_column), WIDTH, DEPTH, None, FORMAT, TILE
            )
        store_activated(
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
    early = experts_at(ids, (token, choices), CHOICES, EXPERTS, True)
    experts = tl.max(tl.where(choices[:, None] == pairs[None, :], early, -1), 0)[:, None]
    own, width = of_expert(weights, experts), tl.where(experts >= 0, WIDTH, 0)
    first_step = load_step(own, (), columns, tl.arange(0, STEP)[None, :], (width, DEPTH))
    wait_for_previous(CHAINED)

    index = (token, first_column + tl.arange(0, COLUMNS)[None, :])
    loaded, own_shares = load_operands(operands, index, (WIDTH,)), load(shares, (token, choices), (CHOICES,))
    experts = experts_at(ids, (token, choices), CHOICES, EXPERTS)
    exist = experts >= 0
    rows = (inner[0] + tl.minimum(pairs, CHOICES - 1)[:, None] * inner[1], inner[1], inner[2])
    parts, _ = products_of_one_row(rows, own, ((),), first_step, columns, width, DEPTH, None, STEP)
    parts = tl.reshape(parts, (LANES, COLUMNS))
    if len(biases) > 0:
        parts += load(biases[0], (experts, index[1]), (tl.where(exist, WIDTH, 0),)).to(tl.float32)
    store_mixed(result, tl.where(exist, parts, 0.0), own_shares, loaded, index, WIDTH, EPILOGUE)
