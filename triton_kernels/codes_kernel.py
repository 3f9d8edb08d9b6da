"""Loads the codes of narrow weights and widens them; `widen.py` has the formats.

Codes move in *pieces*: 64 bytes of one row, which four neighbouring threads load and then hand to a tensor
core.
"""

import triton
import triton.language as tl

from .access import load
from .codes_ptx import bytes_to_pairs, raised_by, registers, shrunk_by, words_to_pairs


@triton.jit
def load_bytes(codes: tl.tuple, index: tl.tuple, limits: tl.tuple) -> tl.tensor:
    """For int8 and fp8 of any layout."""
    return load((codes[0].to(tl.pointer_type(tl.int8)), codes[1], codes[2]), index, limits)


@triton.jit
def _load_words(pointer: tl.tensor, inside: tl.tensor, ONCE: tl.constexpr) -> tl.tensor:
    pointer = pointer[:, None] + tl.arange(0, 16)[None, :]
    return tl.load(pointer, inside[:, None], eviction_policy="evict_first" if ONCE else "")


@triton.jit
def load_groups(
    scales: tl.tuple, rows: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """int4's scale and zero at these places: both in one word, or apart."""
    pair = scales[0] + rows * scales[1] + depth // FORMAT.group * scales[2]
    if FORMAT.in_pairs:
        return (tl.load(pair.to(tl.pointer_type(tl.int32)), depth < DEPTH, other=0),)
    else:
        return tl.load(pair, depth < DEPTH, other=0), tl.load(pair + 1, depth < DEPTH, other=0)


@triton.jit
def scale_and_zero(loaded: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    """From what ends in the result of `load_groups`."""
    if FORMAT.in_pairs:
        halves = loaded[-1].to(tl.int16), (loaded[-1] >> 16).to(tl.int16)
        loaded = halves[0].to(FORMAT.wide, bitcast=True), halves[1].to(FORMAT.wide, bitcast=True)
    return loaded[-2].to(tl.float32), loaded[-1].to(tl.float32)


@triton.jit
def load_piece_groups(
    scales: tl.tuple, places: tl.tuple, DEPTH: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """Goes after int4's pieces. `places` has each piece four times, so that each thread loads its own."""
    loaded: tl.tuple = ()
    for offset in tl.static_range(0, 128, FORMAT.group):
        loaded += load_groups(scales, places[0], places[1] + offset, DEPTH, FORMAT)
    return loaded


@triton.jit
def load_pieces(
    codes: tl.tuple, places: tl.tuple, DEPTH: tl.constexpr, FORMAT: tl.constexpr, ONCE: tl.constexpr
) -> tl.tuple:
    """`places` has each piece's row, which must be in range, and its depth. Past `DEPTH`, all is finite."""
    rows, depth = places[0].to(tl.int64), places[1]
    if FORMAT.kind == "int4":
        tiles = codes[0] + (rows >> 3) * codes[1] + (rows & 7) * 16
        return (_load_words(tiles + (depth >> 7) * 128, depth < DEPTH, ONCE),)
    elif FORMAT.kind == "lossless":
        first = codes[0] + rows * codes[1] + (depth >> 7) * 16
        return (
            _load_words(first, depth < DEPTH, ONCE),
            _load_words(first + codes[2], depth < DEPTH, ONCE),
            _load_words(first + 2 * codes[2], depth < DEPTH, ONCE),
        )
    else:
        # As words, since a loop would carry each byte in a register of its own.
        words = (depth >> 2)[:, None] + tl.arange(0, 16)[None, :]
        pointer = (codes[0] + rows * codes[1]).to(tl.pointer_type(tl.int32))[:, None] + words
        return (tl.load(pointer, words < DEPTH // 4, eviction_policy="evict_first" if ONCE else ""),)


@triton.jit
def _of_each_word(
    loaded: tl.tuple, FIRST: tl.constexpr, APART: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Spreads what was loaded for each of a piece's groups over the piece's words."""
    threads: tl.constexpr = loaded[FIRST].shape[0]
    spread = tl.broadcast_to(loaded[FIRST][:, None], (threads, 4))
    for group in tl.static_range(1, 128 // GROUP):
        is_own = 32 * tl.arange(0, 4)[None, :] // GROUP == group
        spread = tl.where(is_own, loaded[FIRST + group * APART][:, None], spread)
    return tl.reshape(spread, (threads // 4, 16))


@triton.jit
def _tiny_float(bits: tl.tensor) -> tl.tensor:
    """From a bfloat16's bits in the high half."""
    return bits.to(tl.float32, bitcast=True) * 1.329227995784916e36  # 2**120


@triton.jit
def _one_of_each_word(
    loaded: tl.tuple, PLACE: tl.constexpr, FORMAT: tl.constexpr, RAISED: tl.constexpr
) -> tl.tensor:
    """What the PTX does, for other dtypes and for the interpreter."""
    if FORMAT.kind == "lossless":
        high = loaded[2] if PLACE < 4 else loaded[2] >> 4 & 0x0FFFFFFF | loaded[2] << 28
        low, high = loaded[PLACE // 4] >> PLACE % 4 * 8 & 0xFF, high >> PLACE % 4 * 8 & 0x87
        return _tiny_float(high << 24 | low << 16)
    else:
        codes = (loaded[0] >> (PLACE // 2 * 4 + PLACE % 2 * 16) & 15).to(tl.float32)
        if RAISED:
            return codes + raised_by(FORMAT)
        else:
            scale, zero = _of_each_word(loaded, 1, 2, FORMAT.group), _of_each_word(loaded, 2, 2, FORMAT.group)
            return (codes - 8) * scale.to(tl.float32) + zero.to(tl.float32)


@triton.jit
def _eight_of_each_word(loaded: tl.tuple, FORMAT: tl.constexpr, RAISED: tl.constexpr) -> tl.tensor:
    if FORMAT.in_pairs:
        if RAISED:
            loaded = (loaded[0],)
        elif FORMAT.kind == "int4":
            loaded = (loaded[0], _of_each_word(loaded, 1, 1, FORMAT.group))
        source: tl.constexpr = words_to_pairs(FORMAT.kind, FORMAT.wide == tl.bfloat16, RAISED)
        w = tl.inline_asm_elementwise(
            source, registers(len(loaded)), loaded, (FORMAT.wide.value,) * 8, True, 1
        )
    else:
        w = ()
        for place in tl.static_range(8):
            w = w + (_one_of_each_word(loaded, place, FORMAT, RAISED).to(FORMAT.wide),)  # noqa: RUF005
    even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    return tl.join(even, tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7])))


@triton.jit
def widened_bytes(codes: tl.tensor, FORMAT: tl.constexpr, AT_ONCE: tl.constexpr = 4) -> tl.tensor:
    """fp8 needs no support from the card."""
    if FORMAT.in_pairs:
        source: tl.constexpr = bytes_to_pairs(FORMAT.kind, FORMAT.wide == tl.bfloat16, AT_ONCE)
        names: tl.constexpr = "=r,=r,r" if AT_ONCE == 4 else "=r,h"
        return tl.inline_asm_elementwise(source, names, [codes], FORMAT.wide.value, True, AT_ONCE)
    elif FORMAT.kind == "fp8":
        return _tiny_float(codes.to(tl.int32) << 20 & -0x78100000).to(FORMAT.wide)
    else:
        return codes.to(tl.float32).to(FORMAT.wide)


@triton.jit
def widened_pieces(loaded: tl.tuple, FORMAT: tl.constexpr, RAISED: tl.constexpr = False) -> tl.tensor:
    """[pieces, weights], still without the rows' scales and escapes. `RAISED` asks for int4's bare codes,
    plus `raised_by`."""
    pieces: tl.constexpr = loaded[0].shape[0]
    if FORMAT.piece == 64:
        words = loaded[0]
        codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
        return widened_bytes(tl.reshape(codes.to(tl.int8), (pieces, 64)), FORMAT)
    else:
        weights = tl.reshape(_eight_of_each_word(loaded, FORMAT, RAISED), (pieces, 4, 16, 2))
        return tl.reshape(tl.permute(weights, (0, 2, 1, 3)), (pieces, 128))


@triton.jit
def as_left_factor(block: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Hides how it was made, from which Triton would choose another order of the depth among the threads."""
    if FORMAT.in_pairs:
        block = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [block], block.dtype, False, 2)
    return block


@triton.jit
def load_row_scales(scales: tl.tuple, rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.kind == "int4":
        return tl.full((1, 1), 1.0, tl.float32)
    else:
        scale = tl.load(scales[0] + rows.to(tl.int64) * scales[1])
        return scale.to(tl.float32, bitcast=FORMAT.kind == "lossless") * shrunk_by(FORMAT)


@triton.jit
def load_escapes(scales: tl.tuple, rows: tl.tensor, slots: tl.tensor) -> tl.tuple:
    """Their values and places. Both are zero where there is none."""
    escapes = tl.where(slots > 0, load(scales, (rows, slots), ()), 0)
    return (escapes & -0x10000).to(tl.float32, bitcast=True), escapes & 0xFFFF


@triton.jit
def load_all_escapes(
    scales: tl.tuple, first_column: tl.tensor, width: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A tile's, in a row for each weight. Of a row shorter than the threads, each thread would load all."""
    SLOTS: tl.constexpr = max(FORMAT.slots, 32 * TILE.warps // TILE.columns)
    each = tl.arange(0, TILE.columns * SLOTS)[None, :]
    rows, slots = (
        tl.minimum(first_column + each // SLOTS, width - 1),
        tl.where(each % SLOTS < FORMAT.slots, each % SLOTS, 0),
    )
    return load_escapes(scales[0], rows, slots), load_escapes(scales[-1], rows, slots)
