"""Leaves out the rows that nothing reads.

A prompt needs the logits of its last position, and a classifier those of its first. Linears and norms treat
each row by itself, so all that follow the last attention need only run for those positions.
"""

import operator

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..torch_internals import arguments
from ..triton_kernels.linear import linear
from ..triton_kernels.norm import norm
from .builder import Builder, replace
from .nodes import (
    SLICE,
    calls,
    calls_of,
    inputs,
    keeps_rows,
    main_result,
    rank,
    same,
    shape,
    source,
)


def anchors(graph: Graph) -> list[Node]:
    """Slices that take at most half of the positions of [batch, length, width]. More would cost copies."""
    return [
        node
        for node in calls_of(graph, SLICE)
        if calls(node, SLICE) and rank(node) == 3 and keeps_rows(source(node))
        if statically_known_true(2 * shape(node)[1] <= shape(source(node))[1]) and inputs(node)[1] == 1
    ]


def _rows_in(fused: Node) -> list[Node]:
    given = arguments(fused)
    return [given["x"], *(x for x in given["operands"] if rank(x) == 2 and not same(shape(x)[0], 1))]


def _read_only_through(whole: Node) -> list[Node]:
    """The fused operators whose results reach nothing but `whole`, and that row by row. In order."""
    found: list[Node] = []
    readers, pending = {source(whole): {whole}}, {source(whole)}
    while pending:
        pending.remove(result := max(pending))
        if not (calls(result, operator.getitem) and calls(fused := source(result), linear, norm)):
            continue
        if readers[result] == result.users.keys():
            found.append(fused)
            for rows in set(_rows_in(fused)) - set(arguments(fused).get("weights", ())):
                readers.setdefault(rows, set()).add(fused)
                pending.add(rows)
    return found[::-1]


def fuse(cut: Node) -> None:
    """Runs before norms are folded, when each of these operators has one result."""
    whole, (_, _, *bounds) = source(cut), inputs(cut)
    if len(whole.users) > 1 or not (operators := _read_only_through(whole)):
        return
    b, fewer = Builder(cut), dict[Node, Node]()

    def chosen(x: Node) -> Node:
        if x not in fewer:
            fewer[x] = b.rows(b.slice(b.reshape(x, (*shape(whole)[:2], shape(x)[1])), 1, *bounds))
        return fewer[x]

    for fused in operators:
        given, rows = arguments(fused), _rows_in(fused)
        given.update(
            x=chosen(given["x"]), operands=[chosen(x) if x in rows else x for x in given["operands"]]
        )
        (fewer[main_result(fused)],) = b.fused(fused.target, *given.values())
    replace(cut, b.reshape(fewer[source(whole)], shape(cut)))
