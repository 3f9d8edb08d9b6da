"""Makes the writes that `private_writes.py` has left safe to rewrite around.

Each node that touches the written memory at or before the write is *pinned*. Rules treat pinned nodes as
opaque, so every node that they merge, drop or move later reads values that never change again.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..torch_internals import storage_key, written_arguments
from .nodes import aten, is_tensor, results, source
from .sizes import data_dependent


def storages(node: Node) -> set[int]:
    tensors = (each for each in results(node) if isinstance(each, Tensor))
    return {storage_key(each) for each in tensors if each.layout == torch.strided}


def written_storages(node: Node) -> set[int]:
    # batch_norm updates its running statistics without declaring it.
    trains = node.target in (aten.batch_norm.default, aten.instance_norm.default) and node.args[5]
    written: list[Any] = list(filter(is_tensor, node.args[3:5])) if trains else written_arguments(node)
    return set().union(*map(storages, written))


def outside_storages(graph: Graph) -> set[int]:
    return set().union(*(storages(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")))


def writes_an_input(graph: Graph) -> bool:
    outside = outside_storages(graph)
    return any(outside & written_storages(node) for node in graph.nodes)


def aliased_results(graph: Graph) -> set[int]:
    """The storages that a result shares with another result or with an input."""
    uses = Counter(key for result in graph.output_node().all_input_nodes for key in storages(result))
    return {key for key, count in uses.items() if count > 1} | (uses.keys() & outside_storages(graph))


def reads_raw_memory(node: Node) -> bool:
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
        fixed |= storages(source(node)) if reads_raw_memory(node) else written_storages(node)
        for each in (node, *node.all_input_nodes):
            if (fixed and fixed & storages(each)) or each in unknown_sizes:
                node.meta["pinned"] = True
