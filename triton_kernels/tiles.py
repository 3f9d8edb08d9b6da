"""Tile choices. They depend on shapes and the card alone, so no call ever pauses to tune."""

from collections.abc import Callable
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from .card import Card

FEW_ROWS = 16
"""Up to this many rows a product is bound by reading its weights, as in a decode step."""

_MOST_UNROLLED_STEPS = 32


class Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    """How far one turn of the loop advances along the reduced axis."""
    warps: int
    stages: int = 1


def lanes_for(size: int) -> int:
    """The block that holds `size` elements; `tl.dot` takes nothing under 16."""
    return max(16, next_power_of_2(size))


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


def _single_row_tile(width: int, depth: int, itemsize: int, gated: bool, depth_is_dense: bool) -> Tile:
    if not depth_is_dense:
        return Tile(1, 16, min(lanes_for(depth), 512), warps=8)
    step = min(lanes_for(depth), 2048)
    return Tile(1, 2 if gated else 4, step, warps=4 if step >= 1024 else 2)


def linear_tile(
    card: Card, height: int, width: int, depth: int, itemsize: int, gated: bool, depth_is_dense: bool
) -> Tile:
    if height == 1:
        tile = _single_row_tile(width, depth, itemsize, gated, depth_is_dense)
        if 0 < cdiv(depth, tile.step) <= _MOST_UNROLLED_STEPS:
            return tile
    if not card.has_tensor_cores:
        tile = Tile(16, 32, 32, warps=4, stages=1)
    elif height <= FEW_ROWS:
        tile = Tile(16, 32, 512 // itemsize, warps=4, stages=4)
    else:
        # The largest tile that still gives every processor work.
        weights = 2 if gated else 1
        sizes = [(128, 256, 8), (128, 128, 8), (64, 128, 4), (64, 64, 4), (64, 32 * weights, 4)]
        for rows, columns, warps in sizes[2 if itemsize == 4 else 0 :]:
            if (
                rows < 2 * height
                and cdiv(height, rows) * cdiv(width * weights, columns) >= 0.8 * card.processors
            ):
                break
        tile = Tile(rows, columns // weights, (128 if columns > 64 else 256) // itemsize, warps, stages=4)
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
        tile = Tile(16, 0, 128 if value_lanes <= 128 else 64, warps=4, stages=3)
    else:
        tile = Tile(64, 0, 64 if value_lanes <= 128 else 32, warps=4, stages=3)

    def shared_bytes(tile: Tile) -> int:
        per_key = (key_lanes + value_lanes) * itemsize + tile.rows * operand_bytes
        return tile.stages * tile.step * per_key + tile.rows * (key_lanes * itemsize + 4 * tile.step) + 2048

    return _fitted(tile, card, shared_bytes)


def keys_per_split(card: Card, programs: int, length: int, step: int) -> int:
    """Keys are split until the card is full, but never so finely that the merge costs more than it saves."""
    splits = max(1, card.processors // max(1, programs))
    return cdiv(max(cdiv(length, splits), 256), step) * step
