"""Builds the nodes that take a rank's part of a tensor, and those that put parts together."""

import operator
from itertools import pairwise
from typing import Any

from torch.fx import Graph, Node

from ..torch_internals import arguments, is_erased
from ..triton_kernels.all_gather import all_gather
from ..triton_kernels.all_reduce import all_reduce
from . import splits
from .builder import Builder, replace
from .nodes import (
    aten,
    calls,
    count,
    dtype,
    inputs,
    is_tensor,
    keeps_rows,
    main_result,
    rank,
    same,
    same_shape,
    shape,
    source,
)
from .splits import Runs, Split

COLLECTIVES = (all_reduce, all_gather)
_MOST_ADDENDS = 4


def selected(b: Builder, x: Node, axis: int, runs: Runs) -> Node:
    """Some indices of an axis: a view if they are one run, or evenly spaced."""
    steps = {right.start - left.start for left, right in pairwise(runs)}
    if len(steps) == 1 and splits.length(runs) == len(runs):
        return b.slice(x, axis, runs[0].start, runs[-1].stop, *steps)
    parts = [b.slice(x, axis, run.start, run.stop) for run in runs]
    return b.cat(parts, axis) if len(parts) > 1 else parts[0]


def summed(b: Builder, x: Node, addends: list[Node], team: str) -> Node:
    matrix = b.rows(x)
    return b.reshape(b.fused(all_reduce, matrix, addends, [], team)[0], shape(x))


def gathered(b: Builder, x: Node, split: Split, whole: tuple[Any, ...], team: str) -> Node:
    """The tensor of shape `whole`, of which each rank's `x` is a part."""
    others = [axis for axis in range(len(whole)) if axis not in split]
    order, sizes = [*others, *split], [whole[axis] for axis in split]
    (share,) = splits.reshaped(dict(enumerate(split.values())), sizes, [count(sizes)]).values()
    columns = count([shape(x)[axis] for axis in split])
    matrix = b.reshape(b.permute(x, order), (count([whole[axis] for axis in others]), columns))
    (result,) = b.fused(all_gather, matrix, splits.sources(share), max(map(splits.length, share)), [], team)
    result = b.reshape(result, [whole[axis] for axis in order])
    return b.permute(result, [order.index(axis) for axis in range(len(whole))])


def _private_sum_behind(term: Node) -> Node | None:
    while len(term.users) == 1 and keeps_rows(term):
        term = source(term)
    is_sum = len(term.users) == 1 and calls(term, operator.getitem) and calls(source(term), all_reduce)
    return source(term) if is_sum else None


def _last_view(node: Node) -> Node:
    end = main_result(node)
    while len(end.users) == 1 and keeps_rows(next(iter(end.users))):
        (end,) = end.users
    return end


def _take_gate(node: Node) -> None:
    """sum(x) * gate = sum(x * gate), where the gated branch can then share its neighbour's all-reduce."""
    x, addends, _, team = inputs(node)
    end = _last_view(node)
    gated = next(iter(end.users))
    if addends or len(end.users) != 1 or not calls(gated, aten.mul.Tensor) or len(gated.users) != 1:
        return
    gate, (total,) = inputs(gated)[inputs(gated)[0] is end], gated.users
    if gate is end or not is_tensor(gate) or dtype(gated) != dtype(end) or not calls(total, aten.add.Tensor):
        return
    other = inputs(total)[inputs(total)[0] is gated]
    is_by_row = rank(end) and same_shape(shape(gate), (*shape(end)[:-1], 1))
    if is_by_row and is_tensor(other) and _private_sum_behind(other):
        b = Builder(gated)
        replace(gated, summed(b, b.call(aten.mul.Tensor, b.reshape(x, shape(end)), gate), [], team))


def _with_next_add(node: Node) -> Node | None:
    """The all-reduce that also does the add which alone reads this one's result."""
    end = _last_view(node)
    total = next(iter(end.users))
    if len(end.users) != 1 or not calls(total, aten.add.Tensor) or inputs(total)[2] != 1:
        return None
    other = inputs(total)[inputs(total)[0] is end]
    if other is end or not is_tensor(other) or dtype(other) != dtype(end):
        return None
    is_row = rank(other) and same(count(shape(other)[:-1]), 1)
    if not same_shape(shape(total), shape(end)) or not (is_row or same_shape(shape(other), shape(end))):
        return None
    x, addends, _, team = inputs(node)
    twin = _private_sum_behind(other) if same_shape(shape(other), shape(end)) else None
    if len(addends) + (len(inputs(twin)[1]) if twin else 1) > _MOST_ADDENDS:
        return None
    b = Builder(total)
    if twin:
        x, addends = b.call(aten.add.Tensor, x, source(twin)), [*addends, *inputs(twin)[1]]
    else:
        addends = [*addends, b.rows(other)]
    (result,) = b.fused(all_reduce, x, addends, [], team)
    replace(total, b.reshape(result, shape(total)))
    return source(result)


def merge_sums(graph: Graph) -> None:
    """Each all-reduce takes over the adds after it. Branches that run in parallel then share one."""
    for node in graph.find_nodes(op="call_function", target=all_reduce):
        _take_gate(node)
    for node in graph.find_nodes(op="call_function", target=all_reduce):
        while node and not is_erased(node):
            node = _with_next_add(node)


def fix_order(graph: Graph) -> list[Node]:
    """Makes each collective depend on the one before. Returns them all."""
    collectives = [node for node in graph.nodes if calls(node, *COLLECTIVES)]
    for earlier, later in pairwise(collectives):
        later.args = tuple((arguments(later) | {"after": [main_result(earlier)]}).values())
    return collectives
