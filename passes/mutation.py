"""Makes in-place writes safe to rewrite around.

A write that nothing else can observe becomes its out-of-place twin. For any other, each node that touches
the written memory at or before the write is *pinned*. Rules treat pinned nodes as opaque, so every node
that they merge, drop or move later reads values that never change again.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..torch_internals import storage_key, written_arguments
from .builder import Builder
from .nodes import aten, is_random, is_tensor, source, value


def storages(node: Node) -> set[int]:
    result = value(node)
    results = result if isinstance(result, list | tuple) else [result]
    return {
        storage_key(each) for each in results if isinstance(each, Tensor) and each.layout == torch.strided
    }


def _written_storages(node: Node) -> set[int]:
    # batch_norm updates its running statistics without declaring it.
    trains = node.target in (aten.batch_norm.default, aten.instance_norm.default) and node.args[5]
    written: list[Any] = list(filter(is_tensor, node.args[3:5])) if trains else written_arguments(node)
    return set().union(*map(storages, written))


def _outside_storages(graph: Graph) -> set[int]:
    return set().union(*(storages(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")))


def writes_an_input(graph: Graph) -> bool:
    outside = _outside_storages(graph)
    return any(outside & _written_storages(node) for node in graph.nodes)


def _out_of_place(node: Node) -> Any:
    name, _, overload = node.target.__name__.partition(".")  # type: ignore[union-attr]
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    twin = getattr(getattr(aten, name, None), overload, None)
    elementwise = twin is not None and (torch.Tag.pointwise in twin.tags or name in _UNTAGGED_ELEMENTWISE)
    return twin if elementwise and twin is not node.target and not is_random(node) else None


_UNTAGGED_ELEMENTWISE = {"__and__", "__or__", "masked_fill", "dropout", "gelu", "hardswish", "leaky_relu"}


def remove_private_writes(graph: Graph) -> None:
    outside = _outside_storages(graph)
    holders: defaultdict[int, list[Node]] = defaultdict(list)
    for node in list(graph.nodes):
        if node.target is aten.detach_.default:
            node.target = aten.detach.default
        keys = storages(node)
        if node.op == "call_function" and written_arguments(node) == list(node.args[:1]) != []:
            earlier = [holder for key in keys for holder in holders[key]]
            observed = keys & outside or any(node < user for holder in earlier for user in holder.users)
            if not observed and (twin := _out_of_place(node)):
                traced, builder = value(node), Builder(node)
                result = builder.call(twin, *node.args, **node.kwargs)
                if value(result).dtype != traced.dtype:
                    result = builder.cast(result, value(source(node)).dtype)
                # Later nodes were traced as aliases of this value, so it keeps the traced storage.
                result.meta["val"] = traced
                node.replace_all_uses_with(result)
                graph.erase_node(node)
                node = result
                for key in keys:
                    holders[key].clear()
        for key in keys:
            holders[key].append(node)


def pin_observable_writes(graph: Graph) -> None:
    written_later: set[int] = set()
    for node in reversed(graph.nodes):
        written_later |= _written_storages(node)
        if written_later and any(written_later & storages(each) for each in (node, *node.all_input_nodes)):
            node.meta["pinned"] = True
