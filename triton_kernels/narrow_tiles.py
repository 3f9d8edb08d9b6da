"""Tiles and routes for narrow weights; see `tiles.py`. They come from sweeps on an H100, over chains of
layers of widths from 768 to 4,096."""

import torch

from .card import Card
from .linear_routes import Product, Route
from .linear_tiles import SOME_ROWS
from .plan import Plan, Slot
from .tiles import FEW_ROWS, Tile, ceil_div, fitted
from .widen import format_of

_BITS = {"int4": 4.25, "int8": 8, "fp8": 8, "lossless": 12}
_MANY_COLUMNS = 16384
"""So many take several waves of programs, each of which had best load all its weights at once."""
_MOST_ROWS = {"int4": 768, "int8": 768, "fp8": 768, "lossless": 128}
"""Past these, widening weights once and reading them back costs less than widening them for each block."""


def has_words(codes: Slot) -> bool:
    """Whether rows can be loaded four bytes at a time."""
    is_aligned = codes.is_aligned and all(each % 4 == 0 for each in (codes.shape[-1], *codes.strides[:-1]))
    return codes.dtype.itemsize == 4 or (codes.strides[-1] == 1 and is_aligned)


def _power_of_two(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def _byte_row_tile(width: int, depth: int, gated: bool) -> tuple[int, int]:
    """Columns and warps, as for the next two."""
    if gated:
        return (8, 8) if 2048 < depth < 4096 else (4, 4)
    if width >= _MANY_COLUMNS:
        return (16, 8) if 2048 < depth <= 4096 else (8, 4)
    if depth >= 8192 and width > 1024:
        return 16 if width >= 4096 else 8, 4
    return _one_wave(4 if width <= 1024 else 8, width)


def _word_row_tile(kind: str, width: int, depth: int, gated: bool, normed: bool) -> tuple[int, int]:
    columns = 8 if kind == "int4" else 4
    if gated or width >= _MANY_COLUMNS:
        return columns if gated else 2 * columns, 8 if kind == "int4" else 4
    return (16, 4) if kind == "int4" and normed and 2048 < depth <= 4096 else _one_wave(columns, width)


def _one_wave(columns: int, width: int) -> tuple[int, int]:
    """About eight warps a processor, all at once."""
    return columns, min(8, max(2, _power_of_two(1024 * columns // max(width, 1))))


def one_row_tile(kind: str, width: int, depth: int, gated: bool, normed: bool) -> Tile:
    is_bytes = _BITS[kind] == 8
    columns, warps = (
        _byte_row_tile(width, depth, gated) if is_bytes else _word_row_tile(kind, width, depth, gated, normed)
    )
    a_warp = 512 if is_bytes else 1024
    warps = min(warps, _power_of_two(ceil_div(depth, a_warp)))
    tile = Tile(1, columns, warps * a_warp, warps)
    return tile._replace(unrolls=is_bytes and depth < 8192 and depth % (2 * tile.step) == 0)


def _fitted(tile: Tile, card: Card, kind: str, gated: bool) -> Tile:
    def shared_bytes(tile: Tile) -> int:
        return (
            int(tile.stages * tile.step * (2 * tile.rows + tile.columns * (1 + gated) * _BITS[kind] / 8))
            + 8192
        )

    return fitted(tile, card, shared_bytes)


def expert_tile(card: Card, kind: str, load: float, depth: int, gated: bool, wide: torch.dtype) -> Tile:
    """`load` is the pairs that an average expert gets."""
    if not card.has_half_cores_for(wide):
        return Tile(16, 32, 128, warps=2, stages=2)
    if load <= FEW_ROWS:
        tile = Tile(16, 64, 256 if depth > 1024 and card.is_hopper else 128, warps=4, stages=3)
    else:
        is_tall = load > SOME_ROWS and card.is_hopper and kind != "lossless"
        tile = Tile(
            128 if is_tall else 64, 64, 64 if is_tall and _BITS[kind] == 8 else 128, warps=4, stages=3
        )
    return _fitted(tile, card, kind, gated)


def _splits(product: Product, blocks: int, room: int) -> int:
    """As many as have room on the card at once."""
    fitting = (each for each in (4, 2) if each * blocks <= room and product.depth >= 512 * each)
    return 1 if product.is_gated else next(fitting, 1)


def _few_rows_route(card: Card, kind: str, product: Product) -> Route:
    is_sliced = _BITS[kind] == 8 if product.is_gated else kind == "lossless"
    if is_sliced or not card.is_hopper or product.depth < 2048:
        return Route("pointers", Tile(16, 16, 512, warps=4, stages=3 if product.is_gated else 4, slices=4))
    tile = Tile(16, 64, 256, warps=4, stages=3)
    splits = _splits(product, blocks := tile.blocks(1, product.widths), 3 * card.processors)
    is_long = blocks <= card.processors if product.is_gated else product.depth >= 8192
    return Route("pointers", tile._replace(stages=5) if is_long else tile, splits)


def _many_rows_route(plan: Plan, kind: str, product: Product) -> Route:
    """A program's widening and its products take turns, so each processor needs two programs or more."""
    # The height is rounded, so that `sample_heights` meets every choice.
    card, height, widths = plan.card, 64 * ceil_div(product.shape[0], 64), product.widths
    tile = Tile(128, 64, 128, warps=4, stages=3)
    is_thin = product.is_gated and tile.blocks(height, widths) <= card.processors
    if height <= SOME_ROWS or is_thin or kind == "lossless" or not card.is_hopper:
        tile = Tile(64, 64, 128, warps=4, stages=4)
        return Route("pointers", tile, _splits(product, tile.blocks(height, widths), 2 * card.processors))
    blocks, operations = (
        tile.blocks(height, widths),
        2 * height * product.depth * sum(widths) * (1 + product.is_gated),
    )
    splits = _splits(product, blocks, (3 if height == 128 else 2) * card.processors)
    # After a norm, the rows are dense ones of half precision.
    if not (product.x.allows_descriptor and product.depth % 8 == 0 and plan.affords_descriptors(operations)):
        if product.is_gated:
            tile = Tile(128, 128, 128, 8, 4) if kind == "int4" else Tile(128, 64, 64, 4, 4)
        return Route("pointers", tile, splits)
    if (
        product.depth >= 8192
        and not product.is_gated
        and height % 256 == 0
        and blocks > 1.5 * card.processors
    ):
        tile = tile._replace(rows=256)
    elif blocks > 2 * card.processors:
        tile = tile._replace(stages=2)
    return Route("pointers", tile._replace(by_descriptor=True), splits)


def narrow_route(plan: Plan, product: Product, normed: bool) -> Route | None:
    """None if the weights are better widened first."""
    card, (height, width) = plan.card, product.shape
    kind = format_of(product.weights[0], product.scales[0])
    if height == 1 and all(map(has_words, product.weights)):
        return Route("pointers", one_row_tile(kind, width, product.depth, product.is_gated, normed))
    if not card.has_half_cores_for(product.wide) or height > (_MOST_ROWS[kind] if card.is_hopper else 128):
        return None
    route = (
        _few_rows_route(card, kind, product) if height <= FEW_ROWS else _many_rows_route(plan, kind, product)
    )
    assert route.tile
    return route._replace(tile=_fitted(route.tile, card, kind, product.is_gated))
