"""Writes autocast's casts into the graph, so that rules see each operand in the dtype it is used in."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ..torch_internals import ENTER_AUTOCAST, EXIT_AUTOCAST, has_autocast_rule, is_operator
from .builder import Builder
from .nodes import CAST, KERNEL_DTYPES, dtype, is_tensor, value


def spell_out_casts(graph: Graph, autocast_devices: set[str]) -> None:
    """Afterwards the graph has no autocast regions, and must run with autocast off."""
    regions = [autocast_devices]
    for node in list(graph.nodes):
        if node.target is ENTER_AUTOCAST:
            device, _, enabled = node.args[:3]
            regions.append(regions[-1] | {device} if enabled else regions[-1] - {device})
        elif node.target is EXIT_AUTOCAST:
            regions.pop()
            entry = node.args[0]
            graph.erase_node(node)
            graph.erase_node(entry)
        elif regions[-1] and is_operator(node.target):
            _cast_inputs(node, regions[-1])


def _cast_inputs(node: Node, devices: set[str]) -> None:
    """Whichever dtype autocast picks for an operator, the operator's result has it too."""
    result = _first(value(node))
    if (
        not isinstance(result, torch.Tensor)
        or result.dtype not in KERNEL_DTYPES
        or result.device.type not in devices
    ):
        return
    if (
        not has_autocast_rule(node.target, result.device.type)
        and _dtype_without_autocast(node) == result.dtype
    ):
        return

    def cast(each: Node) -> Node:
        differs = is_tensor(each) and dtype(each) in KERNEL_DTYPES and dtype(each) != result.dtype
        return Builder(node).call(CAST, each, result.dtype) if differs else each

    node.args, node.kwargs = map_arg((node.args, node.kwargs), cast)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result


def _dtype_without_autocast(node: Node) -> torch.dtype | None:
    """Shows up composite operators, which autocast reaches only through what they call."""
    args, kwargs = map_arg((node.args, node.kwargs), value)
    try:
        return _first(node.target(*args, **kwargs)).dtype  # type: ignore[operator]
    except RuntimeError:  # Mixed dtypes.
        return None
