"""Tile choices for `fxinject::experts`; see `tiles.py`. They go by the pairs that an average expert gets.

The half-precision ones come from sweeps on an H200 over the experts of Qwen3-30B-A3B, Mixtral and gpt-oss.
"""

from .card import Card
from .linear_tiles import MOST_UNROLLED_STEPS, fitted_product
from .plan import Slot
from .tiles import Tile, ceil_div, lanes_for

FEW_PAIRS, _SOME_PAIRS = 16, 64


def token_classes(experts: int, choices: int, chained: bool) -> list[int]:
    """A number of tokens for each tile that a call may need. Chains are decode steps, which have few."""
    loads = (FEW_PAIRS,) if chained else (FEW_PAIRS, _SOME_PAIRS)
    return [1, 2, *(load * experts // choices + 1 for load in loads)]


def one_token_tiles(ups: list[Slot], down: Slot, lanes: int) -> list[Tile] | None:
    """None if a product is too long to unroll, or if its weights' rows do not lie together in memory."""
    # The second tile's columns are those of each of `lanes` experts.
    wanted = Tile(1, 2, 1024, warps=4), Tile(1, 1 if lanes <= 2 else 2, max(16, 2048 // lanes), warps=4)
    tiles = []
    for tile, weight in zip(wanted, (ups[0], down), strict=True):
        depth = weight.shape[2]
        if weight.strides[2] != 1 or not 0 < ceil_div(depth, tile.step) <= MOST_UNROLLED_STEPS:
            return None
        tiles.append(tile._replace(step=min(tile.step, lanes_for(depth))))
    return tiles


def _block_tile(load: float, weights: int, depth: int) -> Tile:
    if load <= FEW_PAIRS and depth > 1024:
        return Tile(16, 64 // weights, 256, warps=4, stages=3)
    if load <= FEW_PAIRS:
        return Tile(16, 64 // weights, 128, warps=4, stages=4)
    if load <= _SOME_PAIRS:
        return Tile(64, 128 // weights, 64, warps=4, stages=4)
    return Tile(128, 256 // weights, 64, warps=8, stages=4)


def block_tile(card: Card, pairs: int, weights: list[Slot]) -> Tile:
    load = pairs / weights[0].shape[0]
    if not card.has_tensor_cores:
        tile = Tile(16, 32, 32, warps=4, stages=1)
    elif weights[0].dtype.itemsize == 4:
        tile = Tile(16 if load <= FEW_PAIRS else 64, 32, 32, warps=4, stages=4)
    else:
        tile = _block_tile(load, len(weights), weights[0].shape[2])
    return fitted_product(tile, card, weights[0], len(weights) > 1)
