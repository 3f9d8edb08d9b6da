"""A product for sm_90 whose blocks are moved by the copy engine (TMA), and whose programs take many in turn.

A block is stored while the next is multiplied, and without a gate the next is loaded while it is finished.
"""

import triton
import triton.language as tl

from .access import dot
from .chaining_kernel import release_next, wait_for_previous
from .linear_blocks_kernel import find_block, find_section, find_split, within_split
from .linear_epilogue_kernel import finished_piece, load_biases


@triton.jit
def _either_descriptor(
    condition: tl.tensor, first: tl.tensor_descriptor, second: tl.tensor_descriptor
) -> tl.tensor_descriptor:
    if condition:
        second = first
    return second


@triton.jit
def _load_weight(
    weight: tl.tensor_descriptor, column: tl.tensor, depth: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    return weight.load([depth, column]) if TRANSPOSED else weight.load([column, depth]).T


@triton.jit(do_not_specialize=["height"])
def fxinject_linear_persistent(
    x: tl.tensor_descriptor,
    # Triton 3.6 cannot launch with descriptors inside a tuple.
    first: tl.tensor_descriptor,
    second: tl.tensor_descriptor,
    third: tl.tensor_descriptor,
    biases: tl.tuple,
    operands: tl.tuple,
    result: tl.tensor_descriptor,
    height: tl.tensor,
    WIDTHS: tl.constexpr,
    ACROSS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PIECES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    GATED: tl.constexpr = second is not None and len(WIDTHS) == 1
    weights = (first, first if second is None else second, first if third is None else third)
    blocks = tl.cdiv(height, ROWS) * ACROSS * SPLITS
    wait_for_previous(CHAINED)
    # With two sums in a flattened loop, ptxas waits for each `wgmma` before the next (its message C7515).
    for number in tl.range(tl.program_id(0), blocks, tl.num_programs(0), flatten=not GATED):
        split, block = find_split(number, SPLITS)
        row_block, block = find_block(block, height, ACROSS, ROWS)
        weight, section, first_column, offset, width = find_section(
            block, weights, _either_descriptor, WIDTHS, COLUMNS
        )
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        up = product
        for start in range(0, SPAN, STEP):  # Descriptors read zeros past the ends.
            depth = split * SPAN + start
            left = x.load([row_block * ROWS, depth])
            right = _load_weight(weight, first_column, depth, TRANSPOSED)
            if GATED:
                up = dot(left, _load_weight(second, first_column, depth, TRANSPOSED), up, PRECISION)
            product = dot(left, right, product, PRECISION)
        if SPLITS > 1:
            section, offset = within_split(split, section, offset, WIDTHS)
        added = load_biases(biases, section, first_column + tl.arange(0, COLUMNS), width, GATED)
        rows = row_block * ROWS + tl.arange(0, ROWS)[:, None]
        for piece in tl.static_range(PIECES):
            column = first_column + piece * (COLUMNS // PIECES)
            index = (rows, column + tl.arange(0, COLUMNS // PIECES)[None, :])
            value = finished_piece(
                (product, up), added, operands, index, (height, width), EPILOGUE, GATED, piece, PIECES
            )
            result.store([row_block * ROWS, offset + column], value.to(result.dtype))
