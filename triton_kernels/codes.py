"""How a plan hands narrow weights to a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from .access import INTERPRETED, Constants
from .card import Card
from .plan import Slot, View
from .tiles import Tile
from .widen import RUN, format_of, group_size

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Format(Constants):
    """What a kernel is built for."""

    kind: str
    wide: Any
    piece: int
    """How many weights a piece holds."""
    group: int
    slots: int
    on_tensor_cores: bool
    in_pairs: bool

    @classmethod
    def of(cls, card: Card, codes: Slot, scales: Slot, wide: torch.dtype) -> "Format":
        kind = format_of(codes, scales)
        on_tensor_cores = card.has_half_cores_for(wide)
        in_pairs = (on_tensor_cores or wide == torch.float16) and not INTERPRETED
        return cls(
            kind,
            _DTYPES[wide],
            64 if codes.dtype.itemsize == 1 else RUN,
            group_size(codes, scales) if kind == "int4" else 0,
            scales.shape[-1] if kind == "lossless" else 0,
            on_tensor_cores,
            in_pairs and wide == {"int4": scales.dtype, "lossless": torch.bfloat16}.get(kind, wide),
        )


def views_of(codes: Slot, scales: Slot, depth: int) -> tuple[View, View]:
    """Each has a stride for rows and one for the depth or the planes, after that of any stack."""
    kind = format_of(codes, scales)
    width, axes = scales.shape[-2], {"int4": 4, "lossless": 3}.get(kind, 2)
    stack, (rows, *inner) = codes.shape[:-axes], codes.shape[-axes:]
    if kind == "int4":
        fits = 8 * rows >= width and RUN * inner[0] >= depth and codes.strides[-3:] == (128, 4, 1)
        fits = fits and scales.strides[-1] == 1 and group_size(codes, scales) in (32, 64, 128, 256)
    elif kind == "lossless":
        fits = rows == width and 8 * inner[1] >= depth and codes.strides[-1] == 1
    else:
        fits = (rows, *inner, scales.shape[-1]) == (width, depth, 1)
    if not fits:
        raise ValueError(f"{codes} and {scales} are no {kind} weight of depth {depth}")
    first = len(stack)
    own = scales.strides[: first + 2]
    if kind == "int4":
        own = (*own[:first], own[first + 1], own[first])
    return View(codes.position, codes.strides[: first + 2]), View(scales.position, own).scattered()


@dataclass(frozen=True)
class _Tile(Constants):
    rows: int
    columns: int
    step: int
    warps: int
    slices: int
    beside: int
    """How many columns lie side by side in a warp."""
    steps_a_turn: int


NO_CODES: dict[str, Any] = {"scales": [], "FORMAT": None, "TILE": None}


def codes_arguments(
    card: Card, weights: Sequence[Slot], scales: Sequence[Slot], depth: int, wide: torch.dtype, tile: Tile
) -> dict[str, Any]:
    pairs = list(zip(weights, scales, strict=True))
    formats, views = (
        {Format.of(card, *each, wide) for each in pairs},
        [views_of(*each, depth) for each in pairs],
    )
    if len(formats) > 1:
        raise ValueError(f"expected weights of one format, got {formats}")
    return {
        "weights": [each[0] for each in views],
        "scales": [each[1] for each in views],
        "FORMAT": formats.pop(),
        "TILE": _Tile(*tile[:4], tile.slices, min(8, tile.columns), 1 + tile.unrolls),
    }
