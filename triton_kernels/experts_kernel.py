"""The Triton side of `fxinject::experts`. No launch depends on the routing, so the host never reads it.

One token takes two launches, or three with narrow weights. More take four: their pairs are sorted by expert,
each expert multiplies its own in blocks, once up and once down, and each token's parts are summed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .card import Card, card_of, dot_precision
from .codes import NO_CODES, codes_arguments
from .experts import reference
from .experts_sorted_kernel import fxinject_experts_mix, fxinject_experts_product, fxinject_experts_sort
from .experts_tiles import FEW_PAIRS, block_tile, one_token_tiles, token_classes
from .experts_token_kernel import fxinject_experts_down, fxinject_experts_up
from .formula_kernel import triton_function
from .narrow_tiles import expert_tile, has_words, one_row_tile
from .plan import Family, Plan, Slot, View
from .runner import run
from .tiles import Tile, ceil_div, lanes_for
from .widen import format_of

_MOST_TOKENS_IN_A_STEP = 256


class _Layer(NamedTuple):
    """One of the MLPs' two products."""

    depth: int
    weights: list[Slot]
    scales: list[Slot]
    biases: list[Slot]
    operands: list[Slot]
    activation: str = ""
    interleaved: bool = False

    @property
    def width(self) -> int:
        return (self.scales or self.weights)[0].shape[-2]

    @property
    def kind(self) -> str:
        return format_of(self.weights[0], self.scales[0])

    def arguments(self, card: Card, tile: Tile, x: Slot, result: Slot) -> dict[str, Any]:
        experts, width, depth = self.weights[0].shape[0], self.width, self.depth
        if self.scales:
            weights = codes_arguments(card, self.weights, self.scales, depth, x.dtype, tile)
        else:
            weights = NO_CODES | {"weights": [each.view(experts, width, depth) for each in self.weights]}
        return weights | {
            "x": x.view(x.shape[0], depth),
            "biases": [each.view(experts, width) for each in self.biases],
            "operands": [each.broadcast(*result.shape) for each in self.operands],
            "result": result.view(*result.shape),
            "EXPERTS": experts,
            "WIDTH": width,
            "DEPTH": depth,
            "ACTIVATION": triton_function(self.activation),
            "INTERLEAVED": self.interleaved,
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "STEP": tile.step,
        }

    def across(self, tile: Tile) -> int:
        return ceil_div(self.width, tile.columns)


