"""Gives each kind of operation one spelling, so that every rule is written once."""

import operator
from typing import cast

from torch.fx import Graph

from .builder import Builder
from .cleanup import clean_up
from .nodes import VIEWS, calls, inputs, is_pinned, is_tensor, packet, source
from .respell_arithmetic import moment_of_pair
from .respell_constants import folded, is_constant_arithmetic
from .respell_views import piece_of_split
from .respelling import RESPELLINGS


def canonicalise(graph: Graph) -> None:
    for node in list(graph.nodes):
        new = None
        if node.target is operator.getitem and not is_pinned(node):
            whole, index = source(node), cast(int, node.args[1])
            new = piece_of_split(Builder(node), whole, index) or moment_of_pair(Builder(node), whole, index)
        elif is_constant_arithmetic(node):
            new = folded(Builder(node), node)
        elif is_tensor(node) and (respell := RESPELLINGS.get(packet(node))):
            new = respell(Builder(node), *inputs(node))
        if new is not None:
            node.replace_all_uses_with(new)
    clean_up(graph)
    _hoist_views_of_inputs(graph)


def _hoist_views_of_inputs(graph: Graph) -> None:
    """Weights are then ready wherever a fused operator comes to stand."""
    early = {node for node in graph.nodes if node.op == "placeholder" and not is_pinned(node)}
    last = max(graph.find_nodes(op="placeholder"), default=None)
    for node in list(graph.nodes):
        if last and calls(node, *VIEWS) and early.issuperset(node.all_input_nodes):
            last.append(node)
            early.add(last := node)
