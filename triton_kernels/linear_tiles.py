"""Tile choices for `fxinject::linear`; see `tiles.py`."""

import math

from .card import Card
from .plan import Slot
from .tiles import FEW_ROWS, Tile, ceil_div, fitted, lanes_for

SOME_ROWS = 64
"""Up to this many rows a product may be part of a decode step, and is still bound by memory."""

MOST_UNROLLED_STEPS = 32
_SMALL_WEIGHT_BYTES = 8 * 2**20
"""With few rows, a product of these waits on each load's latency, and not on the rate of memory."""


def _fills(card: Card, tile: Tile, height: int, width: int) -> bool:
    return tile.blocks(height, [width]) >= 0.7 * card.processors


def _rank_tile(width: int, depth: int, normed: bool) -> Tile | None:
    """For the lopsided matrices that one of many ranks holds of a wide model."""
    if normed:
        return Tile(1, 2, 2048, warps=4, releases_late=True) if depth >= 8192 and width <= 2048 else None
    if 8192 <= width < 32768 and depth <= 1024:
        return Tile(1, 8, 1024, warps=1)
    return Tile(1, 2, 4096, warps=8) if 8192 <= width < 32768 and 3072 < depth < 4096 else None


def _single_row_tile(width: int, depth: int, gated: bool, normed: bool) -> Tile:
    """Each program repeats the norm, so with one it takes more columns. A step that is half empty is slow."""
    if gated and depth % 1024 and depth < 4096:
        return Tile(1, 2, 512, warps=2)
    if gated and depth == 8192:
        return Tile(1, 2, 8192, warps=8)
    if gated:
        return Tile(1, 1, 4096, warps=4) if depth % 4096 == 0 else Tile(1, 2, 1024, warps=4)
    if tile := _rank_tile(width, depth, normed):
        return tile
    if (1024 < depth < 2048 or 3072 < depth < 4096) and width < 32768:
        return Tile(1, 2, lanes_for(depth), warps=4)
    if normed and depth == 4096 and 8192 < width < 32768:
        return Tile(1, 8, 1024, warps=4) if width < 16384 else Tile(1, 4, 4096, warps=8)
    if not normed and 16384 <= depth <= 32768:
        return Tile(1, 2, 1024, warps=4)
    if depth <= 1024 or (normed and depth <= 2048 and width < 32768):
        return Tile(1, 4, 1024, warps=4)
    if depth % 2048 and (normed or depth < 4096):
        return Tile(1, 8, 1024, warps=4)
    if depth == 8192 and not normed:
        return Tile(1, 2, 8192, warps=8)
    return Tile(1, 4 if normed or 2048 < width <= 3072 else 2, 2048, warps=4)


def _transposed_row_tile(card: Card, width: int, gated: bool) -> Tile:
    """For weights stored as [depth, width], wider tiles read longer runs of memory."""
    tiles = [Tile(1, 32, 1024, warps=8), Tile(1, 16, 1024, warps=8), Tile(1, 8, 4096, warps=8)]
    return (
        Tile(1, 8, 1024, warps=8)
        if gated
        else next((t for t in tiles if _fills(card, t, 1, width)), tiles[-1])
    )


def _register_tile(width: int, depth: int, gated: bool) -> Tile:
    if gated:
        return Tile(16, 16, 256, warps=4, slices=4, registers=128)
    if depth > 2048:
        return Tile(16, 16, 2048, warps=8, slices=8, registers=255)
    if width > 16384:
        return Tile(16, 16, 512, warps=4, slices=4, registers=128)
    if width > depth:
        return Tile(16, 8, 1024, warps=4, slices=4, registers=128)
    return Tile(16, 16, 1024, warps=4, slices=4, registers=168)


def _unrolled_tile(
    card: Card, height: int, width: int, weight: Slot, gated: bool, normed: bool
) -> Tile | None:
    """A tile that keeps its weights in registers, where one suits."""
    depth, is_dense = weight.shape[1], weight.strides[1] == 1
    if height == 1:
        return (
            _single_row_tile(width, depth, gated, normed)
            if is_dense
            else _transposed_row_tile(card, width, gated)
        )
    # On an H200, models of these widths gained up to 9%, and one of 1,536 lost 5%. The shorter side is the
    # model's width, so all its products choose alike. They must: one of the other kind among them cost 30%.
    is_narrow = min(width, depth) in (1024, 2048)
    if height <= FEW_ROWS and is_narrow and is_dense and weight.dtype.itemsize == 2 and card.capability >= 90:
        return _register_tile(width, depth, gated)
    return None


