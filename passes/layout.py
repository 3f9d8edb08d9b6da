"""Rewrites change strides and merge equal tensors. This undoes both wherever they could be noticed."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..torch_internals import is_operator, storage_key
from .builder import Builder
from .mutation import aliased_results, outside_storages, storages
from .neighbours import is_growing_cache
from .nodes import aten, is_pinned, is_random, is_tensor, packet, same, source, value

Layouts = dict[Node, list[Tensor | None]]
"""The tensors that a node was given when the graph was traced, in argument order. None takes any layout."""

_RESPELLED = (aten._unsafe_view, aten._to_copy, aten._softmax, aten._assert_tensor_metadata)


def _tensor_inputs(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return list(filter(is_tensor, found))


def _notices_layout(node: Node) -> bool:
    if node.op == "output" or is_pinned(node) or is_random(node):
        return True
    # PyTorch's public operators take any strides. Its internal ones and other libraries' may not.
    name = node.target.name() if is_operator(node.target) else "aten::"  # type: ignore[union-attr]
    return re.match(r"aten::(?!_[a-z]|view_as_complex)", name) is None and packet(node) not in _RESPELLED


def _fence_shared_results(graph: Graph) -> None:
    """Results that are views of one tensor stay so if its layout is restored before the views are taken."""
    shared = aliased_results(graph)
    for node in list(graph.nodes):
        if storages(node) & shared:
            shared -= storages(node)
            if node.op == "call_function" and is_tensor(node) and not is_pinned(node):
                fence = Builder(node.next).call(aten.alias.default, node)
                fence.meta["pinned"] = True
                node.replace_all_uses_with(fence)
                fence.args = (node,)


def remember_layouts(graph: Graph) -> Layouts:
    _fence_shared_results(graph)
    return {node: list(map(value, _tensor_inputs(node))) for node in graph.nodes if _notices_layout(node)}


def release_results(graph: Graph, traced: Layouts, places: Collection[int]) -> None:
    """Lets some of the graph's results have any layout."""
    output = graph.output_node()
    tensors = [place for place, each in enumerate(source(output)) if is_tensor(each)]
    traced[output] = [
        None if place in places else old for place, old in zip(tensors, traced[output], strict=True)
    ]


def restore_layouts(graph: Graph, traced: Layouts) -> None:
    for node in list(graph.nodes):
        if node in traced:
            _restore(node, traced[node])
        if node.op == "call_function":
            refresh(node)


def refresh(node: Node) -> None:
    """Recomputes a value, since its inputs may have been replaced after it was built."""
    # A pinned node's inputs are as traced, and its data-dependent sizes would come back as new symbols.
    if not is_pinned(node) and isinstance(value(node), Tensor | list | tuple):
        args, kwargs = map_arg((node.args, node.kwargs), value)
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def _same_strides(left: Tensor, right: Tensor) -> bool:
    axes = zip(left.shape, left.stride(), right.stride(), strict=True)
    return all(same(size, 1) or same(first, second) for size, first, second in axes)


def _restore(node: Node, traced: list[Tensor | None]) -> None:
    builder, expected = Builder(node), iter(traced)
    # Storages now, with the traced storage that each stands for. Inputs stand for themselves.
    owners = {key: key for key in outside_storages(node.graph)} if node.op == "output" else {}

    def restored(each: Node) -> Any:
        if not is_tensor(each):
            return each
        old, new = next(expected), value(each)
        if old is None or old.layout != torch.strided:
            return each
        shares = owners.setdefault(storage_key(new), storage_key(old)) != storage_key(old)
        stays = is_pinned(each) and storage_key(new) == storage_key(old)
        as_traced = stays or is_growing_cache(each) or _same_strides(old, new)
        if node.op == "output":
            return each if as_traced and not shares else _copied(builder, each, old)
        aligned = stays or same(old.storage_offset(), new.storage_offset())
        return each if as_traced and aligned else _copied(builder, each, old)

    node.args, node.kwargs = map_arg((node.args, node.kwargs), restored)


def _copied(builder: Builder, x: Node, like: Tensor) -> Node:
    """A copy of `x` whose axes lie in memory in the order of `like`'s."""
    order = like.dim_order()
    dense = builder.call(aten.clone.default, builder.permute(x, order), memory_format=torch.contiguous_format)
    return builder.permute(dense, [order.index(axis) for axis in range(like.ndim)])
