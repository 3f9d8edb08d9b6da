"""Multiplies several rows by a block of columns of one narrow weight, or of two under a gate.

It computes the transpose, since Hopper's tensor cores take only their left factor from registers, where the
weights are widened. Warps share out the columns, or if the tile has slices, each step of the depth.
"""

import triton
import triton.language as tl

from .access import INTERPRETED, dot, load
from .codes_kernel import (
    as_left_factor,
    load_all_escapes,
    load_bytes,
    load_escapes,
    load_piece_groups,
    load_pieces,
    load_row_scales,
    widened_bytes,
    widened_pieces,
)


@triton.jit
def _place_of(piece: tl.tensor, corner: tl.tuple, width: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Its column and depth. Triton deals out eight pieces to each warp in turn."""
    WARPS: tl.constexpr = TILE.warps
    TURNS: tl.constexpr = TILE.step // (128 * TILE.slices)
    warp, turn, eight = piece // 8 % WARPS, piece // (8 * WARPS) % TURNS, piece // (8 * WARPS * TURNS)
    if TILE.slices > 1:
        turn += warp * TURNS
    else:
        eight = (eight // 2 * WARPS + warp) * 2 + eight % 2
    return tl.minimum(corner[0] + 8 * eight + piece % 8, width - 1), corner[1] + 128 * turn


@triton.jit
def _index(rows: tl.tensor, start: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Of a step of either factor."""
    depth = tl.arange(0, TILE.step // TILE.slices)[None, :]
    if TILE.slices > 1:
        rows, depth = rows[None], tl.arange(0, TILE.slices)[:, None, None] * depth.shape[1] + depth[None]
    return rows, start + depth


@triton.jit
def _weight_step(
    codes: tl.tuple,
    scales: tl.tuple,
    corner: tl.tuple,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if FORMAT.piece == 64:  # Bytes need no help on their way to the tensor cores.
        columns = tl.minimum(corner[0] + tl.arange(0, TILE.columns), width - 1)[:, None]
        loaded = load_bytes(codes, _index(columns, corner[1], TILE), (DEPTH,) if DEPTH % TILE.step else ())
        return widened_bytes(loaded, FORMAT, 4 if TILE.slices > 1 else 2)
    else:
        WARPS: tl.constexpr = TILE.warps
        TURNS: tl.constexpr = TILE.step // (128 * TILE.slices)
        PIECES: tl.constexpr = TILE.columns * TILE.step // 128
        loaded = load_pieces(
            codes, _place_of(tl.arange(0, PIECES), corner, width, TILE), DEPTH, FORMAT, False
        )
        if FORMAT.kind == "int4":
            loaded += load_piece_groups(
                scales, _place_of(tl.arange(0, 4 * PIECES) // 4, corner, width, TILE), DEPTH, FORMAT
            )
        pieces = widened_pieces(loaded, FORMAT)
        if TILE.slices > 1:
            pieces = tl.permute(
                tl.reshape(pieces, (TILE.columns // 8, TURNS, WARPS, 8, 128)), (2, 0, 3, 1, 4)
            )
            return as_left_factor(tl.reshape(pieces, (WARPS, TILE.columns, TURNS * 128)), FORMAT)
        else:
            pieces = tl.reshape(pieces, (TILE.columns // (16 * WARPS), 2, TURNS, WARPS, 8, 128))
            return as_left_factor(
                tl.reshape(tl.permute(pieces, (0, 3, 1, 4, 2, 5)), (TILE.columns, TILE.step)), FORMAT
            )


@triton.jit
def _finished(sums: tl.tensor) -> tl.tensor:
    """Makes Triton wait for `wgmma`. It would let the next step overwrite registers that this one reads."""
    if INTERPRETED:
        return sums
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, False, 1)


@triton.jit
def _of_escapes(
    x: tl.tuple, scales: tl.tuple, values: tl.tensor, rows: tl.tensor, columns: tl.tensor, limits: tl.tuple
) -> tl.tensor:
    """What they add to the product. `values` are those of all the columns' slots."""
    total = tl.zeros((rows.shape[0], columns.numel), tl.float32)
    counts = tl.sum(tl.reshape((values != 0).to(tl.int32), (columns.numel, values.numel // columns.numel)), 1)
    for slot in tl.range(1, 1 + tl.max(counts), num_stages=1):
        value, place = load_escapes(scales, columns, tl.full((1, 1), slot, tl.int32))
        total += value * load(x, (rows, tl.where(value != 0, place, limits[1])), limits).to(tl.float32)
    return total


@triton.jit
def narrow_products(
    x: tl.tuple,
    weights: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    first_column: tl.tensor,
    limits: tl.tuple,
    span: tl.tuple,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    x_blocks: tl.tensor_descriptor = None,
    first_row: tl.tensor = None,
) -> tl.tuple:
    """Over a `span` of the depth. `x_blocks` describes `x`, for `rows` that run on from `first_row`."""
    height, width = limits
    columns = tl.minimum(first_column + tl.arange(0, TILE.columns), width - 1)[None, :]
    row_scales = load_row_scales(scales[0], columns, FORMAT), load_row_scales(scales[-1], columns, FORMAT)
    if FORMAT.kind == "lossless":
        escapes = load_all_escapes(scales, first_column, width, FORMAT, TILE)
    # Masks would take a quarter of the loop.
    UNMASKED: tl.constexpr = TILE.rows > 16 and DEPTH % TILE.step == 0
    own_rows = tl.minimum(rows, height - 1) if UNMASKED else rows
    sums = tl.zeros(
        (TILE.slices, TILE.columns, TILE.rows) if TILE.slices > 1 else (TILE.columns, TILE.rows), tl.float32
    )
    up_sums = sums
    for start in range(span[0], tl.minimum(span[1], DEPTH), TILE.step):
        if x_blocks is not None:
            right = x_blocks.load([first_row, start])
        else:
            right = load(x, _index(own_rows, start, TILE), () if UNMASKED else (height, DEPTH))
        right = tl.permute(right, (0, 2, 1)) if TILE.slices > 1 else tl.trans(right)
        left = _weight_step(weights[0], scales[0], (first_column, start), width, DEPTH, FORMAT, TILE)
        sums = dot(left, right, sums, PRECISION)
        if len(weights) > 1:
            left = _weight_step(weights[1], scales[1], (first_column, start), width, DEPTH, FORMAT, TILE)
            up_sums = _finished(dot(left, right, up_sums, PRECISION))
        else:
            sums = _finished(sums)

    products: tl.tuple = ()
    for number in tl.static_range(len(weights)):
        total = sums if number == 0 else up_sums
        total = tl.trans(tl.sum(total, 0) if TILE.slices > 1 else total) * row_scales[number]
        if FORMAT.kind == "lossless":  # The first split adds them all.
            own_limits = (tl.where(span[0] == 0, height, 0), DEPTH)
            total += _of_escapes(x, scales[number], escapes[number][0], rows, columns, own_limits)
        products = products + (total,)  # noqa: RUF005
    return products[0], products[-1]
