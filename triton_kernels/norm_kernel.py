"""The Triton side of `fxinject::norm`. The linear kernel's prologue uses the same pieces."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import apply_formula, load, store
from .chaining_kernel import prefetch, release_next, wait_for_previous
from .formula_kernel import triton_function
from .plan import Plan, Slot
from .runner import run
from .tiles import ceil_div, norm_tile


@triton.jit
def _load_total(x: tl.tuple, residual: tl.tuple, index: tl.tuple, limits: tl.tuple) -> tl.tensor:
    total = load(x, index, limits)
    if residual is not None:
        total = (total.to(tl.float32) + load(residual, index, limits).to(tl.float32)).to(total.dtype)
    return total.to(tl.float32)


@triton.jit
def row_moments(
    x: tl.tuple,
    residual: tl.tuple,
    rows: tl.tensor,
    limits: tl.tuple,
    CENTRED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Each row's mean and spread. Two passes, since E[x^2] - E[x]^2 cancels when the mean is large."""
    lanes = tl.arange(0, BLOCK)[None, :]
    mean = tl.zeros(rows.shape, tl.float32)
    if CENTRED:
        sums = tl.zeros((rows.shape[0], BLOCK), tl.float32)
        for start in range(0, limits[1], BLOCK):
            sums += _load_total(x, residual, (rows, start + lanes), limits)
        mean = tl.sum(sums, 1, keep_dims=True) / limits[1]
    squares = tl.zeros((rows.shape[0], BLOCK), tl.float32)
    for start in range(0, limits[1], BLOCK):
        value = _load_total(x, residual, (rows, start + lanes), limits)
        if CENTRED:
            value = tl.where(start + lanes < limits[1], value - mean, 0.0)
        squares += value * value
    return mean, tl.sum(squares, 1, keep_dims=True) / limits[1]


@triton.jit
def store_normed_rows(
    x: tl.tuple,
    residual: tl.tuple,
    operands: tl.tuple,
    result: tl.tuple,
    total: tl.tuple,
    rows: tl.tensor,
    limits: tl.tuple,
    moments: tl.tuple,
    FORMULA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, limits[1], BLOCK):
        index = (rows, start + tl.arange(0, BLOCK)[None, :])
        value = _load_total(x, residual, index, limits)
        normed = apply_formula(FORMULA, (value, moments[0], moments[1]), operands, index, limits)
        store(result, index, limits, normed)
        if total is not None:
            store(total, index, limits, value)


@triton.jit(do_not_specialize=["height"])
def fxinject_norm(
    x: tl.tuple,
    residual: tl.tuple,
    operands: tl.tuple,
    result: tl.tuple,
    total: tl.tuple,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    FORMULA: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if CHAINED:  # Gains were last read a whole step ago.
        for number in tl.static_range(len(operands)):
            prefetch(operands[number], (rows, 16 * tl.arange(0, BLOCK // 16)[None, :]), (height, WIDTH))
    wait_for_previous(CHAINED)
    moments = row_moments(x, residual, rows, (height, WIDTH), CENTRED, BLOCK)
    store_normed_rows(x, residual, operands, result, total, rows, (height, WIDTH), moments, FORMULA, BLOCK)


def plan_norm(
    plan: Plan, terms: list[Slot], operands: list[Slot], formula: str, centred: bool, dtype: torch.dtype
) -> None:
    """Plans the norm of the sum of one or two `terms`."""
    x, *residual = terms
    height, width = shape = x.shape
    result = plan.empty(shape, dtype)
    total = plan.empty(shape, x.dtype) if residual else None
    tile = norm_tile(width)
    plan.launch(
        fxinject_norm,
        ceil_div(height, tile.rows) if width else 0,
        tile.warps,
        x=x.view(*shape),
        residual=residual[0].view(*shape) if residual else None,
        operands=[operand.broadcast(*shape) for operand in operands],
        result=result.view(*shape),
        total=total and total.view(*shape),
        height=height,
        WIDTH=width,
        FORMULA=triton_function(formula),
        CENTRED=centred,
        ROWS=tile.rows,
        BLOCK=tile.columns,
    )
    plan.results = [result, total] if total else [result]


def launch(
    x: Tensor,
    residual: Tensor | None,
    operands: list[Tensor],
    formula: str,
    centred: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    return run(plan_norm, ((x,) if residual is None else (x, residual), operands), formula, centred, dtype)
