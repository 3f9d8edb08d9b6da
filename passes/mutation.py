"""Makes in-place writes safe to rewrite around.

A write that nothing else can observe becomes its out-of-place twin. For any other, each node that touches
the written memory at or before the write is *pinned*. Rules treat pinned nodes as opaque, so every node
that they merge, drop or move later reads values that never change again.
"""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..torch_internals import parameter_types, storage_key, written_arguments
from .builder import Builder
from .nodes import aten, is_random, is_tensor, results, source, value
from .sizes import data_dependent


def storages(node: Node) -> set[int]:
    tensors = (each for each in results(node) if isinstance(each, Tensor))
    return {storage_key(each) for each in tensors if each.layout == torch.strided}


def _written_storages(node: Node) -> set[int]:
    # batch_norm updates its running statistics without declaring it.
    trains = node.target in (aten.batch_norm.default, aten.instance_norm.default) and node.args[5]
    written: list[Any] = list(filter(is_tensor, node.args[3:5])) if trains else written_arguments(node)
    return set().union(*map(storages, written))


def outside_storages(graph: Graph) -> set[int]:
    return set().union(*(storages(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")))


def writes_an_input(graph: Graph) -> bool:
    outside = outside_storages(graph)
    return any(outside & _written_storages(node) for node in graph.nodes)


def aliased_results(graph: Graph) -> set[int]:
    """The storages that a result shares with another result or with an input."""
    uses = Counter(key for result in graph.output_node().all_input_nodes for key in storages(result))
    return {key for key, count in uses.items() if count > 1} | (uses.keys() & outside_storages(graph))


def _out_of_place(node: Node) -> Any:
    name = node.target.__name__.partition(".")[0]  # type: ignore[union-attr]
    if is_random(node) or not name.endswith("_"):
        return None
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    overloads = getattr(aten, name, None)
    for twin in (getattr(overloads, each) for each in overloads.overloads()) if overloads else ():
        elementwise = torch.Tag.pointwise in twin.tags or name in _UNTAGGED_ELEMENTWISE
        if elementwise and parameter_types(twin) == parameter_types(node.target):
            return twin
    return None


_UNTAGGED_ELEMENTWISE = {"__and__", "__or__", "masked_fill", "gelu", "hardswish", "leaky_relu"}


def remove_private_writes(graph: Graph) -> None:
    outside = outside_storages(graph)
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


def _reads_raw_memory(node: Node) -> bool:
    return node.target in (
        aten.as_strided.default,
        aten.view.dtype,
        aten.sym_stride.int,
        aten.sym_storage_offset.default,
    )


def pin_what_must_stay(graph: Graph) -> None:
    """Pins around observable writes. Reads of raw memory and data-dependent sizes are treated alike."""
    fixed: set[int] = set()
    unknown_sizes = data_dependent(graph)
    for node in reversed(graph.nodes):
        fixed |= storages(source(node)) if _reads_raw_memory(node) else _written_storages(node)
        for each in (node, *node.all_input_nodes):
            if (fixed and fixed & storages(each)) or each in unknown_sizes:
                node.meta["pinned"] = True
