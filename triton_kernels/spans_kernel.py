"""The Triton side of `fxinject::spans`, and how attention reads its result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import spans
from .access import apply_formula, load, store
from .chaining_kernel import release_next, wait_for_previous
from .formula_kernel import triton_function
from .plan import Family, Plan, Slot
from .runner import run
from .tiles import SPANS_TILE, ceil_div

HIDDEN = tl.constexpr(spans.HIDDEN)
FAR_ABOVE_HIDDEN = tl.constexpr(spans.HIDDEN / 2)
"""Beside a score above this, a hidden key's weight is zero."""


@triton.jit
def _end(view: tl.tuple, rows: tl.tuple, PLACE: tl.constexpr, IS_LEAST: tl.constexpr) -> tl.tensor:
    place = tl.full(rows[0][2].shape, PLACE, tl.int32)
    ends = load(view, (rows[0][0], rows[0][1], rows[0][2], place), ())
    for number in tl.static_range(1, len(rows)):
        more = load(view, (rows[number][0], rows[number][1], rows[number][2], place), ())
        ends = tl.minimum(ends, more) if IS_LEAST else tl.maximum(ends, more)
    return tl.min(ends) if IS_LEAST else tl.max(ends)


@triton.jit
def shared_ranges(view: tl.tuple, rows: tl.tuple) -> tl.tuple:
    """The keys that are finite for any row, live for any row, and open for every row.

    `rows` holds the indices of runs of up to 32. Each warp then has them all, and needs no barrier.
    """
    return (
        (_end(view, rows, 0, True), _end(view, rows, 1, False)),
        (_end(view, rows, 2, True), _end(view, rows, 3, False)),
        (_end(view, rows, 4, False), _end(view, rows, 5, True)),
    )


@triton.jit
def _widen(ends: tl.tuple, chosen: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Lane by lane. Columns only rise."""
    return tl.where(chosen, tl.minimum(ends[0], columns), ends[0]), tl.where(chosen, columns + 1, ends[1])


@triton.jit
def _across_lanes(ends: tl.tuple) -> tl.tuple:
    return tl.min(ends[0], 1, keep_dims=True), tl.max(ends[1], 1, keep_dims=True)


@triton.jit(do_not_specialize=["heads", "queries"])
def fxinject_spans(
    operands: tl.tuple,
    result: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    MASK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    sequence, block = tl.program_id(0) // tl.cdiv(queries, ROWS), tl.program_id(0) % tl.cdiv(queries, ROWS)
    batch, head, rows = sequence // heads, sequence % heads, block * ROWS + tl.arange(0, ROWS)[:, None]
    zeros = tl.zeros((ROWS, STEP), tl.int32)
    empty = (zeros + length, zeros)
    finite, live, opened, count = empty, empty, empty, zeros
    wait_for_previous(CHAINED)
    for first in range(0, length, STEP):
        columns = first + tl.arange(0, STEP)[None, :]
        mask = apply_formula(MASK, (zeros,), operands, (batch, head, rows, columns), (queries, length))
        mask = tl.where(columns < length, mask, -float("inf"))
        finite = _widen(finite, mask != -float("inf"), columns)
        live = _widen(live, ~(mask <= HIDDEN), columns)  # A NaN is live.
        opened = _widen(opened, mask == 0, columns)
        count += (mask == 0).to(tl.int32)
    opened = _across_lanes(opened)
    is_one_run = opened[1] - opened[0] == tl.sum(count, 1, keep_dims=True)
    opened = (tl.where(is_one_run, opened[0], length), tl.where(is_one_run, opened[1], 0))
    ends = _across_lanes(finite) + _across_lanes(live) + opened
    for place in tl.static_range(len(ends)):
        index = (batch, head, rows, tl.full((ROWS, 1), place, tl.int32))
        store(result, index, (queries, len(ends)), ends[place])


def _plan_launch(plan: Plan, operands: list[Slot], mask: str) -> tuple[int, ...]:
    batch, heads, queries, length = shape = tuple(torch.broadcast_shapes(*(each.shape for each in operands)))
    result = plan.empty((batch, heads, queries, spans.SPAN_WIDTH), torch.int32)
    plan.launch(
        fxinject_spans,
        batch * heads * ceil_div(queries, SPANS_TILE.rows),
        SPANS_TILE.warps,
        operands=[operand.batched(*shape) for operand in operands],
        result=result.view(*result.shape).scattered(),
        heads=heads,
        queries=queries,
        length=length,
        MASK=triton_function(mask),
        ROWS=SPANS_TILE.rows,
        STEP=SPANS_TILE.step,
    )
    plan.results = [result]
    return shape


def plan_spans(plan: Plan, operands: list[Slot], mask: str) -> None:
    *_, queries, length = _plan_launch(plan, operands, mask)

    def plan_others(plan: Plan) -> None:
        for other in (16, 17):  # Only whether a length allows vectors makes a variant.
            rows = other if queries == length else queries
            _plan_launch(
                plan, [x.resized(-2, queries, rows).resized(-1, length, other) for x in operands], mask
            )

    if length > 1:
        plan.family = Family(
            (mask, *(each.dtype for each in operands), queries == length), length, plan_others
        )


def launch(first: Tensor, others: list[Tensor], mask: str) -> list[Tensor]:
    return run(plan_spans, ((first, *others),), mask)
