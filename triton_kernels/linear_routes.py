"""Which way a product of `fxinject::linear` is computed. `python -m benchmarks.products` times them all."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from .card import Card
from .linear_tiles import SOME_ROWS, height_classes
from .plan import Slot
from .tiles import FEW_ROWS, Tile


class Route(NamedTuple):
    kind: Literal["pointers", "persistent", "cublas"]
    tile: Tile | None = None
    """For unsplit "pointers", None stands for the choice of `linear_tiles.py`."""
    splits: int = 1
    """So many programs share a block's depth. A second launch adds up their float32 sums."""
    residents: int = 1
    """Persistent programs a processor."""


POINTERS, CUBLAS = Route("pointers"), Route("cublas")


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

    @property
    def depth(self) -> int:
        return self.x.shape[1]

    @property
    def is_gated(self) -> bool:
        return bool(self.epilogue) and len(self.weights) == 2

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the sections of the result."""
        return tuple(weight.shape[0] for weight in (self.weights[:1] if self.is_gated else self.weights))

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], sum(self.widths)

    @property
    def is_transposed(self) -> bool:
        """Whether the weights are stored as [depth, width]."""
        return self.weights[0].strides[1] != 1


def _suits_descriptors(card: Card, product: Product, columns: int, splits: int) -> bool:
    stored = [each.transposed() if product.is_transposed else each for each in product.weights]
    # A descriptor cuts a block off only where the whole result ends.
    whole = product.widths if splits > 1 else product.widths[:-1]
    return (
        card.capability == 90
        and all(each.allows_descriptor for each in (product.x, *stored))
        and all(width % columns == 0 for width in whole)
        and product.shape[1] * product.dtype.itemsize % 16 == 0
    )


def suits(card: Card, product: Product, route: Route) -> bool:
    if route.kind != "persistent" and route.splits == 1:
        return True
    if route.kind == "cublas" or route.tile is None or route.tile.rows <= FEW_ROWS:
        return False
    return route.kind == "pointers" or _suits_descriptors(card, product, route.tile.columns, route.splits)


def _is_large_on_hopper(card: Card, product: Product) -> bool:
    """From a depth of 4,096, a pass over the result costs about a tenth of the product, or less."""
    is_half = product.dtype.itemsize == 2 and product.dtype == product.x.dtype
    is_large = product.depth >= 4096 and min(product.widths) >= 1024
    is_even = all(size % 16 == 0 for size in (product.depth, *product.widths))  # No others were timed.
    return card.capability == 90 and is_half and is_large and is_even


class Rule(NamedTuple):
    least_rows: int
    most_rows: float
    applies: Callable[[Card, Product], bool]
    route: Route


# The first that applies and suits is taken, or else `POINTERS`. A line needs a measurement behind it.
RULES = [
    # cuBLAS uses the tensor cores of sm_75, and Triton does not.
    Rule(FEW_ROWS + 1, math.inf, lambda card, _: not card.has_tensor_cores, CUBLAS),
    # At 2,048 rows, pointer loads took 1.1 to 1.9 times as long as cuBLAS.
    Rule(2048, math.inf, _is_large_on_hopper, CUBLAS),
]


def linear_route(card: Card, product: Product) -> Route:
    height = product.shape[0]
    for least, most, applies, route in RULES if height > FEW_ROWS else []:
        if least <= height <= most and applies(card, product) and suits(card, product, route):
            return route
    return POINTERS


def route_heights(card: Card, chained: bool) -> list[int]:
    """A height for each kernel that a product may need: the tiles' classes, and around each rule's ends."""
    ends = [end for rule in RULES for end in (rule.least_rows - 1, rule.most_rows) if end < math.inf]
    sides = [int(end) + side for end in ends for side in (0, 1) if not chained or end < SOME_ROWS]
    return sorted({*height_classes(card, chained), *sides})
