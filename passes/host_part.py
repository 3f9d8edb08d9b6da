"""Cuts out what a graph computes on the CPU from sizes alone, and then sends to the GPU.

A CUDA graph cannot hold such work. Nor can the GPU take it over: it rounds otherwise, which would move a
position into another bucket. So it becomes a graph of its own, whose results are new inputs of the rest.
"""

from typing import NamedTuple

from torch import SymInt
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_aggregate, map_arg

from .builder import Builder, replace
from .cleanup import has_effect
from .mutation import storages
from .nodes import aten, calls, calls_of, dtype, inputs, is_tensor, packet, value
from .sizes import compute_sizes


class HostPart(NamedTuple):
    module: GraphModule
    places: list[int]
    """Of the sizes that it takes, among the inputs of the whole graph."""


def _symbols_in(node: Node) -> set[object]:
    given: list[object] = []
    map_aggregate((node.args, node.kwargs), given.append)
    return {symbol for each in given if isinstance(each, SymInt) for symbol in free_symbols(each)}


def _on_host(graph: Graph, given: set[object]) -> set[Node]:
    """The CPU tensors that follow from the `given` symbols alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_plain = is_tensor(node) and value(node).is_cpu and not has_effect(node)
        if is_plain and found.issuperset(node.all_input_nodes) and _symbols_in(node) <= given:
            found.add(node)
    return found


def _send_indices(graph: Graph, on_host: set[Node]) -> None:
    """`x[indices]` sends its indices by itself."""
    for node in calls_of(graph, aten.index.Tensor):
        if calls(node, aten.index.Tensor) and not value(node).is_cpu:
            b, device = Builder(node), value(node).device
            sent = [
                b.call(aten.to.device, x, device, dtype(x)) if x in on_host else x for x in inputs(node)[1]
            ]
            node.update_arg(1, sent)


def _transfers(graph: Graph, on_host: set[Node]) -> list[Node]:
    """Their results will be kept, so none may be the caller's."""
    returned = set().union(*map(storages, graph.output_node().all_input_nodes))
    return [
        node
        for node in graph.nodes
        if packet(node) in (aten.to, aten._to_copy) and on_host.issuperset(node.all_input_nodes)
        if not value(node).is_cpu and returned.isdisjoint(storages(node))
    ]


def cut_host_part(graph: Graph) -> HostPart | None:
    placeholders = graph.find_nodes(op="placeholder")
    sizes = {value(x).node.expr: x for x in placeholders if isinstance(value(x), SymInt)}
    on_host = _on_host(graph, set(sizes))
    _send_indices(graph, on_host)
    if not (placeholders and (transfers := _transfers(graph, on_host))):
        return None
    needed = set(transfers)
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    read = set().union(*map(_symbols_in, needed))
    taken = [node for symbol, node in sizes.items() if symbol in read]

    part, copies = Graph(), dict[Node, Node]()
    for node in (*taken, *sorted(needed)):
        # Not `node_copy`, which warns of plain sizes in newer PyTorch.
        copy = copies[node] = part.create_node(node.op, node.target, name=node.name)
        copy.args, copy.kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copy.meta.update(node.meta)
    part.output([copies[node] for node in transfers])
    compute_sizes(part)
    assert graph.owning_module
    module = GraphModule(graph.owning_module, part)

    last = placeholders[-1]
    for node in transfers:
        with graph.inserting_after(last):
            last = graph.placeholder(f"sent_{node.name}")
        last.meta["val"] = value(node)
        replace(node, last)
    return HostPart(module, [placeholders.index(node) for node in taken])
