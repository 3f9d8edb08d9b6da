"""The Triton side of `fxinject::linear`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .card import Card, dot_precision, on_tensor_cores
from .codes import NO_CODES, codes_arguments
from .formula_kernel import triton_function
from .linear_cublas import plan_cublas
from .linear_epilogue_kernel import plan_epilogue
from .linear_persistent_kernel import fxinject_linear_persistent
from .linear_pointers_kernel import fxinject_linear
from .linear_routes import Product, Route, linear_route, sample_heights, suits
from .linear_tiles import SOME_ROWS, epilogue_pieces, linear_tile
from .narrow_tiles import narrow_route
from .norm_kernel import plan_norm
from .plan import Family, Plan, Slot
from .runner import run
from .tiles import Tile, ceil_div, lanes_for, norm_tile
from .widen_kernel import plan_widened


class Norm(NamedTuple):
    """The norm that a product of one row applies itself."""

    operands: list[Slot]
    formula: str = ""
    centred: bool = False
    result: Slot | None = None


class UnsuitedRoute(ValueError):
    """A route was asked for that the card or the tensors' layout rules out."""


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
    if product.scales:
        common |= codes_arguments(plan.card, product.weights, product.scales, depth, product.wide, tile)
    else:
        common |= NO_CODES | {"weights": [each.with_known_rows() for each in product.weights]}
    plan.launch(
        fxinject_linear,
        blocks,
        tile.warps,
        tile.stages,
        tile.registers,
        **common,
        x=product.x.with_known_rows(),
        x_blocks=product.x.descriptor(tile.rows, tile.step) if tile.by_descriptor else None,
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


def _require_matching_shapes(product: Product) -> None:
    """`codes.py` checks codes against their scales and the depth."""
    sizes = product.widths * 2 if product.is_gated else product.widths
    for each, size in zip(product.scales or product.weights, sizes, strict=True):
        each.view(*((*each.shape[:-2], size, each.shape[-1]) if product.scales else (size, product.depth)))


def _plan_launches(
    plan: Plan,
    inputs: list[Slot],
    weights: list[Slot],
    biases: list[Slot],
    operands: list[Slot],
    norm_operands: list[Slot],
    scales: list[Slot],
    has_bias: tuple[bool, ...],
    epilogue: str,
    dtype: torch.dtype,
    prologue: str,
    centred: bool,
    keep_normed: bool,
    wide: torch.dtype,
    precision: str,
    route: Route | None,
) -> None:
    (x,), given = inputs, iter(biases)
    own_biases = [next(given) if there else None for there in has_bias or (False,) * len(weights)]
    product = Product(x, weights, own_biases, operands, epilogue, dtype, precision, scales, wide)
    if scales and not (route := route or narrow_route(plan, product, bool(prologue))):
        weights = [
            plan_widened(plan, *each, product.depth, wide) for each in zip(weights, scales, strict=True)
        ]
        product = replace(product, weights=weights, scales=[])
    _require_matching_shapes(product)
    if product.scales and route and route.tile:
        tile = route.tile
    else:
        # A tile of one row would load its weights before the kernel that widens them has ended.
        height = max(product.shape[0], 2) if scales else product.shape[0]
        tile = linear_tile(plan.card, height, product.shape[1], weights[0], product.is_gated, bool(prologue))

    kept, norm = [], Norm(norm_operands, prologue, centred and bool(prologue))
    if prologue and (tile.rows > 1 or (route and not product.scales)):
        # Every block of columns would repeat the norm. Past one row that costs more than a launch.
        plan_norm(plan, [x], norm_operands, prologue, centred, wide)
        kept, norm, product = plan.results, Norm([]), replace(product, x=plan.results[0])
    elif keep_normed:
        kept = [plan.empty(x.shape, wide)]
        norm = norm._replace(result=kept[0])

    route = route or linear_route(plan, product)
    if not suits(plan.card, product, route):
        raise UnsuitedRoute(f"{route} does not suit this card or these tensors")
    result = _plan_route(plan, product, route._replace(tile=route.tile or tile), norm)
    plan.results = [result, *kept] if keep_normed else [result]


def plan_linear(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    groups, settings = arguments[:6], arguments[6:]
    (x,), weights, biases, operands, norm_operands, scales = groups
    height, route = x.shape[0], settings[-1]

    def plan_others(plan: Plan) -> None:
        for other in sample_heights(plan, height):
            inputs, own, gains = (
                [each.resized(-2, height, other) for each in group]
                for group in ([x], operands, norm_operands)
            )
            _plan_launches(plan, inputs, weights, biases, own, gains, scales, *settings)

    # One row does not show which operands have a row each. A given tile serves every height.
    if height > 1 and not (route and route.tile):
        dtypes = tuple(each.dtype for group in groups for each in group)
        layouts = tuple((weight.shape, weight.strides) for weight in (*weights, *scales))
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
    groups = ((x,), weights, [bias for bias in biases if bias is not None], operands, norm_operands, scales)
    has_bias = tuple([bias is not None for bias in biases])
    wide = wide or weights[0].dtype
    return run(
        plan_linear,
        groups,
        has_bias,
        epilogue,
        dtype,
        prologue,
        centred,
        keep_normed,
        wide,
        dot_precision(wide),
        route,
    )
