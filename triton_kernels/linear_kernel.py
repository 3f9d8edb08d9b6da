"""The Triton side of `fxinject::linear`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import dot, evaluate, is_present, load, load_operands, store
from .card import card_of, dot_precision
from .chaining_kernel import prefetch, release_next, wait_for_previous
from .formula_kernel import triton_function
from .linear import reference
from .norm_kernel import plan_norm, row_moments, store_normed_rows
from .plan import Family, Plan, Slot
from .runner import run
from .tiles import FEW_ROWS, Tile, ceil_div, height_classes, linear_tile, norm_tile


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
def _load_step(
    weights: tl.tuple, norm_operands: tl.tuple, columns: tl.tensor, depth: tl.tensor, limits: tl.tuple
) -> tl.tuple:
    """What one row is multiplied by, at `depth`."""
    tile = load(weights[0], (columns[:, None], depth), limits, ONCE=True)
    up_tile = load(weights[1], (columns[:, None], depth), limits, ONCE=True) if len(weights) > 1 else tile
    return tile, up_tile, load_operands(norm_operands, (tl.zeros((1, 1), tl.int32), depth), (limits[1],))


@triton.jit
def _products_of_one_row(
    x: tl.tuple,
    weights: tl.tuple,
    norm_operands: tl.tuple,
    normed: tl.tuple,
    first_step: tl.tuple,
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
    if PROLOGUE is not None:
        moments = row_moments(x, None, row, (1, DEPTH), CENTRED, NORM_BLOCK)
    sums = tl.zeros((columns.shape[0], STEP), tl.float32)
    up_sums = sums
    tile, up_tile, gains = first_step
    for start in tl.static_range(0, DEPTH, STEP):
        if start > 0:
            tile, up_tile, gains = _load_step(weights, norm_operands, columns, start + lanes, (width, DEPTH))
        value = load(x, (row, start + lanes), (DEPTH,)).to(tl.float32)
        if PROLOGUE is not None:
            value = evaluate(PROLOGUE, (value, moments[0], moments[1]), gains)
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
    SLICES: tl.constexpr,
) -> tl.tuple:
    """With `SLICES`, each warp takes its own slice of a step. Narrow tiles leave warps no other work."""
    lanes = tl.arange(0, STEP // SLICES)
    across, down, columns = lanes[None, :], lanes[:, None], columns[None, :]
    product = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    if SLICES > 1:
        slices = tl.arange(0, SLICES)[:, None, None] * (STEP // SLICES)
        across, down = slices + across[None, :, :], slices + down[None, :, :]
        product = tl.zeros((SLICES, rows.shape[0], columns.shape[1]), tl.float32)
        rows, columns = rows[None, :, :], columns[None, :, :]
    up = product
    for start in range(0, DEPTH, STEP):
        left, where = load(x, (rows, start + across), (height, DEPTH)), (columns, start + down)
        product = dot(left, load(weights[0], where, (width, DEPTH)), product, PRECISION)
        if len(weights) > 1:
            up = dot(left, load(weights[1], where, (width, DEPTH)), up, PRECISION)
    if SLICES > 1:
        product, up = tl.sum(product, 0), tl.sum(up, 0)
    return product, up


@triton.jit
def _prefetch_weights(
    weights: tl.tuple, first_column: tl.tensor, limits: tl.tuple, START: tl.constexpr, LINES: tl.constexpr
) -> None:
    """`LINES` is how many columns, how many lines in each, and how far along the depth lines lie apart."""
    line = tl.arange(0, max(LINES[0] * LINES[1], 256))
    index = (first_column + line // LINES[1], START + line % LINES[1] * LINES[2])
    for number in tl.static_range(len(weights)):
        prefetch(
            weights[number],
            index,
            (tl.minimum(limits[0], first_column + LINES[0]), limits[1]),
            LINES[2] >= 256,
        )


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
    EARLY_LINES: tl.constexpr,
    NORM_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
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
        first_step = _load_step(chosen, norm_operands, columns, tl.arange(0, STEP)[None, :], (width, DEPTH))
    if len(EARLY_LINES) > 0:
        _prefetch_weights(chosen, first_column, (width, DEPTH), STEP if ROWS == 1 else 0, EARLY_LINES)
    # A short kernel loads the epilogue's inputs first to hide their latency. A tall one needs the registers.
    if ROWS <= 16:
        bias, up_bias = _load_biases(biases, section, columns, width, GATED)
    wait_for_previous(CHAINED)
    if ROWS <= 16:
        loaded = load_operands(operands, (rows, columns[None, :]), (height, width))
    if ROWS == 1:
        product, up = _products_of_one_row(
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
    else:
        product, up = _products_of_many_rows(
            x, chosen, rows, columns, height, width, DEPTH, PRECISION, STEP, SLICES
        )
    if ROWS > 16:
        bias, up_bias = _load_biases(biases, section, columns, width, GATED)
        loaded = load_operands(operands, (rows, columns[None, :]), (height, width))

    product += bias
    if EPILOGUE is not None:
        product = evaluate(EPILOGUE, (product, up + up_bias) if GATED else (product,), loaded)
    store(result, (rows, offset + columns[None, :]), (height, offset + width), product)


def _early_lines(tile: Tile, weight: Slot) -> tuple[int, ...]:
    """`LINES` of `_prefetch_weights`."""
    depth = min(tile.early, weight.shape[1]) - (tile.step if tile.rows == 1 else 0)
    if depth <= 0:
        return ()
    columns, pitch = (tile.columns, tile.pitch // weight.dtype.itemsize) if weight.strides[1] == 1 else (1, 1)
    return columns, 1 << (ceil_div(depth, pitch) - 1).bit_length(), pitch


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
        SLICES=tile.slices,
        EARLY_LINES=_early_lines(tile, weights[0]) if plan.chained else (),
        NORM_BLOCK=norm_tile(depth).columns,
    )
    plan.results = [result, *kept] if keep_normed else [result]


def plan_linear(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    groups, settings = arguments[:5], arguments[5:]
    (x,), weights, biases, operands, norm_operands = groups
    height = x.shape[0]

    def plan_others(plan: Plan) -> None:
        for other in height_classes(plan.card, plan.chained):
            inputs, *rest = (
                [each.resized(-2, height, other) for each in group]
                for group in ([x], operands, norm_operands)
            )
            _plan_launches(plan, inputs, weights, biases, *rest, *settings)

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
