"""Tile choices. They depend on shapes and the card alone, so no call ever pauses to tune.

The half-precision ones come from sweeps on an H100 and an H200 over the shapes of models up to 8B, and of
one rank of a 70B. Those for decoding were timed in whole steps, since a tile's worth depends on the rest.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .card import Card

FEW_ROWS = 16
"""Up to this many rows a product is bound by reading its weights, as in a decode step."""

FEW_KEYS = 256
"""Up to this many keys a step of attention holds them all before its query is ready."""


class Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    """How far one turn of the loop advances along the reduced axis."""
    warps: int
    stages: int = 1
    slices: int = 1
    """How many warps share out a step among them, and not the rows or columns."""
    registers: int = 0
    """If set, the most that a thread may have. A product of few rows then uses no shared memory."""
    releases_late: bool = False
    """Whether the next kernel of a chain may start only once the previous one has ended."""
    prefetches: bool = False
    """Whether a product first asks L2 for all of its weights."""
    unrolls: bool = False
    """Whether one row's loop over narrow weights takes two steps a turn."""
    by_descriptor: bool = False
    """Whether the copy engine loads the rows that narrow weights multiply."""

    def blocks(self, height: int, widths: Sequence[int]) -> int:
        """How many cover a result. Each of its sections starts a block of its own."""
        return ceil_div(height, self.rows) * sum(ceil_div(width, self.columns) for width in widths)


SPANS_TILE = Tile(8, 0, 128, warps=4)
"""Seven running values for each of a thread's eight keys fit in registers."""

_LARGE_HEAD = 256
_LARGE_HEAD_TILE = Tile(16, 0, 32, warps=8, stages=2)
"""With more rows, or fewer warps, the sums of larger heads would not fit in registers."""


def ceil_div(size: int, block: int) -> int:
    """`triton.cdiv` takes microseconds, which add up in a plan."""
    return -(-size // block)


def lanes_for(size: int) -> int:
    """The block that holds `size` elements; `tl.dot` takes nothing under 16."""
    return max(16, 1 << (size - 1).bit_length())


def fitted(tile: Tile, card: Card, shared_bytes: Callable[[Tile], int]) -> Tile:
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
    # A row that one warp holds needs no barrier.
    return Tile(max(1, 2048 // columns), columns, columns, warps=max(2, columns // 512))


ATTENTION_LENGTHS = (128, 1008)
"""Beyond each, attention may take another tile."""


def _prompt_tile(card: Card, sequences: int, rows: int, length: int, lanes: int, is_biased: bool) -> Tile:
    """Half precision. A processor should hold several programs, which hide each other's waits."""
    is_short, is_long = length <= ATTENTION_LENGTHS[0], length > ATTENTION_LENGTHS[1]
    if lanes <= 32:
        return Tile(64, 0, 32, warps=2, stages=2)
    if card.is_hopper and lanes == 64:
        if is_short:
            return Tile(32 if sequences * ceil_div(rows, 32) <= card.processors else 64, 0, 128, warps=4)
        if is_long and not is_biased:
            return Tile(64, 0, 128, warps=4, stages=2, registers=168)
        return Tile(64, 0, 64, warps=4, stages=2, registers=128)
    if card.is_hopper and is_long:
        return Tile(128, 0, 64, warps=8, stages=2, registers=128 if lanes == 128 and not is_biased else 0)
    return Tile(64, 0, 64, warps=4, stages=2) if lanes == 128 else Tile(64, 0, 32, warps=4, stages=3)


def attention_tile(
    card: Card,
    sequences: int,
    rows: int,
    length: int,
    key_size: int,
    value_size: int,
    itemsize: int,
    operand_bytes: int,
) -> Tile:
    """A sequence is one key head's `rows`. `operand_bytes` sums one element of each dense score operand."""
    key_lanes, value_lanes = lanes_for(key_size), lanes_for(value_size)
    lanes = max(key_lanes, value_lanes)
    if lanes > _LARGE_HEAD:
        tile = _LARGE_HEAD_TILE
    elif itemsize == 4 and card.has_tensor_cores and rows > FEW_ROWS and lanes <= 128:
        halves = 2 if card.is_hopper and length > ATTENTION_LENGTHS[0] else 1
        tile = Tile(64 * halves, 0, 64 if lanes <= 64 else 32, warps=4 * halves, stages=2)
        itemsize = 6  # Each block is also split in two; see `on_tensor_cores`.
    elif not card.has_tensor_cores or itemsize == 4:
        tile = Tile(16 if rows <= 16 or value_lanes > 64 else 32, 0, 32, warps=4, stages=2)
    elif rows <= FEW_ROWS:
        tile = Tile(16, 0, 128 if value_lanes <= 128 else 64, warps=4, stages=2)
    else:
        tile = _prompt_tile(card, sequences, rows, length, lanes, operand_bytes > 0)
    return _fitted_to_keys(tile, card, key_lanes, value_lanes, itemsize, operand_bytes)


def _fitted_to_keys(
    tile: Tile, card: Card, key_lanes: int, value_lanes: int, itemsize: int, operand_bytes: int
) -> Tile:
    def shared_bytes(tile: Tile) -> int:
        per_key = (key_lanes + value_lanes) * itemsize + tile.rows * operand_bytes
        return tile.stages * tile.step * per_key + tile.rows * (key_lanes * itemsize + 4 * tile.step) + 2048

    return fitted(tile, card, shared_bytes)


def keys_per_split(card: Card, programs: int, queries: int, length: int, step: int) -> int:
    """Keys are split until the card is full, but never so finely that the merge costs more than it saves."""
    splits = max(1, 2 * card.processors // max(1, programs))
    return ceil_div(max(ceil_div(length, splits), 256, queries), step) * step


def attention_step_tile(
    card: Card,
    batch: int,
    key_heads: int,
    group: int,
    most_keys: int,
    key_size: int,
    value_size: int,
    itemsize: int,
    operand_bytes: int,
) -> tuple[Tile, int]:
    """The tile, and how many ways the keys are split."""
    key_lanes, value_lanes = lanes_for(key_size), lanes_for(value_size)
    lanes, programs = max(key_lanes, value_lanes), max(1, batch * key_heads * ceil_div(group, 16))
    on_tensor_cores = card.has_tensor_cores and itemsize == 2
    if most_keys <= FEW_KEYS:
        # Small programs slip in between those of a wide model's products: 3 us a layer less on an H200.
        is_small = batch * key_heads * group <= card.processors // 2
        if is_small and (
            not on_tensor_cores or lanes > 128 or (batch == 1 and key_heads * group * lanes >= 4096)
        ):
            return Tile(1, 0, 32, warps=2 if lanes <= 128 else 4), FEW_KEYS // 32
        fits = lanes <= 128 and FEW_KEYS * (key_lanes + value_lanes + 32) * itemsize <= card.shared_memory
        if on_tensor_cores and fits and programs <= 2 * card.processors:
            return Tile(16, 0, FEW_KEYS, warps=4 if lanes <= 64 and group == 1 else 8), 1
    # Many small programs, four to a processor, beat fewer with deeper pipelines.
    if lanes > _LARGE_HEAD:
        tile = _LARGE_HEAD_TILE
    elif on_tensor_cores:
        tile = Tile(16, 0, 64, warps=4, stages=2) if lanes <= 64 else Tile(16, 0, 32, warps=2, stages=2)
    else:
        tile = Tile(16, 0, 32, warps=4, stages=2)
    splits = max(1, min(4 * card.processors // programs, most_keys // 64, 64))
    return _fitted_to_keys(tile, card, key_lanes, value_lanes, itemsize, operand_bytes), splits
