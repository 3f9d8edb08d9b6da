"""Merges equal nodes and drops dead ones, so that a node's users are exactly what needs its value."""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..torch_internals import is_erased
from .nodes import RESHAPE, calls, is_pinned, is_random, is_size_computation, same_shape, shape, source


def _key(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    if isinstance(argument, torch.SymInt):
        return argument.node.expr
    # As text, 1, 1.0 and True differ, and so do 0.0 and -0.0.
    return argument if isinstance(argument, Node) else repr(argument)


def has_effect(node: Node) -> bool:
    """Whether running the node matters apart from its result. Other libraries' operators might."""
    if node.op != "call_function":
        return node.op != "get_attr"
    if is_pinned(node) or "unbacked_bindings" in node.meta:  # The second defines a data-dependent size.
        return True
    if is_size_computation(node):
        return False
    known = getattr(node.target, "namespace", None) in ("aten", "fxinject")
    return not known or is_random(node) or node.is_impure(impure_random=False) or node.meta.get("val") is None


def erase_if_dead(node: Node) -> None:
    """Erases an unused node, and then those of its inputs that it alone used."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not is_erased(node) and not node.users and not has_effect(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def clean_up(graph: Graph) -> None:
    seen: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or has_effect(node):
            continue
        if calls(node, RESHAPE) and calls(source(node), RESHAPE):
            node.update_arg(0, source(source(node)))
        if calls(node, RESHAPE) and same_shape(shape(node), shape(source(node))):
            twin = source(node)
        else:
            twin = seen.setdefault((node.target, _key(node.args), _key(sorted(node.kwargs.items()))), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)
    for node in reversed(graph.nodes):
        erase_if_dead(node)
