"""Which block of a product a program takes.

Products lie side by side as *sections*. If the depth is split, each split has its own copy of all sections,
to the right of the one before.
"""

import triton
import triton.language as tl


@triton.jit
def find_split(block: tl.tensor, SPLITS: tl.constexpr) -> tl.tuple:
    """The split, and the block's number within it."""
    return block % SPLITS, block // SPLITS


@triton.jit
def find_block(block: tl.tensor, height: tl.tensor, ACROSS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Its place down and across. Blocks run through bands of 8, so that a band's inputs stay in L2."""
    band, within = block // (8 * ACROSS), block % (8 * ACROSS)
    band_height = tl.minimum(tl.cdiv(height, ROWS) - 8 * band, 8)
    return 8 * band + within % band_height, within // band_height


@triton.jit
def find_section(
    block: tl.tensor, weights: tl.tuple, EITHER: tl.constexpr, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Which section a block of columns lies in, and where in it. `EITHER` is `tl.where` for weights."""
    weight = weights[0]
    section, offset, width = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), WIDTHS[0]
    for number in tl.static_range(1, len(WIDTHS)):
        blocks = (WIDTHS[number - 1] + COLUMNS - 1) // COLUMNS
        beyond = (section == number - 1) & (block >= blocks)
        block = tl.where(beyond, block - blocks, block)
        offset = tl.where(beyond, offset + WIDTHS[number - 1], offset)
        section = tl.where(beyond, number, section)
        width = tl.where(beyond, WIDTHS[number], width)
        weight = EITHER(beyond, weights[number], weight)
    return weight, section, block * COLUMNS, offset, width


@triton.constexpr_function
def _total(widths: tuple[int, ...]) -> int:
    return sum(widths)


@triton.jit
def within_split(split: tl.tensor, section: tl.tensor, offset: tl.tensor, WIDTHS: tl.constexpr) -> tl.tuple:
    """The section whose bias to add, which only the first split does, and the offset in the result."""
    return tl.where(split == 0, section, -1), offset + split * _total(WIDTHS)
