"""Gives each kind of operation one spelling, so that every rule is written once."""

import operator
from typing import cast

from torch.fx import Graph

from .builder import Builder, hoist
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
    # Weights are then ready wherever a fused operator comes to stand.
    hoist(graph, lambda node: calls(node, *VIEWS))
