"""A product whose programs take one block each, and load it through pointers."""

import triton
import triton.language as tl

from .access import INTERPRETED, load_operands, store
from .chaining_kernel import prefetch, release_next, wait_for_previous
from .linear_blocks_kernel import find_block, find_section, find_split, within_split
from .linear_epilogue_kernel import apply_epilogue, finished_piece, load_biases
from .narrow_products_kernel import narrow_products
from .narrow_row_kernel import load_row_step, narrow_products_of_one_row
from .norm_kernel import row_moments, store_normed_rows
from .products_kernel import (
    load_step,
    load_weight_fragments,
    products_of_few_rows,
    products_of_many_rows,
    products_of_one_row,
)


@triton.jit
def _either_view(condition: tl.tensor, first: tl.tuple, second: tl.tuple) -> tl.tuple:
    return (
        tl.where(condition, first[0], second[0]),
        tl.where(condition, first[1], second[1]),
        tl.where(condition, first[2], second[2]),
    )


@triton.jit(do_not_specialize=["height"])
def fxinject_linear(
    x: tl.tuple,
    x_blocks: tl.tensor_descriptor,
    weights: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    norm_operands: tl.tuple,
    result: tl.tuple,
    normed: tl.tuple,
    height: tl.tensor,
    WIDTHS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACROSS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    PROLOGUE: tl.constexpr,
    CENTRED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PIECES: tl.constexpr,
    SLICES: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
    NORM_BLOCK: tl.constexpr,
    RELEASES_LATE: tl.constexpr,
    PREFETCHED_LINES: tl.constexpr,
    LINE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED and not RELEASES_LATE)
    GATED: tl.constexpr = len(weights) > len(WIDTHS)
    row_block = 0
    split, block = find_split(tl.program_id(0), SPLITS)
    if ROWS > 1:
        row_block, block = find_block(block, height, ACROSS, ROWS)
    rows = row_block * ROWS + tl.arange(0, ROWS)[:, None]
    weight, section, first_column, offset, width = find_section(block, weights, _either_view, WIDTHS, COLUMNS)
    if SPLITS > 1:
        section, offset = within_split(split, section, offset, WIDTHS)
    columns = first_column + tl.arange(0, COLUMNS)
    chosen = (weight, weights[1]) if GATED else (weight,)

    if FORMAT is not None:
        own_scales = find_section(block, scales, _either_view, WIDTHS, COLUMNS)[0]
        own_scales = (own_scales, scales[1]) if GATED else (own_scales,)
        if ROWS == 1:
            first_step = load_row_step(chosen, own_scales, (first_column, 0), width, DEPTH, FORMAT, TILE)
    elif ROWS == 1:
        first_step = load_step(chosen, norm_operands, columns, tl.arange(0, STEP)[None, :], (width, DEPTH))
    elif IN_REGISTERS:
        first_step = load_weight_fragments(chosen, (first_column, 0), (width, DEPTH), COLUMNS, STEP, SLICES)
    if PREFETCHED_LINES > 0 and not INTERPRETED:
        lines = split * SPAN + tl.arange(0, PREFETCHED_LINES)[None, :] * LINE
        end = tl.where(row_block == 0, tl.minimum((split + 1) * SPAN, DEPTH), 0)
        for number in tl.static_range(len(chosen)):
            prefetch(chosen[number], (columns[:, None], lines), (width, end))
    IS_SHORT: tl.constexpr = ROWS <= 16 or PREFETCHED_LINES > 0
    # A short kernel loads the epilogue's inputs first to hide their latency. A tall one needs the registers.
    if IS_SHORT:
        added = load_biases(biases, section, columns, width, GATED)
    wait_for_previous(CHAINED)
    release_next(CHAINED and RELEASES_LATE)
    if IS_SHORT:
        loaded = load_operands(operands, (rows, columns[None, :]), (height, width))
    moments = (0.0, 0.0) if PROLOGUE is None else row_moments(x, None, rows, (1, DEPTH), CENTRED, NORM_BLOCK)
    if FORMAT is not None and ROWS == 1:
        product, up = narrow_products_of_one_row(
            x,
            chosen,
            own_scales,
            (norm_operands, moments),
            first_step,
            (rows, first_column),
            width,
            DEPTH,
            PROLOGUE,
            FORMAT,
            TILE,
        )
    elif FORMAT is not None:
        product, up = narrow_products(
            x,
            chosen,
            own_scales,
            rows,
            first_column,
            (height, width),
            (split * SPAN, (split + 1) * SPAN),
            DEPTH,
            PRECISION,
            FORMAT,
            TILE,
            x_blocks,
            row_block * ROWS,
        )
    elif ROWS == 1:
        product, up = products_of_one_row(
            x, chosen, (norm_operands, moments), first_step, columns, width, DEPTH, PROLOGUE, STEP
        )
    elif IN_REGISTERS:
        product, up = products_of_few_rows(
            x, chosen, first_step, first_column, height, width, DEPTH, COLUMNS, STEP, SLICES
        )
    else:
        span = (split * SPAN, (split + 1) * SPAN) if SPLITS > 1 else None
        product, up = products_of_many_rows(
            x, chosen, rows, columns, height, width, DEPTH, PRECISION, STEP, SLICES, span
        )
    if normed is not None:  # noqa: SIM102 (only the outer condition is known at compile time)
        if tl.program_id(0) == 0:
            store_normed_rows(
                x, None, norm_operands, normed, None, rows, (1, DEPTH), moments, PROLOGUE, NORM_BLOCK
            )

    if IS_SHORT:
        value = apply_epilogue((product, up), added, loaded, EPILOGUE, GATED)
        store(result, (rows, offset + columns[None, :]), (height, offset + width), value)
    else:
        added = load_biases(biases, section, columns, width, GATED)
        for piece in tl.static_range(PIECES):
            run = first_column + piece * (COLUMNS // PIECES) + tl.arange(0, COLUMNS // PIECES)
            value = finished_piece(
                (product, up),
                added,
                operands,
                (rows, run[None, :]),
                (height, width),
                EPILOGUE,
                GATED,
                piece,
                PIECES,
            )
            store(result, (rows, offset + run[None, :]), (height, offset + width), value)
