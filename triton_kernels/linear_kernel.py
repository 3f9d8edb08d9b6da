"""The Triton side of `fxinject::linear`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import evaluate, is_present, load, load_operands, store
from .card import card_of, dot_precision
from .chaining_kernel import release_next, wait_for_previous
from .formula_kernel import triton_function
from .linear import reference
from .linear_tiles import height_classes, linear_tile
from .norm_kernel import plan_norm
from .plan import Family, Plan, Slot
from .products_kernel import (
    load_step,
    load_weight_fragments,
    products_of_few_rows,
    products_of_many_rows,
    products_of_one_row,
)
from .runner import run
from .tiles import FEW_ROWS, ceil_div, norm_tile


@triton.jit
def _find_section(
    block: tl.tensor, weights: tl.tuple, WIDTHS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Which of the side-by-side products a block of columns lies in, and where in it."""
    pointer, row_stride, depth_stride = weights[0]
    section, offset, width = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), WIDTHS[0]
    for number in tl.static_range(1, len(WIDTHS)):
        blocks = (WIDTHS[number - 1] + COLUMNS - 1) // COLUMNS
        beyond = (section == number - 1) & (block >= blocks)
        block = tl.where(beyond, block - blocks, block)
        offset = tl.where(beyond, offset + WIDTHS[number - 1], offset)
        section = tl.where(beyond, number, section)
        width = tl.where(beyond, WIDTHS[number], width)
        pointer = tl.where(beyond, weights[number][0], pointer)
        row_stride = tl.where(beyond, weights[number][1], row_stride)
        depth_stride = tl.where(beyond, weights[number][2], depth_stride)
    return (pointer, row_stride, depth_stride), section, block * COLUMNS, offset, width


@triton.jit
def _load_biases(
    biases: tl.tuple, section: tl.tensor, columns: tl.tensor, width: tl.tensor, GATED: tl.constexpr
) -> tl.tuple:
    bias = tl.full((1, 1), -0.0, tl.float32)  # Unlike 0.0, the compiler may drop it from a sum.
    up_bias = bias
    for number in tl.static_range(len(biases)):
        if is_present(biases[number][0]):
            if GATED and number == 1:
                up_bias = load(biases[1], (columns[None, :],), (width,)).to(tl.float32)
            else:
                wanted = tl.where(section == number, width, 0)
                bias += load(biases[number], (columns[None, :],), (wanted,)).to(tl.float32)
    return bias, up_bias


@triton.jit(do_not_specialize=["height"])
def fxinject_linear(
    x: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    operands: tl.tuple,
    norm_operands: tl.tuple,
    result: tl.tuple,
    normed: tl.tuple,
    height: tl.tensor,
    WIDTHS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACROSS: tl.constexpr,
    PROLOGUE: tl.constexpr,
    CENTRED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SLICES: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
    NORM_BLOCK: tl.constexpr,
    RELEASES_LATE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED and not RELEASES_LATE)
    GATED: tl.constexpr = len(weights) > len(WIDTHS)
    row_block, block = 0, tl.program_id(0)
    if ROWS > 1:
        # Programs run through bands of 8 row blocks, so that a band's inputs stay in L2.
        band, within = block // (8 * ACROSS), block % (8 * ACROSS)
        band_height = tl.minimum(tl.cdiv(height, ROWS) - 8 * band, 8)
        row_block, block = 8 * band + within % band_height, within // band_height
    rows = row_block * ROWS + tl.arange(0, ROWS)[:, None]
    weight, section, first_column, offset, width = _find_section(block, weights, WIDTHS, COLUMNS)
    columns = first_column + tl.arange(0, COLUMNS)
    chosen = (weight, weights[1]) if GATED else (weight,)

    if ROWS == 1:
        first_step = load_step(chosen, norm_operands, columns, tl.arange(0, STEP)[None, :], (width, DEPTH))
    elif IN_REGISTERS:
        first_step = load_weight_fragments(chosen, (first_column, 0), (width, DEPTH), COLUMNS, STEP, SLICES)
    # A short kernel loads the epilogue's inputs first to hide their latency. A tall one needs the registers.
    if ROWS <= 16:
        bias, up_bias = _load_biases(biases, section, columns, width, GATED)
    wait_for_previous(CHAINED)
    release_next(CHAINED and RELEASES_LATE)
    if ROWS <= 16:
        loaded = load_operands(operands, (rows, columns[None, :]), (height, width))
    if ROWS == 1:
        product, up = products_of_one_row(
            x,
            chosen,
            norm_operands,
            normed,
            first_step,
            columns,
            width,
            DEPTH,
            PROLOGUE,
            CENTRED,
            STEP,
            NORM_BLOCK,
        )
    elif IN_REGISTERS:
        product, up = products_of_few_rows(
            x, chosen, first_step, first_column, height, width, DEPTH, COLUMNS, STEP, SLICES
        )
    else:
        product, up = products_of_many_rows(
            x, chosen, rows, columns, height, width, DEPTH, PRECISION, STEP, SLICES
        )
    if ROWS > 16:
        bias, up_bias = _load_biases(biases, section, columns, width, GATED)
        loaded = load_operands(operands, (rows, columns[None, :]), (height, width))

    product += bias
    if EPILOGUE is not None:
        product = evaluate(EPILOGUE, (product, up + up_bias) if GATED else (product,), loaded)
    store(result, (rows, offset + columns[None, :]), (height, offset + width), product)


