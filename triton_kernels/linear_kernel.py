"""The Triton side of `fxinject::linear`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import INTERPRETED, load_operands, store
from .card import Card, dot_precision, on_tensor_cores
from .chaining_kernel import prefetch, release_next, wait_for_previous
from .formula_kernel import triton_function
from .linear_blocks_kernel import find_block, find_section, find_split, within_split
from .linear_cublas import plan_cublas
from .linear_epilogue_kernel import apply_epilogue, finished_piece, load_biases, plan_epilogue
from .linear_persistent_kernel import fxinject_linear_persistent
from .linear_routes import Product, Route, linear_route, sample_heights, suits
from .linear_tiles import SOME_ROWS, epilogue_pieces, linear_tile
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
from .tiles import Tile, ceil_div, lanes_for, norm_tile


class Norm(NamedTuple):
    """The norm that a product of one row applies itself."""

    operands: list[Slot]
    formula: str = ""
    centred: bool = False
    result: Slot | None = None


class UnsuitedRoute(ValueError):
    """A route was asked for that the card or the tensors' layout rules out."""


@triton.jit
def _either_view(condition: tl.tensor, first: tl.tuple, second: tl.tuple) -> tl.tuple:
    return (
        tl.where(condition, first[0], second[0]),
        tl.where(condition, first[1], second[1]),
        tl.where(condition, first[2], second[2]),
    )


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
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    PROLOGUE: tl.constexpr,
    CENTRED: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PIECES: tl.constexpr,
    SLICES: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
    NORM_BLOCK: tl.constexpr,
    RELEASES_LATE: tl.constexpr,
    PREFETCHED_LINES: tl.constexpr,
    LINE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED and not RELEASES_LATE)
    GATED: tl.constexpr = len(weights) > len(WIDTHS)
    row_block = 0
    split, block = find_split(tl.program_id(0), SPLITS)
    if ROWS > 1:
        row_block, block = find_block(block, height, ACROSS, ROWS)
    rows = row_block * ROWS + tl.arange(0, ROWS)[:, None]
    weight, section, first_column, offset, width = find_section(block, weights, _either_view, WIDTHS, COLUMNS)
    if SPLITS > 1:
        section, offset = within_split(split, section, offset, WIDTHS)
    columns = first_column + tl.arange(0, COLUMNS)
    chosen = (weight, weights[1]) if GATED else (weight,)

    if ROWS == 1:
        first_step = load_step(chosen, norm_operands, columns, tl.arange(0, STEP)[None, :], (width, DEPTH))
    elif IN_REGISTERS:
        first_step = load_weight_fragments(chosen, (first_column, 0), (width, DEPTH), COLUMNS, STEP, SLICES)
    if PREFETCHED_LINES > 0 and not INTERPRETED:
        lines = split * SPAN + tl.arange(0, PREFETCHED_LINES)[None, :] * LINE
        end = tl.where(row_block == 0, tl.minimum((split + 1) * SPAN, DEPTH), 0)
        for number in tl.static_range(len(chosen)):
            prefetch(chosen[number], (columns[:, None], lines), (width, end))
    IS_SHORT: tl.constexpr = ROWS <= 16 or PREFETCHED_LINES > 0
    # A short kernel loads the epilogue's inputs first to hide their latency. A tall one needs the registers.
    if IS_SHORT:
        added = load_biases(biases, section, columns, width, GATED)
    wait_for_previous(CHAINED)
    release_next(CHAINED and RELEASES_LATE)
    if IS_SHORT:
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
        span = (split * SPAN, (split + 1) * SPAN) if SPLITS > 1 else None
        product, up = products_of_many_rows(
            x, chosen, rows, columns, height, width, DEPTH, PRECISION, STEP, SLICES, span
        )

    if IS_SHORT:
        value = apply_epilogue((product, up), added, loaded, EPILOGUE, GATED)
        store(result, (rows, offset + columns[None, :]), (height, offset + width), value)
    else:
        added = load_biases(biases, section, columns, width, GATED)
        for piece in tl.static_range(PIECES):
            run = first_column + piece * (COLUMNS // PIECES) + tl.arange(0, COLUMNS // PIECES)
            value = finished_piece(
                (product, up),
                added,
                operands,
                (rows, run[None, :]),
                (height, width),
                EPILOGUE,
                GATED,
                piece,
                PIECES,
            )
            store(result, (rows, offset + run[None, :]), (height, offset + width), value)


def _common_arguments(card: Card, product: Product, tile: Tile, splits: int) -> dict[str, Any]:
    """Those that both kernels take."""
    sizes = product.widths * 2 if product.is_gated else product.widths
    return {
        "biases": [bias and bias.view(size) for bias, size in zip(product.biases, sizes, strict=True)],
        "operands": [operand.broadcast(*product.shape) for operand in product.operands],
        "height": product.shape[0],
        "WIDTHS": product.widths,
        "ACROSS": tile.blocks(1, product.widths),
        "SPLITS": splits,
        "SPAN": ceil_div(product.depth, splits * tile.step) * tile.step,
        "EPILOGUE": triton_function(product.epilogue),
        "PRECISION": on_tensor_cores(product.precision, product.x.dtype)
        if tile.rows >= 64 and card.is_hopper
        else product.precision,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "STEP": tile.step,
    }


def _plan_products(plan: Plan, product: Product, route: Route, norm: Norm) -> Slot:
    """One launch. Returns its result, with the sums of all splits side by side."""
    (height, width), depth, tile = product.shape, product.depth, route.tile
    assert tile
    result = plan.empty((height, route.splits * width), product.dtype)
    common = _common_arguments(plan.card, product, tile, route.splits)
    blocks = tile.blocks(height, product.widths) * route.splits
    pieces = common["PIECES"] = epilogue_pieces(tile, route.kind == "persistent")
    if route.kind == "persistent":
        weights: list[Any] = [
            each.transposed().descriptor(tile.step, tile.columns)
            if product.is_transposed
            else each.descriptor(tile.columns, tile.step)
            for each in product.weights
        ]
        plan.launch(
            fxinject_linear_persistent,
            min(blocks, route.residents * plan.card.processors),
            tile.warps,
            tile.stages,
            **common,
            **dict(zip_longest(("first", "second", "third"), weights)),
            x=product.x.descriptor(tile.rows, tile.step),
            result=result.descriptor(tile.rows, tile.columns // pieces),
            TRANSPOSED=product.is_transposed,
        )
        return result
    line = 128 // product.weights[0].dtype.itemsize
    plan.launch(
        fxinject_linear,
        blocks,
        tile.warps,
        tile.stages,
        tile.registers,
        **common,
        x=product.x.with_known_rows(),
        weights=[weight.with_known_rows() for weight in product.weights],
        norm_operands=[operand.broadcast(height, depth) for operand in norm.operands],
        result=result.view(*result.shape),
        normed=norm.result and norm.result.view(height, depth),
        DEPTH=depth,
        PROLOGUE=triton_function(norm.formula),
        CENTRED=norm.centred,
        IN_REGISTERS=tile.registers > 0,
        SLICES=tile.slices,
        NORM_BLOCK=max(norm_tile(depth).columns, tile.step),
        RELEASES_LATE=tile.releases_late,
        PREFETCHED_LINES=min(64, lanes_for(common["SPAN"] // line)) * tile.prefetches,
        LINE=line,
    )
    return result


def _plan_route(plan: Plan, product: Product, route: Route, norm: Norm) -> Slot:
    if route.kind != "cublas" and route.splits == 1:
        return _plan_products(plan, product, route, norm)
    bare = replace(product, operands=[], epilogue="", dtype=torch.float32)
    sums = plan_cublas(plan, bare) if route.kind == "cublas" else _plan_products(plan, bare, route, norm)
    in_place = (sums.shape, sums.dtype) == (product.shape, product.dtype)
    result = sums if in_place else plan.empty(product.shape, product.dtype)
    if product.epilogue or not in_place:
        plan_epilogue(plan, sums, route.splits, product.operands, product.epilogue, result)
    return result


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
    route: Route | None,
) -> None:
    (x,), given = inputs, iter(biases)
    own_biases = [next(given) if there else None for there in has_bias or (False,) * len(weights)]
    product = Product(x, weights, own_biases, operands, epilogue, dtype, precision)
    sizes = product.widths * 2 if product.is_gated else product.widths
    for weight, size in zip(weights, sizes, strict=True):
        weight.view(size, product.depth)  # Refuses any other shape.
    tile = linear_tile(plan.card, *product.shape, weights[0], product.is_gated, bool(prologue))

    kept, norm = [], Norm(norm_operands, prologue, centred and bool(prologue))
    if prologue and (tile.rows > 1 or route):
        # Every block of columns would repeat the norm. Past one row that costs more than a launch.
        plan_norm(plan, [x], norm_operands, prologue, centred, weights[0].dtype)
        kept, norm, product = plan.results, Norm([]), replace(product, x=plan.results[0])
    elif keep_normed:
        kept = [plan.empty(x.shape, weights[0].dtype)]
        norm = norm._replace(result=kept[0])

    route = route or linear_route(plan, product)
    if not suits(plan.card, product, route):
        raise UnsuitedRoute(f"{route} does not suit this card or these tensors")
    result = _plan_route(plan, product, route._replace(tile=route.tile or tile), norm)
    plan.results = [result, *kept] if keep_normed else [result]


def plan_linear(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    groups, settings = arguments[:5], arguments[5:]
    (x,), weights, biases, operands, norm_operands = groups
    height, route = x.shape[0], settings[-1]

    def plan_others(plan: Plan) -> None:
        for other in sample_heights(plan, height):
            inputs, own, gains = (
                [each.resized(-2, height, other) for each in group]
                for group in ([x], operands, norm_operands)
            )
            _plan_launches(plan, inputs, weights, biases, own, gains, *settings)

    # One row does not show which operands have a row each. A given tile serves every height.
    if height > 1 and not (route and route.tile):
        dtypes = tuple(each.dtype for group in groups for each in group)
        layouts = tuple((weight.shape, weight.strides) for weight in weights)
        plan.family = Family(
            (settings, dtypes, layouts, plan.chained and height > SOME_ROWS), height, plan_others
        )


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
    scales: Sequence[Tensor] = (),
    wide: torch.dtype | None = None,
    *,
    route: Route | None = None,
) -> list[Tensor]:
    """Tests and benchmarks may name a `route`, in place of the one that `linear_routes.py` picks."""
    groups = ((x,), weights, [bias for bias in biases if bias is not None], operands, norm_operands)
    has_bias = tuple([bias is not None for bias in biases])
    precision = dot_precision(weights[0].dtype)
    return run(
        plan_linear, groups, has_bias, epilogue, dtype, prologue, centred, keep_normed, precision, route
    )
