"""The Triton side of `fxinject::widen`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import load, store
from .chaining_kernel import release_next, wait_for_previous
from .codes import Format, views_of
from .codes_kernel import (
    load_bytes,
    load_escapes,
    load_piece_groups,
    load_pieces,
    load_row_scales,
    widened_bytes,
    widened_pieces,
)
from .plan import Plan, Slot
from .products_kernel import of_expert
from .runner import run
from .tiles import ceil_div

_ROWS, _STEP = 8, 1024


@triton.jit
def _place_of(
    piece: tl.tensor, corner: tl.tuple, chosen: tl.tuple, limits: tl.tuple, ACROSS: tl.constexpr
) -> tl.tuple:
    """A piece's row in the weight, which is made to be in range, and its row and number in the result."""
    row = corner[0] + piece // ACROSS
    source = row if chosen is None else load(chosen, (row,), (limits[0],))
    return tl.minimum(tl.maximum(source, 0), limits[1] - 1), row, piece % ACROSS


@triton.jit(do_not_specialize=["height"])
def fxinject_widen(
    codes: tl.tuple,
    scales: tl.tuple,
    chosen: tl.tuple,
    result: tl.tuple,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    wait_for_previous(CHAINED)
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    ACROSS: tl.constexpr = STEP // FORMAT.piece
    block, start, blocks = tl.program_id(0) // STEPS, tl.program_id(0) % STEPS * STEP, tl.cdiv(height, ROWS)
    own = of_expert((codes, scales, result), block // blocks)
    corner = (block % blocks * ROWS,)
    sources, rows, numbers = _place_of(tl.arange(0, ROWS * ACROSS), corner, chosen, (height, WIDTH), ACROSS)
    each, _, their = _place_of(tl.arange(0, 4 * ROWS * ACROSS) // 4, corner, chosen, (height, WIDTH), ACROSS)
    places = (sources, start + numbers * FORMAT.piece)
    depth = places[1][:, None] + tl.arange(0, FORMAT.piece)[None, :]
    if FORMAT.piece == 64:
        pieces = widened_bytes(load_bytes(own[0], (sources[:, None], depth), (DEPTH,)), FORMAT)
    else:
        loaded = load_pieces(own[0], places, DEPTH, FORMAT, True)
        if FORMAT.kind == "int4":
            loaded += load_piece_groups(own[1], (each, start + their * FORMAT.piece), DEPTH, FORMAT)
        pieces = widened_pieces(loaded, FORMAT)
    pieces = pieces.to(tl.float32) * load_row_scales(own[1], sources[:, None], FORMAT)
    store(own[2], (rows[:, None], depth), (height, DEPTH), pieces)
    if FORMAT.kind == "lossless":
        tl.debug_barrier()  # An escape replaces what another thread has stored.
        sources, rows, _ = _place_of(tl.arange(0, ROWS)[:, None], corner, chosen, (height, WIDTH), 1)
        values, depth = load_escapes(own[1], sources, tl.arange(0, FORMAT.slots)[None, :])
        is_own = (values != 0) & (depth >= start) & (depth < start + STEP)
        store(own[2], (rows, tl.where(is_own, depth, DEPTH)), (height, DEPTH), values)


def plan_widened(
    plan: Plan, codes: Slot, scales: Slot, depth: int, dtype: torch.dtype, rows: Slot | None = None
) -> Slot:
    views, width = views_of(codes, scales, depth), scales.shape[-2]
    stack, height = codes.shape[: len(views[0].strides) - 2], rows.shape[0] if rows else width
    result = plan.empty((*stack, height, depth), dtype)
    stacks = [
        each if stack else each._replace(strides=(0, *each.strides))
        for each in (*views, result.view(*result.shape))
    ]
    plan.launch(
        fxinject_widen,
        math.prod(stack) * ceil_div(height, _ROWS) * ceil_div(depth, _STEP),
        4,
        codes=stacks[0],
        scales=stacks[1],
        result=stacks[2],
        chosen=rows and rows.view(height).scattered(),
        height=height,
        WIDTH=width,
        DEPTH=depth,
        FORMAT=Format.of(plan.card, codes, scales, dtype),
        ROWS=_ROWS,
        STEP=_STEP,
    )
    return result


def plan_widen(plan: Plan, weight: list[Slot], rows: list[Slot], depth: int, dtype: torch.dtype) -> None:
    plan.results = [plan_widened(plan, weight[0], weight[1], depth, dtype, *rows)]


def launch(
    codes: Tensor, scales: Tensor, rows: Tensor | None, depth: int, dtype: torch.dtype
) -> list[Tensor]:
    return run(plan_widen, ((codes, scales), () if rows is None else (rows,)), depth, dtype)
