"""Prepares a graph to run as it stands, at little cost to the host."""

import operator
from typing import Any

from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ..torch_internals import is_operator, restrided, storage_key
from .cleanup import erase_if_dead
from .nodes import VIEWS, calls, is_fused, is_tensor, source, value
from .sizes import size_text


def leftover_launches(graph: Graph) -> int:
    """About how many kernels the operators that no rule took would launch."""
    leftovers = (node for node in graph.nodes if is_operator(node.target) and not is_fused(node))
    return sum(is_tensor(node) and not _is_view(node) for node in leftovers)


def _is_view(node: Node) -> bool:
    return calls(node, *VIEWS) and storage_key(value(node)) == storage_key(value(source(node)))


def collapse_views(graph: Graph) -> None:
    """A fused operator's results have the traced strides, so a chain of views of one is a single step."""
    for node in reversed(graph.nodes):
        base = node
        while _is_view(base):
            base = source(base)
        if base is not node and node.users and base.target is operator.getitem and is_fused(source(base)):
            view, viewed = value(node), source(node)
            offset = view.storage_offset() - value(base).storage_offset()
            node.target, node.args, node.kwargs = restrided, (base, (*view.shape,), view.stride(), offset), {}
            erase_if_dead(viewed)


def _form(argument: Any) -> Any:
    given = value(argument)
    if isinstance(given, Tensor):
        return given.dtype, [*map(_form, (*given.shape, *given.stride(), given.storage_offset()))]
    return size_text(given) if isinstance(given, SymInt) else given


def note_call_forms(graph: Graph) -> None:
    """Calls of one form, as in successive layers, have equal layouts and so can share a launch plan."""
    for node in filter(is_fused, graph.nodes):
        node.meta["form"] = repr((node.target, map_aggregate(node.args, _form)))
