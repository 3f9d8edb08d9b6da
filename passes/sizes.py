"""Symbolic sizes stand in arguments as plain values while passes run, and as nodes before and after.

A pass can then reshape to any size that it reads off a tensor, without finding the node that computes it.
"""

from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer

from ..torch_internals import compute_size
from .nodes import aten, results, value


def plain_size(size: Any) -> Any:
    """A size that guards have fixed is an int."""
    return int(size.node.expr) if isinstance(size, SymInt) and size.node.expr.is_number else size


def size_text(size: Any) -> str:
    return str(size.node.expr if isinstance(size, SymInt) else size)


def _symbols(node: Node) -> set[Any]:
    sized = (each for each in results(node) if isinstance(each, Tensor | SymInt))
    return {symbol for each in sized for symbol in free_symbols(each)}


def data_dependent(graph: Graph) -> set[Node]:
    """The nodes whose sizes do not follow from the inputs' sizes."""
    given = set().union(*map(_symbols, graph.find_nodes(op="placeholder")))
    return {node for node in graph.nodes if not _symbols(node) <= given}


def inline_sizes(graph: Graph) -> None:
    computed_at_run_time = data_dependent(graph)

    def inlined(node: Node) -> Any:
        return (
            plain_size(value(node))
            if isinstance(value(node), SymInt) and node not in computed_at_run_time
            else node
        )

    for node in graph.nodes:
        node.args, node.kwargs = map_arg((node.args, node.kwargs), inlined)


def compute_sizes(graph: Graph) -> None:
    tracer = GraphAppendingTracer(graph)
    # Where each symbol can be read: a node that is the size, or a tensor and how to ask it.
    origins: dict[Any, tuple[Any, ...]] = {}
    known: dict[Any, Proxy] = {}

    def learn(node: Node) -> None:
        result = value(node)
        if isinstance(result, SymInt):
            known.setdefault(result.node.expr, Proxy(node, tracer))
        elif isinstance(result, Tensor) and result.layout == torch.strided:
            for query, sizes in ((aten.sym_size.int, result.shape), (aten.sym_stride.int, result.stride())):
                for axis, size in enumerate(sizes):
                    if isinstance(size, SymInt):
                        origins.setdefault(size.node.expr, (query, (node, axis)))

    def computed(size: Any) -> Any:
        if not isinstance(size := plain_size(size), SymInt):
            return size
        expression = size.node.expr
        wanted = (
            {expression}
            if expression.free_symbols - known.keys() - origins.keys()
            else expression.free_symbols
        )
        for each in wanted - known.keys():
            known[each] = Proxy(graph.call_function(*origins[each]), tracer)
        if expression not in known:
            known[expression] = compute_size(expression, known)
        known[expression].node.meta["val"] = size
        return known[expression].node

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), computed)
        learn(node)
