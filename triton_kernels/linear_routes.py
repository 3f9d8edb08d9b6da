"""Which way a product of `fxinject::linear` is computed. `python -m benchmarks.products` times them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from .card import Card
from .linear_tiles import SOME_ROWS, matrix_tile
from .plan import Plan, Slot
from .tiles import FEW_ROWS, Tile, ceil_div


class Route(NamedTuple):
    kind: Literal["pointers", "persistent", "cublas"]
    tile: Tile | None = None
    """For unsplit "pointers", None stands for the choice of `linear_tiles.py`."""
    splits: int = 1
    """So many programs share a block's depth. A second launch adds up their float32 sums."""
    residents: int = 1
    """Persistent programs a processor."""


POINTERS, CUBLAS = Route("pointers"), Route("cublas")
_SPLITS = 4
_FEW_WAVES_ROWS = 4096


@dataclass(frozen=True)
class Product:
    """What follows the norm, or for one row includes it."""

    x: Slot
    weights: list[Slot]
    biases: list[Slot | None]
    operands: list[Slot]
    epilogue: str
    dtype: torch.dtype
    precision: str
    scales: Sequence[Slot] = ()
    wide: Any = None
    """The dtype of the matrices that narrow weights stand for."""

    @property
    def depth(self) -> int:
        return self.x.shape[1]

    @property
    def is_gated(self) -> bool:
        return bool(self.epilogue) and len(self.weights) == 2

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the sections of the result."""
        return tuple(each.shape[-2] for each in self.scales or self.weights)[: 1 if self.is_gated else None]

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], sum(self.widths)

    @property
    def keeps_dtype(self) -> bool:
        """cuBLAS rounds its result to the dtype of its input."""
        return self.dtype == self.x.dtype

    @property
    def is_transposed(self) -> bool:
        """Whether the weights are stored as [depth, width]."""
        return self.weights[0].strides[1] != 1


def _suits_descriptors(card: Card, product: Product, columns: int, splits: int) -> bool:
    stored = [each.transposed() if product.is_transposed else each for each in product.weights]
    # A descriptor cuts a block off only where the whole result ends.
    whole = product.widths if splits > 1 else product.widths[:-1]
    return (
        card.is_hopper
        and all(each.allows_descriptor for each in (product.x, *stored))
        and all(width % columns == 0 for width in whole)
        and product.shape[1] * product.dtype.itemsize % 16 == 0
    )


def suits(card: Card, product: Product, route: Route) -> bool:
    if product.scales:
        return route.kind == "pointers"
    if route.kind != "persistent" and route.splits == 1:
        return True
    if route.kind == "cublas" or route.tile is None or route.tile.rows <= FEW_ROWS:
        return False
    return route.kind == "pointers" or _suits_descriptors(card, product, route.tile.columns, route.splits)


def persistent_routes(product: Product) -> dict[Route, float]:
    """Each with the time of one block, as a share of the widest's. These are an H200's."""

    def route(rows: int, columns: int, step: int, warps: int, stages: int, residents: int = 1) -> Route:
        tile = Tile(rows, columns // (1 + product.is_gated), step, warps, stages)
        return Route("persistent", tile, residents=residents)

    # Operands and results pass through shared memory too.
    dtypes = (product.dtype, *(each.dtype for each in product.operands))
    if len(dtypes) > 2 or any(each.itemsize > 2 for each in dtypes):
        return {route(128, 128, 64, 4, 4): 0.55}
    if product.operands:
        routes = {route(128, 256, 64, 8, 3): 1, route(128, 128, 64, 4, 4): 0.55}
    else:  # One resident multiplies while the other is in its epilogue.
        routes = {route(128, 256, 64, 8, 4): 1, route(128, 128, 64, 4, 3, residents=2): 0.52}
    return routes | ({route(64, 128, 128, 4, 4): 0.38} if product.shape[0] <= _FEW_WAVES_ROWS else {})


def _fastest_on_hopper(plan: Plan, product: Product) -> Route:
    """By estimated microseconds. Blocks run in waves, so the best tile comes and goes with the height."""
    # The height is rounded, so that `sample_heights` meets every choice.
    card, height, width, depth = (
        plan.card,
        64 * ceil_div(product.shape[0], 64),
        product.shape[1],
        product.depth,
    )
    times = {
        route: ceil_div(blocks, card.processors) * share * (3 + 0.0112 * depth)
        for route, share in persistent_routes(product).items()
        if route.tile and suits(card, product, route)
        if 2 * (blocks := route.tile.blocks(product.shape[0], product.widths)) >= card.processors
    }
    if not times:
        return POINTERS
    # cuBLAS has tiles that leave no wave half empty, but the epilogue then takes a pass of its own.
    waves = height * width / (128 * 256 * card.processors)
    if waves >= 1 and len(product.weights) == 1 and product.keeps_dtype:
        times[CUBLAS] = waves * 0.0112 * depth + 2 + 6 * waves * bool(product.epilogue)
    route = min(times, key=times.__getitem__)
    operations = 2 * height * depth * sum(weight.shape[0] for weight in product.weights)
    return route if route is CUBLAS or plan.affords_descriptors(operations) else POINTERS


def linear_route(plan: Plan, product: Product) -> Route:
    card, (height, width), weight = plan.card, product.shape, product.weights[0]
    is_half = weight.dtype.itemsize == 2
    if height <= FEW_ROWS or (height <= SOME_ROWS and card.has_tensor_cores):
        return POINTERS
    # Triton uses no tensor cores on sm_75, and its float32 multiply-adds take three times cuBLAS's time.
    if not card.has_tensor_cores or (not is_half and product.precision == "ieee" and not card.is_hopper):
        return CUBLAS
    if product.depth % 16 and width % 8 == 0 and product.keeps_dtype:  # Our loads would not be vectors.
        return CUBLAS
    if height <= 256 and product.depth >= max(2048, 3 * width) and not product.is_gated:
        return Route("pointers", matrix_tile(card, height, _SPLITS * width, weight, False), _SPLITS)
    return _fastest_on_hopper(plan, product) if height > 128 and is_half else POINTERS


def sample_heights(plan: Plan, height: int) -> list[int]:
    """Enough to meet each kernel that a product may need. A chain of few rows is a decode step."""
    few = [1, FEW_ROWS, SOME_ROWS]
    many = [*range(128, _FEW_WAVES_ROWS, 64), *range(_FEW_WAVES_ROWS, 16384, 1024), 16384, 65536]
    if plan.chained:
        return few if height <= SOME_ROWS else many
    return few + many
