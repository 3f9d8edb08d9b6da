"""Tile choices. They depend on shapes and the card alone, so no call ever pauses to tune.

The half-precision ones come from sweeps on an H200 over the shapes of 1B to 8B models.
"""

from collections.abc import Callable
from typing import NamedTuple

from .card import Card
from .plan import Slot

FEW_ROWS = 16
"""Up to this many rows a product is bound by reading its weights, as in a decode step."""

_HEIGHTS = (1, FEW_ROWS, 64, 128, 512, 8192)
_MOST_UNROLLED_STEPS = 32


class Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    """How far one turn of the loop advances along the reduced axis."""
    warps: int
    stages: int = 1
    early: int = 0
    """How much of the reduced axis a program asks for while the previous kernel still runs."""
    slices: int = 1
    pitch: int = 128


def ceil_div(size: int, block: int) -> int:
    """`triton.cdiv` takes microseconds, which add up in a plan."""
    return -(-size // block)


def lanes_for(size: int) -> int:
    """The block that holds `size` elements; `tl.dot` takes nothing under 16."""
    return max(16, 1 << (size - 1).bit_length())


def _fitted(tile: Tile, card: Card, shared_bytes: Callable[[Tile], int]) -> Tile:
    """Gives up pipeline depth, then step length, then rows, until the tile fits in shared memory."""
    while shared_bytes(tile) > card.shared_memory:
        if tile.stages > 2:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.step > 16:
            tile = tile._replace(step=tile.step // 2)
        elif tile.rows > 16:
            tile = tile._replace(rows=tile.rows // 2, warps=4)
        else:
            return tile._replace(stages=1)
    return tile


def norm_tile(width: int) -> Tile:
    columns = min(lanes_for(width), 4096)
    return Tile(rows=max(1, 1024 // columns), columns=columns, step=columns, warps=8 if columns > 2048 else 4)


def _single_row_tile(depth: int, gated: bool, normed: bool, depth_is_dense: bool) -> Tile:
    if not depth_is_dense:
        return Tile(1, 8, min(lanes_for(depth), 1024), warps=8)
    # Each program repeats the norm, so with one it takes more weights. Without, narrow tiles gain up to 25%.
    step = min(lanes_for(depth), 4096 if normed and depth % 4096 == 0 else 2048)
    return Tile(1, 4 if normed and not gated and depth > 1024 else 2, step, warps=8 if step > 2048 else 4)


def height_classes(card: Card, chained: bool) -> tuple[int, ...]:
    """A height for each tile that a product may need. Chains are decode steps, which have few rows."""
    return _HEIGHTS[: 2 if not card.has_tensor_cores else 3 if chained else None]


def _matrix_tile(card: Card, height: int, width: int, gated: bool, itemsize: int) -> Tile:
    """The largest tile that still gives most processors work. A gate takes half of the columns."""
    weights = 2 if gated else 1
    sizes = [(128, 256, 8), (128, 128, 8), (128, 64, 4), (64, 64, 4), (64, 32 * weights, 4)]
    for rows, columns, warps in sizes[3 if itemsize == 4 else 0 :]:
        tile = Tile(rows, columns // weights, 32 if itemsize == 4 else 8192 // rows, warps, stages=4)
        if rows < 2 * height and _fills(card, tile, height, width):
            break
    return tile


def _fills(card: Card, tile: Tile, height: int, width: int) -> bool:
    return ceil_div(height, tile.rows) * ceil_div(width, tile.columns) >= 0.7 * card.processors


def linear_tile(card: Card, height: int, width: int, weight: Slot, gated: bool, normed: bool) -> Tile:
    depth, itemsize = weight.shape[1], weight.dtype.itemsize
    if height == 1:
        tile = _single_row_tile(depth, gated, normed, weight.strides[1] == 1)
        if 0 < ceil_div(depth, tile.step) <= _MOST_UNROLLED_STEPS:
            return tile
    if not card.has_tensor_cores:
        tile = Tile(16, 32, 32, warps=4, stages=1)
    elif itemsize == 4 and height <= FEW_ROWS:
        tile = Tile(16, 32, 64, warps=4, stages=4)
    elif height <= FEW_ROWS:
        tile = Tile(16, 64, 128, warps=4, stages=5) if gated else Tile(16, 32, 256, warps=4, stages=4)
    else:
        # Only the tiles of a few heights are ever built. Of those, the largest that fills the card.
        tiles = [
            _matrix_tile(card, each, width, gated, itemsize)
            for each in _HEIGHTS[2 : 3 if height <= 64 else None]
        ]
        tile = next((each for each in reversed(tiles) if _fills(card, each, height, width)), tiles[0])
    tile = tile._replace(step=min(tile.step, lanes_for(depth)))

    def shared_bytes(tile: Tile) -> int:
        return tile.stages * tile.step * (tile.rows + tile.columns * (2 if gated else 1)) * itemsize + 8192

    return _fitted(tile, card, shared_bytes)


def attention_tile(
    card: Card, rows: int, key_size: int, value_size: int, itemsize: int, operand_bytes: int
) -> Tile:
    """`operand_bytes` is the size of one element of each score operand, summed."""
    key_lanes, value_lanes = lanes_for(key_size), lanes_for(value_size)
    if not card.has_tensor_cores or itemsize == 4:
        tile = Tile(16 if rows <= 16 or value_lanes > 64 else 32, 0, 32, warps=4, stages=2)
    elif rows <= 16:
        tile = Tile(16, 0, 128 if value_lanes <= 128 else 64, warps=4, stages=2)
    else:
        tile = (
            Tile(64, 0, 64, warps=4, stages=2) if value_lanes == 128 else Tile(64, 0, 32, warps=4, stages=3)
        )

    return _fitted_to_keys(tile, card, key_lanes, value_lanes, itemsize, operand_bytes)


def _fitted_to_keys(
    tile: Tile, card: Card, key_lanes: int, value_lanes: int, itemsize: int, operand_bytes: int
) -> Tile:
    def shared_bytes(tile: Tile) -> int:
        per_key = (key_lanes + value_lanes) * itemsize + tile.rows * operand_bytes
        return tile.stages * tile.step * per_key + tile.rows * (key_lanes * itemsize + 4 * tile.step) + 2048

    return _fitted(tile, card, shared_bytes)


def keys_per_split(card: Card, programs: int, queries: int, length: int, step: int) -> int:
    """Keys are split until the card is full, but never so finely that the merge costs more than it saves."""
    splits = max(1, 2 * card.processors // max(1, programs))
    return ceil_div(max(ceil_div(length, splits), 256, queries), step) * step


def attention_step_tile(
    card: Card,
    sequences: int,
    group: int,
    most_keys: int,
    key_size: int,
    value_size: int,
    itemsize: int,
    operand_bytes: int,
) -> tuple[Tile, int]:
    """The tile, and how many ways the keys of each of the `sequences` (batch times key heads) are split."""
    key_lanes, value_lanes = lanes_for(key_size), lanes_for(value_size)
    tile = Tile(16, 0, 64 if itemsize == 2 and card.has_tensor_cores else 32, warps=4, stages=3)
    tile = _fitted_to_keys(tile, card, key_lanes, value_lanes, itemsize, operand_bytes)
    splits = min(2 * card.processors // max(1, sequences * ceil_div(group, tile.rows)), 32, most_keys // 64)
    return tile._replace(early=tile.step), max(1, splits) if most_keys > 512 else 1
