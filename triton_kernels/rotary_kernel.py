"""The Triton side of `fxinject::rotary`, and of the cache append, which rotates keys as it writes them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .access import ABSENT, is_present, load, store
from .chaining_kernel import release_next, wait_for_previous
from .plan import Plan, Slot, View
from .runner import run
from .tiles import ceil_div, lanes_for


@triton.jit
def load_rotated(
    x: tl.tuple, tables: tl.tuple, index: tl.tuple, limits: tl.tuple, ROTATION: tl.constexpr
) -> tl.tensor:
    value = load(x, index, limits)
    if len(tables) > 0:
        WIDTH: tl.constexpr = ROTATION[0]
        lane = index[3] % WIDTH
        if ROTATION[1]:
            partner, pair, is_first = lane ^ 1, lane // 2, lane % 2 == 0
        else:  # Not from `lane`: after two remainders Triton no longer sees runs that it can load as vectors.
            partner, pair = (index[3] + WIDTH // 2) % WIDTH, index[3] % (WIDTH // 2)
            is_first = lane < WIDTH // 2
        other = load(x, (index[0], index[1], index[2], partner), limits).to(tl.float32)
        entry = (index[0], index[1], index[2], pair if ROTATION[2] else lane)
        cos, sin = (
            load(tables[0], entry, limits).to(tl.float32),
            load(tables[1], entry, limits).to(tl.float32),
        )
        rotated = value.to(tl.float32) * cos + tl.where(is_first, -other, other) * sin
        value = tl.where(index[3] < WIDTH, rotated, value.to(tl.float32)).to(value.dtype)
    return value


@triton.jit
def fill_cache(
    cache: tl.tuple,
    past: tl.tuple,
    new: tl.tuple,
    tables: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    past_length: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    """Writes positions `start` to `stop` of `past` followed by rotated `new`, leaving an absent `past`."""
    positions, lanes = tl.arange(0, 16)[:, None], tl.arange(0, LANES)[None, :]
    if is_present(past[0]):
        copied = tl.minimum(stop, past_length)
        for first in range(start, copied, 16):
            index = (batch, head, first + positions, lanes)
            store(cache, index, (copied, SIZE), load(past, index, (copied, SIZE)))
    for first in range(tl.maximum(start, past_length), stop, 16):
        source = (batch, head, first - past_length + positions, lanes)
        value = load_rotated(new, tables, source, (stop - past_length, SIZE), ROTATION)
        store(cache, (batch, head, first + positions, lanes), (stop, SIZE), value)


@triton.jit(do_not_specialize=["heads", "first", "length", "past_length"])
def fxinject_rotary_append(
    cache: tl.tuple,
    past: tl.tuple,
    new: tl.tuple,
    tables: tl.tuple,
    heads: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    past_length: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    ROTATION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    blocks = tl.cdiv(length - first, 16)
    sequence, start = tl.program_id(0) // blocks, first + tl.program_id(0) % blocks * 16
    batch, head, stop = sequence // heads, sequence % heads, tl.minimum(start + 16, length)
    wait_for_previous(CHAINED)
    fill_cache(cache, past, new, tables, batch, head, start, stop, past_length, SIZE, LANES, ROTATION)


class Rotation(NamedTuple):
    """`ROTATION` in the kernels."""

    width: int
    interleaved: bool
    entry_per_pair: bool


def table_arguments(x: Slot, tables: list[Slot], width: int, interleaved: bool) -> tuple[list[View], tuple]:
    """The `tables` and `ROTATION` arguments that rotate `x`."""
    if not tables:
        return [], ()
    entries = tables[0].shape[-1]
    if width % 2 or not 0 < width <= x.shape[3] or entries not in (width, width // 2):
        raise ValueError(f"cannot rotate {width} of {x.shape[3]} lanes with tables of {entries} entries")
    views = [table.batched(*x.shape[:3], entries) for table in tables]
    return views, tuple(Rotation(width, interleaved, entries != width))


def plan_fill(
    plan: Plan, cache: Slot, past: Slot | None, new: Slot, tables: list[Slot], width: int, interleaved: bool
) -> None:
    """Plans `fill_cache` over all of `cache` that is not yet written."""
    batch, heads, length, size = cache.shape
    past_length = length - new.shape[2]
    first = 0 if past else past_length
    views, rotation = table_arguments(new, tables, width, interleaved)
    plan.launch(
        fxinject_rotary_append,
        batch * heads * ceil_div(length - first, 16),
        warps=4,
        cache=cache.view(*cache.shape),
        past=past.view(batch, heads, past_length, size) if past else (ABSENT,),
        new=new.view(batch, heads, new.shape[2], size),
        tables=views,
        heads=heads,
        first=first,
        length=length,
        past_length=past_length,
        SIZE=size,
        LANES=lanes_for(size),
        ROTATION=rotation,
    )


def plan_rotary(plan: Plan, inputs: list[Slot], width: int, interleaved: bool) -> None:
    x, *tables = inputs
    plan.results = [plan.empty(x.shape, x.dtype)]
    plan_fill(plan, plan.results[0], None, x, tables, width, interleaved)


def launch(x: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: bool) -> Tensor:
    return run(plan_rotary, ((x, cos, sin),), width, interleaved)[0]