def _plan_launches(
    plan: Plan,
    inputs: list[Slot],
    weights: list[Slot],
    biases: list[Slot],
    operands: list[Slot],
    norm_operands: list[Slot],
    has_bias: tuple[bool, ...],
    epilogue: str,
    dtype: torch.dtype,
    prologue: str,
    centred: bool,
    keep_normed: bool,
    precision: str,
) -> None:
    (x,) = inputs
    height, depth = x.shape
    gated = bool(epilogue) and len(weights) == 2
    widths = tuple(weight.shape[0] for weight in (weights[:1] if gated else weights))
    sizes = widths * 2 if gated else widths
    shape = (height, sum(widths))
    tile = linear_tile(plan.card, *shape, weights[0], gated, bool(prologue))

    kept, normed = [], None
    if prologue and tile.rows > 1:
        # Every block of columns would repeat the norm. Past one row that costs more than a launch.
        plan_norm(plan, [x], norm_operands, prologue, centred, weights[0].dtype)
        (x,) = kept = plan.results
        prologue, norm_operands = "", []
    elif keep_normed:
        kept = [normed := plan.empty(x.shape, weights[0].dtype)]
    result = plan.empty(shape, dtype)
    across = sum(ceil_div(width, tile.columns) for width in widths)
    given = iter(biases)
    present = zip(has_bias or (False,) * len(weights), sizes, strict=True)
    plan.launch(
        fxinject_linear,
        ceil_div(height, tile.rows) * across,
        tile.warps,
        tile.stages,
        tile.registers,
        x=x.view(height, depth),
        weights=[weight.view(size, depth) for weight, size in zip(weights, sizes, strict=True)],
        biases=[next(given).view(size) if there else None for there, size in present],
        operands=[operand.broadcast(*shape) for operand in operands],
        norm_operands=[operand.broadcast(height, depth) for operand in norm_operands],
        result=result.view(*shape),
        normed=normed and normed.view(height, depth),
        height=height,
        WIDTHS=widths,
        DEPTH=depth,
        ACROSS=across,
        PROLOGUE=triton_function(prologue),
        CENTRED=centred and bool(prologue),
        EPILOGUE=triton_function(epilogue),
        PRECISION=precision,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.step,
        IN_REGISTERS=tile.registers > 0,
        SLICES=tile.slices,
        NORM_BLOCK=max(norm_tile(depth).columns, tile.step),
        RELEASES_LATE=tile.releases_late,
    )
    plan.results = [result, *kept] if keep_normed else [result]


def plan_linear(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    groups, settings = arguments[:5], arguments[5:]
    (x,), weights, biases, operands, norm_operands = groups
    height = x.shape[0]

    def plan_others(plan: Plan) -> None:
        for other in height_classes(plan.card, plan.chained):
            inputs, own, gains = (
                [each.resized(-2, height, other) for each in group]
                for group in ([x], operands, norm_operands)
            )
            _plan_launches(plan, inputs, weights, biases, own, gains, *settings)

    if height > 1:  # One row does not show which operands have a row each.
        dtypes = tuple(each.dtype for group in groups for each in group)
        layouts = tuple((weight.shape, weight.strides) for weight in weights)
        plan.family = Family((settings, dtypes, layouts), height, plan_others)


def launch(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    operands: list[Tensor],
    epilogue: str,
    dtype: torch.dtype,
    norm_operands: list[Tensor],
    prologue: str,
    centred: bool,
    keep_normed: bool,
) -> list[Tensor]:
    if x.shape[0] > FEW_ROWS and not card_of(x.get_device()).has_tensor_cores:  # cuBLAS does use them.
        return reference(
            x, weights, biases, operands, epilogue, dtype, norm_operands, prologue, centred, keep_normed
        )
    groups = ((x,), weights, [bias for bias in biases if bias is not None], operands, norm_operands)
    has_bias = tuple([bias is not None for bias in biases])
    precision = dot_precision(weights[0].dtype)
    return run(plan_linear, groups, has_bias, epilogue, dtype, prologue, centred, keep_normed, precision)
