"""Rewrites change strides and merge equal tensors. This undoes both wherever they could be noticed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..torch_internals import storage_key
from .builder import Builder
from .mutation import storages
from .neighbours import is_growing_cache
from .nodes import aten, is_pinned, is_tensor, packet, same, value

# What these return depends on their input's strides. Only `view` to another dtype is left by now.
_READ_STRIDES = (aten.as_strided, aten.view, aten.view_as_complex, aten.sym_stride, aten.sym_storage_offset)


class Traced(NamedTuple):
    """The tensors that a node was given when the graph was traced, in argument order."""

    node: Node
    tensors: list[Tensor]


def _tensor_inputs(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return list(filter(is_tensor, found))


def remember_layouts(graph: Graph) -> list[Traced]:
    def notices(node: Node) -> bool:
        is_plain_view = node.target is aten.view.default
        return node.op == "output" or is_pinned(node) or (packet(node) in _READ_STRIDES and not is_plain_view)

    return [Traced(node, list(map(value, _tensor_inputs(node)))) for node in graph.nodes if notices(node)]


def restore_layouts(graph: Graph, remembered: list[Traced]) -> None:
    traced_inputs = dict(remembered)
    for node in list(graph.nodes):
        if node in traced_inputs:
            _restore(node, traced_inputs[node])
        if node.op == "call_function":
            _refresh(node)


def _refresh(node: Node) -> None:
    """Recomputes a value, since its inputs may have been replaced after it was built."""
    # The sizes of a data-dependent result would come back as new symbols.
    if "unbacked_bindings" not in node.meta and isinstance(value(node), Tensor | list | tuple):
        args, kwargs = map_arg((node.args, node.kwargs), value)
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def _same_strides(left: Tensor, right: Tensor) -> bool:
    axes = zip(left.shape, left.stride(), right.stride(), strict=True)
    return all(same(size, 1) or same(first, second) for size, first, second in axes)


def _restore(node: Node, traced: list[Tensor]) -> None:
    builder, expected = Builder(node), iter(traced)
    # Storages now, with the traced storage that each stands for. Inputs stand for themselves.
    owners: dict[int, int] = {}
    if node.op == "output":
        outside = (each for each in node.graph.nodes if each.op in ("placeholder", "get_attr"))
        owners = {key: key for each in outside for key in storages(each)}

    def restored(each: Node) -> Any:
        if not is_tensor(each):
            return each
        old, new = next(expected), value(each)
        if old.layout != torch.strided or is_pinned(each) or is_growing_cache(each):
            return each
        shares = node.op == "output" and owners.setdefault(storage_key(new), storage_key(old)) != storage_key(
            old
        )
        if _same_strides(old, new) and not shares:
            return each
        return _copied(builder, each, old)

    node.args, node.kwargs = map_arg((node.args, node.kwargs), restored)


def _copied(builder: Builder, x: Node, like: Tensor) -> Node:
    """A copy of `x` whose axes lie in memory in the order of `like`'s."""
    order = like.dim_order()
    dense = builder.call(aten.clone.default, builder.permute(x, order), memory_format=torch.contiguous_format)
    return builder.permute(dense, [order.index(axis) for axis in range(like.ndim)])
