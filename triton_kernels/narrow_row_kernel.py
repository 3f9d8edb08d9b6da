"""Multiplies one row by a block of columns of one narrow weight, or of two under a gate.

Multiply-adds would not keep up with memory, and a tensor core wants eight rows. So each warp cuts its share
of a step into eight *chunks*, of one piece each. Every chunk of every column meets all eight of the row, and
only the products of like chunks are kept. The next step is loaded into registers meanwhile.
"""

from typing import Any

import triton
import triton.language as tl

from .access import dot, load, load_operands
from .codes_kernel import (
    as_left_factor,
    load_all_escapes,
    load_groups,
    load_piece_groups,
    load_pieces,
    load_row_scales,
    scale_and_zero,
    widened_pieces,
)
from .codes_ptx import raised_by
from .products_kernel import normed_row


@triton.jit
def _place_of(
    piece: tl.tensor, corner: tl.tuple, width: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Its column and depth. Triton deals out eight pieces to each warp in turn."""
    BESIDE: tl.constexpr = TILE.beside
    warp, own = piece // 8 % TILE.warps, piece // (8 * TILE.warps) * 8 + piece % 8
    column, chunk = own // (8 * BESIDE) * BESIDE + own % BESIDE, own // BESIDE % 8
    return tl.minimum(corner[0] + column, width - 1), corner[1] + (8 * warp + chunk) * FORMAT.piece


@triton.constexpr_function
def _scales_sums(format: Any, tile: Any) -> bool:
    """Where a chunk has one scale and one zero, they are applied to its sum, which halves the work."""
    return bool(
        format.kind == "int4" and format.group >= 128 and format.on_tensor_cores and tile.columns >= 8
    )


@triton.jit
def _load_chunk_groups(
    scales: tl.tuple,
    corner: tl.tuple,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """In the order of the sums: eight columns, parity of the chunk, warp, column, pair of chunks."""
    each = tl.arange(0, 8 * TILE.warps * TILE.columns)
    warp, later = each // 32 % TILE.warps, each // (32 * TILE.warps)
    column, chunk = later // 2 * 8 + each // 4 % 8, each % 4 * 2 + later % 2
    depth = corner[1] + (8 * warp + chunk) * FORMAT.piece
    return load_groups(scales, tl.minimum(corner[0] + column, width - 1), depth, DEPTH, FORMAT)


@triton.jit
def load_row_step(
    weights: tl.tuple,
    scales: tl.tuple,
    corner: tl.tuple,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    PIECES: tl.constexpr = 8 * TILE.warps * TILE.columns
    places = _place_of(tl.arange(0, PIECES), corner, width, FORMAT, TILE)
    loaded: tl.tuple = ()
    for number in tl.static_range(len(weights)):
        own = load_pieces(weights[number], places, DEPTH, FORMAT, True)
        if _scales_sums(FORMAT, TILE):
            own += _load_chunk_groups(scales[number], corner, width, DEPTH, FORMAT, TILE)
        elif FORMAT.kind == "int4":
            own += load_piece_groups(
                scales[number],
                _place_of(tl.arange(0, 4 * PIECES) // 4, corner, width, FORMAT, TILE),
                DEPTH,
                FORMAT,
            )
        loaded = loaded + (own,)  # noqa: RUF005
    return loaded


@triton.jit
def _by_chunk(block: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """From pieces to [warps, a warp's pieces, piece]. Any order within a piece will do if both factors share
    it. In this one, bytes stay with the thread that has loaded them."""
    EIGHTS: tl.constexpr = block.numel // (8 * TILE.warps * FORMAT.piece)
    if FORMAT.piece == 64:
        block = tl.permute(tl.reshape(block, (block.numel // 64, 4, 8, 2)), (0, 2, 1, 3))
    block = tl.permute(tl.reshape(block, (EIGHTS, TILE.warps, 8, FORMAT.piece)), (1, 0, 2, 3))
    return tl.reshape(block, (TILE.warps, 8 * EIGHTS, FORMAT.piece))


@triton.jit
def _of_like_chunks(products: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """[warps, columns, chunks]"""
    products = tl.reshape(products, (TILE.warps, TILE.columns // TILE.beside, 8, TILE.beside, 8))
    is_like = tl.arange(0, 8)[:, None, None] == tl.arange(0, 8)[None, None, :]
    return tl.reshape(tl.sum(tl.where(is_like[None, None], products, -0.0), 2), (TILE.warps, TILE.columns, 8))


@triton.jit
def _as_sums(each: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    each = tl.permute(tl.reshape(each, (TILE.columns // 8, 2, TILE.warps, 8, 4)), (2, 0, 3, 4, 1))
    return tl.reshape(each, (TILE.warps, TILE.columns, 8))


@triton.jit
def _totals(chunks: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The sum of each, once for each column. A tensor core leaves them with the threads that need them."""
    ones = tl.full((TILE.warps, 16, chunks.shape[2]), 1.0, tl.float32).to(chunks.dtype)
    totals = dot(ones, tl.permute(chunks, (0, 2, 1)), tl.zeros((TILE.warps, 16, 8), tl.float32), "ieee")
    totals = tl.max(tl.reshape(totals, (TILE.warps, 2, 8, 8)), 1, keep_dims=True)
    return tl.reshape(
        tl.broadcast_to(totals, (TILE.warps, TILE.columns // 8, 8, 8)), (TILE.warps, TILE.columns, 8)
    )


@triton.jit
def _added(
    sums: tl.tensor,
    loaded: tl.tuple,
    chunks: tl.tensor,
    totals: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    right = tl.permute(chunks, (0, 2, 1))
    left = as_left_factor(
        _by_chunk(widened_pieces(loaded, FORMAT, _scales_sums(FORMAT, TILE)), FORMAT, TILE), FORMAT
    )
    if _scales_sums(FORMAT, TILE):
        nothing = tl.zeros((TILE.warps, 8 * TILE.columns, 8), tl.float32)
        products = _of_like_chunks(dot(left, right, nothing, "ieee"), TILE)
        scale, zero = scale_and_zero(loaded, FORMAT)
        return (
            sums
            + (products - (raised_by(FORMAT) + 8) * totals) * _as_sums(scale, TILE)
            + totals * _as_sums(zero, TILE)
        )
    elif FORMAT.on_tensor_cores:
        return dot(left, right, sums, "ieee")
    else:
        left = tl.reshape(left, (TILE.warps, TILE.columns // TILE.beside, 8, TILE.beside, FORMAT.piece))
        products = tl.sum(left.to(tl.float32) * chunks[:, None, :, None, :].to(tl.float32), 4)
        return sums + tl.reshape(tl.permute(products, (0, 1, 3, 2)), sums.shape)


@triton.jit
def _load_row(x: tl.tuple, gains: tl.tuple, index: tl.tuple, DEPTH: tl.constexpr) -> tl.tuple:
    return load(x, index, (DEPTH,)), load_operands(gains, index, (DEPTH,))


@triton.jit
def _normed(
    loaded: tl.tuple, norm: tl.tuple, inside: tl.tensor, PROLOGUE: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    if PROLOGUE is None:
        return loaded[0]
    else:
        return normed_row(loaded[0], loaded[1], norm[1], inside, PROLOGUE).to(FORMAT.wide)


@triton.jit
def narrow_products_of_one_row(
    x: tl.tuple,
    weights: tl.tuple,
    scales: tl.tuple,
    norm: tl.tuple,
    first_step: tl.tuple,
    corner: tl.tuple,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    PROLOGUE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`corner` has the row and the first column, and `norm` the prologue's operands and moments."""
    row, first_column = corner
    lanes = tl.arange(0, TILE.step)[None, :]
    columns = tl.minimum(first_column + tl.arange(0, TILE.columns), width - 1)[None, :]
    row_scales = load_row_scales(scales[0], columns, FORMAT), load_row_scales(scales[-1], columns, FORMAT)
    if FORMAT.kind == "lossless":
        escapes = load_all_escapes(scales, first_column, width, FORMAT, TILE)
    HAS_ALL_PRODUCTS: tl.constexpr = FORMAT.on_tensor_cores and not _scales_sums(FORMAT, TILE)
    sums = tl.zeros((TILE.warps, 8 * TILE.columns if HAS_ALL_PRODUCTS else TILE.columns, 8), tl.float32)
    up_sums = sums
    codes, inputs = first_step, _load_row(x, norm[0], (row, lanes), DEPTH)
    for start in tl.range(0, DEPTH, TILE.step, loop_unroll_factor=TILE.steps_a_turn):
        own, value = codes, _normed(inputs, norm, start + lanes < DEPTH, PROLOGUE, FORMAT)
        if TILE.step < DEPTH:
            codes = load_row_step(
                weights, scales, (first_column, start + TILE.step), width, DEPTH, FORMAT, TILE
            )
            inputs = _load_row(x, norm[0], (row, start + TILE.step + lanes), DEPTH)
        chunks = _by_chunk(value, FORMAT, TILE)
        totals = _totals(chunks, TILE) if _scales_sums(FORMAT, TILE) else None
        sums = _added(sums, own[0], chunks, totals, FORMAT, TILE)
        if len(weights) > 1:
            up_sums = _added(up_sums, own[1], chunks, totals, FORMAT, TILE)

    products: tl.tuple = ()
    for number in tl.static_range(len(weights)):
        total = sums if number == 0 else up_sums
        total = tl.sum(tl.sum(_of_like_chunks(total, TILE) if HAS_ALL_PRODUCTS else total, 2), 0)[None, :]
        total *= row_scales[number]
        if FORMAT.kind == "lossless":
            values, places = escapes[number]
            found = _load_row(x, norm[0], (row, tl.where(values != 0, places, DEPTH)), DEPTH)
            terms = values * _normed(found, norm, values != 0, PROLOGUE, FORMAT).to(tl.float32)
            total += tl.sum(tl.reshape(terms, (1, TILE.columns, terms.numel // TILE.columns)), 2)
        products = products + (total,)  # noqa: RUF005
    return products[0], products[-1]
