"""Three ways to multiply rows by a block of columns of one weight, or of two under a gate.

The first two keep weights in registers. Their first step is loaded by the caller, before it waits for the
previous kernel. The third streams both factors through shared memory.
"""

import triton
import triton.language as tl

from .access import dot, evaluate, load, load_operands


@triton.jit
def of_expert(stacks: tl.tuple, expert: tl.tensor) -> tl.tuple:
    """Views without their first axis. A block of experts gives a block of pointers."""
    views: tl.tuple = ()
    for number in tl.static_range(len(stacks)):
        stack = stacks[number]
        views = views + ((stack[0] + expert.to(tl.int64) * stack[1], stack[2], stack[3]),)  # noqa: RUF005
    return views


@triton.jit
def normed_row(
    value: tl.tensor, gains: tl.tuple, moments: tl.tuple, inside: tl.tensor, PROLOGUE: tl.constexpr
) -> tl.tensor:
    """The formula need not be finite past the end of the row, and NaN times zero is NaN."""
    return tl.where(inside, evaluate(PROLOGUE, (value.to(tl.float32), moments[0], moments[1]), gains), 0.0)


@triton.jit
def load_step(
    weights: tl.tuple, norm_operands: tl.tuple, columns: tl.tensor, depth: tl.tensor, limits: tl.tuple
) -> tl.tuple:
    """What one row is multiplied by, at `depth`."""
    tile = load(weights[0], (columns[:, None], depth), limits, ONCE=True)
    up_tile = load(weights[1], (columns[:, None], depth), limits, ONCE=True) if len(weights) > 1 else tile
    return tile, up_tile, load_operands(norm_operands, (tl.zeros((1, 1), tl.int32), depth), (limits[1],))


@triton.jit
def products_of_one_row(
    x: tl.tuple,
    weights: tl.tuple,
    norm: tl.tuple,
    first_step: tl.tuple,
    columns: tl.tensor,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    PROLOGUE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """One row is bound by memory alone. Plain multiply-adds allow tiles narrow enough to fill the card.

    `norm` has the operands and moments of its prologue.
    """
    row, lanes = tl.zeros((1, 1), tl.int32), tl.arange(0, STEP)[None, :]
    sums = tl.zeros((columns.shape[0], STEP), tl.float32)
    up_sums = sums
    tile, up_tile, gains = first_step
    for start in tl.static_range(0, DEPTH, STEP):
        if start > 0:
            tile, up_tile, gains = load_step(weights, norm[0], columns, start + lanes, (width, DEPTH))
        value = load(x, (row, start + lanes), (DEPTH,)).to(tl.float32)
        if PROLOGUE is not None:
            value = normed_row(value, gains, norm[1], start + lanes < DEPTH, PROLOGUE)
            value = value.to(tile.dtype).to(tl.float32)
        sums += tile.to(tl.float32) * value
        if len(weights) > 1:
            up_sums += up_tile.to(tl.float32) * value
    return tl.sum(sums, 1)[None, :], tl.sum(up_sums, 1)[None, :]


@triton.jit
def _load_fragments(
    matrix: tl.tuple,
    corner: tl.tuple,
    limits: tl.tuple,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tensor:
    """A block of [ROWS, STEP] as [WARPS, ROWS, STEP / WARPS], with the depth in an order that suits `mma`.

    Any order will do if both factors share it. In this one the 16 bytes that a thread loads are those that
    `mma` wants from that thread, so Triton passes nothing through shared memory.
    """
    TURNS: tl.constexpr = STEP // (32 * WARPS)
    piece = tl.arange(0, ROWS * STEP // 32)[:, None]
    row = piece // (8 * WARPS * TURNS) * 8 + piece % 8
    depth = piece // 8 % (WARPS * TURNS) * 32 + tl.arange(0, 32)[None, :]
    block = load(matrix, (corner[0] + row, corner[1] + depth), limits, ONCE)
    # Eight rows, turn, warp, row, thread, register, half of a register.
    block = tl.reshape(block, (ROWS // 8, TURNS, WARPS, 8, 4, 4, 2))
    return tl.reshape(tl.permute(block, (2, 0, 3, 1, 5, 4, 6)), (WARPS, ROWS, STEP // WARPS))


@triton.jit
def load_weight_fragments(
    weights: tl.tuple,
    corner: tl.tuple,
    limits: tl.tuple,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tuple:
    tile = _load_fragments(weights[0], corner, limits, COLUMNS, STEP, WARPS, True)
    up_tile = tile
    if len(weights) > 1:
        up_tile = _load_fragments(weights[1], corner, limits, COLUMNS, STEP, WARPS, True)
    return tile, up_tile


@triton.jit
def products_of_few_rows(
    x: tl.tuple,
    weights: tl.tuple,
    tiles: tl.tuple,
    first_column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tuple:
    """Up to 16 rows of half precision. Each warp takes its own slice of a step."""
    product = tl.zeros((WARPS, 16, COLUMNS), tl.float32)
    up = product
    for start in tl.static_range(0, DEPTH, STEP):
        left = _load_fragments(x, (0, start), (height, DEPTH), 16, STEP, WARPS, False)
        tile, up_tile = tiles
        if start + STEP < DEPTH:
            tiles = load_weight_fragments(
                weights, (first_column, start + STEP), (width, DEPTH), COLUMNS, STEP, WARPS
            )
        product = dot(left, tl.permute(tile, (0, 2, 1)), product, "ieee")
        if len(weights) > 1:
            up = dot(left, tl.permute(up_tile, (0, 2, 1)), up, "ieee")
    return tl.sum(product, 0), tl.sum(up, 0)


@triton.jit
def products_of_many_rows(
    x: tl.tuple,
    weights: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
    SLICES: tl.constexpr,
    span: tl.tuple = None,
) -> tl.tuple:
    """Over the whole depth, or a `span` of it.

    With `SLICES`, each warp takes its own slice of a step. Narrow tiles leave warps no other work.
    """
    lanes = tl.arange(0, STEP // SLICES)
    across, down, columns = lanes[None, :], lanes[:, None], columns[None, :]
    product = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    if SLICES > 1:
        slices = tl.arange(0, SLICES)[:, None, None] * (STEP // SLICES)
        across, down = slices + across[None, :, :], slices + down[None, :, :]
        product = tl.zeros((SLICES, rows.shape[0], columns.shape[1]), tl.float32)
        rows, columns = rows[None, :, :], columns[None, :, :]
    up = product
    for start in range(0 if span is None else span[0], DEPTH if span is None else span[1], STEP):
        left, where = load(x, (rows, start + across), (height, DEPTH)), (columns, start + down)
        product = dot(left, load(weights[0], where, (width, DEPTH)), product, PRECISION)
        if len(weights) > 1:
            up = dot(left, load(weights[1], where, (width, DEPTH)), up, PRECISION)
    if SLICES > 1:
        product, up = tl.sum(product, 0), tl.sum(up, 0)
    return product, up
