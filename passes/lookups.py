"""Moves the check of a graph's indices to its end, so that running it on any values at all is harmless.

A failed check ends the process's use of the GPU. A replay that starts before Dynamo's guards have passed may
turn out to be the wrong one for its inputs, and must not do that.
"""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .builder import Builder
from .cleanup import has_effect
from .elementwise import LIFTS
from .nodes import (
    VIEWS,
    aten,
    calls,
    dtype,
    has_tag,
    inputs,
    is_fused,
    is_size_computation,
    is_tensor,
    packet,
    shape,
)

_UNCHECKED = frozenset(
    """
    to type_as clone contiguous alias as_strided unfold cat repeat pad constant_pad_nd roll flip tril triu
    empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full floor_divide im2col
    slice_scatter select_scatter
    where masked_fill __and__ __or__ cumsum diff max min argmax argmin topk sort argsort softmax log_softmax
    matmul linear einsum scaled_dot_product_attention conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    batch_norm group_norm layer_norm rms_norm linalg_vector_norm norm max_pool2d avg_pool1d avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d
    """.split()  # noqa: SIM905
)
"""Operators that never check a value, beside the pointwise ones and the reductions."""


def _reading_inputs(graph: Graph) -> set[Node]:
    """The nodes whose values depend on those of the graph's tensors."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_number = is_size_computation(node) and not is_tensor(node)
        if not is_number and (node.op == "placeholder" or not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _is_integer(node: Node) -> bool:
    return is_tensor(node) and not (dtype(node).is_floating_point or dtype(node) in (torch.bool, torch.uint8))


def _ranges(node: Node) -> list[tuple[Node, Any, Any]] | None:
    """Each of a lookup's index tensors, with its lowest value and its end. None for any other node."""
    if packet(node) is aten.embedding:
        table, indices, *_ = inputs(node)
        return [(indices, 0, shape(table)[0])]
    if node.target in (aten.index_select.default, aten.gather.default):
        table, axis, indices, *_ = inputs(node)
        return [(indices, 0, (shape(table) or (1,))[axis])]
    if node.target is aten.index.Tensor and all(
        each is None or _is_integer(each) for each in inputs(node)[1]
    ):
        table, indices = inputs(node)
        return [(each, -size, size) for each, size in zip(indices, shape(table), strict=False) if each]
    return None


def _takes_any_values(node: Node) -> bool:
    if has_effect(node):
        return node.target is aten.alias.default  # A fence; see `layout.py`.
    is_known = packet(node) in LIFTS or getattr(packet(node), "__name__", "") in _UNCHECKED
    is_tagged = has_tag(node, torch.Tag.pointwise) or has_tag(node, torch.Tag.reduction)
    return is_known or is_tagged or is_fused(node) or node.target is operator.getitem or calls(node, *VIEWS)


def defer_checks(graph: Graph) -> int | None:
    """Clamps each index, and adds one last result: whether all were in range.

    Returns how many it clamped. None, with the graph untouched, if some other operator might fail a check.
    """
    unknown = _reading_inputs(graph)
    lookups = {node: _ranges(node) for node in graph.nodes if node in unknown and node.op == "call_function"}
    if any(ranges is None and not _takes_any_values(node) for node, ranges in lookups.items()):
        return None
    verdicts = []
    for node, ranges in lookups.items():
        build, clamped = Builder(node), []
        for indices, lowest, end in ranges or []:
            clamped.append(
                build.call(aten.clamp.default, indices, lowest, end - 1) if indices in unknown else indices
            )
            if indices in unknown:
                verdicts.append(
                    build.call(aten.all.default, build.call(aten.eq.Tensor, clamped[-1], indices))
                )
        if node.target is aten.index.Tensor and ranges:
            given = iter(clamped)
            node.update_arg(1, [each and next(given) for each in inputs(node)[1]])
        elif ranges:
            node.update_arg(1 if packet(node) is aten.embedding else 2, clamped[0])
    if verdicts:
        output = graph.output_node()
        verdict = functools.reduce(
            functools.partial(Builder(output).call, aten.logical_and.default), verdicts
        )
        output.args = ((*output.args[0], verdict),)  # type: ignore[misc]
    return len(verdicts)