def _few_rows_tile(card: Card, width: int, gated: bool) -> Tile:
    if gated:
        return Tile(16, 64, 128, warps=4, stages=4)
    # Thin results need narrow tiles to keep enough bytes in flight. All programs must be resident at once.
    each = ceil_div(width, 16 * card.processors)
    if each <= 3:
        return Tile(16, 16, 512, warps=4, stages=3 if each == 3 else 4, slices=4)
    return Tile(16, 32, 256, warps=4, stages=4)


def _matrix_tiles(height: int, itemsize: int) -> list[Tile]:
    if itemsize == 4:
        return [Tile(128, 128, 32, 8, 3), Tile(64, 64, 32, 4, 3), Tile(64, 32, 32, 4, 4)]
    if height <= 128:  # Still bound by memory, so pipelines are as deep as fits.
        middle = [Tile(128, 128, 64, 8, 5), Tile(128, 64, 64, 4, 6), Tile(64, 64, 128, 4, 6)]
    else:
        middle = [Tile(128, 128, 64, 8, 3), Tile(64, 64, 64, 4, 4)]
    return [Tile(128, 256, 64, 8, 4), *middle, Tile(64, 32, 128, 4, 4)]


def matrix_tile(card: Card, height: int, width: int, weight: Slot, gated: bool) -> Tile:
    """The largest tile that still gives most processors work. A gate takes half of the columns."""
    weights, itemsize = 2 if gated else 1, weight.dtype.itemsize
    tiles = [each._replace(columns=each.columns // weights) for each in _matrix_tiles(height, itemsize)]
    tile = next(
        (each for each in tiles if each.rows < 2 * height and _fills(card, each, height, width)), tiles[-1]
    )
    if weights * math.prod(weight.shape) * itemsize <= _SMALL_WEIGHT_BYTES and weight.strides[1] == 1:
        if ceil_div(height, 64) * ceil_div(width, tiles[-1].columns) <= 2 * card.processors:
            tile = tiles[-1]
        tile = tile._replace(prefetches=tile.rows == 64)
    return fitted_product(tile, card, weight, gated)


def _some_rows_tile(card: Card, width: int, gated: bool) -> Tile:
    """Up to 64 rows are still bound by memory: one program a processor, with as deep a pipeline as fits."""
    for columns, step, stages in [] if gated else [(16, 256, 5), (32, 256, 4), (64, 128, 6)]:
        if width <= columns * card.processors:
            return Tile(64, columns, step, warps=4, stages=stages)
    return Tile(64, 64, 128, warps=4, stages=4)


def epilogue_pieces(tile: Tile, persistent: bool) -> int:
    """Into how many runs of columns to cut a block so that nothing spills. Addresses take registers too."""
    each = tile.rows * tile.columns // (32 * tile.warps)
    return 1 if each <= 64 else each // (64 if persistent else 32)


def fitted_product(tile: Tile, card: Card, weight: Slot, gated: bool) -> Tile:
    def shared_bytes(tile: Tile) -> int:
        rows = tile.rows + tile.columns * (2 if gated else 1)
        return tile.stages * tile.step * rows * weight.dtype.itemsize + 8192

    return fitted(tile._replace(step=min(tile.step, lanes_for(weight.shape[-1]))), card, shared_bytes)


def linear_tile(card: Card, height: int, width: int, weight: Slot, gated: bool, normed: bool) -> Tile:
    depth, itemsize = weight.shape[1], weight.dtype.itemsize
    tile = _unrolled_tile(card, height, width, weight, gated, normed)
    if tile and 0 < ceil_div(depth, tile.step) <= MOST_UNROLLED_STEPS:
        return tile._replace(step=min(tile.step, lanes_for(depth)))
    if not card.has_tensor_cores:
        tile = Tile(16, 32, 32, warps=4, stages=1)
    elif height <= FEW_ROWS:
        tile = Tile(16, 32, 64, warps=4, stages=4) if itemsize == 4 else _few_rows_tile(card, width, gated)
    elif height <= SOME_ROWS and itemsize == 2:
        tile = _some_rows_tile(card, width, gated)
    else:
        tile = matrix_tile(card, max(height, SOME_ROWS), width, weight, gated)
    tile = fitted_product(tile, card, weight, gated)
    return tile if tile.step >= 16 * tile.slices else tile._replace(slices=1)
