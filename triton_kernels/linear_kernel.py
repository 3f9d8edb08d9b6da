"""The Triton side of `fxinject::linear`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import apply_formula, dot, is_present, load, store
from .card import card_of, dot_precision
from .formula_kernel import triton_function
from .linear import reference
from .norm_kernel import plan_norm, row_moments, store_normed_rows
from .plan import Plan, Slot
from .runner import run
from .tiles import FEW_ROWS, linear_tile, norm_tile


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
def _products_of_one_row(
    x: tl.tuple,
    weights: tl.tuple,
    norm_operands: tl.tuple,
    normed: tl.tuple,
    columns: tl.tensor,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    PROLOGUE: tl.constexpr,
    CENTRED: tl.constexpr,
    STEP: tl.constexpr,
    NORM_BLOCK: tl.constexpr,
) -> tl.tuple:
    """One row is bound by memory alone. Plain multiply-adds allow tiles narrow enough to fill the card."""
    row, lanes = tl.zeros((1, 1), tl.int32), tl.arange(0, STEP)[None, :]
    sums = tl.zeros((columns.shape[0], STEP), tl.float32)
    up_sums = sums
    for start in tl.static_range(0, DEPTH, STEP):
        tile = load(weights[0], (columns[:, None], start + lanes), (width, DEPTH), ONCE=True)
        if len(weights) > 1:
            up_tile = load(weights[1], (columns[:, None], start + lanes), (width, DEPTH), ONCE=True)
        value = load(x, (row, start + lanes), (DEPTH,)).to(tl.float32)
        if PROLOGUE is not None:
            if start == 0:  # After the first weights were asked for, so that they arrive meanwhile.
                moments = row_moments(x, None, row, (1, DEPTH), CENTRED, NORM_BLOCK)
            inputs = (value, moments[0], moments[1])
            value = apply_formula(PROLOGUE, inputs, norm_operands, (row, start + lanes), (DEPTH,))
            # The formula need not be finite past the end of the row, and NaN times zero is NaN.
            value = tl.where(start + lanes < DEPTH, value, 0.0).to(tile.dtype).to(tl.float32)
        sums += tile.to(tl.float32) * value
        if len(weights) > 1:
            up_sums += up_tile.to(tl.float32) * value
    products = tl.sum(sums, 1)[None, :], tl.sum(up_sums, 1)[None, :]
    if normed is not None:  # noqa: SIM102 (only the outer condition is known at compile time)
        if tl.program_id(0) == 0:
            store_normed_rows(
                x, None, norm_operands, normed, None, row, (1, DEPTH), moments, PROLOGUE, NORM_BLOCK
            )
    return products


@triton.jit
def _products_of_many_rows(
    x: tl.tuple,
    weights: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    product = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    up = product
    for start in range(0, DEPTH, STEP):
        depth = start + tl.arange(0, STEP)
        left = load(x, (rows, depth[None, :]), (height, DEPTH))
        where = (columns[None, :], depth[:, None])
        product = dot(left, load(weights[0], where, (width, DEPTH)), product, PRECISION)
        if len(weights) > 1:
            up = dot(left, load(weights[1], where, (width, DEPTH)), up, PRECISION)
    return product, up


@triton.jit
def _add_bias(product: tl.tensor, bias: tl.tuple, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    if is_present(bias[0]):
        product += load(bias, (columns,), (width,)).to(tl.float32)
    return product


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
    NORM_BLOCK: tl.constexpr,
) -> None:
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
        product, up = _products_of_one_row(
            x, chosen, norm_operands, normed, columns, width, DEPTH, PROLOGUE, CENTRED, STEP, NORM_BLOCK
        )
    else:
        product, up = _products_of_many_rows(x, chosen, rows, columns, height, width, DEPTH, PRECISION, STEP)

    columns = columns[None, :]
    for number in tl.static_range(len(WIDTHS)):
        product = _add_bias(product, biases[number], columns, tl.where(section == number, width, 0))
    if EPILOGUE is not None:
        products = (product, _add_bias(up, biases[1], columns, width)) if GATED else (product,)
        product = apply_formula(EPILOGUE, products, operands, (rows, columns), (height, width))
    store(result, (rows, offset + columns), (height, offset + width), product)


def plan_linear(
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
    across = sum(triton.cdiv(width, tile.columns) for width in widths)
    given = iter(biases)
    present = zip(has_bias or (False,) * len(weights), sizes, strict=True)
    plan.launch(
        fxinject_linear,
        triton.cdiv(height, tile.rows) * across,
        tile.warps,
        tile.stages,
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
        NORM_BLOCK=norm_tile(depth).columns,
    )
    plan.results = [result, *kept] if keep_normed else [result]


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