def _plan_sorted(
    plan: Plan, x: Slot, ids: View, choices: int, layers: list[_Layer], results: list[Slot], precision: str
) -> None:
    tokens, experts = x.shape[0], layers[0].weights[0].shape[0]
    height = tokens * choices
    order = plan.empty([height], torch.int32).view(height)
    spans = plan.empty([2, experts], torch.int32).view(2, experts)
    block, warps = (512, 4) if height <= FEW_PAIRS * experts else (4096, 8)
    plan.launch(
        fxinject_experts_sort,
        experts,
        warps,
        ids=ids,
        order=order,
        spans=spans,
        tokens=tokens,
        CHOICES=choices,
        BLOCK=block,
    )
    for layer, rows, result in zip(layers, (x, results[0]), results, strict=True):
        if layer.scales:
            tile = expert_tile(
                plan.card, layer.kind, height / experts, layer.depth, len(layer.weights) > 1, x.dtype
            )
        else:
            tile = block_tile(plan.card, height, layer.weights)
        most_blocks = min(height, (height + experts * (tile.rows - 1)) // tile.rows)
        plan.launch(
            fxinject_experts_product,
            most_blocks * layer.across(tile),
            tile.warps,
            tile.stages,
            **layer.arguments(plan.card, tile, rows, result),
            order=order,
            spans=spans,
            height=height,
            PAIRS_A_ROW=height // rows.shape[0],
            PRECISION=precision,
        )


def _plan_launches(
    plan: Plan,
    inputs: list[Slot],
    ups: list[Slot],
    up_biases: list[Slot],
    inner_operands: list[Slot],
    downs: list[Slot],
    down_biases: list[Slot],
    operands: list[Slot],
    scales: list[Slot],
    activation: str,
    interleaved: bool,
    epilogue: str,
    dtype: torch.dtype,
    precision: str,
) -> None:
    x, ids, shares = inputs
    up = _Layer(x.shape[1], ups, scales[:-1], up_biases, inner_operands, activation, interleaved)
    down = _Layer(up.width // (1 + interleaved), downs, scales[-1:], down_biases, [])
    (tokens, choices), experts, width, inner_width = ids.shape, downs[0].shape[0], down.width, down.depth
    (result,) = plan.results = [plan.empty((tokens, width), dtype)]
    if not tokens:
        return
    inner, chosen = (
        plan.empty((tokens * choices, inner_width), x.dtype),
        ids.view(tokens, choices).scattered(),
    )
    lanes = triton.next_power_of_2(choices)
    mixing = {
        "ids": chosen,
        "shares": shares.view(tokens, choices).scattered(),
        "operands": [operand.broadcast(tokens, width) for operand in operands],
        "result": result.view(tokens, width),
        "EXPERTS": experts,
        "CHOICES": choices,
        "WIDTH": width,
        "EPILOGUE": triton_function(epilogue),
        "LANES": lanes,
    }

    def plan_each_pair(layer: _Layer, tile: Tile, rows: Slot, result: Slot) -> None:
        plan.launch(
            fxinject_experts_up,
            choices * layer.across(tile),
            tile.warps,
            **layer.arguments(plan.card, tile, rows, result),
            ids=chosen,
            CHOICES=choices,
            PAIRS_A_ROW=choices // rows.shape[0],
        )

    if tokens == 1 and not scales and (tiles := one_token_tiles(ups, downs[0], lanes)):
        first, second = tiles
        plan_each_pair(up, first, x, inner)
        arguments = down.arguments(plan.card, second, inner, result) | mixing
        plan.launch(
            fxinject_experts_down, down.across(second), second.warps, **arguments, inner=arguments["x"]
        )
        return
    parts = plan.empty((tokens * choices, width), x.dtype)
    if tokens == 1 and scales and all(map(has_words, (*ups, *downs))):
        for layer, rows, own in ((up, x, inner), (down, inner, parts)):
            tile = one_row_tile(layer.kind, choices * layer.width, layer.depth, len(layer.weights) > 1, False)
            plan_each_pair(layer, tile, rows, own)
    else:
        _plan_sorted(plan, x, chosen, choices, [up, down], [inner, parts], precision)
    columns = min(lanes_for(width), max(16, 4096 // lanes))
    programs = tokens * ceil_div(width, columns)
    plan.launch(fxinject_experts_mix, programs, 4, **mixing, parts=parts.view(*parts.shape), COLUMNS=columns)


def plan_experts(plan: Plan, *arguments: Any) -> None:
    _plan_launches(plan, *arguments)
    (inputs, *parameters, operands, scales), settings = arguments[:8], arguments[8:]
    (tokens, choices), experts = inputs[1].shape, parameters[0][0].shape[0]

    def plan_others(plan: Plan) -> None:
        for other in token_classes(experts, choices, plan.chained):
            rows, own = ([each.resized(-2, tokens, other) for each in group] for group in (inputs, operands))
            resized: tuple[Any, ...] = (rows, *parameters, own, scales, *settings)
            _plan_launches(plan, *resized)

    if tokens > 1:  # One row does not show which operands have a row each.
        layouts = tuple((each.shape, each.strides) for group in (*parameters, scales) for each in group)
        dtypes = tuple(each.dtype for each in (*inputs, *operands, *parameters[0], *scales))
        plan.family = Family((settings, dtypes, layouts, choices), tokens, plan_others)


def launch(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    ups: list[Tensor],
    up_biases: list[Tensor],
    inner_operands: list[Tensor],
    activation: str,
    interleaved: bool,
    down: Tensor,
    down_bias: Tensor | None,
    operands: list[Tensor],
    epilogue: str,
    dtype: torch.dtype,
    scales: Sequence[Tensor] = (),
) -> list[Tensor]:
    # cuBLAS uses tensor cores where Triton cannot, but needs the routing on the host, as only a prompt may.
    if len(x) > _MOST_TOKENS_IN_A_STEP and not card_of(x.get_device()).has_tensor_cores:
        first = (ups, up_biases, inner_operands, activation, interleaved)
        return reference(x, ids, shares, *first, down, down_bias, operands, epilogue, dtype, scales)
    down_biases = [] if down_bias is None else [down_bias]
    groups = ((x, ids, shares), ups, up_biases, inner_operands, (down,), down_biases, operands, scales)
    return run(plan_experts, groups, activation, interleaved, epilogue, dtype, dot_precision(x.dtype))
